/* CUDA memory, whether the client states its type or not. */
#include "frontend/ucp/pair.h"
#include "gpu/gpu.h"

enum { SIZE = 100000 };

#define STATED PARAM(UCP_OP_ATTR_FIELD_MEMORY_TYPE, .memory_type = UCS_MEMORY_TYPE_CUDA)

static char *out, *in;

static void begin(void) {
    gpu_start();
    gpu_fill(out = gpu_alloc(SIZE), SIZE, 1);
    gpu_fill(in = gpu_alloc(SIZE), SIZE, 2);
    pair_open(UCS_THREAD_MODE_SINGLE);
}

TEST_EACH(tagged_messages_puts_and_gets_take_device_memory, transports) {
    begin();
    ucp_context_attr_t context = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    assert_int_equal(ucp_context_query(a.context, &context), UCS_OK);
    assert_true(context.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA));
    for (size_t size = 8; size <= SIZE; size += SIZE - 8) {
        void *send = ucp_tag_send_nbx(a.ep, out, size, 1, size == 8 ? &plain : STATED);
        assert_done(ucp_tag_recv_nbx(b.worker, in, size, 1, 1, size == 8 ? STATED : &plain));
        assert_done(send);
        assert_gpu_pattern(in, size, 1);
    }
    ucp_mem_map_params_t params = {UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                   in, .length = SIZE};
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_MEM_TYPE};
    ucp_mem_h memh;
    ucp_rkey_h rkey;
    void *packed;
    size_t size;
    assert_int_equal(ucp_mem_map(b.context, &params, &memh), UCS_OK);
    assert_int_equal(ucp_mem_query(memh, &attr), UCS_OK);
    assert_int_equal(attr.mem_type, UCS_MEMORY_TYPE_CUDA);
    assert_int_equal(ucp_rkey_pack(b.context, memh, &packed, &size), UCS_OK);
    assert_int_equal(ucp_ep_rkey_unpack(a.ep, packed, &rkey), UCS_OK);
    ucp_rkey_buffer_release(packed);
    assert_done(ucp_put_nbx(a.ep, patterned(SIZE, 3), SIZE, (uintptr_t)in, rkey, &plain));
    assert_done(ucp_ep_flush_nbx(a.ep, &plain));
    assert_done(ucp_get_nbx(a.ep, out, SIZE, (uintptr_t)in, rkey, STATED));
    assert_gpu_pattern(out, SIZE, 3);
    ucp_rkey_destroy(rkey);
    ucp_mem_unmap(b.context, memh);
    pair_close();
}

static ucs_status_t keep(void *kept, const void *header, size_t header_length, void *data,
                         size_t length, const ucp_am_recv_param_t *param) {
    (void)header, (void)header_length, (void)length, (void)param;
    *(void **)kept = data;
    return UCS_INPROGRESS;
}

TEST(bytes_that_the_front_end_holds_reach_the_device) {
    void *kept = NULL;
    size_t length;
    begin();
    ucp_worker_set_am_recv_handler(
        b.worker,
        &(ucp_am_handler_param_t){UINT64_MAX, 1, UCP_AM_FLAG_PERSISTENT_DATA, keep, (void *)&kept});
    assert_done(ucp_am_send_nbx(a.ep, 1, NULL, 0, out, 100, &plain));
    PROGRESS_UNTIL(kept);
    assert_done(ucp_am_recv_data_nbx(b.worker, kept, in, 100, &plain));
    assert_gpu_pattern(in, 100, 1);

    /* Whole elements only, so three bytes go back; then those and more, into pieces. */
    gpu_fill(in, SIZE, 2);
    assert_done(ucp_stream_send_nbx(a.ep, out, 11, &plain));
    assert_done(
        ucp_stream_recv_nbx(b.ep, in, 10, &length,
                            PARAM(UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_contig(4))));
    assert_done(ucp_stream_send_nbx(a.ep, out + 11, 29, &plain));
    ucp_dt_iov_t pieces[] = {{in + 8, 2}, {in + 10, 30}};
    assert_done(ucp_stream_recv_nbx(b.ep, pieces, 2, &length,
                                    PARAM(UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_FLAGS,
                                          .flags = UCP_STREAM_RECV_FLAG_WAITALL,
                                          .datatype = ucp_dt_make_iov())));
    assert_gpu_pattern(in, 40, 1);
    pair_close();
}

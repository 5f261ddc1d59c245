/* The order of messages and one-sided access on an endpoint, and clients that only poll memory. */
#include <stdlib.h>
#include <string.h>

#include "frontend/ucp/pair.h"

#define ALL UINT64_MAX
enum { LONG = 4 << 20, AM_ID = 3 };

static const size_t sizes[] = {8, 20000, 300000, LONG};

/* Memory of `b`, as `a` reaches it. */
static struct {
    char *bytes;
    uint64_t address;
    ucp_mem_h memh;
    ucp_rkey_h rkey;
} window;

static void open_with_window(ucs_thread_mode_t mode, bool allocated) {
    void *packed;
    size_t size;
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                 UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                 UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                   .address = allocated ? NULL : test_alloc(LONG + 8),
                                   .length = LONG + 8,
                                   .flags = allocated ? UCP_MEM_MAP_ALLOCATE : 0};
    pair_open(mode);
    assert_int_equal(ucp_mem_map(b.context, &params, &window.memh), UCS_OK);
    assert_int_equal(ucp_mem_query(window.memh, &attr), UCS_OK);
    assert_int_equal(ucp_rkey_pack(b.context, window.memh, &packed, &size), UCS_OK);
    assert_int_equal(ucp_ep_rkey_unpack(a.ep, packed, &window.rkey), UCS_OK);
    ucp_rkey_buffer_release(packed);
    window.bytes = attr.address;
    window.address = (uintptr_t)attr.address;
}

static void close_with_window(void) {
    ucp_rkey_destroy(window.rkey);
    ucp_mem_unmap(b.context, window.memh);
    pair_close();
}

static void let_go(ucs_status_ptr_t returned) {
    assert_false(UCS_PTR_IS_ERR(returned));
    if (returned)
        ucp_request_free(returned);
}

static ucs_status_t note_arrival(void *arrived, const void *header, size_t header_length,
                                 void *data, size_t length, const ucp_am_recv_param_t *param) {
    (void)header, (void)header_length, (void)data, (void)length, (void)param;
    *(bool *)arrived = true;
    return UCS_OK;
}

enum message { TAGGED, SYNCHRONOUS, ACTIVE, WITH_HEADER, STREAM, MESSAGES };

/* Returns as soon as `b` has it, with no more progress at `a` than that needs. */
static void deliver(enum message message) {
    static bool arrived;
    char in;
    size_t length;
    void *receive = NULL;
    arrived = false;
    ucp_worker_set_am_recv_handler(
        b.worker, &(ucp_am_handler_param_t){ALL, AM_ID, 0, note_arrival, &arrived});
    if (message == STREAM) {
        let_go(ucp_stream_send_nbx(a.ep, "x", 1, &plain));
        receive = ucp_stream_recv_nbx(b.ep, &in, 1, &length, &plain);
    } else if (message >= ACTIVE) {
        let_go(ucp_am_send_nbx(a.ep, AM_ID, "head", message == ACTIVE ? 0 : 4, "x", 1, &plain));
    } else {
        let_go((message == TAGGED ? ucp_tag_send_nbx : ucp_tag_send_sync_nbx)(a.ep, "x", 1, 1,
                                                                              &plain));
        receive = ucp_tag_recv_nbx(b.worker, &in, 1, 1, ALL, &plain);
    }
    while (ucp_worker_progress(b.worker), receive ? !ucp_request_is_completed(receive) : !arrived)
        ucp_worker_progress(a.worker);
    assert_done(receive);
}

static void put_add_and_send(enum message message, size_t size, bool fence, uint64_t round) {
    static const uint64_t one = 1;
    uint64_t before = *(uint64_t *)(window.bytes + LONG);
    char *out = malloc(size);
    pattern_fill(out, size, round);
    let_go(ucp_put_nbx(a.ep, out, size, window.address, window.rkey, &plain));
    let_go(ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, &one, 1, window.address + LONG, window.rkey,
                             PARAM(UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_contig(8))));
    if (fence)
        assert_int_equal(ucp_worker_fence(a.worker), UCS_OK);
    deliver(message);
    assert_pattern(window.bytes, size, round);
    assert_int_equal(*(uint64_t *)(window.bytes + LONG), before + 1);
    free(out);
}

/* The first round of each pair waits for the connection and for the mapping. */
TEST_EACH(no_message_overtakes_a_put_or_an_atomic, transports) {
    uint64_t round = 0;
    for (enum message message = TAGGED; message < MESSAGES; message++) {
        for (int allocated = 0; allocated < 2; allocated++) {
            open_with_window(message % 2 ? UCS_THREAD_MODE_MULTI : UCS_THREAD_MODE_SINGLE,
                             allocated);
            for (size_t i = 0; i < 2 * COUNT_OF(sizes); i++)
                put_add_and_send(message, sizes[i % COUNT_OF(sizes)], i >= COUNT_OF(sizes),
                                 ++round);
            close_with_window();
        }
    }
}

TEST_EACH(a_fence_keeps_a_message_behind_a_get, transports) {
    char *in = test_alloc(LONG);
    open_with_window(UCS_THREAD_MODE_SINGLE, false);
    for (uint64_t round = 0; round < 4; round++) {
        pattern_fill(window.bytes, LONG, round);
        void *get = ucp_get_nbx(a.ep, in, LONG, window.address, window.rkey, &plain);
        assert_int_equal(ucp_worker_fence(a.worker), UCS_OK);
        if (round % 2) /* the fence holds for more than the first request after it */
            let_go(ucp_get_nbx(a.ep, test_alloc(1), 1, window.address, window.rkey, &plain));
        deliver(TAGGED);
        memset(window.bytes, 0, LONG);
        assert_done(get);
        assert_pattern(in, LONG, round);
    }
    close_with_window();
}

TEST_EACH(a_fence_keeps_a_put_behind_short_sends, transports) {
    enum { SENDS = 2000, SIZE = 4000 };
    const char *out = patterned(SIZE, 1);
    void *last = NULL;
    open_with_window(UCS_THREAD_MODE_SINGLE, true);
    assert_done(ucp_put_nbx(a.ep, "", 1, window.address, window.rkey, &plain));
    for (int i = 0; i < SENDS; i++) {
        let_go(last);
        last = ucp_tag_send_nbx(a.ep, out, SIZE, 1, &plain);
    }
    assert_true(UCS_PTR_IS_PTR(last));
    assert_int_equal(ucp_worker_fence(a.worker), UCS_OK);
    let_go(ucp_put_nbx(a.ep, "x", 1, window.address, window.rkey, &plain));
    PROGRESS_UNTIL(*window.bytes);
    assert_true(ucp_request_is_completed(last));
    assert_done(last);
    close_with_window();
}

TEST_EACH(what_waits_behind_a_put_is_flushed_refused_or_cancelled, transports) {
    const char *out = patterned(LONG, 1);
    setenv("WEFT_CMA", "off", 1); /* by CMA a put ends in its call, and nothing waits behind it */
    open_with_window(UCS_THREAD_MODE_SINGLE, false);
    let_go(ucp_put_nbx(a.ep, out, LONG, window.address, window.rkey, &plain));
    assert_int_equal(
        finished(ucp_tag_send_nbx(a.ep, "x", 1, 1, PARAM(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL))),
        UCS_ERR_NO_RESOURCE);
    let_go(ucp_tag_send_nbx(a.ep, "x", 1, 1, &plain));
    let_go(ucp_put_nbx(a.ep, "last", 5, window.address + LONG, window.rkey, &plain));
    assert_done(ucp_worker_flush_nbx(a.worker, &plain));
    assert_string_equal(window.bytes + LONG, "last");

    void *puts[8];
    for (size_t i = 0; i < COUNT_OF(puts); i++)
        puts[i] = ucp_put_nbx(a.ep, out, LONG, window.address, window.rkey, &plain);
    void *send = ucp_tag_send_nbx(a.ep, "x", 1, 1, &plain);
    assert_done(ucp_ep_close_nb(a.ep, UCP_EP_CLOSE_MODE_FORCE));
    assert_int_equal(finished(send), UCS_ERR_CANCELED);
    for (size_t i = 0; i < COUNT_OF(puts); i++)
        assert_int_equal(finished(puts[i]), UCS_ERR_CANCELED);
    close_with_window();
}

/* ---- Polling ---- */

static ucs_status_ptr_t poll_once(int way, uint64_t *seen) {
    static const uint64_t zero;
    if (way == 0)
        return ucp_get_nbx(a.ep, seen, 8, window.address, window.rkey, &plain);
    if (way == 1)
        return ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, &zero, 1, window.address, window.rkey,
                                 PARAM(UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
                                       .datatype = ucp_dt_make_contig(8), .reply_buffer = seen));
    return way == 2 ? ucp_ep_flush_nbx(a.ep, &plain) : ucp_worker_flush_nbx(a.worker, &plain);
}

/* finished() makes progress only while a request is pending, as an MPI does. */
TEST(handlers_run_while_the_client_polls_mapped_memory) {
    static bool arrived;
    uint64_t seen;
    open_with_window(UCS_THREAD_MODE_SINGLE, true);
    assert_done(poll_once(0, &seen));
    ucp_worker_set_am_recv_handler(
        a.worker, &(ucp_am_handler_param_t){ALL, AM_ID, 0, note_arrival, &arrived});
    for (int way = 0; way < 4; way++) {
        let_go(ucp_am_send_nbx(b.ep, AM_ID, NULL, 0, "x", 1, &plain));
        for (arrived = false; !arrived;)
            assert_done(poll_once(way, &seen));
    }
    close_with_window();
}

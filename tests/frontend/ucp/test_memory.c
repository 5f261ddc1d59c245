/* Mapped memory, put, get and atomics. */
#include <string.h>

#include "frontend/ucp/pair.h"

enum { SIZE = 200000 };

static ucp_mem_h memh;
static ucp_rkey_h rkey;

/* Memory of b's, which is allocated for NULL, and a's key to it. */
static char *expose(void *address, size_t length) {
    ucp_mem_map_params_t params = {UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                       UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                       UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                   address, length, .flags = address ? 0 : UCP_MEM_MAP_ALLOCATE};
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    void *packed;
    size_t size;
    pair_open(UCS_THREAD_MODE_SINGLE);
    assert_int_equal(ucp_mem_map(b.context, &params, &memh), UCS_OK);
    assert_int_equal(ucp_mem_query(memh, &attr), UCS_OK);
    assert_int_equal(ucp_rkey_pack(b.context, memh, &packed, &size), UCS_OK);
    assert_int_equal(ucp_ep_rkey_unpack(a.ep, packed, &rkey), UCS_OK);
    ucp_rkey_buffer_release(packed);
    return attr.address;
}

static void withdraw(void) {
    ucp_mem_unmap(b.context, memh);
    pair_close();
    ucp_rkey_destroy(rkey);
}

TEST_EACH(puts_and_gets_reach_only_the_mapping, transports) {
    char *out = patterned(SIZE, 1), *in = test_alloc(SIZE),
         *memory = expose(test_alloc(SIZE), SIZE);
    uint64_t at = (uintptr_t)memory;
    assert_true(ucp_put_nbi(a.ep, out, SIZE - 20, at, rkey) >= UCS_OK);
    ucp_dt_local_sgl_t local = {UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS,
                                (void *[]){out + SIZE - 5, out + SIZE - 20},
                                .lengths = (size_t[]){5, 15}};
    ucp_dt_remote_sgl_t remote = {
        UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS | UCP_DT_REMOTE_SGL_FIELD_RKEYS,
        (uint64_t[]){at + SIZE - 5, at + SIZE - 20}, .rkeys = (ucp_rkey_h[]){rkey, rkey}};
    assert_done(ucp_put_nbx(a.ep, &local, 2, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID,
                            PARAM(UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE,
                                  .datatype = ucp_dt_make_sgl(), .remote = &remote)));
    assert_int_equal(ucp_worker_fence(a.worker), UCS_OK);
    assert_true(ucp_get_nbi(a.ep, in, SIZE, at, rkey) >= UCS_OK);
    assert_done(ucp_ep_flush_nbx(a.ep, &plain));
    assert_pattern(in, SIZE, 1);
    assert_int_equal(finished(ucp_get_nbx(a.ep, in, 2, at + SIZE - 1, rkey, &plain)),
                     UCS_ERR_INVALID_ADDR);
    assert_int_equal(ucp_ep_rkey_unpack(a.ep, out, &(ucp_rkey_h){0}), UCS_ERR_INVALID_PARAM);
    withdraw();
}

TEST_EACH(atomics_of_both_widths_follow_ucps_table, transports) {
    const struct {
        ucp_atomic_op_t op;
        uint64_t operand, reply, after;
    } steps[] = {{UCP_ATOMIC_OP_SWAP, 12, 0, 12}, {UCP_ATOMIC_OP_ADD, 3, 0, 15},
                 {UCP_ATOMIC_OP_AND, 6, 0, 6},    {UCP_ATOMIC_OP_OR, 3, 0, 7},
                 {UCP_ATOMIC_OP_XOR, 2, 0, 5},    {UCP_ATOMIC_OP_CSWAP, 4, 9, 5},
                 {UCP_ATOMIC_OP_CSWAP, 5, 9, 9}};
    uint64_t *word = (uint64_t *)expose(NULL, 16);
    for (size_t width = 4; width <= 8; width += 4, word++) {
        for (size_t i = 0; i < COUNT_OF(steps); i++) {
            uint64_t before = *word, reply = steps[i].reply;
            assert_done(ucp_atomic_fetch_nb(a.ep, (ucp_atomic_fetch_op_t)steps[i].op,
                                            steps[i].operand, &reply, width, (uintptr_t)word, rkey,
                                            NULL));
            assert_true(reply == before && *word == steps[i].after);
        }
    }
    void *direct = NULL;
    bool local = !strcmp(test_variant(), "sm");
    assert_int_equal(ucp_rkey_ptr(rkey, (uintptr_t)(word - 1), &direct),
                     local ? UCS_OK : UCS_ERR_UNREACHABLE);
    assert_true(!local || (direct && *(uint64_t *)direct == 9));
    withdraw();
}

/* Each bit is changed in turn. The addresses are the mapping's last word and some beyond it. */
TEST_EACH(a_damaged_key_reaches_nothing_outside_the_mapping, transports) {
    enum { LENGTH = 64 };
    char *memory = expose(NULL, LENGTH), *start = NULL;
    uint8_t *packed;
    size_t size;
    memset(memory, 7, LENGTH);
    (void)ucp_rkey_ptr(rkey, (uintptr_t)memory, (void **)&start);
    assert_int_equal(ucp_rkey_pack(b.context, memh, (void **)&packed, &size), UCS_OK);
    for (size_t bit = 0; bit < 8 * size; bit++) {
        ucp_rkey_h key;
        packed[bit / 8] ^= 1 << bit % 8;
        ucs_status_t status = ucp_ep_rkey_unpack(a.ep, packed, &key);
        packed[bit / 8] ^= 1 << bit % 8;
        assert_int_equal(status, bit < 64 ? UCS_ERR_INVALID_PARAM : UCS_OK);
        if (status != UCS_OK)
            continue;
        for (uint64_t offset = LENGTH - 8; offset / LENGTH < 4; offset += LENGTH) {
            uint64_t at = (uintptr_t)memory + offset, word = 0;
            char *direct;
            if (finished(ucp_get_nbx(a.ep, &word, 8, at, key, &plain)) == UCS_OK)
                assert_memory_equal(&word, memory, 8);
            if (ucp_rkey_ptr(key, at, (void **)&direct) == UCS_OK)
                assert_in_range(direct - start, 0, LENGTH);
        }
        ucp_rkey_destroy(key);
    }
    ucp_rkey_buffer_release(packed);
    withdraw();
}

/* They make only the caller's progress, so the target is its own worker. */
TEST(the_blocking_calls_of_old_put_get_and_change_words) {
    struct words {
        uint64_t wide;
        uint32_t narrow, beside;
    } start = {1ULL << 40, 7, 99}, end;
    uint64_t wide, at = (uintptr_t)expose(NULL, sizeof start);
    uint32_t narrow;
    ucp_worker_attr_t own = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    assert_int_equal(ucp_worker_query(b.worker, &own), UCS_OK);
    ucp_ep_h ep =
        party_connect(&b, (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                            .address = own.address});
    ucp_worker_release_address(b.worker, own.address);
    void *packed;
    size_t size;
    ucp_rkey_h key;
    assert_int_equal(ucp_rkey_pack(b.context, memh, &packed, &size), UCS_OK);
    assert_int_equal(ucp_ep_rkey_unpack(ep, packed, &key), UCS_OK);
    ucp_rkey_buffer_release(packed);

    assert_int_equal(ucp_put(ep, &start, sizeof start, at, key), UCS_OK);
    assert_int_equal(ucp_ep_flush(ep), UCS_OK);
    assert_int_equal(ucp_atomic_add64(ep, 1, at, key), UCS_OK);
    assert_int_equal(ucp_atomic_add32(ep, UINT32_MAX, at + 8, key), UCS_OK);
    assert_int_equal(ucp_worker_flush(b.worker), UCS_OK);
    assert_true(!ucp_atomic_fadd64(ep, 2, at, key, &wide) && wide == start.wide + 1);
    assert_true(!ucp_atomic_swap64(ep, 5, at, key, &wide) && wide == start.wide + 3);
    assert_true(!ucp_atomic_cswap64(ep, 5, 8, at, key, &wide) && wide == 5);
    assert_true(!ucp_atomic_fadd32(ep, 2, at + 8, key, &narrow) && narrow == 6);
    assert_true(!ucp_atomic_swap32(ep, 3, at + 8, key, &narrow) && narrow == 8);
    assert_true(!ucp_atomic_cswap32(ep, 3, 4, at + 8, key, &narrow) && narrow == 3);
    assert_int_equal(ucp_get(ep, &end, sizeof end, at, key), UCS_OK);
    assert_true(end.wide == 8 && end.narrow == 4 && end.beside == 99);
    ucp_rkey_destroy(key);
    ucp_ep_destroy(ep);
    withdraw();
}

TEST(an_empty_mapping_has_no_address) {
    assert_null(expose(NULL, 0));
    assert_done(ucp_put_nbx(a.ep, NULL, 0, 0, rkey, &plain));
    withdraw();
}

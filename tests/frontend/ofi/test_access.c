/* Regions, reads, writes, atomics, fences and counters. */
#include "frontend/ofi/node.h"

enum { KEY = 42 };

TEST_EACH(writes_and_reads_move_data_and_writes_can_tell_the_target, transports) {
    pair_open();
    uint8_t *memory = test_alloc(LARGE + 8), *out = patterned(LARGE, 1), *in = test_alloc(LARGE);
    struct fid_mr *region = expose(b, memory, LARGE + 8, KEY);
    POST(fi_writedata(a->ep, out, LARGE, NULL, 99, B, 8, KEY, out));
    struct fi_cq_err_entry told = expect(b->rx, 0, NULL);
    assert_int_equal(told.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
    assert_true(told.data == 99 && told.len == LARGE);
    assert_pattern(memory + 8, LARGE, 1);
    assert_int_equal(expect(a->tx, 0, out).flags, FI_RMA | FI_WRITE);
    struct iovec to[] = {{in, 5}, {in + 5, LARGE - 5}};
    POST(fi_readv(a->ep, to, NULL, 2, B, 8, KEY, in));
    assert_int_equal(expect(a->tx, 0, in).flags, FI_RMA | FI_READ);
    assert_pattern(in, LARGE, 1);
    assert_fi(fi_close(&region->fid));
    nodes_close();
}

TEST(keys_are_either_side_s_and_addresses_are_offsets_unless_basic) {
    static const int modes[] = {0, FI_MR_VIRT_ADDR, FI_MR_PROV_KEY,
                                FI_MR_PROV_KEY | FI_MR_VIRT_ADDR, FI_MR_BASIC};
    for (size_t i = 0; i < COUNT_OF(modes); i++) {
        wish()->domain_attr->mr_mode = modes[i];
        pair_open();
        int mode = a->info->domain_attr->mr_mode;
        assert_int_equal(mode, modes[i] & FI_MR_VIRT_ADDR ? 0 : modes[i]);
        char memory[8] = "";
        struct fid_mr *second, *region = expose(b, memory, 8, KEY);
        assert_int_equal(fi_mr_key(region) == KEY, !mode);
        if (!mode)
            assert_int_equal(
                fi_mr_reg(b->domain, memory, 8, FI_REMOTE_READ, 0, KEY, 0, &second, NULL),
                -FI_ENOKEY);
        uint64_t start = mode == FI_MR_BASIC ? (uintptr_t)memory : 0;
        POST(fi_write(a->ep, "written", 8, NULL, B, start, fi_mr_key(region), NULL));
        expect(a->tx, 0, NULL);
        assert_string_equal(memory, "written");
        assert_fi(fi_close(&region->fid));
        nodes_close();
    }
}

TEST_EACH(an_access_that_the_region_does_not_allow_fails, transports) {
    pair_open();
    char memory[8] = "before", bytes[8] = "after";
    struct fid_mr *region;
    assert_fi(fi_mr_reg(b->domain, memory, 8, FI_REMOTE_READ, 0, KEY, 0, &region, NULL));
    POST(fi_write(a->ep, bytes, 8, NULL, B, 0, KEY, bytes));
    expect(a->tx, FI_EACCES, bytes);
    POST(fi_read(a->ep, bytes, 8, NULL, B, 1, KEY, bytes));
    expect(a->tx, FI_EACCES, bytes);
    assert_fi(fi_close(&region->fid));
    POST(fi_read(a->ep, bytes, 8, NULL, B, 0, KEY, bytes));
    assert_contains(expect(a->tx, FI_EACCES, bytes).err_data, "no region with that key");
    assert_string_equal(memory, "before");
    nodes_close();
}

TEST_EACH(a_send_comes_after_earlier_writes_by_fence_or_by_order, transports) {
    for (int ordered = 0; ordered < 2; ordered++) {
        wish()->tx_attr->msg_order = ordered ? FI_ORDER_SAW : 0;
        wish()->tx_attr->op_flags = FI_INJECT_COMPLETE;
        pair_open();
        uint8_t *memory = test_alloc(10 * LARGE), *out = patterned(10 * LARGE, 2);
        struct fid_mr *region = expose(b, memory, 10 * LARGE, KEY);
        assert_fi(fi_recv(b->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
        POST(fi_write(a->ep, out, 10 * LARGE, NULL, B, 0, KEY, out));
        POST(fi_sendmsg(a->ep, &(struct fi_msg){.addr = B}, ordered ? 0 : FI_FENCE));
        expect(b->rx, 0, NULL);
        assert_pattern(memory, 10 * LARGE, 2);
        assert_fi(fi_close(&region->fid));
        nodes_close();
    }
}

TEST_EACH(under_fi_order_saw_no_form_of_send_overtakes_a_write_or_an_atomic, transports) {
    static const size_t sizes[] = {8, 4096, LARGE, 10 * LARGE};
    wish()->tx_attr->msg_order = FI_ORDER_SAW;
    wish()->tx_attr->op_flags = FI_INJECT_COMPLETE;
    cq_flags = FI_SELECTIVE_COMPLETION;
    pair_open();
    uint8_t *memory = test_alloc(10 * LARGE + 8);
    struct fid_mr *region = expose(b, memory, 10 * LARGE + 8, KEY);
    for (uint64_t round = 1; round <= 3 * COUNT_OF(sizes); round++) {
        size_t size = sizes[round % COUNT_OF(sizes)];
        uint8_t *out = patterned(size, round);
        assert_fi(fi_recvmsg(b->ep, &(struct fi_msg){.addr = FI_ADDR_UNSPEC}, FI_COMPLETION));
        POST(size <= 4096 ? fi_inject_write(a->ep, out, size, B, 8, KEY)
                          : fi_write(a->ep, out, size, NULL, B, 8, KEY, NULL));
        POST(fi_inject_atomic(a->ep, &(uint64_t){1}, 1, B, 0, KEY, FI_UINT64, FI_SUM));
        POST(round % 3 == 0   ? fi_inject(a->ep, NULL, 0, B)
             : round % 3 == 1 ? fi_injectdata(a->ep, NULL, 0, 7, B)
                              : fi_send(a->ep, NULL, 0, NULL, B, NULL));
        expect(b->rx, 0, NULL);
        assert_memory_equal(memory, &round, 8);
        assert_pattern(memory + 8, size, round);
    }
    assert_fi(fi_close(&region->fid));
    nodes_close();
}

TEST_EACH(an_inject_that_must_follow_a_read_is_taken_in_the_end, transports) {
    wish()->tx_attr->msg_order = FI_ORDER_WAR;
    pair_open();
    uint8_t *memory = patterned(LARGE, 1), *in = test_alloc(LARGE);
    struct fid_mr *region = expose(b, memory, LARGE, KEY);
    POST(fi_read(a->ep, in, LARGE, NULL, B, 0, KEY, in));
    POST(fi_inject_write(a->ep, patterned(4096, 2), 4096, B, LARGE - 4096, KEY));
    expect(a->tx, 0, in);
    assert_pattern(in, LARGE, 1);
    while (pattern_mismatch(memory + LARGE - 4096, 4096, 2) < 4096)
        turn();
    assert_fi(fi_close(&region->fid));
    nodes_close();
}

/* B learns of each of its own reads at once, and is the only one that makes progress at B. */
TEST_EACH(an_endpoint_that_polls_its_own_memory_serves_its_peers, transports) {
    cq_attr.wait_obj = FI_WAIT_UNSPEC;
    pair_open();
    uint64_t flag = 0, seen = 0;
    struct fid_mr *region = expose(b, &flag, sizeof flag, KEY);
    for (uint64_t round = 1; round <= 2; round++) {
        struct fi_cq_tagged_entry entry;
        POST(fi_write(a->ep, &round, 8, NULL, B, 0, KEY, NULL));
        while (seen != round) {
            (void)fi_cq_read(a->rx, NULL, 0);
            assert_fi(fi_read(b->ep, &seen, 8, NULL, B, 0, KEY, NULL));
            while ((round == 1 ? fi_cq_read(b->tx, &entry, 1)
                               : fi_cq_sread(b->tx, &entry, 1, NULL, -1)) != 1)
                continue;
        }
        expect(a->tx, 0, NULL);
    }
    assert_fi(fi_close(&region->fid));
    nodes_close();
}

TEST_EACH(a_read_comes_after_an_earlier_send_by_order, transports) {
    wish()->tx_attr->msg_order = FI_ORDER_RAS;
    pair_open();
    uint8_t *memory = test_alloc(10 * LARGE), *out = patterned(10 * LARGE, 2), in[8];
    struct fid_mr *region = expose(b, memory, 10 * LARGE, KEY);
    assert_fi(fi_recv(b->ep, memory, 10 * LARGE, NULL, FI_ADDR_UNSPEC, NULL));
    POST(fi_send(a->ep, out, 10 * LARGE, NULL, B, out));
    POST(fi_read(a->ep, in, 8, NULL, B, 10 * LARGE - 8, KEY, in));
    expect(a->tx, 0, out);
    expect(a->tx, 0, in);
    assert_memory_equal(in, out + 10 * LARGE - 8, 8);
    assert_fi(fi_close(&region->fid));
    nodes_close();
}

/* The send has ended while the target has yet to see it, and the access needs no target. */
TEST_EACH(a_large_access_comes_after_a_short_send_by_fence_or_by_order, transports) {
    for (int ordered = 0; ordered < 2; ordered++) {
        wish()->tx_attr->msg_order = ordered ? FI_ORDER_RAS | FI_ORDER_WAS : 0;
        pair_open();
        uint8_t *memory = test_alloc(LARGE), *bytes = test_alloc(LARGE);
        struct fid_mr *region = expose(b, memory, LARGE, KEY);
        struct iovec local = {bytes, LARGE};
        struct fi_rma_iov remote = {0, LARGE, KEY};
        struct fi_msg_rma access = {&local, NULL, 1, B, &remote, 1, bytes, 0};
        uint64_t flags = FI_COMPLETION | (ordered ? 0 : FI_FENCE);
        for (uint64_t round = 1; round <= 6; round++) {
            bool writes = round % 2;
            pattern_fill(bytes, LARGE, 100 + round);
            assert_fi(fi_recv(b->ep, memory, 64, NULL, FI_ADDR_UNSPEC, NULL));
            POST(fi_inject(a->ep, patterned(64, round), 64, B));
            POST((writes ? fi_writemsg : fi_readmsg)(a->ep, &access, flags));
            expect(a->tx, 0, bytes);
            expect(b->rx, 0, NULL);
            assert_pattern(writes ? memory : bytes, 64, writes ? 100 + round : round);
        }
        assert_fi(fi_close(&region->fid));
        nodes_close();
    }
}

TEST_EACH(atomics_update_fetch_and_compare_vectors_in_pieces, transports) {
    pair_open();
    int32_t memory[3] = {10, 20, 30}, ones[3] = {1, 1, 1}, low[3] = {-5, 99, -7}, old[3];
    struct fid_mr *region = expose(b, memory, sizeof memory, KEY);
    POST(fi_inject_atomic(a->ep, ones, 3, B, 0, KEY, FI_INT32, FI_SUM));
    struct fi_ioc operands[] = {{low, 1}, {low + 1, 2}}, results[] = {{old + 1, 2}, {old, 1}};
    POST(fi_fetch_atomicv(a->ep, operands, NULL, 2, results, NULL, 2, B, 0, KEY, FI_INT32, FI_MIN,
                          old));
    assert_int_equal(expect(a->tx, 0, old).flags, FI_ATOMIC | FI_READ);
    assert_memory_equal(old, ((int32_t[]){31, 11, 21}), sizeof old);
    POST(fi_compare_atomic(a->ep, ones, 3, NULL, low, NULL, old, NULL, B, 0, KEY, FI_INT32,
                           FI_CSWAP, old));
    expect(a->tx, 0, old);
    assert_memory_equal(old, ((int32_t[]){-5, 21, -7}), sizeof old);
    struct fi_msg_atomic told = {&(struct fi_ioc){ones, 1},
                                 NULL,
                                 1,
                                 B,
                                 &(struct fi_rma_ioc){4, 1, KEY},
                                 1,
                                 FI_INT32,
                                 FI_BXOR,
                                 ones,
                                 7};
    POST(fi_atomicmsg(a->ep, &told, FI_REMOTE_CQ_DATA));
    assert_int_equal(expect(b->rx, 0, NULL).data, 7);
    assert_memory_equal(memory, ((int32_t[]){1, 20, 1}), sizeof memory);
    expect(a->tx, 0, ones);
    size_t count;
    assert_fi(fi_atomicvalid(a->ep, FI_DOUBLE, FI_SUM, &count));
    assert_int_equal(fi_atomicvalid(a->ep, FI_DOUBLE, FI_BOR, &count), -FI_EOPNOTSUPP);
    assert_int_equal(fi_atomic(a->ep, ones, 1, NULL, B, 0, KEY, FI_INT8, FI_SUM, NULL),
                     -FI_EOPNOTSUPP);
    assert_fi(fi_close(&region->fid));
    nodes_close();
}

TEST_EACH(counters_count_successes_and_failures_and_the_target_needs_no_call, transports) {
    wish()->domain_attr->data_progress = FI_PROGRESS_AUTO;
    wish()->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
    b = node_start();
    a = node_prepare(NULL);
    struct fid_cntr *counter;
    assert_fi(fi_cntr_open(a->domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &counter,
                           NULL));
    node_make_endpoint(a, a->info);
    assert_fi(fi_ep_bind(a->ep, &counter->fid, FI_WRITE));
    node_enable(a);
    nodes_introduce(2, (struct node *[]){a, b});
    uint64_t memory[50], in[50];
    struct fid_mr *region = expose(b, memory, sizeof memory, KEY);
    for (uint64_t i = 0; i < 50; i++)
        assert_fi(fi_inject_write(a->ep, &i, 8, B, 8 * i, KEY));
    assert_fi(fi_cntr_wait(counter, 50, -1));
    assert_int_equal(fi_cntr_wait(counter, 51, 5), -FI_ETIMEDOUT);
    assert_fi(fi_read(a->ep, in, sizeof in, NULL, B, 0, KEY, in));
    while (fi_cq_read(a->tx, &(struct fi_cq_tagged_entry){0}, 1) != 1)
        continue;
    for (uint64_t i = 0; i < 50; i++)
        assert_int_equal(in[i], i);
    assert_fi(fi_inject_write(a->ep, in, 8, B, 0, KEY + 1));
    expect(a->tx, FI_EACCES, NULL);
    assert_true(fi_cntr_read(counter) == 50 && fi_cntr_readerr(counter) == 1);
    assert_fi(fi_close(&region->fid));
    node_close_endpoint(a);
    assert_fi(fi_close(&counter->fid));
    nodes_close();
}

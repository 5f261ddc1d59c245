/* Messages between reliable datagram endpoints. */
#include <stdlib.h>

#include "frontend/ofi/node.h"

static ssize_t send_flagged(const void *bytes, size_t size, uint64_t tag, uint64_t flags,
                            void *context) {
    struct iovec piece = {(void *)bytes, size};
    return fi_tsendmsg(a->ep, &(struct fi_msg_tagged){&piece, NULL, 1, B, tag, 0, context, 77},
                       flags);
}

static ssize_t receive_flagged(void *bytes, size_t size, uint64_t tag, uint64_t flags,
                               void *context) {
    struct iovec piece = {bytes, size};
    return fi_trecvmsg(
        b->ep, &(struct fi_msg_tagged){&piece, NULL, 1, FI_ADDR_UNSPEC, tag, 0, context, 0}, flags);
}

TEST_EACH(messages_of_every_size_arrive_with_their_tag_and_data, transports) {
    static const size_t sizes[] = {0, 1, 4096, 70000, LARGE};
    pair_open();
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        uint8_t *in = test_alloc(LARGE), *plain = test_alloc(8), *out = patterned(sizes[i], i);
        assert_fi(fi_recv(b->ep, plain, 8, NULL, FI_ADDR_UNSPEC, plain));
        assert_fi(fi_trecv(b->ep, in, LARGE, NULL, FI_ADDR_UNSPEC, 0, 0xff, in));
        POST(fi_tsenddata(a->ep, out, sizes[i], NULL, ~i, B, i, out));
        struct fi_cq_err_entry got = expect(b->rx, 0, in);
        assert_int_equal(got.flags, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA);
        assert_true(got.len == sizes[i] && got.tag == i && got.data == ~i && got.buf == in);
        assert_pattern(in, sizes[i], i);
        assert_int_equal(expect(a->tx, 0, out).flags, FI_TAGGED | FI_SEND);
        POST(fi_inject(a->ep, "plain", 6, B));
        assert_int_equal(expect(b->rx, 0, plain).flags, FI_MSG | FI_RECV);
        assert_string_equal(plain, "plain");
    }
    expect_nothing(a->tx);
    nodes_close();
}

TEST_EACH(pieces_are_gathered_and_scattered_and_excess_is_reported, transports) {
    pair_open();
    uint8_t *out = patterned(LARGE, 1), *in = test_alloc(LARGE);
    struct iovec from[] = {{out, 7}, {NULL, 0}, {out + 7, LARGE - 7}};
    struct iovec to[] = {{in, 1000}, {in + 1000, LARGE - 1010}};
    assert_fi(fi_recvv(b->ep, to, NULL, 2, FI_ADDR_UNSPEC, in));
    POST(fi_sendv(a->ep, from, NULL, 3, B, out));
    memset(from, 0, sizeof from);
    struct fi_cq_err_entry got = expect(b->rx, FI_ETRUNC, in);
    assert_true(got.len == LARGE - 10 && got.olen == 10);
    assert_pattern(in, LARGE - 10, 1);
    expect(a->tx, 0, out);
    nodes_close();
}

TEST(a_directed_receive_takes_one_source_and_entries_name_it) {
    struct node *n[3];
    wish()->caps |= FI_DIRECTED_RECV | FI_SOURCE;
    nodes_open(3, n);
    char from_2, from_any;
    assert_fi(fi_trecv(n[0]->ep, &from_2, 1, NULL, 2, 5, 0, &from_2));
    POST(fi_tinject(n[1]->ep, "1", 1, 0, 5));
    expect_nothing(n[0]->rx);
    POST(fi_tinject(n[2]->ep, "2", 1, 0, 5));
    expect(n[0]->rx, 0, &from_2);
    assert_int_equal(from_2, '2');
    for (int round = 0; round < 2; round++) {
        struct fi_cq_tagged_entry entry;
        fi_addr_t source, one = 1;
        assert_fi(fi_trecv(n[0]->ep, &from_any, 1, NULL, FI_ADDR_UNSPEC, 5, 0, NULL));
        while (fi_cq_readfrom(n[0]->rx, &entry, 1, &source) != 1)
            turn();
        assert_int_equal(source, round ? FI_ADDR_NOTAVAIL : 1);
        assert_int_equal(fi_av_remove(n[0]->av, &one, 1, 0), round ? -FI_EINVAL : 0);
        POST(fi_tinject(n[1]->ep, "1", 1, 0, 5));
    }
    assert_int_equal(fi_tinject(n[0]->ep, "0", 1, 1, 5), -FI_EINVAL);
    nodes_close();
}

TEST_EACH(a_message_can_be_peeked_at_claimed_and_discarded, transports) {
    pair_open();
    struct fi_context first, second;
    uint8_t *out = patterned(LARGE, 2), *in = test_alloc(LARGE);
    assert_fi(receive_flagged(NULL, 0, 1, FI_PEEK, &first));
    expect(b->rx, FI_ENOMSG, &first);
    POST(send_flagged(out, LARGE, 1, FI_REMOTE_CQ_DATA, out));
    for (uint64_t tag = 2; tag <= 4; tag++)
        POST(fi_tinject(a->ep, "x", 1, B, tag));
    assert_fi(receive_flagged(in, 1, 4, 0, in));
    expect(b->rx, 0, in);
    assert_fi(receive_flagged(NULL, 0, 1, FI_PEEK | FI_CLAIM, &first));
    struct fi_cq_err_entry seen = expect(b->rx, 0, &first);
    assert_true(seen.len == LARGE && seen.tag == 1 && seen.data == 77);
    assert_fi(receive_flagged(NULL, 0, 2, FI_PEEK | FI_DISCARD, &second));
    expect(b->rx, 0, &second);
    assert_fi(receive_flagged(NULL, 0, 3, FI_PEEK | FI_CLAIM, &second));
    expect(b->rx, 0, &second);
    assert_fi(receive_flagged(NULL, 0, 3, FI_CLAIM | FI_DISCARD, &second));
    expect(b->rx, 0, &second);
    for (uint64_t tag = 1; tag <= 3; tag++) {
        assert_fi(receive_flagged(NULL, 0, tag, FI_PEEK, NULL));
        expect(b->rx, FI_ENOMSG, NULL);
    }
    assert_fi(receive_flagged(in, LARGE, 1, FI_CLAIM, &first));
    expect(b->rx, 0, &first);
    assert_pattern(in, LARGE, 2);
    assert_int_equal(receive_flagged(in, LARGE, 1, FI_CLAIM, &first), -FI_EINVAL);
    nodes_close();
}

TEST_EACH(multi_receive_buffers_fill_in_order_and_are_released_once, transports) {
    pair_open();
    size_t least = 50;
    assert_fi(fi_setopt(&b->ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &least, sizeof least));
    uint8_t *buffers[3];
    for (int i = 0; i < 3; i++) {
        struct iovec piece = {buffers[i] = test_alloc(240), 240};
        assert_fi(fi_recvmsg(b->ep,
                             &(struct fi_msg){&piece, NULL, 1, FI_ADDR_UNSPEC, buffers[i], 0},
                             i < 2 ? FI_MULTI_RECV : 0));
    }
    static const struct {
        size_t size, buffer, offset;
        bool last;
    } steps[] = {{100, 0, 0, false}, {100, 0, 100, true}, {60, 1, 0, false}, {200, 2, 0, false}};
    for (size_t i = 0; i < COUNT_OF(steps); i++)
        POST(fi_inject(a->ep, patterned(steps[i].size, i), steps[i].size, B));
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        if (i == 3) /* it does not fit what is left of the second */
            assert_int_equal(expect(b->rx, 0, buffers[1]).flags, FI_MULTI_RECV);
        struct fi_cq_err_entry got = expect(b->rx, 0, buffers[steps[i].buffer]);
        assert_ptr_equal(got.buf, buffers[steps[i].buffer] + steps[i].offset);
        assert_int_equal(got.flags, FI_MSG | FI_RECV | (steps[i].last ? FI_MULTI_RECV : 0));
        assert_pattern(got.buf, steps[i].size, i);
    }
    expect_nothing(b->rx);
    nodes_close();
}

TEST_EACH(each_completion_level_waits_for_its_step, transports) {
    pair_open();
    char in, out = 'x';
    struct fi_cq_tagged_entry entry;
    POST(send_flagged(&out, 1, 1, FI_INJECT_COMPLETE, &out));
    while (fi_cq_read(a->tx, &entry, 1) != 1) /* without any progress at B */
        continue;
    for (int level = 0; level < 2; level++) {
        POST(send_flagged(&out, 1, 2, level ? FI_DELIVERY_COMPLETE : FI_TRANSMIT_COMPLETE, &out));
        for (int i = 0; i < 1000; i++)
            assert_int_equal(fi_cq_read(a->tx, &entry, 1), -FI_EAGAIN);
        expect(a->tx, 0, &out);
    }
    POST(send_flagged(&out, 1, 3, FI_MATCH_COMPLETE | FI_INJECT, &out));
    out = 'y';
    expect_nothing(a->tx);
    assert_fi(receive_flagged(&in, 1, 3, 0, &in));
    expect(a->tx, 0, &out);
    expect(b->rx, 0, &in);
    assert_int_equal(in, 'x');
    nodes_close();
}

TEST(selective_completion_follows_the_flags_of_the_call_or_the_alias) {
    cq_flags = FI_SELECTIVE_COMPLETION;
    pair_open();
    struct fid_ep *loud = a->ep;
    char in[3];
    assert_fi(fi_ep_alias(a->ep, &loud, FI_TRANSMIT | FI_COMPLETION));
    POST(fi_tsend(a->ep, "a", 1, NULL, B, 0, &in[0]));
    POST(fi_tsend(loud, "bb", 2, NULL, B, 1, &in[1]));
    POST(send_flagged("c", 1, 2, FI_COMPLETION, &in[2]));
    expect(a->tx, 0, &in[1]);
    expect(a->tx, 0, &in[2]);
    for (int i = 0; i < 3; i++)
        assert_fi(receive_flagged(&in[i], 1, i, i == 2 ? FI_COMPLETION : 0, &in[i]));
    expect(b->rx, FI_ETRUNC, &in[1]);
    expect(b->rx, 0, &in[2]);
    assert_memory_equal(in, "abc", 3);
    assert_int_equal(fi_close(&a->ep->fid), -FI_EBUSY);
    assert_fi(fi_close(&loud->fid));
    nodes_close();
}

TEST_EACH(injects_get_past_a_receiver_that_is_full, transports) {
    enum { COUNT = 3000, SIZE = 1000 };
    wish();
    setenv("WEFT_BUDGET", "1M", 1);
    pair_open();
    uint8_t bytes[SIZE];
    for (int i = 0; i <= COUNT; i++) {
        pattern_fill(bytes, SIZE, i);
        POST(fi_tinject(a->ep, bytes, SIZE, B, i == COUNT));
    }
    for (int i = -1; i < COUNT; i++) {
        assert_fi(receive_flagged(bytes, SIZE, i < 0, 0, bytes));
        expect(b->rx, 0, bytes);
        assert_pattern(bytes, SIZE, i < 0 ? COUNT : i);
    }
    nodes_close();
}

TEST(endpoints_share_a_receive_context) {
    a = node_start();
    b = node_prepare(NULL);
    struct fid_ep *shared, *eps[2];
    char in[3];
    assert_fi(fi_srx_context(b->domain, b->info->rx_attr, &shared, NULL));
    for (int i = 0; i < 2; i++) {
        node_make_endpoint(b, b->info);
        assert_fi(fi_ep_bind(eps[i] = b->ep, &shared->fid, 0));
        node_enable(b);
        assert_int_equal(fi_av_insert(a->av, b->name, 1, NULL, 0, NULL), 1);
    }
    assert_fi(fi_trecv(shared, &in[0], 1, NULL, FI_ADDR_UNSPEC, 9, 0, &in[0]));
    assert_fi(fi_recv(shared, &in[1], 1, NULL, FI_ADDR_UNSPEC, &in[1]));
    assert_fi(fi_recv(shared, &in[2], 1, NULL, FI_ADDR_UNSPEC, &in[2]));
    POST(fi_inject(a->ep, "p", 1, 1));
    expect(b->rx, 0, &in[1]);
    POST(fi_tinject(a->ep, "t", 1, 0, 9));
    expect(b->rx, 0, &in[0]);
    assert_memory_equal(in, "tp", 2);
    assert_fi(fi_cancel(&shared->fid, &in[2]));
    expect(b->rx, FI_ECANCELED, &in[2]);
    assert_fi(fi_close(&eps[0]->fid));
    node_close_endpoint(b);
    assert_fi(fi_close(&shared->fid));
    nodes_close();
}

TEST(endpoints_of_different_address_formats_reach_each_other) {
    char in[2];
    a = node_start();
    wish()->addr_format = FI_SOCKADDR_IN;
    b = node_start();
    nodes_introduce(2, (struct node *[]){a, b});
    assert_fi(fi_recv(a->ep, &in[A], 1, NULL, FI_ADDR_UNSPEC, NULL));
    assert_fi(fi_recv(b->ep, &in[B], 1, NULL, FI_ADDR_UNSPEC, NULL));
    POST(fi_inject(a->ep, "b", 1, B));
    POST(fi_inject(b->ep, "a", 1, A));
    expect(a->rx, 0, NULL);
    expect(b->rx, 0, NULL);
    assert_memory_equal(in, "ab", 2);
    nodes_close();
}

TEST_EACH(an_endpoint_with_a_port_is_reached_by_host_and_port, transports) {
    wish()->addr_format = FI_SOCKADDR_IN;
    wish()->caps |= FI_DIRECTED_RECV;
    pair_open();
    char in;
    POST(fi_recv(b->ep, &in, 1, NULL, A, &in));
    POST(fi_inject(a->ep, "x", 1, B));
    expect(b->rx, 0, &in);
    assert_int_equal(in, 'x');
    nodes_close();
}

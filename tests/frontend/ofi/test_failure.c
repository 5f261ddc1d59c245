/* Cancelled operations, and peers that are dead or were never there. */
#include <malloc.h>
#include <netinet/in.h>
#include <unistd.h>

#include "frontend/ofi/node.h"
#include "support/ranks.h"

TEST_EACH(receives_sends_and_accesses_can_be_cancelled, transports) {
    pair_open();
    uint8_t *bytes = patterned(LARGE, 1);
    struct fid_mr *region = expose(b, test_alloc(LARGE), LARGE, 1);
    struct iovec piece = {bytes, LARGE};
    assert_fi(fi_trecv(a->ep, bytes, 8, NULL, FI_ADDR_UNSPEC, 3, 0, bytes));
    assert_fi(fi_cancel(&a->ep->fid, bytes));
    assert_int_equal(expect(a->rx, FI_ECANCELED, bytes).flags, FI_TAGGED | FI_RECV);
    assert_fi(fi_recvmsg(a->ep, &(struct fi_msg){&piece, NULL, 1, 0, bytes, 0}, FI_MULTI_RECV));
    assert_fi(fi_cancel(&a->ep->fid, bytes));
    assert_true(expect(a->rx, FI_ECANCELED, bytes).flags & FI_MULTI_RECV);
    POST(fi_tsend(a->ep, bytes, LARGE, NULL, B, 3, bytes));
    expect_nothing(a->tx);
    assert_fi(fi_cancel(&a->ep->fid, bytes));
    expect(a->tx, FI_ECANCELED, bytes);
    POST(fi_read(a->ep, bytes, LARGE, NULL, B, 0, 1, bytes));
    assert_fi(fi_cancel(&a->ep->fid, bytes));
    expect(a->tx, FI_ECANCELED, bytes);

    char in;
    assert_fi(fi_trecv(b->ep, &in, 1, NULL, FI_ADDR_UNSPEC, 4, 0, &in));
    POST(fi_tinject(a->ep, "x", 1, B, 4));
    expect(b->rx, 0, &in);
    expect_nothing(a->tx);
    assert_pattern(bytes, LARGE, 1);
    assert_fi(fi_close(&region->fid));
    nodes_close();
}

static void outlive(int rank, void *arg) {
    (void)arg;
    uint8_t names[2][64], *bytes = test_alloc(LARGE);
    wish()->caps |= FI_DIRECTED_RECV;
    a = node_start();
    ranks_share(a->name, 64, names);
    assert_int_equal(fi_av_insert(a->av, names, 2, NULL, 0, NULL), 2);
    if (rank == B) {
        POST(fi_tinject(a->ep, "last", 5, A, 1));
        ranks_meet();
        pause();
    }
    ranks_meet();
    assert_fi(fi_trecv(a->ep, bytes, 8, NULL, B, 2, 0, bytes));
    POST(fi_tsend(a->ep, bytes, LARGE, NULL, B, 3, NULL));
    POST(fi_read(a->ep, bytes, 8, NULL, B, 0, 1, NULL));
    expect_nothing(a->tx);
    ranks_kill(B);
    assert_contains(expect(a->rx, FI_ECONNRESET, bytes).err_data, "was lost");
    POST(fi_tinject(a->ep, bytes, 8, B, 3));
    POST(fi_inject_write(a->ep, bytes, 8, B, 0, 1));
    POST(fi_inject_atomic(a->ep, bytes, 1, B, 0, 1, FI_UINT64, FI_SUM));
    POST(fi_sendmsg(a->ep, &(struct fi_msg){.addr = B}, FI_FENCE));
    for (int i = 0; i < 6; i++)
        expect(a->tx, FI_ECONNRESET, NULL);
    assert_fi(fi_trecv(a->ep, bytes, 8, NULL, B, 1, 0, bytes));
    expect(a->rx, 0, bytes);
    assert_string_equal(bytes, "last");
    nodes_close();
}

TEST_EACH(every_operation_to_a_dead_peer_gets_an_error_entry, transports) {
    ranks_run(2, outlive, NULL);
}

TEST_EACH(an_inject_to_an_endpoint_that_is_gone_gets_an_error_entry, transports) {
    static const uint32_t formats[] = {FI_FORMAT_UNSPEC, FI_SOCKADDR_IN};
    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        wish()->addr_format = formats[i];
        pair_open();
        node_close_endpoint(b);
        POST(fi_inject(a->ep, "x", 1, B));
        struct fi_cq_err_entry entry = {0};
        assert_int_equal(fi_cq_readerr(a->tx, &entry, 0), 1);
        assert_true(entry.err == FI_EHOSTUNREACH || entry.err == FI_ESHUTDOWN);
        nodes_close();
    }
}

static void say_to_b(void) {
    char in = 0;
    assert_fi(fi_recv(b->ep, &in, 1, NULL, FI_ADDR_UNSPEC, &in));
    POST(fi_send(a->ep, "x", 1, NULL, B, a));
    expect(a->tx, 0, a);
    expect(b->rx, 0, &in);
    assert_int_equal(in, 'x');
}

TEST_EACH(a_server_that_starts_again_on_its_port_is_reached_at_the_old_address, transports) {
    wish()->addr_format = FI_SOCKADDR_IN;
    pair_open();
    say_to_b();
    node_close_endpoint(b);
    POST(fi_sendmsg(a->ep, &(struct fi_msg){.addr = B}, FI_DELIVERY_COMPLETE));
    expect(a->tx, FI_ESHUTDOWN, NULL);
    node_make_endpoint(b, b->info);
    assert_fi(fi_setname(&b->ep->fid, b->name, sizeof(struct sockaddr_in)));
    node_enable(b);
    say_to_b();
    nodes_close();
}

TEST_EACH(a_multi_receive_buffer_for_a_server_that_is_gone_gets_an_error_entry, transports) {
    wish()->addr_format = FI_SOCKADDR_IN;
    wish()->caps |= FI_DIRECTED_RECV;
    pair_open();
    say_to_b();
    struct iovec piece = {test_alloc(LARGE), LARGE};
    POST(fi_recvmsg(a->ep, &(struct fi_msg){&piece, NULL, 1, B, &piece, 0}, FI_MULTI_RECV));
    node_close_endpoint(b);
    POST(fi_sendmsg(a->ep, &(struct fi_msg){.addr = B}, FI_DELIVERY_COMPLETE));
    expect(a->tx, FI_ESHUTDOWN, NULL);
    struct fi_cq_err_entry entry = {0};
    while (fi_cq_read(a->rx, NULL, 0) != -FI_EAVAIL)
        continue;
    assert_int_equal(fi_cq_readerr(a->rx, &entry, 0), 1);
    assert_ptr_equal(entry.op_context, &piece);
    nodes_close();
}

/* Its progress fails an earlier send, and so the address lets go of the call's own peer. */
TEST_EACH(a_call_that_finds_its_server_gone_does_not_use_the_freed_peer, transports) {
    mallopt(M_PERTURB, 0x55);
    wish()->addr_format = FI_SOCKADDR_IN;
    wish()->caps |= FI_DIRECTED_RECV;
    uint8_t *bytes = test_alloc(LARGE);
    for (int peeks = 0; peeks < 2; peeks++) {
        pair_open();
        say_to_b();
        POST(fi_tsend(a->ep, bytes, LARGE, NULL, B, 3, bytes));
        while (!peeks && fi_tinject(a->ep, bytes, 4000, B, 3) != -FI_EAGAIN)
            continue;
        node_close_endpoint(b);
        struct fi_cq_err_entry entry = {0};
        while (fi_cq_readerr(a->tx, &entry, 0) != 1) {
            ssize_t result = peeks ? fi_trecvmsg(a->ep, &(struct fi_msg_tagged){.addr = B}, FI_PEEK)
                                   : fi_tinject(a->ep, bytes, 4000, B, 3);
            assert_true(result == 0 || result == -FI_EAGAIN);
            struct fi_cq_err_entry peeked = {0};
            if (fi_cq_readerr(a->rx, &peeked, 0) == 1 && peeked.err != FI_ECONNRESET)
                assert_int_equal(peeked.err, FI_ENOMSG);
        }
        assert_true(entry.err == FI_ESHUTDOWN || entry.err == FI_ECONNRESET);
        nodes_close();
    }
}

TEST_EACH(an_atomic_with_data_outlasts_the_removal_of_its_address, transports) {
    pair_open();
    uint64_t memory = 1, one = 1;
    struct fid_mr *region = expose(b, &memory, 8, 1);
    struct fi_msg_atomic told = {&(struct fi_ioc){&one, 1},
                                 NULL,
                                 1,
                                 B,
                                 &(struct fi_rma_ioc){0, 1, 1},
                                 1,
                                 FI_UINT64,
                                 FI_SUM,
                                 &one,
                                 7};
    POST(fi_atomicmsg(a->ep, &told, FI_REMOTE_CQ_DATA));
    assert_fi(fi_av_remove(a->av, &(fi_addr_t){B}, 1, 0));
    assert_int_equal(fi_inject(a->ep, "x", 1, B), -FI_EINVAL);
    assert_int_equal(expect(b->rx, 0, NULL).data, 7);
    expect(a->tx, 0, &one);
    assert_int_equal(memory, 2);
    assert_fi(fi_close(&region->fid));
    nodes_close();
}

TEST(closing_an_endpoint_drops_what_is_pending) {
    pair_open();
    uint8_t *bytes = test_alloc(LARGE);
    struct iovec piece = {bytes, LARGE};
    assert_fi(fi_trecv(a->ep, bytes, 8, NULL, FI_ADDR_UNSPEC, 3, 0, bytes));
    assert_fi(fi_recvmsg(a->ep, &(struct fi_msg){&piece, NULL, 1, 0, bytes, 0}, FI_MULTI_RECV));
    POST(fi_tsend(a->ep, bytes, LARGE, NULL, B, 3, bytes));
    assert_int_equal(fi_close(&a->rx->fid), -FI_EBUSY);
    assert_int_equal(fi_close(&a->domain->fid), -FI_EBUSY);
    node_close_endpoint(a);
    expect_nothing(a->tx);
    expect_nothing(a->rx);
    nodes_close();
}

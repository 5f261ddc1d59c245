/* Endpoints that close: what they had sent arrives, and their servers keep nothing of them. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "frontend/ofi/node.h"
#include "support/command.h"
#include "support/ranks.h"

enum { LATE_MS = 2500 }; /* more than a close waits for what it may drop */

static void meet_the_other(void) {
    uint8_t names[2][64];
    a = node_start();
    ranks_share(a->name, 64, names);
    assert_int_equal(fi_av_insert(a->av, names, 2, NULL, 0, NULL), 2);
}

static void receive_pattern(size_t size, uint64_t tag, uint64_t seed) {
    static uint8_t bytes[LARGE];
    assert_fi(fi_trecv(a->ep, bytes, size, NULL, FI_ADDR_UNSPEC, tag, 0, bytes));
    expect(a->rx, 0, bytes);
    assert_pattern(bytes, size, seed);
}

/* The provider knows an MPI by the name of its library. */
static void load_an_mpi(void) {
    test_skip_under_qemu_user("cannot load what the host's compiler makes");
    command_ok(BUILD_COMPILER " -shared -xc /dev/null -o libmpi.so.12");
    assert_non_null(dlopen("./libmpi.so.12", RTLD_LAZY));
}

/* ---- What was sent ---- */

static void inject_past_a_full_receiver_and_close(int rank, void *arg) {
    enum { COUNT = 1500, SIZE = 1000 };
    (void)arg;
    uint8_t bytes[SIZE];
    meet_the_other();
    if (rank == A) {
        for (int i = 0; i <= COUNT; i++) {
            pattern_fill(bytes, SIZE, i);
            POST(fi_tinject(a->ep, bytes, SIZE, B, i == COUNT));
        }
    } else {
        receive_pattern(SIZE, 1, COUNT);
        sleep_ms(LATE_MS);
        for (int i = 0; i < COUNT; i++)
            receive_pattern(SIZE, 0, i);
    }
    nodes_close();
}

TEST_EACH(injects_reach_a_receiver_that_comes_long_after_the_close, transports) {
    wish();
    setenv("WEFT_BUDGET", "1M", 1);
    ranks_run(2, inject_past_a_full_receiver_and_close, NULL);
}

static void inject_until_refused_and_vanish(int rank, void *accepted) {
    enum { SIZE = 1000 };
    uint8_t bytes[SIZE];
    int *count = accepted;
    meet_the_other();
    if (rank == B) {
        receive_pattern(SIZE, 0, 0);
        ranks_await_end(A);
        for (int i = 1; i < *count; i++)
            receive_pattern(SIZE, 0, i);
        nodes_close();
        return;
    }
    for (double end = now_seconds() + 0.3; now_seconds() < end || *count < 2;) {
        pattern_fill(bytes, SIZE, *count);
        *count += fi_tinject(a->ep, bytes, SIZE, B, 0) == 0;
    }
    ranks_kill(A);
}

TEST(injects_that_were_taken_while_the_receiver_computed_outlive_their_sender) {
    ranks_run(2, inject_until_refused_and_vanish, test_alloc_shared(sizeof(int)));
}

static void send_and_close(int rank, void *late_ms) {
    meet_the_other();
    if (rank == A) {
        POST(fi_tsend(a->ep, patterned(SMALL, 1), SMALL, NULL, B, 0, NULL));
        POST(fi_tsend(a->ep, patterned(LARGE, 2), LARGE, NULL, B, 0, NULL));
    } else {
        sleep_ms(*(unsigned *)late_ms);
        receive_pattern(SMALL, 0, 1);
        receive_pattern(LARGE, 0, 2);
    }
    nodes_close();
}

TEST_EACH(sends_that_are_pending_at_the_close_reach_a_prompt_receiver, transports) {
    ranks_run(2, send_and_close, &(unsigned){100});
}

TEST_EACH(in_an_mpi_program_they_reach_a_late_one_too, transports) {
    load_an_mpi();
    ranks_run(2, send_and_close, &(unsigned){LATE_MS});
}

static void send_to_each_other_in_vain(int rank, void *arg) {
    (void)arg;
    meet_the_other();
    POST(fi_tsend(a->ep, patterned(LARGE, 1), LARGE, NULL, !rank, 0, NULL));
    ranks_meet();
    nodes_close();
}

TEST_EACH(two_that_close_with_unmatched_sends_do_not_wait_for_each_other, transports) {
    load_an_mpi();
    ranks_run(2, send_to_each_other_in_vain, NULL);
}

static void send_to_one_that_dies(int rank, void *arg) {
    (void)arg;
    meet_the_other();
    if (rank == B) {
        sleep_ms(200);
        ranks_kill(B);
    }
    POST(fi_tsend(a->ep, patterned(LARGE, 1), LARGE, NULL, B, 0, NULL));
    nodes_close();
}

TEST_EACH(the_receivers_death_ends_the_wait, transports) {
    load_an_mpi();
    ranks_run(2, send_to_one_that_dies, NULL);
}

TEST(so_does_a_linger_that_the_user_has_set) {
    load_an_mpi();
    setenv("WEFT_LINGER", "100ms", 1);
    pair_open();
    POST(fi_tsend(a->ep, patterned(LARGE, 1), LARGE, NULL, B, 0, NULL));
    expect_nothing(a->tx);
    double start = now_seconds();
    node_close_endpoint(a);
    assert_true(now_seconds() - start >= 0.1);
    nodes_close();
}

/* ---- Ranks that have finalized ---- */

static void open_with_an_mpi(void) {
    load_an_mpi();
    wish()->caps |= FI_DIRECTED_RECV;
    pair_open();
}

static void cancel_what_is_still_posted(char *in) {
    expect_nothing(a->rx);
    assert_fi(fi_cancel(&a->ep->fid, in));
    expect(a->rx, FI_ECANCELED, in);
}

static void receive_and_peek_in_vain(void) {
    char in;
    for (int round = 0; round < 2; round++) {
        assert_fi(fi_trecv(a->ep, &in, 1, NULL, B, 1, 0, &in));
        cancel_what_is_still_posted(&in);
        assert_fi(fi_trecvmsg(a->ep, &(struct fi_msg_tagged){.addr = B, .context = &in}, FI_PEEK));
        expect(a->rx, FI_ENOMSG, &in);
    }
}

TEST_EACH(an_mpis_receive_stays_posted_when_its_source_closes, transports) {
    char in;
    open_with_an_mpi();
    POST(fi_tinject(b->ep, patterned(SMALL, 1), SMALL, A, 0));
    receive_pattern(SMALL, 0, 1);
    assert_fi(fi_trecv(a->ep, &in, 1, NULL, B, 1, 0, &in));
    node_close_endpoint(b);
    cancel_what_is_still_posted(&in);
    receive_and_peek_in_vain();
    assert_fi(fi_trecv(a->ep, &in, 1, NULL, B, 1, 0, &in));
    nodes_close();
}

TEST_EACH(so_does_one_from_a_rank_that_closed_before_it_was_connected, transports) {
    open_with_an_mpi();
    node_close_endpoint(b);
    receive_and_peek_in_vain();
    nodes_close();
}

TEST_EACH(but_one_that_matches_a_dropped_message_fails, transports) {
    setenv("WEFT_LINGER", "10ms", 1);
    open_with_an_mpi();
    uint8_t *bytes = patterned(LARGE, 1);
    POST(fi_tsend(b->ep, bytes, LARGE, NULL, A, 1, NULL));
    POST(fi_tinject(b->ep, bytes, SMALL, A, 0));
    receive_pattern(SMALL, 0, 1);
    node_close_endpoint(b);
    expect_nothing(a->rx);
    assert_fi(fi_trecv(a->ep, bytes, LARGE, NULL, B, 1, 0, bytes));
    expect(a->rx, FI_ESHUTDOWN, bytes);
    nodes_close();
}

/* ---- What is kept ---- */

/* The client A says its name, and the server B answers it at that address. */
static void serve_one_client(void) {
    static uint8_t name[64];
    fi_addr_t client, source;
    size_t size = sizeof a->name;
    node_make_endpoint(a, a->info);
    assert_fi(fi_enable(a->ep));
    assert_fi(fi_getname(&a->ep->fid, a->name, &size));
    assert_fi(fi_recv(b->ep, name, sizeof name, NULL, FI_ADDR_UNSPEC, name));
    POST(fi_inject(a->ep, a->name, size, 0));
    expect(b->rx, 0, name);
    assert_int_equal(fi_av_insert(b->av, name, 1, &client, 0, NULL), 1);
    assert_fi(fi_recv(a->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
    POST(fi_inject(b->ep, NULL, 0, client));
    expect(a->rx, 0, NULL);

    assert_fi(fi_recv(b->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
    POST(fi_inject(a->ep, NULL, 0, 0));
    while (fi_cq_readfrom(b->rx, &(struct fi_cq_tagged_entry){0}, 1, &source) != 1)
        turn();
    assert_int_equal(source, client);
    node_close_endpoint(a);
    assert_fi(fi_av_remove(b->av, &client, 1, 0));

    /* FI_SOURCE opens a peer for each address, also for one that never gets a connection. */
    node_make_endpoint(a, a->info);
    node_enable(a);
    node_close_endpoint(a);
    static fi_addr_t silent = FI_ADDR_NOTAVAIL;
    if (silent != FI_ADDR_NOTAVAIL)
        assert_fi(fi_av_remove(b->av, &silent, 1, 0));
    assert_int_equal(fi_av_insert(b->av, a->name, 1, &silent, 0, NULL), 1);
}

static void serve_clients(uint32_t format) {
    wish()->caps |= FI_SOURCE;
    wish()->addr_format = format;
    b = node_start();
    a = node_prepare(NULL);
    assert_int_equal(fi_av_insert(a->av, b->name, 1, NULL, 0, NULL), 1);
    assert_level_heap(serve_one_client);
    nodes_close();
}

TEST_EACH(a_server_keeps_nothing_for_addresses_that_it_has_removed, transports) {
    serve_clients(FI_FORMAT_UNSPEC);
}

TEST_EACH(nor_for_those_that_are_a_host_and_a_port, transports) {
    serve_clients(FI_SOCKADDR_IN);
}

/* More sends end at once than one progress call reports. */
static void send_to_a_removed_address(int rank, void *arg) {
    (void)arg;
    meet_the_other();
    if (rank == B) {
        receive_pattern(SMALL, 1, 1);
        ranks_meet();
        sleep_ms(100);
        ranks_kill(B);
    }
    uint8_t *bytes = patterned(LARGE, 1);
    POST(fi_tsend(a->ep, bytes, SMALL, NULL, B, 1, NULL));
    expect(a->tx, 0, NULL);
    for (int i = 0; i < 3000; i++)
        POST(fi_tsend(a->ep, bytes, LARGE, NULL, B, 0, NULL));
    assert_fi(fi_av_remove(a->av, &(fi_addr_t){B}, 1, 0));
    assert_int_equal(fi_inject(a->ep, "x", 1, B), -FI_EINVAL);
    ranks_meet();
    nodes_close();
}

TEST_EACH(closing_survives_the_death_of_a_peer_whose_address_was_removed, transports) {
    ranks_run(2, send_to_a_removed_address, NULL);
}

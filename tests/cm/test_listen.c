/* Listening and connecting between processes. Rank 0 is the server. */
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include "cm/rig.h"
#include "cm/side.h"
#include "support/isolate.h"
#include "support/ranks.h"

#define HOME "127.0.0.1"

static const char *const transports[] = {"shm", "tcp"};

static void finish(struct side *side, weft_peer *peer) {
    side_meet(side);
    weft_peer_release(peer);
    side_close(side);
}

static void swap_private_data(int rank, void *unused) {
    (void)unused;
    struct side *side = side_open(variant_setting());
    uint16_t port = side_serve(side, rank, 0);
    char data[WEFT_MAX_PRIVATE];
    weft_peer *peer;
    pattern_fill(data, sizeof data, (uint64_t)rank);
    if (rank == 0) {
        weft_request *request = side_await_request(side);
        assert_string_equal(side->info->host, HOME);
        assert_true(side->info->port && side->info->keyed);
        assert_int_equal(side->info->length, sizeof data);
        assert_pattern(side->info->data, sizeof data, 1);
        assert_status(weft_accept(side->worker, request, data, sizeof data + 1, &peer),
                      WEFT_ERR_INVALID);
        assert_ok(weft_accept(side->worker, request, data, sizeof data, &peer));
    } else {
        weft_reply reply;
        assert_ok(weft_connect_with(side->worker,
                                    WEFT_ARGS(weft_connect_args, .host = HOME, .port = port,
                                              .data = data, .length = sizeof data, .reply = &reply),
                                    &peer, NULL));
        assert_int_equal(reply.length, sizeof data);
        assert_pattern(reply.data, sizeof data, 0);
    }
    side_exchange(side, peer, 8);
    side_exchange(side, peer, 1 << 20);
    assert_transport(peer, test_variant());
    side_meet(side);
    weft_peer *by_address = side_pair(side, !rank);
    assert_ptr_equal(by_address, peer);
    weft_peer_release(by_address);
    finish(side, peer);
}

TEST_EACH(accepted_client_is_an_ordinary_peer_and_private_data_goes_both_ways, transports) {
    ranks_run(2, swap_private_data, NULL);
}

static void reject_then_accept(int rank, void *unused) {
    (void)unused;
    struct side *side = side_open();
    uint16_t port = side_serve(side, rank, 0);
    weft_peer *peer;
    if (rank == 0) {
        assert_ok(weft_reject(side_await_request(side), "full", 5));
        peer = side_accept(side);
    } else {
        weft_reply reply;
        assert_status(weft_connect_with(
                          side->worker,
                          WEFT_ARGS(weft_connect_args, .host = HOME, .port = port, .reply = &reply),
                          &peer, NULL),
                      WEFT_ERR_REJECTED);
        assert_contains(weft_last_error(), test_format("port %u of " HOME, port));
        assert_null(peer);
        assert_int_equal(reply.length, 5);
        assert_string_equal((char *)reply.data, "full");
        peer = side_connect(side, HOME, port, 0);
    }
    side_exchange(side, peer, 8);
    finish(side, peer);
}

TEST(rejected_client_gets_the_reason_and_may_try_again) {
    ranks_run(2, reject_then_accept, NULL);
}

static void count_call(weft_op *op) {
    ++*(int *)op->user;
}

static void leave_or_die(int rank, void *dies) {
    struct side *side = side_open(variant_setting());
    uint16_t port = side_serve(side, rank, 0);
    weft_peer *peer = rank ? side_connect(side, HOME, port, 0) : side_accept(side);
    int calls = 0;
    weft_op watch = {.callback = count_call, .user = &calls};
    assert_status(weft_peer_watch(peer, &watch), WEFT_PENDING);
    side_exchange(side, peer, 8);
    side_meet(side);
    if (rank == 0 && dies)
        ranks_kill(1);
    if (rank == 1 && !dies)
        weft_peer_close(peer);
    while (!calls)
        assert_ok(weft_worker_wait(side->worker, WEFT_FOREVER));
    assert_status(watch.status, rank   ? WEFT_ERR_CLOSED
                                : dies ? WEFT_ERR_PEER_LOST
                                       : WEFT_ERR_PEER_CLOSED);
    assert_ptr_equal(watch.source, peer);
    finish(side, peer);
    assert_int_equal(calls, 1);
}

TEST_EACH(close_callback_runs_once_and_tells_a_goodbye_from_a_death, transports) {
    ranks_run(2, leave_or_die, NULL);
    ranks_run(2, leave_or_die, "dies");
}

/* One side sends and closes at once, before the other has looked at the connection. */
static void come_and_go(int rank, void *unused) {
    (void)unused;
    struct side *side = side_open(variant_setting());
    uint16_t port = side_serve(side, rank, 0);
    size_t before = open_descriptors();
    ranks_meet();
    for (int round = 0; round < 100; round++) {
        weft_peer *peer = rank ? side_connect(side, HOME, port, 0) : side_accept(side);
        int got = -1;
        if (rank == round / 3 % 2)
            assert_ok(weft_send(peer, &round, sizeof round, 0, NULL));
        else
            assert_ok(weft_recv(side->worker, peer, &got, sizeof got, 0, NULL));
        assert_true(rank == round / 3 % 2 || got == round);
        weft_peer_close(peer);
        weft_peer_release(peer);
    }
    while (open_descriptors() > before)
        weft_progress(side->worker);
    finish(side, NULL);
}

TEST_EACH(client_comes_back_many_times_and_descriptors_stay_level, transports) {
    ranks_run(2, come_and_go, NULL);
}

static void connect_twice(int rank, void *unused) {
    (void)unused;
    struct side *side = side_open(variant_setting());
    uint16_t port = side_serve(side, rank, 0);
    weft_peer *first = rank ? side_connect(side, HOME, port, 0) : side_accept(side);
    weft_peer *second = rank ? side_connect(side, HOME, port, 0) : side_accept(side);
    assert_ptr_equal(first, second);
    weft_peer_release(first);
    side_exchange(side, second, 8);
    finish(side, second);
}

TEST_EACH(second_connection_between_two_workers_gives_the_same_peer, transports) {
    ranks_run(2, connect_twice, NULL);
}

static void connect_crosswise(int rank, void *unused) {
    (void)unused;
    for (int round = 0; round < 25; round++) {
        struct side *side = side_open(variant_setting());
        assert_ok(side_listen(side, HOME, 0, 0));
        int ports[2], port = weft_listener_port(side->listener);
        ranks_share(&port, sizeof port, ports);
        weft_peer *server;
        weft_op op = {0};
        usleep((unsigned)random_below(500));
        assert_status(weft_connect(side->worker, HOME, (uint16_t)ports[!rank], &server, &op),
                      WEFT_PENDING);
        weft_peer *client = side_accept(side);
        assert_ok(weft_wait(&op));
        assert_ptr_equal(client, server);
        side_exchange(side, client, 8);
        weft_peer_release(client);
        finish(side, server);
    }
}

TEST_EACH(two_servers_that_connect_to_each_other_have_one_peer, transports) {
    ranks_run(2, connect_crosswise, NULL);
}

enum { AT_ONCE = 4 };

struct intake {
    weft_worker *worker;
    weft_peer *peers[AT_ONCE];
    int count;
};

static void take_in(void *user, weft_request *request, const weft_request_info *info) {
    struct intake *intake = user;
    (void)info;
    assert_ok(weft_accept(intake->worker, request, NULL, 0, &intake->peers[intake->count++]));
}

/* Both sides listen, and each connects several times at once. */
static void connect_in_bursts(int rank, void *unused) {
    (void)unused;
    for (int round = 0; round < 15; round++) {
        struct side *side = side_open(variant_setting());
        struct intake intake = {.worker = side->worker};
        assert_ok(weft_listen(side->worker,
                              WEFT_ARGS(weft_listen_args, .handler = take_in, .user = &intake),
                              &side->listener));
        int ports[2], port = weft_listener_port(side->listener);
        ranks_share(&port, sizeof port, ports);
        weft_peer *peers[AT_ONCE];
        weft_op ops[AT_ONCE] = {0};
        for (int i = 0; i < AT_ONCE; i++) {
            assert_status(
                weft_connect(side->worker, HOME, (uint16_t)ports[!rank], &peers[i], &ops[i]),
                WEFT_PENDING);
            for (uint64_t polls = random_below(300); polls; polls--)
                weft_progress(side->worker);
        }
        for (int i = 0; i < AT_ONCE; i++)
            assert_ok(weft_wait(&ops[i]));
        side_meet(side);
        side_exchange(side, peers[0], 8);
        for (int i = 0; i < AT_ONCE; i++) {
            assert_true(peers[i] == peers[0] && intake.peers[i] == peers[0]);
            weft_peer_release(peers[i]);
            weft_peer_release(intake.peers[i]);
        }
        finish(side, NULL);
    }
}

TEST_EACH(bursts_of_connections_in_both_directions_give_one_peer, transports) {
    ranks_run(2, connect_in_bursts, NULL);
}

TEST(worker_connects_to_its_own_listener) {
    struct side *side = side_open();
    weft_peer *server;
    weft_op op = {0};
    assert_ok(side_listen(side, HOME, 0, 0));
    uint16_t port = (uint16_t)weft_listener_port(side->listener);
    assert_status(weft_connect(side->worker, HOME, port, &server, &op), WEFT_PENDING);
    weft_peer *client = side_accept(side);
    assert_ok(weft_wait(&op));
    assert_ptr_equal(client, server);
    side_exchange(side, client, 8);
    assert_transport(client, "self");
    weft_peer_release(client);
    weft_peer_release(server);
    side_close(side);
}

static void hand_to_another_worker(int rank, void *unused) {
    (void)unused;
    struct side *side = side_open(variant_setting());
    uint16_t port = side_serve(side, rank, 0);
    struct side helper = {0};
    weft_peer *peer;
    if (rank == 0) {
        struct side *foreign = side_open();
        weft_request *request = side_await_request(side);
        assert_status(weft_accept(foreign->worker, request, NULL, 0, &peer), WEFT_ERR_INVALID);
        side_close(foreign);
        assert_ok(weft_worker_open(side->context, NULL, &helper.worker));
        assert_ok(weft_accept(helper.worker, request, NULL, 0, &peer));
        side_close(side);
        side = &helper;
    } else {
        peer = side_connect(side, HOME, port, 0);
    }
    side_exchange(side, peer, 100000);
    finish(side, peer);
}

TEST_EACH(request_goes_to_another_worker_which_outlives_the_listener, transports) {
    ranks_run(2, hand_to_another_worker, NULL);
}

static void *serve_in_thread(void *argument) {
    struct side *side = argument;
    weft_peer *peer;
    assert_ok(weft_worker_open(side->context, NULL, &side->worker));
    assert_ok(weft_accept(side->worker, side->request, NULL, 0, &peer));
    side_exchange(side, peer, 100000);
    weft_peer_release(peer);
    weft_worker_close(side->worker);
    return NULL;
}

static void thread_for_each_client(int rank, void *unused) {
    (void)unused;
    struct side *side = side_open(variant_setting());
    uint16_t port = side_serve(side, rank, 0);
    struct side helpers[AT_ONCE];
    pthread_t threads[AT_ONCE];
    for (int i = 0; i < AT_ONCE; i++) {
        if (rank == 0) {
            helpers[i] =
                (struct side){.context = side->context, .request = side_await_request(side)};
            assert_int_equal(pthread_create(&threads[i], NULL, serve_in_thread, &helpers[i]), 0);
        } else {
            weft_peer *peer = side_connect(side, HOME, port, 0);
            side_exchange(side, peer, 100000);
            weft_peer_release(peer);
        }
    }
    for (int i = 0; rank == 0 && i < AT_ONCE; i++)
        pthread_join(threads[i], NULL);
    finish(side, NULL);
}

TEST_EACH(requests_are_accepted_by_threads_with_workers_of_their_own, transports) {
    ranks_run(2, thread_for_each_client, NULL);
}

static const char *const endings[] = {"cancel", "deadline", "client closes", "listener closes",
                                      "server closes"};

static bool ending_is(const char *name) {
    return strcmp(test_variant(), name) == 0;
}

static void end_as_server(struct side *side) {
    weft_peer *peer;
    size_t before = open_descriptors();
    ranks_meet();
    weft_request *request = side_await_request(side);
    ranks_meet();
    if (ending_is("server closes")) {
        side_close(side);
        assert_ok(weft_reject(request, NULL, 0));
        return;
    }
    if (ending_is("listener closes")) {
        weft_listener_close(side->listener);
        side->listener = NULL;
    }
    while (open_descriptors() > before)
        sleep_ms(1);
    assert_status(weft_accept(side->worker, request, NULL, 0, &peer), WEFT_ERR_PEER_CLOSED);
}

static void end_as_client(struct side *side, uint16_t port) {
    weft_peer *peer;
    weft_op op = {.timeout_ns = ending_is("deadline") ? MILLISECOND : 0};
    ranks_meet();
    assert_status(weft_connect(side->worker, HOME, port, &peer, &op), WEFT_PENDING);
    ranks_meet();
    if (ending_is("cancel"))
        weft_cancel(&op);
    if (ending_is("client closes"))
        side_close(side);
    assert_status(side->worker ? weft_wait(&op) : weft_test(&op),
                  ending_is("cancel")          ? WEFT_ERR_CANCELLED
                  : ending_is("deadline")      ? WEFT_ERR_TIMEOUT
                  : ending_is("client closes") ? WEFT_ERR_CLOSED
                                               : WEFT_ERR_PEER_CLOSED);
    assert_contains(weft_op_error(&op), test_format("port %u of " HOME, port));
    assert_null(peer);
}

static void end_while_held(int rank, void *unused) {
    (void)unused;
    struct side *side = side_open();
    uint16_t port = side_serve(side, rank, 0);
    if (rank == 0)
        end_as_server(side);
    else
        end_as_client(side, port);
    side_close(side);
}

TEST_EACH(request_that_is_held_ends_on_both_sides, endings) {
    ranks_run(2, end_while_held, NULL);
}

static void accept_and_drop(void *worker, weft_request *request, const weft_request_info *info) {
    (void)info;
    weft_peer *peer;
    weft_status status = weft_accept(worker, request, NULL, 0, &peer);
    assert_true(status == WEFT_OK || status == WEFT_ERR_PEER_CLOSED);
    weft_peer_release(peer);
}

static void cancel_at_random(int rank, void *unused) {
    (void)unused;
    struct side *side = side_open(variant_setting());
    int port = 0, ports[RANKS_MOST];
    if (rank == 0) {
        assert_ok(weft_listen(
            side->worker,
            WEFT_ARGS(weft_listen_args, .handler = accept_and_drop, .user = side->worker),
            &side->listener));
        port = weft_listener_port(side->listener);
    }
    size_t before = open_descriptors();
    ranks_share(&port, sizeof port, ports);
    for (int round = 0; rank && round <= 60; round++) {
        weft_peer *peer;
        weft_op op = {.timeout_ns = round < 60 ? 1 + random_below(3 * MILLISECOND) : 0};
        assert_true(weft_connect(side->worker, HOME, (uint16_t)ports[0], &peer, &op) >= WEFT_OK);
        weft_status status = weft_wait(&op);
        assert_status(status, peer || !op.timeout_ns ? WEFT_OK : WEFT_ERR_TIMEOUT);
        weft_peer_close(peer);
        weft_peer_release(peer);
    }
    if (rank)
        side_close(side);
    else
        side_meet(side);
    while (rank == 0 && open_descriptors() > before)
        weft_progress(side->worker);
    side_close(side);
}

TEST_EACH(clients_that_give_up_at_any_moment_leave_nothing_behind, transports) {
    ranks_run(4, cancel_at_random, NULL);
}

static void mixed_transports(int rank, void *unused) {
    (void)unused;
    struct side *side = side_open(rank ? "WEFT_TRANSPORTS=tcp" : "WEFT_TRANSPORTS=shm");
    uint16_t port = side_serve(side, rank, 0);
    weft_peer *peer;
    if (rank)
        side_connect_fails(side, HOME, port, 0, WEFT_ERR_UNREACHABLE);
    else
        assert_status(weft_accept(side->worker, side_await_request(side), NULL, 0, &peer),
                      WEFT_ERR_UNREACHABLE);
    assert_contains(weft_last_error(), "WEFT_TRANSPORTS");
    finish(side, NULL);
}

TEST(sides_with_no_transport_in_common_are_both_told) {
    ranks_run(2, mixed_transports, NULL);
}

TEST(fixed_port_is_taken_once_and_free_again_after_closing) {
    isolate_network();
    struct side *first = side_open(), *second = side_open();
    assert_ok(side_listen(first, NULL, 7000, 0));
    assert_int_equal(weft_listener_port(first->listener), 7000);
    assert_status(side_listen(second, NULL, 7000, 0), WEFT_ERR_SYSTEM);
    assert_contains(weft_last_error(), "port 7000: Address already in use");
    /* The server hangs up first, which leaves the port in TIME_WAIT. */
    int socket = plain_connect(7000);
    assert_int_equal(write(socket, "?", 1), 1);
    plain_drain(socket);
    side_close(first);
    assert_contains(side_connect_fails(second, HOME, 7000, 0, WEFT_ERR_UNREACHABLE),
                    "127.0.0.1:7000 (Connection refused)");
    assert_ok(side_listen(second, NULL, 7000, 0));
    side_close(second);
}

TEST(port_0_stays_within_the_range_of_weft_port) {
    isolate_network();
    struct side *side = side_open("WEFT_PORT=7000-7001");
    assert_ok(side_listen(side, NULL, 0, 0));
    assert_int_equal(weft_listener_port(side->listener), 7001);
    struct side more = {.worker = side->worker};
    assert_status(side_listen(&more, NULL, 0, 0), WEFT_ERR_SYSTEM);
    assert_contains(weft_last_error(), "from 7000 to 7001");
    assert_contains(weft_last_error(), "WEFT_PORT");
    side_close(side);
}

TEST(listener_on_one_address_is_not_on_the_others) {
    isolate_network();
    struct side *side = side_open();
    assert_status(side_listen(side, "10.99.0.7", 0, 0), WEFT_ERR_SYSTEM);
    assert_contains(weft_last_error(), "10.99.0.7");
    assert_ok(side_listen(side, "127.0.0.2", 7000, 0));
    side_connect_fails(side, HOME, 7000, 0, WEFT_ERR_UNREACHABLE);
    side_close(side);
}

TEST(bad_arguments_are_named) {
    struct side *side = side_open();
    weft_peer *peer;
    assert_status(weft_listen(side->worker, NULL, &side->listener), WEFT_ERR_INVALID);
    assert_contains(weft_last_error(), "handler");
    assert_status(side_listen(side, NULL, 0, WEFT_NOW), WEFT_ERR_INVALID);
    assert_status(weft_listener_port(NULL), WEFT_ERR_INVALID);
    assert_status(weft_accept(side->worker, NULL, NULL, 0, &peer), WEFT_ERR_INVALID);
    assert_status(weft_reject(NULL, NULL, 0), WEFT_ERR_INVALID);
    assert_status(weft_connect(NULL, HOME, 1, &peer, NULL), WEFT_ERR_INVALID);
    assert_status(weft_connect(side->worker, HOME, 1, NULL, NULL), WEFT_ERR_INVALID);
    assert_contains(side_connect_fails(side, NULL, 1, 0, WEFT_ERR_INVALID), "host");
    assert_contains(side_connect_fails(side, "", 1, 0, WEFT_ERR_INVALID), "give a host");
    assert_contains(side_connect_fails(side, HOME, 0, 0, WEFT_ERR_INVALID), "port 0");
    assert_status(weft_connect_with(side->worker,
                                    WEFT_ARGS(weft_connect_args, .host = HOME, .port = 1,
                                              .data = "", .length = WEFT_MAX_PRIVATE + 1),
                                    &peer, NULL),
                  WEFT_ERR_INVALID);
    assert_contains(weft_last_error(), "1025 bytes");
    side_close(side);
}

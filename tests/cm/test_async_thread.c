/* The async thread below any worker: connects, crossed connects, loss, fetches, async progress. */
#include <errno.h>
#include <signal.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "rig.h"
#include "support/isolate.h"
#include "support/ranks.h"

enum { BOTH = TRANSPORT_SHM | TRANSPORT_TCP };

static const char *const transports[] = {"shm", "tcp"};

static bool same_file(int one, int other) {
    struct stat a;
    struct stat b;
    return fstat(one, &a) == 0 && fstat(other, &b) == 0 && a.st_ino == b.st_ino;
}

TEST(a_local_handshake_passes_both_segments_and_keeps_no_socket) {
    size_t before = open_descriptors();
    struct rig *a = rig_open(BOTH);
    struct rig *b = rig_open(BOTH);
    struct connection *out = rig_connect(a, &b->address);
    struct event *event = cm_worker_next_event(b->cm_worker); /* queued before the CONN_REP */
    assert_non_null(event);
    struct connection *in = event->connection;
    event_free(event);
    assert_true(out->local && out->active && out->trusted && out->same_host);
    assert_true(in->local && !in->active && in->trusted && in->same_host);
    assert_int_equal(out->identity, address_identity(&b->address));
    assert_int_equal(in->identity, address_identity(&a->address));
    assert_int_equal(in->pid, getpid());
    assert_true(CPU_COUNT(&in->cpus) > 0 && CPU_EQUAL(&in->cpus, &out->cpus));
    assert_true(in->socket < 0 && out->socket < 0);
    assert_reaches(in, a, out);
    assert_reaches(out, b, in);
    assert_null(rig_poll(b, 10));
    rig_close(a);
    rig_close(b);
    assert_int_equal(open_descriptors(), before);
}

TEST(tcp_within_a_host_goes_over_loopback) {
    struct rig *a = rig_open(BOTH);
    struct rig *b = rig_open(TRANSPORT_TCP);
    struct connection *out = rig_connect(a, &b->address);
    struct connection *in = rig_connected(b);
    assert_true(!out->local && out->same_host && !in->local && in->same_host);
    assert_string_equal(out->where, test_format("127.0.0.1:%u", address_unpack(&b->address).port));
    assert_true(address_host(&a->address) == address_host(&b->address));
    assert_joined(in->socket, out->socket);
    assert_joined(out->socket, in->socket);
    rig_close(a);
    rig_close(b);
}

TEST_EACH(crossed_connects_make_one_connection, transports) {
    struct rig *a = rig_open(variant_transport());
    struct rig *b = rig_open(variant_transport());
    for (int round = 0; round < 100; round++) {
        assert_ok(cm_worker_connect(a->cm_worker, &b->address));
        if (round % 2)
            usleep((unsigned)random_below(400));
        struct connection *at_b = rig_connect(b, &a->address);
        struct connection *at_a = rig_connected(a);
        assert_true(at_a->active != at_b->active);
        assert_reaches(at_a, b, at_b);
        cm_worker_forget(a->cm_worker, at_a);
        cm_worker_hang_up(b->cm_worker, at_b);
        cm_worker_hang_up(a->cm_worker, at_a);
    }
    assert_null(rig_poll(a, 20));
    assert_null(rig_poll(b, 0));
    rig_close(a);
    rig_close(b);
}

TEST_EACH(a_reconnect_waits_until_the_old_connection_is_forgotten, transports) {
    struct rig *a = rig_open(variant_transport());
    struct rig *b = rig_open(variant_transport());
    cm_worker_hang_up(a->cm_worker, rig_connect(a, &b->address));
    struct connection *old = rig_connected(b);
    assert_ok(cm_worker_connect(a->cm_worker, &b->address));
    assert_null(rig_poll(a, 50));
    cm_worker_hang_up(b->cm_worker, old); /* which drops the event of its end */
    struct connection *at_a = rig_connected(a);
    assert_reaches(at_a, b, rig_connected(b));
    rig_close(a);
    rig_close(b);
}

TEST_EACH(a_closed_worker_differs_from_a_closed_context, transports) {
    isolate_network();
    struct rig *a = rig_open(variant_transport());
    struct rig *b = rig_open(variant_transport());
    struct rig *sibling = rig_new(0);
    sibling->cm = b->cm;
    rig_start(sibling);
    cm_worker_stop(sibling->cm_worker);
    rig_connect_fails(a, &sibling->address, WEFT_ERR_PEER_CLOSED);
    rig_close(sibling);
    rig_connect_fails(a, &sibling->address, WEFT_ERR_PEER_CLOSED);
    rig_close(b);
    const char *why = rig_connect_fails(a, &b->address, WEFT_ERR_UNREACHABLE);
    assert_contains(why, "Connection refused");
    assert_contains(why, "probably ended");
    rig_close(a);
}

TEST(workers_with_no_common_transport_are_told_so) {
    struct rig *a = rig_open(TRANSPORT_SHM);
    struct rig *b = rig_open(TRANSPORT_TCP);
    assert_contains(rig_connect_fails(a, &b->address, WEFT_ERR_UNREACHABLE), "WEFT_TRANSPORTS");
    rig_close(a);
    rig_close(b);
}

static void die_behind_a_child(int rank, void *without_pidfd) {
    if (without_pidfd) {
        deny_system_call(SYS_getsockopt, ENOPROTOOPT);
        deny_system_call(SYS_pidfd_open, ENOSYS);
    }
    struct rig *rig = rig_open(TRANSPORT_SHM);
    weft_address *all = rig_share(rig);
    struct connection *connection = rank ? rig_connected(rig) : rig_connect(rig, &all[1]);
    /* A bare clone runs no fork handler, so the child keeps the doorbell. */
    if (rank && syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0) == 0)
        for (;;)
            syscall(SYS_ppoll, NULL, 0, NULL, NULL, 0);
    ranks_meet();
    if (rank)
        pause();
    ranks_kill(1);
    struct event *event = rig_expect(rig, EVENT_GONE);
    assert_ptr_equal(event->connection, connection);
    event_free(event);
    assert_null(rig_poll(rig, 10));
    rig_close(rig);
}

TEST(a_death_is_seen_though_a_cloned_child_holds_the_doorbell) {
    ranks_run(2, die_behind_a_child, NULL);
}

TEST(a_death_is_seen_without_a_pidfd) {
    ranks_run(2, die_behind_a_child, "without");
}

static void connect_a_stopped_rank(int rank, void *arg) {
    (void)arg;
    struct rig *rig = rig_new(variant_transport());
    rig->settings.connect_ns = 100 * MILLISECOND;
    weft_address *all = rig_share(rig_start(rig));
    if (rank == 1) {
        rig_connected(rig);
    } else {
        stop_process(ranks_pid(1));
        assert_ok(cm_worker_connect(rig->cm_worker, &all[1]));
        assert_null(rig_poll(rig, 350));
        kill(ranks_pid(1), SIGCONT);
        rig_connected(rig);
    }
    ranks_meet();
    rig_close(rig);
}

TEST_EACH(a_stopped_peer_outlasts_the_connect_timeout, transports) {
    ranks_run(2, connect_a_stopped_rank, NULL);
}

static void assert_fetch(struct rig *rig, const struct rig *from, uint64_t token, int expected) {
    assert_ok(cm_worker_fetch(rig->cm_worker, address_identity(&from->address), token, 77));
    struct event *event = rig_expect(rig, EVENT_FETCHED);
    assert_int_equal(event->id, 77);
    assert_status(event->status, expected < 0 ? WEFT_ERR_DENIED : WEFT_OK);
    assert_true(expected < 0 ? event->fd < 0 : same_file(event->fd, expected));
    event_free(event);
}

TEST(segments_are_fetched_in_both_directions_until_withdrawn) {
    struct rig *a = rig_open(BOTH);
    struct rig *b = rig_open(BOTH);
    assert_status(cm_worker_fetch(a->cm_worker, address_identity(&b->address), 1, 0),
                  WEFT_ERR_UNSUPPORTED);
    rig_connect(a, &b->address);
    rig_connected(b);
    assert_ok(cm_offer(a->cm, 1, a->args.local.segment_fd));
    assert_ok(cm_offer(b->cm, 1, b->args.local.segment_fd));
    assert_fetch(a, b, 1, b->args.local.segment_fd);
    assert_fetch(b, a, 1, a->args.local.segment_fd);
    assert_fetch(a, b, 2, -1);
    cm_withdraw(b->cm, 1);
    assert_fetch(a, b, 1, -1);
    rig_close(a);
    rig_close(b);
}

static uint64_t count_to_three(void *user, uint64_t now) {
    return atomic_fetch_add((_Atomic int *)user, 1) % 3 < 2 ? now + MILLISECOND : NEVER;
}

TEST(async_progress_runs_on_request_and_again_until_it_says_never) {
    _Atomic int calls = 0;
    struct rig *rig = rig_new(BOTH);
    rig->args = (struct cm_worker_args){.async_progress = count_to_three, .user = &calls};
    rig_start(rig);
    for (int goal = 3; goal <= 6; goal += 3) {
        cm_worker_request_async(rig->cm_worker);
        while (calls < goal)
            sleep_ms(1);
        sleep_ms(10);
        assert_int_equal(calls, goal);
    }
    rig_close(rig);
}

static uint64_t run_without_rest(void *user, uint64_t now) {
    atomic_fetch_add((_Atomic int *)user, 1);
    return now;
}

TEST(busy_async_progress_blocks_neither_handshakes_nor_closing) {
    _Atomic int calls = 0;
    struct rig *a = rig_open(BOTH);
    struct rig *b = rig_new(0);
    b->cm = a->cm;
    b->args = (struct cm_worker_args){.async_progress = run_without_rest, .user = &calls};
    cm_worker_request_async(rig_start(b)->cm_worker);
    rig_connect(a, &b->address);
    rig_close(b);
    int last = calls;
    sleep_ms(10);
    assert_int_equal(calls, last);
    rig_close(a);
}

TEST(without_memfd_shm_is_a_fallback_unless_it_is_named) {
    struct rig *a = rig_open(BOTH);
    deny_system_call(SYS_memfd_create, EPERM);
    struct rig *b = rig_open(BOTH);
    assert_int_equal(address_transports(&b->address), TRANSPORT_TCP);
    assert_false(rig_connect(b, &a->address)->local);
    struct rig *named = rig_new(BOTH);
    named->settings.transports_named = true;
    assert_status(cm_open(&named->settings, &named->cm), WEFT_ERR_SYSTEM);
    assert_contains(weft_last_error(), "names shm");
    assert_contains(weft_last_error(), "memfd_create");
    rig_close(a);
    rig_close(b);
}

TEST(contexts_take_the_ports_of_a_range_until_none_is_left) {
    isolate_network();
    struct rig *rigs[3];
    for (int i = 0; i < 3; i++) {
        rigs[i] = rig_new(BOTH);
        rigs[i]->settings.port = (struct port_range){7000, 7001};
    }
    for (int i = 0; i < 2; i++)
        assert_int_equal(address_unpack(&rig_start(rigs[i])->address).port, 7000 + i);
    assert_status(cm_open(&rigs[2]->settings, &rigs[2]->cm), WEFT_ERR_SYSTEM);
    assert_contains(weft_last_error(), "from 7000 to 7001");
    rig_close(rigs[0]);
    rig_close(rigs[1]);
}

static void connect_everyone(int rank, void *arg) {
    (void)arg;
    struct rig *rig = rig_open(variant_transport());
    weft_address *all = rig_share(rig);
    for (int other = 0; other < ranks_count(); other++)
        if (other != rank)
            assert_ok(cm_worker_connect(rig->cm_worker, &all[other]));
    for (int other = 1; other < ranks_count(); other++)
        rig_connected(rig);
    ranks_meet();
    assert_null(rig_poll(rig, 10));
    ranks_meet();
    rig_close(rig);
}

TEST_EACH(twelve_ranks_connect_each_other_at_once, transports) {
    ranks_run(12, connect_everyone, NULL);
}

TEST(connect_of_an_ended_local_worker_ends_though_a_silent_server_has_its_port) {
    struct rig *ended = rig_open(TRANSPORT_SHM | TRANSPORT_TCP);
    uint16_t port = address_unpack(&ended->address).port;
    rig_close(ended);
    plain_listen(&port);
    struct rig *rig = rig_new(TRANSPORT_SHM | TRANSPORT_TCP);
    rig->settings.connect_ns = 100 * MILLISECOND;
    rig_start(rig);
    assert_contains(rig_connect_fails(rig, &ended->address, WEFT_ERR_UNREACHABLE), "says nothing");
    rig_close(rig);
}

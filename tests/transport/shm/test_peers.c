/* Many processes that share each other's mailboxes, through the public API. A test's variant says
 * how they get the segments: through /proc, or by a handshake. */
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <weft/rma.h>

#include "base/fence.h"
#include "cm/rig.h"
#include "cm/side.h"
#include "core/peer.h"
#include "support/isolate.h"
#include "support/ranks.h"
#include "transport/shm/all_pairs.h"
#include "transport/shm/link.h"

static const char *const ways[] = {"direct", "handshake"};

struct member {
    struct side *side;
    weft_worker *worker;
    weft_address addresses[RANKS_MOST];
    weft_peer *peers[RANKS_MOST];
};

static void deny_proc(void) {
#ifdef SYS_readlink
    deny_system_call(SYS_readlink, EACCES);
#endif
    deny_system_call(SYS_readlinkat, EACCES);
}

static weft_peer *reopen(struct member *me, int rank) {
    assert_ok(
        weft_peer_open(me->worker, &me->addresses[rank], sizeof(weft_address), &me->peers[rank]));
    return me->peers[rank];
}

static struct member *member_open_with(struct side *side) {
    struct member *me = test_alloc(sizeof *me);
    weft_address mine;
    me->side = side;
    me->worker = me->side->worker;
    if (test_variant() && strcmp(test_variant(), "handshake") == 0)
        deny_proc();
    assert_ok(weft_worker_address(me->worker, &mine));
    ranks_share(&mine, sizeof mine, me->addresses);
    for (int rank = 0; rank < ranks_count(); rank++)
        reopen(me, rank);
    return me;
}

static struct member *member_open(void) {
    return member_open_with(side_open());
}

static void member_close(struct member *me) {
    for (int rank = 0; rank < ranks_count(); rank++)
        weft_peer_release(me->peers[rank]);
    side_close(me->side);
}

static void nap_in_weft(void *worker) {
    (void)!weft_worker_wait(worker, 2 * MILLISECOND);
}

static void meet(struct member *me) {
    ranks_meet_while(nap_in_weft, me->worker);
}

static struct shm_links *links_of(const struct member *me) {
    return shm_links_of(
        poll_set_local(CONTAINER_OF(me->worker->transports, struct poll_set, transports)));
}

static unsigned count_owned(const _Atomic uint16_t *owners, size_t count) {
    unsigned owned = 0;
    for (size_t i = 0; i < count; i++)
        owned += owners[i] != 0;
    return owned;
}

static void send_word(weft_peer *peer, uint64_t word) {
    assert_ok(weft_send(peer, &word, sizeof word, 1, NULL));
}

static void expect_word(struct member *me, int from, uint64_t word) {
    uint64_t got = ~word;
    assert_ok(weft_recv(me->worker, me->peers[from], &got, sizeof got, 1, NULL));
    assert_int_equal(got, word);
}

/* ---- Many senders ---- */

enum { SENDERS = 20, MESSAGES = 700, SIZE_MOST = 70000 };

static size_t size_of(int sender, uint64_t number) {
    static const size_t limits[] = {40, 40, 40, 40, 1100, 1100, 4200, SIZE_MOST};
    uint64_t random = hash_u64(test_seed() + number * RANKS_MOST + (uint64_t)sender);
    return random / 8 % limits[random % 8];
}

static void send_series(struct member *me, int rank, uint64_t count, bool with_gaps) {
    char *bytes = test_alloc(SIZE_MOST);
    for (uint64_t number = 0; number < count; number++) {
        pattern_fill(bytes, size_of(rank, number), number);
        assert_ok(weft_send(me->peers[0], bytes, size_of(rank, number), 2, NULL));
        for (double until = now_seconds() + 0.25;
             with_gaps && number % 300 == 299 && now_seconds() < until;)
            (void)!weft_worker_wait(me->worker, 50 * MILLISECOND);
    }
}

static weft_status receive_next(struct member *me, int from, uint64_t number) {
    static char bytes[SIZE_MOST];
    weft_op op = {0};
    weft_status status = weft_recv(me->worker, me->peers[from], bytes, sizeof bytes, 2, &op);
    if (status == WEFT_PENDING)
        status = weft_wait(&op);
    if (status == WEFT_OK) {
        assert_int_equal(op.length, size_of(from, number));
        assert_pattern(bytes, op.length, number);
    }
    return status;
}

static void flood(int rank, void *unused) {
    (void)unused;
    struct member *me = member_open();
    struct shm_links *links = links_of(me);
    unsigned most_rings = 0;
    if (rank)
        send_series(me, rank, MESSAGES, true);
    for (uint64_t number = 0; rank == 0 && number < MESSAGES; number++) {
        for (int from = 1; from <= SENDERS; from++)
            assert_ok(receive_next(me, from, number));
        most_rings = (unsigned)max_u64(most_rings, links->ring_count);
    }
    if (rank == 0) {
        assert_in_range(most_rings, 3, MAILBOX_RINGS);
        while (count_owned(links->mailbox->ring_owners, MAILBOX_RINGS))
            nap_in_weft(me->worker);
        assert_false(fence_heavy_is_cheap());
    }
    meet(me);
    member_close(me);
}

TEST_EACH(senders_keep_their_order_as_they_take_rings_and_give_them_back, ways) {
    ranks_run(1 + SENDERS, flood, NULL);
}

/* Odd ranks send without end, until they are stopped or killed at some point of a send. */
static void flood_with_victims(int rank, void *signal) {
    struct member *me = member_open();
    struct mailbox *mailbox = links_of(me)->mailbox;
    if (rank)
        send_series(me, rank, rank % 2 ? UINT64_MAX : MESSAGES, false);
    for (uint64_t number = 0; rank == 0 && number < MESSAGES; number++) {
        for (int from = 1; from <= SENDERS; from++) {
            uint64_t last = from % 2 ? 20 * (uint64_t)from : MESSAGES;
            if (number < last)
                assert_ok(receive_next(me, from, number));
            if (number + 1 == last && from % 2) {
                ranks_expect_kill(from);
                assert_int_equal(kill(ranks_pid(from), *(int *)signal), 0);
            }
        }
    }
    for (int from = 1; rank == 0 && from <= SENDERS; from += 2) {
        if (*(int *)signal == SIGSTOP)
            ranks_kill(from);
        uint64_t number = 20 * (uint64_t)from;
        weft_status status;
        while ((status = receive_next(me, from, number++)) == WEFT_OK)
            continue;
        assert_status(status, WEFT_ERR_PEER_LOST);
    }
    while (rank == 0 && mailbox->sender_count)
        nap_in_weft(me->worker);
    if (rank == 0)
        assert_int_equal(count_owned(mailbox->cell_owners, POOL_CELLS) +
                             count_owned(mailbox->ring_owners, MAILBOX_RINGS),
                         0);
    member_close(me);
}

TEST(stopped_senders_hold_up_no_other) {
    ranks_run(1 + SENDERS, flood_with_victims, &(int){SIGSTOP});
}

TEST(killed_senders_hold_up_no_other_and_leave_nothing_taken) {
    ranks_run(1 + SENDERS, flood_with_victims, &(int){SIGKILL});
}

/* The socket has room for a few datagrams only, and no peer reads its own. */
static void wake_many(int rank, void *unused) {
    (void)unused;
    struct member *me = member_open();
    if (rank == 0) {
        int doorbell = links_of(me)->endpoint.doorbell;
        assert_int_equal(setsockopt(doorbell, SOL_SOCKET, SO_SNDBUF, &(int){1}, sizeof(int)), 0);
        for (int to = 1; to <= SENDERS; to++)
            expect_word(me, to, 1);
        sleep_ms(100);
        for (int to = 1; to <= SENDERS; to++)
            send_word(me->peers[to], 2);
    } else {
        send_word(me->peers[0], 1);
        expect_word(me, 0, 2);
    }
    ranks_meet();
    member_close(me);
}

TEST(every_sleeper_is_woken_though_those_before_it_have_filled_the_socket) {
    ranks_run(1 + SENDERS, wake_many, NULL);
}

/* The sleepers have never heard of rank 0, so nothing but its datagram can wake them. */
static void wake_many_and_leave(int rank, void *unused) {
    (void)unused;
    struct member *me = member_open();
    if (rank == 0) {
        int doorbell = links_of(me)->endpoint.doorbell;
        assert_int_equal(setsockopt(doorbell, SOL_SOCKET, SO_SNDBUF, &(int){1}, sizeof(int)), 0);
        ranks_meet();
        for (int to = 1; to <= SENDERS; to++) {
            send_word(me->peers[to], 2);
            assert_int_equal(shm_of(me->peers[to]->link)->peer->asleep, 0);
        }
        ranks_expect_kill(0);
        raise(SIGKILL);
    }
    while (weft_worker_arm(me->worker) != WEFT_OK)
        weft_progress(me->worker);
    ranks_meet();
    ranks_await_end(0);
    assert_int_equal(poll(&(struct pollfd){weft_worker_fd(me->worker), POLLIN, 0}, 1, 0), 1);
    expect_word(me, 0, 2);
    member_close(me);
}

TEST(a_completed_send_wakes_its_receiver_though_the_sender_dies_with_a_full_socket) {
    ranks_run(1 + SENDERS, wake_many_and_leave, NULL);
}

/* ---- First contact ---- */

static void send_to_the_stopped(int rank, void *unused) {
    (void)unused;
    struct member *me = member_open();
    if (rank == 0) {
        stop_process(ranks_pid(1));
        deny_system_call(SYS_connect, EPERM);
        hog_descriptors();
        send_word(me->peers[1], 7);
        hog_release();
        assert_int_equal(kill(ranks_pid(1), SIGCONT), 0);
    } else {
        expect_word(me, 0, 7);
    }
    ranks_meet();
    member_close(me);
}

TEST(a_first_send_needs_no_socket_no_free_descriptor_and_nothing_of_its_receiver) {
    test_skip_under_qemu_user("has no seccomp");
    ranks_run(2, send_to_the_stopped, NULL);
}

static const char *const endings[] = {"closes", "dies"};

/* Rank 0 first tries to connect, and fails, with the message still in its queue. */
static void send_and_leave(int rank, void *unused) {
    (void)unused;
    struct member *me = member_open();
    bool dies = strcmp(test_variant(), "dies") == 0;
    if (rank == 1) {
        send_word(me->peers[0], 5);
        if (dies) {
            ranks_expect_kill(1);
            raise(SIGKILL);
        }
    } else {
        uint64_t word = 0;
        weft_op op = {0};
        ranks_await_end(1);
        assert_status(weft_recv(me->worker, me->peers[1], &word, sizeof word, 1, &op),
                      WEFT_PENDING);
        sleep_ms(50);
        assert_ok(weft_wait(&op));
        assert_int_equal(word, 5);
        peer_ends(me->peers[1], dies ? WEFT_ERR_PEER_LOST : WEFT_ERR_PEER_CLOSED);
    }
    member_close(me);
}

TEST_EACH(a_message_outlives_a_sender_that_its_receiver_never_saw, endings) {
    ranks_run(2, send_and_leave, NULL);
}

static void reach_one_way(int rank, void *nothing_works) {
    struct member *me = member_open();
    if (rank == 0)
        deny_proc();
    if (rank == 0 && nothing_works)
        deny_system_call(SYS_connect, EPERM);
    if (rank == 1)
        send_word(me->peers[0], 3);
    ranks_meet();
    if (rank == 0)
        expect_word(me, 1, 3);
    if (nothing_works)
        assert_contains(peer_ends(me->peers[!rank], WEFT_ERR_PEER_LOST), "cannot map");
    else
        side_exchange(me->side, me->peers[!rank], 300000);
    meet(me);
    member_close(me);
}

TEST(a_receiver_that_may_not_open_its_senders_segment_asks_for_it) {
    ranks_run(2, reach_one_way, NULL);
}

TEST(a_receiver_that_cannot_get_the_segment_at_all_fails_the_link_on_both_sides) {
    ranks_run(2, reach_one_way, "nothing works");
}

static const char *const obstacles[] = {"not_dumpable", "many_descriptors"};

/* Rank 1 may open rank 0's segment, but not the other way round. */
static void send_and_stop(int rank, void *unused) {
    (void)unused;
    bool dumpable = strcmp(test_variant(), "not_dumpable") != 0;
    struct rlimit files;
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &files), 0);
    if (dumpable && files.rlim_max < 2048)
        test_skip("the hard limit on descriptors is below 2,048");
    if (rank == 1 && dumpable) {
        files.rlim_cur = files.rlim_max;
        assert_int_equal(setrlimit(RLIMIT_NOFILE, &files), 0);
        for (int fd = 0; fd < 1024;)
            assert_true((fd = dup(STDERR_FILENO)) >= 0);
    }
    struct member *me = member_open();
    if (rank == 1) {
        assert_int_equal(prctl(PR_SET_DUMPABLE, dumpable), 0);
        send_word(me->peers[0], 4);
        raise(SIGSTOP);
    } else {
        if (!dumpable)
            deny_proc(); /* since root may open it all the same */
        ranks_await_stop(1);
        expect_word(me, 1, 4);
        assert_int_equal(kill(ranks_pid(1), SIGCONT), 0);
    }
    meet(me);
    member_close(me);
}

TEST_EACH(a_stopped_senders_message_arrives_though_its_segment_cannot_be_opened, obstacles) {
    ranks_run(2, send_and_stop, NULL);
}

static const char *const sequels[] = {"connects_back", "record_is_reused"};

/* Rank 0 has no descriptor for rank 1's segment, and so never answers its hello. Rank 1 has closed
 * that link already, and makes no progress until rank 0 has forgotten it. */
static void fail_once(int rank, void *unused) {
    (void)unused;
    struct member *me = member_open_with(side_open("WEFT_CONNECT_TIMEOUT=100ms"));
    bool back = strcmp(test_variant(), "connects_back") == 0;
    if (rank == 1) {
        send_word(me->peers[0], 1);
        weft_peer_close(me->peers[0]);
        weft_peer_release(me->peers[0]);
    }
    ranks_meet();
    if (rank == 0) {
        deny_proc();
        hog_descriptors();
        expect_word(me, 1, 1);
        while (links_of(me)->mailbox->sender_count)
            nap_in_weft(me->worker);
        hog_release();
        weft_peer_close(me->peers[1]);
        weft_peer_release(me->peers[1]);
        reopen(me, 1);
    }
    ranks_meet();
    if (rank == 0 && back)
        send_word(me->peers[1], 2);
    if (rank == 2 && !back)
        send_word(me->peers[0], 2);
    ranks_meet();
    if (rank == 1 && back) {
        reopen(me, 0);
        expect_word(me, 0, 2);
    } else if (rank == 1) {
        send_word(reopen(me, 0), 3);
    } else if (rank == 0 && !back) {
        uint64_t word;
        for (int from = 1; from <= 2; from++)
            assert_ok(weft_recv(me->worker, NULL, &word, sizeof word, 1, NULL));
    }
    meet(me);
    member_close(me);
}

TEST_EACH(a_closed_link_that_was_never_answered_leaves_the_next_one_alone, sequels) {
    ranks_run(3, fail_once, NULL);
}

static void put_to_the_stopped(int rank, void *unused) {
    (void)unused;
    struct member *me = member_open();
    weft_region *region;
    uint64_t word = 11, back = 0;
    assert_ok(weft_region_open(
        me->side->context,
        WEFT_ARGS(weft_region_args, WEFT_ALLOCATE | WEFT_CHOSEN_KEY, NULL, 4096, 9), &region));
    ranks_meet();
    if (rank == 0) {
        stop_process(ranks_pid(1));
        assert_ok(weft_put(me->peers[1], &word, sizeof word, 9, 0, NULL));
        assert_ok(weft_get(me->peers[1], &back, sizeof back, 9, 0, NULL));
        assert_int_equal(back, word);
        assert_int_equal(kill(ranks_pid(1), SIGCONT), 0);
    }
    ranks_meet();
    weft_region_close(region);
    member_close(me);
}

TEST(a_region_is_mapped_while_its_owner_is_stopped) {
    ranks_run(2, put_to_the_stopped, NULL);
}

/* ---- Ends ---- */

/* Rank 0 has pidfds for its first peers only. */
static void lose_each(int rank, void *by_exec) {
    size_t before = open_descriptors();
    struct member *me = member_open();
    if (rank) {
        expect_word(me, 0, 1);
        send_word(me->peers[0], 2);
        expect_word(me, 0, 3);
        ranks_expect_kill(rank);
        if (by_exec)
            execlp("sleep", "sleep", "60", NULL);
        raise(SIGKILL);
    }
    for (int other = 1; other < ranks_count(); other++) {
        send_word(me->peers[other], 1);
        expect_word(me, other, 2);
    }
    assert_in_range(open_descriptors() - before, 1, 32);
    for (int other = ranks_count() - 1; other; other--)
        send_word(me->peers[other], 3);
    for (int other = ranks_count() - 1; other; other--) {
        peer_ends(me->peers[other], WEFT_ERR_PEER_LOST);
        if (by_exec)
            ranks_kill(other);
    }
    member_close(me);
    assert_int_equal(open_descriptors(), before);
}

TEST_EACH(every_death_is_seen_with_a_bounded_number_of_descriptors, ways) {
    ranks_run(40, lose_each, NULL);
}

TEST(a_peer_that_replaces_its_program_is_lost) {
    ranks_run(3, lose_each, "exec");
}

TEST(deaths_are_seen_without_robust_futexes) {
    deny_system_call(SYS_set_robust_list, ENOSYS);
    ranks_run(24, lose_each, NULL);
}

/* Each side closes when it likes. A link that was paired with the wrong half would deliver the
 * body or the acknowledgement of one message for another. */
static void reconnect_at_random(int rank, void *finished) {
    enum { SIZE = 40000 };
    struct member *me = member_open();
    uint64_t *out = test_alloc(SIZE), *in = test_alloc(SIZE);
    _Atomic int *satisfied = finished;
    for (uint64_t round = 0, received = 0; *satisfied < 2; round++) {
        weft_peer *peer = me->peers[!rank];
        weft_op ops[2] = {0};
        pattern_fill(out + 1, SIZE - 8, out[0] = round);
        (void)!weft_send(peer, out, SIZE, 1, &ops[0]);
        (void)!weft_recv(me->worker, peer, in, SIZE, 1, &ops[1]);
        if (random_below(2))
            (void)!weft_wait_at_most(&ops[1], random_below(2 * MILLISECOND));
        for (uint64_t polls = random_below(4); polls; polls--)
            weft_progress(me->worker);
        weft_peer_close(peer);
        (void)!weft_wait(&ops[0]);
        if (weft_wait(&ops[1]) == WEFT_OK) {
            assert_pattern(in + 1, SIZE - 8, in[0]);
            *satisfied += ++received == 100;
        }
        weft_peer_release(peer);
        reopen(me, !rank);
    }
    meet(me);
    member_close(me);
}

TEST_EACH(both_ends_agree_on_each_link_however_they_close_and_reconnect, ways) {
    ranks_run(2, reconnect_at_random, test_alloc_shared(sizeof(int)));
}

TEST(memory_and_descriptors_do_not_grow_with_the_pairs) {
    assert_all_pairs_are_cheap(SANITIZED ? 12 : 32, 80, 4096);
}

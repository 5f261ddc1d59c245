/* TCP links that outlive their sockets, and what tells a death from an outage. */
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "cm/resume.h"
#include "cm/rig.h"
#include "cm/side.h"
#include "cm/tracks.h"
#include "core/peer.h"
#include "support/isolate.h"
#include "support/ranks.h"
#include "transport/tcp/cuts.h"
#include "transport/tcp/tcp.h"

/* ---- The copy ---- */

TEST(the_replay_keeps_exactly_what_is_not_acknowledged) {
    enum { STREAM = 8 << 20 };
    char *stream = test_alloc(STREAM);
    pattern_fill(stream, STREAM, 1);
    struct replay replay = {0};
    for (uint64_t acknowledged = 0; replay.end < STREAM - 200000;) {
        size_t size = 1 + random_below(random_below(8) ? 300 : 100000), first = random_below(size);
        struct iovec parts[] = {{stream + replay.end, first},
                                {stream + replay.end + first, 100000}};
        if (!random_below(4))
            acknowledged += random_below(replay.end + size - acknowledged + 1);
        replay_add(&replay, parts, size, acknowledged);
        assert_int_equal(replay.start, acknowledged);
        for (replay.resent = replay.start; replay.resent < replay.end;) {
            struct iovec part = replay_next(&replay);
            assert_true(memcmp(part.iov_base, stream + replay.resent, part.iov_len) == 0);
            replay.resent += part.iov_len;
        }
    }
    replay_clear(&replay);
}

/* ---- Cuts ---- */

static const char *const settings[] = {"WEFT_ENCRYPT=off", "WEFT_ENCRYPT=on"};

TEST_EACH(resets_lose_and_repeat_nothing, settings) {
    traffic_survives_cuts(16, CUT_RESET, test_variant());
}

/* Ranks 0 and 1 are on their hosts, with a link that has carried a message. */
static weft_peer *link_up(int rank, struct side **side, const char *setting) {
    netns_enter(rank);
    *side = side_open(setting);
    weft_peer *peer = side_pair(*side, !rank);
    side_exchange(*side, peer, 8);
    sleep_ms(100); /* for the liveness socket */
    ranks_meet();
    return peer;
}

static void link_down(struct side *side, weft_peer *peer) {
    weft_peer_release(peer);
    side_close(side);
}

static void run_on_two_hosts(void (*body)(int rank, void *arg)) {
    test_skip_under_qemu_user("cuts TCP_INFO to four bytes");
    netns_make_hosts(2, NETNS_IPV4);
    ranks_run(2, body, NULL);
}

static const char *const departures[] = {"closes", "exits", "computes"};

/* The send meets a reset. The receiver makes no call until the resets are over. */
static void send_into_resets(int rank, void *unused) {
    (void)unused;
    struct side *side;
    weft_peer *peer = link_up(rank, &side, NULL);
    uint64_t word = rank ? 0 : 77;
    if (rank == 1)
        resets_begin();
    ranks_meet();
    if (rank == 1) {
        sleep_ms(strcmp(test_variant(), "closes") == 0 ? 3000 : 300);
        resets_end();
        netns_enter(1);
        assert_ok(weft_recv(side->worker, peer, &word, sizeof word, 1, NULL));
        assert_int_equal(word, 77);
    } else {
        assert_ok(weft_send(peer, &word, sizeof word, 1, NULL));
    }
    if (rank == 0 && strcmp(test_variant(), "exits") == 0)
        exit(0);
    if (strcmp(test_variant(), "computes") == 0)
        ranks_meet();
    else if (rank == 1)
        peer_ends(peer, strcmp(test_variant(), "closes") == 0 ? WEFT_ERR_PEER_CLOSED
                                                              : WEFT_ERR_PEER_LOST);
    link_down(side, peer);
}

TEST_EACH(a_completed_send_outlasts_resets_whatever_its_sender_does_next, departures) {
    run_on_two_hosts(send_into_resets);
}

static void sit_out_silence(int rank, void *unused) {
    (void)unused;
    struct side *side;
    weft_peer *peer = link_up(rank, &side, "WEFT_KEEPALIVE=3s");
    if (rank == 1) {
        sleep_ms(800); /* so that the last probe was a while before */
        firewall(1, "chain input { type filter hook input priority 0; policy drop; }");
        sleep_ms(2800);
        resets_end();
        netns_enter(1);
    }
    side_exchange(side, peer, 300000);
    link_down(side, peer);
}

TEST(silence_just_short_of_the_keepalive_is_survived) {
    run_on_two_hosts(sit_out_silence);
}

static void meet_in_an_outage(int rank, void *unused) {
    (void)unused;
    netns_enter(rank);
    struct side *side = side_open();
    weft_peer *peer = side_pair(side, !rank);
    if (rank == 1)
        netns_run(1, "ip link set eth0 down; (sleep 1; ip link set eth0 up) >/dev/null 2>&1 &");
    ranks_meet();
    side_exchange(side, peer, 8);
    link_down(side, peer);
}

TEST(a_first_dial_waits_for_a_link_that_is_down) {
    run_on_two_hosts(meet_in_an_outage);
}

static void reach_a_listener_in_an_outage(int rank, void *unused) {
    (void)unused;
    netns_enter(rank);
    struct side *side = side_open("WEFT_KEY=0123456789abcdef0123456789abcdef");
    uint16_t port = side_serve(side, rank, 0);
    if (rank == 1)
        netns_run(1, "ip link set eth0 down; (sleep 1; ip link set eth0 up) >/dev/null 2>&1 &");
    weft_peer *peer = rank ? side_connect(side, "10.99.0.1", port, 0) : side_accept(side);
    side_exchange(side, peer, 8);
    link_down(side, peer);
}

TEST(a_dial_to_a_listener_waits_for_a_link_that_is_down) {
    run_on_two_hosts(reach_a_listener_in_an_outage);
}

/* Rank 1 stays away for longer than an offer lasts, and than the keepalive. */
static void reset_before_the_first_call(int rank, void *unused) {
    (void)unused;
    netns_enter(rank);
    struct side *side = side_open("WEFT_KEEPALIVE=1s");
    weft_peer *peer = side_pair(side, !rank);
    if (rank == 0) {
        assert_ok(weft_send(peer, "a", 1, 9, NULL));
        resets_begin();
        assert_ok(weft_send(peer, "b", 1, 9, NULL));
        resets_end();
        netns_enter(0);
        sleep_ms(3000);
    }
    ranks_meet();
    for (char wanted = 'a', got; rank == 1 && wanted <= 'b'; wanted++) {
        assert_ok(weft_recv(side->worker, peer, &got, 1, 9, NULL));
        assert_int_equal(got, wanted);
    }
    side_exchange(side, peer, 8);
    link_down(side, peer);
}

TEST(a_link_resumes_when_its_other_owner_first_comes) {
    run_on_two_hosts(reset_before_the_first_call);
}

/* The second segment with data that reaches rank 0 is the CONN_REP. Rank 1 has its connection by
 * then, and answers on it. */
static void lose_the_conn_rep(int rank, void *unused) {
    (void)unused;
    if (rank == 0)
        firewall(0, "chain input { type filter hook input priority 0; tcp flags & psh != 0 "
                    "numgen inc mod 1000000 == 1 reject with tcp reset; }");
    netns_enter(rank);
    struct side *side = side_open(test_variant());
    weft_peer *peer = side_pair(side, !rank);
    if (rank == 0)
        assert_ok(weft_send(peer, "first", 5, 9, NULL));
    else
        assert_ok(weft_recv(side->worker, NULL, (char[5]){0}, 5, 9, NULL));
    side_exchange(side, peer, 300000);
    link_down(side, peer);
}

TEST_EACH(a_reset_at_the_end_of_the_first_handshake_is_survived, settings) {
    run_on_two_hosts(lose_the_conn_rep);
}

static void stop_in_an_outage(int rank, void *unused) {
    (void)unused;
    struct side *side;
    weft_peer *peer = link_up(rank, &side, "WEFT_KEEPALIVE=1s");
    if (rank == 0) {
        resets_begin();
        netns_enter(0);
        assert_ok(weft_send(peer, "cut", 3, 9, NULL));
        sleep_ms(200);
        assert_int_equal(raise(SIGSTOP), 0);
    } else {
        ranks_await_stop(0);
        resets_end();
        netns_enter(1);
        sleep_ms(3000);
        assert_int_equal(kill(ranks_pid(0), SIGCONT), 0);
        assert_ok(weft_recv(side->worker, peer, (char[3]){0}, 3, 9, NULL));
    }
    side_exchange(side, peer, 8);
    link_down(side, peer);
}

TEST(time_spent_stopped_does_not_count_as_silence) {
    run_on_two_hosts(stop_in_an_outage);
}

/* As between containers that have the same IP address and port: the client's address leads the
 * server to itself. */
static void be_reachable_one_way(int rank, void *unused) {
    (void)unused;
    netns_enter(rank);
    struct side *side = side_open("WEFT_PORT=7000", "WEFT_ADVERTISE=10.99.0.1",
                                  "WEFT_KEY=0123456789abcdef0123456789abcdef");
    uint16_t port = side_serve(side, rank, 0);
    weft_peer *peer = rank ? side_connect(side, "10.99.0.1", port, 0) : side_accept(side);
    side_exchange(side, peer, 8);
    side_meet(side);
    if (rank == 1)
        resets_begin();
    ranks_meet();
    if (rank == 1) {
        sleep_ms(300);
        resets_end();
        netns_enter(1);
    }
    side_exchange(side, peer, 8);
    link_down(side, peer);
}

TEST(a_server_that_cannot_dial_its_client_waits_to_be_dialled) {
    run_on_two_hosts(be_reachable_one_way);
}

/* By its own count of retransmissions the kernel would give up early. The test lowers that count.
 */
static void sit_out_silence_without_a_key(int rank, void *unused) {
    (void)unused;
    netns_run(rank, "echo 2 >/proc/sys/net/ipv4/tcp_retries2");
    netns_enter(rank);
    struct side *side = side_open("WEFT_KEEPALIVE=4s", test_format("WEFT_KEY=%032d", rank + 1));
    uint16_t port = side_serve(side, rank, WEFT_KEYLESS);
    weft_peer *peer =
        rank ? side_connect(side, "10.99.0.1", port, WEFT_KEYLESS) : side_accept(side);
    side_exchange(side, peer, 8);
    side_meet(side);
    assert_false(tcp_of(peer->link)->resume.possible);
    if (rank == 1)
        firewall(1, "chain input { type filter hook input priority 0; policy drop; }");
    ranks_meet();
    if (rank == 1) {
        sleep_ms(3000);
        resets_end();
        netns_enter(1);
    }
    side_exchange(side, peer, 8);
    link_down(side, peer);
}

TEST(a_keyless_link_sits_out_silence_with_data_in_flight) {
    run_on_two_hosts(sit_out_silence_without_a_key);
}

static bool is_detoured(weft_peer *peer) {
    struct tcp_link *tcp = tcp_of(peer->link);
    pthread_mutex_lock(&tcp->links->lock);
    bool detoured = tcp->resume.detoured;
    pthread_mutex_unlock(&tcp->links->lock);
    return detoured;
}

static void lose_the_first_interface(int rank, void *detoured) {
    struct side *side;
    weft_peer *peer = link_up(rank, &side, NULL);
    if (rank == 1)
        netns_run(1, "ip link set eth0 down");
    ranks_meet();
    double start = now_seconds();
    side_exchange(side, peer, 8);
    if (getenv("WEFT_LOG"))
        print_message("traffic resumed after %.2f s\n", now_seconds() - start);
    side_exchange(side, peer, 8);
    *(_Atomic int *)detoured += is_detoured(peer);
    ranks_meet();
    assert_int_equal(*(_Atomic int *)detoured, 1);
    if (rank == 1)
        netns_run(1, "ip link set eth0 up");
    while (is_detoured(peer))
        sleep_ms(10);
    side_exchange(side, peer, 300000);
    side_meet(side);
    link_down(side, peer);
}

TEST(a_link_moves_to_the_second_interface_and_back) {
    test_skip_under_qemu_user("cuts TCP_INFO to four bytes");
    tracks_lay(0, 0);
    ranks_run(2, lose_the_first_interface, test_alloc_shared(sizeof(int)));
}

static void lose_an_interface_while_stopped(int rank, void *unused) {
    (void)unused;
    struct side *side;
    weft_peer *peer = link_up(rank, &side, "WEFT_KEEPALIVE=1s");
    if (rank == 1) {
        assert_int_equal(raise(SIGSTOP), 0);
    } else {
        ranks_await_stop(1);
        netns_run(1, "ip link set eth0 down");
        sleep_ms(4500);
        assert_int_equal(kill(ranks_pid(1), SIGCONT), 0);
    }
    side_exchange(side, peer, 8);
    link_down(side, peer);
}

TEST(a_stopped_peer_is_waited_for_on_the_second_interface) {
    test_skip_under_qemu_user("cuts TCP_INFO to four bytes");
    tracks_lay(0, 0);
    ranks_run(2, lose_an_interface_while_stopped, NULL);
}

/* ---- Death, or not ---- */

/* Rank 1 has unread data, so its kernel resets the link. */
static void die_with_unread_data(int rank, void *unused) {
    (void)unused;
    struct side *side;
    weft_peer *peer = link_up(rank, &side, NULL);
    if (rank == 1)
        pause();
    assert_ok(weft_send(peer, "unread", 6, 1, NULL));
    ranks_kill(1);
    assert_contains(peer_ends(peer, WEFT_ERR_PEER_LOST), "its process ended");
    assert_false(peer->may_be_alive);
    link_down(side, peer);
}

TEST(a_killed_peer_is_known_dead_though_its_kernel_sends_a_reset) {
    run_on_two_hosts(die_with_unread_data);
}

/* Afterwards each side must know that the other may be alive, the one that gave up last too. */
static void meet_lasting_resets(int rank, void *unused) {
    (void)unused;
    struct side *side;
    weft_peer *peer = link_up(rank, &side, NULL);
    if (rank == 0) {
        resets_begin();
        netns_enter(0);
        assert_ok(weft_send(peer, "lost", 4, 1, NULL));
        assert_contains(peer_ends(peer, WEFT_ERR_PEER_LOST), "firewall");
        resets_end();
    }
    ranks_meet();
    peer_ends(peer, WEFT_ERR_PEER_LOST);
    assert_true(peer->may_be_alive);
    link_down(side, peer);
}

TEST(lasting_resets_lose_the_peer_but_do_not_show_it_dead) {
    run_on_two_hosts(meet_lasting_resets);
}

/* Rank 1 also has an address from which nothing comes back, as of a container bridge. */
static void be_refused_beside_a_dead_end(int rank, void *unused) {
    (void)unused;
    netns_run(rank, rank ? "ip address add 10.99.0.77/24 dev eth0"
                         : "ip neighbour add 10.99.0.77 lladdr 02:00:00:00:00:77 dev eth0");
    struct side *side;
    weft_peer *peer = link_up(rank, &side, NULL);
    if (rank == 0) {
        resets_begin();
        netns_enter(0);
        assert_ok(weft_send(peer, "lost", 4, 1, NULL));
        assert_contains(peer_ends(peer, WEFT_ERR_PEER_LOST), "refused");
        resets_end();
    }
    ranks_meet();
    link_down(side, peer);
}

TEST(an_address_that_never_answers_does_not_delay_the_loss) {
    run_on_two_hosts(be_refused_beside_a_dead_end);
}

static void close_in_lasting_resets(int rank, void *unused) {
    (void)unused;
    struct side *side;
    weft_peer *peer = link_up(rank, &side, NULL);
    if (rank == 0) {
        resets_begin();
        netns_enter(0);
        assert_ok(weft_send(peer, "lost", 4, 1, NULL));
        capture_errors();
        link_down(side, peer);
        assert_contains(captured_errors(), "the last data sent to it may be lost");
    }
    ranks_meet();
    if (rank == 1)
        link_down(side, peer);
}

TEST(a_close_that_gives_up_on_refusals_says_so) {
    run_on_two_hosts(close_in_lasting_resets);
}

/* The fourth segment with data that reaches rank 0 is the liveness socket's CONN_REP. */
static void give_up_while_dialling(int rank, void *unused) {
    (void)unused;
    if (rank == 0)
        firewall(0, "chain input { type filter hook input priority 0; tcp flags & psh != 0 "
                    "numgen inc mod 1000000 3-999999 drop; }");
    netns_enter(rank);
    struct rig *rig = rig_open(TRANSPORT_TCP);
    const weft_address *all = rig_share(rig);
    struct connection *connection = rank ? rig_connected(rig) : rig_connect(rig, &all[1]);
    sleep_ms(200);
    if (rank == 0)
        cm_abort(connection);
    ranks_meet();
    sleep_ms(200);
    assert_false(cm_take_news(connection).peer_hung_up);
    ranks_meet();
    rig_close(rig);
}

TEST(a_liveness_dial_that_is_given_up_shows_no_death) {
    run_on_two_hosts(give_up_while_dialling);
}

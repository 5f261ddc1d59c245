/* Striping between two made-up hosts. Rank 0 is on the first, and does most of the sending. */
#include <linux/sockios.h>
#include <signal.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <weft/rma.h>

#include "cm/rig.h"
#include "cm/tracks.h"
#include "core/peer.h"
#include "support/isolate.h"
#include "support/ranks.h"
#include "transport/tcp/multirail_state.h"
#include "transport/tcp/tcp.h"

static struct side *side;
static weft_peer *peer;

static bool variant_has(const char *word) {
    return test_variant() && strstr(test_variant(), word);
}

static void begin(int rank) {
    netns_enter(rank);
    side = side_open(variant_has("encrypted") ? "WEFT_ENCRYPT=on" : "WEFT_ENCRYPT=off",
                     variant_has("cut off") ? "WEFT_KEEPALIVE=2s" : NULL);
    peer = side_pair(side, !rank);
}

static void require_main_link_on_eth0(void) {
    if (peer->link && strstr(peer->link->where, "10.98."))
        test_skip_under_qemu_user("was so slow that the second address won the race");
}

static void begin_warm(int rank) {
    begin(rank);
    tracks_warm(side, peer, rank);
    require_main_link_on_eth0();
}

static void finish(void) {
    weft_peer_release(peer);
    side_close(side);
}

/* What eth1 carries of so many MiB. */
static double share_of_rail(int rank, unsigned count) {
    uint64_t before = tracks_sent("eth1");
    tracks_stream(side, peer, rank, MIB, count);
    return (double)(tracks_sent("eth1") - before) / (double)(count * MIB);
}

static void stream_and_compare(int rank, void *arg) {
    const double *bounds = arg;
    begin_warm(rank);
    double share = share_of_rail(rank, 8);
    if (rank == 0 && (share < bounds[0] || share > bounds[1]))
        test_fail("the second rail carried %.2f of the bytes", share);
    finish();
}

static const char *const speeds[] = {"faster", "slower"};

/* The links are slow, so that they set the pace and a busy processor does not. */
TEST_EACH(rail_carries_a_share_that_follows_its_speed, speeds) {
    if (variant_has("faster")) {
        tracks_lay(12, 96);
        ranks_run(2, stream_and_compare, (double[]){0.7, 1.2});
    } else {
        tracks_lay(96, 12);
        ranks_run(2, stream_and_compare, (double[]){0.01, 0.3});
    }
}

/* ---- Order ---- */

enum { ROUNDS = 8, SPAN = 700 << 10, NOTICE = 7 };

struct target {
    char *memory;
    uint64_t notices;
};

static size_t size_of_round(uint64_t round) {
    return RAILS_BODY_MIN + hash_u64(test_seed() + round) % (SPAN - RAILS_BODY_MIN);
}

static void on_notice(void *user, weft_message *message, const weft_envelope *envelope) {
    struct target *target = user;
    uint64_t round;
    memcpy(&round, envelope->header, sizeof round);
    assert_int_equal(round, target->notices++);
    assert_pattern(target->memory + round * SPAN, size_of_round(round), round);
    weft_message_release(message);
}

static void put_in_both_directions(int rank, void *arg) {
    (void)arg;
    begin_warm(rank);
    tracks_stream(side, peer, !rank, MIB, 2);
    struct target target = {test_alloc(ROUNDS * SPAN), 0};
    weft_region *region;
    assert_ok(weft_region_open(side->context,
                               WEFT_ARGS(weft_region_args, .flags = WEFT_CHOSEN_KEY,
                                         .base = target.memory, .length = ROUNDS * SPAN, .key = 1),
                               &region));
    assert_ok(weft_am_handle(side->worker, NOTICE, on_notice, &target));
    side_meet(side);
    char *bytes = test_alloc(SPAN);
    uint64_t before = tracks_sent("eth1");
    for (uint64_t round = 0; round < ROUNDS; round++) {
        size_t size = size_of_round(round);
        memset(bytes, 1, size);
        assert_ok(weft_put(peer, bytes, size, 1, round * SPAN, NULL));
        assert_ok(weft_fence(side->worker, peer));
        pattern_fill(bytes, size, round);
        assert_ok(weft_put_with(peer,
                                WEFT_ARGS(weft_rma_args, .buffer = {.base = bytes, .length = size},
                                          .key = 1, .offset = round * SPAN,
                                          .notice = &(weft_notice){NOTICE, &round, sizeof round}),
                                NULL));
    }
    assert_ok(weft_fence(side->worker, peer));
    memset(bytes, 0, SPAN);
    assert_ok(weft_get(peer, bytes, size_of_round(ROUNDS - 1), 1, (ROUNDS - 1) * SPAN, NULL));
    assert_pattern(bytes, size_of_round(ROUNDS - 1), ROUNDS - 1);
    while (target.notices < ROUNDS)
        assert_ok(weft_worker_wait(side->worker, WEFT_FOREVER));
    assert_true(rank || tracks_sent("eth1") - before > 2 * RAIL_PIECE);
    side_meet(side);
    weft_region_close(region);
    finish();
}

static const char *const lags[] = {"late main link", "late rail, encrypted"};

TEST_EACH(puts_notices_and_gets_keep_their_order, lags) {
    tracks_lay(variant_has("main") ? 150 : 400, variant_has("main") ? 400 : 150);
    ranks_run(2, put_in_both_directions, NULL);
}

/* ---- Failures ---- */

static int rail_socket(void) {
    return tcp_of(multirail_of(peer->link)->all[1].link)->socket;
}

static void lose_rail(int rank, void *arg) {
    (void)arg;
    begin_warm(rank);
    if (rank == 0 && variant_has("reset"))
        shutdown(rail_socket(), SHUT_WR);
    else if (rank == 0)
        netns_run(1, "ip link set eth1 down");
    assert_true(tracks_stream(side, peer, rank, MIB, 6) < 5);
    if (rank == 0)
        assert_true(multirail_of(peer->link)->all[1].stripe.speed == 0);
    double start = now_seconds();
    finish();
    assert_true(now_seconds() - start < 5);
}

static const char *const losses[] = {"at the far end, encrypted", "reset"};

TEST_EACH(pieces_go_again_when_a_rail_goes_down, losses) {
    tracks_lay(400, 400);
    ranks_run(2, lose_rail, NULL);
}

/* One piece of the next MiB is to take the rail, however a busy machine has timed it. A probe could
 * fill its socket first, and a second piece could wait there until the first has gone again. */
static void steer_one_piece_to_rail(void) {
    struct rail *rails = multirail_of(peer->link)->all;
    while (rails[0].stripe.in_flight || rails[1].stripe.in_flight)
        weft_progress(side->worker);
    rails[1].stripe.speed = rails[0].stripe.speed / 4;
    rails[1].stripe.probe_after = UINT64_MAX;
}

/* Whether the rail's kernel has all of the oldest piece that is kept, and nothing else does. */
static bool piece_is_stranded(void) {
    const struct list *kept = &multirail_of(peer->link)->kept;
    const struct item *piece = CONTAINER_OF(kept->next, struct item, node);
    int queued;
    assert_int_equal(ioctl(rail_socket(), SIOCOUTQ, &queued), 0);
    return !list_empty(kept) && !piece->resend && (size_t)queued >= piece->size;
}

/* A send ends only once a kernel has all of it, so a piece that does not fit goes again first. */
static void end_with_pieces_under_way(int rank, void *arg) {
    _Atomic bool *stranded = arg;
    bool killed = variant_has("killed"), full = variant_has("full");
    bool cut_off = variant_has("cut off"), lost = killed || cut_off;
    begin_warm(rank);
    char *bytes = test_alloc(MIB);
    if (rank == 0) {
        steer_one_piece_to_rail();
        int room = full ? 4096 : 2 * RAIL_PIECE;
        assert_int_equal(setsockopt(rail_socket(), SOL_SOCKET, SO_SNDBUF, &room, sizeof room), 0);
        netns_run(0, "ip link set eth1 down");
        pattern_fill(bytes, MIB, 3);
        assert_ok(weft_send(peer, bytes, MIB, 3, NULL));
        *stranded = piece_is_stranded();
        assert_true(*stranded || full);
        if (cut_off) {
            sleep_ms(100); /* for the marker */
            netns_run(0, "ip link set eth0 down");
        }
        ranks_expect_kill(rank);
        if (killed)
            raise(*stranded ? SIGKILL
                            : SIGSTOP); /* a kill may lose what the main link has queued */
    } else {
        weft_status status = weft_recv(side->worker, peer, bytes, MIB, 3, NULL);
        if (killed && status == WEFT_OK)
            ranks_kill(0);
        assert_status(status, *stranded && lost ? WEFT_ERR_PEER_LOST : WEFT_OK);
        assert_pattern(bytes, status == WEFT_OK ? MIB : 0, 3);
        peer_ends(peer, lost ? WEFT_ERR_PEER_LOST : WEFT_ERR_PEER_CLOSED);
        assert_int_equal(peer->may_be_alive, cut_off);
    }
    if (cut_off)
        ranks_meet();
    finish();
}

static const char *const endings[] = {"closes", "killed", "killed, with the rail full", "cut off"};

TEST_EACH(receive_ends_when_the_sender_leaves_pieces_on_a_dead_rail, endings) {
    tracks_lay(400, 400);
    ranks_run(2, end_with_pieces_under_way, test_alloc_shared(sizeof(bool)));
}

static void spoil_rail(int rank, void *arg) {
    (void)arg;
    begin_warm(rank);
    const uint64_t stray[] = {(uint64_t)RECORD_BODY << 32 | 8, RAIL_WORD | 1000000, 0, 0};
    if (rank == 0) {
        const struct rail *rail = &multirail_of(peer->link)->all[1];
        while (rail->stripe.in_flight)
            weft_progress(side->worker);
        assert_int_equal(send(rail_socket(), stray, sizeof stray, 0), sizeof stray);
    }
    const char *why = peer_ends(peer, WEFT_ERR_PEER_LOST);
    if (rank == 1)
        assert_contains(why, variant_has("encrypted") ? "not authentic" : "fits nowhere");
    finish();
}

static const char *const modes[] = {"plain", "encrypted"};

TEST_EACH(stray_bytes_on_a_rail_end_the_whole_connection, modes) {
    tracks_lay(0, 0);
    ranks_run(2, spoil_rail, NULL);
}

/* ---- Where there is nothing to gain ---- */

static void stream_without_rails(int rank, void *arg) {
    (void)arg;
    begin(rank);
    for (int i = 0; i < 3; i++, sleep_ms(10))
        tracks_stream(side, peer, rank, variant_has("short") ? 1000 : MIB, 4);
    require_main_link_on_eth0();
    assert_null(multirail_of(peer->link));
    double start = now_seconds();
    finish();
    assert_true(now_seconds() - start < 5);
}

static const char *const lures[] = {"short messages", "two addresses on one interface",
                                    "a bridge named docker0", "an interface that leads nowhere"};

TEST_EACH(link_stays_plain, lures) {
    tracks_lay(0, 0);
    for (int poll_set = 0; poll_set < 2; poll_set++) {
        if (variant_has("two addresses"))
            netns_run(poll_set, "ip address flush eth1 && ip address add 10.98.0.%d/24 dev eth0",
                      poll_set + 1);
        else if (variant_has("docker0"))
            netns_run(poll_set, "ip link set eth1 down name docker0 && ip link set docker0 up");
        else if (variant_has("nowhere"))
            netns_run(poll_set,
                      "ip link set eth1 arp off && ip neighbour replace 10.98.0.%d "
                      "lladdr 02:00:00:00:00:01 dev eth1",
                      2 - poll_set);
    }
    ranks_run(2, stream_without_rails, NULL);
}

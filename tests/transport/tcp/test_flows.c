/* Further flows on one interface, between two made-up hosts. */
#include "cm/side.h"
#include "cm/tracks.h"
#include "core/peer.h"
#include "support/command.h"
#include "support/isolate.h"
#include "support/ranks.h"
#include "transport/tcp/multirail_state.h"

enum { RATE = 200, CLASSES = 256, SIZE = 4 << 20 }; /* the first in Mbit/s */

/* Flows fall into classes by the low byte of either port, and each class has the whole rate. */
static void cap_each_flow(void) {
    netns_enter(0);
    struct command tc =
        command_run("(echo qdisc replace dev eth0 root handle 1: htb; for n in $(seq 0 %d); do "
                    "echo class add dev eth0 parent 1: classid 1:$((n + 1)) htb rate %dmbit burst "
                    "80k quantum 60000; "
                    "echo filter add dev eth0 parent 1: protocol ip u32 match ip sport $n 0xff "
                    "flowid 1:$((n + 1)); "
                    "done) | tc -batch -",
                    CLASSES - 1, RATE);
    netns_enter(NETNS_SWITCH);
    if (tc.status != 0)
        test_skip("cannot cap each flow: %s", tc.err);
}

static unsigned flows_with_pieces(weft_peer *peer) {
    const struct multirail *rails = multirail_of(peer->link);
    unsigned count = 0;
    for (unsigned i = 0; rails && i < rails->count; i++)
        count += rails->all[i].sends && rails->all[i].acked >= 2 * MIB;
    return count;
}

static void stream(int rank, void *capped) {
    netns_enter(rank);
    struct side *side = side_open();
    weft_peer *peer = side_pair(side, !rank);
    tracks_stream(side, peer, rank, SIZE, 12);
    double seconds = tracks_stream(side, peer, rank, SIZE, capped ? 24 : 2);
    if (rank == 0 && capped) {
        print_message("%.1f times one flow's rate\n", 24.0 * SIZE * 8 / seconds / (RATE * 1e6));
        assert_true(flows_with_pieces(peer) >= 5);
    } else if (rank == 0) {
        assert_non_null(multirail_of(peer->link));
        assert_false(multirail_stripes(multirail_of(peer->link)));
    }
    side_meet(side); /* a peer that has closed has no flows */
    weft_peer_release(peer);
    side_close(side);
}

TEST(a_cap_on_each_flow_brings_more_flows) {
    test_skip_under_qemu_user("cuts TCP_INFO to four bytes");
    netns_make_hosts(2, NETNS_IPV4);
    cap_each_flow();
    ranks_run(2, stream, "capped");
}

TEST(flows_that_gain_nothing_are_closed_again) {
    test_skip_under_qemu_user("cuts TCP_INFO to four bytes");
    netns_make_hosts(2, NETNS_IPV4);
    tracks_shape("eth0", RATE);
    ranks_run(2, stream, NULL);
}

/* What rails are for, against the same hosts with only their first interface. */
#include <stdio.h>

#include "cm/tracks.h"
#include "support/command.h"
#include "support/isolate.h"
#include "support/ranks.h"

struct run {
    const char *setting;
    size_t size;
    unsigned count;
    double seconds;
};

static void stream(int rank, void *arg) {
    struct run *run = arg;
    netns_enter(rank);
    struct side *side = side_open(run->setting);
    weft_peer *peer = side_pair(side, !rank);
    double seconds = tracks_stream(side, peer, rank, run->size, run->count);
    if (rank == 0)
        run->seconds = seconds;
    weft_peer_release(peer);
    side_close(side);
}

static const char *const cases[] = {"400 400 262144",  "400 400 1048576", "400 400 8388608",
                                    "100 400 1048576", "400 100 1048576", "400 4 1048576"};

/* The time includes finding and measuring the rail. */
TEST_EACH(rails_give_nine_tenths_of_their_sum, cases) {
    unsigned rates[2];
    struct run *run = test_alloc_shared(sizeof *run);
    /* NOLINTNEXTLINE(cert-err34-c): the text is just above */
    assert_int_equal(sscanf(test_variant(), "%u %u %zu", &rates[0], &rates[1], &run->size), 3);
    tracks_lay(rates[0], rates[1]);
    double speeds[2];
    for (int i = 0; i < 2; i++) {
        run->setting = i ? "WEFT_INTERFACES=" : "WEFT_INTERFACES=eth0";
        run->count = (unsigned)max_u64((i ? 128 : 16) * MIB / run->size, 1);
        ranks_run(2, stream, run);
        speeds[i] = (double)(run->size * run->count) / run->seconds / 1e6;
    }
    printf("one rail %.1f MB/s, two %.1f: %.2f times\n", speeds[0], speeds[1],
           speeds[1] / speeds[0]);
    assert_true(speeds[1] / speeds[0] >= 0.9 * (rates[0] + rates[1]) / rates[0]);
}

static void flap(int rank, void *arg) {
    (void)arg;
    netns_enter(rank);
    struct side *side = side_open(test_variant());
    weft_peer *peer = side_pair(side, !rank);
    tracks_warm(side, peer, rank);
    struct command flapper = {0};
    if (rank == 0)
        flapper = command_start("for pause in 0.05 0.5 0.2 0.9; do ip link set eth1 down; "
                                "sleep $pause; ip link set eth1 up; sleep 0.4; done");
    for (uint64_t round = 0; round < 60; round++)
        side_exchange(side, peer, 1 + hash_u64(test_seed() + round) % (6 * MIB));
    if (rank == 0)
        command_finish(&flapper);
    /* The kernel's next retransmission on the rail may be some seconds away. */
    double start = now_seconds();
    for (uint64_t carried[2] = {0}; carried[0] < 6 * MIB;) {
        assert_true(now_seconds() - start < 15);
        uint64_t before = tracks_sent("eth1");
        tracks_stream(side, peer, rank, MIB, 16);
        ranks_share(&(uint64_t){tracks_sent("eth1") - before}, sizeof *carried, carried);
    }
    weft_peer_release(peer);
    side_close(side);
}

static const char *const modes[] = {"WEFT_ENCRYPT=off", "WEFT_ENCRYPT=on"};

TEST_EACH(rail_that_comes_and_goes_loses_nothing_and_is_used_again, modes) {
    tracks_lay(400, 400);
    ranks_run(2, flap, NULL);
}

/* Unshaped, the processor is the limit, so trials turn the rails off and on. */
TEST(data_is_right_through_the_trials_of_a_fast_network) {
    struct run *run = test_alloc_shared(sizeof *run);
    *run = (struct run){.setting = "WEFT_INTERFACES=", .size = MIB, .count = 2400};
    tracks_lay(0, 0);
    ranks_run(2, stream, run);
}

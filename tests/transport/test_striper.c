/* The striper, on paths of known speeds and a made-up clock. */
#include "base/clock.h"
#include "support/test.h"
#include "transport/striper.h"

enum { PATH_COUNT = 4, ALL = (1 << PATH_COUNT) - 1, PIECE = 128 << 10 };

static struct stripe_path each[PATH_COUNT];
static struct stripe_path *const paths[] = {&each[0], &each[1], &each[2], &each[3]};

/* One piece passes over an idle path, in so many nanoseconds for each byte. */
static void carry(unsigned index, uint64_t ns_per_byte) {
    stripe_start_timing(paths[index], SECOND);
    stripe_add(paths[index], PIECE);
    stripe_delivered(paths[index], PIECE, SECOND + PIECE * ns_per_byte - 1);
}

static void begin(void) {
    for (unsigned i = 0; i < PATH_COUNT; i++) {
        each[i] = (struct stripe_path){0};
        carry(i, 1U << i);
    }
}

static void spread(unsigned among, unsigned pieces) {
    while (pieces--)
        stripe_add(paths[stripe_choose(paths, among, PIECE, NULL)], PIECE);
}

TEST(pieces_are_spread_by_speed) {
    begin();
    spread(ALL, 150);
    for (unsigned i = 0; i < PATH_COUNT; i++)
        assert_int_equal(each[i].in_flight / PIECE, 80 >> i);
}

TEST(share_ends_where_the_next_path_would_be_faster) {
    begin();
    uint64_t share;
    assert_int_equal(stripe_choose(paths, 1 << 1 | 1 << 3, PIECE, &share), 1);
    assert_int_equal(share, 4 * PIECE);
}

TEST(paths_count_as_equal_while_one_is_not_measured) {
    begin();
    stripe_fail(paths[2]);
    spread(ALL, 40);
    for (unsigned i = 0; i < PATH_COUNT; i++)
        assert_int_equal(each[i].in_flight / PIECE, 10);
}

TEST(what_arrives_after_a_failure_is_not_timed) {
    begin();
    stripe_add(paths[0], 2 * PIECE);
    stripe_fail(paths[0]);
    stripe_delivered(paths[0], PIECE, 5 * SECOND);
    stripe_delivered(paths[0], PIECE, 6 * SECOND);
    assert_true(each[0].speed == 0);
    carry(0, 4);
    assert_true(each[0].speed == 0.25);
}

TEST(one_long_absence_does_not_ruin_the_estimate) {
    begin();
    for (int i = 0; i < 32; i++)
        carry(0, 1);
    carry(0, 100000);
    assert_true(each[0].speed > 0.5);
}

TEST(each_unused_path_is_probed_ever_more_rarely) {
    begin();
    for (unsigned round = 0; round < 2; round++) {
        unsigned probes[PATH_COUNT] = {0};
        for (unsigned piece = 0; piece < 4096; piece++)
            probes[stripe_next_probe(paths, ALL, 0, PIECE)]++;
        for (unsigned i = 1; i < PATH_COUNT; i++)
            assert_in_range(probes[i], round ? 3 : 8, round ? 4 : 12);
    }
}

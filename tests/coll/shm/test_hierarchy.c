/* Teams that are too large for one group, in real processes. */
#include <signal.h>
#include <stdlib.h>

#include "coll/shm/large.h"

static int variant_size(void) {
    return (int)strtol(test_variant(), NULL, 10);
}

static void every_kind(weft_team *world) {
    large_observe(world);
    open_engine(world);
    const uint64_t counts[] = {0, 1, 13, 300, 70001};
    for (size_t at = 0; at < COUNT_OF(counts); at++) {
        large_check_kinds(world, counts[at]);
        world->shm->oversubscribed = at == 0; /* for the shapes of a host with many cores */
    }
    large_check_counts(world, weft_size(world));
}

/* 17 and 23 have pairs; 24 has none. */
static const char *const sizes[] = {"17", "23", "24"};

TEST_EACH(every_kind_is_right, sizes) {
    site_run(variant_size(), every_kind);
}

static void in_order(weft_team *world) {
    const uint64_t counts[] = {50, 2000};
    large_observe(world);
    for (size_t at = 0; at < COUNT_OF(counts); at++) {
        weft_team *fresh;
        assert_ok(weft_team_duplicate(world, &fresh));
        large_check_order(fresh, counts[at]);
        assert_null(fresh->shm);
        open_engine(fresh);
        large_check_order(fresh, counts[at]);
        weft_team_close(fresh);
    }
    large_check_order(world, 40001);
    assert_in_shared_memory(world);
}

TEST_EACH(reductions_follow_a_tree_over_ranks_on_both_paths, sizes) {
    site_run(variant_size(), in_order);
}

static void running_ahead(weft_team *world) {
    char data[3000];
    large_observe(world);
    open_engine(world);
    for (uint64_t turn = 0; turn < (uint64_t)3 * SLOT_FLAGS; turn++) {
        if (weft_rank(world) == 7)
            pattern_fill(data, sizeof data, turn);
        else if (turn == 5 * (uint64_t)weft_rank(world))
            sleep_ms(3);
        assert_ok(weft_broadcast(world, data, sizeof data, WEFT_U8, 7, NULL));
        assert_pattern(data, sizeof data, turn);
    }
}

TEST(members_that_run_ahead_at_any_level_overwrite_nothing) {
    site_run(19, running_ahead);
}

static void dying(weft_team *world) {
    int32_t data[2000] = {0};
    ranks_expect_kill(13);
    open_engine(world);
    ranks_meet();
    if (weft_rank(world) == 13)
        assert_int_equal(raise(SIGKILL), 0);
    assert_status(
        weft_allreduce(world, data, data, (uint64_t)variant_size(), WEFT_I32, WEFT_SUM, NULL),
        WEFT_ERR_PEER_LOST);
    assert_contains(weft_last_error(), "rank 13");
    ranks_meet_while(make_progress, world->worker);
}

static const char *const counts[] = {"1", "2000"};

TEST_EACH(a_death_reaches_members_that_are_not_its_neighbours, counts) {
    site_run(24, dying);
}

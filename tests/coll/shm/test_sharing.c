/* Many teams on one worker's segment. */
#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#include "coll/shm/site.h"

enum { LARGE = 100000 /* elements: several steps */ };

static struct recipe large(weft_collective_kind kind, int root, uint64_t seed) {
    return (struct recipe){.kind = kind, .count = LARGE, .root = root, .seed = seed};
}

static void unopened(weft_team *world) {
    for (uint64_t call = 0; call < CALLS_BEFORE_OPENING; call++)
        sample_run(world, recipe_from(test_seed() + call, weft_size(world), 100));
    assert_null(world->shm);
    assert_int_equal(segment_use().mappings, 0);
    weft_team *team;
    assert_ok(weft_team_duplicate(world, &team));
    sample_run(team, large(WEFT_ALLREDUCE, 0, 1));
    assert_in_shared_memory(team);
    weft_team_close(team);
}

TEST(small_calls_set_nothing_up_and_a_large_one_does) {
    site_run(3, unopened);
}

static void small_calls(weft_team *world) {
    float data[256] = {0};
    for (int call = 0; call < 2000; call++)
        assert_ok(weft_allreduce(world, data, data, COUNT_OF(data), WEFT_F32, WEFT_SUM, NULL));
    assert_in_range(segment_use().resident, 1, 128 * KIB / (getpagesize() > 4096 ? 1 : 2));
}

TEST(small_calls_touch_few_pages) {
    site_run(3, small_calls);
}

static void wait_until_trimmed(weft_team *world, uint64_t most) {
    for (double end = now_seconds() + 10; segment_use().resident > most && now_seconds() < end;)
        (void)!weft_worker_wait(world->worker, 10 * MILLISECOND);
    assert_in_range(segment_use().resident, 1, most);
}

/* Each rank posts on the teams in another order, and a root does not wait for its readers. */
static void crossing(weft_team *world) {
    enum { TEAMS = 24 };
    weft_team *teams[TEAMS];
    struct sample samples[TEAMS];
    weft_op ops[TEAMS] = {0};
    int me = weft_rank(world);
    for (int at = 0; at < TEAMS; at++) {
        assert_ok(weft_team_duplicate(world, &teams[at]));
        open_engine(teams[at]);
        sample_make(&samples[at], large(at % 2 ? WEFT_BROADCAST : WEFT_ALLREDUCE, 0, (uint64_t)at),
                    me, weft_size(world));
    }
    for (int turn = 0; turn < TEAMS; turn++) {
        int at = me == 0 ? turn : me == 1 ? TEAMS - 1 - turn : turn * 7 % TEAMS;
        assert_true(weft_collective_with(teams[at], &samples[at].args, &ops[at]) >= WEFT_OK);
        if (me == 1) /* so the others hold data of all teams that it has yet to reach */
            assert_ok(weft_wait(&ops[at]));
    }
    for (int at = 0; at < TEAMS; at++) {
        assert_ok(weft_wait(&ops[at]));
        sample_check(&samples[at]);
    }
    ranks_meet();
    wait_until_trimmed(world, RING_SIZE + STEP_SIZE + TEAMS * 16 * KIB);
    assert_int_equal(segment_use().descriptors, 1);
    assert_int_equal(segment_use().mappings, weft_size(world));
    for (int at = 0; at < TEAMS; at++)
        weft_team_close(teams[at]);
}

TEST(calls_that_cross_on_many_teams_end_and_give_their_buffers_back) {
    site_run(3, crossing);
}

static uint64_t memory_in_use(void) {
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd + segment_use().resident;
}

static void idle_teams(weft_team *world) {
    enum { FIRST = 4, TEAMS = 100 };
    weft_team *teams[FIRST + TEAMS];
    uint64_t before = 0;
    for (int at = 0; at < FIRST + TEAMS; at++) {
        if (at == FIRST)
            before = memory_in_use();
        assert_ok(weft_team_duplicate(world, &teams[at]));
        sample_run(teams[at], large(WEFT_ALLREDUCE, 0, (uint64_t)at));
        for (int call = 0; call < SLOT_FLAGS; call++)
            assert_ok(weft_barrier(teams[at], NULL));
    }
    assert_true(memory_in_use() <= before + TEAMS * 32 * KIB);
    for (int at = 0; at < FIRST + TEAMS; at++)
        weft_team_close(teams[at]);
}

TEST(an_idle_team_keeps_32_kib_after_large_calls) {
    site_run(2, idle_teams);
}

/* The root closes each team, and opens the next, before the reader has looked at the last. */
static void leaving_early(weft_team *world) {
    enum { TEAMS = 5 };
    weft_team *teams[TEAMS];
    bool root = weft_rank(world) == 0;
    for (int at = 0; at < TEAMS; at++) {
        assert_ok(weft_team_duplicate(world, &teams[at]));
        open_engine(teams[at]);
        if (root) {
            sample_run(teams[at], (struct recipe){WEFT_BROADCAST, 5000, .seed = (uint64_t)at});
            weft_team_close(teams[at]);
        }
    }
    for (int at = 0; !root && at < TEAMS; at++) {
        sample_run(teams[at], (struct recipe){WEFT_BROADCAST, 5000, .seed = (uint64_t)at});
        weft_team_close(teams[at]);
    }
    ranks_meet();
}

TEST(a_closed_teams_data_stays_until_it_has_been_read) {
    site_run(2, leaving_early);
}

static void churning(weft_team *world) {
    for (uint64_t turn = 0; turn < 600; turn++) {
        weft_team *team;
        assert_ok(weft_team_duplicate(world, &team));
        open_engine(team);
        sample_run(team, recipe_from(test_seed() + turn, weft_size(world), 100));
        weft_team_close(team);
    }
    wait_until_trimmed(world, 256 * KIB);
}

TEST(slots_are_used_again) {
    site_run(2, churning);
}

/* Under a limit on address space a segment has 16 slots. */
static void too_many(weft_team *world) {
    enum { SLOTS = 16 };
    weft_team *teams[SLOTS];
    assert_int_equal(setrlimit(RLIMIT_AS, &(struct rlimit){RLIM_INFINITY - 1, RLIM_INFINITY}), 0);
    struct rlimit limit;
    if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY)
        test_skip("the limit on address space has no effect here");
    for (int at = 0; at < SLOTS; at++) {
        assert_ok(weft_team_duplicate(world, &teams[at]));
        open_engine(teams[at]);
    }
    sample_run(world, large(WEFT_ALLREDUCE, 0, 1));
    assert_int_equal(world->shm->state, ENGINE_OFF);
    for (int at = 0; at < SLOTS; at++)
        weft_team_close(teams[at]);
    while (world->shm->state == ENGINE_OFF && world->sequence < 2000)
        assert_ok(weft_barrier(world, NULL));
    assert_in_shared_memory(world);
}

TEST(a_team_without_a_slot_uses_messages_until_one_is_free) {
    site_run(2, too_many);
}

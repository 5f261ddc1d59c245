/* The recovery loop of docs/collectives.md, while ranks are killed at random moments. */
#include <pthread.h>
#include <signal.h>

#include "coll/crew.h"
#include "support/command.h"

enum { STEPS = 600, RANKS = 5, STEP_WEIGHT = 1000 };

static double in[STEPS], out[STEPS];

static weft_team *run_loop(weft_team *team) {
    /* From the manual. */
    do {
        for (uint64_t step = weft_team_next_call(team); step < STEPS; step++)
            if (weft_allreduce(team, &in[step], &out[step], 1, WEFT_F64, WEFT_SUM, NULL) != WEFT_OK)
                break;
        weft_team *survivors;
        if (weft_team_shrink(team, &survivors, NULL) != WEFT_OK)
            return NULL; /* left out, or in a minority */
        weft_team_close(team);
        team = survivors;
    } while (weft_team_next_call(team) < STEPS);
    /* To here. */
    return team;
}

TEST(the_loop_is_that_of_the_manual) {
    assert_contains(
        command_ok("cat " SOURCE_DIR "/docs/collectives.md"),
        test_format("```c\n%s```",
                    command_ok("sed -n '/^    .. From the/,/^    .. To here/s/^    //p' " SOURCE_DIR
                               "/tests/coll/team/test_manual.c | sed '1d;$d'")));
}

/* It watches the loop's progress, and so strikes anywhere in a call. */
__attribute__((no_sanitize("thread"))) static void *kill_at(void *step) {
    while (*(volatile double *)step == 0)
        nanosleep(&(struct timespec){.tv_nsec = 20 * MICROSECOND}, NULL);
    (void)raise(SIGKILL);
    return NULL;
}

static void lose_two(weft_team *world) {
    int rank = weft_rank(world);
    weft_team *team;
    pthread_t killer;
    ranks_expect_kill(0);
    ranks_expect_kill(3);
    for (int step = 0; step < STEPS; step++)
        in[step] = step * STEP_WEIGHT + (1 << rank);
    if (rank % 3 == 0)
        assert_int_equal(pthread_create(&killer, NULL, kill_at, &out[random_below(STEPS / 4)]), 0);
    assert_ok(weft_team_duplicate(world, &team));
    team = run_loop(team);
    assert_non_null(team);
    if (rank % 3 == 0)
        pthread_join(killer, NULL);

    /* Each sum is of one step, and has every survivor's part. */
    double digest = 0;
    for (int step = 0; step < STEPS; step++) {
        int64_t sum = (int64_t)out[step];
        unsigned ranks = (unsigned)(sum % STEP_WEIGHT);
        assert_int_equal(sum / STEP_WEIGHT, step * __builtin_popcount(ranks));
        assert_int_equal(ranks & 0x16, 0x16);
        digest += (double)ranks * (step + 1);
    }
    double digests[RANKS];
    ranks_share(&digest, sizeof digest, digests);
    assert_true(digests[1] == digest && digests[2] == digest && digests[4] == digest);
    weft_team_close(team);
}

TEST_EACH(no_result_mixes_two_steps_and_all_survivors_have_the_same, crew_transports) {
    for (int run = 0; run < 3; run++)
        crew_run(RANKS, lose_two);
}

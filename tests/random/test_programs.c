/* Runs the programs of TEST_RUNS seeds, from TEST_SEED on. A single one prints each op as it ends.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "random/program.h"

enum { RUNS = SANITIZED ? 100 : 800, SECONDS_FOR_ONE = 20, FAILURES_SHOWN = 5 };

/* In a child, so that the seed is told after a crash or a hang too. Returns how many passed. */
static uint64_t run_until_failure(uint64_t first, uint64_t count) {
    uint64_t *passed = test_alloc_shared(sizeof *passed);
    pid_t child = fork();
    assert_true(child >= 0);
    if (child == 0) {
        for (; *passed < count; ++*passed) {
            test_allow_seconds(2 * SECONDS_FOR_ONE);
            alarm(SECONDS_FOR_ONE);
            program_run(first + *passed);
        }
        _exit(0);
    }
    assert_int_equal(waitpid(child, NULL, 0), child);
    return *passed;
}

TEST(random_programs_keep_the_rules) {
    const char *runs = getenv("TEST_RUNS");
    uint64_t count = runs ? strtoull(runs, NULL, 0) : RUNS, end = test_seed() + count;
    unsigned failures = 0;
    program.verbose = count == 1;
    for (uint64_t seed = test_seed(); seed < end && failures < FAILURES_SHOWN; seed++) {
        seed += run_until_failure(seed, end - seed);
        if (seed < end)
            fprintf(stderr, "\nA program failed. To replay it: TEST_SEED=%" PRIu64 " TEST_RUNS=1\n",
                    seed);
        failures += seed < end;
    }
    assert_int_equal(failures, 0);
    print_message("%" PRIu64 " seeds passed\n", count);
}

/* The second time, the heap is in another state and hands out other addresses. */
/* In these, one member's shrink goes on after the others' have found no majority. */
TEST(members_whose_shrink_was_refused_keep_no_other_waiting) {
    const uint64_t seeds[] = {1796, 1836, 6805};
    for (size_t i = 0; i < COUNT_OF(seeds); i++)
        assert_int_equal(run_until_failure(seeds[i], 1), 1);
}

TEST(a_seed_replays_exactly) {
    uint64_t digests[RUNS / 8];
    for (size_t i = 0; i < COUNT_OF(digests); i++)
        digests[i] = program_run(test_seed() + i);
    for (size_t i = COUNT_OF(digests); i--;) {
        test_alloc(1000 + 16 * i);
        if (program_run(test_seed() + i) != digests[i])
            test_fail("the seed %" PRIu64 " took another course", test_seed() + i);
    }
}

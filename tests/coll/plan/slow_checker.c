/* Every algorithm on every team of up to 64 members, and on samples of larger ones. */
#include <stdio.h>
#include <stdlib.h>

#include "coll/plan/checker.h"

static const char *const first_sizes[] = {"1", "9", "17", "25", "33", "41", "49", "57"};

TEST_EACH(every_plan_is_proved_on_eight_sizes_from, first_sizes) {
    int first = (int)strtol(test_variant(), NULL, 10);
    test_allow_seconds(300);
    for (int size = first; size < first + 8; size++)
        prove_team(size, first < 17 ? 10 : 1);
}

#define MEMORY ((SANITIZED ? 128 : 768) * MIB)

/* With data if that fits in memory, and otherwise without. */
static enum verdict prove_sample(enum coll_kind kind, enum algorithm algorithm, int size) {
    bool vector = kind <= COLL_ALLREDUCE || kind == COLL_SCAN;
    struct trial trial = trial_draw(kind, algorithm, size, vector ? TRIAL_COUNT_MOST : 1);
    trial.choice.radix = trial.choice.radix > 4 ? 0 : trial.choice.radix;
    trial.in_place = trial.in_place && algorithm != ALGO_ONE_SIDED;
    if (algorithm == ALGO_RING || algorithm == ALGO_DOUBLE_TREE || algorithm >= ALGO_LEADERS)
        trial.flavour = trial.flavour == FLAVOUR_ORDERED ? FLAVOUR_WIDE : trial.flavour;
    trial.spread = algorithm == ALGO_MULTI_LEADER ? SPREAD_BLOCKS : trial.spread;
    enum verdict verdict = trial_prove(&trial, MEMORY);
    if (verdict != TOO_LARGE)
        return verdict;
    trial.count = 0;
    verdict = trial_prove(&trial, MEMORY);
    printf("%s by %s on %d members: %s\n", coll_kind_name(kind), algorithm_name(algorithm), size,
           verdict == PROVED ? "proved only without data" : "too large to hold");
    return verdict;
}

static const char *const large_sizes[] = {"65", "127", "256", "600", "1025", "4096"};

TEST_EACH(plans_are_proved_on_a_large_team, large_sizes) {
    int size = (int)strtol(test_variant(), NULL, 10);
    test_allow_seconds(600);
    for (enum coll_kind kind = 0; kind < COLL_KINDS; kind++) {
        int proved = 0;
        for (enum algorithm algorithm = 0; algorithm < ALGO_COUNT; algorithm++)
            if (algorithm_serves(algorithm, kind))
                proved += prove_sample(kind, algorithm, size) == PROVED;
        assert_true(proved > 0 || kind == COLL_ALLTOALLV || SANITIZED);
    }
}

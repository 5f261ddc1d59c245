/* Every algorithm on small teams, and plans that are spoilt on purpose to test the checker. */
#include <stdlib.h>

#include "coll/plan/checker.h"

static const char *const sizes[] = {"1", "2", "3", "4", "5", "6", "7", "8", "9", "12", "15", "16"};

TEST_EACH(every_plan_is_proved, sizes) {
    prove_team((int)strtol(test_variant(), NULL, 10), 2);
}

/* Ranks, and ranks on a host. */
static const char *const layouts[] = {"4x2", "12x4", "16x8", "14x2", "13x5", "40x20", "61x37"};

/* Each number of slices, with all spreads. Blocks of 2,100 elements are too long to be packed. */
TEST_EACH(plans_in_levels_are_proved_with_and_without_the_engine, layouts) {
    char *rest;
    int size = (int)strtol(test_variant(), &rest, 10);
    for (enum coll_kind kind = 0; kind < COLL_KINDS; kind++) {
        for (int round = 0; round < 18 && algorithm_serves(ALGO_LEVELS, kind); round++) {
            const uint64_t counts[] = {0, 7, size <= 16 && kind != COLL_ALLTOALL ? 2100 : 40};
            struct trial trial = trial_draw(kind, ALGO_LEVELS, size, counts[round % 3]);
            trial.per_host = (int)strtol(rest + 1, NULL, 10);
            trial.flavour = (enum flavour)random_below(FLAVOUR_ORDERED);
            trial.choice.slices = (int[]){1, 3, PLAN_SLICES_MAX}[round / 3 % 3];
            trial.choice.fragment = round < 9 ? 0 : trial.count * 4 * (uint64_t)size / 5 + 1;
            trial.engines = round % 2 ? ENGINES_ALL : ENGINES_SOME;
            enum verdict verdict = trial_prove(&trial, UINT64_MAX);
            assert_true(verdict == PROVED || trial.spread == SPREAD_RANDOM);
        }
    }
}

static struct plan_step *first_step(struct plan *plan, enum plan_step_kind kind) {
    for (uint32_t index = 0; index < plan->step_count; index++)
        if (plan->steps[index].kind == kind)
            return &plan->steps[index];
    test_fail("the plan has no step of kind %d", kind);
}

static void forget_order(struct plan *plan, int member) {
    (void)member;
    for (uint32_t index = 0; index < plan->step_count; index++)
        plan->steps[index].waits = plan->steps[index].next_count = 0;
}

/* Fine with sends that are buffered, as small ones are. */
static void receive_after_sending(struct plan *plan, int member) {
    forget_order(plan, member);
    plan->steps[0].next_first = 0;
    plan->steps[0].next_count = plan->steps[1].waits = plan->next[0] = 1;
}

static void change_tag(struct plan *plan, int member) {
    first_step(plan, PLAN_SEND)->tag += member == 1 ? 100 * PLAN_PIPELINES : 0;
}

static void shorten_message(struct plan *plan, int member) {
    first_step(plan, PLAN_SEND)->length -= member == 1 ? 4 : 0;
}

static void count_twice(struct plan *plan, int member) {
    struct plan_step *step = first_step(plan, PLAN_REDUCE);
    step->b = member == 1 ? step->a : step->b;
}

static void swap_operands(struct plan *plan, int member) {
    struct plan_step *step = first_step(plan, PLAN_REDUCE);
    struct plan_ref a = step->a;
    step->a = member == 1 ? step->b : a;
    step->b = member == 1 ? a : step->b;
}

static void shrink_scratch(struct plan *plan, int member) {
    plan->scratch = member == 1 ? 8 : plan->scratch;
}

static void write_to_the_start(struct plan *plan, int member) {
    if (member != 0)
        first_step(plan, PLAN_RECEIVE)->to.offset = 0;
}

static void skip_the_rest(struct plan *plan, int member) {
    forget_order(plan, member);
    plan->step_count = 2;
}

TEST(the_checker_refutes_plans_that_are_wrong) {
    static const struct {
        enum coll_kind kind;
        enum algorithm algorithm;
        uint64_t count, fragment;
        void (*spoil)(struct plan *plan, int member);
        const char *flaw;
    } cases[] = {
        {COLL_ALLREDUCE, ALGO_RING, 8, 0, forget_order, "race"},
        {COLL_BARRIER, ALGO_BRUCK, 0, 0, receive_after_sending, "deadlock"},
        {COLL_ALLGATHER, ALGO_RING, 2, 0, change_tag, "deadlock"},
        {COLL_ALLGATHER, ALGO_RING, 2, 0, shorten_message, "disagree"},
        {COLL_ALLREDUCE, ALGO_RECURSIVE, 2, 0, count_twice, "not the reduction"},
        {COLL_ALLREDUCE, ALGO_RECURSIVE, 2, 0, swap_operands, "different orders"},
        {COLL_ALLREDUCE, ALGO_RING, 8, 0, shrink_scratch, "leaves its buffer"},
        {COLL_BROADCAST, ALGO_RING, 4, 4, write_to_the_start, "lane"},
        {COLL_BARRIER, ALGO_RECURSIVE, 0, 0, skip_the_rest, "may end before"},
    };
    for (size_t at = 0; at < COUNT_OF(cases); at++) {
        struct trial trial = {
            .kind = cases[at].kind,
            .choice = {.algorithm = cases[at].algorithm, .fragment = cases[at].fragment},
            .size = 4,
            .count = cases[at].count,
            .per_host = 4,
            .spoil = cases[at].spoil};
        assert_int_equal(trial_check(&trial, UINT64_MAX), REFUTED);
        assert_contains(trial_flaw(), cases[at].flaw);
        trial.spoil = NULL;
        assert_int_equal(trial_check(&trial, UINT64_MAX), PROVED);
    }
}

static uint64_t most_scratch(struct plan_spec *spec, uint64_t count) {
    uint64_t most = 0;
    spec->call.count = count;
    for (spec->ranks.me = 0; spec->ranks.me < spec->ranks.size; spec->ranks.me++) {
        struct plan plan;
        assert_ok(plan_build(&plan, spec, plan_fragments(spec) / 2));
        most = max_u64(most, plan.scratch);
        plan_free(&plan);
    }
    return most;
}

TEST(scratch_is_bounded_however_long_the_call) {
    enum { SIZE = 12 };
    static const enum coll_kind kinds[] = {COLL_BROADCAST, COLL_REDUCE,         COLL_ALLREDUCE,
                                           COLL_GATHER,    COLL_SCATTER,        COLL_ALLGATHER,
                                           COLL_ALLTOALL,  COLL_REDUCE_SCATTER, COLL_SCAN};
    struct reducer halves;
    struct placement placement;
    assert_ok(reducer_init(&halves, WEFT_F16, WEFT_SUM));
    assert_ok(placement_init(&placement, SIZE, (uint64_t[SIZE]){1, 1, 1, 1, 2, 2, 2, 2}, NULL));
    for (size_t at = 0; at < COUNT_OF(kinds) * ALGO_COUNT * 2; at++) {
        enum coll_kind kind = kinds[at / 2 / ALGO_COUNT];
        bool reduces = kind == COLL_REDUCE || kind == COLL_ALLREDUCE || kind >= COLL_REDUCE_SCATTER;
        struct plan_spec spec = {
            .call = {.kind = kind,
                     .in_place = at % 2,
                     .size = 2,
                     .reducer = reduces ? &halves : NULL},
            .ranks = {.size = SIZE, .stride = 1},
            .placement = &placement,
            .choice.algorithm = at / 2 % ALGO_COUNT,
        };
        if (algorithm_fits(&spec))
            assert_in_range(most_scratch(&spec, 1ULL << 40), 0, 4 * MIB);
    }
    placement_free(&placement);
}

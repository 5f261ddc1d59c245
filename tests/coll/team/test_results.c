/* Right answers from the real executor: in a simulation for breadth, and between real processes. */
#include <malloc.h>
#include <stdlib.h>
#include <string.h>

#include "coll/crew.h"

static const char *const team_sizes[] = {"1", "2", "3", "4", "5", "6", "7", "8", "9", "15"};

/* Whether the algorithm can do a plain call on this team. */
static bool must_run(const struct troupe *troupe, const char *name) {
    int per_host = troupe->size % 3 ? 2 : 3;
    if (name && strcmp(name, "neighbour") == 0)
        return troupe->size % 2 == 0;
    if (name && strcmp(name, "rails") == 0)
        return troupe->size > per_host && troupe->size % per_host == 0;
    return !name || !strstr("leaders levels", name) || troupe->size > per_host;
}

static void run_algorithm(struct troupe *troupe, weft_collective_kind kind, const char *name) {
    const uint64_t counts[] = {0, 1, (uint64_t)troupe->size - 1, 3 * (uint64_t)troupe->size + 1};
    struct recipe recipe = {.kind = kind, .algorithm = name};
    for (size_t at = 0; at < 2 * COUNT_OF(counts); at++) {
        recipe.count = counts[at / 2];
        recipe.in_place = at % 2;
        recipe.root = (int)random_below((uint64_t)troupe->size);
        recipe.seed = random_u64();
        bool ran = troupe_run(troupe, recipe);
        assert_true(ran == must_run(troupe, name) || recipe.in_place);
    }
    if (!name)
        return;
    recipe.algorithm = test_format("%s radix=3 fragment=256", name);
    recipe.count = 500;
    recipe.in_place = random_below(2);
    troupe_run(troupe, recipe);
}

TEST_EACH(every_algorithm_agrees_with_the_serial_result, team_sizes) {
    int size = (int)strtol(test_variant(), NULL, 10);
    struct troupe *troupe = troupe_open(
        size, size % 3 ? 2 : 3, &(struct sim_options){.seed = test_seed(), .jitter_ns = 5000});
    for (weft_collective_kind kind = WEFT_BARRIER; kind <= WEFT_SCAN; kind++) {
        assert_non_null(weft_collective_algorithm(kind, 0));
        run_algorithm(troupe, kind, NULL);
        for (int index = 0; weft_collective_algorithm(kind, index); index++)
            run_algorithm(troupe, kind, weft_collective_algorithm(kind, index));
    }
    troupe_close(troupe);
}

TEST(large_calls_survive_small_links_and_refused_copies) {
    struct troupe *troupe = troupe_open(5, 2,
                                        &(struct sim_options){.seed = test_seed(),
                                                              .jitter_ns = 20000,
                                                              .capacity = 32 * KIB,
                                                              .piece = 5000,
                                                              .cma_controls = true,
                                                              .refused_percent = 10});
    for (weft_collective_kind kind = WEFT_BROADCAST; kind <= WEFT_SCAN; kind++)
        troupe_run(troupe, (struct recipe){kind, 70001, 3, kind % 2, NULL, random_u64()});
    troupe_close(troupe);
}

TEST(a_barrier_ends_nowhere_before_the_last_member_calls) {
    struct troupe *troupe = troupe_open(7, 1, NULL);
    for (int late = 0; late < 7; late++) {
        for (int step = 1; step < 7; step++)
            troupe_post(troupe, (late + step) % 7, (struct recipe){.kind = WEFT_BARRIER});
        sim_run(troupe->sim, 100 * SECOND);
        for (int step = 1; step < 7; step++)
            assert_status(weft_test(&troupe->actors[(late + step) % 7].op), WEFT_PENDING);
        troupe_post(troupe, late, (struct recipe){.kind = WEFT_BARRIER});
        for (int rank = 0; rank < 7; rank++)
            assert_ok(troupe_await(troupe, &troupe->actors[rank].op, MILLISECOND));
    }
    troupe_close(troupe);
}

/* Each member starts after a random delay. */
static void reduce_unevenly(struct troupe *troupe, weft_collective_args args, void *buffers,
                            size_t size) {
    int first = (int)random_below((uint64_t)troupe->size);
    for (int step = 0; step < troupe->size; step++) {
        int rank = (first + step) % troupe->size;
        struct actor *actor = &troupe->actors[rank];
        args.in = args.out = (char *)buffers + (size_t)rank * size;
        sim_run(troupe->sim, random_below(20 * MICROSECOND));
        assert_true(weft_collective_with(actor->team, &args, &actor->op) >= WEFT_OK);
    }
    for (int rank = 0; rank < troupe->size; rank++)
        assert_ok(troupe_await(troupe, &troupe->actors[rank].op, SECOND));
}

enum { EIGHT = 8, F16_60000 = 0x7b53, BF16_256 = 0x4380, BF16_1 = 0x3f80, BF16_264 = 0x4384 };

static void check_same_bits(struct troupe *troupe, weft_collective_args args) {
    enum { COUNT = 600 };
    static float first[EIGHT][EIGHT * COUNT];
    static float floats[EIGHT][EIGHT * COUNT];
    args.count = COUNT;
    args.type = WEFT_F32;
    for (int round = 0; round < 4; round++) {
        for (uint64_t at = 0; at < (uint64_t)EIGHT * EIGHT * COUNT; at++)
            floats[at % EIGHT][at / EIGHT] = 1e6F / (float)(hash_u64(at) % 9973 + 1);
        reduce_unevenly(troupe, args, floats, sizeof floats[0]);
        if (round == 0)
            memcpy(first, floats, sizeof first);
        assert_memory_equal(floats, first, sizeof first);
        for (int rank = 1; rank < EIGHT && args.kind == WEFT_ALLREDUCE; rank++)
            assert_memory_equal(floats[rank], floats[0], COUNT * sizeof(float));
    }
}

/* In each of these kinds, the last rank gets a result over all. */
static void check_rounding(struct troupe *troupe, weft_collective_args args) {
    enum { COUNT = 20 };
    uint16_t halves[EIGHT][EIGHT * COUNT];
    const uint16_t *result = halves[7] + (args.kind == WEFT_REDUCE_SCATTER ? 7 * COUNT : 0);
    args.count = COUNT;
    for (int brain = 0; brain < 2; brain++) {
        args.type = brain ? WEFT_BF16 : WEFT_F16;
        args.reduction = brain ? WEFT_SUM : WEFT_AVERAGE;
        for (int rank = 0; rank < EIGHT; rank++)
            for (int at = 0; at < EIGHT * COUNT; at++)
                halves[rank][at] = !brain ? F16_60000 : at % EIGHT == rank ? BF16_256 : BF16_1;
        reduce_unevenly(troupe, args, halves, sizeof halves[0]);
        for (int at = 0; at < COUNT; at++)
            assert_int_equal(result[at], brain ? BF16_264 : F16_60000);
    }
}

TEST(every_reduction_gives_the_same_bits_under_random_delays) {
    const weft_collective_kind kinds[] = {WEFT_REDUCE, WEFT_ALLREDUCE, WEFT_REDUCE_SCATTER,
                                          WEFT_SCAN};
    struct troupe *troupe =
        troupe_open(EIGHT, 4, &(struct sim_options){.seed = test_seed(), .jitter_ns = 30000});
    for (size_t at = 0; at < COUNT_OF(kinds); at++) {
        for (int index = 0; weft_collective_algorithm(kinds[at], index); index++) {
            const char *name = weft_collective_algorithm(kinds[at], index);
            weft_collective_args args = *WEFT_ARGS(
                weft_collective_args, .kind = kinds[at], .root = 7, .reduction = WEFT_SUM,
                .algorithm = test_format("%s radix=3 fragment=512", name));
            check_same_bits(troupe, args);
            check_rounding(troupe, args);
        }
    }
    troupe_close(troupe);
}

static void sum_halves(weft_team *world) {
    for (int round = 0; round < 5; round++) {
        uint16_t half = F16_60000;
        uint16_t brain = weft_rank(world) == round ? BF16_256 : BF16_1;
        sleep_ms((unsigned)random_below(3));
        assert_ok(weft_allreduce(world, &half, &half, 1, WEFT_F16, WEFT_AVERAGE, NULL));
        assert_ok(weft_allreduce(world, &brain, &brain, 1, WEFT_BF16, WEFT_SUM, NULL));
        assert_int_equal(half, F16_60000);
        assert_int_equal(brain, BF16_264);
    }
}

TEST_EACH(half_floats_are_rounded_once, crew_transports) {
    crew_run(8, sum_halves);
}

static void run_every_kind(weft_team *world) {
    const uint64_t counts[] = {0, 2, 1000, 100000};
    for (weft_collective_kind kind = WEFT_BARRIER; kind <= WEFT_SCAN; kind++)
        for (size_t at = 0; at < COUNT_OF(counts); at++)
            sample_run(world, (struct recipe){kind, counts[at], (int)(kind + at) % weft_size(world),
                                              (kind + at) % 2, NULL, at});
}

TEST_EACH(every_kind_works_between_processes, crew_transports) {
    crew_run(3, run_every_kind);
}

static void run_every_algorithm(weft_team *world) {
    for (weft_collective_kind kind = WEFT_BARRIER; kind <= WEFT_SCAN; kind++) {
        for (int index = 0; weft_collective_algorithm(kind, index); index++) {
            const char *name = weft_collective_algorithm(kind, index);
            if (!strstr("leaders rails levels", name)) /* they need hosts */
                sample_run(world,
                           (struct recipe){kind, index % 2 ? 40000 : 20001, 1, false, name, 3});
        }
    }
}

TEST_EACH(every_algorithm_works_between_processes, crew_transports) {
    crew_run(4, run_every_algorithm);
}

static void run_many_at_once(weft_team *world) {
    enum { CALLS = 150 };
    struct sample *samples = test_alloc(CALLS * sizeof *samples);
    weft_op *ops = test_alloc(CALLS * sizeof *ops);
    for (int at = 0; at < CALLS; at++) {
        sample_make(&samples[at], recipe_from(test_seed() * 1000 + (uint64_t)at, 4, 20000),
                    weft_rank(world), 4);
        assert_true(weft_collective_with(world, &samples[at].args, &ops[at]) >= WEFT_OK);
    }
    for (int at = CALLS - 1; at >= 0; at--) {
        assert_ok(weft_wait(&ops[at]));
        sample_check(&samples[at]);
    }
}

TEST_EACH(many_calls_may_be_in_flight, crew_transports) {
    crew_run(4, run_many_at_once);
}

TEST_EACH(calls_work_beside_a_progress_thread, crew_transports) {
    crew_run_with(4, WEFT_PROGRESS_THREAD, run_many_at_once);
}

static void use_short_forms(weft_team *world) {
    int rank = weft_rank(world);
    int32_t mine = rank + 1;
    int32_t one = rank == 1 ? 7 : 0;
    int32_t all[3] = {0};
    int32_t others[3] = {0};
    assert_ok(weft_barrier(world, NULL));
    assert_ok(weft_broadcast(world, &one, 1, WEFT_I32, 1, NULL));
    assert_int_equal(one, 7);
    assert_ok(weft_reduce(world, &mine, rank == 2 ? &one : NULL, 1, WEFT_I32, WEFT_MAX, 2, NULL));
    assert_int_equal(one, rank == 2 ? 3 : 7);
    assert_ok(weft_gather(world, &mine, rank == 0 ? all : NULL, 1, WEFT_I32, 0, NULL));
    assert_ok(weft_scatter(world, rank == 0 ? all : NULL, &one, 1, WEFT_I32, 0, NULL));
    assert_int_equal(one, mine);
    all[rank] = 10 * mine;
    assert_ok(weft_allgather(world, &all[rank], all, 1, WEFT_I32, NULL));
    assert_memory_equal(all, ((int32_t[]){10, 20, 30}), sizeof all);
    assert_ok(weft_alltoall(world, all, others, 1, WEFT_I32, NULL));
    assert_memory_equal(others, ((int32_t[]){10 * mine, 10 * mine, 10 * mine}), sizeof all);
    assert_ok(weft_reduce_scatter(world, all, &all[rank], 1, WEFT_I32, WEFT_SUM, NULL));
    assert_int_equal(all[rank], 30 * mine);
}

TEST_EACH(short_forms_work_and_see_when_they_are_in_place, crew_transports) {
    crew_run(3, use_short_forms);
}

/* x -> scale * x + shift, composed: associative, and not commutative. */
struct gpu_queue {
    uint64_t scale, shift;
};

static void compose(void *out, const void *left, const void *right, size_t count, void *user) {
    assert_string_equal(user, "lines");
    for (size_t at = 0; at < count; at++) {
        struct gpu_queue a = ((const struct gpu_queue *)left)[at];
        struct gpu_queue b = ((const struct gpu_queue *)right)[at];
        ((struct gpu_queue *)out)[at] =
            (struct gpu_queue){a.scale * b.scale, a.shift * b.scale + b.shift};
    }
}

static void reduce_lines(weft_team *world) {
    struct gpu_queue mine = {2 * (uint64_t)weft_rank(world) + 3, (uint64_t)weft_rank(world) + 1};
    const weft_collective_kind kinds[] = {WEFT_ALLREDUCE, WEFT_SCAN};
    for (size_t at = 0; at < COUNT_OF(kinds); at++) {
        struct gpu_queue got;
        struct gpu_queue expected = {1, 0};
        assert_ok(weft_collective_with(world,
                                       WEFT_ARGS(weft_collective_args, .kind = kinds[at],
                                                 .in = &mine, .out = &got, .count = 1,
                                                 .reducer = {compose, "lines", sizeof mine}),
                                       NULL));
        int last = kinds[at] == WEFT_SCAN ? weft_rank(world) : weft_size(world) - 1;
        for (uint64_t rank = 0; rank <= (uint64_t)last; rank++)
            compose(&expected, &expected, &(struct gpu_queue){2 * rank + 3, rank + 1}, 1, "lines");
        assert_memory_equal(&got, &expected, sizeof got);
    }
}

TEST_EACH(a_users_reduction_keeps_rank_order, crew_transports) {
    crew_run(5, reduce_lines);
}

static void exchange_by_address(weft_team *world) {
    struct sample sample;
    sample_make(&sample, (struct recipe){.kind = WEFT_ALLTOALLV, .count = 300, .seed = 5},
                weft_rank(world), 3);
    for (int rank = 0; rank < 3; rank++) {
        sample.in.offsets[rank] = (intptr_t)(sample.in.data + sample.in.offsets[rank]);
        sample.out.offsets[rank] = (intptr_t)(sample.out.data + sample.out.offsets[rank]);
    }
    sample.args.in = sample.args.out = NULL;
    sample.args.flags = WEFT_BYTE_OFFSETS;
    assert_ok(weft_collective_with(world, &sample.args, NULL));
    sample_check(&sample);
}

TEST_EACH(offsets_may_be_addresses_over_a_null_buffer, crew_transports) {
    crew_run(3, exchange_by_address);
}

static void run_on_subsets(weft_team *world) {
    int rank = weft_rank(world);
    struct sample sample;
    for (uint64_t round = 0; round < 40; round++) {
        /* The even ranks, downwards, and the odd ones, upwards. */
        weft_subset subset = rank % 2 ? (weft_subset){1, 2, 2, 9} : (weft_subset){4, -2, 3, 9};
        struct recipe recipe = recipe_from(round, subset.count, 5000);
        sample_make(&sample, recipe, (rank - subset.first) / subset.stride, subset.count);
        sample.args.subset = subset;
        sample.args.root = subset.first + recipe.root * subset.stride;
        for (int repeat = 0; repeat <= rank % 2; repeat++)
            assert_ok(weft_collective_with(
                world, WEFT_ARGS(weft_collective_args, .kind = WEFT_BARRIER, .subset = subset),
                NULL));
        assert_ok(weft_collective_with(world, &sample.args, NULL));
        sample_check(&sample);
        sample_run(world, recipe_from(round + 100, 5, 100));
    }
}

TEST_EACH(subsets_run_outside_the_teams_sequence, crew_transports) {
    crew_run(5, run_on_subsets);
}

TEST(pairs_match_by_tag_in_any_order) {
    struct troupe *troupe = troupe_open(3, 1, NULL);
    int32_t values[2][2] = {{11, 22}, {0, 0}};
    weft_op ops[2][2] = {0};
    for (int side = 0; side < 2; side++)
        for (int step = 0; step < 2; step++) {
            int tag = side ? 1 - step : step;
            assert_true(weft_collective_with(troupe->actors[side ? 0 : 2].team,
                                             WEFT_ARGS(weft_collective_args, .kind = WEFT_BROADCAST,
                                                       .root = 2, .out = &values[side][tag],
                                                       .count = 1, .type = WEFT_I32,
                                                       .subset = {2, -2, 2, (uint64_t)tag}),
                                             &ops[side][tag]) >= WEFT_OK);
        }
    for (int at = 0; at < 4; at++)
        assert_ok(troupe_await(troupe, &ops[at / 2][at % 2], SECOND));
    assert_memory_equal(values[1], values[0], sizeof values[0]);
    troupe_run(troupe, (struct recipe){.kind = WEFT_ALLREDUCE, .count = 3});
    troupe_close(troupe);
}

static void start_many_times(weft_team *world) {
    int64_t mine = 0;
    int64_t all[3];
    uint64_t counts[3] = {1, 1, 1};
    weft_collective *gather;
    weft_op op = {0};
    assert_ok(weft_collective_prepare(world,
                                      WEFT_ARGS(weft_collective_args, .kind = WEFT_ALLGATHERV,
                                                .in = &mine, .out = all, .type = WEFT_I64,
                                                .out_blocks = {counts, NULL}),
                                      &gather));
    memset(counts, 0xff, sizeof counts);
    for (int64_t round = 0; round < 100; round++) {
        mine = 3 * round + weft_rank(world);
        assert_true(weft_collective_start(gather, &op) >= WEFT_OK);
        if (round == 99)
            weft_collective_free(gather);
        assert_ok(weft_barrier(world, NULL));
        assert_ok(weft_wait(&op));
        assert_memory_equal(all, ((int64_t[]){3 * round, 3 * round + 1, 3 * round + 2}),
                            sizeof all);
    }
}

TEST_EACH(a_persistent_collective_starts_many_times, crew_transports) {
    crew_run(3, start_many_times);
}

TEST(memory_does_not_grow_with_calls_or_their_shapes) {
    if (SANITIZED)
        test_skip("a sanitizer has an allocator of its own");
    struct troupe *troupe = troupe_open(3, 1, NULL);
    size_t before = 0;
    for (uint64_t round = 0; round < 6000; round++) {
        if (round == 1000)
            before = mallinfo2().uordblks;
        troupe_run(troupe, recipe_from(round, 3, 200));
    }
    assert_true(mallinfo2().uordblks < before + 256 * KIB);
    troupe_close(troupe);
}

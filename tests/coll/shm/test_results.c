/* Shared-memory collectives against a serial reference. */
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "coll/shm/site.h"
#include "core/worker.h"

static int variant_size(void) {
    return (int)strtol(test_variant(), NULL, 10);
}

static void every_kind(weft_team *world, uint64_t count) {
    for (weft_collective_kind kind = WEFT_BARRIER; kind <= WEFT_SCAN; kind++)
        for (int in_place = 0; in_place < 2; in_place++)
            sample_run(world,
                       (struct recipe){.kind = kind,
                                       .count = count,
                                       .root = (int)((kind + count) % (uint64_t)weft_size(world)),
                                       .in_place = in_place,
                                       .seed = count + kind});
    assert_in_shared_memory(world);
}

static void all_counts(weft_team *world) {
    every_kind(world, 0);
    every_kind(world, 2);
    every_kind(world, 25);
    every_kind(world, 1025);
    every_kind(world, 150001 / (uint64_t)weft_size(world));
}

/* On a host with few cores, only this reaches the shapes that a large one would choose. */
static void with_a_core_each(weft_team *world) {
    open_engine(world);
    world->shm->oversubscribed = false;
    all_counts(world);
}

static const char *const few[] = {"2", "3", "5"};

TEST_EACH(every_kind_is_right, few) {
    site_run(variant_size(), all_counts);
}

TEST(every_kind_is_right_in_the_shapes_for_many_cores) {
    site_run(4, with_a_core_each);
}

/* Autotuning of each kind, by members that block and members that have several calls in flight. */
static void through_contests(weft_team *world) {
    enum { CALLS = 12, COUNT = 16411 };
    const weft_collective_kind kinds[] = {WEFT_BROADCAST, WEFT_REDUCE,        WEFT_ALLREDUCE,
                                          WEFT_GATHER,    WEFT_SCATTER,       WEFT_ALLGATHER,
                                          WEFT_ALLTOALL,  WEFT_REDUCE_SCATTER};
    open_engine(world);
    world->shm->oversubscribed = false;
    for (size_t kind = 0; kind < COUNT_OF(kinds); kind++) {
        struct sample samples[CALLS];
        weft_op ops[CALLS] = {0};
        for (int at = 0; at < CALLS; at++) {
            sample_make(&samples[at],
                        (struct recipe){.kind = kinds[kind],
                                        .count = COUNT,
                                        .root = at % weft_size(world),
                                        .in_place = at % 3 == 0,
                                        .seed = (uint64_t)at},
                        weft_rank(world), weft_size(world));
            assert_true(weft_collective_with(world, &samples[at].args, &ops[at]) >= WEFT_OK);
            if (weft_rank(world) == 1)
                assert_ok(weft_wait(&ops[at]));
        }
        for (int at = 0; at < CALLS; at++) {
            assert_ok(weft_wait(&ops[at]));
            sample_check(&samples[at]);
        }
    }
    const struct autotune *ours = world->shm->autotunes[COLL_ALLTOALL];
    struct autotune firsts = *ours;
    assert_int_equal(ours->turn, CALLS + 1);
    assert_ok(weft_broadcast(world, &firsts, sizeof firsts, WEFT_U8, 0, NULL));
    assert_memory_equal(ours, &firsts, sizeof firsts);
}

static const char *const autotuned_sizes[] = {"2", "3"};

TEST_EACH(large_calls_are_right_on_both_ways_and_all_members_pick_the_same, autotuned_sizes) {
    site_run(variant_size(), through_contests);
}

static void with_naps(weft_team *world) {
    for (uint64_t seed = 0; seed < 20; seed++) {
        if (random_below(40) == 0)
            sleep_ms(3);
        sample_run(world, recipe_from(test_seed() + seed, weft_size(world), 300));
    }
    assert_in_shared_memory(world);
}

TEST(members_that_are_not_all_connected_sleep_and_go_on) {
    site_run(33, with_naps);
}

static void past_the_cache(weft_team *world) {
    open_engine(world);
    world->shm->oversubscribed = false;
    const weft_collective_kind kinds[] = {WEFT_ALLREDUCE, WEFT_BROADCAST, WEFT_SCAN};
    for (size_t at = 0; at < COUNT_OF(kinds); at++)
        sample_run(world, (struct recipe){.kind = kinds[at], .count = 700001});
    sample_run(world, (struct recipe){.kind = WEFT_ALLTOALL, .count = 240001});
}

TEST(outputs_too_large_for_the_cache_are_right) {
    site_run(3, past_the_cache);
}

static void in_flight(weft_team *world) {
    enum { CALLS = 3 * SLOT_FLAGS };
    struct sample *samples = test_alloc(CALLS * sizeof *samples);
    weft_op *ops = test_alloc(CALLS * sizeof *ops);
    for (uint64_t at = 0; at < CALLS; at++) {
        struct recipe recipe =
            recipe_from(test_seed() + at, weft_size(world), at % 16 ? 40 : 30000);
        sample_make(&samples[at], recipe, weft_rank(world), weft_size(world));
        assert_true(weft_collective_with(world, &samples[at].args, &ops[at]) >= WEFT_OK);
        if (random_below(50) == 0)
            sleep_ms(2);
    }
    for (int at = CALLS; at--;) {
        assert_ok(weft_wait(&ops[at]));
        sample_check(&samples[at]);
    }
}

TEST(many_calls_are_in_flight_from_the_first_on) {
    site_run(4, in_flight);
}

static void repeated(weft_team *world) {
    int me = weft_rank(world);
    int size = weft_size(world);
    int64_t in = 0;
    int64_t out[2];
    weft_collective *kept;
    assert_ok(weft_collective_prepare(world,
                                      WEFT_ARGS(weft_collective_args, .kind = WEFT_ALLREDUCE,
                                                .in = &in, .out = out, .count = 1, .type = WEFT_I64,
                                                .reduction = WEFT_MAX),
                                      &kept));
    for (int64_t turn = 0; turn < 600; turn++) {
        if (random_below(200) == 0)
            sleep_ms(2);
        in = turn + me;
        int64_t *to = turn % 3 == 2 ? &in : &out[turn % 3];
        assert_ok(weft_allreduce(world, &in, to, 1, WEFT_I64, WEFT_SUM, NULL));
        assert_int_equal(*to, turn * size + size * (size - 1) / 2);
        in = turn - me;
        assert_ok(weft_collective_start(kept, NULL));
        assert_int_equal(out[0], turn);
        assert_ok(weft_broadcast(world, &in, 1, WEFT_I64, (int)(turn % size), NULL));
        assert_int_equal(in, turn - turn % size);
    }
    for (int64_t turn = 0; turn < 300; turn++) {
        if (random_below(100) == 0)
            sleep_ms(2);
        weft_op op = {.status = WEFT_ERR_INVALID};
        in = turn + me;
        weft_status posted =
            weft_collective_with(world,
                                 WEFT_ARGS(weft_collective_args, .flags = WEFT_AWAITED,
                                           .kind = WEFT_ALLREDUCE, .in = &in, .out = &out[turn % 2],
                                           .count = 1, .type = WEFT_I64, .reduction = WEFT_MIN),
                                 &op);
        assert_int_equal(posted, op.status);
        assert_ok(weft_wait(&op));
        assert_int_equal(out[turn % 2], turn);
    }
    assert_status(weft_allreduce(world, NULL, out, 1, WEFT_I64, WEFT_SUM, NULL), WEFT_ERR_INVALID);
    weft_collective_free(kept);
}

TEST_EACH(repeated_calls_see_new_data_and_new_buffers, few) {
    site_run(variant_size(), repeated);
}

static void running_ahead(weft_team *world) {
    char data[20000];
    for (uint64_t turn = 0; turn < (uint64_t)4 * SLOT_FLAGS; turn++) {
        size_t size = turn < (uint64_t)2 * SLOT_FLAGS ? 8 : sizeof data;
        if (weft_rank(world) == 0)
            pattern_fill(data, size, turn);
        else if (turn % 100 == (uint64_t)weft_rank(world))
            sleep_ms(10);
        assert_ok(weft_broadcast(world, data, size, WEFT_U8, 0, NULL));
        assert_pattern(data, size, turn);
    }
}

TEST(a_root_that_runs_ahead_overwrites_nothing_and_may_leave) {
    site_run(3, running_ahead);
}

/* ---- The same bits on every path ---- */

static float term(int rank, uint64_t at) {
    uint64_t bits = hash_u64(at * 64 + (uint64_t)rank + test_seed());
    return (float)(int16_t)bits / (float)(1 + (bits >> 16) % 1000);
}

static void check_sums(const float *got, uint64_t first, uint64_t count, int ranks) {
    for (uint64_t at = 0; at < count; at++) {
        float sum = term(0, first + at);
        for (int rank = 1; rank < ranks; rank++)
            sum += term(rank, first + at);
        if (got[at] != sum)
            test_fail("element %lu of %lu is %a, not %a", at, count, got[at], sum);
    }
}

static void sums_in_rank_order(weft_team *world) {
    int me = weft_rank(world);
    int size = weft_size(world);
    for (uint64_t count = 64; count < 40000; count *= 24) {
        float *in = test_alloc(count * sizeof *in);
        float *out = test_alloc(count * sizeof *out);
        for (uint64_t at = 0; at < count; at++)
            in[at] = term(me, at);
        assert_ok(weft_allreduce(world, in, out, count, WEFT_F32, WEFT_SUM, NULL));
        check_sums(out, 0, count, size);
        uint64_t block = count / (uint64_t)size;
        assert_ok(weft_reduce_scatter(world, in, out, block, WEFT_F32, WEFT_SUM, NULL));
        check_sums(out, (uint64_t)me * block, block, size);
        assert_ok(weft_reduce(world, in, out, count, WEFT_F32, WEFT_SUM, 2, NULL));
        check_sums(out, 0, me == 2 ? count : 0, size);
        assert_ok(weft_collective_with(world,
                                       WEFT_ARGS(weft_collective_args, .kind = WEFT_SCAN, .in = in,
                                                 .out = out, .count = count, .type = WEFT_F32,
                                                 .reduction = WEFT_SUM),
                                       NULL));
        check_sums(out, 0, count, me + 1);

        uint16_t *halves = (uint16_t *)in;
        for (uint64_t at = 0; at < count; at++)
            halves[at] = me ? 0x3f80 : 0x4380; /* 1 and 256 */
        assert_ok(weft_allreduce(world, halves, halves, count, WEFT_BF16, WEFT_SUM, NULL));
        for (uint64_t at = 0; at < count; at++)
            assert_int_equal(halves[at], 0x4384); /* 264 */
    }
}

/* One member can get no descriptor while the segment is made and handed out. */
static void open_without_descriptors(weft_team *world, int poor) {
    sample_run(world, (struct recipe){.kind = WEFT_ALLTOALL, .count = 1, .algorithm = "pairwise"});
    ranks_meet_while(make_progress, weft_team_worker(world));
    struct rlimit usual;
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &usual), 0);
    if (weft_rank(world) == poor)
        assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, usual.rlim_max}), 0);
    weft_op ops[CALLS_BEFORE_OPENING + 2] = {0};
    for (size_t at = 0; at < COUNT_OF(ops); at++)
        assert_true(weft_barrier(world, &ops[at]) >= WEFT_OK);
    for (size_t at = 0; at < COUNT_OF(ops); at++)
        assert_ok(weft_wait(&ops[at]));
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &usual), 0);
}

static void on_a_path(weft_team *world) {
    if (strstr(test_variant(), "cannot"))
        open_without_descriptors(world, strstr(test_variant(), "make") ? 0 : 5);
    sums_in_rank_order(world);
    if (strcmp(test_variant(), "shm") == 0)
        assert_in_shared_memory(world);
    else if (strcmp(test_variant(), "tcp") == 0)
        assert_null(world->shm);
    else
        assert_true(world->shm->state == ENGINE_OFF && !world->shm->own);
}

static const char *const paths[] = {"shm", "tcp", "cannot_make", "cannot_map"};

TEST_EACH(sums_have_the_same_bits_on_every_path, paths) {
    if (strcmp(test_variant(), "tcp") == 0)
        setenv("WEFT_TRANSPORTS", "tcp", 1);
    site_run(8, on_a_path);
}

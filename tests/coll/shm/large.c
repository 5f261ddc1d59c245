#include "coll/shm/large.h"

#include "core/worker.h"

/* ---- Counting ---- */

static int own_rank;
static const weft_team *observed;
static uint64_t counted_step;
static int flags_in_step, most_flags;

static struct topology_place made_up_place(struct shm_system *system) {
    (void)system;
    return (struct topology_place){own_rank % 2, own_rank % 4, own_rank % 12};
}

static void count_flag(struct shm_system *system, const void *flag, int member, uint64_t bytes,
                       bool reduced) {
    (void)system, (void)bytes, (void)reduced;
    uint64_t step = ((const struct step_flag *)flag)->sequence;
    if (member < 0)
        return;
    flags_in_step = step == counted_step ? flags_in_step + 1 : 1;
    counted_step = step;
    if (flags_in_step > most_flags)
        most_flags = flags_in_step;
}

void large_observe(weft_team *world) {
    struct shm_system *system = shm_system_new(world->worker);
    assert_non_null(system);
    observed = world;
    own_rank = weft_rank(world);
    system->place = made_up_place;
    system->observe = count_flag;
    assert_ok(shm_engine_use_system(world->worker, system));
}

/* The members that our calls have used. A stalled call asks more, as many as the load makes it. */
static int count_partners(const weft_team *world) {
    int count = 0;
    for (int rank = 0; rank < world->size; rank++) {
        bool used = world->history->sent_to[rank / 64] >> rank % 64 & 1;
        for (int at = 0; at < world->shm->neighbour_count; at++)
            used |= world->shm->neighbours[at].member == rank;
        count += used;
    }
    return count;
}

void large_check_counts(const weft_team *world, int most_peers) {
    assert_true(world == observed);
    assert_in_range(most_flags, 1, SHM_GROUP_MAX - 1);
    assert_in_range(segment_use().mappings, 2, most_peers);
    assert_in_range(count_partners(world), 1, most_peers);
    assert_false(world->shm->fenced);
}

/* ---- Results ---- */

void large_check_kinds(weft_team *world, uint64_t count) {
    uint64_t size = (uint64_t)weft_size(world);
    for (weft_collective_kind kind = WEFT_BARRIER; kind <= WEFT_SCAN; kind++) {
        const struct coll_traits *traits = &coll_traits[kind - 1];
        bool has_blocks = traits->in >= HOLDS_BLOCKS || traits->out >= HOLDS_BLOCKS;
        struct coll_call call = {.kind = kind - 1, .size = sizeof(uint32_t)};
        call.count = has_blocks && count > size ? count / size : count;
        for (int in_place = 0; in_place < 2 && shm_hierarchy_serves(&call, (int)size); in_place++) {
            uint64_t seed = test_seed() + count + 2 * (uint64_t)kind + (uint64_t)in_place;
            uint64_t before = world->shm->read;
            sample_run(world, (struct recipe){.kind = kind,
                                              .count = call.count,
                                              .root = (int)(hash_u64(seed) % size),
                                              .in_place = in_place,
                                              .seed = seed});
            assert_true(world->shm->read > before);
        }
    }
}

static float term(int rank, uint64_t at) {
    uint64_t bits = hash_u64(at * 4096 + (uint64_t)rank + test_seed());
    return (float)(int16_t)bits / (float)(1 + (bits >> 16) % 1000);
}

/* The first few ranks in pairs, and then chains of `radix` neighbours until one is left. */
static float tree_sum(int size, uint64_t at) {
    float sums[RANKS_LIMIT] = {0};
    int radix = shm_order_radix(size);
    int count = recursive_core_size(size, radix);
    int pairs = size - count;
    for (int index = 0; index < count; index++)
        sums[index] =
            index < pairs ? term(2 * index, at) + term(2 * index + 1, at) : term(index + pairs, at);
    for (; count > 1; count = (count + radix - 1) / radix)
        for (int index = 0; index < count; index++)
            sums[index / radix] = index % radix ? sums[index / radix] + sums[index] : sums[index];
    return sums[0];
}

/* Each rank checks other elements, so that together they check many. */
static void check_sums(const weft_team *world, const float *got, uint64_t first, uint64_t count) {
    for (int turn = 0; count && turn < 32; turn++) {
        uint64_t at = turn ? random_below(count) : count - 1;
        float sum = tree_sum(weft_size(world), first + at);
        if (got[at] != sum)
            test_fail("element %lu of %lu is %a, not %a", at, count, got[at], sum);
    }
}

/* An element is a run of ranks, and joining two that are not neighbours spoils it. */
struct run_of_ranks {
    int32_t first, end, spoiled;
};

static void join_runs(void *out, const void *left, const void *right, size_t count, void *user) {
    const struct run_of_ranks *a = left;
    const struct run_of_ranks *b = right;
    (void)user;
    for (size_t at = 0; at < count; at++)
        ((struct run_of_ranks *)out)[at] = (struct run_of_ranks){
            a[at].first, b[at].end, a[at].spoiled || b[at].spoiled || a[at].end != b[at].first};
}

static void check_rank_order(weft_team *world, uint64_t count) {
    struct run_of_ranks *runs = test_alloc(count * sizeof *runs);
    const struct run_of_ranks all = {0, weft_size(world), false};
    for (uint64_t at = 0; at < count; at++)
        runs[at] = (struct run_of_ranks){weft_rank(world), weft_rank(world) + 1, false};
    assert_ok(weft_collective_with(
        world,
        WEFT_ARGS(weft_collective_args, .kind = WEFT_ALLREDUCE, .in = runs, .out = runs,
                  .count = count, .reducer = {.reduce = join_runs, .element_size = sizeof *runs}),
        NULL));
    for (uint64_t at = 0; at < count; at++)
        assert_memory_equal(&runs[at], &all, sizeof all);
}

/* In bfloat16, adding 1 to 2048 changes nothing, so the ones show only if the sum is rounded once.
 */
static void check_halves(weft_team *world, uint64_t count) {
    uint16_t *halves = test_alloc(count * sizeof *halves);
    int me = weft_rank(world);
    for (uint64_t at = 0; at < count; at++)
        halves[at] = me == 0 ? 0x4500 /* 2048 */ : me <= 16 ? 0x3f80 /* 1 */ : 0;
    assert_ok(weft_allreduce(world, halves, halves, count, WEFT_BF16, WEFT_SUM, NULL));
    for (uint64_t at = 0; at < count; at++)
        assert_int_equal(halves[at], 0x4501); /* 2064 */
}

void large_check_order(weft_team *world, uint64_t count) {
    int me = weft_rank(world);
    int size = weft_size(world);
    uint64_t block = count / (uint64_t)size;
    float *in = test_alloc(count * sizeof *in);
    float *out = test_alloc(count * sizeof *out);
    for (uint64_t at = 0; at < count; at++)
        in[at] = term(me, at);
    assert_ok(weft_allreduce(world, in, out, count, WEFT_F32, WEFT_SUM, NULL));
    check_sums(world, out, 0, count);
    assert_ok(weft_reduce_scatter(world, in, out, block, WEFT_F32, WEFT_SUM, NULL));
    check_sums(world, out, (uint64_t)me * block, block);
    assert_ok(weft_reduce(world, in, out, count, WEFT_F32, WEFT_SUM, size - 2, NULL));
    check_sums(world, out, 0, me == size - 2 ? count : 0);
    for (uint64_t at = 0; at < count; at++)
        in[at] = (float)(2 * me + 1);
    assert_ok(weft_allreduce(world, in, in, count, WEFT_F32, WEFT_AVERAGE, NULL));
    assert_true(in[0] == (float)size && in[count - 1] == (float)size);
    check_halves(world, count);
    check_rank_order(world, count);
}

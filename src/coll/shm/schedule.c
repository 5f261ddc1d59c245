/* Turns the block map of a call in a single group into phases and steps. Their number and sizes
 * follow only from what all members know alike. None of them changes a reduction's order. */
#include <stdlib.h>

#include "base/lines.h"
#include "coll/shm/state.h"

/* From this much output, of all members together, stores bypass the cache. It is more on an
 * oversubscribed host, where only a few members write at a time. */
#define CACHED_OUTPUT (8 * MIB)
#define OVERSUBSCRIBED_CACHED_OUTPUT (32 * MIB)
#define LEAST_RING (32 * KIB)

enum { STEPS_IN_RING = 16 /* where they fit */ };

struct shm_task *shm_task_new(struct call *call, int members) {
    enum coll_kind kind = call->spec.call.kind;
    size_t size = members <= SHM_GROUP_MAX ? (size_t)members : 0;
    size_t ranges = 2 * size * SHM_PHASES;
    bool pairwise_counts = kind == COLL_GATHERV || kind == COLL_SCATTERV || kind == COLL_ALLTOALLV;
    size_t counts = pairwise_counts && members == call->team->size ? 2 * size : 0;
    struct shm_task *task = calloc(1, sizeof *task + ranges * sizeof(struct byte_range) +
                                          counts * sizeof(struct count_notice));
    if (!task)
        return NULL;
    task->call = call;
    task->key = NO_REPEAT_KEY;
    task->scratch = task->counts = counts ? (struct count_notice *)(task->ranges + ranges) : NULL;
    list_init(&task->link);
    return task;
}

/* ---- Parts of phases ---- */

/* A phase that moves the blocks of a map as they are. */
static struct shm_phase *add_phase(const struct shm_engine *engine, struct shm_task *task,
                                   const struct block_map *map, const struct reducer *reducer) {
    const struct block_set *sends = &map->sends;
    struct byte_range *ranges =
        task->ranges + 2 * (size_t)engine->ranks.size * (size_t)task->phase_count;
    struct shm_phase *phase = &task->phases[task->phase_count++];
    *phase = (struct shm_phase){.group = engine->groups,
                                .number = (uint8_t)(phase - task->phases),
                                .per_member = sends->per_member,
                                .first = map->receives.first,
                                .end = map->receives.end,
                                .keeps_own = sends->space == map->receives.space,
                                .from = sends->space,
                                .to = map->receives.space,
                                .reducer = reducer,
                                .longest = block_map_longest(map) * sends->size,
                                .sends = ranges,
                                .receives = ranges + engine->ranks.size};
    block_set_ranges(sends, phase->sends);
    block_set_ranges(&map->receives, phase->receives);
    bool only_to_self = sends->first == engine->ranks.me && sends->end == engine->ranks.me + 1;
    if (!sends->end || only_to_self) {
        phase->sends_what = SENDS_NOTHING;
    } else if (sends->per_member) {
        phase->sends_what = SENDS_EACH;
    } else {
        phase->sends_what = SENDS_ONE;
        phase->sends[engine->ranks.me] = phase->sends[sends->first];
    }
    return phase;
}

/* A phase that is a small collective of the engine's own, of `bytes` for each block. */
static struct shm_phase *add_internal_phase(const struct shm_engine *engine, struct shm_task *task,
                                            enum coll_kind kind, uint64_t bytes) {
    struct block_map map;
    block_map_init(&map, &(struct plan_spec){.call = {.kind = kind, .size = 1, .count = bytes},
                                             .ranks = engine->ranks});
    return add_phase(engine, task, &map, NULL);
}

/* Whole elements, and whole cache lines where that can be. */
static uint64_t grain_of(const struct shm_phase *phase) {
    uint64_t element = phase->reducer ? phase->reducer->size : 1;
    return 64 % element ? element : 64;
}

void phase_complete(const struct shm_engine *engine, struct shm_phase *phase) {
    const struct tree_group *group = &phase->group->shape;
    uint64_t bytes = phase->stride * (phase->per_member ? (uint64_t)group->size : 1);
    phase->steps = phase->longest ? divide_up(phase->longest, phase->stride) : 1;
    if (phase->per_member)
        phase->skipped = (uint64_t)group->me * phase->stride;
    /* The user's elements may need more alignment than a flag gives. */
    phase->inlined = bytes <= FLAG_INLINE && !(phase->reducer && phase->reducer->size % 64 == 0);
    phase->ring_bytes =
        phase->inlined || phase->sends_what == SENDS_NOTHING ? 0 : round_up(bytes, 128);
    phase->ring_end = min_u64(max_u64(STEPS_IN_RING * phase->ring_bytes, LEAST_RING), RING_SIZE);
    phase->hears_all = phase->end - phase->first == engine->ranks.size;
    /* Members that take turns on a core push each other's lines out of its cache anyway. */
    phase->claims = lines_want_claims() && !engine->oversubscribed && !phase->inlined &&
                    (group->size == 2 || (phase->per_member && phase->stride >= 64));
    phase->extras = phase->claims || engine->system->observe;
}

/* Roughly how many bytes the phase writes to the output. */
static uint64_t output_of(const struct shm_engine *engine, const struct shm_phase *phase) {
    if (phase->lag)
        return phase->gathers ? phase->longest * (uint64_t)engine->ranks.size : 0;
    uint64_t sources = (uint64_t)(phase->end - phase->first);
    return phase->longest * (phase->reducer ? min_u64(sources, 1) : sources);
}

/* Where one member writes while the others read, pieces are small, so that they start early.
 * Where all do both, or take turns on a core, nobody is idle, and large pieces copy faster. */
static void divide_into_steps(const struct shm_engine *engine, const struct coll_call *call,
                              struct shm_phase *phase) {
    uint64_t pieces = phase->per_member ? (uint64_t)engine->ranks.size : 1;
    uint64_t most = STEP_SIZE / pieces;
    uint64_t grain = grain_of(phase);
    if (!engine->oversubscribed && coll_is_rooted(call->kind))
        most = min_u64(most, PIPELINED_PIECE);
    phase->stride = min_u64(phase->longest, most / grain * grain);
    phase_complete(engine, phase);
    uint64_t fits = engine->oversubscribed ? OVERSUBSCRIBED_CACHED_OUTPUT : CACHED_OUTPUT;
    bool cached = call->in_place || output_of(engine, phase) < fits / (uint64_t)engine->ranks.size;
    phase->stores = cached ? STORES_PLAIN : STORES_NONTEMPORAL;
    phase->lag = min_u64(phase->lag, phase->steps);
    phase->steps += phase->lag;
}

/* ---- Reductions to one result ---- */

/* Each member reduces one slice of the vector and publishes that. */
static void slice_reduction(const struct shm_engine *engine, struct shm_phase *phase) {
    uint64_t total = phase->longest;
    uint64_t grain = grain_of(phase);
    uint64_t slice = divide_up(divide_up(total, (uint64_t)engine->ranks.size), grain) * grain;
    for (int member = 0; member < engine->ranks.size; member++) {
        uint64_t offset = min_u64((uint64_t)member * slice, total);
        phase->sends[member] = (struct byte_range){offset, min_u64(slice, total - offset)};
    }
    phase->receives = phase->sends;
    phase->sends_what = SENDS_EACH;
    phase->per_member = true;
    phase->gathers = phase->end > 0;
    phase->end = engine->ranks.size;
    phase->longest = slice;
    phase->lag = SLICE_LAG;
}

/* In a small call every member that wants the result reads all the inputs. */
static bool is_worth_slicing(const struct shm_engine *engine, const struct shm_phase *phase) {
    uint64_t one_shot = engine->oversubscribed ? OVERSUBSCRIBED_ONE_SHOT : ONE_SHOT;
    return engine->ranks.size > 2 && phase->longest > one_shot / (uint64_t)engine->ranks.size;
}

/* ---- Counts that only pairs of members know ---- */

static void add_count_exchange(const struct shm_engine *engine, struct shm_task *task) {
    struct shm_phase *phase =
        add_internal_phase(engine, task, COLL_ALLTOALL, sizeof(struct count_notice));
    phase->from = phase->to = PLAN_SCRATCH;
    for (int member = 0; member < engine->ranks.size; member++)
        phase->receives[member].offset +=
            (uint64_t)engine->ranks.size * sizeof(struct count_notice);
}

bool shm_task_check_counts(const struct shm_engine *engine, struct shm_task *task) {
    struct shm_phase *phase = &task->phases[1];
    const struct count_notice *theirs = task->counts + engine->ranks.size;
    phase->longest = 0;
    for (int member = 0; member < engine->ranks.size; member++) {
        uint64_t expected = phase->receives[member].bytes;
        if (member != engine->ranks.me && theirs[member].bytes != expected) {
            call_miscounted(task->call, member, theirs[member].bytes, expected);
            return false;
        }
        phase->longest = max_u64(phase->longest, theirs[member].longest);
    }
    divide_into_steps(engine, &task->call->spec.call, phase);
    return true;
}

void shm_task_schedule_vote(const struct shm_engine *engine, struct shm_task *task,
                            const struct reducer *reducer, uint64_t bytes) {
    struct shm_phase *phase = add_internal_phase(engine, task, COLL_ALLREDUCE, bytes);
    task->phase_count--;
    phase->from = phase->to = PLAN_SCRATCH;
    phase->reducer = reducer;
    divide_into_steps(engine, &task->call->spec.call, phase);
}

void shm_task_schedule(const struct shm_engine *engine, struct shm_task *task,
                       const struct coll_call *call, const struct block_map *map) {
    task->phase_count = 0;
    if (task->counts)
        add_count_exchange(engine, task);
    struct shm_phase *phase = add_phase(engine, task, map, call->reducer);
    if ((call->kind == COLL_REDUCE || call->kind == COLL_ALLREDUCE) &&
        is_worth_slicing(engine, phase))
        slice_reduction(engine, phase);
    for (int member = 0; task->counts && member < engine->ranks.size; member++)
        task->counts[member] = (struct count_notice){phase->sends[member].bytes, phase->longest};
    for (int index = 0; index < task->phase_count; index++)
        divide_into_steps(engine, call, &task->phases[index]);
}

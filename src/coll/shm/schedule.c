/* From a call to its stages: who sends what, who reads whom, and in pieces of what size. Sizes and
 * shapes follow only from what all members know alike. None of them changes a reduction's order. */
#include <stdlib.h>

#include "base/lines.h"
#include "coll/shm/state.h"
#include "core/worker.h"

#define PIPELINED_PIECE (32 * KIB)
#define ONE_SHOT (16 * KIB) /* the most that a member reads to reduce a whole vector */
#define OVERSUBSCRIBED_ONE_SHOT                                                                    \
    (64 * KIB)                  /* there, a second round costs a turn of every member              \
                                 */
#define CACHED_OUTPUT (8 * MIB) /* of all members together */

enum {
    FLAT = 16, /* up to so many members all read each other */
    GROUP = 8  /* beyond that, one in so many reads all, and the rest read that one */
};

struct job *node_job_new(struct call *call) {
    enum coll_kind kind = call->spec.call.kind;
    size_t size = (size_t)call->spec.ranks.size;
    size_t ranges = 2 * size * NODE_STAGES;
    size_t tallies =
        kind == COLL_GATHERV || kind == COLL_SCATTERV || kind == COLL_ALLTOALLV ? 2 * size : 0;
    struct job *job = calloc(1, sizeof *job + ranges * sizeof(struct byte_range) +
                                    tallies * sizeof(struct tally));
    if (!job)
        return NULL;
    job->call = call;
    job->key = JOB_NO_KEY;
    job->scratch = job->tallies = tallies ? (struct tally *)(job->ranges + ranges) : NULL;
    list_init(&job->link);
    return job;
}

/* ---- Parts of stages ---- */

/* A stage that moves the blocks of a map as they are. */
static struct stage *add_stage(const struct node *node, struct job *job,
                               const struct block_map *map, const struct reducer *reducer) {
    const struct block_set *sends = &map->sends;
    struct byte_range *ranges = job->ranges + 2 * (size_t)node->size * (size_t)job->stage_count;
    struct stage *stage = &job->stages[job->stage_count++];
    *stage = (struct stage){.number = (uint32_t)(stage - job->stages),
                            .addressed = sends->per_member,
                            .first = map->receives.first,
                            .end = map->receives.end,
                            .keeps_own = sends->space == map->receives.space,
                            .from = sends->space,
                            .to = map->receives.space,
                            .reducer = reducer,
                            .longest = block_map_longest(map) * sends->size,
                            .sends = ranges,
                            .takes = ranges + node->size};
    block_set_ranges(sends, stage->sends);
    block_set_ranges(&map->receives, stage->takes);
    bool only_to_self = sends->first == node->me && sends->end == node->me + 1;
    if (!sends->end || only_to_self) {
        stage->sends_what = SENDS_NOTHING;
    } else if (sends->per_member) {
        stage->sends_what = SENDS_EACH;
    } else {
        stage->sends_what = SENDS_ONE;
        stage->sends[node->me] = stage->sends[sends->first];
    }
    return stage;
}

/* A stage that is a small collective of the engine's own, of `bytes` for each block. */
static struct stage *add_internal_stage(const struct node *node, struct job *job,
                                        enum coll_kind kind, int root, uint64_t bytes) {
    struct block_map map;
    block_map_init(
        &map, &(struct plan_spec){.call = {.kind = kind, .root = root, .size = 1, .count = bytes},
                                  .ranks = job->call->spec.ranks});
    return add_stage(node, job, &map, NULL);
}

static uint64_t divide_up(uint64_t bytes, uint64_t parts) {
    return (bytes + parts - 1) / parts;
}

/* Whole elements, and whole cache lines where that can be. */
static uint64_t grain_of(const struct stage *stage) {
    uint64_t element = stage->reducer ? stage->reducer->size : 1;
    return 64 % element ? element : 64;
}

/* In bytes, or nearly so. */
static uint64_t output_of(const struct node *node, const struct stage *stage) {
    if (stage->lag)
        return stage->gathers ? stage->longest * (uint64_t)node->size : 0;
    uint64_t sources = (uint64_t)(stage->end - stage->first);
    return stage->longest * (stage->reducer ? min_u64(sources, 1) : sources);
}

/* Where one member writes while the others read, pieces are small, so that they start early.
 * Where all do both, or take turns on a core, nobody is idle, and large pieces copy faster. */
static void cut(const struct node *node, const struct coll_call *call, struct stage *stage) {
    uint64_t pieces = stage->addressed ? (uint64_t)node->size : 1;
    uint64_t most = node->round_size / pieces;
    uint64_t grain = grain_of(stage);
    if (!node->oversubscribed && coll_is_rooted(call->kind))
        most = min_u64(most, PIPELINED_PIECE);
    stage->stride = min_u64(stage->longest, most / grain * grain);
    stage->rounds = stage->longest ? divide_up(stage->longest, stage->stride) : 1;
    /* The user's elements may need more alignment than a post gives. */
    stage->inlined = stage->stride * pieces <= POST_INLINE &&
                     !(stage->reducer && stage->reducer->size % 64 == 0);
    stage->claims = lines_want_claims() && !stage->inlined &&
                    (node->size == 2 || (stage->addressed && stage->stride >= 64));
    stage->streams =
        !call->in_place && output_of(node, stage) >= CACHED_OUTPUT / (uint64_t)node->size;
    stage->lag = min_u64(stage->lag, stage->rounds);
    stage->rounds += stage->lag;
}

/* ---- Reductions to one result, and barriers ---- */

/* Each member reduces one slice of the vector and publishes that. */
static void stage_slices(const struct node *node, struct stage *stage) {
    uint64_t total = stage->longest;
    uint64_t grain = grain_of(stage);
    uint64_t slice = divide_up(divide_up(total, (uint64_t)node->size), grain) * grain;
    for (int member = 0; member < node->size; member++) {
        uint64_t offset = min_u64((uint64_t)member * slice, total);
        stage->sends[member] = (struct byte_range){offset, min_u64(slice, total - offset)};
    }
    stage->takes = stage->sends;
    stage->sends_what = SENDS_EACH;
    stage->addressed = true;
    stage->gathers = stage->end > 0;
    stage->end = node->size;
    stage->longest = slice;
    stage->lag = NODE_LAG;
}

/* In a small call every member that wants the result reads all the inputs. That does not scale, so
 * a large vector is sliced, and in a large team only leaders read all and the rest read them. */
static void spread_reduction(const struct node *node, struct job *job, struct stage *stage) {
    uint64_t one_shot = node->oversubscribed ? OVERSUBSCRIBED_ONE_SHOT : ONE_SHOT;
    if (node->size > 2 && stage->longest > one_shot / (uint64_t)node->size) {
        stage_slices(node, stage);
    } else if (node->size > FLAT && job->call->spec.call.kind != COLL_REDUCE) {
        int leader = node->me - node->me % GROUP;
        if (node->me != leader)
            stage->end = 0;
        add_internal_stage(node, job, COLL_BROADCAST, leader, stage->longest);
    }
}

/* ---- Counts that only pairs of members know ---- */

static void stage_tallies(const struct node *node, struct job *job) {
    struct stage *stage = add_internal_stage(node, job, COLL_ALLTOALL, 0, sizeof(struct tally));
    stage->from = stage->to = PLAN_SCRATCH;
    for (int member = 0; member < node->size; member++)
        stage->takes[member].offset += (uint64_t)node->size * sizeof(struct tally);
}

bool job_check_tallies(const struct node *node, struct job *job) {
    struct stage *stage = &job->stages[1];
    const struct tally *theirs = job->tallies + node->size;
    stage->longest = 0;
    for (int member = 0; member < node->size; member++) {
        uint64_t expected = stage->takes[member].bytes;
        if (member != node->me && theirs[member].bytes != expected) {
            call_miscounted(job->call, member, theirs[member].bytes, expected);
            return false;
        }
        stage->longest = max_u64(stage->longest, theirs[member].longest);
    }
    cut(node, &job->call->spec.call, stage);
    return true;
}

void job_stage_vote(const struct node *node, struct job *job, const struct reducer *reducer,
                    uint64_t bytes) {
    struct stage *stage = add_internal_stage(node, job, COLL_ALLREDUCE, 0, bytes);
    job->stage_count--;
    stage->from = stage->to = PLAN_SCRATCH;
    stage->reducer = reducer;
    cut(node, &job->call->spec.call, stage);
}

void job_stage(const struct node *node, struct job *job) {
    const struct coll_call *call = &job->call->spec.call;
    if (job->tallies)
        stage_tallies(node, job);
    struct stage *stage = add_stage(node, job, &job->call->map, call->reducer);
    if (call->kind == COLL_BARRIER || call->kind == COLL_REDUCE || call->kind == COLL_ALLREDUCE)
        spread_reduction(node, job, stage);
    for (int member = 0; job->tallies && member < node->size; member++)
        job->tallies[member] = (struct tally){stage->sends[member].bytes, stage->longest};
    for (int index = 0; index < job->stage_count; index++)
        cut(node, call, &job->stages[index]);
    const weft_collective_args *shape = &job->call->shape;
    if (job->stage_count == 1 && stage->rounds == 1 && !shape->flags && !shape->reducer.reduce &&
        !job->call->lists && !node->team->worker->tracer)
        job->key = node_key(shape->kind, shape->type, shape->reduction, shape->root);
}

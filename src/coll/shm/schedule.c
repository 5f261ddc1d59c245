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
    size_t extents = 2 * size * NODE_STAGES;
    size_t tallies =
        kind == COLL_GATHERV || kind == COLL_SCATTERV || kind == COLL_ALLTOALLV ? 2 * size : 0;
    struct job *job =
        calloc(1, sizeof *job + extents * sizeof(struct extent) + tallies * sizeof(struct tally));
    if (!job)
        return NULL;
    job->call = call;
    job->key = JOB_NO_KEY;
    job->scratch = job->tallies = tallies ? (struct tally *)(job->extents + extents) : NULL;
    list_init(&job->link);
    return job;
}

/* ---- Parts of stages ---- */

/* It sends nothing and reads everyone. */
static struct stage *add_stage(const struct node *node, struct job *job) {
    const struct coll_call *call = &job->call->spec.call;
    struct extent *extents = job->extents + 2 * (size_t)node->size * (size_t)job->stage_count;
    struct stage *stage = &job->stages[job->stage_count++];
    *stage = (struct stage){.number = (uint32_t)(stage - job->stages),
                            .end = node->size,
                            .from = call->in_place ? PLAN_OUT : PLAN_IN,
                            .to = PLAN_OUT,
                            .reducer = call->reducer,
                            .longest = call->count * call->size,
                            .sends = extents,
                            .takes = extents + node->size};
    return stage;
}

static void read_only(struct stage *stage, int member) {
    stage->first = member;
    stage->end = member + 1;
}

static void read_nobody(struct stage *stage) {
    stage->first = stage->end = 0;
}

/* One buffer's blocks. Returns the longest. */
static uint64_t lay_out(const struct node *node, const struct coll_call *call,
                        const struct coll_blocks *list, struct extent *extents) {
    uint64_t next = 0;
    uint64_t longest = 0;
    for (int member = 0; member < node->size; member++) {
        uint64_t bytes = (list->counts ? list->counts[member] : call->count) * call->size;
        uint64_t offset = list->displacements ? list->displacements[member] * call->size : next;
        extents[member] = (struct extent){offset, bytes};
        next += bytes;
        longest = max_u64(longest, bytes);
    }
    return longest;
}

static void send_whole(const struct node *node, struct stage *stage) {
    stage->sends_what = SENDS_ONE;
    stage->sends[node->me].bytes = stage->longest;
}

static uint64_t divide_up(uint64_t bytes, uint64_t parts) {
    return (bytes + parts - 1) / parts;
}

/* Whole elements, and whole cache lines where that can be. */
static uint64_t grain_of(const struct stage *stage) {
    uint64_t element = stage->reducer ? stage->reducer->size : 1;
    return 64 % element ? element : 64;
}

static bool is_rooted(enum coll_kind kind) {
    return kind != COLL_BARRIER && kind != COLL_ALLREDUCE && kind <= COLL_SCATTERV;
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
    if (!node->oversubscribed && is_rooted(call->kind))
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

/* ---- Stages, by kind ---- */

static void stage_broadcast(const struct node *node, struct stage *stage, int root) {
    stage->from = PLAN_OUT;
    stage->reducer = NULL;
    if (node->me == root) {
        send_whole(node, stage);
        read_nobody(stage);
    } else {
        read_only(stage, root);
        stage->takes[root].bytes = stage->longest;
    }
}

/* Each member reduces one slice of the vector and publishes that. */
static void stage_slices(const struct node *node, struct stage *stage, bool gathers) {
    uint64_t total = stage->longest;
    uint64_t grain = grain_of(stage);
    uint64_t slice = divide_up(divide_up(total, (uint64_t)node->size), grain) * grain;
    for (int member = 0; member < node->size; member++) {
        uint64_t offset = min_u64((uint64_t)member * slice, total);
        stage->sends[member] = (struct extent){offset, min_u64(slice, total - offset)};
    }
    stage->takes = stage->sends;
    stage->sends_what = SENDS_EACH;
    stage->addressed = true;
    stage->gathers = gathers;
    stage->longest = slice;
    stage->lag = NODE_LAG;
}

static void stage_reduction(const struct node *node, struct job *job, struct stage *stage) {
    const struct coll_call *call = &job->call->spec.call;
    bool rooted = is_rooted(call->kind);
    bool wants = !rooted || node->me == call->root;
    if (node->size > 2 && call->kind != COLL_SCAN &&
        stage->longest >
            (node->oversubscribed ? OVERSUBSCRIBED_ONE_SHOT : ONE_SHOT) / (uint64_t)node->size) {
        stage_slices(node, stage, wants);
        return;
    }
    send_whole(node, stage);
    stage->takes[node->me].bytes = stage->longest;
    if (call->kind == COLL_SCAN) {
        stage->end = node->me + 1;
    } else if (!wants) {
        read_nobody(stage);
    } else if (rooted) {
        stage->sends_what = SENDS_NOTHING;
    } else if (node->size > FLAT) {
        int leader = node->me - node->me % GROUP;
        if (node->me != leader)
            read_nobody(stage);
        stage_broadcast(node, add_stage(node, job), leader);
    }
}

static void stage_gather(const struct node *node, const struct coll_call *call,
                         struct stage *stage) {
    bool rooted = is_rooted(call->kind);
    if (rooted && node->me != call->root) {
        stage->from = PLAN_IN;
        send_whole(node, stage);
        read_nobody(stage);
        return;
    }
    stage->longest = lay_out(node, call, &call->out_blocks, stage->takes);
    stage->sends_what = rooted ? SENDS_NOTHING : SENDS_ONE;
    stage->sends[node->me] = stage->takes[node->me];
    stage->keeps_own = call->in_place;
    if (!call->in_place)
        stage->sends[node->me].offset = 0;
}

static void stage_scatter(const struct node *node, const struct coll_call *call,
                          struct stage *stage) {
    stage->from = PLAN_IN;
    stage->addressed = true;
    read_only(stage, call->root);
    stage->takes[call->root].bytes = stage->longest;
    if (node->me != call->root)
        return;
    stage->sends_what = SENDS_EACH;
    stage->longest = lay_out(node, call, &call->in_blocks, stage->sends);
    stage->takes[node->me].bytes = stage->sends[node->me].bytes;
    stage->keeps_own = call->in_place;
}

static void stage_exchange(const struct node *node, const struct coll_call *call,
                           struct stage *stage) {
    bool by_out = call->in_place && !call->reducer;
    stage->sends_what = SENDS_EACH;
    stage->addressed = true;
    stage->keeps_own = call->in_place;
    stage->longest =
        lay_out(node, call, by_out ? &call->out_blocks : &call->in_blocks, stage->sends);
    if (!call->reducer) {
        lay_out(node, call, &call->out_blocks, stage->takes);
        return;
    }
    stage->takes[node->me] = stage->sends[node->me];
    if (!call->in_place)
        stage->takes[node->me].offset = 0;
}

/* ---- Counts that only pairs of members know ---- */

static void stage_tallies(const struct node *node, struct stage *stage) {
    uint64_t size = (uint64_t)node->size;
    for (uint64_t member = 0; member < size; member++) {
        stage->sends[member] = (struct extent){member * sizeof(struct tally), sizeof(struct tally)};
        stage->takes[member] = stage->sends[member];
        stage->takes[member].offset += size * sizeof(struct tally);
    }
    stage->sends_what = SENDS_EACH;
    stage->addressed = true;
    stage->from = stage->to = PLAN_SCRATCH;
    stage->longest = sizeof(struct tally);
}

static void write_tallies(const struct node *node, struct job *job, const struct stage *stage) {
    for (int member = 0; member < node->size; member++) {
        uint64_t bytes = stage->sends_what == SENDS_EACH ? stage->sends[member].bytes : 0;
        if (stage->sends_what == SENDS_ONE && member == job->call->spec.call.root)
            bytes = stage->sends[node->me].bytes;
        job->tallies[member] = (struct tally){bytes, stage->longest};
    }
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
    struct stage *stage = add_stage(node, job);
    job->stage_count--;
    stage->from = stage->to = PLAN_SCRATCH;
    stage->reducer = reducer;
    stage->longest = stage->takes[node->me].bytes = bytes;
    send_whole(node, stage);
    cut(node, &job->call->spec.call, stage);
}

void job_stage(const struct node *node, struct job *job) {
    const struct coll_call *call = &job->call->spec.call;
    if (job->tallies)
        stage_tallies(node, add_stage(node, job));
    struct stage *stage = add_stage(node, job);
    switch (call->kind) {
    case COLL_FANOUT:
    case COLL_BROADCAST:
        stage_broadcast(node, stage, call->root);
        break;
    case COLL_GATHER:
    case COLL_GATHERV:
    case COLL_ALLGATHER:
    case COLL_ALLGATHERV:
        stage_gather(node, call, stage);
        break;
    case COLL_SCATTER:
    case COLL_SCATTERV:
        stage_scatter(node, call, stage);
        break;
    case COLL_ALLTOALL:
    case COLL_ALLTOALLV:
    case COLL_REDUCE_SCATTER:
    case COLL_REDUCE_SCATTERV:
        stage_exchange(node, call, stage);
        break;
    default:
        stage_reduction(node, job, stage);
    }
    if (job->tallies)
        write_tallies(node, job, stage);
    for (int index = 0; index < job->stage_count; index++)
        cut(node, call, &job->stages[index]);
    const weft_collective_args *shape = &job->call->shape;
    if (job->stage_count == 1 && stage->rounds == 1 && !shape->flags && !shape->reducer.reduce &&
        !job->call->lists && !node->team->worker->tracer)
        job->key = node_key(shape->kind, shape->type, shape->reduction, shape->root);
}

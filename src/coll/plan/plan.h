/* Plans: what one rank does in one collective, as a pure function of its rank, the members, their
 * placement and the call. Nothing here touches a worker or a clock.
 *
 * A call is cut into fragments, each with a plan of its own, so that neither a plan nor its scratch
 * grows with the count. Fragments share no bytes. Fragment f runs in pipeline f % PLAN_PIPELINES. A
 * pipeline runs its fragments one after another, and the pipelines run side by side, each with its
 * own scratch.
 *
 * A step may start when the steps that it waits for have ended. A send pairs with the peer's
 * receive of the same tag, which includes the pipeline. A later fragment of the pipeline uses the
 * same tags again, and relies on messages matching in the order sent. Plans do not deadlock even if
 * a send ends only when it is matched. Empty calls exchange their (empty) messages too, and in the
 * kinds without a root, scan aside, no rank ends before it has heard, through others, from all. */
#pragma once

#include <sched.h>

#include "mem/reduce.h"

enum coll_kind {
    COLL_BARRIER,
    COLL_FANIN,
    COLL_FANOUT,
    COLL_BROADCAST,
    COLL_REDUCE,
    COLL_ALLREDUCE,
    COLL_GATHER,
    COLL_GATHERV,
    COLL_SCATTER,
    COLL_SCATTERV,
    COLL_ALLGATHER,
    COLL_ALLGATHERV,
    COLL_ALLTOALL,
    COLL_ALLTOALLV,
    COLL_REDUCE_SCATTER,
    COLL_REDUCE_SCATTERV,
    COLL_SCAN, /* inclusive */
    COLL_KINDS
};

/* Such as "reduce_scatter". */
const char *coll_kind_name(enum coll_kind kind);

/* One block for each member, in elements. Without displacements the blocks are packed in order. */
struct coll_blocks {
    const uint64_t *counts, *displacements;
};

/* A call whose arguments were checked, without its buffers. Broadcast uses only `out`.
 *
 *   kind             count           in_blocks   out_blocks   in place, the input is
 *   (all)reduce,scan all                                      out (reduce: at the root only)
 *   (all)gather      of each member                           its own block of out (root only)
 *   gatherv          own, not root's             at the root  the same
 *   allgatherv                                   yes          the same
 *   scatter          of each member                           in; the root's block stays there
 *   scatterv         own, not root's at the root              the same
 *   alltoall         of each pair                             out
 *   alltoallv                        yes         yes          out, laid out by out_blocks
 *   reduce_scatter   of each member                           out; the result is in its own block
 *   reduce_scatterv                  yes                      the same
 *
 * In place, a plan never names the other buffer. A member that is not the root ignores `in_place`,
 * except in reduce, where it then reads `out` and leaves it unchanged. */
struct coll_call {
    enum coll_kind kind;
    bool in_place;
    int root;      /* an index among the members */
    uint32_t size; /* of an element in bytes: reducer->size where there is one; 0 without data */
    uint64_t count;
    struct coll_blocks in_blocks, out_blocks;
    const struct reducer *reducer; /* NULL in the kinds that do not reduce */
};

/* ---- Who takes part, and where they are ---- */

/* A team's ranks in groups, which are numbered in the order of their lowest ranks. */
struct grouping {
    int count;
    int largest;      /* the size of the largest */
    bool even;        /* all are of one size */
    bool in_order;    /* each is a run of ranks, so `members` counts up from 0 */
    int32_t *of;      /* by rank: its group */
    int32_t *members; /* the ranks, group after group, each in rising order */
    int32_t *start;   /* by group, and one more: where it begins in `members` */
};

/* Member i is the team's rank `first + i * stride`, looked up in `map` if there is one. A whole
 * team is {size, rank, 0, 1, NULL}, and an active set has another start and stride. */
struct ranks {
    int size, me; /* `me` is an index */
    int first, stride;
    const int32_t *map;
};

static inline int ranks_at(const struct ranks *ranks, int index) {
    int at = ranks->first + index * ranks->stride;
    return ranks->map ? ranks->map[at] : at;
}

/* The same on all members of a team. Packages depend on how ranks are bound, so they never shape a
 * reduction whose order matters. */
struct placement {
    struct grouping hosts, packages;
};

/* Ranks with equal `hosts[rank]` share a host. `packages` may be NULL, or holds what
 * topology_own_package() gave each rank. It takes at most 24 bytes a member. */
weft_status placement_init(struct placement *placement, int size, const uint64_t *hosts,
                           const int32_t *packages);
void placement_free(struct placement *placement);

/* How many members take part in the rounds of ALGO_RECURSIVE: a power of the radix times one
 * smaller factor. Each of the others is first paired with one of those. */
static inline int recursive_core_size(int members, int radix) {
    int core = 1;
    while (core <= members / radix)
        core *= radix;
    return members / core * core;
}

/* Up to so many members of a host all read each other in the shared-memory engine. More form trees
 * of such groups. */
enum { SHM_GROUP_MAX = 16 };

/* The shared-memory engine reduces the operands of so many members in the order of ALGO_RECURSIVE
 * and ALGO_SCATTER_REDUCE with this radix. Up to 16 members that is a chain in rank order. Above,
 * it is the radix that leaves the fewest pairs, since a pair handles a whole vector. Of equal ones,
 * powers of two go first: caches are mostly shared by so many cores. */
static inline int shm_order_radix(int members) {
    static const int radixes[] = {16, 8, 12, 14, 10, 15, 13, 11, 9};
    int best = radixes[0];
    if (members <= best)
        return members < 2 ? 2 : members;
    for (size_t at = 1; at < COUNT_OF(radixes); at++)
        if (recursive_core_size(members, radixes[at]) > recursive_core_size(members, best))
            best = radixes[at];
    return best;
}

/* ---- Algorithms ---- */

enum algorithm {
    ALGO_LINEAR,
    ALGO_KNOMIAL,
    ALGO_RECURSIVE,
    ALGO_SCATTER_REDUCE,
    ALGO_RING,
    ALGO_DOUBLE_TREE,
    ALGO_SCATTER_ALLGATHER,
    ALGO_BRUCK,
    ALGO_PAIRWISE,
    ALGO_NEIGHBOUR,
    ALGO_ONE_SIDED,
    ALGO_HYBRID,
    ALGO_LEADERS,
    ALGO_MULTI_LEADER, /* its public name is "rails" */
    ALGO_LEVELS,
    ALGO_COUNT
};

struct plan_choice {
    enum algorithm algorithm;
    int radix;         /* 2 to PLAN_RADIX_MAX; 0 for the algorithm's default */
    uint64_t fragment; /* in bytes; 0 for the default */
    int slices; /* of ALGO_LEVELS: at most so many, up to PLAN_SLICES_MAX; 0 for the default */
};

/* All that a plan depends on. */
struct plan_spec {
    struct coll_call call;
    struct ranks ranks;
    const struct placement *placement; /* NULL for a subset, or when it is not known */
    struct plan_choice choice;         /* from select_plan() */
    /* Stages are PLAN_STAGE steps, not messages. The members of a host agree on this, and hosts may
     * differ: it changes neither the messages between them nor any bit of the result. */
    bool staged;
};

/* ---- Plans ---- */

enum {
    PLAN_PIPELINES = 4,
    PLAN_RADIX_MAX = 64,
    PLAN_SLICES_MAX = 1024,
    PLAN_TAG_BITS = 24,
    PLAN_SCRATCH_ALIGN = 64
};

#define PLAN_TAG_UNUSED ((1U << PLAN_TAG_BITS) - 1) /* no step has this tag */

enum plan_space { PLAN_IN, PLAN_OUT, PLAN_SCRATCH, PLAN_SPACES };

struct plan_ref {
    uint64_t offset; /* in bytes */
    enum plan_space space;
};

enum plan_step_kind {
    /* The executor's. A receive of any other length than its own means that counts differ. */
    PLAN_SEND,    /* `length` bytes at `a`, to `peer` */
    PLAN_RECEIVE, /* `length` bytes into `to`, from `peer` */
    PLAN_GET,     /* `length` bytes into `to`, from offset `value` of `peer`'s key, found at `a` */
    PLAN_EXPOSE,  /* let peers read `length` bytes at `a` until the plan ends; 8-byte key to `to` */
    PLAN_STAGE,   /* plan->stages[value], with its input at `a` and its output at `to` */
    /* Those of plan_step_run(). */
    PLAN_COPY,    /* `length` bytes from `a`; an empty one only joins dependencies */
    PLAN_STRIDED, /* `value` such copies, each `strides` on from the last */
    PLAN_REDUCE,  /* `length` wide elements: to = a op b */
    PLAN_WIDEN,   /* `length` elements from `a` */
    PLAN_FINISH,  /* `length` elements from `a`, which sum up `value` members */
    PLAN_STAMP,   /* the 8 bytes of `value` into `to`, and zeros up to `length` */
    PLAN_EXPECT   /* the 8 bytes at `a` are `value`, or else `peer` gave another count */
};

struct plan_step {
    enum plan_step_kind kind;
    int32_t peer; /* a rank of the team, not an index; never the rank itself */
    uint32_t tag;
    uint32_t waits; /* for how many steps, all of them earlier ones */
    /* Those that wait for this one are plan->next[next_first] and on, in rising order. */
    uint32_t next_first, next_count;
    uint64_t length, value;
    struct plan_ref to, a;
    union {
        struct plan_ref b;
        struct {
            int64_t to, a;
        } strides;
    };
};

/* A collective among the members of one host, for the shared-memory engine. They all have the same
 * stages, and run them one at a time: see plan_stage_passes_turn(). Above SHM_GROUP_MAX members,
 * no stage is an alltoall, and none that reduces has displacements. */
struct plan_stage {
    struct plan_spec spec;  /* its lists and its reducer are those below */
    struct reducer reducer; /* of wide elements, which it neither widens nor finishes */
    uint64_t lists[];
};

/* Running a plan does not change it, so many calls may share one. Only its stages point outside it,
 * to the placement. */
struct plan {
    struct plan_step *steps;
    uint32_t *next;
    struct plan_stage **stages; /* each waits for the one before */
    uint32_t step_count, next_count, stage_count;
    uint64_t scratch; /* bytes, to be aligned to PLAN_SCRATCH_ALIGN */
};

/* The bytes of the vector or of one block, as far as all members know them: the mean block of
 * allgatherv and reduce-scatterv, and 0 in the other kinds with lists. */
uint64_t plan_call_bytes(const struct plan_spec *spec);
/* 1 or more. Members may differ, in alltoallv. */
uint64_t plan_fragments(const struct plan_spec *spec);
/* Fails only for lack of memory, and then leaves nothing to free. */
weft_status plan_build(struct plan *plan, const struct plan_spec *spec, uint64_t fragment);
/* The memory that it takes, without its scratch. */
uint64_t plan_bytes(const struct plan *plan);
/* Harmless on a zeroed plan, and leaves one. */
void plan_free(struct plan *plan);

/* The pipelines take turns at running stages, in a circle from pipeline 0, which gives every member
 * of a host the same order. A turn ends with the first stage of a fragment, or with the pipeline.
 * So while some fragments cross the network, the host takes in the next and hands out the last.
 * Either all of a call's plans have stages, or none has. */
static inline bool plan_stage_passes_turn(const struct plan_step *stage) {
    return stage->value == 0;
}

/* A base may be NULL, with addresses as displacements. */
static inline void *plan_address(void *const bases[PLAN_SPACES], struct plan_ref ref) {
    return (void *)((uintptr_t)bases[ref.space] + ref.offset);
}

/* Does a step from PLAN_COPY on. False only for a PLAN_EXPECT that does not hold. */
bool plan_step_run(const struct plan_step *step, void *const bases[PLAN_SPACES],
                   const struct reducer *reducer);

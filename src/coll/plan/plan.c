/* Which algorithm serves which collective, how each cuts a call into fragments, and the steps that
 * need no peer. */
#include <stdlib.h>
#include <string.h>

#include "base/copy.h"
#include "coll/plan/algo.h"
#include "coll/plan/select.h"

static const char *const kind_names[COLL_KINDS] = {
    "barrier",  "fanin",     "fanout",         "broadcast",       "reduce",    "allreduce",
    "gather",   "gatherv",   "scatter",        "scatterv",        "allgather", "allgatherv",
    "alltoall", "alltoallv", "reduce_scatter", "reduce_scatterv", "scan",
};

static const char *const algorithm_names[ALGO_COUNT] = {
    "linear",
    "knomial",
    "recursive",
    "scatter_reduce",
    "ring",
    "double_tree",
    "scatter_allgather",
    "bruck",
    "pairwise",
    "neighbour",
    "one_sided",
    "hybrid",
    "leaders",
    "rails",
    "levels",
};

const char *coll_kind_name(enum coll_kind kind) {
    return (unsigned)kind < COLL_KINDS ? kind_names[kind] : "unknown";
}

const char *algorithm_name(enum algorithm algorithm) {
    return (unsigned)algorithm < ALGO_COUNT ? algorithm_names[algorithm] : "unknown";
}

/* ---- Methods ---- */

/* What the size of a fragment measures. */
enum cut {
    CUT_NEVER,  /* there is no scratch and nothing to overlap */
    CUT_WHOLE,  /* the vector, or each block */
    CUT_SHARED, /* all the blocks together, since they pass through scratch */
    CUT_PARTS   /* each rank's part of the vector */
};

struct method {
    void (*list)(struct builder *b);
    enum cut cut;
    int radix;         /* the default, or 0 for levels_recursive_radix() */
    uint64_t fragment; /* the default */
};

/* Kinds that share their methods. Those without data are the others with a count of zero. */
static enum coll_kind family_of(enum coll_kind kind) {
    switch (kind) {
    case COLL_FANIN:
        return COLL_REDUCE;
    case COLL_FANOUT:
        return COLL_BROADCAST;
    case COLL_ALLGATHERV:
        return COLL_ALLGATHER;
    case COLL_REDUCE_SCATTERV:
        return COLL_REDUCE_SCATTER;
    default:
        return kind;
    }
}

// clang-format off
static const struct method methods[COLL_KINDS][ALGO_COUNT] = {
    [COLL_BARRIER] = {
        [ALGO_KNOMIAL]           = {allreduce_knomial,           CUT_NEVER,   4, 0},
        [ALGO_RECURSIVE]         = {allreduce_recursive,         CUT_NEVER,   2, 0},
        [ALGO_BRUCK]             = {barrier_bruck,               CUT_NEVER,   2, 0},
        [ALGO_LEADERS]           = {allreduce_leaders,           CUT_NEVER,   4, 0},
        [ALGO_LEVELS]            = {allreduce_levels,            CUT_NEVER,   0, 0},
    },
    [COLL_BROADCAST] = {
        [ALGO_KNOMIAL]           = {broadcast_knomial,           CUT_WHOLE,   4, 512 * KIB},
        [ALGO_RING]              = {broadcast_ring,              CUT_WHOLE,   2, 256 * KIB},
        [ALGO_DOUBLE_TREE]       = {broadcast_double_tree,       CUT_WHOLE,   2, 256 * KIB},
        [ALGO_SCATTER_ALLGATHER] = {broadcast_scatter_allgather, CUT_PARTS,   2, 512 * KIB},
        [ALGO_LEADERS]           = {broadcast_leaders,           CUT_WHOLE,   4, 256 * KIB},
        [ALGO_MULTI_LEADER]      = {broadcast_multi_leader,      CUT_WHOLE,   2, MIB},
        [ALGO_LEVELS]            = {broadcast_levels,            CUT_WHOLE,   8, 256 * KIB},
    },
    [COLL_REDUCE] = {
        [ALGO_LINEAR]            = {reduce_linear,               CUT_WHOLE,   2, MIB},
        [ALGO_KNOMIAL]           = {reduce_knomial,              CUT_WHOLE,   4, 256 * KIB},
        [ALGO_SCATTER_REDUCE]    = {reduce_scatter_reduce,       CUT_WHOLE,   2, MIB},
        [ALGO_DOUBLE_TREE]       = {reduce_double_tree,          CUT_WHOLE,   2, 256 * KIB},
        [ALGO_LEADERS]           = {reduce_leaders,              CUT_WHOLE,   4, 256 * KIB},
        [ALGO_LEVELS]            = {reduce_levels,               CUT_WHOLE,   8, 256 * KIB},
    },
    [COLL_ALLREDUCE] = {
        [ALGO_LINEAR]            = {allreduce_linear,            CUT_WHOLE,   2, MIB},
        [ALGO_KNOMIAL]           = {allreduce_knomial,           CUT_WHOLE,   4, 256 * KIB},
        [ALGO_RECURSIVE]         = {allreduce_recursive,         CUT_WHOLE,   2, 256 * KIB},
        [ALGO_SCATTER_REDUCE]    = {allreduce_scatter_reduce,    CUT_WHOLE,   2, MIB},
        [ALGO_RING]              = {allreduce_ring,              CUT_PARTS,   2, 256 * KIB},
        [ALGO_DOUBLE_TREE]       = {allreduce_double_tree,       CUT_WHOLE,   2, 256 * KIB},
        [ALGO_LEADERS]           = {allreduce_leaders,           CUT_WHOLE,   4, 256 * KIB},
        [ALGO_MULTI_LEADER]      = {allreduce_multi_leader,      CUT_WHOLE,   2, MIB},
        [ALGO_LEVELS]            = {allreduce_levels,            CUT_WHOLE,   0, MIB},
    },
    [COLL_GATHER] = {
        [ALGO_LINEAR]            = {gather_linear,               CUT_NEVER,   2, 0},
        [ALGO_KNOMIAL]           = {gather_knomial,              CUT_SHARED,  4, MIB},
        [ALGO_LEVELS]            = {gather_levels,               CUT_SHARED,  8, MIB},
    },
    [COLL_GATHERV] = {
        [ALGO_LINEAR]            = {gather_linear,               CUT_NEVER,   2, 0},
    },
    [COLL_SCATTER] = {
        [ALGO_LINEAR]            = {scatter_linear,              CUT_NEVER,   2, 0},
        [ALGO_KNOMIAL]           = {scatter_knomial,             CUT_SHARED,  4, MIB},
        [ALGO_LEVELS]            = {scatter_levels,              CUT_SHARED,  8, MIB},
    },
    [COLL_SCATTERV] = {
        [ALGO_LINEAR]            = {scatter_linear,              CUT_NEVER,   2, 0},
    },
    [COLL_ALLGATHER] = {
        [ALGO_RING]              = {allgather_ring,              CUT_WHOLE,   2, 512 * KIB},
        [ALGO_BRUCK]             = {allgather_bruck,             CUT_SHARED,  2, MIB},
        [ALGO_PAIRWISE]          = {allgather_pairwise,          CUT_NEVER,   2, 0},
        [ALGO_NEIGHBOUR]         = {allgather_neighbour,         CUT_WHOLE,   2, 512 * KIB},
        [ALGO_LEADERS]           = {allgather_leaders,           CUT_SHARED,  4, MIB},
        [ALGO_LEVELS]            = {allgather_levels,            CUT_SHARED,  8, MIB},
    },
    [COLL_ALLTOALL] = {
        [ALGO_BRUCK]             = {alltoall_bruck,              CUT_SHARED,  2, 512 * KIB},
        [ALGO_PAIRWISE]          = {alltoall_pairwise,           CUT_WHOLE,  16, MIB},
        [ALGO_ONE_SIDED]         = {alltoall_one_sided,          CUT_NEVER,   4, 0},
        [ALGO_LEVELS]            = {alltoall_levels,             CUT_SHARED,  8, 256 * KIB},
    },
    [COLL_ALLTOALLV] = {
        [ALGO_PAIRWISE]          = {alltoall_pairwise,           CUT_WHOLE,  16, MIB},
        [ALGO_HYBRID]            = {alltoall_hybrid,             CUT_WHOLE,   8, MIB},
    },
    [COLL_REDUCE_SCATTER] = {
        [ALGO_RECURSIVE]         = {reduce_scatter_recursive,    CUT_SHARED,  2, MIB},
        [ALGO_RING]              = {reduce_scatter_ring,         CUT_WHOLE,   2, 256 * KIB},
        [ALGO_PAIRWISE]          = {reduce_scatter_pairwise,     CUT_SHARED,  2, MIB},
        [ALGO_LEVELS]            = {reduce_scatter_levels,       CUT_SHARED,  0, MIB},
    },
    [COLL_SCAN] = {
        [ALGO_RECURSIVE]         = {scan_recursive,              CUT_WHOLE,   2, 128 * KIB},
        [ALGO_RING]              = {scan_ring,                   CUT_WHOLE,   2, 128 * KIB},
    },
};
// clang-format on

static const struct method *method_of(const struct plan_spec *spec) {
    return &methods[family_of(spec->call.kind)][spec->choice.algorithm];
}

bool algorithm_serves(enum algorithm algorithm, enum coll_kind kind) {
    if ((unsigned)algorithm >= ALGO_COUNT || (unsigned)kind >= COLL_KINDS)
        return false;
    if (kind == COLL_FANIN || kind == COLL_FANOUT) /* the others only spread data better */
        return algorithm == ALGO_KNOMIAL || algorithm == ALGO_LEADERS || algorithm == ALGO_LEVELS;
    return methods[family_of(kind)][algorithm].list != NULL;
}

const char *algorithm_objection(const struct plan_spec *spec) {
    const struct coll_call *call = &spec->call;
    const char *of_order = call->reducer && call->reducer->ordered
                               ? "the caller's reduction needs the ranks' order"
                               : NULL;
    if (!algorithm_serves(spec->choice.algorithm, call->kind))
        return "it does not do this kind of collective";
    switch (spec->choice.algorithm) {
    case ALGO_RING:
        return call->kind == COLL_SCAN ? NULL : of_order;
    case ALGO_DOUBLE_TREE:
        return of_order;
    case ALGO_NEIGHBOUR:
        return spec->ranks.size % 2 ? "it needs an even number of members" : NULL;
    case ALGO_ONE_SIDED:
        return call->in_place ? "it cannot work in place" : NULL;
    case ALGO_LEADERS:
        return leaders_fit(spec)
                   ? of_order
                   : "it needs several hosts or packages, one of them with several members";
    case ALGO_MULTI_LEADER:
        return multi_leader_fits(spec)
                   ? of_order
                   : "it needs several hosts with equally many members, at least 2";
    case ALGO_LEVELS:
        if (!levels_fit(spec))
            return "it needs several hosts, one of them with several members";
        return call->kind == COLL_ALLTOALL ? alltoall_levels_objection(spec) : of_order;
    default:
        return NULL;
    }
}

/* ---- Fragments ---- */

uint64_t plan_call_bytes(const struct plan_spec *spec) {
    const struct coll_call *call = &spec->call;
    if (call->kind == COLL_GATHERV || call->kind == COLL_SCATTERV || call->kind == COLL_ALLTOALLV)
        return 0;
    if (call->kind != COLL_ALLGATHERV && call->kind != COLL_REDUCE_SCATTERV)
        return call->count * call->size;
    const uint64_t *counts =
        call->kind == COLL_ALLGATHERV ? call->out_blocks.counts : call->in_blocks.counts;
    uint64_t total = 0;
    for (int i = 0; i < spec->ranks.size; i++)
        total += counts[i];
    return total * call->size / (uint64_t)spec->ranks.size;
}

/* How many elements of the vector, or of each block, a fragment has. */
static uint64_t window_of(const struct plan_spec *spec) {
    const struct method *method = method_of(spec);
    const struct coll_call *call = &spec->call;
    if (method->cut == CUT_NEVER || call->size == 0)
        return UINT64_MAX;
    bool levels = spec->choice.algorithm == ALGO_LEVELS;
    uint64_t bytes = spec->choice.fragment;
    if (!bytes)
        bytes = levels ? levels_fragment(spec, method->fragment) : method->fragment;
    if (spec->choice.algorithm == ALGO_HYBRID) /* a small block is never cut */
        bytes = max_u64(bytes, HYBRID_SMALL);
    if (method->cut == CUT_SHARED)
        bytes /= levels ? levels_blocks_in_fragment(spec) : (uint64_t)spec->ranks.size;
    uint64_t count = max_u64(1, bytes / (call->reducer ? call->reducer->wide_size : call->size));
    return method->cut == CUT_PARTS ? count * (uint64_t)spec->ranks.size : count;
}

uint64_t plan_fragments(const struct plan_spec *spec) {
    const struct coll_call *call = &spec->call;
    uint64_t window = window_of(spec);
    if (window == UINT64_MAX)
        return 1;
    struct block_map map;
    block_map_init(&map, spec);
    uint64_t longest = block_map_longest(&map);
    /* In alltoallv, a block that fills its last fragment is followed by an empty message. */
    return (call->kind == COLL_ALLTOALLV || longest == 0 ? longest : longest - 1) / window + 1;
}

weft_status plan_build(struct plan *plan, const struct plan_spec *spec, uint64_t fragment) {
    const struct method *method = method_of(spec);
    struct builder builder;
    int radix = spec->choice.radix ? spec->choice.radix : method->radix;
    if (builder_open(&builder, spec, radix ? radix : levels_recursive_radix(spec), fragment,
                     window_of(spec)))
        method->list(&builder);
    return builder_close(&builder, plan);
}

/* ---- Local steps ---- */

bool plan_step_run(const struct plan_step *step, void *const bases[PLAN_SPACES],
                   const struct reducer *reducer) {
    char *to = plan_address(bases, step->to);
    const char *a = plan_address(bases, step->a);
    switch (step->kind) {
    case PLAN_COPY:
        copy_bytes(to, a, step->length);
        break;
    case PLAN_STRIDED:
        for (int64_t i = 0; i < (int64_t)step->value; i++)
            memcpy(to + i * step->strides.to, a + i * step->strides.a, step->length);
        break;
    case PLAN_REDUCE:
        reducer->combine(to, a, plan_address(bases, step->b), step->length, reducer->user);
        break;
    case PLAN_WIDEN:
        reducer->widen(to, a, step->length);
        break;
    case PLAN_FINISH:
        reducer->finish(to, a, step->length, step->value);
        break;
    case PLAN_STAMP:
        memset(to, 0, step->length);
        memcpy(to, &step->value, sizeof step->value);
        break;
    case PLAN_EXPECT:
        return memcmp(a, &step->value, sizeof step->value) == 0;
    default:
        break;
    }
    return true;
}

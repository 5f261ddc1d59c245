/* The one table of what each kind of collective moves, and the map of a call that follows. */
#include "coll/plan/block_map.h"

// clang-format off
const struct coll_traits coll_traits[COLL_KINDS] = {
    /*                        in               out              flow            reduces */
    [COLL_BARRIER]         = {HOLDS_NOTHING,   HOLDS_NOTHING,   FLOW_ALL,       false},
    [COLL_FANIN]           = {HOLDS_NOTHING,   HOLDS_NOTHING,   FLOW_TO_ROOT,   false},
    [COLL_FANOUT]          = {HOLDS_NOTHING,   HOLDS_NOTHING,   FLOW_FROM_ROOT, false},
    [COLL_BROADCAST]       = {HOLDS_NOTHING,   HOLDS_ONE_BLOCK, FLOW_FROM_ROOT, false},
    [COLL_REDUCE]          = {HOLDS_ONE_BLOCK, HOLDS_ONE_BLOCK, FLOW_TO_ROOT,   true},
    [COLL_ALLREDUCE]       = {HOLDS_ONE_BLOCK, HOLDS_ONE_BLOCK, FLOW_ALL,       true},
    [COLL_GATHER]          = {HOLDS_ONE_BLOCK, HOLDS_BLOCKS,    FLOW_TO_ROOT,   false},
    [COLL_GATHERV]         = {HOLDS_ONE_BLOCK, HOLDS_LIST,      FLOW_TO_ROOT,   false},
    [COLL_SCATTER]         = {HOLDS_BLOCKS,    HOLDS_ONE_BLOCK, FLOW_FROM_ROOT, false},
    [COLL_SCATTERV]        = {HOLDS_LIST,      HOLDS_ONE_BLOCK, FLOW_FROM_ROOT, false},
    [COLL_ALLGATHER]       = {HOLDS_ONE_BLOCK, HOLDS_BLOCKS,    FLOW_ALL,       false},
    [COLL_ALLGATHERV]      = {HOLDS_ONE_BLOCK, HOLDS_LIST,      FLOW_ALL,       false},
    [COLL_ALLTOALL]        = {HOLDS_BLOCKS,    HOLDS_BLOCKS,    FLOW_ALL,       false},
    [COLL_ALLTOALLV]       = {HOLDS_LIST,      HOLDS_LIST,      FLOW_ALL,       false},
    [COLL_REDUCE_SCATTER]  = {HOLDS_BLOCKS,    HOLDS_ONE_BLOCK, FLOW_ALL,       true},
    [COLL_REDUCE_SCATTERV] = {HOLDS_LIST,      HOLDS_ONE_BLOCK, FLOW_ALL,       true},
    [COLL_SCAN]            = {HOLDS_ONE_BLOCK, HOLDS_ONE_BLOCK, FLOW_PREFIX,    true},
};
// clang-format on

/* The caller's input or output, as it is when the call is not in place. */
static struct block_set set_of(const struct plan_spec *spec, enum plan_space space) {
    const struct coll_call *call = &spec->call;
    const struct coll_traits *traits = &coll_traits[call->kind];
    bool sends = space == PLAN_IN;
    enum coll_holds holds = sends ? traits->in : traits->out;
    struct block_set set = {.space = space,
                            .end = spec->ranks.size,
                            .per_member = holds >= HOLDS_BLOCKS,
                            .members = spec->ranks.size,
                            .size = call->size,
                            .block = {.count = call->count}};
    if (traits->flow == FLOW_PREFIX && sends) {
        set.first = spec->ranks.me;
    } else if (traits->flow == FLOW_PREFIX) {
        set.end = spec->ranks.me + 1;
    } else if (traits->flow == (sends ? FLOW_TO_ROOT : FLOW_FROM_ROOT)) {
        set.first = call->root;
        set.end = call->root + 1;
    } else if (traits->flow != FLOW_ALL && spec->ranks.me != call->root) {
        set.end = 0;
    }
    if (holds == HOLDS_LIST && set.end)
        set.list = sends ? call->in_blocks : call->out_blocks;
    return set;
}

struct block coll_own_block(const struct plan_spec *spec) {
    struct block_set set =
        set_of(spec, coll_traits[spec->call.kind].out >= HOLDS_BLOCKS ? PLAN_OUT : PLAN_IN);
    if (!set.list.counts)
        return (struct block){(uint64_t)spec->ranks.me * set.block.count, set.block.count};
    struct block block = {0};
    uint64_t packed = 0;
    for (int member = 0; member <= spec->ranks.me; member++)
        block = block_set_next(&set, member, &packed);
    return block;
}

void block_map_init(struct block_map *map, const struct plan_spec *spec) {
    const struct coll_call *call = &spec->call;
    const struct coll_traits *traits = &coll_traits[call->kind];
    struct block_set *sends = &map->sends;
    struct block_set *receives = &map->receives;
    *sends = set_of(spec, PLAN_IN);
    *receives = set_of(spec, PLAN_OUT);
    if (traits->flow == FLOW_FROM_ROOT && traits->in == HOLDS_NOTHING) {
        /* A broadcast has one buffer, which the root only reads. */
        sends->space = PLAN_OUT;
        if (sends->end)
            receives->first = receives->end = 0;
        return;
    }
    bool in_place = call->in_place && ((sends->end && receives->end) || call->kind == COLL_REDUCE);
    if (in_place && traits->flow == FLOW_FROM_ROOT)
        receives->space = PLAN_IN;
    else if (in_place)
        sends->space = PLAN_OUT;
    if (sends->per_member != receives->per_member) {
        /* The single block is as long as our own among the many. In place it is that very one. */
        struct block own = coll_own_block(spec);
        struct block_set *single = sends->per_member ? receives : sends;
        single->block = (struct block){in_place ? own.first : 0, own.count};
    } else if (in_place) {
        sends->list = receives->list;
    }
}

const struct block_set *block_map_buffer(const struct block_map *map, enum plan_space space) {
    bool sent_from = map->sends.end && map->sends.space == space;
    bool received_into = map->receives.end && map->receives.space == space;
    if (sent_from && (!received_into || map->sends.per_member))
        return &map->sends;
    return received_into ? &map->receives : NULL;
}

static uint64_t longest_of(const struct block_set *set) {
    uint64_t longest = block_set_count(set, 0);
    for (int member = 1; set->list.counts && member < set->members; member++)
        longest = max_u64(longest, set->list.counts[member]);
    return longest;
}

uint64_t block_map_longest(const struct block_map *map) {
    return max_u64(longest_of(&map->sends), longest_of(&map->receives));
}

void block_set_ranges(const struct block_set *set, struct byte_range *ranges) {
    uint64_t packed = 0;
    for (int member = 0; member < set->members; member++) {
        struct block block = block_set_next(set, member, &packed);
        if (member < set->first || member >= set->end)
            block = (struct block){0};
        ranges[member] = (struct byte_range){block.first * set->size, block.count * set->size};
    }
}

struct byte_range block_set_hull(const struct block_set *set) {
    if (!set)
        return (struct byte_range){0};
    if (!set->list.counts) {
        uint64_t blocks = set->per_member ? (uint64_t)set->members : 1;
        return (struct byte_range){set->block.first * set->size,
                                   blocks * set->block.count * set->size};
    }
    int64_t low = INT64_MAX;
    int64_t high = INT64_MIN;
    uint64_t packed = 0;
    for (int member = 0; member < set->members; member++) {
        struct block block = block_set_next(set, member, &packed);
        if (block.count && (int64_t)block.first < low)
            low = (int64_t)block.first;
        if (block.count && (int64_t)(block.first + block.count) > high)
            high = (int64_t)(block.first + block.count);
    }
    if (low > high)
        return (struct byte_range){0};
    return (struct byte_range){(uint64_t)low * set->size,
                               ((uint64_t)high - (uint64_t)low) * set->size};
}

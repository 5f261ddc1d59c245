/* Who sends which block: what a collective means for one member, whatever algorithm runs it. Plans,
 * the shared-memory engine, the GPU engine and the checks of a call's buffers all start from this.
 * A map has a fixed size, and points to the lists of its spec. */
#pragma once

#include "coll/plan/plan.h"

/* ---- The kinds of collective ---- */

/* What a buffer holds. */
enum coll_holds {
    HOLDS_NOTHING,
    HOLDS_ONE_BLOCK,
    HOLDS_BLOCKS, /* one for each member, all of one length and packed in order */
    HOLDS_LIST    /* one for each member, as a struct coll_blocks says */
};

/* Which members send to which. */
enum coll_flow {
    FLOW_ALL,    /* each to all */
    FLOW_PREFIX, /* each to itself and to those after it */
    FLOW_TO_ROOT,
    FLOW_FROM_ROOT
};

struct coll_traits {
    enum coll_holds in, out; /* at a member that sends, and at one that receives */
    enum coll_flow flow;
    bool reduces;
};

extern const struct coll_traits coll_traits[COLL_KINDS];

static inline bool coll_is_rooted(enum coll_kind kind) {
    return coll_traits[kind].flow >= FLOW_TO_ROOT;
}

/* ---- The blocks of one call ---- */

/* In elements, from the start of a buffer. `first` may be negative, in two's complement. */
struct block {
    uint64_t first, count;
};

/* The same in bytes. */
struct byte_range {
    uint64_t offset, bytes;
};

/* The blocks that this member sends, or the places of those that it receives. */
struct block_set {
    enum plan_space space; /* the buffer that they lie in */
    int first, end;        /* the members at the other end, perhaps this one too; 0, 0 for none */
    /* Each member has a block of its own. Otherwise one block is sent to them all, or one block
     * takes what they send, reduced if there are several. */
    bool per_member;
    int members;
    uint32_t size;           /* of an element */
    struct coll_blocks list; /* only where `per_member` holds; all NULL for equal blocks */
    struct block block;      /* without a list: the one block, or member 0's */
};

struct block_map {
    struct block_set sends, receives;
};

/* Reads only the spec's call and ranks. */
void block_map_init(struct block_map *map, const struct plan_spec *spec);
/* The set that covers all that the call touches in one buffer, or NULL if it has no such buffer. */
const struct block_set *block_map_buffer(const struct block_map *map, enum plan_space space);
/* The count of the longest block in either set. */
uint64_t block_map_longest(const struct block_map *map);

/* This member's block in a buffer that has one for each member. It does not depend on `in_place`.
 * It means something only in the gathers, the scatters and the reduce-scatters. */
struct block coll_own_block(const struct plan_spec *spec);

static inline uint64_t block_set_count(const struct block_set *set, int member) {
    return set->list.counts ? set->list.counts[member] : set->block.count;
}

/* A member's block. Ask for the members in order, from 0, with `*packed` at 0 to begin with. */
static inline struct block block_set_next(const struct block_set *set, int member,
                                          uint64_t *packed) {
    if (!set->per_member)
        return set->block;
    struct block block = {set->list.displacements ? set->list.displacements[member] : *packed,
                          block_set_count(set, member)};
    *packed += block.count;
    return block;
}

/* Fills in one range for each member. It is empty for a member that is not at the other end. */
void block_set_ranges(const struct block_set *set, struct byte_range *ranges);
/* From the first byte of the set's blocks to the last. Empty for NULL. */
struct byte_range block_set_hull(const struct block_set *set);

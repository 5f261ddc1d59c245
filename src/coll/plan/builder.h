/* What algorithms write plans with. An algorithm lists its steps as a serial program would, and the
 * builder finds what may overlap:
 *
 *   - A step waits for the earlier ones that write what it touches, or read what it writes.
 *   - A send also waits for every earlier receive. That orders empty messages, and lets a
 *     disagreement reach everyone. So a round lists its sends first.
 *   - The nth send to a peer pairs with that peer's nth receive from this rank.
 *
 * No call fails: a lack of memory is remembered, and reported by builder_close(). */
#pragma once

#include "coll/plan/block_map.h"

/* Some ranks of the team, numbered from 0. None of the forms takes time or memory to make. */
struct subgroup {
    int size, me; /* `me` is an index */
    int first, stride;
    const int32_t *map; /* these three as in struct ranks, unless there are `hosts` */
    /* One member of each host: the owner of slice `slice` of `slices`, or on its own host the rank
     * `stand_in`, unless that is -1. */
    const struct grouping *hosts;
    int slice, slices, stand_in;
};

/* A block for each member of some group. Without `blocks`, they follow from a rule: block i has
 * `count` elements from `first + i * stride`, and the first `longer` blocks have one element more,
 * which moves the later ones on. With `starts`, block i is the run of such blocks from starts[i].
 */
struct layout {
    struct plan_ref base;
    uint64_t size; /* of an element */
    struct block *blocks;
    bool packed; /* in order and without gaps, as every member knows */
    uint64_t first, stride, count, longer;
    const int32_t *starts;
};

struct builder {
    const struct plan_spec *spec;
    const struct coll_call *call;
    struct subgroup all[1]; /* the members of the call; an array, so that it reads as a pointer */
    struct block_map map;
    int radix;
    uint64_t size, wide_size;
    /* This fragment's part of the vector, or of each block. */
    uint64_t fragment;
    struct block window;
    /* The window in the buffers, for the kinds that have one vector. In place, both are `out`. */
    struct plan_ref in, out;
    uint64_t count;

    struct plan plan;
    uint32_t step_capacity;
    /* Receives, stages, and the steps that join them. A send waits for those from `receives_first`
     * on. */
    uint32_t *receives;
    uint32_t receives_first, receives_count;
    struct block *arena;
    size_t arena_used;
    bool failed;
};

/* False for lack of memory. Either way, builder_close() follows. */
bool builder_open(struct builder *b, const struct plan_spec *spec, int radix, uint64_t fragment,
                  uint64_t window);
weft_status builder_close(struct builder *b, struct plan *plan);
/* Fills in the tags and the dependencies. On entry, a step's next_first and next_count name the
 * entries of `receives` that it waits for. False for lack of memory. */
bool plan_find_dependencies(struct builder *b);

static inline struct plan_ref ref_at(struct plan_ref ref, uint64_t bytes) {
    return (struct plan_ref){ref.offset + bytes, ref.space};
}

/* The index among a host's `size` members of the one that owns a slice. The members from there up
 * to the owner of the next slice belong to this one. */
static inline int slice_owner(int size, int slice, int slices) {
    return (int)((int64_t)slice * size / slices);
}

static inline int grouping_size(const struct grouping *grouping, int index) {
    return grouping->start[index + 1] - grouping->start[index];
}

/* The team's rank of a member. */
static inline int subgroup_rank(const struct subgroup *group, int index) {
    const struct grouping *hosts = group->hosts;
    if (!hosts) {
        int at = group->first + index * group->stride;
        return group->map ? group->map[at] : at;
    }
    if (group->stand_in >= 0 && hosts->of[group->stand_in] == index)
        return group->stand_in;
    return hosts->members[hosts->start[index] +
                          slice_owner(grouping_size(hosts, index), group->slice, group->slices)];
}

/* The index of a rank, or -1. It looks at every member. */
int subgroup_index(const struct subgroup *group, int rank);
/* The host or package of `rank`, as that rank sees it. */
struct subgroup subgroup_around(const struct grouping *grouping, int rank);
/* The owners of a slice, of which this rank is one. */
struct subgroup subgroup_across(const struct builder *b, int slice, int slices, int stand_in);

/* The index `by` places on, around the group. */
static inline int subgroup_ahead(const struct subgroup *group, int64_t by) {
    int64_t index = (group->me + by) % group->size;
    return (int)(index < 0 ? index + group->size : index);
}

/* ---- Steps. A peer is an index in the group. Local steps with nothing to do are left out. ---- */

void build_step(struct builder *b, struct plan_step step);
void build_send(struct builder *b, const struct subgroup *group, int peer, struct plan_ref from,
                uint64_t bytes);
void build_receive(struct builder *b, const struct subgroup *group, int peer, struct plan_ref to,
                   uint64_t bytes);
/* The sends that follow do not wait for the receives so far, except for their data. */
void build_forget_receives(struct builder *b);
/* For strands of a plan that do not wait for each other. The sends of each, from build_branch() on,
 * wait for its own receives and for those before build_fork(). After build_join(), they wait for
 * all. */
struct fork {
    uint32_t first, end;
};
struct fork build_fork(struct builder *b);
void build_branch(struct builder *b, struct fork fork);
void build_join(struct builder *b, struct fork fork);
/* A PLAN_STAGE, which counts as both a send and a receive. `call` has no lists: `list`, if given,
 * becomes that of its kind, and an allgatherv is in place. It reduces if `call.reducer` is set. */
void build_stage(struct builder *b, const struct subgroup *host, struct coll_call call,
                 const struct layout *list, struct plan_ref in, struct plan_ref out);
void build_copy(struct builder *b, struct plan_ref to, struct plan_ref from, uint64_t bytes);
void build_strided(struct builder *b, struct plan_ref to, int64_t to_stride, struct plan_ref from,
                   int64_t from_stride, uint64_t bytes, uint64_t repeats);
void build_reduce(struct builder *b, struct plan_ref to, struct plan_ref left,
                  struct plan_ref right, uint64_t count);
struct plan_ref build_scratch(struct builder *b, uint64_t bytes);

/* ---- The two ends of a reduction ---- */

static inline bool build_widens(const struct builder *b) {
    return b->call->reducer && b->call->reducer->widen;
}

/* Puts the wide form of the caller's elements at `to`, by a copy if they are their own. */
void build_widen(struct builder *b, struct plan_ref to, struct plan_ref from, uint64_t count);
/* Where the wide form can be read: in scratch, or at `from` itself. */
struct plan_ref build_wide(struct builder *b, struct plan_ref from, uint64_t count);
/* Where to gather a result that build_finish() will then put at `out`. */
struct plan_ref build_partial(struct builder *b, struct plan_ref out, uint64_t count);
void build_finish(struct builder *b, struct plan_ref out, struct plan_ref wide, uint64_t count);

/* ---- Layouts ---- */

/* Working memory until the builder closes. A plan may take BUILD_ARENA blocks for each member of
 * the largest host, or of the call if this rank has a block for each, and BUILD_ROUNDS for the
 * rounds of a recursive algorithm. It can give some back by setting `arena_used` to an earlier
 * value. */
enum { BUILD_ARENA = 12, BUILD_ROUNDS = 8 * PLAN_RADIX_MAX };
struct block *build_blocks(struct builder *b, int count);
int32_t *build_map(struct builder *b, int count);

/* What of a block of `count` elements lies in the fragment's window. */
struct block build_clip(const struct builder *b, uint64_t count);
/* The window of every member's block, in one of the sets of `b->map`. */
struct layout layout_of_set(struct builder *b, const struct block_set *set);
/* A vector cut into parts that differ by one element at most. */
struct layout layout_split(struct plan_ref base, uint64_t size, uint64_t count, int parts);
/* Space in scratch for the same blocks, without gaps, starting with that of `first`. */
struct layout layout_scratch(struct builder *b, const struct layout *like, int parts, int first,
                             uint64_t size);
/* Copies `count` blocks from `first` on, in as few steps as it can. */
void layout_copy(struct builder *b, const struct layout *to, const struct layout *from, int first,
                 int count);

/* Blocks of `count` elements, each `stride` on from the last. */
static inline struct layout layout_even(struct plan_ref base, uint64_t size, uint64_t count,
                                        uint64_t stride) {
    return (struct layout){
        .base = base, .size = size, .packed = count == stride, .stride = stride, .count = count};
}

/* Blocks for the caller to fill in, all empty. */
struct layout layout_listed(struct builder *b, struct plan_ref base, uint64_t size, int parts);

static inline struct block layout_block(const struct layout *layout, int index) {
    if (layout->blocks)
        return layout->blocks[index];
    uint64_t at = (uint64_t)(layout->starts ? layout->starts[index] : index);
    uint64_t run = layout->starts ? (uint64_t)layout->starts[index + 1] - at : 1;
    return (struct block){layout->first + at * layout->stride + min_u64(at, layout->longer),
                          run * layout->count + (at < layout->longer)};
}

static inline uint64_t layout_count(const struct layout *layout, int index) {
    return layout_block(layout, index).count;
}

static inline struct plan_ref layout_at(const struct layout *layout, int index) {
    return ref_at(layout->base, layout_block(layout, index).first * layout->size);
}

static inline uint64_t layout_bytes(const struct layout *layout, int index) {
    return layout_count(layout, index) * layout->size;
}

/* The blocks from `first` to `last`, which follow one another without gaps, as one. */
static inline struct block layout_run(const struct layout *layout, int first, int last) {
    uint64_t from = layout_block(layout, first).first;
    struct block end = layout_block(layout, last);
    return (struct block){from, end.first + end.count - from};
}

/* The same blocks in another buffer. */
static inline struct layout layout_moved(const struct layout *layout, struct plan_ref base,
                                         uint64_t size) {
    struct layout moved = *layout;
    moved.base = base;
    moved.size = size;
    return moved;
}

/* One block of a layout, to or from a peer. */
void layout_send(struct builder *b, const struct subgroup *group, int peer,
                 const struct layout *layout, int index);
void layout_receive(struct builder *b, const struct subgroup *group, int peer,
                    const struct layout *layout, int index);

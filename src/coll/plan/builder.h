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

/* A block for each member of some group. */
struct layout {
    struct plan_ref base;
    uint64_t size; /* of an element */
    struct block *blocks;
    bool packed; /* in order and without gaps, as every member knows */
};

struct builder {
    const struct plan_spec *spec;
    const struct coll_call *call;
    const struct ranks *all;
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
    /* Receives, and the steps that join them. A send waits for those from `receives_first` on. */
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

/* The index `by` places on, around the group. */
static inline int ranks_ahead(const struct ranks *group, int64_t by) {
    int64_t index = (group->me + by) % group->size;
    return (int)(index < 0 ? index + group->size : index);
}

/* ---- Steps. A peer is an index in the group. Local steps with nothing to do are left out. ---- */

void build_step(struct builder *b, struct plan_step step);
void build_send(struct builder *b, const struct ranks *group, int peer, struct plan_ref from,
                uint64_t bytes);
void build_receive(struct builder *b, const struct ranks *group, int peer, struct plan_ref to,
                   uint64_t bytes);
/* The sends that follow do not wait for the receives so far, except for their data. */
void build_forget_receives(struct builder *b);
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

/* Working memory until the builder closes. A plan may take BUILD_ARENA blocks for each member, and
 * for one more. */
enum { BUILD_ARENA = 6 };
struct block *build_blocks(struct builder *b, int count);
int32_t *build_map(struct builder *b, int count);

/* What of a block of `count` elements lies in the fragment's window. */
struct block build_clip(const struct builder *b, uint64_t count);
/* The window of every member's block, in one of the sets of `b->map`. */
struct layout layout_of_set(struct builder *b, const struct block_set *set);
/* A vector cut into parts that differ by one element at most. */
struct layout layout_split(struct builder *b, struct plan_ref base, uint64_t size, uint64_t count,
                           int parts);
/* Space in scratch for the same blocks, without gaps, starting with that of `first`. */
struct layout layout_scratch(struct builder *b, const struct layout *like, int parts, int first,
                             uint64_t size);
/* Copies `count` blocks from `first` on, in as few steps as it can. */
void layout_copy(struct builder *b, const struct layout *to, const struct layout *from, int first,
                 int count);

static inline struct plan_ref layout_at(const struct layout *layout, int index) {
    return ref_at(layout->base, layout->blocks[index].first * layout->size);
}

static inline uint64_t layout_bytes(const struct layout *layout, int index) {
    return layout->blocks[index].count * layout->size;
}

/* The blocks from `first` to `last`, which follow one another without gaps, as one. */
static inline struct block layout_run(const struct layout *layout, int first, int last) {
    const struct block *blocks = layout->blocks;
    return (struct block){blocks[first].first,
                          blocks[last].first + blocks[last].count - blocks[first].first};
}

/* The same blocks in another buffer. */
static inline struct layout layout_moved(const struct layout *layout, struct plan_ref base,
                                         uint64_t size) {
    return (struct layout){base, size, layout->blocks, layout->packed};
}

/* One block of a layout, to or from a peer. */
void layout_send(struct builder *b, const struct ranks *group, int peer,
                 const struct layout *layout, int index);
void layout_receive(struct builder *b, const struct ranks *group, int peer,
                    const struct layout *layout, int index);

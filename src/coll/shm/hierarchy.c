/* Calls among more members than one group holds. A call's data is seen as one vector, which goes
 * through a list of moves, one window at a time. Most moves are a phase in one level's groups. All
 * members make the same moves in the same number of steps, alone where they have no part.
 *
 * Small reductions go up a tree and down again. Large ones are sliced in the rounds of a butterfly,
 * so that every member has work, and keep the order of the tree over ranks. */
#include <stdlib.h>
#include <string.h>

#include "coll/shm/state.h"

/* An alltoall is copied at each level. With more than this from each member, messages do better. */
#define RELAYED_ALLTOALL MIB

enum move_kind {
    MOVE_UP,    /* the leader reduces or gathers its group's data; at the top, all that want it */
    MOVE_DOWN,  /* the leader hands it out */
    MOVE_AWAY,  /* the same from the member on the way to the root, where the group has one */
    MOVE_SLICE, /* in the butterfly: each member reduces one slice of the group's range */
    MOVE_JOIN,  /* and gathers the others' slices */
    MOVE_EXCHANGE, /* in the butterfly: each member gathers the blocks that the others have */
    MOVE_RELAY, /* in the butterfly: each passes on the blocks that are for the others' subtrees */
};

struct move {
    uint8_t kind, level;
};

/* A member's tree, by the numbers of its groups in the engine. */
struct levels {
    int first_group, depth, height;
    const uint16_t *positions; /* by member; NULL if they are the same */
};

struct shm_hierarchy {
    int members;
    struct levels by_rank, by_place;
    bool paired;                 /* the lowest level by rank is one of pairs */
    int widths[TREE_LEVELS_MAX]; /* by rank: the size of a level's groups, of those not alone */
    uint64_t *starts;            /* by member, and one more: its block's first element */

    /* Of the call. Each base is where element 0 of the vector would be. */
    const struct coll_call *call;
    const struct levels *tree;
    int root;                      /* its position */
    bool has_list;                 /* the blocks differ in length */
    const uint64_t *displacements; /* or NULL */
    bool unpacks;                  /* they are those of an allgatherv's output */
    uint64_t longest_block;        /* in elements */
    struct reducer wide;           /* of partial results */
    uint64_t size;                 /* of an element on its way */
    uint64_t total, window_count;
    const char *in;
    char *out;
    struct block given, wanted; /* what of the vector is in our input, and goes to our output */
    bool works_in_scratch, loads_operands;
    struct move moves[2 * TREE_LEVELS_MAX];
    int move_count;

    /* Of the window. */
    struct block window;
    int next_move;
    const char *held; /* our data, or our partial result */
    char *work;       /* where we receive */
    /* In an alltoall: what we pass on, and the bytes from block to block there and in `work`. */
    const char *source;
    uint64_t source_pitch, pitch;
    struct shm_phase phase;
    struct byte_range sends[SHM_GROUP_MAX], receives[SHM_GROUP_MAX];
};

/* ---- Making ---- */

bool shm_hierarchy_serves(const struct coll_call *call, int members) {
    if (call->kind == COLL_ALLTOALL)
        return call->count * call->size <= RELAYED_ALLTOALL / (uint64_t)members &&
               recursive_core_size(members, shm_order_radix(members)) == members;
    return call->kind != COLL_GATHERV && call->kind != COLL_SCATTERV &&
           call->kind != COLL_ALLTOALLV && call->kind != COLL_SCAN;
}

static struct levels add_groups(struct shm_engine *engine, const struct member_tree *tree,
                                const uint16_t *positions) {
    struct levels levels = {engine->group_count, tree->depth, tree->height, positions};
    for (int level = 0; level < tree->depth; level++)
        engine->groups[engine->group_count++].shape = tree->levels[level];
    return levels;
}

bool hierarchy_make(struct shm_engine *engine, const struct topology_place *places) {
    int size = engine->ranks.size;
    int me = engine->ranks.me;
    struct shm_hierarchy *h = engine->hierarchy =
        calloc(1, sizeof *h + ((size_t)size + 1) * (sizeof(uint64_t) + sizeof(uint16_t)));
    if (!h)
        return false;
    h->members = size;
    h->starts = (uint64_t *)(h + 1);
    uint16_t *positions = (uint16_t *)(h->starts + size + 1);
    struct member_tree by_rank;
    struct member_tree by_place;
    (void)tree_by_rank(&by_rank, size, 0);
    for (int level = 0; level < by_rank.depth; level++)
        h->widths[level] = by_rank.levels[level].size;
    h->paired = tree_by_rank(&by_rank, size, me);
    if (!tree_by_place(&by_place, size, me, places, positions))
        return false;
    size_t groups = 1 + (size_t)by_rank.depth + (size_t)by_place.depth;
    if (!(engine->groups = calloc(groups, sizeof *engine->groups)))
        return false;
    engine->groups[engine->group_count++].shape =
        (struct tree_group){.size = 1, .members = {(uint16_t)me}};
    h->by_rank = add_groups(engine, &by_rank, NULL);
    h->by_place = add_groups(engine, &by_place, positions);
    return true;
}

/* ---- Parts of the vector ---- */

static uint64_t end_of(struct block block) {
    return block.first + block.count;
}

static struct block overlap(struct block a, struct block b) {
    uint64_t first = max_u64(a.first, b.first);
    uint64_t end = min_u64(end_of(a), end_of(b));
    return (struct block){first, end > first ? end - first : 0};
}

/* The blocks of a run of members, where the vector has one for each. */
static struct block blocks_of(const struct shm_hierarchy *h, int first, int end) {
    if (h->has_list)
        return (struct block){h->starts[first], h->starts[end] - h->starts[first]};
    return (struct block){(uint64_t)first * h->call->count,
                          (uint64_t)(end - first) * h->call->count};
}

/* What the window has of the blocks of the subtrees from `first` to `end` of a group. */
static struct block subtree_blocks(const struct shm_hierarchy *h, const struct tree_group *group,
                                   int first, int end) {
    return overlap(h->window, blocks_of(h, group->first[first], group->first[end]));
}

static struct byte_range bytes_of(const struct shm_hierarchy *h, struct block block) {
    return (struct byte_range){block.first * h->size, block.count * h->size};
}

/* A base may lie outside any buffer. */
static char *offset_by(const void *base, uint64_t bytes) {
    return (char *)((uintptr_t)base + bytes);
}

/* Whether any member in these subtrees of the group needs the window's result. All wait for the
 * last window of a reduce-scatter, so that none ends before it has heard from all. */
static bool wants(const struct shm_hierarchy *h, const struct tree_group *group, int first,
                  int end) {
    const struct coll_traits *traits = &coll_traits[h->call->kind];
    if (traits->flow == FLOW_TO_ROOT)
        return h->root >= group->first[first] && h->root < group->first[end];
    return !traits->reduces || traits->in == HOLDS_ONE_BLOCK || end_of(h->window) == h->total ||
           subtree_blocks(h, group, first, end).count;
}

/* The member of the group in whose subtree the root is, or -1. */
static int towards_root(const struct shm_hierarchy *h, const struct tree_group *group) {
    for (int member = 0; member < group->size; member++)
        if (h->root >= group->first[member] && h->root < group->first[member + 1])
            return member;
    return -1;
}

/* The member in whose block this element lies. */
static int owner_of(const struct shm_hierarchy *h, uint64_t element) {
    int low = 0;
    for (int high = h->members; high - low > 1;) {
        int middle = (low + high) / 2;
        if (h->starts[middle] <= element)
            low = middle;
        else
            high = middle;
    }
    return low;
}

/* Takes from the front of `*left` what lies in one displaced block. Returns where that is in the
 * buffer. Here a range counts bytes of the caller's elements. */
static struct byte_range take_displaced(const struct shm_hierarchy *h, struct byte_range *left) {
    uint64_t size = h->call->size;
    int member = owner_of(h, left->offset / size);
    struct byte_range part = {(h->displacements[member] - h->starts[member]) * size + left->offset,
                              min_u64(h->starts[member + 1] * size - left->offset, left->bytes)};
    *left = (struct byte_range){left->offset + part.bytes, left->bytes - part.bytes};
    return part;
}

/* Copies the window's part of as many blocks of an alltoall as `range` has. */
static void copy_blocks(const struct shm_hierarchy *h, char *to, uint64_t to_pitch,
                        const char *from, uint64_t from_pitch, struct byte_range range) {
    for (uint64_t block = 0; block < range.bytes / h->window.count; block++)
        memcpy(to + block * to_pitch, from + block * from_pitch, h->window.count);
}

static const char *source_of(const struct shm_hierarchy *h, struct byte_range range) {
    return h->source + range.offset / h->window.count * h->source_pitch;
}

void hierarchy_pack(const struct shm_hierarchy *hierarchy, char *to, struct byte_range range) {
    if (hierarchy->call->kind == COLL_ALLTOALL && range.bytes) {
        copy_blocks(hierarchy, to, hierarchy->window.count, source_of(hierarchy, range),
                    hierarchy->source_pitch, range);
        return;
    }
    for (struct byte_range part; range.bytes; to += part.bytes) {
        part = take_displaced(hierarchy, &range);
        memcpy(to, offset_by(hierarchy->out, part.offset), part.bytes);
    }
}

/* Interleaves one member's blocks of an alltoall with those of the others. That turns the highest
 * digit of a block's index, its destination's at this level, into the lowest, and its source's.
 * After all levels the index is the source. */
static void interleave(const struct shm_hierarchy *h, struct byte_range range, const char *from) {
    const struct tree_group *group = &h->phase.group->shape;
    uint64_t member = range.offset / range.bytes;
    bool own = member == (uint64_t)group->me;
    copy_blocks(h, h->work + member * h->pitch, (uint64_t)group->size * h->pitch,
                own ? source_of(h, range) : from, own ? h->source_pitch : h->window.count, range);
}

void hierarchy_unpack(const struct shm_hierarchy *hierarchy, struct byte_range range,
                      const char *from) {
    if (hierarchy->call->kind == COLL_ALLTOALL && range.bytes) {
        interleave(hierarchy, range, from);
        return;
    }
    for (struct byte_range part; range.bytes; from += part.bytes) {
        part = take_displaced(hierarchy, &range);
        memcpy(offset_by(hierarchy->out, part.offset), from, part.bytes);
    }
}

/* ---- Moves. Each fills in the phase, with the same `longest` at all members. ---- */

static void send_one(struct shm_hierarchy *h, struct block block) {
    h->phase.sends_what = h->unpacks ? SENDS_PACKED : SENDS_ONE;
    h->sends[h->phase.group->shape.me] = bytes_of(h, block);
}

/* The most that a member has to pass on at a level by rank, where each has a block. */
static uint64_t longest_run(const struct shm_hierarchy *h, int level) {
    uint64_t members = 1;
    for (int below = 0; below < level; below++)
        members *= (uint64_t)h->widths[below];
    return min_u64(members * h->longest_block, h->window.count) * h->size;
}

static void gather_subtrees(struct shm_hierarchy *h, int level, bool sends, bool receives) {
    const struct tree_group *group = &h->phase.group->shape;
    h->phase.longest = longest_run(h, level);
    if (sends)
        send_one(h, subtree_blocks(h, group, group->me, group->me + 1));
    h->phase.end = receives ? group->size : 0;
    for (int member = 0; member < h->phase.end; member++)
        h->receives[member] = bytes_of(h, subtree_blocks(h, group, member, member + 1));
}

static void move_up(struct shm_hierarchy *h, int level) {
    const struct tree_group *group = &h->phase.group->shape;
    int me = group->me;
    bool top = level == h->tree->depth - 1;
    bool receives = group->size > 1 && (top ? wants(h, group, me, me + 1) : me == 0);
    bool sends = group->size > 1 &&
                 (top ? wants(h, group, 0, me) || wants(h, group, me + 1, group->size) : me > 0);
    if (coll_traits[h->call->kind].out >= HOLDS_BLOCKS) {
        gather_subtrees(h, level, sends, receives);
        return;
    }
    h->phase.reducer = h->call->reducer ? &h->wide : NULL;
    h->phase.end = receives ? group->size : 0;
    h->sends[me] = h->receives[me] = bytes_of(h, h->window);
    if (sends)
        send_one(h, h->window);
}

/* One member passes the window on. In a scatter each takes only its subtree's part, but a leader
 * that is to pass it further from the root takes all. */
static void hand_out(struct shm_hierarchy *h, int source, bool has_all, bool leader_takes_all) {
    const struct tree_group *group = &h->phase.group->shape;
    int me = group->me;
    bool scatters = h->call->kind == COLL_SCATTER;
    struct block sent = scatters && !has_all ? subtree_blocks(h, group, 0, group->size) : h->window;
    if (me == source) {
        send_one(h, sent);
        return;
    }
    struct block taken =
        scatters && !(me == 0 && leader_takes_all) ? subtree_blocks(h, group, me, me + 1) : sent;
    h->phase.first = source;
    h->phase.end = source + 1;
    h->phase.skipped = taken.count ? (taken.first - sent.first) * h->size : 0;
    h->receives[source] = bytes_of(h, taken);
}

static void move_down(struct shm_hierarchy *h) {
    const struct tree_group *group = &h->phase.group->shape;
    int me = group->me;
    bool done = coll_traits[h->call->kind].flow == FLOW_FROM_ROOT && towards_root(h, group) >= 0;
    if (group->size > 1 && !done && wants(h, group, me ? me : 1, me ? me + 1 : group->size))
        hand_out(h, 0, false, false);
}

static void move_away(struct shm_hierarchy *h, int level) {
    const struct tree_group *group = &h->phase.group->shape;
    int source = towards_root(h, group);
    if (group->size > 1 && source >= 0)
        hand_out(h, source, true, level < h->tree->depth - 1);
}

/* Cuts the range that we have at a level of the butterfly. `longest` is as if no slice were short.
 */
static void cut_slices(const struct shm_engine *engine, int level, struct byte_range *slices) {
    struct shm_hierarchy *h = engine->hierarchy;
    struct byte_range range = bytes_of(h, h->window);
    uint64_t grain = 64 % h->size ? h->size : 64;
    uint64_t longest = range.bytes;
    for (int at = h->paired; at <= level; at++) {
        const struct tree_group *group = &engine->groups[h->by_rank.first_group + at].shape;
        longest = divide_up(divide_up(longest, (uint64_t)h->widths[at]), grain) * grain;
        for (int member = 0; member < group->size; member++) {
            uint64_t before = min_u64((uint64_t)member * longest, range.bytes);
            slices[member] =
                (struct byte_range){range.offset + before, min_u64(range.bytes - before, longest)};
        }
        range = slices[group->me];
    }
    h->phase.longest = longest;
}

static void move_slice(const struct shm_engine *engine, int level) {
    struct shm_hierarchy *h = engine->hierarchy;
    const struct tree_group *group = &h->phase.group->shape;
    cut_slices(engine, level, h->sends);
    if (group->size == 1)
        return;
    h->receives[group->me] = h->sends[group->me];
    h->phase.sends_what = SENDS_EACH;
    h->phase.per_member = true;
    h->phase.reducer = &h->wide;
    h->phase.end = group->size;
}

static void move_join(const struct shm_engine *engine, int level) {
    struct shm_hierarchy *h = engine->hierarchy;
    const struct tree_group *group = &h->phase.group->shape;
    cut_slices(engine, level, h->receives);
    if (group->size == 1)
        return;
    h->sends[group->me] = h->receives[group->me];
    h->phase.sends_what = SENDS_ONE;
    if (level > h->paired || wants(h, group, group->me, group->me + 1))
        h->phase.end = group->size;
}

/* In an alltoall the vector is one block, and the window is the same part of each. The blocks go
 * from the input to scratch, back and forth between its halves, and at last into the output. */
static void move_relay(const struct shm_engine *engine, int level) {
    struct shm_hierarchy *h = engine->hierarchy;
    int size = h->phase.group->shape.size;
    uint64_t piece = (uint64_t)(h->members / size) * h->window.count;
    for (int member = 0; member < size; member++)
        h->sends[member] = h->receives[member] =
            (struct byte_range){(uint64_t)member * piece, piece};
    h->phase.sends_what = SENDS_EACH;
    h->phase.stores = STORES_UNPACKED;
    h->phase.per_member = true;
    h->phase.keeps_own = false;
    h->phase.end = size;
    h->phase.longest = piece;
    bool first = level == h->tree->depth - 1;
    h->source = first ? offset_by(h->in, h->window.first) : h->work;
    h->source_pitch = first ? h->total : h->pitch;
    h->pitch = level ? h->window.count : h->total;
    h->work = level ? offset_by(engine->ring, RING_SIZE + (level - 1) % 2 * (STEP_SIZE / 2))
                    : offset_by(h->out, h->window.first);
}

static void begin_move(struct shm_engine *engine, struct move move) {
    struct shm_hierarchy *h = engine->hierarchy;
    struct shm_phase *phase = &h->phase;
    bool takes_part = move.kind >= MOVE_SLICE || move.level < h->tree->height;
    *phase = (struct shm_phase){
        .group = &engine->groups[takes_part ? h->tree->first_group + move.level : 0],
        .number = (uint8_t)(phase->number + 1),
        .stores = h->unpacks ? STORES_UNPACKED : STORES_PLAIN,
        .keeps_own = true,
        .longest = h->window.count * h->size,
        .sends = h->sends,
        .receives = h->receives};
    int size = phase->group->shape.size;
    memset(h->receives, 0, (size_t)size * sizeof *h->receives);
    if (move.kind == MOVE_UP)
        move_up(h, move.level);
    else if (move.kind == MOVE_DOWN)
        move_down(h);
    else if (move.kind == MOVE_AWAY)
        move_away(h, move.level);
    else if (move.kind == MOVE_SLICE)
        move_slice(engine, move.level);
    else if (move.kind == MOVE_JOIN)
        move_join(engine, move.level);
    else if (move.kind == MOVE_RELAY)
        move_relay(engine, move.level);
    else
        gather_subtrees(h, move.level, size > 1, size > 1);
    phase->stride = min_u64(phase->longest, STEP_SIZE);
    phase_complete(engine, phase);
    steps_begin(engine, phase, h->held, h->work);
    if (phase->end)
        h->held = h->work;
}

/* ---- Windows ---- */

/* Packs and widens our operands of the window into scratch. */
static void load_operands(const struct shm_hierarchy *h) {
    const struct reducer *reducer = h->call->reducer;
    struct byte_range left = {h->window.first * reducer->size, h->window.count * reducer->size};
    for (char *to = offset_by(h->work, h->window.first * h->size); left.bytes;) {
        struct byte_range part = left;
        if (h->displacements)
            part = take_displaced(h, &left);
        else
            left.bytes = 0;
        if (reducer->widen)
            reducer->widen(to, offset_by(h->in, part.offset), part.bytes / reducer->size);
        else
            memcpy(to, offset_by(h->in, part.offset), part.bytes);
        to += part.bytes / reducer->size * h->size;
    }
}

/* Puts our block in its place among those that we gather. */
static void load_own_block(const struct shm_hierarchy *h) {
    struct byte_range own = bytes_of(h, overlap(h->given, h->window));
    if (h->unpacks && !h->call->in_place)
        hierarchy_unpack(h, own, offset_by(h->in, own.offset));
    else if (!h->unpacks && own.bytes && h->work != h->in)
        memcpy(offset_by(h->work, own.offset), offset_by(h->in, own.offset), own.bytes);
}

static void begin_window(struct shm_engine *engine, uint64_t first) {
    struct shm_hierarchy *h = engine->hierarchy;
    h->window = (struct block){first, min_u64(h->window_count, h->total - first)};
    h->next_move = 0;
    h->work = h->works_in_scratch ? offset_by(engine->ring, RING_SIZE - first * h->size) : h->out;
    h->held = h->work;
    if (h->loads_operands)
        load_operands(h);
    else if (h->call->kind != COLL_ALLTOALL && coll_traits[h->call->kind].out >= HOLDS_BLOCKS)
        load_own_block(h);
    else if (h->given.count)
        h->held = h->in;
}

static void end_window(const struct shm_engine *engine) {
    const struct shm_hierarchy *h = engine->hierarchy;
    const struct reducer *reducer = h->call->reducer;
    struct block own = overlap(h->wanted, h->window);
    const char *from = offset_by(h->held, own.first * h->size);
    char *to = offset_by(h->out, own.first * h->call->size);
    if (own.count && reducer && reducer->finish)
        reducer->finish(to, from, own.count, (uint64_t)engine->ranks.size);
    else if (own.count && to != from)
        memcpy(to, from, own.count * h->size);
}

bool hierarchy_continue(struct shm_engine *engine) {
    struct shm_hierarchy *h = engine->hierarchy;
    if (h->next_move == h->move_count) {
        end_window(engine);
        if (end_of(h->window) == h->total)
            return false;
        begin_window(engine, end_of(h->window));
    }
    begin_move(engine, h->moves[h->next_move++]);
    return true;
}

/* ---- Calls ---- */

static void add_rising(struct shm_hierarchy *h, enum move_kind kind, int first, int end) {
    for (int level = first; level < end; level++)
        h->moves[h->move_count++] = (struct move){(uint8_t)kind, (uint8_t)level};
}

static void add_falling(struct shm_hierarchy *h, enum move_kind kind, int first, int end) {
    for (int level = end - 1; level >= first; level--)
        h->moves[h->move_count++] = (struct move){(uint8_t)kind, (uint8_t)level};
}

/* Blocks lie in rank order, and so must the operands of most reductions. The rest may follow the
 * host's topology. */
static void choose_moves(const struct shm_engine *engine) {
    struct shm_hierarchy *h = engine->hierarchy;
    const struct coll_traits *traits = &coll_traits[h->call->kind];
    bool has_blocks = traits->in >= HOLDS_BLOCKS || traits->out >= HOLDS_BLOCKS;
    uint64_t one_shot = engine->oversubscribed ? OVERSUBSCRIBED_ONE_SHOT : ONE_SHOT;
    bool slices = traits->reduces && h->total * h->size > one_shot / SHM_GROUP_MAX;
    bool in_order = has_blocks || slices || (h->call->reducer && !h->call->reducer->exact);
    h->tree = in_order ? &h->by_rank : &h->by_place;
    int depth = h->tree->depth;
    bool pipelines = !slices && !traits->reduces && !engine->oversubscribed;
    h->window_count = (pipelines ? PIPELINED_PIECE : STEP_SIZE) / max_u64(h->size, 1);
    h->move_count = 0;
    if (slices) {
        add_rising(h, MOVE_UP, 0, h->paired);
        add_rising(h, MOVE_SLICE, h->paired, depth);
        add_falling(h, MOVE_JOIN, h->paired, depth);
        add_falling(h, MOVE_DOWN, 0, h->paired);
    } else if (h->call->kind == COLL_ALLTOALL) {
        h->window_count = STEP_SIZE / (depth > 2 ? 2 : 1) / (uint64_t)h->members;
        add_falling(h, MOVE_RELAY, 0, depth);
    } else if (traits->flow == FLOW_ALL && traits->out >= HOLDS_BLOCKS) {
        h->window_count = h->total;
        add_rising(h, MOVE_UP, 0, h->paired);
        add_rising(h, MOVE_EXCHANGE, h->paired, depth);
        add_falling(h, MOVE_DOWN, 0, h->paired);
    } else {
        add_rising(h, traits->flow == FLOW_FROM_ROOT ? MOVE_AWAY : MOVE_UP, 0, depth);
        add_falling(h, MOVE_DOWN, 0, depth - 1);
    }
}

static void measure_vector(const struct shm_engine *engine, const struct block_map *map) {
    struct shm_hierarchy *h = engine->hierarchy;
    const struct block_set *blocks = map->sends.per_member ? &map->sends : &map->receives;
    int size = engine->ranks.size;
    h->has_list = blocks->list.counts;
    h->displacements = blocks->list.displacements;
    h->unpacks = h->displacements && !h->call->reducer;
    h->longest_block = h->has_list ? 0 : h->call->count;
    for (int member = 0; h->has_list && member < size; member++) {
        h->starts[member + 1] = h->starts[member] + blocks->list.counts[member];
        h->longest_block = max_u64(h->longest_block, blocks->list.counts[member]);
    }
    h->total = blocks->per_member ? blocks_of(h, 0, size).count : h->call->count;
    if (coll_traits[h->call->kind].out == HOLDS_NOTHING)
        h->total = 0;
    if (h->call->kind == COLL_ALLTOALL) {
        h->total = h->call->count * h->size;
        h->size = 1;
    }
}

/* What one of our buffers holds of the vector, and where element 0 would be. */
static char *locate(const struct shm_engine *engine, const struct block_set *set,
                    const struct block_set *other, void *const buffers[2], struct block *part) {
    const struct shm_hierarchy *h = engine->hierarchy;
    bool own_block = !set->per_member && other->per_member;
    int me = engine->ranks.me;
    *part = own_block ? blocks_of(h, me, me + 1) : (struct block){0, h->total};
    if (!set->end || h->call->kind == COLL_ALLTOALL)
        part->count = 0;
    uint64_t first = set->per_member ? 0 : set->block.first;
    return offset_by(buffers[set->space], (first - part->first) * h->call->size);
}

void hierarchy_begin(struct shm_engine *engine, const struct coll_call *call,
                     const struct block_map *map, void *in, void *out) {
    struct shm_hierarchy *h = engine->hierarchy;
    void *const buffers[] = {[PLAN_IN] = in, [PLAN_OUT] = out};
    const struct reducer *reducer = call->reducer;
    h->call = call;
    h->size = reducer ? reducer->wide_size : call->size;
    if (reducer)
        h->wide = (struct reducer){.size = reducer->wide_size,
                                   .wide_size = reducer->wide_size,
                                   .combine = reducer->combine,
                                   .user = reducer->user};
    measure_vector(engine, map);
    choose_moves(engine);
    int root = coll_is_rooted(call->kind) ? call->root : 0;
    h->root = h->tree->positions ? h->tree->positions[root] : root;
    h->in = locate(engine, &map->sends, &map->receives, buffers, &h->given);
    h->out = locate(engine, &map->receives, &map->sends, buffers, &h->wanted);
    h->loads_operands = reducer && h->total && (reducer->widen || h->displacements);
    h->works_in_scratch =
        h->loads_operands || (h->wanted.count < h->total && call->kind != COLL_BROADCAST);
    if (h->works_in_scratch && !engine->ring)
        shm_pool_take_ring(engine);
    h->phase.number = (uint8_t)engine->next_stage;
    begin_window(engine, 0);
    (void)hierarchy_continue(engine);
}

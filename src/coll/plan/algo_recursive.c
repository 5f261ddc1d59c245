/* Recursive k-ing, and scatter-reduce with allgather. In each round a rank meets the few whose
 * indices differ from its own in one digit. The nearest come first, which keeps the order of ranks.
 *
 * That needs a number of ranks that is a power of the radix times one smaller factor. The rest are
 * folded in first: each of the first few odd ranks lets its left neighbour act for it. */
#include "coll/plan/algo.h"

enum { ROUNDS_MAX = 31 };

struct fold {
    const struct ranks *group;
    struct ranks core;
    int pairs;
    bool paired, aside; /* this rank is one of a pair; it is the one that waits */
};

/* The index in the group of a rank of the core. */
static int unfolded(const struct fold *fold, int index) {
    return index < fold->pairs ? 2 * index : index + fold->pairs;
}

static struct fold fold_group(struct builder *b, const struct ranks *group) {
    int size = 1;
    while (size <= group->size / b->radix)
        size *= b->radix;
    size *= group->size / size;

    struct fold fold = {.group = group, .core = *group, .pairs = group->size - size};
    if (fold.pairs == 0)
        return fold;
    fold.paired = group->me < 2 * fold.pairs;
    fold.aside = fold.paired && group->me % 2 == 1;
    int32_t *map = build_map(b, size);
    for (int i = 0; i < size; i++)
        map[i] = ranks_at(group, unfolded(&fold, i));
    fold.core =
        (struct ranks){size, fold.paired ? group->me / 2 : group->me - fold.pairs, 0, 1, map};
    return fold;
}

static struct plan_ref fold_in(struct builder *b, const struct fold *fold, struct plan_ref wide,
                               uint64_t count) {
    uint64_t bytes = count * b->wide_size;
    if (fold->aside)
        build_send(b, fold->group, fold->group->me - 1, wide, bytes);
    if (fold->aside || !fold->paired)
        return wide;
    struct plan_ref sum = build_scratch(b, bytes);
    build_receive(b, fold->group, fold->group->me + 1, sum, bytes);
    build_reduce(b, sum, wide, sum, count);
    return sum;
}

static void fold_out(struct builder *b, const struct fold *fold, struct plan_ref at,
                     uint64_t count) {
    if (fold->aside)
        build_receive(b, fold->group, fold->group->me - 1, at, count * b->size);
    else if (fold->paired)
        build_send(b, fold->group, fold->group->me + 1, at, count * b->size);
}

static int round_size(const struct builder *b, const struct ranks *core, int distance) {
    return core->size / distance < b->radix ? core->size / distance : b->radix;
}

/* Those that this rank meets in the round in which they are `distance` apart. */
static struct ranks round_group(const struct builder *b, const struct ranks *core, int distance) {
    int size = round_size(b, core, distance);
    int digit = core->me / distance % size;
    return (struct ranks){size, digit, core->first + (core->me - digit * distance) * core->stride,
                          distance * core->stride, core->map};
}

/* ---- Recursive k-ing: the whole vector in every round ---- */

void recursive_allreduce(struct builder *b, const struct ranks *group, struct plan_ref wide,
                         struct plan_ref out, uint64_t count) {
    struct fold fold = fold_group(b, group);
    wide = fold_in(b, &fold, wide, count);
    if (!fold.aside) {
        struct block whole[PLAN_RADIX_MAX];
        for (int i = 0; i < b->radix; i++)
            whole[i] = (struct block){0, count};
        struct plan_ref partial = build_partial(b, out, count);
        for (int distance = 1; distance < fold.core.size;) {
            struct ranks round = round_group(b, &fold.core, distance);
            struct layout same = {wide, b->wide_size, whole, false};
            distance *= round.size;
            wide = direct_reduce_scatter(b, &round, &same,
                                         distance == fold.core.size ? &partial : NULL);
        }
        build_finish(b, out, wide, count);
    }
    fold_out(b, &fold, out, count);
}

void allreduce_recursive(struct builder *b) {
    recursive_allreduce(b, b->all, build_wide(b, b->in, b->count), b->out, b->count);
}

void scan_recursive(struct builder *b) {
    const struct ranks *all = b->all;
    uint64_t bytes = b->count * b->wide_size;
    struct plan_ref sum = build_wide(b, b->in, b->count);
    for (int64_t distance = 1; distance < all->size; distance *= b->radix) {
        for (int i = 1; i < b->radix && all->me + i * distance < all->size; i++)
            build_send(b, all, (int)(all->me + i * distance), sum, bytes);
        for (int i = 1; i < b->radix && all->me - i * distance >= 0; i++) {
            struct plan_ref slot = build_scratch(b, bytes);
            build_receive(b, all, (int)(all->me - i * distance), slot, bytes);
            build_reduce(b, slot, slot, sum, b->count);
            sum = slot;
        }
    }
    build_finish(b, b->out, sum, b->count);
}

/* ---- Scatter-reduce: each round leaves a rank with a smaller part of the vector ---- */

/* The slice that a rank of the core ends with: its index with the digits reversed. */
static int slice_of(const struct builder *b, const struct ranks *core, int index) {
    int slice = 0;
    for (int distance = 1; distance < core->size;) {
        int size = round_size(b, core, distance);
        slice = slice * size + index / distance % size;
        distance *= size;
    }
    return slice;
}

struct halving {
    int count;
    struct {
        struct ranks group;
        struct block *parts;
    } rounds[ROUNDS_MAX];
};

/* Returns where the rank's reduced slice is. `slices` is packed, with one for each of the core. */
static struct plan_ref halve(struct builder *b, const struct ranks *core, struct halving *halving,
                             const struct layout *slices, const struct plan_ref *to) {
    struct plan_ref kept = slices->base;
    int first = 0;
    halving->count = 0;
    for (int span = core->size; span > 1;) {
        struct ranks group = round_group(b, core, core->size / span);
        struct block *parts = build_blocks(b, group.size);
        span /= group.size;
        for (int i = 0; i < group.size; i++)
            parts[i] = layout_run(slices, first + i * span, first + (i + 1) * span - 1);
        struct layout wide = {ref_at(kept, -(parts[0].first * b->wide_size)), b->wide_size, parts,
                              true};
        kept = direct_reduce_scatter(b, &group, &wide, span == 1 ? to : NULL);
        first += group.me * span;
        halving->rounds[halving->count].group = group;
        halving->rounds[halving->count++].parts = parts;
    }
    return kept;
}

/* The same, with the slice finished at `out`. */
static void halve_out(struct builder *b, const struct ranks *core, struct halving *halving,
                      const struct layout *slices, struct plan_ref out) {
    uint64_t count = slices->blocks[slice_of(b, core, core->me)].count;
    struct plan_ref partial = build_partial(b, out, count);
    build_finish(b, out, halve(b, core, halving, slices, &partial), count);
}

void halving_allreduce(struct builder *b, const struct ranks *group, struct plan_ref wide,
                       struct plan_ref out, uint64_t count) {
    struct fold fold = fold_group(b, group);
    wide = fold_in(b, &fold, wide, count);
    if (!fold.aside) {
        struct halving halving;
        struct layout slices = layout_split(b, wide, b->wide_size, count, fold.core.size);
        struct layout result = layout_moved(&slices, out, b->size);
        halve_out(b, &fold.core, &halving, &slices,
                  layout_at(&result, slice_of(b, &fold.core, fold.core.me)));
        for (int i = halving.count - 1; i >= 0; i--) {
            result.blocks = halving.rounds[i].parts;
            direct_allgather(b, &halving.rounds[i].group, &result);
        }
    }
    fold_out(b, &fold, out, count);
}

void allreduce_scatter_reduce(struct builder *b) {
    halving_allreduce(b, b->all, build_wide(b, b->in, b->count), b->out, b->count);
}

/* The finished slices go straight to the root. */
void reduce_scatter_reduce(struct builder *b) {
    struct fold fold = fold_group(b, b->all);
    const struct ranks *core = &fold.core;
    bool root = b->all->me == b->call->root;
    struct plan_ref wide = fold_in(b, &fold, build_wide(b, b->in, b->count), b->count);
    struct layout slices = layout_split(b, wide, b->wide_size, b->count, core->size);
    struct layout result = layout_moved(&slices, b->out, b->size);
    if (!fold.aside) {
        struct halving halving;
        int slice = slice_of(b, core, core->me);
        uint64_t bytes = layout_bytes(&result, slice);
        struct plan_ref own = root ? layout_at(&result, slice) : build_scratch(b, bytes);
        halve_out(b, core, &halving, &slices, own);
        if (!root)
            build_send(b, b->all, b->call->root, own, bytes);
    }
    for (int i = 0; root && i < core->size; i++)
        if (unfolded(&fold, i) != b->all->me)
            layout_receive(b, b->all, unfolded(&fold, i), &result, slice_of(b, core, i));
}

/* Packs the input in scratch, so that the slice of each rank of the core is its own block, and
 * that of the rank it acts for. */
static struct layout pack_slices(struct builder *b, const struct fold *fold,
                                 const struct layout *in) {
    const struct ranks *core = &fold->core;
    struct layout sizes = {.blocks = build_blocks(b, core->size)};
    for (int i = 0; i < core->size; i++) {
        const struct block *own = &in->blocks[unfolded(fold, i)];
        sizes.blocks[slice_of(b, core, i)].count =
            own->count + (i < fold->pairs ? own[1].count : 0);
    }
    struct layout slices = layout_scratch(b, &sizes, core->size, 0, b->wide_size);
    for (int i = 0; i < core->size; i++) {
        struct plan_ref at = layout_at(&slices, slice_of(b, core, i));
        for (int member = unfolded(fold, i); member < unfolded(fold, i + 1); member++) {
            build_widen(b, at, layout_at(in, member), in->blocks[member].count);
            at = ref_at(at, in->blocks[member].count * b->wide_size);
        }
    }
    return slices;
}

void reduce_scatter_recursive(struct builder *b) {
    struct fold fold = fold_group(b, b->all);
    struct layout in = layout_of_set(b, &b->map.sends);
    struct layout slices = pack_slices(b, &fold, &in);
    struct plan_ref out = reduce_scatter_out(b, &in);
    const struct block *own = &in.blocks[b->all->me];
    slices.base = fold_in(b, &fold, slices.base, layout_run(&slices, 0, fold.core.size - 1).count);
    if (fold.aside) {
        fold_out(b, &fold, out, own->count);
        return;
    }
    struct halving halving;
    struct plan_ref sum = halve(b, &fold.core, &halving, &slices, NULL);
    if (fold.paired) {
        struct plan_ref theirs = build_scratch(b, own[1].count * b->size);
        build_finish(b, theirs, ref_at(sum, own->count * b->wide_size), own[1].count);
        fold_out(b, &fold, theirs, own[1].count);
    }
    build_finish(b, out, sum, own->count);
}

/* Recursive k-ing, and scatter-reduce with allgather. In each round a rank meets the few whose
 * indices differ from its own in one digit. The nearest come first, which keeps the order of ranks.
 *
 * That needs a number of ranks that is a power of the radix times one smaller factor. The rest are
 * folded in first: each of the first few odd ranks lets its left neighbour act for it. */
#include "coll/plan/algo.h"

/* From this many bytes through a host's port, those that act for the hosts reduce a part each
 * rather than all of it. */
#define HALVING_FROM (16 * KIB)

enum { ROUNDS_MAX = 31 };

struct fold {
    const struct subgroup *group;
    struct core {
        int size, me;
    } core;
    int pairs;
    bool paired, aside; /* this rank is one of a pair; it is the one that waits */
};

/* The index in the group of a rank of the core. */
static int unfolded(const struct fold *fold, int index) {
    return index < fold->pairs ? 2 * index : index + fold->pairs;
}

static struct fold fold_group(struct builder *b, const struct subgroup *group) {
    int size = recursive_core_size(group->size, b->radix);
    struct fold fold = {.group = group, .core = {size, group->me}, .pairs = group->size - size};
    fold.paired = group->me < 2 * fold.pairs;
    fold.aside = fold.paired && group->me % 2 == 1;
    fold.core.me = fold.paired ? group->me / 2 : group->me - fold.pairs;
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

static int round_size(const struct builder *b, const struct core *core, int distance) {
    return core->size / distance < b->radix ? core->size / distance : b->radix;
}

/* Those that this rank meets in the round in which they are `distance` apart. */
static struct subgroup round_group(struct builder *b, const struct fold *fold, int distance) {
    int size = round_size(b, &fold->core, distance);
    int digit = fold->core.me / distance % size;
    int32_t *map = build_map(b, size);
    for (int i = 0; i < size; i++)
        map[i] = subgroup_rank(fold->group, unfolded(fold, fold->core.me + (i - digit) * distance));
    return (struct subgroup){.size = size, .me = digit, .stride = 1, .map = map};
}

/* ---- Recursive k-ing: the whole vector in every round ---- */

void recursive_allreduce(struct builder *b, const struct subgroup *group, struct plan_ref wide,
                         struct plan_ref out, uint64_t count) {
    struct fold fold = fold_group(b, group);
    wide = fold_in(b, &fold, wide, count);
    if (!fold.aside) {
        struct plan_ref partial = build_partial(b, out, count);
        for (int distance = 1; distance < fold.core.size;) {
            struct subgroup round = round_group(b, &fold, distance);
            struct layout same = layout_even(wide, b->wide_size, count, 0);
            distance *= round.size;
            wide = direct_reduce_scatter(b, &round, &same,
                                         distance == fold.core.size ? &partial : NULL);
        }
        build_finish(b, out, wide, count);
    }
    fold_out(b, &fold, out, count);
}

/* In each round, only the first of those that meet goes on. */
struct plan_ref recursive_reduce(struct builder *b, const struct subgroup *group, int root,
                                 struct plan_ref wide, uint64_t count) {
    uint64_t bytes = count * b->wide_size;
    struct fold fold = fold_group(b, group);
    wide = fold_in(b, &fold, wide, count);
    for (int distance = 1; !fold.aside && distance < fold.core.size;) {
        struct subgroup round = round_group(b, &fold, distance);
        struct tree tree;
        tree_knomial(&tree, &round, 0, round.size);
        wide = tree_reduce(b, &tree, wide, NULL, count);
        if (round.me > 0)
            break;
        distance *= round.size;
    }
    if (root != 0 && group->me == 0) {
        build_send(b, group, root, wide, bytes);
    } else if (root != 0 && group->me == root) {
        wide = build_scratch(b, bytes);
        build_receive(b, group, 0, wide, bytes);
    }
    return wide;
}

void allreduce_recursive(struct builder *b) {
    recursive_allreduce(b, b->all, build_wide(b, b->in, b->count), b->out, b->count);
}

void scan_recursive(struct builder *b) {
    const struct subgroup *all = b->all;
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
static int slice_of(const struct builder *b, const struct core *core, int index) {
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
        struct subgroup group;
        struct block *parts;
    } rounds[ROUNDS_MAX];
};

/* Returns where the rank's reduced slice is. `slices` is packed, with one for each of the core. */
static struct plan_ref halve(struct builder *b, const struct fold *fold, struct halving *halving,
                             const struct layout *slices, const struct plan_ref *to) {
    const struct core *core = &fold->core;
    struct plan_ref kept = slices->base;
    int first = 0;
    halving->count = 0;
    for (int span = core->size; span > 1;) {
        struct subgroup group = round_group(b, fold, core->size / span);
        struct block *parts = build_blocks(b, group.size);
        span /= group.size;
        for (int i = 0; i < group.size; i++)
            parts[i] = layout_run(slices, first + i * span, first + (i + 1) * span - 1);
        struct layout wide = {.base = ref_at(kept, -(parts[0].first * b->wide_size)),
                              .size = b->wide_size,
                              .blocks = parts};
        kept = direct_reduce_scatter(b, &group, &wide, span == 1 ? to : NULL);
        first += group.me * span;
        halving->rounds[halving->count].group = group;
        halving->rounds[halving->count++].parts = parts;
    }
    return kept;
}

/* The same, with the slice finished at `out`. */
static void halve_out(struct builder *b, const struct fold *fold, struct halving *halving,
                      const struct layout *slices, struct plan_ref out) {
    uint64_t count = layout_count(slices, slice_of(b, &fold->core, fold->core.me));
    struct plan_ref partial = build_partial(b, out, count);
    build_finish(b, out, halve(b, fold, halving, slices, &partial), count);
}

void halving_allreduce(struct builder *b, const struct subgroup *group, struct plan_ref wide,
                       struct plan_ref out, uint64_t count) {
    struct fold fold = fold_group(b, group);
    wide = fold_in(b, &fold, wide, count);
    if (!fold.aside) {
        struct halving halving;
        struct layout slices = layout_split(wide, b->wide_size, count, fold.core.size);
        struct layout result = layout_moved(&slices, out, b->size);
        halve_out(b, &fold, &halving, &slices,
                  layout_at(&result, slice_of(b, &fold.core, fold.core.me)));
        for (int i = halving.count - 1; i >= 0; i--) {
            result.blocks = halving.rounds[i].parts;
            direct_allgather(b, &halving.rounds[i].group, &result);
        }
    }
    fold_out(b, &fold, out, count);
}

void allreduce_across(struct builder *b, const struct subgroup *group, struct plan_ref wide,
                      struct plan_ref out, uint64_t count) {
    if (b->count * b->wide_size < HALVING_FROM)
        recursive_allreduce(b, group, wide, out, count);
    else
        halving_allreduce(b, group, wide, out, count);
}

void allreduce_scatter_reduce(struct builder *b) {
    halving_allreduce(b, b->all, build_wide(b, b->in, b->count), b->out, b->count);
}

/* The finished slices go straight to the root. */
void reduce_scatter_reduce(struct builder *b) {
    struct fold fold = fold_group(b, b->all);
    const struct core *core = &fold.core;
    bool root = b->all->me == b->call->root;
    struct plan_ref wide = fold_in(b, &fold, build_wide(b, b->in, b->count), b->count);
    struct layout slices = layout_split(wide, b->wide_size, b->count, core->size);
    struct layout result = layout_moved(&slices, b->out, b->size);
    if (!fold.aside) {
        struct halving halving;
        int slice = slice_of(b, core, core->me);
        uint64_t bytes = layout_bytes(&result, slice);
        struct plan_ref own = root ? layout_at(&result, slice) : build_scratch(b, bytes);
        halve_out(b, &fold, &halving, &slices, own);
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
                                 const struct layout *in, bool is_wide) {
    const struct core *core = &fold->core;
    struct layout sizes = layout_listed(b, in->base, in->size, core->size);
    for (int i = 0; i < core->size; i++)
        for (int member = unfolded(fold, i); member < unfolded(fold, i + 1); member++)
            sizes.blocks[slice_of(b, core, i)].count += layout_count(in, member);
    struct layout slices = layout_scratch(b, &sizes, core->size, 0, b->wide_size);
    for (int i = 0; i < core->size; i++) {
        struct plan_ref at = layout_at(&slices, slice_of(b, core, i));
        for (int member = unfolded(fold, i); member < unfolded(fold, i + 1); member++) {
            if (is_wide)
                build_copy(b, at, layout_at(in, member), layout_bytes(in, member));
            else
                build_widen(b, at, layout_at(in, member), layout_count(in, member));
            at = ref_at(at, layout_count(in, member) * b->wide_size);
        }
    }
    return slices;
}

/* Leaves a rank of the core with the sums of its own block, and then of its partner's. */
static struct plan_ref halve_blocks(struct builder *b, const struct fold *fold,
                                    const struct layout *in, bool is_wide) {
    struct halving halving;
    struct layout slices = pack_slices(b, fold, in, is_wide);
    slices.base = fold_in(b, fold, slices.base, layout_run(&slices, 0, fold->core.size - 1).count);
    return fold->aside ? slices.base : halve(b, fold, &halving, &slices, NULL);
}

struct plan_ref halving_reduce_scatter_wide(struct builder *b, const struct subgroup *group,
                                            const struct layout *wide) {
    struct fold fold = fold_group(b, group);
    if (fold.pairs == 0 && group->size <= b->radix) /* one round, so nothing needs packing */
        return direct_reduce_scatter(b, group, wide, NULL);
    struct plan_ref sum = halve_blocks(b, &fold, wide, true);
    uint64_t bytes = layout_bytes(wide, group->me);
    if (fold.aside) {
        sum = build_scratch(b, bytes);
        build_receive(b, group, group->me - 1, sum, bytes);
    } else if (fold.paired) {
        build_send(b, group, group->me + 1, ref_at(sum, bytes), layout_bytes(wide, group->me + 1));
    }
    return sum;
}

void halving_reduce_scatter(struct builder *b, const struct subgroup *group,
                            const struct layout *in, bool is_wide, struct plan_ref out) {
    struct fold fold = fold_group(b, group);
    struct plan_ref sum = halve_blocks(b, &fold, in, is_wide);
    uint64_t own = layout_count(in, group->me);
    if (fold.aside) {
        fold_out(b, &fold, out, own);
        return;
    }
    if (fold.paired) {
        uint64_t count = layout_count(in, group->me + 1);
        struct plan_ref theirs = build_scratch(b, count * b->size);
        build_finish(b, theirs, ref_at(sum, own * b->wide_size), count);
        fold_out(b, &fold, theirs, count);
    }
    build_finish(b, out, sum, own);
}

void reduce_scatter_recursive(struct builder *b) {
    struct layout in = layout_of_set(b, &b->map.sends);
    halving_reduce_scatter(b, b->all, &in, false, reduce_scatter_out(b, &in));
}

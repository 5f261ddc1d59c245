/* Collectives among the members of one host, as parts of a plan. Each is one step for the
 * shared-memory engine if the host has that, and otherwise messages that give the same bits. */
#include "coll/plan/algo.h"

enum { TREE_RADIX = 4 };

static bool in_engine(const struct builder *b, const struct subgroup *host) {
    return b->spec->staged && host->size > 1;
}

static struct coll_call of_bytes(enum coll_kind kind, int root, uint64_t bytes) {
    return (struct coll_call){.kind = kind, .root = root, .size = 1, .count = bytes};
}

static struct coll_call of_wide(const struct builder *b, enum coll_kind kind) {
    return (struct coll_call){
        .kind = kind, .size = (uint32_t)b->wide_size, .reducer = b->call->reducer};
}

struct plan_ref host_reduce(struct builder *b, const struct subgroup *host, int root,
                            struct plan_ref wide, uint64_t count) {
    if (!in_engine(b, host)) {
        int radix = b->radix;
        b->radix = shm_order_radix(host->size);
        wide = recursive_reduce(b, host, root, wide, count);
        b->radix = radix;
        return wide;
    }
    struct plan_ref sum = build_scratch(b, host->me == root ? count * b->wide_size : 0);
    struct coll_call call =
        count ? of_wide(b, COLL_REDUCE) : (struct coll_call){.kind = COLL_FANIN};
    call.root = root;
    call.count = count;
    build_stage(b, host, call, NULL, wide, sum);
    return sum;
}

void host_broadcast(struct builder *b, const struct subgroup *host, int root, struct plan_ref at,
                    uint64_t bytes) {
    if (in_engine(b, host)) {
        struct coll_call fanout = {.kind = COLL_FANOUT, .root = root};
        build_stage(b, host, bytes ? of_bytes(COLL_BROADCAST, root, bytes) : fanout, NULL, at, at);
        return;
    }
    struct tree tree;
    tree_knomial(&tree, host, root, TREE_RADIX);
    tree_broadcast(b, &tree, at, bytes);
}

struct plan_ref host_reduce_scatter(struct builder *b, const struct subgroup *host,
                                    const struct layout *wide) {
    if (host->size == 1)
        return layout_at(wide, 0);
    if (in_engine(b, host)) {
        struct plan_ref sum = build_scratch(b, layout_bytes(wide, host->me));
        build_stage(b, host, of_wide(b, COLL_REDUCE_SCATTERV), wide, wide->base, sum);
        return sum;
    }
    int radix = b->radix;
    b->radix = shm_order_radix(host->size);
    struct plan_ref sum = halving_reduce_scatter_wide(b, host, wide);
    b->radix = radix;
    return sum;
}

void host_allgather(struct builder *b, const struct subgroup *host, const struct layout *layout) {
    struct coll_call call = {
        .kind = COLL_ALLGATHERV, .in_place = true, .size = (uint32_t)layout->size};
    if (in_engine(b, host))
        build_stage(b, host, call, layout, layout->base, layout->base);
    else
        subgroup_allgather(b, host, layout);
}

/* Where a member keeps the blocks of its subtree: the root has them all at `all`. */
static struct layout subtree_blocks(struct builder *b, const struct tree *tree, struct plan_ref all,
                                    uint64_t bytes) {
    if (tree->parent >= 0)
        all = ref_at(build_scratch(b, (uint64_t)(tree->end - tree->first) * bytes),
                     -((uint64_t)tree->first * bytes));
    return layout_even(all, 1, bytes, bytes);
}

void host_gather(struct builder *b, const struct subgroup *host, int root, struct plan_ref from,
                 struct plan_ref to, uint64_t bytes) {
    if (in_engine(b, host)) {
        build_stage(b, host, of_bytes(COLL_GATHER, root, bytes), NULL, from, to);
        return;
    }
    struct tree tree;
    tree_knomial(&tree, host, root, TREE_RADIX);
    struct layout blocks = subtree_blocks(b, &tree, to, bytes);
    build_copy(b, layout_at(&blocks, host->me), from, bytes);
    tree_gather(b, &tree, &blocks);
}

void host_scatter(struct builder *b, const struct subgroup *host, int root, struct plan_ref from,
                  struct plan_ref to, uint64_t bytes) {
    if (in_engine(b, host)) {
        build_stage(b, host, of_bytes(COLL_SCATTER, root, bytes), NULL, from, to);
        return;
    }
    struct tree tree;
    tree_knomial(&tree, host, root, TREE_RADIX);
    struct layout blocks = subtree_blocks(b, &tree, from, bytes);
    tree_scatter(b, &tree, &blocks);
    build_copy(b, to, layout_at(&blocks, host->me), bytes);
}

void host_alltoall(struct builder *b, const struct subgroup *host, struct plan_ref from,
                   struct plan_ref to, uint64_t bytes) {
    if (in_engine(b, host) && host->size <= SHM_GROUP_MAX)
        build_stage(b, host, of_bytes(COLL_ALLTOALL, 0, bytes), NULL, from, to);
    else
        bruck_alltoall(b, host, from, to, bytes, bytes);
}

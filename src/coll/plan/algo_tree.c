/* Algorithms on trees: k-nomial ones, the double binary tree, and scatter with allgather. */
#include "coll/plan/algo.h"

/* The most scratch that a rank spends on receiving from many children at once. */
#define CHILDREN_ROOM MIB

/* ---- K-nomial trees ---- */

/* The subtree over `span` indices from `first`. Its head is the root if that is among them, so
 * that no index is rotated and a reduction keeps the order of the ranks. */
static struct tree_child subtree(const struct subgroup *group, int root, int64_t first,
                                 int64_t span) {
    int end = (int)(first + span < group->size ? first + span : group->size);
    return (struct tree_child){root >= first && root < end ? root : (int)first, (int)first, end};
}

static void knomial_of(struct tree *tree, const struct subgroup *group, int me, int root,
                       int radix) {
    tree->group = group;
    tree->parent = -1;
    tree->first = me;
    tree->end = me + 1;
    tree->child_count = 0;
    for (int64_t span = 1; span < group->size; span *= radix) {
        struct tree_child above = subtree(group, root, me - me % (span * radix), span * radix);
        if (above.index != me) {
            tree->parent = above.index;
            return;
        }
        for (int64_t first = tree->first - span; first >= above.first; first -= span)
            tree->children[tree->child_count++] = subtree(group, root, first, span);
        for (int64_t first = tree->first + span; first < above.end; first += span)
            tree->children[tree->child_count++] = subtree(group, root, first, span);
        tree->first = above.first;
        tree->end = above.end;
    }
}

void tree_knomial(struct tree *tree, const struct subgroup *group, int root, int radix) {
    knomial_of(tree, group, group->me, root, radix);
}

/* ---- What any tree can carry ---- */

struct plan_ref tree_reduce(struct builder *b, const struct tree *tree, struct plan_ref from,
                            const struct plan_ref *to, uint64_t count) {
    uint64_t bytes = count * b->wide_size;
    if (tree->child_count > 0) {
        uint64_t slots = max_u64(2, CHILDREN_ROOM / max_u64(bytes, 1));
        struct plan_ref scratch = build_scratch(b, min_u64(slots, tree->child_count) * bytes);
        struct plan_ref sum = to ? *to : build_scratch(b, bytes);
        for (int i = 0; i < tree->child_count; i++) {
            struct plan_ref slot = ref_at(scratch, (uint64_t)i % slots * bytes);
            bool before = tree->children[i].index < tree->group->me;
            build_receive(b, tree->group, tree->children[i].index, slot, bytes);
            build_reduce(b, sum, before ? slot : from, before ? from : slot, count);
            from = sum;
        }
    }
    if (tree->parent >= 0)
        build_send(b, tree->group, tree->parent, from, bytes);
    return from;
}

void tree_reduce_out(struct builder *b, const struct tree *tree, struct plan_ref wide,
                     struct plan_ref out, uint64_t count) {
    if (tree->parent >= 0) {
        tree_reduce(b, tree, wide, NULL, count);
        return;
    }
    struct plan_ref partial = build_partial(b, out, count);
    build_finish(b, out, tree_reduce(b, tree, wide, &partial, count), count);
}

void tree_broadcast(struct builder *b, const struct tree *tree, struct plan_ref at,
                    uint64_t bytes) {
    if (tree->parent >= 0)
        build_receive(b, tree->group, tree->parent, at, bytes);
    for (int i = tree->child_count - 1; i >= 0; i--)
        build_send(b, tree->group, tree->children[i].index, at, bytes);
}

static uint64_t run_bytes(const struct layout *layout, int first, int end) {
    return layout_run(layout, first, end - 1).count * layout->size;
}

void tree_scatter(struct builder *b, const struct tree *tree, const struct layout *layout) {
    if (tree->parent >= 0)
        build_receive(b, tree->group, tree->parent, layout_at(layout, tree->first),
                      run_bytes(layout, tree->first, tree->end));
    for (int i = tree->child_count - 1; i >= 0; i--) {
        const struct tree_child *child = &tree->children[i];
        build_send(b, tree->group, child->index, layout_at(layout, child->first),
                   run_bytes(layout, child->first, child->end));
    }
}

void tree_gather(struct builder *b, const struct tree *tree, const struct layout *layout) {
    for (int i = 0; i < tree->child_count; i++) {
        const struct tree_child *child = &tree->children[i];
        build_receive(b, tree->group, child->index, layout_at(layout, child->first),
                      run_bytes(layout, child->first, child->end));
    }
    if (tree->parent >= 0)
        build_send(b, tree->group, tree->parent, layout_at(layout, tree->first),
                   run_bytes(layout, tree->first, tree->end));
}

/* ---- Collectives on a k-nomial tree ---- */

void broadcast_knomial(struct builder *b) {
    struct tree tree;
    tree_knomial(&tree, b->all, b->call->root, b->radix);
    tree_broadcast(b, &tree, b->out, b->count * b->size);
}

void reduce_knomial(struct builder *b) {
    struct tree tree;
    tree_knomial(&tree, b->all, b->call->root, b->radix);
    tree_reduce_out(b, &tree, build_wide(b, b->in, b->count), b->out, b->count);
}

void allreduce_knomial(struct builder *b) {
    struct tree tree;
    tree_knomial(&tree, b->all, 0, b->radix);
    tree_reduce_out(b, &tree, build_wide(b, b->in, b->count), b->out, b->count);
    tree_broadcast(b, &tree, b->out, b->count * b->size);
}

/* Where a rank keeps the blocks of its subtree. A leaf needs only its own, which is at `own`. */
static struct layout subtree_layout(struct builder *b, const struct tree *tree,
                                    struct plan_ref own) {
    uint64_t bytes = b->count * b->size;
    if (tree->child_count > 0 || tree->parent < 0)
        own = build_scratch(b, (uint64_t)(tree->end - tree->first) * bytes);
    return layout_split(ref_at(own, -((uint64_t)tree->first * bytes)), b->size,
                        b->count * (uint64_t)b->all->size, b->all->size);
}

void gather_knomial(struct builder *b) {
    struct tree tree;
    tree_knomial(&tree, b->all, b->call->root, b->radix);
    if (tree.parent >= 0) {
        struct plan_ref own = {b->in.offset, PLAN_IN};
        struct layout scratch = subtree_layout(b, &tree, own);
        build_copy(b, layout_at(&scratch, b->all->me), own, b->count * b->size);
        tree_gather(b, &tree, &scratch);
        return;
    }
    struct layout out = allgather_begin(b);
    struct layout scratch = out.packed ? out : subtree_layout(b, &tree, b->in);
    tree_gather(b, &tree, &scratch);
    layout_copy(b, &out, &scratch, 0, b->all->me);
    layout_copy(b, &out, &scratch, b->all->me + 1, b->all->size - b->all->me - 1);
}

void scatter_knomial(struct builder *b) {
    struct tree tree;
    tree_knomial(&tree, b->all, b->call->root, b->radix);
    struct layout scratch;
    if (tree.parent >= 0) {
        scratch = subtree_layout(b, &tree, b->out);
    } else {
        struct layout in = layout_of_set(b, &b->map.sends);
        scratch = in.packed ? in : subtree_layout(b, &tree, b->out);
        layout_copy(b, &scratch, &in, 0, b->all->size);
    }
    tree_scatter(b, &tree, &scratch);
    if (tree.parent >= 0 || !b->call->in_place)
        build_copy(b, b->out, layout_at(&scratch, b->all->me), b->count * b->size);
}

/* ---- Scatter with allgather ---- */

static bool subtree_holds(const struct tree *tree, int index) {
    return index >= tree->first && index < tree->end;
}

/* The scatter leaves each rank with the parts of its subtree. A ring brings it the others. */
void broadcast_scatter_allgather(struct builder *b) {
    const struct subgroup *all = b->all;
    struct tree tree;
    struct tree right;
    tree_knomial(&tree, all, b->call->root, b->radix);
    knomial_of(&right, all, subgroup_ahead(all, 1), b->call->root, b->radix);
    struct layout parts = layout_split(b->out, b->size, b->count, all->size);
    tree_scatter(b, &tree, &parts);
    for (int round = 0; round < all->size - 1; round++) {
        if (!subtree_holds(&right, subgroup_ahead(all, -round)))
            layout_send(b, all, subgroup_ahead(all, 1), &parts, subgroup_ahead(all, -round));
        if (!subtree_holds(&tree, subgroup_ahead(all, -round - 1)))
            layout_receive(b, all, subgroup_ahead(all, -1), &parts,
                           subgroup_ahead(all, -round - 1));
    }
}

/* ---- The double binary tree ----
 *
 * Below the root, the other ranks are nodes 1 to `last` of a binary tree in order, whose leaves are
 * the odd ones. The second tree is the first moved on by one rank, so that a rank is an inner node
 * in one of them at most. Each carries half of the data. */

static int node_index(const struct subgroup *group, int root, int shift, int64_t node) {
    int64_t last = group->size - 1;
    return node == 0 ? root : (int)((root + 1 + (node - 1 + shift) % last) % group->size);
}

static int64_t top_node(int64_t last) {
    return (int64_t)1 << (63 - __builtin_clzll((uint64_t)last));
}

static int64_t parent_node(int64_t node, int64_t last) {
    if (node == top_node(last))
        return 0;
    do {
        int64_t bit = node & -node;
        node += node & (2 * bit) ? -bit : bit;
    } while (node > last);
    return node;
}

void tree_binary(struct tree *tree, const struct subgroup *group, int root, int shift) {
    int64_t last = group->size - 1;
    int64_t below[2] = {0, 0};
    tree->group = group;
    tree->parent = -1;
    if (group->me != root) {
        int64_t node = (subgroup_ahead(group, -root) - 1 + last - shift) % last + 1;
        int64_t half = (node & -node) / 2;
        tree->parent = node_index(group, root, shift, parent_node(node, last));
        below[0] = half ? node - half : 0;
        while (node + half > last)
            half /= 2;
        below[1] = half ? node + half : 0;
    } else if (last > 0) {
        below[0] = top_node(last);
    }
    tree->child_count = 0;
    for (int i = 0; i < 2; i++)
        if (below[i])
            tree->children[tree->child_count++].index = node_index(group, root, shift, below[i]);
}

/* Several fragments take the trees in turn. Were each split between them, a pipeline would wait for
 * the depth of one tree at a rank that is near the top of the other. */
static void double_tree(struct builder *b, int root, bool up, bool down) {
    int parts = b->count < b->call->count ? 1 : 2;
    struct layout out = layout_split(b->out, b->size, b->count, parts);
    struct layout in = layout_moved(&out, b->in, b->size);
    for (int half = 0; half < parts; half++) {
        struct tree tree;
        uint64_t count = layout_count(&out, half);
        tree_binary(&tree, b->all, root, (int)((b->fragment + half) % 2));
        build_forget_receives(b);
        if (up)
            tree_reduce_out(b, &tree, build_wide(b, layout_at(&in, half), count),
                            layout_at(&out, half), count);
        if (down)
            tree_broadcast(b, &tree, layout_at(&out, half), count * b->size);
    }
}

void broadcast_double_tree(struct builder *b) {
    double_tree(b, b->call->root, false, true);
}

void reduce_double_tree(struct builder *b) {
    double_tree(b, b->call->root, true, false);
}

void allreduce_double_tree(struct builder *b) {
    double_tree(b, 0, true, true);
}

/* The algorithms. A function named KIND_ALGORITHM lists the steps of one fragment of a call. The
 * others are the parts that algorithms share: they work on any group of the members, which is how
 * hierarchies compose them. Partial results are wide; `out` always gets finished elements. */
#pragma once

#include "coll/plan/builder.h"

/* ---- algo_tree.c ---- */

/* A rank's place in a tree. In a k-nomial one, each subtree is a run of indices. */
struct tree {
    const struct ranks *group;
    int parent; /* -1 at the root */
    int first, end;
    int child_count;
    struct tree_child {
        int index, first, end;
    } children[6 * PLAN_RADIX_MAX]; /* nearest first; 64^6 is more than any team */
};

void tree_knomial(struct tree *tree, const struct ranks *group, int root, int radix);
/* Returns where this subtree's result is: at `to` if that is given and there are children. */
struct plan_ref tree_reduce(struct builder *b, const struct tree *tree, struct plan_ref from,
                            const struct plan_ref *to, uint64_t count);
/* The same, finished at the root. */
void tree_reduce_out(struct builder *b, const struct tree *tree, struct plan_ref wide,
                     struct plan_ref out, uint64_t count);
void tree_broadcast(struct builder *b, const struct tree *tree, struct plan_ref at, uint64_t bytes);
/* Moves the blocks of a packed layout, in which each rank has space for those of its subtree. */
void tree_scatter(struct builder *b, const struct tree *tree, const struct layout *layout);
void tree_gather(struct builder *b, const struct tree *tree, const struct layout *layout);

void broadcast_knomial(struct builder *b);
void reduce_knomial(struct builder *b);
void allreduce_knomial(struct builder *b);
void gather_knomial(struct builder *b);
void scatter_knomial(struct builder *b);
void broadcast_double_tree(struct builder *b);
void reduce_double_tree(struct builder *b);
void allreduce_double_tree(struct builder *b);
void broadcast_scatter_allgather(struct builder *b);

/* ---- algo_direct.c ---- */

/* Everyone sends block i to member i, which reduces in the order of the members. Returns where the
 * result is: at `to` if that is given and there are other members. */
struct plan_ref direct_reduce_scatter(struct builder *b, const struct ranks *group,
                                      const struct layout *wide, const struct plan_ref *to);
void direct_allgather(struct builder *b, const struct ranks *group, const struct layout *layout);
/* Exchanges the call's blocks that have at least `least` bytes. */
void direct_alltoall(struct builder *b, const struct layout *in, const struct layout *out,
                     uint64_t least);
/* The output's layout, with the rank's own block put in. */
struct layout allgather_begin(struct builder *b);
/* Where the result of a reduce-scatter goes. */
struct plan_ref reduce_scatter_out(const struct builder *b, const struct layout *in);

void gather_linear(struct builder *b);
void scatter_linear(struct builder *b);
void allgather_pairwise(struct builder *b);
void alltoall_pairwise(struct builder *b);
void reduce_scatter_pairwise(struct builder *b);
void reduce_linear(struct builder *b);
void allreduce_linear(struct builder *b);
void alltoall_one_sided(struct builder *b);

/* ---- algo_recursive.c ---- */

void recursive_allreduce(struct builder *b, const struct ranks *group, struct plan_ref wide,
                         struct plan_ref out, uint64_t count);
void halving_allreduce(struct builder *b, const struct ranks *group, struct plan_ref wide,
                       struct plan_ref out, uint64_t count);

void allreduce_recursive(struct builder *b);
void allreduce_scatter_reduce(struct builder *b);
void reduce_scatter_reduce(struct builder *b);
void reduce_scatter_recursive(struct builder *b);
void scan_recursive(struct builder *b);

/* ---- algo_ring.c ---- */

void broadcast_ring(struct builder *b);
void allreduce_ring(struct builder *b);
void allgather_ring(struct builder *b);
void allgather_neighbour(struct builder *b);
void reduce_scatter_ring(struct builder *b);
void scan_ring(struct builder *b);

/* ---- algo_bruck.c ---- */

/* Blocks of up to this many bytes take Bruck's route in the hybrid alltoallv. */
enum { HYBRID_SMALL = 56 };

/* The rank's own block is in `layout` already. */
void bruck_allgather(struct builder *b, const struct ranks *group, const struct layout *layout);

void barrier_bruck(struct builder *b);
void allgather_bruck(struct builder *b);
void alltoall_bruck(struct builder *b);
void alltoall_hybrid(struct builder *b);

/* ---- algo_hierarchy.c ---- */

/* Whether the placement has a level that is neither all ranks together nor each alone. */
bool leaders_fit(const struct plan_spec *spec);
bool multi_leader_fits(const struct plan_spec *spec);

void broadcast_leaders(struct builder *b);
void reduce_leaders(struct builder *b);
void allreduce_leaders(struct builder *b);
void allgather_leaders(struct builder *b);
void broadcast_multi_leader(struct builder *b);
void allreduce_multi_leader(struct builder *b);

/* The algorithms. A function named KIND_ALGORITHM lists the steps of one fragment of a call. The
 * others are the parts that algorithms share: they work on any group of the members, which is how
 * hierarchies compose them. Partial results are wide; `out` always gets finished elements. */
#pragma once

#include "coll/plan/builder.h"

/* ---- algo_tree.c ---- */

/* A rank's place in a tree. In a k-nomial one, each subtree is a run of indices. */
struct tree {
    const struct subgroup *group;
    int parent; /* -1 at the root */
    int first, end;
    int child_count;
    struct tree_child {
        int index, first, end;
    } children[6 * PLAN_RADIX_MAX]; /* nearest first; 64^6 is more than any team */
};

void tree_knomial(struct tree *tree, const struct subgroup *group, int root, int radix);
/* One of two binary trees, by `shift`, that have no inner node in common. It has no runs. */
void tree_binary(struct tree *tree, const struct subgroup *group, int root, int shift);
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
struct plan_ref direct_reduce_scatter(struct builder *b, const struct subgroup *group,
                                      const struct layout *wide, const struct plan_ref *to);
void direct_allgather(struct builder *b, const struct subgroup *group, const struct layout *layout);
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

void recursive_allreduce(struct builder *b, const struct subgroup *group, struct plan_ref wide,
                         struct plan_ref out, uint64_t count);
void halving_allreduce(struct builder *b, const struct subgroup *group, struct plan_ref wide,
                       struct plan_ref out, uint64_t count);
/* One of those two, by the size of the fragment, for a group with one member on each host. */
void allreduce_across(struct builder *b, const struct subgroup *group, struct plan_ref wide,
                      struct plan_ref out, uint64_t count);
/* `in` has the caller's elements, unless it `is_wide`. */
void halving_reduce_scatter(struct builder *b, const struct subgroup *group,
                            const struct layout *in, bool is_wide, struct plan_ref out);
/* These two combine in the order of recursive_allreduce(). They return where the wide result is. */
struct plan_ref halving_reduce_scatter_wide(struct builder *b, const struct subgroup *group,
                                            const struct layout *wide);
struct plan_ref recursive_reduce(struct builder *b, const struct subgroup *group, int root,
                                 struct plan_ref wide, uint64_t count);

void allreduce_recursive(struct builder *b);
void allreduce_scatter_reduce(struct builder *b);
void reduce_scatter_reduce(struct builder *b);
void reduce_scatter_recursive(struct builder *b);
void scan_recursive(struct builder *b);

/* ---- algo_ring.c ---- */

/* The rank's own block is in `layout` already. */
void ring_allgather(struct builder *b, const struct subgroup *group, const struct layout *layout);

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
void bruck_allgather(struct builder *b, const struct subgroup *group, const struct layout *layout);
/* The same, but directly where that takes one round too. */
void subgroup_allgather(struct builder *b, const struct subgroup *group,
                        const struct layout *layout);
/* The blocks have `bytes` each, and are `stride` apart in both buffers. */
void bruck_alltoall(struct builder *b, const struct subgroup *group, struct plan_ref in,
                    struct plan_ref out, uint64_t bytes, uint64_t stride);

void barrier_bruck(struct builder *b);
void allgather_bruck(struct builder *b);
void alltoall_bruck(struct builder *b);
void alltoall_hybrid(struct builder *b);

/* ---- algo_hierarchy.c ---- */

/* Whether the placement has a level that is neither all ranks together nor each alone. */
bool leaders_fit(const struct plan_spec *spec);
/* Whether there are several hosts, and one has several members. */
bool levels_fit(const struct plan_spec *spec);
bool multi_leader_fits(const struct plan_spec *spec);

void broadcast_leaders(struct builder *b);
void reduce_leaders(struct builder *b);
void allreduce_leaders(struct builder *b);
void allgather_leaders(struct builder *b);
void broadcast_multi_leader(struct builder *b);
void allreduce_multi_leader(struct builder *b);

/* ---- host_stages.c ----
 *
 * Collectives among the members of a host: each is a PLAN_STAGE if the spec is `staged`, and
 * otherwise messages. Roots are indices in `host`. Reductions take and give wide elements, and
 * return where the result is. */

struct plan_ref host_reduce(struct builder *b, const struct subgroup *host, int root,
                            struct plan_ref wide, uint64_t count);
void host_broadcast(struct builder *b, const struct subgroup *host, int root, struct plan_ref at,
                    uint64_t bytes);
struct plan_ref host_reduce_scatter(struct builder *b, const struct subgroup *host,
                                    const struct layout *wide);
/* Each member's own block is in the layout already. */
void host_allgather(struct builder *b, const struct subgroup *host, const struct layout *layout);
/* Blocks of `bytes`, which are packed where there is one for each member. */
void host_gather(struct builder *b, const struct subgroup *host, int root, struct plan_ref from,
                 struct plan_ref to, uint64_t bytes);
void host_scatter(struct builder *b, const struct subgroup *host, int root, struct plan_ref from,
                  struct plan_ref to, uint64_t bytes);
void host_alltoall(struct builder *b, const struct subgroup *host, struct plan_ref from,
                   struct plan_ref to, uint64_t bytes);

/* ---- algo_levels.c ---- */

/* How a fragment is shared out among the members of a host. */
struct slicing {
    const struct grouping *hosts;
    struct subgroup host;
    int count;      /* of slices, on every host */
    int first, end; /* those that this rank owns */
    int stand_in;   /* as in struct subgroup */
    int leader;     /* the index in `host` of the owner of slice 0 */
};

/* How many slices the call has: its choice, or more the more data there is. */
int levels_slices(const struct plan_spec *spec);
/* The default fragment, which is `most` unless that would leave too few to pipeline. */
uint64_t levels_fragment(const struct plan_spec *spec, uint64_t most);
/* The default radix where hosts meet by recursive k-ing: the quickest for their number. */
int levels_recursive_radix(const struct plan_spec *spec);
/* A single slice belongs to `root` on its host, unless that is -1. */
struct slicing slicing_of(const struct builder *b, int count, int root);
/* The first slice of this member of the host, or of a later one. */
int slicing_first(const struct slicing *slicing, int member);
/* For each member of the host, its run of a packed layout of the slices. */
struct layout slicing_shares(struct builder *b, const struct slicing *slicing,
                             const struct layout *slices);
/* Reduces a packed layout of slices over the host, each to its owner. Returns the base at which
 * that layout finds the sums of this rank's slices. */
struct plan_ref slicing_reduce(struct builder *b, const struct slicing *slicing,
                               const struct layout *wide);
/* Gives every member of the host all the slices of a packed layout, from their owners. */
void slicing_spread(struct builder *b, const struct slicing *slicing, const struct layout *slices);

/* Goes through the slices that this rank owns, as strands that do not wait for each other. Begin
 * with only `slicing` set. A strand's working memory lasts until the next. */
struct strands {
    const struct slicing *slicing;
    int slice;
    struct subgroup across; /* its owners */
    bool begun;
    struct fork fork;
    size_t arena_used;
};

bool strands_next(struct builder *b, struct strands *strands);

void allreduce_levels(struct builder *b);
void broadcast_levels(struct builder *b);
void reduce_levels(struct builder *b);

/* ---- algo_levels_blocks.c ---- */

/* Among how many blocks the bytes of a fragment are shared out. */
uint64_t levels_blocks_in_fragment(const struct plan_spec *spec);
/* Why an alltoall cannot go in levels, or NULL. */
const char *alltoall_levels_objection(const struct plan_spec *spec);

void gather_levels(struct builder *b);
void scatter_levels(struct builder *b);
void allgather_levels(struct builder *b);
void reduce_scatter_levels(struct builder *b);
void alltoall_levels(struct builder *b);

/* The shapes of a host's members: who reads whose flags. These are pure functions. A member is an
 * index among the team's members on this host, in rank order. */
#pragma once

#include "coll/team/engines.h"

enum { SHM_MEMBERS_MAX = 4096, TREE_LEVELS_MAX = 12 };

/* The members that meet at one level. Each stands for a subtree, which is a run of positions. The
 * first is the leader, which stands for them all at the next level. */
struct tree_group {
    int size, me;
    uint16_t members[SHM_GROUP_MAX];
    uint16_t first[SHM_GROUP_MAX + 1]; /* by index, and one more: where its run begins */
};

/* One member's part of a tree. All members have the same depth. */
struct member_tree {
    int depth;
    int height; /* it is in the tree's groups below this level, and leads all but the last */
    struct tree_group levels[TREE_LEVELS_MAX];
};

/* The tree over rank numbers, in which a position is a member. The lowest level pairs the first
 * few members, if `size` is not a power of the radix times one smaller factor: it returns whether
 * there is such a level. From `height` on, `levels` has the groups of the butterfly, where members
 * meet that have the same place in each subtree. The second of a pair is alone in those. */
bool tree_by_rank(struct member_tree *tree, int size, int me);

/* The tree that joins the members of a cache, then of a NUMA node, of a package, and of the host.
 * From `height` on, a member is alone. It fills in `positions`, by member. False if out of memory.
 */
bool tree_by_place(struct member_tree *tree, int size, int me, const struct topology_place *places,
                   uint16_t *positions);

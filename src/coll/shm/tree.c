#include "coll/shm/tree.h"

#include <stdlib.h>

static struct tree_group alone(int member, int position) {
    return (struct tree_group){.size = 1,
                               .members = {(uint16_t)member},
                               .first = {(uint16_t)position, (uint16_t)(position + 1)}};
}

/* ---- By rank: the groups of coll/plan/algo_recursive.c ---- */

static uint16_t unfolded(int index, int pairs) {
    return (uint16_t)(index < pairs ? 2 * index : index + pairs);
}

static struct tree_group round_group(int me, int pairs, int distance, int size) {
    struct tree_group group = {.size = size, .me = me / distance % size};
    int first = me - me % (distance * size);
    for (int at = 0; at < size; at++)
        group.members[at] = unfolded(me + (at - group.me) * distance, pairs);
    for (int at = 0; at <= size; at++)
        group.first[at] = unfolded(first + at * distance, pairs);
    return group;
}

bool tree_by_rank(struct member_tree *tree, int size, int me) {
    int radix = shm_order_radix(size);
    int core = recursive_core_size(size, radix);
    int pairs = size - core;
    bool paired = me < 2 * pairs;
    bool second = paired && me % 2;
    tree->depth = 0;
    if (pairs)
        tree->levels[tree->depth++] = paired ? round_group(me, 0, 1, 2) : alone(me, me);
    for (int distance = 1; distance < core; distance *= radix) {
        int round_size = core / distance < radix ? core / distance : radix;
        tree->levels[tree->depth++] =
            second ? alone(me, me)
                   : round_group(paired ? me / 2 : me - pairs, pairs, distance, round_size);
    }
    for (tree->height = 1; tree->height < tree->depth && !tree->levels[tree->height - 1].me;)
        tree->height++;
    return pairs > 0;
}

/* ---- By place ---- */

/* A key holds a member's package, node, cache and number, in that order, so that sorting brings
 * neighbours together. Without its lowest fields it names a domain. */
enum { FIELD_BITS = 16, KEY_FIELDS = 4 };

static uint64_t key_of(struct topology_place place, int member) {
    return (uint64_t)(uint16_t)place.package << 3 * FIELD_BITS |
           (uint64_t)(uint16_t)place.node << 2 * FIELD_BITS |
           (uint64_t)(uint16_t)place.cache << FIELD_BITS | (uint16_t)member;
}

static int compare_keys(const void *left, const void *right) {
    uint64_t a = *(const uint64_t *)left;
    uint64_t b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

/* The subtrees that are still to be joined. */
struct forest {
    const uint64_t *keys; /* by position */
    uint16_t *first;      /* by subtree, and one more: its first position */
    int count;
    int me, position;
};

static uint64_t domain_of(const struct forest *forest, int subtree, int fields) {
    return fields == KEY_FIELDS ? 0 : forest->keys[forest->first[subtree]] >> fields * FIELD_BITS;
}

/* Fills in `own` if we lead one of these subtrees. */
static bool find_own_group(const struct forest *forest, int begin, int end,
                           struct tree_group *own) {
    struct tree_group group = {.size = end - begin, .me = -1};
    for (int at = 0; at < group.size; at++) {
        group.first[at] = forest->first[begin + at];
        group.members[at] = (uint16_t)forest->keys[group.first[at]];
        if (group.members[at] == forest->me)
            group.me = at;
    }
    group.first[group.size] = forest->first[end];
    if (group.me >= 0)
        *own = group;
    return group.me >= 0;
}

/* Joins the subtrees of each domain, in groups of even size. False if no domain had two. */
static bool add_level(struct member_tree *tree, struct forest *forest, int fields) {
    struct tree_group own = alone(forest->me, forest->position);
    bool inside = false;
    int joined = 0;
    for (int begin = 0, end = 0; begin < forest->count; begin = end) {
        while (end < forest->count &&
               domain_of(forest, end, fields) == domain_of(forest, begin, fields))
            end++;
        int count = end - begin;
        int groups = (count + SHM_GROUP_MAX - 1) / SHM_GROUP_MAX;
        for (int group = 0; group < groups; group++) {
            int from = begin + group * count / groups;
            inside |= find_own_group(forest, from, begin + (group + 1) * count / groups, &own);
            forest->first[joined++] = forest->first[from];
        }
    }
    if (joined == forest->count)
        return false;
    forest->first[joined] = forest->first[forest->count];
    forest->count = joined;
    tree->levels[tree->depth++] = own;
    tree->height += inside;
    return true;
}

bool tree_by_place(struct member_tree *tree, int size, int me, const struct topology_place *places,
                   uint16_t *positions) {
    uint64_t *keys = malloc(((size_t)size + 1) * (sizeof(uint64_t) + sizeof(uint16_t)));
    if (!keys)
        return false;
    for (int member = 0; member < size; member++)
        keys[member] = key_of(places[member], member);
    qsort(keys, (size_t)size, sizeof *keys, compare_keys);
    struct forest forest = {keys, (uint16_t *)(keys + size + 1), size, me, 0};
    for (int position = 0; position < size; position++)
        positions[(uint16_t)keys[position]] = forest.first[position] = (uint16_t)position;
    forest.first[size] = (uint16_t)size;
    forest.position = positions[me];
    tree->depth = tree->height = 0;
    for (int fields = 1; fields <= KEY_FIELDS; fields++)
        while (add_level(tree, &forest, fields))
            continue;
    free(keys);
    return true;
}

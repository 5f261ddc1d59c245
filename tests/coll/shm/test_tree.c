/* The shapes of trees, on machines that hwloc makes up. */
#include <stdlib.h>
#include <string.h>

#include "coll/shm/tree.h"
#include "support/test.h"

/* Every member of a group must see the same group. */
static void check_group(const struct member_tree *trees, int member, int level) {
    const struct tree_group *group = &trees[member].levels[level];
    assert_in_range(group->size, 1, SHM_GROUP_MAX);
    assert_int_equal(group->members[group->me], member);
    for (int at = 0; at < group->size; at++) {
        const struct tree_group *theirs = &trees[group->members[at]].levels[level];
        assert_int_equal(theirs->size, group->size);
        assert_int_equal(theirs->me, at);
        assert_memory_equal(theirs->members, group->members, sizeof group->members);
        assert_memory_equal(theirs->first, group->first, sizeof group->first);
    }
}

/* Each member stands for just the positions of the group that it led, and the top for all. */
static void check_tree(const struct member_tree *trees, int size, const uint16_t *positions) {
    for (int member = 0; member < size; member++) {
        const struct member_tree *tree = &trees[member];
        int first = positions ? positions[member] : member;
        int end = first + 1;
        assert_int_equal(tree->depth, trees[0].depth);
        assert_in_range(tree->height, 1, tree->depth);
        for (int level = 0; level < tree->depth; level++) {
            const struct tree_group *group = &tree->levels[level];
            check_group(trees, member, level);
            if (level >= tree->height)
                continue;
            assert_int_equal(group->first[group->me], first);
            assert_int_equal(group->first[group->me + 1], end);
            assert_true(level == tree->depth - 1 || (group->me == 0) == (level < tree->height - 1));
            first = group->first[0];
            end = group->first[group->size];
        }
        assert_true(tree->height < tree->depth || (first == 0 && end == size));
    }
}

TEST(the_tree_over_ranks_is_whole_and_low_at_every_size) {
    struct member_tree *trees = test_alloc(SHM_MEMBERS_MAX * sizeof *trees);
    for (int size = SHM_GROUP_MAX + 1; size <= SHM_MEMBERS_MAX; size += size < 300 ? 1 : 949) {
        bool paired = false;
        for (int member = 0; member < size; member++)
            paired = tree_by_rank(&trees[member], size, member);
        check_tree(trees, size, NULL);
        assert_in_range(trees[0].depth - paired, 1, size <= 256 ? 3 : 4);
        assert_true(!paired || size > 256 || size % 16);
    }
}

static struct member_tree *trees_of(const struct topology_place *places, int size) {
    struct member_tree *trees = test_alloc((size_t)size * sizeof *trees);
    uint16_t *positions = test_alloc((size_t)size * sizeof *positions);
    for (int member = 0; member < size; member++)
        assert_true(tree_by_place(&trees[member], size, member, places, positions));
    check_tree(trees, size, positions);
    return trees;
}

struct machine {
    const char *name, *description;
    int cores, packages, nodes, caches, depth;
};

static const struct machine machines[] = {
    {"chiplets", "package:2 numa:4 l3:3 core:8 pu:1", 192, 2, 8, 24, 4},
    {"one_cache_a_socket", "package:2 numa:1 l3:1 core:56 pu:1", 112, 2, 2, 2, 3},
    {"one_socket", "package:1 numa:1 l3:32 core:8 pu:1", 256, 1, 1, 32, 3},
};

static const char *const machine_names[] = {"chiplets", "one_cache_a_socket", "one_socket"};

/* How many edges of the tree join different packages, nodes and caches. */
static struct topology_place crossings(const struct member_tree *trees,
                                       const struct topology_place *places, int size) {
    struct topology_place count = {0};
    for (int member = 0; member < size; member++) {
        int leader = trees[member].levels[trees[member].height - 1].members[0];
        count.package += places[member].package != places[leader].package;
        count.node += places[member].node != places[leader].node;
        count.cache += places[member].cache != places[leader].cache;
    }
    return count;
}

TEST_EACH(the_tree_leaves_each_cache_node_and_package_once_under_any_binding, machine_names) {
    const struct machine *machine = machines;
    while (strcmp(machine->name, test_variant()) != 0)
        machine++;
    assert_int_equal(setenv("HWLOC_SYNTHETIC", machine->description, 1), 0);
    struct processor list[CPU_SETSIZE];
    struct topology_place *places = test_alloc((size_t)machine->cores * sizeof *places);
    cpu_set_t all;
    CPU_ZERO(&all);
    for (int core = 0; core < machine->cores; core++)
        CPU_SET(core, &all);
    assert_int_equal(topology_list(&all, list), machine->cores);
    if (list[0].place.package < 0)
        test_skip("hwloc 2 is not installed");
    for (int core = 0; core < machine->cores; core++)
        places[core] = list[core].place;
    for (int binding = 0; binding < 4; binding++) {
        const struct member_tree *trees = trees_of(places, machine->cores);
        struct topology_place count = crossings(trees, places, machine->cores);
        assert_int_equal(trees[0].depth, machine->depth);
        assert_int_equal(count.package, machine->packages - 1);
        assert_int_equal(count.node, machine->nodes - 1);
        assert_int_equal(count.cache, machine->caches - 1);
        for (int at = 1; at < machine->cores; at++) {
            uint64_t other = random_below((uint64_t)at + 1);
            struct topology_place moved = places[at];
            places[at] = places[other];
            places[other] = moved;
        }
    }
}

TEST(members_that_are_not_bound_form_even_groups) {
    enum { SIZE = 1000 };
    struct topology_place *places = test_alloc(SIZE * sizeof *places);
    memset(places, 0xff, SIZE * sizeof *places);
    const struct member_tree *trees = trees_of(places, SIZE);
    assert_int_equal(trees[0].depth, 3);
    for (int member = 0; member < SIZE; member++)
        assert_in_range(trees[member].levels[0].size, 15, 16);
}

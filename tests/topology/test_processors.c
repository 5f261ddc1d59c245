/* Cores, caches, nodes and packages, mostly on machines that hwloc makes up. */
#include <linux/mempolicy.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "support/test.h"
#include "topology/topology.h"

static cpu_set_t range(int first, int last) {
    cpu_set_t set;
    CPU_ZERO(&set);
    for (int number = first; number <= last; number++)
        CPU_SET(number, &set);
    return set;
}

static struct topology_place place_of(int first, int last) {
    cpu_set_t set = range(first, last);
    return topology_place_of(&set);
}

static int package_of(int first, int last) {
    return place_of(first, last).package;
}

static void make_up(const char *machine) {
    assert_int_equal(setenv("HWLOC_SYNTHETIC", machine, 1), 0);
    if (package_of(0, 0) < 0)
        test_skip("hwloc 2 is not installed");
}

TEST(hwloc_names_the_package_that_holds_a_binding) {
    make_up("package:2 core:4 pu:2");
    assert_int_equal(package_of(2, 7), 0);
    assert_int_equal(package_of(8, 9), 1);
    assert_int_equal(package_of(7, 8), -1);
}

TEST(threads_of_one_core_are_listed_together_however_they_are_numbered) {
    make_up("package:2 core:2 pu:2(indexes=0,4,1,5,2,6,3,7)");
    struct processor list[CPU_SETSIZE];
    const int expected[][3] = {{4, 0, 0}, {1, 1, 0}, {5, 1, 0}, {2, 2, 1},
                               {6, 2, 1}, {3, 3, 1}, {7, 3, 1}, {8, 8, -1}};
    cpu_set_t set = range(1, 8);
    assert_int_equal(topology_list(&set, list), COUNT_OF(expected));
    for (size_t at = 0; at < COUNT_OF(expected); at++) {
        assert_int_equal(list[at].number, expected[at][0]);
        assert_int_equal(list[at].core, expected[at][1]);
        assert_int_equal(list[at].place.package, expected[at][2]);
    }
}

static void assert_place(struct topology_place place, int package, int node, int cache) {
    assert_int_equal(place.package, package);
    assert_int_equal(place.node, node);
    assert_int_equal(place.cache, cache);
}

TEST(a_binding_has_the_cache_and_the_node_that_hold_all_of_it) {
    make_up("package:2 numa:2 l3:2 core:4 pu:1");
    assert_place(place_of(21, 22), 1, 2, 5);
    assert_place(place_of(8, 15), 0, 1, -1);
    assert_place(place_of(7, 8), 0, -1, -1);
    assert_place(place_of(15, 16), -1, -1, -1);
}

static int policy_at(void *address) {
    int policy = -1;
    if (syscall(SYS_get_mempolicy, &policy, NULL, 0UL, address, (unsigned long)MPOL_F_ADDR) != 0)
        test_skip("memory policies are not available here");
    return policy;
}

TEST(a_preferred_node_holds_for_every_mapping_of_shared_memory) {
    int fd = memfd_create("test", MFD_CLOEXEC);
    assert_int_equal(ftruncate(fd, MIB), 0);
    void *ours = mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    void *theirs = mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    topology_prefer_node(ours, MIB, -1);
    assert_int_equal(policy_at(theirs), MPOL_DEFAULT);
    topology_prefer_node(ours, MIB, topology_current_node());
    assert_int_equal(policy_at(theirs), MPOL_PREFERRED);
}

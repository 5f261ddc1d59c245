/* Cores and packages, on machines that hwloc makes up. */
#include <stdlib.h>

#include "support/test.h"
#include "topology/topology.h"

static cpu_set_t range(int first, int last) {
    cpu_set_t set;
    CPU_ZERO(&set);
    for (int number = first; number <= last; number++)
        CPU_SET(number, &set);
    return set;
}

static int32_t package_of(int first, int last) {
    cpu_set_t set = range(first, last);
    return topology_package_of(&set);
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
    const struct processor expected[] = {{4, 0, 0}, {1, 1, 0}, {5, 1, 0}, {2, 2, 1},
                                         {6, 2, 1}, {3, 3, 1}, {7, 3, 1}, {8, 8, -1}};
    cpu_set_t set = range(1, 8);
    assert_int_equal(topology_list(&set, list), COUNT_OF(expected));
    assert_memory_equal(list, expected, sizeof expected);
}

/* The quota of a cgroup, read from made-up files. */
#include <limits.h>

#include "support/command.h"
#include "topology/topology.h"

static void put(const char *path, const char *text) {
    command_ok("mkdir -p $(dirname %s) && printf %%s '%s' > %s", path, text, path);
}

static int quota(const char *self) {
    put("self", self);
    return topology_cgroup_quota("self", test_format("%s/root", test_folder()));
}

TEST(unified_quota_is_rounded_up) {
    put("root/job/cpu.max", "150000 100000\n");
    assert_int_equal(quota("0::/job\n"), 2);
    put("root/job/cpu.max", "200000 100000\n");
    assert_int_equal(quota("0::/job\n"), 2);
    put("root/job/cpu.max", "1000 100000\n");
    assert_int_equal(quota("0::/job"), 1);
}

TEST(tightest_quota_up_to_the_root_counts) {
    put("cpu.max", "100000 100000\n");
    put("root/cpu.max", "800000 100000\n");
    put("root/a/cpu.max", "300000 100000\n");
    put("root/a/b/cpu.max", "max 100000\n");
    put("root/a/b/c/cpu.max", "500000 100000\n");
    assert_int_equal(quota("0::/a/b/c\n"), 3);
    assert_int_equal(quota("0::/\n"), 8);
    assert_int_equal(quota("0::/the/hosts/name/for/this/container\n"), 8);
}

TEST(version_1_is_read_from_the_cpu_controller_alone) {
    put("root/cpu/job/cpu.cfs_quota_us", "250000\n");
    put("root/cpu/job/cpu.cfs_period_us", "100000\n");
    put("root/cpu/cpu.cfs_quota_us", "-1\n");
    put("root/cpu/cpu.cfs_period_us", "100000\n");
    assert_int_equal(quota("5:memory:/other\n4:cpu,cpuacct:/job\n0::/\n"), 3);
    assert_int_equal(quota("4:cpuacct,cpu:/job\n"), 3);
    assert_int_equal(quota("4:cpu:/job\n"), 3);
    assert_int_equal(quota("4:cpuset:/job\n3:cpuacct:/job\n2:cpu:/\n"), INT_MAX);
}

TEST(missing_or_senseless_files_set_no_quota) {
    assert_int_equal(topology_cgroup_quota("absent", "root"), INT_MAX);
    assert_int_equal(quota(""), INT_MAX);
    assert_int_equal(quota("nonsense\n0::/job\n"), INT_MAX);
    const char *const texts[] = {"",         "max 100000", "100000",
                                 "100000 0", "-5 100000",  "99999999999999999999999 1"};
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        put("root/job/cpu.max", texts[i]);
        assert_int_equal(quota("0::/job\n"), INT_MAX);
    }
}

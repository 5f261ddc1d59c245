/* The host's processors: where this process may run, and which share a core or a package. It needs
 * nothing else of Weft, so the launcher compiles it too. hwloc is loaded at run time. */
#pragma once

#include <sched.h>
#include <stdint.h>

/* Equal values of `core` mean one core. `package` is -1 where it is not known. */
struct processor {
    int number, core, package;
};

/* The calling thread's affinity; or all processors, if there are more than a set can hold. */
cpu_set_t topology_allowed(void);
/* Lists the set so that neighbours stand together, and returns how many there are. Without hwloc,
 * each processor counts as a core. */
int topology_list(const cpu_set_t *set, struct processor list[CPU_SETSIZE]);
/* The package that holds all of the set, or -1. */
int32_t topology_package_of(const cpu_set_t *set);
/* That of this process's affinity at the first call. It is -1 on a host with one package. */
int32_t topology_own_package(void);
/* The NUMA node on which the calling thread runs now. */
int topology_current_node(void);

/* The cores that the cgroups of this process allow, rounded up, or INT_MAX. `self` is a file like
 * /proc/self/cgroup, and `root` a folder like /sys/fs/cgroup. */
int topology_cgroup_quota(const char *self, const char *root);

/* The host's processors: where this process may run, and which share a core, a cache or more. It
 * needs nothing else of Weft, so the launcher compiles it too. hwloc is loaded at run time. */
#pragma once

#include <sched.h>
#include <stdint.h>

/* A package, a NUMA node and a last-level cache. Each is -1 where it is not known, or not one. */
struct topology_place {
    int package, node, cache;
};

/* Equal values of `core` mean one core. */
struct processor {
    int number, core;
    struct topology_place place;
};

/* The calling thread's affinity; or all processors, if there are more than a set can hold. */
cpu_set_t topology_allowed(void);
/* Lists the set so that neighbours stand together, and returns how many there are. Without hwloc,
 * each processor counts as a core. */
int topology_list(const cpu_set_t *set, struct processor list[CPU_SETSIZE]);
/* The parts of the host that hold all of the set. */
struct topology_place topology_place_of(const cpu_set_t *set);
/* That of this process's affinity at the first call. */
struct topology_place topology_own_place(void);
/* Its package, which is quicker to find. It is -1 on a host with one package. */
int32_t topology_own_package(void);
/* The NUMA node on which the calling thread runs now. */
int topology_current_node(void);
/* The node of topology_own_place(), which is quicker to find. It is -1 on a host with one node. */
int topology_own_node(void);
/* Has the pages of shared memory come from a node, whoever touches them first. It does nothing for
 * node -1, or if the calling thread has a memory policy of its own. */
void topology_prefer_node(void *base, uint64_t size, int node);

/* The cores that the cgroups of this process allow, rounded up, or INT_MAX. `self` is a file like
 * /proc/self/cgroup, and `root` a folder like /sys/fs/cgroup. */
int topology_cgroup_quota(const char *self, const char *root);

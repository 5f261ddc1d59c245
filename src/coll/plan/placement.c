/* Where the ranks of a team are: groups them by host and package, and finds a rank's own package.
 */
#include <dlfcn.h>
#include <fcntl.h>
#include <hwloc.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/map.h"
#include "coll/plan/plan.h"

/* Ranks with equal keys form a group. */
static bool number_groups(struct grouping *grouping, int size, const uint64_t *keys) {
    struct map firsts = {0}; /* from a key to the entry of its lowest rank */
    bool numbered = true;
    for (int rank = 0; numbered && rank < size; rank++) {
        const int32_t *first = map_get(&firsts, keys[rank]);
        grouping->of[rank] = first ? *first : grouping->count++;
        numbered = first || map_put(&firsts, keys[rank], &grouping->of[rank]);
    }
    map_free(&firsts);
    return numbered;
}

static bool grouping_init(struct grouping *grouping, int size, const uint64_t *keys) {
    grouping->of = calloc((size_t)size, sizeof(int32_t));
    grouping->members = malloc((size_t)size * sizeof(int32_t));
    if (!grouping->of || !grouping->members || !number_groups(grouping, size, keys))
        return false;
    int32_t *start = grouping->start = calloc((size_t)grouping->count + 1, sizeof(int32_t));
    if (!start)
        return false;
    for (int rank = 0; rank < size; rank++)
        start[grouping->of[rank]]++;
    grouping->even = true;
    for (int group = 1; group < grouping->count; group++) {
        grouping->even = grouping->even && start[group] == start[0];
        start[group] += start[group - 1];
    }
    start[grouping->count] = size;
    for (int rank = size - 1; rank >= 0; rank--) /* each group's end moves back to its start */
        grouping->members[--start[grouping->of[rank]]] = rank;
    return true;
}

weft_status placement_init(struct placement *placement, int size, const uint64_t *hosts,
                           const int32_t *packages) {
    *placement = (struct placement){0};
    uint64_t *keys = malloc((size_t)size * sizeof *keys);
    bool made = keys && grouping_init(&placement->hosts, size, hosts);
    for (int rank = 0; made && rank < size; rank++)
        keys[rank] =
            (uint64_t)placement->hosts.of[rank] << 32 | (uint32_t)(packages ? packages[rank] : -1);
    made = made && grouping_init(&placement->packages, size, keys);
    free(keys);
    if (made)
        return WEFT_OK;
    placement_free(placement);
    return error_no_memory("the placement of a team");
}

static void grouping_free(struct grouping *grouping) {
    free(grouping->of);
    free(grouping->members);
    free(grouping->start);
    *grouping = (struct grouping){0};
}

void placement_free(struct placement *placement) {
    grouping_free(&placement->hosts);
    grouping_free(&placement->packages);
}

/* ---- A rank's own package ---- */

/* Whether hwloc is worth the milliseconds that it takes. The first package's list of processors is
 * "0-N", with N + 1 all of them, only if there is no other. */
static bool bound_among_packages(const cpu_set_t *bound) {
    long processors = sysconf(_SC_NPROCESSORS_ONLN);
    if (CPU_COUNT(bound) >= processors)
        return false;
    char list[32] = "";
    char all[32];
    snprintf(all, sizeof all, "0-%ld\n", processors - 1);
    fd_begin();
    int fd = fd_end(
        open("/sys/devices/system/cpu/cpu0/topology/core_siblings_list", O_RDONLY | O_CLOEXEC));
    bool known = fd >= 0 && read(fd, list, sizeof list - 1) > 0;
    fd_close(&fd);
    return known && strcmp(list, all) != 0;
}

struct hwloc {
    __typeof__(hwloc_topology_init) *init;
    __typeof__(hwloc_topology_load) *load;
    __typeof__(hwloc_topology_destroy) *destroy;
    __typeof__(hwloc_get_type_depth) *depth;
    __typeof__(hwloc_get_obj_by_depth) *object;
    __typeof__(hwloc_bitmap_isset) *has;
};

static bool hwloc_find(struct hwloc *hwloc) {
    /* It stays loaded, since its own plug-ins do. */
    void *library = dlopen("libhwloc.so.15", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return false;
    *hwloc = (struct hwloc){
        dlsym(library, "hwloc_topology_init"),    dlsym(library, "hwloc_topology_load"),
        dlsym(library, "hwloc_topology_destroy"), dlsym(library, "hwloc_get_type_depth"),
        dlsym(library, "hwloc_get_obj_by_depth"), dlsym(library, "hwloc_bitmap_isset"),
    };
    return hwloc->init && hwloc->load && hwloc->destroy && hwloc->depth && hwloc->object &&
           hwloc->has;
}

static int32_t package_holding(const struct hwloc *hwloc, hwloc_topology_t topology,
                               const cpu_set_t *processors) {
    int depth = hwloc->depth(topology, HWLOC_OBJ_PACKAGE);
    hwloc_obj_t package = depth >= 0 ? hwloc->object(topology, depth, 0) : NULL;
    for (; package; package = package->next_cousin) {
        int inside = 0;
        for (unsigned cpu = 0; cpu < CPU_SETSIZE; cpu++)
            inside += CPU_ISSET(cpu, processors) && hwloc->has(package->cpuset, cpu);
        if (inside == CPU_COUNT(processors))
            return (int32_t)package->os_index;
    }
    return -1;
}

int32_t placement_package_of(const cpu_set_t *processors) {
    struct hwloc hwloc;
    hwloc_topology_t topology;
    if (!hwloc_find(&hwloc) || hwloc.init(&topology) != 0) {
        log_line(LOG_INFO,
                 "hwloc 2 could not be loaded, so collectives take no notice of packages");
        return -1;
    }
    int32_t package =
        hwloc.load(topology) == 0 ? package_holding(&hwloc, topology, processors) : -1;
    hwloc.destroy(topology);
    return package;
}

static int32_t own_package = -1;

static void find_own_package(void) {
    cpu_set_t bound;
    if (sched_getaffinity(0, sizeof bound, &bound) == 0 && bound_among_packages(&bound))
        own_package = placement_package_of(&bound);
}

int32_t placement_own_package(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_own_package);
    return own_package;
}

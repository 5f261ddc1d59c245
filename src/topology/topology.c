#include "topology/topology.h"

#include <dlfcn.h>
#include <hwloc.h>
#include <linux/mempolicy.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

struct hwloc {
    __typeof__(hwloc_topology_init) *init;
    __typeof__(hwloc_topology_load) *load;
    __typeof__(hwloc_topology_destroy) *destroy;
    __typeof__(hwloc_get_type_depth) *depth;
    __typeof__(hwloc_get_obj_by_depth) *object;
};

static bool hwloc_find(struct hwloc *hwloc) {
    /* It stays loaded, since its own plug-ins do. */
    void *library = dlopen("libhwloc.so.15", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return false;
    *hwloc = (struct hwloc){
        dlsym(library, "hwloc_topology_init"),    dlsym(library, "hwloc_topology_load"),
        dlsym(library, "hwloc_topology_destroy"), dlsym(library, "hwloc_get_type_depth"),
        dlsym(library, "hwloc_get_obj_by_depth"),
    };
    return hwloc->init && hwloc->load && hwloc->destroy && hwloc->depth && hwloc->object;
}

static const struct topology_place nowhere = {-1, -1, -1};

/* Memory hangs beside the tree. The nearest node is the first below the lowest object with any. */
static int node_of(hwloc_obj_t object) {
    while (object && !object->memory_first_child)
        object = object->parent;
    while (object && object->type != HWLOC_OBJ_NUMANODE)
        object = object->memory_first_child;
    return object ? (int)object->os_index : -1;
}

static struct processor describe(hwloc_obj_t unit) {
    struct processor processor = {
        (int)unit->os_index, (int)unit->os_index, {-1, node_of(unit), -1}};
    for (hwloc_obj_t above = unit->parent; above; above = above->parent) {
        if (above->type == HWLOC_OBJ_CORE && above->first_child)
            processor.core = (int)above->first_child->os_index;
        if (above->type == HWLOC_OBJ_L3CACHE)
            processor.place.cache = (int)above->logical_index;
        if (above->type == HWLOC_OBJ_PACKAGE)
            processor.place.package = (int)above->os_index;
    }
    return processor;
}

/* Lists those that hwloc knows, and takes them out of the set. */
static int list_known(cpu_set_t *set, struct processor list[CPU_SETSIZE]) {
    struct hwloc hwloc;
    hwloc_topology_t topology;
    int count = 0;
    if (!hwloc_find(&hwloc) || hwloc.init(&topology) != 0)
        return 0;
    hwloc_obj_t unit = hwloc.load(topology) == 0
                           ? hwloc.object(topology, hwloc.depth(topology, HWLOC_OBJ_PU), 0)
                           : NULL;
    for (; unit; unit = unit->next_cousin) {
        if (unit->os_index < CPU_SETSIZE && CPU_ISSET(unit->os_index, set)) {
            CPU_CLR(unit->os_index, set);
            list[count++] = describe(unit);
        }
    }
    hwloc.destroy(topology);
    return count;
}

cpu_set_t topology_allowed(void) {
    cpu_set_t set;
    if (sched_getaffinity(0, sizeof set, &set) != 0)
        memset(&set, 0xff, sizeof set);
    return set;
}

int topology_list(const cpu_set_t *set, struct processor list[CPU_SETSIZE]) {
    cpu_set_t left = *set;
    int count = list_known(&left, list);
    for (int number = 0; number < CPU_SETSIZE; number++)
        if (CPU_ISSET(number, &left))
            list[count++] = (struct processor){number, number, nowhere};
    return count;
}

struct topology_place topology_place_of(const cpu_set_t *set) {
    struct processor list[CPU_SETSIZE];
    int count = topology_list(set, list);
    struct topology_place place = count ? list[0].place : nowhere;
    for (int at = 1; at < count; at++) {
        place.package = list[at].place.package == place.package ? place.package : -1;
        place.node = list[at].place.node == place.node ? place.node : -1;
        place.cache = list[at].place.cache == place.cache ? place.cache : -1;
    }
    return place;
}

static struct topology_place own_place;

/* A process that is not bound is nowhere in particular, and need not load hwloc to know that. */
static void find_own_place(void) {
    cpu_set_t allowed = topology_allowed();
    bool bound = CPU_COUNT(&allowed) < sysconf(_SC_NPROCESSORS_ONLN);
    own_place = bound ? topology_place_of(&allowed) : nowhere;
}

struct topology_place topology_own_place(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_own_place);
    return own_place;
}

/* Loading hwloc takes longer than all the rest of joining, so a rank first asks the kernel whether
 * the first package, or node, has every processor. */
static bool lists_all(const char *path) {
    char list[32] = "";
    char all[32];
    (void)snprintf(all, sizeof all, "0-%ld\n", sysconf(_SC_NPROCESSORS_ONLN) - 1);
    FILE *file = fopen(path, "re");
    if (!file)
        return true;
    bool known = fgets(list, sizeof list, file);
    (void)fclose(file);
    return !known || strcmp(list, all) == 0;
}

static int32_t own_package = -1;

static void find_own_package(void) {
    if (!lists_all("/sys/devices/system/cpu/cpu0/topology/core_siblings_list"))
        own_package = topology_own_place().package;
}

int32_t topology_own_package(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_own_package);
    return own_package;
}

int topology_current_node(void) {
    unsigned node = 0;
    (void)syscall(SYS_getcpu, NULL, &node, NULL);
    return (int)node;
}

int topology_own_node(void) {
    return lists_all("/sys/devices/system/node/node0/cpulist") ? -1 : topology_own_place().node;
}

void topology_prefer_node(void *base, uint64_t size, int node) {
    enum { NODES = 1024, WORD_BITS = 8 * sizeof(unsigned long) };
    int policy = MPOL_DEFAULT;
    if (node < 0 || node >= NODES ||
        syscall(SYS_get_mempolicy, &policy, NULL, 0UL, NULL, 0UL) != 0 || policy != MPOL_DEFAULT)
        return;
    unsigned long nodes[NODES / WORD_BITS] = {0};
    nodes[node / WORD_BITS] = 1UL << node % WORD_BITS;
    (void)syscall(SYS_mbind, base, size, MPOL_PREFERRED, nodes, NODES + 1UL, 0U);
}

#include "topology/topology.h"

#include <dlfcn.h>
#include <hwloc.h>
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

static struct processor describe(hwloc_obj_t unit) {
    struct processor processor = {(int)unit->os_index, (int)unit->os_index, -1};
    for (hwloc_obj_t above = unit->parent; above; above = above->parent) {
        if (above->type == HWLOC_OBJ_CORE && above->first_child)
            processor.core = (int)above->first_child->os_index;
        if (above->type == HWLOC_OBJ_PACKAGE)
            processor.package = (int)above->os_index;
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
            list[count++] = (struct processor){number, number, -1};
    return count;
}

int32_t topology_package_of(const cpu_set_t *set) {
    struct processor list[CPU_SETSIZE];
    int count = topology_list(set, list);
    return count && list[0].package == list[count - 1].package ? list[0].package : -1;
}

/* Loading hwloc takes longer than all the rest of joining, so a rank first asks the kernel whether
 * the first package has every processor. */
static bool has_one_package(long processors) {
    char list[32] = "";
    char all[32];
    (void)snprintf(all, sizeof all, "0-%ld\n", processors - 1);
    FILE *file = fopen("/sys/devices/system/cpu/cpu0/topology/core_siblings_list", "re");
    if (!file)
        return true;
    bool known = fgets(list, sizeof list, file);
    (void)fclose(file);
    return !known || strcmp(list, all) == 0;
}

static int32_t own_package = -1;

static void find_own_package(void) {
    cpu_set_t allowed = topology_allowed();
    long processors = sysconf(_SC_NPROCESSORS_ONLN);
    if (CPU_COUNT(&allowed) < processors && !has_one_package(processors))
        own_package = topology_package_of(&allowed);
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

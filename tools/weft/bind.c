/* Which processors each rank gets, out of those that the launcher may use. */
#include <stdio.h>
#include <stdlib.h>

#include "launch.h"

struct cpu {
    int package, core, number;
};

/* The first number in a file of the processor's topology. */
static int read_topology(int cpu, const char *name, int otherwise) {
    char text[128];
    (void)snprintf(text, sizeof text, "/sys/devices/system/cpu/cpu%d/topology/%s", cpu, name);
    FILE *file = fopen(text, "re");
    if (!file)
        return otherwise;
    int value = fgets(text, sizeof text, file) ? (int)strtol(text, NULL, 10) : otherwise;
    (void)fclose(file);
    return value;
}

static int by_place(const void *left, const void *right) {
    const struct cpu *a = left;
    const struct cpu *b = right;
    if (a->package != b->package)
        return a->package - b->package;
    return a->core != b->core ? a->core - b->core : a->number - b->number;
}

/* Neighbours come out next to each other. */
static int list_cpus(struct cpu cpus[CPU_SETSIZE]) {
    cpu_set_t allowed;
    int count = 0;
    if (sched_getaffinity(0, sizeof allowed, &allowed))
        return 0;
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed))
            cpus[count++] = (struct cpu){read_topology(cpu, "physical_package_id", 0),
                                         read_topology(cpu, "thread_siblings_list", cpu), cpu};
    qsort(cpus, (size_t)count, sizeof *cpus, by_place);
    return count;
}

cpu_set_t *bind_plan(enum binding binding, int ranks) {
    struct cpu cpus[CPU_SETSIZE];
    int count = binding == BIND_NONE ? 0 : list_cpus(cpus);
    if (count < ranks)
        return NULL;

    /* Whole cores are dealt out if there are enough, and otherwise hardware threads. */
    int starts[CPU_SETSIZE + 1] = {0};
    int units = 0;
    for (int i = 0; i < count; i++)
        if (!i || cpus[i].core != cpus[i - 1].core)
            starts[units++] = i;
    if (units < ranks)
        for (units = 0; units < count; units++)
            starts[units] = units;
    starts[units] = count;

    cpu_set_t *sets = allocate((size_t)ranks, sizeof *sets);
    for (int rank = 0; rank < ranks; rank++) {
        int first = starts[binding == BIND_ONE ? rank : rank * units / ranks];
        int end = binding == BIND_ONE ? first + 1 : starts[(rank + 1) * units / ranks];
        for (int i = first; i < end; i++)
            CPU_SET(cpus[i].number, &sets[rank]);
    }
    return sets;
}

void bind_to(int cpu) {
    cpu_set_t set;
    if (cpu < 0)
        return;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    (void)sched_setaffinity(0, sizeof set, &set);
}

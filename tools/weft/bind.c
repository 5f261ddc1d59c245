/* Which processors each rank gets, out of those that the launcher may use. */
#include "launch.h"
#include "topology/topology.h"

cpu_set_t *bind_plan(enum binding binding, int ranks) {
    struct processor cpus[CPU_SETSIZE];
    cpu_set_t allowed;
    if (binding == BIND_NONE || sched_getaffinity(0, sizeof allowed, &allowed) != 0 ||
        CPU_COUNT(&allowed) < ranks)
        return NULL;
    int count = topology_list(&allowed, cpus);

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

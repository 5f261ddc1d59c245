/* Counting rivals for the cores, by affinity and by the quota of the cgroup. */
#include "transport/oversubscription.h"

#include "topology/topology.h"

void oversubscription_init(struct oversubscription *oversubscription) {
    *oversubscription = (struct oversubscription){.cpus = topology_allowed()};
}

bool oversubscription_count(struct oversubscription *oversubscription,
                            const struct connection *connection, int change) {
    if (connection->same_host) {
        cpu_set_t shared;
        CPU_AND(&shared, &oversubscription->cpus, &connection->cpus);
        oversubscription->neighbours += change;
        oversubscription->rivals += CPU_COUNT(&shared) ? change : 0;
        if (!oversubscription->quota)
            oversubscription->quota = topology_cgroup_quota("/proc/self/cgroup", "/sys/fs/cgroup");
    }
    return oversubscription->rivals >= CPU_COUNT(&oversubscription->cpus) ||
           (oversubscription->quota && oversubscription->neighbours >= oversubscription->quota);
}

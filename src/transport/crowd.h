/* Whether a worker and its known peers on this host are more than the cores that they share. */
#pragma once

#include "transport/service.h"

struct crowd {
    cpu_set_t cpus;
    int quota;      /* the cgroup's, in cores; 0 until it has been read */
    int neighbours; /* peers on this host */
    int rivals;     /* those of them that may run on our cores */
};

void crowd_init(struct crowd *crowd);
/* Counts a connection in (1) or out (-1). Returns whether it is crowded now. */
bool crowd_count(struct crowd *crowd, const struct connection *connection, int change);
/* The cores that the cgroups of this process allow, rounded up, or INT_MAX. `self` is a file like
 * /proc/self/cgroup, and `root` a folder like /sys/fs/cgroup. */
int crowd_quota(const char *self, const char *root);

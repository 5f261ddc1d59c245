/* Whether a worker and its known peers on this host are more than the cores that they share. */
#pragma once

#include "cm/cm.h"

struct oversubscription {
    cpu_set_t cpus;
    int quota;      /* the cgroup's, in cores; 0 until it has been read */
    int neighbours; /* peers on this host */
    int rivals;     /* those of them that may run on our cores */
};

void oversubscription_init(struct oversubscription *oversubscription);
/* Counts a connection in (1) or out (-1). Returns whether it is oversubscribed now. */
bool oversubscription_count(struct oversubscription *oversubscription,
                            const struct connection *connection, int change);

/* A troupe on a model of a cluster. Each host has one 100 Gb/s port, which its ranks share, and is
 * 2 us from every other. Within a host, data moves at 10 GB/s a rank after 0.3 us. A message costs
 * each of its two ranks 0.25 us, or 0.05 us within a host. Reducing and copying take no time. */
#pragma once

#include "coll/crew.h"

enum { CLUSTER_MOST = 4096 };

/* One for each test. It is closed by troupe_close(). */
struct troupe *cluster_open(int size, int per_host);
/* Waits for every rank's op, which must succeed. Returns the time since `start`. */
uint64_t cluster_await(struct troupe *troupe, uint64_t start);
/* Frees the plans and the scratch that the ranks keep. */
void cluster_forget_calls(struct troupe *troupe);

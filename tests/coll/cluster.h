/* A troupe on a model of a cluster, with the shared-memory engine in each host. A host has one
 * port, which its ranks share, and two sockets, each with a run of half its ranks. */
#pragma once

#include "coll/crew.h"

enum { CLUSTER_MOST = 4096 };

struct cluster_model {
    const char *name;
    uint64_t latency_ns;        /* between hosts */
    uint64_t message_ns;        /* at each of a message's two ranks */
    uint64_t port_message_ns;   /* and at each of its two ports */
    uint64_t port_bytes_per_us; /* each way */
    uint64_t rank_bytes_per_us; /* the most that one rank sends, or receives */
    struct sim_machine machine;
};

/* The built-in table was fitted to the first CLUSTER_FITTED, and not to the others. */
enum { CLUSTER_FITTED = 2, CLUSTER_MODELS = 4 };
extern const struct cluster_model cluster_models[CLUSTER_MODELS];

/* One at a time. It is closed by troupe_close(). */
struct troupe *cluster_open(int size, int per_host, const struct cluster_model *model);
/* Runs barriers until the team has set up shared memory. */
void cluster_open_engines(struct troupe *troupe);
/* Waits for every rank's op, which must succeed. Returns the time since `start`. */
uint64_t cluster_await(struct troupe *troupe, uint64_t start);
/* Frees the plans and the scratch that the ranks keep. */
void cluster_forget_calls(struct troupe *troupe);

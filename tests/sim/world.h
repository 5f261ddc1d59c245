/* What the simulation's parts share: sim.c has the clock and the nets, link.c the links, nic.c the
 * NICs, and machine.c the cores and their shared memory. */
#pragma once

#include "base/list.h"
#include "base/map.h"
#include "base/timer.h"
#include "sim/sim.h"

struct sim {
    struct sim_options options;
    struct sim_counts counts;
    weft_context *context;
    struct nic_device *devices[4];
    struct map memories, paths; /* of the NICs, by key and by name */
    uint64_t registered_max, names;
    struct map flags; /* of the shared-memory engine, by address */
    uint64_t now, draws;
    uint64_t partition_notice_ns;
    struct timers timers;
    struct map by_identity, by_worker; /* of nodes, which stay until the simulation closes */
    struct list nodes;
    struct list runnable; /* nodes that have work, or that were used since they were last armed */
};

struct node {
    struct transport_set transports;
    struct sim *sim;
    weft_worker *worker;
    uint64_t identity;
    uint32_t host;
    unsigned side; /* of a partition */
    struct list in_sim, in_runnable;
    struct map links;     /* by the peer's identity */
    struct list arrivals; /* links that have something to hand over */
    struct list attempts; /* in flight */
    struct list failures; /* attempts to report */
    struct timer alarm, occupied;
    uint64_t busy_until; /* with what it has already sent */
    struct core *core;   /* NULL unless it was placed */
    uint64_t clock;      /* when the work that it was charged for ends */
    bool alerted, woken; /* since arm(), and since the last sleep */
    bool active;         /* further up the stack, so not to be run */
    bool paused, dead, closed;
    _Atomic uint32_t credit_tickets;
};

/* A number below `bound`, or 0. */
uint64_t sim_draw(struct sim *sim, uint64_t bound);
/* These are never made to fail. The first gives zeros. */
void *sim_alloc(size_t size) __attribute__((returns_nonnull));
void sim_put(struct map *map, uint64_t key, void *value);
/* The node will be run, and armed anew. */
void node_enqueue(struct node *node);
/* The node has work: it will be run, or its sleep ends. */
void node_alert(struct node *node);
/* The scheduler leaves it alone for so long. */
void node_occupy(struct node *node, uint64_t duration);

void links_connect(struct node *a, struct node *b);
/* Hands over what has arrived. */
unsigned links_poll(struct node *node);
void links_cut(struct node *node, uint64_t notice_ns);
/* Closes those that the sink has not been told of. No other may be left. */
void links_close_rest(struct node *node);

void machine_charge(struct transport_set *transports, uint64_t bytes, bool reduced);
void machine_close(struct node *node);

void nics_open(struct sim *sim);
void nics_close(struct sim *sim);

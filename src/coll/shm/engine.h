/* What the GPU engine and the stall reports may ask of the shared-memory engine, which runs the
 * collectives of a team on one host. The team layer's own entries are in coll/team/engines.h. */
#pragma once

#include <stdatomic.h>

#include "coll/team/engines.h"

/* The largest element that the engine takes. Every step has this many bytes for each member. */
enum { NODE_LEAST = 1024 };

/* Whether a call with this driver is the engine's. Then `team->node` exists. */
bool node_drives(const struct driver *driver);
/* Whether no call is queued or running. */
bool node_is_idle(const struct node *node);
/* Whether all members have mapped the segment. */
bool node_is_ready(const struct node *node);

/* ---- For coll/gpu/ipc.c, once the engine is ready ---- */

/* A part of each member's shared memory that the engine leaves alone. Only that member writes. */
struct gpu_mailbox {
    _Atomic uint64_t counter;
    char offer[320];
};

struct gpu_mailbox *node_gpu_mailbox(const struct node *node, int member);
/* While the engine is idle here: whether `member` has begun call `number`, or a later one. */
bool node_has_begun(const struct node *node, int member, uint64_t number);

/* ---- For stall reports ---- */

/* Whether the engine is in the first step of this call. Each member sets its flag for that step as
 * it enters the call, so node_has_entered() can tell even of members that make no progress. */
bool node_shows_arrivals(const struct call *call);
bool node_has_entered(const struct node *node, int member);

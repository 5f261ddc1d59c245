/* What the GPU engine and the stall reports may ask of the shared-memory engine, which runs the
 * collectives of a team on one host. The team layer's own entries are in coll/team/engines.h. */
#pragma once

#include <stdatomic.h>

#include "coll/team/engines.h"

/* The largest element that the engine takes. Every step has this many bytes for each member. */
enum { SHM_ELEMENT_MAX = 1024 };
/* So many small calls of a team go as messages. Opening costs about what as many would save. */
enum { CALLS_BEFORE_OPENING = 8 };

/* Whether the engine runs this call among so many members, more than SHM_GROUP_MAX. */
bool shm_hierarchy_serves(const struct coll_call *call, int members);
/* Whether a call with this driver is the engine's. `team->shm` is NULL until it begins to open. */
bool shm_engine_drives(const struct driver *driver);
/* Whether no call is queued or running. This and the next take NULL. */
bool shm_engine_is_idle(const struct shm_engine *engine);
/* Whether the engine is open, and every member of the team reads every other's slot. */
bool shm_engine_is_ready(const struct shm_engine *engine);

/* ---- For coll/gpu/ipc.c, once the engine is ready ---- */

/* A part of each member's shared memory that the engine leaves alone. Only that member writes. */
struct gpu_mailbox {
    _Atomic uint64_t counter;
    char offer[320];
};

struct gpu_mailbox *shm_engine_mailbox(const struct shm_engine *engine, int member);
/* While the engine is idle here: whether `member` has begun call `number`, or a later one. */
bool shm_engine_has_begun(const struct shm_engine *engine, int member, uint64_t number);

/* ---- For stall reports ---- */

/* Whether the engine is in the first step of this call. Each member sets its flag for that step as
 * it enters the call, so shm_engine_has_entered() can tell even of members that make no progress.
 */
bool shm_engine_shows_arrivals(const struct call *call);
bool shm_engine_has_entered(const struct shm_engine *engine, int member);

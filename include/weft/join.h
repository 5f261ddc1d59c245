/* Joining the other ranks of a job. */
#ifndef WEFT_JOIN_H
#define WEFT_JOIN_H

#include <weft/team.h>

typedef struct weft_join_args {
    size_t size;
    uint64_t flags;                   /* of the worker: WEFT_LOCKED, WEFT_PROGRESS_THREAD */
    const weft_context_args *context; /* NULL for the defaults */
} weft_join_args;

/* Opens a context and a worker, finds the other ranks, and makes the team of them all. A process
 * that no launcher started, and that has no WEFT_MEET, is a team of one. `args` may be NULL. It
 * blocks until all have come, or gives WEFT_ERR_TIMEOUT after WEFT_JOIN_TIMEOUT.
 * WEFT_ERR_PEER_LOST: one died meanwhile. WEFT_ERR_MISMATCH, WEFT_ERR_DENIED, WEFT_ERR_VERSION:
 * their ranks, keys or versions do not agree. */
WEFT_API WEFT_CHECKED weft_status weft_join(const weft_join_args *args, weft_team **world);
/* For a job that restarts its lost ranks, as `weft run --restart` does. It revokes the world, as a
 * shrink would, and blocks until every rank is there again: the survivors by this call, and the
 * restarted ones by weft_join(). `*whole` is a new world on the same worker, with the same ranks.
 * That is the one for weft_leave(), and the old one is still to be closed by weft_team_close().
 * WEFT_ERR_TIMEOUT: a rank is missing WEFT_JOIN_TIMEOUT after the last survivor has come.
 * WEFT_ERR_UNSUPPORTED: the job did not meet by WEFT_MEET. */
WEFT_API WEFT_CHECKED weft_status weft_rejoin(weft_team *world, weft_team **whole);
/* Closes the team, the worker and the context that weft_join() opened. It is no barrier. Given
 * another team, it closes only that, and warns. */
WEFT_API void weft_leave(weft_team *world);

#endif

/* Teams, and the collectives that their members call together, in the same order. */
#ifndef WEFT_TEAM_H
#define WEFT_TEAM_H

#include <weft/data.h>

typedef struct weft_team weft_team;

WEFT_API int weft_rank(const weft_team *team);
WEFT_API int weft_size(const weft_team *team);
/* Lent for as long as the team is open. */
WEFT_API weft_worker *weft_team_worker(const weft_team *team);
/* A member, lent for as long as the team is open. NULL, with a sentence, if there is none. */
WEFT_API weft_peer *weft_team_peer(weft_team *team, int rank);
/* The rank of a peer, or -1 if it is no member. */
WEFT_API int weft_team_rank_of(weft_team *team, const weft_peer *peer);

/* The collectives' short forms are not marked WEFT_CHECKED: a lost member fails the whole team, so
 * a program may check a later call alone. */
WEFT_API weft_status weft_barrier(weft_team *team, weft_op *op);
WEFT_API weft_status weft_broadcast(weft_team *team, void *buffer, uint64_t count, weft_type type,
                                    int root, weft_op *op);
/* `in` may equal `out`. */
WEFT_API weft_status weft_allreduce(weft_team *team, const void *in, void *out, uint64_t count,
                                    weft_type type, weft_reduction reduction, weft_op *op);

#endif

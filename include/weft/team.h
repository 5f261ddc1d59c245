/* Teams, and the collectives that their members call together, in the same order.
 *
 * Any number of collectives may be in flight on a team. A team fails as a whole: when a member is
 * lost, when members disagree about a call, or when one cancels a call or lets it expire. From then
 * on its calls give that first cause, and the survivors can go on by weft_team_shrink().
 * Those causes are WEFT_ERR_PEER_LOST, WEFT_ERR_PEER_CLOSED, WEFT_ERR_MISMATCH, WEFT_ERR_CANCELLED
 * and WEFT_ERR_TIMEOUT, and WEFT_ERR_NO_MEMORY or WEFT_ERR_SYSTEM where a member could not go on.
 *
 * A short form that is refused fails the team too. A WEFT_CHECKED call that is refused with
 * WEFT_ERR_INVALID or WEFT_ERR_UNSUPPORTED leaves the team as it was: make it again with other
 * arguments, or call weft_team_fail(). */
#ifndef WEFT_TEAM_H
#define WEFT_TEAM_H

#include <weft/data.h>

typedef struct weft_team weft_team;

/* ---- Teams ---- */

/* Both give WEFT_ERR_INVALID for NULL. */
WEFT_API int weft_rank(const weft_team *team);
WEFT_API int weft_size(const weft_team *team);
/* Lent for as long as the team is open. */
WEFT_API weft_worker *weft_team_worker(const weft_team *team);
/* A number that is the same at every member, and tells the team from all others: for the tags of
 * the caller's own messages among them. 0 for NULL. */
WEFT_API uint64_t weft_team_identity(const weft_team *team);
/* A member, lent for as long as the team is open. NULL, with a sentence, if there is none. */
WEFT_API weft_peer *weft_team_peer(weft_team *team, int rank);
/* The rank of a peer, or -1 if it is no member. */
WEFT_API int weft_team_rank_of(weft_team *team, const weft_peer *peer);
/* The number that this member's next collective on the whole team will have; 0 for NULL. A new team
 * counts from 0, but one from a shrink or a grow goes on at the first call of its parent that not
 * all survivors finished. */
WEFT_API uint64_t weft_team_next_call(const weft_team *team);
/* A `space` for tagged messages that is this team's alone, the same at every member, and 2^31 or
 * more. Closing the team ends its posted receives and drops its unmatched messages.
 * WEFT_ERR_UNSUPPORTED: by chance, another open team of the worker has given out the same. */
WEFT_API WEFT_CHECKED weft_status weft_team_space(weft_team *team, uint32_t *space);

/* Names the team in this member's reports, warnings and traces. Up to 63 bytes are copied. */
WEFT_API void weft_team_set_name(weft_team *team, const char *name);

/* The caller's allgather: `size` bytes from each member, those of rank r to `all + r * size`. It is
 * called with the same arguments for as long as it returns WEFT_PENDING, with no lock held and
 * never inside itself. If the op ends early, a last call with NULL buffers tells it to let go. */
typedef weft_status (*weft_exchange)(void *user, const void *mine, void *all, size_t size);

enum {
    /* The same members never use this `id` again, so the worker need not remember it. All members
     * give the flag, or none. */
    WEFT_UNIQUE_ID = 1 << 30
};

typedef struct weft_team_args {
    size_t size;
    uint64_t flags; /* WEFT_UNIQUE_ID */
    /* Teams of the same members in the same order are told apart by this, and then by the order in
     * which each member makes them. */
    uint64_t id;
    int members;
    /* One of the two: every member's address, by rank; or an allgather and this member's rank. */
    const weft_address *addresses;
    weft_exchange allgather;
    void *user;
    int rank;
    uint32_t reserved;
} weft_team_args;

/* Makes a team of workers. `*team` is set when the op ends well. From addresses it ends at once.
 * WEFT_ERR_MISMATCH: the allgather shows another `id` or WEFT_TUNING at some member. */
WEFT_API WEFT_CHECKED weft_status weft_team_open(weft_worker *worker, const weft_team_args *args,
                                                 weft_team **team, weft_op *op);
/* The team of the listed ranks, in that order. Only they call it, and it sends nothing. */
WEFT_API WEFT_CHECKED weft_status weft_team_select(weft_team *parent, const int *ranks, int count,
                                                   uint64_t id, weft_team **team);
/* The same members, with a sequence of collectives of their own. It sends nothing. */
WEFT_API WEFT_CHECKED weft_status weft_team_duplicate(weft_team *parent, weft_team **team);
/* A collective: one team for each colour, ordered by key and then by rank. A member with a
 * negative colour gets NULL. */
WEFT_API WEFT_CHECKED weft_status weft_team_split(weft_team *parent, int colour, int key,
                                                  weft_team **team, weft_op *op);
/* Every survivor calls it, and all get the same team of survivors, in their old order. It fails the
 * parent if nothing else has, and waits for members that compute. A member that dies meanwhile may
 * be in the new team, which then fails and can be shrunk in turn. Members that are cut off but may
 * be alive are left out by a majority alone: a minority gets WEFT_ERR_PEER_LOST, and one that hears
 * that it was left out WEFT_ERR_REJECTED. The parent is still to be closed.
 *
 * It revokes the parent. Until a member calls it too, its sends to and receives from those that
 * have called it give WEFT_ERR_REVOKED: in the parent's space, and for the world also in space 0.
 */
WEFT_API WEFT_CHECKED weft_status weft_team_shrink(weft_team *parent, weft_team **team,
                                                   weft_op *op);

/* The newcomers that one member names, in either form. The lists are read only during the call. */
typedef struct weft_grow_args {
    size_t size;
    uint64_t flags; /* none yet */
    const weft_address *addresses;
    weft_peer *const *peers; /* as weft_accept() gives them, of clients that had the key */
    int count;
    uint32_t reserved;
} weft_grow_args;

/* A shrink that also admits the newcomers that any member names, after the survivors. It revokes
 * nothing. A member that names none may pass NULL for `args`, or call weft_team_shrink(). */
WEFT_API WEFT_CHECKED weft_status weft_team_grow(weft_team *parent, const weft_grow_args *args,
                                                 weft_team **team, weft_op *op);
/* For a newcomer: gives the next team that has admitted this worker. Unless `sponsor` is NULL, it
 * also ends when that peer does. */
WEFT_API WEFT_CHECKED weft_status weft_team_enter(weft_worker *worker, weft_peer *sponsor,
                                                  weft_team **team, weft_op *op);
/* For a member that will not make a collective that the others do, and whose next one they would
 * take for it. Fails the team from that call on, with WEFT_ERR_MISMATCH and with `why`, which may
 * be NULL, in the sentence. It does not block; the news may need the worker's progress to leave. */
WEFT_API void weft_team_fail(weft_team *team, const char *why);
/* Says that this member will post no more collectives on the team, and only finish those in flight
 * before it closes it. Others that wait for it in any other get WEFT_ERR_PEER_CLOSED. */
WEFT_API void weft_team_seal(weft_team *team);
/* Ends the team's pending ops with WEFT_ERR_CLOSED. It is no barrier: collectives that this member
 * has finished still succeed at the others. Teams made from this one stay open. */
WEFT_API void weft_team_close(weft_team *team);

/* ---- Collectives: the short forms ----
 *
 * They are not marked WEFT_CHECKED: a failure stays with the team, so a program may check a later
 * call alone. Where a buffer holds a block for each member, `count` is that of one block. Buffers
 * may coincide as described at WEFT_IN_PLACE, and must not overlap otherwise, nor may two blocks
 * of the output: such a call is refused with WEFT_ERR_INVALID. */

WEFT_API weft_status weft_barrier(weft_team *team, weft_op *op);
WEFT_API weft_status weft_broadcast(weft_team *team, void *buffer, uint64_t count, weft_type type,
                                    int root, weft_op *op);
WEFT_API weft_status weft_reduce(weft_team *team, const void *in, void *out, uint64_t count,
                                 weft_type type, weft_reduction reduction, int root, weft_op *op);
WEFT_API weft_status weft_allreduce(weft_team *team, const void *in, void *out, uint64_t count,
                                    weft_type type, weft_reduction reduction, weft_op *op);
WEFT_API weft_status weft_gather(weft_team *team, const void *in, void *out, uint64_t count,
                                 weft_type type, int root, weft_op *op);
WEFT_API weft_status weft_scatter(weft_team *team, const void *in, void *out, uint64_t count,
                                  weft_type type, int root, weft_op *op);
WEFT_API weft_status weft_allgather(weft_team *team, const void *in, void *out, uint64_t count,
                                    weft_type type, weft_op *op);
WEFT_API weft_status weft_alltoall(weft_team *team, const void *in, void *out, uint64_t count,
                                   weft_type type, weft_op *op);
WEFT_API weft_status weft_reduce_scatter(weft_team *team, const void *in, void *out, uint64_t count,
                                         weft_type type, weft_reduction reduction, weft_op *op);

/* ---- Collectives: the general form ---- */

/* "Blocks" is a buffer with a block for each member. "Listed" blocks have their own counts. Where
 * the list covers a member's one block too, its `count` must be the listed one, or 0. */
typedef enum weft_collective_kind {
    WEFT_BARRIER = 1,
    WEFT_FAN_IN,          /* the root ends after all have called */
    WEFT_FAN_OUT,         /* all end after the root has called */
    WEFT_BROADCAST,       /* `out` is the buffer, at the root too */
    WEFT_REDUCE,          /* `out` at the root */
    WEFT_ALLREDUCE,       /* every member gets the same bits */
    WEFT_GATHER,          /* `out` is blocks, at the root */
    WEFT_GATHERV,         /* `out` is listed, at the root; each member sends `count` */
    WEFT_SCATTER,         /* `in` is blocks, at the root */
    WEFT_SCATTERV,        /* `in` is listed, at the root; each member gets `count` */
    WEFT_ALLGATHER,       /* `out` is blocks */
    WEFT_ALLGATHERV,      /* `out` is listed */
    WEFT_ALLTOALL,        /* both are blocks */
    WEFT_ALLTOALLV,       /* both are listed */
    WEFT_REDUCE_SCATTER,  /* `in` is blocks */
    WEFT_REDUCE_SCATTERV, /* `in` is listed, with no offsets */
    WEFT_SCAN             /* rank r gets the reduction over ranks 0 to r */
} weft_collective_kind;

enum {
    /* The input is in `out`, and `in` is not used. For gathers it is this member's own block. For
     * reduce-scatter `out` holds all blocks, and the result replaces this member's. For all-to-all
     * the list of `out` serves both. The root of a scatter keeps its block in `in`, and needs no
     * `out`. Off the root the flag is ignored, but a reduce reads `out` and leaves it unchanged.
     * It is implied when one buffer is this member's own block of the other, and, in the kinds
     * without lists, when `in == out`. */
    WEFT_IN_PLACE = 1 << 13,
    /* Offsets are in bytes, not elements. Over a NULL buffer they are then addresses. */
    WEFT_BYTE_OFFSETS = 1 << 14,
    /* A hint to weft_collective_with() that the op will be waited for at once. The call may then
     * spin for a few microseconds, to end a small collective as quickly as a blocking call does. */
    WEFT_AWAITED = 1 << 15
};

typedef struct weft_blocks {
    const uint64_t *counts; /* one for each member */
    const int64_t *offsets; /* NULL if each block follows the one before */
} weft_blocks;

/* The caller's own reduction: out[i] = left[i] op right[i], where `out` may be either input. It
 * must be associative; operands stay in rank order. It may run inside any call on the worker, and
 * must not call Weft. */
typedef struct weft_reducer {
    void (*reduce)(void *out, const void *left, const void *right, size_t count, void *user);
    void *user;
    uint64_t element_size;
} weft_reducer;

/* The ranks `first`, `first + stride` and so on, `count` of them. Only they call. Calls on a subset
 * are outside the team's sequence: those of the same subset and tag match, and run, in order.
 * Among more than 8 ranks, no call ends before all have entered it. */
typedef struct weft_subset {
    int first, stride, count;
    uint64_t tag;
} weft_subset;

typedef struct weft_collective_args {
    size_t size;
    uint64_t flags; /* WEFT_IN_PLACE, WEFT_BYTE_OFFSETS, WEFT_AWAITED */
    weft_collective_kind kind;
    int root; /* a rank of the team, on a subset too */
    const void *in;
    void *out;
    uint64_t count;
    weft_type type;
    weft_reduction reduction;
    weft_reducer reducer; /* with a function, it stands for both type and reduction */
    weft_blocks in_blocks, out_blocks;
    weft_subset subset;    /* a count of 0 means the whole team */
    const char *algorithm; /* the same on all members; NULL for the table's choice */
    weft_memory memory;    /* a device's kind, if either buffer has it; members may differ */
    void *stream;          /* a device stream to order the collective on, or NULL */
} weft_collective_args;

WEFT_API WEFT_CHECKED weft_status weft_collective_with(weft_team *team,
                                                       const weft_collective_args *args,
                                                       weft_op *op);

/* The name of a kind's algorithm number `index`, from 0, or NULL after the last. One that cannot do
 * a call gives WEFT_ERR_UNSUPPORTED there. */
WEFT_API const char *weft_collective_algorithm(weft_collective_kind kind, int index);

/* A persistent collective: checked and planned once, then started many times, one at a time. It
 * is used under the rules of its team's worker. */
typedef struct weft_collective weft_collective;

/* It sends nothing and takes no place in the team's sequence. Lists are copied; the buffers are
 * used by each start. End it with weft_collective_free(). */
WEFT_API WEFT_CHECKED weft_status weft_collective_prepare(weft_team *team,
                                                          const weft_collective_args *args,
                                                          weft_collective **collective);
/* WEFT_ERR_INVALID while its last start is pending. */
WEFT_API WEFT_CHECKED weft_status weft_collective_start(weft_collective *collective, weft_op *op);
/* A start that is still pending runs on. */
WEFT_API void weft_collective_free(weft_collective *collective);

#endif

/* The inside of a link in memory, for shm.c and shm_backlog.c. */
#pragma once

#include "transport/ring.h"
#include "transport/shm.h"

/* The side that dialled writes the first ring. */
struct pair {
    struct board boards[2];
    struct ring rings[2];
};

struct shm_link {
    struct link link;
    struct ring_end out, in;
    uint32_t sent_in; /* the host's count of polls */
    bool fenced;      /* the peer's heavy fences reach us */
    bool claims;      /* see lines_want_claims() */
    bool hot, ended;
    uint32_t slots_at_sweep;
    unsigned visits;
    uint64_t visits_since; /* the host's count of arms */

    struct host *host;
    struct bell *bell; /* the peer's */
    uint64_t our_bit;
    struct list by_bit, refused;
    struct source source;
    struct direct direct;
    struct connection *connection; /* NULL for "self" */
    struct pair *pair;
    uint64_t pair_size, bell_size;

    /* While there is a backlog, the link has these ops, and `out` is under the lock. */
    struct link_ops backlog_ops;
    const struct link_ops *plain_ops; /* NULL while it has those */
    struct list backlogged;
    bool closed;
};

static inline struct shm_link *shm_of(struct link *link) {
    return CONTAINER_OF(link, struct shm_link, link);
}

/* ---- In shm.c ---- */

void shm_ring_bell(struct shm_link *shm);
/* Has the next sleep end when the reader makes room. */
void shm_await_room(struct shm_link *shm);
/* The last step of closing. Any thread may take it. */
void shm_hang_up(struct shm_link *shm);

/* ---- In shm_backlog.c ---- */

bool shm_defer(struct link *link, const void *bytes, size_t size, bool owed);
uint64_t shm_flush(struct link *link);
/* Sends what fits of the backlog. Returns whether the owner has the sending side back. */
bool shm_resume(struct shm_link *shm);
/* Hangs up, now or once the frames that the peer is owed have gone. */
void shm_close_after_backlog(struct shm_link *shm);

/* The inside of a link in memory, for link.c and backlog.c. */
#pragma once

#include "transport/shm/ring.h"
#include "transport/shm/shm.h"

/* The side that dialled writes the first ring. */
struct pair {
    struct cma_control cma_controls[2];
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

    struct poll_set *poll_set;
    struct doorbell *doorbell; /* the peer's */
    uint64_t our_bit;
    struct list by_bit, refused;
    struct source source;
    struct direct direct;
    struct connection *connection; /* NULL for "self" */
    struct pair *pair;
    uint64_t pair_size, doorbell_size;

    /* While there is a backlog, the link has these ops, and `out` is under the lock. */
    struct link_ops backlog_ops;
    const struct link_ops *plain_ops; /* NULL while it has those */
    struct list backlogged;
    bool closed;
};

static inline struct shm_link *shm_of(struct link *link) {
    return CONTAINER_OF(link, struct shm_link, link);
}

/* ---- In link.c ---- */

void shm_ring_doorbell(struct shm_link *shm);
/* Has the next sleep end when the reader makes room. */
void shm_await_room(struct shm_link *shm);
/* The last step of closing. Any thread may take it. */
void shm_hang_up(struct shm_link *shm);

/* ---- In backlog.c ---- */

bool shm_defer(struct link *link, const void *bytes, size_t size, bool owed);
uint64_t shm_flush(struct link *link);
/* Sends what fits of the backlog. Returns whether the owner has the sending side back. */
bool shm_resume(struct shm_link *shm);
/* Hangs up, now or once the frames that the peer is owed have gone. */
void shm_close_after_backlog(struct shm_link *shm);

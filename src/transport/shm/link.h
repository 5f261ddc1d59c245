/* The shm transport: links to local peers, and "self", which is the same with one ring. */
#pragma once

#include "transport/poll_set_state.h"
#include "transport/shm/cma.h"
#include "transport/shm/ring.h"

enum { DOORBELL_BITS = 64, SHM_HOT_MAX = 16 };

/* A worker's page for its local peers. Each has a bit of `rung`, by its identity. */
struct doorbell {
    APART _Atomic uint64_t rung;
    _Atomic uint64_t asleep; /* the number of this sleep, until a byte is on a pair's socket */
    APART bool fences;       /* the worker's heavy fences reach other processes */
    _Atomic bool exiting;    /* its process is, so it reads no more */
    struct cma_cookie cookie;
};

/* Hot links are looked at in each poll, and the others when their bit is rung. */
struct shm_links {
    struct iface iface;
    struct doorbell *doorbell;
    struct shm_link *hot[SHM_HOT_MAX];
    uint64_t due; /* bits taken from the doorbell that still need a look */
    struct list by_bit[DOORBELL_BITS];
    struct list refused; /* links that were full */
    uint64_t cookie;
    int doorbell_fd;

    /* The lock is shared with async progress. It guards these, and the sending side of those links.
     */
    pthread_mutex_t lock;
    struct list backlogged; /* links with a backlog, open or closed */
    uint64_t pause;         /* between rounds of async progress; 0 while there are none */
};

/* The side that connected writes the first ring. */
struct pair {
    struct cma_control cma_controls[2];
    struct ring rings[2];
};

struct shm_link {
    struct link link;
    struct ring_end out, in;
    uint32_t sent_in; /* the poll set's `polls` at the last send */
    bool fenced;      /* the peer's heavy fences reach us */
    bool claims;      /* see lines_want_claims() */
    bool hot, ended;
    uint32_t slots_at_sweep;
    unsigned hits;       /* polls that found frames since the last sleep */
    uint64_t hits_since; /* the poll set's `arms` at the last of those */

    struct poll_set *poll_set;
    struct shm_links *links;
    struct doorbell *doorbell; /* the peer's */
    uint64_t our_bit;
    struct list by_bit, refused;
    struct source source;
    struct cma_peer cma;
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

static inline struct shm_links *shm_links_of(struct iface *iface) {
    return CONTAINER_OF(iface, struct shm_links, iface);
}

/* ---- In pair.c ---- */

void shm_ring_doorbell(struct shm_link *shm);
/* Has the next sleep end when the reader makes room. */
void shm_await_room(struct shm_link *shm);
void shm_link_free(struct shm_link *shm);
/* The last step of closing. Any thread may take it. */
void shm_hang_up(struct shm_link *shm);

/* ---- In backlog.c ---- */

bool shm_defer(struct link *link, const void *bytes, size_t size, bool owed);
uint64_t shm_flush(struct link *link);
/* Sends what fits of the backlog. Returns whether the owner has the sending side back. */
bool shm_resume(struct shm_link *shm);
/* Hangs up, now or once the frames that the peer is owed have gone. */
void shm_close_after_backlog(struct shm_link *shm);
/* As in struct transport. */
uint64_t shm_async_progress(struct iface *iface, uint64_t now);
void shm_linger(struct iface *iface);
bool shm_safe_at_exit(struct iface *iface, uint64_t waited);

/* The shm transport: links to local peers, and "self", which is the same with its own mailbox.
 *
 *     link.c     a link's life, from hello to bye; CMA
 *     send.c     writing to a peer's mailbox
 *     recv.c     reading ours, and sleeping
 *     backlog.c  frames that wait for room, also after closing
 *
 * Each end opens its half of a link without the other: it takes a record in the peer's mailbox and
 * queues a hello. Each hello is answered by one, and each half ends with a bye. A closed link stays
 * until the peer's bye has come or the peer is gone, and only then may its successor start. So both
 * ends always agree on which halves belong together. */
#pragma once

#include "base/map.h"
#include "transport/poll_set_state.h"
#include "transport/shm/mailbox.h"

struct shm_links {
    struct iface iface; /* its `hot_count` is of rings that are `polled` */
    struct mailbox *mailbox;
    bool any_due; /* `due` may have links */
    unsigned ring_count;
    struct shm_link *rings[MAILBOX_RINGS]; /* those that read a ring: each poll looks at them */
    struct list due;          /* links with cells, or with a step of their life to take */
    cell_ref unsorted;        /* taken from the queue, and not yet given to their links */
    struct map by_identity;   /* the oldest link to each peer */
    struct list refused;      /* links that were full */
    uint64_t second_look;     /* see fence_writers() */
    struct list ring_holders; /* links that write a ring */
    uint64_t next_review;     /* of those */
    bool review_wanted;       /* even at the cost of a wake-up */
    struct local_endpoint endpoint;
    struct source source;
    uint64_t cookie;

    /* The lock is shared with async progress. It guards these, and the sending side of those links.
     */
    pthread_mutex_t lock;
    struct list backlogged; /* links with a backlog, open or closed */
    uint64_t pause;         /* between rounds of async progress; 0 while there are none */

    struct shm_link *by_sender[MAILBOX_SENDERS];
};

struct shm_link {
    struct link link;
    struct ring_end out, in; /* their `ring` is NULL while the queue is used */
    uint32_t sent_in;        /* the poll set's `polls` at the last send */
    bool claims;             /* see lines_want_claims() */
    bool hot, ended;
    struct poll_set *poll_set;
    struct shm_links *links;

    /* Our half. `peer` is NULL until it has started. */
    struct mailbox *peer;
    struct sender_record *our_record;
    unsigned our_number;
    cell_ref reserved;
    uint32_t cells_sent;
    uint32_t load; /* what has gone through the queue since the last try for a ring */
    uint32_t refused_size;
    uint32_t slots_at_review;
    struct list refused, ring_holder;

    /* The peer's half. `their_record` is NULL until its hello has come. */
    struct sender_record *their_record;
    unsigned their_number, their_ring;
    cell_ref first_cell, last_cell;
    unsigned hits;       /* polls that found frames in the ring since the last sleep */
    uint64_t hits_since; /* the poll set's `arms` at the last of those */
    struct list due;

    bool to_self, attaching;
    bool unmapped;                 /* `peer` is a stand-in for a segment that cannot be had */
    uint32_t closed;               /* how the owner has closed it, or 0 */
    bool peer_done;                /* it has said bye or is gone, and writes no more */
    struct connection *connection; /* NULL for "self", and while `attaching` */
    struct cma_peer cma;
    struct shm_link *successor; /* to the same peer */

    /* While there is a backlog, the link has these ops, and our half is under the lock. */
    struct link_ops backlog_ops;
    const struct link_ops *plain_ops; /* NULL while it has those */
    struct list backlogged;
    bool bye_due, said_bye;
};

static inline struct shm_link *shm_of(struct link *link) {
    return CONTAINER_OF(link, struct shm_link, link);
}

static inline struct shm_links *shm_links_of(struct iface *iface) {
    return CONTAINER_OF(iface, struct shm_links, iface);
}

static inline void shm_mark_due(struct shm_link *shm) {
    if (list_empty(&shm->due))
        list_append(&shm->links->due, &shm->due);
    shm->links->any_due = true;
}

/* ---- In link.c ---- */

/* For a hello: the link that it belongs to, which may be new. NULL without memory. */
struct shm_link *shm_pair(struct shm_links *links, unsigned sender);
/* For a due link that has not started, or is closed: takes the next step, which may free it. */
unsigned shm_advance(struct shm_link *shm);
/* Sets `peer_done` if the CM has seen the peer go. */
void shm_note_if_gone(struct shm_link *shm);
/* Once nothing more will come: reports the end. */
void shm_end(struct shm_link *shm);

/* ---- In send.c ---- */

/* As in struct link_ops. */
void *shm_reserve(struct link *link, size_t size);
void shm_commit(struct link *link, size_t size);
bool shm_send(struct link *link, uint64_t first, uint64_t second, const void *bytes, size_t size);
size_t shm_send_body(struct link *link, uint64_t id, uint64_t offset, const void *bytes,
                     size_t size);
void shm_each_unread(struct link *link, void (*visit)(void *user, struct link_item item),
                     void *user);
/* Readies our half, and sends the hello. */
void shm_say_hello(struct shm_link *shm);
/* These three need only the sending side, so async progress may call them. */
bool shm_write(struct shm_link *shm, const void *bytes, uint32_t size);
void shm_wake_peer(struct shm_link *shm);
void shm_say_bye(struct shm_link *shm);
/* Has the next sleep end when the reader makes room. */
void shm_await_room(struct shm_link *shm);
/* Gives back the rings that have been idle. Returns when to look again, or NEVER. */
uint64_t shm_review_rings(struct shm_links *links);

/* ---- In recv.c ---- */

/* Gives the queue's cells to their links. It calls no sink, and frees nothing. */
void shm_sort_queue(struct shm_links *links);
/* For a closed link: frees its cells unread, and stops reading its ring. */
void shm_discard_input(struct shm_link *shm);
/* After cells were freed. */
void shm_wake_waiters(struct shm_links *links);
/* As in struct transport. */
unsigned shm_poll(struct poll_set *poll_set);
void shm_sweep(struct iface *iface);
bool shm_arm(struct iface *iface, uint64_t *deadline);

/* ---- In backlog.c ---- */

bool shm_defer(struct link *link, const void *bytes, size_t size, bool owed);
uint64_t shm_flush(struct link *link);
/* Sends what fits of the backlog. Returns whether the owner has the sending side back. */
bool shm_resume(struct shm_link *shm);
/* Says bye, now or once the frames that the peer is owed have gone. With `peer_done`, it is now. */
void shm_close_after_backlog(struct shm_link *shm);
/* As in struct transport. */
uint64_t shm_async_progress(struct iface *iface, uint64_t now);
void shm_linger(struct iface *iface);
bool shm_safe_at_exit(struct iface *iface, uint64_t waited);

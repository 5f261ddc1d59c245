/* A worker's segment, into which all its local peers write: one queue, one pool of cells, a record
 * for each sender, and a few rings for busy ones.
 *
 * A sender claims a cell or a ring by writing its number into an owner word, and publishes a cell
 * by one compare-and-swap. So one that stalls or dies holds up no other, and all that it had can be
 * found again. tests/models/queue.pml checks that. */
#pragma once

#include "cm/local.h"
#include "transport/link.h"
#include "transport/shm/cma.h"
#include "transport/shm/ring.h"

enum { MAILBOX_SENDERS = 4096, MAILBOX_RINGS = 12, NO_RING = -1 };

/* The pool has cells of four sizes. Each size has room for a power of two, a cell's head and the
 * heads of a frame. */
enum {
    POOL_TINY = 1024,
    POOL_SMALL = 128,
    POOL_MEDIUM = 64,
    POOL_LARGE = 32,
    POOL_CELLS = POOL_TINY + POOL_SMALL + POOL_MEDIUM + POOL_LARGE,
    CELL_TINY = 128,
    CELL_SMALL = 1024 + CELL_TINY,
    CELL_MEDIUM = 4096 + CELL_TINY,
    CELL_LARGE = RING_PIECE + CELL_TINY,
    POOL_BYTES = POOL_TINY * CELL_TINY + POOL_SMALL * CELL_SMALL + POOL_MEDIUM * CELL_MEDIUM +
                 POOL_LARGE * CELL_LARGE,
};

/* Names a cell: from 1 for those of the pool, and then those of the records. 0 is none. */
typedef uint32_t cell_ref;

enum cell_kind {
    CELL_FRAME,
    CELL_BODY,
    CELL_RING_BEGIN, /* what follows is in the ring `id` */
    CELL_RING_END,   /* the ring has been read empty, and is given back */
    CELL_HELLO,      /* the first, and `bye` the last, that a link sends */
    CELL_BYE,
};

/* Its bytes follow it. */
struct cell {
    cell_ref next;
    uint16_t sender, kind;
    uint32_t size;
    uint32_t number; /* counts the sender's cells */
    uint64_t id, offset;
};

/* How one end of a link was closed. A word of these is 0 until then. */
enum { CLOSED_WITH_GOODBYE = 1, CLOSED_WITHOUT };

/* A sender takes one for each link, and the receiver frees it when both are done with that. */
struct sender_record {
    _Alignas(64) struct cell hello, bye;
    weft_address address;
    uint32_t credit_ticket;
    bool cma;            /* the sender allows it */
    _Atomic bool paired; /* the sender has given the receiver's hello to this link */
    _Atomic uint32_t sender_closed;
    _Atomic uint32_t goodbye;   /* the receiver has said it */
    struct local_answer answer; /* the receiver's; its generation outlasts the link */
};

/* Whole pages of any size, so that they can be given back. */
enum { PAGE_MAX = 64 << 10, RING_PAGES_SIZE = (sizeof(struct ring) / PAGE_MAX + 1) * PAGE_MAX };

struct mailbox {
    struct local_header header;
    struct cma_cookie cookie;
    _Atomic bool exiting; /* its process is, so it reads no more */
    _Atomic uint32_t sender_count;
    _Atomic uint32_t credit_tickets; /* as in struct transport_set */
    uint32_t rank_plus_one;          /* its owner's, as in struct link */

    APART _Atomic cell_ref queue; /* the newest cell, which links to the one before */
    _Atomic uint64_t asleep;      /* the number of this sleep, until the doorbell has been rung */
    APART _Atomic bool any_waiter;
    _Atomic uint64_t waiters[MAILBOX_SENDERS / 64]; /* senders that sleep until cells are freed */

    /* An owner is a sender's number plus one, or 0. */
    APART _Atomic uint16_t cell_owners[POOL_CELLS];
    APART _Atomic uint16_t ring_owners[MAILBOX_RINGS];
    _Atomic bool record_taken[MAILBOX_SENDERS];

    APART char pool[POOL_BYTES];
    struct sender_record records[MAILBOX_SENDERS];
    struct cma_control cma_controls[MAILBOX_SENDERS]; /* for what each sends */
};

/* The rings follow the mailbox in its segment. */
enum {
    MAILBOX_RINGS_AT = (sizeof(struct mailbox) / PAGE_MAX + 1) * PAGE_MAX,
    MAILBOX_SEGMENT_SIZE = MAILBOX_RINGS_AT + MAILBOX_RINGS * RING_PAGES_SIZE,
};

static inline struct ring *mailbox_ring(struct mailbox *mailbox, unsigned ring) {
    return (struct ring *)((char *)mailbox + MAILBOX_RINGS_AT + (size_t)ring * RING_PAGES_SIZE);
}

/* NULL if there is no such cell. */
struct cell *mailbox_cell(struct mailbox *mailbox, cell_ref ref);
/* How many bytes it can hold. */
uint32_t cell_room(cell_ref ref);

static inline void *cell_bytes(struct cell *cell) {
    return cell + 1;
}

/* ---- A sender ---- */

/* The number of a cleared record, or -1 if all are taken. */
int mailbox_claim_record(struct mailbox *mailbox);
/* The record's `hello` or `bye`, ready to be pushed. */
cell_ref mailbox_record_cell(struct mailbox *mailbox, unsigned sender, enum cell_kind kind);
/* A cell for `size` bytes, or 0. The search ends once it has met half the cells of that size as
 * the sender's own. */
cell_ref mailbox_claim_cell(struct mailbox *mailbox, unsigned sender, uint32_t size);
bool mailbox_has_cell(struct mailbox *mailbox, unsigned sender, uint32_t size);
/* Sequentially consistent, so `asleep` can be read next. */
void mailbox_push(struct mailbox *mailbox, cell_ref ref);
/* Asks to be woken once cells are freed. Look at mailbox_has_cell() afterwards. */
void mailbox_await_cell(struct mailbox *mailbox, unsigned sender);
/* The index of a ring of zeros, or NO_RING. */
int mailbox_claim_ring(struct mailbox *mailbox, unsigned sender);

/* ---- The receiver ---- */

/* Empties the queue. Returns its oldest cell, which links to the one after. */
cell_ref mailbox_take(struct mailbox *mailbox);
/* It ignores the cells of records. */
void mailbox_free_cell(struct mailbox *mailbox, cell_ref ref);
/* After freeing cells: whether any sender waits for that. */
bool mailbox_has_waiters(struct mailbox *mailbox);
/* Its pages go back to the kernel. A sender may free one that it has not announced. */
void mailbox_free_ring(struct mailbox *mailbox, unsigned ring);
/* Frees all that the sender has, once it is done or dead and none of its cells is queued. */
void mailbox_free_sender(struct mailbox *mailbox, unsigned sender);

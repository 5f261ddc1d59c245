/* The inside of a weft_op, and its life: op_begin(), op_posted(), then exactly one op_finish() or
 * op_fail(). All of it happens with the worker held. An op may end before op_posted(), and then
 * the posting call returns its status and no callback runs. */
#pragma once

#include <weft/message.h>

#include "base/error.h"
#include "base/list.h"
#include "base/timer.h"
#include "gpu/staging.h"

struct op;

struct op_class {
    /* Ends the op early if that is safe, by op_fail_early(). `status` is WEFT_ERR_CANCELLED,
     * WEFT_ERR_TIMEOUT, or that of the op's peer, which has ended: then it must end. */
    void (*withdraw)(struct op *op, weft_status status);
    /* For an op at the head of one of its peer's queues: sends what it can. False if it has to
     * wait; true once it has left the queue. */
    bool (*push)(struct op *op);
    /* For an op with an id: where a piece of its body may land, or NULL; and the piece. */
    void *(*place)(struct op *op, uint64_t offset, size_t size);
    void (*body)(struct op *op, uint64_t offset, const void *bytes, size_t size);
};

enum {
    OP_POSTING = 1 << 0,     /* between op_begin() and op_posted() */
    OP_TIMED = 1 << 1,       /* `timer` runs */
    OP_NUMBERED = 1 << 2,    /* `id` is valid */
    OP_INTERNAL = 1 << 3,    /* the callback is Weft's own, and runs with the worker held */
    OP_ENDED = 1 << 4,       /* waiting for its callback */
    OP_MULTISHOT = 1 << 5,   /* a receive that stays posted */
    OP_HASHED = 1 << 6,      /* a posted receive that is in a hash */
    OP_CANCELLED = 1 << 7,   /* a cancel came while it could not end */
    OP_DIRECT = 1 << 8,      /* a receive whose poster has timed the paths itself */
    OP_OWNER_ONLY = 1 << 9,  /* see background_keep_out() */
    OP_TRACED = 1 << 12,     /* it has a span in the trace */
    OP_BACKGROUND = 1 << 14, /* a send that background.c counts */
};

enum { OP_STATE_SIZE = 232 };

struct op {
    /* The public fields of weft_op. */
    weft_callback callback;
    void *user;
    uint64_t timeout_ns;
    _Atomic weft_status status;
    uint32_t flags;
    weft_peer *source;
    uint64_t tag, length, data;

    weft_worker *worker;
    struct list node; /* in one queue at most; ending the op removes it */
    uint16_t bits;
    uint8_t channel;
    int8_t outcome; /* the status, until the callback publishes it */
    union {
        uint32_t space;
        uint32_t handlers_before; /* while OP_ENDED: see worker_run_callbacks() */
    };
    union {
        struct {
            const struct op_class *class;
            struct span span;
            uint64_t mask, order; /* of a posted receive */
            weft_peer *peer;      /* of an op that has an id or is in a peer's queue */
            uint64_t id;
            struct timer timer;
            _Alignas(8) char state[OP_STATE_SIZE]; /* the class's own */
        };
        char error_string[sizeof(weft_op) - 96]; /* once it has failed */
    };
};

_Static_assert(sizeof(struct op) == sizeof(weft_op), "an op fills a weft_op");
_Static_assert(offsetof(struct op, worker) == offsetof(weft_op, internal), "public fields agree");

static inline struct op *op_of(struct list *node) {
    return CONTAINER_OF(node, struct op, node);
}

/* `bits` is 0 or OP_INTERNAL. */
static inline struct op *op_begin(weft_op *public, weft_worker *worker,
                                  const struct op_class *class, unsigned bits) {
    struct op *op = (struct op *)public;
    atomic_store_explicit(&op->status, WEFT_PENDING, memory_order_relaxed);
    op->worker = worker;
    list_init(&op->node);
    op->bits = (uint16_t)(bits | OP_POSTING);
    op->class = class;
    op->span.layout = NULL;
    return op;
}

weft_status op_posted_slowly(struct op *op);

/* What the posting call returns. Starts the deadline, or copies a failure's error string. */
static inline weft_status op_posted(struct op *op) {
    if (UNLIKELY(atomic_load_explicit(&op->status, memory_order_relaxed) != WEFT_PENDING ||
                 (op->timeout_ns | (uintptr_t)op->span.layout)))
        return op_posted_slowly(op);
    op->bits &= (uint16_t)~OP_POSTING;
    return WEFT_PENDING;
}

/* Each takes the op out of its queue, and gives up its id and its deadline. Afterwards the op is
 * the caller's again: do not touch it. Copies by a device end first, and their failure prevails. */
void op_finish(struct op *op);
COLD PRINTF_LIKE(3, 4) void op_fail(struct op *op, weft_status status, const char *format, ...);
/* For withdraw(): with the usual error string. `what` is as in "the send to"; `peer` may be NULL.
 */
COLD void op_fail_early(struct op *op, weft_status status, const char *what, weft_peer *peer);

/* Empties a queue, by withdrawing each op with this status. */
void ops_withdraw(struct list *queue, weft_status status);

/* Gives the op a new id that frames from `peer` can name. When the peer ends, the op is withdrawn.
 * False if out of memory. */
bool op_number(struct op *op, weft_peer *peer);
void op_unnumber(struct op *op);
/* The pending op with that id and peer, or NULL: frames may outlive their op. */
struct op *op_find(weft_peer *peer, uint64_t id);

/* Stores the result of a call that ended without op_begin(), if there is an op. An error takes the
 * error string of weft_last_error(). Returns `status`. */
weft_status op_settle(weft_op *public, weft_status status);

/* The op for a blocking call: `op = op_or(op, &own)`, post, then `return op_await(...)`. */
static inline weft_op *op_or(weft_op *given, weft_op *own) {
    if (given)
        return given;
    own->callback = NULL;
    own->timeout_ns = 0;
    return own;
}

/* Call it with the worker released. */
static inline weft_status op_await(weft_status posted, weft_op *op, const weft_op *own) {
    return posted == WEFT_PENDING && op == own ? weft_wait(op) : posted;
}

/* For a public call that posts through an internal one, with the worker still held: makes the
 * callback the user's. Returns `posted`. */
static inline weft_status op_for_user(weft_op *op, weft_status posted) {
    if (posted == WEFT_PENDING)
        ((struct op *)op)->bits &= (uint16_t)~OP_INTERNAL;
    return posted;
}

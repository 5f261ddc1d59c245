/* What the files of one-sided access share.
 *
 * An access first waits in QUEUE_ACCESSES, in order: for the connection, for a mapping, for a
 * fence. Then it is carried out on memory that we can map or reach by CMA, or moves on to
 * QUEUE_REQUESTS and travels as frames. So a full link never holds up an access to mapped memory.
 * One that a NIC carries out waits for room in QUEUE_NIC_ACCESSES. Frames that a local target
 * leaves unread are taken back: see takeback.c. */
#pragma once

#include <linux/futex.h>

#include "base/fence.h"
#include "proto/rma/claim.h"
#include "proto/rma/cma.h"
#include "proto/rma/region.h"
#include "proto/rma/rma.h"
#include "proto/rma/view.h"
#include "proto/xfer/xfer.h"

struct refused {
    enum refusal why;
    uint64_t key;
};

/* A worker's part, made at its first access in either direction. */
struct rma_worker {
    struct extension extension;
    struct hazard hazard;
    struct poller clear_hazard; /* clears the hazard pointer that rma_place() has left set */
    struct list unflushed; /* peers with something that a flush or a fence may have to wait for */
    struct list written;   /* peers whose mapped memory was written since their last flush */
    weft_status lost;      /* what a freed peer left for the next flush of all */
    char lost_why[256];
};

/* The kinds of access that have a short cut. */
enum { HOT_PUT, HOT_GET, HOT_ATOMIC, HOT_KINDS };

/* What we know of a local peer's key: its allocated region, or that it has none. */
struct mapping {
    uint64_t key;
    const _Atomic uint64_t *entry_serial; /* in the directory */
    uint64_t serial;                      /* what that is while the region is open */
    uint64_t ends_before[HOT_KINDS];      /* one more than the length, or 0 without the right */
    struct extent extent;                 /* for a device, its base is the struct device_export */
    struct view *view;                    /* NULL if there is no region; then only these count: */
    uint64_t bucket;                      /* the key's, in the directory, when we looked */
    bool was_closed;                      /* it had a region that we mapped */
    unsigned user_maps;                   /* by weft_map() */
    struct list node;
};

static inline bool mapping_on_device(const struct mapping *mapping) {
    return mapping->extent.denied & MAY_BE_DEVICE;
}

/* Keeps reads and writes of plain memory on their side of it, a write before a read excepted. */
static ALWAYS_INLINE void keep_order(void) {
#ifdef __SANITIZE_THREAD__
    fence_full();
#else
    atomic_thread_fence(memory_order_acq_rel);
#endif
}

/* Pairs with the store in directory_remove(). */
static ALWAYS_INLINE bool mapping_closed(const struct mapping *mapping) {
#ifndef __SANITIZE_THREAD__
    atomic_thread_fence(memory_order_acquire);
#endif
    return atomic_load_explicit(mapping->entry_serial, memory_order_relaxed) != mapping->serial;
}

/* In mapping.c. Frees the pages that we may have brought back by touching a closed region. */
COLD void mapping_discard(const struct mapping *mapping);

/* Asked after an access, since closing drops the pages: what was read may be zeros. */
static ALWAYS_INLINE bool mapping_closed_meanwhile(const struct mapping *mapping) {
    if (LIKELY(!mapping_closed(mapping)))
        return false;
    mapping_discard(mapping);
    return true;
}

enum { TAKEBACK_BODIES = 10 }; /* more than fit in a ring */

/* The origin's watch on a local target that owes it answers or room. */
struct takeback {
    struct poller poller;
    struct timer timer;
    unsigned polls;
    uint64_t silent_since, patience;
    uint64_t answered;                 /* the link's, at the last look */
    bool heard;                        /* of the target, since the last poll */
    bool full;                         /* the last request found no room */
    bool away;                         /* it was silent for too long, and has not answered since */
    bool follows_sends;                /* accesses wait for messages that it may not have read */
    uint64_t writes, writes_confirmed; /* see claim.h: those sent, and those known to be done */
    uint64_t body_count;
    struct sent_body {
        uint64_t first_write;
        struct range range;
    } bodies[TAKEBACK_BODIES]; /* the last puts that went as bodies */
};

/* A peer's part. */
struct rma {
    const struct mapping *hot; /* the last one used, while nothing has to go before an access */
    const struct directory *directory; /* of a local peer, from the first access on */
    const _Atomic uint32_t *goodbye;   /* its link's, with the directory */
    weft_peer *peer;
    struct rma_worker *per_worker;
    struct list unflushed, written; /* in the lists of `per_worker` */

    /* As the origin. */
    unsigned unanswered;
    unsigned superseded;  /* the first of those, whose work we have done ourselves */
    struct list awaiting; /* ops that have sent all their requests, and wait for answers */
    unsigned on_nic;      /* accesses that NICs are carrying out */
    bool unconfirmed;     /* frames have gone out since the last that will be answered */
    bool reading;         /* a get may still be under way */
    bool fence;           /* the next access comes after a fence */
    bool behind;          /* frames from before a fence may still be under way */
    struct refused unreported;
    uint64_t sends_followed; /* the messages sent before the last access with WEFT_AFTER_SENDS */

    struct map mappings;      /* by key */
    struct map user_mappings; /* by base */
    struct list all_mappings;
    size_t sweep_at;
    struct views views;
    bool cannot_map;
    struct {
        bool started;
        struct listing listing; /* of the region that it is for; zeros for the directory */
        int fd;
        weft_op op;
    } fetch;
    struct cma_origin cma;
    struct takeback takeback;
    struct trials put_trials[SIZE_CLASSES], get_trials[SIZE_CLASSES];
    struct {
        const struct op *op; /* or NULL */
        uint64_t size;
        struct xfer_trial trial;
    } timed; /* the access that a trial is timing */

    /* As the target. */
    struct cma_control *claims; /* the link's, if the origin may take writes back */
    uint64_t writes_seen, answered;
    bool holds_read;  /* it has set READ_BY_TARGET */
    unsigned replies; /* that wait in QUEUE_ANSWERS */
    struct refused stray, owned;
    uint64_t owner;         /* the op that `owned` is for */
    struct range put_range; /* of the put whose body is coming */
    uint64_t put_id;
    bool put_allowed;                /* none of it has been refused */
    struct span put_span, read_span; /* of the bodies that come and go, if those are a device's */
};

/* NULL without memory. */
struct rma *rma_make(weft_peer *peer);

static inline struct rma *rma_of(weft_peer *peer) {
    return LIKELY(peer->rma) ? peer->rma : rma_make(peer);
}

/* For a peer with a directory: whether its process has ended or its worker has closed. Its memory
 * stays mapped, so nothing else would tell before the link's end comes in a poll. */
static ALWAYS_INLINE bool rma_owner_left(const struct rma *rma) {
    return (atomic_load_explicit(&rma->directory->owner.word, memory_order_relaxed) &
            FUTEX_OWNER_DIED) ||
           atomic_load_explicit(rma->goodbye, memory_order_relaxed);
}

static inline bool rma_peer_is_ending(const struct rma *rma) {
    return UNLIKELY(rma && rma->directory && rma_owner_left(rma));
}

static inline void rma_mark_unflushed(struct rma *rma) {
    if (list_empty(&rma->unflushed))
        list_append(&rma->per_worker->unflushed, &rma->unflushed);
}

static ALWAYS_INLINE void rma_mark_written(struct rma *rma) {
    if (UNLIKELY(list_empty(&rma->written)))
        list_append(&rma->per_worker->written, &rma->written);
}

/* Whether all that was sent as frames has taken effect. */
static inline bool rma_settled(const struct rma *rma) {
    return !rma->unconfirmed && rma->unanswered == rma->superseded &&
           list_empty(&rma->peer->queues[QUEUE_REQUESTS]);
}

/* A word moves as one, so that it can serve as a flag. Regions may overlap local buffers. */
static ALWAYS_INLINE void move_bytes(void *to, const void *from, size_t size) {
    uint64_t word;
    if (size == 8) {
        memcpy(&word, from, 8);
        memcpy(to, &word, 8);
    } else if (size == 4) {
        memcpy(&word, from, 4);
        memcpy(to, &word, 4);
    } else if (UNLIKELY(copy_is_slow(to, from, size)) &&
               ((uintptr_t)to >= (uintptr_t)from + size ||
                (uintptr_t)from >= (uintptr_t)to + size)) {
        copy_in_parts(to, from, size);
    } else if (size) {
        memmove(to, from, size);
    }
}

/* ---- Atomics, in atomic.c ---- */

/* The values may lie at any alignment. */
struct update {
    weft_atomic_kind kind;
    weft_type type;
    const char *operand, *compare;
    char *old;
};

/* The size of an element, or 0 if the type does not have that kind of atomic. */
unsigned update_width(weft_atomic_kind kind, weft_type type);
enum refusal update_check(const struct update *update, const struct extent *extent, uint64_t offset,
                          uint64_t length);
void update_apply(const struct update *update, char *target, uint64_t length);

enum { ATOMIC_VECTOR = 16 };
/* In atomic_vector.c: the same for the aligned vectors from `at` to `end`. False, with nothing
 * done, where single elements are as fast. */
bool update_apply_vectors(const struct update *update, char *target, uint64_t at, uint64_t end);

/* ---- Accesses, in access.c ---- */

enum access_kind { ACCESS_PUT, ACCESS_GET, ACCESS_ATOMIC, ACCESS_FLUSH, ACCESS_MAP };

/* A place in an access's pieces. */
struct walk {
    uint64_t piece, inside;
    size_t runs[2]; /* where the last piece was found, in the local and the remote batch */
};

struct piece {
    char *local;
    struct range range;
};

/* An op's state. Without a batch there is one piece, and the op's span is its local side. */
struct access {
    uint8_t kind;
    bool now, delivered, has_notice;
    bool fenced;               /* it comes after a fence not yet passed, or has WEFT_AFTER_SENDS */
    bool requested;            /* it has left QUEUE_ACCESSES to go by frames */
    bool awaiting;             /* it has sent them all */
    bool in_body;              /* its current piece is going as a body */
    bool on_nic;               /* a NIC carries it out; see nic.c */
    bool probes;               /* it asks for an answer only because its key was closed */
    bool internal;             /* a collective's get, which no flush of the user's covers */
    bool by_nic;               /* for an atomic */
    struct rdma_copy requests; /* while `on_nic` */
    uint64_t key, offset, pieces;
    struct walk out, in;
    uint64_t unanswered, bytes_due;
    weft_notice notice;
    weft_batch *batch;
    union {
        struct {
            weft_batch *remote_batch;
            const uint64_t *picks, *remote_picks;
        };
        struct {
            struct update update;
            uint64_t words[2]; /* the short form's operand, and what it compares with */
        };
        struct {
            void **map_base;
            uint64_t *map_length;
        };
    };
};

_Static_assert(sizeof(struct access) <= OP_STATE_SIZE, "an access fits its op");

static inline struct access *access_of(struct op *op) {
    return (struct access *)op->state;
}

/* For a put or a get. */
static inline enum xfer_use access_use(const struct access *access) {
    return access->batch ? XFER_BATCH : access->kind == ACCESS_PUT ? XFER_PUT : XFER_GET;
}

/* The best of the `offered` paths for an access that has come to this piece. One with WEFT_NOW
 * could neither wait for such a path nor go on by frames after it has failed. */
static inline enum xfer_path access_path(struct op *op, const struct piece *piece,
                                         unsigned offered) {
    const struct access *access = access_of(op);
    if (access->kind == ACCESS_ATOMIC || access->now)
        return XFER_FRAMES;
    return xfer_choose(op->peer, access_use(access), &op->span, piece->range.length, access->pieces,
                       offered);
}

/* Moves on by `size` bytes of the piece at `walk`, and after its last to the next piece. */
static inline void walk_advance(struct walk *walk, const struct piece *piece, uint64_t size) {
    walk->inside += size;
    if (walk->inside == piece->range.length) {
        walk->piece++;
        walk->inside = 0;
    }
}

/* In batch.c. */
struct piece batch_piece(const struct access *access, struct walk *walk);
/* Given the piece at `out`, it may copy some from there on. Returns the one that is at `out` then,
 * which has the same key. */
struct piece batch_stream(struct access *access, const struct mapping *mapping, struct piece piece);
void batch_release(struct access *access);
/* Whether its local pieces lie on more than one device, or on the host too. */
bool batch_is_mixed(const weft_batch *batch);

static inline struct piece access_piece(struct op *op, struct walk *walk) {
    const struct access *access = access_of(op);
    return access->batch
               ? batch_piece(access, walk)
               : (struct piece){op->span.base, {access->key, access->offset, op->span.length}};
}

/* With a batch on a device, the op's span is there too, and goes from piece to piece. */
static inline struct span *piece_span(struct op *op, const struct piece *piece) {
    if (access_of(op)->batch)
        stage_aim(&op->span, piece->local, piece->range.length);
    return &op->span;
}

/* Copy some of a piece's local side, from `inside` on. */
static inline void piece_read(struct op *op, const struct piece *piece, uint64_t inside, void *to,
                              size_t size) {
    if (UNLIKELY(op->span.layout))
        span_pack(piece_span(op, piece), inside, to, size);
    else if (size)
        move_bytes(to, piece->local + inside, size);
}

static inline void piece_write(struct op *op, const struct piece *piece, uint64_t inside,
                               const void *from, size_t size) {
    if (UNLIKELY(op->span.layout))
        span_unpack(piece_span(op, piece), inside, from, size);
    else if (size && piece->local + inside != from) /* it may have landed in place */
        move_bytes(piece->local + inside, from, size);
}

/* Begins the op of an access with one empty piece. The worker need not be held. */
struct access *access_begin(weft_op *public, weft_peer *peer, enum access_kind kind);
/* Checks the flags and the notice, which may be NULL, and keeps them. */
weft_status access_set(struct access *access, const char *call, uint64_t flags,
                       const weft_notice *notice);
/* With the worker held. */
weft_status access_post(weft_op *public);
/* Takes the worker, posts, and waits if the op is `own`. */
weft_status access_run(weft_op *op, const weft_op *own);
weft_status access_run_on(void *stream, weft_op *op, const weft_op *own);
/* For one that no NIC can carry on with, from its piece `out`. */
bool access_go_by_frames(struct op *op);
/* Each ends it, the first by way of its notice. */
void access_succeed(struct op *op);
COLD void access_refuse(struct op *op, struct refused refused);
COLD void access_withdraw(struct op *op, weft_status status);
COLD void refusal_explain(const weft_peer *peer, const char *what, struct refused refused,
                          char *text, size_t size);

/* Accesses that end at once never wait, so a loop of them would serve nobody. Each adds its weight
 * to the worker's `unserved`. Over a socket it is low, since progress cuts the batch short. */
enum { UNSERVED_MAX = 1024, WEIGHT_BLOCKING = 16, WEIGHT_POSTED = 4, WEIGHT_REMOTE = 1 };

/* Ends a call whose access has ended at once: lets go of the worker, after progress if that is due.
 * Only a blocking call may run callbacks. */
void rma_serve_peers(weft_worker *worker, bool blocking, bool remote);

/* The mapping for a short cut around the op, if it allows this access; or NULL. */
static ALWAYS_INLINE const struct mapping *rma_hot(const weft_peer *peer, int kind, uint64_t key,
                                                   uint64_t offset, uint64_t length,
                                                   const weft_op *op) {
    if (UNLIKELY(!peer_is_unguarded(peer)))
        return NULL;
    const struct rma *rma = peer->rma;
    const struct mapping *hot = rma ? rma->hot : NULL;
    uint64_t end;
    if (UNLIKELY(!hot || hot->key != key || __builtin_add_overflow(offset, length, &end) ||
                 end >= hot->ends_before[kind]))
        return NULL;
    if (UNLIKELY(device_suspected() || rma_owner_left(rma) || mapping_closed(hot)))
        return NULL;
    weft_worker *worker = peer->worker;
    worker->unserved += op ? WEIGHT_POSTED : WEIGHT_BLOCKING;
    return LIKELY(worker->unserved < UNSERVED_MAX) ? hot : NULL;
}

static ALWAYS_INLINE char *mapping_at(const struct mapping *mapping, uint64_t offset) {
    return (char *)(mapping->extent.base + offset);
}

static ALWAYS_INLINE weft_status rma_done_at_once(weft_op *op) {
    if (op)
        op->status = WEFT_OK;
    return WEFT_OK;
}

/* ---- Requests, in origin.c ---- */

/* The op class's push(), place() and body(). */
bool request_push(struct op *op);
void *request_place(struct op *op, uint64_t offset, size_t size);
void request_body(struct op *op, uint64_t offset, const void *bytes, size_t size);
/* Whether it is one frame that needs no answer. */
bool request_is_immediate(struct op *op);
/* Sees to it, if the link has room, that what has been sent will be answered. */
void request_answer(struct rma *rma);
/* Sees to it, if the link has room, that a target which is away answers once it is back. */
void request_sign_of_life(struct rma *rma);

/* ---- Taking accesses back from a local target that is away, in takeback.c ---- */

void takeback_init(struct takeback *takeback);
void takeback_stop(struct rma *rma);
/* Whether accesses should go straight by CMA. It sees to it that the target's return will show. */
bool takeback_target_is_away(struct rma *rma);

static inline void takeback_note_body(struct takeback *takeback, const struct range *range) {
    takeback->bodies[takeback->body_count++ % TAKEBACK_BODIES] =
        (struct sent_body){takeback->writes, *range};
}

/* Whenever something begins to wait for the target. */
static inline void takeback_watch(struct rma *rma) {
    if (rma->directory && rma->cma.state != CMA_REFUSED && list_empty(&rma->takeback.poller.node) &&
        link_has_claims(rma->peer->link)) {
        rma->takeback.heard = true;
        worker_add_poller(rma->peer->worker, &rma->takeback.poller);
    }
}

/* ---- Devices, in gpu.c ---- */

/* Makes `span`, which starts as zeros, that of the range. It keeps a stage that it has there. */
bool extent_span(const struct extent *extent, const struct range *range, struct span *span);
/* For an extent that needs a look. */
enum refusal extent_copy_slowly(const struct extent *extent, const struct range *range, void *bytes,
                                bool reading);
enum refusal extent_update_slowly(const struct extent *extent, const struct range *range,
                                  const struct update *update);
/* Whether the range, of a region of our own context, lies on a device. */
bool rma_own_on_device(struct rma *rma, const struct range *range);
/* Copies pieces of this key from `out` on, and moves `out` past them. False if it copied none.
 * `mapping` is NULL for a region of our own. */
bool rma_copy_between_devices(struct op *op, uint64_t key, const struct mapping *mapping);

/* ---- Accesses by NICs, in nic.c ---- */

/* Whether a put or get can go that way now. If not, a later one may. */
bool nic_access_suits(struct op *op, const struct piece *piece);
/* Whether an atomic can: WEFT_OK, WEFT_AGAIN, or an error with its string. */
weft_status nic_atomic_check(struct op *op);
/* Right after either, for an op that is in no queue. */
void nic_access_start(struct op *op);
bool nic_access_push(struct op *op);
/* Takes it off the NIC, early if need be. */
void nic_access_stop(struct op *op);

/* ---- Mappings, in mapping.c ---- */

enum route { ROUTE_UNKNOWN, ROUTE_FRAMES, ROUTE_MAPPED, ROUTE_SELF };

/* How to reach this key of a connected peer. After ROUTE_UNKNOWN, make progress and ask again. */
enum route mapping_route(struct rma *rma, uint64_t key, struct mapping **mapping);
/* Whether the key's region was mapped and then closed, and no access by that key has succeeded
 * since.
 */
bool mapping_was_closed(const struct rma *rma, uint64_t key);
void mapping_note_reopened(struct rma *rma, uint64_t key);
/* For ACCESS_MAP. False if it has to wait; otherwise the status is set. */
bool mapping_give_to_user(struct op *op, weft_status *status);
/* Drops all that the user does not hold, or with `users_too` all. */
void mappings_drop(struct rma *rma, bool users_too);

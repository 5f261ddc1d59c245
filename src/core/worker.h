/* A worker's state. One thread holds a worker at a time, between worker_enter() and worker_leave();
 * that takes a lock only if the worker is locked. */
#pragma once

#include <pthread.h>

#include "base/map.h"
#include "base/pool.h"
#include "base/wakeup_fd.h"
#include "core/internal.h"
#include "core/peer_store.h"
#include "core/protocol_state.h"
#include "transport/link.h"

/* How threads wait on a worker. One sleeps on the transport set, and any others on the condition.
 */
struct waiting {
    pthread_cond_t condition;
    unsigned threads; /* inside a wait call of a locked worker */
    unsigned for_ops; /* those that wait for an op */
    bool sleeping;    /* one of them is in the transport set's sleep() */
    uint64_t sleep_deadline;
    bool armed; /* someone sleeps on the transport set or its descriptor, and has not been woken */
    _Atomic bool woken;  /* by weft_worker_wake() */
    uint64_t activity;   /* counts the progress calls of a locked worker that did something */
    unsigned idle_polls; /* weft_progress() calls in a row that did nothing */
    bool contended;      /* the last yield let another thread run */
    bool alone;          /* it is oversubscribed, but of late nobody else has wanted this core */
    unsigned yields;     /* while oversubscribed */
    long switches;       /* of this thread, by the kernel's count at the last look */
    unsigned
        waits_without_yield; /* waits to come that sleep instead, since a yield cost a time slice */
    bool has_thread;
    pthread_t thread;
    /* A locked worker's descriptor. On the transport set's own, a thread that goes back to sleep
     * would take a wake-up away before the event loop has seen it. */
    struct wakeup_fd wakeup_fd;
    bool watched;       /* an event loop has armed it, and it has not been signalled since */
    _Atomic int wakers; /* threads inside weft_worker_wake(), and a bit once the worker closes */
};

struct weft_worker {
    struct transport_set *transports; /* NULL once closed */
    bool locked;
    bool closed;
    bool guarded;      /* locked, traced or closed: the fast paths do not apply */
    bool needs_wakeup; /* something has happened that a sleeping thread must hear of */

    unsigned unserved; /* weighs the accesses that ended at once: see rma_serve_peers() */

    struct background *background; /* NULL until its thread is wanted */
    struct tracer *tracer;         /* NULL unless it is traced */

    struct list ended;                      /* ops whose callbacks are to run */
    struct list handler_queue;              /* messages whose handlers are to run */
    uint32_t handlers_queued, handlers_run; /* how many have ever joined that list, and left it */
    struct list busy; /* peers with something to send, to fetch or to tear down */
    struct list pollers;
    struct timers timers;
    uint64_t margin; /* see clock_margin() */
    unsigned work;   /* grows whenever a busy peer gets somewhere */
    struct credits credits;
    struct matcher matchers[CHANNELS];
    struct pool pool;

    struct map peers;      /* by identity: the latest peer of each */
    struct list all_peers; /* also those that ended and were replaced */
    struct map abandoned;  /* identities closed while connecting: their link gets a goodbye */
    bool has_lost_peer;    /* ever */
    struct list departed;  /* peers that have ended and are only lent, oldest first */
    unsigned departed_count;
    struct peer_store peer_store;
    bool sends_end_later;       /* for now, those that leave end in the next progress */
    size_t owner_only_ops;      /* see background_keep_out() */
    unsigned links, links_made; /* now, and ever */
    uint64_t next_id;
    struct map fetches;              /* ops of peer_fetch(), by id */
    struct rdma_poller *rdma_poller; /* NULL until zero copy is first wanted */

    pthread_mutex_t lock;
    struct waiting waiting;
    unsigned callbacks_running; /* nested, all on the thread below */
    pthread_t callback_thread;
    unsigned references;
    unsigned fork_generation;
    uint64_t identity;
    weft_context *context;
    struct extension *extensions[EXTENSION_KINDS];
    weft_tag_reader read_tag; /* or NULL */
    void *tag_reader_user;
};

void worker_leave_guarded(weft_worker *worker);

static inline void worker_enter(weft_worker *worker) {
    if (UNLIKELY(worker->locked))
        pthread_mutex_lock(&worker->lock);
}

/* The worker may be gone afterwards, if it is closed and nothing else refers to it. */
static inline void worker_leave(weft_worker *worker) {
    if (UNLIKELY(worker->guarded))
        worker_leave_guarded(worker);
}

/* WEFT_ERR_CLOSED, with its error string. */
COLD weft_status worker_closed_error(const char *call);

unsigned worker_fire_timers(weft_worker *worker);
/* All of progress but the timers, the poll and the callbacks. */
unsigned worker_advance_pending(weft_worker *worker);
/* Lets go of the worker around each callback of the user's, which may close it. */
unsigned worker_run_callbacks(weft_worker *worker);

static inline bool worker_has_callbacks(const weft_worker *worker) {
    return !list_empty(&worker->ended) || !list_empty(&worker->handler_queue);
}

/* Whether another thread is running callbacks. It then runs those that are due, too. */
static inline bool worker_callbacks_taken(const weft_worker *worker) {
    return worker->locked && worker->callbacks_running &&
           !pthread_equal(worker->callback_thread, pthread_self());
}

static ALWAYS_INLINE void op_queue_callback(struct op *op, weft_status status) {
    op->outcome = (int8_t)status;
    op->bits |= OP_ENDED;
    op->handlers_before = op->worker->handlers_queued;
    list_append(&op->worker->ended, &op->node);
}

/* For an op in no queue, with no bits and no layout. */
static ALWAYS_INLINE void op_finish_plain(struct op *op) {
    if (op->callback)
        op_queue_callback(op, WEFT_OK);
    else /* Pairs with the load in weft_test(). */
        atomic_store_explicit(&op->status, WEFT_OK, memory_order_release);
}

/* op_finish() for an op that is in no queue, from inside a poll. */
static ALWAYS_INLINE void op_finish_unlisted(struct op *op) {
    if (UNLIKELY(op->bits | (uintptr_t)op->span.layout))
        op_finish(op);
    else
        op_finish_plain(op);
}

/* For the end of a call after which the caller may stay away: no burst is to be waited for. */
static inline void worker_flush(weft_worker *worker) {
    if (LIKELY(worker->transports) && UNLIKELY(worker->transports->batching))
        worker->transports->ops->flush(worker->transports);
}

/* For a held worker that is open. The caller has a reference, in case a callback closes it. A loop
 * that spins may leave the timers out of all but its first turn. */
static ALWAYS_INLINE unsigned worker_progress(weft_worker *worker, bool timers) {
    unsigned work = timers && worker->timers.first ? worker_fire_timers(worker) : 0;
    work += worker->transports->ops->poll(worker->transports);
    if (!list_empty(&worker->busy) || !list_empty(&worker->pollers) || worker->credits.review)
        work += worker_advance_pending(worker);
    if (worker_has_callbacks(worker))
        work += worker_run_callbacks(worker);
    if (work)
        worker_flush(worker);
    return work;
}

/* In progress.c. */
/* Progress with no timers and no callbacks, so it may run inside any public call that holds the
 * worker. What it gets done ends the next weft_worker_wait(). */
unsigned worker_serve(weft_worker *worker);
/* Less than that: opens the links whose connections are ready, and sends the messages that waited
 * for them. It reads from no link. */
unsigned worker_open_links(weft_worker *worker);
weft_status waiting_start(weft_worker *worker, bool with_thread);
/* Wakes whoever sleeps, if `needs_wakeup` is set. */
void waiting_wake(weft_worker *worker);
/* With the worker held and closed: returns once no thread sleeps on the transport set. */
void waiting_stop(weft_worker *worker);
/* In sink.c. */
extern const struct transport_sink worker_sink;

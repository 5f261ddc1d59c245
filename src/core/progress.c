/* Progress and waiting: spin, yield, then sleep. Every wait call, and the progress thread, is the
 * one loop below with a different goal. */
#include <sched.h>
#include <sys/resource.h>

#include "base/fd.h"
#include "base/fence.h"
#include "core/background.h"
#include "core/peer.h"

#define SPIN_TIME (20 * MICROSECOND) /* before the first yield, with a core to ourselves */
#define AWAKE_TIME (1 * MILLISECOND) /* before a sleep */
#define SHORT_AWAKE_TIME (50 * MICROSECOND)
#define YIELD_RAN_OTHER (4 * MICROSECOND)
#define YIELD_LOST_SLICE (1500 * MICROSECOND)

enum {
    POLLS_PER_LOOK = 256, /* between looks at the clock */
    COSTLY_POLLS_PER_LOOK = 16,
    IDLE_POLLS_TO_YIELD = 4, /* in weft_progress(), when oversubscribed */
    WAITS_WITHOUT_YIELD = 16,
    NO_MORE_WAKERS = 1 << 30,
    YIELDS_TO_PROVE_ALONE = 256,
};

struct goal {
    const struct op *op;    /* the op to end; or NULL for any activity */
    weft_op *const *others; /* or any of these `count`, which may be NULL */
    size_t count;
    bool forever; /* the progress thread's: until the worker closes */
    uint64_t deadline;
};

static ALWAYS_INLINE unsigned progress_guarded(weft_worker *worker, bool timers) {
    if (worker->closed)
        return 0;
    unsigned work = worker_progress(worker, timers);
    worker->waiting.activity += work != 0;
    worker->needs_wakeup |= work != 0;
    return work;
}

static unsigned end_serving(weft_worker *worker, unsigned work) {
    if (work) {
        worker_flush(worker);
        worker->waiting.woken = true;
        worker->needs_wakeup = true;
    }
    return work;
}

unsigned worker_serve(weft_worker *worker) {
    if (worker->closed)
        return 0;
    unsigned work = worker->transports->ops->poll(worker->transports);
    return end_serving(worker, work + worker_advance_pending(worker));
}

unsigned worker_open_links(weft_worker *worker) {
    if (worker->closed || worker->transports->simulated)
        return 0;
    unsigned work = worker->transports->ops->take_events(worker->transports);
    if (!work)
        return 0;
    LIST_EACH (node, &worker->busy)
        peer_push_messages(CONTAINER_OF(node, weft_peer, busy));
    return end_serving(worker, work);
}

/* On an oversubscribed host the other ranks may all be asleep, and then yielding gains nothing.
 * That shows when the kernel has run no other thread during YIELDS_TO_PROVE_ALONE yields. The
 * worker then spins again, until a spin finds nothing and it yields once more. */
static void count_yield(struct waiting *waiting) {
    struct rusage usage;
    waiting->alone = false;
    if (++waiting->yields % YIELDS_TO_PROVE_ALONE || getrusage(RUSAGE_THREAD, &usage) != 0)
        return;
    waiting->alone = usage.ru_nivcsw == waiting->switches;
    waiting->switches = usage.ru_nivcsw;
}

int weft_progress(weft_worker *worker) {
    if (UNLIKELY(!worker))
        return error_null(__func__, "worker");
    worker_enter(worker);
    worker->references++;
    unsigned work =
        UNLIKELY(worker->guarded) ? progress_guarded(worker, true) : worker_progress(worker, true);
    worker->references--;
    worker->waiting.idle_polls = work ? 0 : worker->waiting.idle_polls + 1;
    /* The caller may be spinning on us while the peer that it waits for has no core. */
    bool yield = worker->waiting.idle_polls >= IDLE_POLLS_TO_YIELD && worker->transports &&
                 worker->transports->oversubscribed && !worker->transports->simulated &&
                 (!worker->waiting.alone || worker->waiting.idle_polls >= POLLS_PER_LOOK);
    if (UNLIKELY(yield))
        count_yield(&worker->waiting);
    worker_leave(worker);
    if (UNLIKELY(yield))
        sched_yield();
    else if (!work)
        spin_pause();
    return (int)min_u64(work, INT32_MAX);
}

/* False if there is work. */
static bool arm(weft_worker *worker, uint64_t deadline) {
    if (worker_fire_timers(worker) || worker_advance_pending(worker)) {
        worker->waiting.activity++;
        worker->needs_wakeup = true;
        return false;
    }
    if ((worker_has_callbacks(worker) && !worker_callbacks_taken(worker)) || worker->credits.review)
        return false;
    LIST_EACH (node, &worker->pollers) {
        struct poller *poller = CONTAINER_OF(node, struct poller, node);
        if (!poller->arm(poller))
            return false;
    }
    if (!worker->transports->ops->arm(worker->transports,
                                      min_u64(deadline, timers_next(&worker->timers))))
        return false;
    worker->needs_wakeup = false;
    worker->waiting.armed = true;
    return true;
}

void waiting_wake(weft_worker *worker) {
    struct waiting *waiting = &worker->waiting;
    if ((worker->needs_wakeup || worker->credits.review) && worker->transports) {
        if (waiting->armed)
            worker->transports->ops->wake(worker->transports);
        if (waiting->watched)
            wakeup_fd_signal(&waiting->wakeup_fd);
        waiting->armed = waiting->watched = false;
    }
    worker->needs_wakeup = false;
}

static void wait_on_condition(weft_worker *worker, uint64_t deadline) {
    struct timespec until = {(time_t)(deadline / SECOND), (long)(deadline % SECOND)};
    waiting_wake(worker);
    pthread_cond_timedwait(&worker->waiting.condition, &worker->lock, &until);
}

static void go_to_sleep(weft_worker *worker, const struct goal *goal) {
    struct waiting *waiting = &worker->waiting;
    if (waiting->sleeping) {
        wait_on_condition(worker, goal->deadline);
        return;
    }
    /* Arming clears earlier wake-ups, so the flag is read after it. */
    if (!arm(worker, goal->deadline) || (!goal->op && !goal->forever && waiting->woken))
        return;
    struct transport_set *transports = worker->transports;
    waiting->sleeping = true;
    waiting->sleep_deadline = goal->deadline;
    worker_leave(worker);
    transports->ops->sleep(transports);
    worker_enter(worker);
    waiting->sleeping = waiting->armed = false;
    if (worker->locked)
        pthread_cond_broadcast(&waiting->condition);
}

/* A yield shows who else wants this core. Beside a thread that computes, each costs a whole time
 * slice, whereas a sleeper that is woken goes first. */
static void note_yield(weft_worker *worker, uint64_t took) {
    if (worker->transports && worker->transports->oversubscribed)
        count_yield(&worker->waiting);
    worker->waiting.contended = took > YIELD_RAN_OTHER;
    if (took > YIELD_LOST_SLICE)
        worker->waiting.waits_without_yield = WAITS_WITHOUT_YIELD;
}

static void yield(weft_worker *worker, uint64_t before) {
    worker_leave(worker);
    sched_yield();
    uint64_t took = clock_now() - before;
    worker_enter(worker);
    note_yield(worker, took);
}

bool worker_yield(weft_worker *worker) {
    if (worker->guarded || worker->transports->simulated || worker->waiting.waits_without_yield)
        return false;
    uint64_t before = clock_now();
    sched_yield();
    uint64_t took = clock_now() - before;
    note_yield(worker, took);
    return took < SHORT_AWAKE_TIME;
}

static bool sharing_core(const weft_worker *worker) {
    return (UNLIKELY(worker->transports->oversubscribed) && !worker->waiting.alone) ||
           worker->waiting.contended;
}

/* Sockets are copied by the processor. So if peers queue for another core while a yield finds this
 * one free, we sleep early, and the kernel moves one of them here. Not in a stage, where the others
 * would have to wake us for every flag. */
static uint64_t awake_time(const weft_worker *worker, const struct goal *goal) {
    bool wasting = worker->transports->oversubscribed && worker->transports->costly &&
                   !worker->waiting.contended && !worker->transports->in_stage;
    return goal->forever || wasting ? SHORT_AWAKE_TIME : AWAKE_TIME;
}

/* After a round of empty polls. `idle_since` is 0 after the first. False at the deadline. */
static NOINLINE bool yield_or_sleep(weft_worker *worker, const struct goal *goal,
                                    uint64_t *idle_since) {
    uint64_t now = worker_now(worker);
    if (now >= goal->deadline)
        return false;
    if (!*idle_since)
        *idle_since = now;
    uint64_t idle = now - *idle_since;
    struct waiting *waiting = &worker->waiting;
    if (worker->transports->simulated || idle >= awake_time(worker, goal)) {
        go_to_sleep(worker, goal);
    } else if (idle < SPIN_TIME && !sharing_core(worker)) {
        return true;
    } else if (waiting->waits_without_yield) {
        waiting->waits_without_yield--;
        go_to_sleep(worker, goal);
    } else {
        yield(worker, now);
    }
    return true;
}

static unsigned polls_per_look(const weft_worker *worker) {
    if (sharing_core(worker) || worker->transports->simulated)
        return 1;
    return worker->transports->costly ? COSTLY_POLLS_PER_LOOK : POLLS_PER_LOOK;
}

static inline weft_status op_status(const struct op *op) {
    return atomic_load_explicit(&op->status, memory_order_acquire);
}

/* The index of the first op that has ended, or `count`. */
static size_t first_ended(weft_op *const *ops, size_t count) {
    size_t at = 0;
    while (at < count && (!ops[at] || op_status((const struct op *)ops[at]) == WEFT_PENDING))
        at++;
    return at;
}

static inline bool op_has_come(const struct goal *goal) {
    return op_status(goal->op) != WEFT_PENDING ||
           (UNLIKELY(goal->count) && first_ended(goal->others, goal->count) < goal->count);
}

/* With the worker held, and a reference to it. */
static weft_status wait_for(weft_worker *worker, const struct goal *goal) {
    struct waiting *waiting = &worker->waiting;
    uint64_t activity = waiting->activity;
    uint64_t idle_since = 0;
    for (unsigned polls = 0;;) {
        unsigned work = progress_guarded(worker, !polls);
        if (goal->op ? op_has_come(goal)
                     : !goal->forever && (waiting->activity != activity ||
                                          (waiting->woken && atomic_exchange(&waiting->woken, 0))))
            return WEFT_OK;
        if (worker->closed) {
            if (!goal->op || !worker->locked)
                return worker_closed_error("waiting");
            wait_on_condition(worker, NEVER); /* the closing thread ends the op */
        } else if (goal->forever && waiting->threads) {
            /* They do our work, and one that sleeps tells us when it wakes. */
            wait_on_condition(worker, waiting->sleeping ? NEVER : clock_now() + MILLISECOND / 2);
        } else if (work) {
            if (UNLIKELY(goal->deadline != NEVER) && goal->deadline &&
                worker_now(worker) >= goal->deadline)
                return error_set(WEFT_ERR_TIMEOUT, "the op did not end in the time given");
            idle_since = polls = 0;
        } else if (++polls >= polls_per_look(worker) || !goal->deadline) {
            polls = 0;
            if (!yield_or_sleep(worker, goal, &idle_since))
                return error_set(WEFT_ERR_TIMEOUT, "nothing happened in the time given");
        } else {
            spin_pause();
        }
        if (worker->locked && !(goal->op && op_has_come(goal))) {
            worker_leave(worker);
            worker_enter(worker);
        }
    }
}

/* Takes the goal with a timeout for its deadline, and leaves there the time that remains. */
static weft_status wait_as_user(weft_worker *worker, struct goal *goal) {
    bool timed = goal->deadline && goal->deadline != NEVER;
    worker_enter(worker);
    worker_retain(worker);
    worker->waiting.threads++;
    worker->waiting.for_ops += goal->op != NULL;
    if (timed)
        goal->deadline = clock_after(worker_now(worker), goal->deadline);
    weft_status status = wait_for(worker, goal);
    if (timed && goal->op && !worker->closed)
        goal->deadline -= min_u64(goal->deadline, worker_now(worker));
    worker->waiting.threads--;
    worker->waiting.for_ops -= goal->op != NULL;
    worker_release(worker);
    worker_leave(worker);
    return status;
}

/* Not inline, so that the short waits need no room for a goal. */
static NOINLINE weft_status wait_as_user_for(const struct op *op, uint64_t timeout) {
    return wait_as_user(op->worker, &(struct goal){.op = op, .deadline = timeout});
}

/* Most waits end within a few polls, which need none of the general loop. */
static ALWAYS_INLINE bool spin_briefly(weft_worker *worker, const struct op *op) {
    if (UNLIKELY(worker->guarded))
        return false;
    worker->references++;
    for (unsigned polls = 0, most = polls_per_look(worker); polls < most && !worker->closed;
         polls++) {
        worker_progress(worker, !polls);
        if (op_status(op) != WEFT_PENDING)
            break;
        spin_pause();
    }
    worker->references--;
    bool ended = op_status(op) != WEFT_PENDING;
    worker_leave(worker);
    return ended;
}

static NOINLINE weft_status wait_for_op(weft_op *public) {
    const struct op *op = (const struct op *)public;
    if (UNLIKELY(!op))
        return error_null("weft_wait", "op");
    if (op_status(op) == WEFT_PENDING) {
        if (UNLIKELY(op->callback))
            return error_set(WEFT_ERR_INVALID,
                             "%s: the op has a callback, which owns its end; use weft_worker_wait",
                             "weft_wait");
        if (!spin_briefly(op->worker, op) && wait_as_user_for(op, NEVER) != WEFT_OK)
            return WEFT_ERR_CLOSED;
    }
    return LIKELY(op_status(op) == WEFT_OK) ? WEFT_OK : weft_test(public);
}

weft_status weft_wait(weft_op *op) {
    return LIKELY(op && op_status((struct op *)op) == WEFT_OK) ? WEFT_OK : wait_for_op(op);
}

weft_status weft_wait_at_most(weft_op *public, uint64_t timeout_ns) {
    const struct op *op = (const struct op *)public;
    if (!op || op->callback || op_status(op) != WEFT_PENDING)
        return weft_wait(public);
    weft_status status = wait_as_user_for(op, timeout_ns);
    return status == WEFT_ERR_CLOSED ? status : weft_test(public);
}

/* Finds the first pending op, or NULL. Only a pending op is sure to know its worker. */
static weft_status check_ops(const char *call, weft_op *const *ops, size_t count,
                             const struct op **first) {
    *first = NULL;
    if (count && !ops)
        return error_null(call, "list of ops");
    for (size_t at = 0; at < count; at++) {
        const struct op *op = (const struct op *)ops[at];
        if (!op || op_status(op) != WEFT_PENDING)
            continue;
        if (op->callback)
            return error_set(WEFT_ERR_INVALID,
                             "%s: op %zu has a callback, which owns its end; wait on its worker",
                             call, at);
        if (*first && op->worker != (*first)->worker)
            return error_set(WEFT_ERR_INVALID,
                             "%s: op %zu is another worker's; wait for each worker's ops apart",
                             call, at);
        *first = *first ? *first : op;
    }
    return WEFT_OK;
}

weft_status weft_wait_any(weft_op *const *ops, size_t count, uint64_t timeout_ns, size_t *index) {
    if (!index)
        return error_null(__func__, "place for the index");
    *index = count;
    struct goal goal = {.others = ops, .count = count, .deadline = timeout_ns};
    weft_status status = check_ops(__func__, ops, count, &goal.op);
    if (status != WEFT_OK)
        return status;
    if (goal.op && first_ended(ops, count) == count)
        status = wait_as_user(goal.op->worker, &goal);
    *index = first_ended(ops, count);
    if (*index < count)
        return weft_test(ops[*index]);
    if (!goal.op)
        return error_set(WEFT_ERR_INVALID, "%s: the list has no op", __func__);
    return status == WEFT_ERR_CLOSED ? status : WEFT_PENDING;
}

weft_status weft_wait_all(weft_op *const *ops, size_t count, uint64_t timeout_ns) {
    struct goal goal = {.deadline = timeout_ns};
    weft_status status = check_ops(__func__, ops, count, &goal.op);
    for (size_t at = 0; at < count && status == WEFT_OK; at++) {
        goal.op = (const struct op *)ops[at];
        if (!goal.op || op_status(goal.op) != WEFT_PENDING ||
            (timeout_ns && spin_briefly(goal.op->worker, goal.op)))
            continue;
        status = wait_as_user(goal.op->worker, &goal);
    }
    if (status != WEFT_OK)
        return status == WEFT_ERR_TIMEOUT ? WEFT_PENDING : status;
    for (size_t at = 0; at < count && status == WEFT_OK; at++)
        status = ops[at] ? weft_test(ops[at]) : WEFT_OK;
    return status;
}

weft_status weft_worker_wait(weft_worker *worker, uint64_t timeout_ns) {
    return worker ? wait_as_user(worker, &(struct goal){.deadline = timeout_ns})
                  : error_null(__func__, "worker");
}

static bool uses_wakeup_fd(const weft_worker *worker) {
    return worker->locked && !background_has_locked(worker) && !worker->transports->simulated;
}

/* The descriptor, or an error. The wakeup fd is made at first use. */
static int descriptor(weft_worker *worker, const char *call) {
    if (!worker->transports)
        return worker_closed_error(call);
    if (!uses_wakeup_fd(worker))
        return worker->transports->fd;
    weft_status status = wakeup_fd_open(&worker->waiting.wakeup_fd, worker->transports->fd);
    return status == WEFT_OK ? worker->waiting.wakeup_fd.fd : status;
}

int weft_worker_fd(const weft_worker *given) {
    weft_worker *worker = (weft_worker *)given;
    if (!worker)
        return error_null(__func__, "worker");
    worker_enter(worker);
    int fd = descriptor(worker, __func__);
    worker_leave(worker);
    return fd;
}

static weft_status arm_for_user(weft_worker *worker) {
    struct waiting *waiting = &worker->waiting;
    if (worker->closed)
        return worker_closed_error("weft_worker_arm");
    if (waiting->sleeping && !waiting->armed)
        return WEFT_AGAIN; /* arming would take back the wake-up of a thread that still sleeps */
    if (uses_wakeup_fd(worker)) {
        weft_status status = wakeup_fd_open(&waiting->wakeup_fd, worker->transports->fd);
        if (status != WEFT_OK)
            return status;
        wakeup_fd_clear(&waiting->wakeup_fd);
    }
    if (!arm(worker, waiting->sleeping ? waiting->sleep_deadline : NEVER) ||
        atomic_exchange(&waiting->woken, false)) {
        worker->needs_wakeup |= waiting->sleeping;
        return WEFT_AGAIN;
    }
    waiting->watched = uses_wakeup_fd(worker);
    return WEFT_OK;
}

weft_status weft_worker_arm(weft_worker *worker) {
    if (!worker)
        return error_null(__func__, "worker");
    worker_enter(worker);
    weft_status status = arm_for_user(worker);
    worker_leave(worker);
    return status;
}

void weft_worker_wake(weft_worker *worker) {
    if (!worker)
        return;
    /* The owner may see `woken` and close the worker at once, so closing waits for this count. */
    if (!(atomic_fetch_add(&worker->waiting.wakers, 1) & NO_MORE_WAKERS)) {
        atomic_store(&worker->waiting.woken, true);
        wakeup_fd_signal(&worker->waiting.wakeup_fd);
        worker->transports->ops->wake(worker->transports);
    }
    atomic_fetch_sub(&worker->waiting.wakers, 1);
}

static void *run_progress_thread(void *argument) {
    weft_worker *worker = argument;
    worker_enter(worker);
    wait_for(worker, &(struct goal){.forever = true, .deadline = NEVER});
    worker_release(worker);
    worker_leave(worker);
    return NULL;
}

weft_status waiting_start(weft_worker *worker, bool with_thread) {
    wakeup_fd_init(&worker->waiting.wakeup_fd);
    clock_condition_init(&worker->waiting.condition);
    if (!with_thread)
        return WEFT_OK;
    worker_enter(worker);
    int error = thread_start(&worker->waiting.thread, "weft-progress", run_progress_thread, worker);
    worker->waiting.has_thread = !error;
    worker->references += !error;
    worker_leave(worker);
    if (error)
        return error_set(WEFT_ERR_SYSTEM, "cannot start the progress thread: %s", strerror(error));
    return WEFT_OK;
}

void waiting_stop(weft_worker *worker) {
    struct waiting *waiting = &worker->waiting;
    while (atomic_fetch_or(&waiting->wakers, NO_MORE_WAKERS) & ~NO_MORE_WAKERS)
        nanosleep(&(struct timespec){.tv_nsec = 10 * MICROSECOND}, NULL);
    pthread_cond_broadcast(&waiting->condition);
    while (waiting->sleeping && worker->locked) {
        worker->transports->ops->wake(worker->transports);
        pthread_cond_wait(&waiting->condition, &worker->lock);
    }
    if (!waiting->has_thread)
        return;
    if (pthread_equal(waiting->thread, pthread_self())) {
        pthread_detach(waiting->thread);
        return;
    }
    worker_leave(worker);
    pthread_join(waiting->thread, NULL);
    worker_enter(worker);
}

/* A worker that has no lock gets one for as long as the thread has a job, so that its other calls
 * pay nothing. Only the owner turns that on and off, and it holds the mutex when it does. The
 * thread touches the worker only under the mutex, and only while it has a job. */
#include "core/background.h"

#include <sched.h>

#include "base/fd.h"
#include "core/context.h"
#include "core/peer.h"

/* How long the owner is away before the thread polls, and the longest pause between its polls. */
#define ABSENCE (50 * MILLISECOND)
#define ASYNC_PROGRESS_ABSENCE (1 * MILLISECOND)
#define SHORTEST_PAUSE (20 * MICROSECOND)

struct background {
    weft_worker *worker;
    pthread_cond_t condition;
    pthread_t thread;
    bool started, parked, stopping;
    bool has_locked;
    bool takes_sends, takes_all;
    size_t sends, connects;
    uint64_t pause;
    uint64_t calls; /* of the owner, while the worker is locked */
};

static bool has_job(const struct background *background) {
    return background->sends || background->connects || background->takes_all;
}

/* ---- The thread ---- */

static void pause_for(struct background *background, uint64_t time) {
    pthread_mutex_t *lock = &background->worker->lock;
    if (!time) {
        pthread_mutex_unlock(lock);
        sched_yield();
        pthread_mutex_lock(lock);
        return;
    }
    uint64_t end = clock_now() + time;
    struct timespec until = {(time_t)(end / SECOND), (long)(end % SECOND)};
    pthread_cond_timedwait(&background->condition, lock, &until);
}

/* The owner has asked for no thread, so it does not expect a send to end between its calls. */
static unsigned open_links(weft_worker *worker) {
    worker->sends_end_later = true;
    unsigned work = worker_open_links(worker);
    worker->sends_end_later = false;
    return work;
}

/* It polls, since to arm the transport set would take wake-ups from an owner that sleeps on it. */
static void do_jobs(struct background *background) {
    weft_worker *worker = background->worker;
    uint64_t absence = background->takes_all ? ASYNC_PROGRESS_ABSENCE : ABSENCE;
    uint64_t calls = background->calls, last_call = clock_now();
    while (!background->stopping && has_job(background)) {
        uint64_t now = clock_now();
        if (calls != background->calls)
            last_call = now;
        calls = background->calls;
        bool serves = (background->sends || background->takes_all) && !worker->owner_only_ops &&
                      now - last_call >= absence;
        bool worked = serves ? worker_serve(worker) : background->connects && open_links(worker);
        if (worked)
            waiting_wake(worker);
        background->pause =
            worked ? 0 : min_u64(max_u64(2 * background->pause, SHORTEST_PAUSE), absence);
        pause_for(background, serves || background->connects ? background->pause : absence);
    }
}

static void *run(void *argument) {
    struct background *background = argument;
    pthread_mutex_t *lock = &background->worker->lock;
    pthread_mutex_lock(lock);
    while (!background->stopping) {
        background->parked = !has_job(background);
        if (background->parked)
            pthread_cond_wait(&background->condition, lock);
        background->parked = false;
        do_jobs(background);
        /* Most sends end soon. A thread that parked at once would be woken for each. */
        if (!background->stopping)
            pause_for(background, ABSENCE);
    }
    pthread_mutex_unlock(lock);
    return NULL;
}

/* ---- The owner ---- */

static struct background *background_of(weft_worker *worker) {
    if (!worker->background && (worker->background = calloc(1, sizeof *worker->background))) {
        worker->background->worker = worker;
        clock_condition_init(&worker->background->condition);
    }
    return worker->background;
}

/* Before a job is counted. Returns an errno if the thread cannot start. The job is then done in the
 * owner's progress, and the next one tries again. */
static int prepare_job(struct background *background, bool urgent) {
    weft_worker *worker = background->worker;
    if (!worker->locked) {
        pthread_mutex_lock(&worker->lock);
        worker->locked = worker->guarded = background->has_locked = true;
        worker->callback_thread = pthread_self(); /* this may be a callback's call */
    }
    if (background->parked || urgent)
        pthread_cond_signal(&background->condition);
    background->parked = false;
    int error =
        background->started ? 0 : thread_start(&background->thread, "weft-sends", run, background);
    background->started = !error;
    return error;
}

weft_status background_open(weft_worker *worker, uint64_t flags) {
    bool takes_all = worker->context->settings.async_progress && !(flags & WEFT_PROGRESS_THREAD) &&
                     !worker->transports->simulated;
    if (!takes_all && !(flags & WEFT_BACKGROUND_SENDS))
        return WEFT_OK;
    struct background *background = background_of(worker);
    if (!background)
        return error_no_memory("a worker");
    background->takes_sends = !takes_all;
    background->takes_all = takes_all;
    if (!takes_all)
        return WEFT_OK;
    worker_enter(worker);
    int error = prepare_job(background, false);
    worker_leave(worker);
    return error ? error_set(WEFT_ERR_SYSTEM, "cannot start the thread of WEFT_ASYNC_PROGRESS: %s",
                             strerror(error))
                 : WEFT_OK;
}

void background_add(struct op *op) {
    weft_worker *worker = op->worker;
    weft_peer *peer = op->peer;
    if (UNLIKELY(peer->status == WEFT_PENDING) && !peer->link_awaited &&
        !worker->waiting.has_thread && !worker->transports->simulated && background_of(worker)) {
        (void)prepare_job(worker->background, true);
        peer->link_awaited = true;
        worker->background->connects++;
        worker->background->pause = 0;
    }
    if (worker->background && worker->background->takes_sends) {
        (void)prepare_job(worker->background, false);
        op->bits |= OP_BACKGROUND;
        worker->background->sends++;
    }
}

void background_remove(struct op *op) {
    op->bits &= (uint16_t)~OP_BACKGROUND;
    if (op->worker->background)
        op->worker->background->sends--;
}

void background_remove_peer(weft_peer *peer) {
    peer->link_awaited = false;
    if (peer->worker->background)
        peer->worker->background->connects--;
}

static void do_without_lock(weft_worker *worker) {
    worker->background->has_locked = worker->locked = false;
    worker->guarded = worker->tracer || worker->closed;
}

void background_leave(weft_worker *worker) {
    worker->background->calls++;
    if (worker->background->has_locked && !has_job(worker->background))
        do_without_lock(worker);
}

bool background_has_locked(const weft_worker *worker) {
    return worker->background && worker->background->has_locked;
}

void background_close(weft_worker *worker) {
    struct background *background = worker->background;
    if (!worker->locked)
        pthread_mutex_lock(&worker->lock);
    background->stopping = true;
    pthread_cond_signal(&background->condition);
    if (background->has_locked)
        do_without_lock(worker);
    pthread_mutex_unlock(&worker->lock);
    if (background->started)
        pthread_join(background->thread, NULL);
    worker_enter(worker);
    worker->background = NULL;
    pthread_cond_destroy(&background->condition);
    free(background);
}

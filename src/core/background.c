/* A worker that has no lock gets one for as long as such a send is pending, so that its other calls
 * pay nothing. Only the owner turns that on and off, and it holds the mutex when it does. The
 * thread touches the worker only under the mutex, and only while there are sends. */
#include "core/background.h"

#include <sched.h>

#include "base/fd.h"

#define ABSENCE (50 * MILLISECOND) /* of the owner, before the thread takes over */
#define SHORTEST_PAUSE (20 * MICROSECOND)

struct background {
    weft_worker *worker;
    pthread_cond_t condition;
    pthread_t thread;
    bool started, parked, stopping;
    bool has_locked;
    size_t sends;
    uint64_t calls; /* of the owner, while the worker is locked */
};

/* ---- The thread ---- */

static void pause_for(struct background *background, uint64_t time) {
    uint64_t end = clock_now() + time;
    struct timespec until = {(time_t)(end / SECOND), (long)(end % SECOND)};
    pthread_cond_timedwait(&background->condition, &background->worker->lock, &until);
}

/* It polls, since to arm the transport set would take wake-ups from an owner that sleeps on it. */
static void serve_while_owner_is_away(struct background *background) {
    weft_worker *worker = background->worker;
    uint64_t calls = background->calls;
    uint64_t pause = SHORTEST_PAUSE;
    pause_for(background, ABSENCE);
    while (background->sends && background->calls == calls && !background->stopping) {
        if (worker_serve(worker)) {
            waiting_wake(worker);
            pthread_mutex_unlock(&worker->lock);
            sched_yield();
            pthread_mutex_lock(&worker->lock);
            pause = SHORTEST_PAUSE;
        } else {
            pause_for(background, pause);
            pause = min_u64(2 * pause, ABSENCE);
        }
    }
}

static void *run(void *argument) {
    struct background *background = argument;
    pthread_mutex_t *lock = &background->worker->lock;
    pthread_mutex_lock(lock);
    while (!background->stopping) {
        background->parked = !background->sends;
        if (background->parked)
            pthread_cond_wait(&background->condition, lock);
        background->parked = false;
        if (!background->stopping)
            serve_while_owner_is_away(background);
    }
    pthread_mutex_unlock(lock);
    return NULL;
}

/* ---- The owner ---- */

weft_status background_open(weft_worker *worker) {
    struct background *background = calloc(1, sizeof *background);
    if (!background)
        return error_no_memory("a worker");
    background->worker = worker;
    clock_condition_init(&background->condition);
    worker->background = background;
    return WEFT_OK;
}

/* Without a thread the send still ends in the owner's progress, and the next one tries again. */
void background_add(struct op *op) {
    weft_worker *worker = op->worker;
    struct background *background = worker->background;
    if (!worker->locked) {
        pthread_mutex_lock(&worker->lock);
        worker->locked = worker->guarded = background->has_locked = true;
        worker->callback_thread = pthread_self(); /* this may be a callback's call */
    }
    op->bits |= OP_BACKGROUND;
    background->sends++;
    if (!background->started)
        background->started = !thread_start(&background->thread, "weft-sends", run, background);
    if (background->parked)
        pthread_cond_signal(&background->condition);
    background->parked = false;
}

void background_remove(struct op *op) {
    op->bits &= (uint16_t)~OP_BACKGROUND;
    if (op->worker->background)
        op->worker->background->sends--;
}

static void do_without_lock(weft_worker *worker) {
    worker->background->has_locked = worker->locked = false;
    worker->guarded = worker->tracer || worker->closed;
}

void background_leave(weft_worker *worker) {
    worker->background->calls++;
    if (worker->background->has_locked && !worker->background->sends)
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

/* Opening and closing a worker, and the parts of progress that are not on the fast path. */
#include "core/worker.h"

#include "base/fd.h"
#include "cm/address.h"
#include "cm/cm.h"
#include "core/background.h"
#include "core/context.h"
#include "core/peer.h"
#include "core/protocols.h"
#include "core/tracer.h"
#include "transport/poll_set.h"

enum {
    CALLBACKS_MAX = 1024
}; /* in one progress call, since a callback may post ops that end at once */

uint64_t worker_now(weft_worker *worker) {
    return worker->transports ? worker->transports->ops->now(worker->transports) : 0;
}

void worker_start_timer(weft_worker *worker, struct timer *timer, uint64_t delay,
                        void (*fire)(struct timer *timer)) {
    timer_start(&worker->timers, timer, clock_after(worker_now(worker), delay), fire);
    worker->needs_wakeup |= worker->timers.first == timer;
}

void worker_stop_timer(weft_worker *worker, struct timer *timer) {
    timer_stop(&worker->timers, timer);
}

void worker_add_poller(weft_worker *worker, struct poller *poller) {
    list_append(&worker->pollers, &poller->node);
    worker->needs_wakeup = true;
}

unsigned worker_fire_timers(weft_worker *worker) {
    if (!worker->transports->simulated &&
        clock_well_before(timers_next(&worker->timers), worker->margin))
        return 0;
    /* What has come in time goes before its deadline. */
    uint64_t now = worker_now(worker);
    if (now < timers_next(&worker->timers))
        return 0;
    unsigned work = worker->transports->ops->poll(worker->transports);
    work += worker_advance_pending(worker);
    return work + timers_fire(&worker->timers, now);
}

unsigned worker_advance_pending(weft_worker *worker) {
    unsigned before = worker->work;
    struct list turn;
    list_init(&turn);
    list_move_all(&turn, &worker->pollers);
    for (struct list *node; (node = list_pop(&turn));) {
        struct poller *poller = CONTAINER_OF(node, struct poller, node);
        list_append(&worker->pollers, node);
        unsigned work = poller->poll(poller);
        worker->work += work;
    }
    if (worker->credits.review)
        credits_review(worker);
    list_move_all(&turn, &worker->busy);
    for (struct list *node; (node = list_pop(&turn));)
        peer_advance(CONTAINER_OF(node, weft_peer, busy));
    return worker->work - before;
}

static void run_callback(weft_worker *worker, struct op *op) {
    weft_callback callback = op->callback;
    bool users = !(op->bits & OP_INTERNAL);
    atomic_store_explicit(&op->status, op->outcome, memory_order_release);
    if (users)
        worker_leave(worker);
    callback((weft_op *)op);
    if (users)
        worker_enter(worker);
}

static bool op_comes_first(const weft_worker *worker) {
    return list_empty(&worker->handler_queue) ||
           (!list_empty(&worker->ended) &&
            (int32_t)(op_of(worker->ended.next)->handlers_before - worker->handlers_run) <= 0);
}

/* One thread at a time runs them, in the order of their causes: a send's callback before the
 * handler of the reply to it, and the handlers of a peer's messages before the news of its end. */
unsigned worker_run_callbacks(weft_worker *worker) {
    if (worker_callbacks_taken(worker))
        return 0;
    if (worker->locked)
        worker->callback_thread = pthread_self();
    worker->callbacks_running++;
    unsigned count = 0;
    for (; worker_has_callbacks(worker) && (count < CALLBACKS_MAX || worker->closed); count++) {
        if (op_comes_first(worker)) {
            run_callback(worker, op_of(list_pop(&worker->ended)));
        } else {
            worker->handlers_run++;
            multishot_run(worker, list_pop(&worker->handler_queue));
        }
    }
    if (!--worker->callbacks_running && worker->closed && worker->locked)
        pthread_cond_broadcast(&worker->waiting.condition);
    return count;
}

weft_status worker_closed_error(const char *call) {
    return error_set(WEFT_ERR_CLOSED, "%s: the worker has been closed", call);
}

void worker_retain(weft_worker *worker) {
    worker->references++;
}

void worker_release(weft_worker *worker) {
    worker->references--;
}

static void worker_free(weft_worker *worker) {
    for (int kind = 0; kind < EXTENSION_KINDS; kind++)
        if (worker->extensions[kind])
            worker->extensions[kind]->free(worker->extensions[kind]);
    for (struct list *node; (node = list_pop(&worker->all_peers));)
        peer_free(CONTAINER_OF(node, weft_peer, all));
    protocols_free_worker(worker);
    peer_store_free(&worker->peer_store);
    map_free(&worker->peers);
    map_free(&worker->abandoned);
    map_free(&worker->fetches);
    pool_free(&worker->pool);
    pthread_cond_destroy(&worker->waiting.condition);
    pthread_mutex_destroy(&worker->lock);
    context_release(worker->context);
    free(worker);
}

void worker_leave_guarded(weft_worker *worker) {
    waiting_wake(worker);
    bool last = !worker->references;
    if (worker->locked) {
        if (worker->background)
            background_leave(worker);
        pthread_mutex_unlock(&worker->lock);
    }
    if (last)
        worker_free(worker);
}

weft_status worker_open_on(weft_context *context, struct transport_set *transports, uint64_t flags,
                           weft_worker **opened) {
    weft_worker *worker = calloc(1, sizeof *worker);
    if (!worker) {
        transports->ops->close(transports);
        return error_no_memory("a worker");
    }
    context_retain(context);
    worker->context = context;
    worker->transports = transports;
    transports->sink = &worker_sink;
    transports->owner = worker;
    worker->locked = worker->guarded = flags & (WEFT_LOCKED | WEFT_PROGRESS_THREAD);
    worker->references = 1;
    worker->fork_generation = fork_generation();
    struct list *lists[] = {&worker->ended,   &worker->handler_queue, &worker->busy,
                            &worker->pollers, &worker->all_peers,     &worker->departed};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_init(lists[i]);
    worker->margin = clock_margin();
    protocols_open_worker(worker);
    pthread_mutex_init(&worker->lock, NULL);
    worker->identity = address_identity(&transports->address);
    weft_status status = tracer_open(worker);
    if (status == WEFT_OK)
        status = background_open(worker, flags);
    weft_status started =
        waiting_start(worker, status == WEFT_OK && (flags & WEFT_PROGRESS_THREAD));
    if (status == WEFT_OK)
        status = started;
    if (status == WEFT_OK)
        *opened = worker;
    else
        weft_worker_close(worker);
    return status;
}

weft_status weft_worker_open(weft_context *context, const weft_worker_args *args,
                             weft_worker **worker) {
    if (worker)
        *worker = NULL;
    if (!context || !worker)
        return error_null(__func__, context ? "place for the worker" : "context");
    weft_worker_args known;
    struct transport_set *transports = NULL;
    weft_status status = context_check_owner(__func__, context);
    if (status == WEFT_OK)
        status = args_read(__func__, &known, sizeof known, args,
                           WEFT_LOCKED | WEFT_PROGRESS_THREAD | WEFT_BACKGROUND_SENDS);
    if (status == WEFT_OK)
        status = poll_set_open(context->cm, &context->settings, &transports);
    return status == WEFT_OK ? worker_open_on(context, transports, known.flags, worker) : status;
}

/* Closing one peer may free it, and no other. */
static void close_peers(weft_worker *worker) {
    LIST_EACH (node, &worker->all_peers)
        peer_close(CONTAINER_OF(node, weft_peer, all));
}

static void shut_down(weft_worker *worker) {
    worker->closed = worker->guarded = true;
    if (worker->background)
        background_close(worker);
    waiting_stop(worker);
    struct transport_set *transports = worker->transports;
    for (int kind = 0; kind < EXTENSION_KINDS; kind++)
        if (worker->extensions[kind] && worker->extensions[kind]->close)
            worker->extensions[kind]->close(worker->extensions[kind]);
    if (transports->cm_worker)
        cm_worker_stop(transports->cm_worker);
    protocols_drop_messages(worker);
    close_peers(worker);
    protocols_end_receives(worker);
    transports->ops->poll(transports); /* so that late links get a goodbye too */
    worker_advance_pending(worker);
    protocols_close_worker(worker);
    worker->transports = NULL;
    wakeup_fd_close(&worker->waiting.wakeup_fd);
    transports->ops->close(transports);
    tracer_close(worker);
    /* If another thread is in a callback, it runs the rest, and the caller waits for that. */
    while (!worker_run_callbacks(worker) && worker_callbacks_taken(worker))
        pthread_cond_wait(&worker->waiting.condition, &worker->lock);
    pthread_cond_broadcast(&worker->waiting.condition);
}

void weft_worker_close(weft_worker *worker) {
    if (!worker || worker->fork_generation != fork_generation())
        return;
    worker_enter(worker);
    if (!worker->closed) {
        shut_down(worker);
        worker_release(worker);
    }
    worker_leave(worker);
}

weft_status weft_worker_address(const weft_worker *worker, weft_address *address) {
    if (!worker || !address)
        return error_null(__func__, worker ? "place for the address" : "worker");
    if (!worker->transports)
        return worker_closed_error(__func__);
    *address = worker->transports->address;
    return WEFT_OK;
}

weft_context *weft_worker_context(const weft_worker *worker) {
    if (!worker)
        error_write("%s: the worker is NULL", __func__);
    return worker ? worker->context : NULL;
}

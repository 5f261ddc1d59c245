/* The engine that polls a worker's stream watches, and the ops of messages and RMA that use it. */
#include "core/stream_order.h"

#include "core/peer.h"

/* A device could wake a sleeper only by a host function, which would hold up the stream. */
#define LONGEST_SLEEP (200 * MICROSECOND)
#define DEVICE_CHECK_INTERVAL (10 * MILLISECOND)

/* ---- The engine ---- */

/* The poller and the timer run while there is any watch. */
struct stream_order {
    struct extension extension;
    weft_worker *worker;
    struct list watches;
    struct list *next; /* in a walk over the watches, which may lose any of them on the way */
    struct poller poller;
    struct timer timer;
    uint64_t checked_at;
};

static struct stream_watch *next_watch(struct stream_order *order) {
    struct list *node = order->next;
    if (node == &order->watches)
        return NULL;
    order->next = node->next;
    return CONTAINER_OF(node, struct stream_watch, node);
}

static struct stream_watch *first_watch(struct stream_order *order) {
    order->next = order->watches.next;
    return next_watch(order);
}

static unsigned poll_watches(struct poller *poller) {
    struct stream_order *order = CONTAINER_OF(poller, struct stream_order, poller);
    unsigned work = 0;
    for (struct stream_watch *watch = first_watch(order); watch; watch = next_watch(order))
        work += watch->poll(watch);
    return work;
}

/* The timer ends the sleep. */
static bool allow_sleep(struct poller *poller) {
    (void)poller;
    return true;
}

/* A device that has failed never reaches a wait, and tells of that only when it is asked. */
static void check_devices(struct stream_order *order) {
    const struct device *healthy = NULL;
    for (struct stream_watch *watch = first_watch(order); watch; watch = next_watch(order)) {
        struct device *device = watch->wait.device;
        if (stream_wait_reached(&watch->wait) || device == healthy)
            continue;
        weft_status status = device->ops->finish(device, device->copies);
        if (status == WEFT_OK)
            healthy = device;
        else
            watch->fail(watch, status);
    }
}

static void timer_fired(struct timer *timer) {
    struct stream_order *order = CONTAINER_OF(timer, struct stream_order, timer);
    uint64_t now = worker_now(order->worker);
    worker_start_timer(order->worker, timer, LONGEST_SLEEP, timer_fired);
    if (now - order->checked_at < DEVICE_CHECK_INTERVAL)
        return;
    order->checked_at = now;
    check_devices(order);
}

void stream_watch_start(struct stream_order *order, struct stream_watch *watch) {
    if (list_empty(&order->watches)) {
        order->checked_at = worker_now(order->worker);
        worker_add_poller(order->worker, &order->poller);
        worker_start_timer(order->worker, &order->timer, LONGEST_SLEEP, timer_fired);
    }
    list_append(&order->watches, &watch->node);
    order->worker->needs_wakeup = true;
}

void stream_watch_stop(struct stream_order *order, struct stream_watch *watch) {
    if (order->next == &watch->node)
        order->next = watch->node.next;
    list_remove(&watch->node);
    if (list_empty(&order->watches)) {
        list_remove(&order->poller.node);
        worker_stop_timer(order->worker, &order->timer);
    }
}

static void order_close(struct extension *extension) {
    struct stream_order *order = CONTAINER_OF(extension, struct stream_order, extension);
    for (struct stream_watch *watch = first_watch(order); watch; watch = next_watch(order))
        watch->fail(watch, WEFT_ERR_CLOSED);
}

static void order_free(struct extension *extension) {
    free(CONTAINER_OF(extension, struct stream_order, extension));
}

struct stream_order *stream_order_of(weft_worker *worker) {
    struct extension **place = &worker->extensions[EXTENSION_ORDERED];
    if (*place)
        return CONTAINER_OF(*place, struct stream_order, extension);
    struct stream_order *order = malloc(sizeof *order);
    if (!order)
        return NULL;
    *order = (struct stream_order){.extension = {.close = order_close, .free = order_free},
                                   .worker = worker,
                                   .poller = {.poll = poll_watches, .arm = allow_sleep}};
    list_init(&order->watches);
    list_init(&order->poller.node);
    *place = &order->extension;
    return order;
}

/* ---- Point-to-point operations on a stream ---- */

/* The caller's op. Once the stream has reached the wait, `inner` does the work. */
struct ordered {
    struct stream_watch watch; /* stopped once `inner` is posted */
    struct stream_order *order;
    struct op *op;
    weft_peer *peer;
    const struct ordered_verb *verb;
    uint64_t posted_at;
    weft_op inner;
    _Alignas(8) char args[];
};

static bool has_started(const struct ordered *ordered) {
    return list_empty(&ordered->watch.node);
}

static void end(struct ordered *ordered, weft_status status, const char *why) {
    if (!has_started(ordered) && ordered->verb->drop)
        ordered->verb->drop(ordered->args);
    stream_watch_stop(ordered->order, &ordered->watch);
    stream_wait_release(&ordered->watch.wait);
    if (status == WEFT_OK)
        op_finish(ordered->op);
    else
        op_fail(ordered->op, status, "%s", why);
    if (ordered->peer && !--ordered->peer->ordered)
        peer_collect(ordered->peer);
    free(ordered);
}

static void inner_ended(weft_op *inner) {
    struct ordered *ordered = CONTAINER_OF(inner, struct ordered, inner);
    struct op *op = ordered->op;
    op->flags = inner->flags;
    op->source = inner->source;
    op->tag = inner->tag;
    op->length = inner->length;
    op->data = inner->data;
    end(ordered, inner->status, weft_op_error(inner));
}

/* The inner op takes over the deadline, since an op that has one must be able to end early. */
static void start(struct ordered *ordered) {
    struct op *op = ordered->op;
    stream_watch_stop(ordered->order, &ordered->watch);
    ordered->inner.callback = inner_ended;
    if (op->bits & OP_TIMED) {
        uint64_t spent = worker_now(op->worker) - ordered->posted_at;
        ordered->inner.timeout_ns = op->timeout_ns > spent ? op->timeout_ns - spent : 1;
        worker_stop_timer(op->worker, &op->timer);
        op->bits &= (uint16_t)~OP_TIMED;
    }
    if (ordered->verb->start(ordered->args, &ordered->inner) == WEFT_PENDING)
        ordered->inner.timeout_ns = op->timeout_ns; /* for its error message */
    else
        inner_ended(&ordered->inner);
}

static void withdraw(struct op *op, weft_status status) {
    struct ordered *ordered = *(struct ordered **)op->state;
    if (has_started(ordered))
        op_cancel(&ordered->inner);
    else if (status == WEFT_ERR_TIMEOUT)
        end(ordered, status, "the stream's earlier work did not end in time; allow it more");
    else if (status == WEFT_ERR_CANCELLED)
        end(ordered, status, "the operation was cancelled before its stream had reached it");
    else
        end(ordered, status, "the worker or the peer was closed before the stream had reached it");
}

static bool poll_ordered(struct stream_watch *watch) {
    struct ordered *ordered = CONTAINER_OF(watch, struct ordered, watch);
    if (ordered->peer && ordered->peer->status == WEFT_ERR_CLOSED)
        withdraw(ordered->op, WEFT_ERR_CLOSED);
    else if (stream_wait_reached(&watch->wait))
        start(ordered);
    else
        return false;
    return true;
}

static void fail_ordered(struct stream_watch *watch, weft_status status) {
    struct ordered *ordered = CONTAINER_OF(watch, struct ordered, watch);
    if (status == WEFT_ERR_CLOSED)
        withdraw(ordered->op, status);
    else
        end(ordered, WEFT_ERR_SYSTEM, weft_last_error());
}

static weft_status admit(weft_worker *worker, struct ordered *ordered, weft_op *public) {
    static const struct op_class class = {.withdraw = withdraw};
    ordered->order = worker->closed ? NULL : stream_order_of(worker);
    if (!ordered->order) {
        stream_wait_release(&ordered->watch.wait);
        return worker->closed ? worker_closed_error("ordering on a stream")
                              : error_no_memory("an operation on a stream");
    }
    struct op *op = ordered->op = op_begin(public, worker, &class, 0);
    op->length = 0;
    *(struct ordered **)op->state = ordered;
    ordered->posted_at = worker_now(worker);
    if (ordered->peer)
        ordered->peer->ordered++;
    stream_watch_start(ordered->order, &ordered->watch);
    return op_posted(op);
}

weft_status ordered_post(weft_worker *worker, weft_peer *peer, void *stream,
                         const struct ordered_verb *verb, const void *args, size_t size,
                         weft_op *op) {
    struct device *device;
    struct ordered *ordered = malloc(sizeof *ordered + size);
    weft_status status = ordered ? device_of_stream(WEFT_MEMORY_DETECT, stream, &device)
                                 : error_no_memory("an operation on a stream");
    if (status == WEFT_OK) {
        *ordered = (struct ordered){
            .watch = {.poll = poll_ordered, .fail = fail_ordered}, .peer = peer, .verb = verb};
        memcpy(ordered->args, args, size);
        status = stream_wait_insert(&ordered->watch.wait, device, stream);
    }
    weft_op own;
    op = op_or(op, &own);
    weft_status entered =
        worker ? worker_enter_with("ordering on a stream", worker, peer) : peer_retired_error();
    if (status == WEFT_OK && (status = entered) != WEFT_OK)
        stream_wait_release(&ordered->watch.wait);
    if (status != WEFT_OK || (status = admit(worker, ordered, op)) != WEFT_PENDING) {
        op->length = 0;
        op_settle(op, status);
        if (verb->drop)
            verb->drop((void *)args);
        free(ordered);
    }
    if (entered == WEFT_OK)
        worker_leave(worker);
    return op_await(status, op, &own);
}

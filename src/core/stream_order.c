/* The caller's op closes a gate in the stream. Once the stream has reached the gate, an inner op
 * does the work, and however that ends, the gate opens. So the device never waits for a peer, only
 * for this worker, and a failure or a cancel frees the stream too. */
#include "core/stream_order.h"

#include "core/peer.h"

/* A device cannot wake a sleeper but by a host function, which would hold up the stream. */
#define NAP (200 * MICROSECOND)

enum { NAPS_PER_CHECK = 64 };

struct ordered {
    struct list node; /* empty once it has started */
    struct op *op;
    weft_peer *peer;
    const struct ordered_verb *verb;
    struct stream_wait gate;
    uint64_t posted_at;
    weft_op inner;
    _Alignas(8) char args[];
};

/* The poller and the timer run while any op waits. */
struct waiting_room {
    struct extension extension;
    weft_worker *worker;
    struct list waiting;
    struct poller poller;
    struct timer timer;
    unsigned naps;
};

static struct ordered *ordered_of(struct list *node) {
    return CONTAINER_OF(node, struct ordered, node);
}

static void end(struct ordered *ordered, weft_status status, const char *why) {
    if (!list_empty(&ordered->node) && ordered->verb->drop)
        ordered->verb->drop(ordered->args);
    list_remove(&ordered->node);
    stream_wait_release(&ordered->gate);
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
    list_remove(&ordered->node);
    ordered->inner.callback = inner_ended;
    if (op->bits & OP_TIMED) {
        uint64_t spent = worker_now(op->worker) - ordered->posted_at;
        ordered->inner.timeout_ns = op->timeout_ns > spent ? op->timeout_ns - spent : 1;
        worker_stop_timer(op->worker, &op->timer);
        op->bits &= (uint16_t)~OP_TIMED;
    }
    if (ordered->verb->start(ordered->args, &ordered->inner) == WEFT_PENDING)
        ordered->inner.timeout_ns = op->timeout_ns; /* for its sentence */
    else
        inner_ended(&ordered->inner);
}

static void withdraw(struct op *op, weft_status status) {
    struct ordered *ordered = *(struct ordered **)op->state;
    if (list_empty(&ordered->node))
        op_cancel(&ordered->inner);
    else if (status == WEFT_ERR_TIMEOUT)
        end(ordered, status, "the stream's earlier work did not end in time; allow it more");
    else if (status == WEFT_ERR_CANCELLED)
        end(ordered, status, "the operation was cancelled before its stream had reached it");
    else
        end(ordered, status, "the worker or the peer was closed before the stream had reached it");
}

static unsigned poll(struct poller *poller) {
    struct waiting_room *room = CONTAINER_OF(poller, struct waiting_room, poller);
    unsigned work = 0;
    LIST_EACH (node, &room->waiting) {
        struct ordered *ordered = ordered_of(node);
        if (ordered->peer && ordered->peer->status == WEFT_ERR_CLOSED)
            withdraw(ordered->op, WEFT_ERR_CLOSED);
        else if (stream_wait_reached(&ordered->gate))
            start(ordered);
        else
            continue;
        work++;
    }
    if (list_empty(&room->waiting)) {
        list_remove(&poller->node);
        worker_stop_timer(room->worker, &room->timer);
    }
    return work;
}

static bool arm(struct poller *poller) {
    (void)poller;
    return true;
}

/* A device that has failed reaches no gate. */
static void wake(struct timer *timer) {
    struct waiting_room *room = CONTAINER_OF(timer, struct waiting_room, timer);
    const struct device *sound = NULL;
    worker_start_timer(room->worker, timer, NAP, wake);
    if (++room->naps % NAPS_PER_CHECK)
        return;
    LIST_EACH (node, &room->waiting) {
        struct device *device = ordered_of(node)->gate.device;
        if (device == sound || device->ops->finish(device, device->copies) == WEFT_OK)
            sound = device;
        else
            end(ordered_of(node), WEFT_ERR_SYSTEM, weft_last_error());
    }
}

static void room_close(struct extension *extension) {
    struct waiting_room *room = CONTAINER_OF(extension, struct waiting_room, extension);
    LIST_EACH (node, &room->waiting)
        withdraw(ordered_of(node)->op, WEFT_ERR_CLOSED);
}

static void room_free(struct extension *extension) {
    free(CONTAINER_OF(extension, struct waiting_room, extension));
}

static struct waiting_room *room_of(weft_worker *worker) {
    struct extension **place = &worker->extensions[EXTENSION_ORDERED];
    struct waiting_room *room =
        *place ? CONTAINER_OF(*place, struct waiting_room, extension) : malloc(sizeof *room);
    if (room && !*place) {
        *room = (struct waiting_room){
            {.close = room_close, .free = room_free}, worker, .poller = {.poll = poll, .arm = arm}};
        list_init(&room->waiting);
        list_init(&room->poller.node);
        *place = &room->extension;
    }
    return room;
}

static weft_status admit(weft_worker *worker, struct ordered *ordered, weft_op *public) {
    static const struct op_class class = {.withdraw = withdraw};
    struct waiting_room *room = worker->closed ? NULL : room_of(worker);
    if (!room) {
        stream_wait_release(&ordered->gate);
        return worker->closed ? worker_closed_error("ordering on a stream")
                              : error_no_memory("an operation on a stream");
    }
    struct op *op = ordered->op = op_begin(public, worker, &class, 0);
    op->length = 0;
    *(struct ordered **)op->state = ordered;
    ordered->posted_at = worker_now(worker);
    if (ordered->peer)
        ordered->peer->ordered++;
    list_append(&room->waiting, &ordered->node);
    if (list_empty(&room->poller.node)) {
        worker_add_poller(worker, &room->poller);
        worker_start_timer(worker, &room->timer, NAP, wake);
    }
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
        *ordered = (struct ordered){.peer = peer, .verb = verb};
        memcpy(ordered->args, args, size);
        status = stream_wait_insert(&ordered->gate, device, stream);
    }
    weft_op own;
    op = op_or(op, &own);
    weft_status entered =
        worker ? worker_enter_with("ordering on a stream", worker, peer) : peer_retired_error();
    if (status == WEFT_OK && (status = entered) != WEFT_OK)
        stream_wait_release(&ordered->gate);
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

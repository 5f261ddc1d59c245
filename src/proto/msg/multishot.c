/* Receives that stay posted, and active messages, whose handlers are such receives on a channel of
 * their own. The op ends only after its handler has had every message that it matched. */
#include "core/peer.h"
#include "core/protocols.h"
#include "proto/msg/match.h"
#include "proto/msg/recv.h"
#include "proto/msg/revoke.h"

struct multishot {
    weft_handler handler;
    size_t unfinished;  /* messages whose handler has not returned */
    weft_status ending; /* WEFT_OK while it is posted */
};

static struct multishot *multishot_of(struct op *op) {
    return (struct multishot *)op->state;
}

static void end_if_due(struct op *op) {
    struct multishot *multishot = multishot_of(op);
    if (multishot->ending == WEFT_OK || multishot->unfinished)
        return;
    weft_peer *source = op->source;
    op_fail_early(op, multishot->ending, "the receive from", source);
    if (source) {
        source->messages--;
        peer_collect(source);
    }
}

static void withdraw(struct op *op, weft_status status) {
    if (multishot_of(op)->ending != WEFT_OK)
        return;
    match_remove_receive(&op->worker->matchers[op->channel], op);
    multishot_of(op)->ending = status;
    if (op->source)
        op->source->messages++; /* it is needed for the error string */
    end_if_due(op);
}

void multishot_take(struct op *op, weft_message *message) {
    if (UNLIKELY(message->bits & WIRE_NUMBERED) && !(message->bits & WIRE_REMOTE))
        message_answer(message, false);
    message->multishot = op;
    multishot_of(op)->unfinished++;
    list_append(&op->worker->handler_queue, &message->node);
    op->worker->handlers_queued++;
    op->worker->needs_wakeup = true;
}

void multishot_post(struct op *op, weft_handler handler) {
    static const struct op_class multishot_class = {.withdraw = withdraw};
    weft_worker *worker = op->worker;
    struct matcher *matcher = &worker->matchers[op->channel];
    struct pattern pattern = op_pattern(op);
    op->class = &multishot_class;
    op->bits |= OP_MULTISHOT;
    *multishot_of(op) = (struct multishot){.handler = handler};
    if (space_is_revoked(op->source, op->channel, op->space)) {
        withdraw(op, WEFT_ERR_REVOKED);
        return;
    }
    for (weft_message *message; (message = match_find_message(matcher, &pattern));) {
        match_remove_message(matcher, message);
        multishot_take(op, message);
    }
    list_append(&matcher->posted, &op->node);
    credits_request_review(&worker->credits);
    if (op->source)
        peer_connect(op->source);
    if (op->source && op->source->status < WEFT_OK)
        withdraw(op, op->source->status);
    else if (worker->closed)
        withdraw(op, WEFT_ERR_CLOSED);
}

void multishot_run(weft_worker *worker, struct list *queued) {
    weft_message *message = message_of(queued);
    struct op *op = message->multishot;
    weft_handler handler = multishot_of(op)->handler;
    bool users = op->channel != CHANNEL_TEAM;
    weft_envelope envelope;
    message_describe(message, true, &envelope);
    worker_retain(worker); /* for the holder */
    if (users)
        worker_leave(worker);
    handler(op->user, message, &envelope);
    if (users)
        worker_enter(worker);
    multishot_of(op)->unfinished--;
    end_if_due(op);
}

/* ---- Active messages ---- */

struct handlers {
    struct extension extension;
    struct map ops; /* by id */
};

static void free_op(weft_op *op) {
    free(op);
}

static void free_handlers(struct extension *extension) {
    struct handlers *handlers = CONTAINER_OF(extension, struct handlers, extension);
    map_free(&handlers->ops);
    free(handlers);
}

static struct handlers *handlers_of(weft_worker *worker) {
    struct extension **slot = &worker->extensions[EXTENSION_HANDLERS];
    struct handlers *new = *slot ? NULL : calloc(1, sizeof *new);
    if (new) {
        new->extension.free = free_handlers;
        *slot = &new->extension;
    }
    return (struct handlers *)*slot;
}

/* What the handler has not seen yet goes back to wait for the next. The matcher holds no message
 * of this id, so they keep their order. */
static void remove_handler(struct op *op) {
    weft_worker *worker = op->worker;
    LIST_EACH (node, &worker->handler_queue) {
        if (message_of(node)->multishot == op) {
            list_remove(node);
            worker->handlers_run++;
            multishot_of(op)->unfinished--;
            match_add_message(&worker->matchers[CHANNEL_AM], message_of(node));
        }
    }
    withdraw(op, WEFT_ERR_CANCELLED);
}

static weft_status set_handler(weft_worker *worker, uint64_t id, weft_handler handler, void *user) {
    struct handlers *handlers = handlers_of(worker);
    if (!handlers)
        return error_no_memory("a handler");
    weft_op *old = map_get(&handlers->ops, id);
    weft_op *new = handler ? calloc(1, sizeof *new) : NULL;
    if (handler && (!new || !map_put(&handlers->ops, id, new))) {
        free(new);
        return error_no_memory("a handler");
    }
    if (old)
        remove_handler((struct op *)old);
    if (!new) {
        map_remove(&handlers->ops, id);
        return WEFT_OK;
    }
    *new = (weft_op){.callback = free_op, .user = user, .tag = id};
    struct op *op = op_begin(new, worker, NULL, OP_INTERNAL);
    op->channel = CHANNEL_AM;
    op->mask = UINT64_MAX;
    multishot_post(op, handler);
    op_posted(op);
    return WEFT_OK;
}

weft_status weft_am_handle(weft_worker *worker, uint64_t id, weft_handler handler, void *user) {
    if (!worker)
        return error_null(__func__, "worker");
    worker_enter(worker);
    weft_status status =
        worker->closed ? worker_closed_error(__func__) : set_handler(worker, id, handler, user);
    worker_leave(worker);
    return status;
}

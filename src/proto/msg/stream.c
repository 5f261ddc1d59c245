/* The receiving end of a stream. Receives are served in order, and so are messages: while the first
 * message is being fetched, all else waits. A receive that ends early loses no byte. */
#include "proto/msg/stream.h"

#include "core/peer.h"
#include "core/tracer.h"
#include "proto/msg/prefetch.h"
#include "proto/msg/recv.h"
#include "proto/msg/rndv_recv.h"

static void serve(weft_peer *peer);

static void withdraw(struct op *op, weft_status status) {
    weft_peer *peer = op->peer;
    op_fail_early(op, status, "the stream from", peer);
    if (peer->status >= WEFT_OK)
        serve(peer); /* the next receive may want no bytes */
}

static const struct op_class stream_class = {.withdraw = withdraw};

/* A stream receive keeps its flags in the field that other receives use for their mask. */
static bool satisfied(const struct op *op) {
    return op->length == op->span.length || (op->length && (op->mask & WEFT_PARTIAL));
}

static void drop_message(weft_message *message) {
    list_remove(&message->node);
    message_free(message);
}

static void take(struct op *op, weft_message *message, uint64_t size) {
    op->length += size;
    message->tag += size;
    if (message->tag == message->length) {
        message_answer(message, false);
        drop_message(message);
    }
}

/* After a transfer, the op is the first receive again. */
static void resume(struct op *op) {
    op->class = &stream_class;
    list_append(op->peer->stream_receives.next, &op->node);
    if (satisfied(op))
        op_finish(op);
    else if (op->bits & OP_CANCELLED)
        withdraw(op, WEFT_ERR_CANCELLED);
}

static void on_fetched(struct op *op, weft_message *message, uint64_t size, bool answered) {
    (void)answered;
    weft_peer *peer = op->peer;
    take(op, message, size);
    resume(op);
    serve(peer);
}

/* A withdrawn message is dropped, so the stream goes on with the next. If some of it has been
 * taken, the receive fails, to mark the gap. */
static void on_stopped(struct op *op, weft_message *message, weft_status status) {
    weft_peer *peer = op->peer;
    bool withdrawn = peer->status == WEFT_OK && !message_send_ref(message)->id;
    bool traceless = withdrawn && !message->tag;
    if (!traceless)
        transfer_fail(op, message, status);
    if (withdrawn)
        drop_message(message);
    if (traceless)
        resume(op); /* which may serve the next receive, so the message is gone first */
    if (peer->status == WEFT_OK)
        serve(peer);
}

static void serve(weft_peer *peer) {
    static const struct transfer_hooks hooks = {on_fetched, on_stopped, .whole = false};
    while (!list_empty(&peer->stream_receives)) {
        struct op *op = op_of(peer->stream_receives.next);
        weft_message *message =
            list_empty(&peer->stream_messages) ? NULL : message_of(peer->stream_messages.next);
        bool remote = message && (message->bits & WIRE_REMOTE);
        if (remote && message_send_ref(message)->taker)
            return;
        if (op->length == op->span.length ||
            (satisfied(op) && (!message || remote || (op->mask & WEFT_ONE_SEND)))) {
            op_finish(op);
            continue;
        }
        if (!message || (remote && (op->mask & WEFT_NOW) && message_send_ref(message)->id))
            return;
        uint64_t size = min_u64(message->length - message->tag, op->span.length - op->length);
        if (remote) {
            list_remove(&op->node);
            transfer_start(op, message, message->tag, op->length, size, &hooks);
            return;
        }
        span_unpack(&op->span, op->length, message_body(message) + message->tag, size);
        take(op, message, size);
    }
}

bool stream_fill(weft_peer *peer, const void *bytes, uint64_t size) {
    if (!list_empty(&peer->stream_messages) || list_empty(&peer->stream_receives))
        return false;
    struct op *op = op_of(peer->stream_receives.next);
    if (size > op->span.length - op->length)
        return false;
    span_unpack(&op->span, op->length, bytes, size);
    op->length += size;
    if (satisfied(op))
        op_finish(op);
    if (!list_empty(&peer->stream_receives))
        serve(peer);
    peer->link->enough = list_empty(&peer->stream_receives);
    return true;
}

void stream_add(weft_peer *peer, weft_message *message) {
    peer->stream_polled = false;
    message->tag = 0;
    list_append(&peer->stream_messages, &message->node);
    if (!message->length) {
        message_answer(message, false);
        drop_message(message);
    }
    serve(peer);
}

void stream_insert(weft_message *part, weft_message *message) {
    part->tag = 0;
    if (part->bits & WIRE_NUMBERED)
        message_send_ref(part)->is_tail = message->tag > 0;
    list_append(&message->node, &part->node);
    if ((message->tag += part->length) == message->length)
        drop_message(message);
    serve(part->source);
}

void stream_withdraw(weft_message *message) {
    if (!message->tag && !message_send_ref(message)->is_tail)
        drop_message(message);
}

void stream_drop(weft_peer *peer) {
    for (struct list *node; (node = list_pop(&peer->stream_messages));)
        message_free(message_of(node));
}

bool stream_awaits(const weft_peer *peer) {
    return peer->stream_polled ||
           (!list_empty(&peer->stream_receives) && list_empty(&peer->stream_messages));
}

/* Whether a receive could end at once, with no other receive in its way. If it needs bytes that are
 * still with their sender, they are asked for, so that a later try finds them. */
static bool available(weft_peer *peer, uint64_t wanted) {
    uint64_t found = 0;
    LIST_EACH (node, &peer->stream_messages) {
        weft_message *message = message_of(node);
        if (message->bits & WIRE_REMOTE) {
            if (message_send_ref(message)->taker || !list_empty(&peer->stream_receives))
                return false;
            if (found >= wanted || !message_send_ref(message)->id)
                return true; /* the receive fails at the gap that a withdrawn send has left */
            prefetch_next(message);
            return false;
        }
        if ((found += message->length - message->tag) >= wanted)
            break;
    }
    return found >= wanted && list_empty(&peer->stream_receives);
}

static ALWAYS_INLINE weft_status post(weft_peer *from, uint64_t flags, const struct span *span,
                                      weft_op *public, unsigned bits) {
    struct op *op = op_begin(public, from->worker, &stream_class, bits);
    op->peer = op->source = from;
    op->tag = op->length = op->data = op->flags = 0;
    op->mask = flags;
    op->span = *span;
    trace_op(op, "stream receive", from, 0);
    peer_connect(from);
    uint64_t wanted = flags & WEFT_PARTIAL ? min_u64(span->length, 1) : span->length;
    credits_request_review(&from->worker->credits);
    from->stream_polled = (flags & WEFT_NOW) && !from->torn_down && !available(from, wanted);
    if (from->stream_polled)
        return op_settle(public, WEFT_AGAIN);
    list_append(&from->stream_receives, &op->node);
    if (!span->length || !list_empty(&from->stream_messages))
        serve(from);
    if (from->torn_down && !list_empty(&op->node))
        withdraw(op, from->status);
    return op_posted(op);
}

static weft_status start_later(void *args, weft_op *op) {
    struct later_receive *later = args;
    return post(later->args.source, later->args.flags, &later->span, op, OP_INTERNAL);
}

static weft_status receive_public(const char *call, weft_peer *from, const weft_recv_args *args,
                                  weft_op *op) {
    weft_recv_args copy;
    struct span span;
    weft_status status =
        from ? receive_check(call, &args, &copy, WEFT_NOW | WEFT_PARTIAL | WEFT_ONE_SEND, &span)
             : error_null(call, "peer");
    if (status == WEFT_OK && !op && (args->flags & WEFT_PARTIAL))
        status = error_set(WEFT_ERR_INVALID, "%s: WEFT_PARTIAL needs an op for the length", call);
    if (status == WEFT_OK && args->handler)
        status = error_set(WEFT_ERR_INVALID, "%s: a stream takes no handler", call);
    if (status != WEFT_OK) {
        if (op)
            op->length = 0;
        return op_settle(op, status);
    }
    static const struct ordered_verb verb = {.start = start_later};
    if (UNLIKELY(args->buffer.stream))
        return ordered_post(
            from->worker, from, args->buffer.stream, &verb,
            &(struct later_receive){.args = {.flags = args->flags, .source = from}, .span = span},
            sizeof(struct later_receive), op);
    weft_op own;
    op = op_or(op, &own);
    weft_worker *worker = peer_enter(from);
    if (UNLIKELY(!worker)) {
        op->length = 0;
        return op_settle(op, peer_retired_error());
    }
    status = post(from, args->flags, &span, op, 0);
    worker_leave(worker);
    return op_await(status, op, &own);
}

weft_status weft_stream_recv(weft_peer *from, void *buffer, uint64_t length, weft_op *op) {
    if (LIKELY(peer_is_unguarded(from) && buffer && !device_suspected())) {
        weft_op own;
        op = op_or(op, &own);
        return op_await(post(from, 0, &(struct span){.base = buffer, .length = length}, op, 0), op,
                        &own);
    }
    weft_recv_args args = {.size = sizeof args, .buffer = {.base = buffer, .length = length}};
    return receive_public(__func__, from, &args, op);
}

weft_status weft_stream_recv_with(weft_peer *from, const weft_recv_args *args, weft_op *op) {
    return receive_public(__func__, from, args, op);
}

/* Posting receives, probing, and receiving what a probe or a handler holds. */
#include "proto/msg/recv.h"

#include "base/fd.h"
#include "core/peer.h"
#include "core/tracer.h"
#include "proto/msg/match.h"
#include "proto/msg/revoke.h"

static void withdraw(struct op *op, weft_status status) {
    match_remove_receive(&op->worker->matchers[op->channel], op);
    op_fail_early(op, status, "the receive from", op->source);
}

static const struct op_class receive_class = {.withdraw = withdraw};

void receives_withdraw(weft_worker *worker, const weft_peer *source, weft_status status) {
    struct list ops;
    list_init(&ops);
    for (int channel = 0; channel < CHANNELS; channel++)
        match_extract_receives(&worker->matchers[channel], source, NULL, &ops);
    ops_withdraw(&ops, status);
}

static struct pattern args_pattern(const weft_recv_args *args) {
    return (struct pattern){args->source, args->tag, ~args->ignore, args->space};
}

static ALWAYS_INLINE struct op *begin(weft_op *public, weft_worker *worker, enum channel channel,
                                      struct pattern pattern, unsigned bits) {
    struct op *op = op_begin(public, worker, &receive_class, bits);
    op->channel = (uint8_t)channel;
    op->source = pattern.source;
    op->tag = pattern.tag;
    op->mask = pattern.mask;
    op->space = pattern.space;
    return op;
}

/* For a receive that has begun and has its buffer. */
static weft_status post(struct op *op, bool now) {
    weft_worker *worker = op->worker;
    struct matcher *matcher = &worker->matchers[op->channel];
    struct pattern pattern = op_pattern(op);
    if (space_is_revoked(op->source, op->channel, op->space)) {
        withdraw(op, WEFT_ERR_REVOKED);
        return op_posted(op);
    }
    weft_message *message = match_find_message(matcher, &pattern);
    if (message && !(now && (message->bits & WIRE_REMOTE))) {
        match_remove_message(matcher, message);
        message_deliver(message, op);
        matcher->probe_failed = false;
        return op_posted(op);
    }
    if (op->source)
        peer_connect(op->source);
    credits_request_review(&worker->credits);
    if (!message && op->source && op->source->status < WEFT_OK) {
        withdraw(op, op->source->status);
    } else if (worker->closed) {
        withdraw(op, WEFT_ERR_CLOSED);
    } else if (now) {
        matcher->probe_failed |= !message;
        return op_settle((weft_op *)op, WEFT_AGAIN);
    } else {
        list_append(&matcher->posted, &op->node);
    }
    return op_posted(op);
}

static weft_status post_with(weft_worker *worker, enum channel channel, const weft_recv_args *args,
                             const struct span *span, weft_op *public, unsigned bits) {
    struct op *op = begin(public, worker, channel, args_pattern(args), bits);
    if (args->handler) {
        multishot_post(op, args->handler);
        return op_posted(op);
    }
    op->span = *span;
    trace_message(op, channel == CHANNEL_TEAM ? "step: receive" : "receive", args->source, channel,
                  args->space, args->tag, args->ignore);
    return post(op, args->flags & WEFT_NOW);
}

weft_status team_channel_recv(weft_worker *worker, const weft_recv_args *args, weft_op *op) {
    struct span span = {
        .base = args->buffer.base, .length = args->buffer.length, .layout = args->buffer.layout};
    weft_op own;
    return post_with(worker, CHANNEL_TEAM, args, &span, op_or(op, &own),
                     OP_INTERNAL | (args->flags & TEAM_CHANNEL_DIRECT ? OP_DIRECT : 0));
}

weft_status receive_check(const char *call, const weft_recv_args **args, weft_recv_args *copy,
                          uint64_t flags, struct span *span) {
    if (!*args)
        return error_null(call, "argument struct");
    if (UNLIKELY((*args)->size != sizeof *copy || ((*args)->flags & ~flags))) {
        weft_status status = args_read(call, copy, sizeof *copy, *args, flags);
        if (status != WEFT_OK)
            return status;
        *args = copy;
    }
    if (!span)
        return WEFT_OK;
    weft_status status = ordered_check(call, &(*args)->buffer, (*args)->flags);
    return status == WEFT_OK ? span_init(span, call, &(*args)->buffer, SPAN_WRITE) : status;
}

static weft_status start_later(void *args, weft_op *op) {
    struct later_receive *later = args;
    return post_with(later->worker, CHANNEL_TAG, &later->args, &later->span, op, OP_INTERNAL);
}

static weft_status receive_public(const char *call, weft_worker *worker, const weft_recv_args *args,
                                  weft_op *op) {
    weft_recv_args copy;
    struct span span;
    weft_status status = receive_check(call, &args, &copy, WEFT_NOW, &span);
    if (status != WEFT_OK || !worker)
        return op_settle(op, status != WEFT_OK ? status : error_null(call, "worker"));
    if (args->handler && (!op || span.length || args->flags || args->buffer.stream))
        return op_settle(op, error_set(WEFT_ERR_INVALID,
                                       "%s: a receive with a handler needs an op, and takes no "
                                       "buffer and no flags",
                                       call));
    static const struct ordered_verb verb = {.start = start_later};
    if (UNLIKELY(args->buffer.stream))
        return ordered_post(worker, args->source, args->buffer.stream, &verb,
                            &(struct later_receive){worker, *args, span, NULL},
                            sizeof(struct later_receive), op);
    if ((status = worker_enter_with(call, worker, args->source)) != WEFT_OK)
        return op_settle(op, status);
    weft_op own;
    op = op_or(op, &own);
    status = post_with(worker, CHANNEL_TAG, args, &span, op, 0);
    worker_leave(worker);
    return op_await(status, op, &own);
}

static NOINLINE weft_status receive_slowly(weft_worker *worker, weft_peer *from, void *buffer,
                                           uint64_t capacity, uint64_t tag, weft_op *op) {
    weft_recv_args args = {.size = sizeof args, .source = from, .tag = tag};
    args.buffer.base = buffer;
    args.buffer.length = capacity;
    return receive_public("weft_recv", worker, &args, op);
}

static ALWAYS_INLINE weft_status receive_short(weft_worker *worker, struct pattern pattern,
                                               void *buffer, uint64_t capacity, weft_op *public) {
    struct op *op = begin(public, worker, CHANNEL_TAG, pattern, 0);
    const weft_peer *from = pattern.source;
    struct matcher *matcher = &worker->matchers[CHANNEL_TAG];
    span_contiguous(&op->span, buffer, capacity);
    if (UNLIKELY(!list_empty(&matcher->unmatched) || (from && !from->receives_plainly) ||
                 !list_empty(&worker->credits.starved) || op->timeout_ns))
        return post(op, false);
    op->bits = 0;
    list_append(&matcher->posted, &op->node);
    return WEFT_PENDING;
}

static NOINLINE weft_status receive_blocking(weft_worker *worker, weft_peer *from, void *buffer,
                                             uint64_t capacity, uint64_t tag) {
    weft_op own;
    weft_op *op = op_or(NULL, &own);
    struct pattern pattern = {from, tag, UINT64_MAX, 0};
    return op_await(receive_short(worker, pattern, buffer, capacity, op), op, &own);
}

weft_status weft_recv(weft_worker *worker, weft_peer *from, void *buffer, uint64_t capacity,
                      uint64_t tag, weft_op *op) {
    if (UNLIKELY(!worker || !buffer || worker->guarded || device_suspected() ||
                 (from && from->worker != worker)))
        return receive_slowly(worker, from, buffer, capacity, tag, op);
    if (!op)
        return receive_blocking(worker, from, buffer, capacity, tag);
    return receive_short(worker, (struct pattern){from, tag, UINT64_MAX, 0}, buffer, capacity, op);
}

weft_status weft_recv_with(weft_worker *worker, const weft_recv_args *args, weft_op *op) {
    if (UNLIKELY(!worker || !args || !op || args->size != sizeof *args ||
                 (args->flags | (uintptr_t)args->handler) || !buffer_is_plain(&args->buffer) ||
                 worker->guarded || (args->source && args->source->worker != worker)))
        return receive_public(__func__, worker, args, op);
    return receive_short(worker, args_pattern(args), args->buffer.base, args->buffer.length, op);
}

/* ---- Probes and held messages ---- */

static weft_status probe(weft_worker *worker, enum channel channel, const weft_recv_args *args,
                         weft_envelope *envelope, weft_message **claim) {
    struct matcher *matcher = &worker->matchers[channel];
    struct pattern pattern = args_pattern(args);
    bool revoked = space_is_revoked(args->source, channel, args->space);
    weft_message *message = revoked ? NULL : match_find_message(matcher, &pattern);
    matcher->probe_failed = !message;
    if (claim)
        *claim = message;
    if (message) {
        if (envelope)
            message_describe(message, claim != NULL, envelope);
        if (claim) {
            match_remove_message(matcher, message);
            worker_retain(worker);
        }
        return WEFT_OK;
    }
    if (worker->closed)
        return worker_closed_error("weft_probe");
    if (revoked)
        return error_set(WEFT_ERR_REVOKED, "%s is shrinking the team; do so too",
                         args->source->name);
    credits_request_review(&worker->credits);
    if (args->source)
        peer_connect(args->source);
    if (!args->source || args->source->status >= WEFT_OK)
        return WEFT_AGAIN;
    char cause[ERROR_MAX];
    peer_explain(args->source, cause, sizeof cause);
    return error_set(args->source->status, "%s", cause);
}

weft_status team_channel_probe(weft_worker *worker, const weft_recv_args *args,
                               weft_envelope *envelope, weft_message **claim) {
    return probe(worker, CHANNEL_TEAM, args, envelope, claim);
}

weft_status weft_probe(weft_worker *worker, const weft_recv_args *args, weft_envelope *envelope,
                       weft_message **claim) {
    weft_recv_args copy;
    weft_status status = receive_check(__func__, &args, &copy, WEFT_NOW, NULL);
    if (status != WEFT_OK ||
        (status = worker_enter_with(__func__, worker, args->source)) != WEFT_OK)
        return status;
    status = probe(worker, CHANNEL_TAG, args, envelope, claim);
    worker_leave(worker);
    return status;
}

static weft_status receive_held(weft_message *message, const struct span *span, weft_op *public) {
    weft_worker *worker = message->source->worker;
    struct op *op = op_begin(public, worker, &receive_class, OP_INTERNAL);
    op->span = *span;
    trace_message(op, "receive", message->source, message->bits & WIRE_CHANNEL, message->space,
                  message->tag, 0);
    message_deliver(message, op);
    worker_release(worker);
    return op_posted(op);
}

weft_status message_recv(weft_message *message, const weft_buffer *buffer, weft_op *public) {
    struct span span;
    weft_status status = span_init(&span, "weft_message_recv", buffer, SPAN_WRITE);
    if (status == WEFT_OK)
        return receive_held(message, &span, public);
    op_settle(public, status);
    if (status != WEFT_ERR_INVALID)
        message_release(message);
    return status;
}

static weft_status start_held_later(void *args, weft_op *op) {
    struct later_receive *later = args;
    return receive_held(later->message, &later->span, op);
}

static void drop_held(void *args) {
    message_release(((struct later_receive *)args)->message);
}

weft_status weft_message_recv(weft_message *message, const weft_buffer *buffer, weft_op *op) {
    if (!message || !buffer)
        return op_settle(op, error_null(__func__, message ? "buffer" : "message"));
    static const struct ordered_verb verb = {start_held_later, drop_held};
    struct later_receive later;
    if (UNLIKELY(buffer->stream) &&
        span_init(&later.span, __func__, buffer, SPAN_WRITE) == WEFT_OK) {
        later.message = message;
        return ordered_post(message->source->worker, NULL, buffer->stream, &verb, &later,
                            sizeof later, op);
    }
    weft_op own;
    op = op_or(op, &own);
    weft_worker *worker = message->source->worker;
    worker_enter(worker);
    weft_status status = op_for_user(op, message_recv(message, buffer, op));
    worker_leave(worker);
    return op_await(status, op, &own);
}

void message_release(weft_message *message) {
    worker_release(message->source->worker);
    message_answer(message, false);
    message_free(message);
}

void weft_message_release(weft_message *message) {
    if (!message)
        return;
    weft_worker *worker = message->source->worker;
    /* A forked child has no link to answer on, and may have inherited a lock that is taken. */
    if (UNLIKELY(worker->locked || (message->bits & WIRE_NUMBERED)) &&
        worker->fork_generation != fork_generation())
        return;
    worker_enter(worker);
    message_release(message);
    worker_leave(worker);
}

/* Sends. A small message goes whole, and ends once it has left the process: at once if it has
 * credit and room, and joins no batch. A large one sends its envelope, and then serves the receiver
 * until that has the body. */
#include "proto/msg/send.h"

#include <inttypes.h>

#include "core/background.h"
#include "core/peer.h"
#include "core/stream_order.h"
#include "core/tracer.h"
#include "proto/msg/message.h"
#include "proto/msg/revoke.h"
#include "proto/msg/rndv_recv.h"
#include "proto/xfer/xfer.h"

enum {
    /* By wire_cost(), no dearer than the send_ref that would replace it */
    HEADER_CREDIT_BODY_MAX = 96,
    PUSH_MAX = 1 << 20, /* bytes of one body in one turn */
    SPECULATIVE_MAX = 1 << 20,
    SPECULATION_PAUSE = 32,
};

enum phase { QUEUED, RTS_SENT, STREAMING, PUSHING_CHUNKS, PREFETCHING };

struct send {
    enum phase phase;
    unsigned bits; /* as on the wire */
    uint64_t tag, data;
    const void *header;
    uint32_t header_length;
    bool exposed;                   /* the receiver has the body's address */
    struct rdma_exposure *exposure; /* while the receiver's NIC may read the body, or NULL */
    /* The part of the body that the receiver has asked for. */
    bool unanswered, uncached;
    uint64_t receive_id, from, size, sent;
    uint64_t address, slot_and_serial; /* of a FRAME_PUSH */
    struct rdma_offer offer;           /* for the envelope */
};

_Static_assert(sizeof(struct send) <= OP_STATE_SIZE, "a send fits its op");

static struct send *send_of(struct op *op) {
    return (struct send *)op->state;
}

/* Commits a contiguous message that needs no answer, if it is shorter than `limit`. */
static ALWAYS_INLINE bool send_plain(weft_peer *to, uint64_t limit, unsigned bits, uint32_t space,
                                     uint64_t tag, uint64_t data, const void *body,
                                     uint64_t length) {
    struct outbox *out = &to->out[bits & WIRE_CHANNEL];
    if (UNLIKELY(length >= limit || out->credit < wire_cost(0, length) || !list_empty(&out->queue)))
        return false;
    struct link *link = to->link;
    uint64_t head = wire_head(FRAME_MESSAGE, bits, 0, space);
    if (bits == (CHANNEL_TAG | WIRE_DATA) && !(space | data >> 32)) {
        head = wire_head(FRAME_BRIEF, 0, 0, data);
        bits = CHANNEL_TAG;
    }
    if (UNLIKELY(bits & WIRE_DATA)) {
        uint64_t *words = link->ops->reserve(link, 24 + length);
        if (!words)
            return false;
        words[0] = head;
        words[1] = tag;
        words[2] = data;
        copy_bytes(words + 3, body, length);
        link->ops->commit(link, 24 + length);
    } else if (UNLIKELY(!link->ops->send(link, head, tag, body, length))) {
        return false;
    }
    out->credit -= wire_cost(0, length);
    out->sent.messages++;
    return true;
}

/* The fast path: true if the message has left the process. */
static ALWAYS_INLINE bool send_at_once(weft_peer *to, unsigned bits, uint32_t space, uint64_t tag,
                                       uint64_t data, const void *body, uint64_t length) {
    return send_plain(to, to->instant_limit, bits, space, tag, data, body, length);
}

/* A collective's receive is mostly posted in time, so its body need not wait a round trip. If it
 * is not, the body is dropped and sent again: hence a pause, until we hear that it was taken.
 * Users' messages always wait, or a cancel would come too late for those that nobody had matched.
 */
static bool goes_speculatively(struct op *op) {
    const struct link *link = op->peer->link;
    return op->channel == CHANNEL_TEAM && !link_has(link, LINK_CMA | LINK_RDMA) &&
           !op->span.layout && op->span.length <= SPECULATIVE_MAX && !op->peer->speculation_pause;
}

static uint64_t offer(struct op *op) {
    if (send_of(op)->exposed)
        return (uintptr_t)op->span.base;
    return goes_speculatively(op) ? OFFER_SPECULATIVE : OFFER_NONE;
}

/* With `revoke`, the receiver may still be reading. */
static void end_exposure(struct send *send, bool revoke) {
    if (LIKELY(!send->exposure))
        return;
    rdma_exposure_end(send->exposure, revoke);
    send->exposure = NULL;
}

/* Makes a new offer to a receiver that is not reading. It is empty if no NIC can read the bytes. */
static void expose_to_nic(struct op *op, uint64_t from, uint64_t size) {
    struct send *send = send_of(op);
    struct rdma_lanes *lanes = xfer_lanes(op->peer);
    end_exposure(send, false);
    send->offer = (struct rdma_offer){0};
    if (lanes)
        send->exposure = rdma_expose(lanes, op->span.base, from, size, &send->offer);
}

static bool nic_may_read(const struct op *op) {
    return xfer_choose(op->peer, XFER_MESSAGE, &op->span, op->span.length, 1, XFER_NIC) == XFER_NIC;
}

static struct send *start_body(struct op *op, enum phase phase, uint64_t receive_id, uint64_t from,
                               uint64_t size) {
    struct send *send = send_of(op);
    send->phase = phase;
    send->receive_id = receive_id;
    send->from = from;
    send->size = size;
    send->sent = 0;
    send->unanswered = send->uncached = false;
    list_remove(&op->node);
    peer_enqueue(op->peer, &op->peer->queues[QUEUE_BODIES], op);
    return send;
}

static void write_message(struct op *op, unsigned bits, void *room, size_t size) {
    struct send *send = send_of(op);
    struct cursor frame = cursor_over(room, size);
    cursor_put(&frame, wire_head(FRAME_MESSAGE, bits, send->header_length, op->space), 8);
    cursor_put(&frame, send->tag, 8);
    if (bits & WIRE_DATA)
        cursor_put(&frame, send->data, 8);
    if (bits & WIRE_NUMBERED)
        cursor_put(&frame, op->id, 8);
    if (bits & WIRE_REMOTE) {
        send->exposed = link_has(op->peer->link, LINK_CMA) && !op->span.layout;
        cursor_put(&frame, op->span.length, 8);
        cursor_put(&frame, offer(op), 8);
    }
    cursor_write(&frame, send->header, send->header_length);
    if (!(bits & WIRE_REMOTE) || !(bits & WIRE_SHARED)) {
        span_pack(&op->span, 0, frame.at, frame.left);
        return;
    }
    memset(frame.at, 0, frame.left);
    if (link_has(op->peer->link, LINK_CMA)) {
        send->exposed = true;
        gpu_ipc_export(span_device(&op->span), op->span.base, frame.at);
    } else {
        cursor_write(&frame, &send->offer, sizeof send->offer);
    }
}

static uint64_t bytes_carried(struct op *op, unsigned bits) {
    return send_of(op)->header_length + bytes_kept(bits, op->span.length);
}

/* Picks the form of the message, and the credit to pay with. NULL if there is not enough. */
static int64_t *choose_credit(struct op *op, unsigned *bits) {
    struct outbox *out = &op->peer->out[op->channel];
    *bits = send_of(op)->bits;
    if (span_device(&op->span) && !op->span.shape && link_has(op->peer->link, LINK_CMA))
        *bits |= WIRE_SHARED;
    if (op->span.length > op->peer->eager_max - send_of(op)->header_length)
        *bits |= WIRE_REMOTE | (nic_may_read(op) ? WIRE_SHARED : 0);
    int64_t cost = wire_cost(*bits, bytes_carried(op, *bits));
    if (out->credit >= cost)
        return &out->credit;
    *bits |= WIRE_HEADER_CREDIT | (op->span.length > HEADER_CREDIT_BODY_MAX ? WIRE_REMOTE : 0);
    int64_t header_cost = wire_cost(*bits, bytes_carried(op, *bits));
    if (out->headers_only && out->header_credit >= header_cost)
        return &out->header_credit;
    if (!out->asked) {
        peer_control(op->peer, FRAME_STARVED,
                     &(struct control){{op->channel, (uint64_t)cost, (uint64_t)header_cost}});
        credits_request_review(&op->worker->credits); /* the peer may be waiting for ours */
        op->peer->credit_stalls++;
    }
    out->asked = true;
    return NULL;
}

static bool stream_body(struct op *op) {
    struct send *send = send_of(op);
    for (uint64_t stop = send->sent + PUSH_MAX; send->sent < send->size;) {
        op->peer->link->uncached = send->uncached;
        uint64_t taken = send->sent >= stop
                             ? 0
                             : peer_send_body(op->peer, send->receive_id, send->sent, &op->span,
                                              send->from + send->sent, send->size - send->sent);
        op->peer->link->uncached = false;
        if (!taken && span_failed(&op->span)) {
            op->class->withdraw(op, WEFT_ERR_CANCELLED);
            return true;
        }
        if (!taken)
            return false;
        send->sent += taken;
    }
    list_remove(&op->node);
    send->phase = RTS_SENT;
    if (send->unanswered) {
        end_exposure(send, false);
        op_finish_sent(op);
    }
    return true;
}

static bool send_envelope(struct op *op, bool must_finish) {
    unsigned bits;
    int64_t *credit = choose_credit(op, &bits);
    if (!credit || (must_finish && (bits & WIRE_NUMBERED)))
        return false;
    if ((bits & WIRE_NUMBERED) && !(op->bits & OP_NUMBERED) && !op_number(op, op->peer)) {
        op_fail(op, WEFT_ERR_NO_MEMORY, "out of memory for a send to %s", op->peer->name);
        return true;
    }
    struct link *link = op->peer->link;
    size_t size = 16 + (bits & WIRE_DATA ? 8 : 0) + (bits & WIRE_NUMBERED ? 8 : 0) +
                  (bits & WIRE_REMOTE ? 16 : 0) + bytes_carried(op, bits);
    op->peer->out[op->channel].asked = false;
    if (!(bits & WIRE_REMOTE) && !span_fetch(&op->span)) {
        op_finish(op); /* which tells of the failure */
        return true;
    }
    bool speculative = (bits & WIRE_REMOTE) && goes_speculatively(op);
    if ((bits & WIRE_SHARED) && link_has(link, LINK_RDMA) && !send_of(op)->exposure)
        expose_to_nic(op, 0, op->span.length);
    void *room = link->ops->reserve(link, size);
    bool committed = false;
    if (room) {
        write_message(op, bits, room, size);
        if (UNLIKELY(op->worker->tracer) && !must_finish)
            tracer_sent(op, send_of(op)->tag);
        link->body_follows = speculative;
        committed = peer_commit(op->peer, size, must_finish);
        link->body_follows = false;
    }
    (void)span_end(&op->span, false);
    if (!committed)
        return false;
    if (UNLIKELY(op->worker->tracer) && must_finish) /* which is only now sure to have gone */
        tracer_sent(op, send_of(op)->tag);
    int64_t cost = wire_cost(bits, bytes_carried(op, bits));
    struct traffic *sent = &op->peer->out[op->channel].sent;
    *credit -= cost;
    traffic_correct(sent, bytes_carried(op, 0), bits & WIRE_HEADER_CREDIT ? 0 : cost);
    sent->messages++;
    list_remove(&op->node);
    send_of(op)->phase = RTS_SENT;
    if (must_finish) {
        op_finish(op);
    } else if (!(bits & WIRE_NUMBERED) && UNLIKELY(op->worker->sends_end_later)) {
        peer_await_sent(op->peer, op);
    } else if (!(bits & WIRE_NUMBERED)) {
        op_finish_sent(op);
    } else if (speculative) {
        op->peer->speculation_pause = SPECULATION_PAUSE;
        start_body(op, STREAMING, WIRE_SPECULATIVE | op->id, 0, op->span.length);
        stream_body(op);
    } else if ((bits & WIRE_REMOTE) && op->peer->speculation_pause) {
        op->peer->speculation_pause--;
    }
    return true;
}

static bool push_chunk(struct op *op) {
    struct send *send = send_of(op);
    if (transfer_push_chunk(op, send->slot_and_serial, send->receive_id, send->address,
                            op->span.base + send->from, send->size))
        return false;
    list_remove(&op->node);
    send->phase = RTS_SENT;
    return true;
}

static bool send_prefetched(struct op *op) {
    struct send *send = send_of(op);
    struct link *link = op->peer->link;
    uint64_t size = send->size;
    /* A frame cannot be taken back, so a device's bytes are fetched first. */
    const char *staged = span_device(&op->span) ? stage_read(&op->span, send->from, &size) : NULL;
    if (span_failed(&op->span)) {
        op->class->withdraw(op, WEFT_ERR_CANCELLED);
        return true;
    }
    if (span_device(&op->span) && !staged)
        return false;
    void *room = link->ops->reserve(link, 24 + size);
    if (!room)
        return false;
    struct cursor frame = cursor_over(room, 24 + size);
    cursor_put(&frame, wire_head(FRAME_PREFETCHED, 0, 0, 0), 8);
    cursor_put(&frame, op->id, 8);
    cursor_put(&frame, send->from, 8);
    if (staged)
        cursor_write(&frame, staged, size);
    else
        span_pack(&op->span, send->from, frame.at, size);
    link->ops->commit(link, 24 + size);
    list_remove(&op->node);
    send->phase = RTS_SENT;
    return true;
}

static bool push(struct op *op) {
    switch (send_of(op)->phase) {
    case QUEUED:
        return send_envelope(op, false);
    case STREAMING:
        return stream_body(op);
    case PREFETCHING:
        return send_prefetched(op);
    default:
        return push_chunk(op);
    }
}

static void withdraw(struct op *op, weft_status status) {
    struct send *send = send_of(op);
    weft_peer *peer = op->peer;
    end_exposure(send, send->phase != QUEUED);
    if (send->phase == QUEUED) {
        peer_mark_busy(peer); /* the next in the queue may be cheaper */
    } else {
        /* A reader looks at the word after copying, so it never keeps what is written from now. */
        if (send->exposed)
            atomic_fetch_add(&peer->link->cma_out->generation, 1);
        peer_control(peer, FRAME_WITHDRAW, &(struct control){{op->id, send->exposed}});
    }
    op_fail_early(op, status, "the send to", peer);
}

static const struct op_class send_class = {.withdraw = withdraw, .push = push};

bool send_tag(struct op *op, uint64_t *tag) {
    if (op->class == &send_class)
        *tag = send_of(op)->tag;
    return op->class == &send_class;
}

static struct op *find_awaiting_answer(weft_peer *peer, uint64_t id) {
    struct op *op = op_find(peer, id);
    return op && op->class == &send_class && send_of(op)->phase != QUEUED ? op : NULL;
}

void send_on_ack(weft_peer *peer, const struct control *frame) {
    struct op *op = find_awaiting_answer(peer, frame->words[0]);
    if (op)
        end_exposure(send_of(op), false);
    if (op && frame->words[1])
        op_fail(op, WEFT_ERR_CANCELLED, "%s matched the message, then gave up receiving it",
                peer->name);
    else if (op)
        op_finish(op);
}

/* A request replaces the one before it. Returns NULL if there is nothing to serve. */
static struct send *serve(weft_peer *peer, const struct control *frame, enum phase phase) {
    struct op *op = find_awaiting_answer(peer, frame->words[0]);
    if (!op)
        return NULL;
    struct send *send = send_of(op);
    if (frame->words[2] > op->span.length || frame->words[3] > op->span.length - frame->words[2] ||
        (phase == PUSHING_CHUNKS && (!send->exposed || op->span.layout)) ||
        (phase == PREFETCHING && (!frame->words[3] || frame->words[3] > peer->eager_max))) {
        peer_break(peer, "it asked for bytes that the message does not have");
        return NULL;
    }
    return start_body(op, phase, frame->words[1], frame->words[2], frame->words[3]);
}

void send_on_prefetch(weft_peer *peer, const struct control *frame) {
    serve(peer, frame, PREFETCHING);
}

void send_on_cts(weft_peer *peer, const struct control *frame) {
    struct op *op = find_awaiting_answer(peer, frame->words[0]);
    if (frame->words[5])
        peer->speculation_pause = 0;
    if (!op || (!frame->words[5] && !serve(peer, frame, STREAMING)))
        return;
    send_of(op)->unanswered = frame->words[4] & CTS_UNANSWERED;
    send_of(op)->uncached = frame->words[4] & CTS_UNCACHED;
    if (send_of(op)->phase == RTS_SENT && send_of(op)->unanswered) {
        end_exposure(send_of(op), false);
        op_finish_sent(op); /* its body went speculatively, and the link may still be holding it */
    }
}

void send_on_push(weft_peer *peer, const struct control *frame) {
    struct send *send = serve(peer, frame, PUSHING_CHUNKS);
    if (send) {
        send->address = frame->words[4];
        send->slot_and_serial = frame->words[5];
    }
}

void send_on_offer_request(weft_peer *peer, const struct control *frame) {
    struct op *op = find_awaiting_answer(peer, frame->words[0]);
    uint64_t from = frame->words[2];
    uint64_t size = frame->words[3];
    if (!op)
        return;
    if (!nic_may_read(op) || !size || from > op->span.length || size > op->span.length - from) {
        peer_break(peer, "it asked for bytes that the message does not have");
        return;
    }
    /* This too replaces a request: that of a stream's receive which has ended early. */
    list_remove(&op->node);
    send_of(op)->phase = RTS_SENT;
    expose_to_nic(op, from, size);
    struct {
        uint64_t head, receive_id;
        struct rdma_offer offer;
    } answer = {wire_head(FRAME_OFFER, 0, 0, 0), frame->words[1], send_of(op)->offer};
    peer_send_frame(peer, &answer, sizeof answer, false);
}

static unsigned wire_bits(enum channel channel, uint64_t flags) {
    unsigned answer = flags & WEFT_MATCHED     ? WIRE_ACK_MATCH
                      : flags & WEFT_DELIVERED ? WIRE_ACK_ARRIVAL
                                               : 0;
    return channel | answer | (flags & WEFT_HAS_DATA ? WIRE_DATA : 0);
}

static weft_status post(weft_peer *to, enum channel channel, const weft_send_args *args,
                        const struct span *span, weft_op *public) {
    static const char *const names[CHANNELS] = {"send", "am send", "stream send", "step: send"};
    unsigned bits = wire_bits(channel, args->flags);
    bool plain =
        !span->layout && !args->header_length && !(bits & WIRE_NUMBERED) && !to->worker->tracer;
    if (plain &&
        send_at_once(to, bits, args->space, args->tag, args->data, span->base, span->length))
        return op_settle(public, WEFT_OK);

    weft_op own;
    struct op *op = op_begin(op_or(public, &own), to->worker, &send_class, OP_INTERNAL);
    op->peer = to;
    op->channel = (uint8_t)channel;
    op->space = args->space;
    op->span = *span;
    bool now = args->flags & WEFT_NOW;
    if (plain && !now &&
        send_plain(to, to->buffered_limit, bits, args->space, args->tag, args->data, span->base,
                   span->length)) {
        op_finish_sent(op);
        return op_posted(op);
    }
    struct send *send = send_of(op);
    send->phase = QUEUED;
    send->bits = bits;
    send->tag = args->tag;
    send->data = args->data;
    send->header = args->header;
    send->header_length = args->header_length;
    send->exposed = false;
    send->exposure = NULL;
    trace_message(op, names[channel], to, channel, args->space, args->tag, 0);
    peer_connect(to);
    struct list *queue = &to->out[channel].queue;
    if (to->status < WEFT_OK) {
        op_fail_early(op, to->status, "the send to", to);
    } else if (space_is_revoked(to, channel, args->space)) {
        op_fail_early(op, WEFT_ERR_REVOKED, "the send to", to);
    } else if (to->status != WEFT_OK || !list_empty(queue) || !send_envelope(op, now)) {
        if (now)
            return op_settle(public, WEFT_AGAIN);
        peer_enqueue(to, queue, op);
    }
    return op_posted(op);
}

void send_notice(struct op *op, uint64_t id, const void *header, uint32_t length) {
    weft_peer *to = op->peer;
    struct list *queue = &to->out[CHANNEL_AM].queue;
    op_unnumber(op);
    op->class = &send_class;
    op->channel = CHANNEL_AM;
    op->space = 0;
    span_contiguous(&op->span, "", 0);
    *send_of(op) = (struct send){
        .phase = QUEUED, .bits = CHANNEL_AM, .tag = id, .header = header, .header_length = length};
    if (to->status != WEFT_OK || !list_empty(queue) || !send_envelope(op, false))
        peer_enqueue(to, queue, op);
}

weft_status team_channel_send(weft_peer *to, const weft_send_args *args, weft_op *op) {
    struct span span = {
        .base = args->buffer.base, .length = args->buffer.length, .layout = args->buffer.layout};
    return post(to, CHANNEL_TEAM, args, &span, op);
}

static weft_status check_send(const char *call, enum channel channel, const weft_send_args *args) {
    if ((args->flags & WEFT_NOW) && (args->flags & (WEFT_DELIVERED | WEFT_MATCHED)))
        return error_set(WEFT_ERR_INVALID,
                         "%s: WEFT_NOW cannot wait for WEFT_DELIVERED or WEFT_MATCHED", call);
    if (args->header_length > (channel == CHANNEL_AM ? WEFT_MAX_HEADER : 0))
        return error_set(WEFT_ERR_INVALID,
                         "%s: the header has %" PRIu32 " bytes; active messages take up to %d, "
                         "and other messages none",
                         call, args->header_length, WEFT_MAX_HEADER);
    if (args->header_length && !args->header)
        return error_null(call, "header");
    if (channel != CHANNEL_TAG && args->space)
        return error_set(WEFT_ERR_INVALID, "%s: only tagged messages have a space", call);
    weft_status status =
        args->header_length ? device_refuse(call, "header", args->header) : WEFT_OK;
    return status == WEFT_OK ? ordered_check(call, &args->buffer, args->flags) : status;
}

struct later_send {
    weft_peer *to;
    enum channel channel;
    weft_send_args args;
    struct span span;
};

static weft_status start_later(void *args, weft_op *op) {
    struct later_send *later = args;
    return post(later->to, later->channel, &later->args, &later->span, op);
}

/* For a pending send: whether its envelope or its body has yet to reach the link. */
static bool needs_progress(struct op *op) {
    return op->class == &send_class && (send_of(op)->phase == QUEUED || (op->bits & OP_NUMBERED));
}

/* Checks the arguments, takes the worker, and may block. */
static weft_status send_public(const char *call, weft_peer *to, enum channel channel,
                               const weft_send_args *args, weft_op *op) {
    uint64_t flags =
        WEFT_NOW | WEFT_DELIVERED | WEFT_MATCHED | (channel == CHANNEL_STREAM ? 0 : WEFT_HAS_DATA);
    if (!to || !args)
        return op_settle(op, error_null(call, to ? "argument struct" : "peer"));
    weft_send_args copy;
    struct span span;
    weft_status status = WEFT_OK;
    if (UNLIKELY(args->size != sizeof copy || (args->flags & ~flags))) {
        status = args_read(call, &copy, sizeof copy, args, flags);
        args = &copy;
    }
    if (status != WEFT_OK || (status = check_send(call, channel, args)) != WEFT_OK ||
        (status = span_init(&span, call, &args->buffer, SPAN_READ)) != WEFT_OK)
        return op_settle(op, status);
    static const struct ordered_verb verb = {.start = start_later};
    if (UNLIKELY(args->buffer.stream))
        return ordered_post(to->worker, to, args->buffer.stream, &verb,
                            &(struct later_send){to, channel, *args, span},
                            sizeof(struct later_send), op);
    weft_worker *worker = peer_enter(to);
    if (UNLIKELY(!worker))
        return op_settle(op, peer_retired_error());
    weft_op own;
    op = op_or(op, &own);
    if (UNLIKELY(to->status == WEFT_PENDING)) {
        peer_connect(to);
        worker_open_links(worker); /* a local peer's is ready at once */
    }
    peer_set_urgent(to, op == &own);
    status = op_for_user(op, post(to, channel, args, &span, op));
    peer_set_urgent(to, false);
    if (status == WEFT_PENDING && op != &own && needs_progress((struct op *)op))
        background_add((struct op *)op);
    worker_leave(worker);
    return op_await(status, op, &own);
}

static NOINLINE weft_status send_slowly(weft_peer *to, const void *buffer, uint64_t length,
                                        uint64_t tag, weft_op *op, enum channel channel) {
    static const char *const calls[] = {"weft_send", "weft_am_send", "weft_stream_send"};
    weft_send_args args = {.size = sizeof args, .tag = tag};
    args.buffer.base = (void *)buffer;
    args.buffer.length = length;
    return send_public(calls[channel], to, channel, &args, op);
}

static ALWAYS_INLINE weft_status send_short(weft_peer *to, const void *buffer, uint64_t length,
                                            uint64_t tag, weft_op *op, enum channel channel) {
    if (UNLIKELY(!peer_is_unguarded(to) || !buffer || device_suspected() ||
                 !send_at_once(to, channel, 0, tag, 0, buffer, length)))
        return send_slowly(to, buffer, length, tag, op, channel);
    if (op)
        op->status = WEFT_OK;
    return WEFT_OK;
}

weft_status weft_send(weft_peer *to, const void *buffer, uint64_t length, uint64_t tag,
                      weft_op *op) {
    return send_short(to, buffer, length, tag, op, CHANNEL_TAG);
}

weft_status weft_am_send(weft_peer *to, uint64_t id, const void *buffer, uint64_t length,
                         weft_op *op) {
    return send_short(to, buffer, length, id, op, CHANNEL_AM);
}

weft_status weft_stream_send(weft_peer *to, const void *buffer, uint64_t length, weft_op *op) {
    return send_short(to, buffer, length, 0, op, CHANNEL_STREAM);
}

weft_status weft_send_with(weft_peer *to, const weft_send_args *args, weft_op *op) {
    if (UNLIKELY(!peer_is_unguarded(to) || !args || args->size != sizeof *args ||
                 ((args->flags & ~(WEFT_NOW | WEFT_HAS_DATA)) | args->header_length) ||
                 !buffer_is_plain(&args->buffer) ||
                 !send_at_once(
                     to, args->flags & WEFT_HAS_DATA ? CHANNEL_TAG | WIRE_DATA : CHANNEL_TAG,
                     args->space, args->tag, args->data, args->buffer.base, args->buffer.length)))
        return send_public(__func__, to, CHANNEL_TAG, args, op);
    if (op)
        op->status = WEFT_OK;
    return WEFT_OK;
}

weft_status weft_am_send_with(weft_peer *to, const weft_send_args *args, weft_op *op) {
    return send_public(__func__, to, CHANNEL_AM, args, op);
}

weft_status weft_stream_send_with(weft_peer *to, const weft_send_args *args, weft_op *op) {
    return send_public(__func__, to, CHANNEL_STREAM, args, op);
}

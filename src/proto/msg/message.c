/* Messages as they arrive: straight into a posted receive if there is one, or else into memory. */
#include "proto/msg/message.h"

#include <inttypes.h>

#include "core/peer.h"
#include "core/tracer.h"
#include "proto/msg/credit.h"
#include "proto/msg/recv.h"
#include "proto/msg/recv_fast.h"
#include "proto/msg/rndv_recv.h"
#include "proto/msg/stream.h"

/* A message frame, read. */
struct arrival {
    unsigned bits;
    uint32_t space, header_length;
    uint64_t tag, data, id, length, address;
    const char *header, *body;
};

static size_t record_size(unsigned bits, uint64_t header_length, uint64_t length) {
    return sizeof(weft_message) + (bits & WIRE_NUMBERED ? sizeof(struct send_ref) : 0) +
           round_up(header_length, 8) + bytes_kept(bits, length);
}

static ALWAYS_INLINE void charge(weft_message *message, int sign) {
    weft_peer *peer = message->source;
    enum channel channel = message->bits & WIRE_CHANNEL;
    int64_t cost = sign * wire_cost(message->bits, message->header_length +
                                                       bytes_kept(message->bits, message->length));
    peer->in[channel].held += cost;
    credits_budget(&peer->worker->credits, channel)->held += cost;
    peer->messages += (size_t)sign;
}

static ALWAYS_INLINE weft_message *message_new(weft_peer *peer, const struct arrival *arrival) {
    size_t size = record_size(arrival->bits, arrival->header_length, arrival->length);
    weft_message *message = pool_get(&peer->worker->pool, size);
    uint64_t id = arrival->id;
    if (UNLIKELY(id && map_get(&peer->send_refs, id)))
        peer_break(peer, "it gave two messages one id");
    else if (UNLIKELY(!message || (id && !map_put(&peer->send_refs, id, message))))
        peer_end(peer, WEFT_ERR_NO_MEMORY, "this process has no memory for its messages");
    if (UNLIKELY(!message || peer->status != WEFT_OK)) {
        free(message);
        return NULL;
    }
    list_init(&message->node);
    message->source = peer;
    message->tag = arrival->tag;
    message->data = arrival->data;
    message->length = arrival->length;
    message->space = arrival->space;
    message->header_length = (uint16_t)arrival->header_length;
    message->bits = (uint8_t)arrival->bits;
    message->state = MESSAGE_HELD;
    if (arrival->bits & WIRE_NUMBERED)
        *message_send_ref(message) = (struct send_ref){.id = id, .address = arrival->address};
    copy_bytes(message_header(message), arrival->header, arrival->header_length);
    copy_bytes(message_body(message), arrival->body, bytes_kept(arrival->bits, arrival->length));
    charge(message, 1);
    return message;
}

weft_message *message_copy_part(weft_message *message, const void *bytes, uint64_t size,
                                bool take_send_ref) {
    struct arrival arrival = {.bits = message->bits & (WIRE_CHANNEL | WIRE_DATA),
                              .space = message->space,
                              .header_length = message->header_length,
                              .tag = message->tag,
                              .data = message->data,
                              .length = size,
                              .header = message_header(message),
                              .body = bytes};
    if (take_send_ref) {
        arrival.bits |= WIRE_ACK_MATCH;
        arrival.id = message_send_ref(message)->id;
        message_clear_send_ref(message);
    }
    return message_new(message->source, &arrival);
}

void message_clear_send_ref(weft_message *message) {
    if (!(message->bits & WIRE_NUMBERED) || !message_send_ref(message)->id)
        return;
    map_remove(&message->source->send_refs, message_send_ref(message)->id);
    message_send_ref(message)->id = 0;
}

void message_answer(weft_message *message, bool gave_up) {
    if (LIKELY(!(message->bits & WIRE_NUMBERED)) || !message_send_ref(message)->id)
        return;
    peer_control(message->source, FRAME_ACK,
                 &(struct control){{message_send_ref(message)->id, gave_up}});
    message_clear_send_ref(message);
}

void message_free(weft_message *message) {
    weft_peer *peer = message->source;
    weft_worker *worker = peer->worker;
    if (UNLIKELY(worker->tracer))
        tracer_taken(message);
    message_clear_send_ref(message);
    charge(message, -1);
    if (UNLIKELY(peer->in[message->bits & WIRE_CHANNEL].withheld))
        credits_budget(&worker->credits, message->bits & WIRE_CHANNEL)->relieved = true;
    credits_request_review(&worker->credits);
    pool_put(&worker->pool, message,
             record_size(message->bits, message->header_length, message->length));
    if (UNLIKELY(peer->torn_down)) {
        credit_count_departed(peer);
        peer_collect(peer);
    }
}

void message_describe(weft_message *message, bool held, weft_envelope *envelope) {
    peer_lend(message->source, message->bits);
    *envelope = (weft_envelope){
        .source = message->source,
        .tag = message->tag,
        .length = message->length,
        .data = message->data,
        .flags = message->bits & WIRE_DATA ? WEFT_HAS_DATA : 0,
        .header_length = message->header_length,
        .header = held && message->header_length ? message_header(message) : NULL,
        .body = held && !(message->bits & WIRE_REMOTE) ? message_body(message) : NULL,
    };
}

static void finish_receive(struct op *op) {
    if (LIKELY(op->length <= op->span.length))
        op_finish(op);
    else
        op_fail(op, WEFT_ERR_TRUNCATED,
                "the message from %s has %" PRIu64 " bytes, and the buffer only %" PRIu64
                "; use a larger one, or probe for the length first",
                op->source->name, op->length, op->span.length);
}

static void on_fetched(struct op *op, weft_message *message, uint64_t size, bool answered) {
    (void)size;
    if (!answered)
        message_answer(message, false);
    finish_receive(op);
    message_free(message);
}

static void on_stopped(struct op *op, weft_message *message, weft_status status) {
    transfer_fail(op, message, status);
    message_answer(message, true);
    message_free(message);
}

void message_deliver(weft_message *message, struct op *op) {
    static const struct transfer_hooks hooks = {on_fetched, on_stopped, .whole = true};
    receive_set_result(op, message->source, message->bits, message->tag, message->length,
                       message->data);
    uint64_t size = min_u64(message->length, op->span.length);
    if (message->bits & WIRE_REMOTE) {
        transfer_start(op, message, 0, 0, size, &hooks);
        return;
    }
    span_unpack(&op->span, 0, message_body(message), size);
    on_fetched(op, message, size, false);
}

void messages_drop(weft_worker *worker, const weft_peer *source) {
    for (int channel = 0; channel < CHANNELS; channel++) {
        LIST_EACH (node, &worker->matchers[channel].unmatched) {
            if (!source || message_of(node)->source == source) {
                match_remove_message(&worker->matchers[channel], message_of(node));
                message_free(message_of(node));
            }
        }
    }
}

void message_on_withdraw(weft_peer *peer, const struct control *frame) {
    peer->paths.withdrawals += frame->words[1] != 0;
    weft_message *message = map_get(&peer->send_refs, frame->words[0]);
    if (!message)
        return;
    message_clear_send_ref(message);
    if (message->state == MESSAGE_UNMATCHED) {
        match_remove_message(&peer->worker->matchers[message->bits & WIRE_CHANNEL], message);
        message_free(message);
    } else if (message_send_ref(message)->taker) {
        transfer_abort(message_send_ref(message)->taker);
    } else if ((message->bits & WIRE_CHANNEL) == CHANNEL_STREAM) {
        stream_withdraw(message);
    }
}

/* Every arrival but the plainest. `op` is the receive that it matches, or NULL. */
static ALWAYS_INLINE void keep(weft_peer *peer, const struct arrival *arrival, struct op *op,
                               bool traced) {
    weft_message *message = message_new(peer, arrival);
    if (!message)
        return;
    if (traced && peer->worker->tracer)
        tracer_arrived(message);
    struct matcher *matcher = &peer->worker->matchers[arrival->bits & WIRE_CHANNEL];
    if ((arrival->bits & (WIRE_ACK_ARRIVAL | WIRE_REMOTE)) == WIRE_ACK_ARRIVAL)
        message_answer(message, false);
    if ((arrival->bits & WIRE_CHANNEL) == CHANNEL_STREAM) {
        stream_add(peer, message);
    } else if (!op) {
        peer->unexpected++;
        peer->most_messages = max_u64(peer->most_messages, peer->messages);
        match_add_message(matcher, message);
        /* The caller may be about to post the receive, for which the body must not be dropped. */
        if (arrival->address == OFFER_SPECULATIVE)
            peer->link->enough = true;
    } else if (op->bits & OP_MULTISHOT) {
        multishot_take(op, message);
    } else {
        match_remove_receive(matcher, op);
        message_deliver(message, op);
    }
}

static ALWAYS_INLINE void pay(weft_peer *peer, unsigned bits, int64_t cost) {
    struct inbox *in = &peer->in[bits & WIRE_CHANNEL];
    in->received.messages++;
    if (UNLIKELY(bits & WIRE_HEADER_CREDIT)) {
        in->received.granted += (uint64_t)cost;
        in->had_header_credit = true;
        credits_request_review(&peer->worker->credits);
        if (cost > in->header_credit)
            peer_break(peer, "it sent more headers than its credit allows");
        else
            in->header_credit -= (int32_t)cost;
    } else if (UNLIKELY((in->allowed -= cost) < in->refill_at)) {
        credit_refill(peer, bits & WIRE_CHANNEL);
    }
}

NOINLINE void message_arrive(weft_peer *peer, uint64_t head, const void *bytes, size_t size) {
    struct cursor frame = cursor_over(bytes, size);
    struct arrival arrival = {.bits = (uint8_t)(head >> 8),
                              .header_length = (uint16_t)(head >> 16),
                              .space = (uint32_t)(head >> 32),
                              .tag = cursor_get(&frame, 8)};
    unsigned bits = arrival.bits;
    if (bits & WIRE_DATA)
        arrival.data = cursor_get(&frame, 8);
    if (bits & WIRE_NUMBERED)
        arrival.id = cursor_get(&frame, 8);
    if (bits & WIRE_REMOTE) {
        arrival.length = cursor_get(&frame, 8);
        arrival.address = cursor_get(&frame, 8);
    }
    int64_t cost = wire_cost(bits, frame.left);
    arrival.header = cursor_skip(&frame, arrival.header_length);
    arrival.body = (const char *)frame.at;
    if (!(bits & WIRE_REMOTE))
        arrival.length = frame.left;
    if (UNLIKELY(frame.bad || frame.left < bytes_kept(bits, 0) ||
                 arrival.header_length > WEFT_MAX_HEADER)) {
        peer_break(peer, "a message is cut short, or its header is too long");
        return;
    }
    struct matcher *matcher = &peer->worker->matchers[bits & WIRE_CHANNEL];
    keep(peer, &arrival, match_find_receive(matcher, peer, arrival.tag, arrival.space), true);
    if (bits & WIRE_NUMBERED)
        traffic_correct(&peer->in[bits & WIRE_CHANNEL].received,
                        arrival.header_length + arrival.length, cost);
    pay(peer, bits, cost);
}

/* Any other message that cannot go straight into `op`. */
static NOINLINE void keep_whole(weft_peer *peer, struct op *op, uint64_t head, uint64_t tag,
                                uint64_t data, struct cursor body) {
    struct arrival arrival = {.bits = (uint8_t)(head >> 8) & ~(unsigned)WIRE_NUMBERED,
                              .space = (uint32_t)(head >> 32),
                              .tag = tag,
                              .data = data,
                              .length = body.left,
                              .body = (const char *)body.at};
    if ((arrival.bits & WIRE_CHANNEL) != CHANNEL_STREAM || !stream_fill(peer, body.at, body.left))
        keep(peer, &arrival, op, false);
    pay(peer, arrival.bits, wire_cost(0, body.left));
}

static ALWAYS_INLINE void take_whole(weft_peer *peer, uint64_t head, uint64_t tag, uint64_t data,
                                     const void *body, size_t length) {
    unsigned bits = (uint8_t)(head >> 8);
    struct matcher *matcher = &peer->worker->matchers[bits & WIRE_CHANNEL];
    struct op *op = match_find_receive(matcher, peer, tag, (uint32_t)(head >> 32));
    if (UNLIKELY(!op || (op->bits & OP_MULTISHOT) || length > op->span.length)) {
        keep_whole(peer, op, head, tag, data, cursor_over(body, length));
        return;
    }
    match_remove_receive(matcher, op);
    receive_set_result(op, peer, bits, tag, length, data);
    span_unpack(&op->span, 0, body, length);
    op_finish_unlisted(op);
    /* What follows is cheaper to leave in the link until its receive has been posted. */
    peer->link->enough = list_empty(&matcher->posted) && !matcher->hashed;
    pay(peer, bits, wire_cost(0, length));
}

void message_on_frame(weft_peer *peer, const uint64_t *words, size_t size) {
    uint64_t head = words[0];
    size_t fields = head & wire_head(0, WIRE_DATA, 0, 0) ? 3 : 2;
    if ((uint8_t)head == FRAME_BRIEF && size >= 16)
        take_whole(peer, wire_head(FRAME_MESSAGE, CHANNEL_TAG | WIRE_DATA, 0, 0), words[1],
                   head >> 32, words + 2, size - 16);
    else if (size >= 8 * fields && !(head & wire_head(0, WIRE_NUMBERED, UINT16_MAX, 0)))
        take_whole(peer, head, words[1], fields == 3 ? words[2] : 0, words + fields,
                   size - 8 * fields);
    else
        message_arrive(peer, head, words + 1, size - 8);
}

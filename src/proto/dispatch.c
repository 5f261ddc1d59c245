/* Hands each frame and each piece of a body to the protocol that it is for. Nothing is taken from a
 * peer after it has ended. */
#include "core/peer.h"
#include "core/protocols.h"
#include "proto/msg/credit.h"
#include "proto/msg/prefetch.h"
#include "proto/msg/recv_fast.h"
#include "proto/msg/rndv_recv.h"
#include "proto/msg/send.h"
#include "proto/rma/rma.h"
#include "proto/xfer/xfer.h"

static struct op *body_op(weft_peer *peer, uint64_t id) {
    if (peer->status != WEFT_OK)
        return NULL;
    struct op *op = id & WIRE_SPECULATIVE ? transfer_of_speculative(peer, id & ~WIRE_SPECULATIVE)
                                          : op_find(peer, id);
    return op && op->class->body ? op : NULL;
}

void *protocols_on_place(struct link *link, uint64_t id, uint64_t offset, size_t size) {
    if (id == RMA_BODY)
        return link->unverified ? NULL : rma_place(link->owner, offset, size);
    struct op *op = body_op(link->owner, id);
    return op && op->class->place ? op->class->place(op, offset, size) : NULL;
}

void protocols_on_body(struct link *link, uint64_t id, uint64_t offset, const void *bytes,
                       size_t size) {
    struct op *op = body_op(link->owner, id);
    if (op)
        op->class->body(op, offset, bytes, size);
    else if (id == RMA_BODY)
        rma_on_body(link->owner, offset, bytes, size);
}

static void on_packed_body(weft_peer *peer, uint64_t head, struct cursor frame) {
    uint64_t id = cursor_get(&frame, 8);
    uint64_t offset = cursor_get(&frame, 8);
    wire_drop_padding(&frame, head);
    if (frame.bad)
        peer_break(peer, "a piece of a body is cut short");
    else
        protocols_on_body(peer->link, id, offset, frame.at, frame.left);
}

static void on_wake(weft_peer *peer, const struct control *frame) {
    (void)peer, (void)frame; /* its arrival was all */
}

static void on_staying(weft_peer *peer, const struct control *frame) {
    (void)frame;
    peer->may_be_alive = true;
}

static const struct {
    void (*control)(weft_peer *peer, const struct control *frame);
    void (*other)(weft_peer *peer, uint64_t head, struct cursor frame);
} handlers[FRAME_TYPES] = {
    [FRAME_BODY] = {.other = on_packed_body},
    [FRAME_ACK] = {.control = send_on_ack},
    [FRAME_CTS] = {.control = send_on_cts},
    [FRAME_PUSH] = {.control = send_on_push},
    [FRAME_PUSHED] = {.control = transfer_on_pushed},
    [FRAME_WITHDRAW] = {.control = message_on_withdraw},
    [FRAME_CREDIT] = {.control = credit_on_grant},
    [FRAME_STARVED] = {.control = credit_on_starved},
    [FRAME_REFUSE] = {.control = credit_on_refuse},
    [FRAME_SEARCH] = {.control = credit_on_search},
    [FRAME_RECALL] = {.control = credit_on_recall},
    [FRAME_RETURN] = {.control = credit_on_return},
    [FRAME_WAKE] = {.control = on_wake},
    [FRAME_STAYING] = {.control = on_staying},
    [FRAME_CLOCK] = {.control = on_wake}, /* only a tracer reads it */
    [FRAME_PUT] = {.other = rma_on_put},
    [FRAME_GET] = {.other = rma_on_get},
    [FRAME_ATOMIC] = {.other = rma_on_atomic},
    [FRAME_ANSWER] = {.other = rma_on_answer},
    [FRAME_RDMA_LANE] = {.control = xfer_on_lane_control},
    [FRAME_OFFER_REQUEST] = {.control = send_on_offer_request},
    [FRAME_OFFER] = {.other = transfer_on_offer},
    [FRAME_PREFETCH] = {.control = send_on_prefetch},
    [FRAME_PREFETCHED] = {.other = prefetch_on_frame},
};

static NOINLINE void dispatch(weft_peer *peer, const void *bytes, size_t size) {
    struct cursor frame = cursor_over(bytes, size);
    uint64_t head = cursor_get(&frame, 8);
    uint8_t type = (uint8_t)head;
    if (peer->status != WEFT_OK)
        return;
    if (type < FRAME_TYPES && handlers[type].other) {
        handlers[type].other(peer, head, frame);
        return;
    }
    struct control control;
    cursor_read(&frame, &control, sizeof control);
    if (type < FRAME_TYPES && handlers[type].control && !frame.bad)
        handlers[type].control(peer, &control);
    else
        peer_break(peer, "a frame is of no known kind, or cut short");
}

void protocols_on_frame(struct link *link, const void *bytes, size_t size) {
    weft_peer *peer = link->owner;
    /* The frame may answer a send that the async thread has written. That send ends first. */
    if (UNLIKELY(!list_empty(&peer->queues[QUEUE_UNSENT])))
        peer_finish_sent(peer);
    if (LIKELY(message_take_short(peer, bytes, size)))
        return;
    uint8_t type = size < 8 ? 0 : (uint8_t)(*(const uint64_t *)bytes);
    if (LIKELY((type == FRAME_MESSAGE || type == FRAME_BRIEF) && peer->status == WEFT_OK))
        message_on_frame(peer, bytes, size);
    else
        dispatch(peer, bytes, size);
}

/* What goes out to a peer when it cannot go at once: the link's backlog, then each queue of ops. A
 * peer is in the worker's busy list while any of that waits for room in the link. */
#include "core/context.h"
#include "core/peer.h"

enum {
    BODY_FIELDS = 24,
    /* Of a piece that is packed into shared memory: short, so that unpacking soon overlaps. */
    PACKED_PIECE = 8 << 10,
    PACKED_GRAIN = 64, /* pieces end at multiples of this, which seldom cut an element */
    PUSHES_MAX = 256,  /* from one queue in one turn */
    BACKLOG_SLACK = 8 << 20,
};

struct control_frame {
    uint64_t head;
    struct control control;
};

static bool write_frame(struct link *link, const void *bytes, size_t size) {
    void *room = link->ops->reserve(link, size);
    if (!room)
        return false;
    memcpy(room, bytes, size);
    link->ops->commit(link, size);
    return true;
}

bool peer_try_control(weft_peer *peer, enum frame_type type, const struct control *frame) {
    struct control_frame whole = {wire_head(type, 0, 0, 0), *frame};
    return peer->status == WEFT_OK && write_frame(peer->link, &whole, sizeof whole);
}

void peer_defer(weft_peer *peer, const void *bytes, size_t size, bool owed) {
    struct link *link = peer->link;
    /* A peer that keeps to its credit is owed one frame at most for each message that we hold or
     * that it may still send, and such a frame takes a third of what the message costs. */
    if (!link->trusted &&
        backlog_memory(&link->backlog) >= peer->worker->context->settings.budget + BACKLOG_SLACK)
        peer_break(peer, "it goes on asking, and reads none of the answers");
    else if (!link->ops->defer(link, bytes, size, owed))
        peer_end(peer, WEFT_ERR_NO_MEMORY, "this process is out of memory");
    peer_mark_busy(peer);
}

void peer_send_frame(weft_peer *peer, const void *bytes, size_t size, bool owed) {
    if (peer->status == WEFT_OK && !write_frame(peer->link, bytes, size))
        peer_defer(peer, bytes, size, owed);
}

void peer_control(weft_peer *peer, enum frame_type type, const struct control *frame) {
    struct control_frame whole = {wire_head(type, 0, 0, 0), *frame};
    peer_send_frame(peer, &whole, sizeof whole, type == FRAME_ACK);
}

void peer_wake(weft_peer *peer) {
    /* A link that is full has woken its reader already. */
    peer_try_control(peer, FRAME_WAKE, &(struct control){{0}});
}

/* Returns whether it is empty. */
static bool flush_backlog(weft_peer *peer) {
    struct link *link = peer->link;
    size_t before = backlog_memory(&link->backlog);
    if (LIKELY(!before))
        return true;
    link->ops->flush(link);
    size_t left = backlog_memory(&link->backlog);
    peer->worker->work += left != before;
    return !left;
}

/* ---- Ops that wait for their last bytes to leave the process ---- */

/* Such an op keeps in its `id` where its bytes end in the link. */
static bool has_left(const struct op *op) {
    weft_peer *peer = op->peer;
    if (peer->written < op->id)
        peer->written = peer->link->ops->flush(peer->link);
    return peer->written >= op->id;
}

static bool finish_if_sent(struct op *op) {
    if (!has_left(op))
        return false;
    op_finish(op);
    return true;
}

static void withdraw_unsent(struct op *op, weft_status status) {
    if (!finish_if_sent(op))
        op_fail_early(op, status, "the send to", op->peer);
}

void peer_await_sent(weft_peer *peer, struct op *op) {
    static const struct op_class unsent_class = {.withdraw = withdraw_unsent,
                                                 .push = finish_if_sent};
    op_unnumber(op);
    list_remove(&op->node);
    op->class = &unsent_class;
    op->id = peer->link->committed;
    peer_enqueue(peer, &peer->queues[QUEUE_UNSENT], op);
}

void peer_finish_sent(weft_peer *peer) {
    struct list *queue = &peer->queues[QUEUE_UNSENT];
    while (!list_empty(queue) && finish_if_sent(op_of(queue->next)))
        continue;
}

/* ---- Bodies and queues ---- */

uint64_t peer_send_body(weft_peer *peer, uint64_t id, uint64_t offset, struct span *span,
                        uint64_t from, uint64_t size) {
    struct link *link = peer->link;
    if (!span->layout) {
        size = link->ops->send_body(link, id, offset, span->base + from, size);
    } else if (span_device(span)) {
        const char *bytes = size ? stage_read(span, from, &size) : NULL;
        size = bytes ? link->ops->send_body(link, id, offset, bytes, size) : 0;
        if (bytes && from + size == span->length)
            (void)span_end(span, false);
    } else {
        size = min_u64(size, link_has(link, LINK_SHARED_MEMORY)
                                 ? PACKED_PIECE
                                 : (link->max_frame - BODY_FIELDS) / PACKED_GRAIN * PACKED_GRAIN);
        void *room = link->ops->reserve(link, BODY_FIELDS + size);
        if (!room)
            return 0;
        char *bytes = (char *)room + BODY_FIELDS;
        size_t packed = span_pack_some(span, from, bytes, size);
        memset(bytes + packed, 0, size - packed);
        struct cursor fields = cursor_over(room, BODY_FIELDS);
        cursor_put(&fields, wire_head(FRAME_BODY, 0, 0, size - packed), 8);
        cursor_put(&fields, id, 8);
        cursor_put(&fields, offset, 8);
        link->ops->commit(link, BODY_FIELDS + size);
        size = packed;
    }
    peer->worker->work += size != 0;
    return size;
}

void peer_enqueue(weft_peer *peer, struct list *queue, struct op *op) {
    op->peer = peer;
    list_append(queue, &op->node);
    peer_connect(peer);
    peer_mark_busy(peer);
}

/* Returns whether it is empty. */
static bool push_queue(weft_peer *peer, struct list *queue) {
    for (int pushes = 0; pushes < PUSHES_MAX && !list_empty(queue); pushes++) {
        struct op *op = op_of(queue->next);
        if (peer->status != WEFT_OK || !op->class->push(op))
            return false;
        peer->worker->work++;
    }
    return list_empty(queue);
}

void peer_push_messages(weft_peer *peer) {
    for (int channel = 0; channel < CHANNELS; channel++) {
        struct list *queue = &peer->out[channel].queue;
        while (peer->status == WEFT_OK && !list_empty(queue)) {
            struct op *op = op_of(queue->next);
            if ((op->bits & OP_OWNER_ONLY) || !op->class->push(op))
                break;
        }
    }
}

static void finish_ended(weft_peer *peer) {
    peer->worker->work += !peer->torn_down || peer->link;
    if (!peer->torn_down)
        peer_tear_down(peer);
    if (peer->link)
        peer_unlink(peer);
    peer_drop_orphaned_stream(peer);
    list_remove(&peer->busy);
    peer_collect(peer);
}

void peer_advance(weft_peer *peer) {
    list_remove(&peer->busy);
    bool idle = true;
    if (peer->status == WEFT_OK) {
        idle = flush_backlog(peer);
        /* A channel that waits for credit is made busy again by the grant. */
        for (int channel = 0; channel < CHANNELS; channel++)
            idle &= push_queue(peer, &peer->out[channel].queue) || peer->out[channel].asked;
        for (int queue = 0; queue < QUEUES; queue++)
            idle &= push_queue(peer, &peer->queues[queue]);
    }
    if (peer->status < WEFT_OK)
        finish_ended(peer);
    else if (!idle && list_empty(&peer->busy))
        list_append(&peer->worker->busy, &peer->busy);
}

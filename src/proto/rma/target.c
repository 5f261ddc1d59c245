/* The target's side of accesses that travel as frames. Every range is checked whole before any of
 * it is touched, and again whenever its region is entered anew. */
#include "proto/rma/state.h"

/* What a request is still owed: `count` ranges to read, or else `size` bytes. */
struct reply {
    uint64_t id;
    struct refused own, stray;
    const struct range *ranges;
    uint64_t count, inside;
    const char *bytes;
    size_t size;
};

/* One that waits for room. It is an op only to have a place in the peer's queue. */
struct waiting_reply {
    struct op op;
    struct reply reply;
    _Alignas(8) char rest[];
};

static struct rma *serving(weft_peer *peer) {
    struct rma *rma = rma_of(peer);
    if (UNLIKELY(!rma))
        peer_end(peer, WEFT_ERR_NO_MEMORY, "this process is out of memory");
    else if (UNLIKELY(!rma->writes_seen) && link_has_claims(peer->link))
        rma->claims = peer->link->cma_in;
    return rma;
}

/* ---- Claims: see claim.h ---- */

/* An origin that is stopped or dead loses its claim. Returns the word as it is afterwards. */
static COLD uint64_t await_origin(struct rma *rma, uint64_t word) {
    hazard_leave(&rma->per_worker->hazard); /* a closer waits for it with the regions' lock held */
    bool landed = cma_await_claim(rma->peer->worker->context, &rma->claims->write_claim, word);
    uint64_t freed = claim_word(claim_number(word), claim_ranges(word) + landed);
    return atomic_compare_exchange_strong(&rma->claims->write_claim, &word, freed) ? freed : word;
}

enum { ALL_TAKEN = CLAIM_COUNTS };

/* Returns how many ranges of the next write its origin has done. write_end() follows. */
static ALWAYS_INLINE unsigned write_begin(struct rma *rma) {
    uint32_t number = (uint32_t)rma->writes_seen++;
    if (!rma->claims)
        return 0;
    for (uint64_t word = rma->claims->write_claim; claim_number(word) == number;) {
        if (UNLIKELY(word & CLAIM_BY_ORIGIN))
            word = await_origin(rma, word);
        else if (atomic_compare_exchange_strong(&rma->claims->write_claim, &word,
                                                word | CLAIM_BY_TARGET))
            return claim_ranges(word);
    }
    return ALL_TAKEN;
}

/* Pairs with the loads in takeback.c. */
static ALWAYS_INLINE void write_end(struct rma *rma, unsigned taken) {
    if (rma->claims && taken != ALL_TAKEN)
        atomic_store_explicit(&rma->claims->write_claim, claim_word(rma->writes_seen, 0),
                              memory_order_release);
}

/* False if the origin has taken this get back. read_end() follows. */
static bool read_begin(struct rma *rma, const struct extent *extent, uint64_t id) {
    if (!rma->claims)
        return true;
    if (UNLIKELY(extent->length == WEFT_ALL_MEMORY) && !rma->holds_read) {
        rma->claims->read_claim |= READ_BY_TARGET;
        rma->holds_read = true;
    }
    return id > rma->claims->read_claim >> READ_ID_SHIFT;
}

static void read_end(struct rma *rma) {
    if (UNLIKELY(rma->holds_read)) {
        rma->claims->read_claim &= ~(uint64_t)READ_BY_TARGET;
        rma->holds_read = false;
    }
}

/* Keeps a refusal for the answer to this op, or without one for the next answer of all. */
static COLD void refuse(struct rma *rma, uint64_t id, enum refusal why, uint64_t key) {
    if (rma->claims)
        rma->claims->last_refused = rma->writes_seen;
    if (id && rma->owner != id) {
        rma->owner = id;
        rma->owned = (struct refused){why, key};
    } else if (!id && !rma->stray.why) {
        rma->stray = (struct refused){why, key};
    }
}

/* ---- Replies ---- */

static void give_up(struct reply *reply, enum refusal why, uint64_t key) {
    reply->own = (struct refused){why, key};
    reply->count = 0;
}

/* Enters the next range's region. After NULL, the reply has nothing more to read. */
static const struct extent *enter_to_read(struct rma *rma, struct reply *reply) {
    const struct range *range = reply->ranges;
    const struct extent *extent = hazard_extent(&rma->per_worker->hazard, range->key);
    enum refusal why = extent_check(extent, range->offset, range->length, TO_READ);
    if (LIKELY(!why && read_begin(rma, extent, reply->id)))
        return extent;
    give_up(reply, why ? why : REFUSED_KEY, range->key); /* no op hears of the second */
    return NULL;
}

/* Returns how many bytes went. A refusal counts as one, since it too is a step. */
static uint64_t send_as_body(struct rma *rma, struct reply *reply) {
    const struct range *range = reply->ranges;
    const struct extent *extent = enter_to_read(rma, reply);
    struct span *span = &rma->read_span;
    if (extent && (!extent_span(extent, range, span) || span_failed(span)))
        give_up(reply, REFUSED_DEVICE, range->key);
    if (!reply->count) {
        (void)span_end(span, false);
        return 1;
    }
    uint64_t sent = peer_send_body(rma->peer, reply->id, reply->inside, span, reply->inside,
                                   range->length - reply->inside);
    if (span_failed(span))
        return 1;
    reply->inside += sent;
    if (reply->inside == range->length) {
        reply->inside = 0;
        reply->ranges++;
        reply->count--;
    }
    return sent;
}

/* Sends as many whole ranges as fit, and returns how many bytes went. */
static uint64_t send_as_frame(struct rma *rma, struct reply *reply, uint64_t room) {
    struct link *link = rma->peer->link;
    uint64_t size = reply->size;
    uint64_t count = 0;
    for (; count < reply->count && reply->ranges[count].length <= room - size; count++)
        size += reply->ranges[count].length;
    char *start = link->ops->reserve(link, RMA_ANSWER_HEAD + size);
    /* A short answer must not wait for our next call, or else its origin would. */
    _Alignas(8) char aside[RMA_ANSWER_HEAD + RMA_VECTOR_MAX];
    if (!start &&
        (size > RMA_VECTOR_MAX || count != reply->count || backlog_memory(&link->backlog) > MIB))
        return 0;
    if (!start)
        start = aside;
    struct cursor to = cursor_over(start + RMA_ANSWER_HEAD, size);
    if (reply->size)
        cursor_write(&to, reply->bytes, reply->size);
    for (const struct extent *extent; count && (extent = enter_to_read(rma, reply)); count--) {
        const struct range *range = reply->ranges++;
        void *bytes = cursor_skip(&to, range->length);
        reply->count--;
        if (!extent_needs_look(extent)) {
            move_bytes(bytes, extent_at(extent, range->offset), range->length);
        } else if (extent_copy_slowly(extent, range, bytes, true)) {
            memset(bytes, 0, range->length);
            give_up(reply, REFUSED_DEVICE, range->key);
            break;
        }
    }
    if (UNLIKELY(to.left))
        memset(to.at, 0, to.left);
    to = cursor_over(start, RMA_ANSWER_HEAD);
    cursor_put(
        &to, wire_head(FRAME_ANSWER, reply->count ? 0 : RMA_LAST, reply->own.why, reply->stray.why),
        8);
    cursor_put(&to, reply->id, 8);
    cursor_put(&to, reply->own.key, 8);
    cursor_put(&to, reply->stray.key, 8);
    if (start == aside)
        peer_defer(rma->peer, aside, RMA_ANSWER_HEAD + size, true);
    else
        link->ops->commit(link, RMA_ANSWER_HEAD + size);
    reply->stray = (struct refused){0};
    return RMA_ANSWER_HEAD + size;
}

/* Returns whether all of it has gone. */
static bool send_reply(struct rma *rma, struct reply *reply) {
    uint64_t room = rma->peer->link->max_frame - RMA_ANSWER_HEAD;
    bool done = false;
    for (uint64_t moved = 0; !done && moved < RMA_TURN_MAX;) {
        bool body = reply->count && reply->ranges->length > room;
        uint64_t sent = body ? send_as_body(rma, reply) : send_as_frame(rma, reply, room);
        if (!sent)
            break;
        rma->peer->worker->work++;
        if (rma->claims)
            atomic_store_explicit(&rma->claims->answered, ++rma->answered, memory_order_relaxed);
        moved += sent;
        done = !body && !reply->count;
    }
    read_end(rma);
    hazard_leave(&rma->per_worker->hazard);
    return done;
}

static void drop_reply(struct op *op, weft_status status) {
    (void)status;
    op->peer->rma->replies--;
    list_remove(&op->node);
    free(op);
}

static bool push_reply(struct op *op) {
    if (!send_reply(op->peer->rma, &CONTAINER_OF(op, struct waiting_reply, op)->reply))
        return false;
    drop_reply(op, WEFT_OK);
    return true;
}

static NOINLINE void keep_reply(struct rma *rma, const struct reply *reply) {
    static const struct op_class class = {.withdraw = drop_reply, .push = push_reply};
    weft_peer *peer = rma->peer;
    if (rma->replies >= RMA_WINDOW) {
        peer_break(peer, "it has more requests under way than it may");
        return;
    }
    size_t size = reply->count ? reply->count * sizeof(struct range) : reply->size;
    struct waiting_reply *waiting = malloc(sizeof *waiting + size);
    if (!waiting) {
        peer_end(peer, WEFT_ERR_NO_MEMORY, "this process is out of memory");
        return;
    }
    copy_bytes(waiting->rest, reply->count ? (const void *)reply->ranges : reply->bytes, size);
    waiting->reply = *reply;
    waiting->reply.ranges = (const struct range *)waiting->rest;
    waiting->reply.bytes = waiting->rest;
    rma->replies++;
    peer_enqueue(peer, &peer->queues[QUEUE_ANSWERS],
                 op_begin((weft_op *)&waiting->op, peer->worker, &class, OP_INTERNAL));
}

static void answer(struct rma *rma, struct reply *reply) {
    if (reply->id && reply->id == rma->owner)
        reply->own = rma->owned;
    reply->stray = rma->stray;
    rma->stray = (struct refused){0};
    if (rma->replies || !send_reply(rma, reply))
        keep_reply(rma, reply);
}

/* ---- Requests ---- */

void rma_on_get(weft_peer *peer, uint64_t head, struct cursor frame) {
    (void)head;
    struct range ranges[RMA_RANGES_MAX]; /* a copy, which the peer cannot change */
    struct rma *rma = serving(peer);
    uint64_t id = cursor_get(&frame, 8);
    if (frame.bad || frame.left > sizeof ranges || frame.left % sizeof ranges[0]) {
        peer_break(peer, "a get has an impossible size");
    } else if (rma) {
        memcpy(ranges, frame.at, frame.left);
        answer(rma,
               &(struct reply){.id = id, .ranges = ranges, .count = frame.left / sizeof ranges[0]});
    }
}

/* Enters the range's region if it may be written. */
static const struct extent *enter_to_write(struct rma *rma, uint64_t id,
                                           const struct range *range) {
    const struct extent *extent = hazard_extent(&rma->per_worker->hazard, range->key);
    enum refusal why = extent_check(extent, range->offset, range->length, TO_WRITE);
    if (LIKELY(!why))
        return extent;
    refuse(rma, id, why, range->key);
    return NULL;
}

void rma_on_put(weft_peer *peer, uint64_t head, struct cursor frame) {
    struct rma *rma = serving(peer);
    unsigned bits = (uint8_t)(head >> 8);
    uint64_t id = cursor_get(&frame, 8);
    if (!rma)
        return;
    if (bits & RMA_BODY_FOLLOWS) {
        cursor_read(&frame, &rma->put_range, sizeof rma->put_range);
        rma->put_id = id;
        rma->put_allowed = true;
        (void)span_end(&rma->put_span, false);
    }
    unsigned taken = frame.left ? write_begin(rma) : ALL_TAKEN;
    /* Whoever sees these bytes, on any processor, sees those of earlier frames. */
    keep_order();
    for (unsigned index = 0; frame.left; index++) {
        struct range range;
        cursor_read(&frame, &range, sizeof range);
        void *bytes = cursor_skip(&frame, range.length);
        const struct extent *extent =
            frame.bad || index < taken ? NULL : enter_to_write(rma, id, &range);
        if (extent && !extent_needs_look(extent))
            move_bytes(extent_at(extent, range.offset), bytes, range.length);
        else if (extent && extent_copy_slowly(extent, &range, bytes, false))
            refuse(rma, id, REFUSED_DEVICE, range.key);
    }
    hazard_leave(&rma->per_worker->hazard);
    write_end(rma, taken);
    if (frame.bad)
        peer_break(peer, "a put is cut short");
    else if (bits & RMA_ASK)
        answer(rma, &(struct reply){.id = id});
}

/* Where the body goes, inside its region; or NULL. Once refused, all the rest is. */
static struct span *put_destination(weft_peer *peer, uint64_t offset, size_t size) {
    struct rma *rma = peer->rma;
    if (peer->status != WEFT_OK)
        return NULL;
    if (!rma || offset > rma->put_range.length || size > rma->put_range.length - offset) {
        peer_break(peer, "it sent bytes that its put does not have");
        return NULL;
    }
    const struct extent *extent =
        rma->put_allowed ? enter_to_write(rma, rma->put_id, &rma->put_range) : NULL;
    rma->put_allowed = extent && extent_span(extent, &rma->put_range, &rma->put_span);
    if (rma->put_allowed)
        return &rma->put_span;
    if (extent)
        refuse(rma, rma->put_id, REFUSED_DEVICE, rma->put_range.key);
    hazard_leave(&rma->per_worker->hazard);
    return NULL;
}

void *rma_place(weft_peer *peer, uint64_t offset, size_t size) {
    struct span *span = put_destination(peer, offset, size);
    /* If nothing lands after all, no call of the sink follows. */
    if (span && list_empty(&peer->rma->per_worker->clear_hazard.node))
        list_append(&peer->worker->pollers, &peer->rma->per_worker->clear_hazard.node);
    return span ? span_place(span, offset, size) : NULL;
}

static void land_body(weft_peer *peer, uint64_t offset, const void *bytes, size_t size) {
    struct rma *rma = peer->rma;
    struct span *span = put_destination(peer, offset, size);
    if (!span)
        return;
    if (span->layout)
        span_unpack(span, offset, bytes, size);
    else if (span->base + offset != bytes)
        move_bytes(span->base + offset, bytes, size);
    if (offset + size == span->length && span_end(span, true) != WEFT_OK)
        refuse(rma, rma->put_id, REFUSED_DEVICE, rma->put_range.key);
    hazard_leave(&rma->per_worker->hazard);
}

void rma_on_body(weft_peer *peer, uint64_t offset, const void *bytes, size_t size) {
    struct rma *rma = peer->status == WEFT_OK ? serving(peer) : NULL;
    if (!rma)
        return;
    unsigned taken = write_begin(rma);
    if (!taken)
        land_body(peer, offset, bytes, size);
    if (peer->status == WEFT_OK)
        write_end(rma, taken);
}

void rma_on_atomic(weft_peer *peer, uint64_t head, struct cursor frame) {
    char old[RMA_VECTOR_MAX];
    struct rma *rma = serving(peer);
    unsigned bits = (uint8_t)(head >> 8);
    uint64_t size = head >> 32;
    uint64_t id = cursor_get(&frame, 8);
    struct range rest;
    cursor_read(&frame, &rest, sizeof rest);
    struct update update = {.kind = (uint8_t)(head >> 16),
                            .type = (uint8_t)(head >> 24),
                            .old = bits & RMA_FETCH ? old : NULL};
    if (update.kind != WEFT_ATOMIC_READ)
        update.operand = cursor_skip(&frame, size);
    if (update.kind == WEFT_ATOMIC_COMPARE_SWAP)
        update.compare = cursor_skip(&frame, size);
    unsigned width = update_width(update.kind, update.type);
    if (frame.bad || !width || size % width || size > sizeof old || size > rest.length) {
        peer_break(peer, "an atomic is cut short, or of no known kind");
        return;
    }
    if (!rma)
        return;
    rma->writes_seen++; /* no origin claims an atomic, or goes past one that is not done */
    const struct extent *extent = hazard_extent(&rma->per_worker->hazard, rest.key);
    enum refusal why = update_check(&update, extent, rest.offset, rest.length);
    if (!why && extent_needs_look(extent))
        why = extent_update_slowly(extent, &(struct range){rest.key, rest.offset, size}, &update);
    else if (!why)
        update_apply(&update, extent_at(extent, rest.offset), size);
    if (why)
        refuse(rma, id, why, rest.key);
    hazard_leave(&rma->per_worker->hazard);
    write_end(rma, 0);
    if (bits & RMA_ASK)
        answer(rma, &(struct reply){.id = id, .bytes = old, .size = update.old && !why ? size : 0});
}

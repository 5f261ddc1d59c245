/* The origin's side of accesses that travel as frames: requests out, and answers in. */
#include "proto/rma/state.h"

static bool fetches(const struct access *access) {
    return access->kind == ACCESS_GET || (access->kind == ACCESS_ATOMIC && access->update.old);
}

static bool wants_answer(const struct access *access) {
    return access->delivered || fetches(access);
}

static uint64_t put_room(const weft_peer *peer) {
    return peer->link->max_frame - RMA_REQUEST_HEAD;
}

bool request_is_immediate(struct op *op) {
    const struct access *access = access_of(op);
    uint64_t most =
        access->kind == ACCESS_ATOMIC ? RMA_VECTOR_MAX : put_room(op->peer) - sizeof(struct range);
    return !wants_answer(access) && op->span.length <= most;
}

/* A request that has room in the link. */
struct request {
    struct cursor to;
    size_t size;
    bool asks;
};

static void note_room(struct rma *rma, bool found) {
    rma->takeback.heard |= found && rma->takeback.full;
    rma->takeback.full = !found;
    if (!found)
        takeback_watch(rma);
}

/* False if the link or the window is full. Otherwise request_end() follows at once. */
static bool request_begin(struct rma *rma, struct request *request, uint64_t head, uint64_t id,
                          size_t size) {
    struct link *link = rma->peer->link;
    request->size = RMA_REQUEST_HEAD + size;
    request->asks = (head >> 8) & RMA_ASK;
    void *room = request->asks && rma->unanswered >= RMA_WINDOW
                     ? NULL
                     : link->ops->reserve(link, request->size);
    if (UNLIKELY(!room || rma->takeback.full))
        note_room(rma, room);
    if (!room)
        return false;
    request->to = cursor_over(room, request->size);
    cursor_put(&request->to, head, 8);
    cursor_put(&request->to, id, 8);
    return true;
}

/* False, with nothing sent, if the request has to leave the process `now` and cannot. */
static bool request_end(struct rma *rma, const struct request *request, bool now) {
    if (!peer_commit(rma->peer, request->size, now))
        return false;
    rma->peer->worker->work++;
    rma->unconfirmed = !request->asks;
    rma->unanswered += request->asks;
    if (request->asks)
        takeback_watch(rma);
    return true;
}

static bool ask(struct rma *rma) {
    struct request request;
    return list_empty(&rma->peer->queues[QUEUE_REQUESTS]) &&
           request_begin(rma, &request, wire_head(FRAME_PUT, RMA_ASK, 0, 0), 0, 0) &&
           request_end(rma, &request, false);
}

void request_answer(struct rma *rma) {
    if (rma->unconfirmed)
        ask(rma);
}

void request_sign_of_life(struct rma *rma) {
    bool settled = rma_settled(rma);
    if (!rma->unanswered && ask(rma))
        rma->superseded = settled;
}

static uint64_t id_of(const struct op *op) {
    return op->bits & OP_NUMBERED ? op->id : 0;
}

/* ---- Each step sends something and adds its bytes to `moved`, or has to wait ---- */

enum step { STEP_WAIT, STEP_MORE, STEP_LAST };

static enum step step_body(struct op *op, const struct piece *piece, uint64_t *moved) {
    struct access *access = access_of(op);
    struct rma *rma = op->peer->rma;
    if (!access->in_body) {
        struct request request;
        if (!request_begin(rma, &request, wire_head(FRAME_PUT, RMA_BODY_FOLLOWS, 0, 0), id_of(op),
                           sizeof piece->range))
            return STEP_WAIT;
        cursor_write(&request.to, &piece->range, sizeof piece->range);
        request_end(rma, &request, false);
        takeback_note_body(&rma->takeback, &piece->range);
        access->in_body = true;
    }
    struct walk *walk = &access->out;
    struct span whole = {.base = piece->local};
    uint64_t sent = peer_send_body(op->peer, RMA_BODY, walk->inside,
                                   op->span.layout ? piece_span(op, piece) : &whole, walk->inside,
                                   piece->range.length - walk->inside);
    note_room(rma, sent);
    rma->takeback.writes += sent != 0;
    rma->unconfirmed |= sent != 0;
    *moved += sent;
    walk->inside += sent;
    if (walk->inside < piece->range.length)
        return sent ? STEP_MORE : STEP_WAIT;
    access->in_body = false;
    walk->inside = 0;
    walk->piece++;
    return walk->piece < access->pieces || access->delivered ? STEP_MORE : STEP_LAST;
}

/* As many pieces as fit share a frame. One that is too large for any goes as a body. */
static enum step step_put(struct op *op, uint64_t *moved) {
    struct access *access = access_of(op);
    uint64_t room = put_room(op->peer);
    uint64_t size = 0;
    /* A frame cannot be taken back, so a device's bytes are fetched first, a piece at a time. */
    if (UNLIKELY(op->span.layout) && access->out.piece < access->pieces) {
        struct piece piece = access_piece(op, &access->out);
        if (access->batch)
            return step_body(op, &piece, moved);
        if (!access->out.inside && !span_fetch(&op->span))
            return STEP_WAIT;
    }
    struct walk end = access->out;
    for (; end.piece < access->pieces && room - size >= sizeof(struct range); end.piece++) {
        struct piece piece = access_piece(op, &end);
        if (piece.range.length <= room - size - sizeof(struct range))
            size += sizeof(struct range) + piece.range.length;
        else if (size)
            break;
        else
            return step_body(op, &piece, moved);
    }
    bool last = end.piece == access->pieces;
    struct request request;
    if (!request_begin(op->peer->rma, &request,
                       wire_head(FRAME_PUT, last && access->delivered ? RMA_ASK : 0, 0, 0),
                       id_of(op), size))
        return STEP_WAIT;
    for (; access->out.piece < end.piece; access->out.piece++) {
        struct piece piece = access_piece(op, &access->out);
        cursor_write(&request.to, &piece.range, sizeof piece.range);
        piece_read(op, &piece, 0, cursor_skip(&request.to, piece.range.length), piece.range.length);
    }
    if (!request_end(op->peer->rma, &request, access->now))
        return STEP_WAIT;
    op->peer->rma->takeback.writes += size != 0;
    access->unanswered += request.asks;
    *moved += size;
    return last ? STEP_LAST : STEP_MORE;
}

static enum step step_get(struct op *op, uint64_t *moved) {
    struct access *access = access_of(op);
    uint64_t count = min_u64(access->pieces - access->out.piece, RMA_RANGES_MAX);
    struct request request;
    if (!request_begin(op->peer->rma, &request, wire_head(FRAME_GET, RMA_ASK, 0, 0), op->id,
                       count * sizeof(struct range)))
        return STEP_WAIT;
    for (; count; count--, access->out.piece++) {
        struct range range = access_piece(op, &access->out).range;
        cursor_write(&request.to, &range, sizeof range);
        access->bytes_due += range.length;
    }
    request_end(op->peer->rma, &request, false);
    access->unanswered++;
    *moved += request.size;
    return access->out.piece < access->pieces ? STEP_MORE : STEP_LAST;
}

static enum step step_atomic(struct op *op, uint64_t *moved) {
    struct access *access = access_of(op);
    const struct update *update = &access->update;
    uint64_t done = access->out.inside;
    /* A vector that wraps round the offsets stays outside every region. */
    uint64_t offset = access->offset + done < done ? UINT64_MAX : access->offset + done;
    struct range rest = {access->key, offset, op->span.length - done};
    uint64_t size = min_u64(rest.length, RMA_VECTOR_MAX);
    bool last = size == rest.length;
    unsigned bits = update->old ? RMA_ASK | RMA_FETCH : last && access->delivered ? RMA_ASK : 0;
    uint64_t operands = update->kind == WEFT_ATOMIC_READ ? 0 : size;
    uint64_t compares = update->kind == WEFT_ATOMIC_COMPARE_SWAP ? size : 0;
    struct request request;
    if (!request_begin(op->peer->rma, &request,
                       wire_head(FRAME_ATOMIC, bits, update->kind | update->type << 8, size),
                       id_of(op), sizeof rest + operands + compares))
        return STEP_WAIT;
    cursor_write(&request.to, &rest, sizeof rest);
    if (operands)
        cursor_write(&request.to, update->operand + done, size);
    if (compares)
        cursor_write(&request.to, update->compare + done, size);
    if (!request_end(op->peer->rma, &request, access->now))
        return STEP_WAIT;
    op->peer->rma->takeback.writes++;
    access->unanswered += request.asks;
    access->bytes_due += update->old ? size : 0;
    access->out.inside += size;
    *moved += size;
    return last ? STEP_LAST : STEP_MORE;
}

bool request_push(struct op *op) {
    struct access *access = access_of(op);
    if (wants_answer(access) && !(op->bits & OP_NUMBERED) && !op_number(op, op->peer)) {
        access_withdraw(op, WEFT_ERR_NO_MEMORY);
        return true;
    }
    enum step step = STEP_MORE;
    for (uint64_t moved = 0; step == STEP_MORE && moved < RMA_TURN_MAX;)
        step = access->kind == ACCESS_GET      ? step_get(op, &moved)
               : access->kind == ACCESS_ATOMIC ? step_atomic(op, &moved)
                                               : step_put(op, &moved);
    if (UNLIKELY(span_failed(&op->span))) {
        access_withdraw(op, WEFT_ERR_CANCELLED);
        return true;
    }
    if (step != STEP_LAST) {
        takeback_watch(op->peer->rma);
        return false;
    }
    if (access->kind == ACCESS_PUT)
        (void)span_end(&op->span, false);
    list_remove(&op->node);
    access->awaiting = access->unanswered;
    if (access->awaiting)
        list_append(&op->peer->rma->awaiting, &op->node);
    else
        access_succeed(op);
    return true;
}

/* ---- Answers ---- */

/* Their bytes come in the order asked for, so a body's offset says nothing new. */
void *request_place(struct op *op, uint64_t offset, size_t size) {
    (void)offset;
    struct access *access = access_of(op);
    if (!size || size > access->bytes_due)
        return NULL;
    struct piece piece = access_piece(op, &access->in);
    if (size > piece.range.length - access->in.inside)
        return NULL;
    return op->span.layout ? span_place(piece_span(op, &piece), access->in.inside, size)
                           : piece.local + access->in.inside;
}

void request_body(struct op *op, uint64_t offset, const void *bytes, size_t size) {
    (void)offset;
    struct access *access = access_of(op);
    struct walk *walk = &access->in;
    if (size > access->bytes_due) {
        peer_break(op->peer, "it answered with more bytes than were asked for");
        return;
    }
    op->peer->rma->takeback.heard = true;
    access->bytes_due -= size;
    for (const char *from = bytes; size;) {
        struct piece piece = access_piece(op, walk);
        size_t part = min_u64(size, piece.range.length - walk->inside);
        piece_write(op, &piece, walk->inside, from, part);
        from += part;
        size -= part;
        walk_advance(walk, &piece, part);
    }
}

void rma_on_answer(weft_peer *peer, uint64_t head, struct cursor frame) {
    struct rma *rma = peer->rma;
    uint64_t id = cursor_get(&frame, 8);
    struct refused own = {(uint16_t)(head >> 16), cursor_get(&frame, 8)};
    struct refused stray = {(uint16_t)(head >> 32), cursor_get(&frame, 8)};
    bool last = (head >> 8) & RMA_LAST;
    if (frame.bad || !rma || !rma->unanswered || own.why >= REFUSALS || stray.why >= REFUSALS) {
        peer_break(peer, "an answer is cut short, or to no request");
        return;
    }
    rma->unanswered -= last;
    rma->superseded -= last && rma->superseded;
    rma->takeback.heard = true;
    rma->takeback.away = false;
    if (!rma->unanswered && !rma->unconfirmed) {
        rma->takeback.writes_confirmed = rma->takeback.writes;
        rma->takeback.follows_sends = false;
        if (list_empty(&peer->queues[QUEUE_REQUESTS]))
            takeback_stop(rma); /* sooner than its poller would, which the op would wait for */
    }
    if (stray.why && !rma->unreported.why)
        rma->unreported = stray;
    struct op *op = op_find(peer, id);
    if (!op || op->class->withdraw != access_withdraw)
        return;
    if (own.why) {
        access_refuse(op, own);
        return;
    }
    struct access *access = access_of(op);
    request_body(op, 0, frame.at, frame.left);
    if (peer->status != WEFT_OK || !last)
        return;
    access->unanswered--;
    if (access->unanswered || !access->awaiting)
        return;
    if (access->bytes_due)
        peer_break(peer, "it answered with fewer bytes than were asked for");
    else
        access_succeed(op);
}

/* The life of an access: its wait for a route and for fences, direct copies, and its end. */
#include <inttypes.h>
#include <stdio.h>

#include "core/stream_order.h"
#include "core/tracer.h"
#include "proto/msg/send.h"
#include "proto/rma/state.h"

/* ---- Ends ---- */

/* A fence that this op has not passed holds for whatever comes next. */
static void leave_queue(struct op *op) {
    struct access *access = access_of(op);
    struct list *next = op->node.next;
    if (access->fenced && next != &op->node && next != &op->peer->queues[QUEUE_ACCESSES])
        access_of(op_of(next))->fenced = true;
    else if (access->fenced)
        op->peer->rma->fence = true;
    access->fenced = false;
    list_remove(&op->node);
}

static struct trials *trials_of(struct op *op) {
    struct rma *rma = op->peer->rma;
    return access_of(op)->kind == ACCESS_PUT ? rma->put_trials : rma->get_trials;
}

static void release_access(struct op *op) {
    struct rma *rma = op->peer->rma;
    if (UNLIKELY(rma && rma->timed.op == op))
        rma->timed.op = NULL;
    if (UNLIKELY(access_of(op)->on_nic))
        nic_access_stop(op);
    leave_queue(op);
    if (access_of(op)->batch)
        batch_release(access_of(op));
}

void refusal_explain(const weft_peer *peer, const char *what, struct refused refused, char *text,
                     size_t size) {
    static const char *const reasons[REFUSALS] = {
        [REFUSED_KEY] = "it has no region with that key; was the region closed?",
        [REFUSED_BOUNDS] = "it does not lie inside the region; offsets count from its start",
        [REFUSED_READ] = "the region has WEFT_DENY_READ",
        [REFUSED_WRITE] = "the region has WEFT_DENY_WRITE",
        [REFUSED_ALIGNMENT] = "its address is not aligned to the size of an element",
        [REFUSED_COMPUTE] = "the region has WEFT_NIC_ATOMICS, and the atomic does not",
        [REFUSED_DEVICE] = "its device could not copy that memory"};
    /* Half of a key is enough to tell which, and too little to use it. */
    (void)snprintf(text, size, "%s refused %s with the key %s%" PRIx32 ": %s", peer->name, what,
                   refused.key >> 32 ? "..." : "0x", (uint32_t)refused.key, reasons[refused.why]);
}

void access_refuse(struct op *op, struct refused refused) {
    static const char *const names[] = {"a put", "a get", "an atomic", "an earlier access"};
    const struct access *access = access_of(op);
    char what[96];
    char text[sizeof op->error_string];
    if (access->batch || access->kind == ACCESS_FLUSH)
        (void)snprintf(what, sizeof what, "%s%s", names[access->kind],
                       access->batch ? " of a batch" : "");
    else
        (void)snprintf(what, sizeof what, "%s of %" PRIu64 " bytes at offset %" PRIu64,
                       names[access->kind], op->span.length, access->offset);
    refusal_explain(op->peer, what, refused, text, sizeof text);
    release_access(op);
    op_fail(op, WEFT_ERR_DENIED, "%s", text);
}

void access_withdraw(struct op *op, weft_status status) {
    static const char *const names[] = {"the put to", "the get from", "the atomic on",
                                        "the flush of", "the mapping of memory of"};
    if (access_of(op)->kind == ACCESS_FLUSH && status == op->peer->status && op->peer->rma)
        list_remove(&op->peer->rma->unflushed); /* this reports its end, once for all flushes */
    release_access(op);
    if (status == WEFT_ERR_NO_MEMORY && op->peer->status >= WEFT_OK)
        op_fail(op, status, "out of memory for %s %s", names[access_of(op)->kind], op->peer->name);
    else
        op_fail_early(op, status, names[access_of(op)->kind], op->peer);
}

void access_succeed(struct op *op) {
    struct access *access = access_of(op);
    struct rma *rma = op->peer->rma;
    if (access->kind == ACCESS_FLUSH && rma->unreported.why) {
        struct refused refused = rma->unreported;
        rma->unreported.why = ALLOWED;
        access_refuse(op, refused);
        return;
    }
    if (UNLIKELY(access->probes))
        mapping_note_reopened(rma, access->key);
    if (UNLIKELY(rma->timed.op == op))
        xfer_access_trial_record(op->peer, trials_of(op), rma->timed.size, &rma->timed.trial);
    if (access->delivered)
        fence_full();
    release_access(op);
    weft_status status = span_end(&op->span, true);
    if (UNLIKELY(status != WEFT_OK))
        op_fail(op, status, "%s", weft_last_error());
    else if (access->has_notice)
        send_notice(op, access->notice.id, access->notice.bytes, (uint32_t)access->notice.length);
    else if (access->requested && !access->now && !(op->bits & OP_NUMBERED))
        op_finish_sent(op); /* no answer has shown that its frames have left */
    else
        op_finish(op);
}

/* ---- Leaving QUEUE_ACCESSES ---- */

/* Frames keep their order, so among them a fence only has to wait for gets. A direct access would
 * overtake them all, and so would a NIC's. Those of a NIC keep no order at all. */
static bool pass_fence(struct rma *rma, struct access *access, bool direct) {
    if (LIKELY(!access->fenced && !rma->behind))
        return true;
    if (access->fenced && rma->on_nic)
        return false;
    if (rma_settled(rma)) {
        rma->reading = rma->behind = false;
    } else if (direct || (access->fenced && rma->reading)) {
        request_answer(rma);
        return false;
    } else {
        rma->behind = true;
    }
    access->fenced = false;
    return true;
}

bool access_go_by_frames(struct op *op) {
    struct access *access = access_of(op);
    weft_peer *peer = op->peer;
    struct list *queue = &peer->queues[QUEUE_REQUESTS];
    if (access->now && !(list_empty(queue) && request_is_immediate(op)))
        return false;
    if (rma_settled(peer->rma))
        peer->rma->reading = false;
    peer->rma->reading |= access->kind == ACCESS_GET;
    if (!access->internal)
        rma_mark_unflushed(peer->rma);
    leave_queue(op);
    peer->accesses++;
    access->requested = true;
    access->in = access->out; /* the pieces before have been copied */
    if (list_empty(queue) && request_push(op))
        return true;
    if (!access->now)
        peer_enqueue(peer, queue, op);
    return !access->now;
}

/* Only a flush would tell that a put was refused. So that puts to a region which we saw closed do
 * not go on succeeding, they wait for their answers. */
static void probe_if_closed(struct access *access, const struct rma *rma, uint64_t key) {
    if (LIKELY(access->now || !mapping_was_closed(rma, key)))
        return;
    access->delivered = access->probes = true;
    if (access->batch)
        access->key = key;
}

static bool go_by_nic(struct op *op) {
    if (!pass_fence(op->peer->rma, access_of(op), true))
        return false;
    if (!access_of(op)->internal)
        rma_mark_unflushed(op->peer->rma);
    leave_queue(op);
    nic_access_start(op);
    return true;
}

static enum refusal carry_out(struct op *op, const struct piece *piece,
                              const struct extent *extent) {
    const struct access *access = access_of(op);
    uint64_t offset = piece->range.offset;
    uint64_t length = piece->range.length;
    enum refusal why =
        access->kind == ACCESS_ATOMIC
            ? update_check(&access->update, extent, offset, length)
            : extent_check(extent, offset, length, access->kind == ACCESS_PUT ? TO_WRITE : TO_READ);
    if (UNLIKELY(why))
        return why;
    if (access->kind == ACCESS_PUT)
        piece_read(op, piece, 0, extent_at(extent, offset), length);
    else if (access->kind == ACCESS_GET)
        piece_write(op, piece, 0, extent_at(extent, offset), length);
    else
        update_apply(&access->update, extent_at(extent, offset), length);
    return ALLOWED;
}

/* For a large access to a target that polls. WEFT_OK if CMA is the faster path, or is to be timed;
 * WEFT_AGAIN while another is being timed. */
static weft_status choose_cma(struct op *op, const struct piece *piece) {
    struct access *access = access_of(op);
    struct rma *rma = op->peer->rma;
    if (access_path(op, piece, XFER_CMA) != XFER_CMA || !cma_lists(rma, piece->range.key))
        return WEFT_ERR_UNSUPPORTED;
    if (rma->timed.op && rma->timed.op != op)
        return WEFT_AGAIN;
    if (!rma->timed.op) {
        bool alone = rma_settled(rma) && !rma->superseded && !access->out.piece;
        if (__builtin_mul_overflow(piece->range.length, access->pieces, &rma->timed.size))
            rma->timed.size = UINT64_MAX;
        rma->timed.trial = xfer_access_trial_begin(op->peer, trials_of(op), rma->timed.size, alone);
        rma->timed.op = rma->timed.trial.start ? op : NULL;
        access->delivered |= rma->timed.op && access->kind == ACCESS_PUT;
    }
    return rma->timed.trial.path == PATH_DIRECT ? WEFT_OK : WEFT_ERR_UNSUPPORTED;
}

/* WEFT_OK if it has copied some pieces by CMA, WEFT_AGAIN if it has to wait, and otherwise the
 * piece goes by frames. Behind a fence and frames that are under way, it is frames that keep the
 * order without a wait. The first access of any kind fetches the table, while the target can give
 * it. */
static NOINLINE weft_status try_cma(struct op *op, const struct piece *piece) {
    struct access *access = access_of(op);
    struct rma *rma = op->peer->rma;
    weft_status status = cma_get_table(rma);
    if (status != WEFT_OK)
        return access->now ? WEFT_ERR_UNSUPPORTED : status;
    if (access->kind == ACCESS_ATOMIC || !xfer_cma_allowed(op->peer, &op->span) ||
        (access->now && !request_is_immediate(op)) ||
        ((access->fenced || rma->behind) && !rma_settled(rma)))
        return WEFT_ERR_UNSUPPORTED;
    if (!takeback_target_is_away(rma) && (status = choose_cma(op, piece)) != WEFT_OK)
        return status;
    if (!pass_fence(rma, access, true) || rma_peer_is_ending(rma))
        return WEFT_AGAIN;
    return cma_copy_pieces(op, &access->out) ? WEFT_OK : WEFT_ERR_UNSUPPORTED;
}

static bool cma_is_worth_a_try(const struct rma *rma, const struct piece *piece) {
    return rma->directory && rma->cma.state != CMA_REFUSED &&
           (piece->range.length >= XFER_CMA_PIECE_MIN || rma->takeback.away ||
            rma->cma.state != CMA_READY);
}

/* Pieces are copied for as long as they can be reached. From the first that cannot, the rest go by
 * frames, which reach any region. */
static bool admit_pieces(struct op *op) {
    struct access *access = access_of(op);
    struct rma *rma = op->peer->rma;
    struct mapping *mapping = NULL;
    while (access->out.piece < access->pieces) {
        struct piece piece = access_piece(op, &access->out);
        uint64_t key = piece.range.key;
        if (!mapping || mapping->key != key) {
            enum route route = mapping_route(rma, key, &mapping);
            if (UNLIKELY(link_has(op->peer->link, LINK_RDMA)) && nic_access_suits(op, &piece))
                return go_by_nic(op);
            if (route == ROUTE_FRAMES && UNLIKELY(cma_is_worth_a_try(rma, &piece))) {
                weft_status status = try_cma(op, &piece);
                if (status == WEFT_AGAIN)
                    return false;
                if (status == WEFT_OK)
                    continue;
            }
            if (route == ROUTE_UNKNOWN || !pass_fence(rma, access, route != ROUTE_FRAMES))
                return false;
            if (route == ROUTE_FRAMES) {
                probe_if_closed(access, rma, key);
                return access_go_by_frames(op);
            }
            if (rma_peer_is_ending(rma)) /* the route may have brought the directory */
                return false;
            if (mapping && access->kind != ACCESS_GET)
                rma_mark_written(rma);
            if (UNLIKELY(mapping ? mapping_on_device(mapping)
                                 : device_suspected() && rma_own_on_device(rma, &piece.range))) {
                if (!rma_copy_between_devices(op, key, mapping))
                    return access_go_by_frames(op);
                mapping = NULL;
                continue;
            }
            if (mapping && access->batch && !op->span.layout)
                piece = batch_stream(access, mapping, piece);
        }
        struct hazard *hazard = &rma->per_worker->hazard;
        enum refusal why =
            carry_out(op, &piece, mapping ? &mapping->extent : hazard_extent(hazard, key));
        if (!mapping) {
            hazard_leave(hazard);
        } else if (mapping_closed_meanwhile(mapping)) {
            why = access->kind == ACCESS_PUT ? why : REFUSED_KEY;
            mapping = NULL;
        }
        if (UNLIKELY(why)) {
            access_refuse(op, (struct refused){why, key});
            return true;
        }
        access->out.piece++;
    }
    if (!pass_fence(rma, access, true)) /* an empty batch still has its notice */
        return false;
    if (!rma->fence && list_empty(&op->peer->queues[QUEUE_ACCESSES]))
        rma->hot = mapping;
    access_succeed(op);
    return true;
}

/* False if it has to wait. */
static bool admit(struct op *op) {
    struct access *access = access_of(op);
    weft_status status = WEFT_OK;
    if (rma_peer_is_ending(op->peer->rma))
        return false; /* the link's end will fail it, with the cause */
    if (access->kind == ACCESS_FLUSH) {
        if (op->peer->rma->on_nic)
            return false;
        if (!rma_settled(op->peer->rma))
            return access_go_by_frames(op);
    } else if (access->kind == ACCESS_ATOMIC && UNLIKELY(access->by_nic)) {
        status = op->peer->status == WEFT_OK ? nic_atomic_check(op) : WEFT_AGAIN;
        if (status == WEFT_OK || status == WEFT_AGAIN)
            return status == WEFT_OK && go_by_nic(op);
    } else if (access->kind != ACCESS_MAP) {
        return op->peer->status == WEFT_OK && admit_pieces(op);
    } else if (op->peer->status != WEFT_OK || !mapping_give_to_user(op, &status)) {
        return false;
    }
    if (status == WEFT_OK) {
        access_succeed(op);
    } else {
        release_access(op);
        op_fail(op, status, "%s", weft_last_error());
    }
    return true;
}

static bool push(struct op *op) {
    const struct access *access = access_of(op);
    return access->requested ? request_push(op) : access->on_nic ? nic_access_push(op) : admit(op);
}

/* ---- Posting ---- */

struct access *access_begin(weft_op *public, weft_peer *peer, enum access_kind kind) {
    static const struct op_class class = {
        .withdraw = access_withdraw, .push = push, .place = request_place, .body = request_body};
    struct op *op = op_begin(public, peer->worker, &class, OP_INTERNAL);
    struct access *access = access_of(op);
    op->peer = peer;
    span_contiguous(&op->span, NULL, 0);
    access->kind = (uint8_t)kind;
    access->now = access->delivered = access->has_notice = access->awaiting = access->internal =
        false;
    access->fenced = access->requested = access->in_body = access->on_nic = access->probes = false;
    access->pieces = 1;
    access->out = access->in = (struct walk){0};
    access->unanswered = access->bytes_due = 0;
    access->batch = NULL;
    return access;
}

weft_status access_set(struct access *access, const char *call, uint64_t flags,
                       const weft_notice *notice) {
    access->now = flags & WEFT_NOW;
    access->delivered = (flags & WEFT_DELIVERED) || notice;
    if (access->now && access->delivered)
        return error_set(WEFT_ERR_INVALID,
                         "%s: WEFT_NOW cannot wait for WEFT_DELIVERED or for a notice", call);
    if (!notice)
        return WEFT_OK;
    if (notice->length > WEFT_MAX_HEADER)
        return error_set(WEFT_ERR_INVALID, "%s: the notice has %" PRIu64 " bytes, and may have %d",
                         call, notice->length, WEFT_MAX_HEADER);
    if (notice->length && !notice->bytes)
        return error_null(call, "notice's pointer to its bytes");
    access->has_notice = true;
    access->notice = *notice;
    return notice->length ? device_refuse(call, "notice", notice->bytes) : WEFT_OK;
}

/* For WEFT_AFTER_SENDS. Messages are frames too, so they count as a request without an answer. */
static NOINLINE void fence_sends(struct rma *rma) {
    uint64_t sends = 0;
    for (int lane = 0; lane < CHANNELS; lane++)
        sends += rma->peer->out[lane].sent.messages;
    if (sends != rma->sends_followed) {
        rma->sends_followed = sends;
        rma->unconfirmed = rma->takeback.follows_sends = true;
        rma_mark_unflushed(rma);
    }
    rma->fence = true;
    rma->hot = NULL;
}

weft_status access_post(weft_op *public) {
    static const char *const names[] = {"put", "get", "atomic", "flush", "map"};
    struct op *op = (struct op *)public;
    struct access *access = access_of(op);
    weft_peer *peer = op->peer;
    trace_op(op, names[access->kind], peer, 0);
    if (access->kind != ACCESS_FLUSH)
        peer_connect(peer);
    else if (peer->rma)
        list_remove(&peer->rma->written);
    struct rma *rma = peer->status < WEFT_OK ? NULL : rma_of(peer);
    if (UNLIKELY(!rma)) {
        access_withdraw(op, peer->status < WEFT_OK ? peer->status : WEFT_ERR_NO_MEMORY);
        return op_posted(op);
    }
    struct list *queue = &peer->queues[QUEUE_ACCESSES];
    if (UNLIKELY(access->fenced))
        fence_sends(rma);
    access->fenced = rma->fence;
    rma->fence = false;
    if (list_empty(queue) && admit(op))
        return op_posted(op);
    if (access->now) {
        release_access(op);
        (void)span_end(&op->span, false);
        return op_settle(public, WEFT_AGAIN);
    }
    rma->hot = NULL;
    if (!access->internal)
        rma_mark_unflushed(rma);
    peer_enqueue(peer, queue, op);
    return op_posted(op);
}

void rma_serve_peers(weft_worker *worker, bool blocking, bool remote) {
    worker->unserved += remote ? WEIGHT_REMOTE : blocking ? WEIGHT_BLOCKING : WEIGHT_POSTED;
    bool due = worker->unserved >= UNSERVED_MAX;
    if (due)
        worker->unserved = 0;
    if (due && !blocking)
        worker_serve(worker);
    worker_leave(worker);
    if (due && blocking)
        weft_progress(worker);
}

weft_status access_run(weft_op *op, const weft_op *own) {
    weft_peer *peer = ((struct op *)op)->peer;
    struct access *access = access_of((struct op *)op);
    bool blocking = op == own && !access->now;
    weft_worker *worker = peer_enter(peer);
    if (UNLIKELY(!worker)) {
        if (access->batch)
            batch_release(access);
        return op_settle(op, peer_retired_error());
    }
    bool ending = rma_peer_is_ending(peer->rma);
    if (ending) {
        peer_retain(peer);    /* it may be only lent */
        worker_serve(worker); /* so that the access fails in the call, if the news has come */
    }
    peer_set_urgent(peer, blocking);
    weft_status status = op_for_user(op, access_post(op));
    peer_set_urgent(peer, false);
    bool remote = peer->link && !link_has(peer->link, LINK_SHARED_MEMORY);
    if (ending)
        peer_release(peer);
    if (status == WEFT_OK)
        rma_serve_peers(worker, blocking, remote);
    else
        worker_leave(worker);
    return op_await(status, op, own);
}

/* An access that has begun is in no queue yet, so it can wait for its stream as a copy. */
static weft_status start_later(void *args, weft_op *public) {
    struct op *begun = args;
    *access_begin(public, begun->peer, access_of(begun)->kind) = *access_of(begun);
    ((struct op *)public)->span = begun->span;
    return access_post(public);
}

static void drop_later(void *args) {
    if (access_of(args)->batch)
        batch_release(access_of(args));
}

weft_status access_run_on(void *stream, weft_op *op, const weft_op *own) {
    static const struct ordered_verb verb = {start_later, drop_later};
    struct op begun;
    memcpy(&begun, op, sizeof begun);
    return ordered_post(begun.worker, begun.peer, stream, &verb, &begun, sizeof begun,
                        op == own ? NULL : op);
}

/* ---- Put and get ---- */

static NOINLINE weft_status transfer(const char *call, weft_peer *peer, enum access_kind kind,
                                     const weft_rma_args *args, weft_op *op) {
    const uint64_t flags = WEFT_NOW | WEFT_DELIVERED | WEFT_AFTER_SENDS;
    if (!peer || !args)
        return op_settle(op, error_null(call, peer ? "argument struct" : "peer"));
    weft_rma_args copy;
    weft_status status = WEFT_OK;
    if (UNLIKELY(args->size != sizeof copy || (args->flags & ~flags))) {
        status = args_read(call, &copy, sizeof copy, args, flags);
        args = &copy;
    }
    weft_op own;
    op = op_or(op, &own);
    struct access *access = access_begin(op, peer, kind);
    if (status != WEFT_OK ||
        (status = ordered_check(call, &args->buffer, args->flags)) != WEFT_OK ||
        (status = access_set(access, call, args->flags, args->notice)) != WEFT_OK ||
        (status = span_init(&((struct op *)op)->span, call, &args->buffer,
                            kind == ACCESS_PUT ? SPAN_READ : SPAN_WRITE)) != WEFT_OK)
        return op_settle(op, status);
    access->key = args->key;
    access->offset = args->offset;
    access->fenced = args->flags & WEFT_AFTER_SENDS;
    return args->buffer.stream ? access_run_on(args->buffer.stream, op, &own)
                               : access_run(op, &own);
}

weft_status rma_get(weft_peer *from, void *buffer, uint64_t length, uint64_t key, uint64_t offset,
                    weft_op *op) {
    struct access *access = access_begin(op, from, ACCESS_GET);
    span_contiguous(&((struct op *)op)->span, buffer, length);
    access->key = key;
    access->offset = offset;
    access->internal = true;
    return access_post(op);
}

static NOINLINE weft_status put_slowly(weft_peer *to, const void *buffer, uint64_t length,
                                       uint64_t key, uint64_t offset, weft_op *op) {
    weft_rma_args args = {sizeof args, .buffer = {.base = (void *)buffer, .length = length},
                          .key = key, .offset = offset};
    return transfer("weft_put", to, ACCESS_PUT, &args, op);
}

static NOINLINE weft_status get_slowly(weft_peer *from, void *buffer, uint64_t length, uint64_t key,
                                       uint64_t offset, weft_op *op) {
    weft_rma_args args = {sizeof args, .buffer = {.base = buffer, .length = length}, .key = key,
                          .offset = offset};
    return transfer("weft_get", from, ACCESS_GET, &args, op);
}

/* These are apart from weft_put() and weft_get(), so that a word's way needs no stack. */

static NOINLINE weft_status put_short(void *to, const void *buffer, uint64_t length, weft_op *op) {
    memmove(to, buffer, length);
    return rma_done_at_once(op);
}

/* A put that races with a close brings pages back. Only a long one is worth a second look: the
 * owner discards the others' in time. */
static NOINLINE weft_status put_long(const struct mapping *mapping, const void *buffer,
                                     uint64_t length, uint64_t offset, weft_op *op) {
    move_bytes(mapping_at(mapping, offset), buffer, length);
    (void)mapping_closed_meanwhile(mapping);
    return rma_done_at_once(op);
}

static NOINLINE weft_status get_mapped(weft_peer *from, void *buffer, uint64_t length,
                                       const struct mapping *mapping, uint64_t offset,
                                       weft_op *op) {
    move_bytes(buffer, mapping_at(mapping, offset), length);
    return mapping_closed_meanwhile(mapping)
               ? get_slowly(from, buffer, length, mapping->key, offset, op)
               : rma_done_at_once(op);
}

weft_status weft_put(weft_peer *to, const void *buffer, uint64_t length, uint64_t key,
                     uint64_t offset, weft_op *op) {
    const struct mapping *hot = rma_hot(to, HOT_PUT, key, offset, length, op);
    if (UNLIKELY(!hot || !buffer))
        return put_slowly(to, buffer, length, key, offset, op);
    rma_mark_written(to->rma);
    if (LIKELY(length == 8))
        move_bytes(mapping_at(hot, offset), buffer, 8);
    else if (length == 4)
        move_bytes(mapping_at(hot, offset), buffer, 4);
    else if (length <= COPY_PART)
        return put_short(mapping_at(hot, offset), buffer, length, op);
    else
        return put_long(hot, buffer, length, offset, op);
    return rma_done_at_once(op);
}

weft_status weft_get(weft_peer *from, void *buffer, uint64_t length, uint64_t key, uint64_t offset,
                     weft_op *op) {
    const struct mapping *hot = rma_hot(from, HOT_GET, key, offset, length, op);
    if (LIKELY(hot && buffer)) {
        if (length != 8)
            return get_mapped(from, buffer, length, hot, offset, op);
        move_bytes(buffer, mapping_at(hot, offset), 8);
        if (LIKELY(!mapping_closed(hot)))
            return rma_done_at_once(op);
    }
    return get_slowly(from, buffer, length, key, offset, op);
}

weft_status weft_put_with(weft_peer *to, const weft_rma_args *args, weft_op *op) {
    return transfer(__func__, to, ACCESS_PUT, args, op);
}

weft_status weft_get_with(weft_peer *from, const weft_rma_args *args, weft_op *op) {
    return transfer(__func__, from, ACCESS_GET, args, op);
}

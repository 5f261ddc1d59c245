/* Accesses that a NIC carries out. The origin asks for a region's rkey on each RDMA lane, and uses
 * frames until it has one. Whatever an rkey does not allow goes by frames too, so that only the
 * target refuses. An access lasts until it is complete at the target. */
#include "proto/rma/state.h"

static struct extent extent_of(const struct rdma_remote_region *region) {
    return (struct extent){region->rkey.address, region->length, region->flags, region->first};
}

/* The byte `inside` the range, on those of the ready lanes whose rkey allows the whole access. */
static struct rdma_target find_target(struct op *op, unsigned ready, const struct range *range,
                                      uint64_t inside) {
    uint64_t needs = access_of(op)->kind == ACCESS_PUT ? TO_WRITE : TO_READ;
    struct rdma_target target = {0};
    for (unsigned rest = ready; rest; rest &= rest - 1) {
        unsigned lane = (unsigned)__builtin_ctz(rest);
        struct rdma_remote_region region = rdma_find_region(op->peer->rdma_lanes, lane, range->key);
        struct extent extent = extent_of(&region);
        if (region.access < RDMA_READ_WRITE ||
            extent_check(&extent, range->offset, range->length, needs))
            continue;
        target.lanes |= 1U << lane;
        target.rkeys[lane] = (struct rdma_rkey){
            (uintptr_t)extent_at(&extent, range->offset + inside), region.rkey.key};
    }
    return target;
}

/* ---- Puts and gets ---- */

bool nic_access_suits(struct op *op, const struct piece *piece) {
    const struct access *access = access_of(op);
    if (access_path(op, piece, XFER_NIC) != XFER_NIC)
        return false;
    unsigned ready = xfer_lanes_ready(op->peer);
    if (!ready || find_target(op, ready, &piece->range, 0).lanes)
        return ready;
    /* All of a batch's regions are asked for at once. */
    uint64_t key = piece->range.key;
    bool asking = rdma_awaits_rkey(op->peer->rdma_lanes, (unsigned)__builtin_ctz(ready), key);
    for (struct walk walk = access->out; asking && ++walk.piece < access->pieces;) {
        struct range range = batch_piece(access, &walk).range;
        if (range.key != key)
            (void)find_target(op, ready, &range, 0);
        key = range.key;
    }
    return false;
}

/* WEFT_OK if `out` has moved on, WEFT_AGAIN, or an error if only frames will do. */
static weft_status add_part(struct xfer *xfer, unsigned ready) {
    struct walk *walk = &access_of(xfer->op)->out;
    struct piece piece = access_piece(xfer->op, walk);
    struct xfer_remote remote = {.nic = find_target(xfer->op, ready, &piece.range, walk->inside)};
    uint64_t size = piece.range.length - walk->inside;
    if (!remote.nic.lanes)
        return WEFT_ERR_UNSUPPORTED;
    weft_status status = !size ? WEFT_OK
                               : xfer_add(xfer, piece.local + walk->inside, &remote, &size,
                                          (struct rdma_position){walk->piece, walk->inside});
    if (status == WEFT_OK)
        walk_advance(walk, &piece, size);
    return status;
}

/* ---- Atomics ---- */

weft_status nic_atomic_check(struct op *op) {
    const struct access *access = access_of(op);
    struct rdma_lanes *lanes = xfer_lanes(op->peer);
    weft_status status = lanes ? rdma_atomics_ready(lanes) : WEFT_ERR_UNSUPPORTED;
    if (status == WEFT_AGAIN)
        return status;
    if (status != WEFT_OK)
        return error_set(status, "no NIC with atomics leads to %s; leave out WEFT_NIC_ATOMICS",
                         op->peer->name);
    struct rdma_remote_region region = rdma_find_region(lanes, 0, access->key);
    if (region.access == RDMA_ASKED)
        return WEFT_AGAIN;
    if (region.access != RDMA_ATOMICS && region.access != RDMA_NO_REGION)
        return error_set(WEFT_ERR_UNSUPPORTED,
                         "that region of %s lacks WEFT_NIC_ATOMICS, or its atomics belong to "
                         "another NIC, or it cannot be registered",
                         op->peer->name);
    struct extent extent = extent_of(&region);
    enum refusal why =
        region.access == RDMA_ATOMICS ? extent_check(&extent, access->offset, 8, 0) : REFUSED_KEY;
    if (!why && (uintptr_t)extent_at(&extent, access->offset) % 8)
        why = REFUSED_ALIGNMENT;
    if (!why)
        return rdma_atomics_room(lanes);
    char text[ERROR_MAX];
    refusal_explain(op->peer, "an atomic", (struct refused){why, access->key}, text, sizeof text);
    return error_set(WEFT_ERR_DENIED, "%s", text);
}

/* Right after the check, so that atomics keep their order. */
static void queue_atomic(struct op *op) {
    struct access *access = access_of(op);
    const struct update *update = &access->update;
    struct rdma_lanes *lanes = op->peer->rdma_lanes;
    struct rdma_remote_region region = rdma_find_region(lanes, 0, access->key);
    struct extent extent = extent_of(&region);
    struct rdma_rkey rkey = {(uintptr_t)extent_at(&extent, access->offset), region.rkey.key};
    struct rdma_request request = {
        .copy = &access->requests, .resume = xfer_resume_access, .user = op, .local = update->old};
    uint64_t operand = 0;
    if (update->kind != WEFT_ATOMIC_READ)
        memcpy(&operand, update->operand, 8);
    const void *compare = update->kind == WEFT_ATOMIC_COMPARE_SWAP ? update->compare : NULL;
    access->requests.failed = !rdma_queue_atomic(lanes, &request, rkey, operand, compare);
    access->out.piece++;
}

/* ---- All of them ---- */

void nic_access_stop(struct op *op) {
    struct access *access = access_of(op);
    xfer_abort(op->peer, &access->requests);
    access->on_nic = false;
    op->peer->rma->on_nic--;
    op_unnumber(op);
    list_remove(&op->node);
}

bool nic_access_push(struct op *op) {
    struct access *access = access_of(op);
    struct rdma_copy *requests = &access->requests;
    weft_peer *peer = op->peer;
    if (requests->failed && !requests->pending && access->kind != ACCESS_ATOMIC) {
        access->out =
            (struct walk){.piece = requests->retry.piece, .inside = requests->retry.offset};
        requests->failed = false;
    }
    bool has_more = access->out.piece < access->pieces;
    if (has_more && access->kind == ACCESS_PUT && !rdma_may_write(peer->rdma_lanes))
        return false;
    struct xfer xfer = {.op = op,
                        .path = XFER_NIC,
                        .use = access_use(access),
                        .write = access->kind == ACCESS_PUT,
                        .requests = requests};
    weft_status status = WEFT_OK;
    unsigned ready = has_more ? xfer_lanes_ready(peer) : 0;
    while (status == WEFT_OK && !requests->failed && access->out.piece < access->pieces)
        status = add_part(&xfer, ready);
    (void)xfer_post(&xfer);
    if (status == WEFT_AGAIN)
        return false;
    list_remove(&op->node);
    if (requests->pending)
        return true;
    nic_access_stop(op);
    if (requests->bytes)
        notes_count(&peer->notes, "zero copy", requests->bytes);
    if (requests->failed) {
        op_fail(op, WEFT_ERR_SYSTEM,
                "the NIC's path to %s went down during an atomic, which may have taken effect; was "
                "the region closed?",
                peer->name);
    } else if (status == WEFT_OK) {
        access_succeed(op);
    } else {
        access->out.inside = 0;
        access_go_by_frames(op);
    }
    return true;
}

void nic_access_start(struct op *op) {
    struct access *access = access_of(op);
    struct list *queue = &op->peer->queues[QUEUE_NIC_ACCESSES];
    access->on_nic = true;
    access->requests = (struct rdma_copy){0};
    op->peer->rma->on_nic++;
    if (!op_number(op, op->peer)) {
        access_withdraw(op, WEFT_ERR_NO_MEMORY);
        return;
    }
    if (access->kind == ACCESS_ATOMIC)
        queue_atomic(op);
    if ((access->kind != ACCESS_ATOMIC && !list_empty(queue)) || !nic_access_push(op))
        peer_enqueue(op->peer, queue, op);
}

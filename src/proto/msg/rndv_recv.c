/* Transfers. Any that fails on its path is streamed as frames, and a streamed one whose local
 * sender stays away is read by CMA. */
#include "proto/msg/rndv_recv.h"

#include "base/fence.h"
#include "core/context.h"
#include "core/peer.h"
#include "proto/xfer/xfer.h"

enum {
    CHUNK_MIN = 32 << 10,
    CHUNK_MAX = 512 << 10,
    NO_SLOT = -1,
};
#define STALL_TIME (300 * MICROSECOND)
#define PUSH_FAILED ((uint64_t)1 << 63) /* in a slot's count of chunks pushed */

/* A slot's word. The chunks from `front` up to `back` are free to claim. */
union claims {
    uint64_t word;
    struct {
        uint64_t front : 24, back : 24, serial : 16;
    };
};

enum phase { WAITING, STREAMED, CMA_READING, AWAITING_PUSH, NIC_READING, AWAITING_OFFER };

struct transfer {
    weft_message *message;
    const struct transfer_hooks *hooks;
    uint64_t from, at, size;
    enum phase phase;
    bool unanswered;
    bool speculative; /* it takes the body that follows the envelope */
    bool chose;       /* it had a choice of path, and counts as running */
    uint64_t landed;
    struct xfer_trial trial;
    int slot;
    _Atomic uint64_t
        own_claims; /* in place of a slot, when the sender is not asked to push chunks */
    bool read_failed;
    uint64_t landed_seen;
    struct timer stall_timer;
    struct rdma_copy requests;
    uint64_t asked_at; /* `landed` at the last request for an offer, or UINT64_MAX */
};

_Static_assert(sizeof(struct transfer) <= OP_STATE_SIZE, "a transfer fits its op");

static struct transfer *transfer_of(struct op *op) {
    return (struct transfer *)op->state;
}

static uint64_t chunk_size(uint64_t size) {
    uint64_t half = round_up(size / 2 + size % 2, 4096);
    return max_u64(min_u64(max_u64(half, CHUNK_MIN), CHUNK_MAX), round_up(size >> 23, 4096));
}

static uint64_t chunk_count(uint64_t size) {
    return size / chunk_size(size) + (size % chunk_size(size) != 0);
}

/* Claims the first or the last free chunk of the transfer with that serial number. */
static bool claim(_Atomic uint64_t *word, unsigned serial, bool from_back, uint64_t *chunk) {
    union claims seen = {atomic_load(word)};
    union claims next;
    do {
        if (seen.serial != serial || seen.front >= seen.back)
            return false;
        next = seen;
        *chunk = from_back ? --next.back : next.front++;
    } while (!atomic_compare_exchange_weak(word, &seen.word, next.word));
    return true;
}

static bool copy_chunk(struct op *op, bool write, char *local, uint64_t address, uint64_t size,
                       uint64_t chunk) {
    struct xfer xfer = {.op = op, .path = XFER_CMA, .use = XFER_MESSAGE, .write = write};
    uint64_t offset = chunk * chunk_size(size);
    if (offset >= size)
        return false;
    uint64_t part = min_u64(chunk_size(size), size - offset);
    return xfer_add(&xfer, local + offset, &(struct xfer_remote){.address = address + offset},
                    &part, (struct rdma_position){0}) == WEFT_OK;
}

bool transfer_push_chunk(struct op *send, uint64_t slot_and_serial, uint64_t receive_id,
                         uint64_t to, char *from, uint64_t size) {
    weft_peer *peer = send->peer;
    struct link *link = peer->link;
    struct cma_slot *slot = &link->cma_out->slots[(slot_and_serial >> 16) % CMA_SLOTS];
    uint64_t chunk;
    if (peer->paths.cannot_write || !claim(&slot->claims, (uint16_t)slot_and_serial, true, &chunk))
        return false;
    peer->paths.cannot_write = !copy_chunk(send, true, from, to, size, chunk);
    union claims left = {atomic_load(&slot->claims)};
    /* Pairs with the load in sender_has_finished(). The slot may be reused at once. */
    atomic_fetch_add(&slot->pushed, 1 + (peer->paths.cannot_write ? PUSH_FAILED : 0));
    /* Said after each chunk, since the receiver may take all the others while we are away. */
    peer_control(peer, FRAME_PUSHED, &(struct control){{receive_id}});
    return !peer->paths.cannot_write && left.front < left.back;
}

/* ---- The receiver ---- */

static struct cma_slot *slot_of(struct op *op) {
    return &op->peer->link->cma_in->slots[transfer_of(op)->slot];
}

static _Atomic uint64_t *claims_of(struct op *op) {
    return transfer_of(op)->slot == NO_SLOT ? &transfer_of(op)->own_claims : &slot_of(op)->claims;
}

static bool claim_front(struct op *op, uint64_t *chunk) {
    union claims claims = {atomic_load(claims_of(op))};
    return claim(claims_of(op), claims.serial, false, chunk);
}

static void close_claims(struct op *op) {
    for (uint64_t chunk; claim_front(op, &chunk);)
        continue;
}

/* With no chunk left to claim: whether the sender has finished all that it took. */
static bool sender_has_finished(struct op *op) {
    if (transfer_of(op)->slot == NO_SLOT)
        return true;
    union claims claims = {atomic_load(claims_of(op))};
    uint64_t pushed = atomic_load(&slot_of(op)->pushed) & ~PUSH_FAILED;
    return pushed >= chunk_count(transfer_of(op)->size) - claims.back;
}

static void free_slot(struct op *op) {
    struct transfer *transfer = transfer_of(op);
    if (transfer->slot != NO_SLOT)
        op->peer->paths.slots_taken &= ~(1U << transfer->slot);
    transfer->slot = NO_SLOT;
}

static void count_transfer(struct op *op) {
    const struct transfer *transfer = transfer_of(op);
    weft_peer *peer = op->peer;
    const char *streamed =
        link_has(peer->link, LINK_SHARED_MEMORY) ? "pipelined copies" : "streamed bodies";
    notes_count(&peer->notes, transfer->phase == STREAMED ? streamed : "direct copies",
                transfer->size);
    if (peer->paths.cannot_read)
        notes_fall_back(&peer->notes, "direct copies", "a read of its memory failed");
}

static void unpark(weft_peer *peer) {
    if (list_empty(&peer->paths.parked) || peer->paths.running)
        return;
    list_move_all(&peer->paths.parked, &peer->queues[QUEUE_FETCHES]);
    list_move_all(&peer->queues[QUEUE_FETCHES], &peer->paths.parked);
    peer_mark_busy(peer);
}

/* Ends the transfer's claim on the op, and calls a hook. */
static void conclude(struct op *op, weft_status status) {
    struct transfer *transfer = transfer_of(op);
    weft_message *message = transfer->message;
    xfer_abort(op->peer, &transfer->requests);
    if (status == WEFT_OK && transfer->trial.start)
        xfer_trial_record(op->peer, transfer->size, &transfer->trial);
    if (transfer->requests.bytes)
        notes_count(&op->peer->notes, "zero copy", transfer->requests.bytes);
    if (status == WEFT_OK && transfer->phase != WAITING && transfer->phase != NIC_READING)
        count_transfer(op);
    op->peer->paths.running -= transfer->chose;
    if (transfer->trial.start)
        op->peer->paths.in_trial = false;
    list_remove(&op->node);
    free_slot(op);
    worker_stop_timer(op->worker, &transfer->stall_timer);
    unpark(op->peer);
    op_unnumber(op);
    message_send_ref(message)->taker = NULL;
    if (status == WEFT_OK)
        transfer->hooks->done(op, message, transfer->size, transfer->unanswered);
    else
        transfer->hooks->stopped(op, message, status);
}

static union remote_body *remote_body_of(struct op *op) {
    return (union remote_body *)message_body(transfer_of(op)->message);
}

/* The best path on which the sender has offered the body. */
static enum xfer_path best_path(struct op *op) {
    struct transfer *transfer = transfer_of(op);
    unsigned offered = (message_send_ref(transfer->message)->address ? XFER_CMA : 0) |
                       (transfer->message->bits & WIRE_SHARED ? XFER_GPU_IPC | XFER_NIC : 0);
    return xfer_choose(op->peer, XFER_MESSAGE, &op->span, transfer->size, 1, offered);
}

/* A receive that may end early must never have a second writer. */
static void ask_to_push(struct op *op, union claims claims) {
    struct transfer *transfer = transfer_of(op);
    struct paths *paths = &op->peer->paths;
    int slot = __builtin_ctz(~paths->slots_taken);
    if (claims.back < 2 || op->timeout_ns || slot >= CMA_SLOTS ||
        op->worker->transports->oversubscribed)
        return;
    transfer->slot = slot;
    paths->slots_taken |= 1U << slot;
    claims.serial = paths->next_serial;
    atomic_store_explicit(&slot_of(op)->pushed, 0, memory_order_relaxed);
    atomic_store_explicit(&slot_of(op)->claims, claims.word, memory_order_release);
    struct control frame = {{message_send_ref(transfer->message)->id, op->id, transfer->from,
                             transfer->size, (uintptr_t)(op->span.base + transfer->at),
                             (uint64_t)slot << 16 | claims.serial}};
    /* Only requests that fit in the link use up a serial number, so a stale one cannot come round.
     */
    paths->next_serial += peer_try_control(op->peer, FRAME_PUSH, &frame);
}

static void start_reading(struct op *op, bool with_push) {
    struct transfer *transfer = transfer_of(op);
    union claims claims = {.back = chunk_count(transfer->size)};
    transfer->phase = CMA_READING;
    transfer->read_failed = false;
    atomic_store_explicit(&transfer->own_claims, claims.word, memory_order_relaxed);
    if (with_push)
        ask_to_push(op, claims);
    if (list_empty(&op->node))
        peer_enqueue(op->peer, &op->peer->queues[QUEUE_FETCHES], op);
}

/* If no streamed byte has come since the last look, the sender is away: CMA takes over. */
static void check_sender(struct timer *timer) {
    struct op *op =
        CONTAINER_OF(CONTAINER_OF(timer, struct transfer, stall_timer), struct op, state);
    struct transfer *transfer = transfer_of(op);
    if (transfer->landed_seen != op->peer->paths.landed) {
        transfer->landed_seen = op->peer->paths.landed;
        worker_start_timer(op->worker, timer, STALL_TIME, check_sender);
    } else if (best_path(op) == XFER_CMA) {
        start_reading(op, false);
    }
}

static void start_streaming(struct op *op, bool may_take_over) {
    struct transfer *transfer = transfer_of(op);
    weft_message *message = transfer->message;
    list_remove(&op->node);
    /* A new id, so that pieces of an earlier request are not taken for this one's. */
    if (transfer->phase != WAITING && !op_number(op, op->peer)) {
        conclude(op, WEFT_ERR_NO_MEMORY);
        return;
    }
    transfer->phase = STREAMED;
    transfer->landed = 0;
    transfer->unanswered =
        transfer->hooks->whole && !may_take_over && !(message->bits & WIRE_ACK_ARRIVAL);
    uint64_t wishes = (transfer->unanswered ? CTS_UNANSWERED : 0) |
                      (transfer->trial.path == PATH_UNCACHED ? CTS_UNCACHED : 0);
    peer_control(op->peer, FRAME_CTS,
                 &(struct control){{message_send_ref(message)->id, op->id, transfer->from,
                                    transfer->size, wishes, transfer->speculative}});
    transfer->landed_seen = op->peer->paths.landed;
    if (may_take_over)
        worker_start_timer(op->worker, &transfer->stall_timer, STALL_TIME, check_sender);
}

/* Whether the sender has withdrawn a message, and we have yet to hear which. */
static bool withdrawal_pending(const weft_peer *peer) {
    return atomic_load(&peer->link->cma_in->generation) != peer->paths.withdrawals;
}

/* Once no chunk is left to claim. */
static void finish_reading(struct op *op) {
    struct transfer *transfer = transfer_of(op);
    list_remove(&op->node);
    transfer->phase = AWAITING_PUSH;
    if (!sender_has_finished(op))
        return;
    bool push_failed =
        transfer->slot != NO_SLOT && (atomic_load(&slot_of(op)->pushed) & PUSH_FAILED);
    free_slot(op);
    /* Pairs with the raise in a send's withdraw(): our copies come before this look. */
    fence_full();
    if (transfer->read_failed || withdrawal_pending(op->peer))
        start_streaming(op, false);
    else if (push_failed)
        start_reading(op, false);
    else
        conclude(op, WEFT_OK);
}

/* One chunk a turn. Returns whether the op has left the queue. */
static bool read_chunk(struct op *op) {
    struct transfer *transfer = transfer_of(op);
    uint64_t chunk;
    /* The buffer may have been freed, and a worker reads its own with no kernel to catch that. */
    if (withdrawal_pending(op->peer))
        return false;
    if (claim_front(op, &chunk)) {
        uint64_t address = message_send_ref(transfer->message)->address + transfer->from;
        if (!copy_chunk(op, false, op->span.base + transfer->at, address, transfer->size, chunk)) {
            /* A withdrawn buffer may be unmapped, which says nothing of the next one. */
            op->peer->paths.cannot_read = !withdrawal_pending(op->peer);
            transfer->read_failed = true;
            close_claims(op);
        }
        union claims left = {atomic_load(claims_of(op))};
        if (left.front < left.back)
            return false;
    }
    finish_reading(op);
    return true;
}

/* Chooses between CMA and the ring. Returns whether the op has left the queue. */
static bool start_local(struct op *op) {
    struct transfer *transfer = transfer_of(op);
    weft_peer *peer = op->peer;
    /* Without a core for each, the sender is mostly away. */
    bool always_cma = op->worker->context->settings.shm_copy == SHM_COPY_DIRECT ||
                      (op->bits & OP_DIRECT) || op->worker->transports->oversubscribed;
    if (!always_cma && !xfer_trial_begin(peer, transfer->size, &transfer->trial)) {
        list_remove(&op->node);
        list_append(&peer->paths.parked, &op->node);
        return true;
    }
    transfer->chose = true;
    peer->paths.running++;
    if (!always_cma && transfer->trial.path != PATH_DIRECT) {
        start_streaming(op, true);
        return true;
    }
    start_reading(op, true);
    return read_chunk(op);
}

/* As read_chunk(), from GPU to GPU. */
static bool read_gpu_chunk(struct op *op) {
    struct transfer *transfer = transfer_of(op);
    if (withdrawal_pending(op->peer))
        return false;
    struct xfer xfer = {.op = op,
                        .path = XFER_GPU_IPC,
                        .use = XFER_MESSAGE,
                        .span_offset = transfer->at + transfer->landed};
    struct xfer_remote remote = {.gpu = &remote_body_of(op)->gpu,
                                 .offset = transfer->from + transfer->landed};
    uint64_t size = transfer->size - transfer->landed;
    weft_status status = xfer_add(&xfer, NULL, &remote, &size, (struct rdma_position){0});
    fence_full();
    transfer->landed += size;
    if (status != WEFT_OK || withdrawal_pending(op->peer))
        start_streaming(op, false);
    else if (transfer->landed == transfer->size)
        conclude(op, WEFT_OK);
    else
        return false;
    return true;
}

/* ---- By a NIC. `landed` counts the bytes for which reads have been queued. ---- */

/* WEFT_OK if all are queued, WEFT_AGAIN, WEFT_ERR_DENIED if the offer does not have the next byte,
 * or another error. */
static weft_status queue_reads(struct op *op) {
    struct transfer *transfer = transfer_of(op);
    const struct rdma_offer *offer = &remote_body_of(op)->nic;
    struct xfer xfer = {
        .op = op, .path = XFER_NIC, .use = XFER_MESSAGE, .requests = &transfer->requests};
    weft_status status = WEFT_OK;
    while (status == WEFT_OK && transfer->landed < transfer->size) {
        uint64_t from = transfer->from + transfer->landed;
        struct xfer_remote remote = {.nic = rdma_offer_target(op->peer->rdma_lanes, offer, from)};
        uint64_t size =
            min_u64(transfer->size - transfer->landed, offer->size - (from - offer->offset));
        status = !remote.nic.lanes
                     ? WEFT_ERR_DENIED
                     : xfer_add(&xfer, op->span.base + transfer->at + transfer->landed, &remote,
                                &size, (struct rdma_position){.offset = transfer->landed});
        if (status == WEFT_OK)
            transfer->landed += size;
    }
    (void)xfer_post(&xfer);
    return status;
}

/* The sender ends its last offer when it hears this, so no later transfer may use that one. */
static void request_offer(struct op *op) {
    struct transfer *transfer = transfer_of(op);
    remote_body_of(op)->nic = (struct rdma_offer){0};
    transfer->phase = AWAITING_OFFER;
    transfer->asked_at = transfer->landed;
    peer_control(
        op->peer, FRAME_OFFER_REQUEST,
        &(struct control){{message_send_ref(transfer->message)->id, op->id,
                           transfer->from + transfer->landed, transfer->size - transfer->landed}});
}

/* Returns whether the op has no need of the queue. It is pushed again when its reads have ended. */
static bool read_by_nic(struct op *op) {
    struct transfer *transfer = transfer_of(op);
    struct rdma_copy *requests = &transfer->requests;
    if (requests->failed && !requests->pending) {
        transfer->landed = requests->retry.offset;
        requests->failed = false;
    }
    weft_status status = requests->failed ? WEFT_OK : queue_reads(op);
    if (status == WEFT_AGAIN)
        return false;
    list_remove(&op->node);
    if (requests->pending)
        return true;
    /* An offer that has brought the transfer no further is the last to be asked for. */
    if (status == WEFT_OK)
        conclude(op, WEFT_OK);
    else if (status == WEFT_ERR_DENIED && transfer->landed != transfer->asked_at &&
             xfer_lanes_ready(op->peer))
        request_offer(op);
    else
        start_streaming(op, false);
    return true;
}

/* ---- The op ---- */

static bool push(struct op *op) {
    struct transfer *transfer = transfer_of(op);
    if (transfer->phase == NIC_READING)
        return read_by_nic(op);
    if (transfer->phase == CMA_READING)
        return read_chunk(op);
    enum xfer_path path = best_path(op);
    if (path == XFER_GPU_IPC)
        return read_gpu_chunk(op);
    if (path == XFER_CMA && op->worker->context->settings.shm_copy != SHM_COPY_PIPELINE)
        return start_local(op);
    if (path == XFER_NIC && xfer_lanes_ready(op->peer)) {
        transfer->phase = NIC_READING;
        transfer->asked_at = UINT64_MAX;
        stage_settle(&op->span);
        return read_by_nic(op);
    }
    start_streaming(op, false);
    return true;
}

static void *place(struct op *op, uint64_t offset, size_t size) {
    struct transfer *transfer = transfer_of(op);
    bool fits = transfer->phase == STREAMED && offset == transfer->landed &&
                size <= transfer->size - offset;
    return fits ? span_place(&op->span, transfer->at + offset, size) : NULL;
}

static void body(struct op *op, uint64_t offset, const void *bytes, size_t size) {
    struct transfer *transfer = transfer_of(op);
    if (transfer->phase != STREAMED)
        return;
    if (offset != transfer->landed || size > transfer->size - offset) {
        peer_break(op->peer, "it sent a piece that was not asked for");
        return;
    }
    span_unpack(&op->span, transfer->at + offset, bytes, size);
    op->peer->paths.landed += size;
    transfer->landed += size;
    if (transfer->landed == transfer->size)
        conclude(op, WEFT_OK);
}

static void withdraw(struct op *op, weft_status status) {
    if (status == WEFT_ERR_CANCELLED && !op->timeout_ns) {
        op->bits |= OP_CANCELLED;
        return;
    }
    /* Only the end of the peer comes here while the sender pushes, and its chunk must land first.
     */
    if (transfer_of(op)->slot != NO_SLOT) {
        struct link *link = op->peer->link;
        close_claims(op);
        while (!sender_has_finished(op) && !link->ops->revoke(link))
            continue;
    }
    conclude(op, status);
}

static const struct op_class transfer_class = {withdraw, push, place, body};

void transfer_start(struct op *op, weft_message *message, uint64_t from, uint64_t at, uint64_t size,
                    const struct transfer_hooks *hooks) {
    weft_peer *peer = message->source;
    op->class = &transfer_class;
    op->peer = peer;
    *transfer_of(op) = (struct transfer){
        .message = message, .hooks = hooks, .from = from, .at = at, .size = size, .slot = NO_SLOT};
    message_send_ref(message)->taker = op;
    message_send_ref(message)->prefetching = 0;
    if (message_send_ref(message)->address == OFFER_SPECULATIVE) {
        transfer_of(op)->speculative = size == message->length;
        message_send_ref(message)->address = OFFER_NONE;
    }
    if (peer->status != WEFT_OK)
        conclude(op, peer->status);
    else if (!message_send_ref(message)->id)
        conclude(op, WEFT_ERR_CANCELLED);
    else if (!size)
        conclude(op, WEFT_OK);
    else if (!op_number(op, peer))
        conclude(op, WEFT_ERR_NO_MEMORY);
    else if ((best_path(op) & (XFER_CMA | XFER_GPU_IPC)) || !push(op))
        peer_enqueue(peer, &peer->queues[QUEUE_FETCHES], op); /* no long copy runs inside a poll */
}

struct op *transfer_of_speculative(weft_peer *peer, uint64_t send_id) {
    weft_message *message = map_get(&peer->send_refs, send_id);
    if (!message)
        return NULL;
    struct send_ref *send_ref = message_send_ref(message);
    if (send_ref->address == OFFER_SPECULATIVE)
        send_ref->address = OFFER_NONE; /* a receive that comes later has missed the start */
    return send_ref->taker && transfer_of(send_ref->taker)->speculative ? send_ref->taker : NULL;
}

void transfer_abort(struct op *op) {
    /* The sender wrote all that it had claimed before it withdrew. */
    if (transfer_of(op)->slot != NO_SLOT)
        close_claims(op);
    conclude(op, WEFT_ERR_CANCELLED);
}

void transfer_fail(struct op *op, weft_message *message, weft_status status) {
    if (status == WEFT_ERR_CANCELLED && !message_send_ref(message)->id)
        op_fail(op, status, "%s withdrew the message before it had arrived", message->source->name);
    else if (status == WEFT_ERR_NO_MEMORY)
        op_fail(op, status, "out of memory for a receive from %s", message->source->name);
    else
        op_fail_early(op, status, "the receive from", message->source);
}

void transfer_on_pushed(weft_peer *peer, const struct control *frame) {
    struct op *op = op_find(peer, frame->words[0]);
    if (op && op->class == &transfer_class && transfer_of(op)->phase == AWAITING_PUSH)
        finish_reading(op);
}

void transfer_on_offer(weft_peer *peer, uint64_t head, struct cursor frame) {
    (void)head;
    struct op *op = op_find(peer, cursor_get(&frame, 8));
    struct rdma_offer offer;
    cursor_read(&frame, &offer, sizeof offer);
    if (frame.bad) {
        peer_break(peer, "an offer is cut short");
    } else if (op && op->class == &transfer_class && transfer_of(op)->phase == AWAITING_OFFER) {
        remote_body_of(op)->nic = offer;
        transfer_of(op)->phase = NIC_READING;
        if (!read_by_nic(op))
            peer_enqueue(peer, &peer->queues[QUEUE_FETCHES], op);
    }
}

/* Transfers. Each falls back on the other path: a direct one that is refused is streamed, and a
 * streamed one whose sender stays away is read directly. */
#include "proto/xfer/rndv_recv.h"

#include <stdio.h>

#include "base/fence.h"
#include "core/context.h"
#include "core/peer.h"
#include "proto/xfer/nic_write.h"

enum {
    CHUNK_MIN = 32 << 10,
    CHUNK_MAX = 512 << 10,
    PULL_MAX = 256 << 20,
    TRIAL_PERIOD = 2048, /* transfers from one trial to the next, since cores move about */
    NO_CELL = -1,
};
#define PATIENCE (300 * MICROSECOND)
#define PUSH_FAILED ((uint64_t)1 << 63) /* in a cell's count of chunks pushed */

/* A cell's word. The chunks from `front` up to `back` are free to claim. */
union claims {
    uint64_t word;
    struct {
        uint64_t front : 24, back : 24, ticket : 16;
    };
};

enum phase { WAITING, STREAMED, READING, AWAITING_HELP, GRANTED };

struct transfer {
    weft_message *message;
    const struct transfer_hooks *hooks;
    uint64_t from, at, size;
    enum phase phase;
    bool unanswered;
    bool unasked; /* it takes the body that follows the envelope */
    bool chose;   /* it had a choice of path, and counts as running */
    uint64_t landed;
    uint64_t trial_start; /* 0 outside a trial */
    enum path trial_path;
    int cell;
    _Atomic uint64_t own_claims; /* in place of a cell, when the sender is not asked to help */
    bool read_failed;
    uint64_t landed_seen;
    struct timer patience;
    struct grants grants;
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

/* Claims the first or the last free chunk of that ticket's transfer. */
static bool claim(_Atomic uint64_t *word, unsigned ticket, bool from_back, uint64_t *chunk) {
    union claims seen = {atomic_load(word)};
    union claims next;
    do {
        if (seen.ticket != ticket || seen.front >= seen.back)
            return false;
        next = seen;
        *chunk = from_back ? --next.back : next.front++;
    } while (!atomic_compare_exchange_weak(word, &seen.word, next.word));
    return true;
}

bool transfer_help(weft_peer *peer, uint64_t ticket, uint64_t receive_id, uint64_t to,
                   const char *from, uint64_t size) {
    struct link *link = peer->link;
    struct cma_slot *cell = &link->cma_out->cells[(ticket >> 16) % CMA_SLOTS];
    uint64_t chunk;
    if (peer->paths.cannot_write || !claim(&cell->claims, (uint16_t)ticket, true, &chunk))
        return false;
    uint64_t offset = chunk * chunk_size(size);
    peer->paths.cannot_write =
        offset >= size || !link->ops->write(link, to + offset, from + offset,
                                            min_u64(chunk_size(size), size - offset));
    union claims left = {atomic_load(&cell->claims)};
    /* Pairs with the load in helper_is_out(). The cell may be reused at once. */
    atomic_fetch_add(&cell->pushed, 1 + (peer->paths.cannot_write ? PUSH_FAILED : 0));
    /* Said after each chunk, since the receiver may take all the others while we are away. */
    peer_control(peer, FRAME_HELPED, &(struct control){{receive_id}});
    peer->worker->work++;
    return !peer->paths.cannot_write && left.front < left.back;
}

/* ---- The receiver ---- */

static struct cma_slot *cell_of(struct op *op) {
    return &op->peer->link->cma_in->cells[transfer_of(op)->cell];
}

static _Atomic uint64_t *claims_of(struct op *op) {
    return transfer_of(op)->cell == NO_CELL ? &transfer_of(op)->own_claims : &cell_of(op)->claims;
}

static bool claim_front(struct op *op, uint64_t *chunk) {
    union claims claims = {atomic_load(claims_of(op))};
    return claim(claims_of(op), claims.ticket, false, chunk);
}

static void close_claims(struct op *op) {
    for (uint64_t chunk; claim_front(op, &chunk);)
        continue;
}

/* With no chunk left to claim: whether the sender has finished all that it took. */
static bool helper_is_out(struct op *op) {
    if (transfer_of(op)->cell == NO_CELL)
        return true;
    union claims claims = {atomic_load(claims_of(op))};
    uint64_t pushed = atomic_load(&cell_of(op)->pushed) & ~PUSH_FAILED;
    return pushed >= chunk_count(transfer_of(op)->size) - claims.back;
}

static void free_cell(struct op *op) {
    struct transfer *transfer = transfer_of(op);
    if (transfer->cell != NO_CELL)
        op->peer->paths.cells_taken &= ~(1U << transfer->cell);
    transfer->cell = NO_CELL;
}

static unsigned size_class(uint64_t size) {
    unsigned index = 0;
    for (uint64_t limit = 128 * KIB; size >= limit && index < SIZE_CLASSES - 1; limit *= 4)
        index++;
    return index;
}

/* Of each path. A link is at its speed only after some laps, which takes more runs of less. */
static unsigned trial_runs(uint64_t size) {
    return (unsigned)max_u64(4, 24 >> size_class(size));
}

static void record_trial(struct op *op) {
    struct transfer *transfer = transfer_of(op);
    struct trials *trials = &op->peer->paths.classes[size_class(transfer->size)];
    uint64_t took = worker_now(op->worker) - transfer->trial_start;
    uint32_t *best = &trials->best[transfer->trial_path];
    *best = (uint32_t)min_u64(*best, took * 64 / (transfer->size / KIB + 1));
    trials->chosen =
        trials->best[PATH_STREAMED] < trials->best[PATH_DIRECT] ? PATH_STREAMED : PATH_DIRECT;
    if (trials->transfers != PATHS * trial_runs(transfer->size))
        return;
    char path[48];
    (void)snprintf(path, sizeof path, "%s copies near %llu KiB",
                   trials->chosen == PATH_DIRECT ? "direct" : "pipelined",
                   (unsigned long long)(transfer->size / KIB));
    notes_use(&op->peer->notes, path, "at first, direct ones reach %.1f GB/s and pipelined %.1f",
              65536.0 / (trials->best[PATH_DIRECT] + 1.0),
              65536.0 / (trials->best[PATH_STREAMED] + 1.0));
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
    if (status == WEFT_OK && transfer->trial_start)
        record_trial(op);
    if (transfer->phase == GRANTED)
        grants_recall(&transfer->grants);
    else if (status == WEFT_OK && transfer->phase != WAITING)
        count_transfer(op);
    op->peer->paths.running -= transfer->chose;
    op->peer->paths.in_trial &= !transfer->trial_start;
    list_remove(&op->node);
    free_cell(op);
    worker_stop_timer(op->worker, &transfer->patience);
    unpark(op->peer);
    op_unnumber(op);
    message_ticket(message)->taker = NULL;
    if (status == WEFT_OK)
        transfer->hooks->done(op, message, transfer->size, transfer->unanswered);
    else
        transfer->hooks->stopped(op, message, status);
}

static bool can_read(struct op *op) {
    return message_ticket(transfer_of(op)->message)->address &&
           link_has(op->peer->link, LINK_CMA) && !op->span.layout && !op->peer->paths.cannot_read;
}

/* A receive that may end early must never have a second writer. */
static void ask_for_help(struct op *op, union claims claims) {
    struct transfer *transfer = transfer_of(op);
    struct paths *paths = &op->peer->paths;
    int cell = __builtin_ctz(~paths->cells_taken);
    if (claims.back < 2 || op->timeout_ns || cell >= CMA_SLOTS ||
        op->worker->transports->oversubscribed)
        return;
    transfer->cell = cell;
    paths->cells_taken |= 1U << cell;
    claims.ticket = paths->next_ticket;
    atomic_store_explicit(&cell_of(op)->pushed, 0, memory_order_relaxed);
    atomic_store_explicit(&cell_of(op)->claims, claims.word, memory_order_release);
    struct control frame = {{message_ticket(transfer->message)->id, op->id, transfer->from,
                             transfer->size, (uintptr_t)(op->span.base + transfer->at),
                             (uint64_t)cell << 16 | claims.ticket}};
    /* Only requests that fit in the link use up a ticket, so a stale one cannot come round. */
    paths->next_ticket += peer_try_control(op->peer, FRAME_HELP, &frame);
}

static void start_reading(struct op *op, bool with_help) {
    struct transfer *transfer = transfer_of(op);
    union claims claims = {.back = chunk_count(transfer->size)};
    transfer->phase = READING;
    transfer->read_failed = false;
    atomic_store_explicit(&transfer->own_claims, claims.word, memory_order_relaxed);
    if (with_help)
        ask_for_help(op, claims);
    if (list_empty(&op->node))
        peer_enqueue(op->peer, &op->peer->queues[QUEUE_FETCHES], op);
}

static void lose_patience(struct timer *timer) {
    struct op *op = CONTAINER_OF(CONTAINER_OF(timer, struct transfer, patience), struct op, state);
    struct transfer *transfer = transfer_of(op);
    if (transfer->landed_seen != op->peer->paths.landed) {
        transfer->landed_seen = op->peer->paths.landed;
        worker_start_timer(op->worker, timer, PATIENCE, lose_patience);
    } else if (can_read(op)) {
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
    peer_control(op->peer, FRAME_CTS,
                 &(struct control){{message_ticket(message)->id, op->id, transfer->from,
                                    transfer->size, transfer->unanswered, transfer->unasked}});
    transfer->landed_seen = op->peer->paths.landed;
    if (may_take_over)
        worker_start_timer(op->worker, &transfer->patience, PATIENCE, lose_patience);
}

/* Whether the sender has withdrawn a message, and we have yet to hear which. */
static bool in_doubt(const weft_peer *peer) {
    return atomic_load(&peer->link->cma_in->generation) != peer->paths.withdrawals;
}

/* Once no chunk is left to claim. */
static void finish_reading(struct op *op) {
    struct transfer *transfer = transfer_of(op);
    list_remove(&op->node);
    transfer->phase = AWAITING_HELP;
    if (!helper_is_out(op))
        return;
    bool push_failed =
        transfer->cell != NO_CELL && (atomic_load(&cell_of(op)->pushed) & PUSH_FAILED);
    free_cell(op);
    /* Pairs with the raise in a send's withdraw(): our copies come before this look. */
    fence_full();
    if (transfer->read_failed || in_doubt(op->peer))
        start_streaming(op, false);
    else if (push_failed)
        start_reading(op, false);
    else
        conclude(op, WEFT_OK);
}

/* One chunk a turn. Returns whether the op has left the queue. */
static bool read_chunk(struct op *op) {
    struct transfer *transfer = transfer_of(op);
    struct link *link = op->peer->link;
    uint64_t chunk;
    /* The buffer may have been freed, and a worker reads its own with no kernel to catch that. */
    if (in_doubt(op->peer))
        return false;
    if (claim_front(op, &chunk)) {
        uint64_t offset = chunk * chunk_size(transfer->size);
        uint64_t address = message_ticket(transfer->message)->address + transfer->from;
        op->worker->work++;
        if (offset >= transfer->size ||
            !link->ops->read(link, op->span.base + transfer->at + offset, address + offset,
                             min_u64(chunk_size(transfer->size), transfer->size - offset))) {
            /* A withdrawn buffer may be unmapped, which says nothing of the next one. */
            op->peer->paths.cannot_read = !in_doubt(op->peer);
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

/* False if it has to wait, because a trial runs alone, or waits for the running ones to end. */
static bool choose_path(struct op *op, enum path *path) {
    struct transfer *transfer = transfer_of(op);
    struct paths *paths = &op->peer->paths;
    int setting = op->worker->context->settings.shm_copy;
    /* Without a core for each, the sender is mostly away. */
    if (setting == SHM_COPY_DIRECT || (op->bits & OP_DIRECT) ||
        op->worker->transports->oversubscribed) {
        *path = PATH_DIRECT;
        return true;
    }
    struct trials *trials = &paths->classes[size_class(transfer->size)];
    unsigned turn = trials->transfers % TRIAL_PERIOD;
    bool trial = turn < PATHS * trial_runs(transfer->size);
    if (paths->in_trial || (trial && paths->running) || !list_empty(&paths->parked))
        return false;
    trials->transfers++;
    *path = trial ? (enum path)(turn / trial_runs(transfer->size)) : trials->chosen;
    if (!turn)
        trials->best[PATH_DIRECT] = trials->best[PATH_STREAMED] = UINT32_MAX;
    if (trial) {
        paths->in_trial = true;
        transfer->trial_path = *path;
        transfer->trial_start = max_u64(worker_now(op->worker), 1);
    }
    return true;
}

static bool can_pull(struct op *op) {
    return (transfer_of(op)->message->bits & WIRE_SHARED) && link_has(op->peer->link, LINK_CMA) &&
           span_device(&op->span);
}

/* As read_chunk(), from device to device. */
static bool pull_chunk(struct op *op) {
    struct transfer *transfer = transfer_of(op);
    uint64_t size = min_u64(transfer->size - transfer->landed, PULL_MAX);
    if (in_doubt(op->peer))
        return false;
    bool done = device_body_pull(op->peer, (struct shared_body *)message_body(transfer->message),
                                 transfer->from + transfer->landed, &op->span,
                                 transfer->at + transfer->landed, size);
    op->worker->work++;
    fence_full();
    if (!done || in_doubt(op->peer))
        start_streaming(op, false);
    else if ((transfer->landed += size) == transfer->size)
        conclude(op, WEFT_OK);
    else
        return false;
    return true;
}

static bool can_grant(struct op *op) {
    struct transfer *transfer = transfer_of(op);
    return link_has(op->peer->link, LINK_RDMA) && transfer->size >= GRANTED_MIN &&
           message_ticket(transfer->message)->address && rdma_suits(&op->span) &&
           rails_ready(op->peer);
}

/* Returns whether the op has no need of the queue. */
static bool grant(struct op *op) {
    struct transfer *transfer = transfer_of(op);
    enum granting state =
        grants_advance(op, &transfer->grants, message_ticket(transfer->message)->id,
                       (uintptr_t)op->span.base + transfer->at - transfer->from);
    if (state == GRANTING_DONE)
        conclude(op, WEFT_OK);
    else if (state == GRANTING_REFUSED)
        start_streaming(op, false);
    else if (state == GRANTING_OUT)
        list_remove(&op->node);
    else if (list_empty(&op->node))
        peer_enqueue(op->peer, &op->peer->queues[QUEUE_FETCHES], op);
    return state != GRANTING_WAITS;
}

static bool push(struct op *op) {
    struct paths *paths = &op->peer->paths;
    if (transfer_of(op)->phase == WAITING && can_grant(op)) {
        transfer_of(op)->phase = GRANTED;
        stage_settle(&op->span);
        grants_start(&transfer_of(op)->grants, transfer_of(op)->from, transfer_of(op)->size);
    }
    if (transfer_of(op)->phase == GRANTED)
        return grant(op);
    if (transfer_of(op)->phase == READING)
        return read_chunk(op);
    if (can_pull(op))
        return pull_chunk(op);
    enum path path = PATH_STREAMED;
    bool choice = can_read(op) && op->worker->context->settings.shm_copy != SHM_COPY_PIPELINE;
    if (choice && !choose_path(op, &path)) {
        list_remove(&op->node);
        list_append(&paths->parked, &op->node);
        return true;
    }
    transfer_of(op)->chose = choice;
    paths->running += choice;
    if (path == PATH_STREAMED) {
        start_streaming(op, choice);
        return true;
    }
    start_reading(op, true);
    return read_chunk(op);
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
    /* Only the end of the peer comes here with a helper, and its chunk must land first. */
    if (transfer_of(op)->cell != NO_CELL) {
        struct link *link = op->peer->link;
        close_claims(op);
        while (!helper_is_out(op) && !link->ops->bar(link))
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
        .message = message, .hooks = hooks, .from = from, .at = at, .size = size, .cell = NO_CELL};
    message_ticket(message)->taker = op;
    message_ticket(message)->prefetching = 0;
    if (message_ticket(message)->address == OFFER_SPECULATIVE) {
        transfer_of(op)->unasked = size == message->length;
        message_ticket(message)->address = OFFER_NONE;
    }
    if (peer->status != WEFT_OK)
        conclude(op, peer->status);
    else if (!message_ticket(message)->id)
        conclude(op, WEFT_ERR_CANCELLED);
    else if (!size)
        conclude(op, WEFT_OK);
    else if (!op_number(op, peer))
        conclude(op, WEFT_ERR_NO_MEMORY);
    else if (can_read(op) || can_pull(op))
        peer_enqueue(peer, &peer->queues[QUEUE_FETCHES], op);
    else
        push(op);
}

struct op *transfer_of_speculative(weft_peer *peer, uint64_t send_id) {
    weft_message *message = map_get(&peer->tickets, send_id);
    if (!message)
        return NULL;
    struct ticket *ticket = message_ticket(message);
    if (ticket->address == OFFER_SPECULATIVE)
        ticket->address = OFFER_NONE; /* a receive that comes later has missed the start */
    return ticket->taker && transfer_of(ticket->taker)->unasked ? ticket->taker : NULL;
}

void transfer_abort(struct op *op) {
    /* The sender wrote all that it had claimed before it withdrew. */
    if (transfer_of(op)->cell != NO_CELL)
        close_claims(op);
    conclude(op, WEFT_ERR_CANCELLED);
}

void transfer_fail(struct op *op, weft_message *message, weft_status status) {
    if (status == WEFT_ERR_CANCELLED && !message_ticket(message)->id)
        op_fail(op, status, "%s withdrew the message before it had arrived", message->source->name);
    else if (status == WEFT_ERR_NO_MEMORY)
        op_fail(op, status, "out of memory for a receive from %s", message->source->name);
    else
        op_fail_early(op, status, "the receive from", message->source);
}

void transfer_on_helped(weft_peer *peer, const struct control *frame) {
    struct op *op = op_find(peer, frame->words[0]);
    if (op && op->class == &transfer_class && transfer_of(op)->phase == AWAITING_HELP)
        finish_reading(op);
}

void transfer_on_written(weft_peer *peer, const struct control *frame) {
    struct op *op = op_find(peer, frame->words[0]);
    if (!op || op->class != &transfer_class || transfer_of(op)->phase != GRANTED)
        return;
    grants_on_written(op, &transfer_of(op)->grants, frame);
    if (peer->status == WEFT_OK)
        grant(op);
}

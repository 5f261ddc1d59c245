/* Accesses that a NIC carries out. The origin asks for a lease on a region, for each rail, and uses
 * frames until it has one. Whatever a lease does not allow goes by frames too, so that only the
 * target refuses. An access lasts until it is complete at the target, and counts as flying. */
#include "core/context.h"
#include "proto/rma/state.h"
#include "proto/xfer/nic_lanes.h"

enum { BATCH_PIECE_MIN = 512 }; /* smaller ones are better packed into frames */

/* In a FRAME_LEASED's first word, after the rail. */
enum terms { TERMS_ASKED, TERMS_NO_REGION, TERMS_FRAMES, TERMS_ACCESS, TERMS_ATOMICS };

struct lease {
    enum terms terms;
    struct loan loan;
};

/* ---- Leases ---- */

void rma_on_lease(weft_peer *peer, const struct control *frame) {
    struct rail *rail = rail_named(peer, frame->words[0]);
    uint64_t key = frame->words[1];
    if (!rail || !rail->connected)
        return;
    struct loan loan = {0};
    weft_status status = pin_lend(&rail->port->pins, key, &loan);
    if (status == WEFT_OK && !map_put(&rail->lent, key, rail))
        status = error_no_memory("a lease");
    if (status != WEFT_OK && status != WEFT_ERR_DENIED)
        notes_fall_back(&peer->notes, "zero copy to regions", "%s", weft_last_error());
    uint64_t terms = status == WEFT_ERR_DENIED ? TERMS_NO_REGION
                     : status != WEFT_OK       ? TERMS_FRAMES
                     : loan.atomics            ? TERMS_ATOMICS
                                               : TERMS_ACCESS;
    peer->worker->needs_wakeup = true; /* a sleeper may have the port to arm */
    peer_control(
        peer, FRAME_LEASED,
        &(struct control){{rail_word(rail) | terms << 24 | loan.extent.denied << 32, key,
                           loan.extent.base, loan.extent.length, loan.extent.first, loan.key}});
}

void leases_recall(struct pins *pins, uint64_t key) {
    LIST_EACH (node, &CONTAINER_OF(pins, struct port, pins)->rails) {
        struct rail *rail = CONTAINER_OF(node, struct rail, in_port);
        if (map_remove(&rail->lent, key))
            peer_control(rail->peer, FRAME_LEASED,
                         &(struct control){{rail_word(rail) | TERMS_ASKED << 24, key}});
    }
}

void rma_on_leased(weft_peer *peer, const struct control *frame) {
    const uint64_t *words = frame->words;
    struct rail *rail = rail_named(peer, words[0]);
    struct lease *lease = rail ? map_get(&rail->leases, words[1]) : NULL;
    enum terms terms = (uint8_t)(words[0] >> 24);
    if (lease && terms == TERMS_ASKED) { /* it is recalled */
        free(map_remove(&rail->leases, words[1]));
        /* A provider that needs polling may never answer work with a stale key. */
        if (rail->port->device->manual && !list_empty(&rail->jobs))
            rail_down(rail);
    } else if (lease) {
        *lease = (struct lease){
            terms, {.extent = {words[2], words[3], words[0] >> 32, words[4]}, .key = words[5]}};
    }
}

void leases_drop(struct rail *rail) {
    for (size_t i = 0; i < rail->leases.capacity; i++)
        free(rail->leases.slots[i].value);
    map_free(&rail->leases);
    map_free(&rail->lent);
}

/* What a rail that is ready knows of a key. It asks if need be. */
static struct lease lease_on(struct rail *rail, uint64_t key) {
    struct lease *lease = map_get(&rail->leases, key);
    if (lease && lease->terms == TERMS_NO_REGION) { /* there may be one by the next time */
        free(map_remove(&rail->leases, key));
        return (struct lease){.terms = TERMS_NO_REGION};
    }
    if (lease)
        return *lease;
    /* Regions that were never lent are not recalled either, so what is known of them piles up. */
    for (size_t i = rail->leases.count % 1024 == 1023 ? rail->leases.capacity : 0; i--;) {
        const struct lease *old = rail->leases.slots[i].value;
        if (old && (old->terms == TERMS_NO_REGION || old->terms == TERMS_FRAMES))
            free(map_remove(&rail->leases, rail->leases.slots[i].key));
    }
    if (!(lease = calloc(1, sizeof *lease)) || !map_put(&rail->leases, key, lease)) {
        free(lease);
        return (struct lease){.terms = TERMS_FRAMES};
    }
    peer_control(rail->peer, FRAME_LEASE, &(struct control){{rail_word(rail), key}});
    return *lease;
}

/* Those of the ready rails on which a lease allows this. */
static unsigned rails_for(struct op *op, unsigned ready, const struct range *range) {
    uint64_t needs = access_of(op)->kind == ACCESS_PUT ? TO_WRITE : TO_READ;
    for (unsigned rest = ready; rest; rest &= rest - 1) {
        struct lease lease = lease_on(&op->peer->rails->each[__builtin_ctz(rest)], range->key);
        if (lease.terms < TERMS_ACCESS ||
            extent_check(&lease.loan.extent, range->offset, range->length, needs))
            ready &= ~(rest & -rest);
    }
    return ready;
}

/* ---- Ends ---- */

void nic_access_land(struct op *op) {
    struct access *access = access_of(op);
    jobs_recall(op->peer, &access->jobs);
    access->flying = false;
    op->peer->rma->flying--;
    op_unnumber(op);
    list_remove(&op->node);
}

static void on_done(struct job *job) {
    struct op *op = job->op;
    struct access *access = access_of(op);
    /* `in` is the first place that has to go again. */
    if (job->failed && (!access->failed || job->notes[0] < access->in.piece ||
                        (job->notes[0] == access->in.piece && job->notes[1] < access->in.inside)))
        access->in = (struct walk){.piece = job->notes[0], .inside = job->notes[1]};
    access->failed |= job->failed;
    if (!job->failed)
        access->bytes_flown += job->work.size;
    if (!access->jobs && list_empty(&op->node) && op->peer->status == WEFT_OK &&
        !nic_access_push(op))
        peer_enqueue(op->peer, &op->peer->queues[QUEUE_JOBS], op);
}

static void queue(struct op *op, struct job *job, const struct loan *loan, uint64_t offset) {
    struct access *access = access_of(op);
    job->op = op;
    job->count = &access->jobs;
    job->done = on_done;
    job->notes[0] = access->out.piece;
    job->notes[1] = access->out.inside;
    job->work.address = (uintptr_t)extent_at(&loan->extent, offset);
    job->work.key = loan->key;
    job_queue(job);
}

/* ---- Puts and gets ---- */

bool nic_access_suits(struct op *op, const struct piece *piece) {
    const struct access *access = access_of(op);
    /* A short put is cheaper as a frame: it ends at once, and a word stays one store. */
    uint64_t least = access->batch                ? BATCH_PIECE_MIN
                     : access->kind == ACCESS_PUT ? LINK_MIN_FRAME
                                                  : 1;
    if (access->kind == ACCESS_ATOMIC || access->now || piece->range.length < least ||
        !rdma_suits(&op->span))
        return false;
    unsigned ready = rails_ready(op->peer);
    if (!ready || rails_for(op, ready, &piece->range))
        return ready;
    /* All of a batch's regions are asked for at once. */
    uint64_t key = piece->range.key;
    const struct lease *first = map_get(&op->peer->rails->each[__builtin_ctz(ready)].leases, key);
    bool asking = first && first->terms == TERMS_ASKED;
    for (struct walk walk = access->out; asking && ++walk.piece < access->pieces;) {
        struct range range = batch_piece(access, &walk).range;
        if (range.key != key)
            rails_for(op, ready, &range);
        key = range.key;
    }
    return false;
}

/* WEFT_OK if it has queued a job or passed a piece, WEFT_AGAIN, or an error if only frames will do.
 */
static weft_status queue_part(struct op *op, unsigned ready) {
    struct access *access = access_of(op);
    struct walk *walk = &access->out;
    struct piece piece = access_piece(op, walk);
    unsigned among = rails_for(op, ready, &piece.range);
    uint64_t size = piece.range.length - walk->inside;
    struct rail *rail = rails_choose(op->peer, among, FLOW_JOBS, &size);
    if (!rail)
        return among ? WEFT_AGAIN : WEFT_ERR_UNSUPPORTED;
    enum nic_verb verb = access->kind == ACCESS_PUT ? NIC_WRITE : NIC_READ;
    char *bytes = piece.local + walk->inside;
    struct pin *pin = NULL;
    if (size && size <= BOUNCE_SIZE && access->batch && !access->bounces)
        access->bounces = !(pin = pin_take_region(&rail->port->pins, bytes, size,
                                                  verb == NIC_READ ? NIC_LOCAL_WRITE : 0));
    bool bounce = size <= BOUNCE_SIZE && !pin && !span_device(&op->span);
    weft_status status = size && bounce ? rail_can_bounce(rail) : WEFT_OK;
    struct job *job =
        size && status == WEFT_OK ? job_new(rail, verb, bytes, size, pin, bounce) : NULL;
    if (status == WEFT_AGAIN)
        return status;
    if (size && !job) {
        notes_fall_back(&op->peer->notes, "zero copy", "%s", weft_last_error());
        return WEFT_ERR_SYSTEM;
    }
    if (job) {
        struct lease lease = lease_on(rail, piece.range.key);
        queue(op, job, &lease.loan, piece.range.offset + walk->inside);
    }
    if ((walk->inside += size) == piece.range.length) {
        walk->piece++;
        walk->inside = 0;
    }
    return WEFT_OK;
}

/* ---- Atomics ---- */

weft_status nic_atomic_check(struct op *op) {
    const struct access *access = access_of(op);
    struct rails *rails = rails_of(op->peer);
    struct rail *rail = rails ? &rails->each[0] : NULL;
    if (rail && rail->port->device->atomics && !rail_want(rail, true) && !rail->broken)
        return WEFT_AGAIN;
    if (!rail || !rail->ready || !rail->port->device->atomics)
        return error_set(WEFT_ERR_UNSUPPORTED,
                         "no NIC with atomics leads to %s; leave out WEFT_NIC_ATOMICS",
                         op->peer->name);
    struct lease lease = lease_on(rail, access->key);
    if (lease.terms == TERMS_ASKED)
        return WEFT_AGAIN;
    if (lease.terms != TERMS_ATOMICS && lease.terms != TERMS_NO_REGION)
        return error_set(WEFT_ERR_UNSUPPORTED,
                         "that region of %s lacks WEFT_NIC_ATOMICS, or its atomics belong to "
                         "another NIC, or it cannot be registered",
                         op->peer->name);
    struct extent *extent = lease.terms == TERMS_ATOMICS ? &lease.loan.extent : NULL;
    enum refusal why = extent_check(extent, access->offset, 8, 0);
    if (!why && (uintptr_t)extent_at(extent, access->offset) % 8)
        why = REFUSED_ALIGNMENT;
    if (!why)
        return rail_can_bounce(rail);
    char text[ERROR_MAX];
    refusal_explain(op->peer, "an atomic", (struct refused){why, access->key}, text, sizeof text);
    return error_set(WEFT_ERR_DENIED, "%s", text);
}

/* Right after the check, so that atomics keep their order. */
static void queue_atomic(struct op *op) {
    struct access *access = access_of(op);
    const struct update *update = &access->update;
    struct rail *rail = &op->peer->rails->each[0];
    bool swaps = update->kind == WEFT_ATOMIC_COMPARE_SWAP;
    struct job *job =
        job_new(rail, swaps ? NIC_COMPARE_SWAP : NIC_FETCH_ADD, update->old, 8, NULL, true);
    if (!(access->failed = !job)) {
        if (update->kind != WEFT_ATOMIC_READ)
            memcpy(&job->work.operand, update->operand, 8);
        if (swaps)
            memcpy(&job->work.compare, update->compare, 8);
        struct lease lease = lease_on(rail, access->key);
        queue(op, job, &lease.loan, access->offset);
    }
    access->out.piece++;
}

/* ---- All of them ---- */

bool nic_access_push(struct op *op) {
    struct access *access = access_of(op);
    weft_peer *peer = op->peer;
    if (access->failed && !access->jobs && access->kind != ACCESS_ATOMIC) {
        access->out = access->in;
        access->failed = false;
    }
    if (UNLIKELY(peer->rails->cuts) && access->kind == ACCESS_PUT &&
        access->out.piece < access->pieces)
        return false;
    weft_status status = WEFT_OK;
    unsigned ready = access->out.piece < access->pieces ? rails_ready(peer) : 0;
    while (status == WEFT_OK && !access->failed && access->out.piece < access->pieces)
        status = queue_part(op, ready);
    rails_post(peer);
    if (status == WEFT_AGAIN)
        return false;
    list_remove(&op->node);
    if (access->jobs)
        return true;
    nic_access_land(op);
    if (access->bytes_flown)
        notes_count(&peer->notes, "zero copy", access->bytes_flown);
    if (access->failed) {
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
    struct list *jobs = &op->peer->queues[QUEUE_JOBS];
    access->flying = true;
    access->failed = access->bounces = false;
    access->jobs = 0;
    access->bytes_flown = 0;
    op->peer->rma->flying++;
    if (!op_number(op, op->peer)) {
        access_withdraw(op, WEFT_ERR_NO_MEMORY);
        return;
    }
    if (access->kind == ACCESS_ATOMIC)
        queue_atomic(op);
    if ((access->kind != ACCESS_ATOMIC && !list_empty(jobs)) || !nic_access_push(op))
        peer_enqueue(op->peer, jobs, op);
}

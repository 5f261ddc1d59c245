/* The state of one-sided access in workers and peers, and what spans it: fences and flushes. */
#include <stdio.h>

#include "core/context.h"
#include "proto/rma/state.h"

static struct rma_worker *rma_worker_of(const weft_worker *worker) {
    struct extension *extension = worker->extensions[EXTENSION_RMA];
    return extension ? CONTAINER_OF(extension, struct rma_worker, extension) : NULL;
}

static unsigned clear_hazard(struct poller *poller) {
    hazard_leave(&CONTAINER_OF(poller, struct rma_worker, clear_hazard)->hazard);
    list_remove(&poller->node);
    return 0;
}

static bool clear_hazard_and_sleep(struct poller *poller) {
    return !clear_hazard(poller);
}

/* Peers are freed after it. */
static void rma_worker_free(struct extension *extension) {
    struct rma_worker *per_worker = CONTAINER_OF(extension, struct rma_worker, extension);
    while (list_pop(&per_worker->unflushed) || list_pop(&per_worker->written))
        continue;
    hazard_stop(&per_worker->hazard);
    free(per_worker);
}

static struct rma_worker *rma_worker_make(weft_worker *worker) {
    struct rma_worker *per_worker = calloc(1, sizeof *per_worker);
    if (!per_worker)
        return NULL;
    per_worker->extension.free = rma_worker_free;
    per_worker->clear_hazard = (struct poller){.poll = clear_hazard, .arm = clear_hazard_and_sleep};
    list_init(&per_worker->clear_hazard.node);
    list_init(&per_worker->unflushed);
    list_init(&per_worker->written);
    hazard_start(&per_worker->hazard, &worker->context->regions);
    worker->extensions[EXTENSION_RMA] = &per_worker->extension;
    return per_worker;
}

struct rma *rma_make(weft_peer *peer) {
    weft_worker *worker = peer->worker;
    struct rma_worker *per_worker =
        rma_worker_of(worker) ? rma_worker_of(worker) : rma_worker_make(worker);
    struct rma *rma = per_worker ? calloc(1, sizeof *rma) : NULL;
    if (!rma)
        return NULL;
    rma->peer = peer;
    rma->per_worker = per_worker;
    list_init(&rma->unflushed);
    list_init(&rma->written);
    list_init(&rma->all_mappings);
    list_init(&rma->views.all);
    list_init(&rma->awaiting);
    takeback_init(&rma->takeback);
    return peer->rma = rma;
}

/* Closing would wait for ever for this very worker's hazard pointer. */
void rma_close_region(weft_worker *worker, weft_region *region) {
    if (rma_worker_of(worker))
        hazard_leave(&rma_worker_of(worker)->hazard);
    weft_region_close(region);
}

static bool needs_flush(const struct rma *rma) {
    return !rma_settled(rma) || rma->on_nic || rma->unreported.why ||
           !list_empty(&rma->peer->queues[QUEUE_ACCESSES]);
}

/* An owner that has died may never have seen what was written to its memory. So that counts as a
 * request without an answer, which the next flush of all reports. */
static void settle_writes(struct rma *rma, bool died) {
    if (died && !list_empty(&rma->written)) {
        rma->unconfirmed = true;
        rma_mark_unflushed(rma);
    }
    list_remove(&rma->written);
}

void rma_tear_down(weft_peer *peer) {
    settle_writes(peer->rma, peer->status == WEFT_ERR_PEER_LOST);
    takeback_stop(peer->rma);
    mappings_drop(peer->rma, false);
    (void)span_end(&peer->rma->put_span, false);
    (void)span_end(&peer->rma->read_span, false);
    if (peer->status == WEFT_ERR_CLOSED) /* the user has given up on it */
        list_remove(&peer->rma->unflushed);
}

void rma_free(weft_peer *peer) {
    struct rma *rma = peer->rma;
    if (!list_empty(&rma->unflushed) && needs_flush(rma) && !rma->per_worker->lost) {
        rma->per_worker->lost = peer->status;
        peer_explain(peer, rma->per_worker->lost_why, sizeof rma->per_worker->lost_why);
    }
    list_remove(&rma->unflushed);
    mappings_drop(rma, true);
    free(rma);
}

/* ---- Fences ---- */

static void fence_peer(struct rma *rma) {
    if (!needs_flush(rma)) {
        list_remove(&rma->unflushed);
        return;
    }
    rma->fence = true;
    rma->hot = NULL;
}

weft_status weft_fence(weft_worker *worker, weft_peer *peer) {
    weft_status status = worker_enter_with(__func__, worker, peer);
    if (status != WEFT_OK)
        return status;
    fence_full();
    if (worker->closed)
        status = worker_closed_error(__func__);
    else if (peer && peer->rma)
        fence_peer(peer->rma);
    else if (!peer && rma_worker_of(worker))
        LIST_EACH (node, &rma_worker_of(worker)->unflushed)
            fence_peer(CONTAINER_OF(node, struct rma, unflushed));
    worker_leave(worker);
    return status;
}

/* ---- Flushes ---- */

static struct access *flush_begin(weft_op *op, weft_peer *peer) {
    struct access *access = access_begin(op, peer, ACCESS_FLUSH);
    access->pieces = 0;
    access->delivered = true;
    return access;
}

/* A flush of all is one flush for each peer that needs it. This lasts until they have all ended. */
struct flushes {
    struct op *whole; /* NULL once it was withdrawn */
    const weft_op *failed;
    size_t count, pending;
    weft_op parts[];
};

static struct flushes **flushes_of(struct op *op) {
    return (struct flushes **)op->state;
}

static void count_down(struct flushes *flushes) {
    if (--flushes->pending)
        return;
    if (flushes->whole && flushes->failed)
        op_fail(flushes->whole, flushes->failed->status, "%s", weft_op_error(flushes->failed));
    else if (flushes->whole)
        op_finish(flushes->whole);
    free(flushes);
}

static void part_ended(weft_op *part) {
    struct flushes *flushes = part->user;
    if (part->status != WEFT_OK && !flushes->failed)
        flushes->failed = part;
    count_down(flushes);
}

static void withdraw_all(struct op *op, weft_status status) {
    struct flushes *flushes = *flushes_of(op);
    const char *why = NULL;
    flushes->whole = NULL;
    for (size_t i = 0; i < flushes->count; i++) {
        const struct op *part = (const struct op *)&flushes->parts[i];
        weft_status ended = part->bits & OP_ENDED ? part->outcome : part->status;
        /* A part that failed has taken news that no later flush would have. */
        if (ended < WEFT_OK) {
            status = ended;
            why = part->error_string;
        }
        op_cancel(&flushes->parts[i]);
    }
    if (why)
        op_fail(op, status, "%s", why);
    else
        op_fail_early(op, status, "the flush of", NULL);
}

static weft_status flush_all(weft_worker *worker, weft_op *public) {
    static const struct op_class class = {.withdraw = withdraw_all};
    struct rma_worker *per_worker = rma_worker_of(worker);
    size_t count = 0;
    fence_full();
    if (worker->closed)
        return op_settle(public, worker_closed_error("weft_flush"));
    if (!per_worker)
        return op_settle(public, WEFT_OK);
    if (per_worker->lost) {
        weft_status status = error_set(per_worker->lost, "%s", per_worker->lost_why);
        per_worker->lost = WEFT_OK;
        return op_settle(public, status);
    }
    LIST_EACH (node, &per_worker->written) {
        struct rma *rma = CONTAINER_OF(node, struct rma, written);
        settle_writes(rma, rma_peer_is_ending(rma) && !*rma->goodbye);
    }
    LIST_EACH (node, &per_worker->unflushed) {
        if (needs_flush(CONTAINER_OF(node, struct rma, unflushed)))
            count++;
        else
            list_remove(node);
    }
    if (!count)
        return op_settle(public, WEFT_OK);
    struct flushes *flushes = calloc(1, sizeof *flushes + count * sizeof(weft_op));
    if (!flushes)
        return op_settle(public, error_no_memory("a flush"));
    struct op *op = op_begin(public, worker, &class, OP_INTERNAL);
    *flushes_of(op) = flushes;
    flushes->whole = op;
    flushes->pending = count + 1;
    LIST_EACH (node, &per_worker->unflushed) {
        weft_op *part = &flushes->parts[flushes->count++];
        part->callback = part_ended;
        part->user = flushes;
        flush_begin(part, CONTAINER_OF(node, struct rma, unflushed)->peer);
        if (access_post(part) != WEFT_PENDING)
            part_ended(part);
    }
    count_down(flushes);
    return op_posted(op);
}

weft_status weft_flush(weft_worker *worker, weft_peer *peer, weft_op *op) {
    weft_status status = worker_enter_with(__func__, worker, peer);
    if (status != WEFT_OK)
        return op_settle(op, status);
    weft_op own;
    op = op_or(op, &own);
    if (peer) {
        worker_leave(worker);
        flush_begin(op, peer);
        return access_run(op, &own);
    }
    status = op_for_user(op, flush_all(worker, op));
    if (status == WEFT_OK)
        rma_serve_peers(worker, op == &own, false);
    else
        worker_leave(worker);
    return op_await(status, op, &own);
}

weft_status weft_notify(weft_peer *to, const weft_notice *notice, weft_op *op) {
    if (!to || !notice)
        return op_settle(op, error_null(__func__, to ? "notice" : "peer"));
    weft_op own;
    op = op_or(op, &own);
    weft_status status = access_set(flush_begin(op, to), __func__, 0, notice);
    return status == WEFT_OK ? access_run(op, &own) : op_settle(op, status);
}

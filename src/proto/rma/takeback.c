/* Accesses that went as frames to a local target which has stopped polling. The origin watches for
 * its silence, and then does their work by CMA: puts from the bytes that still lie in the link,
 * under claims, and gets anew. The target skips those puts, and its late answers find no op. */
#include "proto/rma/state.h"

/* It doubles with each attempt that leaves something to the target. */
#define PATIENCE_MIN (50 * MICROSECOND)
#define PATIENCE_MAX (200 * MILLISECOND)

enum { POLLS_PER_LOOK = 32 }; /* at the clock, which an answer in good time never needs */

/* ---- Writes that lie in the link ---- */

struct write {
    enum frame_type type; /* FRAME_PUT, FRAME_ATOMIC, or FRAME_BODY for any piece of a put's body */
    uint64_t offset;      /* in the body */
    struct cursor rest;   /* what follows the heads */
};

struct writes {
    size_t count;
    struct write list[LINK_UNREAD_MAX];
};

/* A write that the target has read may be spoiled, and be missed. That is harmless, since writes
 * are numbered from the last, and it and all before it are done. */
static void collect(void *user, struct link_item item) {
    struct writes *writes = user;
    struct write write = {FRAME_BODY, item.offset, cursor_over((void *)item.bytes, item.size)};
    uint64_t head = 0;
    if (!item.is_body) {
        head = cursor_get(&write.rest, 8);
        item.id = cursor_get(&write.rest, 8);
        write.type = (uint8_t)head;
        write.offset = write.type == FRAME_BODY ? cursor_get(&write.rest, 8) : 0;
        if (write.type == FRAME_BODY)
            wire_drop_padding(&write.rest, head);
    }
    if (write.type == FRAME_ATOMIC || (write.type == FRAME_BODY && item.id == RMA_BODY) ||
        (write.type == FRAME_PUT && write.rest.left && !((head >> 8) & RMA_BODY_FOLLOWS)))
        writes->list[writes->count++] = write;
}

/* The range of the put that this write is a piece of, or NULL if that is forgotten. */
static const struct range *body_range(const struct takeback *takeback, uint64_t number) {
    for (uint64_t back = 1; back <= min_u64(takeback->body_count, TAKEBACK_BODIES); back++) {
        const struct sent_body *body =
            &takeback->bodies[(takeback->body_count - back) % TAKEBACK_BODIES];
        if (body->first_write <= number)
            return &body->range;
    }
    return NULL;
}

/* Does the ranges of a put's frame from the first that is not done, and counts them in `word`. */
static bool write_ranges(struct rma *rma, uint64_t *word, struct cursor ranges) {
    for (unsigned index = 0; ranges.left; index++) {
        struct range range;
        cursor_read(&ranges, &range, sizeof range);
        const void *bytes = cursor_skip(&ranges, range.length);
        if (index < claim_ranges(*word))
            continue;
        if (!cma_write_claimed(rma, *word, &range, 0, bytes, range.length))
            return false;
        *word += claim_word(0, 1);
    }
    return true;
}

/* False if it is neither done nor ours to do. Its bytes are intact for as long as the claim word
 * names it, and nothing is written without a claim from that word. */
static bool take_write(struct rma *rma, const struct write *write, uint64_t number) {
    _Atomic uint64_t *claim = &rma->peer->link->cma_out->write_claim;
    uint64_t word = *claim;
    if (claim_number(word) != (uint32_t)number)
        return (int32_t)(claim_number(word) - (uint32_t)number) > 0;
    if (write->type == FRAME_ATOMIC || (word & CLAIM_BY_TARGET))
        return false;
    if (write->type == FRAME_PUT && !write_ranges(rma, &word, write->rest))
        return false;
    if (write->type == FRAME_BODY && !claim_ranges(word)) {
        const struct range *range = body_range(&rma->takeback, number);
        if (!range ||
            !cma_write_claimed(rma, word, range, write->offset, write->rest.at, write->rest.left))
            return false;
        word += claim_word(0, 1);
    }
    return atomic_compare_exchange_strong(claim, &word, claim_word(number + 1, 0));
}

/* Only the target's answer can tell of a refusal. */
static bool refusal_is_due(const struct rma *rma) {
    return rma->peer->link->cma_out->last_refused > rma->takeback.writes_confirmed;
}

static bool writes_are_done(const struct rma *rma) {
    return claim_number(rma->peer->link->cma_out->write_claim) == (uint32_t)rma->takeback.writes;
}

/* Returns whether every write that was sent has taken effect. */
static bool take_writes(struct rma *rma) {
    struct link *link = rma->peer->link;
    if (rma->takeback.follows_sends || refusal_is_due(rma))
        return false;
    struct writes *writes = writes_are_done(rma) ? NULL : malloc(sizeof *writes);
    if (writes) {
        writes->count = 0;
        link->ops->each_unread(link, collect, writes);
        uint64_t first = rma->takeback.writes - writes->count;
        for (size_t i = 0; i < writes->count && take_write(rma, &writes->list[i], first + i); i++)
            continue;
        free(writes);
    }
    return writes_are_done(rma) && !refusal_is_due(rma);
}

/* ---- Signs of life ---- */

/* Since the last call. It also shows answers that we drop, since their op has ended. */
static bool has_answered(struct rma *rma) {
    uint64_t before = rma->takeback.answered;
    rma->takeback.answered = rma->peer->link->cma_out->answered;
    return rma->takeback.answered != before;
}

bool takeback_target_is_away(struct rma *rma) {
    if (rma->takeback.away && has_answered(rma))
        rma->takeback.away = false;
    if (!rma->takeback.away)
        return false;
    request_sign_of_life(rma);
    rma->peer->worker->unserved = UNSERVED_MAX; /* a poll costs little beside a system call */
    return true;
}

/* ---- Ops ---- */

static bool copy_rest(struct op *op, struct walk *walk) {
    while (walk->piece < access_of(op)->pieces)
        if (!xfer_cma_allowed(op->peer, &op->span) || !cma_copy_pieces(op, walk))
            return false;
    return true;
}

/* Whether the target will read no more for this get, or for any before it. */
static bool take_read(const struct op *op) {
    _Atomic uint64_t *claim = &op->peer->link->cma_out->read_claim;
    uint64_t word = *claim;
    return !(op->bits & OP_NUMBERED) ||
           (!(word & READ_BY_TARGET) &&
            atomic_compare_exchange_strong(claim, &word, op->id << READ_ID_SHIFT));
}

/* Does what is left of an op that went by frames. Of those before it, `writes_done` is for all
 * writes, `gets_done` for all gets, and `first` says that no op is pending. */
static bool finish_by_cma(struct op *op, bool writes_done, bool gets_done, bool first) {
    struct access *access = access_of(op);
    if (access->kind == ACCESS_GET) {
        struct walk walk = access->in; /* if this fails, the answer goes on from there */
        return gets_done && (writes_done || !op->peer->rma->behind) && copy_rest(op, &walk) &&
               take_read(op);
    }
    if (access->kind == ACCESS_PUT && writes_done) {
        uint64_t piece = access->out.piece;
        fence_full(); /* a fence may lie between it and the last write */
        bool done = copy_rest(op, &access->out);
        access->in_body &= access->out.piece == piece;
        return done;
    }
    return access->kind == ACCESS_FLUSH && writes_done && first;
}

static void succeed(struct op *op) {
    op_unnumber(op);
    access_of(op)->requested = false;
    op->worker->work++;
    access_succeed(op);
}

/* Returns whether nothing is left that needs the target. */
static bool take_back(struct rma *rma) {
    weft_peer *peer = rma->peer;
    struct list *unsent = &peer->queues[QUEUE_REQUESTS];
    if (peer->status != WEFT_OK || rma_peer_is_ending(rma) || cma_get_table(rma) != WEFT_OK)
        return false;
    (void)has_answered(rma);
    rma->takeback.away = true;
    rma->timed.op = NULL;
    bool writes_done = take_writes(rma);
    bool all = writes_done, gets_done = true;
    struct list turn;
    list_init(&turn);
    list_move_all(&turn, &rma->awaiting);
    for (struct list *node; (node = list_pop(&turn));) {
        list_append(&rma->awaiting, node);
        if (peer->status == WEFT_OK && finish_by_cma(op_of(node), writes_done, gets_done, all)) {
            succeed(op_of(node));
        } else {
            all = false;
            gets_done &= access_of(op_of(node))->kind != ACCESS_GET;
        }
    }
    while (peer->status == WEFT_OK && !list_empty(unsent) &&
           finish_by_cma(op_of(unsent->next), writes_done, gets_done, all))
        succeed(op_of(unsent->next));
    if (!all || !list_empty(unsent))
        return false;
    rma->superseded = rma->unanswered;
    rma->unconfirmed = rma->takeback.full = false;
    peer->worker->work++; /* accesses may have waited for this */
    return true;
}

/* ---- Watching ---- */

static struct rma *rma_of_poller(struct poller *poller) {
    return CONTAINER_OF(poller, struct rma, takeback.poller);
}

void takeback_stop(struct rma *rma) {
    list_remove(&rma->takeback.poller.node);
    if (timer_running(&rma->takeback.timer))
        worker_stop_timer(rma->peer->worker, &rma->takeback.timer);
}

/* Whether anything waits for the target. If not, the watch ends. */
static bool keep_watching(struct rma *rma) {
    struct takeback *takeback = &rma->takeback;
    bool waits = rma->unanswered > rma->superseded ||
                 !list_empty(&rma->peer->queues[QUEUE_REQUESTS]) ||
                 (takeback->full && rma->unconfirmed);
    if (!waits || rma->cma.state == CMA_REFUSED) {
        takeback_stop(rma);
        return false;
    }
    if (takeback->heard) {
        takeback->heard = false;
        takeback->polls = 0;
        takeback->silent_since = 0;
        takeback->patience = PATIENCE_MIN;
    }
    return true;
}

static void attempt(struct rma *rma) {
    struct takeback *takeback = &rma->takeback;
    if (!take_back(rma))
        takeback->patience = min_u64(2 * takeback->patience, PATIENCE_MAX);
    takeback->silent_since = 0;
}

/* A target that has only lost its core for a while is not worth a long copy, beside which it still
 * sends what was asked for. So the oldest op adds a few times what its copy would take. */
static uint64_t patience_for_size(struct rma *rma) {
    enum { BYTES_PER_NS = 2 };
    struct list *ops =
        list_empty(&rma->awaiting) ? &rma->peer->queues[QUEUE_REQUESTS] : &rma->awaiting;
    struct op *op = list_empty(ops) ? NULL : op_of(ops->next);
    uint64_t size = op ? max_u64(op->span.length, access_of(op)->bytes_due) : 0;
    return min_u64(size / BYTES_PER_NS, PATIENCE_MAX);
}

static void attempt_if_due(struct rma *rma) {
    struct takeback *takeback = &rma->takeback;
    uint64_t now = worker_now(rma->peer->worker);
    if (takeback->silent_since &&
        now - takeback->silent_since < takeback->patience + patience_for_size(rma))
        return;
    /* The first look leaves the target's cache line alone. */
    if (!takeback->silent_since || has_answered(rma))
        takeback->silent_since = now;
    else
        attempt(rma);
}

static unsigned watch(struct poller *poller) {
    struct rma *rma = rma_of_poller(poller);
    if (keep_watching(rma) && ++rma->takeback.polls % POLLS_PER_LOOK == 0)
        attempt_if_due(rma);
    return 0; /* it has counted any work itself */
}

static void wake(struct timer *timer) {
    (void)timer;
}

/* A short copy costs less than a sleep. What cannot be taken back yet is tried again later, since
 * the target may serve the atomic in its way and then leave again. */
static bool attempt_before_sleep(struct poller *poller) {
    struct rma *rma = rma_of_poller(poller);
    struct takeback *takeback = &rma->takeback;
    weft_worker *worker = rma->peer->worker;
    unsigned before = worker->work;
    if (!keep_watching(rma))
        return true;
    if (patience_for_size(rma) < PATIENCE_MIN)
        attempt(rma);
    else
        attempt_if_due(rma);
    if (keep_watching(rma) && !timer_running(&takeback->timer))
        worker_start_timer(worker, &takeback->timer, max_u64(takeback->patience, MILLISECOND),
                           wake);
    if (worker->work == before)
        return true;
    worker->waiting.activity++;
    return false;
}

void takeback_init(struct takeback *takeback) {
    takeback->poller = (struct poller){.poll = watch, .arm = attempt_before_sleep};
    list_init(&takeback->poller.node);
}

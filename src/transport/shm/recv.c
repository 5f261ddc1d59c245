/* Reading our mailbox, and sleeping on it. Each poll looks at the rings in use and at the queue,
 * whose cells it first sorts by link. A writer fences and looks whether we sleep after each frame,
 * unless its ring is "hot". Then we pay for the fence, before the sleep. */
#include "base/fence.h"
#include "transport/shm/link.h"

#define SECOND_LOOK_AFTER MILLISECOND

enum {
    FRAMES_PER_POLL = 64,
    FRAMES_OF_BACKLOG = 3,
    PREFETCHED_MAX = 2048,
    HITS_TO_HEAT = 4, /* with no sleep between, so that an event loop pays for no fences */
};

static COLD void broken(struct shm_link *shm, const char *why) {
    shm->ended = true;
    shm->poll_set->transports.sink->ended(&shm->link, WEFT_ERR_PEER_LOST, why);
}

/* Otherwise the later lines would be fetched only after the sink has read the frame's head. */
static void prefetch(const char *bytes, uint32_t size) {
    for (uint32_t at = 0; at < size && at < PREFETCHED_MAX; at += 64)
        __builtin_prefetch(bytes + at);
}

/* ---- Rings ---- */

static NOINLINE void deliver_beside(struct shm_link *shm, uint32_t word) {
    const struct transport_sink *sink = shm->poll_set->transports.sink;
    const struct ring_slot *slot = ring_slot(&shm->in);
    uint32_t size = word & ~(uint32_t)RING_FLAGS;
    if (size - 1 >= RING_FRAME_MAX) {
        broken(shm, "it broke the protocol: a frame has an impossible size");
        return;
    }
    const char *bytes = ring_bytes(&shm->in, size);
    prefetch(bytes, size);
    ring_pass_bytes(&shm->in, size);
    if (word & RING_BODY)
        sink->body(&shm->link, slot->bytes[0], slot->bytes[1], bytes, size);
    else
        sink->frame(&shm->link, bytes, size);
    if (shm->claims && !(word & RING_UNCACHED))
        lines_claim(bytes, size);
}

static NOINLINE void report(struct shm_link *shm) {
    struct ring *ring = shm->in.ring;
    ring_report(&shm->in);
    fence_light(true); /* pairs with fence_writers() */
    if (atomic_load_explicit(&ring->wants_room, memory_order_relaxed) &&
        atomic_exchange(&ring->wants_room, 0))
        shm_wake_peer(shm);
}

/* A writer gives its ring back only when it knows that all has been read. */
static void report_all(struct shm_links *links) {
    for (unsigned i = 0; i < links->ring_count; i++)
        if (links->rings[i]->in.at.slots != links->rings[i]->in.read.slots)
            report(links->rings[i]);
}

static NOINLINE void heat(struct shm_link *shm) {
    shm->hits = shm->hits_since == shm->poll_set->arms ? shm->hits + 1 : 1;
    shm->hits_since = shm->poll_set->arms;
    if (shm->hits < HITS_TO_HEAT)
        return;
    shm->hot = true;
    shm->links->iface.hot_count++;
    atomic_store_explicit(&shm->in.ring->polled, 1, memory_order_relaxed);
}

static void cool(struct shm_link *shm) {
    if (!shm->hot)
        return;
    shm->hot = false;
    shm->hits = 0;
    shm->links->iface.hot_count--;
    atomic_store_explicit(&shm->in.ring->polled, 0, memory_order_relaxed);
}

static ALWAYS_INLINE bool has_frame(const struct shm_link *shm, uint32_t *size) {
    return ring_peek(&shm->in, size) && LIKELY(!shm->ended);
}

/* Delivers frames, starting with the one of this size that has_frame() has found. */
static ALWAYS_INLINE unsigned drain(struct shm_link *shm, uint32_t size) {
    void (*frame)(struct link *, const void *, size_t) = shm->poll_set->transports.sink->frame;
    unsigned count = 0;
    shm->link.enough = false;
    do {
        uint32_t length = size & ~(uint32_t)RING_SHARED;
        if (LIKELY(length - 1 < ring_inline_room(&shm->in)))
            frame(&shm->link, ring_inline(ring_slot(&shm->in)), length);
        else
            deliver_beside(shm, size);
        ring_pass_slot(&shm->in, size);
        if (shm->claims)
            ring_claim_behind(&shm->in);
        else if (count >= FRAMES_OF_BACKLOG)
            ring_read_ahead(&shm->in);
        if (UNLIKELY(ring_report_due(&shm->in)))
            report(shm);
    } while (++count < FRAMES_PER_POLL && !shm->link.enough && has_frame(shm, &size));
    if (UNLIKELY(!shm->hot))
        heat(shm);
    return count;
}

static NOINLINE unsigned drain_once(struct shm_link *shm) {
    uint32_t size;
    return shm->in.ring && has_frame(shm, &size) ? drain(shm, size) : 0;
}

static void begin_ring(struct shm_link *shm, uint64_t ring) {
    struct shm_links *links = shm->links;
    if (ring >= MAILBOX_RINGS || shm->in.ring || links->ring_count == MAILBOX_RINGS) {
        broken(shm, "it broke the protocol: it names a ring that it cannot have");
        return;
    }
    shm->their_ring = (unsigned)ring;
    shm->in = (struct ring_end){.ring = mailbox_ring(links->mailbox, shm->their_ring)};
    links->rings[links->ring_count++] = shm;
}

/* Returns whether it had one. */
static bool stop_reading_ring(struct shm_link *shm) {
    struct shm_links *links = shm->links;
    if (!shm->in.ring)
        return false;
    cool(shm);
    shm->in.ring = NULL;
    unsigned index = 0;
    while (links->rings[index] != shm)
        index++;
    links->rings[index] = links->rings[--links->ring_count];
    return true;
}

/* ---- The queue ---- */

static void append_cell(struct shm_link *shm, cell_ref ref) {
    struct mailbox *mailbox = shm->links->mailbox;
    mailbox_cell(mailbox, ref)->next = 0;
    if (shm->first_cell)
        mailbox_cell(mailbox, shm->last_cell)->next = ref;
    else
        shm->first_cell = ref;
    shm->last_cell = ref;
}

/* False without memory. */
static bool sort_cell(struct shm_links *links, cell_ref ref, const struct cell *cell) {
    unsigned sender = cell->sender % MAILBOX_SENDERS;
    struct shm_link *shm = links->by_sender[sender];
    if (!shm && cell->kind != CELL_HELLO) {
        mailbox_free_cell(links->mailbox, ref);
        return true;
    }
    if (!shm && !(shm = shm_pair(links, sender)))
        return false;
    if (cell->kind == CELL_BYE)
        shm->peer_done = true;
    else if (cell->kind != CELL_HELLO)
        append_cell(shm, ref);
    shm_mark_due(shm);
    return true;
}

static bool sort_cells(struct shm_links *links) {
    for (const struct cell *cell; (cell = mailbox_cell(links->mailbox, links->unsorted));) {
        cell_ref next = cell->next;
        if (!sort_cell(links, links->unsorted, cell)) {
            links->any_due = true;
            return false;
        }
        links->unsorted = next;
    }
    return true;
}

void shm_sort_queue(struct shm_links *links) {
    if (sort_cells(links) && links->mailbox->queue) {
        links->unsorted = mailbox_take(links->mailbox);
        (void)sort_cells(links);
    }
}

/* Returns whether it was for the sink. */
static bool deliver_cell(struct shm_link *shm, cell_ref ref, struct cell *cell) {
    const struct transport_sink *sink = shm->poll_set->transports.sink;
    struct cell head = *cell;
    if (head.kind == CELL_RING_BEGIN) {
        begin_ring(shm, head.id);
    } else if (head.kind == CELL_RING_END) {
        if (stop_reading_ring(shm))
            mailbox_free_ring(shm->links->mailbox, shm->their_ring);
    } else if (head.size - 1 >= min_u64(cell_room(ref), RING_FRAME_MAX)) {
        broken(shm, "it broke the protocol: a frame has an impossible size");
    } else {
        prefetch(cell_bytes(cell), head.size);
        if (head.kind == CELL_BODY)
            sink->body(&shm->link, head.id, head.offset, cell_bytes(cell), head.size);
        else
            sink->frame(&shm->link, cell_bytes(cell), head.size);
    }
    return head.kind <= CELL_BODY || shm->ended;
}

/* Delivers the link's oldest cell, or only frees it. */
static bool take_cell(struct shm_link *shm, bool deliver) {
    cell_ref ref = shm->first_cell;
    struct cell *cell = mailbox_cell(shm->links->mailbox, ref);
    shm->first_cell = cell && ref != shm->last_cell ? cell->next : 0;
    bool delivered = cell && deliver && deliver_cell(shm, ref, cell);
    mailbox_free_cell(shm->links->mailbox, ref);
    return delivered;
}

void shm_discard_input(struct shm_link *shm) {
    while (shm->first_cell)
        (void)take_cell(shm, false);
    (void)stop_reading_ring(shm);
}

/* A waiter's hello may still be in the queue. One whose link has yet to start is woken by ours. */
void shm_wake_waiters(struct shm_links *links) {
    struct mailbox *mailbox = links->mailbox;
    if (!mailbox_has_waiters(mailbox))
        return;
    for (unsigned word = 0; word < COUNT_OF(mailbox->waiters); word++) {
        uint64_t bits = mailbox->waiters[word] ? atomic_exchange(&mailbox->waiters[word], 0) : 0;
        if (bits)
            shm_sort_queue(links);
        for (; bits; bits &= bits - 1) {
            struct shm_link *shm = links->by_sender[64 * word + (unsigned)__builtin_ctzll(bits)];
            if (shm && shm->peer)
                shm_wake_peer(shm);
        }
    }
}

/* ---- Polling ---- */

/* For an open link. The end comes after all that was sent, and in the same poll. */
static unsigned deliver(struct shm_link *shm) {
    bool last = shm->peer_done || shm->unmapped;
    unsigned work = 0;
    if (shm->link.ticket_due && shm->their_record) {
        shm->link.ticket_due = false;
        shm->link.ticket_given = shm->their_record->credit_ticket;
        shm->poll_set->transports.sink->ticket(&shm->link);
    }
    shm->link.enough = false;
    while (shm->first_cell && (last || (work < FRAMES_PER_POLL && !shm->link.enough)))
        work += take_cell(shm, !shm->ended);
    if (shm->first_cell) {
        shm_mark_due(shm);
        return work;
    }
    if (!last)
        return work + (shm->link.enough ? 0 : drain_once(shm));
    for (unsigned count = 0, more = 1; more && count < RING_SLOTS; count += more)
        more = drain_once(shm);
    shm_end(shm);
    return work + 1;
}

static NOINLINE unsigned poll_queue(struct shm_links *links) {
    unsigned work = 0;
    links->any_due = false;
    shm_sort_queue(links);
    /* A link that starts in the first round has its cells delivered in the second. */
    for (int round = 0; round < 2; round++) {
        struct list turn;
        list_init(&turn);
        list_move_all(&turn, &links->due);
        bool started = false;
        for (struct list *node; (node = list_pop(&turn));) {
            struct shm_link *shm = CONTAINER_OF(node, struct shm_link, due);
            started |= !shm->peer;
            shm_note_if_gone(shm);
            work += shm->peer && !shm->closed ? deliver(shm) : shm_advance(shm);
        }
        if (!started)
            break;
    }
    shm_wake_waiters(links);
    links->any_due = !list_empty(&links->due) || links->unsorted;
    return work;
}

unsigned shm_poll(struct poll_set *poll_set) {
    struct shm_links *links = shm_links_of(poll_set_local(poll_set));
    unsigned work = 0;
    for (unsigned i = 0; i < links->ring_count; i++) {
        uint32_t size;
        if (has_frame(links->rings[i], &size))
            work += drain(links->rings[i], size);
    }
    if (UNLIKELY(links->any_due |
                 atomic_load_explicit(&links->mailbox->queue, memory_order_relaxed)))
        work += poll_queue(links);
    return work;
}

void shm_sweep(struct iface *iface) {
    report_all(shm_links_of(iface));
    (void)shm_review_rings(shm_links_of(iface));
}

/* ---- Sleeping ---- */

/* Stands in for the fence that writers of hot rings and readers leave out. membarrier makes their
 * stores visible at once, but interrupts every rank of the host. Among many ranks, and where it is
 * forbidden, we look again instead, after a time that no store stays in a core's buffer. */
static void fence_writers(struct shm_links *links) {
    if (fence_heavy_is_cheap() && fence_heavy())
        return;
    fence_full();
    links->second_look = clock_now() + SECOND_LOOK_AFTER;
}

/* Returns whether fence_writers() must follow. */
static bool ask_for_room(struct shm_link *shm) {
    if (shm->out.ring)
        return !atomic_exchange(&shm->out.ring->wants_room, 1);
    mailbox_await_cell(shm->peer, shm->our_number);
    return false;
}

static bool has_room(struct shm_link *shm) {
    if (shm->plain_ops)
        return shm_resume(shm);
    return shm->out.ring ? ring_refresh(&shm->out)
                         : mailbox_has_cell(shm->peer, shm->our_number, shm->refused_size);
}

static bool has_input(struct shm_links *links) {
    uint32_t size;
    for (unsigned i = 0; i < links->ring_count; i++)
        if (has_frame(links->rings[i], &size))
            return true;
    return links->any_due || links->mailbox->queue;
}

bool shm_arm(struct iface *iface, uint64_t *deadline) {
    struct shm_links *links = shm_links_of(iface);
    report_all(links);
    uint64_t review = shm_review_rings(links);
    bool needs_fence = iface->hot_count;
    for (unsigned i = 0; i < links->ring_count; i++)
        cool(links->rings[i]);
    links->mailbox->asleep = iface->poll_set->arms;
    LIST_EACH (node, &links->refused)
        needs_fence |= ask_for_room(CONTAINER_OF(node, struct shm_link, refused));
    if (needs_fence)
        fence_writers(links);
    else
        fence_full();
    if (links->second_look && clock_now() >= links->second_look)
        links->second_look = 0;
    *deadline =
        min_u64(min_u64(*deadline, review), links->second_look ? links->second_look : NEVER);
    bool work = has_input(links);
    LIST_EACH (node, &links->refused) {
        if (has_room(CONTAINER_OF(node, struct shm_link, refused))) {
            list_remove(node);
            work = true;
        }
    }
    return !work;
}

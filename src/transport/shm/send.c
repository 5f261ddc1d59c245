/* Writing to a peer's mailbox. A link starts on the queue, claims a ring once it is busy, and gives
 * that back when it has been idle. Each change is announced by a cell, so frames keep their order.
 */
#include "base/fence.h"
#include "transport/shm/link.h"

#define RING_IDLE (100 * MILLISECOND)

enum {
    PREFETCHED_MAX = 2048,
    /* The load that costs about as much on the queue as faulting in a ring does. A frame counts 1,
     * and 1 more for each page of its bytes. */
    LOAD_FOR_RING = 256,
    LOAD_PAGE = 4096,
    FIRST_SENDERS = 2, /* they get a ring at once */
    FEW_SENDERS = 4,   /* so few keep theirs */
};

/* After a sequentially consistent write or fence, which pairs with the store of `asleep` in
 * shm_arm(). `asleep` is cleared, which spares other writers the system call, only once our
 * datagram has gone, since we may die first. */
void shm_wake_peer(struct shm_link *shm) {
    uint64_t sleep = shm->peer->asleep;
    if (!sleep)
        return;
    if (shm->to_self)
        poll_set_wake(shm->poll_set);
    else if (!local_ring(shm->connection))
        return;
    atomic_compare_exchange_strong(&shm->peer->asleep, &sleep, 0);
}

void shm_await_room(struct shm_link *shm) {
    if (list_empty(&shm->refused))
        list_append(&shm->links->refused, &shm->refused);
}

/* ---- The queue ---- */

static struct cell *claim_cell(struct shm_link *shm, uint32_t size) {
    shm->reserved = mailbox_claim_cell(shm->peer, shm->our_number, size);
    if (!shm->reserved)
        shm->refused_size = size;
    return mailbox_cell(shm->peer, shm->reserved);
}

static void push_cell(struct shm_link *shm, enum cell_kind kind, uint32_t size, uint64_t id,
                      uint64_t offset) {
    *mailbox_cell(shm->peer, shm->reserved) = (struct cell){.sender = (uint16_t)shm->our_number,
                                                            .kind = (uint16_t)kind,
                                                            .size = size,
                                                            .number = ++shm->cells_sent,
                                                            .id = id,
                                                            .offset = offset};
    shm->load += 1 + size / LOAD_PAGE;
    mailbox_push(shm->peer, shm->reserved);
}

static NOINLINE void commit_cell(struct shm_link *shm, uint32_t size) {
    push_cell(shm, CELL_FRAME, size, 0, 0);
    shm_wake_peer(shm);
}

/* ---- Claiming a ring, and giving it back ---- */

/* It looks like a full ring, so the fast paths need no other test. */
static void use_queue(struct shm_link *shm) {
    shm->out = (struct ring_end){.at.slots = RING_SLOTS};
    shm->load = 0;
}

static bool may_give_back(const struct shm_link *shm) {
    return atomic_load_explicit(&shm->peer->sender_count, memory_order_relaxed) > FEW_SENDERS;
}

static void try_for_ring(struct shm_link *shm) {
    shm->load = 0;
    int ring = mailbox_claim_ring(shm->peer, shm->our_number);
    if (ring == NO_RING)
        return;
    if (!claim_cell(shm, 0)) {
        mailbox_free_ring(shm->peer, (unsigned)ring);
        return;
    }
    push_cell(shm, CELL_RING_BEGIN, 0, (uint64_t)ring, 0);
    shm->out = (struct ring_end){.ring = mailbox_ring(shm->peer, (unsigned)ring)};
    shm->slots_at_review = 0;
    list_append(&shm->links->ring_holders, &shm->ring_holder);
    shm->links->review_wanted |= may_give_back(shm);
}

/* Only a ring that has been read empty, so that shm_each_unread() misses nothing. It refreshes a
 * copy, since a sender that waits for room learns of that by its own refresh. */
static void give_ring_back(struct shm_link *shm) {
    struct ring_end out = shm->out;
    ring_refresh(&out);
    if (out.read.slots != out.at.slots || !claim_cell(shm, 0))
        return;
    push_cell(shm, CELL_RING_END, 0, 0, 0);
    shm_wake_peer(shm);
    list_remove(&shm->ring_holder);
    use_queue(shm);
}

uint64_t shm_review_rings(struct shm_links *links) {
    if (list_empty(&links->ring_holders))
        return NEVER;
    uint64_t now = clock_now();
    if (now >= links->next_review) {
        links->next_review = now + RING_IDLE;
        links->review_wanted = false;
        LIST_EACH (node, &links->ring_holders) {
            struct shm_link *shm = CONTAINER_OF(node, struct shm_link, ring_holder);
            if (shm->plain_ops || !may_give_back(shm))
                continue;
            bool idle = shm->slots_at_review == shm->out.at.slots;
            shm->slots_at_review = shm->out.at.slots;
            links->review_wanted |= !idle;
            if (idle)
                give_ring_back(shm);
        }
    }
    return links->review_wanted ? links->next_review : NEVER;
}

/* ---- Frames and bodies ---- */

static NOINLINE void fence_and_wake(struct shm_link *shm) {
    fence_full();
    shm_wake_peer(shm);
}

static ALWAYS_INLINE void publish(struct shm_link *shm, uint32_t size) {
    bool share = shm->sent_in == shm->poll_set->polls && size <= RING_SLOT_ROOM;
    ring_publish(&shm->out, size, share);
    if (share && !shm->claims)
        ring_fetch_ahead(&shm->out);
    shm->sent_in = shm->poll_set->polls;
    fence_light(true); /* pairs with fence_writers() in recv.c */
    if (UNLIKELY(!atomic_load_explicit(&shm->out.ring->polled, memory_order_relaxed)))
        fence_and_wake(shm);
}

static uint32_t size_beside(const struct ring_end *out, size_t size) {
    return size > ring_inline_room(out) ? (uint32_t)size : 0;
}

static void *ring_room(const struct ring_end *out, uint32_t beside) {
    return beside ? ring_bytes(out, beside) : ring_inline(ring_slot(out));
}

static bool ring_finds_room(struct ring_end *out, uint32_t beside) {
    return ring_has_room(out, beside) || (ring_refresh(out) && ring_has_room(out, beside));
}

/* In the ring if there is one, and otherwise in the cell `reserved`. */
static void *find_room(struct shm_link *shm, uint32_t size, uint32_t beside) {
    if (shm->out.ring)
        return ring_finds_room(&shm->out, beside) ? ring_room(&shm->out, beside) : NULL;
    struct cell *cell = claim_cell(shm, size);
    return cell ? cell_bytes(cell) : NULL;
}

static NOINLINE void *reserve_slowly(struct shm_link *shm, uint32_t size, bool body) {
    if (!shm->out.ring && shm->load >= LOAD_FOR_RING)
        try_for_ring(shm);
    void *room = find_room(shm, size, body ? size : size_beside(&shm->out, size));
    if (!room)
        shm_await_room(shm);
    return room;
}

void *shm_reserve(struct link *link, size_t size) {
    struct shm_link *shm = shm_of(link);
    uint32_t beside = size_beside(&shm->out, size);
    if (UNLIKELY(!ring_has_room(&shm->out, beside)))
        return reserve_slowly(shm, (uint32_t)size, false);
    return ring_room(&shm->out, beside);
}

void shm_commit(struct link *link, size_t size) {
    struct shm_link *shm = shm_of(link);
    if (UNLIKELY(!shm->out.ring)) {
        commit_cell(shm, (uint32_t)size);
        return;
    }
    bool beside = size > ring_inline_room(&shm->out);
    if (beside)
        ring_pass_bytes(&shm->out, (uint32_t)size);
    publish(shm, (uint32_t)size);
    /* The next frame is likely to be as long, and its lines can come while this one travels. */
    if (beside && shm->claims && size <= PREFETCHED_MAX && ring_has_room(&shm->out, (uint32_t)size))
        lines_claim(ring_bytes(&shm->out, (uint32_t)size), size);
}

static NOINLINE bool send_any(struct link *link, uint64_t first, uint64_t second, const void *bytes,
                              size_t size) {
    return link_send_plainly(link, first, second, bytes, size);
}

/* A frame of whole words that fits its line is written with no call. */
bool shm_send(struct link *link, uint64_t first, uint64_t second, const void *bytes, size_t size) {
    struct shm_link *shm = shm_of(link);
    if (UNLIKELY(size % 8 || 16 + size > ring_inline_room(&shm->out) ||
                 !ring_has_room(&shm->out, 0)))
        return send_any(link, first, second, bytes, size);
    char *room = ring_inline(ring_slot(&shm->out));
    for (size_t at = 0; at < size; at += 8) {
        memcpy(room + 16 + at, (const char *)bytes + at, 8);
        atomic_signal_fence(memory_order_seq_cst); /* or the compiler makes it a call */
    }
    memcpy(room, &first, 8);
    memcpy(room + 8, &second, 8);
    publish(shm, 16 + (uint32_t)size);
    return true;
}

size_t shm_send_body(struct link *link, uint64_t id, uint64_t offset, const void *bytes,
                     size_t size) {
    struct shm_link *shm = shm_of(link);
    /* A piece that is to be claimed should still be in the first cache by then. */
    uint32_t piece = (uint32_t)min_u64(size, shm->claims ? RING_PIECE / 2 : RING_PIECE);
    void *room = ring_has_room(&shm->out, piece) ? ring_bytes(&shm->out, piece)
                                                 : reserve_slowly(shm, piece, true);
    if (!room)
        return 0;
    if (link->uncached) {
        copy_past_caches(room, bytes, piece);
        copy_fence();
    } else {
        copy_bytes(room, bytes, piece);
    }
    if (UNLIKELY(!shm->out.ring)) {
        push_cell(shm, CELL_BODY, piece, id, offset);
        shm_wake_peer(shm);
        return piece;
    }
    ring_pass_bytes(&shm->out, piece);
    ring_slot(&shm->out)->bytes[0] = id;
    ring_slot(&shm->out)->bytes[1] = offset;
    publish(shm, piece | RING_BODY | (link->uncached ? RING_UNCACHED : 0));
    return piece;
}

bool shm_write(struct shm_link *shm, const void *bytes, uint32_t size) {
    uint32_t beside = size_beside(&shm->out, size);
    void *room = find_room(shm, size, beside);
    if (!room)
        return false;
    memcpy(room, bytes, size);
    if (!shm->out.ring) {
        push_cell(shm, CELL_FRAME, size, 0, 0);
        return true;
    }
    if (beside)
        ring_pass_bytes(&shm->out, size);
    ring_publish(&shm->out, size, false);
    return true;
}

/* ---- The first and the last ---- */

static void push_record_cell(struct shm_link *shm, enum cell_kind kind) {
    mailbox_push(shm->peer, mailbox_record_cell(shm->peer, shm->our_number, kind));
    shm_wake_peer(shm);
}

void shm_say_hello(struct shm_link *shm) {
    use_queue(shm);
    if (shm->our_number < FIRST_SENDERS)
        shm->load = LOAD_FOR_RING;
    push_record_cell(shm, CELL_HELLO);
}

void shm_say_bye(struct shm_link *shm) {
    shm->said_bye = true;
    push_record_cell(shm, CELL_BYE);
}

/* ---- What the peer has not read ---- */

typedef void visitor(void *user, struct link_item item);

/* Another sender may have a cell by now, so its owner is read again after its head. */
static bool read_our_cell(struct shm_link *shm, cell_ref ref, struct cell *head) {
    const _Atomic uint16_t *owner = &shm->peer->cell_owners[ref - 1];
    if (*owner != shm->our_number + 1)
        return false;
    *head = *mailbox_cell(shm->peer, ref);
    fence_full();
    return *owner == shm->our_number + 1;
}

static void visit_cells(struct shm_link *shm, visitor *visit, void *user) {
    uint16_t by_age[POOL_CELLS] = {0};
    struct cell head;
    for (cell_ref ref = 1; ref <= POOL_CELLS; ref++)
        if (read_our_cell(shm, ref, &head) && shm->cells_sent - head.number < POOL_CELLS)
            by_age[shm->cells_sent - head.number] = (uint16_t)ref;
    for (size_t age = POOL_CELLS; age--;) {
        cell_ref ref = by_age[age];
        if (ref && read_our_cell(shm, ref, &head) && head.kind <= CELL_BODY)
            visit(user, (struct link_item){cell_bytes(mailbox_cell(shm->peer, ref)), head.size,
                                           head.kind == CELL_BODY, head.id, head.offset});
    }
}

static void visit_ring(const struct ring_end *out, visitor *visit, void *user) {
    struct ring_end reader = {.ring = out->ring, .at = out->read};
    for (uint32_t word; reader.at.slots != out->at.slots && ring_peek(&reader, &word);
         ring_pass_slot(&reader, word)) {
        struct ring_slot *slot = ring_slot(&reader);
        uint32_t size = word & ~(uint32_t)RING_FLAGS;
        struct link_item item = {ring_inline(slot), size, word & RING_BODY, 0, 0};
        if (item.is_body || size > ring_inline_room(&reader)) {
            item.bytes = ring_bytes(&reader, size);
            ring_pass_bytes(&reader, size);
        }
        if (item.is_body) {
            item.id = slot->bytes[0];
            item.offset = slot->bytes[1];
        }
        visit(user, item);
    }
}

/* The lock keeps async progress from writing a backlog over them. */
void shm_each_unread(struct link *link, visitor *visit, void *user) {
    struct shm_link *shm = shm_of(link);
    _Static_assert(RING_SLOTS + POOL_CELLS <= LINK_UNREAD_MAX, "each item has a slot or a cell");
    pthread_mutex_lock(&shm->links->lock);
    visit_cells(shm, visit, user);
    if (shm->out.ring)
        visit_ring(&shm->out, visit, user);
    pthread_mutex_unlock(&shm->links->lock);
}

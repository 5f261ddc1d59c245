/* The queue, the pool and the tables of mailbox.h. Everything is claimed first-fit, so that only
 * the pages that the load needs are ever touched. */
#include "transport/shm/mailbox.h"

#include <sys/mman.h>

#include "base/fence.h"

static const struct cell_class {
    uint32_t size, count, first;
} classes[] = {
    {CELL_TINY, POOL_TINY, 0},
    {CELL_SMALL, POOL_SMALL, POOL_TINY},
    {CELL_MEDIUM, POOL_MEDIUM, POOL_TINY + POOL_SMALL},
    {CELL_LARGE, POOL_LARGE, POOL_TINY + POOL_SMALL + POOL_MEDIUM},
};

_Static_assert(sizeof(struct cell) + RING_FRAME_MAX <= CELL_LARGE, "a cell holds any frame");

struct cell *mailbox_cell(struct mailbox *mailbox, cell_ref ref) {
    uint32_t index = ref - 1;
    char *start = mailbox->pool;
    for (const struct cell_class *class = classes; class < classes + COUNT_OF(classes); class ++) {
        if (index < class->count)
            return (struct cell *)(start + (size_t)index * class->size);
        index -= class->count;
        start += (size_t) class->count * class->size;
    }
    if (index / 2 >= MAILBOX_SENDERS)
        return NULL;
    return index % 2 ? &mailbox->records[index / 2].bye : &mailbox->records[index / 2].hello;
}

uint32_t cell_room(cell_ref ref) {
    for (const struct cell_class *class = classes; class < classes + COUNT_OF(classes); class ++)
        if (ref - 1 < class->first + class->count)
            return class->size - sizeof(struct cell);
    return 0;
}

/* ---- A sender ---- */

int mailbox_claim_record(struct mailbox *mailbox) {
    for (int sender = 0; sender < MAILBOX_SENDERS; sender++) {
        _Atomic bool *taken = &mailbox->record_taken[sender];
        if (atomic_load_explicit(taken, memory_order_relaxed) || atomic_exchange(taken, true))
            continue;
        struct sender_record *record = &mailbox->records[sender];
        if (record->answer.generation)
            memset(&mailbox->cma_controls[sender], 0, sizeof mailbox->cma_controls[sender]);
        memset(record, 0, offsetof(struct sender_record, answer));
        record->answer.closed = record->answer.refused = 0;
        mailbox->sender_count++;
        return sender;
    }
    return -1;
}

cell_ref mailbox_record_cell(struct mailbox *mailbox, unsigned sender, enum cell_kind kind) {
    cell_ref ref = POOL_CELLS + 1 + 2 * sender + (kind == CELL_BYE);
    *mailbox_cell(mailbox, ref) = (struct cell){.sender = (uint16_t)sender, .kind = (uint16_t)kind};
    return ref;
}

static cell_ref find_free_cell(struct mailbox *mailbox, unsigned sender, uint32_t size) {
    const struct cell_class *class = classes;
    while (sizeof(struct cell) + size > class->size)
        class ++;
    uint32_t allowed = class->count / 2;
    for (uint32_t index = class->first; allowed && index < class->first + class->count; index++) {
        unsigned owner = atomic_load_explicit(&mailbox->cell_owners[index], memory_order_relaxed);
        if (!owner)
            return index + 1;
        allowed -= owner == sender + 1;
    }
    return 0;
}

/* It acquires what the release of mailbox_free_cell() or mailbox_free_ring() follows. */
static bool claim(_Atomic uint16_t *owner, unsigned sender) {
    return atomic_compare_exchange_strong(owner, &(uint16_t){0}, (uint16_t)(sender + 1));
}

cell_ref mailbox_claim_cell(struct mailbox *mailbox, unsigned sender, uint32_t size) {
    for (;;) {
        cell_ref ref = find_free_cell(mailbox, sender, size);
        if (!ref || claim(&mailbox->cell_owners[ref - 1], sender))
            return ref;
    }
}

bool mailbox_has_cell(struct mailbox *mailbox, unsigned sender, uint32_t size) {
    return find_free_cell(mailbox, sender, size);
}

void mailbox_push(struct mailbox *mailbox, cell_ref ref) {
    struct cell *cell = mailbox_cell(mailbox, ref);
    cell_ref newest = atomic_load_explicit(&mailbox->queue, memory_order_relaxed);
    do
        cell->next = newest;
    while (!atomic_compare_exchange_weak(&mailbox->queue, &newest, ref));
}

void mailbox_await_cell(struct mailbox *mailbox, unsigned sender) {
    mailbox->waiters[sender / 64] |= (uint64_t)1 << sender % 64;
    mailbox->any_waiter = true;
    fence_full(); /* pairs with that in mailbox_has_waiters() */
}

int mailbox_claim_ring(struct mailbox *mailbox, unsigned sender) {
    for (int ring = 0; ring < MAILBOX_RINGS; ring++)
        if (!mailbox->ring_owners[ring] && claim(&mailbox->ring_owners[ring], sender))
            return ring;
    return NO_RING;
}

/* ---- The receiver ---- */

cell_ref mailbox_take(struct mailbox *mailbox) {
    cell_ref oldest = 0, ref = atomic_exchange(&mailbox->queue, 0);
    for (struct cell *cell; (cell = mailbox_cell(mailbox, ref));) {
        cell_ref before = cell->next;
        cell->next = oldest;
        oldest = ref;
        ref = before;
    }
    return oldest;
}

void mailbox_free_cell(struct mailbox *mailbox, cell_ref ref) {
    if (ref <= POOL_CELLS)
        atomic_store_explicit(&mailbox->cell_owners[ref - 1], 0, memory_order_release);
}

bool mailbox_has_waiters(struct mailbox *mailbox) {
    fence_full(); /* pairs with that in mailbox_await_cell() */
    return mailbox->any_waiter && atomic_exchange(&mailbox->any_waiter, false);
}

void mailbox_free_ring(struct mailbox *mailbox, unsigned ring) {
    struct ring *pages = mailbox_ring(mailbox, ring);
    if (madvise(pages, RING_PAGES_SIZE, MADV_REMOVE) != 0)
        memset(pages, 0, offsetof(struct ring, bytes));
    mailbox->ring_owners[ring] = 0;
}

void mailbox_free_sender(struct mailbox *mailbox, unsigned sender) {
    for (unsigned ring = 0; ring < MAILBOX_RINGS; ring++)
        if (mailbox->ring_owners[ring] == sender + 1)
            mailbox_free_ring(mailbox, ring);
    for (cell_ref ref = 1; ref <= POOL_CELLS; ref++)
        if (atomic_load_explicit(&mailbox->cell_owners[ref - 1], memory_order_relaxed) ==
            sender + 1)
            mailbox_free_cell(mailbox, ref);
    mailbox->records[sender].answer.generation++;
    mailbox->sender_count--;
    mailbox->record_taken[sender] = false;
}

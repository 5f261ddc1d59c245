/* The queue, the pool and the tables of inbox.h. Everything is claimed first-fit, so that only the
 * pages that the load needs are ever touched. */
#include "transport/shm/inbox.h"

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

struct cell *inbox_cell(struct inbox *inbox, cell_ref ref) {
    uint32_t index = ref - 1;
    char *start = inbox->pool;
    for (const struct cell_class *class = classes; class < classes + COUNT_OF(classes); class ++) {
        if (index < class->count)
            return (struct cell *)(start + (size_t)index * class->size);
        index -= class->count;
        start += (size_t) class->count * class->size;
    }
    if (index / 2 >= INBOX_SENDERS)
        return NULL;
    return index % 2 ? &inbox->records[index / 2].bye : &inbox->records[index / 2].hello;
}

uint32_t cell_room(cell_ref ref) {
    for (const struct cell_class *class = classes; class < classes + COUNT_OF(classes); class ++)
        if (ref - 1 < class->first + class->count)
            return class->size - sizeof(struct cell);
    return 0;
}

/* ---- A sender ---- */

int inbox_claim_record(struct inbox *inbox) {
    for (int sender = 0; sender < INBOX_SENDERS; sender++) {
        _Atomic bool *taken = &inbox->record_taken[sender];
        if (atomic_load_explicit(taken, memory_order_relaxed) || atomic_exchange(taken, true))
            continue;
        if (inbox->records[sender].used)
            memset(&inbox->cma_controls[sender], 0, sizeof inbox->cma_controls[sender]);
        inbox->records[sender] = (struct sender_record){.used = true};
        inbox->sender_count++;
        return sender;
    }
    return -1;
}

cell_ref inbox_record_cell(struct inbox *inbox, unsigned sender, enum cell_kind kind) {
    cell_ref ref = POOL_CELLS + 1 + 2 * sender + (kind == CELL_BYE);
    *inbox_cell(inbox, ref) = (struct cell){.sender = (uint16_t)sender, .kind = (uint16_t)kind};
    return ref;
}

static cell_ref find_free_cell(struct inbox *inbox, unsigned sender, uint32_t size) {
    const struct cell_class *class = classes;
    while (sizeof(struct cell) + size > class->size)
        class ++;
    uint32_t allowed = class->count / 2;
    for (uint32_t index = class->first; allowed && index < class->first + class->count; index++) {
        unsigned owner = atomic_load_explicit(&inbox->cell_owners[index], memory_order_relaxed);
        if (!owner)
            return index + 1;
        allowed -= owner == sender + 1;
    }
    return 0;
}

/* It acquires what the release of inbox_free_cell() or inbox_free_ring() follows. */
static bool claim(_Atomic uint16_t *owner, unsigned sender) {
    return atomic_compare_exchange_strong(owner, &(uint16_t){0}, (uint16_t)(sender + 1));
}

cell_ref inbox_claim_cell(struct inbox *inbox, unsigned sender, uint32_t size) {
    for (;;) {
        cell_ref ref = find_free_cell(inbox, sender, size);
        if (!ref || claim(&inbox->cell_owners[ref - 1], sender))
            return ref;
    }
}

bool inbox_has_cell(struct inbox *inbox, unsigned sender, uint32_t size) {
    return find_free_cell(inbox, sender, size);
}

void inbox_push(struct inbox *inbox, cell_ref ref) {
    struct cell *cell = inbox_cell(inbox, ref);
    cell_ref newest = atomic_load_explicit(&inbox->queue, memory_order_relaxed);
    do
        cell->next = newest;
    while (!atomic_compare_exchange_weak(&inbox->queue, &newest, ref));
}

void inbox_await_cell(struct inbox *inbox, unsigned sender) {
    inbox->waiters[sender / 64] |= (uint64_t)1 << sender % 64;
    inbox->any_waiter = true;
    fence_full(); /* pairs with that in inbox_has_waiters() */
}

int inbox_claim_ring(struct inbox *inbox, unsigned sender) {
    for (int ring = 0; ring < INBOX_RINGS; ring++)
        if (!inbox->ring_owners[ring] && claim(&inbox->ring_owners[ring], sender))
            return ring;
    return NO_RING;
}

/* ---- The receiver ---- */

cell_ref inbox_take(struct inbox *inbox) {
    cell_ref oldest = 0, ref = atomic_exchange(&inbox->queue, 0);
    for (struct cell *cell; (cell = inbox_cell(inbox, ref));) {
        cell_ref before = cell->next;
        cell->next = oldest;
        oldest = ref;
        ref = before;
    }
    return oldest;
}

void inbox_free_cell(struct inbox *inbox, cell_ref ref) {
    if (ref <= POOL_CELLS)
        atomic_store_explicit(&inbox->cell_owners[ref - 1], 0, memory_order_release);
}

bool inbox_has_waiters(struct inbox *inbox) {
    fence_full(); /* pairs with that in inbox_await_cell() */
    return inbox->any_waiter && atomic_exchange(&inbox->any_waiter, false);
}

void inbox_free_ring(struct inbox *inbox, unsigned ring) {
    struct ring *pages = inbox_ring(inbox, ring);
    if (madvise(pages, RING_PAGES_SIZE, MADV_REMOVE) != 0)
        memset(pages, 0, offsetof(struct ring, bytes));
    inbox->ring_owners[ring] = 0;
}

void inbox_free_sender(struct inbox *inbox, unsigned sender) {
    for (unsigned ring = 0; ring < INBOX_RINGS; ring++)
        if (inbox->ring_owners[ring] == sender + 1)
            inbox_free_ring(inbox, ring);
    for (cell_ref ref = 1; ref <= POOL_CELLS; ref++)
        if (atomic_load_explicit(&inbox->cell_owners[ref - 1], memory_order_relaxed) == sender + 1)
            inbox_free_cell(inbox, ref);
    inbox->sender_count--;
    inbox->record_taken[sender] = false;
}

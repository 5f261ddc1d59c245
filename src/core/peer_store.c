#include "core/peer_store.h"

#include <sys/mman.h>
#include <unistd.h>

#include "core/peer.h"

enum { SLOT = (sizeof(weft_peer) + 63) / 64 * 64, FIRST_SLOTS = 2048 };

/* The first word of a slot is 0 only if the slot is retired, or has never been used. */
_Static_assert(offsetof(weft_peer, worker) == 0, "a peer begins with its worker");

/* A mapping, of which this takes the first slot. Each is twice as large as the last, and only the
 * slots that have been used take memory. */
struct peer_chunk {
    size_t slots;
    struct peer_chunk *older;
};

struct spare_peer {
    struct peer_store *store;
    struct spare_peer *next;
};

/* A program's leak checker looks for pointers only in the mappings that it is told of. */
__attribute__((weak, visibility("default"))) void __lsan_register_root_region(const void *start,
                                                                              size_t size);
__attribute__((weak, visibility("default"))) void __lsan_unregister_root_region(const void *start,
                                                                                size_t size);

static bool add_chunk(struct peer_store *store) {
    size_t slots = store->chunks ? 2 * store->chunks->slots : FIRST_SLOTS;
    struct peer_chunk *chunk = mmap(NULL, slots * SLOT, PROT_READ | PROT_WRITE,
                                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (chunk == MAP_FAILED)
        return false;
    (void)madvise(chunk, slots * SLOT, MADV_NOHUGEPAGE);
    if (__lsan_register_root_region)
        __lsan_register_root_region(chunk, slots * SLOT);
    *chunk = (struct peer_chunk){slots, store->chunks};
    store->chunks = chunk;
    store->used = 1;
    return true;
}

weft_peer *peer_store_take(struct peer_store *store) {
    struct spare_peer *spare = store->spares;
    if (spare) {
        store->spares = spare->next;
        return memset(spare, 0, SLOT);
    }
    if ((!store->chunks || store->used == store->chunks->slots) && !add_chunk(store))
        return NULL;
    return (weft_peer *)((char *)store->chunks + store->used++ * SLOT);
}

void peer_store_reuse(struct peer_store *store, weft_peer *peer) {
    memset(peer, 0xa5, SLOT); /* so that a use after this crashes */
    store->spares = memcpy(peer, &(struct spare_peer){store, store->spares}, sizeof *store->spares);
}

static bool only_retired_between(const struct peer_chunk *chunk, size_t start, size_t end) {
    for (size_t slot = start / SLOT; slot * SLOT < end && slot < chunk->slots; slot++)
        if (*(const uintptr_t *)((const char *)chunk + slot * SLOT))
            return false;
    return true;
}

void peer_store_retire(struct peer_store *store, weft_peer *peer) {
    struct peer_chunk *chunk = store->chunks;
    while ((uintptr_t)peer - (uintptr_t)chunk >= chunk->slots * SLOT)
        chunk = chunk->older;
    memset(peer, 0, SLOT);
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    size_t start = (uintptr_t)peer - (uintptr_t)chunk;
    for (size_t at = start / page * page; at < start + SLOT; at += page)
        if (only_retired_between(chunk, at, at + page))
            (void)madvise((char *)chunk + at, page, MADV_DONTNEED);
}

void peer_store_free(struct peer_store *store) {
    for (struct peer_chunk *chunk; (chunk = store->chunks);) {
        store->chunks = chunk->older;
        if (__lsan_unregister_root_region)
            __lsan_unregister_root_region(chunk, chunk->slots * SLOT);
        munmap(chunk, chunk->slots * SLOT);
    }
}

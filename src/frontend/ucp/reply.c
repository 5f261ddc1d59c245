/* Memory for the endpoints that we make for replies. They go when their peer does, but a client may
 * have kept the pointer, and has no call to say so. So their addresses are never used again: such
 * an endpoint reads as zeros, which ep_lock() refuses, and a page of them goes back to the system.
 */
#include <sys/mman.h>
#include <unistd.h>

#include "frontend/ucp/objects.h"

enum { SLOT_SIZE = 512, ARENA_SIZE = 2 << 20 };

_Static_assert(sizeof(struct ucp_ep) <= SLOT_SIZE, "an endpoint fits its slot");

struct arena {
    struct arena *older;
    char *base;
    size_t used;
};

ucp_ep_h reply_ep_allocate(ucp_worker_h worker) {
    struct arena *arena = worker->arena;
    if (!arena || arena->used == ARENA_SIZE) {
        if (!(arena = malloc(sizeof *arena)))
            return NULL;
        *arena = (struct arena){.older = worker->arena,
                                .base = mmap(NULL, ARENA_SIZE, PROT_READ | PROT_WRITE,
                                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)};
        if (arena->base == MAP_FAILED) {
            free(arena);
            return NULL;
        }
        (void)madvise(arena->base, ARENA_SIZE, MADV_NOHUGEPAGE);
        worker->arena = arena;
    }
    arena->used += SLOT_SIZE;
    return (ucp_ep_h)(arena->base + arena->used - SLOT_SIZE);
}

void reply_ep_free(ucp_ep_h ep) {
    size_t page_size = (size_t)sysconf(_SC_PAGESIZE);
    char *page = (char *)ep - (uintptr_t)ep % page_size;
    memset(ep, 0, sizeof *ep);
    for (size_t at = 0; at < page_size; at += SLOT_SIZE)
        if (((ucp_ep_h)(page + at))->worker)
            return;
    (void)madvise(page, page_size, MADV_DONTNEED);
}

void reply_eps_close(ucp_worker_h worker) {
    for (struct arena *arena; (arena = worker->arena); free(arena)) {
        worker->arena = arena->older;
        munmap(arena->base, ARENA_SIZE);
    }
}

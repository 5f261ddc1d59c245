/* Frames that a full link has taken by defer(), in order. They go out before any later frame, and
 * the async thread sends them while the worker is away. The transport's lock guards the list.
 * All zeros is an empty backlog. */
#pragma once

#include <stdatomic.h>

#include "base/common.h"

struct backlog_frame {
    struct backlog_frame *next;
    uint32_t size;
    bool owed; /* see defer() in link.h */
    _Alignas(8) char bytes[];
};

struct backlog {
    struct backlog_frame *first, *last;
    size_t owed;           /* how many of the frames are */
    _Atomic size_t memory; /* what the frames take; the owner may read it without the lock */
};

/* False without memory. */
bool backlog_add(struct backlog *backlog, const void *bytes, size_t size, bool owed);
/* Frees the first frame. */
void backlog_pop(struct backlog *backlog);
void backlog_clear(struct backlog *backlog);

static inline size_t backlog_memory(const struct backlog *backlog) {
    return atomic_load_explicit(&backlog->memory, memory_order_relaxed);
}

/* A bounded cache of small freed blocks in front of malloc, for one owner. All zeros is empty. */
#pragma once

#include <stdlib.h>

#include "base/common.h"

#ifndef __has_feature
#define __has_feature(name) 0
#endif

enum { POOL_CLASSES = 20, POOL_STEP = 16, POOL_MAX_BYTES = 1 << 20 };

struct pool {
    void *free[POOL_CLASSES];
    size_t bytes;
};

/* Classes end at 8 bytes past a multiple of 16, where malloc's own do. */
static inline size_t pool_class(size_t size) {
#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
    return POOL_CLASSES + size; /* no caching, so that a use after free shows */
#else
    return (size + 7) / POOL_STEP;
#endif
}

static inline void *pool_get(struct pool *pool, size_t size) {
    size_t bin = pool_class(size);
    if (bin >= POOL_CLASSES)
        return malloc(size);
    void **block = pool->free[bin];
    if (!block)
        return malloc(bin * POOL_STEP + 8);
    pool->free[bin] = *block;
    pool->bytes -= bin * POOL_STEP;
    return block;
}

/* `size` is what pool_get() was given. */
static inline void pool_put(struct pool *pool, void *block, size_t size) {
    size_t bin = pool_class(size);
    if (bin >= POOL_CLASSES || pool->bytes >= POOL_MAX_BYTES) {
        free(block);
        return;
    }
    *(void **)block = pool->free[bin];
    pool->free[bin] = block;
    pool->bytes += bin * POOL_STEP;
}

static inline void pool_free(struct pool *pool) {
    for (size_t bin = 0; bin < POOL_CLASSES; bin++) {
        for (void **block; (block = pool->free[bin]); free(block))
            pool->free[bin] = *block;
    }
    pool->bytes = 0;
}

/* The one way to read and write wire data. Numbers are little-endian. Going past the end sets
 * `bad` and yields zeros, so a parser takes all its fields and then checks once. */
#pragma once

#include <string.h>

#include "base/common.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "Weft needs a little-endian processor");

struct cursor {
    uint8_t *at;
    size_t left;
    bool bad;
};

static inline struct cursor cursor_over(const void *bytes, size_t size) {
    return (struct cursor){(uint8_t *)bytes, size, false};
}

/* Steps over `size` bytes and returns their start, or NULL. */
static inline void *cursor_skip(struct cursor *cursor, size_t size) {
    if (UNLIKELY(size > cursor->left)) {
        cursor->bad = true;
        cursor->left = 0;
        return NULL;
    }
    cursor->at += size;
    cursor->left -= size;
    return cursor->at - size;
}

static inline void cursor_read(struct cursor *cursor, void *to, size_t size) {
    const void *from = cursor_skip(cursor, size);
    if (LIKELY(from))
        memcpy(to, from, size);
    else
        memset(to, 0, size);
}

static inline void cursor_write(struct cursor *cursor, const void *from, size_t size) {
    void *to = cursor_skip(cursor, size);
    if (LIKELY(to) && size)
        memcpy(to, from, size);
}

/* A number of 1 to 8 bytes. */
static inline uint64_t cursor_get(struct cursor *cursor, size_t size) {
    uint64_t value = 0;
    cursor_read(cursor, &value, size);
    return value;
}

static inline void cursor_put(struct cursor *cursor, uint64_t value, size_t size) {
    cursor_write(cursor, &value, size);
}

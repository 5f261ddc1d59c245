/* A run of bytes, which its holder may own. All zeros is an empty one. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

struct bytes {
    uint8_t *at;
    size_t size;
};

static inline void bytes_free(struct bytes *bytes) {
    free(bytes->at);
    *bytes = (struct bytes){0};
}

/* Replaces what `to` owns by a copy. False, with `to` as it was, if out of memory. */
static inline bool bytes_copy(struct bytes *to, struct bytes from) {
    uint8_t *copy = from.size ? malloc(from.size) : NULL;
    if (from.size && !copy)
        return false;
    if (copy)
        memcpy(copy, from.at, from.size);
    free(to->at);
    *to = (struct bytes){copy, from.size};
    return true;
}

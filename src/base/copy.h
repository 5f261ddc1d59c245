/* Copies of users' bytes. On Zen 3 the instruction with which the kernel and libc copy long runs is
 * twenty times slower if the destination lies 1 to 31 bytes further into its page than the source.
 * That is just where a header puts the bytes of an aligned buffer. */
#pragma once

#include <string.h>

#include "base/common.h"

enum { COPY_PAGE = 4096, COPY_SLOW_DISTANCE = 32, COPY_PART = 2048 };

/* The memcpy of libc uses another instruction for parts of this size. */
void copy_in_parts(void *to, const void *from, size_t size);

/* With non-temporal stores, where the processor has them. Call copy_fence() before the bytes are
 * handed over. */
void copy_past_caches(void *to, const void *from, size_t size);

static inline void copy_fence(void) {
#ifdef __SSE2__
    __builtin_ia32_sfence();
#endif
}

static inline bool copy_is_slow(const void *to, const void *from, size_t size) {
    return size > COPY_PART &&
           ((uintptr_t)to - (uintptr_t)from - 1) % COPY_PAGE < COPY_SLOW_DISTANCE - 1;
}

/* memcpy, without the call for short runs. Pointers may be NULL if the size is 0. */
static ALWAYS_INLINE void copy_bytes(void *to, const void *from, size_t size) {
    if (size >= 8 && size <= 16) {
        memcpy(to, from, 8);
        memcpy((char *)to + size - 8, (const char *)from + size - 8, 8);
    } else if (UNLIKELY(copy_is_slow(to, from, size))) {
        copy_in_parts(to, from, size);
    } else if (size) {
        memcpy(to, from, size);
    }
}

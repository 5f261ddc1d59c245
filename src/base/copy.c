/* The copies for cases in which memcpy is slow. */
#include "base/copy.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

void copy_in_parts(void *to, const void *from, size_t size) {
    for (size_t at = 0; at < size; at += COPY_PART) {
        size_t part = min_u64(size - at, COPY_PART);
        __asm__("" : "+r"(part)); /* or gcc, which knows the bound, uses that instruction itself */
        memcpy((char *)to + at, (const char *)from + at, part);
    }
}

void copy_past_caches(void *to, const void *from, size_t size) {
    size_t at = 0;
#ifdef __SSE2__
    at = min_u64(-(uintptr_t)to % 64, size);
    memcpy(to, from, at);
#pragma GCC unroll 4
    for (size_t end = size - (size - at) % 64; at < end; at += 16)
        _mm_stream_si128((void *)((char *)to + at),
                         _mm_loadu_si128((const void *)((const char *)from + at)));
#endif
    memcpy((char *)to + at, (const char *)from + at, size - at);
}

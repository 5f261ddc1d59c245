/* A caller's buffer, checked, and copies between its layout and a plain run of bytes. */
#pragma once

#include <string.h>
#include <weft/data.h>

#include "base/copy.h"
#include "mem/memory_kind.h"

struct span {
    char *base;
    uint64_t length;
    const weft_layout *layout; /* NULL if contiguous */
    union {
        /* Where the last copy ended in an iovec, so that going through it in parts stays linear. */
        struct {
            size_t piece;
            uint64_t piece_offset;
        };
        /* On a device: the caller's layout or NULL, and see gpu/staging.h. */
        struct {
            const weft_layout *shape;
            struct stage *stage;
        };
    };
};

/* A span on a device has that device's `mark` as its layout, so code for contiguous spans never
 * touches the memory. NULL for host memory. */
static inline struct device *span_device(const struct span *span) {
    return span->layout && !span->layout->kind ? (struct device *)span->layout : NULL;
}

/* A layout is read in place, and a program built with an older header has a shorter one. */
#define LAYOUT_HAS(layout, field)                                                                  \
    ((layout)->size >= offsetof(weft_layout, field) + sizeof(layout)->field)

static inline uint64_t layout_flags(const weft_layout *layout) {
    return LAYOUT_HAS(layout, flags) ? layout->flags : 0;
}

static inline bool layout_is_strided(const weft_layout *layout) {
    return layout->kind == WEFT_LAYOUT_STRIDED || layout->kind == WEFT_LAYOUT_NESTED;
}

/* Whether a copy runs code of the user's that must stay inside the user's calls. */
static inline bool span_is_owner_only(const struct span *span) {
    return span->layout && span->layout->kind == WEFT_LAYOUT_CALLBACKS &&
           !(layout_flags(span->layout) & WEFT_ANY_THREAD);
}

enum span_use { SPAN_READ = 1, SPAN_WRITE = 2 };

/* Checks a buffer, and finds where it lies. A layout that is contiguous after all is dropped. The
 * stream is left to the caller. */
weft_status span_init(struct span *span, const char *call, const weft_buffer *buffer,
                      enum span_use use);
/* The second half of that, for a span that has been checked or is trusted. */
weft_status span_locate(struct span *span, weft_memory memory, const void *stream);
void span_copy_layout(struct span *span, uint64_t offset, void *run, size_t size, bool to_run);

/* span_pack() for a layout that may stop short. Returns how many bytes it took, at least 1. */
size_t span_pack_some(struct span *span, uint64_t offset, void *to, size_t size);

static inline void span_contiguous(struct span *span, const void *base, uint64_t length) {
    span->base = (char *)base;
    span->length = length;
    span->layout = NULL;
}

/* Whether span_contiguous() is all that span_init() would do. */
static ALWAYS_INLINE bool buffer_is_plain(const weft_buffer *buffer) {
    return buffer->base && !((uintptr_t)buffer->layout | (uintptr_t)buffer->stream) &&
           memory_is_hosts(buffer->memory);
}

static inline void span_move_to(struct span *span, struct device *device) {
    span->shape = span->layout;
    span->stage = NULL;
    span->layout = (const weft_layout *)device;
}

static ALWAYS_INLINE void span_pack(struct span *span, uint64_t offset, void *to, size_t size) {
    if (UNLIKELY(span->layout))
        span_copy_layout(span, offset, to, size, true);
    else if (size)
        copy_bytes(to, span->base + offset, size);
}

static ALWAYS_INLINE void span_unpack(struct span *span, uint64_t offset, const void *from,
                                      size_t size) {
    if (UNLIKELY(span->layout))
        span_copy_layout(span, offset, (void *)from, size, false);
    else if (size && span->base + offset != from) /* it may have landed in place */
        copy_bytes(span->base + offset, from, size);
}

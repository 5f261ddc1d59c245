/* The checks of a buffer, and the walks through each kind of layout. */
#include "mem/span.h"

#include <inttypes.h>

#include "base/error.h"
#include "mem/strided.h"

static weft_status wrong_size(const char *call) {
    return error_set(WEFT_ERR_INVALID, "%s: set the layout's size to sizeof(weft_layout)", call);
}

static weft_status check_base(const struct span *span, const char *call) {
    if (span->base || !span->length)
        return WEFT_OK;
    return error_set(WEFT_ERR_INVALID, "%s: the buffer is NULL, but its length is %" PRIu64, call,
                     span->length);
}

static weft_status check_iovec(struct span *span, const char *call) {
    const weft_layout *layout = span->layout;
    if (!layout->pieces && layout->piece_count)
        return error_null(call, "layout's list of pieces");
    uint64_t total = 0;
    for (size_t i = 0; i < layout->piece_count; i++) {
        if (!layout->pieces[i].base && layout->pieces[i].length)
            return error_set(WEFT_ERR_INVALID, "%s: piece %zu of the layout is NULL", call, i);
        if (__builtin_add_overflow(total, layout->pieces[i].length, &total))
            return error_set(WEFT_ERR_INVALID, "%s: the pieces' lengths overflow", call);
    }
    if (total < span->length)
        return error_set(WEFT_ERR_INVALID,
                         "%s: the buffer's length is %" PRIu64 ", but its pieces hold %" PRIu64,
                         call, span->length, total);
    if (layout->piece_count && layout->pieces[0].length >= span->length)
        span_contiguous(span, layout->pieces[0].base, span->length);
    return WEFT_OK;
}

static weft_status check_strided(struct span *span, const char *call) {
    const weft_layout *layout = span->layout;
    if (!layout->block && span->length)
        return error_set(WEFT_ERR_INVALID, "%s: a strided layout's block is 0 bytes", call);
    if (layout->block >= span->length || (int64_t)layout->block == layout->stride)
        span->layout = NULL;
    return check_base(span, call);
}

static weft_status check_nested(struct span *span, const char *call) {
    const weft_layout *layout = span->layout;
    if (!LAYOUT_HAS(layout, dimension_count))
        return wrong_size(call);
    if (!layout->dimensions && layout->dimension_count)
        return error_null(call, "layout's list of dimensions");
    uint64_t total = layout->block;
    bool contiguous = true;
    for (size_t at = layout->dimension_count; at--;) {
        const weft_dimension *dimension = &layout->dimensions[at];
        contiguous &=
            total >= span->length || dimension->count == 1 || (uint64_t)dimension->stride == total;
        if (__builtin_mul_overflow(total, dimension->count, &total))
            return error_set(WEFT_ERR_INVALID, "%s: the counts of the dimensions overflow", call);
    }
    if (total < span->length)
        return error_set(WEFT_ERR_INVALID,
                         "%s: the buffer's length is %" PRIu64 ", but its dimensions hold %" PRIu64,
                         call, span->length, total);
    if (contiguous)
        span->layout = NULL;
    return check_base(span, call);
}

static weft_status check_layout(struct span *span, const char *call, enum span_use use) {
    const weft_layout *layout = span->layout;
    if (!layout)
        return check_base(span, call);
    if (!LAYOUT_HAS(layout, unpack) || layout->size > ARGS_MAX)
        return wrong_size(call);
    if (layout_flags(layout) & ~(uint64_t)WEFT_ANY_THREAD)
        return error_set(WEFT_ERR_UNSUPPORTED,
                         "%s: the layout has a flag that this Weft lacks; use a newer Weft", call);
    weft_status status = args_check_later(call, layout, sizeof *layout, layout->size);
    if (status != WEFT_OK)
        return status;
    switch (layout->kind) {
    case WEFT_LAYOUT_IOVEC:
        return check_iovec(span, call);
    case WEFT_LAYOUT_STRIDED:
        return check_strided(span, call);
    case WEFT_LAYOUT_NESTED:
        return check_nested(span, call);
    case WEFT_LAYOUT_CALLBACKS:
        if ((use & SPAN_READ) && !layout->pack)
            return error_null(call, "layout's pack callback");
        if ((use & SPAN_WRITE) && !layout->unpack)
            return error_null(call, "layout's unpack callback");
        return WEFT_OK;
    }
    return error_set(WEFT_ERR_INVALID, "%s: unknown layout kind %d", call, (int)layout->kind);
}

/* An iovec may mix memories, since a device can copy the host's pieces too. What the base of
 * callbacks means, only they know. */
weft_status span_locate(struct span *span, weft_memory memory, const void *stream) {
    const weft_layout *layout = span->layout;
    bool listed = layout && layout->kind == WEFT_LAYOUT_IOVEC;
    bool plain = span->length && (!layout || layout_is_strided(layout));
    struct device *device;
    weft_status status = device_find_for(plain ? span->base : NULL, memory, stream, &device);
    for (size_t i = 0; listed && span->length && i < layout->piece_count; i++)
        if (status == WEFT_OK && !device && layout->pieces[i].length)
            status = device_find_for(layout->pieces[i].base, WEFT_MEMORY_DETECT, stream, &device);
    if (device)
        span_move_to(span, device);
    return status;
}

weft_status span_init(struct span *span, const char *call, const weft_buffer *buffer,
                      enum span_use use) {
    weft_memory memory = buffer->memory;
    *span = (struct span){.base = buffer->base, .length = buffer->length, .layout = buffer->layout};
    if ((unsigned)memory > MEMORY_KIND_LAST)
        return error_set(WEFT_ERR_INVALID, "%s: unknown memory kind %d", call, (int)memory);
    weft_status status = check_layout(span, call, use);
    if (LIKELY(status != WEFT_OK || memory_is_hosts(memory)))
        return status;
    status = span_locate(span, memory, buffer->stream);
    return status == WEFT_OK ? status : error_set(status, "%s: %s", call, weft_last_error());
}

static ALWAYS_INLINE void copy_part(char *part, char *run, size_t size, bool to_run) {
    copy_bytes(to_run ? run : part, to_run ? part : run, size);
}

static void copy_iovec(struct span *span, uint64_t offset, char *run, size_t size, bool to_run) {
    if (offset < span->piece_offset)
        span->piece = span->piece_offset = 0;
    while (size) {
        const weft_iovec *piece = &span->layout->pieces[span->piece];
        uint64_t inside = offset - span->piece_offset;
        if (inside >= piece->length) {
            span->piece++;
            span->piece_offset += piece->length;
            continue;
        }
        size_t part = min_u64(size, piece->length - inside);
        copy_part((char *)piece->base + inside, run, part, to_run);
        offset += part;
        run += part;
        size -= part;
    }
}

void span_copy_layout(struct span *span, uint64_t offset, void *run, size_t size, bool to_run) {
    if (!size)
        return;
    if (span_device(span))
        span_copy_staged(span, offset, run, size, to_run);
    else if (span->layout->kind == WEFT_LAYOUT_IOVEC)
        copy_iovec(span, offset, run, size, to_run);
    else if (layout_is_strided(span->layout) && to_run)
        strided_pack(span->layout, span->base, offset, run, size);
    else if (layout_is_strided(span->layout))
        strided_unpack(span->layout, span->base, offset, run, size);
    else if (to_run)
        span->layout->pack(span->base, offset, run, size);
    else
        span->layout->unpack(span->base, offset, run, size);
}

size_t span_pack_some(struct span *span, uint64_t offset, void *to, size_t size) {
    const weft_layout *layout = span->layout;
    bool may_stop = size && layout->kind == WEFT_LAYOUT_CALLBACKS &&
                    LAYOUT_HAS(layout, pack_some) && layout->pack_some;
    size_t packed = may_stop ? layout->pack_some(span->base, offset, to, size) : 0;
    if (packed && packed <= size)
        return packed;
    span_copy_layout(span, offset, to, size, true);
    return size;
}

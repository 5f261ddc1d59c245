/* The public copies between a buffer of any layout and its packed form. */
#include <inttypes.h>

#include "base/error.h"
#include "gpu/staging.h"

static weft_status copy(const char *call, const weft_buffer *buffer, uint64_t offset, void *packed,
                        size_t length, enum span_use use) {
    if (!buffer || (length && !packed))
        return error_null(call, buffer ? "packed form" : "buffer");
    if (buffer->stream)
        return error_set(WEFT_ERR_INVALID, "%s: it copies at once, and takes no stream", call);
    if (offset > buffer->length || length > buffer->length - offset)
        return error_set(WEFT_ERR_INVALID,
                         "%s: %zu bytes at offset %" PRIu64 " do not lie in the buffer's %" PRIu64,
                         call, length, offset, buffer->length);
    struct span span;
    weft_status status = span_init(&span, call, buffer, use);
    if (status == WEFT_OK && length)
        status = device_refuse(call, "packed form", packed);
    if (status != WEFT_OK)
        return status;
    if (use == SPAN_READ)
        span_pack(&span, offset, packed, length);
    else
        span_unpack(&span, offset, packed, length);
    return span_end(&span, true);
}

weft_status weft_pack(const weft_buffer *from, uint64_t offset, void *to, size_t length) {
    return copy(__func__, from, offset, to, length, SPAN_READ);
}

weft_status weft_unpack(const weft_buffer *to, uint64_t offset, const void *from, size_t length) {
    return copy(__func__, to, offset, (void *)from, length, SPAN_WRITE);
}

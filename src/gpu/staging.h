/* Spans that lie on a device. Their bytes pass through a stage: a pinned buffer of two halves, of
 * which the device copies one while the host works on the other. A span takes a stage at its first
 * use, and keeps it until stage_end(). After a failure, all further use of it does nothing. */
#pragma once

#include "gpu/device.h"
#include "mem/span.h"

struct copy_runs;

/* Some of the `*size` bytes at `offset`, at least 64 KiB from offset 0, until the next call. NULL
 * if the device has failed. */
const char *stage_read(struct span *span, uint64_t offset, uint64_t *size);
/* Where these bytes may be put before stage_write(), which then need not copy them; or NULL. */
void *stage_place(struct span *span, uint64_t offset, uint64_t size);
void stage_write(struct span *span, uint64_t offset, const void *bytes, uint64_t size);
/* Moves a contiguous span on to other bytes, which may be any memory. */
void stage_aim(struct span *span, void *base, uint64_t length);
/* Before something else writes to the span: what the stage holds is older. Takes any span. */
void stage_settle(struct span *span);
bool stage_has_failed(const struct span *span);
/* Waits for the device's copies, and tells of the first failure. Without `keep`, bytes that are
 * still in the stage never reach the device. The span can be used again. */
weft_status stage_end(struct span *span, bool keep);
/* Copies all of the span, and ends. */
weft_status stage_copy_whole(struct span *span, void *run, bool to_run);

/* These take any span. */
static inline bool span_failed(const struct span *span) {
    return span_device(span) && stage_has_failed(span);
}

static inline weft_status span_end(struct span *span, bool keep) {
    return UNLIKELY(span_device(span)) && span->stage ? stage_end(span, keep) : WEFT_OK;
}

/* Where bytes may land before span_unpack(), or NULL. */
static inline void *span_place(struct span *span, uint64_t offset, uint64_t size) {
    if (!span->layout)
        return span->base + offset;
    return span_device(span) ? stage_place(span, offset, size) : NULL;
}

/* Makes sure that a span_pack() of a short span cannot fail. */
static inline bool span_fetch(struct span *span) {
    uint64_t size = span->length;
    return LIKELY(!span_device(span)) || stage_read(span, 0, &size);
}

/* ---- From device to device. ---- */

/* It waits for the copy. `near` says that a kernel on this device can use all the addresses. */
weft_status span_copy_device(struct span *span, uint64_t offset, void *run, uint64_t size,
                             bool to_run, bool near);
weft_status device_queue_runs(struct device *device, const struct copy_runs *list, size_t count,
                              bool near);
/* Waits for what was queued, even if the queueing failed part of the way. */
weft_status device_finish(struct device *device, weft_status queued);

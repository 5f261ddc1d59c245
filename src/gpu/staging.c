/* Staging. At most one copy of a stage is under way, so waiting for the stream is enough. */
#include "gpu/staging.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "gpu/kernels.h"
#include "mem/strided.h"

enum { HALF = DEVICE_BUFFER_SIZE / 2, UNPINNED = -1 };

/* Where the last copy ended in an iovec. */
struct bookmark {
    size_t piece;
    uint64_t offset;
};

struct stage {
    char *near, *far;  /* the host's half, and the device's */
    uint64_t at, held; /* what the host's half has of the span */
    uint64_t ahead;    /* how many of the bytes after those are being read into the other */
    bool writes, busy;
    int buffer;
    struct bookmark bookmark;
    weft_status status;
    char why[200];
    char unpinned[];
};

static struct stage no_stage = {.status = WEFT_ERR_NO_MEMORY,
                                .why = "out of memory for a copy from or to the device"};

/* ---- Copies by the device ---- */

weft_status device_queue_runs(struct device *device, const struct copy_runs *list, size_t count,
                              bool near) {
    if (near && count && (count > 1 || list->count > 1) && kernels_ready(device))
        return kernels_copy(device, device->copies, list, count);
    weft_status status = WEFT_OK;
    for (; count && status == WEFT_OK; count--, list++)
        status = device->ops->copy(device, device->copies, list->to, list->to_stride, list->from,
                                   list->from_stride, list->size, list->count);
    return status;
}

/* The longest regular part of the span from `offset` on, as the source of a copy. */
static struct copy_runs regular_runs(const struct span *span, struct bookmark *bookmark,
                                     uint64_t offset, uint64_t size) {
    const weft_layout *shape = span->shape;
    if (!shape)
        return (struct copy_runs){.from = span->base + offset, .size = size, .count = 1};
    if (layout_is_strided(shape)) {
        struct strided_runs runs = strided_locate(shape, span->base, offset, size);
        return (struct copy_runs){
            .from = runs.first, .from_stride = runs.stride, .size = runs.size, .count = runs.count};
    }
    if (offset < bookmark->offset)
        *bookmark = (struct bookmark){0};
    while (offset - bookmark->offset >= shape->pieces[bookmark->piece].length)
        bookmark->offset += shape->pieces[bookmark->piece++].length;
    const weft_iovec *piece = &shape->pieces[bookmark->piece];
    uint64_t inside = offset - bookmark->offset;
    return (struct copy_runs){.from = (char *)piece->base + inside,
                              .size = min_u64(size, piece->length - inside),
                              .count = 1};
}

static weft_status queue(const struct span *span, struct bookmark *bookmark, uint64_t offset,
                         char *run, uint64_t size, bool to_run, bool near) {
    weft_status status = WEFT_OK;
    for (uint64_t done = 0; done < size && status == WEFT_OK;) {
        struct copy_runs runs = regular_runs(span, bookmark, offset + done, size - done);
        runs.to = to_run ? run + done : (char *)runs.from;
        runs.from = to_run ? runs.from : run + done;
        runs.to_stride = to_run ? (int64_t)runs.size : runs.from_stride;
        runs.from_stride = to_run ? runs.from_stride : (int64_t)runs.size;
        status = device_queue_runs(span_device(span), &runs, 1, near);
        done += runs.size * runs.count;
    }
    return status;
}

weft_status device_finish(struct device *device, weft_status queued) {
    weft_status status = device->ops->finish(device, device->copies);
    return status != WEFT_OK ? status : queued;
}

/* ---- Stages ---- */

static int take_buffer(struct device *device) {
    uint32_t taken = device->buffers_taken;
    for (int first; (first = __builtin_ctz(~taken)) < DEVICE_BUFFERS;)
        if (atomic_compare_exchange_weak(&device->buffers_taken, &taken, taken | 1U << first))
            return first;
    return UNPINNED;
}

/* Once the pinned buffers are all taken, the driver stages plain ones, with no overlap. */
static struct stage *stage_of(struct span *span) {
    if (span->stage)
        return span->stage;
    struct device *device = span_device(span);
    int buffer = take_buffer(device);
    struct stage *stage = malloc(sizeof *stage + (buffer == UNPINNED ? DEVICE_BUFFER_SIZE : 0));
    if (!stage) {
        device->buffers_taken &= buffer == UNPINNED ? ~0U : ~(1U << buffer);
        return span->stage = &no_stage;
    }
    *stage = (struct stage){.buffer = buffer};
    stage->near = buffer == UNPINNED ? stage->unpinned
                                     : device->buffers + (size_t)buffer * DEVICE_BUFFER_SIZE;
    stage->far = stage->near + HALF;
    return span->stage = stage;
}

static void note(struct stage *stage, weft_status status) {
    if (status == WEFT_OK || stage->status != WEFT_OK)
        return;
    stage->status = status;
    (void)snprintf(stage->why, sizeof stage->why, "cannot copy %s the device: %.160s",
                   stage->writes ? "to" : "from", weft_last_error());
}

static void await(struct span *span) {
    if (span->stage->busy)
        note(span->stage, device_finish(span_device(span), WEFT_OK));
    span->stage->busy = false;
}

static void swap_halves(struct span *span) {
    struct stage *stage = span->stage;
    char *near = stage->near;
    await(span);
    stage->near = stage->far;
    stage->far = near;
}

static uint64_t copy_far_half(struct span *span, uint64_t offset, uint64_t size) {
    struct stage *stage = span->stage;
    if (size && stage->status == WEFT_OK) {
        stage->busy = true;
        note(stage, queue(span, &stage->bookmark, offset, stage->far, size, !stage->writes, false));
    }
    return size;
}

const char *stage_read(struct span *span, uint64_t offset, uint64_t *size) {
    struct stage *stage = stage_of(span);
    if (stage->status == WEFT_OK && offset - stage->at >= stage->held) {
        if (!stage->ahead || offset != stage->at + stage->held)
            stage->ahead = copy_far_half(span, offset, min_u64(span->length - offset, HALF));
        swap_halves(span);
        stage->at = offset;
        stage->held = stage->ahead;
        uint64_t next = offset + stage->held;
        stage->ahead = copy_far_half(span, next, min_u64(span->length - next, HALF));
    }
    if (stage->status != WEFT_OK)
        return NULL;
    *size = min_u64(*size, stage->at + stage->held - offset);
    return stage->near + (offset - stage->at);
}

static void flush(struct span *span) {
    if (!span->stage || !span->stage->writes || !span->stage->held)
        return;
    swap_halves(span);
    copy_far_half(span, span->stage->at, span->stage->held);
    span->stage->held = 0;
}

void *stage_place(struct span *span, uint64_t offset, uint64_t size) {
    struct stage *stage = stage_of(span);
    if (stage->status != WEFT_OK || size > HALF)
        return NULL;
    stage->writes = true;
    if (offset != stage->at + stage->held || size > HALF - stage->held) {
        flush(span);
        stage->at = offset;
    }
    return stage->near + stage->held;
}

void stage_write(struct span *span, uint64_t offset, const void *bytes, uint64_t size) {
    for (uint64_t done = 0, part; done < size; done += part) {
        part = min_u64(size - done, HALF);
        char *place = stage_place(span, offset + done, part);
        if (!place)
            return;
        if (place != bytes)
            memcpy(place, (const char *)bytes + done, part);
        if ((span->stage->held += part) == HALF)
            flush(span);
    }
}

void span_copy_staged(struct span *span, uint64_t offset, char *run, size_t size, bool to_run) {
    if (!to_run)
        stage_write(span, offset, run, size);
    for (uint64_t done = 0, part; to_run && done < size; done += part) {
        part = size - done;
        const char *bytes = stage_read(span, offset + done, &part);
        if (!bytes)
            return;
        memcpy(run + done, bytes, part);
    }
}

void stage_aim(struct span *span, void *base, uint64_t length) {
    if (span->base == base && span->length == length)
        return;
    flush(span);
    if (span->stage && span->stage != &no_stage)
        span->stage->held = span->stage->ahead = 0;
    span->base = base;
    span->length = length;
}

void stage_settle(struct span *span) {
    if (!span_device(span) || !span->stage || span->stage == &no_stage)
        return;
    flush(span);
    await(span);
}

weft_status span_copy_device(struct span *span, uint64_t offset, void *run, uint64_t size,
                             bool to_run, bool near) {
    stage_settle(span);
    return device_finish(span_device(span),
                         queue(span, &(struct bookmark){0}, offset, run, size, to_run, near));
}

weft_status stage_copy_whole(struct span *span, void *run, bool to_run) {
    span_copy_layout(span, 0, run, span->length, to_run);
    return span_end(span, true);
}

bool stage_has_failed(const struct span *span) {
    return span->stage && span->stage->status != WEFT_OK;
}

weft_status stage_end(struct span *span, bool keep) {
    struct stage *stage = span->stage;
    if (keep)
        flush(span);
    if (stage != &no_stage)
        await(span);
    weft_status status = stage->status;
    if (status != WEFT_OK)
        error_write("%s", stage->why);
    span->stage = NULL;
    if (stage == &no_stage)
        return status;
    if (stage->buffer != UNPINNED)
        span_device(span)->buffers_taken &= ~(1U << stage->buffer);
    free(stage);
    return status;
}

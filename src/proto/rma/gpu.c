/* Regions that may lie on a device. An origin on the same host copies from its own device to such
 * a region directly, and waits for that, as it does for mapped host memory. All else goes as
 * frames, which the target stages. So only the target carries out atomics. */
#include "gpu/kernels.h"
#include "proto/rma/state.h"

/* ---- The target ---- */

bool extent_span(const struct extent *extent, const struct range *range, struct span *span) {
    char *base = extent_at(extent, range->offset);
    if (span_device(span) && span->stage && span->base == base)
        return true;
    (void)span_end(span, false);
    span_contiguous(span, base, range->length);
    return !extent_needs_look(extent) || span_locate(span, WEFT_MEMORY_DETECT, NULL) == WEFT_OK;
}

static enum refusal copy(struct span *span, void *bytes, bool reading) {
    return stage_copy_whole(span, bytes, reading) == WEFT_OK ? ALLOWED : REFUSED_DEVICE;
}

enum refusal extent_copy_slowly(const struct extent *extent, const struct range *range, void *bytes,
                                bool reading) {
    struct span span = {0};
    if (!extent_span(extent, range, &span))
        return REFUSED_DEVICE;
    if (span.layout)
        return copy(&span, bytes, reading);
    move_bytes(reading ? bytes : span.base, reading ? span.base : bytes, span.length);
    return ALLOWED;
}

enum refusal extent_update_slowly(const struct extent *extent, const struct range *range,
                                  const struct update *update) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    _Alignas(8) char values[RMA_VECTOR_MAX];
    struct span span = {0};
    if (!extent_span(extent, range, &span))
        return REFUSED_DEVICE;
    if (!span.layout) {
        update_apply(update, span.base, span.length);
        return ALLOWED;
    }
    pthread_mutex_lock(&lock);
    enum refusal why = copy(&span, values, true);
    if (!why)
        update_apply(update, values, span.length);
    if (!why && update->kind != WEFT_ATOMIC_READ)
        why = copy(&span, values, false);
    pthread_mutex_unlock(&lock);
    return why;
}

/* ---- The origin ---- */

bool rma_own_on_device(struct rma *rma, const struct range *range) {
    struct span span = {0};
    const struct extent *extent = hazard_extent(&rma->per_worker->hazard, range->key);
    bool found = extent && (!extent_span(extent, range, &span) || span.layout);
    hazard_leave(&rma->per_worker->hazard);
    return found;
}

/* Goes as far as the pieces have this key and are allowed. */
static bool copy_pieces(struct op *op, uint64_t key, const struct extent *extent, bool near) {
    struct access *access = access_of(op);
    struct device *device = span_device(&op->span);
    bool put = access->kind == ACCESS_PUT;
    struct copy_runs list[COPY_LIST];
    size_t count = 0;
    uint64_t bytes = 0;
    weft_status status = WEFT_OK;
    struct walk walk = access->out;
    for (; walk.piece < access->pieces && status == WEFT_OK; walk.piece++) {
        struct piece piece = access_piece(op, &walk);
        uint64_t length = piece.range.length;
        if (piece.range.key != key ||
            extent_check(extent, piece.range.offset, length, put ? TO_WRITE : TO_READ))
            break;
        char *remote = extent_at(extent, piece.range.offset);
        bytes += length;
        if (!access->batch)
            status = span_copy_device(&op->span, 0, remote, length, put, near);
        else
            list[count++] = (struct copy_runs){put ? remote : piece.local,
                                               put ? piece.local : remote, length, .count = 1};
        if (count == COPY_LIST) {
            status = device_queue_runs(device, list, count, near);
            count = 0;
        }
    }
    if (access->batch)
        status = device_finish(
            device, status == WEFT_OK ? device_queue_runs(device, list, count, near) : status);
    if (status != WEFT_OK || walk.piece == access->out.piece)
        return false;
    access->out = walk;
    notes_count(&op->peer->notes, PATH_DEVICE_COPIES, bytes);
    return true;
}

bool rma_copy_between_devices(struct op *op, uint64_t key, const struct mapping *mapping) {
    struct device *device = span_device(&op->span);
    if (!device || access_of(op)->kind == ACCESS_ATOMIC)
        return false;
    if (!mapping) {
        struct hazard *hazard = &op->peer->rma->per_worker->hazard;
        bool moved = copy_pieces(op, key, hazard_extent(hazard, key), false);
        hazard_leave(hazard);
        return moved;
    }
    struct device_export *export = (struct device_export *)mapping->extent.base;
    struct extent extent = mapping->extent;
    struct device_import *import = NULL;
    /* This raise and the load below pair with their opposites in weft_region_close(). */
    export->copying++;
    void *base = *mapping->entry_serial != mapping->serial
                     ? NULL
                     : gpu_ipc_map(op->peer, device, &export->body, extent.length, &import);
    extent.base = (uintptr_t)base;
    extent.first = export->first;
    bool near = import && !(access_of(op)->batch && batch_is_mixed(access_of(op)->batch));
    bool moved = base && copy_pieces(op, key, &extent, near);
    export->copying--;
    device_import_release(import);
    return moved;
}

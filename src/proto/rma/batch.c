/* Batches. A batch keeps its list as given, so a strided run costs the same however long it is.
 * It never changes, and its ops and its owner share it by a count. */
#include <inttypes.h>

#include "proto/rma/state.h"

struct run {
    weft_pieces pieces; /* the count is at least 1 */
    uint64_t first;     /* the number of its first piece */
};

struct weft_batch {
    _Atomic size_t references;
    uint64_t pieces;
    bool lacks_local;  /* so it can only be a remote batch */
    bool equal_length; /* of all pieces */
    bool mixed;
    struct device *device; /* of the first local piece that lies on one */
    size_t run_count;
    struct run runs[];
};

static const struct run *find_run(const weft_batch *batch, uint64_t piece, size_t *hint) {
    if (batch->run_count == batch->pieces)
        return &batch->runs[piece];
    const struct run *run = &batch->runs[*hint];
    if (piece - run->first < run->pieces.count)
        return run;
    size_t low = 0;
    for (size_t high = batch->run_count; high - low > 1;) {
        size_t middle = (low + high) / 2;
        *(batch->runs[middle].first <= piece ? &low : &high) = middle;
    }
    *hint = low;
    return &batch->runs[low];
}

struct piece batch_piece(const struct access *access, struct walk *walk) {
    uint64_t here = access->picks ? access->picks[walk->piece] : walk->piece;
    uint64_t there = access->remote_picks ? access->remote_picks[walk->piece] : here;
    const struct run *local = find_run(access->batch, here, &walk->runs[0]);
    const struct run *remote = find_run(access->remote_batch, there, &walk->runs[1]);
    uintptr_t start = (uintptr_t)local->pieces.local +
                      (here - local->first) * (uint64_t)local->pieces.local_stride;
    uint64_t offset =
        remote->pieces.offset + (there - remote->first) * (uint64_t)remote->pieces.remote_stride;
    return (struct piece){(char *)start, {remote->pieces.key, offset, local->pieces.length}};
}

/* ---- Batches too large for the caches. memcpy sees only one piece, so it would read each line
 * before overwriting it, which it does not do in one large copy. ---- */

enum { STREAMED_BATCH_MIN = 16 << 20, STREAMED_PIECE_MIN = 512 };

static void copy_piece(char *to, const char *from, size_t size) {
    if (size >= STREAMED_PIECE_MIN)
        copy_past_caches(to, from, size);
    else
        move_bytes(to, from, size);
}

/* The last piece with this key, and one that is refused, are left to the caller and its checks. */
struct piece batch_stream(struct access *access, const struct mapping *mapping,
                          struct piece piece) {
    const struct extent *extent = &mapping->extent;
    bool put = access->kind == ACCESS_PUT;
    if (piece.range.length < STREAMED_PIECE_MIN ||
        access->pieces < STREAMED_BATCH_MIN / piece.range.length)
        return piece;
    for (struct walk ahead = access->out; ++ahead.piece < access->pieces; access->out = ahead) {
        struct piece next = batch_piece(access, &ahead);
        if (next.range.key != mapping->key ||
            extent_check(extent, piece.range.offset, piece.range.length, put ? TO_WRITE : TO_READ))
            break;
        /* One line is enough to have the next pages' addresses translated meanwhile. */
        __builtin_prefetch(next.local);
        __builtin_prefetch(extent_at(extent, next.range.offset));
        char *remote = extent_at(extent, piece.range.offset);
        copy_piece(put ? remote : piece.local, put ? piece.local : remote, piece.range.length);
        piece = next;
    }
    copy_fence();
    return piece;
}

/* ---- Opening and posting ---- */

/* Whether the last of `count` starts, a stride apart, is still a 64-bit number. */
static bool strides_fit(uint64_t start, int64_t stride, uint64_t count) {
    __int128 last = start + (__int128)stride * (count - 1);
    return last >= 0 && last <= UINT64_MAX;
}

static weft_status locate(weft_batch *batch) {
    for (size_t i = 0; i < batch->run_count; i++) {
        struct device *device;
        weft_status status = device_find(batch->runs[i].pieces.local, WEFT_MEMORY_DETECT, &device);
        if (status != WEFT_OK)
            return status;
        batch->mixed |= i && device != batch->device;
        batch->device = batch->device ? batch->device : device;
    }
    return WEFT_OK;
}

weft_status weft_batch_open(const weft_pieces *list, size_t count, weft_batch **opened) {
    if (!opened)
        return error_null(__func__, "place for the batch");
    *opened = NULL;
    if (!list && count)
        return error_null(__func__, "list");
    weft_batch *batch = count > SIZE_MAX / 2 / sizeof(struct run)
                            ? NULL
                            : malloc(sizeof *batch + count * sizeof(struct run));
    if (!batch)
        return error_no_memory("a batch");
    *batch = (weft_batch){.references = 1, .equal_length = true, .run_count = count};
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++) {
        weft_pieces pieces = list[i];
        pieces.count = max_u64(pieces.count, 1);
        batch->runs[i] = (struct run){pieces, batch->pieces};
        batch->lacks_local |= !pieces.local && pieces.length;
        batch->equal_length &= pieces.length == list[0].length;
        uint64_t run_bytes;
        if (pieces.count > INT64_MAX ||
            __builtin_add_overflow(batch->pieces, pieces.count, &batch->pieces) ||
            __builtin_mul_overflow(pieces.length, pieces.count, &run_bytes) ||
            __builtin_add_overflow(bytes, run_bytes, &bytes) ||
            !strides_fit((uintptr_t)pieces.local, pieces.local_stride, pieces.count) ||
            !strides_fit(pieces.offset, pieces.remote_stride, pieces.count)) {
            free(batch);
            return error_set(WEFT_ERR_INVALID,
                             "%s: the count, length or strides of entry %zu overflow, or lead to "
                             "an offset below 0",
                             __func__, i);
        }
    }
    weft_status status = device_suspected() ? locate(batch) : WEFT_OK;
    if (status == WEFT_OK)
        *opened = batch;
    else
        free(batch);
    return status;
}

bool batch_is_mixed(const weft_batch *batch) {
    return batch->mixed;
}

void weft_batch_close(weft_batch *batch) {
    if (batch && atomic_fetch_sub(&batch->references, 1) == 1)
        free(batch);
}

void batch_release(struct access *access) {
    weft_batch_close(access->batch);
    weft_batch_close(access->remote_batch);
    access->batch = NULL;
}

/* Before anything moves, so that a bad pick changes nothing. */
static weft_status check_picks(const char *call, const struct access *access) {
    const weft_batch *local = access->batch;
    const weft_batch *remote = access->remote_batch;
    if (local == remote && !access->picks && !access->remote_picks)
        return WEFT_OK;
    bool alike = local->equal_length && remote->equal_length && local->pieces && remote->pieces &&
                 local->runs[0].pieces.length == remote->runs[0].pieces.length;
    size_t hints[2] = {0};
    for (uint64_t n = 0; n < access->pieces; n++) {
        uint64_t here = access->picks ? access->picks[n] : n;
        uint64_t there = access->remote_picks ? access->remote_picks[n] : here;
        bool ours = here >= local->pieces;
        if (ours || there >= remote->pieces)
            return error_set(
                WEFT_ERR_INVALID,
                "%s: pick %" PRIu64 " is piece %" PRIu64 ", but the %sbatch has %" PRIu64, call, n,
                ours ? here : there, ours ? "" : "remote ", ours ? local->pieces : remote->pieces);
        if (!alike && find_run(local, here, &hints[0])->pieces.length !=
                          find_run(remote, there, &hints[1])->pieces.length)
            return error_set(WEFT_ERR_INVALID,
                             "%s: pick %" PRIu64 " pairs pieces of different lengths", call, n);
    }
    return WEFT_OK;
}

static weft_status post(const char *call, weft_peer *peer, enum access_kind kind, weft_batch *batch,
                        const weft_batch_args *args, weft_op *op) {
    if (!peer || !batch)
        return op_settle(op, error_null(call, peer ? "batch" : "peer"));
    if (batch->lacks_local)
        return op_settle(op, error_null(call, "local side of a piece"));
    weft_batch_args known;
    weft_op own;
    op = op_or(op, &own);
    struct access *access = access_begin(op, peer, kind);
    weft_status status = args_read(call, &known, sizeof known, args, WEFT_DELIVERED);
    if (status != WEFT_OK ||
        (status = access_set(access, call, known.flags, known.notice)) != WEFT_OK)
        return op_settle(op, status);
    bool picked = known.picks || known.remote_picks;
    if (known.pick_count && !picked)
        return op_settle(op, error_null(call, "list of picks"));
    access->batch = batch;
    access->remote_batch = known.remote_batch ? known.remote_batch : batch;
    access->picks = known.picks;
    access->remote_picks = known.remote_picks;
    access->pieces = picked ? known.pick_count : batch->pieces;
    if ((status = check_picks(call, access)) != WEFT_OK)
        return op_settle(op, status);
    access->batch->references++;
    access->remote_batch->references++;
    if (batch->device)
        span_move_to(&((struct op *)op)->span, batch->device);
    return known.stream ? access_run_on(known.stream, op, &own) : access_run(op, &own);
}

weft_status weft_batch_put(weft_peer *to, weft_batch *batch, const weft_batch_args *args,
                           weft_op *op) {
    return post(__func__, to, ACCESS_PUT, batch, args, op);
}

weft_status weft_batch_get(weft_peer *from, weft_batch *batch, const weft_batch_args *args,
                           weft_op *op) {
    return post(__func__, from, ACCESS_GET, batch, args, op);
}

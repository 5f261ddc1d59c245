/* Copies between blocks at fixed strides and their packed form. A call of memcpy costs several
 * times the copy of a small block, so each class of block sizes has a loop of its own. */
#include "mem/strided.h"

#include <stdatomic.h>

#include "base/copy.h"

enum { INLINE_BLOCK_MAX = 512, VECTOR = 16 };

/* A strided layout is one dimension that never ends. */
static weft_dimension innermost(const weft_layout *layout) {
    if (layout->kind == WEFT_LAYOUT_STRIDED)
        return (weft_dimension){UINT64_MAX, layout->stride};
    return layout->dimensions[layout->dimension_count - 1];
}

/* Where a row of the innermost dimension begins. */
static char *row_start(const weft_layout *layout, char *base, uint64_t row) {
    for (size_t at = row ? layout->dimension_count - 1 : 0; at--;) {
        const weft_dimension *dimension = &layout->dimensions[at];
        base += (int64_t)(row % dimension->count) * dimension->stride;
        row /= dimension->count;
    }
    return base;
}

struct strided_runs strided_locate(const weft_layout *layout, char *base, uint64_t offset,
                                   uint64_t size) {
    weft_dimension inner = innermost(layout);
    uint64_t block = layout->block, index = offset / block, inside = offset % block;
    uint64_t column = index % inner.count;
    return (struct strided_runs){
        .first =
            row_start(layout, base, index / inner.count) + (int64_t)column * inner.stride + inside,
        .size = min_u64(size, block - inside),
        .count = inside || size < block ? 1 : min_u64(size / block, inner.count - column),
        .stride = inner.stride};
}

/* ---- Kernels. `packing` and `width` are constants in each. ---- */

/* Runs, repeated `rows` times at a further stride. */
struct tile {
    struct strided_runs runs;
    uint64_t rows;
    int64_t row_stride;
};

static ALWAYS_INLINE void move(char *packed, char *block, size_t width, bool packing) {
    memcpy(packing ? packed : block, packing ? block : packed, width);
}

/* Blocks of exactly `width` bytes. Packed bytes are moved a vector at a time, since they mostly lie
 * in lines that another core has, and fewer stores wait for those. */
static ALWAYS_INLINE void copy_elements(char *packed, struct strided_runs runs, size_t width,
                                        bool packing) {
    const size_t group = width < VECTOR ? VECTOR / width : 1;
    char *block = runs.first;
    uint64_t left = runs.count;
    for (; width >= 4 && width < VECTOR && packing && left >= group; left -= group) {
        uint32_t __attribute__((vector_size(VECTOR))) words;
        uint64_t __attribute__((vector_size(VECTOR))) longs;
#pragma GCC unroll 4
        for (size_t i = 0; i < group; i++, block += runs.stride) {
            uint64_t element = 0;
            memcpy(&element, block, min_u64(width, sizeof element));
            if (width == 4)
                words[i] = (uint32_t)element;
            else
                longs[i] = element;
        }
        memcpy(packed, width == 4 ? (void *)&words : (void *)&longs, VECTOR);
        packed += VECTOR;
    }
#pragma GCC unroll 4
    for (; left; left--, packed += width, block += runs.stride)
        move(packed, block, width, packing);
}

/* Longer blocks, by moves of `width` bytes of which the last overlaps the one before. */
static ALWAYS_INLINE void copy_overlapping(char *packed, struct strided_runs runs, size_t width,
                                           bool packing) {
    size_t last = runs.size - width;
    char *block = runs.first;
    for (uint64_t left = runs.count; left; left--, packed += runs.size, block += runs.stride) {
        move(packed, block, width, packing);
        for (size_t at = width; width >= 4 * VECTOR && at < last; at += width) {
            move(packed + at, block + at, width, packing);
            atomic_signal_fence(memory_order_seq_cst); /* or the compiler makes it a call */
        }
        move(packed + last, block + last, width, packing);
    }
}

static ALWAYS_INLINE void copy_long(char *packed, struct strided_runs runs, bool packing) {
    char *block = runs.first;
    for (uint64_t left = runs.count; left; left--, packed += runs.size, block += runs.stride)
        copy_bytes(packing ? packed : block, packing ? block : packed, runs.size);
}

/* `width` is the largest power of 2 that a block holds, up to 4 vectors; or 0 for long blocks. */
static ALWAYS_INLINE void copy_rows(char *packed, struct tile tile, size_t width, bool packing) {
    struct strided_runs runs = tile.runs;
    for (; tile.rows; tile.rows--, packed += runs.size * runs.count, runs.first += tile.row_stride)
        if (!width)
            copy_long(packed, runs, packing);
        else if (runs.size == width)
            copy_elements(packed, runs, width, packing);
        else
            copy_overlapping(packed, runs, width, packing);
}

static ALWAYS_INLINE void copy_tile(char *packed, struct tile tile, bool packing) {
    uint64_t size = tile.runs.size;
    if (size > INLINE_BLOCK_MAX)
        copy_rows(packed, tile, 0, packing);
    else if (size >= 64)
        copy_rows(packed, tile, 64, packing);
    else if (size >= 32)
        copy_rows(packed, tile, 32, packing);
    else if (size >= 16)
        copy_rows(packed, tile, 16, packing);
    else if (size >= 8)
        copy_rows(packed, tile, 8, packing);
    else if (size >= 4)
        copy_rows(packed, tile, 4, packing);
    else if (size >= 2)
        copy_rows(packed, tile, 2, packing);
    else
        copy_rows(packed, tile, 1, packing);
}

/* ---- The walk ---- */

/* Whole rows are taken together, so that short ones do not each cost the divisions of a search. */
static struct tile locate_tile(const weft_layout *layout, char *base, uint64_t offset,
                               uint64_t size) {
    struct tile tile = {strided_locate(layout, base, offset, size), .rows = 1};
    uint64_t row_bytes = tile.runs.size * tile.runs.count;
    if (!row_bytes || tile.runs.size < layout->block || tile.runs.count < innermost(layout).count ||
        layout->dimension_count < 2)
        return tile;
    weft_dimension outer = layout->dimensions[layout->dimension_count - 2];
    tile.rows = min_u64(size / row_bytes, outer.count - offset / row_bytes % outer.count);
    tile.row_stride = outer.stride;
    return tile;
}

static ALWAYS_INLINE void walk(const weft_layout *layout, char *base, uint64_t offset, char *packed,
                               size_t size, bool packing) {
    for (size_t done = 0; done < size;) {
        struct tile tile = locate_tile(layout, base, offset + done, size - done);
        copy_tile(packed + done, tile, packing);
        done += tile.runs.size * tile.runs.count * tile.rows;
    }
}

void strided_pack(const weft_layout *layout, char *base, uint64_t offset, char *to, size_t size) {
    walk(layout, base, offset, to, size, true);
}

void strided_unpack(const weft_layout *layout, char *base, uint64_t offset, const char *from,
                    size_t size) {
    walk(layout, base, offset, (char *)from, size, false);
}

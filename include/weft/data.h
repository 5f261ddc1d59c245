/* How data is described: where it lies, how it is laid out, and what its elements are. */
#ifndef WEFT_DATA_H
#define WEFT_DATA_H

#include <weft/core.h>

typedef enum weft_memory {
    WEFT_MEMORY_DETECT = 0, /* ask the driver, if the program has loaded one */
    WEFT_MEMORY_HOST,       /* believed, which saves that question */
    WEFT_MEMORY_CUDA        /* device, managed or pinned; checked */
} weft_memory;

typedef enum weft_layout_kind {
    WEFT_LAYOUT_IOVEC = 1,
    WEFT_LAYOUT_STRIDED,
    WEFT_LAYOUT_CALLBACKS,
    WEFT_LAYOUT_NESTED
} weft_layout_kind;

/* Laid out like struct iovec. */
typedef struct weft_iovec {
    void *base;
    size_t length;
} weft_iovec;

/* `count` things, whose starts are `stride` bytes apart. */
typedef struct weft_dimension {
    uint64_t count;
    int64_t stride;
} weft_dimension;

enum {
    /* A layout's callbacks may also run on Weft's background thread, while the program is outside
     * Weft. Without it, that thread polls nothing for as long as such an op is pending. */
    WEFT_ANY_THREAD = 1 << 0
};

/* Where the bytes of a buffer lie when they are not contiguous. Data travels as a plain run of
 * bytes, so the two sides of a transfer may use different layouts. */
typedef struct weft_layout {
    size_t size;
    weft_layout_kind kind;
    /* WEFT_LAYOUT_IOVEC: the pieces, in order. The buffer's base is not used. */
    const weft_iovec *pieces;
    size_t piece_count;
    /* WEFT_LAYOUT_STRIDED: runs of `block` bytes, whose starts are `stride` bytes apart. */
    uint64_t block;
    int64_t stride;
    /* WEFT_LAYOUT_CALLBACKS: copy exactly `length` bytes at `offset` of the packed form, given the
     * buffer's base. They may run inside any call on the worker, and must not call Weft. */
    void (*pack)(void *base, uint64_t offset, void *to, size_t length);
    void (*unpack)(void *base, uint64_t offset, const void *from, size_t length);
    /* WEFT_LAYOUT_NESTED: an array of runs of `block` bytes, with the outermost dimension first.
     * Like `pieces`, the list must last until the op ends. */
    const weft_dimension *dimensions;
    size_t dimension_count;
    /* WEFT_LAYOUT_CALLBACKS, optional: in place of `pack` for the pieces of a long message. It may
     * stop short, as at an element's edge, and returns how many bytes it copied: at least 1. The
     * receiver's `unpack` gets the same pieces. */
    size_t (*pack_some)(void *base, uint64_t offset, void *to, size_t length);
    uint64_t flags; /* WEFT_ANY_THREAD */
} weft_layout;

typedef struct weft_buffer {
    void *base;                /* may be NULL when the length is 0 */
    uint64_t length;           /* in bytes of data, gaps not counted */
    const weft_layout *layout; /* NULL for contiguous */
    weft_memory memory;
    /* A CUDA stream, or NULL for none; the default stream is cudaStreamLegacy. The operation starts
     * when the stream's earlier work is done, and later work waits until it has ended, in any way.
     * Both need the worker's progress. */
    void *stream;
} weft_buffer;

/* Each copies the `length` bytes at `offset` of a buffer's packed form, to or from host memory. */
WEFT_API WEFT_CHECKED weft_status weft_pack(const weft_buffer *from, uint64_t offset, void *to,
                                            size_t length);
WEFT_API WEFT_CHECKED weft_status weft_unpack(const weft_buffer *to, uint64_t offset,
                                              const void *from, size_t length);

typedef enum weft_type {
    WEFT_I8 = 1,
    WEFT_I16,
    WEFT_I32,
    WEFT_I64,
    WEFT_I128,
    WEFT_U8,
    WEFT_U16,
    WEFT_U32,
    WEFT_U64,
    WEFT_U128,
    WEFT_BOOL,
    WEFT_F16,
    WEFT_BF16,
    WEFT_F32,
    WEFT_F64,
    WEFT_LONG_DOUBLE,
    WEFT_COMPLEX_F32,
    WEFT_COMPLEX_F64,
    WEFT_COMPLEX_LONG_DOUBLE
} weft_type;

typedef enum weft_reduction {
    WEFT_SUM = 1,
    WEFT_PRODUCT,
    WEFT_MIN,
    WEFT_MAX,
    WEFT_AVERAGE,
    WEFT_LOGICAL_AND,
    WEFT_LOGICAL_OR,
    WEFT_LOGICAL_XOR,
    WEFT_BIT_AND,
    WEFT_BIT_OR,
    WEFT_BIT_XOR,
    WEFT_MINLOC, /* on struct { type value; int32_t index; } */
    WEFT_MAXLOC
} weft_reduction;

#endif

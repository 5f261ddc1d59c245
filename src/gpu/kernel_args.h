/* What the host and the kernels share. Each kernel takes one of these structs, by value. */
#pragma once

#include <weft/data.h>

enum { KERNEL_THREADS = 256, KERNEL_VECTOR = 16, REDUCE_INPUTS = 16, COPY_LIST = 64 };

struct reduce_args {
    char *to;   /* may equal an input */
    char *also; /* a second place for the result, or NULL */
    const char *from[REDUCE_INPUTS];
    uint64_t count;
    uint32_t inputs;
    uint32_t size; /* of an element, as in struct reducer */
    weft_type type;
    weft_reduction reduction;
};

/* `count` runs of `size` bytes, whose starts are a stride apart. */
struct copy_runs {
    char *to;
    const char *from;
    uint64_t size, count;
    int64_t to_stride, from_stride;
};

/* The grid is a multiple of `count`, and block b works on list[b % count]. */
struct copy_args {
    uint32_t count;
    struct copy_runs list[COPY_LIST];
};

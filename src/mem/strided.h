/* Strided and nested layouts: where their blocks lie, and the kernels that copy them. */
#pragma once

#include <weft/data.h>

#include "base/common.h"

/* `count` runs of `size` bytes, whose starts are `stride` bytes apart. */
struct strided_runs {
    char *first;
    uint64_t size, count;
    int64_t stride;
};

/* The longest regular part of the `size` bytes at `offset` of the packed form: some whole blocks of
 * the innermost dimension, or part of one. `size` is not 0. */
struct strided_runs strided_locate(const weft_layout *layout, char *base, uint64_t offset,
                                   uint64_t size);
void strided_pack(const weft_layout *layout, char *base, uint64_t offset, char *to, size_t size);
void strided_unpack(const weft_layout *layout, char *base, uint64_t offset, const char *from,
                    size_t size);

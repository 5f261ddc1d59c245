/* The tables in which the files of kernels meet reduce.c. An entry is NULL where a set has none. */
#pragma once

#include "mem/reduce.h"

enum { TYPE_END = WEFT_COMPLEX_LONG_DOUBLE + 1, REDUCTION_END = WEFT_MAXLOC + 1 };

typedef void (*widen_fn)(void *wide, const void *from, size_t count);
typedef void (*finish_fn)(void *to, const void *wide, size_t count, uint64_t members);

struct kernels {
    reduce_fn combine[TYPE_END][REDUCTION_END];
    widen_fn widen[TYPE_END];
    finish_fn narrow[TYPE_END], average[TYPE_END];
};

/* The scalar set holds what no vector unit helps with, and shares no entry with the others. */
extern const struct kernels kernels_scalar, kernels_base, kernels_avx2, kernels_avx512;

/* A kernel's name is OPERATION_TYPE, so rows of the tables can be made from the type's name. */
#define ROW_ORDER(type) [WEFT_MIN] = least_##type, [WEFT_MAX] = most_##type
#define ROW_ARITHMETIC(type) [WEFT_SUM] = sum_##type, [WEFT_PRODUCT] = product_##type
#define ROW_BITS(type)                                                                             \
    [WEFT_LOGICAL_AND] = both_##type, [WEFT_LOGICAL_OR] = either_##type,                           \
    [WEFT_LOGICAL_XOR] = differ_##type, [WEFT_BIT_AND] = and_##type, [WEFT_BIT_OR] = or_##type,    \
    [WEFT_BIT_XOR] = xor_##type
/* Signed integers wrap, so only their order differs from that of the unsigned. */
#define ROW_INTEGER(type, bits) ROW_ORDER(type), ROW_ARITHMETIC(bits), ROW_BITS(bits)

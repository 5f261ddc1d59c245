/* The vector kernels, written once and compiled for each instruction set. The including file gives
 * WIDTH in bytes, the functions' TARGET attribute, and the name of the table, KERNELS.
 *
 * The last few elements go through the same expression on vectors of one lane, so the width cannot
 * change a result. Processors disagree on which NaN an operation gives, so there is only one. */
#pragma once

#include <string.h>

#include "mem/reduce_kernels.h"

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types.

#define VECTOR(type, lanes) type __attribute__((vector_size(sizeof(type) * (lanes))))

/* `value` is an expression of x and y, of type V. A mask, as a comparison gives, has type M. */
#define COMBINE_RUN(type, mask, lanes, value)                                                      \
    for (; at + sizeof(type) * (lanes) <= end; at += sizeof(type) * (lanes)) {                     \
        typedef VECTOR(type, lanes) V;                                                             \
        typedef VECTOR(mask, lanes) M __attribute__((unused));                                     \
        V x;                                                                                       \
        V y;                                                                                       \
        memcpy(&x, (const char *)a + at, sizeof x);                                                \
        memcpy(&y, (const char *)b + at, sizeof y);                                                \
        V z = (V)(value);                                                                          \
        memcpy((char *)to + at, &z, sizeof z);                                                     \
    }

#define COMBINE(name, type, mask, value)                                                           \
    TARGET static void name(void *to, const void *a, const void *b, size_t count, void *user) {    \
        (void)user;                                                                                \
        size_t at = 0;                                                                             \
        size_t end = count * sizeof(type);                                                         \
        COMBINE_RUN(type, mask, WIDTH / sizeof(type), value)                                       \
        COMBINE_RUN(type, mask, 1, value)                                                          \
    }

#define PICK(mask, yes, no) (((mask) & (yes)) | (~(mask) & (no)))

/* ---- Integers ---- */

#define INTEGER_KERNELS(bits)                                                                      \
    COMBINE(sum_u##bits, uint##bits##_t, int##bits##_t, x + y)                                     \
    COMBINE(product_u##bits, uint##bits##_t, int##bits##_t, (x * y))                               \
    COMBINE(least_u##bits, uint##bits##_t, int##bits##_t, PICK((V)(y < x), y, x))                  \
    COMBINE(most_u##bits, uint##bits##_t, int##bits##_t, PICK((V)(y > x), y, x))                   \
    COMBINE(least_i##bits, int##bits##_t, int##bits##_t, PICK((V)(y < x), y, x))                   \
    COMBINE(most_i##bits, int##bits##_t, int##bits##_t, PICK((V)(y > x), y, x))                    \
    COMBINE(both_u##bits, uint##bits##_t, int##bits##_t, (x != 0) & (y != 0) & 1)                  \
    COMBINE(either_u##bits, uint##bits##_t, int##bits##_t, ((x | y) != 0) & 1)                     \
    COMBINE(differ_u##bits, uint##bits##_t, int##bits##_t, ((x != 0) ^ (y != 0)) & 1)              \
    COMBINE(and_u##bits, uint##bits##_t, int##bits##_t, (x & y))                                   \
    COMBINE(or_u##bits, uint##bits##_t, int##bits##_t, x | y)                                      \
    COMBINE(xor_u##bits, uint##bits##_t, int##bits##_t, x ^ y)

INTEGER_KERNELS(8)
INTEGER_KERNELS(16)
INTEGER_KERNELS(32)
INTEGER_KERNELS(64)

/* ---- Floats ---- */

#define INF_F16 0x7c00
#define NAN_F16 0x7e00
#define INF_BF16 0x7f80
#define NAN_BF16 0x7fc0
#define INF_F32 0x7f800000
#define NAN_F32 0x7fc00000
#define INF_F64 0x7ff0000000000000
#define NAN_F64 0x7ff8000000000000

#define ONE_NAN(value, nan) PICK((M)((value) != (value)), nan, (M)(value))

/* A float's bits as an integer in the same order, with -0 below +0. */
#define RANKED(v, bits) ((v) ^ (((v) >> ((bits)-1)) & INT##bits##_MAX))
#define EXTREME(before, bits, inf, nan)                                                            \
    PICK((V)(((x & INT##bits##_MAX) > (inf)) | ((y & INT##bits##_MAX) > (inf))), nan,              \
         PICK((V)(RANKED(y, bits) before RANKED(x, bits)), y, x))

#define ORDER_KERNELS(name, bits, inf, nan)                                                        \
    COMBINE(least_##name, int##bits##_t, int##bits##_t, EXTREME(<, bits, inf, nan))                \
    COMBINE(most_##name, int##bits##_t, int##bits##_t, EXTREME(>, bits, inf, nan))

ORDER_KERNELS(f16, 16, INF_F16, NAN_F16)
ORDER_KERNELS(bf16, 16, INF_BF16, NAN_BF16)
ORDER_KERNELS(f32, 32, INF_F32, NAN_F32)
ORDER_KERNELS(f64, 64, INF_F64, NAN_F64)

#define DIVIDE_RUN(type, mask, lanes, nan)                                                         \
    for (; at + (lanes) <= count; at += (lanes)) {                                                 \
        typedef VECTOR(mask, lanes) M;                                                             \
        VECTOR(type, lanes) x;                                                                     \
        memcpy(&x, (const char *)wide + at * sizeof(type), sizeof x);                              \
        x /= (type)members;                                                                        \
        M z = ONE_NAN(x, nan);                                                                     \
        memcpy((char *)to + at * sizeof(type), &z, sizeof z);                                      \
    }

#define FLOAT_KERNELS(name, type, mask, nan)                                                       \
    COMBINE(sum_##name, type, mask, ONE_NAN(x + y, nan))                                           \
    COMBINE(product_##name, type, mask, ONE_NAN((x * y), nan))                                     \
    TARGET static void average_##name(void *to, const void *wide, size_t count,                    \
                                      uint64_t members) {                                          \
        size_t at = 0;                                                                             \
        DIVIDE_RUN(type, mask, WIDTH / sizeof(type), nan)                                          \
        DIVIDE_RUN(type, mask, 1, nan)                                                             \
    }                                                                                              \
    static void sum_complex_##name(void *to, const void *a, const void *b, size_t count,           \
                                   void *user) {                                                   \
        sum_##name(to, a, b, 2 * count, user);                                                     \
    }                                                                                              \
    static void average_complex_##name(void *to, const void *wide, size_t count,                   \
                                       uint64_t members) {                                         \
        average_##name(to, wide, 2 * count, members);                                              \
    }

FLOAT_KERNELS(f32, float, int32_t, NAN_F32)
FLOAT_KERNELS(f64, double, int64_t, NAN_F64)

/* ---- 16-bit floats to and from 32 bits. x holds the bits, and `size` those but the sign. ---- */

/* The exponent's bias grows by 112, and twice that for infinity and NaN. A subnormal is its
 * mantissa times 2^-24. */
#define WIDEN_F16                                                                                  \
    (PICK((M)(size < 0x400), (M)(__builtin_convertvector(size, F) * 0x1p-24F),                     \
          (size << 13) + (112 << 23) + ((M)(size >= INF_F16) & (112 << 23))) |                     \
     (M)((U)(x ^ size) << 16))
#define WIDEN_BF16 ((M)((U)x << 16))

/* To nearest, ties to even. Below 2^-14, adding 0.5 lets the adder round at the right bit. */
#define ROUNDED(v, shift)                                                                          \
    ((M)(((U)(v) + ((1 << ((shift)-1)) - 1) + (((U)(v) >> (shift)) & 1)) >> (shift)))
#define NARROW_F16                                                                                 \
    PICK((M)(size > INF_F32), NAN_F16,                                                             \
         ((x >> 16) & 0x8000) |                                                                    \
             PICK((M)(size >= (143 << 23)), INF_F16,                                               \
                  PICK((M)(size < (113 << 23)), (M)((F)size + 0.5F) - (126 << 23),                 \
                       ROUNDED(size - (112 << 23), 13))))
#define NARROW_BF16 PICK((M)(size > INF_F32), NAN_BF16, ROUNDED(x, 16))

#define HALF_TYPES(lanes)                                                                          \
    typedef VECTOR(uint16_t, lanes) H;                                                             \
    typedef VECTOR(int32_t, lanes) M;                                                              \
    typedef VECTOR(uint32_t, lanes) U;                                                             \
    typedef VECTOR(float, lanes) F __attribute__((unused))

#define WIDEN_RUN(lanes, value)                                                                    \
    for (; at + (lanes) <= count; at += (lanes)) {                                                 \
        HALF_TYPES(lanes);                                                                         \
        H half;                                                                                    \
        memcpy(&half, (const char *)from + at * 2, sizeof half);                                   \
        M x = __builtin_convertvector(half, M);                                                    \
        M size __attribute__((unused)) = x & INT16_MAX;                                            \
        M z = value;                                                                               \
        memcpy((char *)wide + at * 4, &z, sizeof z);                                               \
    }

#define NARROW_RUN(lanes, value)                                                                   \
    for (; at + (lanes) <= count; at += (lanes)) {                                                 \
        HALF_TYPES(lanes);                                                                         \
        F sum;                                                                                     \
        memcpy(&sum, (const char *)wide + at * 4, sizeof sum);                                     \
        M x = (M)(members == 1 ? sum : sum / (float)members);                                      \
        M size = x & INT32_MAX;                                                                    \
        H half = __builtin_convertvector(value, H);                                                \
        memcpy((char *)to + at * 2, &half, sizeof half);                                           \
    }

#define HALF_KERNELS(name, widened, narrowed)                                                      \
    TARGET static void widen_##name(void *wide, const void *from, size_t count) {                  \
        size_t at = 0;                                                                             \
        WIDEN_RUN(WIDTH / 4, widened)                                                              \
        WIDEN_RUN(1, widened)                                                                      \
    }                                                                                              \
    TARGET static void average_##name(void *to, const void *wide, size_t count,                    \
                                      uint64_t members) {                                          \
        size_t at = 0;                                                                             \
        NARROW_RUN(WIDTH / 4, narrowed)                                                            \
        NARROW_RUN(1, narrowed)                                                                    \
    }                                                                                              \
    static void narrow_##name(void *to, const void *wide, size_t count, uint64_t members) {        \
        (void)members;                                                                             \
        average_##name(to, wide, count, 1);                                                        \
    }

HALF_KERNELS(f16, WIDEN_F16, NARROW_F16)
HALF_KERNELS(bf16, WIDEN_BF16, NARROW_BF16)

// NOLINTEND(bugprone-macro-parentheses)

const struct kernels KERNELS = {
    .combine =
        {
            [WEFT_I8] = {ROW_INTEGER(i8, u8)},
            [WEFT_I16] = {ROW_INTEGER(i16, u16)},
            [WEFT_I32] = {ROW_INTEGER(i32, u32)},
            [WEFT_I64] = {ROW_INTEGER(i64, u64)},
            [WEFT_U8] = {ROW_INTEGER(u8, u8)},
            [WEFT_U16] = {ROW_INTEGER(u16, u16)},
            [WEFT_U32] = {ROW_INTEGER(u32, u32)},
            [WEFT_U64] = {ROW_INTEGER(u64, u64)},
            [WEFT_BOOL] = {ROW_ORDER(u8), ROW_BITS(u8)},
            [WEFT_F16] = {ROW_ORDER(f16)},
            [WEFT_BF16] = {ROW_ORDER(bf16)},
            [WEFT_F32] = {ROW_ORDER(f32), ROW_ARITHMETIC(f32)},
            [WEFT_F64] = {ROW_ORDER(f64), ROW_ARITHMETIC(f64)},
            [WEFT_COMPLEX_F32] = {[WEFT_SUM] = sum_complex_f32},
            [WEFT_COMPLEX_F64] = {[WEFT_SUM] = sum_complex_f64},
        },
    .widen = {[WEFT_F16] = widen_f16, [WEFT_BF16] = widen_bf16},
    .narrow = {[WEFT_F16] = narrow_f16, [WEFT_BF16] = narrow_bf16},
    .average =
        {
            [WEFT_F16] = average_f16,
            [WEFT_BF16] = average_bf16,
            [WEFT_F32] = average_f32,
            [WEFT_F64] = average_f64,
            [WEFT_COMPLEX_F32] = average_complex_f32,
            [WEFT_COMPLEX_F64] = average_complex_f64,
        },
};

/* The kernels that work an element at a time: 128-bit integers, long double, complex products,
 * averages of integers, minloc and maxloc. One copy serves every instruction set. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "mem/reduce_kernels.h"

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types.

typedef __int128 i128;
typedef unsigned __int128 u128;

/* Six bytes of an x87 long double are padding. They are cleared, so that results compare equal. */
enum { LONG_BYTES = LDBL_MANT_DIG == 64 ? 10 : sizeof(long double) };

static void store_long(void *to, long double value) {
    value = isnan(value) ? (long double)NAN : value;
    memset(to, 0, sizeof value);
    memcpy(to, &value, LONG_BYTES);
}

static void store_f32(void *to, float value) {
    value = isnan(value) ? NAN : value;
    memcpy(to, &value, sizeof value);
}

static void store_f64(void *to, double value) {
    value = isnan(value) ? (double)NAN : value;
    memcpy(to, &value, sizeof value);
}

static void store_u128(void *to, u128 value) {
    memcpy(to, &value, sizeof value);
}

/* `body` has the elements x and y, and writes the result at z. */
#define EACH(name, type, body)                                                                     \
    static void name(void *to, const void *a, const void *b, size_t count, void *user) {           \
        (void)user;                                                                                \
        for (size_t at = 0; at < count * sizeof(type); at += sizeof(type)) {                       \
            type x;                                                                                \
            type y;                                                                                \
            char *z = (char *)to + at;                                                             \
            memcpy(&x, (const char *)a + at, sizeof x);                                            \
            memcpy(&y, (const char *)b + at, sizeof y);                                            \
            body;                                                                                  \
        }                                                                                          \
    }

/* ---- 128-bit integers ---- */

EACH(sum_u128, u128, store_u128(z, x + y))
EACH(product_u128, u128, store_u128(z, (x * y)))
EACH(least_u128, u128, store_u128(z, y < x ? y : x))
EACH(most_u128, u128, store_u128(z, y > x ? y : x))
EACH(least_i128, i128, store_u128(z, (u128)(y < x ? y : x)))
EACH(most_i128, i128, store_u128(z, (u128)(y > x ? y : x)))
EACH(both_u128, u128, store_u128(z, (x && y)))
EACH(either_u128, u128, store_u128(z, x || y))
EACH(differ_u128, u128, store_u128(z, !x != !y))
EACH(and_u128, u128, store_u128(z, (x & y)))
EACH(or_u128, u128, store_u128(z, x | y))
EACH(xor_u128, u128, store_u128(z, x ^ y))

/* ---- Averages of integers: summed in a wider type, and rounded toward zero ---- */

#define WIDEN(name, type, wide_type)                                                               \
    static void widen_##name(void *wide, const void *from, size_t count) {                         \
        for (size_t i = 0; i < count; i++) {                                                       \
            type x;                                                                                \
            memcpy(&x, (const char *)from + i * sizeof x, sizeof x);                               \
            wide_type z = (wide_type)x;                                                            \
            memcpy((char *)wide + i * sizeof z, &z, sizeof z);                                     \
        }                                                                                          \
    }

#define AVERAGE(name, type, wide_type)                                                             \
    static void average_##name(void *to, const void *wide, size_t count, uint64_t members) {       \
        for (size_t i = 0; i < count; i++) {                                                       \
            wide_type x;                                                                           \
            memcpy(&x, (const char *)wide + i * sizeof x, sizeof x);                               \
            type z = (type)(x / (wide_type)members);                                               \
            memcpy((char *)to + i * sizeof z, &z, sizeof z);                                       \
        }                                                                                          \
    }

#define WIDE_AVERAGE(name, type, wide_type)                                                        \
    WIDEN(name, type, wide_type) AVERAGE(name, type, wide_type)

WIDE_AVERAGE(i8, int8_t, int64_t)
WIDE_AVERAGE(i16, int16_t, int64_t)
WIDE_AVERAGE(i32, int32_t, int64_t)
WIDE_AVERAGE(i64, int64_t, i128)
WIDE_AVERAGE(u8, uint8_t, uint64_t)
WIDE_AVERAGE(u16, uint16_t, uint64_t)
WIDE_AVERAGE(u32, uint32_t, uint64_t)
WIDE_AVERAGE(u64, uint64_t, u128)
AVERAGE(i128, i128, i128)
AVERAGE(u128, u128, u128)

/* ---- Long double and complex ---- */

static bool long_below(long double x, long double y) {
    return x < y || (x == y && signbit(x) && !signbit(y));
}

EACH(sum_long, long double, store_long(z, x + y))
EACH(product_long, long double, store_long(z, (x * y)))
EACH(least_long, long double, store_long(z, isnan(y) || long_below(y, x) ? y : x))
EACH(most_long, long double, store_long(z, isnan(y) || long_below(x, y) ? y : x))

static void average_long(void *to, const void *wide, size_t count, uint64_t members) {
    for (size_t at = 0; at < count * sizeof(long double); at += sizeof(long double)) {
        long double x;
        memcpy(&x, (const char *)wide + at, sizeof x);
        store_long((char *)to + at, x / (long double)members);
    }
}

static void sum_complex_long(void *to, const void *a, const void *b, size_t count, void *user) {
    sum_long(to, a, b, 2 * count, user);
}

static void average_complex_long(void *to, const void *wide, size_t count, uint64_t members) {
    average_long(to, wide, 2 * count, members);
}

/* The products are volatile so that no compiler fuses one with the sum, which rounds differently.
 */
#define COMPLEX_PRODUCT(name, type)                                                                \
    typedef struct {                                                                               \
        type re, im;                                                                               \
    } complex_##name;                                                                              \
    static void multiply_##name(char *z, complex_##name x, complex_##name y) {                     \
        volatile type parts[] = {x.re * y.re, x.im * y.im, x.re * y.im, x.im * y.re};              \
        store_##name(z, parts[0] - parts[1]);                                                      \
        store_##name(z + sizeof(type), parts[2] + parts[3]);                                       \
    }                                                                                              \
    EACH(product_complex_##name, complex_##name, multiply_##name(z, x, y))

COMPLEX_PRODUCT(f32, float)
COMPLEX_PRODUCT(f64, double)
COMPLEX_PRODUCT(long, long double)

/* ---- Minloc and maxloc: a NaN wins, and of equal values the lower index ---- */

/* Something that orders as a 16-bit float with these bits does. */
static float half_order(uint16_t bits, int infinity) {
    int size = bits & INT16_MAX;
    return size > infinity ? NAN : (float)(bits > INT16_MAX ? -size : size);
}

#define AS_IT_IS(value) (value)
#define AS_F16(value) half_order(value, 0x7c00)
#define AS_BF16(value) half_order(value, 0x7f80)
#define NEVER(value) false

#define LOCATE(name, type, order, is_nan)                                                          \
    typedef struct {                                                                               \
        type value;                                                                                \
        int32_t index;                                                                             \
    } located_##name;                                                                              \
    static bool wins_##name(located_##name y, located_##name x, bool least) {                      \
        bool x_nan = is_nan(order(x.value));                                                       \
        bool y_nan = is_nan(order(y.value));                                                       \
        if (x_nan != y_nan)                                                                        \
            return y_nan;                                                                          \
        if (x_nan || order(y.value) == order(x.value))                                             \
            return y.index < x.index;                                                              \
        return (order(y.value) < order(x.value)) == least;                                         \
    }                                                                                              \
    EACH(minloc_##name, located_##name,                                                            \
         memmove(z, (const char *)(wins_##name(y, x, true) ? b : a) + at, sizeof x))               \
    EACH(maxloc_##name, located_##name,                                                            \
         memmove(z, (const char *)(wins_##name(y, x, false) ? b : a) + at, sizeof x))

LOCATE(i8, int8_t, AS_IT_IS, NEVER)
LOCATE(i16, int16_t, AS_IT_IS, NEVER)
LOCATE(i32, int32_t, AS_IT_IS, NEVER)
LOCATE(i64, int64_t, AS_IT_IS, NEVER)
LOCATE(i128, i128, AS_IT_IS, NEVER)
LOCATE(u8, uint8_t, AS_IT_IS, NEVER)
LOCATE(u16, uint16_t, AS_IT_IS, NEVER)
LOCATE(u32, uint32_t, AS_IT_IS, NEVER)
LOCATE(u64, uint64_t, AS_IT_IS, NEVER)
LOCATE(u128, u128, AS_IT_IS, NEVER)
LOCATE(f16, uint16_t, AS_F16, isnan)
LOCATE(bf16, uint16_t, AS_BF16, isnan)
LOCATE(f32, float, AS_IT_IS, isnan)
LOCATE(f64, double, AS_IT_IS, isnan)
LOCATE(long, long double, AS_IT_IS, isnan)

// NOLINTEND(bugprone-macro-parentheses)

#define ROW_LOCATE(type) [WEFT_MINLOC] = minloc_##type, [WEFT_MAXLOC] = maxloc_##type

const struct kernels kernels_scalar = {
    .combine =
        {
            [WEFT_I8] = {ROW_LOCATE(i8)},
            [WEFT_I16] = {ROW_LOCATE(i16)},
            [WEFT_I32] = {ROW_LOCATE(i32)},
            [WEFT_I64] = {ROW_LOCATE(i64)},
            [WEFT_I128] = {ROW_LOCATE(i128), ROW_INTEGER(i128, u128)},
            [WEFT_U8] = {ROW_LOCATE(u8)},
            [WEFT_U16] = {ROW_LOCATE(u16)},
            [WEFT_U32] = {ROW_LOCATE(u32)},
            [WEFT_U64] = {ROW_LOCATE(u64)},
            [WEFT_U128] = {ROW_LOCATE(u128), ROW_INTEGER(u128, u128)},
            [WEFT_F16] = {ROW_LOCATE(f16)},
            [WEFT_BF16] = {ROW_LOCATE(bf16)},
            [WEFT_F32] = {ROW_LOCATE(f32)},
            [WEFT_F64] = {ROW_LOCATE(f64)},
            [WEFT_LONG_DOUBLE] = {ROW_LOCATE(long), ROW_ORDER(long), ROW_ARITHMETIC(long)},
            [WEFT_COMPLEX_F32] = {[WEFT_PRODUCT] = product_complex_f32},
            [WEFT_COMPLEX_F64] = {[WEFT_PRODUCT] = product_complex_f64},
            [WEFT_COMPLEX_LONG_DOUBLE] = {ROW_ARITHMETIC(complex_long)},
        },
    .widen =
        {
            [WEFT_I8] = widen_i8,
            [WEFT_I16] = widen_i16,
            [WEFT_I32] = widen_i32,
            [WEFT_I64] = widen_i64,
            [WEFT_U8] = widen_u8,
            [WEFT_U16] = widen_u16,
            [WEFT_U32] = widen_u32,
            [WEFT_U64] = widen_u64,
        },
    .average =
        {
            [WEFT_I8] = average_i8,
            [WEFT_I16] = average_i16,
            [WEFT_I32] = average_i32,
            [WEFT_I64] = average_i64,
            [WEFT_I128] = average_i128,
            [WEFT_U8] = average_u8,
            [WEFT_U16] = average_u16,
            [WEFT_U32] = average_u32,
            [WEFT_U64] = average_u64,
            [WEFT_U128] = average_u128,
            [WEFT_LONG_DOUBLE] = average_long,
            [WEFT_COMPLEX_LONG_DOUBLE] = average_complex_long,
        },
};

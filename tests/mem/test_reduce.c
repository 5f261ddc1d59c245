/* The reduce kernels of each instruction set, against plain arithmetic and against each other. */
#include <math.h>
#include <string.h>

#include "mem/reduce.h"
#include "support/test.h"

typedef __int128 i128;
typedef unsigned __int128 u128;

static const char *const sets[] = {"base", "avx2", "avx512"};

static enum reduce_isa chosen_set(void) {
    enum reduce_isa isa = REDUCE_BASE;
    while (isa < REDUCE_AVX512 && strcmp(sets[isa], test_variant()) != 0)
        isa++;
    if (isa > reduce_best_isa())
        test_skip("this processor has no %s", sets[isa]);
    return isa;
}

static struct reducer reducer_for(weft_type type, weft_reduction reduction, enum reduce_isa isa) {
    struct reducer reducer;
    assert_ok(reducer_init_isa(&reducer, type, reduction, isa));
    return reducer;
}

static void reduce_two(const struct reducer *reducer, void *to, const void *a, const void *b,
                       size_t count) {
    assert_ok(reduce_many(reducer, to, (const void *[]){a, b}, 2, count));
}

enum { COUNT = 64 * 3 + 13 /* whole vectors of any width, and a tail */, ROOM = COUNT * 32 + 1 };

/* Many zeros, ones and extremes, which as floats are subnormals, infinities and NaNs. */
static void fill_awkwardly(uint8_t *bytes, size_t element, uint64_t seed) {
    static const uint8_t tops[][2] = {{0x00, 0x00}, {0x80, 0x00}, {0x7f, 0x80}, {0xff, 0x80},
                                      {0x7c, 0x00}, {0x7f, 0xf0}, {0x3f, 0x80}, {0x7f, 0xff}};
    for (size_t at = 0; at < COUNT; at++, bytes += element) {
        uint64_t draw = hash_u64(seed * COUNT + at + 1);
        for (size_t byte = 0; byte < element; byte++)
            bytes[byte] = draw % 4 == 0 ? 0 : draw % 7 == 0 ? 0xff : (uint8_t)hash_u64(draw + byte);
        for (size_t byte = 0; draw >> 32 & 1 && byte < min_u64(element, 2); byte++)
            bytes[element - 1 - byte] = tops[(draw >> 40) % COUNT_OF(tops)][byte];
    }
}

/* ---- The same bits everywhere ---- */

/* Of every pair that has a meaning, but those of long double, whose format differs by machine. */
static uint64_t digest_of_results(enum reduce_isa isa) {
    static uint8_t inputs[3][ROOM];
    static uint8_t result[ROOM];
    const void *from[] = {inputs[0] + 1, inputs[1] + 1, inputs[2] + 1};
    uint64_t digest = 0;
    for (weft_type type = WEFT_I8; type <= WEFT_COMPLEX_F64; type++) {
        for (weft_reduction reduction = WEFT_SUM; reduction <= WEFT_MAXLOC; reduction++) {
            struct reducer reducer;
            if (type == WEFT_LONG_DOUBLE ||
                reducer_init_isa(&reducer, type, reduction, isa) != WEFT_OK)
                continue;
            for (uint64_t round = 0; round < 60; round++) {
                size_t count = round % 2 ? COUNT : round;
                fill_awkwardly(inputs[round % 3] + 1, reducer.size, round);
                memset(result, 0, ROOM);
                assert_ok(reduce_many(&reducer, result + 1, from, 2 + round % 4 / 2, count));
                for (size_t at = 0; at < min_u64(ROOM, count * reducer.size + 65); at++)
                    digest = hash_u64(digest + result[at] + 1);
            }
        }
    }
    return digest;
}

/* The number is what SSE2, AVX2 and NEON all gave. It keeps machines that never meet in
 * one test run alike; the tests below say that the results are right. */
TEST_EACH(every_instruction_set_gives_the_same_bits, sets) {
    assert_int_equal(digest_of_results(chosen_set()), 0x24910529c604effb);
}

/* ---- Integers ---- */

static u128 integer_at(const uint8_t *bytes, size_t size, bool is_signed) {
    u128 value = is_signed && bytes[size - 1] >> 7 ? ~(u128)0 : 0;
    memcpy(&value, bytes, size);
    return value;
}

static u128 integer_result(weft_reduction reduction, u128 x, u128 y, bool is_signed) {
    bool below = is_signed ? (i128)x < (i128)y : x < y;
    const u128 results[] = {
        [WEFT_SUM] = x + y,
        [WEFT_PRODUCT] = x * y,
        [WEFT_MIN] = below ? x : y,
        [WEFT_MAX] = below ? y : x,
        [WEFT_AVERAGE] = is_signed ? (u128)((i128)(x + y) / 2) : (x + y) / 2,
        [WEFT_LOGICAL_AND] = x && y,
        [WEFT_LOGICAL_OR] = x || y,
        [WEFT_LOGICAL_XOR] = !x != !y,
        [WEFT_BIT_AND] = x & y,
        [WEFT_BIT_OR] = x | y,
        [WEFT_BIT_XOR] = x ^ y,
    };
    return results[reduction];
}

TEST_EACH(integers_wrap_and_their_averages_do_not, sets) {
    static uint8_t a[ROOM], b[ROOM], result[ROOM];
    for (weft_type type = WEFT_I8; type <= WEFT_U128; type++) {
        size_t size = type_size(type);
        bool is_signed = type <= WEFT_I128;
        for (weft_reduction reduction = WEFT_SUM; reduction <= WEFT_BIT_XOR; reduction++) {
            struct reducer reducer = reducer_for(type, reduction, chosen_set());
            fill_awkwardly(a, size, random_u64());
            fill_awkwardly(b, size, random_u64());
            memcpy(result, b, ROOM);
            reduce_two(&reducer, result, a, result, COUNT);
            for (size_t at = 0; at < COUNT * size; at += size) {
                u128 expected = integer_result(reduction, integer_at(a + at, size, is_signed),
                                               integer_at(b + at, size, is_signed), is_signed);
                assert_memory_equal(result + at, &expected, size);
            }
        }
    }
}

/* ---- Floats ---- */

static double float_result(weft_reduction reduction, double x, double y, bool single) {
    bool below = x < y || (x == y && signbit(x));
    if (isnan(x) || isnan(y))
        return NAN;
    if (reduction == WEFT_MIN || reduction == WEFT_MAX)
        return below == (reduction == WEFT_MIN) ? x : y;
    /* A double has bits enough that rounding twice is rounding once. */
    double exact = reduction == WEFT_PRODUCT ? x * y : x + y;
    double rounded = single ? (float)exact : exact;
    return isnan(exact) ? NAN : reduction == WEFT_AVERAGE ? rounded / 2 : rounded;
}

TEST_EACH(floats_have_one_nan_and_two_zeros, sets) {
    static float floats[3][COUNT];
    static double doubles[3][COUNT];
    for (int round = 0; round < 100; round++) {
        weft_reduction reduction = WEFT_SUM + round % WEFT_AVERAGE;
        struct reducer f32 = reducer_for(WEFT_F32, reduction, chosen_set());
        struct reducer f64 = reducer_for(WEFT_F64, reduction, chosen_set());
        for (int side = 0; side < 2; side++) {
            fill_awkwardly((uint8_t *)floats[side], sizeof(float), random_u64());
            fill_awkwardly((uint8_t *)doubles[side], sizeof(double), random_u64());
        }
        reduce_two(&f32, floats[2], floats[0], floats[1], COUNT);
        reduce_two(&f64, doubles[2], doubles[0], doubles[1], COUNT);
        for (int at = 0; at < COUNT; at++) {
            float single = (float)float_result(reduction, floats[0][at], floats[1][at], true);
            double twice = float_result(reduction, doubles[0][at], doubles[1][at], false);
            assert_memory_equal(&floats[2][at], &single, sizeof single);
            assert_memory_equal(&doubles[2][at], &twice, sizeof twice);
        }
    }
}

/* Infinity counts as the next power of two, which is how rounding treats it. */
static double half_size(unsigned bits, unsigned mantissa_bits) {
    int exponent = (int)(bits >> mantissa_bits);
    double size = bits % (1U << mantissa_bits) + (exponent ? 1U << mantissa_bits : 0);
    int power = (exponent ? exponent : 1) - (mantissa_bits == 10 ? 15 : 127) - (int)mantissa_bits;
    for (; power > 0; power--)
        size *= 2;
    for (; power < 0; power++)
        size /= 2;
    return size;
}

static float float_step(float value, int32_t steps) {
    int32_t bits;
    memcpy(&bits, &value, sizeof bits);
    bits += steps;
    memcpy(&value, &bits, sizeof bits);
    return value;
}

static void check_halves(weft_type type, unsigned mantissa_bits) {
    enum { HALVES = 1 << 16, SIGN = 1 << 15 };
    static uint16_t halves[HALVES], back[HALVES], rounded[3][HALVES];
    static float wide[HALVES], between[3][HALVES];
    struct reducer reducer = reducer_for(type, WEFT_SUM, chosen_set());
    unsigned infinity = (SIGN - 1) >> mantissa_bits << mantissa_bits;
    for (unsigned bits = 0; bits < HALVES; bits++) {
        unsigned size = bits % SIGN % infinity;
        double middle = (half_size(size, mantissa_bits) + half_size(size + 1, mantissa_bits)) / 2;
        halves[bits] = (uint16_t)bits;
        for (int side = 0; side < 3; side++)
            between[side][bits] = float_step((float)(bits & SIGN ? -middle : middle), side - 1);
    }
    reducer.widen(wide, halves, HALVES);
    reducer.finish(back, wide, HALVES, 1);
    reducer.finish(rounded, between, (size_t)3 * HALVES, 1);
    for (unsigned bits = 0; bits < HALVES; bits++) {
        if (bits % SIGN > infinity) {
            assert_true(isnan(wide[bits]));
            assert_int_equal(back[bits], infinity | 1U << (mantissa_bits - 1));
            continue;
        }
        assert_int_equal(back[bits], bits);
        if (bits % SIGN == infinity)
            continue;
        assert_true(wide[bits] == (bits & SIGN ? -1 : 1) * half_size(bits % SIGN, mantissa_bits));
        assert_int_equal(rounded[0][bits], bits);
        assert_int_equal(rounded[1][bits], bits + bits % 2);
        assert_int_equal(rounded[2][bits], bits + 1);
    }
}

TEST_EACH(every_16_bit_float_widens_exactly_and_rounds_to_even, sets) {
    check_halves(WEFT_F16, 10);
    check_halves(WEFT_BF16, 7);
}

TEST_EACH(many_16_bit_floats_are_rounded_once, sets) {
    enum { LONG = 5000, F16_60000 = 0x7b53, BF16_256 = 0x4380, BF16_1 = 0x3f80, BF16_264 = 0x4384 };
    static uint16_t large[LONG], first[LONG], ones[LONG];
    const void *larges[] = {large, large, large, large, large, large, large, large};
    const void *mixed[] = {first, ones, ones, ones, ones, ones, ones, ones};
    for (int at = 0; at < LONG; at++) {
        large[at] = F16_60000;
        first[at] = BF16_256;
        ones[at] = BF16_1;
    }
    struct reducer average = reducer_for(WEFT_F16, WEFT_AVERAGE, chosen_set());
    struct reducer sum = reducer_for(WEFT_BF16, WEFT_SUM, chosen_set());
    assert_ok(reduce_many(&average, large, larges, 8, LONG));
    assert_ok(reduce_many(&sum, first, mixed, 8, LONG));
    for (int at = 0; at < LONG; at++) {
        assert_int_equal(large[at], F16_60000);
        assert_int_equal(first[at], BF16_264);
    }
}

/* ---- The rest ---- */

#define assert_reduces(type, reduction, element, ...)                                              \
    do {                                                                                           \
        element values[] = {__VA_ARGS__}; /* two inputs, and the result */                         \
        struct reducer reducer = reducer_for(type, reduction, reduce_best_isa());                  \
        assert_int_equal(reducer.size, sizeof values[0]);                                          \
        reduce_two(&reducer, values, values, values + 1, 1);                                       \
        assert_true(values[0] == values[2]);                                                       \
    } while (0)

TEST(bool_long_double_and_complex_are_reduced) {
    assert_reduces(WEFT_BOOL, WEFT_LOGICAL_XOR, bool, true, true, false);
    assert_reduces(WEFT_BOOL, WEFT_MAX, bool, false, true, true);
    assert_reduces(WEFT_LONG_DOUBLE, WEFT_SUM, long double, 1, 0x1p-60L, 1 + 0x1p-60L);
    assert_reduces(WEFT_LONG_DOUBLE, WEFT_PRODUCT, long double, 0x1p2000L, 3, 0x3p2000L);
    assert_reduces(WEFT_LONG_DOUBLE, WEFT_MIN, long double, 2, -3, -3);
    assert_reduces(WEFT_LONG_DOUBLE, WEFT_MAX, long double, 2, -3, 2);
    assert_reduces(WEFT_LONG_DOUBLE, WEFT_AVERAGE, long double, 2, -3, -0.5);
    assert_reduces(WEFT_F16, WEFT_MIN, uint16_t, 0xbc00, 0xc000, 0xc000);
    assert_reduces(WEFT_BF16, WEFT_MAX, uint16_t, 0x8000, 0, 0);
    assert_reduces(WEFT_BF16, WEFT_PRODUCT, uint16_t, 0x4040, 0xc000, 0xc0c0);
    const _Complex float x = __builtin_complex(1.0F, 2.0F);
    const _Complex float y = __builtin_complex(3.0F, -5.0F);
    const weft_reduction reductions[] = {WEFT_SUM, WEFT_PRODUCT, WEFT_AVERAGE};
    const _Complex float results[] = {x + y, x * y, (x + y) / 2};
    for (size_t at = 0; at < COUNT_OF(results); at++) {
        assert_reduces(WEFT_COMPLEX_F32, reductions[at], _Complex float, x, y, results[at]);
        assert_reduces(WEFT_COMPLEX_F64, reductions[at], _Complex double, x, y, results[at]);
        assert_reduces(WEFT_COMPLEX_LONG_DOUBLE, reductions[at], _Complex long double, x, y,
                       results[at]);
    }
}

TEST(minloc_and_maxloc_prefer_a_nan_and_then_the_lower_index) {
    struct {
        double value;
        int32_t index;
    } a[] = {{1, 5}, {2, 5}, {3, 9}, {4, 5}}, b[] = {{2, 7}, {1, 7}, {3, 7}, {NAN, 7}}, got[4];
    const int32_t expected[2][4] = {{5, 7, 7, 7}, {7, 5, 7, 7}};
    for (int most = 0; most < 2; most++) {
        struct reducer reducer = reducer_for(WEFT_F64, WEFT_MINLOC + most, reduce_best_isa());
        assert_int_equal(reducer.size, sizeof got[0]);
        reduce_two(&reducer, got, a, b, 4);
        for (int at = 0; at < 4; at++)
            assert_int_equal(got[at].index, expected[most][at]);
    }
    assert_int_equal(reducer_for(WEFT_I8, WEFT_MINLOC, REDUCE_BASE).size, 8);
}

static void append_digits(void *to, const void *a, const void *b, size_t count, void *user) {
    size_t size = *(size_t *)user;
    for (size_t at = 0; at < count * size; at++)
        ((uint8_t *)to)[at] = (uint8_t)(((const uint8_t *)a)[at] * 10 + ((const uint8_t *)b)[at]);
}

TEST(a_users_elements_may_be_large_and_stay_in_order) {
    static uint8_t inputs[3][2 * 5000];
    size_t size = sizeof inputs[0] / 2;
    struct reducer reducer;
    reducer_init_user(&reducer, (uint32_t)size, append_digits, &size);
    for (int input = 0; input < 3; input++)
        memset(inputs[input], input + 1, sizeof inputs[0]);
    assert_ok(
        reduce_many(&reducer, inputs[2], (const void *[]){inputs[0], inputs[1], inputs[2]}, 3, 2));
    for (size_t at = 0; at < sizeof inputs[0]; at++)
        assert_int_equal(inputs[2][at], 123);
}

TEST(pairs_without_a_meaning_are_refused) {
    struct reducer reducer;
    assert_status(reducer_init(&reducer, WEFT_F32, WEFT_BIT_OR), WEFT_ERR_INVALID);
    assert_contains(weft_last_error(), "bitwise or has no meaning for the type f32");
    assert_status(reducer_init(&reducer, WEFT_BOOL, WEFT_AVERAGE), WEFT_ERR_INVALID);
    assert_status(reducer_init(&reducer, WEFT_COMPLEX_F64, WEFT_MAX), WEFT_ERR_INVALID);
    assert_contains(weft_last_error(), "complex numbers take sum, product and average");
    assert_status(reducer_init(&reducer, 0, WEFT_SUM), WEFT_ERR_INVALID);
    assert_status(reducer_init(&reducer, WEFT_I8, 99), WEFT_ERR_INVALID);
    assert_contains(weft_last_error(), "99 is not a reduction");
}

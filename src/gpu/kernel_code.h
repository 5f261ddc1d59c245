/* What one thread of each kernel does. It is plain C, with no shared memory and no barrier, so that
 * the tests' stand-in runs the same lines. The including file gives INLINE, UNROLL, and the
 * conversions of 16-bit floats, half_widen() and half_round().
 *
 * An element is held as its bits. Where `type` is a constant, the compiler drops the other cases.
 * The rules for NaNs, zeros and rounding are those of reduce_vector.h and reduce_scalar.c. */
#pragma once

#include <stdbool.h>
#include <string.h>

#include "gpu/kernel_args.h"

/* One load or store of a thread. Fewer bytes would not keep the memory busy. */
struct __attribute__((aligned(KERNEL_VECTOR))) vector {
    uint32_t words[KERNEL_VECTOR / 4];
};

/* ---- Elements ---- */

INLINE unsigned bits_of(weft_type type) {
    if (type == WEFT_I8 || type == WEFT_U8)
        return 8;
    if (type == WEFT_I16 || type == WEFT_U16 || type == WEFT_F16 || type == WEFT_BF16)
        return 16;
    return type == WEFT_I32 || type == WEFT_U32 || type == WEFT_F32 ? 32 : 64;
}

INLINE uint64_t mask_of(weft_type type) {
    return UINT64_MAX >> (64 - bits_of(type));
}

INLINE uint64_t sign_of(weft_type type) {
    return (uint64_t)1 << (bits_of(type) - 1);
}

INLINE uint64_t infinity_of(weft_type type) {
    if (bits_of(type) == 16)
        return type == WEFT_F16 ? 0x7c00 : 0x7f80;
    return type == WEFT_F32 ? 0x7f800000 : 0x7ff0000000000000;
}

/* The one NaN that results hold: the first bit of the mantissa is set. */
INLINE uint64_t nan_of(weft_type type) {
    return infinity_of(type) | infinity_of(type) >> 1;
}

INLINE bool is_nan(weft_type type, uint64_t x) {
    return type >= WEFT_F16 && (x & ~sign_of(type)) > infinity_of(type);
}

/* Bits that order as the value does, with -0 below +0. */
INLINE uint64_t rank_of(weft_type type, uint64_t x) {
    if (type >= WEFT_F16 && (x & sign_of(type)))
        return x ^ mask_of(type);
    return type >= WEFT_U8 && type <= WEFT_U64 ? x : x ^ sign_of(type);
}

INLINE float as_f32(uint64_t bits) {
    uint32_t word = (uint32_t)bits;
    float value;
    memcpy(&value, &word, sizeof value);
    return value;
}

INLINE double as_f64(uint64_t bits) {
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint64_t of_f32(float value) {
    uint32_t word;
    memcpy(&word, &value, sizeof word);
    return value != value ? (uint32_t)nan_of(WEFT_F32) : word;
}

INLINE uint64_t of_f64(double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return value != value ? nan_of(WEFT_F64) : bits;
}

INLINE bool is_ordering(weft_reduction reduction) {
    return reduction == WEFT_MIN || reduction == WEFT_MAX;
}

INLINE uint64_t widen(weft_type type, weft_reduction reduction, uint64_t x) {
    if (type == WEFT_F16 && !is_ordering(reduction))
        return half_widen((uint16_t)x);
    return type == WEFT_BF16 && !is_ordering(reduction) ? x << 16 : x;
}

INLINE uint64_t combine(weft_type type, weft_reduction reduction, uint64_t x, uint64_t y) {
    if (type == WEFT_COMPLEX_F32) /* a product: sums are those of its parts */
        return of_f32(as_f32(x) * as_f32(y) - as_f32(x >> 32) * as_f32(y >> 32)) |
               of_f32(as_f32(x) * as_f32(y >> 32) + as_f32(x >> 32) * as_f32(y)) << 32;
    if (is_ordering(reduction)) {
        if (is_nan(type, x) || is_nan(type, y))
            return nan_of(type);
        return (rank_of(type, y) < rank_of(type, x)) == (reduction == WEFT_MIN) ? y : x;
    }
    bool product = reduction == WEFT_PRODUCT;
    if (type == WEFT_F64)
        return of_f64(product ? as_f64(x) * as_f64(y) : as_f64(x) + as_f64(y));
    if (type >= WEFT_F16)
        return of_f32(product ? as_f32(x) * as_f32(y) : as_f32(x) + as_f32(y));
    if (reduction <= WEFT_PRODUCT)
        return (product ? x * y : x + y) & mask_of(type);
    if (reduction <= WEFT_LOGICAL_XOR) {
        x = x != 0;
        y = y != 0;
    }
    if (reduction == WEFT_LOGICAL_AND || reduction == WEFT_BIT_AND)
        return x & y;
    return reduction == WEFT_LOGICAL_OR || reduction == WEFT_BIT_OR ? x | y : x ^ y;
}

INLINE uint64_t finish(weft_type type, weft_reduction reduction, uint64_t x, uint32_t members) {
    if (type < WEFT_F16 || type > WEFT_F64 || is_ordering(reduction))
        return x;
    if (reduction == WEFT_AVERAGE)
        x = type == WEFT_F64 ? of_f64(as_f64(x) / members) : of_f32(as_f32(x) / (float)members);
    if (bits_of(type) != 16)
        return x;
    uint32_t word = (uint32_t)x;
    if (is_nan(WEFT_F32, word))
        return nan_of(type);
    return type == WEFT_F16 ? half_round(word) : (word + 0x7fff + (word >> 16 & 1)) >> 16;
}

/* ---- Reducing whole vectors, at aligned addresses ---- */

INLINE uint64_t lane_get(unsigned bits, const uint32_t *words, unsigned lane) {
    unsigned word = lane * bits / 32;
    if (bits == 64)
        return words[word] | (uint64_t)words[word + 1] << 32;
    return words[word] >> lane * bits % 32 & UINT32_MAX >> (32 - bits);
}

INLINE void lane_put(unsigned bits, uint32_t *words, unsigned lane, uint64_t x) {
    unsigned word = lane * bits / 32;
    unsigned shift = lane * bits % 32;
    words[word] = (shift ? words[word] & ~(UINT32_MAX << shift) : 0) | (uint32_t)x << shift;
    if (bits == 64)
        words[word + 1] = (uint32_t)(x >> 32);
}

/* Each input is asked for before the one before it is used, so two loads are always on their way.
 * Partial results are packed into words, which keeps them in few registers. */
INLINE void reduce_vector(const struct reduce_args *args, weft_type type, weft_reduction reduction,
                          uint64_t at) {
    const unsigned bits = bits_of(type);
    const unsigned wide = type == WEFT_F16 || type == WEFT_BF16 ? 32 : bits;
    const unsigned lanes = 8 * KERNEL_VECTOR / bits;
    uint32_t sums[KERNEL_VECTOR / 2];
    struct vector now = ((const struct vector *)args->from[0])[at];
    struct vector next = ((const struct vector *)args->from[args->inputs > 1])[at];
    UNROLL(16)
    for (unsigned lane = 0; lane < lanes; lane++)
        lane_put(wide, sums, lane, widen(type, reduction, lane_get(bits, now.words, lane)));
    UNROLL(1)
    for (uint32_t input = 1; input < args->inputs; input++) {
        uint32_t before[KERNEL_VECTOR / 2];
        UNROLL(8)
        for (unsigned word = 0; word < lanes * wide / 32; word++)
            before[word] = sums[word];
        now = next;
        if (input + 1 < args->inputs)
            next = ((const struct vector *)args->from[input + 1])[at];
        UNROLL(16)
        for (unsigned lane = 0; lane < lanes; lane++)
            lane_put(wide, sums, lane,
                     combine(type, reduction, lane_get(wide, before, lane),
                             widen(type, reduction, lane_get(bits, now.words, lane))));
    }
    UNROLL(16)
    for (unsigned lane = 0; lane < lanes; lane++)
        lane_put(bits, now.words, lane,
                 finish(type, reduction, lane_get(wide, sums, lane), args->inputs));
    ((struct vector *)args->to)[at] = now;
    if (args->also)
        ((struct vector *)args->also)[at] = now;
}

/* Sums get code of their own. That for every operation would take the driver long to compile. */
INLINE void reduce_vectors(const struct reduce_args *args, weft_type type, uint64_t vectors,
                           uint64_t thread, uint64_t threads) {
    UNROLL(1)
    for (uint64_t at = thread; args->type == type && at < vectors; at += threads) {
        if (args->reduction == WEFT_SUM && type >= WEFT_U8)
            reduce_vector(args, type, WEFT_SUM, at);
        else /* integers come here as signed ones only to be ordered */
            reduce_vector(
                args, type,
                type < WEFT_U8 && args->reduction != WEFT_MIN ? WEFT_MAX : args->reduction, at);
    }
}

/* ---- Reducing single elements: the rare kinds, the last few, and those out of alignment ---- */

INLINE uint64_t load(const char *from, unsigned bytes) {
    if (bytes >= 4 && (uintptr_t)from % 4 == 0)
        return *(const uint32_t *)from |
               (bytes == 8 ? (uint64_t)((const uint32_t *)from)[1] << 32 : 0);
    uint64_t x = 0;
    UNROLL(1)
    for (unsigned at = 0; at < bytes; at++)
        x |= (uint64_t)(uint8_t)from[at] << 8 * at;
    return x;
}

INLINE void store(char *to, unsigned bytes, uint64_t x) {
    UNROLL(1)
    for (unsigned at = 0; at < bytes;) {
        bool word = bytes >= 4 && (uintptr_t)to % 4 == 0;
        if (word)
            *(uint32_t *)(to + at) = (uint32_t)(x >> 8 * at);
        else
            to[at] = (char)(x >> 8 * at);
        at += word ? 4 : 1;
    }
}

/* Of the value and index at `y` against those at `x`. Here the two zeros are equal. */
INLINE bool location_wins(const struct reduce_args *args, const char *y, const char *x) {
    weft_type type = args->type;
    uint64_t a = load(x, bits_of(type) / 8);
    uint64_t b = load(y, bits_of(type) / 8);
    if (is_nan(type, a) != is_nan(type, b))
        return is_nan(type, b);
    if (is_nan(type, a) || a == b || (type >= WEFT_F16 && !((a | b) & ~sign_of(type))))
        return (int32_t)load(y + args->size / 2, 4) < (int32_t)load(x + args->size / 2, 4);
    return (rank_of(type, b) < rank_of(type, a)) == (args->reduction == WEFT_MINLOC);
}

INLINE uint64_t average_integers(const struct reduce_args *args, uint64_t offset) {
    __int128 bias = args->type < WEFT_U8 ? sign_of(args->type) : 0;
    __int128 sum = 0;
    UNROLL(1)
    for (uint32_t input = 0; input < args->inputs; input++)
        sum += rank_of(args->type, load(args->from[input] + offset, args->size)) - bias;
    return (uint64_t)(sum / args->inputs);
}

INLINE void reduce_element(const struct reduce_args *args, uint64_t offset) {
    weft_type type = args->type;
    weft_reduction reduction = args->reduction;
    const char *best = args->from[0] + offset;
    UNROLL(1)
    for (uint32_t input = 1; reduction >= WEFT_MINLOC && input < args->inputs; input++)
        if (location_wins(args, args->from[input] + offset, best))
            best = args->from[input] + offset;
    unsigned bytes = args->size < 8 ? args->size : 8;
    UNROLL(1)
    for (unsigned part = 0; part < args->size; part += bytes) {
        uint64_t x = load(best + part, bytes);
        if (reduction == WEFT_AVERAGE && type < WEFT_F16) {
            x = average_integers(args, offset);
        } else if (reduction < WEFT_MINLOC) {
            x = widen(type, reduction, x);
            UNROLL(1)
            for (uint32_t input = 1; input < args->inputs; input++)
                x = combine(type, reduction, x,
                            widen(type, reduction, load(args->from[input] + offset, bytes)));
            x = finish(type, reduction, x, args->inputs);
        }
        store(args->to + offset + part, bytes, x);
        if (args->also)
            store(args->also + offset + part, bytes, x);
    }
}

INLINE void reduce_thread(const struct reduce_args *args, uint64_t thread, uint64_t threads) {
    uintptr_t addresses = (uintptr_t)args->to | (uintptr_t)args->also;
    UNROLL(1)
    for (uint32_t input = 0; input < args->inputs; input++)
        addresses |= (uintptr_t)args->from[input];
    bool rare = args->reduction >= WEFT_MINLOC || args->type > WEFT_F64 ||
                (args->reduction == WEFT_AVERAGE && args->type < WEFT_F16);
    uint64_t bytes = args->count * args->size;
    uint64_t vectors = rare || addresses % KERNEL_VECTOR ? 0 : bytes / KERNEL_VECTOR;
    reduce_vectors(args, WEFT_F32, vectors, thread, threads);
    reduce_vectors(args, WEFT_BF16, vectors, thread, threads);
    reduce_vectors(args, WEFT_F16, vectors, thread, threads);
    reduce_vectors(args, WEFT_F64, vectors, thread, threads);
    reduce_vectors(args, WEFT_U8, vectors, thread, threads);
    reduce_vectors(args, WEFT_U16, vectors, thread, threads);
    reduce_vectors(args, WEFT_U32, vectors, thread, threads);
    reduce_vectors(args, WEFT_U64, vectors, thread, threads);
    reduce_vectors(args, WEFT_I8, vectors, thread, threads);
    reduce_vectors(args, WEFT_I16, vectors, thread, threads);
    reduce_vectors(args, WEFT_I32, vectors, thread, threads);
    reduce_vectors(args, WEFT_I64, vectors, thread, threads);
    UNROLL(1)
    for (uint64_t offset = vectors * KERNEL_VECTOR + thread * args->size; offset < bytes;
         offset += threads * args->size)
        reduce_element(args, offset);
}

/* ---- Copying ---- */

/* A thread takes a vector's worth of a run at a time, in the widest words that are aligned. */
INLINE void copy_thread(const struct copy_runs *runs, uint64_t thread, uint64_t threads) {
    uint64_t each = (runs->size + KERNEL_VECTOR - 1) / KERNEL_VECTOR;
    UNROLL(1)
    for (uint64_t at = thread; at < each * runs->count; at += threads) {
        uint64_t run = runs->count > 1 ? at / each : 0;
        uint64_t offset = (at - run * each) * KERNEL_VECTOR;
        uint64_t left = runs->size - offset;
        unsigned bytes = left < KERNEL_VECTOR ? (unsigned)left : (unsigned)KERNEL_VECTOR;
        char *to = runs->to + (int64_t)run * runs->to_stride + offset;
        const char *from = runs->from + (int64_t)run * runs->from_stride + offset;
        uintptr_t grain = (uintptr_t)to | (uintptr_t)from | bytes;
        if (grain % KERNEL_VECTOR == 0)
            *(struct vector *)to = *(const struct vector *)from;
        else if (grain % 4 == 0)
            for (unsigned word = 0; word < bytes / 4; word++)
                ((uint32_t *)to)[word] = ((const uint32_t *)from)[word];
        else
            for (unsigned byte = 0; byte < bytes; byte++)
                to[byte] = from[byte];
    }
}

INLINE void copy_block_thread(const struct copy_args *args, uint32_t block, uint32_t blocks,
                              uint32_t thread) {
    copy_thread(&args->list[block % args->count],
                (uint64_t)(block / args->count) * KERNEL_THREADS + thread,
                (uint64_t)(blocks / args->count) * KERNEL_THREADS);
}

/* Atomics on many elements, a vector at a time. One compare-and-swap of 16 bytes excludes every
 * narrower atomic on them, so each element is still atomic by itself. */
#include "proto/rma/state.h"

#ifdef __x86_64__

#define VECTOR_OF(type) type __attribute__((vector_size(ATOMIC_VECTOR)))
typedef VECTOR_OF(uint64_t) vector;

/* On failure, `*expected` is what the target held. */
static ALWAYS_INLINE bool compare_and_swap(vector *target, vector *expected, vector desired) {
    uint64_t low = (*expected)[0], high = (*expected)[1];
    bool swapped;
    __asm__ volatile("lock cmpxchg16b %1"
                     : "=@ccz"(swapped), "+m"(*target), "+a"(low), "+d"(high)
                     : "b"(desired[0]), "c"(desired[1])
                     : "memory");
    *expected = (vector){low, high};
    return swapped;
}

/* All ones in the elements where `a` is less. */
static ALWAYS_INLINE vector less(weft_type type, vector a, vector b) {
    switch (type) {
    case WEFT_I32:
        return (vector)((VECTOR_OF(int32_t))a < (VECTOR_OF(int32_t))b);
    case WEFT_U32:
        return (vector)((VECTOR_OF(uint32_t))a < (VECTOR_OF(uint32_t))b);
    case WEFT_I64:
        return (vector)((VECTOR_OF(int64_t))a < (VECTOR_OF(int64_t))b);
    case WEFT_F32:
        return (vector)((VECTOR_OF(float))a < (VECTOR_OF(float))b);
    case WEFT_F64:
        return (vector)((VECTOR_OF(double))a < (VECTOR_OF(double))b);
    default:
        return (vector)(a < b);
    }
}

static ALWAYS_INLINE vector sum(weft_type type, vector a, vector b) {
    if (type == WEFT_F32)
        return (vector)((VECTOR_OF(float))a + (VECTOR_OF(float))b);
    if (type == WEFT_F64)
        return (vector)((VECTOR_OF(double))a + (VECTOR_OF(double))b);
    if (type == WEFT_I32 || type == WEFT_U32)
        return (vector)((VECTOR_OF(uint32_t))a + (VECTOR_OF(uint32_t))b);
    return a + b;
}

static ALWAYS_INLINE vector combine(weft_atomic_kind kind, weft_type type, vector old,
                                    vector operand) {
    switch (kind) {
    case WEFT_ATOMIC_ADD:
        return sum(type, old, operand);
    case WEFT_ATOMIC_AND:
        return old & operand;
    case WEFT_ATOMIC_OR:
        return old | operand;
    case WEFT_ATOMIC_XOR:
        return old ^ operand;
    case WEFT_ATOMIC_MIN:
        return old ^ ((old ^ operand) & less(type, operand, old));
    case WEFT_ATOMIC_MAX:
        return old ^ ((old ^ operand) & less(type, old, operand));
    default:
        return operand;
    }
}

/* Only a first guess, which the compare-and-swap checks. */
static ALWAYS_INLINE vector peek(const vector *target) {
    vector value;
    __asm__ volatile("movdqa %1, %0" : "=x"(value) : "m"(*target));
    return value;
}

bool update_apply_vectors(const struct update *given, char *target, uint64_t at, uint64_t end) {
    const struct update update = *given;
    if (update.kind == WEFT_ATOMIC_READ || update.kind == WEFT_ATOMIC_COMPARE_SWAP)
        return false;
    for (; at < end; at += ATOMIC_VECTOR) {
        vector *elements = (void *)(target + at);
        vector operand, old = peek(elements);
        memcpy(&operand, update.operand + at, sizeof operand);
        while (!compare_and_swap(elements, &old, combine(update.kind, update.type, old, operand)))
            continue;
        if (update.old)
            memcpy(update.old + at, &old, sizeof old);
    }
    return true;
}

#else

bool update_apply_vectors(const struct update *update, char *target, uint64_t at, uint64_t end) {
    (void)update, (void)target, (void)at, (void)end;
    return false;
}

#endif

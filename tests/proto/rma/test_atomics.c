/* Atomics: what each kind does to each type, alone and in vectors. */
#include <math.h>
#include <pthread.h>
#include <string.h>

#include "proto/rma/fixture.h"

union value {
    uint64_t u64;
    int64_t i64;
    uint32_t u32;
    int32_t i32;
    float f32;
    double f64;
};

static const struct example {
    weft_atomic_kind kind;
    weft_type type;
    union value before, operand, after, compare;
} examples[] = {
#define ROW(name, kind_, field, before_, operand_, after_, compare_)                               \
    {                                                                                              \
        WEFT_ATOMIC_##kind_, name, {.field = (before_)}, {.field = (operand_)},                    \
            {.field = (after_)}, {                                                                 \
            .field = (compare_)                                                                    \
        }                                                                                          \
    }
#define ANY_TYPE(name, field)                                                                      \
    ROW(name, ADD, field, 5, 7, 12, 0), ROW(name, MIN, field, 5, 7, 5, 0),                         \
        ROW(name, MIN, field, 7, 5, 5, 0), ROW(name, MAX, field, 5, 7, 7, 0),                      \
        ROW(name, MAX, field, 7, 5, 7, 0), ROW(name, SWAP, field, 5, 7, 7, 0),                     \
        ROW(name, COMPARE_SWAP, field, 5, 7, 7, 5), ROW(name, COMPARE_SWAP, field, 5, 7, 5, 6),    \
        ROW(name, READ, field, 5, 7, 5, 0)
#define INTEGER(name, field)                                                                       \
    ANY_TYPE(name, field), ROW(name, AND, field, 12, 10, 8, 0),                                    \
        ROW(name, OR, field, 12, 10, 14, 0), ROW(name, XOR, field, 12, 10, 6, 0)
    INTEGER(WEFT_I32, i32),
    INTEGER(WEFT_U32, u32),
    INTEGER(WEFT_I64, i64),
    INTEGER(WEFT_U64, u64),
    ANY_TYPE(WEFT_F32, f32),
    ANY_TYPE(WEFT_F64, f64),
    ROW(WEFT_U32, ADD, u32, UINT32_MAX, 2, 1, 0),
    ROW(WEFT_U64, ADD, u64, UINT32_MAX, 1, 1ULL << 32, 0),
    ROW(WEFT_I32, MIN, i32, 1, -1, -1, 0),
    ROW(WEFT_U32, MIN, u32, 1, UINT32_MAX, 1, 0),
    ROW(WEFT_I64, MAX, i64, INT64_MIN, -1, -1, 0),
    ROW(WEFT_I64, MAX, i64, 1, -1, 1, 0),
    ROW(WEFT_U64, MAX, u64, 1, UINT64_MAX, UINT64_MAX, 0),
    ROW(WEFT_U64, COMPARE_SWAP, u64, 5, 7, 5, 5 + (1ULL << 32)),
    ROW(WEFT_F32, ADD, f32, 0.25F, -1.5F, -1.25F, 0),
    ROW(WEFT_F32, MIN, f32, -1, -2, -2, 0),
    ROW(WEFT_F64, MAX, f64, -2, -1, -1, 0),
    ROW(WEFT_F64, MIN, f64, 1, NAN, 1, 0),
    ROW(WEFT_F64, COMPARE_SWAP, f64, 0.0, 7, 0.0, -0.0),
};

static size_t width_of(weft_type type) {
    return type == WEFT_I32 || type == WEFT_U32 || type == WEFT_F32 ? 4 : 8;
}

static void fill(void *to, const union value *value, size_t width, size_t count) {
    for (size_t i = 0; i < count; i++)
        memcpy((char *)to + i * width, value, width);
}

TEST_EACH(each_kind_works_on_each_type, ways) {
    enum { MOST = 1100, ROOM = 8 * MOST + 16 };
    parties_open(2, NULL);
    struct target *target = target_open(&b, ROOM, 0);
    /* The caller's values need no alignment. */
    char *operand = (char *)test_alloc(ROOM) + 1;
    char *compare = (char *)test_alloc(ROOM) + 2;
    char *old = (char *)test_alloc(ROOM) + 3;
    char *expected = test_alloc(ROOM);
    for (size_t i = 0; i < 4 * COUNT_OF(examples); i++) {
        const struct example *example = &examples[i / 4];
        size_t width = width_of(example->type);
        size_t count = i % 2 ? MOST : 1;
        bool fetch = i % 4 < 2 || example->kind == WEFT_ATOMIC_READ;
        memset(target->bytes, 0, ROOM);
        memset(old, 0, ROOM - 3);
        fill(target->bytes + width, &example->before, width, count);
        fill(operand, &example->operand, width, count);
        fill(compare, &example->compare, width, count);
        assert_done(weft_atomic_with(a.b,
                                     WEFT_ARGS(weft_atomic_args, fetch ? 0 : WEFT_DELIVERED,
                                               example->kind, example->type, count, operand,
                                               compare, fetch ? old : NULL, target->key, width),
                                     fresh_op()));
        memset(expected, 0, ROOM);
        fill(expected + width, &example->after, width, count);
        assert_memory_equal(target->bytes, expected, ROOM);
        fill(expected + width, &example->before, width, count);
        if (fetch)
            assert_memory_equal(old, expected + width, count * width + 8);
    }
}

TEST_EACH(the_short_form_agrees, ways) {
    parties_open(2, NULL);
    struct target *target = target_open(&b, 16, 0);
    uint64_t *word = (uint64_t *)target->bytes + 1;
    for (const struct example *example = examples; example < examples + COUNT_OF(examples);
         example++) {
        if (example->type != WEFT_U64)
            continue;
        uint64_t old = example->compare.u64;
        *word = example->before.u64;
        assert_done(weft_atomic(a.b, example->kind, example->operand.u64, &old, target->key, 8,
                                fresh_op()));
        assert_int_equal(old, example->before.u64);
        assert_int_equal(*word, example->after.u64);
    }
}

enum { CONTENDED = 11, ADDITIONS = 100000 };

static void *add_singly(void *counters) {
    for (int i = 0; i < ADDITIONS * CONTENDED; i++)
        __atomic_fetch_add((uint32_t *)counters + i % CONTENDED, 1, __ATOMIC_RELAXED);
    return NULL;
}

static const char *const mapped[] = {"shm-allocated"};

TEST_EACH(vectors_exclude_the_owners_atomics_on_single_elements, mapped) {
    parties_open(2, NULL);
    struct target *target = target_open(&b, 4 * CONTENDED, 0);
    uint32_t steps[CONTENDED], *counters = (uint32_t *)target->bytes;
    for (uint32_t i = 0; i < CONTENDED; i++)
        steps[i] = i;
    const weft_atomic_args *args = WEFT_ARGS(weft_atomic_args, 0, WEFT_ATOMIC_ADD, WEFT_U32,
                                             CONTENDED, steps, .key = target->key);
    pthread_t owner;
    assert_done(weft_atomic_with(a.b, args, fresh_op()));
    assert_int_equal(pthread_create(&owner, NULL, add_singly, counters), 0);
    for (int i = 1; i < ADDITIONS; i++)
        assert_ok(weft_atomic_with(a.b, args, NULL));
    assert_int_equal(pthread_join(owner, NULL), 0);
    for (uint32_t i = 0; i < CONTENDED; i++)
        assert_int_equal(counters[i], (i + 1) * ADDITIONS);
}

TEST_EACH(each_element_of_a_vector_gets_its_own_operand, ways) {
    enum { COUNT = 100000 }; /* more frames than may await an answer */
    parties_open(2, NULL);
    struct target *target = target_open(&b, 8 * COUNT, 0);
    uint8_t *old = test_alloc(8 * COUNT);
    pattern_fill(target->bytes, 8 * COUNT, 1);
    assert_done(weft_atomic_with(a.b,
                                 WEFT_ARGS(weft_atomic_args, 0, WEFT_ATOMIC_SWAP, WEFT_U64, COUNT,
                                           patterned(8 * COUNT, 2), NULL, old, target->key),
                                 fresh_op()));
    assert_pattern(old, 8 * COUNT, 1);
    assert_pattern(target->bytes, 8 * COUNT, 2);
}

TEST_EACH(atomics_keep_their_order, ways) {
    enum { COUNT = 3000 };
    parties_open(2, NULL);
    struct target *target = target_open(&b, 8, 0);
    uint64_t *olds = test_alloc(COUNT * sizeof *olds);
    for (uint64_t i = 0; i < COUNT; i++) {
        weft_status posted = weft_atomic(a.b, WEFT_ATOMIC_SWAP, i + 1, i % 3 ? &olds[i] : NULL,
                                         target->key, 0, fresh_op());
        assert_true(posted >= WEFT_OK);
        if (!random_below(500))
            turn();
    }
    assert_done(flush());
    for (uint64_t i = 0; i < COUNT; i++)
        assert_int_equal(olds[i], i % 3 ? i : 0);
}

TEST_EACH(a_misplaced_atomic_changes_nothing, ways) {
    enum { COUNT = 1000 };
    parties_open(2, NULL);
    struct target *target = target_open(&b, 8 * COUNT, 0);
    uint64_t old = 9;
    assert_done(put_delivered(NULL, 0, target->key, 0));
    assert_refused(weft_atomic(a.b, WEFT_ATOMIC_ADD, 1, &old, target->key, 4, fresh_op()),
                   "not aligned");
    weft_atomic_args args = {sizeof args, WEFT_DELIVERED,          WEFT_ATOMIC_ADD,   WEFT_U64,
                             COUNT,       patterned(8 * COUNT, 1), .key = target->key};
    const uint64_t offsets[] = {8, 8 * COUNT, -(uint64_t)2048, -(uint64_t)8};
    for (size_t i = 0; i < COUNT_OF(offsets); i++) {
        args.offset = offsets[i];
        assert_refused(weft_atomic_with(a.b, &args, fresh_op()), "inside the region");
    }
    assert_done(flush());
    assert_true(all_zero(target->bytes, 8 * COUNT));
    assert_int_equal(old, 9);
}

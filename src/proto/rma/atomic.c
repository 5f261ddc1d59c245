/* Atomics. The processor carries out every one, whether at the origin on mapped memory or at the
 * target, so all paths are atomic against each other and against the owner's own atomics.
 * A region with WEFT_NIC_ATOMICS refuses them all, and leaves its atomics to nic.c. */
#include <inttypes.h>

#include "proto/rma/state.h"

unsigned update_width(weft_atomic_kind kind, weft_type type) {
    bool bitwise = kind == WEFT_ATOMIC_AND || kind == WEFT_ATOMIC_OR || kind == WEFT_ATOMIC_XOR;
    if (kind < WEFT_ATOMIC_ADD || kind > WEFT_ATOMIC_READ)
        return 0;
    if (type == WEFT_I32 || type == WEFT_U32 || (type == WEFT_F32 && !bitwise))
        return 4;
    return type == WEFT_I64 || type == WEFT_U64 || (type == WEFT_F64 && !bitwise) ? 8 : 0;
}

enum refusal update_check(const struct update *update, const struct extent *extent, uint64_t offset,
                          uint64_t length) {
    uint64_t needs = update->kind == WEFT_ATOMIC_READ ? TO_READ
                     : update->old                    ? TO_READ | TO_WRITE
                                                      : TO_WRITE;
    enum refusal why = extent_check(extent, offset, length, needs);
    if (!why && (extent->denied & TO_COMPUTE))
        return REFUSED_COMPUTE;
    if (!why &&
        ((uintptr_t)extent_at(extent, offset) & (update_width(update->kind, update->type) - 1)))
        return REFUSED_ALIGNMENT;
    return why;
}

/* ---- One element. Values are its bits, in the low end of a word. ---- */

union value {
    uint64_t u64;
    int64_t i64;
    int32_t i32;
    float f32;
    double f64;
};

static bool less(weft_type type, union value a, union value b) {
    return type == WEFT_I32   ? a.i32 < b.i32
           : type == WEFT_I64 ? a.i64 < b.i64
           : type == WEFT_F32 ? a.f32 < b.f32
           : type == WEFT_F64 ? a.f64 < b.f64
                              : a.u64 < b.u64;
}

/* For what the processor has no instruction for. */
static uint64_t combine(weft_atomic_kind kind, weft_type type, union value old,
                        union value operand) {
    if (kind == WEFT_ATOMIC_MIN)
        return less(type, operand, old) ? operand.u64 : old.u64;
    if (kind == WEFT_ATOMIC_MAX)
        return less(type, old, operand) ? operand.u64 : old.u64;
    if (type == WEFT_F32)
        old.f32 += operand.f32;
    else
        old.f64 += operand.f64;
    return old.u64;
}

#define DEFINE_APPLY(name, word)                                                                   \
    static ALWAYS_INLINE word name(weft_atomic_kind kind, weft_type type, void *element,           \
                                   word operand, word compare) {                                   \
        _Atomic(word) *target = element;                                                           \
        if (kind == WEFT_ATOMIC_ADD && type != WEFT_F32 && type != WEFT_F64)                       \
            return atomic_fetch_add(target, operand);                                              \
        switch (kind) {                                                                            \
        case WEFT_ATOMIC_AND:                                                                      \
            return atomic_fetch_and(target, operand);                                              \
        case WEFT_ATOMIC_OR:                                                                       \
            return atomic_fetch_or(target, operand);                                               \
        case WEFT_ATOMIC_XOR:                                                                      \
            return atomic_fetch_xor(target, operand);                                              \
        case WEFT_ATOMIC_SWAP:                                                                     \
            return atomic_exchange(target, operand);                                               \
        case WEFT_ATOMIC_COMPARE_SWAP:                                                             \
            atomic_compare_exchange_strong(target, &compare, operand);                             \
            return compare;                                                                        \
        case WEFT_ATOMIC_READ:                                                                     \
            return atomic_load(target);                                                            \
        default:                                                                                   \
            break;                                                                                 \
        }                                                                                          \
        word old = atomic_load(target);                                                            \
        while (!atomic_compare_exchange_weak(                                                      \
            target, &old, (word)combine(kind, type, (union value){old}, (union value){operand})))  \
            continue;                                                                              \
        return old;                                                                                \
    }

DEFINE_APPLY(apply_32, uint32_t)
DEFINE_APPLY(apply_64, uint64_t)

static void apply_each(const struct update *update, char *target, uint64_t at, uint64_t end) {
    size_t width = update_width(update->kind, update->type) == 4 ? 4 : 8;
    for (; at < end; at += width) {
        uint64_t operand = 0;
        uint64_t compare = 0;
        if (update->kind != WEFT_ATOMIC_READ)
            move_bytes(&operand, update->operand + at, width);
        if (update->kind == WEFT_ATOMIC_COMPARE_SWAP)
            move_bytes(&compare, update->compare + at, width);
        uint64_t old = width == 4
                           ? apply_32(update->kind, update->type, target + at, operand, compare)
                           : apply_64(update->kind, update->type, target + at, operand, compare);
        if (update->old)
            move_bytes(update->old + at, &old, width);
    }
}

void update_apply(const struct update *update, char *target, uint64_t length) {
    uint64_t head = min_u64(-(uintptr_t)target % ATOMIC_VECTOR, length);
    uint64_t end = length - (length - head) % ATOMIC_VECTOR;
    apply_each(update, target, 0, head);
    if (head < end && update_apply_vectors(update, target, head, end))
        head = end;
    apply_each(update, target, head, length);
}

/* ---- The public calls ---- */

static weft_status check_args(const char *call, const weft_atomic_args *args) {
    unsigned width = update_width(args->kind, args->type);
    if (!update_width(args->kind, WEFT_U64))
        return error_set(WEFT_ERR_INVALID, "%s: unknown kind of atomic %d", call, (int)args->kind);
    if (!width)
        return error_set(WEFT_ERR_INVALID,
                         "%s: atomics take integers of 32 or 64 bits, and all but the bitwise "
                         "ones WEFT_F32 and WEFT_F64",
                         call);
    if (args->count > UINT64_MAX / 8)
        return error_set(WEFT_ERR_INVALID, "%s: %" PRIu64 " elements overflow", call, args->count);
    if ((args->flags & WEFT_NIC_ATOMICS) &&
        ((args->flags & WEFT_NOW) || args->count != 1 ||
         (args->type != WEFT_U64 && args->type != WEFT_I64) ||
         (args->kind != WEFT_ATOMIC_ADD && args->kind != WEFT_ATOMIC_COMPARE_SWAP &&
          args->kind != WEFT_ATOMIC_READ)))
        return error_set(WEFT_ERR_INVALID,
                         "%s: WEFT_NIC_ATOMICS takes an add, a compare-and-swap or a read of one "
                         "64-bit integer, without WEFT_NOW",
                         call);
    if (!args->count)
        return WEFT_OK;
    if (UNLIKELY(device_suspected()) &&
        (device_refuse(call, "operand", args->operand) ||
         device_refuse(call, "place for the old values", args->old) ||
         device_refuse(call, "value to compare with", args->compare)))
        return WEFT_ERR_UNSUPPORTED;
    if (args->kind == WEFT_ATOMIC_READ)
        return args->old ? WEFT_OK : error_null(call, "place for what WEFT_ATOMIC_READ reads");
    if (args->kind == WEFT_ATOMIC_COMPARE_SWAP && !args->compare)
        return error_null(call, "value to compare with");
    return args->operand ? WEFT_OK : error_null(call, "operand");
}

/* With `short_form`, the operand and the value to compare with do not outlast the call. */
static weft_status post(const char *call, weft_peer *to, const weft_atomic_args *args,
                        bool short_form, weft_op *op) {
    if (!to)
        return op_settle(op, error_null(call, "peer"));
    weft_op own;
    op = op_or(op, &own);
    struct access *access = access_begin(op, to, ACCESS_ATOMIC);
    weft_status status = check_args(call, args);
    if (status != WEFT_OK || (status = access_set(access, call, args->flags, NULL)) != WEFT_OK)
        return op_settle(op, status);
    access->by_nic = args->flags & WEFT_NIC_ATOMICS;
    access->key = args->key;
    access->offset = args->offset;
    access->update =
        (struct update){args->kind, args->type, args->operand, args->compare, args->old};
    if (short_form) {
        access->update.operand = memcpy(&access->words[0], args->operand, 8);
        if (args->compare && args->kind == WEFT_ATOMIC_COMPARE_SWAP)
            access->update.compare = memcpy(&access->words[1], args->compare, 8);
    }
    span_contiguous(&((struct op *)op)->span, args->old,
                    args->count * update_width(args->kind, args->type));
    return access_run(op, &own);
}

weft_status weft_atomic_with(weft_peer *to, const weft_atomic_args *args, weft_op *op) {
    if (!args)
        return op_settle(op, error_null(__func__, "argument struct"));
    weft_atomic_args known;
    weft_status status = args_read(__func__, &known, sizeof known, args,
                                   WEFT_NOW | WEFT_DELIVERED | WEFT_NIC_ATOMICS);
    return status == WEFT_OK ? post(__func__, to, &known, false, op) : op_settle(op, status);
}

static NOINLINE weft_status atomic_slowly(weft_peer *to, weft_atomic_kind kind, uint64_t operand,
                                          void *old, uint64_t key, uint64_t offset, weft_op *op) {
    weft_atomic_args args = {sizeof args, 0, kind, WEFT_U64, 1, &operand, old, old, key, offset};
    return post("weft_atomic", to, &args, true, op);
}

weft_status weft_atomic(weft_peer *to, weft_atomic_kind kind, uint64_t operand, uint64_t *old,
                        uint64_t key, uint64_t offset, weft_op *op) {
    const struct mapping *hot = rma_hot(to, HOT_ATOMIC, key, offset, 8, op);
    weft_atomic_kind last = old ? WEFT_ATOMIC_READ : WEFT_ATOMIC_SWAP;
    if (UNLIKELY(!hot || kind < WEFT_ATOMIC_ADD || kind > last || offset % 8))
        return atomic_slowly(to, kind, operand, old, key, offset, op);
    rma_mark_written(to->rma);
    uint64_t before = apply_64(kind, WEFT_U64, mapping_at(hot, offset), operand,
                               old && kind == WEFT_ATOMIC_COMPARE_SWAP ? *old : 0);
    if (old && UNLIKELY(mapping_closed(hot)))
        return atomic_slowly(to, kind, operand, old, key, offset, op);
    if (old)
        *old = before;
    return rma_done_at_once(op);
}

/* Types and reductions, predefined and the client's own. */
#include <inttypes.h>
#include <stdlib.h>

#include "frontend/ucc/request.h"

#define INDEX(type) ((type) >> UCC_DATATYPE_SHIFT)

static const struct predefined {
    weft_type type;
    uint8_t size;
} predefined[] = {
    [INDEX(UCC_DT_INT8)] = {WEFT_I8, 1},
    [INDEX(UCC_DT_INT16)] = {WEFT_I16, 2},
    [INDEX(UCC_DT_INT32)] = {WEFT_I32, 4},
    [INDEX(UCC_DT_INT64)] = {WEFT_I64, 8},
    [INDEX(UCC_DT_INT128)] = {WEFT_I128, 16},
    [INDEX(UCC_DT_UINT8)] = {WEFT_U8, 1},
    [INDEX(UCC_DT_UINT16)] = {WEFT_U16, 2},
    [INDEX(UCC_DT_UINT32)] = {WEFT_U32, 4},
    [INDEX(UCC_DT_UINT64)] = {WEFT_U64, 8},
    [INDEX(UCC_DT_UINT128)] = {WEFT_U128, 16},
    [INDEX(UCC_DT_FLOAT16)] = {WEFT_F16, 2},
    [INDEX(UCC_DT_FLOAT32)] = {WEFT_F32, 4},
    [INDEX(UCC_DT_FLOAT64)] = {WEFT_F64, 8},
    [INDEX(UCC_DT_BFLOAT16)] = {WEFT_BF16, 2},
    [INDEX(UCC_DT_FLOAT128)] = {WEFT_LONG_DOUBLE, sizeof(long double)},
    [INDEX(UCC_DT_FLOAT32_COMPLEX)] = {WEFT_COMPLEX_F32, 8},
    [INDEX(UCC_DT_FLOAT64_COMPLEX)] = {WEFT_COMPLEX_F64, 16},
    [INDEX(UCC_DT_FLOAT128_COMPLEX)] = {WEFT_COMPLEX_LONG_DOUBLE, 2 * sizeof(long double)},
};

static const weft_reduction reductions[] = {
    [UCC_OP_SUM] = WEFT_SUM,          [UCC_OP_PROD] = WEFT_PRODUCT,
    [UCC_OP_MAX] = WEFT_MAX,          [UCC_OP_MIN] = WEFT_MIN,
    [UCC_OP_LAND] = WEFT_LOGICAL_AND, [UCC_OP_LOR] = WEFT_LOGICAL_OR,
    [UCC_OP_LXOR] = WEFT_LOGICAL_XOR, [UCC_OP_BAND] = WEFT_BIT_AND,
    [UCC_OP_BOR] = WEFT_BIT_OR,       [UCC_OP_BXOR] = WEFT_BIT_XOR,
    [UCC_OP_MAXLOC] = WEFT_MAXLOC,    [UCC_OP_MINLOC] = WEFT_MINLOC,
    [UCC_OP_AVG] = WEFT_AVERAGE,
};

static const struct predefined *find_predefined(ucc_datatype_t type) {
    bool known = (type & UCC_DATATYPE_CLASS_MASK) == UCC_DATATYPE_PREDEFINED &&
                 INDEX(type) < sizeof predefined / sizeof *predefined;
    return known ? &predefined[INDEX(type)] : NULL;
}

size_t datatype_size(ucc_datatype_t type) {
    const struct predefined *known = find_predefined(type);
    if (known)
        return known->size;
    const ucc_dt_generic_t *generic = datatype_generic(type);
    return generic ? generic->ops.contig_size : 0;
}

/* ---- Reductions ---- */

static void reduce_generic(void *out, const void *left, const void *right, size_t count,
                           void *user) {
    struct request *request = user;
    const ucc_generic_dt_ops_t *ops = &request->reduced->ops;
    ucc_status_t status = ops->reduce.cb(&(ucc_reduce_cb_params_t){.src1 = (void *)left,
                                                                   .src2 = (void *)right,
                                                                   .dst = out,
                                                                   .n_vectors = 1,
                                                                   .count = count,
                                                                   .dt = request->reduced,
                                                                   .cb_ctx = ops->reduce.cb_ctx});
    if (status < UCC_OK)
        request->reduce_status = status;
}

static bool has_meaning(weft_type type, ucc_reduction_op_t op) {
    if (op == UCC_OP_SUM || op == UCC_OP_PROD || op == UCC_OP_AVG)
        return true;
    if (op >= UCC_OP_LAND && op <= UCC_OP_BXOR)
        return type <= WEFT_U128;
    return (unsigned)op < UCC_OP_AVG && type < WEFT_COMPLEX_F32;
}

ucc_status_t datatype_reduction(struct request *request, ucc_datatype_t type, ucc_reduction_op_t op,
                                weft_collective_args *call) {
    const struct predefined *known = find_predefined(type);
    if (known && has_meaning(known->type, op)) {
        call->type = known->type;
        call->reduction = reductions[op];
        return UCC_OK;
    }
    ucc_dt_generic_t *generic = datatype_generic(type);
    if (!generic)
        return complain(UCC_ERR_NOT_SUPPORTED,
                        "ucc_collective_init: the op %d has no meaning for the datatype %#" PRIx64,
                        (int)op, type);
    if (!generic->ops.contig_size || !generic->ops.reduce.cb)
        return complain(UCC_ERR_NOT_SUPPORTED, "ucc_collective_init: to be reduced, a generic "
                                               "datatype needs the flags CONTIG and REDUCE");
    request->reduced = generic;
    call->reducer = (weft_reducer){reduce_generic, request, generic->ops.contig_size};
    return UCC_OK;
}

/* ---- Generic types ---- */

ucc_status_t ucc_dt_create_generic(const ucc_generic_dt_ops_t *ops, void *context,
                                   ucc_datatype_t *datatype_p) {
    if (!ops || !datatype_p)
        return complain_of_null(__func__);
    uint64_t flags = MASKED(ops, UCC_GENERIC_DT_OPS_FIELD_FLAGS, flags, 0);
    bool contiguous = flags & UCC_GENERIC_DT_OPS_FLAG_CONTIG;
    if (contiguous ? !ops->contig_size
                   : !ops->start_pack || !ops->start_unpack || !ops->packed_size || !ops->pack ||
                         !ops->unpack || !ops->finish)
        return complain(UCC_ERR_INVALID_PARAM, "ucc_dt_create_generic: give the flag CONTIG and a "
                                               "size, or all six packing functions");
    ucc_dt_generic_t *type = malloc(sizeof *type);
    if (!type)
        return complain_of_memory();
    *type = (ucc_dt_generic_t){*ops, context};
    if (!contiguous)
        type->ops.contig_size = 0;
    if (!(flags & UCC_GENERIC_DT_OPS_FLAG_REDUCE))
        type->ops.reduce.cb = NULL;
    *datatype_p = (uintptr_t)type + UCC_DATATYPE_GENERIC;
    return UCC_OK;
}

void ucc_dt_destroy(ucc_datatype_t datatype) {
    free(datatype_generic(datatype));
}

struct stage *stage_new(const ucc_coll_buffer_info_t *info, bool read, bool written) {
    ucc_dt_generic_t *type = datatype_generic(info->datatype);
    void *state = type->ops.start_pack(type->context, info->buffer, info->count);
    size_t size = type->ops.packed_size(state);
    type->ops.finish(state);
    struct stage *stage = size < SIZE_MAX / 2 ? malloc(sizeof *stage + size) : NULL;
    if (stage)
        *stage = (struct stage){type, info->buffer, info->count, size, read, written};
    return stage;
}

ucc_status_t stage_pack(struct stage *stage) {
    const ucc_generic_dt_ops_t *ops = &stage->type->ops;
    void *state = ops->start_pack(stage->type->context, stage->buffer, stage->count);
    size_t done = 0;
    for (size_t step = 1; step && done < stage->size; done += step)
        step = ops->pack(state, done, stage->bytes + done, stage->size - done);
    ops->finish(state);
    if (done == stage->size)
        return UCC_OK;
    return complain(UCC_ERR_INVALID_PARAM,
                    "ucc_collective_post: a generic datatype packed %zu of its %zu bytes", done,
                    stage->size);
}

ucc_status_t stage_unpack(const struct stage *stage) {
    const ucc_generic_dt_ops_t *ops = &stage->type->ops;
    void *state = ops->start_unpack(stage->type->context, stage->buffer, stage->count);
    ucc_status_t status = ops->unpack(state, 0, stage->bytes, stage->size);
    ops->finish(state);
    return status;
}

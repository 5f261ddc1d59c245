/* Atomics: those that Weft has, on vectors that it takes in one piece. */
#include "endpoint.h"

enum { ELEMENTS_MAX = 1 << 20, NOW_MAX = 1024 };

weft_type type_of(enum fi_datatype datatype, size_t *size) {
    static const struct {
        weft_type type;
        size_t size;
    } types[] = {[FI_INT8] = {WEFT_I8, 1},
                 [FI_UINT8] = {WEFT_U8, 1},
                 [FI_INT16] = {WEFT_I16, 2},
                 [FI_UINT16] = {WEFT_U16, 2},
                 [FI_INT32] = {WEFT_I32, 4},
                 [FI_UINT32] = {WEFT_U32, 4},
                 [FI_INT64] = {WEFT_I64, 8},
                 [FI_UINT64] = {WEFT_U64, 8},
                 [FI_FLOAT] = {WEFT_F32, 4},
                 [FI_DOUBLE] = {WEFT_F64, 8},
                 [FI_FLOAT_COMPLEX] = {WEFT_COMPLEX_F32, 8},
                 [FI_DOUBLE_COMPLEX] = {WEFT_COMPLEX_F64, 16},
                 [FI_LONG_DOUBLE] = {WEFT_LONG_DOUBLE, sizeof(long double)},
                 [FI_LONG_DOUBLE_COMPLEX] = {WEFT_COMPLEX_LONG_DOUBLE, 2 * sizeof(long double)},
                 [FI_INT128] = {WEFT_I128, 16},
                 [FI_UINT128] = {WEFT_U128, 16},
                 /* Version 2 has FI_FLOAT16 and FI_BFLOAT16 next. */
                 {WEFT_F16, 2},
                 {WEFT_BF16, 2}};
    *size = datatype < count_of(types) ? types[datatype].size : 0;
    return *size ? types[datatype].type : 0;
}

/* `class` is 0, FI_FETCH_ATOMIC or FI_COMPARE_ATOMIC. Gives 0 if there is no such atomic. Weft
 * compares bits, which is not how libfabric compares floats. */
static weft_atomic_kind kind_of(enum fi_datatype datatype, enum fi_op op, uint64_t class) {
    static const weft_atomic_kind kinds[] = {
        [FI_MIN] = WEFT_ATOMIC_MIN,           [FI_MAX] = WEFT_ATOMIC_MAX,
        [FI_SUM] = WEFT_ATOMIC_ADD,           [FI_BOR] = WEFT_ATOMIC_OR,
        [FI_BAND] = WEFT_ATOMIC_AND,          [FI_BXOR] = WEFT_ATOMIC_XOR,
        [FI_ATOMIC_READ] = WEFT_ATOMIC_READ,  [FI_ATOMIC_WRITE] = WEFT_ATOMIC_SWAP,
        [FI_CSWAP] = WEFT_ATOMIC_COMPARE_SWAP};
    bool on_bits = op == FI_BOR || op == FI_BAND || op == FI_BXOR || op == FI_CSWAP;
    if (op >= count_of(kinds) || datatype < FI_INT32 ||
        datatype > (on_bits ? FI_UINT64 : FI_DOUBLE) ||
        (op == FI_CSWAP) != (class == FI_COMPARE_ATOMIC) || (op == FI_ATOMIC_READ && !class))
        return 0;
    return kinds[op];
}

int atomic_query(struct fid_domain *domain, enum fi_datatype datatype, enum fi_op op,
                 struct fi_atomic_attr *attr, uint64_t flags) {
    if (flags && flags != FI_FETCH_ATOMIC && flags != FI_COMPARE_ATOMIC)
        return flags & FI_TAGGED ? -FI_EOPNOTSUPP : -FI_EBADFLAGS;
    if (!kind_of(datatype, op, flags))
        return -FI_EOPNOTSUPP;
    if (attr) {
        type_of(datatype, &attr->size);
        attr->count = ELEMENTS_MAX;
    }
    return 0;
}

/* ---- Posting ---- */

struct vector {
    const struct fi_ioc *pieces;
    size_t count;
};

struct update {
    const struct fi_msg_atomic *message;
    struct vector compare, result;
    uint64_t class, flags;
};

/* SIZE_MAX if it is malformed. */
static size_t elements_of(struct vector vector, bool needs_memory) {
    size_t elements = 0;
    if (vector.count > PIECES_MAX || (vector.count && !vector.pieces))
        return SIZE_MAX;
    for (const struct fi_ioc *piece = vector.pieces; vector.count--; piece++) {
        if (piece->count > ELEMENTS_MAX || (needs_memory && piece->count && !piece->addr))
            return SIZE_MAX;
        elements += piece->count;
    }
    return elements;
}

static int describe(const struct update *u, weft_atomic_args *args, size_t *size) {
    const struct fi_msg_atomic *m = u->message;
    args->kind = kind_of(m->datatype, m->op, u->class);
    args->type = type_of(m->datatype, size);
    if (!args->kind)
        return refuse(FI_EOPNOTSUPP, "there is no such atomic on that type; ask fi_query_atomic()");
    bool reads = m->op == FI_ATOMIC_READ;
    args->count = elements_of(reads ? u->result : (struct vector){m->msg_iov, m->iov_count}, true);
    if (args->count > ELEMENTS_MAX || m->rma_iov_count != 1 || !m->rma_iov ||
        m->rma_iov->count < args->count ||
        (u->class && elements_of(u->result, true) != args->count) ||
        (u->class == FI_COMPARE_ATOMIC && elements_of(u->compare, true) != args->count))
        return refuse(FI_EINVAL,
                      "an atomic's vectors are of one length, of at most %d elements, "
                      "and the remote one is in one piece",
                      ELEMENTS_MAX);
    if ((u->flags & FI_INJECT) && args->count * *size > INJECT_MAX)
        return refuse(FI_EMSGSIZE, "an inject has at most %d bytes", INJECT_MAX);
    args->flags = u->class || access_is_loose(u->flags) ? 0 : WEFT_DELIVERED;
    args->operand = reads || !m->iov_count ? NULL : m->msg_iov->addr;
    args->compare = u->compare.count ? u->compare.pieces->addr : NULL;
    args->old = u->result.count ? u->result.pieces->addr : NULL;
    args->key = m->rma_iov->key;
    args->offset = m->rma_iov->addr;
    return 0;
}

static const void *gather(char *to, struct vector vector, size_t size) {
    for (size_t i = 0, at = 0; i < vector.count; at += vector.pieces[i++].count * size)
        if (vector.pieces[i].count)
            memcpy(to + at, vector.pieces[i].addr, vector.pieces[i].count * size);
    return to;
}

/* Moves the vectors into the request's own memory. */
static bool copy_vectors(struct request *request, const struct update *u, weft_atomic_args *args,
                         size_t size) {
    size_t length = args->count * size;
    char *copy = request->copy = malloc(3 * length + 1);
    if (!copy)
        return false;
    if (args->kind != WEFT_ATOMIC_READ)
        args->operand =
            gather(copy, (struct vector){u->message->msg_iov, u->message->iov_count}, size);
    args->compare = gather(copy + length, u->compare, size);
    if (u->result.count > 1) {
        args->old = request->old = copy + 2 * length;
        request->layout.piece_count = u->result.count;
        for (size_t i = 0; i < u->result.count; i++)
            request->pieces[i] =
                (weft_iovec){u->result.pieces[i].addr, u->result.pieces[i].count * size};
    }
    return true;
}

void atomic_finish(struct request *request) {
    const char *from = request->old;
    for (size_t i = 0; from && i < request->layout.piece_count; from += request->pieces[i++].length)
        if (request->pieces[i].length)
            memcpy(request->pieces[i].base, from, request->pieces[i].length);
}

static ssize_t update_held(struct endpoint *ep, const struct update *u) {
    const struct fi_msg_atomic *m = u->message;
    weft_atomic_args args = {.size = sizeof args};
    weft_peer *peer = NULL;
    size_t size;
    int error = describe(u, &args, &size);
    if (error || (error = access_prepare(ep, m->addr, u->flags, &peer)))
        return error;
    enum direction direction = u->class ? READ : WRITTEN;
    uint64_t kind = FI_ATOMIC | (u->class ? FI_READ : FI_WRITE);
    bool inject = u->flags & FI_INJECT, loose = !u->class && !args.flags;
    ep->unflushed |= loose;
    if (inject && loose && m->iov_count == 1 && args.count * size <= NOW_MAX && peer) {
        args.flags = WEFT_NOW;
        weft_status status = weft_atomic_with(peer, &args, NULL);
        if (status == WEFT_OK) {
            transmit_report(ep, direction, kind, u->flags & FI_COMPLETION, m->context);
            return 0;
        }
        args.flags = 0;
        if (status == WEFT_AGAIN)
            return transmit_refuse(ep);
    }
    struct request *request =
        request_new(ep, direction, kind, u->flags & FI_COMPLETION, m->context);
    if (!request)
        return -FI_ENOMEM;
    if (!peer)
        return request_unreachable(request, m->addr);
    request->peer = peer;
    request->injected = inject && !request->reported;
    request->notify = u->flags & FI_REMOTE_CQ_DATA;
    request->words[0] = m->data;
    request->words[1] = args.count * size;
    request->old = NULL;
    if ((inject || m->iov_count > 1 || u->compare.count > 1 || u->result.count > 1) &&
        !copy_vectors(request, u, &args, size)) {
        request_free(request);
        return -FI_ENOMEM;
    }
    return request_posted(request, weft_atomic_with(peer, &args, &request->op));
}

static ssize_t update(struct fid_ep *fid, struct update u) {
    struct endpoint *ep = endpoint_of(fid);
    guard_enter(ep->guard);
    ssize_t result = update_held(ep, &u);
    guard_leave(ep->guard);
    return result;
}

/* ---- libfabric's forms ---- */

#define MESSAGE(pieces, count, context)                                                            \
    (&(struct fi_msg_atomic){pieces, NULL, count, address,                                         \
                             &(struct fi_rma_ioc){offset, SIZE_MAX, key}, 1, datatype, op,         \
                             context, 0})
#define ONE(buffer) (&(struct fi_ioc){(void *)(buffer), count})

static ssize_t write_with(struct fid_ep *fid, const struct fi_msg_atomic *m, uint64_t flags) {
    return update(fid, (struct update){m, .flags = tx_flags(fid, flags)});
}

static ssize_t write_pieces(struct fid_ep *fid, const struct fi_ioc *pieces, void **desc,
                            size_t count, fi_addr_t address, uint64_t offset, uint64_t key,
                            enum fi_datatype datatype, enum fi_op op, void *context) {
    return write_with(fid, MESSAGE(pieces, count, context), tx_defaults(fid));
}

static ssize_t write_buffer(struct fid_ep *fid, const void *buffer, size_t count, void *desc,
                            fi_addr_t address, uint64_t offset, uint64_t key,
                            enum fi_datatype datatype, enum fi_op op, void *context) {
    return write_with(fid, MESSAGE(ONE(buffer), 1, context), tx_defaults(fid));
}

static ssize_t write_inject(struct fid_ep *fid, const void *buffer, size_t count, fi_addr_t address,
                            uint64_t offset, uint64_t key, enum fi_datatype datatype,
                            enum fi_op op) {
    return update(
        fid, (struct update){MESSAGE(ONE(buffer), 1, NULL), .flags = access_inject_flags(fid)});
}

static ssize_t fetch_with(struct fid_ep *fid, const struct fi_msg_atomic *m, struct fi_ioc *results,
                          void **result_desc, size_t result_count, uint64_t flags) {
    return update(fid, (struct update){m, .result = {results, result_count}, FI_FETCH_ATOMIC,
                                       tx_flags(fid, flags)});
}

static ssize_t fetch_pieces(struct fid_ep *fid, const struct fi_ioc *pieces, void **desc,
                            size_t count, struct fi_ioc *results, void **result_desc,
                            size_t result_count, fi_addr_t address, uint64_t offset, uint64_t key,
                            enum fi_datatype datatype, enum fi_op op, void *context) {
    return fetch_with(fid, MESSAGE(pieces, count, context), results, NULL, result_count,
                      tx_defaults(fid));
}

static ssize_t fetch_buffer(struct fid_ep *fid, const void *buffer, size_t count, void *desc,
                            void *result, void *result_desc, fi_addr_t address, uint64_t offset,
                            uint64_t key, enum fi_datatype datatype, enum fi_op op, void *context) {
    return fetch_with(fid, MESSAGE(ONE(buffer), 1, context), ONE(result), NULL, 1,
                      tx_defaults(fid));
}

static ssize_t compare_with(struct fid_ep *fid, const struct fi_msg_atomic *m,
                            const struct fi_ioc *compares, void **compare_desc,
                            size_t compare_count, struct fi_ioc *results, void **result_desc,
                            size_t result_count, uint64_t flags) {
    return update(fid, (struct update){m,
                                       {compares, compare_count},
                                       {results, result_count},
                                       FI_COMPARE_ATOMIC,
                                       tx_flags(fid, flags)});
}

static ssize_t compare_pieces(struct fid_ep *fid, const struct fi_ioc *pieces, void **desc,
                              size_t count, const struct fi_ioc *compares, void **compare_desc,
                              size_t compare_count, struct fi_ioc *results, void **result_desc,
                              size_t result_count, fi_addr_t address, uint64_t offset, uint64_t key,
                              enum fi_datatype datatype, enum fi_op op, void *context) {
    return compare_with(fid, MESSAGE(pieces, count, context), compares, NULL, compare_count,
                        results, NULL, result_count, tx_defaults(fid));
}

static ssize_t compare_buffer(struct fid_ep *fid, const void *buffer, size_t count, void *desc,
                              const void *compare, void *compare_desc, void *result,
                              void *result_desc, fi_addr_t address, uint64_t offset, uint64_t key,
                              enum fi_datatype datatype, enum fi_op op, void *context) {
    return compare_with(fid, MESSAGE(ONE(buffer), 1, context), ONE(compare), NULL, 1, ONE(result),
                        NULL, 1, tx_defaults(fid));
}

static int valid(enum fi_datatype datatype, enum fi_op op, uint64_t class, size_t *count) {
    if (!kind_of(datatype, op, class))
        return -FI_EOPNOTSUPP;
    if (count)
        *count = ELEMENTS_MAX;
    return 0;
}

static int write_valid(struct fid_ep *fid, enum fi_datatype datatype, enum fi_op op,
                       size_t *count) {
    return valid(datatype, op, 0, count);
}

static int fetch_valid(struct fid_ep *fid, enum fi_datatype datatype, enum fi_op op,
                       size_t *count) {
    return valid(datatype, op, FI_FETCH_ATOMIC, count);
}

static int compare_valid(struct fid_ep *fid, enum fi_datatype datatype, enum fi_op op,
                         size_t *count) {
    return valid(datatype, op, FI_COMPARE_ATOMIC, count);
}

struct fi_ops_atomic atomic_ops = {sizeof atomic_ops, write_buffer,   write_pieces, write_with,
                                   write_inject,      fetch_buffer,   fetch_pieces, fetch_with,
                                   compare_buffer,    compare_pieces, compare_with, write_valid,
                                   fetch_valid,       compare_valid};

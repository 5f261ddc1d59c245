/* Put, get, atomics and flushes. UCP gives addresses, and Weft takes offsets. */
#include "frontend/ucp/request.h"

/* ---- Clients that poll memory ----
 *
 * They make progress only while a request is pending, so if all ended inside their calls, no
 * handler and no other worker of the process would ever run. Now and then, a get, a fetch or a
 * flush therefore ends in a later progress call. Before that, the worker lets some calls pass idly:
 * Open MPI turns to its other workers only after 100 of them. */

enum { POLLS_PER_LOOK = 64, IDLE_TURNS = 128, IDLE_NS = 50000, DEFERRAL_PERIOD_NS = 500000 };

static NOINLINE bool begin_deferral(ucp_worker_h worker, const ucp_request_param_t *param) {
    uint64_t now = now_ns();
    if (now - worker->deferred_at < DEFERRAL_PERIOD_NS || !TAILQ_EMPTY(&worker->deferred) ||
        (param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL))
        return false;
    worker->deferred_at = now;
    worker->idle_turns = IDLE_TURNS;
    return true;
}

/* The parameters that say how such a request is to end. */
static ALWAYS_INLINE const ucp_request_param_t *count_poll(ucp_worker_h worker,
                                                           const ucp_request_param_t *param) {
    static const ucp_request_param_t later = {.op_attr_mask = UCP_OP_ATTR_FLAG_NO_IMM_CMPL};
    return UNLIKELY(++worker->polls % POLLS_PER_LOOK == 0) && begin_deferral(worker, param) ? &later
                                                                                            : param;
}

bool worker_idles(ucp_worker_h worker) {
    if (TAILQ_EMPTY(&worker->deferred) || now_ns() - worker->deferred_at > IDLE_NS)
        worker->idle_turns = 0;
    else
        worker->idle_turns--;
    return worker->idle_turns;
}

static ucs_status_ptr_t submit(struct request *request, ucp_ep_h ep, enum role role, bool polls,
                               weft_status (*start)(struct request *request),
                               const ucp_request_param_t *param) {
    request->role = (uint8_t)role;
    return request_submit(request, ep, start, polls ? count_poll(ep->worker, param) : param);
}

/* ---- Put and get ---- */

static weft_rma_args rma_args(const struct request *request) {
    return (weft_rma_args){.size = sizeof(weft_rma_args),
                           .flags = request->flags,
                           .buffer = request->buffer,
                           .key = request->access.key,
                           .offset = request->access.offset};
}

static weft_status start_put(struct request *request) {
    weft_rma_args args = rma_args(request);
    if ((request->bits & REQUEST_STAGED) && request->staging.batch)
        return weft_batch_put(request->ep->peer, request->staging.batch, NULL, &request->op);
    return weft_put_with(request->ep->peer, &args, &request->op);
}

static weft_status start_get(struct request *request) {
    weft_rma_args args = rma_args(request);
    if ((request->bits & REQUEST_STAGED) && request->staging.batch)
        return weft_batch_get(request->ep->peer, request->staging.batch, NULL, &request->op);
    return weft_get_with(request->ep->peer, &args, &request->op);
}

/* UCP's scatter-gather lists are Weft's batch. */
static ucs_status_t describe_lists(struct request *request, const ucp_dt_local_sgl_t *local,
                                   size_t count, const ucp_request_param_t *param) {
    const uint64_t local_needs = UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS;
    const uint64_t remote_needs =
        UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS | UCP_DT_REMOTE_SGL_FIELD_RKEYS;
    const ucp_dt_remote_sgl_t *remote = PARAM(param, UCP_OP_ATTR_FIELD_REMOTE, remote, NULL);
    if (!remote || (local->field_mask & local_needs) != local_needs ||
        (remote->field_mask & remote_needs) != remote_needs ||
        PARAM(param, UCP_OP_ATTR_FIELD_REMOTE_COUNT, remote_count, count) != count)
        return UCS_ERR_INVALID_PARAM;
    if (local->field_mask & (UCP_DT_LOCAL_SGL_FIELD_COUNTS | UCP_DT_LOCAL_SGL_FIELD_STRIDES))
        return UCS_ERR_UNSUPPORTED;
    if (request->flags & WEFT_NOW)
        return UCS_ERR_NO_RESOURCE;
    weft_pieces *pieces = calloc(count + 1, sizeof *pieces);
    ucs_status_t status = pieces ? UCS_OK : UCS_ERR_NO_MEMORY;
    for (size_t i = 0; i < count && status == UCS_OK; i++) {
        pieces[i] = (weft_pieces){local->buffers[i], remote->rkeys[i]->key,
                                  remote->remote_addrs[i] - remote->rkeys[i]->base,
                                  local->lengths[i], .count = 1};
        if ((remote->field_mask & UCP_DT_REMOTE_SGL_FIELD_LENGTHS) &&
            remote->lengths[i] != local->lengths[i])
            status = UCS_ERR_UNSUPPORTED;
    }
    request->buffer = (weft_buffer){0};
    if (status == UCS_OK)
        status = status_explained(weft_batch_open(pieces, count, &data_stage(request)->batch));
    free(pieces);
    return status;
}

static NOINLINE ucs_status_ptr_t transfer_slowly(ucp_ep_h ep, const void *buffer, size_t count,
                                                 uint64_t address, ucp_rkey_h rkey,
                                                 const ucp_request_param_t *param, bool put) {
    ucp_datatype_t type = PARAM(param, UCP_OP_ATTR_FIELD_DATATYPE, datatype, 0);
    unsigned class = type & UCP_DATATYPE_CLASS_MASK;
    ucs_status_ptr_t result = UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    ucp_worker_h worker = ep_lock(ep);
    if (!worker)
        return UCS_STATUS_PTR(EP_GONE);
    struct request *request = request_new(worker, param, REQUEST_SEND);
    if (request) {
        ucs_status_t status =
            class == UCP_DATATYPE_SGL ? describe_lists(request, buffer, count, param)
            : class == UCP_DATATYPE_GENERIC
                ? UCS_ERR_UNSUPPORTED
                : data_describe(request, buffer, count, param, put ? DATA_OUT : DATA_IN);
        bool empty = class != UCP_DATATYPE_SGL && status == UCS_OK && !request->buffer.length;
        if (status == UCS_OK && class != UCP_DATATYPE_SGL && !empty && !rkey)
            status = UCS_ERR_INVALID_PARAM;
        request->access.key = rkey ? rkey->key : 0;
        request->access.offset = rkey ? address - rkey->base : 0;
        result = status != UCS_OK || empty ? request_returned(request, status, param)
                                           : submit(request, ep, put ? ROLE_WRITE : ROLE_READ, !put,
                                                    put ? start_put : start_get, param);
    }
    worker_unlock(worker);
    return result;
}

static NOINLINE ucs_status_ptr_t transfer_not_over(struct request *request, ucp_ep_h ep,
                                                   weft_status status, bool put,
                                                   const ucp_request_param_t *param,
                                                   const ucp_request_param_t *ending) {
    request_take(request, ep->worker, param, REQUEST_SEND);
    request->start = start_put;
    request->role = put ? ROLE_WRITE : ROLE_READ;
    return request_posted(request, ep, status, ending);
}

static ALWAYS_INLINE ucs_status_ptr_t transfer(ucp_ep_h ep, const void *buffer, size_t count,
                                               uint64_t address, ucp_rkey_h rkey,
                                               const ucp_request_param_t *param, bool put) {
    size_t length;
    struct request *request;
    if (UNLIKELY(!ep->quick || !rkey || !data_is_plain(param, count, &length) || !length ||
                 !(request = request_peek(ep->worker, param))))
        return transfer_slowly(ep, buffer, count, address, rkey, param, put);
    uint64_t offset = address - rkey->base;
    weft_status status =
        put ? weft_put(ep->quick, buffer, length, rkey->key, offset, &request->op)
            : weft_get(ep->quick, (void *)buffer, length, rkey->key, offset, &request->op);
    const ucp_request_param_t *ending = put ? param : count_poll(ep->worker, param);
    if (LIKELY(status == WEFT_OK && !(ending->op_attr_mask & UCP_OP_ATTR_FLAG_NO_IMM_CMPL)))
        return NULL;
    return transfer_not_over(request, ep, status, put, param, ending);
}

ucs_status_ptr_t ucp_put_nbx(ucp_ep_h ep, const void *buffer, size_t count, uint64_t remote_addr,
                             ucp_rkey_h rkey, const ucp_request_param_t *param) {
    return transfer(ep, buffer, count, remote_addr, rkey, param, true);
}

ucs_status_ptr_t ucp_get_nbx(ucp_ep_h ep, void *buffer, size_t count, uint64_t remote_addr,
                             ucp_rkey_h rkey, const ucp_request_param_t *param) {
    return transfer(ep, buffer, count, remote_addr, rkey, param, false);
}

/* ---- Atomics: `buffer` has the place for the old value, and the width ---- */

static weft_status start_atomic(struct request *request) {
    weft_atomic_args args = {sizeof args,
                             request->flags,
                             request->access.kind,
                             request->buffer.length == 4 ? WEFT_U32 : WEFT_U64,
                             1,
                             &request->access.operand,
                             &request->access.compare,
                             request->buffer.base,
                             request->access.key,
                             request->access.offset};
    /* The short form is the faster. It compares with what is in the place for the old value. */
    if (args.type == WEFT_U64 && !args.flags && args.kind != WEFT_ATOMIC_COMPARE_SWAP &&
        (uintptr_t)args.old % 8 == 0)
        return weft_atomic(request->ep->peer, args.kind, request->access.operand, args.old,
                           args.key, args.offset, &request->op);
    return weft_atomic_with(request->ep->peer, &args, &request->op);
}

static void copy_word(uint64_t *to, const void *from, size_t width) {
    if (width == 8)
        memcpy(to, from, 8);
    else
        memcpy(to, from, 4);
}

ucs_status_ptr_t ucp_atomic_op_nbx(ucp_ep_h ep, ucp_atomic_op_t opcode, const void *buffer,
                                   size_t count, uint64_t remote_addr, ucp_rkey_h rkey,
                                   const ucp_request_param_t *param) {
    static const weft_atomic_kind kinds[UCP_ATOMIC_OP_LAST] = {
        [UCP_ATOMIC_OP_ADD] = WEFT_ATOMIC_ADD, [UCP_ATOMIC_OP_SWAP] = WEFT_ATOMIC_SWAP,
        [UCP_ATOMIC_OP_AND] = WEFT_ATOMIC_AND, [UCP_ATOMIC_OP_CSWAP] = WEFT_ATOMIC_COMPARE_SWAP,
        [UCP_ATOMIC_OP_OR] = WEFT_ATOMIC_OR,   [UCP_ATOMIC_OP_XOR] = WEFT_ATOMIC_XOR};
    ucp_datatype_t type = PARAM(param, UCP_OP_ATTR_FIELD_DATATYPE, datatype, 0);
    void *reply = PARAM(param, UCP_OP_ATTR_FIELD_REPLY_BUFFER, reply_buffer, NULL);
    size_t width = type >> UCP_DATATYPE_SHIFT;
    bool compares = opcode == UCP_ATOMIC_OP_CSWAP;
    if ((type != ucp_dt_make_contig(4) && type != ucp_dt_make_contig(8)) || count != 1 || !rkey ||
        (unsigned)opcode >= UCP_ATOMIC_OP_LAST || remote_addr % width || (compares && !reply))
        return UCS_STATUS_PTR(UCS_ERR_INVALID_PARAM);
    ucs_memory_type_t memory = PARAM(param, UCP_OP_ATTR_FIELD_MEMORY_TYPE, memory_type, 0);
    if (memory != UCS_MEMORY_TYPE_HOST && memory != UCS_MEMORY_TYPE_UNKNOWN)
        return UCS_STATUS_PTR(UCS_ERR_UNSUPPORTED);
    ucs_status_ptr_t result = UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    ucp_worker_h worker = ep_lock(ep);
    if (!worker)
        return UCS_STATUS_PTR(EP_GONE);
    struct request *request = request_new(worker, param, REQUEST_SEND);
    if (request) {
        request->buffer.base = reply;
        request->buffer.length = width;
        request->access.key = rkey->key;
        request->access.offset = remote_addr - rkey->base;
        request->access.kind = kinds[opcode];
        copy_word(&request->access.operand, compares ? reply : buffer, width);
        copy_word(&request->access.compare, buffer, width);
        result = submit(request, ep, ROLE_WRITE, reply, start_atomic, param);
    }
    worker_unlock(worker);
    return result;
}

/* ---- Flushes ---- */

/* With the lock, which it lets go of. */
static ucs_status_ptr_t flush(ucp_worker_h worker, ucp_ep_h ep, const ucp_request_param_t *param) {
    struct request *request = request_new(worker, param, REQUEST_SEND);
    ucs_status_ptr_t result = request ? request_submit_flush(request, ep, count_poll(worker, param))
                                      : UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    worker_unlock(worker);
    return result;
}

ucs_status_ptr_t ucp_ep_flush_nbx(ucp_ep_h ep, const ucp_request_param_t *param) {
    ucp_worker_h worker = ep_lock(ep);
    return worker ? flush(worker, ep, param) : UCS_STATUS_PTR(EP_GONE);
}

ucs_status_ptr_t ucp_worker_flush_nbx(ucp_worker_h worker, const ucp_request_param_t *param) {
    worker_lock(worker);
    return flush(worker, NULL, param);
}

/* Tagged messages. UCP's receives name no source, so all are from any, in space 0. */
#include "frontend/mpi_tags.h"
#include "frontend/ucp/request.h"

/* Stands in for the NULL of an empty buffer, which Weft's short forms take more slowly. */
static char nothing;

/* ---- Sends ---- */

/* A flush and a fence wait only for a send that ends without a receive. */
static void classify_send(struct request *request, bool is_short) {
    request->role = is_short ? ROLE_SHORT_SEND : ROLE_LONG_SEND;
    request->bits = is_short ? request->bits | REQUEST_SHORT : request->bits & ~REQUEST_SHORT;
}

struct request *request_for_send(ucp_ep_h ep, const void *buffer, size_t count, uint64_t tag,
                                 const ucp_request_param_t *param, ucs_status_ptr_t *failed) {
    struct request *request = request_new(ep->worker, param, REQUEST_SEND);
    *failed = UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    if (!request)
        return NULL;
    ucs_status_t status = data_describe(request, buffer, count, param, DATA_OUT);
    if (status != UCS_OK) {
        *failed = request_returned(request, status, param);
        return NULL;
    }
    request->send = (__typeof__(request->send)){.tag = tag};
    request->ep = ep;
    classify_send(request, request->buffer.length <= SHORT_SEND_MAX);
    return request;
}

weft_send_args request_send_args(const struct request *request) {
    return (weft_send_args){.size = sizeof(weft_send_args),
                            .flags = request->flags,
                            .buffer = request->buffer,
                            .tag = request->send.tag,
                            .data = request->send.data,
                            .header_length = request->send.header_length,
                            .header = request->send.header};
}

static weft_status start_send(struct request *request) {
    weft_send_args args = request_send_args(request);
    return weft_send_with(request->ep->peer, &args, &request->op);
}

static NOINLINE ucs_status_ptr_t send_slowly(ucp_ep_h ep, const void *buffer, size_t count,
                                             ucp_tag_t tag, const ucp_request_param_t *param,
                                             bool synchronous) {
    ucs_status_ptr_t result;
    ucp_worker_h worker = ep_lock(ep);
    if (!worker)
        return UCS_STATUS_PTR(EP_GONE);
    struct request *request = request_for_send(ep, buffer, count, tag, param, &result);
    if (request && synchronous) {
        classify_send(request, false);
        request->flags |= WEFT_MATCHED;
    }
    if (request && synchronous && (request->flags & WEFT_NOW))
        result = request_returned(request, UCS_ERR_NO_RESOURCE, param);
    else if (request)
        result = request_submit(request, ep, start_send, param);
    worker_unlock(worker);
    return result;
}

static NOINLINE ucs_status_ptr_t send_not_over(struct request *request, ucp_ep_h ep,
                                               weft_status status, size_t length,
                                               const ucp_request_param_t *param) {
    request_take(request, ep->worker, param, REQUEST_SEND);
    request->start = start_send;
    classify_send(request, length <= SHORT_SEND_MAX);
    return request_posted(request, ep, status, param);
}

/* Most sends end inside the call, so the request is taken only afterwards. */
static ALWAYS_INLINE ucs_status_ptr_t tag_send(ucp_ep_h ep, const void *buffer, size_t count,
                                               ucp_tag_t tag, const ucp_request_param_t *param) {
    size_t length;
    struct request *request;
    if (UNLIKELY(!ep->quick || !data_is_plain(param, count, &length) ||
                 !(request = request_peek(ep->worker, param))))
        return send_slowly(ep, buffer, count, tag, param, false);
    weft_status status =
        weft_send(ep->quick, length ? buffer : &nothing, length, tag, &request->op);
    if (LIKELY(status == WEFT_OK && !(param->op_attr_mask & UCP_OP_ATTR_FLAG_NO_IMM_CMPL)))
        return NULL;
    return send_not_over(request, ep, status, length, param);
}

ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                  const ucp_request_param_t *param) {
    return tag_send(ep, buffer, count, tag, param);
}

/* Open MPI's nonblocking send, so it is here and not among the other older calls. */
ucs_status_ptr_t ucp_tag_send_nb(ucp_ep_h ep, const void *buffer, size_t count,
                                 ucp_datatype_t datatype, ucp_tag_t tag, ucp_send_callback_t cb) {
    ucp_request_param_t param;
    param.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_DATATYPE;
    param.cb.send = (ucp_send_nbx_callback_t)(void (*)(void))cb;
    param.datatype = datatype;
    return tag_send(ep, buffer, count, tag, &param);
}

ucs_status_ptr_t ucp_tag_send_sync_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                       const ucp_request_param_t *param) {
    return send_slowly(ep, buffer, count, tag, param, true);
}

/* ---- Receives ---- */

static weft_recv_args *wanted(ucp_worker_h worker, ucp_tag_t tag, ucp_tag_t mask) {
    worker->wanted.tag = tag;
    worker->wanted.ignore = ~mask;
    return &worker->wanted;
}

/* Of `message`, or else of whatever matches. */
static NOINLINE ucs_status_ptr_t receive_slowly(ucp_worker_h worker, void *buffer, size_t count,
                                                ucp_tag_t tag, ucp_tag_t mask,
                                                weft_message *message,
                                                const ucp_request_param_t *param) {
    worker_lock(worker);
    ucs_status_ptr_t result = UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    struct request *request = request_new(worker, param, REQUEST_TAG_RECV);
    if (request) {
        if (!message && mask != UINT64_MAX)
            request->bits |= REQUEST_WILDCARD;
        ucs_status_t status = data_describe(request, buffer, count, param, DATA_IN);
        weft_recv_args args = {sizeof args, request->flags, request->buffer, .tag = tag,
                               .ignore = ~mask};
        if (status != UCS_OK)
            result = request_returned(request, status, param);
        else
            result = request_posted(request, NULL,
                                    message ? weft_message_recv(message, &args.buffer, &request->op)
                                            : weft_recv_with(worker->weft, &args, &request->op),
                                    param);
    }
    worker_unlock(worker);
    return result;
}

ucs_status_ptr_t ucp_tag_recv_nbx(ucp_worker_h worker, void *buffer, size_t count, ucp_tag_t tag,
                                  ucp_tag_t tag_mask, const ucp_request_param_t *param) {
    size_t length;
    struct request *request;
    if (UNLIKELY(worker->locked || !data_is_plain(param, count, &length) ||
                 !(request = request_peek(worker, param))))
        return receive_slowly(worker, buffer, count, tag, tag_mask, NULL, param);
    request_take(request, worker, param, REQUEST_TAG_RECV);
    if ((request->bits & REQUEST_FOREIGN) && !request->callback) {
        request->op.callback = NULL;
        request->bits |= REQUEST_POLLED;
    }
    weft_status status;
    buffer = length ? buffer : &nothing;
    if (LIKELY(tag_mask == UINT64_MAX)) {
        status = weft_recv(worker->weft, NULL, buffer, length, tag, &request->op);
    } else {
        request->bits |= REQUEST_WILDCARD;
        worker->wanted.buffer.base = buffer;
        worker->wanted.buffer.length = length;
        status = weft_recv_with(worker->weft, wanted(worker, tag, tag_mask), &request->op);
    }
    return LIKELY(status == WEFT_PENDING) ? request + 1
                                          : request_posted(request, NULL, status, param);
}

ucs_status_ptr_t ucp_tag_msg_recv_nbx(ucp_worker_h worker, void *buffer, size_t count,
                                      ucp_tag_message_h message, const ucp_request_param_t *param) {
    if (!message || message == (void *)&nothing)
        return UCS_STATUS_PTR(UCS_ERR_INVALID_PARAM);
    return receive_slowly(worker, buffer, count, 0, 0, (weft_message *)message, param);
}

ucp_tag_message_h ucp_tag_probe_nb(ucp_worker_h worker, ucp_tag_t tag, ucp_tag_t tag_mask,
                                   int remove, ucp_tag_recv_info_t *info) {
    weft_envelope envelope;
    weft_message *claim = NULL;
    mpi_note_probe(worker->context.mpi_layout, tag);
    worker_lock(worker);
    weft_status status =
        weft_probe(worker->weft, wanted(worker, tag, tag_mask), &envelope, remove ? &claim : NULL);
    worker_unlock(worker);
    if (status != WEFT_OK)
        return NULL;
    *info = (ucp_tag_recv_info_t){envelope.tag, envelope.length};
    return remove ? (void *)claim : (void *)&nothing;
}

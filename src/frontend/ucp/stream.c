/* Streams. UCP can ask whether bytes have come, and have them in a buffer of its own, so those
 * calls read ahead. Receives take what was read ahead first, and go to Weft one at a time. */
#include "frontend/ucp/request.h"

enum { AHEAD_SIZE = 64 << 10 };

/* ---- Sending ---- */

static weft_status start_send(struct request *request) {
    weft_send_args args = request_send_args(request);
    return weft_stream_send_with(request->ep->peer, &args, &request->op);
}

ucs_status_ptr_t ucp_stream_send_nbx(ucp_ep_h ep, const void *buffer, size_t count,
                                     const ucp_request_param_t *param) {
    ucs_status_ptr_t result;
    ucp_worker_h worker = ep_lock(ep);
    if (!worker)
        return UCS_STATUS_PTR(EP_GONE);
    struct request *request = request_for_send(ep, buffer, count, 0, param, &result);
    if (request)
        result = request_submit(request, ep, start_send, param);
    worker_unlock(worker);
    return result;
}

/* ---- Weft's receive: into the first request, or else ahead ---- */

static void count_bytes(ucp_ep_h ep) {
    struct stream *stream = &ep->stream;
    if (stream->target)
        stream->target->stream.filled += stream->op->length;
    else
        stream->end = stream->op->length;
    stream->busy = false;
    stream->failure = status_for(stream->op->status);
}

static void on_bytes(weft_op *op) {
    ucp_ep_h ep = op->user;
    count_bytes(ep);
    stream_serve(ep);
    ep_release(ep);
}

static void read_stream(ucp_ep_h ep, struct request *target, void *to, size_t length,
                        bool partial) {
    struct stream *stream = &ep->stream;
    if (!stream->op && !(stream->op = malloc(sizeof *stream->op))) {
        stream->failure = UCS_ERR_NO_MEMORY;
        return;
    }
    stream->op->callback = on_bytes;
    stream->op->user = ep;
    stream->op->timeout_ns = 0;
    stream->target = target;
    /* ucx_perftest counts on getting each send's bytes apart from the next's. */
    uint64_t flags = (partial ? WEFT_PARTIAL : 0) | (target ? 0 : WEFT_ONE_SEND);
    weft_recv_args args = {sizeof args, flags, {.base = to, .length = length}, .source = NULL};
    stream->busy = weft_stream_recv_with(ep->peer, &args, stream->op) == WEFT_PENDING;
    if (stream->busy)
        ep->references++;
    else
        count_bytes(ep);
}

/* Why nothing more will come, or UCS_OK. */
static ucs_status_t end_of(ucp_ep_h ep) {
    if (ep->closed || ep->worker->closing)
        return UCS_ERR_CANCELED;
    return ep->failure ? ep->failure : ep->stream.failure;
}

static bool read_ahead_at_most(ucp_ep_h ep, size_t size) {
    struct stream *stream = &ep->stream;
    if (stream->busy || !TAILQ_EMPTY(&stream->receives))
        return false;
    if (stream->start == stream->end && ep->peer && end_of(ep) == UCS_OK) {
        free(stream->bytes);
        stream->start = stream->end = 0;
        if ((stream->bytes = malloc(size)))
            read_stream(ep, NULL, stream->bytes, size, true);
    }
    return stream->start != stream->end;
}

static bool read_ahead(ucp_ep_h ep) {
    return read_ahead_at_most(ep, AHEAD_SIZE);
}

/* It takes one byte, so that the others stay within Weft's budget. */
bool stream_has_unread(ucp_ep_h ep) {
    return read_ahead_at_most(ep, 1);
}

/* ---- Receives ---- */

static weft_status take_from_ahead(struct stream *stream, struct request *request) {
    size_t length = request->buffer.length - request->stream.filled;
    if (length > stream->end - stream->start)
        length = stream->end - stream->start;
    if (!length)
        return WEFT_OK;
    char *to = (char *)request->buffer.base + request->stream.filled;
    request->stream.filled += length;
    stream->start += length;
    return data_copy(request->worker, to, stream->bytes + stream->start - length, length);
}

/* The start of an element is left for the next receive. Nothing else is ahead then. */
static ucs_status_t put_back(struct stream *stream, struct request *request, size_t length) {
    char *bytes = malloc(length);
    if (!bytes)
        return UCS_ERR_NO_MEMORY;
    request->stream.filled -= length;
    free(stream->bytes);
    stream->bytes = bytes;
    stream->start = 0;
    stream->end = length;
    return status_for(data_copy(request->worker, bytes,
                                (char *)request->buffer.base + request->stream.filled, length));
}

/* For the first receive. UCS_INPROGRESS if it has to wait. */
static ucs_status_t fill(ucp_ep_h ep, struct request *request) {
    struct stream *stream = &ep->stream;
    size_t unit = request->stream.unit;
    while (!stream->busy) {
        weft_status status = take_from_ahead(stream, request);
        if (status != WEFT_OK)
            return status_explained(status);
        size_t filled = request->op.length = request->stream.filled;
        if (filled == request->buffer.length)
            return UCS_OK;
        if (unit && filled >= unit) {
            request->op.length -= filled % unit;
            return filled % unit ? put_back(stream, request, filled % unit) : UCS_OK;
        }
        if (end_of(ep) != UCS_OK)
            return end_of(ep);
        if (!ep->peer)
            break;
        read_stream(ep, request, (char *)request->buffer.base + filled,
                    request->buffer.length - filled, unit < request->buffer.length);
    }
    return UCS_INPROGRESS;
}

void stream_serve(ucp_ep_h ep) {
    ep->references++;
    for (struct request *first; (first = TAILQ_FIRST(&ep->stream.receives));) {
        ucs_status_t status = fill(ep, first);
        if (status == UCS_INPROGRESS)
            break;
        request_complete(first, status);
    }
    ep_release(ep);
}

void stream_cancel(ucp_ep_h ep) {
    if (ep->stream.busy)
        cancel_op_now(ep->stream.op);
    stream_serve(ep);
}

static ucs_status_ptr_t receive(ucp_ep_h ep, struct request *request, size_t *length,
                                const ucp_request_param_t *param) {
    ucp_datatype_t type = PARAM(param, UCP_OP_ATTR_FIELD_DATATYPE, datatype, ucp_dt_make_contig(1));
    unsigned class = type & UCP_DATATYPE_CLASS_MASK;
    bool whole = class == UCP_DATATYPE_GENERIC ||
                 (PARAM(param, UCP_OP_ATTR_FIELD_FLAGS, flags, 0) & UCP_STREAM_RECV_FLAG_WAITALL);
    request->stream.filled = 0;
    request->stream.unit = whole                          ? request->buffer.length
                           : class == UCP_DATATYPE_CONTIG ? type >> UCP_DATATYPE_SHIFT
                                                          : 1;
    bool first = TAILQ_EMPTY(&ep->stream.receives);
    if ((request->flags & WEFT_NOW) &&
        !(read_ahead(ep) && ep->stream.end - ep->stream.start >= request->stream.unit))
        return request_returned(request, UCS_ERR_NO_RESOURCE, param);
    ucs_status_t status = first ? fill(ep, request) : UCS_INPROGRESS;
    if (status == UCS_INPROGRESS) {
        request_enlist(request, ep, &ep->stream.receives);
        return request + 1;
    }
    *length = request->op.length;
    return request_returned(request, status, param);
}

ucs_status_ptr_t ucp_stream_recv_nbx(ucp_ep_h ep, void *buffer, size_t count, size_t *length,
                                     const ucp_request_param_t *param) {
    ucs_status_ptr_t result = UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    ucp_worker_h worker = ep_lock(ep);
    if (!worker)
        return UCS_STATUS_PTR(EP_GONE);
    struct request *request = request_new(worker, param, REQUEST_STREAM_RECV);
    if (request) {
        ucs_status_t status = data_describe(request, buffer, count, param, DATA_IN_ONE_RUN);
        result = status == UCS_OK ? receive(ep, request, length, param)
                                  : request_returned(request, status, param);
    }
    worker_unlock(worker);
    return result;
}

/* ---- Bytes in our buffers ---- */

ucs_status_ptr_t ucp_stream_recv_data_nb(ucp_ep_h ep, size_t *length) {
    struct stream *stream = &ep->stream;
    ucs_status_ptr_t result;
    if (!ep_lock(ep))
        return UCS_STATUS_PTR(EP_GONE);
    if (read_ahead(ep)) {
        *length = stream->end - stream->start;
        memmove(stream->bytes, stream->bytes + stream->start, *length);
        char *shorter = realloc(stream->bytes, *length);
        result = shorter ? shorter : stream->bytes;
        stream->bytes = NULL;
        stream->start = stream->end = 0;
    } else {
        result = UCS_STATUS_PTR(end_of(ep));
    }
    worker_unlock(ep->worker);
    return result;
}

void ucp_stream_data_release(ucp_ep_h ep, void *data) {
    (void)ep;
    free(data);
}

/* Those that it reports go to the back, so that a short array starves no endpoint. */
ssize_t ucp_stream_worker_poll(ucp_worker_h worker, ucp_stream_poll_ep_t *poll_eps, size_t max_eps,
                               unsigned flags) {
    size_t count = 0;
    (void)flags;
    worker_lock(worker);
    ucp_ep_h last = NULL;
    for (ucp_ep_h ep = LIST_FIRST(&worker->eps); ep; ep = LIST_NEXT(last = ep, in_worker))
        if (count < max_eps && !ep->closed && read_ahead(ep))
            poll_eps[count++] = (ucp_stream_poll_ep_t){.ep = ep, .user_data = ep->user_data};
    for (size_t i = 0; i < count; i++) {
        ucp_ep_h ep = poll_eps[i].ep;
        if (ep == last)
            continue;
        LIST_REMOVE(ep, in_worker);
        LIST_INSERT_AFTER(last, ep, in_worker);
        last = ep;
    }
    worker_unlock(worker);
    return (ssize_t)count;
}

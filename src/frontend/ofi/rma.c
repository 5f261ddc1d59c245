/* Reads and writes. A write ends once it has arrived, unless the program asks for less, so that a
 * refusal reaches the operation that caused it. Remote CQ data travels as a put's notice. */
#include "endpoint.h"

#define ORDERS_AMONG_ACCESSES                                                                      \
    (FI_ORDER_RAR | FI_ORDER_RAW | FI_ORDER_WAR | FI_ORDER_WAW | FI_ORDER_RMA_RAR |                \
     FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAR | FI_ORDER_RMA_WAW)

static void on_notice(struct endpoint *ep, weft_message *message, const weft_envelope *envelope,
                      uint64_t kind) {
    uint64_t words[2];
    if (envelope->header_length == sizeof words && !ep->closing) {
        memcpy(words, envelope->header, sizeof words);
        cq_add(ep->rx_cq, (struct completion){{NULL, kind | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA,
                                               words[1], NULL, words[0], 0},
                                              .source = route_source(ep, envelope->source)});
    }
    weft_message_release(message);
}

static void on_write(void *ep, weft_message *message, const weft_envelope *envelope) {
    on_notice(ep, message, envelope, FI_RMA);
}

static void on_atomic(void *ep, weft_message *message, const weft_envelope *envelope) {
    on_notice(ep, message, envelope, FI_ATOMIC);
}

int access_listen(struct endpoint *ep) {
    weft_status status = weft_am_handle(ep->worker, NOTICE_WRITE, on_write, ep);
    if (status == WEFT_OK)
        status = weft_am_handle(ep->worker, NOTICE_ATOMIC, on_atomic, ep);
    return status == WEFT_OK ? 0 : refuse_as_weft(status);
}

int access_prepare(struct endpoint *ep, fi_addr_t address, uint64_t flags, weft_peer **peer) {
    int error = route_find(ep, address, peer);
    if (error || !*peer)
        return error;
    if (flags & FI_FENCE)
        return transmit_fence(ep, *peer, EARLIER_ALL);
    if ((ep->order & (FI_ORDER_RAS | FI_ORDER_WAS)) &&
        (error = transmit_fence(ep, *peer, EARLIER_SENDS)))
        return error;
    weft_status status =
        ep->order & ORDERS_AMONG_ACCESSES ? weft_fence(ep->worker, *peer) : WEFT_OK;
    return status == WEFT_OK ? 0 : refuse_as_weft(status);
}

static ssize_t check(const struct fi_msg_rma *m, uint64_t flags) {
    ssize_t length = pieces_length(m->msg_iov, m->iov_count);
    if (length < 0)
        return length;
    if (m->rma_iov_count != 1 || !m->rma_iov || m->rma_iov->len < (size_t)length)
        return refuse(FI_EINVAL,
                      "the remote side of an access is one piece, of the local's length");
    if ((flags & FI_INJECT) && length > INJECT_MAX)
        return refuse(FI_EMSGSIZE, "an inject has at most %d bytes, not %zd", INJECT_MAX, length);
    return length;
}

/* A short send ends before its target has seen it, and a large access needs no target. */
static uint64_t order_flags(const struct endpoint *ep, uint64_t flags) {
    return (flags & FI_FENCE) || (ep->order & (FI_ORDER_RAS | FI_ORDER_WAS)) ? WEFT_AFTER_SENDS : 0;
}

static int post(struct request *request, const struct fi_msg_rma *m, uint64_t flags) {
    weft_notice notice = {NOTICE_WRITE, request->words, sizeof request->words};
    weft_rma_args args = {.size = sizeof args,
                          .flags = order_flags(request->ep, flags),
                          .buffer = request->buffer,
                          .key = m->rma_iov->key,
                          .offset = m->rma_iov->addr};
    if (request->direction == READ)
        return request_posted(request, weft_get_with(request->peer, &args, &request->op));
    request->words[0] = m->data;
    request->words[1] = request->buffer.length;
    args.notice = flags & FI_REMOTE_CQ_DATA ? &notice : NULL;
    if (access_is_loose(flags))
        request->ep->unflushed = true;
    else
        args.flags |= WEFT_DELIVERED;
    return request_posted(request, weft_put_with(request->peer, &args, &request->op));
}

static ssize_t access_held(struct endpoint *ep, enum direction direction,
                           const struct fi_msg_rma *m, uint64_t flags) {
    uint64_t kind = FI_RMA | (direction == READ ? FI_READ : FI_WRITE);
    weft_peer *peer;
    ssize_t length = check(m, flags);
    int error = length < 0 ? (int)length : access_prepare(ep, m->addr, flags, &peer);
    if (error)
        return error;
    if ((flags & FI_INJECT) && access_is_loose(flags) && m->iov_count == 1 && peer) {
        weft_rma_args args = {.size = sizeof args,
                              .flags = WEFT_NOW | order_flags(ep, flags),
                              .buffer = {.base = m->msg_iov->iov_base, .length = (size_t)length},
                              .key = m->rma_iov->key,
                              .offset = m->rma_iov->addr};
        weft_status status = weft_put_with(peer, &args, NULL);
        if (status == WEFT_OK) {
            ep->unflushed = true;
            transmit_report(ep, direction, kind, flags & FI_COMPLETION, m->context);
            return 0;
        }
        if (status == WEFT_AGAIN)
            return transmit_refuse(ep);
    }
    struct request *request = request_new(ep, direction, kind, flags & FI_COMPLETION, m->context);
    if (!request)
        return -FI_ENOMEM;
    if (!peer)
        return request_unreachable(request, m->addr);
    request->peer = peer;
    request->injected = (flags & FI_INJECT) && !request->reported;
    request_set_buffer(request, m->msg_iov, m->iov_count, (size_t)length);
    if ((flags & FI_INJECT) && !request_copy_buffer(request)) {
        request_free(request);
        return -FI_ENOMEM;
    }
    return post(request, m, flags);
}

static ssize_t access_with(struct fid_ep *fid, enum direction direction, const struct fi_msg_rma *m,
                           uint64_t flags) {
    struct endpoint *ep = endpoint_of(fid);
    guard_enter(ep->guard);
    ssize_t result = access_held(ep, direction, m, direction == READ ? flags & ~FI_INJECT : flags);
    guard_leave(ep->guard);
    return result;
}

/* ---- libfabric's forms ---- */

#define ACCESS(pieces, count, data, context)                                                       \
    &(struct fi_msg_rma) {                                                                         \
        pieces, NULL, count, address, &(struct fi_rma_iov){offset, SIZE_MAX, key}, 1, context,     \
            data                                                                                   \
    }
#define ONE(buffer, length) (&(struct iovec){(void *)(buffer), length})

static ssize_t read_pieces(struct fid_ep *fid, const struct iovec *pieces, void **desc,
                           size_t count, fi_addr_t address, uint64_t offset, uint64_t key,
                           void *context) {
    return access_with(fid, READ, ACCESS(pieces, count, 0, context), tx_defaults(fid));
}

static ssize_t read_buffer(struct fid_ep *fid, void *buffer, size_t length, void *desc,
                           fi_addr_t address, uint64_t offset, uint64_t key, void *context) {
    return read_pieces(fid, ONE(buffer, length), NULL, 1, address, offset, key, context);
}

static ssize_t read_with(struct fid_ep *fid, const struct fi_msg_rma *m, uint64_t flags) {
    return access_with(fid, READ, m, tx_flags(fid, flags));
}

static ssize_t write_pieces(struct fid_ep *fid, const struct iovec *pieces, void **desc,
                            size_t count, fi_addr_t address, uint64_t offset, uint64_t key,
                            void *context) {
    return access_with(fid, WRITTEN, ACCESS(pieces, count, 0, context), tx_defaults(fid));
}

static ssize_t write_buffer(struct fid_ep *fid, const void *buffer, size_t length, void *desc,
                            fi_addr_t address, uint64_t offset, uint64_t key, void *context) {
    return write_pieces(fid, ONE(buffer, length), NULL, 1, address, offset, key, context);
}

static ssize_t write_with(struct fid_ep *fid, const struct fi_msg_rma *m, uint64_t flags) {
    return access_with(fid, WRITTEN, m, tx_flags(fid, flags));
}

static ssize_t write_inject(struct fid_ep *fid, const void *buffer, size_t length,
                            fi_addr_t address, uint64_t offset, uint64_t key) {
    return access_with(fid, WRITTEN, ACCESS(ONE(buffer, length), 1, 0, NULL),
                       access_inject_flags(fid));
}

static ssize_t write_data(struct fid_ep *fid, const void *buffer, size_t length, void *desc,
                          uint64_t data, fi_addr_t address, uint64_t offset, uint64_t key,
                          void *context) {
    return access_with(fid, WRITTEN, ACCESS(ONE(buffer, length), 1, data, context),
                       tx_defaults(fid) | FI_REMOTE_CQ_DATA);
}

static ssize_t write_inject_data(struct fid_ep *fid, const void *buffer, size_t length,
                                 uint64_t data, fi_addr_t address, uint64_t offset, uint64_t key) {
    return access_with(fid, WRITTEN, ACCESS(ONE(buffer, length), 1, data, NULL),
                       access_inject_flags(fid) | FI_REMOTE_CQ_DATA);
}

struct fi_ops_rma rma_ops = {sizeof rma_ops, read_buffer,      read_pieces, read_with,
                             write_buffer,   write_pieces,     write_with,  write_inject,
                             write_data,     write_inject_data};

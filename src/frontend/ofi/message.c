/* Sends and receives. Untagged messages are tagged ones with the tag 0, in a space of their own. */
#include "endpoint.h"

#include "frontend/mpi_tags.h"

enum { REFUSALS_TO_SPILL = 4096, SPILLS_MAX = 1 << 16 };

/* One call, whichever of libfabric's forms it came in. */
struct transfer {
    const struct iovec *pieces;
    size_t count;
    fi_addr_t address;
    uint64_t tag, data, ignore;
    void *context;
    uint64_t kind; /* FI_MSG or FI_TAGGED */
    uint64_t flags;
};

static ALWAYS_INLINE ssize_t length_of(const struct transfer *t) {
    if (t->count == 1 && t->pieces && t->pieces->iov_base && t->pieces->iov_len <= LENGTH_MAX)
        return (ssize_t)t->pieces->iov_len;
    return pieces_length(t->pieces, t->count);
}

static ALWAYS_INLINE uint32_t space_of(const struct transfer *t) {
    return t->kind == FI_TAGGED ? SPACE_TAGGED : SPACE_UNTAGGED;
}

/* ---- Sends ---- */

static ALWAYS_INLINE weft_send_args send_args(const struct transfer *t, uint64_t flags,
                                              weft_buffer buffer) {
    return (weft_send_args){.size = sizeof(weft_send_args),
                            .flags = flags | (t->flags & FI_REMOTE_CQ_DATA ? WEFT_HAS_DATA : 0),
                            .buffer = buffer,
                            .tag = t->tag,
                            .data = t->data,
                            .space = space_of(t)};
}

/* Only the peer's worker can say that a message has arrived, so two of the levels are one. */
static uint64_t level_of(uint64_t flags) {
    return flags & FI_MATCH_COMPLETE                               ? WEFT_MATCHED
           : flags & (FI_DELIVERY_COMPLETE | FI_TRANSMIT_COMPLETE) ? WEFT_DELIVERED
                                                                   : 0;
}

/* After WEFT_NOW found no room: whether to keep a copy of the body. -FI_EAGAIN slows a sender down
 * to its receiver, and so an inject that we take has left the process. But a program that keeps
 * retrying would never send the later message that a full receiver waits for. Nor would it get to
 * the receives of an endpoint of its own, which is among the peers whose linger is bounded. */
static COLD bool must_spill(struct endpoint *ep, weft_peer *peer) {
    weft_peer_info info = {.size = sizeof info};
    if (ep->spills >= SPILLS_MAX || weft_peer_query(peer, &info) != WEFT_OK ||
        info.status != WEFT_OK)
        return false;
    return info.full || (info.linger_ns != WEFT_FOREVER && ++ep->refusals >= REFUSALS_TO_SPILL);
}

static int send_with_request(struct endpoint *ep, weft_peer *peer, const struct transfer *t,
                             size_t length, bool spilled) {
    struct request *request =
        request_new(ep, SENT, t->kind | FI_SEND, t->flags & FI_COMPLETION, t->context);
    if (UNLIKELY(!request))
        return -FI_ENOMEM;
    if (UNLIKELY(!peer))
        return request_unreachable(request, t->address);
    request->peer = peer;
    request_set_buffer(request, t->pieces, t->count, length);
    if (t->flags & FI_INJECT) {
        request->injected = !request->reported;
        request->spilled = spilled;
        if (!request_copy_buffer(request)) {
            request_free(request);
            return -FI_ENOMEM;
        }
    }
    weft_send_args args = send_args(t, level_of(t->flags), request->buffer);
    return request_posted(request, weft_send_with(peer, &args, &request->op));
}

static ALWAYS_INLINE ssize_t send_held(struct endpoint *ep, const struct transfer *t) {
    weft_peer *peer;
    ssize_t length = length_of(t);
    int error = length < 0 ? (int)length : route_find(ep, t->address, &peer);
    if (UNLIKELY(error))
        return error;
    if (UNLIKELY((t->flags & FI_FENCE) || (ep->order & (FI_ORDER_SAW | FI_ORDER_SAR))) &&
        (error = transmit_fence(ep, peer, t->flags & FI_FENCE ? EARLIER_ALL : EARLIER_ACCESSES)))
        return error;
    if (UNLIKELY((t->flags & FI_INJECT) && length > INJECT_MAX))
        return refuse(FI_EMSGSIZE, "an inject has at most %d bytes, not %zd", INJECT_MAX, length);
    bool spilled = false;
    if ((t->flags & FI_INJECT) && !level_of(t->flags) && t->count == 1 && peer) {
        weft_send_args args = send_args(
            t, WEFT_NOW, (weft_buffer){.base = t->pieces->iov_base, .length = (size_t)length});
        weft_status status = weft_send_with(peer, &args, NULL);
        if (status == WEFT_OK) {
            ep->refusals = 0;
            transmit_report(ep, SENT, t->kind | FI_SEND, t->flags & FI_COMPLETION, t->context);
            return 0;
        }
        spilled = status == WEFT_AGAIN;
        if (spilled && !must_spill(ep, peer))
            return transmit_refuse(ep);
    }
    struct transfer copy = *t; /* so that the short way above keeps it in registers */
    return send_with_request(ep, peer, &copy, (size_t)length, spilled);
}

static ALWAYS_INLINE ssize_t transmit(struct fid_ep *fid, struct transfer t) {
    struct endpoint *ep = endpoint_of(fid);
    guard_enter(ep->guard);
    ssize_t result = send_held(ep, &t);
    guard_leave(ep->guard);
    return result;
}

static ssize_t send_any(struct fid_ep *fid, const struct transfer *t) {
    return transmit(fid, *t);
}

/* ---- Receives ---- */

static ssize_t receive_claimed(struct endpoint *ep, const struct transfer *t, size_t length) {
    struct fi_context *holder = t->context;
    struct request *request = holder ? holder->internal[0] : NULL;
    if (!request || holder->internal[1] != ep)
        return refuse(FI_EINVAL, "FI_CLAIM needs the context with which the message was claimed");
    holder->internal[0] = NULL;
    weft_message *message = request->claimed;
    chain_remove(&request->link);
    if (t->flags & FI_DISCARD) {
        weft_message_release(message);
        cq_add(ep->rx_cq, (struct completion){{t->context, request->flags, .tag = request->op.tag},
                                              .source = FI_ADDR_NOTAVAIL});
        request_free(request);
        return 0;
    }
    request->reported = t->flags & FI_COMPLETION;
    request->buffer.layout = NULL; /* that of the peek */
    request_set_buffer(request, t->pieces, t->count, length);
    return request_posted(request, weft_message_recv(message, &request->buffer, &request->op));
}

static void report_peek(struct endpoint *ep, struct request *request, const weft_envelope *found) {
    uint64_t flags = request->flags | (found->flags & WEFT_HAS_DATA ? FI_REMOTE_CQ_DATA : 0);
    cq_add(ep->rx_cq, (struct completion){
                          {request->context, flags, found->length, NULL, found->data, found->tag},
                          .source = route_source(ep, found->source)});
}

static ssize_t peek(struct request *request, const weft_recv_args *args, uint64_t flags) {
    struct endpoint *ep = request->ep;
    struct fi_context *holder = request->context;
    if (!ep->worker || ((flags & FI_CLAIM) && !holder)) {
        request_free(request);
        return refuse(FI_EINVAL, "FI_PEEK needs an endpoint, and with FI_CLAIM a context");
    }
    weft_envelope found;
    weft_message *message = NULL;
    mpi_note_probe(ep->mpi_layout, args->tag);
    weft_peer_retain(args->source);
    endpoint_progress(ep);
    weft_status status =
        weft_probe(ep->worker, args, &found, flags & (FI_CLAIM | FI_DISCARD) ? &message : NULL);
    weft_peer_release(args->source);
    if (status == WEFT_AGAIN || status == WEFT_ERR_PEER_CLOSED || may_have_finalized(status)) {
        request_fail(request, FI_ENOMSG, WEFT_AGAIN, "no message matches");
        return 0;
    }
    if (status != WEFT_OK) {
        request_fail(request, error_of(status), status, weft_last_error());
        return 0;
    }
    report_peek(ep, request, &found);
    if (!(flags & FI_CLAIM) || (flags & FI_DISCARD)) {
        weft_message_release(message);
        request_free(request);
        return 0;
    }
    request->claimed = message;
    request->op.tag = found.tag;
    chain_append(&ep->claims, &request->link);
    *holder = (struct fi_context){{request, ep}};
    return 0;
}

/* Every receive but a plain one of the endpoint's own worker. */
static ssize_t receive_rarely(struct request *request, const struct transfer *t,
                              const weft_recv_args *args) {
    struct endpoint *ep = request->ep;
    request->op.tag = t->tag;
    if (t->flags & FI_PEEK)
        return peek(request, args, t->flags);
    if ((t->flags & FI_DISCARD) || ((t->flags & FI_MULTI_RECV) && t->count != 1) ||
        ep->inbox != ep) {
        request_free(request);
        return refuse(FI_EINVAL, ep->inbox != ep ? "post receives to the shared receive context"
                                                 : "FI_DISCARD needs FI_PEEK or FI_CLAIM, and "
                                                   "FI_MULTI_RECV an iov of one piece");
    }
    request->flags |= t->flags & FI_MULTI_RECV;
    request->source = ep->caps & FI_DIRECTED_RECV ? t->address : FI_ADDR_UNSPEC;
    request->ignore = t->ignore;
    inbox_post(ep, request);
    return 0;
}

static ALWAYS_INLINE ssize_t receive_held(struct endpoint *ep, const struct transfer *t) {
    /* Programs post no buffer at all, whatever its length, for messages that are empty. */
    ssize_t length = t->count == 1 && t->pieces && !t->pieces->iov_base ? 0 : length_of(t);
    if (UNLIKELY(length < 0))
        return length;
    if (UNLIKELY(!ep->enabled))
        return refuse(FI_EOPBADSTATE, "the endpoint is not enabled");
    if (UNLIKELY((t->flags & (FI_CLAIM | FI_PEEK)) == FI_CLAIM))
        return receive_claimed(ep, t, (size_t)length);
    weft_peer *source = ep->peer;
    bool directed = (ep->caps & FI_DIRECTED_RECV) && t->address != FI_ADDR_UNSPEC && ep->worker;
    int error = directed ? route_find(ep, t->address, &source) : 0;
    if (UNLIKELY(error))
        return error;
    struct request *request =
        request_new(ep, RECEIVED, t->kind | FI_RECV, t->flags & FI_COMPLETION, t->context);
    if (UNLIKELY(!request))
        return -FI_ENOMEM;
    request_set_buffer(request, t->pieces, t->count, (size_t)length);
    if (UNLIKELY(directed && !source))
        return request_unreachable(request, t->address);
    weft_recv_args *args = &ep->receive_args;
    args->buffer.base = t->count && t->pieces ? t->pieces->iov_base : NULL;
    args->buffer.length = (size_t)length;
    args->buffer.layout = t->count > 1 ? &request->layout : NULL;
    args->source = source;
    args->tag = t->tag;
    args->ignore = t->ignore;
    args->space = space_of(t);
    if (UNLIKELY((t->flags & (FI_PEEK | FI_DISCARD | FI_MULTI_RECV)) ||
                 (ep->buffer_kinds & t->kind) || !ep->worker || ep->inbox != ep)) {
        struct transfer copy = *t; /* so that the short way keeps it in registers */
        return receive_rarely(request, &copy, args);
    }
    return request_posted(request, weft_recv_with(ep->worker, args, &request->op));
}

static ALWAYS_INLINE ssize_t receive(struct fid_ep *fid, struct transfer t) {
    struct endpoint *ep = endpoint_of(fid);
    guard_enter(ep->guard);
    ssize_t result = receive_held(ep, &t);
    guard_leave(ep->guard);
    return result;
}

static ssize_t receive_any(struct fid_ep *fid, const struct transfer *t) {
    return receive(fid, *t);
}

/* ---- libfabric's forms ---- */

#define ONE(buffer, length) .pieces = &(struct iovec){(void *)(buffer), length}, .count = 1
#define TAGGED(...)                                                                                \
    (struct transfer) {                                                                            \
        .kind = FI_TAGGED, __VA_ARGS__                                                             \
    }
#define UNTAGGED(...)                                                                              \
    (struct transfer) {                                                                            \
        .kind = FI_MSG, __VA_ARGS__                                                                \
    }

static uint64_t rx_flags(struct fid_ep *fid, uint64_t flags) {
    return flags | endpoint_of(fid)->rx_forced;
}

static ssize_t tagged_receive_pieces(struct fid_ep *fid, const struct iovec *pieces, void **desc,
                                     size_t count, fi_addr_t address, uint64_t tag, uint64_t ignore,
                                     void *context) {
    return receive_any(fid,
                       &TAGGED(.pieces = pieces, count, address, tag, 0, ignore, context,
                               .flags = rx_flags(fid, handle_of(fid)->rx_flags & FI_COMPLETION)));
}

static ssize_t tagged_receive(struct fid_ep *fid, void *buffer, size_t length, void *desc,
                              fi_addr_t address, uint64_t tag, uint64_t ignore, void *context) {
    return receive(fid, TAGGED(ONE(buffer, length), address, tag, 0, ignore, context,
                               .flags = rx_flags(fid, handle_of(fid)->rx_flags) & FI_COMPLETION));
}

static ssize_t tagged_receive_with(struct fid_ep *fid, const struct fi_msg_tagged *m,
                                   uint64_t flags) {
    return receive_any(fid, &TAGGED(.pieces = m->msg_iov, m->iov_count, m->addr, m->tag, 0,
                                    m->ignore, m->context, .flags = rx_flags(fid, flags)));
}

static ssize_t tagged_send_pieces(struct fid_ep *fid, const struct iovec *pieces, void **desc,
                                  size_t count, fi_addr_t address, uint64_t tag, void *context) {
    return send_any(fid, &TAGGED(.pieces = pieces, count, address, tag, .context = context,
                                 .flags = tx_defaults(fid)));
}

static ssize_t tagged_send(struct fid_ep *fid, const void *buffer, size_t length, void *desc,
                           fi_addr_t address, uint64_t tag, void *context) {
    return send_any(fid, &TAGGED(ONE(buffer, length), address, tag, .context = context,
                                 .flags = tx_defaults(fid)));
}

static ssize_t tagged_send_with(struct fid_ep *fid, const struct fi_msg_tagged *m, uint64_t flags) {
    return send_any(fid, &TAGGED(.pieces = m->msg_iov, m->iov_count, m->addr, m->tag, m->data,
                                 .context = m->context, .flags = tx_flags(fid, flags)));
}

static ssize_t tagged_inject(struct fid_ep *fid, const void *buffer, size_t length,
                             fi_addr_t address, uint64_t tag) {
    return transmit(fid, TAGGED(ONE(buffer, length), address, tag, .flags = FI_INJECT));
}

static ssize_t tagged_send_data(struct fid_ep *fid, const void *buffer, size_t length, void *desc,
                                uint64_t data, fi_addr_t address, uint64_t tag, void *context) {
    return send_any(fid, &TAGGED(ONE(buffer, length), address, tag, data, .context = context,
                                 .flags = tx_defaults(fid) | FI_REMOTE_CQ_DATA));
}

static ssize_t tagged_inject_data(struct fid_ep *fid, const void *buffer, size_t length,
                                  uint64_t data, fi_addr_t address, uint64_t tag) {
    return transmit(fid, TAGGED(ONE(buffer, length), address, tag, data,
                                .flags = FI_INJECT | FI_REMOTE_CQ_DATA));
}

struct fi_ops_tagged tagged_ops = {sizeof tagged_ops,   tagged_receive, tagged_receive_pieces,
                                   tagged_receive_with, tagged_send,    tagged_send_pieces,
                                   tagged_send_with,    tagged_inject,  tagged_send_data,
                                   tagged_inject_data};

static ssize_t plain_receive_pieces(struct fid_ep *fid, const struct iovec *pieces, void **desc,
                                    size_t count, fi_addr_t address, void *context) {
    return receive_any(fid, &UNTAGGED(.pieces = pieces, count, address, .context = context,
                                      .flags = rx_flags(fid, handle_of(fid)->rx_flags)));
}

static ssize_t plain_receive(struct fid_ep *fid, void *buffer, size_t length, void *desc,
                             fi_addr_t address, void *context) {
    return plain_receive_pieces(fid, &(struct iovec){buffer, length}, NULL, 1, address, context);
}

static ssize_t plain_receive_with(struct fid_ep *fid, const struct fi_msg *m, uint64_t flags) {
    return receive_any(fid, &UNTAGGED(.pieces = m->msg_iov, m->iov_count, m->addr,
                                      .context = m->context, .flags = rx_flags(fid, flags)));
}

static ssize_t plain_send_pieces(struct fid_ep *fid, const struct iovec *pieces, void **desc,
                                 size_t count, fi_addr_t address, void *context) {
    return send_any(fid, &UNTAGGED(.pieces = pieces, count, address, .context = context,
                                   .flags = tx_defaults(fid)));
}

static ssize_t plain_send(struct fid_ep *fid, const void *buffer, size_t length, void *desc,
                          fi_addr_t address, void *context) {
    return send_any(fid, &UNTAGGED(ONE(buffer, length), address, .context = context,
                                   .flags = tx_defaults(fid)));
}

static ssize_t plain_send_with(struct fid_ep *fid, const struct fi_msg *m, uint64_t flags) {
    return send_any(fid, &UNTAGGED(.pieces = m->msg_iov, m->iov_count, m->addr, .data = m->data,
                                   .context = m->context, .flags = tx_flags(fid, flags)));
}

static ssize_t plain_inject(struct fid_ep *fid, const void *buffer, size_t length,
                            fi_addr_t address) {
    return transmit(fid, UNTAGGED(ONE(buffer, length), address, .flags = FI_INJECT));
}

static ssize_t plain_send_data(struct fid_ep *fid, const void *buffer, size_t length, void *desc,
                               uint64_t data, fi_addr_t address, void *context) {
    return send_any(fid, &UNTAGGED(ONE(buffer, length), address, .data = data, .context = context,
                                   .flags = tx_defaults(fid) | FI_REMOTE_CQ_DATA));
}

static ssize_t plain_inject_data(struct fid_ep *fid, const void *buffer, size_t length,
                                 uint64_t data, fi_addr_t address) {
    return send_any(fid, &UNTAGGED(ONE(buffer, length), address, .data = data,
                                   .flags = FI_INJECT | FI_REMOTE_CQ_DATA));
}

struct fi_ops_msg message_ops = {sizeof message_ops, plain_receive, plain_receive_pieces,
                                 plain_receive_with, plain_send,    plain_send_pieces,
                                 plain_send_with,    plain_inject,  plain_send_data,
                                 plain_inject_data};

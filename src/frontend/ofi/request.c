/* Requests: how an operation that did not end inside its call is tracked, reported and cancelled.
 */
#include "endpoint.h"

struct request *request_allocate(struct endpoint *ep) {
    struct request *request = aligned_alloc(_Alignof(struct request), sizeof *request);
    if (request)
        *request = (struct request){.ep = ep};
    return request;
}

ssize_t pieces_length(const struct iovec *pieces, size_t count) {
    if (count > PIECES_MAX || (count && !pieces))
        return refuse(FI_EINVAL, "an iov has at most %d pieces, and is not NULL", PIECES_MAX);
    size_t length = 0;
    for (size_t i = 0; i < count; i++) {
        if (pieces[i].iov_len > LENGTH_MAX - length)
            return refuse(FI_EMSGSIZE, "the buffer is longer than max_msg_size");
        if (pieces[i].iov_len && !pieces[i].iov_base)
            return refuse(FI_EINVAL, "the buffer is NULL");
        length += pieces[i].iov_len;
    }
    return (ssize_t)length;
}

void request_set_pieces(struct request *request, const struct iovec *pieces, size_t count) {
    memcpy(request->pieces, pieces, count * sizeof *pieces);
    request->layout = (weft_layout){.size = sizeof request->layout,
                                    .kind = WEFT_LAYOUT_IOVEC,
                                    .pieces = request->pieces,
                                    .piece_count = count};
    request->buffer.layout = &request->layout;
    request->op.callback = request_on_end;
}

bool request_copy_buffer(struct request *request) {
    weft_buffer *buffer = &request->buffer;
    weft_iovec only = {buffer->base, buffer->length};
    const weft_iovec *piece = buffer->layout ? request->pieces : &only;
    char *copy = request->copy = malloc(buffer->length + 1);
    if (!copy)
        return false;
    struct endpoint *ep = request->ep;
    bool device = ep->caps & FI_HMEM;
    if (device && copier_copy(&ep->copier, ep->worker, copy, buffer) != WEFT_OK)
        return false;
    for (size_t at = 0; !device && at < buffer->length; at += piece++->length)
        if (piece->length)
            memcpy(copy + at, piece->base, piece->length);
    buffer->base = copy;
    buffer->layout = NULL;
    return true;
}

/* ---- Ends ---- */

static ALWAYS_INLINE struct completion describe_receive(struct request *request, uint64_t length,
                                                        fi_addr_t source) {
    const weft_op *op = &request->op;
    uint64_t flags = request->flags | (op->flags & WEFT_HAS_DATA ? FI_REMOTE_CQ_DATA : 0);
    return (struct completion){
        {request->context, flags, length, request->buffer.base, op->data, op->tag},
        .source = source};
}

void request_fail(struct request *request, int error, weft_status status,
                  const char *error_string) {
    struct endpoint *ep = request->ep;
    bool receive = request->direction == RECEIVED;
    struct completion completion = {{request->context, .flags = request->flags},
                                    .source = FI_ADDR_NOTAVAIL};
    size_t overflow = 0;
    if (status == WEFT_ERR_TRUNCATED) {
        completion =
            describe_receive(request, request->buffer.length, route_source(ep, request->op.source));
        overflow = request->op.length - request->buffer.length;
    } else if (receive) {
        completion.entry.buf = request->buffer.base;
        completion.entry.tag = request->op.tag;
    }
    if (!receive && (status == WEFT_ERR_PEER_LOST || status == WEFT_ERR_PEER_CLOSED))
        routes_forget_connected(ep, request->peer);
    if (request->is_piece)
        completion.entry.flags |= inbox_release(request);
    if (!ep->closing) {
        cq_add_error(receive ? ep->rx_cq : ep->tx_cq, completion, error, status, overflow,
                     error_string);
        if (request->flags && error != FI_ENOMSG)
            counter_count(ep->counters[request->direction], false);
    }
    request_free(request);
}

static ALWAYS_INLINE void finish(struct request *request, weft_status status) {
    struct endpoint *ep = request->ep;
    if (UNLIKELY(status != WEFT_OK || ep->closing)) {
        request_fail(request, error_of(status), status, weft_op_error(&request->op));
        return;
    }
    if (request->direction == RECEIVED) {
        if (UNLIKELY(request->is_piece))
            request->flags |= inbox_release(request);
        if (request->reported || (request->flags & FI_MULTI_RECV))
            cq_add(ep->rx_cq, describe_receive(request, request->op.length,
                                               route_source(ep, request->op.source)));
        counter_count(ep->counters[RECEIVED], true);
    } else if (request->flags) {
        if (UNLIKELY(request->flags & FI_ATOMIC))
            atomic_finish(request);
        transmit_report(ep, request->direction, request->flags, request->reported,
                        request->context);
    }
    request_free(request);
}

/* An atomic takes no notice, so its data goes in a step of its own. */
static weft_status next_step(struct request *request, weft_status status) {
    if (!(request->flags & FI_ATOMIC) || !request->notify)
        return status;
    request->notify = false;
    if (status == WEFT_OK)
        status = weft_notify(request->peer,
                             &(weft_notice){NOTICE_ATOMIC, request->words, sizeof request->words},
                             &request->op);
    return status;
}

static bool is_access(const struct request *request) {
    return request->direction >= WRITTEN;
}

/* An MPI program may probe for a rank that has finalized, or post a receive from it and cancel
 * that. MPICH aborts on any error. A rank that was never connected says no goodbye. */
bool may_have_finalized(weft_status status) {
    return (status == WEFT_ERR_PEER_CLOSED || status == WEFT_ERR_UNREACHABLE) && process_has_mpi();
}

/* Such a receive stays posted, where nothing can match it. */
static weft_status outlast_source(struct request *request, weft_status status) {
    struct endpoint *ep = request->ep;
    if (!may_have_finalized(status) || request->op.length || request->is_piece || ep->peer ||
        ep->closing)
        return status;
    return weft_recv_with(ep->worker, WEFT_ARGS(weft_recv_args, .space = SPACE_UNUSED),
                          &request->op);
}

void request_on_end(weft_op *op) {
    struct request *request = (struct request *)op;
    struct endpoint *ep = request->ep;
    weft_status status = op->status;
    if (request->direction != RECEIVED) {
        if ((status = next_step(request, status)) == WEFT_PENDING)
            return;
        ep->accesses -= is_access(request);
        ep->spills -= request->spilled;
        if (UNLIKELY(request->holds_peer))
            weft_peer_release(request->peer);
        request->holds_peer = false;
    } else if ((status = outlast_source(request, status)) == WEFT_PENDING) {
        return;
    }
    chain_remove(&request->link);
    finish(request, status);
}

/* The plain case makes no call. */
void request_on_received(weft_op *op) {
    struct request *request = (struct request *)op;
    struct endpoint *ep = request->ep;
    struct cq *cq = ep->rx_cq;
    if (UNLIKELY(op->status != WEFT_OK || !request->reported || ep->closing ||
                 (ep->caps & FI_SOURCE) || ep->counters[RECEIVED] || !cq || cq_is_full(cq))) {
        request_on_end(op);
        return;
    }
    chain_remove(&request->link);
    request_keep(request);
    cq_append(cq, describe_receive(request, op->length, FI_ADDR_NOTAVAIL));
}

int request_posted_slowly(struct request *request, weft_status status) {
    struct endpoint *ep = request->ep;
    if (request->direction == RECEIVED &&
        (status = outlast_source(request, status)) == WEFT_PENDING) {
        chain_append(&ep->receives, &request->link);
        return 0;
    }
    if (status != WEFT_PENDING)
        status = next_step(request, status);
    if (UNLIKELY(status == WEFT_ERR_INVALID)) {
        request_free(request);
        return refuse_as_weft(status);
    }
    if (status != WEFT_PENDING) {
        finish(request, status);
        return 0;
    }
    chain_append(&ep->transmits, &request->link);
    ep->accesses += is_access(request);
    ep->spills += request->spilled;
    return 0;
}

/* ---- Transmits that have to wait ---- */

int transmit_refuse(struct endpoint *ep) {
    endpoint_progress(ep);
    return -FI_EAGAIN;
}

int transmit_fence(struct endpoint *ep, weft_peer *peer, unsigned earlier) {
    if ((earlier & EARLIER_ACCESSES) && ep->unflushed) {
        /* It has no flags, so only a failure is reported: an earlier access was refused. */
        struct request *flush = request_new(ep, WRITTEN, 0, false, NULL);
        if (!flush)
            return -FI_ENOMEM;
        flush->peer = NULL;
        ep->unflushed = false;
        request_posted(flush, weft_flush(ep->worker, NULL, &flush->op));
    }
    if (!(earlier & EARLIER_SENDS) && !ep->accesses)
        return 0;
    for (struct chain *link = ep->transmits.next; link != &ep->transmits; link = link->next) {
        const struct request *request = OWNER(link, struct request, link);
        if ((earlier & (is_access(request) ? EARLIER_ACCESSES : EARLIER_SENDS)) &&
            (request->peer == peer || (is_access(request) && !request->peer)))
            return transmit_refuse(ep);
    }
    return 0;
}

/* ---- Cancelling and closing ---- */

static struct request *find_context(struct chain *chain, const void *context) {
    for (struct chain *link = chain->next; link != chain; link = link->next)
        if (OWNER(link, struct request, link)->context == context)
            return OWNER(link, struct request, link);
    return NULL;
}

void requests_cancel(struct endpoint *ep, void *context) {
    struct request *request = find_context(&ep->inbox->buffers, context);
    if (request) {
        inbox_cancel(request);
    } else if ((request = find_context(&ep->receives, context)) ||
               (request = find_context(&ep->transmits, context))) {
        weft_cancel(&request->op);
        endpoint_progress(ep);
    }
}

void requests_hold_peer(struct endpoint *ep, weft_peer *peer) {
    for (struct chain *link = ep->transmits.next; link != &ep->transmits; link = link->next) {
        struct request *request = OWNER(link, struct request, link);
        if (request->peer == peer && !request->holds_peer)
            request->holds_peer = weft_peer_retain(peer);
    }
}

void requests_cancel_receives(struct endpoint *ep) {
    for (struct chain *link = ep->receives.next; link != &ep->receives; link = link->next)
        weft_cancel(&OWNER(link, struct request, link)->op);
}

void requests_close(struct endpoint *ep) {
    while (!chain_empty(&ep->buffers))
        inbox_cancel(OWNER(ep->buffers.next, struct request, link));
    while (!chain_empty(&ep->claims)) {
        struct request *claim = OWNER(ep->claims.next, struct request, link);
        chain_remove(&claim->link);
        weft_message_release(claim->claimed);
        request_free(claim);
    }
    for (struct request *request; (request = ep->spare); free(request))
        ep->spare = (struct request *)request->link.next;
}

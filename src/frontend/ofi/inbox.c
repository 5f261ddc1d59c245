/* Buffers that cannot be one receive of one worker: multi-receive buffers, those of a shared
 * context, and whatever is posted behind them. They wait here, in order, and take their messages
 * by probing, so that the matching, the budget and the completion levels stay Weft's. */
#include "endpoint.h"

void inbox_post(struct endpoint *inbox, struct request *buffer) {
    buffer->used = 0;
    buffer->pieces_left = 0;
    buffer->least = inbox->min_multi_recv;
    buffer->retired = false;
    inbox->buffer_kinds |= buffer->flags & (FI_MSG | FI_TAGGED);
    chain_append(&inbox->buffers, &buffer->link);
    if (inbox->worker)
        inbox_serve(inbox);
    for (size_t i = 0; i < inbox->sharers.count; i++)
        inbox_serve(inbox->sharers.items[i]);
}

static void retire(struct request *buffer) {
    chain_remove(&buffer->link);
    buffer->retired = true;
    if (chain_empty(&buffer->ep->buffers))
        buffer->ep->buffer_kinds = 0;
}

/* A shared context reports where its first endpoint does. */
static void fail(struct request *buffer, weft_status status, const char *error_string) {
    struct endpoint *inbox = buffer->ep;
    if (!inbox->worker && !inbox->rx_cq && inbox->sharers.count && !inbox->closing)
        cq_add_error(
            ((struct endpoint *)inbox->sharers.items[0])->rx_cq,
            (struct completion){{buffer->context, buffer->flags, .buf = buffer->buffer.base},
                                .source = FI_ADDR_NOTAVAIL},
            error_of(status), status, 0, error_string);
    request_fail(buffer, error_of(status), status, error_string);
}

static void end_early(struct request *buffer, weft_status status, const char *error_string) {
    retire(buffer);
    if (!buffer->pieces_left)
        fail(buffer, status, error_string);
}

void inbox_cancel(struct request *buffer) {
    end_early(buffer, WEFT_ERR_CANCELLED, "the receive was cancelled");
}

/* Of a buffer that is cancelled while it is filling, the last piece releases it. */
uint64_t inbox_release(struct request *piece) {
    struct request *buffer = piece->whole;
    if (--buffer->pieces_left || !buffer->retired)
        return 0;
    uint64_t flags = buffer->flags & FI_MULTI_RECV;
    request_free(buffer);
    return flags;
}

static void release_unfilled(struct endpoint *ep, struct request *buffer) {
    retire(buffer);
    if (buffer->pieces_left)
        return;
    cq_add(ep->rx_cq, (struct completion){{buffer->context, .flags = FI_MULTI_RECV},
                                          .source = FI_ADDR_NOTAVAIL});
    request_free(buffer);
}

static void fill(struct request *piece, struct request *buffer, weft_message *message,
                 uint64_t length) {
    piece->op.callback = request_on_end;
    piece->is_piece = true;
    piece->whole = buffer;
    piece->buffer = buffer->buffer;
    buffer->pieces_left++;
    uint64_t room = buffer->buffer.length - buffer->used;
    if (buffer->flags & FI_MULTI_RECV) {
        piece->buffer.base = (char *)buffer->buffer.base + buffer->used;
        piece->buffer.length = length < room ? length : room;
        buffer->used += piece->buffer.length;
        room -= piece->buffer.length;
    }
    if (!(buffer->flags & FI_MULTI_RECV) || !room || room < buffer->least)
        retire(buffer);
    request_posted(piece, weft_message_recv(message, &piece->buffer, &piece->op));
}

enum outcome { NO_MESSAGE, STILL_POSTED, GONE };

static enum outcome offer(struct endpoint *ep, struct request *buffer) {
    weft_recv_args args = {.size = sizeof args,
                           .source = ep->peer,
                           .tag = buffer->op.tag,
                           .ignore = buffer->ignore,
                           .space = buffer->flags & FI_TAGGED ? SPACE_TAGGED : SPACE_UNTAGGED};
    if (buffer->source != FI_ADDR_UNSPEC && !(args.source = route_peer(ep, buffer->source)))
        return route_report(ep, buffer->source, buffer, end_early) ? GONE : NO_MESSAGE;
    weft_envelope envelope;
    weft_message *message;
    weft_status status = weft_probe(ep->worker, &args, &envelope, NULL);
    /* A shared buffer outlives the connections that feed it. */
    if (status == WEFT_AGAIN || (status != WEFT_OK && ep->inbox != ep && ep->peer))
        return NO_MESSAGE;
    if (status != WEFT_OK) {
        end_early(buffer, status, weft_last_error());
        return GONE;
    }
    if (buffer->used && envelope.length > buffer->buffer.length - buffer->used) {
        release_unfilled(ep, buffer);
        return GONE;
    }
    struct request *piece = request_new(ep, RECEIVED, buffer->flags & ~FI_MULTI_RECV,
                                        buffer->reported || ep->rx_forced, buffer->context);
    if (!piece)
        return NO_MESSAGE;
    if (weft_probe(ep->worker, &args, NULL, &message) != WEFT_OK) {
        request_free(piece);
        return NO_MESSAGE;
    }
    const struct chain *before = buffer->link.previous;
    const struct chain *link = &buffer->link;
    fill(piece, buffer, message, envelope.length);
    return before->next == link ? STILL_POSTED : GONE;
}

bool inbox_serve(struct endpoint *ep) {
    struct chain *buffers = &ep->inbox->buffers;
    uint64_t drained = 0; /* FI_MSG or FI_TAGGED, once no such message is waiting */
    bool worked = false;
    for (struct chain *link = buffers->next, *next; link != buffers; link = next) {
        struct request *buffer = OWNER(link, struct request, link);
        next = link->next;
        if (buffer->flags & drained)
            continue;
        enum outcome outcome;
        while ((outcome = offer(ep, buffer)) == STILL_POSTED)
            worked = true;
        worked |= outcome == GONE;
        if (outcome == NO_MESSAGE && buffer->source == FI_ADDR_UNSPEC &&
            (buffer->ignore == WEFT_ANY_TAG || (buffer->flags & FI_MSG)))
            drained |= buffer->flags & (FI_MSG | FI_TAGGED);
        if (drained == ep->inbox->buffer_kinds)
            break;
    }
    return worked;
}

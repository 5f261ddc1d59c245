/* Active messages, of both of UCP's interfaces. UCP's flags travel as Weft's immediate data.
 *
 * A long body that is still with its sender is UCP's rendezvous. Where the handler must have the
 * data at once, it is fetched first, and the sender's later messages wait behind it. */
#include "frontend/ucp/request.h"

enum {
    ID_MAX = UINT16_MAX,
    /* Under a flood even a short body stays with its sender. Clients that send only short ones,
     * such as Mercury, have no code for a rendezvous. */
    EAGER_MAX = 32 << 10
};
#define WIRE_FLAGS (UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_RNDV)

struct am_handler {
    ucp_am_recv_callback_t callback;
    ucp_am_callback_t old_callback;
    void *argument;
    uint32_t flags;
};

/* It lies just before the data pointer that a handler gets, and is found from that. */
struct descriptor {
    _Alignas(16)
        TAILQ_ENTRY(descriptor) link; /* in the contact's `waiting`, or the worker's `held` */
    void *block;                      /* to free */
    weft_message *message;            /* NULL if the body follows */
    uint64_t length;
    bool in_handler, given_up;
    /* While it waits: */
    ucp_worker_h worker;
    struct contact *contact;
    weft_envelope envelope;
    weft_op *fetch;
};

/* ---- Descriptors ---- */

/* With `room` bytes behind it, aligned as the worker asks. */
static struct descriptor *descriptor_new(ucp_worker_h worker, uint64_t length, uint64_t room) {
    size_t alignment = worker->am_alignment > 16 ? worker->am_alignment : 16;
    size_t before = (sizeof(struct descriptor) + alignment - 1) / alignment * alignment;
    void *block;
    if (room > SIZE_MAX / 2 || posix_memalign(&block, alignment, before + room)) {
        warn_user("an active message of %zu bytes is dropped, for lack of memory", (size_t)length);
        return NULL;
    }
    struct descriptor *descriptor = (struct descriptor *)((char *)block + before) - 1;
    *descriptor = (struct descriptor){.block = block, .length = length, .worker = worker};
    return descriptor;
}

static void descriptor_free(struct descriptor *descriptor) {
    weft_message_release(descriptor->message);
    free(descriptor->fetch);
    free(descriptor->block);
}

/* The client is done with it. */
static void give_up(struct descriptor *descriptor) {
    descriptor->given_up = true;
    if (descriptor->in_handler)
        return;
    TAILQ_REMOVE(&descriptor->worker->held, descriptor, link);
    descriptor_free(descriptor);
}

/* ---- Calling handlers ---- */

static ucs_status_t call_handler(ucp_worker_h worker, const weft_envelope *envelope, void *data,
                                 uint64_t attributes) {
    const struct am_handler *handler = &worker->handlers[envelope->tag];
    ucp_am_recv_param_t param = {.recv_attr = attributes};
    if (worker->closing) {
        worker->discarded++;
        return UCS_OK;
    }
    if (envelope->data & UCP_AM_SEND_FLAG_REPLY)
        param.reply_ep = ep_for_reply(worker, envelope->source);
    if (param.reply_ep)
        param.recv_attr |= UCP_AM_RECV_ATTR_FIELD_REPLY_EP;
    if (handler->callback)
        return handler->callback(handler->argument, envelope->header, envelope->header_length, data,
                                 envelope->length, &param);
    if (!handler->old_callback || (attributes & UCP_AM_RECV_ATTR_FLAG_RNDV))
        return UCS_OK;
    return handler->old_callback(handler->argument, data, envelope->length, param.reply_ep,
                                 attributes ? UCP_CB_PARAM_FLAG_DATA : 0);
}

static void hand_over(struct descriptor *descriptor, const weft_envelope *envelope) {
    ucp_worker_h worker = descriptor->worker;
    descriptor->in_handler = true;
    ucs_status_t status =
        call_handler(worker, envelope, descriptor + 1,
                     descriptor->message ? UCP_AM_RECV_ATTR_FLAG_RNDV : UCP_AM_RECV_ATTR_FLAG_DATA);
    descriptor->in_handler = false;
    if (status == UCS_INPROGRESS && !descriptor->given_up)
        TAILQ_INSERT_TAIL(&worker->held, descriptor, link);
    else
        descriptor_free(descriptor);
}

/* ---- Arrivals ---- */

static bool as_rendezvous(const struct am_handler *handler, const weft_envelope *envelope) {
    bool by_length = !envelope->body && envelope->length > EAGER_MAX &&
                     !(envelope->data & UCP_AM_SEND_FLAG_EAGER);
    return handler->callback && (by_length || (envelope->data & UCP_AM_SEND_FLAG_RNDV));
}

static bool is_ready(const struct descriptor *descriptor) {
    return !descriptor->fetch || descriptor->fetch->user == NULL;
}

/* Takes the first off the list, if it is ready. Handlers may re-enter, so each turn asks anew. */
static struct descriptor *next_ready(struct contact *contact) {
    struct descriptor *first = TAILQ_FIRST(&contact->waiting);
    if (!first || !is_ready(first))
        return NULL;
    TAILQ_REMOVE(&contact->waiting, first, link);
    if (TAILQ_FIRST(&contact->waiting) == first)
        __builtin_unreachable(); /* which the analyzer cannot tell from the macro */
    contact->references--;
    return first;
}

static void hand_over_waiting(struct contact *contact) {
    contact->references++;
    for (struct descriptor *first; (first = next_ready(contact));) {
        if (first->fetch && first->fetch->status != WEFT_OK)
            descriptor_free(first);
        else
            hand_over(first, &first->envelope);
    }
    contact_release(contact);
}

static void on_fetched(weft_op *op) {
    struct descriptor *descriptor = op->user;
    op->user = NULL;
    hand_over_waiting(descriptor->contact);
}

static void take_body(struct descriptor *descriptor, weft_message *message) {
    char *body = (char *)(descriptor + 1);
    const weft_envelope *envelope = &descriptor->envelope;
    if (!descriptor->fetch) {
        if (envelope->body)
            memcpy(body, envelope->body, envelope->length);
        weft_message_release(message);
        return;
    }
    *descriptor->fetch = (weft_op){.callback = on_fetched, .user = descriptor};
    if (weft_message_recv(message, &(weft_buffer){.base = body, .length = envelope->length},
                          descriptor->fetch) != WEFT_PENDING)
        descriptor->fetch->user = NULL;
}

static NOINLINE void arrive_slowly(ucp_worker_h worker, weft_message *message,
                                   const weft_envelope *envelope) {
    bool rendezvous = as_rendezvous(&worker->handlers[envelope->tag], envelope);
    bool fetch = !rendezvous && !envelope->body && envelope->length;
    uint64_t body = rendezvous ? 0 : envelope->length;
    uint64_t room = body > SIZE_MAX / 2 ? body : body + 7 + envelope->header_length;
    struct descriptor *descriptor = descriptor_new(worker, envelope->length, room);
    if (!descriptor || (fetch && !(descriptor->fetch = malloc(sizeof(weft_op)))) ||
        !(descriptor->contact = contact_get(envelope->source))) {
        if (descriptor)
            descriptor_free(descriptor);
        weft_message_release(message);
        return;
    }
    descriptor->envelope = *envelope;
    /* Receiving ends the hold on the header, which has to last until the handler returns. */
    if (envelope->header_length)
        descriptor->envelope.header = memcpy((char *)(descriptor + 1) + (body + 7) / 8 * 8,
                                             envelope->header, envelope->header_length);
    if (rendezvous)
        descriptor->message = message;
    else
        take_body(descriptor, message);
    TAILQ_INSERT_TAIL(&descriptor->contact->waiting, descriptor, link);
    hand_over_waiting(descriptor->contact);
}

static void on_arrival(void *user, weft_message *message, const weft_envelope *envelope) {
    ucp_worker_h worker = user;
    const struct contact *contact = weft_peer_user(envelope->source);
    if (UNLIKELY(!envelope->body || (envelope->data & UCP_AM_SEND_FLAG_RNDV) ||
                 ((uintptr_t)envelope->body & (worker->am_alignment - 1)) ||
                 (worker->handlers[envelope->tag].flags & UCP_AM_FLAG_PERSISTENT_DATA) ||
                 (contact && !TAILQ_EMPTY(&contact->waiting)))) {
        arrive_slowly(worker, message, envelope);
        return;
    }
    call_handler(worker, envelope, (void *)envelope->body, 0);
    weft_message_release(message);
}

/* ---- Setting handlers ---- */

static ucs_status_t set_handler(ucp_worker_h worker, unsigned id, struct am_handler handler) {
    if (id >= worker->handler_count) {
        struct am_handler *grown = realloc(worker->handlers, (id + 1) * sizeof *grown);
        if (!grown)
            return UCS_ERR_NO_MEMORY;
        memset(grown + worker->handler_count, 0, (id + 1 - worker->handler_count) * sizeof *grown);
        worker->handlers = grown;
        worker->handler_count = id + 1;
    }
    /* Weft's stays when the client's is removed, so that such messages are dropped, as in UCX. */
    worker->handlers[id] = handler;
    return status_explained(weft_am_handle(worker->weft, id, on_arrival, worker));
}

static ucs_status_t set_handler_locked(ucp_worker_h worker, unsigned id,
                                       struct am_handler handler) {
    if (id > ID_MAX)
        return UCS_ERR_INVALID_PARAM;
    worker_lock(worker);
    ucs_status_t status = set_handler(worker, id, handler);
    worker_unlock(worker);
    return status;
}

ucs_status_t ucp_worker_set_am_recv_handler(ucp_worker_h worker,
                                            const ucp_am_handler_param_t *param) {
    if (!(param->field_mask & UCP_AM_HANDLER_PARAM_FIELD_ID) ||
        !(param->field_mask & UCP_AM_HANDLER_PARAM_FIELD_CB))
        return UCS_ERR_INVALID_PARAM;
    return set_handler_locked(
        worker, param->id,
        (struct am_handler){.callback = param->cb,
                            .argument = FIELD(param, UCP_AM_HANDLER_PARAM_FIELD_ARG, arg, NULL),
                            .flags = FIELD(param, UCP_AM_HANDLER_PARAM_FIELD_FLAGS, flags, 0)});
}

ucs_status_t ucp_worker_set_am_handler(ucp_worker_h worker, uint16_t id, ucp_am_callback_t cb,
                                       void *arg, uint32_t flags) {
    return set_handler_locked(
        worker, id, (struct am_handler){.old_callback = cb, .argument = arg, .flags = flags});
}

void am_close(ucp_worker_h worker) {
    for (struct descriptor *next, *held = TAILQ_FIRST(&worker->held); held; held = next) {
        next = TAILQ_NEXT(held, link);
        descriptor_free(held);
    }
    free(worker->handlers);
}

/* ---- Receiving what a handler has kept ---- */

static weft_status receive_body(struct request *request, struct descriptor *descriptor) {
    weft_message *message = descriptor->message;
    if (message) {
        weft_status status = weft_message_recv(message, &request->buffer, &request->op);
        if (status != WEFT_ERR_INVALID)
            descriptor->message = NULL;
        return status;
    }
    request->op.length = descriptor->length;
    request->op.status = descriptor->length > request->buffer.length ? WEFT_ERR_TRUNCATED : WEFT_OK;
    size_t length = request->op.status == WEFT_OK ? descriptor->length : request->buffer.length;
    weft_status status = data_copy(request->worker, request->buffer.base, descriptor + 1, length);
    if (status != WEFT_OK)
        request->op.status = status;
    return request->op.status;
}

ucs_status_ptr_t ucp_am_recv_data_nbx(ucp_worker_h worker, void *data_desc, void *buffer,
                                      size_t count, const ucp_request_param_t *param) {
    struct descriptor *descriptor = (struct descriptor *)data_desc - 1;
    ucs_status_ptr_t result = UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    /* UCX never ends a rendezvous inside the call. If we did, MPICH 5 would release a request
     * that is on its own stack. */
    static const ucp_request_param_t later = {.op_attr_mask = UCP_OP_ATTR_FLAG_NO_IMM_CMPL};
    bool waits = descriptor->message && !(param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL);
    worker_lock(worker);
    struct request *request = request_new(worker, param, REQUEST_AM_RECV);
    if (request) {
        ucs_status_t status = data_describe(request, buffer, count, param,
                                            descriptor->message ? DATA_IN : DATA_IN_ONE_RUN);
        result = status == UCS_OK ? request_posted(request, NULL, receive_body(request, descriptor),
                                                   waits ? &later : param)
                                  : request_returned(request, status, param);
    }
    give_up(descriptor);
    worker_unlock(worker);
    return result;
}

void ucp_am_data_release(ucp_worker_h worker, void *data) {
    worker_lock(worker);
    give_up((struct descriptor *)data - 1);
    worker_unlock(worker);
}

/* ---- Sending ---- */

static weft_status start_send(struct request *request) {
    weft_send_args args = request_send_args(request);
    return weft_am_send_with(request->ep->peer, &args, &request->op);
}

/* Over a network WEFT_NOW takes a write for each message, which costs more than a copy. */
static bool is_in_memory(ucp_ep_h ep) {
    weft_peer_info info = {.size = sizeof info};
    if (ep->reach == REACH_UNKNOWN && weft_peer_query(ep->peer, &info) == WEFT_OK &&
        *info.transport)
        ep->reach = !strcmp(info.transport, "shm") || !strcmp(info.transport, "self")
                        ? REACH_MEMORY
                        : REACH_NETWORK;
    return ep->reach == REACH_MEMORY;
}

/* UCX sends a short message inside the call, even the first, so clients get by with a header on
 * their stack and no UCP_AM_SEND_FLAG_COPY_HEADER. It is copied whenever it has to wait. */
static ucs_status_ptr_t send_with_header(struct request *request, ucp_ep_h ep,
                                         const ucp_request_param_t *param) {
    weft_send_args args = request_send_args(request);
    args.flags |= WEFT_NOW;
    if (order_allows(request) && args.buffer.length <= EAGER_MAX && is_in_memory(ep) &&
        weft_am_send_with(ep->peer, &args, NULL) == WEFT_OK)
        return request_returned(request, UCS_OK, param);
    void *copy = data_stage(request)->header = malloc(args.header_length);
    if (!copy)
        return request_returned(request, UCS_ERR_NO_MEMORY, param);
    request->send.header = memcpy(copy, args.header, args.header_length);
    return request_submit(request, ep, start_send, param);
}

ucs_status_ptr_t ucp_am_send_nbx(ucp_ep_h ep, unsigned id, const void *header, size_t header_length,
                                 const void *buffer, size_t count,
                                 const ucp_request_param_t *param) {
    uint32_t flags = PARAM(param, UCP_OP_ATTR_FIELD_FLAGS, flags, 0);
    if (id > ID_MAX || header_length > WEFT_MAX_HEADER || (header_length && !header) ||
        ((flags & UCP_AM_SEND_FLAG_EAGER) && (flags & UCP_AM_SEND_FLAG_RNDV)))
        return UCS_STATUS_PTR(UCS_ERR_INVALID_PARAM);
    ucs_status_ptr_t result;
    ucp_worker_h worker = ep_lock(ep);
    if (!worker)
        return UCS_STATUS_PTR(EP_GONE);
    struct request *request = request_for_send(ep, buffer, count, id, param, &result);
    if (request) {
        request->send.header = header;
        request->send.header_length = (uint32_t)header_length;
        request->send.data = flags & WIRE_FLAGS;
        request->flags |= flags & WIRE_FLAGS ? WEFT_HAS_DATA : 0;
        result = header_length ? send_with_header(request, ep, param)
                               : request_submit(request, ep, start_send, param);
    }
    worker_unlock(worker);
    return result;
}

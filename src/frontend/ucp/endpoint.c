/* Endpoints. Those made from one worker's address share Weft's peer, and closing them leaves it
 * connected, since the other side may still send. One made by socket address owns its peer. */
#include <stdio.h>

#include "frontend/ucp/request.h"

/* ---- Contacts ---- */

struct contact *contact_get(weft_peer *peer) {
    struct contact *contact = weft_peer_user(peer);
    if (!contact && (contact = calloc(1, sizeof *contact))) {
        contact->peer = weft_peer_retain(peer);
        TAILQ_INIT(&contact->waiting);
        weft_peer_set_user(peer, contact);
    }
    if (contact)
        contact->references++;
    return contact;
}

void contact_release(struct contact *contact) {
    if (--contact->references)
        return;
    weft_peer_set_user(contact->peer, NULL);
    weft_peer_release(contact->peer);
    free(contact);
}

/* ---- Life ---- */

static void take_params(ucp_ep_h ep, const ucp_ep_params_t *params) {
    ep->error_mode = FIELD(params, UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE, err_mode, ep->error_mode);
    ep->on_error = FIELD(params, UCP_EP_PARAM_FIELD_ERR_HANDLER, err_handler, ep->on_error);
    if (params->field_mask & UCP_EP_PARAM_FIELD_USER_DATA)
        ep->on_error.arg = ep->user_data = params->user_data; /* it overrides the handler's own */
}

static void ep_init(ucp_ep_h ep, ucp_worker_h worker, const ucp_ep_params_t *params) {
    ep->worker = worker;
    ep->references = 1;
    TAILQ_INIT(&ep->pending);
    TAILQ_INIT(&ep->unsent);
    TAILQ_INIT(&ep->stream.receives);
    take_params(ep, params);
    name_object(ep->name, FIELD(params, UCP_EP_PARAM_FIELD_NAME, name, NULL), ep);
    LIST_INSERT_HEAD(&worker->eps, ep, in_worker);
}

void ep_free(ucp_ep_h ep) {
    LIST_REMOVE(ep, in_worker);
    if (ep->contact && !ep->closed)
        LIST_REMOVE(ep, in_contact);
    if (ep->contact)
        contact_release(ep->contact);
    free(ep->stream.op);
    free(ep->stream.bytes);
    free(ep->watch);
    free(ep->addresses);
    if (ep->for_replies)
        reply_ep_free(ep);
    else
        free(ep);
}

void ep_release(ucp_ep_h ep) {
    if (--ep->references)
        return;
    struct request *closer = ep->closer;
    ep_free(ep);
    if (closer)
        request_complete(closer, UCS_OK);
}

/* ---- Failure ---- */

static void tell_handler(ucp_ep_h ep, ucs_status_t status) {
    if (!ep->closed && !ep->worker->closing && ep->on_error.cb)
        ep->on_error.cb(ep->on_error.arg, ep, status);
}

static void mark_closed(ucp_ep_h ep) {
    ep->closed = true;
    if (ep->contact)
        LIST_REMOVE(ep, in_contact);
    if (ep->watch)
        cancel_op_now(ep->watch);
    stream_cancel(ep);
}

/* The client will close a reply endpoint that it has given a handler, and may read its stream. */
static bool is_abandoned(ucp_ep_h ep) {
    return ep->for_replies && !ep->closed && !ep->worker->closing && !ep->on_error.cb &&
           !((ep->worker->context.features & UCP_FEATURE_STREAM) && stream_has_unread(ep));
}

static void on_peer_end(weft_op *op) {
    ucp_ep_h ep = op->user;
    tell_handler(ep, status_for(op->status));
    if (is_abandoned(ep)) {
        mark_closed(ep);
        ep->references--; /* that of a client; the watch's is left */
    }
    ep_release(ep);
}

/* The handler must not run before the client has the endpoint, so a peer that has ended already is
 * reported by a request that the next progress completes. */
static void on_found_ended(void *request, ucs_status_t status, void *watch) {
    (void)request;
    (void)status;
    on_peer_end(watch);
}

static ucs_status_t watch_peer(ucp_ep_h ep) {
    bool told = ep->on_error.cb && (ep->error_mode != UCP_ERR_HANDLING_MODE_NONE || ep->by_socket);
    if (ep->watch || !ep->peer || !(told || ep->for_replies))
        return UCS_OK;
    ep->watch = calloc(1, sizeof *ep->watch);
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK |
                                                 UCP_OP_ATTR_FIELD_USER_DATA |
                                                 UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
                                 .cb.send = on_found_ended,
                                 .user_data = ep->watch};
    if (!ep->watch || !request_peek(ep->worker, &param))
        return UCS_ERR_NO_MEMORY;
    ep->watch->callback = on_peer_end;
    ep->watch->user = ep;
    ep->references++;
    if (weft_peer_watch(ep->peer, ep->watch) != WEFT_PENDING)
        ucp_request_release(
            request_returned(request_new(ep->worker, &param, REQUEST_SEND), UCS_OK, &param));
    return UCS_OK;
}

static void resume_unsent(ucp_ep_h ep) {
    order_resume(ep);
    stream_serve(ep);
}

ucs_status_t ep_attach(ucp_ep_h ep, weft_peer *peer) {
    if (!(ep->contact = contact_get(peer)))
        return UCS_ERR_NO_MEMORY;
    if (!ep->closed)
        LIST_INSERT_HEAD(&ep->contact->eps, ep, in_contact);
    ep->peer = peer;
    ucs_status_t status = ep->closed ? UCS_OK : watch_peer(ep);
    resume_unsent(ep);
    if (ep->closed)
        ep_hang_up_if_idle(ep);
    return status;
}

void ep_fail(ucp_ep_h ep, ucs_status_t status) {
    ep->failure = status;
    resume_unsent(ep);
    tell_handler(ep, status);
}

ucp_ep_h ep_for_reply(ucp_worker_h worker, weft_peer *source) {
    struct contact *contact = weft_peer_user(source);
    ucp_ep_h ep = contact ? LIST_FIRST(&contact->eps) : NULL;
    if (ep || !(ep = reply_ep_allocate(worker)))
        return ep;
    ep_init(ep, worker, &(ucp_ep_params_t){0});
    ep->for_replies = true;
    if (ep_attach(ep, source) == UCS_OK)
        return ep;
    ep_free(ep);
    return NULL;
}

static ucs_status_t open_address(ucp_ep_h ep, const ucp_address_t *address) {
    weft_peer *peer;
    ucs_status_t status =
        status_explained(weft_peer_open(ep->worker->weft, address, sizeof(weft_address), &peer));
    if (status != UCS_OK)
        return status;
    status = ep_attach(ep, peer);
    weft_peer_release(peer);
    return status;
}

ucs_status_t ucp_ep_create(ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *ep_p) {
    ucp_ep_h ep = calloc(1, sizeof *ep);
    if (!ep)
        return UCS_ERR_NO_MEMORY;
    worker_lock(worker);
    ep_init(ep, worker, params);
    ucs_status_t status = UCS_ERR_INVALID_PARAM;
    if (FIELD(params, UCP_EP_PARAM_FIELD_FLAGS, flags, 0) & UCP_EP_PARAMS_FLAGS_CLIENT_SERVER)
        status = socket_connect(ep, params);
    else if (params->field_mask & UCP_EP_PARAM_FIELD_CONN_REQUEST)
        status = socket_accept(ep, params->conn_request);
    else if (params->field_mask & UCP_EP_PARAM_FIELD_REMOTE_ADDRESS)
        status = open_address(ep, params->address);
    if (status == UCS_OK)
        *ep_p = ep;
    else
        ep_free(ep);
    worker_unlock(worker);
    return status;
}

ucs_status_ptr_t ucp_ep_modify_nb(ucp_ep_h ep, const ucp_ep_params_t *params) {
    if (params->field_mask & (UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_SOCK_ADDR))
        return UCS_STATUS_PTR(UCS_ERR_INVALID_PARAM);
    if (!ep_lock(ep))
        return UCS_STATUS_PTR(EP_GONE);
    take_params(ep, params);
    ucs_status_t status = watch_peer(ep);
    worker_unlock(ep->worker);
    return UCS_STATUS_PTR(status);
}

/* ---- Closing ---- */

/* Unmatched messages stay: a server may receive a client's last one after closing its endpoint. */
static void hang_up(ucp_ep_h ep) {
    if (ep->by_socket)
        weft_peer_disconnect(ep->peer);
}

void ep_hang_up_if_idle(ucp_ep_h ep) {
    const struct request *flush;
    if (ep->short_sends || !TAILQ_EMPTY(&ep->pending) || !TAILQ_EMPTY(&ep->unsent))
        return;
    TAILQ_FOREACH (flush, &ep->worker->flushes, link)
        if (flush->ep == ep)
            return;
    hang_up(ep);
}

/* Callbacks may change the list, so each turn starts from its head. */
static void cancel_pending(ucp_ep_h ep) {
    struct requests left = TAILQ_HEAD_INITIALIZER(left);
    struct request *request;
    TAILQ_CONCAT(&left, &ep->pending, link);
    TAILQ_FOREACH (request, &left, link)
        request->list = &left;
    while ((request = TAILQ_FIRST(&left))) {
        TAILQ_REMOVE(&left, request, link);
        TAILQ_INSERT_TAIL(request->list = &ep->pending, request, link);
        cancel_op_now(&request->op);
    }
}

static ucs_status_ptr_t close_by_force(ucp_ep_h ep, struct request *request,
                                       const ucp_request_param_t *param) {
    if (ep->connect)
        cancel_op_now(ep->connect);
    ep->failure = UCS_ERR_CANCELED; /* for the flushes that wait behind what is cancelled */
    cancel_pending(ep);
    order_resume(ep);
    hang_up(ep);
    if (ep->references == 1)
        return request_returned(request, UCS_OK, param);
    ep->closer = request;
    return request + 1;
}

ucs_status_ptr_t ucp_ep_close_nbx(ucp_ep_h ep, const ucp_request_param_t *param) {
    ucp_worker_h worker = ep_lock(ep);
    if (!worker)
        return NULL; /* we have closed it already */
    struct request *request = ep->closed ? NULL : request_new(worker, param, REQUEST_SEND);
    ucs_status_ptr_t result =
        UCS_STATUS_PTR(ep->closed ? UCS_ERR_NOT_CONNECTED : UCS_ERR_NO_MEMORY);
    if (request) {
        mark_closed(ep);
        if (PARAM(param, UCP_OP_ATTR_FIELD_FLAGS, flags, 0) & UCP_EP_CLOSE_FLAG_FORCE) {
            result = close_by_force(ep, request, param);
        } else {
            result = request_submit_flush(request, ep, param);
            ep_hang_up_if_idle(ep);
        }
        ep_release(ep);
    }
    worker_unlock(worker);
    return result;
}

/* ---- Attributes ---- */

/* "" until it is connected. */
static const char *transport_of(ucp_ep_h ep) {
    weft_peer_info info = {.size = sizeof info};
    if (!ep_lock(ep))
        return "";
    bool known = ep->peer && weft_peer_query(ep->peer, &info) == WEFT_OK;
    worker_unlock(ep->worker);
    return known ? info.transport : "";
}

static void describe_transport(ucp_ep_h ep, ucp_transports_t *transports) {
    const char *name = transport_of(ep);
    ucp_transport_entry_t entry = {*name ? name : "weft", "weft"};
    if (!transports->num_entries)
        return;
    transports->num_entries = 1;
    memcpy(transports->entries, &entry,
           transports->entry_size < sizeof entry ? transports->entry_size : sizeof entry);
}

ucs_status_t ucp_ep_query(ucp_ep_h ep, ucp_ep_attr_t *attr) {
    ucs_status_t status = UCS_OK;
    if (attr->field_mask & UCP_EP_ATTR_FIELD_NAME)
        memcpy(attr->name, ep->name, sizeof attr->name);
    if (attr->field_mask & UCP_EP_ATTR_FIELD_TRANSPORTS)
        describe_transport(ep, &attr->transports);
    if (!ep_lock(ep))
        return EP_GONE;
    if (attr->field_mask & UCP_EP_ATTR_FIELD_USER_DATA)
        attr->user_data = ep->user_data;
    if (ep->by_socket && (ep->peer || !(attr->field_mask & UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR))) {
        if (attr->field_mask & UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR)
            attr->local_sockaddr = ep->addresses[0];
        if (attr->field_mask & UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR)
            attr->remote_sockaddr = ep->addresses[1];
    } else if (attr->field_mask &
               (UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR)) {
        status = UCS_ERR_NOT_CONNECTED;
    }
    worker_unlock(ep->worker);
    return status;
}

void ucp_ep_print_info(ucp_ep_h ep, FILE *stream) {
    const char *name = transport_of(ep);
    (void)fprintf(stream, "#\n# UCP endpoint '%s' on Weft\n#\n#   transport: %s\n#\n", ep->name,
                  *name ? name : "chosen at first use");
}

/* From typical figures, as UCX's estimate is: it ranks the paths, and measures nothing. */
ucs_status_t ucp_ep_evaluate_perf(ucp_ep_h ep, const ucp_ep_evaluate_perf_param_t *param,
                                  ucp_ep_evaluate_perf_attr_t *attr) {
    const char *name = transport_of(ep);
    bool local = !strcmp(name, "shm") || !strcmp(name, "self");
    if (!(param->field_mask & UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE) ||
        !(attr->field_mask & UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME))
        return UCS_ERR_INVALID_PARAM;
    attr->estimated_time = local ? 2e-7 + (double)param->message_size / 1e10
                                 : 1e-5 + (double)param->message_size / 1e9;
    return UCS_OK;
}

/* Connections by socket address. UCP knows no key, so its listeners are open to all unless WEFT_KEY
 * is set. Each side tells the other which address it has for it, and that is what ucp_ep_query()
 * gives as the local one. */
#include <netdb.h>
#include <netinet/in.h>
#include <stdio.h>

#include "frontend/ucp/request.h"

struct ucp_listener {
    ucp_worker_h worker;
    weft_listener *weft;
    struct sockaddr_storage address;
    ucp_listener_conn_handler_t on_request;
    ucp_listener_accept_handler_t on_accept;
    LIST_ENTRY(ucp_listener) link;
};

/* The private data of a client. That of the answer is the client's address. */
struct private_data {
    struct sockaddr_storage server;
    uint64_t client_id; /* or 0 */
};

struct ucp_conn_request {
    weft_request *weft;
    struct sockaddr_storage client;
    struct private_data private_data;
    LIST_ENTRY(ucp_conn_request) link;
};

struct connecting {
    weft_op op;
    weft_peer *peer;
    weft_reply reply;
};

/* ---- Socket addresses ---- */

static in_port_t *port_of(struct sockaddr_storage *address) {
    return address->ss_family == AF_INET ? &((struct sockaddr_in *)address)->sin_port
                                         : &((struct sockaddr_in6 *)address)->sin6_port;
}

static bool read_address(const ucs_sock_addr_t *given, struct sockaddr_storage *address,
                         char host[NI_MAXHOST]) {
    int family = given->addr ? given->addr->sa_family : AF_UNSPEC;
    socklen_t size = family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
    if ((family != AF_INET && family != AF_INET6) || given->addrlen < size ||
        getnameinfo(given->addr, size, host, NI_MAXHOST, NULL, 0, NI_NUMERICHOST)) {
        warn_user("a socket address must be one of IPv4 or IPv6");
        return false;
    }
    *address = (struct sockaddr_storage){0};
    memcpy(address, given->addr, size);
    return true;
}

static struct sockaddr_storage address_for(const char *host, uint16_t port) {
    struct sockaddr_storage address = {0};
    struct addrinfo *found;
    if (getaddrinfo(host, NULL, &(struct addrinfo){.ai_flags = AI_NUMERICHOST}, &found))
        return address;
    memcpy(&address, found->ai_addr, found->ai_addrlen);
    freeaddrinfo(found);
    *port_of(&address) = htons(port);
    return address;
}

static bool give_addresses(ucp_ep_h ep) {
    ep->by_socket = true;
    return (ep->addresses = calloc(2, sizeof *ep->addresses));
}

/* ---- Clients ---- */

static void on_connected(weft_op *op) {
    struct connecting *connecting = (struct connecting *)op;
    ucp_ep_h ep = op->user;
    ep->connect = NULL;
    ucs_status_t status = ep->worker->closed              ? UCS_ERR_CANCELED
                          : op->status == WEFT_ERR_DENIED ? UCS_ERR_REJECTED
                                                          : status_for(op->status);
    if (status == UCS_OK && connecting->reply.length == sizeof *ep->addresses)
        memcpy(ep->addresses, connecting->reply.data, sizeof *ep->addresses);
    if (status == UCS_OK)
        status = ep_attach(ep, connecting->peer);
    else if (op->status == WEFT_ERR_DENIED || (status != UCS_ERR_CANCELED && !ep->on_error.cb))
        warn_user("%s", weft_op_error(op));
    if (status != UCS_OK)
        ep_fail(ep, status);
    weft_peer_release(connecting->peer);
    free(connecting);
    ep_release(ep);
}

ucs_status_t socket_connect(ucp_ep_h ep, const ucp_ep_params_t *params) {
    char host[NI_MAXHOST];
    struct private_data private_data = {
        .client_id =
            params->flags & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID ? ep->worker->client_id : 0};
    if (!(params->field_mask & UCP_EP_PARAM_FIELD_SOCK_ADDR) ||
        !read_address(&params->sockaddr, &private_data.server, host))
        return UCS_ERR_INVALID_PARAM;
    struct connecting *connecting = give_addresses(ep) ? calloc(1, sizeof *connecting) : NULL;
    if (!connecting)
        return UCS_ERR_NO_MEMORY;
    ep->addresses[1] = private_data.server;
    connecting->op.callback = on_connected;
    connecting->op.user = ep;
    weft_connect_args args = {.size = sizeof args,
                              .flags = WEFT_ANONYMOUS | WEFT_KEY_IF_SET,
                              .host = host,
                              .port = ntohs(*port_of(&private_data.server)),
                              .data = &private_data,
                              .length = sizeof private_data,
                              .reply = &connecting->reply};
    weft_status status =
        weft_connect_with(ep->worker->weft, &args, &connecting->peer, &connecting->op);
    if (status != WEFT_PENDING) {
        free(connecting);
        return status_explained(status);
    }
    ep->connect = &connecting->op;
    ep->references++;
    return UCS_OK;
}

/* ---- Requests ---- */

/* Over the workers' lists of requests. A server hands a request to another thread's worker while
 * the listener's, which need have no lock, takes in more. */
static pthread_mutex_t requests_lock = PTHREAD_MUTEX_INITIALIZER;

static void forget(ucp_conn_request_h request) {
    pthread_mutex_lock(&requests_lock);
    LIST_REMOVE(request, link);
    pthread_mutex_unlock(&requests_lock);
    free(request);
}

static void reject(ucp_conn_request_h request) {
    weft_reject(request->weft, NULL, 0);
    forget(request);
}

ucs_status_t socket_accept(ucp_ep_h ep, ucp_conn_request_h request) {
    weft_peer *peer;
    if (!give_addresses(ep)) {
        reject(request);
        return UCS_ERR_NO_MEMORY;
    }
    ep->addresses[0] = request->private_data.server;
    ep->addresses[1] = request->client;
    weft_status accepted = weft_accept(ep->worker->weft, request->weft, &request->client,
                                       sizeof request->client, &peer);
    if (accepted == WEFT_ERR_INVALID) {
        warn_user("%s", weft_last_error());
        weft_reject(request->weft, NULL, 0);
    }
    forget(request);
    if (accepted != WEFT_OK)
        return status_for(accepted);
    ucs_status_t status = ep_attach(ep, peer);
    if (status != UCS_OK)
        weft_peer_close(peer);
    weft_peer_release(peer);
    return status;
}

static void on_request(void *user, weft_request *weft, const weft_request_info *info) {
    ucp_listener_h listener = user;
    bool ours = info->length == sizeof(struct private_data);
    ucp_conn_request_h request = ours ? malloc(sizeof *request) : NULL;
    if (!request) {
        weft_reject(weft, NULL, 0);
        return;
    }
    *request =
        (struct ucp_conn_request){.weft = weft, .client = address_for(info->host, info->port)};
    memcpy(&request->private_data, info->data, sizeof request->private_data);
    pthread_mutex_lock(&requests_lock);
    LIST_INSERT_HEAD(&listener->worker->conn_requests, request, link);
    pthread_mutex_unlock(&requests_lock);
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST,
                              .conn_request = request};
    ucp_ep_h ep;
    if (listener->on_request.cb)
        listener->on_request.cb(request, listener->on_request.arg);
    else if (ucp_ep_create(listener->worker, &params, &ep) == UCS_OK)
        listener->on_accept.cb(ep, listener->on_accept.arg);
}

ucs_status_t ucp_conn_request_query(ucp_conn_request_h conn_request,
                                    ucp_conn_request_attr_t *attr) {
    if (attr->field_mask & UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR)
        attr->client_address = conn_request->client;
    if (attr->field_mask & UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID)
        attr->client_id = conn_request->private_data.client_id;
    return UCS_OK;
}

ucs_status_t ucp_listener_reject(ucp_listener_h listener, ucp_conn_request_h conn_request) {
    (void)listener;
    reject(conn_request);
    return UCS_OK;
}

/* ---- Listeners ---- */

static ucs_status_t start_listening(ucp_listener_h listener, const ucs_sock_addr_t *address) {
    char host[NI_MAXHOST];
    if (!read_address(address, &listener->address, host))
        return UCS_ERR_INVALID_PARAM;
    weft_listen_args args = {.size = sizeof args,
                             .flags = WEFT_KEYLESS | WEFT_KEY_IF_SET,
                             .host = host,
                             .port = ntohs(*port_of(&listener->address)),
                             .handler = on_request,
                             .user = listener};
    weft_status status = weft_listen(listener->worker->weft, &args, &listener->weft);
    if (status != WEFT_OK) {
        status_explained(status);
        return status == WEFT_ERR_SYSTEM ? UCS_ERR_BUSY : status_for(status);
    }
    *port_of(&listener->address) = htons((uint16_t)weft_listener_port(listener->weft));
    LIST_INSERT_HEAD(&listener->worker->listeners, listener, link);
    return UCS_OK;
}

ucs_status_t ucp_listener_create(ucp_worker_h worker, const ucp_listener_params_t *params,
                                 ucp_listener_h *listener_p) {
    struct ucp_listener wanted = {.worker = worker};
    wanted.on_request =
        FIELD(params, UCP_LISTENER_PARAM_FIELD_CONN_HANDLER, conn_handler, wanted.on_request);
    wanted.on_accept =
        FIELD(params, UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER, accept_handler, wanted.on_accept);
    if (!(params->field_mask & UCP_LISTENER_PARAM_FIELD_SOCK_ADDR) ||
        !wanted.on_request.cb == !wanted.on_accept.cb)
        return UCS_ERR_INVALID_PARAM;
    ucp_listener_h listener = malloc(sizeof *listener);
    if (!listener)
        return UCS_ERR_NO_MEMORY;
    *listener = wanted;
    worker_lock(worker);
    ucs_status_t status = start_listening(listener, &params->sockaddr);
    worker_unlock(worker);
    if (status == UCS_OK)
        *listener_p = listener;
    else
        free(listener);
    return status;
}

void ucp_listener_destroy(ucp_listener_h listener) {
    worker_lock(listener->worker);
    weft_listener_close(listener->weft);
    LIST_REMOVE(listener, link);
    worker_unlock(listener->worker);
    free(listener);
}

ucs_status_t ucp_listener_query(ucp_listener_h listener, ucp_listener_attr_t *attr) {
    if (attr->field_mask & UCP_LISTENER_ATTR_FIELD_SOCKADDR)
        attr->sockaddr = listener->address;
    return UCS_OK;
}

void sockets_close(ucp_worker_h worker) {
    for (ucp_conn_request_h next, request = LIST_FIRST(&worker->conn_requests); request;
         request = next) {
        next = LIST_NEXT(request, link);
        reject(request);
    }
    for (ucp_listener_h next, listener = LIST_FIRST(&worker->listeners); listener;
         listener = next) {
        next = LIST_NEXT(listener, link);
        ucp_listener_destroy(listener);
    }
}

/* Names and connections. A passive endpoint is a listener that is open to all, as libfabric's are,
 * unless WEFT_KEY is set. A connected endpoint is a worker with one peer. A connectionless endpoint
 * that has a port listens too, but only for those who know the job's key. */
#include <arpa/inet.h>

#include "endpoint.h"

/* A client that waits for an answer: the handle of an FI_CONNREQ event. Its passive endpoint owns
 * it until an endpoint is made from it. */
struct conn_request {
    struct fid fid;
    struct chain link;
    struct endpoint *passive;
    weft_request *request;
};

static void conn_request_reject(struct conn_request *conn_request, const void *data, size_t size) {
    weft_reject(conn_request->request, data, size);
    chain_remove(&conn_request->link);
    free(conn_request);
}

static int conn_request_close(struct fid *fid) {
    struct conn_request *conn_request = (struct conn_request *)fid;
    if (!conn_request->passive)
        return refuse(FI_EBUSY, "the request belongs to the endpoint that was made from it");
    struct guard *guard = conn_request->passive->guard;
    guard_enter(guard);
    conn_request_reject(conn_request, NULL, 0);
    guard_leave(guard);
    return 0;
}

static uint32_t format_of(const struct endpoint *ep) {
    return ep->connection_oriented ? FI_SOCKADDR : ep->domain->format;
}

static bool set_name(void **bytes, size_t *size, const union name *name) {
    free(*bytes);
    *size = name_size(FI_SOCKADDR, name);
    return (*bytes = malloc(*size)) && memcpy(*bytes, name, *size);
}

static struct fi_info *describe_client(const struct endpoint *ep, const weft_request_info *client) {
    /* A listener on the wildcard hears both families. The name is of the listener's own. */
    union name name = {.any.sa_family = ep->local.any.sa_family};
    name.in.sin_port = htons(client->port);
    if (name.any.sa_family == AF_INET) {
        (void)inet_pton(AF_INET, client->host, &name.in.sin_addr);
    } else if (inet_pton(AF_INET6, client->host, &name.in6.sin6_addr) != 1) {
        name.in6.sin6_addr.s6_addr16[5] = UINT16_MAX;
        (void)inet_pton(AF_INET, client->host, &name.in6.sin6_addr.s6_addr32[3]);
    }
    struct fi_info *info = fi_dupinfo(ep->info);
    if (info && set_name(&info->src_addr, &info->src_addrlen, &ep->local) &&
        set_name(&info->dest_addr, &info->dest_addrlen, &name))
        return info;
    fi_freeinfo(info);
    return NULL;
}

static void on_client(void *user, weft_request *request, const weft_request_info *client) {
    static struct fi_ops fid_ops = FID_OPS(conn_request_close, no_bind, no_control);
    struct endpoint *ep = user;
    struct conn_request *conn_request = ep->closing ? NULL : malloc(sizeof *conn_request);
    struct fi_info *info = conn_request ? describe_client(ep, client) : NULL;
    if (!info) {
        free(conn_request);
        weft_reject(request, NULL, 0);
        return;
    }
    *conn_request =
        (struct conn_request){{FI_CLASS_CONNREQ, NULL, &fid_ops}, .passive = ep, request};
    chain_append(&ep->conn_requests, &conn_request->link);
    info->handle = &conn_request->fid;
    if (!eq_add_connection(ep->eq, FI_CONNREQ, &ep->handle.fid.fid, info, client->data,
                           client->length))
        conn_request_reject(conn_request, NULL, 0);
}

static void on_peer(void *user, weft_request *request, const weft_request_info *client) {
    weft_peer *peer;
    if (weft_accept(((struct endpoint *)user)->worker, request, NULL, 0, &peer) == WEFT_OK)
        weft_peer_release(peer);
}

int connection_listen(struct endpoint *ep) {
    char host[INET6_ADDRSTRLEN];
    weft_listen_args args = {.size = sizeof args,
                             .flags = ep->connection_oriented ? WEFT_KEYLESS | WEFT_KEY_IF_SET : 0,
                             .host = name_host(&ep->local, host),
                             .port = name_port(&ep->local),
                             .handler = ep->connection_oriented ? on_client : on_peer,
                             .user = ep};
    weft_status status = weft_listen(ep->worker, &args, &ep->listener);
    if (status != WEFT_OK)
        return refuse(status == WEFT_ERR_NO_MEMORY ? FI_ENOMEM : FI_EADDRNOTAVAIL, "%s",
                      weft_last_error());
    ep->local.in.sin_port = htons((uint16_t)weft_listener_port(ep->listener));
    name_make_reachable(&ep->local, weft_worker_context(ep->worker));
    return 0;
}

int connection_adopt(struct endpoint *ep, struct fid *handle) {
    if (handle->fclass == FI_CLASS_PEP) {
        ep->local = endpoint_of(handle)->local;
        return 0;
    }
    if (handle->fclass != FI_CLASS_CONNREQ || !ep->connection_oriented)
        return refuse(FI_EINVAL, "the fi_info's handle is not that of an FI_CONNREQ event");
    struct conn_request *conn_request = (struct conn_request *)handle;
    struct endpoint *passive = conn_request->passive;
    if (!passive || weft_worker_context(passive->worker) != ep->domain->context)
        return refuse(FI_EINVAL,
                      "the request has an endpoint already, or the domain is not one for "
                      "FI_EP_MSG on the passive endpoint's fabric");
    guard_enter(passive->guard);
    chain_remove(&conn_request->link);
    guard_leave(passive->guard);
    chain_init(&conn_request->link);
    conn_request->passive = NULL;
    ep->conn_request = conn_request;
    return 0;
}

/* ---- One connection. Its connector's op first connects, and then watches. ---- */

static void on_disconnected(weft_op *op) {
    struct endpoint *ep = ((struct connector *)op)->ep;
    if (ep->closing)
        return;
    /* What was posted before there was a peer waits for any source, and would outlast it. */
    requests_cancel_receives(ep);
    eq_add_connection(ep->eq, FI_SHUTDOWN, &ep->handle.fid.fid, NULL, NULL, 0);
}

static void on_connected(weft_op *op) {
    struct connector *connector = (struct connector *)op;
    struct endpoint *ep = connector->ep;
    struct fid *fid = &ep->handle.fid.fid;
    ep->peer = connector->peer;
    if (ep->closing)
        return;
    if (op->status != WEFT_OK) {
        bool rejected = op->status == WEFT_ERR_REJECTED;
        bool absent = op->status == WEFT_ERR_UNREACHABLE || op->status == WEFT_ERR_PEER_CLOSED ||
                      op->status == WEFT_ERR_PEER_LOST;
        const char *error_string = weft_op_error(op);
        eq_add_error(ep->eq, (struct fi_eq_entry){fid, fid->context, 0},
                     absent ? FI_ECONNREFUSED : error_of(op->status), op->status,
                     rejected ? (const void *)connector->reply.data : error_string,
                     rejected ? connector->reply.length : strlen(error_string) + 1);
        return;
    }
    eq_add_connection(ep->eq, FI_CONNECTED, fid, NULL, connector->reply.data,
                      connector->reply.length);
    op->callback = on_disconnected;
    if (weft_peer_watch(ep->peer, op) != WEFT_PENDING)
        on_disconnected(op);
}

static int check_private(const void *data, size_t size) {
    return size > WEFT_MAX_PRIVATE || (size && !data)
               ? refuse(FI_EINVAL, "private data has at most %d bytes, and is not NULL",
                        WEFT_MAX_PRIVATE)
               : 0;
}

/* Enables the endpoint, and gives it its connector. */
static int begin(struct endpoint *ep, const void *data, size_t size) {
    if (check_private(data, size))
        return -FI_EINVAL;
    if (!ep->connection_oriented || !ep->domain || ep->connector)
        return refuse(FI_EOPBADSTATE, "only an active FI_EP_MSG endpoint connects, and only once");

    int error = endpoint_enable(ep);
    if (error)
        return error;
    if (!(ep->connector = calloc(1, sizeof *ep->connector)))
        return -FI_ENOMEM;
    ep->connector->op.callback = on_connected;
    ep->connector->ep = ep;
    return 0;
}

static int connection_connect(struct fid_ep *fid, const void *address, const void *data,
                              size_t size) {
    struct endpoint *ep = endpoint_of(fid);
    union name name = ep->remote;
    char host[INET6_ADDRSTRLEN];
    if ((address && !name_read(&name, FI_SOCKADDR, address, sizeof name)) || !name_is_socket(&name))
        return refuse(FI_EINVAL, "fi_connect() needs a socket address");
    int error = begin(ep, data, size);
    if (error)
        return error;
    ep->remote = name;
    name_make_reachable(&name, ep->domain->context);
    weft_connect_args args = {sizeof args, WEFT_KEYLESS, name_host(&name, host), name_port(&name),
                              data,        size,         &ep->connector->reply};
    guard_enter(ep->guard);
    if (weft_connect_with(ep->worker, &args, &ep->connector->peer, &ep->connector->op) !=
        WEFT_PENDING)
        on_connected(&ep->connector->op);
    guard_leave(ep->guard);
    return 0;
}

static int connection_accept(struct fid_ep *fid, const void *data, size_t size) {
    struct endpoint *ep = endpoint_of(fid);
    if (!ep->conn_request)
        return refuse(FI_EOPBADSTATE, "the endpoint was not made from an FI_CONNREQ event, or has "
                                      "answered it");
    int error = begin(ep, data, size);
    if (error)
        return error;
    guard_enter(ep->guard);
    weft_status status =
        weft_accept(ep->worker, ep->conn_request->request, data, size, &ep->connector->peer);
    free(ep->conn_request);
    ep->conn_request = NULL;
    if (status == WEFT_OK)
        on_connected(&ep->connector->op);
    guard_leave(ep->guard);
    return status == WEFT_OK ? 0 : refuse(FI_ECONNABORTED, "%s", weft_last_error());
}

static int connection_reject(struct fid_pep *fid, struct fid *handle, const void *data,
                             size_t size) {
    struct endpoint *ep = endpoint_of(fid);
    if (check_private(data, size))
        return -FI_EINVAL;
    guard_enter(ep->guard);
    struct chain *link = ep->conn_requests.next;
    while (link != &ep->conn_requests && &OWNER(link, struct conn_request, link)->fid != handle)
        link = link->next;
    bool found = link != &ep->conn_requests;
    if (found)
        conn_request_reject((struct conn_request *)handle, data, size);
    guard_leave(ep->guard);
    return found ? 0
                 : refuse(FI_EINVAL, "the request is not waiting at this passive endpoint; if "
                                     "it has an endpoint, close that to reject it");
}

static int connection_start_listening(struct fid_pep *fid) {
    return endpoint_enable(endpoint_of(fid));
}

static int connection_shut_down(struct fid_ep *fid, uint64_t flags) {
    struct endpoint *ep = endpoint_of(fid);
    guard_enter(ep->guard);
    bool begun = ep->connector;
    if (ep->peer) {
        endpoint_linger(ep);
        weft_peer_close(ep->peer);
    } else if (begun) {
        weft_cancel(&ep->connector->op);
    }
    while (begun && endpoint_progress(ep) && !chain_empty(&ep->receives))
        continue;
    guard_leave(ep->guard);
    return begun ? 0 : refuse(FI_ENOTCONN, "the endpoint is not connected");
}

void connection_close(struct endpoint *ep) {
    for (struct chain *link = ep->conn_requests.next, *next; link != &ep->conn_requests;
         link = next) {
        next = link->next;
        conn_request_reject(OWNER(link, struct conn_request, link), NULL, 0);
    }
    if (ep->conn_request)
        conn_request_reject(ep->conn_request, NULL, 0);
    weft_listener_close(ep->listener);
    weft_peer_release(ep->peer);
    free(ep->connector);
}

/* ---- Names ---- */

static int connection_set_name(struct fid *fid, void *address, size_t size) {
    struct endpoint *ep = endpoint_of(fid);
    union name name;
    if (ep->worker)
        return refuse(FI_EOPBADSTATE, "the endpoint has its name already");
    if (!name_read(&name, format_of(ep), address, size) || !name_is_socket(&name))
        return refuse(FI_EINVAL, "only a socket address can be chosen as an endpoint's name");
    ep->local = name;
    return 0;
}

static int connection_get_name(struct fid *fid, void *address, size_t *size) {
    struct endpoint *ep = endpoint_of(fid);
    if (fid->fclass == FI_CLASS_SRX_CTX)
        return refuse(FI_EINVAL, "a shared context has no name");
    int error = endpoint_start(ep);
    if (error)
        return error;
    union name name = ep->local;
    weft_status status = format_of(ep) ? WEFT_OK : weft_worker_address(ep->worker, &name.worker);
    return status == WEFT_OK ? name_write(&name, format_of(ep), address, size)
                             : refuse_as_weft(status);
}

static int connection_get_peer(struct fid_ep *fid, void *address, size_t *size) {
    struct endpoint *ep = endpoint_of(fid);
    return ep->connector ? name_write(&ep->remote, FI_SOCKADDR, address, size)
                         : refuse(FI_ENOTCONN, "the endpoint is not connected");
}

struct fi_ops_cm connection_ops = {sizeof connection_ops, connection_set_name,
                                   connection_get_name,   connection_get_peer,
                                   connection_connect,    connection_start_listening,
                                   connection_accept,     connection_reject,
                                   connection_shut_down,  group_join};

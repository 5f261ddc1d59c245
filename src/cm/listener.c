/* What a listener's owner calls. A client whose CONN_REQ is in waits in the backlog, as a numbered
 * request. Once it is accepted its socket becomes the connection, unless the two workers have one
 * already or can share memory: those only swap addresses here. */
#include "cm/listener.h"

#include <errno.h>
#include <sodium.h>
#include <stdlib.h>

#include "base/error.h"
#include "cm/accept.h"

static struct conn_message make_conn_rep(enum answer answer, const void *data, size_t size) {
    struct conn_message conn_rep = {.answer = answer, .private = {.length = size}};
    if (size)
        memcpy(conn_rep.private.data, data, size);
    return conn_rep;
}

static bool could_share_memory(const struct cm_worker *cm_worker,
                               const struct conn_message *conn_req) {
    const struct machine *machine = &cm_worker->cm->machine;
    return conn_req->boot == machine->boot &&
           address_unpack(&conn_req->address).host == machine->host &&
           address_transports(&conn_req->address) & address_transports(&cm_worker->address) &
               TRANSPORT_SHM;
}

static weft_status accept_request(struct cm_worker *cm_worker, struct acceptor *acceptor,
                                  struct conn_message *conn_rep) {
    const struct conn_message *conn_req = &acceptor->conn_req;
    uint64_t identity = address_identity(&conn_req->address);
    bool keyed = acceptor->kind == CONN_KEYED;
    /* Of two workers that connect to each other's listeners, only one may make its socket the
     * connection. */
    bool crossed = keyed && connector_committed_to_listener(cm_worker, &conn_req->address) &&
                   (conn_req->has_connection || cm_worker->identity > identity);
    if (keyed) {
        cm_worker_identify(cm_worker, conn_rep);
        conn_rep->has_connection =
            cm_worker_knows(cm_worker, identity) || (crossed && conn_req->has_connection);
    }
    bool has_better_path = crossed || identity == cm_worker->identity ||
                           could_share_memory(cm_worker, conn_req) ||
                           cm_worker_connected_at(cm_worker, identity) != NEVER ||
                           connector_committed(cm_worker, identity);
    if (keyed && has_better_path) {
        conn_rep->answer = ANSWER_BY_ADDRESS;
        acceptor_reply(acceptor, conn_rep);
        return WEFT_OK;
    }
    uint64_t usable =
        keyed ? address_transports(&conn_req->address) & address_transports(&cm_worker->address)
              : cm_worker->cm->settings->transports;
    if (!(usable & TRANSPORT_TCP) && acceptor->kind != CONN_BOOTSTRAP) {
        acceptor_reply(acceptor, &(struct conn_message){.answer = ANSWER_NO_TCP});
        return error_set(WEFT_ERR_UNREACHABLE, "only TCP can reach this client; add tcp to "
                                               "WEFT_TRANSPORTS on both sides");
    }
    return acceptor_admit(acceptor, cm_worker, conn_rep) ? WEFT_OK
                                                         : error_no_memory("a connection");
}

weft_status cm_accept(struct cm_worker *cm_worker, uint64_t request, const void *data, size_t size,
                      weft_address *address) {
    struct cm *cm = cm_worker->cm;
    struct conn_message conn_rep = make_conn_rep(ANSWER_YES, data, size);
    weft_status status;
    loop_lock(&cm->loop);
    struct acceptor *acceptor = map_get(&cm->requests, request);
    if (acceptor) {
        *address = acceptor->conn_req.address;
        status = accept_request(cm_worker, acceptor, &conn_rep);
    } else {
        status = error_set(WEFT_ERR_PEER_CLOSED,
                           "the client has given up waiting, or the listener has been closed");
    }
    loop_unlock(&cm->loop);
    return status;
}

void cm_reject(struct cm *cm, uint64_t request, const void *data, size_t size) {
    struct conn_message conn_rep = make_conn_rep(ANSWER_REJECTED, data, size);
    loop_lock(&cm->loop);
    struct acceptor *acceptor = map_get(&cm->requests, request);
    if (acceptor)
        acceptor_reply(acceptor, &conn_rep);
    loop_unlock(&cm->loop);
}

weft_status cm_listener_open(struct cm_worker *cm_worker, const struct credentials *credentials,
                             const union ip *ips, size_t ip_count, uint16_t port, void *owner,
                             struct cm_listener **opened) {
    struct cm *cm = cm_worker->cm;
    /* A firewall lets the range in. A single WEFT_PORT is taken by the context itself. */
    struct port_range ports = cm->settings->port;
    if (port || ports.first == ports.last)
        ports = (struct port_range){port, port};
    struct cm_listener *listener = malloc(sizeof *listener);
    if (!listener)
        return error_no_memory("a listener");
    *listener = (struct cm_listener){.cm_worker = cm_worker,
                                     .credentials = *credentials,
                                     .owner = owner,
                                     .backlog = {.limit = cm->authenticated.limit / 2 + 1}};
    if (credentials->bootstrap)
        listener->backlog.limit = SIZE_MAX;
    list_init(&listener->backlog.acceptors);
    loop_lock(&cm->loop);
    weft_status status =
        listen_socket_open_tcp(&listener->listen_socket, cm, ip_count ? ips : NULL, ports);
    for (size_t i = 1; status != WEFT_OK && errno != EADDRINUSE && i < ip_count; i++)
        status = listen_socket_open_tcp(&listener->listen_socket, cm, &ips[i], ports);
    int error = errno;
    listener->listen_socket.listener = listener;
    loop_unlock(&cm->loop);
    if (status == WEFT_OK)
        *opened = listener;
    else
        cm_listener_close(listener);
    errno = error;
    return status;
}

uint16_t cm_listener_port(const struct cm_listener *listener) {
    return ip_port(&listener->listen_socket.ip);
}

static void reply_to_all(struct cm_listener *listener, struct accept_queue *queue,
                         const struct conn_message *conn_rep) {
    LIST_EACH (node, &queue->acceptors) {
        struct acceptor *acceptor = CONTAINER_OF(node, struct acceptor, node);
        if (acceptor->listen_socket == &listener->listen_socket)
            acceptor_reply(acceptor, conn_rep);
    }
}

void cm_listener_stop(struct cm_listener *listener, const weft_reply *rejection) {
    struct cm *cm = listener->cm_worker->cm;
    loop_lock(&cm->loop);
    /* A child between fork and exec shares the socket, so close() alone could leave it listening.
     */
    (void)shutdown(listener->listen_socket.socket, SHUT_RDWR);
    if (rejection) {
        struct conn_message conn_rep = {.answer = ANSWER_REJECTED, .private = *rejection};
        reply_to_all(listener, &listener->backlog, &conn_rep);
        reply_to_all(listener, &cm->authenticated, &conn_rep);
    }
    listen_socket_close(&listener->listen_socket);
    loop_unlock(&cm->loop);
}

void cm_listener_close(struct cm_listener *listener) {
    struct loop *loop = &listener->cm_worker->cm->loop;
    loop_lock(loop);
    reply_to_all(listener, &listener->backlog, &(struct conn_message){.answer = ANSWER_CLOSED});
    listen_socket_close(&listener->listen_socket);
    loop_unlock(loop);
    sodium_memzero(listener, sizeof *listener);
    free(listener);
}

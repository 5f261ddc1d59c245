/* Listening sockets. A listening socket accepts one connection in each turn of the loop, and keeps
 * answering when the process has run out of descriptors. */
#include "cm/accept.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include "base/error.h"
#include "base/fd.h"
#include "cm/congestion.h"

#define PAUSE (20 * MILLISECOND)

enum { REFUSALS_AT_ONCE = 64 };

static void on_acceptable(struct watch *watch);

void listen_socket_keep_spare(struct cm *cm) {
    if (cm->spare_fd >= 0)
        return;
    fd_begin();
    cm->spare_fd = fd_end(eventfd(0, EFD_CLOEXEC));
}

static int accept_one(const struct listen_socket *listen_socket, union ip *from) {
    struct sockaddr_storage address = {0};
    socklen_t size = sizeof address;
    fd_begin();
    int socket = fd_end(accept4(listen_socket->socket, (struct sockaddr *)&address, &size,
                                SOCK_CLOEXEC | SOCK_NONBLOCK));
    *from = ip_from_socket((struct sockaddr *)&address);
    return socket;
}

static void refuse_waiting(struct listen_socket *listen_socket) {
    fd_close(&listen_socket->cm->spare_fd);
    for (int i = 0; i < REFUSALS_AT_ONCE; i++) {
        union ip from;
        int socket = accept_one(listen_socket, &from);
        if (socket < 0)
            break;
        handshake_send_refusal(socket, ANSWER_NO_FDS);
        fd_close(&socket);
    }
    listen_socket_keep_spare(listen_socket->cm);
}

static void resume(struct timer *timer) {
    struct listen_socket *listen_socket = CONTAINER_OF(timer, struct listen_socket, pause);
    listen_socket_keep_spare(listen_socket->cm);
    if (!loop_watch(&listen_socket->cm->loop, &listen_socket->watch, listen_socket->socket, EPOLLIN,
                    on_acceptable))
        loop_after(&listen_socket->cm->loop, &listen_socket->pause, PAUSE, resume);
}

void listen_socket_resume(struct listen_socket *listen_socket) {
    if (timer_running(&listen_socket->pause))
        loop_after(&listen_socket->cm->loop, &listen_socket->pause, 0, resume);
}

/* The socket stays readable, and watching it would spin. */
static void pause_accepting(struct listen_socket *listen_socket) {
    loop_unwatch(&listen_socket->cm->loop, &listen_socket->watch);
    loop_after(&listen_socket->cm->loop, &listen_socket->pause, PAUSE, resume);
}

static void on_acceptable(struct watch *watch) {
    struct listen_socket *listen_socket = CONTAINER_OF(watch, struct listen_socket, watch);
    struct cm *cm = listen_socket->cm;
    if (!acceptors_make_room(listen_socket)) {
        pause_accepting(listen_socket);
        return;
    }
    union ip from;
    int socket = accept_one(listen_socket, &from);
    int error = errno;
    if (socket >= 0) {
        acceptor_begin(listen_socket, socket, &from);
        return;
    }
    if (error == EAGAIN || error == EINTR || error == ECONNABORTED)
        return;
    if (cm_short_of(cm, error)) {
        if (acceptor_evict_unauthenticated(cm))
            return;
        acceptors_report_shortage(listen_socket, error);
        refuse_waiting(listen_socket);
    }
    pause_accepting(listen_socket);
}

static bool listen_at(struct listen_socket *listen_socket, const struct sockaddr *address,
                      socklen_t size) {
    const int yes = 1;
    const int no = 0;
    fd_begin();
    listen_socket->socket =
        fd_end(socket(address->sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    if (listen_socket->socket < 0)
        return false;
    congestion_defer(listen_socket->socket);
    if (address->sa_family == AF_INET6)
        (void)setsockopt(listen_socket->socket, IPPROTO_IPV6, IPV6_V6ONLY, &no, sizeof no);
    /* A fixed port must be free again while the last run's connections are in TIME_WAIT. */
    if (!listen_socket->local && ip_port(&listen_socket->ip))
        (void)setsockopt(listen_socket->socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
    bool bound = bind(listen_socket->socket, address, size) == 0;
    /* For that they need the option too, even if their port was the kernel's choice. */
    if (bound && !listen_socket->local)
        (void)setsockopt(listen_socket->socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
    if (bound && listen(listen_socket->socket, INT32_MAX) == 0 &&
        (listen_socket->local ||
         getsockname(listen_socket->socket, &listen_socket->ip.any, &size) == 0) &&
        loop_watch(&listen_socket->cm->loop, &listen_socket->watch, listen_socket->socket, EPOLLIN,
                   on_acceptable))
        return true;
    fd_close(&listen_socket->socket);
    return false;
}

weft_status listen_socket_open_local(struct listen_socket *listen_socket, struct cm *cm) {
    struct sockaddr_un name;
    socklen_t size = secret_to_socket_name(cm->self.secret, &name);
    *listen_socket = (struct listen_socket){.cm = cm, .local = true};
    return listen_at(listen_socket, (struct sockaddr *)&name, size)
               ? WEFT_OK
               : error_errno("cannot listen on a Unix socket");
}

static bool listen_in_range(struct listen_socket *listen_socket, const union ip *ip,
                            struct port_range ports) {
    for (unsigned port = ports.first; port <= ports.last; port++) {
        listen_socket->ip = *ip;
        listen_socket->ip.v4.sin_port = htons((uint16_t)port);
        if (listen_at(listen_socket, &listen_socket->ip.any, ip_socket_size(ip)))
            return true;
        if (errno != EADDRINUSE)
            break;
    }
    return false;
}

weft_status listen_socket_open_tcp(struct listen_socket *listen_socket, struct cm *cm,
                                   const union ip *ip, struct port_range ports) {
    union ip any_v6 = ip_from_bytes(AF_INET6, &in6addr_any, 0);
    union ip any_v4 = ip_from_bytes(AF_INET, &in6addr_any, 0);
    *listen_socket = (struct listen_socket){.cm = cm, .socket = -1, .everywhere = !ip};
    if (listen_in_range(listen_socket, ip ? ip : &any_v6, ports) ||
        (!ip && errno != EADDRINUSE && listen_in_range(listen_socket, &any_v4, ports)))
        return WEFT_OK;
    if (ports.first != ports.last)
        return error_errno("cannot listen on any TCP port from %u to %u", ports.first, ports.last);
    return ports.first ? error_errno("cannot listen on TCP port %u", ports.first)
                       : error_errno("cannot listen on a TCP port");
}

void listen_socket_close(struct listen_socket *listen_socket) {
    if (listen_socket->socket < 0)
        return;
    acceptors_drop(listen_socket);
    loop_unwatch(&listen_socket->cm->loop, &listen_socket->watch);
    loop_cancel(&listen_socket->cm->loop, &listen_socket->pause);
    fd_close(&listen_socket->socket);
}

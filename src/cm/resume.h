/* What the CM does so that a TCP link can outlive its socket. It makes further authenticated
 * sockets for the same connection, and says whether the peer's process has ended. The transport
 * decides when a socket has failed, and moves the stream to a new one.
 *
 * A reset does not show that a process has ended: a firewall sends the same. A socket on which
 * nothing is ever written always closes in order, though, so the first connections of a process
 * each get one, their *liveness socket*. */
#pragma once

#include "cm/cm.h"

/* Since the last cm_take_news(). */
struct resume_news {
    /* New sockets, or -1: one that the peer has dialled, and one that we have. The caller closes
     * them. No byte beyond the handshake has been read from them. */
    int sockets[2];
    bool on_first_path[2]; /* it leads to the IP address that the connection first led to */
    bool peer_hung_up;     /* its liveness socket has closed in order; this one stays set */
    bool refused;          /* our dial has ended: it is refused, and no path accepts it */
    bool disowned;         /* our dial has ended: the peer knows the connection no more */
};

/* Dials the peer anew until that works, is refused or is stopped: by any path, or by the first
 * only. Does nothing if that dial is under way. The end raises the connection's `has_news`, and
 * asks for async progress. */
void cm_redial(struct connection *connection, bool first_path_only);
void cm_stop_redial(struct connection *connection);
/* Whether the peer's kernel has accepted our dial, so that its process may only be stopped. */
bool cm_redial_is_accepted(struct connection *connection);
/* Whether any connection of the worker has got news since the last call. */
bool cm_worker_take_has_news(struct cm_worker *cm_worker);
struct resume_news cm_take_news(struct connection *connection);
/* Has the connection's sockets close by a reset, so that the peer does not take us for dead. */
void cm_abort(struct connection *connection);
/* The same for one socket. The second also closes it. */
void socket_reset_on_close(int socket);
void socket_abort(int *socket);

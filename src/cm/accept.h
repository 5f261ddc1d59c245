/* The passive side of a handshake, from accept() to the CONN_REP. Under the loop's lock. */
#pragma once

#include "cm/listener.h"
#include "cm/state.h"

/* One passive handshake. */
struct acceptor {
    struct listen_socket *listen_socket;
    struct accept_queue *accept_queue;
    struct list node;
    struct watch watch;
    struct timer timer;
    uint64_t since;
    union ip from;
    enum conn_kind kind;     /* 0 until the AUTH_REQ is in */
    uint64_t target;         /* the identity that it asked for */
    uint64_t request;        /* its number, while a listener's owner decides */
    struct connection *main; /* of a rail that is being admitted */
    struct event *withdrawn; /* of a bootstrap request, until it is posted */
    struct handshake handshake;
    struct conn_message conn_req;
};

struct cm_listener {
    struct listen_socket listen_socket;
    struct cm_worker *cm_worker;
    struct credentials credentials;
    void *owner;
    struct accept_queue backlog; /* acceptors whose CONN_REQ is in */
    bool reported_refusal, reported_exhaustion;
};

void accept_queues_init(struct cm *cm);
/* Takes the socket over. */
void acceptor_begin(struct listen_socket *listen_socket, int socket, const union ip *from);
/* Frees the descriptor of the oldest unauthenticated handshake, if that has had time to send its
 * AUTH_REQ. False if there is none. */
bool acceptor_evict_unauthenticated(struct cm *cm);
/* Whether the socket may accept another client. A bootstrap listener takes only a few at a time,
 * and turns away one that is silent to make room. */
bool acceptors_make_room(struct listen_socket *listen_socket);
/* Ends the pause of a socket that had no room or no descriptor. */
void listen_socket_resume(struct listen_socket *listen_socket);
/* accept() has failed for this shortage, and no descriptor could be freed. */
void acceptors_report_shortage(struct listen_socket *listen_socket, int error);
/* Hangs up on those of this socket whose CONN_REQ is not with a listener. */
void acceptors_drop(struct listen_socket *listen_socket);

/* Each sends the CONN_REP and frees the acceptor. The second makes its socket a connection of the
 * worker, in place of any connect to the same peer, and is false without memory for that. */
void acceptor_reply(struct acceptor *acceptor, const struct conn_message *conn_rep);
bool acceptor_admit(struct acceptor *acceptor, struct cm_worker *cm_worker,
                    const struct conn_message *conn_rep);

/* A handshake that another side has begun, from accept() to the verdict. Under the loop's lock. */
#pragma once

#include "cm/state.h"

struct arrival {
    struct listen_socket *listen_socket;
    struct accept_queue *accept_queue;
    struct list node;
    struct watch watch;
    struct timer timer;
    uint64_t since;
    union ip from;
    enum way way;            /* 0 until the opening is in */
    uint64_t target;         /* the identity that it asked for */
    uint64_t request;        /* its number, while a gate's owner decides */
    struct connection *main; /* of a rail that is being admitted */
    struct handshake handshake;
    struct greeting hello;
};

/* Takes the socket over. */
void arrival_begin(struct listen_socket *listen_socket, int socket, const union ip *from);
/* Frees the descriptor of a stranger who has had time to speak. False if there is none. */
bool arrival_evict_stranger(struct cm *cm);
void arrivals_drop(struct listen_socket *listen_socket);
void accept_queues_init(struct cm *cm);
/* A full lobby turns its oldest away. */
void arrival_enter(struct arrival *arrival, struct accept_queue *accept_queue);
/* Refuses it unless its opening asks for encryption exactly if we do. */
bool arrival_agrees(struct arrival *arrival);

/* Each of these ends the arrival. A refusal is in the clear, so a dialler takes it only as the word
 * of this one address. */
void arrival_refuse(struct arrival *arrival, enum answer answer);
void arrival_answer(struct arrival *arrival, const struct greeting *verdict);
/* Makes it a connection of the endpoint, in place of any dial to the same worker. */
bool arrival_admit(struct arrival *arrival, struct cm_worker *cm_worker,
                   const struct greeting *verdict);

/* ---- listener.c, for arrivals at a gate's listening socket ---- */

void gate_on_opening(struct arrival *arrival);
void gate_on_hello(struct timer *timer);
void gate_forget_request(struct arrival *arrival);

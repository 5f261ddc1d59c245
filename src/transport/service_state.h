/* What the files of the service share. All of it is under the loop's lock, and so are all calls
 * here, but for what does not change after opening.
 *
 *     service.c   opening, closing, describing     endpoint.c  events and connections
 *     door.c      listening sockets                arrival.c   the acceptor's handshake
 *     race.c      finding the socket that works    dial.c      the dialler's handshake
 *     gate.c      a listener's handshake           visit.c     its client's handshake */
#pragma once

#include "base/list.h"
#include "base/map.h"
#include "transport/handshake.h"
#include "transport/inquiry.h"
#include "transport/loop.h"
#include "transport/machine.h"
#include "transport/nic_devices.h"
#include "transport/service.h"

enum { WHERE_MAX = sizeof((struct connection *)0)->where, WHY_MAX = 896, NOTE_MAX = 256 };

struct door {
    struct service *service;
    int socket; /* or -1 */
    bool local;
    bool of_gate;
    bool everywhere; /* bound to all addresses, so WEFT_INTERFACES is checked for each arrival */
    union ip ip;     /* what a TCP socket is bound to */
    struct watch watch;
    struct timer pause;
};

/* Handshakes that others have begun, oldest first. */
struct lobby {
    struct list arrivals;
    size_t count, limit;
};

struct service {
    struct loop loop;
    const struct settings *settings;
    struct machine machine;
    struct nic_devices devices;
    struct address_parts self; /* with no identity */
    uint8_t key[NOISE_KEY];
    struct door local_door, tcp_door;
    char shm_note[NOTE_MAX], tcp_note[NOTE_MAX]; /* why that transport is off */
    struct map endpoints;                        /* by identity */
    struct map offers;                           /* of int, by token */
    struct map requests; /* arrivals that wait for a gate's owner, by number */
    uint64_t last_request;
    struct inquiries inquiries;
    struct lobby strangers; /* have shown no key yet */
    struct lobby guests;    /* have, though it could be a replay */
    int spare_fd;           /* given up for a moment to tell a dialler that there are no more */
    bool warned_of_shortage;
    pthread_cond_t changed; /* a tick or a dial has ended */
};

struct endpoint {
    struct service *service;
    struct endpoint_args args;
    uint64_t identity;
    weft_address address;
    cpu_set_t cpus;
    bool stopped;
    struct list events;
    struct list connections; /* all that are not hung up */
    struct map connected;    /* those that are not forgotten, by identity */
    struct list dials;       /* of every kind */
    struct map dialling;     /* those for a connection, by identity */
    struct list visits;
    struct list stirred; /* connections that wait for the tick */
    _Atomic bool tick_wanted;
    bool ticking;
    struct timer tick;
};

/* ---- service.c ---- */

/* Whether the error number means that descriptors or memory have run out. Warns the first time. */
bool service_short_of(struct service *service, int error);
/* The descriptor on offer, or -1. */
int service_offered(const struct service *service, uint64_t token);

/* ---- endpoint.c ---- */

/* With `room` bytes at event_room(), or NULL. Made early, so that no outcome goes unreported. */
struct event *event_new(enum event_kind kind, size_t room);
void *event_room(struct event *event);
void endpoint_post(struct endpoint *endpoint, struct event *event);
/* Drops the event of this kind and id, if it is still queued. */
void endpoint_retract(struct endpoint *endpoint, enum event_kind kind, uint64_t id);
/* When the connection to that identity was made, or NEVER if there is none. */
uint64_t endpoint_connected_at(const struct endpoint *endpoint, uint64_t identity);
/* The connection to that identity that a rail may join by naming this session, or NULL. */
struct connection *endpoint_session(const struct endpoint *endpoint, uint64_t identity,
                                    uint64_t session);
/* Whether there is a connection or a dial to that identity. */
bool endpoint_knows(const struct endpoint *endpoint, uint64_t identity);
/* Runs the ticks that were asked for. */
void endpoints_poked(struct loop *loop);
/* Fills in what a trusted peer may know of this worker. */
void endpoint_introduce(const struct endpoint *endpoint, struct greeting *greeting);
/* Before this side's hello or verdict: settles whether the connection gets its initial credit. */
void endpoint_offer_credit(const struct endpoint *endpoint, struct handshake *handshake);
/* Replaces what an untrusted peer says of itself, so that it cannot pose as another. */
void greeting_make_anonymous(struct greeting *greeting);

struct admission {
    struct handshake *handshake; /* gives up its socket, and the peer's bell in fds[0] */
    int *pair_fd;                /* gives that up, if the handshake is local */
    const struct greeting *peer;
    const union ip *ip;
    bool dialled, trusted;
    struct event *prelude;
    struct connection *main; /* this and the next are a rail's */
    const char *interface;
};

/* Makes the connection and queues its event, after `prelude` if there is one. Returns its socket,
 * or -1 with errno. The handshake's own watch must be stopped. */
int endpoint_admit(struct endpoint *endpoint, const struct admission *admission);

/* ---- door.c ---- */

weft_status door_open_local(struct door *door, struct service *service);
/* On `ip`, or for NULL on all addresses of both families. */
weft_status door_open_tcp(struct door *door, struct service *service, const union ip *ip,
                          struct port_range ports);
/* It need not have opened. */
void door_close(struct door *door);
void door_keep_spare(struct service *service);

/* ---- dial.c ---- */

/* For a connection if `id` is NULL, and otherwise to fetch what is offered under `token`. */
weft_status dial_begin(struct endpoint *endpoint, const weft_address *address, uint64_t token,
                       const uint64_t *id);
/* Dials the rails of `main`, which goes to `ip` of this address. */
void dial_rails(struct endpoint *endpoint, struct connection *main, const weft_address *address,
                const union ip *ip, uint64_t session);
void dial_abandon_rails(struct endpoint *endpoint, const struct connection *main);
/* Whether a dial's hello is out to that identity, so that the other side may be counting on it. */
bool dial_committed(const struct endpoint *endpoint, uint64_t identity);
/* Ends the dial to that identity, if there is one, with no event. */
void dial_abandon(struct endpoint *endpoint, uint64_t identity);
/* Ends the dials of a closing endpoint, or only those not committed. True if none is left. */
bool dials_stop(struct endpoint *endpoint, bool all);

/* ---- visit.c ---- */

/* Whether a visit's hello is out to a listener of the context at this address. Its verdict may
 * be on the way, and bring a connection with any worker there. */
bool visit_committed(const struct endpoint *endpoint, const weft_address *address);
void visits_stop(struct endpoint *endpoint);

/* Connections by host and port, as the CM makes them. The handshake is that of addresses, but its
 * credential is the job's key or none, and the listener's owner decides on each CONN_REQ. Any
 * thread may call these functions.
 *
 * A bootstrap listener serves ranks that have yet to learn each other's addresses. Its clients
 * prove the key but stay anonymous, and its connections always have ciphers and no link. So
 * WEFT_TRANSPORTS and WEFT_ENCRYPT do not apply to it, and it has BOOTSTRAP_CLIENTS_MAX clients at
 * most, with those of its backlog. The others wait in the kernel's queue. */
#pragma once

#include <weft/listen.h>

#include "base/clock.h"
#include "cm/cm.h"
#include "cm/ip.h"
#include "cm/noise.h"

#define BOOTSTRAP_BACKOFF_MAX (50 * MILLISECOND)

enum { BOOTSTRAP_CLIENTS_MAX = 24 };

struct cm_listener;

struct credentials {
    bool has_key;
    bool keyless;           /* those without the key will do too */
    bool always_keyed;      /* anonymous clients prove the key too */
    bool bootstrap;         /* the key is for a bootstrap listener, and fits no other */
    uint8_t key[NOISE_KEY]; /* zeros without `has_key` and `always_keyed` */
};

/* What EVENT_CONN_REQ tells of a client, and EVENT_CONN_REP of a server. */
struct conn_info {
    void *owner; /* of the listener */
    union ip from;
    bool keyed;
    uint64_t deadline; /* of a bootstrap client, by our clock */
    /* Of a server that has accepted. Without the key it has a made-up identity and leads nowhere.
     */
    weft_address address;
    weft_reply private;
};

/* On the first of these addresses that works, or on all if there is none. Close it before its
 * worker. Each client gives an EVENT_CONN_REQ, whose id is the `request` below. WEFT_ERR_SYSTEM
 * comes with errno. */
weft_status cm_listener_open(struct cm_worker *cm_worker, const struct credentials *credentials,
                             const union ip *ips, size_t ip_count, uint16_t port, void *owner,
                             struct cm_listener **opened);
uint16_t cm_listener_port(const struct cm_listener *listener);
/* Frees the port and ends the handshakes in progress, but keeps the requests. With a `rejection`,
 * every client that has proved the key gets that instead. */
void cm_listener_stop(struct cm_listener *listener, const weft_reply *rejection);
/* Also drops the events of its requests. */
void cm_listener_close(struct cm_listener *listener);
/* Gives the client's address. A connection to it exists, or is on the way. */
weft_status cm_accept(struct cm_worker *cm_worker, uint64_t request, const void *data, size_t size,
                      weft_address *address);
void cm_reject(struct cm *cm, uint64_t request, const void *data, size_t size);

/* Ends in EVENT_CONN_REP with this `id`, which goes before the EVENT_CONNECTED that it leads to. */
weft_status cm_connect(struct cm_worker *cm_worker, const struct credentials *credentials,
                       const weft_connect_args *args, uint64_t id);
/* The same towards a bootstrap listener, with id 0. It tries all the addresses at once, and again
 * while nothing answers: WEFT_ERR_TIMEOUT at the deadline. Once its CONN_REQ is out it waits
 * without limit, and a hang-up is WEFT_ERR_PEER_LOST. */
weft_status cm_connect_bootstrap(struct cm_worker *cm_worker, const struct credentials *credentials,
                                 const union ip *ips, size_t ip_count, const void *data,
                                 size_t size, uint64_t deadline);
/* Ends a connect with no event. False if that is too late. */
bool cm_connect_cancel(struct cm_worker *cm_worker, uint64_t id);

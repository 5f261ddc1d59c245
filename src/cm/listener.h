/* Connections by host and port, as the CM makes them. The handshake is that of addresses, but its
 * credential is the job's key or none, and the listener's owner decides on each CONN_REQ. Any
 * thread may call these functions. */
#pragma once

#include <weft/listen.h>

#include "cm/cm.h"
#include "cm/ip.h"
#include "cm/noise.h"

struct cm_listener;

struct credentials {
    bool has_key;
    bool keyless;           /* those without the key will do too */
    bool always_keyed;      /* anonymous clients prove the key too */
    uint8_t key[NOISE_KEY]; /* zeros without `has_key` and `always_keyed` */
};

/* What EVENT_CONN_REQ tells of a client, and EVENT_CONN_REP of a server. */
struct conn_info {
    void *owner; /* of the listener */
    union ip from;
    bool keyed;
    /* Of a server that has accepted. Without the key it has a made-up identity and leads nowhere.
     */
    weft_address address;
    weft_reply private;
};

/* On the first of these addresses that works, or on all if there is none. Close it before its
 * worker. Each client gives an EVENT_CONN_REQ, whose id is the `request` below. */
weft_status cm_listener_open(struct cm_worker *cm_worker, const struct credentials *credentials,
                             const union ip *ips, size_t ip_count, uint16_t port, void *owner,
                             struct cm_listener **opened);
uint16_t cm_listener_port(const struct cm_listener *listener);
/* Also drops the events of its requests. */
void cm_listener_close(struct cm_listener *listener);
/* Gives the client's address. A connection to it exists, or is on the way. */
weft_status cm_accept(struct cm_worker *cm_worker, uint64_t request, const void *data, size_t size,
                      weft_address *address);
void cm_reject(struct cm *cm, uint64_t request, const void *data, size_t size);

/* Ends in EVENT_CONN_REP with this `id`, which goes before the EVENT_CONNECTED that it leads to. */
weft_status cm_connect(struct cm_worker *cm_worker, const struct credentials *credentials,
                       const weft_connect_args *args, uint64_t id);
/* Ends it with no event. False if that is too late. */
bool cm_connect_cancel(struct cm_worker *cm_worker, uint64_t id);

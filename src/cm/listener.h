/* Connections by host and port, as the CM makes them. A gate is a listener's socket, and a
 * visit is a client's way to one. The handshake is that of addresses, under the job's key, with the
 * gate's owner giving the verdict. Any thread may call these functions. */
#pragma once

#include <weft/listen.h>

#include "cm/cm.h"
#include "cm/ip.h"
#include "cm/noise.h"

struct gate;

struct credentials {
    bool has_key;
    bool keyless;           /* those without the key will do too */
    bool always_keyed;      /* anonymous clients prove the key too */
    uint8_t key[NOISE_KEY]; /* zeros without `has_key` and `always_keyed` */
};

/* Of EVENT_REQUEST and EVENT_ANSWER. */
struct introduction {
    void *owner; /* of the gate */
    union ip from;
    bool keyed;
    /* Of an accepted visit. Without the key it has a made-up identity and leads nowhere. */
    weft_address address;
    weft_reply private;
};

/* On the first of these addresses that works, or on all if there is none. Close it before its
 * endpoint. Each client gives an EVENT_REQUEST. */
weft_status gate_open(struct cm_worker *cm_worker, const struct credentials *credentials,
                      const union ip *ips, size_t ip_count, uint16_t port, void *owner,
                      struct gate **opened);
uint16_t gate_port(const struct gate *gate);
/* Also drops the events of its requests. */
void gate_close(struct gate *gate);
/* Gives the client's address. A connection to it exists, or is on the way. */
weft_status gate_accept(struct cm_worker *cm_worker, uint64_t request, const void *data,
                        size_t size, weft_address *address);
void gate_reject(struct cm *cm, uint64_t request, const void *data, size_t size);

/* Ends in EVENT_ANSWER with this `id`, which goes before the EVENT_CONNECTED that it leads to. */
weft_status visit_begin(struct cm_worker *cm_worker, const struct credentials *credentials,
                        const weft_connect_args *args, uint64_t id);
/* Ends it with no event. False if that is too late. */
bool visit_cancel(struct cm_worker *cm_worker, uint64_t id);

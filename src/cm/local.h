/* Connections between workers of one host. Each worker has one segment of shared memory and one
 * doorbell, whatever the number of its peers. A local connection is only a mapping of the peer's
 * segment: it has no socket. The segment starts with the CM's header, and the rest of it is the
 * local transport's. */
#pragma once

#include "cm/cm.h"

enum { LOCAL_OFFERS = 64 };

enum local_state {
    LOCAL_OPEN = 1,
    LOCAL_STOPPED, /* it takes no new connections */
    LOCAL_CLOSED   /* it touches no peer's segment again */
};

/* A descriptor of cm_offer(), which a peer may open through /proc. */
struct local_offer {
    _Atomic uint64_t tag; /* a keyed hash of its token, or 0 */
    _Atomic uint64_t inode;
    _Atomic int fd, access;
};

/* Only the CM of the segment's worker writes it. */
struct local_header {
    uint32_t version; /* the handshake's */
    _Atomic uint32_t state;
    struct exit_mark exit_mark;
    uint32_t pid_namespace;
    uid_t user;
    bool encrypts;
    weft_address address;
    cpu_set_t cpus;
    struct local_offer offers[LOCAL_OFFERS];
};

/* What a peer says, in its own segment, of our link to it. */
struct local_answer {
    _Atomic uint32_t closed;  /* not 0 once it has closed its end */
    _Atomic uint32_t refused; /* not 0 if it cannot map our segment; EVENT_GONE follows */
    /* Raised once it is done with the link; the other words may then be another link's.
     * EVENT_GONE follows. */
    _Atomic uint32_t generation;
};

/* Makes a worker's segment, which has `size` zero bytes, and its doorbell: a socket that
 * local_ring() makes readable. After an error there is nothing to close. */
weft_status local_open(struct local_endpoint *endpoint, uint64_t size);
/* After cm_worker_close(). */
void local_close(struct local_endpoint *endpoint);
/* Takes what made the doorbell readable. */
void local_clear_doorbell(const struct local_endpoint *endpoint);

/* Connects to a peer that has written to our segment. If `*connection` is left NULL, it comes by
 * EVENT_CONNECTED, with no segment if the peer's cannot be had; EVENT_UNREACHABLE then only reports
 * a lack of memory. */
weft_status local_attach(struct cm_worker *cm_worker, const weft_address *address,
                         struct connection **connection);
/* Wakes the peer. False if that is left to the async thread. Any thread may call it. */
bool local_ring(struct connection *connection);
/* Before the peer knows of the link. */
void local_watch_answer(struct connection *connection, const struct local_answer *answer);
/* Whether that answer's generation has been raised since. */
bool local_answer_is_over(struct connection *connection);

/* Whether the peer has closed its worker or begun to end. Its PID is not reused before this is
 * true, if local_exit_is_marked(). Other threads of it may still run until `gone` is set. */
bool local_is_ending(const struct connection *connection);
bool local_exit_is_marked(const struct connection *connection);

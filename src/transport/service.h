/* A context's service thread. It listens, dials, shakes hands, hands out segments and watches
 * local peers, so none of that waits for a worker's progress. A worker is an endpoint to it, and
 * hears from it through a queue of events. Any thread may call these functions. */
#pragma once

#include <sched.h>
#include <stdatomic.h>
#include <sys/types.h>
#include <weft/core.h>

#include "base/notes.h"
#include "base/settings.h"
#include "transport/noise.h"

struct service;
struct endpoint;
struct introduction;
struct nic_devices;

/* An authenticated socket. The service owns it and its descriptors until endpoint_hang_up(). */
struct connection {
    uint64_t identity;
    int socket;       /* nonblocking; no byte beyond the handshake has been read from it */
    bool local;       /* a Unix socket that goes with shared memory; otherwise TCP */
    bool dialled;     /* by this side */
    bool trusted;     /* the peer knew the address's secret or the job's key */
    bool same_host;   /* the same running kernel, whatever the transport and the namespaces */
    bool tries_nic;   /* the tick gets it first: see endpoint_next_stirred() */
    bool may_use_tcp; /* both sides allow its socket to carry frames */
    /* As in struct link. */
    bool no_credit_given, no_credit_taken;
    cpu_set_t cpus; /* where the peer's worker could run when it was opened */
    char where[64]; /* "pid 412" or "10.0.0.2:4100" */
    /* Why it got the link that it has. They pass to the peer with that link. */
    struct notes notes;
    struct noise_ciphers *ciphers; /* the worker's, for TCP under WEFT_ENCRYPT; otherwise NULL */
    /* Of a rail: the connection that it adds to, which stands when the rail's event is taken, and
     * at the end that dialled, the interface that it leaves by. */
    struct connection *main;
    const char *interface;
    /* Of local connections. The worker may fd_close() the two segments once it has mapped them. */
    int pair_fd; /* a fresh segment of `pair_size` bytes, the same at both ends */
    int bell_fd; /* the peer's */
    pid_t pid;   /* from the kernel; 0 if the peer is outside our PID namespace */
    int pidfd;   /* or -1 */
    void *link;  /* the worker's */
};

enum event_kind {
    EVENT_CONNECTED,   /* connection: dialled or accepted; one for an identity until hung up */
    EVENT_UNREACHABLE, /* identity, status, why: a dial failed, and there is no connection */
    EVENT_GONE,        /* connection: a local peer hung up or died */
    EVENT_FETCHED,     /* id; fd, or status and why */
    EVENT_INQUIRY,     /* fd: see inquiry.h */
    EVENT_REQUEST,     /* id, introduction: see gate.h */
    EVENT_ANSWER,      /* id, introduction, status, why: see gate.h */
};

struct event {
    enum event_kind kind;
    struct connection *connection;
    struct introduction *introduction;
    uint64_t identity;
    uint64_t id;
    int fd; /* event_free() closes it, unless the receiver has set it to -1 */
    weft_status status;
    bool silent;     /* an unreachable peer may be alive */
    const char *why; /* a cause, to follow "cannot reach rank 2: " */
};

struct endpoint_args {
    int bell_fd; /* given to each local peer; -1 if shared memory cannot be used */
    uint64_t pair_size;
    /* After it queues an event, the service sets `*attention` and adds to the eventfd. */
    _Atomic bool *attention;
    int wake_fd;
    const _Atomic bool *congested; /* as in struct net; may be NULL */
    /* Runs on the service thread, with no lock of the service held, after endpoint_request_tick()
     * and again at the time that it returns, unless that is NEVER. */
    uint64_t (*tick)(void *user, uint64_t now);
    void *user;
};

/* The settings outlive the service. */
weft_status service_open(const struct settings *settings, struct service **opened);
/* After all its endpoints are closed. */
void service_close(struct service *service);
/* The facts of WEFT_FACT_TRANSPORT and WEFT_FACT_INTERFACE. */
void service_describe(struct service *service, void (*visit)(void *user, const weft_fact *fact),
                      void *user);
const struct nic_devices *service_devices(const struct service *service);
/* Local peers that know the context's secret can fetch this descriptor by its token, until it is
 * withdrawn. The descriptor stays the caller's. */
weft_status service_offer(struct service *service, uint64_t token, int fd);
void service_withdraw(struct service *service, uint64_t token);
/* Has the kernel set FUTEX_OWNER_DIED in the word as the process ends or the service closes. Once
 * for a service; the word outlasts it. */
void service_mark_on_exit(struct service *service, _Atomic uint32_t *word);

weft_status endpoint_open(struct service *service, const struct endpoint_args *args,
                          struct endpoint **opened, weft_address *address);
/* Ends its dials and refuses new connections, as closed. Queued events can still be taken. */
void endpoint_stop(struct endpoint *endpoint);
/* Hangs up what is left. No tick runs or starts after it. */
void endpoint_close(struct endpoint *endpoint);
/* Ends in EVENT_CONNECTED or EVENT_UNREACHABLE. Does nothing if a dial or a connection to that
 * identity exists, since its event is on the way. */
weft_status endpoint_dial(struct endpoint *endpoint, const weft_address *address);
/* Dials the peer of a TCP connection by each further interface that leads there. A rail that works
 * gives an EVENT_CONNECTED at both ends, and one that does not gives nothing. */
void endpoint_seek_rails(struct endpoint *endpoint, struct connection *connection);
/* Asks a local peer's service thread for what it offers under `token`. Ends in EVENT_FETCHED with
 * this `id`; the status is WEFT_ERR_DENIED if there is no such token. */
weft_status endpoint_fetch(struct endpoint *endpoint, uint64_t identity, uint64_t token,
                           uint64_t id);
/* The oldest event, or NULL. */
struct event *endpoint_next_event(struct endpoint *endpoint);
void event_free(struct event *event);
/* Frees the identity for a new connection, and drops queued events about this one. */
void endpoint_forget(struct endpoint *endpoint, struct connection *connection);
/* Forgets it, if that is still to do, closes its descriptors and frees it. A tick may call this. */
void endpoint_hang_up(struct endpoint *endpoint, struct connection *connection);
void endpoint_request_tick(struct endpoint *endpoint);

/* For the tick: a new connection that tries a NIC, or a watched one with input; or NULL. */
struct connection *endpoint_next_stirred(struct endpoint *endpoint);
/* The watch ends when it has stirred the connection once. False, with errno, if there is none. */
bool endpoint_watch(struct connection *connection);
void endpoint_unwatch(struct connection *connection);
/* Posts the EVENT_CONNECTED of a connection that has tried a NIC. */
void endpoint_announce(struct endpoint *endpoint, struct connection *connection);

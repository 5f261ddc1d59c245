/* A context's connection manager (CM). On the async thread it listens, connects, shakes hands,
 * hands out segments and watches local peers, so none of that waits for a worker's progress. Each
 * worker hears from it through a queue of events. Any thread may call these functions. */
#pragma once

#include <linux/futex.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/types.h>
#include <weft/core.h>

#include "base/notes.h"
#include "base/settings.h"
#include "cm/noise.h"

struct cm;
struct cm_worker;
struct conn_info;
struct local_header;
struct transport_context;

/* An authenticated TCP socket, or a local peer's segment. The CM owns it until cm_worker_hang_up().
 */
struct connection {
    uint64_t identity;
    int socket;     /* nonblocking; no byte beyond the handshake has been read from it */
    bool local;     /* it has a segment in place of a socket: see local.h */
    bool active;    /* this side connected, and the other accepted */
    bool trusted;   /* the peer knew the address's secret or the job's key */
    bool same_host; /* the same running kernel, whatever the transport and the namespaces */
    /* The transports that may carry its frames, as bits of WEFT_TRANSPORTS; it may have none. */
    uint64_t transports;
    uint64_t wireup; /* the one whose async progress gets it first, or 0 */
    /* As in struct link. */
    uint32_t ticket_given, ticket_taken, rank_plus_one; /* as in struct link */
    cpu_set_t cpus; /* where the peer's worker could run when it was opened */
    char where[64]; /* "pid 412" or "10.0.0.2:4100" */
    /* Why it got the link that it has. They pass to the peer with that link. */
    struct notes notes;
    struct noise_ciphers *ciphers; /* the worker's, for TCP that is encrypted; otherwise NULL */
    /* Of a rail: the connection that it adds to, which stands when the rail's event is taken, and
     * at the active end, the interface that it leaves by. */
    struct connection *main;
    const char *interface;
    /* Of TCP connections: see resume.h. */
    bool resumable;       /* it is trusted, and no rail */
    bool starts_cut;      /* its socket failed before the CONN_REP, so the link needs another */
    bool has_other_paths; /* the peer has several IP addresses, on another host */
    bool may_add_flows;   /* it is resumable, and leaves our network namespace */
    _Atomic bool has_news;
    /* Of local connections. */
    struct local_header *segment; /* the peer's; NULL only after local_attach() */
    uint64_t segment_size;
    pid_t pid;         /* 0 if the peer is outside our PID namespace */
    _Atomic bool gone; /* it touches our segment no more; EVENT_GONE tells of the change */
    void *link;        /* the worker's */
};

enum event_kind {
    EVENT_CONNECTED,   /* connection: active or passive; one for an identity until hung up */
    EVENT_UNREACHABLE, /* identity, status, why: a connect failed, and there is no connection */
    EVENT_GONE,        /* connection: a local peer has closed its worker or died */
    EVENT_FETCHED,     /* id; fd, or status and why */
    EVENT_DEBUG_QUERY, /* fd: see debug_socket.h */
    EVENT_CONN_REQ,    /* id, info: see listener.h */
    EVENT_CONN_REP,    /* id, info, status, why: see listener.h */
    /* Only a bootstrap listener has these. The last two come at most once. */
    EVENT_WITHDRAWN, /* id: the client of that request has hung up */
    EVENT_REFUSED,   /* info, status, why: a client had another key or version */
    EVENT_EXHAUSTED, /* why: its requests hold all the descriptors that are to be had */
};

struct event {
    enum event_kind kind;
    struct connection *connection;
    struct conn_info *info;
    uint64_t identity;
    uint64_t id;
    int fd; /* event_free() closes it, unless the receiver has set it to -1 */
    weft_status status;
    bool silent;     /* an unreachable peer may be alive */
    const char *why; /* a cause, to follow "cannot reach rank 2: " */
};

/* What local peers reach a worker by. All zeros if shared memory cannot be used. */
struct local_endpoint {
    struct local_header *header; /* the start of its segment */
    uint64_t size;
    int segment_fd, doorbell;
};

/* A robust futex in shared memory. */
struct exit_mark {
    struct robust_list entry;
    _Atomic uint32_t word; /* the kernel sets FUTEX_OWNER_DIED here */
};

struct cm_worker_args {
    struct local_endpoint local;
    /* After it queues an event, the CM sets `*attention` and adds to the eventfd. */
    _Atomic bool *attention;
    int wake_fd;
    _Atomic uint32_t *credit_tickets; /* as in struct transport_set; may be NULL */
    /* Runs on the async thread, with no lock of the CM held, after cm_worker_request_async()
     * and again at the time that it returns, unless that is NEVER. */
    uint64_t (*async_progress)(void *user, uint64_t now);
    void *user;
    bool bootstrap; /* no worker is behind it, so it gets no EVENT_DEBUG_QUERY */
};

/* The settings outlive the CM. */
weft_status cm_open(const struct settings *settings, struct cm **opened);
/* After all its workers are closed. */
void cm_close(struct cm *cm);
/* The facts of WEFT_FACT_TRANSPORT and WEFT_FACT_INTERFACE. */
void cm_describe(struct cm *cm, void (*visit)(void *user, const weft_fact *fact), void *user);
const struct transport_context *cm_transports(const struct cm *cm);
/* Local peers that know the context's secret can fetch this descriptor by its token, until it is
 * withdrawn. The descriptor stays the caller's. */
weft_status cm_offer(struct cm *cm, uint64_t token, int fd);
void cm_withdraw(struct cm *cm, uint64_t token);
/* Has the kernel set the mark as the process ends or the CM closes. Once for a CM; the mark
 * outlasts it. */
void cm_mark_on_exit(struct cm *cm, struct exit_mark *mark);

weft_status cm_worker_open(struct cm *cm, const struct cm_worker_args *args,
                           struct cm_worker **opened, weft_address *address);
/* Ends its connects and refuses new connections, as closed. Queued events can still be taken. */
void cm_worker_stop(struct cm_worker *cm_worker);
/* Hangs up what is left. No async progress runs or starts after it. */
void cm_worker_close(struct cm_worker *cm_worker);
/* Ends in EVENT_CONNECTED or EVENT_UNREACHABLE. Does nothing if a connect or a connection to that
 * identity exists, since its event is on the way. */
weft_status cm_worker_connect(struct cm_worker *cm_worker, const weft_address *address);
/* Connects to the peer of a TCP connection by each further interface that leads there. A rail that
 * works gives an EVENT_CONNECTED at both ends, and one that does not gives nothing. */
void cm_worker_seek_rails(struct cm_worker *cm_worker, struct connection *connection);
/* The same for so many rails along the connection's own path. False if the context has too many. */
bool cm_worker_seek_flows(struct cm_worker *cm_worker, struct connection *connection,
                          unsigned count);
/* Gets what a local peer offers under `token`, without its worker. Ends in EVENT_FETCHED with
 * this `id`; the status is WEFT_ERR_DENIED if there is no such token. */
weft_status cm_worker_fetch(struct cm_worker *cm_worker, uint64_t identity, uint64_t token,
                            uint64_t id);
/* The oldest event, or NULL. */
struct event *cm_worker_next_event(struct cm_worker *cm_worker);
void event_free(struct event *event);
/* Frees the identity for a new connection, and drops queued events about this one. A local one may
 * still have its EVENT_GONE later. */
void cm_worker_forget(struct cm_worker *cm_worker, struct connection *connection);
/* Forgets it, if that is still to do, closes its descriptors and frees it. Async progress may call
 * this. */
void cm_worker_hang_up(struct cm_worker *cm_worker, struct connection *connection);
void cm_worker_request_async(struct cm_worker *cm_worker);

/* For the async progress of the transport with these bits: a new connection that it is to set up,
 * or a watched one with input. NULL if there is none. */
struct connection *cm_worker_next_pending(struct cm_worker *cm_worker, uint64_t wireup);
/* Makes the connection pending, once, when its socket has input. False, with errno, on failure. */
bool cm_worker_watch(struct connection *connection);
void cm_worker_unwatch(struct connection *connection);
/* Posts the EVENT_CONNECTED of a connection whose wireup is over. */
void cm_worker_announce(struct cm_worker *cm_worker, struct connection *connection);

/* What the files of the CM share. All of it is under the loop's lock, and so are all calls
 * here, but for what does not change after opening.
 *
 *     cm.c              opening, closing, describing
 *     cm_worker.c       a worker's events and connections
 *     local.c           a worker's segment and doorbell, and reaching a peer's
 *     local_watch.c     noticing that a local peer is gone
 *     resume.c          further sockets for a TCP connection
 *     connect.c         the active side of a handshake
 *     happy_eyeballs.c  finding the candidate address that works
 *     accept.c          the passive side of a handshake
 *     listen_socket.c   listening sockets
 *     listener.c        what a listener's owner calls */
#pragma once

#include "base/list.h"
#include "base/map.h"
#include "cm/async_thread.h"
#include "cm/cm.h"
#include "cm/debug_socket.h"
#include "cm/handshake.h"
#include "cm/local.h"
#include "cm/netif.h"
#include "cm/resume.h"
#include "cm/transports.h"

enum { WHERE_MAX = sizeof((struct connection *)0)->where, WHY_MAX = 896, NOTE_MAX = 256 };

struct listen_socket {
    struct cm *cm;
    int socket; /* or -1 */
    bool local;
    struct cm_listener *listener; /* NULL for a context's own */
    bool everywhere; /* bound to all addresses, so WEFT_INTERFACES is checked for each connection */
    union ip ip;     /* what a TCP socket is bound to */
    struct watch watch;
    struct timer pause;
    unsigned acceptors;
};

/* Passive handshakes, oldest first. */
struct accept_queue {
    struct list acceptors;
    size_t count, limit;
};

struct cm {
    struct loop loop;
    const struct settings *settings;
    struct machine machine;
    struct transport_context *transports;
    struct address_parts self; /* with the serial number of the latest worker */
    uint8_t key[NOISE_KEY];
    struct listen_socket local_socket, tcp_socket;
    char shm_note[NOTE_MAX], tcp_note[NOTE_MAX]; /* why there is no such socket */
    struct map cm_workers;                       /* by identity */
    struct map offers;                           /* of int, by token */
    struct map sessions;                         /* of connections that are resumable */
    struct map requests; /* acceptors that wait for a listener's owner, by number */
    uint64_t last_request;
    struct debug_socket debug_socket;
    struct accept_queue unauthenticated; /* have proved no key yet */
    struct accept_queue authenticated;   /* have, by an AUTH_REQ that could be a replay */
    int spare_fd; /* given up for a moment to tell a peer that there are no more */
    bool warned_of_shortage;
    size_t flow_count; /* in both directions; `unauthenticated.limit` bounds it too */
    uint32_t pid_namespace;
    struct exit_hold exit_hold; /* of cm_mark_on_exit() */
    struct list local_peers;    /* the local connections that are watched */
    size_t swept_only;          /* how many of them have no pidfd */
    struct timer sweep;
    pthread_cond_t changed; /* an async progress callback or a connector has ended */
};

struct cm_worker {
    struct cm *cm;
    struct cm_worker_args args;
    uint64_t identity;
    weft_address address;
    cpu_set_t cpus;
    bool stopped;
    struct list events;
    struct list connections; /* all that are not hung up */
    struct map connected;    /* those that are not forgotten, by identity */
    struct list connectors;  /* of every kind */
    struct map connecting;   /* those that make a connection by address, by identity */
    struct list pending;     /* connections that wait for async progress */
    _Atomic bool async_wanted;
    _Atomic bool has_news; /* see resume.h */
    bool async_running;
    struct timer async_progress;
    struct exit_hold exit_hold;
};

struct local_watch {
    struct list node; /* in the CM's `local_peers` */
    int pidfd;        /* or -1 */
    struct watch process;
    uint64_t ending_since;
    _Atomic(const struct local_answer *) answer;
    uint32_t generation; /* of `answer` */
    bool ring_due;
    struct event *gone; /* until it is posted */
};

struct connector;

struct resume_state {
    struct resume_news news;
    struct connector *redial, *liveness_dial; /* or NULL */
    bool first_path_only;                     /* of `redial` */
    bool liveness_counted;
    int liveness_socket; /* or -1 */
    struct watch liveness_watch;
    struct timer liveness_pause;
};

struct held_connection {
    struct connection connection;
    struct cm_worker *cm_worker;
    struct list node;
    weft_address address; /* the peer's */
    union ip ip;
    uint64_t session; /* of the handshake's hash, so the same at both ends */
    uint64_t since;
    struct noise_ciphers ciphers;
    struct watch input_watch;
    struct list pending;
    struct event *connected; /* of one in wireup, until it is posted */
    bool one_sided;          /* we made it with no handshake, so the peer may not know of it yet */
    bool is_flow;            /* a rail to the same IP address as its main connection */
    bool attach_next;        /* local_attach() waits for it to be forgotten */
    struct local_watch local;
    struct resume_state resume;
};

static inline struct held_connection *held_of(struct connection *connection) {
    return CONTAINER_OF(connection, struct held_connection, connection);
}

/* ---- cm.c ---- */

/* Whether the error number means that descriptors or memory have run out. Warns the first time. */
bool cm_short_of(struct cm *cm, int error);
/* The descriptor on offer, or -1. */
int cm_offered(const struct cm *cm, uint64_t token);

/* ---- cm_worker.c ---- */

/* With `room` bytes at event_room(), or NULL. Made early, so that no outcome goes unreported. */
struct event *event_new(enum event_kind kind, size_t room);
void *event_room(struct event *event);
void cm_worker_post(struct cm_worker *cm_worker, struct event *event);
/* Drops the event of this kind and id, if it is still queued. */
void cm_worker_retract(struct cm_worker *cm_worker, enum event_kind kind, uint64_t id);
/* When the connection to that identity was made. NEVER if there is none that the peer has known. */
uint64_t cm_worker_connected_at(const struct cm_worker *cm_worker, uint64_t identity);
/* The connection to that identity that a rail may join by naming this session, or NULL. */
struct connection *cm_worker_session(const struct cm_worker *cm_worker, uint64_t identity,
                                     uint64_t session);
/* Whether there is a connection or a connector to that identity. */
bool cm_worker_knows(const struct cm_worker *cm_worker, uint64_t identity);
/* Runs the async progress callbacks that were asked for. */
void cm_workers_poked(struct loop *loop);
/* Fills in what a trusted peer may know of this worker. */
void cm_worker_identify(const struct cm_worker *cm_worker, struct conn_message *message);
/* Before this side's CONN_REQ or CONN_REP: draws the ticket for the peer's first credit. */
void cm_worker_offer_credit(const struct cm_worker *cm_worker, struct handshake *handshake);
/* Replaces what an untrusted peer says of itself, so that it cannot pose as another. */
void conn_message_make_anonymous(struct conn_message *message);

struct admission {
    struct handshake *handshake; /* gives up its socket, unless it is local */
    const struct conn_message *peer;
    const union ip *ip;
    bool active, trusted;
    bool keyed; /* it was made by host and port, with the job's key */
    bool cut;   /* the handshake's socket has failed */
    struct event *prelude;
    struct connection *main; /* this and the next are a rail's */
    const char *interface;
};

/* Makes the connection and queues its event, after `prelude` if there is one. Returns its socket,
 * or -1 with errno. The handshake's own watch must be stopped. */
int cm_worker_admit(struct cm_worker *cm_worker, const struct admission *admission);
/* Queues the event of a local connection with no segment. False without memory. */
bool cm_worker_admit_unmapped(struct cm_worker *cm_worker, const weft_address *address, bool gone);

/* ---- local.c ---- */

/* Fills in the header of the worker's segment, and names its doorbell. */
weft_status local_start(struct cm_worker *cm_worker);
void local_set_state(struct cm_worker *cm_worker, enum local_state state);
/* Lists an offer in the header if there is room, or takes it out if `fd` is negative. */
void local_publish(const struct cm_worker *cm_worker, uint64_t token, int fd);
/* Each sets the connection's `segment`. The second sets its `pid` too. */
weft_status local_map(const struct cm_worker *cm_worker, int fd, struct connection *connection);
bool local_map_directly(const struct cm_worker *cm_worker, const weft_address *address,
                        struct connection *connection);
/* Whether that peer can be expected to map our segment directly. */
bool local_can_map_us(const struct cm_worker *cm_worker, const struct local_header *peer);
/* A descriptor of what the peer offers, or -1 if only a handshake can tell. */
int local_fetch_directly(const struct held_connection *held, uint64_t token);
/* These three need no lock. */
int doorbell_socket(void);
socklen_t doorbell_name(uint64_t identity, struct sockaddr_un *name);
bool doorbell_send(int socket, uint64_t identity);

/* ---- local_watch.c ---- */

/* For a connection with a segment. `socket` is its handshake's, or -1. False without memory. */
bool local_watch(struct held_connection *held, int socket);
void local_unwatch(struct held_connection *held);
bool local_peer_has_closed(const struct held_connection *held);
/* Rings by a fresh socket. If there is none, the sweep tries again. It takes the lock itself. */
bool local_ring_anew(struct held_connection *held);

/* ---- resume.c ---- */

void resume_init(struct held_connection *held);
/* Makes the connection resumable. False without memory. */
bool resume_start(struct held_connection *held);
void resume_stop(struct held_connection *held);
/* The connection that takes the further socket of this CONN_REQ, or else NULL and the answer. */
struct held_connection *resume_find(struct cm *cm, const struct conn_message *conn_req,
                                    enum conn_kind kind, enum answer *answer);
void resume_add_socket(struct held_connection *held, enum conn_kind kind, int socket,
                       const union ip *ip, bool active);
/* A connector of connector_start_further() is about to be freed. */
void resume_dial_ended(struct held_connection *held, enum conn_kind kind, weft_status status);

/* ---- listen_socket.c ---- */

weft_status listen_socket_open_local(struct listen_socket *listen_socket, struct cm *cm);
/* On `ip`, or for NULL on all addresses of both families. */
weft_status listen_socket_open_tcp(struct listen_socket *listen_socket, struct cm *cm,
                                   const union ip *ip, struct port_range ports);
/* It need not have opened. */
void listen_socket_close(struct listen_socket *listen_socket);
void listen_socket_keep_spare(struct cm *cm);

/* ---- connect.c ---- */

/* CONN_TCP for a connection, CONN_LOCAL for local_attach(), or CONN_FETCH for what is offered under
 * `token`. `id` is its event's. */
weft_status connector_start(struct cm_worker *cm_worker, enum conn_kind kind,
                            const weft_address *address, uint64_t token, uint64_t id);
/* For CONN_RESUME or CONN_LIVENESS. The connection owns the connector, which outlasts
 * connectors_stop(). NULL without memory. */
struct connector *connector_start_further(struct held_connection *held, enum conn_kind kind,
                                          bool first_path_only);
/* Ends one of those with no report. It may be NULL. */
void connector_drop(struct connector *connector);
/* Whether the other kernel has accepted one of its sockets. */
bool connector_is_accepted(const struct connector *connector);
/* Connects the rails of `main`, which goes to `ip` of this address. */
void connectors_start_rails(struct cm_worker *cm_worker, struct connection *main,
                            const weft_address *address, const union ip *ip, uint64_t session);
/* Connects one more rail along the path of `held`. */
void connector_start_flow(struct held_connection *held, unsigned number);
void connectors_abandon_rails(struct cm_worker *cm_worker, const struct connection *main);
/* Whether a CONN_REQ is out to that identity, so that the other side may be counting on it. */
bool connector_committed(const struct cm_worker *cm_worker, uint64_t identity);
/* Whether a connector still lacks the CONN_REP of this session. */
bool connector_awaits(const struct cm_worker *cm_worker, uint64_t session);
/* Whether a CONN_REQ is out to a listener of the context at this address. Its CONN_REP may be on
 * the way, and bring a connection with any worker there. */
bool connector_committed_to_listener(const struct cm_worker *cm_worker,
                                     const weft_address *address);
/* Ends the connector to that identity, if there is one, with no event. */
void connector_abandon(struct cm_worker *cm_worker, uint64_t identity);
/* Ends the connectors of a closing worker, or only those not committed. True if none is left. */
bool connectors_stop(struct cm_worker *cm_worker, bool all);

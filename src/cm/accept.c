/* The passive side of a handshake, at a context's own sockets and at listeners:
 *
 *     accept() -> AUTH_REQ -> send AUTH_REP -> CONN_REQ -> [a listener's owner decides] -> CONN_REP
 *
 * An acceptor costs one descriptor and a few kilobytes, for a bounded time, and there is a bounded
 * number of them. */
#include "cm/accept.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include "base/fd.h"
#include "base/log.h"

#define HANDSHAKE_TIMEOUT (10 * SECOND)
#define EVICTION_AGE (100 * MILLISECOND)
#define BOOTSTRAP_EVICTION_AGE (2 * SECOND) /* of a client that has sent its AUTH_REQ */

enum { UNAUTHENTICATED_MAX = 256, AUTHENTICATED_MAX = 4096 };

static struct loop *loop_of(const struct acceptor *acceptor) {
    return &acceptor->listen_socket->cm->loop;
}

/* NULL at a context's own socket. */
static struct cm_listener *listener_of(const struct acceptor *acceptor) {
    return acceptor->listen_socket->listener;
}

static bool is_bootstrap(const struct listen_socket *listen_socket) {
    return listen_socket->listener && listen_socket->listener->credentials.bootstrap;
}

static struct acceptor *oldest(const struct accept_queue *accept_queue) {
    return CONTAINER_OF(accept_queue->acceptors.next, struct acceptor, node);
}

static void leave_accept_queue(struct acceptor *acceptor) {
    if (!acceptor->accept_queue)
        return;
    list_remove(&acceptor->node);
    acceptor->accept_queue->count--;
    acceptor->accept_queue = NULL;
}

static void drop(struct acceptor *acceptor) {
    if (acceptor->request)
        map_remove(&acceptor->listen_socket->cm->requests, acceptor->request);
    /* The owner of a bootstrap listener must hear even of a client that has come and gone. */
    if (acceptor->request && acceptor->kind != CONN_BOOTSTRAP)
        cm_worker_retract(listener_of(acceptor)->cm_worker, EVENT_CONN_REQ, acceptor->request);
    event_free(acceptor->withdrawn);
    leave_accept_queue(acceptor);
    loop_unwatch(loop_of(acceptor), &acceptor->watch);
    loop_cancel(loop_of(acceptor), &acceptor->timer);
    handshake_end(&acceptor->handshake);
    acceptor->listen_socket->acceptors--;
    listen_socket_resume(acceptor->listen_socket);
    free(acceptor);
}

/* A refusal is in the clear, so the active side takes it only as the word of this one address. */
static void refuse(struct acceptor *acceptor, enum answer answer) {
    handshake_send_refusal(acceptor->handshake.socket, answer);
    drop(acceptor);
}

void acceptor_reply(struct acceptor *acceptor, const struct conn_message *conn_rep) {
    (void)handshake_send_sealed(&acceptor->handshake, conn_rep, NULL, 0);
    drop(acceptor);
}

static void decline(struct acceptor *acceptor, enum answer answer) {
    acceptor_reply(acceptor, &(struct conn_message){.answer = answer});
}

/* A full queue turns its oldest away. */
static void enqueue(struct acceptor *acceptor, struct accept_queue *accept_queue) {
    leave_accept_queue(acceptor);
    if (accept_queue->count >= accept_queue->limit)
        refuse(oldest(accept_queue), ANSWER_BUSY);
    list_append(&accept_queue->acceptors, &acceptor->node);
    accept_queue->count++;
    acceptor->accept_queue = accept_queue;
}

static struct cm_worker *find_target(const struct acceptor *acceptor) {
    const struct cm *cm = acceptor->listen_socket->cm;
    struct address_parts parts = cm->self;
    parts.serial = acceptor->target & ADDRESS_SERIAL_MAX;
    weft_address address = address_pack(&parts);
    return map_get(&cm->cm_workers, address_identity(&address));
}

static struct cm_worker *open_target(const struct acceptor *acceptor) {
    struct cm_worker *cm_worker = find_target(acceptor);
    return cm_worker && !cm_worker->stopped ? cm_worker : NULL;
}

bool acceptor_admit(struct acceptor *acceptor, struct cm_worker *cm_worker,
                    const struct conn_message *conn_rep) {
    struct handshake *handshake = &acceptor->handshake;
    loop_unwatch(loop_of(acceptor), &acceptor->watch);
    cm_worker_offer_credit(cm_worker, handshake);
    int socket =
        cm_worker_admit(cm_worker, &(struct admission){.handshake = handshake,
                                                       .peer = &acceptor->conn_req,
                                                       .ip = &acceptor->from,
                                                       .main = acceptor->main,
                                                       .keyed = acceptor->kind == CONN_KEYED,
                                                       .trusted = conn_trusted(acceptor->kind)});
    if (socket < 0) {
        cm_short_of(cm_worker->cm, errno);
        refuse(acceptor, ANSWER_NO_FDS);
        return false;
    }
    if (!acceptor->main)
        connector_abandon(cm_worker, address_identity(&acceptor->conn_req.address));
    /* The event is queued, but the worker needs our lock to take it: no frame can go first. */
    handshake->socket = socket;
    if (!handshake_send_sealed(handshake, conn_rep, NULL, 0))
        shutdown(socket, SHUT_RDWR);
    if (!handshake->local)
        handshake->socket = -1;
    drop(acceptor);
    return true;
}

/* ---- Reports to the owner of a bootstrap listener ---- */

/* False without memory. `from` may be NULL. */
static bool report(struct cm_listener *listener, enum event_kind kind, weft_status status,
                   const char *why, const union ip *from) {
    struct report_room {
        struct conn_info info;
        char why[CAUSE_MAX];
    };
    struct event *event = event_new(kind, sizeof(struct report_room));
    if (!event)
        return false;
    struct report_room *room = event_room(event);
    if (from)
        room->info.from = *from;
    (void)snprintf(room->why, sizeof room->why, "%s", why);
    event->info = &room->info;
    event->status = status;
    event->why = room->why;
    cm_worker_post(listener->cm_worker, event);
    return true;
}

static void report_refusal(const struct acceptor *acceptor, weft_status status, const char *why) {
    struct cm_listener *listener = listener_of(acceptor);
    if (is_bootstrap(acceptor->listen_socket) && !listener->reported_refusal)
        listener->reported_refusal = report(listener, EVENT_REFUSED, status, why, &acceptor->from);
}

/* A handshake in progress may yet free its descriptor, and need not be a rank's. */
void acceptors_report_shortage(struct listen_socket *listen_socket, int error) {
    struct cm_listener *listener = listen_socket->listener;
    const struct cm *cm = listen_socket->cm;
    char room[CAUSE_MAX];
    if (is_bootstrap(listen_socket) && !listener->reported_exhaustion &&
        !cm->unauthenticated.count && !cm->authenticated.count)
        listener->reported_exhaustion = report(listener, EVENT_EXHAUSTED, WEFT_ERR_SYSTEM,
                                               strerror_r(error, room, sizeof room), NULL);
}

/* ---- CONN_REQ ---- */

/* The peer may have lost the CONN_REP of the connection that it already has here. So the answer
 * holds all that that did, and names the session. */
static void decline_duplicate(struct acceptor *acceptor, const struct held_connection *held) {
    struct conn_message conn_rep = {.answer = ANSWER_DUPLICATE};
    if (held && held->connection.resumable && !held->connection.wireup) {
        cm_worker_identify(held->cm_worker, &conn_rep);
        conn_rep.token = held->session;
        acceptor->handshake.credit_ticket = held->connection.ticket_given;
    }
    acceptor_reply(acceptor, &conn_rep);
}

static void decide_connection(struct timer *timer) {
    struct acceptor *acceptor = CONTAINER_OF(timer, struct acceptor, timer);
    struct cm_worker *cm_worker = open_target(acceptor);
    uint64_t identity = address_identity(&acceptor->conn_req.address);
    if (!cm_worker) {
        decline(acceptor, ANSWER_CLOSED);
        return;
    }
    bool crossed = connector_committed(cm_worker, identity);
    const struct held_connection *held = map_get(&cm_worker->connected, identity);
    if (handshake_hung_up(&acceptor->handshake)) {
        drop(acceptor);
    } else if (held || (crossed && cm_worker->identity <= identity)) {
        decline_duplicate(acceptor, held);
    } else if (crossed) {
        /* Theirs wins, but only their CONN_REP to ours proves that no frame is on its way. */
        loop_recheck(loop_of(acceptor), timer, acceptor->since, decide_connection);
    } else {
        struct conn_message conn_rep = {.answer = ANSWER_YES};
        cm_worker_identify(cm_worker, &conn_rep);
        acceptor_admit(acceptor, cm_worker, &conn_rep);
    }
}

/* The main connection's CONN_REP may still be on its way to us, so an unknown session is told to
 * try again. */
static void decide_rail(struct acceptor *acceptor) {
    struct cm_worker *cm_worker = open_target(acceptor);
    uint64_t identity = address_identity(&acceptor->conn_req.address);
    if (!cm_worker)
        decline(acceptor, ANSWER_CLOSED);
    else if (!(acceptor->main = cm_worker_session(cm_worker, identity, acceptor->conn_req.token)))
        refuse(acceptor, ANSWER_BUSY);
    else if (ip_equal(&acceptor->from, &held_of(acceptor->main)->ip) &&
             cm_worker->cm->flow_count >= cm_worker->cm->unauthenticated.limit)
        decline(acceptor, ANSWER_REJECTED);
    else
        acceptor_admit(
            acceptor, cm_worker,
            &(struct conn_message){.answer = ANSWER_YES, .boot = cm_worker->cm->machine.boot});
}

/* A worker that is closing still takes these, since its links may linger. A connection whose
 * CONN_REP has yet to reach us is not disowned. */
static void decide_further(struct acceptor *acceptor) {
    const struct cm_worker *cm_worker = find_target(acceptor);
    if (cm_worker && connector_awaits(cm_worker, acceptor->conn_req.token)) {
        refuse(acceptor, ANSWER_BUSY);
        return;
    }
    struct handshake *handshake = &acceptor->handshake;
    enum answer answer = ANSWER_YES;
    struct held_connection *held =
        resume_find(acceptor->listen_socket->cm, &acceptor->conn_req, acceptor->kind, &answer);
    loop_unwatch(loop_of(acceptor), &acceptor->watch);
    if (handshake_send_sealed(handshake, &(struct conn_message){.answer = answer}, NULL, 0) && held)
        resume_add_socket(held, acceptor->kind, handshake_take_socket(handshake), &acceptor->from,
                          false);
    drop(acceptor);
}

static void serve_fetch(struct acceptor *acceptor) {
    int fd = cm_offered(acceptor->listen_socket->cm, acceptor->conn_req.token);
    if (fd < 0)
        decline(acceptor, ANSWER_NO_TOKEN);
    else if (handshake_send_sealed(&acceptor->handshake,
                                   &(struct conn_message){.answer = ANSWER_YES}, &fd, 1))
        drop(acceptor);
    else
        refuse(acceptor, ANSWER_NO_SHM);
}

static void post_request(struct cm_listener *listener, struct acceptor *acceptor) {
    struct cm *cm = listener->listen_socket.cm;
    struct event *event = event_new(EVENT_CONN_REQ, sizeof(struct conn_info));
    bool bootstrap = acceptor->kind == CONN_BOOTSTRAP;
    if (bootstrap)
        acceptor->withdrawn = event_new(EVENT_WITHDRAWN, 0);
    if (!event || (bootstrap && !acceptor->withdrawn) ||
        !map_put(&cm->requests, ++cm->last_request, acceptor)) {
        event_free(event);
        refuse(acceptor, ANSWER_NO_FDS);
        return;
    }
    event->id = acceptor->request = cm->last_request;
    event->info = event_room(event);
    *event->info = (struct conn_info){.owner = listener->owner,
                                      .from = acceptor->from,
                                      .keyed = acceptor->kind == CONN_KEYED,
                                      .private = acceptor->conn_req.private};
    if (bootstrap)
        event->info->deadline = clock_after(clock_now(), acceptor->conn_req.token);
    cm_worker_post(listener->cm_worker, event);
}

/* A client that has closed its last connection must not be given the peer that ends with it, so
 * its request waits until that connection has ended here too. */
static void post_request_when_clear(struct timer *timer) {
    struct acceptor *acceptor = CONTAINER_OF(timer, struct acceptor, timer);
    struct cm_listener *listener = listener_of(acceptor);
    uint64_t identity = address_identity(&acceptor->conn_req.address);
    if (!acceptor->conn_req.has_connection &&
        cm_worker_connected_at(listener->cm_worker, identity) < acceptor->since)
        loop_recheck(loop_of(acceptor), timer, acceptor->since, post_request_when_clear);
    else
        post_request(listener, acceptor);
}

static void ask_owner(struct acceptor *acceptor) {
    struct accept_queue *backlog = &listener_of(acceptor)->backlog;
    if (backlog->count >= backlog->limit) {
        refuse(acceptor, ANSWER_BUSY);
        return;
    }
    enqueue(acceptor, backlog);
    post_request_when_clear(&acceptor->timer);
}

static void on_hang_up(struct watch *watch) {
    struct acceptor *acceptor = CONTAINER_OF(watch, struct acceptor, watch);
    if (acceptor->withdrawn) {
        acceptor->withdrawn->id = acceptor->request;
        cm_worker_post(listener_of(acceptor)->cm_worker, acceptor->withdrawn);
        acceptor->withdrawn = NULL;
    }
    drop(acceptor);
}

static void on_conn_req(struct acceptor *acceptor) {
    struct handshake *handshake = &acceptor->handshake;
    bool authentic = handshake_parse_sealed(handshake, &acceptor->conn_req);
    if (!conn_trusted(acceptor->kind))
        conn_message_make_anonymous(&acceptor->conn_req);
    loop_cancel(loop_of(acceptor), &acceptor->timer);
    if (!authentic || address_check(&acceptor->conn_req.address, sizeof(weft_address)) != WEFT_OK ||
        !loop_watch(loop_of(acceptor), &acceptor->watch, handshake->socket, EPOLLRDHUP,
                    on_hang_up)) {
        drop(acceptor);
    } else if (acceptor->kind == CONN_FETCH) {
        serve_fetch(acceptor);
    } else if (conn_is_further(acceptor->kind)) {
        decide_further(acceptor);
    } else if (acceptor->kind == CONN_RAIL) {
        decide_rail(acceptor);
    } else if (handshake->local && handshake->fds[0] < 0) {
        if (handshake->fds_lost)
            cm_short_of(acceptor->listen_socket->cm, EMFILE);
        refuse(acceptor, ANSWER_NO_SHM);
    } else if (listener_of(acceptor)) {
        ask_owner(acceptor);
    } else {
        decide_connection(&acceptor->timer);
    }
}

/* ---- AUTH_REQ ---- */

static bool kind_fits_socket(enum conn_kind kind, const struct listen_socket *listen_socket) {
    if (is_bootstrap(listen_socket))
        return kind == CONN_BOOTSTRAP;
    if (conn_is_further(kind)) /* a listener's port may be the only one that a client can reach */
        return !listen_socket->local;
    if (listen_socket->listener)
        return kind == CONN_KEYED || kind == CONN_KEYLESS;
    return listen_socket->local ? kind == CONN_LOCAL || kind == CONN_FETCH
                                : kind == CONN_TCP || kind == CONN_RAIL;
}

/* Whether its AUTH_REQ proves the credential of its kind, and this socket takes that kind. */
static bool verify_credential(struct acceptor *acceptor) {
    static const uint8_t no_key[NOISE_KEY];
    struct handshake *handshake = &acceptor->handshake;
    if (!conn_to_listener(acceptor->kind))
        return handshake_verify_auth_req(handshake, acceptor->listen_socket->cm->key);
    const struct credentials *credentials = &listener_of(acceptor)->credentials;
    if (acceptor->kind != CONN_KEYLESS)
        return credentials->has_key && handshake_verify_auth_req(handshake, credentials->key);
    const uint8_t *key = credentials->always_keyed ? credentials->key : no_key;
    return credentials->keyless && handshake_verify_auth_req(handshake, key);
}

static void refuse_credential(struct acceptor *acceptor) {
    const struct cm_listener *listener = listener_of(acceptor);
    if (conn_to_listener(acceptor->kind)) {
        char text[IP_TEXT_MAX];
        bool open = listener->credentials.keyless && !listener->credentials.always_keyed;
        log_line(LOG_INFO, "%s does not know the job's key", ip_text(&acceptor->from, text));
        report_refusal(acceptor, WEFT_ERR_DENIED, "the key is wrong");
        refuse(acceptor, open ? ANSWER_KEYLESS : ANSWER_DENIED);
    } else {
        uint64_t host = acceptor->listen_socket->cm->self.host;
        bool here =
            find_target(acceptor) &&
            acceptor->target == handshake_target(host, acceptor->target & ADDRESS_SERIAL_MAX);
        log_line(LOG_INFO, "refused a connection that does not know the address's secret");
        refuse(acceptor, here ? ANSWER_DENIED : ANSWER_ELSEWHERE);
    }
}

static void send_auth_rep(struct acceptor *acceptor, const struct cm_worker *cm_worker) {
    struct cm *cm = cm_worker->cm;
    struct conn_message auth_rep = {.answer = ANSWER_YES};
    if (acceptor->kind == CONN_KEYED) {
        auth_rep.token = cm_worker->identity;
        auth_rep.address =
            address_pack(&(struct address_parts){.host = cm->self.host, .port = cm->self.port});
    }
    /* The segment goes now, so that a peer that cannot take it falls back before we count on it.
     * A local AUTH_REQ never crosses a network, so it is no replay. */
    if (!handshake_send_sealed(&acceptor->handshake, &auth_rep, &cm_worker->args.local.segment_fd,
                               acceptor->kind == CONN_LOCAL))
        refuse(acceptor, acceptor->handshake.local ? ANSWER_NO_SHM : ANSWER_BUSY);
    else if (acceptor->kind != CONN_KEYLESS)
        enqueue(acceptor, &cm->authenticated);
}

static void on_auth_req(struct acceptor *acceptor) {
    struct handshake *handshake = &acceptor->handshake;
    if (!handshake_parse_auth_req(handshake, &acceptor->kind, &acceptor->target) ||
        !kind_fits_socket(acceptor->kind, acceptor->listen_socket)) {
        refuse(acceptor, ANSWER_ELSEWHERE);
        return;
    }
    const struct cm_listener *listener = listener_of(acceptor);
    const struct cm_worker *cm_worker = conn_is_further(acceptor->kind) ? find_target(acceptor)
                                        : listener                      ? listener->cm_worker
                                                                        : open_target(acceptor);
    bool authentic = verify_credential(acceptor);
    bool encryption_differs = handshake->encrypted !=
                              conn_encrypts(acceptor->kind, acceptor->listen_socket->cm->settings);
    /* WEFT_ENCRYPT changes which key a listener's client uses, so there it is the better cause. */
    if (encryption_differs && (authentic || listener)) {
        log_line(LOG_INFO, "refused a connection whose WEFT_ENCRYPT differs");
        refuse(acceptor, ANSWER_ENCRYPTION);
    } else if (!authentic) {
        refuse_credential(acceptor);
    } else if (!cm_worker) {
        decline(acceptor, ANSWER_CLOSED);
    } else {
        send_auth_rep(acceptor, cm_worker);
    }
}

/* ---- The socket ---- */

static void on_readable(struct watch *watch) {
    struct acceptor *acceptor = CONTAINER_OF(watch, struct acceptor, watch);
    char versions[CAUSE_MAX];
    switch (handshake_read(&acceptor->handshake)) {
    case READ_PARTIAL:
        break;
    case READ_WHOLE:
        if (acceptor->kind)
            on_conn_req(acceptor);
        else
            on_auth_req(acceptor);
        break;
    case READ_VERSION:
        log_line(LOG_INFO, "refused a connection with handshake version %u; ours is %u",
                 acceptor->handshake.version, HANDSHAKE_VERSION);
        report_refusal(acceptor, WEFT_ERR_VERSION,
                       handshake_versions(&acceptor->handshake, versions));
        refuse(acceptor, ANSWER_ELSEWHERE); /* its head has our version */
        break;
    case READ_FOREIGN:
    case READ_ENDED:
        drop(acceptor);
        break;
    }
}

static void on_timeout(struct timer *timer) {
    refuse(CONTAINER_OF(timer, struct acceptor, timer), ANSWER_BUSY);
}

static bool came_by_allowed_interface(const struct acceptor *acceptor) {
    const struct cm *cm = acceptor->listen_socket->cm;
    if (!acceptor->listen_socket->everywhere || !cm->settings->interfaces)
        return true;
    union ip to = {.v6 = {0}};
    socklen_t size = sizeof to;
    if (getsockname(acceptor->handshake.socket, &to.any, &size) != 0)
        return false;
    to = ip_from_socket(&to.any);
    return machine_allows(&cm->machine, &to);
}

void acceptor_begin(struct listen_socket *listen_socket, int socket, const union ip *from) {
    struct cm *cm = listen_socket->cm;
    struct acceptor *acceptor = calloc(1, sizeof *acceptor);
    if (!acceptor) {
        handshake_send_refusal(socket, ANSWER_NO_FDS);
        fd_close(&socket);
        return;
    }
    acceptor->listen_socket = listen_socket;
    listen_socket->acceptors++;
    acceptor->from = *from;
    acceptor->since = clock_now();
    handshake_begin(&acceptor->handshake, socket, listen_socket->local);
    handshake_guard(&acceptor->handshake, cm->settings->keepalive_ns);
    if (!came_by_allowed_interface(acceptor)) {
        refuse(acceptor, ANSWER_INTERFACE);
    } else if (!loop_watch(&cm->loop, &acceptor->watch, socket, EPOLLIN, on_readable)) {
        refuse(acceptor, ANSWER_NO_FDS);
    } else {
        enqueue(acceptor, &cm->unauthenticated);
        loop_after(&cm->loop, &acceptor->timer,
                   min_u64(HANDSHAKE_TIMEOUT, cm->settings->connect_ns), on_timeout);
        on_readable(&acceptor->watch);
    }
}

bool acceptor_evict_unauthenticated(struct cm *cm) {
    if (!cm->unauthenticated.count ||
        clock_now() - oldest(&cm->unauthenticated)->since < EVICTION_AGE)
        return false;
    refuse(oldest(&cm->unauthenticated), ANSWER_NO_FDS);
    return true;
}

/* The oldest of this socket in the queue, if it has at least `count` there. */
static struct acceptor *oldest_among(const struct accept_queue *accept_queue,
                                     const struct listen_socket *listen_socket, unsigned count) {
    struct acceptor *first = NULL;
    LIST_EACH (node, &accept_queue->acceptors) {
        struct acceptor *acceptor = CONTAINER_OF(node, struct acceptor, node);
        if (acceptor->listen_socket != listen_socket)
            continue;
        first = first ? first : acceptor;
        if (--count == 0)
            return first;
    }
    return NULL;
}

bool acceptors_make_room(struct listen_socket *listen_socket) {
    struct cm *cm = listen_socket->cm;
    if (!is_bootstrap(listen_socket) || listen_socket->acceptors < BOOTSTRAP_CLIENTS_MAX)
        return true;
    struct acceptor *silent =
        oldest_among(&cm->unauthenticated, listen_socket, BOOTSTRAP_CLIENTS_MAX / 3);
    if (!silent) {
        silent = oldest_among(&cm->authenticated, listen_socket, 1);
        if (!silent || clock_now() - silent->since < BOOTSTRAP_EVICTION_AGE)
            return false;
    }
    refuse(silent, ANSWER_BUSY);
    return true;
}

static void drop_from(struct accept_queue *accept_queue,
                      const struct listen_socket *listen_socket) {
    LIST_EACH (node, &accept_queue->acceptors) {
        struct acceptor *acceptor = CONTAINER_OF(node, struct acceptor, node);
        if (acceptor->listen_socket == listen_socket)
            drop(acceptor);
    }
}

void acceptors_drop(struct listen_socket *listen_socket) {
    drop_from(&listen_socket->cm->unauthenticated, listen_socket);
    drop_from(&listen_socket->cm->authenticated, listen_socket);
}

void accept_queues_init(struct cm *cm) {
    /* Most of the process's descriptors stay its own. */
    struct rlimit files = {.rlim_cur = 1024};
    (void)getrlimit(RLIMIT_NOFILE, &files);
    list_init(&cm->unauthenticated.acceptors);
    list_init(&cm->authenticated.acceptors);
    cm->unauthenticated.limit = min_u64(files.rlim_cur / 8 + 1, UNAUTHENTICATED_MAX);
    cm->authenticated.limit = min_u64(files.rlim_cur / 2 + 1, AUTHENTICATED_MAX);
}

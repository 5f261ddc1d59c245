/* The active side of a handshake. A connector reaches a worker by its address (for a connection, a
 * rail of one, or to fetch a segment), or a listener by host and port. All kinds take these steps:
 *
 *     [resolve the host] -> Happy Eyeballs -> AUTH_REP -> send CONN_REQ -> CONN_REP -> admit
 *
 * They differ in their credential, their candidate addresses and what their CONN_REQ carries. That
 * of local_attach() needs only the segment that comes with the AUTH_REP. */
#include <errno.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>

#include "base/error.h"
#include "base/fd.h"
#include "base/log.h"
#include "cm/happy_eyeballs.h"
#include "cm/listener.h"
#include "cm/resolve.h"

struct connector {
    struct eyeballs eyeballs;
    struct cm_worker *cm_worker;
    struct list node;
    struct event *event; /* that reports the outcome, until it is posted; a rail has none */
    /* The peer's. Of a listener, only its context's host and port, from a keyed AUTH_REP. */
    weft_address address;
    uint64_t token; /* for the CONN_REQ */
    uint64_t identity;
    struct held_connection *further_for; /* of CONN_RESUME and CONN_LIVENESS */
    /* Of a rail. */
    struct connection *main;
    const char *interface;
    /* Towards a listener. */
    struct lookup *lookup;
    struct watch lookup_watch;
    weft_reply private;
    uint64_t conn_req_at;
    /* Once the other side has accepted. */
    struct conn_message conn_rep;
    struct timer recheck;
};

/* What a connector's event points to. */
struct outcome {
    char why[WHY_MAX];
    struct conn_info info[]; /* only towards a listener */
};

static struct connector *connector_of(const struct eyeballs *eyeballs) {
    return CONTAINER_OF(eyeballs, struct connector, eyeballs);
}

static struct connector *connector_at(const struct list *node) {
    return CONTAINER_OF(node, struct connector, node);
}

static struct loop *loop_of(const struct connector *connector) {
    return &connector->cm_worker->cm->loop;
}

static bool to_listener(const struct connector *connector) {
    return conn_to_listener(connector->eyeballs.kind);
}

/* ---- Ending ---- */

static void drop(struct connector *connector) {
    struct cm_worker *cm_worker = connector->cm_worker;
    const struct candidate *winner = eyeballs_winner(&connector->eyeballs);
    /* The peer may have taken it for its liveness socket, and would read our death from a close. */
    if (winner && connector->eyeballs.kind == CONN_LIVENESS && winner->handshake->socket >= 0)
        socket_reset_on_close(winner->handshake->socket);
    eyeballs_stop(&connector->eyeballs);
    loop_unwatch(loop_of(connector), &connector->lookup_watch);
    loop_cancel(loop_of(connector), &connector->recheck);
    lookup_release(connector->lookup);
    list_remove(&connector->node);
    if (map_get(&cm_worker->connecting, connector->identity) == connector)
        map_remove(&cm_worker->connecting, connector->identity);
    event_free(connector->event);
    sodium_memzero(connector, sizeof *connector);
    free(connector);
    pthread_cond_broadcast(&cm_worker->cm->changed);
}

/* Ends a connector whose handshake makes no connection. */
static void finish(struct connector *connector, weft_status status, const char *why) {
    struct event *event = connector->event;
    bool gone = connector->eyeballs.candidates[0].refused;
    /* What that peer has written to our segment is delivered all the same. */
    if (connector->eyeballs.kind == CONN_LOCAL &&
        cm_worker_admit_unmapped(connector->cm_worker, &connector->address, gone)) {
        log_line(LOG_INFO, "cannot map the segment of a local peer: %s", why);
    } else if (connector->further_for) {
        resume_dial_ended(connector->further_for, connector->eyeballs.kind, status);
    } else if (event) {
        struct outcome *outcome = event_room(event);
        (void)snprintf(outcome->why, sizeof outcome->why, "%s", why);
        event->status = status;
        event->why = outcome->why;
        cm_worker_post(connector->cm_worker, event);
        connector->event = NULL;
    } else {
        log_line(LOG_INFO, "no rail by %s: %s", connector->interface, why);
    }
    drop(connector);
}

/* Only a refusal inside this host shows that the peer is no more. Another host's may be a
 * firewall's. */
static bool shown_gone(const struct eyeballs *eyeballs) {
    for (size_t i = 0; eyeballs->here && i < eyeballs->candidate_count; i++) {
        const struct candidate *candidate = &eyeballs->candidates[i];
        if (candidate->refused && (candidate->local || ip_is_loopback(&candidate->ip)))
            return true;
    }
    return false;
}

static void on_failed(struct eyeballs *eyeballs, weft_status status, const char *why) {
    if (conn_is_further(eyeballs->kind))
        status = WEFT_ERR_UNREACHABLE; /* only a sealed answer is the peer's own */
    if (status == WEFT_ERR_UNREACHABLE && eyeballs->kind == CONN_TCP && !shown_gone(eyeballs))
        connector_of(eyeballs)->event->silent = true;
    finish(connector_of(eyeballs), status, why);
}

void connector_drop(struct connector *connector) {
    if (connector)
        drop(connector);
}

bool connector_is_accepted(const struct connector *connector) {
    return eyeballs_accepted(&connector->eyeballs);
}

void connector_abandon(struct cm_worker *cm_worker, uint64_t identity) {
    connector_drop(map_get(&cm_worker->connecting, identity));
}

void connectors_abandon_rails(struct cm_worker *cm_worker, const struct connection *main) {
    LIST_EACH (node, &cm_worker->connectors) {
        if (connector_at(node)->main == main)
            drop(connector_at(node));
    }
}

bool connectors_stop(struct cm_worker *cm_worker, bool all) {
    LIST_EACH (node, &cm_worker->connectors) {
        struct connector *connector = connector_at(node);
        struct eyeballs *eyeballs = &connector->eyeballs;
        if (to_listener(connector))
            drop(connector); /* the closing worker ends the op itself */
        else if (all || eyeballs->kind != CONN_TCP || !eyeballs_winner(eyeballs))
            finish(connector, WEFT_ERR_CLOSED, "this worker is closing");
    }
    return list_empty(&cm_worker->connectors);
}

bool cm_connect_cancel(struct cm_worker *cm_worker, uint64_t id) {
    bool found = false;
    loop_lock(&cm_worker->cm->loop);
    LIST_EACH (node, &cm_worker->connectors) {
        struct connector *connector = connector_at(node);
        if (to_listener(connector) && connector->event->id == id) {
            drop(connector);
            found = true;
        }
    }
    loop_unlock(&cm_worker->cm->loop);
    return found;
}

/* ---- The handshake ---- */

bool connector_committed(const struct cm_worker *cm_worker, uint64_t identity) {
    struct connector *connector = map_get(&cm_worker->connecting, identity);
    return connector && eyeballs_winner(&connector->eyeballs);
}

bool connector_awaits(const struct cm_worker *cm_worker, uint64_t session) {
    LIST_EACH (node, &cm_worker->connectors) {
        const struct eyeballs *eyeballs = &connector_at(node)->eyeballs;
        const struct candidate *winner = eyeballs_winner(eyeballs);
        if ((winner && handshake_session(winner->handshake) == session) ||
            eyeballs_cut(eyeballs, session))
            return true;
    }
    return false;
}

bool connector_committed_to_listener(const struct cm_worker *cm_worker,
                                     const weft_address *address) {
    struct address_parts wanted = address_unpack(address);
    LIST_EACH (node, &cm_worker->connectors) {
        struct connector *connector = connector_at(node);
        if (!to_listener(connector) || !eyeballs_winner(&connector->eyeballs))
            continue;
        struct address_parts server = address_unpack(&connector->address);
        if (server.port && server.port == wanted.port && server.host == wanted.host)
            return true;
    }
    return false;
}

/* The other side has said no, in an AUTH_REP or a CONN_REP. */
static void on_declined(struct candidate *candidate, enum answer answer) {
    struct connector *connector = connector_of(candidate->eyeballs);
    bool listener = to_listener(connector);
    if (answer == ANSWER_CLOSED) {
        finish(connector, WEFT_ERR_PEER_CLOSED,
               listener ? "the listener closed before it had answered" : "that worker has closed");
    } else if (answer == ANSWER_REJECTED) {
        finish(connector, WEFT_ERR_REJECTED, "the listener's owner rejected the request");
    } else if (listener && answer == ANSWER_NO_TCP) {
        finish(connector, WEFT_ERR_UNREACHABLE,
               "only TCP can reach it; add tcp to WEFT_TRANSPORTS on both sides");
    } else if (!listener && answer == ANSWER_NO_TOKEN) {
        finish(connector, WEFT_ERR_DENIED, "it offers no such segment");
    } else if (!listener && answer == ANSWER_DUPLICATE) {
        /* Either its own connect reaches us first, or it has yet to forget an old connection. */
        pthread_cond_broadcast(&connector->cm_worker->cm->changed);
        eyeballs_extend(candidate->eyeballs);
        candidate_retry(candidate, "it still has an earlier connection to this worker");
    } else {
        candidate_fail(candidate, WEFT_ERR_UNREACHABLE, "its answer makes no sense");
    }
}

/* Gives the candidate up if it returns false. */
static bool received_descriptor(struct candidate *candidate) {
    if (candidate->handshake->fds[0] >= 0)
        return true;
    if (candidate->handshake->fds_lost)
        cm_short_of(candidate->eyeballs->cm, EMFILE);
    candidate_no_shm(candidate, "this process is out of file descriptors, or may not receive them");
    return false;
}

static void send_conn_req(struct connector *connector, struct candidate *candidate,
                          const struct conn_message *auth_rep, bool with_fds) {
    struct cm_worker *cm_worker = connector->cm_worker;
    struct conn_message conn_req = {.token = connector->token, .private = connector->private};
    if (conn_trusted(connector->eyeballs.kind))
        cm_worker_identify(cm_worker, &conn_req);
    if (connector->eyeballs.kind == CONN_KEYED) {
        connector->address = (weft_address){{0}}; /* so that an earlier try does not count */
        conn_req.has_connection = cm_worker_knows(cm_worker, auth_rep->token) ||
                                  connector_committed_to_listener(cm_worker, &auth_rep->address);
        connector->address = auth_rep->address;
    }
    if (connector->eyeballs.kind == CONN_BOOTSTRAP)
        conn_req.token = eyeballs_time_left(&connector->eyeballs);
    connector->conn_req_at = clock_now();
    if (connector->eyeballs.kind != CONN_FETCH && !connector->further_for)
        cm_worker_offer_credit(cm_worker, candidate->handshake);
    if (handshake_send_sealed(candidate->handshake, &conn_req, &cm_worker->args.local.segment_fd,
                              with_fds))
        return;
    if (with_fds)
        candidate_no_shm(candidate, "this process cannot pass file descriptors");
    else
        candidate_error(candidate, errno);
}

/* The earlier try that the other side has admitted, if it names one in place of a yes. */
static struct handshake *admitted_try(const struct connector *connector) {
    return connector->conn_rep.answer == ANSWER_DUPLICATE
               ? eyeballs_cut(&connector->eyeballs, connector->conn_rep.token)
               : NULL;
}

static void admit(struct connector *connector) {
    const struct candidate *winner = eyeballs_winner(&connector->eyeballs);
    struct handshake *cut = admitted_try(connector);
    struct admission admission = {.handshake = cut ? cut : winner->handshake,
                                  .cut = cut,
                                  .peer = &connector->conn_rep,
                                  .ip = &winner->ip,
                                  .active = true,
                                  .keyed = connector->eyeballs.kind == CONN_KEYED,
                                  .trusted = conn_trusted(connector->eyeballs.kind),
                                  .prelude = to_listener(connector) ? connector->event : NULL,
                                  .main = connector->main,
                                  .interface = connector->interface};
    if (cm_worker_admit(connector->cm_worker, &admission) < 0) {
        finish(connector, WEFT_ERR_NO_MEMORY, "out of memory for the connection");
        return;
    }
    if (to_listener(connector)) {
        connector->event = NULL;
        connector_abandon(connector->cm_worker, address_identity(&connector->conn_rep.address));
    }
    drop(connector);
}

static void on_auth_rep(struct candidate *candidate, const struct conn_message *auth_rep) {
    const struct eyeballs *eyeballs = candidate->eyeballs;
    struct connector *connector = connector_of(eyeballs);
    bool shm = candidate->local && eyeballs->kind != CONN_FETCH;
    if (auth_rep->answer != ANSWER_YES)
        on_declined(candidate, auth_rep->answer);
    else if (eyeballs->kind == CONN_KEYLESS &&
             !(eyeballs->cm->settings->transports & TRANSPORT_TCP))
        finish(connector, WEFT_ERR_UNREACHABLE,
               "without its key only TCP can be used; add tcp to WEFT_TRANSPORTS");
    else if (shm && !received_descriptor(candidate))
        return;
    else if (eyeballs->kind == CONN_LOCAL)
        admit(connector);
    else
        send_conn_req(connector, candidate, auth_rep, shm);
}

/* A listener has accepted. An earlier connection that its worker has closed must end here too
 * before the new one begins. */
static void complete_when_clear(struct timer *timer) {
    struct connector *connector = CONTAINER_OF(timer, struct connector, recheck);
    const struct conn_message *conn_rep = &connector->conn_rep;
    uint64_t since =
        cm_worker_connected_at(connector->cm_worker, address_identity(&conn_rep->address));
    bool by_address = conn_rep->answer == ANSWER_BY_ADDRESS;
    bool stale =
        by_address ? !conn_rep->has_connection && since < connector->conn_req_at : since != NEVER;
    if (stale)
        loop_recheck(loop_of(connector), timer, connector->conn_req_at, complete_when_clear);
    else if (by_address)
        finish(connector, WEFT_OK, "");
    else
        admit(connector);
}

static void finish_fetch(struct connector *connector, struct candidate *candidate) {
    if (!received_descriptor(candidate))
        return;
    connector->event->fd = candidate->handshake->fds[0];
    candidate->handshake->fds[0] = -1;
    finish(connector, WEFT_OK, "");
}

static void on_conn_rep(struct candidate *candidate, const struct conn_message *received) {
    struct connector *connector = connector_of(candidate->eyeballs);
    enum conn_kind kind = connector->eyeballs.kind;
    struct conn_message *conn_rep = &connector->conn_rep;
    *conn_rep = *received;
    if (!conn_trusted(kind))
        conn_message_make_anonymous(conn_rep);
    if (to_listener(connector))
        *connector->event->info = (struct conn_info){.keyed = kind == CONN_KEYED,
                                                     .address = conn_rep->address,
                                                     .private = conn_rep->private};
    else
        conn_rep->address = connector->address;

    bool accepted = conn_rep->answer == ANSWER_YES || admitted_try(connector) ||
                    (conn_rep->answer == ANSWER_BY_ADDRESS && kind == CONN_KEYED);
    if (!accepted) {
        on_declined(candidate, conn_rep->answer);
        return;
    }
    if (kind == CONN_FETCH) {
        finish_fetch(connector, candidate);
        return;
    }
    loop_unwatch(loop_of(connector), &candidate->watch);
    if (connector->further_for) {
        resume_add_socket(connector->further_for, kind, handshake_take_socket(candidate->handshake),
                          &candidate->ip, true);
        finish(connector, WEFT_OK, "");
        return;
    }
    weft_status status = address_check(&conn_rep->address, sizeof conn_rep->address);
    if (status != WEFT_OK)
        finish(connector, status, weft_last_error());
    else if (to_listener(connector))
        complete_when_clear(&connector->recheck);
    else
        admit(connector);
}

/* ---- Starting ---- */

/* With its event, but with no key and no candidates yet. NULL without memory. */
static struct connector *connector_new(struct cm_worker *cm_worker, enum conn_kind kind,
                                       uint64_t id) {
    static const struct eyeballs_ops ops = {on_auth_rep, on_conn_rep, on_failed};
    struct connector *connector = calloc(1, sizeof *connector);
    if (!connector)
        return NULL;
    connector->eyeballs = (struct eyeballs){.ops = &ops, .cm = cm_worker->cm, .kind = kind};
    connector->cm_worker = cm_worker;
    list_init(&connector->node);
    if (!conn_is_further(kind))
        list_append(&cm_worker->connectors, &connector->node);
    if (kind == CONN_RAIL || conn_is_further(kind))
        return connector;

    if (conn_to_listener(kind))
        connector->event =
            event_new(EVENT_CONN_REP, sizeof(struct outcome) + sizeof(struct conn_info));
    else
        connector->event = event_new(kind == CONN_FETCH ? EVENT_FETCHED : EVENT_UNREACHABLE,
                                     sizeof(struct outcome));
    if (!connector->event) {
        drop(connector);
        return NULL;
    }
    connector->event->id = id;
    if (conn_to_listener(kind))
        connector->event->info = ((struct outcome *)event_room(connector->event))->info;
    return connector;
}

/* Its credential is the address's secret. */
static void aim_at_address(struct connector *connector, const weft_address *address,
                           uint64_t token) {
    struct eyeballs *eyeballs = &connector->eyeballs;
    struct address_parts peer = address_unpack(address);
    connector->address = connector->conn_rep.address = *address;
    connector->token = token;
    eyeballs->here = peer.host == eyeballs->cm->machine.host;
    connector->identity = address_identity(address);
    eyeballs->target = handshake_target(peer.host, peer.serial);
    memcpy(eyeballs->secret, peer.secret, ADDRESS_SECRET);
    secret_to_key(peer.secret, eyeballs->key);
}

/* An IP address that is also ours leads back here, as that of a container bridge does. */
static void add_tcp_candidates(struct eyeballs *eyeballs, const struct address_parts *peer) {
    const struct machine *machine = &eyeballs->cm->machine;
    const union ip *foreign[ADDRESS_IPS];
    size_t count = 0;
    for (const union ip *ip = peer->ips; ip < peer->ips + peer->ip_count; ip++)
        if (!machine_owns(machine, ip))
            foreign[count++] = ip;
    if (eyeballs->here || !count) {
        union ip v4 = ip_loopback(AF_INET, peer->port);
        union ip v6 = ip_loopback(AF_INET6, peer->port);
        eyeballs_add(eyeballs, &v4, SECOND);
        eyeballs_add(eyeballs, &v6, SECOND);
    }
    for (size_t i = 0; i < count; i++)
        eyeballs_add(eyeballs, foreign[i], ATTEMPT_DELAY);
    if (eyeballs->here)
        eyeballs->advice = "its process has probably ended";
    else if (count)
        eyeballs->advice = "check that it runs, any firewall (WEFT_PORT) and its WEFT_INTERFACES";
    else
        eyeballs->advice = "it has no IP address but those that this host has too; set "
                           "WEFT_INTERFACES or WEFT_ADVERTISE there";
}

static void add_candidates(struct connector *connector) {
    struct eyeballs *eyeballs = &connector->eyeballs;
    struct address_parts peer = address_unpack(&connector->address);
    uint64_t shared = peer.transports & address_transports(&connector->cm_worker->address);
    eyeballs->advice = "the two workers have no transport in common; check WEFT_TRANSPORTS";
    if (shared & TRANSPORT_SHM) {
        eyeballs_add(eyeballs, NULL, NEVER);
        eyeballs->advice = eyeballs->here
                               ? "its process has probably ended, or the address's secret is wrong"
                               : "it is on another host or network namespace, which needs tcp in "
                                 "WEFT_TRANSPORTS on both sides";
    }
    if (shared & TRANSPORT_TCP && eyeballs->kind == CONN_TCP)
        add_tcp_candidates(eyeballs, &peer);
}

weft_status connector_start(struct cm_worker *cm_worker, enum conn_kind kind,
                            const weft_address *address, uint64_t token, uint64_t id) {
    if (cm_worker->stopped)
        return error_set(WEFT_ERR_CLOSED, "this worker is closing");
    struct connector *connector = connector_new(cm_worker, kind, id);
    if (!connector)
        return error_no_memory("a connection");
    aim_at_address(connector, address, token);
    connector->event->identity = connector->identity;
    if (kind != CONN_FETCH && !map_put(&cm_worker->connecting, connector->identity, connector)) {
        drop(connector);
        return error_no_memory("a connection");
    }
    add_candidates(connector);
    eyeballs_start(&connector->eyeballs);
    return WEFT_OK;
}

struct connector *connector_start_further(struct held_connection *held, enum conn_kind kind,
                                          bool first_path_only) {
    struct connector *connector = connector_new(held->cm_worker, kind, 0);
    if (!connector)
        return NULL;
    struct address_parts peer = address_unpack(&held->address);
    connector->further_for = held;
    connector->eyeballs.proven = held->ip;
    aim_at_address(connector, &held->address, held->session);
    if (held->connection.active)
        eyeballs_add(&connector->eyeballs, &held->ip, ATTEMPT_DELAY);
    if (!first_path_only)
        add_tcp_candidates(&connector->eyeballs, &peer);
    eyeballs_start(&connector->eyeballs);
    return connector;
}

/* Addresses that leave by one interface make at most one rail, so they are its candidates. */
void connectors_start_rails(struct cm_worker *cm_worker, struct connection *main,
                            const weft_address *address, const union ip *ip, uint64_t session) {
    const struct machine *machine = &cm_worker->cm->machine;
    struct address_parts peer = address_unpack(address);
    struct connector *rails[ADDRESS_IPS];
    size_t count = 0;
    if (peer.host == machine->host || peer.ip_count < 2)
        return;
    const struct machine_ip *taken = machine_route(machine, ip);
    for (const union ip *to = peer.ips; taken && to < peer.ips + peer.ip_count; to++) {
        const struct machine_ip *by = machine_owns(machine, to) ? NULL : machine_route(machine, to);
        if (!by || !by->rail || by == taken)
            continue;
        size_t i = 0;
        while (i < count && rails[i]->interface != by->interface)
            i++;
        if (i == count) {
            struct connector *rail = connector_new(cm_worker, CONN_RAIL, 0);
            if (!rail)
                return;
            aim_at_address(rail, address, session);
            rail->main = main;
            rail->interface = by->interface;
            rail->eyeballs.advice = "the peer is reached without it";
            eyeballs_start(&rail->eyeballs);
            rails[count++] = rail;
        }
        eyeballs_add(&rails[i]->eyeballs, to, ATTEMPT_DELAY);
    }
}

void connector_start_flow(struct held_connection *held, unsigned number) {
    static const char *const names[] = {"flow 2", "flow 3", "flow 4", "flow 5",
                                        "flow 6", "flow 7", "flow 8"};
    struct connector *flow = connector_new(held->cm_worker, CONN_RAIL, 0);
    if (!flow)
        return;
    aim_at_address(flow, &held->address, held->session);
    flow->main = &held->connection;
    flow->interface = names[number % COUNT_OF(names)];
    union ip to = ip_from_bytes(held->ip.any.sa_family, ip_bytes(&held->ip),
                                address_unpack(&held->address).port);
    eyeballs_add(&flow->eyeballs, &to, ATTEMPT_DELAY);
    eyeballs_start(&flow->eyeballs);
}

/* Its credential is the job's key, or none. */
static void aim_at_listener(struct connector *connector, const struct credentials *credentials,
                            const void *data, size_t size) {
    struct eyeballs *eyeballs = &connector->eyeballs;
    eyeballs->may_go_keyless = credentials->keyless && !eyeballs->cm->settings->encrypt;
    memcpy(eyeballs->key, credentials->key, NOISE_KEY);
    connector->private.length = size;
    if (size)
        memcpy(connector->private.data, data, size);
}

static void try_ips(struct connector *connector, const union ip *ips, size_t count) {
    uint64_t delay = connector->eyeballs.kind == CONN_BOOTSTRAP ? 0 : ATTEMPT_DELAY;
    for (size_t i = 0; i < count; i++)
        eyeballs_add(&connector->eyeballs, &ips[i], delay);
    eyeballs_start(&connector->eyeballs);
}

static void on_resolved(struct watch *watch) {
    struct connector *connector = CONTAINER_OF(watch, struct connector, lookup_watch);
    const struct lookup *lookup = connector->lookup;
    if (!atomic_load(&lookup->done))
        return;
    loop_unwatch(loop_of(connector), watch);
    if (lookup->count)
        try_ips(connector, lookup->ips, lookup->count);
    else
        finish(connector, WEFT_ERR_UNREACHABLE, lookup->why);
}

weft_status cm_connect(struct cm_worker *cm_worker, const struct credentials *credentials,
                       const weft_connect_args *args, uint64_t id) {
    struct loop *loop = &cm_worker->cm->loop;
    struct lookup *lookup = NULL;
    union ip ip;
    size_t count = 1;
    weft_status status = ip_resolve(args->host, args->port, true, &ip, &count);
    if (status != WEFT_OK)
        status = lookup_start(args->host, args->port, &lookup);
    if (status != WEFT_OK)
        return status;

    loop_lock(loop);
    struct connector *connector =
        connector_new(cm_worker, credentials->has_key ? CONN_KEYED : CONN_KEYLESS, id);
    if (connector) {
        aim_at_listener(connector, credentials, args->data, args->length);
        connector->eyeballs.advice = "check that the server listens there, and any firewall";
        connector->lookup = lookup;
        if (!lookup) {
            try_ips(connector, &ip, count);
        } else if (!loop_watch(loop, &connector->lookup_watch, lookup->fd, EPOLLIN, on_resolved)) {
            status = error_errno("cannot wait for \"%s\" to be resolved", args->host);
            drop(connector);
        }
    } else {
        lookup_release(lookup);
        status = error_no_memory("a connection");
    }
    loop_unlock(loop);
    return status;
}

weft_status cm_connect_bootstrap(struct cm_worker *cm_worker, const struct credentials *credentials,
                                 const union ip *ips, size_t ip_count, const void *data,
                                 size_t size, uint64_t deadline) {
    loop_lock(&cm_worker->cm->loop);
    struct connector *connector = connector_new(cm_worker, CONN_BOOTSTRAP, 0);
    if (connector) {
        aim_at_listener(connector, credentials, data, size);
        connector->eyeballs.retry_until = deadline;
        try_ips(connector, ips, ip_count);
    }
    loop_unlock(&cm_worker->cm->loop);
    return connector ? WEFT_OK : error_no_memory("a connection");
}

/* Reaching a worker by its address: which routes to race, the hello, and what each verdict means.
 * A dial is for a connection, for a rail of one, or to fetch a segment through a short one. */
#include "cm/happy_eyeballs.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/fd.h"
#include "base/log.h"
#include "mem/segment.h"

struct dial {
    struct race race;
    struct cm_worker *cm_worker;
    struct list node;
    weft_address address;
    uint64_t token;
    int pair_fd;
    struct event *event;     /* EVENT_UNREACHABLE or EVENT_FETCHED, until it is posted */
    struct connection *main; /* this and the next are a rail's, which has no event */
    const char *interface;
};

static struct dial *dial_of(const struct race *race) {
    return CONTAINER_OF(race, struct dial, race);
}

bool dial_committed(const struct cm_worker *cm_worker, uint64_t identity) {
    const struct dial *dial = map_get(&cm_worker->dialling, identity);
    return dial && race_winner(&dial->race);
}

static void dial_drop(struct dial *dial) {
    struct cm_worker *cm_worker = dial->cm_worker;
    race_stop(&dial->race);
    list_remove(&dial->node);
    if (dial->race.way == WAY_TCP)
        map_remove(&cm_worker->dialling, dial->race.target);
    fd_close(&dial->pair_fd);
    event_free(dial->event);
    free(dial);
    pthread_cond_broadcast(&cm_worker->cm->changed);
}

void dial_abandon(struct cm_worker *cm_worker, uint64_t identity) {
    struct dial *dial = map_get(&cm_worker->dialling, identity);
    if (dial)
        dial_drop(dial);
}

static void report(struct race *race, weft_status status, const char *why) {
    struct dial *dial = dial_of(race);
    if (dial->main) {
        log_line(LOG_INFO, "no rail by %s: %s", dial->interface, why);
        dial_drop(dial);
        return;
    }
    (void)snprintf(event_room(dial->event), WHY_MAX, "%s", why);
    dial->event->status = status;
    dial->event->why = event_room(dial->event);
    cm_worker_post(dial->cm_worker, dial->event);
    dial->event = NULL;
    dial_drop(dial);
}

/* Only a refusal shows that the peer is no more: one on this host if it lives here, or else one
 * from each address that leads away from this host. */
static bool shown_gone(const struct race *race) {
    size_t tried = 0, refusals = 0;
    for (const struct route *route = race->routes; route < race->routes + race->route_count;
         route++) {
        if (race->here == (route->local || ip_is_loopback(&route->ip))) {
            tried++;
            refusals += route->refused;
        }
    }
    return refusals && (race->here || refusals == tried);
}

static void on_lost(struct race *race, weft_status status, const char *why) {
    if (status == WEFT_ERR_UNREACHABLE && race->way == WAY_TCP && !shown_gone(race))
        dial_of(race)->event->silent = true;
    report(race, status, why);
}

bool dials_stop(struct cm_worker *cm_worker, bool all) {
    LIST_EACH (node, &cm_worker->dials) {
        struct dial *dial = CONTAINER_OF(node, struct dial, node);
        if (all || dial->race.way != WAY_TCP || !race_winner(&dial->race))
            report(&dial->race, WEFT_ERR_CLOSED, "this worker is closing");
    }
    return list_empty(&cm_worker->dials);
}

static void on_no(struct route *route, enum answer answer) {
    if (answer == ANSWER_CLOSED) {
        report(route->race, WEFT_ERR_PEER_CLOSED, "that worker has closed");
    } else if (answer == ANSWER_NO_TOKEN) {
        report(route->race, WEFT_ERR_DENIED, "it offers no such segment");
    } else if (answer == ANSWER_DUPLICATE) {
        /* Either its dial reaches us first, or it has yet to forget an old connection. */
        pthread_cond_broadcast(&route->race->cm->changed);
        race_extend(route->race);
        route_rest(route, "it still has an earlier connection to this worker");
    } else {
        route_fail(route, WEFT_ERR_UNREACHABLE, "its answer makes no sense");
    }
}

static bool has_descriptor(struct route *route) {
    if (route->handshake->fds[0] >= 0)
        return true;
    if (route->handshake->fds_lost)
        cm_short_of(route->race->cm, EMFILE);
    route_no_shm(route, "this process is out of file descriptors, or may not receive them");
    return false;
}

static void on_welcome(struct route *route, const struct greeting *welcome) {
    struct dial *dial = dial_of(route->race);
    const struct cm_worker_args *args = &dial->cm_worker->args;
    bool shares = route->local && dial->race.way != WAY_FETCH;
    if (welcome->answer != ANSWER_YES) {
        on_no(route, welcome->answer);
        return;
    }
    if (shares && !has_descriptor(route))
        return;
    fd_close(&dial->pair_fd);
    if (shares && segment_create("weft-pair", args->pair_size, &dial->pair_fd) != WEFT_OK) {
        cm_short_of(dial->race.cm, errno);
        route_no_shm(route, weft_last_error());
        return;
    }
    struct greeting hello = {.token = dial->token};
    const int fds[] = {args->doorbell_fd, dial->pair_fd};
    cm_worker_introduce(dial->cm_worker, &hello);
    cm_worker_offer_credit(dial->cm_worker, route->handshake);
    if (handshake_send_greeting(route->handshake, &hello, fds, shares ? COUNT_OF(fds) : 0))
        return;
    if (shares)
        route_no_shm(route, "this process cannot pass file descriptors");
    else
        route_error(route, errno);
}

static void on_verdict(struct route *route, struct greeting *verdict) {
    struct dial *dial = dial_of(route->race);
    if (verdict->answer != ANSWER_YES) {
        on_no(route, verdict->answer);
    } else if (dial->race.way == WAY_FETCH) {
        if (!has_descriptor(route))
            return;
        dial->event->fd = route->handshake->fds[0];
        route->handshake->fds[0] = -1;
        report(&dial->race, WEFT_OK, "");
    } else {
        verdict->address = dial->address;
        loop_unwatch(&dial->race.cm->loop, &route->watch);
        if (cm_worker_admit(dial->cm_worker, &(struct admission){.handshake = route->handshake,
                                                                 .pair_fd = &dial->pair_fd,
                                                                 .peer = verdict,
                                                                 .ip = &route->ip,
                                                                 .dialled = true,
                                                                 .main = dial->main,
                                                                 .interface = dial->interface,
                                                                 .trusted = true}) >= 0)
            dial_drop(dial);
        else
            report(&dial->race, WEFT_ERR_NO_MEMORY, "out of memory for the connection");
    }
}

static const struct race_ops dial_ops = {on_welcome, on_verdict, on_lost};

/* An IP address that is also ours leads back here, as that of a container bridge does. */
static void add_tcp_routes(struct race *race, const struct address_parts *peer) {
    const struct machine *machine = &race->cm->machine;
    const union ip *foreign[ADDRESS_IPS];
    size_t count = 0;
    for (const union ip *ip = peer->ips; ip < peer->ips + peer->ip_count; ip++)
        if (!machine_owns(machine, ip))
            foreign[count++] = ip;
    if (race->here || !count) {
        union ip v4 = ip_loopback(AF_INET, peer->port);
        union ip v6 = ip_loopback(AF_INET6, peer->port);
        race_add(race, &v4, SECOND);
        race_add(race, &v6, SECOND);
    }
    for (size_t i = 0; i < count; i++)
        race_add(race, foreign[i], RACE_STAGGER);
    if (race->here)
        race->advice = "its process has probably ended";
    else if (count)
        race->advice = "check that it runs, any firewall (WEFT_PORT) and its WEFT_INTERFACES";
    else
        race->advice = "it has no IP address but those that this host has too; set "
                       "WEFT_INTERFACES or WEFT_ADVERTISE there";
}

static void add_routes(struct dial *dial, const struct address_parts *peer) {
    struct race *race = &dial->race;
    uint64_t shared = peer->transports & address_transports(&dial->cm_worker->address);
    race->advice = "the two workers have no transport in common; check WEFT_TRANSPORTS";
    if (shared & TRANSPORT_SHM) {
        race_add(race, NULL, NEVER);
        race->advice = race->here
                           ? "its process has probably ended, or the address's secret is wrong"
                           : "it is on another host or network namespace, which needs tcp in "
                             "WEFT_TRANSPORTS on both sides";
    }
    if (shared & TRANSPORT_TCP && race->way != WAY_FETCH)
        add_tcp_routes(race, peer);
}

static void prepare(struct dial *dial, struct cm_worker *cm_worker, const weft_address *address,
                    enum way way, uint64_t token) {
    struct address_parts peer = address_unpack(address);
    *dial = (struct dial){.race = {.ops = &dial_ops,
                                   .cm = cm_worker->cm,
                                   .way = way,
                                   .here = peer.host == cm_worker->cm->machine.host,
                                   .target = peer.identity},
                          .cm_worker = cm_worker,
                          .address = *address,
                          .token = token,
                          .pair_fd = -1};
    memcpy(dial->race.secret, peer.secret, ADDRESS_SECRET);
    secret_to_key(peer.secret, dial->race.key);
    list_append(&cm_worker->dials, &dial->node);
    race_start(&dial->race);
}

weft_status dial_begin(struct cm_worker *cm_worker, const weft_address *address, uint64_t token,
                       const uint64_t *id) {
    if (cm_worker->stopped)
        return error_set(WEFT_ERR_CLOSED, "this worker is closing");
    struct address_parts peer = address_unpack(address);
    struct dial *dial = calloc(1, sizeof *dial);
    struct event *event = event_new(id ? EVENT_FETCHED : EVENT_UNREACHABLE, WHY_MAX);
    if (!dial || !event || (!id && !map_put(&cm_worker->dialling, peer.identity, dial))) {
        free(dial);
        event_free(event);
        return error_no_memory("a connection");
    }
    event->identity = peer.identity;
    event->id = id ? *id : 0;
    prepare(dial, cm_worker, address, id ? WAY_FETCH : WAY_TCP, token);
    dial->event = event;
    add_routes(dial, &peer);
    return WEFT_OK;
}

/* ---- Rails ---- */

/* Addresses that leave by one interface are no more than one rail, so they race each other. */
void dial_rails(struct cm_worker *cm_worker, struct connection *main, const weft_address *address,
                const union ip *ip, uint64_t session) {
    const struct machine *machine = &cm_worker->cm->machine;
    struct address_parts peer = address_unpack(address);
    struct dial *dials[ADDRESS_IPS];
    size_t count = 0;
    if (peer.host == machine->host || peer.ip_count < 2)
        return;
    const struct machine_ip *taken = machine_route(machine, ip);
    for (const union ip *to = peer.ips; taken && to < peer.ips + peer.ip_count; to++) {
        const struct machine_ip *by = machine_owns(machine, to) ? NULL : machine_route(machine, to);
        if (!by || !by->rail || by == taken)
            continue;
        size_t i = 0;
        while (i < count && dials[i]->interface != by->interface)
            i++;
        if (i == count) {
            if (!(dials[i] = malloc(sizeof *dials[i])))
                return;
            prepare(dials[count++], cm_worker, address, WAY_RAIL, session);
            dials[i]->main = main;
            dials[i]->interface = by->interface;
            dials[i]->race.advice = "the peer is reached without it";
        }
        race_add(&dials[i]->race, to, RACE_STAGGER);
    }
}

void dial_abandon_rails(struct cm_worker *cm_worker, const struct connection *main) {
    LIST_EACH (node, &cm_worker->dials) {
        if (CONTAINER_OF(node, struct dial, node)->main == main)
            dial_drop(CONTAINER_OF(node, struct dial, node));
    }
}

/* A listener's client on the async thread: resolve the host, race its addresses, and wait for the
 * verdict of the listener's owner. */
#include "cm/listener.h"

#include <errno.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>

#include "base/error.h"
#include "cm/happy_eyeballs.h"
#include "cm/resolve.h"

struct answer_room {
    struct introduction introduction;
    char why[WHY_MAX];
};

struct visit {
    struct race race;
    struct cm_worker *cm_worker;
    struct list node;
    uint64_t id;
    struct event *event; /* until it is posted */
    struct lookup *lookup;
    struct watch lookup_watch;
    weft_reply private;
    uint64_t hello_at;
    weft_address server; /* from a keyed welcome: only the host and the port of its context */
    /* Once it is accepted. */
    struct route *route;
    struct greeting verdict;
    struct timer recheck;
};

static struct visit *visit_of(const struct race *race) {
    return CONTAINER_OF(race, struct visit, race);
}

static void drop(struct visit *visit) {
    struct loop *loop = &visit->race.cm->loop;
    race_stop(&visit->race);
    loop_unwatch(loop, &visit->lookup_watch);
    loop_cancel(loop, &visit->recheck);
    lookup_release(visit->lookup);
    list_remove(&visit->node);
    event_free(visit->event);
    sodium_memzero(visit, sizeof *visit);
    free(visit);
}

static void report(struct race *race, weft_status status, const char *why) {
    struct visit *visit = visit_of(race);
    struct answer_room *room = event_room(visit->event);
    (void)snprintf(room->why, sizeof room->why, "%s", why);
    visit->event->status = status;
    visit->event->why = room->why;
    cm_worker_post(visit->cm_worker, visit->event);
    visit->event = NULL;
    drop(visit);
}

bool visit_committed(const struct cm_worker *cm_worker, const weft_address *address) {
    struct address_parts wanted = address_unpack(address);
    LIST_EACH (node, &cm_worker->visits) {
        const struct visit *visit = CONTAINER_OF(node, struct visit, node);
        struct address_parts server = address_unpack(&visit->server);
        if (race_winner(&visit->race) && server.port && server.port == wanted.port &&
            server.host == wanted.host)
            return true;
    }
    return false;
}

static void on_welcome(struct route *route, const struct greeting *welcome) {
    struct visit *visit = visit_of(route->race);
    struct greeting hello = {.private = visit->private};
    if (visit->race.way == WAY_KEYED) {
        cm_worker_introduce(visit->cm_worker, &hello);
        visit->server = (weft_address){{0}}; /* so that an earlier try does not count */
        hello.acquainted = cm_worker_knows(visit->cm_worker, welcome->token) ||
                           visit_committed(visit->cm_worker, &welcome->address);
        visit->server = welcome->address;
    } else if (!(visit->race.cm->settings->transports & TRANSPORT_TCP)) {
        report(&visit->race, WEFT_ERR_UNREACHABLE,
               "without its key only TCP can be used; add tcp to WEFT_TRANSPORTS");
        return;
    }
    visit->hello_at = clock_now();
    cm_worker_offer_credit(visit->cm_worker, route->handshake);
    if (!handshake_send_greeting(route->handshake, &hello, NULL, 0))
        route_error(route, errno);
}

static void admit(struct visit *visit) {
    uint64_t identity = address_identity(&visit->verdict.address);
    if (cm_worker_admit(visit->cm_worker,
                        &(struct admission){.handshake = visit->route->handshake,
                                            .peer = &visit->verdict,
                                            .ip = &visit->route->ip,
                                            .dialled = true,
                                            .trusted = visit->race.way == WAY_KEYED,
                                            .prelude = visit->event}) < 0) {
        report(&visit->race, WEFT_ERR_NO_MEMORY, "out of memory for the connection");
        return;
    }
    dial_abandon(visit->cm_worker, identity);
    visit->event = NULL;
    drop(visit);
}

static void settle(struct timer *timer) {
    struct visit *visit = CONTAINER_OF(timer, struct visit, recheck);
    const struct greeting *verdict = &visit->verdict;
    uint64_t since = cm_worker_connected_at(visit->cm_worker, address_identity(&verdict->address));
    bool introduced = verdict->answer == ANSWER_INTRODUCED;
    /* A connection that the server has closed must end here before the new one begins. */
    if (introduced ? !verdict->acquainted && since < visit->hello_at : since != NEVER)
        loop_recheck(&visit->race.cm->loop, timer, visit->hello_at, settle);
    else if (introduced)
        report(&visit->race, WEFT_OK, "");
    else
        admit(visit);
}

static void on_verdict(struct route *route, struct greeting *verdict) {
    struct visit *visit = visit_of(route->race);
    struct introduction *introduction = visit->event->introduction;
    introduction->keyed = visit->race.way == WAY_KEYED;
    introduction->private = verdict->private;
    if (!introduction->keyed)
        greeting_make_anonymous(verdict);
    introduction->address = verdict->address;
    bool accepted = verdict->answer == ANSWER_YES ||
                    (verdict->answer == ANSWER_INTRODUCED && introduction->keyed);
    if (verdict->answer == ANSWER_REJECTED) {
        report(&visit->race, WEFT_ERR_REJECTED, "the listener's owner rejected the request");
    } else if (verdict->answer == ANSWER_CLOSED) {
        report(&visit->race, WEFT_ERR_PEER_CLOSED, "the listener closed before it had answered");
    } else if (verdict->answer == ANSWER_NO_TCP) {
        report(&visit->race, WEFT_ERR_UNREACHABLE,
               "only TCP can reach it; add tcp to WEFT_TRANSPORTS on both sides");
    } else if (!accepted) {
        route_fail(route, WEFT_ERR_UNREACHABLE, "its answer makes no sense");
    } else {
        weft_status status = address_check(&verdict->address, sizeof verdict->address);
        if (status != WEFT_OK) {
            report(&visit->race, status, weft_last_error());
            return;
        }
        loop_unwatch(&visit->race.cm->loop, &route->watch);
        visit->route = route;
        visit->verdict = *verdict;
        settle(&visit->recheck);
    }
}

static const struct race_ops visit_ops = {on_welcome, on_verdict, report};

static void start_race(struct visit *visit, const union ip *ips, size_t count) {
    for (size_t i = 0; i < count; i++)
        race_add(&visit->race, &ips[i], RACE_STAGGER);
    race_start(&visit->race);
}

static void on_resolved(struct watch *watch) {
    struct visit *visit = CONTAINER_OF(watch, struct visit, lookup_watch);
    const struct lookup *lookup = visit->lookup;
    if (!atomic_load(&lookup->done))
        return;
    loop_unwatch(&visit->race.cm->loop, watch);
    if (lookup->count)
        start_race(visit, lookup->ips, lookup->count);
    else
        report(&visit->race, WEFT_ERR_UNREACHABLE, lookup->why);
}

static struct visit *visit_new(struct cm_worker *cm_worker, const struct credentials *credentials,
                               const weft_connect_args *args, uint64_t id) {
    struct visit *visit = calloc(1, sizeof *visit);
    struct event *event = event_new(EVENT_ANSWER, sizeof(struct answer_room));
    if (!visit || !event) {
        free(visit);
        event_free(event);
        return NULL;
    }
    event->id = visit->id = id;
    event->introduction = &((struct answer_room *)event_room(event))->introduction;
    visit->event = event;
    visit->cm_worker = cm_worker;
    visit->race = (struct race){
        .ops = &visit_ops,
        .cm = cm_worker->cm,
        .way = credentials->has_key ? WAY_KEYED : WAY_KEYLESS,
        .may_go_keyless = credentials->keyless && !cm_worker->cm->settings->encrypt,
        .advice = "check that the server listens there, and any firewall",
    };
    memcpy(visit->race.key, credentials->key, NOISE_KEY);
    visit->private.length = args->length;
    if (args->length)
        memcpy(visit->private.data, args->data, args->length);
    return visit;
}

weft_status visit_begin(struct cm_worker *cm_worker, const struct credentials *credentials,
                        const weft_connect_args *args, uint64_t id) {
    struct loop *loop = &cm_worker->cm->loop;
    struct visit *visit = visit_new(cm_worker, credentials, args, id);
    if (!visit)
        return error_no_memory("a connection");
    union ip ip;
    size_t count = 1;
    weft_status status = ip_resolve(args->host, args->port, true, &ip, &count);
    if (status != WEFT_OK)
        status = lookup_start(args->host, args->port, &visit->lookup);
    loop_lock(loop);
    list_append(&cm_worker->visits, &visit->node);
    if (status == WEFT_OK && !visit->lookup)
        start_race(visit, &ip, count);
    else if (status == WEFT_OK &&
             !loop_watch(loop, &visit->lookup_watch, visit->lookup->fd, EPOLLIN, on_resolved))
        status = error_errno("cannot wait for \"%s\" to be resolved", args->host);
    if (status != WEFT_OK)
        drop(visit);
    loop_unlock(loop);
    return status;
}

bool visit_cancel(struct cm_worker *cm_worker, uint64_t id) {
    struct visit *found = NULL;
    loop_lock(&cm_worker->cm->loop);
    LIST_EACH (node, &cm_worker->visits) {
        if (CONTAINER_OF(node, struct visit, node)->id == id)
            found = CONTAINER_OF(node, struct visit, node);
    }
    bool in_time = found;
    if (found)
        drop(found);
    loop_unlock(&cm_worker->cm->loop);
    return in_time;
}

void visits_stop(struct cm_worker *cm_worker) {
    LIST_EACH (node, &cm_worker->visits) {
        drop(CONTAINER_OF(node, struct visit, node));
    }
}

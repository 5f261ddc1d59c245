/* A worker as the service sees it: its queue of events, its connections and its tick. */
#include "transport/service_state.h"

#include <errno.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/error.h"
#include "base/fd.h"

#ifndef SO_PEERPIDFD
#define SO_PEERPIDFD 77 /* since Linux 6.5 */
#endif
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434 /* since Linux 5.3, on every architecture */
#endif

#define VERDICT_WAIT SECOND

struct queued_event {
    struct event event;
    struct list node;
    _Alignas(8) char room[];
};

struct held_connection {
    struct connection connection;
    struct endpoint *endpoint;
    struct list node;
    weft_address address; /* the peer's */
    union ip ip;
    uint64_t session; /* of the handshake's hash, so the same at both ends */
    uint64_t since;
    struct noise_ciphers ciphers;
    struct watch socket_watch, process_watch;
    struct watch input_watch;
    struct list stirred;
    struct event *connected; /* of one that tries a NIC, until it is posted */
    struct event *gone;      /* of a local one, until it is posted */
};

static struct queued_event *queued_of(struct event *event) {
    return CONTAINER_OF(event, struct queued_event, event);
}

static struct held_connection *held_of(struct connection *connection) {
    return CONTAINER_OF(connection, struct held_connection, connection);
}

struct event *event_new(enum event_kind kind, size_t room) {
    struct queued_event *queued = calloc(1, sizeof *queued + room);
    if (!queued)
        return NULL;
    queued->event = (struct event){.kind = kind, .fd = -1, .why = ""};
    return &queued->event;
}

void *event_room(struct event *event) {
    return queued_of(event)->room;
}

void event_free(struct event *event) {
    if (!event)
        return;
    fd_close(&event->fd);
    free(queued_of(event));
}

void endpoint_post(struct endpoint *endpoint, struct event *event) {
    list_append(&endpoint->events, &queued_of(event)->node);
    atomic_store(endpoint->args.attention, true);
    eventfd_write(endpoint->args.wake_fd, 1);
}

void endpoint_retract(struct endpoint *endpoint, enum event_kind kind, uint64_t id) {
    LIST_EACH (node, &endpoint->events) {
        struct event *event = &CONTAINER_OF(node, struct queued_event, node)->event;
        if (event->kind == kind && event->id == id) {
            list_remove(node);
            event_free(event);
            return;
        }
    }
}

struct event *endpoint_next_event(struct endpoint *endpoint) {
    loop_lock(&endpoint->service->loop);
    struct list *node = list_pop(&endpoint->events);
    loop_unlock(&endpoint->service->loop);
    return node ? &CONTAINER_OF(node, struct queued_event, node)->event : NULL;
}

/* ---- Connections ---- */

static void stop_watching(struct held_connection *held) {
    loop_unwatch(&held->endpoint->service->loop, &held->socket_watch);
    loop_unwatch(&held->endpoint->service->loop, &held->process_watch);
}

static void report_gone(struct held_connection *held) {
    stop_watching(held);
    held->gone->connection = &held->connection;
    held->gone->identity = held->connection.identity;
    endpoint_post(held->endpoint, held->gone);
    held->gone = NULL;
}

static void on_hang_up(struct watch *watch) {
    report_gone(CONTAINER_OF(watch, struct held_connection, socket_watch));
}

static void on_exit_of_peer(struct watch *watch) {
    report_gone(CONTAINER_OF(watch, struct held_connection, process_watch));
}

static int open_pidfd(int socket, pid_t pid) {
    int pidfd = -1;
    socklen_t size = sizeof pidfd;
    fd_begin();
    if (getsockopt(socket, SOL_SOCKET, SO_PEERPIDFD, &pidfd, &size) != 0)
        pidfd = pid && errno == ENOPROTOOPT ? (int)syscall(SYS_pidfd_open, pid, 0) : -1;
    return fd_end(pidfd);
}

static bool watch_local_peer(struct held_connection *held, int socket) {
    struct loop *loop = &held->endpoint->service->loop;
    struct connection *connection = &held->connection;
    held->gone = event_new(EVENT_GONE, 0);
    if (!held->gone || !loop_watch(loop, &held->socket_watch, socket, EPOLLRDHUP, on_hang_up))
        return false;
    struct ucred peer = {0};
    socklen_t size = sizeof peer;
    (void)getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size);
    connection->pid = peer.pid;
    if (peer.pid)
        (void)snprintf(connection->where, WHERE_MAX, "pid %d", peer.pid);
    else
        (void)snprintf(connection->where, WHERE_MAX, "a process in another PID namespace");
    /* A child made by a bare clone() keeps the socket open, and then only this shows the death. */
    connection->pidfd = open_pidfd(socket, peer.pid);
    return connection->pidfd < 0 ||
           loop_watch(loop, &held->process_watch, connection->pidfd, EPOLLIN, on_exit_of_peer);
}

static void stir(struct held_connection *held) {
    list_append(&held->endpoint->stirred, &held->stirred);
    endpoint_request_tick(held->endpoint);
}

static void calm(struct held_connection *held) {
    loop_unwatch(&held->endpoint->service->loop, &held->input_watch);
    list_remove(&held->stirred);
}

static void on_input(struct watch *watch) {
    struct held_connection *held = CONTAINER_OF(watch, struct held_connection, input_watch);
    calm(held);
    stir(held);
}

struct connection *endpoint_next_stirred(struct endpoint *endpoint) {
    loop_lock(&endpoint->service->loop);
    struct list *node = list_pop(&endpoint->stirred);
    loop_unlock(&endpoint->service->loop);
    return node ? &CONTAINER_OF(node, struct held_connection, stirred)->connection : NULL;
}

bool endpoint_watch(struct connection *connection) {
    struct held_connection *held = held_of(connection);
    struct loop *loop = &held->endpoint->service->loop;
    loop_lock(loop);
    bool watched = loop_watch(loop, &held->input_watch, connection->socket, EPOLLIN, on_input);
    loop_unlock(loop);
    return watched;
}

void endpoint_unwatch(struct connection *connection) {
    struct loop *loop = &held_of(connection)->endpoint->service->loop;
    loop_lock(loop);
    calm(held_of(connection));
    loop_unlock(loop);
}

void endpoint_announce(struct endpoint *endpoint, struct connection *connection) {
    loop_lock(&endpoint->service->loop);
    endpoint_post(endpoint, held_of(connection)->connected);
    held_of(connection)->connected = NULL;
    loop_unlock(&endpoint->service->loop);
}

/* Both sides come to the same choice. A mismatch is found out by trying, so that both hear why. */
static void choose_transports(const struct service *service, const struct greeting *peer,
                              struct connection *connection) {
    const struct nic_devices *devices = &service->devices;
    connection->may_use_tcp = !service->tcp_note[0] && !peer->no_tcp;
    connection->tries_nic =
        connection->trusted && ((devices->count && peer->has_nic) || !connection->may_use_tcp);
    if (!devices->count)
        nic_devices_explain(devices, &connection->notes);
    else if (!connection->tries_nic)
        notes_skip(&connection->notes, devices->all[0]->driver->name, "%s",
                   connection->trusted ? "it has no such device; `weft info` there says why"
                                       : "it does not know the job's key");
}

static void release(struct held_connection *held) {
    calm(held);
    event_free(held->connected);
    list_remove(&held->node);
    fd_close(&held->connection.socket);
    fd_close(&held->connection.pair_fd);
    fd_close(&held->connection.bell_fd);
    fd_close(&held->connection.pidfd);
    notes_free(&held->connection.notes);
    event_free(held->gone);
    sodium_memzero(&held->ciphers, sizeof held->ciphers);
    free(held);
}

static void forget(struct held_connection *held) {
    struct endpoint *endpoint = held->endpoint;
    stop_watching(held);
    if (map_get(&endpoint->connected, held->connection.identity) != held)
        return;
    map_remove(&endpoint->connected, held->connection.identity);
    dial_abandon_rails(endpoint, &held->connection);
    LIST_EACH (node, &endpoint->events) {
        struct event *event = &CONTAINER_OF(node, struct queued_event, node)->event;
        bool of_rail = event->connection && event->connection->main == &held->connection;
        if (of_rail)
            release(held_of(event->connection));
        if (of_rail || event->connection == &held->connection) {
            list_remove(node);
            event_free(event);
        }
    }
}

static void hang_up(struct held_connection *held) {
    forget(held);
    release(held);
}

static int take_fd(int *fd) {
    int taken = *fd;
    *fd = -1;
    return taken;
}

static const char *why_no_shm(const struct endpoint *endpoint, const struct connection *connection,
                              const weft_address *address) {
    const struct service *service = endpoint->service;
    if (service->shm_note[0])
        return service->shm_note;
    if (!connection->trusted)
        return "it does not know the job's key";
    if (!connection->same_host)
        return "it is on another host";
    if (!(address_transports(address) & TRANSPORT_SHM))
        return "it has none; `weft info` there says why";
    if (address_unpack(address).host != service->machine.host)
        return "it is in another network namespace";
    return "one side could not make or pass a segment; check ulimit -n";
}

int endpoint_admit(struct endpoint *endpoint, const struct admission *admission) {
    struct handshake *handshake = admission->handshake;
    const struct greeting *peer = admission->peer;
    struct held_connection *held = calloc(1, sizeof *held);
    if (!held)
        return -1;
    struct connection *connection = &held->connection;
    *connection = (struct connection){
        .identity = address_identity(&peer->address),
        .local = handshake->local,
        .dialled = admission->dialled,
        .trusted = admission->trusted,
        .same_host =
            handshake->local || (peer->boot && peer->boot == endpoint->service->machine.boot),
        .no_credit_given = handshake->no_credit,
        .no_credit_taken = peer->no_credit,
        .cpus = peer->cpus,
        .main = admission->main,
        .interface = admission->interface,
        .socket = -1,
        .pair_fd = -1,
        .bell_fd = -1,
        .pidfd = -1,
    };
    held->endpoint = endpoint;
    list_init(&held->stirred);
    held->address = peer->address;
    held->ip = *admission->ip;
    memcpy(&held->session, handshake->noise.hash, sizeof held->session);
    held->since = clock_now();
    list_append(&endpoint->connections, &held->node);
    struct event *event = event_new(EVENT_CONNECTED, 0);
    if (!event || (handshake->local && !watch_local_peer(held, handshake->socket)) ||
        (!admission->main && !map_put(&endpoint->connected, connection->identity, held))) {
        event_free(event);
        hang_up(held);
        return -1;
    }
    if (handshake->local) {
        connection->bell_fd = take_fd(&handshake->fds[0]);
        connection->pair_fd = take_fd(admission->pair_fd);
    } else {
        ip_text(admission->ip, connection->where);
        notes_skip(&connection->notes, "shm", "%s",
                   why_no_shm(endpoint, connection, &peer->address));
        if (!admission->main)
            choose_transports(endpoint->service, peer, connection);
    }
    if (handshake->encrypted && !handshake->local) {
        held->ciphers = noise_ciphers(&handshake->noise, peer->has_aes && noise_has_aes());
        connection->ciphers = &held->ciphers;
    }
    connection->socket = handshake_take_socket(handshake);
    event->connection = connection;
    event->identity = connection->identity;
    if (admission->prelude)
        endpoint_post(endpoint, admission->prelude);
    if (connection->tries_nic) {
        held->connected = event;
        stir(held);
    } else {
        endpoint_post(endpoint, event);
    }
    return connection->socket;
}

void endpoint_forget(struct endpoint *endpoint, struct connection *connection) {
    loop_lock(&endpoint->service->loop);
    forget(held_of(connection));
    loop_unlock(&endpoint->service->loop);
}

void endpoint_hang_up(struct endpoint *endpoint, struct connection *connection) {
    loop_lock(&endpoint->service->loop);
    hang_up(held_of(connection));
    loop_unlock(&endpoint->service->loop);
}

void endpoint_introduce(const struct endpoint *endpoint, struct greeting *greeting) {
    greeting->address = endpoint->address;
    greeting->boot = endpoint->service->machine.boot;
    greeting->cpus = endpoint->cpus;
    greeting->has_nic = endpoint->service->devices.count;
    greeting->no_tcp = endpoint->service->tcp_note[0];
}

void endpoint_offer_credit(const struct endpoint *endpoint, struct handshake *handshake) {
    handshake->no_credit = endpoint->args.congested && *endpoint->args.congested;
}

void greeting_make_anonymous(struct greeting *greeting) {
    uint64_t identity;
    randombytes_buf(&identity, sizeof identity);
    greeting->address = address_simulated(identity, randombytes_random());
    greeting->boot = 0;
    CPU_ZERO(&greeting->cpus);
}

uint64_t endpoint_connected_at(const struct endpoint *endpoint, uint64_t identity) {
    const struct held_connection *held = map_get(&endpoint->connected, identity);
    return held ? held->since : NEVER;
}

struct connection *endpoint_session(const struct endpoint *endpoint, uint64_t identity,
                                    uint64_t session) {
    struct held_connection *held = map_get(&endpoint->connected, identity);
    bool announced = held && !held->connected;
    return announced && held->session == session && held->connection.trusted ? &held->connection
                                                                             : NULL;
}

void endpoint_seek_rails(struct endpoint *endpoint, struct connection *connection) {
    const struct held_connection *held = held_of(connection);
    loop_lock(&endpoint->service->loop);
    if (endpoint_session(endpoint, connection->identity, held->session) && !endpoint->stopped)
        dial_rails(endpoint, connection, &held->address, &held->ip, held->session);
    loop_unlock(&endpoint->service->loop);
}

bool endpoint_knows(const struct endpoint *endpoint, uint64_t identity) {
    return map_get(&endpoint->connected, identity) || map_get(&endpoint->dialling, identity);
}

weft_status endpoint_dial(struct endpoint *endpoint, const weft_address *address) {
    loop_lock(&endpoint->service->loop);
    weft_status status = endpoint_knows(endpoint, address_identity(address))
                             ? WEFT_OK
                             : dial_begin(endpoint, address, 0, NULL);
    loop_unlock(&endpoint->service->loop);
    return status;
}

weft_status endpoint_fetch(struct endpoint *endpoint, uint64_t identity, uint64_t token,
                           uint64_t id) {
    loop_lock(&endpoint->service->loop);
    const struct held_connection *held = map_get(&endpoint->connected, identity);
    weft_status status =
        held && held->connection.local
            ? dial_begin(endpoint, &held->address, token, &id)
            : error_set(WEFT_ERR_UNSUPPORTED, "the peer is not connected by shared memory");
    loop_unlock(&endpoint->service->loop);
    return status;
}

/* ---- Ticks ---- */

static void run_tick(struct timer *timer) {
    struct endpoint *endpoint = CONTAINER_OF(timer, struct endpoint, tick);
    struct service *service = endpoint->service;
    endpoint->ticking = true;
    loop_unlock(&service->loop);
    uint64_t now = clock_now();
    uint64_t next = endpoint->args.tick(endpoint->args.user, now);
    loop_lock(&service->loop);
    endpoint->ticking = false;
    pthread_cond_broadcast(&service->changed);
    /* Later than the loop's own "now", so that a busy tick cannot keep it from its descriptors. */
    if (next != NEVER && map_get(&service->endpoints, endpoint->identity))
        timer_start(&service->loop.timers, timer, max_u64(next, now + 1), run_tick);
}

void endpoints_poked(struct loop *loop) {
    const struct map *endpoints = &CONTAINER_OF(loop, struct service, loop)->endpoints;
    for (size_t i = 0; i < endpoints->capacity; i++) {
        struct endpoint *endpoint = endpoints->slots[i].value;
        if (endpoint && atomic_exchange(&endpoint->tick_wanted, false))
            loop_after(loop, &endpoint->tick, 0, run_tick);
    }
}

void endpoint_request_tick(struct endpoint *endpoint) {
    if (!atomic_exchange(&endpoint->tick_wanted, true))
        loop_poke(&endpoint->service->loop);
}

/* ---- Opening and closing ---- */

weft_status endpoint_open(struct service *service, const struct endpoint_args *args,
                          struct endpoint **opened, weft_address *address) {
    struct endpoint *endpoint = calloc(1, sizeof *endpoint);
    if (!endpoint)
        return error_no_memory("a worker");
    endpoint->service = service;
    endpoint->args = *args;
    list_init(&endpoint->events);
    list_init(&endpoint->connections);
    list_init(&endpoint->dials);
    list_init(&endpoint->visits);
    list_init(&endpoint->stirred);
    if (sched_getaffinity(0, sizeof endpoint->cpus, &endpoint->cpus) != 0)
        memset(&endpoint->cpus, 0xff, sizeof endpoint->cpus); /* more than the set can hold */
    struct address_parts parts = service->self;
    randombytes_buf(&parts.identity, sizeof parts.identity);
    if (args->bell_fd < 0)
        parts.transports &= ~(uint64_t)TRANSPORT_SHM;
    endpoint->identity = parts.identity;
    endpoint->address = address_pack(&parts);

    loop_lock(&service->loop);
    bool added = map_put(&service->endpoints, endpoint->identity, endpoint);
    loop_unlock(&service->loop);
    if (!added) {
        free(endpoint);
        return error_no_memory("a worker");
    }
    *opened = endpoint;
    *address = endpoint->address;
    return WEFT_OK;
}

void endpoint_stop(struct endpoint *endpoint) {
    struct service *service = endpoint->service;
    uint64_t due = clock_now() + min_u64(VERDICT_WAIT, service->settings->linger_ns);
    struct timespec until = {(time_t)(due / SECOND), (long)(due % SECOND)};
    bool late = false;
    loop_lock(&service->loop);
    endpoint->stopped = true;
    visits_stop(endpoint);
    /* A peer that has our hello would take a bare hang-up for a death. With its verdict in, the
     * worker can say goodbye. */
    while (!dials_stop(endpoint, late))
        late = pthread_cond_timedwait(&service->changed, &service->loop.lock, &until) != 0;
    loop_unlock(&service->loop);
}

void endpoint_close(struct endpoint *endpoint) {
    struct service *service = endpoint->service;
    loop_lock(&service->loop);
    endpoint->stopped = true;
    map_remove(&service->endpoints, endpoint->identity);
    loop_cancel(&service->loop, &endpoint->tick);
    while (endpoint->ticking)
        pthread_cond_wait(&service->changed, &service->loop.lock);
    visits_stop(endpoint);
    dials_stop(endpoint, true);
    for (struct list *node; (node = list_pop(&endpoint->events));)
        event_free(&CONTAINER_OF(node, struct queued_event, node)->event);
    for (struct list *node; (node = list_pop(&endpoint->connections));)
        hang_up(CONTAINER_OF(node, struct held_connection, node));
    loop_unlock(&service->loop);
    map_free(&endpoint->connected);
    map_free(&endpoint->dialling);
    free(endpoint);
}

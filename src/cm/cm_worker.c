/* A worker as the CM sees it: its queue of events, its connections and its async progress. */
#include "cm/state.h"

#include <errno.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/error.h"
#include "base/fd.h"
#include "mem/segment.h"
#include "topology/topology.h"

#define CONN_REP_WAIT SECOND

struct queued_event {
    struct event event;
    struct list node;
    _Alignas(8) char room[];
};

static struct queued_event *queued_of(struct event *event) {
    return CONTAINER_OF(event, struct queued_event, event);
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

void cm_worker_post(struct cm_worker *cm_worker, struct event *event) {
    list_append(&cm_worker->events, &queued_of(event)->node);
    atomic_store(cm_worker->args.attention, true);
    eventfd_write(cm_worker->args.wake_fd, 1);
}

void cm_worker_retract(struct cm_worker *cm_worker, enum event_kind kind, uint64_t id) {
    LIST_EACH (node, &cm_worker->events) {
        struct event *event = &CONTAINER_OF(node, struct queued_event, node)->event;
        if (event->kind == kind && event->id == id) {
            list_remove(node);
            event_free(event);
            return;
        }
    }
}

struct event *cm_worker_next_event(struct cm_worker *cm_worker) {
    loop_lock(&cm_worker->cm->loop);
    struct list *node = list_pop(&cm_worker->events);
    loop_unlock(&cm_worker->cm->loop);
    return node ? &CONTAINER_OF(node, struct queued_event, node)->event : NULL;
}

/* ---- Connections ---- */

static void mark_pending(struct held_connection *held) {
    list_append(&held->cm_worker->pending, &held->pending);
    cm_worker_request_async(held->cm_worker);
}

static void clear_pending(struct held_connection *held) {
    loop_unwatch(&held->cm_worker->cm->loop, &held->input_watch);
    list_remove(&held->pending);
}

static void on_input(struct watch *watch) {
    struct held_connection *held = CONTAINER_OF(watch, struct held_connection, input_watch);
    clear_pending(held);
    mark_pending(held);
}

struct connection *cm_worker_next_pending(struct cm_worker *cm_worker, uint64_t wireup) {
    struct connection *found = NULL;
    loop_lock(&cm_worker->cm->loop);
    LIST_EACH (node, &cm_worker->pending) {
        struct held_connection *held = CONTAINER_OF(node, struct held_connection, pending);
        if (held->connection.wireup == wireup) {
            list_remove(node);
            found = &held->connection;
            break;
        }
    }
    loop_unlock(&cm_worker->cm->loop);
    return found;
}

bool cm_worker_watch(struct connection *connection) {
    struct held_connection *held = held_of(connection);
    struct loop *loop = &held->cm_worker->cm->loop;
    loop_lock(loop);
    bool watched = loop_watch(loop, &held->input_watch, connection->socket, EPOLLIN, on_input);
    loop_unlock(loop);
    return watched;
}

void cm_worker_unwatch(struct connection *connection) {
    struct loop *loop = &held_of(connection)->cm_worker->cm->loop;
    loop_lock(loop);
    clear_pending(held_of(connection));
    loop_unlock(loop);
}

void cm_worker_announce(struct cm_worker *cm_worker, struct connection *connection) {
    loop_lock(&cm_worker->cm->loop);
    cm_worker_post(cm_worker, held_of(connection)->connected);
    held_of(connection)->connected = NULL;
    loop_unlock(&cm_worker->cm->loop);
}

static void release(struct held_connection *held) {
    clear_pending(held);
    local_unwatch(held);
    resume_stop(held);
    held->cm_worker->cm->flow_count -= held->is_flow;
    event_free(held->connected);
    event_free(held->local.gone);
    list_remove(&held->node);
    fd_close(&held->connection.socket);
    segment_unmap(held->connection.segment, held->connection.segment_size);
    notes_free(&held->connection.notes);
    noise_ciphers_wipe(&held->ciphers);
    free(held);
}

static void forget(struct held_connection *held) {
    struct cm_worker *cm_worker = held->cm_worker;
    LIST_EACH (node, &cm_worker->events) {
        struct event *event = &CONTAINER_OF(node, struct queued_event, node)->event;
        bool of_rail = event->connection && event->connection->main == &held->connection;
        if (of_rail)
            release(held_of(event->connection));
        if (of_rail || event->connection == &held->connection) {
            list_remove(node);
            event_free(event);
        }
    }
    if (map_get(&cm_worker->connected, held->connection.identity) != held)
        return;
    map_remove(&cm_worker->connected, held->connection.identity);
    connectors_abandon_rails(cm_worker, &held->connection);
    if (held->attach_next)
        (void)connector_start(cm_worker, CONN_LOCAL, &held->address, 0, 0);
}

static void hang_up(struct held_connection *held) {
    forget(held);
    release(held);
}

/* NULL without memory. */
static struct held_connection *held_new(struct cm_worker *cm_worker, const weft_address *address,
                                        bool local) {
    struct held_connection *held = calloc(1, sizeof *held);
    if (!held)
        return NULL;
    held->connection = (struct connection){.identity = address_identity(address),
                                           .socket = -1,
                                           .local = local,
                                           .trusted = local,
                                           .same_host = local};
    held->cm_worker = cm_worker;
    held->address = *address;
    held->since = clock_now();
    list_init(&held->pending);
    list_init(&held->local.node);
    resume_init(held);
    list_append(&cm_worker->connections, &held->node);
    return held;
}

/* Once its segment and PID are settled. `socket` is its handshake's, or -1. False without memory.
 */
static bool establish_local(struct held_connection *held, int socket) {
    struct connection *connection = &held->connection;
    if (connection->pid)
        (void)snprintf(connection->where, WHERE_MAX, "pid %d", connection->pid);
    else
        (void)snprintf(connection->where, WHERE_MAX, "a process %s",
                       connection->segment ? "in another PID namespace" : "of this host");
    if (connection->segment)
        connection->cpus = connection->segment->cpus;
    transport_context_choose(held->cm_worker->cm->transports, 0, connection);
    return (!connection->segment || local_watch(held, socket)) &&
           map_put(&held->cm_worker->connected, connection->identity, held);
}

/* A local connection with no handshake, or NULL. It has no event yet. */
static struct held_connection *connect_directly(struct cm_worker *cm_worker,
                                                const weft_address *address) {
    struct held_connection *held = held_new(cm_worker, address, true);
    if (!held ||
        (local_map_directly(cm_worker, address, &held->connection) && establish_local(held, -1)))
        return held;
    release(held);
    return NULL;
}

static void post_connected(struct held_connection *held, struct event *event) {
    event->connection = &held->connection;
    event->identity = held->connection.identity;
    if (held->connection.wireup) {
        held->connected = event;
        mark_pending(held);
    } else {
        cm_worker_post(held->cm_worker, event);
    }
}

bool cm_worker_admit_unmapped(struct cm_worker *cm_worker, const weft_address *address, bool gone) {
    struct held_connection *held = held_new(cm_worker, address, true);
    struct event *event = held ? event_new(EVENT_CONNECTED, 0) : NULL;
    if (event && establish_local(held, -1)) {
        held->connection.gone = gone;
        post_connected(held, event);
        return true;
    }
    event_free(event);
    if (held)
        release(held);
    return false;
}

static const char *why_no_shm(const struct cm_worker *cm_worker,
                              const struct connection *connection, const weft_address *address) {
    const struct cm *cm = cm_worker->cm;
    if (cm->shm_note[0])
        return cm->shm_note;
    if (!connection->trusted)
        return "it does not know the job's key";
    if (!connection->same_host)
        return "it is on another host";
    if (!(address_transports(address) & TRANSPORT_SHM))
        return "it has none; `weft info` there says why";
    if (address_unpack(address).host != cm->machine.host)
        return "it is in another network namespace";
    return "one side could not make or pass a segment; check ulimit -n";
}

static bool admit_local(struct held_connection *held, const struct handshake *handshake) {
    struct ucred peer = {0};
    (void)getsockopt(handshake->socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    held->connection.pid = peer.pid;
    return local_map(held->cm_worker, handshake->fds[0], &held->connection) == WEFT_OK &&
           establish_local(held, handshake->socket);
}

/* Nobody vouches for the network between a listener and its client, unless both sides do. */
static bool is_encrypted(const struct cm_worker *cm_worker, const struct admission *admission) {
    if (admission->main)
        return admission->main->ciphers;
    return admission->handshake->encrypted ||
           (admission->keyed &&
            !(cm_worker->cm->settings->encryption == ENCRYPT_OFF && admission->peer->in_the_clear));
}

static bool admit_tcp(struct held_connection *held, const struct admission *admission) {
    struct cm_worker *cm_worker = held->cm_worker;
    struct connection *connection = &held->connection;
    struct handshake *handshake = admission->handshake;
    const struct conn_message *peer = admission->peer;
    if (!admission->main && !map_put(&cm_worker->connected, connection->identity, held))
        return false;
    connection->trusted = admission->trusted;
    connection->same_host = peer->boot && peer->boot == cm_worker->cm->machine.boot;
    connection->ticket_given = handshake->credit_ticket;
    connection->ticket_taken = peer->credit_ticket;
    connection->rank_plus_one = peer->rank_plus_one;
    connection->cpus = peer->cpus;
    connection->main = admission->main;
    connection->interface = admission->interface;
    held->ip = *admission->ip;
    held->is_flow = admission->main && ip_equal(&held->ip, &held_of(admission->main)->ip);
    cm_worker->cm->flow_count += held->is_flow;
    held->session = handshake_session(handshake);
    connection->starts_cut = admission->cut;
    ip_text(admission->ip, connection->where);
    notes_skip(&connection->notes, "shm", "%s", why_no_shm(cm_worker, connection, &peer->address));
    transport_context_choose(cm_worker->cm->transports, peer->transports, connection);
    if (is_encrypted(cm_worker, admission)) {
        held->ciphers = noise_ciphers(&handshake->noise, peer->has_aes && noise_has_aes());
        connection->ciphers = &held->ciphers;
    }
    if (connection->trusted && !connection->main && !resume_start(held)) {
        map_remove(&cm_worker->connected, connection->identity);
        return false;
    }
    connection->socket = handshake_take_socket(handshake);
    return true;
}

int cm_worker_admit(struct cm_worker *cm_worker, const struct admission *admission) {
    const struct handshake *handshake = admission->handshake;
    int socket = handshake->socket;
    struct held_connection *held = held_new(cm_worker, &admission->peer->address, handshake->local);
    if (!held)
        return -1;
    held->connection.active = admission->active;
    struct event *event = event_new(EVENT_CONNECTED, 0);
    if (!event || !(handshake->local ? admit_local(held, handshake) : admit_tcp(held, admission))) {
        event_free(event);
        release(held);
        return -1;
    }
    if (admission->prelude)
        cm_worker_post(cm_worker, admission->prelude);
    post_connected(held, event);
    return socket;
}

void cm_worker_forget(struct cm_worker *cm_worker, struct connection *connection) {
    loop_lock(&cm_worker->cm->loop);
    forget(held_of(connection));
    loop_unlock(&cm_worker->cm->loop);
}

void cm_worker_hang_up(struct cm_worker *cm_worker, struct connection *connection) {
    loop_lock(&cm_worker->cm->loop);
    hang_up(held_of(connection));
    loop_unlock(&cm_worker->cm->loop);
}

void cm_worker_identify(const struct cm_worker *cm_worker, struct conn_message *message) {
    /* So that a server's first frames cannot overtake its CONN_REP. */
    message->address = address_without_place(&cm_worker->address);
    message->boot = cm_worker->cm->machine.boot;
    message->in_the_clear = cm_worker->cm->settings->encryption == ENCRYPT_OFF;
    message->cpus = cm_worker->cpus;
    message->rank_plus_one = (uint32_t)cm_worker->cm->settings->label + 1;
    message->transports = transport_context_offer(cm_worker->cm->transports);
}

void cm_worker_offer_credit(const struct cm_worker *cm_worker, struct handshake *handshake) {
    if (cm_worker->args.credit_tickets && !handshake->local)
        handshake->credit_ticket = atomic_fetch_add(cm_worker->args.credit_tickets, 1);
}

void conn_message_make_anonymous(struct conn_message *message) {
    uint64_t identity;
    randombytes_buf(&identity, sizeof identity);
    message->address = address_simulated(identity, randombytes_random());
    message->boot = 0;
    message->rank_plus_one = 0;
    CPU_ZERO(&message->cpus);
}

uint64_t cm_worker_connected_at(const struct cm_worker *cm_worker, uint64_t identity) {
    const struct held_connection *held = map_get(&cm_worker->connected, identity);
    return held && (!held->one_sided || local_peer_has_closed(held)) ? held->since : NEVER;
}

struct connection *cm_worker_session(const struct cm_worker *cm_worker, uint64_t identity,
                                     uint64_t session) {
    struct held_connection *held = map_get(&cm_worker->connected, identity);
    bool announced = held && !held->connected;
    return announced && held->session == session && held->connection.trusted ? &held->connection
                                                                             : NULL;
}

void cm_worker_seek_rails(struct cm_worker *cm_worker, struct connection *connection) {
    const struct held_connection *held = held_of(connection);
    loop_lock(&cm_worker->cm->loop);
    if (cm_worker_session(cm_worker, connection->identity, held->session) && !cm_worker->stopped)
        connectors_start_rails(cm_worker, connection, &held->address, &held->ip, held->session);
    loop_unlock(&cm_worker->cm->loop);
}

bool cm_worker_seek_flows(struct cm_worker *cm_worker, struct connection *connection,
                          unsigned count) {
    struct cm *cm = cm_worker->cm;
    struct held_connection *held = held_of(connection);
    loop_lock(&cm->loop);
    bool sought = cm_worker_session(cm_worker, connection->identity, held->session) &&
                  !cm_worker->stopped && cm->flow_count + count <= cm->unauthenticated.limit / 2;
    for (unsigned i = 0; sought && i < count; i++)
        connector_start_flow(held, i);
    loop_unlock(&cm->loop);
    return sought;
}

bool cm_worker_knows(const struct cm_worker *cm_worker, uint64_t identity) {
    return map_get(&cm_worker->connected, identity) || map_get(&cm_worker->connecting, identity);
}

/* A peer that had to ask for our segment could not read our frames while we are stopped, and they
 * would fill its pool. So it gets the segment first, by a handshake. */
static weft_status start_connect(struct cm_worker *cm_worker, const weft_address *address) {
    struct held_connection *held = cm_worker->stopped ? NULL : connect_directly(cm_worker, address);
    bool usable = held && held->connection.segment->state == LOCAL_OPEN &&
                  local_can_map_us(cm_worker, held->connection.segment);
    struct event *event = usable ? event_new(EVENT_CONNECTED, 0) : NULL;
    if (event) {
        held->connection.active = held->one_sided = true;
        post_connected(held, event);
        return WEFT_OK;
    }
    if (held)
        hang_up(held);
    return connector_start(cm_worker, CONN_TCP, address, 0, 0);
}

weft_status cm_worker_connect(struct cm_worker *cm_worker, const weft_address *address) {
    loop_lock(&cm_worker->cm->loop);
    weft_status status = cm_worker_knows(cm_worker, address_identity(address))
                             ? WEFT_OK
                             : start_connect(cm_worker, address);
    loop_unlock(&cm_worker->cm->loop);
    return status;
}

weft_status local_attach(struct cm_worker *cm_worker, const weft_address *address,
                         struct connection **connection) {
    uint64_t identity = address_identity(address);
    weft_status status = WEFT_OK;
    *connection = NULL;
    loop_lock(&cm_worker->cm->loop);
    struct held_connection *held = map_get(&cm_worker->connected, identity);
    if (held) {
        held->attach_next = !held->connection.local;
    } else {
        connector_abandon(cm_worker, identity);
        if ((held = connect_directly(cm_worker, address)))
            *connection = &held->connection;
        else
            status = connector_start(cm_worker, CONN_LOCAL, address, 0, 0);
    }
    loop_unlock(&cm_worker->cm->loop);
    return status;
}

static weft_status start_fetch(struct held_connection *held, uint64_t token, uint64_t id) {
    int fd = local_fetch_directly(held, token);
    struct event *event = fd < 0 ? NULL : event_new(EVENT_FETCHED, 0);
    if (!event) {
        fd_close(&fd);
        return connector_start(held->cm_worker, CONN_FETCH, &held->address, token, id);
    }
    event->id = id;
    event->fd = fd;
    cm_worker_post(held->cm_worker, event);
    return WEFT_OK;
}

weft_status cm_worker_fetch(struct cm_worker *cm_worker, uint64_t identity, uint64_t token,
                            uint64_t id) {
    loop_lock(&cm_worker->cm->loop);
    struct held_connection *held = map_get(&cm_worker->connected, identity);
    weft_status status =
        held && held->connection.local
            ? start_fetch(held, token, id)
            : error_set(WEFT_ERR_UNSUPPORTED, "the peer is not connected by shared memory");
    loop_unlock(&cm_worker->cm->loop);
    return status;
}

/* ---- Async progress ---- */

static void run_async_progress(struct timer *timer) {
    struct cm_worker *cm_worker = CONTAINER_OF(timer, struct cm_worker, async_progress);
    struct cm *cm = cm_worker->cm;
    cm_worker->async_running = true;
    loop_unlock(&cm->loop);
    uint64_t now = clock_now();
    uint64_t next = cm_worker->args.async_progress(cm_worker->args.user, now);
    loop_lock(&cm->loop);
    cm_worker->async_running = false;
    pthread_cond_broadcast(&cm->changed);
    /* Later than the loop's own "now", so that a busy callback cannot keep it from its descriptors.
     */
    if (next != NEVER && map_get(&cm->cm_workers, cm_worker->identity))
        timer_start(&cm->loop.timers, timer, max_u64(next, now + 1), run_async_progress);
}

void cm_workers_poked(struct loop *loop) {
    const struct map *cm_workers = &CONTAINER_OF(loop, struct cm, loop)->cm_workers;
    for (size_t i = 0; i < cm_workers->capacity; i++) {
        struct cm_worker *cm_worker = cm_workers->slots[i].value;
        if (cm_worker && atomic_exchange(&cm_worker->async_wanted, false))
            loop_after(loop, &cm_worker->async_progress, 0, run_async_progress);
    }
}

void cm_worker_request_async(struct cm_worker *cm_worker) {
    if (!atomic_exchange(&cm_worker->async_wanted, true))
        loop_poke(&cm_worker->cm->loop);
}

/* ---- Opening and closing ---- */

/* With the next serial number that no open worker has. */
static void make_address(struct cm_worker *cm_worker) {
    struct cm *cm = cm_worker->cm;
    struct address_parts parts = cm->self;
    if (cm_worker->args.local.header) {
        parts.pid = getpid();
        parts.segment_fd = cm_worker->args.local.segment_fd;
    } else {
        parts.transports &= ~(uint64_t)TRANSPORT_SHM;
    }
    do {
        parts.serial = cm->self.serial = cm->self.serial % ADDRESS_SERIAL_MAX + 1;
        cm_worker->address = address_pack(&parts);
        cm_worker->identity = address_identity(&cm_worker->address);
    } while (map_get(&cm->cm_workers, cm_worker->identity));
}

static weft_status add_to_cm(struct cm_worker *cm_worker) {
    struct map *cm_workers = &cm_worker->cm->cm_workers;
    make_address(cm_worker);
    if (!map_put(cm_workers, cm_worker->identity, cm_worker))
        return error_no_memory("a worker");
    weft_status status =
        address_transports(&cm_worker->address) & TRANSPORT_SHM ? local_start(cm_worker) : WEFT_OK;
    if (status != WEFT_OK)
        map_remove(cm_workers, cm_worker->identity);
    return status;
}

weft_status cm_worker_open(struct cm *cm, const struct cm_worker_args *args,
                           struct cm_worker **opened, weft_address *address) {
    struct cm_worker *cm_worker = calloc(1, sizeof *cm_worker);
    if (!cm_worker)
        return error_no_memory("a worker");
    cm_worker->cm = cm;
    cm_worker->args = *args;
    list_init(&cm_worker->events);
    list_init(&cm_worker->connections);
    list_init(&cm_worker->connectors);
    list_init(&cm_worker->pending);
    cm_worker->cpus = topology_allowed();
    loop_lock(&cm->loop);
    weft_status status = add_to_cm(cm_worker);
    loop_unlock(&cm->loop);
    if (status != WEFT_OK) {
        free(cm_worker);
        return status;
    }
    *opened = cm_worker;
    *address = cm_worker->address;
    return WEFT_OK;
}

void cm_worker_stop(struct cm_worker *cm_worker) {
    struct cm *cm = cm_worker->cm;
    uint64_t due = clock_now() + min_u64(CONN_REP_WAIT, cm->settings->linger_ns);
    struct timespec until = {(time_t)(due / SECOND), (long)(due % SECOND)};
    bool late = false;
    loop_lock(&cm->loop);
    cm_worker->stopped = true;
    local_set_state(cm_worker, LOCAL_STOPPED);
    /* A peer that has our CONN_REQ would take a bare hang-up for a death. With its CONN_REP in, the
     * worker can say goodbye. */
    while (!connectors_stop(cm_worker, late))
        late = pthread_cond_timedwait(&cm->changed, &cm->loop.lock, &until) != 0;
    loop_unlock(&cm->loop);
}

void cm_worker_close(struct cm_worker *cm_worker) {
    struct cm *cm = cm_worker->cm;
    loop_lock(&cm->loop);
    cm_worker->stopped = true;
    map_remove(&cm->cm_workers, cm_worker->identity);
    loop_cancel(&cm->loop, &cm_worker->async_progress);
    while (cm_worker->async_running)
        pthread_cond_wait(&cm->changed, &cm->loop.lock);
    connectors_stop(cm_worker, true);
    for (struct list *node; (node = list_pop(&cm_worker->events));)
        event_free(&CONTAINER_OF(node, struct queued_event, node)->event);
    for (struct list *node; (node = list_pop(&cm_worker->connections));)
        hang_up(CONTAINER_OF(node, struct held_connection, node));
    local_set_state(cm_worker, LOCAL_CLOSED);
    loop_unlock(&cm->loop);
    map_free(&cm_worker->connected);
    map_free(&cm_worker->connecting);
    free(cm_worker);
}

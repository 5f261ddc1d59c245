/* A listener on the async thread. A client that has shaken hands waits, as a numbered request,
 * for the owner's verdict. Its socket then becomes the connection, unless the two workers have one
 * already or can share memory: those only swap addresses here. */
#include "cm/listener.h"

#include <errno.h>
#include <sodium.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/log.h"
#include "cm/accept.h"

struct gate {
    struct listen_socket listen_socket;
    struct cm_worker *cm_worker;
    struct credentials credentials;
    void *owner;
    struct accept_queue waiting; /* past their hello */
};

static struct gate *gate_of(const struct arrival *arrival) {
    return CONTAINER_OF(arrival->listen_socket, struct gate, listen_socket);
}

void gate_on_opening(struct arrival *arrival) {
    static const uint8_t no_key[NOISE_KEY];
    const struct gate *gate = gate_of(arrival);
    const struct credentials *credentials = &gate->credentials;
    bool keyed = arrival->way == WAY_KEYED;
    if (!arrival_agrees(arrival))
        return;
    if (!(keyed ? credentials->has_key : credentials->keyless) ||
        !handshake_verify_opening(&arrival->handshake,
                                  keyed || credentials->always_keyed ? credentials->key : no_key)) {
        char text[IP_TEXT_MAX];
        log_line(LOG_INFO, "%s does not know the job's key", ip_text(&arrival->from, text));
        bool open = credentials->keyless && !credentials->always_keyed;
        arrival_refuse(arrival, open ? ANSWER_KEYLESS : ANSWER_DENIED);
        return;
    }
    const struct address_parts *self = &gate->listen_socket.cm->self;
    struct greeting welcome = {0};
    if (keyed) {
        welcome.token = gate->cm_worker->identity;
        welcome.address =
            address_pack(&(struct address_parts){.host = self->host, .port = self->port});
    }
    if (!handshake_send_greeting(&arrival->handshake, &welcome, NULL, 0))
        arrival_refuse(arrival, ANSWER_BUSY);
    else if (keyed)
        arrival_enter(arrival, &gate->listen_socket.cm->guests);
}

static void post_request(struct gate *gate, struct arrival *arrival) {
    struct cm *cm = gate->listen_socket.cm;
    struct event *event = event_new(EVENT_REQUEST, sizeof(struct introduction));
    if (!event || !map_put(&cm->requests, ++cm->last_request, arrival)) {
        event_free(event);
        arrival_refuse(arrival, ANSWER_NO_FDS);
        return;
    }
    event->id = arrival->request = cm->last_request;
    event->introduction = event_room(event);
    *event->introduction = (struct introduction){.owner = gate->owner,
                                                 .from = arrival->from,
                                                 .keyed = arrival->way == WAY_KEYED,
                                                 .private = arrival->hello.private};
    cm_worker_post(gate->cm_worker, event);
}

void gate_on_hello(struct timer *timer) {
    struct arrival *arrival = CONTAINER_OF(timer, struct arrival, timer);
    struct gate *gate = gate_of(arrival);
    if (arrival->accept_queue != &gate->waiting) {
        if (gate->waiting.count >= gate->waiting.limit) {
            arrival_refuse(arrival, ANSWER_BUSY);
            return;
        }
        arrival_enter(arrival, &gate->waiting);
    }
    /* A client that has closed its last connection must not be given the peer that ends with it. */
    uint64_t identity = address_identity(&arrival->hello.address);
    if (!arrival->hello.acquainted &&
        cm_worker_connected_at(gate->cm_worker, identity) < arrival->since)
        loop_recheck(&gate->listen_socket.cm->loop, timer, arrival->since, gate_on_hello);
    else
        post_request(gate, arrival);
}

void gate_forget_request(struct arrival *arrival) {
    map_remove(&arrival->listen_socket->cm->requests, arrival->request);
    cm_worker_retract(gate_of(arrival)->cm_worker, EVENT_REQUEST, arrival->request);
}

static struct greeting make_verdict(enum answer answer, const void *data, size_t size) {
    struct greeting verdict = {.answer = answer, .private = {.length = size}};
    if (size)
        memcpy(verdict.private.data, data, size);
    return verdict;
}

static bool could_share_memory(const struct cm_worker *cm_worker, const struct greeting *hello) {
    const struct machine *machine = &cm_worker->cm->machine;
    return hello->boot == machine->boot && address_unpack(&hello->address).host == machine->host &&
           address_transports(&hello->address) & address_transports(&cm_worker->address) &
               TRANSPORT_SHM;
}

static weft_status let_in(struct cm_worker *cm_worker, struct arrival *arrival,
                          struct greeting *verdict) {
    const struct greeting *hello = &arrival->hello;
    uint64_t identity = address_identity(&hello->address);
    bool keyed = arrival->way == WAY_KEYED;
    /* Of two workers that visit each other, only one may make its socket the connection. */
    bool crossed = keyed && visit_committed(cm_worker, &hello->address) &&
                   (hello->acquainted || cm_worker->identity > identity);
    if (keyed) {
        cm_worker_introduce(cm_worker, verdict);
        verdict->acquainted =
            cm_worker_knows(cm_worker, identity) || (crossed && hello->acquainted);
    }
    if (keyed &&
        (crossed || identity == cm_worker->identity || could_share_memory(cm_worker, hello) ||
         cm_worker_connected_at(cm_worker, identity) != NEVER ||
         dial_committed(cm_worker, identity))) {
        verdict->answer = ANSWER_INTRODUCED;
        arrival_answer(arrival, verdict);
        return WEFT_OK;
    }
    if (keyed ? !(address_transports(&hello->address) & address_transports(&cm_worker->address) &
                  TRANSPORT_TCP)
              : !(cm_worker->cm->settings->transports & TRANSPORT_TCP)) {
        arrival_answer(arrival, &(struct greeting){.answer = ANSWER_NO_TCP});
        return error_set(WEFT_ERR_UNREACHABLE, "only TCP can reach this client; add tcp to "
                                               "WEFT_TRANSPORTS on both sides");
    }
    return arrival_admit(arrival, cm_worker, verdict) ? WEFT_OK : error_no_memory("a connection");
}

weft_status gate_accept(struct cm_worker *cm_worker, uint64_t request, const void *data,
                        size_t size, weft_address *address) {
    struct cm *cm = cm_worker->cm;
    struct greeting verdict = make_verdict(ANSWER_YES, data, size);
    weft_status status;
    loop_lock(&cm->loop);
    struct arrival *arrival = map_get(&cm->requests, request);
    if (arrival) {
        *address = arrival->hello.address;
        status = let_in(cm_worker, arrival, &verdict);
    } else {
        status = error_set(WEFT_ERR_PEER_CLOSED,
                           "the client has given up waiting, or the listener has been closed");
    }
    loop_unlock(&cm->loop);
    return status;
}

void gate_reject(struct cm *cm, uint64_t request, const void *data, size_t size) {
    struct greeting verdict = make_verdict(ANSWER_REJECTED, data, size);
    loop_lock(&cm->loop);
    struct arrival *arrival = map_get(&cm->requests, request);
    if (arrival)
        arrival_answer(arrival, &verdict);
    loop_unlock(&cm->loop);
}

weft_status gate_open(struct cm_worker *cm_worker, const struct credentials *credentials,
                      const union ip *ips, size_t ip_count, uint16_t port, void *owner,
                      struct gate **opened) {
    struct cm *cm = cm_worker->cm;
    /* A firewall lets the range in. A single WEFT_PORT is taken by the context itself. */
    struct port_range ports = cm->settings->port;
    if (port || ports.first == ports.last)
        ports = (struct port_range){port, port};
    struct gate *gate = malloc(sizeof *gate);
    if (!gate)
        return error_no_memory("a listener");
    *gate = (struct gate){.cm_worker = cm_worker,
                          .credentials = *credentials,
                          .owner = owner,
                          .waiting = {.limit = cm->guests.limit / 2 + 1}};
    list_init(&gate->waiting.arrivals);
    loop_lock(&cm->loop);
    weft_status status =
        listen_socket_open_tcp(&gate->listen_socket, cm, ip_count ? ips : NULL, ports);
    for (size_t i = 1; status != WEFT_OK && errno != EADDRINUSE && i < ip_count; i++)
        status = listen_socket_open_tcp(&gate->listen_socket, cm, &ips[i], ports);
    gate->listen_socket.of_gate = true;
    loop_unlock(&cm->loop);
    if (status == WEFT_OK)
        *opened = gate;
    else
        gate_close(gate);
    return status;
}

uint16_t gate_port(const struct gate *gate) {
    return ip_port(&gate->listen_socket.ip);
}

void gate_close(struct gate *gate) {
    struct loop *loop = &gate->cm_worker->cm->loop;
    loop_lock(loop);
    LIST_EACH (node, &gate->waiting.arrivals) {
        arrival_answer(CONTAINER_OF(node, struct arrival, node),
                       &(struct greeting){.answer = ANSWER_CLOSED});
    }
    listen_socket_close(&gate->listen_socket);
    loop_unlock(loop);
    sodium_memzero(gate, sizeof *gate);
    free(gate);
}

/* A listener on the service thread. A client that has shaken hands waits, as a numbered request,
 * for the owner's verdict. Its socket then becomes the connection, unless the two workers have one
 * already or can share memory: those only swap addresses here. */
#include "transport/gate.h"

#include <errno.h>
#include <sodium.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/log.h"
#include "transport/arrival.h"

struct gate {
    struct door door;
    struct endpoint *endpoint;
    struct credentials credentials;
    void *owner;
    struct lobby waiting; /* past their hello */
};

static struct gate *gate_of(const struct arrival *arrival) {
    return CONTAINER_OF(arrival->door, struct gate, door);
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
    const struct address_parts *self = &gate->door.service->self;
    struct greeting welcome = {0};
    if (keyed) {
        welcome.token = gate->endpoint->identity;
        welcome.address =
            address_pack(&(struct address_parts){.host = self->host, .port = self->port});
    }
    if (!handshake_send_greeting(&arrival->handshake, &welcome, NULL, 0))
        arrival_refuse(arrival, ANSWER_BUSY);
    else if (keyed)
        arrival_enter(arrival, &gate->door.service->guests);
}

static void post_request(struct gate *gate, struct arrival *arrival) {
    struct service *service = gate->door.service;
    struct event *event = event_new(EVENT_REQUEST, sizeof(struct introduction));
    if (!event || !map_put(&service->requests, ++service->last_request, arrival)) {
        event_free(event);
        arrival_refuse(arrival, ANSWER_NO_FDS);
        return;
    }
    event->id = arrival->request = service->last_request;
    event->introduction = event_room(event);
    *event->introduction = (struct introduction){.owner = gate->owner,
                                                 .from = arrival->from,
                                                 .keyed = arrival->way == WAY_KEYED,
                                                 .private = arrival->hello.private};
    endpoint_post(gate->endpoint, event);
}

void gate_on_hello(struct timer *timer) {
    struct arrival *arrival = CONTAINER_OF(timer, struct arrival, timer);
    struct gate *gate = gate_of(arrival);
    if (arrival->lobby != &gate->waiting) {
        if (gate->waiting.count >= gate->waiting.limit) {
            arrival_refuse(arrival, ANSWER_BUSY);
            return;
        }
        arrival_enter(arrival, &gate->waiting);
    }
    /* A client that has closed its last connection must not be given the peer that ends with it. */
    uint64_t identity = address_identity(&arrival->hello.address);
    if (!arrival->hello.acquainted &&
        endpoint_connected_at(gate->endpoint, identity) < arrival->since)
        loop_recheck(&gate->door.service->loop, timer, arrival->since, gate_on_hello);
    else
        post_request(gate, arrival);
}

void gate_forget_request(struct arrival *arrival) {
    map_remove(&arrival->door->service->requests, arrival->request);
    endpoint_retract(gate_of(arrival)->endpoint, EVENT_REQUEST, arrival->request);
}

static struct greeting make_verdict(enum answer answer, const void *data, size_t size) {
    struct greeting verdict = {.answer = answer, .private = {.length = size}};
    if (size)
        memcpy(verdict.private.data, data, size);
    return verdict;
}

static bool could_share_memory(const struct endpoint *endpoint, const struct greeting *hello) {
    const struct machine *machine = &endpoint->service->machine;
    return hello->boot == machine->boot && address_unpack(&hello->address).host == machine->host &&
           address_transports(&hello->address) & address_transports(&endpoint->address) &
               TRANSPORT_SHM;
}

static weft_status let_in(struct endpoint *endpoint, struct arrival *arrival,
                          struct greeting *verdict) {
    const struct greeting *hello = &arrival->hello;
    uint64_t identity = address_identity(&hello->address);
    bool keyed = arrival->way == WAY_KEYED;
    /* Of two workers that visit each other, only one may make its socket the connection. */
    bool crossed = keyed && visit_committed(endpoint, &hello->address) &&
                   (hello->acquainted || endpoint->identity > identity);
    if (keyed) {
        endpoint_introduce(endpoint, verdict);
        verdict->acquainted = endpoint_knows(endpoint, identity) || (crossed && hello->acquainted);
    }
    if (keyed &&
        (crossed || identity == endpoint->identity || could_share_memory(endpoint, hello) ||
         endpoint_connected_at(endpoint, identity) != NEVER ||
         dial_committed(endpoint, identity))) {
        verdict->answer = ANSWER_INTRODUCED;
        arrival_answer(arrival, verdict);
        return WEFT_OK;
    }
    if (keyed ? !(address_transports(&hello->address) & address_transports(&endpoint->address) &
                  TRANSPORT_TCP)
              : !(endpoint->service->settings->transports & TRANSPORT_TCP)) {
        arrival_answer(arrival, &(struct greeting){.answer = ANSWER_NO_TCP});
        return error_set(WEFT_ERR_UNREACHABLE, "only TCP can reach this client; add tcp to "
                                               "WEFT_TRANSPORTS on both sides");
    }
    return arrival_admit(arrival, endpoint, verdict) ? WEFT_OK : error_no_memory("a connection");
}

weft_status gate_accept(struct endpoint *endpoint, uint64_t request, const void *data, size_t size,
                        weft_address *address) {
    struct service *service = endpoint->service;
    struct greeting verdict = make_verdict(ANSWER_YES, data, size);
    weft_status status;
    loop_lock(&service->loop);
    struct arrival *arrival = map_get(&service->requests, request);
    if (arrival) {
        *address = arrival->hello.address;
        status = let_in(endpoint, arrival, &verdict);
    } else {
        status = error_set(WEFT_ERR_PEER_CLOSED,
                           "the client has given up waiting, or the listener has been closed");
    }
    loop_unlock(&service->loop);
    return status;
}

void gate_reject(struct service *service, uint64_t request, const void *data, size_t size) {
    struct greeting verdict = make_verdict(ANSWER_REJECTED, data, size);
    loop_lock(&service->loop);
    struct arrival *arrival = map_get(&service->requests, request);
    if (arrival)
        arrival_answer(arrival, &verdict);
    loop_unlock(&service->loop);
}

weft_status gate_open(struct endpoint *endpoint, const struct credentials *credentials,
                      const union ip *ips, size_t ip_count, uint16_t port, void *owner,
                      struct gate **opened) {
    struct service *service = endpoint->service;
    /* A firewall lets the range in. A single WEFT_PORT is taken by the context itself. */
    struct port_range ports = service->settings->port;
    if (port || ports.first == ports.last)
        ports = (struct port_range){port, port};
    struct gate *gate = malloc(sizeof *gate);
    if (!gate)
        return error_no_memory("a listener");
    *gate = (struct gate){.endpoint = endpoint,
                          .credentials = *credentials,
                          .owner = owner,
                          .waiting = {.limit = service->guests.limit / 2 + 1}};
    list_init(&gate->waiting.arrivals);
    loop_lock(&service->loop);
    weft_status status = door_open_tcp(&gate->door, service, ip_count ? ips : NULL, ports);
    for (size_t i = 1; status != WEFT_OK && errno != EADDRINUSE && i < ip_count; i++)
        status = door_open_tcp(&gate->door, service, &ips[i], ports);
    gate->door.of_gate = true;
    loop_unlock(&service->loop);
    if (status == WEFT_OK)
        *opened = gate;
    else
        gate_close(gate);
    return status;
}

uint16_t gate_port(const struct gate *gate) {
    return ip_port(&gate->door.ip);
}

void gate_close(struct gate *gate) {
    struct loop *loop = &gate->endpoint->service->loop;
    loop_lock(loop);
    LIST_EACH (node, &gate->waiting.arrivals) {
        arrival_answer(CONTAINER_OF(node, struct arrival, node),
                       &(struct greeting){.answer = ANSWER_CLOSED});
    }
    door_close(&gate->door);
    loop_unlock(loop);
    sodium_memzero(gate, sizeof *gate);
    free(gate);
}

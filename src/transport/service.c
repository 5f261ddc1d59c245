/* The service of a context: which transports work here, what goes into its workers' addresses, and
 * the segments that it offers to local peers. */
#include "transport/service_state.h"

#include <errno.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/fd.h"
#include "base/log.h"
#include "mem/segment.h"
#include "transport/arrival.h"

static weft_status open_shm(struct service *service) {
    int probe;
    weft_status status = segment_create("weft-probe", 1, &probe);
    fd_close(&probe);
    return status == WEFT_OK ? door_open_local(&service->local_door, service) : status;
}

static weft_status open_tcp(struct service *service) {
    weft_status status = door_open_tcp(&service->tcp_door, service, NULL, service->settings->port);
    if (status == WEFT_OK)
        service->self.port = ip_port(&service->tcp_door.ip);
    return status;
}

static weft_status try_transport(struct service *service, uint64_t transport) {
    const struct settings *settings = service->settings;
    bool shm = transport == TRANSPORT_SHM;
    const char *name = shm ? "shm" : "tcp";
    char *note = shm ? service->shm_note : service->tcp_note;
    if (!(settings->transports & transport)) {
        (void)snprintf(note, NOTE_MAX, "not in WEFT_TRANSPORTS");
        if (shm || !service->devices.count) /* a link over a NIC begins with a TCP handshake */
            return WEFT_OK;
    }
    weft_status status = shm ? open_shm(service) : open_tcp(service);
    if (status == WEFT_OK) {
        service->self.transports |= transport;
        return WEFT_OK;
    }
    /* A passing shortage must not cost the context a transport for life. */
    if (errno == EMFILE || errno == ENFILE)
        return error_set(status, "%s; raise ulimit -n", weft_last_error());
    if (!shm && settings->port.first)
        return error_set(status, "%s; check WEFT_PORT, which needs a port for each context",
                         weft_last_error());
    if (settings->transports_named)
        return error_set(status, "WEFT_TRANSPORTS names %s, which cannot work here: %s", name,
                         weft_last_error());
    (void)snprintf(note, NOTE_MAX, "%s", weft_last_error());
    log_line(LOG_INFO, "going on without %s: %s", name, note);
    return WEFT_OK;
}

static weft_status advertise_setting(struct service *service) {
    char host[IP_HOST_MAX];
    int port;
    union ip ips[ADDRESS_IPS];
    size_t count = COUNT_OF(ips);
    weft_status status = ip_split("WEFT_ADVERTISE", service->settings->advertise, host, &port);
    if (status != WEFT_OK)
        return status;
    if (ip_resolve(host, 0, false, ips, &count) != WEFT_OK)
        return error_set(WEFT_ERR_INVALID, "WEFT_ADVERTISE: %s", weft_last_error());
    for (size_t i = 0; i < count; i++)
        address_add_ip(&service->self, &ips[i]);
    if (port > 0)
        service->self.port = (uint16_t)port;
    return WEFT_OK;
}

static void advertise_interfaces(struct service *service) {
    bool only_v4 = service->tcp_door.ip.any.sa_family == AF_INET;
    for (size_t i = 0; i < service->machine.ip_count; i++) {
        struct machine_ip *entry = &service->machine.ips[i];
        if (entry->unused)
            continue;
        if (only_v4 && entry->ip.any.sa_family == AF_INET6)
            entry->unused = "IPv6 sockets do not work here";
        else if (service->settings->advertise)
            entry->unused = "WEFT_ADVERTISE takes its place";
        else if (!address_add_ip(&service->self, &entry->ip))
            entry->unused = "an address has no room for it; WEFT_INTERFACES can put it first";
    }
}

static weft_status set_up(struct service *service) {
    weft_status status = noise_setup();
    if (status == WEFT_OK)
        status = machine_survey(&service->machine, service->settings->interfaces);
    if (status != WEFT_OK)
        return status;
    service->self.host = service->machine.host;
    randombytes_buf(service->self.secret, ADDRESS_SECRET);
    secret_to_key(service->self.secret, service->key);
    door_keep_spare(service);
    status = nic_devices_open(&service->devices, service->settings);
    if (status == WEFT_OK)
        status = try_transport(service, TRANSPORT_SHM);
    if (status == WEFT_OK)
        status = try_transport(service, TRANSPORT_TCP);
    if (status == WEFT_OK && service->settings->advertise)
        status = advertise_setting(service);
    advertise_interfaces(service);
    return status;
}

weft_status service_open(const struct settings *settings, struct service **opened) {
    struct service *service = calloc(1, sizeof *service);
    if (!service)
        return error_no_memory("a context's service");
    service->settings = settings;
    service->spare_fd = service->inquiries.socket = -1;
    service->local_door.socket = service->tcp_door.socket = -1;
    clock_condition_init(&service->changed);
    lobbies_init(service);
    weft_status status = loop_open(&service->loop, endpoints_poked);
    if (status == WEFT_OK) {
        loop_lock(&service->loop);
        status = set_up(service);
        inquiries_open(service);
        loop_unlock(&service->loop);
    }
    if (status == WEFT_OK)
        *opened = service;
    else
        service_close(service);
    return status;
}

void service_close(struct service *service) {
    loop_halt(&service->loop);
    door_close(&service->local_door);
    door_close(&service->tcp_door);
    inquiries_close(service);
    loop_close(&service->loop);
    fd_close(&service->spare_fd);
    for (size_t i = 0; i < service->offers.capacity; i++)
        free(service->offers.slots[i].value);
    map_free(&service->offers);
    map_free(&service->endpoints);
    map_free(&service->requests);
    nic_devices_close(&service->devices);
    machine_free(&service->machine);
    pthread_cond_destroy(&service->changed);
    sodium_memzero(service, sizeof *service);
    free(service);
}

void service_describe(struct service *service, void (*visit)(void *user, const weft_fact *fact),
                      void *user) {
    char text[IP_TEXT_MAX];
    bool shm = service->self.transports & TRANSPORT_SHM;
    bool tcp = !service->tcp_note[0];
    (void)snprintf(text, sizeof text, "port %u", ip_port(&service->tcp_door.ip));
    visit(user, CONTEXT_FACT(WEFT_FACT_TRANSPORT, 1, "self", "within a worker", ""));
    visit(user, CONTEXT_FACT(WEFT_FACT_TRANSPORT, shm, "shm", shm ? "memfd segments" : "",
                             service->shm_note));
    visit(user, CONTEXT_FACT(WEFT_FACT_TRANSPORT, tcp, "tcp", tcp ? text : "", service->tcp_note));
    nic_devices_describe(&service->devices, visit, user);
    for (size_t i = 0; service->settings->advertise && i < service->self.ip_count; i++)
        visit(user, CONTEXT_FACT(WEFT_FACT_INTERFACE, 1, "WEFT_ADVERTISE",
                                 ip_text(&service->self.ips[i], text), ""));
    for (size_t i = 0; i < service->machine.ip_count; i++) {
        const struct machine_ip *entry = &service->machine.ips[i];
        visit(user, CONTEXT_FACT(WEFT_FACT_INTERFACE, !entry->unused, entry->interface,
                                 ip_text(&entry->ip, text), entry->unused ? entry->unused : ""));
    }
}

const struct nic_devices *service_devices(const struct service *service) {
    return &service->devices;
}

weft_status service_offer(struct service *service, uint64_t token, int fd) {
    int *offer = malloc(sizeof *offer);
    if (!offer)
        return error_no_memory("a segment on offer");
    *offer = fd;
    loop_lock(&service->loop);
    free(map_remove(&service->offers, token));
    bool added = map_put(&service->offers, token, offer);
    loop_unlock(&service->loop);
    if (added)
        return WEFT_OK;
    free(offer);
    return error_no_memory("a segment on offer");
}

void service_withdraw(struct service *service, uint64_t token) {
    loop_lock(&service->loop);
    free(map_remove(&service->offers, token));
    loop_unlock(&service->loop);
}

void service_mark_on_exit(struct service *service, _Atomic uint32_t *word) {
    loop_lock(&service->loop);
    loop_mark_on_exit(&service->loop, word);
    loop_unlock(&service->loop);
}

int service_offered(const struct service *service, uint64_t token) {
    const int *offer = map_get(&service->offers, token);
    return offer ? *offer : -1;
}

bool service_short_of(struct service *service, int error) {
    bool of_fds = error == EMFILE || error == ENFILE;
    if (!of_fds && error != ENOMEM && error != ENOBUFS && error != ENOSPC)
        return false;
    if (!service->warned_of_shortage)
        log_line(LOG_WARN, "out of %s: new connections wait until some are free%s",
                 of_fds ? "file descriptors" : "memory or socket buffers",
                 of_fds ? "; raise ulimit -n" : "");
    service->warned_of_shortage = true;
    return true;
}

/* The CM of a context: which transports work here, what goes into its workers' addresses, and
 * the segments that it offers to local peers. */
#include "cm/state.h"

#include <errno.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/process.h"
#include "cm/accept.h"
#include "mem/segment.h"

static weft_status open_local(struct cm *cm) {
    int probe;
    weft_status status = segment_create("weft-probe", 1, &probe);
    fd_close(&probe);
    return status == WEFT_OK ? listen_socket_open_local(&cm->local_socket, cm) : status;
}

static weft_status open_tcp(struct cm *cm) {
    weft_status status = listen_socket_open_tcp(&cm->tcp_socket, cm, NULL, cm->settings->port);
    if (status == WEFT_OK)
        cm->self.port = ip_port(&cm->tcp_socket.ip);
    return status;
}

/* Opens the local or the TCP listening socket, if a transport needs it. */
static weft_status try_socket(struct cm *cm, bool local) {
    const struct settings *settings = cm->settings;
    const char *name = transport_context_needs(cm->transports, local);
    char *note = local ? cm->shm_note : cm->tcp_note;
    if (!name) {
        (void)snprintf(note, NOTE_MAX, "not in WEFT_TRANSPORTS");
        return WEFT_OK;
    }
    weft_status status = local ? open_local(cm) : open_tcp(cm);
    if (status == WEFT_OK) {
        cm->self.transports |= local ? TRANSPORT_SHM : TRANSPORT_TCP;
        return WEFT_OK;
    }
    /* A passing shortage must not cost the context a transport for life. */
    if (errno == EMFILE || errno == ENFILE)
        return error_set(status, "%s; raise ulimit -n", weft_last_error());
    if (!local && settings->port.first)
        return error_set(status, "%s; check WEFT_PORT, which needs a port for each context",
                         weft_last_error());
    if (settings->transports_named)
        return error_set(status, "WEFT_TRANSPORTS names %s, which cannot work here: %s", name,
                         weft_last_error());
    (void)snprintf(note, NOTE_MAX, "%s", weft_last_error());
    log_line(LOG_INFO, "going on without %s: %s", name, note);
    return WEFT_OK;
}

static weft_status advertise_setting(struct cm *cm) {
    char host[IP_HOST_MAX];
    int port;
    union ip ips[ADDRESS_IPS];
    size_t count = COUNT_OF(ips);
    weft_status status = ip_split("WEFT_ADVERTISE", cm->settings->advertise, host, &port);
    if (status != WEFT_OK)
        return status;
    if (ip_resolve(host, 0, false, ips, &count) != WEFT_OK)
        return error_set(WEFT_ERR_INVALID, "WEFT_ADVERTISE: %s", weft_last_error());
    for (size_t i = 0; i < count; i++)
        address_add_ip(&cm->self, &ips[i]);
    if (port > 0)
        cm->self.port = (uint16_t)port;
    return WEFT_OK;
}

static void advertise_interfaces(struct cm *cm) {
    bool only_v4 = cm->tcp_socket.ip.any.sa_family == AF_INET;
    for (size_t i = 0; i < cm->machine.ip_count; i++) {
        struct machine_ip *entry = &cm->machine.ips[i];
        if (entry->unused)
            continue;
        if (only_v4 && entry->ip.any.sa_family == AF_INET6)
            entry->unused = "IPv6 sockets do not work here";
        else if (cm->settings->advertise)
            entry->unused = "WEFT_ADVERTISE takes its place";
        else if (!address_add_ip(&cm->self, &entry->ip))
            entry->unused = "an address has no room for it; WEFT_INTERFACES can put it first";
    }
}

static weft_status set_up(struct cm *cm) {
    weft_status status = noise_setup();
    if (status == WEFT_OK)
        status = machine_discover(&cm->machine, cm->settings->interfaces);
    if (status != WEFT_OK)
        return status;
    cm->self.host = cm->machine.host;
    cm->self.serial = randombytes_uniform(ADDRESS_SERIAL_MAX);
    cm->pid_namespace = process_pid_namespace();
    randombytes_buf(cm->self.secret, ADDRESS_SECRET);
    secret_to_key(cm->self.secret, cm->key);
    listen_socket_keep_spare(cm);
    status = transport_context_open(cm->settings, &cm->transports);
    if (status == WEFT_OK)
        status = try_socket(cm, true);
    if (status == WEFT_OK)
        status = try_socket(cm, false);
    if (status == WEFT_OK && cm->settings->advertise)
        status = advertise_setting(cm);
    advertise_interfaces(cm);
    return status;
}

weft_status cm_open(const struct settings *settings, struct cm **opened) {
    struct cm *cm = calloc(1, sizeof *cm);
    if (!cm)
        return error_no_memory("a connection manager");
    cm->settings = settings;
    cm->spare_fd = cm->debug_socket.socket = -1;
    cm->local_socket.socket = cm->tcp_socket.socket = -1;
    clock_condition_init(&cm->changed);
    accept_queues_init(cm);
    list_init(&cm->local_peers);
    weft_status status = loop_open(&cm->loop, cm_workers_poked);
    if (status == WEFT_OK) {
        loop_lock(&cm->loop);
        status = set_up(cm);
        debug_socket_open(cm);
        loop_unlock(&cm->loop);
    }
    if (status == WEFT_OK)
        *opened = cm;
    else
        cm_close(cm);
    return status;
}

void cm_close(struct cm *cm) {
    loop_halt(&cm->loop);
    listen_socket_close(&cm->local_socket);
    listen_socket_close(&cm->tcp_socket);
    debug_socket_close(cm);
    loop_close(&cm->loop);
    fd_close(&cm->spare_fd);
    for (size_t i = 0; i < cm->offers.capacity; i++)
        free(cm->offers.slots[i].value);
    map_free(&cm->offers);
    map_free(&cm->cm_workers);
    map_free(&cm->requests);
    map_free(&cm->sessions);
    transport_context_close(cm->transports);
    machine_free(&cm->machine);
    pthread_cond_destroy(&cm->changed);
    sodium_memzero(cm, sizeof *cm);
    free(cm);
}

void cm_describe(struct cm *cm, void (*visit)(void *user, const weft_fact *fact), void *user) {
    char text[IP_TEXT_MAX];
    struct cm_sockets sockets = {cm->shm_note, cm->tcp_note, ip_port(&cm->tcp_socket.ip)};
    transport_context_describe(cm->transports, &sockets, visit, user);
    for (size_t i = 0; cm->settings->advertise && i < cm->self.ip_count; i++)
        visit(user, CONTEXT_FACT(WEFT_FACT_INTERFACE, 1, "WEFT_ADVERTISE",
                                 ip_text(&cm->self.ips[i], text), ""));
    for (size_t i = 0; i < cm->machine.ip_count; i++) {
        const struct machine_ip *entry = &cm->machine.ips[i];
        visit(user, CONTEXT_FACT(WEFT_FACT_INTERFACE, !entry->unused, entry->interface,
                                 ip_text(&entry->ip, text), entry->unused ? entry->unused : ""));
    }
}

const struct transport_context *cm_transports(const struct cm *cm) {
    return cm->transports;
}

static void publish(const struct cm *cm, uint64_t token, int fd) {
    for (size_t i = 0; i < cm->cm_workers.capacity; i++)
        if (cm->cm_workers.slots[i].value)
            local_publish(cm->cm_workers.slots[i].value, token, fd);
}

weft_status cm_offer(struct cm *cm, uint64_t token, int fd) {
    int *offer = malloc(sizeof *offer);
    if (!offer)
        return error_no_memory("a segment on offer");
    *offer = fd;
    loop_lock(&cm->loop);
    free(map_remove(&cm->offers, token));
    bool added = map_put(&cm->offers, token, offer);
    publish(cm, token, added ? fd : -1);
    loop_unlock(&cm->loop);
    if (added)
        return WEFT_OK;
    free(offer);
    return error_no_memory("a segment on offer");
}

void cm_withdraw(struct cm *cm, uint64_t token) {
    loop_lock(&cm->loop);
    free(map_remove(&cm->offers, token));
    publish(cm, token, -1);
    loop_unlock(&cm->loop);
}

void cm_mark_on_exit(struct cm *cm, struct exit_mark *mark) {
    loop_lock(&cm->loop);
    loop_mark_on_exit(&cm->loop, &cm->exit_hold, mark);
    loop_unlock(&cm->loop);
}

int cm_offered(const struct cm *cm, uint64_t token) {
    const int *offer = map_get(&cm->offers, token);
    return offer ? *offer : -1;
}

/* From the addresses of an address vector to an endpoint's peers, and back. */
#include <search.h>

#include "endpoint.h"

struct source {
    weft_peer *peer; /* held by its route */
    fi_addr_t address;
};

static void forget_sources(struct endpoint *ep) {
    tdestroy(ep->sources, free);
    ep->sources = NULL;
    ep->sources_version = 0;
    for (size_t i = 0; i < ep->route_count; i++)
        ep->routes[i].is_source = false;
}

static void connector_ended(weft_op *op) {
    struct connector *connector = (struct connector *)op;
    connector->pending = false;
    connector->ep->sources_version = 0;
    if (!connector->abandoned)
        return;
    weft_peer_release(connector->peer);
    free(connector);
}

static void route_clear(struct endpoint *ep, struct route *route) {
    struct connector *connector = route->connector;
    requests_hold_peer(ep, route->peer);
    weft_peer_release(route->peer);
    *route = (struct route){0};
    if (!connector)
        return;
    connector->abandoned = true;
    if (connector->pending)
        weft_cancel(&connector->op);
    else
        connector_ended(&connector->op);
}

static void drop_removed(struct endpoint *ep) {
    uint64_t removals = ep->av->removals;
    if (ep->removals == removals)
        return;
    ep->removals = removals;
    forget_sources(ep);
    for (size_t i = 0; i < ep->route_count; i++)
        if (ep->routes[i].serial && ep->routes[i].serial != av_get(ep->av, i).serial)
            route_clear(ep, &ep->routes[i]);
}

/* Only those who know the job's key get through, and they become the peers that their addresses
 * would give. */
static int start_connector(struct endpoint *ep, struct route *route, const union name *name) {
    char host[INET6_ADDRSTRLEN];
    struct connector *connector = route->connector = calloc(1, sizeof *connector);
    if (!connector)
        return -FI_ENOMEM;
    connector->op.callback = connector_ended;
    connector->ep = ep;
    connector->pending = weft_connect(ep->worker, name_host(name, host), name_port(name),
                                      &connector->peer, &connector->op) == WEFT_PENDING;
    return 0;
}

static int route_open(struct endpoint *ep, fi_addr_t address, const struct av_entry *entry) {
    if (!ep->routes || address >= ep->route_count) {
        size_t count = address + 1 + address / 2;
        struct route *routes = reallocarray(ep->routes, count, sizeof *routes);
        if (!routes)
            return -FI_ENOMEM;
        memset(routes + ep->route_count, 0, (count - ep->route_count) * sizeof *routes);
        ep->routes = routes;
        ep->route_count = count;
    }
    struct route *route = &ep->routes[address];
    route->serial = entry->serial;
    if (route->connector && !route->connector->pending && route->connector->peer) {
        route->peer = route->connector->peer;
        route->was_connected_by_name = true;
        free(route->connector);
        route->connector = NULL;
    }
    if (route->peer || route->connector)
        return 0;
    if (name_is_socket(&entry->name))
        return start_connector(ep, route, &entry->name);
    weft_status status =
        weft_peer_open(ep->worker, &entry->name.worker, sizeof entry->name.worker, &route->peer);
    return status == WEFT_OK ? 0 : refuse_as_weft(status);
}

int route_find_slowly(struct endpoint *ep, fi_addr_t address, weft_peer **peer) {
    *peer = ep->peer;
    if (!ep->enabled || !ep->worker)
        return refuse(FI_EOPBADSTATE, "the endpoint is not enabled, or only receives");
    if (ep->connection_oriented)
        return ep->peer ? 0 : refuse(FI_ENOTCONN, "the endpoint is not connected");
    drop_removed(ep);
    struct av_entry entry = av_get(ep->av, address);
    if (!entry.serial)
        return refuse(FI_EINVAL, "the address %#llx is not in the endpoint's address vector",
                      (unsigned long long)address);
    int error = route_open(ep, address, &entry);
    if (error)
        return error;
    const struct route *route = &ep->routes[address];
    *peer = route->peer;
    if (!route->connector || !route->connector->pending)
        return 0;
    endpoint_progress(ep);
    return -FI_EAGAIN;
}

weft_peer *route_peer(struct endpoint *ep, fi_addr_t address) {
    if (!ep->av)
        return NULL;
    drop_removed(ep);
    struct av_entry entry = av_get(ep->av, address);
    return entry.serial && !route_open(ep, address, &entry) ? ep->routes[address].peer : NULL;
}

/* The next operation tries again, since a server may only be late. */
bool route_report(struct endpoint *ep, fi_addr_t address, struct request *request,
                  void (*fail)(struct request *request, weft_status status,
                               const char *error_string)) {
    const struct connector *connector =
        address < ep->route_count ? ep->routes[address].connector : NULL;
    if (!connector || connector->pending || connector->peer)
        return false;
    fail(request, connector->op.status, weft_op_error(&connector->op));
    route_clear(ep, &ep->routes[address]);
    return true;
}

static void fail_unposted(struct request *request, weft_status status, const char *error_string) {
    request->peer = NULL;
    request_fail(request, error_of(status), status, error_string);
}

int request_unreachable(struct request *request, fi_addr_t address) {
    route_report(request->ep, address, request, fail_unposted);
    return 0;
}

void routes_forget_connected(struct endpoint *ep, const weft_peer *peer) {
    for (size_t i = 0; i < ep->route_count; i++) {
        if (ep->routes[i].was_connected_by_name && ep->routes[i].peer == peer) {
            forget_sources(ep);
            route_clear(ep, &ep->routes[i]);
        }
    }
}

static int compare_sources(const void *a, const void *b) {
    uintptr_t left = (uintptr_t)((const struct source *)a)->peer;
    uintptr_t right = (uintptr_t)((const struct source *)b)->peer;
    return (left > right) - (left < right);
}

/* Opening a peer makes no connection. An entry with a host and a port counts once it is used. */
static void learn_sources(struct endpoint *ep) {
    ep->sources_version = ep->av->version;
    for (fi_addr_t address = 0, count = av_count(ep->av); address < count; address++) {
        const struct route *route = address < ep->route_count ? &ep->routes[address] : NULL;
        if (route && route->is_source)
            continue;
        struct av_entry entry = av_get(ep->av, address);
        if (!entry.serial || (name_is_socket(&entry.name) && !(route && route->serial)) ||
            route_open(ep, address, &entry) || !ep->routes[address].peer)
            continue;
        struct source *source = malloc(sizeof *source);
        if (!source)
            return;
        *source = (struct source){ep->routes[address].peer, address};
        struct source **found = tsearch(source, &ep->sources, compare_sources);
        ep->routes[address].is_source = found;
        if (!found || *found != source)
            free(source);
    }
}

fi_addr_t route_source(struct endpoint *ep, weft_peer *peer) {
    if (!(ep->caps & FI_SOURCE) || !ep->av || !peer || ep->closing)
        return FI_ADDR_NOTAVAIL;
    drop_removed(ep);
    struct source key = {peer, 0};
    struct source **found = tfind(&key, &ep->sources, compare_sources);
    if (!found && ep->sources_version != ep->av->version) {
        learn_sources(ep);
        found = tfind(&key, &ep->sources, compare_sources);
    }
    return found ? (*found)->address : FI_ADDR_NOTAVAIL;
}

void routes_close(struct endpoint *ep) {
    forget_sources(ep);
    for (size_t i = 0; i < ep->route_count; i++)
        route_clear(ep, &ep->routes[i]);
    free(ep->routes);
}

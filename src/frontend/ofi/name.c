/* Names of endpoints. With no format asked for, each takes 64 bytes: a worker's address, or a
 * socket address and padding. The first byte of the one is no address family. */
#include <arpa/inet.h>
#include <netdb.h>
#include <stdio.h>

#include "provider.h"

static size_t own_size(const void *bytes) {
    sa_family_t family;
    memcpy(&family, bytes, sizeof family);
    return family == AF_INET    ? sizeof(struct sockaddr_in)
           : family == AF_INET6 ? sizeof(struct sockaddr_in6)
                                : sizeof(weft_address);
}

/* It reads no more than the shortest name has. */
static bool starts_as_worker(const void *bytes) {
    weft_address start = {0};
    memcpy(&start, bytes, sizeof(sa_family_t));
    return weft_address_check(&start, sizeof start) == WEFT_OK;
}

size_t name_size(uint32_t format, const void *bytes) {
    /* Two sides may have come by different formats, and each can reach the other's kind. */
    if (own_size(bytes) == sizeof(weft_address) && starts_as_worker(bytes))
        return sizeof(weft_address);
    switch (format) {
    case FI_FORMAT_UNSPEC:
        return sizeof(weft_address);
    case FI_SOCKADDR_IN:
        return sizeof(struct sockaddr_in);
    case FI_SOCKADDR_IN6:
        return sizeof(struct sockaddr_in6);
    default:
        return own_size(bytes) < sizeof(weft_address) ? own_size(bytes) : sizeof(struct sockaddr);
    }
}

bool name_read(union name *name, uint32_t format, const void *bytes, size_t size) {
    if (!bytes || size < sizeof(sa_family_t) || size < own_size(bytes) ||
        (format != FI_FORMAT_UNSPEC && name_size(format, bytes) != own_size(bytes)))
        return false;
    memset(name, 0, sizeof *name);
    memcpy(name, bytes, own_size(bytes));
    return true;
}

int name_write(const union name *name, uint32_t format, void *bytes, size_t *size) {
    size_t room = bytes ? *size : 0;
    *size = name_size(format, name);
    if (room)
        memcpy(bytes, name, room < *size ? room : *size);
    return room < *size ? -FI_ETOOSMALL : 0;
}

int name_resolve(union name *name, uint32_t format, const char *node, const char *service,
                 uint64_t flags) {
    struct addrinfo wanted = {.ai_family = format == FI_SOCKADDR_IN6           ? AF_INET6
                                           : format == FI_SOCKADDR_IN || !node ? AF_INET
                                                                               : AF_UNSPEC,
                              .ai_socktype = SOCK_STREAM,
                              .ai_flags = (flags & FI_SOURCE ? AI_PASSIVE : 0) |
                                          (flags & FI_NUMERICHOST ? AI_NUMERICHOST : 0)};
    struct addrinfo *found;
    int error = getaddrinfo(node, service ? service : "0", &wanted, &found);
    if (error)
        return refuse(FI_EADDRNOTAVAIL, "cannot resolve the node \"%s\" and the service \"%s\": %s",
                      node ? node : "", service ? service : "", gai_strerror(error));
    /* Both sides of a connection choose alike, however their resolvers sort the families. */
    const struct addrinfo *best = found;
    for (const struct addrinfo *next = found->ai_next; next; next = next->ai_next)
        if (next->ai_family == AF_INET && best->ai_family != AF_INET)
            best = next;
    bool known = name_read(name, FI_SOCKADDR, best->ai_addr, best->ai_addrlen);
    freeaddrinfo(found);
    return known ? 0 : -FI_EADDRNOTAVAIL;
}

static void *ip_of(const union name *name) {
    return name->any.sa_family == AF_INET ? (void *)&name->in.sin_addr
                                          : (void *)&name->in6.sin6_addr;
}

static bool is_wildcard(const union name *name) {
    return !memcmp(ip_of(name), &in6addr_any, name->any.sa_family == AF_INET ? 4 : 16);
}

const char *name_host(const union name *name, char text[static INET6_ADDRSTRLEN]) {
    return is_wildcard(name) ? NULL
                             : inet_ntop(name->any.sa_family, ip_of(name), text, INET6_ADDRSTRLEN);
}

static void consider_interface(void *user, const weft_fact *fact) {
    union name *name = user;
    if (fact->kind == WEFT_FACT_INTERFACE && fact->active && is_wildcard(name))
        (void)inet_pton(name->any.sa_family, fact->value, ip_of(name));
}

void name_make_reachable(union name *name, weft_context *context) {
    if (weft_context_describe(context, consider_interface, name) != WEFT_OK || is_wildcard(name))
        (void)inet_pton(name->any.sa_family, name->any.sa_family == AF_INET ? "127.0.0.1" : "::1",
                        ip_of(name));
}

/* Parsing, resolving, comparing and printing IP addresses. */
#include "cm/ip.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"

static bool parse_port(const char *text, int *port) {
    size_t digits = strspn(text, "0123456789");
    if (!digits || digits > 5 || text[digits])
        return false;
    *port = (int)strtol(text, NULL, 10);
    return *port <= UINT16_MAX;
}

weft_status ip_split(const char *what, const char *text, char host[IP_HOST_MAX], int *port) {
    bool bracketed = text[0] == '[';
    const char *start = text + bracketed;
    const char *end = strchrnul(start, bracketed ? ']' : ':');
    if (!bracketed && *end && strchr(end + 1, ':'))
        end += strlen(end);
    const char *rest = end + (bracketed && *end);
    size_t length = (size_t)(end - start);
    *port = -1;
    if (!length || length >= IP_HOST_MAX || (bracketed && !*end) ||
        (*rest && (*rest != ':' || !parse_port(rest + 1, port))))
        return error_set(
            WEFT_ERR_INVALID,
            "%s is \"%.300s\"; write host:port or [IPv6]:port, with a port up to 65535", what,
            text);
    memcpy(host, start, length);
    host[length] = '\0';
    return WEFT_OK;
}

weft_status ip_resolve(const char *host, uint16_t port, bool numeric, union ip *ips,
                       size_t *count) {
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM,
                             .ai_flags = AI_NUMERICSERV | (numeric ? AI_NUMERICHOST : 0)};
    struct addrinfo *list;
    char service[8];
    size_t room = *count;
    *count = 0;
    (void)snprintf(service, sizeof service, "%u", port);
    int error = getaddrinfo(host, service, &hints, &list);
    if (error)
        return error_set(WEFT_ERR_UNREACHABLE,
                         "cannot resolve \"%s\": %s; check the name, or give an IP address", host,
                         gai_strerror(error));
    for (const struct addrinfo *at = list; at && *count < room; at = at->ai_next)
        ips[(*count)++] = ip_from_socket(at->ai_addr);
    freeaddrinfo(list);
    return WEFT_OK;
}

union ip ip_from_bytes(int family, const void *bytes, uint16_t port) {
    union ip ip = {.v6 = {.sin6_family = (sa_family_t)family, .sin6_port = htons(port)}};
    memcpy((void *)ip_bytes(&ip), bytes, ip_bytes_size(&ip));
    return ip;
}

union ip ip_from_socket(const struct sockaddr *address) {
    union ip ip = {.v6 = {0}};
    memcpy(&ip, address, address->sa_family == AF_INET ? sizeof ip.v4 : sizeof ip.v6);
    if (ip.any.sa_family == AF_INET6 && IN6_IS_ADDR_V4MAPPED(&ip.v6.sin6_addr))
        return ip_from_bytes(AF_INET, ip.v6.sin6_addr.s6_addr + 12, ip_port(&ip));
    return ip;
}

union ip ip_loopback(int family, uint16_t port) {
    static const uint8_t v4[4] = {127, 0, 0, 1};
    return ip_from_bytes(family, family == AF_INET ? v4 : in6addr_loopback.s6_addr, port);
}

const void *ip_bytes(const union ip *ip) {
    return ip->any.sa_family == AF_INET ? (const void *)&ip->v4.sin_addr : &ip->v6.sin6_addr;
}

size_t ip_bytes_size(const union ip *ip) {
    return ip->any.sa_family == AF_INET ? sizeof ip->v4.sin_addr : sizeof ip->v6.sin6_addr;
}

socklen_t ip_socket_size(const union ip *ip) {
    return ip->any.sa_family == AF_INET ? sizeof ip->v4 : sizeof ip->v6;
}

uint16_t ip_port(const union ip *ip) {
    return ntohs(ip->v4.sin_port); /* at the same place in both families */
}

bool ip_equal(const union ip *a, const union ip *b) {
    return a->any.sa_family == b->any.sa_family &&
           memcmp(ip_bytes(a), ip_bytes(b), ip_bytes_size(a)) == 0;
}

bool ip_is_loopback(const union ip *ip) {
    if (ip->any.sa_family == AF_INET)
        return ntohl(ip->v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    return IN6_IS_ADDR_LOOPBACK(&ip->v6.sin6_addr);
}

bool ip_is_link_local(const union ip *ip) {
    if (ip->any.sa_family == AF_INET)
        return ntohl(ip->v4.sin_addr.s_addr) >> 16 == (169 << 8 | 254);
    return IN6_IS_ADDR_LINKLOCAL(&ip->v6.sin6_addr);
}

const char *ip_text(const union ip *ip, char text[IP_TEXT_MAX]) {
    char bare[INET6_ADDRSTRLEN] = "";
    inet_ntop(ip->any.sa_family, ip_bytes(ip), bare, sizeof bare);
    if (!ip_port(ip))
        (void)snprintf(text, IP_TEXT_MAX, "%s", bare);
    else if (ip->any.sa_family == AF_INET)
        (void)snprintf(text, IP_TEXT_MAX, "%s:%u", bare, ip_port(ip));
    else
        (void)snprintf(text, IP_TEXT_MAX, "[%s]:%u", bare, ip_port(ip));
    return text;
}

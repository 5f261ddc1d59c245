/* IP addresses with a port, as text and as sockets take them. */
#pragma once

#include <netinet/in.h>
#include <weft/core.h>

#include "base/common.h"

enum { IP_HOST_MAX = 256, IP_TEXT_MAX = 56 };

/* An IPv4 address is always held as one, never mapped into IPv6. */
union ip {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

/* Splits "host", "host:port", "[v6]", "[v6]:port" or a bare IPv6 address. `*port` is -1 if there is
 * none. `what` names the text in an error string, as "WEFT_MEET". */
weft_status ip_split(const char *what, const char *text, char host[IP_HOST_MAX], int *port);
/* The first `*count` addresses of a host at most. A name can block; `numeric` refuses names. */
weft_status ip_resolve(const char *host, uint16_t port, bool numeric, union ip *ips, size_t *count);

/* From 4 bytes for AF_INET, or 16 for AF_INET6. */
union ip ip_from_bytes(int family, const void *bytes, uint16_t port);
union ip ip_from_socket(const struct sockaddr *address);
union ip ip_loopback(int family, uint16_t port);
const void *ip_bytes(const union ip *ip);
size_t ip_bytes_size(const union ip *ip);
socklen_t ip_socket_size(const union ip *ip);
uint16_t ip_port(const union ip *ip);

/* Whatever their ports. */
bool ip_equal(const union ip *a, const union ip *b);
bool ip_is_loopback(const union ip *ip);
bool ip_is_link_local(const union ip *ip);
/* "10.0.0.2:4100" or "[fd00::2]:4100"; the bare address if the port is 0. Returns `text`. */
const char *ip_text(const union ip *ip, char text[IP_TEXT_MAX]);

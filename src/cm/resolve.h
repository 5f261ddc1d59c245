/* Resolves a name on a thread of its own, since getaddrinfo() can take many seconds and cannot be
 * interrupted. That thread touches only the lookup, so the asker may leave at any time. */
#pragma once

#include <stdatomic.h>

#include "cm/ip.h"

enum { LOOKUP_IPS = 8 };

struct lookup {
    _Atomic int holders;
    int fd;            /* readable once `done` is set */
    _Atomic bool done; /* publishes the results */
    char host[IP_HOST_MAX];
    uint16_t port;
    size_t count; /* 0 on failure */
    union ip ips[LOOKUP_IPS];
    char why[2 * IP_HOST_MAX];
};

weft_status lookup_start(const char *host, uint16_t port, struct lookup **started);
/* It may be NULL. */
void lookup_release(struct lookup *lookup);

/* What a context knows of its host: which kernel and network namespace this is, and the IP
 * addresses of its interfaces, ranked by how likely another host is to reach them. */
#pragma once

#include <net/if.h>

#include "cm/ip.h"

struct machine_ip {
    char interface[IF_NAMESIZE];
    union ip ip;
    uint64_t rank;      /* lower is better */
    bool allowed;       /* by WEFT_INTERFACES */
    bool rail;          /* and it is likely to add bandwidth, as a tunnel or a bridge does not */
    const char *unused; /* why it does not go into addresses, or NULL */
};

struct machine {
    uint64_t boot; /* a hash of the running kernel's id, or 0 if that is hidden */
    uint64_t host; /* a hash of that and the network namespace, as addresses hold it */
    size_t ip_count;
    struct machine_ip *ips; /* best first */
};

/* `interfaces` is WEFT_INTERFACES or NULL. Leaves nothing to free after an error. */
weft_status machine_discover(struct machine *machine, const char *interfaces);
void machine_free(struct machine *machine);
/* Whether it has an address of that kind, loopback or not, from which to reach it. */
bool machine_has_family(const struct machine *machine, const union ip *ip);
bool machine_owns(const struct machine *machine, const union ip *ip);
/* The first entry of the interface by which packets to `ip` would leave, or NULL. Sends none. */
const struct machine_ip *machine_route(const struct machine *machine, const union ip *ip);
/* Whether it is loopback, or on an interface that WEFT_INTERFACES allows. */
bool machine_allows(const struct machine *machine, const union ip *ip);
/* The position of the first pattern of a list with commas that matches, or -1. */
int pattern_position(const char *patterns, const char *name);

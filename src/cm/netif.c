/* The discovery of the host. It sends nothing and asks no name server: a hostname says little about
 * which address works. */
#include "cm/netif.h"

#include <errno.h>
#include <fnmatch.h>
#include <ifaddrs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/fd.h"
#include "base/log.h"

enum { ROUTE_LINES_MAX = 4096, DEFAULTS_MAX = 8 };

/* Made by container and VM managers, often with the same private address on every host. */
static const char *const host_only = "docker*,br-*,virbr*,veth*,cni*,flannel*,cali*,podman*,"
                                     "lxcbr*,lxdbr*,vmnet*,vboxnet*,kube-*,dummy*";

struct defaults {
    size_t count;
    char interfaces[DEFAULTS_MAX][IF_NAMESIZE];
};

static uint64_t hash_bytes(uint64_t hash, const void *bytes, size_t size) {
    for (size_t i = 0; i < size; i++)
        hash = hash_u64(hash ^ ((const uint8_t *)bytes)[i]);
    return hash;
}

int pattern_position(const char *patterns, const char *name) {
    for (int position = 0; *patterns; position++) {
        char pattern[64];
        size_t length = strcspn(patterns, ", ");
        (void)snprintf(pattern, sizeof pattern, "%.*s", (int)length, patterns);
        if (fnmatch(pattern, name, 0) == 0)
            return position;
        patterns += length + strspn(patterns + length, ", ");
    }
    return -1;
}

static void read_defaults(struct defaults *defaults, int family) {
    FILE *file = fopen(family == AF_INET ? "/proc/thread-self/net/route"
                                         : "/proc/thread-self/net/ipv6_route",
                       "re");
    if (!file)
        return;
    char line[256];
    for (int i = 0;
         i < ROUTE_LINES_MAX && defaults->count < DEFAULTS_MAX && fgets(line, sizeof line, file);
         i++) {
        char *name = defaults->interfaces[defaults->count];
        char mask[16];
        int fields = family == AF_INET
                         ? sscanf(line, "%15s %*s %*s %*s %*s %*s %*s %15s", name, mask)
                         : sscanf(line, "%*s %15s %*s %*s %*s %*s %*s %*s %*s %15s", mask, name);
        if (fields == 2 && !mask[strspn(mask, "0")])
            defaults->count++;
    }
    (void)fclose(file);
}

static bool has_default_route(const struct defaults *defaults, const char *name) {
    for (size_t i = 0; i < defaults->count; i++)
        if (strcmp(defaults->interfaces[i], name) == 0)
            return true;
    return false;
}

static bool has_sibling(const struct machine *machine, const struct machine_ip *entry) {
    for (const struct machine_ip *at = machine->ips; at < machine->ips + machine->ip_count; at++)
        if (!at->unused && at->ip.any.sa_family == entry->ip.any.sa_family &&
            strcmp(at->interface, entry->interface) == 0)
            return true;
    return false;
}

static struct machine_ip judge(const struct machine *machine, const struct ifaddrs *found,
                               const char *interfaces, const struct defaults *defaults) {
    struct machine_ip entry = {.ip = ip_from_socket(found->ifa_addr)};
    (void)snprintf(entry.interface, sizeof entry.interface, "%s", found->ifa_name);
    int position = interfaces ? pattern_position(interfaces, entry.interface) : 0;
    entry.allowed = position >= 0;
    if (ip_is_loopback(&entry.ip))
        entry.unused = "loopback, which peers on this host use without being told";
    else if (!entry.allowed)
        entry.unused = "not in WEFT_INTERFACES";
    else if (!(found->ifa_flags & IFF_UP))
        entry.unused = "the interface is down";
    else if (ip_is_link_local(&entry.ip))
        entry.unused = "link-local";
    /* A veth that has an address is the way out of a container. */
    bool borrowed = found->ifa_flags & (IFF_POINTOPOINT | IFF_LOOPBACK) ||
                    (pattern_position(host_only, entry.interface) >= 0 &&
                     pattern_position("veth*", entry.interface) < 0);
    entry.rail = entry.allowed && (interfaces || !borrowed);

    unsigned multishot = 1;
    if (has_default_route(defaults, entry.interface))
        multishot = 0;
    else if (pattern_position(host_only, entry.interface) >= 0 || found->ifa_flags & IFF_LOOPBACK)
        multishot = 3;
    /* An address has little room, and one interface must not take it all. */
    if (multishot < 2 && has_sibling(machine, &entry))
        multishot = 2;
    entry.rank = (uint64_t)(entry.unused != NULL) << 40 | (uint64_t)(uint32_t)position << 8 |
                 (unsigned)!(found->ifa_flags & IFF_RUNNING) << 3 | multishot << 1 |
                 (entry.ip.any.sa_family == AF_INET6);
    return entry;
}

static bool is_ip(const struct ifaddrs *found) {
    return found->ifa_addr &&
           (found->ifa_addr->sa_family == AF_INET || found->ifa_addr->sa_family == AF_INET6);
}

/* Addresses of equal rank keep the kernel's order, so that all contexts of a host make the same
 * list. */
static void insert_by_rank(struct machine *machine, const struct machine_ip *entry) {
    size_t at = machine->ip_count++;
    for (; at && machine->ips[at - 1].rank > entry->rank; at--)
        machine->ips[at] = machine->ips[at - 1];
    machine->ips[at] = *entry;
}

static weft_status list_ips(struct machine *machine, const char *interfaces) {
    struct ifaddrs *list;
    if (getifaddrs(&list) != 0) {
        error_write_errno("cannot list the network interfaces");
        if (interfaces || errno == EMFILE || errno == ENFILE || errno == ENOMEM)
            return WEFT_ERR_SYSTEM;
        log_line(LOG_INFO, "%s; other hosts need WEFT_ADVERTISE to reach this one",
                 weft_last_error());
        return WEFT_OK;
    }
    struct defaults defaults = {0};
    read_defaults(&defaults, AF_INET);
    read_defaults(&defaults, AF_INET6);
    size_t room = 1;
    for (const struct ifaddrs *found = list; found; found = found->ifa_next)
        room += is_ip(found);
    machine->ips = calloc(room, sizeof *machine->ips);
    for (const struct ifaddrs *found = list; found && machine->ips; found = found->ifa_next) {
        if (is_ip(found)) {
            struct machine_ip entry = judge(machine, found, interfaces, &defaults);
            insert_by_rank(machine, &entry);
        }
    }
    freeifaddrs(list);
    return machine->ips ? WEFT_OK : error_no_memory("the list of interfaces");
}

static weft_status check_choice(const struct machine *machine, const char *interfaces) {
    char seen[512] = "";
    for (size_t i = 0; i < machine->ip_count; i++) {
        const struct machine_ip *entry = &machine->ips[i];
        char text[IP_TEXT_MAX];
        if (entry->allowed && (!entry->unused || ip_is_loopback(&entry->ip)))
            return WEFT_OK;
        size_t used = strlen(seen);
        (void)snprintf(seen + used, sizeof seen - used, "%s%s %s%s%s", used ? ", " : "",
                       entry->interface, ip_text(&entry->ip, text), entry->allowed ? ": " : "",
                       entry->allowed ? entry->unused : "");
    }
    return error_set(WEFT_ERR_INVALID,
                     "WEFT_INTERFACES=%s names no interface with a usable IP address; this host "
                     "has %s",
                     interfaces, *seen ? seen : "none");
}

static uint64_t read_boot(void) {
    char id[64];
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (!file)
        return 0;
    size_t size = fread(id, 1, sizeof id, file);
    (void)fclose(file);
    return size ? hash_bytes(1, id, size) : 0;
}

static uint64_t hash_host(const struct machine *machine) {
    struct stat space;
    uint64_t hash = machine->boot;
    if (hash && stat("/proc/thread-self/ns/net", &space) == 0)
        return hash_u64(hash ^ space.st_ino);
    /* Without /proc, the interfaces are the best sign of a host. */
    for (const struct machine_ip *at = machine->ips; at < machine->ips + machine->ip_count; at++)
        hash += hash_bytes(1, ip_bytes(&at->ip), ip_bytes_size(&at->ip));
    return hash;
}

weft_status machine_discover(struct machine *machine, const char *interfaces) {
    *machine = (struct machine){.boot = read_boot()};
    weft_status status = list_ips(machine, interfaces);
    if (status == WEFT_OK && interfaces)
        status = check_choice(machine, interfaces);
    if (status == WEFT_OK)
        machine->host = hash_host(machine);
    else
        machine_free(machine);
    return status;
}

void machine_free(struct machine *machine) {
    free(machine->ips);
    *machine = (struct machine){0};
}

bool machine_has_family(const struct machine *machine, const union ip *ip) {
    for (const struct machine_ip *at = machine->ips; at < machine->ips + machine->ip_count; at++)
        if (at->ip.any.sa_family == ip->any.sa_family &&
            ip_is_loopback(&at->ip) == ip_is_loopback(ip) &&
            !(ip->any.sa_family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&at->ip.v6.sin6_addr)))
            return true;
    return false;
}

bool machine_owns(const struct machine *machine, const union ip *ip) {
    for (size_t i = 0; i < machine->ip_count; i++)
        if (ip_equal(&machine->ips[i].ip, ip))
            return true;
    return false;
}

const struct machine_ip *machine_route(const struct machine *machine, const union ip *ip) {
    union ip from = {.v6 = {0}};
    fd_begin();
    int probe = fd_end(socket(ip->any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    bool routed = probe >= 0 && connect(probe, &ip->any, ip_socket_size(ip)) == 0 &&
                  getsockname(probe, &from.any, &(socklen_t){sizeof from}) == 0;
    fd_close(&probe);
    const struct machine_ip *end = machine->ips + machine->ip_count;
    const struct machine_ip *source = machine->ips;
    while (source < end && !ip_equal(&source->ip, &from))
        source++;
    for (const struct machine_ip *at = machine->ips; routed && source < end; at++) {
        size_t length = strcspn(at->interface, ":"); /* eth0:1 is a label of eth0 */
        if (length == strcspn(source->interface, ":") &&
            strncmp(at->interface, source->interface, length) == 0)
            return at;
    }
    return NULL;
}

bool machine_allows(const struct machine *machine, const union ip *ip) {
    for (size_t i = 0; i < machine->ip_count; i++)
        if (machine->ips[i].allowed && ip_equal(&machine->ips[i].ip, ip))
            return true;
    return ip_is_loopback(ip);
}

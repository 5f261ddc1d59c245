/* A worker's address: exactly 64 bytes.
 *
 *    0 magic   1 version   2 transports and counts of IP addresses   3 serial (3 bytes)
 *    6 port    8 host      16 the context's secret                   32 IP addresses, best first
 *   60 unless IP addresses fill them: the worker's PID and the descriptor of its segment */
#pragma once

#include <string.h>
#include <sys/types.h>
#include <weft/core.h>

#include "base/common.h"
#include "cm/ip.h"

enum { ADDRESS_MAGIC = 0xd7, ADDRESS_VERSION = 2, ADDRESS_SERIAL_AT = 3 };

/* Says whether it is NULL, truncated, foreign or of another version. */
weft_status address_check(const void *bytes, size_t size);
/* Names the worker among all others. It is a hash of its serial number, keyed by the secret. */
uint64_t address_identity(const weft_address *address);
/* Equal for workers in one network namespace of one running kernel. */
uint64_t address_host(const weft_address *address);
/* TRANSPORT_SHM and TRANSPORT_TCP, as far as the worker offers them. */
uint64_t address_transports(const weft_address *address);
/* A valid address with no secret and no IP address, for a simulation. It offers no transport. */
weft_address address_simulated(uint64_t identity, uint64_t host);

enum { ADDRESS_SECRET = 16, ADDRESS_IPS = 8, ADDRESS_SERIAL_BITS = 24 };
enum { ADDRESS_SERIAL_MAX = (1 << ADDRESS_SERIAL_BITS) - 1 };

/* An address taken apart. Each IP address has the port. */
struct address_parts {
    uint64_t transports, host;
    /* The worker's number in its context. With 0, `secret` starts with the identity itself. */
    uint32_t serial;
    uint16_t port;
    uint8_t secret[ADDRESS_SECRET];
    size_t ip_count;
    union ip ips[ADDRESS_IPS];
    /* The worker's segment is /proc/PID/fd/FD. The PID is 0 if the address has no room for them. */
    pid_t pid;
    int segment_fd;
};

/* Adds the next best IP address. False if it is there already, or if there is no room for it. */
bool address_add_ip(struct address_parts *parts, const union ip *ip);
/* A connect to the result takes a handshake. */
weft_address address_without_place(const weft_address *address);
weft_address address_pack(const struct address_parts *parts);
/* Of an address that has passed address_check(). The two families come out in turns. */
struct address_parts address_unpack(const weft_address *address);

/* The bytes of an address. Byte 2 has the transports in bits 0 and 1, the count of IPv4 addresses
 * in bits 2 to 5, and that of IPv6 addresses, which follow them, in bits 6 and 7. */
#include "cm/address.h"

#include <sodium.h>

#include "base/cursor.h"
#include "base/error.h"
#include "base/settings.h"

enum { SHAPE_AT = 2, SERIAL_SIZE = ADDRESS_SERIAL_BITS / 8, HOST_AT = 8, SECRET_AT = 16 };
/* The last bytes of the room for IP addresses, if they are free, say where the worker's segment is.
 */
enum { IPS_ROOM = 32, PLACE_SIZE = 4, PID_BITS = 22, FD_BITS = 8 * PLACE_SIZE - PID_BITS };

_Static_assert(crypto_shorthash_KEYBYTES == ADDRESS_SECRET, "the secret is the identity's key");

static size_t count_v4(unsigned shape) {
    return shape >> 2 & 15;
}

static size_t count_v6(unsigned shape) {
    return shape >> 6;
}

weft_status address_check(const void *bytes, size_t size) {
    const uint8_t *at = bytes;
    if (!bytes)
        return error_set(WEFT_ERR_INVALID, "the address is NULL");
    if (size && at[0] != ADDRESS_MAGIC)
        return error_set(WEFT_ERR_INVALID,
                         "the address is foreign: these bytes did not come from a worker of "
                         "Weft's; all processes of a job must use Weft");
    if (size > 1 && at[1] != ADDRESS_VERSION)
        return error_set(WEFT_ERR_VERSION,
                         "the address has version %u, and this Weft reads version %u; use the "
                         "same Weft on both sides",
                         at[1], ADDRESS_VERSION);
    if (size != sizeof(weft_address))
        return error_set(WEFT_ERR_INVALID, "the address is %s: it has %zu bytes; pass all %zu",
                         size < sizeof(weft_address) ? "truncated" : "too long", size,
                         sizeof(weft_address));
    if (4 * count_v4(at[SHAPE_AT]) + 16 * count_v6(at[SHAPE_AT]) > IPS_ROOM)
        return error_set(WEFT_ERR_INVALID, "the address is damaged: it counts more IP addresses "
                                           "than it can hold; pass its bytes on unchanged");
    return WEFT_OK;
}

static uint64_t field(const weft_address *address, size_t at, size_t size) {
    weft_address copy = *address;
    struct cursor in = cursor_over(copy.bytes + at, size);
    return cursor_get(&in, size);
}

uint64_t address_identity(const weft_address *address) {
    uint64_t identity;
    if (!field(address, ADDRESS_SERIAL_AT, SERIAL_SIZE))
        return field(address, SECRET_AT, sizeof identity);
    crypto_shorthash((uint8_t *)&identity, address->bytes + ADDRESS_SERIAL_AT, SERIAL_SIZE,
                     address->bytes + SECRET_AT);
    return identity;
}

uint64_t address_host(const weft_address *address) {
    return field(address, HOST_AT, 8);
}

uint64_t address_transports(const weft_address *address) {
    return address->bytes[SHAPE_AT] & (TRANSPORT_SHM | TRANSPORT_TCP);
}

weft_address address_simulated(uint64_t identity, uint64_t host) {
    struct address_parts parts = {.host = host};
    memcpy(parts.secret, &identity, sizeof identity);
    return address_pack(&parts);
}

bool address_add_ip(struct address_parts *parts, const union ip *ip) {
    size_t used = ip_bytes_size(ip);
    for (size_t i = 0; i < parts->ip_count; i++) {
        if (ip_equal(&parts->ips[i], ip))
            return false;
        used += ip_bytes_size(&parts->ips[i]);
    }
    if (used > IPS_ROOM)
        return false;
    parts->ips[parts->ip_count++] = *ip;
    return true;
}

static unsigned pack_family(struct cursor *out, const struct address_parts *parts, int family) {
    unsigned count = 0;
    for (const union ip *ip = parts->ips; ip < parts->ips + parts->ip_count; ip++) {
        if (ip->any.sa_family == family) {
            cursor_write(out, ip_bytes(ip), ip_bytes_size(ip));
            count++;
        }
    }
    return count;
}

weft_address address_pack(const struct address_parts *parts) {
    weft_address address = {{ADDRESS_MAGIC, ADDRESS_VERSION}};
    struct cursor out =
        cursor_over(address.bytes + ADDRESS_SERIAL_AT, sizeof address - ADDRESS_SERIAL_AT);
    cursor_put(&out, parts->serial, SERIAL_SIZE);
    cursor_put(&out, parts->port, 2);
    cursor_put(&out, parts->host, 8);
    cursor_write(&out, parts->secret, ADDRESS_SECRET);
    unsigned v4 = pack_family(&out, parts, AF_INET);
    unsigned v6 = pack_family(&out, parts, AF_INET6);
    address.bytes[SHAPE_AT] = (uint8_t)(parts->transports | v4 << 2 | v6 << 6);
    if (out.left >= PLACE_SIZE && parts->pid < 1 << PID_BITS && parts->segment_fd < 1 << FD_BITS) {
        cursor_skip(&out, out.left - PLACE_SIZE);
        cursor_put(&out, (uint64_t)parts->segment_fd << PID_BITS | (uint64_t)parts->pid,
                   PLACE_SIZE);
    }
    return address;
}

struct address_parts address_unpack(const weft_address *address) {
    struct address_parts parts = {.transports = address_transports(address)};
    struct cursor in =
        cursor_over(address->bytes + ADDRESS_SERIAL_AT, sizeof *address - ADDRESS_SERIAL_AT);
    parts.serial = (uint32_t)cursor_get(&in, SERIAL_SIZE);
    parts.port = (uint16_t)cursor_get(&in, 2);
    parts.host = cursor_get(&in, 8);
    cursor_read(&in, parts.secret, ADDRESS_SECRET);
    size_t v4 = count_v4(address->bytes[SHAPE_AT]);
    size_t v6 = count_v6(address->bytes[SHAPE_AT]);
    const uint8_t *v4_bytes = cursor_skip(&in, 4 * v4);
    const uint8_t *v6_bytes = cursor_skip(&in, 16 * v6);
    for (size_t i = 0; !in.bad && i < max_u64(v4, v6); i++) {
        if (i < v4)
            parts.ips[parts.ip_count++] = ip_from_bytes(AF_INET, v4_bytes + 4 * i, parts.port);
        if (i < v6)
            parts.ips[parts.ip_count++] = ip_from_bytes(AF_INET6, v6_bytes + 16 * i, parts.port);
    }
    if (!in.bad && in.left >= PLACE_SIZE) {
        uint64_t place = field(address, sizeof *address - PLACE_SIZE, PLACE_SIZE);
        parts.pid = (pid_t)(place % (1 << PID_BITS));
        parts.segment_fd = (int)(place >> PID_BITS);
    }
    return parts;
}

weft_address address_without_place(const weft_address *address) {
    struct address_parts parts = address_unpack(address);
    parts.pid = parts.segment_fd = 0;
    return address_pack(&parts);
}

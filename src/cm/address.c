/* The bytes of an address. Byte 2 has the transports in bits 0 and 1, the count of IPv4 addresses
 * in bits 2 to 5, and that of IPv6 addresses, which follow them, in bits 6 and 7. */
#include "cm/address.h"

#include "base/cursor.h"
#include "base/error.h"
#include "base/settings.h"

enum { SHAPE_AT = 2, HOST_AT = 3, HOST_SIZE = 3, IPS_AT = 32, IPS_ROOM = 32 };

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
        return error_set(WEFT_ERR_INVALID, "the address is foreign: these bytes did not come from "
                                           "weft_worker_address");
    if (size > 1 && at[1] != ADDRESS_VERSION)
        return error_set(WEFT_ERR_VERSION,
                         "the address has version %u, and this Weft reads version %u; use the "
                         "same Weft on both sides",
                         at[1], ADDRESS_VERSION);
    if (size != sizeof(weft_address))
        return error_set(
            WEFT_ERR_INVALID, "the address is %s: it has %zu bytes; pass all %zu of a weft_address",
            size < sizeof(weft_address) ? "truncated" : "too long", size, sizeof(weft_address));
    if (4 * count_v4(at[SHAPE_AT]) + 16 * count_v6(at[SHAPE_AT]) > IPS_ROOM)
        return error_set(WEFT_ERR_INVALID, "the address is damaged: it counts more IP addresses "
                                           "than it can hold; pass its bytes on unchanged");
    return WEFT_OK;
}

uint64_t address_host(const weft_address *address) {
    struct cursor host = cursor_over(address->bytes + HOST_AT, HOST_SIZE);
    struct cursor ips = cursor_over(address->bytes + IPS_AT, IPS_ROOM);
    /* Three bytes alone would collide among a few thousand hosts. */
    uint64_t hash = hash_u64(cursor_get(&host, HOST_SIZE));
    while (ips.left)
        hash = hash_u64(hash ^ cursor_get(&ips, 8));
    return hash;
}

uint64_t address_transports(const weft_address *address) {
    return address->bytes[SHAPE_AT] & (TRANSPORT_SHM | TRANSPORT_TCP);
}

weft_address address_simulated(uint64_t identity, uint32_t host) {
    return address_pack(&(struct address_parts){.identity = identity, .host = host});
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
    struct cursor out = cursor_over(address.bytes + HOST_AT, sizeof address - HOST_AT);
    cursor_put(&out, parts->host, HOST_SIZE);
    cursor_put(&out, parts->port, 2);
    cursor_put(&out, parts->identity, 8);
    cursor_write(&out, parts->secret, ADDRESS_SECRET);
    unsigned v4 = pack_family(&out, parts, AF_INET);
    unsigned v6 = pack_family(&out, parts, AF_INET6);
    address.bytes[SHAPE_AT] = (uint8_t)(parts->transports | v4 << 2 | v6 << 6);
    return address;
}

struct address_parts address_unpack(const weft_address *address) {
    struct address_parts parts = {.transports = address_transports(address)};
    struct cursor in = cursor_over(address->bytes + HOST_AT, sizeof *address - HOST_AT);
    parts.host = (uint32_t)cursor_get(&in, HOST_SIZE);
    parts.port = (uint16_t)cursor_get(&in, 2);
    parts.identity = cursor_get(&in, 8);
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
    return parts;
}

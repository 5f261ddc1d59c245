/* Addresses and host names as text and bytes. */
#include "rig.h"

static union ip parse(const char *text) {
    union ip ip;
    size_t count = 1;
    assert_ok(ip_resolve(text, 0, true, &ip, &count));
    return ip;
}

static bool add(struct address_parts *parts, const char *text) {
    union ip ip = parse(text);
    return address_add_ip(parts, &ip);
}

TEST(an_address_keeps_its_parts_and_as_many_ips_as_fit) {
    struct address_parts parts = {
        .transports = TRANSPORT_TCP, .identity = random_u64(), .host = 0xabcdef, .port = 7001};
    pattern_fill(parts.secret, ADDRESS_SECRET, 1);
    assert_true(add(&parts, "10.0.0.1") && add(&parts, "10.0.0.2") && add(&parts, "fd00::1"));
    assert_false(add(&parts, "10.0.0.1"));
    assert_false(add(&parts, "fd00::2"));
    assert_true(add(&parts, "10.0.0.3") && add(&parts, "::ffff:10.0.0.4"));
    assert_false(add(&parts, "10.0.0.5"));

    weft_address address = address_pack(&parts);
    assert_ok(address_check(&address, sizeof address));
    assert_int_equal(address_identity(&address), parts.identity);
    assert_int_equal(address_transports(&address), TRANSPORT_TCP);
    struct address_parts back = address_unpack(&address);
    assert_int_equal(back.host, parts.host);
    assert_pattern(back.secret, ADDRESS_SECRET, 1);
    const char *expected[] = {"10.0.0.1:7001", "[fd00::1]:7001", "10.0.0.2:7001", "10.0.0.3:7001",
                              "10.0.0.4:7001"};
    assert_int_equal(back.ip_count, COUNT_OF(expected));
    for (size_t i = 0; i < COUNT_OF(expected); i++) {
        char text[IP_TEXT_MAX];
        assert_string_equal(ip_text(&back.ips[i], text), expected[i]);
    }
}

TEST(hosts_with_equal_hashes_differ_by_their_ips) {
    struct address_parts one = {.identity = 1, .host = 5};
    struct address_parts other = {.identity = 2, .host = 5, .port = 9};
    weft_address a = address_pack(&one);
    weft_address b = address_pack(&other);
    assert_true(address_host(&a) == address_host(&b));
    add(&other, "10.0.0.1");
    b = address_pack(&other);
    assert_true(address_host(&a) != address_host(&b));
}

TEST(a_bad_address_is_named_for_what_it_is) {
    weft_address address = address_simulated(1, 1);
    assert_status(address_check(NULL, 64), WEFT_ERR_INVALID);
    assert_ok(weft_address_check(&address, 64));
    assert_status(weft_address_check(&address, 63), WEFT_ERR_INVALID);
    assert_contains(weft_last_error(), "truncated");
    assert_status(address_check("10.0.0.1:7000", 13), WEFT_ERR_INVALID);
    assert_contains(weft_last_error(), "foreign");
    address.bytes[2] = 0xff;
    assert_status(address_check(&address, 64), WEFT_ERR_INVALID);
    assert_contains(weft_last_error(), "damaged");
    address.bytes[1] = 7;
    assert_status(address_check(&address, 64), WEFT_ERR_VERSION);
    assert_contains(weft_last_error(), "has version 7, and this Weft reads version 1");
}

TEST(host_and_port_are_split_or_refused) {
    const struct {
        const char *text, *host;
        int port;
    } good[] = {{"node:80", "node", 80},    {"node", "node", -1}, {"[::1]:65535", "::1", 65535},
                {"fd00::1", "fd00::1", -1}, {"[::1]", "::1", -1}, {"1.2.3.4:0", "1.2.3.4", 0}};
    const char *bad[] = {"", ":80", "node:", "node:65536", "node:8x", "[::1", "[::1]80", "[]:1"};
    char host[IP_HOST_MAX];
    int port;
    for (size_t i = 0; i < COUNT_OF(good); i++) {
        assert_ok(ip_split("it", good[i].text, host, &port));
        assert_string_equal(host, good[i].host);
        assert_int_equal(port, good[i].port);
    }
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_status(ip_split("it", bad[i], host, &port), WEFT_ERR_INVALID);
}

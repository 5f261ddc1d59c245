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
    struct address_parts parts = {.transports = TRANSPORT_TCP,
                                  .serial = 0xabcdef,
                                  .host = random_u64(),
                                  .port = 7001,
                                  .pid = 4000000,
                                  .segment_fd = 1023};
    pattern_fill(parts.secret, ADDRESS_SECRET, 1);
    assert_true(add(&parts, "10.0.0.1") && add(&parts, "10.0.0.2") && add(&parts, "fd00::1"));
    assert_false(add(&parts, "10.0.0.1"));
    assert_false(add(&parts, "fd00::2"));
    assert_true(add(&parts, "::ffff:10.0.0.3"));

    weft_address address = address_pack(&parts);
    assert_ok(address_check(&address, sizeof address));
    assert_int_equal(address_host(&address), parts.host);
    assert_int_equal(address_transports(&address), TRANSPORT_TCP);
    struct address_parts back = address_unpack(&address);
    assert_int_equal(back.serial, parts.serial);
    assert_true(back.pid == parts.pid && back.segment_fd == parts.segment_fd);
    assert_pattern(back.secret, ADDRESS_SECRET, 1);
    const char *expected[] = {"10.0.0.1:7001", "[fd00::1]:7001", "10.0.0.2:7001", "10.0.0.3:7001"};
    assert_int_equal(back.ip_count, COUNT_OF(expected));
    for (size_t i = 0; i < COUNT_OF(expected); i++) {
        char text[IP_TEXT_MAX];
        assert_string_equal(ip_text(&back.ips[i], text), expected[i]);
    }
    assert_true(add(&parts, "10.0.0.4"));
    assert_false(add(&parts, "10.0.0.5"));
}

TEST(the_segments_place_gives_way_to_ip_addresses_and_is_never_cut_short) {
    struct address_parts parts = {.pid = 7, .segment_fd = 1024};
    weft_address address = address_pack(&parts);
    assert_int_equal(address_unpack(&address).pid, 0);
    parts.segment_fd = 9;
    assert_true(add(&parts, "fd00::1") && add(&parts, "fd00::2:3"));
    address = address_pack(&parts);
    struct address_parts back = address_unpack(&address);
    assert_true(!back.pid && ip_equal(&parts.ips[1], &back.ips[1]));
}

TEST(the_host_and_the_identity_do_not_depend_on_the_interfaces) {
    struct address_parts parts = {.serial = 1, .host = random_u64()};
    weft_address plain = address_pack(&parts);
    add(&parts, "10.0.0.1");
    weft_address with_ip = address_pack(&parts);
    assert_int_equal(address_host(&plain), address_host(&with_ip));
    assert_int_equal(address_identity(&plain), address_identity(&with_ip));
    parts.serial++;
    weft_address sibling = address_pack(&parts);
    parts.secret[ADDRESS_SECRET - 1] ^= 1;
    weft_address stranger = address_pack(&parts);
    assert_int_not_equal(address_identity(&plain), address_identity(&sibling));
    assert_int_not_equal(address_identity(&sibling), address_identity(&stranger));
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
    assert_contains(weft_last_error(), "has version 7, and this Weft reads version 2");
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

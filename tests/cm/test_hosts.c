/* Made-up hosts whose interfaces, names and firewalls mislead. Rank N lives on host N. */
#include <errno.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <unistd.h>

#include "cm/rig.h"
#include "cm/side.h"
#include "core/peer.h"
#include "support/command.h"
#include "support/isolate.h"
#include "support/ranks.h"

#define DROP_INPUT "chain input { type filter hook input priority 0; policy drop; "

struct scene {
    const char *settings[2]; /* of rank 0 */
    const char *name;        /* of host 0, for its listener's client; NULL for no listener */
};

static void talk_within_a_second(struct side *side, weft_peer *peer, double start) {
    side_exchange(side, peer, 8);
    assert_true(now_seconds() - start < 1);
    side_exchange(side, peer, 300000);
    assert_transport(peer, "tcp");
    side_meet(side);
    weft_peer_close(peer);
    weft_peer_release(peer);
}

static void connect_hosts(int rank, void *arg) {
    const struct scene *scene = arg;
    netns_enter(rank);
    struct side *side = rank ? side_open() : side_open(scene->settings[0], scene->settings[1]);
    weft_peer *peer = side_pair(side, !rank);
    double start = now_seconds();
    /* Only rank 1 connects, so that it is rank 0's address that has to work. */
    assert_ok(rank ? weft_send(peer, NULL, 0, 0, NULL)
                   : weft_recv(side->worker, NULL, NULL, 0, 0, NULL));
    talk_within_a_second(side, peer, start);
    if (scene->name) {
        uint16_t port = side_serve(side, rank, 0);
        start = now_seconds();
        peer = rank ? side_connect(side, scene->name, port, 0) : side_accept(side);
        talk_within_a_second(side, peer, start);
    }
    side_close(side);
}

#define CONNECT(...) ranks_run(2, connect_hosts, &(struct scene){__VA_ARGS__})

/* Up, with a carrier and the default route, so that it looks best. Nothing is at its other end. */
static void add_dead_link(int host, int addresses) {
    netns_run(host,
              "ip link add eth1 type veth peer name end && ip link set end up && "
              "ip link set eth1 up && for n in $(seq %d); do "
              "ip address add 10.98.%d.$n/16 dev eth1; done && ip route add default dev eth1 && "
              "until ip link show eth1 | grep -q 'state UP'; do sleep 0.01; done",
              addresses, host);
}

/* Every host of the test is called "node", and names come from this text alone. */
static void set_names(const char *hosts) {
    isolate(CLONE_NEWNS | CLONE_NEWUTS);
    assert_int_equal(sethostname("node", 4), 0);
    command_ok("echo '%s' > hosts && echo 'hosts: files' > nsswitch.conf", hosts);
    if (mount("hosts", "/etc/hosts", NULL, MS_BIND, NULL) != 0 ||
        mount("nsswitch.conf", "/etc/nsswitch.conf", NULL, MS_BIND, NULL) != 0)
        test_skip("cannot replace the files of names: %s", strerror(errno));
    (void)mount("none", "/run/nscd", "tmpfs", 0, NULL); /* its cache would answer first */
    setenv("RESOLV_MULTI", "on", 1);
}

TEST(hosts_have_one_name_which_resolves_to_loopback) {
    netns_make_hosts(2, NETNS_IPV4);
    set_names("127.0.1.1 node");
    CONNECT(.name = "10.99.0.1");

    netns_enter(0);
    struct side *side = side_open();
    capture_errors();
    assert_ok(side_listen(side, "node", 0, 0));
    assert_contains(captured_errors(), "node resolves to 127.0.1.1, so other hosts cannot reach");
    assert_contains(side_connect_fails(side, "nobody", 7000, 0, WEFT_ERR_UNREACHABLE),
                    "cannot resolve \"nobody\"");
    side_close(side);
}

TEST(hosts_have_bridges_with_the_same_address) {
    netns_make_hosts(2, NETNS_IPV4);
    for (int host = 0; host < 2; host++)
        netns_run(host, "for n in 7 8; do ip link add docker$n up type bridge && "
                        "ip address add 172.1$n.0.1/16 dev docker$n; done && "
                        "ip route add default dev docker7");
    setenv("WEFT_PORT", "7000", 1); /* so that the bridge leads to a port that answers */
    CONNECT(.name = "10.99.0.1");
}

TEST(best_looking_link_is_dead) {
    netns_make_hosts(2, NETNS_IPV4);
    set_names("10.98.0.1 server\n10.98.0.2 server\n10.99.0.1 server");
    add_dead_link(0, 7);
    add_dead_link(1, 1);
    CONNECT(.name = "server");
}

TEST(link_with_many_addresses_does_not_crowd_out_the_one_that_works) {
    netns_make_hosts(2, NETNS_IPV4);
    add_dead_link(0, 12);
    add_dead_link(1, 1);
    setenv("WEFT_CONNECT_TIMEOUT", "1s", 1);
    CONNECT(.name = NULL);
}

TEST(hosts_have_only_ipv6) {
    netns_make_hosts(2, NETNS_IPV6);
    for (int host = 0; host < 2; host++)
        netns_run(host, "ip address del 127.0.0.1/8 dev lo");
    CONNECT(.name = "fd99::1");
}

TEST(only_ipv6_works_though_the_hosts_have_many_ipv4_addresses) {
    netns_make_hosts(2, NETNS_IPV6);
    add_dead_link(0, 6);
    add_dead_link(1, 1);
    setenv("WEFT_CONNECT_TIMEOUT", "1s", 1);
    CONNECT(.name = NULL);
}

TEST(firewall_lets_in_only_a_range_of_ports_and_nothing_to_the_client) {
    netns_make_hosts(2, NETNS_IPV4);
    firewall(0, DROP_INPUT "tcp dport 7000-7009 accept; }");
    firewall(1, DROP_INPUT "tcp sport 7000-7009 accept; }");
    CONNECT(.settings = {"WEFT_PORT=7000-7009"}, .name = "10.99.0.1");
}

TEST(advertised_address_leads_through_nat) {
    netns_make_hosts(2, NETNS_IPV4);
    netns_run(1, "ip route add 192.0.2.1 via 10.99.0.1");
    firewall(0, "chain nat { type nat hook prerouting priority -100; "
                "ip daddr 192.0.2.1 tcp dport 9000 dnat to 10.99.0.1:7000; }");
    firewall(1, "chain output { type filter hook output priority 0; ip daddr 10.99.0.1 drop; }");
    CONNECT(.settings = {"WEFT_PORT=7000", "WEFT_ADVERTISE=192.0.2.1:9000"});
}

static struct side *open_on(int host, const char *setting) {
    netns_enter(host);
    return side_open("WEFT_CONNECT_TIMEOUT=500ms", setting);
}

static weft_address address_on(int host, const char *setting, bool stays) {
    struct side *side = open_on(host, setting);
    weft_address address;
    assert_ok(weft_worker_address(side->worker, &address));
    if (!stays)
        side_close(side);
    return address;
}

/* Teams take a member that is not silent for dead. Returns the sentence. */
static const char *fail_to_reach(int host, weft_address address, bool silent) {
    struct side *side = open_on(host, NULL);
    weft_peer *peer;
    assert_ok(weft_peer_open(side->worker, &address, sizeof address, &peer));
    const char *why = peer_ends(peer, WEFT_ERR_UNREACHABLE);
    if (peer->may_be_alive != silent)
        test_fail("it is taken for %s: %s", silent ? "dead" : "silent", why);
    weft_peer_release(peer);
    side_close(side);
    return why;
}

TEST(error_lists_each_address_when_none_works) {
    netns_make_hosts(2, NETNS_IPV4);
    add_dead_link(0, 2);
    netns_run(0, "ip address add fd98::1/64 dev eth1 nodad");
    netns_run(1, "ip route add 10.98.0.0/16 dev eth0");
    firewall(0, DROP_INPUT "}");
    const char *why = fail_to_reach(1, address_on(0, "WEFT_PORT=7000", true), true);
    assert_contains(why, "10.98.0.1:7000, 10.99.0.1:7000, 10.98.0.2:7000 (no answer within WEFT_");
    assert_contains(why, "[fd98::1]:7000 (Network is unreachable)");
    assert_contains(why, "firewall");

    netns_run(0, "ip address del fd98::1/64 dev eth1 && for n in 3 4 5 6 7; do "
                 "ip address add 10.98.0.$n/16 dev eth1; done");
    why = fail_to_reach(1, address_on(0, "WEFT_PORT=7001", true), true);
    for (int n = 1; n <= 7; n++)
        assert_contains(why, test_format("10.98.0.%d:7001", n));
    assert_contains(why, "10.99.0.1:7001");
    assert_contains(why, "firewall");
}

TEST(only_a_refusal_inside_the_host_shows_that_a_peer_is_gone) {
    netns_make_hosts(2, NETNS_IPV4);
    weft_address gone = address_on(0, "WEFT_PORT=7000", false);
    assert_contains(fail_to_reach(1, gone, true), "10.99.0.1:7000 (Connection refused)");
    netns_run(0, "ip address flush dev lo scope host && ip address add 127.0.0.1/8 dev lo");
    assert_contains(fail_to_reach(0, gone, false), "its process has probably ended");
    address_on(0, "WEFT_PORT=7000", true);
    assert_contains(fail_to_reach(1, gone, true), "another job answers");

    /* These are alive, and what refuses is the active side's own host. */
    assert_contains(fail_to_reach(1, address_on(0, "WEFT_TRANSPORTS=shm", true), true),
                    "needs tcp in WEFT_TRANSPORTS");
    assert_contains(fail_to_reach(1, address_on(0, "WEFT_INTERFACES=lo", true), true),
                    "set WEFT_INTERFACES or WEFT_ADVERTISE there");
}

TEST(weft_interfaces_rules_the_others_out) {
    netns_make_hosts(2, NETNS_IPV4);
    struct side *server = open_on(0, "WEFT_INTERFACES=lo");
    assert_ok(side_listen(server, NULL, 7000, 0));
    struct side *client = open_on(1, NULL);
    assert_contains(side_connect_fails(client, "10.99.0.1", 7000, 0, WEFT_ERR_UNREACHABLE),
                    "its WEFT_INTERFACES rules this address out");
    weft_context *context;
    setenv("WEFT_INTERFACES", "ib*", 1);
    assert_status(weft_context_open(NULL, &context), WEFT_ERR_INVALID);
    assert_contains(weft_last_error(), "eth0 10.99.0.2");
    side_close(server);
    side_close(client);
}

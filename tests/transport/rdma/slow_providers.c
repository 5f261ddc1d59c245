/* The suites of links, protocols and collectives on each provider that needs no hardware, in a
 * network of the test's own. `make test-all` has built them. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "support/command.h"
#include "support/guest.h"
#include "support/isolate.h"

#define WEFT "'" BUILD_DIR "/bin/weft'"
#define PINGPONG WEFT " run -n 2 '" BUILD_DIR "/examples/pingpong' 300000 3"
#define SUITES "for each in %s; do TEST_NETWORK=fabric '" BUILD_DIR "'/tests/$each || exit; done"

static void require_libfabric(void) {
    const char *info = command_ok("WEFT_TRANSPORTS=fabric " WEFT " info 2>&1 || :");
    if (strstr(info, "without libfabric") || strstr(info, "libfabric does not load"))
        test_skip("libfabric or its headers are missing");
}

static void run_suites(const char *provider) {
    setenv("TEST_PROVIDER", provider, 1);
    test_allow_seconds(600);
    assert_contains(command_ok(SUITES, test_variant()), "/fabric\n");
}

static void enter_network(void) {
    isolate_network();
    require_libfabric();
}

TEST_EACH(rxm_on_tcp, nic_suites) {
    enter_network();
    run_suites("tcp;ofi_rxm");
}

/* Not the suites of accesses, which close regions under them: see docs/networks.md. */
static const char *const message_suites[] = {
    "proto/msg/test_tagged proto/xfer/test_bodies core/test_peers proto/msg/test_handlers "
    "core/test_ops",
    "coll/team/test_results coll/team/test_failure"};

TEST_EACH(rxm_on_tcp_with_zero_copy, message_suites) {
    enter_network();
    setenv("TEST_ZERO_COPY", "1", 1);
    run_suites("tcp;ofi_rxm");
}

/* Only datagrams are lost, and the rule counts them. */
TEST_EACH(rxd_on_udp_with_loss, nic_suites) {
    enter_network();
    command_require("nft");
    if (command_run("nft 'add table inet loss; add chain inet loss in { type filter hook input "
                    "priority 0; }; add rule inet loss in meta l4proto udp numgen random mod 20 0 "
                    "counter drop'")
            .status)
        test_skip("this kernel has no nftables");
    run_suites("udp;ofi_rxd");
    assert_null(strstr(command_ok("nft list ruleset"), "packets 0 "));
}

TEST(wefts_own_provider_is_never_picked_under_weft_exec) {
    enter_network();
    if (access(BUILD_DIR "/lib/libfabric/libweft-fi.so", F_OK) != 0 || SANITIZED)
        test_skip("the provider was left out, or cannot be preloaded before a sanitizer");
    setenv("WEFT_TRANSPORTS", "fabric", 1);
    const char *out = command_ok(WEFT " exec --via ofi " WEFT " info");
    assert_contains(out, "ofi_rx");
    assert_null(strstr(out, "weft;"));
    assert_contains(command_ok(WEFT " exec --via ofi " PINGPONG), "300000 bytes over fabric");
    struct command alone = command_run("FI_PROVIDER=weft " WEFT " exec --via ofi " PINGPONG);
    assert_int_not_equal(alone.status, 0);
    assert_contains(alone.err, "FI_PROVIDER=weft");
}

/* rxm sizes its queue for FI_UNIVERSE_SIZE peers, and the default is too much for Soft-RoCE. Each
 * process also searches the kernel's symbols for GPU drivers, which takes the emulator seconds. */
static const char *in_guest(const char *script) {
    require_libfabric();
    return guest_run(test_format("mount --bind /dev/null /proc/kallsyms; "
                                 "export FI_UNIVERSE_SIZE=16 'TEST_PROVIDER=verbs;ofi_rxm'; %s",
                                 script));
}

TEST_EACH(rxm_on_verbs_in_the_guest, nic_suites) {
    assert_contains(in_guest(test_format(SUITES, test_variant())), "/fabric\n");
}

TEST(an_endpoint_closes_with_unread_packets_in_the_guest) {
    assert_contains(in_guest("'" BUILD_DIR "/tests/transport/rdma/test_fabric' 'packets_*/verbs*'"),
                    "PASSED  ] 1 test");
}

TEST(zero_copy_in_the_guest) {
    assert_null(strstr(in_guest("'" BUILD_DIR "/tests/proto/xfer/slow_nics'"), "SKIPPED"));
}

/* The verbs transport on the kernel's own driver, Soft-RoCE, in the guest of scripts/rdma-guest.
 * Each test boots one. The suites that it runs there are built by `make test-all`. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "support/command.h"
#include "support/guest.h"

#define WEFT "'" BUILD_DIR "/bin/weft'"
/* A shell function: example RANKS NAME ARGS... */
#define EXAMPLE                                                                                    \
    "example() { WEFT_TRANSPORTS=verbs " WEFT " run $KEEP -n $1 "                                  \
    "'" BUILD_DIR "'/examples/$2 ${@:3}; }; export -f example; "
/* Shell functions: the packets that the devices have received, and the bytes of TCP on loopback. */
#define COUNTERS                                                                                   \
    "packets() { echo $(($(cat /sys/class/infiniband/*/ports/1/hw_counters/rcvd_pkts | "           \
    "paste -sd+))); }; loopback() { cat /sys/class/net/lo/statistics/rx_bytes; }; "
#define SHOW_COUNTERS "echo packets $(packets) loopback $(loopback)"

static const char *in_guest(const char *script) {
    if (strstr(command_ok("WEFT_TRANSPORTS=verbs " WEFT " info 2>&1 || :"), "built without"))
        test_skip("there are no headers of rdma-core");
    return guest_run(script);
}

static uint64_t number_after(const char *text, const char *word) {
    assert_contains(text, word);
    return strtoull(strstr(text, word) + strlen(word), NULL, 10);
}

TEST_EACH(suites_pass, nic_suites) {
    const char *out =
        in_guest(test_format(COUNTERS "for each in %s; do before=$(packets); "
                                      "TEST_NETWORK=verbs '" BUILD_DIR "'/tests/$each; "
                                      "test $(packets) -gt $before; done",
                             test_variant()));
    assert_contains(out, "/verbs\n");
}

TEST(examples_run_and_the_devices_count_their_traffic) {
    enum { SIZE = 3000000, ROUNDS = 3, MTU = 4096 };
    const char *out = in_guest(test_format(
        COUNTERS EXAMPLE
        "printf 'to be or not to be' >words; printf '1\\n2\\n8\\n9\\n' >rows; "
        "example 3 hello; example 3 pingpong %d %d; example 3 heat 2 1; example 3 wordcount words; "
        "example 3 kmeans rows 2; example 3 hashtable 100; example 2 cache 4; "
        "KEEP=--keep-going example 3 survive 2 || :; " SHOW_COUNTERS,
        SIZE, ROUNDS));
    static const char *const results[] = {"rank 2 of 3; the ranks add up to 3",
                                          "3000000 bytes over verbs",
                                          "temperature 12.500000",
                                          "2 be\n2 to\n",
                                          "settled after",
                                          "found 100 of 200 keys; their values add up to 338350",
                                          "all 4 blocks were in their slots",
                                          "with 2 of 3 ranks left"};
    for (size_t i = 0; i < COUNT_OF(results); i++)
        assert_contains(out, results[i]);
    print_message("%s", strstr(out, "packets "));
    assert_true(number_after(out, "packets ") > 2 * ROUNDS * SIZE / MTU);
    assert_true(number_after(out, "loopback ") < SIZE / 3);
}

#define OLD_RDMA BUILD_DIR "/conda/old-rdma"

TEST(rdma_core_28_compiles_the_driver_and_carries_its_traffic) {
    guest_require();
    command_require(OLD_RDMA "/bin/ibv_devices");
    assert_contains(command_ok("cd '" SOURCE_DIR "' && " BUILD_COMPILER " -fsyntax-only -H -Wall "
                               "-Wextra -Werror -D_GNU_SOURCE -Iinclude -Isrc -isystem '" OLD_RDMA
                               "/include' src/transport/rdma/verbs*.c 2>&1"),
                    OLD_RDMA "/include/infiniband/verbs.h");
    const char *out = in_guest(EXAMPLE "export LD_LIBRARY_PATH='" OLD_RDMA "/lib'; "
                                       "LD_DEBUG=files " WEFT " info 2>&1 | grep 'init.*verbs.so'; "
                                       "example 2 pingpong 300000 2");
    assert_contains(out, OLD_RDMA "/lib/libibverbs.so");
    assert_contains(out, "300000 bytes over verbs");
}

TEST(open_mpi_runs_over_the_ucp_front_end) {
    guest_require();
    command_require(BUILD_DIR "/conda/openmpi/bin/mpiexec");
    if (access(BUILD_DIR "/lib/weft/libucp.so.0", F_OK) != 0)
        test_skip("libucp was left out of this build");
    command_ok("m='" BUILD_DIR "/conda/openmpi'; for app in p2p rma; do OMPI_CC=" BUILD_COMPILER
               " $m/bin/mpicc -O1 -pthread -Wl,-rpath,$m/lib -o $app "
               "'" SOURCE_DIR "'/tests/mpi/apps/$app.c; done");
    const char *out = in_guest(
        COUNTERS
        "for app in p2p rma; do WEFT_LOG=info UCX_TLS=rc OMPI_MCA_osc=ucx,sm " WEFT " exec "
        "'" BUILD_DIR "/conda/openmpi/bin/mpiexec' -n 3 --allow-run-as-root "
        "--oversubscribe --bind-to none ./$app | sed \"s/^/$app /\"; done; " SHOW_COUNTERS);
    assert_contains(out, "p2p passed\n");
    assert_contains(out, "rma passed\n");
    assert_contains(out, "is connected over verbs");
    assert_null(strstr(out, "is connected over tcp"));
    print_message("%s", strstr(out, "packets "));
    assert_true(number_after(out, "packets ") > 1000);
}

TEST(limits_and_dead_ports_are_worked_around_or_named) {
    const char *out =
        in_guest(EXAMPLE "limited() { setpriv --bounding-set -ipc_lock "
                         "bash -c \"ulimit -l $1; example 2 pingpong $2 1\"; }; "
                         "limited 1024 1000001; if limited 64 8; then exit 1; fi; "
                         "ip link set rail0 down; " WEFT " info; example 2 pingpong 1002 1; "
                         "(sleep 8; ip link set rail1 down) & "
                         "if example 2 pingpong 1003 100000000; then exit 1; fi; "
                         "if example 2 pingpong 8 1; then exit 1; fi");
    assert_contains(out, "1000001 bytes over verbs");
    assert_contains(out, "the limit on locked memory is 64 KiB; raise ulimit -l");
    assert_contains(out, "usable, rxe1:1");
    assert_contains(out, "1002 bytes over verbs");
    assert_contains(out, "rxe1:1: ");
    assert_contains(out, "names verbs, which cannot work here: rxe");
}

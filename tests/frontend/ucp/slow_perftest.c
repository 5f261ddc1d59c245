/* The UCP tests of ucx_perftest, from UCX 1.22 and from Debian's 1.13. */
#include <string.h>

#include "mpi/job.h"
#include "support/isolate.h"

static const char *const variants[] = {"conda-shm", "conda-tcp", "system-shm", "system-tcp"};

TEST_EACH(ucx_perftest_finishes, variants) {
    const char *program = strstr(test_variant(), "conda") ? BUILD_DIR
                              "/conda/openmpi/bin/ucx_perftest"
                                                          : "ucx_perftest";
    bool tcp = strstr(test_variant(), "tcp");
    if (*BUILD_SANITIZE)
        test_skip("ucx_perftest lacks the sanitizer's runtime");
    command_require(program);
    netns_make_hosts(2, NETNS_IPV4);
    test_allow_seconds(180);
    const char *batch = command_ok(
        "{ for t in tag_lat tag_bw tag_sync_lat ucp_am_lat ucp_am_bw ucp_put_lat ucp_put_bw "
        "ucp_get "
        "stream_lat stream_bw; do for s in 8 200000; do echo $t$s -t $t -s $s; done; done; "
        "for t in ucp_add ucp_fadd ucp_swap ucp_cswap; do echo $t -t $t -s 8; done; "
        "echo probe -t tag_lat -U; echo pieces -t tag_bw -D iov,iov -s 100,5000; "
        "echo data -t stream_bw -r recv_data; echo sleep -t tag_lat -E sleep; "
        "echo threads -t tag_bw -T 2; } | tee batch | wc -l");
    const char *command = test_format("WEFT_TRANSPORTS=%s " WEFT " exec %s -b batch -n 50 -w 5 -f",
                                      tcp ? "tcp" : "shm", program);
    netns_enter(0);
    struct command server = command_start("%s", command);
    command_ok("until ss -ltn | grep -q :13337; do sleep 0.1; done");
    netns_enter(tcp);
    struct command client = command_run("%s 10.99.0.1 >results", command);
    if (client.status || strstr(client.err, "weft"))
        test_fail("the client ended with %d: %s", client.status, client.err);
    assert_string_equal(command_ok("grep -cE '^ *[a-z_0-9]+:? +(50|100) ' results || cat results"),
                        batch);
    command_finish(&server);
    assert_int_equal(server.status, 0);
}

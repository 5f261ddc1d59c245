/* Stock libfabric programs and MPI libraries on the provider, under `weft exec`. */
#include <stdlib.h>
#include <string.h>

#include "mpi/job.h"
#include "support/isolate.h"

/* Debian's MPICH has no libfabric. Version 5 of both brings libfabric 2, and Debian's has 1.17. */
static const char *const mpis[] = {ON_BOTH_PLACES("openmpi5"), ON_BOTH_PLACES("mpich5"),
                                   ON_BOTH_PLACES("openmpi4")};
static const char *const open_mpis[] = {ON_BOTH_PLACES("openmpi5"), ON_BOTH_PLACES("openmpi4")};
static const char *const pingpongs[] = {"rdm-shm", "rdm-tcp", "msg-shm", "msg-tcp"};

TEST_EACH(point_to_point, mpis) {
    job_check_app("p2p", 3, "--via ofi");
}

TEST_EACH(one_sided, mpis) {
    job_check_app("rma", 3, "--via ofi");
}

TEST_EACH(a_rank_that_polls_its_window_serves_the_others, mpis) {
    job_check_feature("poll", 4, "--via ofi");
}

/* On a dynamic window of another host, osc/rdma of Open MPI 4.1.4 takes the lock of the regions
 * twice, and so waits for itself on any provider. */
TEST_EACH(one_sided_on_the_provider, open_mpis) {
    struct job job = job_prepare(3);
    setenv("OMPI_MCA_btl", "ofi,self", 1);
    job_build(&job, "rma");
    const char *windows = strcmp(test_variant(), "openmpi4-tcp") ? "" : " static";
    assert_contains(job_run(&job, "--via ofi", test_format("%s/rma%s", test_folder(), windows)),
                    "passed\n");
}

TEST_EACH(collectives, mpis) {
    job_check_app("coll", 4, "--via ofi");
}

TEST_EACH(freed_sends_outlive_finalize, mpis) {
    job_check_feature("sends", 4, "--via ofi");
}

TEST_EACH(threads, mpis) {
    job_check_app("threads", 2, "--via ofi");
}

static void require_stock(const char *program) {
    if (*BUILD_SANITIZE)
        test_skip("%s lacks the sanitizer's runtime", program);
    command_require(program);
}

TEST(weft_is_chosen_and_other_providers_stay_in_reach) {
    require_stock("fi_info");
    isolate_network();
    const char *chosen = command_ok(WEFT " exec --via ofi fi_info");
    assert_ptr_equal(strstr(chosen, "provider: weft"), chosen);
    assert_contains(chosen, "FI_EP_RDM");
    assert_contains(chosen, "FI_EP_MSG");
    assert_contains(command_ok(WEFT " exec --via ofi fi_info -p tcp"), "provider: tcp");
    assert_contains(command_ok(WEFT " exec --via ofi fi_info -t FI_EP_DGRAM"), "provider: udp");
}

TEST_EACH(fi_pingpong_checks_its_data, pingpongs) {
    require_stock("fi_pingpong");
    const char *transport = test_variant() + strlen("rdm-");
    const char *command = test_format("WEFT_LOG=info WEFT_TRANSPORTS=%s " WEFT
                                      " exec --via ofi fi_pingpong -e %.3s -c -I 20 -S 262144",
                                      transport, test_variant());
    netns_make_hosts(2, NETNS_IPV4);
    netns_enter(0);
    test_allow_seconds(180);
    struct command server = command_start("%s", command);
    command_ok("until ss -Hltn | grep -q :47592; do sleep 0.05; done");
    netns_enter(strcmp(transport, "tcp") ? 0 : 1);
    struct command client = command_run("%s 10.99.0.1", command);
    command_finish(&server);
    if (client.status || server.status)
        test_fail("%s\n%s", client.err, server.err);
    assert_contains(client.out, "256k ");
    assert_contains(client.err, test_format("is connected over %s", transport));
}

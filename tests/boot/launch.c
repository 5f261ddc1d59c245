/* Jobs of three ranks of programs/member. */
#include "boot/launch.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "support/isolate.h"

/* Slurm and PMIx want an address beside loopback, and all want a host name that resolves. */
void become_a_host(void) {
    netns_make_hosts(2, NETNS_IPV4);
    netns_enter(0);
    isolate(CLONE_NEWUTS);
    assert_int_equal(sethostname("localhost", strlen("localhost")), 0);
}

void assert_all_joined(const char *launch) {
    const char *out = command_ok("%s " MEMBER, launch);
    for (int round = 0; round < 2; round++)
        for (int rank = 0; rank < 3; rank++)
            assert_contains(out, test_format("round %d: rank %d of 3 has 6\n", round, rank));
}

/* A launcher may leave the absent rank running, so this does not wait for the job's end. */
void assert_absent_rank_named(const char *launch, const char *rank_variable) {
    setenv("WEFT_JOIN_TIMEOUT", "4", 1);
    struct command job = command_start("exec %s " MEMBER " absent %s 2>&1", launch, rank_variable);
    command_await_output(&job, "did not join");
    assert_contains(test_format("\n%s", job.out), "\nrank 2 did not join this job of 3");
}

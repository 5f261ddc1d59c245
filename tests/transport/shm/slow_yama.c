/* Direct copies under Yama, in the guest of scripts/rdma-guest, by a user who lacks CAP_SYS_PTRACE.
 */
#include <stdlib.h>
#include <string.h>

#include "support/command.h"
#include "support/guest.h"

#define RUN "'" BUILD_DIR "/bin/weft' run -n 2 "
#define PROGRAM "'" BUILD_DIR "/tests/transport/shm/programs/large_message'"

/* Runs the job, while a process from outside it tries to read rank 0's memory. */
static void assert_job(const char *job, const char *path, const char *peek) {
    const char *out = guest_run(test_format(
        "echo 1 >/proc/sys/kernel/yama/ptrace_scope; cd /dev/shm; touch stay; "
        "cat >script <<'END'\n"
        "(%s) >out &\n"
        "until test -e rank0; do kill -0 $!; sleep 0.1; done\n" PROGRAM " peek; rm stay; wait $!\n"
        "END\n"
        "HOME=$PWD setpriv --bounding-set -sys_ptrace bash -e script; grep -v ptracer out | sort",
        job));
    assert_contains(out, test_format("peek: %s\nby %s copies\nby %s copies\nthe data is right\n"
                                     "the data is right\n",
                                     peek, path, path));
}

TEST(the_ranks_of_weft_run_copy_directly_and_an_outsider_is_refused) {
    assert_job(RUN "sh -c \"" PROGRAM "; :\"", "direct", "Operation not permitted");
}

TEST(the_ranks_of_mpirun_copy_directly_and_an_outsider_is_refused) {
    command_require("mpirun.openmpi");
    assert_job("mpirun.openmpi --allow-run-as-root --oversubscribe -n 2 " PROGRAM, "direct",
               "Operation not permitted");
}

TEST(the_ranks_of_a_shell_use_the_pipelined_copy) {
    assert_job("export WEFT_SIZE=2 WEFT_MEET=127.0.0.1:7000; WEFT_RANK=1 " PROGRAM
               " & WEFT_RANK=0 " PROGRAM "; wait",
               "pipelined", "Operation not permitted");
}

TEST(what_an_mpi_has_allowed_stays_allowed) {
    command_require("mpirun.openmpi");
    assert_job(RUN "env LD_PRELOAD=libmpi.so.40 " PROGRAM " open", "direct", "allowed");
}

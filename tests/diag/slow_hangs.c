/* Questions that have to wait out their patience, and a stock MPI under `weft exec`. */
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "stage.h"

#define OPEN_MPI BUILD_DIR "/conda/openmpi/bin/"

TEST(a_rank_that_computes_or_is_stopped_is_called_so) {
    struct command job = command_start(WEFT " run -n 2 " ACTOR " serve");
    int pid = pid_of_rank(&job, 1);
    const char *count_sockets = test_format("ls -l /proc/%d/fd | grep -c socket:", pid);
    assert_contains(ask_until(pid, "it makes no progress"), "rank 1, worker ");
    sleep_ms(500);
    const char *sockets = command_ok("%s", count_sockets);
    ask_until(pid, "it makes no progress");
    sleep_ms(500);
    assert_string_equal(command_ok("%s", count_sockets), sockets);
    assert_int_equal(kill(pid, SIGSTOP), 0);
    struct command asked = command_run(WEFT " info --pid %d", pid);
    assert_int_equal(kill(pid, SIGCONT), 0);
    assert_int_equal(asked.status, 1);
    assert_contains(asked.err, "is it stopped?");
    command_ok("touch go");
    command_finish(&job);
    assert_int_equal(job.status, 0);
}

TEST(a_hung_mpi_job_answers_warns_and_is_traced) {
    if (SANITIZED || access(OPEN_MPI "mpirun", X_OK) ||
        access(BUILD_DIR "/lib/weft/libucc.so.1", R_OK))
        test_skip(
            "it needs libucc without a sanitizer, and Open MPI from `scripts/packages conda`");
    test_allow_seconds(120);
    command_ok("OMPI_CC='" BUILD_COMPILER "' '" OPEN_MPI "mpicc' -o hang '" SOURCE_DIR
               "/tests/mpi/apps/hang.c'");
    struct command job = command_start(
        "OMPI_MCA_coll_ucc_enable=1 WEFT_LOG=warn WEFT_WARN_AFTER=1s WEFT_TRACE=trace.json " WEFT
        " exec '" OPEN_MPI "mpirun' --allow-run-as-root --oversubscribe -n 4 ./hang 2>&1");
    assert_contains(ask_until(pid_of_rank(&job, 0), "ranks 1, 3 have not entered it"),
                    "rank 0 of 4 waits in the allreduce");
    assert_contains(ask_until(pid_of_rank(&job, 1), "a receive with tag 0x4d"), "rank 1, worker ");
    command_await_output(&job, "ranks 1, 3 have not entered it");
    command_await_output(&job, "a receive with tag 0x4d");
    command_ok("touch go");
    command_finish(&job);
    assert_int_equal(job.status, 0);
    const char *trace = command_ok("cat trace.json");
    for (int rank = 0; rank < 4; rank++)
        assert_contains(trace, test_format("\"name\":\"rank %d (", rank));
    assert_contains(trace, "\"name\":\"allreduce\"");
}

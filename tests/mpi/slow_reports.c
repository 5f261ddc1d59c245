/* What `weft info --pid`, warnings and traces say of a stock MPI's jobs. */
#include <stdlib.h>
#include <string.h>

#include "mpi/job.h"

/* A variant that ends in "ofi" goes through libfabric. */
static const char *const mpis[] = {"openmpi5-shm",     "openmpi5-shm-ofi", "openmpi4-shm",
                                   "openmpi4-shm-ofi", "mpich5-shm",       "mpich5-shm-ofi",
                                   "mpich4-shm",       "openmpi4-tcp",     "mpich5-tcp-ofi"};

static struct command start_waiting(const char *options) {
    struct job job = job_prepare(4);
    job_build(&job, "waits");
    setenv("MPIR_CVAR_NOLOCAL", "1", 1);
    struct command run = command_start("exec " WEFT " exec --via %s %s %s %s/waits",
                                       strstr(test_variant(), "ofi") ? "ofi" : "ucx", options,
                                       job.launcher, test_folder());
    for (int rank = 0; rank < 4; rank++)
        command_await_output(&run, test_format("rank %d pid", rank));
    return run;
}

static void finish(struct command *run) {
    command_ok("touch go");
    command_finish(run);
    assert_int_equal(run->status, 0);
}

static int pid_of(const struct command *run, int rank) {
    const char *words = test_format("rank %d pid ", rank);
    return (int)strtol(strstr(run->out, words) + strlen(words), NULL, 10);
}

TEST_EACH(reports_warnings_and_traces_name_ranks_tags_and_communicators, mpis) {
    setenv("WEFT_WARN_AFTER", "1s", 1);
    struct command run = start_waiting("--trace job.json");
    bool one_host = !strstr(test_variant(), "tcp");
    const char *summary = command_ok(WEFT " info --pid %d", run.pid);
    const char *report = command_ok(WEFT " info --pid %d", pid_of(&run, 1));
    if (!one_host) /* rank 3, whose silence gives the warning time to come, may not be asked */
        command_ok("sleep 2");
    finish(&run);

    assert_contains(summary, test_format("rank 1 (pid %d) waits for rank 3\n", pid_of(&run, 1)));
    if (one_host) {
        assert_contains(summary,
                        test_format("rank 2 (pid %d) waits for rank 1\n", pid_of(&run, 2)));
        assert_contains(summary, "Held up by rank 3\n");
    }
    assert_contains(summary, "a receive with any tag on reversed \"world\" waits");
    assert_contains(summary, test_format("rank 0 (pid %d) waits for rank 2\n", pid_of(&run, 0)));
    assert_contains(report, ": a receive with tag 77 on MPI_COMM_WORLD waits for a message");
    assert_contains(report, "its message of 4 bytes with tag 66 on MPI_COMM_WORLD matches no");
    assert_null(strstr(report, "tag 0x"));
    assert_null(strstr(report, "    peer "));
    assert_contains(run.err, "a receive with tag 77 on MPI_COMM_WORLD");
    const char *events = command_ok("grep '\"tag\":\"77\"' job.json");
    assert_contains(events, "{\"with\":\"rank 1\",\"communicator\":\"MPI_COMM_WORLD\"");
    assert_contains(events, "{\"with\":\"rank 3\",\"communicator\":\"MPI_COMM_WORLD\"");
    command_ok("python3 -m json.tool job.json >/dev/null");
}

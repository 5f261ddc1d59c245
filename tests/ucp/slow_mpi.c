/* Stock MPI libraries and programs on libucp. */
#include <stdlib.h>
#include <string.h>

#include "mpi/job.h"

static const char *const mpis[] = {ON_BOTH_PLACES("openmpi5"), ON_BOTH_PLACES("mpich5"),
                                   ON_BOTH_PLACES("openmpi4"), ON_BOTH_PLACES("mpich4")};
static const char *const open_mpis[] = {ON_BOTH_PLACES("openmpi5"), ON_BOTH_PLACES("openmpi4")};
static const char *const debian_open_mpi[] = {ON_BOTH_PLACES("openmpi4")};
static const char *const open_mpi_5[] = {ON_BOTH_PLACES("openmpi5")};

TEST_EACH(point_to_point, mpis) {
    job_check_app("p2p", 3, "");
}

TEST_EACH(one_sided, mpis) {
    job_check_app("rma", 3, "");
}

TEST_EACH(collectives, mpis) {
    job_check_app("coll", 4, "");
}

TEST_EACH(threads, mpis) {
    job_check_app("threads", 2, "");
}

TEST_EACH(openshmem, open_mpis) {
    job_check_app("shmem", 3, "");
}

TEST_EACH(hpcc_verifies_its_results, debian_open_mpi) {
    command_require("hpcc");
    struct job job = job_prepare(4);
    /* One small problem on a 2 by 2 grid. Only the first field of each line counts. */
    command_ok(
        "printf '%%s x\\n' a b out 8 1 400 1 40 0 1 2 2 16.0 1 2 1 4 1 2 1 1 1 1 1 1 2 64 0 0 "
        "1 8 c 0 1 0 1 >hpccinf.txt");
    job_run(&job, "", "hpcc");
    const char *report = command_ok("cat hpccoutf.txt");
    static const char *const verdicts[] = {"Success=1\n", "MPIRandomAccess_Errors=0\n",
                                           "PTRANS_residual=0\n", "...... PASSED\n"};
    for (size_t i = 0; i < COUNT_OF(verdicts); i++)
        assert_contains(report, verdicts[i]);
    assert_null(strstr(report, "FAILED"));
}

TEST_EACH(mpi4py_moves_objects_and_buffers, open_mpi_5) {
    struct job job = job_prepare(3);
    if (command_run("%spython -c 'import mpi4py'", job.bin).status)
        test_skip("there is no mpi4py in %s", job.bin);
    const char *python =
        test_format("%spython '" SOURCE_DIR "/tests/mpi/apps/objects.py'", job.bin);
    assert_contains(job_run(&job, "", python), "passed\n");
}

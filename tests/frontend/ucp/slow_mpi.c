/* Stock MPI libraries and programs on libucp. */
#include <stdlib.h>
#include <string.h>

#include "mpi/job.h"

static const char *const mpis[] = {ON_BOTH_PLACES("openmpi5"), ON_BOTH_PLACES("mpich5"),
                                   ON_BOTH_PLACES("openmpi4"), ON_BOTH_PLACES("mpich4")};
static const char *const open_mpis[] = {ON_BOTH_PLACES("openmpi5"), ON_BOTH_PLACES("openmpi4")};
static const char *const on_one_host[] = {"openmpi5-shm", "mpich5-shm", "openmpi4-shm",
                                          "mpich4-shm"};
static const char *const debian_open_mpi[] = {ON_BOTH_PLACES("openmpi4")};
static const char *const open_mpi_5[] = {ON_BOTH_PLACES("openmpi5")};

TEST_EACH(point_to_point, mpis) {
    job_check_app("p2p", 3, "");
}

TEST_EACH(large_derived_types, mpis) {
    job_check_app("types", 2, "");
}

TEST_EACH(one_sided, mpis) {
    job_check_app("rma", 3, "");
}

TEST_EACH(accesses_to_a_local_ranks_own_memory_need_nothing_of_it, on_one_host) {
    struct job job = job_prepare(3);
    job_build(&job, "passive");
    assert_contains(command_ok(WEFT " exec %s %s/passive", job.launcher, test_folder()),
                    "passed\n");
}

TEST_EACH(one_sided_on_libucp, open_mpis) {
    setenv("OMPI_MCA_osc", "ucx,sm", 1);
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

/* ---- What a program can do on its stock stack ---- */

TEST_EACH(ranks_know_their_host, mpis) {
    struct job job = job_prepare(4);
    job_build(&job, "features");
    assert_contains(command_ok(WEFT " exec %s %s/features local %d", job.launcher, test_folder(),
                               job.two_hosts ? 2 : 4),
                    "passed\n");
}

/* With more ranks the reduction has a second round, in which Open MPI crashes on any stack. */
TEST_EACH(a_communicator_may_be_freed_under_a_reduction, mpis) {
    job_check_feature("free", 2, "");
}

TEST_EACH(freed_sends_outlive_finalize, mpis) {
    job_check_feature("sends", 4, "");
}

TEST_EACH(a_rank_that_polls_its_window_serves_the_others, mpis) {
    job_check_feature("poll", 4, "");
}

TEST_EACH(it_does_so_on_libucp_too, open_mpis) {
    setenv("OMPI_MCA_osc", "ucx,sm", 1);
    job_check_feature("poll", 4, "");
}

static const char *const one_host[] = {"openmpi5-shm", "openmpi4-shm"};

TEST_EACH(one_rank_spawns_and_merges, one_host) {
    job_check_feature("spawn", 4, "");
}

TEST_EACH(a_window_spans_a_spawned_job, one_host) {
    job_check_feature("spawn window", 4, "");
}

TEST_EACH(a_dynamic_window_takes_many_attachments, one_host) {
    job_check_feature("attach", 4, "");
}

TEST_EACH(allocated_windows_outnumber_descriptors, one_host) {
    setenv("OMPI_MCA_osc", "ucx", 1);
    job_check_feature("windows", 2, "");
}

TEST_EACH(the_users_own_choice_of_components_works, one_host) {
    static const char *const ways[] = {"ucx", "ofi"};
    struct job job = job_prepare(2);
    job_build(&job, "features");
    for (size_t i = 0; i < COUNT_OF(ways); i++)
        assert_contains(
            command_ok(
                WEFT
                " exec --via %s %s --mca pml ob1 --mca mca_base_env_list A=1 ./features attach",
                ways[i], job.launcher),
            "passed\n");
}

TEST_EACH(fault_tolerance_works, open_mpi_5) {
    struct job job = job_prepare(2);
    job_build(&job, "features");
    assert_contains(
        command_ok(WEFT " exec %s --with-ft ulfm %s/features free", job.launcher, test_folder()),
        "passed\n");
}

/* ---- Whole programs ---- */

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

/* Open MPI 5's collectives through libucc. Open MPI hides a refusal by falling back to its own
 * collectives, so its log must show that it never did. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "mpi/job.h"

static const char *const places[] = {ON_BOTH_PLACES("openmpi5")};

static struct job prepare(const char *app) {
    if (access(BUILD_DIR "/lib/weft/libucc.so.1", R_OK))
        test_skip("libucc was left out of this build");
    struct job job = job_prepare(4);
    job_build(&job, app);
    setenv("WEFT_MPI_COLLECTIVES", "off", 1); /* or no call would reach Open MPI's components */
    return job;
}

/* Each rank's standard output and Open MPI's log go to one file. `names` must have run on UCC. */
static void check_on_ucc(const struct job *job, const char *program, const char *names) {
    setenv("OMPI_MCA_coll_ucc_verbose", "3", 1);
    setenv("OMPI_MCA_scoll_ucc_verbose", "3", 1);
    setenv("OPAL_OUTPUT_STDERR_FD", "1", 1);
    const char *out = job_run(job, "", test_format("%s/%s", test_folder(), program));
    assert_contains(out, "passed\n");
    assert_null(strstr(out, "running fallback"));
    char *rest = test_format("%s", names);
    for (const char *name; (name = strsep(&rest, ","));)
        assert_contains(out, test_format("running ucc %s\n", name));
}

TEST_EACH(all_collectives_run_on_split_communicators, places) {
    struct job job = prepare("coll");
    setenv("OMPI_MCA_coll_ucc_cts", "^", 1);
    check_on_ucc(&job, "coll",
                 "barrier,bcast,allreduce,reduce,allgather,allgatherv,alltoall,alltoallv,gather,"
                 "scatter,iallreduce,ibcast");
}

TEST_EACH(threads_run_listed_and_in_place_collectives, places) {
    struct job job = prepare("ucc");
    setenv("OMPI_MCA_coll_ucc_cts", "^", 1);
    check_on_ucc(&job, "ucc", "gatherv,iscatterv,allgatherv,alltoall,reduce");
}

TEST_EACH(when_only_enabled_ranks_may_give_different_datatypes, places) {
    struct job job = prepare("ucc");
    setenv("OMPI_MCA_coll_ucc_enable", "1", 1);
    check_on_ucc(&job, "ucc mixed", "barrier");
}

TEST_EACH(when_only_enabled_collectives_may_overlap_a_duplication, places) {
    struct job job = prepare("ucc");
    setenv("OMPI_MCA_coll_ucc_enable", "1", 1);
    check_on_ucc(&job, "ucc idup", "barrier,allreduce");
}

TEST_EACH(by_default_no_collective_goes_to_it, places) {
    struct job job = prepare("coll");
    setenv("OMPI_MCA_coll_ucc_verbose", "3", 1);
    setenv("OPAL_OUTPUT_STDERR_FD", "1", 1);
    const char *out = job_run(&job, "", test_format("%s/coll", test_folder()));
    assert_contains(out, "passed\n");
    assert_null(strstr(out, "running ucc"));
}

static const char *const one_host[] = {"openmpi5-shm"};

TEST_EACH(spawned_ranks_can_be_merged, one_host) {
    struct job job = prepare("ucc");
    setenv("OMPI_MCA_coll_ucc_cts", "^iallreduce", 1);
    assert_contains(job_run(&job, "", test_format("%s/ucc spawn", test_folder())), "passed\n");
}

TEST_EACH(openshmem_reduces_through_ucc, places) {
    struct job job = prepare("shmem");
    setenv("OMPI_MCA_scoll_ucc_enable", "1", 1);
    setenv("OMPI_MCA_scoll_ucc_priority", "100", 1);
    check_on_ucc(&job, "shmem", "barrier,reduce");
}

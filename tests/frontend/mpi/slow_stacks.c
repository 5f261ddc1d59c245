/* The front end for MPI's collectives, on every MPI, on one host and on two. */
#include <stdlib.h>
#include <string.h>

#include "frontend/mpi/checks.h"

#define FREE_MPIS                                                                                  \
    ON_BOTH_PLACES("openmpi5"), ON_BOTH_PLACES("mpich5"), ON_BOTH_PLACES("openmpi4"),              \
        ON_BOTH_PLACES("mpich4")

static const char *const everywhere[] = {FREE_MPIS, "intel-shm"};
static const char *const with_requests[] = {FREE_MPIS};
static const char *const free_mpis[] = {"openmpi5-shm", "mpich5-shm", "openmpi4-shm", "mpich4-shm"};
/* The others cannot spawn here without Weft either. */
static const char *const spawners[] = {"openmpi5-shm", "mpich5-shm", "openmpi4-shm"};
static const char *const with_choice[] = {"openmpi5-shm", "mpich5-shm", "openmpi4-shm"};
static const char *const newest[] = {"openmpi5-shm", "mpich5-shm"};
static const char *const open_mpi_5[] = {"openmpi5-shm"};
static const char *const intel[] = {"intel-shm"};

TEST_EACH(results_are_those_of_the_mpi, everywhere) {
    check_against_the_mpi(5, 2, 400);
}

TEST_EACH(results_are_those_of_the_mpi_between_two, free_mpis) {
    check_against_the_mpi(2, 3, 3000);
}

TEST_EACH(progress_lives_and_threads_are_right, with_requests) {
    check_cases(4, "semantics persistent threads newer");
}

TEST_EACH(progress_lives_and_threads_are_right_on_blocking_calls, intel) {
    check_cases(3, "semantics threads");
}

TEST_EACH(a_worker_of_its_own_makes_progress_in_the_mpi, with_choice) {
    struct job job = front_end_prepare(3);
    setenv("OMPI_MCA_pml", "ob1", 1);
    setenv("MPIR_CVAR_CH4_NETMOD", "ofi", 1);
    job_build(&job, "front_end");
    assert_contains(front_end_run(&job, "$PWD/front_end semantics").err,
                    "all collectives, on its own worker");
    front_end_run(&job, "$PWD/front_end threads");
}

TEST_EACH(errors_go_to_the_communicators_handler, everywhere) {
    check_errors();
}

TEST_EACH(a_rank_without_weft_leaves_all_to_the_mpi, everywhere) {
    check_a_rank_without_weft();
}

TEST_EACH(spawned_jobs_merge, spawners) {
    check_cases(2, "spawn");
}

TEST_EACH(more_than_2_gib_arrive, newest) {
    check_cases(2, "huge");
}

TEST_EACH(profilers_and_plugins_reach_weft, free_mpis) {
    check_profilers_and_plugins();
}

TEST_EACH(a_fault_tolerant_job_keeps_its_collectives, open_mpi_5) {
    struct job job = front_end_prepare(2);
    job_build(&job, "front_end");
    struct command run = command_run(
        "WEFT_LOG=info " WEFT " exec %s --with-ft ulfm $PWD/front_end nothing", job.launcher);
    assert_contains(run.out, "passed");
    assert_contains(run.err, "because the job is fault-tolerant");
}

TEST_EACH(fortran_reaches_weft, free_mpis) {
    struct job job = front_end_prepare(3);
    command_require("gfortran");
    const char *fortran =
        test_format("OMPI_FC=gfortran MPICH_FC=gfortran %smpifort%s -w -fallow-argument-mismatch "
                    "-Wl,-rpath,%s../lib '" APPS "fortran.F90' -o fortran",
                    job.bin, job.suffix, job.bin);
    const int bindings[] = {77, 90, 2008};
    for (size_t i = 0; i < COUNT_OF(bindings); i++) {
        struct command build = command_run("%s -DBINDING=%d", fortran, bindings[i]);
        if (strstr(build.err, "different version of GNU Fortran"))
            test_skip("this MPI's modules are of another gfortran");
        if (build.status)
            test_fail("%s", build.err);
        front_end_run(&job, "$PWD/fortran");
    }
}

/* Ways of starting a job that `weft exec` cannot see in its command. */
#include <string.h>

#include "mpi/job.h"

static const char *const with_sessions[] = {ON_BOTH_PLACES("openmpi5"), "mpich5-shm"};
static const char *const open_mpis[] = {"openmpi5-tcp", "openmpi4-tcp"};

TEST_EACH(sessions_work_behind_a_script, with_sessions) {
    struct job job = job_prepare(4);
    job_build(&job, "session");
    command_ok("echo '%s %s/session' >job.sh", job.launcher, test_folder());
    assert_contains(command_ok(WEFT " exec sh job.sh"), "passed\n");
    assert_contains(command_ok("eval \"$(" WEFT " exec --print)\"; sh job.sh"), "passed\n");
}

TEST_EACH(a_session_after_mpi_init_runs_on_weft, with_sessions) {
    struct job job = job_prepare(5);
    job_build(&job, "session");
    assert_contains(job_run(&job, "", test_format("%s/session world", test_folder())), "passed\n");
}

static const char *const open_mpi_5[] = {"openmpi5-shm"};

TEST_EACH(a_fault_tolerant_job_behind_a_script_keeps_its_own_transports, open_mpi_5) {
    struct job job = job_prepare(2);
    job_build(&job, "features");
    command_ok("echo '%s --with-ft ulfm --mca pml_base_verbose 10 ./features free 2>&1' >job.sh",
               job.launcher);
    const char *out = command_ok(WEFT " exec sh job.sh");
    assert_contains(out, "component ob1 selected");
    assert_contains(out, "passed\n");
}

/* Python loads libmpi for one module alone, and mpi4py calls MPI_Init() as it is imported. */
TEST_EACH(a_python_module_may_make_communicators_from_groups, open_mpi_5) {
    struct job job = job_prepare(2);
    if (command_run("%spython -c 'import mpi4py'", job.bin).status)
        test_skip("there is no mpi4py in %s", job.bin);
    command_ok("printf '%%s\\n' 'from mpi4py import MPI' "
               "'comm = MPI.Intracomm.Create_from_group(MPI.COMM_WORLD.group)' "
               "'print(\"sum\", comm.allreduce(1))' >groups.py");
    assert_contains(job_run(&job, "", test_format("%spython -c 'import groups'", job.bin)),
                    "sum 2");
}

TEST_EACH(each_way_of_passing_variables_reaches_other_hosts_with_ours, open_mpis) {
    static const char *const ways[][2] = {
        {"", "--mca mca_base_env_list FOO=1"},
        {"", "-x FOO=1"},
        {"OMPI_MCA_mca_base_env_list=FOO=1", ""},
        {"", "--mca mca_base_env_list_delimiter + --mca mca_base_env_list BAR=2+FOO=1"},
    };
    struct job job = job_prepare(2);
    command_ok("echo 'echo \"[$FOO $WEFT_LINGER ${LD_PRELOAD:+preloaded}]\"' >show.sh");
    size_t count = COUNT_OF(ways) - !!strchr(test_variant(), '5'); /* which has no delimiter */
    for (size_t i = 0; i < count; i++) {
        command_ok("echo 'WEFT_LINGER=7s %s %s %s sh %s/show.sh' >job.sh", ways[i][0], job.launcher,
                   ways[i][1], test_folder());
        assert_string_equal(command_ok(WEFT " exec sh job.sh"),
                            "[1 7s preloaded]\n[1 7s preloaded]\n");
    }
}

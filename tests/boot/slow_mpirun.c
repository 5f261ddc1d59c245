/* weft_join under Hydra, the system's Open MPI, and Open MPI 5 from `scripts/packages conda`. */
#include <stdlib.h>
#include <string.h>

#include "boot/launch.h"
#include "support/isolate.h"

/* Makes "./rsh", which stands in for a remote shell and runs its command on the second host. */
static void become_first_of_two_hosts(void) {
    command_require("nsenter");
    become_a_host();
    netns_enter(1);
    pid_t second = command_start("exec sleep 600").pid;
    netns_enter(0);
    command_ok("mkdir second && cat >rsh <<'END' && chmod +x rsh\n"
               "#!/bin/sh\n"
               "shift\n"
               "TMPDIR=%s/second exec nsenter -n -t %d unshare -u sh -c \"hostname second; $*\"\n"
               "END",
               test_folder(), second);
}

static const char *const open_mpis[] = {"system", "5"};

TEST_EACH(ranks_join_under_open_mpi, open_mpis) {
    const char *mpirun =
        strcmp(test_variant(), "5") ? "mpirun.openmpi" : BUILD_DIR "/conda/openmpi/bin/mpirun";
    command_require(mpirun);
    become_first_of_two_hosts();
    const char *launch = test_format("%s --allow-run-as-root --oversubscribe -n 3", mpirun);
    assert_all_joined(launch);
    launch = test_format("%s --mca plm_rsh_agent $PWD/rsh --host localhost:1,10.99.0.2:2", launch);
    assert_all_joined(launch);
    assert_absent_rank_named(launch, "PMIX_RANK");
}

TEST(a_stale_pmix_namespace_is_an_error) {
    command_require("mpirun.openmpi");
    become_a_host();
    struct command job = command_run("PMIX_NAMESPACE=gone PMIX_RANK=1 " MEMBER);
    assert_int_equal(job.status, 1);
    assert_contains(job.err, "unset PMIX_NAMESPACE");
}

TEST(a_launcher_on_another_host_wins_over_the_variables_that_it_passes_on) {
    command_require("mpiexec.hydra");
    become_first_of_two_hosts();
    assert_all_joined(BUILD_DIR
                      "/bin/weft run -n 1 mpiexec.hydra -n 3 -launcher rsh -launcher-exec "
                      "$PWD/rsh -iface eth0 -hosts 10.99.0.1,10.99.0.2");
}

TEST(a_script_that_copies_the_launchers_numbers_changes_nothing) {
    command_require("mpiexec.hydra");
    become_a_host();
    assert_all_joined("mpiexec.hydra -n 3 sh -c 'RANK=$PMI_RANK WORLD_SIZE=$PMI_SIZE $0; true'");
}

TEST(ranks_join_under_hydra) {
    command_require("mpiexec.hydra");
    become_first_of_two_hosts();
    assert_all_joined("mpiexec.hydra -n 3");
    const char *launch = "mpiexec.hydra -n 3 -launcher rsh -launcher-exec $PWD/rsh -iface eth0 "
                         "-hosts 10.99.0.1,10.99.0.2";
    assert_all_joined(launch);
    assert_absent_rank_named(launch, "PMI_RANK");
}

static const char *const launchers[] = {"hydra", "system_open_mpi", "open_mpi_5"};

/* The ranks are dealt round, so that no subtree lies on one host. */
TEST_EACH(large_jobs_join_cheaply_on_two_hosts_under, launchers) {
    bool hydra = strcmp(test_variant(), "hydra") == 0;
    const char *mpirun = hydra                      ? "mpiexec.hydra"
                         : test_variant()[0] == 's' ? "mpirun.openmpi"
                                                    : BUILD_DIR "/conda/openmpi/bin/mpirun";
    command_require(mpirun);
    become_first_of_two_hosts();
    const char *options = hydra ? "-launcher rsh -launcher-exec $PWD/rsh -iface eth0 -hosts "
                                  "10.99.0.1,10.99.0.2"
                                : "--allow-run-as-root --oversubscribe --mca plm_rsh_agent "
                                  "$PWD/rsh --map-by node --host localhost:64,10.99.0.2:64";
    static const int sizes[] = {17, 50, 128};
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        assert_joined_cheaply(command_ok("%s %s -n %d " COUNTER, mpirun, options, sizes[i]),
                              sizes[i], 2);
    assert_contains(command_ok("%s %s -n 20 " MEMBER, mpirun, options),
                    "round 1: rank 19 of 20 has 210\n");
    setenv("WEFT_JOIN_TIMEOUT", "5", 1);
    struct command job = command_start("exec %s %s -n 20 " MEMBER " absent %s 2>&1", mpirun,
                                       options, hydra ? "PMI_RANK" : "PMIX_RANK");
    command_await_output(&job, "did not join");
    assert_contains(test_format("\n%s", job.out), "\nrank 2 did not join this job of 20");
}

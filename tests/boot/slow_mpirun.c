/* weft_join under Hydra, the system's Open MPI, and Open MPI 5 from `scripts/packages conda`. */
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

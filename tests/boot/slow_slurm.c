/* weft_join under a real Slurm of one node, which each test starts for itself. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "boot/launch.h"

static const char slurm_conf[] = "ClusterName=weft\n"
                                 "SlurmctldHost=localhost(127.0.0.1)\n"
                                 "AuthType=auth/none\n"
                                 "CredType=cred/none\n"
                                 "SlurmUser=root\n"
                                 "StateSaveLocation=$PWD\n"
                                 "SlurmdSpoolDir=$PWD\n"
                                 "TmpFS=$PWD\n"
                                 "SlurmctldPidFile=$PWD/slurmctld.pid\n"
                                 "SlurmdPidFile=$PWD/slurmd.pid\n"
                                 "ProctrackType=proctrack/pgid\n"
                                 "MpiDefault=none\n"
                                 "SlurmdParameters=config_overrides\n"
                                 "NodeName=localhost NodeAddr=127.0.0.1 CPUs=4\n"
                                 "PartitionName=all Nodes=ALL Default=YES State=UP\n";

static void slurm_start(void) {
    if (geteuid() != 0)
        test_skip("slurmd needs root");
    become_a_host();
    command_require("slurmctld");
    command_require("slurmd");
    command_require("srun");
    command_ok("cat >slurm.conf <<END\n%sEND", slurm_conf);
    setenv("SLURM_CONF", test_format("%s/slurm.conf", test_folder()), 1);
    command_start("exec slurmctld -D");
    command_start("exec slurmd -D");
    command_ok("until sinfo -h -o %%T | grep -q idle; do sleep 0.1; done");
}

static const char *const plugins[] = {"pmi2", "pmix"};

TEST_EACH(ranks_join_under_srun, plugins) {
    slurm_start();
    if (command_run("srun --mpi=%s true", test_variant()).status != 0)
        test_skip("this Slurm cannot load the plugin");
    const char *launch = test_format("srun -n 3 --mpi=%s", test_variant());
    assert_all_joined(launch);
    assert_absent_rank_named(launch, "SLURM_PROCID");
}

/* Each starts as many ranks as the number that follows it. */
#define SRUN "env -u SLURM_NTASKS srun --overlap --overcommit"
static const char *const launchers[] = {
    BUILD_DIR "/bin/weft run --no-bind -n",
    "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none -n",
    BUILD_DIR "/conda/openmpi/bin/mpirun --allow-run-as-root --oversubscribe --bind-to none -n",
    "mpiexec.hydra -launcher fork -n",
    BUILD_DIR "/conda/pytorch/bin/torchrun --standalone --no_python --nproc_per_node",
    SRUN " --mpi=pmi2 -n",
    SRUN " --mpi=pmix -n",
    "env WEFT_MEET=localhost:7000 " SRUN " -n"};
static const char *const outers[] = {"weft",     "open_mpi", "open_mpi_5", "hydra",
                                     "torchrun", "pmi2",     "pmix",       "srun"};

/* Some launchers refuse to run inside others, or inside themselves. */
static bool starts_three(const char *launch) {
    struct command job = command_run("timeout 20 %s echo started </dev/null", launch);
    return job.status == 0 && strcmp(job.out, "started\nstarted\nstarted\n") == 0;
}

TEST_EACH(the_innermost_of_two_launchers_is_taken, outers) {
    slurm_start();
    test_allow_seconds(300);
    size_t outer = 0;
    while (strcmp(outers[outer], test_variant()) != 0)
        outer++;
    if (!starts_three(test_format("%s 3", launchers[outer])))
        test_skip("this launcher is not installed");
    int pairs = 0;
    for (size_t inner = 0; inner < COUNT_OF(launchers); inner++) {
        const char *launch = test_format("%s 1 %s 3", launchers[outer], launchers[inner]);
        if (!starts_three(launch)) {
            printf("%s is missing, or does not run inside %s\n", outers[inner], outers[outer]);
            continue;
        }
        assert_all_joined(launch);
        pairs++;
    }
    assert_true(pairs > 0);
}

static const char *const ways[] = {"--mpi=pmi2", "--mpi=pmix", "--mpi=none"};

TEST_EACH(a_large_job_joins_cheaply_under_srun, ways) {
    slurm_start();
    if (!starts_three(test_format(SRUN " %s -n 3", test_variant())))
        test_skip("this Slurm lacks that plugin");
    assert_joined_cheaply(
        command_ok("WEFT_MEET=localhost:7000 " SRUN " %s -n 40 " COUNTER, test_variant()), 40, 1);
}

TEST(a_plain_srun_needs_weft_meet) {
    slurm_start();
    struct command job = command_run("srun -n 3 " MEMBER);
    assert_int_equal(job.status, 1);
    assert_string_equal(job.out, "");
    assert_contains(job.err, "--mpi=pmi2");
    assert_all_joined("WEFT_MEET=localhost:7000 srun -n 3");
    command_ok("sbatch --wait -n 3 -o batch.out --wrap " MEMBER);
    assert_contains(command_ok("cat batch.out"), "rank 0 of 1 has 1");
}

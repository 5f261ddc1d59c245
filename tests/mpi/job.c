#include "mpi/job.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "support/isolate.h"

/* Makes "./rsh", which stands in for a remote shell. Like one, it passes on no environment.
 */
static void make_hosts(void) {
    command_require("nsenter");
    netns_make_hosts(2, NETNS_IPV4);
    netns_enter(1);
    pid_t second = command_start("exec sleep 3600").pid;
    netns_enter(0);
    isolate(CLONE_NEWUTS);
    assert_int_equal(sethostname("localhost", strlen("localhost")), 0);
    command_ok("mkdir second && cat >rsh <<'END' && chmod +x rsh\n"
               "#!/bin/sh\n"
               "shift\n"
               "exec env -i PATH=\"$PATH\" HOME=\"$HOME\" TMPDIR=%s/second nsenter -n -t %d \\\n"
               "    unshare -u sh -c \"hostname second; $*\"\n"
               "END",
               test_folder(), second);
}

static const char *launcher_for(const struct job *job, int ranks) {
    const char *start = test_format("%smpiexec%s -n %d", job->bin, job->suffix, ranks);
    if (job->open_mpi)
        start = test_format("%s --allow-run-as-root --oversubscribe --bind-to none", start);
    if (!job->two_hosts)
        return start;
    return test_format(job->open_mpi
                           ? "%s --mca plm_rsh_agent %s/rsh --host localhost:%d,10.99.0.2:%d"
                           : "%s -launcher rsh -launcher-exec %s/rsh -iface eth0 "
                             "-hosts 10.99.0.1:%d,10.99.0.2:%d",
                       start, test_folder(), ranks / 2, ranks - ranks / 2);
}

/* conda-forge has only its runtime, so programs are compiled with MPICH's header. */
static void use_intel_mpi(struct job *job) {
    job->bin = BUILD_DIR "/conda/intel/bin/";
    job->suffix = ".hydra";
    job->intel = true;
    setenv("I_MPI_ROOT", BUILD_DIR "/conda/intel", 1);
    setenv("I_MPI_FABRICS", "shm", 1);
    setenv("I_MPI_HYDRA_BOOTSTRAP", "fork", 1);
    setenv("PATH", test_format("%s:%s", job->bin, getenv("PATH")), 1);
}

struct job job_prepare(int ranks) {
    const char *variant = test_variant();
    if (*BUILD_SANITIZE)
        test_skip("a stock MPI lacks the sanitizer's runtime");
    struct job job = {.open_mpi = strstr(variant, "openmpi"), .two_hosts = strstr(variant, "-tcp")};
    const char *family = job.open_mpi ? "openmpi" : "mpich";
    job.bin = strchr(variant, '5') ? test_format(BUILD_DIR "/conda/%s/bin/", family) : "/usr/bin/";
    job.suffix = strchr(variant, '5') ? "" : test_format(".%s", family);
    if (strstr(variant, "intel"))
        use_intel_mpi(&job);
    command_require(test_format("%smpiexec%s", job.bin, job.suffix));
    job.launcher = launcher_for(&job, ranks);
    make_hosts();
    test_allow_seconds(180);
    return job;
}

const char *job_compiler(const struct job *job, const char *app) {
    const char *compiler = strcmp(app, "shmem") ? test_format("%smpicc%s", job->bin, job->suffix)
                                                : test_format("%soshcc", job->bin);
    if (job->intel)
        compiler = BUILD_COMPILER " $(pkg-config --cflags mpich)";
    const char *cc =
        "OMPI_CC=" BUILD_COMPILER " OSHMEM_CC=" BUILD_COMPILER " MPICH_CC=" BUILD_COMPILER;
    if (command_run("echo '#include <mpi.h>' | %s %s -E -x c -", cc, compiler).status)
        test_skip("%s or its headers are missing", compiler);
    const char *library =
        test_format("-Wl,--no-as-needed,--allow-shlib-undefined -L%s../lib -lmpi", job->bin);
    return test_format("%s %s -O1 -pthread -Wl,-rpath,%s../lib %s", cc, compiler, job->bin,
                       job->intel ? library : "");
}

void job_build(const struct job *job, const char *app) {
    command_ok("%s -o %s '" SOURCE_DIR "/tests/mpi/apps/%s.c'", job_compiler(job, app), app, app);
}

const char *job_run(const struct job *job, const char *options, const char *program) {
    /* MPICH has shared memory of its own, and would not use Weft on one host. */
    if (!job->open_mpi && !job->two_hosts)
        setenv("MPIR_CVAR_NOLOCAL", "1", 1);
    struct command run =
        command_run("WEFT_LOG=info WEFT_TRANSPORTS=%s " WEFT " exec %s %s %s",
                    job->two_hosts ? "tcp" : "shm", options, job->launcher, program);
    if (run.status)
        test_fail("%s ended with %d:\n%s\n%s", program, run.status, run.out, run.err);
    assert_contains(run.err, job->two_hosts ? "is connected over tcp" : "is connected over shm");
    assert_null(strstr(run.err, "no process on this host used Weft"));
    return run.out;
}

void job_check_app(const char *app, int ranks, const char *options) {
    struct job job = job_prepare(ranks);
    job_build(&job, app);
    assert_contains(job_run(&job, options, test_format("%s/%s", test_folder(), app)), "passed\n");
}

void job_check_feature(const char *arguments, int ranks, const char *options) {
    struct job job = job_prepare(ranks);
    job_build(&job, "features");
    const char *program = test_format("%s/features %s", test_folder(), arguments);
    assert_contains(job_run(&job, options, program), "passed\n");
}

#include "frontend/mpi/checks.h"

#include <string.h>
#include <unistd.h>

#define TAKEN "weft (MPI): Weft takes "

struct job front_end_prepare(int ranks) {
    struct job job = job_prepare(ranks);
    const char *build =
        test_format(BUILD_DIR "/lib/weft/libweft-mpi-%s.so", job.open_mpi ? "openmpi" : "mpich");
    if (access(build, R_OK) != 0 || access(BUILD_DIR "/lib/weft/libucp.so.0", R_OK) != 0)
        test_skip("%s or libucp was left out of the build", build);
    return job;
}

static struct command run_passing(const struct job *job, const char *program) {
    struct command run = command_run("WEFT_LOG=info WEFT_TRANSPORTS=%s " WEFT " exec %s %s",
                                     job->two_hosts ? "shm,tcp" : "shm", job->launcher, program);
    if (run.status || !strstr(run.out, "passed"))
        test_fail("%s ended with %d:\n%s\n%s", program, run.status, run.out, run.err);
    return run;
}

struct command front_end_run(const struct job *job, const char *program) {
    struct command run = run_passing(job, program);
    assert_contains(run.err, TAKEN);
    return run;
}

void check_against_the_mpi(int ranks, int seed, int calls) {
    struct job job = front_end_prepare(ranks);
    job_build(&job, "differential");
    /* Intel MPI keeps its nonblocking calls, so there would be nothing to compare. */
    struct command run = front_end_run(
        &job, test_format("$PWD/differential %d %d %s", seed, calls, job.intel ? "blocking" : ""));
    assert_contains(run.err, job.intel ? "the blocking collectives, on its own worker"
                                       : "all collectives, on libucp's worker");
}

void check_cases(int ranks, const char *names) {
    struct job job = front_end_prepare(ranks);
    job_build(&job, "front_end");
    for (const char *at = names; *at; at += strspn(at, " ")) {
        int length = (int)strcspn(at, " ");
        front_end_run(&job, test_format("$PWD/front_end %.*s", length, at));
        at += length;
    }
}

void check_errors(void) {
    struct job job = front_end_prepare(2);
    job_build(&job, "front_end");
    const char *program = job.intel ? "$PWD/front_end blocking-errors" : "$PWD/front_end errors";
    assert_contains(front_end_run(&job, program).err, "disagree on the operation");
    front_end_run(&job, "$PWD/front_end stray-error");
    /* A rank that ends early gives the job its status, as it does without Weft. */
    if (job.open_mpi)
        assert_int_equal(command_run(WEFT " exec %s $PWD/front_end exit", job.launcher).status, 7);
}

/* The last rank is late too, which must not be taken for its absence, nor the reverse. */
void check_a_rank_without_weft(void) {
    struct job job = front_end_prepare(4);
    job_build(&job, "front_end");
    command_ok("cat >rank <<'END' && chmod +x rank\n"
               "#!/bin/sh\n"
               "rank=${OMPI_COMM_WORLD_RANK:-$PMI_RANK}\n"
               "[ $rank != 3 ] || sleep 0.3\n"
               "[ $rank != $1 ] || LD_PRELOAD=$(echo $LD_PRELOAD | tr : '\\n' |\n"
               "    grep -v libweft-mpi | paste -sd:)\n"
               "exec %s/front_end nothing\n"
               "END",
               test_folder());
    front_end_run(&job, "$PWD/rank 9");
    assert_null(strstr(run_passing(&job, "$PWD/rank 0").err, TAKEN));
    assert_contains(run_passing(&job, "$PWD/rank 3").err, "because a rank lacks Weft");
}

/* The errors show that the calls went on from the profiler to Weft. It must see no others. */
void check_profilers_and_plugins(void) {
    struct job job = front_end_prepare(2);
    const char *cc = job_compiler(&job, "front_end");
    command_ok("%s -c -fPIC '" APPS "front_end.c' '" APPS "profiler.c'", cc);
    command_ok("%s -shared -o libprofiler.so profiler.o", cc);
    command_ok("%s -o inside front_end.o profiler.o", cc);
    const char *link = "front_end.o -Wl,--no-as-needed $PWD/libprofiler.so";
    command_ok("%s -o linked %s && %s -shared -o plugin.so %s", cc, link, cc, link);
    command_ok(BUILD_COMPILER " -o host '" APPS "plugin_host.c' -ldl");
    const char *const programs[] = {"$PWD/inside", "$PWD/linked", "$PWD/host $PWD/plugin.so"};
    for (size_t i = 0; i < COUNT_OF(programs); i++)
        assert_contains(front_end_run(&job, test_format("%s blocking-errors", programs[i])).out,
                        "profiled 4 reductions and 0 others");
}

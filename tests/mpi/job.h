/* Builds the programs of tests/mpi/apps with a stock MPI, and runs them under `weft exec` on
 * made-up hosts. A variant is "MPI-PLACE": MPI is openmpi5, mpich5, openmpi4 or mpich4, and PLACE
 * is "shm" for one host or "tcp" for two. Version 5 comes from `scripts/packages conda`, and 4 is
 * Debian's. That script also brings Intel MPI, for the variant "intel-shm". */
#pragma once

#include "support/command.h"

#define WEFT BUILD_DIR "/bin/weft"
#define ON_BOTH_PLACES(mpi) mpi "-shm", mpi "-tcp"

struct job {
    const char *bin;      /* where the MPI's programs are, ending in a slash */
    const char *suffix;   /* of their names */
    const char *launcher; /* the command that starts the ranks, up to the program */
    bool open_mpi, intel, two_hosts;
};

/* Makes the hosts for the test's variant, and moves to the first. Skips without that MPI. */
struct job job_prepare(int ranks);
/* The command that compiles and links such an app. Skips without it. */
const char *job_compiler(const struct job *job, const char *app);
/* Compiles apps/APP.c to ./APP. "shmem" is compiled for OpenSHMEM. */
void job_build(const struct job *job, const char *app);
/* Runs `weft exec OPTIONS LAUNCHER PROGRAM`, and returns what it printed. It must succeed, and its
 * ranks must have connected through Weft over the variant's transport. On one host, MPICH is told
 * to use its network module. */
const char *job_run(const struct job *job, const char *options, const char *program);
/* All of the above for an app, which must print "passed". */
void job_check_app(const char *app, int ranks, const char *options);
/* The same for apps/features.c, with these arguments. */
void job_check_feature(const char *arguments, int ranks, const char *options);

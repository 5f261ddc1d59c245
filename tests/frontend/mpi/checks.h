/* The checks of the MPI front end. Each runs on the MPI and the hosts of the test's variant, as
 * mpi/job.h describes them. The quick suite has Debian's MPIs on one host, and the slow one the
 * rest.
 */
#pragma once

#include "mpi/job.h"

#define APPS SOURCE_DIR "/tests/mpi/apps/"

/* Also skips if the front end was not built for that MPI. */
struct job front_end_prepare(int ranks);
/* Runs `weft exec LAUNCHER PROGRAM`, which must print "passed", and Weft must have taken its
 * collectives. */
struct command front_end_run(const struct job *job, const char *program);

/* apps/differential.c. */
void check_against_the_mpi(int ranks, int seed, int calls);
/* Cases of apps/front_end.c, with spaces between them. */
void check_cases(int ranks, const char *names);
void check_errors(void);
void check_a_rank_without_weft(void);
void check_profilers_and_plugins(void);

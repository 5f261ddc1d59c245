/* What the suites share: the tool, and jobs of programs/actor.c. */
#pragma once

#include "support/command.h"

#define WEFT "'" BUILD_DIR "/bin/weft'"
#define ACTOR "'" BUILD_DIR "/tests/diag/programs/actor'"

int count_of(const char *text, const char *part);
/* Waits until the job has printed "rank R pid P". */
int pid_of_rank(struct command *job, int rank);
/* Asks until the answer holds `part`, and returns that answer. */
const char *ask_until(int pid, const char *part);

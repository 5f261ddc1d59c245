/* Runs a function in several forked processes, which can meet and swap data without Weft. */
#pragma once

#include <sys/types.h>

#include "support/test.h"

/* Fixed arrays hold RANKS_MOST. A test that has none may run more. */
enum { RANKS_MOST = 64, RANKS_LIMIT = 1024, RANKS_SHARE_SIZE = 1024 };

/* Returns when every rank has returned. The first that fails or skips ends the test. Open contexts
 * inside the ranks, not before. */
void ranks_run(int count, void (*body)(int rank, void *arg), void *arg);

/* ---- Inside a rank ---- */

int ranks_count(void);
pid_t ranks_pid(int rank);
/* Waits until every rank that is still running has called it as often. */
void ranks_meet(void);
/* The same, calling `idle` meanwhile: to make progress, say. */
void ranks_meet_while(void (*idle)(void *arg), void *arg);
/* Meets, and gives each rank's `size` bytes to all, in the order of ranks. */
void ranks_share(const void *mine, size_t size, void *all);
/* Sends SIGKILL to a rank without failing the test, and waits until it is gone. */
void ranks_kill(int rank);
/* From now on, that rank's death by SIGKILL does not fail the test. */
void ranks_expect_kill(int rank);
/* Waits until that rank's process has ended. */
void ranks_await_end(int rank);
/* Waits until a signal has stopped it. */
void ranks_await_stop(int rank);

/* What the suites of real launchers share. A launcher that is not installed is skipped. */
#pragma once

#include "support/command.h"

#define MEMBER BUILD_DIR "/tests/boot/programs/member"

/* Moves the test to host 0 of two made-up ones, where nobody else can reach a launcher's ports. */
void become_a_host(void);
/* `launch` is the start of a command, which runs three copies of the program that follows it. */
void assert_all_joined(const char *launch);
/* The launcher gives each process its rank in `rank_variable`. */
void assert_absent_rank_named(const char *launch, const char *rank_variable);

#define COUNTER BUILD_DIR "/tests/boot/programs/counter"

/* Checks the lines of a job of programs/counter: that no rank took more than a fixed number of
 * requests, messages and descriptors, or more bytes than a few tables, and that each host has one
 * table. Prints the largest figures. */
void assert_joined_cheaply(const char *out, int size, int hosts);

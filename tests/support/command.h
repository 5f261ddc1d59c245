/* Runs shell commands and keeps what they print. Commands are printf formats for `sh -c`. */
#pragma once

#include <sys/types.h>

#include "support/test.h"

/* The strings last to the end of the test. */
struct command {
    pid_t pid;
    int status; /* the exit status, or 128 plus the signal */
    const char *out, *err;
    int out_fd, err_fd;
};

/* Runs it to its end, with nothing on its standard input. */
struct command command_run(const char *format, ...) PRINTF_LIKE(1, 2);
/* The same, and fails the test unless the status is 0. Returns the standard output. */
const char *command_ok(const char *format, ...) PRINTF_LIKE(1, 2);

/* Starts it. Begin with "exec " for `pid` to be the program's and not the shell's. */
struct command command_start(const char *format, ...) PRINTF_LIKE(1, 2);
/* Waits until its standard output holds `text`, and fills in `out`. */
void command_await_output(struct command *command, const char *text);
/* Waits for its end, and fills in `status`, `out` and `err`. */
void command_finish(struct command *command);

/* Skips the test unless this program is on the PATH. */
void command_require(const char *program);

/* What /proc tells of a process. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

struct process {
    pid_t pid, parent;
    char name[16]; /* as `ps` shows it */
};

/* `pid` is 0 for this process, whose number in /proc may be that of another PID namespace. */
bool process_read(pid_t pid, struct process *process);
/* The variables that it was started with: strings one after another, and then an empty one. The
 * caller frees them. NULL if they cannot be read, as with another user's process. */
char *process_environment(const struct process *process);

/* What /proc tells of a process. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct process {
    pid_t pid, parent;
    char name[16], state; /* as `ps` shows them */
};

/* `pid` is 0 for this process, whose number in /proc may be that of another PID namespace. */
bool process_read(pid_t pid, struct process *process);
/* The variables that it was started with: strings one after another, and then an empty one. The
 * caller frees them. NULL if they cannot be read, as with another user's process. */
char *process_environment(const struct process *process);

/* Names this process's PID namespace among those of the host. 0 if /proc does not tell. */
uint32_t process_pid_namespace(void);
/* Names the calling thread, which is in that namespace, to the host's other processes. Never 0. */
uint64_t thread_id(uint32_t pid_namespace);

/* The first is also the answer for a thread that cannot be seen from here. */
enum thread_state { THREAD_MAY_RUN, THREAD_STOPPED, THREAD_GONE };

enum thread_state thread_look(uint64_t id);

/* Starting the ranks of a job on this host. Four kinds of process take part:
 *
 *   the front    is the one that the user started. It passes output and signals on, and may block.
 *   the keeper   is its child and the ranks' parent. It never waits for output, and outlives a
 *                killed front for long enough to end every descendant.
 *   the ranks    stay in the front's process group, so the terminal treats them as its job.
 *   the relays   are children of the keeper, where `ulimit -n` is too low for the front to have all
 *                ranks' pipes. The front then has those of the first group of ranks. Each further
 *                group has a relay, which passes whole lines on as if it were one rank. */
#pragma once

#include <sched.h>
#include <signal.h>
#include <sys/resource.h>

#include "tool.h"

enum binding {
    BIND_NONE,
    BIND_SHARE, /* an equal share of the processors, for programs that may have threads */
    BIND_ONE    /* one processor, on neighbouring cores */
};

struct job {
    int ranks;
    char **argv;
    enum binding binding;
    bool keep_going;
    int restarts; /* how many ranks may be started again, in all */
};

/* Returns the job's exit status. */
int launch(const struct job *job);

/* ---- Between the front and the keeper ---- */

/* The front sends one byte for each signal, with this bit if the ranks have it already. */
enum { SIGNAL_FROM_TERMINAL = 0x80 };

struct keeper_links {
    int signals;    /* closed by the front's death */
    int group_size; /* in ranks */
    const int *
        outputs; /* standard output and error of each rank of the first group, then of each relay */
    /* As the front found them, for the ranks. */
    sigset_t mask;
    struct rlimit files;
};

/* The first group counts too. */
static inline int group_count(const struct job *job, const struct keeper_links *links) {
    return (job->ranks + links->group_size - 1) / links->group_size;
}

/* Ends the process if it cannot. */
void make_pipe(int *reader, int *writer);
void close_all(const int *fds, int count);

_Noreturn void keeper_main(const struct job *job, const struct keeper_links *links);

static inline bool signal_asks_to_end(int number) {
    return number != SIGUSR1 && number != SIGUSR2;
}

/* ---- Processors ---- */

/* One set for each rank, to be freed; NULL if they stay unbound, as when there are too few. */
cpu_set_t *bind_plan(enum binding binding, int ranks);
/* Moves the calling thread to one processor, if it may run there. -1 leaves it where it is. */
void bind_to(int cpu);

/* The keeper: it starts the ranks, says how they failed, and leaves no descendant behind.
 * Orphans come to it as their subreaper. Its standard error is a pipe to the front. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "launch.h"
#include "relay.h"
#include "restarts.h"

enum { EXIT_CANNOT_RUN = 126, EXIT_NOT_FOUND = 127, EXIT_BY_SIGNAL = 128 };

/* After a failure, the others get a moment to report what they saw, and then a while to tidy up. */
static const double TERM_AFTER = 0.25;
static const double KILL_AFTER = 2;
/* A sooner signal is an echo: timeout(1), for one, signals both its child and the group. */
static const double REPEAT_AFTER = 0.3;

struct group {
    pid_t relay; /* 0 for the first group, and once reaped */
    int news;    /* a pipe to the relay for what we say of its ranks; its end ends the relay */
};

struct keeper {
    const struct job *job;
    const struct keeper_links *links;
    pid_t *pids; /* 0 once reaped */
    struct group *groups;
    cpu_set_t *cpus;           /* for each rank, or NULL */
    struct restarts *restarts; /* NULL without --restart */
    int running;
    int status;
    bool by_signal;  /* the status is that of a killed rank */
    int next_signal; /* for the ranks at the deadline, or 0 */
    double deadline;
    bool ending; /* the ranks die by our hand now, which is no news */
    int asked;   /* the user's signal to end, or 0 */
    double asked_at;
};

/* Returns only on failure, with errno set. */
static void become_rank(const struct keeper *keeper, int rank, const int outputs[2]) {
    char number[16];
    (void)snprintf(number, sizeof number, "%d", rank);
    if (rank && dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO) < 0)
        return;
    if (dup2(outputs[0], STDOUT_FILENO) < 0 || dup2(outputs[1], STDERR_FILENO) < 0 ||
        setenv("WEFT_RANK", number, 1) ||
        (keeper->restarts && !restarts_set_variables(keeper->restarts, rank)))
        return;
    if (keeper->cpus)
        (void)sched_setaffinity(0, sizeof *keeper->cpus, &keeper->cpus[rank]);
    (void)setrlimit(RLIMIT_NOFILE, &keeper->links->files);
    sigprocmask(SIG_SETMASK, &keeper->links->mask, NULL);
    execvp(keeper->job->argv[0], keeper->job->argv);
}

/* Returns 0 once the program runs, or an error number. */
static int start_rank(struct keeper *keeper, int rank, const int outputs[2]) {
    int report[2];
    int error = 0;
    if (pipe2(report, O_CLOEXEC))
        return errno;
    pid_t self = getpid();
    pid_t pid = fork();
    if (!pid) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        if (getppid() == self)
            become_rank(keeper, rank, outputs);
        error = errno;
        _exit(write(report[1], &error, sizeof error) < 0 ? EXIT_FAILURE : EXIT_CANNOT_RUN);
    }
    if (pid < 0)
        error = errno;
    close(report[1]);
    if (pid > 0) {
        keeper->pids[rank] = pid;
        keeper->running++;
        if (read(report[0], &error, sizeof error) != sizeof error)
            error = 0;
    }
    close(report[0]);
    return error;
}

static int never(void) {
    return 0;
}

/* Fills in `writers`, two for each rank of the group. The relay keeps our standard error open, so
 * the front reads on until all relays have ended. */
static void start_relay(struct keeper *keeper, int group, int ranks, int *writers) {
    const struct keeper_links *links = keeper->links;
    const int *to_front = &links->outputs[2 * (size_t)(links->group_size + group - 1)];
    int count = 2 * ranks + 1;
    int *readers = allocate((size_t)count, sizeof *readers);
    for (int i = 0; i < count; i++)
        make_pipe(&readers[i], i < count - 1 ? &writers[i] : &keeper->groups[group].news);
    pid_t pid = keeper->groups[group].relay = fork();
    if (pid < 0)
        die("cannot start a process: %m");
    if (!pid) {
        prctl(PR_SET_NAME, "weft-relay");
        close_all(writers, count - 1);
        restarts_close_outputs(keeper->restarts, group * links->group_size);
        for (int other = 1; other <= group; other++)
            close(keeper->groups[other].news);
        if (dup(STDERR_FILENO) < 0 || dup2(to_front[0], STDOUT_FILENO) < 0 ||
            dup2(to_front[1], STDERR_FILENO) < 0)
            die("cannot pass the ranks' output on: %m");
        _exit(relay(readers, count, never) != 0);
    }
    close_all(readers, count);
    close_all(to_front, 2);
    free(readers);
}

static bool start_ranks(struct keeper *keeper) {
    keeper->cpus = bind_plan(keeper->job->binding, keeper->job->ranks);
    int error = 0;
    int ranks = keeper->job->ranks;
    int size = keeper->links->group_size;
    int *writers = allocate(2 * (size_t)size, sizeof *writers);
    for (int rank = 0; rank < ranks && !error; rank++) {
        if (rank && rank % size == 0)
            start_relay(keeper, rank / size, ranks - rank < size ? ranks - rank : size, writers);
        const int *outputs = rank < size ? keeper->links->outputs : writers;
        outputs += 2 * (size_t)(rank % size);
        error = start_rank(keeper, rank, outputs);
        if (keeper->restarts)
            memcpy(keeper->restarts->ranks[rank].outputs, outputs, 2 * sizeof *outputs);
        else
            close_all(outputs, 2);
    }
    free(writers);
    if (error) {
        complain("cannot run %s: %s", keeper->job->argv[0], strerror(error));
        keeper->status = error == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
    }
    return !error;
}

static void signal_ranks(const struct keeper *keeper, int number) {
    for (int rank = 0; rank < keeper->job->ranks; rank++)
        if (keeper->pids[rank])
            kill(keeper->pids[rank], number);
}

/* It goes the way of the rank's own output, so that it follows its last words. */
static void report_failure(const struct keeper *keeper, int rank, int how, bool restarting) {
    const char *next = restarting ? "; starting it again" : "";
    const struct group *group = &keeper->groups[rank / keeper->links->group_size];
    int own = group->relay ? dup(STDERR_FILENO) : -1;
    if (own >= 0)
        dup2(group->news, STDERR_FILENO);
    if (WIFSIGNALED(how))
        complain("rank %d was killed by signal %d (%s)%s%s", rank, WTERMSIG(how),
                 strsignal(WTERMSIG(how)), WCOREDUMP(how) ? ", core dumped" : "", next);
    else
        complain("rank %d exited with status %d%s", rank, WEXITSTATUS(how), next);
    if (own >= 0) {
        dup2(own, STDERR_FILENO);
        close(own);
    }
}

static void count_failure(struct keeper *keeper, int how) {
    bool killed = WIFSIGNALED(how);
    if (!keeper->status && !keeper->job->keep_going) {
        keeper->next_signal = SIGTERM;
        keeper->deadline = seconds_now() + TERM_AFTER;
    }
    /* Its peers may notice a crash and exit before the crashed rank can be reaped. */
    if (!keeper->status || (killed && !keeper->by_signal && !keeper->job->keep_going)) {
        keeper->status = killed ? EXIT_BY_SIGNAL + WTERMSIG(how) : WEXITSTATUS(how);
        keeper->by_signal = killed;
    }
}

static void rank_ended(struct keeper *keeper, int rank, int how) {
    struct restarts *restarts = keeper->restarts;
    if (restarts && restarts->ranks[rank].abandoned) {
        how = restarts->ranks[rank].last_failure;
    } else if (how) {
        bool again = restarts && !keeper->asked && restarts_take(restarts, rank, how);
        report_failure(keeper, rank, how, again);
        int error = again ? start_rank(keeper, rank, restarts->ranks[rank].outputs) : 0;
        if (error)
            complain("cannot run %s: %s", keeper->job->argv[0], strerror(error));
        else if (again)
            return;
    }
    if (restarts)
        restarts_stop(restarts);
    if (how)
        count_failure(keeper, how);
}

/* A restarted rank waits for the others without a limit. */
static void end_abandoned_ranks(struct keeper *keeper) {
    for (int rank = 0; rank < keeper->job->ranks && !keeper->ending; rank++) {
        if (keeper->pids[rank] && restarts_abandon(keeper->restarts, rank)) {
            complain("rank %d cannot join again, since another rank has ended", rank);
            kill(keeper->pids[rank], SIGKILL);
        }
    }
}

/* NULL if that process is no relay. */
static struct group *group_of_relay(const struct keeper *keeper, pid_t pid) {
    for (int group = 1; group < group_count(keeper->job, keeper->links); group++)
        if (keeper->groups[group].relay == pid)
            return &keeper->groups[group];
    return NULL;
}

static void reap(struct keeper *keeper) {
    int how;
    for (pid_t pid; (pid = waitpid(-1, &how, WNOHANG)) > 0;) {
        struct group *group = group_of_relay(keeper, pid);
        if (group)
            group->relay = 0;
        for (int rank = 0; rank < keeper->job->ranks; rank++) {
            if (keeper->pids[rank] != pid)
                continue;
            keeper->pids[rank] = 0;
            keeper->running--;
            if (!keeper->ending)
                rank_ended(keeper, rank, how);
        }
    }
}

static void pass_deadline(struct keeper *keeper) {
    if (keeper->next_signal == SIGTERM)
        complain("ending the other ranks; --keep-going would let them run");
    keeper->ending = true;
    signal_ranks(keeper, keeper->next_signal);
    signal_ranks(keeper, SIGCONT);
    keeper->next_signal = keeper->next_signal == SIGTERM ? SIGKILL : 0;
    keeper->deadline = seconds_now() + KILL_AFTER;
}

/* Returns false if the job must end now: the front is dead, or the user insists. */
static bool hear_front(struct keeper *keeper) {
    uint8_t byte;
    if (read(keeper->links->signals, &byte, 1) != 1)
        return false;
    int number = byte & ~SIGNAL_FROM_TERMINAL;
    if (number == keeper->asked && seconds_now() > keeper->asked_at + REPEAT_AFTER) {
        complain("killing the ranks after a second signal %d (%s)", number, strsignal(number));
        keeper->status = EXIT_BY_SIGNAL + number;
        return false;
    }
    if (signal_asks_to_end(number) && number != keeper->asked) {
        keeper->asked = number;
        keeper->asked_at = seconds_now();
    }
    if (!(byte & SIGNAL_FROM_TERMINAL))
        signal_ranks(keeper, number);
    return true;
}

static void watch(struct keeper *keeper, int deaths) {
    struct pollfd fds[] = {{keeper->links->signals, POLLIN, 0},
                           {deaths, POLLIN, 0},
                           {keeper->restarts ? keeper->restarts->socket : -1, POLLIN, 0}};
    while (keeper->running) {
        double left = keeper->deadline - seconds_now();
        if (keeper->next_signal && left <= 0) {
            pass_deadline(keeper);
            continue;
        }
        int pause = keeper->restarts && keeper->restarts->stopped_at ? RESTARTS_CHECK_MS : -1;
        int ready = poll(fds, COUNT_OF(fds), keeper->next_signal ? (int)(left * 1e3) + 1 : pause);
        if (keeper->restarts) {
            restarts_read(keeper->restarts);
            end_abandoned_ranks(keeper);
        }
        if (ready <= 0)
            continue;
        if (fds[0].revents && !hear_front(keeper))
            return;
        struct signalfd_siginfo info;
        if (fds[1].revents && read(deaths, &info, sizeof info) > 0)
            reap(keeper);
    }
}

/* waitid() knows only our own children, so no other process can be hit. */
static bool kill_child(pid_t pid) {
    siginfo_t info;
    return pid > 0 && !waitid(P_PID, (id_t)pid, &info, WEXITED | WNOHANG | WNOWAIT) &&
           !kill(pid, SIGKILL) && waitpid(pid, NULL, 0) == pid;
}

/* Each death hands us that process's children, so this repeats until there are none. Relays end by
 * themselves after us, once they have passed everything on. */
static void sweep(const struct keeper *keeper) {
    signal_ranks(keeper, SIGKILL);
    for (int rank = 0; rank < keeper->job->ranks; rank++)
        kill_child(keeper->pids[rank]);
    for (bool found = true; found;) {
        pid_t reaped = waitpid(-1, NULL, WNOHANG);
        DIR *all = reaped < 0 ? NULL : opendir("/proc");
        if (!all)
            return;
        found = reaped > 0;
        for (const struct dirent *entry; (entry = readdir(all));) {
            pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
            found |= !group_of_relay(keeper, pid) && kill_child(pid);
        }
        closedir(all);
    }
}

void keeper_main(const struct job *job, const struct keeper_links *links) {
    struct keeper keeper = {job, links, .pids = allocate((size_t)job->ranks, sizeof(pid_t))};
    keeper.groups = allocate((size_t)group_count(job, links), sizeof *keeper.groups);
    keeper.restarts = job->restarts ? restarts_open(job->ranks, job->restarts) : NULL;
    sigset_t children;
    sigemptyset(&children);
    sigaddset(&children, SIGCHLD);
    int deaths = signalfd(-1, &children, SFD_CLOEXEC);
    if (deaths < 0)
        die("cannot watch the ranks: %m");
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    prctl(PR_SET_NAME, "weft-keeper");
    if (start_ranks(&keeper)) {
        setpgid(0, 0); /* to survive a SIGKILL to the whole job */
        watch(&keeper, deaths);
    }
    sweep(&keeper);
    _exit(keeper.status);
}

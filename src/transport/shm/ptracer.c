/* Finds the job's launcher among this process's ancestors, and names it with PR_SET_PTRACER. */
#include "transport/shm/ptracer.h"

#include <fnmatch.h>
#include <link.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "base/common.h"
#include "base/log.h"
#include "base/process.h"

/* Processes that live for one job and start its ranks on a host, by the name that `ps` shows: those
 * of `weft run`, Open MPI, Hydra, Slurm and torchrun. */
static const char *const launchers[] = {"weft-keeper", "mpirun*",  "mpiexec*",  "orterun",
                                        "orted",       "prterun",  "prted",     "hydra_pmi_proxy",
                                        "slurmstepd",  "torchrun", "pt_elastic"};
/* A script may have a launcher's name. */
static const char *const shells[] = {"*sh", "*sh[-0-9.]*", "busybox"};
/* An MPI or UCX names a ptracer of its own, which ours would replace. The kernel does not tell
 * whether one is set. Weft's front ends stand for an MPI that is linked statically. */
static const char *const mpi_libraries[] = {"libmpi*", "libuc[cpt].so*", "libweft-fi.so*"};

static bool matches(const char *name, const char *const *patterns, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (fnmatch(patterns[i], name, 0) == 0)
            return true;
    return false;
}

static int is_mpi_library(struct dl_phdr_info *library, size_t size, void *user) {
    (void)size;
    (void)user;
    return matches(basename(library->dlpi_name), mpi_libraries, COUNT_OF(mpi_libraries));
}

/* The program of another user's process, such as slurmstepd, cannot be read. */
static bool is_launcher(const struct process *process) {
    if (!matches(process->name, launchers, COUNT_OF(launchers)))
        return false;
    char path[32];
    (void)snprintf(path, sizeof path, "/proc/%d/exe", process->pid);
    char *program = realpath(path, NULL);
    bool shell = program && matches(basename(program), shells, COUNT_OF(shells));
    free(program);
    return !shell;
}

/* The nearest one. Process 1 never counts, since every orphan becomes its child. */
static bool find_launcher(struct process *process) {
    /* A /proc of another PID namespace would give numbers that mean other processes here. */
    if (!process_read(0, process) || process->pid != getpid())
        return false;
    while (process->parent > 1) {
        if (!process_read(process->parent, process))
            return false;
        if (is_launcher(process))
            return true;
    }
    return false;
}

void ptracer_allow_job(void) {
    static _Atomic pid_t done_in; /* a forked child does not inherit the ptracer */
    pid_t self = getpid();
    struct process launcher;
    if (atomic_exchange(&done_in, self) != self && !dl_iterate_phdr(is_mpi_library, NULL) &&
        find_launcher(&launcher) && prctl(PR_SET_PTRACER, launcher.pid, 0, 0, 0) == 0)
        log_line(LOG_INFO, "the descendants of %s, process %d, may copy from and to this process",
                 launcher.name, launcher.pid);
}

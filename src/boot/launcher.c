/* Which launcher started this process. Launchers nest, and a process inherits the variables of them
 * all. But a launcher has those of the ones around it, and not its own: so the innermost is the one
 * whose variables are the first to be missing on the way up through the process's ancestors. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/process.h"
#include "boot/job.h"
#include "core/internal.h"

/* In the order that decides when their variables appear at the same process. */
enum launcher {
    SETTINGS,
    TORCHRUN,
    PMIX,
    PMI,
    SCRIPT, /* torchrun's variables without torchrun */
    OPEN_MPI_NUMBERS,
    PMI_NUMBERS,
    SLURM_NUMBERS,
    LAUNCHERS
};

enum { SIGNS = 4, ANCESTORS_MOST = 256 };

static const struct {
    const struct boot_method *method;
    const char *signs[SIGNS];
} launchers[LAUNCHERS] = {
    [SETTINGS] = {&boot_by_settings, {"WEFT_RANK", "WEFT_SIZE", "_WEFT_RUN"}},
    [TORCHRUN] = {&boot_by_torchrun, {"RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID", "MASTER_PORT"}},
    [PMIX] = {&boot_by_pmix, {"PMIX_NAMESPACE", "PMIX_RANK"}},
    [PMI] = {&boot_by_pmi, {"PMI_FD", "PMI_PORT", "PMI_RANK", "PMI_SIZE"}},
    [SCRIPT] = {&boot_by_torchrun, {"RANK", "WORLD_SIZE"}},
    [OPEN_MPI_NUMBERS] = {&boot_by_open_mpi_numbers,
                          {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"}},
    [PMI_NUMBERS] = {&boot_by_pmi_numbers, {"PMI_RANK", "PMI_SIZE"}},
    /* Not SLURM_NTASKS, which a batch script has too although it runs only once. */
    [SLURM_NUMBERS] = {&boot_by_slurm_numbers,
                       {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID"}},
};

/* Sets of launchers have a bit for each. */
static unsigned only(enum launcher launcher) {
    return 1U << launcher;
}

/* ---- What the variables say ---- */

static long number_in(const char *name) {
    return variable(name) ? strtol(variable(name), NULL, 10) : 0;
}

static bool is_slurms_pmix(void) {
    const char *namespace = variable("PMIX_NAMESPACE");
    return namespace && strncmp(namespace, "slurm.", strlen("slurm.")) == 0;
}

/* 0 if no variable tells. */
static long size_of(enum launcher launcher) {
    if (launcher == PMIX)
        return number_in(is_slurms_pmix() ? "SLURM_STEP_NUM_TASKS" : "OMPI_COMM_WORLD_SIZE");
    return number_in(launcher == PMI ? "PMI_SIZE" : launchers[launcher].signs[1]);
}

/* A script that copies a launcher's numbers for PyTorch starts no job of its own. */
static bool script_copies(enum launcher launcher) {
    return !size_of(launcher) || size_of(launcher) == size_of(SCRIPT);
}

static bool is_present(enum launcher launcher, const struct settings *settings) {
    bool pmix = variable("PMIX_NAMESPACE");
    bool pmi = variable("PMI_FD") || variable("PMI_PORT");
    bool torchrun = variable("TORCHELASTIC_RUN_ID") && variable("RANK");
    bool numbered =
        variable(launchers[launcher].signs[0]) && variable(launchers[launcher].signs[1]);
    switch (launcher) {
    case SETTINGS:
        return settings->rank >= 0 || settings->size >= 0;
    case TORCHRUN:
        return torchrun;
    case PMIX:
        return pmix;
    case PMI:
        return pmi;
    case SCRIPT:
        return numbered && !torchrun && !(pmix && script_copies(PMIX)) &&
               !(pmi && script_copies(PMI));
    case OPEN_MPI_NUMBERS:
        return numbered && !pmix;
    case PMI_NUMBERS:
        return numbered && !pmi;
    default:
        return numbered;
    }
}

/* A rank that the program or its settings file gives is nobody's inheritance. */
static bool placed_by_program(const struct settings *settings) {
    return (settings->rank >= 0 &&
            (!variable("WEFT_RANK") || settings->rank != number_in("WEFT_RANK"))) ||
           (settings->size >= 0 && settings->size != number_in("WEFT_SIZE"));
}

/* ---- What the ancestors say ---- */

/* "" if it is not set. */
static const char *value_in(const char *environment, const char *name) {
    size_t length = strlen(name);
    for (; *environment; environment += strlen(environment) + 1)
        if (strncmp(environment, name, length) == 0 && environment[length] == '=')
            return environment + length + 1;
    return "";
}

/* Those of `set` whose variables are there as they are here. */
static unsigned found_in(const char *environment, unsigned set) {
    for (enum launcher launcher = 0; launcher < LAUNCHERS; launcher++) {
        const char *const *signs = launchers[launcher].signs;
        for (int at = 0; at < SIGNS && signs[at]; at++) {
            const char *ours = variable(signs[at]);
            if (strcmp(ours ? ours : "", value_in(environment, signs[at])) != 0)
                set &= ~only(launcher);
        }
    }
    return set;
}

/* Takes the outer launchers out of `*set`, and stops at the first ancestor that has the variables
 * of none of the rest. False if one on the way cannot be read. A process may have written over its
 * own variables, to change its title, so it is no reason to stop. */
static bool walk_up(unsigned *set, struct process *process) {
    pid_t next = 0;
    for (int depth = 0; depth < ANCESTORS_MOST && (next || !depth); depth++) {
        char *environment = process_read(next, process) ? process_environment(process) : NULL;
        if (!environment)
            return false;
        unsigned outer = found_in(environment, *set);
        free(environment);
        if (depth && !outer)
            return true;
        if (outer != *set)
            *set &= ~outer;
        next = process->parent;
    }
    return false;
}

/* An outer launcher's PMI_FD is closed here, and its number may be that of any other descriptor. */
static bool is_slurms_pmi(void) {
    struct ucred maker = {0};
    socklen_t size = sizeof maker;
    struct process process;
    return variable("PMI_FD") &&
           getsockopt((int)number_in("PMI_FD"), SOL_SOCKET, SO_PEERCRED, &maker, &size) == 0 &&
           maker.pid > 0 && process_read(maker.pid, &process) &&
           strcmp(process.name, "slurmstepd") == 0;
}

/* A daemon hands its ranks the variables of a launcher on another host, outer ones included, and
 * has none of them itself. Gives the daemon's own launcher, or LAUNCHERS for any other process. */
static enum launcher daemon_of(const struct process *process, unsigned set) {
    struct process parent;
    if (strcmp(process->name, "slurmstepd") == 0) {
        if ((set & only(PMI)) && is_slurms_pmi())
            return PMI;
        return (set & only(PMIX)) && is_slurms_pmix() ? PMIX : SLURM_NUMBERS;
    }
    if (strcmp(process->name, "prted") == 0 || strcmp(process->name, "orted") == 0)
        return PMIX;
    if (strcmp(process->name, "hydra_pmi_proxy") == 0 &&
        !(process_read(process->parent, &parent) && strncmp(parent.name, "mpi", 3) == 0))
        return PMI;
    return LAUNCHERS;
}

/* ---- The choice ---- */

/* A launcher inside the daemon would be an ancestor itself. Only variables that are set by hand
 * can come from a wrapper that has replaced itself by the program. */
static unsigned inside_daemon(enum launcher daemon) {
    return only(daemon) | only(SCRIPT) | (variable("_WEFT_RUN") ? 0 : only(SETTINGS));
}

/* Where the order is not known, a job of one is likelier to be around a larger one than inside. */
static enum launcher first_of(unsigned set) {
    for (enum launcher launcher = 0; launcher < LAUNCHERS; launcher++)
        if ((set & only(launcher)) && size_of(launcher) != 1)
            return launcher;
    return (enum launcher)__builtin_ctz(set);
}

static enum launcher innermost(unsigned set) {
    struct process last = {0};
    bool seen = walk_up(&set, &last);
    enum launcher daemon = daemon_of(&last, set);
    if (set & only(daemon))
        return first_of(set & inside_daemon(daemon));
    if (seen && (set & only(SETTINGS)))
        return SETTINGS;
    /* Hydra runs inside a PMIx step of Slurm, unless Open MPI is inside. */
    if ((set & only(PMI)) && !variable("OMPI_COMM_WORLD_SIZE"))
        set &= ~only(PMIX);
    /* The MPIs' launchers pass on, or adjust, the numbers of the step that they run in. */
    if (seen && (set & (only(TORCHRUN) | only(PMIX) | only(PMI))))
        set &= ~only(SLURM_NUMBERS);
    return first_of(set);
}

/* NULL if no launcher has started the process. */
static const struct boot_method *launcher_find(const struct settings *settings) {
    if (placed_by_program(settings))
        return &boot_by_settings;
    unsigned set = 0;
    for (enum launcher launcher = 0; launcher < LAUNCHERS; launcher++)
        set |= is_present(launcher, settings) ? only(launcher) : 0;
    if (!set)
        return NULL;
    bool several = set & (set - 1);
    return launchers[several ? innermost(set) : (enum launcher)__builtin_ctz(set)].method;
}

weft_status job_find(weft_context *context, const struct modex_entry *mine, struct job *job) {
    const struct settings *settings = context_settings(context);
    *job = (struct job){.settings = settings,
                        .context = context,
                        .mine = *mine,
                        .deadline = clock_after(clock_now(), settings->join_ns)};
    const struct boot_method *method = launcher_find(settings);
    if (method) {
        weft_status status = method->gather(job);
        if (status == WEFT_OK)
            log_line(LOG_INFO,
                     "joined as rank %d of %d by %s, with %" PRIu64 " requests and %" PRIu64
                     " messages of %" PRIu64 " bytes",
                     job->rank, job->size, method->name, job->counts.requests, job->counts.messages,
                     job->counts.bytes);
        else
            job_free(job);
        return status;
    }
    if (settings->meet)
        return error_set(WEFT_ERR_INVALID, "WEFT_MEET is set, but WEFT_RANK and WEFT_SIZE are not; "
                                           "set all three, or none to run alone");
    return job_place(job, "the rank", 0, "the size", 1);
}

/* The bootstrap methods that lead to a meeting: Weft's own settings, torchrun, and launchers that
 * give a process no more than its rank. */
#include "boot/meet.h"

#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/error.h"
#include "base/fd.h"
#include "core/context.h"

/* In a cluster that starts along with the job, a name can appear a little late. */
#define RESOLVE_TIMEOUT (10 * SECOND)
#define RESOLVE_RETRY (250 * MILLISECOND)

static weft_status meeting_resolve(struct meeting *meeting, const char *host, uint16_t port) {
    meeting->ip_count = MEET_IPS_MAX;
    if (ip_resolve(host, port, true, meeting->ips, &meeting->ip_count) == WEFT_OK)
        return WEFT_OK;
    meeting->named = strcasecmp(host, "localhost") != 0;
    uint64_t deadline = min_u64(meeting->job->deadline, clock_now() + RESOLVE_TIMEOUT);
    for (;;) {
        meeting->ip_count = MEET_IPS_MAX;
        weft_status status = ip_resolve(host, port, false, meeting->ips, &meeting->ip_count);
        if (status == WEFT_OK)
            return WEFT_OK;
        if (clock_now() + RESOLVE_RETRY >= deadline)
            return error_set(status, "cannot meet at %s: %s", meeting->place, weft_last_error());
        await_fd(-1, 0, clock_now() + RESOLVE_RETRY);
    }
}

static weft_status meeting_run(struct meeting *meeting) {
    fd_begin();
    meeting->wake_fd = fd_end(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (meeting->wake_fd < 0)
        return error_errno("cannot make a descriptor to meet the other ranks (see ulimit -n)");
    struct cm_worker_args args = {
        .attention = &meeting->attention, .wake_fd = meeting->wake_fd, .bootstrap = true};
    weft_address unused;
    weft_status status =
        cm_worker_open(meeting->job->context->cm, &args, &meeting->cm_worker, &unused);
    if (status == WEFT_OK) {
        status = meeting->job->rank == 0 ? meet_as_root(meeting) : meet_as_member(meeting);
        cm_worker_close(meeting->cm_worker);
    }
    fd_close(&meeting->wake_fd);
    return status;
}

static weft_status meet_at(struct job *job, const char *host, uint16_t port) {
    if (job->size == 1)
        return WEFT_OK;
    struct meeting meeting = {.job = job, .credentials = {.has_key = true, .bootstrap = true}};
    (void)snprintf(meeting.place, sizeof meeting.place, strchr(host, ':') ? "[%s]:%u" : "%s:%u",
                   host, port);
    weft_status status = job_key_load(job->settings->key, meeting.credentials.key);
    if (status == WEFT_OK)
        status = meeting_resolve(&meeting, host, port);
    if (status == WEFT_OK && job->size > JOB_DIRECT_MAX)
        status = allgather_open(job, &meeting.allgather);
    if (status == WEFT_OK)
        status = meeting_run(&meeting);
    if (meeting.allgather)
        status = allgather_end(meeting.allgather, status, clock_after(job->deadline, JOB_GRACE));
    sodium_memzero(meeting.credentials.key, sizeof meeting.credentials.key);
    return status;
}

/* `advice` ends the error string that says that WEFT_MEET is needed. */
static weft_status meet_by_setting(struct job *job, const char *advice) {
    const char *text = job->settings->meet;
    if (!text && job->size == 1)
        return WEFT_OK;
    if (!text)
        return error_set(WEFT_ERR_INVALID,
                         "this is rank %d of %d, but nothing says where the others are; set "
                         "WEFT_MEET=host:port to a free port on the host of rank 0%s",
                         job->rank, job->size, advice);
    char host[IP_HOST_MAX];
    int port;
    weft_status status = ip_split("WEFT_MEET", text, host, &port);
    if (status != WEFT_OK)
        return status;
    if (port <= 0)
        return error_set(WEFT_ERR_INVALID,
                         "WEFT_MEET is \"%s\", which names no port; write host:port or [IPv6]:port",
                         text);
    return meet_at(job, host, (uint16_t)port);
}

/* ---- WEFT_RANK, WEFT_SIZE and WEFT_MEET ---- */

static weft_status settings_gather(struct job *job) {
    const struct settings *settings = job->settings;
    if (settings->rank < 0 || settings->size < 0)
        return error_set(WEFT_ERR_INVALID,
                         "%s is not set; set all of WEFT_RANK, WEFT_SIZE and WEFT_MEET, or none to "
                         "run alone",
                         settings->rank < 0 ? "WEFT_RANK" : "WEFT_SIZE");
    weft_status status = job_place(job, "WEFT_RANK", settings->rank, "WEFT_SIZE", settings->size);
    return status == WEFT_OK ? meet_by_setting(job, "") : status;
}

const struct boot_method boot_by_settings = {"WEFT_MEET", settings_gather};

/* ---- torchrun ---- */

/* PyTorch's store has MASTER_PORT, and the ports next to it often serve other jobs. This one keeps
 * its last four digits, and lies below the range from which the kernel deals ports. */
static uint16_t port_beside(long master_port) {
    long port = 10000 + master_port % 10000;
    return (uint16_t)(port == master_port ? port + 10000 : port);
}

/* A restart is simply a new meeting: torchrun has ended all the old ranks by then. Its count of
 * restarts is kept by each node for itself, so the ranks cannot be asked to agree on it. */
static weft_status torchrun_gather(struct job *job) {
    weft_status status = job_place_by(job, "RANK", "WORLD_SIZE");
    if (status != WEFT_OK)
        return status;
    const char *master = variable("MASTER_ADDR");
    /* With WEFT_RANK beside it, WEFT_MEET is the place of a job around this one. */
    if ((job->settings->meet && job->settings->rank < 0) || !master)
        return meet_by_setting(job, ", or set MASTER_ADDR and MASTER_PORT");
    char host[IP_HOST_MAX];
    int ignored;
    long port;
    status = ip_split("MASTER_ADDR", master, host, &ignored);
    if (status == WEFT_OK)
        status = variable_number("MASTER_PORT", UINT16_MAX, &port);
    return status == WEFT_OK ? meet_at(job, host, port_beside(port)) : status;
}

const struct boot_method boot_by_torchrun = {"torchrun's variables", torchrun_gather};

/* ---- A rank and a size, and no service to go with them ---- */

static weft_status numbers_gather(struct job *job, const char *rank, const char *size,
                                  const char *advice) {
    weft_status status = job_place_by(job, rank, size);
    return status == WEFT_OK ? meet_by_setting(job, advice) : status;
}

static weft_status open_mpi_gather(struct job *job) {
    return numbers_gather(job, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                          ", or pass mpirun's PMIX_ variables on");
}

static weft_status pmi_gather(struct job *job) {
    return numbers_gather(job, "PMI_RANK", "PMI_SIZE", ", or use a launcher that sets PMI_FD");
}

static weft_status slurm_gather(struct job *job) {
    return numbers_gather(job, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS",
                          ", or give srun --mpi=pmi2 or --mpi=pmix");
}

const struct boot_method boot_by_open_mpi_numbers = {"Open MPI's variables", open_mpi_gather};
const struct boot_method boot_by_pmi_numbers = {"PMI's variables", pmi_gather};
const struct boot_method boot_by_slurm_numbers = {"Slurm's variables", slurm_gather};

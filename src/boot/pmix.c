/* PMIx, as Open MPI's mpirun and `srun --mpi=pmix` serve it. A launcher takes an exit without
 * PMIx_Finalize for a crash, so the session lasts until the process exits. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "boot/allgather.h"
#include "boot/pmix_library.h"

/* How long after the deadline the ranks that did come have to be found. */
#define SEARCH_TIME (2 * SECOND)

/* The library may still use any of this after a timeout, which is why none of it is on a stack. */
static struct {
    pthread_mutex_t lock;
    pid_t owner; /* 0 until the session is open */
    bool spoilt; /* a request is outstanding */
    unsigned joins;
    struct pmix_library library;
    struct pmix_proc self, all;
    struct pmix_info collect;
    char key[32];
    atomic_bool fenced;
    int fence_status; /* published by the store to `fenced` */
    atomic_bool *found;
} pmix = {.lock = PTHREAD_MUTEX_INITIALIZER,
          .collect = {.key = PMIX_COLLECT_DATA, .value = {.type = PMIX_BOOL, .flag = true}}};

static weft_status check(int result, const char *call) {
    if (result == PMIX_SUCCESS)
        return WEFT_OK;
    return error_set(WEFT_ERR_SYSTEM,
                     "%s failed with %s; see the launcher's output, or unset PMIX_NAMESPACE if no "
                     "launcher started this process",
                     call, pmix.library.error_string(result));
}

/* ---- The session ---- */

static void session_close(void) {
    if (pthread_mutex_trylock(&pmix.lock) != 0)
        return;
    if (pmix.owner == getpid() && !pmix.spoilt)
        (void)pmix.library.finalize(NULL, 0);
    pthread_mutex_unlock(&pmix.lock);
}

/* The library starts a thread, which must not take the program's signals. */
static int init_without_signals(void) {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int result = pmix.library.init(&pmix.self, NULL, 0);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return result;
}

static weft_status session_open(void) {
    if (pmix.spoilt || (pmix.owner && pmix.owner != getpid()))
        return error_set(WEFT_ERR_CLOSED, "PMIx cannot serve another join after a failed one "
                                          "or a fork; start the job again");
    if (pmix.owner)
        return WEFT_OK;
    weft_status status = pmix_library_load(&pmix.library);
    if (status == WEFT_OK)
        status = check(init_without_signals(), "PMIx_Init");
    if (status != WEFT_OK)
        return status;
    pmix.all = pmix.self;
    pmix.all.rank = PMIX_RANK_WILDCARD;
    pmix.owner = getpid();
    (void)atexit(session_close);
    return WEFT_OK;
}

/* ---- Joining ---- */

static weft_status place(struct job *job) {
    struct pmix_value *value = NULL;
    weft_status status =
        check(pmix.library.get(&pmix.all, PMIX_JOB_SIZE, NULL, 0, &value), "PMIx_Get of the size");
    if (status == WEFT_OK)
        status = job_place(job, "the PMIx rank", pmix.self.rank, "the PMIx job size",
                           value->type == PMIX_UINT32 ? value->uint32 : 0);
    free(value);
    return status;
}

static void on_found(int status, struct pmix_value *value, void *found) {
    (void)value;
    atomic_store((atomic_bool *)found, status == PMIX_SUCCESS);
}

/* The launcher answers for a rank that has committed its modex entry, and lets the other requests
 * wait. */
static weft_status name_missing(struct job *job) {
    pmix.found = calloc((size_t)job->size, sizeof *pmix.found);
    if (!pmix.found)
        return error_no_memory("the search for missing ranks");
    struct pmix_proc proc = pmix.self;
    for (proc.rank = 0; proc.rank < (uint32_t)job->size; proc.rank++)
        (void)pmix.library.get_nb(&proc, pmix.key, NULL, 0, on_found, &pmix.found[proc.rank]);
    await_fd(-1, 0, clock_now() + SEARCH_TIME);
    for (int rank = 0; rank < job->size; rank++)
        if (atomic_load(&pmix.found[rank]))
            job->modex_entries[rank] = job->mine;
    return job_name_missing(job);
}

static void on_fenced(int status, void *user) {
    (void)user;
    pmix.fence_status = status;
    atomic_store(&pmix.fenced, true);
}

/* Not the blocking call: launchers differ on whether they honour its timeout. */
static weft_status fence(struct job *job) {
    atomic_store(&pmix.fenced, false);
    int result = pmix.library.fence_nb(&pmix.all, 1, &pmix.collect, 1, on_fenced, NULL);
    if (result == PMIX_OPERATION_SUCCEEDED)
        return WEFT_OK;
    if (result != PMIX_SUCCESS)
        return check(result, "PMIx_Fence");
    for (uint64_t began = clock_now(); !atomic_load(&pmix.fenced);) {
        uint64_t now = clock_now();
        if (now >= job->deadline)
            return name_missing(job);
        await_fd(-1, 0, now + MILLISECOND + min_u64((now - began) / 8, 20 * MILLISECOND));
    }
    return check(pmix.fence_status, "PMIx_Fence");
}

static weft_status modex_get(struct job *job, int rank, struct modex_entry *entry) {
    struct pmix_proc proc = pmix.self;
    struct pmix_value *value = NULL;
    proc.rank = (uint32_t)rank;
    job->counts.requests++;
    if (pmix.library.get(&proc, pmix.key, NULL, 0, &value) != PMIX_SUCCESS)
        return job_no_modex_entry(rank);
    bool is_object = value->type == PMIX_BYTE_OBJECT;
    bool is_modex_entry = is_object && value->object.size == sizeof job->mine;
    if (is_modex_entry)
        memcpy(entry, value->object.bytes, sizeof job->mine);
    if (is_object)
        free(value->object.bytes);
    free(value);
    return is_modex_entry ? WEFT_OK : job_no_modex_entry(rank);
}

static weft_status modex_share(struct job *job, const struct modex_entry *entry) {
    struct pmix_value value = {.type = PMIX_BYTE_OBJECT, .object = {(void *)entry, sizeof *entry}};
    weft_status status = check(pmix.library.put(PMIX_GLOBAL, pmix.key, &value), "PMIx_Put");
    if (status == WEFT_OK)
        status = check(pmix.library.commit(), "PMIx_Commit");
    job->counts.requests += 2;
    return status == WEFT_OK ? fence(job) : status;
}

static weft_status exchange(struct job *job) {
    static const struct modex_store store = {modex_share, modex_get};
    (void)snprintf(pmix.key, sizeof pmix.key, "weft%d-%u", MODEX_VERSION, pmix.joins++);
    weft_status status = place(job);
    if (status == WEFT_OK)
        status = allgather_by_store(job, &store);
    pmix.spoilt = status != WEFT_OK;
    return status;
}

static weft_status pmix_gather(struct job *job) {
    pthread_mutex_lock(&pmix.lock);
    weft_status status = session_open();
    if (status == WEFT_OK)
        status = exchange(job);
    pthread_mutex_unlock(&pmix.lock);
    return status;
}

const struct boot_method boot_by_pmix = {"PMIx", pmix_gather};

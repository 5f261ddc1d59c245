/* The worker, and how Weft and the MPI each make progress while the program waits in the other. */
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>

#include "frontend/mpi/request.h"

/* Most waits end before the MPI needs a turn. */
enum { TURNS_WITHOUT_MPI = 16 };

struct progress progress;

static const struct worker_lender *lender;
static pthread_mutex_t own_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static atomic_uint contenders;
/* Testing it is the one call that gives every MPI a turn, and does nothing else. */
static MPI_Request never_done;

/* ---- A request that stays pending ---- */

static int query_nothing(void *state, MPI_Status *status) {
    (void)state;
    (void)status;
    return MPI_SUCCESS;
}

static int free_nothing(void *state) {
    (void)state;
    return MPI_SUCCESS;
}

static int cancel_nothing(void *state, int complete) {
    (void)state;
    (void)complete;
    return MPI_SUCCESS;
}

int pending_request_new(MPI_Request *request) {
    return PMPI_Grequest_start(query_nothing, free_nothing, cancel_nothing, NULL, request);
}

void pending_request_free(MPI_Request *request) {
    PMPI_Grequest_complete(*request);
    NEXT(Request_free)(request);
}

/* ---- The worker ---- */

static void lock_own(void *mutex) {
    if (!pthread_mutex_trylock(mutex))
        return;
    contenders++;
    pthread_mutex_lock(mutex);
    contenders--;
}

static void unlock_own(void *mutex) {
    pthread_mutex_unlock(mutex);
}

void progress_prepare(bool threads) {
    lender = dlsym(RTLD_DEFAULT, "weft_ucp_lender");
    if (lender)
        lender->reserve(threads);
}

static bool open_own_worker(bool threads) {
    weft_context *context = NULL;
    progress.worker = threads ? (struct shared_worker){NULL, lock_own, unlock_own, &own_lock}
                              : (struct shared_worker){0};
    if (weft_context_open(NULL, &context) != WEFT_OK ||
        weft_worker_open(context, NULL, &progress.worker.weft) != WEFT_OK)
        tell_user(WEFT_LOG_WARN, "the MPI keeps its own collectives: %s", weft_last_error());
    weft_context_close(context);
    return progress.worker.weft;
}

bool progress_open(void) {
    int level;
    PMPI_Query_thread(&level);
    bool threads = level == MPI_THREAD_MULTIPLE;
    if (lender)
        progress.worker = lender->borrow();
    progress.borrowed = progress.worker.weft && (progress.worker.lock || !threads);
    pending_request_new(&never_done);
    return progress.borrowed || open_own_worker(threads);
}

/* Returns more than 0 if something happened. */
static int advance_weft(void) {
    if (LIKELY(!progress.worker.lock))
        return weft_progress(progress.worker.weft);
    /* The MPI's callbacks run in a borrowed worker's progress, and need the MPI's locks. */
    if (progress.borrowed)
        return 0;
    if (contenders || pthread_mutex_trylock(&own_lock)) {
        sched_yield();
        return 0;
    }
    int work = progress.worker.weft ? weft_progress(progress.worker.weft) : 0;
    pthread_mutex_unlock(&own_lock);
    return work;
}

static void advance_mpi(void) {
    MPI_Request request = never_done;
    int done;
    NEXT(Test)(&request, &done, MPI_STATUS_IGNORE);
}

void progress_both(void) {
    if (!progress.borrowed)
        advance_weft();
    advance_mpi();
}

void progress_turn(unsigned *turns) {
    if (UNLIKELY(progress.worker.lock) || *turns >= TURNS_WITHOUT_MPI) {
        /* The MPI may skip a borrowed worker that it expects nothing from. */
        if (advance_weft() > 0)
            *turns = TURNS_WITHOUT_MPI / 2;
        advance_mpi();
    } else {
        advance_weft();
        ++*turns;
    }
}

/* ---- Weft's turns in the MPI's waits. A borrowed worker gets them through libucp. ---- */

#ifdef OPEN_MPI

static int take_turn(void) {
    return requests_in_use ? advance_weft() : 0;
}

static bool call_registry(const char *name) {
    int (*function)(int (*callback)(void)) = dlsym(RTLD_DEFAULT, name);
    return function && function(take_turn) == 0;
}

static bool hook(void) {
    return call_registry("opal_progress_register");
}

static void unhook(void) {
    call_registry("opal_progress_unregister");
}

#else

enum { ASYNC_NO_PROGRESS = 0, ASYNC_DONE = 1, STREAM_NULL = 0x3c000000 };

static atomic_bool hooked;

static int take_turn(void *thing) {
    (void)thing;
    if (requests_in_use)
        advance_weft();
    return hooked ? ASYNC_NO_PROGRESS : ASYNC_DONE;
}

/* MPICH has this from 4.3 on. */
static bool hook(void) {
    int (*start)(int (*poll)(void *), void *state, int stream) =
        dlsym(RTLD_DEFAULT, "PMPIX_Async_start");
    hooked = true;
    return start && start(take_turn, NULL, STREAM_NULL) == MPI_SUCCESS;
}

static void unhook(void) {
    hooked = false;
    advance_mpi();
}

/* MPICH waits for the end of every such task before it deletes the attributes of MPI_COMM_SELF. */
EXPORTED int weft_mpi_Finalize(void) {
    hooked = false;
    return NEXT(Finalize)();
}

#endif

bool progress_hook_into_mpi(void) {
    return progress.borrowed || hook();
}

void progress_close(void) {
    if (!progress.borrowed) {
        unhook();
        lock();
        weft_worker_close(progress.worker.weft);
        progress.worker.weft = NULL;
        unlock();
    }
    pending_request_free(&never_done);
}

/* Puts and gets on the memory that a local rank gave to MPI_Win_create. MPICH and Open MPI 5 need
 * the target's progress for those. Open MPI 4 copies by CMA, which is slow for long ones. Weft uses
 * a target that polls, and does without one that does not.
 *
 * The MPI keeps the epochs, the locks, the accumulates and every other access. Each of its calls
 * that opens an epoch returns only when the targets may be accessed. Each that completes accesses
 * first waits here for all of the window's. */
#include <time.h>

#include "frontend/gpu.h"
#include "frontend/mpi/datatype.h"
#include "frontend/ucx_settings.h"

enum {
    OPS = 32, /* under way for one window */
    TABLE_BITS = 8,
    WINDOWS_MAX = 2048, /* CMA reaches only so many regions of a context */
};

/* What the members tell each other. */
struct target {
    uint64_t host; /* 0 if it has no region */
    uint64_t key, length, unit;
};

struct window {
    MPI_Win handle;
    struct window *next; /* in the table */
    struct communicator *comm;
    weft_region *region;
    struct target *targets;
    uint64_t host;
    weft_op *ops; /* made at first use */
    unsigned posted;
    uint64_t bytes; /* of those */
    bool mpi_uses_cma;
    unsigned pause, paused; /* see note_wait() */
};

static struct window *table[1 << TABLE_BITS];
static atomic_uint window_count;

/* With the lock held. Where the table has it, or the end of its chain. */
static struct window **place_of(MPI_Win handle) {
    struct window **place = &table[HASH_OF(handle, TABLE_BITS)];
    while (*place && (*place)->handle != handle)
        place = &(*place)->next;
    return place;
}

static ALWAYS_INLINE struct window *window_of(MPI_Win handle) {
    if (LIKELY(!window_count) || !job.active)
        return NULL;
    lock();
    struct window *window = *place_of(handle);
    unlock();
    return window;
}

/* ---- When Weft is the better way ---- */

static uint64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

/* Open MPI's other components may take a lock only with the first access, as may osc/rdma on
 * demand. */
static bool opens_epochs_at_once(MPI_Win handle) {
#ifdef OPEN_MPI
    char name[MPI_MAX_OBJECT_NAME] = "";
    PMPI_Win_get_name(handle, name, &(int){0});
    return !strncmp(name, "rdma window", 11) && !variable("OMPI_MCA_osc_rdma_locking_mode");
#else
    (void)handle;
    return true;
#endif
}

static bool is_open_mpi_4(void) {
    char version[MPI_MAX_LIBRARY_VERSION_STRING] = "";
    PMPI_Get_library_version(version, &(int){0});
    return !strncmp(version, "Open MPI v4.", 12);
}

static bool takes_length(struct window *window, uint64_t length) {
    enum { FASTER_THAN_CMA = 8 << 10 };
    if (!window->mpi_uses_cma || length < FASTER_THAN_CMA)
        return length && !window->mpi_uses_cma;
    bool paused = window->paused;
    window->paused -= paused;
    return !paused;
}

/* Weft waits a while for a target before it copies by CMA, and Open MPI 4 does not. So after such
 * a wait that gets the next accesses, and twice as many after each further one. */
static void note_wait(struct window *window, uint64_t ns) {
    enum { STALL_NS = 60000, BYTES_PER_NS = 4, PAUSE_MIN = 16, PAUSE_MAX = 4096 };
    if (ns < STALL_NS + window->bytes / BYTES_PER_NS) {
        window->pause -= window->pause != 0;
        return;
    }
    window->pause = window->pause < PAUSE_MAX / 2 ? 2 * window->pause + PAUSE_MIN : PAUSE_MAX;
    window->paused = window->pause;
}

static void note_setting(void *allowed, const weft_fact *fact) {
    if (fact->kind == WEFT_FACT_SETTING &&
        ((!strcmp(fact->name, "WEFT_CMA") && fact->active) ||
         (!strcmp(fact->name, "WEFT_SHM_COPY") && !strcmp(fact->value, "pipeline")) ||
         (!strcmp(fact->name, "WEFT_TRANSPORTS") && !strstr(fact->value, "shm"))))
        *(bool *)allowed = false;
}

/* With the lock held. Only libucp's worker is polled in all of the MPI's waits. */
static bool job_may_take_accesses(void) {
    static bool known, allowed;
    if (!known) {
        known = true;
        allowed = progress.borrowed && !gpu_possible();
        if (allowed && weft_context_describe(weft_worker_context(progress.worker.weft),
                                             note_setting, &allowed) != WEFT_OK)
            allowed = false;
    }
    return allowed;
}

/* ---- Life ---- */

static void window_free(struct window *window) {
    weft_region_close(window->region);
    free(window->targets);
    free(window->ops);
    free(window);
}

/* A member that cannot have a region tells the others so, and leaves its own accesses to the MPI.
 */
static struct target expose(struct window *window, void *base, MPI_Aint length, int unit) {
    const weft_region_args *args = WEFT_ARGS(weft_region_args, WEFT_ANY_STORES, base,
                                             (uint64_t)length, .memory = WEFT_MEMORY_HOST);
    bool suits = window_count < WINDOWS_MAX && opens_epochs_at_once(window->handle);
    lock();
    if (suits && job_may_take_accesses())
        window->host = host_hash() | 1;
    if (window->host && base && length > 0 &&
        weft_region_open(weft_worker_context(progress.worker.weft), args, &window->region) !=
            WEFT_OK)
        tell_user(WEFT_LOG_INFO, "the MPI serves a window's accesses: %s", weft_last_error());
    unlock();
    return (struct target){window->region ? window->host : 0, weft_region_key(window->region),
                           (uint64_t)length, (uint64_t)unit};
}

static bool has_local_member(const struct window *window) {
    for (int rank = 0; window->host && rank < window->comm->size; rank++)
        if (window->region || window->targets[rank].host == window->host)
            return true;
    return false;
}

EXPORTED int weft_mpi_Win_create(void *base, MPI_Aint length, int unit, MPI_Info info,
                                 MPI_Comm handle, MPI_Win *win) {
    int code = NEXT(Win_create)(base, length, unit, info, handle, win);
    struct communicator *comm = code == MPI_SUCCESS ? communicator_of(handle) : NULL;
    if (!comm)
        return code;
    struct window *window = calloc(1, sizeof *window);
    if (!window || !(window->targets = calloc((size_t)comm->size, sizeof *window->targets))) {
        free(window);
        return error_raise(handle, MPI_ERR_NO_MEM);
    }
    window->handle = *win;
    window->comm = comm;
    window->mpi_uses_cma = is_open_mpi_4();
    struct target own = expose(window, base, length, unit);
    code =
        PMPI_Allgather(&own, sizeof own, MPI_BYTE, window->targets, sizeof own, MPI_BYTE, handle);
    if (code != MPI_SUCCESS || !has_local_member(window)) {
        window_free(window);
        return code;
    }
    window->targets[comm->rank].host = 0;
    lock();
    comm->references++;
    *place_of(*win) = window;
    window_count++;
    unlock();
    return MPI_SUCCESS;
}

/* ---- Completion ---- */

static COLD int raise_failure(const struct window *window, weft_status status, const char *why) {
    int code = error_code_for(status, why);
    tell_user(WEFT_LOG_WARN, "an access to a window failed: %s", why);
    PMPI_Win_call_errhandler(window->handle, code);
    return code;
}

/* With the lock held, which it lets go of. Other threads may post and complete meanwhile. */
static int complete_and_unlock(struct window *window) {
    uint64_t start = window->mpi_uses_cma ? now_ns() : 0;
    weft_op failed;
    failed.status = WEFT_OK;
    for (unsigned turns = 0; window->posted;) {
        const weft_op *op = &window->ops[window->posted - 1];
        weft_status status = weft_test(op);
        if (status == WEFT_PENDING) {
            unlock();
            progress_turn(&turns);
            lock();
            continue;
        }
        if (status != WEFT_OK)
            failed = *op;
        window->posted--;
    }
    if (start)
        note_wait(window, now_ns() - start);
    window->bytes = 0;
    unlock();
    return failed.status == WEFT_OK ? MPI_SUCCESS
                                    : raise_failure(window, failed.status, weft_op_error(&failed));
}

static NOINLINE int complete_window(struct window *window) {
    lock();
    if (window->posted)
        return complete_and_unlock(window);
    unlock();
    return MPI_SUCCESS;
}

static ALWAYS_INLINE int complete(MPI_Win handle) {
    struct window *window = window_of(handle);
    return window ? complete_window(window) : MPI_SUCCESS;
}

/* The MPI's own call is made after a failure too, since other ranks wait for it. */
static int first_error(int ours, int theirs) {
    return ours != MPI_SUCCESS ? ours : theirs;
}

EXPORTED int weft_mpi_Win_flush(int rank, MPI_Win win) {
    int code = complete(win);
    return first_error(code, NEXT(Win_flush)(rank, win));
}

EXPORTED int weft_mpi_Win_flush_all(MPI_Win win) {
    int code = complete(win);
    return first_error(code, NEXT(Win_flush_all)(win));
}

EXPORTED int weft_mpi_Win_flush_local(int rank, MPI_Win win) {
    int code = complete(win);
    return first_error(code, NEXT(Win_flush_local)(rank, win));
}

EXPORTED int weft_mpi_Win_flush_local_all(MPI_Win win) {
    int code = complete(win);
    return first_error(code, NEXT(Win_flush_local_all)(win));
}

EXPORTED int weft_mpi_Win_unlock(int rank, MPI_Win win) {
    int code = complete(win);
    return first_error(code, NEXT(Win_unlock)(rank, win));
}

EXPORTED int weft_mpi_Win_unlock_all(MPI_Win win) {
    int code = complete(win);
    return first_error(code, NEXT(Win_unlock_all)(win));
}

EXPORTED int weft_mpi_Win_fence(int assertions, MPI_Win win) {
    int code = complete(win);
    return first_error(code, NEXT(Win_fence)(assertions, win));
}

EXPORTED int weft_mpi_Win_complete(MPI_Win win) {
    int code = complete(win);
    return first_error(code, NEXT(Win_complete)(win));
}

/* The window leaves the table first, since another thread's new one may get its handle. Its region
 * closes last: the MPI returns only when no member will access it again. */
EXPORTED int weft_mpi_Win_free(MPI_Win *win) {
    struct window *window = win ? window_of(*win) : NULL;
    if (!window)
        return NEXT(Win_free)(win);
    int ours = complete_window(window);
    lock();
    *place_of(*win) = window->next;
    window->next = NULL;
    unlock();
    int code = NEXT(Win_free)(win);
    lock();
    if (code == MPI_SUCCESS) {
        window_count--;
        communicator_release(window->comm);
        window_free(window);
    } else {
        *place_of(window->handle) = window;
    }
    unlock();
    return first_error(ours, code);
}

/* ---- Accesses ---- */

struct access {
    const void *origin;
    int origin_count;
    MPI_Datatype origin_type;
    int rank;
    MPI_Aint displacement;
    int count;
    MPI_Datatype type;
};

/* False for whatever is not one run of bytes on both sides, in a local rank's window. The MPI then
 * also finds the errors. */
static bool describe(const struct window *window, const struct access *access,
                     weft_rma_args *args) {
    struct datatype ours, theirs;
    if (access->rank < 0 || access->rank >= window->comm->size || access->displacement < 0 ||
        access->count < 0 || window->targets[access->rank].host != window->host ||
        !datatype_read(access->origin_type, &ours) || !datatype_read(access->type, &theirs) ||
        !is_contiguous(&ours, access->origin_count) || !is_contiguous(&theirs, access->count) ||
        ours.size * access->origin_count != theirs.size * access->count)
        return false;
    const struct target *target = &window->targets[access->rank];
    *args = (weft_rma_args){
        .size = sizeof *args,
        .flags = WEFT_DELIVERED,
        .buffer = {displaced(access->origin, ours.start), (uint64_t)(theirs.size * access->count),
                   .memory = WEFT_MEMORY_HOST},
        .key = target->key,
        .offset = (uint64_t)access->displacement * target->unit + (uint64_t)theirs.start};
    return args->buffer.base && args->offset <= target->length &&
           args->buffer.length <= target->length - args->offset;
}

/* Returns whether Weft has taken it, and then sets `code`. */
static bool post(struct window *window, const struct access *access,
                 weft_status (*verb)(weft_peer *, const weft_rma_args *, weft_op *), int *code) {
    weft_rma_args args;
    if (!describe(window, access, &args))
        return false;
    *code = MPI_SUCCESS;
    for (lock(); window->posted == OPS; lock())
        if ((*code = complete_and_unlock(window)) != MPI_SUCCESS)
            return true;
    weft_peer *peer = NULL;
    if (takes_length(window, args.buffer.length) &&
        (window->ops || (window->ops = calloc(OPS, sizeof *window->ops))))
        peer = weft_team_peer(window->comm->sequence.team, access->rank);
    /* A failure stays in the op, for the call that completes it. */
    if (peer && verb(peer, &args, &window->ops[window->posted]) != WEFT_OK) {
        window->posted++;
        window->bytes += args.buffer.length;
    }
    unlock();
    return peer;
}

EXPORTED int weft_mpi_Put(const void *origin, int origin_count, MPI_Datatype origin_type, int rank,
                          MPI_Aint displacement, int count, MPI_Datatype type, MPI_Win win) {
    struct window *window = window_of(win);
    int code;
    if (window &&
        post(window,
             &(struct access){origin, origin_count, origin_type, rank, displacement, count, type},
             weft_put_with, &code))
        return code;
    return NEXT(Put)(origin, origin_count, origin_type, rank, displacement, count, type, win);
}

EXPORTED int weft_mpi_Get(void *origin, int origin_count, MPI_Datatype origin_type, int rank,
                          MPI_Aint displacement, int count, MPI_Datatype type, MPI_Win win) {
    struct window *window = window_of(win);
    int code;
    if (window &&
        post(window,
             &(struct access){origin, origin_count, origin_type, rank, displacement, count, type},
             weft_get_with, &code))
        return code;
    return NEXT(Get)(origin, origin_count, origin_type, rank, displacement, count, type, win);
}

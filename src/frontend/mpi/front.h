/* The front end for MPI's collectives: what its files share. It is built once for Open MPI and once
 * for MPICH's ABI, and uses only what every version of each has.
 *
 * Whether a call goes to Weft or to the MPI depends only on what MPI makes equal at all members:
 * the communicator, the function, the operation and the type that it reduces. Never on a layout.
 *
 * With MPI_THREAD_MULTIPLE, one lock guards the worker and all that is shared here. The MPI takes
 * it inside its own locks, so no MPI function that communicates is called with it held. */
#pragma once

#define OMPI_SKIP_MPICXX 1
#include <mpi.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <weft/weft.h>

#include "frontend/mpi/functions.h"
#include "frontend/shared_worker.h"

#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define ALWAYS_INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define COLD __attribute__((cold))
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

#pragma GCC visibility push(hidden)

/* The MPI's own form of a function that we take. */
extern void *next_functions[FUNCTION_COUNT];
#define NEXT(name) ((__typeof__(&weft_mpi_##name))next_functions[FUNCTION_##name])

/* A handle is a pointer in Open MPI and an int in MPICH. */
#define HASH_OF(handle, bits) ((uint64_t)(uintptr_t)(handle)*0x9e3779b97f4a7c15 >> (64 - (bits)))

/* ---- init.c ---- */

struct job {
    bool active;       /* every rank of MPI_COMM_WORLD has the front end, and uses it */
    bool nonblocking;  /* and at each, Weft makes progress while the program waits in the MPI */
    bool reducers;     /* no rank has threads, so Weft's progress may call MPI_Reduce_local */
    bool may_have_gpu; /* at this rank, so that a buffer may be in its memory */
    MPI_Comm self;     /* a private MPI_COMM_SELF, whose errors return */
};

extern struct job job;

/* Of this host's name. */
uint64_t host_hash(void);

/* ---- roll_call.c ---- */

/* Before the MPI's own MPI_Init. */
void roll_call_announce(void);
/* After it. Whether the others can know that this rank is there, so that it must take part. */
bool roll_call_includes_us(void);
/* The bits that every rank has set, or 0 if some rank lacks the front end. */
uint64_t roll_call(uint64_t votes);

/* ---- progress.c ---- */

struct progress {
    struct shared_worker worker; /* it has a lock if, and only if, there are threads */
    bool borrowed;
};

extern struct progress progress;

/* Before the MPI's own MPI_Init. */
void progress_prepare(bool threads);
/* Borrows or opens the worker. */
bool progress_open(void);
/* Has the MPI's waits drive the worker. False if this MPI cannot. */
bool progress_hook_into_mpi(void);
void progress_close(void);
/* One turn of a wait, which starts with `*turns` at 0. */
void progress_turn(unsigned *turns);
/* A turn of both Weft and the MPI. */
void progress_both(void);
/* A request that stays pending until pending_request_free(). */
int pending_request_new(MPI_Request *request);
void pending_request_free(MPI_Request *request);

static inline void lock(void) {
    if (UNLIKELY(progress.worker.lock))
        progress.worker.lock(progress.worker.owner);
}

static inline void unlock(void) {
    if (UNLIKELY(progress.worker.lock))
        progress.worker.unlock(progress.worker.owner);
}

/* ---- error.c ---- */

/* One line on standard error: for a warning unless the log is off, else if it is on `info`. */
COLD __attribute__((format(printf, 2, 3))) void tell_user(weft_log_level level, const char *format,
                                                          ...);
/* Logs the sentence, and returns an MPI error code. */
COLD int error_code_for(weft_status status, const char *sentence);
/* Calls the communicator's handler, and returns `code`. */
COLD int error_raise(MPI_Comm comm, int code);

/* ---- communicator.c ---- */

/* A sequence of collectives: that of a communicator, or of one persistent request. */
struct sequence {
    weft_team *team;
    uint64_t exchanges; /* counts the calls that went as tagged messages */
};

/* That of those messages. */
enum { MESSAGE_SPACE = 0x4d5049 };

/* See names.c. */
struct names {
    int64_t number;    /* the MPI's own, as its tags have it, or -1 */
    uint64_t identity; /* of the team */
    char name[64];
    /* The members' ranks in MPI_COMM_WORLD, if `size` is not 0: a list, or else a progression. */
    int size, first, stride;
    int *list;
    LIST_ENTRY(names) link;
};

struct neighbors {
    bool cartesian;
    int source_count, destination_count;
    int *destinations; /* after the sources */
    int sources[];
};

/* An intracommunicator of several ranks that has a team. It hangs on the MPI's as an attribute. Its
 * memory is reused but never freed, so that any thread may look at an entry of the cache. */
struct communicator {
    _Atomic(MPI_Comm) handle; /* MPI_COMM_NULL before its first use, and once it is freed */
    struct sequence sequence;
    int rank, size;
    unsigned references;         /* the attribute's, and one for each request */
    struct neighbors *neighbors; /* read at first use */
    struct names names;
    struct communicator *next_made, *next_unused;
};

enum { COMMUNICATOR_CACHE_BITS = 8 };
extern struct communicator *_Atomic communicator_cache[1 << COMMUNICATOR_CACHE_BITS];

/* Takes the team of MPI_COMM_WORLD. */
int communicators_open(weft_team *world);
void communicators_close(void);
struct communicator *communicator_look_up(MPI_Comm handle);
/* With the lock held. */
void communicator_release(struct communicator *comm);
/* NULL if it has no topology, or without memory. */
const struct neighbors *communicator_neighbors(struct communicator *comm, MPI_Comm handle);

/* NULL if its collectives are the MPI's. */
static ALWAYS_INLINE struct communicator *communicator_of(MPI_Comm handle) {
    struct communicator *comm = communicator_cache[HASH_OF(handle, COMMUNICATOR_CACHE_BITS)];
    if (LIKELY(comm && comm->handle == handle && handle != MPI_COMM_NULL))
        return comm;
    return communicator_look_up(handle);
}

/* ---- names.c ---- */

void names_open(void);
/* `parent` is NULL for MPI_COMM_WORLD. `ranks` are the members' in it, or NULL for a duplicate. */
void names_begin(struct communicator *comm, const struct communicator *parent, const int *ranks);
void names_end(struct communicator *comm);
/* After a constructor that gave `code`, which it returns. Without the lock. */
int names_learn(int code, const MPI_Comm *handle);

#pragma GCC visibility pop

/* GPU tasks on NCCL, if WEFT_NCCL asks for it. They go straight onto the caller's stream, with no
 * stream wait and no synchronization of the hosts. So whether a call suits NCCL must follow only
 * from what all members pass alike. */
#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/log.h"
#include "coll/gpu/nccl_library.h"
#include "coll/gpu/state.h"
#include "core/worker.h"

static struct nccl nccl;
static bool bound;
/* Aborts hold this for reading. An abort keeps other threads out of the driver, so a worker first
 * tries this lock for writing, and stays away if that fails. */
static pthread_rwlock_t abort_lock = PTHREAD_RWLOCK_INITIALIZER;

static void bind_library(void) {
    const struct {
        const char *name;
        void *place;
    } functions[] = {
#define BIND(name, ...) {"nccl" #name, &nccl.name},
        NCCL_FUNCTIONS(BIND)};
    void *library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
    bound = library;
    for (size_t at = 0; at < COUNT_OF(functions) && bound; at++) {
        void *function = dlsym(library, functions[at].name);
        memcpy(functions[at].place, (const void *)&function, sizeof function);
        bound = function;
    }
}

static weft_status status_of(int result) {
    if (result == NCCL_SUCCESS)
        return WEFT_OK;
    return error_set(WEFT_ERR_SYSTEM, "NCCL says \"%s\"; NCCL_DEBUG=WARN tells more",
                     nccl.GetErrorString(result));
}

bool nccl_suits(const struct gpu_task *task) {
    const struct call *call = task->call;
    const struct coll_call *coll = &call->spec.call;
    if (!context_settings(call->team->worker->context)->nccl || !task->has_device_data ||
        !task->all_on_device || !call->whole || call->forced || call->team->size == 1 ||
        call->shape.reducer.reduce)
        return false;
    if (!coll->reducer)
        return coll->kind != COLL_GATHERV && coll->kind != COLL_SCATTERV && !call->lists &&
               !(coll->kind == COLL_ALLTOALL && coll->in_place);
    weft_type type = call->shape.type;
    weft_reduction reduction = call->shape.reduction;
    /* NCCL averages integers in their own width, which overflows. */
    return !call->lists && coll->kind != COLL_SCAN && nccl_type(type) >= 0 &&
           (reduction < WEFT_AVERAGE || (reduction == WEFT_AVERAGE && type >= WEFT_F16));
}

/* ---- The communicator ---- */

struct ballot {
    uint8_t never, later;
    struct nccl_id id; /* rank 0's; zeros from the others */
};

static bool vote(weft_team *team, struct ballot *ballot, uint64_t timeout_ns) {
    weft_op op = {.timeout_ns = timeout_ns};
    weft_status status = weft_collective_with(
        team,
        WEFT_ARGS(weft_collective_args, .flags = WEFT_IN_PLACE, .kind = WEFT_ALLREDUCE,
                  .out = ballot, .count = sizeof *ballot, .type = WEFT_U8, .reduction = WEFT_BIT_OR,
                  .memory = WEFT_MEMORY_HOST),
        &op);
    ballot->never |= (status == WEFT_PENDING ? weft_wait(&op) : status) != WEFT_OK;
    return !ballot->never && !ballot->later;
}

static weft_status check_ready(struct device *device) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, bind_library);
    if (!bound)
        return error_set(WEFT_ERR_UNSUPPORTED, "libnccl.so.2 is not on the library path");
    struct device *current;
    if (device_of_stream(WEFT_MEMORY_CUDA, NULL, &current) != WEFT_OK || current != device)
        return error_set(WEFT_ERR_UNSUPPORTED,
                         "the buffers are not on the thread's current device");
    return WEFT_OK;
}

void nccl_open(struct gpu_queue *queue, struct device *device, uint64_t timeout_ns) {
    weft_team *team = queue->team;
    /* NCCL's start waits for the whole device. */
    struct ballot ballot = {.later = !device_sync_begin(false)};
    if (!ballot.later)
        device_sync_end();
    weft_status status = check_ready(device);
    if (status == WEFT_OK && team->rank == 0)
        status = status_of(nccl.GetUniqueId(&ballot.id));
    ballot.never = status != WEFT_OK;
    if (ballot.never)
        log_line(LOG_WARN, "WEFT_NCCL has no effect on %s: %s", team->name, weft_last_error());
    if (vote(team, &ballot, timeout_ns)) {
        status =
            status_of(nccl.CommInitRank(&queue->communicator, team->size, ballot.id, team->rank));
        ballot.never = status != WEFT_OK;
        if (ballot.never) {
            queue->communicator = NULL;
            log_line(LOG_WARN, "WEFT_NCCL has no effect on %s: %s", team->name, weft_last_error());
        }
        queue->nccl = vote(team, &ballot, timeout_ns) ? NCCL_READY : NCCL_OFF;
        queue->nccl_device = device;
    }
    if (ballot.never)
        nccl_close(queue);
}

/* An abort is SYNCHRONIZING, and may wait for a kernel that only the abort of another team ends. So
 * each has a thread of its own. */
static void *abort_soon(void *communicator) {
    while (!device_sync_begin(true))
        usleep(1000);
    pthread_rwlock_rdlock(&abort_lock);
    (void)nccl.CommAbort(communicator);
    pthread_rwlock_unlock(&abort_lock);
    device_sync_end();
    return NULL;
}

void nccl_close(struct gpu_queue *queue) {
    pthread_t thread;
    if (queue->communicator &&
        !thread_start(&thread, "weft-abort", abort_soon, queue->communicator))
        pthread_detach(thread);
    else if (queue->communicator)
        (void)nccl.CommAbort(queue->communicator);
    queue->communicator = NULL;
    queue->nccl = NCCL_OFF;
}

/* ---- Calls ---- */

static int exchange(const struct gpu_task *task, void *communicator, void *stream) {
    const weft_team *team = task->call->team;
    int result = nccl.GroupStart();
    for (int rank = 0; rank < team->size && result == NCCL_SUCCESS; rank++) {
        struct byte_range send = task->sends[rank];
        struct byte_range receive = task->receives[rank];
        if (rank == team->rank && task->call->spec.call.in_place)
            continue;
        if (send.bytes)
            result = nccl.Send(gpu_task_source(task, rank), send.bytes, nccl_type(WEFT_U8), rank,
                               communicator, stream);
        if (receive.bytes && result == NCCL_SUCCESS)
            result = nccl.Recv(gpu_task_target(task, rank), receive.bytes, nccl_type(WEFT_U8), rank,
                               communicator, stream);
    }
    int ended = nccl.GroupEnd();
    return result == NCCL_SUCCESS ? ended : result;
}

static int enqueue(const struct gpu_task *task, void *communicator, void *stream) {
    const struct call *call = task->call;
    const struct coll_call *coll = &call->spec.call;
    const char *in = gpu_task_source(task, coll->root);
    char *out = gpu_task_target(task, call->team->rank);
    int type = nccl_type(coll->reducer ? call->shape.type : WEFT_U8);
    int reduction = nccl_reduction(call->shape.reduction);
    uint64_t count = coll->reducer ? coll->count : coll->count * coll->size;
    switch (coll->kind) {
    case COLL_BROADCAST:
        return nccl.Broadcast(call->out, call->out, count, type, coll->root, communicator, stream);
    case COLL_REDUCE:
        return nccl.Reduce(in, call->out, count, type, reduction, coll->root, communicator, stream);
    case COLL_ALLREDUCE:
        return nccl.AllReduce(in, out, count, type, reduction, communicator, stream);
    case COLL_ALLGATHER:
        return nccl.AllGather(in, call->out, count, type, communicator, stream);
    case COLL_REDUCE_SCATTER:
        return nccl.ReduceScatter(in, out, count, type, reduction, communicator, stream);
    default:
        return exchange(task, communicator, stream);
    }
}

/* Without a stream it takes the default one. On Weft's own, a kernel that waits for other members
 * would hold up the messages that they wait for. */
weft_status nccl_start(struct gpu_task *task) {
    struct call *call = task->call;
    weft_team *team = call->team;
    notes_use(&team->notes, "nccl", "as WEFT_NCCL asks");
    notes_count(&team->notes, "nccl", call->spec.call.count * call->element);
    weft_status status = status_of(enqueue(task, team->gpu_queue->communicator, call->stream));
    /* After a failure too, since a part may have been queued. */
    weft_status recorded = task->device->ops->record(task->device, call->stream, &task->event);
    return status == WEFT_OK ? recorded : status;
}

weft_status nccl_test_device(struct gpu_task *task) {
    if (!task->event || pthread_rwlock_trywrlock(&abort_lock))
        return task->event ? WEFT_PENDING : WEFT_OK;
    weft_status status = task->device->ops->test(task->device, task->event);
    if (status != WEFT_PENDING) {
        task->device->ops->forget(task->device, task->event);
        task->event = NULL;
    }
    pthread_rwlock_unlock(&abort_lock);
    return status;
}

/* An abort lets every kernel end, so after one the event proves nothing. */
weft_status nccl_test(struct gpu_task *task) {
    void *communicator = task->call->team->gpu_queue->communicator;
    if (!communicator)
        return error_set(WEFT_ERR_CANCELLED, "NCCL was stopped, since a later call has failed");
    weft_status status = nccl_test_device(task);
    int later = NCCL_SUCCESS;
    int result = nccl.CommGetAsyncError(communicator, &later);
    return result == NCCL_SUCCESS && later == NCCL_SUCCESS ? status
                                                           : status_of(result ? result : later);
}

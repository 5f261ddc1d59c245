/* The driver of GPU tasks. A task takes its call's number when it is posted, and then waits for its
 * stream. The calls of a team's sequence must reach their own drivers in the order posted. So while
 * a task has not, later calls become tasks too, and queue behind it. */
#include <sched.h>
#include <stdlib.h>

#include "coll/gpu/state.h"
#include "core/worker.h"

/* Flips a bit of the signature, so that a member that does not use NCCL sees a mismatch. */
#define SIGNED_FOR_NCCL ((uint64_t)1 << 63)

/* Lets the next call of the sequence go on. */
static void leave_pending(struct gpu_task *task) {
    weft_team *team = task->call->team;
    list_remove(&task->node);
    team->gpu_pending = !list_empty(&team->gpu_queue->pending);
}

static void enter_state(struct gpu_task *task, enum gpu_task_state state) {
    task->state = state;
    task->member = 0;
    task->copied = 0;
}

static void set_waiting(struct gpu_task *task, bool waits) {
    if (task->waits != waits)
        device_count_waiters(waits ? 1 : -1);
    task->waits = waits;
}

/* ---- Ending ---- */

bool gpu_task_end(struct call *call) {
    struct gpu_task *task = call->gpu_task;
    struct gpu_queue *queue = call->team->gpu_queue;
    if (call->state == CALL_RUNNING && task->state == TASK_ON_HOST && task->has_device_data) {
        enter_state(task, TASK_STORING);
        stream_watch_start(queue->order, &task->watch);
        return false;
    }
    leave_pending(task);
    stream_watch_stop(queue->order, &task->watch);
    gpu_task_release_host_copy(task);
    set_waiting(task, false);
    stream_wait_release(&task->watch.wait);
    if (task->event)
        device_discard(task->device, task->event, task->device->ops->forget);
    call->driver = task->driver;
    call->signature.fields = task->signature;
    call->gpu_task = NULL;
    free(task);
    return true;
}

/* The worker may never poll again, so this waits for aborted NCCL calls to leave the device. It
 * does not while any stream wait is inserted, which this thread may have to release. */
void gpu_queue_close(struct gpu_queue *queue) {
    weft_worker *worker = queue->team->worker;
    uint64_t deadline = clock_after(clock_now(), context_settings(worker->context)->linger_ns);
    LIST_EACH (node, &queue->team->calls) {
        struct gpu_task *task = CONTAINER_OF(node, struct call, node)->gpu_task;
        if (!task || task->state != TASK_LEAVING_NCCL)
            continue;
        while (nccl_test_device(task) == WEFT_PENDING && !stream_waits_exist() &&
               clock_now() < deadline)
            sched_yield();
        call_end(task->call);
    }
}

static void stop(struct call *call) {
    struct gpu_task *task = call->gpu_task;
    if (task->state == TASK_ON_IPC)
        ipc_stop(task);
    if (task->state == TASK_ON_HOST) {
        task->driver->stop(call);
    } else if (task->state == TASK_ON_NCCL) {
        task->state = TASK_LEAVING_NCCL;
        nccl_close(call->team->gpu_queue);
    } else {
        call_end(call);
    }
}

static int awaited(struct call *call, int *ranks, int capacity) {
    struct gpu_task *task = call->gpu_task;
    if (task->state == TASK_ON_HOST)
        return task->driver->awaited(call, ranks, capacity);
    return task->state == TASK_ON_IPC ? ipc_awaited(task, ranks, capacity) : 0;
}

/* ---- Running ---- */

static enum gpu_task_outcome outcome_of(struct gpu_task *task, weft_status status,
                                        enum gpu_task_outcome pending) {
    if (status < WEFT_OK)
        return gpu_task_fail(task, status);
    return status == WEFT_OK ? TASK_DONE : pending;
}

static enum gpu_task_outcome step(struct gpu_task *task) {
    switch (task->state) {
    case TASK_WAITING:
        if (!stream_wait_reached(&task->watch.wait))
            return TASK_STUCK;
        return ipc_suits(task) ? ipc_begin(task) : TASK_DECLINED;
    case TASK_ON_IPC:
        return ipc_advance(task);
    case TASK_ON_NCCL:
        return outcome_of(task, nccl_test(task), TASK_STUCK);
    case TASK_LEAVING_NCCL:
        return nccl_test_device(task) == WEFT_PENDING ? TASK_STUCK : TASK_DONE;
    default:
        return outcome_of(task, gpu_task_copy(task), TASK_MOVED);
    }
}

/* False if nothing happened. Otherwise any of the team's GPU tasks may be gone. */
static bool advance(struct stream_watch *watch) {
    struct gpu_task *task = CONTAINER_OF(watch, struct gpu_task, watch);
    struct call *call = task->call;
    struct gpu_queue *queue = call->team->gpu_queue;
    if (!list_empty(&task->node) && queue->pending.next != &task->node)
        return false;
    enum gpu_task_outcome outcome = step(task);
    if (outcome == TASK_STUCK || outcome == TASK_FAILED)
        return outcome == TASK_FAILED;
    call->moved = true;
    if (outcome == TASK_DECLINED && task->has_device_data) {
        weft_status status = gpu_task_map_host_copy(task);
        enter_state(task, TASK_LOADING);
        if (status != WEFT_OK)
            gpu_task_fail(task, status);
    } else if (outcome == TASK_DECLINED || (outcome == TASK_DONE && task->state == TASK_LOADING)) {
        enter_state(task, TASK_ON_HOST);
        leave_pending(task);
        stream_watch_stop(queue->order, watch);
        task->driver->start(call);
    } else if (outcome == TASK_DONE) {
        call_end(call);
    }
    return true;
}

static void device_failed(struct stream_watch *watch, weft_status status) {
    gpu_task_fail(CONTAINER_OF(watch, struct gpu_task, watch), status);
}

/* ---- Starting ---- */

static void start(struct call *call) {
    struct gpu_task *task = call->gpu_task;
    struct gpu_queue *queue = call->team->gpu_queue;
    stream_watch_start(queue->order, &task->watch);
    if (call->whole && task->state == TASK_WAITING) {
        list_append(&queue->pending, &task->node);
        call->team->gpu_pending = true;
    }
    set_waiting(task, task->state == TASK_ON_NCCL);
    weft_status status = task->state == TASK_ON_NCCL ? nccl_start(task) : WEFT_OK;
    if (status != WEFT_OK)
        gpu_task_fail(task, status);
}

static const struct driver gpu_task_driver = {.start = start, .stop = stop, .awaited = awaited};

static struct gpu_queue *gpu_queue_new(weft_team *team) {
    struct stream_order *order = stream_order_of(team->worker);
    struct gpu_queue *queue = order ? malloc(sizeof *queue) : NULL;
    if (queue) {
        *queue = (struct gpu_queue){.team = team, .order = order};
        list_init(&queue->pending);
    }
    return queue;
}

static struct gpu_task *gpu_task_new(struct call *call) {
    weft_team *team = call->team;
    if (!team->gpu_queue)
        team->gpu_queue = gpu_queue_new(team);
    size_t size = (size_t)call->spec.ranks.size;
    struct gpu_task *task =
        team->gpu_queue ? calloc(1, sizeof *task + 2 * size * sizeof(struct byte_range)) : NULL;
    if (!task)
        return NULL;
    task->watch = (struct stream_watch){.poll = advance, .fail = device_failed};
    list_init(&task->watch.node);
    list_init(&task->node);
    task->call = call;
    task->buffers[PLAN_IN] = call->in;
    task->buffers[PLAN_OUT] = call->out;
    task->receives = task->sends + size;
    return task;
}

static void wrap_driver(struct gpu_task *task) {
    struct call *call = task->call;
    task->driver = call->driver;
    task->signature = call->signature.fields;
    call->signature.fields ^= task->state == TASK_ON_NCCL ? SIGNED_FOR_NCCL : 0;
    call->driver = &gpu_task_driver;
    call->gpu_task = task;
}

void gpu_task_start_in_order(struct call *call) {
    if (!call->gpu_task && call->whole) {
        struct gpu_task *task = gpu_task_new(call);
        if (!task) {
            call->state = CALL_STOPPING;
            call_fail(call, WEFT_ERR_NO_MEMORY, "%s ran out of memory",
                      team_name(call->team, call->team->rank).text);
            call_end(call);
            return;
        }
        wrap_driver(task);
    }
    call->driver->start(call);
}

/* Does all that may wait for the device. Another thread may first have to release a stream wait, so
 * the worker is not held meanwhile, and our own stream wait is inserted last. */
static weft_status prepare(struct gpu_task *task, uint64_t timeout_ns) {
    struct call *call = task->call;
    struct gpu_queue *queue = call->team->gpu_queue;
    weft_worker *worker = call->team->worker;
    bool for_nccl = nccl_suits(task);
    if (for_nccl && queue->nccl == NCCL_UNTRIED) {
        worker_leave(worker);
        nccl_open(queue, task->device, timeout_ns);
        worker_enter(worker);
    }
    if (for_nccl && queue->nccl == NCCL_READY && queue->nccl_device == task->device) {
        task->state = TASK_ON_NCCL;
        return WEFT_OK;
    }
    bool wants_ipc = !queue->ipc && ipc_suits(task);
    worker_leave(worker);
    struct ipc_state *ipc = wants_ipc ? ipc_acquire(task->device) : NULL;
    weft_status status =
        call->stream ? stream_wait_insert(&task->watch.wait, task->stream_device, call->stream)
                     : WEFT_OK;
    worker_enter(worker);
    if (queue->ipc)
        ipc_release(ipc);
    else
        queue->ipc = ipc;
    return status;
}

weft_status gpu_task_post(struct call *call, weft_op *op) {
    weft_team *team = call->team;
    struct gpu_task *task = gpu_task_new(call);
    weft_status status = task ? gpu_task_locate(task) : error_no_memory("a collective");
    if (status == WEFT_OK && !task->device) {
        free(task);
        return call_start(call, op, 0);
    }
    if (status == WEFT_OK)
        status = prepare(task, op->timeout_ns);
    if (status == WEFT_OK)
        status = team_check_open(team);
    if (task)
        wrap_driver(task);
    if (status == WEFT_OK)
        return call_start(call, op, 0);
    return call_refuse(
        call, op,
        error_set(status, "%s: %s", coll_kind_name(call->spec.call.kind), weft_last_error()));
}

void gpu_queue_free(struct gpu_queue *queue) {
    if (!queue)
        return;
    /* A sound communicator stays: destroying it would wait for the other members, and aborting it
     * could fail a call that they have yet to finish. */
    if (queue->team->failed_from != TEAM_HEALTHY)
        nccl_close(queue);
    ipc_release(queue->ipc);
    host_copy_free(queue->spare);
    free(queue);
}

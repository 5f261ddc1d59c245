/* The driver of GPU tasks. A GPU task takes its call's number when it is posted, and then waits for
 * its stream. Calls of the sequence reach their own drivers in the order posted, so while a GPU
 * task has not, later calls become GPU tasks too and wait behind it. */
#include <sched.h>
#include <stdlib.h>

#include "coll/gpu/state.h"
#include "core/worker.h"

/* In the signature's field for the algorithm, so that a member that does not use NCCL is told. */
#define SIGNED_FOR_NCCL ((uint64_t)1 << 63)

enum gpu_task_outcome gpu_task_fail(struct gpu_task *gpu_task, weft_status status) {
    weft_team *team = gpu_task->call->team;
    call_fail(gpu_task->call, status, "at %s: %s", team_name(team, team->rank).text,
              weft_last_error());
    return TASK_FAILED;
}

/* Lets the next call of the sequence go on. */
static void leave_pending(struct gpu_task *gpu_task) {
    weft_team *team = gpu_task->call->team;
    list_remove(&gpu_task->node);
    team->riding = !list_empty(&team->line->pending);
}

static void enter_phase(struct gpu_task *gpu_task, enum gpu_task_phase phase) {
    gpu_task->phase = phase;
    gpu_task->member = 0;
    gpu_task->copied = 0;
}

static void set_waiting(struct gpu_task *gpu_task, bool waits) {
    if (gpu_task->waits != waits)
        device_count_waiters(waits ? 1 : -1);
    gpu_task->waits = waits;
}

/* ---- Ending ---- */

bool gpu_task_end(struct call *call) {
    struct gpu_task *gpu_task = call->gpu_task;
    struct line *line = call->team->line;
    if (call->stage == CALL_RUNNING && gpu_task->phase == TASK_DRIVEN && gpu_task->staged) {
        enter_phase(gpu_task, TASK_STORING);
        stream_watch_start(line->order, &gpu_task->watch);
        return false;
    }
    leave_pending(gpu_task);
    stream_watch_stop(line->order, &gpu_task->watch);
    gpu_task_leave_room(gpu_task);
    set_waiting(gpu_task, false);
    stream_wait_release(&gpu_task->watch.wait);
    if (gpu_task->event)
        device_discard(gpu_task->device, gpu_task->event, gpu_task->device->ops->forget);
    call->driver = gpu_task->driver;
    call->signature.fields = gpu_task->signature;
    call->gpu_task = NULL;
    free(gpu_task);
    return true;
}

/* Its worker may poll no more, so this waits, unless that would keep a gate closed. */
void line_shut(struct line *line) {
    weft_worker *worker = line->team->worker;
    uint64_t deadline = clock_after(clock_now(), context_settings(worker->context)->linger_ns);
    LIST_EACH (node, &line->team->calls) {
        struct gpu_task *gpu_task = CONTAINER_OF(node, struct call, node)->gpu_task;
        if (!gpu_task || gpu_task->phase != TASK_LEAVING_NCCL)
            continue;
        while (nccl_test_device(gpu_task) == WEFT_PENDING && !stream_waits_exist() &&
               clock_now() < deadline)
            sched_yield();
        call_end(gpu_task->call);
    }
}

static void stop(struct call *call) {
    struct gpu_task *gpu_task = call->gpu_task;
    if (gpu_task->phase == TASK_SHARING)
        share_stop(gpu_task);
    if (gpu_task->phase == TASK_DRIVEN) {
        gpu_task->driver->stop(call);
    } else if (gpu_task->phase == TASK_ON_NCCL) {
        gpu_task->phase = TASK_LEAVING_NCCL;
        nccl_close(call->team->line);
    } else {
        call_end(call);
    }
}

static int awaited(struct call *call, int *ranks, int room) {
    struct gpu_task *gpu_task = call->gpu_task;
    if (gpu_task->phase == TASK_DRIVEN)
        return gpu_task->driver->awaited(call, ranks, room);
    return gpu_task->phase == TASK_SHARING ? share_awaited(gpu_task, ranks, room) : 0;
}

/* ---- Running ---- */

static enum gpu_task_outcome outcome_of(struct gpu_task *gpu_task, weft_status status,
                                        enum gpu_task_outcome pending) {
    if (status < WEFT_OK)
        return gpu_task_fail(gpu_task, status);
    return status == WEFT_OK ? TASK_DONE : pending;
}

static enum gpu_task_outcome step(struct gpu_task *gpu_task) {
    switch (gpu_task->phase) {
    case TASK_WAITING:
        if (!stream_wait_reached(&gpu_task->watch.wait))
            return TASK_STUCK;
        return share_suits(gpu_task) ? share_begin(gpu_task) : TASK_DECLINED;
    case TASK_SHARING:
        return share_advance(gpu_task);
    case TASK_ON_NCCL:
        return outcome_of(gpu_task, nccl_test(gpu_task), TASK_STUCK);
    case TASK_LEAVING_NCCL:
        return nccl_test_device(gpu_task) == WEFT_PENDING ? TASK_STUCK : TASK_DONE;
    default:
        return outcome_of(gpu_task, gpu_task_copy(gpu_task), TASK_MOVED);
    }
}

/* False if nothing happened. Otherwise any of the team's GPU tasks may be gone. */
static bool advance(struct stream_watch *watch) {
    struct gpu_task *gpu_task = CONTAINER_OF(watch, struct gpu_task, watch);
    struct call *call = gpu_task->call;
    struct line *line = call->team->line;
    if (!list_empty(&gpu_task->node) && line->pending.next != &gpu_task->node)
        return false;
    enum gpu_task_outcome outcome = step(gpu_task);
    if (outcome == TASK_STUCK || outcome == TASK_FAILED)
        return outcome == TASK_FAILED;
    call->moved = true;
    if (outcome == TASK_DECLINED && gpu_task->staged) {
        weft_status status = gpu_task_take_room(gpu_task);
        enter_phase(gpu_task, TASK_LOADING);
        if (status != WEFT_OK)
            gpu_task_fail(gpu_task, status);
    } else if (outcome == TASK_DECLINED ||
               (outcome == TASK_DONE && gpu_task->phase == TASK_LOADING)) {
        enter_phase(gpu_task, TASK_DRIVEN);
        leave_pending(gpu_task);
        stream_watch_stop(line->order, watch);
        gpu_task->driver->start(call);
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
    struct gpu_task *gpu_task = call->gpu_task;
    struct line *line = call->team->line;
    stream_watch_start(line->order, &gpu_task->watch);
    if (call->whole && gpu_task->phase == TASK_WAITING) {
        list_append(&line->pending, &gpu_task->node);
        call->team->riding = true;
    }
    set_waiting(gpu_task, gpu_task->phase == TASK_ON_NCCL);
    weft_status status = gpu_task->phase == TASK_ON_NCCL ? nccl_start(gpu_task) : WEFT_OK;
    if (status != WEFT_OK)
        gpu_task_fail(gpu_task, status);
}

static const struct driver gpu_task_driver = {.start = start, .stop = stop, .awaited = awaited};

static struct line *line_new(weft_team *team) {
    struct stream_order *order = stream_order_of(team->worker);
    struct line *line = order ? malloc(sizeof *line) : NULL;
    if (line) {
        *line = (struct line){.team = team, .order = order};
        list_init(&line->pending);
    }
    return line;
}

static struct gpu_task *gpu_task_new(struct call *call) {
    weft_team *team = call->team;
    if (!team->line)
        team->line = line_new(team);
    size_t size = (size_t)call->spec.ranks.size;
    struct gpu_task *gpu_task =
        team->line ? calloc(1, sizeof *gpu_task + 2 * size * sizeof(struct byte_range)) : NULL;
    if (!gpu_task)
        return NULL;
    gpu_task->watch = (struct stream_watch){.poll = advance, .fail = device_failed};
    list_init(&gpu_task->watch.node);
    list_init(&gpu_task->node);
    gpu_task->call = call;
    gpu_task->buffers[PLAN_IN] = call->in;
    gpu_task->buffers[PLAN_OUT] = call->out;
    gpu_task->takes = gpu_task->sends + size;
    return gpu_task;
}

static void wrap_driver(struct gpu_task *gpu_task) {
    struct call *call = gpu_task->call;
    gpu_task->driver = call->driver;
    gpu_task->signature = call->signature.fields;
    call->signature.fields ^= gpu_task->phase == TASK_ON_NCCL ? SIGNED_FOR_NCCL : 0;
    call->driver = &gpu_task_driver;
    call->gpu_task = gpu_task;
}

void gpu_task_behind(struct call *call) {
    if (!call->gpu_task && call->whole) {
        struct gpu_task *gpu_task = gpu_task_new(call);
        if (!gpu_task) {
            call->stage = CALL_STOPPING;
            call_fail(call, WEFT_ERR_NO_MEMORY, "%s ran out of memory",
                      team_name(call->team, call->team->rank).text);
            call_end(call);
            return;
        }
        wrap_driver(gpu_task);
    }
    call->driver->start(call);
}

/* All that may wait for the device. Another thread may have to open a gate first, so the worker is
 * not held; and our own gate comes last. */
static weft_status equip(struct gpu_task *gpu_task, uint64_t timeout_ns) {
    struct call *call = gpu_task->call;
    struct line *line = call->team->line;
    weft_worker *worker = call->team->worker;
    bool for_nccl = nccl_suits(gpu_task);
    if (for_nccl && line->nccl == NCCL_UNTRIED) {
        worker_leave(worker);
        nccl_open(line, gpu_task->device, timeout_ns);
        worker_enter(worker);
    }
    if (for_nccl && line->nccl == NCCL_READY && line->nccl_device == gpu_task->device) {
        gpu_task->phase = TASK_ON_NCCL;
        return WEFT_OK;
    }
    bool wants_share = !line->share && share_suits(gpu_task);
    worker_leave(worker);
    struct share *share = wants_share ? share_take(gpu_task->device) : NULL;
    weft_status status =
        call->stream ? stream_wait_insert(&gpu_task->watch.wait, gpu_task->streams, call->stream)
                     : WEFT_OK;
    worker_enter(worker);
    if (line->share)
        share_give_back(share);
    else
        line->share = share;
    return status;
}

weft_status gpu_task_post(struct call *call, weft_op *op) {
    weft_team *team = call->team;
    struct gpu_task *gpu_task = gpu_task_new(call);
    weft_status status = gpu_task ? gpu_task_survey(gpu_task) : error_no_memory("a collective");
    if (status == WEFT_OK && !gpu_task->device) {
        free(gpu_task);
        return call_start(call, op, 0);
    }
    if (status == WEFT_OK)
        status = equip(gpu_task, op->timeout_ns);
    if (status == WEFT_OK)
        status = team_check_open(team);
    if (gpu_task)
        wrap_driver(gpu_task);
    if (status == WEFT_OK)
        return call_start(call, op, 0);
    return call_refuse(
        call, op,
        error_set(status, "%s: %s", coll_kind_name(call->spec.call.kind), weft_last_error()));
}

void line_free(struct line *line) {
    if (!line)
        return;
    /* A sound communicator stays: destroying it would wait for the other members, and aborting it
     * could fail a call that they have yet to finish. */
    if (line->team->failed_from != TEAM_HEALTHY)
        nccl_close(line);
    share_give_back(line->share);
    room_free(line->spare);
    free(line);
}

/* The inside of GPU tasks. Everything here needs the worker held, unless it says otherwise. */
#pragma once

#include "coll/team/engines.h"
#include "core/stream_order.h"
#include "gpu/kernels.h"

enum gpu_task_state {
    TASK_WAITING, /* for its stream, and for its turn */
    TASK_ON_IPC,  /* between devices: see ipc.c */
    TASK_LOADING, /* to the host */
    TASK_ON_HOST, /* by the call's own driver; from here on, later calls may start */
    TASK_STORING, /* back to the device */
    TASK_ON_NCCL,
    TASK_LEAVING_NCCL /* stopped, but the device may still be working */
};

enum gpu_task_outcome {
    TASK_STUCK,
    TASK_MOVED,
    TASK_DONE,
    TASK_DECLINED, /* no output is written yet, and all members will go through the host */
    TASK_FAILED    /* the call has been failed, and may be gone */
};

struct host_copy {
    char *base;
    uint64_t size;
};

struct gpu_task {
    struct stream_watch watch; /* started, except in TASK_ON_HOST */
    struct list node;          /* in queue->pending, or empty */
    struct call *call;
    const struct driver *driver; /* the call's own, like the next two */
    char *buffers[2];            /* by space */
    uint64_t signature;
    enum gpu_task_state state;
    struct device *device;        /* of the data, or else of the stream; or NULL */
    struct device *stream_device; /* that of the stream, or NULL */
    bool has_device_data;
    bool all_on_device; /* there is no data anywhere but on `device` */
    struct host_copy host_copy;
    int member; /* whose block is being copied, and how much of it has been */
    uint64_t copied;
    void *event; /* recorded after NCCL's work */
    bool waits;  /* see device_count_waiters() */
    /* The two sets of the call's map, by member. */
    struct byte_range *receives;
    struct byte_range sends[];
};

/* What a team keeps for its GPU tasks. */
struct gpu_queue {
    weft_team *team;
    struct stream_order *order;
    /* The tasks of the team's sequence that have not reached their drivers, in the order posted.
     * Only the first may go on. */
    struct list pending;
    struct host_copy spare;
    struct ipc_state *ipc;
    enum { NCCL_UNTRIED, NCCL_READY, NCCL_OFF } nccl;
    void *communicator;
    struct device *nccl_device;
};

/* Where the block for `member` lies in the caller's buffers. */
static inline char *gpu_task_source(const struct gpu_task *task, int member) {
    uintptr_t base = (uintptr_t)task->buffers[task->call->map.sends.space];
    return (char *)(base + task->sends[member].offset);
}

/* Where the block from `member` goes. */
static inline char *gpu_task_target(const struct gpu_task *task, int member) {
    uintptr_t base = (uintptr_t)task->buffers[task->call->map.receives.space];
    return (char *)(base + task->receives[member].offset);
}

/* ---- task.c ---- */

/* Fails the call with the message of weft_last_error(). */
static inline enum gpu_task_outcome gpu_task_fail(struct gpu_task *task, weft_status status) {
    weft_team *team = task->call->team;
    call_fail(task->call, status, "at %s: %s", team_name(team, team->rank).text, weft_last_error());
    return TASK_FAILED;
}

/* ---- staging.c ---- */

/* Lists the blocks and finds out where they lie. */
weft_status gpu_task_locate(struct gpu_task *task);
/* Points the call at host buffers; and back at the caller's, if it had any. */
weft_status gpu_task_map_host_copy(struct gpu_task *task);
void gpu_task_release_host_copy(struct gpu_task *task);
void host_copy_free(struct host_copy host_copy);
/* A bounded part of loading or storing. WEFT_PENDING while there is more. */
weft_status gpu_task_copy(struct gpu_task *task);

/* ---- ipc.c: of a team's GPU tasks, one at a time ---- */

/* Whether the call is one that devices can do among themselves. */
bool ipc_suits(const struct gpu_task *task);
/* SYNCHRONIZING, so hold no worker. NULL if there is no memory that others can map. */
struct ipc_state *ipc_acquire(struct device *device);
void ipc_release(struct ipc_state *ipc);
/* TASK_MOVED once it has begun. */
enum gpu_task_outcome ipc_begin(struct gpu_task *task);
enum gpu_task_outcome ipc_advance(struct gpu_task *task);
void ipc_stop(struct gpu_task *task);
int ipc_awaited(struct gpu_task *task, int *ranks, int capacity);

/* ---- nccl.c ---- */

bool nccl_suits(const struct gpu_task *task);
/* Blocks until all members have called it. Hold no worker. */
void nccl_open(struct gpu_queue *queue, struct device *device, uint64_t timeout_ns);
weft_status nccl_start(struct gpu_task *task);
/* Both WEFT_PENDING until the device is through. The second says nothing of NCCL's errors. */
weft_status nccl_test(struct gpu_task *task);
weft_status nccl_test_device(struct gpu_task *task);
/* Has NCCL end whatever it still has on the device, and does not wait for that. */
void nccl_close(struct gpu_queue *queue);

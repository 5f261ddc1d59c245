/* The inside of GPU tasks. Everything here needs the worker held, unless it says otherwise. */
#pragma once

#include "coll/team/engines.h"
#include "core/stream_order.h"
#include "gpu/kernels.h"

enum gpu_task_phase {
    TASK_WAITING, /* for its stream, and for its turn */
    TASK_SHARING, /* between devices: see ipc.c */
    TASK_LOADING, /* to the host */
    TASK_DRIVEN,  /* by the call's own driver; from here on, later calls may start */
    TASK_STORING, /* back to the device */
    TASK_ON_NCCL,
    TASK_LEAVING_NCCL /* it has been stopped, and the device may still be at it */
};

enum gpu_task_outcome {
    TASK_STUCK,
    TASK_MOVED,
    TASK_DONE,
    TASK_DECLINED, /* no output is written yet, and all members will go through the host */
    TASK_FAILED    /* the call has been failed, and may be gone */
};

struct room {
    char *base;
    uint64_t size;
};

struct gpu_task {
    struct stream_watch watch; /* started, except in TASK_DRIVEN */
    struct list node;          /* in line->pending, or empty */
    struct call *call;
    const struct driver *driver; /* the call's own, as are the next two */
    char *buffers[2];            /* by space */
    uint64_t signature;
    enum gpu_task_phase phase;
    struct device *device;  /* of the data, or else of the stream; or NULL */
    struct device *streams; /* that of the stream, or NULL */
    bool staged;            /* some data is on a device */
    bool all_there;         /* there is no data anywhere but on `device` */
    struct room room;       /* the host's copy of the buffers */
    int member;             /* whose block is being copied, and how much of it has been */
    uint64_t copied;
    void *event; /* behind NCCL's work */
    bool waits;  /* it counts as one of the devices' waiters */
    /* The two sets of the call's map, by member. */
    struct byte_range *takes;
    struct byte_range sends[];
};

/* What a team keeps for its GPU tasks. */
struct line {
    weft_team *team;
    struct stream_order *order;
    /* The tasks of the team's sequence that have not reached their drivers, in the order posted.
     * Only the first may go on. */
    struct list pending;
    struct room spare;
    struct share *share;
    enum { NCCL_UNTRIED, NCCL_READY, NCCL_OFF } nccl;
    void *communicator;
    struct device *nccl_device;
};

/* Where the block for `member` lies in the caller's buffers. */
static inline char *gpu_task_source(const struct gpu_task *gpu_task, int member) {
    uintptr_t base = (uintptr_t)gpu_task->buffers[gpu_task->call->map.sends.space];
    return (char *)(base + gpu_task->sends[member].offset);
}

/* Where the block from `member` goes. */
static inline char *gpu_task_target(const struct gpu_task *gpu_task, int member) {
    uintptr_t base = (uintptr_t)gpu_task->buffers[gpu_task->call->map.receives.space];
    return (char *)(base + gpu_task->takes[member].offset);
}

/* ---- task.c ---- */

/* Fails the call with the thread's sentence. */
COLD enum gpu_task_outcome gpu_task_fail(struct gpu_task *gpu_task, weft_status status);

/* ---- staging.c ---- */

/* Lists the blocks and finds out where they lie. */
weft_status gpu_task_survey(struct gpu_task *gpu_task);
/* Gives the call host buffers; and takes them back, if it has any. */
weft_status gpu_task_take_room(struct gpu_task *gpu_task);
void gpu_task_leave_room(struct gpu_task *gpu_task);
void room_free(struct room room);
/* A bounded part of loading or storing. WEFT_PENDING while there is more. */
weft_status gpu_task_copy(struct gpu_task *gpu_task);

/* ---- ipc.c: of a team's GPU tasks, one at a time ---- */

/* Whether the call is one that devices can do among themselves. */
bool share_suits(const struct gpu_task *gpu_task);
/* STALLS, so hold no worker. NULL if there is no memory that others can map. */
struct share *share_take(struct device *device);
void share_give_back(struct share *share);
/* TASK_MOVED once it has begun. */
enum gpu_task_outcome share_begin(struct gpu_task *gpu_task);
enum gpu_task_outcome share_advance(struct gpu_task *gpu_task);
void share_stop(struct gpu_task *gpu_task);
int share_awaited(struct gpu_task *gpu_task, int *ranks, int room);

/* ---- nccl.c ---- */

bool nccl_suits(const struct gpu_task *gpu_task);
/* Blocks until all members have called it. Hold no worker. */
void nccl_open(struct line *line, struct device *device, uint64_t timeout_ns);
weft_status nccl_start(struct gpu_task *gpu_task);
/* Both WEFT_PENDING until the device is through. The second says nothing of NCCL's errors. */
weft_status nccl_test(struct gpu_task *gpu_task);
weft_status nccl_test_device(struct gpu_task *gpu_task);
/* Has NCCL end whatever it still has on the device, and does not wait for that. */
void nccl_close(struct line *line);

/* What the team layer asks of the two engines above it. coll/shm and coll/gpu define these
 * functions. They are called directly, not through a table, since most are on the fast path. Once
 * an engine has taken a call, the team reaches it through the call's `struct driver`. */
#pragma once

#include "coll/team/call.h"
#include "mem/memory_kind.h"
#include "topology/topology.h"

/* ---- The shared-memory engine, for teams on one host ---- */

/* Takes over a call that is planned and not yet signed, if it can run in shared memory. It may
 * change the call's algorithm to one that gives the same bits. Fails only for lack of memory. */
weft_status shm_engine_adopt(struct call *call);
/* Whether the call is the engine's, but what `rank` sends in this start comes as messages. */
bool shm_engine_uses_messages(const struct call *call, int rank);
/* Called as the team is freed. Takes NULL. */
void shm_engine_free(struct shm_engine *engine);

/* Packs the arguments of a short form, except its count and buffers. 0 if they are out of range. */
static inline uint64_t shm_repeat_key(weft_collective_kind kind, weft_type type,
                                      weft_reduction reduction, int root) {
    if (((unsigned)kind | (unsigned)type | (unsigned)reduction) > UINT8_MAX)
        return 0;
    return (uint64_t)(uint32_t)root << 32 | (unsigned)reduction << 16 | (unsigned)type << 8 | kind;
}

/* The fast path of a blocking call; the worker must not be held. If a recent call of a single step
 * had these arguments, this runs it again and returns what posting it would. Otherwise it returns
 * WEFT_AGAIN and leaves the op, which may be NULL, untouched. */
weft_status shm_engine_repeat(weft_team *team, uint64_t key, uint64_t count, const void *in,
                              void *out, weft_op *op);

/* ---- The same engine as a stage, for the members of one host in a team that spans hosts ---- */

/* Runs `call->spec` on `call->run`, and then calls `done`. If `shared` is false, the host's members
 * have no shared memory for this start, so messages must do the stages' work, with the same bits.
 * All members of a host get the same `shared`; another host, or another start, may not. */
typedef void (*shm_staged_run)(struct call *call, bool shared, void (*done)(struct call *call));

/* In place of shm_engine_adopt(), for a call in the team's sequence whose plans have stages. The
 * engine calls `run` at each start, and passes stop() and awaited() on to plan_driver. Calls that
 * are `shared` run one after another. It leaves the call alone if the engine can never serve it. */
weft_status shm_engine_adopt_staged(struct call *call, shm_staged_run run);

/* Only in a run that is `shared`. The stage, its lists and its reducer stay in place until `done`.
 * If members disagree, the engine fails the call. When the call stops, the engine drops its stages
 * before plan_driver.stop(), and `done` is not called. It also answers awaited() for them. */
void shm_stage_start(struct call *call, struct shm_stage *stage);

struct shm_attachment {
    void *base;
    uint64_t size;
    void (*done)(
        struct shm_attachment *attachment); /* after WEFT_PENDING; no `base` if it failed */
    weft_op op;                             /* the system's; the engine cancels it to give up */
    int fd;                                 /* the system's */
};

/* What the engine asks of the system. A simulation replaces it, and a test may wrap it. */
struct shm_system {
    /* This worker's segment of zeros, of which few pages will be touched, and a token for it that
     * is unique on the host. It may make `*size` smaller, down to a sixteenth. */
    weft_status (*create)(struct shm_system *system, void **base, uint64_t *size, uint64_t *token);
    /* Maps the segment of a peer. It may return WEFT_PENDING. */
    weft_status (*attach)(struct shm_system *system, weft_peer *peer, uint64_t token,
                          struct shm_attachment *attachment);
    void (*detach)(struct shm_system *system, void *base, uint64_t size);
    /* Of our own segment: the contents are no longer needed. */
    void (*discard)(struct shm_system *system, void *start, uint64_t size);
    /* Gives up our own segment, if any, as the worker's memory goes. Peers may still read it. */
    void (*close)(struct shm_system *system);
    struct topology_place (*place)(struct shm_system *system);
    /* May be NULL. Called after we have set a flag, with `member` -1, and after that of `member`, a
     * rank of the team, has been read. `bytes` were copied, or else reduced. */
    void (*observe)(struct shm_system *system, const void *flag, int member, uint64_t bytes,
                    bool reduced);
};

/* The real one, for a test to wrap. NULL if out of memory. */
struct shm_system *shm_system_new(weft_worker *worker);
/* Before the worker's first collective. Without this, a simulated worker has no engine. */
weft_status shm_engine_use_system(weft_worker *worker, struct shm_system *system);

/* ---- The GPU engine, for calls on device memory or on a stream ----
 *
 * One start of such a call is a GPU task. The task wraps the call's own driver, which only ever
 * sees host memory. */

/* False for nearly all calls of a program that has no device. */
static inline bool gpu_task_possible(const struct call *call) {
    return call->stream || !memory_is_hosts(call->memory);
}

/* Replaces call_start() where gpu_task_possible() holds. It releases the worker for a while. */
weft_status gpu_task_post(struct call *call, weft_op *op);
/* Replaces the driver's start() while `team->gpu_pending`, so that calls start in the order posted.
 */
void gpu_task_start_in_order(struct call *call);
/* Called by call_end() if `call->gpu_task` is set. False if the task has more to do, and will call
 * call_end() again. */
bool gpu_task_end(struct call *call);
/* Called as the team closes, once its calls have been stopped. */
void gpu_queue_close(struct gpu_queue *queue);
/* Called as the team is freed. Takes NULL. */
void gpu_queue_free(struct gpu_queue *queue);

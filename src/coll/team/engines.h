/* What the team layer asks of the two engines above it. coll/shm and coll/gpu define these
 * functions. They are called directly, not through a table, since most are on the fast path. Once
 * an engine has taken a call, the team reaches it through the call's `struct driver`. */
#pragma once

#include "coll/team/call.h"
#include "mem/memory_kind.h"

/* ---- The shared-memory engine, for teams on one host ---- */

/* Takes over a call that is planned and not yet signed, if it can run in shared memory. It may
 * change the call's algorithm to one that gives the same bits. Fails only for lack of memory. */
weft_status shm_engine_adopt(struct call *call);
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

/* Collectives on device memory or on a stream. One start of such a call is a *GPU task*: it stands
 * in front of the call's own driver, which only ever sees host memory. See docs/gpu-collectives.md.
 */
#pragma once

#include "coll/team/call.h"
#include "gpu/device.h"

/* False for nearly all calls of a program that has no device. */
static inline bool gpu_task_possible(const struct call *call) {
    return call->stream || !memory_is_hosts(call->memory);
}

/* call_start() for a call of which gpu_task_possible() holds. It lets go of the worker meanwhile.
 */
weft_status gpu_task_post(struct call *call, weft_op *op);
/* Starts a call in place of its driver, if `team->riding`: the sequence keeps its order. */
void gpu_task_behind(struct call *call);
/* For call_end(), if `call->GPU task`. False if there is more to do, and call_end() will come
 * again. */
bool gpu_task_end(struct call *call);
/* As the team is closed, once its calls have been stopped. */
void line_shut(struct line *line);
/* As the team is freed. Takes NULL. */
void line_free(struct line *line);

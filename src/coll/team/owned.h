/* Ops whose state is too large for an op, and lives in an object of its own. */
#pragma once

#include <string.h>

#include "core/op.h"

static inline struct op *op_begin_for(void *owner, weft_op *public, weft_worker *worker,
                                      const struct op_class *class, unsigned bits) {
    struct op *op = op_begin(public, worker, class, bits);
    memcpy(op->state, (const void *)&owner, sizeof owner);
    return op;
}

static inline void *op_owner(const struct op *op) {
    void *owner;
    memcpy((void *)&owner, op->state, sizeof owner);
    return owner;
}

/* Ends the op with `status`. An error takes its message from weft_last_error(). */
static inline void op_conclude(struct op *op, weft_status status) {
    if (status == WEFT_OK)
        op_finish(op);
    else
        op_fail(op, status, "%s", weft_last_error());
}

/* Whether an op that was pending only waits for its callback. */
static inline bool op_has_ended(const weft_op *op) {
    return ((const struct op *)op)->bits & OP_ENDED;
}

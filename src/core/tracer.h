/* A worker's part in the trace. `worker->tracer` is NULL without one. A traced worker is guarded,
 * so that no fast path needs a hook. All of it needs the worker held. src/diag/tracer.c defines it.
 */
#pragma once

#include "core/peer.h"

/* Does nothing unless WEFT_TRACE is set. */
weft_status tracer_open(weft_worker *worker);
void tracer_close(weft_worker *worker);

/* A slice from now until the op ends. `name` is a literal, and `with` names the peer or the team.
 */
COLD void tracer_begin(struct op *op, const char *name, const char *with, uint64_t tag,
                       uint64_t bytes);
/* For a tagged send or receive whose slice has just begun. `peer` is NULL for any source. */
COLD void tracer_read_tag(struct op *op, const weft_peer *peer, uint32_t space, uint64_t ignore);
/* For an op with OP_TRACED. */
COLD void tracer_end(struct op *op, weft_status status);
/* Work of this thread, from `start` until now. */
COLD void tracer_work(const char *name, const char *with, uint64_t bytes, uint64_t start);

/* The flow of a message: it is about to be counted as sent, it is about to be counted as received,
 * and its receiver is through with it. */
COLD void tracer_sent(struct op *op, uint64_t tag);
COLD void tracer_arrived(weft_message *message);
COLD void tracer_taken(weft_message *message);

static inline void trace_op(struct op *op, const char *name, const weft_peer *peer, uint64_t tag) {
    if (UNLIKELY(op->worker->tracer))
        tracer_begin(op, name, peer ? peer->name : "any peer", tag, op->span.length);
}

static inline void trace_message(struct op *op, const char *name, const weft_peer *peer,
                                 enum channel channel, uint32_t space, uint64_t tag,
                                 uint64_t ignore) {
    trace_op(op, name, peer, tag);
    if (UNLIKELY(op->worker->tracer) && channel == CHANNEL_TAG)
        tracer_read_tag(op, peer, space, ignore);
}

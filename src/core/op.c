/* How ops end: their statuses and error strings, ids, deadlines and cancellation. */
#include "core/op.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/fd.h"
#include "core/background.h"
#include "core/peer.h"
#include "core/tracer.h"

static void expire(struct timer *timer) {
    struct op *op = CONTAINER_OF(timer, struct op, timer);
    op->bits &= (uint16_t)~OP_TIMED;
    op->class->withdraw(op, WEFT_ERR_TIMEOUT);
}

weft_status op_posted_slowly(struct op *op) {
    weft_status status = atomic_load_explicit(&op->status, memory_order_relaxed);
    op->bits &= (uint16_t)~OP_POSTING;
    if (status == WEFT_PENDING && span_is_owner_only(&op->span))
        background_keep_out(op);
    if (status == WEFT_PENDING && op->timeout_ns) {
        op->bits |= OP_TIMED;
        worker_start_timer(op->worker, &op->timer, op->timeout_ns, expire);
    } else if (status < WEFT_OK) {
        error_write("%s", op->error_string);
    }
    return status;
}

static void detach(struct op *op) {
    list_remove(&op->node);
    if (op->bits & OP_TIMED)
        worker_stop_timer(op->worker, &op->timer);
    op->bits &= (uint16_t)~OP_TIMED;
    op_unnumber(op);
}

static NOINLINE void report_end(struct op *op, weft_status status) {
    if (op->bits & OP_TRACED)
        tracer_end(op, status);
    if (op->bits & OP_BACKGROUND)
        background_remove(op);
    op->worker->owner_only_ops -= (op->bits & OP_OWNER_ONLY) != 0;
    op->bits &= (uint16_t)~OP_OWNER_ONLY;
}

static void publish(struct op *op, weft_status status) {
    if (UNLIKELY(op->bits & (OP_TRACED | OP_BACKGROUND | OP_OWNER_ONLY)))
        report_end(op, status);
    if (!(op->bits & OP_POSTING)) {
        op->worker->needs_wakeup = true;
        if (op->callback) {
            op_queue_callback(op, status);
            return;
        }
    }
    /* Pairs with the load in weft_test(). */
    atomic_store_explicit(&op->status, status, memory_order_release);
}

void op_finish(struct op *op) {
    weft_status status = span_end(&op->span, true);
    if (UNLIKELY(status != WEFT_OK)) {
        op_fail(op, status, "%s", weft_last_error());
        return;
    }
    detach(op);
    publish(op, WEFT_OK);
}

void op_fail(struct op *op, weft_status status, const char *format, ...) {
    char text[sizeof op->error_string]; /* the arguments may lie in the op */
    va_list args;
    va_start(args, format);
    (void)vsnprintf(text, sizeof text, format, args);
    va_end(args);
    weft_status copies = span_end(&op->span, true);
    if (copies != WEFT_OK) {
        status = copies;
        (void)snprintf(text, sizeof text, "%.*s", (int)sizeof text - 1, weft_last_error());
    }
    detach(op);
    memcpy(op->error_string, text, strlen(text) + 1);
    publish(op, status);
}

void op_fail_early(struct op *op, weft_status status, const char *what, weft_peer *peer) {
    const char *name = peer ? peer->name : "any peer";
    if (status == WEFT_ERR_CANCELLED) {
        op_fail(op, status, "%s %s was cancelled", what, name);
    } else if (status == WEFT_ERR_TIMEOUT) {
        op_fail(op, status, "%s %s did not end within its %g s; allow it more time", what, name,
                (double)op->timeout_ns / (double)SECOND);
    } else if (status == WEFT_ERR_REVOKED) {
        op_fail(op, status, "%s %s failed: it is shrinking the team; do so too", what, name);
    } else if (peer && (status != WEFT_ERR_CLOSED || peer->status < WEFT_OK)) {
        char cause[sizeof op->error_string];
        peer_explain(peer, cause, sizeof cause);
        op_fail(op, status, "%s", cause);
    } else {
        op_fail(op, status, "%s %s ended because its %s was closed", what, name,
                op->worker->closed ? "worker" : "team");
    }
}

void ops_withdraw(struct list *queue, weft_status status) {
    for (struct list *node; (node = list_pop(queue));)
        op_of(node)->class->withdraw(op_of(node), status);
}

void op_unnumber(struct op *op) {
    if (op->bits & OP_NUMBERED)
        map_remove(&op->peer->ops, op->id);
    op->bits &= (uint16_t)~OP_NUMBERED;
}

bool op_number(struct op *op, weft_peer *peer) {
    op_unnumber(op);
    op->peer = peer;
    op->id = ++op->worker->next_id;
    if (!map_put(&peer->ops, op->id, op))
        return false;
    op->bits |= OP_NUMBERED;
    return true;
}

struct op *op_find(weft_peer *peer, uint64_t id) {
    return map_get(&peer->ops, id);
}

weft_status op_settle(weft_op *public, weft_status status) {
    struct op *op = (struct op *)public;
    if (!op)
        return status;
    if (status < WEFT_OK)
        (void)snprintf(op->error_string, sizeof op->error_string, "%.*s",
                       (int)sizeof op->error_string - 1,
                       status == WEFT_AGAIN ? "it cannot be done at once" : weft_last_error());
    atomic_store_explicit(&op->status, status, memory_order_release);
    return status;
}

void op_cancel(weft_op *public) {
    struct op *op = (struct op *)public;
    if (atomic_load_explicit(&op->status, memory_order_relaxed) == WEFT_PENDING &&
        !(op->bits & OP_ENDED))
        op->class->withdraw(op, WEFT_ERR_CANCELLED);
}

void weft_cancel(weft_op *public) {
    struct op *op = (struct op *)public;
    if (!op || atomic_load_explicit(&op->status, memory_order_acquire) != WEFT_PENDING)
        return;
    weft_worker *worker = op->worker;
    if (worker->fork_generation != fork_generation())
        return;
    worker_enter(worker);
    op_cancel(public);
    worker_leave(worker);
}

weft_status weft_test(const weft_op *public) {
    const struct op *op = (const struct op *)public;
    if (!op)
        return error_null(__func__, "op");
    weft_status status = atomic_load_explicit(&op->status, memory_order_acquire);
    if (UNLIKELY(status < WEFT_OK))
        error_write("%s", op->error_string);
    return status;
}

const char *weft_op_error(const weft_op *public) {
    const struct op *op = (const struct op *)public;
    return op && atomic_load_explicit(&op->status, memory_order_acquire) < WEFT_OK
               ? op->error_string
               : "";
}

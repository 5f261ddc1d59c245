/* A call's life: found among the idle ones or made, numbered, driven, and kept for the next time.
 * Every call that was accepted takes its number, even on a failed team. */
#include "coll/team/call.h"

#include "coll/team/engines.h"
#include "coll/team/failure.h"
#include "coll/team/notice.h"
#include "coll/team/subset.h"
#include "core/background.h"
#include "core/tracer.h"
#include "core/worker.h"

/* What a team keeps by itself. The rest goes to the worker's spare calls. */
enum { IDLE_CALLS = 8 };
#define IDLE_BYTES (4 * KIB)

static struct call *call_at(struct list *node) {
    return CONTAINER_OF(node, struct call, node);
}

/* ---- Idle calls ---- */

void call_take_idle(struct call *call) {
    list_remove(&call->node);
    call->team->idle_count--;
    call->team->idle_bytes -= call->kept_bytes;
}

/* A call that is too large by itself pushes no other out. */
static NOINLINE void trim_idle(weft_team *team) {
    while (team->idle_count > IDLE_CALLS || team->idle_bytes > IDLE_BYTES) {
        struct call *call = call_at(team->idle.next);
        if (call->kept_bytes <= IDLE_BYTES)
            call = call_at(team->idle.prev);
        call_take_idle(call);
        spare_calls_add(&team->module->spare_calls, call);
    }
}

void call_keep_idle(struct call *call) {
    weft_team *team = call->team;
    call->kept_bytes = call->run.bytes + call->list_bytes;
    list_append(team->idle.next, &call->node);
    team->idle_count++;
    team->idle_bytes += call->kept_bytes;
    if (UNLIKELY(team->idle_count > IDLE_CALLS || team->idle_bytes > IDLE_BYTES))
        trim_idle(team);
}

static NOINLINE weft_status call_get_elsewhere(weft_team *team, const weft_collective_args *args,
                                               struct call **found) {
    weft_status status = team->history ? WEFT_OK : team_prepare(team);
    if (status == WEFT_OK)
        status = spare_calls_take(team, args, found);
    return status == WEFT_AGAIN ? call_make(team, args, found) : status;
}

weft_status call_get(weft_team *team, const weft_collective_args *args, struct call **found) {
    for (struct list *node = team->idle.next; node != &team->idle; node = node->next) {
        struct call *call = call_at(node);
        if (!call_fits(call, args))
            continue;
        weft_status status = call_bind(call, args);
        if (LIKELY(status == WEFT_OK))
            call_take_idle(call);
        *found = call;
        return status;
    }
    return call_get_elsewhere(team, args, found);
}

/* ---- Ending ---- */

static void call_retire(struct call *call) {
    weft_team *team = call->team;
    list_remove(&call->node);
    call->state = CALL_IDLE;
    if (UNLIKELY(!call->whole))
        subset_leave(call);
    else if (UNLIKELY(call->reaches_all))
        team_forget_sent(team);
    if (!call->persistent)
        call_keep_idle(call);
    team_release(team);
}

void call_report(struct call *call) {
    const struct cause *cause = &call->team->cause;
    if (call->whole)
        call->team->first_failed = min_u64(call->team->first_failed, call->number);
    op_fail(call->op, call->withdrawn != WEFT_OK ? call->withdrawn : cause->status,
            "the %s failed: %s", coll_kind_name(call->spec.call.kind), cause->text);
    call_retire(call);
}

void call_end(struct call *call) {
    if (UNLIKELY(call->gpu_task) && !gpu_task_end(call))
        return;
    if (LIKELY(call->state == CALL_RUNNING)) {
        op_finish(call->op);
        call_retire(call);
        return;
    }
    call->state = CALL_STOPPED;
    if (!notices_spreading(call->team))
        call_report(call);
}

void call_stop(struct call *call) {
    if (call->state != CALL_RUNNING)
        return;
    call->state = CALL_STOPPING;
    call->driver->stop(call);
}

/* ---- Starting ---- */

static void withdraw(struct op *op, weft_status status) {
    call_withdraw(op_owner(op), status);
}

static const struct op_class call_class = {.withdraw = withdraw};

static bool call_number(struct call *call) {
    weft_team *team = call->team;
    call_sign(call, LIKELY(call->whole) ? team->chain : 0);
    if (LIKELY(call->whole)) {
        call_take_number(call);
        return true;
    }
    call->number = team->sequence;
    team->subset_calls++;
    return subset_enter(call);
}

static bool is_after_failure(const struct call *call) {
    uint64_t from = call->team->failed_from;
    return call->whole ? call->number >= from : from != TEAM_HEALTHY;
}

weft_status call_never_began(weft_team *team, weft_op *op, weft_status status) {
    op_settle(op, status);
    if (status == WEFT_ERR_NO_MEMORY || status == WEFT_ERR_SYSTEM)
        team_fail_for_refusal(team, status, weft_op_error(op));
    return weft_test(op);
}

weft_status call_refuse(struct call *call, weft_op *op, weft_status status) {
    status = call_never_began(call->team, op, status);
    if (call->gpu_task)
        (void)gpu_task_end(call);
    if (!call->persistent)
        call_keep_idle(call);
    return status;
}

static COLD void trace_call(struct call *call, struct op *op) {
    const struct coll_call *coll = &call->spec.call;
    call->run.traced = true;
    tracer_begin(op, coll_kind_name(coll->kind), call->team->name, call->number + 1,
                 coll->count * coll->size);
}

weft_status call_start(struct call *call, weft_op *op, unsigned bits) {
    weft_team *team = call->team;
    if (UNLIKELY(!call_number(call)))
        return call_refuse(call, op, error_no_memory("a subset of a team"));
    struct op *begun = op_begin_for(call, op, team->worker, &call_class, bits);
    if (UNLIKELY(team->worker->tracer))
        trace_call(call, begun);
    if (UNLIKELY(call->shape.reducer.reduce))
        background_keep_out(begun);
    call->op = begun;
    /* Not yet in the team's list, where a failure would stop it before its start. */
    if (UNLIKELY(!call->whole) && !is_after_failure(call))
        subset_compare(call);
    call->state = CALL_RUNNING;
    call->withdrawn = WEFT_OK;
    call->moved = true;
    call->finished_rank = -1;
    team_retain(team);
    list_append(&team->calls, &call->node);
    if (LIKELY(!is_after_failure(call))) {
        (UNLIKELY(team->gpu_pending) ? gpu_task_start_in_order : call->driver->start)(call);
    } else {
        call->state = CALL_STOPPING;
        call_end(call);
    }
    if (UNLIKELY(!timer_running(&team->stall_timer)) && !list_empty(&team->calls))
        failure_start_stall_checks(team);
    worker_flush(team->worker);
    return op_posted(begun);
}

weft_status call_post(weft_team *team, const weft_collective_args *args, weft_op *op,
                      unsigned bits) {
    struct call *call = NULL;
    weft_status status = team_check_open(team);
    if (LIKELY(status == WEFT_OK))
        status = call_get(team, args, &call);
    if (UNLIKELY(status != WEFT_OK))
        return call_never_began(team, op, status);
    return UNLIKELY(gpu_task_possible(call)) && !bits ? gpu_task_post(call, op)
                                                      : call_start(call, op, bits);
}

/* The public collectives. Each is a set of arguments for call_post(). */
#include "base/fd.h"
#include "coll/plan/select.h"
#include "coll/team/call.h"
#include "coll/team/engines.h"
#include "coll/team/failure.h"
#include "coll/team/notice.h"
#include "core/worker.h"

/* The caller may compute or exit next, so wait until the notices of failure are sent. A barrier on
 * the failed team does just that. */
static COLD void await_notices(weft_team *team) {
    weft_op op = {0};
    worker_enter(team->worker);
    weft_status status =
        notices_spreading(team)
            ? call_post(team, WEFT_ARGS(weft_collective_args, .kind = WEFT_BARRIER), &op, 0)
            : WEFT_OK;
    worker_leave(team->worker);
    if (status == WEFT_PENDING)
        (void)!weft_wait(&op);
}

void weft_team_fail(weft_team *team, const char *why) {
    if (!team || team->worker->fork_generation != fork_generation())
        return;
    worker_enter(team->worker);
    team_fail_for_refusal(team, WEFT_ERR_INVALID, why ? why : "its program gave the team up");
    worker_leave(team->worker);
}

/* `checked` says whether the caller must look at the status, and so can try again. */
static weft_status post(weft_team *team, const weft_collective_args *args, weft_op *op,
                        bool checked) {
    if (UNLIKELY(!team))
        return op_settle(op, error_null("a collective", "team"));
    weft_op own;
    weft_worker *worker = team->worker;
    op = op_or(op, &own);
    worker_enter(worker);
    weft_status status = call_post(team, args, op, 0);
    bool refused = UNLIKELY(status < WEFT_OK) && !checked;
    if (refused) /* or it has failed at once, and then the team has too */
        team_fail_for_refusal(team, status, weft_op_error(op));
    worker_leave(worker);
    if (refused && op == &own) {
        await_notices(team);
        return weft_test(op);
    }
    return op_await(status, op, &own);
}

static COLD bool lies_on_host(const void *buffer) {
    struct device *device;
    return device_find(buffer, WEFT_MEMORY_DETECT, &device) == WEFT_OK && !device;
}

/* Host memory takes the fast path even in a program that has a device. */
static ALWAYS_INLINE bool is_on_host(weft_memory memory, const void *in, const void *out) {
    return LIKELY(memory_is_hosts(memory)) ||
           (memory == WEFT_MEMORY_DETECT && lies_on_host(in) && (in == out || lies_on_host(out)));
}

/* The short forms differ only in which of these they have. */
static ALWAYS_INLINE weft_status post_plain(weft_collective_kind kind, weft_team *team,
                                            const void *in, void *out, uint64_t count,
                                            weft_type type, weft_reduction reduction, int root,
                                            weft_op *op) {
    if (!op && team && is_on_host(WEFT_MEMORY_DETECT, in, out)) {
        weft_status status = shm_engine_repeat(team, shm_repeat_key(kind, type, reduction, root),
                                               count, in, out, NULL);
        if (LIKELY(status != WEFT_AGAIN))
            return status;
    }
    return post(team,
                WEFT_ARGS(weft_collective_args, .kind = kind, .root = root, .in = in, .out = out,
                          .count = count, .type = type, .reduction = reduction),
                op, false);
}

weft_status weft_barrier(weft_team *team, weft_op *op) {
    return post_plain(WEFT_BARRIER, team, NULL, NULL, 0, 0, 0, 0, op);
}

weft_status weft_broadcast(weft_team *team, void *buffer, uint64_t count, weft_type type, int root,
                           weft_op *op) {
    return post_plain(WEFT_BROADCAST, team, NULL, buffer, count, type, 0, root, op);
}

weft_status weft_reduce(weft_team *team, const void *in, void *out, uint64_t count, weft_type type,
                        weft_reduction reduction, int root, weft_op *op) {
    return post_plain(WEFT_REDUCE, team, in, out, count, type, reduction, root, op);
}

weft_status weft_allreduce(weft_team *team, const void *in, void *out, uint64_t count,
                           weft_type type, weft_reduction reduction, weft_op *op) {
    return post_plain(WEFT_ALLREDUCE, team, in, out, count, type, reduction, 0, op);
}

weft_status weft_gather(weft_team *team, const void *in, void *out, uint64_t count, weft_type type,
                        int root, weft_op *op) {
    return post_plain(WEFT_GATHER, team, in, out, count, type, 0, root, op);
}

weft_status weft_scatter(weft_team *team, const void *in, void *out, uint64_t count, weft_type type,
                         int root, weft_op *op) {
    return post_plain(WEFT_SCATTER, team, in, out, count, type, 0, root, op);
}

weft_status weft_allgather(weft_team *team, const void *in, void *out, uint64_t count,
                           weft_type type, weft_op *op) {
    return post_plain(WEFT_ALLGATHER, team, in, out, count, type, 0, 0, op);
}

weft_status weft_alltoall(weft_team *team, const void *in, void *out, uint64_t count,
                          weft_type type, weft_op *op) {
    return post_plain(WEFT_ALLTOALL, team, in, out, count, type, 0, 0, op);
}

weft_status weft_reduce_scatter(weft_team *team, const void *in, void *out, uint64_t count,
                                weft_type type, weft_reduction reduction, weft_op *op) {
    return post_plain(WEFT_REDUCE_SCATTER, team, in, out, count, type, reduction, 0, op);
}

static weft_status read_args(const char *name, weft_collective_args *ours,
                             const weft_collective_args *given) {
    if (!given)
        return error_null(name, "argument struct");
    const uint64_t flags = WEFT_IN_PLACE | WEFT_BYTE_OFFSETS | WEFT_AWAITED;
    weft_status status = WEFT_OK;
    if (LIKELY(given->size == sizeof *ours && !(given->flags & ~flags)))
        *ours = *given;
    else
        status = args_read(name, ours, sizeof *ours, given, flags);
    ours->flags &= ~(uint64_t)WEFT_AWAITED;
    if (status == WEFT_OK && (unsigned)ours->memory > MEMORY_KIND_LAST)
        return error_set(WEFT_ERR_INVALID, "%s: unknown memory kind %d", name, (int)ours->memory);
    /* A prepared call says at once that there is no driver. */
    struct device *none;
    if (status == WEFT_OK && ours->memory > WEFT_MEMORY_HOST)
        status = device_find(NULL, ours->memory, &none);
    return status;
}

static NOINLINE weft_status post_with(weft_team *team, const weft_collective_args *args,
                                      weft_op *op) {
    weft_collective_args ours;
    weft_status status = read_args("weft_collective_with", &ours, args);
    return status == WEFT_OK ? post(team, &ours, op, true) : op_settle(op, status);
}

/* Whether a blocking short form would do the same. */
static bool is_short(const weft_collective_args *args, const weft_op *op) {
    return args->size == sizeof *args && (args->flags == WEFT_AWAITED || (!args->flags && !op)) &&
           !args->reducer.reduce && !args->subset.count && !args->algorithm && !args->stream &&
           is_on_host(args->memory, args->in, args->out);
}

weft_status weft_collective_with(weft_team *team, const weft_collective_args *args, weft_op *op) {
    if (team && args && is_short(args, op)) {
        uint64_t key = shm_repeat_key(args->kind, args->type, args->reduction, args->root);
        weft_status status = shm_engine_repeat(team, key, args->count, args->in, args->out, op);
        if (LIKELY(status != WEFT_AGAIN))
            return status;
    }
    return post_with(team, args, op);
}

const char *weft_collective_algorithm(weft_collective_kind kind, int index) {
    if (kind < WEFT_BARRIER || kind > WEFT_SCAN)
        return NULL;
    for (enum algorithm algorithm = 0; algorithm < ALGO_COUNT; algorithm++)
        if (algorithm_serves(algorithm, (enum coll_kind)(kind - 1)) && index-- == 0)
            return algorithm_name(algorithm);
    return NULL;
}

/* ---- Persistent collectives: a call that is the caller's, and holds its team ---- */

weft_status weft_collective_prepare(weft_team *team, const weft_collective_args *args,
                                    weft_collective **collective) {
    const char *name = "weft_collective_prepare";
    if (collective)
        *collective = NULL;
    if (!team || !collective)
        return error_null(name, team ? "place for the collective" : "team");
    weft_collective_args ours;
    weft_status status = read_args(name, &ours, args);
    if (status != WEFT_OK)
        return status;
    struct call *call = NULL;
    worker_enter(team->worker);
    status = team_check_open(team);
    if (status == WEFT_OK)
        status = call_get(team, &ours, &call);
    if (status == WEFT_OK) {
        call->persistent = true;
        team_retain(team);
        *collective = (weft_collective *)call;
    }
    worker_leave(team->worker);
    return status;
}

weft_status weft_collective_start(weft_collective *collective, weft_op *op) {
    if (!collective)
        return op_settle(op, error_null("weft_collective_start", "collective"));
    struct call *call = (struct call *)collective;
    weft_worker *worker = call->team->worker;
    weft_op own;
    op = op_or(op, &own);
    worker_enter(worker);
    weft_status status = team_check_open(call->team);
    if (status == WEFT_OK && call->state != CALL_IDLE)
        status = error_set(WEFT_ERR_INVALID, "weft_collective_start: its last start has not ended; "
                                             "wait for that, or prepare a second one");
    if (status == WEFT_OK)
        status =
            UNLIKELY(gpu_task_possible(call)) ? gpu_task_post(call, op) : call_start(call, op, 0);
    else if (call->state == CALL_IDLE || (struct op *)op != call->op)
        status = op_settle(op, status);
    worker_leave(worker);
    return op_await(status, op, &own);
}

void weft_collective_free(weft_collective *collective) {
    if (!collective)
        return;
    struct call *call = (struct call *)collective;
    weft_team *team = call->team;
    weft_worker *worker = team->worker;
    if (worker->fork_generation != fork_generation())
        return;
    worker_enter(worker);
    call->persistent = false;
    if (call->state == CALL_IDLE)
        call_keep_idle(call);
    team_release(team);
    worker_leave(worker);
}

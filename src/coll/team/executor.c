/* Runs plans. Of the steps that are ready, sends go first, since peers wait for them; then
 * receives, so that data lands in place; and local work last, while the messages travel. */
#include "coll/team/executor.h"

#include <stdlib.h>
#include <string.h>

#include "coll/team/call.h"
#include "core/tracer.h"
#include "core/worker.h"

#define NO_STEP UINT32_MAX

enum { READY_SEND, READY_RECEIVE, READY_LOCAL, READY_KINDS };
enum { SPARE_REQUESTS = 256 };
/* A plan grows with the members, so this bounds the plans that a run keeps to a few MiB. */
enum { SLOTS_TIMES_MEMBERS = 4096 };

/* A step that waits for a peer. */
struct step_request {
    weft_op op;
    struct list node; /* in run->errands or hub->spare_requests */
    struct run *run;
    struct run_lane *lane;
    const struct plan_step *step;
};

static struct step_request *step_request_at(struct list *node) {
    return CONTAINER_OF(node, struct step_request, node);
}

static void step_request_give_back(struct hub *hub, struct step_request *step_request) {
    if (hub->spare_count == SPARE_REQUESTS) {
        free(step_request);
        return;
    }
    hub->spare_count++;
    list_append(hub->spare_requests.next, &step_request->node);
}

static struct step_request *step_request_take(struct hub *hub) {
    struct list *node = list_pop(&hub->spare_requests);
    if (UNLIKELY(!node))
        return malloc(sizeof(struct step_request));
    hub->spare_count--;
    return step_request_at(node);
}

void run_free_spares(struct hub *hub) {
    for (struct list *node; (node = list_pop(&hub->spare_requests));)
        free(step_request_at(node));
    hub->spare_count = 0;
}

/* Functions here that return false have failed the call, which may be gone. */
static COLD bool out_of_memory(struct run *run) {
    const weft_team *team = run->call->team;
    run->broken = true;
    call_fail(run->call, WEFT_ERR_NO_MEMORY, "%s ran out of memory",
              team_name(team, team->rank).text);
    return false;
}

static void make_ready(struct run_lane *lane, uint32_t index) {
    enum plan_step_kind kind = lane->plan.steps[index].kind;
    struct step_queue *queue = &lane->ready[kind == PLAN_SEND      ? READY_SEND
                                            : kind == PLAN_RECEIVE ? READY_RECEIVE
                                                                   : READY_LOCAL];
    lane->waits[index] = NO_STEP;
    if (queue->first == NO_STEP)
        queue->first = index;
    else
        lane->waits[queue->last] = index;
    queue->last = index;
}

static const struct plan_step *next_ready(struct run_lane *lane) {
    for (int kind = 0; kind < READY_KINDS; kind++) {
        uint32_t index = lane->ready[kind].first;
        if (index != NO_STEP) {
            lane->ready[kind].first = lane->waits[index];
            return &lane->plan.steps[index];
        }
    }
    return NULL;
}

static void step_done(struct run_lane *lane, const struct plan_step *step) {
    const uint32_t *next = lane->plan.next;
    for (uint32_t at = step->next_first; at < step->next_first + step->next_count; at++)
        if (--lane->waits[next[at]] == 0)
            make_ready(lane, next[at]);
    lane->left--;
}

static COLD void step_request_failed(struct run *run, const struct plan_step *step,
                                     const weft_op *op) {
    struct call *call = run->call;
    run->broken = true;
    if (op->status != WEFT_OK && op->status != WEFT_ERR_TRUNCATED)
        call_lost(call, step->peer, op->status, weft_op_error(op));
    else if (op->data != call->signature.sent)
        call_disagrees(call, step->peer, op->data);
    else
        call_miscounted(call, step->peer, op->length, step->length);
}

/* Takes an errand that has ended and is in no list. */
static bool step_request_check(struct step_request *step_request) {
    struct run *run = step_request->run;
    const struct plan_step *step = step_request->step;
    const weft_op *op = &step_request->op;
    weft_team *team = run->call->team;
    struct hub *hub = team->hub;
    bool good = op->status == WEFT_OK;
    if (step->kind == PLAN_RECEIVE && good) {
        good = op->data == run->call->signature.sent && op->length == step->length;
        team->members[step->peer].heard = true;
    }
    if (LIKELY(good))
        step_done(step_request->lane, step);
    else
        step_request_failed(run, step, op);
    step_request_give_back(hub, step_request);
    return good;
}

static void step_request_ended(weft_op *op);

static weft_status step_request_post(struct step_request *step_request, weft_peer *peer) {
    const struct call *call = step_request->run->call;
    const struct plan_step *step = step_request->step;
    void *const *bases = step_request->lane->bases;
    uint32_t space = team_space(call->team->identity);
    step_request->op.callback = step_request_ended;
    step_request->op.timeout_ns = 0;
    if (step->kind == PLAN_SEND)
        return team_lane_send(
            peer,
            WEFT_ARGS(weft_send_args, .flags = WEFT_HAS_DATA,
                      .buffer = {.base = plan_address(bases, step->a), .length = step->length},
                      .tag = call->tag | step->tag, .data = call->signature.sent, .space = space),
            &step_request->op);
    if (UNLIKELY(step->kind == PLAN_GET)) {
        uint64_t key;
        memcpy(&key, plan_address(bases, step->a), sizeof key);
        return rma_get(peer, plan_address(bases, step->to), step->length, key, step->value,
                       &step_request->op);
    }
    /* Only a receive that has a deadline can be withdrawn once it is matched. */
    if (UNLIKELY(call->op->timeout_ns))
        step_request->op.timeout_ns = WEFT_FOREVER;
    return team_lane_recv(
        call->team->worker,
        WEFT_ARGS(weft_recv_args, .flags = step_request->run->direct ? TEAM_LANE_DIRECT : 0,
                  .buffer = {.base = plan_address(bases, step->to), .length = step->length},
                  .source = peer, .tag = call->tag | step->tag, .space = space),
        &step_request->op);
}

static bool step_request_start(struct run *run, struct run_lane *lane,
                               const struct plan_step *step) {
    weft_team *team = run->call->team;
    weft_peer *peer = team_peer(team, step->peer);
    struct step_request *step_request = peer ? step_request_take(team->hub) : NULL;
    if (UNLIKELY(!step_request))
        return out_of_memory(run);
    team->members[step->peer].sent_to |= step->kind == PLAN_SEND;
    step_request->run = run;
    step_request->lane = lane;
    step_request->step = step;
    if (step_request_post(step_request, peer) != WEFT_PENDING)
        return step_request_check(step_request);
    list_append(&run->step_requests, &step_request->node);
    return true;
}

static NOINLINE bool expose(struct run *run, struct run_lane *lane, const struct plan_step *step) {
    if (weft_region_open(run->call->team->worker->context,
                         WEFT_ARGS(weft_region_args, .flags = WEFT_DENY_WRITE,
                                   .base = plan_address(lane->bases, step->a),
                                   .length = step->length),
                         &run->exposed) != WEFT_OK)
        return out_of_memory(run);
    uint64_t key = weft_region_key(run->exposed);
    memcpy(plan_address(lane->bases, step->to), &key, sizeof key);
    step_done(lane, step);
    return true;
}

static COLD bool run_traced(struct run *run, struct run_lane *lane, const struct plan_step *step) {
    bool copies = step->kind < PLAN_REDUCE || step->kind > PLAN_FINISH;
    uint64_t start = clock_now();
    bool good = plan_step_run(step, lane->bases, run->spec->call.reducer);
    tracer_work(copies ? "step: copy" : "step: reduce", run->call->team->name,
                step->length * (copies ? 1 : run->spec->call.size), start);
    return good;
}

static bool step_start(struct run *run, struct run_lane *lane, const struct plan_step *step) {
    if (step->kind < PLAN_COPY)
        return step->kind == PLAN_EXPOSE ? expose(run, lane, step)
                                         : step_request_start(run, lane, step);
    if (LIKELY(UNLIKELY(run->traced) ? run_traced(run, lane, step)
                                     : plan_step_run(step, lane->bases, run->spec->call.reducer))) {
        step_done(lane, step);
        return true;
    }
    uint64_t theirs;
    memcpy(&theirs, plan_address(lane->bases, step->a), sizeof theirs);
    run->broken = true;
    call_miscounted(run->call, step->peer, theirs, step->value);
    return false;
}

static uint64_t plan_bytes(const struct plan *plan) {
    return plan->step_count * sizeof *plan->steps + plan->next_count * sizeof *plan->next;
}

static bool lane_make_room(struct run *run, struct run_lane *lane, const struct plan *plan) {
    if (plan->step_count > lane->waits_room) {
        uint32_t *waits = realloc(lane->waits, plan->step_count * sizeof *waits);
        if (!waits)
            return false;
        lane->waits = waits;
        lane->waits_room = plan->step_count;
    }
    if (plan->scratch > lane->scratch_size) {
        uint64_t size = round_up(plan->scratch, PLAN_SCRATCH_ALIGN);
        void *scratch = aligned_alloc(PLAN_SCRATCH_ALIGN, size);
        if (!scratch)
            return false;
        free(lane->bases[PLAN_SCRATCH]);
        run->bytes += size - lane->scratch_size;
        lane->bases[PLAN_SCRATCH] = scratch;
        lane->scratch_size = size;
    }
    return true;
}

static NOINLINE bool slot_build(struct run *run, struct run_lane *lane, struct run_slot *slot) {
    run->bytes -= plan_bytes(&slot->plan);
    plan_free(&slot->plan);
    slot->built_for = 0;
    if (plan_build(&slot->plan, run->spec, lane->fragment) != WEFT_OK)
        return false;
    run->bytes += plan_bytes(&slot->plan);
    if (!lane_make_room(run, lane, &slot->plan))
        return false;
    slot->built_for = lane->fragment + 1;
    return true;
}

static bool lane_begin(struct run *run, struct run_lane *lane, uint64_t fragment) {
    struct run_slot *slot =
        &run->slots[LIKELY(fragment < run->slot_count) ? fragment : fragment % run->slot_count];
    lane->fragment = fragment;
    if (UNLIKELY(slot->built_for != fragment + 1) && !slot_build(run, lane, slot))
        return out_of_memory(run);
    lane->plan = slot->plan;
    for (int kind = 0; kind < READY_KINDS; kind++)
        lane->ready[kind].first = NO_STEP;
    lane->left = lane->plan.step_count;
    for (uint32_t index = 0; index < lane->plan.step_count; index++) {
        lane->waits[index] = lane->plan.steps[index].waits;
        if (!lane->waits[index])
            make_ready(lane, index);
    }
    return true;
}

static void run_finish(struct run *run) {
    if (UNLIKELY(run->exposed)) {
        rma_close_region(run->call->team->worker, run->exposed);
        run->exposed = NULL;
    }
    run->busy_lanes = 0;
    run->done(run->call);
}

/* Goes as far as it can. False also when the run is done. */
static bool lane_advance(struct run *run, struct run_lane *lane) {
    for (;;) {
        for (const struct plan_step *step; (step = next_ready(lane));)
            if (!step_start(run, lane, step))
                return false;
        if (lane->left)
            return true;
        if (lane->fragment + PLAN_LANES >= run->fragments)
            break;
        if (!lane_begin(run, lane, lane->fragment + PLAN_LANES))
            return false;
    }
    if (--run->busy_lanes)
        return true;
    run_finish(run);
    return false;
}

static void step_request_ended(weft_op *op) {
    struct step_request *step_request = CONTAINER_OF(op, struct step_request, op);
    struct run *run = step_request->run;
    struct run_lane *lane = step_request->lane;
    list_remove(&step_request->node);
    run->call->moved = true;
    if (LIKELY(!run->broken)) {
        if (step_request_check(step_request))
            lane_advance(run, lane);
        return;
    }
    step_request_give_back(run->call->team->hub, step_request);
    if (run->stopping && list_empty(&run->step_requests))
        run_finish(run);
}

static NOINLINE bool run_prepare(struct run *run) {
    uint64_t fragments = plan_fragments(run->spec);
    uint64_t most = round_up(1 + SLOTS_TIMES_MEMBERS / (uint64_t)run->spec->ranks.size, PLAN_LANES);
    unsigned count = (unsigned)min_u64(fragments, most);
    run->slots = calloc(count, sizeof *run->slots);
    if (!run->slots)
        return out_of_memory(run);
    run->slot_count = count;
    run->fragments = fragments;
    return true;
}

void run_start(struct call *call, const struct plan_spec *spec, void *in, void *out,
               void (*done)(struct call *call)) {
    struct run *run = &call->run;
    run->call = call;
    run->spec = spec;
    run->done = done;
    run->broken = run->stopping = false;
    list_init(&run->step_requests);
    if (UNLIKELY(!run->fragments) && !run_prepare(run))
        return;
    unsigned lanes = run->busy_lanes = (unsigned)min_u64(run->fragments, PLAN_LANES);
    for (unsigned index = 0; index < lanes; index++) {
        struct run_lane *lane = &run->lanes[index];
        lane->bases[PLAN_IN] = in;
        lane->bases[PLAN_OUT] = out;
        if (!lane_begin(run, lane, index) || !lane_advance(run, lane))
            return;
    }
}

void run_stop(struct call *call) {
    struct run *run = &call->run;
    run->broken = run->stopping = true;
    LIST_EACH (node, &run->step_requests) {
        op_cancel(&step_request_at(node)->op);
    }
    if (list_empty(&run->step_requests))
        run_finish(run);
}

int run_awaited(struct call *call, int *ranks, int room) {
    int count = 0;
    LIST_EACH (node, &call->run.step_requests) {
        const struct step_request *step_request = step_request_at(node);
        bool listed = false;
        for (int at = 0; at < count; at++)
            listed |= ranks[at] == step_request->step->peer;
        if (!listed && count < room && !op_has_ended(&step_request->op))
            ranks[count++] = step_request->step->peer;
    }
    return count;
}

void run_free(struct run *run) {
    for (int index = 0; index < PLAN_LANES; index++) {
        struct run_lane *lane = &run->lanes[index];
        free(lane->waits);
        free(lane->bases[PLAN_SCRATCH]);
    }
    for (unsigned index = 0; index < run->slot_count; index++)
        plan_free(&run->slots[index].plan);
    free(run->slots);
    memset(run, 0, sizeof *run);
}

static void start_plans(struct call *call) {
    run_start(call, &call->spec, call->in, call->out, call_end);
}

const struct driver plan_driver = {.start = start_plans, .stop = run_stop, .awaited = run_awaited};

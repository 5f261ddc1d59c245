/* Runs plans. Of the steps that are ready, sends go first, since peers wait for them; then
 * receives, so that data lands in place; and local work last, while the messages travel. */
#include "coll/team/executor.h"

#include <stdlib.h>
#include <string.h>

#include "coll/team/engines.h"
#include "core/tracer.h"
#include "core/worker.h"

#define NO_STEP UINT32_MAX

enum { READY_SEND, READY_RECEIVE, READY_LOCAL, READY_KINDS };
enum { SPARE_REQUESTS = 256 };
/* A plan grows with the members, so this bounds the plans that a run keeps to a few MiB. */
enum { PLANS_TIMES_MEMBERS = 4096 };

/* A step that waits for a peer. */
struct step_request {
    weft_op op;
    struct list node; /* in run->requests or module->spare_requests */
    struct run *run;
    struct run_pipeline *pipeline;
    const struct plan_step *step;
};

static struct step_request *step_request_at(struct list *node) {
    return CONTAINER_OF(node, struct step_request, node);
}

static void step_request_give_back(struct team_module *module, struct step_request *request) {
    if (module->spare_count == SPARE_REQUESTS) {
        free(request);
        return;
    }
    module->spare_count++;
    list_append(module->spare_requests.next, &request->node);
}

static struct step_request *step_request_take(struct team_module *module) {
    struct list *node = list_pop(&module->spare_requests);
    if (UNLIKELY(!node))
        return malloc(sizeof(struct step_request));
    module->spare_count--;
    return step_request_at(node);
}

void run_free_spares(struct team_module *module) {
    for (struct list *node; (node = list_pop(&module->spare_requests));)
        free(step_request_at(node));
    module->spare_count = 0;
}

/* Functions here that return false have failed the call, which may be gone. */
static COLD bool out_of_memory(struct run *run) {
    const weft_team *team = run->call->team;
    run->broken = true;
    call_fail(run->call, WEFT_ERR_NO_MEMORY, "%s ran out of memory",
              team_name(team, team->rank).text);
    return false;
}

static void make_ready(struct run_pipeline *pipeline, uint32_t index) {
    enum plan_step_kind kind = pipeline->plan.steps[index].kind;
    struct step_queue *queue = &pipeline->ready[kind == PLAN_SEND      ? READY_SEND
                                                : kind == PLAN_RECEIVE ? READY_RECEIVE
                                                                       : READY_LOCAL];
    pipeline->waits[index] = NO_STEP;
    if (queue->first == NO_STEP)
        queue->first = index;
    else
        pipeline->waits[queue->last] = index;
    queue->last = index;
}

static const struct plan_step *next_ready(struct run_pipeline *pipeline) {
    for (int kind = 0; kind < READY_KINDS; kind++) {
        uint32_t index = pipeline->ready[kind].first;
        if (index != NO_STEP) {
            pipeline->ready[kind].first = pipeline->waits[index];
            return &pipeline->plan.steps[index];
        }
    }
    return NULL;
}

static void step_done(struct run_pipeline *pipeline, const struct plan_step *step) {
    const uint32_t *next = pipeline->plan.next;
    for (uint32_t at = step->next_first; at < step->next_first + step->next_count; at++)
        if (--pipeline->waits[next[at]] == 0)
            make_ready(pipeline, next[at]);
    pipeline->left--;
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

/* Takes a request that has ended and is in no list. */
static bool step_request_check(struct step_request *request) {
    struct run *run = request->run;
    const struct plan_step *step = request->step;
    const weft_op *op = &request->op;
    weft_team *team = run->call->team;
    struct team_module *module = team->module;
    bool good = op->status == WEFT_OK;
    if (step->kind == PLAN_RECEIVE && good)
        good = op->data == run->call->signature.sent && op->length == step->length;
    if (LIKELY(good))
        step_done(request->pipeline, step);
    else
        step_request_failed(run, step, op);
    step_request_give_back(module, request);
    return good;
}

static void step_request_ended(weft_op *op);

static weft_status step_request_post(struct step_request *request, weft_peer *peer) {
    const struct call *call = request->run->call;
    const struct plan_step *step = request->step;
    void *const *bases = request->pipeline->bases;
    uint32_t space = team_space(call->team->identity);
    request->op.callback = step_request_ended;
    request->op.timeout_ns = 0;
    if (step->kind == PLAN_SEND)
        return team_channel_send(
            peer,
            WEFT_ARGS(weft_send_args, .flags = WEFT_HAS_DATA,
                      .buffer = {.base = plan_address(bases, step->a), .length = step->length},
                      .tag = call->tag | step->tag, .data = call->signature.sent, .space = space),
            &request->op);
    if (UNLIKELY(step->kind == PLAN_GET)) {
        uint64_t key;
        memcpy(&key, plan_address(bases, step->a), sizeof key);
        return rma_get(peer, plan_address(bases, step->to), step->length, key, step->value,
                       &request->op);
    }
    /* Only a receive that has a deadline can be withdrawn once it is matched. */
    if (UNLIKELY(call->op->timeout_ns))
        request->op.timeout_ns = WEFT_FOREVER;
    return team_channel_recv(
        call->team->worker,
        WEFT_ARGS(weft_recv_args, .flags = request->run->direct ? TEAM_CHANNEL_DIRECT : 0,
                  .buffer = {.base = plan_address(bases, step->to), .length = step->length},
                  .source = peer, .tag = call->tag | step->tag, .space = space),
        &request->op);
}

static bool step_request_start(struct run *run, struct run_pipeline *pipeline,
                               const struct plan_step *step) {
    weft_team *team = run->call->team;
    weft_peer *peer = team_peer(team, step->peer);
    struct step_request *request = peer ? step_request_take(team->module) : NULL;
    if (UNLIKELY(!request))
        return out_of_memory(run);
    if (step->kind == PLAN_SEND)
        team_note_sent(team, step->peer);
    request->run = run;
    request->pipeline = pipeline;
    request->step = step;
    if (step_request_post(request, peer) != WEFT_PENDING)
        return step_request_check(request);
    list_append(&run->requests, &request->node);
    return true;
}

static NOINLINE bool expose(struct run *run, struct run_pipeline *pipeline,
                            const struct plan_step *step) {
    if (weft_region_open(run->call->team->worker->context,
                         WEFT_ARGS(weft_region_args, .flags = WEFT_DENY_WRITE,
                                   .base = plan_address(pipeline->bases, step->a),
                                   .length = step->length),
                         &run->exposed) != WEFT_OK)
        return out_of_memory(run);
    uint64_t key = weft_region_key(run->exposed);
    memcpy(plan_address(pipeline->bases, step->to), &key, sizeof key);
    step_done(pipeline, step);
    return true;
}

/* ---- Stages. plan_stage_passes_turn() gives their order. ---- */

static bool pipeline_advance(struct run *run, struct run_pipeline *pipeline);
static void stage_ended(struct shm_stage *stage);

static void stage_set_running(struct run *run, bool running) {
    run->stages.running = run->call->team->worker->transports->in_stage = running;
}

/* Starts the stage whose turn it is, if that is ready and no other runs. */
static void stage_start_next(struct run *run) {
    struct run_stages *stages = &run->stages;
    if (stages->running || !stages->ready)
        return;
    while (stages->ended_pipelines >> stages->turn & 1)
        stages->turn = (stages->turn + 1) % PLAN_PIPELINES;
    if (!(stages->ready >> stages->turn & 1))
        return;
    const struct run_pipeline *pipeline = &run->pipelines[stages->turn];
    const struct plan_step *step = pipeline->stage;
    stage_set_running(run, true);
    stages->current.call = pipeline->plan.stages[step->value]->spec.call;
    stages->current.in = plan_address(pipeline->bases, step->a);
    stages->current.out = plan_address(pipeline->bases, step->to);
    stages->current.done = stage_ended;
    shm_stage_start(run->call, &stages->current);
}

static void stage_ended(struct shm_stage *stage) {
    struct run *run = CONTAINER_OF(stage, struct run, stages.current);
    struct run_stages *stages = &run->stages;
    struct run_pipeline *pipeline = &run->pipelines[stages->turn];
    if (UNLIKELY(run->broken))
        return;
    run->call->moved = true;
    stage->number++;
    stage_set_running(run, false);
    stages->ready &= ~(1U << stages->turn);
    if (plan_stage_passes_turn(pipeline->stage))
        stages->turn = (stages->turn + 1) % PLAN_PIPELINES;
    step_done(pipeline, pipeline->stage);
    if (pipeline_advance(run, pipeline))
        stage_start_next(run);
}

static NOINLINE bool stage_ready(struct run *run, struct run_pipeline *pipeline,
                                 const struct plan_step *step) {
    pipeline->stage = step;
    run->stages.ready |= 1U << (pipeline - run->pipelines);
    stage_start_next(run);
    return true;
}

/* ---- Steps, pipelines and runs ---- */

static COLD bool run_traced(struct run *run, struct run_pipeline *pipeline,
                            const struct plan_step *step) {
    bool copies = step->kind < PLAN_REDUCE || step->kind > PLAN_FINISH;
    uint64_t bytes = step->length * (!copies                      ? run->spec->call.size
                                     : step->kind == PLAN_STRIDED ? step->value
                                                                  : 1);
    const weft_team *team = run->call->team;
    struct transport_set *transports = team->worker->transports;
    uint64_t start = clock_now();
    bool good = plan_step_run(step, pipeline->bases, run->spec->call.reducer);
    if (transports->ops->charge)
        transports->ops->charge(transports, bytes, !copies);
    if (team->worker->tracer)
        tracer_work(copies ? "step: copy" : "step: reduce", team->name, bytes, start);
    return good;
}

static bool step_start(struct run *run, struct run_pipeline *pipeline,
                       const struct plan_step *step) {
    if (step->kind < PLAN_EXPOSE)
        return step_request_start(run, pipeline, step);
    if (step->kind < PLAN_COPY)
        return (step->kind == PLAN_EXPOSE ? expose : stage_ready)(run, pipeline, step);
    if (LIKELY(UNLIKELY(run->traced)
                   ? run_traced(run, pipeline, step)
                   : plan_step_run(step, pipeline->bases, run->spec->call.reducer))) {
        step_done(pipeline, step);
        return true;
    }
    uint64_t theirs;
    memcpy(&theirs, plan_address(pipeline->bases, step->a), sizeof theirs);
    run->broken = true;
    call_miscounted(run->call, step->peer, theirs, step->value);
    return false;
}

static bool pipeline_reserve(struct run *run, struct run_pipeline *pipeline,
                             const struct plan *plan) {
    if (plan->step_count > pipeline->waits_capacity) {
        uint32_t *waits = realloc(pipeline->waits, plan->step_count * sizeof *waits);
        if (!waits)
            return false;
        pipeline->waits = waits;
        pipeline->waits_capacity = plan->step_count;
    }
    if (plan->scratch > pipeline->scratch_size) {
        uint64_t size = round_up(plan->scratch, PLAN_SCRATCH_ALIGN);
        void *scratch = aligned_alloc(PLAN_SCRATCH_ALIGN, size);
        if (!scratch)
            return false;
        free(pipeline->bases[PLAN_SCRATCH]);
        run->bytes += size - pipeline->scratch_size;
        pipeline->bases[PLAN_SCRATCH] = scratch;
        pipeline->scratch_size = size;
    }
    return true;
}

static NOINLINE bool build_cached_plan(struct run *run, struct run_pipeline *pipeline,
                                       struct cached_plan *cached) {
    run->bytes -= plan_bytes(&cached->plan);
    plan_free(&cached->plan);
    cached->built_for = 0;
    if (plan_build(&cached->plan, run->spec, pipeline->fragment) != WEFT_OK)
        return false;
    run->bytes += plan_bytes(&cached->plan);
    if (!pipeline_reserve(run, pipeline, &cached->plan))
        return false;
    cached->built_for = pipeline->fragment + 1;
    return true;
}

static bool pipeline_begin(struct run *run, struct run_pipeline *pipeline, uint64_t fragment) {
    struct cached_plan *cached =
        &run->cache[LIKELY(fragment < run->cache_size) ? fragment : fragment % run->cache_size];
    pipeline->fragment = fragment;
    if (UNLIKELY(cached->built_for != fragment + 1) && !build_cached_plan(run, pipeline, cached))
        return out_of_memory(run);
    pipeline->plan = cached->plan;
    for (int kind = 0; kind < READY_KINDS; kind++)
        pipeline->ready[kind].first = NO_STEP;
    pipeline->left = pipeline->plan.step_count;
    for (uint32_t index = 0; index < pipeline->plan.step_count; index++) {
        pipeline->waits[index] = pipeline->plan.steps[index].waits;
        if (!pipeline->waits[index])
            make_ready(pipeline, index);
    }
    return true;
}

static void run_finish(struct run *run) {
    if (UNLIKELY(run->exposed)) {
        rma_close_region(run->call->team->worker, run->exposed);
        run->exposed = NULL;
    }
    run->busy_pipelines = 0;
    run->done(run->call);
}

/* Goes as far as it can. False also when the run is done. */
static bool pipeline_advance(struct run *run, struct run_pipeline *pipeline) {
    for (;;) {
        for (const struct plan_step *step; (step = next_ready(pipeline));)
            if (!step_start(run, pipeline, step))
                return false;
        if (pipeline->left)
            return true;
        if (pipeline->fragment + PLAN_PIPELINES >= run->fragments)
            break;
        if (!pipeline_begin(run, pipeline, pipeline->fragment + PLAN_PIPELINES))
            return false;
    }
    if (--run->busy_pipelines) {
        run->stages.ended_pipelines |= 1U << (pipeline - run->pipelines);
        stage_start_next(run);
        return true;
    }
    run_finish(run);
    return false;
}

static void step_request_ended(weft_op *op) {
    struct step_request *request = CONTAINER_OF(op, struct step_request, op);
    struct run *run = request->run;
    struct run_pipeline *pipeline = request->pipeline;
    list_remove(&request->node);
    run->call->moved = true;
    if (LIKELY(!run->broken)) {
        if (step_request_check(request))
            pipeline_advance(run, pipeline);
        return;
    }
    step_request_give_back(run->call->team->module, request);
    if (run->stopping && list_empty(&run->requests))
        run_finish(run);
}

static NOINLINE bool run_prepare(struct run *run) {
    uint64_t fragments = plan_fragments(run->spec);
    uint64_t most =
        round_up(1 + PLANS_TIMES_MEMBERS / (uint64_t)run->spec->ranks.size, PLAN_PIPELINES);
    unsigned count = (unsigned)min_u64(fragments, most);
    run->cache = calloc(count, sizeof *run->cache);
    if (!run->cache)
        return out_of_memory(run);
    run->cache_size = count;
    run->fragments = fragments;
    const weft_worker *worker = run->call->team->worker;
    run->traced = worker->tracer || worker->transports->ops->charge;
    return true;
}

void run_start(struct call *call, const struct plan_spec *spec, void *in, void *out,
               void (*done)(struct call *call)) {
    struct run *run = &call->run;
    run->call = call;
    run->spec = spec;
    run->done = done;
    run->broken = run->stopping = false;
    list_init(&run->requests);
    if (UNLIKELY(!run->fragments) && !run_prepare(run))
        return;
    unsigned pipelines = run->busy_pipelines = (unsigned)min_u64(run->fragments, PLAN_PIPELINES);
    for (unsigned index = 0; index < pipelines; index++) {
        struct run_pipeline *pipeline = &run->pipelines[index];
        pipeline->bases[PLAN_IN] = in;
        pipeline->bases[PLAN_OUT] = out;
        if (!pipeline_begin(run, pipeline, index) || !pipeline_advance(run, pipeline))
            return;
    }
}

void run_start_staged(struct call *call, bool shared, void (*done)(struct call *call)) {
    struct run *run = &call->run;
    if (UNLIKELY(call->spec.staged != shared))
        run_free(run);
    call->spec.staged = shared;
    uint64_t fragments = run->fragments ? run->fragments : plan_fragments(&call->spec);
    run->stages = (struct run_stages){.ended_pipelines = ~0U << min_u64(fragments, PLAN_PIPELINES)};
    run_start(call, &call->spec, call->in, call->out, done);
}

void run_stop(struct call *call) {
    struct run *run = &call->run;
    run->broken = run->stopping = true;
    run->stages.ready = 0;
    if (run->stages.running)
        stage_set_running(run, false);
    LIST_EACH (node, &run->requests) {
        op_cancel(&step_request_at(node)->op);
    }
    if (list_empty(&run->requests))
        run_finish(run);
}

int run_awaited(struct call *call, int *ranks, int capacity) {
    int count = 0;
    LIST_EACH (node, &call->run.requests) {
        const struct step_request *request = step_request_at(node);
        bool listed = false;
        for (int at = 0; at < count; at++)
            listed |= ranks[at] == request->step->peer;
        if (!listed && count < capacity && !op_has_ended(&request->op))
            ranks[count++] = request->step->peer;
    }
    return count;
}

void run_free(struct run *run) {
    for (int index = 0; index < PLAN_PIPELINES; index++) {
        struct run_pipeline *pipeline = &run->pipelines[index];
        free(pipeline->waits);
        free(pipeline->bases[PLAN_SCRATCH]);
    }
    for (unsigned index = 0; index < run->cache_size; index++)
        plan_free(&run->cache[index].plan);
    free(run->cache);
    memset(run, 0, sizeof *run);
}

static void start_plans(struct call *call) {
    run_start(call, &call->spec, call->in, call->out, call_end);
}

const struct driver plan_driver = {.start = start_plans, .stop = run_stop, .awaited = run_awaited};

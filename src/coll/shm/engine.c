/* The shared-memory engine's driver: which calls it takes, their queue, and their stages. A
 * team's calls run one after another, in the order posted, which is the same at every member. */
#include <stdlib.h>

#include "cm/address.h"
#include "coll/shm/state.h"
#include "coll/team/diagnostics.h"
#include "core/worker.h"

/* A call of this size opens the engine at once. */
#define WORTH_OPENING (32 * KIB)
/* Up to this size, a reduction that goes as messages is not sliced. */
#define SMALL_REDUCTION (4 * KIB)

enum { RECENT_CALLS = 8, PHASES_PER_POLL = 16 };

static struct shm_task *task_of(const struct call *call) {
    return call->driver_state;
}

/* ---- Running ---- */

static void keep_polling(struct shm_engine *engine);

static void leave_queue(struct shm_engine *engine, struct shm_task *task) {
    if (engine->call == task->call) {
        engine->call = NULL;
        engine->phase = NULL;
    }
    list_remove(&task->link);
    if (list_empty(&engine->tasks))
        list_remove(&engine->poller.node);
}

static void plans_ended(struct call *call) {
    struct shm_engine *engine = call->team->shm;
    struct shm_task *task = task_of(call);
    task->by_plan = false;
    if (task->autotune)
        autotune_end(engine, task);
    leave_queue(engine, task);
    if (!list_empty(&engine->tasks))
        keep_polling(engine);
    call_end(call);
}

static NOINLINE void schedule(struct shm_engine *engine, struct shm_task *task) {
    struct call *call = task->call;
    const weft_collective_args *shape = &call->shape;
    run_free(&call->run); /* from before the engine opened */
    shm_task_schedule(engine, task, &call->spec.call, &call->map);
    if (task->phase_count == 1 && task->phases[0].steps == 1 && !shape->flags &&
        !shape->reducer.reduce && !call->lists && !engine->team->worker->tracer)
        task->key = shm_repeat_key(shape->kind, shape->type, shape->reduction, shape->root);
    autotune_enter(engine, task);
}

/* Returns false if the executor runs the task. It may then have ended already; until it has, the
 * later tasks wait. */
static bool begin_task(struct shm_engine *engine) {
    struct shm_task *task = first_task(engine);
    struct call *call = engine->call = task->call;
    if (UNLIKELY(task->run_staged)) {
        list_remove(&engine->poller.node);
        engine->next_stage = 0;
        task->by_plan = true;
        task->run_staged(call, true, plans_ended);
        return false;
    }
    if (UNLIKELY(engine->hierarchy)) {
        hierarchy_begin(engine, &call->spec.call, &call->map, call->in, call->out);
        return true;
    }
    if (UNLIKELY(!task->phase_count))
        schedule(engine, task);
    enum autotune_choice choice =
        UNLIKELY(task->autotune) ? autotune_begin(engine, task) : AUTOTUNE_SLOTS;
    if (LIKELY(choice != AUTOTUNE_MESSAGES)) {
        steps_begin_own(engine, task->phases + (choice == AUTOTUNE_VOTE));
        return true;
    }
    list_remove(&engine->poller.node);
    engine->own->bypassed = call->number + 1;
    task->by_plan = call->run.direct = true;
    run_start(call, &call->spec, call->in, call->out, plans_ended);
    return false;
}

/* After the last step of a phase: goes on with the next one, if the call or stage has any. */
static NOINLINE enum steps_outcome continue_task(struct shm_engine *engine, struct shm_task *task) {
    enum steps_outcome outcome = STEPS_DONE;
    if (engine->hierarchy) {
        for (int phases = 0; outcome == STEPS_DONE; phases++) {
            if (!hierarchy_continue(engine))
                return STEPS_DONE;
            outcome = phases < PHASES_PER_POLL ? steps_advance(engine) : STEPS_MOVED;
        }
    } else if (engine->phase == task->phases) {
        if (!shm_task_check_counts(engine, task))
            return STEPS_FAILED;
        steps_begin_own(engine, engine->phase + 1);
        outcome = steps_advance(engine);
    }
    return outcome == STEPS_STUCK ? STEPS_MOVED : outcome;
}

/* Works on the first task. Once that has ended, the team may be gone too. */
static enum steps_outcome advance(struct shm_engine *engine) {
    if (!engine->phase && !begin_task(engine))
        return STEPS_BYPASSED;
    struct shm_task *task = task_of(engine->call);
    enum steps_outcome outcome = steps_advance(engine);
    if (outcome == STEPS_DONE && UNLIKELY(task->phase_count != 1))
        outcome = continue_task(engine, task);
    if (outcome == STEPS_DONE && UNLIKELY(task->autotune) && !autotune_end(engine, task)) {
        engine->phase = NULL;
        outcome = STEPS_MOVED;
    }
    if (outcome == STEPS_MOVED)
        task->call->moved = true;
    if (outcome == STEPS_DONE) {
        leave_queue(engine, task);
        call_end(task->call);
    }
    return outcome;
}

static unsigned poll_engine(struct poller *poller) {
    return advance(CONTAINER_OF(poller, struct shm_engine, poller)) != STEPS_STUCK;
}

static bool arm_engine(struct poller *poller) {
    struct shm_engine *engine = CONTAINER_OF(poller, struct shm_engine, poller);
    return engine->phase && steps_arm(engine);
}

static void keep_polling(struct shm_engine *engine) {
    engine->poller.poll = poll_engine;
    engine->poller.arm = arm_engine;
    worker_add_poller(engine->team->worker, &engine->poller);
}

/* ---- Stages ---- */

static struct shm_stage *stage_at(struct list *link) {
    return CONTAINER_OF(link, struct shm_stage, link);
}

static bool stage_is_due(const struct shm_engine *engine) {
    return !list_empty(&engine->stages) &&
           stage_at(engine->stages.next)->number == engine->next_stage;
}

static void begin_stage(struct shm_engine *engine, const struct shm_stage *stage) {
    struct block_map map;
    block_map_init(&map, &(struct plan_spec){.call = stage->call, .ranks = engine->ranks});
    if (engine->hierarchy) {
        hierarchy_begin(engine, &stage->call, &map, stage->in, stage->out);
        return;
    }
    struct shm_task *task = task_of(engine->call);
    struct shm_phase *phase = task->phases;
    shm_task_schedule(engine, task, &stage->call, &map);
    phase->number = (uint8_t)stage->number;
    steps_begin(engine, phase, phase->from == PLAN_IN ? stage->in : stage->out,
                phase->to == PLAN_IN ? stage->in : stage->out);
}

static unsigned poll_stage(struct poller *poller) {
    struct shm_engine *engine = CONTAINER_OF(poller, struct shm_engine, poller);
    struct shm_stage *stage = stage_at(engine->stages.next);
    if (!engine->phase)
        begin_stage(engine, stage);
    enum steps_outcome outcome = steps_advance(engine);
    if (outcome == STEPS_DONE && engine->hierarchy)
        outcome = continue_task(engine, task_of(engine->call));
    if (outcome == STEPS_MOVED || outcome == STEPS_DONE)
        engine->call->moved = true;
    if (outcome == STEPS_DONE) {
        engine->phase = NULL;
        engine->next_stage++;
        list_remove(&stage->link);
        if (!stage_is_due(engine))
            list_remove(&engine->poller.node);
        stage->done(stage);
    }
    return outcome != STEPS_STUCK;
}

void shm_stage_start(struct call *call, struct shm_stage *stage) {
    struct shm_engine *engine = call->team->shm;
    struct list *after = &engine->stages;
    while (after->prev != &engine->stages && stage_at(after->prev)->number > stage->number)
        after = after->prev;
    list_append(after, &stage->link);
    if (stage->number != engine->next_stage)
        return;
    begin_stage(engine, stage);
    steps_write_first(engine);
    engine->poller.poll = poll_stage;
    engine->poller.arm = arm_engine;
    worker_add_poller(engine->team->worker, &engine->poller);
}

static void drop_stages(struct shm_engine *engine) {
    list_init(&engine->stages);
    list_remove(&engine->poller.node);
    engine->phase = NULL;
}

/* ---- The driver ---- */

/* The team's members on this host. */
static struct ranks host_ranks(const weft_team *team) {
    const struct grouping *hosts = &team->group->placement.hosts;
    if (hosts->count == 1)
        return (struct ranks){.size = team->size, .me = team->rank, .stride = 1};
    int host = hosts->of[team->rank];
    struct ranks ranks = {.size = hosts->start[host + 1] - hosts->start[host],
                          .stride = 1,
                          .map = hosts->members + hosts->start[host]};
    while (ranks.map[ranks.me] != team->rank)
        ranks.me++;
    return ranks;
}

/* All members give the same answer. Where there are lists, their counts may differ. */
static bool opening_pays(const struct call *call) {
    const struct coll_call *coll = &call->spec.call;
    const struct coll_traits *traits = &coll_traits[coll->kind];
    if (call->team->shm)
        return call->number >= call->team->shm->reopen_from;
    return call->number >= CALLS_BEFORE_OPENING ||
           (traits->in != HOLDS_LIST && traits->out != HOLDS_LIST &&
            coll->count * coll->size >= WORTH_OPENING);
}

static void start_by_plan(struct call *call) {
    struct shm_task *task = task_of(call);
    task->by_plan = true;
    if (task->run_staged) {
        task->run_staged(call, false, call_end);
        return;
    }
    if (call->team->shm)
        team_report_choice(call);
    plan_driver.start(call);
}

static NOINLINE void start_unopened(struct call *call) {
    weft_team *team = call->team;
    bool off = !team->shm || team->shm->state == ENGINE_OFF;
    if (off && !opening_pays(call)) {
        start_by_plan(call);
        return;
    }
    task_of(call)->by_plan = false;
    if (!team->shm && !(team->shm = shm_engine_new(team, host_ranks(team)))) {
        call_fail(call, WEFT_ERR_NO_MEMORY, "%s ran out of memory",
                  team_name(team, team->rank).text);
        return;
    }
    list_append(&team->shm->tasks, &task_of(call)->link);
    if (off)
        shm_engine_open(team->shm);
}

void shm_engine_opened(struct shm_engine *engine) {
    struct shm_task *first = first_task(engine);
    if (first->call->state != CALL_RUNNING) {
        leave_queue(engine, first);
        call_end(first->call);
    } else if (engine->state == ENGINE_READY) {
        keep_polling(engine);
    } else {
        weft_team *team = engine->team;
        struct list queued;
        list_init(&queued);
        list_move_all(&queued, &engine->tasks);
        team_retain(team);
        for (struct list *link; (link = list_pop(&queued));)
            start_unopened(CONTAINER_OF(link, struct shm_task, link)->call);
        team_release(team);
    }
}

/* A call that ends while it is being posted reads no messages. Signatures of calls on subsets may
 * be waiting among them, and may show a disagreement. */
static bool awaits_messages(const weft_team *team) {
    return UNLIKELY(team->subsets.overdue_count);
}

static void start(struct call *call) {
    struct shm_engine *engine = call->team->shm;
    struct shm_task *task = task_of(call);
    if (UNLIKELY(!engine || engine->state != ENGINE_READY)) {
        start_unopened(call);
        return;
    }
    bool first = list_empty(&engine->tasks);
    task->by_plan = false;
    list_append(&engine->tasks, &task->link);
    if (LIKELY(first) && (awaits_messages(call->team) || advance(engine) < STEPS_DONE))
        keep_polling(engine);
}

static bool opens_engine(const struct shm_engine *engine, const struct shm_task *task) {
    return engine->opening && task == first_task(engine);
}

/* No other member ever touches a call's buffers, so it can end at once. The slot is left as it is:
 * all later calls are stopped too, and others may still finish this one from what is there. */
static void stop(struct call *call) {
    struct shm_engine *engine = call->team->shm;
    struct shm_task *task = task_of(call);
    if (task->by_plan) {
        if (engine && engine->call == call)
            drop_stages(engine);
        plan_driver.stop(call);
    } else if (engine && opens_engine(engine, task)) {
        shm_engine_open_stop(engine);
    } else {
        if (engine)
            leave_queue(engine, task);
        call_end(call);
    }
}

static int awaited(struct call *call, int *ranks, int capacity) {
    struct shm_engine *engine = call->team->shm;
    struct shm_task *task = task_of(call);
    if (!task->by_plan)
        task = first_task(engine);
    if (!task->by_plan && engine->opening)
        return shm_engine_open_awaited(engine, ranks, capacity);
    bool stepping = engine && engine->call == task->call && engine->phase;
    int count = stepping ? steps_awaited(engine, ranks, capacity) : 0;
    if (task->by_plan && count < capacity)
        count += plan_driver.awaited(task->call, ranks + count, capacity - count);
    return count;
}

static void forget(struct call *call) {
    free(call->driver_state);
}

static const struct driver shm_driver = {start, stop, awaited, forget};

/* ---- What other layers may ask ---- */

bool shm_engine_drives(const struct driver *driver) {
    return driver == &shm_driver;
}

bool shm_engine_uses_messages(const struct call *call, int rank) {
    const weft_team *team = call->team;
    const int32_t *hosts = team->group->placement.hosts.of;
    if (call->driver != &shm_driver || !task_of(call)->by_plan)
        return false;
    bool has_stages = task_of(call)->run_staged && team->shm && team->shm->call == call;
    return !has_stages || hosts[rank] != hosts[team->rank];
}

bool shm_engine_is_idle(const struct shm_engine *engine) {
    return !engine || list_empty(&engine->tasks);
}

bool shm_engine_is_ready(const struct shm_engine *engine) {
    return engine && engine->state == ENGINE_READY && !engine->hierarchy && !engine->ranks.map;
}

struct gpu_mailbox *shm_engine_mailbox(const struct shm_engine *engine, int member) {
    return &engine->groups->slots[member]->gpu;
}

static bool has_written(const struct shm_engine *engine, int member, uint64_t step) {
    return engine->groups->slots[member]->flags[step % SLOT_FLAGS].sequence > step;
}

bool shm_engine_has_begun(const struct shm_engine *engine, int member, uint64_t number) {
    return has_written(engine, member, engine->written) ||
           engine->groups->slots[member]->bypassed > number;
}

bool shm_engine_shows_arrivals(const struct call *call) {
    const struct shm_engine *engine = call->team->shm;
    return shm_engine_is_ready(engine) && engine->call == call && engine->phase &&
           !engine->phase->number && engine->read == engine->begin &&
           engine->written > engine->begin;
}

bool shm_engine_has_entered(const struct shm_engine *engine, int member) {
    return has_written(engine, member, engine->begin);
}

/* ---- Repeating: an op and the call's bookkeeping would take longer than a small exchange ---- */

static struct call *find_recent(weft_team *team, uint64_t key, uint64_t count, const void *in,
                                void *out) {
    struct list *link = team->idle.next;
    for (int left = RECENT_CALLS; left && link != &team->idle; left--, link = link->next) {
        struct call *call = CONTAINER_OF(link, struct call, node);
        if (call->driver == &shm_driver && task_of(call)->key == key &&
            call->shape.count == count && call_buffers_fit(call, (uintptr_t)in, (uintptr_t)out))
            return call;
    }
    return NULL;
}

/* The step did not end at once, so the call is posted after all. start() finds its phase begun. */
static NOINLINE weft_status continue_with_op(struct call *call, weft_op *op) {
    weft_op own;
    weft_worker *worker = call->team->worker;
    call_take_idle(call);
    op = op_or(op, &own);
    weft_status status = call_start(call, op, 0);
    worker_leave(worker);
    return op_await(status, op, &own);
}

weft_status shm_engine_repeat(weft_team *team, uint64_t key, uint64_t count, const void *in,
                              void *out, weft_op *op) {
    worker_enter(team->worker);
    struct shm_engine *engine = team->shm;
    struct call *call = find_recent(team, key, count, in, out);
    if (!call || team->closed || team->failed_from != TEAM_HEALTHY || team->gpu_pending ||
        awaits_messages(team) || !list_empty(&engine->tasks)) {
        worker_leave(team->worker);
        return WEFT_AGAIN;
    }
    call->in = (void *)in;
    call->out = out;
    call->number = team->sequence;
    call_sign(call, team->chain);
    engine->call = call;
    if (!steps_at_once(engine, task_of(call)->phases))
        return continue_with_op(call, op);
    engine->call = NULL;
    engine->phase = NULL;
    call_take_number(call);
    worker_leave(team->worker);
    if (op)
        op->status = WEFT_OK;
    return WEFT_OK;
}

/* ---- Choosing ---- */

/* An algorithm that reduces in the engine's order, for when the call goes as messages. */
static struct plan_choice same_order(const struct coll_call *call, int members) {
    bool small = call->count * call->size <= SMALL_REDUCTION;
    bool to_one = call->kind == COLL_REDUCE || call->kind == COLL_ALLREDUCE;
    int radix = shm_order_radix(members);
    if (members > SHM_GROUP_MAX) {
        bool sliced = call->kind == COLL_REDUCE || (to_one && !small);
        return (struct plan_choice){.algorithm = sliced ? ALGO_SCATTER_REDUCE : ALGO_RECURSIVE,
                                    .radix = radix};
    }
    if (to_one && small && (call->kind == COLL_ALLREDUCE || call->root == 0))
        return (struct plan_choice){.algorithm = ALGO_KNOMIAL, .radix = radix};
    if (call->kind == COLL_SCAN)
        return (struct plan_choice){.algorithm = ALGO_RING};
    return (struct plan_choice){.algorithm = to_one ? ALGO_LINEAR : ALGO_PAIRWISE};
}

static bool could_take(const struct call *call, int members) {
    return call->whole && members > 1 && members <= SHM_MEMBERS_MAX &&
           call->element <= SHM_ELEMENT_MAX && shm_pool_is_possible(call->team->worker);
}

static bool all_offer_shm(weft_team *team, const struct ranks *ranks) {
    if (team->shm || team->worker->transports->simulated)
        return true;
    for (int member = 0; member < ranks->size; member++) {
        if (!(address_transports(team_address(team, ranks_at(ranks, member))) & TRANSPORT_SHM)) {
            notes_skip(&team->notes, "shared memory",
                       "a member has no shm; see its WEFT_TRANSPORTS");
            return false;
        }
    }
    return true;
}

static weft_status take(struct call *call, const struct ranks *ranks, shm_staged_run run) {
    if (!all_offer_shm(call->team, ranks))
        return WEFT_OK;
    struct shm_task *task = shm_task_new(call, ranks->size);
    if (!task)
        return error_no_memory("a collective");
    task->run_staged = run;
    call->driver_state = task;
    call->driver = &shm_driver;
    return WEFT_OK;
}

weft_status shm_engine_adopt(struct call *call) {
    const weft_team *team = call->team;
    const struct coll_call *coll = &call->spec.call;
    if (call->forced || team->group->placement.hosts.count > 1 || !could_take(call, team->size) ||
        (team->size > SHM_GROUP_MAX && !shm_hierarchy_serves(coll, team->size)))
        return WEFT_OK;
    if (coll->reducer && !coll->reducer->exact &&
        (team->size > 2 || call->spec.choice.algorithm == ALGO_RING))
        call->spec.choice = same_order(coll, team->size);
    struct ranks ranks = host_ranks(team);
    return take(call, &ranks, NULL);
}

weft_status shm_engine_adopt_staged(struct call *call, shm_staged_run run) {
    struct ranks ranks = call->team->shm ? call->team->shm->ranks : host_ranks(call->team);
    return could_take(call, ranks.size) ? take(call, &ranks, run) : WEFT_OK;
}

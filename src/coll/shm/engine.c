/* The shared-memory engine's driver: which calls it takes, and their queue. A team's calls run one
 * after another, in the order posted, which is the same at every member. */
#include <stdlib.h>

#include "cm/address.h"
#include "coll/shm/state.h"
#include "coll/team/diagnostics.h"
#include "core/worker.h"

enum { RECENT_CALLS = 8 };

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

static void messages_ended(struct call *call) {
    struct shm_engine *engine = call->team->shm;
    struct shm_task *task = task_of(call);
    task->by_plan = false;
    autotune_end(engine, task);
    leave_queue(engine, task);
    if (!list_empty(&engine->tasks))
        keep_polling(engine);
    call_end(call);
}

/* Returns false if the task goes as messages. It may then have ended already; until it has, the
 * later tasks wait. */
static bool begin_task(struct shm_engine *engine) {
    struct shm_task *task = first_task(engine);
    struct call *call = engine->call = task->call;
    if (UNLIKELY(!task->phase_count)) {
        shm_task_schedule(engine, task);
        autotune_enter(engine, task);
    }
    enum autotune_choice choice =
        UNLIKELY(task->autotune) ? autotune_begin(engine, task) : AUTOTUNE_SLOTS;
    if (LIKELY(choice != AUTOTUNE_MESSAGES)) {
        steps_begin(engine, task->phases + (choice == AUTOTUNE_VOTE));
        return true;
    }
    list_remove(&engine->poller.node);
    engine->own->bypassed = call->number + 1;
    task->by_plan = call->run.direct = true;
    run_start(call, &call->spec, call->in, call->out, messages_ended);
    return false;
}

/* Works on the first task. Once that has ended, the team may be gone too. */
static enum steps_outcome advance(struct shm_engine *engine) {
    if (!engine->phase && !begin_task(engine))
        return STEPS_BYPASSED;
    struct shm_task *task = task_of(engine->call);
    enum steps_outcome outcome = steps_advance(engine);
    if (UNLIKELY(task->phase_count > 1) && outcome == STEPS_DONE && engine->phase == task->phases) {
        if (task->counts && !shm_task_check_counts(engine, task))
            return STEPS_FAILED;
        steps_begin(engine, engine->phase + 1);
        outcome = steps_advance(engine);
        outcome = outcome == STEPS_STUCK ? STEPS_MOVED : outcome;
    }
    if (UNLIKELY(task->autotune) && outcome == STEPS_DONE && !autotune_end(engine, task)) {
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

static void start_by_plan(struct shm_task *task) {
    task->by_plan = true;
    team_report_choice(task->call);
    plan_driver.start(task->call);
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
        team_retain(team);
        for (struct list *link; (link = list_pop(&engine->tasks));)
            start_by_plan(CONTAINER_OF(link, struct shm_task, link));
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
    if (UNLIKELY(engine->state == ENGINE_OFF)) {
        start_by_plan(task);
        return;
    }
    bool first = list_empty(&engine->tasks);
    list_append(&engine->tasks, &task->link);
    if (UNLIKELY(!first))
        return;
    if (UNLIKELY(engine->state == ENGINE_NEW))
        shm_engine_open(engine);
    else if (awaits_messages(call->team) || advance(engine) < STEPS_DONE)
        keep_polling(engine);
}

static bool opens_engine(const struct shm_engine *engine, const struct shm_task *task) {
    return engine->state < ENGINE_READY && task == first_task(engine);
}

/* No other member ever touches a call's buffers, so it can end at once. The slot is left as it is:
 * all later calls are stopped too, and others may still finish this one from what is there. */
static void stop(struct call *call) {
    struct shm_engine *engine = call->team->shm;
    struct shm_task *task = task_of(call);
    if (task->by_plan) {
        plan_driver.stop(call);
    } else if (opens_engine(engine, task)) {
        shm_engine_open_stop(engine);
    } else {
        leave_queue(engine, task);
        call_end(call);
    }
}

static int awaited(struct call *call, int *ranks, int capacity) {
    struct shm_engine *engine = call->team->shm;
    struct shm_task *task = task_of(call);
    if (!task->by_plan && first_task(engine)->by_plan)
        task = first_task(engine);
    if (task->by_plan)
        return plan_driver.awaited(task->call, ranks, capacity);
    if (opens_engine(engine, task))
        return shm_engine_open_awaited(engine, ranks, capacity);
    return engine->phase ? steps_awaited(engine, ranks, capacity) : 0;
}

static void forget(struct call *call) {
    free(call->driver_state);
}

static const struct driver shm_driver = {start, stop, awaited, forget};

/* ---- What other layers may ask ---- */

bool shm_engine_drives(const struct driver *driver) {
    return driver == &shm_driver;
}

bool shm_engine_is_idle(const struct shm_engine *engine) {
    return list_empty(&engine->tasks);
}

bool shm_engine_is_ready(const struct shm_engine *engine) {
    return engine->state == ENGINE_READY;
}

struct gpu_mailbox *shm_engine_mailbox(const struct shm_engine *engine, int member) {
    return &slot_of(engine, member)->gpu;
}

bool shm_engine_has_begun(const struct shm_engine *engine, int member, uint64_t number) {
    struct member_slot *slot = slot_of(engine, member);
    return slot->flags[engine->written % SLOT_FLAGS].sequence > engine->written ||
           slot->bypassed > number;
}

bool shm_engine_shows_arrivals(const struct call *call) {
    const struct shm_engine *engine = call->team->shm;
    return engine && engine->call == call && engine->phase && !engine->phase->number &&
           engine->read == engine->begin && engine->written > engine->begin;
}

bool shm_engine_has_entered(const struct shm_engine *engine, int member) {
    return slot_of(engine, member)->flags[engine->begin % SLOT_FLAGS].sequence > engine->begin;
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

/* The algorithm that reduces in the order of the ranks, as this engine does. */
static enum algorithm rank_order(enum coll_kind kind) {
    if (kind == COLL_SCAN)
        return ALGO_RING;
    return kind == COLL_REDUCE || kind == COLL_ALLREDUCE ? ALGO_LINEAR : ALGO_PAIRWISE;
}

weft_status shm_engine_adopt(struct call *call) {
    weft_team *team = call->team;
    const struct reducer *reducer = call->spec.call.reducer;
    bool simulated = !address_transports(team_address(team, 0));
    if (!call->whole || call->forced || team->size == 1 || team->group->placement.hosts.count > 1 ||
        simulated || call->element > SHM_ELEMENT_MAX)
        return WEFT_OK;
    if (reducer && !reducer->exact && (team->size > 2 || call->spec.choice.algorithm == ALGO_RING))
        call->spec.choice = (struct plan_choice){.algorithm = rank_order(call->spec.call.kind)};
    if (!team->shm && !(team->shm = shm_engine_new(team)))
        return error_no_memory("a collective");
    if (team->shm->state == ENGINE_OFF)
        return WEFT_OK;
    call->driver_state = shm_task_new(call);
    if (!call->driver_state)
        return error_no_memory("a collective");
    call->driver = &shm_driver;
    return WEFT_OK;
}

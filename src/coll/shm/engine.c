/* The driver of on-node collectives: which calls it takes, and their queue. A team's calls run one
 * after another, in the order posted, which is the same at every member. */
#include <stdlib.h>

#include "cm/address.h"
#include "coll/shm/state.h"
#include "coll/team/diagnostics.h"
#include "core/worker.h"

enum { RECENT_CALLS = 8 };

static struct job *job_of(const struct call *call) {
    return call->driver_state;
}

/* ---- Running ---- */

static void keep_polling(struct node *node);

static void leave_queue(struct node *node, struct job *job) {
    if (node->call == job->call) {
        node->call = NULL;
        node->stage = NULL;
    }
    list_remove(&job->link);
    if (list_empty(&node->jobs))
        list_remove(&node->poller.node);
}

static void messages_ended(struct call *call) {
    struct node *node = call->team->node;
    struct job *job = job_of(call);
    job->by_plan = false;
    autotune_end(node, job);
    leave_queue(node, job);
    if (!list_empty(&node->jobs))
        keep_polling(node);
    call_end(call);
}

/* False if it goes as messages. It may then have ended, and until it has, the others wait. */
static bool begin_job(struct node *node) {
    struct job *job = node_first_job(node);
    struct call *call = node->call = job->call;
    if (UNLIKELY(!job->stage_count)) {
        job_stage(node, job);
        autotune_enter(node, job);
    }
    enum node_way way = UNLIKELY(job->autotune) ? autotune_begin(node, job) : WAY_DESKS;
    if (LIKELY(way != WAY_MESSAGES)) {
        rounds_begin(node, job->stages + (way == WAY_VOTE));
        return true;
    }
    list_remove(&node->poller.node);
    node->own->bypassed = call->number + 1;
    job->by_plan = call->run.direct = true;
    run_start(call, &call->spec, call->in, call->out, messages_ended);
    return false;
}

/* Works on the first job. Once that has ended, the team may be gone too. */
static enum round_outcome advance(struct node *node) {
    if (!node->stage && !begin_job(node))
        return ROUNDS_BYPASSED;
    struct job *job = job_of(node->call);
    enum round_outcome outcome = rounds_advance(node);
    if (UNLIKELY(job->stage_count > 1) && outcome == ROUNDS_DONE && node->stage == job->stages) {
        if (job->tallies && !job_check_tallies(node, job))
            return ROUNDS_FAILED;
        rounds_begin(node, node->stage + 1);
        outcome = rounds_advance(node);
        outcome = outcome == ROUNDS_STUCK ? ROUNDS_MOVED : outcome;
    }
    if (UNLIKELY(job->autotune) && outcome == ROUNDS_DONE && !autotune_end(node, job)) {
        node->stage = NULL;
        outcome = ROUNDS_MOVED;
    }
    if (outcome == ROUNDS_MOVED)
        job->call->moved = true;
    if (outcome == ROUNDS_DONE) {
        leave_queue(node, job);
        call_end(job->call);
    }
    return outcome;
}

static unsigned poll_node(struct poller *poller) {
    return advance(CONTAINER_OF(poller, struct node, poller)) != ROUNDS_STUCK;
}

static bool arm_node(struct poller *poller) {
    struct node *node = CONTAINER_OF(poller, struct node, poller);
    return node->stage && rounds_arm(node);
}

static void keep_polling(struct node *node) {
    node->poller.poll = poll_node;
    node->poller.arm = arm_node;
    worker_add_poller(node->team->worker, &node->poller);
}

static void start_by_plan(struct job *job) {
    job->by_plan = true;
    survey_choice(job->call);
    plan_driver.start(job->call);
}

void node_opened(struct node *node) {
    struct job *first = node_first_job(node);
    if (first->call->stage != CALL_RUNNING) {
        leave_queue(node, first);
        call_end(first->call);
    } else if (node->state == NODE_READY) {
        keep_polling(node);
    } else {
        weft_team *team = node->team;
        team_retain(team);
        for (struct list *link; (link = list_pop(&node->jobs));)
            start_by_plan(CONTAINER_OF(link, struct job, link));
        team_release(team);
    }
}

/* A call that ends inside its post reads no messages, and these may tell of a disagreement. */
static bool awaits_messages(const weft_team *team) {
    return UNLIKELY(team->subsets.overdue_count);
}

static void start(struct call *call) {
    struct node *node = call->team->node;
    struct job *job = job_of(call);
    if (UNLIKELY(node->state == NODE_OFF)) {
        start_by_plan(job);
        return;
    }
    bool first = list_empty(&node->jobs);
    list_append(&node->jobs, &job->link);
    if (UNLIKELY(!first))
        return;
    if (UNLIKELY(node->state == NODE_NEW))
        node_open(node);
    else if (awaits_messages(call->team) || advance(node) < ROUNDS_DONE)
        keep_polling(node);
}

static bool opens_node(const struct node *node, const struct job *job) {
    return node->state < NODE_READY && job == node_first_job(node);
}

/* No other member ever touches a call's buffers, so it can end at once. The desk is left as it is:
 * all later calls are stopped too, and others may still finish this one from what is there. */
static void stop(struct call *call) {
    struct node *node = call->team->node;
    struct job *job = job_of(call);
    if (job->by_plan) {
        plan_driver.stop(call);
    } else if (opens_node(node, job)) {
        node_open_stop(node);
    } else {
        leave_queue(node, job);
        call_end(call);
    }
}

static int awaited(struct call *call, int *ranks, int room) {
    struct node *node = call->team->node;
    struct job *job = job_of(call);
    if (!job->by_plan && node_first_job(node)->by_plan)
        job = node_first_job(node);
    if (job->by_plan)
        return plan_driver.awaited(job->call, ranks, room);
    if (opens_node(node, job))
        return node_open_awaited(node, ranks, room);
    return node->stage ? rounds_awaited(node, ranks, room) : 0;
}

static void forget(struct call *call) {
    free(call->driver_state);
}

static const struct driver node_driver = {start, stop, awaited, forget};

/* ---- What other layers may ask ---- */

bool node_drives(const struct driver *driver) {
    return driver == &node_driver;
}

bool node_is_idle(const struct node *node) {
    return list_empty(&node->jobs);
}

bool node_is_ready(const struct node *node) {
    return node->state == NODE_READY;
}

struct gpu_mailbox *node_gpu_mailbox(const struct node *node, int member) {
    return &node_desk(node, member)->gpu;
}

bool node_has_begun(const struct node *node, int member, uint64_t number) {
    struct desk *desk = node_desk(node, member);
    return desk->posts[node->written % NODE_POSTS].stamp > node->written || desk->bypassed > number;
}

bool node_shows_arrivals(const struct call *call) {
    const struct node *node = call->team->node;
    return node && node->call == call && node->stage && !node->stage->number &&
           node->read == node->begin && node->written > node->begin;
}

bool node_has_entered(const struct node *node, int member) {
    return node_desk(node, member)->posts[node->begin % NODE_POSTS].stamp > node->begin;
}

/* ---- Repeating: an op and the call's bookkeeping would take longer than a small exchange ---- */

static struct call *find_recent(weft_team *team, uint64_t key, uint64_t count, const void *in,
                                void *out) {
    struct list *link = team->idle.next;
    for (int left = RECENT_CALLS; left && link != &team->idle; left--, link = link->next) {
        struct call *call = CONTAINER_OF(link, struct call, node);
        if (call->driver == &node_driver && job_of(call)->key == key &&
            call->shape.count == count && call_buffers_fit(call, (uintptr_t)in, (uintptr_t)out))
            return call;
    }
    return NULL;
}

/* start() finds the stage begun. */
static NOINLINE weft_status go_on_as_usual(struct call *call, weft_op *op) {
    weft_op own;
    weft_worker *worker = call->team->worker;
    call_take_idle(call);
    op = op_or(op, &own);
    weft_status status = call_start(call, op, 0);
    worker_leave(worker);
    return op_await(status, op, &own);
}

weft_status node_repeat(weft_team *team, uint64_t key, uint64_t count, const void *in, void *out,
                        weft_op *op) {
    worker_enter(team->worker);
    struct node *node = team->node;
    struct call *call = find_recent(team, key, count, in, out);
    if (!call || team->closed || team->failed_from != TEAM_HEALTHY || team->riding ||
        awaits_messages(team) || !list_empty(&node->jobs)) {
        worker_leave(team->worker);
        return WEFT_AGAIN;
    }
    call->in = (void *)in;
    call->out = out;
    call->number = team->sequence;
    call_sign(call, team->chain);
    node->call = call;
    if (!rounds_at_once(node, job_of(call)->stages))
        return go_on_as_usual(call, op);
    node->call = NULL;
    node->stage = NULL;
    call_take_number(call);
    worker_leave(team->worker);
    if (op)
        op->status = WEFT_OK;
    return WEFT_OK;
}

/* ---- Choosing ---- */

/* The plan that reduces in the order of the ranks, as the node does. */
static enum algorithm rank_order(enum coll_kind kind) {
    if (kind == COLL_SCAN)
        return ALGO_RING;
    return kind == COLL_REDUCE || kind == COLL_ALLREDUCE ? ALGO_LINEAR : ALGO_PAIRWISE;
}

weft_status node_adopt(struct call *call) {
    weft_team *team = call->team;
    const struct reducer *reducer = call->spec.call.reducer;
    bool simulated = !address_transports(team_address(team, 0));
    if (!call->whole || call->forced || team->size == 1 || team->placement.hosts.count > 1 ||
        simulated || call->element > NODE_LEAST)
        return WEFT_OK;
    if (reducer && !reducer->exact && (team->size > 2 || call->spec.choice.algorithm == ALGO_RING))
        call->spec.choice = (struct plan_choice){.algorithm = rank_order(call->spec.call.kind)};
    if (!team->node && !(team->node = node_new(team)))
        return error_no_memory("a collective");
    if (team->node->state == NODE_OFF)
        return WEFT_OK;
    call->driver_state = node_job_new(call);
    if (!call->driver_state)
        return error_no_memory("a collective");
    call->driver = &node_driver;
    return WEFT_OK;
}

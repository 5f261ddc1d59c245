/* Calls on subsets have no numbers, since a counter for each subset and tag could never be freed.
 * Those of one subset and tag run one after another and use the same message tags, so they match
 * because messages do in order.
 *
 * Nor can their signatures be chained. Instead each member sends that of each call to the others,
 * ahead of the call's data, and they compare it with their own. A call does not wait for that.
 *
 * In a large subset a member compares only with the one before it. That would let a member finish a
 * call on which others disagree, and take their messages of it for those of its next. So there, a
 * call in which members need not hear from each other first compares at distances 2, 4, 8 and so
 * on, each after the last. No data moves until all agree. */
#include "coll/team/subset.h"

#include <stdlib.h>

#include "coll/team/failure.h"
#include "core/worker.h"

/* Each comparison that is outstanding takes memory, so a member that only sends waits for the
 * others now and then. They may be waiting for it in turn: then it goes on, with a wider window. */
#define PATIENCE (100 * MILLISECOND)

enum {
    WINDOW = 256,
    ALL_PAIRS = 8, /* a larger subset is large */
    TAGS_KEPT = 256
};

/* A send or a receive of one signature. */
struct comparison {
    weft_op op;
    struct list node;  /* in call->comparisons or subsets->overdue */
    weft_team *team;   /* held */
    struct call *call; /* NULL once that has ended */
    int rank;
    bool sends;
    struct signature ours;
};

static struct comparison *comparison_at(struct list *node) {
    return CONTAINER_OF(node, struct comparison, node);
}

static struct call *queued_at(struct list *node) {
    return CONTAINER_OF(node, struct call, subset.queued);
}

/* ---- Comparing ---- */

static void agree_and_run(struct call *call);

/* Unless the call waits for it, an error is ignored: the calls that need that member see it. */
static void comparison_ended(weft_op *op) {
    struct comparison *comparison = CONTAINER_OF(op, struct comparison, op);
    weft_team *team = comparison->team;
    struct subsets *subsets = &team->subsets;
    struct call *call = comparison->call;
    list_remove(&comparison->node);
    subsets->overdue_count -= !call;
    if (op->status == WEFT_OK && !comparison->sends && op->data != comparison->ours.sent &&
        !team->closed) {
        team_disagrees(team, team->sequence, comparison->ours, comparison->rank, op->data);
    } else if (call && call->subset.distance && !team->closed) {
        call->subset.lost |= op->status != WEFT_OK;
        if (op->status != WEFT_OK)
            call_lost(call, comparison->rank, op->status, weft_op_error(op));
        else if (call->subset.state == SUBSET_AGREEING)
            agree_and_run(call);
    } else if (call && call->subset.state == SUBSET_THROTTLED &&
               list_empty(&call->subset.comparisons)) {
        subsets->window = max_u64(WINDOW, subsets->window / 2);
        subset_driver.stop(call);
    }
    free(comparison);
    team_release(team);
}

static void comparison_post(struct call *call, int index, bool sends) {
    weft_team *team = call->team;
    int rank = ranks_at(&call->spec.ranks, index);
    weft_peer *peer = team_peer(team, rank);
    struct comparison *comparison = peer ? malloc(sizeof *comparison) : NULL;
    if (!comparison) {
        call_fail(call, WEFT_ERR_NO_MEMORY, "%s ran out of memory",
                  team_name(team, team->rank).text);
        return;
    }
    comparison->op.callback = comparison_ended;
    comparison->op.timeout_ns = 0;
    comparison->team = team;
    comparison->call = call;
    comparison->rank = rank;
    comparison->sends = sends;
    comparison->ours = call->signature;
    list_append(&call->subset.comparisons, &comparison->node);
    team_retain(team);
    if (sends)
        team_note_sent(team, rank);
    uint64_t tag = call->tag | PLAN_TAG_UNUSED;
    uint32_t space = team_space(team->identity);
    weft_status status =
        sends ? team_channel_send(peer,
                                  WEFT_ARGS(weft_send_args, .flags = WEFT_HAS_DATA, .tag = tag,
                                            .data = call->signature.sent, .space = space),
                                  &comparison->op)
              : team_channel_recv(
                    team->worker,
                    WEFT_ARGS(weft_recv_args, .source = peer, .tag = tag, .space = space),
                    &comparison->op);
    if (status != WEFT_PENDING)
        comparison_ended(&comparison->op);
}

void subset_compare(struct call *call) {
    const struct ranks *ranks = &call->spec.ranks;
    int partners = ranks->size <= ALL_PAIRS ? ranks->size - 1 : 1;
    call->subset.distance =
        ranks->size > ALL_PAIRS && !coll_hears_from_all(call->spec.call.kind) ? 1 : 0;
    call->subset.lost = false;
    for (int step = 1; step <= partners; step++)
        comparison_post(call, (ranks->me + step) % ranks->size, true);
    for (int step = 1; step <= partners; step++)
        comparison_post(call, (ranks->me + ranks->size - step) % ranks->size, false);
}

/* ---- Taking turns ---- */

bool subset_enter(struct call *call) {
    struct map *last_by_tag = &call->team->subsets.last_by_tag;
    struct call *last = map_get(last_by_tag, call->tag);
    if (!map_put(last_by_tag, call->tag, call))
        return false;
    call->subset.state = SUBSET_POSTED;
    call->subset.before = last;
    call->subset.after = NULL;
    list_init(&call->subset.queued);
    list_init(&call->subset.comparisons);
    if (last)
        last->subset.after = call;
    return true;
}

static void dequeue(struct call *call) {
    struct subsets *subsets = &call->team->subsets;
    list_remove(&call->subset.queued);
    if (list_empty(&subsets->ready))
        list_remove(&subsets->poller.node);
    if (list_empty(&subsets->throttled))
        worker_stop_timer(call->team->worker, &subsets->patience);
}

/* The next call starts in progress, since a long queue that ended at once would fill the stack. */
void subset_leave(struct call *call) {
    struct subsets *subsets = &call->team->subsets;
    struct call *before = call->subset.before;
    struct call *after = call->subset.after;
    for (struct list *node; (node = list_pop(&call->subset.comparisons));) {
        comparison_at(node)->call = NULL;
        list_append(&subsets->overdue, node);
        subsets->overdue_count++;
    }
    if (before)
        before->subset.after = after;
    if (!after) {
        map_remove(&subsets->last_by_tag, call->tag);
        if (before)
            (void)!map_put(&subsets->last_by_tag, call->tag,
                           before); /* into the space just freed */
        else if (!subsets->last_by_tag.count && subsets->last_by_tag.capacity > TAGS_KEPT)
            map_free(&subsets->last_by_tag);
        return;
    }
    after->subset.before = before;
    if (before || after->subset.state != SUBSET_WAITING)
        return;
    if (list_empty(&subsets->ready))
        worker_add_poller(call->team->worker, &subsets->poller);
    list_append(&subsets->ready, &after->subset.queued);
}

/* ---- The driver ---- */

static void stop(struct call *call) {
    if (call->subset.state == SUBSET_RUNNING) {
        run_stop(call);
        return;
    }
    dequeue(call);
    call->subset.state = SUBSET_POSTED;
    call_end(call);
}

static void widen_window(struct timer *timer) {
    weft_team *team = CONTAINER_OF(timer, weft_team, subsets.patience);
    team->subsets.window = 2 * max_u64(team->subsets.window, team->subsets.overdue_count);
    team_retain(team);
    while (!list_empty(&team->subsets.throttled))
        stop(queued_at(team->subsets.throttled.next));
    team_release(team);
}

static void plans_ended(struct call *call) {
    struct subsets *subsets = &call->team->subsets;
    call->subset.state = SUBSET_POSTED;
    if (call->state != CALL_RUNNING || subsets->overdue_count < subsets->window ||
        list_empty(&call->subset.comparisons)) {
        call_end(call);
        return;
    }
    call->subset.state = SUBSET_THROTTLED;
    if (list_empty(&subsets->throttled))
        worker_start_timer(call->team->worker, &subsets->patience, PATIENCE, widen_window);
    list_append(&subsets->throttled, &call->subset.queued);
}

/* A comparison may end at once, and may fail the team, which stops the call. */
static void agree_and_run(struct call *call) {
    const weft_team *team = call->team;
    const struct ranks *ranks = &call->spec.ranks;
    struct subset_call *subset = &call->subset;
    subset->state = SUBSET_POSTED;
    while (subset->distance && !subset->lost && list_empty(&subset->comparisons)) {
        int64_t distance = 2 * (int64_t)subset->distance;
        subset->distance = distance < ranks->size ? (int)distance : 0;
        if (!subset->distance)
            break;
        comparison_post(call, (int)((ranks->me + distance) % ranks->size), true);
        if (team->failed_from == TEAM_HEALTHY)
            comparison_post(call, (int)((ranks->me - distance + ranks->size) % ranks->size), false);
        if (team->failed_from != TEAM_HEALTHY)
            return;
    }
    subset->state = subset->distance ? SUBSET_AGREEING : SUBSET_RUNNING;
    if (!subset->distance)
        run_start(call, &call->spec, call->in, call->out, plans_ended);
}

static void start(struct call *call) {
    if (call->subset.before)
        call->subset.state = SUBSET_WAITING;
    else
        agree_and_run(call);
}

static int awaited(struct call *call, int *ranks, int capacity) {
    if (call->subset.state != SUBSET_AGREEING)
        return call->subset.state == SUBSET_RUNNING ? run_awaited(call, ranks, capacity) : 0;
    int count = 0;
    LIST_EACH (node, &call->subset.comparisons) {
        if (count < capacity)
            ranks[count++] = comparison_at(node)->rank;
    }
    return count;
}

const struct driver subset_driver = {.start = start, .stop = stop, .awaited = awaited};

static unsigned start_ready(struct poller *poller) {
    struct call *call = queued_at(CONTAINER_OF(poller, struct subsets, poller)->ready.next);
    dequeue(call);
    start(call);
    return 1;
}

static bool never_sleep(struct poller *poller) {
    (void)poller;
    return false;
}

void subsets_init(struct subsets *subsets) {
    *subsets =
        (struct subsets){.poller = {.poll = start_ready, .arm = never_sleep}, .window = WINDOW};
    list_init(&subsets->poller.node);
    list_init(&subsets->ready);
    list_init(&subsets->throttled);
    list_init(&subsets->overdue);
}

static void cancel_receives(struct list *comparisons) {
    LIST_EACH (node, comparisons) {
        if (!comparison_at(node)->sends)
            op_cancel(&comparison_at(node)->op);
    }
}

void subsets_close(weft_team *team) {
    cancel_receives(&team->subsets.overdue);
    LIST_EACH (node, &team->calls) {
        struct call *call = CONTAINER_OF(node, struct call, node);
        if (!call->whole)
            cancel_receives(&call->subset.comparisons);
    }
}

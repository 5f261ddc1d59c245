/* Opening a team's segment, inside its first call on the node. The members meet, the others fetch
 * the segment from the first, and all vote. One that cannot map it sends everyone to the plans. */
#include <stdlib.h>

#include "base/fd.h"
#include "base/fence.h"
#include "cm/address.h"
#include "coll/shm/state.h"
#include "core/worker.h"
#include "mem/segment.h"

#define ROUND_SIZE (128 * KIB)

enum { ROUNDS_IN_RING = 4 };

enum { VOTE_MAPPED = 1 << 0, VOTE_ROOMY = 1 << 1, VOTE_FENCES = 1 << 2 };

struct node *node_new(weft_team *team) {
    size_t size = (size_t)team->size;
    struct node *node = calloc(1, sizeof *node + size * (sizeof *node->inputs + 1));
    if (!node)
        return NULL;
    node->team = team;
    node->size = team->size;
    node->me = team->rank;
    node->inputs = (const void **)(node + 1);
    node->votes = (uint8_t *)(node->inputs + size);
    node->fd = -1;
    node->round_size = ROUND_SIZE;
    while (node->round_size < size * NODE_LEAST)
        node->round_size *= 2;
    node->ring_size = ROUNDS_IN_RING * node->round_size;
    node->desk_size = sizeof(struct desk) + node->ring_size + node->round_size;
    list_init(&node->jobs);
    list_init(&node->poller.node);
    for (int rank = 0; rank < team->size; rank++)
        if (!(address_transports(team_address(team, rank)) & TRANSPORT_SHM))
            node->state = NODE_OFF;
    if (node->state == NODE_OFF)
        notes_skip(&team->notes, "shared memory", "a member has no shm; see its WEFT_TRANSPORTS");
    return node;
}

static void unmap(struct node *node) {
    segment_unmap(node->segment, (uint64_t)node->size * node->desk_size);
    node->segment = NULL;
}

void node_free(struct node *node) {
    if (node)
        unmap(node);
    free(node);
}

static weft_status map(struct node *node) {
    uint64_t size = (uint64_t)node->size * node->desk_size;
    return segment_map(node->fd, (void **)&node->segment, &size);
}

static weft_status offer(struct node *node) {
    weft_status status =
        segment_create("weft-team", (uint64_t)node->size * node->desk_size, &node->fd);
    if (status == WEFT_OK)
        status = context_offer(node->team->worker->context, node->team->identity, node->fd);
    return status == WEFT_OK ? map(node) : status;
}

static void explain(const struct node *node, const char *why) {
    notes_skip(&node->team->notes, "shared memory", "%s", why);
}

static struct call *opener(const struct node *node) {
    return node_first_job(node)->call;
}

/* Also the end of an opening that was stopped. */
static void count_votes(struct call *call) {
    struct node *node = call->team->node;
    unsigned all = call->stage == CALL_RUNNING ? UINT8_MAX : 0;
    for (int member = 0; member < node->size; member++)
        all &= node->votes[member];
    if (node->me == 0)
        context_withdraw(node->team->worker->context, node->team->identity);
    fd_close(&node->fd);
    run_free(&call->run);
    node->oversubscribed = !(all & VOTE_ROOMY);
    node->fenced = all & VOTE_FENCES;
    node->state = all & VOTE_MAPPED ? NODE_READY : NODE_OFF;
    if (node->state == NODE_READY) {
        node->own = node_desk(node, node->me);
        notes_use(&node->team->notes, "shared memory", "its collectives work directly in it%s",
                  node->oversubscribed ? ", with more members than cores" : "");
    } else {
        if (call->stage == CALL_RUNNING)
            explain(node, "another member could not map it");
        unmap(node);
    }
    node_opened(node);
}

static void vote(struct node *node, enum node_state state, void (*done)(struct call *call)) {
    node->state = state;
    node->votes[node->me] = (node->segment ? VOTE_MAPPED : 0) |
                            (node->team->worker->transports->oversubscribed ? 0 : VOTE_ROOMY) |
                            (fence_reaches_others() ? VOTE_FENCES : 0);
    run_start(opener(node), &node->ballot, NULL, node->votes, done);
}

static void fetched(weft_op *op) {
    struct node *node = CONTAINER_OF(op, struct node, fetch);
    if (opener(node)->stage != CALL_RUNNING) {
        count_votes(opener(node));
        return;
    }
    if (op->status != WEFT_OK)
        explain(node, weft_op_error(op));
    else if (map(node) != WEFT_OK)
        explain(node, weft_last_error());
    vote(node, NODE_VOTING, count_votes);
}

/* Without a free descriptor a fetch would wait out WEFT_CONNECT_TIMEOUT, and the team with it. */
static bool can_fetch(const struct node *node) {
    int fd = -1;
    bool can = segment_create("weft-probe", 0, &fd) == WEFT_OK;
    fd_close(&fd);
    if (!can)
        explain(node, weft_last_error());
    return can;
}

static void met(struct call *call) {
    struct node *node = call->team->node;
    if (call->stage != CALL_RUNNING || !(node->votes[0] & VOTE_MAPPED)) {
        count_votes(call);
        return;
    }
    weft_peer *first = node->me && can_fetch(node) ? team_peer(node->team, 0) : NULL;
    if (!first) {
        vote(node, NODE_VOTING, count_votes);
        return;
    }
    node->state = NODE_FETCHING;
    node->fetch.callback = fetched;
    if (peer_fetch(first, node->team->identity, &node->fd, &node->fetch) != WEFT_PENDING)
        fetched(&node->fetch);
}

void node_open(struct node *node) {
    node->ballot = (struct plan_spec){
        .call = {.kind = COLL_ALLGATHER, .in_place = true, .size = 1, .count = 1},
        .ranks = {.size = node->size, .me = node->me, .stride = 1},
        .choice = {.algorithm = node->size <= NODE_ALL_PAIRS ? ALGO_PAIRWISE : ALGO_BRUCK}};
    if (node->me == 0 && offer(node) != WEFT_OK)
        explain(node, weft_last_error());
    vote(node, NODE_MEETING, met);
}

void node_open_stop(struct node *node) {
    if (node->state == NODE_FETCHING)
        op_cancel(&node->fetch);
    else
        run_stop(opener(node));
}

int node_open_awaited(struct node *node, int *ranks, int room) {
    if (node->state != NODE_FETCHING)
        return run_awaited(opener(node), ranks, room);
    ranks[0] = 0;
    return 1;
}

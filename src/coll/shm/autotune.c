/* Large calls can go through the desks, which copies twice, or as messages that are read directly,
 * which costs system calls. Which is faster depends on the processor, on where the cores are, and
 * on whether the data is still in a cache. So the members time both, add up their times, and all
 * take the winner until the next contest. Both ways give the same bits. */
#include <string.h>

#include "coll/shm/state.h"
#include "core/worker.h"

#define CONTESTED (64 * KIB) /* from here up, a message is not copied with its envelope */

enum { VOTE_TURN = 2 * AUTOTUNE_RUNS, AUTOTUNE_PERIOD = 512 };

/* Other plans move a byte more than once, or have counts that only some members know. */
static bool has_rival(const struct node *node, enum coll_kind kind) {
    if (kind == COLL_ALLREDUCE || kind == COLL_REDUCE)
        return node->size == 2;
    return kind == COLL_BROADCAST || kind == COLL_GATHER || kind == COLL_SCATTER ||
           kind == COLL_ALLGATHER || kind == COLL_ALLTOALL || kind == COLL_REDUCE_SCATTER;
}

void autotune_enter(struct node *node, struct job *job) {
    const struct coll_call *call = &job->call->spec.call;
    uint64_t bytes = call->count * call->size;
    /* On a oversubscribed host, times tell of the scheduler alone. */
    if (bytes < CONTESTED || node->oversubscribed || node->size > NODE_ALL_PAIRS ||
        !has_rival(node, call->kind))
        return;
    int size_class = 0;
    while (size_class < AUTOTUNE_CLASSES - 1 && bytes >= CONTESTED << 2 * (size_class + 1))
        size_class++;
    job->autotune = &node->autotunes[call->kind][size_class];
    job->scratch = job->autotune->times;
    job->key = JOB_NO_KEY;
    (void)!reducer_init(&node->sum, WEFT_U32, WEFT_SUM);
    job_stage_vote(node, job, &node->sum, sizeof job->autotune->times);
}

enum node_way autotune_begin(struct node *node, struct job *job) {
    const struct autotune *autotune = job->autotune;
    if (autotune->turn >= VOTE_TURN)
        return autotune->turn == VOTE_TURN ? WAY_VOTE : autotune->winner;
    node->began = worker_now(node->team->worker);
    return autotune->turn < AUTOTUNE_RUNS ? WAY_DESKS : WAY_MESSAGES;
}

static uint32_t best_of(const uint32_t *times) {
    uint32_t best = UINT32_MAX;
    for (int run = 0; run < AUTOTUNE_RUNS; run++)
        best = times[run] < best ? times[run] : best;
    return best;
}

bool autotune_end(struct node *node, struct job *job) {
    struct autotune *autotune = job->autotune;
    const struct coll_call *call = &job->call->spec.call;
    unsigned turn = autotune->turn;
    autotune->turn = (turn + 1) % AUTOTUNE_PERIOD;
    if (turn < VOTE_TURN) {
        uint64_t took = worker_now(node->team->worker) - node->began;
        autotune->times[turn] = (uint32_t)min_u64(took * 16 / (call->count * call->size / KIB),
                                                  UINT32_MAX / NODE_ALL_PAIRS);
    } else if (turn == VOTE_TURN) {
        bool desks = best_of(autotune->times) <= best_of(autotune->times + AUTOTUNE_RUNS);
        autotune->winner = desks ? WAY_DESKS : WAY_MESSAGES;
        if (!desks)
            notes_use(&node->team->notes, "direct copies",
                      "for large calls, whenever they are timed to be faster than the desks");
    }
    return turn != VOTE_TURN;
}

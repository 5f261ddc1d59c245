/* A large call can go through the slots, which copies twice, or as messages that are read by CMA,
 * which costs system calls. Which is faster depends on the processor, on where the cores are, and
 * on whether the data is still in a cache. So the members time both, add up their times, and all
 * use the faster until they measure again. Both give the same bits. */
#include <string.h>

#include "coll/shm/state.h"
#include "core/worker.h"

#define AUTOTUNE_FROM (64 * KIB) /* from here up, a message is not copied with its envelope */

enum { VOTE_TURN = 2 * AUTOTUNE_RUNS, AUTOTUNE_PERIOD = 512 };

/* Other plans move a byte more than once, or have counts that only some members know. */
static bool messages_can_win(const struct shm_engine *engine, enum coll_kind kind) {
    if (kind == COLL_ALLREDUCE || kind == COLL_REDUCE)
        return engine->ranks.size == 2;
    return kind == COLL_BROADCAST || kind == COLL_GATHER || kind == COLL_SCATTER ||
           kind == COLL_ALLGATHER || kind == COLL_ALLTOALL || kind == COLL_REDUCE_SCATTER;
}

void autotune_enter(struct shm_engine *engine, struct shm_task *task) {
    const struct coll_call *call = &task->call->spec.call;
    uint64_t bytes = call->count * call->size;
    /* On an oversubscribed host, the times would only measure the scheduler. */
    if (bytes < AUTOTUNE_FROM || engine->oversubscribed || !messages_can_win(engine, call->kind))
        return;
    int size_class = 0;
    while (size_class < AUTOTUNE_CLASSES - 1 && bytes >= AUTOTUNE_FROM << 2 * (size_class + 1))
        size_class++;
    task->autotune = &engine->autotunes[call->kind][size_class];
    task->scratch = task->autotune->times;
    task->key = NO_REPEAT_KEY;
    (void)!reducer_init(&engine->sum, WEFT_U32, WEFT_SUM);
    shm_task_schedule_vote(engine, task, &engine->sum, sizeof task->autotune->times);
}

enum autotune_choice autotune_begin(struct shm_engine *engine, struct shm_task *task) {
    const struct autotune *autotune = task->autotune;
    if (autotune->turn >= VOTE_TURN)
        return autotune->turn == VOTE_TURN ? AUTOTUNE_VOTE : autotune->winner;
    engine->began = worker_now(engine->team->worker);
    return autotune->turn < AUTOTUNE_RUNS ? AUTOTUNE_SLOTS : AUTOTUNE_MESSAGES;
}

static uint32_t best_of(const uint32_t *times) {
    uint32_t best = UINT32_MAX;
    for (int run = 0; run < AUTOTUNE_RUNS; run++)
        best = times[run] < best ? times[run] : best;
    return best;
}

bool autotune_end(struct shm_engine *engine, struct shm_task *task) {
    struct autotune *autotune = task->autotune;
    const struct coll_call *call = &task->call->spec.call;
    unsigned turn = autotune->turn;
    autotune->turn = (turn + 1) % AUTOTUNE_PERIOD;
    if (turn < VOTE_TURN) {
        uint64_t took = worker_now(engine->team->worker) - engine->began;
        autotune->times[turn] = (uint32_t)min_u64(took * 16 / (call->count * call->size / KIB),
                                                  UINT32_MAX / SHM_GROUP_MAX);
    } else if (turn == VOTE_TURN) {
        bool slots_win = best_of(autotune->times) <= best_of(autotune->times + AUTOTUNE_RUNS);
        autotune->winner = slots_win ? AUTOTUNE_SLOTS : AUTOTUNE_MESSAGES;
        if (!slots_win)
            notes_use(
                &engine->team->notes, "direct copies",
                "for large calls, at sizes where messages measured faster than shared memory");
    }
    return turn != VOTE_TURN;
}

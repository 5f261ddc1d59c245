/* Opens a team's segment, inside the first call that the engine takes. Member 0 makes it and says
 * so, the others fetch its descriptor, and all vote. If any member cannot map it, the whole team
 * uses messages. */
#include <stdlib.h>

#include "base/fd.h"
#include "base/fence.h"
#include "cm/address.h"
#include "coll/shm/state.h"
#include "core/worker.h"
#include "mem/segment.h"

#define STEP_SIZE (128 * KIB)

enum { STEPS_IN_RING = 4 };

enum { VOTE_MAPPED = 1 << 0, VOTE_ENOUGH_CORES = 1 << 1, VOTE_FENCES = 1 << 2 };

struct shm_engine *shm_engine_new(weft_team *team) {
    size_t size = (size_t)team->size;
    struct shm_engine *engine = calloc(1, sizeof *engine + size * (sizeof *engine->inputs + 1));
    if (!engine)
        return NULL;
    engine->team = team;
    engine->size = team->size;
    engine->me = team->rank;
    engine->inputs = (const void **)(engine + 1);
    engine->votes = (uint8_t *)(engine->inputs + size);
    engine->fd = -1;
    engine->step_size = STEP_SIZE;
    while (engine->step_size < size * SHM_ELEMENT_MAX)
        engine->step_size *= 2;
    engine->ring_size = STEPS_IN_RING * engine->step_size;
    engine->slot_size = sizeof(struct member_slot) + engine->ring_size + engine->step_size;
    list_init(&engine->tasks);
    list_init(&engine->poller.node);
    for (int rank = 0; rank < team->size; rank++)
        if (!(address_transports(team_address(team, rank)) & TRANSPORT_SHM))
            engine->state = ENGINE_OFF;
    if (engine->state == ENGINE_OFF)
        notes_skip(&team->notes, "shared memory", "a member has no shm; see its WEFT_TRANSPORTS");
    return engine;
}

static void unmap(struct shm_engine *engine) {
    segment_unmap(engine->segment, (uint64_t)engine->size * engine->slot_size);
    engine->segment = NULL;
}

void shm_engine_free(struct shm_engine *engine) {
    if (engine)
        unmap(engine);
    free(engine);
}

static weft_status map(struct shm_engine *engine) {
    uint64_t size = (uint64_t)engine->size * engine->slot_size;
    return segment_map(engine->fd, (void **)&engine->segment, &size);
}

static weft_status offer(struct shm_engine *engine) {
    weft_status status =
        segment_create("weft-team", (uint64_t)engine->size * engine->slot_size, &engine->fd);
    if (status == WEFT_OK)
        status = context_offer(engine->team->worker->context, engine->team->identity, engine->fd);
    return status == WEFT_OK ? map(engine) : status;
}

static void explain(const struct shm_engine *engine, const char *why) {
    notes_skip(&engine->team->notes, "shared memory", "%s", why);
}

static struct call *opening_call(const struct shm_engine *engine) {
    return first_task(engine)->call;
}

/* Ends the opening, also if its call was stopped. */
static void count_votes(struct call *call) {
    struct shm_engine *engine = call->team->shm;
    unsigned all = call->state == CALL_RUNNING ? UINT8_MAX : 0;
    for (int member = 0; member < engine->size; member++)
        all &= engine->votes[member];
    if (engine->me == 0)
        context_withdraw(engine->team->worker->context, engine->team->identity);
    fd_close(&engine->fd);
    run_free(&call->run);
    engine->oversubscribed = !(all & VOTE_ENOUGH_CORES);
    engine->fenced = all & VOTE_FENCES;
    engine->state = all & VOTE_MAPPED ? ENGINE_READY : ENGINE_OFF;
    if (engine->state == ENGINE_READY) {
        engine->own = slot_of(engine, engine->me);
        notes_use(&engine->team->notes, "shared memory", "its collectives work directly in it%s",
                  engine->oversubscribed ? ", with more members than cores" : "");
    } else {
        if (call->state == CALL_RUNNING)
            explain(engine, "another member could not map it");
        unmap(engine);
    }
    shm_engine_opened(engine);
}

static void vote(struct shm_engine *engine, enum engine_state state,
                 void (*done)(struct call *call)) {
    engine->state = state;
    engine->votes[engine->me] =
        (engine->segment ? VOTE_MAPPED : 0) |
        (engine->team->worker->transports->oversubscribed ? 0 : VOTE_ENOUGH_CORES) |
        (fence_reaches_others() ? VOTE_FENCES : 0);
    run_start(opening_call(engine), &engine->vote_spec, NULL, engine->votes, done);
}

static void fetched(weft_op *op) {
    struct shm_engine *engine = CONTAINER_OF(op, struct shm_engine, fetch);
    if (opening_call(engine)->state != CALL_RUNNING) {
        count_votes(opening_call(engine));
        return;
    }
    if (op->status != WEFT_OK)
        explain(engine, weft_op_error(op));
    else if (map(engine) != WEFT_OK)
        explain(engine, weft_last_error());
    vote(engine, ENGINE_VOTING, count_votes);
}

/* Without a free descriptor a fetch would wait out WEFT_CONNECT_TIMEOUT, and the team with it. */
static bool can_fetch(const struct shm_engine *engine) {
    int fd = -1;
    bool can = segment_create("weft-probe", 0, &fd) == WEFT_OK;
    fd_close(&fd);
    if (!can)
        explain(engine, weft_last_error());
    return can;
}

static void offer_known(struct call *call) {
    struct shm_engine *engine = call->team->shm;
    if (call->state != CALL_RUNNING || !(engine->votes[0] & VOTE_MAPPED)) {
        count_votes(call);
        return;
    }
    weft_peer *first = engine->me && can_fetch(engine) ? team_peer(engine->team, 0) : NULL;
    if (!first) {
        vote(engine, ENGINE_VOTING, count_votes);
        return;
    }
    engine->state = ENGINE_FETCHING;
    engine->fetch.callback = fetched;
    if (peer_fetch(first, engine->team->identity, &engine->fd, &engine->fetch) != WEFT_PENDING)
        fetched(&engine->fetch);
}

void shm_engine_open(struct shm_engine *engine) {
    engine->vote_spec = (struct plan_spec){
        .call = {.kind = COLL_ALLGATHER, .in_place = true, .size = 1, .count = 1},
        .ranks = {.size = engine->size, .me = engine->me, .stride = 1},
        .choice = {.algorithm = engine->size <= SHM_ALL_PAIRS ? ALGO_PAIRWISE : ALGO_BRUCK}};
    if (engine->me == 0 && offer(engine) != WEFT_OK)
        explain(engine, weft_last_error());
    vote(engine, ENGINE_OFFERING, offer_known);
}

void shm_engine_open_stop(struct shm_engine *engine) {
    if (engine->state == ENGINE_FETCHING)
        op_cancel(&engine->fetch);
    else
        run_stop(opening_call(engine));
}

int shm_engine_open_awaited(struct shm_engine *engine, int *ranks, int capacity) {
    if (engine->state != ENGINE_FETCHING)
        return run_awaited(opening_call(engine), ranks, capacity);
    ranks[0] = 0;
    return 1;
}

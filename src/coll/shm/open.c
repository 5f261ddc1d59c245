/* Opens a team's engine, inside the first call for which that pays. Each member of the host tells
 * the others where its slot is and where it runs, maps the segments of its neighbours, and votes.
 * If any member fails, all use messages, and try again much later. */
#include <stdlib.h>

#include "base/fence.h"
#include "coll/shm/state.h"
#include "core/peer.h"
#include "core/worker.h"

enum { CALLS_BEFORE_REOPENING = 1024 };

enum { VOTE_ABLE = 1 << 0, VOTE_ENOUGH_CORES = 1 << 1, VOTE_FENCES = 1 << 2 };

struct member_offer {
    uint64_t token;  /* of its segment */
    uint32_t offset; /* of its slot there */
    int16_t package, node, cache;
    uint8_t vote;
};

struct shm_opening {
    struct shm_engine *engine;
    struct plan_spec spec; /* of the allgather that is running */
    struct shm_attachment attachment;
    int attached;   /* how many neighbours */
    uint8_t *votes; /* by member */
    struct member_offer offers[];
};

static void explain(const struct shm_engine *engine, const char *why) {
    notes_skip(&engine->team->notes, "shared memory", "%s", why);
}

static struct call *opening_call(const struct shm_engine *engine) {
    return first_task(engine)->call;
}

/* In a single group it connects all pairs, so that each member sees any other's death. */
static void allgather(struct shm_engine *engine, void *blocks, uint64_t bytes,
                      void (*done)(struct call *call)) {
    struct call *call = opening_call(engine);
    engine->opening->spec = (struct plan_spec){
        .call = {.kind = COLL_ALLGATHER, .in_place = true, .size = 1, .count = bytes},
        .ranks = engine->ranks,
        .choice = {.algorithm = engine->ranks.size <= SHM_GROUP_MAX ? ALGO_PAIRWISE : ALGO_BRUCK}};
    run_free(&call->run);
    run_start(call, &engine->opening->spec, NULL, blocks, done);
}

/* ---- The end ---- */

static struct member_slot *slot_of(const struct shm_engine *engine, int member) {
    for (int at = 0; at < engine->neighbour_count; at++)
        if (engine->neighbours[at].member == member)
            return engine->neighbours[at].slot;
    return member == engine->ranks.me ? engine->own : NULL;
}

static void become_ready(struct shm_engine *engine, unsigned votes) {
    engine->state = ENGINE_READY;
    engine->oversubscribed = !(votes & VOTE_ENOUGH_CORES);
    engine->fenced = votes & VOTE_FENCES;
    for (int number = 0; number < engine->group_count; number++) {
        struct shm_group *group = &engine->groups[number];
        group->number = (uint8_t)number;
        for (int member = 0; member < group->shape.size; member++)
            group->slots[member] = slot_of(engine, group->shape.members[member]);
    }
    notes_use(&engine->team->notes, "shared memory", "its collectives work directly in it%s%s",
              engine->ranks.map ? " inside this host" : "",
              engine->oversubscribed ? ", with more members than cores" : "");
}

/* `votes` has the bits that every member gave. */
static void end_opening(struct shm_engine *engine, unsigned votes) {
    struct call *call = opening_call(engine);
    run_free(&call->run);
    free(engine->opening);
    engine->opening = NULL;
    if (call->state == CALL_RUNNING && (votes & VOTE_ABLE)) {
        become_ready(engine, votes);
    } else {
        if (call->state == CALL_RUNNING)
            explain(engine, "another member could not make or map it");
        engine->state = ENGINE_OFF;
        engine->reopen_from = call->number + CALLS_BEFORE_REOPENING;
        shm_pool_release(engine);
    }
    shm_engine_opened(engine);
}

static void count_votes(struct call *call) {
    struct shm_engine *engine = call->team->shm;
    unsigned all = UINT8_MAX;
    for (int member = 0; member < engine->ranks.size; member++)
        all &= engine->opening->votes[member];
    end_opening(engine, all);
}

static void vote(struct shm_engine *engine, bool able) {
    engine->state = ENGINE_VOTING;
    engine->opening->votes[engine->ranks.me] =
        (able ? VOTE_ABLE : 0) |
        (engine->team->worker->transports->oversubscribed ? 0 : VOTE_ENOUGH_CORES) |
        (fence_heavy_is_cheap() ? VOTE_FENCES : 0);
    allgather(engine, engine->opening->votes, 1, count_votes);
}

/* ---- Mapping the neighbours, one at a time so that it takes one descriptor ---- */

static weft_status map_next(struct shm_engine *engine, const struct shm_attachment *fresh) {
    struct shm_opening *opening = engine->opening;
    struct shm_neighbour *neighbour = &engine->neighbours[opening->attached];
    const struct member_offer *offer = &opening->offers[neighbour->member];
    weft_status status = shm_pool_map(engine, neighbour, offer->token, offer->offset, fresh);
    if (status == WEFT_AGAIN) {
        opening->attachment.base = NULL;
        status = engine->system->attach(engine->system, neighbour->peer, offer->token,
                                        &opening->attachment);
        if (status == WEFT_OK)
            status =
                shm_pool_map(engine, neighbour, offer->token, offer->offset, &opening->attachment);
    }
    opening->attached += status == WEFT_OK;
    return status;
}

static void map_the_rest(struct shm_engine *engine, weft_status status) {
    engine->state = ENGINE_ATTACHING;
    while (status == WEFT_OK && engine->opening->attached < engine->neighbour_count)
        status = map_next(engine, NULL);
    if (status < WEFT_OK)
        explain(engine, weft_last_error());
    if (status != WEFT_PENDING)
        vote(engine, status == WEFT_OK);
}

static void attached(struct shm_attachment *attachment) {
    struct shm_engine *engine = CONTAINER_OF(attachment, struct shm_opening, attachment)->engine;
    weft_status status = attachment->base ? map_next(engine, attachment) : WEFT_ERR_SYSTEM;
    if (opening_call(engine)->state == CALL_RUNNING)
        map_the_rest(engine, status);
    else
        end_opening(engine, 0);
}

/* ---- Groups and neighbours ---- */

static bool make_groups(struct shm_engine *engine) {
    int size = engine->ranks.size;
    if (size > SHM_GROUP_MAX) {
        struct topology_place *places = malloc((size_t)size * sizeof *places);
        const struct member_offer *offers = engine->opening->offers;
        for (int at = 0; places && at < size; at++)
            places[at] =
                (struct topology_place){offers[at].package, offers[at].node, offers[at].cache};
        bool made = places && hierarchy_make(engine, places);
        free(places);
        return made;
    }
    if (!(engine->groups = calloc(1, sizeof *engine->groups)))
        return false;
    engine->group_count = 1;
    engine->groups->shape = (struct tree_group){.size = size, .me = engine->ranks.me};
    for (int member = 0; member < size; member++)
        engine->groups->shape.members[member] = (uint16_t)member;
    return true;
}

static bool add_neighbour(struct shm_engine *engine, int member) {
    bool known = member == engine->ranks.me;
    for (int at = 0; at < engine->neighbour_count; at++)
        known |= engine->neighbours[at].member == member;
    if (known)
        return true;
    weft_peer *peer = team_peer(engine->team, ranks_at(&engine->ranks, member));
    if (!peer)
        return false;
    peer_retain(peer);
    engine->neighbours[engine->neighbour_count++] =
        (struct shm_neighbour){.member = member, .peer = peer};
    return true;
}

static bool find_neighbours(struct shm_engine *engine) {
    size_t most = 1;
    for (int number = 0; number < engine->group_count; number++)
        most += (size_t)engine->groups[number].shape.size - 1;
    if (!(engine->neighbours = calloc(most, sizeof *engine->neighbours)))
        return false;
    for (int number = 0; number < engine->group_count; number++) {
        const struct tree_group *group = &engine->groups[number].shape;
        for (int member = 0; member < group->size; member++)
            if (!add_neighbour(engine, group->members[member]))
                return false;
    }
    return true;
}

/* ---- The beginning ---- */

static void offers_known(struct call *call) {
    struct shm_engine *engine = call->team->shm;
    bool able = call->state == CALL_RUNNING;
    for (int member = 0; able && member < engine->ranks.size; member++)
        able = engine->opening->offers[member].vote & VOTE_ABLE;
    if (!able)
        end_opening(engine, 0);
    else if (make_groups(engine) && find_neighbours(engine))
        map_the_rest(engine, WEFT_OK);
    else
        map_the_rest(engine, error_no_memory("a team's shared memory"));
}

void shm_engine_open(struct shm_engine *engine) {
    size_t size = (size_t)engine->ranks.size;
    struct shm_opening *opening =
        calloc(1, sizeof *opening + size * (sizeof(struct member_offer) + 1));
    if (!opening) {
        call_fail(opening_call(engine), WEFT_ERR_NO_MEMORY, "%s ran out of memory",
                  team_name(engine->team, engine->team->rank).text);
        return;
    }
    engine->opening = opening;
    engine->state = ENGINE_OFFERING;
    opening->engine = engine;
    opening->attachment.done = attached;
    opening->votes = (uint8_t *)(opening->offers + size);
    fence_note_local_ranks((unsigned)size);

    struct member_offer *offer = &opening->offers[engine->ranks.me];
    if (shm_pool_take_slot(engine, &offer->token, &offer->offset) == WEFT_OK)
        offer->vote = VOTE_ABLE;
    else
        explain(engine, weft_last_error());
    if (size > SHM_GROUP_MAX) {
        struct topology_place place = engine->system->place(engine->system);
        offer->package = (int16_t)place.package;
        offer->node = (int16_t)place.node;
        offer->cache = (int16_t)place.cache;
    }
    allgather(engine, opening->offers, sizeof *offer, offers_known);
}

void shm_engine_open_stop(struct shm_engine *engine) {
    if (engine->state == ENGINE_ATTACHING)
        op_cancel(&engine->opening->attachment.op);
    else
        run_stop(opening_call(engine));
}

int shm_engine_open_awaited(struct shm_engine *engine, int *ranks, int capacity) {
    if (engine->state != ENGINE_ATTACHING)
        return run_awaited(opening_call(engine), ranks, capacity);
    ranks[0] = ranks_at(&engine->ranks, engine->neighbours[engine->opening->attached].member);
    return 1;
}

/* What all teams of a worker share: its segment, and its mappings of other workers' segments.
 *
 * The segment has some slots and then as many rings. Only pages that were touched take memory. A
 * team keeps its slot, but has a ring only until another team needs one and all its data has been
 * read. So memory grows with the teams that have data in flight, and none waits for another's. */
#include <stdlib.h>
#include <string.h>

#include "coll/shm/state.h"
#include "core/peer.h"
#include "core/worker.h"

#define SLOT_SIZE (12 * KIB)
#define RING_BLOCK (RING_SIZE + STEP_SIZE)
#define TRIM_PERIOD (100 * MILLISECOND)

enum {
    SLOTS_MAX = 256,
    WARM_SLOTS = 4, /* these keep their pages while they are free */
    IDLE_MAPPINGS = 64
};

_Static_assert(sizeof(struct member_slot) <= SLOT_SIZE, "a slot must fit");

struct shm_mapping {
    uint64_t token;
    void *base;
    uint64_t size;
    unsigned users;
    struct list link; /* in pool->idle, if it has no users */
};

struct shm_pool {
    struct extension extension;
    weft_worker *worker;
    struct shm_system *system;
    char *base; /* NULL until the first slot is taken */
    uint64_t token;
    int capacity;
    bool slot_taken[SLOTS_MAX], ring_taken[SLOTS_MAX];
    struct list with_rings; /* engines, by `ring_link` */
    struct list retired;    /* engines, by `retired_link` */
    struct timer trim_timer;
    struct map mappings; /* by token */
    struct list idle;    /* mappings, the oldest first */
    unsigned idle_count;
};

static int take_lowest(bool *taken, int capacity) {
    bool *free_one = memchr(taken, false, (size_t)capacity);
    if (!free_one)
        return -1;
    *free_one = true;
    return (int)(free_one - taken);
}

/* Whether the neighbour will read no more of ours. The load pairs with the store in
 * shm_engine_free(). */
static bool has_left(const struct shm_engine *engine, const struct shm_neighbour *neighbour) {
    return atomic_load_explicit(&neighbour->slot->owner, memory_order_acquire) !=
               engine->first_step ||
           neighbour->peer->status < WEFT_OK;
}

/* ---- Mappings ---- */

static void drop_oldest_mapping(struct shm_pool *pool) {
    struct shm_mapping *mapping = CONTAINER_OF(list_pop(&pool->idle), struct shm_mapping, link);
    pool->idle_count--;
    map_remove(&pool->mappings, mapping->token);
    pool->system->detach(pool->system, mapping->base, mapping->size);
    free(mapping);
}

/* It is kept for a while, since the next team is likely to have the same members. */
static void release_mapping(struct shm_pool *pool, struct shm_mapping *mapping) {
    if (!mapping || --mapping->users)
        return;
    list_append(&pool->idle, &mapping->link);
    if (++pool->idle_count > IDLE_MAPPINGS)
        drop_oldest_mapping(pool);
}

static struct shm_mapping *add_mapping(struct shm_pool *pool, uint64_t token,
                                       const struct shm_attachment *fresh) {
    struct shm_mapping *mapping = malloc(sizeof *mapping);
    if (!mapping || !map_put(&pool->mappings, token, mapping)) {
        free(mapping);
        return NULL;
    }
    *mapping = (struct shm_mapping){.token = token, .base = fresh->base, .size = fresh->size};
    list_append(&pool->idle, &mapping->link);
    pool->idle_count++;
    return mapping;
}

weft_status shm_pool_map(struct shm_engine *engine, struct shm_neighbour *neighbour, uint64_t token,
                         uint32_t offset, const struct shm_attachment *fresh) {
    struct shm_pool *pool = engine->pool;
    struct shm_mapping *known = map_get(&pool->mappings, token);
    if (!known && !fresh)
        return WEFT_AGAIN;
    struct shm_mapping *mapping = known ? known : add_mapping(pool, token, fresh);
    if (fresh && (known || !mapping)) /* another team may have attached it meanwhile */
        pool->system->detach(pool->system, fresh->base, fresh->size);
    if (!mapping)
        return error_no_memory("a team's shared memory");
    if (!mapping->users++) {
        list_remove(&mapping->link);
        pool->idle_count--;
    }
    neighbour->mapping = mapping;
    if (offset + SLOT_SIZE > mapping->size)
        return error_set(WEFT_ERR_INVALID, "the slot of %s lies outside its segment",
                         neighbour->peer->name);
    neighbour->slot = (struct member_slot *)((char *)mapping->base + offset);
    return WEFT_OK;
}

/* ---- Rings ---- */

static char *ring_at(const struct shm_pool *pool, int index) {
    return pool->base + round_up((uint64_t)pool->capacity * SLOT_SIZE, 64 * KIB) +
           (uint64_t)index * RING_BLOCK;
}

static bool needs_ring(const struct shm_engine *engine) {
    if (engine->phase)
        return true;
    for (int at = 0; engine->released < engine->written && at < engine->neighbour_count; at++) {
        const struct shm_neighbour *neighbour = &engine->neighbours[at];
        /* Pairs with the store in read_step(). */
        if (atomic_load_explicit(&neighbour->slot->read, memory_order_acquire) < engine->written &&
            !has_left(engine, neighbour))
            return true;
    }
    return false;
}

static char *give_up_ring(struct shm_engine *engine) {
    char *ring = engine->ring;
    engine->ring = NULL;
    list_remove(&engine->ring_link);
    return ring;
}

/* Only the first ring keeps its pages while it is free. */
static void free_ring(struct shm_engine *engine) {
    struct shm_pool *pool = engine->pool;
    char *ring = give_up_ring(engine);
    uint64_t index = (uint64_t)(ring - ring_at(pool, 0)) / RING_BLOCK;
    pool->ring_taken[index] = false;
    if (index)
        pool->system->discard(pool->system, ring, RING_BLOCK);
}

static void trim_rings(struct timer *timer) {
    struct shm_pool *pool = CONTAINER_OF(timer, struct shm_pool, trim_timer);
    bool more = false;
    LIST_EACH (link, &pool->with_rings) {
        struct shm_engine *engine = CONTAINER_OF(link, struct shm_engine, ring_link);
        if (engine->ring == ring_at(pool, 0))
            continue;
        if (needs_ring(engine))
            more = true;
        else
            free_ring(engine);
    }
    if (more)
        worker_start_timer(pool->worker, timer, TRIM_PERIOD, trim_rings);
}

/* Of the rings that their teams do not need, the first in the segment. */
static char *take_spare_ring(struct shm_pool *pool) {
    struct shm_engine *best = NULL;
    LIST_EACH (link, &pool->with_rings) {
        struct shm_engine *engine = CONTAINER_OF(link, struct shm_engine, ring_link);
        if ((!best || engine->ring < best->ring) && !needs_ring(engine))
            best = engine;
    }
    return best ? give_up_ring(best) : NULL;
}

void shm_pool_take_ring(struct shm_engine *engine) {
    struct shm_pool *pool = engine->pool;
    engine->ring = pool->ring_taken[0] ? take_spare_ring(pool) : NULL;
    if (!engine->ring)
        engine->ring = ring_at(pool, take_lowest(pool->ring_taken, pool->capacity));
    list_append(&pool->with_rings, &engine->ring_link);
    if (engine->ring != ring_at(pool, 0) && !timer_running(&pool->trim_timer))
        worker_start_timer(pool->worker, &pool->trim_timer, TRIM_PERIOD, trim_rings);
}

/* ---- Slots ---- */

/* Once the worker has closed, the segment is left as it is: peers may still read it. */
void shm_pool_release(struct shm_engine *engine) {
    struct shm_pool *pool = engine->pool;
    if (engine->own && !pool->worker->closed) {
        uint64_t index = (uint64_t)((char *)engine->own - pool->base) / SLOT_SIZE;
        pool->slot_taken[index] = false;
        engine->own->owner = 0;
        if (index >= WARM_SLOTS)
            pool->system->discard(pool->system, engine->own, SLOT_SIZE);
        if (engine->ring)
            free_ring(engine);
    }
    list_remove(&engine->ring_link);
    for (int at = 0; at < engine->neighbour_count; at++) {
        release_mapping(pool, engine->neighbours[at].mapping);
        peer_release(engine->neighbours[at].peer);
    }
    free(engine->neighbours);
    free(engine->groups);
    free(engine->hierarchy);
    engine->own = NULL;
    engine->neighbours = NULL;
    engine->groups = NULL;
    engine->hierarchy = NULL;
    engine->neighbour_count = engine->group_count = 0;
}

static bool all_have_left(const struct shm_engine *engine) {
    for (int at = 0; at < engine->neighbour_count; at++)
        if (!has_left(engine, &engine->neighbours[at]))
            return false;
    return true;
}

static void collect_retired(struct shm_pool *pool) {
    LIST_EACH (link, &pool->retired) {
        struct shm_engine *engine = CONTAINER_OF(link, struct shm_engine, retired_link);
        if (pool->worker->closed || all_have_left(engine)) {
            list_remove(link);
            shm_pool_release(engine);
            free(engine);
        }
    }
}

static weft_status make_segment(struct shm_pool *pool) {
    void *base = NULL;
    uint64_t size = SLOTS_MAX * (SLOT_SIZE + RING_BLOCK);
    weft_status status = pool->system->create(pool->system, &base, &size, &pool->token);
    if (status == WEFT_OK) {
        pool->base = base;
        pool->capacity = (int)min_u64(size / (SLOT_SIZE + RING_BLOCK), SLOTS_MAX) / 16 * 16;
    }
    return status;
}

weft_status shm_pool_take_slot(struct shm_engine *engine, uint64_t *token, uint32_t *offset) {
    struct shm_pool *pool = engine->pool;
    weft_status status = pool->base ? WEFT_OK : make_segment(pool);
    if (status != WEFT_OK)
        return status;
    collect_retired(pool);
    int index = take_lowest(pool->slot_taken, pool->capacity);
    if (index < 0)
        return error_set(WEFT_ERR_NO_MEMORY, "%d other teams of this worker use it; close some",
                         pool->capacity);
    *token = pool->token;
    *offset = (uint32_t)((uint64_t)index * SLOT_SIZE);
    /* As the first to touch its pages, we also draw them to our NUMA node. */
    engine->own = memset(pool->base + *offset, 0, sizeof *engine->own);
    engine->own->read = engine->first_step;
    engine->own->owner = engine->first_step;
    return WEFT_OK;
}

/* ---- The pool, and the engines' lives ---- */

static void close_pool(struct extension *extension) {
    struct shm_pool *pool = CONTAINER_OF(extension, struct shm_pool, extension);
    worker_stop_timer(pool->worker, &pool->trim_timer);
    collect_retired(pool);
}

static void free_pool(struct extension *extension) {
    struct shm_pool *pool = CONTAINER_OF(extension, struct shm_pool, extension);
    while (pool->idle_count)
        drop_oldest_mapping(pool);
    map_free(&pool->mappings);
    pool->system->close(pool->system);
    free(pool);
}

weft_status shm_engine_use_system(weft_worker *worker, struct shm_system *system) {
    struct shm_pool *pool = calloc(1, sizeof *pool);
    if (!pool)
        return error_no_memory("a team's shared memory");
    pool->extension = (struct extension){.close = close_pool, .free = free_pool};
    pool->worker = worker;
    pool->system = system;
    list_init(&pool->with_rings);
    list_init(&pool->retired);
    list_init(&pool->idle);
    worker->extensions[EXTENSION_SHM_ENGINE] = &pool->extension;
    return WEFT_OK;
}

bool shm_pool_is_possible(const weft_worker *worker) {
    return !worker->transports->simulated || worker->extensions[EXTENSION_SHM_ENGINE];
}

static struct shm_pool *pool_of(weft_worker *worker) {
    if (!worker->extensions[EXTENSION_SHM_ENGINE]) {
        struct shm_system *system = shm_system_new(worker);
        if (!system)
            return NULL;
        if (shm_engine_use_system(worker, system) != WEFT_OK) {
            system->close(system);
            return NULL;
        }
    }
    return CONTAINER_OF(worker->extensions[EXTENSION_SHM_ENGINE], struct shm_pool, extension);
}

struct shm_engine *shm_engine_new(weft_team *team, struct ranks ranks) {
    struct shm_pool *pool = pool_of(team->worker);
    struct shm_engine *engine = pool ? calloc(1, sizeof *engine) : NULL;
    if (!engine)
        return NULL;
    engine->team = team;
    engine->ranks = ranks;
    engine->pool = pool;
    engine->system = pool->system;
    engine->first_step = team->identity >> 2 | 1;
    engine->written = engine->read = engine->released = engine->first_step;
    struct list *lists[] = {&engine->tasks, &engine->poller.node, &engine->stages,
                            &engine->ring_link};
    for (size_t at = 0; at < COUNT_OF(lists); at++)
        list_init(lists[at]);
    return engine;
}

/* A neighbour may yet read our last flags and our counter, so the slot stays until all have left.
 */
void shm_engine_free(struct shm_engine *engine) {
    if (!engine)
        return;
    engine->team = NULL;
    if (engine->own)
        atomic_store_explicit(&engine->own->owner, 0, memory_order_release);
    list_append(&engine->pool->retired, &engine->retired_link);
    collect_retired(engine->pool);
}

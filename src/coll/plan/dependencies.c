/* Turns a list of steps into a plan: numbers its messages, and finds what waits for what.
 *
 * The ends of all the ranges that steps touch cut the buffers into cells. One pass over the steps
 * keeps, for each cell, its last writer and the readers since. */
#include <stdlib.h>

#include "coll/plan/builder.h"

#define NONE UINT32_MAX

/* A range of one address space, in which the three buffers lie far apart. */
struct access {
    uint64_t from, to;
    uint32_t step;
    bool writes;
};

struct cell {
    uint32_t writer, readers;
};

struct pair {
    uint32_t first, second;
};

struct pairs {
    struct pair *at;
    uint32_t count, capacity;
};

struct linker {
    struct plan *plan;
    struct access *accesses; /* in the order of their steps */
    size_t access_count;
    uint64_t *points;
    size_t point_count;
    struct cell *cells;    /* by the point at which each begins */
    uint32_t *last_waiter; /* by step, so that no edge is made twice */
    struct pairs readers;  /* lists: a step, and the next entry */
    struct pairs edges;    /* a step, and one that waits for it */
    bool failed;
};

static int compare_u64(const void *left, const void *right) {
    uint64_t a = *(const uint64_t *)left;
    uint64_t b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

static uint32_t push(struct linker *linker, struct pairs *pairs, uint32_t first, uint32_t second) {
    if (pairs->count == pairs->capacity) {
        uint32_t capacity = pairs->capacity ? 2 * pairs->capacity : 64;
        struct pair *at = realloc(pairs->at, capacity * sizeof *at);
        if (!at) {
            linker->failed = true;
            return NONE;
        }
        pairs->at = at;
        pairs->capacity = capacity;
    }
    pairs->at[pairs->count] = (struct pair){first, second};
    return pairs->count++;
}

/* ---- Tags ---- */

static void number_messages(struct plan *plan, uint64_t *keys, uint32_t pipeline) {
    size_t count = 0;
    for (uint32_t i = 0; i < plan->step_count; i++) {
        const struct plan_step *step = &plan->steps[i];
        if (step->kind == PLAN_SEND || step->kind == PLAN_RECEIVE)
            keys[count++] = (uint64_t)step->peer << 33 | (uint64_t)step->kind << 32 | i;
    }
    qsort(keys, count, sizeof *keys, compare_u64);
    uint32_t nth = 0;
    for (size_t i = 0; i < count; i++) {
        nth = i > 0 && keys[i] >> 32 == keys[i - 1] >> 32 ? nth + 1 : 0;
        plan->steps[(uint32_t)keys[i]].tag = nth * PLAN_PIPELINES + pipeline;
    }
}

/* ---- What the steps touch ---- */

static void touch(struct linker *linker, uint32_t step, struct plan_ref ref, uint64_t bytes,
                  bool writes) {
    /* A displacement may be negative, so each buffer's base lies in the middle of its stretch. */
    uint64_t from = ((uint64_t)ref.space << 62) + ((uint64_t)1 << 61) + ref.offset;
    if (bytes > 0)
        linker->accesses[linker->access_count++] =
            (struct access){from, from + bytes, step, writes};
}

/* The gaps count as touched too. */
static void touch_strided(struct linker *linker, uint32_t index, struct plan_ref ref,
                          int64_t stride, bool writes) {
    const struct plan_step *step = &linker->plan->steps[index];
    uint64_t reach = (uint64_t)llabs(stride) * (step->value - 1);
    touch(linker, index, ref_at(ref, stride < 0 ? -reach : 0), reach + step->length, writes);
}

/* The gaps between its blocks count as touched too. Stages wait for each other by writing one byte
 * beyond the three buffers. */
static void touch_stage(struct linker *linker, uint32_t index) {
    const struct plan_step *step = &linker->plan->steps[index];
    struct block_map map;
    block_map_init(&map, &linker->plan->stages[step->value]->spec);
    const struct block_set *sets[] = {&map.sends, &map.receives};
    for (int writes = 0; writes < 2; writes++) {
        struct byte_range hull = block_set_hull(sets[writes]->end ? sets[writes] : NULL);
        touch(linker, index,
              ref_at(sets[writes]->space == PLAN_IN ? step->a : step->to, hull.offset), hull.bytes,
              writes);
    }
    touch(linker, index, (struct plan_ref){0, PLAN_SPACES}, 1, true);
}

static void list_accesses(struct linker *linker, uint32_t index, uint64_t size, uint64_t wide) {
    const struct plan_step *step = &linker->plan->steps[index];
    uint64_t read = step->length;
    uint64_t written = step->length;
    switch (step->kind) {
    case PLAN_SEND:
    case PLAN_EXPECT:
        written = 0;
        break;
    case PLAN_RECEIVE:
    case PLAN_STAMP:
        read = 0;
        break;
    case PLAN_EXPOSE:
        written = sizeof(uint64_t);
        break;
    case PLAN_GET:
        read = sizeof(uint64_t);
        break;
    case PLAN_STAGE:
        touch_stage(linker, index);
        return;
    case PLAN_COPY:
        break;
    case PLAN_STRIDED:
        touch_strided(linker, index, step->a, step->strides.a, false);
        touch_strided(linker, index, step->to, step->strides.to, true);
        return;
    case PLAN_REDUCE:
        read = written = step->length * wide;
        touch(linker, index, step->b, read, false);
        break;
    case PLAN_WIDEN:
        read *= size;
        written *= wide;
        break;
    case PLAN_FINISH:
        read *= wide;
        written *= size;
        break;
    }
    touch(linker, index, step->a, read, false);
    touch(linker, index, step->to, written, true);
}

static void cut_cells(struct linker *linker) {
    uint64_t *points = linker->points;
    for (size_t i = 0; i < linker->access_count; i++) {
        points[2 * i] = linker->accesses[i].from;
        points[2 * i + 1] = linker->accesses[i].to;
    }
    qsort(points, 2 * linker->access_count, sizeof *points, compare_u64);
    for (size_t i = 0; i < 2 * linker->access_count; i++) {
        if (i > 0 && points[i] == points[linker->point_count - 1])
            continue;
        linker->cells[linker->point_count] = (struct cell){NONE, NONE};
        points[linker->point_count++] = points[i];
    }
}

/* ---- Dependencies ---- */

static void wait_for(struct linker *linker, uint32_t step, uint32_t earlier) {
    /* No step waits for itself, and so step 0 for none: a 0 in last_waiter is no edge. */
    if (earlier == NONE || earlier == step || linker->last_waiter[earlier] == step)
        return;
    linker->last_waiter[earlier] = step;
    push(linker, &linker->edges, earlier, step);
}

static void order_access(struct linker *linker, const struct access *access) {
    const uint64_t *point =
        bsearch(&access->from, linker->points, linker->point_count, sizeof *point, compare_u64);
    for (; *point < access->to; point++) {
        struct cell *cell = &linker->cells[point - linker->points];
        if (!access->writes) {
            wait_for(linker, access->step, cell->writer);
            cell->readers = push(linker, &linker->readers, access->step, cell->readers);
            continue;
        }
        if (cell->readers == NONE) /* else they have waited for the writer */
            wait_for(linker, access->step, cell->writer);
        for (uint32_t at = cell->readers; at != NONE; at = linker->readers.at[at].second)
            wait_for(linker, access->step, linker->readers.at[at].first);
        *cell = (struct cell){access->step, NONE};
    }
}

static void find_edges(struct linker *linker, const uint32_t *receives) {
    size_t access = 0;
    for (uint32_t i = 0; i < linker->plan->step_count; i++) {
        struct plan_step *step = &linker->plan->steps[i];
        for (uint32_t j = 0; j < step->next_count; j++)
            wait_for(linker, i, receives[step->next_first + j]);
        step->next_count = 0;
        // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): plan_link() frees all of the linker
        for (; access < linker->access_count && linker->accesses[access].step == i; access++)
            order_access(linker, &linker->accesses[access]);
    }
}

static bool store_edges(struct plan *plan, const struct pairs *edges) {
    plan->next = malloc((edges->count + 1) * sizeof *plan->next);
    if (!plan->next)
        return false;
    for (uint32_t i = 0; i < edges->count; i++) {
        plan->steps[edges->at[i].first].next_count++;
        plan->steps[edges->at[i].second].waits++;
    }
    for (uint32_t i = 0; i < plan->step_count; i++) {
        plan->steps[i].next_first = plan->next_count;
        plan->next_count += plan->steps[i].next_count;
        plan->steps[i].next_count = 0;
    }
    for (uint32_t i = 0; i < edges->count; i++) {
        struct plan_step *step = &plan->steps[edges->at[i].first];
        plan->next[step->next_first + step->next_count++] = edges->at[i].second;
    }
    return true;
}

bool plan_find_dependencies(struct builder *b) {
    struct plan *plan = &b->plan;
    size_t most = 3 * (size_t)plan->step_count + 1;
    struct linker linker = {
        .plan = plan,
        .accesses = malloc(most * sizeof(struct access)),
        .points = malloc(2 * most * sizeof(uint64_t)),
        .cells = malloc(2 * most * sizeof(struct cell)),
        .last_waiter = calloc(plan->step_count + 1, sizeof(uint32_t)),
    };
    bool linked = linker.accesses && linker.points && linker.cells && linker.last_waiter;
    if (linked) {
        number_messages(plan, linker.points, b->fragment % PLAN_PIPELINES);
        for (uint32_t i = 0; i < plan->step_count; i++)
            list_accesses(&linker, i, b->size, b->wide_size);
        cut_cells(&linker);
        find_edges(&linker, b->receives);
        linked = !linker.failed && store_edges(plan, &linker.edges);
    }
    free(linker.accesses);
    free(linker.points);
    free(linker.cells);
    free(linker.last_waiter);
    free(linker.readers.at);
    free(linker.edges.at);
    return linked;
}

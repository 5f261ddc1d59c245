/* Collects the steps that an algorithm lists, and lays out the blocks that it works on. */
#include "coll/plan/builder.h"

#include <stdlib.h>

#include "base/error.h"

/* A send waits directly for this many receives at most. More are joined by one empty step. */
enum { DIRECT_WAITS_MAX = 4 };

bool builder_open(struct builder *b, const struct plan_spec *spec, int radix, uint64_t fragment,
                  uint64_t window) {
    const struct coll_call *call = &spec->call;
    *b = (struct builder){
        .spec = spec,
        .call = call,
        .all = &spec->ranks,
        .radix = radix,
        .size = call->size,
        .wide_size = call->reducer ? call->reducer->wide_size : call->size,
        .fragment = fragment,
        .window = {fragment * window, window},
        .arena = malloc(BUILD_ARENA * ((size_t)spec->ranks.size + 1) * sizeof(struct block)),
    };
    block_map_init(&b->map, spec);
    struct block part = build_clip(b, call->size ? call->count : 0);
    b->in = (struct plan_ref){part.first * b->size, b->map.sends.space};
    b->out = (struct plan_ref){part.first * b->size, PLAN_OUT};
    b->count = part.count;
    b->failed = !b->arena;
    return !b->failed;
}

weft_status builder_close(struct builder *b, struct plan *plan) {
    bool built = !b->failed && plan_find_dependencies(b);
    free(b->arena);
    free(b->receives);
    *plan = b->plan;
    if (!built) {
        plan_free(plan);
        return error_no_memory("the plan of a collective");
    }
    if (plan->step_count > 0) { /* plans are cached, so free the unused steps */
        struct plan_step *tight = realloc(plan->steps, plan->step_count * sizeof *tight);
        plan->steps = tight ? tight : plan->steps;
    }
    return WEFT_OK;
}

/* ---- Steps ---- */

static bool reserve_step(struct builder *b) {
    if (b->failed || b->plan.step_count < b->step_capacity)
        return !b->failed;
    b->step_capacity = b->step_capacity ? 2 * b->step_capacity : 16;
    struct plan_step *steps = realloc(b->plan.steps, b->step_capacity * sizeof *steps);
    b->plan.steps = steps ? steps : b->plan.steps;
    uint32_t *receives = realloc(b->receives, b->step_capacity * sizeof *receives);
    b->receives = receives ? receives : b->receives;
    b->failed = !steps || !receives;
    return !b->failed;
}

static void append(struct builder *b, struct plan_step step, bool waits_for_receives,
                   bool is_receive) {
    if (!reserve_step(b))
        return;
    if (waits_for_receives) {
        step.next_first = b->receives_first;
        step.next_count = b->receives_count - b->receives_first;
    }
    if (is_receive)
        b->receives[b->receives_count++] = b->plan.step_count;
    b->plan.steps[b->plan.step_count++] = step;
}

void build_step(struct builder *b, struct plan_step step) {
    if (step.kind == PLAN_SEND && b->receives_count - b->receives_first > DIRECT_WAITS_MAX) {
        append(b, (struct plan_step){.kind = PLAN_COPY}, true, true);
        b->receives_first = b->receives_count - 1;
    }
    append(b, step, step.kind == PLAN_SEND, step.kind == PLAN_RECEIVE || step.kind == PLAN_GET);
}

void build_send(struct builder *b, const struct ranks *group, int peer, struct plan_ref from,
                uint64_t bytes) {
    build_step(b,
               (struct plan_step){
                   .kind = PLAN_SEND, .peer = ranks_at(group, peer), .a = from, .length = bytes});
}

void build_receive(struct builder *b, const struct ranks *group, int peer, struct plan_ref to,
                   uint64_t bytes) {
    build_step(b,
               (struct plan_step){
                   .kind = PLAN_RECEIVE, .peer = ranks_at(group, peer), .to = to, .length = bytes});
}

void build_forget_receives(struct builder *b) {
    b->receives_first = b->receives_count;
}

void build_copy(struct builder *b, struct plan_ref to, struct plan_ref from, uint64_t bytes) {
    if (bytes > 0 && (to.space != from.space || to.offset != from.offset))
        build_step(b, (struct plan_step){.kind = PLAN_COPY, .to = to, .a = from, .length = bytes});
}

void build_strided(struct builder *b, struct plan_ref to, int64_t to_stride, struct plan_ref from,
                   int64_t from_stride, uint64_t bytes, uint64_t repeats) {
    if (repeats <= 1 || (to_stride == (int64_t)bytes && from_stride == (int64_t)bytes))
        build_copy(b, to, from, bytes * repeats);
    else if (bytes > 0)
        build_step(b, (struct plan_step){.kind = PLAN_STRIDED,
                                         .to = to,
                                         .a = from,
                                         .strides = {to_stride, from_stride},
                                         .length = bytes,
                                         .value = repeats});
}

void build_reduce(struct builder *b, struct plan_ref to, struct plan_ref left,
                  struct plan_ref right, uint64_t count) {
    if (count > 0)
        build_step(b, (struct plan_step){
                          .kind = PLAN_REDUCE, .to = to, .a = left, .b = right, .length = count});
}

struct plan_ref build_scratch(struct builder *b, uint64_t bytes) {
    struct plan_ref ref = {b->plan.scratch, PLAN_SCRATCH};
    b->plan.scratch += round_up(bytes, PLAN_SCRATCH_ALIGN);
    return ref;
}

/* ---- The two ends of a reduction ---- */

void build_widen(struct builder *b, struct plan_ref to, struct plan_ref from, uint64_t count) {
    if (!build_widens(b))
        build_copy(b, to, from, count * b->size);
    else if (count > 0)
        build_step(b, (struct plan_step){.kind = PLAN_WIDEN, .to = to, .a = from, .length = count});
}

struct plan_ref build_wide(struct builder *b, struct plan_ref from, uint64_t count) {
    struct plan_ref wide = build_partial(b, from, count);
    build_widen(b, wide, from, count);
    return wide;
}

struct plan_ref build_partial(struct builder *b, struct plan_ref out, uint64_t count) {
    return build_widens(b) ? build_scratch(b, count * b->wide_size) : out;
}

void build_finish(struct builder *b, struct plan_ref out, struct plan_ref wide, uint64_t count) {
    int members = b->call->kind == COLL_SCAN ? b->all->me + 1 : b->all->size;
    if (count > 0 && b->call->reducer->finish)
        build_step(b, (struct plan_step){.kind = PLAN_FINISH,
                                         .to = out,
                                         .a = wide,
                                         .length = count,
                                         .value = (uint64_t)members});
    else
        build_copy(b, out, wide, count * b->size);
}

/* ---- Layouts ---- */

struct block *build_blocks(struct builder *b, int count) {
    struct block *blocks = b->arena + b->arena_used;
    b->arena_used += (size_t)count;
    return blocks;
}

int32_t *build_map(struct builder *b, int count) {
    return (int32_t *)build_blocks(b, count / (int)(sizeof(struct block) / sizeof(int32_t)) + 1);
}

struct block build_clip(const struct builder *b, uint64_t count) {
    uint64_t first = min_u64(b->window.first, count);
    return (struct block){first, min_u64(b->window.count, count - first)};
}

struct layout layout_of_set(struct builder *b, const struct block_set *set) {
    struct layout layout = {
        .base = {0, set->space},
        .size = b->size,
        .blocks = build_blocks(b, b->all->size),
        .packed = !set->list.counts && b->count == b->call->count,
    };
    uint64_t packed = 0;
    for (int i = 0; i < b->all->size; i++) {
        struct block whole = block_set_next(set, i, &packed);
        layout.blocks[i] = build_clip(b, whole.count);
        layout.blocks[i].first += whole.first;
    }
    return layout;
}

struct layout layout_split(struct builder *b, struct plan_ref base, uint64_t size, uint64_t count,
                           int parts) {
    struct layout layout = {base, size, build_blocks(b, parts), true};
    uint64_t each = count / (uint64_t)parts;
    uint64_t more = count % (uint64_t)parts;
    for (uint64_t i = 0; i < (uint64_t)parts; i++)
        layout.blocks[i] = (struct block){i * each + min_u64(i, more), each + (i < more)};
    return layout;
}

struct layout layout_scratch(struct builder *b, const struct layout *like, int parts, int first,
                             uint64_t size) {
    struct block *blocks = build_blocks(b, parts);
    uint64_t next = 0;
    for (int i = 0; i < parts; i++) {
        int index = (first + i) % parts;
        blocks[index] = (struct block){next, like->blocks[index].count};
        next += blocks[index].count;
    }
    return (struct layout){build_scratch(b, next * size), size, blocks, first == 0};
}

static bool adjoins(const struct layout *layout, int index) {
    const struct block *before = &layout->blocks[index - 1];
    return before->first + before->count == layout->blocks[index].first;
}

void layout_copy(struct builder *b, const struct layout *to, const struct layout *from, int first,
                 int count) {
    for (int end = first + count; first < end;) {
        int last = first;
        while (last + 1 < end && adjoins(to, last + 1) && adjoins(from, last + 1))
            last++;
        build_copy(b, layout_at(to, first), layout_at(from, first),
                   layout_run(from, first, last).count * from->size);
        first = last + 1;
    }
}

void layout_send(struct builder *b, const struct ranks *group, int peer,
                 const struct layout *layout, int index) {
    build_send(b, group, peer, layout_at(layout, index), layout_bytes(layout, index));
}

void layout_receive(struct builder *b, const struct ranks *group, int peer,
                    const struct layout *layout, int index) {
    build_receive(b, group, peer, layout_at(layout, index), layout_bytes(layout, index));
}

void plan_free(struct plan *plan) {
    free(plan->steps);
    free(plan->next);
    *plan = (struct plan){0};
}

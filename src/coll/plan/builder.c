/* Collects the steps that an algorithm lists, and lays out the blocks that it works on. */
#include "coll/plan/builder.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"

/* A send waits directly for this many receives at most. More are joined by one empty step. */
enum { DIRECT_WAITS_MAX = 4 };

static bool has_block_for_each(const struct block_set *set) {
    return set->per_member && set->end;
}

static size_t arena_blocks(const struct builder *b) {
    int members = b->spec->placement ? b->spec->placement->hosts.largest : 0;
    if (has_block_for_each(&b->map.sends) || has_block_for_each(&b->map.receives))
        members = b->all->size;
    return BUILD_ARENA * (size_t)members + BUILD_ROUNDS;
}

bool builder_open(struct builder *b, const struct plan_spec *spec, int radix, uint64_t fragment,
                  uint64_t window) {
    const struct coll_call *call = &spec->call;
    const struct ranks *ranks = &spec->ranks;
    *b = (struct builder){
        .spec = spec,
        .call = call,
        .all = {{.size = ranks->size,
                 .me = ranks->me,
                 .first = ranks->first,
                 .stride = ranks->stride,
                 .map = ranks->map}},
        .radix = radix,
        .size = call->size,
        .wide_size = call->reducer ? call->reducer->wide_size : call->size,
        .fragment = fragment,
        .window = {fragment * window, window},
    };
    block_map_init(&b->map, spec);
    b->arena = malloc(arena_blocks(b) * sizeof *b->arena);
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

/* ---- Groups ---- */

int subgroup_index(const struct subgroup *group, int rank) {
    for (int i = 0; i < group->size; i++)
        if (subgroup_rank(group, i) == rank)
            return i;
    return -1;
}

struct subgroup subgroup_around(const struct grouping *grouping, int rank) {
    int index = grouping->of[rank];
    struct subgroup group = {.size = grouping_size(grouping, index),
                             .first = grouping->start[index],
                             .stride = 1,
                             .map = grouping->members};
    group.me = subgroup_index(&group, rank);
    return group;
}

struct subgroup subgroup_across(const struct builder *b, int slice, int slices, int stand_in) {
    const struct grouping *hosts = &b->spec->placement->hosts;
    return (struct subgroup){.size = hosts->count,
                             .me = hosts->of[b->all->me],
                             .hosts = hosts,
                             .slice = slice,
                             .slices = slices,
                             .stand_in = stand_in};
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
    bool sends = step.kind == PLAN_SEND || step.kind == PLAN_STAGE;
    if (sends && b->receives_count - b->receives_first > DIRECT_WAITS_MAX) {
        append(b, (struct plan_step){.kind = PLAN_COPY}, true, true);
        b->receives_first = b->receives_count - 1;
    }
    append(b, step, sends,
           step.kind == PLAN_RECEIVE || step.kind == PLAN_GET || step.kind == PLAN_STAGE);
}

void build_send(struct builder *b, const struct subgroup *group, int peer, struct plan_ref from,
                uint64_t bytes) {
    build_step(
        b, (struct plan_step){
               .kind = PLAN_SEND, .peer = subgroup_rank(group, peer), .a = from, .length = bytes});
}

void build_receive(struct builder *b, const struct subgroup *group, int peer, struct plan_ref to,
                   uint64_t bytes) {
    build_step(b, (struct plan_step){.kind = PLAN_RECEIVE,
                                     .peer = subgroup_rank(group, peer),
                                     .to = to,
                                     .length = bytes});
}

void build_forget_receives(struct builder *b) {
    b->receives_first = b->receives_count;
}

struct fork build_fork(struct builder *b) {
    return (struct fork){b->receives_first, b->receives_count};
}

void build_branch(struct builder *b, struct fork fork) {
    if (b->receives_first == fork.first && b->receives_count == fork.end)
        return;
    b->receives_first = b->receives_count;
    append(b,
           (struct plan_step){
               .kind = PLAN_COPY, .next_first = fork.first, .next_count = fork.end - fork.first},
           false, true);
}

void build_join(struct builder *b, struct fork fork) {
    b->receives_first = fork.first;
}

static struct plan_stage *add_stage(struct builder *b, size_t list_words) {
    struct plan *plan = &b->plan;
    struct plan_stage **stages =
        realloc(plan->stages, (plan->stage_count + 1) * sizeof(struct plan_stage *));
    plan->stages = stages ? stages : plan->stages;
    struct plan_stage *stage =
        stages ? calloc(1, sizeof *stage + list_words * sizeof *stage->lists) : NULL;
    if (stage)
        plan->stages[plan->stage_count++] = stage;
    else
        b->failed = true;
    return stage;
}

/* Blocks that follow each other get no displacements, and begin after `skipped` elements. */
static struct coll_blocks write_list(uint64_t *counts, const struct layout *layout, int size,
                                     uint64_t *skipped) {
    uint64_t *displacements = counts + size;
    uint64_t first = 0;
    uint64_t total = 0;
    bool packed = true;
    for (int i = 0; i < size; i++) {
        struct block block = layout_block(layout, i);
        counts[i] = block.count;
        displacements[i] = block.first;
        first = total ? first : block.first;
        packed = packed && (!block.count || block.first == first + total);
        total += block.count;
    }
    *skipped = packed ? first : 0;
    return (struct coll_blocks){counts, packed ? NULL : displacements};
}

void build_stage(struct builder *b, const struct subgroup *host, struct coll_call call,
                 const struct layout *list, struct plan_ref in, struct plan_ref out) {
    struct plan_stage *stage = add_stage(b, list ? 2 * (size_t)host->size : 0);
    if (!stage)
        return;
    if (call.reducer) {
        stage->reducer = *call.reducer;
        stage->reducer.size = stage->reducer.wide_size;
        stage->reducer.widen = NULL;
        stage->reducer.finish = NULL;
        call.reducer = &stage->reducer;
    }
    if (list) {
        bool is_input = coll_traits[call.kind].in == HOLDS_LIST;
        uint64_t skipped = 0;
        *(is_input ? &call.in_blocks : &call.out_blocks) =
            write_list(stage->lists, list, host->size, &skipped);
        if (is_input)
            in = ref_at(in, skipped * list->size);
        else
            in = out = ref_at(out, skipped * list->size);
    }
    stage->spec = (struct plan_spec){
        .call = call, .ranks = {host->size, host->me, host->first, host->stride, host->map}};
    build_step(b, (struct plan_step){
                      .kind = PLAN_STAGE, .a = in, .to = out, .value = b->plan.stage_count - 1});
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

struct layout layout_listed(struct builder *b, struct plan_ref base, uint64_t size, int parts) {
    struct layout layout = {.base = base, .size = size, .blocks = build_blocks(b, parts)};
    memset(layout.blocks, 0, (size_t)parts * sizeof *layout.blocks);
    return layout;
}

struct layout layout_of_set(struct builder *b, const struct block_set *set) {
    struct plan_ref base = {0, set->space};
    if (!set->list.counts) {
        struct block window = build_clip(b, set->block.count);
        struct layout layout = layout_even(base, b->size, window.count, set->block.count);
        layout.first = window.first;
        return layout;
    }
    struct layout layout = layout_listed(b, base, b->size, b->all->size);
    uint64_t packed = 0;
    for (int i = 0; i < b->all->size; i++) {
        struct block whole = block_set_next(set, i, &packed);
        layout.blocks[i] = build_clip(b, whole.count);
        layout.blocks[i].first += whole.first;
    }
    return layout;
}

struct layout layout_split(struct plan_ref base, uint64_t size, uint64_t count, int parts) {
    uint64_t each = count / (uint64_t)parts;
    struct layout layout = layout_even(base, size, each, each);
    layout.longer = count % (uint64_t)parts;
    return layout;
}

struct layout layout_scratch(struct builder *b, const struct layout *like, int parts, int first,
                             uint64_t size) {
    struct block *blocks = build_blocks(b, parts);
    uint64_t next = 0;
    for (int i = 0; i < parts; i++) {
        int index = (first + i) % parts;
        blocks[index] = (struct block){next, layout_count(like, index)};
        next += blocks[index].count;
    }
    return (struct layout){.base = build_scratch(b, next * size),
                           .size = size,
                           .blocks = blocks,
                           .packed = first == 0};
}

/* In bytes. */
static int64_t distance(const struct layout *layout, int from, int to) {
    return (int64_t)(layout_at(layout, to).offset - layout_at(layout, from).offset);
}

static bool adjoins(const struct layout *layout, int index) {
    return distance(layout, index - 1, index) == (int64_t)layout_bytes(layout, index - 1);
}

/* Where the run of blocks ends that has no gap in either layout. */
static int run_end(const struct layout *to, const struct layout *from, int first, int end) {
    while (++first < end && adjoins(to, first) && adjoins(from, first)) {
    }
    return first;
}

/* Runs that are equally long and equally far apart take one step. */
void layout_copy(struct builder *b, const struct layout *to, const struct layout *from, int first,
                 int count) {
    bool may_stride = to->base.space != from->base.space; /* its gaps count as touched */
    for (int end = first + count, next; first < end; first = next) {
        next = run_end(to, from, first, end);
        uint64_t length = layout_run(from, first, next - 1).count;
        int64_t to_stride = next < end ? distance(to, first, next) : 0;
        int64_t from_stride = next < end ? distance(from, first, next) : 0;
        int64_t runs = 1;
        for (; may_stride && next < end; runs++) {
            int after = run_end(to, from, next, end);
            if (layout_run(from, next, after - 1).count != length ||
                distance(to, first, next) != runs * to_stride ||
                distance(from, first, next) != runs * from_stride)
                break;
            next = after;
        }
        build_strided(b, layout_at(to, first), to_stride, layout_at(from, first), from_stride,
                      length * from->size, (uint64_t)runs);
    }
}

void layout_send(struct builder *b, const struct subgroup *group, int peer,
                 const struct layout *layout, int index) {
    build_send(b, group, peer, layout_at(layout, index), layout_bytes(layout, index));
}

void layout_receive(struct builder *b, const struct subgroup *group, int peer,
                    const struct layout *layout, int index) {
    build_receive(b, group, peer, layout_at(layout, index), layout_bytes(layout, index));
}

uint64_t plan_bytes(const struct plan *plan) {
    uint64_t bytes = plan->step_count * sizeof *plan->steps + plan->next_count * sizeof *plan->next;
    for (uint32_t index = 0; index < plan->stage_count; index++) {
        const struct plan_spec *spec = &plan->stages[index]->spec;
        bool listed = spec->call.in_blocks.counts || spec->call.out_blocks.counts;
        bytes += sizeof(struct plan_stage) +
                 (listed ? 2 * sizeof(uint64_t) * (size_t)spec->ranks.size : 0);
    }
    return bytes;
}

void plan_free(struct plan *plan) {
    for (uint32_t index = 0; index < plan->stage_count; index++)
        free(plan->stages[index]);
    free((void *)plan->stages);
    free(plan->steps);
    free(plan->next);
    *plan = (struct plan){0};
}

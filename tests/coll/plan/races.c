/* Finds what each step touches from its meaning in plan.h, not from the builder's account of it. */
#include "coll/plan/races.h"

#include <stdlib.h>

#include "coll/plan/block_map.h"

/* `repeats` runs of `bytes`, each a stride on from the last. */
struct touch {
    struct plan_ref at;
    uint64_t bytes, repeats;
    int64_t stride;
};

enum { WRITTEN, READ, READ_TOO, TOUCHES };

struct touches {
    struct touch of[TOUCHES];
};

/* What a stage writes or reads, and the buffer that this lies in. */
static struct block_set stage_set(const struct plan *plan, const struct plan_step *step, int which,
                                  struct plan_ref *base) {
    struct block_map map;
    block_map_init(&map, &plan->stages[step->value]->spec);
    struct block_set set = which == WRITTEN ? map.receives : map.sends;
    *base = set.space == PLAN_IN ? step->a : step->to;
    return set;
}

/* With the gaps between its blocks. */
static struct touches stage_touches(const struct plan *plan, const struct plan_step *step) {
    struct touches touches = {0};
    for (int which = WRITTEN; which <= READ; which++) {
        struct plan_ref base;
        struct block_set set = stage_set(plan, step, which, &base);
        struct byte_range hull = block_set_hull(set.end ? &set : NULL);
        touches.of[which] =
            (struct touch){{base.offset + hull.offset, base.space}, hull.bytes, 1, 0};
    }
    return touches;
}

static struct touches touches_of(const struct coll_call *call, const struct plan *plan,
                                 const struct plan_step *step) {
    if (step->kind == PLAN_STAGE)
        return stage_touches(plan, step);
    uint64_t length = step->length;
    uint64_t narrow = length * call->size;
    uint64_t wide = call->reducer ? length * call->reducer->wide_size : 0;
    const uint64_t bytes[][TOUCHES] = {
        [PLAN_SEND] = {0, length},
        [PLAN_RECEIVE] = {length},
        [PLAN_EXPOSE] = {sizeof(uint64_t), length},
        [PLAN_GET] = {length, sizeof(uint64_t)},
        [PLAN_COPY] = {length, length},
        [PLAN_STRIDED] = {length, length},
        [PLAN_REDUCE] = {wide, wide, wide},
        [PLAN_WIDEN] = {wide, narrow},
        [PLAN_FINISH] = {narrow, wide},
        [PLAN_STAMP] = {length},
        [PLAN_EXPECT] = {0, sizeof(uint64_t)},
    };
    bool strided = step->kind == PLAN_STRIDED;
    uint64_t repeats = strided ? step->value : 1;
    return (struct touches){{
        {step->to, bytes[step->kind][WRITTEN], repeats, strided ? step->strides.to : 0},
        {step->a, bytes[step->kind][READ], repeats, strided ? step->strides.a : 0},
        {strided ? step->a : step->b, bytes[step->kind][READ_TOO], 1, 0},
    }};
}

static uint64_t touch_first(const struct touch *touch) {
    return touch->at.offset +
           (touch->stride < 0 ? (uint64_t)touch->stride * (touch->repeats - 1) : 0);
}

static uint64_t touch_end(const struct touch *touch) {
    return touch->at.offset + touch->bytes +
           (touch->stride > 0 ? (uint64_t)touch->stride * (touch->repeats - 1) : 0);
}

static bool overlap(const struct touch *x, const struct touch *y) {
    return x->bytes && y->bytes && x->at.space == y->at.space && touch_first(x) < touch_end(y) &&
           touch_first(y) < touch_end(x);
}

/* ---- Bounds and pipelines ---- */

/* A grain's low bits are the pipelines that read it, and its high bits those that write it. */
static bool mark_output(uint8_t *grains, const struct touch *touch, unsigned pipeline,
                        bool writes) {
    unsigned others = ((1U << PLAN_PIPELINES) - 1) & ~(1U << pipeline);
    unsigned clashing = others << PLAN_PIPELINES | (writes ? others : 0);
    for (uint64_t run = 0; run < touch->repeats; run++) {
        uint64_t first = (touch->at.offset + run * (uint64_t)touch->stride) / MODEL_GRAIN;
        for (uint64_t at = first; at < first + touch->bytes / MODEL_GRAIN; at++) {
            if (grains[at] & clashing)
                return false;
            grains[at] |= (uint8_t)(1U << (pipeline + writes * PLAN_PIPELINES));
        }
    }
    return true;
}

static bool mark_stage(uint8_t *grains, const struct plan *plan, const struct plan_step *step,
                       int which, unsigned pipeline) {
    struct plan_ref base;
    struct block_set set = stage_set(plan, step, which, &base);
    uint64_t packed = 0;
    for (int member = 0; member < set.members; member++) {
        struct block block = block_set_next(&set, member, &packed);
        struct touch touch = {
            {base.offset + block.first * set.size, base.space}, block.count * set.size, 1, 0};
        if (!mark_output(grains, &touch, pipeline, which == WRITTEN))
            return false;
    }
    return true;
}

/* A reduction, or a finish that keeps the size, may work in place. Nothing else overlaps itself. */
static bool clashes_with_itself(const struct plan_step *step, const struct touches *touches) {
    const struct touch *written = &touches->of[WRITTEN];
    for (int which = READ; which < TOUCHES; which++) {
        const struct touch *read = &touches->of[which];
        bool same = read->at.offset == written->at.offset && read->bytes == written->bytes;
        if (overlap(written, read) &&
            !(same && (step->kind == PLAN_REDUCE || step->kind == PLAN_FINISH)))
            return true;
    }
    return false;
}

static const char *step_flaw(const struct model_member *member, const struct plan *plan,
                             uint32_t index, unsigned pipeline, uint8_t *grains) {
    const struct plan_step *step = &plan->steps[index];
    struct touches touches = touches_of(&member->spec.call, plan, step);
    for (uint32_t at = step->next_first; at < step->next_first + step->next_count; at++)
        if (plan->next[at] <= index || plan->next[at] >= plan->step_count)
            return "is waited for by no later step";
    if (step->kind <= PLAN_RECEIVE &&
        (step->tag % PLAN_PIPELINES != pipeline || step->tag >= PLAN_TAG_UNUSED))
        return "has a tag outside its lane";
    bool is_stage = step->kind == PLAN_STAGE;
    if (!(is_stage && plan->stages[step->value]->spec.call.in_place) &&
        clashes_with_itself(step, &touches))
        return "overwrites what it reads";
    for (int which = 0; which < TOUCHES; which++) {
        const struct touch *touch = &touches.of[which];
        enum plan_space space = touch->at.space;
        if (!touch->bytes)
            continue;
        if (touch_first(touch) > touch_end(touch) ||
            touch_end(touch) > (space == PLAN_SCRATCH ? plan->scratch : member->bytes[space]))
            return "leaves its buffer";
        if (space == PLAN_IN && which == WRITTEN)
            return "writes to the input";
        if (space == PLAN_OUT &&
            !(is_stage ? mark_stage(grains, plan, step, which, pipeline)
                       : mark_output(grains, touch, pipeline, which == WRITTEN)))
            return "races with another lane";
    }
    return NULL;
}

bool plans_are_sound(const struct model_member *member, const struct plan *plans, uint64_t count) {
    uint8_t *grains = calloc(member->bytes[PLAN_OUT] / MODEL_GRAIN + 1, 1);
    assert_non_null(grains);
    const char *what = NULL;
    for (uint64_t fragment = 0; fragment < count && !what; fragment++)
        for (uint32_t index = 0; index < plans[fragment].step_count && !what; index++)
            if ((what =
                     step_flaw(member, &plans[fragment], index, fragment % PLAN_PIPELINES, grains)))
                flaw("step %u of member %d %s", index, member->spec.ranks.me, what);
    free(grains);
    return !what;
}

/* ---- Order within a plan ---- */

static bool conflict(const struct plan_step *x, const struct touches *of_x,
                     const struct plan_step *y, const struct touches *of_y) {
    if (x->kind <= PLAN_RECEIVE && x->kind == y->kind && x->peer == y->peer && x->tag == y->tag)
        return true;
    if (x->kind == PLAN_STAGE && y->kind == PLAN_STAGE)
        return true;
    for (int which = 0; which < TOUCHES; which++)
        if (overlap(&of_x->of[WRITTEN], &of_y->of[which]) ||
            overlap(&of_y->of[WRITTEN], &of_x->of[which]))
            return true;
    return false;
}

bool plan_is_ordered(const struct model_member *member, const struct plan *plan) {
    size_t words = plan->step_count / 64 + 1;
    uint64_t *before = calloc(words * plan->step_count + 1, sizeof *before); /* a set for each */
    struct touches *touches = calloc(plan->step_count + 1, sizeof *touches);
    assert_true(before && touches);
    bool ordered = true;
    for (uint32_t index = 0; index < plan->step_count && ordered; index++) {
        const struct plan_step *step = &plan->steps[index];
        uint64_t *own = before + index * words;
        touches[index] = touches_of(&member->spec.call, plan, step);
        for (uint32_t other = 0; other < index && ordered; other++)
            if (!(own[other / 64] >> other % 64 & 1) &&
                conflict(step, &touches[index], &plan->steps[other], &touches[other]))
                ordered =
                    flaw("steps %u and %u of member %d race", other, index, member->spec.ranks.me);
        own[index / 64] |= 1ULL << index % 64;
        for (uint32_t at = step->next_first; at < step->next_first + step->next_count; at++)
            for (size_t word = 0; word <= index / 64; word++)
                before[plan->next[at] * words + word] |= own[word];
    }
    free(before);
    free(touches);
    return ordered;
}

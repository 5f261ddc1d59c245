#include "coll/plan/stages.h"

#include <stdlib.h>
#include <string.h>

#include "coll/plan/model.h"

bool stage_hears(const struct plan_spec *spec, int member, int other) {
    enum coll_flow flow = coll_traits[spec->call.kind].flow;
    return flow == FLOW_ALL || (flow == FLOW_TO_ROOT ? member : other) == spec->call.root;
}

/* The block that a member sends to `other`, or the place of the one that it gets from there. */
static char *block_of(const struct stage_part *part, bool sends, int other, uint64_t *bytes) {
    struct block_map map;
    block_map_init(&map, part->spec);
    const struct block_set *set = sends ? &map.sends : &map.receives;
    if (other < set->first || other >= set->end)
        return NULL;
    uint64_t packed = 0;
    for (int before = 0; before < other; before++)
        packed += block_set_count(set, before);
    struct block block = block_set_next(set, other, &packed);
    *bytes = block.count * set->size;
    return (set->space == PLAN_IN ? part->in : part->out) + block.first * set->size;
}

/* The order that shm_order_radix() describes, in place: the result is the first operand. */
static void combine_all(const struct reducer *reducer, char *operands, int count, uint64_t bytes) {
    int radix = shm_order_radix(count);
    int core = 1;
    while (core * radix <= count)
        core *= radix;
    core *= count / core;
    size_t elements = bytes / reducer->size;
    for (int at = 0, from = 0; at < core; at++, from++) {
        memmove(operands + at * bytes, operands + from * bytes, bytes);
        if (at < count - core)
            reducer->combine(operands + at * bytes, operands + at * bytes,
                             operands + ++from * bytes, elements, reducer->user);
    }
    for (int distance = 1; distance < core; distance *= radix)
        for (int at = distance; at < core; at += distance) {
            char *head = operands + (at - at % (distance * radix)) * bytes;
            if (at % (distance * radix))
                reducer->combine(head, head, operands + at * bytes, elements, reducer->user);
        }
}

static bool receive_all(const struct stage_part *parts, int size, int member) {
    const struct reducer *reducer = parts[member].spec->call.reducer;
    char *operands = NULL;
    char *to = NULL;
    uint64_t bytes = 0;
    for (int other = 0; other < size; other++) {
        uint64_t sent = 0;
        if (!(to = block_of(&parts[member], false, other, &bytes)))
            continue;
        const char *from = block_of(&parts[other], true, member, &sent);
        if (!from || sent != bytes) {
            free(operands);
            return flaw("members %d and %d of a host disagree on a block", member, other);
        }
        if (reducer && !operands)
            assert_non_null(operands = malloc((size_t)size * bytes + 1));
        if (bytes)
            memmove(reducer ? operands + other * bytes : to, from, bytes);
    }
    if (operands && to && bytes) {
        combine_all(reducer, operands, size, bytes);
        memcpy(to, operands, bytes);
    }
    free(operands);
    return true;
}

bool stage_run(const struct stage_part *parts, int size) {
    const struct coll_call *first = &parts[0].spec->call;
    for (int member = 0; member < size; member++) {
        const struct plan_spec *spec = parts[member].spec;
        if (spec->ranks.size != size || spec->ranks.me != member ||
            spec->call.kind != first->kind || spec->call.root != first->root ||
            spec->call.count != first->count)
            return flaw("members 0 and %d of a host disagree on a stage", member);
        if (spec->call.reducer && (spec->call.reducer->widen || spec->call.reducer->finish))
            return flaw("a stage would round a partial result");
        if (size > SHM_GROUP_MAX &&
            (first->kind == COLL_ALLTOALL || spec->call.in_blocks.displacements))
            return flaw("the engine has no such stage for %d members", size);
    }
    for (int member = 0; member < size; member++)
        if (!receive_all(parts, size, member))
            return false;
    return true;
}

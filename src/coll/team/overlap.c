/* Two runs of bytes are compared at each call. Only where those overlap, as the addresses over a
 * NULL buffer may, are the blocks sorted and compared one by one. */
#include "coll/team/overlap.h"

#include <stdlib.h>

/* Signed, since offsets may be negative. */
struct interval {
    int64_t start, end;
    bool written;
};

static bool has_offsets(const struct coll_blocks *list) {
    return list && list->displacements;
}

/* Only kinds that do not reduce have offsets, and their lists are in bytes. */
static struct interval block_at(const struct coll_blocks *list, int index, uint64_t base) {
    uint64_t start = base + list->displacements[index];
    return (struct interval){(int64_t)start, (int64_t)(start + list->counts[index]), false};
}

/* From the first byte to the last. `*rising` says whether each block lies after the one before. */
static struct interval hull_of(const struct call *call, const struct coll_blocks *list,
                               uint64_t bytes, bool *rising) {
    struct interval hull = {0, (int64_t)bytes, false};
    *rising = true;
    for (int index = 0; list && index < call->spec.ranks.size; index++) {
        if (!list->displacements) {
            hull.end += (int64_t)(list->counts[index] * call->spec.call.size);
        } else if (list->counts[index] && hull.start == hull.end) {
            hull = block_at(list, index, 0);
        } else if (list->counts[index]) {
            struct interval block = block_at(list, index, 0);
            *rising &= block.start >= hull.end;
            hull.start = block.start < hull.start ? block.start : hull.start;
            hull.end = block.end > hull.end ? block.end : hull.end;
        }
    }
    return hull;
}

static int compare_starts(const void *left, const void *right) {
    const struct interval *a = left;
    const struct interval *b = right;
    return (a->start > b->start) - (a->start < b->start);
}

/* Appends one buffer's bytes, and returns the new end of the array. */
static struct interval *list_intervals(const struct call *call, enum plan_space space,
                                       uint64_t base, struct interval *next) {
    const struct coll_blocks *list = call->reach.lists[space];
    struct interval *first = next;
    if (has_offsets(list)) {
        for (int index = 0; index < call->spec.ranks.size; index++)
            if (list->counts[index])
                *next++ = block_at(list, index, base);
    } else if (call->reach.bytes[space]) {
        *next++ =
            (struct interval){(int64_t)base, (int64_t)(base + call->reach.bytes[space]), false};
    }
    for (; first < next; first++)
        first->written = space == PLAN_OUT;
    return next;
}

static weft_status compare_blocks(const struct call *call, bool with_input) {
    struct interval *all = malloc(2 * (size_t)call->spec.ranks.size * sizeof *all);
    if (!all)
        return error_no_memory("the lists of a collective");
    struct interval *end = list_intervals(call, PLAN_OUT, 0, all);
    if (with_input)
        end = list_intervals(call, PLAN_IN, (uintptr_t)call->in - (uintptr_t)call->out, end);
    qsort(all, (size_t)(end - all), sizeof *all, compare_starts);
    int64_t read_to = INT64_MIN;
    int64_t written_to = INT64_MIN;
    bool overlap = false;
    for (const struct interval *next = all; next < end && !overlap; next++) {
        overlap = next->start < written_to || (next->written && next->start < read_to);
        if (next->written)
            written_to = next->end;
        else if (next->end > read_to)
            read_to = next->end;
    }
    free(all);
    if (!overlap)
        return WEFT_OK;
    return error_set(WEFT_ERR_INVALID, "%s: %s", coll_kind_name(call->spec.call.kind),
                     with_input ? "the input and the output overlap; keep them apart, or work in "
                                  "place as WEFT_IN_PLACE describes"
                                : "two blocks of the output overlap; check out_blocks.offsets");
}

weft_status overlap_prepare(struct call *call, const struct coll_blocks *in_list, uint64_t in_bytes,
                            const struct coll_blocks *out_list, uint64_t out_bytes) {
    bool rising;
    struct interval in = hull_of(call, in_list, in_bytes, &rising);
    struct interval out = hull_of(call, out_list, out_bytes, &rising);
    in_bytes = (uint64_t)in.end - (uint64_t)in.start;
    out_bytes = (uint64_t)out.end - (uint64_t)out.start;
    call->reach = (struct reach){.least = (uint64_t)out.start - (uint64_t)in.end + 1,
                                 .range = in_bytes && out_bytes ? in_bytes + out_bytes - 1 : 0,
                                 .lists = {in_list, out_list},
                                 .bytes = {in_bytes, out_bytes}};
    return rising ? WEFT_OK : compare_blocks(call, false);
}

weft_status overlap_check(const struct call *call) {
    return compare_blocks(call, true);
}

/* Each start compares only the hulls of the two buffers. Where those overlap, as they may when
 * offsets are addresses, the blocks are sorted and compared one by one. */
#include "coll/team/overlap.h"

#include <stdlib.h>

/* Signed, since offsets may be negative. */
struct interval {
    int64_t start, end;
    bool written;
};

static int compare_starts(const void *left, const void *right) {
    const struct interval *a = left;
    const struct interval *b = right;
    return (a->start > b->start) - (a->start < b->start);
}

static struct interval *append(struct interval *next, uint64_t start, uint64_t bytes,
                               enum plan_space space) {
    if (bytes)
        *next++ = (struct interval){(int64_t)start, (int64_t)(start + bytes), space == PLAN_OUT};
    return next;
}

/* Appends one buffer's bytes, and returns the new end of the array. Only kinds that do not reduce
 * have displacements, and their lists are in bytes. */
static struct interval *list_intervals(const struct call *call, enum plan_space space,
                                       uint64_t base, struct interval *next) {
    const struct block_set *set = block_map_buffer(&call->map, space);
    if (!set || !set->list.displacements)
        return append(next, base, block_set_hull(set).bytes, space);
    for (int member = 0; member < set->members; member++)
        next =
            append(next, base + set->list.displacements[member], set->list.counts[member], space);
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
                                  "place"
                                : "two blocks of the output overlap; check out_blocks.offsets");
}

/* Whether each block lies after the one before, so that none can overlap another. */
static bool is_rising(const struct block_set *set) {
    int64_t end = INT64_MIN;
    for (int member = 0; set && set->list.displacements && member < set->members; member++) {
        if (!set->list.counts[member])
            continue;
        if ((int64_t)set->list.displacements[member] < end)
            return false;
        end = (int64_t)(set->list.displacements[member] + set->list.counts[member]);
    }
    return true;
}

weft_status overlap_prepare(struct call *call) {
    const struct block_set *output = block_map_buffer(&call->map, PLAN_OUT);
    struct byte_range in = block_set_hull(block_map_buffer(&call->map, PLAN_IN));
    struct byte_range out = block_set_hull(output);
    call->overlap.least = out.offset - (in.offset + in.bytes) + 1;
    call->overlap.count = in.bytes && out.bytes ? in.bytes + out.bytes - 1 : 0;
    return is_rising(output) ? WEFT_OK : compare_blocks(call, false);
}

weft_status overlap_check(const struct call *call) {
    return compare_blocks(call, true);
}

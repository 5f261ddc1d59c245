/* Where the ranks of a team are: groups them by host and package. */
#include <stdlib.h>

#include "base/error.h"
#include "base/map.h"
#include "coll/plan/plan.h"

/* Ranks with equal keys form a group. */
static bool number_groups(struct grouping *grouping, int size, const uint64_t *keys) {
    struct map firsts = {0}; /* from a key to the entry of its lowest rank */
    bool numbered = true;
    for (int rank = 0; numbered && rank < size; rank++) {
        const int32_t *first = map_get(&firsts, keys[rank]);
        grouping->of[rank] = first ? *first : grouping->count++;
        numbered = first || map_put(&firsts, keys[rank], &grouping->of[rank]);
    }
    map_free(&firsts);
    return numbered;
}

static bool grouping_init(struct grouping *grouping, int size, const uint64_t *keys) {
    grouping->of = calloc((size_t)size, sizeof(int32_t));
    grouping->members = malloc((size_t)size * sizeof(int32_t));
    if (!grouping->of || !grouping->members || !number_groups(grouping, size, keys))
        return false;
    int32_t *start = grouping->start = calloc((size_t)grouping->count + 1, sizeof(int32_t));
    if (!start)
        return false;
    for (int rank = 0; rank < size; rank++)
        start[grouping->of[rank]]++;
    grouping->even = grouping->in_order = true;
    grouping->largest = start[0];
    for (int group = 1; group < grouping->count; group++) {
        grouping->largest = start[group] > grouping->largest ? start[group] : grouping->largest;
        grouping->even = grouping->even && start[group] == start[0];
        start[group] += start[group - 1];
    }
    start[grouping->count] = size;
    for (int rank = size - 1; rank >= 0; rank--) { /* each group's end moves back to its start */
        int at = --start[grouping->of[rank]];
        grouping->members[at] = rank;
        grouping->in_order = grouping->in_order && at == rank;
    }
    return true;
}

weft_status placement_init(struct placement *placement, int size, const uint64_t *hosts,
                           const int32_t *packages) {
    *placement = (struct placement){0};
    uint64_t *keys = malloc((size_t)size * sizeof *keys);
    bool made = keys && grouping_init(&placement->hosts, size, hosts);
    for (int rank = 0; made && rank < size; rank++)
        keys[rank] =
            (uint64_t)placement->hosts.of[rank] << 32 | (uint32_t)(packages ? packages[rank] : -1);
    made = made && grouping_init(&placement->packages, size, keys);
    free(keys);
    if (made)
        return WEFT_OK;
    placement_free(placement);
    return error_no_memory("the placement of a team");
}

static void grouping_free(struct grouping *grouping) {
    free(grouping->of);
    free(grouping->members);
    free(grouping->start);
    *grouping = (struct grouping){0};
}

void placement_free(struct placement *placement) {
    grouping_free(&placement->hosts);
    grouping_free(&placement->packages);
}

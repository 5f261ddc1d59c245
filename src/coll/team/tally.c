/* Open addressing with linear probing, up to seven eighths full. */
#include "coll/team/tally.h"

#include <stdlib.h>

#define COUNT_MASK ((uint64_t)15) /* as a count, it says to look in `large` */

static uint64_t *find_slot(const struct tally *tally, uint64_t key) {
    // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): callers see to it that there are slots
    for (size_t at = key / (COUNT_MASK + 1) % tally->capacity;; at = (at + 1) % tally->capacity)
        if (!tally->slots[at] || !((tally->slots[at] ^ key) & ~COUNT_MASK))
            return &tally->slots[at];
}

static bool grow(struct tally *tally) {
    struct tally grown = *tally;
    grown.capacity += max_u64(16, tally->capacity / 4);
    grown.slots = calloc(grown.capacity, sizeof *grown.slots);
    if (!grown.slots)
        return false;
    for (size_t at = 0; at < tally->capacity; at++)
        if (tally->slots[at])
            *find_slot(&grown, tally->slots[at]) = tally->slots[at];
    free(tally->slots);
    *tally = grown;
    return true;
}

uint64_t tally_get(const struct tally *tally, uint64_t key) {
    uint64_t count = tally->used ? *find_slot(tally, key) & COUNT_MASK : 0;
    return count < COUNT_MASK ? count : (uintptr_t)map_get(&tally->large, key & ~COUNT_MASK);
}

bool tally_set(struct tally *tally, uint64_t key, uint64_t count) {
    key &= ~COUNT_MASK;
    if (8 * (tally->used + 1) > 7 * tally->capacity && !grow(tally))
        return false;
    if (count >= COUNT_MASK && !map_put(&tally->large, key, (void *)(uintptr_t)count))
        return false;
    uint64_t *slot = find_slot(tally, key);
    tally->used += !*slot;
    *slot = key | min_u64(count, COUNT_MASK);
    return true;
}

void tally_free(struct tally *tally) {
    free(tally->slots);
    map_free(&tally->large);
    *tally = (struct tally){0};
}

/* A hash map from 64-bit keys to pointers that are not NULL. All zeros is an empty map. */
#pragma once

#include "base/common.h"

struct map_slot {
    uint64_t key;
    void *value; /* NULL in a free slot */
};

/* To visit all, go through `slots` up to `capacity`, without adding or removing. */
struct map {
    struct map_slot *slots;
    size_t capacity, count;
};

static inline void *map_get(const struct map *map, uint64_t key) {
    if (!map->count)
        return NULL;
    for (size_t at = hash_u64(key);; at++) {
        const struct map_slot *slot = &map->slots[at & (map->capacity - 1)];
        if (!slot->value || slot->key == key)
            return slot->value;
    }
}

/* Adds or replaces. False if out of memory. */
bool map_put(struct map *map, uint64_t key, void *value);
/* Returns what was there, or NULL. */
void *map_remove(struct map *map, uint64_t key);
void map_free(struct map *map);

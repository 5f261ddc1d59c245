/* Open addressing with linear probing, at most half full, and with no tombstones. */
#include "base/map.h"

#include <stdlib.h>

static struct map_slot *find_slot(const struct map *map, uint64_t key) {
    for (size_t at = hash_u64(key);; at++) {
        struct map_slot *slot = &map->slots[at & (map->capacity - 1)];
        if (!slot->value || slot->key == key)
            return slot;
    }
}

static bool grow(struct map *map) {
    struct map grown = {.capacity = max_u64(8, 2 * map->capacity), .count = map->count};
    grown.slots = calloc(grown.capacity, sizeof *grown.slots);
    if (!grown.slots)
        return false;
    for (size_t i = 0; i < map->capacity; i++)
        if (map->slots[i].value)
            *find_slot(&grown, map->slots[i].key) = map->slots[i];
    free(map->slots);
    *map = grown;
    return true;
}

bool map_put(struct map *map, uint64_t key, void *value) {
    if (2 * (map->count + 1) > map->capacity && !grow(map))
        return false;
    struct map_slot *slot = find_slot(map, key);
    map->count += !slot->value;
    *slot = (struct map_slot){key, value};
    return true;
}

void *map_remove(struct map *map, uint64_t key) {
    struct map_slot *slot = map->count ? find_slot(map, key) : NULL;
    if (!slot || !slot->value)
        return NULL;
    void *value = slot->value;
    size_t mask = map->capacity - 1;
    size_t hole = (size_t)(slot - map->slots);
    /* Pull back each later entry whose search passes through the hole. */
    for (size_t at = (hole + 1) & mask; map->slots[at].value; at = (at + 1) & mask) {
        if (((at - hash_u64(map->slots[at].key)) & mask) >= ((at - hole) & mask)) {
            map->slots[hole] = map->slots[at];
            hole = at;
        }
    }
    map->slots[hole].value = NULL;
    map->count--;
    return value;
}

void map_free(struct map *map) {
    free(map->slots);
    *map = (struct map){0};
}

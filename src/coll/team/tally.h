/* Counts by 64-bit hash, for keys that are never removed. A small count takes 9 to 12 bytes. Keys
 * that agree in their upper 60 bits are one key. All zeros is an empty tally. */
#pragma once

#include "base/map.h"

struct tally {
    uint64_t *slots; /* a key's upper bits and its count; 0 if free */
    size_t capacity, used;
    struct map large; /* by those bits: the counts that do not fit a slot */
};

/* 0 for a key that was never set. */
uint64_t tally_get(const struct tally *tally, uint64_t key);
/* `count` is not 0. False if out of memory, and then nothing has changed. */
bool tally_set(struct tally *tally, uint64_t key, uint64_t count);
void tally_free(struct tally *tally);

/* A one-sided hash table: its slots are spread over all ranks, and no rank runs code for another's
 * insert or look-up. Each rank inserts its share of the keys, and then looks up the next rank's.
 *
 *     weft run -n 4 build/examples/hashtable [KEYS] */
#include <inttypes.h>
#include <stdbool.h>

#include "example.h"

struct slot {
    uint64_t key; /* 0 while it is free */
    uint64_t value;
};

struct table {
    weft_team *team;
    weft_region *region;
    uint64_t *region_keys; /* of each rank */
    uint64_t slots_per_rank, slots;
};

struct place {
    weft_peer *peer;
    uint64_t region_key, offset;
};

static struct table table_open(weft_team *team, uint64_t slots_per_rank) {
    struct table table = {.team = team,
                          .region_keys = allocate((size_t)weft_size(team), sizeof(uint64_t)),
                          .slots_per_rank = slots_per_rank,
                          .slots = slots_per_rank * (uint64_t)weft_size(team)};
    /* Memory that Weft allocates is zeroed, and ranks on this host map it. */
    check(weft_region_open(weft_worker_context(weft_team_worker(team)),
                           WEFT_ARGS(weft_region_args, .flags = WEFT_ALLOCATE,
                                     .length = slots_per_rank * sizeof(struct slot)),
                           &table.region));
    uint64_t mine = weft_region_key(table.region);
    check(weft_allgather(team, &mine, table.region_keys, 1, WEFT_U64, NULL));
    return table;
}

/* Where a key's nth try goes. A search runs on from one rank's slots into the next one's. */
static struct place place_of(const struct table *table, uint64_t key, uint64_t try) {
    uint64_t hash = key * 0x9e3779b97f4a7c15U;
    uint64_t slot = (((hash ^ hash >> 29) * 0x9e3779b97f4a7c15U >> 16) + try) % table->slots;
    int rank = (int)(slot / table->slots_per_rank);
    return (struct place){weft_team_peer(table->team, rank), table->region_keys[rank],
                          slot % table->slots_per_rank * sizeof(struct slot)};
}

/* A compare-and-swap claims a slot, so two ranks can never take the same one. */
static void insert(const struct table *table, uint64_t key, uint64_t value) {
    for (uint64_t try = 0; try < table->slots; try++) {
        struct place place = place_of(table, key, try);
        uint64_t found = 0;
        check(weft_atomic(place.peer, WEFT_ATOMIC_COMPARE_SWAP, key, &found, place.region_key,
                          place.offset, NULL));
        if (found == 0 || found == key) {
            check(weft_put(place.peer, &value, sizeof value, place.region_key,
                           place.offset + offsetof(struct slot, value), NULL));
            return;
        }
    }
    fail("the table is full");
}

static bool look_up(const struct table *table, uint64_t key, uint64_t *value) {
    struct slot slot = {0};
    for (uint64_t try = 0; try < table->slots; try++) {
        struct place place = place_of(table, key, try);
        check(weft_get(place.peer, &slot, sizeof slot, place.region_key, place.offset, NULL));
        if (slot.key == key || slot.key == 0)
            break;
    }
    *value = slot.value;
    return slot.key == key;
}

int main(int argc, char **argv) {
    uint64_t keys = (uint64_t)number_argument(argc, argv, 1, 20000, 0, 1L << 32);
    weft_team *world;
    check(weft_join(NULL, &world));
    uint64_t rank = (uint64_t)weft_rank(world);
    uint64_t ranks = (uint64_t)weft_size(world);
    struct table table = table_open(world, 2 * keys / ranks + 1);

    for (uint64_t key = 1 + rank; key <= keys; key += ranks)
        insert(&table, key, key * key);
    /* A put has only left when it returns. After the flush and the barrier, all have arrived. */
    check(weft_flush(weft_team_worker(world), NULL, NULL));
    check(weft_barrier(world, NULL));

    /* The second half of these keys was never inserted. */
    uint64_t totals[2] = {0};
    for (uint64_t key = 1 + (rank + 1) % ranks; key <= 2 * keys; key += ranks) {
        uint64_t value;
        bool found = look_up(&table, key, &value);
        if (found != (key <= keys) || (found && value != key * key))
            fail("the look-up of key %" PRIu64 " went wrong", key);
        totals[0] += found;
        totals[1] += found ? value : 0;
    }
    /* A rank serves remote peers while it waits here, and afterwards nobody needs its slots. */
    check(weft_allreduce(world, totals, totals, 2, WEFT_U64, WEFT_SUM, NULL));
    if (rank == 0)
        printf("found %" PRIu64 " of %" PRIu64 " keys; their values add up to %" PRIu64 "\n",
               totals[0], 2 * keys, totals[1]);
    weft_region_close(table.region);
    free(table.region_keys);
    weft_leave(world);
    return 0;
}

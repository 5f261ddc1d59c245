/* Batches: rank 0 moves scattered blocks of its cache into scattered slots of rank 1's, as an
 * inference server hands over a request's attention cache. It is one op, with one notice.
 *
 *     weft run -n 2 build/examples/cache [BLOCKS] */
#include <inttypes.h>
#include <string.h>
#include <time.h>

#include "example.h"

enum { BLOCK = 2048, ARRIVED = 1, ROUNDS = 3 };

static double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* All slots, in a random order. The first so many stand for those that an allocator gave out. */
static uint64_t *shuffled(uint64_t slots, unsigned short seed) {
    uint64_t *order = allocate(slots, sizeof *order);
    unsigned short state[3] = {seed, seed, seed};
    for (uint64_t i = 0; i < slots; i++) {
        uint64_t other = (uint64_t)nrand48(state) % (i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    return order;
}

static void fill_block(void *block, uint64_t number, uint64_t round) {
    for (uint64_t i = 0; i < BLOCK / 8; i++)
        ((uint64_t *)block)[i] = round << 56 | number << 8 | i;
}

static void give(weft_team *world, uint64_t blocks, uint64_t slots) {
    weft_worker *worker = weft_team_worker(world);
    weft_peer *taker = weft_team_peer(world, 1);
    char *cache = allocate(slots, BLOCK);
    uint64_t *ours = shuffled(slots, 1);
    uint64_t *theirs = allocate(blocks, sizeof *theirs);
    uint64_t key;
    check(weft_recv(worker, taker, &key, sizeof key, 0, NULL));

    /* One strided entry describes both caches, once. Each transfer picks from it by index. */
    weft_batch *batch;
    check(weft_batch_open(&(weft_pieces){cache, key, 0, BLOCK, slots, BLOCK, BLOCK}, 1, &batch));
    double seconds = 0;
    for (uint64_t round = 1; round <= ROUNDS; round++) {
        check(weft_recv(worker, taker, theirs, blocks * sizeof *theirs, 0, NULL));
        for (uint64_t i = 0; i < blocks; i++)
            fill_block(cache + ours[i] * BLOCK, i, round);
        double start = seconds_now();
        check(weft_batch_put(taker, batch,
                             WEFT_ARGS(weft_batch_args, .picks = ours, .remote_picks = theirs,
                                       .pick_count = blocks,
                                       .notice = &(weft_notice){ARRIVED, &round, sizeof round}),
                             NULL));
        seconds = seconds_now() - start;
    }
    printf("the last of %d batches of %" PRIu64 " blocks took %.1f ms: %.2f GB/s\n", ROUNDS, blocks,
           seconds * 1e3, (double)(blocks * BLOCK) / seconds * 1e-9);
    weft_batch_close(batch);
    free(cache);
    free(ours);
    free(theirs);
}

static void on_notice(void *round, weft_message *message, const weft_envelope *envelope) {
    memcpy(round, envelope->header, sizeof(uint64_t));
    weft_message_release(message);
}

static void take(weft_team *world, uint64_t blocks, uint64_t slots) {
    weft_worker *worker = weft_team_worker(world);
    weft_peer *giver = weft_team_peer(world, 0);
    uint64_t *ours = shuffled(slots, 2);
    weft_region *region;
    check(weft_region_open(
        weft_worker_context(worker),
        WEFT_ARGS(weft_region_args, .flags = WEFT_ALLOCATE, .length = slots * BLOCK), &region));
    const char *cache = weft_region_base(region);
    uint64_t key = weft_region_key(region);
    uint64_t arrived = 0;
    weft_op watch = {0};
    check(weft_am_handle(worker, ARRIVED, on_notice, &arrived));
    check(weft_peer_watch(giver, &watch));
    check(weft_send(giver, &key, sizeof key, 0, NULL));

    for (uint64_t round = 1; round <= ROUNDS; round++) {
        check(weft_send(giver, ours, blocks * sizeof *ours, 0, NULL));
        while (arrived != round) {
            check(weft_test(&watch)); /* no notice comes from a rank that has died */
            check(weft_worker_wait(worker, WEFT_FOREVER));
        }
        for (uint64_t i = 0; i < blocks; i++) {
            uint64_t expected[BLOCK / 8];
            fill_block(expected, i, round);
            if (memcmp(cache + ours[i] * BLOCK, expected, BLOCK) != 0)
                fail("block %" PRIu64 " is wrong in round %" PRIu64, i, round);
        }
    }
    printf("all %" PRIu64 " blocks were in their slots at each notice\n", blocks);
    weft_cancel(&watch);
    check(weft_am_handle(worker, ARRIVED, NULL, NULL));
    weft_region_close(region);
    free(ours);
}

int main(int argc, char **argv) {
    uint64_t blocks = (uint64_t)number_argument(argc, argv, 1, 50000, 0, 1L << 28);
    uint64_t slots = blocks + blocks / 4 + 1;
    weft_team *world;
    check(weft_join(NULL, &world));
    if (weft_size(world) < 2)
        fail("it takes two ranks: weft run -n 2 %s", argv[0]);
    if (weft_rank(world) == 0)
        give(world, blocks, slots);
    if (weft_rank(world) == 1)
        take(world, blocks, slots);
    check(weft_barrier(world, NULL));
    weft_leave(world);
    return 0;
}

/* One-sided access among processes and threads that really run at once, or die. */
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "proto/rma/fixture.h"
#include "support/ranks.h"

static const char *const real_ways[] = {"shm", "shm-allocated", "tcp"};

struct rank {
    weft_context *context;
    weft_worker *worker;
    weft_region *region;
    void *bytes;
    weft_peer *peers[4];
    uint64_t keys[4];
};

static struct rank rank_open(uint64_t length, uint64_t worker_flags, bool allocated) {
    struct rank rank = {.bytes = allocated ? NULL : test_alloc(length)};
    struct card {
        weft_address address;
        uint64_t key;
    } mine, all[4];
    assert_ok(weft_context_open(NULL, &rank.context));
    assert_ok(
        weft_worker_open(rank.context, WEFT_ARGS(weft_worker_args, worker_flags), &rank.worker));
    assert_ok(weft_region_open(
        rank.context,
        WEFT_ARGS(weft_region_args, allocated ? WEFT_ALLOCATE : 0, rank.bytes, length),
        &rank.region));
    rank.bytes = weft_region_base(rank.region);
    mine.key = weft_region_key(rank.region);
    assert_ok(weft_worker_address(rank.worker, &mine.address));
    ranks_share(&mine, sizeof mine, all);
    for (int i = 0; i < ranks_count(); i++) {
        rank.keys[i] = all[i].key;
        assert_ok(
            weft_peer_open(rank.worker, &all[i].address, sizeof(weft_address), &rank.peers[i]));
    }
    return rank;
}

static struct rank rank_open_on_variant(uint64_t length, uint64_t worker_flags) {
    setenv("WEFT_TRANSPORTS", path_transport(), 1);
    return rank_open(length, worker_flags, strstr(test_variant(), "-allocated"));
}

/* The region outlasts its context and its worker. */
static void rank_close(struct rank *rank) {
    weft_context_close(rank->context);
    weft_worker_close(rank->worker);
    for (int i = 0; i < ranks_count(); i++)
        weft_peer_release(rank->peers[i]);
    weft_region_close(rank->region);
}

static void serve(void *worker) {
    (void)!weft_worker_wait(worker, MILLISECOND);
}

enum { ADDS = 3000 };

static void add_by_every_path(int me, void *seen) {
    if (me == 3)
        setenv("WEFT_TRANSPORTS", "tcp", 1);
    struct rank rank = rank_open(16, 0, true);
    for (int i = 0; i < ADDS; i++) {
        uint64_t old;
        if (me == 0 && i % 2)
            old = atomic_fetch_add((_Atomic uint64_t *)rank.bytes, 1);
        else
            assert_ok(weft_atomic(rank.peers[0], WEFT_ATOMIC_ADD, 1, &old, rank.keys[0], 0, NULL));
        assert_true(old < 4 * ADDS && !((char *)seen)[old]++);
        assert_ok(weft_atomic_with(rank.peers[0],
                                   WEFT_ARGS(weft_atomic_args, 0, WEFT_ATOMIC_ADD, WEFT_F64, 1,
                                             &(double){0.5}, .key = rank.keys[0], .offset = 8),
                                   NULL));
    }
    assert_ok(weft_flush(rank.worker, NULL, NULL));
    ranks_meet_while(serve, rank.worker);
    if (me == 0)
        assert_true(((uint64_t *)rank.bytes)[0] == 4 * ADDS &&
                    ((double *)rank.bytes)[1] == 2 * ADDS);
    rank_close(&rank);
}

TEST(atomics_of_all_paths_and_of_the_owner_exclude_each_other) {
    ranks_run(4, add_by_every_path, test_alloc_shared(4 * ADDS));
}

static void reach_a_busy_owner(int me, void *unused) {
    (void)unused;
    struct rank rank = rank_open_on_variant(LARGE, me ? WEFT_PROGRESS_THREAD : 0);
    if (me == 0) {
        uint8_t *back = test_alloc(LARGE);
        assert_ok(weft_put(rank.peers[1], patterned(LARGE, 1), LARGE, rank.keys[1], 0, NULL));
        assert_ok(weft_fence(rank.worker, NULL));
        assert_ok(weft_get(rank.peers[1], back, LARGE, rank.keys[1], 0, NULL));
        assert_pattern(back, LARGE, 1);
    }
    ranks_meet();
    rank_close(&rank);
}

TEST_EACH(a_progress_thread_serves_for_a_busy_owner, real_ways) {
    ranks_run(2, reach_a_busy_owner, NULL);
}

/* Any kind of access, blocking, over the whole region. */
static weft_status access_somehow(const struct rank *rank, int target, uint64_t kind, void *bytes,
                                  weft_batch *batch) {
    weft_peer *peer = rank->peers[target];
    uint64_t key = rank->keys[target];
    return kind == 0   ? weft_put(peer, bytes, LARGE, key, 0, NULL)
           : kind == 1 ? weft_get(peer, bytes, LARGE, key, 0, NULL)
           : kind == 2 ? weft_atomic(peer, WEFT_ATOMIC_ADD, 1, bytes, key, 0, NULL)
           : kind == 3 ? weft_batch_put(peer, batch, NULL, NULL)
                       : weft_batch_get(peer, batch, NULL, NULL);
}

static void *die_soon(void *delay) {
    usleep(*(unsigned *)delay);
    kill(getpid(), SIGKILL);
    return NULL;
}

/* Ranks 0 and 1 access each other until 1 dies. Rank 2 must notice nothing. */
static void outlive_a_peer(int me, void *argument) {
    uint64_t kind = *(uint64_t *)argument;
    struct rank rank = rank_open_on_variant(LARGE, 0);
    uint8_t *bytes = test_alloc(LARGE);
    weft_batch *batch;
    weft_pieces pieces = {bytes, rank.keys[!me], 0, 1000, LARGE / 1000, 1000, 1000};
    assert_ok(weft_batch_open(&pieces, 1, &batch));
    ranks_expect_kill(1);
    if (me < 2)
        assert_ok(weft_get(rank.peers[!me], NULL, 0, rank.keys[!me], 0, NULL));
    ranks_meet_while(serve, rank.worker);
    pthread_t killer;
    unsigned delay = (unsigned)(hash_u64(test_seed() + kind) % 4000);
    if (me == 1)
        assert_int_equal(pthread_create(&killer, NULL, die_soon, &delay), 0);
    weft_status status = WEFT_OK;
    while (me < 2 && status == WEFT_OK)
        status = access_somehow(&rank, !me, kind, bytes, batch);
    if (me != 2) {
        assert_status(status, WEFT_ERR_PEER_LOST);
        assert_contains(weft_last_error(), "was lost");
        assert_status(weft_flush(rank.worker, rank.peers[1], NULL), WEFT_ERR_PEER_LOST);
        assert_ok(access_somehow(&rank, 2, kind % 3, bytes, NULL));
        assert_ok(weft_flush(rank.worker, NULL, NULL));
    }
    ranks_meet_while(serve, rank.worker);
    weft_batch_close(batch);
    rank_close(&rank);
}

TEST_EACH(a_killed_peer_fails_only_its_own_accesses, real_ways) {
    for (uint64_t kind = 0; kind < 5; kind++)
        ranks_run(3, outlive_a_peer, &kind);
}

/* Rank 1's progress thread serves a stream of puts, while its main thread takes the memory away. */
static void close_under_fire(int me, void *over) {
    enum { KEY = 5, ROUNDS = 40 };
    struct rank rank = rank_open_on_variant(8, me ? WEFT_PROGRESS_THREAD : 0);
    uint8_t *ones = memset(test_alloc(LARGE), 1, LARGE);
    while (me == 0 && !atomic_load((_Atomic bool *)over)) {
        weft_status status =
            weft_put(rank.peers[1], ones, random_below(2) ? LARGE : 99, KEY, 0, NULL);
        if (status == WEFT_OK)
            status = weft_flush(rank.worker, NULL, NULL);
        assert_true(status == WEFT_OK || status == WEFT_ERR_DENIED);
    }
    for (int round = 0; me == 1 && round < ROUNDS; round++) {
        weft_region *region;
        uint8_t *memory = test_alloc(LARGE);
        assert_ok(weft_region_open(rank.context,
                                   WEFT_ARGS(weft_region_args, WEFT_CHOSEN_KEY, memory, LARGE, KEY),
                                   &region));
        usleep(random_below(1500));
        weft_region_close(region);
        memset(memory, 0, LARGE);
        usleep(200);
        assert_true(all_zero(memory, LARGE));
    }
    atomic_store((_Atomic bool *)over, true);
    ranks_meet();
    rank_close(&rank);
}

TEST_EACH(closing_a_region_waits_for_another_thread, real_ways) {
    ranks_run(2, close_under_fire, test_alloc_shared(1));
}

/* Accesses by CMA to a local peer's own memory: without its progress, and never after a close. */
#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "proto/rma/fixture.h"
#include "proto/rma/state.h"
#include "support/isolate.h"
#include "support/ranks.h"

static const char *const shm[] = {"shm"};

#define ALWAYS_DIRECT "WEFT_SHM_COPY=direct"

enum { BIG = 9 * MIB + 77, BLOCK = 100000, KEY = 7 };

static uint64_t by_cma(const weft_peer *peer) {
    for (const struct note *note = peer->notes.first; note; note = note->next)
        if (!strcmp(note->path, PATH_CMA_ACCESSES))
            return note->bytes;
    return 0;
}

/* ---- In one process ---- */

/* Opens the parties. The first access fetches the table. */
static struct target *open_target(uint64_t size) {
    parties_open(2, ALWAYS_DIRECT);
    struct target *target = target_open(&b, size, 0);
    assert_done(weft_get(a.b, test_alloc(BLOCK), BLOCK, target->key, 0, fresh_op()));
    if (a.b->rma->cma.state == CMA_REFUSED)
        test_skip("CMA is refused here");
    assert_int_equal(by_cma(a.b), BLOCK);
    return target;
}

TEST_EACH(only_large_accesses_go_by_cma_while_the_target_polls, shm) {
    struct target *target = open_target(BLOCK);
    uint8_t *back = test_alloc(BLOCK);
    for (uint64_t size = 8; size <= 64 * KIB; size *= 2) {
        uint64_t before = by_cma(a.b);
        assert_done(put_delivered(patterned(size, size), size, target->key, 3));
        assert_done(weft_get(a.b, back, size, target->key, 3, fresh_op()));
        assert_pattern(back, size, size);
        assert_int_equal(by_cma(a.b) - before, size < 64 * KIB ? 0 : 2 * size);
    }
}

TEST_EACH(keys_bounds_and_rights_are_checked, shm) {
    struct target *target = open_target(BLOCK);
    struct target *fixed = target_open(&b, BLOCK, WEFT_DENY_WRITE);
    struct target *hidden = target_open(&b, BLOCK, WEFT_DENY_READ);
    uint8_t *bytes = patterned(BLOCK, 1);
    assert_refused(put_delivered(bytes, BLOCK, fixed->key, 0), "WEFT_DENY_WRITE");
    assert_refused(put_delivered(bytes, BLOCK, target->key, 1), "inside the region");
    assert_refused(put_delivered(bytes, BLOCK, target->key, UINT64_MAX), "inside the region");
    assert_refused(put_delivered(bytes, BLOCK, 12345, 0), "no region");
    assert_refused(weft_get(a.b, bytes, BLOCK, hidden->key, 0, fresh_op()), "WEFT_DENY_READ");
    target_close(target);
    assert_refused(put_delivered(bytes, BLOCK, target->key, 0), "no region");
    assert_true(all_zero(fixed->bytes, BLOCK) && all_zero(target->bytes, BLOCK));
    assert_pattern(bytes, BLOCK, 1);
    assert_int_equal(by_cma(a.b), BLOCK);
}

TEST_EACH(a_batch_goes_by_cma_up_to_the_piece_that_is_refused, shm) {
    enum { PIECE = 4096, COUNT = 100, SIZE = PIECE * COUNT };
    struct target *first = open_target(SIZE), *second = target_open(&b, SIZE, 0);
    uint8_t *bytes = patterned(SIZE + PIECE, 1);
    weft_pieces pieces[] = {{bytes, first->key, 0, PIECE, COUNT, PIECE, PIECE},
                            {bytes, second->key, 0, PIECE, COUNT + 1, PIECE, PIECE}};
    weft_batch *batch;
    assert_ok(weft_batch_open(pieces, 2, &batch));
    assert_refused(
        weft_batch_put(a.b, batch, WEFT_ARGS(weft_batch_args, .flags = WEFT_DELIVERED), fresh_op()),
        "inside the region");
    weft_batch_close(batch);
    assert_pattern(first->bytes, SIZE, 1);
    assert_pattern(second->bytes, SIZE, 1);
    assert_int_equal(by_cma(a.b), BLOCK + 2 * SIZE);
}

TEST_EACH(a_large_access_behind_a_fence_does_not_overtake_frames, shm) {
    struct target *target = open_target(BLOCK);
    assert_ok(weft_put(a.b, "earlier", 8, target->key, 0, NULL));
    assert_ok(weft_fence(a.worker, a.b));
    assert_true(weft_put(a.b, patterned(BLOCK, 1), BLOCK, target->key, 0, fresh_op()) >= WEFT_OK);
    assert_true(all_zero(target->bytes, BLOCK));
    run_origin(); /* a word is the target's to write */
    assert_true(all_zero(target->bytes, BLOCK));
    assert_done(flush());
    assert_pattern(target->bytes, BLOCK, 1);
    assert_ok(weft_put(a.b, patterned(BLOCK, 2), BLOCK, target->key, 0, fresh_op()));
    assert_pattern(target->bytes, BLOCK, 2);
}

static const char *const refusals[] = {"shm-from-the-start", "shm-later", "shm-writes"};

TEST_EACH(frames_take_over_where_cma_is_refused, refusals) {
    struct target *target;
    if (strstr(test_variant(), "start")) {
        parties_open(2, NULL);
        target = target_open(&b, BIG, 0);
    } else {
        target = open_target(BIG);
    }
    deny_system_call(SYS_process_vm_writev, EPERM);
    if (!strstr(test_variant(), "writes"))
        deny_system_call(SYS_process_vm_readv, EPERM);
    uint8_t *back = test_alloc(BIG);
    assert_done(put_delivered(patterned(BIG, 1), BIG, target->key, 0));
    assert_done(weft_get(a.b, back, BIG, target->key, 0, fresh_op()));
    assert_pattern(back, BIG, 1);
    assert_int_equal(a.b->rma->cma.state, CMA_REFUSED);
}

TEST_EACH(regions_beyond_the_table_are_reached_by_frames, shm) {
    enum { COUNT = CMA_ENTRIES + 50, SIZE = 64 * KIB };
    uint8_t *memory = open_target(BLOCK)->bytes;
    weft_region **regions = test_alloc(COUNT * sizeof *regions);
    for (size_t i = 0; i < COUNT; i++)
        assert_ok(
            weft_region_open(b.context, WEFT_ARGS(weft_region_args, 0, memory, SIZE), &regions[i]));
    for (size_t i = COUNT - 100; i < COUNT; i++) {
        assert_done(put_delivered(patterned(SIZE, i), SIZE, weft_region_key(regions[i]), 0));
        assert_pattern(memory, SIZE, i);
    }
    assert_true(by_cma(a.b) < BLOCK + 100 * SIZE);
    for (size_t i = 0; i < COUNT; i++)
        weft_region_close(regions[i]);
}

/* ---- Between processes. Rank 0 is the origin. ---- */

struct rank {
    weft_context *context;
    weft_worker *worker;
    weft_peer *peer;
    weft_region *region;
    uint8_t *bytes;
};

static void serve(void *worker) {
    (void)!weft_worker_wait(worker, MILLISECOND);
}

static void open_region(struct rank *rank, uint64_t key) {
    assert_ok(weft_region_open(rank->context,
                               WEFT_ARGS(weft_region_args, WEFT_CHOSEN_KEY, rank->bytes, BIG, key),
                               &rank->region));
}

static struct rank rank_open(int me) {
    struct rank rank = {.bytes = me ? test_alloc(BIG) : patterned(BIG, 1)};
    const char *const settings[] = {ALWAYS_DIRECT, NULL};
    weft_address mine, all[2];
    assert_ok(weft_context_open(WEFT_ARGS(weft_context_args, .settings = settings), &rank.context));
    assert_ok(weft_worker_open(rank.context, NULL, &rank.worker));
    open_region(&rank, KEY);
    assert_ok(weft_worker_address(rank.worker, &mine));
    ranks_share(&mine, sizeof mine, all);
    assert_ok(weft_peer_open(rank.worker, &all[!me], sizeof mine, &rank.peer));
    if (me == 0) {
        assert_ok(weft_get(rank.peer, test_alloc(BLOCK), BLOCK, KEY, 0, NULL));
        if (rank.peer->rma->cma.state == CMA_REFUSED)
            test_skip("CMA is refused here");
    }
    ranks_meet_while(serve, rank.worker);
    return rank;
}

static void rank_close(struct rank *rank) {
    weft_peer_release(rank->peer);
    weft_worker_close(rank->worker);
    weft_region_close(rank->region);
    weft_context_close(rank->context);
}

static void access_a_stopped_target(int me, void *unused) {
    (void)unused;
    struct rank rank = rank_open(me);
    if (me == 1) {
        weft_region_close(rank.region);
        open_region(&rank, KEY + 1); /* of which the origin has never heard */
        assert_int_equal(raise(SIGSTOP), 0);
        assert_pattern(rank.bytes, BIG, 1);
    } else {
        uint8_t *back = test_alloc(BIG);
        weft_batch *batch;
        assert_ok(
            weft_batch_open(&(weft_pieces){back, KEY + 1, 0, 4096, 1000, 4096, 4096}, 1, &batch));
        ranks_await_stop(1);
        assert_ok(weft_put(rank.peer, rank.bytes, BIG, KEY + 1, 0, NULL));
        assert_ok(weft_fence(rank.worker, NULL));
        assert_ok(weft_batch_get(rank.peer, batch, NULL, NULL));
        assert_pattern(back, 4096 * 1000, 1);
        assert_ok(weft_batch_put(rank.peer, batch, NULL, NULL));
        assert_ok(weft_flush(rank.worker, NULL, NULL));
        assert_ok(weft_get(rank.peer, back, BIG, KEY + 1, 0, NULL));
        assert_pattern(back, BIG, 1);
        weft_batch_close(batch);
        assert_int_equal(kill(ranks_pid(1), SIGCONT), 0);
    }
    ranks_meet();
    rank_close(&rank);
}

TEST(puts_gets_and_batches_end_while_the_target_is_stopped) {
    ranks_run(2, access_a_stopped_target, NULL);
}

static const char *const origins[] = {"running", "stopped", "killed"};

/* The origin is in a copy nearly all the time. A stop takes effect between two system calls of one
 * put, while it holds its slot. */
static void close_under_puts(int me, void *shared) {
    _Atomic bool *over = shared;
    bool stops = !strcmp(test_variant(), "stopped"), kills = !strcmp(test_variant(), "killed");
    struct rank rank = rank_open(me);
    while (me == 0 && !*over)
        assert_ok(weft_put(rank.peer, rank.bytes, BIG, KEY, 0, NULL));
    for (int round = 0; me == 1 && round < (kills ? 1 : 10); round++) {
        while (all_zero(rank.bytes, 64))
            serve(rank.worker);
        usleep(random_below(3000));
        if (kills)
            ranks_kill(0);
        if (stops) {
            assert_int_equal(kill(ranks_pid(0), SIGSTOP), 0);
            ranks_await_stop(0);
        }
        uint64_t start = clock_now();
        weft_region_close(rank.region);
        assert_true(clock_now() - start < 5 * SECOND);
        memset(rank.bytes, 0, BIG);
        if (stops)
            assert_int_equal(kill(ranks_pid(0), SIGCONT), 0);
        for (start = clock_now(); clock_now() - start < 30 * MILLISECOND;)
            serve(rank.worker);
        assert_true(all_zero(rank.bytes, BIG));
        open_region(&rank, KEY);
    }
    *over = true;
    ranks_meet_while(serve, rank.worker);
    rank_close(&rank);
}

TEST_EACH(nothing_lands_after_the_region_has_closed, origins) {
    ranks_run(2, close_under_puts, test_alloc_shared(1));
}

static void access_a_dead_target(int me, void *unused) {
    (void)unused;
    struct rank rank = rank_open(me);
    if (me == 1)
        pause(); /* until it is killed */
    assert_ok(weft_put(rank.peer, rank.bytes, BIG, KEY, 0, NULL));
    ranks_kill(1);
    assert_status(weft_get(rank.peer, rank.bytes, BIG, KEY, 0, NULL), WEFT_ERR_PEER_LOST);
    assert_status(weft_flush(rank.worker, NULL, NULL), WEFT_ERR_PEER_LOST);
    rank_close(&rank);
}

TEST(the_targets_death_fails_the_next_access_and_flush) {
    ranks_run(2, access_a_dead_target, NULL);
}

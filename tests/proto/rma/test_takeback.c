/* Accesses of every size to a local peer's own memory while it makes no progress: they end, take
 * effect once, and keep their order. */
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/process.h"
#include "core/context.h"
#include "proto/rma/fixture.h"
#include "proto/rma/state.h"
#include "support/ranks.h"

static const char *const shm[] = {"shm"};

enum { SIZE = 2 * MIB, KEY = 7 };

static uint64_t by_cma(const weft_peer *peer) {
    for (const struct note *note = peer->notes.first; note; note = note->next)
        if (!strcmp(note->path, PATH_CMA_ACCESSES))
            return note->bytes;
    return 0;
}

/* ---- In one process, where B makes progress only when it is told to ---- */

/* Until B has answered everything, so that the next access goes as a frame. */
static void bring_back(void) {
    while (a.b->rma->unanswered || a.b->rma->takeback.away) {
        request_sign_of_life(a.b->rma);
        weft_progress(b.worker);
        weft_progress(a.worker);
    }
}

static struct target *open_target(void) {
    parties_open(2, NULL);
    struct target *target = target_open(&b, SIZE, 0);
    assert_done(weft_get(a.b, test_alloc(1), 1, target->key, 0, fresh_op()));
    if (a.b->rma->cma.state == CMA_REFUSED)
        test_skip("CMA is refused here");
    bring_back();
    return target;
}

/* With progress at A alone. */
static weft_status alone(weft_status posted) {
    return posted == WEFT_PENDING ? weft_wait_at_most(last_op(), 10 * SECOND) : posted;
}

static void assert_waits(weft_op *op) {
    assert_status(weft_wait_at_most(op, 5 * MILLISECOND), WEFT_PENDING);
}

TEST_EACH(a_word_needs_no_target_where_it_need_not_be_one_store, shm) {
    open_target();
    struct target *target = target_open(&b, 16, WEFT_ANY_STORES);
    for (uint64_t size = 4; size <= 8; size += 4) {
        assert_ok(alone(weft_put(a.b, patterned(size, size), size, target->key, 8, fresh_op())));
        assert_ok(alone(weft_flush(a.worker, a.b, fresh_op())));
        assert_pattern(target->bytes + 8, size, size);
    }
}

TEST_EACH(a_put_that_is_taken_back_takes_effect_once, shm) {
    static const uint64_t sizes[] = {0, 1, 7, 16, 100, 5000, 40000, 100000, SIZE - 3};
    struct target *target = open_target();
    for (size_t i = 0; i < 2 * COUNT_OF(sizes); i++) {
        uint64_t size = sizes[i / 2];
        uint8_t *bytes = patterned(size, i);
        assert_ok(alone(i % 2 ? put_delivered(bytes, size, target->key, 3)
                              : weft_put(a.b, bytes, size, target->key, 3, fresh_op())));
        memset(bytes, 0, size);
        assert_ok(alone(flush()));
        assert_pattern(target->bytes + 3, size, i);
        bring_back();
        assert_ok(alone(weft_get(a.b, bytes, size, target->key, 3, fresh_op())));
        assert_pattern(bytes, size, i);
        memset(bytes, 0, size);
        bring_back();
        assert_true(all_zero(bytes, size));

        memset(target->bytes, 0, SIZE);
        assert_ok(alone(put_delivered(patterned(size, i), size, target->key, 3)));
        assert_pattern(target->bytes + 3, size, i);
        memset(target->bytes, 0, SIZE);
        bring_back();
        assert_true(all_zero(target->bytes, SIZE));
    }
}

TEST_EACH(the_target_may_leave_in_the_middle_of_a_body, shm) {
    struct target *target = open_target();
    uint8_t *back = test_alloc(SIZE);
    weft_status posted = weft_put(a.b, patterned(SIZE, 1), SIZE, target->key, 0, fresh_op());
    weft_progress(b.worker);
    assert_false(all_zero(target->bytes, 64));
    assert_ok(alone(posted));
    assert_ok(alone(flush()));
    assert_pattern(target->bytes, SIZE, 1);
    bring_back();
    posted = weft_get(a.b, back, SIZE, target->key, 0, fresh_op());
    weft_progress(b.worker);
    assert_ok(alone(posted));
    assert_pattern(back, SIZE, 1);
}

TEST_EACH(layouts_and_batches_of_small_pieces_need_no_progress, shm) {
    enum { BLOCK = 10, COUNT = 9000, LENGTH = BLOCK * COUNT };
    struct target *target = open_target();
    uint8_t *bytes = patterned(2 * LENGTH, 1), *back = test_alloc(2 * LENGTH);
    weft_layout layout = {sizeof layout, WEFT_LAYOUT_STRIDED, .block = BLOCK, .stride = 2 * BLOCK};
    weft_batch *batch;
    assert_ok(weft_batch_open(
        &(weft_pieces){bytes, target->key, LENGTH, BLOCK, COUNT, 2 * BLOCK, BLOCK}, 1, &batch));
    for (int away = 0; away < 2; away++) {
        memset(target->bytes, 0, SIZE);
        memset(back, 0, 2 * LENGTH);
        assert_ok(alone(weft_put_with(
            a.b,
            WEFT_ARGS(weft_rma_args, WEFT_DELIVERED,
                      {.base = bytes, .length = LENGTH, .layout = &layout}, target->key),
            fresh_op())));
        if (!away)
            bring_back();
        assert_ok(alone(weft_get_with(a.b,
                                      WEFT_ARGS(weft_rma_args, 0,
                                                {.base = back, .length = LENGTH, .layout = &layout},
                                                target->key),
                                      fresh_op())));
        if (!away)
            bring_back();
        assert_ok(alone(weft_batch_put(a.b, batch, NULL, fresh_op())));
        assert_ok(alone(flush()));
        assert_memory_equal(target->bytes, target->bytes + LENGTH, LENGTH);
        for (size_t i = 0; i < COUNT; i++) {
            assert_memory_equal(target->bytes + i * BLOCK, bytes + 2 * i * BLOCK, BLOCK);
            assert_memory_equal(back + 2 * i * BLOCK, bytes + 2 * i * BLOCK, BLOCK);
        }
    }
    weft_batch_close(batch);
}

TEST_EACH(puts_with_weft_now_go_on_after_the_ring_is_full, shm) {
    struct target *target = open_target();
    uint8_t *bytes = patterned(SIZE, 1);
    for (uint64_t at = 0; at < SIZE; at += 256)
        while (weft_put_with(a.b,
                             WEFT_ARGS(weft_rma_args, WEFT_NOW, {.base = bytes + at, .length = 256},
                                       target->key, at),
                             NULL) == WEFT_AGAIN)
            weft_progress(a.worker);
    assert_ok(alone(flush()));
    assert_pattern(target->bytes, SIZE, 1);
}

static const char *const obstacles[] = {"shm-word", "shm-atomic", "shm-message"};

TEST_EACH(nothing_fenced_overtakes_what_needs_the_target, obstacles) {
    struct target *target = open_target();
    uint64_t one = 1;
    uint8_t back[100];
    pattern_fill(target->bytes + 1000, sizeof back, 2);
    if (strstr(test_variant(), "word"))
        assert_ok(weft_put(a.b, &one, 8, target->key, 0, NULL));
    else if (strstr(test_variant(), "atomic"))
        assert_ok(weft_atomic(a.b, WEFT_ATOMIC_ADD, 1, NULL, target->key, 0, NULL));
    else
        assert_done(weft_send(a.b, &one, 8, 1, fresh_op()));
    if (!strstr(test_variant(), "message")) {
        assert_ok(alone(weft_get(a.b, back, sizeof back, target->key, 1000, fresh_op())));
        assert_pattern(back, sizeof back, 2); /* it is not fenced */
    }
    assert_true(
        weft_put_with(a.b,
                      WEFT_ARGS(weft_rma_args, WEFT_AFTER_SENDS,
                                {.base = patterned(100, 1), .length = 100}, target->key, 100),
                      fresh_op()) >= WEFT_OK);
    assert_status(weft_get(a.b, back, sizeof back, target->key, 1000, fresh_op()), WEFT_PENDING);
    assert_waits(last_op());
    assert_status(flush(), WEFT_PENDING);
    assert_waits(last_op());
    assert_true(all_zero(target->bytes, 200));
    assert_ok(await_op(last_op()));
    assert_pattern(target->bytes + 100, 100, 1);
}

TEST_EACH(a_refusal_is_not_lost, shm) {
    struct target *target = open_target();
    for (int read = 0; read < 2; read++) {
        assert_ok(weft_put(a.b, "abc", 3, target->key, SIZE, NULL));
        if (read)
            weft_progress(b.worker);
        assert_status(flush(), WEFT_PENDING);
        assert_waits(last_op());
        assert_status(await_op(last_op()), WEFT_ERR_DENIED);
        assert_ok(alone(put_delivered("abc", 3, target->key, 0)));
        bring_back();
    }
}

TEST_EACH(nothing_is_taken_back_into_a_closed_region_or_a_cancelled_get, shm) {
    struct target *target = open_target(), *other = target_open(&b, 100, 0);
    uint8_t back[100] = {0};
    pattern_fill(other->bytes, 100, 1);
    assert_status(weft_get(a.b, back, 100, other->key, 0, fresh_op()), WEFT_PENDING);
    weft_cancel(last_op());
    assert_ok(weft_put(a.b, "abc", 3, target->key, 0, NULL));
    target_close(target);
    assert_status(flush(), WEFT_PENDING);
    assert_waits(last_op());
    assert_status(await_op(last_op()), WEFT_ERR_DENIED);
    assert_true(all_zero(target->bytes, 3) && all_zero(back, 100));
}

/* An owner that hears of the get's end may unmap the memory, and its region stays open. */
TEST_EACH(the_target_reads_nothing_for_a_get_that_has_ended, shm) {
    static const uint64_t sizes[] = {100, 40000, SIZE};
    open_target();
    weft_region *region;
    assert_ok(weft_region_open(b.context, WEFT_ARGS(weft_region_args, .length = WEFT_ALL_MEMORY),
                               &region));
    uint8_t *back = test_alloc(SIZE);
    for (size_t i = 0; i < 2 * COUNT_OF(sizes); i++) {
        uint64_t size = sizes[i / 2];
        void *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        assert_true(bytes != MAP_FAILED);
        pattern_fill(bytes, size, i);
        weft_status posted =
            weft_get(a.b, back, size, weft_region_key(region), (uintptr_t)bytes, fresh_op());
        if (i % 2)
            weft_progress(b.worker);
        assert_ok(alone(posted));
        assert_pattern(back, size, i);
        assert_int_equal(mprotect(bytes, size, PROT_NONE), 0);
        bring_back();
        assert_int_equal(munmap(bytes, size), 0);
    }
    assert_done(flush());
    weft_region_close(region);
}

static void *give_up_claim(void *claim) {
    usleep(20000);
    *(_Atomic uint64_t *)claim &= ~(uint64_t)CLAIM_BY_ORIGIN;
    return NULL;
}

/* An origin that goes from one copy to the next is hardly ever seen without its slot. */
TEST_EACH(the_target_waits_for_a_claim_and_not_for_later_copies, shm) {
    struct target *target = open_target();
    struct cma_origin_slot *slot = &a.b->rma->cma.table->slots[0];
    _Atomic uint64_t *claim = &a.b->link->cma_out->write_claim;
    assert_ok(weft_put(a.b, "abc", 3, target->key, 0, fresh_op()));
    slot->thread = thread_id(process_pid_namespace());
    *claim |= CLAIM_BY_ORIGIN;
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, give_up_claim, (void *)claim), 0);
    uint64_t start = clock_now();
    while (all_zero(target->bytes, 3))
        weft_progress(b.worker);
    uint64_t took = clock_now() - start;
    assert_int_equal(pthread_join(thread, NULL), 0);
    slot->thread = 0;
    assert_true(took < max_u64(b.context->settings.linger_ns, SECOND));
}

TEST_EACH(large_accesses_try_both_paths_and_keep_to_the_faster, shm) {
    enum { BLOCK = 64 * KIB };
    struct target *target = open_target();
    struct trials *trials = &a.b->rma->get_trials[0];
    uint8_t *back = test_alloc(BLOCK);
    while (trials->transfers < 60)
        assert_done(weft_get(a.b, back, BLOCK, target->key, 0, fresh_op()));
    assert_true(trials->best[PATH_DIRECT] < UINT32_MAX && trials->best[PATH_STREAMED] < UINT32_MAX);
    assert_true(trials->best[trials->chosen] <= trials->best[!trials->chosen]);
    for (enum path path = 0; path <= PATH_STREAMED; path++) {
        bring_back();
        trials->chosen = path;
        weft_status posted = weft_get(a.b, back, BLOCK, target->key, 0, fresh_op());
        assert_status(posted, path == PATH_DIRECT ? WEFT_OK : WEFT_PENDING);
        assert_done(posted);
    }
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

static struct rank rank_open(int me) {
    struct rank rank = {.bytes = test_alloc(SIZE)};
    weft_address mine, all[2];
    assert_ok(weft_context_open(NULL, &rank.context));
    assert_ok(weft_worker_open(rank.context, NULL, &rank.worker));
    assert_ok(weft_region_open(rank.context,
                               WEFT_ARGS(weft_region_args, WEFT_CHOSEN_KEY, rank.bytes, SIZE, KEY),
                               &rank.region));
    assert_ok(weft_worker_address(rank.worker, &mine));
    ranks_share(&mine, sizeof mine, all);
    assert_ok(weft_peer_open(rank.worker, &all[!me], sizeof mine, &rank.peer));
    if (me == 0) {
        assert_ok(weft_get(rank.peer, rank.bytes, 1, KEY, 0, NULL));
        if (rank.peer->rma->cma.state == CMA_REFUSED)
            test_skip("CMA is refused here");
    }
    ranks_meet_while(serve, rank.worker);
    return rank;
}

static void rank_close(struct rank *rank) {
    ranks_meet_while(serve, rank->worker);
    weft_peer_release(rank->peer);
    weft_worker_close(rank->worker);
    weft_region_close(rank->region);
    weft_context_close(rank->context);
}

static void access_a_stopped_target(int me, void *unused) {
    (void)unused;
    enum { PIECE = 16, COUNT = 5000 }; /* more than the ring holds */
    struct rank rank = rank_open(me);
    ranks_meet();
    if (me == 1) {
        assert_int_equal(raise(SIGSTOP), 0);
        assert_pattern(rank.bytes, PIECE * COUNT, 1);
    } else {
        uint8_t *bytes = patterned(PIECE * COUNT, 1);
        uint64_t word;
        ranks_await_stop(1);
        for (uint64_t at = 0; at < (uint64_t)PIECE * COUNT; at += PIECE)
            assert_ok(weft_put(rank.peer, bytes + at, PIECE, KEY, at, NULL));
        assert_ok(weft_flush(rank.worker, NULL, NULL));
        assert_ok(weft_get(rank.peer, &word, 8, KEY, 8, NULL));
        assert_memory_equal(&word, bytes + 8, 8);
        assert_int_equal(kill(ranks_pid(1), SIGCONT), 0);
    }
    rank_close(&rank);
}

TEST(small_puts_and_gets_end_while_the_target_is_stopped) {
    ranks_run(2, access_a_stopped_target, NULL);
}

/* Fenced puts overlap, and gets must see them as the origin's own copy has them. */
static void access_at_random(struct rank *rank) {
    enum { ROOM = 300000 };
    uint8_t *source = patterned(2 * ROOM, 1), *back = test_alloc(ROOM);
    for (uint64_t end = clock_now() + 700 * MILLISECOND;
         clock_now() < end || !by_cma(rank->peer);) {
        uint64_t size = random_below(random_below(8) ? 60 : ROOM / 2);
        uint64_t offset = 8 + random_below(random_below(2) ? 60 : ROOM / 2 - 8);
        uint64_t step = random_below(40);
        if (step < 35) {
            uint8_t *from = source + random_below(ROOM);
            assert_ok(weft_put(rank->peer, from, size, KEY, offset, NULL));
            memcpy(rank->bytes + offset, from, size);
        } else if (step < 36) {
            assert_ok(weft_atomic(rank->peer, WEFT_ATOMIC_ADD, 1, NULL, KEY, 0, NULL));
            ++*(uint64_t *)rank->bytes;
        } else if (step < 37) {
            assert_ok(weft_flush(rank->worker, NULL, NULL));
        } else {
            assert_ok(weft_get(rank->peer, back, offset + size, KEY, 0, NULL));
            assert_true(memcmp(back, rank->bytes, offset + size) == 0);
        }
        assert_ok(weft_fence(rank->worker, NULL));
    }
}

static const char *const rivals[] = {"origin-runs", "origin-is-stopped"};

/* The target comes and goes, so both sides reach for the same writes. */
static void race(int me, void *shared) {
    _Atomic bool *over = shared;
    struct rank rank = rank_open(me);
    ranks_meet();
    if (me == 0)
        access_at_random(&rank);
    while (me == 1 && !*over) {
        bool stops = strstr(test_variant(), "stopped");
        for (uint64_t end = clock_now() + random_below(300 * MICROSECOND); clock_now() < end;)
            continue;
        if (stops) {
            assert_int_equal(kill(ranks_pid(0), SIGSTOP), 0);
            ranks_await_stop(0);
        }
        for (uint64_t polls = random_below(20); polls; polls--)
            weft_progress(rank.worker);
        if (stops)
            assert_int_equal(kill(ranks_pid(0), SIGCONT), 0);
    }
    *over = true;
    rank_close(&rank);
}

TEST_EACH(fenced_accesses_keep_their_order_while_the_target_comes_and_goes, rivals) {
    ranks_run(2, race, test_alloc_shared(1));
}

/* The owner clears what it has seen, so a put that took effect twice would show. The origin is
 * often stopped with a claim in hand. */
static void count_puts(int me, void *shared) {
    enum { CELL = 3, CELLS = 20000 };
    _Atomic bool *over = shared;
    struct rank rank = rank_open(me);
    ranks_meet();
    for (uint64_t cell = 0; me == 0 && cell < CELLS; cell++) {
        assert_ok(weft_put(rank.peer, "abc", CELL, KEY, cell * CELL, NULL));
        if (cell % 500 == 499)
            assert_ok(weft_flush(rank.worker, NULL, NULL));
    }
    for (uint64_t seen = 0; me == 1 && seen < CELLS;) {
        usleep(random_below(200));
        assert_int_equal(kill(ranks_pid(0), SIGSTOP), 0);
        ranks_await_stop(0);
        uint64_t before = seen;
        for (; seen < CELLS && !memcmp(rank.bytes + seen * CELL, "abc", CELL); seen++)
            memset(rank.bytes + seen * CELL, 0, CELL);
        for (int polls = 0; seen > before && polls < 20; polls++)
            weft_progress(rank.worker);
        assert_true(all_zero(rank.bytes, seen * CELL));
        assert_int_equal(kill(ranks_pid(0), SIGCONT), 0);
    }
    if (me == 1)
        *over = true;
    while (!*over)
        serve(rank.worker);
    rank_close(&rank);
}

TEST(a_put_takes_effect_once_although_its_origin_is_stopped) {
    ranks_run(2, count_puts, test_alloc_shared(1));
}

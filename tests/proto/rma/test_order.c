/* What waits for what: fences, flushes, an idle target, and accesses that end early. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "proto/rma/fixture.h"
#include "proto/rma/state.h"

static const char *const shm_only[] = {"shm"};

#define assert_posted(call) assert_true((call) >= WEFT_OK)

/* With no progress at B. */
static weft_status alone(weft_status posted) {
    return posted == WEFT_PENDING ? weft_wait(last_op()) : posted;
}

static void connect_to(const struct target *target) {
    assert_done(put_delivered(NULL, 0, target->key, 0));
}

TEST_EACH(allocated_regions_need_nothing_of_their_owner, shm_only) {
    parties_open(2, "WEFT_CMA=off");
    struct target *callers = target_open(&b, 8 * MIB, 0);
    /* This one fills the link, and stays there. */
    assert_status(weft_put(a.b, test_alloc(8 * MIB), 8 * MIB, callers->key, 0, fresh_op()),
                  WEFT_PENDING);
    for (uint64_t i = 0; i < 40; i++) {
        struct target *target = target_open(&b, LARGE, WEFT_ALLOCATE);
        uint64_t old = 1;
        assert_ok(alone(weft_atomic(a.b, WEFT_ATOMIC_ADD, i, &old, target->key, 0, fresh_op())));
        assert_ok(weft_get(a.b, &old, 8, target->key, 0, NULL));
        assert_int_equal(old, i);
        assert_ok(alone(put_delivered(patterned(LARGE, i), LARGE, target->key, 0)));
        assert_pattern(target->bytes, LARGE, i);
        target_close(target);
    }
    assert_in_range(a.b->rma->mappings.count, 1, 17);
    assert_done(flush());
}

TEST_EACH(an_access_can_follow_a_send_that_has_ended, ways) {
    parties_open(2, NULL);
    struct target *target = target_open(&b, LARGE, 0);
    uint8_t *bytes = test_alloc(LARGE);
    connect_to(target);
    for (uint64_t round = 0; round < 9; round++) {
        enum { GET, PUT, PUT_NOW } kind = round % 3;
        weft_rma_args args = {sizeof args, WEFT_AFTER_SENDS | (kind == PUT_NOW ? WEFT_NOW : 0),
                              .buffer = {.base = bytes, .length = kind == PUT_NOW ? 64 : LARGE},
                              .key = target->key};
        weft_op *receive = fresh_op();
        pattern_fill(bytes, LARGE, 100 + round);
        assert_posted(weft_recv(b.worker, b.a, target->bytes, 64, 1, receive));
        assert_done(weft_send(a.b, patterned(64, round), 64, 1, fresh_op()));
        weft_status status;
        while ((status = (kind == GET ? weft_get_with : weft_put_with)(a.b, &args, fresh_op())) ==
               WEFT_AGAIN)
            turn();
        assert_done(status);
        assert_done(flush());
        assert_ok(weft_test(receive));
        assert_pattern(kind == GET ? bytes : target->bytes, 64, kind == GET ? round : 100 + round);
    }
}

TEST_EACH(a_region_that_cannot_be_mapped_is_reached_by_frames, shm_only) {
    test_skip_under_qemu_user("ignores RLIMIT_AS");
    parties_open(2, NULL);
    struct target *target = target_open(&b, 4096 * MIB, WEFT_ALLOCATE);
    char text[64] = "";
    FILE *file = fopen("/proc/self/statm", "r");
    assert_true(file && fgets(text, sizeof text, file) && !fclose(file));
    struct rlimit limit;
    assert_int_equal(getrlimit(RLIMIT_AS, &limit), 0);
    limit.rlim_cur = strtoull(text, NULL, 10) * (uint64_t)getpagesize() + 2048 * MIB;
    assert_int_equal(setrlimit(RLIMIT_AS, &limit), 0);
    assert_done(put_delivered("far", 4, target->key, 4000 * MIB));
    assert_string_equal((char *)target->bytes + 4000 * MIB, "far");
    void *base;
    assert_status(outcome(weft_map(a.b, target->key, &base, NULL, fresh_op())),
                  WEFT_ERR_UNSUPPORTED);
    assert_contains(weft_op_error(last_op()), "mapping failed");
}

TEST_EACH(a_fence_holds_a_direct_access_behind_frames, shm_only) {
    parties_open(2, NULL);
    struct target *data = target_open(&b, 8, 0);
    struct target *flag = target_open(&b, 8, WEFT_ALLOCATE);
    connect_to(data);
    for (uint64_t round = 1; round <= 6; round++) {
        connect_to(flag);
        assert_ok(weft_put(a.b, &round, 8, data->key, 0, fresh_op()));
        assert_ok(weft_fence(a.worker, round % 2 ? a.b : NULL));
        /* The fence outlasts an access that goes by frames, and one that is cancelled. */
        if (round == 3 || round == 4)
            assert_ok(weft_put(a.b, NULL, 0, data->key, 0, fresh_op()));
        if (round >= 5)
            assert_status(weft_put(a.b, NULL, 0, flag->key, 0, fresh_op()), WEFT_PENDING);
        weft_op *cancelled = last_op();
        if (round == 5)
            weft_cancel(cancelled);
        weft_status posted = weft_put(a.b, &round, 8, flag->key, 0, fresh_op());
        weft_cancel(cancelled);
        run_origin();
        assert_int_equal(*(uint64_t *)flag->bytes, round - 1);
        assert_done(posted);
        assert_int_equal(*(uint64_t *)data->bytes, round);
        assert_int_equal(*(uint64_t *)flag->bytes, round);
    }
}

TEST_EACH(a_fence_holds_a_put_behind_a_get, ways) {
    const uint64_t size = 16 * MIB;
    parties_open(2, NULL);
    struct target *target = target_open(&b, size, 0);
    uint8_t *got = test_alloc(size);
    connect_to(target);
    pattern_fill(target->bytes, size, 1);
    assert_posted(weft_get(a.b, got, size, target->key, 0, fresh_op()));
    assert_ok(weft_fence(a.worker, a.b));
    assert_posted(weft_put(a.b, "changed", 8, target->key, size - 8, fresh_op()));
    assert_done(flush());
    assert_pattern(got, size, 1);
    assert_string_equal((char *)target->bytes + size - 8, "changed");
}

/* Accesses to a few words, a fence between any two, must act as if done one by one. */
TEST_EACH(fenced_accesses_act_as_if_serial, ways) {
    enum { STEPS = 1500, WORDS = 12000 };
    parties_open(2, NULL);
    struct target *targets[] = {target_open(&b, 8 * WORDS, 0),
                                target_open(&b, 8 * WORDS, WEFT_ALLOCATE)};
    uint64_t(*model)[WORDS] = test_alloc(2 * sizeof *model);
    struct step {
        uint64_t *got, *expected, size;
    } *steps = test_alloc(STEPS * sizeof *steps);
    for (struct step *step = steps; step < steps + STEPS; step++) {
        uint64_t which = random_below(2);
        uint64_t key = targets[which]->key;
        uint64_t kind = random_below(3);
        uint64_t first = random_below(4);
        uint64_t *words = &model[which][first];
        step->size = 8 * (kind == 2 || random_below(20) ? 1 : WORDS - first);
        step->got = (uint64_t *)patterned(step->size, random_u64());
        step->expected = memcpy(test_alloc(step->size), kind ? words : step->got, step->size);
        if (kind == 0) {
            memcpy(words, step->got, step->size);
            assert_posted(weft_put(a.b, step->got, step->size, key, 8 * first, fresh_op()));
        } else if (kind == 1) {
            assert_posted(weft_get(a.b, step->got, step->size, key, 8 * first, fresh_op()));
        } else {
            *words += 3;
            assert_posted(
                weft_atomic(a.b, WEFT_ATOMIC_ADD, 3, step->got, key, 8 * first, fresh_op()));
        }
        assert_ok(weft_fence(a.worker, random_below(2) ? a.b : NULL));
        for (uint64_t turns = random_below(8); turns > 3; turns--)
            weft_progress(random_below(2) ? a.worker : b.worker);
    }
    assert_done(weft_flush(a.worker, NULL, fresh_op()));
    for (const struct step *step = steps; step < steps + STEPS; step++)
        assert_memory_equal(step->got, step->expected, step->size);
    for (int i = 0; i < 2; i++)
        assert_memory_equal(targets[i]->bytes, model[i], 8 * WORDS);
}

TEST_EACH(a_flush_of_all_waits_for_each_peer, framed_ways) {
    parties_open(3, NULL);
    struct target *at_b = target_open(&b, LARGE, 0);
    struct target *at_c = target_open(&c, LARGE, 0);
    assert_ok(weft_flush(a.worker, NULL, NULL));
    assert_ok(weft_flush(a.worker, a.b, NULL));
    assert_posted(weft_put(a.b, patterned(LARGE, 1), LARGE, at_b->key, 0, fresh_op()));
    assert_posted(weft_put(a.c, patterned(LARGE, 2), LARGE, at_c->key, 0, fresh_op()));
    assert_status(weft_flush(a.worker, NULL, fresh_op()), WEFT_PENDING);
    weft_cancel(last_op());
    assert_status(weft_test(last_op()), WEFT_ERR_CANCELLED);
    assert_done(weft_flush(a.worker, NULL, fresh_op()));
    assert_pattern(at_b->bytes, LARGE, 1);
    assert_pattern(at_c->bytes, LARGE, 2);
    assert_ok(weft_flush(a.worker, NULL, fresh_op()));
}

TEST_EACH(a_target_keeps_little_for_a_flood_of_gets, framed_ways) {
    enum { COUNT = 2000, SIZE = 60000 };
    parties_open(2, NULL);
    struct target *target = target_open(&b, SIZE, 0);
    uint8_t *got = test_alloc(SIZE);
    connect_to(target);
    pattern_fill(target->bytes, SIZE, 1);
    for (int i = 0; i < COUNT; i++) {
        assert_status(weft_get(a.b, got, SIZE, target->key, 0, fresh_op()), WEFT_PENDING);
        weft_progress(b.worker);
    }
    unsigned most = 0;
    for (weft_status posted = flush(); posted == WEFT_PENDING; posted = weft_test(last_op())) {
        most = max_u64(most, b.a->rma->replies);
        assert_true(a.b->rma->unanswered <= RMA_WINDOW);
        turn();
    }
    assert_ok(weft_test(last_op()));
    assert_in_range(most, 1, RMA_WINDOW);
    assert_pattern(got, SIZE, 1);
}

/* ---- Early ends ---- */

enum { KINDS = 6, VAST = 12 << 20 };

static void count_end(weft_op *op) {
    ++*(int *)op->user;
}

/* One access of each kind that cannot end without B. */
static void post_each_kind(weft_op ops[KINDS], const struct target *target, uint8_t *bytes) {
    weft_batch *batch;
    weft_pieces pieces = {bytes, target->key, 0, 1024, VAST / 1024, 1024, 1024};
    assert_ok(weft_batch_open(&pieces, 1, &batch));
    weft_status posted[KINDS];
    posted[0] = weft_get(a.b, bytes, VAST, target->key, 0, &ops[0]);
    posted[1] = weft_atomic(a.b, WEFT_ATOMIC_ADD, 0, (uint64_t *)bytes, target->key, 0, &ops[1]);
    posted[2] = weft_put_with(
        a.b, WEFT_ARGS(weft_rma_args, WEFT_DELIVERED, {.base = bytes, .length = VAST}, target->key),
        &ops[2]);
    posted[3] = weft_batch_get(a.b, batch, NULL, &ops[3]);
    posted[4] = weft_flush(a.worker, a.b, &ops[4]);
    posted[5] = weft_flush(a.worker, NULL, &ops[5]);
    weft_batch_close(batch);
    for (int i = 0; i < KINDS; i++)
        assert_status(posted[i], WEFT_PENDING);
}

static void end_early(weft_status how) {
    parties_open(2, NULL);
    struct target *target = target_open(&b, VAST, 0);
    uint8_t *bytes = memset(test_alloc(VAST), 1, VAST);
    weft_op ops[KINDS];
    int ends = 0;
    connect_to(target);
    for (int i = 0; i < KINDS; i++)
        ops[i] = (weft_op){.callback = count_end,
                           .user = &ends,
                           .timeout_ns = how == WEFT_ERR_TIMEOUT ? 5 * MILLISECOND : 0};
    post_each_kind(ops, target, bytes);
    for (int i = 0; how == WEFT_ERR_CANCELLED && i < KINDS; i++)
        weft_cancel(&ops[i]);
    if (how == WEFT_ERR_CLOSED)
        party_close(&a);
    if (how == WEFT_ERR_PEER_CLOSED)
        weft_peer_close(b.a);
    while (ends < KINDS)
        run_origin();
    for (int i = 0; i < KINDS; i++)
        assert_status(weft_test(&ops[i]), how);

    /* From here on the buffer is the caller's: it is neither written nor sent. */
    memset(bytes, 2, VAST);
    if (how == WEFT_ERR_CANCELLED || how == WEFT_ERR_TIMEOUT) {
        assert_done(flush());
        assert_done(put_delivered("again", 6, target->key, 0));
        assert_string_equal((char *)target->bytes, "again");
    }
    settle();
    assert_int_equal(ends, KINDS);
    assert_null(memchr(target->bytes, 2, VAST));
    assert_true(bytes[0] == 2 && memcmp(bytes, bytes + 1, VAST - 1) == 0);
}

TEST_EACH(cancel_ends_each_kind, framed_ways) {
    end_early(WEFT_ERR_CANCELLED);
}

TEST_EACH(a_deadline_ends_each_kind, framed_ways) {
    end_early(WEFT_ERR_TIMEOUT);
}

TEST_EACH(closing_the_worker_ends_each_kind, framed_ways) {
    setenv("WEFT_LINGER", "20ms", 1);
    end_early(WEFT_ERR_CLOSED);
}

TEST_EACH(a_goodbye_ends_each_kind, framed_ways) {
    end_early(WEFT_ERR_PEER_CLOSED);
}

TEST_EACH(a_flush_of_all_reports_puts_to_a_peer_that_is_gone, framed_ways) {
    parties_open(3, NULL);
    struct target *at_b = target_open(&b, 8, 0);
    struct target *at_c = target_open(&c, 8, 0);
    connect_to(at_b);
    assert_done(weft_put(a.c, "c", 1, at_c->key, 0, fresh_op()));
    assert_done(weft_flush(a.worker, NULL, fresh_op()));
    assert_ok(weft_put(a.b, "b", 1, at_b->key, 0, fresh_op()));
    weft_peer_close(b.a);
    weft_peer_close(c.a);
    assert_status(outcome(weft_peer_watch(a.c, fresh_op())), WEFT_ERR_PEER_CLOSED);
    assert_status(outcome(weft_peer_watch(a.b, fresh_op())), WEFT_ERR_PEER_CLOSED);
    settle();
    assert_status(weft_put(a.b, "b", 1, at_b->key, 0, NULL), WEFT_ERR_PEER_CLOSED);
    weft_peer_release(a.b);
    a.b = NULL;
    assert_status(weft_flush(a.worker, NULL, NULL), WEFT_ERR_PEER_CLOSED);
    assert_ok(weft_flush(a.worker, NULL, NULL));
}

/* Batches: listed and strided, whole and picked, over one region or several. */
#include <string.h>

#include "proto/rma/fixture.h"

static weft_batch *batch_of(const weft_pieces *list, size_t count) {
    weft_batch *batch;
    assert_ok(weft_batch_open(list, count, &batch));
    return batch;
}

static weft_status put_all(weft_batch *batch) {
    return weft_batch_put(a.b, batch, WEFT_ARGS(weft_batch_args, WEFT_DELIVERED), fresh_op());
}

TEST_EACH(pieces_of_any_size_reach_several_regions, ways) {
    enum { COUNT = 700, ROOM = 4 << 20 };
    parties_open(2, NULL);
    /* The first is mapped where that is possible, so a batch changes its path midway. */
    struct target *targets[] = {target_open(&b, ROOM, WEFT_ALLOCATE), target_open(&b, ROOM, 0)};
    uint8_t *local = patterned(ROOM, 1);
    weft_pieces *list = test_alloc(COUNT * sizeof *list);
    uint64_t used = 0;
    for (size_t i = 0; i < COUNT; i++) {
        uint64_t length = i % 100 == 50 ? 60000 + random_below(99999)
                          : i % 7       ? random_below(5000)
                                        : 0;
        list[i] = (weft_pieces){.local = length ? local + used : NULL,
                                .key = targets[i > 200 && random_below(2)]->key,
                                .offset = ROOM - used - length,
                                .length = length};
        used += length;
    }
    weft_batch *batch = batch_of(list, COUNT);
    assert_done(put_all(batch));
    for (size_t i = 0; i < COUNT; i++) {
        bool second = list[i].key == targets[1]->key;
        if (list[i].length)
            assert_memory_equal(targets[second]->bytes + list[i].offset, list[i].local,
                                list[i].length);
        assert_true(all_zero(targets[!second]->bytes + list[i].offset, list[i].length));
    }
    memset(local, 0, ROOM);
    weft_status posted = weft_batch_get(a.b, batch, NULL, fresh_op());
    weft_batch_close(batch); /* the op keeps it */
    assert_done(posted);
    assert_pattern(local, used, 1);
    assert_true(all_zero(local + used, ROOM - used));
}

static const char *const mapped_way[] = {"shm-allocated"};

/* It is large enough to be copied past the caches, at every alignment. */
TEST_EACH(a_large_batch_is_exact_and_checked, mapped_way) {
    enum { COUNT = 9001, LENGTH = 2001, STRIDE = 2003, ROOM = COUNT * STRIDE };
    parties_open(2, NULL);
    struct target *targets[] = {target_open(&b, ROOM, 0), target_open(&b, ROOM, 0)};
    uint8_t *local = patterned(COUNT * LENGTH, 1);
    weft_pieces list[] = {
        {local, targets[0]->key, 0, LENGTH, COUNT - 9, LENGTH, STRIDE},
        {local + (COUNT - 9) * LENGTH, targets[1]->key, 0, LENGTH, 9, LENGTH, STRIDE}};
    weft_batch *batch = batch_of(list, 2);
    assert_done(put_all(batch));
    for (size_t i = 0; i < COUNT; i++) {
        const uint8_t *there = targets[i >= COUNT - 9]->bytes + i % (COUNT - 9) * STRIDE;
        assert_true(!memcmp(there, local + i * LENGTH, LENGTH) && all_zero(there + LENGTH, 2));
    }
    memset(local, 0, COUNT * LENGTH);
    assert_done(weft_batch_get(a.b, batch, NULL, fresh_op()));
    assert_pattern(local, COUNT * LENGTH, 1);
    weft_batch_close(batch);
    list[0].offset = 20 * STRIDE;
    batch = batch_of(list, 1);
    assert_refused(put_all(batch), "inside the region");
    weft_batch_close(batch);
}

TEST_EACH(strides_may_differ_and_run_backwards, ways) {
    enum { COUNT = 40000 }; /* more requests than may await an answer */
    parties_open(2, NULL);
    struct target *target = target_open(&b, 12 * COUNT, 0);
    uint32_t *local = test_alloc(2 * COUNT * sizeof *local);
    const uint32_t *remote = (const uint32_t *)target->bytes;
    for (uint32_t i = 0; i < 2 * COUNT; i++)
        local[i] = i;
    weft_pieces list[] = {{local, target->key, 12 * (COUNT - 1), 4, COUNT, 8, -12},
                          {local + 1, target->key, 4, 4, COUNT, 8, 12}};
    weft_batch *batch = batch_of(list, 2);
    assert_done(put_all(batch));
    for (uint32_t i = 0; i < COUNT; i++)
        assert_memory_equal(&remote[3 * i], ((uint32_t[]){2 * (COUNT - 1 - i), 2 * i + 1, 0}), 12);
    memset(local, 0, 2 * COUNT * sizeof *local);
    assert_done(weft_batch_get(a.b, batch, NULL, fresh_op()));
    for (uint32_t i = 0; i < 2 * COUNT; i++)
        assert_int_equal(local[i], i);
    weft_batch_close(batch);
}

TEST_EACH(picks_choose_pieces_and_pair_them_anew, ways) {
    parties_open(2, NULL);
    struct target *target = target_open(&b, 8, 0);
    char local[] = "abcdefgh";
    uint64_t key = target->key;
    weft_batch *batch = batch_of((weft_pieces[]){{local, key, 0, 1, 3, 1, 1},
                                                 {local + 3, key, 3, 1, 0, 0, 0},
                                                 {local + 4, key, 4, 1, 4, 1, 1}},
                                 3);
    weft_batch *reversed = batch_of(&(weft_pieces){NULL, key, 7, 1, 8, 0, -1}, 1);
    const uint64_t picks[] = {6, 0, 3};
    const uint64_t others[] = {1, 2, 7};
    const struct {
        weft_batch_args args;
        const char *expected;
    } cases[] = {
        {{.picks = picks, .pick_count = 3}, "a..d..g."},
        {{.picks = picks, .pick_count = 0}, "........"},
        {{.picks = picks, .remote_picks = others, .pick_count = 3}, ".ga....d"},
        {{.remote_picks = others, .pick_count = 3}, ".ab....c"},
        {{.remote_batch = reversed}, "hgfedcba"},
        {{.picks = picks, .pick_count = 3, .remote_batch = reversed}, ".g..d..a"},
        {{.picks = picks, .remote_picks = others, .pick_count = 3, .remote_batch = reversed},
         "d....ag."},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        weft_batch_args args = cases[i].args;
        args.size = sizeof args;
        memset(target->bytes, '.', 8);
        assert_done(weft_batch_put(a.b, batch, &args, fresh_op()));
        assert_done(flush());
        assert_memory_equal(target->bytes, cases[i].expected, 8);
    }
    memcpy(target->bytes, "01234567", 8);
    assert_done(weft_batch_get(
        a.b, batch, WEFT_ARGS(weft_batch_args, 0, picks, 3, others, reversed), fresh_op()));
    assert_string_equal(local, "5bc0ef6h");
    weft_batch_close(batch);
    weft_batch_close(reversed);
}

static void count_notice(void *user, weft_message *message, const weft_envelope *envelope) {
    (void)envelope;
    ++*(int *)user;
    weft_message_release(message);
}

TEST_EACH(a_batch_has_one_notice_unless_a_piece_is_refused, ways) {
    enum { BLOCKS = 300, BLOCK = 2048 };
    parties_open(2, NULL);
    struct target *target = target_open(&b, BLOCKS * BLOCK, 0);
    uint8_t *local = patterned(BLOCKS * BLOCK, 1);
    weft_pieces list[] = {{local, target->key, 1, BLOCKS * BLOCK, 1, 0, 0},
                          {local, target->key, 0, BLOCK, BLOCKS, BLOCK, BLOCK},
                          {local, target->key + 1, 0, 1, 1, 0, 0}};
    weft_batch *batches[] = {batch_of(list, 2), batch_of(list + 1, 2), batch_of(list + 1, 1),
                             batch_of(NULL, 0)};
    weft_batch_args args = {sizeof args, .notice = &(weft_notice){.id = 3}};
    int notices = 0;
    assert_ok(weft_am_handle(b.worker, 3, count_notice, &notices));
    for (int i = 0; i < 2; i++) {
        const char *reason = i ? "no region" : "inside the region";
        assert_refused(weft_batch_put(a.b, batches[i], &args, fresh_op()), reason);
        assert_refused(weft_batch_get(a.b, batches[i], &args, fresh_op()), reason);
    }
    assert_done(flush());
    settle();
    assert_int_equal(notices, 0);
    pattern_fill(local, BLOCKS * BLOCK, 2);
    for (int i = 2; i < 4; i++) {
        assert_done(weft_batch_put(a.b, batches[i], &args, fresh_op()));
        assert_pattern(target->bytes, BLOCKS * BLOCK, 2);
        assert_done(weft_batch_get(a.b, batches[i], &args, fresh_op()));
    }
    while (notices < 4)
        turn();
    settle();
    assert_int_equal(notices, 4);
    for (int i = 0; i < 4; i++)
        weft_batch_close(batches[i]);
}

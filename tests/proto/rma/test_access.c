/* Put and get: sizes, layouts, refusals, notices and direct pointers, on every path. */
#include <stdlib.h>
#include <string.h>

#include "proto/rma/fixture.h"

TEST_EACH(put_and_get_move_every_size, ways) {
    /* Around the ends of a slot, of a frame on each transport, and of a turn. */
    static const uint64_t sizes[] = {1,     4,     8,     16,    17,    24,         25,    4096,
                                     16344, 16345, 16352, 16353, 32792, 32793,      32800, 32801,
                                     65560, 65561, 65568, 65569, LARGE, 2 * MIB + 5};
    parties_open(2, NULL);
    struct target *target = target_open(&b, 3 * MIB, 0);
    uint8_t *back = test_alloc(3 * MIB);
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        uint64_t size = sizes[i];
        uint64_t offset = 1 + random_below(100);
        memset(target->bytes, 0, size + 200);
        assert_done(weft_put(a.b, patterned(size, i), size, target->key, offset, fresh_op()));
        assert_done(flush());
        assert_pattern(target->bytes + offset, size, i);
        assert_true(all_zero(target->bytes, offset) && all_zero(target->bytes + offset + size, 99));
        assert_done(weft_get(a.b, back, size, target->key, offset, fresh_op()));
        assert_pattern(back, size, i);
        assert_true(all_zero(back + size, 99));
    }
}

TEST_EACH(a_delivered_put_needs_no_flush, ways) {
    parties_open(2, NULL);
    struct target *target = target_open(&b, LARGE, 0);
    for (uint64_t size = SMALL; size <= LARGE; size += LARGE - SMALL) {
        assert_done(put_delivered(patterned(size, size), size, target->key, 0));
        assert_pattern(target->bytes, size, size);
    }
}

TEST_EACH(zero_bytes_need_no_buffer, ways) {
    parties_open(2, NULL);
    struct target *target = target_open(&b, 16, 0);
    struct target *empty = target_open(&b, 0, 0);
    assert_done(weft_put(a.b, NULL, 0, target->key, 16, fresh_op()));
    assert_done(put_delivered(NULL, 0, empty->key, 0));
    assert_done(weft_get(a.b, NULL, 0, empty->key, 0, fresh_op()));
    assert_done(weft_atomic_with(
        a.b,
        WEFT_ARGS(weft_atomic_args, WEFT_DELIVERED, WEFT_ATOMIC_ADD, WEFT_U64, .key = target->key),
        fresh_op()));
    assert_done(flush());
    assert_refused(weft_get(a.b, NULL, 0, target->key, 17, fresh_op()), "inside the region");
}

static void pack_reversed(void *base, uint64_t offset, void *to, size_t length) {
    for (size_t i = 0; i < length; i++)
        ((char *)to)[i] = *((char *)base - offset - i);
}

static void unpack_reversed(void *base, uint64_t offset, const void *from, size_t length) {
    for (size_t i = 0; i < length; i++)
        *((char *)base - offset - i) = ((const char *)from)[i];
}

TEST_EACH(the_local_side_may_have_any_layout, ways) {
    parties_open(2, NULL);
    struct target *from = target_open(&b, LARGE, 0);
    struct target *to = target_open(&b, LARGE, 0);
    uint8_t *local = test_alloc(3 * LARGE);
    pattern_fill(from->bytes, LARGE, 5);
    weft_iovec pieces[] = {{local + LARGE, 7}, {NULL, 0}, {local, LARGE}};
    weft_layout layouts[] = {
        {sizeof(weft_layout), WEFT_LAYOUT_IOVEC, .pieces = pieces, .piece_count = 3},
        {sizeof(weft_layout), WEFT_LAYOUT_STRIDED, .block = 13, .stride = 20},
        {sizeof(weft_layout), WEFT_LAYOUT_CALLBACKS, .pack = pack_reversed,
         .unpack = unpack_reversed}};
    for (size_t i = 0; i < 2 * COUNT_OF(layouts); i++) {
        uint64_t size = i % 2 ? LARGE : SMALL;
        weft_buffer buffer = {.base = local + LARGE, .length = size, .layout = &layouts[i / 2]};
        memset(to->bytes, 0, LARGE);
        memset(local, 0, 3 * LARGE);
        assert_done(weft_get_with(a.b, WEFT_ARGS(weft_rma_args, 0, buffer, from->key), fresh_op()));
        const uint8_t *byte_13[] = {local + 6, local + LARGE + 20, local + LARGE - 13};
        assert_int_equal(*byte_13[i / 2], from->bytes[13]);
        assert_done(weft_put_with(a.b, WEFT_ARGS(weft_rma_args, WEFT_DELIVERED, buffer, to->key),
                                  fresh_op()));
        assert_pattern(to->bytes, size, 5);
    }
}

TEST_EACH(an_access_outside_the_region_changes_nothing, ways) {
    parties_open(2, NULL);
    struct target *target = target_open(&b, LARGE, 0);
    uint8_t *bytes = patterned(LARGE + 1, 1);
    const uint64_t ranges[][2] = {{0, LARGE + 1}, {1, LARGE},      {LARGE, 1},
                                  {LARGE - 7, 8}, {UINT64_MAX, 2}, {-(uint64_t)LARGE, LARGE}};
    for (size_t i = 0; i < COUNT_OF(ranges); i++) {
        uint64_t offset = ranges[i][0];
        uint64_t length = ranges[i][1];
        assert_done(put_delivered(NULL, 0, target->key, 0));
        assert_refused(put_delivered(bytes, length, target->key, offset), "inside the region");
        assert_refused(weft_get(a.b, bytes, length, target->key, offset, fresh_op()),
                       "inside the region");
    }
    assert_true(all_zero(target->bytes, LARGE));
    assert_pattern(bytes, LARGE + 1, 1);
    assert_done(flush());
}

TEST_EACH(a_refused_put_is_reported_once, ways) {
    parties_open(2, NULL);
    struct target *target = target_open(&b, LARGE, 0);
    uint8_t *bytes = patterned(LARGE, 1);
    for (int round = 0; round < 4; round++) {
        weft_peer *scope = round % 2 ? NULL : a.b;
        weft_status put =
            outcome(weft_put(a.b, bytes, round < 2 ? 8 : LARGE, target->key, LARGE, fresh_op()));
        /* Its neighbours are not blamed, even though their answers bring the news. */
        assert_done(put_delivered(bytes, 8, target->key, 0));
        if (put == WEFT_OK)
            assert_refused(weft_flush(a.worker, scope, fresh_op()), "inside the region");
        else
            assert_status(put, WEFT_ERR_DENIED);
        assert_done(weft_flush(a.worker, scope, fresh_op()));
    }
}

TEST_EACH(a_closed_region_is_refused, ways) {
    parties_open(2, NULL);
    struct target *target = target_open(&b, LARGE, 0);
    uint8_t *bytes = patterned(LARGE, 1);
    uint64_t old;
    assert_done(weft_get(a.b, &old, 8, target->key, 0, fresh_op()));
    assert_done(weft_get(a.b, &old, 8, target->key, 0, fresh_op()));
    target_close(target);
    assert_refused(weft_get(a.b, bytes, 8, target->key, 0, fresh_op()), "no region");
    assert_refused(put_delivered(bytes, 8, target->key, 0), "no region");
    assert_refused(put_delivered(bytes, LARGE, target->key, 0), "no region");
    assert_refused(weft_atomic(a.b, WEFT_ATOMIC_ADD, 1, &old, target->key, 0, fresh_op()),
                   "no region");
    if (!strstr(test_variant(), "-allocated"))
        assert_true(all_zero(target->bytes, LARGE));
}

TEST_EACH(a_revoked_region_is_refused_and_keeps_its_memory, ways) {
    parties_open(2, NULL);
    struct target *target = target_open(&b, 5 * MIB, 0);
    uint8_t *bytes = patterned(target->length, 1);
    void *mapped;
    assert_done(put_delivered(bytes, target->length, target->key, 0));
    bool maps = outcome(weft_map(a.b, target->key, &mapped, NULL, fresh_op())) == WEFT_OK;
    weft_region_revoke(target->region);
    weft_region_revoke(target->region);
    assert_refused(weft_get(a.b, bytes, 8, target->key, 0, fresh_op()), "no region");
    assert_refused(put_delivered(patterned(LARGE, 2), LARGE, target->key, 0), "no region");
    if (maps) { /* as a put would that began before */
        memset(mapped, 7, target->length);
        weft_unmap(a.b, mapped);
    }
    assert_pattern(target->bytes, target->length, 1);
    pattern_fill(target->bytes, target->length, 3);

    weft_region *heir;
    assert_ok(weft_region_open(
        weft_worker_context(b.worker),
        WEFT_ARGS(weft_region_args, WEFT_ALLOCATE | WEFT_CHOSEN_KEY, NULL, 8, target->key), &heir));
    target_close(target);
    assert_done(put_delivered("heir", 5, target->key, 0));
    assert_string_equal(weft_region_base(heir), "heir");
    weft_region_close(heir);
}

TEST_EACH(a_region_closed_under_a_transfer_is_left_alone, framed_ways) {
    const uint64_t size = 32 * MIB;
    parties_open(2, NULL);
    uint8_t *bytes = memset(test_alloc(size), 1, size);
    for (int get = 0; get < 2; get++) {
        struct target *target = target_open(&b, size, 0);
        volatile uint8_t *first = get ? bytes : target->bytes;
        weft_status posted = get ? weft_get(a.b, bytes, size, target->key, 0, fresh_op())
                                 : put_delivered(bytes, size, target->key, 0);
        while (*first == get)
            turn();
        target_close(target);
        assert_refused(posted, "no region");
        assert_int_equal(bytes[size - 1], 1);
        if (!strstr(test_variant(), "-allocated"))
            assert_int_equal(target->bytes[size - 1], 0);
    }
}

TEST_EACH(rights_are_checked, ways) {
    parties_open(2, NULL);
    uint64_t readable = target_open(&b, 8, WEFT_DENY_WRITE)->key;
    uint64_t writable = target_open(&b, 8, WEFT_DENY_READ)->key;
    uint64_t word = 7;
    assert_done(weft_get(a.b, &word, 8, readable, 0, fresh_op()));
    assert_done(weft_atomic(a.b, WEFT_ATOMIC_READ, 0, &word, readable, 0, fresh_op()));
    assert_refused(put_delivered(&word, 8, readable, 0), "WEFT_DENY_WRITE");
    assert_refused(weft_atomic(a.b, WEFT_ATOMIC_OR, 0, &word, readable, 0, fresh_op()),
                   "WEFT_DENY_WRITE");
    assert_done(put_delivered(&word, 8, writable, 0));
    assert_done(weft_atomic(a.b, WEFT_ATOMIC_ADD, 1, NULL, writable, 0, fresh_op()));
    assert_done(flush());
    assert_refused(weft_get(a.b, &word, 8, writable, 0, fresh_op()), "WEFT_DENY_READ");
    assert_refused(weft_atomic(a.b, WEFT_ATOMIC_ADD, 1, &word, writable, 0, fresh_op()),
                   "WEFT_DENY_READ");
    assert_int_equal(word, 0);
}

TEST_EACH(a_chosen_key_can_be_used_again, ways) {
    parties_open(2, NULL);
    for (uint64_t round = 1; round <= 6; round++) {
        struct target *target =
            target_open(&b, 8, WEFT_CHOSEN_KEY | (round % 3 ? WEFT_ALLOCATE : 0));
        assert_int_equal(target->key, 0);
        assert_done(weft_put(a.b, &round, 8, 0, 0, fresh_op()));
        assert_done(flush());
        assert_memory_equal(target->bytes, &round, 8);
        target_close(target);
    }
}

TEST_EACH(all_memory_takes_addresses_as_offsets, transports) {
    parties_open(2, NULL);
    weft_region *region;
    uint8_t *place = test_alloc(SMALL);
    assert_ok(weft_region_open(weft_worker_context(b.worker),
                               WEFT_ARGS(weft_region_args, .length = WEFT_ALL_MEMORY), &region));
    assert_done(
        put_delivered(patterned(SMALL, 3), SMALL, weft_region_key(region), (uintptr_t)place));
    assert_pattern(place, SMALL, 3);
    weft_region_close(region);
}

TEST_EACH(a_region_by_address_has_both_bounds, framed_ways) {
    parties_open(2, NULL);
    uint8_t *memory = test_alloc(3 * 64);
    uintptr_t start = (uintptr_t)memory + 64;
    weft_region *region;
    weft_region_args args = {sizeof args, WEFT_BY_ADDRESS, memory + 64, .length = 64};
    assert_ok(weft_region_open(weft_worker_context(b.worker), &args, &region));
    assert_ptr_equal(weft_region_base(region), memory + 64);
    uint64_t key = weft_region_key(region);
    assert_done(put_delivered(patterned(64, 3), 64, key, start));
    assert_refused(put_delivered(patterned(8, 4), 8, key, start - 1), "inside the region");
    assert_refused(put_delivered(patterned(8, 4), 8, key, start + 57), "inside the region");
    assert_refused(put_delivered(patterned(8, 4), 8, key, 0), "inside the region");
    assert_pattern(memory + 64, 64, 3);
    assert_true(all_zero(memory, 64) && all_zero(memory + 128, 64));
    weft_region_close(region);
    args.flags |= WEFT_ALLOCATE;
    assert_status(weft_region_open(weft_worker_context(b.worker), &args, &region),
                  WEFT_ERR_INVALID);
}

TEST_EACH(now_finishes_or_does_nothing, ways) {
    parties_open(2, NULL);
    struct target *target = target_open(&b, 8 * 3000, 0);
    weft_status status;
    for (uint64_t i = 0; i < 3000; i++) {
        weft_atomic_args add = {sizeof add, WEFT_NOW, WEFT_ATOMIC_ADD,    WEFT_U64,
                                1,          &i,       .key = target->key, .offset = 8 * i};
        weft_rma_args put = {
            sizeof put, WEFT_NOW, {.base = &i, .length = 8}, target->key, .offset = 8 * i};
        while ((status = i % 2 ? weft_put_with(a.b, &put, NULL)
                               : weft_atomic_with(a.b, &add, NULL)) == WEFT_AGAIN)
            turn();
        assert_ok(status);
    }
    assert_done(flush());
    for (uint64_t i = 0; i < 3000; i++)
        assert_int_equal(((uint64_t *)target->bytes)[i], i);
}

/* ---- Notices ---- */

struct heard {
    const struct target *target;
    uint64_t size;
    int count;
};

static void hear(void *user, weft_message *message, const weft_envelope *envelope) {
    struct heard *heard = user;
    assert_ptr_equal(envelope->source, b.a);
    assert_int_equal(envelope->header_length, WEFT_MAX_HEADER);
    assert_pattern(envelope->header, WEFT_MAX_HEADER, 9);
    assert_pattern(heard->target->bytes, heard->size, heard->size);
    heard->count++;
    weft_message_release(message);
}

TEST_EACH(a_notice_follows_the_data_and_never_a_refusal, ways) {
    parties_open(2, NULL);
    struct heard heard = {.target = target_open(&b, LARGE, 0)};
    uint64_t key = heard.target->key;
    weft_notice notice = {77, patterned(WEFT_MAX_HEADER, 9), WEFT_MAX_HEADER};
    assert_ok(weft_am_handle(b.worker, 77, hear, &heard));
    for (int round = 0; round < 6; round++) {
        heard.size = (round % 2 ? LARGE : SMALL) - (round < 4 ? round : round - 2);
        weft_buffer buffer = {.base = patterned(heard.size, heard.size), .length = heard.size};
        weft_rma_args args = {sizeof args, 0, buffer, key, LARGE, &notice};
        assert_refused(weft_put_with(a.b, &args, fresh_op()), "inside the region");
        args.offset = 0;
        if (round < 2) {
            assert_done(weft_put_with(a.b, &args, fresh_op()));
        } else if (round < 4) {
            assert_true(weft_put(a.b, buffer.base, heard.size, key, 0, fresh_op()) >= WEFT_OK);
            assert_done(weft_notify(a.b, &notice, fresh_op()));
        } else {
            pattern_fill(heard.target->bytes, heard.size, heard.size);
            assert_done(weft_get_with(a.b, &args, fresh_op()));
        }
        while (heard.count == round)
            turn();
    }
    if (outcome(weft_put(a.b, &key, 8, key, LARGE, fresh_op())) == WEFT_OK)
        assert_refused(weft_notify(a.b, &notice, fresh_op()), "an earlier access");
    settle();
    assert_int_equal(heard.count, 6);
}

/* ---- Pointers ---- */

TEST_EACH(only_local_allocated_regions_are_mapped, ways) {
    parties_open(2, NULL);
    struct target *target = target_open(&b, 5000, 0);
    void *base;
    uint64_t length = 0;
    weft_status status = outcome(weft_map(a.b, target->key, &base, &length, fresh_op()));
    if (!strstr(test_variant(), "-allocated") || strstr(test_variant(), "tcp") ||
        getenv("TEST_NETWORK")) {
        assert_status(status, WEFT_ERR_UNSUPPORTED);
        assert_contains(weft_op_error(last_op()), "use put and get");
        return;
    }
    assert_ok(status);
    assert_int_equal(length, 5000);
    pattern_fill(base, length, 4);
    assert_pattern(target->bytes, length, 4);
    target_close(target);
    assert_refused(put_delivered(NULL, 0, target->key, 0), "no region");
    test_skip_under_qemu_user("ignores MADV_REMOVE");
    assert_true(all_zero(base, length)); /* still valid, though its pages were given back */
    weft_unmap(a.b, base);
    assert_refused(weft_map(a.b, target_open(&b, 8, WEFT_DENY_READ)->key, &base, NULL, fresh_op()),
                   "WEFT_DENY_READ");
}

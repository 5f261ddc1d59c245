/* Tagged messages: matching, order, probes, truncation, immediate data and completions. */
#include <string.h>

#include "proto/parties.h"

static const uint64_t both_sizes[] = {SMALL, LARGE};

TEST_EACH(every_size_arrives_whether_expected_or_not, body_paths) {
    parties_open(2, NULL);
    uint64_t tag = 0;
    for (uint64_t size = 1; size <= MIB; size *= 2) {
        /* Limits lie at powers of two, less the fields of a frame. */
        const int64_t nudges[] = {-49, -48, -47, -1, 0, 1};
        for (size_t i = size < 64 || size > 64 * KIB ? 3 : 0; i < COUNT_OF(nudges); i++, tag++) {
            uint64_t length = size + (uint64_t)nudges[i];
            struct post *expected = start_recv(&b, b.a, length, tag);
            struct post *first = start_send(a.b, length, tag, 0);
            struct post *second = start_send(a.b, length, tag, 0);
            assert_received(expected, b.a, tag, length);
            await_message(&b, tag);
            assert_received(start_recv(&b, NULL, length + 9, tag), b.a, tag, length);
            assert_ends(first, WEFT_OK);
            assert_ends(second, WEFT_OK);
        }
    }
}

TEST_EACH(empty_message_needs_no_buffer, transports) {
    parties_open(2, NULL);
    weft_op send = {0}, recv = {.length = 9};
    assert_true(weft_send(a.b, NULL, 0, 7, &send) >= WEFT_OK);
    assert_true(weft_recv(b.worker, NULL, NULL, 0, 7, &recv) >= WEFT_OK);
    assert_ok(await_op(&recv));
    assert_ok(await_op(&send));
    assert_int_equal(recv.length, 0);
    assert_string_equal(weft_op_error(&recv), "");
}

TEST_EACH(small_and_large_messages_match_in_the_order_sent, body_paths) {
    parties_open(2, NULL);
    enum { COUNT = 40 };
    struct post *receives[COUNT];
    for (uint64_t i = 0; i < COUNT; i++) {
        if (i < COUNT / 2)
            receives[i] = start_recv(&b, i % 2 ? b.a : NULL, 80000, 5);
        start_send(a.b, i % 3 ? i : 70000 + i, 5, 0);
    }
    settle();
    for (uint64_t i = COUNT / 2; i < COUNT; i++)
        receives[i] = start_recv(&b, i % 2 ? b.a : NULL, 80000, 5);
    for (uint64_t i = 0; i < COUNT; i++)
        assert_received(receives[i], b.a, 5, i % 3 ? i : 70000 + i);
}

TEST_EACH(mask_ignores_only_its_bits, transports) {
    parties_open(2, NULL);
    const uint64_t high = 1ULL << 63;
    struct post *masked =
        start_recv_with(&b, 8, (weft_recv_args){.tag = high | 0x17, .ignore = 15});
    start_send(a.b, 8, 0x17, 0);
    start_send(a.b, 8, high | 0x27, 0);
    start_send(a.b, 8, high | 0x1c, 0);
    assert_received(masked, b.a, high | 0x1c, 8);
    assert_received(start_recv_with(&b, 8, (weft_recv_args){.tag = 0x27, .ignore = high}), b.a,
                    high | 0x27, 8);
    assert_received(start_recv_with(&b, 8, (weft_recv_args){.ignore = WEFT_ANY_TAG}), b.a, 0x17, 8);
}

TEST_EACH(spaces_do_not_mix, transports) {
    parties_open(2, NULL);
    struct post *plain = start_recv_with(&b, 8, (weft_recv_args){.ignore = WEFT_ANY_TAG});
    struct post *send = post_for_send(8, 1);
    weft_send_args args = {sizeof args, .buffer = buffer_of(send), .tag = 1, .space = UINT32_MAX};
    assert_true(weft_send_with(a.b, &args, &send->op) >= WEFT_OK);
    start_send(a.b, 4, 1, 0);
    assert_received(plain, b.a, 1, 4);
    assert_received(start_recv_with(&b, 8, (weft_recv_args){.tag = 1, .space = UINT32_MAX}), b.a, 1,
                    8);
}

TEST_EACH(directed_receive_takes_only_its_source, remote_transports) {
    parties_open(3, NULL);
    start_send(a.b, 1, 5, 0);
    await_message(&b, 5);
    struct post *from_c = start_recv(&b, b.c, 8, 5);
    assert_pending(from_c);
    start_send(c.b, 2, 5, 0);
    start_send(c.b, 3, 5, 0);
    assert_received(from_c, b.c, 5, 2);
    assert_received(start_recv(&b, NULL, 8, 5), b.a, 5, 1);
    assert_received(start_recv(&b, NULL, 8, 5), b.c, 5, 3);
}

/* The tags count up from that bit, round the end of the word. */
static void match_in_reverse(unsigned bit) {
    enum { DEPTH = 3000 };
    struct post **receives = test_alloc(DEPTH * sizeof(struct post *));
    uint64_t tags[2 * DEPTH];
    for (uint64_t i = 0; i < 2 * DEPTH; i++)
        tags[i] = i << bit | i >> (-bit & 63);
    for (size_t i = 0; i < DEPTH; i++)
        receives[i] = start_recv(&b, b.a, 8, tags[i]);
    for (size_t i = 2 * DEPTH; i-- > 0;)
        start_send(a.b, 8, tags[i], 0);
    for (size_t i = 0; i < DEPTH; i++)
        assert_received(receives[i], b.a, tags[i], 8);
    for (size_t i = DEPTH; i < 2 * DEPTH; i++)
        assert_received(start_recv(&b, NULL, 8, tags[i]), b.a, tags[i], 8);
}

TEST_EACH(deep_queues_match_in_reverse, transports) {
    parties_open(2, NULL);
    match_in_reverse(0);
    match_in_reverse(40);
    match_in_reverse(60);
}

TEST_EACH(truncation_keeps_the_start_and_spares_the_sender, body_paths) {
    parties_open(2, NULL);
    const uint64_t cases[][2] = {
        {SMALL, 0}, {SMALL, 99}, {LARGE, 0}, {LARGE, 7}, {LARGE, LARGE - 1}};
    for (size_t i = 0; i < 2 * COUNT_OF(cases); i++) {
        uint64_t length = cases[i / 2][0];
        struct post *send = start_send(a.b, length, i, 0);
        if (i % 2)
            await_message(&b, i);
        struct post *recv = start_recv(&b, b.a, cases[i / 2][1], i);
        assert_received(recv, b.a, i, length);
        assert_contains(weft_op_error(&recv->op), test_format("%d bytes", (int)length));
        assert_ends(send, WEFT_OK);
    }
}

TEST_EACH(immediate_data_goes_only_with_its_flag, transports) {
    parties_open(2, NULL);
    for (uint64_t i = 0; i < 16; i++) {
        uint64_t size = both_sizes[i & 1], flags = i & 2 ? WEFT_HAS_DATA : 0;
        struct post *send = post_for_send(size, i), *recv = post_for_recv(i & 4 ? 5 : size);
        weft_send_args args = {sizeof args, flags, buffer_of(send), .tag = i, .data = ~i};
        assert_true(weft_send_with(a.b, &args, &send->op) >= WEFT_OK);
        if (i & 8)
            await_message(&b, i);
        recv->op = (weft_op){.flags = UINT32_MAX, .data = 1};
        recv->posted = weft_recv(b.worker, NULL, recv->bytes, recv->size, i, &recv->op);
        assert_received(recv, b.a, i, size);
        assert_int_equal(recv->op.flags, flags);
        assert_int_equal(recv->op.data, flags ? ~i : 0);
    }
}

TEST_EACH(immediate_data_of_any_width_arrives_in_any_space, transports) {
    static const uint64_t values[] = {0, UINT32_MAX, (uint64_t)UINT32_MAX + 1, UINT64_MAX};
    parties_open(2, NULL);
    greet();
    for (uint64_t i = 0; i < 32; i++) {
        uint64_t size = i & 4 ? 8 : SMALL, data = values[i % 4];
        weft_recv_args pattern = {.tag = i, .space = i & 8 ? 7 : 0};
        struct post *send = post_for_send(size, i);
        struct post *recv = i & 16 ? start_recv_with(&b, size, pattern) : NULL;
        weft_send_args args = {sizeof args, WEFT_HAS_DATA, buffer_of(send),
                               .tag = i,    .data = data,  .space = pattern.space};
        assert_true(weft_send_with(a.b, &args, &send->op) >= WEFT_OK);
        if (!recv) {
            while (weft_probe(b.worker, WEFT_ARGS(weft_recv_args, .tag = i, .space = pattern.space),
                              NULL, NULL) == WEFT_AGAIN)
                turn();
            recv = start_recv_with(&b, size, pattern);
        }
        assert_received(recv, b.a, i, size);
        assert_true(recv->op.flags == WEFT_HAS_DATA && recv->op.data == data);
    }
}

/* ---- Probes ---- */

static weft_message *claim(uint64_t tag, weft_envelope *envelope) {
    weft_message *message = NULL;
    await_message(&b, tag);
    assert_ok(weft_probe(b.worker, WEFT_ARGS(weft_recv_args, .tag = tag), envelope, &message));
    assert_non_null(message);
    return message;
}

TEST_EACH(probe_describes_a_message_and_leaves_it, transports) {
    parties_open(2, NULL);
    weft_envelope envelope;
    const weft_recv_args *any = WEFT_ARGS(weft_recv_args, .ignore = WEFT_ANY_TAG);
    for (size_t i = 0; i < COUNT_OF(both_sizes); i++) {
        assert_status(weft_probe(b.worker, any, &envelope, NULL), WEFT_AGAIN);
        start_send(a.b, both_sizes[i], 9, 0);
        await_message(&b, 9);
        assert_ok(weft_probe(b.worker, any, &envelope, NULL));
        assert_ptr_equal(envelope.source, b.a);
        assert_int_equal(envelope.tag, 9);
        assert_int_equal(envelope.length, both_sizes[i]);
        assert_null(envelope.body);
        assert_received(start_recv(&b, b.a, LARGE, 9), b.a, 9, both_sizes[i]);
    }
}

TEST_EACH(claimed_message_matches_nothing_else, body_paths) {
    parties_open(2, NULL);
    for (size_t i = 0; i < COUNT_OF(both_sizes); i++) {
        struct post *send = start_send(a.b, both_sizes[i], 9, 0);
        start_send(a.b, 3, 9, 0);
        weft_envelope envelope;
        weft_message *message = claim(9, &envelope);
        assert_int_equal(envelope.body != NULL, both_sizes[i] == SMALL);
        assert_received(start_recv(&b, b.a, LARGE, 9), b.a, 9, 3);
        if (envelope.body)
            assert_pattern(envelope.body, SMALL, 9);
        assert_status(weft_message_recv(message, &(weft_buffer){.length = 1}, NULL),
                      WEFT_ERR_INVALID);
        struct post *recv = post_for_recv(LARGE);
        weft_buffer buffer = buffer_of(recv);
        assert_true(weft_message_recv(message, &buffer, &recv->op) >= WEFT_OK);
        assert_received(recv, b.a, 9, both_sizes[i]);
        assert_ends(send, WEFT_OK);
    }
}

TEST_EACH(releasing_a_claimed_message_lets_its_send_succeed, transports) {
    parties_open(2, NULL);
    for (size_t i = 0; i < COUNT_OF(both_sizes); i++) {
        struct post *send = start_send(a.b, both_sizes[i], 9, WEFT_MATCHED);
        weft_envelope envelope;
        weft_message_release(claim(9, &envelope));
        assert_ends(send, WEFT_OK);
    }
}

TEST_EACH(claimed_message_outlives_its_worker, remote_transports) {
    parties_open(2, NULL);
    start_send(a.b, SMALL, 1, 0);
    start_send(a.b, LARGE, 2, 0);
    weft_envelope envelope;
    weft_message *small = claim(1, &envelope), *large = claim(2, &envelope);
    party_close(&b);
    struct post *recv = post_for_recv(LARGE);
    weft_buffer buffer = buffer_of(recv);
    assert_ok(weft_message_recv(small, &buffer, NULL));
    assert_pattern(recv->bytes, SMALL, 1);
    assert_status(weft_message_recv(large, &buffer, NULL), WEFT_ERR_CLOSED);
}

/* ---- When a send ends ---- */

TEST_EACH(small_send_ends_in_the_call_and_its_buffer_is_free, transports) {
    parties_open(2, NULL);
    greet();
    struct post *send = start_send(a.b, SMALL, 1, 0);
    assert_ok(send->posted);
    memset(send->bytes, 0, SMALL);
    assert_received(start_recv(&b, b.a, SMALL, 1), b.a, 1, SMALL);
}

TEST_EACH(delivered_send_waits_for_the_worker_but_not_for_a_receive, remote_transports) {
    parties_open(2, NULL);
    greet();
    struct post *send = start_send(a.b, SMALL, 1, WEFT_DELIVERED);
    for (int i = 0; i < 100; i++)
        weft_progress(a.worker);
    assert_status(weft_test(&send->op), WEFT_PENDING);
    assert_ends(send, WEFT_OK);
    assert_ok(start_recv(&b, b.a, SMALL, 1)->posted);
}

TEST_EACH(large_delivered_send_ends_only_when_all_has_landed, body_paths) {
    parties_open(2, NULL);
    struct post *recv = start_recv(&b, b.a, LARGE, 1);
    assert_ends(start_send(a.b, LARGE, 1, WEFT_DELIVERED), WEFT_OK);
    assert_pattern(recv->bytes, LARGE, 1);
}

TEST_EACH(matched_send_waits_for_a_receive, transports) {
    parties_open(2, NULL);
    const uint64_t sizes[] = {0, SMALL, LARGE};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        struct post *send = start_send(a.b, sizes[i], 1, WEFT_MATCHED);
        await_message(&b, 1);
        assert_pending(send);
        assert_received(start_recv(&b, b.a, LARGE, 1), b.a, 1, sizes[i]);
        assert_ends(send, WEFT_OK);
    }
}

TEST_EACH(now_finishes_in_the_call_or_does_nothing, transports) {
    parties_open(2, NULL);
    struct post *send = post_for_send(SMALL, 1), *recv = post_for_recv(SMALL);
    weft_send_args send_args = {sizeof send_args, WEFT_NOW, buffer_of(send), .tag = 1};
    weft_recv_args recv_args = {sizeof recv_args, WEFT_NOW, buffer_of(recv), .tag = 1};
    assert_status(weft_recv_with(b.worker, &recv_args, NULL), WEFT_AGAIN);
    weft_status status;
    while ((status = weft_send_with(a.b, &send_args, NULL)) == WEFT_AGAIN)
        turn();
    assert_ok(status);
    assert_status(start_send(a.b, LARGE, 1, WEFT_NOW)->posted, WEFT_AGAIN);
    await_message(&b, 1);
    assert_ok(weft_recv_with(b.worker, &recv_args, NULL));
    assert_pattern(recv->bytes, SMALL, 1);
    settle();
    assert_status(weft_recv_with(b.worker, &recv_args, NULL), WEFT_AGAIN);

    start_send(a.b, LARGE, 1, 0);
    await_message(&b, 1);
    assert_status(weft_recv_with(b.worker, &recv_args, NULL), WEFT_AGAIN);
    assert_received(start_recv(&b, b.a, LARGE, 1), b.a, 1, LARGE);
}

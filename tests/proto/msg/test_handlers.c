/* Handlers: active messages, and tagged receives that stay posted. */
#include <string.h>

#include "proto/parties.h"

static const uint64_t both_sizes[] = {SMALL, LARGE};

static struct held {
    void *user;
    weft_message *message;
    weft_envelope envelope;
} held[1000];
static size_t held_count;

static void hold(void *user, weft_message *message, const weft_envelope *envelope) {
    assert_true(held_count < COUNT_OF(held));
    held[held_count++] = (struct held){user, message, *envelope};
}

static struct held *await_held(size_t index) {
    while (held_count <= index)
        turn();
    return &held[index];
}

static struct post *start_take(weft_message *message, uint64_t capacity) {
    struct post *recv = post_for_recv(capacity);
    weft_buffer buffer = buffer_of(recv);
    recv->posted = weft_message_recv(message, &buffer, &recv->op);
    return recv;
}

static void assert_held(size_t index, uint64_t tag, uint64_t length) {
    assert_received(start_take(await_held(index)->message, length), b.a, tag, length);
}

static struct post *start_am(weft_peer *to, uint64_t id, uint64_t size, uint64_t flags) {
    struct post *post = post_for_send(size, id);
    weft_send_args args = {sizeof args, flags, buffer_of(post), .tag = id};
    post->posted = flags ? weft_am_send_with(to, &args, &post->op)
                         : weft_am_send(to, id, post->bytes, size, &post->op);
    return post;
}

/* ---- Active messages ---- */

TEST_EACH(header_and_data_of_every_size_reach_the_handler, body_paths) {
    parties_open(2, NULL);
    assert_ok(weft_am_handle(b.worker, UINT64_MAX, hold, &b));
    const uint32_t headers[] = {0, 1, 13, WEFT_MAX_HEADER};
    const uint64_t lengths[] = {0, 1, SMALL, 12000, 30000, 60000, LARGE};
    for (size_t i = 0; i < COUNT_OF(headers) * COUNT_OF(lengths); i++) {
        uint32_t header = headers[i % COUNT_OF(headers)];
        struct post *send = post_for_send(lengths[i / COUNT_OF(headers)], UINT64_MAX);
        weft_send_args args = {sizeof args,
                               WEFT_HAS_DATA,
                               buffer_of(send),
                               .tag = UINT64_MAX,
                               .data = i,
                               .header_length = header,
                               .header = post_for_send(header, i)->bytes};
        assert_true(weft_am_send_with(a.b, &args, &send->op) >= WEFT_OK);
        const weft_envelope *got = &await_held(i)->envelope;
        assert_ptr_equal(held[i].user, &b);
        assert_int_equal(got->data, i);
        assert_int_equal(got->flags, WEFT_HAS_DATA);
        assert_int_equal(got->header_length, header);
        assert_pattern(got->header, header, i);
        assert_int_equal((uintptr_t)got->header % 8 | (uintptr_t)got->body % 8, 0);
        if (send->size <= SMALL)
            assert_pattern(got->body, send->size, UINT64_MAX);
        if (send->size == LARGE)
            assert_null(got->body);
        assert_held(i, UINT64_MAX, send->size);
        assert_ends(send, WEFT_OK);
    }
}

TEST_EACH(held_data_stays_while_more_arrives, transports) {
    parties_open(2, NULL);
    assert_ok(weft_am_handle(b.worker, 1, hold, NULL));
    for (uint64_t i = 0; i < COUNT_OF(held); i++)
        start_am(a.b, 1, i, 0);
    await_held(COUNT_OF(held) - 1);
    for (size_t i = COUNT_OF(held); i-- > 0;) {
        assert_int_equal(held[i].envelope.length, i);
        assert_pattern(held[i].envelope.body, i, 1);
        weft_message_release(held[i].message);
    }
}

static void take_and_reply(void *user, weft_message *message, const weft_envelope *envelope) {
    *(struct post **)user = start_take(message, envelope->length);
    start_am(envelope->source, 2, SMALL, 0);
}

TEST_EACH(handler_picks_the_buffer_and_replies_to_the_source, body_paths) {
    parties_open(2, NULL);
    static struct post *recv;
    assert_ok(weft_am_handle(b.worker, 1, take_and_reply, (void *)&recv));
    assert_ok(weft_am_handle(a.worker, 2, hold, NULL));
    for (size_t i = 0; i < COUNT_OF(both_sizes); i++) {
        struct post *send = start_am(a.b, 1, both_sizes[i], 0);
        assert_ptr_equal(await_held(i)->envelope.source, a.b);
        weft_message_release(held[i].message);
        assert_received(recv, b.a, 1, both_sizes[i]);
        assert_ends(send, WEFT_OK);
    }
}

TEST_EACH(active_messages_wait_for_their_handler_and_match_no_receive, transports) {
    parties_open(2, NULL);
    struct post *tagged = start_recv_with(&b, LARGE, (weft_recv_args){.ignore = WEFT_ANY_TAG});
    assert_ok(weft_am_handle(b.worker, 2, hold, NULL));
    start_am(a.b, 1, LARGE, 0);
    start_am(a.b, 1, SMALL, 0);
    start_am(a.b, 2, 0, 0);
    assert_held(0, 2, 0);
    assert_ok(weft_am_handle(b.worker, 1, hold, NULL));
    assert_int_equal(held_count, 1);
    assert_held(1, 1, LARGE);
    assert_held(2, 1, SMALL);
    assert_pending(tagged);
}

static void hold_and_leave(void *user, weft_message *message, const weft_envelope *envelope) {
    hold(user, message, envelope);
    assert_ok(weft_am_handle(b.worker, envelope->tag, NULL, NULL));
}

TEST_EACH(removed_handler_gets_nothing_more_and_its_successor_gets_the_rest, transports) {
    parties_open(2, NULL);
    for (uint64_t i = 0; i < 4; i++)
        assert_ends(start_am(a.b, 1, i, WEFT_DELIVERED), WEFT_OK);
    assert_ok(weft_am_handle(b.worker, 1, hold, NULL));
    assert_ok(weft_am_handle(b.worker, 1, hold_and_leave, &a));
    settle();
    assert_int_equal(held_count, 1);
    assert_ok(weft_am_handle(b.worker, 1, hold, &b));
    for (uint64_t i = 0; i < 4; i++) {
        assert_held(i, 1, i);
        assert_ptr_equal(held[i].user, i ? &b : &a);
    }
}

TEST_EACH(matched_active_message_waits_for_a_handler_and_a_large_one_for_its_holder, transports) {
    parties_open(2, NULL);
    struct post *small = start_am(a.b, 1, SMALL, WEFT_MATCHED), *large = start_am(a.b, 1, LARGE, 0);
    assert_ends(start_am(a.b, 1, SMALL, WEFT_DELIVERED), WEFT_OK);
    assert_pending(small);
    assert_ok(weft_am_handle(b.worker, 1, hold, NULL));
    assert_ends(small, WEFT_OK);
    await_held(2);
    assert_pending(large);
    for (size_t i = 0; i < 3; i++)
        weft_message_release(held[i].message);
    assert_ends(large, WEFT_OK);
}

TEST_EACH(held_message_whose_send_was_cancelled_cannot_be_received, body_paths) {
    parties_open(2, NULL);
    assert_ok(weft_am_handle(b.worker, 1, hold, NULL));
    for (size_t heard = 0; heard < 2; heard++) {
        struct post *send = start_am(a.b, 1, LARGE, 0);
        await_held(heard);
        weft_cancel(&send->op);
        assert_ends(send, WEFT_ERR_CANCELLED);
        if (heard)
            greet();
        struct post *recv = start_take(held[heard].message, LARGE);
        assert_ends(recv, WEFT_ERR_CANCELLED);
        assert_contains(weft_op_error(&recv->op), "withdrew");
    }
}

TEST_EACH(active_message_and_the_receive_of_a_held_one_expire, remote_transports) {
    parties_open(2, "WEFT_CMA=off");
    greet();
    weft_op op = {.timeout_ns = MILLISECOND};
    assert_status(weft_am_send(a.b, 2, test_alloc(LARGE), LARGE, &op), WEFT_PENDING);
    assert_status(await_op(&op), WEFT_ERR_TIMEOUT);

    assert_ok(weft_am_handle(b.worker, 1, hold, NULL));
    struct post *send = start_am(a.b, 1, 16 * MIB, WEFT_DELIVERED);
    await_held(0);
    if (sim)
        sim_pause(sim_net_of(sim, a.worker), true);
    weft_buffer buffer = {.base = test_alloc(send->size), .length = send->size};
    assert_status(weft_message_recv(held[0].message, &buffer, &op), WEFT_PENDING);
    assert_status(weft_wait(&op), WEFT_ERR_TIMEOUT);
    assert_ends(send, WEFT_ERR_CANCELLED);
    assert_contains(weft_op_error(&send->op), "gave up");
}

TEST_EACH(held_data_outlives_its_peer_and_its_worker, remote_transports) {
    parties_open(2, NULL);
    assert_ok(weft_am_handle(b.worker, 1, hold, NULL));
    start_am(a.b, 1, SMALL, 0);
    await_held(0);
    weft_peer_close(b.a);
    party_close(&b);
    assert_pattern(held[0].envelope.body, SMALL, 1);
    weft_message_release(held[0].message);
}

/* ---- Receives that stay posted ---- */

static struct post *start_standing(weft_op op, weft_recv_args args) {
    struct post *post = post_for_recv(0);
    post->op = op;
    args.size = sizeof args;
    args.handler = args.handler ? args.handler : hold;
    post->posted = weft_recv_with(b.worker, &args, &post->op);
    return post;
}

TEST_EACH(multishot_receive_takes_what_waits_and_what_follows_in_its_turn, transports) {
    parties_open(2, NULL);
    start_send(a.b, LARGE, 0x11, 0);
    start_send(a.b, SMALL, 0x21, 0);
    await_message(&b, 0x21);
    struct post *earlier = start_recv(&b, b.a, SMALL, 0x12);
    struct post *multishot =
        start_standing((weft_op){.user = &b}, (weft_recv_args){.tag = 0x10, .ignore = 15});
    struct post *later = start_recv(&b, b.a, SMALL, 0x12);
    assert_int_equal(held_count, 0);
    for (uint64_t size = 1; size <= 3; size++)
        start_send(a.b, size, 0x12, 0);
    assert_held(0, 0x11, LARGE);
    assert_received(earlier, b.a, 0x12, 1);
    assert_held(1, 0x12, 2);
    assert_held(2, 0x12, 3);
    assert_ptr_equal(held[2].user, &b);
    assert_pending(multishot);
    weft_cancel(&multishot->op);
    assert_ends(multishot, WEFT_ERR_CANCELLED);
    start_send(a.b, 4, 0x12, 0);
    assert_received(later, b.a, 0x12, 4);
    assert_int_equal(held_count, 3);
}

TEST_EACH(multishot_receive_ends_only_after_its_handler_has_had_all_that_it_matched, transports) {
    parties_open(2, NULL);
    for (uint64_t i = 0; i < 5; i++)
        assert_ends(start_send(a.b, i, 1, WEFT_DELIVERED), WEFT_OK);
    struct post *multishot = start_standing((weft_op){0}, (weft_recv_args){.tag = 1});
    weft_cancel(&multishot->op);
    assert_ends(multishot, WEFT_ERR_CANCELLED);
    assert_int_equal(held_count, 5);
    for (uint64_t i = 0; i < 5; i++)
        assert_held(i, 1, i);
}

TEST_EACH(multishot_receive_ends_at_its_deadline_or_with_its_source_or_worker, remote_transports) {
    parties_open(2, NULL);
    greet();
    assert_ends(start_standing((weft_op){.timeout_ns = MILLISECOND}, (weft_recv_args){0}),
                WEFT_ERR_TIMEOUT);
    struct post *directed = start_standing((weft_op){0}, (weft_recv_args){.source = b.a, .tag = 1});
    struct post *open = start_standing((weft_op){0}, (weft_recv_args){.tag = 2});
    assert_ok(start_send(a.b, SMALL, 1, 0)->posted);
    party_close(&a);
    assert_ends(directed, WEFT_ERR_PEER_CLOSED);
    assert_int_equal(held_count, 1);
    assert_held(0, 1, SMALL);
    assert_pending(open);
    party_close(&b);
    assert_status(weft_test(&open->op), WEFT_ERR_CLOSED);
}

static void release_and_close(void *user, weft_message *message, const weft_envelope *envelope) {
    (void)user;
    assert_int_equal(envelope->length, held_count++);
    weft_message_release(message);
    party_close(&b);
}

TEST_EACH(handler_may_close_its_worker, remote_transports) {
    parties_open(2, NULL);
    for (uint64_t i = 0; i < 3; i++)
        assert_ends(start_send(a.b, i, 1, WEFT_DELIVERED), WEFT_OK);
    assert_ends(
        start_standing((weft_op){0}, (weft_recv_args){.tag = 1, .handler = release_and_close}),
        WEFT_ERR_CLOSED);
    assert_int_equal(held_count, 3);
}

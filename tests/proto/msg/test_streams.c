/* Byte streams: no boundaries, partial receives, and no byte lost by a receive that ends early. */
#include <string.h>

#include "proto/parties.h"

enum { TOTAL = 2 << 20 };

/* What A has to say to B. */
static uint8_t *said;
static uint64_t sent, taken;

static void stream_open(void) {
    parties_open(2, NULL);
    said = post_for_send(TOTAL, 1)->bytes;
    greet();
}

static struct post *say(uint64_t size, uint64_t flags) {
    struct post *post = post_for_recv(0);
    weft_send_args args = {sizeof args, flags, .buffer = {.base = said + sent, .length = size}};
    post->posted = flags ? weft_stream_send_with(a.b, &args, &post->op)
                         : weft_stream_send(a.b, said + sent, size, &post->op);
    sent += size;
    return post;
}

static struct post *listen_for(uint64_t size, uint64_t flags, uint64_t timeout_ns) {
    struct post *post = post_for_recv(size);
    weft_recv_args args = {sizeof args, flags, .buffer = buffer_of(post)};
    post->op.timeout_ns = timeout_ns;
    post->posted = flags ? weft_stream_recv_with(b.a, &args, &post->op)
                         : weft_stream_recv(b.a, post->bytes, size, &post->op);
    return post;
}

/* Returns how many bytes it took, which must be the next of the stream. */
static uint64_t hear(struct post *post, weft_status expected) {
    assert_ends(post, expected);
    assert_true(post->op.length <= post->size);
    assert_true(memcmp(post->bytes, said + taken, post->op.length) == 0);
    taken += post->op.length;
    return post->op.length;
}

static uint64_t random_size(uint64_t most) {
    return min_u64(random_below(random_below(3) ? 300 : 200000), most);
}

TEST_EACH(bytes_keep_their_order_however_the_two_sides_cut_them, body_paths) {
    stream_open();
    struct post *receives[1000], *last = NULL;
    size_t count = 0;
    for (uint64_t asked = 0; asked < TOTAL || sent < TOTAL;) {
        if (random_below(2) && sent < TOTAL) {
            last = say(random_size(TOTAL - sent), 0);
        } else if (asked < TOTAL) {
            assert_true(count < COUNT_OF(receives));
            receives[count] = listen_for(random_size(TOTAL - asked), 0, 0);
            asked += receives[count++]->size;
        }
        if (!random_below(4))
            weft_progress(random_below(2) ? a.worker : b.worker);
    }
    for (size_t i = 0; i < count; i++)
        assert_int_equal(hear(receives[i], WEFT_OK), receives[i]->size);
    assert_ends(last, WEFT_OK);
}

TEST_EACH(partial_receive_ends_with_what_there_is, transports) {
    stream_open();
    struct post *first = listen_for(LARGE, WEFT_PARTIAL, 0);
    say(0, 0);
    assert_pending(first);
    say(SMALL, 0);
    assert_int_equal(hear(first, WEFT_OK), SMALL);
    say(3, 0);
    assert_ends(say(4, WEFT_DELIVERED), WEFT_OK);
    assert_int_equal(hear(listen_for(SMALL, WEFT_PARTIAL, 0), WEFT_OK), 7);
    say(LARGE, 0);
    assert_int_equal(hear(listen_for(5, WEFT_PARTIAL, 0), WEFT_OK), 5);
    assert_int_equal(hear(listen_for(LARGE, WEFT_PARTIAL, 0), WEFT_OK), LARGE - 5);
}

TEST_EACH(now_takes_all_that_it_asks_for_or_nothing, transports) {
    stream_open();
    assert_int_equal(hear(listen_for(1, WEFT_NOW | WEFT_PARTIAL, 0), WEFT_AGAIN), 0);
    assert_ends(say(10, WEFT_DELIVERED), WEFT_OK);
    assert_int_equal(hear(listen_for(11, WEFT_NOW, 0), WEFT_AGAIN), 0);
    assert_int_equal(hear(listen_for(4, WEFT_NOW, 0), WEFT_OK), 4);
    assert_int_equal(hear(listen_for(11, WEFT_NOW | WEFT_PARTIAL, 0), WEFT_OK), 6);
}

TEST_EACH(matched_stream_send_waits_for_its_last_byte_to_be_taken, transports) {
    stream_open();
    const uint64_t sizes[] = {SMALL, LARGE};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        struct post *send = say(sizes[i], WEFT_MATCHED);
        hear(listen_for(sizes[i] - 1, 0, 0), WEFT_OK);
        assert_pending(send);
        hear(listen_for(1, 0, 0), WEFT_OK);
        assert_ends(send, WEFT_OK);
    }
}

TEST_EACH(receive_that_ends_early_says_what_it_took, transports) {
    stream_open();
    assert_ends(say(SMALL, WEFT_DELIVERED), WEFT_OK);
    struct post *first = listen_for(LARGE, 0, MILLISECOND), *second = listen_for(LARGE, 0, 0);
    assert_int_equal(hear(first, WEFT_ERR_TIMEOUT), SMALL);
    assert_ends(say(7, WEFT_DELIVERED), WEFT_OK);
    weft_cancel(&second->op);
    assert_int_equal(hear(second, WEFT_ERR_CANCELLED), 7);
}

TEST_EACH(empty_receive_ends_when_the_one_before_it_is_cancelled, transports) {
    stream_open();
    struct post *first = listen_for(SMALL, 0, 0), *empty = listen_for(0, 0, 0);
    weft_cancel(&first->op);
    assert_ok(weft_test(&empty->op));
}

/* Leaves a large send announced at B, where nothing has been asked of it. */
static struct post *say_large(void) {
    struct post *send = say(LARGE, 0);
    greet();
    return send;
}

TEST_EACH(cancel_in_the_middle_of_a_large_piece_takes_effect_after_it, body_paths) {
    stream_open();
    say_large();
    struct post *recv = listen_for(LARGE + 1, 0, 0);
    weft_cancel(&recv->op);
    assert_int_equal(hear(recv, WEFT_ERR_CANCELLED), LARGE);
}

TEST_EACH(piece_that_a_receive_gave_up_goes_to_the_next, body_paths) {
    stream_open();
    struct post *send = say_large();
    struct post *first = listen_for(LARGE, 0, 1000 * SECOND), *second = listen_for(LARGE, 0, 0);
    weft_cancel(&first->op);
    assert_int_equal(hear(first, WEFT_ERR_CANCELLED), 0);
    assert_int_equal(hear(second, WEFT_OK), LARGE);
    assert_ends(send, WEFT_OK);
}

TEST_EACH(cancelled_send_that_nothing_was_taken_from_leaves_no_trace, body_paths) {
    stream_open();
    struct post *send = say_large();
    weft_cancel(&send->op);
    assert_ends(send, WEFT_ERR_CANCELLED);
    sent = 0;
    assert_ends(say(SMALL, WEFT_DELIVERED), WEFT_OK);
    assert_int_equal(hear(listen_for(SMALL, 0, 0), WEFT_OK), SMALL);
}

TEST(both_sides_cancel_a_large_piece_while_another_receive_waits) {
    parties_open_simulated(2, (struct sim_options){0});
    said = post_for_send(TOTAL, 1)->bytes;
    struct post *send = say_large();
    struct post *first = listen_for(LARGE, 0, 0), *second = listen_for(SMALL, 0, 0);
    weft_cancel(&first->op);
    weft_cancel(&send->op);
    assert_int_equal(hear(first, WEFT_ERR_CANCELLED), 0);
    sent = 0;
    say(SMALL, 0);
    assert_int_equal(hear(second, WEFT_OK), SMALL);
}

TEST_EACH(send_that_is_cancelled_half_taken_fails_one_receive_at_the_gap, body_paths) {
    stream_open();
    weft_op send = {0};
    assert_status(weft_stream_send(a.b, said, LARGE, &send), WEFT_PENDING);
    sent = hear(listen_for(SMALL, 0, 0), WEFT_OK);
    weft_cancel(&send);
    assert_ends(say(SMALL, WEFT_DELIVERED), WEFT_OK);
    assert_int_equal(hear(listen_for(SMALL, 0, 0), WEFT_ERR_CANCELLED), 0);
    assert_int_equal(hear(listen_for(SMALL, 0, 0), WEFT_OK), SMALL);
}

TEST_EACH(stream_is_drained_before_its_end_is_reported, remote_transports) {
    stream_open();
    assert_ok(say(SMALL, 0)->posted);
    party_close(&a);
    while (query(b.a).status == WEFT_OK)
        turn();
    assert_int_equal(hear(listen_for(10, 0, 0), WEFT_OK), 10);
    assert_int_equal(hear(listen_for(SMALL, 0, 0), WEFT_ERR_PEER_CLOSED), SMALL - 10);
    assert_int_equal(hear(listen_for(1, WEFT_PARTIAL, 0), WEFT_ERR_PEER_CLOSED), 0);
}

static weft_status poll_stream(weft_op *op, void *bytes, uint64_t size, uint64_t flags) {
    const weft_recv_args *args = WEFT_ARGS(weft_recv_args, .flags = WEFT_NOW | flags,
                                           .buffer = {.base = bytes, .length = size});
    weft_status status;
    while ((status = weft_stream_recv_with(b.a, args, op)) == WEFT_AGAIN)
        turn();
    return status;
}

TEST_EACH(reader_that_only_polls_gets_the_bytes_of_large_sends, transports) {
    parties_open(2, NULL);
    uint8_t *bytes = test_alloc(LARGE);
    weft_op op = {0};
    for (uint64_t round = 0; round < 4; round++) {
        struct post *send = post_for_send(LARGE, round);
        assert_status(weft_stream_send_with(a.b,
                                            WEFT_ARGS(weft_send_args, .buffer = buffer_of(send),
                                                      .flags = round / 2 ? WEFT_MATCHED : 0),
                                            &send->op),
                      WEFT_PENDING);
        for (uint64_t at = 0; at < LARGE - 1; at += op.length)
            assert_ok(poll_stream(&op, bytes + at, LARGE - 1 - at, round % 2 ? WEFT_PARTIAL : 0));
        if (round / 2)
            assert_pending(send);
        assert_ok(poll_stream(&op, bytes + LARGE - 1, 1, 0));
        assert_pattern(bytes, LARGE, round);
        assert_ends(send, WEFT_OK);
    }
}

TEST_EACH(reader_that_only_polls_is_told_of_a_gap, transports) {
    parties_open(2, NULL);
    uint8_t *bytes = test_alloc(LARGE);
    weft_op op = {0};
    struct post *send = post_for_send(LARGE, 1);
    assert_status(weft_stream_send(a.b, send->bytes, LARGE, &send->op), WEFT_PENDING);
    assert_ok(poll_stream(&op, bytes, 10, 0));
    weft_cancel(&send->op);
    assert_status(poll_stream(&op, bytes + 10, LARGE - 10, 0), WEFT_ERR_CANCELLED);
    assert_pattern(bytes, 10 + op.length, 1);
}

TEST_EACH(cancelled_send_keeps_an_end_that_a_polling_reader_has_fetched, remote_transports) {
    stream_open();
    struct post *send = say(LARGE, WEFT_MATCHED);
    hear(listen_for(LARGE - 10, 0, 0), WEFT_OK);
    assert_status(listen_for(10, WEFT_NOW, 0)->posted, WEFT_AGAIN);
    greet();
    greet();
    weft_cancel(&send->op);
    assert_ends(send, WEFT_ERR_CANCELLED);
    assert_ends(say(SMALL, WEFT_DELIVERED), WEFT_OK);
    assert_int_equal(hear(listen_for(SMALL, 0, 0), WEFT_OK), SMALL);
}

/* The bodies of a team's large messages, which follow their envelopes unasked over a network. */
#include "core/peer.h"
#include "proto/parties.h"

enum { SIZE = 70000 }; /* too large to go whole, and small enough for a socket's buffers */

static const char *const networks[] = {"sim", "tcp"};

static struct post *team_send(uint64_t size, uint64_t tag) {
    struct post *post = post_for_send(size, tag);
    post->posted = team_channel_send(
        a.b, WEFT_ARGS(weft_send_args, .buffer = buffer_of(post), .tag = tag), &post->op);
    return post;
}

static struct post *team_recv(uint64_t capacity, uint64_t tag) {
    struct post *post = post_for_recv(capacity);
    post->posted = team_channel_recv(
        b.worker, WEFT_ARGS(weft_recv_args, .buffer = buffer_of(post), .source = b.a, .tag = tag),
        &post->op);
    return post;
}

TEST(a_posted_receive_ends_with_no_word_from_it_to_the_sender) {
    parties_open_simulated(2, (struct sim_options){0});
    greet();
    for (uint64_t tag = 1; tag < 4; tag++) {
        struct post *recv = team_recv(SIZE, tag), *send = team_send(SIZE, tag);
        for (int i = 0; i < 1000 && weft_test(&recv->op) == WEFT_PENDING; i++)
            assert_true(weft_worker_wait(b.worker, MILLISECOND) != WEFT_ERR_CLOSED);
        assert_ok(weft_test(&recv->op));
        assert_received(recv, b.a, tag, SIZE);
        assert_ends(send, WEFT_OK);
    }
}

TEST_EACH(a_receive_gets_its_body_however_late_it_is_posted, networks) {
    parties_open(2, NULL);
    greet();
    for (uint64_t turns = 0; turns < 40; turns++) {
        a.b->speculation_pause = 0;
        struct post *send = team_send(LARGE, turns);
        for (uint64_t i = 0; i < turns; i++)
            turn();
        assert_received(team_recv(LARGE, turns), b.a, turns, LARGE);
        assert_ends(send, WEFT_OK);
    }
}

TEST_EACH(bodies_wait_for_a_while_after_one_was_dropped, networks) {
    parties_open(2, NULL);
    greet();
    int unasked = 0;
    for (uint64_t tag = 0; tag < 66; tag++) {
        unasked += !a.b->speculation_pause;
        struct post *send = team_send(SIZE, tag);
        assert_pending(send);
        assert_received(team_recv(SIZE, tag), b.a, tag, SIZE);
        assert_ends(send, WEFT_OK);
    }
    assert_int_equal(unasked, 2);
}

TEST_EACH(a_short_receive_is_truncated_and_a_withdrawn_body_is_dropped, networks) {
    parties_open(2, NULL);
    greet();
    struct post *recv = team_recv(SIZE, 1), *send = team_send(LARGE, 1);
    assert_ends(recv, WEFT_ERR_TRUNCATED);
    assert_memory_equal(recv->bytes, send->bytes, SIZE);
    assert_ends(send, WEFT_OK);
    a.b->speculation_pause = 0;
    weft_cancel(&team_send(LARGE, 2)->op);
    settle();
    assert_pending(team_recv(LARGE, 2));
}

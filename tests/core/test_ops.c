/* The life of an op: callbacks, cancellation and deadlines. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "proto/parties.h"

static int calls;

static void count_call(weft_op *op) {
    assert_int_not_equal(weft_test(op), WEFT_PENDING);
    calls++;
}

static struct post *recv_with_op(weft_op op, uint64_t capacity, uint64_t tag) {
    struct post *post = post_for_recv(capacity);
    post->op = op;
    post->posted = weft_recv(b.worker, b.a, post->bytes, capacity, tag, &post->op);
    return post;
}

TEST_EACH(callback_follows_only_a_pending_post_and_only_in_progress, transports) {
    parties_open(2, NULL);
    start_send(a.b, SMALL, 1, 0);
    await_message(&b, 1);
    assert_ok(recv_with_op((weft_op){.callback = count_call}, SMALL, 1)->posted);
    struct post *pending =
        recv_with_op((weft_op){.callback = count_call, .user = &calls}, SMALL, 2);
    assert_status(weft_wait(&pending->op), WEFT_ERR_INVALID);
    weft_cancel(&pending->op);
    weft_cancel(&pending->op);
    assert_int_equal(calls, 0);
    assert_ends(pending, WEFT_ERR_CANCELLED);
    settle();
    assert_int_equal(calls, 1);
    assert_ptr_equal(pending->op.user, &calls);
}

enum { ROUNDS = 300 };
static uint64_t word;

static void check_and_post_again(weft_op *op) {
    for (weft_status status = weft_test(op); status != WEFT_PENDING;) {
        assert_ok(status);
        assert_pattern(&word, sizeof word, (uint64_t)calls);
        if (++calls == ROUNDS) {
            free(op);
            return;
        }
        weft_progress(b.worker);
        status = weft_recv(b.worker, b.a, &word, sizeof word, (uint64_t)calls, op);
    }
}

TEST_EACH(callback_may_make_progress_post_its_op_again_and_free_it, transports) {
    parties_open(2, NULL);
    weft_op *op = calloc(1, sizeof *op);
    assert_non_null(op);
    op->callback = check_and_post_again;
    assert_status(weft_recv(b.worker, b.a, &word, sizeof word, 0, op), WEFT_PENDING);
    for (uint64_t tag = 0; tag < ROUNDS; tag++) {
        start_send(a.b, sizeof word, tag, 0);
        while (random_below(4) == 0 && calls <= (int)tag)
            turn();
    }
    while (calls < ROUNDS)
        turn();
}

static void close_b(weft_op *op) {
    count_call(op);
    party_close(&b);
}

TEST_EACH(callback_may_close_its_worker, remote_transports) {
    parties_open(2, NULL);
    recv_with_op((weft_op){.callback = close_b}, SMALL, 1);
    struct post *other = recv_with_op((weft_op){.callback = count_call}, SMALL, 2);
    start_send(a.b, SMALL, 1, 0);
    assert_ends(other, WEFT_ERR_CLOSED);
    assert_int_equal(calls, 2);
}

TEST_EACH(cancelled_receive_leaves_the_message_to_the_next, transports) {
    parties_open(2, NULL);
    struct post *first = start_recv(&b, b.a, SMALL, 1), *second = start_recv(&b, b.a, SMALL, 1);
    weft_cancel(&first->op);
    assert_ends(first, WEFT_ERR_CANCELLED);
    assert_contains(weft_op_error(&first->op), "cancelled");
    start_send(a.b, SMALL, 1, 0);
    assert_received(second, b.a, 1, SMALL);
    weft_cancel(&second->op);
    assert_ends(second, WEFT_OK);
}

TEST_EACH(matched_receive_without_a_deadline_runs_on_when_cancelled, body_paths) {
    parties_open(2, NULL);
    start_send(a.b, LARGE, 1, 0);
    await_message(&b, 1);
    struct post *recv = start_recv(&b, b.a, LARGE, 1);
    weft_cancel(&recv->op);
    assert_received(recv, b.a, 1, LARGE);
}

TEST_EACH(matched_receive_with_a_deadline_can_be_cancelled_and_is_then_left_alone, body_paths) {
    parties_open(2, NULL);
    struct post *send = start_send(a.b, LARGE, 1, 0);
    await_message(&b, 1);
    struct post *recv = recv_with_op((weft_op){.timeout_ns = 1000 * SECOND}, LARGE, 1);
    weft_cancel(&recv->op);
    assert_ends(recv, WEFT_ERR_CANCELLED);
    pattern_fill(recv->bytes, LARGE, 99);
    await_op(&send->op);
    greet();
    assert_pattern(recv->bytes, LARGE, 99);
}

TEST_EACH(cancelled_send_is_taken_out_of_matching, body_paths) {
    parties_open(2, NULL);
    struct post *send = start_send(a.b, LARGE, 1, 0);
    await_message(&b, 1);
    weft_cancel(&send->op);
    assert_ends(send, WEFT_ERR_CANCELLED);
    greet();
    start_send(a.b, LARGE - 1, 1, 0);
    assert_received(start_recv(&b, b.a, LARGE, 1), b.a, 1, LARGE - 1);
}

TEST_EACH(receive_that_crosses_a_withdrawal_never_gets_the_new_bytes, body_paths) {
    parties_open(2, NULL);
    struct post *send = start_send(a.b, LARGE, 1, 0);
    await_message(&b, 1);
    struct post *recv = start_recv(&b, b.a, LARGE, 1);
    weft_cancel(&send->op);
    assert_status(weft_test(&send->op), WEFT_ERR_CANCELLED);
    memset(send->bytes, 0, LARGE);
    assert_ends(recv, WEFT_ERR_CANCELLED);
    assert_contains(weft_op_error(&recv->op), "withdrew");
}

TEST_EACH(buffer_of_a_cancelled_send_may_be_unmapped_at_once, body_paths) {
    parties_open(2, NULL);
    void *bytes = test_alloc_shared(LARGE);
    weft_op send = {0};
    assert_status(weft_send(a.b, bytes, LARGE, 1, &send), WEFT_PENDING);
    await_message(&b, 1);
    struct post *recv = start_recv(&b, b.a, LARGE, 1);
    /* More than one poll takes, so that the withdrawal is not seen at once. */
    for (int i = 0; i < 200; i++)
        start_send(a.b, 1, 2, 0);
    weft_cancel(&send);
    assert_status(weft_test(&send), WEFT_ERR_CANCELLED);
    assert_int_equal(munmap(bytes, LARGE), 0);
    assert_ends(recv, WEFT_ERR_CANCELLED);
}

TEST_EACH(deadline_counts_from_each_post_and_ends_a_blocked_wait, transports) {
    parties_open(2, NULL);
    greet();
    weft_op op = {.timeout_ns = 5 * MILLISECOND};
    for (int i = 0; i < 2; i++) {
        uint64_t start = sim ? sim_now(sim) : clock_now();
        assert_status(weft_recv(b.worker, b.a, NULL, 0, 1, &op), WEFT_PENDING);
        assert_status(weft_wait(&op), WEFT_ERR_TIMEOUT);
        assert_true((sim ? sim_now(sim) : clock_now()) - start >= op.timeout_ns);
        assert_contains(weft_last_error(), "0.005 s");
    }
    assert_status(weft_send(a.b, test_alloc(LARGE), LARGE, 2, &op), WEFT_PENDING);
    assert_status(weft_wait(&op), WEFT_ERR_TIMEOUT);
}

enum kind { WATCH, SEND, MATCHED_SEND, ACTIVE_SEND, STREAM_SEND, RECV, STREAM_RECV, KINDS };

static weft_status post_kind(enum kind kind, weft_op *op) {
    static uint8_t bytes[LARGE];
    switch (kind) {
    case WATCH:
        return weft_peer_watch(a.b, op);
    case SEND:
        return weft_send(a.b, bytes, LARGE, 1, op);
    case MATCHED_SEND:
        return weft_send_with(a.b, WEFT_ARGS(weft_send_args, .flags = WEFT_MATCHED), op);
    case ACTIVE_SEND:
        return weft_am_send(a.b, 1, bytes, LARGE, op);
    case STREAM_SEND:
        return weft_stream_send(a.b, bytes, LARGE, op);
    case RECV:
        return weft_recv(a.worker, a.b, bytes, LARGE, 1, op);
    default:
        return weft_stream_recv(a.b, bytes, LARGE, op);
    }
}

TEST_EACH(every_kind_of_op_can_be_cancelled_or_expire_connected_or_not, remote_transports) {
    parties_open(2, NULL);
    for (int round = 0; round < 3; round++) {
        for (enum kind kind = 0; kind < KINDS; kind++) {
            weft_op op = {.callback = count_call, .timeout_ns = round == 2 ? MILLISECOND : 0};
            assert_status(post_kind(kind, &op), WEFT_PENDING);
            if (!op.timeout_ns)
                weft_cancel(&op);
            assert_status(await_op(&op), op.timeout_ns ? WEFT_ERR_TIMEOUT : WEFT_ERR_CANCELLED);
            assert_contains(weft_op_error(&op), op.timeout_ns ? "0.001 s" : "cancelled");
        }
        greet();
    }
    assert_int_equal(calls, 3 * KINDS);
    assert_status(
        weft_probe(b.worker, WEFT_ARGS(weft_recv_args, .ignore = WEFT_ANY_TAG), NULL, NULL),
        WEFT_AGAIN);
}

TEST_EACH(op_that_ends_in_time_is_not_touched_at_its_deadline, ((const char *const[]){"sim"})) {
    parties_open(2, NULL);
    struct post *recv = recv_with_op((weft_op){.timeout_ns = SECOND}, SMALL, 1);
    start_send(a.b, SMALL, 1, 0);
    assert_received(recv, b.a, 1, SMALL);
    pattern_fill(&recv->op, sizeof recv->op, 1);
    sim_run(sim, 2 * SECOND);
    assert_pattern(&recv->op, sizeof recv->op, 1);
}

TEST_EACH(worker_wait_returns_for_work_or_at_its_time, transports) {
    parties_open(2, NULL);
    greet();
    weft_status status;
    while ((status = weft_worker_wait(b.worker, MILLISECOND)) == WEFT_OK)
        continue;
    assert_status(status, WEFT_ERR_TIMEOUT);
    assert_status(weft_worker_wait(b.worker, 0), WEFT_ERR_TIMEOUT);
    struct post *recv = start_recv(&b, b.a, SMALL, 1);
    assert_ok(start_send(a.b, SMALL, 1, 0)->posted);
    while (weft_test(&recv->op) == WEFT_PENDING)
        assert_ok(weft_worker_wait(b.worker, WEFT_FOREVER));
}

TEST_EACH(bounded_wait_leaves_the_op_pending, remote_transports) {
    parties_open(2, NULL);
    greet();
    struct post *post = start_recv(&b, b.a, SMALL, 1);
    assert_status(weft_wait_at_most(&post->op, 0), WEFT_PENDING);
    assert_status(weft_wait_at_most(&post->op, 3000000), WEFT_PENDING);
    assert_ends(start_send(a.b, SMALL, 1, 0), WEFT_OK);
    assert_ok(weft_wait_at_most(&post->op, WEFT_FOREVER));
    assert_received(post, b.a, 1, SMALL);

    post = recv_with_op((weft_op){.timeout_ns = 1000000}, SMALL, 2);
    assert_status(weft_wait_at_most(&post->op, 5000000000), WEFT_ERR_TIMEOUT);
    assert_status(weft_wait_at_most(NULL, 0), WEFT_ERR_INVALID);
}

static void expire_again(weft_op *op) {
    if (op->status == WEFT_ERR_TIMEOUT && calls >= 0)
        assert_status(weft_recv(b.worker, NULL, NULL, 0, 9, op), WEFT_PENDING);
}

static const char *const with_a_clock[] = {"shm", "tcp"};

TEST_EACH(bounded_wait_ends_though_the_worker_is_never_idle, with_a_clock) {
    parties_open(2, NULL);
    struct post *awaited = start_recv(&b, b.a, SMALL, 1);
    struct post *busy = recv_with_op((weft_op){.callback = expire_again, .timeout_ns = 1}, 0, 9);
    assert_status(weft_wait_at_most(&awaited->op, 2000000), WEFT_PENDING);
    calls = -1;
    assert_ends(busy, WEFT_ERR_TIMEOUT);
}

/* Workers and threads: locked workers, the progress thread, and the descriptor for event loops. */
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "core/worker.h"
#include "proto/parties.h"

static const char *const real_transports[] = {"shm", "tcp"};
static const char *const with_self[] = {"self", "shm", "tcp"};

static pthread_t start(void *(*run)(void *), void *argument) {
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, run, argument), 0);
    return thread;
}

/* Makes no progress, so another thread must. */
static weft_status watch_op(const weft_op *op) {
    while (weft_test(op) == WEFT_PENDING)
        sleep_ms(1);
    return weft_test(op);
}

/* Long enough for a waiting thread to have gone to sleep. */
static void let_it_sleep(void) {
    sleep_ms(10);
}

/* ---- Locked workers ---- */

enum { PAIRS = 3, ROUNDS = 100 };

/* Its argument is its own tag. Tags 2N and 2N+1 talk to each other, from A and from B. */
static void *converse(void *argument) {
    uint64_t mine = (uintptr_t)argument, theirs = mine ^ 1;
    weft_worker *worker = mine % 2 ? b.worker : a.worker;
    weft_peer *peer = mine % 2 ? b.a : a.b;
    uint8_t *bytes = test_alloc(LARGE);
    for (uint64_t round = 0; round < ROUNDS; round++) {
        uint64_t size = round % 20 < 2 ? LARGE : round;
        if (round % 2 == mine % 2) {
            pattern_fill(bytes, size, round + theirs);
            assert_ok(weft_send(peer, bytes, size, theirs, NULL));
        } else {
            assert_ok(weft_recv(worker, peer, bytes, size, mine, NULL));
            assert_pattern(bytes, size, round + mine);
        }
    }
    return NULL;
}

static void converse_in_pairs(void) {
    pthread_t threads[2 * PAIRS];
    for (uintptr_t tag = 0; tag < COUNT_OF(threads); tag++)
        threads[tag] = start(converse, (void *)tag);
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        pthread_join(threads[i], NULL);
}

TEST_EACH(threads_block_side_by_side_on_a_locked_worker, with_self) {
    a.flags = b.flags = WEFT_LOCKED;
    parties_open(2, NULL);
    converse_in_pairs();
}

TEST_EACH(threads_block_side_by_side_with_a_progress_thread, with_self) {
    a.flags = b.flags = WEFT_PROGRESS_THREAD;
    parties_open(2, NULL);
    converse_in_pairs();
}

static void *wait_for_op(void *argument) {
    struct post *post = argument;
    post->posted = weft_wait(&post->op);
    return NULL;
}

TEST_EACH(sleeping_threads_are_woken_by_a_cancel_a_deadline_and_a_close, real_transports) {
    b.flags = WEFT_LOCKED;
    parties_open(2, NULL);
    greet();
    struct post *posts[3];
    pthread_t threads[3];
    for (size_t i = 0; i < COUNT_OF(posts); i++) {
        threads[i] = start(wait_for_op, posts[i] = start_recv(&b, b.a, 1, i));
        let_it_sleep();
    }
    weft_cancel(&posts[1]->op);
    pthread_join(threads[1], NULL);
    assert_status(posts[1]->posted, WEFT_ERR_CANCELLED);
    let_it_sleep();
    weft_op timed = {.timeout_ns = MILLISECOND};
    assert_status(weft_recv(b.worker, NULL, NULL, 0, 9, &timed), WEFT_PENDING);
    assert_status(watch_op(&timed), WEFT_ERR_TIMEOUT);
    party_close(&b);
    for (size_t i = 0; i < COUNT_OF(posts); i += 2) {
        pthread_join(threads[i], NULL);
        assert_status(posts[i]->posted, WEFT_ERR_CLOSED);
    }
}

static atomic_uint handled, inside;

static void check_order(void *user, weft_message *message, const weft_envelope *envelope) {
    (void)user;
    assert_int_equal(inside++, 0);
    assert_int_equal(envelope->length, handled % 200);
    weft_message_release(message);
    inside--;
    handled++;
}

static void *poll_b(void *count) {
    while (handled < (uintptr_t)count)
        (void)!weft_worker_wait(b.worker, MILLISECOND);
    return NULL;
}

TEST_EACH(handlers_run_one_at_a_time_and_in_order_whichever_thread_polls, real_transports) {
    a.flags = WEFT_PROGRESS_THREAD;
    b.flags = WEFT_LOCKED;
    parties_open(2, NULL);
    const uintptr_t count = 5000;
    assert_ok(weft_am_handle(b.worker, 1, check_order, NULL));
    pthread_t threads[] = {start(poll_b, (void *)count), start(poll_b, (void *)count)};
    void *bytes = test_alloc(200);
    for (uint64_t i = 0; i < count; i++)
        assert_ok(weft_am_send(a.b, 1, bytes, i % 200, NULL));
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        pthread_join(threads[i], NULL);
}

/* ---- The progress thread ---- */

static const char *const real_body_paths[] = {"self", "shm-direct", "shm-pipeline", "tcp"};

TEST_EACH(progress_thread_ends_ops_while_the_caller_makes_no_call, real_body_paths) {
    a.flags = b.flags = WEFT_PROGRESS_THREAD;
    parties_open(2, NULL);
    for (uint64_t tag = 0; tag < 4; tag++) {
        struct post *send = start_send(a.b, LARGE, tag, 0);
        let_it_sleep();
        struct post *recv = start_recv(&b, b.a, LARGE, tag);
        assert_ok(watch_op(&recv->op));
        assert_ok(watch_op(&send->op));
        assert_received(recv, b.a, tag, LARGE);
    }
}

TEST_EACH(room_in_the_budget_wakes_the_progress_thread, real_transports) {
    a.flags = b.flags = WEFT_PROGRESS_THREAD;
    parties_open(2, "WEFT_BUDGET=1M");
    enum { SIZE = 10000, COUNT = 150 };
    struct post *sends[COUNT];
    for (uint64_t tag = 0; tag < COUNT; tag++)
        sends[tag] = start_send(a.b, SIZE, tag, 0);
    assert_ok(watch_op(&start_recv(&b, b.a, SIZE, 90)->op));
    let_it_sleep();
    for (uint64_t tag = 0; tag < 90; tag++)
        assert_ok(start_recv(&b, b.a, SIZE, tag)->posted);
    assert_ok(watch_op(&sends[COUNT - 1]->op));
}

static void close_own_worker(weft_op *op) {
    weft_worker_close(op->user);
    handled++;
}

TEST_EACH(callback_on_the_progress_thread_may_close_the_worker, real_transports) {
    b.flags = WEFT_PROGRESS_THREAD;
    parties_open(2, NULL);
    weft_op op = {.callback = close_own_worker, .user = b.worker};
    assert_status(weft_recv(b.worker, NULL, NULL, 0, 1, &op), WEFT_PENDING);
    b.worker = NULL;
    start_send(a.b, 0, 1, 0);
    while (!handled)
        turn();
    assert_status(weft_peer_watch(a.b, NULL), WEFT_ERR_PEER_CLOSED);
}

/* ---- Event loops ---- */

static bool readable(int timeout_ms) {
    return poll(&(struct pollfd){weft_worker_fd(b.worker), POLLIN, 0}, 1, timeout_ms) == 1;
}

static void arm(void) {
    weft_status status;
    while ((status = weft_worker_arm(b.worker)) == WEFT_AGAIN)
        weft_progress(b.worker);
    assert_ok(status);
}

static void run_loop_until(const weft_op *op) {
    for (arm(); weft_test(op) == WEFT_PENDING; arm()) {
        assert_true(readable(20000));
        weft_progress(b.worker);
    }
}

TEST_EACH(event_loop_is_woken_by_contact_messages_room_deadlines_and_goodbye, real_transports) {
    a.flags = WEFT_PROGRESS_THREAD;
    parties_open(2, "WEFT_SHM_COPY=pipeline");
    struct post *recv = start_recv(&b, NULL, 4 * MIB, 1);
    arm();
    assert_false(readable(5));
    start_send(a.b, 4 * MIB, 1, 0);
    run_loop_until(&recv->op);
    assert_received(recv, b.a, 1, 4 * MIB);

    start_recv(&a, a.b, 8 * MIB, 2);
    struct post *send = start_send(b.a, 8 * MIB, 2, 0);
    run_loop_until(&send->op);
    assert_ok(weft_test(&send->op));

    weft_op op = {.timeout_ns = 3 * MILLISECOND};
    assert_status(weft_recv(b.worker, NULL, NULL, 0, 3, &op), WEFT_PENDING);
    run_loop_until(&op);
    assert_status(weft_test(&op), WEFT_ERR_TIMEOUT);

    op.timeout_ns = 0;
    assert_status(weft_peer_watch(b.a, &op), WEFT_PENDING);
    arm();
    party_close(&a);
    run_loop_until(&op);
    assert_status(weft_test(&op), WEFT_ERR_PEER_CLOSED);
}

TEST_EACH(send_from_a_peer_that_was_closed_takes_no_wake_up_from_another, real_transports) {
    parties_open(3, NULL);
    greet();
    start_send(c.b, 1, 1, 0);
    assert_received(start_recv(&b, b.c, 1, 1), b.c, 1, 1);
    settle();
    struct post *recv = start_recv(&b, b.c, 1, 2);
    weft_peer_close(b.a);
    arm();
    /* A has not heard yet, though over a NIC its async thread may have. */
    weft_status posted = start_send(a.b, 1, 1, 0)->posted;
    assert_true(posted == WEFT_OK || (posted == WEFT_PENDING && getenv("TEST_NETWORK")));
    assert_ok(start_send(c.b, 1, 2, 0)->posted);
    assert_true(readable(5000));
    assert_received(recv, b.c, 2, 1);
}

TEST_EACH(progress_thread_takes_no_wake_up_from_an_event_loop, real_transports) {
    b.flags = WEFT_PROGRESS_THREAD;
    parties_open(2, NULL);
    greet();
    struct post *recv = start_recv(&b, b.a, 1, 1);
    arm();
    assert_ok(start_send(a.b, 1, 1, 0)->posted);
    assert_ok(watch_op(&recv->op));
    let_it_sleep();
    assert_true(readable(5000));

    arm();
    if (strcmp(test_variant(), "fabric") != 0) /* where a timer may stand in for a descriptor */
        assert_false(readable(5));
    weft_worker_wake(b.worker);
    let_it_sleep();
    assert_true(readable(5000));
}

static void stay_until_released(weft_op *op) {
    (void)op;
    for (inside++; !handled;)
        sleep_ms(1);
}

TEST_EACH(callbacks_that_wait_for_another_thread_keep_nobody_awake, real_transports) {
    b.flags = WEFT_PROGRESS_THREAD;
    parties_open(2, NULL);
    weft_op ops[] = {{.callback = stay_until_released}, {.callback = stay_until_released}};
    for (size_t i = 0; i < COUNT_OF(ops); i++) {
        assert_status(weft_recv(b.worker, NULL, NULL, 0, 1, &ops[i]), WEFT_PENDING);
        weft_cancel(&ops[i]);
        while (!inside)
            sleep_ms(1);
    }
    assert_ok(weft_worker_arm(b.worker));
    handled++;
    assert_true(readable(20000));
    while (inside < COUNT_OF(ops))
        sleep_ms(1);
}

TEST_EACH(arming_is_refused_while_a_callback_is_due, with_self) {
    parties_open(2, NULL);
    weft_op op = {.callback = weft_cancel};
    assert_status(weft_recv(b.worker, NULL, NULL, 0, 1, &op), WEFT_PENDING);
    weft_cancel(&op);
    assert_status(weft_worker_arm(b.worker), WEFT_AGAIN);
    assert_int_equal(weft_progress(b.worker), 1);
    assert_ok(weft_worker_arm(b.worker));
}

static void *wake_b(void *unused) {
    let_it_sleep();
    weft_worker_wake(b.worker);
    return unused;
}

static const struct transport_set_ops *real_net_ops;
static _Atomic bool wake_finished;

static void wake_slowly(struct transport_set *transports) {
    real_net_ops->wake(transports);
    sleep_ms(50);
    wake_finished = true;
}

TEST_EACH(a_worker_may_be_closed_as_soon_as_it_is_woken, real_transports) {
    parties_open(2, NULL);
    struct transport_set_ops ops = *(real_net_ops = b.worker->transports->ops);
    ops.wake = wake_slowly;
    b.worker->transports->ops = &ops;
    pthread_t thread = start(wake_b, NULL);
    assert_ok(weft_worker_wait(b.worker, WEFT_FOREVER));
    weft_worker_close(b.worker);
    assert_true(wake_finished);
    pthread_join(thread, NULL);
    weft_worker_wake(b.worker); /* its handles keep it */
    b.worker = NULL;
}

TEST_EACH(wake_ends_the_current_or_the_next_sleep_and_only_that, with_self) {
    parties_open(2, NULL);
    weft_worker_wake(b.worker);
    assert_ok(weft_worker_wait(b.worker, WEFT_FOREVER));
    assert_status(weft_worker_wait(b.worker, 2 * MILLISECOND), WEFT_ERR_TIMEOUT);
    pthread_t thread = start(wake_b, NULL);
    assert_ok(weft_worker_wait(b.worker, WEFT_FOREVER));
    pthread_join(thread, NULL);

    weft_worker_wake(b.worker);
    assert_status(weft_worker_arm(b.worker), WEFT_AGAIN);
    assert_ok(weft_worker_arm(b.worker));
    assert_false(readable(2));
    thread = start(wake_b, NULL);
    assert_true(readable(20000));
    pthread_join(thread, NULL);
}

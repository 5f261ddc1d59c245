/* weft_wait_any() and weft_wait_all(). */
#include <pthread.h>

#include "proto/parties.h"

static const char *const simulated[] = {"sim"};

TEST_EACH(any_gives_each_op_as_it_ends, simulated) {
    parties_open(2, NULL);
    struct post *first = start_recv(&a, a.b, SMALL, 1), *second = start_recv(&a, a.b, LARGE, 2);
    weft_op *ops[] = {NULL, &first->op, &second->op};
    size_t index;
    assert_status(weft_wait_any(ops, 3, 0, &index), WEFT_PENDING);
    assert_status(weft_wait_any(ops, 3, SECOND, &index), WEFT_PENDING);
    assert_int_equal(index, 3);
    start_send(b.a, LARGE, 2, 0);
    assert_ok(weft_wait_any(ops, 3, WEFT_FOREVER, &index));
    assert_int_equal(index, 2);
    assert_received(second, a.b, 2, LARGE);
    ops[2] = NULL;
    start_send(b.a, SMALL + 1, 1, 0);
    assert_status(weft_wait_any(ops, 3, WEFT_FOREVER, &index), WEFT_ERR_TRUNCATED);
    assert_int_equal(index, 1);
    ops[1] = NULL;
    assert_status(weft_wait_any(ops, 3, WEFT_FOREVER, &index), WEFT_ERR_INVALID);
}

TEST_EACH(all_outlasts_a_failure_and_has_one_deadline, simulated) {
    parties_open(2, NULL);
    weft_op *ops[4] = {0};
    for (uint64_t tag = 0; tag < 3; tag++)
        ops[tag] = &start_recv(&a, a.b, SMALL, tag)->op;
    uint64_t start = sim_now(sim);
    assert_status(weft_wait_all(ops, 4, SECOND), WEFT_PENDING);
    assert_int_equal(sim_now(sim) - start, SECOND);
    weft_cancel(ops[0]);
    start_send(b.a, SMALL + 1, 1, 0);
    start_send(b.a, SMALL, 2, 0);
    assert_status(weft_wait_all(ops, 4, WEFT_FOREVER), WEFT_ERR_CANCELLED);
    assert_contains(weft_last_error(), "was cancelled");
    assert_ok(weft_test(ops[2]));
    assert_ok(weft_wait_all(NULL, 0, 0));
}

static void ignore(weft_op *op) {
    (void)op;
}

TEST_EACH(ops_that_cannot_be_awaited_together_are_refused, simulated) {
    parties_open(2, NULL);
    weft_op called = {.callback = ignore};
    weft_op *ops[] = {&start_recv(&a, a.b, 1, 0)->op, &start_recv(&b, b.a, 1, 0)->op};
    size_t index;
    assert_status(weft_wait_all(ops, 2, 0), WEFT_ERR_INVALID);
    assert_contains(weft_last_error(), "another worker's");
    assert_status(weft_recv(a.worker, NULL, NULL, 0, 9, &called), WEFT_PENDING);
    ops[1] = &called;
    assert_status(weft_wait_any(ops, 2, 0, &index), WEFT_ERR_INVALID);
    assert_contains(weft_last_error(), "op 1 has a callback");
    assert_status(weft_wait_any(NULL, 1, 0, &index), WEFT_ERR_INVALID);
    assert_status(weft_wait_any(ops, 1, 0, NULL), WEFT_ERR_INVALID);
    weft_cancel(&called);
    settle();
}

static void *cancel_soon(void *op) {
    nanosleep(&(struct timespec){.tv_nsec = 20 * MILLISECOND}, NULL);
    weft_cancel(op);
    return NULL;
}

static const char *const real[] = {"shm"};

TEST_EACH(a_sleeper_wakes_when_another_thread_ends_a_later_op, real) {
    a.flags = WEFT_LOCKED;
    parties_open(2, NULL);
    weft_op *ops[] = {&start_recv(&a, NULL, 1, 0)->op, &start_recv(&a, NULL, 1, 1)->op};
    pthread_t thread;
    size_t index;
    assert_int_equal(pthread_create(&thread, NULL, cancel_soon, ops[1]), 0);
    assert_status(weft_wait_any(ops, 2, WEFT_FOREVER, &index), WEFT_ERR_CANCELLED);
    assert_int_equal(index, 1);
    assert_int_equal(pthread_join(thread, NULL), 0);
}

/* What goes on while a worker's owner makes no call. Only B makes progress, or only A. */
#include <pthread.h>
#include <string.h>

#include "proto/parties.h"

static const char *const real_transports[] = {"shm", "tcp"};
enum { BEYOND_SOCKET_BUFFERS = 32 << 20, LONGER_THAN_ABSENCE_MS = 150 };

TEST_EACH(a_first_small_send_arrives_while_its_sender_is_away, real_transports) {
    parties_open(3, NULL);
    struct post *sends[] = {start_send(a.b, SMALL, 1, 0), start_send(a.b, SMALL, 2, 0),
                            start_send(a.c, SMALL, 3, 0)};
    weft_status at_last_call[COUNT_OF(sends)]; /* a later send may have ended an earlier one */
    for (size_t i = 0; i < COUNT_OF(sends); i++)
        at_last_call[i] = weft_test(&sends[i]->op);
    for (uint64_t tag = 1; tag <= 3; tag++) {
        const struct party *at = tag < 3 ? &b : &c;
        struct post *receive = start_recv(at, NULL, SMALL, tag);
        assert_ok(weft_wait_at_most(&receive->op, 10 * SECOND));
        assert_pattern(receive->bytes, SMALL, tag);
    }
    for (size_t i = 0; i < COUNT_OF(sends); i++) {
        assert_true(sends[i]->posted == WEFT_OK || strcmp(test_variant(), "shm") != 0);
        assert_status(weft_test(&sends[i]->op), at_last_call[i]);
    }
    for (size_t i = 0; i < COUNT_OF(sends); i++)
        assert_ends(sends[i], WEFT_OK);
}

static void count_call(weft_op *op) {
    ++*(int *)op->user;
}

TEST_EACH(async_progress_moves_large_messages_and_runs_no_callback, real_transports) {
    parties_open(2, "WEFT_ASYNC_PROGRESS=on");
    int calls = 0;
    struct post *send = post_for_send(BEYOND_SOCKET_BUFFERS, 1);
    send->op = (weft_op){.callback = count_call, .user = &calls};
    assert_status(weft_send(a.b, send->bytes, send->size, 1, &send->op), WEFT_PENDING);
    struct post *receive = post_for_recv(send->size);
    assert_true(weft_recv(b.worker, NULL, receive->bytes, send->size, 1, &receive->op) >= WEFT_OK);
    while (weft_test(&receive->op) == WEFT_PENDING)
        sleep_ms(1);
    assert_pattern(receive->bytes, send->size, 1);
    sleep_ms(20);
    assert_int_equal(calls, 0);
    while (!calls)
        turn();
}

static pthread_t owner;
static _Atomic int strangers;

static void pack(void *base, uint64_t offset, void *to, size_t length) {
    strangers += !pthread_equal(pthread_self(), owner);
    memcpy(to, (char *)base + offset, length);
}

static void unpack(void *base, uint64_t offset, const void *from, size_t length) {
    strangers += !pthread_equal(pthread_self(), owner);
    memcpy((char *)base + offset, from, length);
}

TEST_EACH(a_layouts_callbacks_run_on_the_thread_only_if_they_may, real_transports) {
    parties_open(2, "WEFT_ASYNC_PROGRESS=on");
    owner = pthread_self();
    for (uint64_t round = 0; round < 3; round++) {
        weft_layout layout = {sizeof layout, WEFT_LAYOUT_CALLBACKS, .pack = pack, .unpack = unpack,
                              .flags = round == 2 ? WEFT_ANY_THREAD : 0};
        uint64_t size = round ? LARGE : SMALL;
        struct post *send = post_for_send(size, 1), *receive = post_for_recv(size);
        weft_recv_args in = {sizeof in, .buffer = {receive->bytes, size, .layout = &layout}};
        weft_send_args out = {sizeof out, .buffer = {send->bytes, size, .layout = &layout}};
        assert_status(weft_recv_with(b.worker, &in, &receive->op), WEFT_PENDING);
        assert_true(weft_send_with(a.b, &out, &send->op) >= WEFT_OK);
        sleep_ms(LONGER_THAN_ABSENCE_MS);
        while (layout.flags && weft_test(&receive->op) == WEFT_PENDING)
            sleep_ms(1);
        assert_ends(receive, WEFT_OK);
        assert_ends(send, WEFT_OK);
        assert_pattern(receive->bytes, size, 1);
        assert_int_equal(strangers != 0, layout.flags != 0);
    }
}

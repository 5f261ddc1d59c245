/* Weft's promises as UCP's clients see them: death, floods and the time to start. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "frontend/ucp/pair.h"

#define ALL UINT64_MAX

/* Opens `a`, and a child that runs `body` and then sleeps. Gives the way to the child. */
static ucp_ep_params_t start_child(pid_t *child, void (*body)(void)) {
    int ends[2];
    char *address = test_alloc(4096);
    assert_int_equal(pipe(ends), 0);
    with_wakeup = true;
    *child = fork();
    party_open(&a, UCS_THREAD_MODE_SINGLE);
    if (!*child) {
        ucp_address_t *own;
        size_t length;
        ucp_worker_get_address(a.worker, &own, &length);
        body();
        assert_int_equal(write(ends[1], own, length), length);
        for (;;)
            ucp_worker_wait(a.worker), pair_progress();
    }
    assert_true(read(ends[0], address, 4096) > 0);
    return (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                             .address = (ucp_address_t *)address};
}

enum { LONG = 1 << 20 };

static ucs_status_t answer(void *argument, const void *header, size_t header_length, void *data,
                           size_t length, const ucp_am_recv_param_t *param) {
    (void)header, (void)header_length, (void)data, (void)length;
    ucp_tag_send_nbx(param->reply_ep, argument, 8, 2, &plain);
    ucp_tag_send_nbx(param->reply_ep, argument, LONG, 3, &plain);
    return UCS_OK;
}

static void answer_twice(void) {
    ucp_worker_set_am_recv_handler(
        a.worker, &(ucp_am_handler_param_t){ALL, 1, 0, answer, patterned(LONG, 1)});
}

TEST_EACH(the_death_of_a_peer_ends_what_needs_it_and_wakes_the_handler, transports) {
    pid_t child;
    ucp_tag_recv_info_t info;
    char *in = test_alloc(LONG);
    ucp_ep_params_t params = start_child(&child, answer_twice);
    assert_done(ucp_am_send_nbx(party_connect(&a, params), 1, NULL, 0, NULL, 0,
                                PARAM(UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_AM_SEND_FLAG_REPLY)));
    ucp_tag_message_h announced;
    PROGRESS_UNTIL((announced = ucp_tag_probe_nb(a.worker, 3, ALL, 1, &info)));
    void *unmatched = ucp_tag_send_sync_nbx(a.ep, "x", 1, 1, &plain);
    kill(child, SIGKILL);
    while (!a.error)
        if (!ucp_worker_progress(a.worker))
            assert_int_equal(ucp_worker_wait(a.worker), UCS_OK);
    assert_int_equal(a.error, UCS_ERR_CONNECTION_RESET);
    assert_int_equal(finished(unmatched), UCS_ERR_CONNECTION_RESET);
    assert_int_equal(finished(ucp_tag_msg_recv_nbx(a.worker, in, LONG, announced, &plain)),
                     UCS_ERR_CONNECTION_RESET);
    assert_done(ucp_tag_recv_nbx(a.worker, in, 8, 2, ALL, &plain));
    assert_pattern(in, 8, 1);
    assert_int_equal(finished(ucp_tag_send_nbx(a.ep, "x", 1, 1, &plain)), a.error);
    assert_int_equal(finished(ucp_ep_flush_nbx(a.ep, &plain)), a.error);

    /* An endpoint's user data takes the place of its handler's argument. */
    a.error = UCS_OK;
    params.field_mask |= UCP_EP_PARAM_FIELD_USER_DATA;
    params.user_data = &b;
    party_connect(&a, params);
    assert_int_equal(b.error, UCS_OK);
    PROGRESS_UNTIL(a.error || b.error);
    assert_true(!a.error && b.error == UCS_ERR_CONNECTION_RESET);
    pair_close();
}

/* ---- Floods ---- */

enum { BUDGET = 1 << 20, PIECE = 1000, FLOOD = 8 * BUDGET / PIECE };

static void *sends[FLOOD];

/* Sends far more than `b` has room for, and counts the sends that end. */
static size_t flood(void) {
    setenv("WEFT_BUDGET", "1M", 1);
    pair_open(UCS_THREAD_MODE_SINGLE);
    const char *out = patterned(PIECE, 1);
    for (size_t at = 0; at < FLOOD; at++)
        sends[at] = ucp_tag_send_nbx(a.ep, out, PIECE, at, &plain);
    size_t ended = 0;
    for (int calm = 0; calm < 100; calm += ended >= BUDGET / PIECE / 2) {
        pair_progress();
        for (; ended < FLOOD && (!sends[ended] || ucp_request_is_completed(sends[ended])); calm = 0)
            ended++;
    }
    return ended;
}

TEST_EACH(a_flood_waits_at_its_sender_and_then_arrives_in_order, transports) {
    char in[PIECE];
    assert_in_range(flood(), 1, 3 * BUDGET / PIECE / 2);
    for (size_t at = 0; at < FLOOD; at++) {
        struct outcome got = {0};
        assert_done(ucp_tag_recv_nbx(
            b.worker, in, PIECE, 0, 0,
            PARAM(NOTED | UCP_OP_ATTR_FLAG_NO_IMM_CMPL, .cb.recv = note_recv, .user_data = &got)));
        assert_int_equal(got.info.sender_tag, at);
        assert_pattern(in, PIECE, 1);
        assert_done(sends[at]);
    }
    pair_close();
}

static ucs_status_t count_whole(void *count, const void *header, size_t header_length, void *data,
                                size_t length, const ucp_am_recv_param_t *param) {
    assert_false(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV);
    assert_int_equal(header_length, sizeof(size_t));
    assert_memory_equal(header, count, header_length);
    assert_pattern(data, length, 1);
    ++*(size_t *)count;
    return UCS_OK;
}

/* The header is on the stack, with no flag to copy it. */
TEST_EACH(short_active_messages_come_whole_and_in_order_under_a_flood, transports) {
    const char *out = patterned(PIECE, 1);
    size_t count = 0;
    flood();
    for (size_t at = 0; at < FLOOD / 4; at++) {
        void *send = ucp_am_send_nbx(a.ep, 1, &at, sizeof at, out, PIECE, &plain);
        if (send)
            ucp_request_free(send);
    }
    ucp_worker_set_am_recv_handler(b.worker,
                                   &(ucp_am_handler_param_t){ALL, 1, 0, count_whole, &count});
    PROGRESS_UNTIL(count == FLOOD / 4);
    pair_close();
}

TEST_EACH(a_forced_close_cancels_a_flood_and_the_flush_behind_it, transports) {
    flood();
    void *flush = ucp_ep_flush_nbx(a.ep, &plain);
    assert_done(ucp_ep_close_nb(a.ep, UCP_EP_CLOSE_MODE_FORCE));
    assert_int_equal(finished(sends[FLOOD - 1]), UCS_ERR_CANCELED);
    assert_int_equal(finished(flush), UCS_ERR_CANCELED);
    pair_close();
}

/* ---- Starting ---- */

/* The best of several, each in a new process, since the machine may be busy. */
TEST(a_context_a_worker_and_an_endpoint_take_under_10_ms) {
    if (SANITIZED)
        test_skip("a sanitizer slows the start");
    double *seconds = test_alloc_shared(sizeof *seconds);
    *seconds = 1;
    for (int tries = 0; tries < 200 && *seconds >= 0.01; tries++) {
        pid_t child = fork();
        if (!child) {
            ucp_address_t *own;
            size_t length;
            double start = now_seconds();
            party_open(&a, UCS_THREAD_MODE_SINGLE);
            ucp_worker_get_address(a.worker, &own, &length);
            party_connect(&a, (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                                .address = own});
            *seconds = now_seconds() - start;
            _exit(0);
        }
        waitpid(child, NULL, 0);
    }
    if (*seconds >= 0.01)
        test_fail("it took %.1f ms", *seconds * 1e3);
}

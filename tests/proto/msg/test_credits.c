/* Flow control: the budget for unmatched messages, the credit for headers, its hard limit and its
 * growth. */
#include "core/context.h"
#include "core/peer.h"
#include "proto/parties.h"

#define BUDGET "WEFT_BUDGET=1M"

enum { SIZE = 4000, FLOOD = 1000 };

static const char *const simulated[] = {"sim"};

static struct post **flood(weft_peer *to, uint64_t count, uint64_t size) {
    struct post **sends = test_alloc(count * sizeof(struct post *));
    for (uint64_t tag = 0; tag < count; tag++)
        sends[tag] = start_send(to, size, tag, 0);
    return sends;
}

static uint64_t count_ended(struct post **sends, uint64_t count) {
    uint64_t ended = 0;
    for (uint64_t i = 0; i < count; i++)
        ended += weft_test(&sends[i]->op) != WEFT_PENDING;
    return ended;
}

TEST_EACH(sender_waits_at_the_budget_and_goes_on_in_order, transports) {
    parties_open(2, BUDGET);
    struct post **sends = flood(a.b, FLOOD, SIZE);
    assert_ends(sends[MIB / SIZE / 2], WEFT_OK);
    settle();
    assert_true(count_ended(sends, FLOOD) * SIZE < MIB + MIB / 4);
    assert_status(start_send(a.b, 1, 0, WEFT_NOW)->posted, WEFT_AGAIN);
    for (uint64_t tag = 0; tag < FLOOD; tag++)
        assert_received(start_recv_with(&b, SIZE, (weft_recv_args){.ignore = WEFT_ANY_TAG}), b.a,
                        tag, SIZE);
    assert_ends(sends[FLOOD - 1], WEFT_OK);
}

TEST_EACH(receive_reaches_a_message_behind_a_full_budget, transports) {
    parties_open(2, BUDGET);
    flood(a.b, FLOOD, SIZE);
    for (uint64_t tag = FLOOD; tag-- > 0;)
        assert_received(start_recv(&b, b.a, SIZE, tag), b.a, tag, SIZE);
}

TEST_EACH(probe_reaches_a_message_behind_a_full_budget, transports) {
    parties_open(2, BUDGET);
    flood(a.b, FLOOD, SIZE);
    await_message(&b, FLOOD - 1);
}

TEST_EACH(flood_holds_up_no_other_peer_and_no_traffic_back, remote_transports) {
    parties_open(3, BUDGET);
    struct post **sends = flood(a.b, FLOOD, SIZE);
    assert_ends(sends[MIB / SIZE / 2], WEFT_OK);
    settle();
    for (uint64_t tag = 0; tag < 100; tag++) {
        assert_ends(start_send(c.b, SIZE, tag, WEFT_DELIVERED), WEFT_OK);
        assert_received(start_recv(&b, b.c, SIZE, tag), b.c, tag, SIZE);
    }
    start_send(b.a, LARGE, 1, 0);
    assert_received(start_recv(&a, a.b, LARGE, 1), a.b, 1, LARGE);
    assert_pending(sends[FLOOD - 1]);
}

TEST_EACH(send_that_waits_for_credit_can_be_cancelled, remote_transports) {
    parties_open(2, BUDGET);
    struct post **sends = flood(a.b, FLOOD, SIZE);
    settle();
    weft_cancel(&sends[FLOOD - 2]->op);
    assert_ends(sends[FLOOD - 2], WEFT_ERR_CANCELLED);
    for (uint64_t tag = 0; tag < FLOOD; tag += tag == FLOOD - 3 ? 2 : 1)
        assert_received(start_recv_with(&b, SIZE, (weft_recv_args){.ignore = WEFT_ANY_TAG}), b.a,
                        tag, SIZE);
}

enum { BEYOND_HARD_LIMIT = 40000 };

TEST_EACH(receiver_that_only_computes_is_never_an_error, simulated) {
    parties_open(2, BUDGET);
    struct post **sends = flood(a.b, BEYOND_HARD_LIMIT, 8);
    sim_run(sim, 3600 * SECOND);
    assert_pending(sends[BEYOND_HARD_LIMIT - 1]);
}

TEST_EACH(hard_limit_is_an_error_once_matching_has_stalled_and_loses_nothing, simulated) {
    parties_open(2, BUDGET);
    struct post **sends = flood(a.b, BEYOND_HARD_LIMIT, 8);
    struct post *last = sends[BEYOND_HARD_LIMIT - 1];
    start_recv(&b, b.a, 8, BEYOND_HARD_LIMIT);
    assert_ends(last, WEFT_ERR_LIMIT);
    assert_contains(weft_op_error(&last->op), "WEFT_BUDGET");
    for (uint64_t tag = 0; weft_test(&sends[tag]->op) == WEFT_OK; tag++)
        assert_received(start_recv(&b, b.a, 8, tag), b.a, tag, 8);
    greet();
}

TEST_EACH(slow_matching_keeps_the_hard_limit_from_being_an_error, simulated) {
    parties_open(2, BUDGET);
    struct post **sends = flood(a.b, BEYOND_HARD_LIMIT, 8);
    struct post *last = start_recv(&b, b.a, 8, BEYOND_HARD_LIMIT - 1);
    for (uint64_t tag = 0; tag < BEYOND_HARD_LIMIT - 1; tag++) {
        if (tag < 30)
            sim_run(sim, SECOND);
        assert_received(start_recv(&b, b.a, 8, tag), b.a, tag, 8);
    }
    assert_received(last, b.a, BEYOND_HARD_LIMIT - 1, 8);
    assert_ends(sends[BEYOND_HARD_LIMIT - 1], WEFT_OK);
}

/* ---- Growth. The budget is small, but counts as the default. ---- */

static unsigned warnings;

static void count_warning(void *unused, weft_log_level level, const char *line) {
    (void)unused;
    if (level == WEFT_LOG_WARN) {
        assert_contains(line, "the budget grows");
        warnings++;
    }
}

static void open_with_default_budget(int count) {
    parties_open(count, BUDGET);
    struct party *const all[] = {&a, &b, &c};
    for (int at = 0; at < count; at++)
        all[at]->worker->context->settings.budget_named = false;
    weft_log_to(count_warning, NULL);
}

static int64_t budget_of(const struct party *party) {
    return party->worker->credits.users.limit;
}

TEST_EACH(budget_grows_for_a_receive_behind_the_hard_limit_and_shrinks_again, simulated) {
    open_with_default_budget(2);
    struct post **sends = flood(a.b, 2 * BEYOND_HARD_LIMIT, 8);
    assert_received(start_recv(&b, b.a, 8, 2 * BEYOND_HARD_LIMIT - 1), b.a,
                    2 * BEYOND_HARD_LIMIT - 1, 8);
    assert_int_equal(warnings, 1);
    for (uint64_t tag = 0; tag < 2 * BEYOND_HARD_LIMIT - 1; tag++) {
        assert_received(start_recv(&b, b.a, 8, tag), b.a, tag, 8);
        assert_ends(sends[tag], WEFT_OK);
    }
    for (uint64_t tag = 0; tag < 3 * FLOOD; tag++) {
        start_send(a.b, SIZE, tag, 0);
        assert_received(start_recv(&b, b.a, SIZE, tag), b.a, tag, SIZE);
    }
    assert_int_equal(budget_of(&b), MIB);
}

TEST_EACH(budget_grows_for_a_sender_that_waits_for_each_send, simulated) {
    open_with_default_budget(2);
    struct post *last = start_recv(&b, b.a, SIZE, FLOOD);
    for (uint64_t tag = 0; tag <= FLOOD; tag++)
        assert_ends(start_send(a.b, SIZE, tag, tag % 2 ? WEFT_DELIVERED : 0), WEFT_OK);
    assert_received(last, b.a, FLOOD, SIZE);
    for (uint64_t tag = FLOOD; tag-- > 0;)
        assert_received(start_recv(&b, b.a, SIZE, tag), b.a, tag, SIZE);
    assert_int_equal(warnings, 1);
}

TEST_EACH(budget_grows_for_two_that_both_send_before_they_receive, simulated) {
    open_with_default_budget(2);
    struct post **to_b = flood(a.b, FLOOD, SIZE), **to_a = flood(b.a, FLOOD, SIZE);
    while (weft_test(&to_b[FLOOD - 1]->op) == WEFT_PENDING &&
           weft_test(&to_a[FLOOD - 1]->op) == WEFT_PENDING)
        turn();
    for (uint64_t tag = 0; tag < FLOOD; tag++) {
        assert_received(start_recv(&b, b.a, SIZE, tag), b.a, tag, SIZE);
        assert_received(start_recv(&a, a.b, SIZE, tag), a.b, tag, SIZE);
    }
}

static bool all_have_ended(struct post **sends) {
    return count_ended(sends, FLOOD) == FLOOD;
}

TEST_EACH(budget_grows_for_a_ring_in_which_all_send_before_they_receive, simulated) {
    open_with_default_budget(3);
    struct post **to_b = flood(a.b, FLOOD, SIZE);
    flood(b.c, FLOOD, SIZE);
    flood(c.a, FLOOD, SIZE);
    sim_run(sim, 30 * SECOND);
    assert_true(all_have_ended(to_b));
    for (uint64_t tag = 0; tag < FLOOD; tag++)
        assert_received(start_recv(&b, b.a, SIZE, tag), b.a, tag, SIZE);
}

TEST_EACH(budget_grows_for_a_sender_that_is_awaited_through_a_third, simulated) {
    open_with_default_budget(3);
    struct post **sends = flood(a.b, FLOOD, SIZE);
    start_recv(&b, b.c, 8, 0);
    sim_run(sim, 30 * SECOND);
    assert_int_equal(budget_of(&b), MIB);
    start_recv(&c, c.a, 8, 0);
    sim_run(sim, 30 * SECOND);
    assert_true(all_have_ended(sends));
}

TEST_EACH(budget_grows_for_a_sender_whose_receive_is_awaited, simulated) {
    open_with_default_budget(2);
    struct post **sends = flood(a.b, FLOOD, SIZE);
    start_send(b.a, 8, 0, WEFT_MATCHED);
    sim_run(sim, 30 * SECOND);
    assert_true(all_have_ended(sends));
}

TEST_EACH(budget_grows_for_a_sender_that_a_collective_waits_for, simulated) {
    open_with_default_budget(2);
    const weft_address members[] = {a.address, b.address};
    weft_team *team;
    assert_ok(weft_team_open(
        b.worker, WEFT_ARGS(weft_team_args, .members = 2, .addresses = members), &team, NULL));
    struct post **sends = flood(a.b, FLOOD, SIZE);
    sim_run(sim, 20 * SECOND);
    assert_int_equal(budget_of(&b), MIB);
    weft_op barrier = {0};
    assert_status(weft_barrier(team, &barrier), WEFT_PENDING);
    sim_run(sim, 20 * SECOND);
    assert_true(all_have_ended(sends));
    weft_team_close(team);
    assert_status(await_op(&barrier), WEFT_ERR_CLOSED);
}

TEST_EACH(budget_does_not_grow_in_a_pipeline_whose_end_is_slow, simulated) {
    open_with_default_budget(3);
    flood(a.b, FLOOD, SIZE);
    flood(b.c, FLOOD, SIZE);
    sim_run(sim, 600 * SECOND);
    assert_int_equal(budget_of(&b), MIB);
    assert_int_equal(budget_of(&c), MIB);
}

TEST_EACH(other_traffic_does_not_hide_a_stall, simulated) {
    open_with_default_budget(3);
    flood(a.b, BEYOND_HARD_LIMIT, 8);
    struct post *last = start_recv(&b, b.a, 8, BEYOND_HARD_LIMIT - 1);
    for (int beat = 0; beat < 20; beat++) {
        start_send(c.b, 8, 1, 0);
        sim_run(sim, SECOND / 2);
        assert_received(start_recv(&b, b.c, 8, 1), b.c, 1, 8);
    }
    assert_status(weft_test(&last->op), WEFT_OK);
}

TEST_EACH(budget_does_not_grow_for_a_flood_that_nothing_waits_for, simulated) {
    open_with_default_budget(3);
    struct post **sends = flood(a.b, BEYOND_HARD_LIMIT, 8);
    start_recv(&b, b.c, 8, 0);
    sim_run(sim, 3600 * SECOND);
    assert_pending(sends[BEYOND_HARD_LIMIT - 1]);
    assert_int_equal(budget_of(&b), MIB);
}

TEST_EACH(budget_grows_again_only_for_a_probe_that_is_repeated, simulated) {
    enum { COUNT = 4 * BEYOND_HARD_LIMIT };
    const weft_recv_args *last = WEFT_ARGS(weft_recv_args, .tag = COUNT - 1);
    open_with_default_budget(2);
    assert_status(weft_probe(b.worker, last, NULL, NULL), WEFT_AGAIN);
    flood(a.b, COUNT, 8);
    sim_run(sim, 600 * SECOND);
    assert_int_equal(budget_of(&b), 2 * MIB);
    for (int tries = 0; weft_probe(b.worker, last, NULL, NULL) != WEFT_OK; tries++) {
        assert_true(tries < 60);
        weft_progress(b.worker);
        sim_run(sim, SECOND);
    }
}

TEST_EACH(budget_does_not_grow_for_a_stream_whose_reader_has_stopped_polling, simulated) {
    open_with_default_budget(2);
    struct post *poll = post_for_recv(8), *send = NULL;
    assert_status(weft_stream_recv_with(
                      b.a, WEFT_ARGS(weft_recv_args, WEFT_NOW, .buffer = buffer_of(poll)), NULL),
                  WEFT_AGAIN);
    for (int i = 0; i < BEYOND_HARD_LIMIT; i++) {
        send = post_for_send(8, 0);
        assert_true(weft_stream_send(a.b, send->bytes, 8, &send->op) >= WEFT_OK);
    }
    sim_run(sim, 600 * SECOND);
    assert_pending(send);
    assert_int_equal(budget_of(&b), MIB);
}

TEST_EACH(budget_does_not_grow_for_a_stranger, simulated) {
    open_with_default_budget(2);
    greet();
    b.a->link->trusted = false;
    struct post **sends = flood(a.b, BEYOND_HARD_LIMIT, 8);
    start_recv(&b, b.a, 8, BEYOND_HARD_LIMIT);
    assert_ends(sends[BEYOND_HARD_LIMIT - 1], WEFT_ERR_LIMIT);
    assert_int_equal(warnings, 0);
}

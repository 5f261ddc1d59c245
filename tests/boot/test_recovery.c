/* What joining does for a later recovery: witnesses between hosts, and weft_rejoin(). */
#include <stdlib.h>
#include <weft/weft.h>

#include "boot/meeting.h"
#include "support/command.h"
#include "support/isolate.h"
#include "support/ranks.h"

static weft_team *join_on_two_hosts(int rank) {
    weft_team *world;
    netns_enter(2 * rank / ranks_count());
    meeting_seat(rank, ranks_count());
    assert_ok(weft_join(NULL, &world));
    return world;
}

static void make_two_hosts(void) {
    netns_make_hosts(2, NETNS_IPV4);
    setenv("WEFT_MEET", "10.99.0.1:7000", 1);
    setenv("WEFT_KEY", "the key of this one test", 1);
}

static void lose_the_second_host(int rank, void *arg) {
    (void)arg;
    int half = ranks_count() / 2;
    weft_team *survivors;
    ranks_expect_kill(rank);
    weft_team *world = join_on_two_hosts(rank);
    ranks_meet();
    if (rank >= half)
        ranks_kill(rank);
    for (int dead = half; dead < ranks_count(); dead++)
        ranks_await_end(dead);
    assert_ok(weft_team_shrink(world, &survivors, NULL));
    assert_int_equal(weft_size(survivors), half);
    assert_ok(weft_barrier(survivors, NULL));
    weft_team_close(survivors);
    weft_leave(world);
}

static const char *const sizes[] = {"2", "10"};

TEST_EACH(half_go_on_when_a_hosts_ranks_are_killed_before_any_message, sizes) {
    make_two_hosts();
    ranks_run((int)strtol(test_variant(), NULL, 10), lose_the_second_host, NULL);
}

static void join_behind_a_firewall(int rank, void *arg) {
    (void)arg;
    weft_team *world = join_on_two_hosts(rank);
    for (double end = now_seconds() + 1; now_seconds() < end;)
        (void)!weft_worker_wait(weft_team_worker(world), 100000000);
    command_ok("nft delete table inet wall");
    ranks_meet();
    assert_ok(weft_barrier(world, NULL));
    weft_leave(world);
}

TEST(an_early_connection_that_fails_leaves_no_trace) {
    command_require("nft");
    make_two_hosts();
    setenv("WEFT_CONNECT_TIMEOUT", "500ms", 1);
    for (int host = 0; host < 2; host++)
        netns_run(host,
                  "nft 'table inet wall { chain in { type filter hook input priority 0; "
                  "tcp dport 7000 accept; tcp sport 7000 accept; ip protocol tcp drop; }; }'");
    ranks_run(2, join_behind_a_firewall, NULL);
}

static void rejoin_after_computing(int rank, void *arg) {
    (void)arg;
    weft_team *world, *whole, *other;
    meeting_seat(rank, 2);
    ranks_meet();
    assert_ok(weft_join(NULL, &world));
    if (rank == 1)
        sleep_ms(2500);
    assert_ok(weft_rejoin(world, &whole));
    assert_ptr_equal(weft_team_worker(whole), weft_team_worker(world));
    assert_status(weft_rejoin(world, &other), WEFT_ERR_INVALID);
    weft_team_close(world);
    assert_ok(weft_barrier(whole, NULL));
    if (rank == 0) {
        assert_status(weft_rejoin(whole, &other), WEFT_ERR_TIMEOUT);
        assert_contains(weft_last_error(), "rank 1 did not join");
    }
    weft_leave(whole);
}

TEST(rejoining_waits_for_a_survivor_that_computes_and_not_for_one_that_left) {
    meeting_reserve();
    setenv("WEFT_JOIN_TIMEOUT", "1s", 1);
    ranks_run(2, rejoin_after_computing, NULL);
}

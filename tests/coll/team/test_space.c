/* A team's own space, and what a shrink revokes. */
#include "coll/crew.h"

enum { LARGE = 300000, OTHER_SPACE = 7 };

static char bytes[LARGE];

static uint32_t space_of(weft_team *team) {
    uint32_t space;
    assert_ok(weft_team_space(team, &space));
    return space;
}

static weft_status send_in(weft_team *team, int to, uint32_t space, uint64_t length, weft_op *op) {
    return weft_send_with(
        weft_team_peer(team, to),
        WEFT_ARGS(weft_send_args, .buffer = {.base = bytes, .length = length}, .space = space), op);
}

/* From any source for a rank of -1. */
static weft_status receive_in(weft_team *team, int from, uint32_t space, uint64_t tag,
                              weft_op *op) {
    return weft_recv_with(weft_team_worker(team),
                          WEFT_ARGS(weft_recv_args, .buffer = {.base = bytes, .length = LARGE},
                                    .source = from < 0 ? NULL : weft_team_peer(team, from),
                                    .tag = tag, .space = space),
                          op);
}

TEST(each_team_has_a_space_of_its_own_which_ends_with_it) {
    struct troupe *troupe = troupe_open(2, 1, NULL);
    weft_team *a = troupe->actors[0].team, *b = troupe->actors[1].team, *twins[2];
    assert_ok(weft_team_duplicate(a, &twins[0]));
    assert_ok(weft_team_duplicate(b, &twins[1]));
    uint32_t space = space_of(twins[1]);
    assert_int_equal(space_of(twins[0]), space);
    assert_int_equal(space_of(a), space_of(b));
    assert_true(space != space_of(a) && space >> 31);
    weft_op send = {0}, receive = {0}, other = {0};
    assert_status(send_in(a, 1, space, LARGE, &send), WEFT_PENDING);
    assert_status(receive_in(b, 0, space, 1, &receive), WEFT_PENDING);
    assert_status(receive_in(b, 0, space_of(b), 0, &other), WEFT_PENDING);
    sim_run(troupe->sim, SECOND);
    assert_status(weft_test(&send), WEFT_PENDING);
    weft_team_close(twins[1]);
    assert_status(weft_test(&receive), WEFT_ERR_CLOSED);
    assert_contains(weft_op_error(&receive), "its team was closed");
    assert_ok(troupe_await(troupe, &send, SECOND));
    assert_ok(send_in(a, 1, space_of(a), 8, NULL));
    assert_ok(weft_wait(&other));
    weft_team_close(twins[0]);
    troupe_close(troupe);
}

/* Too many for the news of the failure to connect ranks 3 and 24. */
TEST(a_member_that_connects_later_is_told_too) {
    struct troupe *troupe = troupe_open(64, 1, NULL);
    weft_team *next, *team = troupe->actors[24].team;
    assert_status(weft_team_shrink(troupe->actors[3].team, &next, &troupe->actors[3].op),
                  WEFT_PENDING);
    sim_run(troupe->sim, 60 * SECOND);
    uint64_t start = sim_now(troupe->sim);
    assert_status(receive_in(team, 3, space_of(team), 0, NULL), WEFT_ERR_REVOKED);
    assert_true(sim_now(troupe->sim) - start < 20 * MILLISECOND);
    troupe_close(troupe);
}

static void serve(void *worker) {
    weft_progress(worker);
}

/* Rank 0 enters the shrink. Rank 1 has traffic with it and with rank 2 meanwhile. */
static void see_what_is_revoked(weft_team *world, weft_team *team, weft_team *other) {
    weft_worker *worker = weft_team_worker(world);
    const uint32_t spaces[] = {space_of(team), 0, OTHER_SPACE, space_of(other)};
    size_t revoked = team == world ? 2 : 1;
    weft_op sends[4] = {0}, receives[4] = {0}, from_any = {0}, from_two = {0};
    for (size_t at = 0; at < COUNT_OF(spaces); at++) {
        assert_status(send_in(team, 0, spaces[at], LARGE, &sends[at]), WEFT_PENDING);
        assert_status(receive_in(team, 0, spaces[at], 0, &receives[at]), WEFT_PENDING);
    }
    assert_status(receive_in(team, -1, spaces[0], 1, &from_any), WEFT_PENDING);
    assert_status(receive_in(team, 2, spaces[0], 1, &from_two), WEFT_PENDING);
    ranks_meet_while(serve, worker);
    for (size_t at = 0; at < COUNT_OF(spaces); at++) {
        weft_status fresh = at < revoked ? WEFT_ERR_REVOKED : WEFT_OK;
        if (at >= revoked) {
            weft_cancel(&sends[at]);
            weft_cancel(&receives[at]);
        }
        assert_status(weft_wait(&sends[at]), at < revoked ? fresh : WEFT_ERR_CANCELLED);
        assert_status(weft_wait(&receives[at]), at < revoked ? fresh : WEFT_ERR_CANCELLED);
        assert_status(send_in(team, 0, spaces[at], 8, NULL), fresh);
        assert_ok(send_in(team, 2, spaces[at], 8, NULL));
    }
    assert_contains(weft_op_error(&receives[0]), "is shrinking the team");
    weft_peer *entered = weft_team_peer(team, 0);
    assert_status(receive_in(team, 0, spaces[0], 0, receives), WEFT_ERR_REVOKED);
    assert_status(weft_probe(worker,
                             WEFT_ARGS(weft_recv_args, .source = entered, .space = spaces[0]), NULL,
                             NULL),
                  WEFT_ERR_REVOKED);
    if (team == world) {
        assert_status(weft_send(entered, bytes, 8, 0, NULL), WEFT_ERR_REVOKED);
        assert_status(weft_recv(worker, entered, bytes, 8, 0, NULL), WEFT_ERR_REVOKED);
    }
    assert_status(weft_wait_any((weft_op *[]){&from_any, &from_two}, 2, 0, &revoked), WEFT_PENDING);
    weft_cancel(&from_any);
    weft_cancel(&from_two);
}

static void revoke_both(weft_team *world) {
    int rank = weft_rank(world);
    weft_team *teams[2] = {NULL, world}, *other, *next;
    assert_ok(weft_team_duplicate(world, &teams[0]));
    assert_ok(weft_team_duplicate(world, &other));
    for (int turn = 0; turn < 2; turn++) {
        if (rank == 1)
            see_what_is_revoked(world, teams[turn], other);
        else
            ranks_meet_while(serve, weft_team_worker(world));
        if (rank == 2)
            assert_ok(
                weft_recv(weft_team_worker(world), weft_team_peer(world, 1), NULL, 0, 5, NULL));
        if (rank == 1)
            assert_ok(weft_send(weft_team_peer(world, 2), NULL, 0, 5, NULL));
        assert_ok(weft_team_shrink(teams[turn], &next, NULL));
        if (rank == 1)
            assert_ok(weft_send(weft_team_peer(world, 0), bytes, 8, 6, NULL));
        if (rank == 0)
            assert_ok(
                weft_recv(weft_team_worker(world), weft_team_peer(world, 1), bytes, 8, 6, NULL));
        assert_ok(weft_barrier(other, NULL));
        weft_team_close(next);
    }
    weft_team_close(teams[0]);
    weft_team_close(other);
}

TEST_EACH(a_shrink_revokes_its_own_space_and_for_the_world_space_0, crew_transports) {
    crew_run(3, revoke_both);
}

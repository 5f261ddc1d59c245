/* Nothing is kept for teams that have closed or for tags once used, and yet no member is left
 * waiting in a team that another has forgotten. */
#include <malloc.h>
#include <string.h>

#include "coll/crew.h"
#include "coll/team/members.h"

enum { WARM = 600, TURNS = 3000, SLACK = 24 * 1024 };

static const char *const ways[] = {"duplicate", "grandchild", "split",  "select", "open",
                                   "unique",    "tag",        "failed", "shrink", "late"};

static int64_t heap(void) {
    struct mallinfo2 info = mallinfo2();
    return (int64_t)(info.uordblks + info.hblkhd);
}

static bool by(const char *way) {
    return strcmp(test_variant(), way) == 0;
}

static weft_status broadcast_on_tag(weft_team *team, uint64_t tag, weft_op *op) {
    static int32_t value;
    return weft_collective_with(team,
                                WEFT_ARGS(weft_collective_args, .kind = WEFT_BROADCAST,
                                          .out = &value, .count = 1, .type = WEFT_I32,
                                          .subset = {0, 1, 2, tag}),
                                op);
}

static void await_both(struct troupe *troupe, weft_status status) {
    for (int rank = 0; rank < 2; rank++)
        assert_status(troupe_await(troupe, &troupe->actors[rank].op, SECOND), status);
}

static void make(struct troupe *troupe, int rank, uint64_t turn, weft_team **team) {
    struct actor *actor = &troupe->actors[rank];
    const weft_address addresses[] = {troupe->actors[0].transports->address,
                                      troupe->actors[1].transports->address};
    if (by("split")) {
        assert_true(weft_team_split(actor->team, 0, 0, team, &actor->op) >= WEFT_OK);
    } else if (by("select")) {
        assert_ok(weft_team_select(actor->team, (int[]){(int)turn % 2, (int)(turn + 1) % 2}, 2,
                                   1000 + 3 * turn, team));
    } else if (by("open") || by("unique")) {
        assert_ok(weft_team_open(
            actor->worker,
            WEFT_ARGS(weft_team_args, .flags = by("unique") ? WEFT_UNIQUE_ID : 0, .members = 2,
                      .id = by("unique") ? hash_u64(turn) : -turn, .addresses = addresses),
            team, NULL));
    } else {
        assert_ok(weft_team_duplicate(actor->team, team));
    }
    if (by("grandchild")) {
        weft_team *parent = *team;
        assert_ok(weft_team_duplicate(parent, team));
        weft_team_close(parent);
    }
}

static void live_once(struct troupe *troupe, uint64_t turn) {
    struct actor *actors = troupe->actors;
    weft_team *teams[2] = {NULL, NULL};
    weft_team *parents[2] = {NULL, NULL};
    for (int rank = 0; rank < 2 && !by("tag"); rank++)
        make(troupe, rank, turn, by("shrink") ? &parents[rank] : &teams[rank]);
    for (int rank = 0; rank < 2 && by("shrink"); rank++)
        assert_true(weft_team_shrink(parents[rank], &teams[rank], &actors[rank].op) >= WEFT_OK);
    await_both(troupe, WEFT_OK);
    if (by("late")) {
        weft_team_close(teams[1]);
        assert_ok(weft_broadcast(teams[0], &turn, 1, WEFT_U64, 0, NULL));
        weft_team_close(teams[0]);
        sim_run(troupe->sim, MILLISECOND);
        return;
    }
    for (int rank = 0; rank < 2; rank++)
        (void)broadcast_on_tag(by("tag") ? actors[rank].team : teams[rank], hash_u64(turn),
                               &actors[rank].op);
    await_both(troupe, WEFT_OK);
    if (by("failed")) {
        weft_team_fail(teams[1], NULL);
        weft_team_close(teams[1]);
        teams[1] = NULL;
        assert_status(weft_barrier(teams[0], NULL), WEFT_ERR_MISMATCH);
    }
    for (int rank = 0; rank < 2; rank++) {
        weft_team_close(teams[rank]);
        weft_team_close(parents[rank]);
    }
}

TEST_EACH(the_heap_stays_level, ways) {
    struct troupe *troupe = troupe_open(2, 1, NULL);
    int64_t before = 0;
    for (uint64_t turn = 0; turn < WARM + TURNS; turn++) {
        before = turn == WARM ? heap() : before;
        live_once(troupe, turn);
    }
    if (!SANITIZED && heap() > before + SLACK)
        test_fail("the heap grew by %ld bytes in %d turns", heap() - before, TURNS);
    troupe_close(troupe);
}

static void use_many_tags(weft_team *world) {
    int64_t before = heap();
    for (uint64_t tag = 0; tag < 30000; tag++)
        assert_ok(broadcast_on_tag(world, tag, NULL));
    assert_ok(weft_barrier(world, NULL));
    assert_int_equal(world->subsets.last_by_tag.count, 0);
    if (!SANITIZED && weft_rank(world) == 0)
        assert_true(heap() < before + (int64_t)(768 * KIB));
}

TEST_EACH(a_root_that_only_sends_keeps_nothing_for_its_tags, crew_transports) {
    crew_run(2, use_many_tags);
}

static void forget_closed_teams(weft_team *world, bool failed) {
    for (int turn = 0; turn < 2 * RECORDS_KEPT; turn++) {
        weft_team *alone;
        assert_ok(weft_team_select(world, (int[]){weft_rank(world)}, 1, 0, &alone));
        if (failed)
            weft_team_fail(alone, NULL);
        weft_team_close(alone);
    }
}

static const char *const origins[] = {"duplicate", "grandchild", "split", "select", "open"};

TEST_EACH(a_team_that_was_closed_long_ago_is_told_from_one_to_come, origins) {
    struct troupe *troupe = troupe_open(2, 1, NULL);
    struct actor *actors = troupe->actors;
    weft_team *teams[2];
    for (int rank = 0; rank < 2; rank++)
        make(troupe, rank, 2, &teams[rank]);
    await_both(troupe, WEFT_OK);
    weft_team_close(teams[1]);
    forget_closed_teams(actors[1].team, false);
    assert_status(weft_barrier(teams[0], &actors[0].op), WEFT_PENDING);
    assert_status(troupe_await(troupe, &actors[0].op, SECOND), WEFT_ERR_PEER_CLOSED);
    weft_team_close(teams[0]);
    for (int rank = 0; rank < 2 && !by("split"); rank++) {
        make(troupe, rank, 2, &teams[rank]);
        (void)weft_barrier(teams[rank], &actors[rank].op);
        sim_run(troupe->sim, SECOND);
    }
    for (int rank = 0; rank < 2 && !by("split"); rank++) {
        assert_ok(weft_test(&actors[rank].op));
        weft_team_close(teams[rank]);
    }
    troupe_close(troupe);
}

TEST(ids_in_any_order_and_number_give_the_same_teams) {
    enum { TEAMS = 400 };
    struct troupe *troupe = troupe_open(2, 1, NULL);
    uint64_t ids[TEAMS], identities[TEAMS];
    weft_team *team;
    for (int at = 0; at < TEAMS; at++) {
        ids[at] = random_below(3) ? (uint64_t)at : random_below(TEAMS);
        assert_ok(weft_team_select(troupe->actors[0].team, (int[]){0, 1}, 2, ids[at], &team));
        identities[at] = team->identity;
        weft_team_close(team);
        for (int earlier = 0; earlier < at; earlier++)
            assert_int_not_equal(identities[earlier], identities[at]);
    }
    for (uint64_t id = TEAMS; id--;) {
        for (int at = 0; at < TEAMS; at++) {
            if (ids[at] != id)
                continue;
            assert_ok(weft_team_select(troupe->actors[1].team, (int[]){0, 1}, 2, id, &team));
            assert_int_equal(team->identity, identities[at]);
            weft_team_close(team);
        }
    }
    troupe_close(troupe);
}

TEST(a_member_that_was_left_out_long_ago_makes_no_second_successor) {
    struct troupe *troupe = troupe_open(3, 1, NULL);
    struct actor *actors = troupe->actors;
    weft_team *parents[3], *teams[3];
    sim_partition(actors[2].transports, 1, SECOND);
    for (int rank = 0; rank < 2; rank++)
        assert_ok(weft_team_duplicate(actors[rank].team, &parents[rank]));
    for (int rank = 0; rank < 2; rank++)
        assert_status(weft_team_shrink(parents[rank], &teams[rank], &actors[rank].op),
                      WEFT_PENDING);
    for (int rank = 0; rank < 2; rank++) {
        assert_ok(troupe_await(troupe, &actors[rank].op, 600 * SECOND));
        assert_int_equal(weft_size(teams[rank]), 2);
    }
    for (int rank = 0; rank < 2; rank++) {
        weft_team_close(parents[rank]);
        weft_team_close(teams[rank]);
        forget_closed_teams(actors[rank].team, true);
    }
    sim_run(troupe->sim, 2 * SECOND);
    sim_partition(actors[2].transports, 0, SECOND);
    assert_ok(weft_team_duplicate(actors[2].team, &parents[2]));
    assert_status(weft_team_shrink(parents[2], &teams[2], &actors[2].op), WEFT_PENDING);
    assert_status(troupe_await(troupe, &actors[2].op, SECOND), WEFT_ERR_PEER_LOST);
    weft_team_close(parents[2]);
    troupe_close(troupe);
}

/* What a team costs to make, keep and close: bytes, messages and connections. */
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>

#include "cm/address.h"
#include "coll/crew.h"
#include "coll/team/members.h"
#include "core/worker.h"

enum { TEAMS = 100 };

static int64_t heap(void) {
    if (SANITIZED)
        return 0;
    struct mallinfo2 info = mallinfo2();
    return (int64_t)(info.uordblks + info.hblkhd);
}

static void expect_growth(const char *what, int64_t since, int64_t count, int64_t most) {
    int64_t each = (heap() - since) / count;
    printf("%s: %ld bytes each\n", what, each);
    assert_true(each <= most);
}

/* Rank 0 of a large team whose other members are only addresses. */
static weft_team *open_large(struct troupe *troupe, int size) {
    weft_address *addresses = test_alloc((size_t)size * sizeof *addresses);
    weft_team *team;
    addresses[0] = troupe->actors[0].transports->address;
    for (int rank = 1; rank < size; rank++)
        addresses[rank] = address_simulated(1000 + (uint64_t)rank, (uint32_t)rank / 128);
    assert_ok(weft_team_open(troupe->actors[0].worker,
                             WEFT_ARGS(weft_team_args, .members = size, .addresses = addresses),
                             &team, NULL));
    return team;
}

TEST(a_team_of_a_known_or_regular_list_takes_no_memory_for_its_members) {
    enum { SIZE = 20000 };
    struct troupe *troupe = troupe_open(1, 1, NULL);
    weft_team *parent = open_large(troupe, SIZE);
    weft_team *teams[3][TEAMS];
    int *ranks = test_alloc(SIZE * sizeof *ranks);
    int64_t before = heap();
    for (int at = 0; at < TEAMS; at++)
        assert_ok(weft_team_duplicate(parent, &teams[0][at]));
    expect_growth("duplicates", before, TEAMS, 2048);
    before = heap();
    for (int at = 0; at < TEAMS; at++) {
        for (int rank = 0; rank < SIZE / (at + 2); rank++)
            ranks[rank] = rank * (at + 2);
        assert_ok(weft_team_select(parent, ranks, SIZE / (at + 2), 0, &teams[1][at]));
    }
    expect_growth("regular lists", before, TEAMS, 2048);
    for (int rank = 0; rank < SIZE; rank++)
        ranks[rank] = rank ^ 1;
    before = heap();
    for (int at = 0; at < TEAMS; at++)
        assert_ok(weft_team_select(parent, ranks, SIZE, 0, &teams[2][at]));
    expect_growth("one irregular list", before, TEAMS, 2048 + SIZE * 4 / TEAMS);
    assert_int_equal(weft_rank(teams[2][7]), 1);
    assert_ptr_equal(weft_team_peer(teams[2][7], 8), weft_team_peer(teams[1][1], 3));
    weft_team_close(parent);
    for (int at = 0; at < 3 * TEAMS; at++)
        weft_team_close(teams[at % 3][at / 3]);
    troupe_close(troupe);
}

static void swap_teams(struct troupe *troupe, weft_team **teams) {
    for (int rank = 0; rank < troupe->size; rank++) {
        weft_team *old = troupe->actors[rank].team;
        troupe->actors[rank].team = teams[rank];
        teams[rank] = old;
    }
}

static void duplicate_and_run(struct troupe *troupe, weft_team **teams, struct recipe recipe) {
    for (int rank = 0; rank < troupe->size; rank++)
        assert_ok(weft_team_duplicate(troupe->actors[rank].team, &teams[rank]));
    swap_teams(troupe, teams);
    assert_true(troupe_run(troupe, recipe));
    swap_teams(troupe, teams);
}

TEST(idle_teams_share_their_plans_and_scratch) {
    enum { SIZE = 6 };
    struct troupe *troupe = troupe_open(SIZE, 1, NULL);
    struct recipe recipe = {.kind = WEFT_ALLREDUCE, .count = 32 * KIB, .in_place = true};
    weft_team *teams[TEAMS][SIZE] = {0};
    assert_true(troupe_run(troupe, recipe));
    int64_t before = heap();
    for (int at = 0; at < TEAMS; at++) {
        recipe.seed = (uint64_t)at;
        duplicate_and_run(troupe, teams[at], recipe);
    }
    expect_growth("teams that have carried 128 KiB", before, (int64_t)TEAMS * SIZE, 4096);
    for (int at = 0; at < TEAMS * SIZE; at++)
        weft_team_close(teams[at / SIZE][at % SIZE]);
    troupe_close(troupe);
}

TEST(a_duplicate_sends_only_the_messages_of_its_allreduce) {
    enum { SIZE = 40 };
    struct troupe *troupe = troupe_open(SIZE, 1, NULL);
    const struct recipe recipe = {.kind = WEFT_ALLREDUCE, .count = 2};
    weft_team *teams[SIZE] = {0};
    assert_true(troupe_run(troupe, recipe));
    struct sim_counts start = sim_counts(troupe->sim);
    assert_true(troupe_run(troupe, recipe));
    struct sim_counts middle = sim_counts(troupe->sim);
    duplicate_and_run(troupe, teams, recipe);
    for (int rank = 0; rank < SIZE; rank++)
        weft_team_close(teams[rank]);
    sim_run(troupe->sim, SECOND);
    assert_int_equal(sim_counts(troupe->sim).frames - middle.frames, middle.frames - start.frames);
    assert_int_equal(sim_counts(troupe->sim).links, start.links);
    troupe_close(troupe);
}

TEST(a_split_connects_each_member_to_few_others) {
    enum { SIZE = 256 };
    struct troupe *troupe = troupe_open(SIZE, 8, NULL);
    weft_team *teams[SIZE] = {0};
    for (int rank = 0; rank < SIZE; rank++)
        assert_true(weft_team_split(troupe->actors[rank].team, rank % 3, -rank, &teams[rank],
                                    &troupe->actors[rank].op) >= WEFT_OK);
    for (int rank = 0; rank < SIZE; rank++)
        assert_ok(troupe_await(troupe, &troupe->actors[rank].op, SECOND));
    sim_run(troupe->sim, SECOND);
    for (int rank = 0; rank < SIZE; rank++) {
        assert_true(troupe->actors[rank].worker->links <= 24);
        assert_null(teams[rank]->group->list);
        weft_team_close(teams[rank]);
    }
    troupe_close(troupe);
}

static void select_and_close(weft_team *parent, int other, uint64_t id) {
    weft_team *team;
    assert_ok(weft_team_select(parent, (int[]){0, other}, 2, id, &team));
    weft_team_close(team);
}

TEST(a_list_or_an_id_that_may_come_again_keeps_one_small_count) {
    enum { SIZE = 10000 };
    struct troupe *troupe = troupe_open(1, 1, NULL);
    weft_team *parent = open_large(troupe, SIZE);
    int64_t before = heap();
    for (int rank = 1; rank < SIZE; rank++)
        select_and_close(parent, rank, 0);
    expect_growth("lists", before, SIZE, 13);
    before = heap();
    for (uint64_t at = 0; at < SIZE; at++)
        select_and_close(parent, 1, hash_u64(at));
    expect_growth("irregular ids", before, SIZE, 15);
    weft_team_close(parent);
    troupe_close(troupe);
}

TEST(a_tally_keeps_small_and_large_counts) {
    struct tally tally = {0};
    for (uint64_t count = 1; count <= 40; count++)
        for (uint64_t key = count; key < 500; key++)
            assert_true(tally_set(&tally, hash_u64(key), count));
    for (uint64_t key = 0; key < 600; key++)
        assert_int_equal(tally_get(&tally, hash_u64(key)), key < 500 ? min_u64(key, 40) : 0);
    tally_free(&tally);
}

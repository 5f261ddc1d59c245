/* weft_team_shrink(): the survivors agree, whatever else happens meanwhile. */
#include "cm/address.h"
#include "coll/crew.h"

enum { MOST = 40 };

#define PATIENCE (30 * SECOND)

static weft_team *shrunk[MOST];

static void post_shrink(struct troupe *troupe, int rank) {
    struct actor *actor = &troupe->actors[rank];
    assert_true(weft_team_shrink(actor->team, &shrunk[rank], &actor->op) >= WEFT_OK);
}

/* The first ranks of a new team's members, as bits. */
static uint64_t members_of(const struct troupe *troupe, int rank) {
    uint64_t members = 0;
    for (int at = 0; at < weft_size(shrunk[rank]); at++) {
        weft_peer_info info = {.size = sizeof info};
        assert_ok(weft_peer_query(weft_team_peer(shrunk[rank], at), &info));
        int old = 0;
        while (old < troupe->size &&
               address_identity(&troupe->actors[old].transports->address) != info.identity)
            old++;
        assert_true(old < troupe->size && members >> old == 0);
        members |= (uint64_t)1 << old;
    }
    return members;
}

/* The ranks in `callers` must all get one team, which replaces their old one. Returns its members.
 */
static uint64_t await_agreement(struct troupe *troupe, uint64_t callers, uint64_t within) {
    uint64_t agreed = 0;
    for (int rank = 0; rank < troupe->size; rank++) {
        if (!(callers >> rank & 1))
            continue;
        if (troupe_await(troupe, &troupe->actors[rank].op, within) != WEFT_OK)
            test_fail("rank %d: %s", rank, weft_op_error(&troupe->actors[rank].op));
        agreed = agreed ? agreed : members_of(troupe, rank);
        assert_int_equal(members_of(troupe, rank), agreed);
        weft_team_close(troupe->actors[rank].team);
        troupe->actors[rank].team = shrunk[rank];
    }
    assert_int_equal(agreed & callers, callers);
    return agreed;
}

static void assert_team_works(struct troupe *troupe, uint64_t members) {
    for (int rank = 0; rank < troupe->size; rank++)
        if (members >> rank & 1)
            troupe_post(troupe, rank, (struct recipe){.kind = WEFT_ALLREDUCE, .count = 9});
    for (int rank = 0; rank < troupe->size; rank++) {
        if (members >> rank & 1) {
            assert_ok(troupe_await(troupe, &troupe->actors[rank].op, SECOND));
            sample_check(&troupe->actors[rank].sample);
        }
    }
}

static uint64_t shrink_among(struct troupe *troupe, uint64_t callers, uint64_t within) {
    for (int rank = 0; rank < troupe->size; rank++)
        if (callers >> rank & 1)
            post_shrink(troupe, rank);
    return await_agreement(troupe, callers, within);
}

TEST(any_number_of_survivors_go_on_when_the_rest_are_dead) {
    for (uint64_t alive = 1; alive < 32; alive++) {
        struct troupe *troupe = troupe_open(5, 1, NULL);
        if (alive % 2)
            troupe_run(troupe, (struct recipe){.kind = WEFT_BARRIER});
        for (int rank = 0; rank < 5; rank++)
            if (!(alive >> rank & 1))
                sim_kill(troupe->actors[rank].transports, MILLISECOND);
        assert_int_equal(shrink_among(troupe, alive, SECOND), alive);
        assert_team_works(troupe, alive);
        troupe_close(troupe);
    }
}

TEST(survivors_agree_although_more_die_meanwhile) {
    for (uint64_t seed = test_seed() * 1000; seed < test_seed() * 1000 + 300; seed++) {
        int size = seed % 50 ? 4 + (int)(seed % 6) : MOST;
        struct troupe *troupe =
            troupe_open(size, 1, &(struct sim_options){.seed = seed, .jitter_ns = 5 * MILLISECOND});
        uint64_t alive = ((uint64_t)1 << size) - 1;
        for (int rank = 0; rank < size; rank++) {
            shrunk[rank] = NULL;
            post_shrink(troupe, rank);
        }
        for (int deaths = 0; deaths < 3; deaths++) {
            /* The leader, more often than not. */
            int rank = random_below(3) ? __builtin_ctzll(alive) : (int)random_below((uint64_t)size);
            sim_run(troupe->sim, random_below(35 * MILLISECOND));
            if (alive >> rank & 1) {
                sim_kill(troupe->actors[rank].transports, random_below(10 * MILLISECOND));
                weft_cancel(&troupe->actors[rank].op);
                weft_team_close(shrunk[rank]);
            }
            alive &= ~((uint64_t)1 << rank);
        }
        if (await_agreement(troupe, alive, SECOND) != alive)
            shrink_among(troupe, alive, SECOND);
        assert_team_works(troupe, alive);
        troupe_close(troupe);
    }
}

static weft_status shrink_alone(struct troupe *troupe, int rank) {
    (void)!weft_team_shrink(troupe->actors[rank].team, &shrunk[rank], &troupe->actors[rank].op);
    return troupe_await(troupe, &troupe->actors[rank].op, 3 * PATIENCE);
}

static void kill_rank(struct troupe *troupe, int rank) {
    sim_kill(troupe->actors[rank].transports, MILLISECOND);
}

static void connect_ranks(struct troupe *troupe, int a, int b) {
    assert_ok(weft_send(weft_team_peer(troupe->actors[a].team, b), "", 0, 99, NULL));
    assert_ok(weft_recv(troupe->actors[b].worker, weft_team_peer(troupe->actors[b].team, a), NULL,
                        0, 99, NULL));
}

static void keep_wait(void *text, const weft_fact *fact) {
    if (fact->kind == WEFT_FACT_WAIT && strcmp(fact->name, "shrink") == 0)
        *(const char **)text = test_format("%s %s", fact->value, fact->note);
}

TEST(a_member_that_computes_is_waited_for) {
    for (int busy = 0; busy < 3; busy++) {
        struct troupe *troupe = troupe_open(4, 1, NULL);
        kill_rank(troupe, 3);
        sim_pause(troupe->actors[busy].transports, true);
        for (int rank = 0; rank < 3; rank++)
            if (rank != busy)
                post_shrink(troupe, rank);
        sim_run(troupe->sim, 10 * PATIENCE);
        const char *wait = "";
        assert_ok(weft_worker_describe(troupe->actors[!busy].worker, keep_wait, (void *)&wait));
        assert_contains(wait, test_format("rank %d is awaited", busy));
        sim_pause(troupe->actors[busy].transports, false);
        post_shrink(troupe, busy);
        assert_int_equal(await_agreement(troupe, 7, SECOND), 7);
        assert_team_works(troupe, 7);
        troupe_close(troupe);
    }
}

TEST(a_majority_leaves_out_the_silent_who_learn_of_it_later) {
    for (int silent = 0; silent < 5; silent += 2) {
        struct troupe *troupe = troupe_open(5, 1, NULL);
        uint64_t others = 31 & ~((uint64_t)1 << silent);
        struct actor *late = &troupe->actors[silent];
        troupe_run(troupe, (struct recipe){.kind = WEFT_ALLTOALL, .count = 1});
        sim_partition(late->transports, 1, PATIENCE);
        assert_int_equal(shrink_among(troupe, others, 3 * PATIENCE), others);
        assert_status(shrink_alone(troupe, silent), WEFT_ERR_PEER_LOST);
        sim_run(troupe->sim, PATIENCE);
        sim_partition(late->transports, 0, PATIENCE);
        assert_status(shrink_alone(troupe, silent), WEFT_ERR_REJECTED);
        assert_contains(weft_op_error(&late->op), test_format("without rank %d", silent));
        assert_null(shrunk[silent]);
        assert_team_works(troupe, others);
        troupe_close(troupe);
    }
}

TEST(half_of_a_team_may_not_leave_out_a_silent_half) {
    struct troupe *troupe = troupe_open(4, 2, NULL);
    for (int rank = 2; rank < 4; rank++)
        sim_partition(troupe->actors[rank].transports, 1, PATIENCE);
    for (int rank = 0; rank < 4; rank++)
        post_shrink(troupe, rank);
    for (int rank = 0; rank < 4; rank++) {
        weft_op *op = &troupe->actors[rank].op;
        assert_status(troupe_await(troupe, op, 3 * PATIENCE), WEFT_ERR_PEER_LOST);
        assert_contains(weft_op_error(op), "no majority");
    }
    troupe_close(troupe);
}

TEST(one_that_was_left_out_does_not_go_on_when_the_others_have_ended) {
    struct troupe *troupe = troupe_open_on(3, (int[]){0, 0, 0}, NULL);
    for (int rank = 0; rank < 2; rank++)
        weft_peer_close(weft_team_peer(troupe->actors[rank].team, 2));
    sim_pause(troupe->actors[2].transports, true);
    assert_int_equal(shrink_among(troupe, 3, 5 * SECOND), 3);
    kill_rank(troupe, 0);
    kill_rank(troupe, 1);
    sim_run(troupe->sim, SECOND);
    sim_pause(troupe->actors[2].transports, false);
    assert_status(shrink_alone(troupe, 2), WEFT_ERR_REJECTED);
    troupe_close(troupe);
}

TEST(a_goodbye_to_one_member_is_no_death) {
    struct troupe *troupe = troupe_open(3, 1, NULL);
    for (int rank = 1; rank < 3; rank++) {
        connect_ranks(troupe, rank, 0);
        weft_peer_close(weft_team_peer(troupe->actors[rank].team, 0));
    }
    sim_run(troupe->sim, SECOND);
    assert_status(shrink_alone(troupe, 0), WEFT_ERR_PEER_LOST);
    assert_int_equal(shrink_among(troupe, 6, SECOND), 6);
    assert_status(shrink_alone(troupe, 0), WEFT_ERR_REJECTED);
    troupe_close(troupe);
}

TEST(of_two_members_that_have_lost_each_other_one_goes_on) {
    struct troupe *troupe = troupe_open(4, 1, NULL);
    connect_ranks(troupe, 1, 2);
    sim_sever(troupe->actors[1].transports, troupe->actors[2].transports, MILLISECOND);
    sim_run(troupe->sim, SECOND);
    post_shrink(troupe, 2);
    assert_int_equal(shrink_among(troupe, 11, SECOND), 11);
    assert_status(troupe_await(troupe, &troupe->actors[2].op, SECOND), WEFT_ERR_REJECTED);
    assert_team_works(troupe, 11);
    troupe_close(troupe);
}

/* Too large for all to connect to all, and only rank 1 shares a host with the dead. */
TEST(a_member_on_their_host_confirms_the_deaths_of_most) {
    int hosts[MOST] = {0};
    for (int rank = 1; rank < MOST; rank++)
        hosts[rank] = 1;
    struct troupe *troupe = troupe_open_on(MOST, hosts, &(struct sim_options){.firewalls = true});
    for (int rank = 2; rank < MOST; rank++)
        kill_rank(troupe, rank);
    assert_int_equal(shrink_among(troupe, 3, 5 * SECOND), 3);
    assert_team_works(troupe, 3);
    troupe_close(troupe);
}

TEST(a_death_on_another_host_needs_a_witness) {
    for (int witnessed = 0; witnessed < 2; witnessed++) {
        struct troupe *troupe = troupe_open(4, 1, &(struct sim_options){.firewalls = true});
        for (int rank = 2; rank < 4; rank++) {
            if (witnessed)
                connect_ranks(troupe, 1, rank);
            kill_rank(troupe, rank);
        }
        post_shrink(troupe, 1);
        assert_status(shrink_alone(troupe, 0), witnessed ? WEFT_OK : WEFT_ERR_PEER_LOST);
        assert_status(troupe_await(troupe, &troupe->actors[1].op, SECOND),
                      troupe->actors[0].op.status);
        weft_team_close(shrunk[0]);
        weft_team_close(shrunk[1]);
        troupe_close(troupe);
    }
}

/* Rank 1 gets no further than the second broadcast, which its root and rank 2 finish. */
TEST(all_go_on_at_the_first_call_that_one_did_not_finish) {
    struct troupe *troupe = troupe_open(3, 1, NULL);
    weft_op ops[3][3] = {0};
    int32_t values[3][3] = {{0}};
    for (int rank = 0; rank < 3; rank++)
        for (int call = 0; call < (rank == 1 ? 1 : 3); call++)
            assert_true(weft_broadcast(troupe->actors[rank].team, &values[rank][call], 1, WEFT_I32,
                                       0, &ops[rank][call]) >= WEFT_OK);
    assert_ok(troupe_await(troupe, &ops[0][2], SECOND));
    assert_int_equal(weft_team_next_call(troupe->actors[0].team), 3);
    for (uint64_t expected = 1; expected < 3; expected++) {
        assert_int_equal(shrink_among(troupe, 7, SECOND), 7);
        for (int rank = 0; rank < 3; rank++)
            assert_int_equal(weft_team_next_call(troupe->actors[rank].team), expected);
        assert_team_works(troupe, 7);
    }
    troupe_close(troupe);
}

TEST(a_call_in_flight_counts_once_it_has_ended) {
    struct troupe *troupe = troupe_open(3, 1, NULL);
    weft_op barriers[3] = {0};
    for (int rank = 0; rank < 3; rank++) {
        assert_true(weft_barrier(troupe->actors[rank].team, &barriers[rank]) >= WEFT_OK);
        post_shrink(troupe, rank);
    }
    assert_int_equal(await_agreement(troupe, 7, SECOND), 7);
    for (int rank = 0; rank < 3; rank++) {
        assert_ok(weft_test(&barriers[rank]));
        assert_int_equal(weft_team_next_call(troupe->actors[rank].team), 1);
    }
    troupe_close(troupe);
}

TEST(a_shrink_that_expired_can_be_tried_again) {
    struct troupe *troupe = troupe_open(3, 1, NULL);
    for (int rank = 0; rank < 2; rank++) {
        weft_op *op = &troupe->actors[rank].op;
        op->timeout_ns = 100 * MILLISECOND;
        post_shrink(troupe, rank);
        assert_status(troupe_await(troupe, op, SECOND), WEFT_ERR_TIMEOUT);
    }
    assert_status(weft_barrier(troupe->actors[2].team, NULL), WEFT_ERR_CANCELLED);
    assert_contains(weft_last_error(), "rank 0 is shrinking the team");
    assert_int_equal(shrink_among(troupe, 7, SECOND), 7);
    assert_team_works(troupe, 7);
    troupe_close(troupe);
}

static void survive_two_deaths(weft_team *world) {
    int rank = weft_rank(world);
    weft_team *team;
    ranks_expect_kill(0);
    ranks_expect_kill(3);
    assert_ok(weft_team_duplicate(world, &team));
    int32_t sum = 0;
    for (int round = 0; sum != 1 + 2 + 4 || weft_size(team) != 3; round++) {
        if (round >= 20 && rank == 3)
            ranks_kill(3);
        if (weft_allreduce(team, &rank, &sum, 1, WEFT_I32, WEFT_SUM, NULL) == WEFT_OK)
            continue;
        if (rank == 0)
            ranks_kill(0);
        weft_team *next;
        assert_ok(weft_team_shrink(team, &next, NULL));
        weft_team_close(team);
        team = next;
        sum = 0;
    }
    assert_int_equal(weft_rank(team), rank / 2);
    weft_team_close(team);
}

TEST_EACH(a_loop_survives_killed_processes, crew_transports) {
    crew_run(5, survive_two_deaths);
}

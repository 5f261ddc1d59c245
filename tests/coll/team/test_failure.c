/* Death, goodbyes, disagreement, deadlines and cancelling: every call ends, and says why. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "coll/crew.h"

static const struct recipe allreduce = {.kind = WEFT_ALLREDUCE, .count = 4};

static void post_all_but(struct troupe *troupe, int absent, struct recipe recipe) {
    for (int rank = 0; rank < troupe->size; rank++)
        if (rank != absent)
            troupe_post(troupe, rank, recipe);
}

static void expect_all_but(struct troupe *troupe, int absent, weft_status status,
                           const char *words) {
    uint64_t start = sim_now(troupe->sim);
    for (int rank = 0; rank < troupe->size; rank++)
        if (rank != absent)
            troupe_expect(troupe, rank, status, words);
    assert_true(sim_now(troupe->sim) - start < SECOND);
}

static void leave(struct actor *actor) {
    weft_team_close(actor->team);
    weft_worker_close(actor->worker);
    actor->team = NULL;
}

/* ---- Death ---- */

TEST(a_death_reaches_members_that_never_talked_to_the_dead) {
    const char *const algorithms[] = {NULL, "ring", "knomial"};
    for (size_t at = 0; at < COUNT_OF(algorithms); at++) {
        struct troupe *troupe = troupe_open(70, 1, NULL);
        sim_kill(troupe->actors[2].transports, MILLISECOND);
        post_all_but(
            troupe, 2,
            (struct recipe){.kind = WEFT_ALLREDUCE, .count = 100, .algorithm = algorithms[at]});
        expect_all_but(troupe, 2, WEFT_ERR_PEER_LOST, "rank 2 is lost");
        post_all_but(troupe, 2, (struct recipe){.kind = WEFT_BARRIER});
        expect_all_but(troupe, 2, WEFT_ERR_PEER_LOST, "rank 2 is lost");
        troupe_close(troupe);
    }
}

TEST(a_member_that_closed_a_peer_and_connects_anew_is_told_of_the_loss) {
    struct troupe *troupe = troupe_open(2, 1, NULL);
    weft_peer *peer;
    assert_ok(weft_peer_open(troupe->actors[0].worker, &troupe->actors[1].transports->address,
                             sizeof(weft_address), &peer));
    assert_ok(weft_send(weft_team_peer(troupe->actors[1].team, 0), NULL, 0, 0, NULL));
    sim_run(troupe->sim, MILLISECOND);
    weft_peer_close(peer);
    weft_peer_release(peer);
    sim_run(troupe->sim, MILLISECOND);
    troupe_post(troupe, 0, allreduce);
    troupe_expect(troupe, 0, WEFT_ERR_PEER_LOST, "between rank 1 and rank 0 has ended once");
    troupe_close(troupe);
}

TEST(a_death_is_seen_while_the_dead_members_partners_compute) {
    struct troupe *troupe = troupe_open(6, 1, NULL);
    struct recipe through_root = {
        .kind = WEFT_ALLREDUCE, .count = 1, .algorithm = "knomial radix=8"};
    assert_true(troupe_run(troupe, through_root));
    sim_run(troupe->sim, SECOND);
    sim_pause(troupe->actors[0].transports, true);
    sim_kill(troupe->actors[2].transports, MILLISECOND);
    troupe_post(troupe, 5, through_root);
    troupe_expect(troupe, 5, WEFT_ERR_PEER_LOST, "rank 2 is lost");
    troupe_close(troupe);
}

/* Every third is a one-sided alltoall, and every third may have some other algorithm forced. */
static struct recipe any_recipe(uint64_t seed, int size, uint64_t most) {
    struct recipe recipe = recipe_from(seed, size, most);
    uint64_t draw = hash_u64(~seed);
    if (draw % 3 == 0)
        return (struct recipe){WEFT_ALLTOALL, recipe.count, 0, false, "one_sided", seed};
    const char *name = weft_collective_algorithm(recipe.kind, (int)(draw / 3 % 6));
    if (draw % 3 == 1 && name && !strstr("neighbour one_sided leaders rails levels", name))
        recipe.algorithm = test_format("%s fragment=20K", name);
    return recipe;
}

TEST(a_death_at_any_moment_gives_right_data_or_its_name) {
    for (uint64_t seed = test_seed() * 1000; seed < test_seed() * 1000 + 150; seed++) {
        int size = 3 + (int)(seed % 6);
        struct troupe *troupe = troupe_open(
            size, 2,
            &(struct sim_options){.seed = seed, .jitter_ns = 9000, .cma_controls = seed % 2});
        post_all_but(troupe, -1, any_recipe(seed, size, 60000));
        sim_run(troupe->sim, random_below(60 * MICROSECOND));
        sim_kill(troupe->actors[2].transports, random_below(MILLISECOND));
        for (int rank = 0; rank < size; rank++) {
            if (rank == 2)
                continue;
            if (troupe_await(troupe, &troupe->actors[rank].op, SECOND) == WEFT_OK)
                sample_check(&troupe->actors[rank].sample);
            else
                troupe_expect(troupe, rank, WEFT_ERR_PEER_LOST, "rank 2 is lost");
        }
        leave(&troupe->actors[2]);
        sample_free(&troupe->actors[2].sample);
        troupe_close(troupe);
    }
}

TEST(a_member_that_leaves_a_failed_team_passes_on_the_first_cause) {
    struct troupe *troupe = troupe_open(20, 1, NULL);
    struct recipe ring = {.kind = WEFT_ALLREDUCE, .count = 40, .algorithm = "ring"};
    sim_kill(troupe->actors[2].transports, MILLISECOND);
    for (int rank = 3; rank < 22; rank++) {
        troupe_post(troupe, rank % 20, ring);
        troupe_expect(troupe, rank % 20, WEFT_ERR_PEER_LOST, "rank 2 is lost");
        leave(&troupe->actors[rank % 20]);
    }
    troupe_close(troupe);
}

static void outlive_rank_2(weft_team *world) {
    static int32_t data[20000];
    ranks_expect_kill(2);
    for (int round = 0; round < 5; round++)
        sample_run(world, allreduce);
    ranks_meet();
    if (weft_rank(world) == 2)
        ranks_kill(2);
    ranks_await_end(2);
    assert_status(weft_allreduce(world, data, data, COUNT_OF(data), WEFT_I32, WEFT_SUM, NULL),
                  WEFT_ERR_PEER_LOST);
    assert_contains(weft_last_error(), "rank 2 is lost");
    assert_status(weft_barrier(world, NULL), WEFT_ERR_PEER_LOST);
    assert_contains(weft_last_error(), "rank 2 is lost");
}

TEST_EACH(a_killed_process_is_named_at_every_survivor, crew_transports) {
    crew_run(6, outlive_rank_2);
}

/* ---- Goodbyes ---- */

static void finish_and_go(weft_team *world) {
    if (weft_rank(world) == 3)
        sleep_ms(150);
    for (uint64_t round = 0; round < 3; round++)
        sample_run(world, (struct recipe){.kind = WEFT_BROADCAST, .count = 10, .seed = round});
}

TEST_EACH(a_goodbye_after_finished_collectives_harms_nobody, crew_transports) {
    crew_run(5, finish_and_go);
}

TEST(members_may_leave_the_moment_that_they_finish) {
    for (uint64_t seed = test_seed() * 1000; seed < test_seed() * 1000 + 60; seed++) {
        struct troupe *troupe =
            troupe_open(6, 1, &(struct sim_options){.seed = seed, .jitter_ns = 150 * MILLISECOND});
        post_all_but(troupe, -1, any_recipe(seed, 6, 100));
        for (int left = 0; left < 6;) {
            int before = left;
            for (struct actor *actor = troupe->actors; actor < troupe->actors + 6; actor++) {
                if (!actor->team || weft_test(&actor->op) == WEFT_PENDING)
                    continue;
                assert_string_equal(weft_op_error(&actor->op), "");
                sample_check(&actor->sample);
                leave(actor);
                left++;
            }
            assert_true(left > before || sim_step(troupe->sim));
        }
        troupe_close(troupe);
    }
}

TEST(a_later_calls_failure_spares_an_earlier_one) {
    struct troupe *troupe = troupe_open(3, 1, NULL);
    struct recipe broadcast = {.kind = WEFT_BROADCAST, .count = 5};
    troupe_run(troupe, allreduce);
    sim_pause(troupe->actors[2].transports, true);
    post_all_but(troupe, 2, broadcast);
    for (int rank = 0; rank < 2; rank++) {
        assert_ok(troupe_await(troupe, &troupe->actors[rank].op, SECOND));
        sample_check(&troupe->actors[rank].sample);
    }
    leave(&troupe->actors[0]);
    troupe_post(troupe, 1, allreduce);
    troupe_expect(troupe, 1, WEFT_ERR_PEER_CLOSED, "rank 0 left");
    sim_pause(troupe->actors[2].transports, false);
    sim_run(troupe->sim, SECOND);
    sample_run(troupe->actors[2].team, broadcast);
    troupe_post(troupe, 2, allreduce);
    troupe_expect(troupe, 2, WEFT_ERR_PEER_CLOSED, "rank 0 left");
    troupe_close(troupe);
}

TEST(a_member_that_closes_only_the_team_is_noticed) {
    struct troupe *troupe = troupe_open(5, 1, NULL);
    weft_team_close(troupe->actors[3].team);
    troupe->actors[3].team = NULL;
    post_all_but(troupe, 3, allreduce);
    expect_all_but(troupe, 3, WEFT_ERR_PEER_CLOSED, "rank 3 closed the team");
    troupe_close(troupe);
}

TEST(a_member_that_seals_the_team_finishes_its_calls_and_no_others) {
    struct troupe *troupe = troupe_open(2, 1, NULL);
    troupe_post(troupe, 0, allreduce);
    weft_team_seal(troupe->actors[0].team);
    sim_run(troupe->sim, SECOND);
    sample_run(troupe->actors[1].team, allreduce);
    assert_ok(troupe_await(troupe, &troupe->actors[0].op, SECOND));
    sample_check(&troupe->actors[0].sample);
    troupe_post(troupe, 1, allreduce);
    troupe_expect(troupe, 1, WEFT_ERR_PEER_CLOSED, "rank 0 closed the team");
    troupe_close(troupe);
}

static void go_early(weft_team *world) {
    sample_run(world, allreduce);
    if (weft_rank(world) == 1)
        return;
    assert_true(weft_barrier(world, NULL) < WEFT_OK);
    assert_contains(weft_last_error(), "rank 1 ");
}

TEST_EACH(a_member_that_leaves_early_is_named, crew_transports) {
    crew_run(4, go_early);
}

/* ---- Disagreement ---- */

static const struct quarrel {
    const char *field;
    weft_collective_args odd; /* what is not zero replaces the others' argument */
} quarrels[] = {
    {"the count (", {.count = 5}},
    {"the count", {.count = 100000}},
    {"the type (", {.type = WEFT_F32}},
    {"the operation (", {.reduction = WEFT_MAX}},
    {"the collective (", {.kind = WEFT_BARRIER}},
    {"the collective (", {.kind = WEFT_ALLGATHER}},
    {"the algorithm", {.algorithm = "ring"}},
};

static weft_status quarrel_post(weft_team *team, const struct quarrel *quarrel, int odd_rank,
                                weft_op *op) {
    const weft_collective_args *odd = &quarrel->odd;
    weft_collective_args args =
        *WEFT_ARGS(weft_collective_args, .flags = WEFT_IN_PLACE, .kind = WEFT_ALLREDUCE,
                   .out = test_alloc(4 * (odd->count + 100)), .count = 4, .type = WEFT_I32,
                   .reduction = WEFT_SUM);
    if (weft_rank(team) == odd_rank) {
        args.kind = odd->kind ? odd->kind : args.kind;
        args.count = odd->count ? odd->count : args.count;
        args.type = odd->type ? odd->type : args.type;
        args.reduction = odd->reduction ? odd->reduction : args.reduction;
        args.algorithm = odd->algorithm;
    }
    return weft_collective_with(team, &args, op);
}

TEST(every_member_learns_which_field_differs) {
    for (size_t at = 0; at < 3 * COUNT_OF(quarrels); at++) {
        const struct quarrel *quarrel = &quarrels[at / 3];
        int size = (int[]){2, 7, 20}[at % 3];
        int odd_rank = (int)random_below((uint64_t)size);
        struct troupe *troupe = troupe_open(size, 1, NULL);
        for (int rank = 0; rank < size; rank++)
            quarrel_post(troupe->actors[rank].team, quarrel, odd_rank, &troupe->actors[rank].op);
        expect_all_but(troupe, -1, WEFT_ERR_MISMATCH, quarrel->field);
        expect_all_but(troupe, -1, WEFT_ERR_MISMATCH, test_format("rank %d ", odd_rank));
        troupe_close(troupe);
    }
}

static void quarrel_on_duplicates(weft_team *world) {
    for (size_t at = 0; at < COUNT_OF(quarrels); at++) {
        weft_team *team;
        assert_ok(weft_team_duplicate(world, &team));
        if (at % 2)
            assert_ok(weft_barrier(team, NULL));
        assert_status(quarrel_post(team, &quarrels[at], 2, NULL), WEFT_ERR_MISMATCH);
        assert_contains(weft_last_error(), quarrels[at].field);
        assert_contains(weft_last_error(), "rank 2 ");
        weft_team_close(team);
    }
    sample_run(world, allreduce);
}

TEST_EACH(disagreement_between_processes_fails_only_that_team, crew_transports) {
    crew_run(4, quarrel_on_duplicates);
}

TEST(any_two_radixes_or_fragment_sizes_are_told_apart) {
    for (int step = 1; step <= 124; step++) {
        struct troupe *troupe = troupe_open(2, 1, NULL);
        struct recipe recipe = {.kind = WEFT_ALLREDUCE, .count = 4, .algorithm = "knomial radix=2"};
        troupe_post(troupe, 0, recipe);
        recipe.algorithm = step <= 62 ? test_format("knomial radix=%d", step + 2)
                                      : test_format("knomial radix=2 fragment=%dK", step);
        troupe_post(troupe, 1, recipe);
        expect_all_but(troupe, -1, WEFT_ERR_MISMATCH, "the algorithm");
        troupe_close(troupe);
    }
}

TEST(an_empty_call_is_checked_too) {
    struct troupe *troupe = troupe_open(4, 1, NULL);
    post_all_but(troupe, 1, allreduce);
    troupe_post(troupe, 1, (struct recipe){.kind = WEFT_ALLREDUCE, .count = 0});
    expect_all_but(troupe, -1, WEFT_ERR_MISMATCH, "the count");
    troupe_close(troupe);
}

TEST(members_that_all_wait_for_another_root_do_not_hang) {
    struct troupe *troupe = troupe_open(5, 1, NULL);
    for (int rank = 0; rank < 5; rank++)
        troupe_post(troupe, rank,
                    (struct recipe){.kind = WEFT_BROADCAST, .count = 3, .root = (rank + 1) % 5});
    expect_all_but(troupe, -1, WEFT_ERR_MISMATCH, "the root");
    troupe_close(troupe);
}

TEST(a_member_that_ran_far_ahead_does_not_leave_another_hanging) {
    struct troupe *troupe = troupe_open(3, 1, NULL);
    struct recipe to_0 = {.kind = WEFT_GATHER, .count = 1, .algorithm = "linear"};
    for (int round = 0; round < 200; round++)
        sample_run(troupe->actors[1].team, to_0);
    troupe_post(
        troupe, 2,
        (struct recipe){.kind = WEFT_SCATTER, .count = 1, .root = 1, .algorithm = "linear"});
    troupe_expect(troupe, 2, WEFT_ERR_MISMATCH, "rank 1 and rank 2 disagree on the collective");
    troupe_close(troupe);
}

static weft_status post_on_all(struct actor *actor, weft_collective_kind kind, int root,
                               uint64_t tag, weft_op *op) {
    return weft_collective_with(actor->team,
                                WEFT_ARGS(weft_collective_args, .kind = kind, .root = root,
                                          .type = WEFT_U8, .subset = {0, 1, 3, tag}),
                                op);
}

TEST(nor_does_one_that_ran_far_ahead_on_a_subset) {
    struct troupe *troupe = troupe_open(3, 1, NULL);
    struct actor *actors = troupe->actors;
    for (int round = 0; round < 200; round++)
        assert_ok(post_on_all(&actors[1], WEFT_GATHER, 0, 7, NULL));
    post_on_all(&actors[2], WEFT_SCATTER, 1, 7, &actors[2].op);
    troupe_expect(troupe, 2, WEFT_ERR_MISMATCH, "rank 1 and rank 2 disagree on the collective");
    troupe_close(troupe);
}

TEST(a_disagreement_is_found_behind_many_subsets_that_wait) {
    struct troupe *troupe = troupe_open(3, 1, NULL);
    weft_op waiting[2][40] = {0};
    for (int rank = 0; rank < 2; rank++) {
        struct actor *actor = &troupe->actors[rank];
        for (uint64_t tag = 0; tag < COUNT_OF(waiting[rank]); tag++)
            assert_status(post_on_all(actor, WEFT_SCATTER, 2, tag, &waiting[rank][tag]),
                          WEFT_PENDING);
    }
    sim_run(troupe->sim, 2 * SECOND);
    for (int rank = 0; rank < 2; rank++)
        post_on_all(&troupe->actors[rank], WEFT_SCATTER, !rank, 99, &troupe->actors[rank].op);
    expect_all_but(troupe, 2, WEFT_ERR_MISMATCH, "the root");
    troupe_close(troupe);
}

TEST(any_two_different_calls_end_without_wrong_data) {
    for (uint64_t seed = test_seed() * 1000; seed < test_seed() * 1000 + 200; seed++) {
        int size = 2 + (int)(seed % 7);
        int odd_rank = (int)random_below((uint64_t)size);
        struct recipe usual = recipe_from(seed, size, 30000);
        struct recipe odd = usual;
        if (seed % 3 == 0)
            odd.count = usual.count * 9 + 1;
        else if (seed % 3 == 1)
            odd.root = (usual.root + 1) % size;
        else
            odd.kind = usual.kind % WEFT_SCAN + 1;
        struct troupe *troupe = troupe_open(size, 3, &(struct sim_options){.seed = seed});
        post_all_but(troupe, odd_rank, usual);
        troupe_post(troupe, odd_rank, odd);
        for (int rank = 0; rank < size; rank++) {
            if (troupe_await(troupe, &troupe->actors[rank].op, SECOND) == WEFT_OK)
                sample_check(&troupe->actors[rank].sample);
            else
                troupe_expect(troupe, rank, WEFT_ERR_MISMATCH, "disagree on the");
        }
        troupe_close(troupe);
    }
}

static void differ_in_tables(int rank, void *arg) {
    const char *settings[] = {rank == 1 ? arg : NULL, NULL};
    weft_context *context;
    weft_worker *worker;
    weft_team *team;
    weft_address own;
    weft_address all[3];
    assert_ok(weft_context_open(WEFT_ARGS(weft_context_args, .settings = settings), &context));
    assert_ok(weft_worker_open(context, NULL, &worker));
    assert_ok(weft_worker_address(worker, &own));
    ranks_share(&own, sizeof own, all);
    assert_ok(weft_team_open(worker, WEFT_ARGS(weft_team_args, .members = 3, .addresses = all),
                             &team, NULL));
    assert_status(weft_barrier(team, NULL), WEFT_ERR_MISMATCH);
    assert_contains(weft_last_error(), "selection table");
    weft_team_close(team);
    weft_worker_close(worker);
    weft_context_close(context);
}

TEST(members_whose_tables_differ_are_told_so) {
    FILE *file = fopen("table", "we");
    assert_non_null(file);
    assert_true(fputs("weft-tuning 1\nscan any any any ring\n", file) >= 0);
    assert_int_equal(fclose(file), 0);
    assert_int_equal(setenv("WEFT_INTERFACES", "lo", 1), 0);
    ranks_run(3, differ_in_tables, "WEFT_TUNING=table");
}

/* ---- Ending early ---- */

TEST(a_deadline_fails_the_team_and_names_who_was_awaited) {
    struct troupe *troupe = troupe_open(2, 1, NULL);
    troupe->actors[0].op.timeout_ns = 300 * MILLISECOND;
    troupe_post(troupe, 0, allreduce);
    sim_run(troupe->sim, 290 * MILLISECOND);
    assert_status(weft_test(&troupe->actors[0].op), WEFT_PENDING);
    troupe_expect(troupe, 0, WEFT_ERR_TIMEOUT, "waited for rank 1");
    sim_run(troupe->sim, MILLISECOND);
    troupe_post(troupe, 1, allreduce);
    troupe_expect(troupe, 1, WEFT_ERR_TIMEOUT, "the deadline of rank 0");
    troupe_close(troupe);
}

TEST(a_deadline_ends_a_call_whose_sender_stops_halfway) {
    struct troupe *troupe = troupe_open(2, 1, &(struct sim_options){.capacity = 32 * KIB});
    troupe_run(troupe, allreduce);
    troupe->actors[1].op.timeout_ns = 100 * MILLISECOND;
    post_all_but(troupe, -1, (struct recipe){.kind = WEFT_BROADCAST, .count = MIB});
    sim_run(troupe->sim, 30 * MICROSECOND);
    sim_pause(troupe->actors[0].transports, true);
    troupe_expect(troupe, 1, WEFT_ERR_TIMEOUT, "waited for rank 0");
    sim_pause(troupe->actors[0].transports, false);
    troupe_expect(troupe, 0, WEFT_ERR_TIMEOUT, "the deadline of rank 1");
    troupe_close(troupe);
}

TEST(cancelling_or_closing_at_any_moment_ends_every_call) {
    for (uint64_t seed = test_seed() * 1000; seed < test_seed() * 1000 + 150; seed++) {
        struct troupe *troupe = troupe_open(
            4, 2, &(struct sim_options){.seed = seed, .jitter_ns = 9000, .cma_controls = seed % 2});
        struct actor *quitter = &troupe->actors[1];
        post_all_but(troupe, -1, any_recipe(seed, 4, 100000));
        sim_run(troupe->sim, random_below(60 * MICROSECOND));
        if (seed % 3 == 0) {
            weft_cancel(&quitter->op);
        } else if (seed % 3 == 1) {
            weft_worker_close(quitter->worker);
            assert_true(weft_test(&quitter->op) != WEFT_PENDING);
        } else {
            weft_team_close(quitter->team);
            quitter->team = NULL;
        }
        weft_status own = seed % 3 ? WEFT_ERR_CLOSED : WEFT_ERR_CANCELLED;
        weft_status others = seed % 3 ? WEFT_ERR_PEER_CLOSED : WEFT_ERR_CANCELLED;
        for (int rank = 0; rank < 4; rank++) {
            weft_status status = troupe_await(troupe, &troupe->actors[rank].op, SECOND);
            /* A worker that closes before it is connected cannot say goodbye. */
            if ((seed % 3 == 1 && status == WEFT_ERR_PEER_LOST) ||
                (status == WEFT_ERR_PEER_CLOSED && seed % 3))
                others = status;
            if (status == WEFT_OK)
                sample_check(&troupe->actors[rank].sample);
            else
                troupe_expect(troupe, rank, rank == 1 ? own : others, "rank 1 ");
        }
        troupe_close(troupe);
    }
}

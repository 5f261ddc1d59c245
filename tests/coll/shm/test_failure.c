/* Shared-memory collectives whose members disagree, die, give up or sleep. Each team has run some
 * calls before, so these faults meet the slots and not the messages that open them. */
#include <poll.h>
#include <signal.h>
#include <string.h>

#include "coll/shm/site.h"

enum { LARGE = 1 << 20 };

static bool variant_is(const char *name) {
    return strcmp(test_variant(), name) == 0;
}

static void warm_up(weft_team *world) {
    open_engine(world);
    ranks_meet();
}

static void disagreeing(weft_team *world) {
    int32_t *data = test_alloc(LARGE * sizeof *data);
    bool odd = weft_rank(world) == 2;
    assert_ok(weft_allreduce(world, data, data, 1, WEFT_I32, WEFT_SUM, NULL));
    warm_up(world);
    weft_status status =
        odd && variant_is("collective")
            ? weft_barrier(world, NULL)
            : weft_allreduce(world, data, data, odd && variant_is("count") ? LARGE : 1,
                             odd && variant_is("type") ? WEFT_U32 : WEFT_I32,
                             odd && variant_is("operation") ? WEFT_MAX : WEFT_SUM, NULL);
    assert_status(status, WEFT_ERR_MISMATCH);
    assert_contains(weft_last_error(), test_format("disagree on the %s", test_variant()));
    assert_contains(weft_last_error(), "rank 2");
    assert_status(weft_barrier(world, NULL), WEFT_ERR_MISMATCH);
}

static const char *const fields[] = {"collective", "count", "type", "operation"};

TEST_EACH(a_disagreement_names_the_field_and_a_rank_at_every_member, fields) {
    site_run(4, disagreeing);
}

static void miscounting(weft_team *world) {
    char in[8] = {0};
    char out[8];
    const uint64_t sent[] = {1, 1, 1};
    const uint64_t expected[] = {1, 1, weft_rank(world) == 1 ? 2 : 1};
    warm_up(world);
    weft_status status = weft_collective_with(
        world,
        WEFT_ARGS(weft_collective_args, .kind = WEFT_ALLTOALLV, .in = in, .out = out,
                  .type = WEFT_U8, .in_blocks.counts = sent, .out_blocks.counts = expected),
        NULL);
    assert_status(status, WEFT_ERR_MISMATCH);
    assert_contains(weft_last_error(), "rank 2 and rank 1 disagree on the count");
}

TEST(counts_that_only_two_members_know_are_checked) {
    site_run(3, miscounting);
}

static void two_roots(weft_team *world) {
    char *data = test_alloc(LARGE);
    int me = weft_rank(world);
    warm_up(world);
    assert_ok(weft_broadcast(world, data, me ? 200000 : 1, WEFT_U8, me, NULL));
    assert_status(weft_barrier(world, NULL), WEFT_ERR_MISMATCH);
    assert_contains(weft_last_error(), "of an earlier call");
}

TEST(members_that_only_sent_find_out_in_the_next_call) {
    site_run(2, two_roots);
}

/* Rank 3 falls one step behind, so its second phase meets the others' first. */
static void one_round_behind(weft_team *world) {
    char *data = test_alloc(LARGE);
    int32_t one = 1;
    int32_t sum = 0;
    warm_up(world);
    uint64_t two_steps = world->shm->oversubscribed ? 200000 : 60000;
    assert_ok(weft_rank(world) == 3 ? weft_gather(world, data, NULL, 1, WEFT_U8, 0, NULL)
                                    : weft_broadcast(world, data, two_steps, WEFT_U8, 0, NULL));
    assert_status(weft_allreduce(world, &one, &sum, 1, WEFT_I32, WEFT_SUM, NULL),
                  WEFT_ERR_MISMATCH);
    assert_contains(weft_last_error(), "of an earlier call");
}

TEST(groups_do_not_take_one_stage_for_the_other) {
    site_run(17, one_round_behind);
}

/* Rank 1 gets ahead, and then waits for a step that rank 0 never writes. */
static void rounds_ahead(weft_team *world) {
    char *data = test_alloc(LARGE);
    int me = weft_rank(world);
    warm_up(world);
    assert_ok(weft_broadcast(world, data, me ? 200000 : 1, WEFT_U8, me, NULL));
    weft_op op = {.timeout_ns = 5 * SECOND};
    weft_broadcast(world, data, 1, WEFT_U8, 0, &op);
    assert_status(weft_wait(&op), me ? WEFT_ERR_MISMATCH : WEFT_OK);
    ranks_meet_while(make_progress, weft_team_worker(world));
}

TEST(a_member_that_is_through_with_a_call_is_not_awaited_in_it) {
    site_run(2, rounds_ahead);
}

static void expect_right_or_mismatch(weft_team *team, struct recipe recipe) {
    struct sample sample;
    weft_op op = {.timeout_ns = 10 * SECOND};
    sample_make(&sample, recipe, weft_rank(team), weft_size(team));
    (void)!weft_collective_with(team, &sample.args, &op);
    if (weft_wait(&op) == WEFT_OK) {
        sample_check(&sample);
        return;
    }
    assert_status(weft_wait(&op), WEFT_ERR_MISMATCH);
    sample_free(&sample);
}

/* One member differs in one call, perhaps by leaving the engine for a plan, and then all agree. */
static void quarrelling(weft_team *world) {
    int size = weft_size(world);
    for (uint64_t seed = test_seed() * 1000; seed < test_seed() * 1000 + 16; seed++) {
        weft_team *team;
        assert_ok(weft_team_duplicate(world, &team));
        if (seed % 5)
            open_engine(team);
        struct recipe recipe = recipe_from(seed, size, 100000);
        if (weft_rank(team) == (int)(hash_u64(~seed) % (uint64_t)size)) {
            if (seed % 4 == 0)
                recipe.count = recipe.count * 3 + 1;
            else if (seed % 4 == 1)
                recipe.root = (recipe.root + 1) % size;
            else if (seed % 4 == 2)
                recipe.kind = recipe.kind % WEFT_SCAN + 1;
            else
                recipe.algorithm = weft_collective_algorithm(recipe.kind, 0);
        }
        expect_right_or_mismatch(team, recipe);
        for (uint64_t later = 1; later <= 2; later++)
            expect_right_or_mismatch(team, recipe_from(seed + (later << 32), size, 100000));
        ranks_meet_while(make_progress, weft_team_worker(world));
        weft_team_close(team);
    }
}

TEST(any_disagreement_ends_without_wrong_data_in_later_calls_too) {
    site_run(3, quarrelling);
}

static void dying(weft_team *world) {
    char *data = test_alloc(LARGE);
    uint64_t count = variant_is("large") ? LARGE : 8;
    ranks_expect_kill(2);
    warm_up(world);
    weft_status status = WEFT_OK;
    double began = 0;
    for (int turn = 0; status == WEFT_OK; turn++) {
        if (weft_rank(world) == 2 && turn == 3)
            assert_int_equal(raise(SIGKILL), 0);
        began = now_seconds();
        status = variant_is("sending")
                     ? weft_broadcast(world, data, count, WEFT_U8, 0, NULL)
                     : weft_allreduce(world, data, data, count, WEFT_U8, WEFT_SUM, NULL);
    }
    assert_status(status, WEFT_ERR_PEER_LOST);
    assert_contains(weft_last_error(), "rank 2");
    assert_true(now_seconds() - began < 1);
}

static const char *const deaths[] = {"small", "large", "sending"};

TEST_EACH(a_death_fails_every_member_within_a_second, deaths) {
    site_run(4, dying);
}

static void giving_up(weft_team *world) {
    weft_status expected = variant_is("cancel") ? WEFT_ERR_CANCELLED : WEFT_ERR_TIMEOUT;
    weft_op ops[2] = {{.timeout_ns = variant_is("cancel") ? 0 : 20 * MILLISECOND}};
    warm_up(world);
    if (weft_rank(world) == 0) {
        assert_status(weft_barrier(world, &ops[0]), WEFT_PENDING);
        assert_status(weft_barrier(world, &ops[1]), WEFT_PENDING);
        if (variant_is("cancel"))
            weft_cancel(&ops[0]);
        assert_status(weft_wait(&ops[0]), expected);
        assert_contains(weft_last_error(),
                        variant_is("cancel") ? "cancelled" : "waited for rank 1");
        assert_status(weft_wait(&ops[1]), expected);
    }
    ranks_meet();
    /* Rank 0 did its part in the first, but never in the second. */
    weft_status status = weft_barrier(world, NULL);
    assert_true(status == WEFT_OK || status == expected);
    assert_status(weft_barrier(world, NULL), expected);
    assert_contains(weft_last_error(), "rank 0");
}

static const char *const ways[] = {"cancel", "deadline"};

TEST_EACH(giving_up_ends_the_calls_behind_it_and_tells_the_others, ways) {
    site_run(2, giving_up);
}

/* Rank 1 stops short of the first call that autotuning sends as messages. */
static void absent_from_messages(weft_team *world) {
    enum { BYTES = 100000 };
    char *data = test_alloc(BYTES);
    weft_op ops[2] = {{.timeout_ns = variant_is("deadline") ? 20 * MILLISECOND : 0}};
    if (variant_is("death"))
        ranks_expect_kill(1);
    warm_up(world);
    world->shm->oversubscribed = false;
    for (int turn = 0; turn < AUTOTUNE_RUNS; turn++)
        assert_ok(weft_allreduce(world, data, data, BYTES, WEFT_U8, WEFT_SUM, NULL));
    if (weft_rank(world) == 1) {
        if (variant_is("death"))
            assert_int_equal(raise(SIGKILL), 0);
        ranks_meet();
        return;
    }
    assert_status(weft_allreduce(world, data, data, BYTES, WEFT_U8, WEFT_SUM, &ops[0]),
                  WEFT_PENDING);
    assert_true(first_task(world->shm)->by_plan);
    assert_status(weft_barrier(world, &ops[1]), WEFT_PENDING);
    if (variant_is("cancel"))
        weft_cancel(&ops[0]);
    weft_status expected = variant_is("death")    ? WEFT_ERR_PEER_LOST
                           : variant_is("cancel") ? WEFT_ERR_CANCELLED
                                                  : WEFT_ERR_TIMEOUT;
    assert_status(weft_wait(&ops[0]), expected);
    assert_status(weft_wait(&ops[1]), expected);
    if (!variant_is("death"))
        ranks_meet();
}

static const char *const endings[] = {"cancel", "deadline", "death"};

TEST_EACH(a_call_that_went_as_messages_ends_with_those_behind_it, endings) {
    site_run(2, absent_from_messages);
}

/* ---- Sleeping ---- */

/* Rank 0 waits, for a flag or for space, and rank 1 then lets it go on. The team's timer would also
 * end the sleep, so it is stopped. */
static void sleeping(weft_team *world) {
    weft_worker *worker = weft_team_worker(world);
    bool for_space = variant_is("room");
    char byte = 0;
    weft_op op = {0};
    warm_up(world);
    if (weft_rank(world) == 1) {
        ranks_meet();
        for (int turn = 0; turn < (for_space ? SLOT_FLAGS : 1); turn++)
            assert_ok(weft_broadcast(world, &byte, 1, WEFT_U8, !for_space, NULL));
        ranks_meet();
        return;
    }
    while (weft_broadcast(world, &byte, 1, WEFT_U8, !for_space, &op) == WEFT_OK)
        continue;
    worker_stop_timer(worker, &world->stall_timer);
    struct pollfd sign = {.fd = weft_worker_fd(worker), .events = POLLIN};
    while (weft_worker_arm(worker) != WEFT_OK || poll(&sign, 1, 20) != 0)
        assert_true(weft_progress(worker) >= 0);
    ranks_meet();
    assert_int_equal(poll(&sign, 1, 10000), 1);
    assert_ok(weft_wait(&op));
    ranks_meet();
}

static const char *const wants[] = {"post", "room"};

TEST_EACH(a_sleeper_is_woken_by_the_member_that_it_waits_for, wants) {
    site_run(2, sleeping);
}

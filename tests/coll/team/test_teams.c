/* Making and closing teams, and what they say to bad arguments. */
#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cm/address.h"
#include "coll/crew.h"
#include "coll/team/members.h"

#define assert_refused(call, words)                                                                \
    do {                                                                                           \
        assert_status(call, WEFT_ERR_INVALID);                                                     \
        assert_contains(weft_last_error(), words);                                                 \
    } while (0)

static const struct recipe allreduce = {.kind = WEFT_ALLREDUCE, .count = 6};

static void split_and_select(weft_team *world) {
    int rank = weft_rank(world);
    weft_team *half;
    assert_ok(weft_team_split(world, rank == 5 ? -1 : rank % 2, -rank, &half, NULL));
    if (rank == 5) {
        assert_null(half);
        return;
    }
    assert_int_equal(weft_size(half), rank % 2 ? 2 : 3);
    assert_int_equal(weft_rank(half), (4 - rank) / 2);
    assert_int_equal(weft_team_rank_of(world, weft_team_peer(half, 0)), rank % 2 ? 3 : 4);
    assert_int_equal(weft_team_rank_of(half, weft_team_peer(world, 5)), -1);
    sample_run(half, allreduce);
    weft_team *pair = NULL;
    if (rank % 4 == 0)
        assert_ok(weft_team_select(half, (int[]){2, 0}, 2, 0, &pair));
    weft_team_close(half);
    if (!pair)
        return;
    assert_int_equal(weft_rank(pair), rank / 4);
    sample_run(pair, (struct recipe){.kind = WEFT_ALLTOALLV, .count = 900});
    weft_team_close(pair);
}

TEST_EACH(teams_are_split_and_selected, crew_transports) {
    crew_run(6, split_and_select);
}

TEST(teams_of_the_same_members_keep_their_traffic_apart) {
    enum { TEAMS = 4 };
    struct troupe *troupe = troupe_open(2, 1, NULL);
    weft_team *teams[2][TEAMS];
    for (int rank = 0; rank < 2; rank++) {
        weft_team *world = troupe->actors[rank].team;
        assert_ok(
            weft_team_select(world, (int[]){0, 1}, 2, 7 + (uint64_t)rank, &teams[rank][rank]));
        assert_ok(
            weft_team_select(world, (int[]){0, 1}, 2, 8 - (uint64_t)rank, &teams[rank][!rank]));
        assert_ok(weft_team_duplicate(world, &teams[rank][2]));
        assert_ok(weft_team_duplicate(world, &teams[rank][3]));
        /* Rank 0 has sent all, and closed, before rank 1 makes any of them. */
        for (int step = 0; step < TEAMS; step++) {
            int at = rank ? TEAMS - 1 - step : step;
            sample_run(teams[rank][at],
                       (struct recipe){.kind = WEFT_BROADCAST, .count = 3, .seed = (uint64_t)at});
            weft_team_close(teams[rank][at]);
        }
        sim_run(troupe->sim, SECOND);
    }
    troupe_close(troupe);
}

TEST(a_failure_waits_for_a_member_that_has_not_made_the_team_yet) {
    struct troupe *troupe = troupe_open(2, 1, NULL);
    weft_team *teams[2];
    weft_op op = {.timeout_ns = MILLISECOND};
    assert_ok(weft_team_select(troupe->actors[0].team, (int[]){1, 0}, 2, 0, &teams[0]));
    assert_status(weft_barrier(teams[0], &op), WEFT_PENDING);
    assert_status(weft_wait(&op), WEFT_ERR_TIMEOUT);
    sim_run(troupe->sim, SECOND);
    assert_ok(weft_team_select(troupe->actors[1].team, (int[]){1, 0}, 2, 0, &teams[1]));
    assert_status(weft_barrier(teams[1], NULL), WEFT_ERR_TIMEOUT);
    assert_contains(weft_last_error(), "rank 1 (rank 0 of the job)");
    weft_team_close(teams[0]);
    weft_team_close(teams[1]);
    troupe_run(troupe, allreduce);
    troupe_close(troupe);
}

/* An allgather that moves only while it is polled, and polls the worker in turn, as MPI's does. */
struct borrowed {
    weft_team *team;
    weft_op op;
    bool started, inside, let_go;
};

static weft_status borrowed_allgather(void *user, const void *mine, void *all, size_t size) {
    struct borrowed *state = user;
    assert_false(state->inside);
    state->inside = true;
    if (!state->started)
        assert_true(weft_allgather(state->team, mine, all, size, WEFT_U8, &state->op) >= WEFT_OK);
    else
        weft_progress(weft_team_worker(state->team));
    state->started = true;
    state->inside = false;
    return weft_test(&state->op);
}

static weft_status open_through(weft_exchange allgather, struct borrowed *state, uint64_t id,
                                weft_team **team, weft_op *op) {
    return weft_team_open(weft_team_worker(state->team),
                          WEFT_ARGS(weft_team_args, .id = id, .members = weft_size(state->team),
                                    .allgather = allgather, .user = state,
                                    .rank = weft_rank(state->team)),
                          team, op);
}

static void open_through_allgather(weft_team *world) {
    weft_team *team;
    assert_ok(open_through(borrowed_allgather, &(struct borrowed){.team = world}, 1, &team, NULL));
    assert_int_equal(weft_rank(team), weft_rank(world));
    sample_run(team, allreduce);
    weft_team_close(team);
    assert_status(open_through(borrowed_allgather, &(struct borrowed){.team = world},
                               weft_rank(world) == 1, &team, NULL),
                  WEFT_ERR_MISMATCH);
    assert_contains(weft_last_error(), "disagree on the id");
}

TEST_EACH(a_team_is_made_through_the_callers_allgather, crew_transports) {
    crew_run_with(3, WEFT_LOCKED, open_through_allgather);
}

static weft_status endless_allgather(void *user, const void *mine, void *all, size_t size) {
    struct borrowed *state = user;
    assert_false(state->let_go);
    state->let_go = !mine && !all && !size;
    return WEFT_PENDING;
}

TEST(an_allgather_is_told_to_let_go_when_its_op_ends_early) {
    struct troupe *troupe = troupe_open(2, 1, NULL);
    struct borrowed states[2] = {{.team = troupe->actors[0].team},
                                 {.team = troupe->actors[0].team}};
    weft_op ops[2] = {{.timeout_ns = 5 * MILLISECOND}, {0}};
    weft_team *team;
    for (int at = 0; at < 2; at++)
        assert_status(open_through(endless_allgather, &states[at], 0, &team, &ops[at]),
                      WEFT_PENDING);
    assert_status(weft_wait(&ops[0]), WEFT_ERR_TIMEOUT);
    assert_true(states[0].let_go && !states[1].let_go);
    weft_worker_close(troupe->actors[0].worker);
    assert_status(weft_test(&ops[1]), WEFT_ERR_CLOSED);
    assert_true(states[1].let_go);
    assert_null(team);
    troupe_close(troupe);
}

static void count_end(weft_op *op) {
    assert_status(weft_test(op), WEFT_ERR_CLOSED);
    ++*(int *)op->user;
}

TEST(a_worker_team_and_collective_close_in_any_order) {
    const char *const orders[] = {"wtc", "wct", "twc", "tcw", "cwt", "ctw"};
    for (size_t at = 0; at < COUNT_OF(orders); at++) {
        struct troupe *troupe = troupe_open(2, 1, NULL);
        struct actor *actor = &troupe->actors[0];
        int ended = 0;
        weft_op ops[3];
        weft_collective *barrier;
        weft_team *never[2];
        for (int op = 0; op < 3; op++)
            ops[op] = (weft_op){.callback = count_end, .user = &ended};
        assert_ok(weft_collective_prepare(
            actor->team, WEFT_ARGS(weft_collective_args, .kind = WEFT_BARRIER), &barrier));
        assert_status(weft_collective_start(barrier, &ops[0]), WEFT_PENDING);
        assert_refused(weft_collective_start(barrier, NULL), "has not ended");
        assert_status(weft_team_split(actor->team, 0, 0, &never[0], &ops[1]), WEFT_PENDING);
        assert_status(weft_team_shrink(actor->team, &never[1], &ops[2]), WEFT_PENDING);
        for (const char *next = orders[at]; *next; next++) {
            if (*next == 'w') {
                weft_worker_close(actor->worker);
            } else if (*next == 't') {
                weft_team_close(actor->team);
            } else {
                if (next > orders[at])
                    assert_status(weft_collective_start(barrier, NULL), WEFT_ERR_CLOSED);
                weft_collective_free(barrier);
            }
        }
        assert_int_equal(ended, 3);
        actor->team = NULL;
        troupe_close(troupe);
    }
}

static size_t bytes_of_team(weft_worker *worker, const weft_address *addresses, int members) {
    weft_team *team;
    struct mallinfo2 before = mallinfo2();
    assert_ok(weft_team_open(worker,
                             WEFT_ARGS(weft_team_args, .members = members, .addresses = addresses),
                             &team, NULL));
    struct mallinfo2 after = mallinfo2();
    weft_team_close(team);
    return after.uordblks + after.hblkhd - before.uordblks - before.hblkhd;
}

TEST(a_member_that_is_never_talked_to_costs_at_most_128_bytes) {
    enum { MEMBERS = 4096 };
    if (SANITIZED)
        test_skip("a sanitizer has an allocator of its own");
    struct troupe *troupe = troupe_open(1, 1, NULL);
    weft_address *addresses = test_alloc(MEMBERS * sizeof *addresses);
    assert_ok(weft_worker_address(troupe->actors[0].worker, &addresses[0]));
    for (uint32_t rank = 1; rank < MEMBERS; rank++)
        addresses[rank] = address_simulated(hash_u64(rank), rank);
    assert_in_range(bytes_of_team(troupe->actors[0].worker, addresses, MEMBERS), 64 * MEMBERS,
                    128 * MEMBERS);
    assert_int_equal(sim_counts(troupe->sim).links, 0);
    troupe_close(troupe);
}

TEST(bad_arguments_for_a_team_are_named) {
    struct troupe *troupe = troupe_open(3, 1, NULL);
    weft_team *world = troupe->actors[0].team;
    weft_worker *worker = troupe->actors[0].worker;
    weft_team *team;
    weft_address addresses[2] = {0};
    weft_team_args args = *WEFT_ARGS(weft_team_args, .members = 2, .addresses = addresses);
    assert_refused(weft_rank(NULL), "team is NULL");
    assert_null(weft_team_peer(world, 3));
    assert_contains(weft_last_error(), "no rank 3");
    assert_refused(weft_team_open(NULL, &args, &team, NULL), "worker is NULL");
    assert_refused(weft_team_open(worker, NULL, &team, NULL), "`members` is 0");
    assert_ok(weft_worker_address(troupe->actors[1].worker, &addresses[0]));
    assert_refused(weft_team_open(worker, &args, &team, NULL), "address of rank 1");
    addresses[1] = addresses[0];
    assert_refused(weft_team_open(worker, &args, &team, NULL), "are one worker");
    args.members = 1;
    assert_refused(weft_team_open(worker, &args, &team, NULL), "not among");
    assert_refused(weft_team_select(world, (int[]){0, 0}, 2, 0, &team), "at most once");
    assert_refused(weft_team_select(world, (int[]){0, 3}, 2, 0, &team), "entry 1 is 3");
    assert_refused(weft_team_select(world, (int[]){1, 2}, 2, 0, &team), "not in the list");
    assert_refused(weft_team_duplicate(NULL, &team), "parent is NULL");
    assert_refused(weft_team_split(world, 0, 0, NULL, NULL), "is NULL");
    assert_refused(weft_team_shrink(NULL, &team, NULL), "parent is NULL");
    weft_team_close(NULL);
    troupe_close(troupe);
}

static weft_status try_with(weft_team *team, weft_collective_args args) {
    args.size = sizeof args;
    return weft_collective_with(team, &args, NULL);
}

TEST(a_members_own_block_must_be_as_long_as_its_list_says) {
    const weft_collective_kind kinds[] = {WEFT_GATHERV, WEFT_SCATTERV, WEFT_ALLGATHERV,
                                          WEFT_REDUCE_SCATTERV};
    struct troupe *troupe = troupe_open(1, 1, NULL);
    const uint64_t counts[] = {5};
    int32_t in[5] = {0};
    int32_t out[5];
    for (size_t at = 0; at < 3 * COUNT_OF(kinds); at++) {
        weft_collective_args args = {.kind = kinds[at / 3],
                                     .in = in,
                                     .out = out,
                                     .count = (uint64_t[]){5, 2, 0}[at % 3],
                                     .type = WEFT_I32,
                                     .reduction = WEFT_SUM,
                                     .in_blocks.counts = counts,
                                     .out_blocks.counts = counts};
        if (args.count != 2)
            assert_ok(try_with(troupe->actors[0].team, args));
        else
            assert_refused(try_with(troupe->actors[0].team, args), "but its list gives it 5");
    }
    troupe_close(troupe);
}

TEST(a_forked_child_that_frees_a_collective_leaves_the_team_alone) {
    struct troupe *troupe = troupe_open(1, 1, NULL);
    weft_team *team = troupe->actors[0].team;
    weft_collective *barrier;
    assert_ok(weft_collective_prepare(team, WEFT_ARGS(weft_collective_args, .kind = WEFT_BARRIER),
                                      &barrier));
    size_t holds = team->holds;
    pid_t child = fork();
    if (child == 0) {
        weft_collective_free(barrier);
        _exit(team->holds != holds);
    }
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    weft_collective_free(barrier);
    troupe_close(troupe);
}

TEST(bad_arguments_of_the_general_form_are_named_and_harm_nothing) {
    typedef weft_collective_args args;
    struct troupe *troupe = troupe_open(3, 1, NULL);
    weft_team *world = troupe->actors[0].team;
    troupe_run(troupe, allreduce);
    assert_refused(weft_barrier(NULL, NULL), "team is NULL");
    assert_refused(try_with(world, (args){.kind = WEFT_BROADCAST, .root = 3}), "the root, 3,");
    assert_refused(try_with(world, (args){.kind = WEFT_BROADCAST, .count = 1, .type = WEFT_U8}),
                   "output buffer");
    assert_refused(weft_collective_with(world, NULL, NULL), "is NULL");
    assert_refused(try_with(world, (args){0}), "not a kind");
    assert_refused(try_with(world, (args){.kind = WEFT_BARRIER, .flags = 1}), "unknown flag");
    assert_refused(try_with(world, (args){.kind = WEFT_BARRIER, .algorithm = "magic"}), "magic");
    assert_refused(try_with(world, (args){.kind = WEFT_BARRIER, .subset = {0, 2, 3, 0}}),
                   "not fit");
    assert_refused(try_with(world, (args){.kind = WEFT_BARRIER, .subset = {1, 1, 2, 0}}),
                   "not in the");
    assert_refused(try_with(world, (args){.kind = WEFT_ALLGATHERV, .type = WEFT_U8}),
                   "counts is NULL");
    assert_status(try_with(world, (args){.kind = WEFT_BARRIER, .memory = WEFT_MEMORY_CUDA}),
                  WEFT_ERR_UNSUPPORTED);
    assert_refused(weft_collective_start(NULL, NULL), "collective is NULL");
    weft_collective_free(NULL);
    troupe_run(troupe, allreduce);
    troupe_close(troupe);
}

TEST(bad_arguments_of_a_short_form_are_named) {
    struct troupe *troupe = troupe_open(3, 1, NULL);
    weft_team *world = troupe->actors[0].team;
    int32_t data[8];
    assert_refused(weft_broadcast(world, data, 1, WEFT_I32, 3, NULL), "the root, 3,");
    assert_refused(weft_broadcast(world, data, 1, WEFT_I32, -1, NULL), "the root, -1,");
    assert_refused(weft_broadcast(world, data, 1, 0, 0, NULL), "not a type");
    assert_refused(weft_broadcast(world, data, UINT64_MAX, WEFT_I32, 0, NULL), "the count");
    assert_refused(weft_allreduce(world, NULL, data, 6, WEFT_U32, WEFT_SUM, NULL), "input buffer");
    assert_refused(weft_allreduce(world, data, NULL, 1, WEFT_U32, WEFT_SUM, NULL), "output buffer");
    assert_refused(weft_allreduce(world, data, data, 1, WEFT_F32, WEFT_BIT_OR, NULL), "f32");
    troupe_close(troupe);
}

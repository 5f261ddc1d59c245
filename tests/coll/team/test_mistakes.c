/* A member's mistake never ends in wrong data with WEFT_OK: refused calls, disagreements that no
 * message of their own call shows, and buffers that overlap. */
#include <stdlib.h>
#include <string.h>

#include "coll/crew.h"

#define ARGS(...) WEFT_ARGS(weft_collective_args, __VA_ARGS__)

static const struct recipe allreduce = {.kind = WEFT_ALLREDUCE, .count = 4};

static weft_team *duplicate(weft_team *parent) {
    weft_team *team;
    assert_ok(weft_team_duplicate(parent, &team));
    return team;
}

/* ---- Refusals ---- */

enum { REFUSALS = 10 };

static weft_status call_wrongly(weft_team *team, int which, weft_op *op) {
    static int32_t data[64];
    switch (which) {
    case 0:
        return weft_allreduce(team, NULL, data, 1, WEFT_I32, WEFT_SUM, op);
    case 1:
        return weft_allreduce(team, data, data, 1, WEFT_F32, WEFT_BIT_OR, op);
    case 2:
        return weft_allreduce(team, data, data + 1, 2, WEFT_I32, WEFT_SUM, op);
    case 3:
        return weft_broadcast(team, data, 1, WEFT_I32, 9, op);
    case 4:
        return weft_reduce(team, data, data, 1, 0, WEFT_SUM, 0, op);
    case 5:
        return weft_gather(team, NULL, data, 1, WEFT_I32, 0, op);
    case 6:
        return weft_scatter(team, data, NULL, 1, WEFT_I32, 0, op);
    case 7:
        return weft_allgather(team, data, data, UINT64_MAX, WEFT_I32, op);
    case 8:
        return weft_alltoall(team, data, data + 1, 1, WEFT_I32, op);
    default:
        return weft_reduce_scatter(team, data, data, 1, WEFT_I32, 0, op);
    }
}

static void refuse_at_rank_1(weft_team *world) {
    for (int turn = 0; turn < 2 * REFUSALS; turn++) {
        weft_team *team = duplicate(world);
        weft_op op = {0};
        int32_t sum = 1;
        if (turn % 3)
            assert_ok(weft_allreduce(team, &sum, &sum, 1, WEFT_I32, WEFT_SUM, NULL));
        if (weft_rank(team) == 1) {
            assert_status(call_wrongly(team, turn / 2, turn % 2 ? &op : NULL), WEFT_ERR_INVALID);
            assert_null(strstr(weft_last_error(), "could not begin"));
        }
        assert_status(weft_allreduce(team, &sum, &sum, 1, WEFT_I32, WEFT_SUM, NULL),
                      WEFT_ERR_MISMATCH);
        assert_contains(weft_last_error(), "rank 1 could not begin a call");
        weft_team_close(team);
    }
    sample_run(world, allreduce);
}

TEST_EACH(a_short_form_that_is_refused_fails_the_team, crew_transports) {
    crew_run(3, refuse_at_rank_1);
}

static void refuse_and_compute(weft_team *world) {
    if (weft_rank(world) == 1)
        assert_status(call_wrongly(world, 0, NULL), WEFT_ERR_INVALID);
    else
        assert_status(weft_barrier(world, NULL), WEFT_ERR_MISMATCH);
    ranks_meet();
}

TEST_EACH(the_others_hear_of_a_refusal_with_no_further_call, crew_transports) {
    crew_run(2, refuse_and_compute);
}

TEST(a_member_that_gives_up_a_call_fails_the_team_from_there_on) {
    struct troupe *troupe = troupe_open(3, 1, NULL);
    for (int rank = 0; rank < 3; rank++)
        troupe_post(troupe, rank, allreduce);
    weft_team_fail(troupe->actors[2].team, "its file is missing");
    weft_team_fail(NULL, NULL);
    for (int rank = 0; rank < 3; rank++) {
        assert_ok(troupe_await(troupe, &troupe->actors[rank].op, SECOND));
        sample_check(&troupe->actors[rank].sample);
        troupe_post(troupe, rank, allreduce);
        troupe_expect(troupe, rank, WEFT_ERR_MISMATCH,
                      "rank 2 could not begin a call: its file is missing");
    }
    troupe_close(troupe);
}

TEST(a_team_whose_worker_is_closed_has_nobody_to_tell) {
    struct troupe *troupe = troupe_open(2, 1, NULL);
    weft_worker_close(troupe->actors[0].worker);
    weft_team_fail(troupe->actors[0].team, NULL);
    weft_team_seal(troupe->actors[0].team);
    assert_status(call_wrongly(troupe->actors[0].team, 0, NULL), WEFT_ERR_CLOSED);
    troupe_close(troupe);
}

/* ---- Disagreements ---- */

/* Calls in which rank 1 differs from the rest, and all only send. */
static weft_collective_args sending_call(int which, int rank) {
    static int32_t in[8], out[8];
    bool odd = rank == 1;
    weft_collective_args args = *ARGS(.kind = WEFT_REDUCE, .in = in, .out = out, .count = 1,
                                      .type = WEFT_I32, .reduction = WEFT_SUM, .root = !rank);
    const weft_collective_kind kinds[] = {WEFT_REDUCE, WEFT_GATHER, WEFT_FAN_IN};
    if (which < 3) {
        args.kind = kinds[which];
        return args;
    }
    args.kind = which == 3 && odd ? WEFT_FAN_OUT : WEFT_BROADCAST;
    args.root = rank;
    args.count += which == 4 && odd;
    args.type = which == 5 && odd ? WEFT_F32 : WEFT_I32;
    args.algorithm = which == 6 ? "knomial" : NULL;
    return args;
}

static void disagree_unheard(weft_team *world) {
    for (int turn = 0; turn < 16; turn++) {
        weft_team *team = duplicate(world);
        weft_collective_args args = sending_call(turn / 2, weft_rank(team));
        for (int warm = 0; warm < 3; warm++)
            assert_ok(weft_barrier(team, NULL));
        weft_status status = weft_collective_with(team, &args, NULL);
        assert_true(status == WEFT_OK || status == WEFT_ERR_MISMATCH);
        assert_status(turn % 2
                          ? weft_barrier(team, NULL)
                          : weft_collective_with(
                                team, ARGS(.kind = WEFT_BARRIER, .algorithm = "knomial"), NULL),
                      WEFT_ERR_MISMATCH);
        assert_contains(weft_last_error(), "disagree on the");
        weft_team_close(team);
    }
}

TEST_EACH(the_next_call_finds_what_members_that_only_sent_disagreed_on, crew_transports) {
    crew_run(2, disagree_unheard);
    crew_run(3, disagree_unheard);
}

TEST(a_disagreement_is_found_however_long_ago_it_was) {
    struct troupe *troupe = troupe_open(2, 1, NULL);
    int32_t value = 0;
    for (int rank = 0; rank < 2; rank++)
        assert_ok(weft_broadcast(troupe->actors[rank].team, &value, 1, WEFT_I32, rank, NULL));
    for (int call = 0; call < 300; call++)
        assert_ok(weft_broadcast(troupe->actors[0].team, &value, 1, WEFT_I32, 0, NULL));
    assert_status(weft_broadcast(troupe->actors[1].team, &value, 1, WEFT_I32, 0, NULL),
                  WEFT_ERR_MISMATCH);
    assert_contains(weft_last_error(), "an earlier call");
    troupe_close(troupe);
}

static weft_status broadcast_among(weft_team *team, int count, int32_t *value, int root,
                                   uint64_t tag, weft_op *op) {
    return weft_collective_with(team,
                                ARGS(.kind = WEFT_BROADCAST, .out = value, .count = 1,
                                     .type = WEFT_I32, .root = root, .subset = {0, 1, count, tag}),
                                op);
}

static void two_roots_on_a_subset(weft_team *world) {
    for (int same_tag = 0; same_tag < 2; same_tag++) {
        weft_team *team = duplicate(world);
        int rank = weft_rank(team);
        int32_t value = 10 + rank;
        assert_ok(weft_barrier(team, NULL));
        assert_ok(weft_barrier(team, NULL));
        weft_status status = rank < 2 ? broadcast_among(team, 2, &value, rank, 5, NULL) : WEFT_OK;
        value = 20;
        if (same_tag && rank < 2)
            status = broadcast_among(team, 2, &value, 1, 5, NULL);
        assert_true(status != WEFT_OK || value == 20);
        for (int calls = 0; calls < 100 && status == WEFT_OK; calls++)
            status = weft_barrier(team, NULL);
        assert_status(status, WEFT_ERR_MISMATCH);
        assert_contains(weft_last_error(), "disagree on the root");
        weft_team_close(team);
    }
}

TEST_EACH(two_roots_on_a_subset_fail_the_team, crew_transports) {
    crew_run(3, two_roots_on_a_subset);
}

TEST(so_do_those_of_a_large_subset) {
    struct troupe *troupe = troupe_open(12, 1, NULL);
    int32_t value = 0;
    for (int rank = 0; rank < 11; rank++)
        (void)broadcast_among(troupe->actors[rank].team, 11, &value, rank, 0,
                              &troupe->actors[rank].op);
    sim_run(troupe->sim, MILLISECOND);
    troupe_post(troupe, 11, allreduce);
    troupe_expect(troupe, 11, WEFT_ERR_MISMATCH, "disagree on the root");
    troupe_close(troupe);
}

/* Only ranks 12 and 24 compare with a member that has another root, and they never call. */
TEST(a_large_subset_takes_no_message_of_a_mismatched_call_for_one_of_the_next) {
    enum { SIZE = 32 };
    struct troupe *troupe = troupe_open(SIZE, 1, NULL);
    weft_op ops[SIZE][2] = {0};
    int32_t values[SIZE][2];
    assert_true(troupe_run(troupe, (struct recipe){WEFT_ALLTOALL, 1, .algorithm = "pairwise"}));
    for (int rank = 0; rank < SIZE; rank++) {
        sim_pause(troupe->actors[rank].transports, rank == 12 || rank == 24);
        for (int call = 0; call < 2 && rank != 12 && rank != 24; call++) {
            int root = call == 0 && rank >= 12 && rank < 24 ? 16 : 0;
            values[rank][call] = rank == root ? 100 + call : -1;
            weft_status status = weft_collective_with(
                troupe->actors[rank].team,
                ARGS(.kind = WEFT_BROADCAST, .out = &values[rank][call], .count = 1,
                     .type = WEFT_I32, .root = root, .subset = {0, 1, SIZE, 0},
                     .algorithm = "knomial radix=32"),
                &ops[rank][call]);
            assert_true(status >= WEFT_OK);
        }
    }
    sim_run(troupe->sim, SECOND);
    for (int rank = 0; rank < SIZE; rank++)
        if (rank != 12 && rank != 24 && weft_test(&ops[rank][1]) == WEFT_OK)
            assert_int_equal(values[rank][1], 101);
    troupe_close(troupe);
}

TEST(a_large_subset_ends_when_a_member_is_lost_before_they_agree) {
    struct troupe *troupe = troupe_open(12, 1, NULL);
    int32_t value = 0;
    sim_kill(troupe->actors[5].transports, MILLISECOND);
    for (int rank = 0; rank < 12; rank++)
        if (rank != 5)
            (void)broadcast_among(troupe->actors[rank].team, 12, &value, 0, 0,
                                  &troupe->actors[rank].op);
    for (int rank = 0; rank < 12; rank++)
        if (rank != 5)
            assert_status(troupe_await(troupe, &troupe->actors[rank].op, SECOND),
                          WEFT_ERR_PEER_LOST);
    troupe_close(troupe);
}

static const char *const subset_sizes[] = {"4", "13"};

TEST_EACH(many_calls_of_one_subset_and_tag_match_in_order, subset_sizes) {
    enum { CALLS = 3000 };
    int size = (int)strtol(test_variant(), NULL, 10);
    struct troupe *troupe = troupe_open(size, 1, &(struct sim_options){.jitter_ns = 9000});
    weft_op(*ops)[CALLS] = test_alloc((size_t)size * sizeof *ops);
    int32_t(*values)[CALLS] = test_alloc((size_t)size * sizeof *values);
    for (int rank = 0; rank < size; rank++) {
        for (int call = 0; call < CALLS; call++) {
            int root = call / 100 % size;
            ops[rank][call] = (weft_op){0};
            values[rank][call] = rank == root ? call : -1;
            assert_true(broadcast_among(troupe->actors[rank].team, size, &values[rank][call], root,
                                        (uint64_t)call % 2, &ops[rank][call]) >= WEFT_OK);
        }
    }
    for (int at = 0; at < size * CALLS; at++) {
        assert_ok(troupe_await(troupe, &ops[at % size][at / size], 10 * SECOND));
        assert_int_equal(values[at % size][at / size], at / size);
    }
    troupe_close(troupe);
}

TEST(a_root_may_run_far_ahead_on_a_subset) {
    struct troupe *troupe = troupe_open(2, 1, NULL);
    for (int rank = 0; rank < 2; rank++) {
        for (int32_t call = 0; call < 3000; call++) {
            int32_t value = rank ? -1 : call;
            assert_ok(broadcast_among(troupe->actors[rank].team, 2, &value, 0, 0, NULL));
            assert_int_equal(value, call);
        }
    }
    troupe_close(troupe);
}

/* ---- Overlaps ---- */

enum { BLOCK = 4, MEMBERS = 3 };

static weft_status try_preparing(weft_team *team, const weft_collective_args *args) {
    weft_collective *collective;
    weft_status status = weft_collective_prepare(team, args, &collective);
    weft_collective_free(collective);
    if (status != WEFT_OK)
        assert_contains(weft_last_error(), "overlap");
    return status;
}

TEST(buffers_overlap_only_as_the_header_allows) {
    static const struct {
        weft_collective_kind kind;
        int in, out; /* blocks */
        bool listed;
    } forms[] = {{WEFT_REDUCE, 1, 1, false},
                 {WEFT_ALLREDUCE, 1, 1, false},
                 {WEFT_SCAN, 1, 1, false},
                 {WEFT_GATHER, 1, MEMBERS, false},
                 {WEFT_GATHERV, 1, MEMBERS, true},
                 {WEFT_SCATTER, MEMBERS, 1, false},
                 {WEFT_SCATTERV, MEMBERS, 1, true},
                 {WEFT_ALLGATHER, 1, MEMBERS, false},
                 {WEFT_ALLGATHERV, 1, MEMBERS, true},
                 {WEFT_ALLTOALL, MEMBERS, MEMBERS, false},
                 {WEFT_ALLTOALLV, MEMBERS, MEMBERS, true},
                 {WEFT_REDUCE_SCATTER, MEMBERS, 1, false},
                 {WEFT_REDUCE_SCATTERV, MEMBERS, 1, true}};
    static const uint64_t counts[MEMBERS] = {BLOCK, BLOCK, BLOCK};
    struct troupe *troupe = troupe_open(MEMBERS, 1, NULL);
    int32_t data[64];
    for (size_t at = 0; at < COUNT_OF(forms); at++) {
        for (int shift = -14; shift <= 14; shift++) {
            int in = forms[at].in, out = forms[at].out;
            bool apart = shift >= out * BLOCK || -shift >= in * BLOCK;
            bool own_block = in != out && shift == (in < out ? BLOCK : -BLOCK);
            bool same = !shift && !forms[at].listed;
            assert_status(
                try_preparing(troupe->actors[1].team,
                              ARGS(.kind = forms[at].kind, .root = 1, .in = data + 20 + shift,
                                   .out = data + 20, .count = BLOCK, .type = WEFT_I32,
                                   .reduction = WEFT_SUM, .in_blocks.counts = counts,
                                   .out_blocks.counts = counts)),
                apart || own_block || same ? WEFT_OK : WEFT_ERR_INVALID);
        }
    }
    /* Off the root, `out` is not used. */
    assert_ok(
        try_preparing(troupe->actors[1].team, ARGS(.kind = WEFT_GATHER, .in = data + 1, .out = data,
                                                   .count = 4, .type = WEFT_I32)));
    troupe_close(troupe);
}

TEST(listed_blocks_may_lie_between_each_other_and_not_on_each_other) {
    struct troupe *troupe = troupe_open(MEMBERS, 1, NULL);
    char data[64];
    for (int trial = 0; trial < 3000; trial++) {
        uint64_t counts[2][MEMBERS];
        int64_t offsets[2][MEMBERS];
        int read[64] = {0}, written[64] = {0};
        char *base = trial % 2 ? data + 20 : NULL;
        for (int at = 0; at < 2 * MEMBERS; at++) {
            int side = at / MEMBERS, member = at % MEMBERS;
            uint64_t start = random_below(40);
            counts[side][member] = side && !member ? counts[0][0] : random_below(5);
            offsets[side][member] = (int64_t)((uintptr_t)(data + start) - (uintptr_t)base);
            for (uint64_t byte = 0; byte < counts[side][member]; byte++)
                (side ? written : read)[start + byte]++;
        }
        bool overlap = false;
        for (int byte = 0; byte < 64; byte++)
            overlap |= written[byte] > 1 || (written[byte] && read[byte]);
        assert_status(
            try_preparing(troupe->actors[0].team,
                          ARGS(.flags = WEFT_BYTE_OFFSETS, .kind = WEFT_ALLTOALLV, .in = base,
                               .out = base, .type = WEFT_U8, .in_blocks = {counts[0], offsets[0]},
                               .out_blocks = {counts[1], offsets[1]})),
            overlap ? WEFT_ERR_INVALID : WEFT_OK);
    }
    troupe_close(troupe);
}

static void overlap_in_a_repeated_call(weft_team *world) {
    int32_t data[8] = {0};
    for (int warm = 0; warm < 3; warm++)
        assert_ok(weft_allreduce(world, data, data + 4, 4, WEFT_I32, WEFT_SUM, NULL));
    assert_status(weft_collective_with(world,
                                       ARGS(.kind = WEFT_ALLREDUCE, .in = data, .out = data + 3,
                                            .count = 4, .type = WEFT_I32, .reduction = WEFT_SUM),
                                       NULL),
                  WEFT_ERR_INVALID);
    sample_run(world, allreduce);
}

TEST_EACH(a_call_that_repeats_a_good_one_is_checked_too, crew_transports) {
    crew_run(2, overlap_in_a_repeated_call);
}

/* How many messages the news of a failure takes, however the members come to it. */
#include <stdio.h>
#include <string.h>

#include "coll/crew.h"
#include "core/worker.h"

static const struct recipe allreduce = {.kind = WEFT_ALLREDUCE, .count = 2};

static const char *const failures[] = {"death",     "cancel",     "all_expire", "all_fail",
                                       "half_busy", "one_by_one", "most_busy",  "each_fails"};

static bool by(const char *failure) {
    return strcmp(test_variant(), failure) == 0;
}

static bool is_busy(int rank, int size) {
    if (by("one_by_one") || by("each_fails"))
        return rank > 0;
    return by("half_busy") ? rank >= size / 2 : by("most_busy") && hash_u64((uint64_t)rank) % 16;
}

/* Rank 0 is the one that dies or cancels. */
static void fail_all(struct troupe *troupe) {
    struct actor *actors = troupe->actors;
    int size = troupe->size;
    weft_status status = by("death")                          ? WEFT_ERR_PEER_LOST
                         : by("all_expire")                   ? WEFT_ERR_TIMEOUT
                         : by("all_fail") || by("each_fails") ? WEFT_ERR_MISMATCH
                                                              : WEFT_ERR_CANCELLED;
    if (by("death"))
        sim_kill(actors[0].transports, MILLISECOND);
    for (int rank = 0; rank < size; rank++) {
        sim_pause(actors[rank].transports, rank ? is_busy(rank, size) : by("death"));
        if (status == WEFT_ERR_MISMATCH && !is_busy(rank, size))
            weft_team_fail(actors[rank].team, NULL);
        actors[rank].op.timeout_ns = by("all_expire") ? MILLISECOND : 0;
        if (rank ? !is_busy(rank, size) : status == WEFT_ERR_CANCELLED)
            troupe_post(troupe, rank, allreduce);
    }
    if (status == WEFT_ERR_CANCELLED) {
        weft_cancel(&actors[0].op);
        troupe_expect(troupe, 0, status, "rank 0");
    }
    for (int rank = 1; rank < size; rank++)
        if (!is_busy(rank, size))
            troupe_expect(troupe, rank, status, "rank ");
    sim_run(troupe->sim, SECOND);
    for (int rank = 1; rank < size; rank++) {
        if (!is_busy(rank, size))
            continue;
        if (by("each_fails"))
            weft_team_fail(actors[rank].team, NULL);
        troupe_post(troupe, rank, allreduce);
        sim_pause(actors[rank].transports, false);
        troupe_expect(troupe, rank, status, "rank ");
        sim_pause(actors[rank].transports, true);
    }
}

/* Counts every frame from the failure until all have closed the team. */
static void count_frames(int size, bool all_pairs) {
    struct troupe *troupe = troupe_open(size, 8, NULL);
    const struct recipe pairs = {.kind = WEFT_ALLTOALL, .count = 1, .algorithm = "pairwise"};
    assert_true(troupe_run(troupe, all_pairs ? pairs : allreduce));
    sim_run(troupe->sim, SECOND);
    uint64_t before = sim_counts(troupe->sim).frames;
    fail_all(troupe);
    uint64_t most_links = 0;
    for (int rank = by("death"); rank < size; rank++) {
        weft_team_close(troupe->actors[rank].team);
        troupe->actors[rank].team = NULL;
        sim_pause(troupe->actors[rank].transports, false);
        most_links = max_u64(most_links, troupe->actors[rank].worker->links);
    }
    sim_run(troupe->sim, SECOND);
    uint64_t frames = (sim_counts(troupe->sim).frames - before) / (uint64_t)size;
    uint64_t rounds = (uint64_t)__builtin_ctz((unsigned)size);
    printf("%s on %d ranks: %lu frames a rank, at most %lu connections\n", test_variant(), size,
           frames, most_links);
    assert_true(frames <= 10 * rounds);
    if (!all_pairs && !is_busy(size - 1, size) && !by("most_busy"))
        assert_true(most_links <= 8 * rounds);
    troupe_close(troupe);
}

TEST_EACH(a_failure_takes_a_logarithmic_number_of_messages_a_rank, failures) {
    test_allow_seconds(300);
    count_frames(SANITIZED ? 64 : 256, true);
    count_frames(SANITIZED ? 128 : 4096, false);
}

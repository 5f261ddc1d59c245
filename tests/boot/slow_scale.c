/* 64 real ranks on 8 made-up hosts run every collective, and check each element of each result. */
#include <stdlib.h>
#include <string.h>
#include <weft/weft.h>

#include "boot/meeting.h"
#include "support/isolate.h"
#include "support/ranks.h"

enum { HOSTS = 8, SIZE = 64, ROOT = 21 };

struct trial {
    weft_team *world;
    int rank;
    uint64_t count; /* of a block; listed blocks have this many, one more, or none */
    uint64_t *in, *out;
    uint64_t counts[SIZE];
};

/* Element `at` of the block that `from` has for `to`. */
static uint64_t element(int from, int to, uint64_t at) {
    return hash_u64(((uint64_t)from * SIZE + (uint64_t)to) << 32 | at) + 1;
}

static uint64_t listed_count(const struct trial *trial, int index) {
    return index % 3 == 2 ? 0 : trial->count + (uint64_t)(index % 3);
}

/* Both return the end of the block. */
static uint64_t *fill(uint64_t *block, uint64_t count, int from, int to) {
    for (uint64_t at = 0; at < count; at++)
        block[at] = element(from, to, at);
    return block + count;
}

/* The block must be the sum of those that ranks `first` to `last` have for `to`. */
static uint64_t *check(uint64_t *block, uint64_t count, int first, int last, int to) {
    for (uint64_t at = 0; at < count; at++) {
        uint64_t sum = 0;
        for (int from = first; from <= last; from++)
            sum += element(from, to, at);
        assert_int_equal(block[at], sum);
        block[at] = 0;
    }
    return block + count;
}

static void run(struct trial *trial, weft_collective_kind kind, uint64_t count, bool in_listed,
                bool out_listed) {
    const weft_collective_args *args =
        WEFT_ARGS(weft_collective_args, .kind = kind, .root = ROOT, .in = trial->in,
                  .out = trial->out, .count = count, .type = WEFT_U64, .reduction = WEFT_SUM,
                  .in_blocks.counts = in_listed ? trial->counts : NULL,
                  .out_blocks.counts = out_listed ? trial->counts : NULL);
    if (weft_collective_with(trial->world, args, NULL) != WEFT_OK)
        test_fail("kind %d at rank %d: %s", kind, trial->rank, weft_last_error());
}

static void try_one_block(struct trial *trial) {
    uint64_t count = trial->count;
    int rank = trial->rank;
    if (rank == ROOT)
        fill(trial->out, count, ROOT, 0);
    run(trial, WEFT_BROADCAST, count, false, false);
    check(trial->out, count, ROOT, ROOT, 0);
    fill(trial->in, count, rank, 0);
    run(trial, WEFT_REDUCE, count, false, false);
    check(trial->out, rank == ROOT ? count : 0, 0, SIZE - 1, 0);
    run(trial, WEFT_ALLREDUCE, count, false, false);
    check(trial->out, count, 0, SIZE - 1, 0);
    run(trial, WEFT_SCAN, count, false, false);
    check(trial->out, count, 0, rank, 0);
}

static void check_gathered(struct trial *trial, int to) {
    uint64_t *block = trial->out;
    for (int from = 0; from < SIZE; from++)
        block = check(block, trial->counts[from], from, from, to);
}

/* Sets the counts, and fills a block for each rank. */
static void lay_out(struct trial *trial, bool listed, int shift) {
    uint64_t *block = trial->in;
    for (int to = 0; to < SIZE; to++) {
        trial->counts[to] = listed ? listed_count(trial, to + shift) : trial->count;
        block = fill(block, trial->counts[to], trial->rank, to);
    }
}

static void try_many_blocks(struct trial *trial, bool listed) {
    int rank = trial->rank;
    lay_out(trial, listed, rank); /* so each pair agrees on its count */
    run(trial, listed ? WEFT_ALLTOALLV : WEFT_ALLTOALL, trial->count, listed, listed);
    check_gathered(trial, rank);

    lay_out(trial, listed, 0);
    uint64_t mine = trial->counts[rank];
    run(trial, listed ? WEFT_SCATTERV : WEFT_SCATTER, mine, listed, false);
    check(trial->out, mine, ROOT, ROOT, rank);
    run(trial, listed ? WEFT_REDUCE_SCATTERV : WEFT_REDUCE_SCATTER, mine, listed, false);
    check(trial->out, mine, 0, SIZE - 1, rank);

    fill(trial->in, mine, rank, 0);
    run(trial, listed ? WEFT_GATHERV : WEFT_GATHER, mine, false, listed);
    if (rank == ROOT)
        check_gathered(trial, 0);
    run(trial, listed ? WEFT_ALLGATHERV : WEFT_ALLGATHER, mine, false, listed);
    check_gathered(trial, 0);
}

/* The counters are in memory that all the ranks share. Some rank is late for each call. */
static void try_waiting(struct trial *trial, _Atomic int *called) {
    static const weft_collective_kind kinds[] = {WEFT_BARRIER, WEFT_FAN_IN, WEFT_FAN_OUT};
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        int late = kinds[i] == WEFT_FAN_OUT ? ROOT : SIZE - 1;
        if (trial->rank == late)
            sleep_ms(200);
        if (kinds[i] != WEFT_FAN_OUT || trial->rank == ROOT)
            called[i]++;
        run(trial, kinds[i], 0, false, false);
        if (kinds[i] != WEFT_FAN_IN || trial->rank == ROOT)
            assert_int_equal(called[i], kinds[i] == WEFT_FAN_OUT ? 1 : SIZE);
    }
}

static void member(int rank, void *called) {
    enum { BLOCK = 1000, LARGE = 100000 };
    netns_enter(strcmp(test_variant(), "in_blocks") == 0 ? rank / (SIZE / HOSTS) : rank % HOSTS);
    meeting_seat(rank, SIZE);
    struct trial trial = {.rank = rank,
                          .in = test_alloc(LARGE * sizeof(uint64_t)),
                          .out = test_alloc(LARGE * sizeof(uint64_t))};
    assert_ok(weft_join(NULL, &trial.world));
    try_waiting(&trial, called);
    for (trial.count = 1; trial.count <= BLOCK; trial.count *= BLOCK) {
        try_one_block(&trial);
        try_many_blocks(&trial, false);
        try_many_blocks(&trial, true);
    }
    trial.count = LARGE;
    try_one_block(&trial);
    weft_leave(trial.world);
}

static const char *const placements[] = {"in_blocks", "dealt_round"};

TEST_EACH(sixty_four_ranks_on_eight_hosts_get_right_answers, placements) {
    netns_make_hosts(HOSTS, NETNS_IPV4);
    setenv("WEFT_MEET", "10.99.0.1:7000", 1);
    ranks_run(SIZE, member, test_alloc_shared(3 * sizeof(_Atomic int)));
}

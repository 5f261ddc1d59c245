/* Teams that span hosts, with the shared-memory engine inside each: simulated ones of many shapes,
 * and real processes in network namespaces. */
#include <stdlib.h>
#include <string.h>

#include "coll/cluster.h"
#include "coll/team/members.h"
#include "coll/team/team.h"
#include "core/worker.h"
#include "support/isolate.h"

enum { MOST = 256, FLOATS = 70000 };

/* A letter for the host of each rank, or a number of ranks in a row for each host. */
static const char *const layouts[] = {"aabb",          "abababab", "abbbbbc",
                                      "aaabcbcbcdddd", "20,20",    "1,37,18"};

static struct troupe *open_layout(const char *layout, uint64_t seed) {
    int hosts[MOST] = {0};
    int size = 0;
    for (int host = 0; *layout; host++) {
        if (*layout >= 'a') {
            hosts[size++] = (unsigned char)*layout++;
            continue;
        }
        char *rest;
        for (long left = strtol(layout, &rest, 10); left > 0; left--)
            hosts[size++] = host;
        layout = rest + (*rest == ',');
    }
    struct troupe *troupe =
        troupe_open_on(size, hosts, &(struct sim_options){.seed = seed, .jitter_ns = 3000});
    for (int rank = 0; rank < size; rank++)
        sim_place(troupe->actors[rank].transports, NULL,
                  (int)(hash_u64(seed + (uint64_t)rank) % 2));
    return troupe;
}

static bool has_levels(weft_collective_kind kind) {
    for (int index = 0; weft_collective_algorithm(kind, index); index++)
        if (strcmp(weft_collective_algorithm(kind, index), "levels") == 0)
            return true;
    return false;
}

TEST_EACH(every_kind_in_levels_works_in_the_engine, layouts) {
    static const char *const choices[] = {"levels", "levels slices=1 fragment=2K",
                                          "levels slices=3 fragment=9K", "levels slices=64"};
    struct troupe *troupe = open_layout(test_variant(), random_u64());
    cluster_open_engines(troupe);
    for (weft_collective_kind kind = WEFT_BARRIER; kind <= WEFT_SCAN; kind++) {
        for (size_t at = 0; has_levels(kind) && at < 2 * COUNT_OF(choices); at++) {
            uint64_t most = kind <= WEFT_ALLREDUCE ? 40000 : troupe->size <= 16 ? 5000 : 100;
            uint64_t flags_read = sim_counts(troupe->sim).flags_read;
            struct recipe recipe = {kind,
                                    at % 2 ? most - random_below(most / 2) : random_below(4),
                                    (int)random_below((uint64_t)troupe->size),
                                    random_below(2),
                                    choices[at / 2],
                                    random_u64()};
            assert_true(troupe_run(troupe, recipe));
            assert_true(sim_counts(troupe->sim).flags_read > flags_read || kind == WEFT_ALLTOALL);
        }
    }
    troupe_close(troupe);
}

/* The engine opens among them, and each rank posts them all before the next rank begins. */
TEST_EACH(many_calls_in_flight_keep_their_order, layouts) {
    enum { CALLS = 60 };
    static struct {
        struct sample sample;
        weft_op op;
    } posts[MOST][CALLS];
    uint64_t seed = random_u64();
    struct troupe *troupe = open_layout(test_variant(), seed);
    for (int rank = troupe->size - 1; rank >= 0; rank--) {
        for (int call = 0; call < CALLS; call++) {
            struct sample *sample = &posts[rank][call].sample;
            sample_make(sample,
                        recipe_from(seed + (uint64_t)call, troupe->size,
                                    call < 20 ? 8 : 20000 / (uint64_t)troupe->size),
                        rank, troupe->size);
            assert_true(weft_collective_with(troupe->actors[rank].team, &sample->args,
                                             &posts[rank][call].op) >= WEFT_OK);
        }
        sim_run(troupe->sim, random_below(20 * MICROSECOND));
    }
    for (int rank = 0; rank < troupe->size; rank++) {
        for (int call = 0; call < CALLS; call++) {
            assert_ok(troupe_await(troupe, &posts[rank][call].op, SECOND));
            sample_check(&posts[rank][call].sample);
        }
    }
    assert_true(sim_counts(troupe->sim).flags_read > 0);
    troupe_close(troupe);
}

/* ---- The same bits ---- */

/* Of very different sizes, so that another order rounds differently. */
static void fill(void *to, weft_type type, uint64_t count, int rank) {
    for (uint64_t at = 0; at < count; at++) {
        uint64_t draw = hash_u64((uint64_t)rank << 32 | at);
        if (type == WEFT_F32)
            ((float *)to)[at] = (float)(int16_t)draw / (float)(3U << (draw >> 60));
        else
            ((uint16_t *)to)[at] = (uint16_t)(draw & 0x8fff) | 0x3800;
    }
}

static const struct sum {
    weft_collective_kind kind;
    weft_type type;
    uint64_t count; /* of the input */
} sums[] = {
    {WEFT_ALLREDUCE, WEFT_F32, 200},         {WEFT_ALLREDUCE, WEFT_F32, FLOATS},
    {WEFT_ALLREDUCE, WEFT_BF16, FLOATS},     {WEFT_REDUCE, WEFT_F32, 200},
    {WEFT_REDUCE, WEFT_F32, FLOATS},         {WEFT_REDUCE_SCATTER, WEFT_F32, 500},
    {WEFT_REDUCE_SCATTER, WEFT_F32, FLOATS},
};

static struct vectors {
    float in[FLOATS], out[FLOATS];
} * vectors_of(const struct sum *sum, int rank, int size, weft_collective_args *args) {
    struct vectors *vectors = calloc(1, sizeof *vectors);
    assert_non_null(vectors);
    fill(vectors->in, sum->type, sum->count, rank);
    *args =
        *WEFT_ARGS(weft_collective_args, .kind = sum->kind, .in = vectors->in, .out = vectors->out,
                   .count = sum->count / (sum->kind == WEFT_REDUCE_SCATTER ? (uint64_t)size : 1),
                   .type = sum->type, .reduction = WEFT_SUM, .root = size - 2);
    return vectors;
}

/* Frees them. */
static uint64_t digest_of(uint64_t digest, struct vectors *vectors) {
    assert_non_null(vectors);
    for (size_t at = 0; at < FLOATS; at++) {
        uint32_t bits;
        memcpy(&bits, &vectors->out[at], sizeof bits);
        digest = digest * 0x9e3779b97f4a7c15U + bits;
    }
    free(vectors);
    return digest;
}

/* Every rank from `refusing` on cannot map the memory of others. */
static uint64_t simulated_digest(int refusing, uint64_t *flags_read) {
    struct troupe *troupe = open_layout(test_variant(), random_u64());
    for (int rank = refusing < 0 ? troupe->size + refusing : refusing; rank < troupe->size; rank++)
        sim_refuse_mappings(troupe->actors[rank].transports);
    cluster_open_engines(troupe);
    uint64_t digest = 0;
    for (const struct sum *sum = sums; sum < sums + COUNT_OF(sums); sum++) {
        struct vectors *vectors[MOST] = {0};
        for (int rank = 0; rank < troupe->size; rank++) {
            weft_collective_args args;
            struct actor *actor = &troupe->actors[rank];
            vectors[rank] = vectors_of(sum, rank, troupe->size, &args);
            assert_true(weft_collective_with(actor->team, &args, &actor->op) >= WEFT_OK);
        }
        for (int rank = 0; rank < troupe->size; rank++) {
            assert_ok(troupe_await(troupe, &troupe->actors[rank].op, SECOND));
            digest = digest_of(digest, vectors[rank]);
        }
    }
    *flags_read = sim_counts(troupe->sim).flags_read;
    troupe_close(troupe);
    return digest;
}

TEST_EACH(floats_have_the_same_bits_whichever_hosts_have_the_engine, layouts) {
    uint64_t by_all;
    uint64_t by_some;
    uint64_t by_none;
    uint64_t digest = simulated_digest(MOST, &by_all);
    assert_int_equal(simulated_digest(-2, &by_some), digest);
    assert_int_equal(simulated_digest(0, &by_none), digest);
    assert_true(by_all > by_some && by_none == 0);
}

/* ---- Connections, and failures ---- */

TEST(a_small_allreduce_connects_few_of_a_hosts_pairs) {
    struct troupe *troupe = open_layout("128,128", 1);
    cluster_open_engines(troupe);
    for (int call = 0; call < 3; call++)
        assert_true(troupe_run(troupe, (struct recipe){.kind = WEFT_ALLREDUCE, .count = 256}));
    uint64_t most = 0;
    for (int rank = 0; rank < troupe->size; rank++)
        most = max_u64(most, troupe->actors[rank].worker->links);
    assert_in_range(sim_counts(troupe->sim).links, 1, 2 * 128 * 16); /* of 2 x 8,128 pairs */
    assert_in_range(most, 1, 48);
    troupe_close(troupe);
}

TEST_EACH(a_death_in_any_stage_ends_every_call, layouts) {
    for (int round = 0; round < 12; round++) {
        struct troupe *troupe = open_layout(test_variant(), random_u64());
        int dead = (int)random_below((uint64_t)troupe->size);
        struct recipe recipe = {WEFT_ALLREDUCE, round % 2 ? 30000 : 3,         0,
                                false,          "levels slices=3 fragment=4K", 1};
        if (round % 4)
            cluster_open_engines(troupe);
        for (int rank = 0; rank < troupe->size; rank++)
            troupe_post(troupe, rank, recipe);
        sim_run(troupe->sim, random_below(round % 2 ? 60 * MICROSECOND : 3 * MICROSECOND));
        sim_kill(troupe->actors[dead].transports, MILLISECOND);
        for (int rank = 0; rank < troupe->size; rank++) {
            struct actor *actor = &troupe->actors[rank];
            if (rank != dead && troupe_await(troupe, &actor->op, SECOND) == WEFT_OK)
                sample_check(&actor->sample);
            else if (rank != dead)
                troupe_expect(troupe, rank, WEFT_ERR_PEER_LOST,
                              test_format("rank %d is lost", dead));
        }
        struct sample of_the_dead = troupe->actors[dead].sample;
        troupe_close(troupe);
        sample_free(&of_the_dead);
    }
}

TEST_EACH(a_wrong_count_at_one_member_fails_the_call_at_all, layouts) {
    for (int round = 0; round < 4; round++) {
        struct troupe *troupe = open_layout(test_variant(), random_u64());
        int wrong = (int)random_below((uint64_t)troupe->size);
        cluster_open_engines(troupe);
        for (int rank = 0; rank < troupe->size; rank++)
            troupe_post(troupe, rank,
                        (struct recipe){.kind = WEFT_ALLREDUCE,
                                        .count = (rank == wrong) != round % 2 ? 50000 : 5});
        for (int rank = 0; rank < troupe->size; rank++)
            troupe_expect(troupe, rank, WEFT_ERR_MISMATCH, "disagree");
        troupe_close(troupe);
    }
}

/* ---- Real processes ---- */

static const int real_hosts[] = {0, 1, 0, 0, 1, 2, 0};

static uint64_t run_on_hosts(int rank, const char *transports) {
    weft_context *context;
    weft_worker *worker;
    weft_team *world;
    weft_address own;
    weft_address all[COUNT_OF(real_hosts)];
    assert_int_equal(setenv("WEFT_TRANSPORTS", transports, 1), 0);
    assert_ok(weft_context_open(NULL, &context));
    assert_ok(weft_worker_open(context, NULL, &worker));
    assert_ok(weft_worker_address(worker, &own));
    ranks_share(&own, sizeof own, all);
    assert_ok(team_open_world(worker, rank, ranks_count(), all, NULL, &world));
    for (uint64_t seed = 0; seed < 80; seed++)
        sample_run(world, recipe_from(seed, ranks_count(), seed % 4 ? 50 : 100000));
    uint64_t digest = 0;
    for (const struct sum *sum = sums; sum < sums + COUNT_OF(sums); sum++) {
        weft_collective_args args;
        struct vectors *vectors = vectors_of(sum, rank, ranks_count(), &args);
        assert_ok(weft_collective_with(world, &args, NULL));
        digest = digest_of(digest, vectors);
    }
    assert_int_equal(world->shm != NULL, strstr(transports, "shm") && real_hosts[rank] != 2);
    assert_ok(weft_barrier(world, NULL));
    weft_team_close(world);
    weft_worker_close(worker);
    weft_context_close(context);
    return digest;
}

static void compare_paths(int rank, void *arg) {
    (void)arg;
    netns_enter(real_hosts[rank]);
    uint64_t digest = run_on_hosts(rank, "shm,tcp");
    assert_int_equal(run_on_hosts(rank, real_hosts[rank] ? "shm,tcp" : "tcp"), digest);
}

TEST(processes_on_unequal_hosts_get_the_same_bits_with_and_without_shared_memory) {
    netns_make_hosts(3, NETNS_IPV4);
    ranks_run(COUNT_OF(real_hosts), compare_paths, NULL);
}

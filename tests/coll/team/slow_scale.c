/* Large teams: thousands of simulated ranks, whose costs it prints, and 64 real ones on 8 hosts. */
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>

#include "coll/cluster.h"
#include "coll/plan/select.h"
#include "coll/team/call.h"
#include "coll/team/team.h"
#include "core/worker.h"
#include "support/isolate.h"

static const char *const team_sizes[] = {"16", "64", "256", "1024", "4096"};

static uint64_t heap_bytes(void) {
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

/* The most that any rank has. */
static uint64_t most_links(const struct troupe *troupe) {
    uint64_t most = 0;
    for (int rank = 0; rank < troupe->size; rank++)
        most = max_u64(most, troupe->actors[rank].worker->links);
    return most;
}

static const struct plan_spec *last_spec(const struct troupe *troupe, int rank) {
    const weft_team *team = troupe->actors[rank].team;
    const struct list *calls = team->idle_count ? &team->idle : &team->module->spare_calls.calls;
    return &CONTAINER_OF(calls->next, struct call, node)->spec;
}

static uint64_t most_steps(const struct troupe *troupe) {
    uint64_t most = 0;
    for (int rank = 0; rank < troupe->size; rank++) {
        uint64_t steps = 0;
        for (uint64_t fragment = 0; fragment < plan_fragments(last_spec(troupe, rank));
             fragment++) {
            struct plan plan;
            assert_ok(plan_build(&plan, last_spec(troupe, rank), fragment));
            steps += plan.step_count;
            plan_free(&plan);
        }
        most = max_u64(most, steps);
    }
    return most;
}

/* The first run is checked, and makes the connections. The second is timed. */
static void measure(struct troupe *troupe, struct recipe recipe) {
    assert_true(troupe_run(troupe, recipe));
    sim_run(troupe->sim, MILLISECOND);
    struct sim_counts before = sim_counts(troupe->sim);
    uint64_t start = sim_now(troupe->sim);
    for (int rank = 0; rank < troupe->size; rank++)
        troupe_post(troupe, rank, recipe);
    uint64_t took = cluster_await(troupe, start);
    for (int rank = 0; rank < troupe->size; rank++)
        sample_check(&troupe->actors[rank].sample);
    struct sim_counts after = sim_counts(troupe->sim);
    uint64_t bytes = after.frame_bytes + after.body_bytes - before.frame_bytes - before.body_bytes;
    const struct plan_spec *spec = last_spec(troupe, 0);
    printf("%5d ranks: %-14s %6lu B by %-14s %7.1f us, at most %4lu steps, %7lu B sent a rank\n",
           troupe->size, coll_kind_name(spec->call.kind), recipe.count * sizeof(uint32_t),
           algorithm_name(spec->choice.algorithm), (double)took / 1000, most_steps(troupe),
           bytes / (uint64_t)troupe->size);
    cluster_forget_calls(troupe);
}

static int simulated_size(void) {
    int size = (int)strtol(test_variant(), NULL, 10);
    if (SANITIZED && size > 256)
        test_skip("this takes too much memory under a sanitizer");
    test_allow_seconds(600);
    return size;
}

TEST_EACH(costs_grow_slowly_with_a_simulated_team, team_sizes) {
    uint64_t size = (uint64_t)simulated_size();
    uint64_t rounds = (uint64_t)__builtin_ctzll(size);
    uint64_t empty = heap_bytes();
    struct troupe *troupe = cluster_open((int)size, 8, cluster_models);
    uint64_t opened = (heap_bytes() - empty) / size;
    assert_int_equal(most_links(troupe), 0);
    cluster_open_engines(troupe);
    measure(troupe, (struct recipe){.kind = WEFT_BARRIER});
    measure(troupe, (struct recipe){.kind = WEFT_ALLREDUCE, .count = 2});
    measure(troupe, (struct recipe){.kind = WEFT_ALLREDUCE, .count = 16 * KIB, .in_place = true});
    measure(troupe, (struct recipe){.kind = WEFT_BROADCAST, .count = 16 * KIB});
    measure(troupe, (struct recipe){.kind = WEFT_ALLGATHER, .count = 2});
    measure(troupe, (struct recipe){.kind = WEFT_ALLTOALL, .count = 2, .in_place = true});
    uint64_t used = (heap_bytes() - empty) / size;
    printf("%5lu ranks: %.1f connections a rank, %lu at most; %lu B a rank when made, %lu B now\n",
           size, 2.0 * (double)sim_counts(troupe->sim).links / (double)size, most_links(troupe),
           opened, used);
    assert_true(most_links(troupe) <= 10 * rounds);
    assert_true(SANITIZED || opened <= 32 * KIB + 128 * size);
    assert_true(SANITIZED || used <= 64 * KIB + 128 * size + 2 * KIB * most_links(troupe));
    troupe_close(troupe);
}

static const char *const of_full_hosts[] = {"256", "1024", "4096"};

/* The first calls go by messages, and the engine's members connect to those that they sleep on. */
TEST_EACH(a_simulated_job_with_128_ranks_a_host_connects_few_pairs, of_full_hosts) {
    uint64_t size = (uint64_t)simulated_size();
    uint64_t empty = heap_bytes();
    struct troupe *troupe = cluster_open((int)size, 128, cluster_models);
    cluster_open_engines(troupe);
    measure(troupe, (struct recipe){.kind = WEFT_ALLREDUCE, .count = 256});
    measure(troupe, (struct recipe){.kind = WEFT_ALLREDUCE, .count = 16 * KIB, .in_place = true});
    measure(troupe, (struct recipe){.kind = WEFT_BROADCAST, .count = 16 * KIB});
    measure(troupe, (struct recipe){.kind = WEFT_ALLGATHER, .count = 2});
    uint64_t used = (heap_bytes() - empty) / size;
    uint64_t mean = 2 * sim_counts(troupe->sim).links / size;
    printf("%5lu ranks: %lu connections a rank, %lu at most; %lu KiB a rank\n", size, mean,
           most_links(troupe), used / KIB);
    assert_true(mean <= 40 && most_links(troupe) <= 72);
    assert_true(SANITIZED || used <= 128 * KIB + 128 * size);
    troupe_close(troupe);
}

static const char *const largest[] = {"256", "4096"};

TEST_EACH(a_large_simulated_team_fails_within_a_second_and_shrinks, largest) {
    static weft_team *survivors[CLUSTER_MOST];
    const struct recipe allreduce = {.kind = WEFT_ALLREDUCE, .count = 2};
    struct troupe *troupe = cluster_open(simulated_size(), 8, cluster_models);
    int dead = troupe->size - 1;
    assert_true(troupe_run(troupe, allreduce));
    sim_kill(troupe->actors[dead].transports, MILLISECOND);
    uint64_t start = sim_now(troupe->sim);
    for (int rank = 0; rank < dead; rank++)
        troupe_post(troupe, rank, allreduce);
    for (int rank = 0; rank < dead; rank++)
        troupe_expect(troupe, rank, WEFT_ERR_PEER_LOST, test_format("rank %d is lost", dead));
    uint64_t failed = sim_now(troupe->sim);
    assert_true(failed - start < SECOND);
    for (int rank = 0; rank < dead; rank++)
        assert_true(weft_team_shrink(troupe->actors[rank].team, &survivors[rank],
                                     &troupe->actors[rank].op) >= WEFT_OK);
    for (int rank = 0; rank < dead; rank++) {
        assert_ok(troupe_await(troupe, &troupe->actors[rank].op, SECOND));
        assert_int_equal(weft_size(survivors[rank]), dead);
        weft_team_close(troupe->actors[rank].team);
        troupe->actors[rank].team = survivors[rank];
    }
    printf("%5d ranks: all knew of a death after %.1f ms, and had shrunk %.1f ms later\n",
           troupe->size, (double)(failed - start) / 1e6,
           (double)(sim_now(troupe->sim) - failed) / 1e6);
    for (int rank = 0; rank < dead; rank++)
        troupe_post(troupe, rank, allreduce);
    for (int rank = 0; rank < dead; rank++) {
        assert_ok(troupe_await(troupe, &troupe->actors[rank].op, SECOND));
        sample_check(&troupe->actors[rank].sample);
    }
    troupe_close(troupe);
}

/* ---- Real ranks, eight to a host ---- */

static void on_hosts(int rank, void *arg) {
    void (*body)(weft_team * world) = (void (*)(weft_team *))arg;
    weft_context *context;
    weft_worker *worker;
    weft_team *world;
    weft_address own;
    weft_address all[RANKS_MOST];
    netns_enter(rank / (ranks_count() / 8));
    assert_ok(weft_context_open(NULL, &context));
    assert_ok(weft_worker_open(context, NULL, &worker));
    assert_ok(weft_worker_address(worker, &own));
    ranks_share(&own, sizeof own, all);
    assert_ok(team_open_world(worker, rank, ranks_count(), all, NULL, &world));
    assert_ok(group_place(world->group));
    assert_int_equal(world->group->placement.hosts.count, 8);
    body(world);
    weft_team_close(world);
    weft_worker_close(worker);
    weft_context_close(context);
}

static void run_all_then_lose_a_rank(weft_team *world) {
    const uint64_t counts[] = {0, 5, 3000};
    ranks_expect_kill(42);
    for (weft_collective_kind kind = WEFT_BARRIER; kind <= WEFT_SCAN; kind++)
        for (size_t at = 0; at < COUNT_OF(counts); at++)
            sample_run(world, (struct recipe){kind, counts[at], (int)(7 * kind + at) % 64,
                                              (kind + at) % 2, NULL, at});
    for (weft_collective_kind kind = WEFT_BROADCAST; kind <= WEFT_ALLREDUCE; kind++)
        sample_run(world, (struct recipe){.kind = kind, .count = 300001, .root = 13});
    ranks_meet();
    if (weft_rank(world) == 42)
        ranks_kill(42);
    ranks_await_end(42);
    double start = now_seconds();
    assert_status(weft_barrier(world, NULL), WEFT_ERR_PEER_LOST);
    assert_contains(weft_last_error(), "rank 42 is lost");
    double took = now_seconds() - start;
    double longest;
    weft_team *survivors;
    assert_ok(weft_team_shrink(world, &survivors, NULL));
    assert_int_equal(weft_size(survivors), 63);
    assert_ok(weft_allreduce(survivors, &took, &longest, 1, WEFT_F64, WEFT_MAX, NULL));
    if (weft_rank(survivors) == 0)
        printf("the last of 63 survivors knew of the death after %.0f ms\n", longest * 1000);
    assert_true(SANITIZED || longest < 1);
    sample_run(survivors, (struct recipe){.kind = WEFT_ALLREDUCE, .count = 50000});
    weft_team_close(survivors);
}

TEST(sixty_four_ranks_on_eight_hosts_run_every_kind_and_survive_a_death) {
    test_allow_seconds(300);
    netns_make_hosts(8, NETNS_IPV4);
    ranks_run(64, on_hosts, (void *)run_all_then_lose_a_rank);
}

static void lose_a_host(weft_team *world) {
    sample_run(world, (struct recipe){.kind = WEFT_ALLTOALL, .count = 1000});
    ranks_meet();
    if (weft_rank(world) == 5)
        netns_run(5, "ip link set eth0 down");
    ranks_meet();
    double start = now_seconds();
    assert_status(weft_barrier(world, NULL), WEFT_ERR_PEER_LOST);
    assert_true(now_seconds() - start < 10);
    weft_team *survivors;
    if (weft_rank(world) == 5) {
        assert_status(weft_team_shrink(world, &survivors, NULL), WEFT_ERR_PEER_LOST);
        assert_contains(weft_last_error(), "no majority");
        return;
    }
    assert_contains(weft_last_error(), "rank 5 is lost");
    assert_ok(weft_team_shrink(world, &survivors, NULL));
    assert_int_equal(weft_size(survivors), 7);
    sample_run(survivors, (struct recipe){.kind = WEFT_ALLREDUCE, .count = 9});
    weft_team_close(survivors);
}

TEST(a_silent_host_is_named_at_the_keepalive_and_only_the_majority_goes_on) {
    assert_int_equal(setenv("WEFT_KEEPALIVE", "3s", 1), 0);
    assert_int_equal(setenv("WEFT_LINGER", "1s", 1), 0);
    netns_make_hosts(8, NETNS_IPV4);
    ranks_run(8, on_hosts, (void *)lose_a_host);
}

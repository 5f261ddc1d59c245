/* Races the algorithms on the simulated cluster, prints their times, and holds the built-in table's
 * choice for large teams against the fastest. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "coll/cluster.h"

/* Above this, a round or a connection for each member is more than one machine can simulate. */
enum { LINEAR_MOST = 64 };
#define TEAM_BYTES (256 * MIB) /* the most data in one call, over all ranks */

/* Those after `flat` need hosts with several ranks. Of the flat ones, only the first two race
 * there. */
static const struct race {
    const char *name;
    weft_collective_kind kind;
    bool blocks;
    uint64_t sizes[7];
    const char *flat[10], *in_levels[12];
} races[] = {
    {"barrier",
     WEFT_BARRIER,
     false,
     {1},
     {"recursive radix=4", "recursive radix=8", "recursive", "bruck radix=8", "knomial radix=8"},
     {"leaders radix=8", "levels radix=2", "levels", "levels radix=4"}},
    {"broadcast",
     WEFT_BROADCAST,
     false,
     {8, 8 * KIB, 64 * KIB, 512 * KIB, 4 * MIB},
     {"knomial", "double_tree fragment=32K", "knomial radix=2", "knomial radix=8", "double_tree",
      "double_tree fragment=8K", "scatter_allgather"},
     {"leaders radix=8", "levels radix=2", "levels radix=4", "levels", "levels slices=1",
      "levels slices=8", "levels fragment=16K", "levels fragment=64K",
      "levels slices=1 fragment=32K"}},
    {"reduce",
     WEFT_REDUCE,
     false,
     {8, 8 * KIB, 64 * KIB, 512 * KIB, 4 * MIB},
     {"knomial", "double_tree fragment=32K", "knomial radix=2", "knomial radix=8", "double_tree",
      "double_tree fragment=8K", "scatter_reduce", "scatter_reduce radix=8"},
     {"leaders radix=8", "levels radix=2", "levels radix=4", "levels", "levels slices=1",
      "levels slices=8", "levels slices=1024", "levels fragment=16K", "levels fragment=64K"}},
    {"allreduce",
     WEFT_ALLREDUCE,
     false,
     {8, KIB, 8 * KIB, 64 * KIB, 512 * KIB, 4 * MIB},
     {"recursive radix=4", "scatter_reduce radix=8", "recursive", "recursive radix=8",
      "scatter_reduce", "scatter_reduce radix=4", "double_tree fragment=8K", "ring"},
     {"leaders radix=8", "rails radix=4", "levels radix=2", "levels radix=4", "levels",
      "levels slices=1", "levels slices=8", "levels slices=1024", "levels fragment=128K"}},
    {"gather",
     WEFT_GATHER,
     true,
     {8, 256, 4 * KIB, 64 * KIB},
     {"linear", "knomial radix=8", "knomial"},
     {"levels", "levels radix=64"}},
    {"scatter",
     WEFT_SCATTER,
     true,
     {8, 256, 4 * KIB, 64 * KIB},
     {"linear", "knomial radix=8", "knomial"},
     {"levels", "levels radix=64"}},
    {"allgather",
     WEFT_ALLGATHER,
     true,
     {8, 256, 4 * KIB, 64 * KIB},
     {"bruck radix=4", "ring", "bruck", "bruck radix=8", "neighbour"},
     {"leaders", "levels", "levels radix=4", "levels slices=1", "levels slices=8",
      "levels slices=1024"}},
    {"alltoall",
     WEFT_ALLTOALL,
     true,
     {8, 256, 4 * KIB, 64 * KIB},
     {"bruck radix=8", "pairwise", "bruck", "bruck radix=4"},
     {"levels slices=1", "levels slices=1024"}},
    {"reduce_scatter",
     WEFT_REDUCE_SCATTER,
     true,
     {8, 256, 4 * KIB, 64 * KIB},
     {"recursive radix=8", "ring", "recursive", "recursive radix=4"},
     {"levels", "levels radix=4", "levels slices=1", "levels slices=8", "levels slices=1024"}},
};

static bool starts_with(const char *text, const char *word) {
    return strncmp(text, word, strlen(word)) == 0;
}

static bool affordable(const struct race *race, const char *algorithm, uint64_t size,
                       uint64_t bytes) {
    if (race->kind == WEFT_ALLREDUCE && starts_with(algorithm, "recursive"))
        return bytes * size <= TEAM_BYTES / 32; /* it sends all of it in every round */
    if (size > LINEAR_MOST && race->kind == WEFT_REDUCE && starts_with(algorithm, "scatter_reduce"))
        return false;
    if (bytes < 16 * KIB && strstr(algorithm, "fragment"))
        return false; /* it is the same as without */
    if (starts_with(algorithm, "rails") && size > 2 * (uint64_t)LINEAR_MOST)
        return false; /* it connects all pairs on a host */
    return size <= LINEAR_MOST ||
           !(starts_with(algorithm, "ring") || starts_with(algorithm, "neighbour") ||
             starts_with(algorithm, "pairwise") || starts_with(algorithm, "scatter_allgather"));
}

/* NEVER if the algorithm cannot do it. Only the time matters, so all ranks share two buffers. */
static uint64_t time_call(struct troupe *troupe, const weft_collective_args *args) {
    uint64_t start = sim_now(troupe->sim);
    for (struct actor *actor = troupe->actors; actor < troupe->actors + troupe->size; actor++)
        if (weft_collective_with(actor->team, args, &actor->op) == WEFT_ERR_UNSUPPORTED)
            return NEVER;
    return cluster_await(troupe, start);
}

/* A call that made connections is timed again. */
static uint64_t time_warm(struct troupe *troupe, const weft_collective_args *args) {
    uint64_t links = sim_counts(troupe->sim).links;
    uint64_t took = time_call(troupe, args);
    if (sim_counts(troupe->sim).links != links)
        took = time_call(troupe, args);
    cluster_forget_calls(troupe);
    return took;
}

static uint64_t fastest_of(struct troupe *troupe, const struct race *race,
                           weft_collective_args args, const char *const *algorithms, int most) {
    uint64_t best = NEVER;
    for (int at = 0; at < most && (args.algorithm = algorithms[at]); at++) {
        bool runs = affordable(race, args.algorithm, (uint64_t)troupe->size, args.count * 4);
        uint64_t took = runs ? time_warm(troupe, &args) : NEVER;
        if (took != NEVER)
            printf(", %s %.1f", args.algorithm, (double)took / 1000);
        best = min_u64(best, took);
    }
    return best;
}

/* Returns the table's time over the best. */
static double run_race(struct troupe *troupe, int per_host, const struct race *race,
                       uint64_t bytes) {
    static uint32_t in[2 * MIB], out[2 * MIB];
    weft_collective_args args =
        *WEFT_ARGS(weft_collective_args, .kind = race->kind, .in = in, .out = out,
                   .count = bytes / 4, .type = WEFT_U32, .reduction = WEFT_SUM);
    time_call(troupe, &args); /* the first call of a size also has to ask for credit */
    uint64_t table = time_warm(troupe, &args);
    printf("%s %lu: table %.1f", race->name, args.count * 4, (double)table / 1000);
    uint64_t best = fastest_of(troupe, race, args, race->flat, per_host > 1 ? 2 : INT_MAX);
    if (per_host > 1)
        best = min_u64(best, fastest_of(troupe, race, args, race->in_levels, INT_MAX));
    double ratio = (double)table / (double)min_u64(best, table);
    printf(" (%.2f)\n", ratio);
    return ratio;
}

struct standing {
    double worst, mean;
};

static struct standing run_races(const struct cluster_model *model) {
    char *rest;
    int hosts = (int)strtol(test_variant(), &rest, 10);
    int per_host = (int)strtol(rest + 1, NULL, 10);
    uint64_t size = (uint64_t)hosts * (uint64_t)per_host;
    if (SANITIZED && size > 64)
        test_skip("this takes too much memory under a sanitizer");
    test_allow_seconds(800);
    struct troupe *troupe = cluster_open((int)size, per_host, model);
    cluster_open_engines(troupe);
    printf("%s on %s, in us\n", test_variant(), model->name);
    struct standing standing = {.worst = 1};
    int count = 0;
    for (const struct race *race = races; race < races + COUNT_OF(races); race++) {
        for (const uint64_t *bytes = race->sizes; *bytes; bytes++, count++) {
            if (*bytes * size * (race->blocks ? size : 1) > TEAM_BYTES)
                break;
            double ratio = run_race(troupe, per_host, race, *bytes);
            standing.worst = ratio > standing.worst ? ratio : standing.worst;
            standing.mean += ratio;
        }
    }
    standing.mean /= count;
    printf("%s on %s: mean %.2f, worst %.2f\n", test_variant(), model->name, standing.mean,
           standing.worst);
    troupe_close(troupe);
    return standing;
}

static void assert_close_to_fastest(const struct cluster_model *model) {
    struct standing standing = run_races(model);
    assert_true(standing.mean <= 1.2 && standing.worst <= 2);
}

/* Hosts, and ranks on each. */
static const char *const clusters[] = {"64x1", "512x1", "4096x1", "32x2", "5x4",   "8x8",
                                       "64x8", "512x8", "12x16",  "4x32", "2x128", "3x192"};

TEST_EACH(the_table_chooses_nearly_the_fastest_algorithm, clusters) {
    assert_true(run_races(&cluster_models[0]).worst <= 1.4);
    /* Its ports take 25 times as long for a message, so no one choice is the best on both. */
    assert_close_to_fastest(&cluster_models[1]);
}

static const char *const other_clusters[] = {"100x1", "3x6", "24x3", "10x12", "5x48", "2x160"};

TEST_EACH(the_table_holds_where_it_was_not_fitted, other_clusters) {
    for (int model = CLUSTER_FITTED; model < CLUSTER_MODELS; model++)
        assert_close_to_fastest(&cluster_models[model]);
}

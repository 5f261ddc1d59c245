/* Races the algorithms on the simulated cluster, prints their times, and holds the built-in table's
 * choice for large teams against the fastest. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "coll/cluster.h"

/* Above this, a round or a connection for each member is more than one machine can simulate. */
enum { LINEAR_MOST = 64 };
#define TEAM_BYTES (256 * MIB) /* the most data in one call, over all ranks */

static const struct race {
    const char *name;
    weft_collective_kind kind;
    bool blocks;
    uint64_t sizes[6];
    const char *algorithms[15];
} races[] = {
    {"barrier",
     WEFT_BARRIER,
     false,
     {1},
     {"recursive", "recursive radix=4", "recursive radix=8", "bruck radix=8", "knomial radix=8",
      "leaders", "leaders radix=8"}},
    {"broadcast",
     WEFT_BROADCAST,
     false,
     {8, 8 * KIB, 64 * KIB, 512 * KIB, 4 * MIB},
     {"knomial radix=2", "knomial", "knomial radix=8", "double_tree", "double_tree fragment=8K",
      "double_tree fragment=32K", "scatter_allgather", "leaders", "leaders radix=8",
      "leaders radix=2 fragment=32K", "rails radix=4", "rails fragment=128K", "rails"}},
    {"reduce",
     WEFT_REDUCE,
     false,
     {8, 8 * KIB, 64 * KIB, 512 * KIB, 4 * MIB},
     {"knomial radix=2", "knomial", "knomial radix=8", "double_tree", "double_tree fragment=8K",
      "double_tree fragment=32K", "scatter_reduce", "scatter_reduce radix=8", "leaders",
      "leaders radix=8"}},
    {"allreduce",
     WEFT_ALLREDUCE,
     false,
     {8, 8 * KIB, 64 * KIB, 512 * KIB, 4 * MIB},
     {"recursive", "recursive radix=4", "recursive radix=8", "scatter_reduce",
      "scatter_reduce radix=4", "scatter_reduce radix=8", "double_tree fragment=8K", "ring",
      "leaders", "leaders radix=8", "rails", "rails radix=4", "rails radix=8"}},
    {"gather",
     WEFT_GATHER,
     true,
     {8, 256, 4 * KIB, 64 * KIB},
     {"linear", "knomial", "knomial radix=8"}},
    {"scatter",
     WEFT_SCATTER,
     true,
     {8, 256, 4 * KIB, 64 * KIB},
     {"linear", "knomial", "knomial radix=8"}},
    {"allgather",
     WEFT_ALLGATHER,
     true,
     {8, 256, 4 * KIB, 64 * KIB},
     {"bruck", "bruck radix=4", "bruck radix=8", "neighbour", "ring", "leaders",
      "leaders radix=8"}},
    {"alltoall",
     WEFT_ALLTOALL,
     true,
     {8, 256, 4 * KIB, 64 * KIB},
     {"bruck", "bruck radix=4", "bruck radix=8", "pairwise"}},
    {"reduce_scatter",
     WEFT_REDUCE_SCATTER,
     true,
     {8, 256, 4 * KIB, 64 * KIB},
     {"recursive", "recursive radix=4", "recursive radix=8", "ring"}},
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
    if (size > LINEAR_MOST && bytes < 16 * KIB && strstr(algorithm, "fragment"))
        return false; /* it is the same as without */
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

/* Returns the table's time over the best. */
static double run_race(struct troupe *troupe, const struct race *race, uint64_t bytes) {
    static uint32_t in[MIB], out[MIB];
    weft_collective_args args =
        *WEFT_ARGS(weft_collective_args, .kind = race->kind, .in = in, .out = out,
                   .count = bytes / 4, .type = WEFT_U32, .reduction = WEFT_SUM);
    uint64_t table = time_warm(troupe, &args);
    uint64_t best = table;
    printf("%s %lu: table %.1f us", race->name, args.count * 4, (double)table / 1000);
    for (const char *const *algorithm = race->algorithms; *algorithm; algorithm++) {
        args.algorithm = *algorithm;
        bool runs = affordable(race, *algorithm, (uint64_t)troupe->size, bytes);
        uint64_t took = runs ? time_warm(troupe, &args) : NEVER;
        if (took != NEVER)
            printf(", %s %.1f", *algorithm, (double)took / 1000);
        best = min_u64(best, took);
    }
    printf(" (%.2f)\n", (double)table / (double)best);
    return (double)table / (double)best;
}

/* Ranks, and ranks on a host. */
static const char *const clusters[] = {"64x1", "64x8", "512x1", "512x8", "4096x1", "4096x8"};

TEST_EACH(the_table_chooses_nearly_the_fastest_algorithm, clusters) {
    char *rest;
    uint64_t size = strtoul(test_variant(), &rest, 10);
    if (SANITIZED && size > 64)
        test_skip("this takes too much memory under a sanitizer");
    test_allow_seconds(400);
    struct troupe *troupe = cluster_open((int)size, (int)strtol(rest + 1, NULL, 10));
    double worst = 1;
    for (const struct race *race = races; race < races + COUNT_OF(races); race++) {
        for (const uint64_t *bytes = race->sizes; *bytes; bytes++) {
            if (*bytes * size * (race->blocks ? size : 1) > TEAM_BYTES)
                break;
            double ratio = run_race(troupe, race, *bytes);
            worst = ratio > worst ? ratio : worst;
        }
    }
    troupe_close(troupe);
    assert_true(worst <= 1.4);
}

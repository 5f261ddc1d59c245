/* What one rank pays for a collective in a large job, with 128 ranks on a host. A plan is a pure
 * function, so this builds those of a few ranks and counts: no job is run. docs/scale.md has the
 * figures that it prints. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "base/map.h"
#include "coll/plan/select.h"
#include "support/test.h"

enum { PER_HOST = 128 };

/* The most that any of the ranks looked at has. */
struct cost {
    uint64_t messages; /* sent and received, in one fragment */
    uint64_t peers, local_peers;
    uint64_t memory; /* plans and scratch, of all pipelines */
};

struct job {
    int size;
    struct placement placement;
    struct selection *table;
    struct reducer sum;
};

static void job_open(struct job *job, int size) {
    uint64_t *hosts = calloc((size_t)size, sizeof *hosts);
    assert_non_null(hosts);
    for (int rank = 0; rank < size; rank++)
        hosts[rank] = (uint64_t)rank / PER_HOST;
    job->size = size;
    assert_ok(placement_init(&job->placement, size, hosts, NULL));
    assert_ok(selection_load(NULL, &job->table));
    assert_ok(reducer_init(&job->sum, WEFT_F32, WEFT_SUM));
    free(hosts);
}

static void job_close(struct job *job) {
    placement_free(&job->placement);
    selection_free(job->table);
}

static struct plan_spec spec_of(const struct job *job, int rank, enum coll_kind kind,
                                uint64_t bytes, bool staged) {
    bool reduces = kind == COLL_REDUCE || kind == COLL_ALLREDUCE || kind >= COLL_REDUCE_SCATTER;
    struct plan_spec spec = {.call = {.kind = kind,
                                      .size = bytes ? sizeof(float) : 0,
                                      .count = bytes / sizeof(float),
                                      .reducer = reduces ? &job->sum : NULL},
                             .ranks = {.size = job->size, .me = rank, .stride = 1},
                             .placement = &job->placement,
                             .staged = staged};
    select_plan(job->table, &spec);
    return spec;
}

static void count_rank(struct cost *most, const struct plan_spec *spec) {
    struct cost cost = {0};
    struct map peers = {0};
    for (uint64_t fragment = 0; fragment < min_u64(plan_fragments(spec), PLAN_PIPELINES);
         fragment++) {
        struct plan plan;
        uint64_t messages = 0;
        assert_ok(plan_build(&plan, spec, fragment));
        for (const struct plan_step *step = plan.steps; step < plan.steps + plan.step_count;
             step++) {
            if (step->kind > PLAN_RECEIVE)
                continue;
            messages++;
            if (map_get(&peers, (uint64_t)step->peer))
                continue;
            assert_true(map_put(&peers, (uint64_t)step->peer, &cost));
            cost.local_peers += step->peer / PER_HOST == spec->ranks.me / PER_HOST;
        }
        cost.messages = max_u64(cost.messages, messages);
        cost.memory += plan_bytes(&plan) + plan.scratch;
        plan_free(&plan);
    }
    most->messages = max_u64(most->messages, cost.messages);
    most->peers = max_u64(most->peers, peers.count);
    most->local_peers = max_u64(most->local_peers, cost.local_peers);
    most->memory = max_u64(most->memory, cost.memory);
    map_free(&peers);
}

/* The root, other leaders, and members at all depths of a host's trees. */
static struct cost count_call(const struct job *job, enum coll_kind kind, uint64_t bytes,
                              bool staged) {
    const int members[] = {0, 1, 8, 64, PER_HOST - 1};
    int hosts = job->size / PER_HOST;
    const int on_hosts[] = {0, 1, hosts / 2, hosts - 1};
    struct cost most = {0};
    for (size_t at = 0; at < COUNT_OF(members) * COUNT_OF(on_hosts); at++) {
        int rank = on_hosts[at / COUNT_OF(members)] * PER_HOST + members[at % COUNT_OF(members)];
        struct plan_spec spec = spec_of(job, rank, kind, bytes, staged);
        count_rank(&most, &spec);
    }
    return most;
}

static const struct row {
    enum coll_kind kind;
    uint64_t bytes;
    uint64_t local_peers;      /* at most, with the engine */
    uint64_t memory, per_rank; /* at most the first, and the second for each rank of the job */
} rows[] = {
    {COLL_BARRIER, 0, 0, 16 * KIB, 0},         {COLL_ALLREDUCE, 8, 0, 16 * KIB, 0},
    {COLL_ALLREDUCE, KIB, 0, 64 * KIB, 0},     {COLL_ALLREDUCE, 64 * MIB, 0, MIB, 0},
    {COLL_BROADCAST, KIB, 0, 16 * KIB, 0},     {COLL_BROADCAST, 64 * MIB, 0, 64 * KIB, 0},
    {COLL_REDUCE, KIB, 0, 64 * KIB, 0},        {COLL_GATHER, 8, 0, 16 * KIB, 8},
    {COLL_SCATTER, 8, 0, 16 * KIB, 8},         {COLL_ALLGATHER, 8, 0, 256 * KIB, 8},
    {COLL_REDUCE_SCATTER, 8, 0, 256 * KIB, 8}, {COLL_ALLTOALL, 8, 32, 2 * MIB, 64},
};

static const char *const sizes[] = {"256", "1024", "8192", "65536"};

TEST_EACH(a_rank_pays_for_the_logarithm_of_the_hosts, sizes) {
    struct job job;
    job_open(&job, (int)strtol(test_variant(), NULL, 10));
    uint64_t rounds = (uint64_t)__builtin_ctz((unsigned)job.size / PER_HOST);
    for (const struct row *row = rows; row < rows + COUNT_OF(rows); row++) {
        struct cost cost = count_call(&job, row->kind, row->bytes, true);
        struct cost fallback = count_call(&job, row->kind, row->bytes, false);
        printf("%5d ranks: %-14s %8lu B: %3lu messages, %3lu peers, %3lu local, %5lu KiB; "
               "without the engine %3lu peers\n",
               job.size, coll_kind_name(row->kind), row->bytes, cost.messages, cost.peers,
               cost.local_peers, (cost.memory + KIB - 1) / KIB, fallback.peers);
        assert_in_range(cost.local_peers, 0, row->local_peers);
        assert_in_range(cost.peers - cost.local_peers, 1, 7 * rounds);
        assert_in_range(cost.messages, 1, 10 * rounds + 2 * cost.local_peers);
        assert_in_range(cost.memory, 1, row->memory + row->per_rank * (uint64_t)job.size);
        assert_in_range(fallback.local_peers, 1, 48);
    }
    job_close(&job);
}

static double seconds_to_plan(const struct plan_spec *spec) {
    double least = 1;
    for (int round = 0; round < 50; round++) {
        struct plan plan;
        double start = now_seconds();
        assert_ok(plan_build(&plan, spec, 0));
        plan_free(&plan);
        double took = now_seconds() - start;
        least = took < least ? took : least;
    }
    return least;
}

/* The larger job has 1,000 times the ranks and about twice the rounds. Neither is a power of a
 * radix, so ranks are folded in. */
TEST(planning_a_small_call_takes_no_time_for_each_rank) {
    static const enum coll_kind kinds[] = {COLL_BARRIER,   COLL_BROADCAST, COLL_REDUCE,
                                           COLL_ALLREDUCE, COLL_GATHER,    COLL_SCATTER,
                                           COLL_SCAN};
    struct job small;
    struct job large;
    job_open(&small, 7 * PER_HOST);
    job_open(&large, 7001 * PER_HOST);
    for (size_t at = 0; at < COUNT_OF(kinds) * 2; at++) {
        enum coll_kind kind = kinds[at / 2];
        uint64_t bytes = kind == COLL_BARRIER ? 0 : 8;
        struct plan_spec specs[] = {spec_of(&small, 2 * PER_HOST, kind, bytes, true),
                                    spec_of(&large, 2 * PER_HOST, kind, bytes, true)};
        for (size_t which = 0; at % 2 && which < COUNT_OF(specs); which++) { /* as on a subset */
            specs[which].placement = NULL;
            select_plan(small.table, &specs[which]);
        }
        assert_true(seconds_to_plan(&specs[1]) < 25 * seconds_to_plan(&specs[0]));
    }
    job_close(&small);
    job_close(&large);
}

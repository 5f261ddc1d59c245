#include "coll/crew.h"

#include <stdlib.h>

#include "coll/team/team.h"

const char *const crew_transports[2] = {"shm", "tcp"};

struct crew_args {
    uint64_t flags;
    void (*body)(weft_team *world);
};

static void member_main(int rank, void *arg) {
    const struct crew_args *crew = arg;
    const char *settings[] = {test_format("WEFT_TRANSPORTS=%s", test_variant()),
                              "WEFT_INTERFACES=lo", NULL};
    weft_context *context;
    weft_worker *worker;
    weft_team *world;
    weft_address own;
    weft_address all[RANKS_MOST];
    assert_ok(weft_context_open(WEFT_ARGS(weft_context_args, .settings = settings), &context));
    assert_ok(
        weft_worker_open(context, WEFT_ARGS(weft_worker_args, .flags = crew->flags), &worker));
    assert_ok(weft_worker_address(worker, &own));
    ranks_share(&own, sizeof own, all);
    assert_ok(team_open_world(worker, rank, ranks_count(), all, NULL, &world));
    crew->body(world);
    weft_team_close(world);
    weft_worker_close(worker);
    weft_context_close(context);
}

void crew_run_with(int size, uint64_t flags, void (*body)(weft_team *world)) {
    ranks_run(size, member_main, &(struct crew_args){flags, body});
}

void crew_run(int size, void (*body)(weft_team *world)) {
    crew_run_with(size, 0, body);
}

struct troupe *troupe_open_on(int size, const int *hosts, const struct sim_options *options) {
    struct troupe *troupe = calloc(1, sizeof *troupe + (size_t)size * sizeof(struct actor));
    weft_address *addresses = calloc((size_t)size, sizeof *addresses);
    assert_true(troupe && addresses);
    troupe->sim = sim_open(options);
    troupe->size = size;
    for (int rank = 0; rank < size; rank++) {
        struct actor *actor = &troupe->actors[rank];
        actor->worker = sim_worker(troupe->sim, (uint32_t)hosts[rank]);
        actor->transports = sim_net_of(troupe->sim, actor->worker);
        assert_ok(weft_worker_address(actor->worker, &addresses[rank]));
    }
    for (int rank = 0; rank < size; rank++) {
        struct actor *actor = &troupe->actors[rank];
        assert_ok(team_open_world(actor->worker, rank, size, addresses, NULL, &actor->team));
    }
    free(addresses);
    return troupe;
}

struct troupe *troupe_open(int size, int per_host, const struct sim_options *options) {
    int *hosts = calloc((size_t)size, sizeof *hosts);
    assert_non_null(hosts);
    for (int rank = 0; rank < size; rank++)
        hosts[rank] = rank / per_host;
    struct troupe *troupe = troupe_open_on(size, hosts, options);
    free(hosts);
    return troupe;
}

void troupe_close(struct troupe *troupe) {
    for (int rank = 0; rank < troupe->size; rank++)
        weft_team_close(troupe->actors[rank].team);
    sim_close(troupe->sim);
    free(troupe);
}

weft_status troupe_post(struct troupe *troupe, int rank, struct recipe recipe) {
    struct actor *actor = &troupe->actors[rank];
    sample_make(&actor->sample, recipe, weft_rank(actor->team), weft_size(actor->team));
    return weft_collective_with(actor->team, &actor->sample.args, &actor->op);
}

weft_status troupe_await(struct troupe *troupe, const weft_op *op, uint64_t within) {
    uint64_t deadline = sim_now(troupe->sim) + within;
    while (weft_test(op) == WEFT_PENDING)
        if (sim_now(troupe->sim) > deadline || !sim_step(troupe->sim))
            test_fail("an op was still pending after %lu ms", within / MILLISECOND);
    return weft_test(op);
}

bool troupe_run(struct troupe *troupe, struct recipe recipe) {
    int refused = 0;
    for (int rank = 0; rank < troupe->size; rank++)
        refused += troupe_post(troupe, rank, recipe) == WEFT_ERR_UNSUPPORTED;
    assert_true(refused == 0 || refused == troupe->size);
    for (int rank = 0; rank < troupe->size; rank++) {
        struct actor *actor = &troupe->actors[rank];
        if (refused)
            sample_free(&actor->sample);
        else if (troupe_await(troupe, &actor->op, 10 * SECOND) == WEFT_OK)
            sample_check(&actor->sample);
        else
            test_fail("rank %d: %s", rank, weft_op_error(&actor->op));
    }
    return !refused;
}

void troupe_expect(struct troupe *troupe, int rank, weft_status status, const char *words) {
    struct actor *actor = &troupe->actors[rank];
    weft_status got = troupe_await(troupe, &actor->op, SECOND);
    if (got != status)
        test_fail("rank %d got \"%s\" (%s), not \"%s\"", rank, weft_status_name(got),
                  weft_op_error(&actor->op), weft_status_name(status));
    assert_contains(weft_op_error(&actor->op), words);
    sample_free(&actor->sample);
}

#include "coll/shm/site.h"

#include "coll/sample.h"
#include "coll/team/team.h"

struct site {
    void (*body)(weft_team *world);
};

static void member_main(int rank, void *arg) {
    const struct site *site = arg;
    const char *settings[] = {"WEFT_INTERFACES=lo", NULL};
    weft_context *context;
    weft_worker *worker;
    weft_team *world;
    weft_address own;
    weft_address all[RANKS_MOST];
    assert_ok(weft_context_open(WEFT_ARGS(weft_context_args, .settings = settings), &context));
    assert_ok(weft_worker_open(context, NULL, &worker));
    assert_ok(weft_worker_address(worker, &own));
    ranks_share(&own, sizeof own, all);
    assert_ok(team_open_world(worker, rank, ranks_count(), all, NULL, &world));
    site->body(world);
    weft_team_close(world);
    weft_worker_close(worker);
    weft_context_close(context);
}

void site_run(int size, void (*body)(weft_team *world)) {
    ranks_run(size, member_main, &(struct site){body});
}

void assert_in_shared_memory(const weft_team *team) {
    assert_non_null(team->shm);
    assert_int_equal(team->shm->state, ENGINE_READY);
    assert_true(team->shm->read > 0);
}

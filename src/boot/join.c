/* weft_join(), weft_rejoin() and weft_leave(). The world team remembers its context, as its owner.
 */
#include <stdlib.h>
#include <weft/join.h>

#include "base/error.h"
#include "base/fence.h"
#include "base/log.h"
#include "boot/restart.h"
#include "cm/address.h"
#include "coll/plan/plan.h"
#include "coll/team/team.h"
#include "core/context.h"
#include "topology/topology.h"

static void note_local_ranks(const struct job *job) {
    uint64_t host = address_host(&job->mine.address);
    unsigned count = 0;
    for (int rank = 0; rank < job->size; rank++)
        count += address_host(&job->modex_entries[rank].address) == host;
    fence_note_local_ranks(count);
}

static weft_status team_from_copy(weft_worker *worker, const struct job *job, weft_team **world) {
    weft_address *addresses = malloc((size_t)job->size * (sizeof *addresses + sizeof(int32_t)));
    if (!addresses)
        return error_no_memory("the ranks' addresses");
    int32_t *packages = (int32_t *)(addresses + job->size);
    for (int rank = 0; rank < job->size; rank++) {
        addresses[rank] = job->modex_entries[rank].address;
        packages[rank] = job->modex_entries[rank].package;
    }
    weft_status status = team_open_world(worker, job->rank, job->size, addresses, packages, world);
    free(addresses);
    return status;
}

/* `old` is the world that this one replaces, or NULL. */
static weft_status world_open(weft_context *context, weft_worker *worker, weft_team *old,
                              weft_team **world) {
    struct modex_entry mine = {.package = topology_own_package()};
    struct job job;
    weft_status status = weft_worker_address(worker, &mine.address);
    if (status == WEFT_OK)
        status = old ? job_find_again(old, &mine, &job) : job_find_first(context, &mine, &job);
    if (status != WEFT_OK)
        return status;
    note_local_ranks(&job);
    if (job.mapped) {
        status = team_open_mapped_world(worker, job.rank, job.size, job.modex_entries, job.mapped,
                                        world);
    } else {
        status = team_from_copy(worker, &job, world);
        job_free(&job);
    }
    if (status != WEFT_OK)
        return status;
    team_set_owner(*world, context);
    team_connect_witnesses(*world);
    return WEFT_OK;
}

weft_status weft_join(const weft_join_args *args, weft_team **world) {
    if (!world)
        return error_null("weft_join", "place for the team");
    *world = NULL;
    weft_join_args given;
    weft_context *context = NULL;
    weft_worker *worker = NULL;
    weft_status status =
        args_read("weft_join", &given, sizeof given, args, WEFT_LOCKED | WEFT_PROGRESS_THREAD);
    if (status == WEFT_OK)
        status = weft_context_open(given.context, &context);
    if (status == WEFT_OK)
        status =
            weft_worker_open(context, WEFT_ARGS(weft_worker_args, .flags = given.flags), &worker);
    if (status == WEFT_OK)
        status = world_open(context, worker, NULL, world);
    if (status != WEFT_OK) {
        weft_worker_close(worker);
        weft_context_close(context);
    }
    return status;
}

weft_status weft_rejoin(weft_team *world, weft_team **whole) {
    if (whole)
        *whole = NULL;
    if (!world || !whole)
        return error_null(__func__, world ? "place for the team" : "world");
    weft_context *context = team_owner(world);
    if (!context)
        return error_set(WEFT_ERR_INVALID, "weft_rejoin: this team is not the job's latest world");
    weft_status status = world_open(context, weft_team_worker(world), world, whole);
    if (status == WEFT_OK)
        team_set_owner(world, NULL);
    return status;
}

void weft_leave(weft_team *world) {
    if (!world)
        return;
    weft_context *context = team_owner(world);
    weft_worker *worker = weft_team_worker(world);
    weft_team_close(world);
    if (!context) {
        log_line(LOG_WARN, "weft_leave: this team is not from weft_join, so its worker stays open");
        return;
    }
    weft_worker_close(worker);
    weft_context_close(context);
}

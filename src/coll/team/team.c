/* Teams and their worker's hub: making, asking and closing. */
#include "coll/team/team.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/fd.h"
#include "cm/address.h"
#include "coll/plan/select.h"
#include "coll/team/create.h"
#include "coll/team/diagnostics.h"
#include "coll/team/engines.h"
#include "coll/team/failure.h"
#include "coll/team/shrink.h"
#include "coll/team/subset.h"
#include "core/peer.h"
#include "core/worker.h"

/* ---- The hub ---- */

static void team_shut(weft_team *team);

static void hub_close(struct extension *extension) {
    struct hub *hub = CONTAINER_OF(extension, struct hub, extension);
    while (!list_empty(&hub->teams))
        team_shut(CONTAINER_OF(hub->teams.next, weft_team, link));
    hub->closed = true;
    openings_close(hub);
    team_control_close(hub);
}

static void hub_free(struct extension *extension) {
    struct hub *hub = CONTAINER_OF(extension, struct hub, extension);
    registry_free(&hub->registry);
    run_free_spares(hub);
    selection_free(hub->selection);
    free(hub);
}

static void hub_each_awaited(struct extension *extension, void (*visit)(weft_peer *peer)) {
    struct hub *hub = CONTAINER_OF(extension, struct hub, extension);
    LIST_EACH (node, &hub->teams) {
        const weft_team *team = CONTAINER_OF(node, weft_team, link);
        for (int rank = 0; !list_empty(&team->calls) && rank < team->size; rank++) {
            weft_peer *peer =
                map_get(&hub->worker->peers, address_identity(team_address(team, rank)));
            if (peer)
                visit(peer);
        }
    }
}

static weft_status hub_open(weft_worker *worker) {
    struct hub *hub = calloc(1, sizeof *hub);
    if (!hub)
        return error_no_memory("a team");
    hub->extension = (struct extension){.close = hub_close,
                                        .free = hub_free,
                                        .describe = survey_describe,
                                        .call_rolls = survey_call_rolls,
                                        .each_awaited = hub_each_awaited};
    hub->worker = worker;
    list_init(&hub->teams);
    list_init(&hub->openings);
    list_init(&hub->spare_requests);
    weft_status status = selection_load(context_settings(worker->context)->tuning, &hub->selection);
    if (status == WEFT_OK)
        status = team_control_open(hub);
    if (status == WEFT_OK)
        worker->extensions[EXTENSION_TEAMS] = &hub->extension;
    else
        hub_free(&hub->extension);
    return status;
}

weft_status hub_of(weft_worker *worker, struct hub **hub) {
    if (worker->closed)
        return error_set(WEFT_ERR_CLOSED, "the worker is closed; make teams on an open one");
    weft_status status = worker->extensions[EXTENSION_TEAMS] ? WEFT_OK : hub_open(worker);
    if (status == WEFT_OK)
        *hub = CONTAINER_OF(worker->extensions[EXTENSION_TEAMS], struct hub, extension);
    return status;
}

/* ---- Making ---- */

struct roster *roster_new(int size) {
    struct roster *roster = calloc(1, sizeof *roster + (size_t)size * sizeof(struct contact));
    if (roster)
        roster->holds = 1;
    return roster;
}

void roster_release(struct roster *roster) {
    if (roster && --roster->holds == 0)
        free(roster);
}

/* Its members' contacts are still to be filled in. */
static weft_team *team_new(struct hub *hub, struct roster *roster, int size) {
    weft_team *team = calloc(1, sizeof *team + (size_t)size * sizeof(struct member));
    if (!team)
        return NULL;
    team->worker = hub->worker;
    team->hub = hub;
    team->size = size;
    team->failed_from = TEAM_HEALTHY;
    team->holds = 1;
    team->members = (struct member *)(team + 1);
    team->roster = roster;
    roster->holds++;
    list_init(&team->calls);
    list_init(&team->idle);
    list_init(&team->link);
    subsets_init(&team->subsets);
    worker_retain(hub->worker);
    return team;
}

void team_free(weft_team *team) {
    call_drop_idle(team);
    line_free(team->line);
    node_free(team->node);
    for (int rank = 0; rank < team->size; rank++)
        if (team->members[rank].peer)
            peer_release(team->members[rank].peer);
    map_free(&team->subsets.channels);
    notes_free(&team->notes);
    free(team->roll);
    placement_free(&team->placement);
    roster_release(team->roster);
    worker_release(team->worker);
    free(team);
}

static weft_status team_place(weft_team *team) {
    uint64_t *hosts = malloc((size_t)team->size * (sizeof(uint64_t) + sizeof(int32_t)));
    if (!hosts)
        return error_no_memory("a team");
    int32_t *packages = (int32_t *)(hosts + team->size);
    for (int rank = 0; rank < team->size; rank++) {
        hosts[rank] = address_host(team_address(team, rank));
        packages[rank] = team->roster->contacts[team->members[rank].contact].package;
    }
    weft_status status = placement_init(&team->placement, team->size, hosts, packages);
    free(hosts);
    return status;
}

/* Takes a team from team_new(), or NULL. */
static weft_status team_admit(weft_team *team, weft_team *parent, enum origin_kind kind,
                              uint64_t id, weft_team **made) {
    if (!team)
        return error_no_memory("a team");
    weft_status status = team_place(team);
    if (status == WEFT_OK)
        status = registry_admit(team, kind > ORIGIN_UNIQUE ? parent : NULL, kind, id);
    if (status != WEFT_OK) {
        team_free(team);
        return status;
    }
    struct record *record = team->record;
    if (team->roster->world && team->hub->registry.teams_made == 1)
        (void)snprintf(team->name, sizeof team->name, "the world");
    else
        (void)snprintf(team->name, sizeof team->name, "team %08x", (uint32_t)team->identity);
    team->notes.subject = team->name;
    list_append(&team->hub->teams, &team->link);
    if (record->cause) {
        team_fail(team, record->cause);
        free(record->cause);
        record->cause = NULL;
    }
    *made = team;
    return WEFT_OK;
}

weft_status team_make(struct hub *hub, struct roster *roster, int size, int rank,
                      enum origin_kind kind, uint64_t id, weft_team **made) {
    weft_team *team = team_new(hub, roster, size);
    if (team) {
        team->rank = rank;
        for (int at = 0; at < size; at++)
            team->members[at].contact = at;
    }
    return team_admit(team, NULL, kind, id, made);
}

weft_status team_derive(weft_team *parent, const int *ranks, int size, enum origin_kind kind,
                        uint64_t id, weft_team **made) {
    weft_team *team = team_new(parent->hub, parent->roster, size);
    for (int at = 0; team && at < size; at++) {
        int old_rank = ranks ? ranks[at] : at;
        team->members[at].contact = parent->members[old_rank].contact;
        if (old_rank == parent->rank)
            team->rank = at;
    }
    return team_admit(team, parent, kind, id, made);
}

/* ---- Members ---- */

weft_peer *team_open_peer(weft_team *team, int rank) {
    struct member *member = &team->members[rank];
    if (peer_open(team->worker, team_address(team, rank), &member->peer) != WEFT_OK)
        return NULL;
    if (team->roster->world)
        peer_set_rank(member->peer, member->contact);
    return member->peer;
}

int team_rank_of(const weft_team *team, const weft_peer *peer) {
    for (int rank = 0; rank < team->size; rank++)
        if (address_identity(team_address(team, rank)) == peer->identity)
            return rank;
    return -1;
}

struct member_name team_name(const weft_team *team, int rank) {
    struct member_name name;
    int in_job = team->members[rank].contact;
    if (team->roster->world && in_job != rank)
        (void)snprintf(name.text, sizeof name.text, "rank %d (rank %d of the job)", rank, in_job);
    else
        (void)snprintf(name.text, sizeof name.text, "rank %d", rank);
    return name;
}

int weft_rank(const weft_team *team) {
    return team ? team->rank : error_null("weft_rank", "team");
}

int weft_size(const weft_team *team) {
    return team ? team->size : error_null("weft_size", "team");
}

weft_worker *weft_team_worker(const weft_team *team) {
    if (!team)
        (void)error_null("weft_team_worker", "team");
    return team ? team->worker : NULL;
}

weft_peer *weft_team_peer(weft_team *team, int rank) {
    if (!team) {
        (void)error_null("weft_team_peer", "team");
        return NULL;
    }
    if (rank < 0 || rank >= team->size) {
        error_write("weft_team_peer: there is no rank %d; the team has ranks 0 to %d", rank,
                    team->size - 1);
        return NULL;
    }
    worker_enter(team->worker);
    weft_peer *peer = team_check_open(team) == WEFT_OK ? team_peer(team, rank) : NULL;
    worker_leave(team->worker);
    return peer;
}

int weft_team_rank_of(weft_team *team, const weft_peer *peer) {
    return team && peer ? team_rank_of(team, peer) : -1;
}

void team_set_owner(weft_team *team, void *owner) {
    team->owner = owner;
}

void *team_owner(const weft_team *team) {
    return team->owner;
}

/* ---- Closing ---- */

void team_drop_messages(weft_worker *worker, uint64_t identity) {
    const weft_recv_args *args =
        WEFT_ARGS(weft_recv_args, .ignore = WEFT_ANY_TAG, .space = team_space(identity));
    weft_envelope envelope;
    weft_message *message;
    while (team_lane_probe(worker, args, &envelope, &message) == WEFT_OK)
        message_release(message);
}

static struct call *first_running(weft_team *team) {
    LIST_EACH (node, &team->calls) {
        struct call *call = CONTAINER_OF(node, struct call, node);
        if (call->stage == CALL_RUNNING)
            return call;
    }
    return NULL;
}

/* Those that have closed the team already would keep our last messages for good. */
static void say_left(weft_team *team) {
    for (int rank = 0; rank < team->size; rank++)
        if (team->members[rank].sent_to)
            team_control_send(team, rank, (struct team_control){.kind = CONTROL_LEFT});
    worker_flush(team->worker);
}

/* Everything but giving up the caller's handle, which outlives a worker that closes first. */
static void team_shut(weft_team *team) {
    team->closed = true;
    team_report_summary(team);
    shrink_close(team);
    if (team->suspicion.status != WEFT_OK)
        team_fail(team, &team->suspicion);
    LIST_EACH (node, &team->calls) {
        struct call *call = CONTAINER_OF(node, struct call, node);
        if (call->stage == CALL_RUNNING)
            call->withdrawn = WEFT_ERR_CLOSED;
    }
    for (struct call *call; (call = first_running(team));)
        call_withdraw(call, WEFT_ERR_CLOSED);
    if (team->line)
        line_shut(team->line);
    failure_stop_watch(team);
    subsets_close(team);
    say_left(team);
    team_drop_messages(team->worker, team->identity);
    list_remove(&team->link);
    registry_retire(team);
}

void weft_team_seal(weft_team *team) {
    if (!team || team->worker->fork_generation != fork_generation())
        return;
    worker_enter(team->worker);
    team->sealed = true;
    worker_leave(team->worker);
}

void weft_team_close(weft_team *team) {
    if (!team || team->worker->fork_generation != fork_generation())
        return;
    weft_worker *worker = team->worker;
    worker_enter(worker);
    if (!team->closed)
        team_shut(team);
    team_release(team);
    worker_leave(worker);
}

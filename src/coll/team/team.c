/* Teams and their worker's team module: making, asking and closing. */
#include "coll/team/team.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/fd.h"
#include "cm/address.h"
#include "coll/plan/select.h"
#include "coll/team/create.h"
#include "coll/team/diagnostics.h"
#include "coll/team/engines.h"
#include "coll/team/failure.h"
#include "coll/team/grow.h"
#include "coll/team/notice.h"
#include "coll/team/shrink.h"
#include "coll/team/signature.h"
#include "coll/team/space.h"
#include "coll/team/subset.h"
#include "coll/team/successor.h"
#include "core/peer.h"
#include "core/worker.h"

/* ---- The team module ---- */

static void team_close_held(weft_team *team);

static void module_close(struct extension *extension) {
    struct team_module *module = CONTAINER_OF(extension, struct team_module, extension);
    while (!list_empty(&module->teams))
        team_close_held(CONTAINER_OF(module->teams.next, weft_team, link));
    relays_stop(module);
    module->closed = true;
    openings_close(module);
    entries_close(module);
    team_control_close(module);
}

static void module_free(struct extension *extension) {
    struct team_module *module = CONTAINER_OF(extension, struct team_module, extension);
    registry_free(&module->registry);
    map_free(&module->groups);
    map_free(&module->spaces);
    run_free_spares(module);
    selection_free(module->selection);
    free(module);
}

static void hub_each_awaited(struct extension *extension, void (*visit)(weft_peer *peer)) {
    struct team_module *module = CONTAINER_OF(extension, struct team_module, extension);
    LIST_EACH (node, &module->teams) {
        const weft_team *team = CONTAINER_OF(node, weft_team, link);
        for (int rank = 0; !list_empty(&team->calls) && rank < team->size; rank++) {
            weft_peer *peer =
                map_get(&module->worker->peers, address_identity(team_address(team, rank)));
            if (peer)
                visit(peer);
        }
    }
}

static weft_status module_open(weft_worker *worker) {
    struct team_module *module = calloc(1, sizeof *module);
    if (!module)
        return error_no_memory("a team");
    module->extension = (struct extension){.close = module_close,
                                           .free = module_free,
                                           .describe = team_report_describe,
                                           .query_arrivals = team_report_query_arrivals,
                                           .each_awaited = hub_each_awaited};
    module->worker = worker;
    list_init(&module->teams);
    list_init(&module->relays);
    list_init(&module->spare_calls.calls);
    list_init(&module->openings);
    list_init(&module->entries);
    list_init(&module->admissions);
    list_init(&module->spare_requests);
    weft_status status =
        selection_load(context_settings(worker->context)->tuning, &module->selection);
    if (status == WEFT_OK)
        status = team_control_open(module);
    if (status == WEFT_OK)
        worker->extensions[EXTENSION_TEAMS] = &module->extension;
    else
        module_free(&module->extension);
    return status;
}

weft_status team_module_of(weft_worker *worker, struct team_module **module) {
    if (worker->closed)
        return error_set(WEFT_ERR_CLOSED, "the worker is closed; make teams on an open one");
    weft_status status = worker->extensions[EXTENSION_TEAMS] ? WEFT_OK : module_open(worker);
    if (status == WEFT_OK)
        *module = CONTAINER_OF(worker->extensions[EXTENSION_TEAMS], struct team_module, extension);
    return status;
}

/* ---- Making ---- */

/* Takes over the hold on the group. */
static weft_team *team_new(struct team_module *module, struct group *group) {
    weft_team *team = calloc(1, sizeof *team);
    if (!team) {
        group_release(group);
        return NULL;
    }
    team->worker = module->worker;
    team->module = module;
    team->group = group;
    team->rank = group->rank;
    team->size = group->size;
    team->failed_from = team->first_failed = TEAM_HEALTHY;
    team->holds = 1;
    list_init(&team->calls);
    list_init(&team->idle);
    list_init(&team->link);
    subsets_init(&team->subsets);
    worker_retain(module->worker);
    return team;
}

void team_free(weft_team *team) {
    spare_calls_inherit(team);
    gpu_queue_free(team->gpu_queue);
    shm_engine_free(team->shm);
    map_free(&team->subsets.last_by_tag);
    notes_free(&team->notes);
    free(team->arrival_query);
    free(team->history);
    group_release(team->group);
    worker_release(team->worker);
    free(team);
}

static size_t sent_to_words(const weft_team *team) {
    return ((size_t)team->size + 63) / 64;
}

weft_status team_prepare(weft_team *team) {
    weft_status status = group_place(team->group);
    if (status != WEFT_OK)
        return status;
    team->history = calloc(1, sizeof *team->history + sent_to_words(team) * sizeof(uint64_t));
    return team->history ? WEFT_OK : error_no_memory("a team");
}

/* snprintf() would take longer than all the rest of making a team. */
static void write_name(weft_team *team) {
    if (team->is_world) {
        memcpy(team->name, "the world", sizeof "the world");
        return;
    }
    char *digit = mempcpy(team->name, "team ", strlen("team "));
    for (int shift = 28; shift >= 0; shift -= 4)
        *digit++ = "0123456789abcdef"[team->identity >> shift & 0xf];
}

/* Takes over the hold on the group, which is NULL for lack of memory. */
static weft_status team_admit(struct team_module *module, struct group *group, weft_team *parent,
                              enum origin_kind kind, uint64_t id, weft_team **made) {
    weft_team *team = group ? team_new(module, group) : NULL;
    if (!team)
        return error_no_memory("a team");
    weft_status status = registry_admit(team, kind > ORIGIN_UNIQUE ? parent : NULL, kind, id);
    if (status != WEFT_OK) {
        team_free(team);
        return status;
    }
    struct record *record = team->record;
    team->is_world = group->table->world && !group->table->has_team;
    group->table->has_team = true;
    if (!decision_is_valid(team, record->decision))
        bytes_free(&record->decision);
    write_name(team);
    team->notes.subject = team->name;
    list_append(&module->teams, &team->link);
    if (record->cause) {
        team_fail_on_notice(team, record->cause);
        free(record->cause);
        record->cause = NULL;
    }
    *made = team;
    return WEFT_OK;
}

weft_status team_make(struct team_module *module, struct address_table *table, int rank,
                      enum origin_kind kind, uint64_t id, weft_team **made) {
    return team_admit(module, group_of_table(&module->groups, table, rank), NULL, kind, id, made);
}

weft_status team_derive(weft_team *parent, const int *ranks, int size, enum origin_kind kind,
                        uint64_t id, weft_team **made) {
    struct group *group =
        ranks ? group_of_ranks(parent->group, ranks, size) : group_retain(parent->group);
    return team_admit(parent->module, group, parent, kind, id, made);
}

/* ---- Members ---- */

weft_peer *team_open_peer(weft_team *team, int rank) {
    weft_peer **peer = group_peer(team->group, rank);
    if (peer_open(team->worker, team_address(team, rank), peer) != WEFT_OK)
        return NULL;
    if (team->group->table->world)
        peer_set_rank(*peer, group_entry(team->group, rank));
    return *peer;
}

weft_peer *team_reconnect(weft_team *team, int rank) {
    weft_peer *peer;
    return peer_open_anew(team->worker, team_address(team, rank), &peer) == WEFT_OK ? peer : NULL;
}

bool team_shares_host(const weft_team *team, int rank) {
    return address_host(team_address(team, rank)) == address_host(team_address(team, team->rank));
}

int team_rank_of(const weft_team *team, const weft_peer *peer) {
    for (int rank = 0; rank < team->size; rank++)
        if (address_identity(team_address(team, rank)) == peer->identity)
            return rank;
    return -1;
}

struct member_name team_name(const weft_team *team, int rank) {
    struct member_name name;
    int in_job = group_entry(team->group, rank);
    if (team->group->table->world && in_job != rank)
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

uint64_t weft_team_next_call(const weft_team *team) {
    if (!team) {
        (void)error_null(__func__, "team");
        return 0;
    }
    worker_enter(team->worker);
    uint64_t number = team->first_call + team->sequence;
    worker_leave(team->worker);
    return number;
}

weft_worker *weft_team_worker(const weft_team *team) {
    if (!team)
        (void)error_null("weft_team_worker", "team");
    return team ? team->worker : NULL;
}

uint64_t weft_team_identity(const weft_team *team) {
    if (!team)
        (void)error_null("weft_team_identity", "team");
    return team ? team->identity : 0;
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

void weft_team_set_name(weft_team *team, const char *name) {
    if (!team || !name || !*name)
        return;
    size_t length = strnlen(name, sizeof team->name - 1);
    worker_enter(team->worker);
    *(char *)mempcpy(team->name, name, length) = 0;
    worker_leave(team->worker);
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
    while (team_channel_probe(worker, args, &envelope, &message) == WEFT_OK)
        message_release(message);
}

static struct call *first_running(weft_team *team) {
    LIST_EACH (node, &team->calls) {
        struct call *call = CONTAINER_OF(node, struct call, node);
        if (call->state == CALL_RUNNING)
            return call;
    }
    return NULL;
}

/* Whether every member is known to have entered all of our calls, and so takes all that we sent. */
static bool all_have_entered(const weft_team *team) {
    if (team->failed_from != TEAM_HEALTHY || team->subset_calls || !team->sequence)
        return false;
    return coll_hears_from_all(
        signature_kind(team->history->signatures[(team->sequence - 1) % TEAM_HISTORY]));
}

void team_forget_sent(weft_team *team) {
    if (list_empty(&team->calls) && !team->subset_calls && team->failed_from == TEAM_HEALTHY)
        memset(team->history->sent_to, 0, sent_to_words(team) * sizeof(uint64_t));
}

/* Tells the members that we sent to. One that has closed the team already would otherwise keep our
 * last messages for ever. */
static void say_left(weft_team *team) {
    if (!team->history || all_have_entered(team))
        return;
    for (size_t word = 0; word < sent_to_words(team); word++)
        for (uint64_t bits = team->history->sent_to[word]; bits; bits &= bits - 1)
            team_control_send(team, (int)word * 64 + __builtin_ctzll(bits),
                              (struct team_control){.kind = CONTROL_LEFT});
}

/* Everything but giving up the caller's handle, which outlives a worker that closes first. */
static void team_close_held(weft_team *team) {
    team->closed = true;
    team_report_summary(team);
    shrink_close(team);
    space_close(team);
    if (team->pending_loss.status != WEFT_OK)
        team_fail(team, &team->pending_loss);
    LIST_EACH (node, &team->calls) {
        struct call *call = CONTAINER_OF(node, struct call, node);
        if (call->state == CALL_RUNNING)
            call->withdrawn = WEFT_ERR_CLOSED;
    }
    for (struct call *call; (call = first_running(team));)
        call_withdraw(call, WEFT_ERR_CLOSED);
    if (team->gpu_queue)
        gpu_queue_close(team->gpu_queue);
    failure_stop_stall_checks(team);
    subsets_close(team);
    say_left(team);
    worker_flush(team->worker);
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
        team_close_held(team);
    team_release(team);
    worker_leave(worker);
}

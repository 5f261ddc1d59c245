/* Growing is a shrink whose decision has newcomers, so a team still has only one successor. A
 * newcomer learns of its team by a CONTROL_WELCOME, and makes it at once: from then on it answers
 * as a member, whether or not it has called weft_team_enter() yet. A few members send that unasked.
 * If they all die first, the newcomer asks the first member that it hears from. */
#include "coll/team/grow.h"

#include "cm/address.h"
#include "coll/team/shrink.h"
#include "core/peer.h"

enum { WELCOMING_RANKS = 3 };

/* ---- The team ---- */

/* Gives up the hold on the table, in which the first `veterans` are no newcomers. */
static weft_status make_grown(struct team_module *module, struct address_table *table, int rank,
                              int veterans, uint64_t id, weft_team **made) {
    weft_status status = WEFT_OK;
    for (int entry = 0; table && entry < table->size && status == WEFT_OK; entry++)
        status = address_check(&table->entries[entry].address, sizeof(weft_address));
    if (status == WEFT_OK &&
        !(table && address_table_renew(table, module->worker, rank < veterans ? veterans : 0)))
        status = error_no_memory("a team");
    if (status == WEFT_OK)
        status = team_make(module, table, rank, ORIGIN_GROWN, id, made);
    if (status == WEFT_OK)
        (*made)->veterans = veterans;
    address_table_release(table);
    return status;
}

weft_status grow_make(weft_team *parent, const int *ranks, int count, struct cursor newcomers,
                      weft_team **made) {
    const struct group *group = parent->group;
    struct address_table *table =
        address_table_new(count + (int)(newcomers.left / sizeof(weft_address)));
    int own_rank = 0;
    for (int at = 0; table && at < count; at++) {
        table->entries[at] = group->table->entries[group_entry(group, ranks[at])];
        table->peers[at] = team_opened_peer(parent, ranks[at]);
        if (table->peers[at])
            peer_retain(table->peers[at]);
        own_rank = ranks[at] == parent->rank ? at : own_rank;
    }
    for (int at = count; table && at < table->size; at++) {
        cursor_read(&newcomers, &table->entries[at].address, sizeof(weft_address));
        table->entries[at].package = -1;
    }
    uint64_t id = hash_u64(parent->identity + parent->shrinks);
    weft_status status = make_grown(parent->module, table, own_rank, count, id, made);
    parent->shrinks += status == WEFT_OK;
    return status;
}

/* ---- Telling newcomers ---- */

static void send_welcomes(weft_team *team, int first, int end, weft_team *counted_in) {
    struct address_entry *entries = malloc((size_t)team->size * sizeof *entries);
    if (!entries)
        return;
    for (int rank = 0; rank < team->size; rank++)
        entries[rank] = team->group->table->entries[group_entry(team->group, rank)];
    struct team_control welcome = {.kind = CONTROL_WELCOME,
                                   .number = team->first_call,
                                   .tag = team->lineage.origins[0].id,
                                   .value = (uint64_t)team->veterans,
                                   .bytes = entries,
                                   .size = (size_t)team->size * sizeof *entries,
                                   .counted_in = counted_in};
    for (int rank = first; rank < end; rank++)
        team_control_send(team, rank, welcome);
    free(entries);
}

void grow_welcome(weft_team *parent, weft_team *successor, bool sponsor) {
    if (successor->veterans && (sponsor || successor->rank < WELCOMING_RANKS))
        send_welcomes(successor, successor->veterans, successor->size, parent);
}

void grow_read(weft_team *team, const struct team_control *control) {
    if (team->veterans && control->rank >= team->veterans)
        send_welcomes(team, control->rank, control->rank + 1, NULL);
}

/* ---- The newcomer ---- */

/* An op of weft_team_enter(). */
struct entry {
    weft_op watch;      /* on the sponsor */
    weft_peer *sponsor; /* held while the watch is pending; or NULL */
    struct op *op;      /* NULL once it has ended */
    weft_team **team;
    struct list node; /* in module->entries */
};

static void entry_end(struct entry *entry, weft_status status) {
    op_conclude(entry->op, status);
    entry->op = NULL;
    list_remove(&entry->node);
    if (entry->sponsor)
        op_cancel(&entry->watch);
    else
        free(entry);
}

static void sponsor_ended(weft_op *watch) {
    struct entry *entry = CONTAINER_OF(watch, struct entry, watch);
    peer_release(entry->sponsor);
    entry->sponsor = NULL;
    if (entry->op)
        entry_end(entry, error_set(watch->status, "weft_team_enter: %s", weft_op_error(watch)));
    else
        free(entry);
}

static void withdraw_entry(struct op *op, weft_status status) {
    entry_end(op_owner(op), error_set(status, "weft_team_enter: %s before a team had admitted it",
                                      weft_status_name(status)));
}

static weft_team *take_admission(struct team_module *module) {
    struct list *node = list_pop(&module->admissions);
    return node ? CONTAINER_OF(node, weft_team, admission) : NULL;
}

void entries_close(struct team_module *module) {
    while (!list_empty(&module->entries))
        withdraw_entry(CONTAINER_OF(module->entries.next, struct entry, node)->op, WEFT_ERR_CLOSED);
    for (weft_team *team; (team = take_admission(module));)
        team_release(team);
}

static void read_welcome(struct team_module *module, const struct team_control *welcome) {
    uint64_t size = welcome->size / sizeof(struct address_entry);
    if (!welcome->value || (uint64_t)welcome->to < welcome->value || (uint64_t)welcome->to >= size)
        return;
    struct address_table *table = address_table_new((int)size);
    if (!table)
        return;
    memcpy(table->entries, welcome->bytes, size * sizeof(struct address_entry));
    if (address_identity(&table->entries[welcome->to].address) != module->worker->identity) {
        address_table_release(table);
        return;
    }
    weft_team *team;
    if (make_grown(module, table, welcome->to, (int)welcome->value, welcome->tag, &team) != WEFT_OK)
        return;
    team->first_call = welcome->number;
    /* A peer that nobody holds would be forgotten when it ends, and with it the proof. */
    if (welcome->rank < team->size)
        (void)team_peer(team, welcome->rank);
    list_append(&module->admissions, &team->admission);
    if (list_empty(&module->entries))
        return;
    struct entry *entry = CONTAINER_OF(module->entries.next, struct entry, node);
    *entry->team = take_admission(module);
    entry_end(entry, WEFT_OK);
}

void grow_read_unknown(struct team_module *module, weft_peer *from,
                       const struct team_control *control) {
    if (control->kind == CONTROL_WELCOME)
        read_welcome(module, control);
    else if (control->lineage.count && control->lineage.origins[0].kind == ORIGIN_GROWN)
        team_control_reply(from, &(struct team_control){.kind = CONTROL_UNKNOWN,
                                                        .identity = control->identity,
                                                        .rank = control->to});
}

static weft_status enter_post(weft_worker *worker, weft_peer *sponsor, weft_team **team,
                              weft_op *op) {
    static const struct op_class class = {.withdraw = withdraw_entry};
    struct team_module *module;
    weft_status status = team_module_of(worker, &module);
    if (status != WEFT_OK || (*team = take_admission(module)))
        return op_settle(op, status);
    struct entry *entry = malloc(sizeof *entry);
    if (!entry)
        return op_settle(op, error_no_memory("a team"));
    struct op *begun = op_begin_for(entry, op, worker, &class, 0);
    *entry = (struct entry){
        .watch = {.callback = sponsor_ended}, .sponsor = sponsor, .op = begun, .team = team};
    list_append(&module->entries, &entry->node);
    if (sponsor) {
        peer_retain(sponsor);
        /* The welcome of a sponsor that has ended may be waiting for its handler. */
        if (peer_watch(sponsor, &entry->watch) != WEFT_PENDING) {
            weft_status ended = entry->watch.status;
            struct op *watch = op_begin(&entry->watch, worker, NULL, OP_INTERNAL);
            (void)op_posted(watch);
            op_fail_early(watch, ended, "the watch on", sponsor);
        }
    }
    return op_posted(begun);
}

weft_status weft_team_enter(weft_worker *worker, weft_peer *sponsor, weft_team **team,
                            weft_op *op) {
    if (!team)
        return op_settle(op, error_null(__func__, "place for the team"));
    *team = NULL;
    weft_status status = worker_enter_with(__func__, worker, sponsor);
    if (status != WEFT_OK)
        return op_settle(op, status);
    weft_op own;
    op = op_or(op, &own);
    status = enter_post(worker, sponsor, team, op);
    worker_leave(worker);
    return op_await(status, op, &own);
}

/* ---- The members ---- */

static weft_status address_of_peer(const weft_team *team, const weft_peer *peer,
                                   weft_address *address) {
    if (!peer || peer->worker != team->worker)
        return error_set(WEFT_ERR_INVALID, "it is no peer of the team's worker");
    if (peer->keyless || address_check(&peer->address, sizeof peer->address) != WEFT_OK)
        return error_set(WEFT_ERR_INVALID,
                         "%s has no known address; it must be opened by one, or "
                         "have come through a listener with the key",
                         peer->name);
    *address = peer->address;
    return WEFT_OK;
}

static weft_status check_no_members(const weft_team *team, const weft_address *addresses,
                                    int count) {
    struct map named = {0};
    weft_status status = WEFT_OK;
    for (int at = 0; at < count && status == WEFT_OK; at++)
        if (!map_put(&named, address_identity(&addresses[at]), (void *)&addresses[at]))
            status = error_no_memory("a team");
    for (int rank = 0; count && rank < team->size && status == WEFT_OK; rank++) {
        const weft_address *twin = map_get(&named, address_identity(team_address(team, rank)));
        if (twin)
            status = error_set(WEFT_ERR_INVALID, "weft_team_grow: newcomer %d is %s already",
                               (int)(twin - addresses), team_name(team, rank).text);
    }
    map_free(&named);
    return status;
}

static weft_status read_newcomers(const weft_team *team, const weft_grow_args *args,
                                  weft_address *addresses) {
    for (int at = 0; at < args->count; at++) {
        weft_status status = WEFT_OK;
        if (args->peers)
            status = address_of_peer(team, args->peers[at], &addresses[at]);
        else
            addresses[at] = args->addresses[at];
        if (status == WEFT_OK)
            status = address_check(&addresses[at], sizeof *addresses);
        if (status != WEFT_OK)
            return error_set(status, "weft_team_grow: newcomer %d: %s", at, weft_last_error());
    }
    return check_no_members(team, addresses, args->count);
}

static weft_status grow_post(weft_team *parent, const weft_grow_args *args, weft_team **team,
                             weft_op *op) {
    if (args->count < 0 || (args->count && !args->addresses == !args->peers))
        return op_settle(op, error_set(WEFT_ERR_INVALID,
                                       "weft_team_grow: `count` is %d; give 0, or so many of "
                                       "either addresses or peers",
                                       args->count));
    weft_address *addresses = calloc((size_t)args->count + 1, sizeof *addresses);
    weft_status status =
        addresses ? read_newcomers(parent, args, addresses) : error_no_memory("a team");
    struct bytes newcomers = {(uint8_t *)addresses, (size_t)args->count * sizeof *addresses};
    status = status == WEFT_OK ? shrink_post(parent, &newcomers, team, op) : op_settle(op, status);
    free(addresses);
    return status;
}

weft_status weft_team_grow(weft_team *parent, const weft_grow_args *args, weft_team **team,
                           weft_op *op) {
    if (team)
        *team = NULL;
    if (!parent || !team)
        return op_settle(op, error_null(__func__, parent ? "place for the team" : "parent"));
    weft_grow_args ours;
    weft_status status = args_read(__func__, &ours, sizeof ours, args, 0);
    if (status != WEFT_OK)
        return op_settle(op, status);
    weft_op own;
    weft_worker *worker = parent->worker;
    op = op_or(op, &own);
    worker_enter(worker);
    status = grow_post(parent, &ours, team, op);
    worker_leave(worker);
    return op_await(status, op, &own);
}

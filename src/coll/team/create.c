/* The ways to make a team: from addresses, through the caller's allgather, and from a parent. */
#include "coll/team/create.h"

#include <stdlib.h>
#include <string.h>

#include "base/cursor.h"
#include "cm/address.h"
#include "coll/plan/select.h"
#include "coll/team/call.h"
#include "coll/team/team.h"
#include "core/worker.h"
#include "mem/segment.h"
#include "topology/topology.h"
#include "transport/link.h"

/* ---- From addresses ---- */

/* Checks every address, and finds this worker's rank. */
static weft_status address_table_check(weft_worker *worker, const struct address_table *table,
                                       int size, int *own_rank) {
    struct map seen = {0};
    weft_status status = WEFT_OK;
    for (int rank = 0; rank < size && status == WEFT_OK; rank++) {
        const struct address_entry *entry = &table->entries[rank];
        uint64_t identity = address_identity(&entry->address);
        const struct address_entry *twin = map_get(&seen, identity);
        status = address_check(&entry->address, sizeof entry->address);
        if (status != WEFT_OK)
            error_write("the address of rank %d is wrong: %s", rank, weft_last_error());
        else if (twin)
            status = error_set(WEFT_ERR_INVALID,
                               "rank %d and rank %d are one worker; give each member its own",
                               (int)(twin - table->entries), rank);
        else if (!map_put(&seen, identity, (void *)entry))
            status = error_no_memory("a team");
    }
    const struct address_entry *own =
        map_get(&seen, address_identity(&worker->transports->address));
    map_free(&seen);
    if (status != WEFT_OK)
        return status;
    if (!own)
        return error_set(WEFT_ERR_INVALID, "this worker's address is not among the team's; only "
                                           "members make a team");
    *own_rank = (int)(own - table->entries);
    return WEFT_OK;
}

/* Gives up the hold on the table. `rank` is the one that we must have, or -1. */
static weft_status open_from_table(weft_worker *worker, struct address_table *table, int size,
                                   int rank, enum origin_kind kind, uint64_t id, weft_team **team) {
    struct team_module *module = NULL;
    int found = rank;
    weft_status status = table ? team_module_of(worker, &module) : error_no_memory("a team");
    if (status == WEFT_OK && !table->mapped)
        status = address_table_check(worker, table, size, &found);
    if (status == WEFT_OK && rank >= 0 && rank != found)
        status = error_set(WEFT_ERR_INVALID,
                           "this member is said to be rank %d, but its address is that of rank %d",
                           rank, found);
    if (status == WEFT_OK)
        status = team_make(module, table, found, kind, id, team);
    address_table_release(table);
    return status;
}

static struct address_table *address_table_of(const weft_address *addresses,
                                              const int32_t *packages, int size) {
    struct address_table *table = address_table_new(size);
    for (int rank = 0; table && rank < size; rank++)
        table->entries[rank] =
            (struct address_entry){addresses[rank], packages ? packages[rank] : -1};
    return table;
}

static weft_status open_world(weft_worker *worker, struct address_table *table, int rank, int size,
                              weft_team **world) {
    if (table)
        table->world = true;
    worker_enter(worker);
    if (table && worker->extensions[EXTENSION_TEAMS] && !address_table_renew(table, worker, 0)) {
        address_table_release(table);
        table = NULL;
    }
    weft_status status = open_from_table(worker, table, size, rank, ORIGIN_NAMED, 0, world);
    worker_leave(worker);
    return status;
}

weft_status team_open_world(weft_worker *worker, int rank, int size, const weft_address *addresses,
                            const int32_t *packages, weft_team **world) {
    return open_world(worker, address_table_of(addresses, packages, size), rank, size, world);
}

weft_status team_open_mapped_world(weft_worker *worker, int rank, int size, void *entries,
                                   uint64_t mapped, weft_team **world) {
    _Static_assert(sizeof(struct address_entry) == sizeof(weft_address) + sizeof(int32_t), "");
    struct address_table *table = address_table_new(size);
    if (table) {
        free(table->entries);
        table->entries = entries;
        table->mapped = mapped;
    } else {
        segment_unmap(entries, mapped);
    }
    return open_world(worker, table, rank, size, world);
}

/* ---- Through the caller's allgather ---- */

enum { MODEX_VERSION = 2, MODEX_SIZE = 96 };

#define FIRST_PAUSE (10 * MICROSECOND)
#define LONGEST_PAUSE MILLISECOND

/* The allgather may call back into the worker, so it must run with the worker released. It
 * therefore runs as the callback of `turn`, an op that a timer ends. */
struct opening {
    weft_op turn;
    struct timer timer;
    uint64_t serial;  /* that of rank 0 stands for the id, which then need not be remembered */
    struct list node; /* in module->openings */
    struct team_module *module;
    struct op *op;
    weft_team_args args;
    weft_team **team;
    weft_status withdrawn;
    uint64_t pause;
    uint8_t modex_entries[]; /* ours, then everyone's */
};

static void write_modex_entry(struct opening *opening) {
    struct cursor out = cursor_over(opening->modex_entries, MODEX_SIZE);
    cursor_put(&out, MODEX_VERSION, 4);
    cursor_put(&out, (uint32_t)topology_own_package(), 4);
    cursor_put(&out, opening->args.id, 8);
    cursor_put(&out, selection_hash(opening->module->selection), 8);
    cursor_put(&out, ++opening->module->openings_made, 8);
    cursor_write(&out, &opening->module->worker->transports->address, sizeof(weft_address));
}

static weft_status read_modex_entry(struct opening *opening, int rank,
                                    struct address_entry *entry) {
    struct cursor in =
        cursor_over(opening->modex_entries + (size_t)(rank + 1) * MODEX_SIZE, MODEX_SIZE);
    unsigned version = (unsigned)cursor_get(&in, 4);
    entry->package = (int32_t)cursor_get(&in, 4);
    bool same_id = cursor_get(&in, 8) == opening->args.id;
    bool same_table = cursor_get(&in, 8) == selection_hash(opening->module->selection);
    uint64_t serial = cursor_get(&in, 8);
    if (rank == 0)
        opening->serial = serial;
    cursor_read(&in, &entry->address, sizeof entry->address);
    if (version != MODEX_VERSION)
        return error_set(WEFT_ERR_VERSION,
                         "weft_team_open: what the allgather gave for rank %d is of version %u, "
                         "not %d; check the allgather, and use one Weft in a job",
                         rank, version, MODEX_VERSION);
    if (!same_id || !same_table)
        return error_set(WEFT_ERR_MISMATCH,
                         "weft_team_open: rank %d and rank %d disagree on the %s", rank,
                         opening->args.rank,
                         same_id ? "selection table; all members must have the same WEFT_TUNING"
                                 : "id; all members must give the same one");
    return WEFT_OK;
}

static weft_status open_modex(struct opening *opening) {
    const weft_team_args *args = &opening->args;
    struct address_table *table = address_table_new(args->members);
    for (int rank = 0; table && rank < args->members; rank++) {
        weft_status status = read_modex_entry(opening, rank, &table->entries[rank]);
        if (status != WEFT_OK) {
            address_table_release(table);
            return status;
        }
    }
    return open_from_table(opening->module->worker, table, args->members, args->rank, ORIGIN_UNIQUE,
                           hash_u64(hash_u64(~args->id) + opening->serial), opening->team);
}

static void opening_end(struct opening *opening, weft_status gathered) {
    weft_status status = gathered < WEFT_AGAIN ? gathered : WEFT_ERR_SYSTEM;
    if (opening->withdrawn != WEFT_OK)
        op_fail(opening->op, opening->withdrawn,
                "weft_team_open: %s before the allgather had ended",
                weft_status_name(opening->withdrawn));
    else if (gathered != WEFT_OK)
        op_fail(opening->op, status, "weft_team_open: the caller's allgather failed: %s",
                weft_status_name(gathered));
    else
        op_conclude(opening->op, open_modex(opening));
    list_remove(&opening->node);
    worker_release(opening->module->worker);
    free(opening);
}

static void withdraw_nothing(struct op *op, weft_status status) {
    (void)op;
    (void)status;
}

static void give_turn(struct timer *timer) {
    static const struct op_class class = {.withdraw = withdraw_nothing};
    struct opening *opening = CONTAINER_OF(timer, struct opening, timer);
    struct op *turn = op_begin(&opening->turn, opening->module->worker, &class, 0);
    (void)op_posted(turn);
    op_finish(turn);
}

static weft_status exchange(struct opening *opening) {
    return opening->args.allgather(opening->args.user, opening->modex_entries,
                                   opening->modex_entries + MODEX_SIZE, MODEX_SIZE);
}

/* After each call of the allgather, with the worker held again. */
static void opening_go_on(struct opening *opening, weft_status gathered) {
    if (gathered != WEFT_PENDING) {
        opening_end(opening, gathered);
    } else if (opening->withdrawn != WEFT_OK) {
        give_turn(&opening->timer);
    } else {
        worker_start_timer(opening->module->worker, &opening->timer, opening->pause, give_turn);
        opening->pause = min_u64(opening->pause + opening->pause / 16, LONGEST_PAUSE);
    }
}

static void take_turn(weft_op *turn) {
    struct opening *opening = CONTAINER_OF(turn, struct opening, turn);
    weft_worker *worker = opening->module->worker;
    worker_enter(worker);
    weft_status status = opening->withdrawn;
    worker_leave(worker);
    if (status == WEFT_OK)
        status = exchange(opening);
    else
        (void)opening->args.allgather(opening->args.user, NULL, NULL, 0);
    worker_enter(worker);
    opening_go_on(opening, status);
    worker_leave(worker);
}

static void opening_withdraw(struct opening *opening, weft_status status) {
    if (opening->withdrawn == WEFT_OK)
        opening->withdrawn = status;
    if (timer_running(&opening->timer)) {
        worker_stop_timer(opening->module->worker, &opening->timer);
        give_turn(&opening->timer);
    }
}

void openings_close(struct team_module *module) {
    LIST_EACH (node, &module->openings) {
        opening_withdraw(CONTAINER_OF(node, struct opening, node), WEFT_ERR_CLOSED);
    }
}

static void withdraw_opening(struct op *op, weft_status status) {
    opening_withdraw(op_owner(op), status);
}

/* Releases the worker for a while. The first call of the allgather is made here, so that those of
 * several teams start in the order in which the teams were asked for. */
static weft_status open_by_allgather(weft_worker *worker, const weft_team_args *args,
                                     weft_team **team, weft_op *op) {
    static const struct op_class class = {.withdraw = withdraw_opening};
    struct team_module *module;
    weft_status status = team_module_of(worker, &module);
    if (status != WEFT_OK)
        return op_settle(op, status);
    struct opening *opening = calloc(1, sizeof *opening + ((size_t)args->members + 1) * MODEX_SIZE);
    if (!opening)
        return op_settle(op, error_no_memory("a team"));
    struct op *begun = op_begin_for(opening, op, worker, &class, 0);
    opening->turn.callback = take_turn;
    opening->module = module;
    opening->op = begun;
    opening->args = *args;
    opening->team = team;
    opening->pause = FIRST_PAUSE;
    list_append(&module->openings, &opening->node);
    worker_retain(worker);
    write_modex_entry(opening);
    worker_leave(worker);
    status = exchange(opening);
    worker_enter(worker);
    opening_go_on(opening, status);
    return op_posted(begun);
}

static weft_status read_team_args(weft_team_args *args, const weft_team_args *given) {
    weft_status status = args_read("weft_team_open", args, sizeof *args, given, WEFT_UNIQUE_ID);
    if (status != WEFT_OK)
        return status;
    if (args->members < 1)
        return error_set(WEFT_ERR_INVALID, "weft_team_open: `members` is %d; a team has 1 or more",
                         args->members);
    if (!args->addresses == !args->allgather)
        return error_set(WEFT_ERR_INVALID, "weft_team_open: give either addresses or an allgather");
    if (args->allgather && (args->rank < 0 || args->rank >= args->members))
        return error_set(WEFT_ERR_INVALID, "weft_team_open: there is no rank %d among %d members",
                         args->rank, args->members);
    return WEFT_OK;
}

weft_status weft_team_open(weft_worker *worker, const weft_team_args *args, weft_team **team,
                           weft_op *op) {
    if (team)
        *team = NULL;
    if (!worker || !team)
        return op_settle(op,
                         error_null("weft_team_open", worker ? "place for the team" : "worker"));
    weft_team_args ours;
    weft_status status = read_team_args(&ours, args);
    if (status != WEFT_OK)
        return op_settle(op, status);
    weft_op own;
    op = op_or(op, &own);
    worker_enter(worker);
    enum origin_kind kind = ours.flags & WEFT_UNIQUE_ID ? ORIGIN_UNIQUE : ORIGIN_NAMED;
    if (ours.allgather)
        status = open_by_allgather(worker, &ours, team, op);
    else
        status = op_settle(op, open_from_table(worker,
                                               address_table_of(ours.addresses, NULL, ours.members),
                                               ours.members, -1, kind, ours.id, team));
    worker_leave(worker);
    return op_await(status, op, &own);
}

/* ---- From a parent, without a message ---- */

static weft_status check_ranks(const weft_team *parent, const int *ranks, int count) {
    bool *listed = calloc((size_t)parent->size, sizeof *listed);
    if (!listed)
        return error_no_memory("a team");
    weft_status status = WEFT_OK;
    for (int at = 0; at < count && status == WEFT_OK; at++) {
        if (ranks[at] < 0 || ranks[at] >= parent->size || listed[ranks[at]])
            status = error_set(WEFT_ERR_INVALID,
                               "weft_team_select: entry %d is %d; list each of the ranks 0 to %d "
                               "at most once",
                               at, ranks[at], parent->size - 1);
        else
            listed[ranks[at]] = true;
    }
    if (status == WEFT_OK && !listed[parent->rank])
        status = error_set(WEFT_ERR_INVALID,
                           "weft_team_select: rank %d is not in the list; only members call it",
                           parent->rank);
    free(listed);
    return status;
}

static weft_status derive(weft_team *parent, const int *ranks, int count, enum origin_kind kind,
                          uint64_t id, weft_team **team) {
    worker_enter(parent->worker);
    weft_status status = team_check_open(parent);
    if (status == WEFT_OK)
        status = team_derive(parent, ranks, count, kind, id, team);
    worker_leave(parent->worker);
    return status;
}

weft_status weft_team_select(weft_team *parent, const int *ranks, int count, uint64_t id,
                             weft_team **team) {
    if (!team)
        return error_null("weft_team_select", "place for the team");
    *team = NULL;
    if (!parent || !ranks)
        return error_null("weft_team_select", parent ? "list of ranks" : "parent");
    weft_status status = check_ranks(parent, ranks, count);
    return status == WEFT_OK ? derive(parent, ranks, count, ORIGIN_NAMED, id, team) : status;
}

weft_status weft_team_duplicate(weft_team *parent, weft_team **team) {
    if (!team)
        return error_null("weft_team_duplicate", "place for the team");
    *team = NULL;
    if (!parent)
        return error_null("weft_team_duplicate", "parent");
    return derive(parent, NULL, parent->size, ORIGIN_DUPLICATE, 0, team);
}

/* ---- Splitting ---- */

struct split_entry {
    int32_t colour, key, rank;
};

struct split {
    weft_op gather;
    struct op *op;
    weft_team *parent; /* held */
    weft_team **team;
    uint64_t number; /* of its call */
    struct split_entry entries[];
};

static int compare_entries(const void *left, const void *right) {
    const struct split_entry *a = left;
    const struct split_entry *b = right;
    if (a->key != b->key)
        return a->key < b->key ? -1 : 1;
    return (a->rank > b->rank) - (a->rank < b->rank);
}

static weft_status split_derive(struct split *split) {
    weft_team *parent = split->parent;
    int32_t colour = split->entries[parent->rank].colour;
    weft_status status = team_check_open(parent);
    if (status != WEFT_OK || colour < 0)
        return status;
    int *ranks = malloc((size_t)parent->size * sizeof *ranks);
    if (!ranks)
        return error_no_memory("a team");
    int count = 0;
    for (int rank = 0; rank < parent->size; rank++)
        if (split->entries[rank].colour == colour)
            split->entries[count++] = (struct split_entry){colour, split->entries[rank].key, rank};
    qsort(split->entries, (size_t)count, sizeof(struct split_entry), compare_entries);
    for (int at = 0; at < count; at++)
        ranks[at] = split->entries[at].rank;
    status = team_derive(parent, ranks, count, ORIGIN_SPLIT, split->number, split->team);
    free(ranks);
    return status;
}

static void split_gathered(weft_op *gather) {
    struct split *split = CONTAINER_OF(gather, struct split, gather);
    if (gather->status == WEFT_OK)
        op_conclude(split->op, split_derive(split));
    else
        op_fail(split->op, gather->status, "weft_team_split: %s", weft_op_error(gather));
    split->parent->splitting--;
    team_release(split->parent);
    free(split);
}

static void withdraw_split(struct op *op, weft_status status) {
    struct split *split = op_owner(op);
    struct op *gather = (struct op *)&split->gather;
    if (!op_has_ended(&split->gather))
        gather->class->withdraw(gather, status);
}

static weft_status split_post(weft_team *parent, int colour, int key, weft_team **team,
                              weft_op *op) {
    static const struct op_class class = {.withdraw = withdraw_split};
    struct split *split =
        calloc(1, sizeof *split + (size_t)parent->size * sizeof(struct split_entry));
    if (!split)
        return call_never_began(parent, op, error_no_memory("a team"));
    struct op *begun = op_begin_for(split, op, parent->worker, &class, 0);
    split->gather.callback = split_gathered;
    split->gather.timeout_ns = op->timeout_ns ? WEFT_FOREVER : 0;
    split->op = begun;
    split->parent = parent;
    split->team = team;
    split->number = parent->sequence;
    parent->splitting++;
    split->entries[parent->rank] = (struct split_entry){.colour = colour, .key = key};
    team_retain(parent);
    const weft_collective_args *args = WEFT_ARGS(
        weft_collective_args, .flags = WEFT_IN_PLACE, .kind = WEFT_ALLGATHER, .out = split->entries,
        .count = sizeof(struct split_entry) / sizeof(int32_t), .type = WEFT_I32);
    if (call_post(parent, args, &split->gather, OP_INTERNAL) != WEFT_PENDING)
        split_gathered(&split->gather);
    return op_posted(begun);
}

weft_status weft_team_split(weft_team *parent, int colour, int key, weft_team **team, weft_op *op) {
    if (team)
        *team = NULL;
    if (!parent || !team)
        return op_settle(op,
                         error_null("weft_team_split", parent ? "place for the team" : "parent"));
    weft_op own;
    weft_worker *worker = parent->worker;
    op = op_or(op, &own);
    worker_enter(worker);
    weft_status status = split_post(parent, colour, key, team, op);
    worker_leave(worker);
    return op_await(status, op, &own);
}

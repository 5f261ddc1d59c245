/* Identities, the records of teams, and the count of teams that had each id. */
#include "coll/team/identity.h"

#include <stdlib.h>

#include "coll/team/members.h"
#include "coll/team/space.h"

/* ---- Ids ----
 *
 * An id may come again at any time, and must then give the next team at every member. So it cannot
 * be forgotten; but ids from a counter take no more space than the first of them. */

enum { RUNS = 4, IDS_BEFORE_RUNS = 4, LONGEST_STEP = 1 << 16 };

struct id_run {
    uint64_t first, count;
    int64_t step;
};

/* Of one list of members. */
struct id_runs {
    size_t count;
    struct id_run runs[];
};

static uint64_t id_key(uint64_t members, uint64_t id) {
    return hash_u64(members + hash_u64(id));
}

static bool run_has(const struct id_run *run, uint64_t id) {
    if (run->count == 1)
        return id == run->first;
    uint64_t distance = run->step > 0 ? id - run->first : run->first - id;
    uint64_t step = (uint64_t)llabs(run->step);
    return distance % step == 0 && distance / step < run->count;
}

static bool run_extend(struct id_run *run, uint64_t id) {
    int64_t distance = (int64_t)(id - run->first);
    if (run->count == 1 && distance >= -LONGEST_STEP && distance <= LONGEST_STEP)
        run->step = distance;
    else if (run->count == 1 || id != run->first + run->count * (uint64_t)run->step)
        return false;
    run->count++;
    return true;
}

static uint64_t id_count(const struct registry *registry, uint64_t members, uint64_t id) {
    uint64_t count = tally_get(&registry->id_counts, id_key(members, id));
    const struct id_runs *known = map_get(&registry->id_runs, members);
    for (size_t at = 0; !count && known && at < known->count; at++)
        count = run_has(&known->runs[at], id);
    return count;
}

static bool id_set_count(struct registry *registry, uint64_t members, uint64_t id, uint64_t count) {
    return tally_set(&registry->id_counts, id_key(members, id), count);
}

static bool id_start_run(struct registry *registry, uint64_t members, uint64_t id) {
    struct id_runs *old = map_get(&registry->id_runs, members);
    size_t count = old ? old->count : 0;
    struct id_runs *more = malloc(sizeof *more + (count + 1) * sizeof(struct id_run));
    if (!more || !map_put(&registry->id_runs, members, more)) {
        free(more);
        return false;
    }
    for (size_t at = 0; at < count; at++)
        more->runs[at] = old->runs[at];
    more->runs[count] = (struct id_run){.first = id, .count = 1};
    more->count = count + 1;
    free(old);
    return true;
}

/* With no space for another run, the id takes the place of the shortest, if that has one or two. */
static bool id_add_to_runs(struct registry *registry, uint64_t members, uint64_t id) {
    struct id_runs *known = map_get(&registry->id_runs, members);
    for (size_t at = 0; known && at < known->count; at++)
        if (run_extend(&known->runs[at], id))
            return true;
    if (!known || known->count < RUNS)
        return id_start_run(registry, members, id);
    struct id_run *shortest = known->runs;
    for (struct id_run *run = known->runs; run < known->runs + RUNS; run++)
        shortest = run->count < shortest->count ? run : shortest;
    if (shortest->count > 2)
        return false;
    for (uint64_t at = 0; at < shortest->count; at++) {
        uint64_t old = shortest->first + at * (uint64_t)shortest->step;
        if (!id_set_count(registry, members, old, id_count(registry, members, old)))
            return false;
    }
    *shortest = (struct id_run){.first = id, .count = 1};
    return true;
}

/* Most lists of members only ever have a few ids, whose counts are smaller than the runs. */
static bool deserves_runs(struct registry *registry, uint64_t members) {
    uint64_t ids = tally_get(&registry->id_counts, members);
    if (ids < IDS_BEFORE_RUNS)
        (void)tally_set(&registry->id_counts, members, ids + 1);
    return ids >= IDS_BEFORE_RUNS;
}

static bool id_note(struct registry *registry, const struct origin *origin) {
    return (origin->number == 1 && origin->id && deserves_runs(registry, origin->source) &&
            id_add_to_runs(registry, origin->source, origin->id)) ||
           id_set_count(registry, origin->source, origin->id, origin->number);
}

/* ---- Records ---- */

static void record_free(struct record *record) {
    if (!record)
        return;
    free(record->cause);
    bytes_free(&record->decision);
    free(record);
}

void registry_free(struct registry *registry) {
    for (size_t at = 0; at < registry->records.capacity; at++)
        record_free(registry->records.slots[at].value);
    for (size_t at = 0; at < registry->id_runs.capacity; at++)
        free(registry->id_runs.slots[at].value);
    map_free(&registry->records);
    map_free(&registry->id_runs);
    tally_free(&registry->id_counts);
}

static struct record *record_new(struct registry *registry, uint64_t identity) {
    struct record *record = calloc(1, sizeof *record);
    if (record && map_put(&registry->records, identity, record))
        return record;
    free(record);
    return NULL;
}

/* Lists a record whose team is not open, and frees the oldest such. Its messages are dropped again,
 * since a member that has died sends no CONTROL_LEFT after them. */
static void keep_for_now(struct registry *registry, struct recent *recent, uint64_t identity) {
    uint64_t *slot = &recent->identities[recent->count++ % RECORDS_KEPT];
    uint64_t oldest = *slot;
    struct record *record = map_get(&registry->records, oldest);
    *slot = identity;
    if (!record || record->team || oldest == identity)
        return;
    struct team_module *module = CONTAINER_OF(registry, struct team_module, registry);
    if (record->closed)
        team_drop_messages(module->worker, oldest);
    if (record->has_space && !map_get(&module->spaces, team_own_space(oldest)))
        space_drop_messages(module->worker, team_own_space(oldest));
    registry->forgot_decision |= record->decision.size != 0;
    record_free(map_remove(&registry->records, oldest));
}

struct record *registry_expect(struct registry *registry, uint64_t identity) {
    struct record *record = map_get(&registry->records, identity);
    if (!record && (record = record_new(registry, identity)))
        keep_for_now(registry, &registry->failed, identity);
    return record;
}

/* A notice that came before its team put the identity in this list. Take it out, or that old entry
 * would free the record too soon after the team closes. */
static void unlist(struct recent *recent, uint64_t identity) {
    for (int at = 0; at < RECORDS_KEPT; at++)
        if (recent->identities[at] == identity)
            recent->identities[at] = 0;
}

void registry_retire(weft_team *team) {
    struct registry *registry = &team->module->registry;
    struct record *record = team->record;
    bool failed = team->cause.status != WEFT_OK;
    team->record = NULL;
    record->team = NULL;
    record->closed = true;
    if (failed && (record->cause = malloc(sizeof *record->cause)))
        *record->cause = team->cause;
    keep_for_now(registry, failed ? &registry->failed : &registry->closed, team->identity);
}

/* ---- Origins ---- */

weft_status registry_admit(weft_team *team, weft_team *parent, enum origin_kind kind, uint64_t id) {
    struct registry *registry = &team->module->registry;
    uint64_t members = team->group->hash;
    struct origin origin = {kind, parent ? parent->identity : members, .id = id};
    uint64_t *counter = NULL;
    if (kind == ORIGIN_NAMED) {
        origin.number = id_count(registry, members, id) + 1;
    } else if (kind == ORIGIN_SPLIT) {
        origin.number = id;
    } else if (parent) {
        counter = kind == ORIGIN_DUPLICATE ? &parent->duplicates : &parent->shrinks;
        origin.number = *counter + 1;
    }
    team->identity = members;
    const uint64_t parts[] = {kind, origin.source, origin.id, origin.number};
    for (size_t at = 0; at < COUNT_OF(parts); at++)
        team->identity = hash_u64(team->identity + parts[at]);

    struct record *early = map_get(&registry->records, team->identity);
    if (early && (early->team || early->closed))
        return error_set(WEFT_ERR_INVALID, "these members have had a team with this id already; "
                                           "give another, or leave out WEFT_UNIQUE_ID");
    struct record *record = early ? early : record_new(registry, team->identity);
    if (!record || (kind == ORIGIN_NAMED && !id_note(registry, &origin))) {
        if (!early)
            record_free(map_remove(&registry->records, team->identity));
        return error_no_memory("a team");
    }
    if (early)
        unlist(&registry->failed, team->identity);
    if (counter)
        *counter = origin.number;
    registry->teams_made++;
    record->team = team;
    team->record = record;
    struct lineage *lineage = &team->lineage;
    *lineage = (struct lineage){1, {origin}};
    for (; parent && lineage->count <= min_u64(parent->lineage.count, LINEAGE_MOST - 1);
         lineage->count++)
        lineage->origins[lineage->count] = parent->lineage.origins[lineage->count - 1];
    return WEFT_OK;
}

static bool has_made(const weft_team *parent, const struct origin *origin) {
    if (origin->kind == ORIGIN_SPLIT)
        return origin->number < parent->sequence && !parent->splitting;
    return origin->number <=
           (origin->kind == ORIGIN_DUPLICATE ? parent->duplicates : parent->shrinks);
}

/* A team that was made and is not open makes no more teams. So the nearest ancestor that is known
 * here decides for all below it. */
bool registry_is_past(const struct registry *registry, uint64_t identity,
                      const struct lineage *lineage) {
    const struct record *record = map_get(&registry->records, identity);
    for (unsigned at = 0; at < lineage->count && !(record && record->closed); at++) {
        const struct origin *origin = &lineage->origins[at];
        if (origin->kind == ORIGIN_UNIQUE || origin->kind == ORIGIN_GROWN)
            return false;
        if (origin->kind == ORIGIN_NAMED)
            return origin->number <= id_count(registry, origin->source, origin->id);
        record = map_get(&registry->records, origin->source);
        if (record && record->team)
            return has_made(record->team, origin);
    }
    return record && record->closed;
}

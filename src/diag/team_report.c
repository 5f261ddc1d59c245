/* What teams report: the algorithms that they chose, and who holds up a collective.
 *
 * The member that a collective waits for may only be waiting itself. So the team sends an arrival
 * query, and each member that makes progress replies whether it has entered the call. In shared
 * memory, the flags show that even for members that make none. */
#include <inttypes.h>
#include <stdio.h>

#include "coll/plan/select.h"
#include "coll/shm/engine.h"
#include "coll/team/diagnostics.h"
#include "core/report.h"

/* A larger team sends the query only for a user who asks: otherwise each member that warns would
 * connect to all. */
enum { UNPROMPTED_QUERY_MAX = 64, RANKS_TEXT = REPORT_RANKS_MAX, CALLS_LISTED = 4 };

enum presence { SILENT, ABSENT, ENTERED, AWAITED, PRESENCES };

struct arrival_query {
    uint64_t number; /* of the call */
    uint8_t presence[];
};

/* ---- Choices ---- */

static const char *why_not_in_shm(const struct call *call) {
    if (!call->whole)
        return "it is on a subset";
    if (call->forced)
        return "the caller or WEFT_TUNING named the algorithm";
    if (call->team->group->placement.hosts.count > 1)
        return "its members are on several hosts";
    if (call->element > SHM_ELEMENT_MAX)
        return "its elements are too large";
    bool too_many = call->team->size > SHM_GROUP_MAX &&
                    !shm_hierarchy_serves(&call->spec.call, call->team->size);
    return too_many ? "there are too many for this collective" : "the team has none";
}

void team_report_choice(struct call *call) {
    weft_team *team = call->team;
    const struct plan_spec *spec = &call->spec;
    const char *kind = coll_kind_name(spec->call.kind);
    struct group *group = team->group;
    uint32_t *explained = &group->explained[spec->call.kind];
    char path[64];
    if (team->size == 1 || *explained >> spec->choice.algorithm & 1)
        return;
    *explained |= 1U << spec->choice.algorithm;
    group->notes.subject = team->name;
    if (!call->shape.algorithm)
        select_explain(team->module->selection, spec, &group->notes);
    (void)snprintf(path, sizeof path, "%s for %s", algorithm_name(spec->choice.algorithm), kind);
    uint64_t bytes = spec->call.count * spec->call.size;
    if (spec->choice.algorithm == ALGO_LEVELS)
        notes_use(&group->notes, path, "first for %" PRIu64 " bytes on %d ranks of %d hosts", bytes,
                  spec->ranks.size, group->placement.hosts.count);
    else
        notes_use(&group->notes, path,
                  "first for %" PRIu64 " bytes on %d ranks; not in shared memory, since %s", bytes,
                  spec->ranks.size, why_not_in_shm(call));
    group->notes.subject = NULL;
}

static void describe_team(struct report *report, void *subject) {
    const weft_team *team = subject;
    report->subject = team->name;
    report->identity = team->identity;
    report_count(report, "collectives", "", team->sequence + team->subset_calls);
    report_notes(report, &team->notes);
    if (team->history)
        report_notes(report, &team->group->notes);
}

void team_report_summary(weft_team *team) {
    report_summarise(describe_team, team);
}

/* ---- The arrival query ---- */

static struct call *oldest_call(weft_team *team) {
    LIST_EACH (node, &team->calls) {
        struct call *call = CONTAINER_OF(node, struct call, node);
        if (call->whole && call->state == CALL_RUNNING)
            return call;
    }
    return NULL;
}

bool team_report_query_arrivals(struct extension *extension, bool however_large) {
    bool called = false;
    LIST_EACH (node, &CONTAINER_OF(extension, struct team_module, extension)->teams) {
        weft_team *team = CONTAINER_OF(node, weft_team, link);
        const struct call *call = oldest_call(team);
        /* A member's rank in the job comes with its link, unless the team is from weft_join(). */
        bool wants_ranks = however_large && !team->group->table->world;
        if (!call || (shm_engine_shows_arrivals(call) && !wants_ranks) ||
            (team->size > UNPROMPTED_QUERY_MAX && !however_large))
            continue;
        free(team->arrival_query);
        if (!(team->arrival_query = calloc(1, sizeof *team->arrival_query + (size_t)team->size)))
            continue;
        called = true;
        team->arrival_query->number = call->number;
        team->arrival_query->presence[team->rank] = ENTERED;
        for (int rank = 0; rank < team->size; rank++)
            if (rank != team->rank)
                team_control_send(team, rank,
                                  (struct team_control){CONTROL_ARRIVAL_QUERY,
                                                        .number = call->number,
                                                        .value = (uint64_t)rank});
    }
    return called;
}

void team_report_answer_query(const weft_team *team, weft_peer *from,
                              const struct team_control *control) {
    team_control_reply(from,
                       &(struct team_control){CONTROL_ARRIVAL_REPLY, control->identity,
                                              (int)(control->value & INT32_MAX), control->number,
                                              .value = team && control->number < team->sequence});
}

void team_report_record_reply(weft_team *team, const struct team_control *control) {
    if (team->arrival_query && team->arrival_query->number == control->number)
        team->arrival_query->presence[control->rank] = control->value ? ENTERED : ABSENT;
}

/* ---- Waits ---- */

/* Appends "; ranks 1, 4-7" and the words for one or for several, if any rank has that presence. */
static void list_ranks(char *text, const uint8_t *presence, int size, enum presence wanted,
                       const char *of_one, const char *of_several) {
    char ranks[RANKS_TEXT] = "";
    int count = 0;
    size_t length = 0;
    for (int rank = 0; rank < size; rank++) {
        int first = rank;
        while (rank < size && presence[rank] == wanted)
            rank++;
        count += rank - first;
        if (rank == first || length + 32 > sizeof ranks)
            continue;
        length += (size_t)sprintf(ranks + length, "%s%d", length ? ", " : "", first);
        if (rank - first > 1)
            length += (size_t)sprintf(ranks + length, "-%d", rank - 1);
        if (length + 32 > sizeof ranks)
            memcpy(ranks + length, "...", 4);
    }
    if (count)
        (void)sprintf(text + strlen(text), "%srank%s %s %s", *text ? "; " : "",
                      count > 1 ? "s" : "", ranks, count > 1 ? of_several : of_one);
}

static int rank_in_job(const weft_team *team, int rank) {
    if (team->group->table->world)
        return group_entry(team->group, rank);
    const weft_peer *peer = team_opened_peer(team, rank);
    return peer ? peer->rank : -1;
}

/* Those that hold the call up, by their ranks in the job, as far as there is room. */
static void list_awaited(char text[REPORT_RANKS_MAX], const weft_team *team,
                         const uint8_t *presence) {
    size_t length = 0;
    *text = 0;
    for (int rank = 0; rank < team->size && length + 32 < REPORT_RANKS_MAX; rank++) {
        int first = presence[rank] == ENTERED ? -1 : rank_in_job(team, rank);
        int last = first;
        if (first < 0)
            continue;
        while (rank + 1 < team->size && presence[rank + 1] != ENTERED &&
               rank_in_job(team, rank + 1) - 1 == last) {
            rank++;
            last++;
        }
        length += (size_t)sprintf(text + length, "%s%d", length ? ", " : "", first);
        if (last > first)
            length += (size_t)sprintf(text + length, "-%d", last);
    }
}

static void find_presence(struct call *call, uint8_t *presence) {
    const weft_team *team = call->team;
    int ranks[UNPROMPTED_QUERY_MAX];
    memset(presence, ENTERED, (size_t)team->size);
    if (shm_engine_shows_arrivals(call)) {
        for (int rank = 0; rank < team->size; rank++)
            if (!shm_engine_has_entered(team->shm, rank))
                presence[rank] = ABSENT;
    } else if (call->whole && team->arrival_query && team->arrival_query->number == call->number) {
        memcpy(presence, team->arrival_query->presence, (size_t)team->size);
    }
    for (int rank = 0; rank < team->size; rank++)
        if (presence[rank] != ENTERED)
            return;
    for (int count = call->driver->awaited(call, ranks, COUNT_OF(ranks)); count--;)
        presence[ranks[count]] = AWAITED;
}

static void describe_call(struct report *report, struct call *call) {
    const weft_team *team = call->team;
    const char *kind = coll_kind_name(call->spec.call.kind);
    char who[PRESENCES * (RANKS_TEXT + 96)] = "";
    char place[48] = "on a subset";
    uint8_t *presence = malloc((size_t)team->size);
    if (!presence)
        return;
    find_presence(call, presence);
    list_ranks(who, presence, team->size, ABSENT, "has not entered it", "have not entered it");
    list_ranks(who, presence, team->size, SILENT,
               "has not entered it, or is busy elsewhere and does not answer",
               "have not entered it, or are busy elsewhere and do not answer");
    list_ranks(who, presence, team->size, AWAITED, "is awaited", "are awaited");
    list_awaited(report->awaited, team, presence);
    free(presence);
    if (call->whole)
        (void)snprintf(place, sizeof place, "(collective %" PRIu64 ")", call->number + 1);
    report_wait(report, kind, call->stalled > 0, team->identity ^ call->tag,
                "rank %d of %d waits in the %s %s%s%s", team->rank, team->size, kind, place,
                *who ? ": " : "", who);
}

static void describe_shrink(struct report *report, const weft_team *team) {
    char who[RANKS_TEXT + 96] = "";
    uint8_t *presence = calloc((size_t)team->size, 1);
    if (!presence)
        return;
    for (int rank = 0; rank < team->size; rank++)
        presence[rank] = shrink_awaits(team, rank) ? AWAITED : ENTERED;
    list_ranks(who, presence, team->size, AWAITED, "is awaited", "are awaited");
    if (*who) {
        list_awaited(report->awaited, team, presence);
        report_wait(report, "shrink", true, team->identity,
                    "rank %d of %d waits for the members to agree on their next team: %s",
                    team->rank, team->size, who);
    }
    free(presence);
}

void team_report_describe(struct extension *extension, struct report *report) {
    struct team_module *module = CONTAINER_OF(extension, struct team_module, extension);
    report->subject = "a new team";
    if (!list_empty(&module->openings))
        report_wait(report, "team", true,
                    (uintptr_t)module->openings.next + module->registry.teams_made,
                    "it waits for the caller's allgather");
    LIST_EACH (node, &module->teams) {
        weft_team *team = CONTAINER_OF(node, weft_team, link);
        const struct call *oldest = oldest_call(team);
        unsigned listed = 0;
        report->subject = team->name;
        report->identity = team->identity;
        LIST_EACH (link, &team->calls) {
            struct call *call = CONTAINER_OF(link, struct call, node);
            if (call == oldest ||
                (!call->whole && call->state == CALL_RUNNING && listed++ < CALLS_LISTED))
                describe_call(report, call);
        }
        if (team->shrink)
            describe_shrink(report, team);
        if (!report->waits_only)
            describe_team(report, team);
    }
}

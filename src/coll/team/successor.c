/* Makes and reads the decision of a shrink. Nothing here sends a message. */
#include "coll/team/successor.h"

#include "cm/address.h"
#include "coll/team/grow.h"

enum { DECISION_HEAD = 8 };

static size_t set_size(const weft_team *team) {
    return ((size_t)team->size + 7) / 8;
}

bool report_parse(struct bytes bytes, struct member_report *report) {
    struct cursor in = cursor_over(bytes.at, bytes.size);
    report->unfinished = cursor_get(&in, 8);
    size_t size = cursor_get(&in, 4) * sizeof(weft_address);
    if (in.bad)
        return false;
    report->newcomers = cursor_over(cursor_skip(&in, size), size);
    report->losses = in;
    return !in.bad && in.left % 4 == 0;
}

bool decision_keeps(struct bytes decision, int rank) {
    size_t at = DECISION_HEAD + (size_t)rank / 8;
    return at < decision.size && decision.at[at] >> (rank % 8) & 1;
}

static struct cursor decision_newcomers(const weft_team *team, struct bytes decision) {
    struct cursor in = cursor_over(decision.at, decision.size);
    (void)cursor_skip(&in, DECISION_HEAD + set_size(team));
    return in;
}

bool decision_is_valid(const weft_team *team, struct bytes decision) {
    struct cursor newcomers = decision_newcomers(team, decision);
    return !newcomers.bad && newcomers.left % sizeof(weft_address) == 0;
}

/* ---- Proposing ---- */

/* The member that has the most broken connections to others that are kept, or -1. */
static int worst_connected(const weft_team *team, const struct bytes *reports,
                           struct bytes decision, int *broken) {
    memset(broken, 0, (size_t)team->size * sizeof *broken);
    for (int rank = 0; rank < team->size; rank++) {
        struct member_report report;
        if (!decision_keeps(decision, rank) || !report_parse(reports[rank], &report))
            continue;
        while (report.losses.left) {
            int other = (int)(cursor_get(&report.losses, 4) & ~REPORT_GONE);
            if (other < team->size && other != rank && decision_keeps(decision, other)) {
                broken[rank]++;
                broken[other]++;
            }
        }
    }
    int worst = -1;
    for (int rank = 0; rank < team->size; rank++)
        if (broken[rank] && (worst < 0 || broken[rank] >= broken[worst]))
            worst = rank;
    return worst;
}

/* A successor keeps its parent's peers, so it would fail at once with both ends of a broken
 * connection. */
static bool choose_survivors(const weft_team *team, const struct bytes *reports,
                             struct bytes decision) {
    uint8_t *set = decision.at + DECISION_HEAD;
    int *broken = malloc((size_t)team->size * sizeof *broken);
    if (!broken)
        return false;
    for (int rank = 0; rank < team->size; rank++)
        set[rank / 8] |= (uint8_t)((reports[rank].size != 0) << (rank % 8));
    for (int rank; (rank = worst_connected(team, reports, decision, broken)) >= 0;)
        set[rank / 8] &= (uint8_t) ~(1 << (rank % 8));
    free(broken);
    return true;
}

/* Several members may have named one newcomer. False if out of memory. */
static bool add_newcomers(struct bytes *decision, struct cursor newcomers, struct map *seen) {
    while (newcomers.left) {
        weft_address address;
        cursor_read(&newcomers, &address, sizeof address);
        if (map_get(seen, address_identity(&address)))
            continue;
        if (!map_put(seen, address_identity(&address), seen))
            return false;
        memcpy(decision->at + decision->size, &address, sizeof address);
        decision->size += sizeof address;
    }
    return true;
}

struct bytes successor_propose(const weft_team *team, const struct bytes *reports) {
    struct bytes decision = {.size = DECISION_HEAD + set_size(team)};
    struct member_report report;
    size_t room = decision.size;
    for (int rank = 0; rank < team->size; rank++)
        room += report_parse(reports[rank], &report) ? report.newcomers.left : 0;
    decision.at = calloc(1, room);
    bool good = decision.at && choose_survivors(team, reports, decision);
    uint64_t unfinished = UINT64_MAX;
    struct map seen = {0};
    for (int rank = 0; good && rank < team->size; rank++) {
        if (!decision_keeps(decision, rank) || !report_parse(reports[rank], &report))
            continue;
        unfinished = min_u64(unfinished, report.unfinished);
        good = add_newcomers(&decision, report.newcomers, &seen);
    }
    map_free(&seen);
    if (good)
        memcpy(decision.at, &unfinished, sizeof unfinished);
    else
        bytes_free(&decision);
    return decision;
}

/* ---- The team ---- */

weft_status successor_make(weft_team *team, weft_team **made) {
    struct bytes decision = team->record->decision;
    if (!decision_keeps(decision, team->rank))
        return error_set(WEFT_ERR_REJECTED,
                         "the others went on without %s, to which some had lost their connection",
                         team_name(team, team->rank).text);
    int *ranks = malloc((size_t)team->size * sizeof *ranks);
    if (!ranks)
        return error_no_memory("a team");
    int count = 0;
    for (int rank = 0; rank < team->size; rank++)
        if (decision_keeps(decision, rank))
            ranks[count++] = rank;
    struct cursor newcomers = decision_newcomers(team, decision);
    weft_status status = newcomers.left ? grow_make(team, ranks, count, newcomers, made)
                                        : team_derive(team, ranks, count, ORIGIN_SHRINK, 0, made);
    free(ranks);
    if (status != WEFT_OK)
        return status;
    uint64_t unfinished;
    memcpy(&unfinished, decision.at, sizeof unfinished);
    (*made)->first_call = team->first_call + unfinished;
    return WEFT_OK;
}

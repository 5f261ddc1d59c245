/* The leader's side of a shrink: see shrink.c.
 *
 * Where those who answer are no majority, it first makes a check. Each member dials the silent ones
 * on its own host, where a failure proves death, and reports again. The leader also dials a few of
 * them anew, in case the others have gone on without it. */
#include "coll/team/shrink_state.h"
#include "core/peer.h"

#define REDIAL_TIMEOUT (2 * SECOND)

/* A check lasts for so many polls at least, to read what members sent before they ended. */
enum { CHECK_POLLS = 2 };

static bool takes_part(const struct member_state *member) {
    return member->status == JOINED || member->status == ACCEPTED;
}

/* One that has accepted keeps that status when it falls silent. */
static bool owes_check(const struct shrink *shrink, int rank) {
    return takes_part(&shrink->members[rank]) && !shrink->members[rank].checked &&
           team_opened_peer(shrink->team, rank)->status == WEFT_OK;
}

/* ---- Requests ---- */

static void send_proposal(struct shrink *shrink, int rank) {
    team_control_send(shrink->team, rank,
                      (struct team_control){.kind = CONTROL_PROPOSE,
                                            .bytes = shrink->proposal.at,
                                            .size = shrink->proposal.size});
}

static void send_checks(struct shrink *shrink) {
    weft_team *team = shrink->team;
    uint32_t *suspects = malloc((size_t)team->size * sizeof *suspects);
    struct team_control check = {.kind = CONTROL_CHECK, .number = shrink->check, .bytes = suspects};
    for (int rank = 0, count = 0; suspects && rank < team->size; rank++) {
        if (shrink->members[rank].status == SILENT) {
            suspects[count++] = (uint32_t)rank;
            check.size += sizeof *suspects;
        }
    }
    for (int rank = 0; suspects && rank < team->size; rank++)
        if (owes_check(shrink, rank))
            team_control_send(team, rank, check);
    free(suspects);
}

static void send_requests(struct shrink *shrink) {
    weft_team *team = shrink->team;
    for (int rank = 0; rank < team->size; rank++) {
        if (shrink->members[rank].status == UNHEARD)
            team_control_send(team, rank, (struct team_control){.kind = CONTROL_INVITE});
        else if (shrink->members[rank].status == JOINED && shrink->leadership->proposing)
            send_proposal(shrink, rank);
    }
    if (shrink->leadership->suspects > 0)
        send_checks(shrink);
}

/* ---- The check ---- */

static void end_redial(struct redial *redial) {
    if (redial->peer)
        peer_release(redial->peer);
    redial->peer = NULL;
}

void leader_end_redial(struct shrink *shrink, int rank) {
    for (int at = 0; shrink->leadership && at < REDIALS; at++)
        if (shrink->leadership->redials[at].rank == rank)
            end_redial(&shrink->leadership->redials[at]);
}

static void start_redials(struct shrink *shrink, int silent) {
    weft_team *team = shrink->team;
    struct redial *redial = shrink->leadership->redials;
    int every = (silent + REDIALS - 1) / REDIALS;
    for (int rank = 0, seen = 0; rank < team->size; rank++) {
        if (shrink->members[rank].status != SILENT || seen++ % every)
            continue;
        end_redial(redial);
        *redial = (struct redial){team_reconnect(team, rank), rank};
        if (redial->peer)
            team_control_send_by(team, rank, redial->peer,
                                 (struct team_control){.kind = CONTROL_INVITE});
        redial++;
    }
}

static void start_check(struct shrink *shrink, int silent) {
    struct leadership *leadership = shrink->leadership;
    const weft_team *team = shrink->team;
    leadership->suspects = silent;
    leadership->check_began = worker_now(team->worker);
    leadership->check_polls = 0;
    shrink->check++;
    for (int rank = 0; rank < team->size; rank++)
        shrink->members[rank].checked = !silent || rank == team->rank;
    if (!silent)
        return;
    start_redials(shrink, silent);
    send_checks(shrink);
}

/* Only a member on this host is sure to have told us of a decision before it ended. */
static bool redials_have_ended(struct shrink *shrink) {
    struct leadership *leadership = shrink->leadership;
    bool late = worker_now(shrink->team->worker) - leadership->check_began > REDIAL_TIMEOUT;
    bool ended = true;
    for (struct redial *redial = leadership->redials; redial < leadership->redials + REDIALS;
         redial++) {
        if (!redial->peer)
            continue;
        if (peer_is_gone(redial->peer) && team_shares_host(shrink->team, redial->rank))
            shrink->members[redial->rank].status = GONE;
        if (late || redial->peer->status < WEFT_OK || shrink->members[redial->rank].status == GONE)
            end_redial(redial);
        ended &= !redial->peer;
    }
    return ended;
}

static bool check_has_ended(struct shrink *shrink, int silent) {
    if (silent > shrink->leadership->suspects)
        start_check(shrink, silent);
    for (int rank = 0; silent && rank < shrink->team->size; rank++)
        if (owes_check(shrink, rank))
            return false;
    return redials_have_ended(shrink) && shrink->leadership->check_polls >= CHECK_POLLS;
}

/* ---- The two phases ---- */

static void refuse(struct shrink *shrink, int silent_rank) {
    weft_team *team = shrink->team;
    struct team_control refusal = {.kind = CONTROL_REFUSE, .number = (uint64_t)silent_rank};
    for (int rank = 0; rank < team->size; rank++)
        if (rank != team->rank && takes_part(&shrink->members[rank]))
            team_control_send(team, rank, refusal);
    shrink_refuse(shrink, silent_rank);
}

/* Whether all have answered the present phase, and are enough. It may end the op. */
static bool has_quorum(struct shrink *shrink) {
    int half = shrink->team->size / 2;
    int counts[MEMBER_STATUSES];
    shrink_count(shrink, counts);
    if (counts[shrink->leadership->proposing ? JOINED : UNHEARD])
        return false;
    if (counts[JOINED] + counts[ACCEPTED] > half || (!counts[SILENT] && counts[GONE] <= half))
        return true;
    if (!check_has_ended(shrink, counts[SILENT]))
        return false;
    for (int rank = 0; rank < shrink->team->size; rank++) {
        if (shrink->members[rank].status == SILENT) {
            refuse(shrink, rank);
            return false;
        }
    }
    return true;
}

/* False if out of memory. */
static bool make_proposal(struct shrink *shrink) {
    const weft_team *team = shrink->team;
    struct bytes *reports = shrink->leadership->reports;
    for (int rank = 0; rank < team->size; rank++)
        if (shrink->members[rank].status != JOINED || rank == team->rank)
            bytes_free(&reports[rank]);
    reports[team->rank] = shrink_report(shrink);
    if (reports[team->rank].size)
        shrink->proposal = successor_propose(team, reports);
    return shrink->proposal.size;
}

static void lead(struct shrink *shrink) {
    weft_team *team = shrink->team;
    if (!has_quorum(shrink))
        return;
    if (!shrink->leadership->proposing) {
        if (!shrink->proposer && !make_proposal(shrink))
            return;
        shrink->proposer = (uint64_t)team->rank + 1;
        shrink->leadership->proposing = true;
        shrink->members[team->rank].status = ACCEPTED;
        send_requests(shrink);
        if (!has_quorum(shrink))
            return;
    }
    shrink_decide(team, shrink->proposal);
}

void leader_poll(struct shrink *shrink, bool again) {
    const weft_team *team = shrink->team;
    if (!shrink->leadership) {
        shrink->leadership =
            calloc(1, sizeof *shrink->leadership + (size_t)team->size * sizeof(struct bytes));
        if (!shrink->leadership)
            return;
        shrink->leadership->suspects = -1;
        shrink->members[team->rank].status = JOINED;
        again = true;
    }
    shrink->leadership->check_polls++;
    if (again)
        send_requests(shrink);
    lead(shrink);
}

void leader_resign(struct shrink *shrink) {
    struct leadership *leadership = shrink->leadership;
    for (int at = 0; leadership && at < REDIALS; at++)
        end_redial(&leadership->redials[at]);
    for (int rank = 0; leadership && rank < shrink->team->size; rank++)
        bytes_free(&leadership->reports[rank]);
    free(leadership);
    shrink->leadership = NULL;
}

/* ---- Answers ---- */

static void pool_deaths(struct shrink *shrink, struct cursor losses) {
    const weft_team *team = shrink->team;
    while (losses.left) {
        uint32_t loss = (uint32_t)cursor_get(&losses, 4);
        int rank = (int)(loss & ~REPORT_GONE);
        if ((loss & REPORT_GONE) && rank < team->size && rank != team->rank)
            shrink->members[rank].status = GONE;
    }
}

/* One that cannot be kept for lack of memory is asked for again. */
static void read_join(struct shrink *shrink, const struct team_control *control) {
    struct leadership *leadership = shrink->leadership;
    struct member_state *member = &shrink->members[control->rank];
    struct cursor in = cursor_over(control->bytes, control->size);
    struct bytes accepted = {cursor_skip(&in, control->value), control->value};
    struct bytes bytes = {in.at, in.left};
    struct member_report report;
    if (in.bad || !report_parse(bytes, &report))
        return;
    pool_deaths(shrink, report.losses);
    member->checked |= control->tag == shrink->check;
    if (member->status > JOINED)
        return;
    if (leadership->proposing)
        send_proposal(shrink, control->rank);
    else if (shrink_adopt(shrink, control->number, accepted) &&
             bytes_copy(&leadership->reports[control->rank], bytes))
        member->status = JOINED;
}

void leader_read(struct shrink *shrink, const struct team_control *control) {
    struct member_state *member = &shrink->members[control->rank];
    if (control->kind == CONTROL_JOIN)
        read_join(shrink, control);
    else if (control->kind == CONTROL_ACCEPT && member->status == JOINED &&
             shrink->leadership->proposing)
        member->status = ACCEPTED;
    lead(shrink);
}

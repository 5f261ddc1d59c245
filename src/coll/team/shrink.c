/* The survivors of a failure agree on their team's successor. This is one round of Paxos for each
 * leader, and the leader is the lowest rank that a member has not lost:
 *
 *   INVITE, JOIN     a member promises to follow no lower leader, tells what it has accepted, and
 *                    reports its calls, its newcomers and whom it has lost
 *   PROPOSE, ACCEPT  of what the highest earlier leader proposed, or else of what the reports give
 *   DECIDE           which a member repeats to whoever asks, for as long as it has the record
 *
 * Each of the first two needs all members that are not known to be gone, or, if some are silent, a
 * majority of the whole team. A member is silent when its peer has ended with no proof of its end,
 * or if it may have forgotten a decision. Time alone makes nobody so.
 *
 * Two such sets share a member, unless a majority has decided and then ended. So before a member
 * goes on, it sends the decision to each one left out that could see it end: those on its host and
 * those connected to it. They read that before they learn of the end.
 *
 * This file has what all members do, and leader.c the leader's part. */
#include "coll/team/shrink.h"

#include "coll/team/diagnostics.h"
#include "coll/team/failure.h"
#include "coll/team/grow.h"
#include "coll/team/shrink_state.h"
#include "coll/team/space.h"
#include "core/peer.h"

#define POLL (10 * MILLISECOND)
#define FIRST_BEAT (100 * MILLISECOND)
#define LONGEST_BEAT (8 * SECOND)
#define TELL_TIMEOUT (250 * MILLISECOND) /* for a decision to leave the process */

enum { CANDIDATES_DIALLED = 64 };

static const char *call_name(const struct shrink *shrink) {
    return shrink->growing ? "weft_team_grow" : "weft_team_shrink";
}

/* ---- Ending ---- */

/* Ends the op. An error takes its message from weft_last_error(). */
static void shrink_end(struct shrink *shrink, weft_status status) {
    worker_stop_timer(shrink->team->worker, &shrink->timer);
    leader_resign(shrink);
    *shrink->made = shrink->successor;
    if (status == WEFT_OK)
        op_finish(shrink->op);
    else
        op_fail(shrink->op, status, "%s: %s", call_name(shrink), weft_last_error());
    shrink->op = NULL;
    shrink->successor = NULL;
}

static void withdraw(struct op *op, weft_status status) {
    struct shrink *shrink = op_owner(op);
    if (shrink->successor)
        shrink_end(shrink, WEFT_OK);
    else
        shrink_end(shrink,
                   error_set(status, "%s before the members had agreed", weft_status_name(status)));
}

void shrink_close(weft_team *team) {
    struct shrink *shrink = team->shrink;
    if (!shrink)
        return;
    if (shrink->op)
        withdraw(shrink->op, WEFT_ERR_CLOSED);
    bytes_free(&shrink->newcomers);
    bytes_free(&shrink->proposal);
    free(shrink);
    team->shrink = NULL;
}

void shrink_refuse(struct shrink *shrink, int silent_rank) {
    const weft_team *team = shrink->team;
    shrink->refused = true;
    shrink_end(shrink, error_set(WEFT_ERR_PEER_LOST,
                                 "%s is silent but may be alive, and those that answer are no "
                                 "majority of the %d members; the others may go on",
                                 team_name(team, silent_rank).text, team->size));
}

/* ---- The decision ---- */

static struct team_control decision_message(const struct record *record) {
    return (struct team_control){
        .kind = CONTROL_DECIDE, .bytes = record->decision.at, .size = record->decision.size};
}

bool shrink_answer(const struct record *record, weft_peer *from,
                   const struct team_control *control) {
    if (!record || !record->decision.size || !control->lineage.count ||
        control->kind == CONTROL_DECIDE ||
        (!control_awaits_decision(control) && decision_keeps(record->decision, control->rank)))
        return false;
    struct team_control answer = decision_message(record);
    answer.identity = control->identity;
    answer.rank = control->to;
    team_control_reply(from, &answer);
    return true;
}

static void tell_decision(weft_team *team, bool survivors_too) {
    struct team_control decision = decision_message(team->record);
    decision.counted_in = team;
    for (int rank = 0; rank < team->size; rank++) {
        bool kept = decision_keeps(team->record->decision, rank);
        if (rank == team->rank || (kept && !survivors_too))
            continue;
        const weft_peer *peer = kept ? team_opened_peer(team, rank) : team_peer(team, rank);
        if (peer && peer->status == WEFT_OK) {
            team_control_send(team, rank, decision);
        } else if (peer && !peer_is_gone(peer) && team_shares_host(team, rank)) {
            weft_peer *anew = team_reconnect(team, rank);
            if (!anew)
                continue;
            team_control_send_by(team, rank, anew, decision);
            peer_release(anew);
        }
    }
}

void shrink_told(weft_team *team) {
    if (!--team->untold && team->shrink && team->shrink->successor)
        shrink_end(team->shrink, WEFT_OK);
}

/* The op ends once the news has left, since the caller may compute or exit next. */
static void go_on(struct shrink *shrink) {
    weft_team *team = shrink->team;
    tell_decision(team, shrink->leadership != NULL);
    weft_status status = successor_make(team, &shrink->successor);
    if (status == WEFT_OK)
        grow_welcome(team, shrink->successor, shrink->newcomers.size != 0);
    shrink->told_by = worker_now(team->worker) + TELL_TIMEOUT;
    if (status != WEFT_OK || !team->untold)
        shrink_end(shrink, status);
}

/* One that cannot be kept for lack of memory is made, or asked for, again. */
void shrink_decide(weft_team *team, struct bytes decision) {
    if (!decision_is_valid(team, decision) || !bytes_copy(&team->record->decision, decision))
        return;
    if (team->shrink && team->shrink->op) {
        go_on(team->shrink);
    } else if (team->failed_from == TEAM_HEALTHY) {
        struct cause cause = {.status = WEFT_ERR_PEER_LOST};
        cause_write(cause.text, "the others went on without %s", team_name(team, team->rank).text);
        team_fail_on_notice(team, &cause);
    }
}

bool shrink_adopt(struct shrink *shrink, uint64_t proposer, struct bytes proposal) {
    if (proposer <= shrink->proposer)
        return true;
    if (!decision_is_valid(shrink->team, proposal) || !bytes_copy(&shrink->proposal, proposal))
        return false;
    shrink->proposer = proposer;
    return true;
}

/* ---- What a member knows ---- */

bool peer_is_gone(const weft_peer *peer) {
    return !peer->may_be_alive &&
           (peer->status == WEFT_ERR_PEER_CLOSED || peer->status == WEFT_ERR_PEER_LOST ||
            peer->status == WEFT_ERR_UNREACHABLE);
}

void shrink_count(struct shrink *shrink, int counts[MEMBER_STATUSES]) {
    const weft_team *team = shrink->team;
    memset(counts, 0, MEMBER_STATUSES * sizeof *counts);
    for (int rank = 0; rank < team->size; rank++) {
        const weft_peer *peer = team_opened_peer(team, rank);
        uint8_t *status = &shrink->members[rank].status;
        if (peer && peer->status < WEFT_OK && rank != team->rank) {
            if (peer_is_gone(peer))
                *status = GONE;
            else if (*status < ACCEPTED)
                *status = SILENT;
        }
        counts[*status]++;
    }
}

/* The number of the first call that has not succeeded here, or TEAM_HEALTHY while that one runs. */
static uint64_t first_unfinished(const weft_team *team) {
    uint64_t first = min_u64(team->first_failed, team->sequence);
    LIST_EACH (node, &team->calls) {
        const struct call *call = CONTAINER_OF(node, struct call, node);
        if (call->whole && call->number < first)
            return call->state == CALL_RUNNING ? TEAM_HEALTHY : call->number;
    }
    return first;
}

bool shrink_awaits(const weft_team *team, int rank) {
    const struct shrink *shrink = team->shrink;
    if (!shrink->op || !shrink->joined || shrink->successor)
        return false;
    if (!shrink->leadership)
        return rank == shrink->leader;
    return shrink->members[rank].status == (shrink->leadership->proposing ? JOINED : UNHEARD);
}

struct bytes shrink_report(const struct shrink *shrink) {
    const weft_team *team = shrink->team;
    size_t room = 12 + shrink->newcomers.size + 4 * (size_t)team->size;
    uint8_t *bytes = malloc(room);
    if (!bytes)
        return (struct bytes){0};
    struct cursor out = cursor_over(bytes, room);
    cursor_put(&out, first_unfinished(team), 8);
    cursor_put(&out, shrink->newcomers.size / sizeof(weft_address), 4);
    cursor_write(&out, shrink->newcomers.at, shrink->newcomers.size);
    for (int rank = 0; rank < team->size; rank++) {
        enum member_status status = shrink->members[rank].status;
        if (status >= SILENT)
            cursor_put(&out, (uint32_t)rank | (status == GONE ? REPORT_GONE : 0), 4);
    }
    return (struct bytes){bytes, room - out.left};
}

/* ---- Following ---- */

/* A JOIN has what we have accepted, of `value` bytes, and then our report. */
static void join(struct shrink *shrink) {
    struct bytes report = shrink_report(shrink);
    size_t size = shrink->proposal.size + report.size;
    uint8_t *bytes = report.size ? malloc(size) : NULL;
    if (bytes) {
        struct cursor out = cursor_over(bytes, size);
        cursor_write(&out, shrink->proposal.at, shrink->proposal.size);
        cursor_write(&out, report.at, report.size);
        team_control_send(shrink->team, shrink->leader,
                          (struct team_control){.kind = CONTROL_JOIN,
                                                .number = shrink->proposer,
                                                .tag = shrink->check_due ? 0 : shrink->check,
                                                .value = shrink->proposal.size,
                                                .bytes = bytes,
                                                .size = size});
    }
    free(bytes);
    bytes_free(&report);
}

static void restart_beats(struct shrink *shrink) {
    shrink->beat = FIRST_BEAT;
    shrink->next_beat = worker_now(shrink->team->worker) + FIRST_BEAT;
}

static bool dial(weft_team *team, int rank) {
    weft_peer *peer = team_peer(team, rank);
    if (peer)
        peer_connect(peer);
    return peer && peer->status != WEFT_PENDING;
}

/* Each candidate that is cut off takes a timeout to find, so ever more are dialled at once. */
static void next_leader(struct shrink *shrink) {
    weft_team *team = shrink->team;
    bool cut_off = shrink->members[shrink->leader].status == SILENT;
    while (!shrink_is_leading(shrink) && shrink->members[shrink->leader].status != UNHEARD)
        shrink->leader++;
    int last =
        (int)min_u64(4 * (uint64_t)shrink->leader, (uint64_t)shrink->leader + CANDIDATES_DIALLED);
    for (int rank = shrink->leader; cut_off && rank <= last && rank < team->rank; rank++)
        dial(team, rank);
    shrink->check = 0;
    shrink->check_due = false;
    restart_beats(shrink);
}

static bool suspects_are_dialled(struct shrink *shrink) {
    bool all = true;
    for (int rank = 0; rank < shrink->team->size; rank++)
        if (shrink->members[rank].suspect)
            all &= dial(shrink->team, rank);
    return all;
}

static void follow(struct shrink *shrink, bool again) {
    int counts[MEMBER_STATUSES];
    if (shrink->check_due && suspects_are_dialled(shrink)) {
        shrink->check_due = false;
        again = true;
    }
    shrink_count(shrink, counts);
    if (shrink->members[shrink->leader].status != UNHEARD) {
        next_leader(shrink);
        again = true;
    }
    if (shrink_is_leading(shrink))
        leader_poll(shrink, true);
    else if (again || shrink->losses != counts[SILENT] + counts[GONE])
        join(shrink);
    shrink->losses = counts[SILENT] + counts[GONE];
}

static void read_check(struct shrink *shrink, const struct team_control *control) {
    const weft_team *team = shrink->team;
    for (struct cursor in = cursor_over(control->bytes, control->size); in.left;) {
        int rank = (int)(cursor_get(&in, 4) & INT32_MAX);
        if (rank < team->size && rank != team->rank && team_shares_host(team, rank))
            shrink->members[rank].suspect = true;
    }
    shrink->check = control->number;
    shrink->check_due = true;
    follow(shrink, false);
}

static void read_from_leader(struct shrink *shrink, const struct team_control *control) {
    weft_team *team = shrink->team;
    if (control->kind == CONTROL_INVITE) {
        follow(shrink, true);
    } else if (control->kind == CONTROL_CHECK) {
        read_check(shrink, control);
    } else if (control->kind == CONTROL_PROPOSE) {
        if (shrink_adopt(shrink, (uint64_t)control->rank + 1, control_bytes(control)))
            team_control_send(team, control->rank, (struct team_control){.kind = CONTROL_ACCEPT});
    } else if (control->kind == CONTROL_REFUSE && shrink->has_rival) {
        shrink->has_rival = false; /* that one may reach a majority */
        shrink->members[shrink->leader].status = SILENT;
        follow(shrink, true);
    } else if (control->kind == CONTROL_REFUSE && control->number < (uint64_t)team->size) {
        shrink_refuse(shrink, (int)control->number);
    }
}

/* ---- Messages ---- */

static void decline(weft_team *team, weft_peer *from) {
    team_control_reply(from, &(struct team_control){.kind = CONTROL_DECLINE,
                                                    .identity = team->identity,
                                                    .rank = team->rank});
}

/* True if the message needs nothing more, because there is a decision. */
static bool read_decided(weft_team *team, weft_peer *from, const struct team_control *control) {
    if (!team->record->decision.size && control->kind == CONTROL_DECIDE)
        shrink_decide(team, control_bytes(control));
    else
        (void)shrink_answer(team->record, from, control);
    return team->record->decision.size;
}

void shrink_read_reconnected(weft_team *team, weft_peer *from, const struct team_control *control) {
    if (read_decided(team, from, control))
        return;
    if (control_awaits_decision(control))
        decline(team, from);
    else if (team->shrink && (control->kind == CONTROL_DECLINE || control->kind == CONTROL_CLOSED))
        leader_end_redial(team->shrink, control->rank);
}

/* A message that comes before this member has joined need not be kept. It then sends a JOIN or an
 * INVITE, which has the other side send it again. */
void shrink_read(weft_team *team, const struct team_control *control) {
    struct shrink *shrink = team->shrink;
    weft_peer *from = team_opened_peer(team, control->rank);
    if (read_decided(team, from, control) || !shrink)
        return;
    uint8_t *status = &shrink->members[control->rank].status;
    bool superseded = control->rank < shrink->leader && control->kind != CONTROL_JOIN;
    if (control_awaits_decision(control) && (superseded || shrink->refused)) {
        decline(team, from);
    } else if (!shrink->op || !shrink->joined) {
        return;
    } else if (control->kind == CONTROL_CLOSED && !control->value) {
        *status = GONE;
    } else if (control->kind == CONTROL_CLOSED || control->kind == CONTROL_DECLINE) {
        *status = *status < ACCEPTED ? SILENT : *status;
        shrink->members[control->rank].checked = true;
        leader_end_redial(shrink, control->rank);
    } else if (shrink->leadership) {
        leader_read(shrink, control);
    } else if (control->rank == shrink->leader) {
        read_from_leader(shrink, control);
    } else {
        shrink->has_rival |= control->kind == CONTROL_INVITE;
    }
}

/* ---- The call ---- */

/* A member joins only once its earlier calls have ended, since it reports how they did. */
static void take_turn(struct shrink *shrink) {
    weft_team *team = shrink->team;
    uint64_t now = worker_now(team->worker);
    bool again = now >= shrink->next_beat;
    if (again) {
        shrink->beat = min_u64(2 * shrink->beat, LONGEST_BEAT);
        shrink->next_beat = now + shrink->beat;
    }
    if (!shrink->growing)
        space_announce(team, again);
    if (team->record->decision.size) {
        go_on(shrink);
        return;
    }
    if (!shrink->joined && first_unfinished(team) != TEAM_HEALTHY)
        shrink->joined = again = true;
    if (shrink->joined)
        (shrink_is_leading(shrink) ? leader_poll : follow)(shrink, again);
}

static void poll_members(struct timer *timer) {
    struct shrink *shrink = CONTAINER_OF(timer, struct shrink, timer);
    worker_start_timer(shrink->team->worker, timer, POLL, poll_members);
    if (!shrink->successor)
        take_turn(shrink);
    else if (worker_now(shrink->team->worker) >= shrink->told_by)
        shrink_end(shrink, WEFT_OK);
}

static weft_status shrink_prepare(weft_team *team, const struct bytes *newcomers) {
    size_t members_size = (size_t)team->size * sizeof(struct member_state);
    weft_status status = team_check_open(team);
    if (status != WEFT_OK)
        return status;
    if (team->shrink && team->shrink->op)
        return error_set(WEFT_ERR_INVALID, "the team is being shrunk or grown already");
    if (!team->shrink)
        team->shrink = calloc(1, sizeof(struct shrink) + members_size);
    struct shrink *shrink = team->shrink;
    if (!shrink || !bytes_copy(&shrink->newcomers, newcomers ? *newcomers : (struct bytes){0}))
        return error_no_memory("a team");
    shrink->team = team;
    shrink->growing = newcomers != NULL;
    shrink->joined = shrink->has_rival = shrink->check_due = shrink->refused = false;
    memset(shrink->members, 0, members_size);
    restart_beats(shrink);
    return WEFT_OK;
}

weft_status shrink_post(weft_team *team, const struct bytes *newcomers, weft_team **made,
                        weft_op *op) {
    static const struct op_class class = {.withdraw = withdraw};
    weft_status status = shrink_prepare(team, newcomers);
    if (status != WEFT_OK)
        return op_settle(op, status);
    struct shrink *shrink = team->shrink;
    struct cause cause = {.status = WEFT_ERR_CANCELLED, .from = team->sequence};
    cause_write(cause.text, "%s is %s the team; all survivors must do so too",
                team_name(team, team->rank).text, shrink->growing ? "growing" : "shrinking");
    if (team->pending_loss.status != WEFT_OK)
        team_fail(team, &team->pending_loss);
    team_fail(team, &cause);
    space_enter(team);
    struct op *begun = shrink->op = op_begin_for(shrink, op, team->worker, &class, 0);
    shrink->made = made;
    worker_start_timer(team->worker, &shrink->timer, POLL, poll_members);
    take_turn(shrink);
    worker_flush(team->worker);
    return op_posted(begun);
}

weft_status weft_team_shrink(weft_team *parent, weft_team **team, weft_op *op) {
    if (team)
        *team = NULL;
    if (!parent || !team)
        return op_settle(op,
                         error_null("weft_team_shrink", parent ? "place for the team" : "parent"));
    weft_op own;
    weft_worker *worker = parent->worker;
    op = op_or(op, &own);
    worker_enter(worker);
    weft_status status = shrink_post(parent, NULL, team, op);
    worker_leave(worker);
    return op_await(status, op, &own);
}

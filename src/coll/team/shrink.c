/* The survivors of a failure agree on who they are. This is one round of Paxos for each leader, and
 * the leader is the lowest rank that a member has not given up on:
 *
 *   INVITE, JOIN     a member promises to follow no lower leader, and tells what it has accepted
 *   PROPOSE, ACCEPT  of what the highest earlier leader proposed, or else of those that joined
 *   DECIDE           which a member repeats to whoever asks, for as long as it has the record
 *
 * Each of the first two needs all members that are not known to be gone, or, if some stay silent, a
 * majority of the whole team. Any two such sets share a member, so there is only one decision.
 * A member that may have forgotten a decision counts as silent. */
#include "coll/team/shrink.h"

#include <stdlib.h>
#include <string.h>

#include "coll/team/failure.h"
#include "core/peer.h"
#include "core/worker.h"

#define POLL (10 * MILLISECOND)

enum { HEARTBEATS = 4 /* of the leader, in the time that members wait for it */ };

enum member_status { UNHEARD, JOINED, ACCEPTED, SILENT, GONE, MEMBER_STATUSES };

/* It outlives an op that ends early, because promises must be kept when the member tries again. */
struct shrink {
    weft_team *team;
    struct op *op; /* NULL between tries */
    weft_team **made;
    struct timer timer;
    int leader;
    bool proposing;
    uint64_t since;     /* when we last heard the leader; at the leader, the start of this phase */
    uint64_t last_beat; /* the leader's */
    uint64_t proposer;  /* the leader of `proposal`, plus 1; 0 if there is none */
    uint8_t *proposal;  /* a bit for each member */
    uint8_t statuses[];
};

static size_t set_size(const weft_team *team) {
    return ((size_t)team->size + 7) / 8;
}

static bool in_set(const uint8_t *set, int rank) {
    return set[rank / 8] >> (rank % 8) & 1;
}

static bool leading(const struct shrink *shrink) {
    return shrink->leader == shrink->team->rank;
}

static uint64_t patience(const weft_team *team) {
    return context_settings(team->worker->context)->keepalive_ns;
}

/* ---- Ending ---- */

static weft_status make_team(weft_team *team, weft_team **made) {
    const uint8_t *survivors = team->record->survivors;
    if (!in_set(survivors, team->rank))
        return error_set(WEFT_ERR_REJECTED,
                         "weft_team_shrink: the others went on without %s, which they did not hear "
                         "from in time; WEFT_KEEPALIVE is how long they wait",
                         team_name(team, team->rank).text);
    int *ranks = malloc((size_t)team->size * sizeof *ranks);
    if (!ranks)
        return error_no_memory("a team");
    int count = 0;
    for (int rank = 0; rank < team->size; rank++)
        if (in_set(survivors, rank))
            ranks[count++] = rank;
    weft_status status = team_derive(team, ranks, count, ORIGIN_SHRINK, 0, made);
    free(ranks);
    return status;
}

/* Ends the op. An error takes its message from weft_last_error(). */
static void shrink_end(struct shrink *shrink, weft_status status) {
    worker_stop_timer(shrink->team->worker, &shrink->timer);
    op_conclude(shrink->op, status);
    shrink->op = NULL;
}

static void withdraw(struct op *op, weft_status status) {
    shrink_end(op_owner(op), error_set(status, "weft_team_shrink: %s before the members had agreed",
                                       weft_status_name(status)));
}

void shrink_close(weft_team *team) {
    struct shrink *shrink = team->shrink;
    if (shrink && shrink->op)
        withdraw(shrink->op, WEFT_ERR_CLOSED);
    free(shrink);
    team->shrink = NULL;
}

void shrink_write_decision(struct team_control *control, const struct record *record) {
    control->kind = CONTROL_DECIDE;
    control->bytes = record->survivors;
    control->size = record->survivors_size;
}

static void send_decision(weft_team *team, int rank) {
    struct team_control control = {0};
    shrink_write_decision(&control, team->record);
    team_control_send(team, rank, control);
}

static void decide(weft_team *team, const uint8_t *survivors) {
    struct record *record = team->record;
    struct shrink *shrink = team->shrink;
    record->survivors_size = set_size(team);
    record->survivors = malloc(record->survivors_size);
    if (record->survivors)
        memcpy(record->survivors, survivors, record->survivors_size);
    if (!shrink || !shrink->op)
        return;
    for (int rank = 0; record->survivors && leading(shrink) && rank < team->size; rank++)
        if (rank != team->rank && shrink->statuses[rank] != GONE)
            send_decision(team, rank);
    shrink_end(shrink,
               record->survivors ? make_team(team, shrink->made) : error_no_memory("a team"));
}

static void refuse(struct shrink *shrink, uint64_t silent_rank) {
    weft_team *team = shrink->team;
    for (int rank = 0; leading(shrink) && rank < team->size; rank++)
        if (rank != team->rank && shrink->statuses[rank] < SILENT)
            team_control_send(team, rank,
                              (struct team_control){.kind = CONTROL_REFUSE, .number = silent_rank});
    shrink_end(shrink,
               error_set(WEFT_ERR_PEER_LOST,
                         "weft_team_shrink: %s is silent but may be alive, and those that answer "
                         "are no majority of the %d members; end the silent ones, or restart",
                         team_name(team, (int)silent_rank).text, team->size));
}

/* ---- Who is there ---- */

static void look_at_peer(struct shrink *shrink, int rank) {
    const weft_peer *peer = team_opened_peer(shrink->team, rank);
    if (!peer || peer->status >= WEFT_OK || shrink->statuses[rank] == GONE)
        return;
    bool ended = peer->status == WEFT_ERR_PEER_CLOSED || peer->status == WEFT_ERR_PEER_LOST ||
                 peer->status == WEFT_ERR_UNREACHABLE;
    if (ended && !peer->may_be_alive)
        shrink->statuses[rank] = GONE;
    else if (shrink->statuses[rank] != ACCEPTED)
        shrink->statuses[rank] = SILENT;
}

/* Counts members by their status. False if no quorum can be had; it has then ended the op. */
static bool count_statuses(struct shrink *shrink, int counts[MEMBER_STATUSES]) {
    const weft_team *team = shrink->team;
    int silent_rank = -1;
    memset(counts, 0, MEMBER_STATUSES * sizeof *counts);
    for (int rank = team->size - 1; rank >= 0; rank--) {
        look_at_peer(shrink, rank);
        counts[shrink->statuses[rank]]++;
        if (shrink->statuses[rank] == SILENT)
            silent_rank = rank;
    }
    if (silent_rank < 0 || team->size - counts[SILENT] - counts[GONE] > team->size / 2)
        return true;
    refuse(shrink, (uint64_t)silent_rank);
    return false;
}

/* ---- The leader ---- */

static void send_request(struct shrink *shrink, int rank) {
    weft_team *team = shrink->team;
    if (shrink->proposing && shrink->statuses[rank] == JOINED)
        team_control_send(team, rank,
                          (struct team_control){.kind = CONTROL_PROPOSE,
                                                .bytes = shrink->proposal,
                                                .size = set_size(team)});
    else
        team_control_send(team, rank, (struct team_control){.kind = CONTROL_INVITE});
}

static void send_requests(struct shrink *shrink) {
    const weft_team *team = shrink->team;
    shrink->last_beat = worker_now(team->worker);
    for (int rank = 0; rank < team->size; rank++)
        if (rank != team->rank && shrink->statuses[rank] < SILENT)
            send_request(shrink, rank);
}

static void propose(struct shrink *shrink) {
    const weft_team *team = shrink->team;
    for (int rank = 0; !shrink->proposer && rank < team->size; rank++)
        if (shrink->statuses[rank] == JOINED)
            shrink->proposal[rank / 8] |= (uint8_t)(1 << (rank % 8));
    shrink->proposer = (uint64_t)team->rank + 1;
    shrink->proposing = true;
    shrink->statuses[team->rank] = ACCEPTED;
    shrink->since = worker_now(team->worker);
    send_requests(shrink);
}

static void lead(struct shrink *shrink) {
    weft_team *team = shrink->team;
    uint64_t now = worker_now(team->worker);
    enum member_status late = shrink->proposing ? JOINED : UNHEARD;
    for (int rank = 0; now - shrink->since > patience(team) && rank < team->size; rank++)
        if (shrink->statuses[rank] == late)
            shrink->statuses[rank] = SILENT;
    int counts[MEMBER_STATUSES];
    if (!count_statuses(shrink, counts))
        return;
    if (!shrink->proposing && !counts[UNHEARD]) {
        propose(shrink);
        counts[JOINED]--;
    }
    if (shrink->proposing && !counts[JOINED])
        decide(team, shrink->proposal);
    else if (now > shrink->last_beat + patience(team) / HEARTBEATS)
        send_requests(shrink);
}

static void adopt(struct shrink *shrink, uint64_t proposer, const struct team_control *control) {
    if (proposer > shrink->proposer && control->size == set_size(shrink->team)) {
        shrink->proposer = proposer;
        memcpy(shrink->proposal, control->bytes, control->size);
    }
}

static void read_as_leader(struct shrink *shrink, const struct team_control *control) {
    uint8_t *status = &shrink->statuses[control->rank];
    if (control->kind == CONTROL_JOIN && *status < ACCEPTED) {
        *status = JOINED;
        if (shrink->proposing)
            send_request(shrink, control->rank);
        else
            adopt(shrink, control->number, control);
    } else if (control->kind == CONTROL_ACCEPT && *status == JOINED && shrink->proposing) {
        *status = ACCEPTED;
    }
    lead(shrink);
}

/* ---- The others ---- */

static void join(struct shrink *shrink) {
    team_control_send(shrink->team, shrink->leader,
                      (struct team_control){.kind = CONTROL_JOIN,
                                            .number = shrink->proposer,
                                            .bytes = shrink->proposal,
                                            .size = set_size(shrink->team)});
}

static void begin_round(struct shrink *shrink) {
    shrink->since = worker_now(shrink->team->worker);
    shrink->proposing = false;
    if (!leading(shrink)) {
        join(shrink);
        return;
    }
    shrink->statuses[shrink->leader] = JOINED;
    send_requests(shrink);
    lead(shrink);
}

static void follow(struct shrink *shrink) {
    const weft_team *team = shrink->team;
    uint8_t *statuses = shrink->statuses;
    if (statuses[shrink->leader] == UNHEARD &&
        worker_now(team->worker) - shrink->since > patience(team))
        statuses[shrink->leader] = SILENT;
    int counts[MEMBER_STATUSES];
    if (!count_statuses(shrink, counts) || statuses[shrink->leader] == UNHEARD)
        return;
    while (!leading(shrink) && statuses[shrink->leader] != UNHEARD)
        shrink->leader++;
    begin_round(shrink);
}

static void read_from_leader(struct shrink *shrink, const struct team_control *control) {
    weft_team *team = shrink->team;
    shrink->since = worker_now(team->worker);
    if (control->kind == CONTROL_INVITE) {
        join(shrink);
    } else if (control->kind == CONTROL_PROPOSE && control->size == set_size(team)) {
        adopt(shrink, (uint64_t)control->rank + 1, control);
        team_control_send(team, control->rank, (struct team_control){.kind = CONTROL_ACCEPT});
    } else if (control->kind == CONTROL_REFUSE && control->number < (uint64_t)team->size) {
        refuse(shrink, control->number);
    }
}

/* ---- Both ---- */

/* A message that comes before our own call need not be kept. That call begins with a JOIN or an
 * INVITE, which has the other side send it again. */
void shrink_read(weft_team *team, const struct team_control *control) {
    struct shrink *shrink = team->shrink;
    if (team->record->survivors) {
        if (control->kind >= CONTROL_INVITE && control->kind <= CONTROL_PROPOSE)
            send_decision(team, control->rank);
    } else if (control->kind == CONTROL_DECIDE) {
        if (control->size == set_size(team))
            decide(team, control->bytes);
    } else if (!shrink || !shrink->op) {
        return;
    } else if (control->kind == CONTROL_CLOSED) {
        shrink->statuses[control->rank] = control->value ? SILENT : GONE;
    } else if (leading(shrink)) {
        read_as_leader(shrink, control);
    } else if (control->rank == shrink->leader) {
        read_from_leader(shrink, control);
    }
}

static void poll_members(struct timer *timer) {
    struct shrink *shrink = CONTAINER_OF(timer, struct shrink, timer);
    worker_start_timer(shrink->team->worker, timer, POLL, poll_members);
    if (leading(shrink))
        lead(shrink);
    else
        follow(shrink);
}

static weft_status shrink_prepare(weft_team *team) {
    weft_status status = team_check_open(team);
    if (status != WEFT_OK)
        return status;
    if (team->shrink && team->shrink->op)
        return error_set(WEFT_ERR_INVALID, "weft_team_shrink: the team is being shrunk already");
    if (!team->shrink)
        team->shrink = calloc(1, sizeof(struct shrink) + (size_t)team->size + set_size(team));
    if (!team->shrink)
        return error_no_memory("a team");
    team->shrink->team = team;
    team->shrink->proposal = team->shrink->statuses + team->size;
    memset(team->shrink->statuses, UNHEARD, (size_t)team->size);
    return WEFT_OK;
}

static weft_status shrink_post(weft_team *team, weft_team **made, weft_op *op) {
    static const struct op_class class = {.withdraw = withdraw};
    weft_status status = shrink_prepare(team);
    if (status != WEFT_OK)
        return op_settle(op, status);
    struct cause cause = {.status = WEFT_ERR_CANCELLED, .from = team->sequence};
    cause_write(cause.text, "%s is shrinking the team; all survivors must do so too",
                team_name(team, team->rank).text);
    team_fail(team, team->pending_loss.status != WEFT_OK ? &team->pending_loss : &cause);
    if (team->record->survivors)
        return op_settle(op, make_team(team, made));
    struct shrink *shrink = team->shrink;
    struct op *begun = op_begin_for(shrink, op, team->worker, &class, 0);
    shrink->op = begun;
    shrink->made = made;
    worker_start_timer(team->worker, &shrink->timer, POLL, poll_members);
    begin_round(shrink);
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
    weft_status status = shrink_post(parent, team, op);
    worker_flush(worker);
    worker_leave(worker);
    return op_await(status, op, &own);
}

/* Finding failures; notice.c spreads them. A call that stalls asks the members that it waits for.
 * That finds disagreements that never lead to a matching message, and members that have closed the
 * team. Healthy calls pay only for a timer that is already running. */
#include "coll/team/failure.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "coll/team/engines.h"
#include "coll/team/notice.h"
#include "coll/team/signature.h"
#include "core/peer.h"
#include "core/worker.h"

#define STALL_CHECK_PERIOD (50 * MILLISECOND)
#define LOSS_GRACE (10 * MILLISECOND) /* for a lost member's own notice to arrive */
/* In a large team, why a member left may reach us only through others. */
#define LEAVE_GRACE (250 * MILLISECOND)

enum { ASK_EVERY = 32 /* checks, at the most */, ASKED_RANKS = 64, ASKING_SUBSETS = 16 };

void cause_write(char text[CAUSE_MAX], const char *format, ...) {
    va_list args;
    va_start(args, format);
    (void)vsnprintf(text, CAUSE_MAX, format, args);
    va_end(args);
}

static struct call *call_at(struct list *node) {
    return CONTAINER_OF(node, struct call, node);
}

/* ---- Notices of failure ---- */

static struct cause cause_from(const struct team_control *control) {
    bool known = control->value >= -WEFT_ERR_INVALID && control->value <= -WEFT_ERR_MISMATCH;
    struct cause cause = {.status =
                              known ? (weft_status) - (int)control->value : WEFT_ERR_PEER_LOST,
                          .from = min_u64(control->number, TEAM_HEALTHY - 1)};
    const char *text = control->bytes;
    for (size_t at = 0; at < min_u64(control->size, CAUSE_MAX - 1); at++)
        cause.text[at] = (char)(text[at] >= ' ' && text[at] <= '~' ? text[at] : '?');
    return cause;
}

void failure_keep(struct team_module *module, const struct team_control *control) {
    struct record *record = registry_expect(&module->registry, control->identity);
    if (!record)
        return;
    struct cause cause = cause_from(control);
    if (record->cause) {
        record->cause->from = min_u64(record->cause->from, cause.from);
        return;
    }
    record->cause = malloc(sizeof cause);
    if (record->cause)
        *record->cause = cause;
}

static void fail(weft_team *team, const struct cause *cause, bool first_hand) {
    if (cause->from >= team->failed_from)
        return;
    if (team->cause.status == WEFT_OK)
        team->cause = *cause;
    team->failed_from = team->cause.from = cause->from;
    team_retain(team);
    notices_start(team, first_hand);
    LIST_EACH (node, &team->calls) {
        struct call *call = call_at(node);
        if (!call->whole || call->number >= team->failed_from)
            call_stop(call);
    }
    team_release(team);
}

void team_fail(weft_team *team, const struct cause *cause) {
    fail(team, cause, true);
}

void team_fail_on_notice(weft_team *team, const struct cause *cause) {
    fail(team, cause, false);
}

/* ---- Noticing ---- */

/* A call on a subset has no place in the sequence, and must not stop those that were posted. */
static uint64_t first_affected(const struct call *call) {
    return call->whole ? call->number : call->team->sequence;
}

void call_fail(struct call *call, weft_status status, const char *format, ...) {
    struct cause cause = {.status = status, .from = first_affected(call)};
    va_list args;
    va_start(args, format);
    (void)vsnprintf(cause.text, sizeof cause.text, format, args);
    va_end(args);
    team_fail(call->team, &cause);
}

/* The team's status is never WEFT_ERR_INVALID, since that tells a caller that the team is
 * unharmed. */
void team_fail_for_refusal(weft_team *team, weft_status refusal, const char *message) {
    bool mistake = refusal != WEFT_ERR_NO_MEMORY && refusal != WEFT_ERR_SYSTEM;
    struct cause cause = {.status = mistake ? WEFT_ERR_MISMATCH : refusal, .from = team->sequence};
    cause_write(cause.text,
                refusal == WEFT_ERR_NO_MEMORY ? "%s ran out of memory: %s"
                                              : "%s could not begin a call: %s",
                team_name(team, team->rank).text, message);
    if (team->closed)
        return;
    team_fail(team, &cause);
    worker_flush(team->worker);
}

void team_disagrees(weft_team *team, uint64_t from, struct signature ours, int rank,
                    uint64_t theirs) {
    struct cause cause = {.status = WEFT_ERR_MISMATCH, .from = from};
    signature_explain(cause.text, team, ours, rank, theirs);
    team_fail(team, &cause);
}

void call_disagrees(struct call *call, int rank, uint64_t signature) {
    team_disagrees(call->team, first_affected(call), call->signature, rank, signature);
}

void call_miscounted(struct call *call, int rank, uint64_t theirs, uint64_t ours) {
    weft_team *team = call->team;
    call_fail(call, WEFT_ERR_MISMATCH,
              "%s and %s disagree on the count (%" PRIu64 " bytes against %" PRIu64
              "); what one member sends must be what the other expects",
              team_name(team, rank).text, team_name(team, team->rank).text, theirs, ours);
}

static int call_awaited(struct call *call, int *ranks, int capacity) {
    return call->state == CALL_RUNNING ? call->driver->awaited(call, ranks, capacity) : 0;
}

void call_withdraw(struct call *call, weft_status status) {
    if (call->state != CALL_RUNNING)
        return;
    weft_team *team = call->team;
    struct member_name us = team_name(team, team->rank);
    const char *kind = coll_kind_name(call->spec.call.kind);
    int rank = 0;
    call->withdrawn = status;
    if (status == WEFT_ERR_CLOSED)
        call_fail(call, status, "%s closed the team before its %s had ended", us.text, kind);
    else if (status == WEFT_ERR_CANCELLED)
        call_fail(call, status, "%s cancelled its %s", us.text, kind);
    else if (call_awaited(call, &rank, 1))
        call_fail(call, status, "the deadline of %s passed while its %s waited for %s", us.text,
                  kind, team_name(team, rank).text);
    else
        call_fail(call, status, "the deadline of %s passed in its %s", us.text, kind);
}

/* Looks for a message of this call that no step takes, because its sender follows another plan.
 * On a subset it could be of the next call. */
static bool found_stray(struct call *call) {
    weft_team *team = call->team;
    weft_envelope envelope;
    const weft_recv_args *args =
        WEFT_ARGS(weft_recv_args, .tag = call->tag, .ignore = TAG_STEP_MASK,
                  .space = team_space(team->identity));
    if (!call->whole || team_channel_probe(team->worker, args, &envelope, NULL) != WEFT_OK ||
        envelope.data == call->signature.sent)
        return false;
    int rank = team_rank_of(team, envelope.source);
    if (rank >= 0)
        call_disagrees(call, rank, envelope.data);
    return rank >= 0;
}

static void confirm_loss(struct timer *timer) {
    weft_team *team = CONTAINER_OF(timer, weft_team, loss_timer);
    struct cause cause = team->pending_loss;
    team->pending_loss.status = WEFT_OK;
    team_fail(team, &cause);
}

void call_lost(struct call *call, int rank, weft_status status, const char *message) {
    if (found_stray(call))
        return;
    weft_team *team = call->team;
    struct cause *cause = &team->pending_loss;
    struct member_name name = team_name(team, rank);
    const weft_peer *peer = team_opened_peer(team, rank);
    bool first = cause->status == WEFT_OK;
    bool left = status == WEFT_ERR_PEER_CLOSED && team->size > SMALL_TEAM;
    if (first)
        worker_start_timer(team->worker, &team->loss_timer, left ? LEAVE_GRACE : LOSS_GRACE,
                           confirm_loss);
    cause->from = first ? first_affected(call) : min_u64(cause->from, first_affected(call));
    /* Among several, a death is the likeliest first cause. */
    if (!first && (cause->status == WEFT_ERR_PEER_LOST || status != WEFT_ERR_PEER_LOST))
        return;
    cause->status = status == WEFT_ERR_UNREACHABLE ? WEFT_ERR_PEER_LOST : status;
    if (peer && peer->status < WEFT_OK)
        message = peer->why ? peer->why : weft_status_name(peer->status);
    if (cause->status == WEFT_ERR_PEER_LOST)
        cause_write(cause->text, "%s is lost (%.160s); the others can go on only without it",
                    name.text, message);
    else if (status == WEFT_ERR_PEER_CLOSED)
        cause_write(cause->text,
                    "%s left without its part in the %s (peer closed); all members must "
                    "call the same collectives before they leave",
                    name.text, coll_kind_name(call->spec.call.kind));
    else
        cause_write(cause->text, "traffic with %s failed: %s", name.text, message);
}

/* ---- Calls that stall ---- */

/* In a small team every member connects to all the others, so that a death is seen even while the
 * dead member's partners compute. Without a connection, a death could not be told from an orderly
 * exit. */
static void greet(weft_team *team) {
    if (team->group->greeted || team->size > SMALL_TEAM)
        return;
    team->group->greeted = true;
    for (int rank = 0; rank < team->size; rank++)
        if (rank != team->rank)
            team_control_send(team, rank, (struct team_control){.kind = CONTROL_HELLO});
}

/* A member that was connected would have said goodbye, had it left in order. */
static bool found_death(struct call *call) {
    const weft_team *team = call->team;
    for (int rank = 0; team->worker->has_lost_peer && rank < team->size; rank++) {
        const weft_peer *peer = team_opened_peer(team, rank);
        if (peer && peer->transport && peer->status == WEFT_ERR_PEER_LOST) {
            call_lost(call, rank, WEFT_ERR_PEER_LOST, "");
            return true;
        }
    }
    return false;
}

/* A member said, a whole check ago, that it has ended the call. All that it sent came before that,
 * so what we wait for will never come. */
static void blame_finished(struct call *call, int rank) {
    weft_team *team = call->team;
    const char *kind = coll_kind_name(call->spec.call.kind);
    if (call->finished_how == WEFT_ERR_PEER_CLOSED)
        call_fail(call, WEFT_ERR_PEER_CLOSED,
                  "%s closed the team without its part in the %s (peer closed); all members must "
                  "call the same collectives before they close it",
                  team_name(team, rank).text, kind);
    else
        call_fail(call, WEFT_ERR_MISMATCH,
                  "%s and %s disagree on the collective or its root: the first is past the %s "
                  "in which the second waits for it",
                  team_name(team, rank).text, team_name(team, team->rank).text, kind);
}

/* False if it found something: then calls may be gone. */
static bool examine(struct call *call) {
    weft_team *team = call->team;
    if (call->moved) {
        call->moved = false;
        call->stalled = 0;
        return true;
    }
    if (found_stray(call) || (call->whole && found_death(call)))
        return false;
    call->stalled++;
    if (call->whole)
        watch_members(call);
    bool ask = __builtin_popcount(call->stalled) == 1 || call->stalled % ASK_EVERY == 0;
    int ranks[ASKED_RANKS];
    int count = call_awaited(call, ranks, ASKED_RANKS);
    for (int at = 0; at < count; at++) {
        const weft_peer *peer = team_opened_peer(team, ranks[at]);
        if (peer && peer->status < WEFT_OK) {
            call_lost(call, ranks[at], peer->status, "");
            return false;
        }
        if (ranks[at] == call->finished_rank) {
            blame_finished(call, ranks[at]);
            return false;
        }
        if (ask)
            team_control_send(team, ranks[at],
                              (struct team_control){.kind = CONTROL_ASK,
                                                    .number = call->number,
                                                    .tag = call->tag,
                                                    .value = call->signature.sent});
    }
    return true;
}

/* Of the sequence, only the oldest call asks: the others may just be waiting for the same member.
 * Calls on subsets take turns, a few in each check. */
static void check_stalls(struct timer *timer) {
    weft_team *team = CONTAINER_OF(timer, weft_team, stall_timer);
    greet(team);
    if (list_empty(&team->calls))
        return;
    failure_start_stall_checks(team);
    bool oldest = true;
    unsigned subsets = 0;
    LIST_EACH (node, &team->calls) {
        struct call *call = call_at(node);
        if (call->state != CALL_RUNNING ||
            (call->whole ? !oldest : subsets++ / ASKING_SUBSETS != team->subset_turn))
            continue;
        oldest = oldest && !call->whole;
        if (!examine(call))
            return;
    }
    if (++team->subset_turn * ASKING_SUBSETS >= subsets)
        team->subset_turn = 0;
}

void failure_start_stall_checks(weft_team *team) {
    worker_start_timer(team->worker, &team->stall_timer, STALL_CHECK_PERIOD, check_stalls);
}

void failure_stop_stall_checks(weft_team *team) {
    worker_stop_timer(team->worker, &team->stall_timer);
    worker_stop_timer(team->worker, &team->loss_timer);
    notices_release_calls(team);
}

static struct call *find_call(weft_team *team, uint64_t tag) {
    LIST_EACH (node, &team->calls) {
        if (call_at(node)->tag == tag)
            return call_at(node);
    }
    return NULL;
}

static const struct signature *find_signature(weft_team *team, const struct team_control *ask) {
    const struct call *call = find_call(team, ask->tag);
    if (call)
        return &call->signature;
    if (team->sequence - ask->number > TEAM_HISTORY)
        return NULL;
    return &team->history->signatures[ask->number % TEAM_HISTORY];
}

/* A call that we have not reached needs no answer: the member asks again. Calls on subsets compare
 * their signatures unasked. */
static void answer(weft_team *team, const struct team_control *ask) {
    if (team->failed_from != TEAM_HEALTHY)
        notice_send(team, ask->rank);
    if ((ask->tag & TAG_SUBSET) || ask->number >= team->sequence) {
        if (team->sealed && !find_call(team, ask->tag))
            team_control_send(team, ask->rank,
                              (struct team_control){.kind = CONTROL_SEALED, .tag = ask->tag});
        return;
    }
    const struct signature *signature = find_signature(team, ask);
    if (signature && signature->sent != ask->value)
        team_disagrees(team, ask->number, *signature, ask->rank, ask->value);
    else if (!find_call(team, ask->tag))
        team_control_send(team, ask->rank,
                          (struct team_control){.kind = CONTROL_FINISHED,
                                                .tag = ask->tag,
                                                .value = signature != NULL});
}

void failure_reject_reconnect(weft_team *team, weft_peer *from, const struct team_control *ask) {
    struct cause cause = {.status = WEFT_ERR_PEER_LOST,
                          .from = ask->tag & TAG_SUBSET ? team->sequence : ask->number};
    cause_write(cause.text, "the connection between %s and %s has ended once; make a new team",
                team_name(team, team->rank).text, team_name(team, ask->rank).text);
    team_fail(team, &cause);
    struct team_control control = {.identity = team->identity, .rank = team->rank};
    notice_write(&control, &team->cause);
    team_control_reply(from, &control);
}

/* Notes that a member has ended a call that we are still in. With plans and equal signatures, its
 * messages are sure to come. In shared memory, an earlier disagreement may have put the members'
 * steps out of line. */
static void note_finished(weft_team *team, const struct team_control *control) {
    struct call *call = find_call(team, control->tag);
    if (!call || (control->kind == CONTROL_FINISHED && control->value &&
                  (call->driver == &plan_driver || shm_engine_uses_messages(call, control->rank))))
        return;
    call->finished_rank = control->rank;
    call->finished_how =
        control->kind == CONTROL_FINISHED ? WEFT_ERR_MISMATCH : WEFT_ERR_PEER_CLOSED;
    call->moved = true;
}

void failure_read(weft_team *team, const struct team_control *control) {
    if (control->kind == CONTROL_HELLO) {
        greet(team);
    } else if (control->kind == CONTROL_ASK) {
        answer(team, control);
    } else if (control->kind == CONTROL_FINISHED || control->kind == CONTROL_CLOSED ||
               control->kind == CONTROL_SEALED) {
        note_finished(team, control);
    } else if (control->kind == CONTROL_FAILED) {
        struct cause cause = cause_from(control);
        team_fail_on_notice(team, &cause);
        relay_read(team, control);
    } else if (control->kind == CONTROL_WATCH || control->kind == CONTROL_WATCHING) {
        watch_read(team, control);
    } else {
        relay_read(team, control);
    }
}

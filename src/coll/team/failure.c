/* Whoever notices a failure tells its neighbours, who tell theirs. A call that stalls asks the
 * members that it waits for, which finds disagreements that never lead to a matching message, and
 * members that have closed the team. Healthy calls pay only for a timer that is already running. */
#include "coll/team/failure.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "coll/team/signature.h"
#include "core/peer.h"
#include "core/worker.h"

#define TICK (50 * MILLISECOND)
#define LAST_WORDS (10 * MILLISECOND) /* a member that ended may have left a first cause behind */
#define SPREADING (200 * MILLISECOND) /* the longest that ops wait for notices to leave */

enum { ASK_EVERY = 32 /* ticks, at the slowest */, ASKED_RANKS = 64, ASKING_SUBSETS = 16 };

void cause_write(char text[CAUSE_MAX], const char *format, ...) {
    va_list args;
    va_start(args, format);
    (void)vsnprintf(text, CAUSE_MAX, format, args);
    va_end(args);
}

static struct call *call_at(struct list *node) {
    return CONTAINER_OF(node, struct call, node);
}

/* ---- Spreading the news ---- */

void failure_write(struct team_control *team_control, const struct cause *cause) {
    team_control->kind = CONTROL_FAILED;
    team_control->number = cause->from;
    team_control->value =
        (uint64_t) - (cause->status == WEFT_ERR_CLOSED ? WEFT_ERR_PEER_CLOSED : cause->status);
    team_control->bytes = cause->text;
    team_control->size = strlen(cause->text);
}

static struct cause cause_from(const struct team_control *team_control) {
    bool known =
        team_control->value >= -WEFT_ERR_INVALID && team_control->value <= -WEFT_ERR_MISMATCH;
    struct cause cause = {.status =
                              known ? (weft_status) - (int)team_control->value : WEFT_ERR_PEER_LOST,
                          .from = min_u64(team_control->number, TEAM_HEALTHY - 1)};
    const char *text = team_control->bytes;
    for (size_t at = 0; at < min_u64(team_control->size, CAUSE_MAX - 1); at++)
        cause.text[at] = (char)(text[at] >= ' ' && text[at] <= '~' ? text[at] : '?');
    return cause;
}

void failure_keep(struct hub *hub, const struct team_control *team_control) {
    struct record *record = registry_expect(&hub->registry, team_control->identity);
    if (!record)
        return;
    struct cause cause = cause_from(team_control);
    if (record->cause) {
        record->cause->from = min_u64(record->cause->from, cause.from);
        return;
    }
    record->cause = malloc(sizeof cause);
    if (record->cause)
        *record->cause = cause;
}

static void tell(weft_team *team, int rank) {
    struct team_control team_control = {0};
    failure_write(&team_control, &team->cause);
    team_control_send(team, rank, team_control);
}

static bool power_of_two(int number) {
    return (number & (number - 1)) == 0;
}

/* Those that we talk to anyway, and enough others that the news gets around any few that are dead
 * or busy, in a logarithmic number of hops. */
static bool is_neighbour(const weft_team *team, int rank) {
    int ahead = rank > team->rank ? rank - team->rank : team->size - (team->rank - rank);
    return team->size <= SMALL_TEAM || team->members[rank].peer || power_of_two(ahead) ||
           power_of_two(team->size - ahead);
}

static void report_stopped(struct timer *timer) {
    weft_team *team = CONTAINER_OF(timer, weft_team, quiet);
    team_retain(team);
    LIST_EACH (node, &team->calls) {
        if (call_at(node)->stage == CALL_STOPPED)
            call_report(call_at(node));
    }
    team_release(team);
}

static void stop_spreading(weft_team *team) {
    if (!failure_spreading(team))
        return;
    worker_stop_timer(team->worker, &team->quiet);
    report_stopped(&team->quiet);
}

void failure_told(weft_team *team) {
    if (--team->telling == 0)
        stop_spreading(team);
}

void team_fail(weft_team *team, const struct cause *cause) {
    if (cause->from >= team->failed_from)
        return;
    if (team->cause.status == WEFT_OK)
        team->cause = *cause;
    team->failed_from = team->cause.from = cause->from;
    for (int rank = 0; rank < team->size; rank++)
        if (rank != team->rank && is_neighbour(team, rank))
            tell(team, rank);
    if (team->telling && !team->closed && !failure_spreading(team))
        worker_start_timer(team->worker, &team->quiet, SPREADING, report_stopped);
    team_retain(team);
    LIST_EACH (node, &team->calls) {
        struct call *call = call_at(node);
        if (!call->whole || call->number >= team->failed_from)
            call_stop(call);
    }
    team_release(team);
}

/* ---- Noticing ---- */

/* A call on a subset has no place in the sequence, and must not stop those that were posted. */
static uint64_t first_spoilt(const struct call *call) {
    return call->whole ? call->number : call->team->sequence;
}

void call_fail(struct call *call, weft_status status, const char *format, ...) {
    struct cause cause = {.status = status, .from = first_spoilt(call)};
    va_list args;
    va_start(args, format);
    (void)vsnprintf(cause.text, sizeof cause.text, format, args);
    va_end(args);
    team_fail(call->team, &cause);
}

/* The team's status is never WEFT_ERR_INVALID, which says that a team is as it was. */
void team_fail_for_refusal(weft_team *team, weft_status refusal, const char *sentence) {
    bool mistake = refusal != WEFT_ERR_NO_MEMORY && refusal != WEFT_ERR_SYSTEM;
    struct cause cause = {.status = mistake ? WEFT_ERR_MISMATCH : refusal, .from = team->sequence};
    cause_write(cause.text,
                refusal == WEFT_ERR_NO_MEMORY ? "%s ran out of memory: %s"
                                              : "%s could not begin a call: %s",
                team_name(team, team->rank).text, sentence);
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
    team_disagrees(call->team, first_spoilt(call), call->signature, rank, signature);
}

void call_miscounted(struct call *call, int rank, uint64_t theirs, uint64_t ours) {
    weft_team *team = call->team;
    call_fail(call, WEFT_ERR_MISMATCH,
              "%s and %s disagree on the count (%" PRIu64 " bytes against %" PRIu64
              "); what one member sends must be what the other expects",
              team_name(team, rank).text, team_name(team, team->rank).text, theirs, ours);
}

static int call_awaited(struct call *call, int *ranks, int room) {
    return call->stage == CALL_RUNNING ? call->driver->awaited(call, ranks, room) : 0;
}

void call_withdraw(struct call *call, weft_status status) {
    if (call->stage != CALL_RUNNING)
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
    if (!call->whole || team_lane_probe(team->worker, args, &envelope, NULL) != WEFT_OK ||
        envelope.data == call->signature.sent)
        return false;
    int rank = team_rank_of(team, envelope.source);
    if (rank >= 0)
        call_disagrees(call, rank, envelope.data);
    return rank >= 0;
}

static void give_verdict(struct timer *timer) {
    weft_team *team = CONTAINER_OF(timer, weft_team, verdict);
    struct cause cause = team->suspicion;
    team->suspicion.status = WEFT_OK;
    team_fail(team, &cause);
}

void call_lost(struct call *call, int rank, weft_status status, const char *sentence) {
    if (found_stray(call))
        return;
    weft_team *team = call->team;
    struct cause *cause = &team->suspicion;
    struct member_name name = team_name(team, rank);
    const weft_peer *peer = team->members[rank].peer;
    bool first = cause->status == WEFT_OK;
    if (first)
        worker_start_timer(team->worker, &team->verdict, LAST_WORDS, give_verdict);
    cause->from = first ? first_spoilt(call) : min_u64(cause->from, first_spoilt(call));
    /* Among several, a death is the likeliest first cause. */
    if (!first && (cause->status == WEFT_ERR_PEER_LOST || status != WEFT_ERR_PEER_LOST))
        return;
    cause->status = status == WEFT_ERR_UNREACHABLE ? WEFT_ERR_PEER_LOST : status;
    if (peer && peer->status < WEFT_OK)
        sentence = peer->why ? peer->why : weft_status_name(peer->status);
    if (cause->status == WEFT_ERR_PEER_LOST)
        cause_write(cause->text, "%s is lost (%.160s); the others can go on by weft_team_shrink",
                    name.text, sentence);
    else if (status == WEFT_ERR_PEER_CLOSED)
        cause_write(cause->text,
                    "%s left without its part in the %s (peer closed); all members must "
                    "call the same collectives before they leave",
                    name.text, coll_kind_name(call->spec.call.kind));
    else
        cause_write(cause->text, "traffic with %s failed: %s", name.text, sentence);
}

/* ---- Calls that stall ---- */

/* In a small team everyone gets to know everyone, so that a death is seen even while the dead
 * member's partners compute. Without a connection it could not be told from a goodbye. */
static void greet(weft_team *team) {
    if (team->greeted || team->size > SMALL_TEAM)
        return;
    team->greeted = true;
    for (int rank = 0; rank < team->size; rank++)
        if (rank != team->rank)
            team_control_send(team, rank, (struct team_control){.kind = CONTROL_HELLO});
}

static bool found_death(struct call *call) {
    const weft_team *team = call->team;
    for (int rank = 0; rank < team->size; rank++) {
        const struct member *member = &team->members[rank];
        if (member->heard && member->peer->status == WEFT_ERR_PEER_LOST) {
            call_lost(call, rank, WEFT_ERR_PEER_LOST, "");
            return true;
        }
    }
    return false;
}

/* A member said a tick ago that it is through with the call, and all that it sent came before. */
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
    bool ask = power_of_two((int)call->stalled) || call->stalled % ASK_EVERY == 0;
    int ranks[ASKED_RANKS];
    int count = call_awaited(call, ranks, ASKED_RANKS);
    for (int at = 0; at < count; at++) {
        const weft_peer *peer = team->members[ranks[at]].peer;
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
 * Calls on subsets take turns, a few in each tick. */
static void tick(struct timer *timer) {
    weft_team *team = CONTAINER_OF(timer, weft_team, tick);
    greet(team);
    if (list_empty(&team->calls))
        return;
    failure_start_watch(team);
    bool oldest = true;
    unsigned subsets = 0;
    LIST_EACH (node, &team->calls) {
        struct call *call = call_at(node);
        if (call->stage != CALL_RUNNING ||
            (call->whole ? !oldest : subsets++ / ASKING_SUBSETS != team->subset_turn))
            continue;
        oldest = oldest && !call->whole;
        if (!examine(call))
            return;
    }
    if (++team->subset_turn * ASKING_SUBSETS >= subsets)
        team->subset_turn = 0;
}

void failure_start_watch(weft_team *team) {
    worker_start_timer(team->worker, &team->tick, TICK, tick);
}

void failure_stop_watch(weft_team *team) {
    worker_stop_timer(team->worker, &team->tick);
    worker_stop_timer(team->worker, &team->verdict);
    stop_spreading(team);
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
    uint64_t at = ask->number % TEAM_HISTORY;
    return team->history[at].tag == ask->tag ? &team->history[at].signature : NULL;
}

/* A call that we have not reached needs no answer: the member asks again. Calls on subsets compare
 * their signatures unasked. */
static void answer(weft_team *team, const struct team_control *ask) {
    if (team->failed_from != TEAM_HEALTHY)
        tell(team, ask->rank);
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

void failure_turn_away(weft_team *team, weft_peer *from, const struct team_control *ask) {
    struct cause cause = {.status = WEFT_ERR_PEER_LOST,
                          .from = ask->tag & TAG_SUBSET ? team->sequence : ask->number};
    cause_write(cause.text, "the connection between %s and %s has ended once; make the team anew",
                team_name(team, team->rank).text, team_name(team, ask->rank).text);
    team_fail(team, &cause);
    struct team_control team_control = {.identity = team->identity, .rank = team->rank};
    failure_write(&team_control, &team->cause);
    team_control_reply(from, &team_control);
}

/* Plans that agree always meet. On the node, an earlier disagreement may have put the rounds out of
 * step. */
static void note_finished(weft_team *team, const struct team_control *team_control) {
    struct call *call = find_call(team, team_control->tag);
    if (!call || (team_control->kind == CONTROL_FINISHED && team_control->value &&
                  call->driver == &plan_driver))
        return;
    call->finished_rank = team_control->rank;
    call->finished_how =
        team_control->kind == CONTROL_FINISHED ? WEFT_ERR_MISMATCH : WEFT_ERR_PEER_CLOSED;
    call->moved = true;
}

void failure_read(weft_team *team, const struct team_control *team_control) {
    if (team_control->kind == CONTROL_HELLO) {
        greet(team);
    } else if (team_control->kind == CONTROL_ASK) {
        answer(team, team_control);
    } else if (team_control->kind == CONTROL_FINISHED || team_control->kind == CONTROL_CLOSED ||
               team_control->kind == CONTROL_SEALED) {
        note_finished(team, team_control);
    } else if (team_control->kind == CONTROL_FAILED) {
        struct cause cause = cause_from(team_control);
        team_fail(team, &cause);
    }
}

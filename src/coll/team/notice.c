/* A member that learns of a failure tells those at a power of two from it, so the news takes a
 * logarithmic number of hops. But those may all be computing or stopped. So the members that are
 * sure to make progress also divide the ring of ranks among them: each is responsible for the ranks
 * that follow it, up to the next such member. It finds that one by asking ever more ranks.
 *
 *   The relay  A member that found the failure, or whose call it stopped, tells those ranks of it.
 *   The watch  A member whose call stalls connects to those ranks, and so sees them die.
 *
 * The stretches add up to the ring, and each is overshot at most twice. Responsibility only ever
 * passes forward along the ring, so no members can leave it to each other. */
#include "coll/team/notice.h"

#include <limits.h>
#include <string.h>

#include "base/fd.h"
#include "core/peer.h"
#include "transport/link.h"

#define HOLD_TIMEOUT (200 * MILLISECOND) /* the longest that ops wait for notices to leave */
#define RELAY_PERIOD (25 * MILLISECOND)

enum {
    CONNECTED_TOLD = 8, /* so that a member that cannot connect is heard too */
    NOTICE_RELAYED = 1  /* the tag of a CONTROL_FAILED that asks for a CONTROL_RELAYING */
};

/* In stall checks. */
enum { WATCH_AFTER = 2, WATCH_RENEW = 4, WATCH_EXPIRE = 8, WATCH_WIDELY_AFTER = 20 };
/* In members: see watch_growth(). */
enum { WATCH_PER_BIT = 3, WATCH_DOUBLES = 128, WATCH_STEP = 16 };

/* ---- The ring ---- */

static int rank_ahead(const weft_team *team, int distance) {
    return (int)(((int64_t)team->rank + distance) % team->size);
}

static int distance_to(const weft_team *team, int rank) {
    return rank >= team->rank ? rank - team->rank : team->size - (team->rank - rank);
}

static bool takes_descriptor(const weft_team *team, int rank) {
    const weft_peer *peer = team_opened_peer(team, rank);
    return !(peer && (peer->link || peer->connect_started)) && !team_shares_host(team, rank);
}

/* Sends to the `more` members after the first `reach` of the ring, as far as there are descriptors
 * to spare, and returns the new reach. */
static int ring_extend(weft_team *team, int reach, int more, struct team_control control) {
    int spare = team->worker->transports->simulated ? INT_MAX : fd_spare();
    for (; more && reach < team->size - 1; more--) {
        int rank = rank_ahead(team, reach + 1);
        if (takes_descriptor(team, rank) && !spare--)
            break;
        team_control_send(team, rank, control);
        reach++;
    }
    return reach;
}

/* ---- Keeping ops pending ---- */

static void report_stopped(struct timer *timer) {
    weft_team *team = CONTAINER_OF(timer, weft_team, notices.hold_timer);
    team_retain(team);
    LIST_EACH (node, &team->calls) {
        struct call *call = CONTAINER_OF(node, struct call, node);
        if (call->state == CALL_STOPPED)
            call_report(call);
    }
    team_release(team);
}

static bool is_busy(const struct notices *notices) {
    return notices->unsent || notices->relay == RELAY_RUNNING;
}

static void hold_calls(weft_team *team) {
    /* A timer that runs stays, since notices_release_calls() goes by it. */
    if (!is_busy(&team->notices) || team->closed)
        return;
    worker_stop_timer(team->worker, &team->notices.hold_timer);
    worker_start_timer(team->worker, &team->notices.hold_timer, HOLD_TIMEOUT, report_stopped);
}

void notices_release_calls(weft_team *team) {
    if (!notices_spreading(team))
        return;
    worker_stop_timer(team->worker, &team->notices.hold_timer);
    report_stopped(&team->notices.hold_timer);
}

void notice_sent(weft_team *team) {
    team->notices.unsent--;
    if (!is_busy(&team->notices))
        notices_release_calls(team);
}

/* ---- The relay ---- */

static void relay_end(weft_team *team, enum relay_state state) {
    struct notices *notices = &team->notices;
    worker_stop_timer(team->worker, &notices->relay_timer);
    list_remove(&notices->link);
    notices->relay = state;
    if (!is_busy(notices))
        notices_release_calls(team);
    team_release(team);
}

/* The member at `distance` takes over. Those before it would each tell the same members again when
 * they come to read our notice. */
static void relay_hand_over(weft_team *team, int distance) {
    for (int passed = 1; passed < distance; passed++)
        team_control_send(
            team, rank_ahead(team, passed),
            (struct team_control){.kind = CONTROL_COVERED, .number = team->failed_from});
    relay_end(team, RELAY_DONE);
}

static void relay_step(struct timer *timer) {
    weft_team *team = CONTAINER_OF(timer, weft_team, notices.relay_timer);
    struct notices *notices = &team->notices;
    struct team_control control = {.tag = NOTICE_RELAYED};
    notice_write(&control, &team->cause);
    int before = notices->reach;
    notices->reach = ring_extend(team, before, before ? before : 1, control);
    if (notices->reach == before) {
        relay_end(team, RELAY_NONE);
        return;
    }
    hold_calls(team);
    if (notices->reach == team->size - 1)
        relay_hand_over(team, team->size);
    else
        worker_start_timer(team->worker, timer, RELAY_PERIOD, relay_step);
}

static void relay_start(weft_team *team) {
    struct notices *notices = &team->notices;
    if (notices->relay != RELAY_RUNNING) {
        team_retain(team);
        list_append(&team->module->relays, &notices->link);
    }
    worker_stop_timer(team->worker, &notices->relay_timer);
    notices->relay = RELAY_RUNNING;
    notices->reach = 0;
    relay_step(&notices->relay_timer);
}

void relay_read(weft_team *team, const struct team_control *control) {
    const struct notices *notices = &team->notices;
    if (control->kind == CONTROL_FAILED) {
        if (control->tag == NOTICE_RELAYED && notices->relay != RELAY_NONE)
            team_control_send(
                team, control->rank,
                (struct team_control){.kind = CONTROL_RELAYING, .number = team->failed_from});
        return;
    }
    /* With a higher number, it is about the news that we had before. */
    if (notices->relay != RELAY_RUNNING || control->number > team->failed_from)
        return;
    if (control->kind == CONTROL_COVERED)
        relay_end(team, RELAY_DONE);
    else if (distance_to(team, control->rank) <= notices->reach)
        relay_hand_over(team, distance_to(team, control->rank));
}

weft_team *relay_find(struct team_module *module, uint64_t identity) {
    LIST_EACH (node, &module->relays) {
        weft_team *team = CONTAINER_OF(node, weft_team, notices.link);
        if (team->identity == identity)
            return team;
    }
    return NULL;
}

void relays_stop(struct team_module *module) {
    while (!list_empty(&module->relays))
        relay_end(CONTAINER_OF(module->relays.next, weft_team, notices.link), RELAY_NONE);
}

/* ---- Notices ---- */

void notice_write(struct team_control *control, const struct cause *cause) {
    control->kind = CONTROL_FAILED;
    control->number = cause->from;
    control->value =
        (uint64_t) - (cause->status == WEFT_ERR_CLOSED ? WEFT_ERR_PEER_CLOSED : cause->status);
    control->bytes = cause->text;
    control->size = strlen(cause->text);
}

void notice_send(weft_team *team, int rank) {
    struct team_control control = {0};
    notice_write(&control, &team->cause);
    team_control_send(team, rank, control);
}

static void tell_neighbours(weft_team *team) {
    int connected = 0;
    for (int distance = 1; distance < team->size; distance++) {
        int rank = rank_ahead(team, distance);
        const weft_peer *peer = team_opened_peer(team, rank);
        if (team->size <= SMALL_TEAM || __builtin_popcount((unsigned)distance) == 1 ||
            __builtin_popcount((unsigned)(team->size - distance)) == 1 ||
            (peer && peer->status == WEFT_OK && connected++ < CONNECTED_TOLD))
            notice_send(team, rank);
    }
}

static bool stops_a_call(const weft_team *team) {
    LIST_EACH (node, &team->calls) {
        const struct call *call = CONTAINER_OF(node, struct call, node);
        if (!call->whole || call->number >= team->failed_from)
            return true;
    }
    return false;
}

void notices_start(weft_team *team, bool first_hand) {
    tell_neighbours(team);
    if (team->size > SMALL_TEAM &&
        (first_hand || team->notices.relay != RELAY_NONE || stops_a_call(team)))
        relay_start(team);
    hold_calls(team);
}

/* ---- The watch ---- */

/* A healthy job stalls too. So a watch stays logarithmic until the stall is a long one, and past
 * WATCH_DOUBLES members it grows slowly. */
static int watch_growth(const struct call *call) {
    const weft_team *team = call->team;
    int reach = team->watch.reach;
    int bits = 32 - __builtin_clz((unsigned)team->size - 1);
    int most = call->stalled < WATCH_WIDELY_AFTER ? WATCH_PER_BIT * bits : team->size - 1;
    int more = reach < WATCH_DOUBLES ? reach + 1 : WATCH_STEP;
    return reach + more < most ? more : most - reach;
}

/* The member that watches the ranks after it may stop too, so it is asked again and again. */
void watch_members(struct call *call) {
    weft_team *team = call->team;
    struct member_watch *watch = &team->watch;
    struct team_control control = {.kind = CONTROL_WATCH};
    if (team->size <= SMALL_TEAM || call->stalled < WATCH_AFTER)
        return;
    if (call->stalled == WATCH_AFTER)
        *watch = (struct member_watch){0};
    if (watch->next && ++watch->silent_checks < WATCH_EXPIRE) {
        if (watch->silent_checks == WATCH_RENEW)
            team_control_send(team, rank_ahead(team, watch->next), control);
        return;
    }
    watch->next = 0;
    int more = watch_growth(call);
    if (more > 0)
        watch->reach = ring_extend(team, watch->reach, more, control);
}

/* If its call has yet to stall, it will either do so or end, and it is asked again. */
static bool will_watch(const weft_team *team) {
    LIST_EACH (node, &team->calls) {
        const struct call *call = CONTAINER_OF(node, struct call, node);
        if (call->whole && call->state == CALL_RUNNING)
            return true;
    }
    return false;
}

void watch_read(weft_team *team, const struct team_control *control) {
    struct member_watch *watch = &team->watch;
    int distance = distance_to(team, control->rank);
    if (control->kind == CONTROL_WATCHING) {
        if (distance <= watch->reach && (!watch->next || distance <= watch->next))
            *watch = (struct member_watch){.reach = watch->reach, .next = distance};
    } else if (team->failed_from != TEAM_HEALTHY) {
        notice_send(team, control->rank);
    } else if (will_watch(team)) {
        team_control_send(team, control->rank, (struct team_control){.kind = CONTROL_WATCHING});
    }
}

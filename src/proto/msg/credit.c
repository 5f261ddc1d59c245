/* The granting of credit, the credit for headers beyond the budget, and what ends a stall: the
 * budget grows, or the sends are refused. */
#include "proto/msg/credit.h"

#include <inttypes.h>

#include "base/log.h"
#include "core/context.h"
#include "core/peer.h"
#include "core/protocols.h"
#include "proto/msg/credit_ticket.h"
#include "proto/msg/match.h"
#include "proto/msg/prefetch.h"
#include "proto/msg/stream.h"

enum {
    RECALL_BELOW = 4 * CREDIT_FLOOR, /* a busy peer's window, for which idle peers give theirs up */
    WINDOW_MAX = 4 << 20,
    HEADER_CREDIT_MIN = 64 << 10,
    HEADER_CREDIT_MAX = 2 << 20,
    HARD_LIMIT_FACTOR = 3,
    PEER_COST = sizeof(weft_peer) + 1024, /* with its notes and the cause of its end */
    /* A stall takes many checks, so that a worker which was only away does not find one. */
    STALL_CHECKS = 30,
};
#define IDLE_AFTER (100 * MILLISECOND)
#define CHECK_PAUSE (100 * MILLISECOND)
#define SEARCH_PAUSE SECOND
#define SEARCHES_KEPT_FOR (10 * SECOND)
#define LIMIT_MAX (INT64_MAX / 2 / HARD_LIMIT_FACTOR)

static bool full_of_departed(const struct budget *budget) {
    return budget->departed >= budget->base;
}

/* What the next link should draw. */
static uint32_t next_ticket(const weft_worker *worker) {
    const struct credits *credits = &worker->credits;
    bool full = full_of_departed(&credits->users) || full_of_departed(&credits->teams);
    return ticket_make((uint64_t)credits->users.base, full ? TICKET_LINKS_MAX : worker->links);
}

/* This forgets the tickets of links that have yet to reach the worker, until they do. */
static void publish_tickets(weft_worker *worker) {
    if (worker->transports)
        *worker->transports->credit_tickets = next_ticket(worker);
}

/* For a peer that has a link. */
static int64_t present_floor(const weft_worker *worker) {
    return ticket_floor(ticket_make((uint64_t)worker->credits.users.base, worker->links - 1));
}

void credits_init(weft_worker *worker) {
    struct credits *credits = &worker->credits;
    int64_t limit = (int64_t)min_u64(worker->context->settings.budget, LIMIT_MAX);
    credits->users = credits->teams = (struct budget){.base = limit, .limit = limit};
    list_init(&credits->starved);
    list_init(&credits->holders);
    publish_tickets(worker);
}

void credits_free(struct credits *credits) {
    map_free(&credits->passed);
}

void credit_start_sending(weft_peer *peer) {
    for (int channel = 0; channel < CHANNELS; channel++) {
        peer->out[channel].credit = ticket_floor(peer->link->ticket_taken);
        peer->out[channel].sent.granted = (uint64_t)peer->out[channel].credit;
    }
}

static void set_window(struct inbox *in, int64_t window) {
    in->allowed = window;
    in->window = (int32_t)window;
    in->refill_at = in->withheld ? 0 : window / 2;
}

void credit_start_receiving(weft_peer *peer) {
    weft_worker *worker = peer->worker;
    if (*worker->transports->credit_tickets < next_ticket(worker))
        publish_tickets(worker);
    for (int channel = 0; channel < CHANNELS; channel++) {
        struct inbox *in = &peer->in[channel];
        set_window(in, ticket_floor(peer->link->ticket_given));
        in->received.granted = (uint64_t)in->allowed;
        in->newcomer = !in->allowed;
        if (in->newcomer)
            credit_refill(peer, channel);
    }
}

/* Charges this much of the peer's window to the budget, in place of what was charged. */
static void set_promised(weft_peer *peer, enum channel channel, int64_t promised) {
    struct inbox *in = &peer->in[channel];
    if (promised < 0)
        promised = 0;
    credits_budget(&peer->worker->credits, channel)->promised += promised - in->promised;
    in->promised = (int32_t)promised;
}

void credit_stop(weft_peer *peer) {
    for (int channel = 0; channel < CHANNELS; channel++) {
        set_promised(peer, channel, 0);
        peer->out[channel].credit = peer->out[channel].header_credit = 0;
    }
    list_remove(&peer->starved);
    list_remove(&peer->holder);
    credits_request_review(&peer->worker->credits);
}

void credit_count_departed(weft_peer *peer) {
    struct credits *credits = &peer->worker->credits;
    for (int channel = 0; channel < CHANNELS; channel++) {
        struct inbox *in = &peer->in[channel];
        struct budget *budget = credits_budget(credits, channel);
        int64_t record = in->held ? PEER_COST : 0;
        budget->held += record - (in->departed ? PEER_COST : 0);
        budget->relieved |= in->held + record < in->departed;
        budget->departed += in->held + record - in->departed;
        in->departed = in->held + record;
    }
    publish_tickets(peer->worker);
}

/* What the budget may grow for. */
static int64_t demand(const struct budget *budget) {
    return budget->held + budget->promised - (full_of_departed(budget) ? budget->departed : 0);
}

/* Asks the peers that have gone longest without a grant to give back what they have beyond the
 * floor, until that would make up `missing`. One that computes answers late, and keeps it so long.
 */
static void recall_idle_windows(weft_worker *worker, const struct budget *budget, int64_t missing,
                                uint64_t now) {
    struct credits *credits = &worker->credits;
    LIST_EACH (node, &credits->holders) {
        weft_peer *peer = CONTAINER_OF(node, weft_peer, holder);
        if (missing <= 0 || now - peer->granted_at < IDLE_AFTER)
            return;
        list_remove(node);
        for (int channel = 0; channel < CHANNELS; channel++) {
            if (!peer->in[channel].promised)
                continue;
            peer_control(peer, FRAME_RECALL,
                         &(struct control){{channel, (uint64_t)present_floor(worker)}});
            if (credits_budget(credits, channel) == budget)
                missing -= peer->in[channel].promised;
        }
    }
}

static bool has_little_waiting(const struct inbox *in, int64_t floor) {
    return in->held <= floor / 2;
}

/* Or else a series of peers that come and go could leave messages without end. */
static bool is_kept_out(const struct inbox *in, const struct budget *budget) {
    return in->newcomer && full_of_departed(budget);
}

/* Windows double as they are used, so quiet peers tie up none of the budget. Together they take
 * half of it at most, except to let a message go that a sender is waiting with. */
static bool grant(weft_peer *peer, enum channel channel) {
    weft_worker *worker = peer->worker;
    struct inbox *in = &peer->in[channel];
    struct budget *budget = credits_budget(&worker->credits, channel);
    while (UNLIKELY(budget->limit > budget->base) && demand(budget) < budget->limit / 4)
        budget->limit /= 2;
    int64_t floor = present_floor(worker);
    int64_t least = in->need > floor ? in->need : floor;
    int64_t others = budget->promised - in->promised;
    int64_t room = budget->limit - budget->held - others;
    if ((room < least && (least > floor || !has_little_waiting(in, floor))) ||
        is_kept_out(in, budget))
        return false;
    if (room > floor + budget->limit / 2 - others)
        room = floor + budget->limit / 2 - others;
    if (least < in->allowed)
        least = in->allowed;
    int64_t wanted = (int64_t)min_u64(2 * (uint64_t)in->window, WINDOW_MAX);
    int64_t window = wanted < room ? wanted : room;
    if (window < least)
        window = least;
    uint64_t more = (uint64_t)(window - in->allowed);
    if (more)
        peer_control(peer, FRAME_CREDIT, &(struct control){{channel, more}});
    in->received.granted += more;
    in->withheld = in->asking = in->newcomer = in->had_header_credit = false;
    in->lasting = in->in_cycle = false;
    in->need = 0;
    set_window(in, window);
    set_promised(peer, channel, window - floor);
    if (in->promised) {
        peer->granted_at = worker_now(worker);
        list_remove(&peer->holder);
        list_append(&worker->credits.holders, &peer->holder);
    }
    if (window < wanted && window < RECALL_BELOW)
        recall_idle_windows(worker, budget, RECALL_BELOW - window, worker_now(worker));
    return true;
}

void credit_refill(weft_peer *peer, enum channel channel) {
    struct inbox *in = &peer->in[channel];
    if (in->allowed < 0) {
        peer_break(peer, "it sent more than its credit allows");
    } else if (!grant(peer, channel)) {
        in->withheld = true;
        in->refill_at = 0;
        if (list_empty(&peer->starved))
            list_append(&peer->worker->credits.starved, &peer->starved);
        peer->worker->credits.review = true;
    }
}

static int64_t room_for_headers(const struct budget *budget) {
    return HARD_LIMIT_FACTOR * budget->limit - budget->held;
}

static bool at_hard_limit(const struct budget *budget) {
    return room_for_headers(budget) < HEADER_CREDIT_MIN;
}

static bool is_awaited(weft_peer *peer, enum channel channel) {
    return channel == CHANNEL_STREAM ? stream_awaits(peer)
                                     : match_awaits(&peer->worker->matchers[channel], peer);
}

/* ---- Stalls ---- */

static bool may_grow(const weft_peer *peer, const struct budget *budget) {
    return peer->link->trusted && !peer->worker->context->settings.budget_named &&
           demand(budget) >= budget->limit / 2 && budget->limit < LIMIT_MAX / 2;
}

/* The peer waits if it says so, and perhaps if it has sent headers alone, since a blocking send
 * then ends only once it is matched. */
static bool is_held_up(const weft_peer *peer, enum channel channel) {
    const struct inbox *in = &peer->in[channel];
    return peer->status == WEFT_OK && in->withheld && (in->asking || in->had_header_credit);
}

/* Whether the peer and this worker may be waiting for each other: a receive waits for it, our own
 * sends on that channel wait for its credit, or a search has found a longer cycle. */
static bool may_be_deadlocked(weft_peer *peer, enum channel channel) {
    return is_held_up(peer, channel) &&
           (peer->in[channel].in_cycle || peer->out[channel].asked || is_awaited(peer, channel));
}

static bool waits_for_room(weft_peer *peer, enum channel channel) {
    return may_be_deadlocked(peer, channel) &&
           (peer->in[channel].asking || prefetch_has_candidates(peer, channel));
}

static void grow(struct credits *credits, struct budget *budget, const weft_peer *peer) {
    if (!credits->warned)
        log_line(LOG_WARN,
                 "unmatched messages have filled WEFT_BUDGET (%" PRId64
                 " MiB) while this process waits for %s, so the budget grows; receive them "
                 "sooner, or set WEFT_BUDGET to keep to a limit",
                 budget->base >> 20, peer->name);
    credits->warned = credits->review = true;
    budget->limit *= 2;
}

static void end_stall(weft_worker *worker, struct budget *budget) {
    int64_t limit_before = budget->limit;
    int64_t room = 0; /* for bodies that are to be fetched */
    LIST_EACH (node, &worker->credits.starved) {
        weft_peer *peer = CONTAINER_OF(node, weft_peer, starved);
        for (int channel = 0; channel < CHANNELS; channel++) {
            struct inbox *in = &peer->in[channel];
            if (credits_budget(&worker->credits, channel) != budget ||
                !waits_for_room(peer, channel))
                continue;
            if (budget->limit == limit_before && may_grow(peer, budget)) {
                grow(&worker->credits, budget, peer);
                room = budget->limit - budget->held;
            }
            if (budget->limit != limit_before && peer->link->trusted) {
                if (!in->asking)
                    room -= prefetch_small_bodies(peer, channel, room);
            } else if (in->asking && at_hard_limit(budget) && is_awaited(peer, channel)) {
                in->asking = false;
                peer_control(peer, FRAME_REFUSE, &(struct control){{channel}});
            }
        }
    }
    /* A probe counts for one growth. Whoever still waits probes again when more has come. */
    for (int channel = 0; channel < CHANNELS; channel++)
        if (budget->limit != limit_before && credits_budget(&worker->credits, channel) == budget)
            worker->matchers[channel].probe_failed = false;
}

static bool is_stalled(weft_worker *worker, const struct budget *budget) {
    LIST_EACH (node, &worker->credits.starved)
        for (int channel = 0; channel < CHANNELS; channel++)
            if (credits_budget(&worker->credits, channel) == budget &&
                may_be_deadlocked(CONTAINER_OF(node, weft_peer, starved), channel))
                return true;
    return false;
}

/* Returns whether to check again. If not, the next review starts the checks anew. */
static bool check_budget(weft_worker *worker, struct budget *budget) {
    bool stalled = is_stalled(worker, budget);
    budget->checks = stalled && !budget->relieved ? budget->checks + 1 : 0;
    budget->relieved = false;
    if (budget->checks < STALL_CHECKS)
        return stalled;
    budget->checks = 0;
    end_stall(worker, budget);
    return false;
}

static void check_for_stalls(struct timer *timer) {
    weft_worker *worker = CONTAINER_OF(timer, weft_worker, credits.stall);
    bool users = check_budget(worker, &worker->credits.users);
    if (check_budget(worker, &worker->credits.teams) || users)
        worker_start_timer(worker, timer, CHECK_PAUSE, check_for_stalls);
}

/* ---- Cycles of waits ----
 *
 * A worker may wait for a peer that it holds up by way of others, as in a ring where all send
 * before they receive. It finds out by edge chasing: it sends a search to those that it may be
 * waiting for, and each passes it on likewise, once. A peer from which the search comes back is in
 * a cycle. */

/* Receives count only on the channel that is searched. One that is always posted for other traffic
 * must not take away the back pressure on a stream. */
static bool may_wait_for(weft_peer *peer, enum channel channel) {
    for (int each = 0; each < CHANNELS; each++)
        if (peer->out[each].asked)
            return true;
    return peer->ops.count || is_awaited(peer, channel);
}

static void mark_awaited(weft_peer *peer) {
    peer->in_collective = true;
}

static void pass_search(weft_worker *worker, const struct control *search) {
    struct extension *teams = worker->extensions[EXTENSION_TEAMS];
    if (teams)
        teams->each_awaited(teams, mark_awaited);
    LIST_EACH (node, &worker->all_peers) {
        weft_peer *peer = CONTAINER_OF(node, weft_peer, all);
        if (peer->status == WEFT_OK && peer->link->trusted &&
            (peer->in_collective || may_wait_for(peer, search->words[0] & WIRE_CHANNEL)))
            peer_control(peer, FRAME_SEARCH, search);
        peer->in_collective = false;
    }
}

/* Searches for the peers that have been held up since the last time. */
static void search_for_cycles(struct timer *timer) {
    weft_worker *worker = CONTAINER_OF(timer, weft_worker, credits.search);
    struct credits *credits = &worker->credits;
    bool again = false;
    for (int channel = 0; channel < CHANNELS; channel++) {
        bool due = false;
        LIST_EACH (node, &credits->starved) {
            weft_peer *peer = CONTAINER_OF(node, weft_peer, starved);
            if (!is_held_up(peer, channel) || !may_grow(peer, credits_budget(credits, channel)))
                continue;
            due |= peer->in[channel].lasting && !may_be_deadlocked(peer, channel);
            again = peer->in[channel].lasting = true;
        }
        if (due)
            pass_search(worker, &(struct control){{channel, worker->identity, ++worker->next_id}});
    }
    if (again)
        worker_start_timer(worker, timer, SEARCH_PAUSE, search_for_cycles);
}

static bool is_new_search(weft_worker *worker, const struct control *search) {
    struct credits *credits = &worker->credits;
    uint64_t now = worker_now(worker);
    if (now - credits->passed_since > SEARCHES_KEPT_FOR) {
        map_free(&credits->passed);
        credits->passed_since = now;
    }
    uint64_t key = search->words[1] + hash_u64(search->words[2]);
    return !map_get(&credits->passed, key) && map_put(&credits->passed, key, credits);
}

void credit_on_search(weft_peer *peer, const struct control *frame) {
    weft_worker *worker = peer->worker;
    enum channel channel = frame->words[0] & WIRE_CHANNEL;
    if (!peer->link->trusted)
        return;
    if (frame->words[1] == worker->identity) {
        peer->in[channel].in_cycle = is_held_up(peer, channel);
        credits_request_review(&worker->credits);
    } else if (is_new_search(worker, frame)) {
        pass_search(worker, frame);
    }
}

/* ---- Reviews ---- */

/* At the hard limit, a peer that has little waiting may still send one header, so that a flood
 * starves no one else. */
static void grant_header_credit(weft_peer *peer, enum channel channel) {
    struct inbox *in = &peer->in[channel];
    struct budget *budget = credits_budget(&peer->worker->credits, channel);
    int64_t floor = present_floor(peer->worker);
    bool full = at_hard_limit(budget);
    if (!in->asking || (full && (!has_little_waiting(in, floor) || is_kept_out(in, budget))) ||
        !is_awaited(peer, channel))
        return;
    uint64_t size = in->header_need;
    if (!full) {
        /* Each grant takes a round trip, so a peer that has much waiting gets more at a time. */
        uint64_t share = min_u64((uint64_t)in->held, (uint64_t)room_for_headers(budget)) / 16;
        size = max_u64(size, min_u64((uint64_t)floor / 2, HEADER_CREDIT_MIN));
        size = min_u64(max_u64(size, share), HEADER_CREDIT_MAX);
    }
    size -= min_u64(size, (uint64_t)in->header_credit);
    in->header_credit += (int32_t)size;
    in->asking = false;
    in->had_header_credit = budget->relieved = true;
    peer_control(peer, FRAME_CREDIT, &(struct control){{channel, 0, size}});
}

void credits_review(weft_worker *worker) {
    struct credits *credits = &worker->credits;
    credits->review = false;
    LIST_EACH (node, &credits->starved) {
        weft_peer *peer = CONTAINER_OF(node, weft_peer, starved);
        bool still = false;
        for (int channel = 0; channel < CHANNELS; channel++) {
            if (!peer->in[channel].withheld || grant(peer, channel))
                continue;
            still = true;
            grant_header_credit(peer, channel);
        }
        if (!still)
            list_remove(node);
    }
    if (list_empty(&credits->starved))
        return;
    if (!timer_running(&credits->stall))
        worker_start_timer(worker, &credits->stall, CHECK_PAUSE, check_for_stalls);
    if (!timer_running(&credits->search))
        worker_start_timer(worker, &credits->search, SEARCH_PAUSE, search_for_cycles);
}

/* ---- Frames ---- */

void credit_on_grant(weft_peer *peer, const struct control *frame) {
    struct outbox *out = &peer->out[frame->words[0] & WIRE_CHANNEL];
    out->credit += (int64_t)min_u64(frame->words[1], WINDOW_MAX);
    out->sent.granted += min_u64(frame->words[1], WINDOW_MAX);
    out->header_credit += (int64_t)min_u64(frame->words[2], HEADER_CREDIT_MAX);
    out->headers_only = !frame->words[1];
    out->asked = false;
    peer_mark_busy(peer);
}

void credit_on_starved(weft_peer *peer, const struct control *frame) {
    enum channel channel = frame->words[0] & WIRE_CHANNEL;
    struct inbox *in = &peer->in[channel];
    int64_t need = (int64_t)min_u64(frame->words[1], CREDIT_FLOOR / 2);
    in->header_need = (uint16_t)min_u64(frame->words[2], 2 * (uint64_t)WEFT_MAX_HEADER);
    if (need > in->allowed) {
        in->need = (int32_t)need;
        credit_refill(peer, channel);
    }
    in->asking = in->withheld; /* otherwise a grant is on its way */
    credits_request_review(&peer->worker->credits);
}

void credit_on_recall(weft_peer *peer, const struct control *frame) {
    enum channel channel = frame->words[0] & WIRE_CHANNEL;
    struct outbox *out = &peer->out[channel];
    uint64_t spare = (uint64_t)out->credit - min_u64((uint64_t)out->credit, frame->words[1]);
    out->credit -= (int64_t)spare;
    out->sent.granted -= spare;
    peer_control(peer, FRAME_RETURN, &(struct control){{channel, spare}});
}

void credit_on_return(weft_peer *peer, const struct control *frame) {
    enum channel channel = frame->words[0] & WIRE_CHANNEL;
    struct inbox *in = &peer->in[channel];
    uint64_t spare = min_u64(frame->words[1], (uint64_t)in->allowed);
    in->received.granted -= spare;
    set_window(in, in->allowed - (int64_t)spare);
    int64_t beyond = in->allowed - present_floor(peer->worker);
    if (beyond < in->promised)
        set_promised(peer, channel, beyond);
    credits_request_review(&peer->worker->credits);
}

void credit_on_refuse(weft_peer *peer, const struct control *frame) {
    struct outbox *out = &peer->out[frame->words[0] & WIRE_CHANNEL];
    out->asked = false;
    for (struct list *node; (node = list_pop(&out->queue));)
        op_fail(op_of(node), WEFT_ERR_LIMIT,
                "the message was not sent: %s is full of messages that its receives do not match; "
                "receive them in the order sent, or raise WEFT_BUDGET there",
                peer->name);
}

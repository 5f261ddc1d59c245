/* Waits are found by walking the queues, so an op carries nothing for this. One is the same as at
 * the last checkup if its op and the traffic that could end it are. */
#include "core/report.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/log.h"
#include "cm/cm.h"
#include "cm/debug_socket.h"
#include "core/context.h"
#include "proto/msg/match.h"
#include "proto/msg/send.h"

#define ROLL_TIME (500 * MILLISECOND) /* for the members of teams to say where they are */

enum { LISTED = 8 /* of each queue */, ASKERS_MAX = 8, SPINNING_POLLS = 64, TEXT_MAX = 900 };

/* ---- Facts ---- */

static void say(struct report *report, weft_fact fact) {
    fact.subject = report->subject;
    fact.identity = report->identity;
    report->visit(report->user, &fact);
}

void report_wait(struct report *report, const char *name, bool active, uint64_t state,
                 const char *format, ...) {
    char note[TEXT_MAX];
    va_list args;
    va_start(args, format);
    (void)vsnprintf(note, sizeof note, format, args);
    va_end(args);
    report->waits++;
    say(report, (weft_fact){WEFT_FACT_WAIT, active, name, "", note, .count = state});
}

void report_count(struct report *report, const char *name, const char *path, uint64_t count) {
    say(report, (weft_fact){WEFT_FACT_COUNTER, count != 0, name, path, "", .count = count});
}

void report_notes(struct report *report, const struct notes *notes) {
    for (const struct note *note = notes->first; note; note = note->next) {
        if (note->text)
            say(report,
                (weft_fact){WEFT_FACT_PATH, note->used, note->path, "", .note = note->text});
        if (note->transfers || note->fallbacks) {
            report_count(report, "transfers", note->path, note->transfers);
            report_count(report, "bytes", note->path, note->bytes);
            report_count(report, "fallbacks", note->path, note->fallbacks);
        }
    }
}

void report_peer(struct report *report, void *subject) {
    const weft_peer *peer = subject;
    uint64_t counts[4] = {0};
    if (!peer->transport)
        return;
    for (int lane = 0; lane < LANES; lane++) {
        counts[0] += peer->out[lane].sent.messages;
        counts[1] += traffic_bytes(peer->out[lane].sent, peer->out[lane].credit);
        counts[2] += peer->in[lane].received.messages;
        counts[3] += traffic_bytes(peer->in[lane].received, peer->in[lane].allowed);
    }
    report->subject = peer->name;
    report->identity = peer->identity;
    report_count(report, "messages sent", peer->transport, counts[0]);
    report_count(report, "bytes sent", peer->transport, counts[1]);
    report_count(report, "messages received", peer->transport, counts[2]);
    report_count(report, "bytes received", peer->transport, counts[3]);
    report_count(report, "unexpected messages", peer->transport, peer->unexpected);
    report_count(report, "unexpected depth", peer->transport, peer->most_messages);
    report_count(report, "credit stalls", peer->transport, peer->credit_stalls);
    report_count(report, "accesses by frames", peer->transport, peer->accesses);
    report_notes(report, &peer->notes);
}

struct summary {
    const char *path;
    size_t length;
    char text[TEXT_MAX];
};

static void add_to_summary(void *user, const weft_fact *fact) {
    struct summary *line = user;
    if (fact && (fact->kind != WEFT_FACT_COUNTER || !fact->count))
        return;
    if (line->length && (!fact || fact->value != line->path)) {
        log_line(LOG_INFO, "%s", line->text);
        line->length = 0;
    }
    if (!fact)
        return;
    char *end = line->text + line->length;
    size_t room = sizeof line->text - line->length;
    if (line->length)
        (void)snprintf(end, room, ", %s %" PRIu64, fact->name, fact->count);
    else
        (void)snprintf(end, room, "%s: totals%s%s: %s %" PRIu64, fact->subject,
                       *fact->value ? " of " : "", fact->value, fact->name, fact->count);
    line->length += strlen(end);
    line->path = fact->value;
}

void report_summarise(void (*describe)(struct report *report, void *subject), void *subject) {
    struct summary line = {0};
    if (!log_enabled(LOG_INFO))
        return;
    describe(&(struct report){.visit = add_to_summary, .user = &line}, subject);
    add_to_summary(&line, NULL);
}

/* ---- Waits ---- */

/* An idle server has receives posted too, but it waits for no op and does not spin. */
static bool program_waits(const weft_worker *worker) {
    return worker->waiting.for_ops || worker->waiting.idle_polls >= SPINNING_POLLS;
}

/* Grows with all that moves but the teams' messages, which go on around a collective that hangs. */
static uint64_t headway(const weft_peer *peer) {
    uint64_t sum = peer->paths.landed + peer->accesses;
    for (int lane = 0; lane < LANE_TEAM; lane++)
        sum += peer->out[lane].sent.messages + peer->in[lane].received.messages;
    return sum;
}

static void report_about(struct report *report, const weft_peer *peer) {
    report->subject = peer ? peer->name : "any peer";
    report->identity = peer ? peer->identity : 0;
}

static void report_op(struct report *report, struct op *op, const char *name, const char *cause) {
    char tag[32] = "";
    uint64_t value;
    if (send_tag(op, &value)) {
        if (op->lane == LANE_TEAM)
            return;
        name = "send";
        (void)snprintf(tag, sizeof tag, " with tag 0x%" PRIx64, value);
    }
    report_about(report, op->peer);
    report_wait(report, name, program_waits(op->worker),
                hash_u64((uintptr_t)op) + headway(op->peer),
                "a %s of %" PRIu64 " bytes%s waits for %s", name, op->span.length, tag,
                op->peer->status == WEFT_PENDING ? "the connection" : cause);
}

static void report_first(struct report *report, struct list *queue, const char *name,
                         const char *cause) {
    if (!list_empty(queue) && !(op_of(queue->next)->bits & OP_NUMBERED))
        report_op(report, op_of(queue->next), name, cause);
}

static void report_peer_waits(struct report *report, weft_peer *peer) {
    for (int lane = 0; lane < LANE_TEAM; lane++)
        report_first(report, &peer->out[lane].queue, "send",
                     peer->out[lane].asked ? "credit: the peer is full of unmatched messages"
                                           : "room: the peer is not reading");
    report_first(report, &peer->queues[QUEUE_UNSENT], "send", "room: the peer is not reading");
    report_first(report, &peer->queues[QUEUE_ACCESSES], "remote access", "earlier ones");
    report_first(report, &peer->queues[QUEUE_REQUESTS], "remote access", "the peer's progress");
    report_first(report, &peer->stream_receives, "stream receive", "data");
    for (size_t at = 0, listed = 0; at < peer->ops.capacity && listed < LISTED; at++) {
        struct op *op = peer->ops.slots[at].value;
        if (op && ++listed)
            report_op(report, op, "transfer",
                      send_tag(op, &(uint64_t){0}) ? "a receive to take it"
                                                   : "the peer's progress");
    }
}

static void report_receives(struct report *report, struct list *posted, uint64_t all_headway,
                            unsigned *listed) {
    for (struct list *node = posted->next; node != posted && *listed < LISTED; node = node->next) {
        const struct op *op = op_of(node);
        char mask[48] = "";
        if (op->bits & OP_MULTISHOT)
            continue;
        if (~op->mask)
            (void)snprintf(mask, sizeof mask, " under mask 0x%" PRIx64, op->mask);
        ++*listed;
        report_about(report, op->source);
        report_wait(report, "receive", program_waits(op->worker),
                    hash_u64((uintptr_t)op) + (op->source ? headway(op->source) : all_headway),
                    "a receive with tag 0x%" PRIx64 "%s in space %" PRIu32 " waits for a message",
                    op->tag, mask, op->space);
    }
}

static void report_unmatched(struct report *report, struct matcher *matcher, bool tagged) {
    unsigned listed = 0;
    LIST_EACH (node, &matcher->unmatched) {
        const weft_message *message = message_of(node);
        if (listed++ == LISTED)
            break;
        report_about(report, message->source);
        if (tagged)
            report_wait(report, "message", false, (uintptr_t)message,
                        "its message of %" PRIu64 " bytes with tag 0x%" PRIx64 " in space %" PRIu32
                        " matches no receive",
                        message->length, message->tag, message->space);
        else
            report_wait(report, "message", false, (uintptr_t)message,
                        "its active message with id %" PRIu64 " has no handler", message->tag);
    }
}

static void report_waits(struct report *report, weft_worker *worker) {
    struct matcher *matcher = &worker->matchers[LANE_TAG];
    uint64_t all_headway = 0;
    unsigned listed = 0;
    LIST_EACH (node, &worker->all_peers) {
        all_headway += headway(CONTAINER_OF(node, weft_peer, all));
        report_peer_waits(report, CONTAINER_OF(node, weft_peer, all));
    }
    for (struct match_hash *hash = matcher->by_receive; hash < matcher->by_receive + MATCH_SHAPES;
         hash++)
        for (size_t i = 0; hash->count && i < hash->capacity; i++)
            report_receives(report, &hash->buckets[i], all_headway, &listed);
    report_receives(report, &matcher->posted, all_headway, &listed);
    report_about(report, NULL);
    if (worker->waiting.for_ops && !report->waits)
        report_wait(report, "other", true, all_headway,
                    "the program waits for an op such as a watch, a shrink or one on a stream");
    report_unmatched(report, matcher, true);
    report_unmatched(report, &worker->matchers[LANE_AM], false);
}

static void report_worker(struct report *report, weft_worker *worker) {
    char name[64];
    weft_fact heading = inquiry_heading(worker->identity, worker->context->settings.label, name);
    report->visit(report->user, &heading);
    for (int kind = 0; kind < EXTENSION_KINDS; kind++)
        if (worker->extensions[kind] && worker->extensions[kind]->describe)
            worker->extensions[kind]->describe(worker->extensions[kind], report);
    report_waits(report, worker);
    if (!report->waits_only)
        LIST_EACH (node, &worker->all_peers)
            report_peer(report, CONTAINER_OF(node, weft_peer, all));
}

weft_status weft_worker_describe(weft_worker *worker,
                                 void (*visit)(void *user, const weft_fact *fact), void *user) {
    if (!worker || !visit)
        return error_null(__func__, worker ? "function to call" : "worker");
    worker_enter(worker);
    weft_status status = worker->closed ? worker_closed_error(__func__) : WEFT_OK;
    if (status == WEFT_OK)
        report_worker(&(struct report){.visit = visit, .user = user}, worker);
    worker_leave(worker);
    return status;
}

/* ---- Inquiries and checkups ---- */

struct inquest {
    struct extension extension;
    weft_worker *worker;
    struct timer timer; /* runs while the teams call their rolls */
    int askers[ASKERS_MAX];
    unsigned asker_count;
    bool warning_due;
    struct map ages, earlier_ages; /* by a wait's state: how many checkups in a row have seen it */
};

static void tell_askers(void *user, const weft_fact *fact) {
    struct inquest *inquest = user;
    for (unsigned i = 0; i < inquest->asker_count; i++)
        inquiry_answer(&inquest->askers[i], inquest->worker->identity, fact);
}

static void inquest_stop(struct extension *extension) {
    struct inquest *inquest = CONTAINER_OF(extension, struct inquest, extension);
    worker_stop_timer(inquest->worker, &inquest->timer);
    while (inquest->asker_count)
        fd_close(&inquest->askers[--inquest->asker_count]);
    inquest->warning_due = false;
}

static void inquest_free(struct extension *extension) {
    map_free(&CONTAINER_OF(extension, struct inquest, extension)->ages);
    free(CONTAINER_OF(extension, struct inquest, extension));
}

struct warning {
    struct inquest *inquest;
    bool stands; /* a wait that called for it is still there */
    struct summary facts;
};

/* Waits that it tells of get no warning of their own. */
static void add_to_warning(void *user, const weft_fact *fact) {
    struct warning *warning = user;
    struct summary *facts = &warning->facts;
    if (fact->kind != WEFT_FACT_WAIT)
        return;
    uintptr_t age = (uintptr_t)map_get(&warning->inquest->ages, fact->count);
    warning->stands |= age > CHECKUPS_TO_WARN;
    if (age)
        (void)map_put(&warning->inquest->ages, fact->count, (void *)(age + CHECKUPS_TO_WARN + 1));
    (void)snprintf(facts->text + facts->length, sizeof facts->text - facts->length, "%s%s: %s",
                   facts->length ? ". " : "", fact->subject, fact->note);
    facts->length = strlen(facts->text);
}

static void conclude(struct timer *timer) {
    struct inquest *inquest = CONTAINER_OF(timer, struct inquest, timer);
    weft_worker *worker = inquest->worker;
    struct warning warning = {.inquest = inquest};
    if (inquest->asker_count)
        report_worker(&(struct report){.visit = tell_askers, .user = inquest}, worker);
    if (inquest->warning_due)
        report_worker(&(struct report){add_to_warning, &warning, .waits_only = true}, worker);
    if (warning.stands)
        log_line(LOG_WARN, "still waiting after %g s (see `weft info --pid %d`). %s",
                 (double)worker->context->settings.warn_ns / (double)SECOND, getpid(),
                 warning.facts.text);
    inquest_stop(&inquest->extension);
}

static void age_wait(void *user, const weft_fact *fact) {
    struct inquest *inquest = user;
    if (fact->kind != WEFT_FACT_WAIT)
        return;
    uintptr_t age = (uintptr_t)map_get(&inquest->earlier_ages, fact->count) + (fact->active != 0);
    if (age)
        (void)map_put(&inquest->ages, fact->count, (void *)age);
    inquest->warning_due |= fact->active && age == CHECKUPS_TO_WARN + 1;
}

void report_on_event(weft_worker *worker, struct event *event) {
    struct extension **slot = &worker->extensions[EXTENSION_INQUEST];
    struct inquest *inquest = *slot ? CONTAINER_OF(*slot, struct inquest, extension) : NULL;
    if (worker->closed || (!inquest && !(inquest = calloc(1, sizeof *inquest))))
        return;
    inquest->extension = (struct extension){.close = inquest_stop, .free = inquest_free};
    inquest->worker = worker;
    *slot = &inquest->extension;
    if (event->fd < 0) {
        inquest->earlier_ages = inquest->ages;
        inquest->ages = (struct map){0};
        report_worker(&(struct report){age_wait, inquest, .waits_only = true}, worker);
        map_free(&inquest->earlier_ages);
    } else if (inquest->asker_count < ASKERS_MAX) {
        inquest->askers[inquest->asker_count++] = event->fd;
        event->fd = -1;
    }
    if (timer_running(&inquest->timer) || !(inquest->asker_count || inquest->warning_due))
        return;
    struct extension *teams = worker->extensions[EXTENSION_TEAMS];
    if (teams && teams->call_rolls(teams, inquest->asker_count > 0))
        worker_start_timer(worker, &inquest->timer, ROLL_TIME, conclude);
    else
        conclude(&inquest->timer);
}

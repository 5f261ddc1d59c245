/* A worker's facts: counters, paths and waits. Waits are found by walking the queues, so an op
 * carries nothing for this. */
#include "core/report.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/log.h"
#include "cm/debug_socket.h"
#include "core/context.h"
#include "proto/msg/match.h"
#include "proto/msg/send.h"

enum {
    LISTED = 8,          /* ops or messages of each queue */
    SPINNING_POLLS = 64, /* idle ones in a row, after which a program is taken to be waiting */
};

/* ---- Facts ---- */

static void emit(struct report *report, weft_fact fact) {
    fact.subject = report->subject;
    fact.identity = report->identity;
    report->visit(report->user, &fact);
}

void report_wait(struct report *report, const char *name, bool active, uint64_t state,
                 const char *format, ...) {
    char note[REPORT_TEXT_MAX];
    va_list args;
    va_start(args, format);
    (void)vsnprintf(note, sizeof note, format, args);
    va_end(args);
    report->waits++;
    emit(report, (weft_fact){WEFT_FACT_WAIT, active, name, report->awaited, note, .count = state});
}

void report_count(struct report *report, const char *name, const char *path, uint64_t count) {
    emit(report, (weft_fact){WEFT_FACT_COUNTER, count != 0, name, path, "", .count = count});
}

void report_notes(struct report *report, const struct notes *notes) {
    for (const struct note *note = notes->first; note; note = note->next) {
        if (note->text)
            emit(report,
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
    uint64_t messages_sent = 0, bytes_sent = 0, messages_received = 0, bytes_received = 0;
    if (!peer->transport)
        return;
    for (int channel = 0; channel < CHANNELS; channel++) {
        messages_sent += peer->out[channel].sent.messages;
        bytes_sent += traffic_bytes(peer->out[channel].sent, peer->out[channel].credit);
        messages_received += peer->in[channel].received.messages;
        bytes_received += traffic_bytes(peer->in[channel].received, peer->in[channel].allowed);
    }
    report->subject = peer->name;
    report->identity = peer->identity;
    report_count(report, "messages sent", peer->transport, messages_sent);
    report_count(report, "bytes sent", peer->transport, bytes_sent);
    report_count(report, "messages received", peer->transport, messages_received);
    report_count(report, "bytes received", peer->transport, bytes_received);
    report_count(report, "unexpected messages", peer->transport, peer->unexpected);
    report_count(report, "unexpected depth", peer->transport, peer->most_messages);
    report_count(report, "credit stalls", peer->transport, peer->credit_stalls);
    report_count(report, "accesses by frames", peer->transport, peer->accesses);
    report_notes(report, &peer->notes);
}

struct summary {
    const char *path;
    size_t length;
    char text[REPORT_TEXT_MAX];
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

/* ---- Tags ---- */

void weft_worker_set_tag_reader(weft_worker *worker, weft_tag_reader read, void *user) {
    if (!worker)
        return;
    worker_enter(worker);
    worker->read_tag = read;
    worker->tag_reader_user = user;
    worker_leave(worker);
}

bool report_read_tag(const weft_worker *worker, uint32_t space, uint64_t tag, uint64_t ignore,
                     weft_tag_meaning *meaning) {
    if (!worker->read_tag)
        return false;
    *meaning = (weft_tag_meaning){.tag = -1, .sender = -1, .sender_in_job = -1};
    if (!worker->read_tag(worker->tag_reader_user, space, tag, ignore, meaning))
        return false;
    meaning->communicator[sizeof meaning->communicator - 1] = 0;
    meaning->call[sizeof meaning->call - 1] = 0;
    return true;
}

/* What follows the words "a receive" or "a send", and who sends. */
struct tag_words {
    char tag[192];
    char sender[96]; /* "" if only the peer can tell */
    int sender_in_job;
};

static struct tag_words words_for_tag(const weft_worker *worker, uint32_t space, uint64_t tag,
                                      uint64_t ignore) {
    struct tag_words words = {.sender_in_job = -1};
    weft_tag_meaning meaning;
    if (!report_read_tag(worker, space, tag, ignore, &meaning)) {
        char mask[48] = "";
        if (ignore)
            (void)snprintf(mask, sizeof mask, " under mask 0x%" PRIx64, ~ignore);
        (void)snprintf(words.tag, sizeof words.tag, " with tag 0x%" PRIx64 "%s in space %" PRIu32,
                       tag, mask, space);
        return words;
    }
    if (*meaning.call)
        (void)snprintf(words.tag, sizeof words.tag, " for %s on %s", meaning.call,
                       meaning.communicator);
    else if (meaning.tag < 0)
        (void)snprintf(words.tag, sizeof words.tag, " with any tag on %s", meaning.communicator);
    else
        (void)snprintf(words.tag, sizeof words.tag, " with tag %" PRId64 " on %s", meaning.tag,
                       meaning.communicator);
    words.sender_in_job = meaning.sender_in_job;
    if (meaning.sender_in_job >= 0)
        (void)snprintf(words.sender, sizeof words.sender, "rank %d", meaning.sender_in_job);
    else if (meaning.sender >= 0)
        (void)snprintf(words.sender, sizeof words.sender, "rank %d of %s", meaning.sender,
                       meaning.communicator);
    else
        strcpy(words.sender, "any rank");
    return words;
}

/* ---- Waits ---- */

/* An idle server has receives posted too, but it waits for no op and does not spin. */
static bool program_waits(const weft_worker *worker) {
    return worker->waiting.for_ops || worker->waiting.idle_polls >= SPINNING_POLLS;
}

/* Grows with all that moves but the teams' messages, which go on around a collective that hangs. */
static uint64_t traffic_count(const weft_peer *peer) {
    uint64_t sum = peer->paths.landed + peer->accesses;
    for (int channel = 0; channel < CHANNEL_TEAM; channel++)
        sum += peer->out[channel].sent.messages + peer->in[channel].received.messages;
    return sum;
}

static void report_awaits(struct report *report, int rank) {
    *report->awaited = 0;
    if (rank >= 0)
        (void)snprintf(report->awaited, sizeof report->awaited, "%d", rank);
}

static void report_about(struct report *report, const weft_peer *peer) {
    report->subject = peer ? peer->name : "any peer";
    report->identity = peer ? peer->identity : 0;
    report_awaits(report, peer ? peer->rank : -1);
}

static void report_op(struct report *report, struct op *op, const char *name, const char *cause) {
    struct tag_words words = {0};
    uint64_t tag;
    if (send_tag(op, &tag)) {
        if (op->channel == CHANNEL_TEAM)
            return;
        name = "send";
        if (op->channel == CHANNEL_TAG && op->worker->read_tag)
            words = words_for_tag(op->worker, op->space, tag, 0);
        else
            (void)snprintf(words.tag, sizeof words.tag, " with tag 0x%" PRIx64, tag);
    }
    report_about(report, op->peer);
    report_wait(report, name, program_waits(op->worker),
                hash_u64((uintptr_t)op) + traffic_count(op->peer),
                "a %s of %" PRIu64 " bytes%s waits for %s", name, op->span.length, words.tag,
                op->peer->status == WEFT_PENDING ? "the connection" : cause);
}

static void report_first(struct report *report, struct list *queue, const char *name,
                         const char *cause) {
    if (!list_empty(queue) && !(op_of(queue->next)->bits & OP_NUMBERED))
        report_op(report, op_of(queue->next), name, cause);
}

static void report_peer_waits(struct report *report, weft_peer *peer) {
    for (int channel = 0; channel < CHANNEL_TEAM; channel++)
        report_first(report, &peer->out[channel].queue, "send",
                     peer->out[channel].asked ? "credit: the peer is full of unmatched messages"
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

static void report_receives(struct report *report, struct list *posted, uint64_t all_traffic,
                            unsigned *listed) {
    for (struct list *node = posted->next; node != posted && *listed < LISTED; node = node->next) {
        const struct op *op = op_of(node);
        if (op->bits & OP_MULTISHOT)
            continue;
        struct tag_words words = words_for_tag(op->worker, op->space, op->tag, ~op->mask);
        ++*listed;
        report_about(report, op->source);
        if (!op->source && *words.sender) {
            report->subject = words.sender;
            report_awaits(report, words.sender_in_job);
        }
        report_wait(report, "receive", program_waits(op->worker),
                    hash_u64((uintptr_t)op) +
                        (op->source ? traffic_count(op->source) : all_traffic),
                    "a receive%s waits for a message", words.tag);
        report_about(report, NULL);
    }
}

static void report_unmatched(struct report *report, struct matcher *matcher, bool tagged) {
    unsigned listed = 0;
    LIST_EACH (node, &matcher->unmatched) {
        const weft_message *message = message_of(node);
        if (listed++ == LISTED)
            break;
        report_about(report, message->source);
        report_awaits(report, -1);
        if (tagged)
            report_wait(
                report, "message", false, (uintptr_t)message,
                "its message of %" PRIu64 " bytes%s matches no receive", message->length,
                words_for_tag(message->source->worker, message->space, message->tag, 0).tag);
        else
            report_wait(report, "message", false, (uintptr_t)message,
                        "its active message with id %" PRIu64 " has no handler", message->tag);
    }
}

static void report_waits(struct report *report, weft_worker *worker) {
    struct matcher *matcher = &worker->matchers[CHANNEL_TAG];
    uint64_t all_traffic = 0;
    unsigned listed = 0;
    LIST_EACH (node, &worker->all_peers) {
        all_traffic += traffic_count(CONTAINER_OF(node, weft_peer, all));
        report_peer_waits(report, CONTAINER_OF(node, weft_peer, all));
    }
    for (struct match_hash *hash = matcher->by_receive; hash < matcher->by_receive + MATCH_SHAPES;
         hash++)
        for (size_t i = 0; hash->count && i < hash->capacity; i++)
            report_receives(report, &hash->buckets[i], all_traffic, &listed);
    report_receives(report, &matcher->posted, all_traffic, &listed);
    report_about(report, NULL);
    if (worker->waiting.for_ops && !report->waits)
        report_wait(report, "other", true, all_traffic,
                    "the program waits for an op such as a watch or one on a stream");
    report_unmatched(report, matcher, true);
    report_unmatched(report, &worker->matchers[CHANNEL_AM], false);
}

void report_worker(struct report *report, weft_worker *worker) {
    struct heading_text text;
    weft_fact heading =
        debug_query_heading(worker->identity, worker->context->settings.label, &text);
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

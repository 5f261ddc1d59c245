/* Tagged and active messages, and watches. A message carries the index of its job: as immediate
 * data, or, if it is short, in its first two bytes. */
#include <string.h>

#include "random/heap.h"
#include "random/program.h"

enum { SPACES = 2, AM_IDS = 2, BARE_LEAST = 2, BARE_MOST = 32 };

static uint64_t tag_count;

static const uint8_t *content_of(const struct job *send) {
    return text + (send - jobs) * 17;
}

static bool holds_content(const uint8_t *bytes, const struct job *send, uint64_t size) {
    uint64_t skipped = send->flags & WEFT_HAS_DATA ? 0 : min_u64(size, BARE_LEAST);
    return !memcmp(bytes + skipped, content_of(send) + skipped, size - skipped);
}

static uint64_t data_of(const struct job *send) {
    uint64_t index = (uint64_t)(send - jobs);
    return !(send->flags & WEFT_HAS_DATA) ? 0 : index % 3 ? index : index << 40 | index;
}

static struct job *identify(uint32_t flags, uint64_t data, const uint8_t *body) {
    return job_at(flags & WEFT_HAS_DATA ? (uint32_t)data : (uint64_t)(body[0] | body[1] << 8));
}

static bool fits(const struct job *recv, const struct job *send) {
    return send->kind == SEND && recv->at == send->other && recv->space == send->space &&
           (recv->other == ANY || recv->other == send->at) &&
           !((recv->tag ^ send->tag) & ~recv->ignore);
}

static void pair(struct job *recv, struct job *send) {
    require(send, send->kind <= AM_SEND && !send->partner && send->other == recv->at);
    require(send, !send->withdrawn);
    require(recv, recv->matcher ? fits(recv->matcher, send) : send->kind == AM_SEND);
    require(recv, !recv->foretold || recv->foretold == send);
    send->partner = recv;
    recv->partner = send;
}

/* ---- Sends ---- */

static void post_send(enum kind kind, int at, int to, uint64_t size, bool may_wait) {
    static const uint64_t ways[] = {0, 0, 0, WEFT_NOW, WEFT_DELIVERED, WEFT_MATCHED};
    struct job *job = job_add(kind, at, to, NULL);
    bool bare = size >= BARE_LEAST && size <= BARE_MOST && !one_in(3);
    job->flags = ways[random_below(may_wait ? COUNT_OF(ways) : 1)] | (bare ? 0 : WEFT_HAS_DATA);
    job->tag = random_below(kind == SEND ? tag_count : AM_IDS);
    job->space = kind == SEND && one_in(8);
    if (kind == AM_SEND && one_in(2))
        job->header_length = (uint32_t)random_below(one_in(8) ? WEFT_MAX_HEADER + 1 : 40);
    weft_send_args args = {sizeof args,  job->flags, job_equip(job, size), job->tag,
                           data_of(job), job->space, job->header_length,   content_of(job) + 1};
    memcpy(job->bytes, content_of(job), size);
    if (bare)
        memcpy(job->bytes, &(uint16_t){(uint16_t)(job - jobs)}, BARE_LEAST);
    weft_peer *peer = peer_at(at, to);
    if (!job->flags && !job->space && !job->header_length)
        job_posted(job, kind == SEND ? weft_send(peer, job->bytes, size, job->tag, &job->op)
                                     : weft_am_send(peer, job->tag, job->bytes, size, &job->op));
    else
        job_posted(job, (kind == SEND ? weft_send_with : weft_am_send_with)(peer, &args, &job->op));
}

/* ---- Receives ---- */

static void check_receive(struct job *job) {
    const weft_op *op = &job->op;
    bool whole = op->status == WEFT_OK || op->status == WEFT_ERR_TRUNCATED;
    if (!job->partner && (whole || op->data))
        pair(job, identify(op->flags, op->data, job->bytes));
    if (!whole)
        return;
    const struct job *send = job->partner;
    require(job, player_of(op->source) == send->at && op->tag == send->tag);
    require(job, op->length == send->size && op->data == data_of(send));
    require(job, (op->status == WEFT_OK) == (send->size <= job->size));
    require(job, holds_content(job->bytes, send, min_u64(send->size, job->size)));
}

static void check_envelope(const struct job *send, const weft_envelope *envelope) {
    require(send, player_of(envelope->source) == send->at && envelope->tag == send->tag);
    require(send, envelope->length == send->size && envelope->data == data_of(send));
    require(send, envelope->header_length == send->header_length);
    require(send, !send->header_length ||
                      !memcmp(envelope->header, content_of(send) + 1, send->header_length));
    require(send, !envelope->body || holds_content(envelope->body, send, send->size));
}

void messages_end_hold(struct job *job) {
    weft_message *message = job->held;
    job->held = NULL;
    if (one_in(program.draining ? 2 : 6)) {
        weft_message_release(message);
        job->status = WEFT_OK;
        return;
    }
    weft_buffer buffer = job_equip(job, job->partner->size >> (one_in(8) ? random_below(20) : 0));
    job_posted(job, weft_message_recv(message, &buffer, &job->op));
}

static void hold(struct job *job, weft_message *message, const weft_envelope *envelope) {
    pair(job, identify(envelope->flags, envelope->data, envelope->body));
    check_envelope(job->partner, envelope);
    job->held = message;
    if (program.draining || !one_in(3))
        messages_end_hold(job);
}

static void on_active(void *user, weft_message *message, const weft_envelope *envelope) {
    int at = (int)((struct player *)user - program.players);
    hold(job_add(HELD, at, ANY, check_receive), message, envelope);
}

static void on_standing(void *user, weft_message *message, const weft_envelope *envelope) {
    struct job *multishot = user, *job = job_add(HELD, multishot->at, ANY, check_receive);
    require(multishot, multishot->running);
    job->matcher = multishot;
    hold(job, message, envelope);
}

static weft_recv_args pattern_of(struct job *job) {
    job->matcher = job;
    return (weft_recv_args){.size = sizeof(weft_recv_args),
                            .source = peer_at(job->at, job->other),
                            .tag = job->tag,
                            .ignore = job->ignore,
                            .space = job->space};
}

static void post_standing(struct job *job) {
    weft_recv_args args = pattern_of(job);
    job->kind = STANDING;
    job->check = NULL;
    args.handler = on_standing;
    job_equip(job, 0);
    job_posted(job, weft_recv_with(worker_at(job->at), &args, &job->op));
}

/* Mostly made to fit a recent message. */
static struct job *receive_new(int at, uint64_t *size) {
    static const uint64_t ignores[] = {0, 0, 0, 1, 2, 5, 12, ~(uint64_t)1, WEFT_ANY_TAG};
    struct job *send = program.end - random_below(one_in(2) ? 200 : 10);
    while (--send > jobs && (send->kind != SEND || send->other != at || send->partner))
        continue;
    bool aimed = send > jobs && !one_in(4);
    int from = aimed ? send->at : (at + program.size - !one_in(4)) % program.size;
    struct job *job = job_add(RECV, at, one_in(3) ? ANY : from, check_receive);
    job->tag = aimed ? send->tag : random_below(tag_count);
    job->space = aimed ? send->space : one_in(8);
    job->ignore = ignores[random_below(tag_count > 8 && !one_in(8) ? 4 : COUNT_OF(ignores))];
    *size = max_u64(BARE_LEAST, aimed && !one_in(8) ? send->size : random_size());
    return job;
}

static void post_receive(int at) {
    uint64_t size;
    struct job *job = receive_new(at, &size);
    weft_recv_args args = pattern_of(job);
    weft_envelope envelope;
    weft_message *claimed = NULL;
    if (one_in(40)) {
        post_standing(job);
        return;
    }
    if (one_in(3) &&
        weft_probe(worker_at(at), &args, &envelope, one_in(2) ? &claimed : NULL) == WEFT_OK) {
        if (claimed) {
            job->kind = HELD;
            hold(job, claimed, &envelope);
            return;
        }
        if (envelope.flags & WEFT_HAS_DATA)
            check_envelope(job->foretold = identify(envelope.flags, envelope.data, NULL),
                           &envelope);
        size = max_u64(BARE_LEAST, envelope.length);
    }
    args.flags = job->flags = one_in(10) ? WEFT_NOW : 0;
    args.buffer = job_equip(job, size);
    if (!job->flags && !job->ignore && !job->space)
        job_posted(job,
                   weft_recv(worker_at(at), args.source, job->bytes, size, job->tag, &job->op));
    else
        job_posted(job, weft_recv_with(worker_at(at), &args, &job->op));
}

/* ---- Steps ---- */

static void set_handler(int at, uint64_t id, weft_handler handler) {
    weft_status status = weft_am_handle(worker_at(at), id, handler, &program.players[at]);
    require(jobs, status == WEFT_OK || (status == WEFT_ERR_NO_MEMORY && heap.failures));
}

static void post_watch(int at, int other) {
    struct job *job = job_add(WATCH, at, other, NULL);
    job_equip(job, 0);
    job_posted(job, weft_peer_watch(peer_at(at, other), &job->op));
}

static void open_messages(void) {
    tag_count = one_in(2) ? 3 : 40;
    for (int at = 0; at < program.size; at++)
        set_handler(at, 0, on_active);
}

static void step(int at) {
    uint64_t choice = random_below(40);
    /* Now and then so many that matching takes to its hashes. */
    for (uint64_t count = one_in(60) ? 30 : 1; count; count--) {
        if (choice < 20)
            post_send(choice < 15 ? SEND : AM_SEND, at, random_other(at),
                      count > 1 ? random_below(40) : random_size(), true);
        else if (choice < 38)
            post_receive(at);
    }
    if (choice == 38)
        set_handler(at, random_below(AM_IDS), one_in(3) ? NULL : on_active);
    else if (choice == 39)
        post_watch(at, random_other(at));
}

void messages_flood(int at, int to) {
    post_send(SEND, at, to, one_in(8) ? random_size() : 16000, one_in(8));
}

/* ---- Rules ---- */

/* Whether a message must find a receive, if one fits. */
static bool stands(const struct job *send) {
    return (send->status == WEFT_OK || (send->status == WEFT_PENDING && alive(send->at))) &&
           !deaf(send->other, send->at);
}

static bool waits(const struct job *recv) {
    return (recv->kind == RECV || recv->kind == STANDING) && recv->running;
}

static void check_nothing_is_stuck(void) {
    EACH_JOB (job) {
        if (job->kind > WATCH || !alive(job->at))
            continue;
        if (job->kind == SEND && (job->flags & WEFT_MATCHED) && job->status == WEFT_OK)
            require(job, job->partner || !alive(job->other));
        if (!waits(job))
            continue;
        require(job, !job->op.data);
        EACH_JOB (send)
            require(job, !(fits(job, send) && !send->partner && stands(send)));
    }
}

/* At rest. A message that is answered as it arrives may have been there before its cancel, and an
 * active one may have been on its way to a handler that was then removed. */
static void note_withdrawals(void) {
    EACH_JOB (job)
        if (job->kind == SEND && !(job->flags & WEFT_DELIVERED) &&
            (job->status == WEFT_ERR_CANCELLED || job->status == WEFT_ERR_TIMEOUT))
            job->withdrawn = !severed(job->at, job->other);
}

/* Receives all that is left. */
static void drain(void) {
    program.faults[DEADLINES] = false;
    for (int at = 0; at < program.size; at++) {
        for (uint64_t id = 0; alive(at) && id < AM_IDS; id++)
            set_handler(at, id, on_active);
        for (uint32_t space = 0; alive(at) && space < SPACES; space++) {
            struct job *job = job_add(STANDING, at, ANY, NULL);
            job->ignore = WEFT_ANY_TAG;
            job->space = space;
            post_standing(job);
        }
    }
    EACH_JOB (job)
        if (job->kind == HELD && job->held && program.players[job->at].fate != KILLED)
            messages_end_hold(job);
    come_to_rest();
}

static void check_status_is_explained(const struct job *job) {
    const struct job *partner = job->partner;
    if (job->status == WEFT_PENDING)
        require(job, (waits(job) || job->kind == WATCH) && !partner &&
                         (job->other == ANY || !severed(job->at, job->other) ||
                          program.players[job->other].closed_on[job->at] || heap.failures));
    else if (job->status == WEFT_ERR_CANCELLED && !job->disturbed)
        require(job, heap.failures ||
                         (partner ? partner->disturbed || partner->status == WEFT_ERR_REVOKED
                                  : program.players[job->other].fate == KILLED ||
                                        has_entered_shrink(job->at)));
    else if (job->status == WEFT_OK)
        require(job, job->kind != STANDING && job->kind != WATCH);
    else if (job->status != WEFT_ERR_TRUNCATED)
        require(job, job_excused(job));
}

/* It overtook no message, and its receive overtook no receive. */
static void check_order(const struct job *send) {
    const struct job *recv = send->partner, *matcher = recv->matcher;
    EACH_JOB (job) {
        if (job < send && job->kind == send->kind && job->at == send->at &&
            job->other == send->other && (matcher ? fits(matcher, job) : job->tag == send->tag)) {
            const struct job *taker = job->partner;
            require(send, !taker                      ? !stands(job)
                          : taker->matcher == matcher ? taker < recv
                                                      : taker->matcher < matcher);
        }
        if (matcher && job < matcher && waits(job) && alive(job->at))
            require(job, !fits(job, send) || (job->other != ANY && severed(job->at, job->other)));
    }
}

static void finish(void) {
    come_to_rest();
    check_nothing_is_stuck();
    note_withdrawals();
    drain();
    EACH_JOB (job) {
        if (job->kind > WATCH || job->kind == STREAM_SEND || job->kind == STREAM_RECV)
            continue;
        if (program.players[job->at].fate != KILLED)
            check_status_is_explained(job);
        if (job->kind <= AM_SEND && job->partner && alive(job->other))
            check_order(job);
        else if (job->kind <= AM_SEND)
            require(job, !stands(job));
    }
}

static void close_messages(void) {
    EACH_JOB (job)
        if (job->kind == HELD)
            weft_message_release(job->held);
}

const struct traffic_kind messages = {open_messages, step, finish, close_messages};

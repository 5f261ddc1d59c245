/* One-sided access. Each pair has a region that only its origin touches. The nth put there writes
 * the text plus n, so every byte tells which put it is from. Each worker also has counters, to
 * which all add 1. */
#include <string.h>

#include "coll/sample.h"
#include "random/program.h"

enum { WINDOW_SIZE = 40000, COUNTERS = 300, NOTICE = 99, NO_KEY = 1 << 20 };

static struct window {
    weft_region *region;
    uint8_t *bytes;
    uint8_t *last_bytes; /* a copy from when the region was closed, or NULL */
    uint64_t key;
    uint8_t puts;
    uint64_t unfenced_from, unfenced_to; /* covers all accesses since the last fence */
} windows[WORKERS_MOST][WORKERS_MOST], counters[WORKERS_MOST];

static uint64_t ones[COUNTERS];

static uint64_t key_of(struct window *window, int owner, uint64_t size) {
    if (!window->bytes) {
        window->bytes = scratch(size);
        if (window == &counters[owner])
            memset(window->bytes, 0, size);
        else
            memcpy(window->bytes, text, size);
        window->key = (uint64_t)(program.end - jobs);
        sim_spared++;
        assert_ok(
            weft_region_open(sim_context(program.sim),
                             WEFT_ARGS(weft_region_args, .flags = WEFT_CHOSEN_KEY,
                                       .base = window->bytes, .length = size, .key = window->key),
                             &window->region));
        sim_spared--;
    }
    return window->key;
}

static struct window *window_of(const struct job *job) {
    return &windows[job->at][job->other];
}

static bool may_be_refused(const struct job *job) {
    return job->forbidden || (job->kind <= GET && window_of(job)->last_bytes);
}

static void check_visible(const struct job *put) {
    const uint8_t *bytes = window_of(put)->bytes;
    uint8_t least = UINT8_MAX;
    for (uint64_t at = put->offset; at < put->offset + put->size; at++)
        least = (uint8_t)min_u64(least, (uint8_t)(bytes[at] - text[at]));
    require(put, least >= put->serial);
}

static void on_notice(void *user, weft_message *message, const weft_envelope *envelope) {
    uint64_t index;
    assert_int_equal(envelope->header_length, sizeof index);
    memcpy(&index, envelope->header, sizeof index);
    struct job *job = job_at(index);
    require(job, job->notifies && !job->noticed && !job->forbidden);
    require(job, user == &program.players[job->other]);
    job->noticed = true;
    if (job->kind == PUT)
        check_visible(job);
    weft_message_release(message);
}

static void check_access(struct job *job) {
    if (job->status != WEFT_OK || job->forbidden)
        return;
    if (job->kind != PUT)
        job->kept = memcpy(scratch(job->size), job->bytes, job->size);
    else if (job->flags & WEFT_DELIVERED)
        check_visible(job);
}

/* The same range, in pieces. */
static weft_status post_batch(struct job *job, const weft_rma_args *args) {
    uint64_t length = min_u64(job->size, 8 + random_below(job->size)), count = job->size / length;
    weft_pieces list[] = {
        {job->bytes, args->key, args->offset, length, count, (int64_t)length, (int64_t)length},
        {job->bytes + count * length, args->key, args->offset + count * length,
         .length = job->size % length}};
    weft_batch *batch;
    sim_spared++;
    assert_ok(weft_batch_open(list, COUNT_OF(list), &batch));
    sim_spared--;
    weft_status status = (job->kind == PUT ? weft_batch_put : weft_batch_get)(
        peer_at(job->at, job->other), batch,
        WEFT_ARGS(weft_batch_args, .flags = job->flags, .notice = args->notice), &job->op);
    weft_batch_close(batch);
    return status;
}

static void fence_if_needed(const struct job *job) {
    struct window *window = window_of(job);
    if (job->offset < window->unfenced_to && job->offset + job->size > window->unfenced_from) {
        assert_ok(weft_fence(worker_at(job->at), peer_at(job->at, one_in(4) ? ANY : job->other)));
        window->unfenced_to = 0;
    }
    window->unfenced_from =
        window->unfenced_to ? min_u64(window->unfenced_from, job->offset) : job->offset;
    window->unfenced_to = max_u64(window->unfenced_to, job->offset + job->size);
}

static void post_access(enum kind kind, int at, int other) {
    static const uint64_t ways[] = {0, 0, 0, WEFT_NOW, WEFT_DELIVERED};
    struct window *window = &windows[at][other];
    if (window->puts == UINT8_MAX)
        return;
    struct job *job = job_add(kind, at, other, check_access);
    weft_rma_args args = {.size = sizeof args, .key = key_of(window, other, WINDOW_SIZE)};
    args.flags = job->flags = ways[random_below(COUNT_OF(ways))];
    args.buffer = job_equip(job, random_size() % WINDOW_SIZE);
    args.offset = job->offset =
        random_below(one_in(2) ? 100 : WINDOW_SIZE) % (WINDOW_SIZE - job->size);
    job->index = (uint64_t)(job - jobs);
    job->notifies = job->flags != WEFT_NOW && one_in(6);
    weft_notice notice = {NOTICE, &job->index, sizeof job->index};
    args.notice = job->notifies ? &notice : NULL;
    job->serial = window->puts += kind == PUT;
    for (uint64_t i = 0; kind == PUT && i < job->size; i++)
        job->bytes[i] = text[job->offset + i] + job->serial;
    fence_if_needed(job);
    job->forbidden = one_in(30);
    if (job->forbidden && one_in(2))
        args.key = NO_KEY;
    else if (job->forbidden)
        args.offset = WINDOW_SIZE + 1 - job->size;
    if (job->size && job->flags != WEFT_NOW && !job->forbidden && one_in(5))
        job_posted(job, post_batch(job, &args));
    else
        job_posted(job, (kind == PUT ? weft_put_with : weft_get_with)(peer_at(at, other), &args,
                                                                      &job->op));
}

/* Its size is that of the values fetched, and its offset the number of counters. */
static void post_add(int at, int other) {
    struct job *job = job_add(ADD, at, other, check_access);
    job->offset = 1 + random_below(one_in(4) ? COUNTERS : 2);
    job_equip(job, one_in(3) ? 0 : job->offset * sizeof *ones);
    job_posted(job,
               weft_atomic_with(peer_at(at, other),
                                WEFT_ARGS(weft_atomic_args, .kind = WEFT_ATOMIC_ADD,
                                          .type = WEFT_U64, .count = job->offset, .operand = ones,
                                          .old = job->size ? job->bytes : NULL,
                                          .key = key_of(&counters[other], other, sizeof ones)),
                                &job->op));
}

static bool covers(const struct job *flush, const struct job *job) {
    return job->kind >= PUT && job->kind <= ADD && job->at == flush->at && job < flush &&
           (flush->other == ANY || flush->other == job->other);
}

static void check_flush(struct job *flush) {
    EACH_JOB (job) {
        /* A loss is reported only once. */
        if (flush->status != WEFT_OK || !covers(flush, job) ||
            (flush->other == ANY && severed(job->at, job->other)))
            continue;
        if (job->kind == PUT && job->status == WEFT_OK && !may_be_refused(job) && !job->flushed)
            check_visible(job);
        job->flushed = true;
    }
}

static void post_flush(int at, int other) {
    struct job *job = job_add(FLUSH, at, other, check_flush);
    job_equip(job, 0);
    job_posted(job, weft_flush(worker_at(at), peer_at(at, other), &job->op));
}

static void close_window(struct window *window) {
    if (!window->region)
        return;
    weft_region_close(window->region);
    window->region = NULL;
    window->last_bytes = memcpy(scratch(WINDOW_SIZE), window->bytes, WINDOW_SIZE);
}

static void open_accesses(void) {
    memset(windows, 0, sizeof windows);
    memset(counters, 0, sizeof counters);
    for (int i = 0; i < COUNTERS; i++)
        ones[i] = 1;
    for (int at = 0; at < program.size; at++)
        assert_ok(weft_am_handle(worker_at(at), NOTICE, on_notice, &program.players[at]));
}

static void step(int at) {
    uint64_t choice = random_below(10);
    int other = random_other(at);
    if (program.faults[GOODBYES] && one_in(30))
        close_window(&windows[at][other]);
    else if (choice < 7)
        post_access(choice < 4 ? PUT : GET, at, other);
    else if (choice < 9)
        post_add(at, other);
    else
        post_flush(at, one_in(3) ? ANY : other);
}

/* ---- Rules ---- */

/* For each byte, the first and the last put that it may be from. */
static uint8_t earliest[WINDOW_SIZE], latest[WINDOW_SIZE];

static void check_bytes(const struct job *job, const uint8_t *bytes, uint64_t offset,
                        uint64_t size) {
    bool good = true;
    for (uint64_t at = offset; at < offset + size; at++) {
        uint8_t serial = *bytes++ - text[at];
        good &= (serial >= earliest[at]) & (serial <= latest[at]);
    }
    require(job, good);
}

static void check_window(int at, int other) {
    memset(earliest, 0, sizeof earliest);
    memset(latest, 0, sizeof latest);
    EACH_JOB (job) {
        if ((job->kind != PUT && job->kind != GET) || job->at != at || job->other != other ||
            job->forbidden || job->status == WEFT_AGAIN)
            continue;
        if (job->kind == PUT)
            memset(latest + job->offset, job->serial, job->size);
        if (job->kind == PUT && job->status == WEFT_OK)
            memset(earliest + job->offset, job->serial, job->size);
        else if (job->status == WEFT_OK)
            check_bytes(job, job->kept, job->offset, job->size);
    }
    const struct window *window = &windows[at][other];
    if (window->last_bytes)
        require(jobs, !memcmp(window->bytes, window->last_bytes, WINDOW_SIZE));
    else if (!deaf(other, at))
        check_bytes(jobs, window->bytes, 0, WINDOW_SIZE);
}

static uint64_t fetched(const struct job *add) {
    return *(const uint64_t *)add->kept;
}

static bool has_fetched(const struct job *job, int owner) {
    return job->kind == ADD && job->other == owner && job->status == WEFT_OK && job->size;
}

static void check_counters(int owner) {
    uint64_t least[COUNTERS] = {0}, most[COUNTERS] = {0};
    EACH_JOB (add) {
        if (add->kind != ADD || add->other != owner)
            continue;
        for (uint64_t i = 0; i < add->offset; i++) {
            least[i] += add->status == WEFT_OK && !deaf(owner, add->at);
            most[i]++;
        }
        for (const struct job *job = jobs + 1; has_fetched(add, owner) && job < add; job++)
            if (has_fetched(job, owner))
                require(add, job->at == add->at ? fetched(job) < fetched(add)
                                                : fetched(job) != fetched(add));
    }
    const uint64_t *values = (const uint64_t *)counters[owner].bytes;
    for (int i = 0; i < COUNTERS; i++)
        require(jobs, values[i] >= least[i] && values[i] <= most[i]);
}

/* A put that ended before its refusal was known leaves that to a flush. */
static bool left_to_flush(const struct job *job) {
    return job->kind == PUT && may_be_refused(job) && !(job->flags & WEFT_DELIVERED) &&
           !job->notifies;
}

/* The gets of a one-sided collective are accesses too, whose loss a flush of all peers reports. */
static bool failed_in_gets(const struct job *flush, const struct job *job) {
    if (job->kind != COLLECTIVE || job->at != flush->at || job > flush || flush->other != ANY)
        return false;
    const char *algorithm = job->sample->recipe.algorithm;
    return job->status != WEFT_OK && algorithm && strcmp(algorithm, "one_sided") == 0;
}

static void check_status_is_explained(const struct job *job) {
    bool refusal = false, loss = false, reported = false;
    for (const struct job *other = jobs + 1; other < program.end; other++) {
        if (job->kind == FLUSH && covers(job, other)) {
            refusal |= left_to_flush(other);
            loss |= severed(other->at, other->other);
        }
        loss |= job->kind == FLUSH && failed_in_gets(job, other);
        reported |= other->kind == FLUSH && covers(other, job) && other->status != WEFT_OK;
    }
    if (job->kind == FLUSH)
        require(job,
                job->status == WEFT_OK || job_excused(job) ||
                    (job->status == WEFT_ERR_DENIED ? refusal : job->status < WEFT_OK && loss));
    else if (job->status == WEFT_OK)
        require(job, (!job->forbidden || (left_to_flush(job) && (reported || !alive(job->at)))) &&
                         (job->noticed == job->notifies || deaf(job->other, job->at)));
    else
        require(job, job->status == WEFT_ERR_DENIED ? may_be_refused(job) : job_excused(job));
}

static void finish(void) {
    program.faults[DEADLINES] = false;
    for (int at = 0; at < program.size; at++)
        for (int other = 0; alive(at) && other < program.size; other++)
            if (windows[at][other].bytes)
                post_flush(at, other);
    come_to_rest();
    EACH_JOB (job)
        if (job->kind >= PUT && job->kind <= FLUSH && program.players[job->at].fate != KILLED)
            check_status_is_explained(job);
    for (int at = 0; at < program.size; at++) {
        for (int other = 0; other < program.size; other++)
            if (windows[at][other].bytes)
                check_window(at, other);
        if (counters[at].region)
            check_counters(at);
    }
}

static void close_accesses(void) {
    for (int at = 0; at < program.size; at++) {
        for (int other = 0; other < program.size; other++)
            weft_region_close(windows[at][other].region);
        weft_region_close(counters[at].region);
    }
}

const struct traffic_kind accesses = {open_accesses, step, finish, close_accesses};

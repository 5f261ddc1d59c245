/* Random programs on a few simulated workers: tagged and active messages and streams, with cancels,
 * deadlines, pauses and a death. Each run is then judged by rules that hold for any timing. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include <weft/weft.h>

#include "sim/sim.h"
#include "support/test.h"

enum {
    RUNS = SANITIZED ? 30 : 120,
    STEPS = 500,
    WORKERS = 3,
    TAGS = 4,
    SIZE_MOST = 150000,
    TEXT_SIZE = 1 << 20
};
enum { JOBS_MOST = 4 * STEPS, ANY = -1, NOBODY = -2 };

enum kind { SEND, AM_SEND, STREAM_SEND, RECV, AM_RECV, STREAM_RECV };

/* An op, or a held active message. Its index is its place in the order of posts, and a message
 * carries that index as its immediate data. */
struct job {
    enum kind kind;
    int at, other;
    uint64_t tag, ignore, size, flags;
    weft_op *op; /* NULL once it has ended */
    uint8_t *bytes;
    weft_layout layout;
    weft_iovec pieces[2];
    weft_message *held;
    bool may_end_early;
    weft_status status;
    uint64_t length;
    struct job *partner; /* the receive of a message, and the message of a receive */
};

static struct {
    uint64_t seed;
    struct sim *sim;
    weft_worker *workers[WORKERS];
    weft_peer *peers[WORKERS][WORKERS];
    uint64_t streamed[WORKERS][WORKERS];
    int dead;
    struct job jobs[JOBS_MOST], *end;
} run;

static uint8_t text[TEXT_SIZE];

/* NOLINTNEXTLINE(bugprone-macro-parentheses): it declares `each` */
#define EACH_JOB(each) for (struct job *each = run.jobs + 1; each < run.end; each++)
#define require(job, rule) ((rule) ? (void)0 : broken(job, #rule, __LINE__))

static _Noreturn void broken(const struct job *job, const char *rule, int line) {
    test_fail_at(__FILE__, line, "run %" PRIu64 ": job %td, of kind %d and %s, breaks %s", run.seed,
                 job - run.jobs, job->kind, weft_status_name(job->status), rule);
}

static const uint8_t *content_of(const struct job *message) {
    return text + (message - run.jobs) * 101;
}

static bool fits(const struct job *recv, const struct job *send) {
    return recv->kind == RECV && send->kind == SEND && recv->at == send->other &&
           (recv->other == ANY || recv->other == send->at) &&
           !((recv->tag ^ send->tag) & ~recv->ignore);
}

static void pair(struct job *recv, uint64_t index) {
    require(recv, index > 0 && index < (uint64_t)(run.end - run.jobs));
    struct job *send = &run.jobs[index];
    require(send, !send->partner && send->other == recv->at);
    send->partner = recv;
    recv->partner = send;
}

/* The op and its buffer are spoiled and freed at once, so that any later use shows. */
static void on_end(weft_op *op) {
    struct job *job = op->user;
    require(job, job->op == op && op->status != WEFT_PENDING);
    job->status = op->status;
    job->length = op->length;
    if (job->kind == RECV && op->data)
        pair(job, op->data);
    if ((job->kind == RECV || job->kind == AM_RECV) &&
        (op->status == WEFT_OK || op->status == WEFT_ERR_TRUNCATED)) {
        const struct job *send = job->partner;
        require(job, send && op->source == run.peers[job->at][send->at]);
        require(job, op->tag == send->tag && op->length == send->size);
        require(job, (op->status == WEFT_OK) == (send->size <= job->size));
        require(job, !memcmp(job->bytes, content_of(send), min_u64(send->size, job->size)));
    }
    if (job->kind != STREAM_RECV) {
        explicit_bzero(job->bytes, job->size);
        free(job->bytes);
        job->bytes = NULL;
    }
    explicit_bzero(op, sizeof *op);
    free(op);
    job->op = NULL;
}

static struct job *job_new(enum kind kind, int at, int other) {
    assert_true(run.end < run.jobs + JOBS_MOST);
    *run.end = (struct job){.kind = kind, .at = at, .other = other, .status = WEFT_PENDING};
    return run.end++;
}

static weft_buffer equip(struct job *job, uint64_t size, bool timed) {
    job->size = size;
    job->bytes = malloc(size + 1);
    job->op = calloc(1, sizeof *job->op);
    assert_true(job->bytes && job->op);
    *job->op = (weft_op){on_end, job, .timeout_ns = timed ? 1 + random_below(MILLISECOND) : 0};
    job->may_end_early = timed;
    job->pieces[0] = (weft_iovec){job->bytes, size / 3};
    job->pieces[1] = (weft_iovec){job->bytes + size / 3, size - size / 3};
    job->layout =
        (weft_layout){sizeof job->layout, WEFT_LAYOUT_IOVEC, job->pieces, .piece_count = 2};
    return (weft_buffer){job->bytes, size, .layout = random_below(6) ? NULL : &job->layout};
}

static void posted(struct job *job, weft_status status) {
    if (status != WEFT_PENDING)
        on_end(job->op);
}

static bool one_in(uint64_t count) {
    return random_below(count) == 0;
}

static uint64_t random_size(void) {
    return random_below(one_in(2) ? 64 : one_in(3) ? SIZE_MOST : 17000);
}

static void post_send(enum kind kind, int at, int to) {
    const uint64_t completions[] = {0, 0, WEFT_DELIVERED, WEFT_MATCHED};
    struct job *job = job_new(kind, at, to);
    weft_send_args args = {sizeof args, job->flags = completions[random_below(4)],
                           .tag = job->tag = kind == SEND ? random_below(TAGS) : 0};
    if (kind == STREAM_SEND) {
        uint64_t *offset = &run.streamed[at][to], size = random_size();
        args.buffer = equip(job, min_u64(size, TEXT_SIZE - *offset), false);
        memcpy(job->bytes, text + *offset, job->size);
        *offset += job->size;
        posted(job, weft_stream_send_with(run.peers[at][to], &args, job->op));
        return;
    }
    args.flags |= WEFT_HAS_DATA;
    args.data = (uint64_t)(job - run.jobs);
    args.buffer = equip(job, random_size(), one_in(8));
    memcpy(job->bytes, content_of(job), job->size);
    posted(job,
           (kind == SEND ? weft_send_with : weft_am_send_with)(run.peers[at][to], &args, job->op));
}

static struct job *post_recv(int at, int from, uint64_t ignore, uint64_t size, bool timed) {
    struct job *job = job_new(RECV, at, from);
    weft_recv_args args = {.size = sizeof args,
                           .buffer = equip(job, size, timed),
                           .source = from == ANY ? NULL : run.peers[at][from],
                           .ignore = job->ignore = ignore};
    args.tag = job->tag = random_below(TAGS);
    weft_message *claimed = NULL;
    if (one_in(4) && weft_probe(run.workers[at], &args, NULL, &claimed) == WEFT_OK)
        posted(job, weft_message_recv(claimed, &args.buffer, job->op));
    else
        posted(job, weft_recv_with(run.workers[at], &args, job->op));
    return job;
}

static void post_stream_recv(int at, int from, uint64_t size, uint64_t flags, bool timed) {
    struct job *job = job_new(STREAM_RECV, at, from);
    weft_recv_args args = {sizeof args, job->flags = flags, .buffer = equip(job, size, timed)};
    posted(job, weft_stream_recv_with(run.peers[at][from], &args, job->op));
}

static void end_hold(struct job *job) {
    weft_message *message = job->held;
    job->held = NULL;
    if (one_in(4)) {
        weft_message_release(message);
        job->status = WEFT_OK;
        return;
    }
    weft_buffer buffer = equip(job, job->partner->size, one_in(8));
    posted(job, weft_message_recv(message, &buffer, job->op));
}

static void on_active(void *user, weft_message *message, const weft_envelope *envelope) {
    struct job *job = job_new(AM_RECV, (int)((weft_worker **)user - run.workers), ANY);
    pair(job, envelope->data);
    job->held = message;
    if (one_in(2))
        end_hold(job);
}

static void disturb(struct job *job) {
    if (job->held) {
        end_hold(job);
    } else if (job->op && job->kind != STREAM_SEND) {
        job->may_end_early = true;
        weft_cancel(job->op);
    }
}

/* Receives are rare while `flooding`, so that budgets fill. */
static void step(bool flooding) {
    const uint64_t ignores[] = {0, 0, 1, 2, WEFT_ANY_TAG};
    int at = flooding ? 0 : (int)random_below(WORKERS);
    int other = flooding ? 1 : (int)random_below(WORKERS);
    uint64_t choice = random_below(flooding && !one_in(4) ? 5 : 20);
    if (at == run.dead)
        return;
    if (choice < 5) {
        post_send(SEND, at, other);
    } else if (choice < 10) {
        uint64_t size = one_in(4) ? random_size() : SIZE_MOST;
        uint64_t ignore = ignores[random_below(COUNT_OF(ignores))];
        post_recv(flooding ? other : at,
                  one_in(2)  ? ANY
                  : flooding ? at
                             : other,
                  ignore, size, one_in(6));
    } else if (choice < 12) {
        post_send(choice == 10 ? AM_SEND : STREAM_SEND, at, other);
    } else if (choice < 13) {
        uint64_t size = random_size(), flags = one_in(3) ? WEFT_PARTIAL : 0;
        post_stream_recv(at, other, size, flags, one_in(3));
    } else if (choice < 15) {
        disturb(run.end - 1 - random_below(min_u64(12, (uint64_t)(run.end - run.jobs))));
    } else if (choice < 16) {
        sim_pause(sim_net_of(run.sim, run.workers[at]), one_in(3));
    } else if (choice < 18) {
        weft_progress(run.workers[at]);
    } else {
        sim_run(run.sim, random_below(one_in(4) ? 400 * MICROSECOND : 10 * MICROSECOND));
    }
}

static void open_run(uint64_t seed) {
    static const char *const copies[] = {"WEFT_SHM_COPY=auto", "WEFT_SHM_COPY=direct"};
    memset(&run, 0, sizeof run);
    run.seed = seed;
    run.dead = NOBODY;
    run.end = run.jobs + 1;
    random_seed(seed);
    const char *settings[] = {"WEFT_BUDGET=1M", copies[random_below(2)], NULL};
    struct sim_options options = {.seed = seed, .settings = settings};
    options.jitter_ns = random_below(20 * MICROSECOND);
    options.capacity = random_below(300 * KIB);
    options.piece = 2000 + random_below(50000);
    options.max_frame = one_in(2) ? LINK_MIN_FRAME : 64 * KIB;
    options.boards = !one_in(3);
    options.refused_percent = one_in(3) ? 5 : 0;
    run.sim = sim_open(&options);
    for (int at = 0; at < WORKERS; at++)
        run.workers[at] = sim_worker(run.sim, 0);
    for (int other = 0; other < WORKERS; other++) {
        weft_address address;
        assert_ok(weft_worker_address(run.workers[other], &address));
        assert_ok(weft_am_handle(run.workers[other], 0, on_active, &run.workers[other]));
        for (int at = 0; at < WORKERS; at++)
            assert_ok(
                weft_peer_open(run.workers[at], &address, sizeof address, &run.peers[at][other]));
    }
}

/* Until nothing more can happen. */
static void come_to_rest(void) {
    for (bool again = true; again;) {
        for (int at = 0; at < WORKERS; at++)
            sim_pause(sim_net_of(run.sim, run.workers[at]), false);
        sim_run(run.sim, NEVER);
        again = false;
        EACH_JOB (job) {
            again |= job->held != NULL;
            if (job->held)
                end_hold(job);
        }
    }
}

/* ---- The rules ---- */

static bool touches_the_dead(const struct job *job) {
    return job->at == run.dead || job->other == run.dead ||
           (job->partner && job->partner->at == run.dead);
}

/* Whether a message must find a receive, if one fits. */
static bool stands(const struct job *send) {
    return send->status >= WEFT_OK && !touches_the_dead(send);
}

static void check_nothing_is_stuck(void) {
    EACH_JOB (recv) {
        if (recv->kind != RECV || !recv->op || recv->at == run.dead)
            continue;
        require(recv, !recv->op->data && recv->other != run.dead);
        EACH_JOB (send)
            require(recv, !(fits(recv, send) && stands(send) && !send->partner));
    }
    EACH_JOB (send)
        if (send->kind == SEND && send->flags == WEFT_MATCHED && !touches_the_dead(send))
            require(send, send->status != WEFT_OK || send->partner);
}

/* Receives all that is left, with one receive to spare. */
static void drain(void) {
    for (int at = 0; at < WORKERS; at++) {
        for (int from = 0; at != run.dead && from < WORKERS; from++)
            post_stream_recv(at, from, run.streamed[from][at] + 1, 0, false);
        for (bool more = at != run.dead; more;) {
            struct job *recv = post_recv(at, ANY, WEFT_ANY_TAG, SIZE_MOST, false);
            come_to_rest();
            more = !recv->op;
        }
    }
}

static void check_status_is_explained(const struct job *job) {
    const struct job *partner = job->partner;
    bool receives = job->kind >= RECV;
    if (job->at == run.dead || job->status == WEFT_OK)
        return;
    if (job->status == WEFT_ERR_TRUNCATED)
        require(job, job->kind == RECV);
    else if (job->status == WEFT_ERR_TIMEOUT)
        require(job, job->may_end_early);
    else if (job->status == WEFT_ERR_CANCELLED)
        require(job,
                job->may_end_early || (partner ? partner->may_end_early : job->other == run.dead));
    else if (job->status == WEFT_PENDING)
        require(job, receives && !partner && job->other != run.dead);
    else
        require(job, touches_the_dead(job) && (job->status == WEFT_ERR_PEER_LOST ||
                                               job->status == WEFT_ERR_UNREACHABLE));
}

static void check_order(const struct job *send) {
    const struct job *recv = send->partner;
    EACH_JOB (job) {
        /* It overtook no message, and its receive overtook no receive. */
        if (job < send && job->kind == send->kind && job->at == send->at &&
            job->other == send->other && (send->kind == AM_SEND || fits(recv, job)))
            require(send, job->partner ? job->partner < recv : !stands(job));
        if (job < recv && fits(job, send) && job->at != run.dead)
            require(recv, job->partner || job->status < WEFT_OK);
    }
}

static void check_stream(int from, int at) {
    uint64_t offset = 0;
    EACH_JOB (job) {
        if (job->kind != STREAM_RECV || job->at != at || job->other != from)
            continue;
        require(job, job->length <= job->size && offset + job->length <= run.streamed[from][at]);
        require(job, !memcmp(job->bytes, text + offset, job->length));
        require(job, job->status != WEFT_OK || job->length == job->size ||
                         (job->length && job->flags == WEFT_PARTIAL));
        offset += job->length;
    }
    require(run.jobs, offset == run.streamed[from][at] || from == run.dead || at == run.dead);
}

static void close_run(void) {
    sim_close(run.sim);
    EACH_JOB (job)
        require(job, !job->op && !job->held);
    for (int i = 0; i < WORKERS * WORKERS; i++) {
        check_stream(i / WORKERS, i % WORKERS);
        weft_peer_release(run.peers[i / WORKERS][i % WORKERS]);
    }
    EACH_JOB (job)
        free(job->bytes);
}

static void run_once(uint64_t seed) {
    open_run(seed);
    uint64_t death = random_below(3 * STEPS), flood_until = one_in(2) ? 4 * STEPS / 5 : 0;
    for (uint64_t i = 0; i < STEPS; i++) {
        step(i < flood_until);
        if (i == death) {
            run.dead = (int)random_below(WORKERS);
            sim_kill(sim_net_of(run.sim, run.workers[run.dead]), random_below(MILLISECOND));
        }
    }
    come_to_rest();
    check_nothing_is_stuck();
    drain();
    EACH_JOB (job) {
        check_status_is_explained(job);
        if (job->kind == SEND || job->kind == AM_SEND) {
            require(job, job->partner || !stands(job));
            if (job->partner)
                check_order(job);
        }
    }
    close_run();
}

TEST(random_programs_keep_the_rules) {
    pattern_fill(text, sizeof text, 1);
    for (uint64_t i = 0; i < RUNS; i++)
        run_once(test_seed() * 1000 + i);
}

#include "random/program.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/peer.h"
#include "random/heap.h"
#include "transport/rdma/mr_cache.h"

enum { STEPS = 300, SCRATCH_SIZE = 128 << 20, GUARD = 8 };
#define BUDGET MIB
#define REST_WITHIN (20 * SECOND)

struct program program;
struct job jobs[JOBS_MOST];
uint8_t text[TEXT_SIZE];

static const struct traffic_kind *const kinds[] = {&messages, &streams, &accesses, &collectives};

static struct {
    uint64_t weights[COUNT_OF(kinds)], total_weight;
    unsigned depth; /* of steps inside steps */
    size_t scratch_used;
    bool zero_copy, bulky;
} run;

static void print_job(const struct job *job) {
    static const char *const names[] = {
        "send",  "am send", "stream send", "receive", "standing", "held",       "stream receive",
        "watch", "put",     "get",         "add",     "flush",    "collective", "shrink"};
    fprintf(stderr, "job %td: %s at %d with %d, %" PRIu64 " bytes, flags %" PRIu64 "%s: %s\n",
            job - jobs, names[job->kind], job->at, job->other, job->size, job->flags,
            job->disturbed ? ", disturbed" : "", weft_status_name(job->status));
}

void broken(const struct job *job, const char *rule, const char *file, int line) {
    fprintf(stderr, "%d workers, %" PRIu64 " failed allocations\n", program.size, heap.failures);
    print_job(job);
    test_fail_at(file, line, "job %td breaks %s", job - jobs, rule);
}

/* ---- Players ---- */

weft_peer *peer_at(int at, int other) {
    if (other == ANY)
        return NULL;
    weft_peer **peer = &program.players[at].peers[other];
    sim_spared++;
    if (!*peer)
        assert_ok(weft_peer_open(worker_at(at), &program.players[other].address,
                                 sizeof(weft_address), peer));
    sim_spared--;
    return *peer;
}

int player_of(weft_peer *peer) {
    int at = 0;
    while (at < program.size && program.players[at].identity != peer->identity)
        at++;
    assert_true(at < program.size);
    return at;
}

/* Mostly a neighbour, so that pairs have much to do with each other. */
int random_other(int at) {
    return (at + 1 + (int)random_below(one_in(4) ? program.size : one_in(4) + 1)) % program.size;
}

uint64_t random_size(void) {
    if (run.bulky && one_in(3))
        return random_below(BUFFER_MOST);
    if (one_in(12)) /* near the most that a frame holds */
        return LINK_MIN_FRAME - random_below(100);
    return random_below(!one_in(3) ? 64 : !one_in(3) ? 3000 : one_in(3) ? BUFFER_MOST : 50000);
}

static bool has_ended(int at, int other) {
    return peer_at(at, other)->status < WEFT_OK;
}

bool severed(int a, int b) {
    if (!alive(a) || !alive(b) || program.players[a].closed_on[b] ||
        program.players[b].closed_on[a])
        return true;
    return heap.failures && (has_ended(a, b) || has_ended(b, a));
}

bool deaf(int at, int from) {
    return !alive(at) || program.players[at].closed_on[from] ||
           (heap.failures && severed(at, from));
}

int count_alive(void) {
    int count = 0;
    for (int at = 0; at < program.size; at++)
        count += alive(at);
    return count;
}

void kill_player(int at) {
    if (!alive(at) || count_alive() == 1)
        return;
    program.players[at].fate = KILLED;
    sim_kill(program.players[at].transports,
             random_below(one_in(4) ? 100 * MILLISECOND : MILLISECOND));
}

/* ---- Jobs ---- */

void *scratch(size_t size) {
    static uint8_t space[SCRATCH_SIZE + MR_BLOCK];
    /* Registrations go by blocks of addresses, which are to be the same in a replay. */
    void *block = space + -(uintptr_t)space % MR_BLOCK + run.scratch_used;
    run.scratch_used += round_up(size, 8);
    assert_true(run.scratch_used <= SCRATCH_SIZE);
    return block;
}

struct job *job_add(enum kind kind, int at, int other, void (*check)(struct job *job)) {
    assert_true(program.end < jobs + JOBS_MOST);
    *program.end = (struct job){
        .kind = kind, .at = at, .other = other, .check = check, .status = WEFT_PENDING};
    return program.end++;
}

struct job *job_at(uint64_t index) {
    assert_in_range(index, 1, program.end - jobs - 1);
    return &jobs[index];
}

static void job_end(struct job *job) {
    require(job, job->running && job->op.status != WEFT_PENDING);
    job->running = false;
    job->status = job->op.status;
    require(job, job->status >= WEFT_AGAIN || *weft_op_error(&job->op));
    if (program.verbose) {
        fprintf(stderr, "%10" PRIu64 " ns: ", sim_now(program.sim));
        print_job(job);
        if (job->status < WEFT_AGAIN)
            fprintf(stderr, "%15s%s\n", "", weft_op_error(&job->op));
    }
    /* What the dead seem to send goes nowhere. */
    if (program.players[job->at].fate == KILLED)
        job->status = WEFT_ERR_PEER_LOST;
    if (job->check)
        job->check(job);
    program.digest = hash_u64(program.digest + sim_now(program.sim)) + (uint64_t)(job - jobs) * 32 +
                     (uint64_t)job->status;
    memset(job->bytes, SPOILT, job->size);
    memset(&job->op, SPOILT, sizeof job->op);
}

static void act(int at);

static void on_end(weft_op *op) {
    struct job *job = CONTAINER_OF(op, struct job, op);
    require(job, op->user == job);
    job_end(job);
    if (one_in(6))
        act(job->at);
}

static void pack(void *base, uint64_t offset, void *to, size_t length) {
    memcpy(to, (char *)base + offset, length);
}

static void unpack(void *base, uint64_t offset, const void *from, size_t length) {
    memcpy((char *)base + offset, from, length);
}

weft_buffer job_equip(struct job *job, uint64_t size) {
    job->size = size;
    job->bytes = scratch(size + GUARD);
    memset(job->bytes + size, SPOILT, GUARD);
    job->running = true;
    job->disturbed = program.faults[DEADLINES] && one_in(job->kind >= COLLECTIVE ? 50 : 6);
    job->op = (weft_op){one_in(4) ? NULL : on_end, .user = job};
    if (job->disturbed)
        job->op.timeout_ns = 1 + random_below(MILLISECOND >> random_below(6));
    job->pieces[0] = (weft_iovec){job->bytes, size / 3};
    job->pieces[1] = (weft_iovec){job->bytes + size / 3, size - size / 3};
    job->layout = one_in(2) ? (weft_layout){sizeof job->layout, WEFT_LAYOUT_IOVEC, job->pieces,
                                            .piece_count = 2}
                            : (weft_layout){sizeof job->layout, WEFT_LAYOUT_CALLBACKS, .pack = pack,
                                            .unpack = unpack};
    return (weft_buffer){job->bytes, size, .layout = one_in(8) ? &job->layout : NULL};
}

void job_posted(struct job *job, weft_status status) {
    require(job, status == job->op.status);
    if (status != WEFT_PENDING)
        job_end(job);
}

/* Ends those that have no callback. Returns whether there were any. */
static bool poll_jobs(void) {
    bool any = false;
    EACH_JOB (job) {
        if (job->running && !job->op.callback && weft_test(&job->op) != WEFT_PENDING) {
            job_end(job);
            any = true;
        }
    }
    return any;
}

bool has_entered_shrink(int at) {
    EACH_JOB (job)
        if (job->kind == SHRINK && job->at == at)
            return true;
    return false;
}

bool job_excused(const struct job *job) {
    int other = job->other;
    if (job->kind == RECV || job->kind == HELD)
        other = job->partner ? job->partner->at : other;
    switch (job->status) {
    case WEFT_ERR_CANCELLED:
    case WEFT_ERR_TIMEOUT:
        return job->disturbed;
    case WEFT_ERR_NO_MEMORY:
        return heap.failures;
    case WEFT_ERR_REVOKED:
        return has_entered_shrink(job->other);
    case WEFT_ERR_CLOSED:
        return !alive(job->at) || (other != ANY && program.players[job->at].closed_on[other]);
    case WEFT_ERR_PEER_CLOSED:
    case WEFT_ERR_PEER_LOST:
    case WEFT_ERR_UNREACHABLE:
        return !alive(job->at) || (other != ANY && severed(job->at, other));
    default:
        return job->status == WEFT_AGAIN && (job->flags & WEFT_NOW);
    }
}

/* ---- Steps ---- */

static void disturb(int at) {
    struct job *job = program.end - random_below(one_in(4) ? 100 : 6);
    while (--job > jobs && (job->at != at || !(job->running || (job->kind == HELD && job->held))))
        continue;
    if (job <= jobs)
        return;
    if (!job->running) {
        messages_end_hold(job);
    } else if (program.faults[CANCELS] && (job->kind < COLLECTIVE || one_in(6))) {
        job->disturbed = true;
        weft_cancel(&job->op);
    }
}

static void hang_up(int at, int other) {
    program.players[at].closed_on[other] = true;
    program.hung_up = true;
    if (alive(other))
        peer_at(other, at); /* later, a team may have made a new connection, with a new peer */
    weft_peer_close(peer_at(at, other));
}

static void say_goodbye(int at) {
    program.players[at].fate = CLOSED;
    weft_worker_close(worker_at(at));
}

/* One thing that a worker may do at any time, in a callback too. */
static void act(int at) {
    if (!alive(at) || program.draining || run.depth > 2)
        return;
    run.depth++;
    uint64_t rare = program.copying ? 30 : STEPS;
    if (program.faults[HANG_UPS] && one_in(rare)) {
        hang_up(at, random_other(at));
    } else if (program.faults[GOODBYES] && one_in(rare) && count_alive() > 1) {
        say_goodbye(at);
    } else if (program.faults[KILLS] && one_in(rare)) {
        kill_player(at);
    } else if (one_in(program.copying ? 2 : 8)) {
        disturb(at);
    } else if (one_in(program.copying ? 2 : 8)) {
        sim_progress(program.players[at].transports);
    } else {
        size_t kind = 0;
        for (uint64_t draw = random_below(run.total_weight); draw >= run.weights[kind]; kind++)
            draw -= run.weights[kind];
        kinds[kind]->step(at);
    }
    run.depth--;
}

/* Tries to end the job that has these bytes, and so to spoil them. */
static void take_back(int at, const uint8_t *bytes) {
    struct job *job = program.end;
    while (--job > jobs && !(job->running && job->at == at && job->kind <= STREAM_RECV &&
                             (uintptr_t)bytes - (uintptr_t)job->bytes < job->size))
        continue;
    if (job == jobs || program.draining)
        return;
    if (program.faults[HANG_UPS] && job->other != ANY && one_in(2)) {
        hang_up(at, job->other);
    } else if (program.faults[CANCELS]) {
        job->disturbed = true;
        weft_cancel(&job->op);
    }
    sim_progress(program.players[at].transports);
}

/* The owner of the memory acts at the worst moment. */
static void before_copy(weft_worker *worker, const void *bytes) {
    int at = 0;
    while (worker_at(at) != worker)
        at++;
    if (program.copying || !alive(at) || one_in(2))
        return;
    program.copying = true;
    if (one_in(3))
        take_back(at, bytes);
    else
        act(at);
    program.copying = false;
}

/* Beyond the budget, each channel of each peer has a small window, and each message a header. */
static void check_memory(int at) {
    const weft_worker *worker = worker_at(at);
    int64_t most = BUDGET + 256 * (program.end - jobs);
    LIST_EACH (node, &worker->all_peers)
        for (int channel = 0; channel < CHANNEL_TEAM; channel++)
            if (CONTAINER_OF(node, weft_peer, all)->in[channel].held)
                most += 3 * CREDIT_FLOOR / 2 + (channel == CHANNEL_AM ? BUDGET / 4 : 0);
    assert_in_range(worker->credits.users.held, 0, most);
}

static void step(int at) {
    if (one_in(6)) {
        uint64_t most = one_in(60) ? 150 * MILLISECOND : one_in(5) ? 500 * MICROSECOND : 8000;
        sim_run(program.sim, random_below(most));
        poll_jobs();
    } else if (program.faults[PAUSES] && one_in(12)) {
        sim_pause(program.players[at].transports, one_in(3));
    } else {
        act(at);
    }
    if (alive(at))
        check_memory(at);
}

void come_to_rest(void) {
    for (int at = 0; at < program.size; at++)
        sim_pause(program.players[at].transports, false);
    uint64_t deadline = sim_now(program.sim) + REST_WITHIN;
    do {
        while (sim_now(program.sim) < deadline && sim_step(program.sim))
            continue;
    } while (poll_jobs());
}

/* ---- A run ---- */

static void open_players(void) {
    static const char *const copies[] = {"WEFT_SHM_COPY=auto", "WEFT_SHM_COPY=direct"};
    const char *settings[] = {"WEFT_BUDGET=1M", "WEFT_KEEPALIVE=1s", copies[random_below(2)], NULL};
    struct sim_options options = {
        .seed = program.seed, .settings = settings, .before_copy = before_copy};
    options.jitter_ns = random_below(20 * MICROSECOND);
    options.capacity = one_in(2) ? 1 : random_below(300 * KIB);
    options.piece = 2000 + random_below(50000);
    options.packets_per_poll = one_in(2) ? 0 : 1 + (unsigned)random_below(4);
    options.max_frame = one_in(4) ? 64 * KIB : LINK_MIN_FRAME;
    options.cma_controls = !one_in(3);
    options.copy_ns = one_in(4) ? 0 : 100 * MICROSECOND; /* time for a sender to come and help */
    options.refused_percent = one_in(4) ? 10 : 0;
    options.nics = !options.cma_controls && one_in(2) ? 1 + (unsigned)random_below(2) : 0;
    options.nics_on_demand = true; /* which takes no thread to watch for unmaps */
    run.zero_copy = options.nics;
    program.sim = sim_open(&options);
    program.size = 2 + (int)random_below(one_in(8) ? WORKERS_MOST - 1 : one_in(2) ? 7 : 2);
    int per_host = one_in(2) ? program.size : 1 + (int)random_below((uint64_t)program.size);
    for (int at = 0; at < program.size; at++) {
        struct player *player = &program.players[at];
        player->worker = sim_worker(program.sim, (uint32_t)(at / per_host));
        player->transports = sim_net_of(program.sim, player->worker);
        player->transports->oversubscribed = one_in(10);
        if (program.seed % 2)
            sim_place(player->transports, NULL, at % 2);
        player->identity = player->worker->identity;
        assert_ok(weft_worker_address(player->worker, &player->address));
    }
}

static void open_run(uint64_t seed) {
    program = (struct program){.seed = seed, .verbose = program.verbose, .end = jobs + 1};
    memset(&run, 0, sizeof run);
    heap.failures = 0;
    random_seed(seed);
    run.bulky = one_in(6);
    open_players();
    for (size_t kind = 0; kind < COUNT_OF(kinds); kind++)
        kinds[kind]->open();
    /* The buffers of collectives come from the heap, so their registrations would not replay. */
    const uint64_t bounds[COUNT_OF(kinds)] = {6, 3, 3, run.zero_copy ? 0 : 4};
    while (!run.total_weight)
        for (size_t kind = 0; kind < COUNT_OF(kinds); kind++)
            run.total_weight += run.weights[kind] = random_below(bounds[kind]);
    for (int fault = 0; fault < FAULTS; fault++)
        program.faults[fault] = one_in(fault < KILLS ? 2 : 5);
    if (program.faults[NO_MEMORY]) {
        heap.fail_in = 1 + random_below(300);
        heap.fail_every = one_in(2) ? 0 : 300 >> random_below(7);
    }
}

static bool spoilt(const void *bytes, size_t size) {
    const uint8_t *first = bytes;
    return *first == SPOILT && !memcmp(first, first + 1, size - 1);
}

static void close_run(void) {
    for (int at = 0; at < program.size; at++) {
        struct player *player = &program.players[at];
        if (player->fate == ALIVE)
            say_goodbye(at);
        else if (player->fate == KILLED)
            weft_worker_close(player->worker);
    }
    poll_jobs();
    for (size_t kind = 0; kind < COUNT_OF(kinds); kind++)
        if (kinds[kind]->close)
            kinds[kind]->close();
    for (int at = 0; at < program.size; at++)
        for (int other = 0; other < program.size; other++)
            weft_peer_release(program.players[at].peers[other]);
    sim_close(program.sim);
    EACH_JOB (job) {
        require(job, !job->running);
        require(job, !job->bytes || spoilt(&job->op, sizeof job->op));
        require(job, !job->bytes || spoilt(job->bytes, job->size + GUARD));
    }
}

uint64_t program_run(uint64_t seed) {
    if (!text[0]) {
        pattern_fill(text, sizeof text, 1);
        for (size_t at = 0; at < sizeof text; at++)
            text[at] = (uint8_t)(text[at] % 127 + 1);
    }
    int64_t blocks = heap.blocks;
    open_run(seed);
    uint64_t steps = one_in(3) ? 3 * STEPS : STEPS;
    uint64_t flood = one_in(8) ? 100 + random_below(steps / 2) : 0;
    int victim = random_other(0), busy = one_in(2) ? program.size : 2;
    for (uint64_t count = 0; count < steps; count++) {
        if (count < flood && !one_in(4) && alive(0))
            messages_flood(0, victim);
        else
            step(count < flood ? victim : (int)random_below((uint64_t)busy));
    }
    program.draining = true;
    if (one_in(2))
        heap.fail_in = 0;
    for (size_t kind = COUNT_OF(kinds); kind--;) {
        kinds[kind]->finish();
        heap.fail_in = 0;
    }
    close_run();
    require(jobs, heap.blocks == blocks);
    return program.digest;
}

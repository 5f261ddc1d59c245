/* Opens the parties on the variant's path, drives them, and checks what they receive. */
#include "proto/parties.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { GUARD_SIZE = 16, GUARD_BYTE = 0xa5, GREETING = 0x4e110 };

const char *const transports[] = {"self", "sim", "shm", "tcp"};
const char *const remote_transports[] = {"sim", "shm", "tcp"};
const char *const body_paths[] = {"self", "sim",          "sim-direct",   "sim-rdma",
                                  "shm",  "shm-direct",   "shm-pipeline", "shm-no-cma",
                                  "tcp",  "tcp-encrypted"};

struct party a, b, c;
struct sim *sim;
static struct party *const parties[] = {&a, &b, &c};

void party_close(struct party *party) {
    weft_worker *worker = party->worker;
    for (size_t i = 0; i < COUNT_OF(parties); i++)
        if (parties[i]->worker == worker)
            parties[i]->worker = NULL;
    weft_worker_close(worker);
    weft_context_close(party->context);
    party->context = NULL;
}

/* Goodbyes come first, since a worker that closed alone would linger for those that are not run. */
static void parties_close(void) {
    for (size_t i = 0; i < COUNT_OF(parties); i++) {
        weft_peer *peers[] = {parties[i]->a, parties[i]->b, parties[i]->c};
        for (size_t j = 0; j < COUNT_OF(peers); j++) {
            weft_peer_close(peers[j]);
            weft_peer_release(peers[j]);
        }
    }
    for (size_t i = 0; i < COUNT_OF(parties); i++)
        party_close(parties[i]);
    if (sim)
        sim_close(sim);
    a = b = c = (struct party){0}; /* so that what was not freed shows as a leak */
}

static void party_open(struct party *party, const char *const *settings) {
    if (sim) {
        party->worker = sim_worker(sim, 0);
    } else if (party != &a && strcmp(path_transport(), "self") == 0) {
        party->worker = a.worker;
    } else {
        assert_ok(
            weft_context_open(WEFT_ARGS(weft_context_args, .settings = settings), &party->context));
        assert_ok(weft_worker_open(
            party->context, WEFT_ARGS(weft_worker_args, .flags = party->flags), &party->worker));
    }
    assert_ok(weft_worker_address(party->worker, &party->address));
}

static void open_all(int count, const char *const *settings) {
    assert_true(count >= 1 && count <= (int)COUNT_OF(parties));
    for (int i = 0; i < count; i++)
        party_open(parties[i], settings);
    for (int i = 0; i < count; i++) {
        weft_peer **peers[] = {&parties[i]->a, &parties[i]->b, &parties[i]->c};
        for (int j = 0; j < count; j++)
            assert_ok(weft_peer_open(parties[i]->worker, &parties[j]->address, sizeof(weft_address),
                                     peers[j]));
    }
    atexit(parties_close);
}

void parties_open_simulated(int count, struct sim_options options) {
    options.seed = test_seed();
    sim = sim_open(&options);
    open_all(count, NULL);
}

void parties_open(int count, const char *setting) {
    struct sim_options options = {.jitter_ns = 3000,
                                  .piece = 20000,
                                  .cma_controls = strstr(test_variant(), "-direct") != NULL,
                                  .nics = strstr(test_variant(), "-rdma") ? 2 : 0,
                                  .settings = path_settings(setting)};
    if (strcmp(path_transport(), "sim") == 0)
        parties_open_simulated(count, options);
    else
        open_all(count, options.settings);
}

void turn(void) {
    int work = 0;
    for (size_t i = 0; i < COUNT_OF(parties); i++)
        work += parties[i]->worker ? weft_progress(parties[i]->worker) : 0;
    static int idle_turns;
    if (work) {
        idle_turns = 0;
    } else if (!sim) {
        usleep(10);
    } else {
        sim_run(sim, 0); /* progress has made them runnable, and time stands until they rest */
        idle_turns = sim_step(sim) ? 0 : idle_turns + 1;
        if (idle_turns > 100)
            test_fail("deadlock: nothing more can happen");
    }
}

void settle(void) {
    for (int i = 0; !sim && i < 40; i++)
        turn();
    for (size_t i = 0; sim && i < COUNT_OF(parties); i++)
        if (parties[i]->worker)
            weft_progress(parties[i]->worker);
    if (sim)
        sim_run(sim, 10 * MILLISECOND);
}

weft_status await_op(weft_op *op) {
    while (weft_test(op) == WEFT_PENDING)
        turn();
    return weft_test(op);
}

void await_message(const struct party *at, uint64_t tag) {
    weft_envelope envelope;
    weft_status status;
    while ((status = weft_probe(at->worker, WEFT_ARGS(weft_recv_args, .tag = tag), &envelope,
                                NULL)) == WEFT_AGAIN)
        turn();
    assert_ok(status);
}

weft_peer_info query(weft_peer *peer) {
    weft_peer_info info = {.size = sizeof info};
    assert_ok(weft_peer_query(peer, &info));
    return info;
}

struct post *post_for_recv(uint64_t capacity) {
    struct post *post = test_alloc(sizeof *post);
    post->bytes = memset(test_alloc(capacity + GUARD_SIZE), GUARD_BYTE, capacity + GUARD_SIZE);
    post->size = capacity;
    return post;
}

struct post *post_for_send(uint64_t size, uint64_t tag) {
    struct post *post = test_alloc(sizeof *post);
    post->bytes = test_alloc(size);
    post->size = size;
    pattern_fill(post->bytes, size, tag);
    return post;
}

weft_buffer buffer_of(const struct post *post) {
    return (weft_buffer){.base = post->bytes, .length = post->size};
}

/* With other threads at work, a pending op may have ended already. */
static void check_posted(const struct post *post) {
    if (post->posted != WEFT_PENDING ||
        !((a.flags | b.flags) & (WEFT_LOCKED | WEFT_PROGRESS_THREAD)))
        assert_status(weft_test(&post->op), post->posted);
}

struct post *start_send(weft_peer *to, uint64_t size, uint64_t tag, uint64_t flags) {
    struct post *post = post_for_send(size, tag);
    weft_send_args args = {sizeof args, flags, buffer_of(post), .tag = tag};
    post->posted = flags ? weft_send_with(to, &args, &post->op)
                         : weft_send(to, post->bytes, size, tag, &post->op);
    check_posted(post);
    return post;
}

struct post *start_recv(const struct party *at, weft_peer *from, uint64_t capacity, uint64_t tag) {
    struct post *post = post_for_recv(capacity);
    post->posted = weft_recv(at->worker, from, post->bytes, capacity, tag, &post->op);
    check_posted(post);
    return post;
}

struct post *start_recv_with(const struct party *at, uint64_t capacity, weft_recv_args args) {
    struct post *post = post_for_recv(capacity);
    args.size = sizeof args;
    args.buffer = buffer_of(post);
    post->posted = weft_recv_with(at->worker, &args, &post->op);
    check_posted(post);
    return post;
}

void check_received(struct post *post, const weft_peer *source, uint64_t tag, uint64_t length,
                    const char *file, int line) {
    weft_op *op = &post->op;
    check_status(await_op(op), length > post->size ? WEFT_ERR_TRUNCATED : WEFT_OK, "the receive",
                 file, line);
    if (op->source != source || op->tag != tag || op->length != length)
        test_fail_at(file, line, "got tag %#" PRIx64 " and %" PRIu64 " bytes from the %s source",
                     op->tag, op->length, op->source == source ? "right" : "wrong");
    uint64_t size = min_u64(length, post->size);
    check_pattern(post->bytes, size, tag, file, line);
    for (uint64_t at = size; at < min_u64(post->size + GUARD_SIZE, size + KIB); at++)
        if (post->bytes[at] != GUARD_BYTE)
            test_fail_at(file, line, "byte %" PRIu64 ", past the data, was written", at);
}

void greet(void) {
    start_send(a.b, 1, GREETING, 0);
    assert_received(start_recv(&b, b.a, 1, GREETING), b.a, GREETING, 1);
    start_send(b.a, 1, GREETING, 0);
    assert_received(start_recv(&a, a.b, 1, GREETING), a.b, GREETING, 1);
}

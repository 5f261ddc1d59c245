/* The tests of tagged messages, active messages and streams. A latency is half a round trip. A flow
 * goes from one buffer on rank 0 into one buffer on rank 1, and lasts until all has arrived. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "bench.h"
#include "launch.h"

enum { TAG = 1, AM_ID = 1 };

static double time_round_trips(struct bench *bench, bench_step step) {
    bench_buffers(bench, bench->peer ? bench->bytes : 0, bench->peer ? bench->bytes : 0);
    double seconds = bench_time(bench, step);
    bench_check(bench, bench->in, bench->in_bytes, !bench->rank, 0);
    return seconds / 2;
}

static double time_flow(struct bench *bench, bench_step step) {
    bench_buffers(bench, bench->rank == 0 ? bench->bytes : 0, bench->rank == 1 ? bench->bytes : 0);
    double seconds = bench_time(bench, step);
    bench_check(bench, bench->in, bench->in_bytes, 0, 0);
    return seconds;
}

/* ---- Tagged messages ---- */

static void tagged_round_trips(struct bench *bench, uint64_t calls) {
    for (; bench->peer && calls; calls--) {
        if (bench->rank == 0)
            must(weft_send(bench->peer, bench->out, bench->bytes, TAG, NULL));
        must(weft_recv(bench->worker, bench->peer, bench->in, bench->bytes, TAG, NULL));
        if (bench->rank == 1)
            must(weft_send(bench->peer, bench->out, bench->bytes, TAG, NULL));
    }
}

static void tagged_flow(struct bench *bench, uint64_t calls) {
    struct window window = {0};
    weft_worker *worker = bench->worker;
    weft_peer *peer = bench->peer;
    uint64_t bytes = bench->bytes;
    if (bench->rank == 0)
        for (const void *out = bench->out; calls; calls--)
            window_add(&window, weft_send(peer, out, bytes, TAG, window_next(&window)));
    if (bench->rank == 1)
        for (void *in = bench->in; calls; calls--)
            window_add(&window, weft_recv(worker, peer, in, bytes, TAG, window_next(&window)));
    window_drain(&window);
}

double measure_latency(struct bench *bench) {
    return time_round_trips(bench, tagged_round_trips);
}

double measure_flow(struct bench *bench) {
    return time_flow(bench, tagged_flow);
}

/* ---- The same flow between two threads of rank 0, which stand in for ranks 0 and 1 ---- */

struct threads {
    struct bench sides[2];
    uint64_t calls;
};

static void *receive_on_thread(void *user) {
    struct threads *threads = user;
    bind_to(threads->sides[1].cpus[1]);
    tagged_flow(&threads->sides[1], threads->calls);
    return NULL;
}

static void flow_of_threads(struct bench *bench, uint64_t calls) {
    struct threads *threads = bench->state;
    pthread_t thread;
    if (bench->rank != 0)
        return;
    threads->calls = calls;
    int error = pthread_create(&thread, NULL, receive_on_thread, threads);
    if (error)
        die("cannot start a thread: %s", strerror(error));
    tagged_flow(&threads->sides[0], calls);
    weft_progress(threads->sides[0].worker);
    pthread_join(thread, NULL);
}

double measure_flow_of_threads(struct bench *bench) {
    struct threads threads;
    weft_address addresses[2];
    if (bench->rank != 0)
        return bench_time(bench, flow_of_threads);
    bench_buffers(bench, bench->bytes, bench->bytes);
    for (int i = 0; i < 2; i++) {
        struct bench *side = &threads.sides[i];
        *side = *bench;
        side->rank = i;
        must(weft_worker_open(weft_worker_context(bench->worker), NULL, &side->worker));
        must(weft_worker_address(side->worker, &addresses[i]));
    }
    for (int i = 0; i < 2; i++)
        must(weft_peer_open(threads.sides[i].worker, &addresses[!i], sizeof(weft_address),
                            &threads.sides[i].peer));
    bench->state = &threads;
    double seconds = bench_time(bench, flow_of_threads);
    bench->state = NULL;
    bench_check(bench, bench->in, bench->bytes, 0, 0);
    for (int i = 0; i < 2; i++) {
        weft_peer_release(threads.sides[i].peer);
        weft_worker_close(threads.sides[i].worker);
    }
    return seconds;
}

/* ---- Active messages: the handler receives each into the one buffer ---- */

struct inbox {
    const struct bench *bench;
    uint64_t arrived, awaited;
    struct landing *spare;
};

/* An op for a body that is still with the sender. */
struct landing {
    weft_op op;
    struct landing *next;
};

static void landed(weft_op *op) {
    struct inbox *inbox = op->user;
    struct landing *landing = (struct landing *)op;
    if (op->status != WEFT_OK)
        die("%s", weft_op_error(op));
    inbox->arrived++;
    landing->next = inbox->spare;
    inbox->spare = landing;
}

static void take_message(void *user, weft_message *message, const weft_envelope *envelope) {
    struct inbox *inbox = user;
    const struct bench *bench = inbox->bench;
    if (envelope->body && envelope->length == bench->bytes && bench->in) {
        memcpy(bench->in, envelope->body, envelope->length);
        weft_message_release(message);
        inbox->arrived++;
        return;
    }
    struct landing *landing = inbox->spare ? inbox->spare : allocate(1, sizeof *landing);
    inbox->spare = landing->next;
    landing->op.callback = landed;
    landing->op.user = inbox;
    weft_buffer buffer = {.base = bench->in, .length = bench->bytes};
    if (weft_message_recv(message, &buffer, &landing->op) != WEFT_PENDING)
        landed(&landing->op);
}

static void am_receive(struct bench *bench, uint64_t count) {
    struct inbox *inbox = bench->state;
    inbox->awaited += count;
    while (inbox->arrived < inbox->awaited)
        bench_await(bench);
}

static void am_round_trips(struct bench *bench, uint64_t calls) {
    for (; bench->peer && calls; calls--) {
        if (bench->rank == 0)
            must(weft_am_send(bench->peer, AM_ID, bench->out, bench->bytes, NULL));
        am_receive(bench, 1);
        if (bench->rank == 1)
            must(weft_am_send(bench->peer, AM_ID, bench->out, bench->bytes, NULL));
    }
}

static void am_flow(struct bench *bench, uint64_t calls) {
    struct window window = {0};
    weft_peer *peer = bench->peer;
    uint64_t bytes = bench->bytes;
    if (bench->rank == 0)
        for (const void *out = bench->out; calls; calls--)
            window_add(&window, weft_am_send(peer, AM_ID, out, bytes, window_next(&window)));
    if (bench->rank == 1)
        am_receive(bench, calls);
    window_drain(&window);
}

static double with_handler(struct bench *bench, double (*method)(struct bench *, bench_step),
                           bench_step step) {
    struct inbox inbox = {.bench = bench};
    bench->state = &inbox;
    must(weft_am_handle(bench->worker, AM_ID, take_message, &inbox));
    double seconds = method(bench, step);
    must(weft_am_handle(bench->worker, AM_ID, NULL, NULL));
    bench->state = NULL;
    bench_require(bench, inbox.arrived == inbox.awaited);
    for (struct landing *landing; (landing = inbox.spare);) {
        inbox.spare = landing->next;
        free(landing);
    }
    return seconds;
}

double measure_am_latency(struct bench *bench) {
    return with_handler(bench, time_round_trips, am_round_trips);
}

double measure_am_flow(struct bench *bench) {
    return with_handler(bench, time_flow, am_flow);
}

/* ---- Byte streams: one call at a time on each side, as in ucx_perftest ---- */

static void stream_round_trips(struct bench *bench, uint64_t calls) {
    for (; bench->peer && calls; calls--) {
        if (bench->rank == 0)
            must(weft_stream_send(bench->peer, bench->out, bench->bytes, NULL));
        must(weft_stream_recv(bench->peer, bench->in, bench->bytes, NULL));
        if (bench->rank == 1)
            must(weft_stream_send(bench->peer, bench->out, bench->bytes, NULL));
    }
}

static void stream_flow(struct bench *bench, uint64_t calls) {
    for (; bench->rank == 0 && calls; calls--)
        must(weft_stream_send(bench->peer, bench->out, bench->bytes, NULL));
    for (; bench->rank == 1 && calls; calls--)
        must(weft_stream_recv(bench->peer, bench->in, bench->bytes, NULL));
}

double measure_stream_latency(struct bench *bench) {
    return time_round_trips(bench, stream_round_trips);
}

double measure_stream_flow(struct bench *bench) {
    return time_flow(bench, stream_flow);
}

/* ---- Matching. Rank 0 sends to itself: a round trip for each batch would weigh more on a batch
 * of 10 than on one of 10,000, and so hide what depth costs. ---- */

static void match_sends(struct bench *bench, weft_peer *self, int first, int stride) {
    for (int n = 0, i = first; n < bench->depth; n++, i += stride)
        must(weft_send(self, (float *)bench->out + i, bench->bytes, (uint64_t)i, NULL));
}

static void match_posted(struct bench *bench, uint64_t calls) {
    weft_peer *self = weft_team_peer(bench->team, 0);
    weft_op *ops = bench->state;
    for (; bench->rank == 0 && calls; calls--) {
        for (int i = 0; i < bench->depth; i++)
            must(weft_recv(bench->worker, self, (char *)bench->in + (uint64_t)i * bench->bytes,
                           bench->bytes, (uint64_t)i, &ops[i]));
        match_sends(bench, self, bench->depth - 1, -1);
        for (int i = 0; i < bench->depth; i++)
            must(weft_wait(&ops[i]));
    }
}

/* The first receive is for the last message, so all the others wait unmatched by then. */
static void match_unexpected(struct bench *bench, uint64_t calls) {
    weft_peer *self = weft_team_peer(bench->team, 0);
    for (; bench->rank == 0 && calls; calls--) {
        match_sends(bench, self, 0, 1);
        for (int i = bench->depth; i--;)
            must(weft_recv(bench->worker, self, (char *)bench->in + (uint64_t)i * bench->bytes,
                           bench->bytes, (uint64_t)i, NULL));
    }
}

static double time_matching(struct bench *bench, bench_step step) {
    uint64_t total = (uint64_t)bench->depth * bench->bytes;
    bench_buffers(bench, total, total);
    bench->state = allocate((size_t)bench->depth, sizeof(weft_op));
    double seconds = bench_time(bench, step);
    free(bench->state);
    for (uint64_t i = 0; bench->rank == 0 && i < (uint64_t)bench->depth; i++)
        bench_check(bench, (char *)bench->in + i * bench->bytes, bench->bytes, 0, i);
    return seconds / bench->depth;
}

double measure_match_posted(struct bench *bench) {
    return time_matching(bench, match_posted);
}

double measure_match_unexpected(struct bench *bench) {
    return time_matching(bench, match_unexpected);
}

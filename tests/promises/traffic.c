/* A table of flows, each with one send and one receive that take turns with their peers'. */
#include "promises/traffic.h"

#include <stdlib.h>
#include <string.h>

enum verb { TAGGED, ACTIVE, STREAM };

static const struct flow {
    enum verb verb;
    uint64_t size, flags;
    bool in_pieces;
    uint64_t timeout_ns; /* of the receive, which then has no helper */
} flows[] = {
    {TAGGED, SMALL, .flags = WEFT_MATCHED},
    {TAGGED, 20000, .flags = WEFT_DELIVERED},
    {TAGGED, .size = 4 * LARGE},
    {TAGGED, LARGE, .flags = WEFT_DELIVERED, .timeout_ns = 1000 * SECOND},
    {TAGGED, LARGE, .in_pieces = true},
    {ACTIVE, .size = LARGE},
    {STREAM, .size = LARGE},
};

enum { FLOWS = COUNT_OF(flows) };

struct runner {
    weft_op op;
    struct traffic *traffic;
    const struct flow *flow;
    bool sends, pending;
    uint64_t successes;
    weft_buffer buffer;
    weft_layout layout;
    weft_iovec pieces[2];
};

struct traffic {
    weft_worker *worker;
    weft_peer *peer;
    uint64_t id, failures;
    struct runner sends[FLOWS], receives[FLOWS], watch;
    struct runner *active;
    weft_message *next; /* an active message that came while the last was being received */
};

static uint8_t pattern[4 * LARGE];

static weft_status post_receive(struct runner *runner) {
    struct traffic *traffic = runner->traffic;
    weft_recv_args args = {sizeof args, .buffer = runner->buffer, .source = traffic->peer,
                           .tag = (uint64_t)(runner->flow - flows)};
    memset(runner->buffer.base, 0, runner->buffer.length);
    if (runner->flow->verb == TAGGED)
        return weft_recv_with(traffic->worker, &args, &runner->op);
    if (runner->flow->verb == STREAM)
        return weft_stream_recv_with(traffic->peer, &args, &runner->op);
    weft_message *message = traffic->next;
    traffic->next = NULL;
    return message ? weft_message_recv(message, &runner->buffer, &runner->op) : WEFT_AGAIN;
}

static weft_status post_send(struct runner *runner) {
    const struct flow *flow = runner->flow;
    weft_send_args args = {sizeof args, flow->flags, runner->buffer,
                           .tag = flow->verb == ACTIVE ? runner->traffic->id
                                                       : (uint64_t)(flow - flows)};
    return (flow->verb == TAGGED ? weft_send_with
            : flow->verb == ACTIVE
                ? weft_am_send_with
                : weft_stream_send_with)(runner->traffic->peer, &args, &runner->op);
}

/* Returns whether to post it again. */
static bool account(struct runner *runner, weft_status status) {
    if (status != WEFT_OK) {
        assert_true(status < WEFT_AGAIN && *weft_op_error(&runner->op));
        runner->traffic->failures |= failure_bit(status);
        return false;
    }
    if (!runner->sends)
        assert_true(memcmp(runner->buffer.base, pattern, runner->buffer.length) == 0);
    runner->successes++;
    return true;
}

static void keep_posted(struct runner *runner) {
    weft_status status;
    do
        status = runner->sends ? post_send(runner) : post_receive(runner);
    while (status != WEFT_PENDING && status != WEFT_AGAIN && account(runner, status));
    runner->pending = status == WEFT_PENDING;
}

static void on_end(weft_op *op) {
    struct runner *runner = op->user;
    assert_true(runner->pending);
    runner->pending = false;
    /* Any end of the traffic stops all of it, since its handles may be gone. */
    if (account(runner, weft_test(op)) && !runner->traffic->failures)
        keep_posted(runner);
}

static void on_active(void *user, weft_message *message, const weft_envelope *envelope) {
    struct traffic *traffic = user;
    assert_int_equal(envelope->length, LARGE);
    assert_null(traffic->next);
    traffic->next = message;
    if (!traffic->active->pending)
        keep_posted(traffic->active);
}

static void runner_start(struct runner *runner, struct traffic *traffic, const struct flow *flow,
                         bool sends) {
    uint8_t *bytes = sends ? pattern : malloc(flow->size);
    assert_non_null(bytes);
    *runner = (struct runner){
        .op = {on_end, runner, .timeout_ns = sends ? 0 : flow->timeout_ns},
        .traffic = traffic,
        .flow = flow,
        .sends = sends,
        .buffer = {bytes, flow->size, .layout = flow->in_pieces ? &runner->layout : NULL},
        .layout = {sizeof(weft_layout), WEFT_LAYOUT_IOVEC, runner->pieces, .piece_count = 2},
        .pieces = {{bytes, 7}, {bytes + 7, flow->size - 7}}};
    if (!sends && flow->verb == ACTIVE)
        traffic->active = runner;
    keep_posted(runner);
}

struct traffic *traffic_start(weft_worker *worker, weft_peer *peer, uint64_t id) {
    static bool filled;
    if (!filled)
        pattern_fill(pattern, sizeof pattern, 1);
    filled = true;
    struct traffic *traffic = calloc(1, sizeof *traffic);
    assert_non_null(traffic);
    traffic->worker = worker;
    traffic->peer = peer;
    traffic->id = id;
    for (size_t i = 0; i < FLOWS; i++) {
        runner_start(&traffic->receives[i], traffic, &flows[i], false);
        runner_start(&traffic->sends[i], traffic, &flows[i], true);
    }
    assert_ok(weft_am_handle(worker, id, on_active, traffic));
    struct runner *watch = &traffic->watch;
    *watch = (struct runner){.op = {on_end, .user = watch}, .traffic = traffic};
    weft_status status = weft_peer_watch(peer, &watch->op);
    watch->pending = status == WEFT_PENDING || account(watch, status);
    return traffic;
}

struct tally traffic_tally(const struct traffic *traffic) {
    struct tally tally = {traffic->watch.pending, UINT64_MAX, traffic->failures};
    for (size_t i = 0; i < FLOWS; i++) {
        tally.pending += traffic->sends[i].pending + traffic->receives[i].pending;
        tally.successes = min_u64(tally.successes, traffic->sends[i].successes);
        tally.successes = min_u64(tally.successes, traffic->receives[i].successes);
    }
    return tally;
}

void traffic_free(struct traffic *traffic) {
    assert_int_equal(traffic_tally(traffic).pending, 0);
    weft_message_release(traffic->next);
    for (size_t i = 0; i < FLOWS; i++)
        free(traffic->receives[i].buffer.base);
    free(traffic);
}

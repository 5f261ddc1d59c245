/* The protocols' frames and a team's letters. A worker with one op of each kind under way gets them
 * over a simulated link. The samples are what a real peer sends it, so their ids fit.
 *
 * An input is a byte of options, and then steps: a byte for the kind, and a piece. */
#include <stdlib.h>
#include <weft/weft.h>

#include "core/peer.h"
#include "fuzz/targets.h"
#include "sim/sim.h"

enum { KEYLESS = 1, TEAM = 2, SHRINKING = 4, NICS = 8, NARROW = 16, PIECES = 32 };
enum step { STEP_FRAME, STEP_BODY, STEP_WAIT, STEP_CANCEL, STEPS };
enum { SMALL = 40, LARGE = 20000, HUGE = 300000, KEY = 7, OPS_MAX = 32, SCRIPTS = 10 };

static struct sim *sim;
static weft_region *region;
static weft_address addresses[2];
static struct side {
    weft_worker *worker;
    weft_peer *peer;
    weft_team *team, *shrunk;
} own, other;
static weft_op ops[OPS_MAX];
static void *buffers[OPS_MAX];
static size_t op_count, buffer_count;

static weft_op *op(void) {
    assert_true(op_count < OPS_MAX);
    ops[op_count] = (weft_op){0};
    return &ops[op_count++];
}

/* Each is a block of its own, so that a write beyond it shows. */
static void *buffer(size_t size) {
    assert_true(buffer_count < OPS_MAX);
    return buffers[buffer_count++] = calloc(1, size);
}

static void posted(weft_status status) {
    assert_true(status >= WEFT_OK);
}

static void on_message(void *user, weft_message *message, const weft_envelope *envelope) {
    (void)user;
    assert_true(envelope->header_length <= WEFT_MAX_HEADER);
    touch(envelope->header, envelope->header_length);
    touch(envelope->body, envelope->body ? envelope->length : 0);
    if (envelope->body || op_count == OPS_MAX)
        weft_message_release(message);
    else
        (void)!weft_message_recv(message, &(weft_buffer){.base = buffer(SMALL), .length = SMALL},
                                 op());
}

static void join_team(struct side *side, unsigned options) {
    assert_ok(weft_team_open(side->worker,
                             WEFT_ARGS(weft_team_args, .members = 2, .addresses = addresses),
                             &side->team, NULL));
    posted(weft_allreduce(side->team, buffer(8), buffer(8), 2, WEFT_I32, WEFT_SUM, op()));
    if (options & SHRINKING)
        posted(weft_team_shrink(side->team, &side->shrunk, op()));
}

static void post_accesses(const struct side *side) {
    posted(weft_put(side->peer, buffer(SMALL), SMALL, KEY, 8, op()));
    posted(weft_get(side->peer, buffer(SMALL), SMALL, KEY, 16, op()));
    posted(weft_atomic(side->peer, WEFT_ATOMIC_COMPARE_SWAP, 1, buffer(8), KEY, 0, op()));
    posted(weft_flush(side->worker, side->peer, op()));
}

static void open_world(unsigned options) {
    static const char *const settings[] = {"WEFT_LOG=off", "WEFT_KEEPALIVE=1s", NULL};
    sim = sim_open(&(struct sim_options){.seed = 1,
                                         .settings = settings,
                                         .forgeries = true,
                                         .capacity = options & NARROW ? 1 : 0,
                                         .piece = options & PIECES ? 24 : 0,
                                         .nics = options & NICS ? 2 : 0});
    struct side *sides[] = {&own, &other};
    for (unsigned i = 0; i < 2; i++) {
        *sides[i] = (struct side){.worker = sim_worker(sim, i)};
        assert_ok(weft_worker_address(sides[i]->worker, &addresses[i]));
    }
    for (unsigned i = 0; i < 2; i++)
        assert_ok(weft_peer_open(sides[i]->worker, &addresses[!i], 64, &sides[i]->peer));
    posted(weft_peer_watch(own.peer, op()));
    sim_run(sim, MILLISECOND);
    own.peer->keyless = options & KEYLESS;
    own.peer->link->trusted = !own.peer->keyless;
    assert_ok(weft_region_open(weft_worker_context(own.worker),
                               WEFT_ARGS(weft_region_args, .flags = WEFT_CHOSEN_KEY, .key = KEY,
                                         .base = buffer(LARGE), .length = LARGE),
                               &region));
    size_t large = options & NICS ? HUGE : LARGE;
    assert_ok(weft_am_handle(own.worker, 1, on_message, NULL));
    posted(weft_recv(own.worker, own.peer, buffer(SMALL), SMALL, 1, op()));
    posted(weft_recv(own.worker, NULL, buffer(SMALL), SMALL, 1, op()));
    posted(weft_recv(own.worker, own.peer, buffer(large), large, 2, op()));
    posted(weft_stream_recv(own.peer, buffer(SMALL), SMALL, op()));
    posted(weft_stream_recv(own.peer, buffer(SMALL), SMALL, op()));
    posted(weft_send(own.peer, buffer(large), large, 3, op()));
    post_accesses(&own);
    if (options & TEAM)
        join_team(&own, options);
}

static void close_world(void) {
    struct side *sides[] = {&own, &other};
    for (unsigned i = 0; i < 2; i++) {
        weft_team_close(sides[i]->team);
        weft_team_close(sides[i]->shrunk);
        weft_peer_release(sides[i]->peer);
    }
    sim_kill(sim_net_of(sim, other.worker), 0);
    weft_worker_close(own.worker);
    weft_region_close(region);
    sim_close(sim);
    while (op_count)
        assert_int_not_equal(weft_test(&ops[--op_count]), WEFT_PENDING);
    while (buffer_count)
        free(buffers[--buffer_count]);
}

static void take_step(struct link *link, enum step step, struct cursor piece) {
    if (step == STEP_FRAME && piece.left) {
        void *room = link->ops->reserve(link, piece.left);
        if (room) {
            memcpy(room, piece.at, piece.left);
            link->ops->commit(link, piece.left);
        }
    } else if (step == STEP_BODY && piece.left > 16) {
        uint64_t id = cursor_get(&piece, 8), offset = cursor_get(&piece, 8);
        link->ops->send_body(link, id, offset, piece.at, piece.left);
    } else if (step == STEP_WAIT) {
        sim_run(sim, 1 << cursor_get(&piece, 1) % 28);
    } else if (step == STEP_CANCEL) {
        weft_cancel(&ops[cursor_get(&piece, 1) % op_count]);
    }
}

static void run(const uint8_t *bytes, size_t size) {
    struct cursor input = cursor_over(bytes, size);
    open_world((unsigned)cursor_get(&input, 1));
    sim_pause(sim_net_of(sim, other.worker), true);
    while (input.left) {
        enum step step = cursor_get(&input, 1) % STEPS;
        take_step(other.peer->link, step, piece_get(&input));
    }
    sim_run(sim, MILLISECOND);
    close_world();
}

/* ---- Samples ---- */

static struct cursor recording;

static void record(enum step step, const uint64_t *fields, size_t field_count, const void *bytes,
                   size_t size) {
    cursor_put(&recording, step, 1);
    cursor_put(&recording, 8 * field_count + size, 2);
    cursor_write(&recording, fields, 8 * field_count);
    cursor_write(&recording, bytes, size);
    cursor_put(&recording, STEP_WAIT, 1);
    piece_put(&recording, &(uint8_t){14}, 1);
}

static void record_frame(struct link *link, const void *bytes, size_t size) {
    record(STEP_FRAME, NULL, 0, bytes, size);
    worker_sink.frame(link, bytes, size);
}

static void record_body(struct link *link, uint64_t id, uint64_t offset, const void *bytes,
                        size_t size) {
    record(STEP_BODY, (uint64_t[]){id, offset}, 2, bytes, min_u64(size, SMALL));
    worker_sink.body(link, id, offset, bytes, size);
}

static void play_script(int script, unsigned options) {
    size_t large = options & NICS ? HUGE : LARGE;
    void *bytes = buffer(large);
    weft_peer *peer = other.peer;
    if (script == 0) {
        posted(weft_send(peer, bytes, 8, 1, op()));
        posted(weft_send_with(peer,
                              WEFT_ARGS(weft_send_args, .flags = WEFT_HAS_DATA | WEFT_MATCHED,
                                        .buffer = {.base = bytes, .length = SMALL}, .tag = 9),
                              op()));
        posted(weft_send(peer, bytes, large, 1, op()));
        sim_run(sim, MILLISECOND);
        weft_cancel(&ops[op_count - 2]);
    } else if (script == 1) {
        posted(weft_am_send(peer, 1, bytes, large, op()));
        posted(weft_am_send_with(
            peer, WEFT_ARGS(weft_send_args, .tag = 1, .header = bytes, .header_length = 9), op()));
    } else if (script == 2) {
        posted(weft_stream_send(peer, bytes, 10, op()));
        posted(weft_stream_send(peer, bytes, large, op()));
    } else if (script == 3 || script == 7) {
        posted(weft_send(peer, bytes, large, 2, op()));
        posted(weft_recv(other.worker, peer, buffer(large), large, 3, op()));
    } else if (script == 4 || script == 8) {
        post_accesses(&other);
        posted(weft_put(peer, bytes, LARGE, KEY, 0, op()));
        posted(weft_get(peer, buffer(LARGE), LARGE, KEY, 0, op()));
    } else {
        sim_run(sim, script == 9 ? 200 * MILLISECOND : 0);
        join_team(&other, options);
    }
}

static void samples(sample_taker take) {
    static const uint8_t options[SCRIPTS] = {
        [1] = KEYLESS, [4] = NARROW, [5] = TEAM, [6] = TEAM | SHRINKING,
        [7] = NICS,    [8] = NICS,   [9] = TEAM};
    struct transport_sink sink = worker_sink;
    sink.frame = record_frame;
    sink.body = record_body;
    for (int script = 0; script < SCRIPTS; script++) {
        uint8_t input[INPUT_MAX] = {options[script]};
        recording = cursor_over(input + 1, sizeof input - 1);
        open_world(options[script]);
        own.worker->transports->sink = &sink;
        play_script(script, options[script]);
        sim_run(sim, 100 * MILLISECOND);
        close_world();
        take(input, sizeof input - recording.left);
    }
}

const struct target target_frames = {run, samples};

/* How bodies travel: layouts that differ on the two sides, and the two paths of large ones. */
#include <string.h>
#include <sys/mman.h>

#include "core/peer.h"
#include "proto/parties.h"

enum shape { CONTIGUOUS, IOVEC, STRIDED, BACKWARDS, NESTED, CALLBACKS, SHORT_PIECES, SHAPES };
enum { BLOCK = 53, STRIDE = 64, GAP_BYTE = 0xee };

/* Every shape but the first keeps BLOCK bytes in each STRIDE, so one function says where they are.
 */
struct shaped {
    weft_op op;
    weft_layout layout;
    weft_dimension dimensions[2];
    weft_buffer buffer;
    enum shape shape;
    uint8_t *room;
    uint64_t blocks;
};

static uint64_t place_of(const struct shaped *shaped, uint64_t offset) {
    uint64_t block =
        shaped->shape == BACKWARDS ? shaped->blocks - 1 - offset / BLOCK : offset / BLOCK;
    return shaped->shape == CONTIGUOUS ? offset : block * STRIDE + offset % BLOCK;
}

static void pack(void *base, uint64_t offset, void *to, size_t length) {
    const struct shaped *shaped = base;
    assert_true(offset + length <= shaped->buffer.length);
    for (size_t i = 0; i < length; i++)
        ((uint8_t *)to)[i] = shaped->room[place_of(shaped, offset + i)];
}

static void unpack(void *base, uint64_t offset, const void *from, size_t length) {
    struct shaped *shaped = base;
    assert_true(offset + length <= shaped->buffer.length);
    for (size_t i = 0; i < length; i++)
        shaped->room[place_of(shaped, offset + i)] = ((const uint8_t *)from)[i];
}

static size_t pack_some(void *base, uint64_t offset, void *to, size_t length) {
    length -= random_below(length);
    pack(base, offset, to, length);
    return length;
}

static struct shaped *shaped_new(enum shape shape, uint64_t length) {
    struct shaped *new = test_alloc(sizeof *new);
    new->shape = shape;
    new->blocks = length / BLOCK + 1;
    new->room = memset(test_alloc(new->blocks *STRIDE), GAP_BYTE, new->blocks *STRIDE);
    new->buffer = (weft_buffer){.base = new->room + place_of(new, 0), .length = length};
    new->buffer.layout = shape == CONTIGUOUS ? NULL : &new->layout;
    if (shape == IOVEC) {
        /* Each block in two pieces, of which one may be empty. */
        weft_iovec *pieces = test_alloc(2 * new->blocks * sizeof *pieces);
        for (uint64_t i = 0; i < new->blocks; i++) {
            size_t cut = random_below(BLOCK);
            pieces[2 * i] = (weft_iovec){cut ? new->room + i *STRIDE : NULL, cut};
            pieces[2 * i + 1] = (weft_iovec){new->room + i *STRIDE + cut, BLOCK - cut};
        }
        new->buffer.base = NULL;
        new->layout = (weft_layout){
            .kind = WEFT_LAYOUT_IOVEC, .pieces = pieces, .piece_count = 2 * new->blocks};
    } else if (shape == NESTED) {
        new->dimensions[0] = (weft_dimension){new->blocks / 3 + 1, 3L * STRIDE};
        new->dimensions[1] = (weft_dimension){3, STRIDE};
        new->layout = (weft_layout){.kind = WEFT_LAYOUT_NESTED,
                                    .block = BLOCK,
                                    .dimensions = new->dimensions,
                                    .dimension_count = 2};
    } else if (shape == CALLBACKS || shape == SHORT_PIECES) {
        new->buffer.base = new;
        new->layout = (weft_layout){.kind = WEFT_LAYOUT_CALLBACKS, .pack = pack, .unpack = unpack};
        new->layout.pack_some = shape == SHORT_PIECES ? pack_some : NULL;
    } else {
        new->layout = (weft_layout){.kind = WEFT_LAYOUT_STRIDED,
                                    .block = BLOCK,
                                    .stride = shape == STRIDED ? STRIDE : -STRIDE};
    }
    new->layout.size = sizeof new->layout;
    return new;
}

static struct shaped *shaped_filled(enum shape shape, uint64_t length) {
    struct shaped *new = shaped_new(shape, length);
    unpack(new, 0, post_for_send(length, 1)->bytes, length);
    return new;
}

static void assert_holds_the_pattern(const struct shaped *got) {
    const struct shaped *wanted = shaped_filled(got->shape, got->buffer.length);
    assert_true(memcmp(got->room, wanted->room, got->blocks * STRIDE) == 0);
}

enum verb { TAGGED, ACTIVE, STREAM, VERBS };

static struct shaped *destination;

static void take(void *user, weft_message *message, const weft_envelope *envelope) {
    (void)user, (void)envelope;
    assert_true(weft_message_recv(message, &destination->buffer, &destination->op) !=
                WEFT_ERR_INVALID);
    destination = NULL;
}

static void transfer(enum verb verb, struct shaped *from, struct shaped *to) {
    weft_send_args send = {.size = sizeof send, .buffer = from->buffer};
    weft_recv_args recv = {.size = sizeof recv, .buffer = to->buffer};
    if (verb == TAGGED) {
        assert_status(weft_recv_with(b.worker, &recv, &to->op), WEFT_PENDING);
        assert_true(weft_send_with(a.b, &send, &from->op) >= WEFT_OK);
    } else if (verb == STREAM) {
        assert_status(weft_stream_recv_with(b.a, &recv, &to->op), WEFT_PENDING);
        assert_true(weft_stream_send_with(a.b, &send, &from->op) >= WEFT_OK);
    } else {
        assert_ok(weft_am_handle(b.worker, 0, take, NULL));
        assert_true(weft_am_send_with(a.b, &send, &from->op) >= WEFT_OK);
        for (destination = to; destination;)
            turn();
    }
    bool cut = to->buffer.length < from->buffer.length;
    assert_status(await_op(&to->op), cut ? WEFT_ERR_TRUNCATED : WEFT_OK);
    assert_ok(await_op(&from->op));
    assert_holds_the_pattern(to);
}

TEST_EACH(any_layout_can_be_received_as_any_other, remote_transports) {
    parties_open(2, NULL);
    for (int pair = 0; pair < SHAPES * SHAPES; pair++) {
        enum shape from = pair / SHAPES, to = pair % SHAPES;
        for (int verb = 0; verb < VERBS; verb++) {
            uint64_t length = 1 + random_below(500);
            transfer(verb, shaped_filled(from, length), shaped_new(to, length));
        }
        transfer(pair % VERBS, shaped_filled(from, 70001), shaped_new(to, 70001));
    }
}

TEST_EACH(truncation_stops_at_the_end_of_a_layout, remote_transports) {
    parties_open(2, NULL);
    for (int shape = 0; shape < SHAPES; shape++) {
        transfer(TAGGED, shaped_filled(shape, 500), shaped_new(shape, 499));
        transfer(ACTIVE, shaped_filled(shape, 70001), shaped_new(shape, 40000));
    }
}

/* ---- The two paths ---- */

static void open_simulation(struct sim_options options, const char *setting) {
    options.settings = (const char *const[]){setting, NULL};
    options.cma_controls = true;
    parties_open_simulated(2, options);
    greet();
}

static void exchange(int count, uint64_t size) {
    for (int i = 0; i < count; i++) {
        struct post *send = start_send(a.b, size, 1, 0);
        assert_received(start_recv(&b, b.a, size, 1), b.a, 1, size);
        assert_ends(send, WEFT_OK);
    }
}

static const char *const forced_paths[] = {"direct", "pipeline"};

TEST_EACH(setting_forces_a_path, forced_paths) {
    open_simulation((struct sim_options){0}, test_format("WEFT_SHM_COPY=%s", test_variant()));
    exchange(10, LARGE);
    bool direct = strcmp(test_variant(), "direct") == 0;
    assert_int_equal(sim_counts(sim).direct_bytes, direct ? 10 * LARGE : 0);
    assert_int_equal(sim_counts(sim).body_bytes, direct ? 0 : 10 * LARGE);
}

TEST(peers_try_each_path_and_keep_to_the_fastest) {
    /* A simulated direct copy takes no time. */
    open_simulation((struct sim_options){0}, NULL);
    exchange(36, LARGE); /* as many as the trial of this size has */
    struct sim_counts tried = sim_counts(sim);
    assert_true(tried.direct_bytes >= LARGE && tried.body_bytes >= LARGE);
    exchange(10, LARGE);
    assert_int_equal(sim_counts(sim).body_bytes, tried.body_bytes);
}

static const char *const shm[] = {"shm"};

TEST_EACH(bodies_arrive_whole_on_each_path_of_a_trial, shm) {
    parties_open(2, NULL);
    greet();
    for (int i = 0; i < 40; i++)
        exchange(1, LARGE + random_below(100));
    if (!b.a->paths.cannot_read)
        assert_true(b.a->paths.classes[1].best[PATH_UNCACHED] < UINT32_MAX);
}

TEST(refused_direct_access_falls_back_on_the_pipeline) {
    open_simulation((struct sim_options){.refused_percent = 100}, "WEFT_SHM_COPY=direct");
    exchange(3, LARGE);
    assert_int_equal(sim_counts(sim).body_bytes, 3 * LARGE);
}

static const char *const direct_paths[] = {"sim-direct", "shm", "shm-direct"};

TEST_EACH(absent_sender_delays_nothing_where_direct_access_works, direct_paths) {
    if (strstr(test_variant(), "shm"))
        test_skip_under_qemu_user("has no process_vm_readv");
    parties_open(2, NULL);
    greet();
    for (uint64_t tag = 0; tag < 12; tag++)
        start_send(a.b, LARGE, tag, 0);
    if (sim)
        sim_pause(sim_net_of(sim, a.worker), true);
    for (uint64_t tag = 0; tag < 12; tag++) {
        struct post *recv = start_recv(&b, b.a, LARGE, tag);
        assert_ok(weft_wait(&recv->op));
        assert_received(recv, b.a, tag, LARGE);
    }
}

TEST_EACH(body_that_needs_its_absent_sender_holds_up_no_other, direct_paths) {
    if (strstr(test_variant(), "shm"))
        test_skip_under_qemu_user("has no process_vm_readv");
    parties_open(2, NULL);
    greet();
    struct shaped *from = shaped_filled(STRIDED, LARGE);
    assert_status(
        weft_send_with(a.b, WEFT_ARGS(weft_send_args, .buffer = from->buffer, .tag = 1), &from->op),
        WEFT_PENDING);
    start_send(a.b, LARGE, 2, 0);
    await_message(&b, 2);
    if (sim)
        sim_pause(sim_net_of(sim, a.worker), true);
    start_recv(&b, b.a, LARGE, 1);
    struct post *recv = post_for_recv(LARGE);
    recv->op.timeout_ns = 5 * SECOND;
    assert_status(weft_recv(b.worker, b.a, recv->bytes, LARGE, 2, &recv->op), WEFT_PENDING);
    assert_ok(weft_wait(&recv->op));
    assert_received(recv, b.a, 2, LARGE);
}

TEST(flow_of_bodies_does_not_starve_one_of_another_size) {
    open_simulation((struct sim_options){0}, NULL);
    enum { FLOWING = 2 << 20, COUNT = 12 };
    exchange(12, FLOWING); /* their trial is over */
    for (int i = 0; i < SIZE_CLASSES; i++)
        b.a->paths.classes[i].chosen = PATH_STREAMED;
    uint8_t *bytes = test_alloc(FLOWING);
    weft_op *sends = test_alloc(COUNT * sizeof *sends), receives[2] = {0};
    for (int i = 0; i < COUNT; i++)
        assert_status(weft_send(a.b, bytes, FLOWING, 1, &sends[i]), WEFT_PENDING);
    start_send(a.b, LARGE, 2, 0);
    await_message(&b, 2);
    /* Each begins while the last is under way. */
    struct post *other = NULL;
    for (int i = 0; i < COUNT; i++) {
        assert_status(weft_recv(b.worker, b.a, bytes, FLOWING, 1, &receives[i % 2]), WEFT_PENDING);
        if (i)
            assert_ok(await_op(&receives[(i - 1) % 2]));
        else
            other = start_recv(&b, b.a, LARGE, 2);
        if (i == COUNT / 2)
            assert_ok(weft_test(&other->op));
    }
    assert_ok(await_op(&receives[(COUNT - 1) % 2]));
}

static const char *const faulty_sides[] = {"tcp-sender", "tcp-receiver"};

TEST_EACH(buffer_that_the_kernel_cannot_reach_ends_both_ops, faulty_sides) {
    if (strstr(test_variant(), "sender"))
        test_skip_under_qemu_user("turns a write from a bad buffer into a short one");
    parties_open(2, NULL);
    greet();
    enum { SIZE = 32 << 20 };
    bool sender = strstr(test_variant(), "sender");
    char *bad = mmap(NULL, SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    /* The start of a body is copied by hand, with the record before it. */
    assert_int_equal(mprotect(bad, sender ? 0 : MIB + 100 * KIB, PROT_READ | PROT_WRITE), 0);
    char *good = test_alloc(SIZE);
    weft_op send = {.timeout_ns = 10 * SECOND}, recv = send;
    assert_status(weft_recv(b.worker, b.a, sender ? good : bad, SIZE, 1, &recv), WEFT_PENDING);
    assert_status(
        weft_send_with(a.b,
                       WEFT_ARGS(weft_send_args, .flags = sender ? 0 : WEFT_DELIVERED,
                                 .buffer = {.base = sender ? bad : good, .length = SIZE}, .tag = 1),
                       &send),
        WEFT_PENDING);
    assert_status(await_op(&recv), WEFT_ERR_PEER_LOST);
    assert_status(await_op(&send), WEFT_ERR_PEER_LOST);
    assert_contains(weft_op_error(sender ? &send : &recv), "buffer");
}

TEST_EACH(many_large_messages_can_be_under_way_in_both_directions, body_paths) {
    parties_open(2, NULL);
    enum { COUNT = 48 };
    struct post *sends[COUNT], *receives[COUNT];
    for (uint64_t tag = 0; tag < COUNT; tag++) {
        uint64_t size = 66000 + random_below(tag % 16 ? 100000 : 1500000);
        sends[tag] = start_send(tag % 2 ? a.b : b.a, size, tag, 0);
    }
    for (uint64_t tag = COUNT; tag-- > 0;)
        receives[tag] = start_recv(tag % 2 ? &b : &a, NULL, sends[tag]->size, tag);
    for (uint64_t tag = 0; tag < COUNT; tag++) {
        assert_received(receives[tag], tag % 2 ? b.a : a.b, tag, sends[tag]->size);
        assert_ends(sends[tag], WEFT_OK);
    }
}

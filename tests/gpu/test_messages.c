/* Messages between all kinds of memory, inside one process. */
#include <stdlib.h>

#include "gpu/device.h"
#include "gpu/pair.h"

static void carry(const struct shaped *from, const struct shaped *to, bool expected) {
    weft_op *send = new_op();
    weft_op *receive = new_op();
    weft_recv_args args = {sizeof args, .buffer = to->buffer};
    if (expected)
        assert_status(weft_recv_with(b.worker, &args, receive), WEFT_PENDING);
    assert_true(weft_send_with(a.b, WEFT_ARGS(weft_send_args, .buffer = from->buffer), send) >= 0);
    if (!expected) {
        await_message(&b, 0);
        (void)!weft_recv_with(b.worker, &args, receive);
    }
    assert_status(await_op(receive),
                  from->buffer.length > to->buffer.length ? WEFT_ERR_TRUNCATED : WEFT_OK);
    assert_ok(await_op(send));
}

static void carry_new(enum gpu_kind from_kind, enum shape from_shape, enum gpu_kind to_kind,
                      enum shape to_shape, uint64_t length) {
    uint64_t seed = random_u64();
    struct shaped from = shaped_make(from_kind, from_shape, length, seed);
    struct shaped to = shaped_make(to_kind, to_shape, length, 0);
    carry(&from, &to, seed % 2);
    assert_shaped(&to, length, seed);
}

TEST_EACH(every_kind_of_memory_reaches_every_other, gpu_paths) {
    pair_open();
    for (enum gpu_kind from = 0; from < GPU_KINDS; from++) {
        for (enum gpu_kind to = 0; to < GPU_KINDS; to++) {
            carry_new(from, WHOLE, to, WHOLE, random_below(17));
            carry_new(from, WHOLE, to, WHOLE, 70000 + random_below(9000));
        }
    }
    carry_new(ON_HOST, WHOLE, ON_DEVICE, WHOLE, HUGE);
    carry_new(ON_DEVICE, WHOLE, ON_HOST, WHOLE, HUGE);
    carry_new(ON_DEVICE, WHOLE, ON_DEVICE, WHOLE, HUGE);
    assert_int_equal(device_copies(b.a)->transfers, strcmp(test_variant(), "tcp") ? 10 : 0);
}

TEST_EACH(every_layout_reaches_every_other, gpu_paths) {
    pair_open();
    for (enum shape from = 0; from < SHAPES; from++) {
        for (enum shape to = 0; to < SHAPES; to++) {
            carry_new(ON_DEVICE, from, ON_DEVICE, to, 4321);
            carry_new(ON_DEVICE, from, ON_DEVICE, to, from == to ? 600011 : 70001);
        }
        carry_new(ON_DEVICE, from, ON_HOST, STRIDED, 70001);
        carry_new(ON_HOST, LISTED, ON_DEVICE, from, 70001);
    }
}

static const char *const without_cma[] = {"shm-no-cma"};

TEST_EACH(a_process_that_refuses_direct_access_stages, without_cma) {
    pair_open();
    carry_new(ON_DEVICE, WHOLE, ON_DEVICE, WHOLE, LARGE);
    assert_int_equal(device_copies(b.a)->transfers, 0);
}

TEST_EACH(a_list_may_mix_memories, gpu_paths) {
    pair_open();
    char *bytes = test_alloc(LARGE);
    weft_iovec pieces[] = {{bytes, 100}, {gpu_alloc(LARGE), LARGE - 100}};
    weft_layout layout = {sizeof layout, WEFT_LAYOUT_IOVEC, pieces, .piece_count = 2};
    struct shaped from = shaped_make(ON_DEVICE, WHOLE, LARGE, 3);
    carry(&from, &(struct shaped){.buffer = {.length = LARGE, .layout = &layout}}, true);
    gpu_read(bytes + 100, pieces[1].base, LARGE - 100);
    assert_pattern(bytes, LARGE, 3);
}

TEST_EACH(a_truncated_message_leaves_its_start, gpu_paths) {
    pair_open();
    for (uint64_t length = SMALL; length <= LARGE; length += LARGE - SMALL) {
        struct shaped from = shaped_make(ON_DEVICE, WHOLE, length, 4);
        struct shaped to = shaped_make(ON_DEVICE, WHOLE, length - 9, 0);
        carry(&from, &to, true);
        assert_shaped(&to, length - 9, 4);
    }
}

static void take_message(void *user, weft_message *message, const weft_envelope *envelope) {
    struct post *post = user;
    post->posted = weft_message_recv(
        message, &(weft_buffer){.base = post->bytes, .length = envelope->length}, &post->op);
    post->size = envelope->length;
}

TEST_EACH(the_short_forms_detect_a_device, gpu_paths) {
    pair_open();
    char *from = gpu_alloc(LARGE);
    struct post taken = {.bytes = gpu_alloc(LARGE)};
    assert_ok(weft_am_handle(b.worker, 1, take_message, &taken));
    for (uint64_t size = 8; size <= LARGE; size += LARGE - 8) {
        gpu_fill(from, size, 1);
        assert_true(weft_send(a.b, from, size, 1, new_op()) >= 0);
        assert_ok(end_of(weft_recv(b.worker, b.a, taken.bytes, size, 1, new_op())));
        assert_gpu_pattern(taken.bytes, size, 1);

        gpu_fill(from, size, 2);
        assert_true(weft_stream_send(a.b, from, size, new_op()) >= 0);
        assert_ok(end_of(weft_stream_recv(b.a, taken.bytes, size, new_op())));
        assert_gpu_pattern(taken.bytes, size, 2);

        gpu_fill(from, size, 3);
        assert_ok(end_of(weft_am_send(a.b, 1, from, size, new_op())));
        while (taken.size != size)
            turn();
        assert_ok(await_op(&taken.op));
        assert_gpu_pattern(taken.bytes, size, 3);
    }
}

TEST_EACH(a_byte_stream_is_cut_anew_on_the_way, gpu_paths) {
    pair_open();
    char *sources[] = {gpu_alloc(HUGE), test_alloc(HUGE)};
    char *to = gpu_alloc(HUGE);
    gpu_fill(sources[0], HUGE, 6);
    gpu_fill(sources[1], HUGE, 6);
    for (uint64_t at = 0, size; at < HUGE; at += size) {
        size = min_u64(HUGE - at, random_below(random_below(2) ? 3000 : LARGE));
        assert_true(weft_stream_send(a.b, sources[random_below(2)] + at, size, new_op()) >= 0);
    }
    for (uint64_t at = 0, size; at < HUGE; at += size) {
        size = min_u64(HUGE - at, random_below(random_below(2) ? 3000 : 2 * LARGE));
        assert_ok(end_of(weft_stream_recv(b.a, to + at, size, new_op())));
    }
    assert_gpu_pattern(to, HUGE, 6);
}

TEST_EACH(transfers_go_on_when_the_pinned_buffers_are_taken, gpu_paths) {
    struct device *device;
    pair_open();
    assert_ok(device_of_stream(WEFT_MEMORY_CUDA, NULL, &device));
    carry_new(ON_DEVICE, STRIDED, ON_DEVICE, WHOLE, LARGE);
    assert_int_equal(atomic_exchange(&device->buffers_taken, (1U << DEVICE_BUFFERS) - 1), 0);
    carry_new(ON_DEVICE, STRIDED, ON_DEVICE, WHOLE, HUGE);
}

TEST_EACH(a_withdrawn_body_is_not_taken_for_good, gpu_paths) {
    pair_open();
    char *from = gpu_alloc(LARGE);
    weft_op *send = new_op();
    weft_message *message;
    assert_status(weft_send(a.b, from, LARGE, 0, send), WEFT_PENDING);
    await_message(&b, 0);
    assert_ok(weft_probe(b.worker, WEFT_ARGS(weft_recv_args, .tag = 0), NULL, &message));
    weft_cancel(send);
    assert_status(weft_test(send), WEFT_ERR_CANCELLED);
    gpu_free(from);
    weft_buffer to = {.base = gpu_alloc(LARGE), .length = LARGE};
    assert_status(end_of(weft_message_recv(message, &to, new_op())), WEFT_ERR_CANCELLED);
}

TEST_EACH(a_buffer_that_runs_past_its_allocation_fails_only_its_op, gpu_paths) {
    gpu_require_standin("promise where an allocation ends");
    pair_open();
    char *last = (char *)gpu_alloc(1000) + 990;
    weft_op *op = new_op();
    assert_status(end_of(weft_send(a.b, last, SMALL, 1, op)), WEFT_ERR_SYSTEM);
    assert_contains(weft_op_error(op), "cannot copy from the device");

    struct post *receive = start_recv(&b, b.a, LARGE, 2);
    assert_status(end_of(weft_send(a.b, last, LARGE, 2, new_op())), WEFT_ERR_SYSTEM);
    assert_ends(receive, WEFT_ERR_CANCELLED);

    for (uint64_t size = SMALL; size <= LARGE; size += LARGE - SMALL) {
        start_send(a.b, size, 3, 0);
        assert_status(end_of(weft_recv(b.worker, b.a, last, size, 3, op = new_op())),
                      WEFT_ERR_SYSTEM);
        assert_contains(weft_op_error(op), "cannot copy to the device");
    }
    carry_new(ON_DEVICE, WHOLE, ON_DEVICE, WHOLE, LARGE);
}

TEST_EACH(a_device_that_fails_halfway_gives_no_good_data, gpu_paths) {
    gpu_require_standin("fail on request");
    pair_open();
    char *from = gpu_alloc(HUGE);
    struct post *receive = start_recv(&b, b.a, HUGE, 1);
    weft_op *send = new_op();
    gpu.fail_after(3);
    assert_status(end_of(weft_send(a.b, from, HUGE, 1, send)), WEFT_ERR_SYSTEM);
    assert_contains(weft_op_error(send), "illegal memory access");
    assert_ends(receive, WEFT_ERR_CANCELLED);
    greet();
}

TEST_EACH(a_pointer_that_a_failed_driver_cannot_place_gives_an_error, gpu_paths) {
    gpu_require_standin("fail on request");
    pair_open();
    char *memory = gpu_alloc(8);
    gpu.fail_after(0);
    assert_status(weft_send(a.b, memory, 8, 1, NULL), WEFT_ERR_SYSTEM);
    assert_contains(weft_last_error(), "illegal memory access");
    greet();
}

TEST_EACH(after_a_reset_the_device_is_refused_and_all_else_goes_on, gpu_paths) {
    CUdevice handle;
    weft_region *region;
    pair_open();
    assert_ok(weft_region_open(a.context,
                               WEFT_ARGS(weft_region_args, .flags = WEFT_ALLOCATE, .length = 8,
                                         .memory = WEFT_MEMORY_CUDA),
                               &region));
    assert_cuda(gpu.cuDeviceGet(&handle, 0));
    assert_cuda(gpu.cuDevicePrimaryCtxReset_v2(handle));
    gpu_select(0);
    char *memory = gpu_alloc(8); /* it may be where the region was */
    weft_region_close(region);
    gpu_fill(memory, 8, 1);
    assert_status(weft_send(a.b, memory, 8, 1, NULL), WEFT_ERR_SYSTEM);
    assert_contains(weft_last_error(), "has been reset");
    greet();
}

TEST_EACH(what_only_the_host_can_read_is_refused, gpu_paths) {
    pair_open();
    uint64_t *memory = gpu_alloc(64);
    assert_status(weft_am_send_with(
                      a.b, WEFT_ARGS(weft_send_args, .header = memory, .header_length = 8), NULL),
                  WEFT_ERR_UNSUPPORTED);
    assert_contains(weft_last_error(), "the header is in device memory");
    assert_status(weft_notify(a.b, &(weft_notice){1, memory, 8}, NULL), WEFT_ERR_UNSUPPORTED);
    assert_status(weft_atomic(a.b, WEFT_ATOMIC_COMPARE_SWAP, 1, memory, 1, 0, NULL),
                  WEFT_ERR_UNSUPPORTED);
    weft_buffer wrong = {.base = &memory, .length = 8, .memory = WEFT_MEMORY_CUDA};
    assert_status(weft_send_with(a.b, WEFT_ARGS(weft_send_args, .buffer = wrong), NULL),
                  WEFT_ERR_INVALID);
    assert_contains(weft_last_error(), "the driver does not know it");
}

/* Operations that are ordered on streams. */
#include "gpu/device.h"
#include "gpu/pair.h"

static const char *const one_path[] = {"shm"};

/* A stream that writes the pattern to its buffer, but only after gpu_unblock(). */
struct producer {
    weft_buffer buffer;
    unsigned block;
};

static struct producer produce(uint64_t size, uint64_t seed) {
    void *source = gpu_alloc(size);
    struct producer producer = {.buffer = {gpu_alloc(size), size, .stream = gpu_stream()}};
    gpu_fill(source, size, seed);
    gpu_fill(producer.buffer.base, size, 0);
    producer.block = gpu_block(producer.buffer.stream);
    gpu_queue_copy(producer.buffer.stream, producer.buffer.base, source, size);
    return producer;
}

static weft_buffer consumer(uint64_t size) {
    return (weft_buffer){gpu_alloc(size), size, .stream = gpu_stream()};
}

static void await_stream(void *stream) {
    while (!gpu_is_idle(stream))
        turn();
}

static void take_message(void *user, weft_message *message, const weft_envelope *envelope) {
    (void)envelope;
    *(weft_message **)user = message;
}

TEST_EACH(messages_come_after_earlier_work_and_before_later_work, gpu_paths) {
    pair_open();
    for (uint64_t round = 0; round < 4; round++) {
        uint64_t size = round % 2 ? LARGE : SMALL;
        bool bytes = round / 2;
        weft_op *send = new_op();
        weft_op *receive = new_op();
        char *result = gpu_alloc_kind(ON_PINNED, size);
        weft_recv_args in = {sizeof in, .buffer = consumer(size), .tag = 9};
        struct producer from = produce(size, round + 1);
        weft_send_args out = {sizeof out, .buffer = from.buffer, .tag = 9};
        assert_status((bytes ? weft_stream_send_with : weft_send_with)(a.b, &out, send),
                      WEFT_PENDING);
        assert_status(bytes ? weft_stream_recv_with(b.a, &in, receive)
                            : weft_recv_with(b.worker, &in, receive),
                      WEFT_PENDING);
        gpu_queue_copy(from.buffer.stream, from.buffer.base, result, size); /* spoils it */
        gpu_queue_copy(in.buffer.stream, result, in.buffer.base, size);
        settle();
        assert_false(gpu_is_idle(in.buffer.stream));
        gpu_unblock(from.block);
        await_stream(in.buffer.stream);
        await_stream(from.buffer.stream);
        assert_pattern(result, size, round + 1);
        assert_ok(weft_test(send));
        assert_ok(weft_test(receive));
        assert_true(receive->source == b.a && receive->length == size);
    }
}

TEST_EACH(a_held_message_is_received_on_a_stream_or_let_go, gpu_paths) {
    weft_message *message;
    pair_open();
    assert_ok(weft_am_handle(b.worker, 1, take_message, &message));
    for (int cancel = 0; cancel < 2; cancel++) {
        struct post *send = post_for_send(LARGE, 5);
        struct producer to = produce(LARGE, 6);
        weft_op *op = new_op();
        message = NULL;
        assert_status(weft_am_send(a.b, 1, send->bytes, LARGE, &send->op), WEFT_PENDING);
        while (!message)
            turn();
        assert_status(weft_message_recv(message, &to.buffer, op), WEFT_PENDING);
        if (cancel)
            weft_cancel(op);
        gpu_unblock(to.block);
        await_stream(to.buffer.stream);
        assert_status(weft_test(op), cancel ? WEFT_ERR_CANCELLED : WEFT_OK);
        assert_gpu_pattern(to.buffer.base, LARGE, cancel ? 6 : 5);
        assert_ends(send, WEFT_OK);
    }
}

TEST_EACH(accesses_and_batches_follow_one_another_on_a_stream, gpu_paths) {
    pair_open();
    weft_region *region;
    weft_batch *batch;
    char *back = gpu_alloc(LARGE);
    assert_ok(weft_region_open(
        b.context ? b.context : a.context,
        WEFT_ARGS(weft_region_args, .base = gpu_alloc(LARGE), .length = LARGE), &region));
    uint64_t key = weft_region_key(region);
    assert_ok(weft_batch_open(&(weft_pieces){back, key, .length = LARGE}, 1, &batch));
    struct producer from = produce(LARGE, 3);
    weft_rma_args put = {sizeof put, WEFT_DELIVERED, from.buffer, .key = key};
    weft_batch_args get = {sizeof get, .stream = from.buffer.stream};
    weft_op *unwanted = new_op();
    assert_status(weft_put_with(a.b, &put, new_op()), WEFT_PENDING);
    assert_status(weft_batch_put(a.b, batch, &get, unwanted), WEFT_PENDING);
    assert_status(weft_batch_get(a.b, batch, &get, new_op()), WEFT_PENDING);
    weft_cancel(unwanted);
    weft_batch_close(batch);
    settle();
    gpu_unblock(from.block);
    await_stream(from.buffer.stream);
    assert_ok(end_of(WEFT_PENDING));
    assert_gpu_pattern(back, LARGE, 3);
    weft_region_close(region);
}

TEST_EACH(with_progress_threads_the_host_only_waits_for_its_stream, one_path) {
    a.flags = b.flags = WEFT_PROGRESS_THREAD;
    pair_open();
    weft_buffer there = consumer(LARGE);
    struct producer from = produce(LARGE, 4);
    weft_op *send = new_op();
    assert_status(weft_send_with(a.b, WEFT_ARGS(weft_send_args, .buffer = from.buffer), send),
                  WEFT_PENDING);
    assert_status(weft_recv_with(b.worker, WEFT_ARGS(weft_recv_args, .buffer = there), new_op()),
                  WEFT_PENDING);
    sleep_ms(5); /* they fall asleep */
    gpu_unblock(from.block);
    gpu_sync(there.stream);
    assert_gpu_pattern(there.base, LARGE, 4);
    assert_ok(end_of(WEFT_PENDING));
    assert_ok(weft_wait(send));
}

/* More than a stream's queue holds, so posting blocks until the progress thread has made room. */
TEST_EACH(a_full_stream_does_not_stop_the_worker, one_path) {
    enum { COUNT = 560 };
    a.flags = WEFT_PROGRESS_THREAD;
    pair_open();
    uint32_t *numbers = test_alloc(COUNT * sizeof *numbers);
    weft_send_args args = {sizeof args, .buffer = {.length = 4, .stream = gpu_stream()}};
    for (uint32_t i = 0; i < COUNT; i++) {
        numbers[i] = i;
        args.buffer.base = &numbers[i];
        assert_status(weft_send_with(a.b, &args, new_op()), WEFT_PENDING);
    }
    for (uint32_t i = 0, got; i < COUNT; i++) {
        assert_ok(weft_recv(b.worker, b.a, &got, 4, 0, NULL));
        assert_int_equal(got, i);
    }
}

TEST_EACH(the_default_stream_is_taken_and_a_call_without_an_op_blocks, one_path) {
    pair_open();
    char *source = gpu_alloc(SMALL);
    weft_buffer buffer = {gpu_alloc(SMALL), SMALL, .stream = (void *)1};
    gpu_fill(source, SMALL, 7);
    gpu_queue_copy(buffer.stream, buffer.base, source, SMALL);
    assert_ok(weft_send_with(a.b, WEFT_ARGS(weft_send_args, .buffer = buffer, .tag = 7), NULL));
    assert_received(start_recv(&b, b.a, SMALL, 7), b.a, 7, SMALL);
}

TEST_EACH(a_lent_source_stays_valid_after_an_op_on_a_stream, one_path) {
    pair_open();
    weft_peer_release(b.a);
    b.a = NULL;
    start_send(a.b, 8, 1, 0);
    struct post *first = start_recv(&b, NULL, 8, 1);
    assert_ends(first, WEFT_OK);
    weft_send_args reply = {sizeof reply, .buffer = consumer(8)};
    assert_ok(weft_send_with(first->op.source, &reply, NULL));
    weft_peer_close(a.b);
    assert_status(end_of(weft_peer_watch(first->op.source, new_op())), WEFT_ERR_PEER_CLOSED);
    settle();
    assert_status(query(first->op.source).status, WEFT_ERR_PEER_CLOSED);
}

static void count_call(weft_op *op) {
    ++*(int *)op->user;
}

static const char *const ends[] = {"shm-cancel", "shm-deadline", "shm-peer", "shm-worker",
                                   "shm-goodbye"};

/* One receive has been reached by its stream, and the other has not. */
TEST_EACH(however_an_op_ends_its_stream_goes_on, ends) {
    static const weft_status statuses[] = {WEFT_ERR_CANCELLED, WEFT_ERR_TIMEOUT, WEFT_ERR_CLOSED,
                                           WEFT_ERR_CLOSED, WEFT_ERR_PEER_CLOSED};
    size_t way = 0;
    while (strcmp(ends[way], test_variant()) != 0)
        way++;
    pair_open();
    weft_buffer buffers[] = {consumer(8), consumer(8)};
    unsigned block = gpu_block(buffers[1].stream);
    int calls = 0;
    weft_op ops[2];
    for (int i = 0; i < 2; i++) {
        ops[i] = (weft_op){count_call, &calls, .timeout_ns = way == 1 ? 20 * MILLISECOND : 0};
        assert_status(weft_recv_with(b.worker,
                                     WEFT_ARGS(weft_recv_args, .buffer = buffers[i], .source = b.a),
                                     &ops[i]),
                      WEFT_PENDING);
    }
    sleep_ms(2);
    settle();
    for (int i = 0; i < 2 && way == 0; i++)
        weft_cancel(&ops[i]);
    if (way == 2 || way == 4)
        weft_peer_close(way == 2 ? b.a : a.b);
    if (way == 3)
        party_close(&b);
    if (way == 4)
        gpu_unblock(block); /* a message might have come before the goodbye */
    for (int i = 0; i < 2; i++)
        assert_status(await_op(&ops[i]), statuses[way]);
    assert_int_equal(calls, 2);
    assert_false(stream_waits_exist());
    gpu_unblock(block);
    gpu_sync(buffers[0].stream);
    gpu_sync(buffers[1].stream);
}

TEST_EACH(an_op_ends_when_its_device_fails_before_reaching_it, one_path) {
    gpu_require_standin("fail on request");
    pair_open();
    struct producer from = produce(8, 1);
    weft_op *op = new_op();
    assert_status(weft_send_with(a.b, WEFT_ARGS(weft_send_args, .buffer = from.buffer), op),
                  WEFT_PENDING);
    gpu.fail_after(0);
    assert_status(weft_wait(op), WEFT_ERR_SYSTEM);
    assert_contains(weft_op_error(op), "illegal memory access");
}

TEST_EACH(a_region_that_is_closed_while_a_stream_waits_is_freed_later, one_path) {
    weft_region *region;
    struct pointer_info where;
    pair_open();
    assert_ok(weft_region_open(b.context,
                               WEFT_ARGS(weft_region_args, .flags = WEFT_ALLOCATE, .length = 8,
                                         .memory = WEFT_MEMORY_CUDA),
                               &region));
    void *base = weft_region_base(region);
    weft_op *op = new_op();
    assert_status(weft_recv_with(b.worker, WEFT_ARGS(weft_recv_args, .buffer = consumer(8)), op),
                  WEFT_PENDING);
    weft_region_close(region);
    assert_non_null(device_locate(base, &where));
    start_send(a.b, 8, 0, 0);
    assert_ok(await_op(op));
    assert_null(device_locate(base, &where));
}

TEST_EACH(a_capture_is_refused_and_another_streams_is_not_disturbed, one_path) {
    pair_open();
    weft_send_args args = {sizeof args, .buffer = consumer(SMALL), .tag = 2};
    struct CUgraph_st *graph;
    gpu_fill(args.buffer.base, SMALL, 2);
    assert_cuda(gpu.cuStreamBeginCapture_v2(args.buffer.stream, 0));
    assert_status(weft_send_with(a.b, &args, NULL), WEFT_ERR_UNSUPPORTED);
    assert_contains(weft_last_error(), "capturing a graph");
    assert_ok(weft_send(a.b, args.buffer.base, SMALL, 2, NULL));
    assert_cuda(gpu.cuStreamEndCapture(args.buffer.stream, &graph));
    assert_received(start_recv(&b, b.a, SMALL, 2), b.a, 2, SMALL);
    args.flags = WEFT_NOW;
    assert_status(weft_send_with(a.b, &args, NULL), WEFT_ERR_INVALID);
    assert_false(stream_waits_exist());
}

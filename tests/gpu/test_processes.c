/* Device memory between the processes of one host, which share a GPU. */
#include <stdlib.h>

#include "gpu/pair.h"
#include "support/ranks.h"

static weft_context *context;
static weft_worker *worker;
static weft_peer *other;

static void progress(void *unused) {
    (void)unused;
    if (!weft_progress(worker))
        sleep_ms(0);
}

static void meet(void) {
    ranks_meet_while(progress, NULL);
}

/* Rank 0 sends or is the target; rank 1 receives or is the origin. */
static void join(int rank) {
    weft_address addresses[3];
    gpu_start();
    assert_ok(weft_context_open(NULL, &context));
    assert_ok(weft_worker_open(context, NULL, &worker));
    assert_ok(weft_worker_address(worker, &addresses[2]));
    ranks_share(&addresses[2], sizeof addresses[2], addresses);
    assert_ok(weft_peer_open(worker, &addresses[!rank], sizeof addresses[0], &other));
    assert_ok(weft_send(other, NULL, 0, 99, NULL));
    assert_ok(weft_recv(worker, other, NULL, 0, 99, NULL));
}

static void leave(void) {
    weft_peer_release(other);
    weft_worker_close(worker);
    weft_context_close(context);
}

static void run_rank(int rank, void *body) {
    join(rank);
    (*(void (**)(int))body)(rank);
    meet();
    leave();
}

#define TEST_PAIR(name)                                                                            \
    static void name##_rank(int rank);                                                             \
    TEST(name) {                                                                                   \
        ranks_run(2, run_rank, &(void (*)(int)){name##_rank});                                     \
    }                                                                                              \
    static void name##_rank(int rank)

static void pass(int rank, char *buffer, uint64_t size, uint64_t seed) {
    if (rank == 0) {
        gpu_fill(buffer, size, seed);
        assert_ok(weft_send(other, buffer, size, 0, NULL));
    } else {
        assert_ok(weft_recv(worker, other, buffer, size, 0, NULL));
        assert_gpu_pattern(buffer, size, seed);
    }
}

static void assert_paths(int rank, uint64_t direct, uint64_t fallbacks) {
    assert_int_equal(device_copies(other)->transfers, rank ? direct : 0);
    assert_int_equal(device_copies(other)->fallbacks, rank ? fallbacks : 0);
}

TEST_PAIR(an_allocation_is_mapped_once_and_its_sender_may_be_away) {
    char *buffer = gpu_alloc(HUGE);
    pass(rank, buffer, HUGE, 1);
    pass(rank, buffer + 777, LARGE, 2);
    if (rank == 0) {
        gpu_fill(buffer, LARGE, 3);
        weft_op *op = new_op();
        assert_status(weft_send(other, buffer, LARGE, 0, op), WEFT_PENDING);
        ranks_meet();
        assert_ok(weft_wait(op));
    } else {
        struct shaped to = shaped_make(ON_DEVICE, STRIDED, LARGE, 0);
        assert_ok(weft_recv_with(worker, WEFT_ARGS(weft_recv_args, .buffer = to.buffer), NULL));
        assert_shaped(&to, LARGE, 3);
        ranks_meet();
        assert_true(!gpu.maps || gpu.maps() == 1);
    }
    assert_paths(rank, 3, 0);
}

TEST_PAIR(memory_that_is_freed_and_allocated_again_is_mapped_anew) {
    char *kept = gpu_alloc(4 * LARGE);
    for (uint64_t round = 0; round < 6; round++) {
        uint64_t size = (1 + round / 2) * LARGE;
        char *buffer = rank ? kept : gpu_alloc(size);
        pass(rank, buffer, size, round);
        if (rank == 0)
            gpu_free(buffer);
    }
    assert_paths(rank, 6, 0);
    assert_true(!gpu.mapped || gpu.mapped() == (unsigned)rank);
    meet();
    weft_peer_close(other);
    assert_true(!gpu.mapped || gpu.mapped() == 0);
}

/* Closing the old mapping would wait for the stream, which waits for this very receive. */
TEST_PAIR(a_stale_mapping_does_not_deadlock_a_receive_on_a_stream) {
    char *buffer = gpu_alloc(LARGE);
    pass(rank, buffer, LARGE, 1);
    if (rank == 0) {
        gpu_free(buffer);
        buffer = gpu_alloc(LARGE);
        pass(rank, buffer, LARGE, 2);
    } else {
        weft_buffer to = {buffer, LARGE, .stream = gpu_stream()};
        assert_ok(weft_recv_with(worker, WEFT_ARGS(weft_recv_args, .buffer = to), NULL));
        assert_gpu_pattern(buffer, LARGE, 2);
    }
    pass(rank, buffer, LARGE, 3);
    if (!gpu_is_real())
        assert_paths(rank, 2, 1);
}

TEST_PAIR(memory_that_cannot_be_exported_is_staged) {
    pass(rank, gpu_alloc_kind(ON_MANAGED, LARGE), LARGE, 1);
    pass(rank, gpu_alloc_kind(ON_POOL, LARGE), LARGE, 2);
    assert_paths(rank, 0, 2);
    if (rank)
        assert_contains(device_copies(other)->text, "cannot be exported");
}

TEST_PAIR(two_devices_work_with_and_without_peer_access) {
    gpu_select(1);
    gpu_select(rank);
    char *buffers[] = {gpu_alloc(LARGE), gpu_alloc(LARGE)};
    pass(rank, buffers[0], LARGE, 1);
    setenv("STANDIN_NO_PEER_ACCESS", "1", 1);
    pass(rank, buffers[1], LARGE, 2);
    pass(rank, buffers[1], LARGE, 3);
    if (gpu_is_real())
        return;
    assert_paths(rank, 1, 2);
    unsetenv("STANDIN_NO_PEER_ACCESS");
    sleep_ms(1010); /* a refusal is not for ever */
    pass(rank, buffers[1], LARGE, 4);
    assert_paths(rank, 2, 2);
}

TEST_PAIR(no_kernel_touches_the_memory_of_another_context) {
    if (rank == 1)
        gpu_select_new_context();
    struct shaped each = shaped_make(ON_DEVICE, rank ? STRIDED : WHOLE, LARGE, rank ? 0 : 4);
    if (rank == 0)
        assert_ok(weft_send(other, each.buffer.base, LARGE, 0, NULL));
    else
        assert_ok(weft_recv_with(worker, WEFT_ARGS(weft_recv_args, .buffer = each.buffer), NULL));
    assert_shaped(&each, LARGE, 4);
}

TEST_PAIR(a_devices_region_is_reached_while_its_owner_is_away) {
    enum { BLOCK = 1000, BLOCKS = 100, SIZE = BLOCK * BLOCKS, KEY = 5 };
    char *memory = gpu_alloc(2 * SIZE);
    weft_region *region = NULL;
    gpu_fill(memory, SIZE, (uint64_t)rank);
    if (rank == 0)
        assert_ok(weft_region_open(context,
                                   WEFT_ARGS(weft_region_args, .flags = WEFT_CHOSEN_KEY,
                                             .base = memory + SIZE, .length = SIZE, .key = KEY),
                                   &region));
    ranks_meet();
    if (rank == 1) {
        weft_batch *batch;
        weft_pieces pieces = {memory + SIZE, KEY, 0, BLOCK, BLOCKS, BLOCK, BLOCK};
        assert_ok(weft_batch_open(&pieces, 1, &batch));
        assert_ok(weft_put(other, memory, SIZE, KEY, 0, NULL));
        assert_ok(weft_flush(worker, other, NULL));
        assert_ok(weft_batch_get(other, batch, NULL, NULL));
        weft_batch_close(batch);
    }
    ranks_meet();
    assert_gpu_pattern(memory + SIZE, SIZE, 1);
    assert_paths(rank, 2, 0);
    weft_region_close(region);
    meet();
    if (rank == 1)
        assert_status(weft_get(other, memory, 8, KEY, 0, NULL), WEFT_ERR_DENIED);
}

static void die_as_sender(int rank, void *unused) {
    (void)unused;
    join(rank);
    weft_buffer buffer = {gpu_alloc(LARGE), LARGE, .stream = gpu_stream()};
    pass(rank, buffer.base, LARGE, 1);
    if (rank == 0)
        sleep_ms(60000);
    weft_op *op = new_op();
    weft_recv_args args = {sizeof args, .buffer = buffer, .source = other};
    assert_status(weft_recv_with(worker, &args, op), WEFT_PENDING);
    ranks_kill(0);
    assert_status(weft_wait(op), WEFT_ERR_PEER_LOST);
    gpu_sync(buffer.stream);
    assert_true(!gpu.mapped || gpu.mapped() == 0);
    leave();
}

TEST(a_peers_death_frees_its_memory_and_the_stream_that_waits_for_it) {
    ranks_run(2, die_as_sender, NULL);
}

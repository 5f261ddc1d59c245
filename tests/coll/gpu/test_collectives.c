/* Collectives on device memory: between devices, through the host, and on streams. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "coll/shm/engine.h"
#include "coll/team/team.h"
#include "gpu/kernels.h"
#include "gpu/squad.h"
#include "mem/reduce.h"

#define IPC "cuda ipc"
#define STAGED "cuda through the host"

static const char *const transports[] = {"shm", "tcp"};

static void use_variant(void) {
    if (strcmp(test_variant(), "tcp") == 0)
        setenv("WEFT_TRANSPORTS", "tcp", 1);
}

/* Calls go through the host until the team has opened its shared memory. */
static void warm_up(weft_team *team) {
    for (int call = 0; call <= CALLS_BEFORE_OPENING; call++)
        assert_ok(weft_barrier(team, NULL));
}

static struct recipe sum_of(uint64_t count) {
    return (struct recipe){.kind = WEFT_ALLREDUCE, .count = count, .seed = count};
}

/* ---- Results ---- */

static void every_kind(weft_team *world) {
    int size = weft_size(world);
    warm_up(world);
    for (int turn = 0; turn < 2 * WEFT_SCAN; turn++)
        gpu_sample_run(world,
                       (struct recipe){.kind = WEFT_BARRIER + turn / 2,
                                       .count = 1 + hash_u64((uint64_t)turn) % 700,
                                       .root = turn % size,
                                       .in_place = turn % 2,
                                       .seed = (uint64_t)turn},
                       ON_DEVICE);
    /* A member whose lists are all empty has no device memory in that call. */
    assert_in_range(calls_by(world, squad_has_ipc() && size > 1 ? IPC : STAGED), 22, 28);
}

TEST_EACH(every_kind_works_in_place_and_not, transports) {
    use_variant();
    squad_run(3, every_kind);
}

TEST(a_team_of_one_copies) {
    squad_run(1, every_kind);
}

static void two_shots(weft_team *world) {
    warm_up(world);
    for (int turn = 0; turn < 4; turn++)
        gpu_sample_run(world,
                       (struct recipe){.kind = turn / 2 ? WEFT_REDUCE : WEFT_ALLREDUCE,
                                       .count = 70001,
                                       .root = turn % 3,
                                       .in_place = turn % 2},
                       turn == 1   ? ON_MANAGED
                       : turn == 2 ? ON_POOL
                                   : ON_DEVICE);
    assert_int_equal(calls_by(world, squad_has_ipc() ? IPC : STAGED), 4);
}

TEST(large_reductions_take_two_shots_in_any_device_memory) {
    squad_run(3, two_shots);
}

/* Members draw their kinds apart, so that calls between devices, calls through the host and plain
 * ones follow each other with no pause. Some are large enough to go as messages. */
static void mixtures(weft_team *world) {
    enum { CALLS = 60, AT_ONCE = 4 };
    struct gpu_sample samples[AT_ONCE];
    weft_op ops[AT_ONCE] = {0};
    for (uint64_t first = 0; first < CALLS; first += AT_ONCE) {
        for (uint64_t at = 0; at < AT_ONCE; at++) {
            struct recipe recipe =
                recipe_from(test_seed() * 999 + first + at, weft_size(world), 900);
            if (first >= CALLS - 12)
                recipe = (struct recipe){.kind = WEFT_BROADCAST, .count = 20000, .seed = at};
            enum gpu_kind in = random_below(4) ? ON_DEVICE : ON_HOST;
            gpu_sample_make(&samples[at], world, recipe, in, random_below(8) ? in : ON_PINNED);
        }
        for (int at = 0; at < AT_ONCE; at++)
            assert_true(weft_collective_with(world, &samples[at].args, &ops[at]) >= WEFT_OK);
        for (int at = AT_ONCE; at--;) {
            assert_ok(weft_wait(&ops[at]));
            gpu_sample_check(&samples[at]);
        }
    }
    assert_true(calls_by(world, STAGED) > 0 && (calls_by(world, IPC) > 0) == squad_has_ipc());
}

TEST(members_may_differ_in_memory_in_every_call) {
    squad_run(2, mixtures);
    squad_run(3, mixtures);
}

static void same_bits(weft_team *world) {
    enum { COUNT = 140001 };
    static const weft_type types[] = {WEFT_F32, WEFT_BF16, WEFT_F16, WEFT_LONG_DOUBLE};
    uint8_t *in = test_alloc(4 * COUNT);
    uint8_t *out = test_alloc(4 * COUNT);
    char *there = gpu_alloc(4 * COUNT);
    warm_up(world);
    for (size_t at = 0; at < 4 * COUNT; at++)
        in[at] = at % 2 ? 0x38 + random_below(8) : random_u64();
    for (size_t at = 0; at < COUNT_OF(types); at++) {
        uint64_t count = at == 1 ? COUNT : 333;
        gpu_write(there, in, 4 * COUNT);
        assert_ok(weft_allreduce(world, in, out, count, types[at], WEFT_AVERAGE, NULL));
        assert_ok(weft_allreduce(world, there, there, count, types[at], WEFT_AVERAGE, NULL));
        assert_memory_equal(gpu_fetch(there, 4 * COUNT), out, count * type_size(types[at]));
    }
    assert_int_equal(calls_by(world, IPC), squad_has_ipc() ? 3 : 0);
}

TEST(floats_come_out_as_on_the_host) {
    squad_run(3, same_bits);
}

/* The short forms repeat a recent call without looking at much. */
static void repeats(weft_team *world) {
    int32_t *there = gpu_alloc(4);
    for (int round = 0; round < 3; round++) {
        int32_t here = 1;
        assert_ok(weft_allreduce(world, &here, &here, 1, WEFT_I32, WEFT_SUM, NULL));
        gpu_write(there, &here, 4);
        assert_ok(weft_allreduce(world, there, there, 1, WEFT_I32, WEFT_SUM, NULL));
        assert_ok(weft_allreduce(world, there, &here, 1, WEFT_I32, WEFT_SUM, NULL));
        assert_int_equal(here, 8);
    }
}

TEST(a_repeated_call_may_change_its_kind_of_memory) {
    squad_run(2, repeats);
}

static void no_peer_access(weft_team *world) {
    warm_up(world);
    gpu_sample_run(world, sum_of(100), ON_DEVICE);
    gpu_sample_run(world, sum_of(101), ON_DEVICE);
    assert_int_equal(calls_by(world, STAGED), 2);
    char mine =
        strstr(note_on(world, IPC), kernel_image[0] ? "no peer access" : "no kernels") != NULL;
    assert_ok(weft_allreduce(world, &mine, &mine, 1, WEFT_BOOL, WEFT_MAX, NULL));
    assert_true(mine);
}

TEST(devices_without_peer_access_go_through_the_host) {
    gpu_require_standin("take peer access away");
    setenv("STANDIN_NO_PEER_ACCESS", "1", 1);
    squad_run(3, no_peer_access);
}

static void other_context(weft_team *world) {
    warm_up(world);
    if (weft_rank(world) == 1)
        gpu_select_new_context();
    gpu_sample_run(world, sum_of(100), ON_DEVICE);
    assert_int_equal(calls_by(world, STAGED), 1);
}

TEST(memory_of_another_context_goes_through_the_host) {
    squad_run(2, other_context);
}

struct thread_member {
    weft_worker *worker;
    weft_address *all;
    int rank;
};

static void *sum_in_thread(void *arg) {
    const struct thread_member *member = arg;
    weft_team *team;
    gpu_select(member->rank);
    uint32_t value = 1;
    void *there = gpu_alloc(4);
    gpu_write(there, &value, 4);
    assert_ok(team_open_world(member->worker, member->rank, 2, member->all, NULL, &team));
    for (int round = 0; round < 3; round++)
        assert_ok(weft_allreduce(team, there, there, 1, WEFT_U32, WEFT_SUM, NULL));
    gpu_read(&value, there, 4);
    assert_int_equal(value, 8);
    weft_team_close(team);
    weft_worker_close(member->worker);
    return NULL;
}

/* Nothing has turned peer access on between them. */
TEST(threads_of_one_process_may_have_a_device_each) {
    weft_context *context;
    weft_address all[2];
    struct thread_member members[] = {{.all = all, .rank = 0}, {.all = all, .rank = 1}};
    pthread_t thread;
    gpu_start();
    gpu_select(1);
    setenv("WEFT_INTERFACES", "lo", 1);
    assert_ok(weft_context_open(NULL, &context));
    for (int rank = 0; rank < 2; rank++) {
        assert_ok(weft_worker_open(context, NULL, &members[rank].worker));
        assert_ok(weft_worker_address(members[rank].worker, &all[rank]));
    }
    assert_int_equal(pthread_create(&thread, NULL, sum_in_thread, &members[1]), 0);
    sum_in_thread(&members[0]);
    pthread_join(thread, NULL);
    weft_context_close(context);
}

/* As MPI's alltoallw and lists of tensors do: each block is an allocation of its own. */
static void addresses(weft_team *world) {
    int me = weft_rank(world);
    const uint64_t counts[] = {1000, 1000};
    int64_t from[2];
    int64_t to[2];
    for (int round = 0; round < 2; round++) {
        for (int rank = 0; rank < 2; rank++) {
            from[rank] = (intptr_t)gpu_alloc(1000);
            to[rank] = (intptr_t)gpu_alloc(1000);
            gpu_fill((void *)from[rank], 1000, 2 * me + rank);
        }
        assert_ok(weft_collective_with(
            world,
            WEFT_ARGS(weft_collective_args, .flags = WEFT_BYTE_OFFSETS, .kind = WEFT_ALLTOALLV,
                      .type = WEFT_U8, .in_blocks = {counts, from}, .out_blocks = {counts, to}),
            NULL));
        for (int rank = 0; rank < 2; rank++)
            assert_gpu_pattern((void *)to[rank], 1000, 2 * rank + me);
    }
}

TEST(offsets_may_be_device_addresses) {
    squad_run(2, addresses);
}

/* ---- Streams ---- */

static void idle(void *team) {
    weft_progress(weft_team_worker(team));
}

/* The input is written by the stream's earlier work, and its later work copies the output. */
static void ordered(weft_team *world) {
    enum { COUNT = 500, BYTES = 4 * COUNT };
    uint32_t *source = gpu_alloc_kind(ON_PINNED, BYTES);
    uint32_t *copy = gpu_alloc_kind(ON_PINNED, BYTES);
    void *data = gpu_alloc(BYTES);
    void *stream = gpu_stream();
    weft_collective *sum;
    weft_op ops[2] = {0};
    weft_collective_args args =
        *WEFT_ARGS(weft_collective_args, .kind = WEFT_ALLREDUCE, .in = data, .out = data,
                   .count = COUNT, .type = WEFT_U32, .reduction = WEFT_SUM, .stream = stream);
    assert_ok(weft_collective_prepare(world, &args, &sum));
    warm_up(world);
    gpu_sample_run(world, sum_of(1), ON_DEVICE); /* the test's own hold is unknown to Weft */
    for (uint32_t round = 1; round <= 2; round++) {
        for (uint32_t at = 0; at < COUNT; at++)
            source[at] = at * round + (uint32_t)weft_rank(world);
        unsigned block = gpu_block(stream);
        gpu_queue_copy(stream, data, source, BYTES);
        assert_status(weft_collective_start(sum, &ops[0]), WEFT_PENDING);
        assert_status(weft_collective_with(world, &args, &ops[1]), WEFT_PENDING);
        gpu_queue_copy(stream, copy, data, BYTES);
        assert_status(weft_wait_at_most(&ops[0], 5000000), WEFT_PENDING);
        gpu_unblock(block);
        sleep_ms(5);
        assert_false(gpu_is_idle(stream));
        /* A later call on host memory keeps its place in the sequence. */
        int32_t ones = 1;
        assert_ok(weft_allreduce(world, &ones, &ones, 1, WEFT_I32, WEFT_SUM, NULL));
        assert_int_equal(ones, 2);
        assert_ok(weft_wait(&ops[1]));
        assert_ok(weft_test(&ops[0]));
        gpu_sync(stream);
        for (uint32_t at = 0; at < COUNT; at++)
            assert_int_equal(copy[at], 2 * (2 * at * round + 1));
    }
    weft_collective_free(sum);
    assert_int_equal(calls_by(world, squad_has_ipc() ? IPC : STAGED), 5);
}

TEST_EACH(a_call_waits_for_its_stream_and_holds_it_back, transports) {
    use_variant();
    squad_run(2, ordered);
}

/* Rank 0 sends its number, rank 1 receives that over its own, reduces both, and sends the sum back.
 * The stream alone orders these. */
static void mixed(weft_team *world) {
    int me = weft_rank(world);
    void *stream = gpu_stream();
    weft_peer *other = weft_team_peer(world, !me);
    uint32_t *numbers = gpu_alloc(2 * sizeof *numbers);
    uint32_t values[2] = {me ? 1 : 21, 0};
    weft_op ops[3] = {0};
    gpu_write(numbers, values, sizeof values);
    warm_up(world);
    gpu_sample_run(world, sum_of(1), ON_DEVICE);
    unsigned block = gpu_block(stream);
    for (int turn = 0; turn < 2; turn++) {
        weft_buffer buffer = {.base = numbers + turn, .length = sizeof *numbers, .stream = stream};
        assert_status(
            me == turn
                ? weft_send_with(other, WEFT_ARGS(weft_send_args, .buffer = buffer), &ops[turn])
                : weft_recv_with(weft_team_worker(world),
                                 WEFT_ARGS(weft_recv_args, .buffer = buffer), &ops[turn]),
            WEFT_PENDING);
        if (turn == 0)
            assert_status(weft_collective_with(
                              world,
                              WEFT_ARGS(weft_collective_args, .kind = WEFT_REDUCE, .root = 1,
                                        .in = numbers, .out = numbers + 1, .count = 1,
                                        .type = WEFT_U32, .reduction = WEFT_SUM, .stream = stream),
                              &ops[2]),
                          WEFT_PENDING);
    }
    gpu_unblock(block);
    for (size_t at = 0; at < COUNT_OF(ops); at++)
        assert_ok(weft_wait(&ops[at]));
    gpu_sync(stream);
    gpu_read(values, numbers, sizeof values);
    assert_int_equal(values[1], 42);
}

TEST(messages_and_collectives_keep_their_order_on_one_stream) {
    squad_run(2, mixed);
}

static void pageable_behind(weft_team *world) {
    struct gpu_sample sample;
    weft_op op = {0};
    char *other = gpu_alloc(8);
    gpu_sample_make(&sample, world, sum_of(50), ON_DEVICE, ON_DEVICE);
    sample.args.stream = gpu_stream();
    assert_status(weft_collective_with(world, &sample.args, &op), WEFT_PENDING);
    gpu_queue_copy(sample.args.stream, other, test_alloc(8), 8);
    assert_ok(weft_wait(&op));
    gpu_sample_check(&sample);
}

TEST(a_pageable_copy_behind_a_call_does_not_stop_its_way_through_the_host) {
    gpu_require_standin("promise that such a copy returns");
    squad_run(1, pageable_behind);
}

static void subsets(weft_team *world) {
    void *stream = gpu_stream();
    struct gpu_sample sample;
    weft_op barrier = {0};
    gpu_sample_run(world, sum_of(1), ON_DEVICE);
    gpu_sample_make(&sample, world, sum_of(50), ON_DEVICE, ON_DEVICE);
    sample.args.subset = (weft_subset){.stride = 1, .count = 2};
    unsigned block = gpu_block(stream);
    assert_status(weft_collective_with(
                      world,
                      WEFT_ARGS(weft_collective_args, .kind = WEFT_BARRIER, .stream = stream),
                      &barrier),
                  WEFT_PENDING);
    assert_ok(weft_collective_with(world, &sample.args, NULL));
    gpu_sample_check(&sample);
    assert_status(weft_test(&barrier), WEFT_PENDING);
    gpu_unblock(block);
    assert_ok(weft_wait(&barrier));
}

TEST(a_call_on_a_subset_passes_one_that_waits_for_its_stream) {
    squad_run(2, subsets);
}

/* ---- Failure ---- */

static const char *const mishaps[] = {"cancel", "deadline", "close",        "death",
                                      "count",  "fault",    "earlier-fault"};

static void mishap(weft_team *world) {
    const char *what = test_variant();
    int me = weft_rank(world);
    void *stream = gpu_stream();
    struct gpu_sample sample;
    weft_team *team;
    weft_op op = {.timeout_ns = strcmp(what, "deadline") == 0 ? 20000000 : 0};
    assert_ok(weft_team_duplicate(world, &team));
    warm_up(team);
    gpu_sample_run(team, sum_of(9), ON_DEVICE);
    gpu_sample_make(&sample, team, sum_of(9 + (strcmp(what, "count") == 0 && me)), ON_DEVICE,
                    ON_DEVICE);
    sample.args.stream = stream;
    bool faults = strstr(what, "fault") && me;
    if (faults)
        gpu.fail_after(1);
    bool earlier = faults && strcmp(what, "earlier-fault") == 0;
    unsigned block = earlier ? gpu_block(stream) : 0;
    if (earlier)
        gpu_queue_copy(stream, sample.buffers[1], sample.buffers[0], 4);
    if (me == 0 || faults || strcmp(what, "count") == 0) {
        assert_status(weft_collective_with(team, &sample.args, &op), WEFT_PENDING);
        if (earlier)
            gpu_unblock(block);
        if (strcmp(what, "death") == 0)
            ranks_kill(1);
        if (strcmp(what, "cancel") == 0 || strcmp(what, "close") == 0)
            assert_status(weft_wait_at_most(&op, 10000000), WEFT_PENDING);
        if (strcmp(what, "cancel") == 0)
            weft_cancel(&op);
        if (strcmp(what, "close") == 0) {
            weft_team_close(team);
            team = NULL;
        }
        static const weft_status ends[] = {WEFT_ERR_CANCELLED, WEFT_ERR_TIMEOUT,  WEFT_ERR_CLOSED,
                                           WEFT_ERR_PEER_LOST, WEFT_ERR_MISMATCH, WEFT_ERR_SYSTEM,
                                           WEFT_ERR_SYSTEM};
        static const char *const words[] = {
            "cancelled",    "deadline of rank 0", "closed the team", "rank 1 is lost",
            "on the count", "at rank 1: ",        "at rank 1: "};
        size_t at = 0;
        while (strcmp(mishaps[at], what) != 0)
            at++;
        assert_status(weft_wait(&op), ends[at]);
        assert_contains(weft_op_error(&op), words[at]);
        if (strstr(what, "fault"))
            assert_contains(weft_op_error(&op), "illegal memory access");
        if (!faults)
            gpu_sync(stream);
        if (strcmp(what, "death") == 0)
            assert_true(!gpu.mapped || gpu.mapped() == 0);
    }
    sample_free(&sample.sample);
    ranks_meet_while(idle, world);
    weft_team_close(team);
}

TEST_EACH(a_call_that_fails_ends_and_lets_its_stream_go, mishaps) {
    if (strstr(test_variant(), "fault"))
        gpu_require_standin("fail on request");
    squad_run(2, mishap);
}

static void miscounted(weft_team *world) {
    const uint64_t sent[] = {8, 8};
    const uint64_t taken[] = {8, 9};
    warm_up(world);
    weft_status status = weft_collective_with(
        world,
        WEFT_ARGS(weft_collective_args, .kind = WEFT_ALLTOALLV, .in = gpu_alloc(64),
                  .out = gpu_alloc(64), .type = WEFT_U8, .in_blocks = {sent, NULL},
                  .out_blocks = {weft_rank(world) ? sent : taken, NULL}),
        NULL);
    if (weft_rank(world) == 0) {
        assert_status(status, WEFT_ERR_MISMATCH);
        assert_contains(weft_last_error(), "8 bytes against 9");
    }
}

TEST(counts_that_only_two_members_know_are_checked) {
    squad_run(2, miscounted);
}

/* Rank 1 stays, and makes no other call that could show the gap. */
static void reset_under_one(weft_team *world) {
    warm_up(world);
    gpu_sample_run(world, sum_of(3), ON_DEVICE);
    weft_peer *other = weft_team_peer(world, !weft_rank(world));
    if (weft_rank(world) == 1) {
        CUdevice handle;
        int gpus;
        assert_cuda(gpu.cuDeviceGetCount(&gpus));
        assert_cuda(gpu.cuCtxGetDevice(&handle));
        assert_cuda(gpu.cuDevicePrimaryCtxReset_v2(handle));
        gpu_select(1 % gpus);
    }
    float *values = gpu_alloc(sizeof *values);
    assert_status(weft_allreduce(world, values, values, 1, WEFT_F32, WEFT_SUM, NULL),
                  WEFT_ERR_SYSTEM);
    assert_contains(weft_last_error(), "has been reset");
    assert_ok(weft_send(other, NULL, 0, 1, NULL));
    assert_ok(weft_recv(weft_team_worker(world), other, NULL, 0, 1, NULL));
}

TEST(a_member_whose_device_was_reset_fails_the_team) {
    squad_run(2, reset_under_one);
}

static void wrongly_stated(weft_team *world) {
    float value = 1;
    weft_collective_args args =
        *WEFT_ARGS(weft_collective_args, .kind = WEFT_ALLREDUCE, .in = &value, .out = &value,
                   .count = 1, .type = WEFT_F32, .reduction = WEFT_SUM, .memory = WEFT_MEMORY_CUDA);
    assert_status(weft_collective_with(world, &args, NULL), WEFT_ERR_INVALID);
    assert_contains(weft_last_error(), "the driver does not know it");
    gpu_sample_run(world, sum_of(3), ON_DEVICE);
}

TEST(host_memory_that_is_said_to_be_a_devices_is_refused) {
    squad_run(1, wrongly_stated);
}

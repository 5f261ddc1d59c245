/* WEFT_NCCL, on a stand-in for NCCL or, with real GPUs, on the real one. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "gpu/device.h"
#include "gpu/squad.h"
#include "support/command.h"

static void load_nccl(void) {
    int gpus;
    assert_cuda(gpu.cuDeviceGetCount(&gpus));
    if (!dlopen(gpu_is_real() ? "libnccl.so.2" : BUILD_DIR "/tests/gpu/nccl/libnccl.so.2",
                RTLD_NOW))
        test_skip("%s", dlerror());
    if (gpus < 2 && ranks_count() == 2)
        test_skip("NCCL needs a GPU for each rank");
}

static void run_on_nccl(int size, void (*body)(weft_team *world)) {
    setenv("WEFT_NCCL", "on", 1);
    squad_run(size, body);
}

static void every_kind(weft_team *world) {
    void *stream = gpu_stream();
    load_nccl();
    for (int turn = 2 * WEFT_SCAN; turn--;) {
        struct gpu_sample sample;
        struct recipe recipe = {.kind = WEFT_BARRIER + turn / 2,
                                .count = 300,
                                .root = turn / 2 % 2,
                                .in_place = turn % 2,
                                .seed = (uint64_t)turn};
        gpu_sample_make(&sample, world, recipe, ON_DEVICE, ON_DEVICE);
        sample.args.stream = turn % 3 ? stream : NULL;
        assert_ok(weft_collective_with(world, &sample.args, NULL));
        gpu_sample_check(&sample);
    }
    /* Eight kinds, of which all-to-all only when it is not in place. */
    assert_int_equal(calls_by(world, "nccl"), 15);
    gpu_sample_run(world, (struct recipe){.kind = WEFT_ALLREDUCE, .count = 9}, ON_HOST);
    uint32_t *value = gpu_alloc(4);
    static const uint32_t results[] = {[WEFT_PRODUCT] = 6, 2, 3, 2 /* the average is Weft's */};
    for (weft_reduction reduction = WEFT_PRODUCT; reduction <= WEFT_AVERAGE; reduction++) {
        gpu_write(value, &(uint32_t){2 + (uint32_t)weft_rank(world)}, 4);
        assert_ok(weft_allreduce(world, value, value, 1, WEFT_U32, reduction, NULL));
        assert_int_equal(*(uint32_t *)gpu_fetch(value, 4), results[reduction]);
    }
    assert_int_equal(calls_by(world, "nccl"), 18);
}

TEST(nccl_runs_the_calls_that_it_has_and_weft_the_rest) {
    run_on_nccl(2, every_kind);
}

static void does_without(weft_team *world) {
    int gpus;
    assert_cuda(gpu.cuDeviceGetCount(&gpus));
    if (gpus >= weft_size(world))
        test_skip("each rank has a GPU of its own");
    load_nccl();
    for (uint64_t count = 1; count <= 2; count++)
        gpu_sample_run(world, (struct recipe){.kind = WEFT_ALLREDUCE, .count = count}, ON_DEVICE);
    assert_int_equal(calls_by(world, "nccl"), 0);
}

TEST(all_members_do_without_if_nccl_does_not_start) {
    setenv("WEFT_LOG", "off", 1);
    run_on_nccl(3, does_without);
}

static void one_cannot(weft_team *world) {
    struct gpu_sample sample;
    load_nccl();
    gpu_sample_make(&sample, world, (struct recipe){.kind = WEFT_ALLREDUCE, .count = 5}, ON_DEVICE,
                    ON_DEVICE);
    gpu_select(0);
    assert_ok(weft_collective_with(world, &sample.args, NULL));
    gpu_sample_check(&sample);
    assert_int_equal(calls_by(world, "nccl"), 0);
}

TEST(all_members_do_without_if_one_is_on_another_device) {
    setenv("WEFT_LOG", "off", 1);
    run_on_nccl(2, one_cannot);
}

static void fails_later(weft_team *world) {
    void *value = gpu_alloc(4);
    load_nccl();
    assert_ok(weft_broadcast(world, value, 1, WEFT_U32, 0, NULL));
    ranks_meet();
    setenv("STANDIN_NCCL_FAILS", "1", 1);
    assert_status(weft_allreduce(world, value, value, 1, WEFT_U32, WEFT_SUM, NULL),
                  WEFT_ERR_SYSTEM);
    assert_contains(weft_last_error(), "NCCL says \"remote process exited\"");
}

TEST(an_error_of_nccl_fails_the_team) {
    gpu_require_standin("fail on request");
    run_on_nccl(2, fails_later);
}

static void captured(weft_team *world) {
    struct gpu_sample sample;
    struct CUgraph_st *graph;
    load_nccl();
    gpu_sample_make(&sample, world, (struct recipe){.kind = WEFT_ALLREDUCE, .count = 5}, ON_DEVICE,
                    ON_DEVICE);
    sample.args.stream = gpu_stream();
    assert_cuda(gpu.cuStreamBeginCapture_v2(sample.args.stream, 0));
    assert_status(weft_collective_with(world, &sample.args, NULL), WEFT_ERR_UNSUPPORTED);
    assert_cuda(gpu.cuStreamEndCapture(sample.args.stream, &graph));
    assert_ok(weft_collective_with(world, &sample.args, NULL));
    gpu_sample_check(&sample);
}

TEST(a_stream_that_captures_is_refused) {
    run_on_nccl(2, captured);
}

static const char *const companies[] = {"second-team", "stream-wait", "close"};

static void abandoned(weft_team *world) {
    void *value = gpu_alloc(4);
    weft_team *teams[2];
    weft_op ops[2] = {0};
    struct device *device;
    struct stream_wait wait;
    bool holds_stream = strcmp(test_variant(), "stream-wait") == 0;
    load_nccl();
    for (int at = 0; at < 2; at++) {
        assert_ok(weft_team_duplicate(world, &teams[at]));
        assert_ok(weft_broadcast(teams[at], value, 1, WEFT_U32, 0, NULL));
    }
    ranks_meet();
    if (weft_rank(world) == 1)
        sleep_ms(60000);
    setenv("STANDIN_NCCL_WAITS", "1", 1);
    weft_collective_args args =
        *WEFT_ARGS(weft_collective_args, .kind = WEFT_ALLREDUCE, .in = value, .out = value,
                   .count = 1, .type = WEFT_U32, .reduction = WEFT_SUM);
    void *streams[] = {gpu_stream(), gpu_stream()};
    for (int at = 0; at < 2; at++) {
        args.stream = streams[at];
        assert_status(weft_collective_with(teams[at], &args, &ops[at]), WEFT_PENDING);
    }
    assert_false(device_sync_begin(false));
    assert_ok(device_find(value, WEFT_MEMORY_CUDA, &device));
    if (holds_stream)
        assert_ok(stream_wait_insert(&wait, device, gpu_stream()));
    bool closes = strcmp(test_variant(), "close") == 0;
    if (!closes)
        ranks_kill(1);
    if (holds_stream) {
        assert_status(weft_wait_at_most(&ops[0], 200 * MILLISECOND), WEFT_PENDING);
        gpu_fill(value, 4, 1); /* nothing keeps this thread out of the driver */
        stream_wait_release(&wait);
    }
    for (int at = 0; at < 2; at++) {
        if (!closes)
            assert_status(weft_wait(&ops[at]), WEFT_ERR_PEER_LOST);
        weft_team_close(teams[at]);
        assert_status(weft_test(&ops[at]), closes ? WEFT_ERR_CLOSED : WEFT_ERR_PEER_LOST);
        assert_true(closes || gpu_is_idle(streams[at]));
    }
    for (int at = 0; at < 2; at++)
        gpu_sync(streams[at]);
    if (closes)
        ranks_kill(1);
}

TEST_EACH(calls_that_a_member_never_joins_end_whatever_else_waits, companies) {
    gpu_require_standin("wait on request");
    setenv("WEFT_LINGER", "50ms", 1);
    run_on_nccl(2, abandoned);
}

static void differ(weft_team *world) {
    void *value = gpu_alloc(4);
    load_nccl();
    assert_ok(weft_broadcast(world, value, 1, WEFT_U32, 0, NULL));
    if (weft_rank(world) == 0) {
        assert_ok(weft_broadcast(world, value, 1, WEFT_U32, 0, NULL));
        assert_status(weft_barrier(world, NULL), WEFT_ERR_MISMATCH);
    } else {
        assert_status(weft_broadcast(world, &(uint32_t){0}, 1, WEFT_U32, 0, NULL),
                      WEFT_ERR_MISMATCH);
    }
}

TEST(a_member_with_host_memory_gets_a_mismatch) {
    gpu_require_standin("end a broadcast that nobody receives");
    run_on_nccl(2, differ);
}

/* The prototypes are those of nccl_library.h, with NCCL's names for its enums and pointers. */
static const char against_header[] =
    "#include <nccl.h>\n"
    "#include \"coll/gpu/nccl_library.h\"\n"
    "#define SAME(name, ...) _Static_assert(__builtin_types_compatible_p(__typeof__(nccl##name), "
    "ncclResult_t(__VA_ARGS__)), #name);\n"
    "#define DATA ncclDataType_t\n"
    "#define END ncclComm_t, cudaStream_t\n"
    "SAME(GetUniqueId, ncclUniqueId *) SAME(CommInitRank, ncclComm_t *, int, ncclUniqueId, int)\n"
    "SAME(CommAbort, ncclComm_t) SAME(CommGetAsyncError, ncclComm_t, ncclResult_t *)\n"
    "SAME(Send, const void *, size_t, DATA, int, END) SAME(Recv, void *, size_t, DATA, int, END)\n"
    "#define DATA_IN const void *, void *, size_t, DATA\n"
    "SAME(Broadcast, DATA_IN, int, END) SAME(Reduce, DATA_IN, ncclRedOp_t, int, END)\n"
    "SAME(AllReduce, DATA_IN, ncclRedOp_t, END) SAME(ReduceScatter, DATA_IN, ncclRedOp_t, END)\n"
    "SAME(AllGather, DATA_IN, END)\n"
    "#define TYPE(ours, theirs) (nccl_type(WEFT_##ours) != nccl##theirs) +\n"
    "#define HOW(ours, theirs) (nccl_reduction(WEFT_##ours) != nccl##theirs) +\n"
    "int main(void) { return TYPE(I8, Int8) TYPE(U8, Uint8) TYPE(I32, Int32) TYPE(U32, Uint32)\n"
    "TYPE(I64, Int64) TYPE(U64, Uint64) TYPE(F16, Float16) TYPE(F32, Float32) TYPE(F64, Float64)\n"
    "TYPE(BF16, Bfloat16) HOW(SUM, Sum) HOW(PRODUCT, Prod) HOW(MIN, Min) HOW(MAX, Max)\n"
    "HOW(AVERAGE, Avg) (sizeof(ncclUniqueId) != sizeof(struct nccl_id)) + ncclSuccess; }\n";

TEST(the_declarations_are_those_of_nccls_header) {
    const char *cc = BUILD_COMPILER " -I/usr/local/cuda/include -x c";
    if (command_run("echo '#include <nccl.h>' | %s -E - >/dev/null", cc).status)
        test_skip("nccl.h is not installed");
    command_ok("%s -I%s/src -I%s/include - <<'END' && ./a.out\n%sEND", cc, SOURCE_DIR, SOURCE_DIR,
               against_header);
}

/* What takes the kernels seconds: compiling for devices, whole scratch buffers, and their speed. */
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "coll/shm/engine.h"
#include "gpu/kernels.h"
#include "gpu/squad.h"
#include "support/command.h"

static const char *const generations[] = {"sm_80", "sm_90"};

static void require_kernels(void) {
    if (!kernel_image[0])
        test_skip("Weft was built without nvcc");
}

TEST_EACH(the_kernels_compile_with_no_spill, generations) {
    require_kernels();
    command_require("ptxas");
    command_ok("ptxas -arch %s --warn-on-spills --warn-on-local-memory-usage --warning-as-error "
               "-o kernels.cubin " BUILD_DIR "/kernels.ptx",
               test_variant());
}

TEST(the_kernels_need_only_the_ptx_of_the_oldest_driver) {
    require_kernels();
    command_require("ptxas");
    gpu_require_standin("show what it was given");
    setenv("STANDIN_SAVES_PTX", "old.ptx", 1);
    gpu_start();
    struct device *device;
    assert_ok(device_find(gpu_alloc(1), WEFT_MEMORY_CUDA, &device));
    command_ok("ptxas -O0 -arch sm_80 -o old.cubin old.ptx");
}

static void large(weft_team *world) {
    static const weft_collective_kind kinds[] = {WEFT_ALLREDUCE, WEFT_SCAN, WEFT_ALLTOALLV,
                                                 WEFT_REDUCE_SCATTER};
    for (int call = 0; call <= CALLS_BEFORE_OPENING; call++)
        assert_ok(weft_barrier(world, NULL));
    for (size_t at = 0; at < COUNT_OF(kinds); at++)
        gpu_sample_run(world,
                       (struct recipe){.kind = kinds[at],
                                       .count = (at < 2    ? 33
                                                 : at == 2 ? 24
                                                           : 11) *
                                                    MIB / 4 +
                                                5,
                                       .in_place = at != 1},
                       ON_DEVICE);
    assert_int_equal(calls_by(world, squad_has_ipc() ? "cuda ipc" : "cuda through the host"),
                     COUNT_OF(kinds));
}

TEST(calls_that_outgrow_a_scratch_buffer_or_a_poll_take_several_turns) {
    require_kernels();
    squad_run(3, large);
    setenv("WEFT_TRANSPORTS", "tcp", 1);
    squad_run(2, large);
}

/* ---- Speed. The stand-in only shows that the figures can be taken. ---- */

static double bench(const char *transport, const char *memory, const char *test) {
    const char *line =
        command_ok("WEFT_INTERFACES=lo WEFT_TRANSPORTS=%s " BUILD_DIR
                   "/bin/weft bench --json --memory %s %s %s",
                   transport, memory, gpu_is_real() ? "-s 64M" : "-s 1M --quick", test);
    json_t *row = json_loads(line, 0, NULL);
    double value = json_number_value(json_object_get(row, "value"));
    json_decref(row);
    return value;
}

static void require_share(const char *what, double got, double of, double share) {
    assert_true(got > 0 && of > 0);
    if (!gpu_is_real())
        return;
    printf("%s: %.1f GB/s, %.0f%% of %.1f\n", what, got, 100 * got / of, of);
    if (got < share * of)
        test_fail("%s has %.1f GB/s, under %.0f%% of %.1f", what, got, 100 * share, of);
}

TEST(a_local_message_is_nearly_as_fast_as_a_copy_on_the_device) {
    gpu_offer_to_commands();
    setenv("CUDA_VISIBLE_DEVICES", "0", 0);
    require_share("a message", bench("shm", "cuda", "bandwidth"), bench("shm", "cuda", "copy"),
                  0.9);
}

TEST(staging_is_nearly_as_fast_as_its_slower_part) {
    gpu_offer_to_commands();
    double copy = bench("tcp", "cuda", "copy-pinned");
    double link = bench("tcp", "host", "bandwidth");
    require_share("staging", bench("tcp", "cuda", "bandwidth"), copy < link ? copy : link, 0.85);
}

/* The memory's bandwidth is taken as what the driver's copy reads and writes. */
TEST(the_reduce_kernel_is_nearly_as_fast_as_the_memory) {
    enum { CALLS = 20 };
    require_kernels();
    gpu_start();
    uint64_t bytes = gpu_is_real() ? 256 * MIB : 64 * KIB;
    char *all = gpu_alloc(3 * bytes);
    struct device *device;
    double rates[2];
    assert_ok(device_find(all, WEFT_MEMORY_CUDA, &device));
    struct reduce_args args = {
        all, .from = {all + bytes, all + 2 * bytes}, bytes / 4, 2, 4, WEFT_F32, WEFT_SUM};
    for (int round = 0; round < 4; round++) {
        double start = now_seconds();
        for (int call = 0; call < CALLS; call++)
            assert_ok(round % 2 ? kernels_reduce(device, args)
                                : device->ops->copy(device, device->stream, all, 0, all + bytes, 0,
                                                    bytes, 1));
        assert_ok(device->ops->finish(device, device->stream));
        rates[round % 2] = (2 + round % 2) * 1e-9 * CALLS * (double)bytes / (now_seconds() - start);
    }
    require_share("the reduce kernel", rates[1], rates[0], 0.85);
}

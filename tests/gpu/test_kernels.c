/* The device's kernels against the host's reductions, bit for bit, and against plain copies. */
#include <string.h>

#include "gpu/gpu.h"
#include "gpu/kernels.h"
#include "mem/reduce.h"

static struct device *start_device(void) {
    struct device *device;
    if (!kernel_image[0])
        test_skip("Weft was built without nvcc");
    gpu_start();
    assert_ok(device_find(gpu_alloc(1), WEFT_MEMORY_CUDA, &device));
    assert_true(kernels_ready(device));
    return device;
}

/* Many zeros, ones and extremes, which as floats are subnormals, infinities and NaNs; and values
 * close enough for their sums to be rounded. `word` is the size of a value. */
static void fill_awkwardly(uint8_t *bytes, size_t size, size_t word) {
    static const uint8_t tops[][2] = {{0x00, 0x00}, {0x80, 0x00}, {0x7f, 0x80}, {0xff, 0x80},
                                      {0x7c, 0x00}, {0x7f, 0xf0}, {0x3f, 0x80}, {0x7f, 0xff}};
    for (uint8_t *end = bytes + size; bytes + word <= end; bytes += word) {
        uint64_t draw = random_u64();
        uint64_t bits = draw % 5 == 0 ? 0 : draw % 11 == 0 ? UINT64_MAX : random_u64();
        memcpy(bytes, &bits, word);
        for (size_t byte = 0; (draw >> 32) % 4 == 0 && byte < min_u64(word, 2); byte++)
            bytes[word - 1 - byte] = tops[(draw >> 40) % COUNT_OF(tops)][byte];
        if ((draw >> 32) % 4 >= 2)
            bytes[word - 1] = draw >> 63 ? 0xbf : 0x3f;
    }
}

/* Inputs lie `room` apart, and behind them are the two results. */
static void compare(struct device *device, const uint8_t *host, char *there, size_t room,
                    struct reduce_args args, size_t shift) {
    struct reducer reducer;
    const void *from[REDUCE_INPUTS];
    size_t bytes = room * (args.inputs + 2);
    assert_ok(reducer_init(&reducer, args.type, args.reduction));
    for (uint32_t input = 0; input < args.inputs; input++) {
        from[input] = host + input * room + shift;
        args.from[input] = there + input * room + shift;
    }
    size_t to = (args.inputs % 2 ? args.inputs - 1 : args.inputs) * room + shift;
    size_t also = (args.inputs + 1) * room + shift;
    args.size = reducer.size;
    args.to = there + to;
    args.also = there + also;
    gpu_write(there, host, bytes);
    assert_ok(kernels_reduce(device, args));
    assert_ok(device->ops->finish(device, device->stream));
    uint8_t *expected = memcpy(test_alloc(bytes), host, bytes);
    assert_ok(reduce_many(&reducer, expected + to, from, args.inputs, args.count));
    memcpy(expected + also, expected + to, args.count * args.size);
    const uint8_t *got = gpu_fetch(there, bytes);
    for (size_t at = 0; at < bytes; at++)
        if (got[at] != expected[at])
            test_fail("%s of %u %s, shifted by %zu: byte %zu is %#x, not %#x",
                      reduction_name(args.reduction), args.inputs, type_name(args.type), shift,
                      at % room, got[at], expected[at]);
}

TEST(every_reduction_gives_the_hosts_bits) {
    enum { COUNT = 101, ROOM = 16 * (COUNT + 1) };
    static const uint32_t inputs[] = {2, 3, 1, REDUCE_INPUTS, 2, 5};
    static uint8_t host[ROOM * (REDUCE_INPUTS + 2) + 1];
    struct device *device = start_device();
    char *there = gpu_alloc(sizeof host);
    int pairs = 0;
    for (weft_type type = WEFT_I8; type <= WEFT_COMPLEX_LONG_DOUBLE; type++) {
        for (weft_reduction reduction = WEFT_SUM; reduction <= WEFT_MAXLOC; reduction++) {
            struct reducer reducer;
            if (reducer_init(&reducer, type, reduction) != WEFT_OK ||
                !kernels_can_reduce(type, reduction))
                continue;
            pairs++;
            size_t word = type_size(type) / (type >= WEFT_COMPLEX_F32 ? 2 : 1);
            for (size_t round = 0; round < COUNT_OF(inputs); round++) {
                size_t shift = round < 4 ? 0 : round == 4 ? 1 : word;
                fill_awkwardly(host + shift % word, ROOM * inputs[round], word);
                compare(device, host, there, ROOM,
                        (struct reduce_args){.count = COUNT,
                                             .inputs = inputs[round],
                                             .type = type,
                                             .reduction = reduction},
                        shift);
            }
        }
    }
    /* Integers, bool, floats, and the two complex types. */
    assert_int_equal(pairs, 8 * 13 + 8 + 4 * 7 + 3 + 2);
}

TEST(every_16_bit_float_is_widened_and_rounded_as_on_the_host) {
    enum { COUNT = 1 << 16, ROOM = 2 * COUNT };
    static uint16_t host[4][COUNT];
    static const weft_reduction reductions[] = {WEFT_SUM, WEFT_PRODUCT, WEFT_AVERAGE};
    struct device *device = start_device();
    char *there = gpu_alloc(sizeof host);
    for (unsigned round = 0; round < 6; round++) {
        for (uint32_t at = 0; at < COUNT; at++) {
            host[0][at] = (uint16_t)at;
            host[1][at] = (uint16_t)(at % 2 ? random_u64() : at ^ random_below(4096));
        }
        compare(device, (uint8_t *)host, there, ROOM,
                (struct reduce_args){.count = COUNT,
                                     .inputs = 2,
                                     .type = round % 2 ? WEFT_F16 : WEFT_BF16,
                                     .reduction = reductions[round / 2]},
                0);
    }
}

TEST(a_grid_that_is_smaller_than_the_work_goes_round) {
    enum { ROOM = 600 * 1024 };
    struct device *device = start_device();
    struct device small = *device;
    small.processors = 1;
    uint8_t *host = test_alloc(4 * ROOM);
    char *there = gpu_alloc(4 * ROOM);
    pattern_fill(host, 2 * ROOM, 1);
    for (size_t shift = 0; shift <= 8; shift += 8)
        compare(&small, host, there, ROOM,
                (struct reduce_args){
                    .count = ROOM / 8 - 3, .inputs = 2, .type = WEFT_I64, .reduction = WEFT_SUM},
                shift);
    struct copy_runs runs = {there + 2 * ROOM, there, 2 * ROOM - 5, .count = 1};
    assert_ok(kernels_copy(&small, small.stream, &runs, 1));
    assert_ok(device->ops->finish(device, device->stream));
    assert_gpu_pattern(there + 2 * ROOM, 2 * ROOM - 5, 1);
}

TEST(runs_of_any_size_stride_and_alignment_are_copied) {
    enum { PIECES = 2 * COPY_LIST + 9, ROOM = 8192, ALL = PIECES * ROOM };
    struct device *device = start_device();
    char *source = test_alloc(ALL);
    char *expected = test_alloc(ALL);
    char *from = gpu_alloc(ALL);
    char *to = gpu_alloc(ALL);
    struct copy_runs list[PIECES];
    pattern_fill(source, ALL, 1);
    gpu_write(from, source, ALL);
    gpu_write(to, expected, ALL);
    for (size_t at = 0; at < PIECES; at++) {
        uint64_t grain = 1U << at % 5;
        uint64_t size = random_below(200 / grain) * grain;
        int64_t to_stride = (int64_t)(size + random_below(3) * grain) * (at % 3 ? 1 : -1);
        int64_t from_stride = (int64_t)(random_below(200 / grain) * grain) * (at % 7 ? 1 : -1);
        size_t start = at * ROOM + ROOM / 2 + random_below(4) * grain;
        list[at] = (struct copy_runs){to + start, from + start + grain, size, random_below(16),
                                      to_stride,  from_stride};
        for (int64_t run = 0; run < (int64_t)list[at].count; run++)
            memcpy(expected + start + run * to_stride, source + start + grain + run * from_stride,
                   size);
    }
    assert_ok(kernels_copy(device, device->stream, list, PIECES));
    assert_ok(device->ops->finish(device, device->stream));
    assert_memory_equal(gpu_fetch(to, ALL), expected, ALL);
}

/* The stand-in runs the host compiler's code, so these are checked in the device's own. An
 * operation with no ".rn" could be fused by the driver. */
TEST(the_devices_code_rounds_each_operation_and_keeps_subnormals) {
    static const char *const banned[] = {"fma.",    "mad.rn",  ".ftz",    "div.approx", "div.full",
                                         "add.f32", "add.f64", "sub.f32", "mul.f32",    "mul.f64",
                                         ".local",  "bar.",    "atom."};
    if (!kernel_image[0])
        test_skip("Weft was built without nvcc");
    assert_non_null(strstr(kernel_image, ".target sm_80"));
    assert_non_null(strstr(kernel_image, "ld.global.v4"));
    for (size_t at = 0; at < COUNT_OF(banned); at++)
        if (strstr(kernel_image, banned[at]))
            test_fail("the PTX has \"%s\"", banned[at]);
}

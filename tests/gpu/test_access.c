/* One-sided access with a device at either end, inside one process. */
#include <stdlib.h>

#include "gpu/device.h"
#include "gpu/pair.h"

#define assert_done(call) assert_ok(end_of(call))

enum target { HOSTS, HOSTS_ALLOCATED, DEVICES, DEVICES_ALLOCATED, MANAGED, ANYWHERE, TARGETS };

struct region {
    weft_region *handle;
    char *base;
    uint64_t key, first;
};

static struct region open_region(enum target target, uint64_t length, uint64_t flags) {
    weft_region_args args = {sizeof args, flags, .length = length};
    struct region region = {0};
    if (target == HOSTS_ALLOCATED || target == DEVICES_ALLOCATED) {
        args.flags |= WEFT_ALLOCATE;
        args.memory = target == DEVICES_ALLOCATED ? WEFT_MEMORY_CUDA : WEFT_MEMORY_DETECT;
    } else {
        args.base = region.base = gpu_alloc_kind(
            target == HOSTS ? ON_HOST : (target == MANAGED ? ON_MANAGED : ON_DEVICE), length);
    }
    if (target == ANYWHERE)
        args = (weft_region_args){sizeof args, flags, .length = WEFT_ALL_MEMORY};
    assert_ok(weft_region_open(b.context ? b.context : a.context, &args, &region.handle));
    region.base = region.base ? region.base : weft_region_base(region.handle);
    region.key = weft_region_key(region.handle);
    region.first = target == ANYWHERE || (flags & WEFT_BY_ADDRESS) ? (uintptr_t)region.base : 0;
    return region;
}

static void flush(void) {
    assert_done(weft_flush(a.worker, a.b, new_op()));
}

static void there_and_back(const struct region *region, enum gpu_kind kind, enum shape shape,
                           uint64_t length) {
    uint64_t seed = random_u64();
    struct shaped from = shaped_make(kind, shape, length, seed);
    struct shaped to = shaped_make(kind, shape, length, 0);
    weft_rma_args args = {sizeof args, .buffer = from.buffer, region->key, region->first + 5};
    assert_done(weft_put_with(a.b, &args, new_op()));
    assert_ok(weft_fence(a.worker, a.b));
    args.buffer = to.buffer;
    assert_done(weft_get_with(a.b, &args, new_op()));
    assert_shaped(&to, length, seed);
    assert_gpu_pattern(region->base + 5, length, seed);
}

TEST_EACH(puts_and_gets_join_any_two_memories, gpu_paths) {
    pair_open();
    for (enum target target = 0; target < TARGETS; target++) {
        struct region region = open_region(target, HUGE, 0);
        for (enum gpu_kind kind = ON_HOST; kind <= ON_DEVICE; kind += ON_DEVICE) {
            there_and_back(&region, kind, WHOLE, random_below(9));
            there_and_back(&region, kind, target == DEVICES ? WHOLE : random_below(SHAPES),
                           target == DEVICES ? HUGE - 5 : 70001);
            for (enum shape shape = 0; shape < SHAPES; shape++)
                there_and_back(&region, kind, shape, 4321);
        }
        weft_region_close(region.handle);
    }
    assert_int_equal(device_copies(a.b)->transfers > 0, strcmp(test_variant(), "tcp") != 0);
}

TEST_EACH(a_staged_byte_is_copied_once, gpu_paths) {
    gpu_require_standin("count its copies");
    pair_open();
    struct region host = open_region(HOSTS, HUGE, 0);
    struct region device = open_region(DEVICES, HUGE, 0);
    uint64_t before = gpu.copied();
    assert_done(weft_put(a.b, device.base, HUGE, host.key, 0, new_op()));
    assert_done(weft_get(a.b, device.base, HUGE, host.key, 0, new_op()));
    assert_done(weft_put(a.b, host.base, HUGE, device.key, 0, new_op()));
    assert_done(weft_get(a.b, host.base, HUGE, device.key, 0, new_op()));
    assert_status(weft_send(a.b, device.base, HUGE, 0, new_op()), WEFT_PENDING);
    assert_done(weft_recv(b.worker, b.a, host.base, HUGE, 0, new_op()));
    assert_int_equal(gpu.copied() - before, 5 * HUGE);
    weft_region_close(host.handle);
    weft_region_close(device.handle);
}

TEST_EACH(the_short_forms_detect_a_device, gpu_paths) {
    pair_open();
    struct region region = open_region(HOSTS_ALLOCATED, 8, 0);
    char *memory = gpu_alloc(16);
    gpu_fill(memory, 8, 1);
    for (int round = 0; round < 3; round++) { /* the later ones find the region mapped */
        assert_done(weft_put(a.b, memory, 8, region.key, 0, new_op()));
        flush();
        assert_done(weft_get(a.b, memory + 8, 8, region.key, 0, new_op()));
    }
    assert_gpu_pattern(memory + 8, 8, 1);
    weft_region_close(region.handle);
}

TEST_EACH(allocated_device_memory_is_zeroed_and_is_not_mapped, gpu_paths) {
    pair_open();
    struct region region = open_region(DEVICES_ALLOCATED, 5000, 0);
    void *base;
    assert_memory_equal(gpu_fetch(region.base, 5000), test_alloc(5000), 5000);
    assert_status(end_of(weft_map(a.b, region.key, &base, NULL, new_op())), WEFT_ERR_UNSUPPORTED);
    weft_region_close(region.handle);
}

TEST_EACH(bounds_rights_and_closing_hold_on_a_device, gpu_paths) {
    pair_open();
    struct region region = open_region(DEVICES, 100, WEFT_DENY_WRITE | WEFT_BY_ADDRESS);
    char *local = gpu_alloc(100);
    gpu_fill(region.base, 100, 2);
    weft_rma_args put = {
        sizeof put, WEFT_DELIVERED, {.base = local, 8}, .key = region.key, region.first};
    assert_status(end_of(weft_put_with(a.b, &put, new_op())), WEFT_ERR_DENIED);
    assert_status(end_of(weft_get(a.b, local, 100, region.key, region.first + 1, new_op())),
                  WEFT_ERR_DENIED);
    assert_done(weft_get(a.b, local, 100, region.key, region.first, new_op()));
    assert_gpu_pattern(local, 100, 2);
    weft_region_close(region.handle);
    assert_status(end_of(weft_get(a.b, local, 100, region.key, region.first, new_op())),
                  WEFT_ERR_DENIED);
}

TEST_EACH(a_region_that_is_closed_under_a_put_is_left_alone, gpu_paths) {
    enum { SIZE = 8 << 20 };
    pair_open();
    struct region region = open_region(DEVICES, SIZE, 0);
    char *from = memset(test_alloc(SIZE), 1, SIZE);
    weft_rma_args put = {sizeof put, WEFT_DELIVERED, {.base = from, SIZE}, .key = region.key};
    gpu_fill(region.base, 8, 1);
    weft_status posted = weft_put_with(a.b, &put, new_op());
    while (memcmp(gpu_fetch(region.base, 8), from, 8) != 0)
        turn();
    weft_region_close(region.handle);
    gpu_fill(region.base, SIZE, 2);
    assert_status(end_of(posted), WEFT_ERR_DENIED);
    assert_gpu_pattern(region.base, SIZE, 2);
}

TEST_EACH(the_target_carries_out_atomics_on_its_device, gpu_paths) {
    enum { COUNT = 700 };
    pair_open();
    for (enum target target = DEVICES; target < TARGETS; target++) {
        struct region region = open_region(target, COUNT * 8, 0);
        uint64_t values[COUNT];
        uint64_t old[COUNT];
        for (int i = 0; i < COUNT; i++)
            values[i] = (uint64_t)i;
        gpu_write(region.base, values, sizeof values);
        assert_done(
            weft_atomic(a.b, WEFT_ATOMIC_ADD, 40, NULL, region.key, region.first, new_op()));
        weft_atomic_args add = {sizeof add, 0,   WEFT_ATOMIC_ADD, WEFT_U64,    COUNT, values,
                                NULL,       old, region.key,      region.first};
        assert_done(weft_atomic_with(a.b, &add, new_op()));
        const uint64_t *now = gpu_fetch(region.base, sizeof values);
        for (uint64_t i = 0; i < COUNT; i++)
            assert_true(old[i] == (i ? i : 40) && now[i] == (i ? 2 * i : 40));
        weft_region_close(region.handle);
    }
}

/* Blocks go out in one order and come back in another, with a long piece after them. */
TEST_EACH(batches_join_any_two_memories, gpu_paths) {
    enum { BLOCK = 300, BLOCKS = 70, HEAD = BLOCK * BLOCKS, SIZE = HEAD + 70001 };
    uint64_t picks[BLOCKS + 1];
    for (uint64_t i = 0; i <= BLOCKS; i++)
        picks[i] = i * 3 % (BLOCKS + 1);
    pair_open();
    for (int round = 0; round < 3 * TARGETS; round++) {
        struct region region = open_region(round / 3, SIZE, 0);
        char *head = gpu_alloc_kind(round % 3 ? ON_DEVICE : ON_HOST, SIZE);
        char *tail = gpu_alloc_kind(round % 3 == 1 ? ON_DEVICE : ON_HOST, SIZE);
        weft_pieces list[] = {
            {head, region.key, region.first, BLOCK, BLOCKS, BLOCK, BLOCK},
            {tail + HEAD, region.key, region.first + HEAD, .length = SIZE - HEAD}};
        weft_batch *batch;
        assert_ok(weft_batch_open(list, 2, &batch));
        gpu_fill(head, SIZE, 7);
        gpu_fill(tail, SIZE, 7);
        assert_done(weft_batch_put(a.b, batch, NULL, new_op()));
        flush();
        assert_gpu_pattern(region.base, SIZE, 7);
        gpu_fill(region.base, SIZE, 8);
        assert_done(weft_batch_get(
            a.b, batch, WEFT_ARGS(weft_batch_args, .picks = picks, .pick_count = BLOCKS + 1),
            new_op()));
        gpu_write(tail, head, HEAD);
        assert_gpu_pattern(tail, SIZE, 8);
        weft_batch_close(batch);
        weft_region_close(region.handle);
    }
}

TEST_EACH(a_failed_device_fails_accesses_at_either_end, gpu_paths) {
    gpu_require_standin("fail on request");
    pair_open();
    struct region device = open_region(DEVICES, LARGE, 0);
    struct region host = open_region(HOSTS, LARGE, 0);
    char *local = gpu_alloc(LARGE);
    struct device *gpu_device;
    assert_ok(device_find(local, WEFT_MEMORY_DETECT, &gpu_device));
    gpu.fail_after(0);
    for (uint64_t size = SMALL; size <= LARGE; size += LARGE - SMALL) {
        weft_op *op;
        weft_rma_args args = {
            sizeof args, WEFT_DELIVERED, {.base = test_alloc(size), size}, .key = device.key};
        assert_status(end_of(weft_put_with(a.b, &args, new_op())), WEFT_ERR_DENIED);
        assert_status(end_of(weft_get_with(a.b, &args, op = new_op())), WEFT_ERR_DENIED);
        assert_contains(weft_op_error(op), "its device could not copy");
        assert_status(end_of(weft_put(a.b, local, size, host.key, 0, new_op())), WEFT_ERR_SYSTEM);
        assert_status(end_of(weft_get(a.b, local, size, host.key, 0, new_op())), WEFT_ERR_SYSTEM);
    }
    flush();
    assert_memory_equal(host.base, test_alloc(LARGE), LARGE);
    assert_int_equal(gpu_device->buffers_taken, 0);
    weft_region_close(device.handle);
    weft_region_close(host.handle);
}

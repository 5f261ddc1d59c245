/* GPUDirect, on simulated NICs that reach the stand-in's memory. */
#include "gpu/pair.h"

static const char *const ways[] = {"sim-dmabuf", "sim-peermem", "sim-peermem-on-demand"};
static const char *const neither[] = {"sim"};

static uint64_t flown(void) {
    return sim_counts(sim).nic_bytes[0];
}

static void pass(char *from, char *to, uint64_t size) {
    uint64_t seed = random_u64();
    weft_op *send = new_op();
    gpu_fill(from, size, seed);
    assert_status(weft_send(a.b, from, size, 0, send), WEFT_PENDING);
    assert_ok(end_of(weft_recv(b.worker, b.a, to, size, 0, new_op())));
    assert_ok(await_op(send));
    assert_gpu_pattern(to, size, seed);
}

/* The first body is streamed, while the lanes are wired up. */
static void open_lanes(void) {
    gpu_require_standin("be reached by a simulated NIC");
    gpu_start();
    struct sim_options options = {.nics = 1, .gpu_reach = gpu.reach};
    options.nics_on_demand = strstr(test_variant(), "on-demand");
    if (strchr(test_variant(), '-'))
        options.gpu_direct =
            strstr(test_variant(), "dmabuf") ? GPU_DIRECT_DMABUF : GPU_DIRECT_PEERMEM;
    parties_open_simulated(2, options);
    pass(test_alloc(LARGE), test_alloc(LARGE), LARGE);
    settle();
}

TEST_EACH(a_nic_moves_bodies_from_and_to_a_device, ways) {
    open_lanes();
    char *from = (char *)gpu_alloc(HUGE + 3) + 3;
    char *to = gpu_alloc(HUGE);
    pass(from, to, HUGE);
    uint64_t registrations = sim_counts(sim).registrations;
    pass(from, to, HUGE);
    assert_int_equal(sim_counts(sim).registrations, registrations);
    pass(from, test_alloc(LARGE), LARGE);
    pass(test_alloc(LARGE), to, LARGE);
    assert_int_equal(flown(), 2 * HUGE + 2 * LARGE);
}

TEST_EACH(a_registration_does_not_outlive_its_allocation, ways) {
    open_lanes();
    char *from = gpu_alloc(LARGE);
    char *to = gpu_alloc(LARGE);
    pass(from, to, LARGE);
    struct sim_counts before = sim_counts(sim);
    gpu_free(to);
    assert_ptr_equal(gpu_alloc(LARGE), to);
    pass(from, to, LARGE);
    assert_int_equal(sim_counts(sim).registrations, before.registrations + 1);
    assert_int_equal(sim_counts(sim).registered_bytes, before.registered_bytes);
}

TEST_EACH(memory_that_can_move_is_staged, ways) {
    open_lanes();
    pass(gpu_alloc_kind(ON_MANAGED, LARGE), gpu_alloc(LARGE), LARGE);
    pass(gpu_alloc(LARGE), gpu_alloc_kind(ON_POOL, LARGE), LARGE);
    assert_int_equal(flown(), 0);
}

/* Returns how many bytes a NIC moved. */
static uint64_t access_a_region(void) {
    enum { BLOCK = 1000, BLOCKS = 20 };
    weft_region *region;
    weft_batch *batch;
    char *remote = (char *)gpu_alloc_kind(ON_POOL, LARGE + 5) + 5;
    char *local = gpu_alloc(LARGE);
    assert_ok(weft_region_open(weft_worker_context(b.worker),
                               WEFT_ARGS(weft_region_args, .base = remote, .length = LARGE),
                               &region));
    uint64_t key = weft_region_key(region);
    assert_ok(end_of(weft_get(a.b, local, 1, key, 0, new_op())));
    settle(); /* for the lease */
    uint64_t before = flown();
    gpu_fill(local, LARGE, 1);
    assert_ok(end_of(weft_put(a.b, local, LARGE, key, 0, new_op())));
    assert_ok(end_of(weft_flush(a.worker, a.b, new_op())));
    assert_gpu_pattern(remote, LARGE, 1);
    gpu_fill(remote, LARGE, 2);
    assert_ok(end_of(weft_get(a.b, local, 8, key, 0, new_op())));
    assert_gpu_pattern(local, 8, 2);
    assert_ok(
        weft_batch_open(&(weft_pieces){local, key, 0, BLOCK, BLOCKS, BLOCK, BLOCK}, 1, &batch));
    assert_ok(end_of(weft_batch_get(a.b, batch, NULL, new_op())));
    assert_gpu_pattern(local, BLOCK * BLOCKS, 2);
    weft_batch_close(batch);
    weft_region_close(region);
    return flown() - before;
}

TEST_EACH(a_nic_reaches_a_region_on_a_device, ways) {
    open_lanes();
    assert_int_equal(access_a_region(), LARGE + 8 + 20000);
}

TEST_EACH(a_nic_that_cannot_reach_the_device_is_asked_once, neither) {
    open_lanes();
    for (int round = 0; round < 2; round++) {
        pass(gpu_alloc(LARGE), gpu_alloc(LARGE), LARGE);
        pass(gpu_alloc(LARGE), test_alloc(LARGE), LARGE);
        assert_int_equal(access_a_region(), 0);
    }
    assert_int_equal(sim_counts(sim).gpu_refusals, 4); /* both ways, at each end */
}

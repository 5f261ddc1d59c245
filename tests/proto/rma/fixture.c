/* Regions and ops for the tests of one-sided access. */
#include "proto/rma/fixture.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const char *const ways[] = {"self",       "self-allocated", "sim", "sim-rdma",     "shm",
                            "shm-no-cma", "shm-allocated",  "tcp", "tcp-allocated"};
const char *const framed_ways[] = {"sim", "shm-no-cma", "tcp", "tcp-allocated"};

static struct target targets[64];
static size_t target_count;
static weft_op *latest;

void target_close(struct target *target) {
    weft_region_close(target->region);
    target->region = NULL;
}

static void close_targets(void) {
    while (target_count)
        target_close(&targets[--target_count]);
}

struct target *target_open(const struct party *owner, uint64_t length, uint64_t flags) {
    assert_true(target_count < COUNT_OF(targets));
    if (!target_count)
        atexit(close_targets);
    struct target *target = &targets[target_count++];
    flags |= strstr(test_variant(), "-allocated") ? WEFT_ALLOCATE : 0;
    void *base = flags & WEFT_ALLOCATE ? NULL : test_alloc(length);
    assert_ok(weft_region_open(weft_worker_context(owner->worker),
                               WEFT_ARGS(weft_region_args, flags, base, length), &target->region));
    target->bytes = weft_region_base(target->region);
    target->key = weft_region_key(target->region);
    target->length = length;
    return target;
}

weft_op *fresh_op(void) {
    return latest = test_alloc(sizeof(weft_op));
}

weft_op *last_op(void) {
    return latest;
}

weft_status outcome(weft_status posted) {
    if (posted != WEFT_PENDING)
        assert_status(weft_test(latest), posted);
    return await_op(latest);
}

weft_status put_delivered(const void *bytes, uint64_t length, uint64_t key, uint64_t offset) {
    return weft_put_with(a.b,
                         WEFT_ARGS(weft_rma_args, WEFT_DELIVERED,
                                   {.base = (void *)bytes, .length = length}, key, offset),
                         fresh_op());
}

weft_status flush(void) {
    return weft_flush(a.worker, a.b, fresh_op());
}

uint8_t *patterned(uint64_t size, uint64_t seed) {
    uint8_t *bytes = test_alloc(size);
    pattern_fill(bytes, size, seed);
    return bytes;
}

bool all_zero(const void *bytes, uint64_t size) {
    const uint8_t *at = bytes;
    return !size || (!at[0] && memcmp(at, at + 1, size - 1) == 0);
}

void run_origin(void) {
    for (int idle = 0; idle < 30;) {
        idle = weft_progress(a.worker) ? 0 : idle + 1;
        if (sim) {
            sim_pause(sim_net_of(sim, b.worker), true);
            sim_run(sim, MILLISECOND);
            sim_pause(sim_net_of(sim, b.worker), false);
        } else if (idle) {
            usleep(20);
        }
    }
}

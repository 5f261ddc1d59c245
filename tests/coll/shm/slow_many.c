/* Hundreds of real processes on one host. */
#include <stdlib.h>
#include <sys/resource.h>

#include "coll/shm/large.h"

/* The groups of the butterfly and of the tree by place, and the peers of messages while it opens.
 */
enum { MOST_PEERS = 64 };

static void many(weft_team *world) {
    int size = weft_size(world);
    float small[256] = {0};
    large_observe(world);
    for (int call = 0; call < 50; call++)
        assert_ok(weft_allreduce(world, small, small, COUNT_OF(small), WEFT_F32, WEFT_SUM, NULL));
    assert_in_shared_memory(world);
    assert_in_range(segment_use().resident, 1, 64 * KIB);
    large_check_kinds(world, 3);
    large_check_order(world, 100);
    if (size <= 256) {
        large_check_kinds(world, 40001);
        large_check_order(world, 40001);
    }
    assert_in_range(segment_use().resident, 1, 700 * KIB);
    assert_int_equal(segment_use().descriptors, 1);
    large_check_counts(world, size == 64 ? MOST_PEERS / 2 : MOST_PEERS);
    assert_ok(weft_barrier(world, NULL));
}

/* 203 has pairs, and the last two have three levels. */
static const char *const sizes[] = {"64", "203", "256", "320", "1000"};

TEST_EACH(a_large_host_is_right_with_few_flags_peers_and_pages, sizes) {
    int size = (int)strtol(test_variant(), NULL, 10);
    if (SANITIZED && size > 64)
        test_skip("so many sanitized processes take too much memory");
    test_allow_seconds(300);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){1024, 1024}), 0);
    site_run(size, many);
}

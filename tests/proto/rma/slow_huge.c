/* 4 GiB + 1 bytes by each verb. Buffers repeat one piece of memory, all but their ends, so that the
 * test needs little of it. */
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "proto/rma/fixture.h"

#define SIZE (((uint64_t)4 << 30) + 1)
#define PIECE (8 * MIB)

static const char *const huge_ways[] = {"self", "shm", "tcp"};
static const char *const shm_only[] = {"shm"};

/* Has a first piece and a last piece of its own, and the piece with the last byte. */
static uint8_t *folded(void) {
    int fd = memfd_create("folded", 0);
    assert_int_equal(ftruncate(fd, PIECE), 0);
    uint8_t *base = mmap(NULL, SIZE, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    assert_true(base != MAP_FAILED);
    for (uint64_t at = PIECE; at < SIZE - 1 - PIECE; at += PIECE)
        assert_true(mmap(base + at, PIECE, PROT_READ | PROT_WRITE,
                         MAP_SHARED | MAP_FIXED | MAP_POPULATE, fd, 0) != MAP_FAILED);
    close(fd);
    return base;
}

static void fill(uint8_t *bytes, uint64_t seed) {
    pattern_fill(bytes, PIECE, seed);
    pattern_fill(bytes + PIECE, PIECE, seed + 1);
    pattern_fill(bytes + SIZE - 1 - PIECE, PIECE, seed + 2);
    bytes[SIZE - 1] = (uint8_t)seed;
}

static void check(const uint8_t *bytes, uint64_t seed) {
    assert_pattern(bytes, PIECE, seed);
    assert_pattern(bytes + PIECE, PIECE, seed + 1);
    assert_pattern(bytes + SIZE - 1 - PIECE, PIECE, seed + 2);
    assert_int_equal(bytes[SIZE - 1], seed);
}

static void move_by_each_verb(uint8_t *remote, uint64_t flags) {
    test_allow_seconds(300);
    parties_open(2, NULL);
    uint8_t *local = folded();
    weft_region *region;
    weft_batch *batch;
    assert_ok(weft_region_open(weft_worker_context(b.worker),
                               WEFT_ARGS(weft_region_args, flags, remote, SIZE), &region));
    remote = weft_region_base(region);
    uint64_t key = weft_region_key(region);
    fill(local, 10);
    assert_done(put_delivered(local, SIZE, key, 0));
    check(remote, 10);
    fill(local, 20);
    assert_done(weft_get(a.b, local, SIZE, key, 0, fresh_op()));
    check(local, 10);

    weft_pieces list[] = {{local, key, 0, 4096, 1 << 20, 4096, 4096},
                          {local + SIZE - 1, key, SIZE - 1, 1, 1, 0, 0}};
    assert_ok(weft_batch_open(list, 2, &batch));
    fill(local, 30);
    assert_done(weft_batch_put(a.b, batch, WEFT_ARGS(weft_batch_args, WEFT_DELIVERED), fresh_op()));
    check(remote, 30);
    fill(local, 40);
    assert_done(weft_batch_get(a.b, batch, NULL, fresh_op()));
    check(local, 30);
    assert_refused(put_delivered(local, 2, key, SIZE - 1), "inside the region");
    weft_batch_close(batch);
    weft_region_close(region);
}

TEST_EACH(four_gib_and_a_byte_move_by_each_verb, huge_ways) {
    move_by_each_verb(folded(), 0);
}

TEST_EACH(four_gib_and_a_byte_move_through_a_mapping, shm_only) {
    if ((uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE) < SIZE + SIZE / 2)
        test_skip("an allocated region of 4 GiB needs a host with 6 GiB of memory");
    move_by_each_verb(NULL, WEFT_ALLOCATE);
}

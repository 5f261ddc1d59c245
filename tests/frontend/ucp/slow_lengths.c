/* Lengths beyond 32 bits, through libucp. */
#include <sys/mman.h>
#include <unistd.h>

#include "frontend/ucp/pair.h"

/* It does not divide 4 GiB, so an offset that is cut to 32 bits gives other bytes. */
#define PERIOD (63 * MIB)
#define LENGTH (4096 * MIB + 1)

/* One pattern over and over, in the memory of one. */
static char *repeating(void) {
    int fd = memfd_create("pattern", 0);
    char *all = mmap(NULL, LENGTH + PERIOD, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_true(all != MAP_FAILED && !ftruncate(fd, PERIOD));
    for (uint64_t at = 0; at < LENGTH; at += PERIOD)
        assert_ptr_equal(
            mmap(all + at, PERIOD, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0),
            all + at);
    pattern_fill(all, PERIOD, 1);
    return all;
}

TEST_EACH(a_message_of_four_gib_and_one_byte_arrives, transports) {
    if ((uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE) < 2 * LENGTH)
        test_skip("it needs a machine with 8 GiB of memory");
    test_allow_seconds(200);
    struct outcome got = {0};
    char *in = mmap(NULL, LENGTH, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_ptr_not_equal(in, MAP_FAILED);
    madvise(in, LENGTH, MADV_HUGEPAGE);
    pair_open(UCS_THREAD_MODE_SINGLE);
    void *receive = ucp_tag_recv_nbx(b.worker, in, LENGTH, 1, UINT64_MAX,
                                     PARAM(NOTED, .cb.recv = note_recv, .user_data = &got));
    assert_done(ucp_tag_send_nbx(a.ep, repeating(), LENGTH, 1, &plain));
    assert_done(receive);
    assert_int_equal(got.info.length, LENGTH);
    for (uint64_t at = 0; at < LENGTH; at += PERIOD)
        assert_pattern(in + at, min_u64(PERIOD, LENGTH - at), 1);
    pair_close();
}

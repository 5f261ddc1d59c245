/* Promise 9: lengths have 64 bits. */
#include "promises/lengths.h"

TEST_EACH(four_gib_and_one_byte_go_by_every_verb, body_paths) {
    const uint64_t length = 4096 * MIB + 1;
    if (read_size("/proc/meminfo", "MemAvailable") < length + 1024 * MIB)
        test_skip("it needs 5 GiB of free memory");
    test_allow_seconds(250);
    send_by_every_verb(length);
}

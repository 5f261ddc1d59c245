/* The examples and the benchmarks of one-sided access, run as a user runs them. */
#include <stdlib.h>

#include "support/command.h"

#define WEFT "'" BUILD_DIR "/bin/weft'"
#define EXAMPLE(name) "'" BUILD_DIR "/examples/" name "'"

static const char *const transports[] = {"shm", "tcp"};

TEST_EACH(hashtable_finds_what_other_ranks_inserted, transports) {
    setenv("WEFT_TRANSPORTS", test_variant(), 1);
    /* The sum of the first n squares is n (n + 1) (2n + 1) / 6. */
    const char *expected = "found 500 of 1000 keys; their values add up to 41791750\n";
    assert_string_equal(command_ok(EXAMPLE("hashtable") " 500"), expected);
    assert_string_equal(command_ok(WEFT " run -n 3 " EXAMPLE("hashtable") " 500"), expected);
    assert_contains(command_ok(WEFT " run -n 3 " EXAMPLE("hashtable") " 1"), "found 1 of 2 keys");
}

TEST_EACH(cache_moves_its_blocks, transports) {
    setenv("WEFT_TRANSPORTS", test_variant(), 1);
    assert_contains(command_ok(WEFT " run -n 2 " EXAMPLE("cache") "%s", SANITIZED ? " 5000" : ""),
                    test_format("all %d blocks were in their slots", SANITIZED ? 5000 : 50000));
    assert_contains(command_ok(WEFT " run -n 3 " EXAMPLE("cache") " 0"), "all 0 blocks");
    assert_contains(command_run(EXAMPLE("cache")).err, "two ranks");
}

/* They check their data themselves. */
TEST_EACH(the_benchmarks_take_odd_sizes, transports) {
    const char *out =
        command_ok("WEFT_TRANSPORTS=%s " WEFT " bench put-latency put-rate get-latency "
                   "batch-put batch-get --sizes 0,70001 --json --quick",
                   test_variant());
    assert_contains(out, "{\"test\": \"batch-get\", \"bytes\": 70001, ");
}

/* `weft bench --memory cuda`, which checks its own data. */
#include <stdlib.h>
#include <string.h>

#include "gpu/gpu.h"
#include "support/command.h"

#define BENCH "WEFT_INTERFACES=lo " BUILD_DIR "/bin/weft bench "

TEST(messages_collectives_and_the_drivers_copies_are_measured) {
    gpu_offer_to_commands();
    const char *out =
        command_ok(BENCH "--memory cuda --quick -s 40K bandwidth allreduce copy copy-pinned");
    assert_contains(out, ", CUDA memory\n");
    assert_contains(out, "\nallreduce ");
    assert_contains(out, "\ncopy-pinned ");
}

TEST(a_time_on_the_device_has_its_99th_percentile) {
    gpu_offer_to_commands();
    const char *out = command_ok(BENCH "--memory cuda --quick --json -s 8 latency");
    assert_contains(out, "\"p99\": ");
    assert_true(strtod(strrchr(out, ':') + 1, NULL) > 0);
}

TEST(a_test_that_does_not_suit_the_memory_is_refused) {
    assert_contains(command_run(BENCH "--memory cuda fetch-add").err, "takes only --memory host");
    assert_contains(command_run(BENCH "copy").err, "takes only --memory cuda");
    assert_contains(command_run(BENCH "--memory rocm").err, "--memory takes host or cuda");
}

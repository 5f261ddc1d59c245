/* A thousand real ranks and more on one host, under the usual limit on descriptors. */
#include "boot/launch.h"
#include "boot/meeting.h"

static void prepare(void) {
    if (SANITIZED)
        test_skip("a thousand sanitized processes take too much memory");
    test_skip_under_qemu_user("takes too much memory for a thousand processes");
    test_allow_seconds(180);
}

TEST(weft_run_starts_a_thousand_ranks) {
    prepare();
    assert_joined_cheaply(
        command_ok("ulimit -n 1024 && " BUILD_DIR "/bin/weft run -n 1000 " COUNTER), 1000, 1);
}

TEST(more_ranks_than_descriptors_meet_without_a_launcher) {
    prepare();
    meeting_reserve();
    assert_joined_cheaply(command_ok("ulimit -n 1024; for rank in $(seq 1099 -1 0); do "
                                     "WEFT_SIZE=1100 WEFT_RANK=$rank " COUNTER " & done | cat"),
                          1100, 1);
}

/* weft_join under the torchrun on the PATH, or else that of `scripts/packages conda`. */
#include <stdlib.h>

#include "boot/launch.h"

#define TORCHRUN "torchrun --nproc_per_node=3 --no_python"

static void prepare(void) {
    setenv("PATH", test_format("%s:" BUILD_DIR "/conda/pytorch/bin", getenv("PATH")), 1);
    command_require("torchrun");
    become_a_host();
    test_allow_seconds(180);
}

TEST(ranks_join_under_torchrun) {
    prepare();
    assert_all_joined(TORCHRUN);
    assert_all_joined(TORCHRUN " --standalone");
}

/* On the first attempt rank 2 fails while the others are meeting. */
TEST(ranks_join_after_torchrun_restarts_them) {
    prepare();
    assert_all_joined(TORCHRUN " --max_restarts=1 sh -c "
                               "'[ $RANK$TORCHELASTIC_RESTART_COUNT != 20 ] && exec $0; "
                               "sleep 0.5; exit 1'");
}

/* Launchers inside each other, as far as that needs none but Weft's own. */
#include "boot/launch.h"
#include "support/isolate.h"

#define RUN BUILD_DIR "/bin/weft run --no-bind"

/* Like torchrun, it stays while its ranks run, and gives them these variables. */
static const char *starter(const char *name, const char *variables) {
    command_ok("cat >%s <<'END' && chmod +x %s\n"
               "#!/bin/sh\n"
               "size=$1; shift\n"
               "for rank in $(seq 0 $((size - 1))); do %s \"$@\" & done; wait\n"
               "END",
               name, name, variables);
    return test_format("./%s", name);
}

TEST(the_innermost_is_taken) {
    isolate_network();
    const char *const launchers[] = {
        test_format("%s -n", RUN),
        starter("by-hand", "WEFT_RANK=$rank WEFT_SIZE=$size WEFT_MEET=127.0.0.1:7000"),
        starter("elastic", "TORCHELASTIC_RUN_ID=none RANK=$rank WORLD_SIZE=$size "
                           "MASTER_ADDR=127.0.0.1 MASTER_PORT=29500"),
        starter("script", "RANK=$rank WORLD_SIZE=$size MASTER_ADDR=127.0.0.1 MASTER_PORT=29600"),
        starter("step", "SLURM_PROCID=$rank SLURM_STEP_NUM_TASKS=$size WEFT_MEET=127.0.0.1:7001")};
    for (size_t outer = 0; outer < COUNT_OF(launchers); outer++)
        for (size_t inner = 0; inner < COUNT_OF(launchers); inner++)
            assert_all_joined(test_format("%s 1 %s 3", launchers[outer], launchers[inner]));
}

TEST(each_outer_rank_may_start_a_job_of_its_own) {
    isolate_network();
    const char *inner = starter("elastic", "TORCHELASTIC_RUN_ID=none RANK=$rank WORLD_SIZE=$size "
                                           "MASTER_ADDR=127.0.0.1 MASTER_PORT=2950$WEFT_RANK");
    assert_all_joined(test_format(RUN " -n 2 %s 3", inner));
    assert_string_equal(command_ok(RUN " -n 2 %s 1 " MEMBER " | grep -c 'rank 0 of 1'", inner),
                        "4\n");
}

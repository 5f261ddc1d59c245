/* Checks the models of the ring, the queue and sleeping with spin, through all their states. Each
 * ordering is also taken away in turn, which shows both that it is needed and that the model can
 * tell. */
#include <string.h>

#include "support/command.h"

/* A variant is a model and its macros, with commas between. */
static const char *verify(const char *options) {
    command_require("spin");
    test_allow_seconds(600);
    return command_ok(
        "set -- $(echo %s | sed 's/,/.pml /; s/[ ,]/ -D/g') && model=$1 && shift && "
        "cp " SOURCE_DIR "/tests/models/*.pml . && spin \"$@\" -a $model && "
        "cc -O1 -w -DSAFETY -DNOREDUCE -DCOLLAPSE -DVECTORSZ=2048 pan.c -o pan && ./pan -n %s",
        test_variant(), options);
}

static const char *const sound[] = {
    "ring,MEMBARRIER=1",
    "frames,MEMBARRIER=1,WRITERS=1",
    "frames,MEMBARRIER=0,WRITERS=1",
    "frames,MEMBARRIER=1,WRITERS=2",
    "frames,MEMBARRIER=0,WRITERS=2",
    "room,MEMBARRIER=1",
    "room,MEMBARRIER=0",
    "frames,MEMBARRIER=0,WRITERS=1,NO_LIGHT_FENCE,SECOND_LOOK",
    "frames,MEMBARRIER=0,WRITERS=2,NO_LIGHT_FENCE,SECOND_LOOK",
    "room,MEMBARRIER=0,NO_LIGHT_FENCE,SECOND_LOOK",
};

static void assert_sound(const char *report) {
    assert_contains(report, "errors: 0\n");
    assert_null(strstr(report, "too small"));
    assert_null(strstr(report, "not completed"));
    print_message("%.16s\n", strstr(report, "states, stored") - 10);
}

TEST_EACH(the_protocol_holds, sound) {
    assert_sound(verify(""));
}

/* The model judges its own end states. */
#define ANY_END "-E -m1000000"

static const char *const queue[] = {"queue,SENDERS=2,FRAMES=3", "queue,SENDERS=3,FRAMES=1"};

TEST_EACH(a_sender_that_stalls_or_dies_holds_up_no_other, queue) {
    assert_sound(verify(ANY_END));
}

static const char *const blocking[] = {"queue,SENDERS=2,FRAMES=3,LINK_LATE",
                                       "queue,SENDERS=2,FRAMES=3,NO_SECOND_SEARCH",
                                       "queue,SENDERS=2,FRAMES=3,NO_RECLAIM"};

TEST_EACH(a_weaker_queue_blocks_or_leaks, blocking) {
    assert_contains(verify(ANY_END), "assertion violated");
}

static const char *const racy[] = {"ring,PUBLISH=RELAXED", "ring,PEEK=RELAXED",
                                   "ring,REPORT=RELAXED", "ring,REFRESH=RELAXED"};

TEST_EACH(a_weaker_ring_has_a_race, racy) {
    assert_contains(verify(""), "assertion violated (view");
}

static const char *const sleepy[] = {
    "frames,MEMBARRIER=1,WRITERS=1,NO_HEAVY_FENCE",
    "frames,MEMBARRIER=0,WRITERS=1,NO_LIGHT_FENCE",
    "frames,MEMBARRIER=1,WRITERS=1,NO_COLD_FENCE",
    "frames,MEMBARRIER=1,WRITERS=1,HUSH_LAST",
    "room,MEMBARRIER=1,NO_HEAVY_FENCE",
    "room,MEMBARRIER=0,NO_LIGHT_FENCE",
};

TEST_EACH(a_weaker_protocol_loses_a_wake_up, sleepy) {
    assert_contains(verify(""), "pan:1: invalid end state");
}

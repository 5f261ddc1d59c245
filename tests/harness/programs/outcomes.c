/* A suite whose tests end in every way, for test_harness.c to run. */
#include <stdio.h>
#include <unistd.h>

#include "support/ranks.h"

static void second_rank_fails(int rank, void *arg) {
    (void)arg;
    assert_int_equal(rank * 41, 0);
    pause();
}

TEST(rank_fails) {
    ranks_run(2, second_rank_fails, NULL);
}

static void rank_skips(int rank, void *arg) {
    (void)rank, (void)arg;
    test_skip("no %s here", "teapot");
}

TEST(skips) {
    ranks_run(1, rank_skips, NULL);
}

TEST(hangs) {
    test_allow_seconds(0);
    pause();
}

TEST(leaves_a_daemon) {
    pid_t daemon = fork();
    if (daemon == 0) {
        setsid();
        pause();
    }
    printf("daemon %d\n", daemon);
    while (getsid(daemon) != daemon)
        sleep_ms(1);
}

/* The ranks meet in shared memory that is mapped before they are forked. They poll and nap, which
 * needs no descriptor and works across namespaces. */
#include "support/ranks.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/runner.h"

struct seat {
    _Atomic pid_t pid;
    atomic_uint meetings;
    atomic_bool ended, may_be_killed;
    char shared[RANKS_SHARE_SIZE];
};

static struct seat *seats;
static int seat_count, my_rank;

static void nap(void) {
    usleep(seat_count > RANKS_MOST ? 100 * (unsigned)seat_count : 100);
}

static void judge(int rank, int status) {
    if (WIFEXITED(status) && WEXITSTATUS(status) == EXIT_SKIPPED)
        _exit(EXIT_SKIPPED);
    bool killed = WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
    if (status != 0 && !(killed && seats[rank].may_be_killed))
        test_fail("rank %d of %d %s", rank, seat_count, describe_wait_status(status));
}

void ranks_run(int count, void (*body)(int rank, void *arg), void *arg) {
    assert_in_range(count, 1, RANKS_LIMIT);
    seats = test_alloc_shared((size_t)count * sizeof *seats);
    seat_count = count;
    fflush(NULL);
    for (int rank = 0; rank < count; rank++) {
        uint64_t seed = random_u64();
        pid_t pid = fork();
        assert_true(pid >= 0);
        if (pid == 0) {
            my_rank = rank;
            random_seed(seed);
            body(rank, arg);
            exit(0);
        }
        seats[rank].pid = pid;
    }
    /* Each is asked for by name, since the test may have other children of its own. */
    for (int running = count; running > 0; sleep_ms(1)) {
        for (int rank = 0, status; rank < count; rank++) {
            if (seats[rank].ended || waitpid(seats[rank].pid, &status, WNOHANG) <= 0)
                continue;
            judge(rank, status);
            seats[rank].ended = true;
            running--;
        }
    }
    munmap(seats, (size_t)count * sizeof *seats);
}

int ranks_count(void) {
    return seat_count;
}

pid_t ranks_pid(int rank) {
    while (seats[rank].pid == 0)
        nap();
    return seats[rank].pid;
}

void ranks_meet_while(void (*idle)(void *arg), void *arg) {
    unsigned meeting = ++seats[my_rank].meetings;
    for (int rank = 0; rank < seat_count; rank++) {
        while (seats[rank].meetings < meeting && !seats[rank].ended) {
            if (idle)
                idle(arg);
            nap();
        }
    }
}

void ranks_meet(void) {
    ranks_meet_while(NULL, NULL);
}

void ranks_share(const void *mine, size_t size, void *all) {
    assert_true(size <= RANKS_SHARE_SIZE);
    memcpy(seats[my_rank].shared, mine, size);
    ranks_meet();
    for (int rank = 0; rank < seat_count; rank++)
        memcpy((char *)all + (size_t)rank * size, seats[rank].shared, size);
    ranks_meet();
}

void ranks_expect_kill(int rank) {
    seats[rank].may_be_killed = true;
}

void ranks_await_end(int rank) {
    while (!seats[rank].ended)
        nap();
}

void ranks_await_stop(int rank) {
    char path[32], text[128] = "";
    snprintf(path, sizeof path, "/proc/%d/stat", ranks_pid(rank));
    for (; !strstr(text, ") T "); nap()) {
        FILE *file = fopen(path, "re");
        assert_non_null(file);
        assert_non_null(fgets(text, sizeof text, file));
        fclose(file);
    }
}

void ranks_kill(int rank) {
    ranks_expect_kill(rank);
    assert_int_equal(kill(ranks_pid(rank), SIGKILL), 0);
    ranks_await_end(rank);
}

/* Real processes with mixed traffic, while their keeper kills, stops and replaces them at random.
 * SOAK_SECONDS says for how long. The choices are seeded, but their timing is the machine's. */
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "soak/member.h"
#include "support/runner.h"

enum blow { BLOW_KILL, BLOW_LEAVE, BLOW_STOP, BLOWS };

static struct table *table;
static pid_t pids[SEATS];
static uint64_t lives[SEATS];

/* Nobody may have ended, except this one with this status. */
static void reap(int seat, int expected) {
    int status;
    pid_t pid = waitpid(-1, &status, seat < 0 ? WNOHANG : 0);
    if (pid && (seat < 0 || pid != pids[seat] || status != expected))
        test_fail("a member %s", describe_wait_status(status));
}

static void fill_seat(int seat) {
    table->seats[seat].ready = table->seats[seat].asked_to_leave = false;
    pids[seat] = fork();
    assert_true(pids[seat] >= 0);
    if (!pids[seat]) {
        member_run(table, seat, lives[seat]);
        exit(0);
    }
    lives[seat]++;
    for (; !table->seats[seat].ready; sleep_ms(2))
        reap(-1, 0);
}

static void begin_epoch(void) {
    for (int seat = 0; seat < SEATS; seat++)
        table->addresses[(table->epoch + 1) % EPOCHS_KEPT][seat] = table->seats[seat].address;
    table->epoch++;
}

static void strike(enum blow blow) {
    int seat =
        (int)(blow == BLOW_STOP ? random_below(SEATS) : STEADY + random_below(SEATS - STEADY));
    if (blow == BLOW_STOP) {
        kill(pids[seat], SIGSTOP);
        sleep_ms((unsigned)random_below(random_below(20) ? 300 : 3000));
        /* Now and then it dies with all that has piled up. */
        if (seat < STEADY || random_below(4)) {
            kill(pids[seat], SIGCONT);
            return;
        }
    }
    if (blow == BLOW_LEAVE)
        table->seats[seat].asked_to_leave = true;
    else
        kill(pids[seat], SIGKILL);
    reap(seat, blow == BLOW_LEAVE ? 0 : SIGKILL);
    fill_seat(seat);
    begin_epoch();
}

/* A member that is stuck inside a call leaves this to the watchdog. */
static void await_signs_of_life(void) {
    for (struct seat *seat = table->seats; seat < table->seats + SEATS; seat++)
        for (uint64_t turns = seat->turns; seat->turns == turns; sleep_ms(10))
            reap(-1, 0);
}

/* The first period is for warming up. The slack is for caches and for what is under way. */
static void check_levels(void) {
    const int64_t slack[USAGES] = {12, 24, 256, 4096};
    bool level = true;
    for (int seat = 0; seat < STEADY; seat++) {
        for (int what = 0; what < USAGES; what++) {
            int64_t early = 0, late = INT64_MAX;
            printf("seat %d, %12s:", seat, usage_names[what]);
            for (int period = 0; period < PERIODS; period++) {
                int64_t least = table->seats[seat].least[period][what];
                printf(" %6" PRId64, least);
                if (period < 3 && least > early)
                    early = least;
                if (period >= PERIODS - 3 && least && least < late)
                    late = least;
            }
            printf("\n");
            level &= late <= early + slack[what] || (SANITIZED && what != USAGE_DESCRIPTORS);
        }
    }
    assert_true(level);
}

TEST(processes_come_and_go_with_no_wrong_byte_no_hang_and_no_growth) {
    const char *given = getenv("SOAK_SECONDS");
    double seconds = given ? strtod(given, NULL) : 30;
    unsigned blows[BLOWS] = {0};
    setenv("WEFT_INTERFACES", "lo", 1);
    table = test_alloc_shared(sizeof *table);
    for (int seat = 0; seat < SEATS; seat++)
        fill_seat(seat);
    begin_epoch();
    for (double start = now_seconds(), past; (past = now_seconds() - start) < seconds;) {
        enum blow blow = random_below(BLOWS);
        test_allow_seconds(2 * HANG_SECONDS);
        table->period = (int)(past / seconds * PERIODS);
        sleep_ms((unsigned)random_below(600));
        strike(blow);
        blows[blow]++;
        await_signs_of_life();
    }
    table->ending = true;
    for (int seat = SEATS - 1; seat >= 0; seat--) {
        table->seats[seat].asked_to_leave = true;
        reap(seat, 0);
    }
    struct rusage used;
    getrusage(RUSAGE_CHILDREN, &used);
    printf("%u kills, %u goodbyes and %u stops, with %ld s of CPU\n", blows[BLOW_KILL],
           blows[BLOW_LEAVE], blows[BLOW_STOP], used.ru_utime.tv_sec + used.ru_stime.tv_sec);
    static const char *const names[KINDS] = {"tagged", "stream", "access", "visit", "allreduce"};
    for (int kind = 0; kind < KINDS; kind++) {
        printf("%" PRIu64 " %s, ", (uint64_t)table->done[kind], names[kind]);
        assert_true(table->done[kind] > 0);
    }
    printf("%" PRIu64 " cut short; %" PRIu64 " MiB checked\n", (uint64_t)table->failed,
           table->bytes / MIB);
    check_levels();
}

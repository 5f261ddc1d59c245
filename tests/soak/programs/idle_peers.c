/* Usage: idle_peers PAIR IDLE, each of which is shm or tcp.
 * How much 1,000 idle peers on one transport slow the 8-byte round trips of a busy pair on another.
 * Two pairs of workers take turns in the same two pinned processes. In one, a worker has the crowd.
 */
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "soak/crowd.h"

enum { TURNS = 201, QUIET = 0, CROWDED = 1 };

static struct meeting {
    weft_address addresses[2][2];
    _Atomic int ready;
} * meeting;

static weft_worker *workers[2];
static weft_peer *peers[2];

static void pin(int side) {
    cpu_set_t allowed, one;
    CPU_ZERO(&one);
    sched_getaffinity(0, sizeof allowed, &allowed);
    for (int cpu = 0, seen = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed) && seen++ == side)
            CPU_SET(cpu, &one);
    if (sched_setaffinity(0, sizeof one, &one) != 0)
        test_fail("it takes two cores");
}

static const char *transports_for(const char *name) {
    return strcmp(name, "shm") == 0 ? "shm,tcp" : "tcp";
}

static void open_side(int side, const char *transports) {
    weft_context *context = context_with(transports);
    pin(side);
    for (int pair = 0; pair < 2; pair++) {
        assert_ok(weft_worker_open(context, NULL, &workers[pair]));
        assert_ok(weft_worker_address(workers[pair], &meeting->addresses[side][pair]));
    }
    weft_context_close(context);
    for (meeting->ready++; meeting->ready < 2;)
        sleep_ms(1);
    for (int pair = 0; pair < 2; pair++)
        assert_ok(weft_peer_open(workers[pair], &meeting->addresses[!side][pair],
                                 sizeof(weft_address), &peers[pair]));
}

/* Half a round trip, in microseconds. */
static double play(int side, int pair, uint64_t trips) {
    double start = now_seconds();
    for (uint64_t trip = 0, ball = 0; trip < trips; trip++) {
        if (!side)
            assert_ok(weft_send(peers[pair], &trip, sizeof trip, 1, NULL));
        assert_ok(weft_recv(workers[pair], peers[pair], &ball, sizeof ball, 1, NULL));
        assert_true(ball == trip);
        if (side)
            assert_ok(weft_send(peers[pair], &ball, sizeof ball, 1, NULL));
    }
    return (now_seconds() - start) * 1e6 / 2 / (double)trips;
}

static int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    static struct crowd crowd;
    double times[2][TURNS];
    for (int i = 1; i < 3; i++)
        if (argc != 3 || (strcmp(argv[i], "shm") != 0 && strcmp(argv[i], "tcp") != 0))
            return fprintf(stderr, "Usage: %s shm|tcp shm|tcp\n", argv[0]), 2;
    uint64_t trips = strcmp(argv[1], "shm") == 0 ? 2000 : 100;
    meeting = test_alloc_shared(sizeof *meeting);
    crowd_start(&crowd, transports_for(argv[2]));
    pid_t partner = fork();
    int side = !partner;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    open_side(side, side ? transports_for(argv[1]) : "shm,tcp");
    if (!side)
        crowd_admit(&crowd, workers[CROWDED]);
    for (int turn = 0; turn < TURNS; turn++) {
        for (int pair = 0; pair < 2; pair++) {
            play(side, pair, trips / 10);
            times[pair][turn] = play(side, pair, trips);
        }
    }
    if (side)
        return 0;
    waitpid(partner, NULL, 0);
    crowd_end(&crowd);
    for (int pair = 0; pair < 2; pair++)
        qsort(times[pair], TURNS, sizeof(double), by_value);
    double quiet = times[QUIET][TURNS / 2], oversubscribed = times[CROWDED][TURNS / 2];
    printf("pair on %s: %.3f us alone, %.3f us beside %d idle peers on %s: %+.1f%%\n", argv[1],
           quiet, oversubscribed, CROWD_SIZE, argv[2], 100 * (oversubscribed / quiet - 1));
    return 0;
}

/* Tagged messages: ranks 0 and 1 bounce a message back and forth, and time it.
 *
 *     weft run -n 2 build/examples/pingpong [BYTES [ROUNDS]] */
#include <string.h>
#include <time.h>

#include "example.h"

/* A receive takes only a message with its tag. */
enum { PING = 1, PONG = 2 };

static double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static void serve(weft_worker *worker, weft_peer *other, size_t bytes, long rounds) {
    char *ball = allocate(bytes, 1);
    char *back = allocate(bytes, 1);
    double start = 0;
    /* Round 0 is not timed: the first message also makes the connection. */
    for (long round = 0; round <= rounds; round++) {
        if (round == 1)
            start = seconds_now();
        memset(ball, (int)round, bytes);
        check(weft_send(other, ball, bytes, PING, NULL));
        check(weft_recv(worker, other, back, bytes, PONG, NULL));
        if (memcmp(ball, back, bytes) != 0)
            fail("round %ld came back changed", round);
    }
    double each = (seconds_now() - start) / (double)rounds;

    weft_peer_info info = {.size = sizeof info};
    check(weft_peer_query(other, &info));
    printf("%ld round trips of %zu bytes over %s: %.2f us each\n", rounds, bytes, info.transport,
           each * 1e6);
    free(ball);
    free(back);
}

static void echo(weft_worker *worker, size_t capacity, long rounds) {
    char *ball = allocate(capacity, 1);
    for (long round = 0; round <= rounds; round++) {
        /* Given an op, a call does not block. When the op has ended, it tells what came, and from
         * whom: a source of NULL takes a message from anyone. */
        weft_op op = {0};
        check(weft_recv(worker, NULL, ball, capacity, PING, &op));
        check(weft_wait(&op));
        check(weft_send(op.source, ball, op.length, PONG, NULL));
    }
    free(ball);
}

int main(int argc, char **argv) {
    size_t bytes = (size_t)number_argument(argc, argv, 1, 8, 0, 1L << 40);
    long rounds = number_argument(argc, argv, 2, 10000, 1, 1L << 40);

    weft_team *world;
    check(weft_join(NULL, &world));
    if (weft_size(world) < 2)
        fail("it takes two ranks: weft run -n 2 %s", argv[0]);

    /* A worker sends and receives; a peer is another rank's worker. */
    weft_worker *worker = weft_team_worker(world);
    if (weft_rank(world) == 0)
        serve(worker, weft_team_peer(world, 1), bytes, rounds);
    if (weft_rank(world) == 1)
        echo(worker, bytes, rounds);

    /* What was sent still arrives, so no barrier is needed before leaving. */
    weft_leave(world);
    return 0;
}

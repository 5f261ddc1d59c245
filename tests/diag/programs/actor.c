/* A rank that plays a part. It prints "rank R pid P" once it has joined and met the others.
 *
 *   absent   The last rank sleeps outside Weft, rank 1 waits for a message that has the wrong tag,
 *            and the others wait in an allreduce. The file "go" lets all of them end.
 *   circle   Each rank waits for a message of the next, until "go".
 *   spin     Rank 0 spins on progress for a message, which rank 1 sends after "go".
 *   serve    Rank 0 has a receive posted and waits for anything, until "go".
 *   traffic  Every kind of operation. With "skew", rank R's wall clock is off by some seconds. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
#include <weft/weft.h>

enum { ROUNDS = 20, LARGE = 300000 };

static long skew_seconds;

int clock_gettime(clockid_t clock, struct timespec *time) { /* NOLINT(readability-inconsistent-*) */
    int result = (int)syscall(SYS_clock_gettime, clock, time);
    if (clock == CLOCK_REALTIME)
        time->tv_sec += skew_seconds;
    return result;
}

static void must(weft_status status) {
    if (status < 0) {
        (void)fprintf(stderr, "actor: %s\n", weft_last_error());
        _exit(1);
    }
}

static void await_go(weft_worker *worker) {
    while (access("go", F_OK) != 0)
        if (!worker || weft_worker_wait(worker, 5000000) == WEFT_OK)
            usleep(2000);
}

static void absent(weft_team *world, weft_worker *worker, int rank) {
    int32_t word = 1;
    if (rank == weft_size(world) - 1) {
        must(weft_send(weft_team_peer(world, 1), &word, sizeof word, 0x66, NULL));
        await_go(NULL);
        must(weft_send(weft_team_peer(world, 1), &word, sizeof word, 0x77, NULL));
    } else if (rank == 1) {
        must(weft_recv(worker, weft_team_peer(world, weft_size(world) - 1), &word, sizeof word,
                       0x77, NULL));
    }
    must(weft_allreduce(world, &word, &word, 1, WEFT_I32, WEFT_SUM, NULL));
    must(word == weft_size(world) ? WEFT_OK : WEFT_ERR_MISMATCH);
}

static void await_message(weft_team *world, weft_worker *worker, int rank, int spinning) {
    weft_op op = {0};
    if (rank == 1) {
        await_go(NULL);
        must(weft_send(weft_team_peer(world, 0), NULL, 0, 5, NULL));
        return;
    }
    must(weft_recv(worker, NULL, NULL, 0, 5, &op));
    if (!spinning)
        await_go(worker);
    while (weft_test(&op) == WEFT_PENDING)
        weft_progress(worker);
}

static void circle(weft_team *world, weft_worker *worker, int rank) {
    int size = weft_size(world);
    weft_op op = {0};
    must(weft_recv(worker, weft_team_peer(world, (rank + 1) % size), NULL, 0, 5, &op));
    await_go(worker);
    must(weft_send(weft_team_peer(world, (rank + size - 1) % size), NULL, 0, 5, NULL));
    must(weft_wait(&op));
}

/* Rank 0 talks only to rank 1, so the others get its clock at second hand. */
static void traffic(weft_team *world, weft_worker *worker, int rank) {
    static char large[LARGE];
    static float sums[4096];
    weft_peer *before = rank ? weft_team_peer(world, rank - 1) : NULL;
    weft_peer *after = rank + 1 < weft_size(world) ? weft_team_peer(world, rank + 1) : NULL;
    weft_region *region;
    must(weft_region_open(weft_worker_context(worker),
                          WEFT_ARGS(weft_region_args, .flags = WEFT_ALLOCATE, .length = 8),
                          &region));
    uint64_t key = weft_region_key(region);
    for (uint64_t round = 0; round < ROUNDS; round++) {
        if (before)
            must(weft_recv(worker, before, large, LARGE, round, NULL));
        if (after) {
            must(weft_send(after, large, round ? 8 : LARGE, round, NULL));
            must(weft_recv(worker, after, &key, sizeof key, round, NULL));
        }
        if (before)
            must(weft_send(before, &(uint64_t){weft_region_key(region)}, 8, round, NULL));
    }
    for (int i = 0; after && i < 3; i++)
        must(weft_put(after, large, 8, key, 0, NULL));
    must(weft_flush(worker, NULL, NULL));
    for (int i = 0; i < 3; i++)
        must(weft_allreduce(world, sums, sums, 2, WEFT_F32, WEFT_SUM, NULL));
    must(weft_collective_with(world,
                              WEFT_ARGS(weft_collective_args, .kind = WEFT_ALLREDUCE, .in = sums,
                                        .out = sums, .count = 4096, .type = WEFT_F32,
                                        .reduction = WEFT_SUM, .algorithm = "ring"),
                              NULL));
    for (int i = 0; i < 4; i++) /* so that the next call opens the team's shared memory */
        must(weft_barrier(world, NULL));
    weft_region_close(region);
}

int main(int argc, char **argv) {
    weft_team *world;
    const char *part = argc > 1 ? argv[1] : "";
    const char *own_rank = getenv("WEFT_RANK");
    if (!strcmp(part, "skew") && own_rank)
        skew_seconds = 7 * strtol(own_rank, NULL, 10);
    must(weft_join(NULL, &world));
    weft_worker *worker = weft_team_worker(world);
    int rank = weft_rank(world);
    if (!strcmp(part, "traffic") || !strcmp(part, "skew") || !strcmp(part, "unclosed")) {
        traffic(world, worker, rank);
    } else {
        for (int i = 0; i < 9; i++) /* the last opens the team's shared memory */
            must(weft_barrier(world, NULL));
        printf("rank %d pid %d\n", rank, getpid());
        (void)fflush(stdout);
        if (!strcmp(part, "absent"))
            absent(world, worker, rank);
        else if (!strcmp(part, "circle"))
            circle(world, worker, rank);
        else
            await_message(world, worker, rank, !strcmp(part, "spin"));
    }
    must(weft_barrier(world, NULL));
    static weft_team *volatile kept; /* for the leak checker */
    kept = world;
    if (strcmp(part, "unclosed") != 0)
        weft_leave(kept);
    return 0;
}

/* What the MPI programs share. Each runs on any number of ranks from 2 up, checks its own data, and
 * has rank 0 print "passed" at the end. */
#pragma once

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))

static int rank, size, left, right;

static inline void fail(const char *file, int line, const char *what) {
    fprintf(stderr, "rank %d: %s:%d: not true: %s\n", rank, file, line, what);
    MPI_Abort(WORLD, 1);
    exit(1);
}

static inline void start(int threads) {
    int provided;
    MPI_Init_thread(NULL, NULL, threads, &provided);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    left = (rank + size - 1) % size;
    right = (rank + 1) % size;
    CHECK(provided >= threads && size > 1);
}

static inline int finish(void) {
    MPI_Barrier(WORLD);
    MPI_Finalize();
    if (!rank)
        puts("passed");
    return 0;
}

static inline int value(int seed, long index) {
    return (int)((index * 31 + seed * 7919L) % 100003);
}

/* `count` ints for free(): the values of `seed`, or all -1 for a negative one. */
static inline int *ints(long count, int seed) {
    int *array = malloc((count + 1) * sizeof *array);
    CHECK(array);
    for (long i = 0; i < count; i++)
        array[i] = seed < 0 ? -1 : value(seed, i);
    return array;
}

static inline int holds(const int *array, long count, int seed) {
    for (long i = 0; i < count; i++)
        if (array[i] != value(seed, i))
            return 0;
    return 1;
}

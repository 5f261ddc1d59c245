/* For bench/many-ranks. Times the first message between all pairs, then has each pair swap 80
 * messages of 4 KiB, and adds up what the job then holds. */
#include <dirent.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MESSAGES = 80, BYTES = 4096, RANKS_MAX = 1024 };

static long shared_kib(void) {
    char line[128];
    long kib = 0;
    FILE *file = fopen("/proc/self/smaps_rollup", "re");
    while (file && fgets(line, sizeof line, file))
        if (strncmp(line, "Pss_Shmem:", 10) == 0)
            kib = strtol(line + 10, NULL, 10);
    if (!file || fclose(file) != 0)
        MPI_Abort(MPI_COMM_WORLD, 1);
    return kib;
}

static long descriptors(void) {
    DIR *folder = opendir("/proc/self/fd");
    long count = -3; /* ".", ".." and the folder itself */
    while (folder && readdir(folder))
        count++;
    if (!folder || closedir(folder) != 0)
        MPI_Abort(MPI_COMM_WORLD, 1);
    return count;
}

/* The same on all ranks, which MPI_Wtime() is not. */
static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

/* From the first rank's start to the last one's end. */
static double time_since(double start) {
    double mine[] = {-start, now()}, most[2];
    MPI_Allreduce(mine, most, 2, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return most[0] + most[1];
}

static double first_contact(int me, int size) {
    static MPI_Request requests[2 * RANKS_MAX];
    static int in[RANKS_MAX];
    int count = 0;
    MPI_Barrier(MPI_COMM_WORLD);
    double start = now();
    for (int d = 1; d < size; d++) {
        MPI_Irecv(&in[d], 1, MPI_INT, (me + size - d) % size, 0, MPI_COMM_WORLD,
                  &requests[count++]);
        MPI_Isend(&me, 1, MPI_INT, (me + d) % size, 0, MPI_COMM_WORLD, &requests[count++]);
    }
    MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    return time_since(start);
}

int main(int argc, char **argv) {
    static char out[BYTES], in[BYTES];
    int me, size;
    double launch = now();
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &me);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (size > RANKS_MAX)
        MPI_Abort(MPI_COMM_WORLD, 2);
    double contact = first_contact(me, size), since_launch = time_since(launch), start = now();
    for (int d = 1; d < size; d++)
        for (int i = 0; i < MESSAGES; i++)
            MPI_Sendrecv(out, BYTES, MPI_BYTE, (me + d) % size, 1, in, BYTES, MPI_BYTE,
                         (me + size - d) % size, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    double swaps = time_since(start);
    long kib = shared_kib(), open = descriptors(), all_kib, most_open;
    MPI_Allreduce(&kib, &all_kib, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    MPI_Allreduce(&open, &most_open, 1, MPI_LONG, MPI_MAX, MPI_COMM_WORLD);
    if (me == 0)
        printf("first contact %.3f s, with MPI_Init %.2f s, swaps %.2f s, %ld MiB shared, %ld "
               "descriptors\n",
               contact, since_launch, swaps, all_kib >> 10, most_open);
    MPI_Finalize();
    return 0;
}

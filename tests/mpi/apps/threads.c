/* MPI_THREAD_MULTIPLE: threads that send, claim and reduce at once. */
#include <pthread.h>

#include "app.h"

enum { THREADS = 3, ROUNDS = 40, MOST = 50000 };

static MPI_Comm own[THREADS];

static void *work(void *argument) {
    int thread = (int)((MPI_Comm *)argument - own);
    int *out = ints(MOST, rank * THREADS + thread), *in = ints(MOST, -1);
    for (int round = 0; round < ROUNDS; round++) {
        int count = round % 8 ? round : MOST, sum;
        MPI_Request send;
        MPI_Message message;
        memset(in, 0xff, count * sizeof *in);
        MPI_Isend(out, count, MPI_INT, right, thread, WORLD, &send);
        if (round % 3) {
            MPI_Recv(in, MOST, MPI_INT, left, thread, WORLD, MPI_STATUS_IGNORE);
        } else {
            MPI_Mprobe(left, thread, WORLD, &message, MPI_STATUS_IGNORE);
            MPI_Mrecv(in, MOST, MPI_INT, &message, MPI_STATUS_IGNORE);
        }
        MPI_Wait(&send, MPI_STATUS_IGNORE);
        CHECK(holds(in, count, left * THREADS + thread));
        MPI_Allreduce(&round, &sum, 1, MPI_INT, MPI_SUM, own[thread]);
        CHECK(sum == round * size);
    }
    free(out);
    free(in);
    return NULL;
}

int main(void) {
    pthread_t threads[THREADS];
    start(MPI_THREAD_MULTIPLE);
    for (int i = 0; i < THREADS; i++)
        MPI_Comm_dup(WORLD, &own[i]);
    for (int i = 0; i < THREADS; i++)
        CHECK(!pthread_create(&threads[i], NULL, work, &own[i]));
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    for (int i = 0; i < THREADS; i++)
        MPI_Comm_free(&own[i]);
    return finish();
}

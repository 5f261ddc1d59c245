/* OpenSHMEM: puts, gets, fences, atomics, locks and collectives, on the heap and on static data. */
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))

enum { COUNT = 50000, ROUNDS = 20 };

static long counter, flag, guarded, total, mine;
static long sync_space[SHMEM_REDUCE_SYNC_SIZE], work_space[SHMEM_REDUCE_MIN_WRKDATA_SIZE + 1];

static void fail(int line, const char *what) {
    fprintf(stderr, "PE %d: line %d: not true: %s\n", shmem_my_pe(), line, what);
    shmem_global_exit(1);
}

int main(void) {
    static long local[COUNT];
    for (int i = 0; i < SHMEM_REDUCE_SYNC_SIZE; i++)
        sync_space[i] = SHMEM_SYNC_VALUE;
    shmem_init();
    int me = shmem_my_pe(), all = shmem_n_pes(), right = (me + 1) % all,
        left = (me + all - 1) % all;
    long *heap = shmem_malloc(sizeof local);
    /* Open MPI 5 picks a lock's owner by its address, which for static data differs by rank. */
    long *lock = shmem_calloc(1, sizeof *lock);
    for (int i = 0; i < COUNT; i++)
        local[i] = (long)me * COUNT + i;
    shmem_long_put(heap, local, COUNT, right);
    shmem_fence();
    shmem_long_p(&flag, 1, right);
    shmem_long_wait_until(&flag, SHMEM_CMP_EQ, 1);
    for (int i = 0; i < COUNT; i++)
        CHECK(heap[i] == (long)left * COUNT + i);
    shmem_barrier_all();

    shmem_long_get(local, heap, COUNT, me);
    CHECK(local[COUNT - 1] == (left + 1L) * COUNT - 1);
    CHECK(shmem_long_g(&heap[7], right) == (long)me * COUNT + 7);
    const long *direct = shmem_ptr(heap, right);
    CHECK(!direct || direct[7] == (long)me * COUNT + 7);
    for (int i = 0; i < ROUNDS; i++) {
        mine += shmem_long_atomic_fetch_add(&counter, 1, 0);
        shmem_set_lock(lock);
        shmem_long_p(&guarded, shmem_long_g(&guarded, 0) + 1, 0);
        shmem_quiet();
        shmem_clear_lock(lock);
    }
    shmem_barrier_all();
    shmem_long_sum_to_all(&total, &mine, 1, 0, 0, all, work_space, sync_space);
    long draws = (long)all * ROUNDS;
    CHECK(total == draws * (draws - 1) / 2);
    CHECK(shmem_long_g(&guarded, 0) == draws);
    shmem_free(lock);
    shmem_free(heap);
    if (!me)
        puts("passed");
    fflush(stdout);
    shmem_finalize();
    return 0;
}

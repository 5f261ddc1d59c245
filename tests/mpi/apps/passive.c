/* Puts and gets on the memory of local ranks: in each kind of epoch, and while the target stays
 * outside MPI until they have ended. */
#include <unistd.h>

#include "app.h"

enum { SLOT = 40000, SLOTS = 4, ROUNDS = 50 };
enum epoch { FENCE, GENERAL, LOCK, EPOCHS };

static int *memory;
static MPI_Win win;

static MPI_Group group_of(int member) {
    MPI_Group world, group;
    MPI_Comm_group(WORLD, &world);
    MPI_Group_incl(world, 1, &member, &group);
    MPI_Group_free(&world);
    return group;
}

/* Each rank writes its right neighbour's second slot, and reads the first. */
static void exchange(enum epoch epoch, int count, int seed) {
    int *out = ints(count, seed + rank), *in = ints(count, -1);
    MPI_Group from = group_of(left), to = group_of(right);
    if (epoch == FENCE) {
        MPI_Win_fence(MPI_MODE_NOPRECEDE, win);
    } else if (epoch == GENERAL) {
        MPI_Win_post(from, 0, win);
        MPI_Win_start(to, 0, win);
    } else {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, right, 0, win);
    }
    for (int at = 0, part = count / ROUNDS + 1; at < count; at += part, part *= 2)
        MPI_Put(out + at, part < count - at ? part : count - at, MPI_INT, right, SLOT + at,
                part < count - at ? part : count - at, MPI_INT, win);
    MPI_Get(in, count, MPI_INT, right, 0, count, MPI_INT, win);
    if (epoch == FENCE) {
        MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    } else if (epoch == GENERAL) {
        MPI_Win_complete(win);
        MPI_Win_wait(win);
    } else {
        MPI_Win_unlock(right, win);
        MPI_Barrier(WORLD);
    }
    CHECK(holds(in, count, right) && holds(memory + SLOT, count, seed + left));
    MPI_Barrier(WORLD);
    MPI_Group_free(&from), MPI_Group_free(&to);
    free(out), free(in);
}

/* Rank 1 makes no call until rank 0's last put has come. */
static void leave_target_alone(void) {
    volatile int *flag = memory + 3 * SLOT;
    MPI_Win_lock_all(0, win);
    MPI_Barrier(WORLD);
    for (int count = 1; rank == 0 && count <= SLOT; count = count < 4 ? count + 1 : count * 10) {
        int *out = ints(count, count), *in = ints(count, -1);
        for (int round = 0; round < ROUNDS; round++)
            MPI_Put(out, count, MPI_INT, 1, 2 * SLOT, count, MPI_INT, win);
        MPI_Win_flush(1, win);
        MPI_Get(in, count, MPI_INT, 1, 2 * SLOT, count, MPI_INT, win);
        MPI_Win_flush_local_all(win);
        CHECK(holds(in, count, count));
        free(out), free(in);
    }
    if (rank == 0) {
        MPI_Put(&size, 1, MPI_INT, 1, 3 * SLOT, 1, MPI_INT, win);
        MPI_Win_flush_all(win);
    }
    for (int waited = 0; rank == 1 && *flag != size; waited++) {
        CHECK(waited < 20000);
        usleep(1000);
    }
    MPI_Win_unlock_all(win);
}

int main(void) {
    start(MPI_THREAD_SINGLE);
    MPI_Comm comm;
    memory = ints(SLOTS * SLOT, rank);
    MPI_Comm_dup(WORLD, &comm);
    MPI_Win_create(memory, sizeof(int) * SLOTS * SLOT, sizeof(int), MPI_INFO_NULL, comm, &win);
    MPI_Comm_free(&comm);
    for (int count = 4, seed = 0; count <= SLOT; count *= 10)
        for (enum epoch epoch = FENCE; epoch < EPOCHS; epoch++)
            exchange(epoch, count, seed += size);
    leave_target_alone();
    MPI_Win_free(&win);
    free(memory);
    return finish();
}

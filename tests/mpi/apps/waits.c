/* Four ranks that wait until the file "go" exists. Rank 3 sleeps. Rank 1 waits for its message with
 * tag 77, and has one with tag 66. Rank 2 sends synchronously to rank 1, and rank 0 waits for rank
 * 2 on a communicator whose ranks are reversed. */
#include <unistd.h>

#include "app.h"

int main(int argc, char **argv) {
    MPI_Comm reversed;
    int word = 1;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &reversed);
    MPI_Comm_set_name(reversed, "reversed \"world\"");
    if (rank == 3)
        MPI_Send(&word, 1, MPI_INT, 1, 66, MPI_COMM_WORLD);
    MPI_Barrier(MPI_COMM_WORLD);
    printf("rank %d pid %d\n", rank, getpid());
    (void)fflush(stdout);
    if (rank == 0) {
        MPI_Recv(&word, 1, MPI_INT, 1, MPI_ANY_TAG, reversed, MPI_STATUS_IGNORE);
    } else if (rank == 1) {
        MPI_Recv(&word, 1, MPI_INT, 3, 77, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Recv(&word, 1, MPI_INT, 3, 66, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Recv(&word, 1, MPI_INT, MPI_ANY_SOURCE, 55, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    } else if (rank == 2) {
        MPI_Ssend(&word, 1, MPI_INT, 1, 55, MPI_COMM_WORLD);
        MPI_Send(&word, 1, MPI_INT, 3, 44, reversed);
    } else {
        while (access("go", F_OK) != 0)
            usleep(10000);
        MPI_Send(&word, 1, MPI_INT, 1, 77, MPI_COMM_WORLD);
    }
    MPI_Comm_free(&reversed);
    MPI_Finalize();
    return 0;
}

/* Communicators from a session's groups. With the argument "world", MPI_Init() comes first. */
#include "app.h"

#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
static void count_members(MPI_Comm comm, int expected) {
    int one = 1, total = 0, found = 0, *limit;
    MPI_Allreduce(&one, &total, 1, MPI_INT, MPI_SUM, comm);
    CHECK(total == expected);
    MPI_Comm_get_attr(comm, MPI_TAG_UB, &limit, &found);
    CHECK(!found || *limit >= 32767);
    MPI_Comm_free(&comm);
}

static void use_session(void) {
    MPI_Session session;
    MPI_Group all, halves[2];
    MPI_Comm comm;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &all);
    MPI_Group_size(all, &size);
    MPI_Group_rank(all, &rank);
    CHECK(size > 1);
    MPI_Comm_create_from_group(all, "weft.all", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    count_members(comm, size);

    int sizes[] = {(size + 1) / 2, size / 2}, ours = rank % 2;
    for (int half = 0; half < 2; half++)
        MPI_Group_range_incl(all, 1, (int[][3]){{half, size - 1, 2}}, &halves[half]);
    if (ours) { /* so the ranks' next free numbers differ */
        MPI_Comm_create_from_group(halves[1], "weft.odd", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL,
                                   &comm);
    }
    MPI_Comm between;
    MPI_Intercomm_create_from_groups(halves[ours], 0, halves[!ours], 0, "weft.between",
                                     MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &between);
    count_members(between, sizes[!ours]);
    if (ours)
        count_members(comm, sizes[1]);
    MPI_Group_free(&halves[0]);
    MPI_Group_free(&halves[1]);
    MPI_Group_free(&all);
    MPI_Session_finalize(&session);
}

int main(int argc, char **argv) {
    MPI_Request any = MPI_REQUEST_NULL;
    int word = 0;
    if (argc > 1) { /* the receive must not take a message of the MPI's own */
        MPI_Init(&argc, &argv);
        MPI_Irecv(&word, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &any);
    }
    use_session();
    if (argc > 1) {
        MPI_Send(&(int){42}, 1, MPI_INT, rank, 0, MPI_COMM_WORLD);
        MPI_Wait(&any, MPI_STATUS_IGNORE);
        CHECK(word == 42);
        MPI_Finalize();
    }
    puts("passed");
    return 0;
}
#else
int main(void) {
    return 1;
}
#endif

/* A PMPI profiler, which prints how many collectives it saw at rank 0. */
#include <mpi.h>
#include <stdio.h>

static int reductions, others;

int MPI_Allreduce(const void *in, void *out, int count, MPI_Datatype type, MPI_Op op,
                  MPI_Comm comm) {
    reductions++;
    return PMPI_Allreduce(in, out, count, type, op, comm);
}

int MPI_Allgather(const void *in, int sent, MPI_Datatype in_type, void *out, int received,
                  MPI_Datatype out_type, MPI_Comm comm) {
    others++;
    return PMPI_Allgather(in, sent, in_type, out, received, out_type, comm);
}

int MPI_Finalize(void) {
    int rank;
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (!rank)
        printf("profiled %d reductions and %d others\n", reductions, others);
    return PMPI_Finalize();
}

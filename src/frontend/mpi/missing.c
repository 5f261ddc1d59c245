/* Substitutes for what the running MPI lacks. */
#include "frontend/mpi/missing.h"

#include <dlfcn.h>
#include <limits.h>

/* ---- Large counts ---- */

static void count_neighbors(MPI_Comm comm, int *sources, int *destinations) {
    int topology = MPI_UNDEFINED;
    int rank;
    int weighted;
    *sources = *destinations = 0;
    PMPI_Topo_test(comm, &topology);
    if (topology == MPI_CART && PMPI_Cartdim_get(comm, sources) == MPI_SUCCESS)
        *destinations = *sources *= 2;
    if (topology == MPI_GRAPH && PMPI_Comm_rank(comm, &rank) == MPI_SUCCESS &&
        PMPI_Graph_neighbors_count(comm, rank, sources) == MPI_SUCCESS)
        *destinations = *sources;
    if (topology == MPI_DIST_GRAPH)
        PMPI_Dist_graph_neighbors_count(comm, sources, destinations, &weighted);
}

/* How many entries of each list MPI reads at this member. */
static void count_entries(const struct call *call, MPI_Comm comm, int *sent, int *received) {
    int inter = false;
    int rank = 0;
    if (call->kind >= CALL_NEIGHBOR_ALLGATHER) {
        count_neighbors(comm, received, sent);
        return;
    }
    PMPI_Comm_test_inter(comm, &inter);
    PMPI_Comm_rank(comm, &rank);
    bool rooted = call->kind == CALL_GATHER || call->kind == CALL_SCATTER;
    if (!rooted || call->root == (inter ? MPI_ROOT : rank))
        (inter && call->kind != CALL_REDUCE_SCATTER ? PMPI_Comm_remote_size
                                                    : PMPI_Comm_size)(comm, received);
    *sent = call->send.base == MPI_IN_PLACE ? 0 : *received;
}

static bool narrow_numbers(int *to, struct numbers from, int count) {
    bool fit = true;
    for (int i = 0; from.values && i < count; i++) {
        to[i] = (int)number_at(from, i);
        fit &= to[i] == number_at(from, i);
    }
    return fit;
}

static int narrow_side(const struct call *call, const struct side *side, int count,
                       struct narrow_side *narrow) {
    if (!side->listed)
        return side->count <= INT_MAX && side->count >= INT_MIN ? MPI_SUCCESS : MPI_ERR_COUNT;
    narrow->counts = calloc(2 * (size_t)count + 1, sizeof(int));
    if (!narrow->counts)
        return MPI_ERR_NO_MEM;
    /* Those of MPI_Neighbor_alltoallw are addresses in both forms. */
    bool addresses = call->kind == CALL_NEIGHBOR_ALLTOALL && side->types;
    narrow->displacements = addresses ? side->displacements.values : narrow->counts + count;
    return narrow_numbers(narrow->counts, side->counts, count) &&
                   (addresses || narrow_numbers(narrow->counts + count, side->displacements, count))
               ? MPI_SUCCESS
               : MPI_ERR_COUNT;
}

int missing_narrow(const struct call *call, MPI_Comm comm, struct narrow_side *send,
                   struct narrow_side *recv) {
    int sent = 0;
    int received = 0;
    if ((call->send.listed || call->recv.listed) && comm != MPI_COMM_NULL)
        count_entries(call, comm, &sent, &received);
    int code = narrow_side(call, &call->send, sent, send);
    code = code ? code : narrow_side(call, &call->recv, received, recv);
    return code == MPI_SUCCESS ? code : error_raise(comm, code);
}

void *missing_substitute(const char *symbol, void *_Atomic *found) {
    if (!*found)
        *found = dlsym(RTLD_DEFAULT, symbol);
    return *found;
}

/* ---- The rest ---- */

/* mpi4py raises NotImplementedError for this code, as it does if it finds no function. */
int missing_function(void) {
    enum { UNAVAILABLE = -1431655766 };
    return UNAVAILABLE;
}

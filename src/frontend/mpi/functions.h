/* The MPI functions that the front end takes, with the number of arguments of each. This is all
 * that frontend/mpi_select, which has no mpi.h, shares with the builds of frontend/mpi. */
#pragma once

/* The blocking and the nonblocking name, and the arguments of those and of the persistent form. */
#define EACH_COUNTED_COLLECTIVE(X, F)                                                              \
    X(F, Bcast, Ibcast, 5, 6, 7)                                                                   \
    X(F, Gather, Igather, 8, 9, 10)                                                                \
    X(F, Gatherv, Igatherv, 9, 10, 11)                                                             \
    X(F, Scatter, Iscatter, 8, 9, 10)                                                              \
    X(F, Scatterv, Iscatterv, 9, 10, 11)                                                           \
    X(F, Allgather, Iallgather, 7, 8, 9)                                                           \
    X(F, Allgatherv, Iallgatherv, 8, 9, 10)                                                        \
    X(F, Alltoall, Ialltoall, 7, 8, 9)                                                             \
    X(F, Alltoallv, Ialltoallv, 9, 10, 11)                                                         \
    X(F, Alltoallw, Ialltoallw, 9, 10, 11)                                                         \
    X(F, Reduce, Ireduce, 7, 8, 9)                                                                 \
    X(F, Allreduce, Iallreduce, 6, 7, 8)                                                           \
    X(F, Reduce_scatter, Ireduce_scatter, 6, 7, 8)                                                 \
    X(F, Reduce_scatter_block, Ireduce_scatter_block, 6, 7, 8)                                     \
    X(F, Scan, Iscan, 6, 7, 8)                                                                     \
    X(F, Exscan, Iexscan, 6, 7, 8)                                                                 \
    X(F, Neighbor_allgather, Ineighbor_allgather, 7, 8, 9)                                         \
    X(F, Neighbor_allgatherv, Ineighbor_allgatherv, 8, 9, 10)                                      \
    X(F, Neighbor_alltoall, Ineighbor_alltoall, 7, 8, 9)                                           \
    X(F, Neighbor_alltoallv, Ineighbor_alltoallv, 9, 10, 11)                                       \
    X(F, Neighbor_alltoallw, Ineighbor_alltoallw, 9, 10, 11)

#define SIX_FORMS(F, blocking, nonblocking, arity, with_request, with_info)                        \
    F(blocking, arity)                                                                             \
    F(blocking##_c, arity)                                                                         \
    F(nonblocking, with_request)                                                                   \
    F(nonblocking##_c, with_request)                                                               \
    F(blocking##_init, with_info)                                                                  \
    F(blocking##_init_c, with_info)

#define EACH_FUNCTION(F)                                                                           \
    F(Init, 2)                                                                                     \
    F(Init_thread, 4)                                                                              \
    F(Finalize, 0)                                                                                 \
    F(Session_init, 3)                                                                             \
    F(Comm_dup, 2)                                                                                 \
    F(Comm_dup_with_info, 3)                                                                       \
    F(Comm_set_name, 2)                                                                            \
    F(Comm_split, 4)                                                                               \
    F(Comm_split_type, 5)                                                                          \
    F(Comm_create, 3)                                                                              \
    F(Comm_create_group, 4)                                                                        \
    F(Cart_create, 6)                                                                              \
    F(Cart_sub, 3)                                                                                 \
    F(Graph_create, 6)                                                                             \
    F(Dist_graph_create, 9)                                                                        \
    F(Dist_graph_create_adjacent, 10)                                                              \
    F(Intercomm_merge, 3)                                                                          \
    F(Start, 1)                                                                                    \
    F(Startall, 2)                                                                                 \
    F(Wait, 2)                                                                                     \
    F(Waitall, 3)                                                                                  \
    F(Waitany, 4)                                                                                  \
    F(Waitsome, 5)                                                                                 \
    F(Test, 3)                                                                                     \
    F(Testall, 4)                                                                                  \
    F(Testany, 5)                                                                                  \
    F(Testsome, 5)                                                                                 \
    F(Request_get_status, 3)                                                                       \
    F(Request_get_status_all, 4)                                                                   \
    F(Request_get_status_any, 5)                                                                   \
    F(Request_get_status_some, 5)                                                                  \
    F(Request_free, 1)                                                                             \
    F(Win_create, 6)                                                                               \
    F(Win_free, 1)                                                                                 \
    F(Win_fence, 2)                                                                                \
    F(Win_complete, 1)                                                                             \
    F(Win_unlock, 2)                                                                               \
    F(Win_unlock_all, 1)                                                                           \
    F(Win_flush, 2)                                                                                \
    F(Win_flush_all, 1)                                                                            \
    F(Win_flush_local, 2)                                                                          \
    F(Win_flush_local_all, 1)                                                                      \
    F(Put, 8)                                                                                      \
    F(Get, 8)                                                                                      \
    F(Barrier, 1)                                                                                  \
    F(Ibarrier, 2)                                                                                 \
    F(Barrier_init, 3)                                                                             \
    EACH_COUNTED_COLLECTIVE(SIX_FORMS, F)

/* Open MPI 4 has these under the prefix MPIX_. */
#define PERSISTENT_FORM(F, blocking, nonblocking, arity, with_request, with_info)                  \
    F(blocking##_init, with_info)
#define EACH_EXTENSION(F) F(Barrier_init, 3) EACH_COUNTED_COLLECTIVE(PERSISTENT_FORM, F)

#define FUNCTION_NUMBER(name, arity) FUNCTION_##name,
enum function { EACH_FUNCTION(FUNCTION_NUMBER) FUNCTION_COUNT };

#define EXPORTED __attribute__((visibility("default")))

/* A build exports its form of MPI_NAME as weft_mpi_NAME, and these two. */

/* The MPI's own functions, or NULL for those that it lacks. This comes before any other use. */
EXPORTED void weft_mpi_bind(void *const functions[FUNCTION_COUNT]);
/* The process is about to call PMIx_Commit() of this library, a handle for dlsym(). */
EXPORTED void weft_mpi_before_commit(void *pmix);

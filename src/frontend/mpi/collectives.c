/* MPI's collective functions. Each is written once, as its parameters and the call that they make,
 * and from that come its blocking, nonblocking, persistent and large-count forms. */
#include "frontend/mpi/missing.h"
#include "frontend/mpi/request.h"

/* ---- Blocking calls ---- */

static NOINLINE int run_transfer(struct communicator *comm, MPI_Comm handle,
                                 const struct call *call) {
    struct transfer transfer;
    int code = transfer_prepare(&transfer, comm, handle, call, false);
    if (code == DECLINED)
        return code;
    if (code != MPI_SUCCESS)
        return error_raise(handle, code);
    code = transfer_start(&transfer, true);
    if (code == MPI_SUCCESS) {
        transfer_wait(&transfer);
        code = transfer_finish(&transfer);
    }
    transfer_free(&transfer);
    return code == MPI_SUCCESS ? code : error_raise(handle, code);
}

static NOINLINE int await(MPI_Comm handle, const weft_op *op) {
    weft_status status;
    for (unsigned turns = 0; (status = weft_test(op)) == WEFT_PENDING;)
        progress_turn(&turns);
    if (status == WEFT_ERR_INVALID)
        return DECLINED;
    return status == WEFT_OK ? MPI_SUCCESS
                             : error_raise(handle, error_code_for(status, weft_op_error(op)));
}

/* Fills in the arguments of a call whose buffers Weft can take as they are, and says if it is one.
 * The kind is a constant, so little of this remains in each function. */
static ALWAYS_INLINE bool is_plain(const struct call call, weft_collective_args *args) {
    if (call.kind == CALL_BARRIER)
        return true;
    if (call.kind > CALL_SCAN || call.send.listed || call.recv.listed || call.recv.count < 0 ||
        call.recv.base == MPI_IN_PLACE || call.kind == CALL_GATHER || call.kind == CALL_SCATTER)
        return false;
    const struct basic_type *basic = basic_type_of(call.recv.type);
    if (!basic->layout.dense || basic->layout.size != basic->layout.extent)
        return false;
    bool in_place = call.send.base == MPI_IN_PLACE;
    args->in = in_place ? call.recv.base : call.send.base;
    args->out = (void *)call.recv.base;
    if (call.kind == CALL_BCAST || call.kind == CALL_ALLGATHER || call.kind == CALL_ALLTOALL) {
        args->type = WEFT_U8;
        args->count = (uint64_t)(call.recv.count * basic->layout.size);
        return call.kind == CALL_BCAST || (!in_place && call.send.type == call.recv.type &&
                                           call.send.count == call.recv.count);
    }
    args->type = basic->type;
    args->reduction = basic_op_of(call.op)->reduction;
    args->count = (uint64_t)call.recv.count;
    return basic->type && basic->reductions >> args->reduction & 1 &&
           (call.kind != CALL_REDUCE_SCATTER || args->in != args->out);
}

/* DECLINED unless the call is plain, and Weft has no objection to its buffers. */
static ALWAYS_INLINE int run_plain(const struct communicator *comm, MPI_Comm handle,
                                   const struct call call) {
    weft_collective_args args = {.size = sizeof args,
                                 .flags = WEFT_AWAITED,
                                 .kind = (weft_collective_kind)call.kind,
                                 .root = call.root};
    if (!is_plain(call, &args))
        return DECLINED;
    weft_op op;
    op.callback = NULL;
    op.timeout_ns = 0;
    lock();
    weft_status status = weft_collective_with(comm->sequence.team, &args, &op);
    unlock();
    return LIKELY(status == WEFT_OK) ? MPI_SUCCESS : await(handle, &op);
}

/* ---- The forms ---- */

/* NOLINTBEGIN(bugprone-macro-parentheses): the parameters are types, lists and parts of names */
#define UNWRAP(...) __VA_ARGS__
#define CALL(fields) ((struct call){UNWRAP fields})

/* Each sets `code`, to DECLINED if the call is the MPI's. */
#define RUN_BLOCKING(fields)                                                                       \
    struct communicator *ours = communicator_of(comm);                                             \
    int code = ours ? run_plain(ours, comm, CALL(fields)) : DECLINED;                              \
    if (code == DECLINED && ours)                                                                  \
        code = run_transfer(ours, comm, &CALL(fields));
#define RUN_NONBLOCKING(fields) int code = request_make(comm, &CALL(fields), false, request);
#define RUN_PERSISTENT(fields) int code = request_make(comm, &CALL(fields), true, request);

#define INT_FORM(name, RUN, parameters, arguments, fields)                                         \
    EXPORTED int weft_mpi_##name parameters {                                                      \
        RUN(fields)                                                                                \
        return code == DECLINED ? NEXT(name) arguments : code;                                     \
    }

/* Where the MPI has only the int form, that one gets the call. The inner block gives the names of
 * the lists to their narrow copies. Open MPI and MPICH 3 read those only within the call. */
#define LARGE_FORM(name, RUN, parameters, arguments, fields)                                       \
    static NOINLINE int narrow_##name parameters {                                                 \
        static void *_Atomic found;                                                                \
        __typeof__(&weft_mpi_##name) substitute = missing_substitute("MPI_" #name, &found);        \
        struct narrow_side send = {0};                                                             \
        struct narrow_side recv = {0};                                                             \
        int code = missing_narrow(&CALL(fields), comm, &send, &recv);                              \
        if (code == MPI_SUCCESS) {                                                                 \
            __attribute__((unused)) const void *sendcounts = send.counts,                          \
                                               *recvcounts = recv.counts,                          \
                                               *senddispls = send.displacements,                   \
                                               *recvdispls = recv.displacements;                   \
            code = substitute arguments;                                                           \
        }                                                                                          \
        free(send.counts);                                                                         \
        free(recv.counts);                                                                         \
        return code;                                                                               \
    }                                                                                              \
    EXPORTED int weft_mpi_##name##_c parameters {                                                  \
        if (next_functions[FUNCTION_##name##_c] == (void *)missing_function)                       \
            return narrow_##name arguments;                                                        \
        RUN(fields)                                                                                \
        return code == DECLINED ? NEXT(name##_c) arguments : code;                                 \
    }

#define THREE_FORMS(FORM, blocking, nonblocking, parameters, arguments, fields)                    \
    FORM(blocking, RUN_BLOCKING, parameters, arguments, fields)                                    \
    FORM(nonblocking, RUN_NONBLOCKING, (UNWRAP parameters, MPI_Request * request),                 \
         (UNWRAP arguments, request), fields)                                                      \
    FORM(blocking##_init, RUN_PERSISTENT,                                                          \
         (UNWRAP parameters, MPI_Info info, MPI_Request * request),                                \
         (UNWRAP arguments, info, request), fields)

/* PARAMETERS takes the types of counts and of displacements. */
#define COLLECTIVE(blocking, nonblocking, PARAMETERS, arguments, ...)                              \
    THREE_FORMS(INT_FORM, blocking, nonblocking, (PARAMETERS(int, int)), arguments, (__VA_ARGS__)) \
    THREE_FORMS(LARGE_FORM, blocking, nonblocking, (PARAMETERS(MPI_Count, MPI_Aint)), arguments,   \
                (__VA_ARGS__))

/* ---- The sides of a call: as parameters, as arguments and as a struct side ---- */

#define NUMBERS(array)                                                                             \
    { array, sizeof *(array) == sizeof(int64_t) }

#define EQUAL(s, N) void *s##buf, N s##count, MPI_Datatype s##type
#define EQUAL_ARGUMENTS(s) s##buf, s##count, s##type
#define EQUAL_SIDE(s) .s = {.base = s##buf, .count = s##count, .type = s##type}

#define LISTED(s, N, D) void *s##buf, const N *s##counts, const D *s##displs, MPI_Datatype s##type
#define LISTED_ARGUMENTS(s) s##buf, s##counts, s##displs, s##type
#define LISTED_SIDE(s)                                                                             \
    .s = {.base = s##buf,                                                                          \
          .type = s##type,                                                                         \
          .listed = true,                                                                          \
          .counts = NUMBERS(s##counts),                                                            \
          .displacements = NUMBERS(s##displs)}

#define TYPED(s, N, D)                                                                             \
    void *s##buf, const N *s##counts, const D *s##displs, const MPI_Datatype *s##types
#define TYPED_ARGUMENTS(s) s##buf, s##counts, s##displs, s##types
#define TYPED_SIDE(s)                                                                              \
    .s = {.base = s##buf,                                                                          \
          .listed = true,                                                                          \
          .counts = NUMBERS(s##counts),                                                            \
          .displacements = NUMBERS(s##displs),                                                     \
          .types = s##types}

/* ---- The functions ---- */

THREE_FORMS(INT_FORM, Barrier, Ibarrier, (MPI_Comm comm), (comm), (.kind = CALL_BARRIER))

#define BCAST(N, D) EQUAL(recv, N), int root, MPI_Comm comm
COLLECTIVE(Bcast, Ibcast, BCAST, (EQUAL_ARGUMENTS(recv), root, comm), .kind = CALL_BCAST,
           EQUAL_SIDE(recv), .root = root)

#define ROOTED(blocking, nonblocking, call_kind, PARAMETERS, SEND, RECV)                           \
    COLLECTIVE(blocking, nonblocking, PARAMETERS,                                                  \
               (SEND##_ARGUMENTS(send), RECV##_ARGUMENTS(recv), root, comm), .kind = call_kind,    \
               SEND##_SIDE(send), RECV##_SIDE(recv), .root = root)
#define GATHER(N, D) const EQUAL(send, N), EQUAL(recv, N), int root, MPI_Comm comm
#define GATHERV(N, D) const EQUAL(send, N), LISTED(recv, N, D), int root, MPI_Comm comm
#define SCATTERV(N, D) const LISTED(send, N, D), EQUAL(recv, N), int root, MPI_Comm comm
ROOTED(Gather, Igather, CALL_GATHER, GATHER, EQUAL, EQUAL)
ROOTED(Gatherv, Igatherv, CALL_GATHER, GATHERV, EQUAL, LISTED)
ROOTED(Scatter, Iscatter, CALL_SCATTER, GATHER, EQUAL, EQUAL)
ROOTED(Scatterv, Iscatterv, CALL_SCATTER, SCATTERV, LISTED, EQUAL)

#define ROOTLESS(blocking, nonblocking, call_kind, PARAMETERS, SEND, RECV)                         \
    COLLECTIVE(blocking, nonblocking, PARAMETERS,                                                  \
               (SEND##_ARGUMENTS(send), RECV##_ARGUMENTS(recv), comm), .kind = call_kind,          \
               SEND##_SIDE(send), RECV##_SIDE(recv))
#define ALLTOALL(N, D) const EQUAL(send, N), EQUAL(recv, N), MPI_Comm comm
#define ALLGATHERV(N, D) const EQUAL(send, N), LISTED(recv, N, D), MPI_Comm comm
#define ALLTOALLV(N, D) const LISTED(send, N, D), LISTED(recv, N, D), MPI_Comm comm
#define ALLTOALLW(N, D) const TYPED(send, N, D), TYPED(recv, N, D), MPI_Comm comm
#define NEIGHBOR_ALLTOALLW(N, D) ALLTOALLW(N, MPI_Aint)
ROOTLESS(Allgather, Iallgather, CALL_ALLGATHER, ALLTOALL, EQUAL, EQUAL)
ROOTLESS(Allgatherv, Iallgatherv, CALL_ALLGATHER, ALLGATHERV, EQUAL, LISTED)
ROOTLESS(Alltoall, Ialltoall, CALL_ALLTOALL, ALLTOALL, EQUAL, EQUAL)
ROOTLESS(Alltoallv, Ialltoallv, CALL_ALLTOALL, ALLTOALLV, LISTED, LISTED)
ROOTLESS(Alltoallw, Ialltoallw, CALL_ALLTOALL, ALLTOALLW, TYPED, TYPED)
ROOTLESS(Neighbor_allgather, Ineighbor_allgather, CALL_NEIGHBOR_ALLGATHER, ALLTOALL, EQUAL, EQUAL)
ROOTLESS(Neighbor_allgatherv, Ineighbor_allgatherv, CALL_NEIGHBOR_ALLGATHER, ALLGATHERV, EQUAL,
         LISTED)
ROOTLESS(Neighbor_alltoall, Ineighbor_alltoall, CALL_NEIGHBOR_ALLTOALL, ALLTOALL, EQUAL, EQUAL)
ROOTLESS(Neighbor_alltoallv, Ineighbor_alltoallv, CALL_NEIGHBOR_ALLTOALL, ALLTOALLV, LISTED, LISTED)
ROOTLESS(Neighbor_alltoallw, Ineighbor_alltoallw, CALL_NEIGHBOR_ALLTOALL, NEIGHBOR_ALLTOALLW, TYPED,
         TYPED)

#define REDUCTION(blocking, nonblocking, call_kind)                                                \
    COLLECTIVE(blocking, nonblocking, ALLREDUCE, (sendbuf, EQUAL_ARGUMENTS(recv), op, comm),       \
               .kind = call_kind, .send.base = sendbuf, EQUAL_SIDE(recv), .op = op)
#define ALLREDUCE(N, D) const void *sendbuf, EQUAL(recv, N), MPI_Op op, MPI_Comm comm
REDUCTION(Allreduce, Iallreduce, CALL_ALLREDUCE)
REDUCTION(Reduce_scatter_block, Ireduce_scatter_block, CALL_REDUCE_SCATTER)
REDUCTION(Scan, Iscan, CALL_SCAN)
REDUCTION(Exscan, Iexscan, CALL_EXSCAN)

#define REDUCE(N, D) const void *sendbuf, EQUAL(recv, N), MPI_Op op, int root, MPI_Comm comm
COLLECTIVE(Reduce, Ireduce, REDUCE, (sendbuf, EQUAL_ARGUMENTS(recv), op, root, comm),
           .kind = CALL_REDUCE, .send.base = sendbuf, EQUAL_SIDE(recv), .op = op, .root = root)

#define REDUCE_SCATTER(N, D)                                                                       \
    const void *sendbuf, void *recvbuf, const N *recvcounts, MPI_Datatype type, MPI_Op op,         \
        MPI_Comm comm
COLLECTIVE(Reduce_scatter, Ireduce_scatter, REDUCE_SCATTER,
           (sendbuf, recvbuf, recvcounts, type, op, comm), .kind = CALL_REDUCE_SCATTER,
           .send.base = sendbuf,
           .recv = {.base = recvbuf, .type = type, .listed = true, .counts = NUMBERS(recvcounts)},
           .op = op)
/* NOLINTEND(bugprone-macro-parentheses) */

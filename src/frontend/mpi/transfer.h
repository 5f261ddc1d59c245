/* A call of the program's, and the transfer that carries it out: one of Weft's collectives, an
 * exchange of tagged messages, or for an exclusive scan the one after the other. */
#pragma once

#include "frontend/mpi/buffer.h"

#pragma GCC visibility push(hidden)

/* A v or w form has the kind of the plain one, and a side that is listed. */
enum call_kind {
    CALL_BARRIER = WEFT_BARRIER,
    CALL_BCAST = WEFT_BROADCAST,
    CALL_REDUCE = WEFT_REDUCE,
    CALL_ALLREDUCE = WEFT_ALLREDUCE,
    CALL_GATHER = WEFT_GATHER,
    CALL_SCATTER = WEFT_SCATTER,
    CALL_ALLGATHER = WEFT_ALLGATHER,
    CALL_ALLTOALL = WEFT_ALLTOALL,
    CALL_REDUCE_SCATTER = WEFT_REDUCE_SCATTER,
    CALL_SCAN = WEFT_SCAN,
    CALL_EXSCAN,
    CALL_NEIGHBOR_ALLGATHER,
    CALL_NEIGHBOR_ALLTOALL,
};

struct call {
    enum call_kind kind;
    struct side send, recv; /* a reduction's type and counts are those of `recv` */
    MPI_Op op;
    int root;
};

struct message {
    int peer;
    int block;    /* of the transfer's `in` or `out` */
    unsigned tag; /* within the call */
    weft_op op;
};

/* The receives come first. */
struct exchange {
    struct message *messages;
    int receives, count;
    int ended; /* so many are known to have */
    uint64_t tag;
};

struct transfer {
    struct sequence *sequence;
    weft_collective_args args; /* with no kind if there are only messages */
    struct buffer in, out;
    bool out_is_input, out_is_output;
    bool copies_own_block; /* of both lists, in which Weft sees it as empty */
    struct exchange exchange;
    struct reducer reducer;
    uint64_t *counts; /* of a reduce-scatter */
    char *partial;    /* the inclusive result of an exclusive scan */
    size_t partial_size;
    atomic_bool posted; /* no more ops will be */
    bool outlasts_call;
    weft_op op;
};

/* ---- translate.c ---- */

/* Returns an MPI error code, or DECLINED. After MPI_SUCCESS, end with transfer_free(). */
int transfer_prepare(struct transfer *transfer, struct communicator *comm, MPI_Comm handle,
                     const struct call *call, bool outlasts_call);
void transfer_free(struct transfer *transfer);

/* ---- transfer.c. Errors are returned, and not raised. ---- */

/* Stages both sides if `always`, and otherwise those that need it. */
int transfer_stage(struct transfer *transfer, bool always);
/* `awaited`: the caller will wait for it at once. */
int transfer_start(struct transfer *transfer, bool awaited);
/* It makes no progress. */
bool transfer_has_ended(struct transfer *transfer);
void transfer_wait(struct transfer *transfer);
/* Once it has ended: puts the results in place. */
int transfer_finish(struct transfer *transfer);
/* For an error that only this member has, so that the others do not wait for it. Returns `code`. */
COLD int sequence_abandon(const struct sequence *sequence, int code);

#pragma GCC visibility pop

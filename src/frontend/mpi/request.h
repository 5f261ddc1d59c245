/* The requests of nonblocking and persistent collectives. Each has a real request of the MPI's as
 * its handle, which the MPI never completes: the functions of completion.c do. */
#pragma once

#include "frontend/mpi/transfer.h"

#pragma GCC visibility push(hidden)

/* Requests are reused with their handles, and stay in the table until MPI_Finalize. So any thread
 * may look one up without the lock. */
struct request {
    MPI_Request handle;
    struct request *next_in_table, *next_unused;
    struct communicator *comm; /* held */
    bool persistent;
    enum { REQUEST_INACTIVE, REQUEST_RUNNING, REQUEST_FINISHED } state;
    int code; /* once it has finished */
    /* Members may start persistent calls in different orders, so each has a sequence of its own. */
    struct sequence sequence;
    struct transfer transfer;
};

/* While this is 0, the program has none of our handles. */
extern atomic_uint requests_in_use;

/* Returns DECLINED, or an MPI error code that has been raised. */
int request_make(MPI_Comm comm, const struct call *call, bool persistent, MPI_Request *handle);
/* NULL if it is the MPI's own. */
struct request *request_of(MPI_Request handle);
/* Whether it is inactive or has finished. It makes no progress. */
bool request_is_done(struct request *request);
void request_wait(struct request *request);
/* For one that is done: makes it inactive, and frees it unless it is persistent. Returns its error
 * code, which has been raised. */
int request_complete(struct request *request, MPI_Request *handle);
void requests_close(void);

EXPORTED int weft_mpi_Test(MPI_Request *handle, int *flag, MPI_Status *status);
EXPORTED int weft_mpi_Request_free(MPI_Request *handle);
EXPORTED int weft_mpi_Barrier_init(MPI_Comm comm, MPI_Info info, MPI_Request *request);

#pragma GCC visibility pop

/* Functions of MPI 4 that the running MPI lacks. A program that refers to them weakly, as mpi4py's
 * wheels do, finds ours and so leaves out its own substitutes. These take their place. */
#pragma once

#include "frontend/mpi/transfer.h"

#pragma GCC visibility push(hidden)

/* What stands for each of them in `next_functions`. */
int missing_function(void);

/* The lists of one side of a large-count call, as ints. */
struct narrow_side {
    int *counts;
    const void *displacements;
};

/* Returns an MPI error code, which has been raised. Free both sides' `counts` in any case. */
int missing_narrow(const struct call *call, MPI_Comm comm, struct narrow_side *send,
                   struct narrow_side *recv);
/* What the program would have called, a profiler's function perhaps. `*found` keeps it. */
void *missing_substitute(const char *symbol, void *_Atomic *found);

#pragma GCC visibility pop

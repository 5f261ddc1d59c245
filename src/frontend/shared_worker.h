/* How the MPI front end borrows the worker that its MPI made through libucp, so that messages and
 * collectives use the same connections. */
#pragma once

#include <stdbool.h>
#include <weft/core.h>

struct shared_worker {
    weft_worker *weft; /* NULL if there is none */
    /* A recursive lock that libucp holds around all its uses. NULL if it has none. */
    void (*lock)(void *owner);
    void (*unlock)(void *owner);
    void *owner;
};

struct worker_lender {
    /* Before MPI_Init: the next worker will be borrowed. With `threads` it gets a lock, even if the
     * MPI asks for none because it has its own. */
    void (*reserve)(bool threads);
    /* After MPI_Init: that worker, until the MPI destroys it. */
    struct shared_worker (*borrow)(void);
};

/* libucp's, for dlsym(). */
extern __attribute__((visibility("default"))) const struct worker_lender weft_ucp_lender;

/* How the front end for MPI's calls tells libucp and the provider of the program's communicators.
 * No MPI says which number a communicator has in its tags, so the front end probes the
 * communicator, and the one that carries the probe says which number it saw. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <weft/core.h>

struct mpi_names {
    atomic_uint probing; /* how many threads of the front end are in such a probe */
    /* The functions are NULL until MPI_Init. */
    void (*probed)(uint32_t number);
    /* Fills in the name, and the sender's rank in the job, if it knows the communicator. */
    void (*_Atomic name_communicator)(uint32_t number, weft_tag_meaning *meaning);
    /* For the front end's own messages. */
    _Atomic weft_tag_reader read_tag;
};

/* libweft-mpi.so defines it. Its address is NULL where that is not preloaded. */
extern struct mpi_names weft_mpi_names __attribute__((weak, visibility("default")));

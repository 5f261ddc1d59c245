/* This is here because the other front ends can see only the symbols of a preloaded library. */
#include "frontend/mpi_names.h"

struct mpi_names weft_mpi_names;

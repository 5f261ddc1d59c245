/* The variables that a rank on another host needs from `weft exec`. Hydra and Slurm pass the whole
 * environment, but Open MPI only its own variables and those that it is told of. */
#pragma once

#define FORWARDED_VARIABLES "LD_PRELOAD,ASAN_OPTIONS,WEFT_*,UCX_*,FI_*"

/* The vector kernels for what every processor has: SSE2 on x86-64, NEON on aarch64. */
#define WIDTH 16
#define TARGET
#define KERNELS kernels_base
#include "mem/reduce_vector.h"

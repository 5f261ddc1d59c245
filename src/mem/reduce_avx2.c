/* The vector kernels for AVX2. */
#include "mem/reduce_kernels.h"

#ifdef __x86_64__
#define WIDTH 32
#define TARGET __attribute__((target("avx2")))
#define KERNELS kernels_avx2
#include "mem/reduce_vector.h"
#endif

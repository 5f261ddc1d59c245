/* The vector kernels for AVX-512. */
#include "mem/reduce_kernels.h"

#ifdef __x86_64__
#define WIDTH 64
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl")))
#define KERNELS kernels_avx512
#include "mem/reduce_vector.h"
#endif

/* The kernels' entries, for nvcc. cmake/kernels.cmake turns this file into PTX. */
#include <stdint.h>

#define INLINE static __device__ __forceinline__
#define PRAGMA(text) _Pragma(#text)
#define UNROLL(times) PRAGMA(unroll times)

/* To and from the bits of a float. Both keep subnormals, and ties go to even. */
INLINE uint32_t half_widen(uint16_t half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return __float_as_uint(value);
}

INLINE uint16_t half_round(uint32_t bits) {
    uint16_t half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(__uint_as_float(bits)));
    return half;
}

#include "gpu/kernel_code.h"

/* Four blocks on each multiprocessor, with two loads a thread, have 32 KiB on their way. */
extern "C" __global__ void __launch_bounds__(KERNEL_THREADS, 4)
    reduce_kernel(const __grid_constant__ reduce_args args) {
    reduce_thread(&args, (uint64_t)blockIdx.x * KERNEL_THREADS + threadIdx.x,
                  (uint64_t)gridDim.x * KERNEL_THREADS);
}

extern "C" __global__ void __launch_bounds__(KERNEL_THREADS)
    copy_kernel(const __grid_constant__ copy_args args) {
    copy_block_thread(&args, blockIdx.x, gridDim.x, threadIdx.x);
}

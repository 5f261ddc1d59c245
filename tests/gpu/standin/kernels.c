/* The stand-in runs the kernels' own source, compiled for the host, one thread after another. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "gpu/standin/standin.h"

#define INLINE static inline
#define UNROLL(times)

/* What the device's two instructions do, worked out from the format's definition. */
static uint32_t half_widen(uint16_t half) {
    int exponent = half >> 10 & 31;
    int mantissa = half & 1023;
    float size = exponent == 31 ? (mantissa ? NAN : INFINITY)
                                : (float)(exponent ? 1024 + mantissa : 2 * mantissa) *
                                      (float)(1U << exponent) * 0x1p-25F;
    uint32_t bits;
    memcpy(&bits, &size, sizeof bits);
    return bits | (uint32_t)(half & 0x8000) << 16;
}

static uint16_t half_round(uint32_t bits) {
    uint32_t sign = bits >> 16 & 0x8000;
    int exponent = (int)(bits >> 23 & 255) - 127;
    if (exponent > 15 || exponent < -26)
        return (uint16_t)(sign | (exponent > 0 ? 0x7c00 : 0));
    int dropped = exponent < -14 ? -1 - exponent : 13;
    uint32_t mantissa = (bits & 0x7fffff) | 0x800000;
    uint32_t kept = mantissa >> dropped;
    uint32_t rest = mantissa - (kept << dropped);
    uint32_t tie = 1U << (dropped - 1);
    kept += rest > tie || (rest == tie && kept % 2);
    return (uint16_t)(sign | ((exponent < -14 ? 0 : (uint32_t)(exponent + 14) << 10) + kept));
}

#include "gpu/kernel_code.h"

static void reduce_kernel(unsigned blocks, unsigned threads, void **arguments) {
    struct reduce_args args;
    memcpy(&args, arguments[0], sizeof args);
    if (threads != KERNEL_THREADS)
        abort();
    args.to = standin_reach(args.to);
    args.also = args.also ? standin_reach(args.also) : NULL;
    for (uint32_t input = 0; input < args.inputs; input++)
        args.from[input] = standin_reach(args.from[input]);
    for (uint64_t thread = (uint64_t)blocks * threads; thread--;)
        reduce_thread(&args, thread, (uint64_t)blocks * threads);
}

static void copy_kernel(unsigned blocks, unsigned threads, void **arguments) {
    struct copy_args args;
    memcpy(&args, arguments[0], sizeof args);
    if (threads != KERNEL_THREADS || !args.count)
        abort();
    for (uint32_t at = 0; at < args.count; at++) {
        args.list[at].to = standin_reach(args.list[at].to);
        args.list[at].from = standin_reach(args.list[at].from);
    }
    for (uint32_t block = blocks; block--;)
        for (uint32_t thread = 0; thread < threads; thread++)
            copy_block_thread(&args, block, blocks, thread);
}

standin_kernel standin_find_kernel(const char *name) {
    if (strcmp(name, "reduce_kernel") == 0)
        return reduce_kernel;
    return strcmp(name, "copy_kernel") == 0 ? copy_kernel : NULL;
}

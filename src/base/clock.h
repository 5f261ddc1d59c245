/* Monotonic time in nanoseconds. Protocols take theirs from the net, so it can be simulated. */
#pragma once

#include <stdint.h>
#include <time.h>

#define MICROSECOND ((uint64_t)1000)
#define MILLISECOND (1000 * MICROSECOND)
#define SECOND (1000 * MILLISECOND)
#define NEVER UINT64_MAX

static inline uint64_t clock_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

/* Saturates at NEVER. */
static inline uint64_t clock_after(uint64_t time, uint64_t delay) {
    return delay > NEVER - time ? NEVER : time + delay;
}

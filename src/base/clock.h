/* Monotonic time in nanoseconds. Protocols take theirs from the transport set, so it can be
 * simulated. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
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

/* The margin for clock_well_before(). The kernel's tick moves that clock on by whole ticks only, so
 * it is behind by up to two. */
static inline uint64_t clock_margin(void) {
    struct timespec tick = {.tv_nsec = 10 * MILLISECOND};
    (void)clock_getres(CLOCK_MONOTONIC_COARSE, &tick);
    return 2 * (uint64_t)tick.tv_nsec;
}

/* Whether `time` is still to come, unless the tick is late. It costs a fifth of clock_now(). */
static inline bool clock_well_before(uint64_t time, uint64_t margin) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec + margin < time;
}

/* Saturates at NEVER. */
static inline uint64_t clock_after(uint64_t time, uint64_t delay) {
    return delay > NEVER - time ? NEVER : time + delay;
}

/* A condition whose timed waits go by this clock. */
static inline void clock_condition_init(pthread_cond_t *condition) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

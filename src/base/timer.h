/* Timers in an intrusive pairing heap: starting one never allocates. All zeros is a stopped timer,
 * and an empty heap. */
#pragma once

#include <stdatomic.h>

#include "base/clock.h"
#include "base/common.h"

struct timer {
    uint64_t due;
    void (*fire)(struct timer *timer);
    struct timer *child, *sibling;
    struct timer **from; /* the pointer that leads here; NULL while stopped */
};

struct timers {
    struct timer *first;
};

static inline bool timer_running(const struct timer *timer) {
    return timer->from != NULL;
}

static inline uint64_t timers_next(const struct timers *timers) {
    return timers->first ? timers->first->due : NEVER;
}

/* The timer must not be running. */
void timer_start(struct timers *timers, struct timer *timer, uint64_t due,
                 void (*fire)(struct timer *timer));
/* It need not be running. */
void timer_stop(struct timers *timers, struct timer *timer);
/* Stops and fires each timer that is due, and returns how many there were. */
unsigned timers_fire(struct timers *timers, uint64_t now);

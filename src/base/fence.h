/* An asymmetric fence between processes, by which the sleeper pays for a wake-up's safety.
 *
 *     waker:    publish the work;  fence_light();  read "asleep"
 *     sleeper:  write "asleep";    fence_heavy();  look for work
 *
 * At least one of them sees the other's write. The light side is free where both processes have
 * membarrier; otherwise it is a real fence. */
#pragma once

#include <stdatomic.h>

#include "base/common.h"

/* Whether the heavy fences of other processes reach this one yet. */
extern _Atomic bool fence_registered;

/* Once or more for each process, before its first thread if possible. */
void fence_setup(void);
/* Whether our fence_heavy() reaches other processes. Tell it to each waker. */
bool fence_reaches_others(void);
/* Notes that this host has at least so many ranks, this one included. */
void fence_note_local_ranks(unsigned count);
/* Whether to sleep by heavy fences. Each interrupts every core that runs a rank, so among more than
 * a few ranks the wakers fence instead. It never turns true again. */
bool fence_heavy_is_cheap(void);
/* False if membarrier has since been forbidden: then only a bounded sleep is safe. */
bool fence_heavy(void);

/* Between looks at a line that another core will write. Without it, loads pile up on the line, and
 * its arrival costs a flush of the pipeline. */
static inline void spin_pause(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static inline void fence_full(void) {
#ifdef __SANITIZE_THREAD__
    static _Atomic int word; /* gcc refuses a bare fence under ThreadSanitizer */
    atomic_fetch_add(&word, 0);
#else
    atomic_thread_fence(memory_order_seq_cst);
#endif
}

static inline void fence_light(bool sleeper_reaches_us) {
    if (LIKELY(sleeper_reaches_us && atomic_load_explicit(&fence_registered, memory_order_relaxed)))
        atomic_signal_fence(memory_order_seq_cst);
    else
        fence_full();
}

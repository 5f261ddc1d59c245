/* membarrier, where the kernel has it and allows it. */
#include "base/fence.h"

#include <linux/membarrier.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/fd.h"

enum { FEW_RANKS = 4 };

_Atomic bool fence_registered;
static _Atomic bool reaches_others, many_ranks;
static _Atomic unsigned set_up_in; /* the fork generation, plus one */

static long membarrier(int command) {
    return syscall(SYS_membarrier, command, 0, 0);
}

static void *register_process(void *unused) {
    if (membarrier(MEMBARRIER_CMD_REGISTER_GLOBAL_EXPEDITED) == 0)
        atomic_store(&fence_registered, true);
    return unused;
}

static bool single_threaded(void) {
    struct stat tasks;
    return stat("/proc/self/task", &tasks) == 0 && tasks.st_nlink == 3;
}

void fence_setup(void) {
    unsigned stamp = fork_generation() + 1;
    if (atomic_exchange(&set_up_in, stamp) == stamp)
        return;
    atomic_store(&fence_registered, false);
    long commands = membarrier(MEMBARRIER_CMD_QUERY);
    bool usable = commands > 0 && (commands & MEMBARRIER_CMD_GLOBAL_EXPEDITED);
    atomic_store(&reaches_others, usable);
    if (!usable)
        return;
    /* With threads, registering waits out an RCU grace period: longer than all of start-up. */
    pthread_t thread;
    if (single_threaded())
        register_process(NULL);
    else if (thread_start(&thread, "weft-register", register_process, NULL) == 0)
        pthread_detach(thread);
}

bool fence_reaches_others(void) {
    return atomic_load_explicit(&reaches_others, memory_order_relaxed);
}

void fence_note_local_ranks(unsigned count) {
    if (count > FEW_RANKS)
        atomic_store_explicit(&many_ranks, true, memory_order_relaxed);
}

bool fence_heavy_is_cheap(void) {
    return fence_reaches_others() && !atomic_load_explicit(&many_ranks, memory_order_relaxed);
}

bool fence_heavy(void) {
    fence_full();
    return !fence_reaches_others() || membarrier(MEMBARRIER_CMD_GLOBAL_EXPEDITED) == 0;
}

/* Tells when addresses stop leading to the pages that they led to, with no hook on malloc or mmap:
 * a userfaultfd holds up whoever unmaps watched memory until a thread has written that down.
 * There is one for the process, since memory can be watched by only one. Any thread may call. */
#pragma once

#include "base/common.h"

enum { UNMAPS_KEPT = 64 };

struct unmap {
    uintptr_t start, end;
};

/* False where the kernel does not allow it. Otherwise unmaps_stop() follows some time. */
bool unmaps_start(void);
void unmaps_stop(void);
/* For whole pages that are present. False unless they are private and anonymous: a file's pages can
 * be replaced through the file. All of their mapping is watched. */
bool unmaps_watch(uintptr_t start, uintptr_t end);
/* Stores what has happened since `*seen`, which it advances, and returns the count. If it cannot
 * tell, that is one unmap of everything. */
unsigned unmaps_since(uint64_t *seen, struct unmap unmaps[UNMAPS_KEPT]);

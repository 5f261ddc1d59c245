/* What buffers need to know of device memory. src/gpu defines all that is declared here. */
#pragma once

#include <stdatomic.h>
#include <weft/data.h>

#include "base/common.h"

#define MEMORY_KIND_LAST WEFT_MEMORY_CUDA

/* Its first member is the weft_layout that marks a span as lying on it. */
struct device;
struct span;

/* Points to a word that is 0 while no address can be a device's. */
extern const volatile uintptr_t *_Atomic device_hint;

/* The one test for fast paths. While it is false, all memory is the host's. */
static ALWAYS_INLINE bool device_suspected(void) {
    /* Pairs with the stores in gpu/device.c. */
    return *atomic_load_explicit(&device_hint, memory_order_acquire) != 0;
}

/* Whether memory of this stated kind is sure to be the host's, without asking a driver. */
static ALWAYS_INLINE bool memory_is_hosts(weft_memory stated) {
    return LIKELY(stated == WEFT_MEMORY_DETECT) ? !device_suspected() : stated == WEFT_MEMORY_HOST;
}

/* Finds the device of device or managed memory, or NULL for host memory, pinned or not. `stated` is
 * the kind that the caller gave: WEFT_MEMORY_HOST is believed, and a device kind is checked. The
 * first use of a device may wait for all work on it, but Weft holds none of its streams then. */
weft_status device_find_for(const void *address, weft_memory stated, const void *stream,
                            struct device **device);

/* span_copy_layout() for a span on a device. */
void span_copy_staged(struct span *span, uint64_t offset, char *run, size_t size, bool to_run);

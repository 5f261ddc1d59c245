/* A context's regions, by key. Any thread opens and closes them. A worker keeps the one that it is
 * accessing in its hazard pointer, which takes no lock for a key that it knows. Closing waits until
 * no hazard pointer names the region. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <weft/rma.h>

#include "base/list.h"
#include "base/map.h"
#include "core/protocol_state.h"
#include "proto/rma/directory.h"
#include "proto/xfer/gpu_ipc.h"

/* Why an access was not allowed. The values travel. */
enum refusal {
    ALLOWED,
    REFUSED_KEY,
    REFUSED_BOUNDS,
    REFUSED_READ,
    REFUSED_WRITE,
    REFUSED_ALIGNMENT,
    REFUSED_DEVICE,
    REFUSED_COMPUTE,
    REFUSALS
};

/* A region's memory as this process sees it. The base is a number, since it may be 0. */
struct extent {
    uintptr_t base;
    uint64_t length;
    uint64_t denied; /* TO_READ, TO_WRITE, TO_COMPUTE; and MAY_BE_DEVICE, WEFT_ANY_STORES */
    uint64_t first;  /* the offset of its first byte */
};

/* What an access needs: the flags that would forbid it. */
enum { TO_READ = WEFT_DENY_READ, TO_WRITE = WEFT_DENY_WRITE, TO_COMPUTE = WEFT_NIC_ATOMICS };
enum { MAY_BE_DEVICE = 1 };

static ALWAYS_INLINE bool extent_needs_look(const struct extent *extent) {
    return UNLIKELY(extent->denied & MAY_BE_DEVICE) && device_suspected();
}

/* `extent` is NULL for a key that names nothing. */
static ALWAYS_INLINE enum refusal extent_check(const struct extent *extent, uint64_t offset,
                                               uint64_t length, uint64_t needs) {
    if (UNLIKELY(!extent))
        return REFUSED_KEY;
    if (UNLIKELY(extent->denied & needs))
        return extent->denied & needs & TO_WRITE ? REFUSED_WRITE : REFUSED_READ;
    offset -= extent->first; /* one that lies before wraps round to beyond the end */
    return UNLIKELY(offset > extent->length || length > extent->length - offset) ? REFUSED_BOUNDS
                                                                                 : ALLOWED;
}

static ALWAYS_INLINE char *extent_at(const struct extent *extent, uint64_t offset) {
    return (char *)(extent->base + offset - extent->first);
}

/* What local peers map in place of a region on a device. Closing waits for their copies. */
struct device_export {
    struct shared_body body;
    uint64_t first;
    _Atomic uint64_t copying;
};

/* ---- The owner's side ---- */

struct weft_region {
    struct extent extent;
    uint64_t key;
    weft_context *context;
    struct block block;    /* the memory that Weft allocated, or the struct device_export */
    uint32_t entry;        /* in the directory, or 0 */
    struct device *device; /* where it lies, or NULL */
    bool owns_device_memory;
    bool revoked; /* it is out of the table */
    struct rdma_region rdma;
    struct cma_entry *cma_entry; /* NULL unless it is listed for CMA */
    uint64_t cma_serial;
};

void regions_init(struct regions *regions);
/* After the async thread has stopped. */
void regions_free(struct regions *regions);
/* Whether local peers may fetch the context's directory and heap. */
bool regions_are_offered(const weft_context *context);

enum { HAZARD_KNOWN = 64 };

struct hazard {
    struct list node;
    struct regions *regions;
    const weft_region *_Atomic inside;
    struct known_region {
        uint64_t key, closings; /* it is valid while no region has been closed since */
        const weft_region *region;
    } known[HAZARD_KNOWN];
};

void hazard_start(struct hazard *hazard, struct regions *regions);
void hazard_stop(struct hazard *hazard);
const weft_region *hazard_look_up(struct hazard *hazard, uint64_t key);

/* The region with this key, or NULL. It stays open until hazard_leave(), or the next call. */
static inline const weft_region *hazard_enter(struct hazard *hazard, uint64_t key) {
    const struct known_region *known = &hazard->known[key % HAZARD_KNOWN];
    if (UNLIKELY(known->key != key || !known->region))
        return hazard_look_up(hazard, key);
    /* This store and the load below pair with their opposites in weft_region_close(). */
    if (atomic_load_explicit(&hazard->inside, memory_order_relaxed) != known->region)
        atomic_store(&hazard->inside, known->region);
    return LIKELY(atomic_load(&hazard->regions->closings) == known->closings)
               ? known->region
               : hazard_look_up(hazard, key);
}

static inline const struct extent *hazard_extent(struct hazard *hazard, uint64_t key) {
    const weft_region *region = hazard_enter(hazard, key);
    return region ? &region->extent : NULL;
}

static inline void hazard_leave(struct hazard *hazard) {
    atomic_store_explicit(&hazard->inside, NULL, memory_order_release);
}

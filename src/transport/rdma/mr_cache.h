/* The memory regions (MRs) that are registered with one nic. An MR outlasts its use only where it
 * cannot go stale: inside an open region, on a device that pages on demand, while unmaps are
 * watched, or in a GPU's allocation that is known by its id. All belongs to the worker's owner, but
 * for what the regions' lock guards. */
#pragma once

#include "transport/rdma/lanes.h"
#include "transport/rdma/nic.h"

/* Cached MRs are indexed by the block in which they start. No work request is larger. */
enum { MR_BLOCK = 1 << 20 };

struct mr {
    struct mr_cache *cache;
    struct nic_memory *memory; /* NULL once the nic has closed, or an exported region */
    uintptr_t start, end;
    unsigned access, users;
    enum { MR_UNCACHED, MR_CACHED, MR_REGION, MR_EXPORTED } kind;
    struct list node;
    struct mr *next;     /* that starts in the same block */
    uint64_t key;        /* of its region */
    uint64_t allocation; /* on a GPU: its id plus 1 */
    /* Under the regions' lock. Empty once the region has closed. */
    struct list in_region;
};

struct mr_cache {
    struct nic *nic;
    struct rdma_regions *regions;
    struct list uncached, cached, of_regions; /* `cached` has the oldest first */
    struct map by_block;                      /* the cached ones */
    uint64_t cached_bytes, cached_max;
    uint64_t removals, unmaps; /* that have been seen */
    unsigned exports;
    enum { GPUS_UNTRIED, GPUS_REACHED, GPUS_REFUSED } gpus;
    enum { WATCH_UNTRIED, WATCH_ON, WATCH_OFF } watch;
    void (*on_removed)(struct mr_cache *cache, uint64_t key); /* an exported region has closed */
};

void mr_cache_open(struct mr_cache *cache, struct nic *nic, struct rdma_regions *regions,
                   void (*on_removed)(struct mr_cache *cache, uint64_t key));
/* Ends every registration. MRs that are in use are still to be released. */
void mr_cache_close(struct mr_cache *cache);
/* Lets go of what belongs to regions that have closed. */
void mr_cache_sweep(struct mr_cache *cache);

/* An MR with at least these bytes and these rights, or NULL with an error string. */
struct mr *mr_acquire(struct mr_cache *cache, const void *bytes, size_t size, unsigned access);
/* The same, but only inside a region. It has no error string. */
struct mr *mr_acquire_in_region(struct mr_cache *cache, const void *start, size_t size,
                                unsigned access);
void mr_release(struct mr *mr);
/* Registers a region for peers, with its rights. WEFT_ERR_DENIED if there is none with that key.
 * Other errors have their strings. */
weft_status mr_export_region(struct mr_cache *cache, uint64_t key,
                             struct rdma_remote_region *remote);

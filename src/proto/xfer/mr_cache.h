/* Memory that is registered with one nic. A registration outlasts its use only where it cannot go
 * stale: inside an open region, on a device that pages on demand, while unmaps are watched, or in
 * a GPU's allocation that is known by its id. All belongs to the worker's owner, but for what the
 * regions' lock guards. */
#pragma once

#include "proto/rma/region.h"
#include "transport/rdma/nic.h"

enum { PIN_MAX = 1 << 20 }; /* bytes that are asked for at once */

struct pin {
    struct pins *pins;
    struct nic_memory *memory; /* NULL once the nic has closed, or a loan's region */
    uintptr_t start, end;
    unsigned access, users;
    enum { PIN_ONCE, PIN_ON_DEMAND, PIN_WATCHED, PIN_REGION, PIN_LOAN } kind;
    struct list node;
    struct pin *next;    /* that starts in the same block */
    uint64_t key;        /* of its region */
    uint64_t allocation; /* on a GPU: its id plus 1 */
    /* Under the regions' lock. Empty once the region has closed. */
    struct list in_region;
};

struct pins {
    struct nic *nic;
    weft_worker *worker;
    struct regions *regions;
    struct list once, kept, of_regions; /* `kept` has the oldest first */
    struct map by_block;                /* the kept ones */
    uint64_t kept_bytes, kept_max;
    uint64_t closings, unmaps; /* that have been seen */
    unsigned loans;
    enum { GPUS_UNTRIED, GPUS_REACHED, GPUS_REFUSED } gpus;
    enum { WATCH_UNTRIED, WATCH_ON, WATCH_OFF } watch;
    void (*recall)(struct pins *pins, uint64_t key); /* a loan's region has closed */
};

void pins_open(struct pins *pins, struct nic *nic, weft_worker *worker,
               void (*recall)(struct pins *pins, uint64_t key));
/* Ends every registration. Pins that are in use are still to be dropped. */
void pins_close(struct pins *pins);
/* Lets go of what belongs to regions that have closed. */
void pins_sweep(struct pins *pins);
/* For a region that closes, with the lock held: afterwards no peer reaches it. */
void pins_revoke(weft_region *region);

/* A registration of at least these bytes and these rights, or NULL with a sentence. */
struct pin *pin_take(struct pins *pins, const void *bytes, size_t size, unsigned access);
/* The same, but only inside a region. It has no sentence. */
struct pin *pin_take_region(struct pins *pins, const void *start, size_t size, unsigned access);
void pin_drop(struct pin *pin);

/* What a peer needs to reach a region by itself. */
struct loan {
    struct extent extent; /* its base is the address for the NIC */
    uint64_t key;
    bool atomics;
};

/* WEFT_ERR_DENIED if there is no region with that key. Other errors have a sentence. */
weft_status pin_lend(struct pins *pins, uint64_t key, struct loan *loan);

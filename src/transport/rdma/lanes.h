/* Zero copy over NICs, as the protocols see it. Beside its link, a peer has an RDMA lane for each
 * pair of devices: a connection of its own for reads, writes and atomics, wired up by control
 * messages when it is first wanted. Devices, registrations and work requests stay behind this
 * header. All calls are the worker's owner's, but for those on regions.
 *
 * Closing a connection is the only way to stop a NIC, and a stale rkey breaks one. So a lane may go
 * down at any time, and is taken down to end an op early. Its work then fails, and the caller sends
 * it again on another lane or as frames. The link is never harmed. */
#pragma once

#include <pthread.h>

#include "base/list.h"
#include "base/map.h"
#include "transport/link.h"

struct device;
struct pool;
struct rdma_exposure;
struct rdma_lanes;
struct rdma_worker;
struct settings;

enum { RDMA_LANES_MAX = 4, RDMA_CONTROL_WORDS = 6 };

/* ---- Regions. Any thread may add and remove them. ---- */

/* Memory that stays mapped until it is removed, so it is registered whole and once. */
struct rdma_region {
    uint64_t key;
    uintptr_t base;
    uint64_t length;
    uint64_t first;     /* the offset by which peers name its first byte */
    uint32_t flags;     /* of WEFT_DENY_READ, WEFT_DENY_WRITE and WEFT_NIC_ATOMICS */
    struct device *gpu; /* where it lies, or NULL */
    /* The transport's, under the table's lock. */
    struct list mrs;
    bool unregistrable;
    const struct nic_device *atomic_device;
};

struct rdma_regions {
    pthread_mutex_t lock;
    struct map by_key;
    _Atomic uint64_t removals;
};

void rdma_regions_init(struct rdma_regions *regions);
void rdma_regions_free(struct rdma_regions *regions);
/* False without memory. No other region has its key. */
bool rdma_region_add(struct rdma_regions *regions, struct rdma_region *region);
/* Afterwards no peer reaches it by its key. Returns whether a NIC had its pages pinned. */
bool rdma_region_remove(struct rdma_regions *regions, struct rdma_region *region);

/* ---- Workers and peers ---- */

/* What lanes need of the layer above. Each hook gets the `owner` of a peer's lanes. */
struct rdma_hooks {
    /* Sends RDMA_CONTROL_WORDS words to the peer's rdma_on_control(), in order with frames. */
    void (*send)(void *owner, const uint64_t *words);
    void (*protocol_error)(void *owner, const char *how);
    /* Something has begun or ended that a sleeping thread has to arm for, or to see. */
    void (*activity)(void *owner);
};

/* All of these outlast the rdma_worker. */
struct rdma_worker_args {
    const struct rdma_hooks *hooks;
    struct transport_set *transports;
    const struct settings *settings;
    struct rdma_regions *regions;
    struct pool *pool;
};

/* NULL without memory. */
struct rdma_worker *rdma_worker_open(const struct rdma_worker_args *args);
/* Returns 0 if nothing happened. */
unsigned rdma_worker_poll(struct rdma_worker *worker);
/* Before a sleep. False if there is work. */
bool rdma_worker_arm(struct rdma_worker *worker);
/* After all its lanes. */
void rdma_worker_close(struct rdma_worker *worker);

/* For a link that has devices. NULL without memory. */
struct rdma_lanes *rdma_lanes_open(struct rdma_worker *worker, const struct link *link,
                                   struct notes *notes, void *owner);
/* Once no copy or exposure is left on them. */
void rdma_lanes_close(struct rdma_lanes *lanes);
void rdma_on_control(struct rdma_lanes *lanes, const uint64_t *words);
/* A bit for each lane that is ready. It starts to wire up the others, unless they lately failed. */
unsigned rdma_lanes_ready(struct rdma_lanes *lanes);
/* False while a lane that went down under writes may still be open at the peer. A write that is
 * held up in the network could land there after a later one. */
bool rdma_may_write(const struct rdma_lanes *lanes);

/* ---- The peer's memory ---- */

/* Where some bytes of the peer's begin, on each lane that has a bit in `lanes`. */
struct rdma_target {
    unsigned lanes;
    struct rdma_rkey {
        uint64_t address, key;
    } rkeys[RDMA_LANES_MAX];
};

/* What one lane knows of a region of the peer's. */
struct rdma_remote_region {
    enum rdma_access {
        RDMA_ASKED, /* the answer has yet to come */
        RDMA_NO_REGION,
        RDMA_NO_ACCESS, /* it cannot be registered */
        RDMA_READ_WRITE,
        RDMA_ATOMICS, /* those as well */
    } access;
    uint32_t flags; /* this and the next two as in its struct rdma_region */
    uint64_t length, first;
    struct rdma_rkey rkey;
};

/* For the lane with that index, which is ready. If the key is not in its rkey cache, it asks the
 * peer. */
struct rdma_remote_region rdma_find_region(struct rdma_lanes *lanes, unsigned index, uint64_t key);
/* Whether it has asked, and has no answer yet. */
bool rdma_awaits_rkey(struct rdma_lanes *lanes, unsigned index, uint64_t key);

/* A range of a buffer that its owner has exposed for reading. It travels, so it is not trusted. */
struct rdma_offer {
    uint64_t offset, size;
    uint64_t lanes;
    uint16_t epochs[RDMA_LANES_MAX];
    struct rdma_rkey rkeys[RDMA_LANES_MAX];
};

/* Lets the peer read `size` bytes from `offset` on, on the lanes that are ready; or only the first
 * of them, if no more can be registered. NULL, with an empty offer, if it can read none. */
struct rdma_exposure *rdma_expose(struct rdma_lanes *lanes, const char *buffer, uint64_t offset,
                                  uint64_t size, struct rdma_offer *offer);
/* With `revoke`, the peer may still be reading, and no read succeeds that has not ended by now. */
void rdma_exposure_end(struct rdma_exposure *exposure, bool revoke);
/* The byte at `offset` of the peer's buffer, on the lanes where the offer has it and still holds.
 */
struct rdma_target rdma_offer_target(struct rdma_lanes *lanes, const struct rdma_offer *offer,
                                     uint64_t offset);

/* ---- Copies and atomics ---- */

/* The caller's name for a place in its data. They are ordered by piece, then by offset. */
struct rdma_position {
    uint64_t piece, offset;
};

/* The work requests of one op. It starts as zeros. */
struct rdma_copy {
    unsigned pending;
    bool failed;
    bool bounces;               /* its small pieces lie in no region */
    uint64_t bytes;             /* that have arrived */
    struct rdma_position retry; /* if it has failed: the first place that has to go again */
};

struct rdma_request {
    struct rdma_copy *copy;
    /* Called in rdma_worker_poll() if this is the last of the copy's pending requests to end. */
    void (*resume)(void *user);
    void *user;
    struct rdma_position position;
    char *local;
    bool write, on_gpu;
    bool in_batch; /* many small ones follow, so it pays to look for a region around them */
};

/* Queues a read or write of the first of `*size` bytes on the lane that would end it soonest, and
 * says how many. WEFT_AGAIN while there is no room; an error has its string. */
weft_status rdma_queue_copy(struct rdma_lanes *lanes, const struct rdma_request *request,
                            const struct rdma_target *target, uint64_t *size);
/* Atomics take the first lane, and so keep their order. WEFT_OK if it is ready for them, WEFT_AGAIN
 * while it is wired up, or WEFT_ERR_UNSUPPORTED with no error string. */
weft_status rdma_atomics_ready(struct rdma_lanes *lanes);
/* WEFT_OK if an atomic can be queued now, WEFT_AGAIN, or an error with its string. */
weft_status rdma_atomics_room(struct rdma_lanes *lanes);
/* Right after that. Adds `operand`, or swaps it in if there is a `compare`. The old value goes to
 * the request's `local`, unless that is NULL. False without memory. */
bool rdma_queue_atomic(struct rdma_lanes *lanes, const struct rdma_request *request,
                       struct rdma_rkey rkey, uint64_t operand, const void *compare);
/* Posts all that has been queued. */
void rdma_post(struct rdma_lanes *lanes);
/* For a copy with pending requests. Afterwards no NIC touches its memory, and it is not resumed. */
COLD void rdma_copy_abort(struct rdma_lanes *lanes, struct rdma_copy *copy);

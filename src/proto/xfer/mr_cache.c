/* Registrations: those of regions, and a cache of the others by the block in which they start. */
#include "proto/xfer/mr_cache.h"

#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/error.h"
#include "core/context.h"
#include "proto/rma/rma.h"
#include "transport/rdma/unmap_watch.h"

#define KEPT_MAX (2048 * MIB)
#define KEPT_COST_MIN (256 * KIB) /* which bounds their number too */

static struct pin *pin_of(struct list *node) {
    return CONTAINER_OF(node, struct pin, node);
}

static void unregister(struct pin *pin) {
    if (pin->memory)
        pin->memory->device->driver->release(pin->memory);
    pin->memory = NULL;
}

static uint64_t cost(const struct pin *pin) {
    return max_u64(pin->end - pin->start, KEPT_COST_MIN);
}

void pin_drop(struct pin *pin) {
    if (--pin->users || pin->kind != PIN_ONCE)
        return;
    unregister(pin);
    list_remove(&pin->node);
    free(pin);
}

/* It is found no more, and goes with its last user. */
static void retire(struct pin *pin) {
    struct pins *pins = pin->pins;
    if (pin->kind == PIN_ON_DEMAND || pin->kind == PIN_WATCHED) {
        uint64_t block = pin->start / PIN_MAX;
        struct pin *first = map_get(&pins->by_block, block);
        struct pin **at = &first;
        while (*at && *at != pin)
            at = &(*at)->next;
        *at = pin->next;
        map_remove(&pins->by_block, block);
        if (first)
            (void)map_put(&pins->by_block, block, first); /* into the room that was just made */
        pins->kept_bytes -= cost(pin);
    }
    pins->loans -= pin->kind == PIN_LOAN;
    pin->kind = PIN_ONCE;
    list_remove(&pin->node);
    list_append(&pins->once, &pin->node);
    pin->users++;
    pin_drop(pin);
}

static void trim(struct pins *pins, uint64_t bytes) {
    LIST_EACH (node, &pins->kept) {
        if (pins->kept_bytes <= bytes)
            return;
        retire(pin_of(node));
    }
}

/* GPUDirect: by a dma-buf, or else by its address, which takes nvidia-peermem. */
static weft_status register_on_gpu(struct pins *pins, struct device *gpu, struct nic_range range,
                                   struct nic_memory **memory) {
    struct nic_device *device = pins->nic->device;
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    weft_status status = WEFT_ERR_UNSUPPORTED;
    if (!gpu->direct || device->in_software || pins->gpus == GPUS_REFUSED)
        return error_set(status, "%s cannot reach the GPU's memory", device->name);
    range.access &= ~(unsigned)NIC_ON_DEMAND;
    range.cuda = true;
    range.ordinal = gpu->ordinal;
    struct nic_range shared = range;
    shared.dmabuf = true;
    shared.offset = (uintptr_t)range.start % page;
    if (gpu->ops->dmabuf(gpu, (char *)range.start - shared.offset,
                         round_up(shared.offset + range.size, page), &shared.fd) == WEFT_OK) {
        status = device->driver->register_mr(device, &shared, memory);
        close(shared.fd);
    }
    if (status != WEFT_OK &&
        (status = device->driver->register_mr(device, &range, memory)) != WEFT_OK)
        error_write("%s; GPUDirect needs dma-buf or nvidia-peermem", weft_last_error());
    /* A large range may only have been too much for the GPU's window. */
    if (status == WEFT_OK || (pins->gpus == GPUS_UNTRIED && range.size <= 2 * PIN_MAX))
        pins->gpus = status == WEFT_OK ? GPUS_REACHED : GPUS_REFUSED;
    return status;
}

/* `gpu` is NULL for host memory. */
static struct pin *register_mr(struct pins *pins, struct device *gpu, uintptr_t start,
                               uintptr_t end, unsigned access) {
    struct nic_device *device = pins->nic->device;
    struct nic_range range = {.nic = pins->nic,
                              .start = (void *)start,
                              .size = end - start,
                              .access = access | (device->on_demand ? NIC_ON_DEMAND : 0)};
    struct nic_memory *memory;
    while ((gpu ? register_on_gpu(pins, gpu, range, &memory)
                : device->driver->register_mr(device, &range, &memory)) != WEFT_OK) {
        if (!pins->kept_bytes || (gpu && pins->gpus != GPUS_REACHED))
            return NULL;
        trim(pins, 0);
    }
    struct pin *pin = malloc(sizeof *pin);
    if (!pin) {
        device->driver->release(memory);
        (void)error_no_memory("a registration");
        return NULL;
    }
    *pin = (struct pin){pins, memory, start, end, access, .kind = PIN_ONCE};
    list_append(&pins->once, &pin->node);
    return pin;
}

static bool covers(const struct pin *pin, uintptr_t start, size_t size, unsigned access) {
    return pin->start <= start && start + size <= pin->end && !(access & ~pin->access);
}

/* ---- Regions ---- */

/* A closer waits for our visitor with the lock held. */
static void lock_regions(struct pins *pins) {
    rma_leave(pins->worker);
    pthread_mutex_lock(&pins->regions->lock);
}

void pins_revoke(weft_region *region) {
    for (struct list *node; (node = list_pop(&region->pins));)
        if (CONTAINER_OF(node, struct pin, in_region)->kind == PIN_LOAN)
            unregister(CONTAINER_OF(node, struct pin, in_region));
}

void pins_sweep(struct pins *pins) {
    /* Pairs with the raise in weft_region_close(). */
    if (list_empty(&pins->of_regions) || atomic_load(&pins->regions->closings) == pins->closings)
        return;
    lock_regions(pins);
    pins->closings = pins->regions->closings;
    LIST_EACH (node, &pins->of_regions) {
        struct pin *pin = pin_of(node);
        if (!list_empty(&pin->in_region))
            continue;
        if (pin->kind == PIN_LOAN)
            pins->recall(pins, pin->key);
        retire(pin);
    }
    pthread_mutex_unlock(&pins->regions->lock);
}

/* With the lock held. A region that fails is not tried again, since a try may take long. */
static struct pin *register_region(struct pins *pins, weft_region *region, unsigned access,
                                   bool loan) {
    const struct extent *extent = &region->extent;
    struct pin *pin = NULL;
    struct whereabouts where;
    if (region->unpinnable || !extent->base || !extent->length ||
        (region->device && device_locate((void *)extent->base, &where) &&
         where.place == PLACED_MANAGED))
        error_write("the region cannot be registered");
    else
        pin =
            register_mr(pins, region->device, extent->base, extent->base + extent->length, access);
    if ((region->unpinnable = !pin))
        return NULL;
    pin->kind = loan ? PIN_LOAN : PIN_REGION;
    pin->key = region->key;
    pins->loans += loan;
    list_remove(&pin->node);
    list_append(&pins->of_regions, &pin->node);
    list_append(&region->pins, &pin->in_region);
    return pin;
}

static struct pin *find_in_region(struct pins *pins, uintptr_t start, size_t size,
                                  unsigned access) {
    pins_sweep(pins);
    LIST_EACH (node, &pins->of_regions) {
        if (pin_of(node)->kind == PIN_REGION && covers(pin_of(node), start, size, access)) {
            list_remove(node);
            list_append(pins->of_regions.next, node);
            return pin_of(node);
        }
    }
    return NULL;
}

static struct pin *register_around(struct pins *pins, uintptr_t start, size_t size,
                                   unsigned access) {
    const struct map *by_key = &pins->regions->by_key;
    struct pin *pin = NULL;
    lock_regions(pins);
    for (size_t i = 0; i < by_key->capacity && !pin; i++) {
        weft_region *region = by_key->slots[i].value;
        if (region && !region->unpinnable && region->extent.base <= start &&
            start + size <= region->extent.base + region->extent.length)
            pin = register_region(pins, region, access, false);
    }
    pthread_mutex_unlock(&pins->regions->lock);
    return pin;
}

struct pin *pin_take_region(struct pins *pins, const void *start, size_t size, unsigned access) {
    struct pin *pin = find_in_region(pins, (uintptr_t)start, size, access);
    if (pin || (pin = register_around(pins, (uintptr_t)start, size, access)))
        pin->users++;
    return pin;
}

static struct pin *loan_of(struct pins *pins, weft_region *region) {
    struct nic_device *device = pins->nic->device;
    uint64_t denied = region->extent.denied;
    LIST_EACH (node, &region->pins) {
        struct pin *pin = CONTAINER_OF(node, struct pin, in_region);
        if (pin->pins == pins && pin->kind == PIN_LOAN)
            return pin;
    }
    /* Atomics exclude each other only within one device. */
    if ((denied & TO_COMPUTE) && device->atomics && !region->atomic_device)
        region->atomic_device = device;
    unsigned access = (denied & TO_READ ? 0 : NIC_REMOTE_READ) |
                      (denied & TO_WRITE ? 0 : NIC_REMOTE_WRITE | NIC_LOCAL_WRITE) |
                      (region->atomic_device == device ? NIC_REMOTE_ATOMIC : 0);
    return register_region(pins, region, access, true);
}

weft_status pin_lend(struct pins *pins, uint64_t key, struct loan *loan) {
    pins_sweep(pins); /* so that the recall of an earlier region with this key goes first */
    lock_regions(pins);
    weft_region *region = map_get(&pins->regions->by_key, key);
    const struct pin *pin = region ? loan_of(pins, region) : NULL;
    if (pin) {
        *loan = (struct loan){region->extent, pin->memory->key, pin->access & NIC_REMOTE_ATOMIC};
        loan->extent.base = pin->memory->address;
    }
    pthread_mutex_unlock(&pins->regions->lock);
    return pin ? WEFT_OK : region ? WEFT_ERR_UNSUPPORTED : WEFT_ERR_DENIED;
}

/* ---- Other memory ---- */

static void forget_unmapped(struct pins *pins) {
    struct unmap unmaps[UNMAPS_KEPT];
    for (unsigned count = unmaps_since(&pins->unmaps, unmaps); count--;)
        LIST_EACH (node, &pins->kept)
            if (pin_of(node)->start < unmaps[count].end && unmaps[count].start < pin_of(node)->end)
                retire(pin_of(node));
}

/* One that covers these bytes starts in their block or the one before, but for a page's worth. */
static struct pin *find_kept(struct pins *pins, uintptr_t start, size_t size, unsigned access) {
    for (uint64_t back = 0; back < 2; back++)
        for (struct pin *pin = map_get(&pins->by_block, start / PIN_MAX - back); pin;
             pin = pin->next)
            if (covers(pin, start, size, access))
                return pin;
    return NULL;
}

static void keep(struct pins *pins, struct pin *pin) {
    bool on_demand = pins->nic->device->on_demand;
    bool needs_watch = !on_demand && !pin->allocation;
    if (needs_watch && pins->watch == WATCH_UNTRIED) {
        pins->watch = unmaps_start() ? WATCH_ON : WATCH_OFF;
        if (pins->watch == WATCH_ON)
            forget_unmapped(pins); /* what came before says nothing of this pin */
    }
    if (cost(pin) > pins->kept_max ||
        (needs_watch && (pins->watch != WATCH_ON || !unmaps_watch(pin->start, pin->end))))
        return;
    trim(pins, pins->kept_max - cost(pin));
    pin->next = map_get(&pins->by_block, pin->start / PIN_MAX);
    if (!map_put(&pins->by_block, pin->start / PIN_MAX, pin))
        return;
    pin->kind = on_demand ? PIN_ON_DEMAND : PIN_WATCHED;
    pins->kept_bytes += cost(pin);
}

struct pin *pin_take(struct pins *pins, const void *bytes, size_t size, unsigned access) {
    uintptr_t start = (uintptr_t)bytes;
    /* A provider in software pins nothing, so there is nothing to gain from keeping. */
    bool costly = !pins->nic->device->in_software;
    struct pin *pin = find_in_region(pins, start, size, access);
    if (!pin && pins->watch == WATCH_ON)
        forget_unmapped(pins);
    struct whereabouts where;
    struct device *gpu = pin ? NULL : device_locate(bytes, &where);
    uint64_t allocation = gpu ? where.id + 1 : 0;
    if (!pin && costly && (pin = find_kept(pins, start, size, access)) &&
        pin->allocation != allocation) {
        retire(pin);
        pin = NULL;
    }
    if (!pin && costly)
        pin = register_around(pins, start, size, access);
    /* Other memory can change under one id, and registering it each time is slower than staging. */
    if (!pin && gpu && !where.exportable) {
        error_write("the GPU's memory is managed, or is pooled or mapped by hand and in no region");
        return NULL;
    }
    if (!pin) {
        uintptr_t page = costly ? (uintptr_t)sysconf(_SC_PAGESIZE) : 1;
        if (!(pin = register_mr(pins, gpu, start & ~(page - 1), round_up(start + size, page),
                                access)))
            return NULL;
        pin->allocation = allocation;
        if (costly)
            keep(pins, pin);
    }
    if (pin->kind == PIN_ON_DEMAND || pin->kind == PIN_WATCHED) {
        list_remove(&pin->node);
        list_append(&pins->kept, &pin->node);
    }
    pin->users++;
    return pin;
}

void pins_open(struct pins *pins, struct nic *nic, weft_worker *worker,
               void (*recall)(struct pins *pins, uint64_t key)) {
    /* Most of a limit on locked memory is left to links, and to the program. */
    struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
    if (!nic->device->on_demand)
        getrlimit(RLIMIT_MEMLOCK, &limit);
    *pins = (struct pins){.nic = nic,
                          .worker = worker,
                          .regions = &worker->context->regions,
                          .kept_max = min_u64(limit.rlim_cur / 4, KEPT_MAX),
                          .recall = recall};
    list_init(&pins->once);
    list_init(&pins->kept);
    list_init(&pins->of_regions);
}

void pins_close(struct pins *pins) {
    trim(pins, 0);
    lock_regions(pins);
    LIST_EACH (node, &pins->of_regions) {
        list_remove(&pin_of(node)->in_region);
        retire(pin_of(node));
    }
    pthread_mutex_unlock(&pins->regions->lock);
    for (struct list *node; (node = list_pop(&pins->once));)
        unregister(pin_of(node));
    map_free(&pins->by_block);
    if (pins->watch == WATCH_ON)
        unmaps_stop();
}

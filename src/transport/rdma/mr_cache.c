/* Registrations: those of regions, and a cache of the others by the block in which they start. */
#include "transport/rdma/mr_cache.h"

#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>
#include <weft/rma.h>

#include "base/error.h"
#include "gpu/device.h"
#include "transport/rdma/unmap_watch.h"

#define CACHED_MAX (2048 * MIB)
#define CACHED_COST_MIN (256 * KIB) /* which bounds their number too */

static struct mr *mr_of(struct list *node) {
    return CONTAINER_OF(node, struct mr, node);
}

static void unregister(struct mr *mr) {
    if (mr->memory)
        mr->memory->device->driver->release(mr->memory);
    mr->memory = NULL;
}

static uint64_t cost(const struct mr *mr) {
    return max_u64(mr->end - mr->start, CACHED_COST_MIN);
}

void mr_release(struct mr *mr) {
    if (--mr->users || mr->kind != MR_UNCACHED)
        return;
    unregister(mr);
    list_remove(&mr->node);
    free(mr);
}

/* It is found no more, and goes with its last user. */
static void retire(struct mr *mr) {
    struct mr_cache *cache = mr->cache;
    if (mr->kind == MR_CACHED) {
        uint64_t block = mr->start / MR_BLOCK;
        struct mr *first = map_get(&cache->by_block, block);
        struct mr **at = &first;
        while (*at && *at != mr)
            at = &(*at)->next;
        *at = mr->next;
        map_remove(&cache->by_block, block);
        if (first)
            (void)map_put(&cache->by_block, block, first); /* into the room that was just made */
        cache->cached_bytes -= cost(mr);
    }
    cache->exports -= mr->kind == MR_EXPORTED;
    mr->kind = MR_UNCACHED;
    list_remove(&mr->node);
    list_append(&cache->uncached, &mr->node);
    mr->users++;
    mr_release(mr);
}

static void trim(struct mr_cache *cache, uint64_t bytes) {
    LIST_EACH (node, &cache->cached) {
        if (cache->cached_bytes <= bytes)
            return;
        retire(mr_of(node));
    }
}

/* GPUDirect: by a dma-buf, or else by its address, which takes nvidia-peermem. */
static weft_status register_on_gpu(struct mr_cache *cache, struct device *gpu,
                                   struct nic_range range, struct nic_memory **memory) {
    struct nic_device *device = cache->nic->device;
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    weft_status status = WEFT_ERR_UNSUPPORTED;
    if (!gpu->direct || device->in_software || cache->gpus == GPUS_REFUSED)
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
    if (status == WEFT_OK || (cache->gpus == GPUS_UNTRIED && range.size <= 2 * MR_BLOCK))
        cache->gpus = status == WEFT_OK ? GPUS_REACHED : GPUS_REFUSED;
    return status;
}

/* `gpu` is NULL for host memory. */
static struct mr *register_mr(struct mr_cache *cache, struct device *gpu, uintptr_t start,
                              uintptr_t end, unsigned access) {
    struct nic_device *device = cache->nic->device;
    struct nic_range range = {.nic = cache->nic,
                              .start = (void *)start,
                              .size = end - start,
                              .access = access | (device->on_demand ? NIC_ON_DEMAND : 0)};
    struct nic_memory *memory;
    while ((gpu ? register_on_gpu(cache, gpu, range, &memory)
                : device->driver->register_mr(device, &range, &memory)) != WEFT_OK) {
        if (!cache->cached_bytes || (gpu && cache->gpus != GPUS_REACHED))
            return NULL;
        trim(cache, 0);
    }
    struct mr *mr = malloc(sizeof *mr);
    if (!mr) {
        device->driver->release(memory);
        (void)error_no_memory("a registration");
        return NULL;
    }
    *mr =
        (struct mr){.cache = cache, .memory = memory, .start = start, .end = end, .access = access};
    list_append(&cache->uncached, &mr->node);
    return mr;
}

static bool covers(const struct mr *mr, uintptr_t start, size_t size, unsigned access) {
    return mr->start <= start && start + size <= mr->end && !(access & ~mr->access);
}

/* ---- Regions ---- */

void rdma_regions_init(struct rdma_regions *regions) {
    *regions = (struct rdma_regions){.removals = 0};
    pthread_mutex_init(&regions->lock, NULL);
}

void rdma_regions_free(struct rdma_regions *regions) {
    map_free(&regions->by_key);
    pthread_mutex_destroy(&regions->lock);
}

bool rdma_region_add(struct rdma_regions *regions, struct rdma_region *region) {
    list_init(&region->mrs);
    pthread_mutex_lock(&regions->lock);
    bool added = map_put(&regions->by_key, region->key, region);
    pthread_mutex_unlock(&regions->lock);
    return added;
}

/* The other MRs serve this process's own ops, and go in their workers' next sweep. */
bool rdma_region_remove(struct rdma_regions *regions, struct rdma_region *region) {
    pthread_mutex_lock(&regions->lock);
    bool pinned = !list_empty(&region->mrs);
    map_remove(&regions->by_key, region->key);
    regions->removals++;
    for (struct list *node; (node = list_pop(&region->mrs));)
        if (CONTAINER_OF(node, struct mr, in_region)->kind == MR_EXPORTED)
            unregister(CONTAINER_OF(node, struct mr, in_region));
    pthread_mutex_unlock(&regions->lock);
    return pinned;
}

void mr_cache_sweep(struct mr_cache *cache) {
    /* Pairs with the raise in rdma_region_remove(). */
    if (list_empty(&cache->of_regions) || atomic_load(&cache->regions->removals) == cache->removals)
        return;
    pthread_mutex_lock(&cache->regions->lock);
    cache->removals = cache->regions->removals;
    LIST_EACH (node, &cache->of_regions) {
        struct mr *mr = mr_of(node);
        if (!list_empty(&mr->in_region))
            continue;
        if (mr->kind == MR_EXPORTED)
            cache->on_removed(cache, mr->key);
        retire(mr);
    }
    pthread_mutex_unlock(&cache->regions->lock);
}

/* With the lock held. A region that fails is not tried again, since a try may take long. */
static struct mr *register_region(struct mr_cache *cache, struct rdma_region *region,
                                  unsigned access, bool exported) {
    struct mr *mr = NULL;
    struct pointer_info where;
    if (region->unregistrable || !region->base || !region->length ||
        (region->gpu && device_locate((void *)region->base, &where) &&
         where.place == POINTER_MANAGED))
        error_write("the region cannot be registered");
    else
        mr = register_mr(cache, region->gpu, region->base, region->base + region->length, access);
    region->unregistrable = !mr;
    if (!mr)
        return NULL;
    mr->kind = exported ? MR_EXPORTED : MR_REGION;
    mr->key = region->key;
    cache->exports += exported;
    list_remove(&mr->node);
    list_append(&cache->of_regions, &mr->node);
    list_append(&region->mrs, &mr->in_region);
    return mr;
}

static struct mr *find_in_region(struct mr_cache *cache, uintptr_t start, size_t size,
                                 unsigned access) {
    mr_cache_sweep(cache);
    LIST_EACH (node, &cache->of_regions) {
        if (mr_of(node)->kind == MR_REGION && covers(mr_of(node), start, size, access)) {
            list_remove(node);
            list_append(cache->of_regions.next, node);
            return mr_of(node);
        }
    }
    return NULL;
}

static struct mr *register_around(struct mr_cache *cache, uintptr_t start, size_t size,
                                  unsigned access) {
    const struct map *by_key = &cache->regions->by_key;
    struct mr *mr = NULL;
    pthread_mutex_lock(&cache->regions->lock);
    for (size_t i = 0; i < by_key->capacity && !mr; i++) {
        struct rdma_region *region = by_key->slots[i].value;
        if (region && !region->unregistrable && region->base <= start &&
            start + size <= region->base + region->length)
            mr = register_region(cache, region, access, false);
    }
    pthread_mutex_unlock(&cache->regions->lock);
    return mr;
}

struct mr *mr_acquire_in_region(struct mr_cache *cache, const void *start, size_t size,
                                unsigned access) {
    struct mr *mr = find_in_region(cache, (uintptr_t)start, size, access);
    if (mr || (mr = register_around(cache, (uintptr_t)start, size, access)))
        mr->users++;
    return mr;
}

static struct mr *exported_mr(struct mr_cache *cache, struct rdma_region *region) {
    struct nic_device *device = cache->nic->device;
    LIST_EACH (node, &region->mrs) {
        struct mr *mr = CONTAINER_OF(node, struct mr, in_region);
        if (mr->cache == cache && mr->kind == MR_EXPORTED)
            return mr;
    }
    /* Atomics exclude each other only within one device. */
    if ((region->flags & WEFT_NIC_ATOMICS) && device->atomics && !region->atomic_device)
        region->atomic_device = device;
    unsigned access = (region->flags & WEFT_DENY_READ ? 0 : NIC_REMOTE_READ) |
                      (region->flags & WEFT_DENY_WRITE ? 0 : NIC_REMOTE_WRITE | NIC_LOCAL_WRITE) |
                      (region->atomic_device == device ? NIC_REMOTE_ATOMIC : 0);
    return register_region(cache, region, access, true);
}

weft_status mr_export_region(struct mr_cache *cache, uint64_t key,
                             struct rdma_remote_region *remote) {
    mr_cache_sweep(
        cache); /* so that the revocation of an earlier region with this key goes first */
    pthread_mutex_lock(&cache->regions->lock);
    struct rdma_region *region = map_get(&cache->regions->by_key, key);
    const struct mr *mr = region ? exported_mr(cache, region) : NULL;
    if (mr)
        *remote = (struct rdma_remote_region){
            .access = mr->access & NIC_REMOTE_ATOMIC ? RDMA_ATOMICS : RDMA_READ_WRITE,
            .flags = region->flags,
            .length = region->length,
            .first = region->first,
            .rkey = {mr->memory->address, mr->memory->key}};
    pthread_mutex_unlock(&cache->regions->lock);
    return mr ? WEFT_OK : region ? WEFT_ERR_UNSUPPORTED : WEFT_ERR_DENIED;
}

/* ---- Other memory ---- */

static void forget_unmapped(struct mr_cache *cache) {
    struct unmap unmaps[UNMAPS_KEPT];
    for (unsigned count = unmaps_since(&cache->unmaps, unmaps); count--;)
        LIST_EACH (node, &cache->cached)
            if (mr_of(node)->start < unmaps[count].end && unmaps[count].start < mr_of(node)->end)
                retire(mr_of(node));
}

/* Looks in the block of these bytes and the one before. That misses a long MR which starts further
 * back, but not that of the same buffer. */
static struct mr *find_cached(struct mr_cache *cache, uintptr_t start, size_t size,
                              unsigned access) {
    for (uint64_t back = 0; back < 2; back++)
        for (struct mr *mr = map_get(&cache->by_block, start / MR_BLOCK - back); mr; mr = mr->next)
            if (covers(mr, start, size, access))
                return mr;
    return NULL;
}

static void keep(struct mr_cache *cache, struct mr *mr) {
    bool needs_watch = !cache->nic->device->on_demand && !mr->allocation;
    if (needs_watch && cache->watch == WATCH_UNTRIED) {
        cache->watch = unmaps_start() ? WATCH_ON : WATCH_OFF;
        if (cache->watch == WATCH_ON)
            forget_unmapped(cache); /* what came before says nothing of this MR */
    }
    if (cost(mr) > cache->cached_max ||
        (needs_watch && (cache->watch != WATCH_ON || !unmaps_watch(mr->start, mr->end))))
        return;
    trim(cache, cache->cached_max - cost(mr));
    mr->next = map_get(&cache->by_block, mr->start / MR_BLOCK);
    if (!map_put(&cache->by_block, mr->start / MR_BLOCK, mr))
        return;
    mr->kind = MR_CACHED;
    cache->cached_bytes += cost(mr);
}

struct mr *mr_acquire(struct mr_cache *cache, const void *bytes, size_t size, unsigned access) {
    uintptr_t start = (uintptr_t)bytes;
    /* A provider in software pins nothing, so there is nothing to gain from keeping. */
    bool costly = !cache->nic->device->in_software;
    struct mr *mr = find_in_region(cache, start, size, access);
    if (!mr && cache->watch == WATCH_ON)
        forget_unmapped(cache);
    struct pointer_info where;
    struct device *gpu = mr ? NULL : device_locate(bytes, &where);
    uint64_t allocation = gpu ? where.id + 1 : 0;
    if (!mr && costly && (mr = find_cached(cache, start, size, access)) &&
        mr->allocation != allocation) {
        retire(mr);
        mr = NULL;
    }
    if (!mr && costly)
        mr = register_around(cache, start, size, access);
    /* Other memory can change under one id, and registering it each time is slower than staging. */
    if (!mr && gpu && !where.exportable) {
        error_write("the GPU's memory is managed, or is pooled or mapped by hand and in no region");
        return NULL;
    }
    if (!mr) {
        uintptr_t page = costly ? (uintptr_t)sysconf(_SC_PAGESIZE) : 1;
        if (!(mr = register_mr(cache, gpu, start & ~(page - 1), round_up(start + size, page),
                               access)))
            return NULL;
        mr->allocation = allocation;
        if (costly)
            keep(cache, mr);
    }
    if (mr->kind == MR_CACHED) {
        list_remove(&mr->node);
        list_append(&cache->cached, &mr->node);
    }
    mr->users++;
    return mr;
}

void mr_cache_open(struct mr_cache *cache, struct nic *nic, struct rdma_regions *regions,
                   void (*on_removed)(struct mr_cache *cache, uint64_t key)) {
    /* Most of a limit on locked memory is left to links, and to the program. */
    struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
    if (!nic->device->on_demand)
        getrlimit(RLIMIT_MEMLOCK, &limit);
    *cache = (struct mr_cache){.nic = nic,
                               .regions = regions,
                               .cached_max = min_u64(limit.rlim_cur / 4, CACHED_MAX),
                               .on_removed = on_removed};
    list_init(&cache->uncached);
    list_init(&cache->cached);
    list_init(&cache->of_regions);
}

void mr_cache_close(struct mr_cache *cache) {
    trim(cache, 0);
    pthread_mutex_lock(&cache->regions->lock);
    LIST_EACH (node, &cache->of_regions) {
        list_remove(&mr_of(node)->in_region);
        retire(mr_of(node));
    }
    pthread_mutex_unlock(&cache->regions->lock);
    for (struct list *node; (node = list_pop(&cache->uncached));)
        unregister(mr_of(node));
    map_free(&cache->by_block);
    if (cache->watch == WATCH_ON)
        unmaps_stop();
}

/* Opening and closing regions, and offering the allocated ones to local peers. */
#include "proto/rma/region.h"

#include <errno.h>
#include <inttypes.h>
#include <sched.h>
#include <sodium.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "cm/cm.h"
#include "core/context.h"
#include "mem/segment.h"
#include "proto/rma/cma.h"

void regions_init(struct regions *regions) {
    *regions = (struct regions){.directory_fd = -1, .cma.fd = -1};
    pthread_mutex_init(&regions->lock, NULL);
    list_init(&regions->hazards);
    rdma_regions_init(&regions->rdma);
}

static void drop_directory(struct regions *regions) {
    segment_unmap(regions->directory, sizeof *regions->directory);
    regions->directory = NULL;
    fd_close(&regions->directory_fd);
}

void regions_free(struct regions *regions) {
    drop_directory(regions);
    cma_table_free(regions);
    map_free(&regions->by_key);
    rdma_regions_free(&regions->rdma);
    pthread_mutex_destroy(&regions->lock);
}

/* ---- Hazard pointers ---- */

void hazard_start(struct hazard *hazard, struct regions *regions) {
    hazard->regions = regions;
    pthread_mutex_lock(&regions->lock);
    list_append(&regions->hazards, &hazard->node);
    pthread_mutex_unlock(&regions->lock);
}

void hazard_stop(struct hazard *hazard) {
    pthread_mutex_lock(&hazard->regions->lock);
    list_remove(&hazard->node);
    pthread_mutex_unlock(&hazard->regions->lock);
}

const weft_region *hazard_look_up(struct hazard *hazard, uint64_t key) {
    struct regions *regions = hazard->regions;
    /* weft_region_close() holds the lock while it waits for our hazard pointer. */
    hazard_leave(hazard);
    pthread_mutex_lock(&regions->lock);
    const weft_region *region = map_get(&regions->by_key, key);
    hazard->known[key % HAZARD_KNOWN] = (struct known_region){key, regions->closings, region};
    atomic_store_explicit(&hazard->inside, region, memory_order_relaxed);
    pthread_mutex_unlock(&regions->lock);
    return region;
}

/* ---- Memory ---- */

static uint64_t page_size(void) {
    return (uint64_t)sysconf(_SC_PAGESIZE);
}

static weft_status map_memory(weft_region *region, void *at, uint64_t size) {
    int flags = region->fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
    void *base = mmap(at, size, PROT_READ | PROT_WRITE, flags | (at ? MAP_FIXED_NOREPLACE : 0),
                      region->fd, 0);
    if (base == MAP_FAILED && errno == ENOMEM)
        return error_set(WEFT_ERR_NO_MEMORY, "out of memory for a region of %" PRIu64 " bytes",
                         region->extent.length);
    if (base == MAP_FAILED && !at)
        return error_errno("cannot map a region of %" PRIu64 " bytes", region->extent.length);
    if (base != MAP_FAILED) {
        region->extent.base = (uintptr_t)base;
        region->mapped_size = size;
        (void)madvise(base, size, MADV_DONTFORK);
    }
    if (at && base != at)
        return error_set(WEFT_ERR_INVALID,
                         "weft_region_open: the base %p is in use or not aligned to a page", at);
    return WEFT_OK;
}

static weft_status map_trailer(weft_region *region, uint64_t offset) {
    void *trailer =
        mmap(NULL, page_size(), PROT_READ | PROT_WRITE, MAP_SHARED, region->fd, (off_t)offset);
    if (trailer == MAP_FAILED)
        return error_errno("cannot map a region of %" PRIu64 " bytes", region->extent.length);
    (void)madvise(trailer, page_size(), MADV_DONTFORK);
    region->trailer = trailer;
    return WEFT_OK;
}

static weft_status allocate(weft_region *region, void *at) {
    uint64_t page = page_size();
    if (region->extent.length > INT64_MAX / 2)
        return error_no_memory("a region of that length");
    uint64_t size = round_up(max_u64(region->extent.length, 1), page);
    weft_status status = segment_create("weft-region", size + page, &region->fd);
    /* Where segments are forbidden, no peer is connected over shared memory either. */
    if (status != WEFT_OK && errno != EPERM && errno != EACCES && errno != ENOSYS)
        return status;
    if ((status = map_memory(region, at, size)) != WEFT_OK || region->fd < 0)
        return status;
    return map_trailer(region, size);
}

static weft_status allocate_on_device(weft_region *region, weft_memory memory) {
    uint64_t size = max_u64(region->extent.length, 1);
    weft_status status = device_of_stream(memory, NULL, &region->device);
    struct device *device = region->device;
    if (status != WEFT_OK ||
        (status = device->ops->allocate(device, size, false, (void **)&region->extent.base)))
        return status;
    region->owns_device_memory = true;
    return device_finish(
        device, device->ops->zero(device, device->copies, (void *)region->extent.base, size));
}

/* A region on a device has a segment only for its trailer. Without one, peers use frames. */
static weft_status place(weft_region *region, const weft_region_args *args) {
    weft_status status;
    if (!(args->flags & WEFT_ALLOCATE))
        status = device_find(args->length ? args->base : NULL, args->memory, &region->device);
    else if (args->memory > WEFT_MEMORY_HOST)
        status = allocate_on_device(region, args->memory);
    else
        status = allocate(region, args->base);
    if (region->device || (args->length == WEFT_ALL_MEMORY && args->memory != WEFT_MEMORY_HOST))
        region->extent.denied |= MAY_BE_DEVICE;
    if (status != WEFT_OK || !region->device ||
        segment_create("weft-trailer", 2 * page_size(), &region->fd) != WEFT_OK)
        return status;
    return map_trailer(region, page_size());
}

/* A peer that dies in a copy never says that it has ended. */
static void await_device_copies(const weft_region *region) {
    uint64_t deadline =
        clock_after(clock_now(), max_u64(region->context->settings.linger_ns, SECOND));
    while (region->trailer && region->trailer->copying && clock_now() < deadline)
        sched_yield();
    devices_drain();
}

static void region_free(weft_region *region) {
    if (region->trailer) {
        /* The pages go now, however long peers keep their mappings. */
        segment_discard(region->fd, 0, region->mapped_size);
        munmap(region->trailer, page_size());
    }
    if (region->mapped_size)
        munmap(extent_at(&region->extent, 0), region->mapped_size);
    if (region->owns_device_memory)
        device_discard(region->device, (void *)region->extent.base, region->device->ops->release);
    fd_close(&region->fd);
    free(region);
}

/* ---- The table: all with the lock held ---- */

static bool shares_memory(const weft_context *context) {
    return context->cm && (context->settings.transports & TRANSPORT_SHM);
}

static weft_status make_directory(weft_context *context) {
    struct regions *regions = &context->regions;
    uint64_t size = sizeof *regions->directory;
    weft_status status = segment_create("weft-directory", size, &regions->directory_fd);
    if (status == WEFT_OK)
        status = segment_map(regions->directory_fd, (void **)&regions->directory, &size);
    if (status == WEFT_OK)
        status = context_offer(context, DIRECTORY_TOKEN, regions->directory_fd);
    if (status == WEFT_OK)
        cm_mark_on_exit(context->cm, &regions->directory->owner);
    else
        drop_directory(regions);
    return status;
}

static weft_status offer(weft_region *region) {
    weft_context *context = region->context;
    if (region->trailer)
        *region->trailer = (struct trailer){.key = region->key,
                                            .length = region->extent.length,
                                            .denied = region->extent.denied,
                                            .first = region->extent.first};
    if (region->trailer && region->device)
        gpu_ipc_export(region->device, (void *)region->extent.base, &region->trailer->body);
    if (!shares_memory(context))
        return WEFT_OK;
    weft_status status = context->regions.directory ? WEFT_OK : make_directory(context);
    if (!region->trailer) {
        if (status == WEFT_OK && !region->device)
            cma_list_region(region);
        return WEFT_OK; /* without a directory, its peers use frames */
    }
    if (status == WEFT_OK)
        status = context_offer(context, region_token(region->key), region->fd);
    if (status == WEFT_OK)
        context->regions.directory->slots[directory_slot(region->key)] += ((uint64_t)1 << 32) + 1;
    return status;
}

static bool add_for_nics(weft_region *region) {
    const struct extent *extent = &region->extent;
    region->rdma = (struct rdma_region){.key = region->key,
                                        .base = extent->base,
                                        .length = extent->length,
                                        .first = extent->first,
                                        .flags = extent->denied & (TO_READ | TO_WRITE | TO_COMPUTE),
                                        .gpu = region->device};
    return rdma_region_add(&region->context->regions.rdma, &region->rdma);
}

static weft_status enlist(weft_region *region, bool chosen) {
    struct map *by_key = &region->context->regions.by_key;
    if (chosen && map_get(by_key, region->key))
        return error_set(WEFT_ERR_INVALID,
                         "weft_region_open: another region of this context has the key %#" PRIx64,
                         region->key);
    if (!chosen) {
        do
            randombytes_buf(&region->key, sizeof region->key);
        while (map_get(by_key, region->key));
    }
    if (!map_put(by_key, region->key, region))
        return error_no_memory("a region");
    weft_status status = add_for_nics(region) ? offer(region) : error_no_memory("a region");
    if (status != WEFT_OK) {
        (void)rdma_region_remove(&region->context->regions.rdma, &region->rdma);
        map_remove(by_key, region->key);
    }
    return status;
}

/* ---- The public calls ---- */

static weft_status check_args(const char *call, const weft_region_args *args) {
    if ((unsigned)args->memory > MEMORY_KIND_LAST)
        return error_set(WEFT_ERR_INVALID, "%s: unknown memory kind %d", call, (int)args->memory);
    if ((args->flags & WEFT_ALLOCATE) && args->base && args->memory > WEFT_MEMORY_HOST)
        return error_set(WEFT_ERR_INVALID, "%s: device memory cannot be put at a given base", call);
    if (args->key && !(args->flags & WEFT_CHOSEN_KEY))
        return error_set(WEFT_ERR_INVALID, "%s: a key is given without WEFT_CHOSEN_KEY", call);
    if ((args->flags & WEFT_ALLOCATE) && (args->flags & WEFT_BY_ADDRESS))
        return error_set(WEFT_ERR_INVALID, "%s: WEFT_BY_ADDRESS needs memory of the caller's",
                         call);
    if ((args->flags & TO_COMPUTE) && (args->flags & (TO_READ | TO_WRITE)))
        return error_set(WEFT_ERR_INVALID,
                         "%s: WEFT_NIC_ATOMICS needs the rights to read and write", call);
    if (args->flags & WEFT_ALLOCATE)
        return WEFT_OK;
    if (!args->base && args->length && args->length != WEFT_ALL_MEMORY)
        return error_set(WEFT_ERR_INVALID, "%s: the base is NULL; give memory, or WEFT_ALLOCATE",
                         call);
    if (args->length > UINTPTR_MAX - (uintptr_t)args->base)
        return error_set(WEFT_ERR_INVALID, "%s: the region runs past the end of memory", call);
    return WEFT_OK;
}

weft_status weft_region_open(weft_context *context, const weft_region_args *args,
                             weft_region **opened) {
    if (!opened)
        return error_null(__func__, "place for the region");
    *opened = NULL;
    if (!context || !args)
        return error_null(__func__, context ? "argument struct" : "context");
    weft_region_args known;
    weft_status status = context_check_owner(__func__, context);
    if (status == WEFT_OK)
        status = args_read(__func__, &known, sizeof known, args,
                           WEFT_ALLOCATE | WEFT_CHOSEN_KEY | WEFT_BY_ADDRESS | TO_READ | TO_WRITE |
                               TO_COMPUTE);
    if (status != WEFT_OK || (status = check_args(__func__, &known)) != WEFT_OK)
        return status;
    weft_region *region = malloc(sizeof *region);
    if (!region)
        return error_no_memory("a region");
    *region = (weft_region){.extent = {(uintptr_t)known.base, known.length,
                                       known.flags & (TO_READ | TO_WRITE | TO_COMPUTE),
                                       known.flags & WEFT_BY_ADDRESS ? (uintptr_t)known.base : 0},
                            .key = known.key,
                            .context = context,
                            .fd = -1};
    if ((status = place(region, &known)) == WEFT_OK) {
        pthread_mutex_lock(&context->regions.lock);
        status = enlist(region, known.flags & WEFT_CHOSEN_KEY);
        pthread_mutex_unlock(&context->regions.lock);
    }
    if (status != WEFT_OK) {
        region_free(region);
        return status;
    }
    context_retain(context);
    *opened = region;
    return WEFT_OK;
}

static bool is_ours(const weft_region *region) {
    return region && region->context->fork_generation == fork_generation();
}

/* Takes the region out of the table, and waits for the accesses that this process serves.
 * Returns whether a NIC had its pages pinned. */
static bool withdraw(weft_region *region) {
    weft_context *context = region->context;
    struct regions *regions = &context->regions;
    pthread_mutex_lock(&regions->lock);
    map_remove(&regions->by_key, region->key);
    if (region->trailer && shares_memory(context)) {
        regions->directory->slots[directory_slot(region->key)]--;
        context_withdraw(context, region_token(region->key));
    }
    regions->closings++;
    cma_unlist_region(region);
    bool pinned = rdma_region_remove(&regions->rdma, &region->rdma);
    LIST_EACH (node, &regions->hazards)
        while (atomic_load(&CONTAINER_OF(node, struct hazard, node)->inside) == region)
            sched_yield();
    /* Pairs with mapping_closed(). It comes before the key can be taken again. */
    if (region->trailer)
        atomic_store(&region->trailer->closed, true);
    pthread_mutex_unlock(&regions->lock);
    cma_await_origins(region);
    if (region->extent.denied & MAY_BE_DEVICE)
        await_device_copies(region);
    region->revoked = true;
    return pinned;
}

void weft_region_revoke(weft_region *region) {
    if (!is_ours(region) || region->revoked)
        return;
    bool pinned = withdraw(region); /* a NIC may be receiving into these very pages */
    /* A local peer copies without telling us, so it may be in the middle of a put. */
    if (region->trailer && region->mapped_size && !pinned)
        segment_make_private(region->fd, extent_at(&region->extent, 0), region->mapped_size);
}

void weft_region_close(weft_region *region) {
    if (!is_ours(region))
        return;
    weft_context *context = region->context;
    if (!region->revoked)
        withdraw(region);
    region_free(region);
    context_release(context);
}

void *weft_region_base(const weft_region *region) {
    if (!region)
        error_write("%s: the region is NULL", __func__);
    return region ? (void *)region->extent.base : NULL;
}

uint64_t weft_region_key(const weft_region *region) {
    if (!region)
        error_write("%s: the region is NULL", __func__);
    return region ? region->key : 0;
}

/* Opening and closing regions, and offering the allocated ones to local peers. */
#include "proto/rma/region.h"

#include <inttypes.h>
#include <sched.h>
#include <sodium.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/fd.h"
#include "core/context.h"
#include "proto/rma/cma.h"

void regions_init(struct regions *regions) {
    *regions = (struct regions){.directory_fd = -1, .cma.fd = -1};
    pthread_mutex_init(&regions->lock, NULL);
    list_init(&regions->hazards);
    rdma_regions_init(&regions->rdma);
}

void regions_free(struct regions *regions) {
    directory_free(regions);
    heap_free(regions);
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

static weft_status allocate(weft_region *region, void *at) {
    weft_status status = heap_allocate(region->context, region->extent.length, at,
                                       region->extent.denied & TO_WRITE, &region->block);
    region->extent.base = (uintptr_t)region->block.base;
    return status;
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

/* NULL unless the region lies on a device, and local peers can find it. */
static struct device_export *export_of(const weft_region *region) {
    return region->device && region->block.chunk ? (void *)region->block.base : NULL;
}

/* If this fails, peers use frames. */
static void export_to_peers(weft_region *region) {
    (void)heap_allocate(region->context, sizeof(struct device_export), NULL, false, &region->block);
    struct device_export *export = export_of(region);
    if (!export)
        return;
    export->first = region->extent.first;
    gpu_ipc_export(region->device, (void *)region->extent.base, &export->body);
}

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
    if (status == WEFT_OK && region->device)
        export_to_peers(region);
    return status;
}

/* A peer that dies in a copy never says that it has ended. */
static void await_device_copies(const weft_region *region) {
    uint64_t deadline =
        clock_after(clock_now(), max_u64(region->context->settings.linger_ns, SECOND));
    const struct device_export *export = export_of(region);
    while (export && export->copying && clock_now() < deadline)
        sched_yield();
    devices_drain();
}

static void region_free(weft_region *region) {
    struct regions *regions = &region->context->regions;
    /* First, so that pages which a late peer brings back are discarded either by it or by us. */
    if (region->entry) {
        pthread_mutex_lock(&regions->lock);
        directory_release(regions, region->entry);
        pthread_mutex_unlock(&regions->lock);
    }
    heap_release(region->context, &region->block);
    if (region->owns_device_memory)
        device_discard(region->device, (void *)region->extent.base, region->device->ops->release);
    free(region);
}

/* ---- The table: all with the lock held ---- */

bool regions_are_offered(const weft_context *context) {
    return context->cm && (context->settings.transports & TRANSPORT_SHM);
}

static weft_status offer(weft_region *region) {
    weft_context *context = region->context;
    if (!region->block.chunk) {
        if (regions_are_offered(context) && directory_open(context) == WEFT_OK && !region->device)
            cma_list_region(region);
        return WEFT_OK; /* without a directory, its peers use frames */
    }
    struct listing listing = {.key = region->key,
                              .length = region->extent.length,
                              .denied = region->extent.denied,
                              .place = block_place(&region->block)};
    weft_status status = directory_open(context);
    if (status == WEFT_OK)
        status = directory_add(&context->regions, &listing);
    region->entry = listing.index;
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
                               TO_COMPUTE | WEFT_ANY_STORES);
    if (status != WEFT_OK || (status = check_args(__func__, &known)) != WEFT_OK)
        return status;
    weft_region *region = malloc(sizeof *region);
    if (!region)
        return error_no_memory("a region");
    *region =
        (weft_region){.extent = {(uintptr_t)known.base, known.length,
                                 known.flags & (TO_READ | TO_WRITE | TO_COMPUTE | WEFT_ANY_STORES),
                                 known.flags & WEFT_BY_ADDRESS ? (uintptr_t)known.base : 0},
                      .key = known.key,
                      .context = context};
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
    regions->closings++;
    cma_unlist_region(region);
    bool pinned = rdma_region_remove(&regions->rdma, &region->rdma);
    LIST_EACH (node, &regions->hazards)
        while (atomic_load(&CONTAINER_OF(node, struct hazard, node)->inside) == region)
            sched_yield();
    if (region->entry)
        directory_remove(regions, region->entry);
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
    if (region->block.chunk && !region->device && !pinned)
        block_make_private(&region->block);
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

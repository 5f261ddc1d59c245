/* Mappings of a local peer's allocated regions. A key is looked up in the peer's directory, and its
 * region then lies in a view of the peer's heap. Only a new view needs a descriptor, which is
 * fetched without the progress of the peer's worker. */
#include <unistd.h>

#include "base/fd.h"
#include "base/log.h"
#include "core/context.h"
#include "mem/segment.h"
#include "proto/rma/state.h"

enum { SWEEP_MIN = 16, VIEWS_SWEEP_MIN = 8 };

static struct mapping *mapping_of(struct list *node) {
    return CONTAINER_OF(node, struct mapping, node);
}

/* The bytes that a region has in its owner's heap. */
static uint64_t block_size(uint64_t length, uint64_t denied) {
    return round_up(denied & MAY_BE_DEVICE ? sizeof(struct device_export) : max_u64(length, 1),
                    (uint64_t)getpagesize());
}

/* While the region is only revoked, its owner needs the pages, and will discard them itself. */
void mapping_discard(const struct mapping *mapping) {
    if (*mapping->entry_serial != mapping->serial + 1)
        segment_discard_mapped(mapping_at(mapping, 0),
                               block_size(mapping->extent.length, mapping->extent.denied));
}

/* ---- The table ---- */

/* Takes it out of use. The memory stays while the user holds a pointer. */
static void retire(struct rma *rma, struct mapping *mapping) {
    if (map_get(&rma->mappings, mapping->key) == mapping)
        map_remove(&rma->mappings, mapping->key);
    if (rma->hot == mapping)
        rma->hot = NULL;
    if (mapping->user_maps)
        return;
    list_remove(&mapping->node);
    if (mapping->view)
        view_release(&rma->views, mapping->view);
    free(mapping);
}

/* Regions that were closed are found here even if their keys are never used again. */
static void sweep(struct rma *rma) {
    LIST_EACH (node, &rma->all_mappings)
        if (!mapping_of(node)->view || mapping_closed(mapping_of(node)))
            retire(rma, mapping_of(node));
    rma->sweep_at = max_u64(SWEEP_MIN, 2 * rma->mappings.count);
}

/* Puts a copy of `wanted` in the table, in place of what its key had. NULL without memory. */
static struct mapping *add(struct rma *rma, const struct mapping *wanted) {
    struct mapping *mapping = malloc(sizeof *mapping);
    if (!mapping)
        return NULL;
    *mapping = *wanted;
    if (mapping->view)
        view_retain(mapping->view);
    struct mapping *former = map_get(&rma->mappings, mapping->key);
    if (former)
        retire(rma, former);
    if (rma->mappings.count >= rma->sweep_at)
        sweep(rma);
    list_append(&rma->all_mappings, &mapping->node);
    if (map_put(&rma->mappings, mapping->key, mapping))
        return mapping;
    retire(rma, mapping);
    return NULL;
}

static struct mapping *add_region(struct rma *rma, const struct listing *listing,
                                  struct view *view) {
    static const uint64_t needs[HOT_KINDS] = {
        [HOT_PUT] = TO_WRITE, [HOT_GET] = TO_READ, [HOT_ATOMIC] = TO_READ | TO_WRITE | TO_COMPUTE};
    struct mapping mapping = {
        .key = listing->key,
        .entry_serial = &rma->views.directory->entries[listing->index].serial,
        .serial = listing->serial,
        .extent = {(uintptr_t)view_at(view, &listing->place), listing->length, listing->denied, 0},
        .view = view};
    for (int kind = 0; kind < HOT_KINDS; kind++)
        mapping.ends_before[kind] = listing->denied & needs[kind] ? 0 : listing->length + 1;
    return add(rma, &mapping);
}

/* Whether what it says of its key still holds. */
static bool is_current(const struct rma *rma, const struct mapping *mapping) {
    return mapping->view
               ? !mapping_closed(mapping)
               : mapping->bucket == rma->views.directory->buckets[directory_bucket(mapping->key)];
}

/* Gives the key's mapping, or NULL if it has no region to map. WEFT_AGAIN if map_wanted() has to
 * map something first: the listed region, or for a listing of zeros the directory. */
static weft_status look_up(struct rma *rma, uint64_t key, struct mapping **mapping,
                           struct listing *wanted) {
    const struct views *views = &rma->views;
    struct mapping *known = map_get(&rma->mappings, key);
    *mapping = NULL;
    if (known && is_current(rma, known)) {
        *mapping = known->view ? known : NULL;
        return WEFT_OK;
    }
    if (!views->directory) {
        *wanted = (struct listing){0};
        return rma->cannot_map ? WEFT_OK : WEFT_AGAIN;
    }
    struct mapping none = {.key = key, .was_closed = known && (known->view || known->was_closed)};
    enum lookup result =
        directory_find(views->directory, views->directory_size, key, wanted, &none.bucket);
    if (result == LOOKUP_ABSENT || rma->cannot_map) {
        if (known || (uint32_t)none.bucket)
            (void)add(rma, &none);
        return WEFT_OK;
    }
    if (result == LOOKUP_NOT_MAPPED) {
        *wanted = (struct listing){0};
        return WEFT_AGAIN;
    }
    struct view *view =
        view_find(views, &wanted->place, block_size(wanted->length, wanted->denied));
    if (!view)
        return WEFT_AGAIN;
    *mapping = add_region(rma, wanted, view);
    return *mapping ? WEFT_OK : error_no_memory("a mapping");
}

/* ---- Mapping what is wanted ---- */

static weft_status map_directory(struct rma *rma, int fd) {
    struct views *views = &rma->views;
    const struct directory *directory;
    uint64_t size;
    weft_status status = directory_map(fd, &directory, &size);
    if (status != WEFT_OK)
        return status;
    LIST_EACH (node, &rma->all_mappings) {
        struct mapping *mapping = mapping_of(node);
        if (mapping->view)
            mapping->entry_serial =
                (const void *)((const char *)directory + ((const char *)mapping->entry_serial -
                                                          (const char *)views->directory));
    }
    segment_unmap((void *)views->directory, views->directory_size);
    views->directory = directory;
    views->directory_size = size;
    return WEFT_OK;
}

static void sweep_views(struct rma *rma) {
    sweep(rma);
    views_drop_unused(&rma->views);
    rma->views.sweep_at = max_u64(VIEWS_SWEEP_MIN, 2 * rma->views.count);
}

static weft_status map_wanted(struct rma *rma, const struct listing *wanted, int fd) {
    if (!wanted->index)
        return map_directory(rma, fd);
    uint64_t size = block_size(wanted->length, wanted->denied);
    if (rma->views.count >= rma->views.sweep_at)
        sweep_views(rma);
    if (view_add(&rma->views, fd, &wanted->place, size) == WEFT_OK)
        return WEFT_OK;
    sweep_views(rma); /* closed regions may hold the address space */
    return view_add(&rma->views, fd, &wanted->place, size);
}

static void start_fetch(struct rma *rma, const struct listing *wanted) {
    rma->fetch.started = true;
    rma->fetch.listing = *wanted;
    (void)peer_fetch(rma->peer, wanted->index ? heap_token(wanted->place.file) : DIRECTORY_TOKEN,
                     &rma->fetch.fd, &rma->fetch.op);
    rma->peer->worker->work++;
}

/* For good, so that a region's atomics never change their path. */
static void give_up_mapping(struct rma *rma) {
    rma->cannot_map = true;
    notes_fall_back(&rma->peer->notes, "mapped regions", "%s, so accesses need its progress",
                    weft_last_error());
}

/* A peer offers no directory before its first region, and no file whose regions are all closed. */
static bool may_be_missing(const struct rma *rma, const struct listing *wanted) {
    return wanted->index ? rma->directory->entries[wanted->index].serial != wanted->serial
                         : !rma->directory;
}

static void finish_fetch(struct rma *rma) {
    weft_status status = weft_test(&rma->fetch.op);
    bool missing = status == WEFT_ERR_DENIED && may_be_missing(rma, &rma->fetch.listing);
    if (status == WEFT_OK)
        status = map_wanted(rma, &rma->fetch.listing, rma->fetch.fd);
    fd_close(&rma->fetch.fd);
    rma->fetch.started = false;
    rma->directory = rma->views.directory;
    rma->goodbye = rma->peer->link->goodbye;
    if (status != WEFT_OK && !missing)
        give_up_mapping(rma);
}

/* ---- Routes ---- */

bool mapping_was_closed(const struct rma *rma, uint64_t key) {
    const struct mapping *mapping = map_get(&rma->mappings, key);
    return mapping && mapping->was_closed;
}

void mapping_note_reopened(struct rma *rma, uint64_t key) {
    struct mapping *mapping = map_get(&rma->mappings, key);
    if (mapping)
        mapping->was_closed = false;
}

enum route mapping_route(struct rma *rma, uint64_t key, struct mapping **mapping) {
    weft_peer *peer = rma->peer;
    *mapping = NULL;
    if (peer->identity == peer->worker->identity)
        return ROUTE_SELF;
    if (!link_has(peer->link, LINK_SHARED_MEMORY) || !peer->link->trusted ||
        !peer->worker->transports->cm_worker)
        return ROUTE_FRAMES;
    if (rma->fetch.started && rma->fetch.op.status != WEFT_PENDING) {
        finish_fetch(rma);
        if (!rma->directory)
            return ROUTE_FRAMES; /* it has never had a region */
    }
    struct listing wanted;
    weft_status status = look_up(rma, key, mapping, &wanted);
    if (status == WEFT_AGAIN) {
        if (!rma->fetch.started)
            start_fetch(rma, &wanted);
        return ROUTE_UNKNOWN;
    }
    if (status != WEFT_OK)
        give_up_mapping(rma);
    return *mapping ? ROUTE_MAPPED : ROUTE_FRAMES;
}

void mappings_drop(struct rma *rma, bool users_too) {
    LIST_EACH (node, &rma->all_mappings) {
        if (users_too)
            mapping_of(node)->user_maps = 0;
        retire(rma, mapping_of(node));
    }
    map_free(&rma->mappings);
    if (rma->fetch.started)
        fd_close(&rma->fetch.fd);
    rma->fetch.started = false;
    cma_origin_drop(&rma->cma);
    views_drop_unused(&rma->views);
    rma->directory = NULL;
    if (!list_empty(&rma->all_mappings))
        return;
    map_free(&rma->user_mappings);
    segment_unmap((void *)rma->views.directory, rma->views.directory_size);
    rma->views.directory = NULL;
}

/* ---- Pointers for the user ---- */

/* Our own region is mapped a second time, since the pointer has to outlast it. */
static weft_status map_own(struct rma *rma, uint64_t key, struct mapping **mapping) {
    const weft_region *region = hazard_enter(&rma->per_worker->hazard, key);
    weft_status status = WEFT_OK;
    struct listing wanted;
    while (status == WEFT_OK && region && region->entry &&
           (status = look_up(rma, key, mapping, &wanted)) == WEFT_AGAIN)
        status = map_wanted(rma, &wanted,
                            wanted.index ? block_fd(&region->block)
                                         : region->context->regions.directory_fd);
    hazard_leave(&rma->per_worker->hazard);
    return status;
}

bool mapping_give_to_user(struct op *op, weft_status *status) {
    const struct access *access = access_of(op);
    weft_peer *peer = op->peer;
    struct mapping *mapping;
    enum route route = mapping_route(peer->rma, access->key, &mapping);
    if (route == ROUTE_UNKNOWN)
        return false;
    if (route == ROUTE_SELF && (*status = map_own(peer->rma, access->key, &mapping)) != WEFT_OK)
        return true;
    if (!mapping) {
        *status = error_set(
            WEFT_ERR_UNSUPPORTED, "cannot map memory of %s: %s; use put and get", peer->name,
            peer->rma->cannot_map ? "an earlier mapping failed (see WEFT_LOG=info)"
            : link_has(peer->link, LINK_SHARED_MEMORY) && peer->worker->transports->cm_worker
                ? "the key is not that of an open region with WEFT_ALLOCATE"
                : "it is not connected over shared memory");
    } else if (mapping_on_device(mapping)) {
        *status = error_set(WEFT_ERR_UNSUPPORTED, "cannot map device memory of %s; use put and get",
                            peer->name);
    } else if (mapping->extent.denied & TO_READ) {
        char text[ERROR_MAX];
        refusal_explain(peer, "a mapping", (struct refused){REFUSED_READ, access->key}, text,
                        sizeof text);
        *status = error_set(WEFT_ERR_DENIED, "%s", text);
    } else if (!map_put(&peer->rma->user_mappings, mapping->extent.base, mapping)) {
        *status = error_no_memory("a mapping");
    } else {
        mapping->user_maps++;
        *access->map_base = mapping_at(mapping, 0);
        if (access->map_length)
            *access->map_length = mapping->extent.length;
    }
    return true;
}

weft_status weft_map(weft_peer *peer, uint64_t key, void **base, uint64_t *length, weft_op *op) {
    if (base)
        *base = NULL;
    if (!peer || !base)
        return op_settle(op, error_null(__func__, peer ? "place for the pointer" : "peer"));
    weft_op own;
    op = op_or(op, &own);
    struct access *access = access_begin(op, peer, ACCESS_MAP);
    access->key = key;
    access->map_base = base;
    access->map_length = length;
    return access_run(op, &own);
}

static bool take_from_user(struct rma *rma, const void *base) {
    struct mapping *mapping = map_get(&rma->user_mappings, (uintptr_t)base);
    if (!mapping)
        return false;
    if (--mapping->user_maps)
        return true;
    map_remove(&rma->user_mappings, (uintptr_t)base);
    if (mapping_closed_meanwhile(mapping) || map_get(&rma->mappings, mapping->key) != mapping)
        retire(rma, mapping);
    if (rma->peer->torn_down && !rma->user_mappings.count)
        mappings_drop(rma, false);
    return true;
}

bool rma_has_user_mappings(const weft_peer *peer) {
    return peer->rma && peer->rma->user_mappings.count;
}

static void unmap(weft_peer *peer, void *base) {
    if (!peer->rma || !take_from_user(peer->rma, base))
        log_line(LOG_WARN, "weft_unmap: %p is no mapping of memory of %s", base, peer->name);
    else if (peer->torn_down)
        peer_collect(peer);
}

void weft_unmap(weft_peer *peer, void *base) {
    weft_worker *worker = base ? peer_enter_own(peer) : NULL;
    if (!worker)
        return;
    unmap(peer, base);
    worker_leave(worker);
}

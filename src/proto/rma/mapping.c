/* Mappings of a local peer's allocated regions. Its async thread hands out first its directory,
 * and then each region that the directory points to, so its worker need not make progress. */
#include <sys/mman.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/log.h"
#include "mem/segment.h"
#include "proto/rma/state.h"

enum { SWEEP_MIN = 16 };

static struct mapping *mapping_of(struct list *node) {
    return CONTAINER_OF(node, struct mapping, node);
}

/* Takes it out of use. The memory stays while the user holds a pointer. */
static void retire(struct rma *rma, struct mapping *mapping) {
    if (map_get(&rma->mappings, mapping->key) == mapping)
        map_remove(&rma->mappings, mapping->key);
    if (rma->hot == mapping)
        rma->hot = NULL;
    if (mapping->user_maps)
        return;
    list_remove(&mapping->node);
    segment_unmap(extent_at(&mapping->extent, 0), mapping->size);
    free(mapping);
}

/* Regions that were closed are found here even if their keys are never used again. */
static void sweep(struct rma *rma) {
    if (rma->mappings.count < rma->sweep_at)
        return;
    LIST_EACH (node, &rma->all_mappings)
        if (!mapping_of(node)->trailer || mapping_closed(mapping_of(node)))
            retire(rma, mapping_of(node));
    rma->sweep_at = max_u64(SWEEP_MIN, 2 * rma->mappings.count);
}

static weft_status map_region(struct mapping *mapping, int fd) {
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t size = 2 * page;
    void *base;
    weft_status status = segment_map(fd, &base, &size);
    if (status != WEFT_OK)
        return status;
    const struct trailer *trailer =
        (const struct trailer *)((char *)base + (size / page - 1) * page);
    mapping->extent = (struct extent){(uintptr_t)base, trailer->length, trailer->denied, 0};
    mapping->size = size;
    mapping->trailer = trailer;
    if (trailer->key == mapping->key && mapping_on_device(mapping))
        return WEFT_OK;
    if (trailer->key != mapping->key || mapping->extent.length > size - page)
        return error_set(WEFT_ERR_INVALID, "the segment is not that region's");
    if (mapping->extent.denied & TO_WRITE)
        (void)mprotect(base, size, PROT_READ);
    return WEFT_OK;
}

/* Without a descriptor, it records that there is nothing to map. */
static weft_status add(struct rma *rma, uint64_t key, uint64_t slot, int fd) {
    sweep(rma);
    struct mapping *mapping = malloc(sizeof *mapping);
    if (!mapping)
        return error_no_memory("a mapping");
    *mapping = (struct mapping){.key = key, .slot = slot};
    list_append(&rma->all_mappings, &mapping->node);
    weft_status status = fd < 0 ? WEFT_OK : map_region(mapping, fd);
    if (status == WEFT_OK && !map_put(&rma->mappings, key, mapping))
        status = error_no_memory("a mapping");
    if (status != WEFT_OK)
        retire(rma, mapping);
    return status;
}

static enum route start_fetch(struct rma *rma, uint64_t token, uint64_t key, uint64_t slot) {
    rma->fetch.started = true;
    rma->fetch.key = key;
    rma->fetch.slot = slot;
    (void)peer_fetch(rma->peer, token, &rma->fetch.fd, &rma->fetch.op);
    rma->peer->worker->work++;
    return ROUTE_UNKNOWN;
}

/* Any failure but "not offered" is for good, so that a region's atomics never change their path. */
static void finish_fetch(struct rma *rma) {
    weft_status status = weft_test(&rma->fetch.op);
    if (rma->directory && (status == WEFT_OK || status == WEFT_ERR_DENIED)) {
        status = add(rma, rma->fetch.key, rma->fetch.slot, rma->fetch.fd);
    } else if (status == WEFT_OK) {
        rma->directory_size = sizeof *rma->directory;
        rma->goodbye = rma->peer->link->goodbye;
        status = segment_map(rma->fetch.fd, (void **)&rma->directory, &rma->directory_size);
    }
    fd_close(&rma->fetch.fd);
    rma->fetch.started = false;
    rma->cannot_map = status != WEFT_OK && status != WEFT_ERR_DENIED;
    if (rma->cannot_map)
        notes_fall_back(&rma->peer->notes, "mapped regions", "%s, so accesses need its progress",
                        weft_last_error());
}

static struct mapping *find(struct rma *rma, uint64_t key) {
    struct mapping *mapping = map_get(&rma->mappings, key);
    if (!mapping || (mapping->trailer
                         ? !mapping_closed(mapping)
                         : mapping->slot >> 32 == rma->directory->slots[directory_slot(key)] >> 32))
        return mapping;
    bool was_mapped = mapping->trailer && rma->directory;
    retire(rma, mapping);
    uint64_t slot = was_mapped ? rma->directory->slots[directory_slot(key)] : 0;
    /* Where the slot counts a region, the key may have a new one, and a fetch has to tell. */
    if (!was_mapped || (uint32_t)slot || add(rma, key, slot, -1) != WEFT_OK)
        return NULL;
    mapping = map_get(&rma->mappings, key);
    mapping->was_closed = true;
    return mapping;
}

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
    struct mapping *found = find(rma, key);
    if (!found && rma->fetch.started) {
        if (rma->fetch.op.status == WEFT_PENDING)
            return ROUTE_UNKNOWN;
        finish_fetch(rma);
        if (!rma->directory)
            return ROUTE_FRAMES; /* it has never had a region */
        found = find(rma, key);
    }
    if (found && found->trailer) {
        *mapping = found;
        return ROUTE_MAPPED;
    }
    if (found || rma->cannot_map)
        return ROUTE_FRAMES;
    if (!rma->directory)
        return start_fetch(rma, DIRECTORY_TOKEN, 0, 0);
    uint64_t slot = rma->directory->slots[directory_slot(key)];
    return (uint32_t)slot ? start_fetch(rma, region_token(key), key, slot) : ROUTE_FRAMES;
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
    segment_unmap((void *)rma->directory, rma->directory_size);
    rma->directory = NULL;
}

/* ---- Pointers for the user ---- */

/* Our own region is mapped a second time, since the pointer has to outlast it. */
static weft_status map_own(struct rma *rma, uint64_t key, struct mapping **mapping) {
    if ((*mapping = find(rma, key)))
        return WEFT_OK;
    const weft_region *region = hazard_enter(&rma->per_worker->hazard, key);
    weft_status status = region && region->trailer ? add(rma, key, 0, region->fd) : WEFT_OK;
    hazard_leave(&rma->per_worker->hazard);
    *mapping = map_get(&rma->mappings, key);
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
    } else {
        mapping->user_maps++;
        *access->map_base = extent_at(&mapping->extent, 0);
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
    LIST_EACH (node, &rma->all_mappings) {
        struct mapping *mapping = mapping_of(node);
        if (!mapping->user_maps || mapping->extent.base != (uintptr_t)base)
            continue;
        mapping->user_maps--;
        if (mapping_closed(mapping) || map_get(&rma->mappings, mapping->key) != mapping)
            retire(rma, mapping);
        return true;
    }
    return false;
}

bool rma_has_user_mappings(const weft_peer *peer) {
    if (peer->rma)
        LIST_EACH (node, &peer->rma->all_mappings)
            if (mapping_of(node)->user_maps)
                return true;
    return false;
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

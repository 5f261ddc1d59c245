/* How a peer comes by rkeys. For a region it asks once on each lane, and caches the answer until
 * the region closes or the lane goes down. For a buffer of a send it is given an offer. */
#include <stdlib.h>

#include "base/error.h"
#include "transport/rdma/lane_state.h"

enum { RKEYS_BETWEEN_SWEEPS = 1024 };

/* ---- Regions: the owner ---- */

static void answer_request(struct rdma_lane *lane, uint64_t key) {
    struct rdma_remote_region region = {0};
    weft_status status = mr_export_region(&lane->port->mr_cache, key, &region);
    if (status == WEFT_OK && !map_put(&lane->exported, key, lane))
        status = error_no_memory("an rkey");
    if (status == WEFT_ERR_DENIED) {
        region.access = RDMA_NO_REGION;
    } else if (status != WEFT_OK) {
        region.access = RDMA_NO_ACCESS;
        notes_fall_back(lane->lanes->notes, "zero copy to regions", "%s", weft_last_error());
    }
    lanes_note_activity(lane->lanes);
    lane_send(lane, CONTROL_RKEY, region.access | region.flags,
              (uint64_t[]){key, region.length, region.first, region.rkey.address, region.rkey.key});
}

void rkey_on_region_removed(struct mr_cache *cache, uint64_t key) {
    LIST_EACH (node, &CONTAINER_OF(cache, struct lane_port, mr_cache)->lanes) {
        struct rdma_lane *lane = CONTAINER_OF(node, struct rdma_lane, in_port);
        if (map_remove(&lane->exported, key))
            lane_send(lane, CONTROL_RKEY_REVOKED, 0, (uint64_t[RDMA_CONTROL_WORDS - 1]){key});
    }
}

/* ---- Regions: the origin ---- */

void rkey_on_control(struct rdma_lane *lane, enum lane_control kind, const uint64_t *words) {
    struct rdma_remote_region *known = map_get(&lane->rkeys, words[1]);
    if (kind == CONTROL_RKEY_REQUEST && lane->connected) {
        answer_request(lane, words[1]);
    } else if (kind == CONTROL_RKEY && known) {
        *known = (struct rdma_remote_region){.access = (uint8_t)(words[0] >> 32),
                                             .flags = (uint32_t)(words[0] >> 32) & ~0xffU,
                                             .length = words[2],
                                             .first = words[3],
                                             .rkey = {words[4], words[5]}};
    } else if (kind == CONTROL_RKEY_REVOKED && known) {
        free(map_remove(&lane->rkeys, words[1]));
        /* A provider that needs polling may never answer work with a stale rkey. */
        if (lane->port->device->manual && !list_empty(&lane->requests))
            lane_take_down(lane);
    }
}

/* A region that was never exported is not revoked either, so such answers would pile up. */
static void forget_refusals(struct rdma_lane *lane) {
    for (size_t i = lane->rkeys.capacity; i--;) {
        const struct rdma_remote_region *old = lane->rkeys.slots[i].value;
        if (old && (old->access == RDMA_NO_REGION || old->access == RDMA_NO_ACCESS))
            free(map_remove(&lane->rkeys, lane->rkeys.slots[i].key));
    }
}

struct rdma_remote_region rdma_find_region(struct rdma_lanes *lanes, unsigned index, uint64_t key) {
    struct rdma_lane *lane = &lanes->each[index];
    struct rdma_remote_region *known = map_get(&lane->rkeys, key);
    if (known && known->access == RDMA_NO_REGION) { /* there may be one by the next time */
        free(map_remove(&lane->rkeys, key));
        return (struct rdma_remote_region){.access = RDMA_NO_REGION};
    }
    if (known)
        return *known;
    if (lane->rkeys.count % RKEYS_BETWEEN_SWEEPS == RKEYS_BETWEEN_SWEEPS - 1)
        forget_refusals(lane);
    if (!(known = calloc(1, sizeof *known)) || !map_put(&lane->rkeys, key, known)) {
        free(known);
        return (struct rdma_remote_region){.access = RDMA_NO_ACCESS};
    }
    lane_send(lane, CONTROL_RKEY_REQUEST, 0, (uint64_t[RDMA_CONTROL_WORDS - 1]){key});
    return *known;
}

bool rdma_awaits_rkey(struct rdma_lanes *lanes, unsigned index, uint64_t key) {
    const struct rdma_remote_region *known = map_get(&lanes->each[index].rkeys, key);
    return known && known->access == RDMA_ASKED;
}

void rkeys_drop(struct rdma_lane *lane) {
    for (size_t i = 0; i < lane->rkeys.capacity; i++)
        free(lane->rkeys.slots[i].value);
    map_free(&lane->rkeys);
    map_free(&lane->exported);
}

/* ---- Buffers ---- */

struct rdma_exposure {
    struct rdma_lanes *lanes;
    struct mr *mrs[RDMA_LANES_MAX]; /* NULL for a lane that is not in the offer */
    uint16_t epochs[RDMA_LANES_MAX];
};

/* Registers the offer's range on each of these lanes that can. */
static void expose_on(struct rdma_exposure *exposure, unsigned among, const char *buffer,
                      struct rdma_offer *offer) {
    const char *start = buffer + offer->offset;
    for (unsigned rest = among; rest; rest &= rest - 1) {
        unsigned i = (unsigned)__builtin_ctz(rest);
        struct rdma_lane *lane = &exposure->lanes->each[i];
        struct mr *mr = mr_acquire(&lane->port->mr_cache, start, offer->size, NIC_REMOTE_READ);
        if (!mr)
            continue;
        exposure->mrs[i] = mr;
        exposure->epochs[i] = offer->epochs[i] = lane->epoch;
        offer->lanes |= 1U << i;
        offer->rkeys[i] =
            (struct rdma_rkey){mr->memory->address + (uintptr_t)start - mr->start, mr->memory->key};
        lane->exposures++;
        lane->port->exposures++;
    }
}

struct rdma_exposure *rdma_expose(struct rdma_lanes *lanes, const char *buffer, uint64_t offset,
                                  uint64_t size, struct rdma_offer *offer) {
    unsigned ready = rdma_lanes_ready(lanes);
    struct rdma_exposure *exposure = ready ? calloc(1, sizeof *exposure) : NULL;
    *offer = (struct rdma_offer){.offset = offset, .size = size};
    if (!exposure)
        return NULL;
    exposure->lanes = lanes;
    expose_on(exposure, ready, buffer, offer);
    if (!offer->lanes && size > MR_BLOCK) {
        offer->size = MR_BLOCK;
        expose_on(exposure, ready, buffer, offer);
    }
    if (!offer->lanes) {
        notes_fall_back(lanes->notes, "zero copy", "%s", weft_last_error());
        free(exposure);
        return NULL;
    }
    lanes_note_activity(lanes);
    return exposure;
}

void rdma_exposure_end(struct rdma_exposure *exposure, bool revoke) {
    for (unsigned i = 0; i < exposure->lanes->count; i++) {
        struct rdma_lane *lane = &exposure->lanes->each[i];
        if (!exposure->mrs[i])
            continue;
        bool current = lane->epoch == exposure->epochs[i] && lane->exposures;
        if (current && revoke) {
            lane_take_down(lane); /* the registration may be cached, and so outlast this */
        } else if (current) {
            lane->exposures--;
            lane->port->exposures--;
            lane->failures = 0;
        }
        mr_release(exposure->mrs[i]);
    }
    free(exposure);
}

struct rdma_target rdma_offer_target(struct rdma_lanes *lanes, const struct rdma_offer *offer,
                                     uint64_t offset) {
    struct rdma_target target = {0};
    unsigned ready = rdma_lanes_ready(lanes);
    if (offset < offer->offset || offset - offer->offset >= offer->size)
        return target;
    for (unsigned i = 0; i < lanes->count; i++) {
        if (!((ready & offer->lanes) >> i & 1) || offer->epochs[i] != lanes->each[i].epoch)
            continue;
        target.lanes |= 1U << i;
        target.rkeys[i] = offer->rkeys[i];
        target.rkeys[i].address += offset - offer->offset;
    }
    return target;
}

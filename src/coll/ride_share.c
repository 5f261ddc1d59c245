/* Collectives among the devices of one host. Each member has a tray in its device's memory, which
 * the others map. In a round, each loads its tray and then takes from the others', so no member
 * touches another's buffers. Between these steps the hosts meet, by counters on their desks: a
 * kernel that waited would never end where two members share a device.
 *
 * A member that cannot take part, as one with host memory, does nothing special: it begins the call
 * on the desks. The others see that, and follow it through the host. */
#include <pthread.h>
#include <stdlib.h>

#include "coll/node_state.h"
#include "coll/ride_state.h"
#include "proto/peer.h"

#define TRAY (32 * MIB)
#define ONE_SHOT (256 * KIB) /* up to this, reading all trays costs less than one more meeting */
#define PATH "cuda ipc"

enum { MEMBERS = REDUCE_INPUTS, STEP_BITS = 24, GRAIN = 256 };

struct offer {
    uint64_t signature;
    uint64_t sends[MEMBERS]; /* in bytes */
    struct device_share tray;
    uint64_t address;
    int ordinal;
};

_Static_assert(sizeof(struct offer) <= sizeof((struct desk *)0)->offer, "an offer fits a desk");

enum task { OFFER, LOAD, TAKE, GATHER };

struct share {
    struct share *next; /* among the spares */
    struct device *device;
    struct offer own;
    void *event;
    /* Of the ride that runs. */
    enum task task; /* the last that was begun */
    bool busy;      /* the device is at it */
    bool sliced;    /* two shots: each member reduces one slice, and the others gather that */
    uint64_t step;  /* our counter: the call's number, and how many tasks are done */
    uint64_t longest, stride, before; /* of a parcel: in all, in a round, and in earlier rounds */
    char *trays[MEMBERS];
    struct device_import *imports[MEMBERS];
};

/* ---- Trays are never freed: others keep them mapped ---- */

static pthread_mutex_t spares_lock = PTHREAD_MUTEX_INITIALIZER;
static struct share *spares;

struct share *share_take(struct device *device) {
    pthread_mutex_lock(&spares_lock);
    struct share **link = &spares;
    while (*link && (*link)->device != device)
        link = &(*link)->next;
    struct share *share = *link;
    if (share)
        *link = share->next;
    pthread_mutex_unlock(&spares_lock);
    if (share || !kernels_ready(device) || !device_stall_begin(false))
        return share;
    void *tray = NULL;
    share = calloc(1, sizeof *share);
    bool made = share && device->ops->allocate(device, TRAY, false, &tray) == WEFT_OK;
    device_stall_end();
    if (!made) {
        free(share);
        return NULL;
    }
    share->device = device;
    share->own.address = (uintptr_t)tray;
    share->own.ordinal = device->ordinal;
    (void)device_export(device, tray, &share->own.tray);
    return share;
}

void share_give_back(struct share *share) {
    if (!share)
        return;
    pthread_mutex_lock(&spares_lock);
    share->next = spares;
    spares = share;
    pthread_mutex_unlock(&spares_lock);
}

/* ---- The device's work ---- */

static uint64_t part_of(uint64_t bytes, uint64_t before, uint64_t most) {
    return min_u64(bytes - min_u64(before, bytes), most);
}

/* This round's part. */
static struct copy_runs runs_of(const struct ride *ride, const struct share *share,
                                struct parcel parcel) {
    parcel.offset += share->before;
    char *address = ride_address(ride, parcel);
    return (struct copy_runs){address, address, part_of(parcel.bytes, share->before, share->stride),
                              .count = 1};
}

static char *slot_of(const struct ride *ride, const struct share *share, int from, int to) {
    return share->trays[from] + (ride->addressed ? (uint64_t)to * share->stride : 0);
}

/* Of a round of a two-shot reduction: where a member's slice begins. */
static uint64_t slice_start(const struct share *share, int member, int size) {
    uint64_t bytes = part_of(share->longest, share->before, share->stride);
    return min_u64(bytes, round_up(bytes / (uint64_t)size + 1, GRAIN) * (uint64_t)member);
}

static weft_status reduce(const struct ride *ride, const struct share *share, int me, int size) {
    const struct call *call = ride->call;
    struct copy_runs result = runs_of(ride, share, ride->takes[me]);
    uint64_t first = share->sliced ? slice_start(share, me, size) : 0;
    uint64_t end = share->sliced ? slice_start(share, me + 1, size) : result.size;
    struct reduce_job job = {.to = share->sliced ? share->trays[me] + first : result.to,
                             .also = share->sliced && result.size ? result.to + first : NULL,
                             .count = (end - first) / call->element,
                             .size = (uint32_t)call->element,
                             .type = call->shape.type,
                             .reduction = call->shape.reduction};
    for (int member = 0; member < size && (share->sliced || ride->takes[member].bytes); member++)
        job.from[job.inputs++] = member == me && !share->sliced
                                     ? runs_of(ride, share, ride->sends[me]).from
                                     : slot_of(ride, share, member, me) + first;
    return kernels_reduce(share->device, job);
}

static weft_status begin_task(const struct ride *ride, const struct share *share) {
    int me = ride->call->team->rank;
    int size = ride->call->team->size;
    if (share->task == TAKE && ride->call->spec.call.reducer)
        return reduce(ride, share, me, size);
    struct copy_runs list[MEMBERS];
    size_t count = 0;
    for (int member = 0; member < size; member++) {
        struct copy_runs runs =
            runs_of(ride, share, (share->task == LOAD ? ride->sends : ride->takes)[member]);
        if (share->task == LOAD) {
            runs.to = slot_of(ride, share, me, member);
            if ((member == me && !share->sliced) || (count && !ride->addressed))
                continue;
        } else if (share->task == TAKE) {
            runs.from = member == me ? runs_of(ride, share, ride->sends[me]).from
                                     : slot_of(ride, share, member, me);
        } else if (runs.size) {
            uint64_t first = slice_start(share, member, size);
            runs.to += first;
            runs.from = share->trays[member] + first;
            runs.size = member == me ? 0 : slice_start(share, member + 1, size) - first;
        }
        if (runs.size && runs.to != runs.from)
            list[count++] = runs;
    }
    return kernels_copy(share->device, share->device->stream, list, count);
}

/* ---- Meeting ---- */

static void publish(const struct ride *ride, uint64_t step) {
    /* Pairs with the load in has_reached(). */
    atomic_store_explicit(&ride->call->team->node->own->step, step, memory_order_release);
}

static uint64_t first_step(const struct ride *ride) {
    return (ride->call->number + 1) << STEP_BITS;
}

static bool has_reached(const weft_team *team, int member) {
    return atomic_load_explicit(&node_desk(team->node, member)->step, memory_order_acquire) >=
           team->line->share->step;
}

/* A member that began on the desks. It may be in a later call by now, and so this comes after any
 * look at its counter or its offer. After the first load, no member leaves any more. */
static int find_absentee(const struct ride *ride) {
    const weft_team *team = ride->call->team;
    atomic_thread_fence(memory_order_acquire);
    for (int member = 0; member < team->size; member++)
        if (member != team->rank && node_has_begun(team->node, member, ride->call->number))
            return member;
    return -1;
}

static void let_go(struct share *share) {
    for (int member = 0; member < MEMBERS; member++) {
        device_import_release(share->imports[member]);
        share->imports[member] = NULL;
    }
}

static enum ride_outcome decline(struct ride *ride, const char *why, int member) {
    weft_team *team = ride->call->team;
    notes_fall_back(&team->notes, PATH, "%s %s", team_name(team, member).text, why);
    if (ride->phase == RIDE_SHARING)
        let_go(team->line->share);
    return RIDE_DECLINED;
}

static enum ride_outcome accept_offers(struct ride *ride, struct share *share,
                                       const struct offer *offers) {
    struct call *call = ride->call;
    int me = call->team->rank;
    int size = call->team->size;
    struct device *device = share->device;
    share->longest = share->before = 0;
    for (int member = 0; member < size; member++) {
        const struct offer *offer = &offers[member];
        if (offer->signature != call->signature.sent) {
            call_disagrees(call, member, offer->signature);
            return RIDE_FAILED;
        }
        if (member != me && offer->sends[me] != ride->takes[member].bytes) {
            call_miscounted(call, member, offer->sends[me], ride->takes[member].bytes);
            return RIDE_FAILED;
        }
        for (int to = 0; to < size; to++)
            share->longest = max_u64(share->longest, offer->sends[to]);
        /* Mapping turns peer access on, and fails where there is none. */
        if (offer->tray.process == share->own.tray.process && offer->ordinal != device->ordinal)
            return decline(ride, "has another device in this very process", member);
        if (call->team->members[member].peer && member != me)
            call->team->members[member].peer->device_process = offer->tray.process;
        share->trays[member] = member == me ? (char *)(uintptr_t)offer->address
                                            : device_import(device, &offer->tray, offer->address,
                                                            TRAY, &share->imports[member]);
        if (!share->trays[member])
            return decline(ride, "cannot be mapped here; is there no peer access?", member);
    }
    enum coll_kind kind = call->spec.call.kind;
    share->stride = ride->addressed ? TRAY / (uint64_t)size / GRAIN * GRAIN : TRAY;
    share->sliced =
        (kind == COLL_ALLREDUCE || kind == COLL_REDUCE) && size > 2 && share->longest > ONE_SHOT;
    return RIDE_MOVED;
}

static enum ride_outcome meet(struct ride *ride, struct share *share) {
    weft_team *team = ride->call->team;
    struct offer offers[MEMBERS];
    bool all = true;
    for (int member = 0; member < team->size && all; member++)
        all = has_reached(team, member);
    for (int member = 0; member < team->size && all && share->task == OFFER; member++)
        memcpy(&offers[member], node_desk(team->node, member)->offer, sizeof *offers);
    int absentee = share->step <= first_step(ride) + 2 ? find_absentee(ride) : -1;
    if (absentee >= 0)
        return decline(ride, "has host memory in the call, or cannot share its device's", absentee);
    if (!all)
        return RIDE_STUCK;
    return share->task == OFFER ? accept_offers(ride, share, offers) : RIDE_MOVED;
}

/* ---- The ride ---- */

bool share_suits(const struct ride *ride) {
    const struct call *call = ride->call;
    return ride->all_there && call->element && call->team->size <= MEMBERS &&
           node_drives(call->ride ? ride->driver : call->driver) && !call->shape.reducer.reduce &&
           (!call->spec.call.reducer ||
            kernels_can_reduce(call->shape.type, call->shape.reduction));
}

enum ride_outcome share_begin(struct ride *ride) {
    weft_team *team = ride->call->team;
    struct share *share = team->line->share;
    if (!list_empty(&team->node->jobs))
        return RIDE_STUCK;
    if (team->node->state != NODE_READY)
        return RIDE_DECLINED;
    if (!kernels_ready(ride->device))
        return decline(ride, "has no kernels for its device", team->rank);
    if (!share || share->device != ride->device)
        return decline(ride, "could not yet allocate memory on this device", team->rank);
    share->own.signature = ride->call->signature.sent;
    for (int member = 0; member < team->size; member++)
        share->own.sends[member] = ride->sends[member].bytes;
    memcpy(team->node->own->offer, &share->own, sizeof share->own);
    share->task = OFFER;
    share->busy = false;
    publish(ride, share->step = first_step(ride) + 1);
    ride->phase = RIDE_SHARING;
    return RIDE_MOVED;
}

enum ride_outcome share_advance(struct ride *ride) {
    weft_team *team = ride->call->team;
    struct share *share = team->line->share;
    struct device *device = share->device;
    weft_status status = share->busy ? device->ops->test(device, share->event) : WEFT_OK;
    if (status != WEFT_OK)
        return status == WEFT_PENDING ? RIDE_STUCK : ride_fail(ride, status);
    if (share->busy)
        publish(ride, ++share->step);
    share->busy = false;
    enum ride_outcome outcome = meet(ride, share);
    if (outcome != RIDE_MOVED)
        return outcome;
    if (share->task++ == (share->sliced ? GATHER : TAKE)) {
        share->task = LOAD;
        share->before += share->stride;
    }
    if (share->before && share->before >= share->longest) {
        notes_use(&team->notes, PATH, "for calls in which all members have device memory");
        notes_count(&team->notes, PATH, share->longest);
        let_go(share);
        return RIDE_DONE;
    }
    share->busy = true;
    status = begin_task(ride, share);
    if (status == WEFT_OK)
        status = device->ops->record(device, device->stream, &share->event);
    return status == WEFT_OK ? RIDE_MOVED : ride_fail(ride, status);
}

/* Our tray may serve another team next. With the counter set back, a member that is still reading
 * it cannot pass its next meeting, and so takes nothing of that for a result. */
void share_stop(struct ride *ride) {
    struct share *share = ride->call->team->line->share;
    publish(ride, first_step(ride));
    (void)share->device->ops->finish(share->device, share->device->stream);
    let_go(share);
}

int share_awaited(struct ride *ride, int *ranks, int room) {
    const weft_team *team = ride->call->team;
    int count = 0;
    for (int member = 0; member < team->size && count < room; member++)
        if (!has_reached(team, member))
            ranks[count++] = member;
    return find_absentee(ride) < 0 ? count : 0;
}

/* Collectives among the devices of one host. Each member has a IPC scratch buffer in its device's
 * memory, which the others map. In a round, each loads its IPC scratch buffer and then takes from
 * the others', so no member touches another's buffers. Between these steps the hosts meet, by
 * counters on their desks: a kernel that waited would never end where two members share a device.
 *
 * A member that cannot take part, as one with host memory, does nothing special: it begins the call
 * on the desks. The others see that, and follow it through the host. */
#include <pthread.h>
#include <stdlib.h>

#include "coll/gpu/state.h"
#include "coll/shm/engine.h"
#include "core/peer.h"

#define IPC_SCRATCH (32 * MIB)
#define ONE_SHOT                                                                                   \
    (256 * KIB) /* up to this, reading all IPC scratch buffers costs less than one more meeting */
#define PATH "cuda ipc"

enum { MEMBERS = REDUCE_INPUTS, STEP_BITS = 24, GRAIN = 256 };

struct offer {
    uint64_t signature;
    uint64_t sends[MEMBERS]; /* in bytes */
    struct device_share ipc_scratch;
    uint64_t address;
    int ordinal;
};

_Static_assert(sizeof(struct offer) <= sizeof((struct gpu_mailbox *)0)->offer, "an offer must fit");

enum task { OFFER, LOAD, TAKE, GATHER };

struct share {
    struct share *next; /* among the spares */
    struct device *device;
    struct offer own;
    void *event;
    /* Of the GPU task that runs. */
    enum task task; /* the last that was begun */
    bool busy;      /* the device is at it */
    bool sliced;    /* two shots: each member reduces one slice, and the others gather that */
    uint64_t step;  /* our counter: the call's number, and how many tasks are done */
    uint64_t longest, stride, before; /* of a block: in all, in a round, and in earlier rounds */
    char *ipc_scratches[MEMBERS];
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
    void *ipc_scratch = NULL;
    share = calloc(1, sizeof *share);
    bool made = share && device->ops->allocate(device, IPC_SCRATCH, false, &ipc_scratch) == WEFT_OK;
    device_stall_end();
    if (!made) {
        free(share);
        return NULL;
    }
    share->device = device;
    share->own.address = (uintptr_t)ipc_scratch;
    share->own.ordinal = device->ordinal;
    (void)device_export(device, ipc_scratch, &share->own.ipc_scratch);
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

/* This round's part of the block for `member`, as a copy onto itself. */
static struct copy_runs sent_part(const struct gpu_task *gpu_task, const struct share *share,
                                  int member) {
    char *address = (char *)((uintptr_t)gpu_task_source(gpu_task, member) + share->before);
    uint64_t bytes = part_of(gpu_task->sends[member].bytes, share->before, share->stride);
    return (struct copy_runs){.to = address, .from = address, .size = bytes, .count = 1};
}

/* The same for the block from `member`. */
static struct copy_runs received_part(const struct gpu_task *gpu_task, const struct share *share,
                                      int member) {
    char *address = (char *)((uintptr_t)gpu_task_target(gpu_task, member) + share->before);
    uint64_t bytes = part_of(gpu_task->takes[member].bytes, share->before, share->stride);
    return (struct copy_runs){.to = address, .from = address, .size = bytes, .count = 1};
}

static char *slot_of(const struct gpu_task *gpu_task, const struct share *share, int from, int to) {
    return share->ipc_scratches[from] +
           (gpu_task->call->map.sends.per_member ? (uint64_t)to * share->stride : 0);
}

/* Of a round of a two-shot reduction: where a member's slice begins. */
static uint64_t slice_start(const struct share *share, int member, int size) {
    uint64_t bytes = part_of(share->longest, share->before, share->stride);
    return min_u64(bytes, round_up(bytes / (uint64_t)size + 1, GRAIN) * (uint64_t)member);
}

static weft_status reduce(const struct gpu_task *gpu_task, const struct share *share, int me,
                          int size) {
    const struct call *call = gpu_task->call;
    struct copy_runs result = received_part(gpu_task, share, me);
    uint64_t first = share->sliced ? slice_start(share, me, size) : 0;
    uint64_t end = share->sliced ? slice_start(share, me + 1, size) : result.size;
    struct reduce_job job = {.to = share->sliced ? share->ipc_scratches[me] + first : result.to,
                             .also = share->sliced && result.size ? result.to + first : NULL,
                             .count = (end - first) / call->element,
                             .size = (uint32_t)call->element,
                             .type = call->shape.type,
                             .reduction = call->shape.reduction};
    for (int member = 0; member < size && (share->sliced || gpu_task->takes[member].bytes);
         member++)
        job.from[job.inputs++] = member == me && !share->sliced
                                     ? sent_part(gpu_task, share, me).from
                                     : slot_of(gpu_task, share, member, me) + first;
    return kernels_reduce(share->device, job);
}

static weft_status begin_task(const struct gpu_task *gpu_task, const struct share *share) {
    int me = gpu_task->call->team->rank;
    int size = gpu_task->call->team->size;
    if (share->task == TAKE && gpu_task->call->spec.call.reducer)
        return reduce(gpu_task, share, me, size);
    struct copy_runs list[MEMBERS];
    size_t count = 0;
    for (int member = 0; member < size; member++) {
        struct copy_runs runs = share->task == LOAD ? sent_part(gpu_task, share, member)
                                                    : received_part(gpu_task, share, member);
        if (share->task == LOAD) {
            runs.to = slot_of(gpu_task, share, me, member);
            if ((member == me && !share->sliced) ||
                (count && !gpu_task->call->map.sends.per_member))
                continue;
        } else if (share->task == TAKE) {
            runs.from = member == me ? sent_part(gpu_task, share, me).from
                                     : slot_of(gpu_task, share, member, me);
        } else if (runs.size) {
            uint64_t first = slice_start(share, member, size);
            runs.to += first;
            runs.from = share->ipc_scratches[member] + first;
            runs.size = member == me ? 0 : slice_start(share, member + 1, size) - first;
        }
        if (runs.size && runs.to != runs.from)
            list[count++] = runs;
    }
    return kernels_copy(share->device, share->device->stream, list, count);
}

/* ---- Meeting ---- */

static struct gpu_mailbox *mailbox_of(const weft_team *team, int member) {
    return node_gpu_mailbox(team->node, member);
}

static void publish(const struct gpu_task *gpu_task, uint64_t step) {
    const weft_team *team = gpu_task->call->team;
    /* Pairs with the load in has_reached(). */
    atomic_store_explicit(&mailbox_of(team, team->rank)->counter, step, memory_order_release);
}

static uint64_t first_step(const struct gpu_task *gpu_task) {
    return (gpu_task->call->number + 1) << STEP_BITS;
}

static bool has_reached(const weft_team *team, int member) {
    return atomic_load_explicit(&mailbox_of(team, member)->counter, memory_order_acquire) >=
           team->line->share->step;
}

/* A member that began on the desks. It may be in a later call by now, and so this comes after any
 * look at its counter or its offer. After the first load, no member leaves any more. */
static int find_absentee(const struct gpu_task *gpu_task) {
    const weft_team *team = gpu_task->call->team;
    atomic_thread_fence(memory_order_acquire);
    for (int member = 0; member < team->size; member++)
        if (member != team->rank && node_has_begun(team->node, member, gpu_task->call->number))
            return member;
    return -1;
}

static void let_go(struct share *share) {
    for (int member = 0; member < MEMBERS; member++) {
        device_import_release(share->imports[member]);
        share->imports[member] = NULL;
    }
}

static enum gpu_task_outcome decline(struct gpu_task *gpu_task, const char *why, int member) {
    weft_team *team = gpu_task->call->team;
    notes_fall_back(&team->notes, PATH, "%s %s", team_name(team, member).text, why);
    if (gpu_task->phase == TASK_SHARING)
        let_go(team->line->share);
    return TASK_DECLINED;
}

static enum gpu_task_outcome accept_offers(struct gpu_task *gpu_task, struct share *share,
                                           const struct offer *offers) {
    struct call *call = gpu_task->call;
    int me = call->team->rank;
    int size = call->team->size;
    struct device *device = share->device;
    share->longest = share->before = 0;
    for (int member = 0; member < size; member++) {
        const struct offer *offer = &offers[member];
        if (offer->signature != call->signature.sent) {
            call_disagrees(call, member, offer->signature);
            return TASK_FAILED;
        }
        if (member != me && offer->sends[me] != gpu_task->takes[member].bytes) {
            call_miscounted(call, member, offer->sends[me], gpu_task->takes[member].bytes);
            return TASK_FAILED;
        }
        for (int to = 0; to < size; to++)
            share->longest = max_u64(share->longest, offer->sends[to]);
        /* Mapping turns peer access on, and fails where there is none. */
        if (offer->ipc_scratch.process == share->own.ipc_scratch.process &&
            offer->ordinal != device->ordinal)
            return decline(gpu_task, "has another device in this very process", member);
        if (call->team->members[member].peer && member != me)
            call->team->members[member].peer->device_process = offer->ipc_scratch.process;
        share->ipc_scratches[member] =
            member == me ? (char *)(uintptr_t)offer->address
                         : device_import(device, &offer->ipc_scratch, offer->address, IPC_SCRATCH,
                                         &share->imports[member]);
        if (!share->ipc_scratches[member])
            return decline(gpu_task, "cannot be mapped here; is there no peer access?", member);
    }
    enum coll_kind kind = call->spec.call.kind;
    share->stride = gpu_task->call->map.sends.per_member
                        ? IPC_SCRATCH / (uint64_t)size / GRAIN * GRAIN
                        : IPC_SCRATCH;
    share->sliced =
        (kind == COLL_ALLREDUCE || kind == COLL_REDUCE) && size > 2 && share->longest > ONE_SHOT;
    return TASK_MOVED;
}

static enum gpu_task_outcome meet(struct gpu_task *gpu_task, struct share *share) {
    weft_team *team = gpu_task->call->team;
    struct offer offers[MEMBERS];
    bool all = true;
    for (int member = 0; member < team->size && all; member++)
        all = has_reached(team, member);
    for (int member = 0; member < team->size && all && share->task == OFFER; member++)
        memcpy(&offers[member], mailbox_of(team, member)->offer, sizeof *offers);
    int absentee = share->step <= first_step(gpu_task) + 2 ? find_absentee(gpu_task) : -1;
    if (absentee >= 0)
        return decline(gpu_task, "has host memory in the call, or cannot share its device's",
                       absentee);
    if (!all)
        return TASK_STUCK;
    return share->task == OFFER ? accept_offers(gpu_task, share, offers) : TASK_MOVED;
}

/* ---- The GPU task ---- */

bool share_suits(const struct gpu_task *gpu_task) {
    const struct call *call = gpu_task->call;
    return gpu_task->all_there && call->element && call->team->size <= MEMBERS &&
           node_drives(call->gpu_task ? gpu_task->driver : call->driver) &&
           !call->shape.reducer.reduce &&
           (!call->spec.call.reducer ||
            kernels_can_reduce(call->shape.type, call->shape.reduction));
}

enum gpu_task_outcome share_begin(struct gpu_task *gpu_task) {
    weft_team *team = gpu_task->call->team;
    struct share *share = team->line->share;
    if (!node_is_idle(team->node))
        return TASK_STUCK;
    if (!node_is_ready(team->node))
        return TASK_DECLINED;
    if (!kernels_ready(gpu_task->device))
        return decline(gpu_task, "has no kernels for its device", team->rank);
    if (!share || share->device != gpu_task->device)
        return decline(gpu_task, "could not yet allocate memory on this device", team->rank);
    share->own.signature = gpu_task->call->signature.sent;
    for (int member = 0; member < team->size; member++)
        share->own.sends[member] = gpu_task->sends[member].bytes;
    memcpy(mailbox_of(team, team->rank)->offer, &share->own, sizeof share->own);
    share->task = OFFER;
    share->busy = false;
    publish(gpu_task, share->step = first_step(gpu_task) + 1);
    gpu_task->phase = TASK_SHARING;
    return TASK_MOVED;
}

enum gpu_task_outcome share_advance(struct gpu_task *gpu_task) {
    weft_team *team = gpu_task->call->team;
    struct share *share = team->line->share;
    struct device *device = share->device;
    weft_status status = share->busy ? device->ops->test(device, share->event) : WEFT_OK;
    if (status != WEFT_OK)
        return status == WEFT_PENDING ? TASK_STUCK : gpu_task_fail(gpu_task, status);
    if (share->busy)
        publish(gpu_task, ++share->step);
    share->busy = false;
    enum gpu_task_outcome outcome = meet(gpu_task, share);
    if (outcome != TASK_MOVED)
        return outcome;
    if (share->task++ == (share->sliced ? GATHER : TAKE)) {
        share->task = LOAD;
        share->before += share->stride;
    }
    if (share->before && share->before >= share->longest) {
        notes_use(&team->notes, PATH, "for calls in which all members have device memory");
        notes_count(&team->notes, PATH, share->longest);
        let_go(share);
        return TASK_DONE;
    }
    share->busy = true;
    status = begin_task(gpu_task, share);
    if (status == WEFT_OK)
        status = device->ops->record(device, device->stream, &share->event);
    return status == WEFT_OK ? TASK_MOVED : gpu_task_fail(gpu_task, status);
}

/* Our IPC scratch buffer may serve another team next. With the counter set back, a member that is
 * still reading it cannot pass its next meeting, and so takes nothing of that for a result. */
void share_stop(struct gpu_task *gpu_task) {
    struct share *share = gpu_task->call->team->line->share;
    publish(gpu_task, first_step(gpu_task));
    (void)share->device->ops->finish(share->device, share->device->stream);
    let_go(share);
}

int share_awaited(struct gpu_task *gpu_task, int *ranks, int room) {
    const weft_team *team = gpu_task->call->team;
    int count = 0;
    for (int member = 0; member < team->size && count < room; member++)
        if (!has_reached(team, member))
            ranks[count++] = member;
    return find_absentee(gpu_task) < 0 ? count : 0;
}

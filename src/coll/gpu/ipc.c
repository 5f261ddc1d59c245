/* Collectives among the devices of one host, by CUDA IPC. Each member has a scratch buffer in its
 * device's memory, which the others map. A call goes in chunks. For each, a member loads its
 * scratch buffer and then reads those of the others, so no member touches another's own buffers.
 * Between these actions the hosts synchronize, by counters in the shared-memory engine's mailboxes:
 * a kernel that waited would never end where two members share a device.
 *
 * A member that cannot take part, such as one with host memory, does nothing special: it begins the
 * call in the shared-memory engine. The others see that, and go through the host too. */
#include <pthread.h>
#include <stdlib.h>

#include "coll/gpu/state.h"
#include "coll/shm/engine.h"
#include "core/peer.h"

#define SCRATCH_SIZE (32 * MIB)
/* Up to this size, reading all scratch buffers whole costs less than one more synchronization. */
#define ONE_SHOT (256 * KIB)
#define PATH "cuda ipc"

enum { MEMBERS = REDUCE_INPUTS, COUNTER_BITS = 24, GRAIN = 256 };

struct ipc_offer {
    uint64_t signature;
    uint64_t sends[MEMBERS]; /* in bytes */
    struct device_allocation scratch;
    uint64_t address;
    int ordinal;
};

_Static_assert(sizeof(struct ipc_offer) <= sizeof((struct gpu_mailbox *)0)->offer,
               "an offer must fit");

enum ipc_action { OFFER, LOAD, RECEIVE, GATHER };

struct ipc_state {
    struct ipc_state *next; /* among the spares */
    struct device *device;
    struct ipc_offer own;
    void *event;
    /* Of the task that is running. */
    enum ipc_action action; /* the last that was begun */
    bool busy;              /* the device is still doing it */
    bool sliced;      /* two shots: each member reduces one slice, and the others gather that */
    uint64_t counter; /* the call's number, and how many actions are done */
    uint64_t longest, stride,
        before; /* bytes of a block: in all, in a chunk, and in earlier chunks */
    char *scratches[MEMBERS];
    struct device_import *imports[MEMBERS];
};

/* ---- Scratch buffers. They are never freed, since others keep them mapped. ---- */

static pthread_mutex_t spares_lock = PTHREAD_MUTEX_INITIALIZER;
static struct ipc_state *spares;

struct ipc_state *ipc_acquire(struct device *device) {
    pthread_mutex_lock(&spares_lock);
    struct ipc_state **link = &spares;
    while (*link && (*link)->device != device)
        link = &(*link)->next;
    struct ipc_state *ipc = *link;
    if (ipc)
        *link = ipc->next;
    pthread_mutex_unlock(&spares_lock);
    if (ipc || !kernels_ready(device) || !device_sync_begin(false))
        return ipc;
    void *scratch = NULL;
    ipc = calloc(1, sizeof *ipc);
    bool made = ipc && device->ops->allocate(device, SCRATCH_SIZE, false, &scratch) == WEFT_OK;
    device_sync_end();
    if (!made) {
        free(ipc);
        return NULL;
    }
    ipc->device = device;
    ipc->own.address = (uintptr_t)scratch;
    ipc->own.ordinal = device->ordinal;
    (void)device_export(device, scratch, &ipc->own.scratch);
    return ipc;
}

void ipc_release(struct ipc_state *ipc) {
    if (!ipc)
        return;
    pthread_mutex_lock(&spares_lock);
    ipc->next = spares;
    spares = ipc;
    pthread_mutex_unlock(&spares_lock);
}

/* ---- The device's work ---- */

static uint64_t part_of(uint64_t bytes, uint64_t before, uint64_t most) {
    return min_u64(bytes - min_u64(before, bytes), most);
}

/* This chunk of the block for `member`, as a copy onto itself. */
static struct copy_runs sent_part(const struct gpu_task *task, const struct ipc_state *ipc,
                                  int member) {
    char *address = (char *)((uintptr_t)gpu_task_source(task, member) + ipc->before);
    uint64_t bytes = part_of(task->sends[member].bytes, ipc->before, ipc->stride);
    return (struct copy_runs){.to = address, .from = address, .size = bytes, .count = 1};
}

/* The same for the block from `member`. */
static struct copy_runs received_part(const struct gpu_task *task, const struct ipc_state *ipc,
                                      int member) {
    char *address = (char *)((uintptr_t)gpu_task_target(task, member) + ipc->before);
    uint64_t bytes = part_of(task->receives[member].bytes, ipc->before, ipc->stride);
    return (struct copy_runs){.to = address, .from = address, .size = bytes, .count = 1};
}

static char *scratch_block(const struct gpu_task *task, const struct ipc_state *ipc, int from,
                           int to) {
    return ipc->scratches[from] +
           (task->call->map.sends.per_member ? (uint64_t)to * ipc->stride : 0);
}

/* Where a member's slice begins in this chunk of a two-shot reduction. */
static uint64_t slice_start(const struct ipc_state *ipc, int member, int size) {
    uint64_t bytes = part_of(ipc->longest, ipc->before, ipc->stride);
    return min_u64(bytes, round_up(bytes / (uint64_t)size + 1, GRAIN) * (uint64_t)member);
}

static weft_status reduce(const struct gpu_task *task, const struct ipc_state *ipc, int me,
                          int size) {
    const struct call *call = task->call;
    struct copy_runs result = received_part(task, ipc, me);
    uint64_t first = ipc->sliced ? slice_start(ipc, me, size) : 0;
    uint64_t end = ipc->sliced ? slice_start(ipc, me + 1, size) : result.size;
    struct reduce_args args = {.to = ipc->sliced ? ipc->scratches[me] + first : result.to,
                               .also = ipc->sliced && result.size ? result.to + first : NULL,
                               .count = (end - first) / call->element,
                               .size = (uint32_t)call->element,
                               .type = call->shape.type,
                               .reduction = call->shape.reduction};
    for (int member = 0; member < size && (ipc->sliced || task->receives[member].bytes); member++)
        args.from[args.inputs++] = member == me && !ipc->sliced
                                       ? sent_part(task, ipc, me).from
                                       : scratch_block(task, ipc, member, me) + first;
    return kernels_reduce(ipc->device, args);
}

static weft_status begin_action(const struct gpu_task *task, const struct ipc_state *ipc) {
    int me = task->call->team->rank;
    int size = task->call->team->size;
    if (ipc->action == RECEIVE && task->call->spec.call.reducer)
        return reduce(task, ipc, me, size);
    struct copy_runs list[MEMBERS];
    size_t count = 0;
    for (int member = 0; member < size; member++) {
        struct copy_runs runs =
            ipc->action == LOAD ? sent_part(task, ipc, member) : received_part(task, ipc, member);
        if (ipc->action == LOAD) {
            runs.to = scratch_block(task, ipc, me, member);
            if ((member == me && !ipc->sliced) || (count && !task->call->map.sends.per_member))
                continue;
        } else if (ipc->action == RECEIVE) {
            runs.from =
                member == me ? sent_part(task, ipc, me).from : scratch_block(task, ipc, member, me);
        } else if (runs.size) {
            uint64_t first = slice_start(ipc, member, size);
            runs.to += first;
            runs.from = ipc->scratches[member] + first;
            runs.size = member == me ? 0 : slice_start(ipc, member + 1, size) - first;
        }
        if (runs.size && runs.to != runs.from)
            list[count++] = runs;
    }
    return kernels_copy(ipc->device, ipc->device->stream, list, count);
}

/* ---- Synchronizing ---- */

static struct gpu_mailbox *mailbox_of(const weft_team *team, int member) {
    return shm_engine_mailbox(team->shm, member);
}

static void publish(const struct gpu_task *task, uint64_t counter) {
    const weft_team *team = task->call->team;
    /* Pairs with the load in has_reached(). */
    atomic_store_explicit(&mailbox_of(team, team->rank)->counter, counter, memory_order_release);
}

static uint64_t first_count(const struct gpu_task *task) {
    return (task->call->number + 1) << COUNTER_BITS;
}

static bool has_reached(const weft_team *team, int member) {
    return atomic_load_explicit(&mailbox_of(team, member)->counter, memory_order_acquire) >=
           team->gpu_queue->ipc->counter;
}

/* Finds a member that began this call in the shared-memory engine, or returns -1. That member may
 * be in a later call by now, so call this after reading its counter or its offer. Once all have
 * loaded their first chunk, no member can fall back any more. */
static int find_host_member(const struct gpu_task *task) {
    const weft_team *team = task->call->team;
    atomic_thread_fence(memory_order_acquire);
    for (int member = 0; member < team->size; member++)
        if (member != team->rank && shm_engine_has_begun(team->shm, member, task->call->number))
            return member;
    return -1;
}

static void release_imports(struct ipc_state *ipc) {
    for (int member = 0; member < MEMBERS; member++) {
        device_import_release(ipc->imports[member]);
        ipc->imports[member] = NULL;
    }
}

static enum gpu_task_outcome decline(struct gpu_task *task, const char *why, int member) {
    weft_team *team = task->call->team;
    notes_fall_back(&team->notes, PATH, "%s %s", team_name(team, member).text, why);
    if (task->state == TASK_ON_IPC)
        release_imports(team->gpu_queue->ipc);
    return TASK_DECLINED;
}

static enum gpu_task_outcome accept_offers(struct gpu_task *task, struct ipc_state *ipc,
                                           const struct ipc_offer *offers) {
    struct call *call = task->call;
    int me = call->team->rank;
    int size = call->team->size;
    struct device *device = ipc->device;
    ipc->longest = ipc->before = 0;
    for (int member = 0; member < size; member++) {
        const struct ipc_offer *offer = &offers[member];
        if (offer->signature != call->signature.sent) {
            call_disagrees(call, member, offer->signature);
            return TASK_FAILED;
        }
        if (member != me && offer->sends[me] != task->receives[member].bytes) {
            call_miscounted(call, member, offer->sends[me], task->receives[member].bytes);
            return TASK_FAILED;
        }
        for (int to = 0; to < size; to++)
            ipc->longest = max_u64(ipc->longest, offer->sends[to]);
        /* Mapping turns peer access on, and fails where there is none. */
        if (offer->scratch.process == ipc->own.scratch.process && offer->ordinal != device->ordinal)
            return decline(task, "has another device in this very process", member);
        if (team_opened_peer(call->team, member) && member != me)
            team_opened_peer(call->team, member)->device_process = offer->scratch.process;
        ipc->scratches[member] = member == me
                                     ? (char *)(uintptr_t)offer->address
                                     : device_import(device, &offer->scratch, offer->address,
                                                     SCRATCH_SIZE, &ipc->imports[member]);
        if (!ipc->scratches[member])
            return decline(task, "cannot be mapped here; is there no peer access?", member);
    }
    enum coll_kind kind = call->spec.call.kind;
    ipc->stride = task->call->map.sends.per_member ? SCRATCH_SIZE / (uint64_t)size / GRAIN * GRAIN
                                                   : SCRATCH_SIZE;
    ipc->sliced =
        (kind == COLL_ALLREDUCE || kind == COLL_REDUCE) && size > 2 && ipc->longest > ONE_SHOT;
    return TASK_MOVED;
}

static enum gpu_task_outcome synchronize(struct gpu_task *task, struct ipc_state *ipc) {
    weft_team *team = task->call->team;
    struct ipc_offer offers[MEMBERS];
    bool all = true;
    for (int member = 0; member < team->size && all; member++)
        all = has_reached(team, member);
    for (int member = 0; member < team->size && all && ipc->action == OFFER; member++)
        memcpy(&offers[member], mailbox_of(team, member)->offer, sizeof *offers);
    int host_member = ipc->counter <= first_count(task) + 2 ? find_host_member(task) : -1;
    if (host_member >= 0)
        return decline(task, "has host memory in the call, or cannot share its device's",
                       host_member);
    if (!all)
        return TASK_STUCK;
    return ipc->action == OFFER ? accept_offers(task, ipc, offers) : TASK_MOVED;
}

/* ---- The GPU task ---- */

bool ipc_suits(const struct gpu_task *task) {
    const struct call *call = task->call;
    return task->all_on_device && call->element && call->team->size <= MEMBERS &&
           shm_engine_drives(call->gpu_task ? task->driver : call->driver) &&
           !call->shape.reducer.reduce &&
           (!call->spec.call.reducer ||
            kernels_can_reduce(call->shape.type, call->shape.reduction));
}

enum gpu_task_outcome ipc_begin(struct gpu_task *task) {
    weft_team *team = task->call->team;
    struct ipc_state *ipc = team->gpu_queue->ipc;
    if (!shm_engine_is_idle(team->shm))
        return TASK_STUCK;
    if (!shm_engine_is_ready(team->shm))
        return TASK_DECLINED;
    if (!kernels_ready(task->device))
        return decline(task, "has no kernels for its device", team->rank);
    if (!ipc || ipc->device != task->device)
        return decline(task, "could not yet allocate memory on this device", team->rank);
    ipc->own.signature = task->call->signature.sent;
    for (int member = 0; member < team->size; member++)
        ipc->own.sends[member] = task->sends[member].bytes;
    memcpy(mailbox_of(team, team->rank)->offer, &ipc->own, sizeof ipc->own);
    ipc->action = OFFER;
    ipc->busy = false;
    publish(task, ipc->counter = first_count(task) + 1);
    task->state = TASK_ON_IPC;
    return TASK_MOVED;
}

enum gpu_task_outcome ipc_advance(struct gpu_task *task) {
    weft_team *team = task->call->team;
    struct ipc_state *ipc = team->gpu_queue->ipc;
    struct device *device = ipc->device;
    weft_status status = ipc->busy ? device->ops->test(device, ipc->event) : WEFT_OK;
    if (status != WEFT_OK)
        return status == WEFT_PENDING ? TASK_STUCK : gpu_task_fail(task, status);
    if (ipc->busy)
        publish(task, ++ipc->counter);
    ipc->busy = false;
    enum gpu_task_outcome outcome = synchronize(task, ipc);
    if (outcome != TASK_MOVED)
        return outcome;
    if (ipc->action == (ipc->sliced ? GATHER : RECEIVE)) {
        ipc->action = LOAD;
        ipc->before += ipc->stride;
    } else {
        ipc->action++;
    }
    if (ipc->before && ipc->before >= ipc->longest) {
        notes_use(&team->notes, PATH, "for calls in which all members have device memory");
        notes_count(&team->notes, PATH, ipc->longest);
        release_imports(ipc);
        return TASK_DONE;
    }
    ipc->busy = true;
    status = begin_action(task, ipc);
    if (status == WEFT_OK)
        status = device->ops->record(device, device->stream, &ipc->event);
    return status == WEFT_OK ? TASK_MOVED : gpu_task_fail(task, status);
}

/* Our scratch buffer may serve another team next. With our counter set back, a member that is still
 * reading the buffer cannot pass its next synchronization, and so never reports what it read as a
 * result. */
void ipc_stop(struct gpu_task *task) {
    struct ipc_state *ipc = task->call->team->gpu_queue->ipc;
    publish(task, first_count(task));
    (void)ipc->device->ops->finish(ipc->device, ipc->device->stream);
    release_imports(ipc);
}

int ipc_awaited(struct gpu_task *task, int *ranks, int capacity) {
    const weft_team *team = task->call->team;
    int count = 0;
    for (int member = 0; member < team->size && count < capacity; member++)
        if (!has_reached(team, member))
            ranks[count++] = member;
    return find_host_member(task) < 0 ? count : 0;
}

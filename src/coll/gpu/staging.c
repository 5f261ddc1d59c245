/* Which bytes of a GPU task's buffers go to and come from each member, and their way through the
 * host. The host's copy has the same offsets as the caller's buffers, so the call's plans serve as
 * they are. Gaps between blocks are never touched, and take no memory. */
#include <sys/mman.h>

#include "coll/gpu/state.h"
#include "gpu/staging.h"

#define COPIED_PER_POLL (8 * MIB)
#define SPARE_ROOM (1024 * MIB) /* the most that a team keeps between calls */

/* ---- Parcels ---- */

static void lay_out(const struct plan_spec *spec, const struct coll_blocks *list,
                    enum plan_space space, struct parcel *parcels) {
    const struct coll_call *call = &spec->call;
    uint64_t next = 0;
    for (int member = 0; member < spec->ranks.size; member++) {
        uint64_t bytes = (list->counts ? list->counts[member] : call->count) * call->size;
        parcels[member] = (struct parcel){
            space, list->displacements ? list->displacements[member] * call->size : next, bytes};
        next += bytes;
    }
}

static void fill(struct parcel *parcels, int first, int end, struct parcel parcel) {
    for (int member = first; member < end; member++)
        parcels[member] = parcel;
}

static void list_parcels(struct gpu_task *gpu_task, const struct plan_spec *spec) {
    const struct coll_call *call = &spec->call;
    enum coll_kind kind = call->kind;
    struct parcel *sends = gpu_task->sends;
    struct parcel *takes = gpu_task->takes;
    int size = spec->ranks.size;
    int me = spec->ranks.me;
    int root = call->root;
    enum plan_space source = call->in_place ? PLAN_OUT : PLAN_IN;
    struct parcel in = {source, 0, call->count * call->size};
    struct parcel out = {PLAN_OUT, 0, in.bytes};
    bool gathers = kind == COLL_GATHER || kind == COLL_GATHERV;
    bool scatters = kind == COLL_SCATTER || kind == COLL_SCATTERV;
    gpu_task->addressed = scatters || (kind >= COLL_ALLTOALL && kind <= COLL_REDUCE_SCATTERV);
    if ((kind == COLL_BROADCAST || scatters) && me != root) {
        takes[root] = out;
    } else if ((kind == COLL_REDUCE || gathers) && me != root) {
        sends[root] = in;
    } else if (kind == COLL_BROADCAST) {
        fill(sends, 0, size, out);
        sends[me].bytes = 0;
    } else if (kind == COLL_REDUCE || kind == COLL_ALLREDUCE || kind == COLL_SCAN) {
        fill(sends, kind == COLL_ALLREDUCE ? 0 : me, kind == COLL_REDUCE ? me + 1 : size, in);
        fill(takes, 0, kind == COLL_SCAN ? me + 1 : size, out);
    } else if (gathers || kind == COLL_ALLGATHER || kind == COLL_ALLGATHERV) {
        lay_out(spec, &call->out_blocks, PLAN_OUT, takes);
        in.bytes = takes[me].bytes;
        fill(sends, gathers ? me : 0, gathers ? me + 1 : size, call->in_place ? takes[me] : in);
    } else if (scatters || call->reducer) {
        lay_out(spec, &call->in_blocks, scatters ? PLAN_IN : source, sends);
        out.bytes = sends[me].bytes;
        fill(takes, scatters ? me : 0, scatters ? me + 1 : size, call->in_place ? sends[me] : out);
    } else if (gpu_task->addressed) {
        lay_out(spec, call->in_place ? &call->out_blocks : &call->in_blocks, source, sends);
        lay_out(spec, &call->out_blocks, PLAN_OUT, takes);
    }
}

/* The buffers may differ in kind. So may the blocks, where offsets are addresses. */
weft_status gpu_task_survey(struct gpu_task *gpu_task) {
    const struct call *call = gpu_task->call;
    list_parcels(gpu_task, &call->spec);
    weft_memory stated = call->memory == WEFT_MEMORY_HOST ? call->memory : WEFT_MEMORY_DETECT;
    weft_status status = WEFT_OK;
    bool seen[2] = {false, false};
    const char *last = NULL;
    gpu_task->all_there = true;
    for (int at = 0; at < 2 * call->spec.ranks.size && status == WEFT_OK; at++) {
        struct parcel parcel = gpu_task->sends[at];
        if (!parcel.bytes || (seen[parcel.space] && gpu_task->buffers[parcel.space]))
            continue;
        struct device *device = NULL;
        status = device_find_for(gpu_task_address(gpu_task, parcel), stated, call->stream, &device);
        gpu_task->all_there &= device && (!last || device == gpu_task->device);
        gpu_task->device = device ? device : gpu_task->device;
        seen[parcel.space] = true;
        last = gpu_task_address(gpu_task, parcel);
    }
    /* This checks a stated kind. Without data, it clears a suspicion that has no ground. */
    if (status == WEFT_OK && !gpu_task->device && (!last || call->memory > WEFT_MEMORY_HOST))
        status = device_find(last, call->memory, &gpu_task->device);
    gpu_task->staged = gpu_task->device;
    if (status == WEFT_OK && call->stream)
        status = device_of_stream(WEFT_MEMORY_CUDA, call->stream, &gpu_task->streams);
    gpu_task->device = gpu_task->device ? gpu_task->device : gpu_task->streams;
    return status;
}

/* ---- Room on the host. It is not pinned: pinning would wait for streams behind our gates. ---- */

void room_free(struct room room) {
    if (room.base)
        munmap(room.base, room.size);
}

weft_status gpu_task_take_room(struct gpu_task *gpu_task) {
    struct call *call = gpu_task->call;
    struct line *line = call->team->line;
    int64_t low[2] = {INT64_MAX, INT64_MAX};
    int64_t high[2] = {INT64_MIN, INT64_MIN};
    for (int at = 0; at < 2 * call->spec.ranks.size; at++) {
        struct parcel parcel = gpu_task->sends[at];
        if (parcel.bytes && (int64_t)parcel.offset < low[parcel.space])
            low[parcel.space] = (int64_t)parcel.offset;
        if (parcel.bytes && (int64_t)(parcel.offset + parcel.bytes) > high[parcel.space])
            high[parcel.space] = (int64_t)(parcel.offset + parcel.bytes);
    }
    uint64_t starts[2];
    uint64_t size = 0;
    for (int space = PLAN_IN; space <= PLAN_OUT; space++) {
        starts[space] = size;
        if (low[space] < high[space])
            size += round_up((uint64_t)high[space] - (uint64_t)low[space], 4 * KIB);
        else
            low[space] = 0;
    }
    if (line->spare.size >= size) {
        gpu_task->room = line->spare;
        line->spare = (struct room){0};
    } else {
        void *base = mmap(NULL, size, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (base == MAP_FAILED)
            return error_no_memory("the host's copy of device buffers");
        gpu_task->room = (struct room){base, size};
    }
    call->in = (void *)((uintptr_t)gpu_task->room.base + starts[PLAN_IN] - (uint64_t)low[PLAN_IN]);
    call->out =
        (void *)((uintptr_t)gpu_task->room.base + starts[PLAN_OUT] - (uint64_t)low[PLAN_OUT]);
    notes_count(&call->team->notes, "cuda through the host", size);
    return WEFT_OK;
}

void gpu_task_leave_room(struct gpu_task *gpu_task) {
    struct room *spare = &gpu_task->call->team->line->spare;
    bool keep = gpu_task->room.size > spare->size && gpu_task->room.size <= SPARE_ROOM;
    room_free(keep ? *spare : gpu_task->room);
    if (keep)
        *spare = gpu_task->room;
    gpu_task->call->in = gpu_task->buffers[PLAN_IN];
    gpu_task->call->out = gpu_task->buffers[PLAN_OUT];
}

/* By stages: the driver's own way to such memory may be taken by a copy that is behind a gate. */
weft_status gpu_task_copy(struct gpu_task *gpu_task) {
    const struct call *call = gpu_task->call;
    bool loads = gpu_task->phase == TASK_LOADING;
    const struct parcel *parcels = loads ? gpu_task->sends : gpu_task->takes;
    bool alike = loads ? !gpu_task->addressed : call->spec.call.reducer != NULL;
    int size = call->spec.ranks.size;
    weft_status status = WEFT_OK;
    for (uint64_t left = COPIED_PER_POLL; left && gpu_task->member < size && status == WEFT_OK;) {
        struct parcel part = parcels[gpu_task->member];
        uint64_t bytes = min_u64(part.bytes - gpu_task->copied, left);
        part.offset += gpu_task->copied;
        struct span theirs = {.base = gpu_task_address(gpu_task, part), .length = bytes};
        char *ours =
            (char *)((uintptr_t)(part.space == PLAN_IN ? call->in : call->out) + part.offset);
        span_move_to(&theirs, gpu_task->device);
        status = stage_copy_whole(&theirs, ours, loads);
        left -= bytes;
        gpu_task->copied += bytes;
        if (gpu_task->copied == part.bytes) {
            gpu_task->member = alike && bytes ? size : gpu_task->member + 1;
            gpu_task->copied = 0;
        }
    }
    return status == WEFT_OK && gpu_task->member < size ? WEFT_PENDING : status;
}

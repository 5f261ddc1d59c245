/* Which bytes of a GPU task's buffers go to and come from each member, and their way through the
 * host. The host's copy has the same offsets as the caller's buffers, so the call's plans serve as
 * they are. Gaps between blocks are never touched, and take no memory. */
#include <sys/mman.h>

#include "coll/gpu/state.h"
#include "gpu/staging.h"

#define COPIED_PER_POLL (8 * MIB)
#define SPARE_ROOM (1024 * MIB) /* the most that a team keeps between calls */

/* ---- Finding the data ---- */

/* The buffers may differ in kind. So may the blocks, where offsets are addresses. */
weft_status gpu_task_survey(struct gpu_task *gpu_task) {
    const struct call *call = gpu_task->call;
    int size = call->spec.ranks.size;
    block_set_ranges(&call->map.sends, gpu_task->sends);
    block_set_ranges(&call->map.receives, gpu_task->takes);
    if (call->spec.call.kind == COLL_BROADCAST) /* the root needs no copy for itself */
        gpu_task->sends[call->spec.ranks.me].bytes = 0;
    weft_memory stated = call->memory == WEFT_MEMORY_HOST ? call->memory : WEFT_MEMORY_DETECT;
    weft_status status = WEFT_OK;
    bool seen[2] = {false, false};
    const char *last = NULL;
    gpu_task->all_there = true;
    for (int at = 0; at < 2 * size && status == WEFT_OK; at++) {
        bool sent = at < size;
        int member = at % size;
        enum plan_space space = sent ? call->map.sends.space : call->map.receives.space;
        uint64_t bytes = (sent ? gpu_task->sends : gpu_task->takes)[member].bytes;
        if (!bytes || (seen[space] && gpu_task->buffers[space]))
            continue;
        const char *address =
            sent ? gpu_task_source(gpu_task, member) : gpu_task_target(gpu_task, member);
        struct device *device = NULL;
        status = device_find_for(address, stated, call->stream, &device);
        gpu_task->all_there &= device && (!last || device == gpu_task->device);
        gpu_task->device = device ? device : gpu_task->device;
        seen[space] = true;
        last = address;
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
    struct byte_range in = block_set_hull(block_map_buffer(&call->map, PLAN_IN));
    struct byte_range out = block_set_hull(block_map_buffer(&call->map, PLAN_OUT));
    uint64_t out_start = round_up(in.bytes, 4 * KIB);
    uint64_t size = out_start + round_up(out.bytes, 4 * KIB);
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
    call->in = (void *)((uintptr_t)gpu_task->room.base - in.offset);
    call->out = (void *)((uintptr_t)gpu_task->room.base + out_start - out.offset);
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
    const struct block_set *set = loads ? &call->map.sends : &call->map.receives;
    const struct byte_range *ranges = loads ? gpu_task->sends : gpu_task->takes;
    uintptr_t device_base = (uintptr_t)gpu_task->buffers[set->space];
    uintptr_t host_base = (uintptr_t)(set->space == PLAN_IN ? call->in : call->out);
    int size = call->spec.ranks.size;
    weft_status status = WEFT_OK;
    for (uint64_t left = COPIED_PER_POLL; left && gpu_task->member < size && status == WEFT_OK;) {
        struct byte_range part = ranges[gpu_task->member];
        uint64_t bytes = min_u64(part.bytes - gpu_task->copied, left);
        part.offset += gpu_task->copied;
        struct span on_device = {.base = (char *)(device_base + part.offset), .length = bytes};
        span_move_to(&on_device, gpu_task->device);
        status = stage_copy_whole(&on_device, (char *)(host_base + part.offset), loads);
        left -= bytes;
        gpu_task->copied += bytes;
        if (gpu_task->copied == part.bytes) {
            gpu_task->member = !set->per_member && bytes ? size : gpu_task->member + 1;
            gpu_task->copied = 0;
        }
    }
    return status == WEFT_OK && gpu_task->member < size ? WEFT_PENDING : status;
}

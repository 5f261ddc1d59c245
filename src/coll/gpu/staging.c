/* Finds where a task's blocks lie, and copies them to and from the host. The host copy has the same
 * offsets as the caller's buffers, so the call's plans serve as they are. Gaps between blocks are
 * never touched, and take no memory. */
#include <sys/mman.h>

#include "coll/gpu/state.h"
#include "gpu/staging.h"

#define COPIED_PER_POLL (8 * MIB)
#define SPARE_MAX (1024 * MIB) /* the most that a team keeps between calls */

/* ---- Finding the data ---- */

/* The buffers may differ in kind. So may the blocks, where offsets are addresses. */
weft_status gpu_task_locate(struct gpu_task *task) {
    const struct call *call = task->call;
    int size = call->spec.ranks.size;
    block_set_ranges(&call->map.sends, task->sends);
    block_set_ranges(&call->map.receives, task->receives);
    if (call->spec.call.kind == COLL_BROADCAST) /* the root needs no copy for itself */
        task->sends[call->spec.ranks.me].bytes = 0;
    weft_memory stated = call->memory == WEFT_MEMORY_HOST ? call->memory : WEFT_MEMORY_DETECT;
    weft_status status = WEFT_OK;
    bool seen[2] = {false, false};
    const char *last = NULL;
    task->all_on_device = true;
    for (int at = 0; at < 2 * size && status == WEFT_OK; at++) {
        bool sent = at < size;
        int member = at % size;
        enum plan_space space = sent ? call->map.sends.space : call->map.receives.space;
        uint64_t bytes = (sent ? task->sends : task->receives)[member].bytes;
        if (!bytes || (seen[space] && task->buffers[space]))
            continue;
        const char *address = sent ? gpu_task_source(task, member) : gpu_task_target(task, member);
        struct device *device = NULL;
        status = device_find_for(address, stated, call->stream, &device);
        task->all_on_device &= device && (!last || device == task->device);
        task->device = device ? device : task->device;
        seen[space] = true;
        last = address;
    }
    /* This checks a kind that the caller stated. In a call without data, it makes the library look
     * for a driver, so that memory_is_hosts() holds again if there is none. */
    if (status == WEFT_OK && !task->device && (!last || call->memory > WEFT_MEMORY_HOST))
        status = device_find(last, call->memory, &task->device);
    task->has_device_data = task->device;
    if (status == WEFT_OK && call->stream)
        status = device_of_stream(WEFT_MEMORY_CUDA, call->stream, &task->stream_device);
    task->device = task->device ? task->device : task->stream_device;
    return status;
}

/* ---- The host copy. It is not pinned: pinning would wait for the streams that we hold. ---- */

void host_copy_free(struct host_copy host_copy) {
    if (host_copy.base)
        munmap(host_copy.base, host_copy.size);
}

weft_status gpu_task_map_host_copy(struct gpu_task *task) {
    struct call *call = task->call;
    struct gpu_queue *queue = call->team->gpu_queue;
    struct byte_range in = block_set_hull(block_map_buffer(&call->map, PLAN_IN));
    struct byte_range out = block_set_hull(block_map_buffer(&call->map, PLAN_OUT));
    uint64_t out_start = round_up(in.bytes, 4 * KIB);
    uint64_t size = out_start + round_up(out.bytes, 4 * KIB);
    if (queue->spare.size >= size) {
        task->host_copy = queue->spare;
        queue->spare = (struct host_copy){0};
    } else {
        void *base = mmap(NULL, size, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (base == MAP_FAILED)
            return error_no_memory("the host's copy of device buffers");
        task->host_copy = (struct host_copy){base, size};
    }
    call->in = (void *)((uintptr_t)task->host_copy.base - in.offset);
    call->out = (void *)((uintptr_t)task->host_copy.base + out_start - out.offset);
    notes_count(&call->team->notes, "cuda through the host", size);
    return WEFT_OK;
}

void gpu_task_release_host_copy(struct gpu_task *task) {
    struct host_copy *spare = &task->call->team->gpu_queue->spare;
    bool keep = task->host_copy.size > spare->size && task->host_copy.size <= SPARE_MAX;
    host_copy_free(keep ? *spare : task->host_copy);
    if (keep)
        *spare = task->host_copy;
    task->call->in = task->buffers[PLAN_IN];
    task->call->out = task->buffers[PLAN_OUT];
}

/* Through our own pinned buffers (gpu/staging.h). The driver's buffer for pageable memory may be
 * taken by a copy that is queued behind a stream wait. */
weft_status gpu_task_copy(struct gpu_task *task) {
    const struct call *call = task->call;
    bool loads = task->state == TASK_LOADING;
    const struct block_set *set = loads ? &call->map.sends : &call->map.receives;
    const struct byte_range *ranges = loads ? task->sends : task->receives;
    uintptr_t device_base = (uintptr_t)task->buffers[set->space];
    uintptr_t host_base = (uintptr_t)(set->space == PLAN_IN ? call->in : call->out);
    int size = call->spec.ranks.size;
    weft_status status = WEFT_OK;
    for (uint64_t left = COPIED_PER_POLL; left && task->member < size && status == WEFT_OK;) {
        struct byte_range part = ranges[task->member];
        uint64_t bytes = min_u64(part.bytes - task->copied, left);
        part.offset += task->copied;
        struct span on_device = {.base = (char *)(device_base + part.offset), .length = bytes};
        span_move_to(&on_device, task->device);
        status = stage_copy_whole(&on_device, (char *)(host_base + part.offset), loads);
        left -= bytes;
        task->copied += bytes;
        if (task->copied == part.bytes) {
            task->member = !set->per_member && bytes ? size : task->member + 1;
            task->copied = 0;
        }
    }
    return status == WEFT_OK && task->member < size ? WEFT_PENDING : status;
}

/* The back ends of a copy. */
#include "proto/xfer/xfer.h"

#define GPU_PART_MAX (256 * MIB) /* the worker waits for each part */
#define GATHER_MAX (4 * MIB)     /* the closing of a region waits for each system call */

static weft_status add_gpu_ipc(struct xfer *xfer, const struct xfer_remote *remote,
                               uint64_t *size) {
    struct op *op = xfer->op;
    *size = min_u64(*size, GPU_PART_MAX);
    return gpu_ipc_read(op->peer, remote->gpu, remote->offset, &op->span, xfer->span_offset, *size)
               ? WEFT_OK
               : WEFT_ERR_SYSTEM;
}

static weft_status add_cma(struct xfer *xfer, char *local, uint64_t address, uint64_t size) {
    struct link *link = xfer->op->peer->link;
    bool copied = xfer->write ? link->ops->write(link, address, local, size)
                              : link->ops->read(link, local, address, size);
    return copied ? WEFT_OK : WEFT_ERR_SYSTEM;
}

static weft_status add_gathered(struct xfer_gather *gather, void *local, uint64_t address,
                                uint64_t *size) {
    if (gather->count == XFER_IOVECS || gather->bytes == GATHER_MAX)
        return WEFT_AGAIN;
    *size = min_u64(*size, GATHER_MAX - gather->bytes);
    gather->count++;
    gather->bytes += *size;
    gather->local[gather->count] = (struct iovec){local, *size};
    gather->remote[gather->count] = (struct iovec){(void *)(uintptr_t)address, *size};
    return WEFT_OK;
}

static weft_status post_gathered(struct xfer *xfer) {
    struct link *link = xfer->op->peer->link;
    struct xfer_gather *gather = xfer->gather;
    weft_status status = WEFT_OK;
    if (gather->bytes)
        status =
            link->ops->copy(link, xfer->write, gather->local, gather->remote, 1 + gather->count);
    if (status == WEFT_OK)
        gather->copied += gather->bytes;
    gather->count = gather->bytes = 0;
    return status;
}

/* An op that is in a queue gets its push from there. */
static void resume(struct op *op, enum queue queue) {
    if (list_empty(&op->node) && op->peer->status == WEFT_OK && !op->class->push(op))
        peer_enqueue(op->peer, &op->peer->queues[queue], op);
}

static void resume_message(void *op) {
    resume(op, QUEUE_FETCHES);
}

void xfer_resume_access(void *op) {
    resume(op, QUEUE_NIC_ACCESSES);
}

static weft_status add_nic(struct xfer *xfer, void *local, const struct rdma_target *target,
                           uint64_t *size, struct rdma_position position) {
    struct op *op = xfer->op;
    struct rdma_request request = {.copy = xfer->requests,
                                   .resume = xfer->use == XFER_MESSAGE ? resume_message
                                                                       : xfer_resume_access,
                                   .user = op,
                                   .position = position,
                                   .local = local,
                                   .write = xfer->write,
                                   .on_gpu = span_device(&op->span),
                                   .in_batch = xfer->use == XFER_BATCH};
    weft_status status = rdma_queue_copy(op->peer->rdma_lanes, &request, target, size);
    if (status != WEFT_OK && status != WEFT_AGAIN)
        notes_fall_back(&op->peer->notes, "zero copy", "%s", weft_last_error());
    return status;
}

weft_status xfer_add(struct xfer *xfer, char *local, const struct xfer_remote *remote,
                     uint64_t *size, struct rdma_position position) {
    if (xfer->path == XFER_NIC)
        return add_nic(xfer, local, &remote->nic, size, position);
    xfer->op->worker->work++;
    if (xfer->gather)
        return add_gathered(xfer->gather, local, remote->address, size);
    return xfer->path == XFER_CMA ? add_cma(xfer, local, remote->address, *size)
                                  : add_gpu_ipc(xfer, remote, size);
}

weft_status xfer_post(struct xfer *xfer) {
    if (xfer->path == XFER_NIC)
        rdma_post(xfer->op->peer->rdma_lanes);
    return xfer->gather ? post_gathered(xfer) : WEFT_OK;
}

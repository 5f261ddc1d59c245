/* Sharing a body that lies on a device, and pulling it. */
#include "proto/xfer/gpu_ipc.h"

#include "core/peer.h"

void gpu_ipc_export(struct device *device, const void *address, void *to) {
    struct shared_body body = {.address = (uintptr_t)address};
    device_export(device, address, &body.share);
    memcpy(to, &body, sizeof body);
}

void *gpu_ipc_map(weft_peer *peer, struct device *device, const struct shared_body *body,
                  uint64_t size, struct device_import **import) {
    void *base = device_import(device, &body->share, body->address, size, import);
    peer->device_process = body->share.process;
    if (!base)
        notes_fall_back(&peer->notes, PATH_DEVICE_COPIES, "%s", weft_last_error());
    return base;
}

bool gpu_ipc_read(weft_peer *peer, const struct shared_body *body, uint64_t from, struct span *span,
                  uint64_t at, uint64_t size) {
    struct device_import *import;
    char *base = gpu_ipc_map(peer, span_device(span), body, from + size, &import);
    bool done = base && span_copy_device(span, at, base + from, size, false, import) == WEFT_OK;
    device_import_release(import);
    if (done)
        notes_count(&peer->notes, PATH_DEVICE_COPIES, size);
    return done;
}

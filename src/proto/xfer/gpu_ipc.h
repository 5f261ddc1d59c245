/* Large bodies from one device to another on one host: the receiver maps the sender's allocation
 * and copies from it, so the sender has nothing to do. */
#pragma once

#include "gpu/staging.h"

#define PATH_DEVICE_COPIES "device copies"

/* Names some of a GPU's memory to another process. It travels. */
struct shared_body {
    struct device_allocation share;
    uint64_t address;
};

void gpu_ipc_export(struct device *device, const void *address, void *to);
/* Copies `size` bytes at `from` in the body to `at` in the span, and waits for that. False if the
 * body has to be streamed. */
bool gpu_ipc_read(weft_peer *peer, const struct shared_body *body, uint64_t from, struct span *span,
                  uint64_t at, uint64_t size);
/* device_import(), for a peer: the mapping goes when the peer does. */
void *gpu_ipc_map(weft_peer *peer, struct device *device, const struct shared_body *body,
                  uint64_t size, struct device_import **import);

/* Large bodies from one device to another on one host: the receiver maps the sender's allocation
 * and copies from it, so the sender has nothing to do. */
#pragma once

#include "gpu/staging.h"

#define PATH_DEVICE_COPIES "device copies"

/* What an envelope with WIRE_SHARED carries in place of its body. */
struct shared_body {
    struct device_share share;
    uint64_t address;
};

void device_body_share(struct device *device, const void *address, void *to);
/* Copies `size` bytes at `from` in the body to `at` in the span, and waits for that. False if the
 * body has to be streamed. */
bool device_body_pull(weft_peer *peer, const struct shared_body *body, uint64_t from,
                      struct span *span, uint64_t at, uint64_t size);
/* device_import(), for a peer: the mapping goes when the peer does. */
void *device_body_map(weft_peer *peer, struct device *device, const struct shared_body *body,
                      uint64_t size, struct device_import **import);

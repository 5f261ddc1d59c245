/* Operations that are ordered on a device's stream. */
#pragma once

#include "core/op.h"

struct ordered_verb {
    /* Posts it with the worker held, and with an internal callback. */
    weft_status (*start)(void *args, weft_op *inner);
    /* Instead, with the worker held, if it is never to start. May be NULL. */
    void (*drop)(void *args);
};

/* A whole public call, for a worker that is not held: it copies `args`, keeps `peer` unless that is
 * NULL, and blocks if `op` is NULL. It never returns WEFT_ERR_INVALID of its own. */
weft_status ordered_post(weft_worker *worker, weft_peer *peer, void *stream,
                         const struct ordered_verb *verb, const void *args, size_t size,
                         weft_op *op);

static inline weft_status ordered_check(const char *call, const weft_buffer *buffer,
                                        uint64_t flags) {
    return buffer->stream && (flags & WEFT_NOW)
               ? error_set(WEFT_ERR_INVALID, "%s: WEFT_NOW cannot wait for a stream", call)
               : WEFT_OK;
}

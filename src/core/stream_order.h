/* Work that is ordered on a GPU stream. Such work inserts a wait into the caller's stream, starts
 * once the stream has reached that, and releases the wait however it ends. So a device never waits
 * for a peer, only for this worker, and a failure or a cancel frees the stream too.
 *
 * Each worker has one engine that watches all such work: messages, RMA and collectives. */
#pragma once

#include "core/op.h"

/* ---- The engine. All of this needs the worker held. ---- */

struct stream_order;

/* Something that waits for a device. A device cannot wake a sleeping worker, so while a worker has
 * any watch, it sleeps only briefly. */
struct stream_watch {
    struct list node;        /* empty unless it is started */
    struct stream_wait wait; /* all zeros without a stream; the owner inserts and releases it */
    /* Runs in each progress, in the order of starting. Returns whether anything happened. Both
     * callbacks may start, stop and free any watch. */
    bool (*poll)(struct stream_watch *watch);
    /* Must stop the watch. With WEFT_ERR_CLOSED the worker is closing. Otherwise the device has
     * failed, so the stream will never reach the wait, and weft_last_error() says how. */
    void (*fail)(struct stream_watch *watch, weft_status status);
};

/* Makes it at the first call, on a worker that is open. NULL if out of memory. */
struct stream_order *stream_order_of(weft_worker *worker);
void stream_watch_start(struct stream_order *order, struct stream_watch *watch);
/* Harmless if the watch is not started. */
void stream_watch_stop(struct stream_order *order, struct stream_watch *watch);

/* ---- Point-to-point operations on a stream ---- */

struct ordered_verb {
    /* Posts the operation, with the worker held and with an internal callback. */
    weft_status (*start)(void *args, weft_op *inner);
    /* Called instead, with the worker held, if it is never to start. May be NULL. */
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

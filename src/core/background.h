/* A thread that works for a worker while its owner stays away. It runs no callback. It has three
 * jobs: to send what waited for a connection, in any worker; to move pending sends on, with
 * WEFT_BACKGROUND_SENDS; and to move all data, under the setting WEFT_ASYNC_PROGRESS.
 * `worker->background` is NULL until one of them comes up. Calls are made with the worker held. */
#pragma once

#include "core/worker.h"

/* For a new worker, with its flags. */
weft_status background_open(weft_worker *worker, uint64_t flags);
/* In a public call, for a pending send that cannot end without progress. */
void background_add(struct op *op);
/* For the end of an op with OP_BACKGROUND, on either thread. */
void background_remove(struct op *op);
/* For a peer with `link_awaited` that is linked or has ended, on either thread. */
void background_remove_peer(weft_peer *peer);
/* As the owner lets go of a locked worker. That may be an unlocked one again afterwards. */
void background_leave(weft_worker *worker);
/* Whether the worker is locked only for the thread's sake. */
bool background_has_locked(const weft_worker *worker);
/* Ends the thread, and frees `worker->background`. */
void background_close(weft_worker *worker);

/* For a pending op whose progress runs the user's code: the thread does not poll until it ends. */
static inline void background_keep_out(struct op *op) {
    op->worker->owner_only_ops += !(op->bits & OP_OWNER_ONLY);
    op->bits |= OP_OWNER_ONLY;
}

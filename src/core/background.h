/* WEFT_BACKGROUND_SENDS: a thread that moves a worker's sends on while its owner stays away.
 * `worker->background` is NULL without that flag. All calls are the owner's, with the worker held.
 */
#pragma once

#include "core/worker.h"

weft_status background_open(weft_worker *worker);
/* For a pending send that cannot end without progress. */
void background_add(struct op *op);
/* For the end of an op with OP_BACKGROUND, on either thread. */
void background_remove(struct op *op);
/* As the owner lets go of a locked worker. That may be an unlocked one again afterwards. */
void background_leave(weft_worker *worker);
/* Whether the worker is locked only for the thread's sake. */
bool background_has_locked(const weft_worker *worker);
/* Ends the thread, and frees `worker->background`. */
void background_close(weft_worker *worker);

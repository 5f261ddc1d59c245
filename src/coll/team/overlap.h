/* Whether a call's buffers overlap in a way that would spoil its result. */
#pragma once

#include "coll/team/call.h"

/* Sets `call->overlap` from the call's map. Refuses blocks of the output that overlap each other.
 */
weft_status overlap_prepare(struct call *call);
/* For the buffers that are bound. */
COLD weft_status overlap_check(const struct call *call);

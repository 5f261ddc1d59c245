/* Whether a call's buffers overlap in a way that would spoil its result. */
#pragma once

#include "coll/team/call.h"

/* Sets the call's `reach`, given which lists it has. A list that is NULL stands for one run of so
 * many bytes. Refuses blocks of the output that overlap each other. */
weft_status overlap_prepare(struct call *call, const struct coll_blocks *in_list, uint64_t in_bytes,
                            const struct coll_blocks *out_list, uint64_t out_bytes);

/* For the buffers that are bound. */
COLD weft_status overlap_check(const struct call *call);

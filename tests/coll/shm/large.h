/* Checks of teams that are too large for one group, for suites of different sizes. */
#pragma once

#include "coll/shm/site.h"

/* Before the first call: has the worker count the flags that it reads, and say that it is at a
 * made-up place. Neighbouring ranks are on different packages. */
void large_observe(weft_team *world);

/* Every kind that the engine takes, at this count. */
void large_check_kinds(weft_team *world, uint64_t count);
/* Reductions whose order shows: floats, bfloat16 and the caller's own. The floats must have the
 * bits of a tree over rank numbers, by messages and in shared memory. */
void large_check_order(weft_team *world, uint64_t count);
/* That no step so far has read more than a group's flags, and that calls have used few peers. */
void large_check_counts(const weft_team *world, int most_peers);

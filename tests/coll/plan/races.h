/* What can be said of one member's plans without running them. */
#pragma once

#include "coll/plan/model.h"

/* Whether every step stays within its buffers and leaves the input alone, waits only for earlier
 * steps and has a tag of its pipeline, and whether the pipelines keep out of each other's way. */
bool plans_are_sound(const struct model_member *member, const struct plan *plans, uint64_t count);
/* Whether each two steps that touch the same bytes, or have the same peer and tag, are ordered. */
bool plan_is_ordered(const struct model_member *member, const struct plan *plan);

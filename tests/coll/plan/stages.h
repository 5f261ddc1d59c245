/* What a stage means, for the checker: it stands in for the shared-memory engine. */
#pragma once

#include "coll/plan/block_map.h"

/* One member's part of a stage. */
struct stage_part {
    const struct plan_spec *spec;
    char *in, *out;
};

/* Does a stage for all `size` members of a host. False, with a flaw, if they disagree on it. */
bool stage_run(const struct stage_part *parts, int size);
/* Whether that member cannot end the stage before the other has begun it. */
bool stage_hears(const struct plan_spec *spec, int member, int other);

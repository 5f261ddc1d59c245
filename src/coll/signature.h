/* A call's signature: all that its members must agree on, in the 64 bits that ride with each of its
 * messages. Small roots and counts are exact, and the rest is hashed. */
#pragma once

#include "coll/call.h"

uint64_t signature_of(const struct call *call);
/* The sentence for two signatures that differ. It names the first field that does. */
void signature_explain(char text[CAUSE_MAX], const weft_team *team, uint64_t ours, int rank,
                       uint64_t theirs);

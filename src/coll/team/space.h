/* A team's own space of tagged messages, and how a shrink revokes it. */
#pragma once

#include "coll/team/control.h"

/* The space that weft_team_space() gives. */
static inline uint32_t team_own_space(uint64_t identity) {
    return (uint32_t)(identity >> 32) | (uint32_t)1 << 31;
}

/* For a member in a shrink, again and again: tells the connected members that it has entered. With
 * `again`, also those that were told before and have not entered themselves. */
void space_announce(weft_team *team, bool again);
/* Takes a CONTROL_ENTERED. */
void space_read(weft_team *team, const struct team_control *control);
/* This member enters a shrink, so nothing is revoked here any more. */
void space_enter(weft_team *team);
/* As the team closes. */
void space_close(weft_team *team);

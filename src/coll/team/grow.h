/* How a team gets new members: what the shrink, control messages and the module need of that. */
#pragma once

#include "base/cursor.h"
#include "coll/team/control.h"

/* The team of some ranks of a parent, followed by the workers at these addresses. */
weft_status grow_make(weft_team *parent, const int *ranks, int count, struct cursor newcomers,
                      weft_team **made);
/* Tells a successor's newcomers of it, if it has any and that is this member's job. A `sponsor` has
 * named some of them. The messages count in the parent's `untold`. */
void grow_welcome(weft_team *parent, weft_team *successor, bool sponsor);
/* For a message about a team that is yet to be made here. */
void grow_read_unknown(struct team_module *module, weft_peer *from,
                       const struct team_control *control);
/* Takes a CONTROL_UNKNOWN. */
void grow_read(weft_team *team, const struct team_control *control);
/* As the worker closes, after its teams. */
void entries_close(struct team_module *module);

/* What control messages and closing teams need of weft_team_shrink(). */
#pragma once

#include "coll/team/control.h"

void shrink_read(weft_team *team, const struct team_control *control);
/* Makes a CONTROL_DECIDE, which points into the record. */
void shrink_write_decision(struct team_control *control, const struct record *record);
/* Ends a pending shrink, and frees `team->shrink`. */
void shrink_close(weft_team *team);

/* What the team module needs of the ways to make a team. */
#pragma once

#include "coll/team/members.h"

/* Ends the ops that wait for the caller's allgather. */
void openings_close(struct team_module *module);

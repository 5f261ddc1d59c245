/* Calls on a subset of a team. Everything here needs the worker held. */
#pragma once

#include "coll/team/call.h"

extern const struct driver subset_driver;

void subsets_init(struct subsets *subsets);
/* Puts a call that is being posted behind the others of its subset and tag. False if out of
 * memory. subset_leave() follows when it has ended. */
bool subset_enter(struct call *call);
void subset_leave(struct call *call);
/* Has the members compare the signature of a call that has entered. It may fail the team. */
void subset_compare(struct call *call);
/* As the team closes, once its calls are stopped. */
void subsets_close(weft_team *team);

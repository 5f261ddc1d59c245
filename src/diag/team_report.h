/* What teams say of themselves: the algorithms that they chose, and who holds up a collective. */
#pragma once

#include "coll/team/call.h"
#include "coll/team/control.h"
#include "core/report.h"

/* Notes, the first time, the algorithm of a call that goes by messages, and why it does. */
void survey_choice(struct call *call);
/* Takes a weft_team, and gives its notes and counters. */
void survey_team(struct report *report, void *subject);

/* The hub's, as in struct attachment. */
void survey_describe(struct extension *extension, struct report *report);
bool survey_call_rolls(struct extension *extension, bool however_large);
/* A CONTROL_ROLL, for which `team` may be NULL, and a CONTROL_PRESENT. */
void survey_answer(const weft_team *team, weft_peer *from, const struct team_control *team_control);
void survey_hear(weft_team *team, const struct team_control *team_control);

/* Where teams call up into diagnostics: which algorithms they chose, and who holds up a
 * collective. diag/team_report.c defines these functions. */
#pragma once

#include "coll/team/call.h"
#include "coll/team/control.h"

/* Notes the algorithm of a call that goes by messages, and why it does, once for each algorithm. */
void survey_choice(struct call *call);
/* Logs the counters of a team that closes. */
void team_report_summary(weft_team *team);

/* The entries of the same names in struct extension. */
void survey_describe(struct extension *extension, struct report *report);
bool survey_call_rolls(struct extension *extension, bool however_large);

/* Answers a CONTROL_ROLL. `team` is NULL if it is not open here. */
void survey_answer(const weft_team *team, weft_peer *from, const struct team_control *team_control);
/* Records a CONTROL_PRESENT. */
void survey_hear(weft_team *team, const struct team_control *team_control);

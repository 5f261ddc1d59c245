/* Where teams call up into diagnostics: which algorithms they chose, and who holds up a
 * collective. diag/team_report.c defines these functions. */
#pragma once

#include "coll/team/call.h"
#include "coll/team/control.h"

/* Notes the algorithm of a call that goes by messages, and why it does, once for each algorithm. */
void team_report_choice(struct call *call);
/* Logs the counters of a team that closes. */
void team_report_summary(weft_team *team);

/* The entries of the same names in struct extension. */
void team_report_describe(struct extension *extension, struct report *report);
bool team_report_query_arrivals(struct extension *extension, bool however_large);

/* Answers a CONTROL_ARRIVAL_QUERY. `team` is NULL if it is not open here. */
void team_report_answer_query(const weft_team *team, weft_peer *from,
                              const struct team_control *control);
/* Records a CONTROL_ARRIVAL_REPLY. */
void team_report_record_reply(weft_team *team, const struct team_control *control);

/* The other way: whether a pending shrink or grow waits for this member. */
bool shrink_awaits(const weft_team *team, int rank);

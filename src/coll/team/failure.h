/* How a team fails: who notices, and which calls it ends. notice.h has how the others learn of it.
 */
#pragma once

#include "coll/team/call.h"
#include "coll/team/control.h"

/* Formats a cause's text, and truncates it if need be. */
PRINTF_LIKE(2, 3) void cause_write(char text[CAUSE_MAX], const char *format, ...);

/* Stops the calls from `cause->from` on, and those on subsets, and tells the members. The first
 * status and message stay; a later cause can only stop earlier calls too. */
COLD void team_fail(weft_team *team, const struct cause *cause);
/* The same for a cause that another member has told us. */
COLD void team_fail_on_notice(weft_team *team, const struct cause *cause);
/* This member will not make a call that the others do, and they would take its next one for it. */
COLD void team_fail_for_refusal(weft_team *team, weft_status refusal, const char *message);
/* `rank` sent `theirs` for a call that we signed with `ours`. */
COLD void team_disagrees(weft_team *team, uint64_t from, struct signature ours, int rank,
                         uint64_t theirs);
/* The call's own op is cancelled, has expired, or its team is closing. */
COLD void call_withdraw(struct call *call, weft_status status);

/* Starts the timer that examines the calls in flight. It runs until there are none. */
void failure_start_stall_checks(weft_team *team);
void failure_stop_stall_checks(weft_team *team);

void failure_read(weft_team *team, const struct team_control *control);
/* For a CONTROL_ASK over a new connection, from a member whose first one has ended. Only this side
 * may know that, and the member would wait for ever. */
void failure_reject_reconnect(weft_team *team, weft_peer *from, const struct team_control *ask);
/* Keeps a CONTROL_FAILED for a team that is yet to be made. */
void failure_keep(struct team_module *module, const struct team_control *control);

/* How the news of a failure reaches every member, and how members that wait watch for deaths. */
#pragma once

#include "coll/team/call.h"
#include "coll/team/control.h"

/* Makes a CONTROL_FAILED, which points into the cause. */
void notice_write(struct team_control *control, const struct cause *cause);
/* Tells one member of the team's cause. */
void notice_send(weft_team *team, int rank);
/* For a team whose cause is new. It is `first_hand` unless it came in a notice. */
void notices_start(weft_team *team, bool first_hand);
/* One notice that counted in `unsent` is on its way. */
void notice_sent(weft_team *team);

/* Whether the news is still being passed on. Meanwhile stopped calls keep their ops pending: a
 * process may exit when it sees one fail, and the others would then blame it instead of the first
 * cause. */
static inline bool notices_spreading(const weft_team *team) {
    return timer_running(&team->notices.hold_timer);
}

/* As the team closes: ends the ops that were kept pending. A relay goes on. */
void notices_release_calls(weft_team *team);
/* As the worker closes. */
void relays_stop(struct team_module *module);
/* The closed team with that identity whose relay still runs, or NULL. */
weft_team *relay_find(struct team_module *module, uint64_t identity);
/* Takes a CONTROL_FAILED that the team has acted on, a CONTROL_RELAYING or a CONTROL_COVERED. */
void relay_read(weft_team *team, const struct team_control *control);

/* At each stall check of the oldest call of the sequence. */
void watch_members(struct call *call);
/* Takes a CONTROL_WATCH or a CONTROL_WATCHING. */
void watch_read(weft_team *team, const struct team_control *control);

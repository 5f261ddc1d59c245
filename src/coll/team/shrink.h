/* What control messages, closing teams and weft_team_grow() need of weft_team_shrink(). */
#pragma once

#include "coll/team/control.h"

/* `newcomers` is NULL for a shrink. For a grow it has their addresses, which are copied. */
weft_status shrink_post(weft_team *team, const struct bytes *newcomers, weft_team **made,
                        weft_op *op);
/* For a message from the member's peer. */
void shrink_read(weft_team *team, const struct team_control *control);
/* For one from a member whose peer has ended, over a new connection. */
void shrink_read_reconnected(weft_team *team, weft_peer *from, const struct team_control *control);
/* Replies with the record's decision, if it has one that the sender needs. */
bool shrink_answer(const struct record *record, weft_peer *from,
                   const struct team_control *control);
/* One message that counted in `team->untold` has left the process, or never will. */
void shrink_told(weft_team *team);
/* Ends a pending shrink, and frees `team->shrink`. */
void shrink_close(weft_team *team);

/* What a shrink agrees on: each member's report, the decision that a leader makes of them, and the
 * team that follows from it. All three travel as bytes:
 *
 *   report    its first unfinished call (8), the number of its newcomers (4), their addresses, and
 *             a word for each member that it has lost: the rank, with REPORT_GONE if that is proof
 *   decision  the first call that not all survivors finished (8), a bit for each member that
 *             goes on, and the newcomers' addresses */
#pragma once

#include "base/cursor.h"
#include "coll/team/members.h"

#define REPORT_GONE ((uint32_t)1 << 31)

struct member_report {
    uint64_t unfinished;
    struct cursor newcomers, losses;
};

/* False if the bytes are no report. */
bool report_parse(struct bytes bytes, struct member_report *report);

/* `reports` has an entry for each member, which is empty for those that cannot go on. Of two that
 * have lost each other, only one does. Empty if out of memory. */
struct bytes successor_propose(const weft_team *team, const struct bytes *reports);
bool decision_is_valid(const weft_team *team, struct bytes decision);
/* Also for a decision that has not been checked. */
bool decision_keeps(struct bytes decision, int rank);

/* The team of `team->record->decision`, or WEFT_ERR_REJECTED if that leaves this member out. */
weft_status successor_make(weft_team *team, weft_team **made);

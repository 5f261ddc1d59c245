/* What letters and closing teams need of weft_team_shrink(). */
#pragma once

#include "coll/letter.h"

void shrink_read(weft_team *team, const struct letter *letter);
/* Makes a LETTER_DECIDE, which points into the record. */
void shrink_write_decision(struct letter *letter, const struct record *record);
/* Ends a pending shrink, and frees `team->shrink`. */
void shrink_close(weft_team *team);

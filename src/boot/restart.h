/* Meeting in a job that restarts its lost ranks. The survivors and the restarted ranks simply hold
 * the whole meeting again. That needs every rank, so only one new world can come of it. */
#pragma once

#include <weft/team.h>

#include "boot/job.h"

/* job_find(), which with WEFT_RESTARTS begins again when a rank dies meanwhile. */
weft_status job_find_first(weft_context *context, const struct modex_entry *mine, struct job *job);
/* The same for a survivor. It shrinks the old world meanwhile, to call the others. */
weft_status job_find_again(weft_team *old, const struct modex_entry *mine, struct job *job);

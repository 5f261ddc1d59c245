/* Teams of real processes on this host. */
#pragma once

#include "coll/sample.h"
#include "coll/shm/state.h"
#include "support/ranks.h"

/* Runs `body` in `size` processes, each with its world team, and closes all after it. */
void site_run(int size, void (*body)(weft_team *world));
/* Fails the test unless the team's collectives go through shared memory. */
void assert_in_shared_memory(const weft_team *team);

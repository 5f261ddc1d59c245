/* Teams of real processes on this host. */
#pragma once

#include "coll/sample.h"
#include "coll/shm/state.h"
#include "support/ranks.h"

/* Runs `body` in `size` processes, each with its world team, and closes all after it. */
void site_run(int size, void (*body)(weft_team *world));
/* Fails the test unless the team's collectives go through shared memory. */
void assert_in_shared_memory(const weft_team *team);
/* Calls barriers until they do. */
void open_engine(weft_team *team);
/* For ranks_meet_while(). */
void make_progress(void *worker);

/* What the kernel says of this process's engine segments. */
struct segment_use {
    int descriptors, mappings;
    uint64_t resident; /* bytes of its own */
};

struct segment_use segment_use(void);

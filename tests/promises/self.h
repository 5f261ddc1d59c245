/* One rank of a test with real processes: its worker, its peers, and what it takes of the system.
 * The test's variant names the path. */
#pragma once

#include <stdatomic.h>
#include <weft/weft.h>

#include "base/clock.h"
#include "support/paths.h"
#include "support/ranks.h"

/* Sent whole on every path, and on none. */
enum { SMALL = 100, LARGE = 300001 };

/* Each transport between processes, and each way in which a large body can travel on them. */
extern const char *const transports[2], *const body_paths[3];

extern struct self {
    weft_context *context;
    weft_worker *worker;
    weft_address address;
    weft_peer *peers[RANKS_MOST];
} self;

/* `setting` may be NULL. */
void self_open(uint64_t worker_flags, const char *setting);
weft_peer *self_peer(const weft_address *address);
/* All ranks open, get a handle on each other, and exchange one message each way. */
void self_join(int rank, uint64_t worker_flags, const char *setting);
/* Meets the other ranks, making progress meanwhile. */
void self_meet(void);
void self_close(void);

/* Makes progress for so long, sleeping when there is nothing to do. */
void progress_for(uint64_t duration);
/* Sends SIGSTOP to a rank, and returns once it has stopped. */
void stop_rank(int rank);

int count_entries(const char *folder);
/* The lines of a file that contain `part`. */
int count_lines(const char *path, const char *part);
/* In bytes, from a file of lines such as "RssAnon: 12 kB". */
uint64_t read_size(const char *path, const char *name);

/* What a worker says of itself: to the API, to another process that asks, in the warning of a long
 * wait, and in the log as a peer or team ends. All of it needs the worker held.
 * src/diag defines it. */
#pragma once

#include "core/peer.h"

enum { REPORT_TEXT_MAX = 900, REPORT_RANKS_MAX = 160 };

struct report {
    void (*visit)(void *user, const weft_fact *fact);
    void *user;
    bool waits_only;
    const char *subject; /* of the facts that follow */
    uint64_t identity;
    char awaited[REPORT_RANKS_MAX]; /* the job's ranks that hold up the waits that follow */
    unsigned waits;                 /* so far */
};

/* `state` is a number that stays while the wait gets nowhere. */
PRINTF_LIKE(5, 6)
void report_wait(struct report *report, const char *name, bool active, uint64_t state,
                 const char *format, ...);
void report_count(struct report *report, const char *name, const char *path, uint64_t count);
void report_notes(struct report *report, const struct notes *notes);
/* At WEFT_LOG=info, one line for each path with the counters that `describe` gives. */
void report_summarise(void (*describe)(struct report *report, void *subject), void *subject);

/* False if the worker's user has given its tags no meaning. */
bool report_read_tag(const weft_worker *worker, uint32_t space, uint64_t tag, uint64_t ignore,
                     weft_tag_meaning *meaning);

void report_worker(struct report *report, weft_worker *worker);
/* Takes a weft_peer. */
void report_peer(struct report *report, void *subject);
/* An EVENT_DEBUG_QUERY. */
void report_on_event(weft_worker *worker, struct event *event);

/* The process's trace. Each thread records into a ring of its own. When the last user leaves, or at
 * exit, the rings are added to a file that all processes of the job share, in Chrome's JSON. */
#pragma once

#include <weft/core.h>

#include "base/common.h"

enum trace_shape {
    TRACE_SLICE,     /* it may overlap others, so it gets a track beside the thread's */
    TRACE_WORK,      /* the thread did nothing else meanwhile */
    TRACE_DEPARTURE, /* such work, where a flow begins */
    TRACE_ARRIVAL    /* and where it ends */
};

struct trace_event {
    const char *name;    /* a literal */
    uint64_t start, end; /* by clock_now() */
    uint64_t tag, bytes, flow;
    weft_status status;
    enum trace_shape shape;
    char with[32]; /* the peer or the team */
    /* From trace_intern(), or NULL. With a communicator, the tag is its user's, or -1 for any. */
    const char *communicator, *call;
};

/* While there are users, the first one's path holds. `rank` is -1 if it is not known. */
weft_status trace_join(const char *path, int rank);
void trace_leave(void);
void trace_record(const struct trace_event *event);
/* A copy that lasts as long as the process. NULL for "", or without memory. */
const char *trace_intern(const char *text);

/* What is added to clock_now() to give the wall clock, as the first user found it. */
int64_t trace_wall_offset(void);
/* Events are written with the wall clock plus `correction`, counted from a time near `origin`. */
void trace_align(uint64_t origin, int64_t correction);

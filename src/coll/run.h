/* The executor: it runs the plans of one spec as messages of a call. A run keeps its plans and its
 * scratch from start to start, so a repeated call allocates nothing. All zeros is a fresh run. */
#pragma once

#include "base/list.h"
#include "coll/plan.h"

struct call;
struct hub;

struct run_lane {
    struct plan plan;
    uint64_t fragment; /* the one that `plan` is for */
    bool built;
    uint32_t left; /* steps */
    /* By step: how many it still waits for, and once it is ready, the next in its queue. */
    uint32_t *waits;
    struct step_queue {
        uint32_t first, last;
    } ready[3];
    void *bases[PLAN_SPACES];
    uint64_t scratch_size;
};

struct run {
    struct call *call;
    const struct plan_spec *spec;
    void (*done)(struct call *call);
    uint64_t fragments; /* 0 until first started */
    unsigned busy_lanes;
    bool broken, stopping;
    struct list errands;
    struct run_lane lanes[PLAN_LANES];
};

/* Runs `spec` on `call->run`, with the call's tag and signature. The spec need not be the call's
 * own: it may be a stage among some of the members. It must stay in place and be the same at each
 * start, unless run_free() came between. `done` follows once, perhaps at once, and after a failure
 * only when run_stop() has been called. */
void run_start(struct call *call, const struct plan_spec *spec, void *in, void *out,
               void (*done)(struct call *call));
/* These two are as in struct driver, for a run that was started and is not done. */
void run_stop(struct call *call);
int run_awaited(struct call *call, int *ranks, int room);

/* The memory that it keeps between starts. */
uint64_t run_bytes(const struct run *run);
void run_free(struct run *run);
void run_free_spares(struct hub *hub);

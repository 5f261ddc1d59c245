/* The executor: it runs the plans of one spec as messages of a call. A run keeps its plans and its
 * scratch from start to start, so a repeated call allocates nothing. All zeros is a fresh run. */
#pragma once

#include <weft/rma.h>

#include "base/list.h"
#include "coll/plan/plan.h"

struct call;
struct hub;

/* Fragment f has its plan in slot f % slot_count, so each slot serves one lane. */
struct run_slot {
    struct plan plan;
    uint64_t built_for; /* the fragment, plus 1 */
};

struct run_lane {
    struct plan plan; /* a slot's */
    uint64_t fragment;
    uint32_t left; /* steps */
    uint32_t waits_room;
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
    struct run_slot *slots;
    unsigned slot_count;
    uint64_t bytes; /* the memory that it keeps between starts */
    unsigned busy_lanes;
    bool broken, stopping;
    bool traced;
    bool direct;          /* its owner's wish that local messages be read directly */
    weft_region *exposed; /* by a call of one fragment, until it ends */
    struct list step_requests;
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

void run_free(struct run *run);
void run_free_spares(struct hub *hub);

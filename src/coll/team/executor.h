/* The executor: it runs the plans of one spec as messages of a call. A run keeps its plans and its
 * scratch from start to start, so a repeated call allocates nothing. All zeros is a fresh run. */
#pragma once

#include <weft/rma.h>

#include "base/list.h"
#include "coll/plan/plan.h"

struct call;
struct team_module;

/* For the shared-memory engine: one collective among all members of this host, which are indexed in
 * rank order. The kinds are barrier, fanin, fanout, broadcast, reduce, allreduce, gather, scatter,
 * allgather(v) and reduce_scatter(v); and alltoall, up to SHM_GROUP_MAX members. Buffers and
 * `in_place` are as plan.h says. For partial results, widen first and give a reducer without
 * `widen` and `finish`. */
struct shm_stage {
    struct coll_call call;
    void *in, *out;
    /* Stages run in the order of their numbers, whatever the order in which they are started. Each
     * start of a call counts from 0, without gaps, and alike at all members of the host. */
    uint64_t number;
    void (*done)(struct shm_stage *stage); /* in progress, never inside shm_stage_start() */
    struct list link;                      /* the engine's */
};

/* Fragment f has its plan in entry f % cache_size, so each entry serves one pipeline. */
struct cached_plan {
    struct plan plan;
    uint64_t built_for; /* the fragment, plus 1 */
};

struct run_pipeline {
    struct plan plan; /* a copy of a cached one */
    uint64_t fragment;
    uint32_t left; /* steps */
    uint32_t waits_capacity;
    /* By step: how many it still waits for, and once it is ready, the next in its queue. */
    uint32_t *waits;
    struct step_queue {
        uint32_t first, last;
    } ready[3];
    void *bases[PLAN_SPACES];
    uint64_t scratch_size;
    const struct plan_step *stage; /* the last that was ready */
};

/* The stages of a run. One at a time is with the engine. */
struct run_stages {
    struct shm_stage current;
    bool running;
    unsigned turn;                   /* the pipeline that has the next, or the current one */
    unsigned ready, ended_pipelines; /* a bit for each pipeline */
};

struct run {
    struct call *call;
    const struct plan_spec *spec;
    void (*done)(struct call *call);
    uint64_t fragments; /* 0 until first started */
    struct cached_plan *cache;
    unsigned cache_size;
    uint64_t bytes; /* the memory that it keeps between starts */
    unsigned busy_pipelines;
    bool broken, stopping;
    bool traced;          /* local steps are reported, to a tracer or to a simulation */
    bool direct;          /* ask for local messages to be read by CMA */
    weft_region *exposed; /* by a call of one fragment, until it ends */
    struct list requests;
    struct run_stages stages;
    struct run_pipeline pipelines[PLAN_PIPELINES];
};

/* Runs `spec` on `call->run`, with the call's tag and signature. The spec need not be the call's
 * own: it may be a part of it, among some of the members. It must stay in place and be the same at
 * each start, unless run_free() came between. `done` follows once, perhaps at once, and after a
 * failure only when run_stop() has been called. */
void run_start(struct call *call, const struct plan_spec *spec, void *in, void *out,
               void (*done)(struct call *call));
/* The same for the call's own spec, which has stages. If `shared`, the shared-memory engine does
 * them. */
void run_start_staged(struct call *call, bool shared, void (*done)(struct call *call));
/* These two are as in struct driver, for a run that was started and is not done. */
void run_stop(struct call *call);
int run_awaited(struct call *call, int *ranks, int capacity);

void run_free(struct run *run);
void run_free_spares(struct team_module *module);

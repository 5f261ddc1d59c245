/* One collective at one member: checked and planned once, then started any number of times, by the
 * caller if it is persistent and otherwise by later calls of the same shape. A driver does the
 * work. Everything here needs the worker held. */
#pragma once

#include "coll/plan/block_map.h"
#include "coll/team/executor.h"
#include "coll/team/members.h"

struct call;

struct driver {
    /* Each start is followed by one call_end(), which may come inside start() or stop(). */
    void (*start)(struct call *call);
    /* The call has failed: end it as soon as no peer can touch its buffers. It may end no other. */
    void (*stop)(struct call *call);
    /* Lists up to `capacity` ranks that the call waits for at this very moment, and returns how
     * many. While a call stalls, the team asks these members for their signatures, and fails if one
     * has died, left or closed the team. So a driver needs no watch and no timer of its own. */
    int (*awaited)(struct call *call, int *ranks, int capacity);
    /* Frees `driver_state` when the call is freed. May be NULL. */
    void (*forget)(struct call *call);
};

/* Runs `call->spec` as messages. Another driver may hand a call over inside its start() or later,
 * by calling this start(), and must then pass stop() and awaited() on. */
extern const struct driver plan_driver;

enum call_state { CALL_IDLE, CALL_RUNNING, CALL_STOPPING, CALL_STOPPED };

/* A call's part of subset.c. */
struct subset_call {
    enum { SUBSET_POSTED, SUBSET_WAITING, SUBSET_AGREEING, SUBSET_RUNNING, SUBSET_THROTTLED } state;
    int distance;                /* of the comparison that its data waits for, or 0 */
    bool lost;                   /* that comparison has failed */
    struct call *before, *after; /* in flight, with the same subset and tag */
    struct list queued;          /* in subsets->ready or subsets->throttled */
    struct list comparisons;
};

/* The `count` values of `in - out`, from `least` on, at which a call's buffers may overlap. */
struct overlap_distances {
    uint64_t least, count;
};

struct call {
    struct list node; /* in team->calls, team->idle or the worker's spare calls */
    weft_team *team;  /* NULL in a spare call whose team is gone */
    const struct driver *driver;
    void *driver_state;    /* the driver's, NULL at first; it stays from start to start */
    struct plan_spec spec; /* arguments and members; lists that do not reduce are in bytes */
    struct signature signature;
    uint64_t digest;  /* a hash of all that members must agree on, for the team's chain */
    uint64_t options; /* a hash of the fragment size that the caller named, or 0 */
    bool whole;       /* in the team's sequence; otherwise on a subset */
    bool reaches_all; /* it is an all-to-all of a large team */
    bool forced;      /* the caller or a tuning file named the algorithm */

    /* Of this start. In place, only the buffer that plan.h names is valid. */
    void *in, *out;
    weft_memory memory;
    void *stream;
    struct gpu_task *gpu_task; /* or NULL: see engines.h */
    struct op *op;
    uint64_t number; /* in the team's sequence; on a subset, where the sequence stood */
    uint64_t tag;    /* of its messages, without the step's bits */
    enum call_state state;
    weft_status withdrawn; /* WEFT_OK, or why its own op ends early */
    bool moved;            /* since the last stall check; drivers set it */
    unsigned stalled;      /* for how many stall checks */
    int finished_rank;     /* a member that says that it is through with this call, or -1 */
    weft_status finished_how;

    /* How later calls are recognised, and their buffers checked. */
    weft_collective_args shape;
    uint64_t element;    /* its size in bytes */
    uint64_t own_offset; /* of this member's block, in bytes */
    struct overlap_distances overlap;
    bool needs_in, needs_out, may_be_in_place, persistent;
    uint64_t *lists;
    struct reducer reducer;
    uint64_t list_bytes, kept_bytes;
    const struct group *group;

    struct block_map map; /* of `spec` */
    struct subset_call subset;
    struct run run; /* free for the driver's use: see coll/team/executor.h */
};

/* weft_collective_with() for arguments of our own size. `bits` is 0 or OP_INTERNAL. */
weft_status call_post(weft_team *team, const weft_collective_args *args, weft_op *op,
                      unsigned bits);

/* The driver has finished. The call has succeeded unless stop() was called, and may be freed. */
void call_end(struct call *call);

/* Each of these fails the team from this call on and tells the members. They call stop() for this
 * call and later ones, perhaps before returning: so the call may be gone afterwards. */
COLD PRINTF_LIKE(3, 4) void call_fail(struct call *call, weft_status status, const char *format,
                                      ...);
/* `rank` gave this call another signature. */
COLD void call_disagrees(struct call *call, int rank, uint64_t signature);
/* The signatures agree, but `rank` has another count for a block: it sent `theirs` bytes. */
COLD void call_miscounted(struct call *call, int rank, uint64_t theirs, uint64_t ours);
/* Traffic with `rank` ended with this error. stop() follows a little later, so that a notice from
 * that member can still give the first cause. */
COLD void call_lost(struct call *call, int rank, weft_status status, const char *message);

/* ---- Between the files that make, keep and fail calls ---- */

/* Checks the arguments and plans. The buffers are bound too. */
weft_status call_make(weft_team *team, const weft_collective_args *args, struct call **made);
/* For a call that is planned, and new to its team. Frees it if that fails. */
weft_status call_choose_driver(struct call *call);
/* Whether a call that was made for other arguments can do these. */
bool call_fits(const struct call *call, const weft_collective_args *args);
weft_status call_bind(struct call *call, const weft_collective_args *args);
void call_free(struct call *call);

/* Takes an idle call that fits, or makes one; and gives one back that is in no list. */
weft_status call_get(weft_team *team, const weft_collective_args *args, struct call **found);
void call_keep_idle(struct call *call);
void call_take_idle(struct call *call);
weft_status call_start(struct call *call, weft_op *op, unsigned bits);
/* For a call that will not start after all. Returns `status`, with its message in the op. */
COLD weft_status call_refuse(struct call *call, weft_op *op, weft_status status);
/* Ends the op of a call that has no number. A lack of memory or a broken device fails the team,
 * since the caller cannot mend those and try again. */
COLD weft_status call_never_began(weft_team *team, weft_op *op, weft_status status);
void call_stop(struct call *call);
/* Ends the op of a call that has stopped. */
void call_report(struct call *call);

/* Takes an idle call that is in no list. */
void spare_calls_add(struct spare_calls *spares, struct call *call);
/* As call_get(), but WEFT_AGAIN if no spare call fits. */
weft_status spare_calls_take(weft_team *team, const weft_collective_args *args,
                             struct call **found);
/* As a team is freed: keeps its calls for the other teams of its group, if there are any. */
void spare_calls_inherit(weft_team *team);

/* Whether no member ends such a call before all have entered it. */
static inline bool coll_hears_from_all(enum coll_kind kind) {
    return !coll_is_rooted(kind) && kind != COLL_SCAN;
}

/* False rules an overlap out. Where blocks have offsets, true is only a suspicion. */
static inline bool overlap_possible(const struct call *call, uintptr_t in, uintptr_t out) {
    return in - out - call->overlap.least < call->overlap.count;
}

/* Whether a call can run again on these buffers. It accepts only the plain cases of what
 * call_fits() and call_bind() do. */
static inline bool call_buffers_fit(const struct call *call, uintptr_t in, uintptr_t out) {
    if (UNLIKELY((call->needs_in && !in) || (call->needs_out && !out)))
        return false;
    if (call->spec.call.in_place)
        return in == out && in;
    return !call->may_be_in_place || (in != out && !overlap_possible(call, in, out));
}

/* A message's tag is the call's and then the step's. A call in the sequence is known by its number,
 * and one on a subset by a hash. */
#define TAG_STEP_MASK (((uint64_t)1 << PLAN_TAG_BITS) - 1)
#define TAG_SUBSET ((uint64_t)1 << 63)

/* Gives a call that is signed the next number of the sequence. */
static inline void call_take_number(struct call *call) {
    weft_team *team = call->team;
    uint64_t number = call->number = team->sequence++;
    call->tag = ((team->identity >> 32) + number) << PLAN_TAG_BITS & ~TAG_SUBSET;
    team->history->signatures[number % TEAM_HISTORY] = call->signature;
    /* Each step can be undone, so chains that differ once stay apart. */
    team->chain = ((team->chain << 31 | team->chain >> 33) + call->digest) * 0x9e3779b97f4a7c15U;
}

/* Before the call takes its number. */
static inline void call_sign(struct call *call, uint64_t chain) {
    call->signature.sent = call->signature.fields ^ call->options ^ chain;
}

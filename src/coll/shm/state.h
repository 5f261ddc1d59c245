/* The inside of the shared-memory engine. Each member has a slot in the team's segment, which only
 * it fills. A call is a task of one or two phases, and a phase is some steps. In every step each
 * member writes its data, sets one flag in its slot, and then reads the flags and data that it
 * needs. Steps are numbered alike at all members, so nothing is ever reset and no call needs a
 * closing barrier. */
#pragma once

#include <stdatomic.h>

#include "coll/shm/engine.h"

enum {
    SLOT_FLAGS = 64,  /* how many steps a member may be ahead of the slowest */
    FLAG_INLINE = 96, /* bytes of data in a flag; 32 share its first cache line */
    SLICE_LAG = 2,    /* steps between a slice's inputs and its result, at most */
    SHM_PHASES = 2,
    SHM_ALL_PAIRS = 32 /* the largest team that connects all pairs at once */
};

struct step_flag {
    APART _Atomic uint64_t sequence; /* the step, plus one; storing it releases the rest */
    uint64_t signature;
    uint64_t longest;  /* of the phase, since a signature holds only a hash of a large count */
    uint32_t phase_id; /* twice the number of the call, plus that of the phase */
    uint32_t offset;   /* in the slot's ring, unless the data is inline */
    char data[FLAG_INLINE];
};

struct member_slot {
    struct step_flag flags[SLOT_FLAGS];
    APART _Atomic uint64_t read; /* how many steps this member is through with */
    /* For sleeping. A member names in its `awaits` those that it waits for, counted from 1, and
     * sets their `watched`. They wake it when they next set a flag or finish reading. */
    APART _Atomic bool watched;
    _Atomic int awaits[2];
    APART _Atomic int core; /* where this member last ran, if the host is oversubscribed */
    /* For calls on device memory: see coll/gpu/ipc.c. */
    APART _Atomic uint64_t bypassed; /* the last call that went as messages, plus one */
    struct gpu_mailbox gpu;
    _Alignas(4096) char ring[]; /* `ring_size` bytes, then `step_size` of private scratch */
};

enum phase_sends { SENDS_NOTHING, SENDS_ONE /* sends[me], for all */, SENDS_EACH };

/* Step k of a phase moves the kth `stride` bytes of every range. */
struct shm_phase {
    uint32_t number; /* within its call, from 0 */
    enum phase_sends sends_what;
    bool per_member;  /* a sender's data has a piece for each member */
    int first, end;   /* the members whose flags we read */
    bool inlined;     /* the data fits in the flags */
    bool gathers;     /* with a lag: we take the others' results */
    bool nontemporal; /* the output is too large to stay in cache */
    bool claims;      /* each piece has one reader: see base/lines.h */
    bool keeps_own;   /* our own piece is in its place already */
    enum plan_space from, to;
    const struct reducer *reducer; /* reduces into receives[me]; NULL to copy */
    uint64_t longest;              /* of all ranges at all members */
    uint64_t stride, steps;
    /* If not 0, each member publishes its result of step k in step k + lag, where its piece for
     * itself would be. */
    uint64_t lag;
    struct byte_range *sends, *receives; /* by member */
};

/* What one member tells another before a call whose counts only pairs of members know: the length
 * of its block for that member, and of its longest block. */
struct count_notice {
    uint64_t bytes, longest;
};

enum autotune_choice {
    AUTOTUNE_SLOTS,
    AUTOTUNE_MESSAGES,
    AUTOTUNE_VOTE /* and then one of the two */
};
enum { AUTOTUNE_RUNS = 4, AUTOTUNE_CLASSES = 4 };

/* For one kind and class of size. All members have the same turn and winner. */
struct autotune {
    unsigned turn;
    enum autotune_choice winner;
    uint32_t times[2 * AUTOTUNE_RUNS]; /* in ns for 16 KiB; after the vote, summed over members */
};

#define NO_REPEAT_KEY UINT64_MAX

/* A call's `driver_state`. */
struct shm_task {
    struct list link; /* in engine->tasks */
    struct call *call;
    uint64_t key;    /* for shm_engine_repeat(), or NO_REPEAT_KEY */
    bool by_plan;    /* this start goes by messages */
    int phase_count; /* 0 until scheduled */
    struct shm_phase phases[SHM_PHASES];
    struct count_notice *counts; /* if a first phase exchanges them: ours, then theirs */
    struct autotune *autotune;   /* or NULL; its vote uses phases[1] */
    void *scratch;               /* `counts`, or the times of `autotune` */
    struct byte_range ranges[];
};

enum engine_state {
    ENGINE_NEW,
    ENGINE_OFFERING,
    ENGINE_FETCHING,
    ENGINE_VOTING,
    ENGINE_READY,
    ENGINE_OFF
};

struct shm_engine {
    weft_team *team;
    enum engine_state state;
    int size, me;
    bool oversubscribed; /* at any member */
    bool fenced;         /* every member's heavy fence reaches the others */
    char *segment;
    uint64_t slot_size, ring_size;
    uint64_t step_size; /* the most that a member writes in one step */
    struct member_slot *own;

    struct list tasks; /* only the first runs */
    struct poller poller;
    /* Of the first task. `phase` is NULL until it has begun. */
    struct call *call;
    struct shm_phase *phase;
    const char *from;
    char *to;
    uint64_t begin, end; /* the phase's steps */
    uint32_t phase_id;   /* as in its flags */
    int awaited;         /* members before this one have set their flag of step `read` */

    uint64_t written, read;      /* how many steps we have written, and read */
    uint64_t released;           /* all others are known to be through with so many steps */
    int slowest;                 /* the member that held `released` back at the last look */
    uint64_t head;               /* bytes of the ring ever taken */
    uint64_t starts[SLOT_FLAGS]; /* by step: `head` before it */
    const void **inputs;         /* by member */

    struct autotune autotunes[COLL_KINDS][AUTOTUNE_CLASSES];
    struct reducer sum;
    uint64_t began; /* when the first task began, if it is timed */

    /* For opening. */
    struct plan_spec vote_spec;
    uint8_t *votes; /* by member */
    int fd;
    weft_op fetch;
};

static inline struct member_slot *slot_of(const struct shm_engine *engine, int member) {
    return (struct member_slot *)(engine->segment + (uint64_t)member * engine->slot_size);
}

static inline struct shm_task *first_task(const struct shm_engine *engine) {
    return CONTAINER_OF(engine->tasks.next, struct shm_task, link);
}

/* ---- engine.c ---- */

/* Called when opening has ended: the engine is ready or off, or the first task's call was
 * stopped. */
void shm_engine_opened(struct shm_engine *engine);

/* ---- segment.c ---- */

/* In ENGINE_OFF unless every member offers shared memory. NULL if out of memory. */
struct shm_engine *shm_engine_new(weft_team *team);
/* Maps the segment and agrees on the outcome, by messages of the first task's call. */
void shm_engine_open(struct shm_engine *engine);
/* As in struct driver, for that call. */
void shm_engine_open_stop(struct shm_engine *engine);
int shm_engine_open_awaited(struct shm_engine *engine, int *ranks, int capacity);

/* ---- schedule.c ---- */

/* Not yet scheduled. NULL if out of memory. */
struct shm_task *shm_task_new(struct call *call);
void shm_task_schedule(const struct shm_engine *engine, struct shm_task *task);
/* Prepares a phase in which all members reduce their `scratch` in place. It lies behind the task's
 * own, and is not in `phase_count`. */
void shm_task_schedule_vote(const struct shm_engine *engine, struct shm_task *task,
                            const struct reducer *reducer, uint64_t bytes);
/* Once the counts have been exchanged. False if they differ: it has then failed the call, which may
 * be gone. */
bool shm_task_check_counts(const struct shm_engine *engine, struct shm_task *task);

/* ---- autotune.c ---- */

/* Sets `task->autotune` if the task, which is scheduled, might be faster as messages. */
void autotune_enter(struct shm_engine *engine, struct shm_task *task);
enum autotune_choice autotune_begin(struct shm_engine *engine, struct shm_task *task);
/* False if that was the vote, so that the task has yet to run. */
bool autotune_end(struct shm_engine *engine, struct shm_task *task);

/* ---- step.c ---- */

enum steps_outcome { STEPS_STUCK, STEPS_MOVED, STEPS_DONE, STEPS_FAILED, STEPS_BYPASSED };

void steps_begin(struct shm_engine *engine, struct shm_phase *phase);
/* A bounded amount of work. After STEPS_FAILED the call may be gone. */
enum steps_outcome steps_advance(struct shm_engine *engine);
/* Begins a phase of one step and spins for a moment. If that did not finish it, steps_advance()
 * goes on from there. It never fails the call. */
bool steps_at_once(struct shm_engine *engine, struct shm_phase *phase);
/* False if there is work; otherwise the members that we wait for will wake us. */
bool steps_arm(struct shm_engine *engine);
int steps_awaited(struct shm_engine *engine, int *ranks, int capacity);

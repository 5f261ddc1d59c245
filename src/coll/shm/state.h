/* The inside of the shared-memory engine. A worker has one segment for all its teams. A team has a
 * slot in each member's, which only that member fills, and borrows a ring there for larger data.
 *
 * A call is some phases, and a phase is some steps among one group of members. In every step each
 * member writes its data, sets one flag in its slot, and then reads the flags and data that it
 * needs. Steps are numbered alike at all members, so nothing is ever reset and no call needs a
 * closing barrier. The numbers begin at a hash of the team, so no other team's flag ever matches.
 */
#pragma once

#include <stdatomic.h>

#include "coll/shm/engine.h"
#include "coll/shm/tree.h"

#define STEP_SIZE (128 * KIB) /* about the most that a member writes in one step */
#define RING_SIZE (4 * STEP_SIZE)
#define PIPELINED_PIECE (32 * KIB)
/* The most that a member reads to reduce a whole vector alone. It is more on an oversubscribed
 * host, where a second step has to wait until every member has had a core again. */
#define ONE_SHOT (16 * KIB)
#define OVERSUBSCRIBED_ONE_SHOT (64 * KIB)

enum {
    SLOT_FLAGS = 64,  /* how many steps a member may be ahead of the slowest */
    FLAG_INLINE = 96, /* bytes of data in a flag; 32 share its first cache line */
    SLICE_LAG = 2,    /* steps between a slice's inputs and its result, at most */
    SHM_PHASES = 2,   /* of a call in a single group */
    PHASE_BITS = 8,
    SHM_GROUPS = 2 * TREE_LEVELS_MAX + 1
};

struct step_flag {
    APART _Atomic uint64_t sequence; /* the step, plus one; storing it releases the rest */
    uint64_t signature;
    uint64_t longest;  /* of the phase, since a signature holds only a hash of a large count */
    uint32_t phase_id; /* the number of the call, then PHASE_BITS of that of the phase */
    uint32_t offset;   /* of the data, from the start of the slot */
    char data[FLAG_INLINE];
};

struct member_slot {
    struct step_flag flags[SLOT_FLAGS];
    APART _Atomic uint64_t read; /* how many steps this member is through with */
    /* For sleeping. A member sets its bit in the `watchers` of those that it waits for, and then
     * their `watched`. They wake it when they next set a flag or finish reading. */
    APART _Atomic bool watched;
    _Atomic uint16_t watchers[SHM_GROUPS]; /* by the group in which it waits */
    _Atomic uint64_t owner;                /* the team's first step, until this member has left */
    APART _Atomic int core; /* where this member last ran, if the host is oversubscribed */
    /* For calls on device memory: see coll/gpu/ipc.c. */
    APART _Atomic uint64_t bypassed; /* the last call that went as messages, plus one */
    struct gpu_mailbox gpu;
};

/* The members of a phase. Only here do we read flags and counters. */
struct shm_group {
    struct tree_group shape;
    struct member_slot *slots[SHM_GROUP_MAX];
    uint64_t through; /* all others are known to be through with so many steps */
    uint8_t number;   /* in engine->groups; the same at all its members */
};

enum phase_sends {
    SENDS_NOTHING,
    SENDS_ONE, /* sends[me], for all */
    SENDS_EACH,
    SENDS_PACKED /* the same as SENDS_ONE, by hierarchy_pack() */
};

enum phase_stores {
    STORES_PLAIN,
    STORES_NONTEMPORAL, /* the output is too large to stay in cache */
    STORES_UNPACKED     /* by hierarchy_unpack(); SENDS_EACH then packs too */
};

/* Step k of a phase moves the kth `stride` bytes of every range. A member is here an index in the
 * phase's group. */
struct shm_phase {
    struct shm_group *group;
    uint8_t number; /* within its call, from 0 */
    enum phase_sends sends_what;
    enum phase_stores stores;
    bool per_member; /* a sender's data has a piece for each member */
    int first, end;  /* the members whose flags we read */
    bool hears_all;  /* those are all the members of the host */
    bool inlined;    /* the data fits in the flags */
    bool gathers;    /* with a lag: we take the others' results */
    bool claims;     /* each piece has one reader: see base/lines.h */
    bool extras;     /* it claims, or the system observes */
    bool keeps_own;  /* our own piece is in its place already */
    enum plan_space from, to;
    const struct reducer *reducer; /* reduces into receives[me]; NULL to copy */
    uint64_t longest;              /* of all ranges at all members */
    uint64_t stride, steps;
    uint64_t skipped;    /* the bytes of a sender's data that lie before our piece */
    uint64_t ring_bytes; /* what each step takes of our ring */
    uint64_t ring_end;   /* small steps use only so much of the ring, to touch few pages */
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
    uint64_t key;              /* for shm_engine_repeat(), or NO_REPEAT_KEY */
    bool by_plan;              /* this start is run by the executor */
    shm_staged_run run_staged; /* NULL unless the team spans hosts */
    int phase_count;           /* 0 until scheduled */
    struct shm_phase phases[SHM_PHASES];
    struct count_notice *counts; /* if a first phase exchanges them: ours, then theirs */
    struct autotune *autotune;   /* or NULL; its vote uses phases[1] */
    void *scratch;               /* `counts`, or the times of `autotune` */
    struct byte_range ranges[];
};

enum engine_state {
    ENGINE_OFF,
    ENGINE_OFFERING,
    ENGINE_ATTACHING,
    ENGINE_VOTING,
    ENGINE_READY,
};

/* A member whose segment we have mapped, since we share a group. */
struct shm_neighbour {
    int member;
    weft_peer *peer;
    struct shm_mapping *mapping; /* NULL until attached */
    struct member_slot *slot;
};

/* A team's engine at one member. It outlives the team until no neighbour needs its slot. */
struct shm_engine {
    weft_team *team;
    enum engine_state state;
    struct ranks ranks;  /* the members on this host */
    bool oversubscribed; /* at any member */
    bool fenced;         /* sleepers use heavy fences, so that writers need none */
    struct member_slot *own;
    char *ring; /* NULL, or RING_SIZE bytes and then STEP_SIZE of private scratch */

    struct list tasks; /* only the first runs */
    struct poller poller;
    /* Of the first task. `phase` is NULL until it has begun, and between its stages. */
    struct call *call;
    struct shm_phase *phase;
    const char *from;
    char *to;
    uint64_t begin, end; /* the phase's steps */
    uint32_t phase_id;   /* as in its flags */
    int awaited;         /* members before this one have set their flag of step `read` */
    struct list stages;  /* those that were started, by number */
    uint64_t next_stage;

    uint64_t first_step;
    uint64_t written, read; /* the next step to write, and to read */
    uint64_t released;      /* nobody needs our flags or data of the steps before this one */
    int slowest;            /* who held `released` back at the last look, in that step's group */
    uint64_t head;          /* bytes of the ring ever taken */
    uint64_t starts[SLOT_FLAGS]; /* by step: `head` before it */
    uint8_t readers[SLOT_FLAGS]; /* by step: the number of its group */
    const void *inputs[SHM_GROUP_MAX];

    struct shm_group *groups; /* just one, unless there is a hierarchy */
    int group_count;
    struct shm_hierarchy *hierarchy;
    struct shm_neighbour *neighbours;
    int neighbour_count;

    struct autotune autotunes[COLL_KINDS][AUTOTUNE_CLASSES];
    struct reducer sum;
    uint64_t began; /* when the first task began, if it is timed */

    struct shm_pool *pool;
    struct shm_system *system;
    struct list ring_link;       /* in the pool's list of those that have a ring */
    struct list retired_link;    /* in its list of those whose team is gone */
    struct shm_opening *opening; /* or NULL */
    uint64_t reopen_from;        /* if it is off: the number of the call that may try again */
};

/* The team's rank of a member of a group. */
static inline int rank_in(const struct shm_engine *engine, const struct shm_group *group,
                          int member) {
    return ranks_at(&engine->ranks, group->shape.members[member]);
}

static inline struct shm_task *first_task(const struct shm_engine *engine) {
    return CONTAINER_OF(engine->tasks.next, struct shm_task, link);
}

static inline uint64_t divide_up(uint64_t bytes, uint64_t parts) {
    return (bytes + parts - 1) / parts;
}

/* ---- engine.c ---- */

/* Called when opening has ended: the engine is ready or off, or the first task's call was
 * stopped. */
void shm_engine_opened(struct shm_engine *engine);

/* ---- pool.c ---- */

/* Whether the worker can have an engine at all. */
bool shm_pool_is_possible(const weft_worker *worker);
/* In ENGINE_OFF. NULL if out of memory. */
struct shm_engine *shm_engine_new(weft_team *team, struct ranks ranks);
/* Sets `engine->own`, and tells where others find it. */
weft_status shm_pool_take_slot(struct shm_engine *engine, uint64_t *token, uint32_t *offset);
/* Sets `engine->ring`. There is one for each slot, so no team ever waits for another. */
COLD void shm_pool_take_ring(struct shm_engine *engine);
/* Sets the neighbour's mapping and slot. `fresh`, if not NULL, is that segment just attached.
 * WEFT_AGAIN if it has yet to be attached. */
weft_status shm_pool_map(struct shm_engine *engine, struct shm_neighbour *neighbour, uint64_t token,
                         uint32_t offset, const struct shm_attachment *fresh);
/* Gives back the slot, the ring, the mappings and the groups. Nobody may need them. */
void shm_pool_release(struct shm_engine *engine);

/* ---- open.c ---- */

/* Maps the neighbours' segments and agrees on the outcome, by messages of the first task's call. */
void shm_engine_open(struct shm_engine *engine);
/* As in struct driver, for that call. */
void shm_engine_open_stop(struct shm_engine *engine);
int shm_engine_open_awaited(struct shm_engine *engine, int *ranks, int capacity);

/* ---- schedule.c: calls in a single group ---- */

/* Not yet scheduled. NULL if out of memory. */
struct shm_task *shm_task_new(struct call *call, int members);
/* For the task's own call, or for a stage of it. */
void shm_task_schedule(const struct shm_engine *engine, struct shm_task *task,
                       const struct coll_call *call, const struct block_map *map);
/* Prepares a phase in which all members reduce their `scratch` in place. It lies behind the task's
 * own, and is not in `phase_count`. */
void shm_task_schedule_vote(const struct shm_engine *engine, struct shm_task *task,
                            const struct reducer *reducer, uint64_t bytes);
/* Once the counts have been exchanged. False if they differ: it has then failed the call, which may
 * be gone. */
bool shm_task_check_counts(const struct shm_engine *engine, struct shm_task *task);
/* Fills in what follows from the phase's `longest` and `stride`. */
void phase_complete(const struct shm_engine *engine, struct shm_phase *phase);

/* ---- hierarchy.c: calls among more members than a group holds ---- */

/* Sets the engine's hierarchy and groups, without their slots. False if out of memory. */
bool hierarchy_make(struct shm_engine *engine, const struct topology_place *places);
/* Begins the first phase of a call or a stage. What `call` points to must stay in place. */
void hierarchy_begin(struct shm_engine *engine, const struct coll_call *call,
                     const struct block_map *map, void *in, void *out);
/* Begins the next phase. False if the call is complete. */
bool hierarchy_continue(struct shm_engine *engine);
/* Copy a range of an allgatherv's blocks, counted as if they were packed, from or to the output.
 * They do the same for a member's piece of an alltoall. */
void hierarchy_pack(const struct shm_hierarchy *hierarchy, char *to, struct byte_range range);
void hierarchy_unpack(const struct shm_hierarchy *hierarchy, struct byte_range range,
                      const char *from);

/* ---- autotune.c ---- */

/* Sets `task->autotune` if the task, which is scheduled, might be faster as messages. */
void autotune_enter(struct shm_engine *engine, struct shm_task *task);
enum autotune_choice autotune_begin(struct shm_engine *engine, struct shm_task *task);
/* False if that was the vote, so that the task has yet to run. */
bool autotune_end(struct shm_engine *engine, struct shm_task *task);

/* ---- step.c ---- */

enum steps_outcome { STEPS_STUCK, STEPS_MOVED, STEPS_DONE, STEPS_FAILED, STEPS_BYPASSED };

/* A range's offset counts from `from` or `to`. */
void steps_begin(struct shm_engine *engine, struct shm_phase *phase, const void *from, void *to);
/* The same for a phase of the first task's own call. */
void steps_begin_own(struct shm_engine *engine, struct shm_phase *phase);
/* Writes the first step of a phase that has just begun, if there is space. */
void steps_write_first(struct shm_engine *engine);
/* A bounded amount of work. After STEPS_FAILED the call may be gone. */
enum steps_outcome steps_advance(struct shm_engine *engine);
/* Begins a phase of one step and waits for a moment. If that did not finish it, steps_advance()
 * goes on from there. It never fails the call. */
bool steps_at_once(struct shm_engine *engine, struct shm_phase *phase);
/* False if there is work; otherwise the members that we wait for will wake us. */
bool steps_arm(struct shm_engine *engine);
int steps_awaited(struct shm_engine *engine, int *ranks, int capacity);

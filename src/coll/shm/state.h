/* The inside of the on-node collectives. Each member has a desk in one shared segment, which only
 * it fills. A call is a few stages, and a stage is some rounds. In every round each member
 * publishes one post on its desk, and then reads the posts that it needs. Rounds are numbered alike
 * at all members, so nothing is ever reset and no call needs a closing barrier. */
#pragma once

#include <stdatomic.h>

#include "coll/shm/engine.h"

enum {
    NODE_POSTS = 64,  /* how many rounds a member may be ahead of the slowest */
    POST_INLINE = 96, /* the first 32 of these share the stamp's cache line */
    NODE_LAG = 2,     /* rounds between a slice's inputs and its result, at most */
    NODE_STAGES = 2,
    NODE_ALL_PAIRS = 32 /* up to so many members connect each to each; more, when they sleep */
};

struct post {
    APART _Atomic uint64_t stamp; /* the round, plus one; it releases all the rest */
    uint64_t signature;
    uint64_t longest; /* of the stage, since a signature holds only a hash of a large count */
    uint32_t mark;    /* twice the number of the call, plus that of the stage */
    uint32_t offset;  /* in the desk's ring, unless the data is inline */
    char data[POST_INLINE];
};

struct desk {
    struct post posts[NODE_POSTS];
    APART _Atomic uint64_t read; /* how many rounds this member is through with */
    /* Others write these, around a sleep. `awaits` holds members, counted from 1. */
    APART _Atomic bool watched;
    _Atomic int awaits[2];
    APART _Atomic int core; /* where this member last ran, if the host is oversubscribed */
    /* For calls on device memory: see coll/gpu/ipc.c. */
    APART _Atomic uint64_t bypassed; /* the last call that went as messages, plus one */
    struct gpu_mailbox gpu;
    _Alignas(4096) char ring[]; /* `ring_size` bytes, then `round_size` of private room */
};

enum stage_sends { SENDS_NOTHING, SENDS_ONE /* sends[me], for all */, SENDS_EACH };

/* Round k of a stage moves the kth `stride` bytes of every extent. */
struct stage {
    uint32_t number; /* within its call, from 0 */
    enum stage_sends sends_what;
    bool addressed; /* the posts that we read have a piece for each member */
    int first, end; /* the members whose posts we read */
    bool inlined;   /* data GPU tasks in the posts */
    bool gathers;   /* with a lag: we take the others' results */
    bool streams;   /* the output is too large to stay in cache */
    bool claims;    /* each piece has one reader, which claims its lines */
    bool keeps_own; /* our own piece is in its place already */
    enum plan_space from, to;
    const struct reducer *reducer; /* pieces are reduced into takes[me]; NULL to copy them */
    uint64_t longest;              /* of all ranges at all members */
    uint64_t stride, rounds;
    /* If not 0, each member publishes its result of round k in round k + lag, where its piece for
     * itself would be. */
    uint64_t lag;
    struct byte_range *sends, *takes; /* by member */
};

/* What one member tells another before a call whose counts only pairs of members know. */
struct tally {
    uint64_t bytes, longest;
};

enum node_way { WAY_DESKS, WAY_MESSAGES, WAY_VOTE /* and then one of the two */ };
enum { AUTOTUNE_RUNS = 4, AUTOTUNE_CLASSES = 4 };

/* For one kind and class of size. All members have the same turn and winner. */
struct autotune {
    unsigned turn;
    enum node_way winner;
    uint32_t times[2 * AUTOTUNE_RUNS]; /* in ns for 16 KiB; after the vote, summed over members */
};

#define JOB_NO_KEY UINT64_MAX

/* A call's `driver_state`. */
struct job {
    struct list link; /* in node->jobs */
    struct call *call;
    uint64_t key;    /* for node_repeat(), or JOB_NO_KEY */
    bool by_plan;    /* this start is the plan driver's */
    int stage_count; /* 0 until staged */
    struct stage stages[NODE_STAGES];
    struct tally *tallies;     /* for a first stage that swaps them: ours, then theirs */
    struct autotune *autotune; /* or NULL; its vote is in the stage after the job's only one */
    void *scratch;             /* the tallies, or the contest's times */
    struct byte_range ranges[];
};

enum node_state { NODE_NEW, NODE_MEETING, NODE_FETCHING, NODE_VOTING, NODE_READY, NODE_OFF };

struct node {
    weft_team *team;
    enum node_state state;
    int size, me;
    bool oversubscribed; /* at any member */
    bool fenced;         /* every member's heavy fence reaches the others */
    char *segment;
    uint64_t desk_size, ring_size;
    uint64_t round_size; /* the most that one post holds */
    struct desk *own;

    struct list jobs; /* only the first runs */
    struct poller poller;
    /* Of the first job. `stage` is NULL until it has begun. */
    struct call *call;
    struct stage *stage;
    const char *from;
    char *to;
    uint64_t begin, end; /* the stage's rounds */
    uint32_t mark;       /* as in its posts */
    int awaited;         /* the posts of round `read` from earlier members are here */

    uint64_t written, read;
    uint64_t released;           /* all others are known to be through with so many rounds */
    int slowest;                 /* the member that held `released` back at the last look */
    uint64_t head;               /* bytes of the ring ever taken */
    uint64_t starts[NODE_POSTS]; /* by round: `head` before it */
    const void **inputs;         /* by member */

    struct autotune autotunes[COLL_KINDS][AUTOTUNE_CLASSES];
    struct reducer sum;
    uint64_t began; /* the first job, if it is timed */

    /* For opening. */
    struct plan_spec ballot;
    uint8_t *votes; /* by member */
    int fd;
    weft_op fetch;
};

static inline struct desk *node_desk(const struct node *node, int member) {
    return (struct desk *)(node->segment + (uint64_t)member * node->desk_size);
}

static inline struct job *node_first_job(const struct node *node) {
    return CONTAINER_OF(node->jobs.next, struct job, link);
}

/* ---- engine.c ---- */

/* Opening has ended: the node is ready or off, or the first job's call was stopped. */
void node_opened(struct node *node);

/* ---- segment.c ---- */

/* In NODE_OFF unless every member offers shared memory. NULL if out of memory. */
struct node *node_new(weft_team *team);
/* Maps the segment and agrees on the outcome, by messages of the first job's call. */
void node_open(struct node *node);
/* As in struct driver, for that call. */
void node_open_stop(struct node *node);
int node_open_awaited(struct node *node, int *ranks, int room);

/* ---- schedule.c ---- */

/* Not yet staged. NULL if out of memory. */
struct job *node_job_new(struct call *call);
void job_stage(const struct node *node, struct job *job);
/* Readies, and does not count, a stage in which all members reduce their scratch in place. */
void job_stage_vote(const struct node *node, struct job *job, const struct reducer *reducer,
                    uint64_t bytes);
/* After the tallies were swapped. False if it has failed the call, which may be gone. */
bool job_check_tallies(const struct node *node, struct job *job);

/* ---- autotune.c ---- */

/* Gives a staged job its contest, if it is one that may go either way. */
void autotune_enter(struct node *node, struct job *job);
enum node_way autotune_begin(struct node *node, struct job *job);
/* False if that was the vote, so that the job has yet to run. */
bool autotune_end(struct node *node, struct job *job);

/* ---- step.c ---- */

enum round_outcome { ROUNDS_STUCK, ROUNDS_MOVED, ROUNDS_DONE, ROUNDS_FAILED, ROUNDS_BYPASSED };

void rounds_begin(struct node *node, struct stage *stage);
/* A bounded amount of work. After ROUNDS_FAILED the call may be gone. */
enum round_outcome rounds_advance(struct node *node);
/* Begins a stage of one round and spins for a moment. If that did not finish it, rounds_advance()
 * goes on from there. It never fails the call. */
bool rounds_at_once(struct node *node, struct stage *stage);
/* False if there is work; otherwise the members that we wait for will wake us. */
bool rounds_arm(struct node *node);
int rounds_awaited(struct node *node, int *ranks, int room);

/* The inside of a team, and what a worker keeps for all its teams. Everything here needs the worker
 * held. A team's memory stays until its handle is closed and the last hold on it is given up. */
#pragma once

#include <weft/team.h>

#include "base/bytes.h"
#include "base/map.h"
#include "base/notes.h"
#include "coll/plan/plan.h"
#include "coll/team/group.h"
#include "coll/team/identity.h"
#include "coll/team/owned.h"
#include "core/internal.h"

enum {
    CAUSE_MAX = 300,   /* with a few words before it, this fits an op's error message */
    TEAM_HISTORY = 64, /* how many calls' signatures are kept for members that ask */
    SMALL_TEAM = 16    /* up to this size, every member connects to all the others */
};

#define TEAM_HEALTHY UINT64_MAX

/* Why a team failed. Calls before number `from` of its sequence run on. */
struct cause {
    weft_status status; /* WEFT_OK for none */
    uint64_t from;
    char text[CAUSE_MAX];
};

/* Of one start of a call: see signature.h. */
struct signature {
    uint64_t fields; /* of this call alone */
    uint64_t sent;   /* those, mixed with all earlier calls */
};

/* A team's part of subset.c. */
struct subsets {
    struct map last_by_tag; /* by message tag: the last of the calls in flight that have it */
    struct list ready;      /* calls whose turn has come */
    struct poller poller;
    struct list overdue; /* comparisons whose calls have ended */
    uint64_t overdue_count, window;
    struct list throttled; /* calls that are done, and wait for their comparisons */
    struct timer patience;
};

enum relay_state { RELAY_NONE, RELAY_RUNNING, RELAY_DONE };

/* A team's parts of notice.c. Places on the ring of ranks are distances from this member. */
struct notices {
    unsigned unsent;         /* notices whose sends have not ended */
    struct timer hold_timer; /* limits how long stopped calls keep their ops pending */
    enum relay_state relay;  /* while it runs, it holds the team */
    int reach;               /* how far the relay has told */
    struct timer relay_timer;
    struct list link; /* in module->relays */
};

struct member_watch {
    int reach;
    int next;          /* the member that watches from there on, or 0 */
    int silent_checks; /* since that one last said so */
};

/* A team's part of space.c. */
struct team_space {
    uint8_t *marks; /* for each member; NULL until one enters a shrink */
    unsigned links_seen;
    bool entered;
};

/* See spare.c. */
struct spare_calls {
    struct list calls; /* the last used first */
    unsigned count;
    uint64_t bytes;
};

/* A worker's state for all its teams, made with the first one. */
struct team_module {
    struct extension extension;
    weft_worker *worker;
    struct selection *selection;
    struct registry registry;
    struct map groups; /* by hash */
    struct spare_calls spare_calls;
    struct list teams;
    struct list relays;   /* teams, closed ones too, that are passing on a failure */
    struct list openings; /* ops that wait for the caller's allgather */
    uint64_t openings_made;
    struct list entries;    /* ops of weft_team_enter() */
    struct list admissions; /* teams that wait for such an op */
    struct map spaces;      /* open teams, by the space that they have given out */
    struct list spare_requests;
    unsigned spare_count;
    weft_op control_receive;
    bool closed;
};

/* What a team remembers of its calls. It is made for the first one. */
struct history {
    struct signature signatures[TEAM_HISTORY]; /* by number */
    uint64_t sent_to[];                        /* a bit for each member that may hold messages */
};

struct weft_team {
    weft_worker *worker;
    struct team_module *module;
    int rank, size;
    uint64_t identity;    /* the same at every member */
    uint64_t sequence;    /* the number of the next call */
    uint64_t chain;       /* a hash of all calls of the sequence so far */
    uint64_t failed_from; /* cause.from, or TEAM_HEALTHY */
    size_t holds;
    bool closed;
    bool sealed;
    struct group *group; /* held */
    struct history *history;
    struct shm_engine *shm;      /* NULL until a call might use it */
    struct gpu_queue *gpu_queue; /* NULL until the first GPU task */
    bool gpu_pending;            /* later calls have to wait behind a GPU task */

    struct list calls; /* in flight, in the order posted */
    struct list idle;  /* kept for the next call like them, the last used first */
    unsigned idle_count;
    uint64_t idle_bytes;
    struct subsets subsets;
    uint64_t subset_calls;

    /* For failure.c. */
    struct cause cause;
    struct cause pending_loss; /* of a member; it becomes the cause unless another arrives first */
    struct timer stall_timer;  /* examines the calls in flight */
    struct timer loss_timer;   /* ends the wait of `pending_loss` */
    unsigned subset_turn;      /* which calls on subsets the next stall check examines */
    struct notices notices;
    struct member_watch watch;

    /* For shrinking and growing. */
    struct shrink *shrink;
    struct team_space space;
    uint64_t first_call;   /* what users call the one with number 0 */
    uint64_t first_failed; /* the lowest number whose op has failed here, or TEAM_HEALTHY */
    unsigned untold;       /* messages about its successor that have yet to leave */
    int veterans;          /* if it has newcomers, how many members are none */
    struct list admission; /* in module->admissions */
    bool is_world;

    struct list link;      /* in module->teams */
    struct record *record; /* NULL once it is closed */
    struct lineage lineage;
    uint64_t duplicates, shrinks; /* how many such teams were made from this one */
    unsigned splitting;           /* how many splits are in flight */
    void *owner;
    char name[64]; /* the user's; or "the world" or "team 3fa9c2d1", the same at every member */
    struct notes notes;
    struct arrival_query *arrival_query; /* the latest: see diag/team_report.c */
};

/* Makes it if need be. Fails on a closed worker, or for a table of collectives that is wrong. */
weft_status team_module_of(weft_worker *worker, struct team_module **module);

/* Make the team of a whole address table, and that of some ranks of a parent (NULL for all), ours
 * among them. The `id` of a split is the number of its call. */
weft_status team_make(struct team_module *module, struct address_table *table, int rank,
                      enum origin_kind kind, uint64_t id, weft_team **made);
weft_status team_derive(weft_team *parent, const int *ranks, int size, enum origin_kind kind,
                        uint64_t id, weft_team **made);
/* Sets up what a team needs for its first call. Fails only for lack of memory. */
weft_status team_prepare(weft_team *team);
/* Frees the unmatched messages of a team that is closed. */
void team_drop_messages(weft_worker *worker, uint64_t identity);

/* Closing a worker closes its teams too. */
static inline weft_status team_check_open(const weft_team *team) {
    if (UNLIKELY(team->closed))
        return error_set(WEFT_ERR_CLOSED, "the team or its worker is closed");
    return WEFT_OK;
}

static inline void team_retain(weft_team *team) {
    team->holds++;
}

COLD void team_free(weft_team *team);

static inline void team_release(weft_team *team) {
    if (UNLIKELY(--team->holds == 0))
        team_free(team);
}

static inline const weft_address *team_address(const weft_team *team, int rank) {
    return group_address(team->group, rank);
}

/* The space of the team's messages on the team channel. Space 0 is for control messages. */
static inline uint32_t team_space(uint64_t identity) {
    return (uint32_t)identity | 1;
}

COLD weft_peer *team_open_peer(weft_team *team, int rank);

/* NULL if no team has used it yet. */
static inline weft_peer *team_opened_peer(const weft_team *team, int rank) {
    return *group_peer(team->group, rank);
}

/* NULL, with an error message, if out of memory or if the worker is closed. */
static inline weft_peer *team_peer(weft_team *team, int rank) {
    weft_peer *peer = team_opened_peer(team, rank);
    return LIKELY(peer) ? peer : team_open_peer(team, rank);
}

/* For each message of a call, which a member that has closed the team must be told to drop. */
static inline void team_note_sent(weft_team *team, int rank) {
    team->history->sent_to[(unsigned)rank / 64] |= (uint64_t)1 << (unsigned)rank % 64;
}

/* A call has ended that all members entered. Unless others run, they take all that we sent. */
COLD void team_forget_sent(weft_team *team);

/* A handle on a peer for the member that has not ended: the team's, or else a new one. NULL if out
 * of memory. */
weft_peer *team_reconnect(weft_team *team, int rank);
bool team_shares_host(const weft_team *team, int rank);

/* -1 if it is no member. */
int team_rank_of(const weft_team *team, const weft_peer *peer);

struct member_name {
    char text[64];
};

/* "rank 2", with its rank in the job as well where that differs. */
struct member_name team_name(const weft_team *team, int rank);

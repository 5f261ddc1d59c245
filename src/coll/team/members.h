/* The inside of a team, and what a worker keeps for all its teams. Everything here needs the worker
 * held. A team's memory stays until its handle is closed and the last hold on it is given up. */
#pragma once

#include <weft/team.h>

#include "base/map.h"
#include "base/notes.h"
#include "coll/plan/plan.h"
#include "coll/team/identity.h"
#include "coll/team/owned.h"
#include "core/internal.h"

enum {
    CAUSE_MAX = 300,   /* with a few words before it, this fits an op's sentence */
    TEAM_HISTORY = 64, /* how many calls' signatures are kept for members that ask */
    SMALL_TEAM = 16    /* up to this size, members keep an eye on all the others */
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
    struct map channels; /* by message tag: the last of the calls in flight that have it */
    struct list ready;   /* calls whose turn has come */
    struct poller poller;
    struct list overdue; /* comparisons whose calls have ended */
    uint64_t overdue_count, window;
    struct list throttled; /* calls that are done, and wait for their comparisons */
    struct timer patience;
};

/* One for each worker that has made a team. */
struct hub {
    struct extension extension;
    weft_worker *worker;
    struct selection *selection;
    struct registry registry;
    struct list teams;
    struct list openings; /* ops that wait for the caller's allgather */
    uint64_t openings_made;
    struct list spare_requests;
    unsigned spare_count;
    weft_op control_receive;
    bool closed;
};

struct contact {
    weft_address address;
    int32_t package; /* see topology_own_package() */
};

/* Shared by a team and all that are made from it. */
struct roster {
    size_t holds;
    bool world; /* an index is a rank of the job */
    struct contact contacts[];
};

struct member {
    weft_peer *peer; /* NULL until first used */
    int32_t contact; /* an index in the roster */
    bool heard;      /* it knows us as a peer, so it would not leave without a goodbye */
    bool sent_to;    /* it may hold messages of our calls */
};

struct weft_team {
    weft_worker *worker;
    struct hub *hub;
    int rank, size;
    uint64_t identity;    /* the same at every member */
    uint64_t sequence;    /* the number of the next call */
    uint64_t chain;       /* a hash of all calls of the sequence so far */
    uint64_t failed_from; /* cause.from, or TEAM_HEALTHY */
    size_t holds;
    bool closed;
    bool sealed;
    bool greeted;
    struct member *members;
    struct node *node; /* the on-node collectives' own */
    struct line *line; /* the GPU tasks' own */
    bool riding;       /* later calls have to wait behind a GPU task */

    struct list calls; /* in flight, in the order posted */
    struct list idle;  /* kept for the next call like them, the last used first */
    unsigned idle_count;
    uint64_t idle_bytes;
    struct subsets subsets;
    uint64_t subset_calls;
    struct {
        uint64_t tag;
        struct signature signature;
    } history[TEAM_HISTORY]; /* by number */

    struct timer tick, verdict, quiet;
    struct cause cause, suspicion;
    unsigned telling;     /* notices of the failure that are not yet on their way */
    unsigned subset_turn; /* which of the calls on subsets the next tick examines */
    struct shrink *shrink;

    struct list link;      /* in hub->teams */
    struct record *record; /* NULL once it is closed */
    struct lineage lineage;
    uint64_t duplicates, shrinks; /* how many such teams were made from this one */
    unsigned splitting;           /* how many splits are in flight */
    struct roster *roster;
    struct placement placement;
    void *owner;
    char name[40]; /* "the world" or "team 3fa9c2d1", the same at every member */
    struct notes notes;
    uint32_t explained[COLL_KINDS]; /* a bit for each algorithm that has its note */
    struct roll *roll;              /* the latest: see diag/team_report.c */
};

/* Makes it if need be. Fails on a closed worker, or for a table of collectives that is wrong. */
weft_status hub_of(weft_worker *worker, struct hub **hub);

/* With one hold, which the caller gives up by roster_release(). NULL if out of memory. */
struct roster *roster_new(int size);
void roster_release(struct roster *roster);

/* The team of a whole roster, and that of some ranks of a parent (NULL for all), ours among them.
 * The `id` of a split is the number of its call. */
weft_status team_make(struct hub *hub, struct roster *roster, int size, int rank,
                      enum origin_kind kind, uint64_t id, weft_team **made);
weft_status team_derive(weft_team *parent, const int *ranks, int size, enum origin_kind kind,
                        uint64_t id, weft_team **made);
/* Frees the unmatched messages of a team that is closed. */
void team_drop_messages(weft_worker *worker, uint64_t identity);

/* A worker closes its teams. */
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
    return &team->roster->contacts[team->members[rank].contact].address;
}

/* The space of the team's messages on the team lane. Space 0 is for control messages. */
static inline uint32_t team_space(uint64_t identity) {
    return (uint32_t)identity | 1;
}

COLD weft_peer *team_open_peer(weft_team *team, int rank);

/* NULL, with a sentence, if out of memory or if the worker is closed. */
static inline weft_peer *team_peer(weft_team *team, int rank) {
    weft_peer *peer = team->members[rank].peer;
    return LIKELY(peer) ? peer : team_open_peer(team, rank);
}

/* -1 if it is no member. */
int team_rank_of(const weft_team *team, const weft_peer *peer);

struct member_name {
    char text[64];
};

/* "rank 2", with its rank in the job as well where that differs. */
struct member_name team_name(const weft_team *team, int rank);

/* A member's state in a shrink, shared by shrink.c and leader.c. It outlives an op that ends early,
 * because promises must be kept when the member tries again. */
#pragma once

#include "coll/team/control.h"
#include "coll/team/successor.h"

enum member_status { UNHEARD, JOINED, ACCEPTED, SILENT, GONE, MEMBER_STATUSES };

struct member_state {
    uint8_t status;   /* a follower uses only UNHEARD, SILENT and GONE */
    bool suspect : 1; /* at a follower: the leader has asked about it */
    bool checked : 1; /* at the leader: it has answered the present check */
};

enum { REDIALS = 8 };

/* What only a leader needs. It lasts for one try. */
struct leadership {
    bool proposing;
    int suspects;         /* how many were silent as the present check began; -1 before the first */
    uint64_t check_began; /* when that was */
    unsigned check_polls;
    struct redial {
        weft_peer *peer; /* held until it has answered or ended */
        int rank;
    } redials[REDIALS];
    struct bytes reports[];
};

struct shrink {
    weft_team *team;
    struct op *op; /* NULL between tries */
    weft_team **made;
    weft_team *successor; /* while it is being told of */
    bool refused; /* its op found no majority, so the others are not to wait for this member */
    bool growing;
    struct bytes newcomers;
    struct timer timer;
    uint64_t beat, next_beat; /* at which what has had no answer is sent again */
    uint64_t told_by;         /* once there is a decision, when the op ends at the latest */

    bool joined; /* its calls have ended, and it has said so */
    int leader;
    bool has_rival;    /* a higher rank has invited it */
    int losses;        /* how many it has reported */
    uint64_t check;    /* the number of the leader's latest check */
    bool check_due;    /* which this follower has yet to answer */
    uint64_t proposer; /* the leader of `proposal`, plus 1; 0 if there is none */
    struct bytes proposal;
    struct leadership *leadership; /* or NULL */
    struct member_state members[];
};

static inline bool shrink_is_leading(const struct shrink *shrink) {
    return shrink->leader == shrink->team->rank;
}

/* ---- In shrink.c ---- */

/* Brings the statuses up to date with the peers, and counts them. */
void shrink_count(struct shrink *shrink, int counts[MEMBER_STATUSES]);
/* This member's report, which the caller frees. Empty if out of memory. */
struct bytes shrink_report(const struct shrink *shrink);
/* Accepts a proposal, unless it has one of a later leader. False if it is out of memory. */
bool shrink_adopt(struct shrink *shrink, uint64_t proposer, struct bytes proposal);
void shrink_decide(weft_team *team, struct bytes decision);
/* Ends the op, for lack of a majority. */
void shrink_refuse(struct shrink *shrink, int silent_rank);
bool peer_is_gone(const weft_peer *peer);

/* ---- In leader.c ---- */

/* At each poll. With `again`, it repeats the requests that have had no answer. */
void leader_poll(struct shrink *shrink, bool again);
void leader_read(struct shrink *shrink, const struct team_control *control);
/* A member that was dialled anew knows of no decision. */
void leader_end_redial(struct shrink *shrink, int rank);
void leader_resign(struct shrink *shrink);

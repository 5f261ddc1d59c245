/* Control messages, by which members tell each other of a team's state: stalls, failure, closing
 * and shrinking. They reach a worker whether the team is open there, not yet made or closed
 * already. */
#pragma once

#include "coll/team/members.h"

enum team_control_kind {
    CONTROL_HELLO = 1,
    CONTROL_ASK,      /* I am stalled in call `number`, with `tag` and signature `value` */
    CONTROL_FINISHED, /* I have ended the call with `tag`; `value` is 1 if we agree on it */
    /* I have closed the team; `tag` is that of the control message that this answers, and `value`
     * is 1 if I may have forgotten how it was shrunk. */
    CONTROL_CLOSED,
    CONTROL_SEALED, /* I have no call with this `tag`, and will post none */
    /* Those of notice.c. `number` is the first call that has failed. */
    CONTROL_WATCH,    /* I am stalled; are you too? */
    CONTROL_WATCHING, /* I am, and so I watch the ranks after me */
    CONTROL_RELAYING, /* I tell the ranks after me of the failure */
    CONTROL_COVERED,  /* the ranks after you have been told, up to one that is relaying */
    CONTROL_FAILED,   /* from call `number` on, with status -`value`; the bytes are the message */
    CONTROL_ARRIVAL_QUERY, /* have you, rank `value`, entered call `number`? */
    CONTROL_ARRIVAL_REPLY, /* I have entered call `number` if `value` is 1 */
    CONTROL_LEFT,          /* I have closed the team, and send no more messages of its calls */
    CONTROL_ENTERED,       /* I am in a shrink: see space.c */
    /* Those of grow.c. */
    CONTROL_WELCOME, /* you are a member; with the first call, the id and the veterans' number */
    CONTROL_UNKNOWN, /* I have had no welcome */
    /* Those of shrink.c. */
    CONTROL_INVITE,
    CONTROL_JOIN, /* `number` is the proposer that I have accepted, and `tag` the check answered */
    CONTROL_PROPOSE,
    CONTROL_CHECK, /* number `number`: what do you know of these silent ranks? */
    CONTROL_ACCEPT,
    CONTROL_DECIDE,
    CONTROL_REFUSE, /* we are no majority, and rank `number` is silent */
    CONTROL_DECLINE /* I have given up on you */
};

struct team_control {
    enum team_control_kind kind;
    uint64_t identity; /* of the team */
    int rank;          /* the sender's */
    uint64_t number, tag, value;
    const void *bytes;
    size_t size;
    int to;                 /* the receiver's rank */
    struct lineage lineage; /* of the team; empty in a reply */
    weft_team *counted_in;  /* or NULL: until the message has left, it counts in that `untold` */
};

static inline struct bytes control_bytes(const struct team_control *control) {
    return (struct bytes){(uint8_t *)control->bytes, control->size};
}

static inline bool control_awaits_decision(const struct team_control *control) {
    return control->kind >= CONTROL_INVITE && control->kind <= CONTROL_CHECK;
}

weft_status team_control_open(struct team_module *module);
void team_control_close(struct team_module *module);

/* A control message that cannot be sent is dropped: that member's end shows in its peer. Fills in
 * the identity, the lineage and the ranks. A CONTROL_FAILED counts in `team->notices.unsent` until
 * it is on its way. */
void team_control_send(weft_team *team, int to, struct team_control control);
/* The same over a given connection to that member. */
void team_control_send_by(weft_team *team, int to, weft_peer *peer, struct team_control control);
/* The same for a peer, where the team may not be open here. */
void team_control_reply(weft_peer *to, const struct team_control *control);

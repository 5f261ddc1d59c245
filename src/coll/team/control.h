/* Control messages: the small messages by which members speak about a team rather than within it.
 * They reach a worker whether the team is open there, not yet made or closed already. */
#pragma once

#include "coll/team/members.h"

enum team_control_kind {
    CONTROL_HELLO = 1,
    CONTROL_ASK,      /* I am stalled in call `number`, with `tag` and signature `value` */
    CONTROL_FINISHED, /* I have ended the call with this `tag`; `value` is 1 if I know that we agree
                       */
    /* I have closed the team; `tag` is that of the control message that this answers, and `value`
     * is 1 if I may have forgotten how it was shrunk. */
    CONTROL_CLOSED,
    CONTROL_SEALED,  /* I have no call with this `tag`, and will post none */
    CONTROL_FAILED,  /* from call `number` on, with status -`value`; the bytes are the sentence */
    CONTROL_ROLL,    /* have you, rank `value`, entered call `number`? */
    CONTROL_PRESENT, /* I have entered call `number` if `value` is 1 */
    CONTROL_LEFT,    /* I have closed the team, and send no more messages of its calls */
    /* Those of shrink.c. */
    CONTROL_INVITE,
    CONTROL_JOIN,
    CONTROL_PROPOSE,
    CONTROL_ACCEPT,
    CONTROL_DECIDE,
    CONTROL_REFUSE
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
};

weft_status team_control_open(struct hub *hub);
void team_control_close(struct hub *hub);

/* A control message that cannot be sent is dropped: that member's end shows in its peer. Fills in
 * the identity, the lineage and the ranks. A CONTROL_FAILED counts in `team->telling` until it is
 * on its way. */
void team_control_send(weft_team *team, int to, struct team_control team_control);
/* The same with no team. */
void team_control_reply(weft_peer *to, const struct team_control *team_control);

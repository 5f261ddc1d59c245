/* Letters: the small messages by which members speak about a team rather than within it. They reach
 * a worker whether the team is open there, not yet made or closed already. */
#pragma once

#include "coll/members.h"

enum letter_kind {
    LETTER_HELLO = 1,
    LETTER_ASK,      /* I am stalled in call `number`, with `tag` and signature `value` */
    LETTER_FINISHED, /* I have ended the call with this `tag`; `value` is 1 if I know that we agree
                      */
    /* I have closed the team; `tag` is that of the letter that this answers, and `value` is 1 if I
     * may have forgotten how it was shrunk. */
    LETTER_CLOSED,
    LETTER_SEALED,  /* I have no call with this `tag`, and will post none */
    LETTER_FAILED,  /* from call `number` on, with status -`value`; the bytes are the sentence */
    LETTER_ROLL,    /* have you, rank `value`, entered call `number`? */
    LETTER_PRESENT, /* I have entered call `number` if `value` is 1 */
    LETTER_LEFT,    /* I have closed the team, and send no more messages of its calls */
    /* Those of shrink.c. */
    LETTER_INVITE,
    LETTER_JOIN,
    LETTER_PROPOSE,
    LETTER_ACCEPT,
    LETTER_DECIDE,
    LETTER_REFUSE
};

struct letter {
    enum letter_kind kind;
    uint64_t identity; /* of the team */
    int rank;          /* the sender's */
    uint64_t number, tag, value;
    const void *bytes;
    size_t size;
    int to;                 /* the receiver's rank */
    struct lineage lineage; /* of the team; empty in a reply */
};

weft_status letterbox_open(struct hub *hub);
void letterbox_close(struct hub *hub);

/* A letter that cannot be sent is dropped: that member's end shows in its peer. Fills in the
 * identity, the lineage and the ranks. A LETTER_FAILED counts in `team->telling` until it is on its
 * way. */
void letter_send(weft_team *team, int to, struct letter letter);
/* The same with no team. */
void letter_reply(weft_peer *to, const struct letter *letter);

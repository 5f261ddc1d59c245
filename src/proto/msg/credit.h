/* Flow control. A message costs credit, which the receiver returns on arrival while its unmatched
 * messages are within the budget. Beyond it, a peer that has little waiting still gets a window of
 * the floor (credit_ticket.h), so that a flood starves no one else. The messages of peers that have
 * ended count too, and while they alone fill the budget, a new peer gets no such window. */
#pragma once

#include "core/protocol_state.h"

void credits_init(weft_worker *worker);
void credits_free(struct credits *credits);
/* By the link's `ticket_taken`. */
void credit_start_sending(weft_peer *peer);
/* By its `ticket_given`, before the peer's first frame. */
void credit_start_receiving(weft_peer *peer);
void credit_stop(weft_peer *peer);
/* Charges a peer that has ended to the budget, whenever what it has waiting has changed. */
void credit_count_departed(weft_peer *peer);
/* When `allowed` has fallen below `refill_at`. */
void credit_refill(weft_peer *peer, enum channel channel);

void credit_on_grant(weft_peer *peer, const struct control *frame);
void credit_on_starved(weft_peer *peer, const struct control *frame);
void credit_on_recall(weft_peer *peer, const struct control *frame);
void credit_on_return(weft_peer *peer, const struct control *frame);
void credit_on_search(weft_peer *peer, const struct control *frame);
void credit_on_refuse(weft_peer *peer, const struct control *frame);

static inline struct budget *credits_budget(struct credits *credits, enum channel channel) {
    return channel == CHANNEL_TEAM ? &credits->teams : &credits->users;
}

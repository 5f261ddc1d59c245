/* Fetching bytes of a rendezvous message into our own memory, before a receive has matched it. They
 * come in one frame and become a message like any eager one. If a receive takes the rendezvous
 * message meanwhile, the frame is dropped, so the sender ends only on the usual answer. */
#pragma once

#include "proto/msg/message.h"

/* Asks for the next bytes of a stream's message, unless they are on their way. */
void prefetch_next(weft_message *message);

/* These two are about the unmatched messages that would have come whole, had there been credit. */
bool prefetch_has_candidates(weft_peer *peer, enum channel channel);
/* Asks for their bodies, as far as `room` goes. Returns how many bytes that is. */
int64_t prefetch_small_bodies(weft_peer *peer, enum channel channel, int64_t room);

void prefetch_on_frame(weft_peer *peer, uint64_t head, struct cursor frame);

/* Byte streams: messages on a channel of their own, whose boundaries the receiver ignores. */
#pragma once

#include "proto/msg/message.h"

/* Gives arriving bytes straight to the first receive. False, with nothing taken, unless all fit. */
bool stream_fill(weft_peer *peer, const void *bytes, uint64_t size);
void stream_add(weft_peer *peer, weft_message *message);
/* Whether a posted receive, or one that polls, is waiting for bytes that have not been announced.
 */
bool stream_awaits(const weft_peer *peer);
/* Puts the next bytes of a remote message, which have been prefetched, in front of it. */
void stream_insert(weft_message *part, weft_message *message);
/* The sender has withdrawn a message that no receive is fetching. */
void stream_withdraw(weft_message *message);
void stream_drop(weft_peer *peer);

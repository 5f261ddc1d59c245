/* What other protocols need of sends, and the sender's answers to a receiver's control frames. */
#pragma once

#include "core/op.h"
#include "core/wire.h"

/* Turns an op for its peer, which is in no queue, into the send of an active message that is all
 * header. Its deadline runs on. */
void send_notice(struct op *op, uint64_t id, const void *header, uint32_t length);

void send_on_ack(weft_peer *peer, const struct control *frame);
void send_on_prefetch(weft_peer *peer, const struct control *frame);
void send_on_cts(weft_peer *peer, const struct control *frame);
void send_on_offer_request(weft_peer *peer, const struct control *frame);
void send_on_push(weft_peer *peer, const struct control *frame);
/* False if the op is no send. */
bool send_tag(struct op *op, uint64_t *tag);

/* The sender's answers to a receiver's control frames. */
#pragma once

#include "proto/op.h"
#include "proto/wire.h"

void send_on_ack(weft_peer *peer, const struct control *frame);
void send_on_want(weft_peer *peer, const struct control *frame);
void send_on_help(weft_peer *peer, const struct control *frame);

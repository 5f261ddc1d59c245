/* Posted receives, as the rest of the protocols see them. */
#pragma once

#include "core/stream_order.h"
#include "proto/msg/message.h"

/* Ends the posted receives from `source`, or all of them for NULL. */
void receives_withdraw(weft_worker *worker, const weft_peer *source, weft_status status);
/* Checks the arguments of a public receive, and returns them or a copy of our size. */
weft_status receive_check(const char *call, const weft_recv_args **args, weft_recv_args *copy,
                          uint64_t flags, struct span *span);

/* ---- Receives that stay posted, in multishot.c ---- */

/* The op has begun and has its pattern. */
void multishot_post(struct op *op, weft_handler handler);
/* Queues a held message for the op's handler. */
void multishot_take(struct op *op, weft_message *message);

/* A receive that waits for its stream. */
struct later_receive {
    weft_worker *worker;
    weft_recv_args args;
    struct span span;
    weft_message *message; /* of weft_message_recv() */
};

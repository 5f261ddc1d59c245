/* The fast path of receiving: an eager message of 8 to 16 bytes that matches the oldest posted
 * receive, whose buffer is contiguous. It makes no function call. */
#pragma once

#include "core/peer.h"
#include "proto/msg/match.h"

static ALWAYS_INLINE void receive_set_result(struct op *op, weft_peer *source, unsigned bits,
                                             uint64_t tag, uint64_t length, uint64_t data) {
    peer_lend(source, bits);
    op->flags = bits & WIRE_DATA ? WEFT_HAS_DATA : 0;
    op->source = source;
    op->tag = tag;
    op->length = length;
    op->data = data;
}

/* False, with nothing done, for any other frame. */
static ALWAYS_INLINE bool message_take_short(weft_peer *peer, const uint64_t *words, size_t size) {
    struct matcher *matcher = &peer->worker->matchers[CHANNEL_TAG];
    struct inbox *in = &peer->in[CHANNEL_TAG];
    struct op *op = op_of(matcher->posted.next);
    uint64_t length = size - 16;
    if (length < 8 || length > 16 ||
        (uint32_t)words[0] != wire_head(FRAME_MESSAGE, CHANNEL_TAG, 0, 0))
        return false;
    uint64_t tag = words[1];
    int64_t allowed = in->allowed - wire_cost(0, length);
    if (UNLIKELY(peer->status != WEFT_OK || matcher->hashed || list_empty(&matcher->posted) ||
                 allowed < in->refill_at ||
                 !pattern_fits(op_pattern(op), peer, tag, (uint32_t)(words[0] >> 32)) || op->bits ||
                 op->span.layout || length > op->span.length))
        return false;
    in->allowed = allowed;
    in->received.messages++;
    copy_bytes(op->span.base, words + 2, length);
    receive_set_result(op, peer, 0, tag, length, 0);
    list_remove(&op->node);
    peer->link->enough = list_empty(&matcher->posted);
    op_finish_plain(op);
    return true;
}

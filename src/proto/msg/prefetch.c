#include "proto/msg/prefetch.h"

#include "core/peer.h"
#include "proto/msg/match.h"
#include "proto/msg/stream.h"

static bool of_stream(const weft_message *message) {
    return (message->bits & WIRE_CHANNEL) == CHANNEL_STREAM;
}

/* Where the bytes begin that nothing has taken yet. */
static uint64_t next_offset(const weft_message *message) {
    return of_stream(message) ? message->tag : 0;
}

void prefetch_next(weft_message *message) {
    struct send_ref *send_ref = message_send_ref(message);
    weft_peer *peer = message->source;
    if (send_ref->prefetching)
        return;
    uint64_t offset = next_offset(message);
    send_ref->prefetching = (uint32_t)min_u64(message->length - offset, peer->eager_max);
    peer_control(peer, FRAME_PREFETCH,
                 &(struct control){{send_ref->id, 0, offset, send_ref->prefetching}});
}

static bool is_candidate(weft_message *message, enum channel channel) {
    unsigned bits = WIRE_CHANNEL | WIRE_REMOTE | WIRE_HEADER_CREDIT | WIRE_ACK_MATCH;
    return message && (message->bits & bits) == (channel | WIRE_REMOTE | WIRE_HEADER_CREDIT) &&
           message->state == MESSAGE_UNMATCHED && !message_send_ref(message)->prefetching &&
           message->length <= message->source->eager_max - message->header_length;
}

bool prefetch_has_candidates(weft_peer *peer, enum channel channel) {
    for (size_t at = 0; at < peer->send_refs.capacity; at++)
        if (is_candidate(peer->send_refs.slots[at].value, channel))
            return true;
    return false;
}

int64_t prefetch_small_bodies(weft_peer *peer, enum channel channel, int64_t room) {
    int64_t asked = 0;
    for (size_t at = 0; at < peer->send_refs.capacity && asked < room; at++) {
        weft_message *message = peer->send_refs.slots[at].value;
        if (is_candidate(message, channel)) {
            prefetch_next(message);
            asked += (int64_t)message->length;
        }
    }
    return asked;
}

void prefetch_on_frame(weft_peer *peer, uint64_t head, struct cursor frame) {
    (void)head;
    weft_message *message = map_get(&peer->send_refs, cursor_get(&frame, 8));
    uint64_t offset = cursor_get(&frame, 8);
    if (frame.bad) {
        peer_break(peer, "a prefetched piece is cut short");
        return;
    }
    if (!message || !frame.left || frame.left > message_send_ref(message)->prefetching ||
        offset != next_offset(message))
        return;
    message_send_ref(message)->prefetching = 0;
    bool last = offset + frame.left == message->length;
    if (!of_stream(message) && (message->state != MESSAGE_UNMATCHED || !last))
        return;
    /* A send that asked to hear of its receive still does. */
    bool answer_later = of_stream(message) && (message->bits & (WIRE_ACK_MATCH | WIRE_ACK_ARRIVAL));
    weft_message *part = message_copy_part(message, frame.at, frame.left, last && answer_later);
    if (!part)
        return;
    if (last)
        message_answer(message, false);
    if (of_stream(message)) {
        stream_insert(part, message);
    } else {
        match_replace_message(message, part);
        message_free(message);
    }
}

/* The frames of the protocols. The handshake's version covers them.
 *
 * Each begins with 8 bytes: type (1), channel and flags (1), header length (2), space (4).
 * A message goes on with its tag, the 8-byte fields that its flags call for in the order of the
 * flags, its header and its body. A control frame goes on with CONTROL_WORDS 8-byte words. */
#pragma once

#include "base/cursor.h"

enum frame_type {
    FRAME_MESSAGE = 1,
    FRAME_BRIEF,    /* a whole tagged message of space 0, with 32 bits of data in place of that */
    FRAME_BODY,     /* id, offset, bytes, padding: a piece of a body that had to be packed */
    FRAME_ACK,      /* send id, whether the receiver gave up */
    FRAME_CTS,      /* send id, receive id, offset, size, CTS_ bits,
                        whether the body that came speculatively will do */
    FRAME_PUSH,     /* send id, receive id, offset, size, address, CMA slot and serial number */
    FRAME_PUSHED,   /* receive id */
    FRAME_WITHDRAW, /* send id, whether the generation word was raised for it */
    FRAME_CREDIT,   /* channel, bytes; or channel, 0, bytes for headers only */
    FRAME_STARVED,  /* channel, the cost of the next message, that of its header alone */
    FRAME_RECALL,   /* channel, the credit to keep */
    FRAME_RETURN,   /* channel, the credit given back */
    FRAME_REFUSE,   /* channel */
    FRAME_WAKE,
    FRAME_CLOCK, /* described in diag/tracer.c */
    FRAME_PUT,   /* these four are described in proto/rma/rma.h */
    FRAME_GET,
    FRAME_ATOMIC,
    FRAME_ANSWER,
    FRAME_RDMA_LANE,     /* described in transport/rdma/lane_state.h */
    FRAME_OFFER_REQUEST, /* send id, receive id, offset, size */
    FRAME_OFFER,         /* receive id, a struct rdma_offer */
    FRAME_PREFETCH,      /* send id, nothing, offset, size */
    FRAME_PREFETCHED,    /* send id, offset, bytes */
    FRAME_SEARCH,        /* channel, the identity of the worker that began it, its number there */
    FRAME_STAYING,       /* the goodbye that follows is not that of the whole worker */
    FRAME_TYPES
};

/* Messages match, wait for credit and keep their order within a channel. */
enum channel { CHANNEL_TAG, CHANNEL_AM, CHANNEL_STREAM, CHANNEL_TEAM, CHANNELS };

enum {
    WIRE_CHANNEL = CHANNELS - 1,
    WIRE_DATA = 1 << 2,        /* field: immediate data */
    WIRE_ACK_ARRIVAL = 1 << 3, /* this and the next two share one field: the send's id */
    WIRE_ACK_MATCH = 1 << 4,
    WIRE_REMOTE = 1 << 5,        /* no body; fields: its length, and its address or a wire_offer */
    WIRE_HEADER_CREDIT = 1 << 6, /* paid with the credit for headers */
    WIRE_SHARED = 1 << 7,        /* with WIRE_REMOTE: a union remote_body follows the header */
    WIRE_NUMBERED = WIRE_ACK_ARRIVAL | WIRE_ACK_MATCH | WIRE_REMOTE,
};

/* A speculative body follows its envelope, as the pieces of the send's id with WIRE_SPECULATIVE
 * set.
 */
enum wire_offer { OFFER_NONE, OFFER_SPECULATIVE };
#define WIRE_SPECULATIVE ((uint64_t)1 << 63)

enum {
    CONTROL_WORDS = 6,
    WIRE_FIELDS_MAX = 48,      /* of a message, before its header */
    WIRE_EAGER_MAX = 64 << 10, /* header and body together */
};

struct control {
    uint64_t words[CONTROL_WORDS];
};

enum {
    CTS_UNANSWERED = 1 << 0, /* no FRAME_ACK will follow */
    CTS_UNCACHED = 1 << 1,   /* write the body with non-temporal stores */
};

static inline uint64_t wire_head(enum frame_type type, unsigned bits, uint64_t header_length,
                                 uint64_t space) {
    return type | (uint64_t)bits << 8 | header_length << 16 | space << 32;
}

/* Drops the padding from the rest of a FRAME_BODY. Its length is in the head's place for a space.
 */
static inline void wire_drop_padding(struct cursor *rest, uint64_t head) {
    rest->bad |= head >> 32 > rest->left;
    rest->left -= min_u64(head >> 32, rest->left);
}

/* What a message costs in credit: about the memory that it takes while it is unmatched. */
static inline int64_t wire_cost(unsigned bits, uint64_t bytes_carried) {
    return (int64_t)bytes_carried + (bits & WIRE_NUMBERED ? 208 : 112);
}

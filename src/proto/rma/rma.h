/* One-sided access, as the rest of the protocols see it, and its frames.
 *
 * A request is its head, the id of the op or 0, and then:
 *   FRAME_PUT     ranges, each followed by its bytes. With RMA_BODY_FOLLOWS, one range, whose bytes
 * follow as the body RMA_BODY. With no range, it only asks for an answer. FRAME_GET     up to
 * RMA_RANGES_MAX ranges. FRAME_ATOMIC  the range from here to the vector's end; operands, and
 * values to compare with. The head's header length is kind and type, and its space the elements'
 * bytes. FRAME_ANSWER is its head, the id, two keys, and bytes that were read. The header length is
 * the request's refusal, with the first key. The space is that of an earlier one without an id.
 *
 * The target carries out requests as they come, and answers in their order. Only the reading for a
 * get may be put off, until the link has room. */
#pragma once

#include "core/peer.h"

enum {
    RMA_ASK = 1 << 0,          /* it is to be answered */
    RMA_BODY_FOLLOWS = 1 << 1, /* in FRAME_PUT */
    RMA_FETCH = 1 << 2,        /* in FRAME_ATOMIC */
    RMA_LAST = 1 << 3,         /* in FRAME_ANSWER: the request has had all */
};

enum {
    RMA_REQUEST_HEAD = 16,
    RMA_ANSWER_HEAD = 32,
    /* These three bound what a target keeps for a peer that does not read its answers. */
    RMA_WINDOW = 128, /* requests that await an answer */
    RMA_RANGES_MAX = 128,
    RMA_VECTOR_MAX = 2048,  /* bytes of elements in one frame */
    RMA_TURN_MAX = 1 << 20, /* bytes of one access in one turn */
};

#define RMA_BODY UINT64_MAX

struct range {
    uint64_t key, offset, length;
};

void rma_on_put(weft_peer *peer, uint64_t head, struct cursor frame);
void rma_on_get(weft_peer *peer, uint64_t head, struct cursor frame);
void rma_on_atomic(weft_peer *peer, uint64_t head, struct cursor frame);
void rma_on_answer(weft_peer *peer, uint64_t head, struct cursor frame);
/* The sink's place() and body() for RMA_BODY. */
void *rma_place(weft_peer *peer, uint64_t offset, size_t size);
void rma_on_body(weft_peer *peer, uint64_t offset, const void *bytes, size_t size);

/* For a peer that has `rma`: once its ops have ended, and as it is freed. */
void rma_tear_down(weft_peer *peer);
void rma_free(weft_peer *peer);
/* Whether weft_map() has given out memory of this peer that is not yet unmapped. */
bool rma_has_user_mappings(const weft_peer *peer);

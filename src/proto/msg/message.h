/* A message in our memory: one that has arrived and has not been received yet. It keeps its source
 * and counts against the budget until it is freed. */
#pragma once

#include "core/op.h"
#include "core/wire.h"
#include "proto/xfer/gpu_ipc.h"
#include "transport/rdma/lanes.h"

enum message_state {
    MESSAGE_UNMATCHED, /* in a matcher */
    MESSAGE_HELD,      /* by a user, a handler's queue, a stream or a transfer */
};

/* What a message carries if its sender waits for an answer. */
struct send_ref {
    uint64_t id;          /* of the send; 0 once it needs no answer, or cannot get one */
    uint64_t address;     /* of the body at the sender, or 0 */
    struct op *taker;     /* the receive that is fetching the body */
    uint32_t prefetching; /* the bytes that FRAME_PREFETCH has asked for, or 0 */
    bool is_tail;         /* in a stream: the prefetched end of a send whose start came earlier */
};

/* What a message with WIRE_SHARED carries in place of its body. The link says which. */
union remote_body {
    struct shared_body gpu; /* with LINK_CMA */
    struct rdma_offer nic;  /* with LINK_RDMA */
};

struct weft_message {
    struct list node;
    weft_peer *source;
    uint64_t tag; /* in a stream, how many of its bytes have been taken */
    uint64_t data, length;
    union {
        struct index_entry *entries; /* while unmatched */
        struct op *multishot;        /* while it waits for a handler */
    };
    uint32_t space;
    uint16_t header_length;
    uint8_t bits; /* as on the wire */
    uint8_t state;
    _Alignas(8) char rest[]; /* a send_ref if WIRE_NUMBERED, the header, the body */
};

static inline weft_message *message_of(struct list *node) {
    return CONTAINER_OF(node, weft_message, node);
}

static inline struct send_ref *message_send_ref(weft_message *message) {
    return (struct send_ref *)message->rest;
}

static inline char *message_header(weft_message *message) {
    return message->rest + (message->bits & WIRE_NUMBERED ? sizeof(struct send_ref) : 0);
}

static inline char *message_body(weft_message *message) {
    return message_header(message) + round_up(message->header_length, 8);
}

/* What a message has in the place of its body. */
static inline uint64_t bytes_kept(unsigned bits, uint64_t length) {
    return !(bits & WIRE_REMOTE) ? length : bits & WIRE_SHARED ? sizeof(union remote_body) : 0;
}

/* A FRAME_MESSAGE or a FRAME_BRIEF, of 8 bytes or more. */
void message_on_frame(weft_peer *peer, const uint64_t *words, size_t size);
/* A FRAME_MESSAGE after its first 8 bytes, by the way that takes any, and that a trace sees. */
void message_arrive(weft_peer *peer, uint64_t head, const void *bytes, size_t size);
void message_on_withdraw(weft_peer *peer, const struct control *frame);

/* A new held message with the envelope of a remote one, and these bytes as its body. With
 * `take_send_ref`, it is the new one whose receive ends the send. NULL if the peer had to be ended.
 */
weft_message *message_copy_part(weft_message *message, const void *bytes, uint64_t size,
                                bool take_send_ref);
void message_describe(weft_message *message, bool held, weft_envelope *envelope);
/* Ends the send that waits for this message, if there is one. */
void message_answer(weft_message *message, bool gave_up);
/* The sender is not to be answered, or has ended by itself. */
void message_clear_send_ref(weft_message *message);
void message_free(weft_message *message);
/* Gives a held message to a receive whose buffer is set, and ends it now or after a transfer. */
void message_deliver(weft_message *message, struct op *op);
/* Drops what `source`, or everyone for NULL, has in the matchers. */
void messages_drop(weft_worker *worker, const weft_peer *source);

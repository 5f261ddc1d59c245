/* Two-sided communication: tagged messages, active messages and byte streams.
 * Within each of the three, what one sender sends is matched in the order sent.
 *
 * Any send may end with WEFT_ERR_LIMIT; for WEFT_ERR_REVOKED see weft_team_shrink(). A receive of a
 * message that is longer than its buffer ends with WEFT_ERR_TRUNCATED, and the send still succeeds.
 */
#ifndef WEFT_MESSAGE_H
#define WEFT_MESSAGE_H

#include <weft/data.h>

/* A message that was taken out of matching, by a probe or for a handler. Its holder ends it with
 * weft_message_recv() or weft_message_release(), at any time. */
typedef struct weft_message weft_message;

typedef struct weft_envelope {
    weft_peer *source; /* lent: see weft_peer_retain() */
    uint64_t tag;      /* or an active message's id */
    uint64_t length;
    uint64_t data;
    uint32_t flags; /* WEFT_HAS_DATA */
    /* These stay valid while the message is held, and are NULL after a probe without a claim. */
    uint32_t header_length;
    const void *header; /* of an active message */
    const void *body;   /* NULL if it is still with the sender: use weft_message_recv() */
    uint64_t reserved[2];
} weft_envelope;

/* Runs as a callback does, and becomes the message's holder. */
typedef void (*weft_handler)(void *user, weft_message *message, const weft_envelope *envelope);

/* ---- Tagged messages ---- */

typedef struct weft_send_args {
    size_t size;
    /* WEFT_NOW, WEFT_HAS_DATA, WEFT_DELIVERED, WEFT_MATCHED. Without the last two, a send ends
     * when its data has left the process, which for a large message is after it was matched. */
    uint64_t flags;
    weft_buffer buffer;
    uint64_t tag; /* or an active message's id */
    uint64_t data;
    uint32_t space;         /* tagged messages match only within one space */
    uint32_t header_length; /* active messages: at most WEFT_MAX_HEADER */
    const void *header;
} weft_send_args;

typedef struct weft_recv_args {
    size_t size;
    uint64_t flags; /* WEFT_NOW; for streams also WEFT_PARTIAL, WEFT_ONE_SEND */
    weft_buffer buffer;
    weft_peer *source; /* NULL for any */
    uint64_t tag;
    uint64_t ignore; /* the bits of the tag that need not be equal */
    uint32_t space;
    /* With a handler, the receive stays posted and has no buffer: each match goes to the handler,
     * with the op's `user`. The op ends when it is cancelled or expires, or its source ends. */
    weft_handler handler;
} weft_recv_args;

#define WEFT_ANY_TAG UINT64_MAX /* for `ignore` */

/* In space 0. */
WEFT_API WEFT_CHECKED weft_status weft_send(weft_peer *to, const void *buffer, uint64_t length,
                                            uint64_t tag, weft_op *op);
WEFT_API WEFT_CHECKED weft_status weft_send_with(weft_peer *to, const weft_send_args *args,
                                                 weft_op *op);
/* In space 0. `from` is NULL for any source. A receive from one source fails when that peer ends
 * and nothing that it sent matches; a receive from any source stays posted. */
WEFT_API WEFT_CHECKED weft_status weft_recv(weft_worker *worker, weft_peer *from, void *buffer,
                                            uint64_t capacity, uint64_t tag, weft_op *op);
WEFT_API WEFT_CHECKED weft_status weft_recv_with(weft_worker *worker, const weft_recv_args *args,
                                                 weft_op *op);

/* Describes the message that this receive would get now, or returns WEFT_AGAIN, or the end of
 * its source. It makes no progress. Unless `claim` is NULL, the caller becomes the message's holder
 * and nothing else can match it. `envelope` may be NULL. */
WEFT_API WEFT_CHECKED weft_status weft_probe(weft_worker *worker, const weft_recv_args *args,
                                             weft_envelope *envelope, weft_message **claim);
/* Receives a held message and ends the hold. After WEFT_ERR_INVALID it is still held. */
WEFT_API WEFT_CHECKED weft_status weft_message_recv(weft_message *message,
                                                    const weft_buffer *buffer, weft_op *op);
/* Ends the hold. A body that is still with the sender is dropped, and its send succeeds. */
WEFT_API void weft_message_release(weft_message *message);

/* ---- Active messages ---- */

#define WEFT_MAX_HEADER 8192

/* Sets the handler of an id, or with NULL removes it. Messages without one wait for it. */
WEFT_API WEFT_CHECKED weft_status weft_am_handle(weft_worker *worker, uint64_t id,
                                                 weft_handler handler, void *user);
WEFT_API WEFT_CHECKED weft_status weft_am_send(weft_peer *to, uint64_t id, const void *buffer,
                                               uint64_t length, weft_op *op);
WEFT_API WEFT_CHECKED weft_status weft_am_send_with(weft_peer *to, const weft_send_args *args,
                                                    weft_op *op);

/* ---- Byte streams: one in each direction between two peers ---- */

WEFT_API WEFT_CHECKED weft_status weft_stream_send(weft_peer *to, const void *buffer,
                                                   uint64_t length, weft_op *op);
/* Takes the buffer and the flags, WEFT_HAS_DATA aside. */
WEFT_API WEFT_CHECKED weft_status weft_stream_send_with(weft_peer *to, const weft_send_args *args,
                                                        weft_op *op);
/* Fills the buffer. However it ends, `op->length` says how many bytes it took from the stream. */
WEFT_API WEFT_CHECKED weft_status weft_stream_recv(weft_peer *from, void *buffer, uint64_t length,
                                                   weft_op *op);
/* Takes the buffer and the flags. WEFT_PARTIAL needs an op, to report the length. */
WEFT_API WEFT_CHECKED weft_status weft_stream_recv_with(weft_peer *from, const weft_recv_args *args,
                                                        weft_op *op);

#endif

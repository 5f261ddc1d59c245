/* The receiver's side of a rendezvous: fetching a body that is still with its sender. It goes
 *
 *   as frames   after a FRAME_CTS. On shared memory that is a pipelined copy;
 *   by CMA      the receiver reads chunks from the front while the sender, if it is there, writes
 *               chunks from the back. They claim them from one word of the link's control block;
 *   by GPU IPC  the receiver maps the sender's allocation and copies from it;
 *   by a NIC    the receiver reads with the rkeys that came with the envelope. If those have gone
 *               stale, or cover only a part, it asks for another offer.
 *
 * Only frames need the sender's progress. */
#pragma once

#include "core/protocol_state.h"
#include "proto/msg/message.h"

struct transfer_hooks {
    /* The bytes are in place. `answered` says that the sender has ended by itself. */
    void (*done)(struct op *op, weft_message *message, uint64_t size, bool answered);
    /* It has stopped, and no one will write to the buffer. WEFT_ERR_CANCELLED with a message whose
     * send_ref is cleared means that the sender withdrew. The hook must end the op. */
    void (*stopped)(struct op *op, weft_message *message, weft_status status);
    bool whole; /* no later transfer of this message will follow */
};

/* Fetches `size` bytes, from `from` in the body to `at` in the op's span. The op is in no queue. */
void transfer_start(struct op *op, weft_message *message, uint64_t from, uint64_t at, uint64_t size,
                    const struct transfer_hooks *hooks);
/* The sender has withdrawn the message. */
void transfer_abort(struct op *op);
/* For stopped(): ends the op with the right error string. */
void transfer_fail(struct op *op, weft_message *message, weft_status status);
void transfer_on_offer(weft_peer *peer, uint64_t head, struct cursor frame);
/* The receive for a piece of a speculative body, or NULL if the piece is to be dropped. */
struct op *transfer_of_speculative(weft_peer *peer, uint64_t send_id);
void transfer_on_pushed(weft_peer *peer, const struct control *frame);

/* The sender's part of a transfer by CMA: writes one chunk. Returns whether to call it again. */
bool transfer_push_chunk(struct op *send, uint64_t slot_and_serial, uint64_t receive_id,
                         uint64_t to, char *from, uint64_t size);

/* What the core calls in the protocols above it. src/proto defines these, and all but the first two
 * need the worker held. */
#pragma once

#include "transport/link.h"

void protocols_open_context(weft_context *context);
/* After the async thread has stopped. */
void protocols_free_context(weft_context *context);

void protocols_open_worker(weft_worker *worker);
/* The steps of closing a worker: before its peers are closed, after that, and after its last poll.
 */
void protocols_drop_messages(weft_worker *worker);
void protocols_end_receives(weft_worker *worker);
void protocols_close_worker(weft_worker *worker);
void protocols_free_worker(weft_worker *worker);

/* In progress: if `credits.review` is set; and for a message that was in the worker's
 * `handler_queue`.
 */
void credits_review(weft_worker *worker);
void multishot_run(weft_worker *worker, struct list *queued);

void protocols_start_peer(weft_peer *peer);
/* As ticket() in struct transport_sink. */
void protocols_on_ticket(struct link *link);
/* For a peer that has ended, once the ops in its queues have: ends all else that depends on it. */
void protocols_end_peer(weft_peer *peer);
/* Drops what it has sent and nothing has received: its tagged and active messages, or its stream.
 */
void protocols_drop_unmatched(weft_peer *peer);
void protocols_drop_stream(weft_peer *peer);
/* Whether weft_map() has given out memory of this peer that is not yet unmapped. */
bool protocols_peer_is_mapped(const weft_peer *peer);
void protocols_free_peer(weft_peer *peer);

/* The frame(), place() and body() of the worker's sink. */
void protocols_on_frame(struct link *link, const void *bytes, size_t size);
void *protocols_on_place(struct link *link, uint64_t id, uint64_t offset, size_t size);
void protocols_on_body(struct link *link, uint64_t id, uint64_t offset, const void *bytes,
                       size_t size);

/* The protocols' part in opening and closing contexts, workers and peers. */
#include "core/context.h"
#include "core/peer.h"
#include "core/protocols.h"
#include "proto/msg/credit.h"
#include "proto/msg/match.h"
#include "proto/msg/recv.h"
#include "proto/msg/stream.h"
#include "proto/rma/region.h"
#include "proto/rma/rma.h"
#include "proto/xfer/xfer.h"

void protocols_open_context(weft_context *context) {
    regions_init(&context->regions);
}

void protocols_free_context(weft_context *context) {
    regions_free(&context->regions);
}

/* ---- Workers ---- */

void protocols_open_worker(weft_worker *worker) {
    for (int channel = 0; channel < CHANNELS; channel++)
        match_init(&worker->matchers[channel]);
    credits_init(worker);
}

void protocols_drop_messages(weft_worker *worker) {
    messages_drop(worker, NULL);
}

void protocols_end_receives(weft_worker *worker) {
    receives_withdraw(worker, NULL, WEFT_ERR_CLOSED);
}

void protocols_close_worker(weft_worker *worker) {
    xfer_close_worker(worker);
}

void protocols_free_worker(weft_worker *worker) {
    credits_free(&worker->credits);
    for (int channel = 0; channel < CHANNELS; channel++)
        match_free(&worker->matchers[channel]);
}

/* ---- Peers ---- */

void protocols_start_peer(weft_peer *peer) {
    credit_start_sending(peer);
    if (!peer->link->ticket_due)
        credit_start_receiving(peer);
}

void protocols_on_ticket(struct link *link) {
    weft_peer *peer = link->owner;
    if (peer->status == WEFT_OK)
        credit_start_receiving(peer);
}

static void forget_senders(weft_peer *peer) {
    for (size_t at = 0; at < peer->send_refs.capacity; at++)
        if (peer->send_refs.slots[at].value)
            message_send_ref(peer->send_refs.slots[at].value)->id = 0;
    map_free(&peer->send_refs);
}

void protocols_end_peer(weft_peer *peer) {
    credit_stop(peer);
    forget_senders(peer);
    receives_withdraw(peer->worker, peer, peer->status);
    ops_withdraw(&peer->stream_receives, peer->status);
    if (peer->rma)
        rma_tear_down(peer);
    if (peer->device_process)
        device_imports_drop(peer->device_process);
    xfer_end_peer(peer);
    credit_count_departed(peer);
}

void protocols_drop_unmatched(weft_peer *peer) {
    messages_drop(peer->worker, peer);
}

void protocols_drop_stream(weft_peer *peer) {
    stream_drop(peer);
}

bool protocols_peer_is_mapped(const weft_peer *peer) {
    return rma_has_user_mappings(peer);
}

void protocols_free_peer(weft_peer *peer) {
    if (peer->rma)
        rma_free(peer);
}

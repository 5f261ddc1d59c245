/* The worker as its transport set's sink: it takes links and their ends, and the async thread's
 * events. Frames go to the protocols. */
#include "cm/cm.h"
#include "core/fd_fetch.h"
#include "core/listener.h"
#include "core/peer.h"
#include "core/protocols.h"
#include "core/report.h"

static bool on_linked(void *owner, struct link *link) {
    weft_worker *worker = owner;
    bool abandoned = map_remove(&worker->abandoned, link->identity);
    weft_peer *peer = peer_get(worker, link->identity);
    if (!peer || peer->link)
        return false;
    peer_linked(peer, link);
    if (worker->closed || (abandoned && !peer->handles))
        peer_end(peer, WEFT_ERR_CLOSED, NULL);
    return true;
}

/* `shown` takes the place of a status that users never see. */
static void end_by_transport(weft_peer *peer, weft_status status, weft_status shown,
                             const char *why) {
    bool may_be_alive = link_peer_may_be_alive(status);
    peer->may_be_alive |= may_be_alive && peer->status >= WEFT_OK;
    peer_end(peer, may_be_alive ? shown : status, why);
}

static void on_unreachable(void *owner, uint64_t identity, weft_status status, const char *why) {
    weft_worker *worker = owner;
    weft_peer *peer = map_get(&worker->peers, identity);
    map_remove(&worker->abandoned, identity);
    if (peer && peer->status == WEFT_PENDING)
        end_by_transport(peer, status, WEFT_ERR_UNREACHABLE, why);
}

static void on_ended(struct link *link, weft_status status, const char *why) {
    weft_peer *peer = link->owner;
    end_by_transport(peer, status, WEFT_ERR_PEER_LOST, why);
    peer_mark_busy(peer);
}

static void on_event(void *owner, struct event *event) {
    if (event->kind == EVENT_FETCHED)
        fetch_on_event(owner, event);
    else if (event->kind == EVENT_DEBUG_QUERY)
        report_on_event(owner, event);
    else
        listener_on_event(owner, event);
}

const struct transport_sink worker_sink = {
    .linked = on_linked,
    .unreachable = on_unreachable,
    .ticket = protocols_on_ticket,
    .frame = protocols_on_frame,
    .place = protocols_on_place,
    .body = protocols_on_body,
    .ended = on_ended,
    .event = on_event,
};

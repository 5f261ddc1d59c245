/* Joins RDMA lanes to a worker's progress, and their control messages to its peers' frames. */
#include "core/context.h"
#include "proto/xfer/xfer.h"

_Static_assert((int)RDMA_CONTROL_WORDS == (int)CONTROL_WORDS, "a control message fills a frame");

struct rdma_poller {
    struct poller poller;
    struct rdma_worker *rdma;
};

static unsigned poll_lanes(struct poller *poller) {
    return rdma_worker_poll(CONTAINER_OF(poller, struct rdma_poller, poller)->rdma);
}

static bool arm_lanes(struct poller *poller) {
    return rdma_worker_arm(CONTAINER_OF(poller, struct rdma_poller, poller)->rdma);
}

static void send_control(void *peer, const uint64_t *words) {
    struct control frame;
    memcpy(frame.words, words, sizeof frame.words);
    peer_control(peer, FRAME_RDMA_LANE, &frame);
}

static void on_protocol_error(void *peer, const char *how) {
    peer_break(peer, how);
}

static void on_activity(void *owner) {
    weft_peer *peer = owner;
    peer->worker->work++;
    peer->worker->needs_wakeup = true;
}

/* False without memory. */
static bool start_polling(weft_worker *worker) {
    static const struct rdma_hooks hooks = {send_control, on_protocol_error, on_activity};
    struct rdma_poller *poller = malloc(sizeof *poller);
    if (!poller)
        return false;
    poller->poller = (struct poller){.poll = poll_lanes, .arm = arm_lanes};
    poller->rdma = rdma_worker_open(&(struct rdma_worker_args){
        .hooks = &hooks,
        .transports = worker->transports,
        .settings = &worker->context->settings,
        .regions = &worker->context->regions.rdma,
        .pool = &worker->pool,
    });
    if (!poller->rdma) {
        free(poller);
        return false;
    }
    worker->rdma_poller = poller;
    worker_add_poller(worker, &poller->poller);
    return true;
}

struct rdma_lanes *xfer_lanes(weft_peer *peer) {
    weft_worker *worker = peer->worker;
    if (!peer->rdma_lanes && peer->status == WEFT_OK && link_has(peer->link, LINK_RDMA) &&
        peer->link->trusted && (worker->rdma_poller || start_polling(worker)))
        peer->rdma_lanes =
            rdma_lanes_open(worker->rdma_poller->rdma, peer->link, &peer->notes, peer);
    return peer->rdma_lanes;
}

unsigned xfer_lanes_ready(weft_peer *peer) {
    return xfer_lanes(peer) ? rdma_lanes_ready(peer->rdma_lanes) : 0;
}

void xfer_on_lane_control(weft_peer *peer, const struct control *frame) {
    if (xfer_lanes(peer))
        rdma_on_control(peer->rdma_lanes, frame->words);
    else
        peer_break(peer, "it named an RDMA lane that does not exist");
}

void xfer_end_peer(weft_peer *peer) {
    if (peer->rdma_lanes)
        rdma_lanes_close(peer->rdma_lanes);
    peer->rdma_lanes = NULL;
}

void xfer_close_worker(weft_worker *worker) {
    if (!worker->rdma_poller)
        return;
    rdma_worker_close(worker->rdma_poller->rdma);
    list_remove(&worker->rdma_poller->poller.node);
    free(worker->rdma_poller);
    worker->rdma_poller = NULL;
}

/* A fetch waits in its peer's queue for the connection, then for the async thread's event. */
#include "core/fd_fetch.h"

#include "cm/cm.h"
#include "core/peer.h"

struct fetch {
    uint64_t token;
    int *fd;
};

static struct fetch *fetch_of(struct op *op) {
    return (struct fetch *)op->state;
}

static void withdraw(struct op *op, weft_status status) {
    if (op->bits & OP_NUMBERED)
        map_remove(&op->worker->fetches, op->id);
    op_fail_early(op, status, "the mapping of memory of", op->peer);
}

static bool push(struct op *op) {
    weft_worker *worker = op->worker;
    weft_peer *peer = op->peer;
    list_remove(&op->node);
    if (!link_has(peer->link, LINK_SHARED_MEMORY) || !peer->link->trusted ||
        !worker->transports->cm_worker) {
        op_fail(op, WEFT_ERR_UNSUPPORTED, "%s is not connected over shared memory", peer->name);
    } else if (!op_number(op, peer) || !map_put(&worker->fetches, op->id, op)) {
        op_fail(op, WEFT_ERR_NO_MEMORY, "out of memory for a mapping");
    } else {
        weft_status status = cm_worker_fetch(worker->transports->cm_worker, peer->identity,
                                             fetch_of(op)->token, op->id);
        if (status != WEFT_OK) {
            map_remove(&worker->fetches, op->id);
            op_fail(op, status, "%s", weft_last_error());
        }
    }
    return true;
}

weft_status peer_fetch(weft_peer *peer, uint64_t token, int *fd, weft_op *public) {
    static const struct op_class fetch_class = {.withdraw = withdraw, .push = push};
    struct op *op = op_begin(public, peer->worker, &fetch_class, OP_INTERNAL);
    *fd = -1;
    *fetch_of(op) = (struct fetch){token, fd};
    op->peer = peer;
    if (peer->status < WEFT_OK)
        withdraw(op, peer->status);
    else
        peer_enqueue(peer, &peer->queues[QUEUE_FETCHES], op);
    return op_posted(op);
}

void fetch_on_event(weft_worker *worker, struct event *event) {
    struct op *op = map_remove(&worker->fetches, event->id);
    if (!op)
        return;
    if (event->status != WEFT_OK) {
        op_fail(op, event->status, "cannot map memory of %s: %s", op->peer->name, event->why);
        return;
    }
    *fetch_of(op)->fd = event->fd;
    event->fd = -1;
    op_finish(op);
}

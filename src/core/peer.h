/* A peer: an identity, its link once there is one, and all that waits to go over it.
 * It is freed once it has no link, connect, handle, message or callback due. If it is lent, that
 * waits until some hundreds more have ended, and then its address is retired: see peer_store.h. */
#pragma once

#include "core/worker.h"

/* The sender's side of one channel. */
struct outbox {
    int64_t credit; /* 0 without a working link, which keeps the fast path to two checks */
    struct list queue;
    struct traffic sent;
    int64_t header_credit; /* credit for headers only */
    bool headers_only;     /* the last grant was of that, so it may be spent */
    bool asked;            /* FRAME_STARVED has gone out since the last grant */
};

/* Queues of ops that need no credit. Each is pushed in order, independently of the others. */
enum queue {
    QUEUE_BODIES,
    QUEUE_FETCHES,
    QUEUE_ANSWERS,
    QUEUE_NIC_ACCESSES,
    QUEUE_ACCESSES,
    QUEUE_REQUESTS,
    QUEUE_UNSENT, /* last, so that one write takes what the others have committed */
    QUEUES
};

struct weft_peer {
    weft_worker *worker;
    struct link *link;
    weft_status status; /* WEFT_PENDING until linked, WEFT_OK, then why it ended */
    uint32_t eager_max;
    uint32_t instant_limit;    /* a shorter message has left the process once it is committed */
    uint32_t buffered_limit;   /* a shorter one is committed at once, and leaves with its batch */
    bool receives_plainly;     /* it is linked, and has no revoked space */
    uint8_t speculation_pause; /* large sends that are to wait for a request before the next one
                                  tries */
    bool lent;    /* a user has seen it as a source, and may still use it without a handle */
    bool retires; /* its lending has run out, and the user may still have its address */
    bool connect_started;
    bool link_awaited; /* by a send, for which background.c counts it */
    bool torn_down;
    bool keyless;      /* it was admitted without the key, so it can be no member of a team */
    bool may_be_alive; /* it ended without a sign of its death */
    struct rma *rma;   /* NULL until the first one-sided access in either direction */
    struct outbox out[CHANNELS];
    struct inbox in[CHANNELS];

    struct revocation *revocations; /* see proto/msg/revoke.c */
    struct list queues[QUEUES];
    uint64_t written; /* what the link's flush() last said */
    struct list watches;
    struct list stream_messages, stream_receives;
    bool stream_polled;   /* a receive with WEFT_NOW has found too little since bytes last came */
    struct map ops;       /* our numbered ops, by id */
    struct map send_refs; /* its messages that wait for an answer, by id */
    struct paths paths;
    struct rdma_lanes *rdma_lanes; /* NULL until zero copy is first wanted */
    uint64_t device_process;       /* as in the shares of its device memory, or 0 */

    struct list all, busy, starved, holder, departed; /* in the worker's lists */
    uint64_t granted_at;                              /* for the order of `holder` */
    unsigned handles;
    unsigned ordered; /* ops that are on a stream, and keep it as a handle would */
    void *user;
    size_t messages;
    uint64_t identity;
    weft_address address;  /* if it was opened by one */
    const char *transport; /* the name of its link's, kept when that is gone */
    char name[96];
    int rank;           /* in its job, or -1 */
    bool in_collective; /* only while a search is passed on: see credit.c */
    struct notes notes;
    uint64_t credit_stalls, unexpected, most_messages, accesses;
    uint64_t clocks_compared; /* when that was last begun, for a trace */
    char *why;                /* the cause of its end, or NULL */
};

/* A peer for this identity that has not ended: the present one or a new one. NULL without memory.
 */
weft_peer *peer_get(weft_worker *worker, uint64_t identity);
void peer_retain(weft_peer *peer);
/* Frees it if nothing needs it. */
void peer_collect(weft_peer *peer);
void peer_free(weft_peer *peer);
void peer_linked(weft_peer *peer, struct link *link);
/* Sets `receives_plainly` and the two limits, after its status or its revocations have changed. */
void peer_set_fast_paths(weft_peer *peer);
/* Starts the connection unless that has been done. A failure ends the peer. */
void peer_start_connect(weft_peer *peer);

static inline void peer_connect(weft_peer *peer) {
    if (UNLIKELY(peer->status == WEFT_PENDING))
        peer_start_connect(peer);
}

/* For the short forms of calls: whether the user's peer is there, and its worker needs no guard. */
static ALWAYS_INLINE bool peer_is_unguarded(const weft_peer *peer) {
    const weft_worker *worker = peer ? peer->worker : NULL;
    return worker && !worker->guarded;
}

static inline weft_status peer_retired_error(void) {
    error_write("the peer ended long ago, and its name was not kept since nobody held it");
    return WEFT_ERR_PEER_CLOSED;
}

/* worker_enter() for the worker of a user's peer. NULL, with nothing held, if the peer is retired,
 * which a locked worker's other threads can do up to the last moment. */
static inline weft_worker *peer_enter(const weft_peer *peer) {
    weft_worker *worker = peer->worker;
    if (UNLIKELY(!worker))
        return NULL;
    worker_enter(worker);
    if (LIKELY(peer->worker))
        return worker;
    worker_leave(worker);
    return NULL;
}

/* The same for calls that return nothing. Also NULL for NULL, and for a parent process's peer. */
weft_worker *peer_enter_own(const weft_peer *peer);
/* worker_enter() for a call that may also name a peer, which must be that worker's. After an error
 * nothing is held. */
weft_status worker_enter_with(const char *call, weft_worker *worker, const weft_peer *peer);

/* For the source of a message with these wire bits. No user sees those of a team's channel. */
static inline void peer_lend(weft_peer *peer, unsigned bits) {
    if ((bits & WIRE_CHANNEL) != CHANNEL_TEAM)
        peer->lent = true;
}

/* Records the first cause. Its ops end later, in progress, so this is safe anywhere. */
COLD void peer_end(weft_peer *peer, weft_status status, const char *why);
/* It broke the protocol. */
COLD void peer_break(weft_peer *peer, const char *how);
/* Ends it from this side, and its ops at once. Not from inside a poll. */
void peer_close(weft_peer *peer);
/* Frees the stream of a peer that has ended, if nobody could ever read it. */
void peer_drop_orphaned_stream(weft_peer *peer);
/* Closes the link of a peer that has been torn down. */
void peer_unlink(weft_peer *peer);
/* Ends what depends on a peer that has ended. */
void peer_tear_down(weft_peer *peer);
/* Says why it ended, as in "rank 2 was lost: its process ended". */
void peer_explain(const weft_peer *peer, char *text, size_t size);

/* ---- Sending, in send_queue.c ---- */

static inline void peer_mark_busy(weft_peer *peer) {
    peer->worker->needs_wakeup = true;
    if (list_empty(&peer->busy))
        list_append(&peer->worker->busy, &peer->busy);
}

/* Appends an op to one of the peer's queues, and connects if need be. The peer has not ended. */
void peer_enqueue(weft_peer *peer, struct list *queue, struct op *op);
/* Sends a control frame if the link has room now. */
bool peer_try_control(weft_peer *peer, enum frame_type type, const struct control *frame);
/* For a frame that the link has just refused: it goes when there is room, with no further call. */
void peer_defer(weft_peer *peer, const void *bytes, size_t size, bool owed);
/* Each sends a frame now, or defers it. */
void peer_send_frame(weft_peer *peer, const void *bytes, size_t size, bool owed);
void peer_control(weft_peer *peer, enum frame_type type, const struct control *frame);
/* Sends some of the `size` bytes at `from` in the span, as the piece at `offset` of the body for
 * the peer's op `id`. Returns how many: 0 while the link is full, or if span_failed(). */
uint64_t peer_send_body(weft_peer *peer, uint64_t id, uint64_t offset, struct span *span,
                        uint64_t from, uint64_t size);
/* Of all that a busy peer can do, only sends the messages that run no code of the user's. */
void peer_push_messages(weft_peer *peer);
/* Does what a busy peer can do now. The peer may be freed. */
void peer_advance(weft_peer *peer);
/* Ends the op with success once all that the link is holding has left the process. */
void peer_await_sent(weft_peer *peer, struct op *op);

/* op_finish() for an op whose last bytes have just been given to its peer's link. */
static inline void op_finish_sent(struct op *op) {
    if (UNLIKELY(op->peer->link->holding))
        peer_await_sent(op->peer, op);
    else
        op_finish(op);
}

/* Ends the ops that have been waiting for that, if their bytes have left. */
void peer_finish_sent(weft_peer *peer);

/* Around the post of a blocking call, whose frames would gain nothing from a batch. */
static inline void peer_set_urgent(weft_peer *peer, bool urgent) {
    if (peer->link)
        peer->link->urgent = urgent;
}

/* The link's commit(). With `now` it is false, and nothing is sent, unless the frame has left the
 * process. */
static inline bool peer_commit(weft_peer *peer, size_t size, bool now) {
    struct link *link = peer->link;
    if (UNLIKELY(now && link_has(link, LINK_BUFFERED)))
        return link->ops->commit_now(link, size);
    link->ops->commit(link, size);
    return true;
}

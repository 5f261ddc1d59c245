/* Endpoints and their requests. Unless a comment says otherwise, calls need the guard held. */
#pragma once

#include "provider.h"

/* What the program holds: the endpoint's own, or an alias with other default flags. */
struct handle {
    struct fid_ep fid;
    struct endpoint *ep;
    uint64_t tx_flags, rx_flags;
};

/* An entry of the address vector, as one endpoint knows it. */
struct route {
    weft_peer *peer;
    uint64_t serial;
    bool was_connected_by_name;
    bool is_source;              /* it is in the endpoint's tree of sources */
    struct connector *connector; /* while a host and port become a peer, or once that has failed */
};

/* Indexes of counters. */
enum direction { SENT, RECEIVED, WRITTEN, READ, DIRECTIONS };

/* Also a shared receive context, which has no worker, and a passive endpoint, which has no
 * domain. */
struct endpoint {
    struct handle handle;
    weft_worker *worker;
    struct guard *guard;
    struct domain *domain;
    struct fabric *fabric;
    bool enabled, connection_oriented, closing;
    const struct mpi_layout *mpi_layout; /* NULL unless an MPI has opened it */
    uint64_t caps, order;
    struct av *av;
    struct cq *tx_cq, *rx_cq;
    uint64_t tx_forced, rx_forced; /* FI_COMPLETION, unless completions are selective */
    struct counter *counters[DIRECTIONS];
    struct eq *eq;
    struct shared_tx *shared_tx;
    _Atomic unsigned users;

    struct route *routes;
    size_t route_count;
    uint64_t removals, sources_version; /* of the address vector, as last seen */
    void *sources;                      /* a tree from peers to addresses, for FI_SOURCE */

    weft_recv_args receive_args; /* kept, since clearing one costs as much as posting it */
    struct request *spare;
    struct chain transmits, receives, claims;
    size_t accesses;   /* pending, among the transmits */
    size_t spills;     /* injects whose bodies wait here, since their receiver is full */
    unsigned refusals; /* of injects, in a row */
    bool unflushed;    /* an access has ended before it was known to have arrived */

    /* Buffers that are not posted to the worker: see inbox.c. */
    struct endpoint *inbox; /* this endpoint, or its shared receive context */
    struct chain buffers;
    uint64_t buffer_kinds; /* FI_MSG and FI_TAGGED, if there may be such */
    struct bag sharers;
    size_t min_multi_recv;

    /* Connections. */
    struct fi_info *info;
    union name local, remote;
    weft_listener *listener;
    struct chain conn_requests;        /* clients that wait for an answer */
    struct conn_request *conn_request; /* the client that this endpoint was made for */
    struct connector *connector;
    weft_peer *peer;

    struct chain groups;
    struct copier copier; /* for injects, with FI_HMEM */
};

static inline struct handle *handle_of(struct fid_ep *fid) {
    return (struct handle *)fid;
}

static inline struct endpoint *endpoint_of(void *fid) {
    return ((struct handle *)fid)->ep;
}

/* ---- endpoint.c. These take the guard themselves. ---- */

int endpoint_open_active(struct fid_domain *fid, struct fi_info *info, struct fid_ep **opened,
                         void *context);
int endpoint_open_passive(struct fid_fabric *fabric, struct fi_info *info, struct fid_pep **opened,
                          void *context);
int endpoint_open_shared_rx(struct fid_domain *fid, struct fi_rx_attr *attr, struct fid_ep **opened,
                            void *context);
int endpoint_open_shared_tx(struct fid_domain *domain, struct fi_tx_attr *attr,
                            struct fid_stx **opened, void *context);
/* Opens the worker, and the listener if its name calls for one, unless that has been done. */
int endpoint_start(struct endpoint *ep);
int endpoint_enable(struct endpoint *ep);

/* ---- linger.c ---- */

bool process_has_mpi(void);
/* Waits for the sends and injects that are pending, before the endpoint closes or shuts down. */
void endpoint_linger(struct endpoint *ep);

/* ---- inbox.c ---- */

bool inbox_serve(struct endpoint *ep);
/* Takes a receive. */
void inbox_post(struct endpoint *inbox, struct request *buffer);
void inbox_cancel(struct request *buffer);
/* For a piece of a multi-receive buffer that has ended: FI_MULTI_RECV if it was the last. */
uint64_t inbox_release(struct request *piece);

static inline bool endpoint_progress(struct endpoint *ep) {
    bool worked = weft_progress(ep->worker) > 0;
    return (!chain_empty(&ep->inbox->buffers) && inbox_serve(ep)) || worked;
}

/* ---- route.c ---- */

/* A connection by host and port. */
struct connector {
    weft_op op;
    struct endpoint *ep;
    weft_peer *peer;
    weft_reply reply;
    bool pending, abandoned;
};

/* 0 with a peer, -FI_EAGAIN, or another error. A peer of NULL says that the route's connector
 * failed. */
int route_find_slowly(struct endpoint *ep, fi_addr_t address, weft_peer **peer);

static ALWAYS_INLINE int route_find(struct endpoint *ep, fi_addr_t address, weft_peer **peer) {
    if (UNLIKELY(address >= ep->route_count || !ep->routes[address].peer ||
                 ep->removals != atomic_load_explicit(&ep->av->removals, memory_order_relaxed)))
        return route_find_slowly(ep, address, peer);
    *peer = ep->routes[address].peer;
    return 0;
}

/* The same with no progress and no complaint: NULL if there is no peer now. */
weft_peer *route_peer(struct endpoint *ep, fi_addr_t address);
/* If nobody has answered at the address, ends the request by `fail` and returns true. */
bool route_report(struct endpoint *ep, fi_addr_t address, struct request *request,
                  void (*fail)(struct request *request, weft_status status,
                               const char *error_string));
/* FI_ADDR_NOTAVAIL without FI_SOURCE. */
fi_addr_t route_source(struct endpoint *ep, weft_peer *peer);
/* For a peer that has ended: the next operation asks again who is at its host and port. Any
 * progress may call this, so a peer from route_find() that is used after one needs a hold. */
void routes_forget_connected(struct endpoint *ep, const weft_peer *peer);
void routes_close(struct endpoint *ep);

/* ---- request.c ---- */

/* Deep queues of receives are bound by cache misses, so what the end of a plain one reads shares a
 * line, up to the buffer's length. */
struct request {
    _Alignas(64) weft_op op;
    _Alignas(64) struct chain link;
    struct endpoint *ep;
    void *context;
    uint64_t flags; /* those of its completion */
    enum direction direction;
    bool reported; /* it gets a completion even if it succeeds */
    bool injected; /* it is done as far as the program knows */
    bool spilled, is_piece;
    bool holds_peer;       /* false in a spare request */
    weft_buffer buffer;    /* a spare request has no layout, and no copy */
    void *copy;            /* owned */
    weft_peer *peer;       /* NULL for any */
    struct request *whole; /* the multi-receive buffer that it is a piece of */
    union {
        struct {              /* a buffer in an inbox */
            fi_addr_t source; /* FI_ADDR_UNSPEC for any */
            uint64_t ignore, used, least;
            unsigned pieces_left;
            bool retired;
        };
        weft_message *claimed;
        struct group *group; /* of a collective */
        struct {
            uint64_t words[2]; /* what an access tells the target's completion queue */
            bool notify;
            void *old; /* what an atomic fetched, for `pieces` */
        };
    };
    weft_layout layout;
    weft_iovec pieces[PIECES_MAX];
};

void request_on_end(weft_op *op);
/* For a receive into one piece of its own. */
void request_on_received(weft_op *op);
COLD struct request *request_allocate(struct endpoint *ep);

/* It is on no chain yet. NULL without memory. */
static ALWAYS_INLINE struct request *request_new(struct endpoint *ep, enum direction direction,
                                                 uint64_t flags, bool reported, void *context) {
    struct request *request = ep->spare;
    if (request)
        ep->spare = (struct request *)request->link.next;
    else if (!(request = request_allocate(ep)))
        return NULL;
    if (direction == RECEIVED) {
        request->op.length = 0; /* until it is matched */
        /* In a deep queue the next one has left the cache. Prefetching near NULL does nothing. */
        uintptr_t next = (uintptr_t)ep->spare;
        __builtin_prefetch((void *)(next + offsetof(struct request, link)));
        __builtin_prefetch((void *)next);
        __builtin_prefetch((void *)(next + 64));
        __builtin_prefetch((void *)(next + 128));
    }
    request->op.callback = direction == RECEIVED ? request_on_received : request_on_end;
    request->context = context;
    request->flags = flags;
    request->direction = direction;
    request->reported = reported;
    request->injected = request->spilled = request->is_piece = false;
    return request;
}

/* For one that has no copy and no layout. */
static ALWAYS_INLINE void request_keep(struct request *request) {
    request->link.next = (struct chain *)request->ep->spare;
    request->ep->spare = request;
}

static ALWAYS_INLINE void request_free(struct request *request) {
    if (UNLIKELY(request->copy)) {
        free(request->copy);
        request->copy = NULL;
    }
    request->buffer.layout = NULL;
    request_keep(request);
}

/* The sum of the lengths, or a negative error. */
ssize_t pieces_length(const struct iovec *pieces, size_t count);
void request_set_pieces(struct request *request, const struct iovec *pieces, size_t count);

static ALWAYS_INLINE void request_set_buffer(struct request *request, const struct iovec *pieces,
                                             size_t count, size_t length) {
    request->buffer.base = count && pieces ? pieces->iov_base : NULL;
    request->buffer.length = length;
    if (UNLIKELY(count > 1))
        request_set_pieces(request, pieces, count);
}

/* Makes the buffer a copy of itself, so that the program may reuse its own. */
bool request_copy_buffer(struct request *request);
/* Reports the failure of a request that is on no chain, and frees it. */
COLD void request_fail(struct request *request, int error, weft_status status,
                       const char *error_string);
/* For a request to an address that route_find() gave no peer for. Returns 0. */
COLD int request_unreachable(struct request *request, fi_addr_t address);
int request_posted_slowly(struct request *request, weft_status status);

/* Takes the result of posting its op, and returns what libfabric's call does. */
static ALWAYS_INLINE int request_posted(struct request *request, weft_status status) {
    if (UNLIKELY(status != WEFT_PENDING) || request->direction != RECEIVED)
        return request_posted_slowly(request, status);
    chain_append(&request->ep->receives, &request->link);
    return 0;
}

static ALWAYS_INLINE void transmit_report(struct endpoint *ep, enum direction direction,
                                          uint64_t flags, bool reported, void *context) {
    if (reported)
        cq_add(ep->tx_cq, (struct completion){{.op_context = context, .flags = flags},
                                              .source = FI_ADDR_NOTAVAIL});
    counter_count(ep->counters[direction], true);
}

/* For a call that can be tried again once there is room: makes progress, and returns -FI_EAGAIN. */
int transmit_refuse(struct endpoint *ep);
enum { EARLIER_SENDS = 1, EARLIER_ACCESSES = 2, EARLIER_ALL = 3 };
/* 0 once those transmits to the peer have taken effect. */
int transmit_fence(struct endpoint *ep, weft_peer *peer, unsigned earlier);
/* Whether a receive or a peek that ended so must look as if no message had come. */
bool may_have_finalized(weft_status status);
void requests_cancel(struct endpoint *ep, void *context);
/* Before a route lets go of its peer: each pending transmit to it takes a handle of its own. */
void requests_hold_peer(struct endpoint *ep, weft_peer *peer);
void requests_cancel_receives(struct endpoint *ep);
/* Frees what is left once the worker is closed. */
void requests_close(struct endpoint *ep);

/* ---- connection.c ---- */

extern struct fi_ops_cm connection_ops;
int connection_listen(struct endpoint *ep);
/* Takes what fi_info's handle stands for. Without the guard. */
int connection_adopt(struct endpoint *ep, struct fid *handle);
void connection_close(struct endpoint *ep);

/* ---- message.c, rma.c, atomic.c and collective.c ---- */

extern struct fi_ops_msg message_ops;
extern struct fi_ops_tagged tagged_ops;
extern struct fi_ops_rma rma_ops;
extern struct fi_ops_atomic atomic_ops;
extern struct fi_ops_collective collective_ops;

enum { NOTICE_WRITE, NOTICE_ATOMIC };

int access_listen(struct endpoint *ep);
/* Finds the peer, and keeps the order that the flags or the endpoint ask for. */
int access_prepare(struct endpoint *ep, fi_addr_t address, uint64_t flags, weft_peer **peer);

/* Whether an access may end before it has arrived. */
static inline bool access_is_loose(uint64_t flags) {
    return !(flags & ((LEVELS & ~FI_INJECT_COMPLETE) | FI_REMOTE_CQ_DATA)) &&
           (flags & FI_INJECT_COMPLETE);
}

/* The flags of fi_inject_write() and its like, which follow the endpoint's completion level. */
static inline uint64_t access_inject_flags(struct fid_ep *fid) {
    return FI_INJECT | FI_INJECT_COMPLETE | (handle_of(fid)->tx_flags & LEVELS);
}

/* With FI_COMPLETION if the endpoint reports every completion. */
static inline uint64_t tx_flags(struct fid_ep *fid, uint64_t flags) {
    return flags | endpoint_of(fid)->tx_forced;
}

/* For the forms that take no flags. Those that carry data add FI_REMOTE_CQ_DATA themselves. */
static inline uint64_t tx_defaults(struct fid_ep *fid) {
    return tx_flags(fid, handle_of(fid)->tx_flags) & ~FI_REMOTE_CQ_DATA;
}

/* 0 for a type that Weft does not have. */
weft_type type_of(enum fi_datatype datatype, size_t *size);
/* Hands out what it fetched, if that goes to several places. */
void atomic_finish(struct request *request);
int atomic_query(struct fid_domain *domain, enum fi_datatype datatype, enum fi_op op,
                 struct fi_atomic_attr *attr, uint64_t flags);
int collective_query(struct fid_domain *domain, enum fi_collective_op kind,
                     struct fi_collective_attr *attr, uint64_t flags);
int group_set_open(struct fid_av *av, struct fi_av_set_attr *attr, struct fid_av_set **opened,
                   void *context);
int group_join(struct fid_ep *fid, const void *address, uint64_t flags, struct fid_mc **joined,
               void *context);

/* They stay open, with no endpoint. */
void groups_close(struct endpoint *ep);

/* The members of a set of addresses, as one endpoint has joined them. */
struct group {
    struct fid_mc fid;
    struct chain link;
    struct endpoint *ep;
    fi_addr_t set_address;
    struct bag members;
    weft_team *team; /* NULL if the endpoint is no member */
    weft_op op;
    size_t pending; /* collectives; a group that is closed stays until they have ended */
    bool joining, closed;
};

/* After one of its collectives has ended. */
void group_collective_ended(struct group *group);

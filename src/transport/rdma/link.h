/* Links over a NIC, for every driver. Packets go through the NIC: a head, then records that are
 * padded to 8 bytes. Out-of-band messages go over the connection's socket: they set the link up and
 * end it, and the socket's own end shows a death. docs/design/rdma.md has the bytes.
 *
 * One lock covers all of a worker's links. Async progress takes it to do what cannot wait for the
 * owner. It is taken before the CM's lock, and is never held while the sink runs. */
#pragma once

#include "base/clock.h"
#include "base/map.h"
#include "transport/poll_set_state.h"
#include "transport/rdma/devices.h"

enum {
    NIC_FRAME_MAX = LINK_MIN_FRAME + 64,
    NIC_PACKET = LINK_MIN_FRAME + 128,
    NIC_PROBE = 4097, /* above any MTU, and no multiple of 8 as other packets are */
    NIC_RECORD_HEAD = 8,
    NIC_BODY_HEAD = 24,
    /* Packets are numbered in units of their size. So the window, which is what the receiver's sink
     * has yet to get, holds 64 full packets, or as many short ones as a peer's first credit. */
    NIC_UNIT = 1024,
    NIC_WINDOW = 64 * (NIC_PACKET / NIC_UNIT + 1),
    NIC_ACK_EVERY = 16, /* packets */
    NIC_WHY_MAX = 240,
};

/* A probe or a packet with no records has no number, and needs no room in the window. */
struct nic_head {
    uint64_t token; /* the receiver's for this link */
    uint32_t number;
    uint32_t ack; /* how many units the sender's sink has had */
};

enum nic_record { NIC_FRAME = 1, NIC_BODY };

enum oob_kind {
    OOB_DEVICES = 1, /* value: how many; bytes: a struct offer for each */
    OOB_NAME,        /* value: the token; bytes: the path's name */
    OOB_CONNECTED,
    OOB_PROBE_RESULT, /* the probe has come, unless `failed` */
    OOB_ASK,          /* value: packets sent, to be confirmed once they are all there */
    OOB_END,          /* the same, and no more will follow; `failed` if there is no goodbye */
    OOB_CONFIRM,      /* value: what was asked */
    OOB_BROKEN,
    OOB_LEAVING, /* the sender closes or exits, and waits only to send its backlog */
};

struct oob_message {
    uint16_t kind, failed; /* if it has failed, the bytes say why */
    uint32_t size;
    uint64_t value;
    char bytes[NIC_WHY_MAX];
};

struct nic_packet {
    struct nic_work work;
    struct list node;
    struct nic_port *port; /* NULL for a copy on the heap */
    uint64_t token;        /* of the link that sends it, which may be gone by its completion */
    uint32_t size, at;     /* of one that has come; `at` is its next record */
};

/* A worker's nic on one device, with the buffers that all its links there share. */
struct nic_port {
    struct nic *nic;
    const struct nic_driver *driver;
    struct link_ops link_ops; /* of its links, with the driver's name */
    struct nic_slab *slabs;
    struct nic_work *spare; /* for sending */
    struct nic_work *spent; /* receives to post again */
    unsigned spent_count, receives;
    bool starved; /* a link was refused for want of a buffer */
};

/* A worker's links over NICs. */
struct nic_links {
    struct iface iface;
    _Atomic unsigned port_count;
    _Atomic bool async_waits; /* for the lock */
    const struct nic_devices *devices;

    /* The lock is shared with async progress. It guards these, the ports and the links. */
    pthread_mutex_t lock;
    struct nic_port *ports[NIC_ALL_MAX];
    struct map by_token;
    struct list all;
    struct list busy;    /* have something to post */
    struct list ready;   /* have something for the sink */
    struct list watched; /* wait for something that async progress sees to */
    unsigned closing;
    uint64_t round, round_at_async; /* counts the owner's polls and flushes */
    uint64_t pause;                 /* between rounds of async progress */
    bool manual;                    /* a device advances only when it is polled */
    bool had_traffic;               /* there was traffic since the last of those */
    bool holding;                   /* an inbox may hold shared receives */
    bool relieved;                  /* a link that refused a frame has room */
    bool halted;
};

struct nic_link {
    struct link link;
    struct poll_set *poll_set;
    struct nic_links *links;
    struct connection *connection;
    enum { NIC_SETTING_UP, NIC_FAILED, NIC_WAITING, NIC_OPEN, NIC_CLOSING } state;
    struct nic_port *port;
    struct nic_path *path; /* NULL once it is over */
    uint64_t token, peer_token;
    struct list node, busy, ready, watched;

    struct nic_packet *filling;
    struct nic_work *queue, **queue_end; /* sealed, but not yet taken by the driver */
    uint32_t sent, acked, asked, confirmed;
    uint64_t sealed,
        posted;   /* as `sent`, with no wrap; and how many of them the driver has taken */
    bool awaited; /* the owner waits for `posted` to grow */
    unsigned burst;
    uint64_t round, posted_at;
    bool refused;

    struct list inbox, early; /* in order, and ahead of their turn */
    uint32_t received, consumed;
    unsigned unacked; /* packets that the sink has had since the last acknowledgement */

    /* Ending. Once it is `over` no more comes in, and the sink is told after the inbox. */
    bool end_due; /* OOB_END is, once the backlog has gone */
    bool said_leaving, heard_leaving;
    bool owes, parting, goodbye, hung_up, over, reported;
    uint32_t owed, received_at_async;
    uint64_t due; /* when it will be over, or its set-up's step has failed */
    weft_status status;
    char why[NIC_WHY_MAX];
    struct oob_message oob_message;
    size_t oob_size;

    /* Setting up: each pair of devices is tried in turn. */
    struct nic_device *pairs[NIC_ALL_MAX];
    unsigned pair_count, pair;
    enum oob_kind expected;
    bool probed, result_sent, approved, result_received;
};

static inline struct nic_link *nic_link_of(struct link *link) {
    return CONTAINER_OF(link, struct nic_link, link);
}

static inline struct nic_links *nic_links_of(struct iface *iface) {
    return CONTAINER_OF(iface, struct nic_links, iface);
}

static inline struct nic_head *nic_head_of(const struct nic_packet *packet) {
    return packet->work.bytes;
}

static inline uint32_t nic_packet_units(size_t size) {
    bool numbered = size > sizeof(struct nic_head) && size != NIC_PROBE;
    return numbered ? (uint32_t)(size / NIC_UNIT + 1) : 0;
}

static inline void list_include(struct list *head, struct list *node) {
    if (list_empty(node))
        list_append(head, node);
}

static inline bool nic_may_fall_back(const struct nic_link *link) {
    return link->connection->transports & ~link->links->iface.bits;
}

extern const struct transport rdma_transport;

/* ---- As in struct transport, with the lock not held ---- */

unsigned nic_poll(struct iface *iface);
void nic_flush(struct iface *iface);
bool nic_arm(struct iface *iface, uint64_t *deadline);

/* ---- link.c. From here on, the lock is held. ---- */

void nic_send_oob(struct nic_link *link, enum oob_kind kind, uint64_t value, const void *bytes,
                  size_t size);
/* For an error of the path. The link ends a little later, since the socket may know better. */
COLD void nic_fail(struct nic_link *link, const char *cause);
COLD void nic_end(struct nic_link *link, weft_status status, const char *why);
void nic_drop_path(struct nic_link *link);
/* Makes sure that async progress runs within a millisecond. */
void nic_request_async(struct nic_links *links);

/* For an owner that goes on working after the exit of the process has halted async progress. */
static inline void nic_resume(struct nic_links *links) {
    if (UNLIKELY(links->halted)) {
        links->halted = false;
        cm_worker_request_async(links->iface.poll_set->transports.cm_worker);
    }
}

/* ---- wireup.c ---- */

void nic_setup_begin(struct nic_link *link);
void nic_setup_on_oob(struct nic_link *link);
void nic_setup_check(struct nic_link *link, uint64_t now);
/* Hands the connection to the owner, without a link. */
void nic_setup_abort(struct nic_link *link, weft_status status, const char *why);

/* ---- port.c ---- */

weft_status nic_port_get(struct nic_links *links, struct nic_device *device,
                         struct nic_port **found);
void nic_port_close(struct nic_port *port);
COLD bool nic_port_grow(struct nic_port *port);
/* Posts the spent receives again. */
void nic_port_refill(struct nic_port *port);
/* Gives a packet back to where it came from. */
void nic_packet_free(struct nic_packet *packet);

/* ---- send.c ---- */

/* These are the link's ops, and take the lock. */
void *nic_reserve(struct link *base, size_t size);
void nic_commit(struct link *base, size_t size);
bool nic_commit_now(struct link *base, size_t size);
bool nic_defer(struct link *base, const void *bytes, size_t size, bool owed);
uint64_t nic_flush_link(struct link *base);
size_t nic_send_body(struct link *base, uint64_t id, uint64_t offset, const void *bytes,
                     size_t size);

void nic_send_probe(struct nic_link *link);
/* Posts what the link holds, what fits of its backlog, and an acknowledgement if one is due. */
void nic_push(struct nic_link *link);
void nic_push_all(struct nic_links *links);

/* ---- recv.c ---- */

/* Polls the drivers. With `spill`, packets are copied so that they hold no receive. */
unsigned nic_poll_drivers(struct nic_links *links, bool spill);
void nic_drop_inbox(struct nic_link *link);

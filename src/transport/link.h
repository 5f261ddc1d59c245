/* All that protocols know of transports. A link moves ordered, reliable frames to one peer. A
 * transport set is one worker's set of links, with its clock and its way to sleep. Only the
 * worker's owner calls these, wake() and sleep() aside. The sink is called only from poll() and
 * take_events(); it may send and connect, but it may not close a link or poll. */
#pragma once

#include <stdatomic.h>
#include <string.h>
#include <sys/uio.h>
#include <weft/core.h>

#include "base/copy.h"
#include "base/notes.h"
#include "transport/backlog.h"

struct cm_worker;
struct event;
struct link;
struct transport_set;
struct nic_device;

enum { LINK_MIN_FRAME = 16 << 10, CMA_SLOTS = 16 };
/* The top 16 bits of the ids of bodies, and of the first words of frames, that striping keeps. */
enum { LINK_RESERVED = 0xfffe };

/* Shared by both ends of a link with LINK_CMA. There is one for each direction. */
struct cma_control {
    APART _Atomic uint64_t generation;
    struct iovec target[2]; /* of a write: see cma_write() */
    APART struct cma_slot { _Atomic uint64_t claims, pushed; } slots[CMA_SLOTS];
    /* For one-sided accesses: see proto/rma/claim.h. */
    APART _Atomic uint64_t write_claim;
    _Atomic uint64_t read_claim, last_refused, answered;
};

enum { LINK_UNREAD_MAX = 4096 };

/* A frame, or a piece of a body, that still lies in a link. */
struct link_item {
    const void *bytes;
    size_t size;
    bool is_body;
    uint64_t id, offset; /* of a body */
};

/* What a link can do besides moving frames and bodies. None changes after linked(). */
enum link_capability {
    /* The peer is on this host and can map our segments. `goodbye` is set. */
    LINK_SHARED_MEMORY = 1 << 0,
    /* Each end may copy from and to the other's memory: read(), write(), revoke(), `cma_out` and
     * `cma_in` are set. Both ends agree on it. */
    LINK_CMA = 1 << 1,
    /* NICs can reach the peer's registered memory: `devices` is set. Only for trusted peers. */
    LINK_RDMA = 1 << 2,
    /* A commit may leave its frame in this process, in a batch or for lack of room. commit_now()
     * is set. */
    LINK_BUFFERED = 1 << 3,
};

struct link_ops {
    const char *name;
    /* Room for a frame of 1 to `max_frame` bytes, 8-byte aligned, or NULL while the link is full.
     * A commit of the same size follows at once. From then on the frame needs no further call,
     * but it may still be in this process: see `holding`. */
    void *(*reserve)(struct link *link, size_t size);
    void (*commit)(struct link *link, size_t size);
    /* The two in one, for a frame of two words and `size` bytes. False while the link is full. */
    bool (*send)(struct link *link, uint64_t first, uint64_t second, const void *bytes,
                 size_t size);
    /* Sends the start of these bytes as part of body `id`, in order with frames, and returns how
     * many it took: 0 while the link is full. They may arrive in smaller pieces. */
    size_t (*send_body)(struct link *link, uint64_t id, uint64_t offset, const void *bytes,
                        size_t size);
    /* In place of commit(), with LINK_BUFFERED: commits the frame if it can leave the process
     * in this call. Otherwise it drops the frame and returns false, as if the link were full. */
    bool (*commit_now)(struct link *link, size_t size);
    /* For a frame that must not wait for the owner's next call, after reserve() has refused it:
     * adds it to the backlog. Closing waits for a frame that is `owed`. False without memory. */
    bool (*defer)(struct link *link, const void *bytes, size_t size, bool owed);
    /* Sends what it can of the backlog and of what it is `holding`. Returns the value of
     * `committed` up to which all has left the process. If anything is left, a sleep ends when
     * there is room. */
    uint64_t (*flush)(struct link *link);
    /* Copies from or to the peer's memory, all of it or false. With LINK_CMA. */
    bool (*read)(struct link *link, void *to, uint64_t from, size_t size);
    bool (*write)(struct link *link, uint64_t to, const void *from, size_t size);
    /* The same for `count` pairs of pieces, under 2 GiB in all. The kernel itself reads `remote`,
     * so that may lie where the peer can spoil it. WEFT_ERR_UNSUPPORTED, with an error string, if
     * no copy will work; WEFT_ERR_SYSTEM if this one failed, maybe half-way. With LINK_CMA and
     * LINK_SHARED_MEMORY, between two workers that are not simulated. */
    weft_status (*copy)(struct link *link, bool write, const struct iovec *local,
                        const struct iovec *remote, size_t count);
    /* With copy(): visits, in order, what the peer has not read, after some of what it has; at most
     * LINK_UNREAD_MAX items. Once the peer has read one, its bytes may change.
     * visit() must send nothing. */
    void (*each_unread)(struct link *link, void (*visit)(void *user, struct link_item item),
                        void *user);
    /* With LINK_CMA: makes the peer's write() fail from now on. Returns true once no write that
     * began earlier can still land. Otherwise it sleeps for a moment, and the caller asks again. */
    bool (*revoke)(struct link *link);
    /* Frees the link, now or after it has lingered. What was committed still arrives; then the
     * peer's link ends, with WEFT_ERR_PEER_CLOSED after a goodbye and WEFT_ERR_PEER_LOST otherwise.
     */
    void (*close)(struct link *link, bool goodbye);
};

/* How long a link that is closed, or whose process exits, waits for its data to be safe. */
struct link_linger {
    uint64_t limit_ns;
    uint64_t warn_ns; /* 0 once it has warned of the long wait, or if it never does */
    const char *where;
    uint64_t since; /* 0 until it begins */
    bool given_up;
};

struct link {
    const struct link_ops *ops;
    void *owner;          /* the sink's, set in linked() */
    uint32_t max_frame;   /* at least LINK_MIN_FRAME, and the same at both ends */
    uint8_t capabilities; /* of enum link_capability */
    bool trusted;         /* it proved that it knows the address's secret or the job's key */
    bool unverified;   /* what lands at the sink's place() may yet prove forged, and end the link */
    bool enough;       /* the sink's hint that further frames had better wait for the next poll */
    bool body_follows; /* set by the owner for a commit: a send_body() comes next, at once */
    bool urgent;       /* likewise: the caller waits for this frame, so it joins no batch */
    bool uncached;     /* likewise for a send_body(): shared memory is written past the caches */
    bool holding;      /* the latest commit or send_body() has left bytes in this process */
    uint64_t committed; /* where those bytes end, as flush() counts */
    struct backlog backlog;
    struct link_linger linger;
    /* Drawn from our `credit_tickets` for the peer, and from the peer's for us. */
    uint32_t ticket_given, ticket_taken;
    bool ticket_due;        /* `ticket_given` is not known before the sink's ticket() */
    uint32_t rank_plus_one; /* for people: the peer's rank by its launcher, or 0 for none */
    /* With LINK_CMA: the control blocks for what we send and for what we receive. The second is
     * set by the time that a frame arrives. */
    struct cma_control *cma_out, *cma_in;
    /* With LINK_SHARED_MEMORY: not 0 once the peer has said goodbye. A later poll reports it. */
    const _Atomic uint32_t *goodbye;
    /* With LINK_RDMA: devices of ours, of which each reaches the peer's with the same index. They
     * outlast the transport set. */
    struct nic_device *const *devices;
    unsigned device_count;
    uint64_t identity;
    const char *where; /* for messages: "pid 412" or "10.0.0.2:4100" */
    /* The connection's until linked(), then the peer's, and NULL in close(). */
    struct notes *notes;
};

/* Whether it has any of these capabilities. */
static inline bool link_has(const struct link *link, unsigned capabilities) {
    return link->capabilities & capabilities;
}

/* send() for a transport that has nothing faster. */
static inline bool link_send_plainly(struct link *link, uint64_t first, uint64_t second,
                                     const void *bytes, size_t size) {
    uint64_t *words = link->ops->reserve(link, 16 + size);
    if (!words)
        return false;
    words[0] = first;
    words[1] = second;
    copy_bytes(words + 2, bytes, size);
    link->ops->commit(link, 16 + size);
    return true;
}

/* Two statuses for unreachable() and ended() that users never see. After either the peer may be
 * alive, whereas WEFT_ERR_PEER_LOST says that it is dead or has hung up. */
/* Its host has not answered for WEFT_KEEPALIVE, or for WEFT_CONNECT_TIMEOUT while connecting. */
#define LINK_SILENT ((weft_status)(-30))
/* The link cannot go on, through no act of the peer: a NIC has failed, data was forged on the way,
 * a buffer of ours is not accessible, or this process is exiting. */
#define LINK_BROKEN ((weft_status)(-31))

static inline bool link_peer_may_be_alive(weft_status status) {
    return status == LINK_SILENT || status == LINK_BROKEN;
}

struct transport_sink {
    /* A link, whichever side connected. There is at most one for each identity until it is closed.
     * Returning false refuses it, and the transport set closes it. */
    bool (*linked)(void *owner, struct link *link);
    void (*unreachable)(void *owner, uint64_t identity, weft_status status, const char *why);
    /* For a link with `ticket_due`, before its first frame. */
    void (*ticket)(struct link *link);
    /* The bytes are 8-byte aligned and last for the call. The peer could still change them. */
    void (*frame)(struct link *link, const void *bytes, size_t size);
    /* Where a piece of a body may land directly, or NULL. Asked anew in each poll. */
    void *(*place)(struct link *link, uint64_t id, uint64_t offset, size_t size);
    /* A piece of a body. `bytes` is what place() gave if it landed there. */
    void (*body)(struct link *link, uint64_t id, uint64_t offset, const void *bytes, size_t size);
    /* Once, after the last frame. The owner closes the link after this poll. */
    void (*ended)(struct link *link, weft_status status, const char *why);
    /* An event of the async thread that is not about a link. It lasts for the call. */
    void (*event)(void *owner, struct event *event);
};

struct transport_set_ops {
    /* Ends in linked() or unreachable(), unless it fails here. */
    weft_status (*connect)(struct transport_set *transports, const weft_address *address);
    /* A bounded amount of work. Returns 0 if there was none. */
    unsigned (*poll)(struct transport_set *transports);
    /* The part of a poll that opens links and passes events on. Not in a simulation. */
    unsigned (*take_events)(struct transport_set *transports);
    /* While `batching`: sends at once what has been held back, since no more is about to follow. */
    void (*flush)(struct transport_set *transports);
    uint64_t (*now)(struct transport_set *transports);
    /* False if there is work. Otherwise `fd` becomes readable, and sleep() returns, once there is
     * any, or a link that refused a frame has room, or the deadline has come, or after wake(). */
    bool (*arm)(struct transport_set *transports, uint64_t deadline);
    void (*sleep)(struct transport_set *transports);
    void (*wake)(struct transport_set *transports);
    /* Begins or stops ending sleeps when `fd` is readable. For transport sets whose links have
     * devices. */
    bool (*watch)(struct transport_set *transports, int fd, bool on);
    /* Only a simulation has this. It is told of the bytes that a collective copies or reduces. */
    void (*charge)(struct transport_set *transports, uint64_t bytes, bool reduced);
    /* After all links are closed. Waits until they have lingered. */
    void (*close)(struct transport_set *transports);
};

struct transport_set {
    const struct transport_set_ops *ops;
    /* The owner sets these two before the first poll. */
    const struct transport_sink *sink;
    void *owner;
    weft_address address;
    struct cm_worker *cm_worker; /* NULL in a simulation */
    int fd;
    unsigned costly;     /* transports count here the links whose idle poll may call the kernel */
    bool oversubscribed; /* known peers and we are more than the cores that we share */
    bool batching;       /* the next frames may be held back for a moment, to go with others */
    bool in_stage;       /* the owner waits for flags in shared memory, so quiet sockets can wait */
    /* Each new link draws a ticket by adding 1, and both its ends learn the value before that. The
     * ticket decides the peer's first credit, which so shrinks also while the owner computes. The
     * owner sets the word whenever its links change. */
    _Atomic uint32_t *credit_tickets;
    bool simulated; /* only sleep() lets time pass, so spinning is useless */
};

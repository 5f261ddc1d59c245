/* TCP links. The stream is a run of records, each padded to 8 bytes: a size (4), a kind (4), for a
 * piece of a body its id (8) and offset (8), and then the bytes.
 *
 * Under WEFT_ENCRYPT it is a run of seals: a size (4), its complement (4), a tag (16), and that
 * many encrypted bytes, which are whole records. */
#pragma once

#include "transport/poll_set_state.h"
#include "transport/tcp/multirail.h"
#include "transport/tcp/replay.h"

enum record_kind { RECORD_FRAME = 1, RECORD_BODY, RECORD_GOODBYE, RECORD_PADDING };

enum {
    TCP_HEAD = 8,
    TCP_BODY_HEAD = 24,
    TCP_FRAME_MAX = (64 << 10) + 64,
    TCP_PADDING_MAX = 384,
    TCP_SEAL_HEAD = 8 + NOISE_TAG,
    TCP_SEALED_MAX = TCP_HEAD + TCP_FRAME_MAX,
    TCP_BATCH = 64 << 10,
    TCP_PIECE = 256 << 10,
    /* Buffers are touched from their start, so a link of small messages uses a page of each. */
    TCP_IN_SIZE = 2 * (TCP_SEAL_HEAD + TCP_SEALED_MAX),
    TCP_OUT_SIZE = TCP_BODY_HEAD + TCP_PIECE + TCP_HEAD, /* with room for a goodbye */
};

/* The bytes from `start` to `end` wait. Records begin at multiples of 8. */
struct tcp_buffer {
    char *bytes;
    size_t start, end;
};

/* A worker's TCP links. */
struct tcp_links {
    struct iface iface;
    struct multirail_iface multirail;
    struct list reading;            /* hot links, and those with frames left in their buffer */
    unsigned epoll_in;              /* polls until the others are asked about */
    uint64_t quiet_since, asked_at; /* of those others; the first is 0 after news from them */
    uint64_t round; /* counts flushes: a second write to a link in one round is a burst */

    /* The lock is shared with async progress. It guards these, and the sending side of each link.
     */
    pthread_mutex_t lock;
    struct list open, unsent, closing;
    struct list attended; /* links that async progress looks at often */
    struct list changed;  /* links whose socket it has replaced or given up */
    _Atomic bool any_changed;
    bool async_running, batched;
    uint64_t pause, next_check, next_often;
};

/* A new socket whose offer has yet to come. */
struct tcp_candidate {
    int socket; /* or -1 */
    bool on_first_path;
    uint64_t deadline;
};

/* What lets a link outlive its socket. Under the lock of its links, but for the last part. */
struct tcp_resume {
    bool possible;
    bool broken;       /* the socket is given up for writing, and another is sought */
    bool detoured;     /* we connected first, and the socket takes another path than that did */
    bool peer_hung_up; /* as in struct resume_news */
    bool patient;      /* the kernel retransmits for longer than it would */
    bool wants_checks; /* the next write is to call tcp_check_often() */
    _Atomic bool unconfirmed; /* the peer dialled the socket, and may not have taken it yet */
    struct replay replay;
    struct list attended, changed;
    uint32_t segments;         /* that had come in at the last check */
    uint64_t unanswered_since; /* when a probe or retransmission first was; or 0 */
    uint64_t troubled_since;   /* when it broke or fell silent; or 0 */
    uint64_t checked_at, handled_at;
    uint64_t accepted_at; /* when the peer's kernel last held our dial */
    uint64_t next_dial;
    struct tcp_candidate candidates[2]; /* by whether we dialled it */
    uint64_t offers_made, offers_stale; /* ours, and the peer's up to this number */

    /* Held for each read. Whoever needs both takes the other lock first. */
    pthread_mutex_t reading;
    uint64_t received;       /* bytes of the stream that have left the sockets */
    uint64_t to_skip;        /* bytes of this socket that repeat those */
    struct tcp_buffer saved; /* what was left in earlier sockets */
    bool path_failed;        /* so the end of this socket is no hang-up */
    unsigned socket_number;  /* changed under both locks */
    unsigned read_from;      /* the socket that the owner last read */
};

/* Whether the network holds a link back, as flows.c finds out. */
struct tcp_flows {
    bool possible; /* it is a main link to another host */
    bool on_trial;
    unsigned looks_held;
    uint64_t next_look;
    uint64_t busy_us, for_receiver_us, acknowledged; /* the kernel's counts at the last look */
    double speed;                                    /* since the look before that */
};

struct tcp_link {
    struct link link;
    struct poll_set *poll_set;
    struct tcp_links *links;
    struct connection *connection;
    int socket;
    struct noise_ciphers *ciphers;     /* or NULL; `out` is under the lock */
    const struct transport_sink *sink; /* the transport set's, or with rails multirail_sink */
    struct multirail *rails;           /* of a rail, and of a main link that has any */
    bool expendable;                   /* what it still holds need not arrive */
    bool forged;                       /* it ended because its data was not authentic */

    struct tcp_buffer in;
    struct {
        uint64_t id, offset, left;
        size_t padding;
    } body;            /* the piece that is coming in */
    size_t unsealed;   /* bytes at the start of `in` that are decrypted */
    bool expects_body; /* one came last, so the next read is short */
    struct list reading;
    bool hot, ended;
    bool suspended;   /* its socket has failed, and is not read */
    bool catching_up; /* its socket has changed, so it is read until nothing is left */
    bool sought_rails;
    struct tcp_flows flows;
    _Atomic bool discarding; /* the exit of the process has taken bytes out of the stream */
    uint32_t events;         /* in the epoll set; 0 if it is not there */
    uint32_t heard_at;       /* the poll set's `polls` when it last had input */
    unsigned hits;           /* times that epoll has reported it since the last sleep */
    uint64_t hits_since;     /* the poll set's `arms` at the last of those */
    struct source source;

    /* Under the lock. */
    struct tcp_buffer out;
    char *seal; /* the head of the seal that still takes records, or NULL */
    struct list node, unsent;
    bool blocked;                /* the socket took less than it was given */
    bool refused;                /* the owner waits for room */
    bool goodbye_due;            /* once the backlog has gone */
    int error;                   /* after which nothing more is sent */
    uint64_t written;            /* bytes of `out` that the kernel has taken, ever */
    uint64_t room;               /* in the kernel's send buffer, at the least */
    uint64_t wrote_in, wrote_at; /* the round and the time */
    bool wrote_batch;            /* that write was of a batch, so its burst outlasts the round */
    bool closed;
    struct tcp_resume resume;
};

static inline struct tcp_link *tcp_of(struct link *link) {
    return CONTAINER_OF(link, struct tcp_link, link);
}

static inline struct tcp_links *tcp_links_of(struct iface *iface) {
    return CONTAINER_OF(iface, struct tcp_links, iface);
}

extern const struct transport tcp_transport;

/* With the lock held: whether new bytes must wait, for a socket or for what is replayed on it. */
static inline bool tcp_is_behind(const struct tcp_link *tcp) {
    return tcp->resume.broken || tcp->resume.replay.resent != tcp->resume.replay.end;
}

/* ---- In link.c ---- */

/* Sets the options of a new socket. */
void tcp_tune_socket(struct tcp_link *tcp);

/* ---- In stream.c; with the lock held, unless a comment says otherwise ---- */

/* For an error of the socket, or 0 for its end: breaks the link, sets its `error`, or for an end in
 * order does neither. */
void tcp_note_error(struct tcp_link *tcp, int error);
/* How many written bytes the other host may yet lack. */
uint64_t tcp_unacknowledged(struct tcp_link *tcp);
/* Writes what it can of the replay. Returns whether new bytes may follow. */
bool tcp_catch_up(struct tcp_link *tcp);
/* Returns how many bytes the socket took. */
size_t tcp_write_stream(struct tcp_link *tcp, struct iovec *parts, size_t count, int flags);
/* As recvmsg(), with or without the lock. With no parts it drops what it reads. */
ssize_t tcp_read_stream(struct tcp_link *tcp, struct iovec *parts, size_t count);
/* With `reading` held too: moves what the socket holds to `saved`. False without memory. */
bool tcp_save_input(struct tcp_link *tcp);

/* ---- In resume.c; with the lock held ---- */

/* Between the kernel's probes of a host that does not answer, at most. */
unsigned tcp_probe_seconds(const struct tcp_link *tcp);
void tcp_resume_init(struct tcp_link *tcp);
void tcp_resume_free(struct tcp_link *tcp);
/* Takes the error of a socket that has failed. */
void tcp_check_socket(struct tcp_link *tcp);
/* Its socket has failed. */
void tcp_break(struct tcp_link *tcp);
/* After a write to a peer with other paths: has a stall noticed within a fraction of a second. */
void tcp_check_often(struct tcp_link *tcp);
/* Returns when to call it again. */
uint64_t tcp_resume_progress(struct tcp_links *links, uint64_t now);

/* ---- In flows.c ---- */

/* Before a large body is sent. */
void tcp_consider_flows(struct tcp_link *tcp);
/* Given the speed of the link with its rails. False if those are flows that gain too little. */
bool tcp_flows_pay(struct tcp_link *tcp, double speed);

/* ---- In send.c ---- */

/* With the lock held: makes sure that async progress runs within a millisecond. */
void tcp_request_async(struct tcp_links *links);
void *tcp_reserve(struct link *link, size_t size);
void tcp_commit(struct link *link, size_t size);
bool tcp_commit_now(struct link *link, size_t size);
bool tcp_defer(struct link *link, const void *bytes, size_t size, bool owed);
uint64_t tcp_flush_link(struct link *link);
bool tcp_send(struct link *link, uint64_t first, uint64_t second, const void *bytes, size_t size);
size_t tcp_send_body(struct link *link, uint64_t id, uint64_t offset, const void *bytes,
                     size_t size);
/* Writes what every link has batched, and starts a new round. */
void tcp_flush(struct iface *iface);
/* With the lock held: writes the buffer, the backlog and a goodbye that is due. Returns whether any
 * byte went. */
bool tcp_write(struct tcp_link *tcp);

/* ---- In recv.c ---- */

unsigned tcp_poll(struct iface *iface);
/* False if there is work. Otherwise the epoll set covers all that we wait for, and the
 * deadline may have moved up. */
bool tcp_arm(struct iface *iface, uint64_t *deadline);
/* Puts the socket in the epoll set with these events, or with 0 takes it out. */
bool tcp_watch(struct tcp_link *tcp, uint32_t events);
void tcp_stop_reading(struct tcp_link *tcp);

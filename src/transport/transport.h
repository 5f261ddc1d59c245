/* What a transport gives to the table, and the table itself. The CM makes an authenticated
 * connection to a peer, the best transport that both sides have turns it into a link (link.h), and
 * the poll set drives all of a worker's transports through these functions. */
#pragma once

#include <pthread.h>

#include "cm/cm.h"
#include "transport/link.h"

struct poll_set;

enum { TRANSPORT_NAMES_MAX = 2, TRANSPORTS_MAX = TRANSPORT_BITS / TRANSPORT_NAMES_MAX };

#define NO_COMMON_TRANSPORT                                                                        \
    "the two workers have no transport in common; check WEFT_TRANSPORTS, and `weft info` on both " \
    "sides"

enum transport_capability {
    /* It takes the local connections and a worker's link to itself, so it is never off. The first
     * transport of the table has this, and no other. The others take the TCP connections. */
    TRANSPORT_LOCAL = 1 << 0,
    /* It may be used under WEFT_ENCRYPT. */
    TRANSPORT_ENCRYPTS = 1 << 1,
    /* It serves peers that do not know the job's key. */
    TRANSPORT_KEYLESS = 1 << 2,
    /* It takes the further connections to a peer, which have a `main`. */
    TRANSPORT_RAILS = 1 << 3,
    /* Its async_progress() gets a connection before open_link(), to set the link up without the
     * owner: see cm_worker_next_pending(). It is tried only where it is the first choice. */
    TRANSPORT_WIREUP = 1 << 4,
};

/* A transport in one worker. It is the first member of the transport's own state. */
struct iface {
    const struct transport *transport;
    struct poll_set *poll_set;
    uint64_t bits; /* the transport's, in WEFT_TRANSPORTS */
    /* The transport keeps these. */
    unsigned link_count;   /* open links; poll() and flush() are called only while there are any */
    unsigned hot_count;    /* those of them that each poll reads; a hint, which may stay 0 */
    pthread_mutex_t *lock; /* only for a transport with safe_at_exit() or halt_at_exit() */
};

/* What an entry of the poll set's epoll set points to. */
struct source {
    struct iface *iface; /* NULL for the poll set's own entries */
};

/* Only open_link(), poll() and arm() are required. The worker's owner calls the functions that take
 * an iface, unless a comment names another thread. */
struct transport {
    unsigned capabilities; /* of enum transport_capability */
    /* For `weft info`, if there is no describe(). Without either, it shows the CM's TCP port. */
    const char *detail;

    /* ---- For a transport with devices, which belong to a context ---- */

    size_t context_size; /* of `context` below, which starts as zeros */
    /* Called whatever WEFT_TRANSPORTS says. An error fails the context; a transport that is merely
     * absent clears `*usable`. close_context() follows in any case. */
    weft_status (*open_context)(void *context, const struct settings *settings, bool *usable);
    void (*close_context)(void *context);
    /* Gives a WEFT_FACT_TRANSPORT for each of its names. */
    void (*describe)(const void *context, void (*visit)(void *user, const weft_fact *fact),
                     void *user);
    /* Says in the connection's notes why it cannot have this transport. On the async thread. */
    void (*explain)(const void *context, struct connection *connection);

    /* ---- In a worker ---- */

    size_t iface_size; /* of its state, which starts as zeros but for the iface */
    /* The worker has no cm_worker yet: it will be opened with `args`, where the local transport
     * puts its segment and `credit_tickets`. linger() and close() follow even after an error. */
    weft_status (*open)(struct iface *iface, const void *context, struct cm_worker_args *args);
    /* Makes a link and calls poll_set_announce(). After an error, the next of the connection's
     * `transports` gets its turn. `connection` is NULL for the worker's link to itself. */
    weft_status (*open_link)(struct iface *iface, struct connection *connection);
    /* A bounded amount of work, in which it calls the sink. Returns 0 if there was none. */
    unsigned (*poll)(struct iface *iface);
    /* Sends what it has held back since it set `batching`. */
    void (*flush)(struct iface *iface);
    /* Before a sleep: false if there is work. Otherwise the epoll set covers all that it waits
     * for. It may bring the deadline forward. */
    bool (*arm)(struct iface *iface, uint64_t *deadline);
    /* For a source that is ready before a sleep: takes what made it so. Without this function, a
     * ready source means work. */
    void (*clear_source)(struct source *source);
    /* On the async thread, after cm_worker_request_async(). Returns when to call again, or NEVER.
     */
    uint64_t (*async_progress)(struct iface *iface, uint64_t now);
    /* After the owner has closed all links: waits until they have lingered. */
    void (*linger)(struct iface *iface);
    /* After the last async_progress(). */
    void (*close)(struct iface *iface);

    /* ---- In the thread that calls exit(), with the iface's lock held ---- */

    /* Whether an exit that has `waited` so long need wait no more for these links. */
    bool (*safe_at_exit)(struct iface *iface, uint64_t waited);
    /* After that wait. Libraries are unloaded next. */
    void (*halt_at_exit)(struct iface *iface);

    /* ---- Required of the local transport, and only of that ---- */

    /* In place of poll(). It finds its iface by poll_set_local(), which costs no instruction. */
    unsigned (*poll_local)(struct poll_set *poll_set);
    /* Now and then, for upkeep. */
    void (*sweep)(struct iface *iface);
    /* The CM has seen the peer close its worker or die. The next poll delivers what it sent, then
     * the end. */
    void (*peer_gone)(struct link *link);
    /* A connect has failed. Returns whether that peer has begun a link itself, which will come. */
    bool (*awaits_link)(struct iface *iface, uint64_t identity);
};

struct transport_row {
    const struct transport *transport;
    /* Its names in WEFT_TRANSPORTS, each with a bit of its own among the TRANSPORT_BITS
     * that peers exchange. */
    struct transport_name names[TRANSPORT_NAMES_MAX];
};

/* Best first. */
extern const struct transport_row transport_table[];
extern const size_t transport_count;

static inline uint64_t transport_bits(const struct transport_row *row) {
    uint64_t bits = 0;
    for (size_t i = 0; i < TRANSPORT_NAMES_MAX; i++)
        bits |= row->names[i].bit;
    return bits;
}

/* The transports of one context. Nothing here changes once its CM is open. */
struct transport_context {
    uint64_t usable;              /* all the bits of each transport that works here */
    void *states[TRANSPORTS_MAX]; /* by row: what its functions get as `context` */
};

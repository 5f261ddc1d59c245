/* The inside of the real transport set, for poll_set.c and the links in memory, over TCP and over
 * NICs. It belongs to the worker's owner, but for what a comment gives to others. */
#pragma once

#include <pthread.h>

#include "base/clock.h"
#include "base/list.h"
#include "base/map.h"
#include "transport/link.h"
#include "transport/oversubscription.h"
#include "transport/rdma/devices.h"
#include "transport/shm/cma.h"
#include "transport/tcp/stripe.h"

#define SHORT_PAUSE (100 * MICROSECOND)
#define ASYNC_PAUSE (800 * MICROSECOND)
#define ASYNC_PAUSE_MAX (32 * MILLISECOND) /* while nothing moves */

enum { DOORBELL_BITS = 64, SHM_HOT_MAX = 16 };

/* A worker's page for its local peers. Each has a bit of `rung`, by its identity. */
struct doorbell {
    APART _Atomic uint64_t rung;
    _Atomic uint64_t asleep; /* the number of this sleep, until a byte is on a pair's socket */
    APART bool fences;       /* the worker's heavy fences reach other processes */
    _Atomic bool exiting;    /* its process is, so it reads no more */
    struct cookie cookie;
};

struct shm_link;

/* Hot links are looked at in each poll, and the others when their bit is rung. */
struct shm_links {
    struct doorbell *doorbell;
    unsigned hot_count;
    struct shm_link *hot[SHM_HOT_MAX];
    uint64_t due; /* bits taken from the doorbell that still need a look */
    struct list by_bit[DOORBELL_BITS];
    struct list refused; /* links that were full */
    uint64_t cookie;
    int doorbell_fd;

    /* The lock is shared with async progress. It guards these, and the sending side of those links.
     */
    pthread_mutex_t lock;
    struct list backlogged; /* links with a backlog, open or closed */
    uint64_t pause;         /* between ticks; 0 while there are none */
};

struct tcp_links {
    struct list reading; /* hot links, and those with frames left in their buffer */
    unsigned count, hot_count;
    unsigned epoll_in;              /* polls until the others are asked about */
    uint64_t quiet_since, asked_at; /* of those others; the first is 0 after news from them */
    uint64_t round; /* counts flushes: a second write to a link in one round is a burst */

    /* The lock is shared with async progress. It guards these, and the sending side of each link.
     */
    pthread_mutex_t lock;
    struct list open, unsent, closing;
    bool async_running, batched;
    uint64_t pause, next_check;
};

struct nic_links {
    unsigned count; /* that the sink has */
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
    uint64_t pause;                 /* between ticks */
    bool manual;                    /* a device advances only when it is polled */
    bool stirred;                   /* there was traffic since the last tick */
    bool holding;                   /* an inbox may hold shared receives */
    bool relieved;                  /* a link that refused a frame has room */
    bool halted;
};

struct poll_set {
    struct transport_set transports;
    _Atomic bool attention; /* set by the async thread */
    bool wants_self;
    uint32_t polls;
    unsigned remote_count; /* of links that are not in memory */
    unsigned remote_pause; /* polls to come that need not look at those */
    uint64_t arms;
    struct shm_links shm;
    struct tcp_links tcp;
    struct nic_links nic;
    struct bundles bundles;
    struct oversubscription oversubscription;
    struct list living; /* in the process's list */
    const struct settings *settings;
    int wake_fd, timer_fd;
    uint64_t timer_deadline;
};

/* What an entry of the epoll set points to. */
struct source {
    enum { SOURCE_WAKE, SOURCE_TIMER, SOURCE_SHM, SOURCE_TCP, SOURCE_OTHER } kind;
};

/* `operation` is one of epoll_ctl(). */
bool poll_set_watch(struct poll_set *poll_set, int operation, int fd, uint32_t events,
                    struct source *source);
/* Fills in what comes from the connection, and offers the link to the sink. The caller has set the
 * connection's `link`, which async progress reads if it is over a NIC. */
void poll_set_announce(struct poll_set *poll_set, struct link *link, struct connection *connection);
/* For a connection whose link closes: another may now be made to that identity. */
void poll_set_forget(struct poll_set *poll_set, struct connection *connection);
void poll_set_wake(struct poll_set *poll_set);

static inline void pause_briefly(void) {
    nanosleep(&(struct timespec){.tv_nsec = SHORT_PAUSE}, NULL);
}

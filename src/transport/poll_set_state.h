/* What the transports see of the poll set that drives them. It belongs to the worker's owner, but
 * for what a comment gives to others. */
#pragma once

#include "base/clock.h"
#include "base/list.h"
#include "transport/oversubscription.h"
#include "transport/transport.h"

#define SHORT_PAUSE (100 * MICROSECOND)
/* Between two rounds of async progress. It grows to the maximum while nothing moves. */
#define ASYNC_PAUSE (800 * MICROSECOND)
#define ASYNC_PAUSE_MAX (32 * MILLISECOND)

struct poll_set {
    struct transport_set transports;
    _Atomic bool attention; /* the async thread has queued an event */
    bool wants_self;        /* the worker is connecting to itself */
    uint32_t polls;
    unsigned remote_count; /* of links that are not local */
    unsigned remote_pause; /* polls to come that need not look at those */
    uint64_t arms;
    unsigned (*poll_local)(struct poll_set *poll_set);
    /* Of the transports that work here, in the table's order, so the local one is first. */
    struct iface *ifaces[TRANSPORTS_MAX];
    unsigned iface_count;
    struct oversubscription oversubscription;
    struct list node; /* in linger.c's list of the process's poll sets */
    const struct settings *settings;
    int wake_fd, timer_fd;
    uint64_t timer_deadline;
};

/* The local transport's state lies directly behind the poll set. */
static inline struct iface *poll_set_local(struct poll_set *poll_set) {
    return (struct iface *)(poll_set + 1);
}

/* Changes the epoll set on which the worker sleeps. `operation` is one of epoll_ctl(). The source
 * must last for as long as `fd` is in the set. False, with errno, on failure. */
bool poll_set_watch(struct poll_set *poll_set, int operation, int fd, uint32_t events,
                    struct source *source);
/* Fills in what comes from the connection, and offers the link to the sink, which may close it at
 * once. The caller has set the connection's `link`. */
void poll_set_announce(struct poll_set *poll_set, struct link *link, struct connection *connection);
/* For a connection whose link closes: another may now be made to that identity. */
void poll_set_forget(struct poll_set *poll_set, struct connection *connection);
/* Has the next polls look at local links only, if this iface has all the others. Says if it did. */
bool poll_set_pause_remote(struct iface *iface, unsigned polls);
/* Ends the worker's sleep. Any thread may call it. */
void poll_set_wake(struct poll_set *poll_set);

static inline void pause_briefly(void) {
    nanosleep(&(struct timespec){.tv_nsec = SHORT_PAUSE}, NULL);
}

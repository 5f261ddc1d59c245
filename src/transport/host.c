/* The real net: turns the service's connections into links, polls them, and sleeps on one epoll set
 * that holds their sockets, an eventfd and a timer. */
#include "transport/host.h"

#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/fd.h"
#include "transport/address.h"
#include "transport/linger.h"
#include "transport/nic_link.h"
#include "transport/shm.h"
#include "transport/tcp.h"

enum { POLLS_PER_SWEEP = 1 << 16, EVENTS_MAX = 64 };

static struct source wake_source = {SOURCE_WAKE}, timer_source = {SOURCE_TIMER};

static struct host *host_of(struct net *net) {
    return CONTAINER_OF(net, struct host, net);
}

bool host_watch(struct host *host, int operation, int fd, uint32_t events, struct source *source) {
    struct epoll_event event = {.events = events, .data.ptr = source};
    return epoll_ctl(host->net.fd, operation, fd, &event) == 0;
}

void host_wake(struct host *host) {
    eventfd_write(host->wake_fd, 1);
}

void host_announce(struct host *host, struct link *link, struct connection *connection) {
    if (connection) {
        link->identity = connection->identity;
        link->trusted = connection->trusted;
        link->where = connection->where;
        link->notes = &connection->notes;
        link->no_credit_given = connection->no_credit_given;
        link->no_credit_taken = connection->no_credit_taken;
        host->remote_count += !connection->local;
        host->net.crowded = crowd_count(&host->crowd, connection, 1);
    }
    if (!host->net.sink->linked(host->net.owner, link))
        link->ops->close(link, false);
}

void host_forget(struct host *host, struct connection *connection) {
    host->remote_count -= !connection->local;
    host->net.crowded = crowd_count(&host->crowd, connection, -1);
    endpoint_forget(host->net.endpoint, connection);
}

/* ---- Polling ---- */

static weft_status open_remote_link(struct host *host, struct connection *connection) {
    if (!connection->tries_nic)
        return tcp_link_open(host, connection);
    weft_status status = nic_link_open(host, connection);
    return status != WEFT_OK && connection->may_use_tcp ? tcp_link_open(host, connection) : status;
}

static void open_link(struct host *host, uint64_t identity, struct connection *connection) {
    weft_status status = !connection || connection->local ? shm_link_open(host, connection)
                                                          : open_remote_link(host, connection);
    if (status == WEFT_OK)
        return;
    if (connection)
        endpoint_hang_up(host->net.endpoint, connection);
    host->net.sink->unreachable(host->net.owner, identity, status, weft_last_error());
}

static COLD unsigned attend(struct host *host) {
    struct net *net = &host->net;
    unsigned work = 0;
    atomic_store(&host->attention, false);
    if (host->wants_self) {
        host->wants_self = false;
        open_link(host, address_identity(&net->address), NULL);
        work++;
    }
    for (struct event *event; (event = endpoint_next_event(net->endpoint));) {
        work += event->kind != EVENT_INQUIRY; /* which is to end no weft_worker_wait() */
        if (event->kind == EVENT_CONNECTED)
            open_link(host, event->identity, event->connection);
        else if (event->kind == EVENT_UNREACHABLE)
            net->sink->unreachable(net->owner, event->identity,
                                   event->silent ? WEFT_ERR_TIMEOUT : event->status, event->why);
        else if (event->kind == EVENT_GONE)
            shm_link_gone(event->connection->link);
        else
            net->sink->event(net->owner, event);
        event_free(event);
    }
    return work;
}

static NOINLINE unsigned poll_all(struct host *host) {
    unsigned work = 0;
    if (atomic_load_explicit(&host->attention, memory_order_relaxed))
        work += attend(host);
    if (host->polls % POLLS_PER_SWEEP == 0)
        shm_sweep(host);
    work += shm_poll(host);
    if (host->nic.count)
        work += nic_poll(host);
    return host->tcp.count ? work + tcp_poll(host) : work;
}

static bool remote_is_due(struct host *host) {
    if (!host->remote_pause || host->net.batching)
        return true;
    host->remote_pause--;
    return false;
}

static unsigned poll_net(struct net *net) {
    struct host *host = host_of(net);
    if (++host->polls % POLLS_PER_SWEEP == 0 || (host->remote_count && remote_is_due(host)) ||
        atomic_load_explicit(&host->attention, memory_order_relaxed))
        return poll_all(host);
    return shm_poll(host);
}

static void flush(struct net *net) {
    struct host *host = host_of(net);
    net->batching = false;
    if (host->tcp.count)
        tcp_flush(host);
    if (host->nic.count)
        nic_flush(host);
}

static weft_status dial(struct net *net, const weft_address *address) {
    struct host *host = host_of(net);
    if (address_identity(address) != address_identity(&net->address))
        return endpoint_dial(net->endpoint, address);
    host->wants_self = true;
    atomic_store(&host->attention, true);
    host_wake(host);
    return WEFT_OK;
}

static uint64_t now(struct net *net) {
    (void)net;
    return clock_now();
}

/* ---- Sleeping ---- */

static void set_timer(struct host *host, uint64_t deadline) {
    struct itimerspec when = {0};
    if (deadline != NEVER) /* a time of 0 would stop it */
        when.it_value =
            (struct timespec){(time_t)(deadline / SECOND), (long)(deadline % SECOND | 1)};
    timerfd_settime(host->timer_fd, TFD_TIMER_ABSTIME, &when, NULL);
    host->timer_deadline = deadline;
}

/* Returns whether a socket has something for us. */
static bool clear_wake_ups(struct host *host) {
    struct epoll_event events[EVENTS_MAX];
    bool work = false;
    int count = epoll_wait(host->net.fd, events, EVENTS_MAX, 0);
    for (int i = 0; i < count; i++) {
        struct source *source = events[i].data.ptr;
        if (source->kind == SOURCE_WAKE)
            eventfd_read(host->wake_fd, &(eventfd_t){0});
        else if (source->kind == SOURCE_TIMER)
            set_timer(host, NEVER);
        else if (source->kind == SOURCE_SHM)
            shm_link_hush(source);
        else if (source->kind != SOURCE_OTHER) /* whoever has it watched also arms it */
            work = true;
    }
    return work;
}

static bool arm(struct net *net, uint64_t deadline) {
    struct host *host = host_of(net);
    host->arms++;
    host->remote_pause = 0;
    /* First, so that no wake-up which comes after the looks below is taken back. */
    bool readable = clear_wake_ups(host);
    if ((host->tcp.count && !tcp_arm(host, &deadline)) || readable)
        return false;
    if (host->nic.port_count && !nic_arm(host, &deadline))
        return false;
    if (!shm_arm(host) || atomic_load(&host->attention))
        return false;
    if (deadline != host->timer_deadline)
        set_timer(host, deadline);
    return true;
}

static void sleep_on_net(struct net *net) {
    epoll_wait(net->fd, &(struct epoll_event){0}, 1, -1);
}

static void wake(struct net *net) {
    host_wake(host_of(net));
}

static bool watch(struct net *net, int fd, bool on) {
    static struct source source = {SOURCE_OTHER};
    return host_watch(host_of(net), on ? EPOLL_CTL_ADD : EPOLL_CTL_DEL, fd, EPOLLIN, &source);
}

/* ---- Opening and closing ---- */

static uint64_t tick(void *user, uint64_t now) {
    return min_u64(shm_tick(user, now), min_u64(nic_tick(user), tcp_tick(user, now)));
}

static void close_net(struct net *net) {
    struct host *host = host_of(net);
    tcp_linger(host);
    nic_linger(host);
    shm_linger(host);
    if (net->endpoint) {
        linger_remove_host(host);
        endpoint_close(net->endpoint);
    }
    pthread_mutex_destroy(&host->tcp.lock);
    nic_stop(host);
    shm_stop(host);
    fd_close(&host->timer_fd);
    fd_close(&host->wake_fd);
    fd_close(&net->fd);
    free(host);
}

static weft_status open_descriptors(struct host *host) {
    fd_begin();
    host->net.fd = fd_end(epoll_create1(EPOLL_CLOEXEC));
    fd_begin();
    host->wake_fd = fd_end(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    fd_begin();
    host->timer_fd = fd_end(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
    if (host->net.fd < 0 || host->wake_fd < 0 || host->timer_fd < 0 ||
        !host_watch(host, EPOLL_CTL_ADD, host->wake_fd, EPOLLIN, &wake_source) ||
        !host_watch(host, EPOLL_CTL_ADD, host->timer_fd, EPOLLIN, &timer_source))
        return error_errno("cannot make a worker's descriptors");
    return WEFT_OK;
}

weft_status host_open(struct service *service, const struct settings *settings, struct net **net) {
    static const struct net_ops ops = {.dial = dial,
                                       .poll = poll_net,
                                       .flush = flush,
                                       .now = now,
                                       .arm = arm,
                                       .sleep = sleep_on_net,
                                       .wake = wake,
                                       .watch = watch,
                                       .close = close_net};
    struct host *host = calloc(1, sizeof *host);
    if (!host)
        return error_no_memory("a worker");
    host->net.ops = &ops;
    host->settings = settings;
    host->timer_deadline = NEVER;
    shm_init(host);
    crowd_init(&host->crowd);
    tcp_start(host);
    nic_start(host, service_devices(service));
    weft_status status = open_descriptors(host);
    if (status == WEFT_OK)
        status = shm_start(host);
    struct endpoint_args args = {.bell_fd = host->shm.bell_fd,
                                 .pair_size = shm_pair_size(),
                                 .attention = &host->attention,
                                 .congested = &host->net.congested,
                                 .wake_fd = host->wake_fd,
                                 .tick = tick,
                                 .user = host};
    if (status == WEFT_OK)
        status = endpoint_open(service, &args, &host->net.endpoint, &host->net.address);
    if (status != WEFT_OK) {
        close_net(&host->net);
        return status;
    }
    linger_add_host(host);
    *net = &host->net;
    return WEFT_OK;
}

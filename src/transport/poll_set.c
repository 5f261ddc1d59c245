/* The real transport set: turns the CM's connections into links, polls them, and sleeps on one
 * epoll set that holds their sockets, an eventfd and a timer. */
#include "transport/poll_set.h"

#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/fd.h"
#include "cm/address.h"
#include "transport/linger.h"

enum { POLLS_PER_SWEEP = 1 << 16, EVENTS_MAX = 64 };

/* The last stands for the descriptors of watch(). Whoever has one watched also arms it. */
static struct source wake_source, timer_source, watched_source;

static struct poll_set *poll_set_of(struct transport_set *transports) {
    return CONTAINER_OF(transports, struct poll_set, transports);
}

bool poll_set_watch(struct poll_set *poll_set, int operation, int fd, uint32_t events,
                    struct source *source) {
    struct epoll_event event = {.events = events, .data.ptr = source};
    return epoll_ctl(poll_set->transports.fd, operation, fd, &event) == 0;
}

void poll_set_wake(struct poll_set *poll_set) {
    eventfd_write(poll_set->wake_fd, 1);
}

void poll_set_announce(struct poll_set *poll_set, struct link *link,
                       struct connection *connection) {
    if (connection) {
        link->identity = connection->identity;
        link->trusted = connection->trusted;
        link->where = connection->where;
        link->notes = &connection->notes;
        if (!connection->local) {
            link->ticket_given = connection->ticket_given;
            link->ticket_taken = connection->ticket_taken;
            link->rank_plus_one = connection->rank_plus_one;
        }
        poll_set->remote_count += !connection->local;
        poll_set->transports.oversubscribed =
            oversubscription_count(&poll_set->oversubscription, connection, 1);
    }
    if (!poll_set->transports.sink->linked(poll_set->transports.owner, link))
        link->ops->close(link, false);
}

void poll_set_forget(struct poll_set *poll_set, struct connection *connection) {
    poll_set->remote_count -= !connection->local;
    poll_set->transports.oversubscribed =
        oversubscription_count(&poll_set->oversubscription, connection, -1);
    cm_worker_forget(poll_set->transports.cm_worker, connection);
}

bool poll_set_pause_remote(struct iface *iface, unsigned polls) {
    struct poll_set *poll_set = iface->poll_set;
    for (unsigned i = 1; i < poll_set->iface_count; i++)
        if (poll_set->ifaces[i] != iface && poll_set->ifaces[i]->link_count)
            return false;
    poll_set->remote_pause = polls;
    return true;
}

/* ---- Polling ---- */

/* A transport that fails may take the others out of the connection's `transports`. */
static weft_status try_transports(struct poll_set *poll_set, struct connection *connection) {
    if (!connection->transports)
        return error_set(WEFT_ERR_UNREACHABLE, "%s", NO_COMMON_TRANSPORT);
    weft_status status = WEFT_ERR_UNREACHABLE;
    for (unsigned i = 0; i < poll_set->iface_count && status != WEFT_OK; i++) {
        struct iface *iface = poll_set->ifaces[i];
        if (connection->transports & iface->bits)
            status = iface->transport->open_link(iface, connection);
    }
    return status;
}

static void open_link(struct poll_set *poll_set, uint64_t identity, struct connection *connection) {
    struct iface *local = poll_set_local(poll_set);
    weft_status status = connection ? try_transports(poll_set, connection)
                                    : local->transport->open_link(local, NULL);
    if (status == WEFT_OK)
        return;
    if (connection)
        cm_worker_hang_up(poll_set->transports.cm_worker, connection);
    poll_set->transports.sink->unreachable(poll_set->transports.owner, identity, status,
                                           weft_last_error());
}

static void report_unreachable(struct poll_set *poll_set, const struct event *event) {
    struct transport_set *transports = &poll_set->transports;
    struct iface *local = poll_set_local(poll_set);
    if (!local->transport->awaits_link(local, event->identity))
        transports->sink->unreachable(transports->owner, event->identity,
                                      event->silent ? LINK_SILENT : event->status, event->why);
}

static COLD unsigned take_events(struct poll_set *poll_set) {
    struct transport_set *transports = &poll_set->transports;
    unsigned work = 0;
    atomic_store(&poll_set->attention, false);
    if (poll_set->wants_self) {
        poll_set->wants_self = false;
        open_link(poll_set, address_identity(&transports->address), NULL);
        work++;
    }
    for (struct event *event; (event = cm_worker_next_event(transports->cm_worker));) {
        work += event->kind != EVENT_DEBUG_QUERY; /* which must not end a weft_worker_wait() */
        if (event->kind == EVENT_CONNECTED)
            open_link(poll_set, event->identity, event->connection);
        else if (event->kind == EVENT_UNREACHABLE)
            report_unreachable(poll_set, event);
        else if (event->kind == EVENT_GONE)
            poll_set_local(poll_set)->transport->peer_gone(event->connection->link);
        else
            transports->sink->event(transports->owner, event);
        event_free(event);
    }
    return work;
}

static unsigned take_any_events(struct transport_set *transports) {
    struct poll_set *poll_set = poll_set_of(transports);
    return atomic_load_explicit(&poll_set->attention, memory_order_relaxed) ? take_events(poll_set)
                                                                            : 0;
}

static NOINLINE unsigned poll_all(struct poll_set *poll_set) {
    unsigned work = take_any_events(&poll_set->transports);
    if (poll_set->polls % POLLS_PER_SWEEP == 0)
        poll_set_local(poll_set)->transport->sweep(poll_set_local(poll_set));
    work += poll_set->poll_local(poll_set);
    for (unsigned i = 1; i < poll_set->iface_count; i++) {
        struct iface *iface = poll_set->ifaces[i];
        if (iface->link_count)
            work += iface->transport->poll(iface);
    }
    return work;
}

static bool remote_is_due(struct poll_set *poll_set) {
    if (!poll_set->remote_pause || poll_set->transports.batching)
        return true;
    poll_set->remote_pause--;
    return false;
}

static unsigned poll_transports(struct transport_set *transports) {
    struct poll_set *poll_set = poll_set_of(transports);
    if (++poll_set->polls % POLLS_PER_SWEEP == 0 ||
        (poll_set->remote_count && remote_is_due(poll_set)) ||
        atomic_load_explicit(&poll_set->attention, memory_order_relaxed))
        return poll_all(poll_set);
    return poll_set->poll_local(poll_set);
}

static void flush(struct transport_set *transports) {
    struct poll_set *poll_set = poll_set_of(transports);
    transports->batching = false;
    for (unsigned i = poll_set->iface_count; i--;) {
        struct iface *iface = poll_set->ifaces[i];
        if (iface->link_count && iface->transport->flush)
            iface->transport->flush(iface);
    }
}

static weft_status connect_to(struct transport_set *transports, const weft_address *address) {
    struct poll_set *poll_set = poll_set_of(transports);
    if (address_identity(address) != address_identity(&transports->address))
        return cm_worker_connect(transports->cm_worker, address);
    poll_set->wants_self = true;
    atomic_store(&poll_set->attention, true);
    poll_set_wake(poll_set);
    return WEFT_OK;
}

static uint64_t now(struct transport_set *transports) {
    (void)transports;
    return clock_now();
}

/* ---- Sleeping ---- */

static void set_timer(struct poll_set *poll_set, uint64_t deadline) {
    struct itimerspec when = {0};
    if (deadline != NEVER) /* a time of 0 would stop it */
        when.it_value =
            (struct timespec){(time_t)(deadline / SECOND), (long)(deadline % SECOND | 1)};
    timerfd_settime(poll_set->timer_fd, TFD_TIMER_ABSTIME, &when, NULL);
    poll_set->timer_deadline = deadline;
}

/* Returns whether a socket has something for us. */
static bool clear_wake_ups(struct poll_set *poll_set) {
    struct epoll_event events[EVENTS_MAX];
    bool work = false;
    int count = epoll_wait(poll_set->transports.fd, events, EVENTS_MAX, 0);
    for (int i = 0; i < count; i++) {
        struct source *source = events[i].data.ptr;
        if (source == &wake_source)
            eventfd_read(poll_set->wake_fd, &(eventfd_t){0});
        else if (source == &timer_source)
            set_timer(poll_set, NEVER);
        else if (source->iface && source->iface->transport->clear_source)
            source->iface->transport->clear_source(source);
        else if (source->iface)
            work = true;
    }
    return work;
}

static bool arm(struct transport_set *transports, uint64_t deadline) {
    struct poll_set *poll_set = poll_set_of(transports);
    poll_set->arms++;
    poll_set->remote_pause = 0;
    /* First, so that no wake-up which comes after the looks below is taken back. */
    bool readable = clear_wake_ups(poll_set);
    for (unsigned i = poll_set->iface_count; i-- > 1;)
        if (!poll_set->ifaces[i]->transport->arm(poll_set->ifaces[i], &deadline))
            return false;
    /* The local transport comes last, since arming it may cost a fence on every core. */
    struct iface *local = poll_set_local(poll_set);
    if (readable || !local->transport->arm(local, &deadline) || atomic_load(&poll_set->attention))
        return false;
    if (deadline != poll_set->timer_deadline)
        set_timer(poll_set, deadline);
    return true;
}

static void sleep_on_transports(struct transport_set *transports) {
    epoll_wait(transports->fd, &(struct epoll_event){0}, 1, -1);
}

static void wake(struct transport_set *transports) {
    poll_set_wake(poll_set_of(transports));
}

static bool watch(struct transport_set *transports, int fd, bool on) {
    return poll_set_watch(poll_set_of(transports), on ? EPOLL_CTL_ADD : EPOLL_CTL_DEL, fd, EPOLLIN,
                          &watched_source);
}

/* ---- Opening and closing ---- */

static uint64_t async_progress(void *user, uint64_t now) {
    struct poll_set *poll_set = user;
    uint64_t next = NEVER;
    for (unsigned i = 0; i < poll_set->iface_count; i++) {
        struct iface *iface = poll_set->ifaces[i];
        if (iface->transport->async_progress)
            next = min_u64(next, iface->transport->async_progress(iface, now));
    }
    return next;
}

static void close_transports(struct transport_set *transports) {
    struct poll_set *poll_set = poll_set_of(transports);
    for (unsigned i = poll_set->iface_count; i--;)
        if (poll_set->ifaces[i]->transport->linger)
            poll_set->ifaces[i]->transport->linger(poll_set->ifaces[i]);
    if (transports->cm_worker) {
        linger_remove_poll_set(poll_set);
        cm_worker_close(transports->cm_worker);
    }
    for (unsigned i = poll_set->iface_count; i--;) {
        struct iface *iface = poll_set->ifaces[i];
        if (iface->transport->close)
            iface->transport->close(iface);
        if (iface != poll_set_local(poll_set))
            free(iface);
    }
    fd_close(&poll_set->timer_fd);
    fd_close(&poll_set->wake_fd);
    fd_close(&transports->fd);
    free(poll_set);
}

static weft_status open_descriptors(struct poll_set *poll_set) {
    fd_begin();
    poll_set->transports.fd = fd_end(epoll_create1(EPOLL_CLOEXEC));
    fd_begin();
    poll_set->wake_fd = fd_end(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    fd_begin();
    poll_set->timer_fd = fd_end(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
    if (poll_set->transports.fd < 0 || poll_set->wake_fd < 0 || poll_set->timer_fd < 0 ||
        !poll_set_watch(poll_set, EPOLL_CTL_ADD, poll_set->wake_fd, EPOLLIN, &wake_source) ||
        !poll_set_watch(poll_set, EPOLL_CTL_ADD, poll_set->timer_fd, EPOLLIN, &timer_source))
        return error_errno("cannot make a worker's descriptors");
    return WEFT_OK;
}

static weft_status open_ifaces(struct poll_set *poll_set, const struct transport_context *context,
                               struct cm_worker_args *args) {
    weft_status status = WEFT_OK;
    for (size_t i = 0; i < transport_count && status == WEFT_OK; i++) {
        const struct transport *transport = transport_table[i].transport;
        uint64_t bits = transport_bits(&transport_table[i]);
        bool local = transport->capabilities & TRANSPORT_LOCAL;
        if (!local && !(context->usable & bits))
            continue;
        struct iface *iface = local ? poll_set_local(poll_set) : calloc(1, transport->iface_size);
        if (!iface)
            return error_no_memory("a worker");
        *iface = (struct iface){.transport = transport, .poll_set = poll_set, .bits = bits};
        poll_set->ifaces[poll_set->iface_count++] = iface;
        if (transport->open)
            status = transport->open(iface, context->states[i], args);
    }
    return status;
}

weft_status poll_set_open(struct cm *cm, const struct settings *settings,
                          struct transport_set **transports) {
    static const struct transport_set_ops ops = {.connect = connect_to,
                                                 .poll = poll_transports,
                                                 .take_events = take_any_events,
                                                 .flush = flush,
                                                 .now = now,
                                                 .arm = arm,
                                                 .sleep = sleep_on_transports,
                                                 .wake = wake,
                                                 .watch = watch,
                                                 .close = close_transports};
    const struct transport *local = transport_table[0].transport;
    struct poll_set *poll_set = calloc(1, sizeof *poll_set + local->iface_size);
    if (!poll_set)
        return error_no_memory("a worker");
    poll_set->transports.ops = &ops;
    poll_set->settings = settings;
    poll_set->timer_deadline = NEVER;
    poll_set->poll_local = local->poll_local;
    oversubscription_init(&poll_set->oversubscription);
    weft_status status = open_descriptors(poll_set);
    struct cm_worker_args args = {.attention = &poll_set->attention,
                                  .wake_fd = poll_set->wake_fd,
                                  .async_progress = async_progress,
                                  .user = poll_set};
    if (status == WEFT_OK)
        status = open_ifaces(poll_set, cm_transports(cm), &args);
    poll_set->transports.credit_tickets = args.credit_tickets;
    if (status == WEFT_OK)
        status = cm_worker_open(cm, &args, &poll_set->transports.cm_worker,
                                &poll_set->transports.address);
    if (status != WEFT_OK) {
        close_transports(&poll_set->transports);
        return status;
    }
    linger_add_poll_set(poll_set);
    *transports = &poll_set->transports;
    return WEFT_OK;
}

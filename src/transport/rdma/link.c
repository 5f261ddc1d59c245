/* The life of links over a NIC, and what async progress does for them while their owner is away:
 * setting up, posting what was held back, driving a manual device, hearing of the peer's end, and
 * lingering after a close or at the exit of the process. */
#include "transport/rdma/link.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "base/error.h"
#include "base/log.h"
#include "transport/linger.h"

#define LAST_PACKETS_WAIT (5 * MILLISECOND) /* after the socket's end, or the latest of them */
#define SOCKET_WAIT (100 * MILLISECOND)     /* after an error of the path */

enum { POLLS_PER_ASYNC = 64 };

void nic_request_async(struct nic_links *links) {
    if (links->pause > ASYNC_PAUSE) {
        links->pause = ASYNC_PAUSE;
        cm_worker_request_async(links->iface.poll_set->transports.cm_worker);
    }
    links->had_traffic = true;
}

static void watch_link(struct nic_link *link) {
    list_include(&link->links->watched, &link->watched);
    nic_request_async(link->links);
}

/* Out-of-band messages are few, so the socket has room for a whole one. If not, the reader ends the
 * link. */
void nic_send_oob(struct nic_link *link, enum oob_kind kind, uint64_t value, const void *bytes,
                  size_t size) {
    struct oob_message oob_message = {
        .kind = (uint16_t)kind, .size = (uint32_t)size, .value = value};
    oob_message.failed = kind == OOB_END ? !link->goodbye : link->status != WEFT_OK;
    if (oob_message.failed)
        (void)snprintf(oob_message.bytes, sizeof oob_message.bytes, "%s", link->why);
    else if (size)
        memcpy(oob_message.bytes, bytes, size);
    int socket = link->connection->socket;
    ssize_t sent = send(socket, &oob_message, sizeof oob_message, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent != sizeof oob_message && (sent >= 0 || errno != EPIPE))
        shutdown(socket, SHUT_RDWR);
}

/* ---- Ending ---- */

void nic_drop_path(struct nic_link *link) {
    if (link->filling)
        nic_packet_free(link->filling);
    link->filling = NULL;
    while (link->queue) {
        struct nic_packet *packet = CONTAINER_OF(link->queue, struct nic_packet, work);
        link->queue = link->queue->next;
        nic_packet_free(packet);
    }
    backlog_clear(&link->link.backlog);
    list_remove(&link->busy);
    if (!link->path)
        return;
    map_remove(&link->links->by_token, link->token);
    link->port->driver->path_close(link->path);
    link->path = NULL;
}

void nic_end(struct nic_link *link, weft_status status, const char *why) {
    if (link->reported)
        return;
    if (why)
        (void)snprintf(link->why, sizeof link->why, "%s", why);
    link->status = status;
    link->over = true;
    nic_drop_path(link);
    if (link->state == NIC_OPEN) {
        list_include(&link->links->ready, &link->ready);
        poll_set_wake(link->poll_set);
    }
}

void nic_fail(struct nic_link *link, const char *cause) {
    if (link->status != WEFT_OK)
        return;
    link->status = LINK_BROKEN;
    (void)snprintf(link->why, sizeof link->why, "%s: %.170s", link->pairs[link->pair]->name, cause);
    if (link->state != NIC_SETTING_UP)
        link->due = min_u64(link->due, clock_now() + SOCKET_WAIT);
    watch_link(link);
}

static void link_free(struct nic_link *link) {
    nic_drop_path(link);
    nic_drop_inbox(link);
    list_remove(&link->node);
    list_remove(&link->watched);
    free(link);
}

/* A side that leaves takes no more frames, so its window stays shut. Two such sides would wait for
 * ever to send their backlogs. */
static void drop_backlog_if_both_leave(struct nic_link *link) {
    if (link->link.backlog.first && !link->said_leaving) {
        link->said_leaving = true;
        nic_send_oob(link, OOB_LEAVING, 0, NULL, 0);
    }
    if (link->heard_leaving)
        backlog_clear(&link->link.backlog);
}

/* Whether the other side has all that was sent, or will never want it, or has had its time. */
static bool has_lingered(struct nic_link *link, uint64_t now) {
    drop_backlog_if_both_leave(link);
    if (link->end_due && !link->link.backlog.first && !link->over) {
        link->end_due = false;
        nic_send_oob(link, OOB_END, link->sent, NULL, 0);
    }
    if (link->confirmed == link->sent && !link->link.backlog.first)
        return true;
    struct link_linger *linger = &link->link.linger;
    if (link_peer_may_be_alive(link->status) && now >= link->due && linger->since)
        linger_give_up(linger, "because the path to it has failed");
    return link->parting || link->hung_up || link->over || now >= link->due ||
           linger_expired(linger, now);
}

static void hang_up(struct nic_link *link) {
    shutdown(link->connection->socket, SHUT_WR); /* a child may hold the socket too */
    cm_worker_hang_up(link->poll_set->transports.cm_worker, link->connection);
    link->links->closing--;
    link_free(link);
}

/* `now` is from before the latest poll of the drivers, so all that had come by then has been seen.
 */
static void check_link(struct nic_link *link, uint64_t now) {
    if (link->hung_up && link->received != link->received_at_async)
        link->due = now + LAST_PACKETS_WAIT;
    link->received_at_async = link->received;
    if (link->state == NIC_CLOSING) {
        if (has_lingered(link, now))
            hang_up(link);
        return;
    }
    if (link->owes && !link->over && (int32_t)(link->received - link->owed) >= 0) {
        link->owes = false;
        nic_send_oob(link, OOB_CONFIRM, link->owed, NULL, 0);
        if (link->parting && link->goodbye)
            nic_end(link, WEFT_ERR_PEER_CLOSED, "it said goodbye");
        else if (link->parting)
            nic_end(link, WEFT_ERR_PEER_LOST, "it hung up without a goodbye");
    }
    if (now >= link->due && !link->over) {
        nic_send_oob(link, OOB_BROKEN, 0, NULL, 0);
        nic_end(link, link->status, NULL);
    }
    if (link->over || (!link->owes && link->due == NEVER))
        list_remove(&link->watched);
}

static void close_link(struct link *base, bool goodbye) {
    struct nic_link *link = nic_link_of(base);
    struct nic_links *links = link->links;
    poll_set_forget(link->poll_set, link->connection);
    links->iface.link_count--;
    links->iface.poll_set->transports.costly -= link->pairs[link->pair]->manual;
    pthread_mutex_lock(&links->lock);
    nic_push(link);
    nic_drop_inbox(link);
    link->state = NIC_CLOSING;
    link->goodbye = goodbye;
    link->end_due = true;
    links->closing++;
    nic_resume(links);
    if (has_lingered(link, clock_now()))
        hang_up(link);
    else
        watch_link(link);
    pthread_mutex_unlock(&links->lock);
}

/* ---- The socket ---- */

static void take_oob_message(struct nic_link *link) {
    const struct oob_message *oob_message = &link->oob_message;
    if (oob_message->kind == OOB_CONFIRM) {
        link->confirmed = (uint32_t)oob_message->value;
    } else if (oob_message->kind == OOB_ASK || oob_message->kind == OOB_END) {
        link->owes = true;
        link->owed = (uint32_t)oob_message->value;
        link->parting = oob_message->kind == OOB_END;
        link->goodbye = !oob_message->failed;
    } else if (oob_message->kind == OOB_LEAVING) {
        link->heard_leaving = true;
    } else if (link->status == WEFT_OK) {
        link->status = LINK_BROKEN;
        link->due = 0;
        (void)snprintf(link->why, sizeof link->why, "on its side, %.220s", oob_message->bytes);
    }
}

static void on_socket_end(struct nic_link *link, int error) {
    bool silent = error && error != ECONNRESET && error != EPIPE;
    weft_status status = silent ? LINK_SILENT : WEFT_ERR_PEER_LOST;
    const char *why = silent          ? "its host has fallen silent; check the host and the network"
                      : link->parting ? "it closed before all its data had arrived; see WEFT_LINGER"
                                      : "its process ended or hung up without a goodbye";
    bool explained = link->oob_message.kind == OOB_BROKEN && !link->oob_size;
    link->hung_up = true;
    if (link->state == NIC_SETTING_UP) {
        nic_setup_abort(link, status, why);
    } else if (!link->over && !explained) {
        link->status = status;
        link->due = clock_now() + LAST_PACKETS_WAIT;
        (void)snprintf(link->why, sizeof link->why, "%s", why);
    }
}

static void read_socket(struct nic_link *link) {
    struct oob_message *oob_message = &link->oob_message;
    while (link->state != NIC_FAILED && !link->hung_up) {
        ssize_t got = recv(link->connection->socket, (char *)oob_message + link->oob_size,
                           sizeof *oob_message - link->oob_size, MSG_DONTWAIT);
        if (got < 0 && errno == EAGAIN && cm_worker_watch(link->connection))
            break;
        if (got <= 0) {
            on_socket_end(link, got ? errno : 0);
        } else if ((link->oob_size += (size_t)got) == sizeof *oob_message) {
            link->oob_size = 0;
            (link->state == NIC_SETTING_UP ? nic_setup_on_oob : take_oob_message)(link);
        }
    }
    watch_link(link);
    link->links->pause = SHORT_PAUSE;
}

/* ---- The exit of the process ---- */

static bool safe_at_exit(struct iface *iface, uint64_t waited) {
    struct nic_links *links = nic_links_of(iface);
    (void)waited;
    bool all = true;
    if (links->halted)
        return true;
    LIST_EACH (node, &links->all) {
        struct nic_link *link = CONTAINER_OF(node, struct nic_link, node);
        if (link->state != NIC_OPEN && link->state != NIC_CLOSING)
            continue;
        nic_push(link);
        if (link->state == NIC_OPEN && link->asked != link->sent)
            nic_send_oob(link, OOB_ASK, link->asked = link->sent, NULL, 0);
        all &= has_lingered(link, clock_now());
    }
    return all;
}

/* Keeps async progress away from the drivers, whose libraries are unloaded next. */
static void halt_at_exit(struct iface *iface) {
    nic_links_of(iface)->halted = true;
}

/* ---- Opening ---- */

static void adopt(struct nic_links *links, struct connection *connection) {
    struct nic_link *link = malloc(sizeof *link);
    if (!link) {
        connection->transports = links->iface.bits;
        cm_worker_announce(links->iface.poll_set->transports.cm_worker, connection);
        return;
    }
    *link = (struct nic_link){
        .poll_set = links->iface.poll_set, .links = links, .connection = connection};
    struct list *lists[] = {&link->busy, &link->ready, &link->watched, &link->inbox, &link->early};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_init(lists[i]);
    list_append(&links->all, &link->node);
    connection->link = &link->link;
    nic_setup_begin(link);
}

static void describe(struct nic_link *link, struct link_linger linger) {
    struct nic_device **devices = &link->pairs[link->pair];
    link->port->link_ops = (struct link_ops){.name = devices[0]->driver->name,
                                             .reserve = nic_reserve,
                                             .commit = nic_commit,
                                             .send = link_send_plainly,
                                             .commit_now = nic_commit_now,
                                             .defer = nic_defer,
                                             .flush = nic_flush_link,
                                             .send_body = nic_send_body,
                                             .close = close_link};
    link->link = (struct link){.ops = &link->port->link_ops,
                               .max_frame = NIC_FRAME_MAX,
                               .capabilities = LINK_BUFFERED | LINK_RDMA,
                               .linger = linger,
                               .devices = devices};
    for (unsigned i = link->pair; i < link->pair_count; i++)
        link->link.device_count += link->pairs[i]->driver == devices[0]->driver;
    notes_use(&link->connection->notes, link->link.ops->name, "%s, %s", devices[0]->name,
              devices[0]->detail);
    /* The socket's window never fills, so no answer for this long does mean silence. */
    int timeout = (int)min_u64(link->poll_set->settings->keepalive_ns / MILLISECOND, INT32_MAX);
    (void)setsockopt(link->connection->socket, IPPROTO_TCP, TCP_USER_TIMEOUT, &timeout,
                     sizeof timeout);
}

static weft_status open_link(struct iface *iface, struct connection *connection) {
    struct nic_links *links = nic_links_of(iface);
    struct link_linger linger = linger_for(iface->poll_set, connection);
    pthread_mutex_lock(&links->lock);
    struct nic_link *link = connection->link ? nic_link_of(connection->link) : NULL;
    weft_status status = !link                       ? error_no_memory("a link")
                         : link->state == NIC_FAILED ? error_set(link->status, "%s", link->why)
                                                     : WEFT_OK;
    if (status == WEFT_OK) {
        describe(link, linger);
        link->state = NIC_OPEN;
        list_append(&links->ready, &link->ready);
    } else if (link) {
        connection->link = NULL;
        link_free(link);
    }
    pthread_mutex_unlock(&links->lock);
    if (status == WEFT_OK) {
        links->iface.link_count++;
        links->iface.poll_set->transports.costly += link->pairs[link->pair]->manual;
        poll_set_announce(iface->poll_set, &link->link, connection);
    } else if (connection->transports & ~iface->bits) {
        notes_skip(&connection->notes, links->devices->all[0]->driver->name, "%s",
                   weft_last_error());
        if (links->iface.poll_set->settings->transports_named)
            log_line(LOG_WARN, "%s is reached over tcp: %s", connection->where, weft_last_error());
    }
    return status;
}

/* ---- Async progress ---- */

static void read_sockets(struct nic_links *links) {
    struct cm_worker *cm_worker = links->iface.poll_set->transports.cm_worker;
    for (struct connection *connection;
         (connection = cm_worker_next_pending(cm_worker, links->iface.bits));) {
        if (!connection->link)
            adopt(links, connection);
        if (connection->link)
            read_socket(nic_link_of(connection->link));
    }
}

static uint64_t async_progress_locked(struct nic_links *links) {
    read_sockets(links);
    uint64_t now = clock_now();
    unsigned events = 0;
    if (links->round == links->round_at_async || !list_empty(&links->watched))
        for (unsigned i = 0, count = 1; count && i < POLLS_PER_ASYNC; i++, events += count)
            count = nic_poll_drivers(links, true);
    links->round_at_async = links->round;
    if (events)
        poll_set_wake(links->iface.poll_set);
    bool had_traffic = links->had_traffic || events;
    uint64_t pause = min_u64(2 * links->pause, had_traffic ? ASYNC_PAUSE : ASYNC_PAUSE_MAX);
    links->pause = 0; /* no further call is asked for from within this one */
    nic_push_all(links);
    LIST_EACH (node, &links->watched) {
        struct nic_link *link = CONTAINER_OF(node, struct nic_link, watched);
        if (link->state == NIC_SETTING_UP)
            nic_setup_check(link, now);
        else if (link->state == NIC_FAILED)
            list_remove(node);
        else
            check_link(link, now);
    }
    bool needed = had_traffic || !list_empty(&links->busy) || !list_empty(&links->watched) ||
                  (links->manual && links->by_token.count);
    links->had_traffic = false;
    links->pause = needed ? pause : SECOND;
    return needed ? now + pause : NEVER;
}

static uint64_t async_progress(struct iface *iface, uint64_t now) {
    struct nic_links *links = nic_links_of(iface);
    (void)now; /* it is stale once the lock has been waited for */
    atomic_store(&links->async_waits, true);
    pthread_mutex_lock(&links->lock);
    atomic_store(&links->async_waits, false);
    uint64_t next = links->halted ? NEVER : async_progress_locked(links);
    pthread_mutex_unlock(&links->lock);
    return next;
}

/* ---- The worker ---- */

static weft_status open_iface(struct iface *iface, const void *context,
                              struct cm_worker_args *args) {
    (void)args;
    struct nic_links *links = nic_links_of(iface);
    struct list *lists[] = {&links->all, &links->busy, &links->ready, &links->watched};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_init(lists[i]);
    links->devices = context;
    links->pause = SECOND;
    pthread_mutex_init(&links->lock, NULL);
    iface->lock = &links->lock;
    linger_before_libraries();
    return WEFT_OK;
}

static void linger_all(struct iface *iface) {
    struct nic_links *links = nic_links_of(iface);
    pthread_mutex_lock(&links->lock);
    for (uint64_t start = clock_now(); links->closing;) {
        nic_resume(links);
        pthread_mutex_unlock(&links->lock);
        linger_pause(start);
        pthread_mutex_lock(&links->lock);
    }
    /* Those that the owner never saw get a goodbye too. */
    if (links->iface.poll_set->transports.cm_worker)
        read_sockets(links);
    LIST_EACH (node, &links->all) {
        struct nic_link *link = CONTAINER_OF(node, struct nic_link, node);
        link->goodbye = true;
        if (link->state == NIC_WAITING || link->state == NIC_SETTING_UP)
            nic_send_oob(link, OOB_END, 0, NULL, 0);
    }
    links->halted = true;
    pthread_mutex_unlock(&links->lock);
}

static void close_iface(struct iface *iface) {
    struct nic_links *links = nic_links_of(iface);
    LIST_EACH (node, &links->all)
        link_free(CONTAINER_OF(node, struct nic_link, node));
    for (unsigned i = 0; i < links->port_count; i++)
        nic_port_close(links->ports[i]);
    map_free(&links->by_token);
    pthread_mutex_destroy(&links->lock);
}

/* ---- The context ---- */

static weft_status open_context(void *context, const struct settings *settings, bool *usable) {
    struct nic_devices *devices = context;
    weft_status status = nic_devices_open(devices, settings);
    *usable = devices->count;
    return status;
}

static void close_context(void *context) {
    nic_devices_close(context);
}

static void describe_context(const void *context, void (*visit)(void *user, const weft_fact *fact),
                             void *user) {
    nic_devices_describe(context, visit, user);
}

static void explain(const void *context, struct connection *connection) {
    const struct nic_devices *devices = context;
    if (!devices->count)
        nic_devices_explain(devices, &connection->notes);
    else
        notes_skip(&connection->notes, devices->all[0]->driver->name, "%s",
                   connection->trusted ? "it has no such device; `weft info` there says why"
                                       : "it does not know the job's key");
}

const struct transport rdma_transport = {
    .capabilities = TRANSPORT_WIREUP,
    .context_size = sizeof(struct nic_devices),
    .open_context = open_context,
    .close_context = close_context,
    .describe = describe_context,
    .explain = explain,
    .iface_size = sizeof(struct nic_links),
    .open = open_iface,
    .open_link = open_link,
    .poll = nic_poll,
    .flush = nic_flush,
    .arm = nic_arm,
    .async_progress = async_progress,
    .linger = linger_all,
    .close = close_iface,
    .safe_at_exit = safe_at_exit,
    .halt_at_exit = halt_at_exit,
};

/* The life of TCP links, and what is done for them while their owner is away: writing batches,
 * and lingering after a close or at the exit of the process. */
#include "transport/tcp/tcp.h"

#include <errno.h>
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "base/error.h"
#include "cm/congestion.h"
#include "cm/resume.h"
#include "transport/linger.h"

#define DISCARD_AFTER (200 * MILLISECOND)

enum { DISCARD_MIN = 4096 };
enum { BUFFERS_SIZE = TCP_IN_SIZE + TCP_OUT_SIZE };

/* ---- Closing ---- */

/* Whether the other host has all that we sent, or never will, or has had its time. */
static bool has_lingered(struct tcp_link *tcp, uint64_t now) {
    struct link_linger *linger = &tcp->link.linger;
    tcp_write(tcp);
    if (tcp->expendable)
        return true;
    size_t left = tcp_unacknowledged(tcp) + tcp->out.end - tcp->out.start;
    if (left && !tcp->resume.broken)
        tcp_check_socket(tcp);
    /* A goodbye alone is no data that could be lost. */
    bool has_data = left > TCP_SEAL_HEAD * (tcp->ciphers != NULL) + TCP_HEAD;
    if (tcp->error == ETIMEDOUT && left && linger->since)
        linger_give_up(linger, "because its host has fallen silent");
    if (tcp->error == ECONNREFUSED && has_data && linger->since)
        linger_give_up(linger, "because new connections to it are refused");
    if (tcp->error || !left || (!has_data && !linger->limit_ns))
        return true;
    return linger_expired(linger, now);
}

static void tcp_link_free(struct tcp_link *tcp) {
    if (tcp->in.bytes)
        munmap(tcp->in.bytes, BUFFERS_SIZE);
    backlog_clear(&tcp->link.backlog);
    tcp_resume_free(tcp);
    free(tcp);
}

/* Reads and drops input, so that two sides that leave do not wait for each other. Returns false
 * once the peer has hung up. */
static bool discard_input(struct tcp_link *tcp) {
    ssize_t got = tcp_read_stream(tcp, NULL, 0);
    tcp->links->batched |= got > 0;
    if (got == 0 || (got < 0 && errno != EAGAIN))
        tcp_note_error(tcp, got ? errno : 0);
    return got != 0 || tcp->error || tcp->resume.path_failed;
}

/* Closing sooner would lose data, since whatever else comes in would cause a reset. */
static void linger(struct tcp_link *tcp, uint64_t now) {
    bool hung_up = !discard_input(tcp);
    if (hung_up || tcp->ended)
        tcp_write(tcp);
    else if (!has_lingered(tcp, now))
        return;
    list_remove(&tcp->node);
    list_remove(&tcp->unsent);
    if (!tcp->resume.troubled_since)
        shutdown(tcp->socket, SHUT_WR); /* a child may hold the socket too */
    else
        cm_abort(tcp->connection);
    cm_worker_hang_up(tcp->poll_set->transports.cm_worker, tcp->connection);
    tcp_link_free(tcp);
}

static void close_link(struct link *link, bool goodbye) {
    struct tcp_link *tcp = tcp_of(link);
    struct poll_set *poll_set = tcp->poll_set;
    struct tcp_links *links = tcp->links;
    tcp_stop_reading(tcp);
    if (!tcp->connection->main)
        poll_set_forget(poll_set, tcp->connection);
    links->iface.link_count--;
    poll_set->transports.costly--;
    pthread_mutex_lock(&links->lock);
    tcp->closed = true;
    list_remove(&tcp->resume.changed);
    tcp->goodbye_due = goodbye;
    tcp->refused = false;
    list_remove(&tcp->node);
    list_append(&links->closing, &tcp->node);
    linger(tcp, clock_now());
    if (!list_empty(&links->closing))
        tcp_request_async(links);
    pthread_mutex_unlock(&links->lock);
}

static void linger_all(struct iface *iface) {
    struct tcp_links *links = tcp_links_of(iface);
    uint64_t start = clock_now();
    for (uint64_t idle_since = start; !list_empty(&links->multirail.busy);) {
        iface->poll_set->polls++;
        if (tcp_poll(iface))
            idle_since = clock_now();
        else
            linger_pause(idle_since);
    }
    multirail_stop(&links->multirail);
    for (bool done = false; !done;) {
        pthread_mutex_lock(&links->lock);
        LIST_EACH (node, &links->closing)
            linger(CONTAINER_OF(node, struct tcp_link, node), clock_now());
        done = list_empty(&links->closing);
        pthread_mutex_unlock(&links->lock);
        if (!done)
            linger_pause(start);
    }
}

/* A peer may be leaving too, and waiting for us to read. Its data is discarded only if there is
 * enough to hold it up, since the program's exit handlers may still use the link. */
static void unblock_peer(struct tcp_link *tcp) {
    int unread = 0;
    if (ioctl(tcp->socket, SIOCINQ, &unread) == 0 && unread >= DISCARD_MIN)
        tcp->discarding = true;
    if (tcp->discarding)
        discard_input(tcp);
}

static bool safe_at_exit(struct iface *iface, uint64_t waited) {
    struct tcp_links *links = tcp_links_of(iface);
    bool all = list_empty(&links->closing);
    LIST_EACH (node, &links->open) {
        struct tcp_link *tcp = CONTAINER_OF(node, struct tcp_link, node);
        if (waited >= DISCARD_AFTER)
            unblock_peer(tcp);
        all &= has_lingered(tcp, clock_now());
    }
    return all;
}

/* ---- Async progress ---- */

static uint64_t async_progress(struct iface *iface, uint64_t now) {
    struct tcp_links *links = tcp_links_of(iface);
    if (pthread_mutex_trylock(&links->lock) != 0)
        return now + ASYNC_PAUSE / 2;
    LIST_EACH (node, &links->unsent) {
        struct tcp_link *tcp = CONTAINER_OF(node, struct tcp_link, unsent);
        links->batched |= tcp_write(tcp);
        if (tcp->refused && !tcp->blocked)
            poll_set_wake(iface->poll_set);
    }
    uint64_t next = tcp_resume_progress(links, now);
    LIST_EACH (node, &links->closing)
        linger(CONTAINER_OF(node, struct tcp_link, node), now);
    links->async_running =
        links->batched || !list_empty(&links->unsent) || !list_empty(&links->closing);
    links->pause = links->batched ? ASYNC_PAUSE : min_u64(2 * links->pause, ASYNC_PAUSE_MAX);
    links->batched = false;
    if (links->async_running)
        next = min_u64(next, now + links->pause);
    pthread_mutex_unlock(&links->lock);
    return next;
}

/* ---- Opening ---- */

static void set_option(const struct tcp_link *tcp, int name, unsigned value) {
    (void)setsockopt(tcp->socket, IPPROTO_TCP, name, &value, sizeof value);
}

void tcp_tune_socket(struct tcp_link *tcp) {
    enum { RTO_MAX_MS = 44, PROBES_MAX = 127 }; /* the first is an option since Linux 6.15 */
    /* Frequent probes tell closely when an outage began. resume.c decides when to give up. */
    set_option(tcp, TCP_KEEPIDLE, tcp_probe_seconds(tcp));
    set_option(tcp, TCP_KEEPINTVL, tcp_probe_seconds(tcp));
    set_option(tcp, TCP_KEEPCNT, PROBES_MAX);
    set_option(tcp, RTO_MAX_MS, 1000 * tcp_probe_seconds(tcp));
    congestion_choose(tcp->socket, tcp->connection->same_host);
}

static void free_identity(struct link *link) {
    cm_worker_forget(tcp_of(link)->poll_set->transports.cm_worker, tcp_of(link)->connection);
}

static bool is_tcp(const struct link *link) {
    return strcmp(link->ops->name, "tcp") == 0;
}

static void announce(struct tcp_link *tcp) {
    struct connection *connection = tcp->connection;
    struct link *main = connection->main ? connection->main->link : NULL;
    connection->link = &tcp->link;
    if (tcp->ciphers) {
        noise_expect_bulk(tcp->ciphers);
        notes_use(&connection->notes, "encryption", "%s",
                  tcp->ciphers->in.aes ? "AES-256-GCM"
                                       : "ChaCha20-Poly1305, since one side lacks AES");
    }
    if (!main)
        poll_set_announce(tcp->poll_set, &tcp->link, connection);
    else if (is_tcp(main))
        multirail_add_rail(&tcp->links->multirail, main, &tcp->link, connection->interface,
                           free_identity);
    else
        close_link(&tcp->link, false);
}

static weft_status open_link(struct iface *iface, struct connection *connection) {
    struct tcp_links *links = tcp_links_of(iface);
    static const struct link_ops ops = {.name = "tcp",
                                        .reserve = tcp_reserve,
                                        .commit = tcp_commit,
                                        .commit_now = tcp_commit_now,
                                        .defer = tcp_defer,
                                        .flush = tcp_flush_link,
                                        .send = tcp_send,
                                        .send_body = tcp_send_body,
                                        .close = close_link};
    struct poll_set *poll_set = iface->poll_set;
    struct tcp_link *tcp = malloc(sizeof *tcp);
    if (!tcp)
        return error_no_memory("a link");
    char *buffers =
        mmap(NULL, BUFFERS_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *tcp = (struct tcp_link){.link = {.ops = &ops,
                                      .max_frame = TCP_FRAME_MAX,
                                      .capabilities = LINK_BUFFERED,
                                      .where = connection->where,
                                      .unverified = connection->ciphers,
                                      .linger = linger_for(poll_set, connection)},
                             .sink = poll_set->transports.sink,
                             .poll_set = poll_set,
                             .connection = connection,
                             .socket = connection->socket,
                             .ciphers = connection->ciphers,
                             .in.bytes = buffers == MAP_FAILED ? NULL : buffers,
                             .links = links,
                             .flows.possible = connection->may_add_flows,
                             .source = {iface}};
    tcp_resume_init(tcp);
    if (!tcp->in.bytes || !tcp_watch(tcp, EPOLLIN)) {
        weft_status status = error_errno("cannot set up the link");
        tcp_link_free(tcp);
        return status;
    }
    /* Neighbouring buffers would otherwise merge into huge pages, and all be resident. */
    (void)madvise(buffers, BUFFERS_SIZE, MADV_NOHUGEPAGE);
    tcp_tune_socket(tcp);
    tcp->out.bytes = buffers + TCP_IN_SIZE;
    list_init(&tcp->reading);
    list_init(&tcp->unsent);
    pthread_mutex_lock(&links->lock);
    list_append(&links->open, &tcp->node);
    if (connection->has_news)
        list_append(&links->attended, &tcp->resume.attended);
    pthread_mutex_unlock(&links->lock);
    if (!links->iface.link_count++ || connection->has_news)
        cm_worker_request_async(poll_set->transports.cm_worker);
    poll_set->transports.costly++;
    links->epoll_in = poll_set->remote_pause = 0;
    announce(tcp);
    return WEFT_OK;
}

static weft_status open_iface(struct iface *iface, const void *context,
                              struct cm_worker_args *args) {
    (void)context, (void)args;
    struct tcp_links *links = tcp_links_of(iface);
    struct list *lists[] = {&links->reading, &links->open,     &links->unsent,
                            &links->closing, &links->attended, &links->changed};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_init(lists[i]);
    multirail_start(&links->multirail);
    links->round = 1;
    links->pause = ASYNC_PAUSE;
    pthread_mutex_init(&links->lock, NULL);
    iface->lock = &links->lock;
    return WEFT_OK;
}

static void close_iface(struct iface *iface) {
    pthread_mutex_destroy(iface->lock);
}

const struct transport tcp_transport = {
    .capabilities = TRANSPORT_ENCRYPTS | TRANSPORT_KEYLESS | TRANSPORT_RAILS,
    .iface_size = sizeof(struct tcp_links),
    .open = open_iface,
    .open_link = open_link,
    .poll = tcp_poll,
    .flush = tcp_flush,
    .arm = tcp_arm,
    .async_progress = async_progress,
    .linger = linger_all,
    .close = close_iface,
    .safe_at_exit = safe_at_exit,
};

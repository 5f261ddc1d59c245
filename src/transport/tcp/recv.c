/* Receiving over TCP. A few hot sockets are read in each poll, and epoll tells of the others. The
 * bulk of a body lands where the sink wants it. */
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "base/cursor.h"
#include "transport/tcp/tcp.h"

#define EPOLL_PAUSE_MAX (40 * MICROSECOND)

enum {
    HOT_MAX = 2,
    HITS_TO_HEAT = 16, /* in a row, with no sleep between */
    POLLS_TO_COOL = 4096,
    POLLS_PER_EPOLL_BESIDE_TCP = 2,
    POLLS_PER_EPOLL_BESIDE_SHM = 16,
    EVENTS_MAX = 32,
    IN_PLACE_MIN = 4 << 10,
    READ_AHEAD = 512,     /* behind a body, where the next is likely to follow */
    SHORT_READ = 4 << 10, /* while one is expected: room for the frames that lead up to it */
};

bool tcp_watch(struct tcp_link *tcp, uint32_t events) {
    int operation = !events ? EPOLL_CTL_DEL : tcp->events ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    if (events != tcp->events &&
        !poll_set_watch(tcp->poll_set, operation, tcp->socket, events, &tcp->source))
        return false;
    tcp->events = events;
    return true;
}

void tcp_stop_reading(struct tcp_link *tcp) {
    tcp->links->iface.hot_count -= tcp->hot;
    tcp->hot = false;
    list_remove(&tcp->reading);
    tcp_watch(tcp, 0);
}

static COLD void end(struct tcp_link *tcp, weft_status status, const char *why) {
    tcp->ended = true;
    tcp_stop_reading(tcp);
    tcp->sink->ended(&tcp->link, status, why);
}

static COLD void end_by_error(struct tcp_link *tcp, int error) {
    char why[160];
    if (!error || error == ECONNRESET || error == EPIPE) {
        end(tcp, WEFT_ERR_PEER_LOST, "its process ended or hung up without a goodbye");
    } else if (error == EFAULT) {
        end(tcp, LINK_BROKEN,
            "a buffer or region on this side is not accessible host memory; check its address");
    } else if (error == ECONNREFUSED) {
        end(tcp, LINK_SILENT,
            "its connection was reset, and new ones are refused; its process has "
            "ended, or a firewall is in the way");
    } else if (error == ECONNABORTED) {
        end(tcp, LINK_BROKEN, "its connection failed, and it has given this side up meanwhile");
    } else if (error == ENODATA) {
        end(tcp, LINK_BROKEN,
            "its connection failed, and with it data that cannot be sent again, as behind a proxy");
    } else if (error == ENOMEM) {
        end(tcp, LINK_BROKEN, "its connection failed, and this process is out of memory");
    } else {
        (void)snprintf(why, sizeof why,
                       "its host has fallen silent (%s); check the host and the network",
                       error == ETIMEDOUT ? "no answer within WEFT_KEEPALIVE" : strerror(error));
        end(tcp, LINK_SILENT, why);
    }
}

/* `error` is 0 at the end of the socket. A write may have taken the real one first. A link that
 * waits for a new socket is not read until it has changed. */
static COLD void on_socket_end(struct tcp_link *tcp, int error) {
    pthread_mutex_lock(&tcp->links->lock);
    bool replaced = tcp->resume.read_from != tcp->resume.socket_number;
    if (!replaced)
        tcp_note_error(tcp, error);
    bool goes_on = replaced || (!tcp->error && tcp->resume.broken && tcp->resume.path_failed);
    error = tcp->error;
    pthread_mutex_unlock(&tcp->links->lock);
    if (goes_on)
        tcp_stop_reading(tcp);
    else
        end_by_error(tcp, error);
    tcp->suspended = goes_on;
}

static void deliver_body(struct tcp_link *tcp, const void *bytes, size_t size) {
    tcp->sink->body(&tcp->link, tcp->body.id, tcp->body.offset, bytes, size);
    tcp->body.offset += size;
    tcp->body.left -= size;
}

/* Takes one record from these many bytes, or what they have of a body. False if it needs more. */
static ALWAYS_INLINE bool take_record(struct tcp_link *tcp, size_t have) {
    struct cursor in = cursor_over(tcp->in.bytes + tcp->in.start, have);
    if (tcp->body.left || tcp->body.padding) {
        size_t size = min_u64(tcp->body.left ? tcp->body.left : tcp->body.padding, in.left);
        if (!tcp->body.left)
            tcp->body.padding -= size;
        else if (size)
            deliver_body(tcp, in.at, size);
        tcp->in.start += size;
        return size;
    }
    uint64_t size = cursor_get(&in, 4);
    uint64_t kind = cursor_get(&in, 4);
    if (in.bad)
        return false;
    if (LIKELY(kind == RECORD_FRAME && size - 1 < TCP_FRAME_MAX)) {
        if (round_up(size, 8) > in.left)
            return false;
        tcp->in.start += TCP_HEAD + round_up(size, 8);
        tcp->sink->frame(&tcp->link, in.at, size);
    } else if (kind == RECORD_BODY) {
        tcp->body.id = cursor_get(&in, 8);
        tcp->body.offset = cursor_get(&in, 8);
        if (in.bad)
            return false;
        tcp->body.left = size;
        tcp->expects_body = size > SHORT_READ && !tcp->ciphers;
        tcp->body.padding = -size % 8;
        tcp->in.start += TCP_BODY_HEAD;
    } else if (kind == RECORD_PADDING && size <= TCP_PADDING_MAX) {
        tcp->body.padding = round_up(size, 8);
        tcp->in.start += TCP_HEAD;
    } else if (kind == RECORD_GOODBYE) {
        end(tcp, WEFT_ERR_PEER_CLOSED, "it said goodbye");
    } else {
        end(tcp, WEFT_ERR_PEER_LOST, "it broke the protocol: a record is of no known kind or size");
    }
    return true;
}

/* Where a seal that holds only bytes of a body can be decrypted to. If it is forged the link ends,
 * and with it the op that the place is of. A put has none, since its region stays in use. */
static void *place_for_seal(struct tcp_link *tcp, size_t size) {
    return size >= IN_PLACE_MIN && size <= tcp->body.left
               ? tcp->sink->place(&tcp->link, tcp->body.id, tcp->body.offset, size)
               : NULL;
}

/* The same for an encrypted stream. Nothing of a seal is used before all of it is authentic. */
static NOINLINE bool take_sealed(struct tcp_link *tcp) {
    if (!tcp->unsealed) {
        struct cursor in = cursor_over(tcp->in.bytes + tcp->in.start, tcp->in.end - tcp->in.start);
        uint64_t size = cursor_get(&in, 4);
        /* The tag would show a changed size too, but only once that many bytes had come. */
        bool sound = (size ^ cursor_get(&in, 4)) == UINT32_MAX && size <= TCP_SEALED_MAX;
        const void *tag = cursor_skip(&in, NOISE_TAG);
        if (in.bad || (sound && size > in.left))
            return false;
        void *place = sound ? place_for_seal(tcp, size) : NULL;
        if (!sound || !noise_unseal(&tcp->ciphers->in, place ? place : in.at, in.at, size, tag)) {
            tcp->forged = true;
            end(tcp, LINK_BROKEN,
                "its data is not authentic: something on the network changed, repeated, dropped "
                "or reordered it");
            return true;
        }
        tcp->in.start += TCP_SEAL_HEAD;
        if (place) {
            tcp->in.start += size;
            deliver_body(tcp, place, size);
            return true;
        }
        tcp->unsealed = size;
    }
    size_t start = tcp->in.start;
    if (!take_record(tcp, tcp->unsealed))
        end(tcp, WEFT_ERR_PEER_LOST, "it broke the protocol: a record is cut short");
    tcp->unsealed -= tcp->in.start - start;
    return true;
}

static unsigned take_records(struct tcp_link *tcp) {
    unsigned count = 0;
    tcp->link.enough = false;
    while (
        !tcp->link.enough && !tcp->ended &&
        (UNLIKELY(tcp->ciphers) ? take_sealed(tcp) : take_record(tcp, tcp->in.end - tcp->in.start)))
        count++;
    return count;
}

/* Moves what waits to the front, so that the next record stays aligned and has room. */
static void compact(struct tcp_buffer *in) {
    size_t shift = in->start & ~(size_t)7;
    if (in->start == in->end || shift > TCP_IN_SIZE / 2) {
        memmove(in->bytes, in->bytes + shift, in->end - shift);
        in->start -= shift;
        in->end -= shift;
    }
}

static ssize_t read_in_place(struct tcp_link *tcp, void *place) {
    struct tcp_buffer *in = &tcp->in;
    struct iovec parts[] = {{place, tcp->body.left},
                            {in->bytes + (in->end + tcp->body.left) % 8, READ_AHEAD}};
    ssize_t got = tcp_read_stream(tcp, parts, 2);
    if (got <= 0 || tcp->discarding)
        return got;
    size_t landed = min_u64((size_t)got, tcp->body.left);
    in->start = (in->end + landed) % 8;
    in->end = in->start + (size_t)got - landed;
    deliver_body(tcp, place, landed);
    return got;
}

/* For a link whose buffer holds no whole record. Returns whether anything happened. */
static bool read_socket(struct tcp_link *tcp) {
    struct tcp_buffer *in = &tcp->in;
    compact(in);
    void *place =
        tcp->body.left < IN_PLACE_MIN || tcp->ciphers
            ? NULL
            : tcp->sink->place(&tcp->link, tcp->body.id, tcp->body.offset, tcp->body.left);
    /* What comes in one read with a body's header has to be copied. A wrong guess costs one more
     * read, and is not made again until there has been another body. */
    size_t room = TCP_IN_SIZE - in->end;
    if (UNLIKELY(tcp->expects_body) && tcp->body.left < IN_PLACE_MIN)
        room = min_u64(room, tcp->body.left + SHORT_READ);
    ssize_t got = place ? read_in_place(tcp, place)
                        : tcp_read_stream(tcp, &(struct iovec){in->bytes + in->end, room}, 1);
    if (!place && !tcp->body.left && (size_t)got == room)
        tcp->expects_body = false;
    /* The flag is set before the first byte is discarded, and read after each read. */
    bool discarding = tcp->discarding;
    if (got <= 0)
        tcp->catching_up = false;
    if (got < 0 && errno == EAGAIN && !discarding)
        return false;
    if (UNLIKELY(discarding))
        end(tcp, LINK_BROKEN, "this process is exiting");
    else if (got <= 0)
        on_socket_end(tcp, got ? errno : 0);
    else if (!place)
        in->end += (size_t)got;
    return got > 0 || tcp->ended;
}

static bool has_leftovers(const struct tcp_link *tcp) {
    return tcp->link.enough && tcp->in.start != tcp->in.end;
}

static unsigned receive(struct tcp_link *tcp) {
    unsigned work = has_leftovers(tcp) ? take_records(tcp) : 0;
    if (!work && read_socket(tcp))
        work = 1 + take_records(tcp);
    if (work)
        tcp->heard_at = tcp->poll_set->polls;
    return work;
}

/* A hot socket leaves the epoll set, where each packet would cost its sender a callback. */
static void heat(struct tcp_link *tcp, uint32_t heard_before) {
    struct poll_set *poll_set = tcp->poll_set;
    struct tcp_links *links = tcp->links;
    bool steady =
        tcp->hits_since == poll_set->arms && poll_set->polls - heard_before < POLLS_TO_COOL;
    tcp->hits = steady ? tcp->hits + 1 : 1;
    tcp->hits_since = poll_set->arms;
    if (tcp->hits < HITS_TO_HEAT || links->iface.hot_count >= HOT_MAX ||
        (links->iface.link_count > HOT_MAX && links->iface.hot_count))
        return;
    tcp->hot = tcp_watch(tcp, 0);
    links->iface.hot_count += tcp->hot;
}

static void cool(struct tcp_link *tcp) {
    if (!tcp->hot || !tcp_watch(tcp, EPOLLIN))
        return;
    tcp->hot = false;
    tcp->hits = 0;
    tcp->links->iface.hot_count--;
}

static void list_if_reading(struct tcp_link *tcp) {
    if (tcp->ended || !(tcp->hot || has_leftovers(tcp) || tcp->catching_up))
        list_remove(&tcp->reading);
    else if (list_empty(&tcp->reading))
        list_append(&tcp->links->reading, &tcp->reading);
}

static bool local_links_are_hot(const struct tcp_links *links) {
    return poll_set_local(links->iface.poll_set)->hot_count;
}

/* Beside hot links, the longer the others have been quiet, the less often they are asked about. */
static bool epoll_is_due(struct tcp_links *links) {
    if (!links->iface.hot_count && !local_links_are_hot(links))
        return true;
    uint64_t now = clock_now();
    if (!links->quiet_since)
        links->quiet_since = now;
    else if (now - links->asked_at < min_u64((now - links->quiet_since) / 64, EPOLL_PAUSE_MAX))
        return false;
    links->asked_at = now;
    return true;
}

static unsigned poll_cold_links(struct tcp_links *links) {
    struct epoll_event events[EVENTS_MAX];
    unsigned work = 0;
    int count = epoll_is_due(links)
                    ? epoll_wait(links->iface.poll_set->transports.fd, events, EVENTS_MAX, 0)
                    : 0;
    for (int i = 0; i < count; i++) {
        struct source *source = events[i].data.ptr;
        if (source->iface != &links->iface)
            continue; /* it is for a sleeper */
        struct tcp_link *tcp = CONTAINER_OF(source, struct tcp_link, source);
        uint32_t heard_before = tcp->heard_at;
        tcp_watch(tcp, tcp->suspended ? 0 : EPOLLIN);
        if (events[i].events == EPOLLOUT || !list_empty(&tcp->reading))
            continue;
        work += receive(tcp);
        if (!tcp->ended && !tcp->suspended)
            heat(tcp, heard_before);
        list_if_reading(tcp);
    }
    if (work)
        links->quiet_since = 0;
    links->epoll_in = work || count == EVENTS_MAX  ? 0
                      : links->iface.hot_count     ? POLLS_PER_EPOLL_BESIDE_TCP - 1
                      : local_links_are_hot(links) ? POLLS_PER_EPOLL_BESIDE_SHM - 1
                                                   : 0;
    /* If nothing else is to be polled either, those polls need not come here at all. */
    if (list_empty(&links->reading) && list_empty(&links->multirail.busy) &&
        poll_set_pause_remote(&links->iface, links->epoll_in))
        links->epoll_in = 0;
    return work;
}

/* The old socket has left the epoll set, whatever `events` says. */
static COLD void take_changed(struct tcp_links *links) {
    pthread_mutex_lock(&links->lock);
    links->any_changed = false;
    for (struct list *node; (node = list_pop(&links->changed));) {
        struct tcp_link *tcp = CONTAINER_OF(node, struct tcp_link, resume.changed);
        if (tcp->ended)
            continue;
        (void)poll_set_watch(tcp->poll_set, EPOLL_CTL_DEL, tcp->socket, 0, NULL);
        tcp->events = 0;
        tcp->suspended = false;
        tcp->catching_up = true;
        links->iface.hot_count += !tcp->hot; /* until cool() has put it in the set */
        tcp->hot = true;
        list_if_reading(tcp);
    }
    pthread_mutex_unlock(&links->lock);
}

static unsigned poll_sockets(struct tcp_links *links) {
    struct poll_set *poll_set = links->iface.poll_set;
    unsigned work = 0;
    if (UNLIKELY(links->any_changed))
        take_changed(links);
    if (poll_set->transports.batching)
        tcp_flush(&links->iface);
    LIST_EACH (node, &links->reading) {
        struct tcp_link *tcp = CONTAINER_OF(node, struct tcp_link, reading);
        work += receive(tcp);
        if (UNLIKELY(poll_set->polls - tcp->heard_at > POLLS_TO_COOL))
            cool(tcp);
        list_if_reading(tcp);
    }
    if (links->iface.hot_count == links->iface.link_count)
        return work;
    /* While the links above or a stage have work, the others are asked about less often. */
    if (links->epoll_in)
        links->epoll_in--;
    else if (!(work || poll_set->transports.in_stage) ||
             poll_set->polls % POLLS_PER_EPOLL_BESIDE_SHM == 0)
        work += poll_cold_links(links);
    return work;
}

unsigned tcp_poll(struct iface *iface) {
    struct tcp_links *links = tcp_links_of(iface);
    unsigned work = poll_sockets(links);
    if (UNLIKELY(!list_empty(&links->multirail.busy)))
        multirail_poll(&links->multirail);
    return work;
}

bool tcp_arm(struct iface *iface, uint64_t *deadline) {
    struct tcp_links *links = tcp_links_of(iface);
    if (!iface->link_count)
        return true;
    *deadline = min_u64(*deadline, multirail_arm(&links->multirail));
    links->epoll_in = 0;
    tcp_flush(&links->iface);
    LIST_EACH (node, &links->reading) {
        cool(CONTAINER_OF(node, struct tcp_link, reading));
        list_if_reading(CONTAINER_OF(node, struct tcp_link, reading));
    }
    bool work = !list_empty(&links->reading) || links->any_changed;
    pthread_mutex_lock(&links->lock);
    LIST_EACH (node, &links->open) {
        struct tcp_link *tcp = CONTAINER_OF(node, struct tcp_link, node);
        if (tcp->resume.broken && !tcp->error) {
            (void)tcp_watch(tcp, tcp->events & EPOLLIN);
            continue; /* async progress wakes us */
        }
        /* With nothing left to write, no write would ever show that there is room again. */
        if (tcp->blocked && !tcp->out.end && !tcp_is_behind(tcp))
            tcp->blocked = poll(&(struct pollfd){tcp->socket, POLLOUT, 0}, 1, 0) == 0;
        if (tcp->blocked && !tcp->ended && !tcp->hot)
            work |= !tcp_watch(tcp, EPOLLIN | EPOLLOUT);
        if (tcp->refused && !tcp->blocked) {
            tcp->refused = false;
            work = true;
        }
    }
    pthread_mutex_unlock(&links->lock);
    return !work;
}

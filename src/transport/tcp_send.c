/* Sending over TCP. A first frame is written at once, and a burst behind it is batched until the
 * next poll, a full batch or the tick. Large bodies go straight from the caller's memory. */
#include <errno.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "base/cursor.h"
#include "transport/tcp.h"

#define BURST_GAP (3 * MICROSECOND) /* after a write; about what another one would cost */

enum { COPIED_BODY_MAX = 8 << 10 };

static size_t waiting(const struct tcp_link *tcp) {
    return tcp->out.end - tcp->out.start;
}

/* Returns how many bytes the socket took. After an error it takes all: the reader ends the link. */
static size_t transmit(struct tcp_link *tcp, struct iovec *parts, size_t count, size_t total) {
    int flags = MSG_DONTWAIT | MSG_NOSIGNAL;
    ssize_t sent =
        tcp->error ? 0
        : count == 1
            ? send(tcp->socket, parts->iov_base, total, flags)
            : sendmsg(tcp->socket, &(struct msghdr){.msg_iov = parts, .msg_iovlen = count}, flags);
    if (sent < 0 && errno != EAGAIN && errno != EINTR && errno != ENOBUFS && errno != ENOMEM)
        tcp->error = errno;
    size_t taken = tcp->error ? total : sent < 0 ? 0 : (size_t)sent;
    tcp->blocked = taken < total;
    return taken;
}

static void consume(struct tcp_link *tcp, size_t size) {
    tcp->out.start += size;
    if (waiting(tcp))
        return;
    tcp->out.start = tcp->out.end = 0;
    list_remove(&tcp->unsent);
}

bool tcp_write(struct tcp_link *tcp) {
    struct iovec part = {tcp->out.bytes + tcp->out.start, waiting(tcp)};
    size_t taken = part.iov_len ? transmit(tcp, &part, 1, part.iov_len) : 0;
    consume(tcp, taken);
    return taken;
}

/* After the owner's call: what is left goes with the next poll, or the tick. */
static void leave_unsent(struct tcp_link *tcp) {
    struct host *host = tcp->host;
    host->net.batching = true;
    if (!waiting(tcp) || !list_empty(&tcp->unsent))
        return;
    list_append(&host->tcp.unsent, &tcp->unsent);
    tcp_want_tick(host);
}

/* Afterwards any one record fits. */
static bool make_room(struct tcp_link *tcp) {
    struct tcp_buffer *out = &tcp->out;
    if (LIKELY(out->end < TCP_BATCH))
        return true;
    tcp_write(tcp);
    size_t shift = out->start & ~(size_t)7;
    if (out->end - shift >= TCP_BATCH) {
        tcp->refused = true;
        return false;
    }
    memmove(out->bytes, out->bytes + shift, out->end - shift);
    out->start -= shift;
    out->end -= shift;
    return true;
}

/* Returns a cursor at the record's second word. It is not yet part of what waits. */
static struct cursor begin_record(struct tcp_link *tcp, enum record_kind kind, size_t size) {
    struct cursor record = cursor_over(tcp->out.bytes + tcp->out.end, TCP_OUT_SIZE - tcp->out.end);
    cursor_put(&record, (uint64_t)kind << 32 | size, TCP_HEAD);
    return record;
}

static bool in_burst(const struct tcp_link *tcp) {
    return tcp->wrote_in == tcp->host->tcp.round && clock_now() - tcp->wrote_at < BURST_GAP;
}

static void add_record(struct tcp_link *tcp, size_t size) {
    bool first = !waiting(tcp);
    memset(tcp->out.bytes + tcp->out.end + size, 0, -size % 8);
    tcp->out.end += round_up(size, 8);
    if (first ? size >= TCP_BATCH || !in_burst(tcp) : tcp->out.end >= TCP_BATCH) {
        tcp_write(tcp);
        tcp->wrote_in = tcp->host->tcp.round;
        tcp->wrote_at = clock_now();
    }
    leave_unsent(tcp);
}

/* The lock is held from here to the commit. */
void *tcp_reserve(struct link *link, size_t size) {
    struct tcp_link *tcp = tcp_of(link);
    pthread_mutex_lock(&tcp->host->tcp.lock);
    if (LIKELY(make_room(tcp)))
        return begin_record(tcp, RECORD_FRAME, size).at;
    pthread_mutex_unlock(&tcp->host->tcp.lock);
    return NULL;
}

void tcp_commit(struct link *link, size_t size) {
    struct tcp_link *tcp = tcp_of(link);
    add_record(tcp, TCP_HEAD + size);
    pthread_mutex_unlock(&tcp->host->tcp.lock);
}

void tcp_add_goodbye(struct tcp_link *tcp) {
    begin_record(tcp, RECORD_GOODBYE, 0);
    tcp->out.end += TCP_HEAD;
}

/* Writes what waits, the head that has been begun, and the bytes. Once any of the record is out,
 * the rest must follow, so it is copied. Returns `size`, or 0 if none of it went. */
static size_t write_through(struct tcp_link *tcp, const char *bytes, size_t size) {
    static const char zeros[8];
    struct tcp_buffer *out = &tcp->out;
    size_t before = waiting(tcp);
    struct iovec parts[] = {{out->bytes + out->start, before + TCP_BODY_HEAD},
                            {(char *)bytes, size},
                            {(char *)zeros, -size % 8}};
    size_t record = TCP_BODY_HEAD + round_up(size, 8);
    size_t taken = transmit(tcp, parts, COUNT_OF(parts), before + record);
    if (taken <= before) {
        consume(tcp, taken);
        return 0;
    }
    size_t from =
        taken - before > TCP_BODY_HEAD ? min_u64(taken - before - TCP_BODY_HEAD, size) : 0;
    char *body = out->bytes + out->end + TCP_BODY_HEAD;
    if (tcp->blocked) {
        memcpy(body + from, bytes + from, size - from);
        memset(body + size, 0, -size % 8);
    }
    out->end += record;
    consume(tcp, taken);
    return size;
}

size_t tcp_send_body(struct link *link, uint64_t id, uint64_t offset, const void *bytes,
                     size_t size) {
    struct tcp_link *tcp = tcp_of(link);
    size = min_u64(size, TCP_PIECE);
    pthread_mutex_lock(&tcp->host->tcp.lock);
    if (make_room(tcp)) {
        struct cursor record = begin_record(tcp, RECORD_BODY, size);
        cursor_put(&record, id, 8);
        cursor_put(&record, offset, 8);
        if (size <= COPIED_BODY_MAX) {
            cursor_write(&record, bytes, size);
            add_record(tcp, TCP_BODY_HEAD + size);
        } else {
            size = write_through(tcp, bytes, size);
        }
    } else {
        size = 0;
    }
    tcp->refused |= !size;
    leave_unsent(tcp);
    pthread_mutex_unlock(&tcp->host->tcp.lock);
    return size;
}

void tcp_flush(struct host *host) {
    struct tcp_links *links = &host->tcp;
    pthread_mutex_lock(&links->lock);
    LIST_EACH (node, &links->unsent)
        tcp_write(CONTAINER_OF(node, struct tcp_link, unsent));
    host->net.batching = !list_empty(&links->unsent);
    links->round++;
    pthread_mutex_unlock(&links->lock);
}

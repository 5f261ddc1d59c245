/* Sending over TCP. A first frame is written at once, and a burst behind it is batched until the
 * next poll, a full batch or async progress. Large frames and bodies go straight from the caller's
 * memory. After an error nothing counts as written, so the sends that wait for that fail. */
#include <limits.h>
#include <linux/sock_diag.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "base/cursor.h"
#include "transport/tcp/tcp.h"

#define BURST_GAP (3 * MICROSECOND) /* after a write; about what another one would cost */

enum { COPIED_MAX = 8 << 10, PIECES_PER_WRITE = 4, SEALED_PER_WRITE = 2 * TCP_BATCH };
_Static_assert(SEALED_PER_WRITE + TCP_BATCH + 1024 <= TCP_OUT_SIZE, "they fit behind a batch");

/* A write inside a burst lets the kernel keep its last, short segment for the next one to fill. It
 * leaves a word in the buffer, so that a write which ends the burst is sure to follow. */
enum ending { ENDS_BURST, MORE_FOLLOWS };
enum { LEFT_BEHIND = 8 };

void tcp_request_async(struct tcp_links *links) {
    links->batched = true;
    if (!links->async_running || links->pause > ASYNC_PAUSE)
        cm_worker_request_async(links->iface.poll_set->transports.cm_worker);
    links->async_running = true;
    links->pause = ASYNC_PAUSE;
}

static size_t waiting(const struct tcp_link *tcp) {
    return tcp->out.end - tcp->out.start;
}

/* More than the kernel charges to a send buffer for a write of this size. */
static uint64_t kernel_cost(size_t size) {
    return size + size / 8 + 2048;
}

/* Returns how many bytes the socket took. After an error it takes all: the reader ends the link. */
static size_t transmit(struct tcp_link *tcp, struct iovec *parts, size_t count, size_t total,
                       enum ending ending) {
    int flags = ending == MORE_FOLLOWS ? MSG_MORE : 0;
    size_t sent = tcp->error ? 0 : tcp_write_stream(tcp, parts, count, flags);
    size_t taken = tcp->error ? total : sent;
    tcp->blocked = taken < total;
    tcp->room -= min_u64(tcp->room, kernel_cost(taken));
    if (ending == MORE_FOLLOWS && !tcp->blocked)
        tcp_request_async(tcp->links); /* which may have slowed down while the socket was full */
    return taken;
}

static void consume(struct tcp_link *tcp, size_t size) {
    tcp->out.start += size;
    tcp->written += tcp->error ? 0 : size;
    if (waiting(tcp))
        return;
    tcp->out.start = tcp->out.end = 0;
    if (!tcp->link.backlog.first && (tcp->error || !tcp_is_behind(tcp)))
        list_remove(&tcp->unsent);
}

static size_t sealed_size(const struct tcp_link *tcp) {
    return (size_t)(tcp->out.bytes + tcp->out.end - tcp->seal) - TCP_SEAL_HEAD;
}

/* Fills in the seal at `start`, whose bytes follow its head. */
static void write_seal(struct tcp_link *tcp, char *start, const void *from, size_t size) {
    struct cursor head = cursor_over(start, TCP_SEAL_HEAD);
    cursor_put(&head, size, 4);
    cursor_put(&head, ~size, 4);
    noise_seal(&tcp->ciphers->out, start + TCP_SEAL_HEAD, from, size, head.at);
}

static void close_seal(struct tcp_link *tcp) {
    write_seal(tcp, tcp->seal, tcp->seal + TCP_SEAL_HEAD, sealed_size(tcp));
    tcp->seal = NULL;
}

/* The records of a burst share a seal, since a short one costs as much as hundreds of bytes. */
static NOINLINE void open_seal(struct tcp_link *tcp, size_t record) {
    if (tcp->seal && sealed_size(tcp) + record > TCP_SEALED_MAX)
        close_seal(tcp);
    if (tcp->seal)
        return;
    tcp->seal = tcp->out.bytes + tcp->out.end;
    tcp->out.end += TCP_SEAL_HEAD;
}

static bool write_buffer(struct tcp_link *tcp, enum ending ending) {
    if (UNLIKELY(tcp->seal))
        close_seal(tcp);
    size_t kept = ending == MORE_FOLLOWS ? min_u64(waiting(tcp), LEFT_BEHIND) : 0;
    struct iovec part = {tcp->out.bytes + tcp->out.start, waiting(tcp) - kept};
    size_t taken = part.iov_len ? transmit(tcp, &part, 1, part.iov_len, ending) : 0;
    consume(tcp, taken);
    return taken;
}

/* After the owner's call: what is left goes with the next poll, or async progress. */
static void leave_unsent(struct tcp_link *tcp) {
    struct tcp_links *links = tcp->links;
    tcp->poll_set->transports.batching = true;
    tcp->link.holding = waiting(tcp) || tcp->error;
    tcp->link.committed = tcp->written + waiting(tcp) + (tcp->error != 0);
    if ((!waiting(tcp) && !tcp->link.backlog.first) || !list_empty(&tcp->unsent))
        return;
    list_append(&links->unsent, &tcp->unsent);
    tcp_request_async(links);
}

/* Moves what waits to the start of the buffer, if any one record fits behind it then. */
static bool compact(struct tcp_buffer *out) {
    size_t shift = out->start & ~(size_t)7;
    if (out->end - shift >= TCP_BATCH)
        return false;
    memmove(out->bytes, out->bytes + shift, out->end - shift);
    out->start -= shift;
    out->end -= shift;
    return true;
}

/* Afterwards any one record fits, and the backlog is empty. */
static bool make_room(struct tcp_link *tcp) {
    if (UNLIKELY(tcp->link.backlog.first))
        tcp_write(tcp);
    else if (UNLIKELY(tcp->out.end >= TCP_BATCH))
        write_buffer(tcp, MORE_FOLLOWS);
    if (LIKELY(!tcp->link.backlog.first && (tcp->out.end < TCP_BATCH || compact(&tcp->out))))
        return true;
    tcp->refused = true;
    return false;
}

static uint64_t record_word(enum record_kind kind, size_t size) {
    return (uint64_t)kind << 32 | size;
}

/* Returns a cursor at the record's second word. It is not yet part of what waits. */
static struct cursor begin_record(struct tcp_link *tcp, enum record_kind kind, size_t size) {
    if (UNLIKELY(tcp->ciphers))
        open_seal(tcp, (kind == RECORD_BODY ? TCP_BODY_HEAD : TCP_HEAD) + round_up(size, 8));
    struct cursor record = cursor_over(tcp->out.bytes + tcp->out.end, TCP_OUT_SIZE - tcp->out.end);
    cursor_put(&record, record_word(kind, size), TCP_HEAD);
    return record;
}

static enum ending ending_of_next(const struct tcp_link *tcp) {
    if (tcp->link.urgent)
        return ENDS_BURST;
    bool in_burst =
        !list_empty(&tcp->unsent) || ((tcp->wrote_in == tcp->links->round || tcp->wrote_batch) &&
                                      clock_now() - tcp->wrote_at < BURST_GAP);
    return in_burst ? MORE_FOLLOWS : ENDS_BURST;
}

static bool write_is_due(const struct tcp_link *tcp, enum ending ending) {
    return ending == ENDS_BURST || tcp->out.end >= TCP_BATCH;
}

static void note_write(struct tcp_link *tcp) {
    tcp->wrote_in = tcp->links->round;
    tcp->wrote_at = clock_now();
    tcp->wrote_batch = false;
}

/* A socket that was idle copies to the start of a page, or just behind a few short frames. Where
 * that could be slow for these bytes, or for a like buffer of the peer's, padding moves them on. */
static void pad_for(struct tcp_link *tcp, const void *bytes) {
    size_t distance = waiting(tcp) + TCP_BODY_HEAD - (uintptr_t)bytes;
    size_t missing = (COPY_SLOW_DISTANCE - distance) % COPY_PAGE;
    if (!missing || missing > TCP_PADDING_MAX || tcp->blocked)
        return;
    size_t size = round_up(missing, 8) - TCP_HEAD;
    memset(begin_record(tcp, RECORD_PADDING, size).at, 0, size);
    tcp->out.end += TCP_HEAD + size;
}

static void end_record(struct tcp_link *tcp, size_t size) {
    memset(tcp->out.bytes + tcp->out.end + size, 0, -size % 8);
    tcp->out.end += round_up(size, 8);
}

static void add_record(struct tcp_link *tcp, size_t size) {
    end_record(tcp, size);
    if (UNLIKELY(tcp->link.body_follows) && !tcp->rails) /* where it may take another rail */
        return;
    enum ending ending = ending_of_next(tcp);
    if (write_is_due(tcp, ending)) {
        write_buffer(tcp, ending);
        note_write(tcp);
    }
    leave_unsent(tcp);
}

/* Moves what fits of the backlog into the buffer, and then the goodbye. */
static void refill(struct tcp_link *tcp) {
    struct backlog *backlog = &tcp->link.backlog;
    if (backlog->first && !compact(&tcp->out))
        return;
    for (; backlog->first && tcp->out.end < TCP_BATCH; backlog_pop(backlog)) {
        size_t size = backlog->first->size;
        memcpy(begin_record(tcp, RECORD_FRAME, size).at, backlog->first->bytes, size);
        end_record(tcp, TCP_HEAD + size);
    }
    if (tcp->goodbye_due && !backlog->first) {
        begin_record(tcp, RECORD_GOODBYE, 0);
        end_record(tcp, TCP_HEAD);
        tcp->goodbye_due = false;
    }
}

bool tcp_write(struct tcp_link *tcp) {
    bool moved = false;
    if (UNLIKELY(tcp_is_behind(tcp)) && !tcp->error) {
        uint64_t before = tcp->resume.replay.resent;
        tcp->blocked = !tcp_catch_up(tcp) && !tcp->error;
        moved = tcp->resume.replay.resent != before;
    }
    do {
        if (UNLIKELY(tcp->link.backlog.first || tcp->goodbye_due))
            refill(tcp);
        moved |= write_buffer(tcp, ENDS_BURST);
    } while (tcp->link.backlog.first && !tcp->blocked);
    return moved;
}

/* The lock is held from here to the commit. */
void *tcp_reserve(struct link *link, size_t size) {
    struct tcp_link *tcp = tcp_of(link);
    pthread_mutex_lock(&tcp->links->lock);
    if (LIKELY(make_room(tcp)))
        return begin_record(tcp, RECORD_FRAME, size).at;
    pthread_mutex_unlock(&tcp->links->lock);
    return NULL;
}

void tcp_commit(struct link *link, size_t size) {
    struct tcp_link *tcp = tcp_of(link);
    add_record(tcp, TCP_HEAD + size);
    pthread_mutex_unlock(&tcp->links->lock);
}

/* Whether the kernel will take all of a write. A write that it took in part could not be undone. */
static bool kernel_has_room(struct tcp_link *tcp, size_t size) {
    if (LIKELY(tcp->room >= kernel_cost(size)))
        return true;
    uint32_t memory[SK_MEMINFO_VARS] = {[SK_MEMINFO_SNDBUF] = UINT32_MAX};
    (void)getsockopt(tcp->socket, SOL_SOCKET, SO_MEMINFO, memory, &(socklen_t){sizeof memory});
    uint32_t queued = memory[SK_MEMINFO_WMEM_QUEUED];
    tcp->room = max_u64(memory[SK_MEMINFO_SNDBUF], queued) - queued;
    /* The system's limit on unsent bytes would cut a write short that the buffer has room for. */
    (void)setsockopt(tcp->socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &(int){INT_MAX}, sizeof(int));
    /* An empty buffer that is too small would never have room. */
    if (!queued && tcp->room < kernel_cost(size))
        (void)setsockopt(tcp->socket, SOL_SOCKET, SO_SNDBUF, &(int){TCP_OUT_SIZE}, sizeof(int));
    return !queued || tcp->room >= kernel_cost(size);
}

bool tcp_commit_now(struct link *link, size_t size) {
    struct tcp_link *tcp = tcp_of(link);
    bool fits = !tcp_is_behind(tcp) && kernel_has_room(tcp, waiting(tcp) + TCP_HEAD + size);
    if (fits) {
        end_record(tcp, TCP_HEAD + size);
    } else if (tcp->seal && !sealed_size(tcp)) {
        tcp->out.end -= TCP_SEAL_HEAD;
        tcp->seal = NULL;
    }
    write_buffer(tcp, ENDS_BURST);
    if (!fits)
        tcp->blocked = tcp->refused = true;
    leave_unsent(tcp);
    bool gone = fits && !tcp->error;
    pthread_mutex_unlock(&tcp->links->lock);
    return gone;
}

bool tcp_defer(struct link *link, const void *bytes, size_t size, bool owed) {
    struct tcp_link *tcp = tcp_of(link);
    pthread_mutex_lock(&tcp->links->lock);
    bool added = backlog_add(&link->backlog, bytes, size, owed);
    leave_unsent(tcp);
    pthread_mutex_unlock(&tcp->links->lock);
    return added;
}

/* A sender that waits for a batch to leave, and then sends on at once, is still in its burst. */
static void write_batch(struct tcp_link *tcp) {
    if (!tcp_write(tcp))
        return;
    note_write(tcp);
    tcp->wrote_batch = true;
}

uint64_t tcp_flush_link(struct link *link) {
    struct tcp_link *tcp = tcp_of(link);
    pthread_mutex_lock(&tcp->links->lock);
    if (!tcp->blocked) /* or else each poll tries it */
        write_batch(tcp);
    tcp->refused |= waiting(tcp) != 0;
    uint64_t written = tcp->written;
    pthread_mutex_unlock(&tcp->links->lock);
    return written;
}

/* Writes what waits, whose last `size` bytes before the padding belong at `place` but are still the
 * caller's. Returns how many of those went. */
static size_t write_around(struct tcp_link *tcp, char *place, const char *bytes, size_t size,
                           enum ending ending) {
    char *start = tcp->out.bytes + tcp->out.start;
    size_t before = (size_t)(place - start);
    size_t going = round_up(size, 8) - (ending == MORE_FOLLOWS ? LEFT_BEHIND : 0);
    size_t own = min_u64(size, going);
    struct iovec parts[] = {{start, before}, {(char *)bytes, own}, {place + size, going - own}};
    size_t taken = transmit(tcp, parts, 3, before + going, ending);
    consume(tcp, taken);
    note_write(tcp);
    return tcp->error ? size : min_u64(max_u64(taken, before) - before, size);
}

static void add_large(struct tcp_link *tcp, uint64_t first, uint64_t second, const char *bytes,
                      size_t size) {
    pad_for(tcp, bytes); /* its heads are as long as a body's */
    struct cursor record = begin_record(tcp, RECORD_FRAME, 16 + size);
    cursor_put(&record, first, 8);
    cursor_put(&record, second, 8);
    char *place = (char *)record.at;
    end_record(tcp, TCP_HEAD + 16 + size);
    enum ending ending = ending_of_next(tcp);
    size_t gone = write_is_due(tcp, ending) ? write_around(tcp, place, bytes, size, ending) : 0;
    copy_bytes(place + gone, bytes + gone, size - gone);
    leave_unsent(tcp);
}

bool tcp_send(struct link *link, uint64_t first, uint64_t second, const void *bytes, size_t size) {
    struct tcp_link *tcp = tcp_of(link);
    if (size <= COPIED_MAX || tcp->ciphers)
        return link_send_plainly(link, first, second, bytes, size);
    pthread_mutex_lock(&tcp->links->lock);
    bool fits = make_room(tcp);
    if (fits)
        add_large(tcp, first, second, bytes, size);
    pthread_mutex_unlock(&tcp->links->lock);
    return fits;
}

/* Writes what waits and some pieces, in one call. Returns how many of the bytes are on their way:
 * once any of a record is out the rest must follow, so that rest is copied. */
static size_t write_through(struct tcp_link *tcp, uint64_t id, uint64_t offset, const char *bytes,
                            size_t size) {
    static const char zeros[8];
    struct tcp_buffer *out = &tcp->out;
    pad_for(tcp, bytes);
    uint64_t heads[PIECES_PER_WRITE][TCP_BODY_HEAD / 8];
    struct iovec parts[2 * PIECES_PER_WRITE + 2] = {{out->bytes + out->start, waiting(tcp)}};
    size_t count = 0;
    for (size_t at = 0; at < size; at += TCP_PIECE, count++) {
        size_t piece = min_u64(size - at, TCP_PIECE);
        heads[count][0] = record_word(RECORD_BODY, piece);
        heads[count][1] = id;
        heads[count][2] = offset + at;
        parts[2 * count + 1] = (struct iovec){heads[count], TCP_BODY_HEAD};
        parts[2 * count + 2] = (struct iovec){(char *)bytes + at, piece};
    }
    parts[2 * count + 1] = (struct iovec){(char *)zeros, -size % 8};
    size_t before = waiting(tcp);
    size_t taken = transmit(tcp, parts, 2 * count + 2,
                            before + count * TCP_BODY_HEAD + round_up(size, 8), ENDS_BURST);
    consume(tcp, min_u64(taken, before));
    if (taken <= before || tcp->error)
        return 0;
    if (!tcp->blocked)
        return size;

    size_t last = (taken - before - 1) / (TCP_BODY_HEAD + TCP_PIECE);
    size_t piece = parts[2 * last + 2].iov_len;
    size_t gone = taken - before - last * (TCP_BODY_HEAD + TCP_PIECE);
    size_t from = min_u64(max_u64(gone, TCP_BODY_HEAD) - TCP_BODY_HEAD, piece);
    memcpy(out->bytes, heads[last], TCP_BODY_HEAD);
    copy_bytes(out->bytes + TCP_BODY_HEAD + from, bytes + last * TCP_PIECE + from, piece - from);
    memset(out->bytes + TCP_BODY_HEAD + piece, 0, -piece % 8);
    out->end = TCP_BODY_HEAD + round_up(piece, 8);
    consume(tcp, gone);
    return last * TCP_PIECE + piece;
}

/* A body's head ends a seal, and its bytes have seals of their own. So they are encrypted straight
 * from the caller's memory, and the peer knows where they go before it decrypts them. */
static size_t seal_through(struct tcp_link *tcp, uint64_t id, uint64_t offset, const char *bytes,
                           size_t size) {
    struct tcp_buffer *out = &tcp->out;
    enum ending ending = size > SEALED_PER_WRITE ? MORE_FOLLOWS : ENDS_BURST;
    size = min_u64(size, SEALED_PER_WRITE);
    open_seal(tcp, TCP_BODY_HEAD);
    const uint64_t head[] = {record_word(RECORD_BODY, size), id, offset};
    memcpy(out->bytes + out->end, head, sizeof head);
    out->end += TCP_BODY_HEAD;
    close_seal(tcp);
    for (size_t at = 0, part; size - at >= 8; at += part) {
        part = min_u64((size - at) & ~(size_t)7, TCP_BATCH);
        write_seal(tcp, out->bytes + out->end, bytes + at, part);
        out->end += TCP_SEAL_HEAD + part;
    }
    if (size % 8) {
        open_seal(tcp, 8);
        memcpy(out->bytes + out->end, bytes + size - size % 8, size % 8);
        end_record(tcp, size % 8);
    }
    write_buffer(tcp, ending);
    return size;
}

size_t tcp_send_body(struct link *link, uint64_t id, uint64_t offset, const void *bytes,
                     size_t size) {
    struct tcp_link *tcp = tcp_of(link);
    if (UNLIKELY(!tcp->sought_rails) && size >= RAILS_BODY_MIN) {
        tcp->sought_rails = true;
        cm_worker_seek_rails(tcp->poll_set->transports.cm_worker, tcp->connection);
    }
    if (tcp->flows.possible && size >= RAILS_BODY_MIN)
        tcp_consider_flows(tcp);
    pthread_mutex_lock(&tcp->links->lock);
    if (!make_room(tcp)) {
        size = 0;
    } else if (size > COPIED_MAX && tcp->ciphers) {
        size = seal_through(tcp, id, offset, bytes, size);
    } else if (size > COPIED_MAX) {
        size = write_through(tcp, id, offset, bytes,
                             min_u64(size, (size_t)PIECES_PER_WRITE * TCP_PIECE));
    } else {
        struct cursor record = begin_record(tcp, RECORD_BODY, size);
        cursor_put(&record, id, 8);
        cursor_put(&record, offset, 8);
        copy_bytes(tcp->out.bytes + tcp->out.end + TCP_BODY_HEAD, bytes, size);
        add_record(tcp, TCP_BODY_HEAD + size);
    }
    tcp->refused |= !size;
    leave_unsent(tcp);
    pthread_mutex_unlock(&tcp->links->lock);
    return size;
}

void tcp_flush(struct iface *iface) {
    struct tcp_links *links = tcp_links_of(iface);
    pthread_mutex_lock(&links->lock);
    LIST_EACH (node, &links->unsent)
        write_batch(CONTAINER_OF(node, struct tcp_link, unsent));
    iface->poll_set->transports.batching = !list_empty(&links->unsent);
    links->round++;
    pthread_mutex_unlock(&links->lock);
}

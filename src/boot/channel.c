/* The frames of a meeting. A read takes no byte beyond its frame, so poll() tells of the next. */
#include "boot/channel.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/fd.h"
#include "boot/job.h"

enum { MEET_MAGIC = 0x4d746657 }; /* "WftM" */

struct header {
    uint64_t magic, version, kind, length;
};

static struct header header_get(const uint8_t *frame) {
    struct cursor cursor = cursor_over(frame, FRAME_HEADER);
    struct header header;
    header.magic = cursor_get(&cursor, 4);
    header.version = cursor_get(&cursor, 1);
    header.kind = cursor_get(&cursor, 1);
    header.length = cursor_get(&cursor, 2);
    return header;
}

static void header_put(uint8_t *frame, enum frame_kind kind, size_t length) {
    struct cursor cursor = cursor_over(frame, FRAME_HEADER);
    cursor_put(&cursor, MEET_MAGIC, 4);
    cursor_put(&cursor, MEET_VERSION, 1);
    cursor_put(&cursor, kind, 1);
    cursor_put(&cursor, length, 2);
}

void channel_open(struct channel *channel, int fd, bool initiator, const uint8_t key[NOISE_KEY]) {
    /* The prologue binds the magic and the version, and sets a meeting apart from other uses of the
     * job's key. */
    uint8_t prologue[FRAME_HEADER];
    header_put(prologue, FRAME_NOISE, 0);
    channel->fd = fd;
    channel->filled = 0;
    noise_start(&channel->noise, initiator, key, prologue, sizeof prologue);
    (void)setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
}

void channel_close(struct channel *channel) {
    fd_close(&channel->fd);
    noise_wipe(&channel->noise);
}

static enum heard fill(struct channel *channel, size_t size) {
    while (channel->filled < size) {
        ssize_t got = TEMP_FAILURE_RETRY(
            recv(channel->fd, channel->frame + channel->filled, size - channel->filled, 0));
        if (got <= 0)
            return got < 0 && errno == EAGAIN ? HEARD_NOTHING : HEARD_END;
        channel->filled += (size_t)got;
    }
    return HEARD_MESSAGE;
}

enum heard channel_read(struct channel *channel, uint8_t room[FRAME_BODY_MAX],
                        struct cursor *payload) {
    enum heard heard = fill(channel, FRAME_HEADER);
    if (heard != HEARD_MESSAGE)
        return heard;
    struct header header = header_get(channel->frame);
    if (header.magic != MEET_MAGIC)
        return HEARD_FOREIGN;
    if (header.version != MEET_VERSION)
        return HEARD_OTHER_VERSION;
    if (header.kind == FRAME_REFUSAL)
        return HEARD_OTHER_KEY;
    if (header.kind != FRAME_NOISE || header.length > FRAME_BODY_MAX)
        return HEARD_FOREIGN;
    heard = fill(channel, FRAME_HEADER + header.length);
    if (heard != HEARD_MESSAGE)
        return heard;
    channel->filled = 0;
    size_t size;
    if (!noise_read(&channel->noise, channel->frame + FRAME_HEADER, header.length, room, &size))
        return HEARD_OTHER_KEY;
    *payload = cursor_over(room, size);
    return HEARD_MESSAGE;
}

unsigned channel_version(const struct channel *channel) {
    return (unsigned)header_get(channel->frame).version;
}

bool send_all(int fd, const void *bytes, size_t size, uint64_t deadline) {
    for (size_t done = 0; done < size;) {
        ssize_t sent = TEMP_FAILURE_RETRY(
            send(fd, (const char *)bytes + done, size - done, MSG_NOSIGNAL | MSG_DONTWAIT));
        if (sent >= 0)
            done += (size_t)sent;
        else if (errno != EAGAIN || !await_fd(fd, POLLOUT, deadline))
            return false;
    }
    return true;
}

bool channel_write(struct channel *channel, const void *payload, size_t size, uint64_t deadline) {
    uint8_t frame[FRAME_HEADER + FRAME_BODY_MAX];
    size_t length = noise_write(&channel->noise, payload, size, frame + FRAME_HEADER);
    header_put(frame, FRAME_NOISE, length);
    return length && send_all(channel->fd, frame, FRAME_HEADER + length, deadline);
}

void channel_refuse(struct channel *channel) {
    uint8_t frame[FRAME_HEADER];
    header_put(frame, FRAME_REFUSAL, 0);
    (void)send_all(channel->fd, frame, sizeof frame, 0);
}

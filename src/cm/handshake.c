/* Framing, sealing and descriptor passing for the handshake. Every message has this head, which
 * stays the same in all versions: "WEFT", the version, the kind, and the body's length in 2 bytes.
 */
#include "cm/handshake.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sodium.h>
#include <stdio.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "base/cursor.h"
#include "base/fd.h"

#ifndef TCP_RTO_MAX_MS
#define TCP_RTO_MAX_MS 44 /* since Linux 6.15 */
#endif

enum {
    MAGIC_SIZE = 4,
    PROLOGUE = HANDSHAKE_HEAD + 1 + 8,
    AUTH_REQ_SIZE = PROLOGUE + NOISE_OVERHEAD_MAX,
    KEEPALIVE_PROBES = 4
};

static const char magic[MAGIC_SIZE] = {'W', 'E', 'F', 'T'};

union control {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(HANDSHAKE_FDS * sizeof(int))];
};

static void derive(const uint8_t secret[ADDRESS_SECRET], const char *purpose, uint8_t *out,
                   size_t size) {
    crypto_generichash(out, size, (const uint8_t *)purpose, strlen(purpose), secret,
                       ADDRESS_SECRET);
}

void secret_to_key(const uint8_t secret[ADDRESS_SECRET], uint8_t key[NOISE_KEY]) {
    derive(secret, "weft handshake", key, NOISE_KEY);
}

socklen_t secret_to_socket_name(const uint8_t secret[ADDRESS_SECRET], struct sockaddr_un *name) {
    uint8_t hash[16];
    char hex[2 * sizeof hash + 1];
    derive(secret, "weft socket", hash, sizeof hash);
    *name = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length = snprintf(name->sun_path + 1, sizeof name->sun_path - 1, "weft-%s",
                          sodium_bin2hex(hex, sizeof hex, hash, sizeof hash));
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

void handshake_begin(struct handshake *handshake, int socket, bool local) {
    *handshake = (struct handshake){.socket = socket, .local = local, .fds = {-1}};
}

void handshake_end(struct handshake *handshake) {
    fd_close(&handshake->socket);
    for (size_t i = 0; i < HANDSHAKE_FDS; i++)
        fd_close(&handshake->fds[i]);
    noise_wipe(&handshake->noise);
}

static void set_option(int socket, int level, int name, uint64_t value) {
    int number = (int)min_u64(value, INT32_MAX);
    (void)setsockopt(socket, level, name, &number, sizeof number);
}

void handshake_guard(const struct handshake *handshake, uint64_t keepalive_ns) {
    if (handshake->local)
        return;
    uint64_t step = min_u64(max_u64(keepalive_ns / SECOND / (KEEPALIVE_PROBES + 1), 1), INT16_MAX);
    set_option(handshake->socket, IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(handshake->socket, IPPROTO_TCP, TCP_KEEPIDLE, step);
    set_option(handshake->socket, IPPROTO_TCP, TCP_KEEPINTVL, step);
    /* Else the probes of a full window would come up to two minutes apart. */
    set_option(handshake->socket, IPPROTO_TCP, TCP_RTO_MAX_MS, min_u64(step, 120) * 1000);
    set_option(handshake->socket, IPPROTO_TCP, TCP_USER_TIMEOUT, keepalive_ns / MILLISECOND);
    set_option(handshake->socket, SOL_SOCKET, SO_KEEPALIVE, 1);
}

int handshake_take_socket(struct handshake *handshake) {
    int socket = handshake->socket;
    /* With frames flowing, this timeout would take a full window for a failure. */
    if (!handshake->local)
        set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, 0);
    handshake->socket = -1;
    return socket;
}

uint64_t handshake_session(const struct handshake *handshake) {
    uint64_t session;
    memcpy(&session, handshake->noise.hash, sizeof session);
    return session;
}

bool handshake_hung_up(const struct handshake *handshake) {
    struct pollfd poller = {.fd = handshake->socket, .events = POLLRDHUP};
    return poll(&poller, 1, 0) == 1;
}

/* Between fd_begin() and fd_end(). Returns how many descriptors came. */
static size_t record_fds(struct msghdr *message, int fds[HANDSHAKE_FDS]) {
    const struct cmsghdr *header = CMSG_FIRSTHDR(message);
    if (!header || header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS)
        return 0;
    size_t count = min_u64((header->cmsg_len - CMSG_LEN(0)) / sizeof(int), HANDSHAKE_FDS);
    memcpy(fds, CMSG_DATA(header), count * sizeof(int));
    for (size_t i = 0; i < count; i++)
        fd_record(fds[i]);
    return count;
}

static ssize_t receive(struct handshake *handshake, size_t size) {
    union control control;
    int fds[HANDSHAKE_FDS];
    struct iovec piece = {handshake->bytes + handshake->have, size};
    struct msghdr message = {.msg_iov = &piece,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    fd_begin();
    ssize_t got = recvmsg(handshake->socket, &message, MSG_CMSG_CLOEXEC);
    size_t count = got > 0 ? record_fds(&message, fds) : 0;
    fd_end(-1);
    for (size_t i = 0; i < count; i++) {
        fd_close(&handshake->fds[i]);
        handshake->fds[i] = fds[i];
    }
    if (got > 0 && message.msg_flags & MSG_CTRUNC)
        handshake->fds_lost = true;
    return got;
}

static enum reading parse_head(struct handshake *handshake) {
    if (memcmp(handshake->bytes, magic, min_u64(handshake->have, MAGIC_SIZE)) != 0)
        return READ_FOREIGN;
    if (handshake->have < HANDSHAKE_HEAD)
        return READ_PARTIAL;
    struct cursor in = cursor_over(handshake->bytes + MAGIC_SIZE, HANDSHAKE_HEAD - MAGIC_SIZE);
    handshake->version = (unsigned)cursor_get(&in, 1);
    handshake->kind = (unsigned)cursor_get(&in, 1);
    handshake->length = cursor_get(&in, 2);
    if (handshake->version != HANDSHAKE_VERSION)
        return READ_VERSION;
    if (handshake->length > HANDSHAKE_BODY_MAX)
        return READ_FOREIGN;
    return handshake->have == HANDSHAKE_HEAD + handshake->length ? READ_WHOLE : READ_PARTIAL;
}

enum reading handshake_read(struct handshake *handshake) {
    enum reading reading = READ_PARTIAL;
    while (reading == READ_PARTIAL) {
        size_t goal = HANDSHAKE_HEAD + (handshake->have < HANDSHAKE_HEAD ? 0 : handshake->length);
        ssize_t got = receive(handshake, goal - handshake->have);
        if (got < 0 && (errno == EAGAIN || errno == EINTR))
            return READ_PARTIAL;
        if (got == 0)
            errno = ECONNRESET;
        if (got <= 0)
            return READ_ENDED;
        handshake->have += (size_t)got;
        reading = parse_head(handshake);
    }
    handshake->have = 0;
    return reading;
}

const char *handshake_versions(const struct handshake *handshake, char text[CAUSE_MAX]) {
    (void)snprintf(text, CAUSE_MAX, "its handshake has version %u, and ours version %u",
                   handshake->version, HANDSHAKE_VERSION);
    return text;
}

static struct cursor body_of(const struct handshake *handshake) {
    return cursor_over(handshake->bytes + HANDSHAKE_HEAD, handshake->length);
}

bool handshake_parse_auth_req(struct handshake *handshake, enum conn_kind *kind, uint64_t *target) {
    struct cursor in = body_of(handshake);
    uint64_t byte = cursor_get(&in, 1);
    handshake->encrypted = byte & CONN_ENCRYPTED;
    *kind = (enum conn_kind)(byte & ~(uint64_t)CONN_ENCRYPTED);
    *target = cursor_get(&in, 8);
    return handshake->kind == MESSAGE_AUTH_REQ && in.left == NOISE_OVERHEAD_MAX;
}

bool handshake_verify_auth_req(struct handshake *handshake, const uint8_t key[NOISE_KEY]) {
    uint8_t payload[NOISE_OVERHEAD_MAX];
    size_t size;
    noise_start(&handshake->noise, false, key, handshake->bytes, PROLOGUE);
    return noise_read(&handshake->noise, handshake->bytes + PROLOGUE, NOISE_OVERHEAD_MAX, payload,
                      &size);
}

bool handshake_parse_refusal(const struct handshake *handshake, enum answer *answer) {
    struct cursor in = body_of(handshake);
    *answer = (enum answer)cursor_get(&in, 1);
    return handshake->kind == MESSAGE_REFUSAL && !in.bad;
}

bool handshake_parse_sealed(struct handshake *handshake, struct conn_message *message) {
    uint8_t plain[HANDSHAKE_BODY_MAX];
    size_t size;
    if (handshake->kind != MESSAGE_SEALED ||
        !noise_read(&handshake->noise, handshake->bytes + HANDSHAKE_HEAD, handshake->length, plain,
                    &size))
        return false;
    struct cursor in = cursor_over(plain, size);
    message->answer = (enum answer)cursor_get(&in, 1);
    uint64_t flags = cursor_get(&in, 1);
    message->has_connection = flags & 1;
    message->has_aes = flags & 2;
    message->in_the_clear = flags & 4;
    message->credit_ticket = (uint32_t)cursor_get(&in, 4);
    message->rank_plus_one = (uint32_t)cursor_get(&in, 4);
    message->transports = cursor_get(&in, 2);
    message->token = cursor_get(&in, 8);
    message->boot = cursor_get(&in, 8);
    cursor_read(&in, &message->address, sizeof message->address);
    cursor_read(&in, &message->cpus, sizeof message->cpus);
    message->private.length = min_u64(in.left, WEFT_MAX_PRIVATE);
    cursor_read(&in, message->private.data, message->private.length);
    return !in.bad && !in.left;
}

/* Returns a cursor over the body. */
static struct cursor write_head(uint8_t *bytes, enum message_kind kind, size_t length) {
    struct cursor out = cursor_over(bytes, HANDSHAKE_HEAD + length);
    cursor_write(&out, magic, MAGIC_SIZE);
    cursor_put(&out, HANDSHAKE_VERSION, 1);
    cursor_put(&out, kind, 1);
    cursor_put(&out, length, 2);
    return out;
}

static bool transmit(int socket, const uint8_t *bytes, size_t size, const int *fds,
                     size_t fd_count) {
    union control control = {.bytes = {0}};
    struct iovec piece = {(void *)bytes, size};
    struct msghdr message = {.msg_iov = &piece, .msg_iovlen = 1};
    if (fd_count) {
        control.header = (struct cmsghdr){.cmsg_len = CMSG_LEN(fd_count * sizeof(int)),
                                          .cmsg_level = SOL_SOCKET,
                                          .cmsg_type = SCM_RIGHTS};
        memcpy(control.bytes + CMSG_LEN(0), fds, fd_count * sizeof(int));
        message.msg_control = &control;
        message.msg_controllen = CMSG_SPACE(fd_count * sizeof(int));
    }
    ssize_t sent = sendmsg(socket, &message, MSG_NOSIGNAL);
    if (sent < 0)
        return errno == EPIPE || errno == ECONNRESET;
    errno = ENOBUFS; /* the smallest socket buffer holds a whole handshake */
    return (size_t)sent == size;
}

bool handshake_send_auth_req(struct handshake *handshake, enum conn_kind kind, uint64_t target,
                             const uint8_t key[NOISE_KEY]) {
    uint8_t bytes[AUTH_REQ_SIZE];
    struct cursor out = write_head(bytes, MESSAGE_AUTH_REQ, AUTH_REQ_SIZE - HANDSHAKE_HEAD);
    cursor_put(&out, (unsigned)kind | (handshake->encrypted ? CONN_ENCRYPTED : 0), 1);
    cursor_put(&out, target, 8);
    noise_start(&handshake->noise, true, key, bytes, PROLOGUE);
    errno = EPROTO;
    return noise_write(&handshake->noise, "", 0, out.at) &&
           transmit(handshake->socket, bytes, sizeof bytes, NULL, 0);
}

bool handshake_send_sealed(struct handshake *handshake, const struct conn_message *message,
                           const int *fds, size_t fd_count) {
    uint8_t plain[HANDSHAKE_BODY_MAX - NOISE_OVERHEAD_MAX];
    uint8_t bytes[HANDSHAKE_HEAD + HANDSHAKE_BODY_MAX];
    struct cursor out = cursor_over(plain, sizeof plain);
    cursor_put(&out, message->answer, 1);
    cursor_put(&out, message->has_connection | noise_has_aes() << 1 | message->in_the_clear << 2,
               1);
    cursor_put(&out, handshake->credit_ticket, 4);
    cursor_put(&out, message->rank_plus_one, 4);
    cursor_put(&out, message->transports, 2);
    cursor_put(&out, message->token, 8);
    cursor_put(&out, message->boot, 8);
    cursor_write(&out, &message->address, sizeof message->address);
    cursor_write(&out, &message->cpus, sizeof message->cpus);
    cursor_write(&out, message->private.data, message->private.length);
    size_t length =
        noise_write(&handshake->noise, plain, sizeof plain - out.left, bytes + HANDSHAKE_HEAD);
    write_head(bytes, MESSAGE_SEALED, length);
    errno = EPROTO;
    return length && transmit(handshake->socket, bytes, HANDSHAKE_HEAD + length, fds, fd_count);
}

void handshake_send_refusal(int socket, enum answer answer) {
    uint8_t bytes[HANDSHAKE_HEAD + 1];
    struct cursor out = write_head(bytes, MESSAGE_REFUSAL, 1);
    cursor_put(&out, answer, 1);
    (void)transmit(socket, bytes, sizeof bytes, NULL, 0);
}

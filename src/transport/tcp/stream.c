/* A link's stream of bytes, over the sockets that it has one after another. resume.c changes the
 * socket. Here writes first repeat what the last socket may have lost, and reads first take what
 * was left in it, and skip what they have had. */
#include <errno.h>
#include <linux/sockios.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "transport/tcp/tcp.h"

/* ---- Errors ---- */

/* The kernel reports each once. After a hang-up in order, a reset gives EPIPE. */
static bool is_path_error(int error) {
    return error == ECONNRESET || error == ETIMEDOUT || error == ECONNABORTED ||
           error == ECONNREFUSED || error == EHOSTUNREACH || error == EHOSTDOWN ||
           error == ENETUNREACH || error == ENETDOWN || error == ENETRESET || error == ENONET ||
           error == EACCES || error == EPERM;
}

static bool is_transient(int error) {
    return error == EAGAIN || error == EINTR || error == ENOBUFS || error == ENOMEM;
}

void tcp_note_error(struct tcp_link *tcp, int error) {
    struct tcp_resume *resume = &tcp->resume;
    pthread_mutex_lock(&resume->reading);
    resume->path_failed |= is_path_error(error);
    bool path_failed = resume->path_failed;
    pthread_mutex_unlock(&resume->reading);
    if (tcp->error)
        return;
    if (path_failed && error != EFAULT && resume->possible) {
        tcp_break(tcp);
    } else if (error) {
        tcp->error = error;
        shutdown(tcp->socket, SHUT_RDWR); /* after EFAULT, say, the socket itself is sound */
    }
}

/* ---- Writing ---- */

/* A socket that the peer dialled may yet be dropped by it, with all that it has acknowledged. The
 * peer shows that it has taken the socket by sending a byte. */
static bool peer_has_socket(struct tcp_link *tcp) {
    int unread = 0;
    if (UNLIKELY(tcp->resume.unconfirmed) && ioctl(tcp->socket, SIOCINQ, &unread) == 0 && unread)
        tcp->resume.unconfirmed = false;
    return !tcp->resume.unconfirmed;
}

/* The position up to which the other host has the stream, if the socket has taken it up to `sent`.
 */
static uint64_t acknowledged(struct tcp_link *tcp, uint64_t sent) {
    int unacknowledged = 0;
    if (tcp->resume.broken || !peer_has_socket(tcp) ||
        ioctl(tcp->socket, SIOCOUTQ, &unacknowledged) != 0)
        return 0;
    return sent - min_u64((uint64_t)unacknowledged, sent);
}

uint64_t tcp_unacknowledged(struct tcp_link *tcp) {
    struct replay *replay = &tcp->resume.replay;
    replay_trim(replay, acknowledged(tcp, replay->resent));
    return replay->end - replay->start;
}

static size_t write_socket(struct tcp_link *tcp, struct iovec *parts, size_t count, int flags) {
    flags |= MSG_DONTWAIT | MSG_NOSIGNAL;
    ssize_t sent =
        count == 1
            ? send(tcp->socket, parts->iov_base, parts->iov_len, flags)
            : sendmsg(tcp->socket, &(struct msghdr){.msg_iov = parts, .msg_iovlen = count}, flags);
    if (LIKELY(sent >= 0))
        return (size_t)sent;
    if (!is_transient(errno))
        tcp_note_error(tcp, errno);
    return 0;
}

bool tcp_catch_up(struct tcp_link *tcp) {
    struct replay *replay = &tcp->resume.replay;
    while (!tcp->resume.broken && !tcp->error && replay->resent < replay->end) {
        struct iovec part = replay_next(replay);
        size_t sent = write_socket(tcp, &part, 1, 0);
        replay->resent += sent;
        if (sent < part.iov_len)
            break;
    }
    return !tcp_is_behind(tcp);
}

size_t tcp_write_stream(struct tcp_link *tcp, struct iovec *parts, size_t count, int flags) {
    struct replay *replay = &tcp->resume.replay;
    if (UNLIKELY(tcp_is_behind(tcp)) && !tcp_catch_up(tcp))
        return 0;
    size_t sent = write_socket(tcp, parts, count, flags);
    if (!sent)
        return 0;
    if (!tcp->resume.possible) {
        replay->resent = replay->end += sent;
        return sent;
    }
    replay_add(replay, parts, sent,
               replay_wants_trim(replay, sent) ? acknowledged(tcp, replay->end + sent) : 0);
    if (UNLIKELY(tcp->resume.wants_checks))
        tcp_check_often(tcp);
    return sent;
}

/* ---- Reading ---- */

/* MSG_TRUNC needs no buffer. The sanitizers' recv() does not know that. */
static ssize_t drop_bytes(int socket, size_t size) {
    return syscall(SYS_recvfrom, socket, NULL, size, MSG_DONTWAIT | MSG_TRUNC, NULL, NULL);
}

static size_t read_saved(struct tcp_resume *resume, const struct iovec *parts, size_t count) {
    struct tcp_buffer *saved = &resume->saved;
    size_t before = saved->start;
    for (size_t i = 0; i < count; i++) {
        size_t size = min_u64(parts[i].iov_len, saved->end - saved->start);
        memcpy(parts[i].iov_base, saved->bytes + saved->start, size);
        saved->start += size;
    }
    size_t got = saved->start - before;
    if (saved->start == saved->end) {
        free(saved->bytes);
        *saved = (struct tcp_buffer){0};
    }
    return got;
}

/* Returns as recv() does, and a positive number once nothing is left to skip. */
static ssize_t skip_repeated(struct tcp_link *tcp) {
    struct tcp_resume *resume = &tcp->resume;
    ssize_t got = 1;
    while (resume->to_skip && (got = drop_bytes(tcp->socket, resume->to_skip)) > 0) {
        resume->to_skip -= (size_t)got;
        resume->unconfirmed = false;
    }
    return got;
}

static ssize_t read_socket(struct tcp_link *tcp, struct iovec *parts, size_t count) {
    ssize_t got = UNLIKELY(tcp->resume.to_skip) ? skip_repeated(tcp) : 1;
    if (got > 0 && !count)
        got = drop_bytes(tcp->socket, TCP_IN_SIZE);
    else if (got > 0 && count == 1)
        got = recv(tcp->socket, parts->iov_base, parts->iov_len, MSG_DONTWAIT);
    else if (got > 0)
        got = recvmsg(tcp->socket, &(struct msghdr){.msg_iov = parts, .msg_iovlen = count},
                      MSG_DONTWAIT);
    if (got > 0)
        tcp->resume.received += (size_t)got;
    else if (got < 0 && is_transient(errno))
        errno = EAGAIN;
    else if (got < 0)
        tcp->resume.path_failed |= is_path_error(errno);
    return got;
}

ssize_t tcp_read_stream(struct tcp_link *tcp, struct iovec *parts, size_t count) {
    struct tcp_resume *resume = &tcp->resume;
    pthread_mutex_lock(&resume->reading);
    ssize_t got = UNLIKELY(resume->saved.bytes) && count ? (ssize_t)read_saved(resume, parts, count)
                                                         : read_socket(tcp, parts, count);
    if (count)
        resume->read_from = resume->socket_number;
    pthread_mutex_unlock(&resume->reading);
    return got;
}

bool tcp_save_input(struct tcp_link *tcp) {
    struct tcp_buffer *saved = &tcp->resume.saved;
    int unread = 0;
    if (skip_repeated(tcp) <= 0 || ioctl(tcp->socket, SIOCINQ, &unread) != 0 || unread <= 0)
        return true;
    size_t kept = saved->end - saved->start;
    char *bytes = malloc(kept + (size_t)unread);
    if (!bytes)
        return false;
    if (kept)
        memcpy(bytes, saved->bytes + saved->start, kept);
    ssize_t got = read_socket(tcp, &(struct iovec){bytes + kept, (size_t)unread}, 1);
    if (got <= 0) {
        free(bytes);
        return false;
    }
    free(saved->bytes);
    *saved = (struct tcp_buffer){bytes, 0, kept + (size_t)got};
    return true;
}

/* Copies from and to a local peer, and the checks that they hit no other process. */
#include "transport/shm/cma.h"

#include <errno.h>
#include <sodium.h>
#include <string.h>
#include <sys/uio.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/fence.h"
#include "cm/local.h"
#include "transport/link.h"

struct cma_cookie cma_cookie(uint64_t *home) {
    randombytes_buf(home, sizeof *home);
    return (struct cma_cookie){*home, (uintptr_t)home};
}

static bool has_closed(const struct cma_peer *peer) {
    return *peer->closed[0] || (peer->closed[1] && *peer->closed[1]);
}

bool cma_peer_is_ending(const struct cma_peer *peer) {
    fence_full(); /* so that it is read after a copy */
    return has_closed(peer) || local_is_ending(peer->connection);
}

static bool refused(const struct cma_peer *peer, const char *cause) {
    const struct link *link = peer->connection->link;
    notes_skip(link ? link->notes : NULL, "direct copies", "%s, so large messages are pipelined",
               cause);
    return false;
}

/* The kernel may stop short, as it does at 2 GiB. A write goes to the second entry of `target`. */
static bool copy(const struct cma_peer *peer, void *ours, uint64_t theirs, size_t size,
                 struct iovec *target) {
    pid_t pid = peer->connection->pid;
    for (size_t done = 0; done < size;) {
        struct iovec local = {(char *)ours + done, size - done};
        struct iovec remote = {(void *)(uintptr_t)(theirs + done), size - done};
        if (target)
            target[1] = remote;
        ssize_t copied = target ? process_vm_writev(pid, &local, 1, target, 2, 0)
                                : process_vm_readv(pid, &local, 1, &remote, 1, 0);
        if (copied <= 0)
            return refused(peer, strerror(errno));
        done += (size_t)copied;
    }
    return true;
}

static bool check_cookie(struct cma_peer *peer) {
    uint64_t seen = 0;
    /* Without the mark, nothing else shows in time that the PID has passed to another process. */
    if (peer->proven && local_exit_is_marked(peer->connection))
        return true;
    if (!peer->connection->pid)
        return refused(peer, "it has no PID here");
    if (!copy(peer, &seen, peer->cookie.address, sizeof seen, NULL))
        return false;
    peer->proven = seen == peer->cookie.value;
    return peer->proven || refused(peer, "its PID leads to another process");
}

bool cma_read(struct cma_peer *peer, void *to, uint64_t from, size_t size) {
    return check_cookie(peer) && copy(peer, to, from, size, NULL) && !cma_peer_is_ending(peer);
}

/* The kernel reads the list of targets from shared memory. Its first entry is empty until the
 * peer's cma_revoke() gives it an invalid length, which fails the call even for a writer that was
 * stopped just before making it. */
bool cma_write(struct cma_peer *peer, uint64_t to, const void *from, size_t size) {
    const struct link *link = peer->connection->link;
    return check_cookie(peer) && !cma_peer_is_ending(peer) &&
           copy(peer, (void *)from, to, size, link->cma_out->target);
}

weft_status cma_copy(struct cma_peer *peer, bool write, const struct iovec *local,
                     const struct iovec *remote, size_t count) {
    pid_t pid = peer->connection->pid;
    size_t size = 0;
    for (size_t i = 0; i < count; i++)
        size += local[i].iov_len;
    if (!check_cookie(peer))
        return error_set(WEFT_ERR_UNSUPPORTED, "its memory cannot be read");
    if (write && cma_peer_is_ending(peer))
        return WEFT_ERR_SYSTEM;
    ssize_t copied = write ? process_vm_writev(pid, local, count, remote, count, 0)
                           : process_vm_readv(pid, local, count, remote, count, 0);
    /* These are about this copy's addresses, or the peer's end. */
    if (copied < 0 && errno != EFAULT && errno != EINVAL && errno != ENOMEM && errno != ESRCH)
        return error_set(WEFT_ERR_UNSUPPORTED, "CMA is refused: %s", strerror(errno));
    return copied == (ssize_t)size && (write || !cma_peer_is_ending(peer)) ? WEFT_OK
                                                                           : WEFT_ERR_SYSTEM;
}

bool cma_revoke(struct cma_peer *peer, uint64_t patience) {
    const struct link *link = peer->connection->link;
    link->cma_in->target[0].iov_len = SIZE_MAX;
    if (!peer->revoked_at)
        peer->revoked_at = clock_now();
    if (has_closed(peer) || peer->connection->gone || !peer->connection->segment ||
        clock_now() - peer->revoked_at > max_u64(patience, SECOND))
        return true;
    nanosleep(&(struct timespec){.tv_nsec = MILLISECOND}, NULL);
    return false;
}

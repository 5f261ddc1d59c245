/* Copies from and to a local peer, and the checks that they hit no other process. */
#include "transport/shm/cma.h"

#include <errno.h>
#include <poll.h>
#include <sodium.h>
#include <string.h>
#include <sys/uio.h>

#include "base/clock.h"
#include "transport/link.h"

struct cookie cma_cookie(uint64_t *home) {
    randombytes_buf(home, sizeof *home);
    return (struct cookie){*home, (uintptr_t)home};
}

/* Whether the peer has died, replaced its program or hung up, or does within that time. */
static bool gone(const struct direct *direct, int milliseconds) {
    struct pollfd signs[] = {{.fd = direct->connection->socket, .events = POLLRDHUP},
                             {.fd = direct->connection->pidfd, .events = POLLIN}};
    return poll(signs, COUNT_OF(signs), milliseconds) > 0;
}

static bool refused(const struct direct *direct, const char *cause) {
    const struct link *link = direct->connection->link;
    notes_skip(link ? link->notes : NULL, "direct copies", "%s, so large messages are pipelined",
               cause);
    return false;
}

/* The kernel may stop short, as it does at 2 GiB. A write goes to the second entry of `target`. */
static bool copy(const struct direct *direct, void *ours, uint64_t theirs, size_t size,
                 struct iovec *target) {
    pid_t pid = direct->connection->pid;
    for (size_t done = 0; done < size;) {
        struct iovec local = {(char *)ours + done, size - done};
        struct iovec remote = {(void *)(uintptr_t)(theirs + done), size - done};
        if (target)
            target[1] = remote;
        ssize_t copied = target ? process_vm_writev(pid, &local, 1, target, 2, 0)
                                : process_vm_readv(pid, &local, 1, &remote, 1, 0);
        if (copied <= 0)
            return refused(direct, strerror(errno));
        done += (size_t)copied;
    }
    return true;
}

static bool prove(struct direct *direct) {
    uint64_t seen = 0;
    if (direct->proven)
        return true;
    if (!direct->connection->pid)
        return refused(direct, "it has no PID here");
    if (!copy(direct, &seen, direct->cookie.address, sizeof seen, NULL))
        return false;
    direct->proven = seen == direct->cookie.value;
    return direct->proven || refused(direct, "its PID leads to another process");
}

bool cma_read(struct direct *direct, void *to, uint64_t from, size_t size) {
    return prove(direct) && copy(direct, to, from, size, NULL) && !gone(direct, 0);
}

/* The kernel reads the list of targets from shared memory. Its first entry is empty until the peer
 * spoils it, so that bars even a writer that is stopped just before the call. */
bool cma_write(struct direct *direct, uint64_t to, const void *from, size_t size) {
    const struct link *link = direct->connection->link;
    return prove(direct) && !gone(direct, 0) &&
           copy(direct, (void *)from, to, size, link->cma_out->target);
}

bool cma_revoke(struct direct *direct, uint64_t patience) {
    const struct link *link = direct->connection->link;
    link->cma_in->target[0].iov_len = SIZE_MAX;
    if (!direct->barred_at)
        direct->barred_at = clock_now();
    return gone(direct, 1) || clock_now() - direct->barred_at > max_u64(patience, SECOND);
}

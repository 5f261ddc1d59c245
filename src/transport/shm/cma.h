/* Cross-memory attach (CMA) to a local peer. A PID alone is never trusted: the
 * process must show the cookie that the peer published, and still be there for each copy. */
#pragma once

#include <sys/uio.h>

#include "cm/cm.h"

/* Published in shared memory. Both are 0 if the process has CMA off. */
struct cma_cookie {
    uint64_t value, address;
};

struct cma_peer {
    const struct connection *connection;
    struct cma_cookie cookie; /* the peer's */
    /* Each is not 0 once the peer has closed its link. The second may be NULL. */
    const _Atomic uint32_t *closed[2];
    bool proven;
    uint64_t revoked_at; /* or 0 */
};

/* Whether the peer has closed its link, replaced its program or begun to die. */
bool cma_peer_is_ending(const struct cma_peer *peer);
/* Makes up a cookie, whose value must stay at `home`. */
struct cma_cookie cma_cookie(uint64_t *home);
bool cma_read(struct cma_peer *peer, void *to, uint64_t from, size_t size);
bool cma_write(struct cma_peer *peer, uint64_t to, const void *from, size_t size);
/* As in struct link_ops. */
weft_status cma_copy(struct cma_peer *peer, bool write, const struct iovec *local,
                     const struct iovec *remote, size_t count);
/* As in struct link_ops. A write that is already inside the kernel is taken to be over after
 * `patience`, or after a second if that is more. */
bool cma_revoke(struct cma_peer *peer, uint64_t patience);

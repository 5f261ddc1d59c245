/* Direct access to a local peer's memory, by cross-memory attach. A PID alone is never trusted: the
 * process must show the cookie that the peer published, and still be there for each copy. */
#pragma once

#include "cm/cm.h"

/* Published in shared memory. Both are 0 if the process refuses direct access. */
struct cookie {
    uint64_t value, address;
};

struct direct {
    const struct connection *connection;
    struct cookie cookie; /* the peer's */
    bool proven;
    uint64_t barred_at; /* or 0 */
};

/* Makes up a cookie, whose value must stay at `home`. */
struct cookie cma_cookie(uint64_t *home);
bool cma_read(struct direct *direct, void *to, uint64_t from, size_t size);
bool cma_write(struct direct *direct, uint64_t to, const void *from, size_t size);
/* A link's bar(). A write that is inside the kernel gets `patience`, or a second if that is more.
 */
bool cma_revoke(struct direct *direct, uint64_t patience);

/* A copy of what a socket has taken and the other host has not yet acknowledged, since a reset
 * drops that. What it has acknowledged stays readable there even after a reset. So the copy is
 * bounded by the kernel's send buffer, and needs no acknowledgements of Weft's own.
 *
 * Positions count the bytes of the link's stream, over all its sockets. All zeros is an empty copy.
 */
#pragma once

#include <sys/uio.h>

#include "base/common.h"

struct replay {
    uint64_t start, end; /* of what is kept; `end` is all that has ever been written */
    uint64_t resent;     /* up to where the present socket has taken it; mostly `end` */
    char *bytes;         /* a ring, in which position `origin` is at index 0 */
    size_t capacity;
    uint64_t origin;
};

/* Whether to ask the kernel what is acknowledged, before a write of this size is added. */
bool replay_wants_trim(const struct replay *replay, size_t size);
/* Adds the first `size` bytes of these parts, but for those before the position `acknowledged`.
 * Without memory it keeps nothing, and a peer that needs those bytes finds a gap. */
void replay_add(struct replay *replay, const struct iovec *parts, size_t size,
                uint64_t acknowledged);
void replay_trim(struct replay *replay, uint64_t acknowledged);
/* The next bytes from `resent` on. */
struct iovec replay_next(const struct replay *replay);
/* Frees the memory, and forgets what it holds. */
void replay_clear(struct replay *replay);

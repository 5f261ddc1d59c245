/* The memory of one worker's peers. All zeros is an empty store.
 *
 * A program may keep the lent source of a message for as long as it likes, and Weft cannot know
 * when it is done with it. So when such a peer is freed, its address is retired: it is never used
 * again, reads as zeros, and takes no memory. The public calls know it by its `worker`, which is
 * NULL. */
#pragma once

#include <weft/core.h>

#include "base/common.h"

struct peer_store {
    struct peer_chunk *chunks; /* the newest first */
    size_t used;               /* slots of the newest */
    struct spare_peer *spares;
};

/* All zeros, or NULL. */
weft_peer *peer_store_take(struct peer_store *store);
void peer_store_reuse(struct peer_store *store, weft_peer *peer);
void peer_store_retire(struct peer_store *store, weft_peer *peer);
void peer_store_free(struct peer_store *store);

/* What sends and receives ask about revoked spaces. core/internal.h has the calls that revoke. */
#pragma once

#include "core/peer.h"

COLD bool revocations_have(weft_peer *peer, uint32_t space);

/* `peer` may be NULL. */
static inline bool space_is_revoked(weft_peer *peer, enum channel channel, uint32_t space) {
    return peer && UNLIKELY(peer->revocations) && channel == CHANNEL_TAG &&
           revocations_have(peer, space);
}

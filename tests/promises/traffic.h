/* Traffic of every two-sided protocol with one peer that runs the same. Each op is posted again
 * when it succeeds, and what arrives is checked. A check fails if an op ends twice. */
#pragma once

#include "promises/self.h"

struct traffic;

struct tally {
    unsigned pending;   /* ops that have yet to end */
    uint64_t successes; /* of the op that has had the fewest */
    uint64_t failures;  /* a bit for each error, at the negated status */
};

/* Its active messages have this id, which must be the same on both sides. */
struct traffic *traffic_start(weft_worker *worker, weft_peer *peer, uint64_t id);
struct tally traffic_tally(const struct traffic *traffic);
/* Once nothing is pending. Its handler must have been removed, or its worker closed. */
void traffic_free(struct traffic *traffic);

static inline uint64_t failure_bit(weft_status status) {
    return (uint64_t)1 << -status;
}

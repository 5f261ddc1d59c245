/* Who carries out a write that lies in a local link: its target, or its origin by CMA.
 *
 * A write is a put's frame with bytes, a piece of a put's body, or an atomic's frame. Both sides
 * number them. The link's `write_claim` says which is next, and who is at work on it, so each takes
 * effect once and in order. The target claims a whole write, and the origin one range at a time.
 *
 * Beside it the target publishes `last_refused`, the count of writes at its last refusal, and
 * `answered`, which grows with each piece of an answer and so shows that it polls.
 *
 * The owner may unmap memory once a get from it has ended. So `read_claim` has the id of the last
 * get that the origin took back, and the target reads nothing more for that or an earlier one. */
#pragma once

#include "transport/link.h"

enum {
    CLAIM_BY_TARGET = 1 << 0,
    CLAIM_BY_ORIGIN = 1 << 1,
    /* With CLAIM_BY_ORIGIN: its slot in the cma_table, and a count that makes each claim differ. */
    CLAIM_SLOT_SHIFT = 2,
    CLAIM_ATTEMPT_SHIFT = 10,
    /* The ranges of this write that the origin has done. The write's number is the high half. */
    CLAIM_RANGES_SHIFT = 21,
    CLAIM_COUNTS = 1 << 11, /* of attempts, and of ranges */
};

/* In `read_claim`, below the id: the target is reading from a region of all its memory, where no
 * close of the region would wait for it. */
enum { READ_BY_TARGET = 1, READ_ID_SHIFT = 1 };

static inline uint64_t claim_word(uint64_t number, uint64_t ranges) {
    return number << 32 | ranges << CLAIM_RANGES_SHIFT;
}

static inline uint32_t claim_number(uint64_t word) {
    return (uint32_t)(word >> 32);
}

static inline unsigned claim_ranges(uint64_t word) {
    return (uint32_t)word >> CLAIM_RANGES_SHIFT;
}

static inline bool link_has_claims(const struct link *link) {
    return link->ops->each_unread && link_has(link, LINK_CMA);
}

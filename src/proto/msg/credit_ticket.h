/* The floor: the credit that each channel of a peer has outside the budget. It is CREDIT_FLOOR for
 * a worker's first links, one for each 2 MiB of the budget, and halves each time that the links
 * double. Below the cost of an empty message it is 0. So the floors of any number of peers add up
 * to at most 6 times those of the first.
 *
 * A ticket says what decides the floor, in a form that both ends of a new link understand: the
 * number of earlier links in its low 24 bits, and above them the logarithm of each link's weight.
 */
#pragma once

#include "core/protocol_state.h"

enum {
    TICKET_WEIGHT_SHIFT = 24,
    TICKET_LINKS_MAX = 1 << (TICKET_WEIGHT_SHIFT - 1), /* the rest is room for tickets drawn */
    FULL_FLOOR_LINKS_MIN = 4,
    FULL_FLOOR_LINKS_MAX = 1024, /* the floor is whole while the links weigh less than this */
};

static inline uint32_t ticket_make(uint64_t budget, uint64_t links) {
    uint64_t full =
        max_u64(min_u64(budget / (2 * MIB), FULL_FLOOR_LINKS_MAX), FULL_FLOOR_LINKS_MIN);
    uint32_t weight = (uint32_t)(__builtin_clzll(full) - __builtin_clzll(FULL_FLOOR_LINKS_MAX));
    return weight << TICKET_WEIGHT_SHIFT | (uint32_t)min_u64(links, TICKET_LINKS_MAX);
}

static inline int64_t ticket_floor(uint32_t ticket) {
    uint64_t links = ticket & ((1U << TICKET_WEIGHT_SHIFT) - 1);
    uint64_t excess = (links << (ticket >> TICKET_WEIGHT_SHIFT & 15)) / FULL_FLOOR_LINKS_MAX;
    int64_t floor = (int64_t)CREDIT_FLOOR >> (excess ? 64 - __builtin_clzll(excess) : 0);
    return floor < wire_cost(0, 0) ? 0 : floor;
}

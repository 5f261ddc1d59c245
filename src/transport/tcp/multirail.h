/* Multi-rail TCP. A link that has been given further links to the same peer, its rails, spreads
 * large bodies over all of them, and still keeps the contract of link.h. Only the worker's owner
 * calls these. */
#pragma once

#include "base/list.h"
#include "transport/link.h"

enum { RAILS_BODY_MIN = 32 << 10 };

/* What a worker's links with rails share. */
struct multirail_iface {
    struct list busy;  /* those that a poll has to look at */
    struct list spare; /* freed room for pieces */
    unsigned spare_count;
};

void multirail_start(struct multirail_iface *iface);
/* After the owner has closed its links. Until then, `busy` shows whether any of them lingers. */
void multirail_stop(struct multirail_iface *iface);
/* Takes `extra` over. One end of it sends, by the interface `name`, and the other passes NULL.
 * `closing` is called if the owner closes `main` and that has to stay open for a while. */
void multirail_add_rail(struct multirail_iface *iface, struct link *main, struct link *extra,
                        const char *name, void (*closing)(struct link *main));
/* After the links' own poll, if `busy` is not empty. */
void multirail_poll(struct multirail_iface *iface);
/* Before the links are armed. Returns when a poll is due, or NEVER. */
uint64_t multirail_arm(struct multirail_iface *iface);

/* Striping. A link that has been given further links to the same peer, its rails, spreads large
 * bodies over all of them, and still keeps the contract of link.h. Only the worker's owner calls
 * these. */
#pragma once

#include "base/list.h"
#include "transport/link.h"

enum { RAILS_BODY_MIN = 32 << 10 };

/* One transport set's. A bundle is a link together with its rails. */
struct bundles {
    struct list busy;  /* bundles that a poll has to look at */
    struct list spare; /* freed room for pieces */
    unsigned spare_count;
};

void bundles_start(struct bundles *bundles);
/* After the owner has closed its links. Until then, `busy` shows whether any of them lingers. */
void bundles_stop(struct bundles *bundles);
/* Takes `extra` over. One end of it sends, by the interface `name`, and the other passes NULL.
 * `closing` is called if the owner closes `main` and that has to stay open for a while. */
void bundles_add_rail(struct bundles *bundles, struct link *main, struct link *extra,
                      const char *name, void (*closing)(struct link *main));
/* After the links' own poll, if any bundle is busy. */
void bundles_poll(struct bundles *bundles);
/* Before the links are armed. Returns when a poll is due, or NEVER. */
uint64_t bundles_arm(struct bundles *bundles);

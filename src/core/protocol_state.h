/* What the protocols keep in a context, a worker and a peer. It lies inside those objects, so that
 * the fast paths reach it without a pointer. The code that works on it is in src/proto. */
#pragma once

#include <pthread.h>
#include <weft/core.h>

#include "base/list.h"
#include "base/map.h"
#include "base/timer.h"
#include "core/wire.h"
#include "transport/rdma/lanes.h"

/* ---- Matching: proto/msg/match.h ---- */

enum { MATCH_SHAPES = 6 };

/* Entries with equal keys stand in their bucket in the order in which they came. */
struct match_hash {
    uint64_t mask;
    bool directed;
    uint8_t turn; /* the bit from which tags seem to count up */
    struct list *buckets;
    size_t capacity, count;
};

struct matcher {
    struct list posted; /* in order, and all younger than those in the hashes */
    size_t hashed;
    struct list unmatched; /* all of them, in order */
    size_t indexes;        /* how many of `by_message` are in use */
    bool probe_failed;     /* and none has succeeded since */
    uint64_t next_order;
    struct match_hash by_receive[MATCH_SHAPES], by_message[MATCH_SHAPES];
    struct index_entry *spare_entries;
    struct index_block *blocks;
};

/* ---- Flow control: proto/msg/credit.h ---- */

/* The floor among few peers: two of the dearest messages, so that more credit is due before a
 * sender has to ask for it. */
enum { CREDIT_FLOOR = 2 * (WIRE_EAGER_MAX + 256) };

/* What has gone one way on a channel. Short messages add only to `messages`, since their bytes
 * follow from the credit spent: `granted` is all credit granted, corrected for those that paid
 * otherwise.
 */
struct traffic {
    uint64_t messages, granted;
};

static inline uint64_t traffic_bytes(struct traffic traffic, int64_t credit_left) {
    return traffic.granted - (uint64_t)credit_left - traffic.messages * (uint64_t)wire_cost(0, 0);
}

/* For a message of `bytes` that has lowered the credit by `paid`. */
static inline void traffic_correct(struct traffic *traffic, uint64_t bytes, int64_t paid) {
    traffic->granted += bytes + (uint64_t)(wire_cost(0, 0) - paid);
}

/* The receiver's account of one peer and channel. */
struct inbox {
    int64_t allowed;   /* credit that the sender has, or has spent on what is still on the way */
    int64_t refill_at; /* when `allowed` falls below this, more is due */
    struct traffic received;
    int64_t held;           /* the cost of its messages that are in our memory */
    int64_t departed;       /* once the peer has ended: its share of the budget's `departed` */
    int32_t window;         /* what `allowed` was last set to */
    int32_t promised;       /* the part of that which is charged to the budget */
    int32_t header_credit;  /* like `allowed`, for headers only */
    int32_t need;           /* the cost of the message that the sender waits with, or 0 */
    uint16_t header_need;   /* that of its header alone */
    bool newcomer;          /* it has had no credit yet */
    bool had_header_credit; /* it has had credit for headers since its last window */
    bool withheld;          /* credit is due, and the budget has no room for it */
    bool asking;            /* the sender says that it waits */
    bool lasting;           /* it was held up already when searches were last due */
    bool in_cycle;          /* a search has come back from it while it was held up */
};

struct budget {
    int64_t base;  /* WEFT_BUDGET */
    int64_t limit; /* that, unless it has grown */
    int64_t held;
    int64_t departed; /* the part of `held` that is for peers that have ended, and their records */
    int64_t promised; /* the sum of windows beyond their floors */
    bool relieved;    /* since the last check, a waiting sender has come nearer to its turn */
    unsigned checks;  /* in a row that found a stall */
};

struct credits {
    struct budget users, teams;
    struct list starved; /* peers with credit withheld */
    struct list holders; /* peers that are promised some of a budget, by their latest grants */
    bool review;         /* something has happened that may unblock them */
    bool warned;         /* of growth */
    struct timer stall, search;
    struct map passed;     /* the searches of others that have come by */
    uint64_t passed_since; /* when that was last emptied */
};

static inline void credits_request_review(struct credits *credits) {
    if (UNLIKELY(!list_empty(&credits->starved)))
        credits->review = true;
}

/* ---- The choice of a path for large bodies: proto/xfer ---- */

/* The third is the second with non-temporal stores, for cores that share no cache. */
enum path { PATH_DIRECT, PATH_STREAMED, PATH_UNCACHED, PATHS };
enum { ACCESS_PATHS = PATH_UNCACHED }; /* puts and gets try only the first two */
enum { SIZE_CLASSES = 5 };

struct trials {
    uint32_t transfers;
    uint32_t best[PATHS]; /* ns for each 64 KiB, in the latest trial */
    enum path chosen;
};

/* What a peer's transfers share. */
struct paths {
    struct trials classes[SIZE_CLASSES];
    bool in_trial;
    bool cannot_read, cannot_write;
    unsigned running;     /* with a choice of path; the others may wait long for their sender */
    uint32_t slots_taken; /* a bit for each slot of the CMA control block */
    uint16_t next_serial;
    uint64_t withdrawals; /* how many raises of the generation word have been explained */
    uint64_t landed;      /* streamed bytes so far, to see whether the sender is at work */
    struct list parked;   /* transfers that wait while a trial runs alone */
};

/* ---- Regions: proto/rma/region.h ---- */

struct regions {
    pthread_mutex_t lock;
    struct map by_key;
    struct list hazards;
    _Atomic uint64_t closings;
    struct directory *directory; /* made with the first region */
    int directory_fd;
    struct {
        struct directory *mapped; /* as far as they go */
        uint64_t size_max, serials;
        uint32_t used, first_free;
    } entries;         /* see proto/rma/directory.h */
    struct heap *heap; /* made with the first region that needs it */
    struct {
        struct cma_table *table; /* made with the first region that it lists */
        int fd;
        uint64_t token, serials;
    } cma;                    /* see proto/rma/cma.h */
    struct rdma_regions rdma; /* the same regions, as NICs register them */
};

/* Flow control. A message costs credit, which the receiver returns on arrival while its unmatched
 * messages are within the budget. Beyond it, a peer that has little waiting still gets a small
 * window, so that a flood starves no one else. The messages of peers that have ended count too, and
 * while they alone fill the budget, a new peer gets no such window. */
#pragma once

#include <weft/core.h>

#include "base/list.h"
#include "base/timer.h"
#include "core/wire.h"

/* Two of the dearest messages, so that a blocked sender has always used over half its window. */
enum { CREDIT_FLOOR = 2 * (WIRE_EAGER_MAX + 256) };

/* What has gone one way on a lane. Short messages add only to `messages`, since their bytes follow
 * from the credit spent: `ledger` is all credit granted, corrected for those that paid otherwise.
 */
struct traffic {
    uint64_t messages, ledger;
};

static inline uint64_t traffic_bytes(struct traffic traffic, int64_t credit_left) {
    return traffic.ledger - (uint64_t)credit_left - traffic.messages * (uint64_t)wire_cost(0, 0);
}

/* For a message of `bytes` that has lowered the credit by `paid`. */
static inline void traffic_correct(struct traffic *traffic, uint64_t bytes, int64_t paid) {
    traffic->ledger += bytes + (uint64_t)(wire_cost(0, 0) - paid);
}

/* The receiver's account of one peer and lane. */
struct inbox {
    int64_t allowed;   /* credit that the sender has, or has spent on what is still on the way */
    int64_t refill_at; /* when `allowed` falls below this, more is due */
    struct traffic received;
    int64_t window;   /* what `allowed` was last raised to */
    int64_t stretch;  /* like `allowed`, for headers only */
    int64_t held;     /* the cost of its messages that are in our memory */
    int64_t departed; /* once the peer has ended: its share of the budget's `departed` */
    bool newcomer;    /* it has had no credit yet */
    bool stretched;   /* it has had credit for headers since its last window */
    bool withheld;    /* credit is due, and the budget has no room for it */
    bool asking;      /* the sender says that it waits */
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
    bool review;         /* something has happened that may unblock them */
    bool warned;         /* of growth */
    struct timer stall;
};

void credits_init(struct credits *credits, uint64_t budget);
void credit_start(weft_peer *peer);
void credit_stop(weft_peer *peer);
/* Charges a peer that has ended to the budget, whenever what it has waiting has changed. */
void credit_count_departed(weft_peer *peer);
/* When `allowed` has fallen below `refill_at`. */
void credit_refill(weft_peer *peer, enum lane lane);
void credits_review(weft_worker *worker);

void credit_on_grant(weft_peer *peer, const struct control *frame);
void credit_on_starved(weft_peer *peer, const struct control *frame);
void credit_on_refuse(weft_peer *peer, const struct control *frame);

static inline struct budget *credits_budget(struct credits *credits, enum lane lane) {
    return lane == LANE_TEAM ? &credits->teams : &credits->users;
}

static inline void credits_request_review(struct credits *credits) {
    if (UNLIKELY(!list_empty(&credits->starved)))
        credits->review = true;
}

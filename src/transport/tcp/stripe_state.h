/* What the files of striping share.
 *
 * The main link alone sets the order. For each piece that takes another rail it carries a mark, and
 * the receiver holds back what follows a mark until that piece is in. The sender keeps a copy of
 * the piece until it has been delivered, and repeats it on the main link if its rail stalls. */
#pragma once

#include "base/clock.h"
#include "transport/tcp/stripe.h"

enum {
    RAILS_MAX = 16, /* the main link, and the rails of both directions */
    RAIL_PIECE = 128 << 10,
    RAIL_WINDOW = 64, /* pieces that are not yet delivered */
};

/* The first word of our frames on the main link, and the top of the ids of our bodies. Below that,
 * an id has the sender's index of the rail (8 bits) and the piece's number (40 bits). */
#define RAIL_WORD ((uint64_t)LINK_RESERVED << 48)
#define RAIL_PROBE (((uint64_t)1 << 40) - 1) /* the number of bytes that are only timed */

enum signal_kind {
    SIGNAL_COUNT = 1, /* whether bodies on the main link are acknowledged from here on */
    SIGNAL_MARK,      /* id, offset, size, rail */
    SIGNAL_ACK,       /* pieces delivered, whether the next has stalled, bytes received by rail */
    SIGNAL_END        /* whether it is a goodbye; for a link that has to stay open */
};

struct signal {
    uint64_t word; /* RAIL_WORD and the kind */
    uint64_t values[2 + RAILS_MAX];
};

/* A copy: of a piece, or of what is held back. */
struct item {
    struct list node;
    enum { ITEM_FRAME, ITEM_BODY, ITEM_MARK } kind;
    unsigned rail;
    uint64_t id, offset;
    size_t size, room;
    uint64_t main_sent; /* the bundle's, when the piece went */
    /* The piece has left the process once the flush() of its rail, or of the main link if it
     * repeats, reaches `end`. Until then the main link counts as written up to `main_start`. */
    uint64_t end, main_start;
    bool repeats; /* it goes again on the main link, of which so many bytes have gone: */
    size_t repeated;
    _Alignas(8) char bytes[];
};

struct bundle_rail {
    struct link *link; /* NULL once it is closed */
    bool sends, ended;
    uint64_t sent, acked, acked_at;
    double speed;       /* in bytes a nanosecond; 0 until it is measured, and while it is down */
    double bytes, time; /* lately acknowledged, and how long it was busy with them */
    uint64_t passed_over, probe_after; /* in bytes that went elsewhere */
    char name[24];
};

/* Whether rails pay. Where the processor is the limit, their copies only cost. */
struct trial {
    bool alone;    /* the main link takes all */
    uint64_t rest; /* once that has proved faster: the bytes until the next trial */
    unsigned turn;
    uint64_t bytes, time, at; /* acknowledged in this turn, in how much busy time, up to when */
    double best[2];           /* by `alone` */
};

struct bundle {
    struct bundles *bundles;
    struct list busy;
    struct link *main;
    struct link_ops ops;          /* in place of the main link's */
    const struct link_ops *inner; /* its own */
    const struct transport_sink *owner;
    void (*on_closing)(struct link *main);
    struct bundle_rail all[RAILS_MAX]; /* the main link is the first */
    unsigned count;
    bool closing, goodbye, end_owed;

    /* Sending. */
    bool answered; /* so the other end has its bundle too */
    bool counted;  /* as the last SIGNAL_COUNT said */
    bool repeating;
    struct trial trial;
    struct list kept;      /* pieces from the number `freed` on */
    struct item *unmarked; /* the last of them, while the main link has no room for its mark */
    uint64_t numbered, freed, main_sent;

    /* Receiving. */
    struct list held; /* it begins with the mark of piece number `delivered` */
    struct slot {
        struct item *copy;
        size_t have;
    } slots[RAIL_WINDOW];
    uint64_t delivered, received[RAILS_MAX];
    size_t given; /* of that piece */
    bool counts_main, ack_owed, stalled;
    uint64_t unacked, heard_at;
    uint64_t look_at, seen; /* for a stall: when, and what its rail had brought by the last look */
    unsigned idle_looks;
    weft_status ending; /* of the main link */
    bool ended;         /* the owner has been told */
    char why[200];
};

static inline void bundle_mark_busy(struct bundle *bundle) {
    if (list_empty(&bundle->busy))
        list_append(&bundle->bundles->busy, &bundle->busy);
}

/* ---- In stripe.c ---- */

/* With room for so many bytes, or NULL. */
struct item *item_new(struct bundles *bundles, size_t room);
void item_free(struct bundles *bundles, struct item *item);
/* False while the main link is full. */
bool bundle_signal(struct bundle *bundle, enum signal_kind kind, const uint64_t *values,
                   size_t count);

/* ---- In stripe_send.c ---- */

void *bundle_reserve(struct link *link, size_t size);
size_t bundle_send_body(struct link *link, uint64_t id, uint64_t offset, const void *bytes,
                        size_t size);
uint64_t bundle_flush(struct link *link);
void bundle_on_ack(struct bundle *bundle, const uint64_t *values);
/* Its pieces go again, and it gets no more until it has answered a probe. */
void bundle_fail_rail(struct bundle *bundle, unsigned index, const char *why);
/* Sends what the main link had no room for. Returns whether nothing is left. */
bool bundle_send_owed(struct bundle *bundle);

/* ---- In stripe_recv.c ---- */

extern const struct transport_sink bundle_sink;
/* Acknowledges, and looks for a stall. Returns when to call it again, or NEVER. */
uint64_t bundle_answer(struct bundle *bundle, bool before_sleep);
void bundle_drop_held(struct bundle *bundle);

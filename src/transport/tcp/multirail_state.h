/* What the files of multi-rail TCP share.
 *
 * The main link alone sets the order. For each piece that takes another rail it carries a marker,
 * and the receiver holds back what follows a marker until that piece is in. The sender keeps a copy
 * of the piece until it has been delivered, and resends it on the main link if its rail stalls. */
#pragma once

#include "base/clock.h"
#include "transport/striper.h"
#include "transport/tcp/tcp.h"

enum {
    RAILS_MAX = 16, /* the main link, and the rails of both directions */
    RAIL_PIECE = 128 << 10,
    RAIL_WINDOW = 64, /* pieces that are not yet delivered */
};

/* The first word of our frames on the main link, and the top of the ids of our bodies. Below that,
 * an id has the sender's index of the rail (8 bits) and the piece's number (40 bits). */
#define RAIL_WORD ((uint64_t)LINK_RESERVED << 48)
#define RAIL_PROBE (((uint64_t)1 << 40) - 1) /* the number of bytes that are only timed */

enum rail_control_kind {
    RAIL_COUNT = 1, /* whether bodies on the main link are acknowledged from here on */
    RAIL_MARKER,    /* id, offset, size, rail */
    RAIL_ACK,       /* pieces delivered, whether the next has stalled, bytes received by rail */
    RAIL_END        /* whether it is a goodbye; for a link that has to stay open */
};

struct rail_control {
    uint64_t word; /* RAIL_WORD and the kind */
    uint64_t values[2 + RAILS_MAX];
};

/* A copy: of a piece, or of what is held back. */
struct item {
    struct list node;
    enum { ITEM_FRAME, ITEM_BODY, ITEM_MARKER } kind;
    unsigned rail;
    uint64_t id, offset;
    size_t size, room;
    uint64_t main_sent; /* its link's, when the piece went */
    /* The piece has left the process once the flush() of its rail, or of the main link if it
     * is resent, reaches `end`. Until then the main link counts as written up to `main_start`. */
    uint64_t end, main_start;
    bool resend; /* it goes again on the main link, of which so many bytes have gone: */
    size_t resent;
    _Alignas(8) char bytes[];
};

struct rail {
    struct link *link; /* NULL once it is closed */
    bool sends, ended;
    uint64_t acked; /* bytes, ever */
    struct stripe_path stripe;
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

/* A main link together with its rails. */
struct multirail {
    struct multirail_iface *iface;
    struct list busy;
    struct link *main;
    struct link_ops ops;          /* in place of the main link's */
    const struct link_ops *inner; /* its own */
    const struct transport_sink *owner;
    void (*on_closing)(struct link *main);
    struct rail all[RAILS_MAX];             /* the main link is the first */
    struct stripe_path *stripes[RAILS_MAX]; /* those of `all` */
    unsigned count;
    bool closing, goodbye, end_pending;

    /* Sending. */
    bool answered; /* so the other end has the rails too */
    bool counted;  /* as the last RAIL_COUNT said */
    bool resending;
    bool retiring; /* its sending rails take no more pieces, and close once all are delivered */
    struct trial trial;
    struct list kept;      /* pieces from the number `freed` on */
    struct item *unmarked; /* the last of them, while the main link has no room for its marker */
    uint64_t numbered, freed, main_sent;

    /* Receiving. */
    struct list held; /* it begins with the marker of piece number `delivered` */
    struct slot {
        struct item *copy;
        size_t have;
    } slots[RAIL_WINDOW];
    uint64_t delivered, received[RAILS_MAX];
    size_t piece_delivered; /* bytes of that piece */
    bool counts_main, ack_pending, stalled;
    uint64_t unacked, heard_at;
    uint64_t check_at; /* for a stall */
    uint64_t seen;     /* what the awaited rail had brought by the last check */
    unsigned idle_checks;
    weft_status ending; /* of the main link */
    bool ended;         /* the owner has been told */
    char why[200];
};

static inline struct multirail *multirail_of(struct link *link) {
    return tcp_of(link)->rails;
}

static inline void multirail_mark_busy(struct multirail *rails) {
    if (list_empty(&rails->busy))
        list_append(&rails->iface->busy, &rails->busy);
}

/* ---- In multirail.c ---- */

/* Whether it has a rail that sends. */
bool multirail_stripes(const struct multirail *rails);
/* With room for so many bytes, or NULL. */
struct item *item_new(struct multirail_iface *iface, size_t room);
void item_free(struct multirail_iface *iface, struct item *item);
/* False while the main link is full. */
bool multirail_send_control(struct multirail *rails, enum rail_control_kind kind,
                            const uint64_t *values, size_t count);

/* ---- In multirail_send.c ---- */

void *multirail_reserve(struct link *link, size_t size);
size_t multirail_send_body(struct link *link, uint64_t id, uint64_t offset, const void *bytes,
                           size_t size);
uint64_t multirail_flush(struct link *link);
void multirail_on_ack(struct multirail *rails, const uint64_t *values);
/* Its pieces go again, and it gets no more until it has answered a probe. */
void multirail_fail_rail(struct multirail *rails, unsigned index, const char *why);
/* Sends what the main link had no room for. Returns whether nothing is left. */
bool multirail_send_pending(struct multirail *rails);

/* ---- In multirail_recv.c ---- */

extern const struct transport_sink multirail_sink;
/* Acknowledges, and looks for a stall. Returns when to call it again, or NEVER. */
uint64_t multirail_acknowledge(struct multirail *rails, bool before_sleep);
void multirail_drop_held(struct multirail *rails);

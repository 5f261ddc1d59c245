/* Sending over rails. The striper chooses each piece's rail. This keeps the piece until it is
 * acknowledged, resends it if its rail fails, and tries whether rails pay at all. */
#include "transport/tcp/multirail_state.h"

enum {
    BEHIND_MAX = RAIL_WINDOW * RAIL_PIECE, /* the main link's bytes that a marker may hold back */
    TURN = 4 << 20,
    TRIAL_TURNS = 5, /* of each way; the first two still feel the other */
    TRIAL_PERIOD = 512,
};
#define TRIAL_SPEED 0.8 /* in bytes a nanosecond; below it the copies hardly matter */

static struct item *oldest(const struct multirail *rails) {
    return CONTAINER_OF(rails->kept.next, struct item, node);
}

static size_t transmit(struct multirail *rails, unsigned index, uint64_t id, uint64_t offset,
                       const void *bytes, size_t size) {
    struct rail *rail = &rails->all[index];
    if (!rail->stripe.in_flight) {
        uint64_t now = clock_now();
        stripe_start_timing(&rail->stripe, now);
        if (list_empty(&rails->kept) && !rails->all[0].stripe.in_flight)
            rails->trial.at = now;
    }
    size = (index ? rail->link->ops : rails->inner)->send_body(rail->link, id, offset, bytes, size);
    if (index || rails->counted)
        stripe_add(&rail->stripe, size);
    return size;
}

static size_t transmit_piece(struct multirail *rails, unsigned index, uint64_t number,
                             uint64_t offset, const char *bytes, size_t size) {
    return transmit(rails, index, RAIL_WORD | (uint64_t)index << 40 | number, offset,
                    bytes + offset, size - offset);
}

static bool send_marker(struct multirail *rails) {
    const struct item *piece = rails->unmarked;
    if (piece && !multirail_send_control(
                     rails, RAIL_MARKER,
                     (uint64_t[]){piece->id, piece->offset, piece->size, piece->rail}, 4))
        return false;
    rails->unmarked = NULL;
    return true;
}

/* Whether the owner may add to the main link. If not, room or an acknowledgement will come. */
static bool may_send(struct multirail *rails) {
    return list_empty(&rails->kept) ||
           (send_marker(rails) && rails->main_sent - oldest(rails)->main_sent < BEHIND_MAX);
}

void *multirail_reserve(struct link *link, size_t size) {
    struct multirail *rails = multirail_of(link);
    void *room = may_send(rails) ? rails->inner->reserve(link, size) : NULL;
    rails->main_sent += room ? sizeof(struct item) + size : 0;
    return room;
}

/* A rail takes pieces only once it and the main link have been measured. */
static unsigned choose_rail(const struct multirail *rails, size_t piece, uint64_t *share) {
    unsigned measured = 0;
    for (unsigned i = 0; i < rails->count; i++)
        measured |= (unsigned)(rails->all[i].stripe.speed > 0) << i;
    if (measured & 1)
        return stripe_choose(rails->stripes, measured, piece, share);
    *share = piece;
    return 0;
}

/* A probe is bytes that nothing waits for, since a slow rail would hold up all that follows. */
static void probe_others(struct multirail *rails, unsigned chosen, const char *bytes, size_t size,
                         size_t taken) {
    unsigned sending = 0;
    for (unsigned i = 0; i < rails->count; i++)
        sending |= (unsigned)rails->all[i].sends << i;
    unsigned due = stripe_next_probe(rails->stripes, sending, chosen, taken);
    if (due != chosen)
        transmit_piece(rails, due, RAIL_PROBE, 0, bytes, size);
}

static size_t send_piece(struct multirail *rails, unsigned index, struct item *piece,
                         const char *bytes, size_t size) {
    piece->size =
        transmit_piece(rails, index, rails->numbered, 0, bytes, min_u64(size, RAIL_PIECE));
    if (!piece->size) {
        item_free(rails->iface, piece);
        return 0;
    }
    memcpy(piece->bytes, bytes, piece->size);
    piece->rail = index;
    piece->end = rails->all[index].link->committed;
    piece->main_start = rails->main->committed;
    piece->main_sent = rails->main_sent;
    list_append(&rails->kept, &piece->node);
    rails->numbered++;
    rails->unmarked = piece;
    if (!send_marker(rails)) {
        /* The caller would make no further call after the body's last byte, and the marker still
         * has to go. So that byte is left to it. */
        if (piece->size == size)
            piece->size--;
        multirail_mark_busy(rails);
    }
    return piece->size;
}

size_t multirail_send_body(struct link *link, uint64_t id, uint64_t offset, const void *bytes,
                           size_t size) {
    struct multirail *rails = multirail_of(link);
    if (!may_send(rails))
        return 0;
    bool large = size >= RAILS_BODY_MIN && !rails->trial.alone && !rails->retiring;
    size_t piece_size = min_u64(size, RAIL_PIECE);
    uint64_t share = size;
    unsigned index = large ? choose_rail(rails, piece_size, &share) : 0;
    if (index && rails->numbered - rails->freed == RAIL_WINDOW)
        return 0;
    struct item *piece = index ? item_new(rails->iface, piece_size) : NULL;
    size_t taken = 0;
    if (piece) {
        piece->id = id;
        piece->offset = offset;
        taken = send_piece(rails, index, piece, bytes, size);
    }
    /* Only a piece that is missed shows a stall, so without one a full rail is not waited for. */
    if (!piece || list_empty(&rails->kept)) {
        index = 0;
        taken = transmit(rails, 0, id, offset, bytes, min_u64(size, share));
        rails->main_sent += taken ? sizeof(struct item) + taken : 0;
    }
    if (taken >= RAILS_BODY_MIN)
        notes_count(link->notes, rails->all[index].name, taken);
    if (large && taken)
        probe_others(rails, index, bytes, piece_size, taken);
    if (rails->trial.rest > taken) {
        rails->trial.rest -= taken;
    } else if (rails->trial.rest) {
        rails->trial = (struct trial){.at = clock_now()};
        multirail_mark_busy(rails);
    }
    link->holding |= !list_empty(&rails->kept);
    return taken;
}

uint64_t multirail_flush(struct link *link) {
    struct multirail *rails = multirail_of(link);
    uint64_t written = rails->inner->flush(link);
    LIST_EACH (node, &rails->kept) {
        const struct item *piece = CONTAINER_OF(node, struct item, node);
        struct link *rail = rails->all[piece->rail].link;
        bool gone = piece->resend ? piece->resent == piece->size && written >= piece->end
                                  : rail && rail->ops->flush(rail) >= piece->end;
        if (!gone)
            return min_u64(written, piece->main_start);
    }
    return written;
}

/* Returns the bytes that are new. */
static uint64_t measure(struct rail *rail, uint64_t acked, uint64_t now) {
    if (acked <= rail->acked || acked - rail->acked > rail->stripe.in_flight || !rail->sends)
        return 0;
    uint64_t fresh = acked - rail->acked;
    rail->acked = acked;
    stripe_delivered(&rail->stripe, fresh, now);
    tcp_of(rail->link)->expendable = rail->stripe.stale;
    return fresh;
}

static void end_turn(struct multirail *rails) {
    struct trial *trial = &rails->trial;
    double speed = (double)trial->bytes / (double)(trial->time + 1);
    unsigned turn = trial->turn++ % TRIAL_PERIOD;
    trial->bytes = trial->time = 0;
    if (turn % TRIAL_TURNS == 2 || speed > trial->best[trial->alone])
        trial->best[trial->alone] = speed;
    if (turn == TRIAL_TURNS - 1) {
        rails->retiring = !tcp_flows_pay(tcp_of(rails->main), trial->best[0]);
        /* A main link that is far slower than the sum has no chance. */
        trial->alone =
            trial->best[0] > TRIAL_SPEED && rails->all[0].stripe.speed > trial->best[0] / 8;
        if (!trial->alone)
            trial->turn = 0;
    } else if (turn == 2 * TRIAL_TURNS - 1) {
        trial->alone = trial->best[1] > trial->best[0];
        trial->rest = trial->alone ? (uint64_t)TRIAL_PERIOD * TURN : 0;
        if (trial->alone)
            notes_fall_back(rails->main->notes, "rails",
                            "one link alone reaches %.1f GB/s, and all together %.1f",
                            trial->best[1], trial->best[0]);
    }
}

void multirail_fail_rail(struct multirail *rails, unsigned index, const char *why) {
    struct rail *rail = &rails->all[index];
    stripe_fail(&rail->stripe);
    if (rail->link)
        tcp_of(rail->link)->expendable = rail->stripe.stale;
    LIST_EACH (node, &rails->kept) {
        struct item *piece = CONTAINER_OF(node, struct item, node);
        if (piece->rail == index) {
            piece->resend = rails->resending = true;
            multirail_mark_busy(rails);
        }
    }
    if (rails->resending)
        notes_fall_back(rails->main->notes, rail->name, "%s; its pieces go again", why);
}

void multirail_on_ack(struct multirail *rails, const uint64_t *values) {
    uint64_t now = clock_now();
    for (;
         rails->freed < values[0] && !list_empty(&rails->kept) && oldest(rails) != rails->unmarked;
         rails->freed++)
        item_free(rails->iface, CONTAINER_OF(list_pop(&rails->kept), struct item, node));
    for (unsigned i = 0; i < rails->count; i++)
        rails->trial.bytes += measure(&rails->all[i], values[2 + i], now);
    rails->trial.time += now - rails->trial.at;
    rails->trial.at = now;
    if (rails->trial.bytes >= TURN && !rails->trial.rest)
        end_turn(rails);
    if (values[1] && !list_empty(&rails->kept) && !oldest(rails)->resend)
        multirail_fail_rail(rails, oldest(rails)->rail, "nothing arrives over it");
    rails->answered = true;
    multirail_mark_busy(rails);
}

static bool resend_pieces(struct multirail *rails) {
    uint64_t number = rails->freed;
    LIST_EACH (node, &rails->kept) {
        struct item *piece = CONTAINER_OF(node, struct item, node);
        while (piece->resend && piece->resent < piece->size) {
            size_t taken =
                transmit_piece(rails, 0, number, piece->resent, piece->bytes, piece->size);
            if (!taken)
                return false;
            piece->resent += taken;
            piece->end = rails->main->committed;
        }
        number++;
    }
    return true;
}

bool multirail_send_pending(struct multirail *rails) {
    bool count = rails->answered && !rails->trial.rest;
    if (count != rails->counted && multirail_send_control(rails, RAIL_COUNT, &(uint64_t){count}, 1))
        rails->counted = count;
    if (!send_marker(rails))
        return false;
    if (rails->resending && resend_pieces(rails))
        rails->resending = false;
    if (rails->end_pending &&
        multirail_send_control(rails, RAIL_END, &(uint64_t){rails->goodbye}, 1))
        rails->end_pending = false;
    return count == rails->counted && !rails->resending && !rails->end_pending;
}

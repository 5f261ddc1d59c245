/* Sending over rails. Each piece takes the rail that will have it through first, going by what that
 * has yet to deliver and by its measured speed. */
#include "transport/tcp/stripe_state.h"

enum {
    BEHIND_MAX = RAIL_WINDOW * RAIL_PIECE, /* of the main link's bytes that a mark may hold back */
    PROBE_AFTER_MAX = 1024 * RAIL_PIECE,
    HISTORY = 16 * RAIL_PIECE, /* the bytes over which a speed is taken */
    TURN = 4 << 20,
    TRIAL_TURNS = 5, /* of each way; the first two still feel the other */
    TRIAL_PERIOD = 512,
};
#define TRIAL_SPEED 0.8 /* in bytes a nanosecond; below it the copies hardly matter */

static struct item *oldest(const struct bundle *bundle) {
    return CONTAINER_OF(bundle->kept.next, struct item, node);
}

static size_t transmit(struct bundle *bundle, unsigned index, uint64_t id, uint64_t offset,
                       const void *bytes, size_t size) {
    struct bundle_rail *rail = &bundle->all[index];
    if (rail->sent == rail->acked)
        rail->acked_at = clock_now();
    if (rail->sent == rail->acked && list_empty(&bundle->kept) &&
        bundle->all[0].sent == bundle->all[0].acked)
        bundle->trial.at = rail->acked_at;
    size =
        (index ? rail->link->ops : bundle->inner)->send_body(rail->link, id, offset, bytes, size);
    if (index || bundle->counted)
        rail->sent += size;
    return size;
}

static size_t transmit_piece(struct bundle *bundle, unsigned index, uint64_t number,
                             uint64_t offset, const char *bytes, size_t size) {
    return transmit(bundle, index, RAIL_WORD | (uint64_t)index << 40 | number, offset,
                    bytes + offset, size - offset);
}

static bool send_mark(struct bundle *bundle) {
    const struct item *piece = bundle->unmarked;
    if (piece &&
        !bundle_signal(bundle, SIGNAL_MARK,
                       (uint64_t[]){piece->id, piece->offset, piece->size, piece->rail}, 4))
        return false;
    bundle->unmarked = NULL;
    return true;
}

/* Whether the owner may add to the main link. If not, room there or an acknowledgement will come.
 */
static bool may_send(struct bundle *bundle) {
    return list_empty(&bundle->kept) ||
           (send_mark(bundle) && bundle->main_sent - oldest(bundle)->main_sent < BEHIND_MAX);
}

void *bundle_reserve(struct link *link, size_t size) {
    struct bundle *bundle = link->bundle;
    void *room = may_send(bundle) ? bundle->inner->reserve(link, size) : NULL;
    bundle->main_sent += room ? sizeof(struct item) + size : 0;
    return room;
}

/* The fastest rail for a piece. `*share` is what it can take before another one would be faster. */
static unsigned choose(const struct bundle *bundle, size_t piece, size_t *share) {
    double first = 1e18;
    double second = first;
    unsigned best = 0;
    for (unsigned i = 0; i < bundle->count && bundle->all[0].speed > 0; i++) {
        const struct bundle_rail *rail = &bundle->all[i];
        double takes =
            rail->speed > 0 ? (double)(rail->sent - rail->acked + piece) / rail->speed : second;
        if (takes < first) {
            second = first;
            first = takes;
            best = i;
        } else if (takes < second) {
            second = takes;
        }
    }
    double more = (second - first) * bundle->all[best].speed;
    *share = piece + (more < BEHIND_MAX ? (size_t)more : BEHIND_MAX);
    return best;
}

static void decay(struct bundle_rail *rail, double factor) {
    rail->bytes *= factor;
    rail->time *= factor;
}

/* A rail that goes unused is timed, ever more rarely, with bytes that nothing waits for. */
static void probe_others(struct bundle *bundle, unsigned chosen, const char *bytes, size_t size,
                         size_t taken) {
    bundle->all[chosen].passed_over = 0;
    for (unsigned i = 0; i < bundle->count; i++) {
        struct bundle_rail *rail = &bundle->all[i];
        if (i == chosen || !rail->sends || rail->sent != rail->acked)
            continue;
        rail->passed_over += taken;
        if (rail->passed_over <= rail->probe_after)
            continue;
        rail->passed_over = 0;
        rail->probe_after = min_u64(2 * rail->probe_after + 4 * RAIL_PIECE, PROBE_AFTER_MAX);
        decay(rail, 0.25);
        transmit_piece(bundle, i, RAIL_PROBE, 0, bytes, size);
    }
}

static size_t send_piece(struct bundle *bundle, unsigned index, struct item *piece,
                         const char *bytes, size_t size) {
    piece->size =
        transmit_piece(bundle, index, bundle->numbered, 0, bytes, min_u64(size, RAIL_PIECE));
    if (!piece->size) {
        item_free(bundle->bundles, piece);
        return 0;
    }
    memcpy(piece->bytes, bytes, piece->size);
    piece->rail = index;
    piece->end = bundle->all[index].link->committed;
    piece->main_start = bundle->main->committed;
    piece->main_sent = bundle->main_sent;
    list_append(&bundle->kept, &piece->node);
    bundle->numbered++;
    bundle->unmarked = piece;
    if (!send_mark(bundle)) {
        /* The caller would make no further call after the body's last byte, and the mark still has
         * to go. So that byte is left to it. */
        if (piece->size == size)
            piece->size--;
        bundle_mark_busy(bundle);
    }
    return piece->size;
}

size_t bundle_send_body(struct link *link, uint64_t id, uint64_t offset, const void *bytes,
                        size_t size) {
    struct bundle *bundle = link->bundle;
    if (!may_send(bundle))
        return 0;
    bool large = size >= RAILS_BODY_MIN && !bundle->trial.alone;
    size_t piece_size = min_u64(size, RAIL_PIECE);
    size_t share = size;
    unsigned index = large ? choose(bundle, piece_size, &share) : 0;
    if (index && bundle->numbered - bundle->freed == RAIL_WINDOW)
        return 0;
    struct item *piece = index ? item_new(bundle->bundles, piece_size) : NULL;
    size_t taken = 0;
    if (piece) {
        piece->id = id;
        piece->offset = offset;
        taken = send_piece(bundle, index, piece, bytes, size);
    }
    /* Only a piece that is missed shows a stall, so without one a full rail is not waited for. */
    if (!piece || list_empty(&bundle->kept)) {
        index = 0;
        taken = transmit(bundle, 0, id, offset, bytes, min_u64(size, share));
        bundle->main_sent += taken ? sizeof(struct item) + taken : 0;
    }
    if (taken >= RAILS_BODY_MIN)
        notes_count(link->notes, bundle->all[index].name, taken);
    if (large && taken)
        probe_others(bundle, index, bytes, piece_size, taken);
    if (bundle->trial.rest > taken) {
        bundle->trial.rest -= taken;
    } else if (bundle->trial.rest) {
        bundle->trial = (struct trial){.at = clock_now()};
        bundle_mark_busy(bundle);
    }
    link->holding |= !list_empty(&bundle->kept);
    return taken;
}

uint64_t bundle_flush(struct link *link) {
    struct bundle *bundle = link->bundle;
    uint64_t written = bundle->inner->flush(link);
    LIST_EACH (node, &bundle->kept) {
        const struct item *piece = CONTAINER_OF(node, struct item, node);
        struct link *rail = bundle->all[piece->rail].link;
        bool gone = piece->repeats ? piece->repeated == piece->size && written >= piece->end
                                   : rail && rail->ops->flush(rail) >= piece->end;
        if (!gone)
            return min_u64(written, piece->main_start);
    }
    return written;
}

/* Returns the bytes that are new. */
static uint64_t measure(struct bundle_rail *rail, uint64_t acked, uint64_t now) {
    if (acked <= rail->acked || acked > rail->sent || !rail->sends)
        return 0;
    uint64_t fresh = acked - rail->acked;
    double time = (double)(now - rail->acked_at + 1);
    /* A long wait is more likely a worker that was away, at either end, than the rail. */
    double most = 8 * (double)(fresh + RAIL_PIECE) * rail->time / (rail->bytes + 1);
    rail->time += rail->speed > 0 && time > most ? most : time;
    rail->bytes += (double)fresh;
    rail->acked = acked;
    rail->acked_at = now;
    /* What a rail brings late, after an outage, says nothing of its speed. */
    if (rail->link->expendable) {
        rail->link->expendable = acked != rail->sent;
        decay(rail, 0);
        return fresh;
    }
    if (rail->bytes > HISTORY)
        decay(rail, HISTORY / rail->bytes);
    /* The first part of a probe may have passed in a burst. */
    if (acked != rail->sent && rail->bytes <= RAIL_PIECE * 2)
        return fresh;
    double before = rail->speed;
    rail->speed = rail->bytes / rail->time;
    if (before > 0 && rail->speed > 1.5 * before)
        rail->probe_after = 0; /* it may be faster still */
    return fresh;
}

static void end_turn(struct bundle *bundle) {
    struct trial *trial = &bundle->trial;
    double speed = (double)trial->bytes / (double)(trial->time + 1);
    unsigned turn = trial->turn++ % TRIAL_PERIOD;
    trial->bytes = trial->time = 0;
    if (turn % TRIAL_TURNS == 2 || speed > trial->best[trial->alone])
        trial->best[trial->alone] = speed;
    if (turn == TRIAL_TURNS - 1) {
        /* A main link that is far slower than the sum has no chance. */
        trial->alone = trial->best[0] > TRIAL_SPEED && bundle->all[0].speed > trial->best[0] / 8;
        if (!trial->alone)
            trial->turn = 0;
    } else if (turn == 2 * TRIAL_TURNS - 1) {
        trial->alone = trial->best[1] > trial->best[0];
        trial->rest = trial->alone ? (uint64_t)TRIAL_PERIOD * TURN : 0;
        if (trial->alone)
            notes_fall_back(bundle->main->notes, "rails",
                            "one link alone reaches %.1f GB/s, and all together %.1f",
                            trial->best[1], trial->best[0]);
    }
}

void bundle_fail_rail(struct bundle *bundle, unsigned index, const char *why) {
    struct bundle_rail *rail = &bundle->all[index];
    rail->speed = 0;
    rail->probe_after = 0;
    if (rail->link)
        rail->link->expendable = rail->sent != rail->acked;
    LIST_EACH (node, &bundle->kept) {
        struct item *piece = CONTAINER_OF(node, struct item, node);
        if (piece->rail == index) {
            piece->repeats = bundle->repeating = true;
            bundle_mark_busy(bundle);
        }
    }
    if (bundle->repeating)
        notes_fall_back(bundle->main->notes, rail->name, "%s; its pieces go again", why);
}

void bundle_on_ack(struct bundle *bundle, const uint64_t *values) {
    uint64_t now = clock_now();
    for (; bundle->freed < values[0] && !list_empty(&bundle->kept) &&
           oldest(bundle) != bundle->unmarked;
         bundle->freed++)
        item_free(bundle->bundles, CONTAINER_OF(list_pop(&bundle->kept), struct item, node));
    for (unsigned i = 0; i < bundle->count; i++)
        bundle->trial.bytes += measure(&bundle->all[i], values[2 + i], now);
    bundle->trial.time += now - bundle->trial.at;
    bundle->trial.at = now;
    if (bundle->trial.bytes >= TURN && !bundle->trial.rest)
        end_turn(bundle);
    if (values[1] && !list_empty(&bundle->kept) && !oldest(bundle)->repeats)
        bundle_fail_rail(bundle, oldest(bundle)->rail, "nothing arrives over it");
    bundle->answered = true;
    bundle_mark_busy(bundle);
}

static bool repeat_pieces(struct bundle *bundle) {
    uint64_t number = bundle->freed;
    LIST_EACH (node, &bundle->kept) {
        struct item *piece = CONTAINER_OF(node, struct item, node);
        while (piece->repeats && piece->repeated < piece->size) {
            size_t taken =
                transmit_piece(bundle, 0, number, piece->repeated, piece->bytes, piece->size);
            if (!taken)
                return false;
            piece->repeated += taken;
            piece->end = bundle->main->committed;
        }
        number++;
    }
    return true;
}

bool bundle_send_owed(struct bundle *bundle) {
    bool count = bundle->answered && !bundle->trial.rest;
    if (count != bundle->counted && bundle_signal(bundle, SIGNAL_COUNT, &(uint64_t){count}, 1))
        bundle->counted = count;
    if (!send_mark(bundle))
        return false;
    if (bundle->repeating && repeat_pieces(bundle))
        bundle->repeating = false;
    if (bundle->end_owed && bundle_signal(bundle, SIGNAL_END, &(uint64_t){bundle->goodbye}, 1))
        bundle->end_owed = false;
    return count == bundle->counted && !bundle->repeating && !bundle->end_owed;
}

/* Receiving over rails: the sink of a bundle's links, which puts what they bring back in order.
 * What is next in line goes straight on, and may land in place. The rest is copied. */
#include "transport/tcp/stripe_state.h"

#include <stdio.h>

#include "base/cursor.h"

#define ACK_DELAY (50 * MICROSECOND) /* after the last of fewer bytes than a piece */
/* A stall is a little longer than TCP's shortest timeout. It takes two looks, because the first
 * may come just after a time in which this worker was away. */
#define LOOK_PAUSE (125 * MILLISECOND)

enum { IDLE_LOOKS_MAX = 2 };

static struct item *next_held(const struct bundle *bundle) {
    return list_empty(&bundle->held) ? NULL : CONTAINER_OF(bundle->held.next, struct item, node);
}

void bundle_drop_held(struct bundle *bundle) {
    for (struct list *node; (node = list_pop(&bundle->held));)
        item_free(bundle->bundles, CONTAINER_OF(node, struct item, node));
    for (struct slot *slot = bundle->slots; slot < bundle->slots + RAIL_WINDOW; slot++) {
        item_free(bundle->bundles, slot->copy);
        slot->copy = NULL;
    }
}

static bool listening(const struct bundle *bundle) {
    return !bundle->ended && !bundle->closing;
}

static void end_now(struct bundle *bundle, weft_status status, const char *why) {
    if (!listening(bundle))
        return;
    bundle->ended = true;
    bundle->ending = status;
    bundle_drop_held(bundle);
    bundle->owner->ended(bundle->main, status, why);
}

static void end_in_turn(struct bundle *bundle, weft_status status, const char *why) {
    if (bundle->ending)
        return;
    bundle->ending = status;
    (void)snprintf(bundle->why, sizeof bundle->why, "%s", why);
    if (!next_held(bundle))
        end_now(bundle, status, why);
}

static void broken(struct bundle *bundle) {
    end_now(bundle, WEFT_ERR_PEER_LOST, "it broke the protocol: a piece on a rail fits nowhere");
}

/* NULL, with the link ended, without memory. */
static struct item *make_copy(struct bundle *bundle, size_t room) {
    struct item *item = item_new(bundle->bundles, room);
    if (!item)
        end_now(bundle, WEFT_ERR_NO_MEMORY, "this process is out of memory");
    return item;
}

static void hold(struct bundle *bundle, struct item what, const void *bytes) {
    struct item *item = make_copy(bundle, bytes ? what.size : 0);
    if (!item)
        return;
    what.room = item->room;
    *item = what;
    if (bytes)
        memcpy(item->bytes, bytes, what.size);
    list_append(&bundle->held, &item->node);
    bundle_mark_busy(bundle);
}

/* Passes on the bytes of the next piece from `given` up to `end`. They begin at `bytes`. */
static void give(struct bundle *bundle, const struct item *mark, const char *bytes, size_t end) {
    size_t from = bundle->given;
    bundle->given = min_u64(end, mark->size);
    if (from < bundle->given)
        bundle->owner->body(bundle->main, mark->id, mark->offset + from, bytes,
                            bundle->given - from);
}

static void release(struct bundle *bundle) {
    for (struct item *item; (item = next_held(bundle));) {
        struct slot *slot = &bundle->slots[bundle->delivered % RAIL_WINDOW];
        if (item->kind == ITEM_FRAME) {
            bundle->owner->frame(bundle->main, item->bytes, item->size);
        } else if (item->kind == ITEM_BODY) {
            bundle->owner->body(bundle->main, item->id, item->offset, item->bytes, item->size);
        } else {
            if (slot->copy)
                give(bundle, item, slot->copy->bytes + bundle->given, slot->have);
            if (bundle->given < item->size)
                return;
            item_free(bundle->bundles, slot->copy);
            *slot = (struct slot){0};
            bundle->given = 0;
            bundle->idle_looks = 0;
            bundle->look_at = 0;
            bundle->delivered++;
            bundle->ack_owed = true;
            bundle->stalled = false;
        }
        list_remove(&item->node);
        item_free(bundle->bundles, item);
    }
    if (bundle->ending)
        end_now(bundle, bundle->ending, bundle->why);
}

static void on_signal(struct bundle *bundle, const struct signal *signal) {
    const uint64_t *values = signal->values;
    enum signal_kind kind = (uint8_t)(signal->word >> 8);
    if (kind == SIGNAL_ACK) {
        bundle_on_ack(bundle, values);
    } else if (kind == SIGNAL_COUNT) {
        bundle->counts_main = values[0];
    } else if (kind == SIGNAL_END && values[0]) {
        end_in_turn(bundle, WEFT_ERR_PEER_CLOSED, "it said goodbye");
    } else if (kind == SIGNAL_END) {
        end_in_turn(bundle, WEFT_ERR_PEER_LOST, "it hung up without a goodbye");
    } else if (kind != SIGNAL_MARK || !values[2] || values[2] > RAIL_PIECE ||
               values[3] >= RAILS_MAX) {
        broken(bundle);
    } else if (listening(bundle)) {
        hold(bundle,
             (struct item){.kind = ITEM_MARK,
                           .id = values[0],
                           .offset = values[1],
                           .size = values[2],
                           .rail = (unsigned)values[3]},
             NULL);
        release(bundle);
    }
}

static void on_frame(struct link *link, const void *bytes, size_t size) {
    struct bundle *bundle = link->bundle;
    struct cursor in = cursor_over(bytes, size);
    if (link != bundle->main) {
        broken(bundle);
    } else if ((cursor_get(&in, 8) & ~(uint64_t)0xff00) == RAIL_WORD) {
        struct signal signal = {0};
        memcpy(&signal, bytes, min_u64(size, sizeof signal));
        on_signal(bundle, &signal);
    } else if (next_held(bundle)) {
        hold(bundle, (struct item){.kind = ITEM_FRAME, .size = size}, bytes);
    } else if (listening(bundle)) {
        bundle->owner->frame(link, bytes, size);
    }
}

static bool is_piece(uint64_t id) {
    return id >> 48 == LINK_RESERVED;
}

/* The slot that these bytes add to. A piece may come twice, and each time from its start. */
static struct slot *slot_for(struct bundle *bundle, uint64_t id, uint64_t offset, size_t size) {
    uint64_t number = id & RAIL_PROBE;
    struct slot *slot = &bundle->slots[number % RAIL_WINDOW];
    if (number == RAIL_PROBE || number < bundle->delivered || !listening(bundle))
        return NULL;
    if (number - bundle->delivered >= RAIL_WINDOW || offset > slot->have ||
        size > RAIL_PIECE - offset) {
        broken(bundle);
        return NULL;
    }
    return offset + size > slot->have ? slot : NULL;
}

/* The mark of this piece, if it is next in line. */
static struct item *due_mark(const struct bundle *bundle, uint64_t id) {
    return (id & RAIL_PROBE) == bundle->delivered ? next_held(bundle) : NULL;
}

static char *room_in(struct bundle *bundle, struct slot *slot) {
    if (!slot->copy)
        slot->copy = make_copy(bundle, RAIL_PIECE);
    return slot->copy ? slot->copy->bytes + slot->have : NULL;
}

static void *on_place(struct link *link, uint64_t id, uint64_t offset, size_t size) {
    struct bundle *bundle = link->bundle;
    if (!is_piece(id))
        return link == bundle->main && listening(bundle) && !next_held(bundle)
                   ? bundle->owner->place(link, id, offset, size)
                   : NULL;
    struct slot *slot = slot_for(bundle, id, offset, size);
    const struct item *mark = due_mark(bundle, id);
    if (!slot || offset != slot->have || (mark && offset + size > mark->size))
        return NULL;
    return mark ? bundle->owner->place(bundle->main, mark->id, mark->offset + offset, size)
                : room_in(bundle, slot);
}

static void take_piece(struct bundle *bundle, uint64_t id, uint64_t offset, const char *bytes,
                       size_t size) {
    struct slot *slot = slot_for(bundle, id, offset, size);
    if (!slot)
        return;
    const struct item *mark = due_mark(bundle, id);
    const char *fresh = bytes + (slot->have - offset);
    char *room = mark ? NULL : room_in(bundle, slot);
    if (room && room != fresh)
        memcpy(room, fresh, offset + size - slot->have);
    slot->have = offset + size;
    if (mark) {
        give(bundle, mark, fresh, slot->have);
        release(bundle);
    }
}

static void on_body(struct link *link, uint64_t id, uint64_t offset, const void *bytes,
                    size_t size) {
    struct bundle *bundle = link->bundle;
    if (link != bundle->main || bundle->counts_main) {
        bundle->received[is_piece(id) ? (id >> 40) % RAILS_MAX : 0] += size;
        bundle->unacked += size;
        bundle->heard_at = 0;
        bundle_mark_busy(bundle);
    }
    if (is_piece(id))
        take_piece(bundle, id, offset, bytes, size);
    else if (link != bundle->main)
        broken(bundle);
    else if (next_held(bundle))
        hold(bundle, (struct item){.kind = ITEM_BODY, .id = id, .offset = offset, .size = size},
             bytes);
    else if (listening(bundle))
        bundle->owner->body(link, id, offset, bytes, size);
}

static void on_ended(struct link *link, weft_status status, const char *why) {
    struct bundle *bundle = link->bundle;
    unsigned index = 0;
    while (bundle->all[index].link != link)
        index++;
    struct bundle_rail *rail = &bundle->all[index];
    rail->ended = true;
    bundle_mark_busy(bundle);
    if (!index) {
        end_in_turn(bundle, status, why);
    } else if (link->forged) {
        end_now(bundle, status, why);
    } else if (rail->sends) {
        rail->sends = false;
        bundle_fail_rail(bundle, index, "its connection has ended");
    }
}

const struct transport_sink bundle_sink = {
    .frame = on_frame, .place = on_place, .body = on_body, .ended = on_ended};

static void look_for_stall(struct bundle *bundle, const struct item *mark, uint64_t now) {
    uint64_t seen = bundle->received[mark->rail];
    bundle->idle_looks = bundle->look_at && seen == bundle->seen ? bundle->idle_looks + 1 : 0;
    bundle->seen = seen;
    bundle->look_at = now + LOOK_PAUSE;
    if (bundle->idle_looks < IDLE_LOOKS_MAX)
        return;
    if (bundle->all[0].ended)
        end_now(bundle, WEFT_ERR_PEER_LOST, "it ended with data still on a rail that has stalled");
    bundle->stalled = bundle->ack_owed = true;
}

uint64_t bundle_answer(struct bundle *bundle, bool before_sleep) {
    uint64_t now = clock_now();
    const struct item *mark = next_held(bundle);
    /* The owner's sink may be called only in a poll. */
    if (mark && now >= bundle->look_at && !before_sleep)
        look_for_stall(bundle, mark, now);
    if (!bundle->heard_at)
        bundle->heard_at = now;
    bundle->ack_owed |= bundle->unacked >= RAIL_PIECE ||
                        (bundle->unacked && (before_sleep || now - bundle->heard_at >= ACK_DELAY));
    if (bundle->ack_owed) {
        uint64_t values[2 + RAILS_MAX] = {bundle->delivered, bundle->stalled};
        memcpy(values + 2, bundle->received, sizeof bundle->received);
        bundle->ack_owed = !bundle_signal(bundle, SIGNAL_ACK, values, COUNT_OF(values));
        bundle->unacked = 0;
    }
    return next_held(bundle) ? bundle->look_at : bundle->unacked ? now : NEVER;
}

/* Receiving over rails: the sink of the main link and its rails, which puts what they bring back in
 * order. What is next in line goes straight on, and may land in place. The rest is copied. */
#include "transport/tcp/multirail_state.h"

#include <stdio.h>

#include "base/cursor.h"

#define ACK_DELAY (50 * MICROSECOND) /* after the last of fewer bytes than a piece */
/* A stall is a little longer than TCP's shortest timeout. It takes two checks, because the first
 * may come just after a time in which this worker was away. */
#define STALL_CHECK_PAUSE (125 * MILLISECOND)

enum { IDLE_CHECKS_MAX = 2 };

static struct item *next_held(const struct multirail *rails) {
    return list_empty(&rails->held) ? NULL : CONTAINER_OF(rails->held.next, struct item, node);
}

void multirail_drop_held(struct multirail *rails) {
    for (struct list *node; (node = list_pop(&rails->held));)
        item_free(rails->iface, CONTAINER_OF(node, struct item, node));
    for (struct slot *slot = rails->slots; slot < rails->slots + RAIL_WINDOW; slot++) {
        item_free(rails->iface, slot->copy);
        slot->copy = NULL;
    }
}

static bool listening(const struct multirail *rails) {
    return !rails->ended && !rails->closing;
}

static void end_now(struct multirail *rails, weft_status status, const char *why) {
    if (!listening(rails))
        return;
    rails->ended = true;
    rails->ending = status;
    multirail_drop_held(rails);
    rails->owner->ended(rails->main, status, why);
}

static void end_in_turn(struct multirail *rails, weft_status status, const char *why) {
    if (rails->ending)
        return;
    rails->ending = status;
    (void)snprintf(rails->why, sizeof rails->why, "%s", why);
    if (!next_held(rails))
        end_now(rails, status, why);
}

static void broken(struct multirail *rails) {
    end_now(rails, WEFT_ERR_PEER_LOST, "it broke the protocol: a piece on a rail fits nowhere");
}

/* NULL, with the link ended, without memory. */
static struct item *make_copy(struct multirail *rails, size_t room) {
    struct item *item = item_new(rails->iface, room);
    if (!item)
        end_now(rails, WEFT_ERR_NO_MEMORY, "this process is out of memory");
    return item;
}

static void hold(struct multirail *rails, struct item what, const void *bytes) {
    struct item *item = make_copy(rails, bytes ? what.size : 0);
    if (!item)
        return;
    what.room = item->room;
    *item = what;
    if (bytes)
        memcpy(item->bytes, bytes, what.size);
    list_append(&rails->held, &item->node);
    multirail_mark_busy(rails);
}

/* Passes on the next piece from `piece_delivered` up to `end`. That part begins at `bytes`. */
static void deliver(struct multirail *rails, const struct item *marker, const char *bytes,
                    size_t end) {
    size_t from = rails->piece_delivered;
    rails->piece_delivered = min_u64(end, marker->size);
    if (from < rails->piece_delivered)
        rails->owner->body(rails->main, marker->id, marker->offset + from, bytes,
                           rails->piece_delivered - from);
}

static void release(struct multirail *rails) {
    for (struct item *item; (item = next_held(rails));) {
        struct slot *slot = &rails->slots[rails->delivered % RAIL_WINDOW];
        if (item->kind == ITEM_FRAME) {
            rails->owner->frame(rails->main, item->bytes, item->size);
        } else if (item->kind == ITEM_BODY) {
            rails->owner->body(rails->main, item->id, item->offset, item->bytes, item->size);
        } else {
            if (slot->copy)
                deliver(rails, item, slot->copy->bytes + rails->piece_delivered, slot->have);
            if (rails->piece_delivered < item->size)
                return;
            item_free(rails->iface, slot->copy);
            *slot = (struct slot){0};
            rails->piece_delivered = 0;
            rails->idle_checks = 0;
            rails->check_at = 0;
            rails->delivered++;
            rails->ack_pending = true;
            rails->stalled = false;
        }
        list_remove(&item->node);
        item_free(rails->iface, item);
    }
    if (rails->ending)
        end_now(rails, rails->ending, rails->why);
}

static void on_control(struct multirail *rails, const struct rail_control *control) {
    const uint64_t *values = control->values;
    enum rail_control_kind kind = (uint8_t)(control->word >> 8);
    if (kind == RAIL_ACK) {
        multirail_on_ack(rails, values);
    } else if (kind == RAIL_COUNT) {
        rails->counts_main = values[0];
    } else if (kind == RAIL_END && values[0]) {
        end_in_turn(rails, WEFT_ERR_PEER_CLOSED, "it said goodbye");
    } else if (kind == RAIL_END) {
        end_in_turn(rails, WEFT_ERR_PEER_LOST, "it hung up without a goodbye");
    } else if (kind != RAIL_MARKER || !values[2] || values[2] > RAIL_PIECE ||
               values[3] >= RAILS_MAX) {
        broken(rails);
    } else if (listening(rails)) {
        hold(rails,
             (struct item){.kind = ITEM_MARKER,
                           .id = values[0],
                           .offset = values[1],
                           .size = values[2],
                           .rail = (unsigned)values[3]},
             NULL);
        release(rails);
    }
}

static void on_frame(struct link *link, const void *bytes, size_t size) {
    struct multirail *rails = multirail_of(link);
    struct cursor in = cursor_over(bytes, size);
    if (link != rails->main) {
        broken(rails);
    } else if ((cursor_get(&in, 8) & ~(uint64_t)0xff00) == RAIL_WORD) {
        struct rail_control control = {0};
        memcpy(&control, bytes, min_u64(size, sizeof control));
        on_control(rails, &control);
    } else if (next_held(rails)) {
        hold(rails, (struct item){.kind = ITEM_FRAME, .size = size}, bytes);
    } else if (listening(rails)) {
        rails->owner->frame(link, bytes, size);
    }
}

static bool is_piece(uint64_t id) {
    return id >> 48 == LINK_RESERVED;
}

/* The slot that these bytes add to. A piece may come twice, and each time from its start. */
static struct slot *slot_for(struct multirail *rails, uint64_t id, uint64_t offset, size_t size) {
    uint64_t number = id & RAIL_PROBE;
    struct slot *slot = &rails->slots[number % RAIL_WINDOW];
    if (number == RAIL_PROBE || number < rails->delivered || !listening(rails))
        return NULL;
    if (number - rails->delivered >= RAIL_WINDOW || offset > slot->have ||
        size > RAIL_PIECE - offset) {
        broken(rails);
        return NULL;
    }
    return offset + size > slot->have ? slot : NULL;
}

/* The marker of this piece, if it is next in line. */
static struct item *due_marker(const struct multirail *rails, uint64_t id) {
    return (id & RAIL_PROBE) == rails->delivered ? next_held(rails) : NULL;
}

static char *room_in(struct multirail *rails, struct slot *slot) {
    if (!slot->copy)
        slot->copy = make_copy(rails, RAIL_PIECE);
    return slot->copy ? slot->copy->bytes + slot->have : NULL;
}

static void *on_place(struct link *link, uint64_t id, uint64_t offset, size_t size) {
    struct multirail *rails = multirail_of(link);
    if (!is_piece(id))
        return link == rails->main && listening(rails) && !next_held(rails)
                   ? rails->owner->place(link, id, offset, size)
                   : NULL;
    struct slot *slot = slot_for(rails, id, offset, size);
    const struct item *marker = due_marker(rails, id);
    if (!slot || offset != slot->have || (marker && offset + size > marker->size))
        return NULL;
    return marker ? rails->owner->place(rails->main, marker->id, marker->offset + offset, size)
                  : room_in(rails, slot);
}

static void take_piece(struct multirail *rails, uint64_t id, uint64_t offset, const char *bytes,
                       size_t size) {
    struct slot *slot = slot_for(rails, id, offset, size);
    if (!slot)
        return;
    const struct item *marker = due_marker(rails, id);
    const char *fresh = bytes + (slot->have - offset);
    char *room = marker ? NULL : room_in(rails, slot);
    if (room && room != fresh)
        memcpy(room, fresh, offset + size - slot->have);
    slot->have = offset + size;
    if (marker) {
        deliver(rails, marker, fresh, slot->have);
        release(rails);
    }
}

static void on_body(struct link *link, uint64_t id, uint64_t offset, const void *bytes,
                    size_t size) {
    struct multirail *rails = multirail_of(link);
    if (link != rails->main || rails->counts_main) {
        rails->received[is_piece(id) ? (id >> 40) % RAILS_MAX : 0] += size;
        rails->unacked += size;
        rails->heard_at = 0;
        multirail_mark_busy(rails);
    }
    if (is_piece(id))
        take_piece(rails, id, offset, bytes, size);
    else if (link != rails->main)
        broken(rails);
    else if (next_held(rails))
        hold(rails, (struct item){.kind = ITEM_BODY, .id = id, .offset = offset, .size = size},
             bytes);
    else if (listening(rails))
        rails->owner->body(link, id, offset, bytes, size);
}

static void on_ended(struct link *link, weft_status status, const char *why) {
    struct multirail *rails = multirail_of(link);
    unsigned index = 0;
    while (rails->all[index].link != link)
        index++;
    struct rail *rail = &rails->all[index];
    rail->ended = true;
    multirail_mark_busy(rails);
    if (!index) {
        end_in_turn(rails, status, why);
    } else if (tcp_of(link)->forged) {
        end_now(rails, status, why);
    } else if (rail->sends) {
        rail->sends = false;
        multirail_fail_rail(rails, index, "its connection has ended");
    }
}

const struct transport_sink multirail_sink = {
    .frame = on_frame, .place = on_place, .body = on_body, .ended = on_ended};

static void check_stall(struct multirail *rails, const struct item *marker, uint64_t now) {
    uint64_t seen = rails->received[marker->rail];
    rails->idle_checks = rails->check_at && seen == rails->seen ? rails->idle_checks + 1 : 0;
    rails->seen = seen;
    rails->check_at = now + STALL_CHECK_PAUSE;
    if (rails->idle_checks < IDLE_CHECKS_MAX)
        return;
    if (link_peer_may_be_alive(rails->ending))
        end_now(rails, rails->ending, rails->why);
    else if (rails->all[0].ended)
        end_now(rails, WEFT_ERR_PEER_LOST, "it ended with data still on a rail that has stalled");
    rails->stalled = rails->ack_pending = true;
}

uint64_t multirail_acknowledge(struct multirail *rails, bool before_sleep) {
    uint64_t now = clock_now();
    const struct item *marker = next_held(rails);
    /* The owner's sink may be called only in a poll. */
    if (marker && now >= rails->check_at && !before_sleep)
        check_stall(rails, marker, now);
    if (!rails->heard_at)
        rails->heard_at = now;
    rails->ack_pending |= rails->unacked >= RAIL_PIECE ||
                          (rails->unacked && (before_sleep || now - rails->heard_at >= ACK_DELAY));
    if (rails->ack_pending) {
        uint64_t values[2 + RAILS_MAX] = {rails->delivered, rails->stalled};
        memcpy(values + 2, rails->received, sizeof rails->received);
        rails->ack_pending = !multirail_send_control(rails, RAIL_ACK, values, COUNT_OF(values));
        rails->unacked = 0;
    }
    return next_held(rails) ? rails->check_at : rails->unacked ? now : NEVER;
}

/* The life of links with rails, and the room for their copies. */
#include "transport/tcp/multirail_state.h"

#include <stdio.h>
#include <stdlib.h>

#include "transport/linger.h"

/* Large items have one size and are reused, since fresh pages cost more than the copy into them. */
struct item *item_new(struct multirail_iface *iface, size_t room) {
    if (room > RAIL_PIECE / 4)
        room = max_u64(room, RAIL_PIECE);
    struct item *item;
    if (room == RAIL_PIECE && iface->spare_count) {
        item = CONTAINER_OF(iface->spare.prev, struct item, node);
        list_remove(&item->node);
        iface->spare_count--;
    } else if (!(item = malloc(sizeof *item + room))) {
        return NULL;
    }
    *item = (struct item){.room = room};
    return item;
}

void item_free(struct multirail_iface *iface, struct item *item) {
    if (item && item->room == RAIL_PIECE && iface->spare_count < 2 * RAIL_WINDOW) {
        list_append(&iface->spare, &item->node);
        iface->spare_count++;
    } else {
        free(item);
    }
}

bool multirail_send_control(struct multirail *rails, enum rail_control_kind kind,
                            const uint64_t *values, size_t count) {
    uint64_t *words = rails->inner->reserve(rails->main, 8 + 8 * count);
    if (!words)
        return false;
    words[0] = RAIL_WORD | (uint64_t)kind << 8;
    for (size_t i = 0; i < count; i++)
        words[1 + i] = values[i];
    rails->inner->commit(rails->main, 8 + 8 * count);
    return true;
}

static void close_rail(struct rail *rail) {
    if (!rail->link)
        return;
    tcp_of(rail->link)->expendable = true;
    rail->link->ops->close(rail->link, false);
    rail->link = NULL;
}

bool multirail_stripes(const struct multirail *rails) {
    for (unsigned i = 1; i < rails->count; i++)
        if (rails->all[i].sends)
            return true;
    return false;
}

static void retire_rails(struct multirail *rails) {
    for (struct rail *rail = rails->all + 1; rail < rails->all + rails->count; rail++) {
        if (!rail->sends)
            continue;
        rail->sends = false;
        stripe_fail(&rail->stripe);
        close_rail(rail);
    }
    rails->retiring = false;
}

static void multirail_free(struct multirail *rails) {
    for (unsigned i = 1; i < rails->count; i++)
        close_rail(&rails->all[i]);
    rails->inner->close(rails->main, rails->goodbye);
    for (struct list *node; (node = list_pop(&rails->kept));)
        item_free(rails->iface, CONTAINER_OF(node, struct item, node));
    list_remove(&rails->busy);
    free(rails);
}

static bool may_close(const struct multirail *rails) {
    return list_empty(&rails->kept) || rails->ending ||
           linger_expired(&rails->main->linger, clock_now());
}

/* While a piece may have to go again, the main link stays open after its owner has closed it. */
static void multirail_close(struct link *link, bool goodbye) {
    struct multirail *rails = multirail_of(link);
    rails->closing = rails->end_pending = true;
    rails->goodbye = goodbye;
    link->notes = NULL;
    multirail_drop_held(rails);
    if (may_close(rails)) {
        multirail_free(rails);
        return;
    }
    rails->on_closing(link);
    multirail_send_pending(rails);
    multirail_mark_busy(rails);
}

static struct multirail *multirail_new(struct multirail_iface *iface, struct link *main) {
    struct multirail *rails = malloc(sizeof *rails);
    if (!rails)
        return NULL;
    *rails = (struct multirail){.iface = iface,
                                .main = main,
                                .ops = *main->ops,
                                .inner = main->ops,
                                .owner = tcp_of(main)->sink,
                                .all = {{.link = main, .sends = true, .name = "main rail"}},
                                .count = 1};
    for (unsigned i = 0; i < RAILS_MAX; i++)
        rails->stripes[i] = &rails->all[i].stripe;
    rails->ops.reserve = multirail_reserve;
    rails->ops.send = link_send_plainly;
    rails->ops.send_body = multirail_send_body;
    rails->ops.flush = multirail_flush;
    rails->ops.close = multirail_close;
    list_init(&rails->busy);
    list_init(&rails->kept);
    list_init(&rails->held);
    main->ops = &rails->ops;
    tcp_of(main)->sink = &multirail_sink;
    tcp_of(main)->rails = rails;
    return rails;
}

void multirail_add_rail(struct multirail_iface *iface, struct link *main, struct link *extra,
                        const char *name, void (*closing)(struct link *main)) {
    struct multirail *rails = multirail_of(main) ? multirail_of(main) : multirail_new(iface, main);
    struct rail rail = {.link = extra, .sends = name};
    if (!rails || rails->count == RAILS_MAX) {
        close_rail(&rail);
        return;
    }
    if (name) {
        (void)snprintf(rail.name, sizeof rail.name, "rail %s", name);
        notes_use(main->notes, rail.name, "to %s, for pieces of large bodies", extra->where);
    }
    tcp_of(extra)->sink = &multirail_sink;
    tcp_of(extra)->rails = rails;
    rails->on_closing = closing;
    rails->all[rails->count++] = rail;
}

/* Returns when it needs another call, if nothing happens until then. */
static uint64_t multirail_advance(struct multirail *rails, bool before_sleep) {
    for (unsigned i = 1; i < rails->count; i++)
        if (rails->all[i].ended)
            close_rail(&rails->all[i]);
    if (rails->retiring && list_empty(&rails->kept))
        retire_rails(rails);
    bool idle = multirail_send_pending(rails);
    const struct link_linger *linger = &rails->main->linger;
    uint64_t due = rails->closing ? clock_after(linger->since, linger->limit_ns)
                                  : multirail_acknowledge(rails, before_sleep);
    if (rails->closing && may_close(rails))
        multirail_free(rails);
    else if (idle && due == NEVER && !rails->ack_pending && !rails->closing)
        list_remove(&rails->busy);
    return due;
}

void multirail_poll(struct multirail_iface *iface) {
    LIST_EACH (node, &iface->busy)
        multirail_advance(CONTAINER_OF(node, struct multirail, busy), false);
}

uint64_t multirail_arm(struct multirail_iface *iface) {
    uint64_t due = NEVER;
    LIST_EACH (node, &iface->busy)
        due = min_u64(due, multirail_advance(CONTAINER_OF(node, struct multirail, busy), true));
    return due;
}

void multirail_start(struct multirail_iface *iface) {
    *iface = (struct multirail_iface){0};
    list_init(&iface->busy);
    list_init(&iface->spare);
}

void multirail_stop(struct multirail_iface *iface) {
    for (struct list *node; (node = list_pop(&iface->busy));)
        multirail_free(CONTAINER_OF(node, struct multirail, busy));
    for (struct list *node; (node = list_pop(&iface->spare));)
        free(CONTAINER_OF(node, struct item, node));
}

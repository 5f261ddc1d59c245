/* The life of bundles, and the room for their copies. */
#include "transport/tcp/stripe_state.h"

#include <stdio.h>
#include <stdlib.h>

#include "transport/linger.h"

/* Large items have one size and are reused, since fresh pages cost more than the copy into them. */
struct item *item_new(struct bundles *bundles, size_t room) {
    if (room > RAIL_PIECE / 4)
        room = max_u64(room, RAIL_PIECE);
    struct item *item;
    if (room == RAIL_PIECE && bundles->spare_count) {
        item = CONTAINER_OF(bundles->spare.prev, struct item, node);
        list_remove(&item->node);
        bundles->spare_count--;
    } else if (!(item = malloc(sizeof *item + room))) {
        return NULL;
    }
    *item = (struct item){.room = room};
    return item;
}

void item_free(struct bundles *bundles, struct item *item) {
    if (item && item->room == RAIL_PIECE && bundles->spare_count < 2 * RAIL_WINDOW) {
        list_append(&bundles->spare, &item->node);
        bundles->spare_count++;
    } else {
        free(item);
    }
}

bool bundle_signal(struct bundle *bundle, enum signal_kind kind, const uint64_t *values,
                   size_t count) {
    uint64_t *words = bundle->inner->reserve(bundle->main, 8 + 8 * count);
    if (!words)
        return false;
    words[0] = RAIL_WORD | (uint64_t)kind << 8;
    for (size_t i = 0; i < count; i++)
        words[1 + i] = values[i];
    bundle->inner->commit(bundle->main, 8 + 8 * count);
    return true;
}

static void close_rail(struct bundle_rail *rail) {
    if (!rail->link)
        return;
    rail->link->expendable = true;
    rail->link->ops->close(rail->link, false);
    rail->link = NULL;
}

static void bundle_free(struct bundle *bundle) {
    for (unsigned i = 1; i < bundle->count; i++)
        close_rail(&bundle->all[i]);
    bundle->inner->close(bundle->main, bundle->goodbye);
    for (struct list *node; (node = list_pop(&bundle->kept));)
        item_free(bundle->bundles, CONTAINER_OF(node, struct item, node));
    list_remove(&bundle->busy);
    free(bundle);
}

static bool may_close(const struct bundle *bundle) {
    return list_empty(&bundle->kept) || bundle->ending ||
           linger_expired(&bundle->main->linger, clock_now());
}

/* While a piece may have to go again, the main link stays open after its owner has closed it. */
static void bundle_close(struct link *link, bool goodbye) {
    struct bundle *bundle = link->bundle;
    bundle->closing = bundle->end_owed = true;
    bundle->goodbye = goodbye;
    link->notes = NULL;
    bundle_drop_held(bundle);
    if (may_close(bundle)) {
        bundle_free(bundle);
        return;
    }
    bundle->on_closing(link);
    bundle_send_owed(bundle);
    bundle_mark_busy(bundle);
}

static struct bundle *bundle_new(struct bundles *bundles, struct link *main) {
    struct bundle *bundle = malloc(sizeof *bundle);
    if (!bundle)
        return NULL;
    *bundle = (struct bundle){.bundles = bundles,
                              .main = main,
                              .ops = *main->ops,
                              .inner = main->ops,
                              .owner = main->sink,
                              .all = {{.link = main, .sends = true, .name = "main rail"}},
                              .count = 1};
    bundle->ops.reserve = bundle_reserve;
    bundle->ops.send = link_send_plainly;
    bundle->ops.send_body = bundle_send_body;
    bundle->ops.flush = bundle_flush;
    bundle->ops.close = bundle_close;
    list_init(&bundle->busy);
    list_init(&bundle->kept);
    list_init(&bundle->held);
    main->ops = &bundle->ops;
    main->sink = &bundle_sink;
    main->bundle = bundle;
    return bundle;
}

void bundles_add_rail(struct bundles *bundles, struct link *main, struct link *extra,
                      const char *name, void (*closing)(struct link *main)) {
    struct bundle *bundle = main->bundle ? main->bundle : bundle_new(bundles, main);
    struct bundle_rail rail = {.link = extra, .sends = name};
    if (!bundle || bundle->count == RAILS_MAX) {
        close_rail(&rail);
        return;
    }
    if (name) {
        (void)snprintf(rail.name, sizeof rail.name, "rail %s", name);
        notes_use(main->notes, rail.name, "to %s, for pieces of large bodies", extra->where);
    }
    extra->sink = &bundle_sink;
    extra->bundle = bundle;
    bundle->on_closing = closing;
    bundle->all[bundle->count++] = rail;
}

/* Returns when it needs another call, if nothing happens until then. */
static uint64_t bundle_advance(struct bundle *bundle, bool before_sleep) {
    for (unsigned i = 1; i < bundle->count; i++)
        if (bundle->all[i].ended)
            close_rail(&bundle->all[i]);
    bool idle = bundle_send_owed(bundle);
    const struct link_linger *linger = &bundle->main->linger;
    uint64_t due = bundle->closing ? clock_after(linger->since, linger->limit_ns)
                                   : bundle_answer(bundle, before_sleep);
    if (bundle->closing && may_close(bundle))
        bundle_free(bundle);
    else if (idle && due == NEVER && !bundle->ack_owed && !bundle->closing)
        list_remove(&bundle->busy);
    return due;
}

void bundles_poll(struct bundles *bundles) {
    LIST_EACH (node, &bundles->busy)
        bundle_advance(CONTAINER_OF(node, struct bundle, busy), false);
}

uint64_t bundles_arm(struct bundles *bundles) {
    uint64_t due = NEVER;
    LIST_EACH (node, &bundles->busy)
        due = min_u64(due, bundle_advance(CONTAINER_OF(node, struct bundle, busy), true));
    return due;
}

void bundles_start(struct bundles *bundles) {
    *bundles = (struct bundles){0};
    list_init(&bundles->busy);
    list_init(&bundles->spare);
}

void bundles_stop(struct bundles *bundles) {
    for (struct list *node; (node = list_pop(&bundles->busy));)
        bundle_free(CONTAINER_OF(node, struct bundle, busy));
    for (struct list *node; (node = list_pop(&bundles->spare));)
        free(CONTAINER_OF(node, struct item, node));
}

/* A peer has few views, since its chunks grow with its heap. So a list serves to find them. */
#include "proto/rma/view.h"

#include <stdlib.h>

#include "base/error.h"
#include "mem/segment.h"

struct view {
    uint32_t file;
    uint64_t offset, size;
    void *base;
    bool of_one_region;
    size_t users;
    struct list node;
};

static struct view *view_of(struct list *node) {
    return CONTAINER_OF(node, struct view, node);
}

static bool covers(const struct view *view, const struct place *place, uint64_t size) {
    uint64_t inside = place->offset - view->offset;
    return view->file == place->file && inside < view->size && size <= view->size - inside;
}

struct view *view_find(const struct views *views, const struct place *place, uint64_t size) {
    for (struct list *node = views->all.prev; node != &views->all; node = node->prev)
        if (covers(view_of(node), place, size))
            return view_of(node);
    return NULL;
}

static weft_status map(struct view *view, int fd, const struct place *place) {
    return segment_map_range(fd, view->offset, view->size, !place->read_only, &view->base);
}

weft_status view_add(struct views *views, int fd, const struct place *place, uint64_t size) {
    struct view *view = malloc(sizeof *view);
    if (!view)
        return error_no_memory("a mapping");
    *view = (struct view){place->file, place->chunk_offset, .size = place->chunk_size};
    if (!covers(view, place, size) || map(view, fd, place) != WEFT_OK) {
        /* The address space may still have room for the region alone. */
        *view = (struct view){place->file, place->offset, .size = size};
        weft_status status = map(view, fd, place);
        if (status != WEFT_OK) {
            free(view);
            return status;
        }
    }
    view->of_one_region = view->size == size;
    list_append(&views->all, &view->node);
    views->count++;
    return WEFT_OK;
}

char *view_at(const struct view *view, const struct place *place) {
    return (char *)view->base + (place->offset - view->offset);
}

static void drop(struct views *views, struct view *view) {
    segment_unmap(view->base, view->size);
    list_remove(&view->node);
    views->count--;
    free(view);
}

void view_retain(struct view *view) {
    view->users++;
}

void view_release(struct views *views, struct view *view) {
    if (!--view->users && view->of_one_region)
        drop(views, view);
}

void views_drop_unused(struct views *views) {
    LIST_EACH (node, &views->all)
        if (!view_of(node)->users)
            drop(views, view_of(node));
}

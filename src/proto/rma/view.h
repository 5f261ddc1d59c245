/* What an origin has mapped of one peer's heap. A view is a chunk, and serves all regions in it. */
#pragma once

#include "proto/rma/directory.h"

struct view;

struct views {
    struct list all; /* the newest last */
    size_t count, sweep_at;
    const struct directory *directory; /* or NULL; it moves when it has grown */
    uint64_t directory_size;
};

/* The view that has the `size` bytes at this place, or NULL. */
struct view *view_find(const struct views *views, const struct place *place, uint64_t size);
/* Maps them, given the descriptor of their file. */
weft_status view_add(struct views *views, int fd, const struct place *place, uint64_t size);
char *view_at(const struct view *view, const struct place *place);
void view_retain(struct view *view);
/* A view that may have room for later regions stays until views_drop_unused(). */
void view_release(struct views *views, struct view *view);
void views_drop_unused(struct views *views);

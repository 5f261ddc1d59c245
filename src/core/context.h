/* A context. It lasts until it and everything opened on it is closed. */
#pragma once

#include "core/internal.h"
#include "core/protocol_state.h"

struct weft_context {
    struct settings settings;
    struct cm *cm; /* NULL in a simulation */
    struct regions regions;
    _Atomic unsigned references;
    unsigned fork_generation;
};

void context_retain(weft_context *context);
void context_release(weft_context *context);
/* An error in a child that has inherited the context by a fork. */
weft_status context_check_owner(const char *call, const weft_context *context);

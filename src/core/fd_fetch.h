/* Descriptors that a local peer's async thread hands out. peer_fetch() is in core/internal.h. */
#pragma once

#include <weft/core.h>

struct event;

void fetch_on_event(weft_worker *worker, struct event *event);

/* Descriptors that a local peer's service thread hands out. peer_fetch() is in proto/upper.h. */
#pragma once

#include <weft/core.h>

struct event;

void fetch_on_event(weft_worker *worker, struct event *event);

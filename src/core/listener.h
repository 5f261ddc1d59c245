/* Listeners, and connections to them, as the worker's sink sees them. */
#pragma once

#include "core/internal.h"

struct event;

/* For EVENT_CONN_REQ and EVENT_CONN_REP, inside a poll. */
void listener_on_event(weft_worker *worker, struct event *event);

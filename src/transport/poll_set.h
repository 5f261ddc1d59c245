/* The real transport set: a worker's place in the CM, and its links on every transport. */
#pragma once

#include "base/settings.h"
#include "transport/link.h"

struct cm;

weft_status poll_set_open(struct cm *cm, const struct settings *settings,
                          struct transport_set **transports);

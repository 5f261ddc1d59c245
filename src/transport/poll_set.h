/* The real transport set: a worker's endpoint at the async thread, and its self, shm and tcp links.
 */
#pragma once

#include "base/settings.h"
#include "transport/link.h"

struct cm;

weft_status poll_set_open(struct cm *cm, const struct settings *settings,
                          struct transport_set **transports);

/* A driver that delivers the packets that a target makes up, and drops what it is given. A device
 * with no name opens no path, and no path connects to an empty name. */
#pragma once

#include "fuzz/targets.h"
#include "transport/rdma/link.h"

#define RECORD(kind, size) ((uint64_t)(kind) << 32 | (size))

extern const struct nic_driver fake_driver;

/* The link's nic gets these bytes behind the link's token. They are taken by the owner's polls, or
 * while it is `away` as the tick would take them. */
void fake_nic_deliver(struct nic_link *link, struct cursor packet, bool fails, bool away);

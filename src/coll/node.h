/* Collectives among the members on one host, directly in shared memory. See docs/on-node.md. */
#pragma once

#include "coll/call.h"

/* For a call that is planned and not yet signed: takes it over if it can run on the node. It may
 * change the call's choice of plan, to one that gives the same bits. Fails only without memory. */
weft_status node_adopt(struct call *call);
/* As the team is freed. Takes NULL. */
void node_free(struct node *node);

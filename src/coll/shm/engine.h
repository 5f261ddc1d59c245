/* Collectives among the members on one host, directly in shared memory. See docs/on-node.md. */
#pragma once

#include "coll/team/call.h"

/* For a call that is planned and not yet signed: takes it over if it can run on the node. It may
 * change the call's choice of plan, to one that gives the same bits. Fails only without memory. */
weft_status node_adopt(struct call *call);
/* As the team is freed. Takes NULL. */
void node_free(struct node *node);

/* The arguments of a short form, but for its count and buffers. 0 if they are out of range. */
static inline uint64_t node_key(weft_collective_kind kind, weft_type type, weft_reduction reduction,
                                int root) {
    if (((unsigned)kind | (unsigned)type | (unsigned)reduction) > UINT8_MAX)
        return 0;
    return (uint64_t)(uint32_t)root << 32 | (unsigned)reduction << 16 | (unsigned)type << 8 | kind;
}

/* A short cut for a call that is waited for, with the worker not held. If a recent call of one
 * round had these arguments, it runs again, and this gives what its post does. Otherwise
 * WEFT_AGAIN, and the op, which may be NULL, is untouched. */
weft_status node_repeat(weft_team *team, uint64_t key, uint64_t count, const void *in, void *out,
                        weft_op *op);

/* A body that the sender's NIC writes in place. The receiver registers a piece and grants it, and
 * the sender answers each grant once. So registration overlaps the transfer, rails share it by
 * their speed, and either side can end early with no word from the other. */
#pragma once

#include "proto/xfer/nic_lanes.h"

enum { GRANTED_MIN = 64 << 10 }; /* below it, copies cost less than a further round trip */

/* The receiver's side. Offsets are those of the body. */
struct grants {
    struct list open;
    uint64_t next, end;
    uint64_t again; /* the first piece that has failed, or `end` */
    bool refused;
};

enum granting {
    GRANTING_WAITS,   /* for room on a rail: ask again */
    GRANTING_OUT,     /* for answers: ask again after one */
    GRANTING_DONE,    /* all has arrived */
    GRANTING_REFUSED, /* nothing is open, and the body has to be streamed */
};

void grants_start(struct grants *grants, uint64_t from, uint64_t size);
/* Grants what it can for the send `id`. Offset 0 of the body would lie at the address `origin`. */
enum granting grants_advance(struct op *op, struct grants *grants, uint64_t id, uintptr_t origin);
void grants_on_written(struct op *op, struct grants *grants, const struct control *frame);
/* Afterwards nothing more is written. */
void grants_recall(struct grants *grants);

/* The sender's side: serves a FRAME_GRANT, as one of the op's `*writes` jobs. */
void grant_serve(struct op *op, unsigned *writes, const struct control *frame);

/* Zero copy over NICs. Beside its link, a peer has a rail for each pair of devices: a path of its
 * own for reads, writes and atomics, made by frames when it is first wanted.
 *
 * Closing a path is the only way to stop a NIC, and a stale key breaks one. So a rail may go down
 * at any time, and is taken down to end an op early. Its work then fails, and goes again on another
 * rail or as frames. The link is never harmed. */
#pragma once

#include "core/op.h"
#include "core/wire.h"
#include "proto/xfer/mr_cache.h"

enum { BOUNCE_SIZE = 4096, BOUNCE_SLOTS = 64 };

/* A worker's nic on one device. */
struct port {
    struct list node;
    weft_worker *worker;
    struct nic_device *device;
    struct nic *nic; /* NULL until it is needed, and after a reset */
    struct pins pins;
    struct list rails; /* that have a path */
    unsigned pieces;   /* under way on them */
    bool watched;
    char *bounce;
    struct pin *bounce_pin;
    uint64_t bounce_taken; /* a bit for each slot */
};

/* What is under way on a rail, and how fast such pieces have lately been. */
struct gauge {
    uint64_t bytes, count;
    uint64_t since, timed_bytes, timed_ns;
};

enum flow { FLOW_JOBS, FLOW_GRANTS, FLOWS };

struct rail {
    weft_peer *peer;
    struct port *port;
    struct nic_path *path;
    struct list in_port, in_stalled; /* the second also for the list of failed ones */
    uint8_t index;
    uint16_t epoch; /* how often it has gone down, which both sides count alike */
    bool connected, ready;
    bool broken; /* it cannot be made */
    unsigned failures;
    uint64_t retry_at;
    struct gauge gauges[FLOWS];
    struct list jobs;
    struct nic_work *unposted, **unposted_end;
    struct map leases; /* by key: what we know of the peer's regions */
    struct map lent;   /* the keys of ours that it knows */
    uint32_t name_size;
    uint8_t name[NIC_NAME_MAX + 40]; /* of the peer's path, as it arrives */
};

struct rails {
    unsigned count;
    /* Rails that went down under accesses, and whose other end may still be open. A write that is
     * held up in the network could land there after a later one, so puts wait. */
    unsigned cuts;
    struct rail each[];
};

/* One read, write or atomic. */
struct job {
    struct nic_work work;
    struct list node;
    struct rail *rail;
    struct op *op;   /* NULL for a probe */
    unsigned *count; /* the op's, of its jobs */
    /* In progress, once the NIC is done with it and it is counted no more. Not after a recall. */
    void (*done)(struct job *job);
    bool failed;
    struct pin *pin;
    char *bounced;     /* the caller's bytes, if the work has a slot in their place */
    uint64_t notes[2]; /* the op's */
};

/* Whether a NIC may be given this buffer. */
static inline bool rdma_suits(const struct span *span) {
    return !span->layout || (span_device(span) && span_device(span)->direct && !span->shape);
}

/* The rails of a connected peer, or NULL if it has none. */
struct rails *rails_of(weft_peer *peer);
/* Whether it is ready. If not, this starts making it, unless it has lately failed. */
bool rail_want(struct rail *rail, bool however_lately);
/* A bit for each rail that is ready, after wanting all. */
unsigned rails_ready(weft_peer *peer);
/* Of these rails, the one that would end a piece first; NULL if that one has no room yet. The piece
 * is the start of `*size` bytes, and is cut to fit. */
struct rail *rails_choose(weft_peer *peer, unsigned among, enum flow flow, uint64_t *size);
void rail_load(struct rail *rail, enum flow flow, uint64_t size);
void rail_unload(struct rail *rail, enum flow flow, uint64_t size, bool arrived);
/* Once it returns, neither NIC touches our memory for this rail's pieces. */
void rail_down(struct rail *rail);

/* How frames name a rail in its present epoch. It takes 24 bits. */
static inline uint64_t rail_word(const struct rail *rail) {
    return rail->index | (uint64_t)rail->epoch << 8;
}

/* NULL if that epoch is over, or if there is no such rail, which ends the peer. */
struct rail *rail_named(weft_peer *peer, uint64_t word);

/* A job for the caller to fill in and then to queue, or NULL with a sentence. With `bounce` it uses
 * a slot, for which rail_can_bounce() must have held. Otherwise it takes over `pin`, or pins. */
struct job *job_new(struct rail *rail, enum nic_verb verb, char *bytes, size_t size,
                    struct pin *pin, bool bounce);
/* WEFT_AGAIN while all slots are taken. */
weft_status rail_can_bounce(struct rail *rail);
void job_queue(struct job *job);
/* Posts all that has been queued. */
void rails_post(weft_peer *peer);
COLD void jobs_recall_slowly(weft_peer *peer, const unsigned *count);

/* Before an op ends: stops its jobs, if it has any. */
static inline void jobs_recall(weft_peer *peer, const unsigned *count) {
    if (UNLIKELY(*count))
        jobs_recall_slowly(peer, count);
}

void rdma_on_path(weft_peer *peer, const struct control *frame);
/* For a peer that has rails, once its ops have ended. */
void rails_close(weft_peer *peer);
/* For a worker that has ports, once its peers have ended. */
void ports_close(weft_worker *worker);

/* In proto/rma/nic.c. */
void leases_drop(struct rail *rail);
void leases_recall(struct pins *pins, uint64_t key);

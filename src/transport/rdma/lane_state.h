/* The inside of RDMA lanes, for lane.c, lane_work.c and rkey.c.
 *
 * Lanes use the devices and the drivers of the NIC link, but have queues of their own. The link's
 * are also polled by the async thread, under a lock. And where a driver cannot sever one path, all
 * of a nic is closed to stop a lane, which the link must survive. */
#pragma once

#include "transport/rdma/lanes.h"
#include "transport/rdma/mr_cache.h"
#include "transport/striper.h"

_Static_assert((int)RDMA_LANES_MAX == (int)NIC_DEVICES_MAX, "each device can have a lane");

enum { BOUNCE_SIZE = 4096, BOUNCE_SLOTS = 64, PATH_NAME_PART = 40 };

/* A control message's first word has the lane (8 bits), its epoch (16), one of these (8), and a
 * value (32). */
enum lane_control {
    CONTROL_NAME, /* value: the size of a path's name; then a part of it */
    CONTROL_CONNECTED,
    CONTROL_DOWN,
    CONTROL_BROKEN,
    CONTROL_CUT, /* as CONTROL_DOWN, and answered in any epoch by the next */
    CONTROL_STOPPED,
    CONTROL_RKEY_REQUEST, /* a region's key */
    CONTROL_RKEY,         /* value: flags | access; key, length, first, address, rkey */
    CONTROL_RKEY_REVOKED, /* a region's key */
};

struct rdma_worker {
    struct rdma_worker_args args;
    struct list ports;
    struct list ended;   /* work requests that are yet to be reported */
    struct list stalled; /* lanes whose driver had no room */
    struct list failed;  /* lanes that are to be taken down */
};

/* What a worker's lanes on one device share. */
struct lane_port {
    struct list node;
    struct rdma_worker *worker;
    struct nic_device *device;
    struct nic *nic; /* NULL until it is needed, and after a reset */
    struct mr_cache mr_cache;
    struct list lanes;            /* that have a path */
    unsigned requests, exposures; /* on them */
    bool watched;
    char *bounce;
    struct mr *bounce_mr;
    uint64_t bounce_taken; /* a bit for each slot */
};

struct rdma_lane {
    struct rdma_lanes *lanes;
    struct lane_port *port;
    struct nic_path *path;
    struct list in_port;
    struct list in_worker; /* in `stalled` or `failed` */
    uint8_t index;
    uint16_t epoch; /* how often it has gone down, which both sides count alike */
    bool connected, ready;
    bool broken; /* it cannot be made */
    unsigned failures;
    uint64_t retry_at;
    struct stripe_path stripe;
    uint64_t arrived; /* bytes that this poll has yet to report to the striper */
    struct list requests;
    unsigned request_count;
    struct nic_work *unposted, **unposted_end;
    unsigned exposures;
    struct map rkeys;    /* by a region's key: its struct rdma_remote_region */
    struct map exported; /* the keys of our regions for which the peer has an rkey */
    uint32_t name_size;
    uint8_t name[NIC_NAME_MAX + PATH_NAME_PART]; /* of the peer's path, as it arrives */
};

struct rdma_lanes {
    struct rdma_worker *worker;
    struct notes *notes;
    void *owner;
    unsigned count;
    unsigned cuts; /* CONTROL_CUT messages that have not been answered: see rdma_may_write() */
    struct stripe_path *stripes[RDMA_LANES_MAX]; /* those of `each` */
    struct rdma_lane each[];
};

static inline uint64_t lanes_now(const struct rdma_lanes *lanes) {
    struct transport_set *transports = lanes->worker->args.transports;
    return transports->ops->now(transports);
}

static inline void lanes_note_activity(const struct rdma_lanes *lanes) {
    lanes->worker->args.hooks->activity(lanes->owner);
}

/* ---- lane.c ---- */

/* `words` is NULL, or the RDMA_CONTROL_WORDS - 1 that follow the first. */
void lane_send(struct rdma_lane *lane, enum lane_control kind, uint32_t value,
               const uint64_t *words);
/* Whether it is ready. If not, this starts to wire it up, unless it has lately failed. */
bool lane_want(struct rdma_lane *lane, bool however_lately);
/* Once it returns, neither NIC touches our memory on behalf of this lane. */
void lane_take_down(struct rdma_lane *lane);
/* Begins or stops waking the worker for the port's events. */
void lane_port_watch(struct lane_port *port, bool on);

/* ---- lane_work.c ---- */

/* Posts an empty write, whose success makes the lane ready. False without memory. */
bool lane_probe(struct rdma_lane *lane);
/* Ends the requests that the driver was never given. */
void lane_fail_unposted(struct rdma_lane *lane);
/* Ends a list of requests, which a nic that has been closed will never report. */
void lane_fail_requests(struct list *requests);
/* Polls the driver, and returns how many events there were. It takes no lane down. */
unsigned lane_port_poll(struct lane_port *port);

/* ---- rkey.c ---- */

void rkey_on_control(struct rdma_lane *lane, enum lane_control kind, const uint64_t *words);
/* The hook of a port's MR cache: tells the peers that have an rkey for this region. */
void rkey_on_region_removed(struct mr_cache *cache, uint64_t key);
void rkeys_drop(struct rdma_lane *lane);

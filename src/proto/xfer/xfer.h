/* The one way to move a large body without frames: a copy between a local buffer and a remote
 * descriptor, in either direction. Rendezvous, put, get and batches ask xfer_choose() for a path,
 * give their bytes to xfer_add() in parts, and call xfer_post(). What no path takes, or a path
 * fails on, they send as frames, by peer_send_body(). */
#pragma once

#include "core/peer.h"
#include "proto/xfer/gpu_ipc.h"
#include "transport/rdma/lanes.h"

/* ---- The choice of a path, in choose.c ---- */

/* They are bits, so that the paths on which remote memory is offered make a set. */
enum xfer_path { XFER_FRAMES = 0, XFER_GPU_IPC = 1 << 0, XFER_CMA = 1 << 1, XFER_NIC = 1 << 2 };

enum xfer_use { XFER_MESSAGE, XFER_PUT, XFER_GET, XFER_BATCH, XFER_USES };

/* While its target polls, no access whose first piece is smaller goes by CMA. */
enum { XFER_CMA_PIECE_MIN = 4096 };

/* The best of the `offered` paths that the link has, and that suits this buffer. The body has
 * `pieces` pieces, and this one `size` bytes. */
enum xfer_path xfer_choose(const weft_peer *peer, enum xfer_use use, const struct span *local,
                           uint64_t size, uint64_t pieces, unsigned offered);

/* Whether an access with this buffer can go by CMA, as it does while its target is away. */
bool xfer_cma_allowed(const weft_peer *peer, const struct span *local);

/* Between local peers a message goes by CMA or through the ring. Each pair times each path on its
 * own messages now and then, and keeps to the fastest. This is one message's part in that. */
struct xfer_trial {
    uint64_t start; /* 0 if it is not timed */
    enum path path;
};

/* Sets the trial's path. False if the message has to wait, because a timed one runs alone. */
bool xfer_trial_begin(weft_peer *peer, uint64_t size, struct xfer_trial *trial);
/* For one that was timed and has arrived. */
void xfer_trial_record(weft_peer *peer, uint64_t size, const struct xfer_trial *trial);

/* The same for puts or for gets that xfer_choose() would give to CMA, each with their own
 * `classes`. Only one that is `alone` on its link is timed. */
struct xfer_trial xfer_access_trial_begin(weft_peer *peer, struct trials classes[SIZE_CLASSES],
                                          uint64_t size, bool alone);
/* For one that was timed, and has become complete on its path. */
void xfer_access_trial_record(weft_peer *peer, struct trials classes[SIZE_CLASSES], uint64_t size,
                              const struct xfer_trial *trial);

/* ---- Copies, in copy.c ---- */

/* Where a part begins in the peer's memory. Only the path's own member counts. */
struct xfer_remote {
    uint64_t address;              /* XFER_CMA */
    const struct shared_body *gpu; /* XFER_GPU_IPC, which only reads: `offset` bytes into this */
    uint64_t offset;
    struct rdma_target nic;
};

enum { XFER_IOVECS = 32 };

/* Parts that go by CMA in one system call. The first entry of each list stays empty. */
struct xfer_gather {
    struct iovec *remote; /* the caller's, which is as long as `local` */
    struct iovec local[1 + XFER_IOVECS];
    size_t count;
    uint64_t bytes, copied; /* that are in the lists, and that earlier posts have moved */
};

/* One turn of a copy. It lives on the stack. */
struct xfer {
    struct op *op; /* whose span is the local side, or for a batch of the same kind */
    enum xfer_path path;
    enum xfer_use use;
    bool write;
    /* XFER_NIC ends later. Once the last of these requests has, the op is pushed. */
    struct rdma_copy *requests;
    struct xfer_gather *gather; /* with it, XFER_CMA copies in xfer_post() */
    uint64_t span_offset; /* XFER_GPU_IPC takes any layout, so this stands for the local address */
};

/* Copies, or begins to copy, the first of `*size` bytes at `local`, and says how many. WEFT_AGAIN
 * while there is no room. After an error, only frames will do. A failed request of a NIC leaves its
 * `position` in `requests`. */
weft_status xfer_add(struct xfer *xfer, char *local, const struct xfer_remote *remote,
                     uint64_t *size, struct rdma_position position);
/* Sends off what has been added. That makes room in a `gather`, and only with one can it fail, as
 * the link's copy() does. */
weft_status xfer_post(struct xfer *xfer);

/* The resume() of a request that an access makes by itself: an atomic. */
void xfer_resume_access(void *op);

/* Before an op ends: afterwards no NIC touches its buffer. */
static inline void xfer_abort(weft_peer *peer, struct rdma_copy *requests) {
    if (UNLIKELY(requests->pending))
        rdma_copy_abort(peer->rdma_lanes, requests);
}

/* ---- A peer's RDMA lanes, in lanes.c ---- */

/* Those of a connected peer, made at the first call; or NULL if it has none. */
struct rdma_lanes *xfer_lanes(weft_peer *peer);
/* rdma_lanes_ready(), or 0. */
unsigned xfer_lanes_ready(weft_peer *peer);
void xfer_on_lane_control(weft_peer *peer, const struct control *frame);
/* Once its ops have ended. */
void xfer_end_peer(weft_peer *peer);
/* Once its peers have ended. */
void xfer_close_worker(weft_worker *worker);

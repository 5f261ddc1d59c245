/* One-sided communication: a peer's memory, named by a region's key and an offset from its start.
 *
 * A local peer maps a region that Weft allocated, and then needs nothing of its owner. Nor does a
 * NIC with RDMA. Nor, where the kernel allows CMA, do a local peer's gets and puts on other memory,
 * except aligned puts of 4 or 8 bytes. Every other access is carried out by the target's worker,
 * inside its progress.
 *
 * Accesses take effect in any order, except that atomics on one region keep theirs, and that a
 * fence separates those before it from those after. An access that the region does not allow fails
 * with WEFT_ERR_DENIED. If its op has ended by then, the next flush reports that. Mapped memory is
 * no exception to a peer's end: an access that begins after it fails. */
#ifndef WEFT_RMA_H
#define WEFT_RMA_H

#include <weft/message.h>

/* ---- Regions: memory that the peers of all workers of a context can reach by its key ---- */

typedef struct weft_region weft_region;

enum {
    WEFT_ALLOCATE = 1 << 20,    /* Weft provides the memory, zeroed and aligned to a page */
    WEFT_CHOSEN_KEY = 1 << 21,  /* use `key`, which may be 0; otherwise the key is random */
    WEFT_DENY_READ = 1 << 22,   /* no gets, and no atomics that fetch */
    WEFT_DENY_WRITE = 1 << 23,  /* no puts, and no atomics but WEFT_ATOMIC_READ */
    WEFT_BY_ADDRESS = 1 << 25,  /* its offsets are the owner's addresses; not with WEFT_ALLOCATE */
    WEFT_NIC_ATOMICS = 1 << 26, /* one NIC does all its atomics, each of which has this flag too */
    /* An aligned put of 4 or 8 bytes need not be a single store. From a local peer, it then needs
     * no progress of the owner's, like any other put. */
    WEFT_ANY_STORES = 1 << 29
};

/* As the length of a region with a NULL base: the whole process, with addresses as offsets. */
#define WEFT_ALL_MEMORY UINT64_MAX

typedef struct weft_region_args {
    size_t size;
    uint64_t flags; /* any of the above */
    void *base;     /* with WEFT_ALLOCATE: NULL, or a free address at which to put the memory */
    uint64_t length;
    uint64_t key;
    /* With WEFT_ALLOCATE, WEFT_MEMORY_CUDA asks for memory on the calling thread's device. */
    weft_memory memory;
    uint32_t reserved;
} weft_region_args;

/* The caller's own memory must last until the region is closed. WEFT_ERR_INVALID: the chosen key is
 * in use. */
WEFT_API WEFT_CHECKED weft_status weft_region_open(weft_context *context,
                                                   const weft_region_args *args,
                                                   weft_region **region);
/* Once it returns, nothing touches the memory, and the key is refused. What Weft allocated is
 * freed. */
WEFT_API void weft_region_close(weft_region *region);
/* The same, but what Weft allocated keeps its address and contents, as the caller's own memory,
 * until weft_region_close(). The key is free for another region. */
WEFT_API void weft_region_revoke(weft_region *region);
/* They give NULL and 0 for NULL. */
WEFT_API void *weft_region_base(const weft_region *region);
WEFT_API uint64_t weft_region_key(const weft_region *region);

/* ---- Put and get ---- */

/* An active message that the target gets once the data is in place, or has been read, and never
 * after a refusal. Its handler finds these bytes in the envelope's `header`. */
typedef struct weft_notice {
    uint64_t id; /* see weft_am_handle() */
    const void *bytes;
    uint64_t length; /* at most WEFT_MAX_HEADER */
} weft_notice;

enum {
    /* A fence before the access, which also holds it until the peer's worker has the messages whose
     * sends have ended. */
    WEFT_AFTER_SENDS = 1 << 5
};

typedef struct weft_rma_args {
    size_t size;
    /* WEFT_AFTER_SENDS; and WEFT_NOW, which takes no notice, or WEFT_DELIVERED. Without the latter,
     * a put ends when its buffer can be reused. */
    uint64_t flags;
    weft_buffer buffer; /* the local side; the remote side is contiguous */
    uint64_t key;
    uint64_t offset;
    const weft_notice *notice; /* or NULL; the struct is read only during the call */
} weft_rma_args;

WEFT_API WEFT_CHECKED weft_status weft_put(weft_peer *to, const void *buffer, uint64_t length,
                                           uint64_t key, uint64_t offset, weft_op *op);
WEFT_API WEFT_CHECKED weft_status weft_put_with(weft_peer *to, const weft_rma_args *args,
                                                weft_op *op);
WEFT_API WEFT_CHECKED weft_status weft_get(weft_peer *from, void *buffer, uint64_t length,
                                           uint64_t key, uint64_t offset, weft_op *op);
WEFT_API WEFT_CHECKED weft_status weft_get_with(weft_peer *from, const weft_rma_args *args,
                                                weft_op *op);

/* Gives a pointer to a region that a local peer had Weft allocate, and its length unless that is
 * NULL. Otherwise WEFT_ERR_UNSUPPORTED. It stays valid until weft_unmap(), or until the peer has
 * ended and its last handle is released. */
WEFT_API WEFT_CHECKED weft_status weft_map(weft_peer *peer, uint64_t key, void **base,
                                           uint64_t *length, weft_op *op);
/* Once for each weft_map() that succeeded, with the pointer that it gave. */
WEFT_API void weft_unmap(weft_peer *peer, void *base);

/* ---- Order and completion. `peer` is NULL for all peers of the worker. ---- */

/* What was posted to a peer before takes effect before what is posted to it after. Never waits. */
WEFT_API WEFT_CHECKED weft_status weft_fence(weft_worker *worker, weft_peer *peer);
/* Ends when every access posted before is visible at its target, or has brought its data. */
WEFT_API WEFT_CHECKED weft_status weft_flush(weft_worker *worker, weft_peer *peer, weft_op *op);
/* A flush of this peer, and then the notice if the flush succeeded. */
WEFT_API WEFT_CHECKED weft_status weft_notify(weft_peer *to, const weft_notice *notice,
                                              weft_op *op);

/* ---- Atomics, on elements that are aligned to their size ---- */

typedef enum weft_atomic_kind {
    WEFT_ATOMIC_ADD = 1,
    WEFT_ATOMIC_AND, /* this and the next two are for integers only */
    WEFT_ATOMIC_OR,
    WEFT_ATOMIC_XOR,
    WEFT_ATOMIC_MIN,
    WEFT_ATOMIC_MAX,
    WEFT_ATOMIC_SWAP,
    WEFT_ATOMIC_COMPARE_SWAP, /* stores the operand if the bits are those of `compare` */
    WEFT_ATOMIC_READ          /* takes no operand */
} weft_atomic_kind;

typedef struct weft_atomic_args {
    size_t size;
    uint64_t flags; /* WEFT_NOW, WEFT_DELIVERED or WEFT_NIC_ATOMICS */
    weft_atomic_kind kind;
    weft_type type; /* WEFT_I32, WEFT_U32, WEFT_I64, WEFT_U64, WEFT_F32 or WEFT_F64 */
    uint64_t count; /* each element is atomic by itself */
    const void *operand;
    const void *compare;
    void *old; /* gets the values from before; NULL not to fetch */
    uint64_t key;
    uint64_t offset;
} weft_atomic_args;

/* On one WEFT_U64. `old` is NULL not to fetch. A compare-and-swap compares with `*old`. */
WEFT_API WEFT_CHECKED weft_status weft_atomic(weft_peer *to, weft_atomic_kind kind,
                                              uint64_t operand, uint64_t *old, uint64_t key,
                                              uint64_t offset, weft_op *op);
WEFT_API WEFT_CHECKED weft_status weft_atomic_with(weft_peer *to, const weft_atomic_args *args,
                                                   weft_op *op);

/* ---- Batches: many pieces, prepared once and posted as one op, by any worker to any peer ---- */

typedef struct weft_batch weft_batch;

/* One piece, or with a `count` above 1, that many, each a stride further on than the last. */
typedef struct weft_pieces {
    void *local;
    uint64_t key;
    uint64_t offset;
    uint64_t length; /* of each */
    uint64_t count;  /* 0 means 1 */
    int64_t local_stride, remote_stride;
} weft_pieces;

typedef struct weft_batch_args {
    size_t size;
    uint64_t flags; /* WEFT_DELIVERED */
    /* The pieces to move, numbered from 0 through the whole batch. NULL for all of them. */
    const uint64_t *picks;
    uint64_t pick_count;
    /* To pair pieces anew: the key and offset of the nth come from piece `remote_picks[n]` of
     * `remote_batch`, which has the same length. Either may be NULL, for that of the local side. */
    const uint64_t *remote_picks;
    weft_batch *remote_batch;
    const weft_notice *notice; /* as in weft_rma_args */
    void *stream;              /* as in weft_buffer */
} weft_batch_args;

/* Copies the list, but not the memory that it points to. Workers may share a batch. */
WEFT_API WEFT_CHECKED weft_status weft_batch_open(const weft_pieces *list, size_t count,
                                                  weft_batch **batch);
/* Pending ops keep what they need of it. */
WEFT_API void weft_batch_close(weft_batch *batch);
/* `args` may be NULL. After a refusal, any of the other pieces may have been moved. */
WEFT_API WEFT_CHECKED weft_status weft_batch_put(weft_peer *to, weft_batch *batch,
                                                 const weft_batch_args *args, weft_op *op);
WEFT_API WEFT_CHECKED weft_status weft_batch_get(weft_peer *from, weft_batch *batch,
                                                 const weft_batch_args *args, weft_op *op);

#endif

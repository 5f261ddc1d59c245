/* Accesses by CMA to a local peer's own memory, which need no progress of the owner's.
 *
 * The owner lists such regions in a shared table, and origins check keys, bounds and rights there.
 * The token that fetches the table lies in the owner's private memory, so only a process that the
 * kernel lets read all of that memory learns the keys.
 *
 * An origin copies while it holds a slot, in which it keeps the iovecs that it gives the kernel. To
 * close a region, the owner makes the first of them invalid. So even an origin that was stopped
 * between its check and its system call touches nothing. */
#pragma once

#include "proto/rma/region.h"
#include "proto/xfer/xfer.h"

#define PATH_CMA_ACCESSES "direct accesses"

/* A region that finds no entry within CMA_PROBES of its own, or an origin no slot, uses frames. */
enum { CMA_ENTRIES = 4096, CMA_PROBES = 32, CMA_ORIGINS = 256 };

struct cma_entry {
    _Alignas(64) _Atomic uint64_t serial; /* 0 while it is free, and never the same twice */
    _Atomic uint64_t key, base, length, denied, first;
    _Atomic uint64_t users; /* at least as many as hold a slot for it */
};

struct cma_origin_slot {
    APART _Atomic uint64_t thread; /* its thread_id(), or 0 while the slot is free */
    _Atomic uint64_t serial;       /* of the entry that it accesses */
    _Atomic uint8_t landed;        /* the system call that does a claimed write sets it */
    struct iovec iovecs[1 + XFER_IOVECS];
};

struct cma_table {
    uint64_t address; /* where the owner has it */
    struct cma_entry entries[CMA_ENTRIES];
    struct cma_origin_slot slots[CMA_ORIGINS];
};

/* ---- The owner, in cma_owner.c ---- */

/* With the regions' lock held, for a context that has a directory. It does what it can. */
void cma_list_region(weft_region *region);
/* With the lock held. */
void cma_unlist_region(weft_region *region);
/* After that, without the lock: waits until no origin can touch the region. */
void cma_await_origins(const weft_region *region);
/* For a claim that an origin holds as `word`: waits until its copy is over or cannot begin.
 * Returns whether it has been made. */
bool cma_await_claim(weft_context *context, const _Atomic uint64_t *claim, uint64_t word);
void cma_table_free(struct regions *regions);

/* ---- The origin, in cma_origin.c ---- */

/* A peer's part. All zeros at first. */
struct cma_origin {
    enum { CMA_UNTRIED, CMA_FETCHING, CMA_READY, CMA_REFUSED } state;
    struct cma_table *table;
    uint64_t table_size;
    uint32_t pid_namespace; /* ours */
    unsigned attempts;      /* at claims */
    int fd;
    weft_op fetch;
};

struct range;
struct walk;

/* For a peer with a directory. WEFT_AGAIN while the table is on its way, and WEFT_ERR_UNSUPPORTED
 * if there is none. The functions below need it. */
weft_status cma_get_table(struct rma *rma);
bool cma_lists(const struct rma *rma, uint64_t key);
/* Copies pieces of one key of a put or get from `walk` on, and moves that past them. False if it
 * finished none: the piece has to go by frames, which also tell of any refusal. */
bool cma_copy_pieces(struct op *op, struct walk *walk);
/* Claims and does the range that `word` stands for: `size` bytes from `inside` on. False if it
 * cannot, or the link's `write_claim` is no longer that word. */
bool cma_write_claimed(struct rma *rma, uint64_t word, const struct range *range, uint64_t inside,
                       const void *bytes, size_t size);
void cma_origin_drop(struct cma_origin *origin);

/* The origin's side of accesses by CMA. It copies inside the call, as it does to mapped memory. */
#include "base/fd.h"
#include "base/process.h"
#include "mem/segment.h"
#include "proto/rma/state.h"

/* ---- The table ---- */

static void refuse(struct rma *rma, const char *why) {
    rma->cma.state = CMA_REFUSED;
    notes_fall_back(&rma->peer->notes, PATH_CMA_ACCESSES, "%s, so accesses need its progress", why);
}

static void start_fetch(struct rma *rma, uint64_t token_address) {
    struct link *link = rma->peer->link;
    uint64_t token;
    if (!link->ops->read(link, &token, token_address, sizeof token)) {
        refuse(rma, "its memory cannot be read");
        return;
    }
    rma->cma.state = CMA_FETCHING;
    (void)peer_fetch(rma->peer, token, &rma->cma.fd, &rma->cma.fetch);
    rma->peer->worker->work++;
}

static void finish_fetch(struct rma *rma) {
    struct cma_origin *origin = &rma->cma;
    weft_status status = weft_test(&origin->fetch);
    origin->table_size = sizeof *origin->table;
    if (status == WEFT_OK)
        status = segment_map(origin->fd, (void **)&origin->table, &origin->table_size);
    fd_close(&origin->fd);
    origin->state = CMA_READY;
    origin->pid_namespace = process_pid_namespace();
    if (status != WEFT_OK)
        refuse(rma, weft_last_error());
}

/* The owner's async thread hands it over, once. */
weft_status cma_get_table(struct rma *rma) {
    struct cma_origin *origin = &rma->cma;
    uint64_t token_address = rma->directory->cma_token_address;
    if (origin->state == CMA_UNTRIED && !xfer_cma_allowed(rma->peer, &(struct span){0}))
        origin->state = CMA_REFUSED;
    if (origin->state == CMA_UNTRIED && token_address)
        start_fetch(rma, token_address);
    if (origin->state == CMA_FETCHING && origin->fetch.status != WEFT_PENDING)
        finish_fetch(rma);
    return origin->state == CMA_READY      ? WEFT_OK
           : origin->state == CMA_FETCHING ? WEFT_AGAIN
                                           : WEFT_ERR_UNSUPPORTED;
}

void cma_origin_drop(struct cma_origin *origin) {
    if (origin->state == CMA_FETCHING)
        fd_close(&origin->fd);
    segment_unmap(origin->table, origin->table_size);
    origin->table = NULL;
    origin->state = CMA_REFUSED;
}

/* ---- Entering a region ---- */

/* A region that stays open, or else bars our copies, until leave(). */
struct entered {
    struct cma_entry *entry;
    struct cma_origin_slot *slot;
    struct extent extent;
};

static struct cma_entry *find_entry(struct cma_table *table, uint64_t key, uint64_t *serial) {
    for (uint64_t probe = 0; probe < CMA_PROBES; probe++) {
        struct cma_entry *entry = &table->entries[(hash_u64(key) + probe) % CMA_ENTRIES];
        *serial = entry->serial;
        if (*serial && entry->key == key)
            return entry;
    }
    return NULL;
}

bool cma_lists(const struct rma *rma, uint64_t key) {
    uint64_t serial;
    return find_entry(rma->cma.table, key, &serial);
}

static struct cma_origin_slot *take_slot(struct cma_origin *origin) {
    uint64_t thread = thread_id(origin->pid_namespace);
    for (uint64_t probe = 0; probe < CMA_ORIGINS; probe++) {
        struct cma_origin_slot *slot = &origin->table->slots[(thread + probe) % CMA_ORIGINS];
        uint64_t nobody = 0;
        if (atomic_compare_exchange_strong(&slot->thread, &nobody, thread))
            return slot;
    }
    return NULL;
}

static void leave(const struct entered *entered) {
    entered->slot->serial = 0;
    entered->slot->thread = 0;
    entered->entry->users--;
}

static bool enter(struct cma_origin *origin, uint64_t key, struct entered *entered) {
    uint64_t serial;
    struct cma_entry *entry = find_entry(origin->table, key, &serial);
    struct cma_origin_slot *slot = entry ? take_slot(origin) : NULL;
    if (!slot)
        return false;
    *entered =
        (struct entered){entry, slot, {entry->base, entry->length, entry->denied, entry->first}};
    slot->iovecs[0] = (struct iovec){0};
    /* These pair with their opposites in cma_await_origins(). The last also shows that the extent
     * is that of one region. */
    slot->serial = serial;
    entry->users++;
    if (entry->serial == serial)
        return true;
    leave(entered);
    return false;
}

/* ---- Copying ---- */

/* The kernel does not promise to write a word in one store, which a flag needs. */
static bool may_copy(const struct extent *extent, const struct range *range, bool write) {
    if (extent_check(extent, range->offset, range->length, write ? TO_WRITE : TO_READ))
        return false;
    bool word = (range->length == 4 || range->length == 8) &&
                (uintptr_t)extent_at(extent, range->offset) % range->length == 0;
    return !(write && word) || (extent->denied & WEFT_ANY_STORES);
}

static weft_status add(struct xfer *xfer, char *local, const void *remote, uint64_t *size) {
    return xfer_add(xfer, local, &(struct xfer_remote){.address = (uintptr_t)remote}, size,
                    (struct rdma_position){0});
}

/* Goes as far as the pieces have this key and are allowed. `done` follows the pieces that have been
 * copied. */
static weft_status copy_run(struct xfer *xfer, uint64_t key, const struct extent *extent,
                            struct walk *done) {
    struct access *access = access_of(xfer->op);
    struct walk walk = *done;
    weft_status status = WEFT_OK;
    while (status == WEFT_OK && walk.piece < access->pieces) {
        struct piece piece = access_piece(xfer->op, &walk);
        struct range *range = &piece.range;
        if (range->key != key || !may_copy(extent, range, xfer->write))
            break;
        uint64_t size = range->length - walk.inside;
        if (size)
            status = add(xfer, piece.local + walk.inside,
                         extent_at(extent, range->offset + walk.inside), &size);
        if (status == WEFT_OK)
            walk_advance(&walk, &piece, size);
        else if (status == WEFT_AGAIN && (status = xfer_post(xfer)) == WEFT_OK &&
                 walk.piece > done->piece)
            *done = (struct walk){.piece = walk.piece};
    }
    if (status == WEFT_OK && (status = xfer_post(xfer)) == WEFT_OK)
        *done = walk;
    return status;
}

/* For one piece whose local side is not contiguous. */
static weft_status copy_packed(struct xfer *xfer, const struct extent *extent, struct walk *done) {
    enum { PACKED_MAX = 64 << 10 };
    struct op *op = xfer->op;
    struct range range = access_piece(op, done).range;
    char *packed = may_copy(extent, &range, xfer->write) ? malloc(PACKED_MAX) : NULL;
    weft_status status = packed ? WEFT_OK : WEFT_ERR_SYSTEM;
    for (uint64_t at = done->inside; status == WEFT_OK && at < range.length; at += PACKED_MAX) {
        uint64_t size = min_u64(range.length - at, PACKED_MAX);
        if (xfer->write)
            span_pack(&op->span, at, packed, size);
        if ((status = add(xfer, packed, extent_at(extent, range.offset + at), &size)) == WEFT_OK)
            status = xfer_post(xfer);
        if (status == WEFT_OK && !xfer->write)
            span_unpack(&op->span, at, packed, size);
    }
    free(packed);
    if (status == WEFT_OK)
        *done = (struct walk){.piece = 1};
    return status;
}

static void account(struct rma *rma, weft_status status, bool write, uint64_t copied) {
    if (status == WEFT_ERR_UNSUPPORTED)
        refuse(rma, weft_last_error());
    if (copied)
        notes_count(&rma->peer->notes, PATH_CMA_ACCESSES, copied);
    if (copied && write)
        rma_mark_written(rma);
}

bool cma_copy_pieces(struct op *op, struct walk *walk) {
    struct access *access = access_of(op);
    struct rma *rma = op->peer->rma;
    uint64_t first = walk->piece;
    uint64_t key = access_piece(op, walk).range.key;
    struct entered entered;
    if (!enter(&rma->cma, key, &entered))
        return false;
    struct xfer_gather gather = {.remote = entered.slot->iovecs};
    struct xfer xfer = {.op = op,
                        .path = XFER_CMA,
                        .use = access_use(access),
                        .write = access->kind == ACCESS_PUT,
                        .gather = &gather};
    weft_status status = op->span.layout ? copy_packed(&xfer, &entered.extent, walk)
                                         : copy_run(&xfer, key, &entered.extent, walk);
    leave(&entered);
    account(rma, status, xfer.write, gather.copied);
    return walk->piece > first;
}

/* ---- Writes that are taken back ---- */

/* One system call writes the bytes and then `landed`. So a target that finds us stopped with the
 * claim can tell whether the write is done. */
static weft_status write_and_mark(struct rma *rma, struct cma_origin_slot *slot, void *to,
                                  const void *bytes, size_t size) {
    struct link *link = rma->peer->link;
    const struct cma_table *table = rma->cma.table;
    uint8_t one = 1;
    struct iovec local[] = {{0}, {(void *)bytes, size}, {&one, 1}};
    slot->iovecs[1] = (struct iovec){to, size};
    slot->iovecs[2] =
        (struct iovec){(void *)(table->address + ((uintptr_t)&slot->landed - (uintptr_t)table)), 1};
    return link->ops->copy(link, true, local, slot->iovecs, COUNT_OF(local));
}

bool cma_write_claimed(struct rma *rma, uint64_t word, const struct range *range, uint64_t inside,
                       const void *bytes, size_t size) {
    _Atomic uint64_t *claim = &rma->peer->link->cma_out->write_claim;
    struct entered entered;
    if (!enter(&rma->cma, range->key, &entered))
        return false;
    uint64_t held = word | CLAIM_BY_ORIGIN |
                    (uint64_t)(entered.slot - rma->cma.table->slots) << CLAIM_SLOT_SHIFT |
                    (uint64_t)(rma->cma.attempts++ % CLAIM_COUNTS) << CLAIM_ATTEMPT_SHIFT;
    weft_status status = WEFT_AGAIN;
    entered.slot->landed = 0;
    if (may_copy(&entered.extent, range, true) &&
        atomic_compare_exchange_strong(claim, &word, held)) {
        status = write_and_mark(rma, entered.slot,
                                extent_at(&entered.extent, range->offset + inside), bytes, size);
        /* If this fails, the target has taken the claim from us, and has looked at `landed`. */
        atomic_compare_exchange_strong(claim, &held, word + claim_word(0, status == WEFT_OK));
    }
    leave(&entered);
    account(rma, status, true, status == WEFT_OK ? size : 0);
    return status == WEFT_OK;
}

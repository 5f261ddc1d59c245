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
static weft_status get_table(struct rma *rma) {
    struct cma_origin *origin = &rma->cma;
    uint64_t token_address = rma->directory->cma_token_address;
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

/* Goes as far as the pieces have this key and are allowed. `out` follows what has been copied. */
static weft_status copy_run(struct xfer *xfer, uint64_t key, const struct extent *extent) {
    struct access *access = access_of(xfer->op);
    struct walk walk = access->out;
    weft_status status = WEFT_OK;
    while (status == WEFT_OK && walk.piece < access->pieces) {
        struct piece piece = access_piece(xfer->op, &walk);
        struct range *range = &piece.range;
        if (range->key != key ||
            extent_check(extent, range->offset, range->length, xfer->write ? TO_WRITE : TO_READ))
            break;
        struct xfer_remote remote = {.address =
                                         (uintptr_t)extent_at(extent, range->offset + walk.inside)};
        uint64_t size = range->length - walk.inside;
        status =
            xfer_add(xfer, piece.local + walk.inside, &remote, &size, (struct rdma_position){0});
        if (status == WEFT_OK)
            walk_advance(&walk, &piece, size);
        else if (status == WEFT_AGAIN && (status = xfer_post(xfer)) == WEFT_OK)
            access->out.piece = walk.piece;
    }
    if (status == WEFT_OK && (status = xfer_post(xfer)) == WEFT_OK)
        access->out = walk;
    return status;
}

weft_status cma_copy_pieces(struct op *op) {
    struct access *access = access_of(op);
    struct rma *rma = op->peer->rma;
    uint64_t first = access->out.piece;
    uint64_t key = access_piece(op, &access->out).range.key;
    struct entered entered;
    weft_status status = get_table(rma);
    if (status != WEFT_OK)
        return status;
    if (!enter(&rma->cma, key, &entered))
        return WEFT_ERR_UNSUPPORTED;
    struct xfer_gather gather = {.remote = entered.slot->iovecs};
    struct xfer xfer = {.op = op,
                        .path = XFER_CMA,
                        .use = access_use(access),
                        .write = access->kind == ACCESS_PUT,
                        .gather = &gather};
    status = copy_run(&xfer, key, &entered.extent);
    leave(&entered);
    if (status == WEFT_ERR_UNSUPPORTED)
        refuse(rma, weft_last_error());
    if (gather.copied)
        notes_count(&op->peer->notes, PATH_CMA_ACCESSES, gather.copied);
    return access->out.piece > first ? WEFT_OK : WEFT_ERR_UNSUPPORTED;
}

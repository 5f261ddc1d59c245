/* The real struct shm_system: a worker's segment is a memfd, which it offers to local peers for as
 * long as it lives. All of the engine's system calls for memory are here. */
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "base/fd.h"
#include "coll/team/engines.h"
#include "core/worker.h"
#include "mem/segment.h"

struct real_system {
    struct shm_system system;
    weft_worker *worker;
    int fd;
    void *base;
    uint64_t size;
};

static struct real_system *real_of(struct shm_system *system) {
    return CONTAINER_OF(system, struct real_system, system);
}

static uint64_t token_of(const struct real_system *real) {
    return hash_u64(~real->worker->identity);
}

/* Most of a segment is never touched. A huge page or a core dump would fill it in. */
static weft_status map_sparse(int fd, void **base, uint64_t *size) {
    weft_status status = segment_map(fd, base, size);
    if (status == WEFT_OK) {
        (void)madvise(*base, *size, MADV_NOHUGEPAGE);
        (void)madvise(*base, *size, MADV_DONTDUMP);
    }
    return status;
}

static bool is_limited(int resource) {
    struct rlimit limit;
    return getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
}

static void drop_own(struct real_system *real) {
    segment_unmap(real->base, real->size);
    real->base = NULL;
    fd_close(&real->fd);
}

static weft_status create(struct shm_system *system, void **base, uint64_t *size, uint64_t *token) {
    struct real_system *real = real_of(system);
    real->size = is_limited(RLIMIT_AS) || is_limited(RLIMIT_FSIZE) ? *size / 16 : *size;
    weft_status status = segment_create("weft-team", real->size, &real->fd);
    if (status == WEFT_OK)
        status = map_sparse(real->fd, &real->base, &real->size);
    if (status == WEFT_OK)
        status = context_offer(real->worker->context, token_of(real), real->fd);
    if (status != WEFT_OK) {
        drop_own(real);
        return status;
    }
    topology_prefer_node(real->base, real->size, topology_own_node());
    *base = real->base;
    *size = real->size;
    *token = token_of(real);
    return WEFT_OK;
}

static weft_status map_fetched(struct shm_attachment *attachment) {
    weft_status status = attachment->op.status;
    attachment->size = 0;
    if (status == WEFT_OK)
        status = map_sparse(attachment->fd, &attachment->base, &attachment->size);
    else
        error_write("%s", weft_op_error(&attachment->op));
    fd_close(&attachment->fd);
    return status;
}

static void fetched(weft_op *op) {
    struct shm_attachment *attachment = CONTAINER_OF(op, struct shm_attachment, op);
    (void)map_fetched(attachment);
    attachment->done(attachment);
}

static weft_status attach(struct shm_system *system, weft_peer *peer, uint64_t token,
                          struct shm_attachment *attachment) {
    (void)system;
    /* Without a free descriptor a fetch would wait out WEFT_CONNECT_TIMEOUT, and the team too. */
    weft_status status = segment_create("weft-probe", 0, &attachment->fd);
    fd_close(&attachment->fd);
    if (status != WEFT_OK)
        return status;
    attachment->op = (weft_op){.callback = fetched};
    status = peer_fetch(peer, token, &attachment->fd, &attachment->op);
    return status == WEFT_PENDING ? status : map_fetched(attachment);
}

static void detach(struct shm_system *system, void *base, uint64_t size) {
    (void)system;
    segment_unmap(base, size);
}

static void discard(struct shm_system *system, void *start, uint64_t size) {
    struct real_system *real = real_of(system);
    segment_discard(real->fd, (uint64_t)((char *)start - (char *)real->base), size);
}

static void close_system(struct shm_system *system) {
    struct real_system *real = real_of(system);
    if (real->base)
        context_withdraw(real->worker->context, token_of(real));
    drop_own(real);
    free(real);
}

static struct topology_place place(struct shm_system *system) {
    (void)system;
    return topology_own_place();
}

struct shm_system *shm_system_new(weft_worker *worker) {
    struct real_system *real = malloc(sizeof *real);
    if (!real)
        return NULL;
    *real =
        (struct real_system){.system = {create, attach, detach, discard, close_system, place, NULL},
                             .worker = worker,
                             .fd = -1};
    return &real->system;
}

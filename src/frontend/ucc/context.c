/* Contexts, their progress, and memory handles. Contexts share nothing, so any threads may create
 * and destroy them at once. Destroying one waits for its pending requests, but is no barrier, and
 * its teams may be destroyed later. */
#include <inttypes.h>
#include <limits.h>
#include <sched.h>
#include <stdlib.h>

#include "frontend/ucc/objects.h"
#include "frontend/used.h"

/* MPI calls progress from all its wait loops. With no collective pending, the worker has only rare
 * questions from other members to answer, and polling its sockets would slow MPI's own messages. */
enum { IDLE_CALLS_PER_POLL = 256 };

ucc_status_t oob_check(const ucc_oob_coll_t *oob, const char *function) {
    if (!oob->allgather || !oob->req_test || !oob->req_free)
        return complain(UCC_ERR_INVALID_PARAM, "%s: the oob needs all three of its functions",
                        function);
    if (oob->oob_ep >= oob->n_oob_eps || oob->n_oob_eps > INT_MAX)
        return complain(UCC_ERR_INVALID_PARAM,
                        "%s: the oob has no endpoint %" PRIu32 " among %" PRIu32, function,
                        oob->oob_ep, oob->n_oob_eps);
    return UCC_OK;
}

/* It may block, since ucc_context_create() does, and nobody else knows the worker yet. */
static weft_status gather_now(void *user, const void *mine, void *all, size_t size) {
    const ucc_oob_coll_t *oob = user;
    void *request = NULL;
    ucc_status_t status = oob->allgather((void *)mine, all, size, oob->coll_info, &request);
    if (status < UCC_OK)
        return WEFT_ERR_SYSTEM;
    while ((status = oob->req_test(request)) > UCC_OK)
        sched_yield();
    oob->req_free(request);
    return status == UCC_OK ? WEFT_OK : WEFT_ERR_SYSTEM;
}

static ucc_status_t open_worker(struct ucc_context *context, const struct options *options,
                                const ucc_oob_coll_t *oob) {
    weft_context *opened = NULL;
    ucc_status_t refusal = options_open_context(options, &opened);
    if (refusal != UCC_OK)
        return refusal;
    weft_status status = weft_worker_open(
        opened, WEFT_ARGS(weft_worker_args, .flags = context->threaded ? WEFT_LOCKED : 0),
        &context->worker);
    weft_context_close(opened);
    if (status == WEFT_OK)
        status = weft_worker_address(context->worker, &context->address);
    if (status == WEFT_OK && oob)
        status = weft_team_open(context->worker,
                                WEFT_ARGS(weft_team_args, .members = (int)oob->n_oob_eps,
                                          .allgather = gather_now, .user = (void *)oob,
                                          .rank = (int)oob->oob_ep),
                                &context->world, NULL);
    return status == WEFT_OK ? UCC_OK : complain_of(status, weft_last_error());
}

ucc_status_t ucc_context_create(ucc_lib_h lib_handle, const ucc_context_params_t *params,
                                ucc_context_config_h config, ucc_context_h *context) {
    if (!lib_handle || !params || !context)
        return complain_of_null(__func__);
    *context = NULL;
    const ucc_oob_coll_t *oob = params->mask & UCC_CONTEXT_PARAM_FIELD_OOB ? &params->oob : NULL;
    if (oob && oob_check(oob, __func__) != UCC_OK)
        return UCC_ERR_INVALID_PARAM;
    struct ucc_context *made = calloc(1, sizeof *made);
    if (!made)
        return complain_of_memory();
    made->references = 1;
    pthread_mutex_init(&made->lock, NULL);
    made->threaded = lib_handle->thread_mode == UCC_THREAD_MULTIPLE;
    made->open_mpi = lib_handle->open_mpi;
    made->type = MASKED(params, UCC_CONTEXT_PARAM_FIELD_TYPE, type, UCC_CONTEXT_SHARED);
    made->sync_type =
        MASKED(params, UCC_CONTEXT_PARAM_FIELD_SYNC_TYPE, sync_type, lib_handle->sync_type);
    ucc_status_t status = open_worker(made, config ? &config->options : &lib_handle->options, oob);
    if (status != UCC_OK) {
        ucc_context_destroy(made);
        return status;
    }
    used_report("ucc");
    *context = made;
    return UCC_OK;
}

ucc_status_t ucc_context_progress(ucc_context_h context) {
    if (!context)
        return complain_of_null(__func__);
    /* Threads may lose each other's counts, which only puts a poll off. */
    if (!atomic_load_explicit(&context->pending, memory_order_relaxed)) {
        unsigned calls = atomic_load_explicit(&context->idle_calls, memory_order_relaxed) + 1;
        atomic_store_explicit(&context->idle_calls, calls, memory_order_relaxed);
        if (calls % IDLE_CALLS_PER_POLL)
            return UCC_OK;
    }
    weft_progress(context->worker);
    return UCC_OK;
}

void front_context_release(struct ucc_context *context) {
    if (atomic_fetch_sub(&context->references, 1) != 1)
        return;
    pthread_mutex_destroy(&context->lock);
    free(context->spare);
    free(context);
}

ucc_status_t ucc_context_destroy(ucc_context_h context) {
    if (!context)
        return complain_of_null(__func__);
    struct ucc_team *team;
    pthread_mutex_lock(&context->lock);
    LIST_FOREACH(team, &context->teams, link)
    weft_team_seal(team->team);
    pthread_mutex_unlock(&context->lock);
    /* Another thread may run the last callback, so each sleep is short. */
    while (context->pending && weft_worker_wait(context->worker, WAIT_SLICE_NS) != WEFT_ERR_CLOSED)
        continue;
    weft_team_close(context->world);
    weft_worker_close(context->worker);
    context->worker = NULL;
    front_context_release(context);
    return UCC_OK;
}

ucc_status_t ucc_context_get_attr(ucc_context_h context, ucc_context_attr_t *context_attr) {
    if (!context || !context_attr)
        return complain_of_null(__func__);
    uint64_t mask = context_attr->mask;
    if (mask & UCC_CONTEXT_ATTR_FIELD_TYPE)
        context_attr->type = context->type;
    if (mask & UCC_CONTEXT_ATTR_FIELD_SYNC_TYPE)
        context_attr->sync_type = context->sync_type;
    if (mask & UCC_CONTEXT_ATTR_FIELD_CTX_ADDR)
        context_attr->ctx_addr = &context->address;
    if (mask & (UCC_CONTEXT_ATTR_FIELD_CTX_ADDR | UCC_CONTEXT_ATTR_FIELD_CTX_ADDR_LEN))
        context_attr->ctx_addr_len = sizeof context->address;
    /* No work buffer is used, but clients allocate what they are told, and 0 bytes may fail. */
    if (mask & UCC_CONTEXT_ATTR_FIELD_WORK_BUFFER_SIZE)
        context_attr->global_work_buffer_size = 8;
    return UCC_OK;
}

/* ---- Memory handles ----
 *
 * Collectives need no registration, so a handle only describes its segment. Clients send its bytes
 * to others, who import a copy from malloc(); unmapping frees either kind. */

ucc_status_t ucc_mem_map(ucc_context_h context, ucc_mem_map_mode_t mode,
                         const ucc_mem_map_params_t *params, size_t *memh_size,
                         ucc_mem_map_mem_h *memh) {
    if (!context || !memh)
        return complain_of_null(__func__);
    if (mode == UCC_MEM_MAP_MODE_IMPORT)
        return *memh ? UCC_OK : complain_of_null(__func__);
    if (mode != UCC_MEM_MAP_MODE_EXPORT)
        return complain(UCC_ERR_NOT_SUPPORTED,
                        "ucc_mem_map: only the modes EXPORT and IMPORT are supported");
    if (!params || !params->segments || params->n_segments != 1 || !memh_size)
        return complain(UCC_ERR_INVALID_PARAM,
                        "ucc_mem_map: give one segment, and a place for the handle's size");
    ucc_mem_map_t *handle = malloc(sizeof *handle);
    if (!handle)
        return complain_of_memory();
    *handle = params->segments[0];
    *memh = handle;
    *memh_size = sizeof *handle;
    return UCC_OK;
}

ucc_status_t ucc_mem_unmap(ucc_mem_map_mem_h *memh) {
    if (!memh || !*memh)
        return complain_of_null(__func__);
    free(*memh);
    *memh = NULL;
    return UCC_OK;
}

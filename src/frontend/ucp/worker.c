/* Workers: their life, addresses, progress, sleep and lock. */
#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <sys/epoll.h>

#include "frontend/mpi_tags.h"
#include "frontend/ucp/request.h"
#include "frontend/used.h"

/* ---- The lock ---- */

void worker_lock_slowly(ucp_worker_h worker) {
    if (!pthread_mutex_trylock(&worker->lock))
        return;
    worker->contenders++;
    pthread_mutex_lock(&worker->lock);
    worker->contenders--;
}

void worker_let_go(ucp_worker_h worker) {
    bool last = !--worker->references;
    worker_unlock(worker);
    if (last) {
        pthread_mutex_destroy(&worker->lock);
        free(worker);
    }
}

/* ---- Life ---- */

static ucs_status_t report_to_event_fd(ucp_worker_h worker, const ucp_worker_params_t *params) {
    bool edge = FIELD(params, UCP_WORKER_PARAM_FIELD_EVENTS, events, 0) & UCP_WAKEUP_EDGE;
    struct epoll_event event = {
        .events = EPOLLIN | (edge ? EPOLLET : 0),
        .data.ptr = FIELD(params, UCP_WORKER_PARAM_FIELD_USER_DATA, user_data, NULL)};
    if (!epoll_ctl(params->event_fd, EPOLL_CTL_ADD, weft_worker_fd(worker->weft), &event)) {
        worker->event_fd = params->event_fd;
        return UCS_OK;
    }
    warn_user("ucp_worker_create: event_fd must be an epoll descriptor: %s", strerror(errno));
    return UCS_ERR_IO_ERROR;
}

ucs_status_t ucp_worker_create(ucp_context_h context, const ucp_worker_params_t *params,
                               ucp_worker_h *worker_p) {
    ucs_thread_mode_t mode =
        FIELD(params, UCP_WORKER_PARAM_FIELD_THREAD_MODE, thread_mode, UCS_THREAD_MODE_SINGLE);
    size_t alignment = FIELD(params, UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT, am_alignment, 1);
    if (mode >= UCS_THREAD_MODE_LAST || (alignment & (alignment - 1)))
        return UCS_ERR_INVALID_PARAM;
    ucp_worker_h worker = malloc(sizeof *worker);
    if (!worker)
        return UCS_ERR_NO_MEMORY;
    *worker = (struct ucp_worker){.deferred = TAILQ_HEAD_INITIALIZER(worker->deferred),
                                  .flushes = TAILQ_HEAD_INITIALIZER(worker->flushes),
                                  .held = TAILQ_HEAD_INITIALIZER(worker->held),
                                  .locked = mode == UCS_THREAD_MODE_MULTI,
                                  .sleeps = context->features & UCP_FEATURE_WAKEUP,
                                  .lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP,
                                  .am_alignment = alignment ? alignment : 1,
                                  .wanted = {.size = sizeof worker->wanted},
                                  .context = *context,
                                  .thread_mode = mode,
                                  .event_fd = -1,
                                  .client_id =
                                      FIELD(params, UCP_WORKER_PARAM_FIELD_CLIENT_ID, client_id, 0),
                                  .references = 1};
    name_object(worker->name, FIELD(params, UCP_WORKER_PARAM_FIELD_NAME, name, NULL), worker);
    /* An event loop arms, lets other tasks post, and then sleeps. Only a locked worker of Weft's
     * signals its descriptor for work that is posted after the arming. */
    uint64_t flags = worker->sleeps ? WEFT_LOCKED : 0;
    /* MPICH enters its last barrier, which makes no progress, with freed sends still pending. */
    flags |= WEFT_BACKGROUND_SENDS;
    ucs_status_t status = status_explained(weft_worker_open(
        context->weft, WEFT_ARGS(weft_worker_args, .flags = flags), &worker->weft));
    if (status == UCS_OK && (params->field_mask & UCP_WORKER_PARAM_FIELD_EVENT_FD))
        status = report_to_event_fd(worker, params);
    if (status != UCS_OK) {
        ucp_worker_destroy(worker);
        return status;
    }
    if (context->mpi_layout)
        weft_worker_set_tag_reader(worker->weft, mpi_read_tag, (void *)context->mpi_layout);
    used_report("ucp");
    share_note_created(worker);
    *worker_p = worker;
    return UCS_OK;
}

void ucp_worker_destroy(ucp_worker_h worker) {
    share_note_destroyed(worker);
    worker_lock(worker);
    worker->closing = true;
    if (worker->event_fd >= 0)
        epoll_ctl(worker->event_fd, EPOLL_CTL_DEL, weft_worker_fd(worker->weft), NULL);
    sockets_close(worker);
    linger(worker);
    worker->closed = true;
    copier_close(&worker->copier);
    weft_worker_close(worker->weft);
    requests_run_deferred(worker);
    am_close(worker);
    while (!LIST_EMPTY(&worker->eps))
        ep_free(LIST_FIRST(&worker->eps));
    reply_eps_close(worker);
    requests_free(worker);
    worker_let_go(worker);
}

/* ---- Addresses and attributes ---- */

ucs_status_t ucp_worker_get_address(ucp_worker_h worker, ucp_address_t **address_p,
                                    size_t *address_length_p) {
    /* MPICH publishes this many bytes, whatever length it is told. */
    enum { READ_BY_MPICH = 4096 };
    weft_address *address = calloc(1, READ_BY_MPICH);
    ucs_status_t status =
        address ? status_explained(weft_worker_address(worker->weft, address)) : UCS_ERR_NO_MEMORY;
    if (status != UCS_OK) {
        free(address);
        return status;
    }
    *address_p = (ucp_address_t *)address;
    *address_length_p = sizeof *address;
    return UCS_OK;
}

void ucp_worker_release_address(ucp_worker_h worker, ucp_address_t *address) {
    (void)worker;
    free(address);
}

/* A worker has one address, so a hash of it (FNV-1a) identifies the worker. */
ucs_status_t ucp_worker_address_query(ucp_address_t *address, ucp_worker_address_attr_t *attr) {
    uint64_t hash = 0xcbf29ce484222325;
    for (size_t i = 0; i < sizeof(weft_address); i++)
        hash = (hash ^ ((const uint8_t *)address)[i]) * 0x100000001b3;
    if (attr->field_mask & UCP_WORKER_ADDRESS_ATTR_FIELD_UID)
        attr->worker_uid = hash;
    return UCS_OK;
}

ucs_status_t ucp_worker_query(ucp_worker_h worker, ucp_worker_attr_t *attr) {
    if (attr->field_mask & UCP_WORKER_ATTR_FIELD_THREAD_MODE)
        attr->thread_mode = worker->thread_mode;
    if (attr->field_mask & UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER)
        attr->max_am_header = WEFT_MAX_HEADER;
    if (attr->field_mask & UCP_WORKER_ATTR_FIELD_NAME)
        memcpy(attr->name, worker->name, sizeof attr->name);
    if (attr->field_mask & UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING)
        attr->max_debug_string = 64;
    if (attr->field_mask & UCP_WORKER_ATTR_FIELD_ADDRESS)
        return ucp_worker_get_address(worker, &attr->address, &attr->address_length);
    return UCS_OK;
}

void ucp_worker_print_info(ucp_worker_h worker, FILE *stream) {
    (void)fprintf(stream, "#\n# UCP worker '%s' on Weft %s\n#\n#   address: %zu bytes\n#\n",
                  worker->name, weft_version(), sizeof(weft_address));
}

/* ---- Progress ---- */

/* A thread that spins here would otherwise keep the lock from those that have work to post. */
static NOINLINE unsigned progress_slowly(ucp_worker_h worker) {
    if (worker->locked && worker->contenders)
        sched_yield();
    if (worker->locked && pthread_mutex_trylock(&worker->lock)) {
        sched_yield();
        return 0;
    }
    unsigned work = 0;
    if (LIKELY(!worker->idle_turns) || !worker_idles(worker)) {
        work = requests_run_deferred(worker);
        work += (unsigned)weft_progress(worker->weft);
    }
    worker_unlock(worker);
    return work;
}

unsigned ucp_worker_progress(ucp_worker_h worker) {
    if (UNLIKELY(worker->locked || !TAILQ_EMPTY(&worker->deferred)))
        return progress_slowly(worker);
    return (unsigned)weft_progress(worker->weft);
}

static int descriptor_of(ucp_worker_h worker) {
    worker_lock(worker);
    int fd = weft_worker_fd(worker->weft);
    worker_unlock(worker);
    return fd;
}

ucs_status_t ucp_worker_get_efd(ucp_worker_h worker, int *fd) {
    if (worker->event_fd >= 0)
        return UCS_ERR_UNSUPPORTED;
    *fd = descriptor_of(worker);
    return UCS_OK;
}

ucs_status_t ucp_worker_arm(ucp_worker_h worker) {
    worker_lock(worker);
    weft_status status =
        TAILQ_EMPTY(&worker->deferred) ? weft_worker_arm(worker->weft) : WEFT_AGAIN;
    worker_unlock(worker);
    return status == WEFT_AGAIN ? UCS_ERR_BUSY : status_for(status);
}

ucs_status_t ucp_worker_wait(ucp_worker_h worker) {
    ucs_status_t status = ucp_worker_arm(worker);
    struct pollfd ready = {.fd = descriptor_of(worker), .events = POLLIN};
    while (status == UCS_OK && poll(&ready, 1, -1) < 0)
        if (errno != EINTR)
            return UCS_ERR_IO_ERROR;
    return status == UCS_ERR_BUSY ? UCS_OK : status;
}

/* A store by a local peer wakes nobody, so this only gives the core away for a moment. */
void ucp_worker_wait_mem(ucp_worker_h worker, void *address) {
    (void)worker;
    (void)address;
    sched_yield();
}

ucs_status_t ucp_worker_signal(ucp_worker_h worker) {
    weft_worker_wake(worker->weft);
    return UCS_OK;
}

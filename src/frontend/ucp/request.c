/* The life of a request: its pool, its waits, and the ways in which its end reaches the client. */
#include "frontend/ucp/request.h"

enum { SLAB_REQUESTS = 64, LINE = 64 };

struct slab {
    _Alignas(LINE) struct slab *next;
};

/* ---- The pool ---- */

static size_t stride_of(ucp_worker_h worker) {
    return (REQUEST_ROOM + worker->context.request_size + LINE - 1) / LINE * LINE;
}

static struct request *request_in(ucp_worker_h worker, struct slab *slab, size_t index) {
    return request_of((char *)(slab + 1) + index * stride_of(worker) + REQUEST_ROOM);
}

/* The client's part is initialised once, and keeps its contents from one use to the next. */
bool requests_grow(ucp_worker_h worker) {
    size_t stride = stride_of(worker);
    struct slab *slab = aligned_alloc(LINE, sizeof *slab + SLAB_REQUESTS * stride);
    if (!slab)
        return false;
    memset(slab + 1, 0, SLAB_REQUESTS * stride);
    slab->next = worker->slabs;
    worker->slabs = slab;
    for (size_t i = SLAB_REQUESTS; i--;) {
        struct request *request = request_in(worker, slab, i);
        request->op.callback = request_on_end;
        request->worker = worker;
        if (worker->context.request_init)
            worker->context.request_init(request + 1);
        request_recycle(request);
    }
    return true;
}

void requests_free(ucp_worker_h worker) {
    for (struct request *request = worker->spare; request && worker->context.request_cleanup;
         request = request->next_spare)
        worker->context.request_cleanup(request + 1);
    for (struct slab *slab; (slab = worker->slabs); free(slab))
        worker->slabs = slab->next;
}

void requests_cancel_receives(ucp_worker_h worker) {
    for (struct slab *slab = worker->slabs; slab; slab = slab->next)
        for (size_t i = 0; i < SLAB_REQUESTS; i++)
            ucp_request_cancel(worker, request_in(worker, slab, i) + 1);
}

struct request *request_new(ucp_worker_h worker, const ucp_request_param_t *param,
                            enum request_kind kind) {
    struct request *request = request_peek(worker, param);
    if (!request)
        return NULL;
    request_take(request, worker, param, kind);
    request->flags = param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL ? WEFT_NOW : 0;
    request->op.tag = request->op.length = 0;
    request->role = ROLE_NONE;
    return request;
}

/* ---- Waiting in lists ---- */

void request_move(struct request *request, struct requests *list) {
    if (request->list)
        TAILQ_REMOVE(request->list, request, link);
    request->list = list;
    if (list)
        TAILQ_INSERT_TAIL(list, request, link);
}

void request_enlist(struct request *request, ucp_ep_h ep, struct requests *list) {
    request->ep = ep;
    request->list = NULL;
    request->started = false;
    request->sequence = request->worker->sequence++;
    request->bits |= REQUEST_ON_EP;
    request_move(request, list);
    if (!ep)
        return;
    ep->references++;
    if (request->bits & REQUEST_SHORT) {
        ep->short_sends++;
        ep->worker->short_sends++;
    }
}

static void count_short_send(struct request *send) {
    struct request *flush;
    send->ep->short_sends--;
    send->worker->short_sends--;
    TAILQ_FOREACH (flush, &send->worker->flushes, link)
        if (flush->sequence > send->sequence && (!flush->ep || flush->ep == send->ep))
            flush->sends_before--;
}

bool request_give_up_waiting(struct request *request, ucp_ep_h ep) {
    bool hopeless = request->worker->closed || (ep && (!ep->peer || ep->failure));
    if (hopeless)
        request_complete(request, ep && ep->failure ? ep->failure : UCS_ERR_CANCELED);
    return hopeless;
}

static void resume_flush(struct request *flush) {
    if (request_give_up_waiting(flush, flush->ep))
        return;
    request_move(flush, flush->ep ? &flush->ep->pending : NULL);
    if (flush->start(flush) != WEFT_PENDING)
        request_on_end(&flush->op);
}

/* Each may run a callback that changes the list. */
static void resume_flushes(ucp_worker_h worker) {
    struct request *flush = TAILQ_FIRST(&worker->flushes);
    while (flush) {
        if (flush->sends_before) {
            flush = TAILQ_NEXT(flush, link);
        } else {
            resume_flush(flush);
            flush = TAILQ_FIRST(&worker->flushes);
        }
    }
}

/* ---- Ends ---- */

static weft_status start_flush(struct request *request) {
    return weft_flush(request->worker->weft, request->ep ? request->ep->peer : NULL, &request->op);
}

/* MPI libraries flush and close with no barrier, so they may find that the peer has left. */
static __attribute__((cold)) ucs_status_t judge(struct request *request, ucp_ep_h ep) {
    weft_status status = request->op.status;
    bool watched = ep && !ep->closed && ep->on_error.cb;
    if (status == WEFT_ERR_PEER_CLOSED && !watched && request->kind == REQUEST_SEND &&
        request->start == start_flush)
        return UCS_OK;
    bool routine = status == WEFT_AGAIN || status == WEFT_ERR_CANCELLED ||
                   status == WEFT_ERR_CLOSED || status == WEFT_ERR_TRUNCATED;
    if (!routine && !(ep && (ep->complained || ep->on_error.cb)))
        warn_user("%s", weft_op_error(&request->op));
    if (!routine && ep)
        ep->complained = true;
    return status_for(status);
}

static ALWAYS_INLINE ucs_status_t unstage(struct request *request, ucs_status_t status) {
    if (LIKELY(!(request->bits & REQUEST_STAGED)))
        return status;
    bool got_data = request->kind != REQUEST_SEND && !request->worker->closing &&
                    (status == UCS_OK || status == UCS_ERR_MESSAGE_TRUNCATED);
    ucs_status_t unpacked = data_finish(request, got_data ? request->op.length : 0);
    return status == UCS_OK ? unpacked : status;
}

/* Once the status is out, the block may be gone, unless it has been released to us. */
static ALWAYS_INLINE void publish(struct request *request, ucs_status_t status) {
    void (*callback)(void) = request->worker->closing ? NULL : request->callback;
    void *user = request->user_data;
    ucp_tag_recv_info_t info = {request->op.tag, request->op.length};
    enum request_kind kind = request->kind;
    bool released = request->bits & REQUEST_RELEASED;
    /* Pairs with the load in status_of(). */
    atomic_store_explicit(&request->status, status, memory_order_release);
    if (callback && kind == REQUEST_TAG_RECV)
        ((ucp_tag_recv_nbx_callback_t)callback)(request + 1, status, &info, user);
    else if (callback && kind == REQUEST_SEND)
        ((ucp_send_nbx_callback_t)callback)(request + 1, status, user);
    else if (callback)
        ((ucp_stream_recv_nbx_callback_t)callback)(request + 1, status, info.length, user);
    if (released)
        request_recycle(request);
}

void request_complete(struct request *request, ucs_status_t status) {
    ucp_worker_h worker = request->worker;
    status = unstage(request, status);
    if (!(request->bits & REQUEST_ON_EP)) {
        publish(request, status);
        return;
    }
    ucp_ep_h ep = request->ep;
    bool awaited = request->bits & REQUEST_SHORT;
    request_move(request, NULL);
    if (awaited)
        count_short_send(request);
    if (request->started)
        order_note_ended(request);
    if (ep && ep->closed)
        ep_hang_up_if_idle(ep);
    publish(request, status);
    if (awaited)
        resume_flushes(worker);
    if (ep)
        ep_release(ep);
}

static NOINLINE void end_slowly(struct request *request) {
    ucp_ep_h ep = request->bits & REQUEST_ON_EP ? request->ep : NULL;
    request_complete(request, request->op.status == WEFT_OK ? UCS_OK : judge(request, ep));
}

_Static_assert(offsetof(weft_op, length) - offsetof(weft_op, tag) ==
                   offsetof(ucp_tag_recv_info_t, length),
               "an op's result serves as UCP's");

/* A plain receive's callback is a tail call. As in UCX, its `info` lies in the request. */
void request_on_end(weft_op *op) {
    struct request *request = CONTAINER_OF(op, struct request, op);
    if (UNLIKELY(op->status != WEFT_OK || request->kind != REQUEST_TAG_RECV ||
                 (request->bits & ~REQUEST_WILDCARD) || request->worker->closing)) {
        end_slowly(request);
        return;
    }
    ucp_tag_recv_nbx_callback_t callback = (ucp_tag_recv_nbx_callback_t)request->callback;
    void *user = request->user_data;
    /* Pairs with the load in status_of(). */
    atomic_store_explicit(&request->status, UCS_OK, memory_order_release);
    if (callback)
        callback(request + 1, UCS_OK, (const ucp_tag_recv_info_t *)&op->tag, user);
}

unsigned requests_run_deferred(ucp_worker_h worker) {
    struct requests due = TAILQ_HEAD_INITIALIZER(due);
    unsigned count = 0;
    TAILQ_CONCAT(&due, &worker->deferred, link);
    for (struct request *request; (request = TAILQ_FIRST(&due)); count++) {
        TAILQ_REMOVE(&due, request, link);
        publish(request, request->outcome);
    }
    return count;
}

ucs_status_ptr_t request_returned(struct request *request, ucs_status_t status,
                                  const ucp_request_param_t *param) {
    ucp_worker_h worker = request->worker;
    bool receive = request->kind == REQUEST_TAG_RECV;
    bool matched = status == UCS_OK || (receive && status == UCS_ERR_MESSAGE_TRUNCATED);
    bool wanted = param->op_attr_mask & UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    status = unstage(request, status);
    if (receive && matched && wanted &&
        !((request->bits & REQUEST_WILDCARD) && request->callback)) {
        publish(request, status);
        return request + 1;
    }
    if (wanted && (receive ? matched : status == UCS_OK)) {
        /* Clients fill in such a request after the call, so its callback has to wait. */
        request->outcome = status;
        TAILQ_INSERT_TAIL(&worker->deferred, request, link);
        if (worker->sleeps)
            weft_worker_wake(worker->weft);
        return request + 1;
    }
    if (matched && (param->op_attr_mask & UCP_OP_ATTR_FIELD_RECV_INFO)) {
        if (receive)
            *param->recv_info.tag_info = (ucp_tag_recv_info_t){request->op.tag, request->op.length};
        else if (request->kind == REQUEST_AM_RECV)
            *param->recv_info.length = request->op.length;
    }
    /* Open MPI ignores what its blocking receive returns, and tests the block. */
    atomic_store_explicit(&request->status, status, memory_order_relaxed);
    if (!(request->bits & REQUEST_FOREIGN))
        request_recycle(request);
    return UCS_STATUS_PTR(status);
}

/* ---- Starts ---- */

ucs_status_ptr_t request_posted(struct request *request, ucp_ep_h ep, weft_status status,
                                const ucp_request_param_t *param) {
    if (status != WEFT_PENDING)
        return request_returned(request, status == WEFT_OK ? UCS_OK : judge(request, ep), param);
    if (ep) {
        request_enlist(request, ep, &ep->pending);
        order_note_started(request);
    }
    return request + 1;
}

ucs_status_ptr_t request_submit(struct request *request, ucp_ep_h ep,
                                weft_status (*start)(struct request *request),
                                const ucp_request_param_t *param) {
    request->ep = ep;
    request->start = start;
    return ep ? order_submit(request, param) : request_posted(request, NULL, start(request), param);
}

/* Weft's flush covers one-sided access. UCP's also promises that sends are on their way. A long
 * send waits for its receive, which UCP's flush does not. */
ucs_status_ptr_t request_submit_flush(struct request *request, ucp_ep_h ep,
                                      const ucp_request_param_t *param) {
    request->start = start_flush;
    request->sends_before = ep ? ep->short_sends : request->worker->short_sends;
    if (!request->sends_before)
        return request_submit(request, ep, start_flush, param);
    request_enlist(request, ep, &request->worker->flushes);
    return request + 1;
}

void cancel_op_now(weft_op *op) {
    weft_callback callback = op->callback;
    if (weft_test(op) != WEFT_PENDING)
        return;
    op->callback = NULL;
    weft_cancel(op);
    op->callback = callback;
    if (callback && op->status != WEFT_PENDING)
        callback(op);
}

ucs_status_t request_await(ucp_worker_h worker, ucs_status_ptr_t returned) {
    if (!UCS_PTR_IS_PTR(returned))
        return UCS_PTR_RAW_STATUS(returned);
    ucs_status_t status;
    while ((status = ucp_request_check_status(returned)) == UCS_INPROGRESS)
        ucp_worker_progress(worker);
    ucp_request_free(returned);
    return status;
}

/* ---- UCP's calls ---- */

static ALWAYS_INLINE ucs_status_t status_of(const struct request *request) {
    if (!(request->bits & REQUEST_POLLED))
        return atomic_load_explicit(&request->status, memory_order_acquire);
    /* The thread that moves sends in the background may end it too. */
    weft_status status = __atomic_load_n(&request->op.status, __ATOMIC_ACQUIRE);
    if (status == WEFT_PENDING)
        return UCS_INPROGRESS;
    return LIKELY(status == WEFT_OK) ? UCS_OK : status_for(status);
}

ucs_status_t ucp_request_check_status(void *request) {
    return status_of(request_of(request));
}

int ucp_request_is_completed(void *request) {
    return status_of(request_of(request)) != UCS_INPROGRESS;
}

ucs_status_t ucp_request_test(void *request, ucp_tag_recv_info_t *info) {
    const struct request *own = request_of(request);
    ucs_status_t status = status_of(own);
    if (status != UCS_INPROGRESS && own->kind == REQUEST_TAG_RECV)
        *info = (ucp_tag_recv_info_t){own->op.tag, own->op.length};
    return status;
}

ucs_status_t ucp_tag_recv_request_test(void *request, ucp_tag_recv_info_t *info) {
    return ucp_request_test(request, info);
}

ucs_status_t ucp_stream_recv_request_test(void *request, size_t *length_p) {
    ucs_status_t status = status_of(request_of(request));
    if (status != UCS_INPROGRESS)
        *length_p = request_of(request)->op.length;
    return status;
}

ucs_status_t ucp_request_query(void *request, ucp_request_attr_t *attr) {
    static const char *const kinds[] = {"send", "tag receive", "stream receive", "message receive"};
    if (attr->field_mask & UCP_REQUEST_ATTR_FIELD_INFO_STRING) {
        if (!(attr->field_mask & UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE))
            return UCS_ERR_INVALID_PARAM;
        (void)snprintf(attr->debug_string, attr->debug_string_size, "%s over Weft",
                       kinds[request_of(request)->kind]);
    }
    if (attr->field_mask & UCP_REQUEST_ATTR_FIELD_STATUS)
        attr->status = status_of(request_of(request));
    if (attr->field_mask & UCP_REQUEST_ATTR_FIELD_MEM_TYPE)
        attr->mem_type = UCS_MEMORY_TYPE_HOST;
    return UCS_OK;
}

void ucp_request_cancel(ucp_worker_h worker, void *request) {
    struct request *own = request_of(request);
    worker_lock(worker);
    if (own->kind == REQUEST_TAG_RECV && status_of(own) == UCS_INPROGRESS)
        cancel_op_now(&own->op);
    worker_unlock(worker);
}

static ALWAYS_INLINE void give_back(struct request *request, bool keep_callback) {
    ucp_worker_h worker = request->worker;
    worker_lock(worker);
    if (atomic_load_explicit(&request->status, memory_order_relaxed) == UCS_INPROGRESS) {
        request->bits |= request->bits & REQUEST_FOREIGN ? 0 : REQUEST_RELEASED;
        if (!keep_callback)
            request->callback = NULL;
    } else if (!(request->bits & (REQUEST_FOREIGN | REQUEST_RELEASED))) {
        request_recycle(request);
    }
    worker_unlock(worker);
}

void ucp_request_free(void *request) {
    give_back(request_of(request), false);
}

void ucp_request_release(void *request) {
    give_back(request_of(request), true);
}

/* UCP documents that it always gives NULL. */
void *ucp_request_alloc(ucp_worker_h worker) {
    (void)worker;
    return NULL;
}

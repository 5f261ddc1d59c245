/* The order of an endpoint's requests. Weft keeps a message behind a put or an atomic only once
 * that has ended, and its fence knows no messages. So a request waits in `unsent`, and all later
 * ones behind it, while:
 *   - the endpoint has no peer yet;
 *   - it is a message, and a put or an atomic is pending, or a get from before a fence;
 *   - it follows a fence, and a short send is pending. A long one waits for its receive, which may
 *     depend on what comes next. */
#include "frontend/ucp/request.h"

static bool is_send(const struct request *request) {
    return request->role == ROLE_SHORT_SEND || request->role == ROLE_LONG_SEND;
}

static bool holds_messages(const struct order *order, bool fenced) {
    return order->started[ROLE_WRITE] ||
           (order->started[ROLE_READ] && (fenced || order->reads_are_fenced));
}

static bool must_wait(const struct request *request, bool fenced) {
    const struct order *order = &request->ep->order;
    return (fenced && order->started[ROLE_SHORT_SEND]) ||
           (is_send(request) && holds_messages(order, fenced));
}

void order_update(ucp_ep_h ep) {
    struct order *order = &ep->order;
    bool waiting = !TAILQ_EMPTY(&ep->unsent);
    bool busy = waiting || order->started[ROLE_SHORT_SEND] || order->started[ROLE_READ] ||
                order->started[ROLE_WRITE];
    if (busy && !order->busy)
        LIST_INSERT_HEAD(&ep->worker->busy_eps, ep, order.link);
    else if (!busy && order->busy)
        LIST_REMOVE(ep, order.link);
    order->busy = busy;
    order->fence = order->fence && busy;
    order->reads_are_fenced = order->reads_are_fenced && order->started[ROLE_READ];
    if (!ep->worker->locked)
        ep->quick = waiting || order->fence || holds_messages(order, false) ? NULL : ep->peer;
}

bool order_allows(const struct request *request) {
    ucp_ep_h ep = request->ep;
    return ep->peer && TAILQ_EMPTY(&ep->unsent) && !must_wait(request, ep->order.fence);
}

void order_note_started(struct request *request) {
    request->started = true;
    request->ep->order.started[request->role]++;
    order_update(request->ep);
}

static weft_status start(struct request *request) {
    ucp_ep_h ep = request->ep;
    if (UNLIKELY(request->fenced)) {
        ep->order.reads_are_fenced = true;
        (void)!weft_fence(ep->worker->weft, ep->peer);
        order_update(ep);
    }
    return request->start(request);
}

ucs_status_ptr_t order_submit(struct request *request, const ucp_request_param_t *param) {
    ucp_ep_h ep = request->ep;
    bool allowed = order_allows(request);
    if (UNLIKELY(!allowed && (ep->failure || (request->flags & WEFT_NOW))))
        return request_returned(request, ep->failure ? ep->failure : UCS_ERR_NO_RESOURCE, param);
    request->fenced = ep->order.fence;
    ep->order.fence = false;
    if (LIKELY(allowed))
        return request_posted(request, ep, start(request), param);
    /* Weft's flush cannot know of it. */
    if (request->role == ROLE_READ || request->role == ROLE_WRITE)
        request->bits |= REQUEST_SHORT;
    request_enlist(request, ep, &ep->unsent);
    order_update(ep);
    return request + 1;
}

/* All are started before any callback runs, since what that sends must not overtake them. */
void order_resume(ucp_ep_h ep) {
    struct requests ended = TAILQ_HEAD_INITIALIZER(ended);
    struct request *request;
    while ((request = TAILQ_FIRST(&ep->unsent))) {
        if (request_give_up_waiting(request, ep))
            continue;
        if (must_wait(request, request->fenced))
            break;
        bool pending = start(request) == WEFT_PENDING;
        request_move(request, pending ? &ep->pending : &ended);
        if (pending)
            order_note_started(request);
    }
    order_update(ep);
    while ((request = TAILQ_FIRST(&ended)))
        request_on_end(&request->op);
}

void order_note_ended(struct request *request) {
    ucp_ep_h ep = request->ep;
    ep->order.started[request->role]--;
    if (LIKELY(TAILQ_EMPTY(&ep->unsent)))
        order_update(ep);
    else
        order_resume(ep);
}

ucs_status_t ucp_worker_fence(ucp_worker_h worker) {
    ucp_ep_h ep;
    worker_lock(worker);
    ucs_status_t status = status_for(weft_fence(worker->weft, NULL));
    LIST_FOREACH(ep, &worker->busy_eps, order.link) {
        ep->order.fence = true;
        order_update(ep);
    }
    worker_unlock(worker);
    return status;
}

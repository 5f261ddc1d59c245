/* What a worker that is being destroyed does for the sends and puts that the client has let go of,
 * by freeing their requests or closing their endpoints: it sees them out. A send may never be
 * received, and UCX does not wait at all, so the wait ends once nothing has moved for WEFT_LINGER.
 */
#include "frontend/ucp/request.h"

#define DEFAULT_PATIENCE 10e9

static bool is_owed(const struct request *request) {
    return request->role != ROLE_NONE && request->role != ROLE_READ &&
           (request->ep->closed || (request->bits & REQUEST_RELEASED));
}

static size_t count_owed(ucp_worker_h worker, size_t most) {
    size_t count = 0;
    ucp_ep_h ep;
    LIST_FOREACH(ep, &worker->eps, in_worker) {
        const struct requests *lists[] = {&ep->pending, &ep->unsent};
        const struct request *request;
        for (size_t i = 0; i < COUNT_OF(lists); i++)
            TAILQ_FOREACH (request, lists[i], link)
                if (is_owed(request) && ++count == most)
                    return count;
    }
    return count;
}

static void read_linger(void *nanoseconds, const weft_fact *fact) {
    static const struct {
        const char *name;
        double size;
    } units[] = {{"ns", 1}, {"us", 1e3}, {"ms", 1e6}, {"s", 1e9}, {"min", 6e10}, {"h", 36e11}};
    if (fact->kind != WEFT_FACT_SETTING || strcmp(fact->name, "WEFT_LINGER") != 0 || !fact->active)
        return;
    char *unit;
    double number = strtod(fact->value, &unit);
    for (size_t i = 0; i < COUNT_OF(units); i++)
        if (!strcmp(unit, units[i].name))
            *(double *)nanoseconds = number * units[i].size;
}

/* The client may have freed their buffers. */
static void cancel_receives(ucp_worker_h worker) {
    requests_cancel_receives(worker);
    for (ucp_ep_h next, ep = LIST_FIRST(&worker->eps); ep; ep = next) {
        next = LIST_NEXT(ep, in_worker);
        stream_cancel(ep);
    }
}

/* Their senders may be waiting for us in just this way. */
static void discard_messages(ucp_worker_h worker) {
    weft_recv_args any = {.size = sizeof any, .ignore = WEFT_ANY_TAG};
    for (weft_message *message; weft_probe(worker->weft, &any, NULL, &message) == WEFT_OK;) {
        weft_message_release(message);
        worker->discarded++;
    }
}

void linger(ucp_worker_h worker) {
    if (!count_owed(worker, 1))
        return;
    double patience = DEFAULT_PATIENCE;
    (void)!weft_context_describe(weft_worker_context(worker->weft), read_linger, &patience);
    cancel_receives(worker);
    discard_messages(worker);
    for (uint64_t moved = now_ns(); count_owed(worker, 1);) {
        double left = patience - (double)(now_ns() - moved);
        if (left <= 0) {
            warn_user("ucp_worker_destroy: gave up on %zu sends or puts that nobody took in %g s; "
                      "WEFT_LINGER sets that time",
                      count_owed(worker, SIZE_MAX), patience / 1e9);
            return;
        }
        uint64_t discarded = worker->discarded;
        bool happened = weft_worker_wait(worker->weft, (uint64_t)left) == WEFT_OK;
        discard_messages(worker);
        if (happened && worker->discarded == discarded)
            moved = now_ns();
    }
}

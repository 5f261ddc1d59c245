/* Execution engines: a queue of events each. For a host thread, as in UCC, the event given to a
 * triggered post counts as having happened. For a CUDA stream, the collective goes on that. */
#include <pthread.h>
#include <stdlib.h>

#include "frontend/ucc/request.h"

#define DEFAULT_STREAM ((void *)1) /* cudaStreamLegacy */

struct event {
    ucc_ev_t public;
    struct event *next;
};

struct queue {
    struct event *first, **end;
};

struct ucc_ee {
    struct ucc_context *context;
    void *stream; /* NULL for a host thread */
    pthread_mutex_t lock;
    struct queue posted; /* from us */
    struct queue set;    /* from the client; a triggered post or a wait takes one */
};

static void push(struct ucc_ee *ee, struct queue *queue, struct event *event) {
    pthread_mutex_lock(&ee->lock);
    *queue->end = event;
    queue->end = &event->next;
    pthread_mutex_unlock(&ee->lock);
    if (ee->context->worker)
        weft_worker_wake(ee->context->worker);
}

static struct event *pop(struct ucc_ee *ee, struct queue *queue) {
    pthread_mutex_lock(&ee->lock);
    struct event *event = queue->first;
    if (event)
        queue->first = event->next;
    if (!queue->first)
        queue->end = &queue->first;
    pthread_mutex_unlock(&ee->lock);
    return event;
}

static struct event *pop_either(struct ucc_ee *ee) {
    struct event *event = pop(ee, &ee->posted);
    return event ? event : pop(ee, &ee->set);
}

ucc_status_t ucc_ee_create(ucc_team_h team, const ucc_ee_params_t *params, ucc_ee_h *ee) {
    if (!team || !params || !ee)
        return complain_of_null(__func__);
    if (params->ee_type != UCC_EE_CPU_THREAD && params->ee_type != UCC_EE_CUDA_STREAM)
        return complain(UCC_ERR_NOT_SUPPORTED,
                        "ucc_ee_create: use UCC_EE_CPU_THREAD or UCC_EE_CUDA_STREAM");
    struct ucc_ee *made = calloc(1, sizeof *made);
    if (!made)
        return complain_of_memory();
    made->context = team->context;
    if (params->ee_type == UCC_EE_CUDA_STREAM)
        made->stream = params->ee_context ? params->ee_context : DEFAULT_STREAM;
    atomic_fetch_add(&made->context->references, 1);
    pthread_mutex_init(&made->lock, NULL);
    made->posted.end = &made->posted.first;
    made->set.end = &made->set.first;
    *ee = made;
    return UCC_OK;
}

ucc_status_t ucc_ee_destroy(ucc_ee_h ee) {
    if (!ee)
        return complain_of_null(__func__);
    for (struct event *event; (event = pop_either(ee));)
        free(event);
    pthread_mutex_destroy(&ee->lock);
    front_context_release(ee->context);
    free(ee);
    return UCC_OK;
}

ucc_status_t ucc_ee_get_event(ucc_ee_h ee, ucc_ev_t **ev) {
    if (!ee || !ev)
        return complain_of_null(__func__);
    struct event *event = pop(ee, &ee->posted);
    if (!event)
        return UCC_ERR_NOT_FOUND;
    *ev = &event->public;
    return UCC_OK;
}

ucc_status_t ucc_ee_ack_event(ucc_ee_h ee, ucc_ev_t *ev) {
    if (!ee || !ev)
        return complain_of_null(__func__);
    free(ev);
    return UCC_OK;
}

ucc_status_t ucc_ee_set_event(ucc_ee_h ee, ucc_ev_t *ev) {
    if (!ee || !ev)
        return complain_of_null(__func__);
    struct event *event = calloc(1, sizeof *event);
    if (!event)
        return complain_of_memory();
    event->public = *ev;
    push(ee, &ee->set, event);
    return UCC_OK;
}

/* Another thread that waits on the worker can take our wake-up, so each sleep is short. */
ucc_status_t ucc_ee_wait(ucc_ee_h ee, ucc_ev_t *ev) {
    if (!ee || !ev)
        return complain_of_null(__func__);
    struct event *event;
    while (!(event = pop_either(ee))) {
        weft_status status = weft_worker_wait(ee->context->worker, WAIT_SLICE_NS);
        if (status != WEFT_OK && status != WEFT_ERR_TIMEOUT)
            return complain_of(status, weft_last_error());
    }
    *ev = event->public;
    free(event);
    return UCC_OK;
}

ucc_status_t ucc_collective_triggered_post(ucc_ee_h ee, ucc_ev_t *ee_event) {
    if (!ee || !ee_event)
        return complain_of_null(__func__);
    if (ee_event->ev_type != UCC_EVENT_COMPUTE_COMPLETE)
        return complain(UCC_ERR_NOT_IMPLEMENTED,
                        "%s: only UCC_EVENT_COMPUTE_COMPLETE can start a collective", __func__);
    struct event *event = calloc(1, sizeof *event);
    if (!event)
        return request_refuse(ee_event->req ? ((struct request *)ee_event->req)->team : NULL,
                              complain_of_memory());
    event->public = (ucc_ev_t){.ev_type = UCC_EVENT_COLLECTIVE_POST, .req = ee_event->req};
    ucc_status_t status = request_post(ee_event->req, ee->stream);
    if (status != UCC_OK) {
        free(event);
        return status;
    }
    free(pop(ee, &ee->set));
    push(ee, &ee->posted, event);
    return UCC_OK;
}

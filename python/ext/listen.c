/* Listening and connecting. A listener's handler runs without the GIL, so it only queues the
 * request and sends its own worker an empty message, which Python receives as
 * any other. */
#include "core.h"

#include <pthread.h>

struct client {
    struct client *next;
    weft_request *request;
    weft_request_info info;
};

/* It lasts as long as its worker, since a handler may still run after the listener has closed. */
struct accept_queue {
    struct accept_queue *next;
    weft_listener *listener;
    weft_peer *self;
    uint64_t tag;
    uint32_t space;
    /* Guarded by `queues`. */
    bool closed;
    struct client *first, **last;
};

static pthread_mutex_t queues = PTHREAD_MUTEX_INITIALIZER;

static void free_op(weft_op *op) {
    free(op);
}

static void on_request(void *user, weft_request *request, const weft_request_info *info) {
    struct accept_queue *queue = user;
    struct client *client = malloc(sizeof *client);
    weft_op *ring = calloc(1, sizeof *ring);
    pthread_mutex_lock(&queues);
    bool queued = client && ring && !queue->closed;
    if (queued) {
        *client = (struct client){.request = request, .info = *info};
        *queue->last = client;
        queue->last = &client->next;
    }
    pthread_mutex_unlock(&queues);
    if (!queued) {
        weft_reject(request, NULL, 0);
        free(client);
        free(ring);
        return;
    }
    ring->callback = free_op;
    if (weft_send_with(queue->self,
                       WEFT_ARGS(weft_send_args, .tag = queue->tag, .space = queue->space),
                       ring) != WEFT_PENDING)
        free(ring);
}

static struct client *next_client(struct accept_queue *queue, bool closing) {
    pthread_mutex_lock(&queues);
    queue->closed |= closing;
    struct client *client = queue->first;
    if (client && !(queue->first = client->next))
        queue->last = &queue->first;
    pthread_mutex_unlock(&queues);
    return client;
}

void accept_queue_close(struct accept_queue *queue) {
    weft_listener_close(queue->listener);
    queue->listener = NULL;
    for (struct client *client; (client = next_client(queue, true)); free(client))
        weft_reject(client->request, NULL, 0);
}

void accept_queues_close(struct accept_queue *accept_queues) {
    for (; accept_queues; accept_queues = accept_queues->next)
        accept_queue_close(accept_queues);
}

void accept_queues_free(struct accept_queue *accept_queues) {
    for (struct accept_queue *next; accept_queues; accept_queues = next) {
        next = accept_queues->next;
        weft_peer_release(accept_queues->self);
        free(accept_queues);
    }
}

static int to_port(PyObject *object, void *port) {
    int number;
    if (!to_int(object, &number))
        return 0;
    *(uint16_t *)port = (uint16_t)number;
    if (number != (uint16_t)number)
        PyErr_Format(PyExc_ValueError, "the port is %d; give one from 0 to 65535", number);
    return number == (uint16_t)number;
}

/* listen(the worker as its own peer, host, port, flags, tag, space): the listener and its port. */
static PyObject *open_listener(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *object;
    weft_listen_args given = {.size = sizeof given, .handler = on_request};
    struct accept_queue plan = {0};
    if (!PyArg_ParseTuple(args, "OzO&O&O&I", &object, &given.host, to_port, &given.port, to_u64,
                          &given.flags, to_u64, &plan.tag, &plan.space))
        return NULL;
    struct handle *self = handle_of(object, PEER);
    if (!self)
        return NULL;
    struct accept_queue *queue = given.user = malloc(sizeof *queue);
    if (!queue)
        return PyErr_NoMemory();
    *queue = plan;
    queue->last = &queue->first;
    queue->self = weft_peer_retain(self->pointer);
    weft_status status = weft_listen(self->worker->pointer, &given, &queue->listener);
    if (status != WEFT_OK) {
        accept_queues_free(queue);
        return none_or_raise(status);
    }
    queue->next = self->worker->accept_queues;
    self->worker->accept_queues = queue;
    int port = weft_listener_port(queue->listener);
    return Py_BuildValue("Ni", handle_new(LISTENER, queue, self->worker), port);
}

/* After a ring: the request, and the client's host, port, whether it has the key, and data. */
static PyObject *take_request(PyObject *Py_UNUSED(module), PyObject *object) {
    struct handle *listener = handle_of(object, LISTENER);
    if (!listener)
        return NULL;
    struct client *client = next_client(listener->pointer, false);
    if (!client)
        return raise_status(WEFT_ERR_INVALID, "no client is waiting");
    const weft_request_info *info = &client->info;
    PyObject *result = Py_BuildValue(
        "NsiNy#", handle_new(REQUEST, client->request, listener->worker), info->host, info->port,
        PyBool_FromLong(info->keyed), info->data, (Py_ssize_t)info->length);
    free(client);
    return result;
}

/* answer(request, accept, data): the peer, or None. */
static PyObject *answer(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *object;
    int accept;
    const char *data;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(args, "Opy#", &object, &accept, &data, &length))
        return NULL;
    struct handle *request = handle_of(object, REQUEST);
    if (!request)
        return NULL;
    weft_peer *peer = NULL;
    weft_status status = accept ? weft_accept(request->worker->pointer, request->pointer, data,
                                              (size_t)length, &peer)
                                : weft_reject(request->pointer, data, (size_t)length);
    if (status != WEFT_ERR_INVALID)
        request->pointer = NULL;
    worker_tell_watchers(request->worker);
    return peer ? handle_new(PEER, peer, request->worker) : none_or_raise(status);
}

/* connect(worker, host, port, data, flags, timeout, make_result) */
static PyObject *connect_to(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *object, *make_result;
    weft_connect_args given = {.size = sizeof given};
    uint64_t timeout;
    void *pointer;
    if (!PyArg_ParseTuple(args, "OsO&y#O&O&O", &object, &given.host, to_port, &given.port,
                          &given.data, &given.length, to_u64, &given.flags, to_time, &timeout,
                          &make_result))
        return NULL;
    struct handle *worker = handle_of(object, WORKER);
    struct op *op = worker ? op_new(worker, timeout, GIVES_PEER, make_result) : NULL;
    if (!op)
        return NULL;
    struct flight *flight = op->flight;
    flight->kept = PyTuple_GetSlice(args, 1, 4);
    given.reply = flight->scratch = calloc(1, sizeof *given.reply);
    if (!given.reply)
        PyErr_NoMemory();
    if (!flight->kept || !given.reply || !op_begin(op, worker, 0, &pointer))
        return op_abandon(op);
    return op_posted(op, worker,
                     weft_connect_with(pointer, &given, (weft_peer **)&flight->made, &flight->op));
}

PyMethodDef listen_functions[] = {{"listen", open_listener, METH_VARARGS, NULL},
                                  {"take_request", take_request, METH_O, NULL},
                                  {"answer", answer, METH_VARARGS, NULL},
                                  {"connect", connect_to, METH_VARARGS, NULL},
                                  {0}};
